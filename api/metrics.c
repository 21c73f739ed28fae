/* metrics.c: /metrics in Prometheus's text format, under vLLM's names so that its dashboards work. */
#include <pthread.h>

#include "api/api.h"

static const double seconds[] = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
                                 1,     2.5,    5,     10,   20,    60,   120, 600,  3600};
static const double tokens[COUNT(seconds)] = {1,   2,   5,   10,  20,  50,  100, 200, 500,
                                              1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5};

typedef struct {
    const char *name, *help;
    const double *bounds;
    int64_t counts[COUNT(seconds) + 1];
    double sum;
} Histogram;

enum { FIRST_TOKEN, GAP, PER_TOKEN, WHOLE, QUEUE, PREFILL, DECODE, PROMPT, GENERATED };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int64_t finishes[FINISH_ERROR + 1];
static Histogram histograms[] = {
    [FIRST_TOKEN] = {.name = "time_to_first_token_seconds", "From arrival to the first token.", seconds},
    [GAP] = {.name = "inter_token_latency_seconds", "Between two tokens.", seconds},
    [PER_TOKEN] = {.name = "request_time_per_output_token_seconds", "A reply's mean gap.", seconds},
    [WHOLE] = {.name = "e2e_request_latency_seconds", "From arrival to the finish.", seconds},
    [QUEUE] = {.name = "request_queue_time_seconds", "Spent in the queue.", seconds},
    [PREFILL] = {.name = "request_prefill_time_seconds", "From the queue to the first token.", seconds},
    [DECODE] = {.name = "request_decode_time_seconds", "From the first token to the last.", seconds},
    [PROMPT] = {.name = "request_prompt_tokens", "In a prompt.", tokens},
    [GENERATED] = {.name = "request_generation_tokens", "In a reply.", tokens},
};

static void observe(int which, double value) {
    Histogram *h = &histograms[which];
    size_t bucket = 0;
    while (bucket < COUNT(seconds) && value > h->bounds[bucket]) bucket++;
    h->counts[bucket]++, h->sum += value;
}

void metrics_count_token(double wait, bool is_first) {
    pthread_mutex_lock(&lock);
    observe(is_first ? FIRST_TOKEN : GAP, wait);
    pthread_mutex_unlock(&lock);
}

void metrics_count_finish(const Event *e, double submitted, double first_token) {
    pthread_mutex_lock(&lock);
    finishes[e->finish == FINISH_TOOL_CALLS ? FINISH_STOP : MIN(e->finish, FINISH_ERROR)]++;
    observe(WHOLE, e->time - submitted);
    observe(QUEUE, e->start_time - submitted);
    observe(PREFILL, first_token - e->start_time);
    observe(DECODE, e->time - first_token);
    if (e->usage.completion > 1) observe(PER_TOKEN, (e->time - first_token) / (e->usage.completion - 1));
    observe(PROMPT, e->usage.prompt);
    observe(GENERATED, e->usage.completion);
    pthread_mutex_unlock(&lock);
}

static void describe(Text *out, const char *name, const char *type, const char *help) {
    text_printf(out, "# HELP vllm:%s %s\n# TYPE vllm:%s %s\n", name, help, name, type);
}

static void write_histogram(Text *out, const Histogram *h, const char *labels) {
    describe(out, h->name, "histogram", h->help);
    long long total = 0;
    for (size_t i = 0; i < COUNT(h->counts); i++) {
        text_printf(out, "vllm:%s_bucket{%s,le=\"", h->name, labels);
        if (i < COUNT(seconds)) {
            json_write_float(out, h->bounds[i]);
        } else {
            text_put(out, "+Inf");
        }
        text_printf(out, "\"} %lld\n", total += h->counts[i]);
    }
    text_printf(out, "vllm:%s_sum{%s} %.9g\nvllm:%s_count{%s} %lld\n", h->name, labels, h->sum, h->name,
                labels, total);
}

static void write_engine(Text *out, Statistics s, const char *labels) {
    const struct {
        const char *name, *help;
        double value;
    } values[] = {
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
        {"num_preemptions_total", "Times that a choice was set aside.", (double)s.set_aside},
        {"spec_decode_num_draft_tokens_total", "Guesses checked.", (double)s.drafted},
        {"spec_decode_num_accepted_tokens_total", "Guesses that were right.", (double)s.drafts_kept},
    };
    for (size_t i = 0; i < COUNT(values); i++) {
        describe(out, values[i].name, strstr(values[i].name, "_total") ? "counter" : "gauge", values[i].help);
        text_printf(out, "vllm:%s{%s} %.15g\n", values[i].name, labels, values[i].value);
    }
}

void serve_metrics(Exchange *x) {
    static const char *reasons[] = {"stop", "length", NULL, "abort", "error"};
    Text labels = {0};
    text_put(&labels, "engine=\"0\",model_name=");
    json_quote(&labels, slice_of(x->service->name));
    x->content_type = "text/plain; version=0.0.4; charset=utf-8";
    write_engine(&x->out, engine_statistics(x->service->engine), labels.data);
    describe(&x->out, "request_success_total", "counter", "Choices that finished.");
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < COUNT(reasons); i++)
        if (reasons[i])
            text_printf(&x->out, "vllm:request_success_total{%s,finished_reason=\"%s\"} %lld\n", labels.data,
                        reasons[i], (long long)finishes[i]);
    for (size_t i = 0; i < COUNT(histograms); i++) write_histogram(&x->out, &histograms[i], labels.data);
    pthread_mutex_unlock(&lock);
    text_free(&labels);
}
