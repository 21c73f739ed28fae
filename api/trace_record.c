/* trace_record.c: runs a text through a model, and keeps what happens inside.
 *
 * The forward pass is the ordinary one, and knows nothing of this. A hook copies the residual stream between
 * the layers. For the rest, three of the backend's operations are replaced by ones that also take notes.
 *
 *   1. Room          all of it is found first, so a trace that cannot fit fails at once
 *   2. Watching the pass
 *   3. The whole trace */
#include <stdlib.h>

#include "api/trace_parts.h"
#include "lib/account.h"
#include "load/memory.h"

// ---- 1. Room ----------------------------------------------------------------
// The same code lays out a trace twice: to add up its bytes, and then to take them.

typedef struct {
    Trace *trace;
    bool measuring, failed;
    double bytes;
} Layout;

static void *take(Layout *l, double count, size_t size) {
    l->bytes += count * (double)size;
    if (l->measuring) return NULL;

    void *memory = calloc((size_t)count, size);
    if (!memory) {
        l->failed = true;
        return NULL;
    }
    adopt(memory);
    PUSH(&l->trace->memory, memory);
    return memory;
}

enum { UNNUMBERED = -1 };

// A shape ends at its first 0.
static void *take_tensor(Layout *l, const char *stem, int number, const char *dtype, const int64_t shape[3]) {
    TraceTensor tensor = {.dtype = dtype};
    double count = 1;
    for (int i = 0; i < 3 && shape[i]; i++) {
        tensor.shape[tensor.n_dimensions++] = shape[i];
        count *= (double)shape[i];
    }

    void *data = take(l, count, strcmp(dtype, "I64") ? sizeof(float) : sizeof(int64_t));
    if (!data) return NULL;

    Text name = {0};
    text_put(&name, stem);
    if (number != UNNUMBERED) text_printf(&name, ".%d", number);
    PUSH(&l->trace->memory, name.data);

    tensor.name = name.data;
    tensor.data = data;
    PUSH(&l->trace->tensors, tensor);
    return data;
}

#define SHAPE(...) ((int64_t[3]){__VA_ARGS__})

// transformers counts only the layers that have attention. So in a hybrid model the first map may be that of
// layer 3, and attention_layers says so.
static void lay_out_attention(Layout *l, const Model *m) {
    int N = l->trace->n_tokens;
    ARRAY(int64_t) numbers = {0};

    for (int i = 0; i < m->n_layers; i++) {
        const Layer *w = &m->layers[i];
        if (w->recurrent) continue;

        LayerTrace *layer = &l->trace->layers[i];
        int H = w->compressed ? w->latent.heads : w->attention.heads;
        layer->attention = take_tensor(l, "attentions", numbers.count, "F32", SHAPE(H, N, N));
        PUSH(&numbers, i);

        const Attention *a = &w->attention;
        if (w->compressed || a->borrows) continue;
        layer->keys = take(l, (double)a->kv_heads * N * a->head_size, sizeof *layer->keys);
    }
    if (!numbers.count) return;

    int64_t *list = take_tensor(l, "attention_layers", UNNUMBERED, "I64", SHAPE(numbers.count));
    if (list) memcpy(list, numbers.items, numbers.count * sizeof *list);
    free(numbers.items);
}

typedef struct {    // what is worked out after the pass
    float *normed;  // (N, C)
    float *logits;  // (N, V)
} Ending;

static Ending lay_out(Layout *l, const Model *m, TraceExtent extent) {
    Trace *t = l->trace;
    int N = t->n_tokens;
    int L = m->n_layers;
    int C = m->info.hidden_size;
    int V = m->info.vocab_size;

    t->ids = take_tensor(l, "input_ids", UNNUMBERED, "I64", SHAPE(N));
    t->next_logits = take(l, V, sizeof(float));
    for (int i = 0; i < L; i++) t->layers[i].input = take_tensor(l, "hidden_states", i, "F32", SHAPE(N, C));
    t->layers[L].input = take(l, (double)N * C, sizeof(float));

    // In transformers, the last hidden state has been through the final norm.
    Ending ending = {0};
    if (extent == WHOLE_TRACE) {
        ending.normed = take_tensor(l, "hidden_states", L, "F32", SHAPE(N, C));
        ending.logits = take_tensor(l, "logits", UNNUMBERED, "F32", SHAPE(N, V));
        lay_out_attention(l, m);
    }

    for (int i = 0; i < L; i++) {
        if (!m->layers[i].sparse) continue;
        int k = m->layers[i].experts.router.top_k;
        t->layers[i].experts = take_tensor(l, "experts", i, "I64", SHAPE(N, k));
        t->layers[i].expert_weights = take_tensor(l, "expert_weights", i, "F32", SHAPE(N, k));
    }
    return ending;
}

static bool find_room(Ending *ending, Trace *t, const Model *m, TraceExtent extent, Error *error) {
    Layout measured = {.trace = t, .measuring = true};
    lay_out(&measured, m, extent);

    // Mapped weights count as free memory, and so does the cache until it is written.
    int pages = CEIL_DIV(t->n_tokens, PAGE_TOKENS);
    double cache = pages * m->info.page_bytes;
    double room = fmax(0, fmin(m->room, memory_left(m->backend, &(Options){0})) - cache);
    if (measured.bytes > room)
        return fail(error,
                    "a trace of %d tokens needs %.2f GiB of memory, and %.2f GiB is free. Shorten the prompt",
                    t->n_tokens, measured.bytes / GIB, room / GIB);

    Layout taken = {.trace = t};
    *ending = lay_out(&taken, m, extent);
    if (taken.failed)
        return fail(
            error,
            "a trace of %d tokens needs %.2f GiB of memory, which the system refuses. Shorten the prompt",
            t->n_tokens, measured.bytes / GIB);
    return true;
}

// ---- 2. Watching the pass ---------------------------------------------------

typedef struct {
    Trace *trace;
    const Model *model;
    Backend real;
    int layer;           // that is running
    double since;        // when its clock last started
    Progress *progress;  // or NULL
} Watch;

static _Thread_local Watch *watch;  // an operation has no argument for it

// The clock stands still while notes are taken, so a layer's time is its own.
static void start_clock(void) { watch->since = clock_seconds(); }
static void stop_clock(void) { watch->trace->layers[watch->layer].seconds += clock_seconds() - watch->since; }

// A step takes many tokens through each layer in turn.
static void show_progress(void) {
    const Model *m = watch->model;
    progress_show(watch->progress, "ponder: tracing: %d of %d tokens done, now at layer %d of %d",
                  m->state.batch.tokens[0].position, watch->trace->n_tokens, watch->layer + 1, m->n_layers);
}

static void watch_residual(void *context, const Residual *at) {
    (void)context;
    bool ends_a_layer = at->depth == watch->layer + 1;
    if (ends_a_layer) stop_clock();
    if (ends_a_layer && watch->progress) show_progress();
    watch->layer = at->depth;

    float *kept = watch->trace->layers[at->depth].input + (size_t)at->position * at->width;
    memcpy(kept, at->x, at->width * sizeof *kept);
    start_clock();
}

static void watch_attend(Backend *b, Rows out, Rows qkv, const Attention *w) {
    stop_clock();
    trace_attention(watch->trace, watch->model, watch->layer, qkv);
    start_clock();
    watch->real.attend(b, out, qkv, w);
}

static void watch_attend_latent(Backend *b, Rows out, Rows absorbed, const int *positions, const Latent *w) {
    stop_clock();
    trace_latent_attention(watch->trace, watch->model, watch->layer, absorbed, positions);
    start_clock();
    watch->real.attend_latent(b, out, absorbed, positions, w);
}

// A shared expert is no choice, and is left out.
static void watch_route(Backend *b, Candidate *selected, Rows scores, const Router *w) {
    watch->real.route(b, selected, scores, w);

    LayerTrace *layer = &watch->trace->layers[watch->layer];
    for (int t = 0; t < scores.count; t++) {
        size_t place = (size_t)watch->model->state.batch.tokens[t].position * w->top_k;
        for (int i = 0; i < w->top_k; i++) {
            Candidate chosen = selected[t * n_selected(w) + i];
            layer->experts[place + i] = chosen.id;
            layer->expert_weights[place + i] = chosen.value;
        }
    }
}

static bool run_watched(Trace *t, Session *s, const int *ids, TraceExtent extent, Progress *progress,
                        Error *error) {
    Backend *b = s->model->backend;
    Watch own = {.trace = t, .model = s->model, .real = *b, .progress = progress};
    watch = &own;
    s->hooks.residual = watch_residual;
    b->route = watch_route;
    if (extent == WHOLE_TRACE) {
        b->attend = watch_attend;
        b->attend_latent = watch_attend_latent;
    }

    session_clear(s);
    const float *logits = session_forward(s, ids, t->n_tokens, error);
    stop_clock();
    if (logits) memcpy(t->next_logits, logits, s->model->info.vocab_size * sizeof *logits);

    *b = own.real;
    s->hooks.residual = NULL;
    watch = NULL;
    return logits != NULL;
}

// ---- 3. The whole trace -----------------------------------------------------

// As `predict` in run.c, which takes only the few rows that are a step's outputs.
void trace_predict(float *logits, float *normed, const Model *m, float *x, int count) {
    Backend *b = m->backend;
    Rows before_norm = {.data = x, .type = F32, .count = count, .width = m->info.hidden_size};
    Rows after_norm = {.data = normed, .type = F32, .count = count, .width = m->info.hidden_size};
    Rows out = {.data = logits, .type = F32, .count = count, .width = m->info.vocab_size};

    b->norm(b, after_norm, before_norm, &m->final_norm, SAME_ROWS);
    b->matmul(b, out, after_norm, &m->output);
    if (m->logit_scale) b->scale(b, out, m->logit_scale, m->logit_cap);
}

static void predict_everywhere(Ending ending, const Trace *t, const Model *m, Progress *progress) {
    const size_t C = m->info.hidden_size, V = m->info.vocab_size;
    const int most = m->info.limits.max_tokens;
    float *x = t->layers[m->n_layers].input;
    for (int done = 0; done < t->n_tokens; done += most) {
        if (progress)
            progress_show(progress, "ponder: tracing: %d of %d tokens have their logits", done, t->n_tokens);
        trace_predict(ending.logits + done * V, ending.normed + done * C, m, x + done * C,
                      MIN(most, t->n_tokens - done));
    }
}

Trace *trace_record(Session *s, const int *ids, int count, TraceExtent extent, Progress *progress,
                    Error *error) {
    const Model *m = s->model;
    if (m->info.is_gpu) {
        error_set(error, "a trace cannot look inside a GPU. Open the model on the device cpu");
        return NULL;
    }
    if (!session_check_ids(s, 0, ids, count, error)) return NULL;

    Trace *t = allocate(1, sizeof *t);
    t->n_tokens = count;
    t->n_layers = m->n_layers;
    t->layers = allocate(m->n_layers + 1, sizeof *t->layers);

    Ending ending;
    if (!find_room(&ending, t, m, extent, error) || !run_watched(t, s, ids, extent, progress, error)) {
        trace_close(t);
        return NULL;
    }

    for (int i = 0; i < count; i++) t->ids[i] = ids[i];
    if (extent == WHOLE_TRACE) predict_everywhere(ending, t, m, progress);
    return t;
}

typedef struct {
    Session *session;
    const int *ids;
    int count;
    Error *error;
    Trace *trace;
} Tracing;

static void trace_whole(void *context) {
    Tracing *t = context;
    t->trace = trace_record(t->session, t->ids, t->count, WHOLE_TRACE, NULL, t->error);
}

Trace *session_trace(Session *s, const int *ids, int count, Error *error) {
    Tracing tracing = {.session = s, .ids = ids, .count = count, .error = error};
    attempt_alone(trace_whole, &tracing, error);
    return tracing.trace;
}

int trace_count(const Trace *t) { return t->tensors.count; }

const TraceTensor *trace_tensor(const Trace *t, int i) {
    return i >= 0 && i < t->tensors.count ? &t->tensors.items[i] : NULL;
}

void trace_close(Trace *t) {
    if (!t) return;
    for (int i = 0; i < t->memory.count; i++) free(t->memory.items[i]);
    free((void *)t->memory.items);
    free(t->tensors.items);
    free(t->layers);
    free(t);
}
