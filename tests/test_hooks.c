/* test_hooks.c: sessions and a request's hooks, through the public calls alone. */
#include "tests/test.h"

enum { PROMPT = 70, REPLY = 12, MOST_DEPTHS = 8, MOST_POSITIONS = PROMPT + REPLY };

static const char *const folders[] = {"build/fixtures/qwen3", "build/fixtures/drafter"};  // and a hybrid

static Engine *open_engine(const char *folder) {
    Error error;
    Options options = {.device = DEVICE_CPU,
                       .threads = 1,
                       .speculate = SPECULATE_AUTO,
                       .max_num_batched_tokens = 64,
                       .cache_bytes = 64 << 20};
    Engine *e = engine_open(folder, &options, &error);
    CHECK(e, "%s", error.message);
    return e;
}

static Tokens make_prompt(void) {  // it repeats itself, so that there are drafts
    static int ids[PROMPT];
    for (int i = 0; i < PROMPT; i++) ids[i] = 'a' + i % 5;
    return (Tokens){.items = ids, .count = PROMPT};
}

typedef struct {  // the first choice's
    int ids[REPLY];
    float logprobs[REPLY];
    int count, cached;
    Finish finish;
} Heard;

static Heard ask(Engine *e, Hooks hooks, int n) {
    Tokens prompt = make_prompt();
    Request request = engine_defaults(e);
    request.prompts = &prompt;
    request.n = n;
    request.logprobs = 0;
    request.sampling.temperature = 0;
    request.rules.max_tokens = REPLY;
    request.rules.ignore_eos = true;
    request.hooks = hooks;

    Heard heard = {0};
    Job *job = engine_submit(e, &request, &(Refusal){0}, &(Error){0});
    const Event *event;
    while (job && (event = job_next(job))) {
        if (event->choice != 0) continue;
        if (event->kind == EVENT_FINISH) heard.finish = event->finish;
        if (event->kind != EVENT_TOKEN) continue;
        heard.ids[heard.count] = event->token;
        heard.logprobs[heard.count] = event->score.logprob;
        heard.cached = event->usage.cached;
        heard.count++;
    }
    job_close(job);
    return heard;
}

static bool is_same(const Heard *a, const Heard *b) {
    for (int i = 0; i < REPLY; i++)
        if (a->ids[i] != b->ids[i] || a->logprobs[i] != b->logprobs[i]) return false;
    return a->count == REPLY && b->count == REPLY;
}

// ---- The logits ----

// The engine and a session must agree on every bit of every row. Then this dictates the prompt's cycle.
static void compare_and_dictate(void *session, int choice, const Tokens *so_far, float *logits, int vocab) {
    int n_new = so_far->count == PROMPT ? PROMPT : 1;
    const float *own = session_forward(session, so_far->items + so_far->count - n_new, n_new, &(Error){0});
    REQUIRE(own && choice == 0, "no logits");
    for (int id = 0; id < vocab; id++) {
        REQUIRE(own[id] == logits[id], "logit %d differs after %d tokens", id, so_far->count);
        logits[id] = id == 'a' + so_far->count % 5 ? 0 : -INFINITY;
    }
}

TEST(a_logits_hook_sees_what_a_session_computes_and_decides_the_draw) {
    for (size_t i = 0; i < COUNT(folders); i++) {
        Error error;
        Engine *e = open_engine(folders[i]);
        Options options = {.device = DEVICE_CPU, .threads = 1, .max_num_batched_tokens = 24};
        Session *session = session_open(folders[i], &options, &error);
        REQUIRE(e && session, "%s", error.message);

        // The second round comes from the prefix cache, and from a session that has been used.
        for (int round = 0; round < 2; round++) {
            Heard heard = ask(e, (Hooks){.logits = compare_and_dictate, .context = session}, 1);
            CHECK(heard.count == REPLY && heard.cached == 64 * round, "%d were cached", heard.cached);
            for (int t = 0; t < REPLY; t++)
                CHECK(heard.ids[t] == 'a' + (PROMPT + t) % 5 && heard.logprobs[t] == 0, "token %d", t);
            session_clear(session);
        }
        session_close(session);
        engine_close(e);
    }
}

static void fill_logits(void *value, int choice, const Tokens *so_far, float *logits, int vocab) {
    (void)choice;
    (void)so_far;
    for (int id = 0; id < vocab; id++) logits[id] = *(float *)value;
}

TEST(a_hook_that_spoils_the_logits_fails_only_its_own_reply) {
    Engine *e = open_engine(folders[0]);
    REQUIRE(e, "no engine");
    Heard before = ask(e, (Hooks){0}, 1);

    float values[] = {NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < COUNT(values); i++) {
        Heard heard = ask(e, (Hooks){.logits = fill_logits, .context = &values[i]}, 1);
        CHECK(heard.finish == FINISH_ERROR && !heard.count, "%f gave a reply", values[i]);
    }

    Heard after = ask(e, (Hooks){0}, 1);
    CHECK(is_same(&before, &after), "a later reply changed");
    engine_close(e);
}

// ---- The residual stream ----

typedef struct {
    int visits[2][MOST_DEPTHS][MOST_POSITIONS];  // by choice
    float nudge;
} Visits;

static void count_and_nudge(void *context, const Residual *at) {
    Visits *v = context;
    REQUIRE(at->choice < 2 && at->depth < MOST_DEPTHS && at->position < MOST_POSITIONS, "out of range");
    CHECK(at->position >= PROMPT || at->token == 'a' + at->position % 5, "token %d", at->position);
    v->visits[at->choice][at->depth][at->position]++;
    if (v->nudge && at->depth == 0) at->x[at->width - 1] += v->nudge;
}

static void check_each_was_seen_once(const Visits *v, int n_layers) {
    for (int choice = 0; choice < 2; choice++) {
        for (int depth = 0; depth < MOST_DEPTHS; depth++) {
            for (int position = 0; position < MOST_POSITIONS; position++) {
                int wanted = depth <= n_layers && position < MOST_POSITIONS - 1;  // the last is never run
                int got = v->visits[choice][depth][position];
                REQUIRE(got == wanted, "choice %d, depth %d, position %d: %d", choice, depth, position, got);
            }
        }
    }
}

TEST(a_residual_hook_sees_each_token_once_and_changes_only_its_own_reply) {
    for (size_t i = 0; i < COUNT(folders); i++) {
        Engine *e = open_engine(folders[i]);
        REQUIRE(e, "no engine");

        // What a hook has changed must not reach the cache...
        Visits changing = {.nudge = 2};
        Heard changed = ask(e, (Hooks){.residual = count_and_nudge, .context = &changing}, 2);
        Heard plain = ask(e, (Hooks){0}, 1);
        CHECK(plain.cached == 0 && !is_same(&changed, &plain), "the change is lost, or has spread");
        check_each_was_seen_once(&changing, engine_shape(e).n_layers);

        // ...and what is in the cache must not hide a token from a hook.
        Visits looking = {0};
        Heard watched = ask(e, (Hooks){.residual = count_and_nudge, .context = &looking}, 2);
        CHECK(is_same(&watched, &plain), "looking changed the reply");
        check_each_was_seen_once(&looking, engine_shape(e).n_layers);
        engine_close(e);
    }
}

// ---- Sessions ----

TEST(a_session_refuses_bad_ids_and_goes_on) {
    Error error;
    Session *s = session_open(folders[0], &(Options){.device = DEVICE_CPU, .max_model_len = 4}, &error);
    REQUIRE(s, "%s", error.message);
    int vocab = session_shape(s).vocab_size;

    CHECK(!session_forward(s, (int[]){1}, 0, &error) && strstr(error.message, "no tokens"), "none");
    CHECK(!session_forward(s, (int[]){1, -1}, 2, &error) && strstr(error.message, "not -1"), "negative");
    CHECK(!session_forward(s, &vocab, 1, &error) && strstr(error.message, "ids from 0"), "too large");
    CHECK(session_forward(s, (int[]){1, 2, 3, 4}, 4, &error), "%s", error.message);
    CHECK(!session_forward(s, (int[]){5}, 1, &error) && strstr(error.message, "context of 4"), "too long");
    session_close(s);
}
