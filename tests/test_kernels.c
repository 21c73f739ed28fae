/* test_kernels.c: cpu.c against run.c's plain loops, one by one, and against itself for the same bits.
 *
 *   1. Helpers
 *   2. Matrices
 *   3. Rows: norms, summaries, experts
 *   4. Sequences: attention and DeltaNet, cut into steps in different ways
 *   5. Memory and threads */
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "core.h"
#include "lib/threads.h"
#include "tests/test.h"

// ---- 1. Helpers -------------------------------------------------------------

static uint64_t seed;
static Error error;
static ARRAY(void *) garbage;
static ARRAY(Backend *) backends;

// Memory of the exact size, so that AddressSanitizer sees one byte too many. It lasts until clean_up.
static void *scrap(size_t bytes) {
    void *block = NULL;
    if (posix_memalign(&block, 64, bytes)) abort();
    memset(block, 0xff, bytes);  // NaN in every float type
    PUSH(&garbage, block);
    return block;
}

static const CpuKernels *kernels(void) {
    const CpuKernels *chosen = cpu_choose(&error);
    if (!CHECK(chosen, "%s", error.message)) exit(EXIT_FAILURE);
    return chosen;
}

static Backend *open_backend(int threads) {  // 0: the plain one
    Backend *b = threads ? kernels()->open(threads) : plain_open();
    PUSH(&backends, b);
    return b;
}

static void clean_up(void) {
    for (int i = 0; i < backends.count; i++) backends.items[i]->close(backends.items[i]);
    for (int i = 0; i < garbage.count; i++) free(garbage.items[i]);
    backends.count = 0;
    garbage.count = 0;
    seed = 0;
}

static float *row(Rows rows, int i) { return (float *)rows.data + (size_t)i * rows.width; }
static size_t bytes_of(Rows rows) { return sizeof(float) * rows.count * rows.width; }
static Rows blank(int count, int width) {
    return (Rows){.data = scrap(sizeof(float) * count * width), .type = F32, .count = count, .width = width};
}

static Rows random_rows(int count, int width, float size) {
    Rows rows = blank(count, width);
    for (int i = 0; i < count * width; i++) row(rows, 0)[i] = size * random_float(&seed);
    return rows;
}

static Rows copy_rows(Rows rows, int first, int count) {
    Rows copy = blank(count, rows.width);
    memcpy(copy.data, row(rows, first), bytes_of(copy));
    return copy;
}

// The tolerance is a share of the largest expected value in the row, or of 1.
static void check_close(const char *what, Rows got, Rows want, double tolerance) {
    for (int t = 0; t < want.count; t++) {
        double size = 1;
        for (int i = 0; i < want.width; i++) size = MAX(size, fabsf(row(want, t)[i]));
        for (int i = 0; i < want.width; i++)
            REQUIRE(fabsf(row(got, t)[i] - row(want, t)[i]) <= tolerance * size,
                    "%s: [%d][%d] of (%d, %d) is %g, not %g", what, t, i, want.count, want.width,
                    row(got, t)[i], row(want, t)[i]);
    }
}

static void check_same(const char *what, Rows got, Rows whole, int first) {
    for (int t = 0; t < got.count; t++)
        REQUIRE(!memcmp(row(got, t), row(whole, first + t), sizeof(float) * got.width),
                "%s: row %d, in a batch of %d, has other bits", what, first + t, got.count);
}

static bool is_all_nan(Rows rows, int t) {
    for (int i = 0; i < rows.width; i++)
        if (!isnan(row(rows, t)[i])) return false;
    return true;
}

typedef struct {  // what a pass needs
    Backend *b;
    Rows out, in;
    const void *weights;
    Pick pick;
} PassArguments;

static void run(PassArguments *call, Summary *out, const Batch *batch, void (*pass)(void *)) {
    CHECK(call->b->run(call->b, out, batch, pass, call, &error), "%s", error.message);
}

// ---- 2. Matrices ------------------------------------------------------------

typedef struct {
    const char *name;
    Type type;
    int block_rows, block_cols;  // 0: no scales; -1: the whole length
    bool int8;
} MatrixFormat;

static const MatrixFormat FORMATS[] = {
    {"f32", F32, 0, 0, false},
    {"f16", F16, 0, 0, false},
    {"bf16", BF16, 0, 0, false},
    {"fp8 in blocks", FP8, 128, 128, false},
    {"fp8 by rows", FP8, 1, -1, false},
    {"fp8 with one scale", FP8, -1, -1, false},
    {"fp8 in odd blocks", FP8, 5, 24, false},
    {"fp8 in small blocks", FP8, 2, 32, false},
    {"bf16 to int8", BF16, 0, 0, true},
    {"fp8 to int8", FP8, 128, 128, true},
};

static uint32_t bits_in(Type type, float x) {
    if (type == F32) return float_bits(x);
    if (type == F16) return to_f16(x);
    if (type == BF16) return to_bf16(x);
    return to_fp8(x);
}

// Its data starts at an odd address. Its products with inputs near 1 are near 1.
static Matrix random_matrix(MatrixFormat f, int rows, int cols, bool bias) {
    const size_t size = type_size(f.type);
    const float unit = 2 / sqrtf(cols);
    char *data = (char *)scrap(size * rows * cols + 1) + 1;
    Matrix w = {
        .type = f.type,
        .rows = rows,
        .cols = cols,
        .block_rows = f.block_rows < 0 ? rows : f.block_rows,
        .block_cols = f.block_cols < 0 ? cols : f.block_cols,
        .data = data,
    };

    for (int i = 0; i < rows * cols; i++) {
        float x = random_float(&seed) * (f.type == FP8 ? 448 : unit);
        uint32_t bits = bits_in(f.type, x);
        memcpy(data + i * size, &bits, size);
    }
    if (f.block_rows)
        w.scales = random_rows(CEIL_DIV(rows, w.block_rows), CEIL_DIV(cols, w.block_cols), unit / 448).data;
    if (bias) w.bias = random_rows(1, rows, 1).data;
    return w;
}

static Linear loaded(Backend *b, Linear w, unsigned int8_parts) {
    for (int i = 0; i < w.n_parts; i++)
        CHECK(b->load(b, &w.part[i], int8_parts >> i & 1, &error), "%s", error.message);
    return w;
}

typedef enum { PLAIN_PRODUCT, ADDED, GATED, GATED_BY_GELU } ProductKind;

static Rows product(Backend *b, ProductKind kind, Rows start, Rows in, const Linear *w, int first,
                    int count) {
    Rows out = kind == ADDED ? copy_rows(start, first, count) : blank(count, start.width);
    in = copy_rows(in, first, count);
    switch (kind) {
    case PLAIN_PRODUCT: b->matmul(b, out, in, w); break;
    case ADDED: b->matmul_add(b, out, in, w); break;
    case GATED: b->matmul_gated(b, out, in, &(Mlp){.gate_up = *w, .activation = SILU}); break;
    case GATED_BY_GELU: b->matmul_gated(b, out, in, &(Mlp){.gate_up = *w, .activation = GELU}); break;
    }
    return out;
}

static bool rounds_inputs_of(Type type) { return kernels()->rounds_inputs && (type == BF16 || type == FP8); }

static double tolerance_of(const Linear *w, unsigned int8_parts) {
    if (int8_parts) return 0.03;
    for (int i = 0; i < w->n_parts; i++)
        if (rounds_inputs_of(w->part[i].type)) return 0.01;
    return w->part[0].type == PACKED ? 1e-4 : 1e-5;
}

// Right in one batch, and the same bits in batches of 1, 2, 3... on another number of threads.
static void check_product(const char *what, ProductKind kind, Linear w, unsigned int8_parts, Rows in) {
    int width = 0;
    for (int i = 0; i < (kind >= GATED ? 1 : w.n_parts); i++) width += w.part[i].rows;
    Rows start = random_rows(in.count, width, 1);

    Backend *three = open_backend(3);
    Linear on_three = loaded(three, w, int8_parts);
    Rows whole = product(three, kind, start, in, &on_three, 0, in.count);
    Rows want = product(open_backend(0), kind, start, in, &w, 0, in.count);
    check_close(what, whole, want, tolerance_of(&w, int8_parts));

    Backend *one = open_backend(1);
    Linear on_one = loaded(one, w, int8_parts);
    int first = 0;
    for (int n = 1; first < in.count; n++) {
        Rows part = product(one, kind, start, in, &on_one, first, MIN(n, in.count - first));
        check_same(what, part, whole, first);
        first += n;
    }
}

TEST(products_are_right_in_every_format_and_shape) {
    static const int shapes[][3] = {
        {1, 1, 2},    {3, 7, 10},    {37, 100, 21}, {53, 64, 92}, {133, 320, 15},
        {17, 208, 7}, {5, 4224, 36}, {530, 128, 9}, {7, 96, 301}};  // rows, columns, tokens
    for (size_t f = 0; f < COUNT(FORMATS); f++) {
        for (size_t s = 0; s < COUNT(shapes); s++) {
            const int rows = shapes[s][0];
            const int cols = shapes[s][1];
            const ProductKind kind = (f + s) % 3;
            Linear w = {1, {random_matrix(FORMATS[f], rows, cols, s % 2)}};
            if (kind == GATED) w.part[w.n_parts++] = random_matrix(FORMATS[f], rows, cols, s % 2);
            check_product(FORMATS[f].name, kind, w, FORMATS[f].int8 ? 3 : 0,
                          random_rows(shapes[s][2], cols, 1));
        }
        clean_up();
    }
}

// That rounding is all that such a set loses. Scales in blocks go to the inputs first, so they are left out.
TEST(a_set_with_bf16_instructions_rounds_inputs_to_the_nearest) {
    static const int formats[] = {0, 1, 2, 4, 5};
    for (size_t f = 0; f < COUNT(formats); f++) {
        const MatrixFormat format = FORMATS[formats[f]];
        Linear w = {1, {random_matrix(format, 21, 1100, false)}};
        Rows in = random_rows(5, 1100, 1);
        Rows rounded = copy_rows(in, 0, 5);
        for (int i = 0; rounds_inputs_of(format.type) && i < 5 * 1100; i++)
            row(rounded, 0)[i] = from_bf16(to_bf16(row(in, 0)[i]));

        Rows got = product(open_backend(2), PLAIN_PRODUCT, blank(5, 21), in, &w, 0, 5);
        check_close(format.name, got, product(open_backend(0), PLAIN_PRODUCT, got, rounded, &w, 0, 5), 1e-5);
    }
    clean_up();
}

TEST(parts_of_a_linear_may_differ_in_type) {
    for (int cols = 128; cols <= 129; cols++) {
        Linear w = {4,
                    {random_matrix(FORMATS[3], 70, cols, false), random_matrix(FORMATS[2], 3, cols, true),
                     random_matrix(FORMATS[0], 21, cols, false), random_matrix(FORMATS[1], 1, cols, true)}};
        Linear gated = {2, {w.part[0], random_matrix(FORMATS[2], 70, cols, false)}};
        for (unsigned int8_parts = 0; int8_parts < 3; int8_parts++) {
            check_product("four parts", PLAIN_PRODUCT, w, int8_parts, random_rows(15, cols, 1));
            check_product("gate and up", GATED, gated, int8_parts, random_rows(15, cols, 1));
            check_product("GELU", GATED_BY_GELU, gated, int8_parts, random_rows(15, cols, 1));
        }
    }
    clean_up();
}

TEST(products_take_outliers_and_rows_of_zeros) {
    for (size_t f = 0; f < COUNT(FORMATS); f++) {
        Rows in = random_rows(10, 256, 1);
        row(in, 1)[3] = 70000;
        row(in, 2)[255] = -3e9f;
        memset(row(in, 4), 0, 256 * sizeof(float));
        for (int i = 0; i < 256; i++) row(in, 5)[i] *= 1e-37f;
        Linear w = {2,
                    {random_matrix(FORMATS[f], 40, 256, false), random_matrix(FORMATS[f], 40, 256, false)}};
        check_product(FORMATS[f].name, PLAIN_PRODUCT, w, FORMATS[f].int8 ? 3 : 0, in);
        check_product(FORMATS[f].name, GATED, w, FORMATS[f].int8 ? 3 : 0, in);
    }
    clean_up();
}

TEST(a_nan_fills_its_own_row_of_a_product_and_no_other) {
    Backend *b = open_backend(2);
    for (size_t f = 0; f < COUNT(FORMATS); f++)
        for (int cols = 100; cols <= 128; cols += 28) {
            Linear w = loaded(b, (Linear){1, {random_matrix(FORMATS[f], 20, cols, false)}}, FORMATS[f].int8);
            Rows in = random_rows(20, cols, 1);
            Rows shape = blank(20, 20);
            Rows clean = product(b, PLAIN_PRODUCT, shape, in, &w, 0, 20);

            row(in, 2)[cols - 1] = NAN;
            Rows got = product(b, PLAIN_PRODUCT, shape, in, &w, 0, 20);
            CHECK(is_all_nan(got, 2), "%s lost a NaN", FORMATS[f].name);
            memcpy(row(got, 2), row(clean, 2), 20 * sizeof(float));
            check_same(FORMATS[f].name, got, clean, 0);
        }
    clean_up();
}

// Each code in each column, picked out by the identity: alone, and in a batch.
TEST(all_fp8_codes_are_exact) {
    enum { N = 128 };
    uint8_t *codes = scrap(256 * N);
    for (int i = 0; i < 256 * N; i++) codes[i] = (i / N + i % N) % 128 == 127 ? 0 : i / N + i % N;
    Backend *b = open_backend(2);
    Linear w = loaded(b, (Linear){1, {{FP8, 256, N, 256, N, codes, (float[]){1}, NULL, NULL}}}, 0);

    Rows identity = random_rows(N, N, 0);
    Rows shape = blank(N, 256);
    for (int c = 0; c < N; c++) row(identity, c)[c] = 1;
    Rows whole = product(b, PLAIN_PRODUCT, shape, identity, &w, 0, N);

    for (int c = 0; c < N; c++) {
        check_same("fp8", product(b, PLAIN_PRODUCT, shape, identity, &w, c, 1), whole, c);
        for (int r = 0; r < 256; r++) {
            int code = codes[r * N + c];
            int exponent = (code >> 3) & 15;
            int mantissa = code & 7;
            double magnitude = exponent ? ldexp(8 + mantissa, exponent - 10) : ldexp(mantissa, -9);
            double want = code & 0x80 ? -magnitude : magnitude;
            CHECK(row(whole, c)[r] == want, "code %#x in column %d is %g", code, c, row(whole, c)[r]);
        }
    }
    clean_up();
}

// ---- Packed matrices ----

static const int8_t WIDE_TABLE[16] = {-128, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  127};
static const int8_t NARROW_TABLE[16] = {-32, -25, -19, -15, -11, -8, -5, -2, 1, 3, 6, 9, 12, 16, 20, 31};
static const int8_t LOPSIDED_TABLE[16] = {-3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 28};
static const int8_t FP4_TABLE[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// Every width of code, kind of table and level of scales, and each way of multiplying.
static const Packing PACKINGS[] = {
    {.bits = 4, .zero = 8, .group = 32, .span = 32, .scale_type = F16},
    {.bits = 4,
     .group = 32,
     .span = 256,
     .has_steps = true,
     .has_mins = true,
     .has_min_steps = true,
     .scale_type = F16},
    {.bits = 4, .group = 128, .span = 128, .has_mins = true, .has_min_steps = true, .scale_type = F32},
    {.bits = 4, .group = 64, .span = 64, .has_mins = true, .scale_type = BF16},
    {.bits = 4, .zero = 8, .group = 16, .span = 16, .scale_type = F16},
    {.bits = 4, .table = FP4_TABLE, .group = 32, .span = 32, .scale_type = BF16},
    {.bits = 4, .table = FP4_TABLE, .group = 16, .span = 16, .scale_type = F16},
    {.bits = 4, .table = WIDE_TABLE, .group = 32, .span = 256, .has_steps = true, .scale_type = F16},
    {.bits = 4, .table = WIDE_TABLE, .group = 16, .span = 32, .has_steps = true, .scale_type = F16},
    {.bits = 4, .table = NARROW_TABLE, .group = 32, .span = 256, .has_steps = true, .scale_type = F32},
    {.bits = 4, .table = LOPSIDED_TABLE, .group = 32, .span = 32, .scale_type = F16},
    {.bits = 5, .group = 32, .span = 32, .has_mins = true, .scale_type = F16},
    {.bits = 5, .zero = 16, .group = 32, .span = 32, .scale_type = F16},
    {.bits = 6, .zero = 32, .group = 16, .span = 256, .has_steps = true, .scale_type = F16},
    {.bits = 6, .zero = 32, .group = 32, .span = 128, .has_steps = true, .scale_type = F32},
    {.bits = 8, .zero = 128, .group = 32, .span = 32, .scale_type = F16},
    {.bits = 8,
     .zero = 128,
     .group = 16,
     .span = 64,
     .has_steps = true,
     .has_mins = true,
     .scale_type = BF16},
    {.bits = 8, .zero = 128, .group = 256, .span = 256, .scale_type = F32},
};

// Each row's numbers follow from its seed. Of each four rows, one has only the largest code and one only
// the smallest, to find an overflow.
static void read_made_up(PackedRows out, const Packing *p, int stored_row, int n) {
    for (int r = 0; r < n; r++) {
        uint64_t state = scramble((uintptr_t)p->source + stored_row + r);
        uint32_t top = (1 << p->bits) - 1;
        uint8_t *codes = out.codes + r * p->cols;
        for (int c = 0; c < p->cols; c++) codes[c] = random_below(&state, top + 1);
        if ((stored_row + r) % 4 == 1) memset(codes, top, p->cols);
        if ((stored_row + r) % 4 == 2) memset(codes, 0, p->cols);
        for (int g = r * packed_groups(p); g < (r + 1) * packed_groups(p); g++) {
            if (p->has_steps) out.steps[g] = (int8_t)random_below(&state, 256);
            if (p->has_min_steps) out.min_steps[g] = random_below(&state, 256);
        }
        for (int i = r * packed_spans(p); i < (r + 1) * packed_spans(p); i++) {
            out.scales[i] = rintf(100 * random_float(&state)) / (p->has_steps ? 4096 : 64);
            if (p->has_mins) out.mins[i] = rintf(100 * random_float(&state)) / (p->has_min_steps ? 512 : 8);
        }
    }
}

static Matrix packed_matrix(Packing form, int rows, int cols, const float *input_scales) {
    Packing *p = scrap(sizeof *p);
    *p = form;
    p->cols = cols;
    p->unit = 1 / sqrtf(cols) / (form.table ? 50 : 1 << (form.bits - 1));
    p->input_scales = input_scales;
    p->read = read_made_up;
    p->first_row = rows % 5;
    p->source = (const char *)PACKINGS + random_below(&seed, sizeof PACKINGS);
    return (Matrix){.type = PACKED, .rows = rows, .cols = cols, .packing = p};
}

// Inputs that rounding to int8 does not change, since each 32 are whole numbers up to 127 under one scale.
// With `input_scales`, they become such numbers once they are scaled and rotated.
static Rows whole_inputs(int count, int cols, const float *input_scales) {
    Rows in = random_rows(count, cols, 127);
    for (int t = 0; t < count; t++) {
        float *x = row(in, t);
        for (int c = 0; c < cols; c++) {
            float number = t == 1 || c % 32 == t % 16 ? 127 : rintf(x[c]);
            x[c] = (t % 2 ? -number : number) * (float)(1 + (c / 32 + t) % 5) / 512;
        }
        if (!input_scales) continue;
        packed_rotate(x, cols);
        for (int c = 0; c < cols; c++) x[c] /= input_scales[c];
    }
    return in;
}

static const float *random_input_scales(int cols) {
    float *scales = random_rows(1, cols, 0.5f).data;
    for (int c = 0; c < cols; c++) scales[c] += 1;
    return scales;
}

TEST(packed_products_are_right_in_every_form_and_shape) {
    static const int shapes[][3] = {{1, 16, 2},    {3, 32, 10},   {37, 224, 21}, {53, 80, 40},
                                    {133, 576, 5}, {5, 2336, 36}, {7, 96, 301}};  // rows, columns, tokens
    for (size_t f = 0; f < COUNT(PACKINGS); f++) {
        for (size_t s = 0; s < COUNT(shapes); s++) {
            const int rows = shapes[s][0];
            const int cols = shapes[s][1];
            const ProductKind kind = (f + s) % 3;
            const float *scales = cols % 32 == 0 && (f + s) % 2 ? random_input_scales(cols) : NULL;

            // The second matrix is of another form, and a third may be of floats.
            Linear w = {2,
                        {packed_matrix(PACKINGS[f], rows, cols, scales),
                         packed_matrix(PACKINGS[(f + s) % COUNT(PACKINGS)], rows, cols, scales)}};
            if (s % 2) w.part[0].bias = random_rows(1, rows, 1).data;
            if (kind != GATED && !scales) w.part[w.n_parts++] = random_matrix(FORMATS[2], 3, cols, false);

            char name[32];
            snprintf(name, sizeof name, "packing %zu", f);
            check_product(name, kind, w, 0, whole_inputs(shapes[s][2], cols, scales));
        }
        clean_up();
    }
}

TEST(packed_products_round_their_inputs_and_keep_a_nan) {
    Backend *b = open_backend(2);
    Linear stored = {1, {packed_matrix(PACKINGS[1], 20, 96, NULL)}};
    Linear w = loaded(b, stored, 0);
    Rows in = random_rows(9, 96, 1);
    row(in, 1)[3] = -3e9f;
    memset(row(in, 4), 0, 96 * sizeof(float));
    for (int i = 0; i < 96; i++) row(in, 5)[i] *= 1e-37f;

    Rows shape = blank(9, 20);
    Rows clean = product(b, PLAIN_PRODUCT, shape, in, &w, 0, 9);
    check_close("rounded", clean, product(open_backend(0), PLAIN_PRODUCT, shape, in, &stored, 0, 9), 0.02);
    for (int c = 0; c < 96; c += 19) {
        Rows spoilt = copy_rows(in, 0, 9);
        row(spoilt, 2)[c] = NAN;
        Rows got = product(b, PLAIN_PRODUCT, shape, spoilt, &w, 0, 9);
        CHECK(is_all_nan(got, 2), "a NaN in column %d was lost", c);
        memcpy(row(got, 2), row(clean, 2), 20 * sizeof(float));
        check_same("beside a NaN", got, clean, 0);
    }
    clean_up();
}

static void embed_pass(void *context) {
    PassArguments *c = context;
    c->b->embed(c->b, c->out, c->weights);
}

TEST(embedding_reads_the_rows_of_any_table) {
    const Batch batch = {.n_tokens = 4, .tokens = (Token[]){{.id = 130}, {.id = 0}, {.id = 17}, {.id = 130}}};
    for (size_t f = 0; f < COUNT(FORMATS); f++)
        for (int cols = 150; cols <= 192; cols += 42) {
            Matrix table = random_matrix(FORMATS[f], 131, cols, false);
            PassArguments want = {open_backend(0), blank(4, cols), .weights = &table};
            PassArguments got = {open_backend(2), blank(4, cols), .weights = &table};
            run(&want, NULL, &batch, embed_pass);
            table = loaded(got.b, (Linear){1, {table}}, FORMATS[f].int8).part[0];
            run(&got, NULL, &batch, embed_pass);
            check_close(FORMATS[f].name, got.out, want.out, FORMATS[f].int8 ? 4e-3 : 1e-7);
        }
    clean_up();
}

TEST(embedding_reads_the_rows_of_a_packed_table) {
    const Batch batch = {.n_tokens = 4, .tokens = (Token[]){{.id = 130}, {.id = 0}, {.id = 17}, {.id = 41}}};
    for (size_t f = 0; f < COUNT(PACKINGS); f++)
        for (int cols = 48; cols <= 352; cols += 304) {
            Matrix table =
                packed_matrix(PACKINGS[f], 131, cols, cols > 48 && f % 2 ? random_input_scales(cols) : NULL);
            PassArguments want = {open_backend(0), blank(4, cols), .weights = &table};
            PassArguments got = {open_backend(2), blank(4, cols), .weights = &table};
            run(&want, NULL, &batch, embed_pass);
            table = loaded(got.b, (Linear){1, {table}}, 0).part[0];
            run(&got, NULL, &batch, embed_pass);
            check_close("a packed table", got.out, want.out, 1e-6);
        }
    clean_up();
}

TEST(a_table_may_pass_4_gigabytes) {
    enum { ROWS = 70000, COLS = 32768 };
    PassArguments call = {open_backend(1), .out = blank(1, COLS)};
    uint16_t *data = call.b->allocate(call.b, (size_t)2 * ROWS * COLS);
    if (data) {
        data[(size_t)ROWS * COLS - 1] = to_bf16(3);
        call.weights = &(Matrix){BF16, ROWS, COLS, .data = data};
        run(&call, NULL, &(Batch){.n_tokens = 1, .tokens = &(Token){.id = ROWS - 1}}, embed_pass);
        CHECK(row(call.out, 0)[COLS - 1] == 3, "the last weight is %g", row(call.out, 0)[COLS - 1]);
    } else {
        test_skip("this system lends no 4 GB of addresses");
    }
    clean_up();
}

// ---- 3. Rows: norms, summaries, experts -------------------------------------

static void norm_pass(void *context) {
    PassArguments *c = context;
    c->b->norm(c->b, c->out, c->in, c->weights, c->pick);
}

TEST(norm_picks_rows_and_uses_epsilon) {
    const Batch batch = {.outputs = (int[]){4, 0, 2}, .sources = (int[]){1, 1, 3}};
    for (int width = 1; width < 300; width += 37)
        for (Pick pick = SAME_ROWS; pick <= SOURCE_ROWS; pick++) {
            Rows in = random_rows(5, width, 0.02f);
            row(in, 1)[0] = 80000;
            const Norm norm = {random_rows(1, width, 2).data, 1e-3f};
            PassArguments want = {open_backend(0), blank(3, width), in, &norm, pick};
            PassArguments got = {open_backend(2), blank(3, width), in, &norm, pick};
            run(&want, NULL, &batch, norm_pass);
            run(&got, NULL, &batch, norm_pass);
            check_close("norm", got.out, want.out, 1e-6);
        }
    clean_up();
}

static void summary_pass(void *context) {
    PassArguments *c = context;
    c->b->summarize(c->b, c->in);
}

TEST(summaries_order_ties_and_report_nan) {
    static const int widths[] = {1, 5, 63, 64, 65, 1000, 4099, 151936};
    for (size_t i = 0; i < COUNT(widths); i++) {
        const int V = widths[i];
        Rows logits = random_rows(7, V, 30);
        for (int id = 0; id < V; id++) {
            row(logits, 1)[id] = rintf(row(logits, 1)[id] / 8) + 0.5f;  // ties
            row(logits, 2)[id] = id - 9000;                             // each beats all before it
            row(logits, 3)[id] = id == V / 2 ? 500 : -INFINITY;
            row(logits, 5)[id] = NAN;
        }
        row(logits, 6)[V - 1] = NAN;

        Summary got[7], want[7];
        const float temperatures[7] = {2, 1, 0.6f, 1e-5f, 30, 1, 1};
        Batch batch = {.n_outputs = 7, .temperatures = i % 2 ? temperatures : NULL};
        run(&(PassArguments){open_backend(0), .in = logits}, want, &batch, summary_pass);
        run(&(PassArguments){open_backend(2), .in = logits}, got, &batch, summary_pass);

        for (int t = 0; t < 5; t++) {
            CHECK(fabsf(got[t].log_sum - want[t].log_sum) <= 1e-6 * (1 + fabsf(want[t].log_sum)),
                  "V %d, row %d: log_sum is %g, not %g", V, t, got[t].log_sum, want[t].log_sum);
            CHECK(fabsf(got[t].total_weight / want[t].total_weight - 1) < 1e-5,
                  "V %d, row %d: total_weight is %g, not %g", V, t, got[t].total_weight,
                  want[t].total_weight);
            for (int k = 0; k < N_BEST; k++)
                CHECK(
                    got[t].best[k].id == want[t].best[k].id && got[t].best[k].value == want[t].best[k].value,
                    "V %d, row %d: place %d has id %d, not %d", V, t, k, got[t].best[k].id,
                    want[t].best[k].id);
        }
        CHECK(!isfinite(got[5].log_sum) && !isfinite(got[6].log_sum), "V %d: a NaN went unseen", V);
    }
    clean_up();
}

static Rows mixture(Experts w, int threads, bool int8, const Mlp *mlps, const Rows inputs[3], int first,
                    int n) {
    Backend *b = open_backend(threads);
    Mlp *table = scrap(n_mlps(&w.router) * sizeof(Mlp));
    for (int e = 0; e < n_mlps(&w.router); e++) {
        table[e] = mlps[e];
        table[e].gate_up = loaded(b, mlps[e].gate_up, int8 ? 3 : 0);
        table[e].down = loaded(b, mlps[e].down, int8);
    }
    w.mlps = table;

    Rows x = copy_rows(inputs[0], first, n);
    Candidate *choices = scrap(sizeof(Candidate) * n * n_selected(&w.router));
    b->route(b, choices, copy_rows(inputs[2], first, n), &w.router);
    b->experts(b, x, copy_rows(inputs[1], first, n), choices, &w);
    return x;
}

static void check_experts(Experts w, int C, MatrixFormat format, int T) {
    const int E = w.router.n_experts;
    const int all_mlps = n_mlps(&w.router);
    Mlp *mlps = scrap(all_mlps * sizeof(Mlp));
    for (int e = 0; e < all_mlps; e++) {
        const int I = e < E ? w.intermediate_size : w.shared_size;
        const MatrixFormat f = e < E ? format : FORMATS[2];
        mlps[e] = (Mlp){
            .gate_up = {2, {random_matrix(f, I, C, false), random_matrix(f, I, C, false)}},
            .down = {1, {random_matrix(f, C, I, false)}},
            .activation = e % 2 ? GELU : SILU,
            .intermediate_size = I,
        };
    }

    // Right in one batch, and the same bits for a token alone.
    Rows inputs[] = {random_rows(T, C, 1), random_rows(T, C, 1),
                     random_rows(T, all_mlps, 3)};           // x, in, scores
    memset(row(inputs[2], 1), 0, all_mlps * sizeof(float));  // a tie
    Rows whole = mixture(w, 3, format.int8, mlps, inputs, 0, T);
    const double tolerance = format.int8 ? 0.03 : kernels()->rounds_inputs ? 0.01 : 1e-5;
    check_close(format.name, whole, mixture(w, 0, false, mlps, inputs, 0, T), tolerance);
    check_same(format.name, mixture(w, 1, format.int8, mlps, inputs, 3, 1), whole, 3);

    // A token of NaN spoils no other.
    for (int i = 1; i < 3; i++) memset(row(inputs[i], 0), 0xff, inputs[i].width * sizeof(float));
    Rows spoilt = mixture(w, 2, format.int8, mlps, inputs, 0, 9);
    CHECK(is_all_nan(spoilt, 0), "%s: the experts lost a NaN", format.name);
    check_same(format.name, copy_rows(spoilt, 1, 8), whole, 1);
    clean_up();
}

TEST(experts_are_chosen_weighed_and_summed) {
    check_experts((Experts){{.n_experts = 8, .top_k = 2}, .intermediate_size = 32}, 64, FORMATS[2], 40);
    Experts all = {
        {.n_experts = 3, .top_k = 3, .has_shared = true}, .intermediate_size = 9, .shared_size = 50};
    check_experts(all, 37, FORMATS[0], 150);
    Router router = {.n_experts = 19, .top_k = 4, .normalize = true, .has_shared = true};
    Experts normalized = {router, .intermediate_size = 24, .shared_size = 64};
    check_experts(normalized, 128, FORMATS[3], 12);
    check_experts(normalized, 128, FORMATS[8], 12);
}

// ---- 4. Sequences: attention and DeltaNet, cut into steps in different ways -

enum { SEQUENCES = 3, SLOTS = 2 * SEQUENCES };

typedef struct {  // one layer, and the rows of three sequences one after another
    int lengths[SEQUENCES];
    Rows in, rotations;
    Attention attention;
    DeltaNet delta;
} Mixer;

static void mixer_pass(void *context) {
    PassArguments *c = context;
    const Mixer *layer = c->weights;
    if (layer->attention.heads) {
        c->b->rotate_and_store(c->b, c->in, &layer->attention);
        c->b->attend(c->b, c->out, c->in, &layer->attention);
    } else {
        Rows mixed = blank(c->in.count, mixed_width(&layer->delta));
        c->b->convolve(c->b, mixed, c->in, &layer->delta);
        c->b->delta_rule(c->b, c->out, mixed, c->in, &layer->delta);
    }
}

static void *stale(Backend *b, size_t bytes) { return memset(b->allocate(b, bytes), 0xff, bytes); }

// Gives the layer a cache full of NaN, and returns the sequences' pages: interleaved, and in falling order.
static int *give_cache(Mixer *layer, Backend *b, int pages_each) {
    const Attention *a = &layer->attention;
    const DeltaNet *d = &layer->delta;
    const size_t cache = sizeof(uint16_t) * SEQUENCES * pages_each * a->kv_heads * PAGE_TOKENS * a->head_size;
    layer->attention.keys = stale(b, cache);
    layer->attention.values = stale(b, cache);
    layer->delta.conv_history = stale(b, sizeof(float) * SLOTS * MAX(d->conv_taps - 1, 0) * mixed_width(d));
    layer->delta.states = stale(b, sizeof(float) * SLOTS * d->value_heads * d->key_size * d->value_size);

    int *pages = scrap(sizeof(int) * SEQUENCES * pages_each);
    for (int i = 0; i < SEQUENCES * pages_each; i++)
        pages[i] = (pages_each - 1 - i % pages_each) * SEQUENCES + i / pages_each;
    return pages;
}

// Runs the tokens; `places` says where each stands among the layer's rows.
static void step(Rows out, Backend *b, const Mixer *layer, Batch batch, const int *places) {
    PassArguments call = {b, blank(batch.n_tokens, out.width), blank(batch.n_tokens, layer->in.width),
                          .weights = layer};
    const int before = batch.n_tokens * layer->attention.rope_offset;  // other layers' tables, here all NaN
    float *tables = blank(1, before + batch.n_tokens * layer->rotations.width).data;
    Rows rotations = {tables + before, F32, batch.n_tokens, layer->rotations.width};
    for (int t = 0; t < batch.n_tokens; t++) {
        memcpy(row(call.in, t), row(layer->in, places[t]), call.in.width * sizeof(float));
        memcpy(row(rotations, t), row(layer->rotations, places[t]), rotations.width * sizeof(float));
    }

    batch.rotations = tables;
    run(&call, NULL, &batch, mixer_pass);
    for (int t = 0; t < batch.n_tokens; t++)
        memcpy(row(out, places[t]), row(call.out, t), out.width * sizeof(float));
}

// Feeds all the sequences, in chunks of up to `chunk` tokens (0: whole). Some chunks take their last token
// back, as a rejected draft does: the next starts from the state that the token before it saved.
static Rows feed(Mixer layer, int threads, int chunk) {
    const Attention *a = &layer.attention;
    const DeltaNet *d = &layer.delta;
    Backend *b = open_backend(threads);
    const int pages_each = CEIL_DIV(layer.lengths[0], PAGE_TOKENS);
    const int *pages = give_cache(&layer, b, pages_each);
    Rows out = blank(layer.in.count, a->heads * a->head_size + d->value_heads * d->value_size);
    Token *tokens = scrap(out.count * sizeof(Token));
    int *places = scrap(out.count * sizeof(int));
    int done[SEQUENCES] = {0};
    int slots[SEQUENCES] = {0, 2, 4};  // each sequence has this slot and its neighbour
    const int starts[SEQUENCES] = {0, layer.lengths[0], layer.lengths[0] + layer.lengths[1]};

    for (;;) {
        Span spans[SEQUENCES];
        Batch batch = {.tokens = tokens, .spans = spans};
        for (int s = 0; s < SEQUENCES; s++) {
            int wanted = chunk ? 1 + (int)random_below(&seed, chunk) : out.count;
            int n = MIN(wanted, layer.lengths[s] - done[s]);
            if (!n) continue;

            // Add a span of n tokens, of which the last saves the state.
            spans[batch.n_spans] = (Span){
                .first = batch.n_tokens,
                .count = n,
                .pages = pages + s * pages_each,
                .state = done[s] ? slots[s] : NO_SLOT,
            };
            for (int i = 0; i < n; i++) {
                int save = i == n - 1 ? slots[s] : NO_SLOT;
                places[batch.n_tokens] = starts[s] + done[s];
                tokens[batch.n_tokens] = (Token){.position = done[s], .span = batch.n_spans, .save = save};
                batch.n_tokens++;
                done[s]++;
            }
            batch.n_spans++;

            // Perhaps take the last one back.
            if (chunk && n > 1 && random_below(&seed, 2)) {
                done[s]--;
                slots[s] ^= 1;
                tokens[batch.n_tokens - 2].save = slots[s];
            }
        }
        if (!batch.n_tokens) return out;
        step(out, b, &layer, batch, places);
    }
}

// The first sequence is the longest. `size` scales the inputs.
static void check_layer(const char *what, Mixer layer, float size, double tolerance) {
    const Attention *a = &layer.attention;
    const DeltaNet *d = &layer.delta;
    const int T = layer.lengths[0] + layer.lengths[1] + layer.lengths[2];
    layer.in = random_rows(T, qkv_width(a) + projected_width(d), size);
    layer.rotations = random_rows(T, a->rotated, 1);

    Rows whole = feed(layer, 3, 0);
    check_close(what, whole, feed(layer, 0, 0), tolerance);
    check_same(what, feed(layer, 2, 1), whole, 0);
    check_same(what, feed(layer, 1, 7), whole, 0);
    check_same(what, feed(layer, 5, 70), whole, 0);

    const int spoilt = layer.lengths[0] - 3;  // it may reach the two tokens that follow it, and no others
    memset(row(layer.in, spoilt), 0xff, layer.in.width * sizeof(float));
    Rows got = feed(layer, 2, 0);
    CHECK(is_all_nan(got, spoilt), "%s lost a NaN", what);
    memcpy(row(got, spoilt), row(whole, spoilt), 3 * sizeof(float) * got.width);
    check_same(what, got, whole, 0);
    clean_up();
}

static Mixer attention_layer(int H, int G, int D, int rotated, bool normed, bool gated, int length) {
    Mixer layer = {.lengths = {length, 33, 1}, .attention = {H, G, D, gated, rotated, .scale = 1 / sqrtf(D)}};
    if (normed) {
        layer.attention.q_norm = (Norm){random_rows(1, D, 2).data, 1e-2f};
        layer.attention.k_norm = (Norm){random_rows(1, D, 2).data, 0.1f};
    }
    return layer;
}

// The tolerance allows for a key that rounds to the neighbouring f16.
TEST(attention_is_right_however_it_is_chunked) {
    check_layer("plain heads", attention_layer(2, 2, 64, 64, false, false, 70), 2, 1e-3);
    check_layer("odd heads", attention_layer(7, 1, 10, 4, true, true, 97), 2, 1e-3);
    check_layer("wide heads", attention_layer(6, 2, 136, 32, true, true, 40), 2, 1e-3);
    check_layer("many heads", attention_layer(67, 1, 4, 2, false, false, 35), 2, 1e-3);
    check_layer("long", attention_layer(2, 1, 16, 16, true, false, 600), 2, 1e-3);
    check_layer("no RoPE", attention_layer(4, 2, 64, 0, true, false, 40), 2, 1e-3);
    check_layer("beyond f16", attention_layer(3, 1, 24, 0, false, false, 40), 90000, 1e-3);
}

TEST(attention_has_its_own_window_scale_and_rope_table) {
    static const int windows[] = {1, 5, 70, 520};
    for (size_t i = 0; i < COUNT(windows); i++) {
        Mixer layer = attention_layer(2, 1, 16, 8, true, false, windows[i] > 5 ? 1100 : 530);
        layer.attention.window = windows[i];
        layer.attention.scale = 0.4f;
        layer.attention.rope_offset = 6;
        check_layer("a window", layer, 2, 1e-3);
    }
}

static Mixer delta_layer(int Hk, int Hv, int Dk, int Dv, int taps, int length) {
    Mixer layer = {.lengths = {length, 9, 1}, .delta = {Hk, Hv, Dk, Dv, .conv_taps = taps}};
    layer.delta.conv = random_rows(taps, mixed_width(&layer.delta), 1).data;
    layer.delta.a_log = random_rows(1, Hv, 3).data;
    layer.delta.dt_bias = random_rows(1, Hv, 2).data;
    layer.delta.norm = (Norm){random_rows(1, Dv, 2).data, 1e-4f};
    return layer;
}

TEST(deltanet_is_right_however_it_is_chunked) {
    check_layer("true heads", delta_layer(1, 2, 128, 128, 4, 12), 2, 1e-4);
    check_layer("odd heads", delta_layer(2, 6, 7, 21, 3, 80), 2, 1e-4);
    check_layer("one tap", delta_layer(3, 3, 20, 72, 1, 20), 2, 1e-4);
    check_layer("large gates", delta_layer(1, 4, 16, 16, 4, 30), 200, 1e-3);
}

// ---- 5. Memory and threads --------------------------------------------------

TEST(memory_costs_nothing_until_it_is_touched) {
    const size_t page = sysconf(_SC_PAGESIZE);
    const size_t pages = 8192;
    Backend *b = open_backend(1);
    char *memory = b->allocate(b, pages * page);
    unsigned char *resident = scrap(pages);
    memory[pages / 2 * page] = 1;

    size_t count = 0;
    CHECK(mincore(memory, pages * page, resident) == 0, "mincore failed");
    for (size_t i = 0; i < pages; i++) count += resident[i] & 1;
    CHECK(count == 1, "%zu pages are resident", count);
    CHECK(!b->allocate(b, SIZE_MAX) && !b->allocate(b, (size_t)1 << 60), "an impossible size was granted");

    size_t available, total;
    b->memory(b, &available, &total);
    CHECK(available > 0 && available <= total && total <= sysconf(_SC_PHYS_PAGES) * page, "%zu of %zu bytes",
          available, total);
    clean_up();
}

static void count_task(void *counts, int index, int thread) {
    ((int *)counts)[index] += thread < 5 ? 1 : 1000;
}

TEST(a_pool_runs_each_task_once) {
    Pool *pool = pool_open(5);
    for (int loop = 0; loop < 3000; loop++) {
        int counts[40] = {0};
        int n = loop % 40;
        if (loop % 500 == 0) nanosleep(&(struct timespec){0, 2000000}, NULL);  // its threads fall asleep
        pool_run(pool, n, count_task, counts);
        for (int i = 0; i < 40; i++)
            CHECK(counts[i] == (i < n), "task %d of %d ran %d times", i, n, counts[i]);
    }
    pool_close(pool);
}
