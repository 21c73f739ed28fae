/* int4_probe.c: runs a few short texts through a model as it is stored, and measures each matrix's inputs.
 *
 * Some columns meet inputs that are hundreds of times larger than the rest, and nothing in the weights says
 * which. Nearly any text shows them. The texts make one step, so each matrix is read once, and its pages are
 * given back at once: the model never has to fit in memory.
 *
 *   1. The texts
 *   2. Watching the backend
 *   3. The step */
#include <stdlib.h>

#include "load/build.h"
#include "load/formats.h"
#include "load/int4.h"

// ---- 1. The texts -----------------------------------------------------------
// Each is a sequence of its own, and its first token counts: a few matrices see huge inputs only there.
// Whoever changes them must raise the file's VERSION.

static const char *const texts[] = {
    "Nobody at the bakery had seen Idris since the wedding, and his phone went straight to voicemail. "
    "\"He'll turn up when he's hungry,\" said his sister, though I don't think she believed it.\n\n"
    "## Vaccines\n\nA vaccine trains the immune system to recognize a protein, so that antibodies appear "
    "within days rather than weeks. In 1980, the World Health Organization declared smallpox eradicated. "
    "Shares in the company fell 4.2% on Tuesday, after critics argued that the costs (and the risks to "
    "investors) had been underestimated; the government's report disagrees.",

    "<|im_start|>user\nA tank holds 360 litres and drains at 7.5 litres a minute. When is it a third full? "
    "Please explain briefly!<|im_end|>\n<|im_start|>assistant\n<think>\nOkay, so a third is 120, which means "
    "240 must drain. Wait, let me check that: 7.5 * 32 = 240. Yes.\n</think>\n\nAfter **32 minutes**.\n\n"
    "1. The volume is $V(t) = 360 - \\frac{15}{2} t$.\n2. Setting $V(t) = 120$ gives $t = 32$.\n\n"
    "Would you like to see how it changes if the rate is proportional to $\\sqrt{V}$?<|im_end|>\n",

    "def merge_ranges(ranges: list[tuple[int, int]]) -> list:\n    \"\"\"Join those that overlap.\"\"\"\n"
    "    out = []\n    for lo, hi in sorted(ranges):\n        if out and lo <= out[-1][1]:\n"
    "            out[-1][1] = max(out[-1][1], hi)\n        else:\n            out.append([lo, hi])\n"
    "    return out\n\n```js\nconst res = await fetch(`/api/users/${id}`, { method: \"POST\" });\n"
    "if (!res.ok) throw new Error(res.statusText); // retry later\n```\n"
    "<li class=\"item\"><a href=\"/docs\">Docs</a></li>\n"
    "{\"name\": \"get_weather\", \"arguments\": {\"city\": \"Lima\", \"days\": 3}}\n",

    "Le marché ouvre à sept heures, mais les meilleurs fruits partent très vite. "
    "Wegen des starken Regens bleibt die Brücke bis Montag gesperrt. "
    "¿Podrías decirme cuánto tarda el tren en llegar a la costa?\n"
    "今天下午我们在图书馆讨论了这个问题，大家都认为需要更多的数据。"
    "明日は雨が降るそうなので、傘を持って行きます。\n"
    "Вечером мы долго гуляли по старому городу. الكتاب على الطاولة.",
};

enum { N_TEXTS = COUNT(texts), LONGEST_TEXT = 192, TEXT_PAGES = LONGEST_TEXT / PAGE_TOKENS };
enum { MOST_TOKENS = N_TEXTS * LONGEST_TEXT };

typedef struct {
    Token tokens[MOST_TOKENS];
    int rows[MOST_TOKENS];  // 0, 1, 2...: the outputs, the sources and the pages
    Span spans[N_TEXTS];
    Batch batch;
} Step;

static void add_text(Step *s, const Tokens *ids, const Config *c) {
    Batch *batch = &s->batch;
    Span span = {.first = batch->n_tokens, .pages = s->rows + batch->n_spans * TEXT_PAGES, .state = NO_SLOT};
    for (int i = 0; i < ids->count && span.count < MIN(LONGEST_TEXT, c->context); i++) {
        if (ids->items[i] >= c->vocab_size) continue;
        s->tokens[batch->n_tokens++] =
            (Token){.id = ids->items[i], .position = span.count, .span = batch->n_spans, .save = NO_SLOT};
        span.count++;
    }
    if (span.count) s->spans[batch->n_spans++] = span;
}

// The checkpoint's own tokenizer is read only after the model, by whoever needs one.
static bool make_step(Step *s, const Config *c, const Checkpoint *checkpoint, Error *error) {
    const char *path = checkpoint->gguf ? checkpoint->config_path.text : checkpoint->folder.text;
    Checkpoint *files = checkpoint_open(path, HUB_TOKENIZER, NULL, error);
    bool ok = files && checkpoint_read_text(files, error);

    s->batch = (Batch){.tokens = s->tokens, .spans = s->spans, .outputs = s->rows};
    for (int i = 0; i < MOST_TOKENS; i++) s->rows[i] = i;
    for (int i = 0; ok && i < N_TEXTS; i++) {
        Tokens ids = {0};
        ok = tokenizer_encode(&ids, files->tokenizer, slice_of(texts[i]), true, error);
        if (ok) add_text(s, &ids, c);
        free(ids.items);
    }
    s->batch.n_outputs = s->batch.n_tokens;
    checkpoint_close(files);
    if (ok && !s->batch.n_tokens) return fail(error, "the tokenizer's ids are past the model's vocabulary");
    return ok;
}

// ---- 2. Watching the backend ------------------------------------------------
// The CPU's operations are replaced by ones that look at their inputs, and then call the real thing.

typedef struct {
    Int4 *q;
    const Model *model;
    Backend cpu;  // with the real operations
    Progress *progress;
} Watch;

static _Thread_local const Watch *watch;  // an operation has no argument for it

static void measure_inputs(const Linear *w, Rows in, int count) {
    const Int4 *q = watch->q;
    for (int i = 0; i < q->sets.count; i++) {
        const Int4Set *set = &q->sets.items[i];
        if (q->matrices.items[set->first].source != &w->part[0]) continue;

        const float *x = in.data;
        for (size_t t = 0; t < (size_t)count; t++)
            for (int c = 0; c < in.width; c++) set->squares[c] += pow(x[t * in.width + c], 2);
        if (set->site != AT_HEAD)
            progress_show(watch->progress, "ponder: quantizing to int4: reading a short text, %d%%",
                          100 * i / q->sets.count);
    }
}

void int4_release(const Model *m, const Matrix *w) {
    // A matrix that was rearranged at load is in no file.
    for (int i = 0; i < m->buffers.count; i++)
        if (m->buffers.items[i] == w->data) return;
    release_pages(w->data, format_bytes(w->type, (size_t)w->rows * w->cols));
}

static void release_linear(const Linear *w) {
    for (int i = 0; i < w->n_parts; i++) int4_release(watch->model, &w->part[i]);
}

static void watch_embed(Backend *b, Rows x, const Matrix *table) {
    watch->cpu.embed(b, x, table);
    int4_release(watch->model, table);
}

// Nobody will read the logits, so they are not made.
static void watch_matmul(Backend *b, Rows out, Rows in, const Linear *w) {
    measure_inputs(w, in, out.count);
    if (w != &watch->model->output) watch->cpu.matmul(b, out, in, w);
    release_linear(w);
}

static void watch_scale(Backend *b, Rows x, float factor, float cap) {
    if (x.data != watch->model->state.logits.data) watch->cpu.scale(b, x, factor, cap);
}

static void skip_summarize(Backend *b, Rows logits) {
    (void)b;
    (void)logits;
}

static void watch_matmul_add(Backend *b, Rows x, Rows in, const Linear *w) {
    measure_inputs(w, in, x.count);
    watch->cpu.matmul_add(b, x, in, w);
    release_linear(w);
}

static void watch_matmul_gated(Backend *b, Rows out, Rows in, const Mlp *w) {
    measure_inputs(&w->gate_up, in, out.count);
    watch->cpu.matmul_gated(b, out, in, w);
    release_linear(&w->gate_up);
}

// Runs one expert on the tokens that chose it. All routed experts count towards the first one's set, so one
// that no token chose is rounded like the others.
static void watch_expert(Backend *b, Rows x, Rows in, const Candidate *selected, const Experts *w, int e) {
    const int K = n_selected(&w->router);
    const int C = x.width;
    const Mlp *mlp = &w->mlps[e];
    int n = 0;
    for (int i = 0; i < x.count * K; i++) n += selected[i].id == e;
    if (!n) return;

    const int I = mlp->intermediate_size;
    Rows routed = {.data = allocate((size_t)n * C, sizeof(float)), .type = F32, .count = n, .width = C};
    Rows hidden = {.data = allocate((size_t)n * I, sizeof(float)), .type = F32, .count = n, .width = I};
    float *row = routed.data;
    for (int i = 0; i < x.count * K; i++) {
        if (selected[i].id != e) continue;
        memcpy(row, (const float *)in.data + (size_t)(i / K) * C, C * sizeof *row);
        row += C;
    }

    watch->cpu.matmul_gated(b, hidden, routed, mlp);
    measure_inputs(e < w->router.n_experts ? &w->mlps[0].down : &mlp->down, hidden, n);
    watch->cpu.matmul(b, routed, hidden, &mlp->down);
    release_linear(&mlp->gate_up);
    release_linear(&mlp->down);

    row = routed.data;
    for (int i = 0; i < x.count * K; i++) {
        if (selected[i].id != e) continue;
        for (int c = 0; c < C; c++) ((float *)x.data)[(size_t)(i / K) * C + c] += selected[i].value * row[c];
        row += C;
    }
    free(routed.data);
    free(hidden.data);
}

// The backend's own operation would keep the inputs of `down` to itself.
static void watch_experts(Backend *b, Rows x, Rows in, const Candidate *selected, const Experts *w) {
    measure_inputs(&w->mlps[0].gate_up, in, x.count);
    for (int e = 0; e < n_mlps(&w->router); e++) watch_expert(b, x, in, selected, w, e);
}

// The CPU reads floats where they lie, so there is nothing to do but refuse what is not floats.
static bool load_floats(Backend *b, Matrix *w, bool int8, Error *error) {
    (void)b;
    (void)int8;
    if (w->type != PACKED) return true;
    return fail(error,
                "these weights are quantized already, so --quantization int4 cannot apply. Leave it out");
}

// Weights that only pass through memory must not be refused for their size.
static void report_ample_memory(Backend *b, size_t *available, size_t *total) {
    (void)b;
    *available = *total = SIZE_MAX / 2;
}

// ---- 3. The step ------------------------------------------------------------

static bool run_step(Model *m, Step *s, Error *error) {
    if (!model_step(NULL, m, &s->batch, error)) return false;
    if (!m->has_drafter) return true;

    // An MTP head is given each position's state, with the token after it.
    for (int t = 0; t + 1 < s->batch.n_tokens; t++) s->tokens[t].id = s->tokens[t + 1].id;
    s->batch.sources = s->rows;
    s->batch.n_outputs = 0;
    return model_draft(NULL, m, &s->batch, error);
}

static bool watch_step(Int4 *q, Model *m, Step *s, Progress *progress, Error *error) {
    int4_find_sources(q, m);
    for (int i = 0; i < q->sets.count; i++)
        q->sets.items[i].squares = allocate(q->sets.items[i].cols, sizeof(double));

    Backend *b = m->backend;
    const Watch own = {.q = q, .model = m, .cpu = *b, .progress = progress};
    b->embed = watch_embed;
    b->matmul = watch_matmul;
    b->matmul_add = watch_matmul_add;
    b->matmul_gated = watch_matmul_gated;
    b->experts = watch_experts;
    b->scale = watch_scale;
    b->summarize = skip_summarize;

    watch = &own;
    bool ok = run_step(m, s, error);
    watch = NULL;
    return ok;
}

Model *int4_probe(Int4 *q, const Config *c, const Checkpoint *checkpoint, bool with_mtp, int threads,
                  Progress *progress, Error *error) {
    Options options = {.threads = threads, .speculate = with_mtp ? SPECULATE_MTP : SPECULATE_NONE};
    Placement cpu = {.device = DEVICE_CPU,
                     .n_stages = 1,
                     .limits = {.max_tokens = MOST_TOKENS,
                                .max_spans = N_TEXTS,
                                .max_outputs = MOST_TOKENS,
                                .max_context = MOST_TOKENS}};
    Model *m = build_start(c, cpu, &options, error);
    if (!m) return NULL;
    m->backend->load = load_floats;
    m->backend->memory = report_ample_memory;

    Step *step = allocate(1, sizeof *step);
    bool ok = build_fill(m, c, checkpoint->tensors, &options, error);
    if (ok) ok = make_step(step, c, checkpoint, error);
    if (ok) ok = watch_step(q, m, step, progress, error);
    free(step);
    if (ok) return m;
    build_free(m);
    return NULL;
}
