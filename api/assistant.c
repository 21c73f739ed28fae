/* assistant.c: the chat calls of ponder.h, by which a program converses with no HTTP in between.
 *
 * It is one more way in. As a wire format does, it fills in an Ask and reads a Reply, so the template, the
 * mending, the defaults and the checks are the server's own. Where a format would write each event to a
 * socket, a turn hands it to the caller, and gathers it into the answer.
 *
 *   1. The assistant
 *   2. Starting a turn
 *   3. Gathering   events -> answers
 *   4. Reading a turn
 *   5. Ids to text */
#include <stdlib.h>

#include "api/api.h"
#include "api/mailbox.h"
#include "api/writing.h"

struct Assistant {
    Service service;
};

typedef struct {
    Text id, name, arguments;
} GatheredCall;

typedef struct {  // what one choice has said so far
    Text reasoning, content;
    ARRAY(GatheredCall) calls;
    Tokens tokens;

    // From its finish on.
    Text message;
    Answer answer;  // which points into the rest
} GatheredChoice;

struct Turn {
    Account account;  // it owns all that the rest point to
    Ask ask;
    Reply reply;
    Problem problem;
    const Event *event;       // the latest
    bool has_ended;           // the caller has had the last event
    GatheredChoice *choices;  // (n_choices)
};

// ---- 1. The assistant -------------------------------------------------------

typedef struct {
    Assistant *assistant;
    Engine *engine;
    const char *chat_template;
    Error *error;
} AssistantOpening;

static void open_assistant(void *context) {
    AssistantOpening *o = context;
    Chat *chat = chat_open(engine_checkpoint(o->engine), o->chat_template, NULL, o->error);
    if (!chat) return;
    o->assistant = allocate(1, sizeof *o->assistant);
    o->assistant->service = (Service){.engine = o->engine, .chat = chat};
    engine_use_syntax(o->engine, chat_syntax(chat));
}

Assistant *assistant_open(const char *model, const Options *options, const char *chat_template,
                          Error *error) {
    Engine *engine = engine_open(model, options, error);
    if (!engine) return NULL;

    AssistantOpening opening = {.engine = engine, .chat_template = chat_template, .error = error};
    attempt_alone(open_assistant, &opening, error);
    if (!opening.assistant) engine_close(engine);
    return opening.assistant;
}

Engine *assistant_engine(const Assistant *a) { return a->service.engine; }

void assistant_close(Assistant *a) {
    if (!a) return;
    engine_close(a->service.engine);
    chat_close(a->service.chat);
    free(a);
}

// ---- 2. Starting a turn -----------------------------------------------------

static const cJSON *parse_body(Ask *ask, const char *json, Problem *p) {
    Error error;
    cJSON *body = json_parse(json, strlen(json), &error);
    if (!body) {
        problem_set(p, 400, NULL, "the request is not JSON: %s", error.message);
        return NULL;
    }
    if (!cJSON_IsObject(body)) problem_set(p, 400, NULL, "the request must be a JSON object");
    return ask_keep(ask, body);
}

// These fields shape what a server sends. A turn tells all, as it comes, and the caller takes what it wants.
static bool check_report(const Report *report, Problem *p) {
    if (report->echo) return refuse(p, "echo", "echo is for the server. An answer has its prompt's ids");
    if (report->hide_reasoning || report->hold_reasoning)
        return refuse(p, "include_reasoning",
                      "include_reasoning, reasoning.exclude and stream_reasoning are for the server. "
                      "A turn always gives the thought, as it comes");
    return true;
}

typedef struct {
    Turn *turn;
    const char *json;
    const Hooks *hooks;
} Submission;

// It has succeeded if the turn has its choices.
static void submit(void *context) {
    const Submission *s = context;
    Turn *turn = s->turn;
    Ask *ask = &turn->ask;
    Problem *p = &turn->problem;
    const cJSON *body = parse_body(ask, s->json, p);
    if (!ask_read(ask, body, p)) return;
    if (!check_report(&ask->report, p)) return;
    if (!ask_prepare(ask, p)) return;

    ask->request.whole = false;  // any turn may be read as it comes, whatever its `stream` says
    if (s->hooks) ask->request.hooks = *s->hooks;
    if (!reply_start(&turn->reply, ask, p)) return;
    turn->choices = allocate(turn->reply.n_choices, sizeof *turn->choices);
}

static void note_shortage(Turn *turn) {
    Shortage why = turn->account.shortage;
    problem_set(&turn->problem, why == WORK_IS_GREEDY ? 413 : 503, NULL, "%s", shortage_text(why));
}

static Refusal refusal_of(const Problem *p) {
    if (p->status == 503) return REFUSED_BUSY;
    return p->code && !strcmp(p->code, "context_length_exceeded") ? REFUSED_TOO_LONG : REFUSED_INVALID;
}

static Turn *start_turn(Ask ask, const char *json, const Hooks *hooks, Refusal *refusal, Error *error) {
    Turn *turn = calloc(1, sizeof *turn);
    if (!turn) {
        if (refusal) *refusal = REFUSED_BUSY;
        error_set(error, OUT_OF_MEMORY);
        return NULL;
    }
    turn->ask = ask;
    account_open(&turn->account, engine_budget(ask.service->engine));

    if (!attempt(&turn->account, submit, &(Submission){.turn = turn, .json = json, .hooks = hooks})) {
        turn->reply.job = NULL;  // if there was one, it has been closed
        note_shortage(turn);
    }
    if (turn->choices) return turn;

    if (refusal) *refusal = refusal_of(&turn->problem);
    *error = turn->problem.error;
    turn_close(turn);
    return NULL;
}

Turn *assistant_chat(Assistant *a, const char *json, const Hooks *hooks, Refusal *refusal, Error *error) {
    return start_turn((Ask){.service = &a->service, .is_chat = true}, json, hooks, refusal, error);
}

Turn *assistant_complete(Assistant *a, const char *json, const Hooks *hooks, Refusal *refusal, Error *error) {
    return start_turn((Ask){.service = &a->service}, json, hooks, refusal, error);
}

// ---- 3. Gathering -----------------------------------------------------------

static void gather_call(GatheredChoice *c, Slice name) {
    char id[ID_SIZE];
    random_id(id);

    GatheredCall call = {0};
    text_printf(&call.id, "call_%s", id);
    text_add(&call.name, name.data, name.length);
    PUSH(&c->calls, call);
}

static void put_answer_call(Text *out, const AnswerCall *call) {
    begin_object(out, ITEM);
    put_slice(out, "id", call->id);
    put_string(out, "type", "function");
    begin_object(out, "function");
    put_slice(out, "name", call->name);
    put_slice(out, "arguments", call->arguments);
    end_object(out);
    end_object(out);
}

// The answer, as a later request would quote it.
static void write_answer_message(Text *out, const Answer *answer) {
    begin_object(out, ITEM);
    put_string(out, "role", "assistant");
    put_slice(out, "content", answer->content);
    if (answer->reasoning.length) put_slice(out, "reasoning_content", answer->reasoning);
    if (answer->n_calls) {
        begin_list(out, "tool_calls");
        for (int i = 0; i < answer->n_calls; i++) put_answer_call(out, &answer->calls[i]);
        end_list(out);
    }
    end_object(out);
}

// At a choice's finish its texts have stopped growing, so it is safe to point into them.
static void conclude_answer(GatheredChoice *c, const Ask *ask, const Event *finish) {
    AnswerCall *calls = allocate(c->calls.count, sizeof *calls);
    for (int i = 0; i < c->calls.count; i++) {
        const GatheredCall *call = &c->calls.items[i];
        calls[i] = (AnswerCall){.id = text_slice(&call->id),
                                .name = text_slice(&call->name),
                                .arguments = text_slice(&call->arguments)};
    }

    c->answer = (Answer){.reasoning = text_slice(&c->reasoning),
                         .content = text_slice(&c->content),
                         .calls = calls,
                         .n_calls = c->calls.count,
                         .finish = finish->finish,
                         .usage = finish->usage,
                         .prompt = &ask->prompts.items[finish->choice / ask->request.n],
                         .tokens = &c->tokens};
    write_answer_message(&c->message, &c->answer);
    c->answer.message = text_slice(&c->message);
}

static void gather_event(Turn *turn, const Event *e) {
    GatheredChoice *c = &turn->choices[e->choice];
    Slice text = e->text;
    switch (e->kind) {
    case EVENT_REASONING: text_add(&c->reasoning, text.data, text.length); break;
    case EVENT_CONTENT: text_add(&c->content, text.data, text.length); break;
    case EVENT_CALL: gather_call(c, text); break;
    case EVENT_ARGUMENTS:
        text_add(&c->calls.items[c->calls.count - 1].arguments, text.data, text.length);
        break;
    case EVENT_TOKEN: PUSH(&c->tokens, e->token); break;
    case EVENT_PROMPT_TOKEN: break;
    case EVENT_FINISH: conclude_answer(c, &turn->ask, e); break;
    }
}

// ---- 4. Reading a turn ------------------------------------------------------

bool turn_wait(Turn *turn, double seconds) { return turn->has_ended || job_wait(turn->reply.job, seconds); }

static void read_event(void *context) {
    Turn *turn = context;
    turn->event = reply_next(&turn->reply, &turn->problem);
    if (turn->event) gather_event(turn, turn->event);
}

const Event *turn_next(Turn *turn) {
    if (turn->has_ended) return NULL;
    if (!attempt(&turn->account, read_event, turn)) {
        note_shortage(turn);
    } else if (turn->event) {
        return turn->event;
    }

    // One broken choice ends the whole turn, so any others need not go on.
    turn->has_ended = true;
    turn_cancel(turn);
    return NULL;
}

static bool check_ending(const Turn *turn, int choice, Error *error) {
    if (turn->problem.status) return fail(error, "%s", turn->problem.error.message);
    if (!reply_succeeded(&turn->reply)) return fail(error, "the turn was cancelled");
    if (choice < 0 || choice >= turn->reply.n_choices)
        return fail(error, "the turn has choices from 0 to %d, and not %d", turn->reply.n_choices - 1,
                    choice);
    return true;
}

const Answer *turn_answer(Turn *turn, int choice, Error *error) {
    while (turn_next(turn)) continue;
    return check_ending(turn, choice, error) ? &turn->choices[choice].answer : NULL;
}

void turn_cancel(Turn *turn) { turn->reply.job->cancelled = true; }

static void free_ask(void *ask) { ask_free(ask); }

// If the program has given cJSON an allocator of its own, the account does not know of the request's trees.
void turn_close(Turn *turn) {
    if (!turn) return;
    job_close(turn->reply.job);
    attempt(&turn->account, free_ask, &turn->ask);
    account_close(&turn->account);
    free(turn);
}

// ---- 5. Ids to text ---------------------------------------------------------

typedef struct {
    const Tokenizer *tokenizer;
    Tokens ids;
    Slice text;
} Decoding;

static void decode(void *context) {
    Decoding *d = context;
    Text text = {0};
    text_put(&text, "");  // so that even no ids give memory to free
    decode_ids(&text, d->tokenizer, &d->ids, 0);
    d->text = text_slice(&text);
}

Slice tokenizer_decode(const Tokenizer *t, const int *ids, int count) {
    Decoding decoding = {.tokenizer = t, .ids = {.items = (int *)ids, .count = count}};
    attempt_alone(decode, &decoding, &(Error){0});
    return decoding.text;
}
