/* library.c: a program that uses ponder.h while its allocations fail, one after another.
 *
 *   library SCENE MODEL TRIES [int8 | int4 | plain | mtp | dir=FOLDER | wipe=FOLDER]...
 *
 * A scene is played once with no fault. Then it is played with its first allocation refused, then its second,
 * and so on; and again with all refused from that one on. Each time it must give the same result or an error,
 * and leave no descriptor, mapping or thread. The leak checker has the last word. If there are more
 * allocations than TRIES, so many are drawn from a seed.
 *
 * It sees only ponder.h, so its `free` is the C library's, as in any program. */
#include <cjson/cJSON.h>
#include <dirent.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

#include "faults.h"
#include "ponder.h"

static const char *model, *wiped_folder;
static Options options = {.device = DEVICE_CPU, .threads = 2, .max_model_len = 64, .cache_bytes = 1 << 20};
static Assistant *assistant;  // for the scenes that do not load

static const char TEXT[] = "Two plus two is Four, the user said in Oslo, and the stream went on.";

static void require(bool condition, const char *what) {
    if (condition) return;
    faults->end = 0;
    fprintf(stderr, "with allocation %lld refused: %s\n", (long long)faults->first, what);
    abort();
}

static void mix(uint64_t *hash, const void *data, size_t length) {
    for (size_t i = 0; i < length; i++) *hash = (*hash ^ ((const uint8_t *)data)[i]) * 0x100000001b3u;
}

// What a scene does after this is not under test.
static int64_t n_under_test;
static void end_faults(void) {
    faults->end = 0;
    if (!n_under_test) n_under_test = faults->count;
}

// ---- A program's own constraint, which allocates in every way that it might ----

static atomic_int n_states;
static cJSON *kept_tree;  // made on the engine's thread, and freed on another

static void *start_state(void *engine) {
    Tokens ids = {0};
    tokenizer_encode(&ids, engine_tokenizer(engine), slice_of(TEXT), false, &(Error){0});
    free(ids.items);
    if (!kept_tree) kept_tree = cJSON_Parse("[1, 2]");
    n_states++;
    return engine;
}

static const uint64_t *allowed_ids(void *state) {
    static const uint64_t letters[4096] = {0, ~0ull};
    (void)state;
    return letters;
}

static bool accept_id(void *state, int id) { return state && id >= 0; }
static bool is_complete(void *state) { return !state; }

static void end_state(void *state) {
    (void)state;
    n_states--;
}

static void hook_logits(void *context, int choice, const Tokens *so_far, float *logits, int vocab_size) {
    (void)context;
    logits[(choice + so_far->count) % vocab_size] += 1;
    free(cJSON_PrintUnformatted(kept_tree));
}

// ---- Scenes. Each mixes its results into a hash, or fails ----

static bool generate(uint64_t *hash, Engine *engine, Request request, Error *error) {
    Tokens prompt = {0};
    Job *job = NULL;
    if (tokenizer_encode(&prompt, engine_tokenizer(engine), slice_of(TEXT), true, error)) {
        request.prompts = &prompt;
        request.sampling.seed = 1;
        request.rules.max_tokens = 3;
        request.logprobs = 0;
        job = engine_submit(engine, &request, &(Refusal){0}, error);
    }

    // Whatever happens, each choice has one finish.
    uint64_t hashes[2] = {0};
    int n_finishes = 0;
    bool ok = job != NULL;
    for (const Event *e; job && (e = job_next(job));) {
        if (e->kind == EVENT_TOKEN) mix(&hashes[e->choice], &e->score.logprob, sizeof e->score.logprob);
        if (e->kind != EVENT_FINISH) continue;
        n_finishes++;
        if (e->finish >= FINISH_ABANDONED) ok = fail(error, "%.*s", (int)e->text.length, e->text.data);
    }
    require(!job || n_finishes == request.n, "a choice had no finish, or two");

    job_close(job);
    free(prompt.items);
    mix(hash, hashes, sizeof hashes);
    return ok;
}

static bool play_engine(uint64_t *hash, Error *error) {
    Engine *engine = engine_open(model, &options, error);
    end_faults();
    if (!engine) return false;
    require(generate(hash, engine, engine_defaults(engine), error), error->message);
    engine_close(engine);
    return true;
}

static bool play_jobs(uint64_t *hash, Error *error) {
    Engine *engine = assistant_engine(assistant);
    Request request = engine_defaults(engine);
    request.n = 2;
    request.hooks.logits = hook_logits;
    request.constraint = (Constraint){engine, start_state, allowed_ids, accept_id, is_complete, end_state};
    bool ok = generate(hash, engine, request, error);

    require(n_states == 0, "a state of the constraint was not ended");
    cJSON_Delete(kept_tree);
    kept_tree = NULL;
    return ok;
}

static bool converse(uint64_t *hash, Assistant *a, Error *error) {
    const char *json = "{\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}], \"n\": 2, \"seed\": 1,"
                       " \"max_tokens\": 6, \"guided_regex\": \"[a-f]+\", \"thinking_token_budget\": 0}";
    Turn *turn = assistant_chat(a, json, NULL, NULL, error);
    const Answer *answer = turn ? turn_answer(turn, 1, error) : NULL;
    if (answer) mix(hash, answer->message.data, answer->message.length);
    turn_close(turn);
    return answer != NULL;
}

static bool play_turns(uint64_t *hash, Error *error) { return converse(hash, assistant, error); }

static bool play_assistant(uint64_t *hash, Error *error) {
    Assistant *a = assistant_open(model, &options, NULL, error);
    end_faults();
    if (!a) return false;
    require(converse(hash, a, error), error->message);
    assistant_close(a);
    return true;
}

static bool use_session(uint64_t *hash, Session *s, Error *error) {
    const int ids[] = {84, 119, 111};
    const float *logits = session_forward(s, ids, 3, error);
    if (!logits) return false;
    mix(hash, logits, session_shape(s).vocab_size * sizeof *logits);

    Trace *trace = session_trace(s, ids, 3, error);
    if (!trace) return false;
    mix(hash, trace_tensor(trace, trace_count(trace) - 1)->data, 3 * sizeof(float));
    trace_close(trace);

    Slice text = tokenizer_decode(session_tokenizer(s), ids, 3);
    if (!text.data) return fail(error, "no text");
    mix(hash, text.data, text.length);
    free((void *)text.data);
    return true;
}

static bool play_session(uint64_t *hash, Error *error) {
    Session *s = session_open(model, &options, error);
    bool ok = s && use_session(hash, s, error);
    session_close(s);
    return ok;
}

static const struct {
    const char *name;
    bool (*play)(uint64_t *hash, Error *error);
    bool needs_assistant;
} scenes[] = {{"engine", play_engine, false},
              {"assistant", play_assistant, false},
              {"session", play_session, false},
              {"jobs", play_jobs, true},
              {"turns", play_turns, true}};

// ---- The sweep ----

static int count_descriptors(void) {
    int count = 0;
    DIR *listing = opendir("/proc/self/fd");
    while (listing && readdir(listing)) count++;
    if (listing) closedir(listing);
    return count;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status;
    (void)type;
    return place->level ? remove(path) : 0;
}

// Plays it with the allocations from `first` to `end` refused. Returns whether it succeeded.
static bool play(uint64_t *hash, int scene, int64_t first, int64_t end) {
    if (wiped_folder) nftw(wiped_folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    const int n_descriptors = count_descriptors();
    const int64_t n_mappings = faults->n_mappings, n_threads = faults->n_threads;

    Error error = {""};
    *hash = 0;
    n_under_test = 0;
    faults->count = faults->n_failed = 0;
    faults->first = first;
    faults->end = end;
    bool ok = scenes[scene].play(hash, &error);
    end_faults();

    require(ok || faults->n_failed, error.message);
    require(ok || error.message[0], "it failed with no message");
    require(count_descriptors() == n_descriptors, "a descriptor was left open");
    require(faults->n_mappings == n_mappings, "a mapping was left");
    require(faults->n_threads == n_threads, "a thread was left");
    if (!ok) printf("error: %s\n", error.message);
    return ok;
}

static void sweep(int scene, int64_t tries) {
    // The first time may fill caches.
    uint64_t expected, hash;
    play(&expected, scene, 0, 0);
    play(&expected, scene, 0, 0);
    const int64_t n_allocations = n_under_test;

    srand48(1);
    for (int64_t i = 0; i < n_allocations && i < tries; i++) {
        int64_t first = n_allocations <= tries ? i : lrand48() % n_allocations;
        if (play(&hash, scene, first, first + 1)) require(hash == expected, "the result is wrong");
        if (play(&hash, scene, first, INT64_MAX)) require(hash == expected, "the result is wrong");
    }
    play(&hash, scene, 0, 0);
    require(hash == expected, "the result is wrong afterwards");
    printf("allocations: %lld\n", (long long)n_allocations);
}

static void read_option(const char *word) {
    if (!strcmp(word, "int8")) options.quantization = QUANTIZE_INT8;
    if (!strcmp(word, "int4")) options.quantization = QUANTIZE_INT4;
    if (!strcmp(word, "plain")) options.device = DEVICE_PLAIN;
    if (!strcmp(word, "mtp")) options.speculate = SPECULATE_MTP;
    if (!strncmp(word, "dir=", 4)) options.prefix_cache_dir = word + 4;
    if (!strncmp(word, "wipe=", 5)) wiped_folder = word + 5;
}

int main(int argc, char **argv) {
    require(argc > 3, "usage: library SCENE MODEL TRIES [OPTION]...");
    model = argv[2];
    for (int i = 4; i < argc; i++) read_option(argv[i]);

    for (size_t i = 0; i < sizeof scenes / sizeof *scenes; i++) {
        if (strcmp(argv[1], scenes[i].name)) continue;
        Error error = {""};
        if (scenes[i].needs_assistant) assistant = assistant_open(model, &options, NULL, &error);
        require(assistant || !scenes[i].needs_assistant, error.message);
        sweep((int)i, strtoll(argv[3], NULL, 10));
        assistant_close(assistant);
    }
    return 0;
}
