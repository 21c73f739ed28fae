/* terminal.c: one reply, shown as it comes. It fills in an Ask as a wire format does, and goes through the
 * same template, engine and stream as the server. */
#include "api/terminal.h"

#include "api/keyboard.h"
#include "lib/progress.h"

cJSON *new_message(const char *role, Slice content) {
    cJSON *message = cJSON_CreateObject();
    json_set(message, "role", cJSON_CreateString(role));
    json_set(message, "content", json_from_bytes(content));
    return message;
}

cJSON *first_messages(const Settings *s) {
    cJSON *messages = cJSON_CreateArray();
    if (s->system) cJSON_AddItemToArray(messages, new_message("system", slice_of(s->system)));
    return messages;
}

bool can_go_on(const cJSON *messages, const Chat *chat, Error *error) {
    const cJSON *message;
    cJSON_ArrayForEach (message, messages)
        if (!cJSON_IsObject(message)) return fail(error, "each message must be an object");

    cJSON *trial = cJSON_Duplicate(messages, true);
    cJSON_AddItemToArray(trial, new_message("user", slice_of("Go on.")));
    Conversation conversation = {.messages = trial, .effort = EFFORT_UNSAID, .generation_prompt = true};
    Problem problem = {0};
    Text prompt = {0};
    bool ok = chat_render(&prompt, chat, &conversation, &problem);
    if (!ok) *error = problem.error;

    text_free(&prompt);
    cJSON_Delete(trial);
    return ok;
}

TerminalTurn terminal_begin_turn(const Settings *s, const cJSON *messages) {
    return (TerminalTurn){.ask = {.service = &s->service,
                                  .is_chat = messages != NULL,
                                  .conversation.messages = messages,
                                  .unlimited = true,
                                  .report.stream = true}};
}

void terminal_free_turn(TerminalTurn *turn) {
    reply_end(&turn->reply);
    ask_free(&turn->ask);
    text_free(&turn->thought);
    text_free(&turn->answer);
}

bool has_only_thought(const TerminalTurn *turn) {
    return turn->reply.usage.reasoning && !turn->answer.length;
}

static bool is_abandoned(void *context) {
    (void)context;
    return was_interrupted();
}

// The engine has no other job, so all that its counts have gained since `before` is of this prompt.
static void wait_for_prefill(const TerminalTurn *turn, const Statistics *before) {
    const int total = turn->ask.prompts.items[0].count;
    Progress progress = progress_start();
    while (!job_wait(turn->reply.job, 0.1)) {
        Statistics now = engine_statistics(turn->ask.service->engine);
        int cached = (int)(now.cached_tokens - before->cached_tokens);
        int computed = (int)(now.prefilled_tokens - before->prefilled_tokens);
        progress_show(&progress, "ponder: reading the prompt: %d of %d tokens", MIN(cached + computed, total),
                      total);
    }
    progress_end(&progress);
}

static void end_line(FILE *file) { console_show(file, slice_of("\n"), false); }

// The thought is dimmed, and its line is ended before the answer begins.
static void show_reply(TerminalTurn *turn, FILE *aside) {
    const Event *e;
    while ((e = reply_next(&turn->reply, &turn->problem))) {
        if (e->kind == EVENT_REASONING) {
            console_show(aside, e->text, true);
            text_add(&turn->thought, e->text.data, e->text.length);
        } else if (e->kind == EVENT_CONTENT) {
            if (turn->thought.length && !turn->answer.length) end_line(aside);
            console_show(stdout, e->text, false);
            text_add(&turn->answer, e->text.data, e->text.length);
        }
    }
    if (turn->reply.first_token || reply_succeeded(&turn->reply))
        end_line(has_only_thought(turn) ? aside : stdout);
}

bool terminal_run_turn(TerminalTurn *turn, const cJSON *fields, FILE *aside) {
    Ask *ask = &turn->ask;
    if (!ask_read(ask, fields, &turn->problem)) return false;
    if (!ask_prepare(ask, &turn->problem)) return false;
    ask->request.abandoned = is_abandoned;

    Statistics before = engine_statistics(ask->service->engine);
    if (!reply_start(&turn->reply, ask, &turn->problem)) return false;
    wait_for_prefill(turn, &before);
    show_reply(turn, aside);
    return !turn->problem.status;
}
