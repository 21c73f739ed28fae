/* one_shot.c: `ponder run`. The answer goes to stdout and all else to stderr, so it can stand in a pipeline.
 *
 *   1. The prompt   from the command line, standard input, or both
 *   2. The reply */
#include <unistd.h>

#include "api/terminal.h"

// ---- 1. The prompt ----------------------------------------------------------

// The question comes after the text that it is about, where a model heeds it best.
static bool read_prompt(Text *prompt, const Settings *s, Error *error) {
    const char *question = s->prompt ? s->prompt : "";
    if (!check_utf8(slice_of(question), "the prompt", error)) return false;
    bool is_piped = s->wants_stdin || !s->prompt || stdin_seems_meant();
    if (is_piped && !read_piped_text(prompt, s->raw, error)) return false;

    if (prompt->length && *question && !s->raw) text_put(prompt, "\n\n");
    text_put(prompt, question);
    if (!prompt->length) return fail(error, "the prompt is empty");
    return true;
}

// ---- 2. The reply -----------------------------------------------------------

// With no answer there is nothing on stdout, which needs a reason. A cut answer gets one only on a terminal.
static void explain_ending(const TerminalTurn *turn) {
    if (!reply_succeeded(&turn->reply)) return;
    const Usage *usage = &turn->reply.usage;
    bool is_cut = turn->reply.finish == FINISH_LENGTH;

    if (has_only_thought(turn) && is_cut) {
        fprintf(
            stderr,
            "ponder: no answer: the reply was cut at its limit of %d tokens while the model was thinking. "
            "Raise --max-tokens, or set --reserve-answer-tokens or --thinking-budget\n",
            usage->completion);
    } else if (has_only_thought(turn) && usage->reasoning == usage->completion) {
        fputs("ponder: no answer: the model stopped inside its thought\n", stderr);
    } else if (is_cut && isatty(STDERR_FILENO)) {
        fprintf(stderr, "ponder: the answer was cut at the limit of %d tokens\n", usage->completion);
    }
}

static bool run_prompt(const Settings *s, Slice prompt, Error *error) {
    cJSON *messages = s->raw ? NULL : first_messages(s);
    TerminalTurn turn = terminal_begin_turn(s, messages);
    if (s->raw) {
        ask_add_text(&turn.ask, prompt, true);
    } else {
        cJSON_AddItemToArray(messages, new_message("user", prompt));
    }

    bool ok = terminal_run_turn(&turn, NULL, stderr);
    if (ok) {
        explain_ending(&turn);
    } else {
        *error = turn.problem.error;
    }
    terminal_free_turn(&turn);
    cJSON_Delete(messages);
    return ok;
}

// The prompt is checked first, so that a bad one fails before a download or a long load.
bool command_run(Settings *s, Error *error) {
    if (!s->prompt && !s->wants_stdin && isatty(STDIN_FILENO))
        return fail(error,
                    "give a prompt after MODEL, or on standard input. For a conversation, use ponder chat");
    if (s->raw && s->system) return fail(error, "--system needs a chat template, so it cannot go with --raw");

    Text prompt = {0};
    bool ok = read_prompt(&prompt, s, error);
    if (ok) ok = service_open(s, error);
    if (ok) ok = run_prompt(s, text_slice(&prompt), error);
    text_free(&prompt);
    return ok;
}
