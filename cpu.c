/* cpu.c: the operations of the forward pass, on a CPU. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "lib/simd.h"
#include "lib/threads.h"
#include "ponder.h"

#define ROUND_UP(n, unit) (CEIL_DIV(n, unit) * (unit))

// ---- 1. Memory --------------------------------------------------------------

typedef struct {
    void *data;
    size_t bytes;
} Buffer;

typedef struct {
    Backend backend;
    Pool *pool;
    ARRAY(Buffer) mappings;
    const Batch *batch;
    Summary *summaries;
    Buffer floats, groups, products, choices, hidden, results, bundles, partials;
    Buffer *scratch;  // one for each thread
} Cpu;

// Room for temporary values. What the buffer held is lost.
static void *reserve(Buffer *buffer, size_t bytes) {
    if (bytes >= buffer->bytes) {
        free(buffer->data);
        *buffer = (Buffer){allocate(bytes + 64, 1), bytes + 1};
    }
    return (char *)buffer->data + -(uintptr_t)buffer->data % 64;
}

static void *cpu_allocate(Backend *b, size_t bytes) {
    if (bytes > SIZE_MAX / 2) return NULL;
    bytes += 2 * sizeof(Vec);  // attention reads whole vectors
    void *data =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) return NULL;
    madvise(data, bytes, MADV_NOHUGEPAGE);
    PUSH(&((Cpu *)b)->mappings, (Buffer){data, bytes});
    return data;
}

static float *row_of(Rows rows, int i) { return (float *)rows.data + (size_t)i * rows.width; }

typedef struct {  // the arguments of an operation, for its tasks
    Cpu *cpu;
    Rows out, in, extra;
    const void *weights;
    Pick pick;
} Work;

// ---- 2. Rows ----------------------------------------------------------------

static float sum_of_squares(const float *x, int n) {
    Vec sum = {0};
    for (int i = 0; i < n; i += LANES) {
        Vec v = load_some(x + i, n - i, 0);
        sum = multiply_add(v, v, sum);
    }
    return sum_lanes(sum);
}

static void rms_norm(float *out, const float *x, const float *weight, int n, float epsilon) {
    float scale = 1 / sqrtf(sum_of_squares(x, n) / n + epsilon);
    for (int i = 0; i < n; i++) out[i] = x[i] * scale * weight[i];
}

static float largest(const float *x, int n) {
    Vec top = splat(-INFINITY);
    for (int i = 0; i < n; i += LANES) top = larger(top, load_some(x + i, n - i, -INFINITY));
    return largest_lane(top);
}

// The sum of exp(x - top). The terms go to `out`, unless it is NULL.
static float sum_of_exponentials(float *out, const float *x, int n, float top) {
    Vec sum = {0};
    for (int i = 0; i < n; i += LANES) {
        Vec term = exponential(load_some(x + i, n - i, -INFINITY) - top);
        if (out) store_some(out + i, n - i, term);
        sum += term;
    }
    return sum_lanes(sum);
}

// The k largest of n values, the lower index first among equals. A NaN counts as -infinity.
static void find_best(Candidate *best, int k, const float *x, int n) {
    for (int i = 0; i < k; i++) best[i] = (Candidate){-1, -INFINITY};
    for (int i = 0; i < n; i++) {
        if (i >= k && !(x[i] > best[k - 1].value)) continue;
        Candidate next = {i, isnan(x[i]) ? -INFINITY : x[i]};
        int at = MIN(i, k - 1);
        for (; at > 0 && best[at - 1].value < next.value; at--) best[at] = best[at - 1];
        best[at] = next;
    }
}

static void norm_task(void *context, int i, int thread) {
    (void)thread;
    const Work *job = context;
    const Batch *batch = job->cpu->batch;
    int from = job->pick == OUTPUT_ROWS   ? batch->outputs[i]
               : job->pick == SOURCE_ROWS ? batch->sources[i]
                                          : i;
    rms_norm(row_of(job->out, i), row_of(job->in, from), job->weights, job->in.width,
             job->cpu->backend.config.norm_epsilon);
}

static void cpu_norm(Backend *b, Rows out, Rows x, const float *weight, Pick pick) {
    Work job = {(Cpu *)b, out, x, .weights = weight, .pick = pick};
    pool_run(job.cpu->pool, out.count, norm_task, &job);
}

static void summary_task(void *context, int i, int thread) {
    (void)thread;
    const Work *job = context;
    Summary *summary = &job->cpu->summaries[i];
    find_best(summary->best, N_BEST, row_of(job->in, i), job->in.width);
    float top = summary->best[0].value;
    summary->log_sum = top + logf(sum_of_exponentials(NULL, row_of(job->in, i), job->in.width, top));
}

static void cpu_summarize(Backend *b, Rows logits) {
    Work job = {(Cpu *)b, .in = logits};
    pool_run(job.cpu->pool, logits.count, summary_task, &job);
}

// ---- 3. Weights -------------------------------------------------------------

enum { GROUP = 64 };

typedef struct {  // GROUP columns of LANES rows
    Ints quads[GROUP / 4];
    Vec scales;
} WeightGroup;

typedef struct {
    int8_t values[GROUP];
    float scale;
    int32_t offset;
} InputGroup;

static const float *scales_of_row(const Matrix *w, int row) {
    return w->scales + (size_t)(row / w->block_rows) * CEIL_DIV(w->cols, w->block_cols);
}

static float weight_at(const Matrix *w, int row, int col) {
    if (w->type == INT8) {
        const WeightGroup *group =
            (const WeightGroup *)w->data + (size_t)(row / LANES) * CEIL_DIV(w->cols, GROUP) + col / GROUP;
        const uint8_t *quad = (const uint8_t *)&group->quads[col % GROUP / 4] + row % LANES * 4;
        return (int8_t)(quad[col % 4] - QUAD_OFFSET) * group->scales[row % LANES];
    }
    float value = float_at(w->data, w->type, (size_t)row * w->cols + col);
    return w->scales ? value * scales_of_row(w, row)[col / w->block_cols] : value;
}

static bool is_regular(const Matrix *w) {
    if (w->type == INT8 || w->cols % LANES) return false;
    return w->type == FP8 ? w->scales && w->block_cols % LANES == 0 : !w->scales;
}

INLINE Vec load_weights(const char *at, Type type, float scale) {
    if (type == FP8) return load_fp8(at) * (256 * scale);
    return type == BF16 ? load_bf16(at) : type == F16 ? load_f16(at) : load(at);
}

static void widen_row(float *out, const Matrix *w, int row) {
    if (!is_regular(w)) {
        for (int c = 0; c < w->cols; c++) out[c] = weight_at(w, row, c);
        return;
    }
    const Type type = w->type;
    const char *data = (const char *)w->data + (size_t)row * w->cols * type_size(type);
    const int block = type == FP8 ? w->block_cols : w->cols;
    for (int start = 0; start < w->cols; start += block) {
        float scale = type == FP8 ? scales_of_row(w, row)[start / block] : 1;
        for (int c = start, end = MIN(start + block, w->cols); c < end; c += LANES)
            store(out + c, load_weights(data + c * type_size(type), type, scale));
    }
}

static InputGroup quantize(const float *x, int n) {
    InputGroup group = {0};
    n = MIN(n, GROUP);
    uint32_t top = 0;
    for (int i = 0; i < n; i++) top = MAX(top, float_bits(x[i]) & 0x7fffffff);
    group.scale = float_from_bits(top) / 127;
    if (!isnormal(group.scale)) return group;
    for (int i = 0; i < n; i++) {
        group.values[i] = (int8_t)rintf(x[i] * (1 / group.scale));
        group.offset -= QUAD_OFFSET * group.values[i];
    }
    return group;
}

static void quantize_task(void *context, int strip, int thread) {
    const Work *job = context;
    const Matrix *w = job->weights;
    const int n_groups = CEIL_DIV(w->cols, GROUP);
    WeightGroup *out = (WeightGroup *)job->out.data + (size_t)strip * n_groups;
    float *row = reserve(&job->cpu->scratch[thread], w->cols * sizeof(float));
    for (int r = 0; r < MIN(LANES, w->rows - strip * LANES); r++) {
        widen_row(row, w, strip * LANES + r);
        for (int g = 0; g < n_groups; g++) {
            InputGroup group = quantize(row + g * GROUP, w->cols - g * GROUP);
            for (int i = 0; i < GROUP; i++)
                ((uint8_t *)&out[g].quads[i / 4])[4 * r + i % 4] = group.values[i] + QUAD_OFFSET;
            out[g].scales[r] = group.scale;
        }
    }
}

static bool cpu_load(Backend *b, Matrix *w, bool int8, Error *error) {
    if (!int8 || w->type == INT8) return true;
    const int strips = CEIL_DIV(w->rows, LANES);
    size_t bytes = (size_t)strips * CEIL_DIV(w->cols, GROUP) * sizeof(WeightGroup);
    Work job = {(Cpu *)b, .out.data = cpu_allocate(b, bytes), .weights = w};
    if (!job.out.data) return fail(error, "out of memory for %zu bytes of int8 weights", bytes);
    madvise(job.out.data, bytes, MADV_HUGEPAGE);
    pool_run(job.cpu->pool, strips, quantize_task, &job);
    *w = (Matrix){INT8, w->rows, w->cols, 1, GROUP, job.out.data, NULL, w->bias};
    return true;
}

static void embed_task(void *context, int t, int thread) {
    (void)thread;
    const Work *job = context;
    widen_row(row_of(job->out, t), job->weights, job->cpu->batch->tokens[t].id);
}

static void cpu_embed(Backend *b, Rows x, const Matrix *table) {
    Work job = {(Cpu *)b, x, .weights = table};
    pool_run(job.cpu->pool, x.count, embed_task, &job);
}

// ---- 4. Matrix products -----------------------------------------------------

enum { PANEL = 48, TILE_ROWS = 4, TILE_TOKENS = REGISTERS == 32 ? 6 : 3 };

typedef struct {
    const Matrix *w, *up;
    int first, count;  // its rows of the input
    float *out;
    int first_task;
} Product;

typedef struct {
    Cpu *cpu;
    Rows in;
    const int *picks;
    int n_inputs, out_width;
    bool add;
    Product *products;
    int n_products;
    float *floats;
    InputGroup *groups;
} Matmul;

static int padded(int cols) { return ROUND_UP(cols, 32) + 16; }

static void prepare_task(void *context, int i, int thread) {
    (void)thread;
    const Matmul *m = context;
    const int K = m->in.width, n_groups = CEIL_DIV(K, GROUP);
    const float *x = row_of(m->in, m->picks ? m->picks[i] : i);
    if (m->floats)
        for (int c = 0; c < K; c += LANES)
            store(m->floats + (size_t)i * padded(K) + c, load_some(x + c, K - c, 0));
    if (m->groups)
        for (int g = 0; g < n_groups; g++)
            m->groups[(size_t)i * n_groups + g] = quantize(x + g * GROUP, K - g * GROUP);
}

INLINE void float_tile(float *sums, const float *w, const float *x, int K, int n) {
    Vec sum[TILE_TOKENS][TILE_ROWS] = {0};
    const size_t stride = padded(K);
    for (int c = 0; c < K; c += LANES) {
        UNROLL for (int t = 0; t < n; t++) {
            UNROLL for (int r = 0; r < TILE_ROWS; r++) sum[t][r] =
                multiply_add(load(w + r * stride + c), load(x + t * stride + c), sum[t][r]);
        }
    }
    UNROLL for (int t = 0; t < n; t++) {
        UNROLL for (int r = 0; r < TILE_ROWS; r++) sums[t * PANEL + r] = sum_lanes(sum[t][r]);
    }
}

static void panel_sums(float *sums, float *panel, const Matmul *m, const Product *p, const Matrix *w,
                       int row) {
    const int K = w->cols, rows = MIN(PANEL, w->rows - row), n_groups = CEIL_DIV(K, GROUP);
    if (w->type == INT8) {
        for (int r = 0; r < rows; r += LANES)
            for (int t = 0; t < p->count; t++) {
                const WeightGroup *wg = (const WeightGroup *)w->data + (size_t)(row + r) / LANES * n_groups;
                const InputGroup *x = m->groups + (size_t)(p->first + t) * n_groups;
                Vec sum = {0};
                for (int g = 0; g < n_groups; g++) {
                    Ints dot = (Ints){0} + x[g].offset;
                    for (int i = 0; i < GROUP / 4; i++) {
                        int32_t quad;
                        memcpy(&quad, x[g].values + 4 * i, 4);
                        dot = dot_quads(dot, wg[g].quads[i], (Ints){0} + quad);
                    }
                    sum = multiply_add(__builtin_convertvector(dot, Vec), wg[g].scales * x[g].scale, sum);
                }
                store(sums + t * PANEL + r, sum);
            }
    } else {
        for (int r = 0; r < rows; r++) {
            store(panel + r * padded(K) + K / LANES * LANES, splat(0));
            widen_row(panel + r * padded(K), w, row + r);
        }
        for (int t = 0, n; t < p->count; t += n) {
            const float *x = m->floats + (size_t)(p->first + t) * padded(K);
            n = p->count - t >= TILE_TOKENS ? TILE_TOKENS : 1;
            for (int r = 0; r < rows; r += TILE_ROWS)
                if (n == 1)
                    float_tile(sums + t * PANEL + r, panel + r * padded(K), x, K, 1);
                else
                    float_tile(sums + t * PANEL + r, panel + r * padded(K), x, K, TILE_TOKENS);
        }
    }
    if (w->bias)
        for (int t = 0; t < p->count; t++)
            for (int r = 0; r < rows; r++) sums[t * PANEL + r] += w->bias[row + r];
}

static void product_task(void *context, int task, int thread) {
    const Matmul *m = context;
    const Product *p = m->products + m->n_products - 1;
    while (p->first_task > task) p--;
    const int row = (task - p->first_task) * PANEL, rows = MIN(PANEL, p->w->rows - row);
    float *sums =
        reserve(&m->cpu->scratch[thread], (2 * p->count + padded(p->w->cols)) * sizeof(float) * PANEL);
    float *ups = sums + p->count * PANEL, *panel = ups + p->count * PANEL;
    panel_sums(sums, panel, m, p, p->w, row);
    if (p->up) panel_sums(ups, panel, m, p, p->up, row);
    for (int t = 0; t < p->count; t++)
        for (int r = 0; r < rows; r += LANES) {
            float *out = p->out + (size_t)t * m->out_width + row + r;
            Vec y = load(sums + t * PANEL + r);
            if (p->up) y = silu(y) * load(ups + t * PANEL + r);
            store_some(out, rows - r, m->add ? y + load_some(out, rows - r, 0) : y);
        }
}

static void multiply(Matmul *m) {
    Cpu *cpu = m->cpu;
    int tasks = 0;
    for (Product *p = m->products; p < m->products + m->n_products; p++) {
        p->first_task = tasks;
        tasks += CEIL_DIV(p->w->rows, PANEL);
        const Matrix *up = p->up ? p->up : p->w;
        if (p->w->type == INT8 || up->type == INT8)
            m->groups =
                reserve(&cpu->groups, sizeof(InputGroup) * m->n_inputs * CEIL_DIV(m->in.width, GROUP));
        if (p->w->type != INT8 || up->type != INT8)
            m->floats = reserve(&cpu->floats, sizeof(float) * m->n_inputs * padded(m->in.width));
    }
    pool_run(cpu->pool, m->n_inputs, prepare_task, m);
    if (m->n_inputs) pool_run(cpu->pool, tasks, product_task, m);
}

static void linear(Backend *b, Rows out, Rows in, const Linear *w, bool add) {
    Product products[COUNT(w->part)];
    for (int i = 0, column = 0; i < w->n_parts; column += w->part[i++].rows)
        products[i] = (Product){&w->part[i], .count = out.count, .out = row_of(out, 0) + column};
    multiply(&(Matmul){(Cpu *)b, in, NULL, out.count, out.width, add, products, .n_products = w->n_parts});
}

static void cpu_matmul(Backend *b, Rows out, Rows in, const Linear *w) { linear(b, out, in, w, false); }
static void cpu_matmul_add(Backend *b, Rows x, Rows in, const Linear *w) { linear(b, x, in, w, true); }

static void cpu_matmul_gated(Backend *b, Rows out, Rows in, const Linear *gate_up) {
    Product product = {&gate_up->part[0], &gate_up->part[1], .count = out.count, .out = out.data};
    multiply(&(Matmul){(Cpu *)b, in, NULL, out.count, out.width, false, &product, .n_products = 1});
}

// ---- 5. Experts -------------------------------------------------------------

static void cpu_experts(Backend *b, Rows x, Rows in, Rows scores, const Experts *w) {
    Cpu *cpu = (Cpu *)b;
    const Config *c = &b->config;
    const int E = c->n_experts, k = c->top_experts;
    Candidate *best = allocate((size_t)x.count * (k + 1), sizeof *best);
    int *picks = allocate(x.count, sizeof *picks);
    float *weights = allocate(x.count, sizeof *weights);
    for (int t = 0; t < x.count; t++) {
        Candidate *mine = best + t * (k + 1);
        find_best(mine, k, row_of(scores, t), E);
        float top = mine[0].value, all = sum_of_exponentials(NULL, row_of(scores, t), E, top), chosen = 0;
        for (int i = 0; i < k; i++) chosen += mine[i].value = expf(mine[i].value - top) / all;
        for (int i = 0; i < k && c->normalize_top; i++) mine[i].value /= chosen;
        mine[k] =
            c->shared_hidden ? (Candidate){E, 1 / (1 + expf(-row_of(scores, t)[E]))} : (Candidate){-1, 0};
    }
    for (int e = 0; e <= E; e++) {
        int n = 0;
        for (int i = 0; i < x.count * (k + 1); i++)
            if (best[i].id == e) picks[n] = i / (k + 1), weights[n++] = best[i].value;
        if (!n) continue;
        const Mlp *mlp = &w->mlps[e];
        const int I = mlp->down.part[0].cols;
        Rows hidden = {reserve(&cpu->hidden, sizeof(float) * n * I), F32, n, I};
        Rows y = {reserve(&cpu->results, sizeof(float) * n * x.width), F32, n, x.width};
        Product product = {&mlp->gate_up.part[0], &mlp->gate_up.part[1], .count = n, .out = hidden.data};
        multiply(&(Matmul){cpu, in, picks, n, I, false, &product, .n_products = 1});
        cpu_matmul(b, y, hidden, &mlp->down);
        for (int i = 0; i < n; i++)
            for (int j = 0; j < x.width; j++) row_of(x, picks[i])[j] += weights[i] * row_of(y, i)[j];
    }
    free(best), free(picks), free(weights);
}

// ---- 6. Attention -----------------------------------------------------------

static size_t page_offset(const Config *c, const Span *span, int position, int kv_head) {
    return ((size_t)span->pages[position / PAGE_TOKENS] * c->kv_heads + kv_head) * PAGE_TOKENS * c->head_size;
}

static void norm_and_rotate(float *head, const float *weight, const float *rotation, const Config *c) {
    if (weight) rms_norm(head, head, weight, c->head_size, c->norm_epsilon);
    for (int i = 0, half = c->rotated / 2; i < half; i++) {
        float a = head[i], b = head[half + i], cosine = rotation[i], sine = rotation[half + i];
        head[i] = a * cosine - b * sine;
        head[half + i] = b * cosine + a * sine;
    }
}

static void rotate_task(void *context, int t, int thread) {
    (void)thread;
    const Work *job = context;
    const Config *c = &job->cpu->backend.config;
    const Batch *batch = job->cpu->batch;
    const Attention *w = job->weights;
    const Token *token = &batch->tokens[t];
    const int D = c->head_size, q_stride = c->gated_attention ? 2 * D : D,
              slot = token->position % PAGE_TOKENS;
    const float *rotation = batch->rotations + (size_t)t * c->rotated;
    float *q = row_of(job->out, t);
    for (int h = 0; h < c->heads; h++) norm_and_rotate(q + h * q_stride, w->q_norm, rotation, c);
    for (int g = 0; g < c->kv_heads; g++) {
        float *k = q + c->heads * q_stride + g * D, *v = k + c->kv_heads * D;
        size_t page = page_offset(c, &batch->spans[token->span], token->position, g);
        norm_and_rotate(k, w->k_norm, rotation, c);
        for (int d = 0; d < D; d++) {
            w->keys[page + d * PAGE_TOKENS + slot] = to_f16(k[d]);
            w->values[page + slot * D + d] = to_f16(v[d]);
        }
    }
}

static void cpu_rotate_and_store(Backend *b, Rows qkv, const Attention *w) {
    Work job = {(Cpu *)b, qkv, .weights = w};
    pool_run(job.cpu->pool, qkv.count, rotate_task, &job);
}

static void attend_task(void *context, int task, int thread) {
    const Work *job = context;
    const Config *c = &job->cpu->backend.config;
    const Attention *w = job->weights;
    const int t = task / c->heads, h = task % c->heads, g = h / (c->heads / c->kv_heads), D = c->head_size;
    const Token *token = &job->cpu->batch->tokens[t];
    const Span *span = &job->cpu->batch->spans[token->span];
    const int n = token->position + 1;
    const float *q = row_of(job->in, t) + h * (c->gated_attention ? 2 * D : D);
    float *scores = reserve(&job->cpu->scratch[thread], sizeof(float) * ROUND_UP(n, 1024));
    for (int p = 0; p < n; p += LANES) {
        const uint16_t *keys = w->keys + page_offset(c, span, p, g) + p % PAGE_TOKENS;
        Vec sum = {0};
        for (int d = 0; d < D; d++) sum = multiply_add(splat(q[d]), load_f16(keys + d * PAGE_TOKENS), sum);
        store(scores + p, sum / sqrtf(D));
    }
    float total = sum_of_exponentials(scores, scores, n, largest(scores, n));
    for (int d = 0; d < D; d += LANES) {
        Vec sum = {0};
        for (int p = 0; p < n; p++)
            sum =
                multiply_add(splat(scores[p]),
                             load_f16(w->values + page_offset(c, span, p, g) + p % PAGE_TOKENS * D + d), sum);
        if (c->gated_attention) sum *= sigmoid(load_some(q + D + d, D - d, 0));
        store_some(row_of(job->out, t) + h * D + d, D - d, sum / total);
    }
}

static void cpu_attend(Backend *b, Rows out, Rows qkv, const Attention *w) {
    Work job = {(Cpu *)b, out, qkv, .weights = w};
    pool_run(job.cpu->pool, out.count * b->config.heads, attend_task, &job);
}

// ---- 7. DeltaNet ------------------------------------------------------------

static void convolve_task(void *context, int s, int thread) {
    const Work *job = context;
    const DeltaNet *w = job->weights;
    const Batch *batch = job->cpu->batch;
    const Span *span = &batch->spans[s];
    const int M = job->out.width, past = job->cpu->backend.config.conv_taps - 1;
    const size_t size = (size_t)past * M;
    float *window = reserve(&job->cpu->scratch[thread], (size + M) * sizeof(float));
    for (size_t i = 0; i < size; i++)
        window[i] = span->state == NO_SLOT ? 0 : w->windows[span->state * size + i];
    for (int t = span->first; t < span->first + span->count; t++) {
        memcpy(window + size, row_of(job->in, t), M * sizeof(float));
        for (int i = 0; i < M; i += LANES) {
            Vec sum = {0};
            for (int j = 0; j <= past; j++)
                sum = multiply_add(load_some(w->conv + j * M + i, M - i, 0),
                                   load_some(window + j * M + i, M - i, 0), sum);
            store_some(row_of(job->out, t) + i, M - i, silu(sum));
        }
        memmove(window, window + M, size * sizeof(float));
        if (batch->tokens[t].save != NO_SLOT)
            memcpy(w->windows + batch->tokens[t].save * size, window, size * sizeof(float));
    }
}

static void cpu_convolve(Backend *b, Rows mixed, Rows projected, const DeltaNet *w) {
    Work job = {(Cpu *)b, mixed, projected, .weights = w};
    pool_run(job.cpu->pool, job.cpu->batch->n_spans, convolve_task, &job);
}

static void delta_task(void *context, int task, int thread) {
    const Work *job = context;
    const Config *c = &job->cpu->backend.config;
    const DeltaNet *w = job->weights;
    const Batch *batch = job->cpu->batch;
    const int Hk = c->key_heads, Hv = c->value_heads, Dk = c->key_size, Dv = c->value_size, h = task % Hv;
    const Span *span = &batch->spans[task / Hv];
    const size_t size = (size_t)Dk * Dv;
    float *S = reserve(&job->cpu->scratch[thread], size * sizeof(float));
    for (size_t i = 0; i < size; i++)
        S[i] = span->state == NO_SLOT ? 0 : w->states[((size_t)span->state * Hv + h) * size + i];
    for (int t = span->first; t < span->first + span->count; t++) {
        const float *q = row_of(job->in, t) + h / (Hv / Hk) * Dk, *k = q + Hk * Dk,
                    *v = row_of(job->in, t) + 2 * Hk * Dk + h * Dv;
        const float *z = row_of(job->extra, t) + job->in.width, *a = z + Hv * Dv, *b = a + Hv;
        float dt = a[h] + w->dt_bias[h], beta = 1 / (1 + expf(-b[h]));
        float decay = expf(-expf(w->a_log[h]) * (dt > 20 ? dt : log1pf(expf(dt))));
        float k_scale = 1 / sqrtf(sum_of_squares(k, Dk) + 1e-6f),
              q_scale = 1 / sqrtf((sum_of_squares(q, Dk) + 1e-6f) * Dk);
        float *o = row_of(job->out, t) + h * Dv;
        for (int j = 0; j < Dv; j += LANES) {
            Vec recalled = {0}, sum = {0};
            for (int i = 0; i < Dk; i++)
                recalled = multiply_add(splat(k[i]), load_some(S + i * Dv + j, Dv - j, 0), recalled);
            Vec delta = (load_some(v + j, Dv - j, 0) - recalled * (decay * k_scale)) * (beta * k_scale);
            for (int i = 0; i < Dk; i++) {
                Vec s = multiply_add(splat(k[i]), delta, load_some(S + i * Dv + j, Dv - j, 0) * decay);
                store_some(S + i * Dv + j, Dv - j, s);
                sum = multiply_add(splat(q[i]), s, sum);
            }
            store_some(o + j, Dv - j, sum * q_scale);
        }
        rms_norm(o, o, w->norm, Dv, c->norm_epsilon);
        for (int j = 0; j < Dv; j += LANES)
            store_some(o + j, Dv - j,
                       load_some(o + j, Dv - j, 0) * silu(load_some(z + h * Dv + j, Dv - j, 0)));
        if (batch->tokens[t].save != NO_SLOT)
            memcpy(w->states + ((size_t)batch->tokens[t].save * Hv + h) * size, S, size * sizeof(float));
    }
}

static void cpu_delta_rule(Backend *b, Rows out, Rows mixed, Rows projected, const DeltaNet *w) {
    Work job = {(Cpu *)b, out, mixed, projected, .weights = w};
    pool_run(job.cpu->pool, job.cpu->batch->n_spans * b->config.value_heads, delta_task, &job);
}

// ---- 8. The backend ---------------------------------------------------------

static void cpu_memory(Backend *b, size_t *available, size_t *total) {
    (void)b;
    usable_memory(available, total);
}

static void cpu_write(Backend *b, void *to, const void *host, size_t bytes) {
    (void)b;
    memcpy(to, host, bytes);
}

static bool cpu_read(Backend *b, void *host, const void *from, size_t bytes) {
    cpu_write(b, host, from, bytes);
    return true;
}

static bool cpu_run(Backend *b, Summary *out, const Batch *batch, void (*pass)(void *), void *context,
                    Error *error) {
    (void)error;
    Cpu *cpu = (Cpu *)b;
    cpu->batch = batch, cpu->summaries = out;
    pass(context);
    return true;
}

static void cpu_close(Backend *b) {
    Cpu *cpu = (Cpu *)b;
    for (int i = 0; i < cpu->mappings.count; i++)
        munmap(cpu->mappings.items[i].data, cpu->mappings.items[i].bytes);
    for (int i = 0; i < pool_size(cpu->pool); i++) free(cpu->scratch[i].data);
    free(cpu->floats.data), free(cpu->groups.data), free(cpu->hidden.data), free(cpu->results.data);
    pool_close(cpu->pool);
    free(cpu->mappings.items), free(cpu->scratch), free(cpu);
}

Backend *cpu_open(const Config *config, const Limits *limits, int threads) {
    (void)limits;
    Cpu *cpu = allocate(1, sizeof *cpu);
    cpu->pool = pool_open(threads > 0 ? threads : usable_cores());
    cpu->scratch = allocate(pool_size(cpu->pool), sizeof(Buffer));
    cpu->backend = (Backend){
        .config = *config,
        .input_type = F32,
        .close = cpu_close,
        .memory = cpu_memory,
        .allocate = cpu_allocate,
        .write = cpu_write,
        .read = cpu_read,
        .load = cpu_load,
        .run = cpu_run,
        .embed = cpu_embed,
        .norm = cpu_norm,
        .matmul = cpu_matmul,
        .matmul_add = cpu_matmul_add,
        .matmul_gated = cpu_matmul_gated,
        .rotate_and_store = cpu_rotate_and_store,
        .attend = cpu_attend,
        .convolve = cpu_convolve,
        .delta_rule = cpu_delta_rule,
        .experts = cpu_experts,
        .summarize = cpu_summarize,
    };
    snprintf(cpu->backend.name, sizeof cpu->backend.name, "CPU (%s, %d thread%s)", SIMD_NAME,
             pool_size(cpu->pool), pool_size(cpu->pool) > 1 ? "s" : "");
    return &cpu->backend;
}

// ---- 9. The machine's limits ------------------------------------------------

enum { PROBE_TASKS = 512, PROBE_BYTES = 1 << 20, PROBE_STEPS = 1 << 15, PROBE_CHAINS = 12 };

static void fill_task(void *memory, int i, int thread) {
    (void)thread;
    memset((char *)memory + (size_t)i * PROBE_BYTES, 1, PROBE_BYTES);
}

static void read_task(void *memory, int i, int thread) {
    (void)thread;
    char *data = (char *)memory + (size_t)i * PROBE_BYTES;
    Vec sum[4] = {0};
    for (size_t at = 0; at < PROBE_BYTES / 4; at += sizeof(Vec))
        UNROLL for (size_t s = 0; s < 4; s++) sum[s] += load(data + s * PROBE_BYTES / 4 + at);
    store(data, sum[0] + sum[1] + sum[2] + sum[3]);
}

static void arithmetic_task(void *memory, int i, int thread) {
    (void)thread;
    Vec *data = (Vec *)((char *)memory + (size_t)i * PROBE_BYTES), chain[PROBE_CHAINS];
    UNROLL for (int j = 0; j < PROBE_CHAINS; j++) chain[j] = data[j];
    for (int step = 0; step < PROBE_STEPS; step++)
        UNROLL for (int j = 0; j < PROBE_CHAINS; j++) chain[j] =
            multiply_add(chain[j], splat(0.5f), splat(1));
    UNROLL for (int j = 0; j < PROBE_CHAINS; j++) data[j] = chain[j];
}

static double best_seconds(Pool *pool, Task *task, void *memory) {
    double best = INFINITY;
    for (int round = 0; round < 8; round++) {
        double start = clock_seconds();
        pool_run(pool, PROBE_TASKS, task, memory);
        best = fmin(best, clock_seconds() - start);
    }
    return best;
}

void cpu_measure(int threads, double *bytes_per_second, double *flops) {
    Backend *b = cpu_open(&(Config){0}, &(Limits){0}, threads);
    Pool *pool = ((Cpu *)b)->pool;
    const size_t bytes = (size_t)PROBE_TASKS * PROBE_BYTES;
    void *memory = cpu_allocate(b, bytes);
    *bytes_per_second = *flops = 0;
    if (memory) {
        madvise(memory, bytes, MADV_HUGEPAGE);
        pool_run(pool, PROBE_TASKS, fill_task, memory);
        *bytes_per_second = (double)bytes / best_seconds(pool, read_task, memory);
        *flops = 2.0 * LANES * PROBE_CHAINS * PROBE_STEPS * PROBE_TASKS /
                 best_seconds(pool, arithmetic_task, memory);
    }
    cpu_close(b);
}
