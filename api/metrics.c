/* metrics.c: /metrics in Prometheus's text format, under vLLM's names so that its dashboards work.
 *
 * The engine keeps its own totals. What is about time as a client feels it is counted here, from the events
 * that reply.c reads.
 *
 *   1. Counting
 *   2. Writing */
#include <pthread.h>

#include "api/api.h"
#include "load/archive.h"

// ---- 1. Counting ------------------------------------------------------------

// A value falls in the first bucket whose bound it does not pass. One more bucket takes the rest.
enum { N_BOUNDS = 18 };
static const double seconds[N_BOUNDS] = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
                                         1,     2.5,    5,     10,   20,    60,   120, 600,  3600};
static const double tokens[N_BOUNDS] = {1,   2,   5,   10,  20,  50,  100, 200, 500,
                                        1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5};

enum { FIRST_TOKEN, GAP, PER_TOKEN, WHOLE, QUEUE, PREFILL, DECODE, PROMPT, GENERATED, N_HISTOGRAMS };

static const struct {
    const char *name, *help;
    const double *bounds;
} histograms[N_HISTOGRAMS] = {
    [FIRST_TOKEN] = {"time_to_first_token_seconds", "From arrival to the first token.", seconds},
    [GAP] = {"inter_token_latency_seconds", "Between two tokens.", seconds},
    [PER_TOKEN] = {"request_time_per_output_token_seconds", "A reply's mean gap.", seconds},
    [WHOLE] = {"e2e_request_latency_seconds", "From arrival to the finish.", seconds},
    [QUEUE] = {"request_queue_time_seconds", "Spent in the queue.", seconds},
    [PREFILL] = {"request_prefill_time_seconds", "From the queue to the first token.", seconds},
    [DECODE] = {"request_decode_time_seconds", "From the first token to the last.", seconds},
    [PROMPT] = {"request_prompt_tokens", "In a prompt.", tokens},
    [GENERATED] = {"request_generation_tokens", "In a reply.", tokens},
};

// vLLM knows four reasons for a finish, to ponder's six.
enum { BY_STOP, BY_LENGTH, BY_ABORT, BY_ERROR, N_REASONS };
static const char *const reason_names[N_REASONS] = {"stop", "length", "abort", "error"};
static const int reason_of[] = {
    [FINISH_STOP] = BY_STOP,       [FINISH_TOOL_CALLS] = BY_STOP, [FINISH_LENGTH] = BY_LENGTH,
    [FINISH_ABANDONED] = BY_ABORT, [FINISH_ERROR] = BY_ERROR,     [FINISH_DEAD_END] = BY_ERROR,
};

typedef struct {
    int64_t buckets[N_HISTOGRAMS][N_BOUNDS + 1];
    double sums[N_HISTOGRAMS];
    int64_t finishes[N_REASONS];
} Counts;

// Every connection's thread adds to these, and so does the engine's as their deputy.
static Counts counted;
static pthread_mutex_t counted_lock = PTHREAD_MUTEX_INITIALIZER;

static void observe(int which, double value) {
    int bucket = 0;
    while (bucket < N_BOUNDS && value > histograms[which].bounds[bucket]) bucket++;
    counted.buckets[which][bucket]++;
    counted.sums[which] += value;
}

void metrics_count_token(double wait, bool is_first) {
    pthread_mutex_lock(&counted_lock);
    observe(is_first ? FIRST_TOKEN : GAP, wait);
    pthread_mutex_unlock(&counted_lock);
}

// A choice's life: submitted, the queue, e->start_time, prefill, first_token, decoding, e->time.
void metrics_count_finish(const Event *e, double submitted, double first_token) {
    pthread_mutex_lock(&counted_lock);
    counted.finishes[reason_of[e->finish]]++;

    observe(WHOLE, e->time - submitted);
    observe(QUEUE, e->start_time - submitted);
    observe(PREFILL, first_token - e->start_time);
    observe(DECODE, e->time - first_token);
    if (e->usage.completion > 1) observe(PER_TOKEN, (e->time - first_token) / (e->usage.completion - 1));

    observe(PROMPT, e->usage.prompt);
    observe(GENERATED, e->usage.completion);
    pthread_mutex_unlock(&counted_lock);
}

// ---- 2. Writing -------------------------------------------------------------

static void describe(Text *out, const char *name, const char *type, const char *help) {
    text_printf(out, "# HELP vllm:%s %s\n", name, help);
    text_printf(out, "# TYPE vllm:%s %s\n", name, type);
}

static void write_histogram(Text *out, const Counts *counts, int which, const char *labels) {
    const char *name = histograms[which].name;
    describe(out, name, "histogram", histograms[which].help);

    // Each line counts all the values that are less than or equal to its bound ("le").
    long long total = 0;
    for (int i = 0; i <= N_BOUNDS; i++) {
        total += counts->buckets[which][i];
        text_printf(out, "vllm:%s_bucket{%s,le=\"", name, labels);
        if (i < N_BOUNDS) {
            json_write_float(out, histograms[which].bounds[i]);
        } else {
            text_put(out, "+Inf");
        }
        text_printf(out, "\"} %lld\n", total);
    }

    text_printf(out, "vllm:%s_sum{%s} %.9g\n", name, labels, counts->sums[which]);
    text_printf(out, "vllm:%s_count{%s} %lld\n", name, labels, total);
}

static void write_finishes(Text *out, const Counts *counts, const char *labels) {
    describe(out, "request_success_total", "counter", "Choices that finished.");
    for (int i = 0; i < N_REASONS; i++)
        text_printf(out, "vllm:request_success_total{%s,finished_reason=\"%s\"} %lld\n", labels,
                    reason_names[i], (long long)counts->finishes[i]);
}

typedef struct {
    const char *name, *help;
    double value;
} Figure;

// A counter only ever rises, and its name says so. A gauge goes up and down.
static void write_figures(Text *out, const Figure *figures, size_t count, const char *labels) {
    for (const Figure *f = figures; f < figures + count; f++) {
        describe(out, f->name, strstr(f->name, "_total") ? "counter" : "gauge", f->help);
        text_printf(out, "vllm:%s{%s} %.15g\n", f->name, labels, f->value);
    }
}

static void write_engine(Text *out, Statistics s, const char *labels) {
    const Figure figures[] = {
        {"num_requests_running", "Choices in progress.", s.running},
        {"num_requests_waiting", "Choices in the queue.", s.waiting},
        {"kv_cache_usage_perc", "The share of pages in use, from 0 to 1.", s.cache_in_use},
        {"prompt_tokens_total", "Prompt tokens.", (double)s.prompt_tokens},
        {"prompt_tokens_cached_total", "Prompt tokens that were in the cache.", (double)s.cached_tokens},
        {"generation_tokens_total", "Tokens generated.", (double)s.generated_tokens},
        {"reasoning_tokens_total", "Tokens generated as reasoning.", (double)s.reasoning_tokens},
        {"prefix_cache_queries_total", "Tokens looked for in the cache.", (double)s.prompt_tokens},
        {"prefix_cache_hits_total", "Tokens found in the cache.", (double)s.cached_tokens},
        {"model_seconds_total", "Spent in forward passes.", s.model_seconds},
        {"sampling_seconds_total", "Spent from logits to events.", s.sampling_seconds},
        {"num_preemptions_total", "Times that a choice was set aside.", (double)s.preemptions},
        {"spec_decode_num_draft_tokens_total", "Guesses checked.", (double)s.drafted},
        {"spec_decode_num_accepted_tokens_total", "Guesses that were right.", (double)s.drafts_accepted},
    };
    write_figures(out, figures, COUNT(figures), labels);
}

static void write_budget(Text *out, const MemoryBudget *budget, const char *labels) {
    const Figure figures[] = {
        {"request_memory_bytes", "Memory that requests hold, this one among them.", (double)budget->used},
        {"request_memory_limit_bytes", "The budget for that.", (double)budget->limit},
        {"request_memory_failures_total", "Requests that were ended for want of memory.",
         (double)budget->n_failures},
    };
    write_figures(out, figures, COUNT(figures), labels);
}

static void write_archive(Text *out, ArchiveCounts c, const char *labels) {
    const Figure figures[] = {
        {"prefix_cache_dir_loaded_tokens_total", "Tokens whose pages were read from disk.",
         (double)c.tokens_loaded},
        {"prefix_cache_dir_pending", "Pages and states on their way to the disk.", c.pending},
        {"prefix_cache_dir_failures_total", "Writes that the system refused.", (double)c.failures},
    };
    write_figures(out, figures, COUNT(figures), labels);
}

void serve_metrics(Exchange *x) {
    x->content_type = "text/plain; version=0.0.4; charset=utf-8";
    Text labels = {0};
    text_put(&labels, "engine=\"0\",model_name=");
    json_quote(&labels, slice_of(x->service->name));

    write_engine(&x->out, engine_statistics(x->service->engine), labels.data);
    write_budget(&x->out, engine_budget(x->service->engine), labels.data);
    Archive *archive = engine_model(x->service->engine)->archive;
    if (archive) write_archive(&x->out, archive_counts(archive), labels.data);

    // Writing allocates, which must not be done under a lock.
    pthread_mutex_lock(&counted_lock);
    const Counts counts = counted;
    pthread_mutex_unlock(&counted_lock);
    write_finishes(&x->out, &counts, labels.data);
    for (int i = 0; i < N_HISTOGRAMS; i++) write_histogram(&x->out, &counts, i, labels.data);
    text_free(&labels);
}
