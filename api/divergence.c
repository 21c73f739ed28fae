/* divergence.c: `ponder perplexity MODEL --against OTHER`.
 *
 * Perplexity sees only the chance that a model gave to the token that came, and rounding its weights may
 * raise that by luck. The Kullback-Leibler (KL) divergence compares two models' chances for every token:
 *
 *     KL = the sum, over the vocabulary, of p (log p - log q)        p is OTHER's chance, and q is MODEL's
 *
 * It is 0 where they agree, and more wherever they do not. The two read the text side by side, with no
 * engine, so that only one step's logits are ever kept.
 *
 *   1. The two models
 *   2. Reading the text */
#include <stdlib.h>

#include "api/commands.h"
#include "lib/progress.h"
#include "load/checkpoint.h"

// ---- 1. The two models ------------------------------------------------------

enum { STEP = 128 };  // tokens

typedef struct {
    const char *name;
    Checkpoint *checkpoint;
    Model *model;
    Summary *summaries;  // (STEP)
    float *logits;       // (V)
    double surprise;     // the sum of the text's -logprobs
} Reader;

static bool open_files(Reader *r, const Options *o, Error *error) {
    HubNeed need = o->dummy_weights ? HUB_CONFIG : HUB_EVERYTHING;
    r->checkpoint = checkpoint_open(r->name, need, o->hf_overrides, error);
    return r->checkpoint && checkpoint_read_text(r->checkpoint, error);
}

// One of them may spell out the unused ids at its end, as a GGUF does.
static bool check_same_tokens(const Reader *a, const Reader *b, Error *error) {
    const Tokenizer *x = a->checkpoint->tokenizer;
    const Tokenizer *y = b->checkpoint->tokenizer;
    for (int id = 0; id < MIN(tokenizer_size(x), tokenizer_size(y)); id++) {
        Slice one = tokenizer_bytes(x, id);
        Slice other = tokenizer_bytes(y, id);
        if (one.length != other.length || (one.length && memcmp(one.data, other.data, one.length)))
            return fail(error, "%s and %s have different vocabularies: token %d differs", a->name, b->name,
                        id);
    }
    return true;
}

static bool open_model(Reader *r, Options o, Error *error) {
    o.max_num_seqs = STEP / 2;  // each has room for two rows of logits
    r->model = model_open(r->checkpoint, &o, error);
    if (!r->model) return false;

    r->summaries = allocate(STEP, sizeof *r->summaries);
    r->logits = allocate(model_info(r->model)->vocab_size, sizeof *r->logits);
    return true;
}

// The reference runs as it is stored, and on the CPU, which leaves a GPU to the model that is being judged.
static bool open_both(Reader *model, Reader *reference, const Options *o, Error *error) {
    Options as_stored = {.device = o->device == DEVICE_PLAIN ? DEVICE_PLAIN : DEVICE_CPU,
                         .threads = o->threads,
                         .max_model_len = o->max_model_len,
                         .dummy_weights = o->dummy_weights};
    if (!open_files(model, o, error) || !open_files(reference, o, error)) return false;
    if (!check_same_tokens(model, reference, error)) return false;
    if (!open_model(reference, as_stored, error) || !open_model(model, *o, error)) return false;

    int ours = model_info(model->model)->vocab_size;
    int theirs = model_info(reference->model)->vocab_size;
    if (ours == theirs) return true;
    return fail(error, "%s and %s have different vocabularies, of %d and %d tokens", model->name,
                reference->name, ours, theirs);
}

static void close_reader(Reader *r) {
    if (r->model) model_close(r->model);
    checkpoint_close(r->checkpoint);
    free(r->summaries);
    free(r->logits);
}

// ---- 2. Reading the text ----------------------------------------------------

typedef struct {
    Reader model, reference;
    int *pages;  // a window's: 0, 1, 2...
    int count, n_same_best;
    double sum, sum_of_squares;  // of each token's divergence
    int n_tokens;                // of the whole text
    Progress progress;
} Comparison;

// Runs `count` tokens of a window from `position` on, with logits for each.
static bool read_step(Reader *r, const int *pages, const int *window, int position, int count, Error *error) {
    Token tokens[STEP];
    int outputs[STEP];
    const int slot = model_info(r->model)->n_slots ? 0 : NO_SLOT;
    for (int t = 0; t < count; t++) {
        tokens[t] = (Token){
            .id = window[position + t], .position = position + t, .save = t == count - 1 ? slot : NO_SLOT};
        outputs[t] = t;
    }

    Span span = {.count = count, .pages = pages, .state = position ? slot : NO_SLOT};
    Batch batch = {.n_tokens = count,
                   .n_spans = 1,
                   .n_outputs = count,
                   .tokens = tokens,
                   .spans = &span,
                   .outputs = outputs};
    return model_step(r->summaries, r->model, &batch, error);
}

// Fetches the logits after the step's token t, and scores the token that came next.
static bool fetch_logits(Reader *r, int t, int next, Error *error) {
    if (!model_logits(r->logits, r->model, t) || !isfinite(r->summaries[t].log_sum))
        return fail(error, "%s gave logits that are not finite", r->name);
    r->surprise += r->summaries[t].log_sum - r->logits[next];
    return true;
}

static void compare_logits(Comparison *c, int t) {
    const Summary *p = &c->reference.summaries[t];
    const Summary *q = &c->model.summaries[t];
    const int V = model_info(c->model.model)->vocab_size;

    double divergence = 0;
    for (int id = 0; id < V; id++) {
        float log_p = c->reference.logits[id] - p->log_sum;
        float log_q = c->model.logits[id] - q->log_sum;
        divergence += (double)expf(log_p) * (log_p - log_q);
    }

    c->count++;
    c->sum += divergence;
    c->sum_of_squares += divergence * divergence;
    if (p->best[0].id == q->best[0].id) c->n_same_best++;
}

// A window's last token predicts nothing.
static bool compare_window(Comparison *c, const int *window, int length, Error *error) {
    const int step = MIN(STEP, model_info(c->model.model)->limits.max_outputs);
    for (int position = 0; position < length - 1; position += step) {
        const int count = MIN(step, length - 1 - position);
        progress_show(&c->progress, "ponder: comparing: %d of %d tokens", c->count, c->n_tokens);
        if (!read_step(&c->reference, c->pages, window, position, count, error)) return false;
        if (!read_step(&c->model, c->pages, window, position, count, error)) return false;

        for (int t = 0; t < count; t++) {
            const int next = window[position + t + 1];
            if (!fetch_logits(&c->reference, t, next, error)) return false;
            if (!fetch_logits(&c->model, t, next, error)) return false;
            compare_logits(c, t);
        }
    }
    return true;
}

static void print_comparison(const Comparison *c, int width, bool json) {
    const double n = c->count;
    const double mean = c->sum / n;
    const double variance = fmax(c->sum_of_squares - n * mean * mean, 0) / fmax(n - 1, 1);

    printf(json ? "{\"perplexity\":%.6f,\"tokens\":%d,\"window\":%d,\"against_perplexity\":%.6f,"
                : "perplexity %.4f over %d tokens, in windows of %d, against %.4f\n",
           exp(c->model.surprise / n), c->count, width, exp(c->reference.surprise / n));
    printf(json ? "\"kl\":%.6g,\"kl_standard_error\":%.6g,\"same_best\":%.6g}\n"
                : "mean KL divergence %.5f (standard error %.5f), and the same best token at %.1f%%\n",
           mean, sqrt(variance / n), (json ? 1 : 100) * c->n_same_best / n);
}

static bool compare_text(Comparison *c, const Settings *s, const Tokens *ids, Error *error) {
    const ModelInfo *info = model_info(c->model.model);
    if (ids->count < 2) return fail(error, "the text on standard input must have two tokens or more");
    for (int i = 0; i < ids->count; i++)
        if (ids->items[i] >= info->vocab_size)
            return fail(error, "the text has the token %d, which the model lacks", ids->items[i]);

    const int context = MIN(info->limits.max_context, model_info(c->reference.model)->limits.max_context);
    const int width = MIN(s->window, context);
    if (width < 2) return fail(error, "the context must hold two tokens or more");
    c->pages = allocate(CEIL_DIV(width, PAGE_TOKENS), sizeof *c->pages);
    for (int i = 0; i < CEIL_DIV(width, PAGE_TOKENS); i++) c->pages[i] = i;

    c->n_tokens = ids->count;
    c->progress = progress_start();
    bool ok = true;
    for (int first = 0; ok && first < ids->count - 1; first += width)
        ok = compare_window(c, ids->items + first, MIN(width, ids->count - first), error);
    progress_end(&c->progress);

    if (ok) print_comparison(c, width, s->json);
    return ok;
}

bool print_divergence(const Settings *s, Slice text, Error *error) {
    Comparison c = {.model.name = s->model, .reference.name = s->against};
    Tokens ids = {0};
    bool ok = open_both(&c.model, &c.reference, &s->engine, error);
    if (ok) ok = tokenizer_encode(&ids, c.reference.checkpoint->tokenizer, text, true, error);
    if (ok) ok = compare_text(&c, s, &ids, error);

    free(ids.items);
    free(c.pages);
    close_reader(&c.model);
    close_reader(&c.reference);
    return ok;
}
