/* compare.c: holds a GPU to the CPU, on a few layers of a real model's width.
 *
 *   compare LONGEST FOLDER [flags]
 *
 * The kernel tests are small, so they cannot show what goes wrong only with hundreds of blocks, a real plan
 * of splits, or indices in the billions. Here both devices take the same steps: one for each size of tile,
 * the last of LONGEST tokens, and then some at the very end of the context. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/cuda/rig.h"

// An f16 is rounded by 2e-4 and an FP8 by 3e-2, and made-up layers magnify that. With those roundings done on
// the CPU, the worst row moves by 0.07 for an FP8 cache, and by 0.18 for FP8 activations. A wrong row moves
// by over 1.
static const double F16_TOLERANCE = 0.005, FP8_CACHE_TOLERANCE = 0.2, FP8_PROMPT_TOLERANCE = 0.35;
static const double PACKED_TOLERANCE = 0.08;  // here it is the CPU that rounds, its inputs to int8

enum { SEQUENCES = 64, FEWEST_ROWS = 8, MOST_ROWS = 64 };

typedef struct {
    Model *gpu, *cpu;
    int lengths[SEQUENCES];  // sequence 0 grows long, and each of the others stays within a page
    int *pages;              // sequence s's page table begins at pages[s ? s - 1 : SEQUENCES]
    ARRAY(double) errors;    // of the rows since the last verdict
    double tolerance;
    bool failed;
    Text summary;
} Trial;

// |got - expected| / |expected| for one row of the last step's logits.
static double row_error(const Trial *t, int output, const Summary *summary) {
    int V = model_info(t->cpu)->vocab_size;
    float *got = allocate(V, sizeof *got);
    float *expected = allocate(V, sizeof *expected);
    if (!model_logits(got, t->gpu, output)) give_up("the GPU's logits cannot be read");
    if (!model_logits(expected, t->cpu, output)) give_up("the CPU's logits cannot be read");

    double difference = 0, size = 0, total = 0, largest = -INFINITY;
    for (int i = 0; i < V; i++) {
        difference += pow(got[i] - expected[i], 2);
        size += pow(expected[i], 2);
        total += expf(got[i]);
        largest = fmax(largest, got[i]);
    }

    // The summary must be that of the GPU's own row. A NaN fails here too.
    bool summarized = summary->best[0].value == largest && fabs(summary->log_sum - log(total)) < 1e-3;
    if (!summarized) give_up("the summary of row %d is not that of its logits", output);
    free(got);
    free(expected);
    return sqrt(difference / size);
}

// Both devices take `count` more tokens of each of the first n sequences.
static void step(Trial *t, int n, int count) {
    const ModelInfo *info = model_info(t->cpu);
    Token *tokens = allocate((size_t)n * count, sizeof *tokens);
    Span spans[SEQUENCES];
    for (int s = 0; s < n; s++) {
        int slot = info->n_slots ? s : NO_SLOT;
        const int *pages = t->pages + (s ? s - 1 : SEQUENCES);
        spans[s] = (Span){s * count, count, pages, t->lengths[s] ? slot : NO_SLOT};
        for (int i = 0; i < count; i++) {
            int position = t->lengths[s] + i;
            int id = (int)(scramble((uint64_t)s << 32 | position) % info->vocab_size);
            tokens[s * count + i] = (Token){id, position, s, i == count - 1 ? slot : NO_SLOT};
        }
        t->lengths[s] += count;
    }

    // The rows that are compared are spread over the step, and the last token is among them.
    int outputs[MOST_ROWS];
    Batch batch = {.n_tokens = n * count, .n_spans = n, .tokens = tokens, .spans = spans, .outputs = outputs};
    batch.n_outputs = MIN(batch.n_tokens, MOST_ROWS);
    for (int i = 0; i < batch.n_outputs; i++) outputs[i] = (i + 1) * batch.n_tokens / batch.n_outputs - 1;

    Summary summaries[MOST_ROWS];
    Error error;
    if (!model_step(summaries, t->cpu, &batch, &error)) give_up("%s", error.message);
    if (!model_step(summaries, t->gpu, &batch, &error)) give_up("%s", error.message);
    for (int i = 0; i < batch.n_outputs; i++) PUSH(&t->errors, row_error(t, i, &summaries[i]));
    free(tokens);
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static bool makes_choices(const Model *m) {  // of experts, or of positions
    for (int i = 0; i < m->n_layers; i++)
        if (m->layers[i].sparse || m->layers[i].latent.indexer.top_k) return true;
    return false;
}

// Repeats a step until it has given a few rows, and judges them.
static void try_step(Trial *t, int n, int count) {
    int position = t->lengths[0];
    t->errors.count = 0;
    while (t->errors.count < FEWEST_ROWS) step(t, n, count);

    // A near tie may rightly go either way, so where there are choices a quarter of the rows are forgiven.
    int rows = t->errors.count;
    qsort(t->errors.items, rows, sizeof(double), ascending);
    double worst = t->errors.items[rows - 1];
    double judged = makes_choices(t->cpu) ? t->errors.items[rows - 1 - rows / 4] : worst;
    bool ok = judged < t->tolerance;
    if (!ok) t->failed = true;

    printf("%s %2d x %3d tokens after %6d: median error %.1e, worst %.1e\n", ok ? "ok  " : "FAIL", n, count,
           position, t->errors.items[rows / 2], worst);
    text_printf(&t->summary, " %.1e%s", judged, ok ? "" : "!");
}

// Jumps to the context's last few positions. The past before them is the pages so far, again and again, which
// is as good as any other and takes no time to fill. Only the last page, which is written, is its own.
static void skip_to_the_end(Trial *t, int context) {
    int *pages = t->pages + SEQUENCES;
    int filled = t->lengths[0] / PAGE_TOKENS;
    int last = context / PAGE_TOKENS - 1;
    if (last <= filled) give_up("a context of %d is too short", context);

    for (int i = filled; i < last; i++) pages[i] = pages[i % filled];
    t->lengths[0] = (last + 1) * PAGE_TOKENS - FEWEST_ROWS;
    pages[last] = pages[0] + filled;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    int longest = argc > 2 ? atoi(argv[1]) : 0;
    if (longest < 1) give_up("usage: compare LONGEST FOLDER [flags]");

    Options options = rig_options(argv + 2);
    Trial t = {.tolerance = options.fp8_cache ? FP8_CACHE_TOLERANCE : F16_TOLERANCE};
    if (options.quantization == QUANTIZE_INT4) t.tolerance = fmax(t.tolerance, PACKED_TOLERANCE);
    t.gpu = rig_open(argv + 2, DEVICE_CUDA);
    t.cpu = rig_open(argv + 2, DEVICE_CPU);
    if (options.fp8_prompts && !t.gpu->backend->fp8_prompts) give_up("this card does not take FP8 prompts");

    // Each page has one owner.
    const ModelInfo *info = model_info(t.gpu);
    int context = MIN(info->limits.max_context, model_info(t.cpu)->limits.max_context);
    int n_pages = SEQUENCES + context / PAGE_TOKENS;
    int n_used = SEQUENCES + (longest + 256) / PAGE_TOKENS;
    if (n_used > MIN(n_pages, info->n_pages) || (info->n_slots && info->n_slots < SEQUENCES))
        give_up("the cache is too small");
    t.pages = allocate(n_pages, sizeof *t.pages);
    for (int i = 0; i < n_pages; i++) t.pages[i] = i;

    // One sequence in each size of tile. Only the longest step may round its activations to FP8.
    const int counts[] = {1, 12, 24, 64};
    text_printf(&t.summary, "at 1, 12, 24, 64, %d tokens:", longest);
    for (size_t i = 0; i < COUNT(counts); i++) try_step(&t, 1, counts[i]);
    if (options.fp8_prompts) t.tolerance = FP8_PROMPT_TOLERANCE;
    try_step(&t, 1, longest);

    // Many sequences with a token each, and then the far end.
    text_printf(&t.summary, "; %d sequences:", SEQUENCES);
    try_step(&t, SEQUENCES, 1);
    skip_to_the_end(&t, context);
    text_printf(&t.summary, "; at %d:", t.lengths[0] + FEWEST_ROWS - 1);
    try_step(&t, 1, 1);

    printf(SUMMARY "%s (limit %g)\n", t.summary.data, t.tolerance);
    model_close(t.gpu);
    model_close(t.cpu);
    return t.failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
