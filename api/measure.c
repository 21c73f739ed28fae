/* measure.c: `ponder bench` and `ponder perplexity`.
 *
 *   1. The model      prefill and decode, beside what the machine could do
 *   2. The stream     decoding, counting and matching, with no model
 *   3. The tokenizer
 *   4. Perplexity */
#include <stdlib.h>
#include <unistd.h>

#include "api/commands.h"
#include "api/roofline.h"
#include "lib/progress.h"
#include "load/checkpoint.h"

// ---- 1. The model -----------------------------------------------------------
// Prefill is bound by arithmetic, and decode by reading every weight once for each step. So the first is
// shown beside the machine's peak, and the second beside its memory bandwidth. On a shared machine those
// limits change from second to second, so they are tried between the steps.

typedef struct {
    const Settings *settings;
    Model *model;
    const ModelInfo *info;
    int n_pages;        // of each sequence
    int *pages;         // (sequences, n_pages)
    Roofline *machine;  // for trying its limits; NULL on a GPU
    Progress progress;  // of the test that runs
} Bench;

typedef struct {  // one row of the results: sequences that go from position `depth` to `depth + count`
    const char *name;
    int n_sequences, depth, count;
    int chunk;  // tokens of each sequence in one step
} BenchTest;

typedef struct {
    double seconds;  // of the steps
    int trials;
    double per_byte, per_flop;  // the sums of the trials' seconds
} Timing;

// One step with `count` made-up tokens from `position` on, for each of n sequences.
static bool bench_step(const Bench *b, int n, int position, int count, Error *error) {
    Token *tokens = allocate((size_t)n * count, sizeof *tokens);
    Span *spans = allocate(n, sizeof *spans);
    int *outputs = allocate(n, sizeof *outputs);
    Summary *summaries = allocate(n, sizeof *summaries);

    // Sequence s has its own pages, and slot s for any recurrent state. Its last token is its output.
    for (int s = 0; s < n; s++) {
        int slot = b->info->n_slots ? s : NO_SLOT;
        spans[s] = (Span){
            .first = s * count,
            .count = count,
            .pages = b->pages + s * b->n_pages,
            .state = position ? slot : NO_SLOT,
        };
        for (int t = 0; t < count; t++) {
            uint64_t chance = scramble((uint64_t)s << 32 | (position + t));
            tokens[s * count + t] = (Token){
                .id = (int)(chance % b->info->vocab_size),
                .position = position + t,
                .span = s,
                .save = t == count - 1 ? slot : NO_SLOT,
            };
        }
        outputs[s] = s * count + count - 1;
    }

    Batch batch = {
        .n_tokens = n * count,
        .n_spans = n,
        .n_outputs = n,
        .tokens = tokens,
        .spans = spans,
        .outputs = outputs,
    };
    bool ok = model_step(summaries, b->model, &batch, error);

    free(tokens);
    free(spans);
    free(outputs);
    free(summaries);
    return ok;
}

static void try_limits(Timing *t, const Bench *b) {
    double per_byte, per_flop;
    if (!b->machine || !roofline_measure(b->machine, &per_byte, &per_flop)) return;
    t->trials++;
    t->per_byte += per_byte;
    t->per_flop += per_flop;
}

static void show_position(Bench *b, const BenchTest *test, int position) {
    progress_show(&b->progress, "ponder: %s: %d of %d tokens", test->name, position,
                  test->depth + test->count);
}

// Brings the sequences to their starting depth, untimed.
static bool fill_cache(Bench *b, const BenchTest *test, Error *error) {
    const int chunk = b->info->limits.max_tokens / test->n_sequences;
    for (int position = 0; position < test->depth; position += chunk) {
        show_position(b, test, position);
        if (!bench_step(b, test->n_sequences, position, MIN(chunk, test->depth - position), error))
            return false;
    }
    return true;
}

static bool time_steps(Timing *t, Bench *b, const BenchTest *test, Error *error) {
    const int end = test->depth + test->count;
    double since_trial = 0;
    try_limits(t, b);

    for (int position = test->depth; position < end; position += test->chunk) {
        show_position(b, test, position);
        double start = clock_seconds();
        if (!bench_step(b, test->n_sequences, position, MIN(test->chunk, end - position), error))
            return false;
        double seconds = clock_seconds() - start;
        t->seconds += seconds;

        since_trial += seconds;
        if (since_trial > 0.1) {
            try_limits(t, b);
            since_trial = 0;
        }
    }
    return true;
}

static void print_result(const Bench *b, const BenchTest *test, const Timing *t) {
    const ModelInfo *info = b->info;
    const int n = test->n_sequences;

    // Each step reads the active weights once, and each sequence's cache, which is taken at its mean length.
    int steps = CEIL_DIV(test->count, test->chunk);
    double cache_bytes =
        (test->depth + test->count / 2.0) / PAGE_TOKENS * info->page_bytes + info->slot_bytes;

    // All of these are in a second.
    double tokens = n * test->count / t->seconds;
    double bytes = steps * (info->active_bytes + n * cache_bytes) / t->seconds;
    double flops = tokens * info->active_flops;
    double most_bytes = t->trials ? t->trials / t->per_byte : 0;
    double most_flops = t->trials ? t->trials / t->per_flop : 0;

    if (b->settings->json) {
        printf("{\"test\":\"%s\",\"streams\":%d,\"depth\":%d,\"tokens\":%d,", test->name, n, test->depth,
               test->count);
        printf("\"tokens_per_second\":%.6g,\"gb_per_second\":%.6g,\"gflop_per_second\":%.6g,", tokens,
               bytes / 1e9, flops / 1e9);
        printf("\"read_limit_gb_per_second\":%.6g,\"peak_gflop_per_second\":%.6g}\n", most_bytes / 1e9,
               most_flops / 1e9);
    } else {
        printf("%-8s %3d x %-6d %9.1f tok/s %8.1f GB/s %9.1f GFLOP/s", test->name, n, test->count, tokens,
               bytes / 1e9, flops / 1e9);
        if (t->trials)
            printf("   %3.0f%% of the read limit (%.1f GB/s), %3.0f%% of the peak (%.0f GFLOP/s)",
                   100 * bytes / most_bytes, most_bytes / 1e9, 100 * flops / most_flops, most_flops / 1e9);
        puts("");
    }
    fflush(stdout);
}

// Gives each sequence its own pages, for as many tokens as it will reach.
static bool share_out_pages(Bench *b, int streams, int longest, Error *error) {
    const ModelInfo *info = b->info;
    b->n_pages = CEIL_DIV(MAX(longest, 1), PAGE_TOKENS);
    if (longest > info->limits.max_context || (int64_t)streams * b->n_pages > info->n_pages ||
        streams > info->limits.max_spans || (info->n_slots && streams > info->n_slots))
        return fail(error, "%d streams of %d tokens do not fit the context or the cache", streams, longest);

    b->pages = allocate((size_t)streams * b->n_pages, sizeof *b->pages);
    for (int i = 0; i < streams * b->n_pages; i++) b->pages[i] = i;
    return true;
}

static bool run_tests(Bench *b, Error *error) {
    const Settings *s = b->settings;
    const ModelInfo *info = b->info;
    const int prompt = MIN(s->prompt_tokens, info->limits.max_context);
    const int decode = s->decode_tokens;
    const int streams = decode ? MAX(s->streams, 1) : 1;
    if (!share_out_pages(b, streams, MAX(prompt, s->depth + decode), error)) return false;

    if (!info->is_gpu) b->machine = roofline_open(s->engine.threads);
    if (!s->json)
        printf("%s: %.2f GB of weights, of which a token reads %.2f\n", info->device,
               info->weight_bytes / 1e9, info->active_bytes / 1e9);

    // One untimed step brings the weights into memory.
    if (!bench_step(b, 1, 0, 1, error)) return false;

    // A test of no tokens is skipped.
    const BenchTest tests[] = {
        {.name = "prefill", .n_sequences = 1, .count = prompt, .chunk = info->limits.max_tokens},
        {.name = "decode", .n_sequences = 1, .depth = s->depth, .count = decode, .chunk = 1},
        {.name = "streams",
         .n_sequences = streams,
         .depth = s->depth,
         .count = streams > 1 ? decode : 0,
         .chunk = 1},
    };
    for (const BenchTest *test = tests; test < tests + COUNT(tests); test++) {
        if (!test->count) continue;
        Timing timing = {0};

        // A step may be long, and cannot be broken into for a word. So the first is announced at once.
        b->progress = progress_start();
        if (b->progress.on_terminal) b->progress.next_time = 0;
        bool ok = fill_cache(b, test, error) && time_steps(&timing, b, test, error);
        progress_end(&b->progress);
        if (!ok) return false;
        print_result(b, test, &timing);
    }
    return true;
}

// The model is driven directly, with no engine, so that nothing but its steps is timed.
static bool bench_model(Settings *s, Error *error) {
    HubNeed need = s->engine.dummy_weights ? HUB_CONFIG : HUB_EVERYTHING;
    Checkpoint *checkpoint = checkpoint_open(s->model, need, s->engine.hf_overrides, error);
    if (!checkpoint) return false;

    s->engine.max_num_seqs = MAX(s->streams, 1);
    Model *model = model_open(checkpoint, &s->engine, error);
    bool ok = false;
    if (model) {
        Bench b = {.settings = s, .model = model, .info = model_info(model)};
        ok = run_tests(&b, error);
        roofline_close(b.machine);
        free(b.pages);
        model_close(model);
    }
    checkpoint_close(checkpoint);
    return ok;
}

// ---- 2. The stream ----------------------------------------------------------
// Nothing is done twice for a token, so a token must cost the same in a long reply as in a short one.

enum { STREAM_TOKENS = 1 << 20, STREAM_ROUNDS = 5 };

typedef struct {
    const char *as_json;
    int count;
    const char *strings[3];
} StopList;

// A token as common as it would be in prose, by Zipf's law: BPE numbers its tokens in the order of their use.
static int random_token(const Tokenizer *t, uint64_t seed) {
    double size = tokenizer_size(t);
    double first = fmin(256, size / 2);  // below that are the single bytes
    double uniform = (double)(scramble(seed) >> 11) * 0x1p-53;
    return (int)(first * pow(size / first, uniform));
}

// One reply, whose first half is a thought.
static void replay_reply(Events *events, const Markers *m, const Rules *rules, const int *ids) {
    const int length = rules->max_tokens;
    Stream *stream = stream_open(m, rules, &(Tokens){0}, 0);
    for (int i = 0; i < length; i++) {
        int id = ids[i];
        if (i == 0 && m->think_open >= 0) id = m->think_open;
        if (i == length / 2 && m->think_close >= 0) id = m->think_close;
        stream_push(events, stream, id);
        events_clear(events);
    }
    stream_close(stream);
}

// Replays all the ids as replies of `length` tokens, so that every length does the same work, and returns the
// nanoseconds that a token took. The thinking stays in the text: each byte then meets the stop matcher.
static double replay(const Markers *m, const int *ids, int length, const StopList *list) {
    Slice stops[COUNT(list->strings)];
    for (int i = 0; i < list->count; i++) stops[i] = slice_of(list->strings[i]);
    Rules rules = {
        .max_tokens = length,
        .min_tokens = length,
        .thinking_budget = -1,
        .stops = stops,
        .n_stops = list->count,
    };

    Events events = {0};
    double start = clock_seconds();
    for (int first = 0; first < STREAM_TOKENS; first += length) replay_reply(&events, m, &rules, ids + first);
    events_free(&events);
    return 1e9 / STREAM_TOKENS * (clock_seconds() - start);
}

static void bench_stream(const Settings *s, const Tokenizer *t) {
    static const int lengths[] = {8192, 32768, STREAM_TOKENS};
    static const StopList lists[] = {
        {.as_json = "[]"},
        {.as_json = "[\"</answer>\"]", .count = 1, .strings = {"</answer>"}},
        {.as_json = "[\"Question:\",\"</s>\",\"<|im_end|>\"]",
         .count = 3,
         .strings = {"Question:", "</s>", "<|im_end|>"}},
    };
    Markers markers = markers_find(t);
    int *ids = allocate(STREAM_TOKENS, sizeof *ids);
    for (int i = 0; i < STREAM_TOKENS; i++) ids[i] = random_token(t, i);

    // The rows take turns, so that a slow spell of the machine hits them all. Each keeps its best round.
    double best[COUNT(lists)][COUNT(lengths)];
    Progress progress = progress_start();
    for (int round = 0; round < STREAM_ROUNDS; round++) {
        progress_show(&progress, "ponder: round %d of %d", round + 1, STREAM_ROUNDS);
        for (size_t list = 0; list < COUNT(lists); list++) {
            for (size_t length = 0; length < COUNT(lengths); length++) {
                double ns = replay(&markers, ids, lengths[length], &lists[list]);
                if (round == 0 || ns < best[list][length]) best[list][length] = ns;
            }
        }
    }
    progress_end(&progress);

    for (size_t list = 0; list < COUNT(lists); list++)
        for (size_t length = 0; length < COUNT(lengths); length++)
            printf(s->json ? "{\"tokens\":%d,\"stops\":%s,\"ns_per_token\":%.1f}\n"
                           : "%8d tokens, stops %-36s %6.1f ns a token\n",
                   lengths[length], lists[list].as_json, best[list][length]);
    free(ids);
}

// ---- 3. The tokenizer -------------------------------------------------------

static void make_up_text(Text *text, const Tokenizer *t) {
    for (int i = 0; i < STREAM_TOKENS; i++) {
        Slice word = tokenizer_bytes(t, random_token(t, i));
        text_add(text, word.data, utf8_valid_prefix(word.data, word.length));
    }
}

static bool time_encoding(const Settings *s, const Tokenizer *t, Slice text, double load_seconds,
                          Error *error) {
    Tokens ids = {0};
    double start = clock_seconds();
    bool ok = tokenizer_encode(&ids, t, text, false, error);
    double rate = (double)text.length / (clock_seconds() - start);
    free(ids.items);
    if (!ok) return false;

    if (s->json) {
        printf("{\"load_seconds\":%.6f,\"bytes\":%zu,\"tokens\":%d,\"bytes_per_second\":%.0f}\n",
               load_seconds, text.length, ids.count, rate);
    } else {
        printf("loaded in %.3f s; encoded %zu bytes as %d tokens, at %.1f MB/s\n", load_seconds, text.length,
               ids.count, rate / 1e6);
    }
    return true;
}

// Encodes standard input, or random words if there is none.
static bool bench_tokenizer(const Settings *s, const Tokenizer *t, double load_seconds, Error *error) {
    Text text = {0};
    bool ok = true;
    if (!isatty(STDIN_FILENO)) ok = read_stdin(&text, error);
    if (!text.length) make_up_text(&text, t);
    if (ok) ok = time_encoding(s, t, text_slice(&text), load_seconds, error);
    text_free(&text);
    return ok;
}

bool command_bench(Settings *s, Error *error) {
    if (s->suite == SUITE_MODEL) return bench_model(s, error);

    // The other two suites need only the tokenizer.
    Checkpoint *checkpoint = checkpoint_open(s->model, HUB_TOKENIZER, NULL, error);
    if (!checkpoint) return false;
    double start = clock_seconds();
    bool ok = checkpoint_read_text(checkpoint, error);
    double load_seconds = clock_seconds() - start;

    if (ok && s->suite == SUITE_STREAM) {
        bench_stream(s, checkpoint->tokenizer);
    } else if (ok) {
        ok = bench_tokenizer(s, checkpoint->tokenizer, load_seconds, error);
    }
    checkpoint_close(checkpoint);
    return ok;
}

// ---- 4. Perplexity ----------------------------------------------------------
// Perplexity is exp(-mean logprob) of a text's tokens: the number of equally likely tokens that the model
// might as well be choosing among. The text is cut into windows, and each is scored as a prompt.

typedef struct {
    double sum;
    int count;
    int n_tokens;  // of the whole text
    Progress progress;
} LogprobSum;

static const Event *next_event(LogprobSum *total, Engine *engine, Job *job) {
    do {
        int done = (int)engine_statistics(engine).prefilled_tokens;
        progress_show(&total->progress, "ponder: scoring: %d of %d tokens", done, total->n_tokens);
    } while (!job_wait(job, 0.1));
    return job_next(job);
}

// Adds the logprobs of a window's tokens but the first, which has nothing before it.
static bool score_window(LogprobSum *total, Engine *engine, const Tokens *window, Error *error) {
    Request request = engine_defaults(engine);
    request.prompts = window;
    request.prompt_logprobs = 0;
    request.rules.max_tokens = 0;
    request.whole = true;
    Job *job = engine_submit(engine, &request, &(Refusal){0}, error);
    if (!job) return false;

    bool ok = true;
    const Event *e;
    while ((e = next_event(total, engine, job))) {
        if (e->kind == EVENT_PROMPT_TOKEN) {
            total->sum += e->score.logprob;
            total->count++;
        } else if (e->kind == EVENT_FINISH && e->finish == FINISH_ERROR) {
            ok = fail(error, "%.*s", (int)e->text.length, e->text.data);
        }
    }
    job_close(job);
    return ok;
}

static bool print_perplexity(const Settings *s, Engine *engine, const Tokens *ids, Error *error) {
    if (ids->count < 2) return fail(error, "the text on standard input must have two tokens or more");
    const int width = MIN(s->window, engine_model(engine)->limits.max_context);

    LogprobSum total = {.n_tokens = ids->count, .progress = progress_start()};
    bool ok = true;
    for (int first = 0; ok && first < ids->count - 1; first += width) {
        Tokens window = {.items = ids->items + first, .count = MIN(width, ids->count - first)};
        ok = score_window(&total, engine, &window, error);
    }
    progress_end(&total.progress);
    if (!ok) return false;

    printf(s->json ? "{\"perplexity\":%.6f,\"tokens\":%d,\"window\":%d}\n"
                   : "perplexity %.4f over %d tokens, in windows of %d\n",
           exp(-total.sum / total.count), total.count, width);
    return true;
}

static bool score_text(Settings *s, Slice text, Error *error) {
    s->engine.no_prefix_caching = true;
    Engine *engine = engine_open(s->model, &s->engine, error);
    if (!engine) return false;

    Tokens ids = {0};
    bool ok = tokenizer_encode(&ids, engine_tokenizer(engine), text, true, error);
    if (ok) ok = print_perplexity(s, engine, &ids, error);
    free(ids.items);
    engine_close(engine);
    return ok;
}

bool command_perplexity(Settings *s, Error *error) {
    Text input = {0};
    bool ok = read_stdin(&input, error);
    Slice text = without_byte_order_mark(text_slice(&input));
    if (ok && s->against) {
        ok = print_divergence(s, text, error);
    } else if (ok) {
        ok = score_text(s, text, error);
    }
    text_free(&input);
    return ok;
}
