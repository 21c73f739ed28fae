/* trial.c: a GPU must agree with the CPU before it is trusted.
 *
 * A new card or driver can run the kernels and get them wrong. So a miniature of the model, which runs in
 * milliseconds but reaches the kernels that the real one will, is first run on both devices. */
#include "load/build.h"

enum { TRIAL_LAYERS = 8, TRIAL_VOCAB = 256, TRIAL_PAGES = 12, LONGEST_STEP = 300 };

// Each size of step takes another tile of the matmul. The last two decode, with a past that attention splits.
static const int step_sizes[] = {36, 12, 24, LONGEST_STEP, 1, 1};
enum { TRIAL_STEPS = COUNT(step_sizes) };

// An indexer has a choice to make only after the long step, where one position more or less matters little.
enum { TRIAL_TOP_K = 320 };

static bool same_cache(const Attention *a, const Attention *b) {
    return a->head_size == b->head_size && a->window == b->window;
}

static bool same_kernels(const Layer *a, const Layer *b) {
    return a->recurrent == b->recurrent && a->sparse == b->sparse &&
           same_cache(&a->attention, &b->attention) && a->attention.rotated == b->attention.rotated &&
           !a->attention.borrows == !b->attention.borrows;
}

// Heads keep their size, but there is only one group of them. Every expert is chosen, so no tie can matter.
static Layer shrink_layer(Layer w) {
    if (w.recurrent) {
        w.delta_net.value_heads /= w.delta_net.key_heads;
        w.delta_net.key_heads = 1;
    } else if (w.compressed) {
        w.latent.heads = MIN(w.latent.heads, 20);
        w.latent.q_rank = MIN(w.latent.q_rank, 128);
        if (w.latent.indexer.top_k) w.latent.indexer.top_k = TRIAL_TOP_K;
        w.latent.indexer.reuses = false;
    } else {
        w.attention.heads /= w.attention.kv_heads;
        w.attention.kv_heads = 1;
    }

    if (w.sparse) {
        w.experts.router.n_experts = w.experts.router.top_k = 2;
        w.experts.router.n_groups = w.experts.router.top_groups = 1;
        w.experts.intermediate_size = 128;
        w.experts.shared_size = MIN(w.experts.shared_size, 128);
    }
    if (!w.sparse || w.mlp.intermediate_size) w.mlp.intermediate_size = 1024;
    return w;
}

static Config make_miniature(const Config *real, Layer layers[TRIAL_LAYERS]) {
    Config c = *real;
    c.hidden_size = 128;
    c.vocab_size = TRIAL_VOCAB;
    c.layers = layers;

    // One layer of each kind that the model has.
    int n = 0;
    for (int i = 0; i < real->n_layers && n < TRIAL_LAYERS - 1; i++) {
        bool is_new = true;
        for (int j = 0; j < n; j++)
            if (same_kernels(&layers[j], &real->layers[i])) is_new = false;
        if (is_new) layers[n++] = shrink_layer(real->layers[i]);
    }

    // Then attention, which an MTP head's layer always has, with an MLP whose long rows a GPU will split.
    Layer last = real->layers[real->n_layers];
    last.sparse = false;
    last.experts = (Experts){0};
    layers[n] = shrink_layer(last);
    c.n_layers = n + 1;

    // A layer that borrows a cache takes the first of its kind, which is never a borrower's.
    for (int i = 0; i < c.n_layers; i++) {
        int lender = 0;
        while (!same_cache(&layers[lender].attention, &layers[i].attention)) lender++;
        if (layers[i].attention.borrows) layers[i].attention.borrows = i - lender;
    }
    return c;
}

// Feeds `count` tokens from `position` on, and gives the logits after the last.
static bool trial_step(float *logits, Model *m, int position, int count, Error *error) {
    Token tokens[LONGEST_STEP];
    for (int t = 0; t < count; t++)
        tokens[t] =
            (Token){.id = 7 * (position + t) % TRIAL_VOCAB, .position = position + t, .save = NO_SLOT};
    int last = count - 1;
    tokens[last].save = 0;

    int pages[TRIAL_PAGES];
    for (int i = 0; i < TRIAL_PAGES; i++) pages[i] = i;
    Span span = {.count = count, .pages = pages, .state = position ? 0 : NO_SLOT};
    Batch batch = {
        .n_tokens = count, .n_spans = 1, .n_outputs = 1, .tokens = tokens, .spans = &span, .outputs = &last};

    Summary summary;
    if (!model_step(&summary, m, &batch, error)) return false;
    if (!model_logits(logits, m, 0)) return fail(error, "its logits cannot be read");
    return true;
}

// Gives the miniature's logits after each step, (TRIAL_STEPS, TRIAL_VOCAB). A step that is longer than any
// which the real model will take is left out.
static bool run_trial(float *logits, const Config *miniature, Placement place, const Options *o,
                      Error *error) {
    Model *m = build_start(miniature, place, o, error);
    if (!m) return false;

    bool ok = build_fill(m, miniature, NULL, o, error);
    int position = 0;
    for (int step = 0; ok && step < TRIAL_STEPS; step++) {
        if (step_sizes[step] > place.limits.max_tokens) continue;
        ok = trial_step(logits + step * TRIAL_VOCAB, m, position, step_sizes[step], error);
        position += step_sizes[step];
    }
    build_free(m);
    return ok;
}

static double relative_difference(const float *got, const float *expected) {
    double difference = 0;
    double size = 1e-30;  // a step that was left out has only zeros
    for (int id = 0; id < TRIAL_VOCAB; id++) {
        difference += pow(got[id] - expected[id], 2);
        size += pow(expected[id], 2);
    }
    return sqrt(difference / size);
}

bool trial_passes(const Config *c, int card, int max_tokens, const Options *real, Error *error) {
    Layer layers[TRIAL_LAYERS];
    Config miniature = make_miniature(c, layers);

    // For int4 the config already asks for packed weights.
    Options options = {
        .quantization = real->quantization == QUANTIZE_INT4 ? QUANTIZE_NONE : real->quantization,
        .threads = 1,
        .cache_bytes = 16 << 20,
        .gpu_memory_utilization = 1,
        .fp8_cache = real->fp8_cache,
        .fp8_prompts = real->fp8_prompts,
        .enforce_eager = real->enforce_eager};
    Limits limits = {.max_tokens = MIN(max_tokens, LONGEST_STEP),
                     .max_spans = 1,
                     .max_outputs = 1,
                     .max_context = TRIAL_PAGES * PAGE_TOKENS};

    float got[TRIAL_STEPS * TRIAL_VOCAB] = {0};
    float expected[TRIAL_STEPS * TRIAL_VOCAB] = {0};
    Placement gpu = {.device = DEVICE_CUDA, .first_card = card, .n_stages = 1, .limits = limits};
    Placement cpu = {.device = DEVICE_CPU, .n_stages = 1, .limits = limits, .is_reference = true};
    if (!run_trial(got, &miniature, gpu, &options, error)) return false;
    if (!run_trial(expected, &miniature, cpu, &options, error)) return false;

    // They differ more where only one of them rounds: the CPU, the inputs of packed weights to int8; the
    // card, activations or keys to FP8. And a near tie for an indexer's last place may go either way.
    double tolerance = c->scheme.bits || layers[0].latent.indexer.top_k ? 0.06 : 0.02;
    if (real->fp8_cache || real->fp8_prompts) tolerance = 0.15;
    for (int step = 0; step < TRIAL_STEPS; step++) {
        double difference = relative_difference(got + step * TRIAL_VOCAB, expected + step * TRIAL_VOCAB);
        if (difference < tolerance) continue;
        return fail(error, "its kernels differ from the CPU's by %.1f%% in a trial of %d tokens",
                    100 * difference, step_sizes[step]);
    }
    return true;
}
