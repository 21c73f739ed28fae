/* bench_shortcuts.c: what the GPU's shortcuts cost and save on a real model, measured on the CPU.
 *
 *   bench-shortcuts FOLDER PROMPT_FILE REPLY_FILE ...        `make bench-shortcuts` makes the files
 *
 * The model reads replies that it wrote itself, with FP8 weights, three times: as it is, with the inputs of
 * its FP8 matrices rounded as --fp8-prompts does, and with its cache rounded as --kv-cache-dtype fp8 does.
 * The first reading's logits also show how often the best 64 settle a draw.
 *
 *   1. Rounding as cuda.cu does
 *   2. Draws
 *   3. Reading a text */
#include <stdio.h>
#include <stdlib.h>

#include "load/checkpoint.h"
#include "load/model.h"

// ---- 1. Rounding as cuda.cu does --------------------------------------------

typedef enum { AS_IT_IS, FP8_ACTIVATIONS, FP8_CACHE, N_READINGS } Reading;

static Reading reading;
static Model *model;
static Backend cpu;  // the operations before they were wrapped

// n values share a scale, which makes the largest of them 448.
static void round_to_fp8(float *x, int n) {
    float largest = 1e-20f;
    for (int i = 0; i < n; i++) largest = fmaxf(largest, fabsf(x[i]));
    float scale = largest / 448;
    for (int i = 0; i < n; i++) x[i] = from_fp8(to_fp8(x[i] / scale)) * scale;
}

// In a dense model each input has one reader, so it can be rounded where it lies.
static Rows rounded(Rows in, const Linear *w) {
    if (reading != FP8_ACTIVATIONS || w->part[0].type != FP8) return in;
    for (int t = 0; t < in.count; t++) {
        float *row = (float *)in.data + (size_t)t * in.width;
        for (int c = 0; c < in.width; c += 128) round_to_fp8(row + c, MIN(128, in.width - c));
    }
    return in;
}

static void matmul(Backend *b, Rows out, Rows in, const Linear *w) { cpu.matmul(b, out, rounded(in, w), w); }

static void matmul_add(Backend *b, Rows x, Rows in, const Linear *w) {
    cpu.matmul_add(b, x, rounded(in, w), w);
}

static void matmul_gated(Backend *b, Rows out, Rows in, const Mlp *w) {
    cpu.matmul_gated(b, out, rounded(in, &w->gate_up), w);
}

static void norm_and_rotate(float *head, const Norm *norm, const float *rotation, const Attention *w) {
    if (norm->weight) {
        double squares = 0;
        for (int d = 0; d < w->head_size; d++) squares += (double)head[d] * head[d];
        float rms = sqrtf((float)squares / (float)w->head_size + norm->epsilon);
        for (int d = 0; d < w->head_size; d++) head[d] *= norm->weight[d] / rms;
    }

    int pairs = w->rotated / 2;
    for (int i = 0; i < pairs; i++) {
        float x = head[i];
        float y = head[pairs + i];
        head[i] = x * rotation[i] - y * rotation[pairs + i];
        head[pairs + i] = y * rotation[i] + x * rotation[pairs + i];
    }
}

// Keys are rounded after RoPE. So this turns the heads itself, and leaves the backend only to store them.
static void rotate_and_store(Backend *b, Rows qkv, const Attention *w) {
    const float *table = model->state.rotations + (size_t)qkv.count * w->rope_offset;
    int D = w->head_size;
    for (int t = 0; t < qkv.count; t++) {
        const float *rotation = table + (size_t)t * w->rotated;
        float *q = (float *)qkv.data + (size_t)t * qkv.width;
        float *k = q + w->heads * query_stride(w);  // (G, D), and the values after them
        for (int h = 0; h < w->heads; h++) norm_and_rotate(q + h * query_stride(w), &w->q_norm, rotation, w);
        for (int g = 0; g < w->kv_heads; g++) norm_and_rotate(k + g * D, &w->k_norm, rotation, w);
        for (int g = 0; reading == FP8_CACHE && g < 2 * w->kv_heads; g++) round_to_fp8(k + g * D, D);
    }

    Attention only_store = *w;
    only_store.rotated = 0;
    only_store.q_norm = only_store.k_norm = (Norm){0};
    cpu.rotate_and_store(b, qkv, &only_store);
}

// ---- 2. Draws ---------------------------------------------------------------

typedef struct {
    const char *name;
    float temperature, top_p, repetition, presence;
    int top_k;
    bool masked;
    Sampling settings;
    Sampler sampler;
    int n_draws, n_fetches, n_different;
} Way;

static Way ways[] = {
    {.name = "temperature 0.6, top_p 0.95", .temperature = 0.6f, .top_p = 0.95f},
    {.name = "the same, with an id masked", .temperature = 0.6f, .top_p = 0.95f, .masked = true},
    {.name = "the same, repetition 1.1", .temperature = 0.6f, .top_p = 0.95f, .repetition = 0.1f},
    {.name = "the same, presence 1.5", .temperature = 0.6f, .top_p = 0.95f, .presence = 1.5f},
    {.name = "1.0, 0.95, top_k 20, presence 1.5",
     .temperature = 1,
     .top_p = 0.95f,
     .top_k = 20,
     .presence = 1.5f},
    {.name = "temperature 1, top_p 0.95", .temperature = 1, .top_p = 0.95f},
    {.name = "temperature 1, no filter", .temperature = 1, .top_p = 1},
};

static int n_fetches;

static bool count_fetch(float *row, Model *m, int output) {
    n_fetches++;
    return model_logits(row, m, output);
}

// Draws in each way from one row, by the shortcuts and plainly. Then the text goes on with `next`.
static void try_ways(Logits logits, Summary summary, const uint64_t *mask, int next) {
    logits.summary = &summary;
    for (Way *way = ways; way < ways + COUNT(ways); way++) {
        double total = 0;
        model_logits(logits.row, model, logits.output);
        for (int id = 0; id < logits.vocab; id++)
            total += expf((logits.row[id] - summary.best[0].value) / way->temperature);
        summary.total_weight = (float)total;

        double chance = sample_chance(1, 0, way->n_draws++);
        n_fetches = 0;
        int id = sample(&way->sampler, &logits, way->masked ? mask : NULL, chance);
        way->n_fetches += n_fetches;
        if (id != sample_plainly(&way->sampler, &logits, way->masked ? mask : NULL, chance))
            way->n_different++;
        sampler_count(&way->sampler, next);
    }
}

// ---- 3. Reading a text ------------------------------------------------------

enum { STEP = 128, CONTEXT = 4096, N_PAGES = CONTEXT / PAGE_TOKENS };

static struct {
    double surprise, divergence;  // summed over the positions, in nats
    int n, n_same_best;
} totals[N_READINGS];

// Runs `count` tokens from `first` on, in the pages of this reading, with logits for each if it is `scored`.
static void run_step(Summary *summaries, const Tokens *text, int first, int count, bool scored) {
    Token tokens[STEP];
    int outputs[STEP];
    for (int t = 0; t < count; t++) {
        tokens[t] = (Token){.id = text->items[first + t], .position = first + t, .save = NO_SLOT};
        outputs[t] = t;
    }
    int pages[N_PAGES];
    for (int i = 0; i < N_PAGES; i++) pages[i] = (int)reading * N_PAGES + i;

    Span span = {.count = count, .pages = pages, .state = NO_SLOT};
    Batch batch = {.n_tokens = count,
                   .n_spans = 1,
                   .n_outputs = scored ? count : 0,
                   .tokens = tokens,
                   .spans = &span,
                   .outputs = outputs};
    model_step(summaries, model, &batch, &(Error){""});
}

// `reference` is the first reading's logprobs at this position, (V). That reading fills it in.
static void score(float *reference, int *reference_best, const Logits *logits, const Summary *summary,
                  int next) {
    float *logprobs = reading == AS_IT_IS ? reference : logits->row;
    model_logits(logprobs, model, logits->output);
    for (int id = 0; id < logits->vocab; id++) logprobs[id] -= summary->log_sum;
    if (reading == AS_IT_IS) *reference_best = summary->best[0].id;

    totals[reading].n++;
    totals[reading].surprise -= logprobs[next];
    if (summary->best[0].id == *reference_best) totals[reading].n_same_best++;
    for (int id = 0; id < logits->vocab; id++)
        totals[reading].divergence += (double)expf(reference[id]) * (reference[id] - logprobs[id]);
}

static void read_text(const Tokens *text, int n_prompt) {
    int V = model->info.vocab_size;
    int n_words = CEIL_DIV(V, 64);
    Logits logits = {.vocab = V,
                     .fetch = count_fetch,
                     .model = model,
                     .row = allocate(n_words, 64 * sizeof(float)),
                     .weights = allocate(V, sizeof(float)),
                     .links = allocate(V, sizeof(int)),
                     .candidates = allocate(V, sizeof(Candidate))};
    float *references = allocate((size_t)STEP * V, sizeof *references);
    uint64_t *mask = allocate(n_words, sizeof *mask);
    memset(mask, 0xff, n_words * sizeof *mask);
    mask[0]--;  // one id is barred, as min_tokens bars the EOS

    // The prompt needs no logits, but for its last token. The reply's last token predicts nothing.
    int count;
    for (int first = 0; first < text->count - 1; first += count) {
        bool scored = first >= n_prompt - 1;
        count = MIN(STEP, (scored ? text->count : n_prompt) - 1 - first);
        int reference_best[STEP] = {0};
        for (reading = AS_IT_IS; reading < N_READINGS; reading++) {
            Summary summaries[STEP];
            run_step(summaries, text, first, count, scored);
            for (int t = 0; scored && t < count; t++) {
                int next = text->items[first + t + 1];
                logits.output = t;
                score(references + (size_t)t * V, &reference_best[t], &logits, &summaries[t], next);
                if (reading == AS_IT_IS) try_ways(logits, summaries[t], mask, next);
            }
        }
    }
    free(logits.row);
    free(logits.weights);
    free(logits.links);
    free(logits.candidates);
    free(references);
    free(mask);
}

static bool append_file(Tokens *text, const Tokenizer *t, const char *path, Error *error) {
    Text file = {0};
    bool ok =
        file_read(&file, path, 1 << 20, error) && tokenizer_encode(text, t, text_slice(&file), false, error);
    text_free(&file);
    if (ok && text->count > CONTEXT) return fail(error, "%s is too long", path);
    return ok;
}

static bool read_pair(const Tokenizer *t, char **paths, Error *error) {
    Tokens text = {0};
    bool ok = append_file(&text, t, paths[0], error);
    int n_prompt = text.count;
    for (Way *way = ways; way < ways + COUNT(ways); way++) {
        way->settings = (Sampling){.temperature = way->temperature,
                                   .top_p = way->top_p,
                                   .top_k = way->top_k,
                                   .repetition_penalty = 1 + way->repetition,
                                   .presence_penalty = way->presence};
        way->sampler = sampler_open(&way->settings, model->info.vocab_size, &text);
    }

    ok = ok && append_file(&text, t, paths[1], error);
    if (ok) read_text(&text, n_prompt);
    for (Way *way = ways; way < ways + COUNT(ways); way++) sampler_close(&way->sampler);
    free(text.items);
    return ok;
}

static void print_results(void) {
    static const char *const names[] = {"FP8 weights", "and FP8 activations", "or an FP8 cache"};
    printf("%d positions\n\n| | perplexity | mean KL | same best token |\n", totals[0].n);
    for (int r = 0; r < N_READINGS; r++)
        printf("| %s | %.4f | %.5f | %.1f%% |\n", names[r], exp(totals[r].surprise / totals[r].n),
               totals[r].divergence / totals[r].n, 100.0 * totals[r].n_same_best / totals[r].n);

    puts("\n| sampling | settled by the best 64 | draws unlike the plain way's |");
    for (const Way *way = ways; way < ways + COUNT(ways); way++)
        printf("| %s | %.1f%% | %d |\n", way->name, 100 - 100.0 * way->n_fetches / way->n_draws,
               way->n_different);
}

static bool measure(const char *folder, char **paths, Error *error) {
    Options options = {.device = DEVICE_CPU, .quantization = QUANTIZE_FP8, .max_model_len = CONTEXT};
    Checkpoint *checkpoint = checkpoint_open(folder, HUB_EVERYTHING, NULL, error);
    if (!checkpoint || !checkpoint_read_text(checkpoint, error)) return false;
    model = model_open(checkpoint, &options, error);
    if (!model) return false;
    if (model->info.n_slots) return fail(error, "this takes no hybrid model");
    if (model->info.n_pages < N_READINGS * N_PAGES) return fail(error, "the cache is too small");

    cpu = *model->backend;
    model->backend->matmul = matmul;
    model->backend->matmul_add = matmul_add;
    model->backend->matmul_gated = matmul_gated;
    model->backend->rotate_and_store = rotate_and_store;
    for (; *paths; paths += 2)
        if (!read_pair(checkpoint->tokenizer, paths, error)) return false;

    print_results();
    model_close(model);
    checkpoint_close(checkpoint);
    return true;
}

int main(int argc, char **argv) {
    Error error = {"usage: bench-shortcuts FOLDER PROMPT_FILE REPLY_FILE ..."};
    if (argc >= 4 && argc % 2 == 0 && measure(argv[1], argv + 2, &error)) return 0;
    fprintf(stderr, "%s\n", error.message);
    return 1;
}
