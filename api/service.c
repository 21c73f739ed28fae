/* service.c: from the flags to a model that can take requests; and `ponder serve` and `ponder pull`. */
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "api/commands.h"
#include "api/keyboard.h"
#include "lib/calls.h"
#include "lib/watch.h"
#include "load/checkpoint.h"

static bool expects_thoughts(const Settings *s) {
    Thinking by_default = thinking_read(NULL, s->fields, NULL, &(Problem){0});
    bool limits_thoughts = by_default.budget > 0 || json_get(s->fields, "reasoning_budget_message") ||
                           json_get(s->fields, "reserve_answer_tokens");
    if (s->expects_thoughts || limits_thoughts) return true;

    const char *source = chat_source(s->service.chat);
    for (const Syntax *row = syntaxes; row < syntaxes + N_SYNTAXES; row++)
        if (strstr(source, row->thought.open)) return true;
    return strstr(source, "think>");
}

// Thoughts and calls are known by their tags' token ids. If they are expected and cannot be, say so at once.
static void warn_of_missing_tags(const Settings *s) {
    if (expects_thoughts(s) && engine_markers(s->service.engine)->think_open < 0)
        fputs(
            "ponder: warning: the tokenizer has no <think> and </think> tokens, nor those of another syntax, so "
            "reasoning cannot be split from the answer, counted or given a budget. Any that the model writes will be content\n",
            stderr);
    if (s->expects_calls && !syntax_has_calls(chat_syntax(s->service.chat)))
        fputs("ponder: warning: --tool-call-parser cannot be honoured: the chat template has no known syntax "
              "for tool calls\n",
              stderr);
}

// The flags that set request fields are tried in a request of one token, so that a bad one fails at the start
// and not at each use.
static bool check_defaults(const Service *service, Error *error) {
    Ask ask = {.service = service};
    Tokens *prompt = ask_add_ids(&ask);
    PUSH(prompt, 0);

    Problem problem = {0};
    if (ask_read(&ask, NULL, &problem)) ask_prepare(&ask, &problem);
    ask_free(&ask);
    if (problem.status) return fail(error, "%s", problem.error.message);
    return true;
}

// Reading a mapped file past its end is a bus error. The engine looks before each step, but a file may be cut
// short in the middle of one. Only the program takes this signal: in the library it is the host's.
static void on_bus_error(int number) {
    static const char message[] =
        "ponder: a file of weights was cut short or became unreadable while in use. " WATCH_ADVICE "\n";
    keyboard_close();
    ssize_t written = write(STDERR_FILENO, message, sizeof message - 1);
    (void)written;  // there is nobody else to tell
    (void)number;
    _exit(1);
}

bool service_open(Settings *s, Error *error) {
    sigaction(SIGBUS, &(struct sigaction){.sa_handler = on_bus_error}, NULL);
    Service *service = &s->service;
    service->engine = engine_open(s->model, &s->engine, error);
    if (!service->engine) return false;
    service->chat = chat_open(engine_checkpoint(service->engine), s->chat_template, s->variables, error);
    if (!service->chat) return false;

    engine_use_syntax(service->engine, chat_syntax(service->chat));
    warn_of_missing_tags(s);
    return check_defaults(service, error);
}

static void announce_model(const Service *service) {
    const ModelInfo *info = engine_model(service->engine);

    // In a model with recurrent states, each reply needs a slot for its own, and one slot is kept spare.
    int at_once = info->limits.max_spans;
    if (info->n_slots) at_once = MIN(at_once, info->n_slots - 1);

    fprintf(
        stderr,
        "ponder: %s on %s: %.2f GB of weights, a context of %d, a cache of %d tokens, %d replies at once\n",
        service->name, info->device, info->weight_bytes / 1e9, info->limits.max_context,
        info->n_pages * PAGE_TOKENS, at_once);
}

static atomic_bool has_device_failed;

// A GPU that has faulted stays broken for as long as the process lasts, and so do weights that have changed.
// So the server stops, as it would at a signal, and whoever watches over it can start another.
static void stop_after_failure(const Error *cause) {
    show_error(cause);
    has_device_failed = true;
    kill(getpid(), SIGTERM);
}

// A download or a load may be long, and `docker stop` must end it.
static void obey_signals(void) {
    if (getpid() == 1) end_at_next_signal();
}

// The port is taken first: a clash should show before a download or a long load, not after.
bool command_serve(Settings *s, Error *error) {
    obey_signals();
    int listener = server_bind(&s->server, error);
    if (listener < 0) return false;
    if (!service_open(s, error)) return false;

    announce_model(&s->service);
    engine_on_failure(s->service.engine, stop_after_failure);
    if (!server_run(listener, &s->server, &s->service, error)) return false;
    if (has_device_failed)
        return fail(error, "stopped, because the model can run nothing more in this process");
    return true;
}

bool command_pull(Settings *s, Error *error) {
    obey_signals();
    Path folder;
    if (!checkpoint_pull(&folder, s->model, s->engine.hf_overrides, error)) return false;
    puts(folder.text);
    return true;
}
