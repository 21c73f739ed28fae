/* cpu.c: the operations of the forward pass, made fast on a CPU.
 *
 * run.c has each operation as plain loops; read it first. This file computes the same things with vectors
 * (SIMD, from lib/simd.h) and threads (the pool of lib/threads.h). core.h has the letters of the shapes.
 *
 * Two limits decide its speed. Decode multiplies each matrix by one vector (GEMV): it reads each weight once
 * and does little with it, so it is bound by memory. Prefill multiplies by a matrix of many tokens (GEMM),
 * and is bound by arithmetic. The same kernels serve both. Each computes a tile of outputs in registers, and
 * the tile is as many tokens wide as there are tokens to hand.
 *
 * The same-bits rule: float additions give other bits in another order. So here the order of the roundings
 * that lead to an output depends only on the model and the token's position. Tiles, tasks and threads choose
 * nothing but which outputs are computed together. A request therefore gets the same logits whatever shares
 * its batch, however its prompt is chunked, and on any number of threads.
 *
 * The file is compiled once for each instruction set, and load/simd_sets.c chooses among the copies. The rule
 * holds within each.
 *
 *   1. Memory and tasks
 *   2. Rows               RMSNorm, softmax, the best few
 *   3. Weights            widening, scales, int8 and its Hadamard rotation
 *   4. Register tiles     the inner loops of a matrix product
 *   5. Packed weights     four bits and their kin: laying out, unpacking, tiles
 *   6. Matrix products    packing, panels, threads
 *   7. Experts            a grouped GEMM
 *   8. Attention          the paged KV cache, online softmax
 *   9. DeltaNet
 *  10. Latent attention   and its indexer
 *  11. The backend */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "core.h"
#include "lib/account.h"
#include "lib/simd.h"
#include "lib/threads.h"

// ---- 1. Memory and tasks ----------------------------------------------------
// An operation is cut into tasks, which the pool hands to its threads. No two tasks add to the same output,
// so they need no locks, and it cannot matter which thread ran which.

#define ROUND_UP(n, unit) (CEIL_DIV(n, unit) * (unit))

enum {
    LINE_BYTES = 64,  // a cache line, the unit in which memory is read
    LINE_FLOATS = LINE_BYTES / 4,
    PREFETCH_BYTES = 512,  // how far ahead of its use a weight is fetched
    READ_STREAMS = 8,      // a core reads memory fastest from about so many places at once
    TWO_VECTORS = 2 * LANES,
    FOUR_VECTORS = 4 * LANES,  // the values that one vector of FP8 widens to
};

// Asks for a line ahead of its use, into the first-level cache or only the second. A bad address is harmless.
#define PREFETCH_L1(address) __builtin_prefetch(address)
#define PREFETCH_L2(address) __builtin_prefetch(address, 0, 2)

typedef struct {
    void *data;
    size_t bytes;
} Buffer;

typedef struct {
    Backend backend;
    Pool *pool;
    ARRAY(Buffer) mappings;  // all that cpu_allocate has given
    const Batch *batch;      // of the step that is running
    Summary *summaries;
    Buffer quantized, rounded, paired, routed, hidden, partials;  // temporary values that the threads share
    Buffer *scratch;                                              // and each thread's own
} Cpu;

typedef struct {  // the arguments of an operation, for its tasks
    Cpu *cpu;
    Rows out, in;
    Rows second;          // input, where there are two
    const void *weights;  // a Norm, a Matrix, an Attention, a DeltaNet or a Latent
    Pick pick;
    float factor, cap;  // of `scale`
} Operands;

static float *row_of(Rows rows, int i) { return (float *)rows.data + (size_t)i * rows.width; }

// Room for temporary values, which starts on a cache line. What the buffer held may be lost.
static void *reserve(Buffer *buffer, size_t bytes) {
    size_t needed = bytes + LINE_BYTES;
    if (needed > buffer->bytes) {
        void *data = calloc(needed, 1);  // it outlives the step, and so belongs to no account
        if (!data) out_of_memory();
        free(buffer->data);
        *buffer = (Buffer){.data = data, .bytes = needed};
    }

    size_t to_next_line = -(uintptr_t)buffer->data % LINE_BYTES;
    return (char *)buffer->data + to_next_line;
}

// Takes only addresses. The system supplies each page of memory, as zeros, when it is first touched.
static void *cpu_allocate(Backend *b, size_t bytes) {
    if (bytes > SIZE_MAX / 2) return NULL;
    bytes += TWO_VECTORS * sizeof(uint16_t);  // attention reads two at a time, past the end of an odd head

    // The list grows first, so that no mapping is ever missing from it.
    Cpu *cpu = (Cpu *)b;
    if (cpu->mappings.count == cpu->mappings.room) RESERVE(&cpu->mappings, 2 * cpu->mappings.room + 16);

    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (data == MAP_FAILED) return NULL;

    advise_huge_pages(data, bytes, false);  // or one token would take megabytes of each layer's KV cache
    PUSH(&cpu->mappings, (Buffer){.data = data, .bytes = bytes});
    return data;
}

// A tile's sums stay in registers only if its size is a constant. This compiles `call` once for each value of
// the constant N up to TILE_TOKENS, and runs the one where N is n.
#define WITH_CONSTANT_N(n, call) \
    do {                         \
        IF_N(1, n, call);        \
        IF_N(2, n, call);        \
        IF_N(3, n, call);        \
        IF_N(4, n, call);        \
        IF_N(5, n, call);        \
        IF_N(6, n, call);        \
        IF_N(7, n, call);        \
        IF_N(8, n, call);        \
    } while (0)
#define IF_N(value, n, call)                        \
    if ((value) <= TILE_TOKENS && (n) == (value)) { \
        enum { N = (value) };                       \
        (call);                                     \
    }

// ---- 2. Rows ----------------------------------------------------------------
// Each of these reduces a row to a number or a few. Beside the matrices they cost little, since the row is
// in the cache. Lane i of a vector gathers the values i, i + LANES, ... and the lanes are combined at the
// end. A row is never split between tasks, so its sums have one order.

static float sum_of_squares(const float *x, int n) {
    Vec sum = {0};
    for (int i = 0; i < n; i += LANES) {
        Vec v = load_some(x + i, n - i, 0);
        sum = multiply_add(v, v, sum);
    }
    return sum_lanes(sum);
}

// out[i] = weight[i] x[i] / sqrt(mean(x^2) + epsilon)
static void rms_norm(float *out, const float *x, int n, const Norm *w) {
    const float *weight = w->weight;
    float scale = 1 / sqrtf(sum_of_squares(x, n) / n + w->epsilon);
    for (int i = 0; i < n; i++) out[i] = x[i] * scale * weight[i];
}

static float largest(const float *x, int n) {
    Vec top = splat(-INFINITY);
    for (int i = 0; i < n; i += LANES) top = larger(top, load_some(x + i, n - i, -INFINITY));
    return largest_lane(top);
}

// A softmax's denominator: the sum of exp(x - top), where `top` is the largest x, lest exp overflow.
// The terms go to `out`, unless it is NULL.
static float sum_of_exponentials(float *out, const float *x, int n, float top) {
    Vec sum = {0};
    for (int i = 0; i < n; i += LANES) {
        Vec term = exponential(load_some(x + i, n - i, -INFINITY) - top);
        if (out) store_some(out + i, n - i, term);
        sum += term;
    }
    return sum_lanes(sum);
}

// The k largest of n values, by insertion. Among equals the lower index is first. A NaN counts as -infinity.
static void find_best(Candidate *best, int k, const float *x, int n) {
    for (int i = 0; i < k; i++) best[i] = (Candidate){.id = -1, .value = -INFINITY};

    for (int id = 0; id < n; id++) {
        // Once the list is full, nearly every value fails this one comparison.
        if (id >= k && !(x[id] > best[k - 1].value)) continue;

        // Start in the last place, and pass each one that is smaller.
        Candidate next = {.id = id, .value = isnan(x[id]) ? -INFINITY : x[id]};
        int place = MIN(id, k - 1);
        while (place > 0 && best[place - 1].value < next.value) {
            best[place] = best[place - 1];
            place--;
        }
        best[place] = next;
    }
}

static void norm_task(void *context, int i, int thread) {
    (void)thread;
    const Operands *op = context;
    const Batch *batch = op->cpu->batch;

    int from = i;
    if (op->pick == OUTPUT_ROWS) {
        from = batch->outputs[i];
    } else if (op->pick == SOURCE_ROWS) {
        from = batch->sources[i];
    }
    rms_norm(row_of(op->out, i), row_of(op->in, from), op->in.width, op->weights);
}

static void cpu_norm(Backend *b, Rows out, Rows x, const Norm *w, Pick pick) {
    Operands op = {.cpu = (Cpu *)b, .out = out, .in = x, .weights = w, .pick = pick};
    pool_run(op.cpu->pool, out.count, norm_task, &op);
}

static void add_norm_task(void *context, int t, int thread) {
    const Operands *op = context;
    const int n = op->out.width;
    float *normed = reserve(&op->cpu->scratch[thread], n * sizeof(float));
    rms_norm(normed, row_of(op->in, t), n, op->weights);

    float *x = row_of(op->out, t);
    for (int c = 0; c < n; c++) x[c] += normed[c];
}

static void cpu_add_norm(Backend *b, Rows x, Rows in, const Norm *w) {
    Operands op = {.cpu = (Cpu *)b, .out = x, .in = in, .weights = w};
    pool_run(op.cpu->pool, x.count, add_norm_task, &op);
}

static void scale_task(void *context, int t, int thread) {
    (void)thread;
    const Operands *op = context;
    float *x = row_of(op->out, t);
    const int n = op->out.width;
    for (int c = 0; c < n; c += LANES) {
        Vec v = load_some(x + c, n - c, 0) * op->factor;
        if (op->cap) v = (sigmoid(v * (2 / op->cap)) * 2 - 1) * op->cap;  // tanh(y) = 2 sigmoid(2 y) - 1
        store_some(x + c, n - c, v);
    }
}

static void cpu_scale(Backend *b, Rows x, float factor, float cap) {
    Operands op = {.cpu = (Cpu *)b, .out = x, .factor = factor, .cap = cap};
    pool_run(op.cpu->pool, x.count, scale_task, &op);
}

static void cpu_clear(Backend *b, Rows x) {
    (void)b;
    memset(x.data, 0, sizeof(float) * x.count * x.width);
}

// The sum of exp((x - top) / temperature). A float that holds the top's 1 would lose the tiny terms, of which
// there are many. So floats sum short stretches, and a double sums those.
static float total_weight(const float *x, int n, float top, float temperature) {
    enum { STRETCH = 32 * LANES };
    const float scale = 1 / temperature;
    double total = 0;
    for (int first = 0; first < n; first += STRETCH) {
        Vec sum = {0};
        for (int i = first; i < MIN(first + STRETCH, n); i += LANES)
            sum += exponential((load_some(x + i, n - i, -INFINITY) - top) * scale);
        total += sum_lanes(sum);
    }
    return (float)total;
}

static void summary_task(void *context, int i, int thread) {
    (void)thread;
    const Operands *op = context;
    const float *logits = row_of(op->in, i);  // (V)
    const int V = op->in.width;
    Summary *summary = &op->cpu->summaries[i];

    find_best(summary->best, N_BEST, logits, V);
    float top = summary->best[0].value;
    summary->total_weight = total_weight(logits, V, top, 1);
    summary->log_sum = top + logf(summary->total_weight);

    const float *temperatures = op->cpu->batch->temperatures;
    if (temperatures && temperatures[i] != 1)
        summary->total_weight = total_weight(logits, V, top, temperatures[i]);
}

static void cpu_summarize(Backend *b, Rows logits) {
    Operands op = {.cpu = (Cpu *)b, .in = logits};
    pool_run(op.cpu->pool, logits.count, summary_task, &op);
}

// ---- 3. Weights -------------------------------------------------------------
// Decode takes as long as its weights take to read, so they are kept in few bytes. Float weights stay in the
// checkpoint's file as they are, and are widened to float32 as they are used. Widening is exact.
//
// Int8 weights are made at load, and their inputs are rounded to int8 too, so that one instruction does four
// products in each lane. Both have a scale for each GROUP of columns. One outlier would take all of a group's
// precision, so weights and inputs first undergo the same Hadamard rotation, which spreads it over the group.
// Each token's row is rounded on its own, in the same way for any batch, which keeps the same-bits rule.

enum { GROUP = 128, GROUP_VECTORS = GROUP / LANES, QUADS = GROUP / 4 };  // a quad is four int8 in one int32

typedef struct {  // GROUP values of one row
    int32_t quads[QUADS];
    float scale;
    int32_t offset;  // cancels what QUAD_OFFSET adds to a dot product with these
} Int8Group;

// Int8 weights are packed in the order that the kernel reads them: (strips, groups) of these.
typedef struct {  // GROUP columns of a strip of LANES rows. Each lane is a row
    Ints quads[QUADS];
    Vec scales;
} WeightGroup;

// Vector number `part` of the values at `from`.
//
// FP8 widens fastest to a fraction of its value, and deinterleaved: of each two vectors, the first has the
// even columns and the second the odd ones. A product need not put that right. It deinterleaves its inputs to
// match, and multiplies both them and its sums by FP8_GAIN.
INLINE Vec load_part(const char *from, int part, Type type) {
    if (type == FP8) return load_fp8(from, part);

    from += part * LANES * type_size(type);
    if (type == BF16) return load_bf16(from);
    if (type == F16) return load_f16(from);
    return load(from);
}

// A set with BF16 instructions multiplies BF16 and FP8 weights without widening them to float32. Each lane
// then holds a pair of BF16, and the inputs are rounded to BF16 too, as they were in the model's training.
INLINE bool is_paired(Type type) { return HAS_PAIRS && (type == BF16 || type == FP8); }

INLINE Vec load_pairs(const char *from, int part, Type type) {
    return type == FP8 ? load_fp8_pairs(from, part) : load(from + part * sizeof(Vec));
}

static size_t row_bytes(const Matrix *w) { return w->cols * type_size(w->type); }

static float scale_at(const Matrix *w, int row, int column) {
    const size_t blocks_across = CEIL_DIV(w->cols, w->block_cols);
    return w->scales[row / w->block_rows * blocks_across + column / w->block_cols];
}

// The first column after this one that has another scale.
INLINE int end_of_block(const Matrix *w, int column) { return ROUND_UP(column + 1, w->block_cols); }

// Gives widened FP8 its true size and order.
static void restore_fp8(float *x, int n) {
    const float gain = FP8_GAIN * FP8_GAIN;
    for (int c = 0; c < n; c += TWO_VECTORS) {
        const Vec even = load(x + c) * gain;
        const Vec odd = load(x + c + LANES) * gain;
        for (int i = 0; i < LANES; i++) {
            x[c + 2 * i] = even[i];
            x[c + 2 * i + 1] = odd[i];
        }
    }
}

// Columns [start, start + n) of a row, as load_part or load_pairs gives them; then zeros up to a multiple of
// FOUR_VECTORS.
static void widen(float *out, const Matrix *w, int row, int start, int n, bool to_pairs) {
    const Type type = w->type;
    const size_t size = type_size(type);
    const size_t ahead = 4 * row_bytes(w);  // rows are widened in order, so fetch the fourth from this one
    const char *from = (const char *)w->data + row * row_bytes(w) + start * size;
    char padded[FOUR_VECTORS * sizeof(float)];

    for (int c = 0; c < n; c += FOUR_VECTORS) {
        for (size_t i = 0; i < FOUR_VECTORS * size; i += LINE_BYTES) PREFETCH_L2(from + i + ahead);

        // The row's end may be the file's, so its last few values are read from a copy.
        if (n - c < FOUR_VECTORS) {
            memset(padded, 0, sizeof padded);
            memcpy(padded, from, (n - c) * size);
            from = padded;
        }

        Vec parts[4];
        if (HAS_PAIRS && to_pairs) {
            UNROLL for (int i = 0; i < 2; i++) parts[i] = load_pairs(from, i, type);
            UNROLL for (int i = 0; i < 2; i++) store(out + c / 2 + i * LANES, parts[i]);
        } else {
            UNROLL for (int i = 0; i < 4; i++) parts[i] = load_part(from, i, type);
            UNROLL for (int i = 0; i < 4; i++) store(out + c + i * LANES, parts[i]);
        }
        from += FOUR_VECTORS * size;
    }
}

// The true values of those columns.
static void dequantize(float *out, const Matrix *w, int row, int start, int n) {
    widen(out, w, row, start, n, false);
    if (w->type == FP8) restore_fp8(out, n);
    if (!w->scales) return;

    // Scale them, a block's columns at a time.
    int c = 0;
    while (c < n) {
        const float scale = scale_at(w, row, start + c);
        const int end = MIN(n, end_of_block(w, start + c) - start);
        for (; c < end; c++) out[c] *= scale;
    }
}

// The Hadamard rotation of GROUP values. It keeps dot products, and is its own inverse. Each of its
// log2(GROUP) rounds puts the sums of neighbours in the first half, and their differences in the second.
INLINE void hadamard(Vec x[GROUP_VECTORS]) {
    enum { HALF = GROUP_VECTORS / 2 };
    UNROLL for (int round = 0; round < LOG2(GROUP); round++) {
        Vec next[GROUP_VECTORS];
        UNROLL for (int i = 0; i < HALF; i++) {
            Vec even = every_other(x[2 * i], x[2 * i + 1], EVEN_LANES);
            Vec odd = every_other(x[2 * i], x[2 * i + 1], ODD_LANES);
            next[i] = even + odd;
            next[HALF + i] = even - odd;
        }
        UNROLL for (int i = 0; i < GROUP_VECTORS; i++) x[i] = next[i];
    }

    // Each round made the vector longer by sqrt(2).
    UNROLL for (int i = 0; i < GROUP_VECTORS; i++) x[i] *= 1 / sqrtf(GROUP);
}

// The groups of the strip that holds this row of an int8 matrix.
static const WeightGroup *strip_of(const Matrix *w, int row) {
    return (const WeightGroup *)w->data + (size_t)(row / LANES) * CEIL_DIV(w->cols, GROUP);
}

// A row's true values, in `buffer`.
static const float *unpack_row(Buffer *buffer, const Matrix *w, int row) {
    float *out = reserve(buffer, ROUND_UP(w->cols, GROUP) * sizeof(float));
    if (w->type != INT8) {
        dequantize(out, w, row, 0, w->cols);
        return out;
    }

    // Pick the row's lane out of its strip.
    const int lane = row % LANES;
    for (int c = 0; c < ROUND_UP(w->cols, GROUP); c++) {
        const WeightGroup *group = strip_of(w, row) + c / GROUP;
        int32_t quad = group->quads[c % GROUP / 4][lane];
        int byte = quad >> (c % 4 * 8);
        out[c] = (int8_t)(byte ^ QUAD_OFFSET) * group->scales[lane];
    }

    // A second rotation undoes the first.
    for (int c = 0; c < w->cols; c += GROUP) hadamard((Vec *)(out + c));
    return out;
}

// Rotates the first GROUP of n values, and rounds them to int8.
static void quantize(Int8Group *out, const float *from, int n) {
    Vec x[GROUP_VECTORS];
    UNROLL for (int i = 0; i < GROUP_VECTORS; i++) x[i] = load_some(from + i * LANES, n - i * LANES, 0);
    hadamard(x);

    // The largest magnitude becomes 127. The rotation spreads a NaN to all, and it lives on in the scale.
    Vec top = {0};
    UNROLL for (int i = 0; i < GROUP_VECTORS; i++) top = larger(larger(x[i], -x[i]), top);
    const float scale = largest_lane(top) / 127;
    const float inverse = isnormal(scale) ? 1 / scale : 0;

    // Adding ROUNDER leaves each one's integer in the float's lowest byte.
    int32_t rounded[GROUP];
    UNROLL for (int i = 0; i < GROUP_VECTORS; i++) store(rounded + i * LANES, x[i] * inverse + ROUNDER);

    int8_t *bytes = (int8_t *)out->quads;
    int32_t sum = 0;
    for (int i = 0; i < GROUP; i++) {
        bytes[i] = (int8_t)rounded[i];
        sum += (int8_t)rounded[i];
    }
    out->scale = scale;
    out->offset = -QUAD_OFFSET * sum;
}

// Quantizes LANES rows of a matrix, and packs each into its lane of a strip.
static void quantize_strip_task(void *context, int strip, int thread) {
    const Operands *op = context;
    const Matrix *w = op->weights;
    const int n_groups = CEIL_DIV(w->cols, GROUP);
    const uint32_t offsets = QUAD_OFFSET * 0x01010101u;  // in each byte, flipping the top bit adds 128
    WeightGroup *out = (WeightGroup *)op->out.data + (size_t)strip * n_groups;

    for (int lane = 0; lane < MIN(LANES, w->rows - strip * LANES); lane++) {
        const float *row = unpack_row(&op->cpu->scratch[thread], w, strip * LANES + lane);
        for (int g = 0; g < n_groups; g++) {
            Int8Group group;
            quantize(&group, row + g * GROUP, w->cols - g * GROUP);
            for (int i = 0; i < QUADS; i++) out[g].quads[i][lane] = group.quads[i] ^ offsets;
            out[g].scales[lane] = group.scale;
        }
    }
}

// Every step reads all of a copy of weights, so huge pages save it many lookups of addresses.
static void *allocate_weights(Backend *b, size_t bytes, Error *error) {
    void *copy = cpu_allocate(b, bytes);
    if (copy) {
        advise_huge_pages(copy, bytes, true);
    } else {
        error_set(error, "out of memory for %zu bytes of weights", bytes);
    }
    return copy;
}

static bool load_as_int8(Backend *b, Matrix *w, Error *error) {
    const int strips = CEIL_DIV(w->rows, LANES);
    void *packed =
        allocate_weights(b, (size_t)strips * CEIL_DIV(w->cols, GROUP) * sizeof(WeightGroup), error);
    if (!packed) return false;

    Operands op = {.cpu = (Cpu *)b, .out.data = packed, .weights = w};
    pool_run(op.cpu->pool, strips, quantize_strip_task, &op);

    w->type = INT8;
    w->block_rows = 1;
    w->block_cols = GROUP;
    w->data = packed;
    w->scales = NULL;  // they are in the groups
    return true;
}

// ---- 4. Register tiles ------------------------------------------------------
// In plain C, a product of float weights is this, with `lanes` a vector:
//
//     for each token t, row r and STRETCH of columns:
//         lanes = 0
//         for each column c of the stretch: lanes[c % LANES] += w[r][c] * x[t][c]
//         sums[t][r] += the sum of the lanes
//
// That loads two vectors for each multiplication, and the loads set its pace. A register tile does R rows and
// N tokens at once, with all R N sums in registers, and loads R + N vectors for R N multiplications. So a
// wide tile is bound by arithmetic. With N = 1 the same code is a GEMV, bound by memory. Each sum still grows
// in the order above, so no output can tell which tile computed it.

enum {
    STRETCH = 1024,                   // columns. A tile's inputs for so many stay in the first-level cache
    PITCH = STRETCH + LINE_FLOATS,    // between packed rows. At a power of two they would evict each other
    PANEL_ROWS = 128,                 // the most in a task. A stretch of them stays in the second-level cache
    SUMS_WIDTH = PANEL_ROWS + LANES,  // of sums[t], with room for a last tile that overhangs
    TILE_TOKENS = REGISTERS / 4,      // the largest N
    TILE_ROWS = REGISTERS / 4,        // the largest R
};

// Pairs take half the room, so twice as many columns make a stretch.
INLINE int stretch_of(bool paired) { return paired ? 2 * STRETCH : STRETCH; }

typedef struct {  // the float weights that tiles read: as stored, or packed as F32 or as pairs of BF16
    Type type;
    bool is_packed;
    const char *data;
    int rows, cols;  // cols is a multiple of FOUR_VECTORS
    size_t stride;   // bytes from one row to the next
} TileWeights;

typedef struct {  // the rows of x that a tile reads
    const float *x;
    size_t stride;
    const float *next;  // those of the tile after it, to fetch meanwhile
    size_t next_stride;
} TileInputs;

// One tile: sums[t][r * step] += the dot product of w[r] and x[t], over columns [start, end)
INLINE void float_tile(float *sums, int step, const char *const *w, TileInputs in, size_t start, size_t end,
                       Type type, int R, int N) {
    const int size = type_size(type);
    const bool paired = is_paired(type);
    const int in_lane = paired ? 2 : 1;               // values
    const int parts = type == FP8 ? 4 / in_lane : 1;  // the vectors that one load widens to
    Vec lanes[REGISTERS];                             // (N, R)
    Vec weights[TILE_ROWS];                           // (R)
    UNROLL for (int i = 0; i < N * R; i++) lanes[i] = splat(0);

    for (size_t c = start; c < end; c += parts * LANES * in_lane) {
        // Narrow weights come straight from memory. Packed ones, which are F32, are in the cache.
        // A wide tile of pairs has few rows to keep memory busy with, so it fetches from further ahead.
        if (paired && N > 1) {
            UNROLL for (int r = 0; r < R; r++) PREFETCH_L2(w[r] + c * size + 6 * PREFETCH_BYTES);
        } else if (type != F32) {
            UNROLL for (int r = 0; r < R; r++) PREFETCH_L1(w[r] + c * size + PREFETCH_BYTES);
        }

        UNROLL for (int part = 0; part < parts; part++) {
            // Load a vector of each row...
            UNROLL for (int r = 0; r < R; r++) {
                weights[r] = (paired ? load_pairs : load_part)(w[r] + c * size, part, type);
                KEEP_IN_REGISTER(weights[r]);
            }

            // ...and multiply them all by a vector of each token.
            UNROLL for (int t = 0; t < N; t++) {
                Vec input = load(in.x + t * in.stride + c / in_lane + part * LANES);
                Vec *sum = lanes + t * R;
                KEEP_IN_REGISTER(input);
                UNROLL for (int r = 0; r < R; r++) {
                    const Vec weight = weights[r];
                    sum[r] = paired ? dot_pairs(sum[r], weight, input) : multiply_add(weight, input, sum[r]);
                }
            }
        }
    }

    // Add up the lanes of each vector, and add that to its output.
    float totals[REGISTERS];  // (N, R)
    sum_each(lanes, N * R);
    UNROLL for (int i = 0; i < N * R; i += LANES) store(totals + i, lanes[i / LANES]);
    UNROLL for (int i = 0; i < N * R; i++) {
        const int t = i / R;
        const int r = i % R;
        sums[t * SUMS_WIDTH + r * step] += totals[i];
    }
}

// R for N tokens: as many rows as leave registers for their weights and an input, beside the R N sums.
INLINE int float_tile_rows(Type type, int N) {
    if (N == 1) return type == FP8 && HAS_PAIRS ? TILE_ROWS - 2 : TILE_ROWS;  // its tables need registers
    const int rows = N <= TILE_TOKENS / 2 ? 4 : 3;
    const bool crowded = type == FP8 && (REGISTERS < 32 || HAS_PAIRS);  // widening it takes registers too
    return crowded ? rows - 1 : rows;
}

// All the rows, against N tokens. A tile's rows lie `step` apart, so each runs on into a row of the next
// tile. Memory then sees R long streams, which it serves faster than many short ones.
INLINE void float_tiles(float *sums, TileWeights weights, TileInputs in, Type type, int N) {
    const int R = float_tile_rows(type, N);
    const int step = CEIL_DIV(weights.rows, R);
    const int last = weights.rows - 1;
    const bool is_packed = (type == F32 || is_paired(type)) && weights.is_packed;
    const int stretch = stretch_of(is_paired(type));
    const int input_width = is_paired(type) ? weights.cols / 2 : weights.cols;
    const int share = is_packed ? ROUND_UP(CEIL_DIV(input_width, step), LINE_FLOATS) : 0;

    for (int i = 0; i < step; i++) {
        // A tile that overhangs the end repeats the last row. Nothing reads those sums.
        const char *w[TILE_ROWS];
        UNROLL for (int r = 0; r < R; r++) w[r] = weights.data + MIN(i + r * step, last) * weights.stride;

        // Packed weights are in the cache, but the next inputs may not be. Each tile fetches a share of them.
        for (int c = i * share; c < MIN((i + 1) * share, input_width); c += LINE_FLOATS) {
            UNROLL for (int t = 0; t < N; t++) PREFETCH_L2(in.next + t * in.next_stride + c);
        }

        for (int c = 0; c < weights.cols; c += stretch)
            float_tile(sums + i, step, w, in, c, MIN(c + stretch, weights.cols), type, R, N);
    }
}

// Chooses the copy of float_tiles that was compiled for this type and this many tokens.
static void float_kernel(float *sums, TileWeights w, TileInputs in, int n_tokens) {
    if (w.type == F32) WITH_CONSTANT_N(n_tokens, float_tiles(sums, w, in, F32, N));
    if (w.type == F16) WITH_CONSTANT_N(n_tokens, float_tiles(sums, w, in, F16, N));
    if (w.type == BF16) WITH_CONSTANT_N(n_tokens, float_tiles(sums, w, in, BF16, N));
    if (w.type == FP8) WITH_CONSTANT_N(n_tokens, float_tiles(sums, w, in, FP8, N));
}

#ifdef SIMD_OCTETS
// dots (N, R) += n quads of R strips, times those of N tokens, for an even N and n. Integer sums are exact,
// so they are the same as by dot_quads. Strips lie `w_stride` bytes apart, and tokens `x_stride`.
INLINE void multiply_octets(Ints *dots, const Ints *w, size_t w_stride, const int32_t *x, size_t x_stride,
                            int n, int R, int N) {
    w_stride /= sizeof *w;
    x_stride /= sizeof *x;
    UNROLL for (int t = 0; t < N; t += 2) {
        UNROLL for (int i = t * R; i < t * R + R; i++) swap_halves(&dots[i], &dots[i + R]);
    }

    DO_NOT_UNROLL for (int q = 0; q < n; q += 2) {
        UNROLL for (int r = 0; r < R; r++) {
            const Ints *weights = w + r * w_stride + q;
            UNROLL for (int t = 0; t < N; t += 2) {
                const int32_t *input = x + t * x_stride + q;
                dot_octets(&dots[t * R + r], &dots[t * R + R + r], weights, input, input + x_stride);
            }
        }
    }

    UNROLL for (int t = 0; t < N; t += 2) {
        UNROLL for (int i = t * R; i < t * R + R; i++) swap_halves(&dots[i], &dots[i + R]);
    }
}
#define BY_OCTETS(N) ((N) >= 4 && (N) % 2 == 0)
#else
#define BY_OCTETS(N) false
#define multiply_octets(...) (void)0
#endif

// One tile of int8, group by group: sums[t][r] += (the integer dot product) * both its scales.
//
// It is R strips by N tokens. Each of those is `stride` groups long, of which it does n. Each lane is a row,
// so no sum crosses lanes. Integer sums are exact, so only the order of the groups matters to the bits.
INLINE void int8_tile(float *sums, const WeightGroup *w, const Int8Group *x, size_t stride, int n, int R,
                      int N) {
    for (int g = 0; g < n; g++) {
        Ints dots[REGISTERS];        // (N, R)
        Ints weights[READ_STREAMS];  // (R)
        UNROLL for (int i = 0; i < N * R; i++) dots[i] = splat_int(x[i / R * stride].offset);

        // An Arm core with i8mm has a faster way for a wide tile.
        const bool by_octets = BY_OCTETS(N);
        if (by_octets)
            multiply_octets(dots, w->quads, stride * sizeof *w, x->quads, stride * sizeof *x, QUADS, R, N);

        const int end = by_octets ? 0 : QUADS;
        DO_NOT_UNROLL for (int q = 0; q < end; q++) {
            // Load four columns of each strip...
            UNROLL for (int r = 0; r < R; r++) {
                weights[r] = w[r * stride].quads[q];
                KEEP_IN_REGISTER(weights[r]);
                PREFETCH_L1((const char *)&w[r * stride].quads[q] + PREFETCH_BYTES);
            }

            // ...and multiply all their rows by those columns of each token.
            UNROLL for (int t = 0; t < N; t++) {
                Ints input = splat_int(x[t * stride].quads[q]);
                Ints *dot = dots + t * R;
                UNROLL for (int r = 0; r < R; r++) dot[r] = dot_quads(dot[r], weights[r], input);
            }
        }

        // Scale the integers, and add them to the floats.
        UNROLL for (int i = 0; i < N * R; i++) {
            const int t = i / R;
            const int r = i % R;
            float *sum = sums + t * SUMS_WIDTH + r * LANES;
            const Vec scales = w[r * stride].scales * x[t * stride].scale;
            store(sum, multiply_add(__builtin_convertvector(dots[i], Vec), scales, load(sum)));
        }

        // On to the next group of each strip and token.
        w++;
        x++;
    }
}

// R for N tokens: the strips whose sums the registers hold. One token is bound by memory instead.
INLINE int int8_tile_strips(int N) {
    if (N == 1) return READ_STREAMS;
    if (N == 2) return TILE_ROWS;
    if (N <= 6) return TILE_ROWS / 2;
    return TILE_ROWS / 4;
}

// All the rows, against N tokens: whole tiles, then the strips that are left, one by one.
INLINE void int8_tiles(float *sums, const WeightGroup *w, int rows, const Int8Group *x, size_t stride, int n,
                       int N) {
    const int R = int8_tile_strips(N);
    const int strips = CEIL_DIV(rows, LANES);
    int s = 0;
    for (; s + R <= strips; s += R) int8_tile(sums + s * LANES, w + s * stride, x, stride, n, R, N);
    for (; s < strips; s++) int8_tile(sums + s * LANES, w + s * stride, x, stride, n, 1, N);
}

// ---- 5. Packed weights ------------------------------------------------------
// lib/packed.h has their form. A group of a row is scale * code + offset, so its product with the inputs is
//
//     scale * (codes . x)  +  offset * (the sum of x)
//
// The inputs are rounded to int8 with a scale for each UNIT of 32 columns, and then codes . x is a sum of
// integers, as for int8. Each lane is again a row. A product goes a block of 256 columns at a time: it works
// out the block's scales, turns its codes into bytes, and runs tiles of tokens over those. Unpacking is
// exact, so it cannot matter to the bits whether that happens in registers or ahead of time.

enum {
    UNIT = 32,  // columns
    UNIT_QUADS = UNIT / 4,
    BLOCK_UNITS = 8,  // a block has whole spans of any format
    BLOCK = BLOCK_UNITS * UNIT,
    BAND = 2 * LANES,  // the rows of a tile: two strips
    LOW_NIBBLES = 0x0f0f0f0f,
    PACKED_AHEAD = 2048,  // bytes: how far ahead of its unpacking a weight is fetched
};

typedef struct {  // a unit of one token's inputs
    int32_t quads[UNIT_QUADS];
    float scale;
    float sum, half_sums[2];        // of the rounded values, with their scale: all 32, and each 16
    int32_t start, half_starts[2];  // for dot_small, which take away a code's centre: see centre_of
} InputUnit;

typedef struct {                                  // a block of a strip, ready for the tiles
    Vec scales[BLOCK / 16], offsets[BLOCK / 16];  // of each group
    const Ints *units;
} BlockView;

typedef enum { NIBBLES, TABLE, FIVE_BITS, SIX_BITS, BYTES } Coding;  // how a unit's codes become bytes

typedef enum { STEPS_BY_32, STEPS_BY_16, BOTH_STEPS_BY_32, F16_BY_32, OTHER_LEVELS } Levels;  // of scales

// How a tile multiplies. Some CPUs are faster with small codes, and the smaller the faster: see dot_small.
typedef enum { UNDER_16, UNDER_32, UNDER_64_BY_HALVES, ANY_BYTES, ANY_BYTES_BY_HALVES } DotKind;

// A matrix as it is laid out at load: (2 strips, bands, blocks). All is in vectors, with a lane for each row:
//
//     a block   | scales | mins | steps | min_steps | unit 0 | unit 1 | ... | unit 7 |
//     a unit    | 4 vectors of nibbles | 0, 1 or 2 of higher bits |      or 8 vectors of bytes
//
// Vector i of the nibbles has quad i in its low ones, and quad i + 4 in its high ones. A vector of higher
// bits has those of 8 or 4 quads, one after another in each byte. The steps are bytes, as (groups, LANES).
typedef struct {
    Packing form;
    Coding coding;
    Levels levels;
    DotKind kind;
    Ints table;  // what the unpacked bytes are, if the format has a table
    int zero;    // a code's value is its unpacked byte, less this
    bool has_offsets;

    int mins_at, steps_at, min_steps_at, units_at;  // bytes from a block's start
    size_t block_bytes, strip_bytes;                // a strip's last block has only the units that it needs
    char *strips;
    int rows;
} PackedMatrix;

static bool is_by_halves(DotKind kind) { return kind == UNDER_64_BY_HALVES || kind == ANY_BYTES_BY_HALVES; }

// A sum of 16 bits has room for 16 products of an input with a number from -16 to 16, or for 8 with one from
// -32 to 32. So larger codes are centred on 0. That is free: the sum starts at -centre * (the sum of x).
INLINE int centre_of(DotKind kind) {
    if (kind == UNDER_32) return 16;
    return kind == UNDER_64_BY_HALVES ? 32 : 0;
}

// Values that lie close together are lifted to 0 or above. Any others are bytes as dot_quads takes them.
static void choose_kind(PackedMatrix *m) {
    static const Coding codings[] = {[4] = NIBBLES, [5] = FIVE_BITS, [6] = SIX_BITS, [8] = BYTES};
    const Packing *p = &m->form;
    m->coding = p->table ? TABLE : codings[p->bits];

    int least = 127;
    int most = -128;
    for (int code = 0; code < 1 << p->bits; code++) {
        least = MIN(least, packed_value(p, code));
        most = MAX(most, packed_value(p, code));
    }

    const int range = most - least;
    if (range >= 64) {
        m->kind = p->group < UNIT ? ANY_BYTES_BY_HALVES : ANY_BYTES;
    } else if (range >= 32 || p->group < UNIT) {
        m->kind = UNDER_64_BY_HALVES;
    } else {
        m->kind = range >= 16 ? UNDER_32 : UNDER_16;
    }

    // If they are lifted by just the centre, then a format without mins needs no offsets.
    const int centre = centre_of(m->kind);
    m->zero = range >= 64 ? QUAD_OFFSET : -least;
    if (p->table && -centre <= least && most < centre) m->zero = centre;
    m->has_offsets = p->has_mins || m->zero != centre;

    uint8_t bytes[sizeof(Ints)] = {0};
    for (size_t i = 0; p->table && i < sizeof bytes; i++) bytes[i] = (uint8_t)(p->table[i % 16] + m->zero);
    m->table = load_ints(bytes);
}

static Levels levels_of(const Packing *p) {
    const bool stepped = p->span == BLOCK && p->has_steps;
    if (stepped && p->group == 32 && p->has_mins && p->has_min_steps) return BOTH_STEPS_BY_32;
    if (p->has_mins) return OTHER_LEVELS;
    if (stepped && p->group == 32) return STEPS_BY_32;
    if (stepped && p->group == 16) return STEPS_BY_16;
    if (!p->has_steps && p->span == 32 && p->group == 32 && p->scale_type == F16) return F16_BY_32;
    return OTHER_LEVELS;
}

static void plan_blocks(PackedMatrix *m) {
    const Packing *p = &m->form;
    const int scale_bytes = BLOCK / p->span * LANES * (int)type_size(p->scale_type);
    const int step_bytes = ROUND_UP(BLOCK / p->group * LANES, (int)sizeof(Ints));
    m->mins_at = scale_bytes;
    m->steps_at = ROUND_UP(m->mins_at + (p->has_mins ? scale_bytes : 0), (int)sizeof(Ints));
    m->min_steps_at = m->steps_at + (p->has_steps ? step_bytes : 0);
    m->units_at = m->min_steps_at + (p->has_min_steps ? step_bytes : 0);

    const size_t unit_bytes = p->bits * sizeof(Ints);
    m->block_bytes = m->units_at + BLOCK_UNITS * unit_bytes;
    m->strip_bytes = (size_t)CEIL_DIV(p->cols, BLOCK) * m->units_at + CEIL_DIV(p->cols, UNIT) * unit_bytes;
}

// All the bands' first strips lie together, and then all their second ones. So a product reads memory in two
// lines, which is faster than one. Neither breaks off at a band's end, so fetching ahead is never in vain.
INLINE char *strip_at(const PackedMatrix *m, int strip) {
    const size_t bands = CEIL_DIV(m->rows, BAND);
    return m->strips + (strip % 2 * bands + strip / 2) * m->strip_bytes;
}

// Puts the codes of a unit, (LANES, UNIT), in their places.
INLINE void pack_unit(Ints *out, const PackedMatrix *m, const uint8_t *codes, size_t stride) {
    // Transpose, so that each lane is a row.
    Ints quads[UNIT_QUADS];
    for (int lane = 0; lane < LANES; lane++) {
        UNROLL for (int q = 0; q < UNIT_QUADS; q++)
            memcpy((int32_t *)&quads[q] + lane, codes + lane * stride + 4 * q, 4);
    }

    const int bits = m->form.bits;
    if (bits == 8) {
        uint8_t *bytes = (uint8_t *)quads;
        const int lift = m->zero - m->form.zero;
        for (size_t i = 0; i < sizeof quads; i++) bytes[i] = (uint8_t)(bytes[i] + lift);
        memcpy(out, quads, sizeof quads);
        return;
    }

    UNROLL for (int q = 0; q < 4; q++) out[q] = (quads[q] & LOW_NIBBLES) | (quads[q + 4] & LOW_NIBBLES) << 4;
    UNROLL for (int q = 0; q < UNIT_QUADS; q++) {
        if (bits == 5) out[4] |= (quads[q] >> 4 & 0x01010101) << q;
        if (bits == 6) out[4 + q / 4] |= (quads[q] >> 4 & 0x03030303) << 2 * (q % 4);
    }
}

static void store_scales(char *to, Vec v, Type type) {
    if (type == F32) store(to, v);
    if (type == F16) store_f16((uint16_t *)to, v);
    for (int lane = 0; type == BF16 && lane < LANES; lane++) ((uint16_t *)to)[lane] = to_bf16(v[lane]);
}

// Lays out the scales and steps of one block of a strip, whose first n_rows lanes are real.
static void pack_scales(char *out, const PackedMatrix *m, PackedRows in, int n_rows, int block) {
    const Packing *p = &m->form;
    const int spans = packed_spans(p);
    const int first_span = block * BLOCK / p->span;
    for (int i = 0; i < MIN(BLOCK / p->span, spans - first_span); i++) {
        Vec scales = {0};
        Vec mins = {0};
        for (int lane = 0; lane < n_rows; lane++) {
            scales[lane] = in.scales[lane * spans + first_span + i];
            mins[lane] = in.mins[lane * spans + first_span + i];
        }
        const size_t at = i * LANES * type_size(p->scale_type);
        store_scales(out + at, scales, p->scale_type);
        if (p->has_mins) store_scales(out + m->mins_at + at, mins, p->scale_type);
    }

    const int groups = packed_groups(p);
    const int first_group = block * BLOCK / p->group;
    const int n_groups = MIN(BLOCK / p->group, groups - first_group);
    for (int lane = 0; lane < n_rows; lane++) {
        for (int i = 0; i < n_groups; i++) {
            const size_t at = i * LANES + lane;
            const int from = lane * groups + first_group + i;
            if (p->has_steps) out[m->steps_at + at] = (char)in.steps[from];
            if (p->has_min_steps) out[m->min_steps_at + at] = (char)in.min_steps[from];
        }
    }
}

// The new memory is zeros, so rows and columns past the matrix's end have a scale of 0 or meet inputs of 0.
static void pack_strip_task(void *context, int strip, int thread) {
    (void)thread;
    const PackedMatrix *m = context;
    const int cols = m->form.cols;
    const int n_rows = MIN(LANES, m->rows - strip * LANES);
    PackedRows in = packed_read(&m->form, strip * LANES, n_rows);

    for (int c = 0; c < cols; c += UNIT) {
        char *block = strip_at(m, strip) + c / BLOCK * m->block_bytes;
        if (c % BLOCK == 0) pack_scales(block, m, in, n_rows, c / BLOCK);

        Ints *unit = (Ints *)(block + m->units_at) + c % BLOCK / UNIT * m->form.bits;
        if (n_rows == LANES && c + UNIT <= cols) {
            pack_unit(unit, m, in.codes + c, cols);
            continue;
        }
        uint8_t padded[LANES][UNIT] = {{0}};
        for (int r = 0; r < n_rows; r++) memcpy(padded[r], in.codes + r * cols + c, MIN(UNIT, cols - c));
        pack_unit(unit, m, padded[0], UNIT);
    }
    packed_free(in);
}

static bool load_packed(Backend *b, Matrix *w, Error *error) {
    PackedMatrix plan = {.form = *w->packing, .levels = levels_of(w->packing), .rows = w->rows};
    choose_kind(&plan);
    plan_blocks(&plan);

    // The plan goes before the strips, of which there are whole bands.
    const size_t plan_bytes = ROUND_UP(sizeof plan, LINE_BYTES);
    PackedMatrix *m = allocate_weights(b, plan_bytes + CEIL_DIV(w->rows, BAND) * 2 * plan.strip_bytes, error);
    if (!m) return false;
    *m = plan;
    m->strips = (char *)m + plan_bytes;

    pool_run(((Cpu *)b)->pool, CEIL_DIV(w->rows, LANES), pack_strip_task, m);
    w->data = m;
    return true;
}

// Quad q of a unit, as bytes. With a constant Coding and q, this is from one to five instructions.
INLINE Ints unpack_quad(const Ints *unit, int q, Coding coding, Ints table) {
    if (coding == BYTES) return unit[q];
    const Ints low = unit[q % 4] >> q / 4 * 4 & LOW_NIBBLES;
    if (coding == NIBBLES) return low;
    if (coding == TABLE) return look_up(table, low);

    // Bring this quad's higher bits to their place, just above the nibble.
    const Ints high = coding == FIVE_BITS ? unit[4] : unit[4 + q / 4];
    const int from = coding == FIVE_BITS ? q : q % 4 * 2;
    const Ints moved = from <= 4 ? high << (4 - from) : high >> (from - 4);
    return low | (moved & (coding == FIVE_BITS ? 0x10101010 : 0x30303030));
}

INLINE int unit_vectors(Coding coding) {
    if (coding == FIVE_BITS) return 5;
    if (coding == SIX_BITS) return 6;
    return coding == BYTES ? 8 : 4;
}

INLINE void prefetch_unit(const Ints *unit, Coding coding) {
    UNROLL for (size_t i = 0; i < unit_vectors(coding) * sizeof(Ints); i += LINE_BYTES)
        PREFETCH_L1((const char *)unit + i + PACKED_AHEAD);
}

INLINE void unpack_units(Ints *out, const Ints *in, int n, Coding coding, Ints table) {
    for (int u = 0; u < n; u++) {
        prefetch_unit(in, coding);
        UNROLL for (int q = 0; q < UNIT_QUADS; q++) out[q] = unpack_quad(in, q, coding, table);
        in += unit_vectors(coding);
        out += UNIT_QUADS;
    }
}

// Copies a block's codes to `room`, as BYTES.
static void unpack_block(BlockView *block, Ints room[BLOCK / 4], const PackedMatrix *m, int n) {
    if (m->coding == NIBBLES) unpack_units(room, block->units, n, NIBBLES, m->table);
    if (m->coding == TABLE) unpack_units(room, block->units, n, TABLE, m->table);
    if (m->coding == FIVE_BITS) unpack_units(room, block->units, n, FIVE_BITS, m->table);
    if (m->coding == SIX_BITS) unpack_units(room, block->units, n, SIX_BITS, m->table);
    if (m->coding == BYTES) unpack_units(room, block->units, n, BYTES, m->table);
    block->units = room;
}

INLINE Vec load_steps(const char *steps, int group, bool is_signed) {
    return __builtin_convertvector(load_bytes(steps + group * LANES, is_signed), Vec);
}

// Gives groups [first, first + n) of a block their scales and offsets, from those of their span.
INLINE void spread_span(BlockView *out, const PackedMatrix *m, const char *block, int span, int first, int n,
                        Type type, bool has_steps, bool has_mins, bool has_min_steps) {
    const char *steps = block + m->steps_at;
    const char *min_steps = block + m->min_steps_at;
    const Vec span_scale = load_part(block, span, type);
    const Vec span_min = has_mins ? -load_part(block + m->mins_at, span, type) : splat(0);

    UNROLL for (int i = 0; i < n; i++) {
        const int g = first + i;
        out->scales[g] = has_steps ? span_scale * load_steps(steps, g, true) : span_scale;
        if (has_mins) out->offsets[g] = has_min_steps ? span_min * load_steps(min_steps, g, false) : span_min;
    }
}

// One token needs a block's scales as often as its codes. So the commonest ways of storing them are known to
// the compiler, and take a few instructions for each group.
INLINE void view_block(BlockView *restrict out, const PackedMatrix *m, int strip, int block) {
    const Packing *p = &m->form;
    const char *from = strip_at(m, strip) + block * m->block_bytes;
    for (int i = 0; i < m->units_at; i += LINE_BYTES) PREFETCH_L1(from + i + PACKED_AHEAD);
    out->units = (const Ints *)(from + m->units_at);

    switch (m->levels) {
    case STEPS_BY_32: spread_span(out, m, from, 0, 0, 8, p->scale_type, true, false, false); break;
    case STEPS_BY_16: spread_span(out, m, from, 0, 0, 16, p->scale_type, true, false, false); break;
    case BOTH_STEPS_BY_32: spread_span(out, m, from, 0, 0, 8, p->scale_type, true, true, true); break;
    case F16_BY_32:
        UNROLL for (int g = 0; g < 8; g++) spread_span(out, m, from, g, g, 1, F16, false, false, false);
        break;
    case OTHER_LEVELS:
        for (int g = 0; g < BLOCK >> LOG2(p->group); g++)
            spread_span(out, m, from, g << LOG2(p->group) >> LOG2(p->span), g, 1, p->scale_type, p->has_steps,
                        p->has_mins, p->has_min_steps);
    }

    // A code that the tiles take for 0 may stand for another value. The offsets make up for that.
    const int shift = centre_of(m->kind) - m->zero;
    for (int g = 0; shift && g < BLOCK >> LOG2(p->group); g++)
        out->offsets[g] =
            multiply_add(out->scales[g], splat(shift), p->has_mins ? out->offsets[g] : splat(0));
}

static int units_in_block(const PackedMatrix *m, int block) {
    return MIN(BLOCK_UNITS, CEIL_DIV(m->form.cols, UNIT) - block * BLOCK_UNITS);
}

// packed_rotate, with vectors where it can.
static void rotate_columns(float *x, int n) {
    _Static_assert((int)GROUP == (int)ROTATION_SIZE, "hadamard is the same rotation");
    int c = 0;
    for (; c + GROUP <= n; c += GROUP) hadamard((Vec *)(x + c));
    packed_rotate(x + c, n - c);
}

// A row's true values, in `buffer`.
static const float *decode_packed_row(Buffer *buffer, const Matrix *w, int row) {
    const PackedMatrix *m = w->data;
    const int lane = row % LANES;
    float *out = reserve(buffer, w->cols * sizeof(float));
    BlockView view;
    Ints room[BLOCK / 4];

    for (int block = 0; block * BLOCK < w->cols; block++) {
        view_block(&view, m, row / LANES, block);
        unpack_block(&view, room, m, units_in_block(m, block));
        for (int c = 0; c < MIN(BLOCK, w->cols - block * BLOCK); c++) {
            const int bits = room[c / 4][lane] >> c % 4 * 8;
            const int byte = QUAD_OFFSET ? (uint8_t)bits : (int8_t)bits;
            const int group = c / m->form.group;
            float weight = view.scales[group][lane] * (float)(byte - centre_of(m->kind));
            if (m->has_offsets) weight += view.offsets[group][lane];
            out[block * BLOCK + c] = m->form.unit * weight;
        }
    }

    const float *input_scales = m->form.input_scales;
    if (!input_scales) return out;
    rotate_columns(out, w->cols);
    for (int c = 0; c < w->cols; c++) out[c] *= input_scales[c];
    return out;
}

// What Packing.input_scales asks of a row of inputs. The result is in `buffer`.
static const float *scale_and_rotate(Buffer *buffer, const float *x, const float *scales, int n) {
    float *out = reserve(buffer, n * sizeof(float));
    for (int c = 0; c < n; c++) out[c] = x[c] * scales[c];
    rotate_columns(out, n);
    return out;
}

// Fills in the sums of a unit's rounded inputs.
INLINE void add_up_unit(InputUnit *unit) {
    // In each half, add up the quads' first two bytes, and their last two.
    const int8_t *bytes = (const int8_t *)unit->quads;
    int firsts[2] = {0};
    int lasts[2] = {0};
    UNROLL for (int i = 0; i < UNIT; i += 4) {
        firsts[2 * i / UNIT] += bytes[i] + bytes[i + 1];
        lasts[2 * i / UNIT] += bytes[i + 2] + bytes[i + 3];
    }

    for (int half = 0; half < 2; half++) {
        const int centre = centre_of(UNDER_64_BY_HALVES);
        unit->half_sums[half] = unit->scale * (float)(firsts[half] + lasts[half]);
        unit->half_starts[half] = small_sum(-centre * firsts[half], -centre * lasts[half]);
    }

    const int first = firsts[0] + firsts[1];
    const int last = lasts[0] + lasts[1];
    unit->sum = unit->scale * (float)(first + last);
    unit->start = small_sum(-centre_of(UNDER_32) * first, -centre_of(UNDER_32) * last);
}

// Rounds a row of n inputs. In each unit the largest magnitude becomes 127.
static void round_units(InputUnit *out, const float *from, int n) {
    enum { VECTORS = UNIT / LANES };
    Vec spoilt = {0};  // NaN once an input is not finite

    for (int c = 0; c < n; c += UNIT) {
        Vec x[VECTORS];
        Vec top = {0};
        UNROLL for (int i = 0; i < VECTORS; i++) {
            x[i] = load_some(from + c + i * LANES, n - c - i * LANES, 0);
            top = larger(larger(x[i], -x[i]), top);
            spoilt += x[i] * 0;
        }
        const float scale = largest_lane(top) / 127;
        const float inverse = isnormal(scale) ? 1 / scale : 0;

        // As in `quantize`, adding ROUNDER leaves each one's integer in the float's lowest byte.
        int32_t rounded[UNIT];
        UNROLL for (int i = 0; i < VECTORS; i++) store(rounded + i * LANES, x[i] * inverse + ROUNDER);
        InputUnit *unit = out + c / UNIT;
        int8_t *bytes = (int8_t *)unit->quads;
        for (int i = 0; i < UNIT; i++) bytes[i] = (int8_t)rounded[i];

        unit->scale = scale;
        add_up_unit(unit);
    }
    out->scale += sum_lanes(spoilt);
}

// What the integer sum of a unit, or of one half of it, starts at.
INLINE Ints start_of(const InputUnit *x, DotKind kind, int half) {
    if (kind == UNDER_32) return splat_int(x->start);
    return splat_int(kind == UNDER_64_BY_HALVES ? x->half_starts[half] : 0);
}

typedef struct {  // what the tiles of one block of a band share
    BlockView strips[2];
    const PackedMatrix *m;
    size_t stride;  // from one token's units to the next's
    int n_units;
} BandBlock;

// Sum i of a tile is that of token i / 2 and strip i % 2.
INLINE float *sum_in_tile(float *sums, int i) { return sums + i / 2 * SUMS_WIDTH + i % 2 * LANES; }

// A tile is a block of a band, by N tokens. It works in two passes, of integers and then of floats. In one
// loop, each unit's floats would wait for its integers, and hold up the next unit's.
//
// The first pass: dots (runs, N, 2) = codes . x, where a run is a unit, or with some kinds half a unit.
INLINE void packed_dots(Ints *dots, const BandBlock *band, const InputUnit *x, Coding coding, DotKind kind,
                        bool in_place, int N) {
    const bool small = kind != ANY_BYTES && kind != ANY_BYTES_BY_HALVES;
    const int run = is_by_halves(kind) ? UNIT_QUADS / 2 : UNIT_QUADS;
    const size_t stride = band->stride;
    const Ints table = band->m->table;
    const Ints *units[2] = {band->strips[0].units, band->strips[1].units};

    for (int left = band->n_units; left > 0; left--) {
        UNROLL for (int first = 0; first < UNIT_QUADS; first += run) {
            Ints sums[2 * TILE_TOKENS];  // (N, 2)
            UNROLL for (int i = 0; i < 2 * N; i++) sums[i] = start_of(x + i / 2 * stride, kind, first / run);

            // Unpacked strips lie BLOCK / 4 vectors apart.
            const bool by_octets = !in_place && BY_OCTETS(N);
            if (by_octets)
                multiply_octets(sums, units[0] + first, BLOCK / 4 * sizeof(Ints), x->quads + first,
                                stride * sizeof *x, run, 2, N);

            // Multiply four columns of both strips by those of each token, and again.
            const int end = by_octets ? first : first + run;
            UNROLL for (int q = first; q < end; q++) {
                Ints weights[2];
                UNROLL for (int r = 0; r < 2; r++) {
                    weights[r] = unpack_quad(units[r], q, coding, table);
                    KEEP_IN_REGISTER(weights[r]);
                }
                UNROLL for (int i = 0; i < 2 * N; i++) {
                    const Ints input = splat_int(x[i / 2 * stride].quads[q]);
                    sums[i] = (small ? dot_small : dot_quads)(sums[i], weights[i % 2], input);
                    KEEP_IN_REGISTER(sums[i]);
                }
            }

            UNROLL for (int i = 0; i < 2 * N; i++) dots[i] = small ? finish_small(sums[i]) : sums[i];
            dots += 2 * N;
        }

        // On to the next unit of each strip and token.
        UNROLL for (int r = 0; r < 2; r++) {
            if (in_place) prefetch_unit(units[r], coding);
            units[r] += unit_vectors(coding);
        }
        x++;
    }
}

// The second pass: sums += each run's dot * both its scales + its offset * the sum of its inputs
INLINE void scale_dots(float *sums, const Ints *dots, const BandBlock *band, const InputUnit *x,
                       bool by_halves, int N) {
    const int runs = by_halves ? 2 : 1;  // in a unit
    const int group_shift = LOG2(band->m->form.group);
    const bool has_offsets = band->m->has_offsets;
    Vec totals[2 * TILE_TOKENS];  // (N, 2)
    UNROLL for (int i = 0; i < 2 * N; i++) totals[i] = load(sum_in_tile(sums, i));

    for (int u = 0; u < band->n_units; u++) {
        UNROLL for (int half = 0; half < runs; half++) {
            const int group = (u * UNIT + half * UNIT / 2) >> group_shift;
            UNROLL for (int i = 0; i < 2 * N; i++) {
                const InputUnit *in = x + i / 2 * band->stride + u;
                const Vec dot = __builtin_convertvector(dots[i], Vec) * in->scale;
                totals[i] = multiply_add(dot, band->strips[i % 2].scales[group], totals[i]);
            }
            dots += 2 * N;

            if (!has_offsets) continue;
            UNROLL for (int i = 0; i < 2 * N; i++) {
                const InputUnit *in = x + i / 2 * band->stride + u;
                const float inputs = by_halves ? in->half_sums[half] : in->sum;
                totals[i] = multiply_add(band->strips[i % 2].offsets[group], splat(inputs), totals[i]);
            }
        }
    }

    UNROLL for (int i = 0; i < 2 * N; i++) store(sum_in_tile(sums, i), totals[i]);
}

INLINE void packed_tile(float *sums, const BandBlock *band, const InputUnit *x, Coding coding, DotKind kind,
                        bool in_place, int N) {
    Ints dots[2 * BLOCK_UNITS * TILE_TOKENS * 2];
    packed_dots(dots, band, x, coding, kind, in_place, N);
    scale_dots(sums, dots, band, x, is_by_halves(kind), N);
}

// Up to four tokens read the codes where they lie, if a tile was compiled for the format. All common ones
// have one.
static bool tile_in_place(float *sums, const BandBlock *band, const InputUnit *x, int count) {
#define IF_FORM(CODING, KIND)                                              \
    if (band->m->coding == (CODING) && band->m->kind == (KIND)) {          \
        IF_N(1, count, packed_tile(sums, band, x, CODING, KIND, true, N)); \
        IF_N(2, count, packed_tile(sums, band, x, CODING, KIND, true, N)); \
        IF_N(3, count, packed_tile(sums, band, x, CODING, KIND, true, N)); \
        IF_N(4, count, packed_tile(sums, band, x, CODING, KIND, true, N)); \
        return true;                                                       \
    }
    IF_FORM(NIBBLES, UNDER_16);
    IF_FORM(FIVE_BITS, UNDER_32);
    IF_FORM(SIX_BITS, UNDER_64_BY_HALVES);
    IF_FORM(BYTES, ANY_BYTES);
    IF_FORM(TABLE, UNDER_32);
    IF_FORM(TABLE, UNDER_64_BY_HALVES);
    IF_FORM(TABLE, ANY_BYTES);
    return false;
}

static void tile_of_bytes(float *sums, const BandBlock *band, const InputUnit *x, int n_tokens) {
#define IF_KIND(KIND) \
    if (band->m->kind == (KIND)) WITH_CONSTANT_N(n_tokens, packed_tile(sums, band, x, BYTES, KIND, false, N))
    IF_KIND(UNDER_16);
    IF_KIND(UNDER_32);
    IF_KIND(UNDER_64_BY_HALVES);
    IF_KIND(ANY_BYTES);
    IF_KIND(ANY_BYTES_BY_HALVES);
}

// sums += a block of the band that begins at `row`, times `count` tokens. x is (count, units).
static void packed_block(float *sums, const PackedMatrix *m, int row, int block, const InputUnit *x,
                         int count) {
    BandBlock band;
    band.m = m;
    band.n_units = units_in_block(m, block);
    band.stride = CEIL_DIV(m->form.cols, UNIT);
    for (int r = 0; r < 2; r++) view_block(&band.strips[r], m, row / LANES + r, block);
    x += block * BLOCK_UNITS;

    // Up to eight tokens make one or two tiles, which unpack the codes in their registers.
    if (count <= 8 && tile_in_place(sums, &band, x, MIN(count, 4))) {
        if (count > 4) tile_in_place(sums + 4 * SUMS_WIDTH, &band, x + 4 * band.stride, count - 4);
        return;
    }

    // More tokens share the cost of unpacking the codes once, into the first-level cache.
    Ints room[2][BLOCK / 4];
    for (int r = 0; r < 2; r++) unpack_block(&band.strips[r], room[r], m, band.n_units);
    for (int t = 0; t < count; t += TILE_TOKENS)
        tile_of_bytes(sums + t * SUMS_WIDTH, &band, x + t * band.stride, MIN(TILE_TOKENS, count - t));
}

// sums (count, SUMS_WIDTH) += `rows` rows of a matrix, from `first` on, times the tokens.
static void packed_sums(float *sums, const PackedMatrix *m, int first, int rows, const InputUnit *x,
                        int count) {
    const int blocks = CEIL_DIV(m->form.cols, BLOCK);
    const size_t units = CEIL_DIV(m->form.cols, UNIT);

    // A few tokens are bound by memory, so each band is read from end to end.
    if (count <= 4 * TILE_TOKENS) {
        for (int r = 0; r < rows; r += BAND)
            for (int block = 0; block < blocks; block++)
                packed_block(sums + r, m, first + r, block, x, count);
        return;
    }

    // Many go in turns, of as many as keep their sums and a block of their inputs in the second-level cache.
    enum { TURN = 128 };
    for (int t = 0; t < count; t += TURN)
        for (int block = 0; block < blocks; block++)
            for (int r = 0; r < rows; r += BAND)
                packed_block(sums + t * SUMS_WIDTH + r, m, first + r, block, x + t * units,
                             MIN(TURN, count - t));
}

static void apply_unit(float *sums, float unit, int rows, int count) {
    if (unit == 1) return;
    for (int t = 0; t < count; t++)
        for (int r = 0; r < rows; r++) sums[t * SUMS_WIDTH + r] *= unit;
}

// ---- 6. Matrix products -----------------------------------------------------
// Tiles are fast only while their operands are near. So a matrix is cut into panels of rows, and a task is
// one panel against all the tokens. A few tokens are bound by memory, and read the weights where they lie.
// Many are bound by arithmetic, and then it pays to pack: to widen a stretch of the panel once, into a copy
// that stays in the cache while all the tokens pass.
//
// Both ways give the tiles the same numbers, and cut their sums at the same columns. Where a scale is applied
// depends on the matrix alone. So they give the same bits.

typedef struct {  // one product: out = W in; or, with `up`, activation(W in) * (up in)
    const Matrix *w, *up;
    const Mlp *mlp;    // with `up`: whose activation it is
    int first, count;  // its rows of the input
    float *out;        // where the first of them goes
    int first_task;
} Gemm;

typedef struct {  // products whose tasks run as one loop, so that the threads wait for each other only once
    Cpu *cpu;
    Rows in;
    int out_width;
    bool add;  // to what `out` holds
    Gemm *gemms;
    int n_gemms;
    int panel_rows;
    Int8Group *int8_in;         // `in` as (count, groups), if a matrix is int8
    InputUnit *packed_in;       // `in` as (count, units), if one is packed
    const float *input_scales;  // of the packed ones
    float *paired_in;           // `in` as pairs of BF16, (count, paired_pitch), if one shares those
} GroupedGemm;

typedef struct {  // some rows of a matrix
    const Matrix *w;
    int first, rows;
} Panel;

typedef enum {  // where a matrix's scales cost least
    NO_SCALES,
    ON_INPUTS,   // all the rows of a panel share their scales
    ON_SUMS,     // a row has only one
    ON_WEIGHTS,  // any other blocks
} Scaling;

static Scaling scaling_of(const Matrix *w) {
    if (!w->scales) return NO_SCALES;
    if (w->block_cols >= w->cols) return ON_SUMS;
    if (w->block_rows % PANEL_ROWS == 0 && w->block_cols % TWO_VECTORS == 0) return ON_INPUTS;
    return ON_WEIGHTS;
}

// Whether the tiles see its weights as pairs of BF16; or as load_fp8 leaves them: deinterleaved, too small.
static bool has_pairs(const Matrix *w) { return is_paired(w->type) && scaling_of(w) != ON_WEIGHTS; }
static bool is_raw_fp8(const Matrix *w) {
    return !HAS_PAIRS && w->type == FP8 && scaling_of(w) != ON_WEIGHTS;
}

// Whether all its panels read the same pairs of inputs, which then need be rounded only once.
static bool shares_pairs(const Matrix *w) { return has_pairs(w) && scaling_of(w) != ON_INPUTS; }
static size_t paired_pitch(int cols) { return ROUND_UP(cols, FOUR_VECTORS) / 2 + LINE_FLOATS; }

// Packs columns [start, start + cols) of the panel into `room`, as (rows, PITCH).
static TileWeights pack_weights(float *room, Panel p, int start, int cols) {
    const bool paired = has_pairs(p.w);
    for (int r = 0; r < p.rows; r++) {
        if (scaling_of(p.w) == ON_WEIGHTS) {
            dequantize(room + r * PITCH, p.w, p.first + r, start, cols);
        } else {
            widen(room + r * PITCH, p.w, p.first + r, start, cols, paired);
        }
    }
    return (TileWeights){
        .type = paired ? BF16 : F32,
        .is_packed = true,
        .data = (const char *)room,
        .rows = p.rows,
        .cols = ROUND_UP(cols, FOUR_VECTORS),
        .stride = PITCH * sizeof(float),
    };
}

// The same columns of n rows of x. They stay where they lie if that serves. Otherwise they are packed into
// `room`: scaled, deinterleaved or paired, and padded to match the weights.
static TileInputs pack_inputs(float *room, const float *x, int n, Panel p, int start, int cols) {
    const size_t stride = p.w->cols;
    const int width = ROUND_UP(cols, FOUR_VECTORS);
    const Scaling scaling = scaling_of(p.w);
    const bool paired = has_pairs(p.w);
    const size_t pitch = paired ? paired_pitch(cols) : (size_t)width;
    x += start;
    if (scaling == NO_SCALES && !paired && cols % FOUR_VECTORS == 0)
        return (TileInputs){.x = x, .stride = stride, .next = x + n * stride, .next_stride = stride};

    const bool raw_fp8 = is_raw_fp8(p.w);
    int c = 0;
    while (c < width) {
        // The columns [c, end) share a scale.
        const bool scaled = scaling == ON_INPUTS && c < cols;
        const float block_scale = scaled ? scale_at(p.w, p.first, start + c) : 1;
        const float scale = block_scale * (raw_fp8 ? FP8_GAIN : 1);
        const int end = scaled ? MIN(width, end_of_block(p.w, start + c) - start) : width;

        for (int t = 0; t < n; t++) {
            for (int i = c; i < end; i += TWO_VECTORS) {
                const Vec a = load_some(x + t * stride + i, cols - i, 0) * scale;
                const Vec b = load_some(x + t * stride + i + LANES, cols - i - LANES, 0) * scale;
                if (paired) {
                    store(room + t * pitch + i / 2, round_pairs(a, b));
                    continue;
                }
                store(room + t * pitch + i, raw_fp8 ? every_other(a, b, EVEN_LANES) : a);
                store(room + t * pitch + i + LANES, raw_fp8 ? every_other(a, b, ODD_LANES) : b);
            }
        }
        c = end;
    }
    return (TileInputs){.x = room, .stride = pitch, .next = x + n * stride, .next_stride = stride};
}

// The same from inputs that are paired already: n rows from row t on.
static TileInputs paired_inputs(const float *pairs, int t, int n, Panel p, int start) {
    const size_t pitch = paired_pitch(p.w->cols);
    const float *x = pairs + t * pitch + start / 2;
    return (TileInputs){.x = x, .stride = pitch, .next = x + n * pitch, .next_stride = pitch};
}

// Applies what the inputs did not carry: each row's own scale, and the second FP8_GAIN.
static void scale_sums(float *sums, Panel p, int count) {
    const bool by_row = scaling_of(p.w) == ON_SUMS;
    const float gain = is_raw_fp8(p.w) ? FP8_GAIN : 1;
    float scales[PANEL_ROWS];
    for (int r = 0; r < p.rows; r++) scales[r] = by_row ? scale_at(p.w, p.first + r, 0) * gain : gain;

    for (int t = 0; t < count; t++)
        for (int r = 0; r < p.rows; r++) sums[t * SUMS_WIDTH + r] *= scales[r];
}

// sums = a panel of float weights times `count` rows of x. `room` is for packed weights, then packed inputs.
// `pairs` is NULL, or x as the panel would pack it.
static void float_sums(float *sums, float *room, Panel p, const float *x, const float *pairs, int count) {
    const Matrix *w = p.w;
    const TileWeights stored = {
        .type = w->type,
        .data = (const char *)w->data + p.first * row_bytes(w),
        .rows = p.rows,
        .cols = w->cols,
        .stride = row_bytes(w),
    };
    float *input_room = room + PANEL_ROWS * PITCH;

    // In place, each tile of tokens widens the weights again. That costs FP8 more, so it is packed sooner.
    const int few = (w->type == FP8 ? 2 : 4) * TILE_TOKENS;
    const bool in_place = count <= few && w->cols % FOUR_VECTORS == 0 && scaling_of(w) != ON_WEIGHTS;

    int start = 0;
    while (start < w->cols) {
        const int cols = in_place ? w->cols : MIN(stretch_of(has_pairs(w)), w->cols - start);
        const TileWeights weights = in_place ? stored : pack_weights(room, p, start, cols);
        for (int t = 0; t < count; t += TILE_TOKENS) {
            const int n = MIN(TILE_TOKENS, count - t);
            const TileInputs in = pairs ? paired_inputs(pairs, t, n, p, start)
                                        : pack_inputs(input_room, x + (size_t)t * w->cols, n, p, start, cols);
            float_kernel(sums + t * SUMS_WIDTH, weights, in, n);
        }
        start += cols;
    }

    if (w->scales) scale_sums(sums, p, count);
}

// The same for int8 weights, which were packed at load. x is (count, groups).
static void int8_sums(float *sums, Panel p, const Int8Group *x, int count) {
    const int groups = CEIL_DIV(p.w->cols, GROUP);

    // A few tokens make one tile, which reads its rows from end to end. Many go six at a time, which fills
    // the registers best, through as many columns as the cache holds.
    const bool few = count <= TILE_TOKENS;
    const int tokens_at_once = few ? count : MIN(6, TILE_TOKENS);
    const int groups_at_once = few ? groups : 4 * STRETCH / GROUP;

    for (int g = 0; g < groups; g += groups_at_once) {
        for (int t = 0; t < count; t += tokens_at_once) {
            const WeightGroup *w = strip_of(p.w, p.first) + g;
            const Int8Group *in = x + t * groups + g;
            const int n = MIN(tokens_at_once, count - t);
            const int n_groups = MIN(groups_at_once, groups - g);
            WITH_CONSTANT_N(n, int8_tiles(sums + t * SUMS_WIDTH, w, p.rows, in, groups, n_groups, N));
        }
    }
}

// sums (count, SUMS_WIDTH) = the panel times the product's inputs, plus the bias
static void panel_sums(float *sums, float *room, Panel p, const GroupedGemm *all, const Gemm *gemm) {
    const int first = gemm->first;
    const int count = gemm->count;
    memset(sums, 0, sizeof(float) * count * SUMS_WIDTH);

    if (p.w->type == INT8) {
        int8_sums(sums, p, all->int8_in + (size_t)first * CEIL_DIV(p.w->cols, GROUP), count);
    } else if (p.w->type == PACKED) {
        const InputUnit *x = all->packed_in + (size_t)first * CEIL_DIV(p.w->cols, UNIT);
        packed_sums(sums, p.w->data, p.first, p.rows, x, count);
        apply_unit(sums, p.w->packing->unit, p.rows, count);
    } else {
        const float *pairs = shares_pairs(p.w) ? all->paired_in + first * paired_pitch(p.w->cols) : NULL;
        float_sums(sums, room, p, row_of(all->in, first), pairs, count);
    }

    if (!p.w->bias) return;
    for (int t = 0; t < count; t++)
        for (int r = 0; r < p.rows; r++) sums[t * SUMS_WIDTH + r] += p.w->bias[p.first + r];
}

INLINE Vec activate(Vec x, Activation activation) {
    if (activation == SILU) return silu(x);

    // GELU's tanh is a sigmoid too: (1 + tanh(y)) / 2 = sigmoid(2 y). The first constant is 2 sqrt(2 / pi).
    return x * sigmoid(1.5957691f * (x + 0.044715f * x * x * x));
}

INLINE Vec gated(Vec gate, Vec up, const Mlp *w) {
    if (w->activation != CLAMPED) return activate(gate, w->activation) * up;

    gate = clamp(gate, -INFINITY, w->limit);
    return gate * sigmoid(gate * w->sharpness) * (clamp(up, -w->limit, w->limit) + 1);
}

static void cpu_gate(Backend *b, Rows x, Rows factors, int column, Activation activation) {
    (void)b;
    for (int t = 0; t < x.count; t++) {
        for (int c = 0; c < x.width; c += LANES) {
            const int n = x.width - c;
            const Vec gate = activate(load_some(row_of(x, t) + c, n, 0), activation);
            store_some(row_of(x, t) + c, n, gate * load_some(row_of(factors, t) + column + c, n, 0));
        }
    }
}

static void panel_task(void *context, int task, int thread) {
    const GroupedGemm *all = context;

    // Find the task's product, and its rows of that.
    const Gemm *gemm = all->gemms + all->n_gemms - 1;
    while (gemm->first_task > task) gemm--;
    const int first_row = (task - gemm->first_task) * all->panel_rows;
    const int rows = MIN(all->panel_rows, gemm->w->rows - first_row);

    // The thread's scratch holds the sums of both matrices, then the room for packing.
    const int n_sums = gemm->count * SUMS_WIDTH;
    const size_t floats = 2 * n_sums + PANEL_ROWS * PITCH + TILE_TOKENS * (gemm->w->cols + FOUR_VECTORS);
    float *sums = reserve(&all->cpu->scratch[thread], floats * sizeof(float));
    float *up_sums = sums + n_sums;
    float *room = up_sums + n_sums;

    panel_sums(sums, room, (Panel){.w = gemm->w, .first = first_row, .rows = rows}, all, gemm);
    if (gemm->up)
        panel_sums(up_sums, room, (Panel){.w = gemm->up, .first = first_row, .rows = rows}, all, gemm);

    // The epilogue: gate the sums, or add them to the residual stream, while they are still in the cache.
    for (int t = 0; t < gemm->count; t++) {
        for (int r = 0; r < rows; r += LANES) {
            float *out = gemm->out + (size_t)t * all->out_width + first_row + r;
            Vec y = load(sums + t * SUMS_WIDTH + r);
            if (gemm->up) y = gated(y, load(up_sums + t * SUMS_WIDTH + r), gemm->mlp);
            if (all->add) y += load_some(out, rows - r, 0);
            store_some(out, rows - r, y);
        }
    }
}

static void quantize_input_task(void *context, int t, int thread) {
    (void)thread;
    const GroupedGemm *all = context;
    Int8Group *out = all->int8_in + (size_t)t * CEIL_DIV(all->in.width, GROUP);
    for (int c = 0; c < all->in.width; c += GROUP) {
        quantize(out, row_of(all->in, t) + c, all->in.width - c);
        out++;
    }
}

static void round_input_task(void *context, int t, int thread) {
    const GroupedGemm *all = context;
    const int n = all->in.width;
    const float *x = row_of(all->in, t);
    if (all->input_scales) x = scale_and_rotate(&all->cpu->scratch[thread], x, all->input_scales, n);
    round_units(all->packed_in + (size_t)t * CEIL_DIV(n, UNIT), x, n);
}

static void pair_input_task(void *context, int t, int thread) {
    (void)thread;
    const GroupedGemm *all = context;
    const int n = all->in.width;
    const float *x = row_of(all->in, t);
    float *out = all->paired_in + t * paired_pitch(n);
    for (int c = 0; c < ROUND_UP(n, FOUR_VECTORS); c += TWO_VECTORS) {
        const Vec a = load_some(x + c, n - c, 0);
        const Vec b = load_some(x + c + LANES, n - c - LANES, 0);
        store(out + c / 2, round_pairs(a, b));
    }
}

static bool is_int8(const Matrix *w) { return w->type == INT8; }
static bool is_few_bits(const Matrix *w) { return w->type == PACKED; }

// A matrix of that kind among the products, or NULL.
static const Matrix *find_matrix(const GroupedGemm *all, bool (*is_wanted)(const Matrix *w)) {
    for (const Gemm *gemm = all->gemms; gemm < all->gemms + all->n_gemms; gemm++) {
        if (is_wanted(gemm->w)) return gemm->w;
        if (gemm->up && is_wanted(gemm->up)) return gemm->up;
    }
    return NULL;
}

static void multiply(GroupedGemm *all) {
    Pool *pool = all->cpu->pool;

    // Make the panels small enough that each thread gets a few.
    int rows = 0;
    for (int i = 0; i < all->n_gemms; i++) rows += all->gemms[i].w->rows;
    all->panel_rows = PANEL_ROWS;
    while (all->panel_rows > BAND && rows / all->panel_rows < 4 * pool_size(pool)) all->panel_rows /= 2;

    // Number the tasks. A product without tokens, such as an expert that none chose, gets none.
    int tasks = 0;
    for (int i = 0; i < all->n_gemms; i++) {
        Gemm *gemm = &all->gemms[i];
        gemm->first_task = tasks;
        if (gemm->count) tasks += CEIL_DIV(gemm->w->rows, all->panel_rows);
    }

    // The inputs are quantized once, for all the panels.
    if (find_matrix(all, is_int8)) {
        size_t bytes = sizeof(Int8Group) * all->in.count * CEIL_DIV(all->in.width, GROUP);
        all->int8_in = reserve(&all->cpu->quantized, bytes);
        pool_run(pool, all->in.count, quantize_input_task, all);
    }
    const Matrix *packed = find_matrix(all, is_few_bits);
    if (packed) {
        size_t bytes = sizeof(InputUnit) * all->in.count * CEIL_DIV(all->in.width, UNIT);
        all->packed_in = reserve(&all->cpu->rounded, bytes);
        all->input_scales = packed->packing->input_scales;
        pool_run(pool, all->in.count, round_input_task, all);
    }
    if (find_matrix(all, shares_pairs)) {
        size_t bytes = sizeof(float) * all->in.count * paired_pitch(all->in.width);
        all->paired_in = reserve(&all->cpu->paired, bytes);
        pool_run(pool, all->in.count, pair_input_task, all);
    }

    pool_run(pool, tasks, panel_task, all);
}

// Each part of a Linear is one product, and their outputs lie side by side.
static void linear(Cpu *cpu, Rows out, Rows in, const Linear *w, bool add) {
    Gemm gemms[COUNT(w->part)];
    int column = 0;
    for (int i = 0; i < w->n_parts; i++) {
        gemms[i] = (Gemm){.w = &w->part[i], .count = out.count, .out = row_of(out, 0) + column};
        column += w->part[i].rows;
    }

    in.count = out.count;
    multiply(&(GroupedGemm){
        .cpu = cpu, .in = in, .out_width = out.width, .add = add, .gemms = gemms, .n_gemms = w->n_parts});
}

static void cpu_matmul(Backend *b, Rows out, Rows in, const Linear *w) {
    linear((Cpu *)b, out, in, w, false);
}
static void cpu_matmul_add(Backend *b, Rows x, Rows in, const Linear *w) { linear((Cpu *)b, x, in, w, true); }

static void cpu_matmul_gated(Backend *b, Rows out, Rows in, const Mlp *w) {
    Gemm gemm = {
        .w = &w->gate_up.part[0],
        .up = &w->gate_up.part[1],
        .mlp = w,
        .count = out.count,
        .out = out.data,
    };
    in.count = out.count;
    multiply(&(GroupedGemm){.cpu = (Cpu *)b, .in = in, .out_width = out.width, .gemms = &gemm, .n_gemms = 1});
}

// ---- 7. Experts -------------------------------------------------------------
// An expert sees only a few of a step's tokens, so even prefill is often bound by memory here. Each token's
// input is copied once for each expert that it chose, and the copies are sorted by expert. All the experts
// then run as one grouped GEMM, and each is read once in a step, or not at all.
//
// A token adds up its results in the order of its own selection, so the rest of the batch cannot change them.

typedef struct {
    Rows x, in;   // (T, C)
    Rows routed;  // (T k, C): the copies; later, the experts' results
    int k;
    const Candidate *selected;  // (T, k): an expert and its weight
    int *places;                // (T, k): each choice's row of `routed`
} Routing;

static void dispatch_task(void *context, int t, int thread) {
    (void)thread;
    const Routing *r = context;
    for (int i = t * r->k; i < (t + 1) * r->k; i++)
        memcpy(row_of(r->routed, r->places[i]), row_of(r->in, t), r->in.width * sizeof(float));
}

static void combine_task(void *context, int t, int thread) {
    (void)thread;
    const Routing *r = context;
    float *x = row_of(r->x, t);
    for (int i = t * r->k; i < (t + 1) * r->k; i++) {
        const float *result = row_of(r->routed, r->places[i]);
        const float weight = r->selected[i].value;
        for (int c = 0; c < r->x.width; c++) x[c] += weight * result[c];
    }
}

// x += the weighted sum of each token's k selected experts, out of E of one size.
static void run_experts(Cpu *cpu, Rows x, Rows in, const Mlp *mlps, int E, const Candidate *selected, int k) {
    const int n = x.count * k;
    const int C = x.width;
    const int I = mlps->down.part[0].cols;
    Rows routed = {.data = reserve(&cpu->routed, sizeof(float) * n * C), .type = F32, .count = n, .width = C};
    Rows hidden = {.data = reserve(&cpu->hidden, sizeof(float) * n * I), .type = F32, .count = n, .width = I};
    int *places = allocate(n, sizeof *places);
    Gemm *ups = allocate(2 * E, sizeof *ups);  // each expert's gate and up
    Gemm *downs = ups + E;

    // A counting sort. First count each expert's tokens, and note each choice's place among them.
    for (int i = 0; i < n; i++) {
        Gemm *up = &ups[selected[i].id];
        places[i] = up->count;
        up->count++;
    }

    // Then each expert takes that many rows, after those of the expert before it.
    int first = 0;
    for (int e = 0; e < E; e++) {
        const int count = ups[e].count;
        ups[e] = (Gemm){
            .w = &mlps[e].gate_up.part[0],
            .up = &mlps[e].gate_up.part[1],
            .mlp = &mlps[e],
            .first = first,
            .count = count,
            .out = row_of(hidden, first),
        };
        downs[e] = (Gemm){
            .w = &mlps[e].down.part[0],
            .first = first,
            .count = count,
            .out = row_of(routed, first),
        };
        first += count;
    }
    for (int i = 0; i < n; i++) places[i] += ups[selected[i].id].first;

    // Send the tokens to their experts, run the MLPs, and bring the results back.
    Routing routing = {.x = x, .in = in, .routed = routed, .k = k, .selected = selected, .places = places};
    pool_run(cpu->pool, x.count, dispatch_task, &routing);
    multiply(&(GroupedGemm){.cpu = cpu, .in = routed, .out_width = I, .gemms = ups, .n_gemms = E});
    multiply(&(GroupedGemm){.cpu = cpu, .in = hidden, .out_width = C, .gemms = downs, .n_gemms = E});
    pool_run(cpu->pool, x.count, combine_task, &routing);

    free(places);
    free(ups);
}

// The top k scores. An expert's weight is its share of the softmax over all E.
static void choose_by_softmax(Candidate *selected, const float *scores, const Router *w) {
    find_best(selected, w->top_k, scores, w->n_experts);
    const float top = selected[0].value;
    const float all = sum_of_exponentials(NULL, scores, w->n_experts, top);
    for (int i = 0; i < w->top_k; i++) selected[i].value = expf(selected[i].value - top) / all;
}

// The top k by sigmoid and bias, within the best groups. An expert's weight is its sigmoid alone.
static void choose_by_sigmoid(Candidate *selected, const float *scores, const Router *w) {
    const int size = w->n_experts / w->n_groups;
    float merits[MAX_EXPERTS] = {0};
    for (int e = 0; e < w->n_experts; e++) merits[e] = 1 / (1 + expf(-scores[e])) + w->choice_bias[e];

    // Rank the groups by their best two, and rule out all but the first few.
    float sums[MAX_EXPERTS] = {0};
    Candidate ranked[MAX_EXPERTS];
    for (int g = 0; g < w->n_groups; g++) {
        find_best(ranked, 2, merits + g * size, size);
        sums[g] = ranked[0].value + ranked[1].value;
    }
    find_best(ranked, w->n_groups, sums, w->n_groups);
    for (int i = w->top_groups; i < w->n_groups; i++)
        for (int j = 0; j < size; j++) merits[ranked[i].id * size + j] = -INFINITY;

    find_best(selected, w->top_k, merits, w->n_experts);
    for (int i = 0; i < w->top_k; i++) selected[i].value = 1 / (1 + expf(-scores[selected[i].id]));
}

// selected (K) = the top k with their weights; then the shared expert
static void choose_experts(Candidate *selected, const float *scores, const Router *w) {
    const int E = w->n_experts;
    const int k = w->top_k;
    if (w->by_sigmoid) {
        choose_by_sigmoid(selected, scores, w);
    } else {
        choose_by_softmax(selected, scores, w);
    }

    float total = 1e-20f;
    for (int i = 0; i < k; i++) total += selected[i].value;
    for (int i = 0; i < k; i++) {
        if (w->normalize) selected[i].value /= total;
        if (w->gains) selected[i].value *= w->gains[selected[i].id];
    }

    if (w->has_shared)
        selected[k] = (Candidate){.id = E, .value = w->by_sigmoid ? 1 : 1 / (1 + expf(-scores[E]))};
}

static void cpu_route(Backend *b, Candidate *selected, Rows scores, const Router *w) {
    (void)b;
    for (int t = 0; t < scores.count; t++) choose_experts(selected + t * n_selected(w), row_of(scores, t), w);
}

static void cpu_experts(Backend *b, Rows x, Rows in, const Candidate *selected, const Experts *w) {
    const int E = w->router.n_experts;
    const int k = w->router.top_k;
    const int K = n_selected(&w->router);

    // The routed experts are the first k that each token selected.
    Candidate *some = allocate((size_t)x.count * k, sizeof *some);  // (T, k)
    for (int t = 0; t < x.count; t++) memcpy(some + t * k, selected + t * K, k * sizeof *some);
    run_experts((Cpu *)b, x, in, w->mlps, E, some, k);

    // The shared expert has a size of its own, so it runs apart, as a mixture of one.
    if (w->router.has_shared) {
        for (int t = 0; t < x.count; t++) some[t] = (Candidate){.id = 0, .value = selected[t * K + k].value};
        run_experts((Cpu *)b, x, in, w->mlps + E, 1, some, 1);
    }
    free(some);
}

// ---- 8. Attention -----------------------------------------------------------
// Decode reads a sequence's whole KV cache for one token, so it is bound by memory. All the queries that read
// the same keys therefore go together, as a bundle. In prefill a bundle is large, and bound by arithmetic.
//
// A page holds a head's keys as (D, PAGE_TOKENS) and its values as (PAGE_TOKENS, D). So both halves of
// attention are weighted sums of rows, and share a kernel: the scores of a page weigh its rows of keys by the
// query, and the output weighs its rows of values by the softmax.
//
// The softmax is online, as in FlashAttention. The past is cut into segments. Each gives a partial result,
// relative to its own largest score, and two partials merge by rescaling both to the larger one's. Segments
// lie at fixed positions and are merged in order. So the threads can share out one token's long past, and
// get the bits that one thread would.

enum { SEGMENT_PAGES = 16, SEGMENT_TOKENS = SEGMENT_PAGES * PAGE_TOKENS, BUNDLE_QUERIES = 64 };

// Where one head of the page that holds `position` begins, in the keys or in the values.
static size_t page_offset(const Attention *w, const Span *span, int position, int kv_head) {
    const size_t page = span->pages[position / PAGE_TOKENS];
    return (page * w->kv_heads + kv_head) * PAGE_TOKENS * w->head_size;
}

// RoPE turns each pair of channels as a point in a plane: i and i + pairs, or two neighbours.
INLINE void rotate(float *head, const float *rotation, int rotated, bool neighbours) {
    const int pairs = rotated / 2;
    for (int i = 0; i < pairs; i++) {
        const int first = neighbours ? 2 * i : i;
        const int second = neighbours ? 2 * i + 1 : pairs + i;
        float x = head[first];
        float y = head[second];
        float cosine = rotation[i];
        float sine = rotation[pairs + i];
        head[first] = x * cosine - y * sine;
        head[second] = y * cosine + x * sine;
    }
}

static const float *rotation_of(const Batch *batch, int t, int rope_offset, int rotated) {
    const float *table = batch->rotations + (size_t)batch->n_tokens * rope_offset;  // (T, rotated)
    return table + (size_t)t * rotated;
}

static void norm_and_rotate(float *head, const Norm *norm, const float *rotation, const Attention *w) {
    if (norm->weight) rms_norm(head, head, w->head_size, norm);
    rotate(head, rotation, w->rotated, false);
}

// to[i * stride] = x[i], as F16
static void store_in_cache(uint16_t *to, int stride, const float *x, int n) {
    for (int i = 0; i < n; i += LANES) {
        uint16_t halves[LANES];
        Vec v = load_some(x + i, n - i, 0);
        store_f16(halves, clamp(v, -65504, 65504));  // as to_f16 does
        for (int j = 0; j < MIN(LANES, n - i); j++) to[(i + j) * stride] = halves[j];
    }
}

// Key-value head g of token t, with its queries.
static void rotate_task(void *context, int task, int thread) {
    (void)thread;
    const Operands *op = context;
    const Batch *batch = op->cpu->batch;
    const Attention *w = op->weights;
    const int t = task / w->kv_heads;
    const int g = task % w->kv_heads;
    const int D = w->head_size;
    const int group = w->heads / w->kv_heads;
    const int position = batch->tokens[t].position;

    const float *rotation = rotation_of(batch, t, w->rope_offset, w->rotated);
    float *heads = row_of(op->out, t);

    // The queries are turned where they lie, and far into a text they may be lengthened.
    const int periods = w->growth ? position / w->growth_period : 0;
    const float gain = periods ? 1 + w->growth * logf(1 + periods) : 1;
    for (int h = g * group; h < (g + 1) * group; h++) {
        float *q = heads + h * query_stride(w);
        norm_and_rotate(q, &w->q_norm, rotation, w);
        for (int d = 0; periods && d < D; d++) q[d] *= gain;
    }
    if (w->borrows) return;

    float *k = heads + w->heads * query_stride(w) + g * D;
    float *v = k + w->kv_heads * D;
    norm_and_rotate(k, &w->k_norm, rotation, w);
    if (w->v_norm.weight) rms_norm(v, v, D, &w->v_norm);

    // The key becomes a column of its page, and the value a row.
    const size_t page = page_offset(w, &batch->spans[batch->tokens[t].span], position, g);
    const int within = position % PAGE_TOKENS;
    store_in_cache(w->keys + page + within, PAGE_TOKENS, k, D);
    store_in_cache(w->values + page + within * D, 1, v, D);
}

static void cpu_rotate_and_store(Backend *b, Rows qkv, const Attention *w) {
    Operands op = {.cpu = (Cpu *)b, .out = qkv, .weights = w};
    pool_run(op.cpu->pool, qkv.count * w->kv_heads, rotate_task, &op);
}

typedef const uint16_t *HeadPage;  // one head's keys, or its values, in one page of the KV cache

// For each query q: out[q][j] += the sum of weights[q][i] * page[i][j], over i in [from, to)
typedef struct {
    float *out;
    const float *weights;
    int out_stride, weights_stride;
    const HeadPage *pages;  // in the order of reading
    int page;               // the one to read now
    int from, to;
    int width;  // of its rows
} WeightedSum;

// The register tile is N queries by two vectors of columns.
INLINE void weighted_sum_tiles(const WeightedSum *s, int N) {
    // Pages lie anywhere, so the hardware cannot guess the next. While READ_STREAMS pages are read one after
    // another, the next READ_STREAMS are fetched side by side, taking turns.
    const HeadPage *ahead = s->pages + ROUND_UP(s->page + 1, READ_STREAMS);
    size_t turn = s->page % READ_STREAMS * s->to * s->width / TWO_VECTORS;

    for (int j = 0; j < s->width; j += TWO_VECTORS) {
        // Take up the sums so far.
        Vec sums[TILE_TOKENS][2];
        UNROLL for (int q = 0; q < N; q++) {
            const float *out = s->out + q * s->out_stride + j;
            sums[q][0] = load(out);
            sums[q][1] = load(out + LANES);
        }

        // Each row is widened once, and serves all the queries.
        const uint16_t *row = s->pages[s->page] + s->from * s->width + j;
        for (int i = s->from; i < s->to; i++) {
            PREFETCH_L2(ahead[turn % READ_STREAMS] + turn / READ_STREAMS * TWO_VECTORS);
            const Vec low = load_f16(row);
            const Vec high = load_f16(row + LANES);
            UNROLL for (int q = 0; q < N; q++) {
                const Vec weight = splat(s->weights[q * s->weights_stride + i]);
                sums[q][0] = multiply_add(weight, low, sums[q][0]);
                sums[q][1] = multiply_add(weight, high, sums[q][1]);
            }
            row += s->width;
            turn++;
        }

        // Put the sums back.
        UNROLL for (int q = 0; q < N; q++) {
            float *out = s->out + q * s->out_stride + j;
            store(out, sums[q][0]);
            store(out + LANES, sums[q][1]);
        }
    }
}

static void weighted_sum(WeightedSum s, int n_queries) {
    WITH_CONSTANT_N(n_queries, weighted_sum_tiles(&s, N));
}

// Queries that read the same keys: all the heads of one group, for some consecutive tokens of a span.
typedef struct {
    const Span *span;
    int kv_head, first_token, n_queries;
    int first_segment, end_segment;  // those before the first lie outside every query's window
} Bundle;

// A partial is what one query has of one segment, or of several merged. With the shares exp(score - top):
//
//     | the sum of share * value (D) | padding | top, the largest score | the sum of the shares |
enum { TOP_FROM_END = 2, SUM_FROM_END = 1 };

typedef struct {  // one call of cpu_attend, for its tasks
    Operands op;
    const Attention *w;
    int group;  // H / G
    int width;  // the floats in a partial
    ARRAY(Bundle) bundles;
    int most_queries, most_segments;
    float *partials;  // (bundles, most_segments, most_queries, width), or NULL if each bundle makes its own
} AttentionPlan;

typedef struct {     // one query head of one token
    const float *q;  // (D); and further on the gate, if there is one
    float *out;      // (D)
    int head;
    int first, end;  // it sees the positions [first, end)
} QueryHead;

typedef struct {  // SEGMENT_TOKENS positions of a bundle's past
    const Bundle *bundle;
    int start;                                         // its first position
    HeadPage pages[2 * SEGMENT_PAGES + READ_STREAMS];  // its keys, its values, the next segment's first keys
} Segment;

// A token sees the whole past, or with a sliding window just the recent past.
static int first_seen(const Attention *w, int position) {
    return w->window ? MAX(0, position + 1 - w->window) : 0;
}

// A bundle's queries are in the order (tokens, group), so their positions never fall.
static QueryHead query_of(const AttentionPlan *plan, const Bundle *bundle, int i) {
    const int t = bundle->first_token + i / plan->group;
    const int h = bundle->kv_head * plan->group + i % plan->group;
    const int position = plan->op.cpu->batch->tokens[t].position;
    return (QueryHead){
        .q = row_of(plan->op.in, t) + h * query_stride(plan->w),
        .out = row_of(plan->op.out, t) + h * plan->w->head_size,
        .head = h,
        .first = first_seen(plan->w, position),
        .end = position + 1,
    };
}

// Adds the segment's values at [from, to), weighed by shares (n, SEGMENT_TOKENS), to n partials.
static void add_values(float *partials, const float *shares, int n, const AttentionPlan *plan,
                       const Segment *segment, int from, int to) {
    WeightedSum sum = {
        .out = partials,
        .out_stride = plan->width,
        .weights_stride = SEGMENT_TOKENS,
        .pages = segment->pages,
        .width = plan->w->head_size,
    };
    for (int page_start = from - from % PAGE_TOKENS; page_start < to; page_start += PAGE_TOKENS) {
        sum.weights = shares + page_start;
        sum.page = SEGMENT_PAGES + page_start / PAGE_TOKENS;
        sum.from = MAX(from - page_start, 0);
        sum.to = MIN(to - page_start, PAGE_TOKENS);
        if (sum.from < sum.to) weighted_sum(sum, n);
    }
}

// One segment's partials for n queries, from `first` on. A position that a query may not see is left out, not
// given a share of 0: it may hold NaN.
static void attend_tile(float *partials, float *room, const AttentionPlan *plan, const Segment *segment,
                        int first, int n) {
    const int D = plan->w->head_size;
    const float scale = plan->w->scale;
    float *scores = room;                                  // (n, SEGMENT_TOKENS)
    float *queries = room + TILE_TOKENS * SEGMENT_TOKENS;  // (n, D)

    // Scale the queries. Query i sees [starts[i], ends[i]) of the segment: that is the causal mask.
    int starts[TILE_TOKENS] = {0};
    int ends[TILE_TOKENS] = {0};
    for (int i = 0; i < n; i++) {
        const QueryHead query = query_of(plan, segment->bundle, first + i);
        for (int d = 0; d < D; d++) queries[i * D + d] = query.q[d] * scale;
        ends[i] = MAX(0, MIN(SEGMENT_TOKENS, query.end - segment->start));
        starts[i] = MAX(0, MIN(SEGMENT_TOKENS, query.first - segment->start));
    }
    memset(scores, 0, sizeof(float) * n * SEGMENT_TOKENS);
    memset(partials, 0, sizeof(float) * n * plan->width);

    // Score every page that any of them sees.
    for (int p = starts[0] - starts[0] % PAGE_TOKENS; p < ends[n - 1]; p += PAGE_TOKENS) {
        const WeightedSum sum = {
            .out = scores + p,
            .weights = queries,
            .out_stride = SEGMENT_TOKENS,
            .weights_stride = D,
            .pages = segment->pages,
            .page = p / PAGE_TOKENS,
            .from = 0,
            .to = D,
            .width = PAGE_TOKENS,
        };
        weighted_sum(sum, n);
    }

    // Turn the scores into shares, in place. The division by their sum waits until all segments are merged.
    for (int i = 0; i < n; i++) {
        float *seen = scores + i * SEGMENT_TOKENS + starts[i];
        float *end = partials + (i + 1) * plan->width;
        const float top = largest(seen, ends[i] - starts[i]);
        end[-TOP_FROM_END] = top;
        end[-SUM_FROM_END] = sum_of_exponentials(seen, seen, ends[i] - starts[i], top);
    }

    // Add up the values, in order of position. All the queries see [from, to), and do that part as one tile.
    // What lies before and after it is added query by query.
    const int from = starts[n - 1];
    const int to = MAX(from, ends[0]);
    for (int i = 0; i < n && starts[i] < from; i++) {
        const float *shares = scores + i * SEGMENT_TOKENS;
        add_values(partials + i * plan->width, shares, 1, plan, segment, starts[i], MIN(from, ends[i]));
    }
    add_values(partials, scores, n, plan, segment, from, to);
    for (int i = 1; i < n; i++) {
        const float *shares = scores + i * SEGMENT_TOKENS;
        add_values(partials + i * plan->width, shares, 1, plan, segment, to, ends[i]);
    }
}

// The partials of all a bundle's queries, for segment `number`.
static void attend_segment(float *partials, float *room, const AttentionPlan *plan, const Bundle *bundle,
                           int number) {
    const Attention *w = plan->w;
    const int last = query_of(plan, bundle, bundle->n_queries - 1).end - 1;

    // List the pages in the order of reading. Past the bundle's last position, its last page stands in.
    Segment segment = {.bundle = bundle, .start = number * SEGMENT_TOKENS};
    for (int i = 0; i < (int)COUNT(segment.pages); i++) {
        const bool of_values = i / SEGMENT_PAGES == 1;
        const int start = segment.start + i / (2 * SEGMENT_PAGES) * SEGMENT_TOKENS;  // its own, or the next
        const int position = start + i % SEGMENT_PAGES * PAGE_TOKENS;
        const uint16_t *cache = of_values ? w->values : w->keys;
        segment.pages[i] = cache + page_offset(w, bundle->span, MIN(position, last), bundle->kv_head);
    }

    for (int i = 0; i < bundle->n_queries; i += TILE_TOKENS) {
        const int n = MIN(TILE_TOKENS, bundle->n_queries - i);
        attend_tile(partials + i * plan->width, room, plan, &segment, i, n);
    }
}

// The online softmax's step: rescale both partials to the larger top, and add them.
static void merge_partial(float *total, const float *next, int width) {
    const float old_top = total[width - TOP_FROM_END];
    const float new_top = next[width - TOP_FROM_END];
    const float top = fmaxf(old_top, new_top);
    const float old_scale = expf(old_top - top);
    const float new_scale = expf(new_top - top);

    // This covers the sum of the shares too. It also spoils the top, which is then set.
    for (int d = 0; d < width; d += LANES)
        store(total + d, load(total + d) * old_scale + load(next + d) * new_scale);
    total[width - TOP_FROM_END] = top;
}

// Divides by the sum of the shares, which completes the softmax, and applies the head's gate.
static void finish_query(QueryHead query, const float *total, const AttentionPlan *plan) {
    const Attention *w = plan->w;
    const int D = w->head_size;
    float sum = total[plan->width - SUM_FROM_END];
    if (w->sinks) sum += expf(w->sinks[query.head] - total[plan->width - TOP_FROM_END]);

    for (int d = 0; d < D; d += LANES) {
        Vec v = load(total + d) * (1 / sum);
        if (w->gated) v *= sigmoid(load_some(query.q + gate_offset(w) + d, D - d, 0));
        store_some(query.out + d, D - d, v);
    }
}

// Room for two segments' partials, then for a tile's scores and queries.
static float *attention_room(const AttentionPlan *plan, int thread) {
    const int for_partials = 2 * plan->most_queries * plan->width;
    const int for_tile = TILE_TOKENS * (SEGMENT_TOKENS + plan->w->head_size);
    return reserve(&plan->op.cpu->scratch[thread], (for_partials + for_tile) * sizeof(float));
}

// One segment of one bundle, into plan->partials.
static void segment_task(void *context, int task, int thread) {
    const AttentionPlan *plan = context;
    const Bundle *bundle = &plan->bundles.items[task / plan->most_segments];
    const int segment = bundle->first_segment + task % plan->most_segments;
    if (segment >= bundle->end_segment) return;

    float *partials = plan->partials + (size_t)task * plan->most_queries * plan->width;
    attend_segment(partials, attention_room(plan, thread), plan, bundle, segment);
}

// One bundle, from its partials to its outputs.
static void bundle_task(void *context, int task, int thread) {
    const AttentionPlan *plan = context;
    const Bundle *bundle = &plan->bundles.items[task];
    const size_t size = plan->most_queries * plan->width;  // of one segment's partials
    float *totals = attention_room(plan, thread);

    for (int s = bundle->first_segment; s < bundle->end_segment; s++) {
        // Find the segment's partials, or make them.
        float *partials;
        if (plan->partials) {
            partials = plan->partials + (task * plan->most_segments + s - bundle->first_segment) * size;
        } else {
            partials = totals + size;
            attend_segment(partials, totals + 2 * size, plan, bundle, s);
        }

        // A query's total starts as its first segment's partial, and takes in each later one that it sees.
        for (int i = 0; i < bundle->n_queries; i++) {
            const QueryHead query = query_of(plan, bundle, i);
            float *total = totals + i * plan->width;
            const float *partial = partials + i * plan->width;
            if (s <= query.first / SEGMENT_TOKENS) {
                memcpy(total, partial, sizeof(float) * plan->width);
            } else if (s * SEGMENT_TOKENS < query.end) {
                merge_partial(total, partial, plan->width);
            }
        }
    }

    for (int i = 0; i < bundle->n_queries; i++)
        finish_query(query_of(plan, bundle, i), totals + i * plan->width, plan);
}

// Cuts a span's queries for one key-value head into bundles of about BUNDLE_QUERIES.
static void add_bundles(AttentionPlan *plan, const Span *span, int kv_head) {
    const Token *tokens = plan->op.cpu->batch->tokens;
    const int most_tokens = CEIL_DIV(BUNDLE_QUERIES, plan->group);
    const int end = span->first + span->count;

    for (int t = span->first; t < end; t += most_tokens) {
        const int n = MIN(most_tokens, end - t);
        const Bundle bundle = {
            .span = span,
            .kv_head = kv_head,
            .first_token = t,
            .n_queries = n * plan->group,
            .first_segment = first_seen(plan->w, tokens[t].position) / SEGMENT_TOKENS,
            .end_segment = tokens[t + n - 1].position / SEGMENT_TOKENS + 1,
        };
        plan->most_queries = MAX(plan->most_queries, bundle.n_queries);
        plan->most_segments = MAX(plan->most_segments, bundle.end_segment - bundle.first_segment);
        PUSH(&plan->bundles, bundle);
    }
}

static void cpu_attend(Backend *b, Rows out, Rows qkv, const Attention *w) {
    Cpu *cpu = (Cpu *)b;
    AttentionPlan plan = {
        .op = {.cpu = cpu, .out = out, .in = qkv},
        .w = w,
        .group = w->heads / w->kv_heads,
        .width = ROUND_UP(w->head_size, TWO_VECTORS) + LANES,
    };
    for (int g = 0; g < w->kv_heads; g++)
        for (int s = 0; s < cpu->batch->n_spans; s++) add_bundles(&plan, &cpu->batch->spans[s], g);

    // A few tokens make too few bundles to keep the threads busy. So each segment of their past becomes a
    // task first, which is known as split-KV or flash decoding.
    if (out.count <= 8 && plan.most_segments > 1) {
        const int tasks = plan.bundles.count * plan.most_segments;
        plan.partials = reserve(&cpu->partials, sizeof(float) * tasks * plan.most_queries * plan.width);
        pool_run(cpu->pool, tasks, segment_task, &plan);
    }

    pool_run(cpu->pool, plan.bundles.count, bundle_task, &plan);
    free(plan.bundles.items);
}

// ---- 9. DeltaNet ------------------------------------------------------------
// Each token needs the state that the one before it left, so the threads share out channels and heads, not
// tokens. Decode reads and writes a whole state for one token, and is bound by memory. Prefill keeps a part
// of the state in the cache while all the tokens pass, and is bound by arithmetic.
//
// Either way the tokens go one at a time, and a slot holds the state unrounded. So the bits cannot depend on
// where a step ended.

enum { CONV_CHANNELS = 512, STATE_VECTORS = 4, STATE_COLUMNS = STATE_VECTORS * LANES };

// The convolution's input at token t, from that channel on. Before the span, it is in the saved window.
static const float *conv_input(const Operands *op, const Span *span, int t, int channel) {
    static const float zeros[CONV_CHANNELS];
    const DeltaNet *w = op->weights;
    const size_t past = w->conv_taps - 1;
    if (t >= span->first) return row_of(op->in, t) + channel;
    if (span->state == NO_SLOT) return zeros;

    const size_t window_end = (span->state + 1) * past;  // as a row of all the slots' windows
    return w->conv_history + (window_end - (span->first - t)) * op->out.width + channel;
}

// CONV_CHANNELS channels of one span:  out[t][c] = silu(the sum over j of conv[j][c] input[t - past + j][c])
static void convolve_task(void *context, int task, int thread) {
    (void)thread;
    const Operands *op = context;
    const DeltaNet *w = op->weights;
    const Batch *batch = op->cpu->batch;
    const Span *span = &batch->spans[task % batch->n_spans];
    const int M = op->out.width;
    const int past = w->conv_taps - 1;
    const int channel = task / batch->n_spans * CONV_CHANNELS;
    const int n = MIN(CONV_CHANNELS, M - channel);

    for (int t = span->first; t < span->first + span->count; t++) {
        // Weigh the inputs, from the oldest to the token's own.
        float sums[CONV_CHANNELS] = {0};
        for (int j = 0; j <= past; j++) {
            const float *tap = w->conv + j * M + channel;
            const float *input = conv_input(op, span, t - past + j, channel);
            for (int i = 0; i < n; i++) sums[i] += tap[i] * input[i];
        }
        for (int i = 0; i < n; i += LANES)
            store_some(row_of(op->out, t) + channel + i, n - i, silu(load(sums + i)));

        // If the engine may resume here, save the inputs that the next token will need.
        const int save = batch->tokens[t].save;
        if (save == NO_SLOT) continue;
        for (int j = 0; j < past; j++) {
            float *saved = w->conv_history + ((size_t)save * past + j) * M + channel;
            memcpy(saved, conv_input(op, span, t + 1 - past + j, channel), n * sizeof(float));
        }
    }
}

static void cpu_convolve(Backend *b, Rows mixed, Rows projected, const DeltaNet *w) {
    Operands op = {.cpu = (Cpu *)b, .out = mixed, .in = projected, .weights = w};
    const int tasks = op.cpu->batch->n_spans * CEIL_DIV(mixed.width, CONV_CHANNELS);
    pool_run(op.cpu->pool, tasks, convolve_task, &op);
}

typedef struct {             // one token, for one value head
    const float *q, *k;      // (Dk)
    const float *v, *z;      // (Dv)
    float q_scale, k_scale;  // they would give q the length 1 / sqrt(Dk), and k the length 1
    float decay, beta;       // how much of the state is kept, and how firmly v is written
} DeltaInputs;

static DeltaInputs delta_inputs(const Operands *op, int t, int h) {
    const DeltaNet *w = op->weights;
    const int Hk = w->key_heads;
    const int Hv = w->value_heads;
    const int Dk = w->key_size;
    const int Dv = w->value_size;

    // Hv / Hk value heads share each head of q and k.
    const float *mixed = row_of(op->in, t);
    const float *q = mixed + h / (Hv / Hk) * Dk;
    const float *k = q + Hk * Dk;
    const float *z = row_of(op->second, t) + op->in.width;  // (Hv, Dv)
    const float *a = z + Hv * Dv;                           // (Hv)
    const float *b = a + Hv;                                // (Hv)

    const float rate = a[h] + w->dt_bias[h];
    const float softplus = rate > 20 ? rate : log1pf(expf(rate));
    return (DeltaInputs){
        .q = q,
        .k = k,
        .v = mixed + 2 * Hk * Dk + h * Dv,
        .z = z + h * Dv,
        .q_scale = 1 / sqrtf((sum_of_squares(q, Dk) + 1e-6f) * Dk),
        .k_scale = 1 / sqrtf(sum_of_squares(k, Dk) + 1e-6f),
        .decay = exponential(splat(-expf(w->a_log[h]) * softplus))[0],  // unlike expf, never subnormal
        .beta = 1 / (1 + expf(-b[h])),
    };
}

// One token of the gated delta rule, in two passes over the n columns that S holds, from `column` on:
//
//     S *= decay        S += k (beta (v - S'k))'        o = S'q
static void delta_token(float *o, Vec (*S)[STATE_VECTORS], DeltaInputs in, int Dk, int column, int n) {
    // What the state recalls for k. The decay and k's scale are applied to the sum, not to each term.
    Vec recalled[STATE_VECTORS] = {0};
    for (int i = 0; i < Dk; i++) {
        const Vec k = splat(in.k[i]);
        UNROLL for (int j = 0; j < STATE_VECTORS; j++) recalled[j] = multiply_add(k, S[i][j], recalled[j]);
    }

    // How far that must move towards v.
    Vec change[STATE_VECTORS];
    UNROLL for (int j = 0; j < STATE_VECTORS; j++) {
        Vec v = load_some(in.v + column + j * LANES, n - j * LANES, 0);
        change[j] = (v - recalled[j] * (in.decay * in.k_scale)) * (in.beta * in.k_scale);
    }

    // Decay and update each row, and ask it q while it is in registers.
    Vec answer[STATE_VECTORS] = {0};
    for (int i = 0; i < Dk; i++) {
        const Vec k = splat(in.k[i]);
        const Vec q = splat(in.q[i]);
        UNROLL for (int j = 0; j < STATE_VECTORS; j++) {
            S[i][j] = multiply_add(k, change[j], S[i][j] * in.decay);
            answer[j] = multiply_add(q, S[i][j], answer[j]);
        }
    }

    UNROLL for (int j = 0; j < STATE_VECTORS; j++) {
        store_some(o + column + j * LANES, n - j * LANES, answer[j] * in.q_scale);
    }
}

// Copies Dk rows of n columns between a slot, where they are dense, and S, where they are STATE_COLUMNS wide.
static void copy_state(float *to, int to_width, const float *from, int from_width, int Dk, int n) {
    for (int i = 0; i < Dk; i++)
        for (int j = 0; j < n; j += LANES)
            store_some(to + i * to_width + j, n - j, load_some(from + i * from_width + j, n - j, 0));
}

// One value head of one span. The columns of S evolve apart, so a block of them that fits the first-level
// cache goes through all the tokens before the next block begins. A slot holds the blocks one after another.
static void delta_task(void *context, int task, int thread) {
    const Operands *op = context;
    const DeltaNet *w = op->weights;
    const int Hv = w->value_heads;
    const int Dk = w->key_size;
    const int Dv = w->value_size;
    const int h = task % Hv;
    const Span *span = &op->cpu->batch->spans[task / Hv];
    const size_t slot_size = (size_t)Hv * Dk * Dv;

    // The thread's scratch holds a block of S, then each token's inputs, which all the blocks share.
    const size_t block_bytes = sizeof(float) * Dk * STATE_COLUMNS;
    void *S = reserve(&op->cpu->scratch[thread], block_bytes + span->count * sizeof(DeltaInputs));
    DeltaInputs *inputs = (DeltaInputs *)((char *)S + block_bytes);
    for (int i = 0; i < span->count; i++) inputs[i] = delta_inputs(op, span->first + i, h);

    for (int column = 0; column < Dv; column += STATE_COLUMNS) {
        const int n = MIN(STATE_COLUMNS, Dv - column);
        float *block = w->states + (h * Dv + column) * Dk;  // in slot 0

        // Start from the span's slot. What that does not fill is zeros.
        const bool resumes = span->state != NO_SLOT;
        if (!resumes || n < STATE_COLUMNS) memset(S, 0, block_bytes);
        if (resumes) copy_state(S, STATE_COLUMNS, block + span->state * slot_size, n, Dk, n);

        // Run the tokens, and save the block wherever the engine may resume.
        for (int i = 0; i < span->count; i++) {
            const int t = span->first + i;
            const int save = op->cpu->batch->tokens[t].save;
            delta_token(row_of(op->out, t) + h * Dv, S, inputs[i], Dk, column, n);
            if (save != NO_SLOT) copy_state(block + save * slot_size, n, S, STATE_COLUMNS, Dk, n);
        }
    }

    // Each answer is normed, and gated by z.
    for (int i = 0; i < span->count; i++) {
        float *o = row_of(op->out, span->first + i) + h * Dv;
        rms_norm(o, o, Dv, &w->norm);
        for (int j = 0; j < Dv; j += LANES) {
            const Vec gate = silu(load_some(inputs[i].z + j, Dv - j, 0));
            store_some(o + j, Dv - j, load_some(o + j, Dv - j, 0) * gate);
        }
    }
}

static void cpu_delta_rule(Backend *b, Rows out, Rows mixed, Rows projected, const DeltaNet *w) {
    Operands op = {.cpu = (Cpu *)b, .out = out, .in = mixed, .second = projected, .weights = w};
    pool_run(op.cpu->pool, op.cpu->batch->n_spans * w->value_heads, delta_task, &op);
}

// ---- 10. Latent attention ---------------------------------------------------
// All of a token's heads read the same rows of the cache, and there are tens of heads. So even decode is
// bound by arithmetic here, and each token can go alone. It gathers the rows that it sees, a chunk at a time,
// into the first-level cache. Its scores are then a matrix product, in which the chunk plays the weights and
// the heads play the tokens. The softmax is part 8's: chunks merge into segments, and those into the total.

enum { CHUNK_ROWS = 32 };

typedef struct {  // one call of matmul_heads, for its tasks
    Operands op;
    int heads;
} HeadProducts;

// One panel of one head's matrix, against all the tokens.
static void head_panel_task(void *context, int task, int thread) {
    const HeadProducts *all = context;
    const Operands *op = &all->op;
    const Matrix *w = op->weights;
    const int T = op->out.count;
    const int rows = w->rows / all->heads;
    const int h = task % all->heads;
    const int first = task / all->heads * PANEL_ROWS;
    const Panel panel = {.w = w, .first = h * rows + first, .rows = MIN(PANEL_ROWS, rows - first)};

    // The thread's scratch holds the sums, the room for packing, and then this head's inputs side by side.
    const size_t for_packing = PANEL_ROWS * PITCH + TILE_TOKENS * (w->cols + FOUR_VECTORS);
    const size_t floats = (size_t)T * (SUMS_WIDTH + w->cols) + for_packing;
    float *sums = reserve(&op->cpu->scratch[thread], floats * sizeof(float));
    float *room = sums + T * SUMS_WIDTH;
    float *inputs = room + for_packing;
    for (int t = 0; t < T; t++)
        memcpy(inputs + t * w->cols, row_of(op->in, t) + h * (op->in.width / all->heads),
               w->cols * sizeof(float));

    memset(sums, 0, sizeof(float) * T * SUMS_WIDTH);
    float_sums(sums, room, panel, inputs, NULL, T);
    for (int t = 0; t < T; t++)
        memcpy(row_of(op->out, t) + h * (op->out.width / all->heads) + first, sums + t * SUMS_WIDTH,
               panel.rows * sizeof(float));
}

static void cpu_matmul_heads(Backend *b, Rows out, Rows in, const Matrix *w, int heads) {
    HeadProducts all = {.op = {.cpu = (Cpu *)b, .out = out, .in = in, .weights = w}, .heads = heads};
    pool_run(all.op.cpu->pool, heads * CEIL_DIV(w->rows / heads, PANEL_ROWS), head_panel_task, &all);
}

// A position's row, in a cache of (pages, PAGE_TOKENS, width), for the sequence of token t.
static uint16_t *cached_row(uint16_t *cache, int width, const Batch *batch, int t, int position) {
    const size_t page = batch->spans[batch->tokens[t].span].pages[position / PAGE_TOKENS];
    return cache + (page * PAGE_TOKENS + position % PAGE_TOKENS) * width;
}

static void store_latent_task(void *context, int t, int thread) {
    (void)thread;
    const Operands *op = context;
    const Batch *batch = op->cpu->batch;
    const Latent *w = op->weights;
    const int R = w->rank;
    const int r = w->rotated;
    const float *rotation = rotation_of(batch, t, w->rope_offset, r);

    // Each absorbed query ends with the query's own last r channels, turned.
    for (int h = 0; h < w->heads; h++) {
        float *end = row_of(op->out, t) + h * (R + r) + R;
        memcpy(end, row_of(op->in, t) + h * (w->plain_size + r) + w->plain_size, r * sizeof(float));
        rotate(end, rotation, r, w->neighbours);
    }

    float *latent = row_of(op->second, t);
    rms_norm(latent, latent, R, &w->kv_norm);
    rotate(latent + R, rotation, r, w->neighbours);
    store_in_cache(cached_row(w->cache, R + r, batch, t, batch->tokens[t].position), 1, latent, R + r);
}

static void cpu_store_latent(Backend *b, Rows absorbed, Rows q, Rows kv, const Latent *w) {
    Operands op = {.cpu = (Cpu *)b, .out = absorbed, .in = q, .second = kv, .weights = w};
    pool_run(op.cpu->pool, kv.count, store_latent_task, &op);
}

typedef struct {  // one token's heads, and the rows of a cache that they are to score
    const Batch *batch;
    int token, heads;
    uint16_t *cache;
    const int *positions;  // those that it sees; or NULL for all, in order
    int width, padded;     // of a row: as cached, and with zeros up to what the tiles take

    float *queries;   // (heads, padded)
    float *scores;    // (heads, SUMS_WIDTH), of the chunk
    uint16_t *chunk;  // (CHUNK_ROWS, padded)
    float *spare;
} Scorer;

// Gives it room in `buffer`, with so many floats to spare, and copies in its queries, times `scale`.
static void open_scorer(Scorer *s, Buffer *buffer, size_t spare, const float *queries, float scale) {
    s->padded = ROUND_UP(s->width, FOUR_VECTORS);
    const size_t floats = (size_t)s->heads * (s->padded + SUMS_WIDTH) + CHUNK_ROWS * s->padded / 2;
    s->queries = reserve(buffer, (floats + spare) * sizeof(float));
    s->scores = s->queries + s->heads * s->padded;
    s->chunk = (uint16_t *)(s->scores + s->heads * SUMS_WIDTH);
    s->spare = s->queries + floats;

    memset(s->queries, 0, floats * sizeof(float));
    for (int h = 0; h < s->heads; h++)
        for (int d = 0; d < s->width; d++) s->queries[h * s->padded + d] = queries[h * s->width + d] * scale;
}

// Gathers n of the rows that the token sees, from its `first` on, and has each head score them.
static void score_chunk(const Scorer *s, int first, int n) {
    for (int i = 0; i < n; i++) {
        const int position = s->positions ? s->positions[first + i] : first + i;
        const uint16_t *row = cached_row(s->cache, s->width, s->batch, s->token, position);
        memcpy(s->chunk + i * s->padded, row, s->width * sizeof *row);
    }

    const TileWeights rows = {.type = F16,
                              .data = (const char *)s->chunk,
                              .rows = n,
                              .cols = s->padded,
                              .stride = s->padded * sizeof(uint16_t)};
    for (int h = 0; h < s->heads; h++)
        memset(s->scores + h * SUMS_WIDTH, 0, (CHUNK_ROWS + TILE_ROWS) * sizeof(float));
    for (int h = 0; h < s->heads; h += TILE_TOKENS) {
        const TileInputs heads = {.x = s->queries + h * s->padded, .stride = s->padded};
        float_kernel(s->scores + h * SUMS_WIDTH, rows, heads, MIN(TILE_TOKENS, s->heads - h));
    }
}

typedef struct {  // one call of choose_positions or attend_latent, for its tasks
    Operands op;
    int *positions;  // (T, top_k)
    int first_token, most_segments;
    float *results;  // of each token's segments, for the few tokens from first_token on
    size_t size;     // the floats in one of those
} LatentPlan;

// Runs `by_segment` for each segment of each token, and then `by_token`. The tokens take turns, a few at a
// time, so that a long prompt's results need little memory. A token sees at most `most_seen` positions.
static void run_segments(LatentPlan *plan, int most_seen, Task *by_segment, Task *by_token) {
    enum { TURN_BYTES = 16 << 20 };
    Cpu *cpu = plan->op.cpu;
    const int T = plan->op.in.count;
    plan->most_segments = 1;
    for (int t = 0; t < T; t++) {
        const int seen = MIN(cpu->batch->tokens[t].position + 1, most_seen);
        plan->most_segments = MAX(plan->most_segments, CEIL_DIV(seen, SEGMENT_TOKENS));
    }

    const size_t token_bytes = plan->most_segments * plan->size * sizeof(float);
    const int turn = MIN(T, (int)CEIL_DIV(TURN_BYTES, token_bytes));
    plan->results = reserve(&cpu->partials, turn * token_bytes);
    for (plan->first_token = 0; plan->first_token < T; plan->first_token += turn) {
        const int n = MIN(turn, T - plan->first_token);
        pool_run(cpu->pool, n * plan->most_segments, by_segment, plan);
        pool_run(cpu->pool, n, by_token, plan);
    }
}

// Turns the indexer's queries, and puts its key, after LayerNorm and RoPE, in the cache.
static void store_index_task(void *context, int t, int thread) {
    (void)thread;
    const Operands *op = context;
    const Batch *batch = op->cpu->batch;
    const Latent *w = op->weights;
    const Indexer *indexer = &w->indexer;
    const int Di = indexer->head_size;
    const float *rotation = rotation_of(batch, t, w->rope_offset, w->rotated);
    for (int j = 0; j < indexer->heads; j++)
        rotate(row_of(op->in, t) + j * Di, rotation, w->rotated, indexer->neighbours);

    float *key = row_of(op->second, t);
    float sum = 0;
    for (int d = 0; d < Di; d++) sum += key[d];
    for (int d = 0; d < Di; d++) key[d] -= sum / Di;
    rms_norm(key, key, Di, &(Norm){.weight = indexer->k_weight, .epsilon = 1e-6f});
    for (int d = 0; d < Di; d++) key[d] += indexer->k_bias[d];

    rotate(key, rotation, w->rotated, indexer->neighbours);
    store_in_cache(cached_row(indexer->keys, Di, batch, t, batch->tokens[t].position), 1, key, Di);
}

// The indexer's scores for one segment of a token's past. A token that may keep all its past needs none.
static void index_segment_task(void *context, int task, int thread) {
    const LatentPlan *plan = context;
    const Operands *op = &plan->op;
    const Indexer *w = &((const Latent *)op->weights)->indexer;
    const int t = plan->first_token + task / plan->most_segments;
    const int start = task % plan->most_segments * SEGMENT_TOKENS;
    const int seen = op->cpu->batch->tokens[t].position + 1;
    if (seen <= w->top_k || start >= seen) return;

    Scorer s = {
        .batch = op->cpu->batch, .token = t, .heads = w->heads, .cache = w->keys, .width = w->head_size};
    open_scorer(&s, &op->cpu->scratch[thread], 0, row_of(op->in, t), 1);
    const float *weights = row_of(op->second, t) + w->head_size;  // (Hi)
    float *out = plan->results + task * plan->size;               // (SEGMENT_TOKENS)

    for (int first = 0; first < MIN(SEGMENT_TOKENS, seen - start); first += CHUNK_ROWS) {
        score_chunk(&s, start + first, MIN(CHUNK_ROWS, seen - start - first));
        for (int i = 0; i < CHUNK_ROWS; i += LANES) {
            Vec sum = {0};
            for (int j = 0; j < w->heads; j++)
                sum = multiply_add(larger(load(s.scores + j * SUMS_WIDTH + i), splat(0)), splat(weights[j]),
                                   sum);
            store(out + first + i, sum);
        }
    }
}

// A whole number that is in the same order as the floats.
static uint32_t rank_of(float x) {
    const uint32_t bits = float_bits(x + 0.0f);  // which makes -0 into 0
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

static int count_at_least(const float *scores, int n, uint32_t least) {
    int count = 0;
    for (int p = 0; p < n; p++) count += rank_of(scores[p]) >= least;
    return count;
}

// Lists a token's best positions, in order. Among equals the earlier wins.
static void choose_task(void *context, int i, int thread) {
    (void)thread;
    const LatentPlan *plan = context;
    const int k = ((const Latent *)plan->op.weights)->indexer.top_k;
    const int t = plan->first_token + i;
    const int n = plan->op.cpu->batch->tokens[t].position + 1;
    const float *scores = plan->results + (size_t)i * plan->most_segments * plan->size;  // (n)
    int *out = plan->positions + (size_t)t * k;
    if (n <= k) {
        for (int p = 0; p < n; p++) out[p] = p;
        return;
    }

    // Find the k-th largest score, a bit at a time from the top.
    uint32_t least = 0;
    for (uint32_t bit = 1u << 31; bit; bit >>= 1)
        if (count_at_least(scores, n, least | bit) >= k) least |= bit;

    // Take all that are above it, and as many of its equals as there is room for.
    int equals = k;
    for (int p = 0; p < n; p++) equals -= rank_of(scores[p]) > least;
    for (int p = 0; p < n; p++) {
        const uint32_t rank = rank_of(scores[p]);
        if (rank < least || (rank == least && !equals)) continue;
        if (rank == least) equals--;
        *out++ = p;
    }
}

static void cpu_choose_positions(Backend *b, int *positions, Rows q, Rows k, const Latent *w) {
    LatentPlan plan = {
        .op = {.cpu = (Cpu *)b, .in = q, .second = k, .weights = w},
        .positions = positions,
        .size = SEGMENT_TOKENS,
    };
    pool_run(plan.op.cpu->pool, q.count, store_index_task, &plan.op);
    run_segments(&plan, INT32_MAX, index_segment_task, choose_task);
}

static int most_seen(const Latent *w) { return w->indexer.top_k ? w->indexer.top_k : INT32_MAX; }
static int partial_width(const Latent *w) { return ROUND_UP(latent_width(w), FOUR_VECTORS) + LANES; }

// Each head's partial, for the n rows that have just been scored.
static void attend_chunk(float *partials, const Scorer *s, int n, int width) {
    memset(partials, 0, sizeof(float) * s->heads * width);
    for (int h = 0; h < s->heads; h++) {
        float *scores = s->scores + h * SUMS_WIDTH;
        float *end = partials + (h + 1) * width;
        end[-TOP_FROM_END] = largest(scores, n);
        end[-SUM_FROM_END] = sum_of_exponentials(scores, scores, n, end[-TOP_FROM_END]);
    }

    // To weighted_sum the chunk is a page, and so is all that it fetches ahead. It sums the last r columns
    // too, which nothing reads.
    HeadPage pages[2 * READ_STREAMS];
    for (size_t i = 0; i < COUNT(pages); i++) pages[i] = s->chunk;
    WeightedSum sum = {
        .out_stride = width, .weights_stride = SUMS_WIDTH, .pages = pages, .to = n, .width = s->padded};
    for (int h = 0; h < s->heads; h += TILE_TOKENS) {
        sum.out = partials + h * width;
        sum.weights = s->scores + h * SUMS_WIDTH;
        weighted_sum(sum, MIN(TILE_TOKENS, s->heads - h));
    }
}

// Each head's partial, for one segment of the positions that a token sees.
static void latent_segment_task(void *context, int task, int thread) {
    const LatentPlan *plan = context;
    const Operands *op = &plan->op;
    const Latent *w = op->weights;
    const int width = partial_width(w);
    const int t = plan->first_token + task / plan->most_segments;
    const int start = task % plan->most_segments * SEGMENT_TOKENS;
    const int seen = MIN(op->cpu->batch->tokens[t].position + 1, most_seen(w));
    if (start >= seen) return;

    Scorer s = {
        .batch = op->cpu->batch, .token = t, .heads = w->heads, .cache = w->cache, .width = latent_width(w)};
    if (w->indexer.top_k) s.positions = plan->positions + (size_t)t * w->indexer.top_k;
    open_scorer(&s, &op->cpu->scratch[thread], plan->size, row_of(op->in, t), w->scale);

    // The first chunk's partials start the totals, which take in each later one's.
    float *totals = plan->results + task * plan->size;
    for (int first = start; first < MIN(start + SEGMENT_TOKENS, seen); first += CHUNK_ROWS) {
        const int n = MIN(CHUNK_ROWS, seen - first);
        score_chunk(&s, first, n);
        attend_chunk(first == start ? totals : s.spare, &s, n, width);
        for (int h = 0; first > start && h < w->heads; h++)
            merge_partial(totals + h * width, s.spare + h * width, width);
    }
}

// Merges a token's segments in order, and completes the softmax.
static void latent_token_task(void *context, int i, int thread) {
    (void)thread;
    const LatentPlan *plan = context;
    const Latent *w = plan->op.weights;
    const int width = partial_width(w);
    const int t = plan->first_token + i;
    const int seen = MIN(plan->op.cpu->batch->tokens[t].position + 1, most_seen(w));

    for (int h = 0; h < w->heads; h++) {
        float *total = plan->results + (size_t)i * plan->most_segments * plan->size + h * width;
        for (int s = 1; s < CEIL_DIV(seen, SEGMENT_TOKENS); s++)
            merge_partial(total, total + s * plan->size, width);

        float *out = row_of(plan->op.out, t) + h * w->rank;
        const float inverse = 1 / total[width - SUM_FROM_END];
        for (int d = 0; d < w->rank; d++) out[d] = total[d] * inverse;
    }
}

static void cpu_attend_latent(Backend *b, Rows out, Rows absorbed, const int *positions, const Latent *w) {
    LatentPlan plan = {
        .op = {.cpu = (Cpu *)b, .out = out, .in = absorbed, .weights = w},
        .positions = (int *)positions,
        .size = (size_t)w->heads * partial_width(w),
    };
    run_segments(&plan, most_seen(w), latent_segment_task, latent_token_task);
}

// ---- 11. The backend --------------------------------------------------------
// Its memory is the host's, so there is little to do but load, and list the operations.

static bool cpu_load(Backend *b, Matrix *w, bool int8, Error *error) {
    if (w->type == FP8 && !w->scales) return fail(error, "an FP8 matrix has no scales");
    if (w->type == PACKED) return load_packed(b, w, error);
    if (int8 && w->type != INT8) return load_as_int8(b, w, error);
    return true;
}

static void embed_task(void *context, int t, int thread) {
    const Operands *op = context;
    const int id = op->cpu->batch->tokens[t].id;
    const Matrix *table = op->weights;
    Buffer *room = &op->cpu->scratch[thread];
    const float *row =
        table->type == PACKED ? decode_packed_row(room, table, id) : unpack_row(room, table, id);
    memcpy(row_of(op->out, t), row, op->out.width * sizeof(float));
}

static void cpu_embed(Backend *b, Rows x, const Matrix *table) {
    Operands op = {.cpu = (Cpu *)b, .out = x, .weights = table};
    pool_run(op.cpu->pool, x.count, embed_task, &op);
}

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
    cpu->batch = batch;
    cpu->summaries = out;
    pass(context);
    return true;
}

static void cpu_close(Backend *b) {
    Cpu *cpu = (Cpu *)b;
    for (int i = 0; i < cpu->mappings.count; i++)
        munmap(cpu->mappings.items[i].data, cpu->mappings.items[i].bytes);
    free(cpu->mappings.items);

    for (int i = 0; i < pool_size(cpu->pool); i++) free(cpu->scratch[i].data);
    free(cpu->scratch);
    free(cpu->quantized.data);
    free(cpu->paired.data);
    free(cpu->rounded.data);
    free(cpu->routed.data);
    free(cpu->hidden.data);
    free(cpu->partials.data);

    pool_close(cpu->pool);
    free(cpu);
}

static Backend *cpu_open(int threads) {
    Cpu *cpu = allocate(1, sizeof *cpu);
    cpu->pool = pool_open(threads > 0 ? threads : usable_cores());
    threads = pool_size(cpu->pool);  // the system may have refused some
    cpu->scratch = allocate(threads, sizeof(Buffer));

    cpu->backend = (Backend){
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
        .rotate_and_store = cpu_rotate_and_store,
        .attend = cpu_attend,
        .matmul_gated = cpu_matmul_gated,
        .summarize = cpu_summarize,

        .add_norm = cpu_add_norm,
        .scale = cpu_scale,
        .clear = cpu_clear,
        .gate = cpu_gate,
        .route = cpu_route,
        .experts = cpu_experts,
        .convolve = cpu_convolve,
        .delta_rule = cpu_delta_rule,
        .matmul_heads = cpu_matmul_heads,
        .store_latent = cpu_store_latent,
        .choose_positions = cpu_choose_positions,
        .attend_latent = cpu_attend_latent,
    };
    snprintf(cpu->backend.name, sizeof cpu->backend.name, "CPU (%s, %d thread%s)", SIMD_NAME, threads,
             threads > 1 ? "s" : "");
    return &cpu->backend;
}

// Arithmetic alone, for api/roofline.c. Each multiply-add waits for the one before it in its chain, so it
// takes many chains to keep a core busy.
static double keep_busy(float *data) {
    enum { CHAINS = 12, STEPS = 1 << 15 };
    Vec chain[CHAINS];
    UNROLL for (int j = 0; j < CHAINS; j++) chain[j] = load(data + j * LANES);

    for (int step = 0; step < STEPS; step++) {
        UNROLL for (int j = 0; j < CHAINS; j++) chain[j] = multiply_add(chain[j], splat(0.5f), splat(1));
    }

    UNROLL for (int j = 0; j < CHAINS; j++) store(data + j * LANES, chain[j]);
    return 2.0 * LANES * CHAINS * STEPS;
}

// This copy's only export. Where there are several copies, the Makefile gives each a name of its own.
const CpuKernels cpu_kernels = {
    .name = SIMD_NAME, .rounds_inputs = HAS_PAIRS, .open = cpu_open, .keep_busy = keep_busy};
