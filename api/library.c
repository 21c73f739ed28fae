/* library.c: the engine's calls in ponder.h, which any thread may make.
 *
 * Opening an engine loads a checkpoint and starts the thread that runs engine.c. A request is checked here,
 * on its caller's thread, so that engine.c can trust it.
 *
 *   1. Opening and closing
 *   2. What an engine can tell
 *   3. Submitting a request */
#include <stdlib.h>

#include "api/mailbox.h"
#include "api/overflow.h"
#include "api/words.h"
#include "lib/threads.h"
#include "load/checkpoint.h"

struct Engine {
    Checkpoint *checkpoint;
    Model *model;
    Options options;
    Markers markers;
    Words words;
    Inbox inbox;
    MemoryBudget budget;                          // for the memory of all its requests
    void (*tell_of_failure)(const Error *cause);  // or NULL

    pthread_t thread;
    EngineCore *core;  // only that thread touches it
};

// ---- 1. Opening and closing -------------------------------------------------

void engine_use_syntax(Engine *e, const Syntax *syntax) {
    const Checkpoint *checkpoint = e->checkpoint;
    int vocab = engine_model(e)->vocab_size;
    Markers *m = &e->markers;
    *m = markers_of(syntax, checkpoint->tokenizer, vocab);

    for (int i = 0; i < checkpoint->eos_ids.count; i++)
        if (checkpoint->eos_ids.items[i] < vocab) markers_add_eos(m, checkpoint->eos_ids.items[i]);

    // Not every config names the markers that end a reply's last message.
    markers_add_eos(m, m->ids[LAST_MARKER]);
    markers_add_eos(m, m->ids[OTHER_LAST_MARKER]);
}

static void engine_free(Engine *e) {
    if (e->core) engine_core_close(e->core);
    model_close(e->model);
    checkpoint_close(e->checkpoint);
    words_free(&e->words);
    watch_free(&e->inbox.weights);
    free(e);
}

// By default, a quarter of what the model has left. It is only a limit, so to be generous costs nothing.
static size_t choose_budget(const Engine *e) {
    if (e->options.request_memory_bytes) return e->options.request_memory_bytes;
    size_t available, total;
    usable_memory(&available, &total);

    // Weights that are mapped count as available, and those that were copied do not. So they are taken from
    // the total. If they are too large to stay in memory anyway, the requests still get a share.
    double weights = engine_model(e)->is_gpu ? 0 : engine_model(e)->weight_bytes;
    double left = fmin((double)total - weights, (double)available);
    left = fmax(left, (double)available / 4);

    double budget = fmax(left / 4, 64 << 20);
    return (size_t)fmin(budget, (double)address_space_left() / 2);
}

// All of an engine but its thread.
static Engine *engine_new(const char *model, const Options *options, Error *error) {
    if (options && options->request_memory_bytes < 0) {
        error_set(error, "request_memory_bytes is negative");
        return NULL;
    }

    Engine *e = allocate(1, sizeof *e);
    if (options) e->options = *options;
    if (!e->options.max_queue) e->options.max_queue = 1024;
    inbox_open(&e->inbox);

    watch_begin(&e->inbox.weights);
    HubNeed need = e->options.dummy_weights ? HUB_CONFIG : HUB_EVERYTHING;
    e->checkpoint = checkpoint_open(model, need, e->options.hf_overrides, error);
    if (e->checkpoint) e->model = model_open(e->checkpoint, &e->options, error);
    watch_end();
    if (!e->checkpoint || !e->model || !checkpoint_read_text(e->checkpoint, error)) {
        engine_free(e);
        return NULL;
    }

    engine_use_syntax(e, markers_find(e->checkpoint->tokenizer).syntax);
    e->core = engine_core_open(e->model, &e->options, &e->markers, &e->inbox);
    e->budget.limit = choose_budget(e);
    return e;
}

static void *engine_thread(void *engine) {
    Engine *e = engine;
    while (inbox_wait(&e->inbox)) {
        Error error;
        if (engine_core_step(e->core, &error)) continue;

        // The steps go on, and end each reply with the same error.
        if (e->tell_of_failure) e->tell_of_failure(&error);
        e->tell_of_failure = NULL;
    }
    return NULL;
}

typedef struct {
    const char *model;
    const Options *options;
    Error *error;
    Engine *engine;
} EngineOpening;

static void open_engine(void *context) {
    EngineOpening *o = context;
    o->engine = engine_new(o->model, o->options, o->error);
}

Engine *engine_open(const char *model, const Options *options, Error *error) {
    EngineOpening opening = {.model = model, .options = options, .error = error};
    if (!attempt_alone(open_engine, &opening, error)) {
        error_set(error, "%s while loading %s", error->message, model);
        watch_end();
    }
    Engine *e = opening.engine;
    if (!e) return NULL;

    int failure = thread_start(&e->thread, USUAL_STACK, engine_thread, e);
    if (failure) {
        error_set(error, "cannot start the engine's thread: %s", strerror(failure));
        engine_free(e);
        return NULL;
    }
    return e;
}

void engine_on_failure(Engine *e, void (*tell)(const Error *cause)) { e->tell_of_failure = tell; }

void engine_close(Engine *e) {
    if (!e) return;
    inbox_close(&e->inbox);
    pthread_join(e->thread, NULL);
    engine_free(e);
}

// ---- 2. What an engine can tell ---------------------------------------------

const Checkpoint *engine_checkpoint(const Engine *e) { return e->checkpoint; }
const Tokenizer *engine_tokenizer(const Engine *e) { return e->checkpoint->tokenizer; }
const ModelInfo *engine_model(const Engine *e) { return model_info(e->model); }
const Markers *engine_markers(const Engine *e) { return &e->markers; }
Shape engine_shape(const Engine *e) { return model_shape(e->model); }
Statistics engine_statistics(Engine *e) { return inbox_statistics(&e->inbox); }
MemoryBudget *engine_budget(Engine *e) { return &e->budget; }

const Words *engine_words(Engine *e) {
    words_need(&e->words, &e->markers);
    return &e->words;
}

Request engine_defaults(const Engine *e) {
    Request r = {
        .n_prompts = 1,
        .n = 1,
        .sampling = e->checkpoint->advice,
        .rules = {.max_tokens = INT32_MAX, .thinking_budget = -1, .separate_reasoning = true},
        .logprobs = -1,
        .prompt_logprobs = -1,
    };
    r.sampling.top_k = MIN(r.sampling.top_k, engine_model(e)->vocab_size);
    r.sampling.seed = fresh_seed();
    return r;
}

// ---- 3. Submitting a request ------------------------------------------------

static bool check_id(const Engine *e, int id, const char *field, Error *error) {
    int vocab = engine_model(e)->vocab_size;
    if (id >= 0 && id < vocab) return true;
    return fail(error, "%s has the token id %d, but the model has ids from 0 to %d", field, id, vocab - 1);
}

// Each comparison is one that NaN fails.
static bool numbers_are_in_range(const Request *r) {
    const Sampling *p = &r->sampling;
    bool filters = p->top_p > 0 && p->top_k >= 0 && p->min_p <= 1;
    bool logprobs = r->logprobs <= MAX_LOGPROBS && r->prompt_logprobs <= MAX_LOGPROBS;
    return filters && logprobs && p->temperature >= 0 && p->repetition_penalty > 0 &&
           r->rules.max_tokens >= 0;
}

static bool stops_fit(const Rules *rules) {
    if (rules->n_stops > MAX_STOPS || rules->n_stop_ids > MAX_STOP_IDS) return false;
    for (int i = 0; i < rules->n_stops; i++)
        if (rules->stops[i].length > MAX_STOP_BYTES) return false;
    return true;
}

static bool check_fields(const Engine *e, const Request *r, Error *error) {
    if (r->n < 1 || r->n_prompts < 1 || (int64_t)r->n * r->n_prompts > MAX_CHOICES)
        return fail(error, "n times the number of prompts must be from 1 to %d", MAX_CHOICES);
    if (!numbers_are_in_range(r))
        return fail(
            error,
            "temperature, top_p, top_k, min_p, repetition_penalty, max_tokens or logprobs is out of range");
    if (!stops_fit(&r->rules))
        return fail(error, "stop takes %d strings of %d bytes, and stop_token_ids %d ids", MAX_STOPS,
                    MAX_STOP_BYTES, MAX_STOP_IDS);

    if (r->hooks.residual && engine_model(e)->is_gpu)
        return fail(error, "hooks.residual cannot run on a GPU. Open the engine with DEVICE_CPU");

    for (int i = 0; i < r->sampling.n_biases; i++)
        if (!check_id(e, r->sampling.biases[i].id, "logit_bias", error)) return false;
    for (int i = 0; i < r->rules.n_stop_ids; i++)
        if (!check_id(e, r->rules.stop_ids[i], "stop_token_ids", error)) return false;
    return !r->rules.end_of_turn || check_id(e, *r->rules.end_of_turn, "end_of_turn", error);
}

static bool check_prompt(const Engine *e, const Tokens *prompt, bool wants_reply, Refusal *refusal,
                         Error *error) {
    if (prompt->count < 1) return fail(error, "prompt has no tokens");
    for (int i = 0; i < prompt->count; i++)
        if (!check_id(e, prompt->items[i], "prompt", error)) return false;

    int context = engine_model(e)->limits.max_context;
    int longest = wants_reply ? context - 1 : context;
    if (prompt->count <= longest) return true;
    *refusal = REFUSED_TOO_LONG;
    describe_overflow(error, context, prompt->count, ENCODED_ALL);
    return false;
}

static void release_job(void *job) { job_close(job); }

Job *engine_submit(Engine *e, const Request *r, Refusal *refusal, Error *error) {
    *refusal = REFUSED_INVALID;
    if (!check_fields(e, r, error)) return NULL;
    for (int i = 0; i < r->n_prompts; i++)
        if (!check_prompt(e, &r->prompts[i], r->rules.max_tokens > 0, refusal, error)) return NULL;

    *refusal = REFUSED_BUSY;
    Job *job = job_new(r, &e->budget);
    if (!job) {
        error_set(error, OUT_OF_MEMORY);
        return NULL;
    }
    account_get_under_way(job->account);

    // There is room for as many choices as can run at once, and max_queue more.
    int64_t most_unfinished = (int64_t)engine_model(e)->limits.max_spans + e->options.max_queue;
    if (inbox_add(&e->inbox, job, most_unfinished)) {
        hold(job, release_job);  // the engine must not be left with a request whose memory is gone
        return job;
    }

    job_free(job);
    error_set(error, "the queue is full, with %d waiting. Try again shortly", e->options.max_queue);
    return NULL;
}
