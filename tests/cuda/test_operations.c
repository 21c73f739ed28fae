/* test_operations.c: each operation of cuda.cu against its plain form in run.c, on the emulator or on a card.
 *
 * A scenario drives one Backend from a seed and keeps the rows that it gets. `compare` runs it three times:
 * on the plain backend, for the right answer; on the GPU with each allocation on its own, so that a sanitizer
 * sees one byte too many; and on the GPU without graphs and overlap, for the same bits in another order.
 *
 *   1. Helpers    2. Matrices    3. Norms, summaries, experts    4. Sequences    5. Latents    6. Refusals */
#include "core.h"
#include "tests/test.h"

// ---- 1. Helpers -------------------------------------------------------------

static const Limits LIMITS = {.max_tokens = 300, .max_spans = 64, .max_outputs = 8, .max_context = 1100};

typedef struct {
    float *values;
    int count;
} Kept;

typedef ARRAY(Kept) Results;

typedef struct {  // what a scenario's backend is opened for
    int hidden_size, vocab_size;
    Layer layer, second;
    bool fp8_prompts;
    const char *sm;  // the card that the emulator is to present, unless the environment has chosen one
    int context;     // if it is to be longer than that of LIMITS
} Setup;

static Backend *b;  // the one that a scenario drives
static Setup setup;
static uint64_t seed;
static Results *results;
static ARRAY(void *) garbage;
static float *input_scales[64];  // of rotated matrices, by their columns / 32
static Error error;
static double worst_error;

static void *scrap(size_t count, size_t size) {  // it lasts as long as the scenario
    PUSH(&garbage, allocate(count, size));
    return garbage.items[garbage.count - 1];
}

static float *random_floats(size_t count, float size) {  // exact in f16, so that both sides get the same
    float *x = scrap(count, sizeof *x);
    for (size_t i = 0; i < count; i++) x[i] = from_f16(to_f16(size * random_float(&seed)));
    return x;
}

static void *send(const void *host, size_t bytes) {
    void *memory = b->allocate(b, bytes);
    if (!memory) abort();
    b->write(b, memory, host, bytes);
    return memory;
}

static void *stale(size_t bytes) { return send(memset(scrap(bytes, 1), 0xff, bytes), bytes); }  // all NaN
static float *send_random(size_t count, float size) { return send(random_floats(count, size), 4 * count); }

static Rows blank_rows(Type type, int count, int width) {
    return (Rows){stale(type_size(type) * count * width), type, count, width};
}

static Rows send_rows(Type type, const float *x, int count, int width) {
    size_t n = (size_t)count * width;
    uint16_t *halves = scrap(n, 2);
    for (size_t i = 0; i < n; i++) halves[i] = to_f16(x[i]);
    return (Rows){send(type == F32 ? (const void *)x : halves, n * type_size(type)), type, count, width};
}

static void keep_floats(const void *values, Type type, int count) {
    PUSH(results, (Kept){allocate(count, sizeof(float)), count});
    for (int i = 0; i < count; i++) results->items[results->count - 1].values[i] = float_at(values, type, i);
}

static void keep(Rows rows) {
    size_t bytes = rows.width * type_size(rows.type);
    char *host = scrap(rows.count, bytes);
    CHECK(b->read(b, host, rows.data, rows.count * bytes), "%s cannot be read", b->name);
    for (int i = 0; i < rows.count; i++) keep_floats(host + i * bytes, rows.type, rows.width);
}

static void run(Summary *out, const Batch *batch, void (*pass)(void *), void *context) {
    CHECK(b->run(b, out, batch, pass, context, &error), "%s", error.message);
}

static Batch *plain_batch(int n) {  // of one span
    Batch *batch = scrap(1, sizeof *batch);
    Token *tokens = scrap(n, sizeof *tokens);
    Span *span = scrap(1, sizeof *span);
    for (int t = 0; t < n; t++) tokens[t] = (Token){0, t, 0, NO_SLOT};
    *span = (Span){0, n, scrap(CEIL_DIV(n, PAGE_TOKENS), sizeof(int)), NO_SLOT};
    *batch = (Batch){.n_tokens = n, .n_spans = 1, .tokens = tokens, .spans = span};
    return batch;
}

static Norm random_norm(int size, float epsilon) { return (Norm){send_random(size, 2), epsilon}; }

static Backend *open_gpu_for(Setup s) {
    Layer layers[] = {s.layer, s.second};
    Workload work = {LIMITS, s.hidden_size, s.vocab_size, COUNT(layers), .layers = layers};
    work.fp8_prompts = s.fp8_prompts;
    work.limits.max_context = MAX(LIMITS.max_context, s.context);

    bool choose = s.sm && !getenv("PONDER_EMULATOR_SM");
    if (choose) setenv("PONDER_EMULATOR_SM", s.sm, 1);
    Backend *gpu = cuda_open(&work, &error);
    if (choose) unsetenv("PONDER_EMULATOR_SM");
    return gpu;
}

static void clean_up(void) {
    b->close(b);
    while (garbage.count) free(garbage.items[--garbage.count]);
    memset(input_scales, 0, sizeof input_scales);
}

typedef void Scenario(const void *details);

static Results play(Scenario *scenario, const void *details, const char *off) {
    Results kept = {0};
    if (off) setenv("PONDER_CUDA_OFF", off, 1);
    b = off ? open_gpu_for(setup) : plain_open();
    unsetenv("PONDER_CUDA_OFF");
    if (!CHECK(b, "%s", error.message)) return kept;

    seed = 1;
    results = &kept;
    scenario(details);
    clean_up();
    results = NULL;
    return kept;
}

// The tolerance is a share of the row's largest value, or of 0.02: a short row may be small by chance. Where
// the answer is not finite, it must be so too.
static void compare_row(const char *what, int row, Kept got, Kept want, double tolerance) {
    double size = 0.02;
    for (int i = 0; i < want.count; i++)
        size = fmax(size, isfinite(want.values[i]) ? fabsf(want.values[i]) : 0);
    for (int i = 0; i < want.count; i++) {
        double x = got.values[i];
        double y = want.values[i];
        double off = isfinite(y) ? fabs(x - y) / size : 0;
        REQUIRE(isfinite(x) == isfinite(y) && off <= tolerance, "%s: [%d][%d] is %g, not %g", what, row, i, x,
                y);
        worst_error = fmax(worst_error, off);
    }
}

static void compare(const char *what, Scenario *scenario, const void *details, Setup s, double tolerance) {
    setup = s;
    Results all[] = {play(scenario, details, NULL), play(scenario, details, "slabs"),
                     play(scenario, details, "graphs,overlap")};
    bool whole = CHECK(all[0].count && all[1].count == all[0].count && all[2].count == all[0].count,
                       "%s: rows are missing", what);
    for (int i = 0; whole && i < all[0].count; i++) {
        Kept got = all[1].items[i];
        compare_row(what, i, got, all[0].items[i], tolerance);
        CHECK(!memcmp(got.values, all[2].items[i].values, got.count * sizeof(float)),
              "%s: row %d has other bits the second time", what, i);
    }
    for (Results *r = all; r < all + COUNT(all); r++) {
        while (r->count) free(r->items[--r->count].values);
        free(r->items);
    }
}

static void report_error(void) {
    printf("     largest error below: %.1e\n", worst_error);
    worst_error = 0;
}

// ---- 2. Matrices ------------------------------------------------------------

// clang-format off
typedef enum {
    OF_F32, OF_F16, OF_BF16, FP8_BLOCKS, FP8_ROWS, FP8_WHOLE, N_FORMATS,
    Q4_0 = N_FORMATS, Q4_K, Q5_1, Q6_K, Q8_0, IQ4_XS, NVFP4, AWQ, BY_64, MXFP4, FULLEST, ROTATED_4, ROTATED_6, END_OF_PACKED,
} Format;

static const char *const FORMAT_NAMES[END_OF_PACKED] = {
    "f32", "f16", "bf16", "fp8 in blocks", "fp8 by rows", "fp8 with one scale",
    "Q4_0", "Q4_K", "Q5_1", "Q6_K", "Q8_0", "IQ4_XS", "NVFP4", "AWQ", "by 64", "MXFP4", "the fullest",
    "rotated 4", "rotated 6",
};

static const int8_t WIDE_TABLE[16] = {-128, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127};
static const int8_t FP4_TABLE[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// Every width of code, size of group and level of scales. A unit far from 1 needs scales that f16 cannot hold.
#define MINS .has_mins = true, .has_min_steps = true
static const Packing PACKINGS[END_OF_PACKED] = {
    [Q4_0]      = {.bits = 4, .zero = 8,           .group = 32,  .span = 32,  .unit = 1},
    [Q4_K]      = {.bits = 4,                      .group = 32,  .span = 256, .unit = 1, .has_steps = true, MINS},
    [Q5_1]      = {.bits = 5,                      .group = 32,  .span = 32,  .unit = 1, .has_mins = true},
    [Q6_K]      = {.bits = 6, .zero = 32,          .group = 16,  .span = 256, .unit = 1, .has_steps = true},
    [Q8_0]      = {.bits = 8, .zero = 128,         .group = 32,  .span = 32,  .unit = 1},
    [IQ4_XS]    = {.bits = 4, .table = WIDE_TABLE, .group = 32,  .span = 256, .unit = 1, .has_steps = true},
    [NVFP4]     = {.bits = 4, .table = FP4_TABLE,  .group = 16,  .span = 16,  .unit = 3e-9f},
    [AWQ]       = {.bits = 4,                      .group = 128, .span = 128, .unit = 1e12f, MINS},
    [BY_64]     = {.bits = 5, .zero = 16,          .group = 64,  .span = 128, .unit = -2, .has_steps = true},
    [MXFP4]     = {.bits = 4, .table = FP4_TABLE,  .group = 32,  .span = 32,  .unit = 0.5f},
    [FULLEST]   = {.bits = 8, .zero = 128,         .group = 16,  .span = 16,  .unit = 1, .has_steps = true, MINS},
    [ROTATED_4] = {.bits = 4, .table = WIDE_TABLE, .group = 16,  .span = 32,  .unit = 1e-7f, .has_steps = true},
    [ROTATED_6] = {.bits = 6, .zero = 32,          .group = 256, .span = 256, .unit = 1e-7f},
};
// clang-format on

// Each row's numbers follow from its place. Its weights come out about as large as those of other formats.
static void read_made_up(PackedRows out, const Packing *p, int stored_row, int n) {
    float size = 2 / sqrtf(p->cols) / p->unit / (p->input_scales ? 1e7f : 1);
    float most_value = p->table == WIDE_TABLE ? 128 : 1 << (p->bits - 1);
    for (int r = 0; r < n; r++) {
        uint64_t state = scramble(*(const uint64_t *)p->source + stored_row + r);
        for (int c = 0; c < p->cols; c++) out.codes[r * p->cols + c] = random_below(&state, 1 << p->bits);
        for (int g = r * packed_groups(p); g < (r + 1) * packed_groups(p); g++) {
            if (p->has_steps) out.steps[g] = (int8_t)random_below(&state, 256);
            if (p->has_min_steps) out.min_steps[g] = random_below(&state, 256);
        }
        for (int i = r * packed_spans(p); i < (r + 1) * packed_spans(p); i++) {
            out.scales[i] = size * random_float(&state) / most_value / (p->has_steps ? 128 : 1);
            if (p->has_mins) out.mins[i] = size * random_float(&state) / (p->has_min_steps ? 256 : 1);
        }
    }
}

// A scenario's matrices of one width share them. They are about 1e7, and so would take an input out of f16.
static const float *input_scales_for(int cols) {
    float **scales = &input_scales[cols / 32];
    if (*scales) return *scales;
    *scales = random_floats(cols, 1);
    for (int c = 0; c < cols; c++) (*scales)[c] = 1e7f * exp2f((*scales)[c]);
    return *scales;
}

static Matrix packed_matrix(Format format, int rows, int cols, bool bias) {
    uint64_t *source = scrap(1, sizeof *source);
    *source = random_below(&seed, 1 << 30);
    Packing *p = scrap(1, sizeof *p);
    *p = PACKINGS[format];
    p->cols = cols;
    p->scale_type = F32;
    p->input_scales = format >= ROTATED_4 ? input_scales_for(cols) : NULL;
    p->read = read_made_up;
    p->first_row = rows % 5;
    p->source = source;

    Matrix w = {PACKED, rows, cols, .bias = bias ? send_random(rows, 1) : NULL, .packing = p};
    CHECK(b->load(b, &w, false, &error), "%s", error.message);
    return w;
}

// Its data starts at an odd address. Its scales vary a hundredfold, and some are negative or 0.
static Matrix random_matrix(Format format, int rows, int cols, bool bias) {
    if (format >= N_FORMATS) return packed_matrix(format, rows, cols, bias);
    static const Type types[N_FORMATS] = {F32, F16, BF16, FP8, FP8, FP8};
    Type type = types[format];
    size_t size = type_size(type);
    size_t n = (size_t)rows * cols;
    float unit = 2 / sqrtf(cols);

    float *x = random_floats(n, type == FP8 ? 448 : unit);
    char *data = (char *)scrap(n * size + 1, 1) + 1;
    for (size_t i = 0; i < n; i++) {
        uint32_t bits = type == F32    ? float_bits(x[i])
                        : type == F16  ? to_f16(x[i])
                        : type == BF16 ? to_bf16(x[i])
                                       : to_fp8(x[i]);
        memcpy(data + i * size, &bits, size);
    }

    Matrix w = {type, rows, cols, .data = data, .bias = bias ? send_random(rows, 1) : NULL};
    if (type == FP8) {
        w.block_rows = format == FP8_BLOCKS ? 128 : format == FP8_ROWS ? 1 : rows;
        w.block_cols = format == FP8_BLOCKS ? 128 : cols;
        int count = CEIL_DIV(rows, w.block_rows) * CEIL_DIV(cols, w.block_cols);
        float *scales = random_floats(count, 1);
        for (int i = 0; i < count; i++) scales[i] *= i % 5 == 4 ? 0 : unit / (i % 3 == 1 ? 44800 : 448);
        w.scales = scales;
    }
    CHECK(b->load(b, &w, false, &error), "%s", error.message);
    return w;
}

typedef enum { STORED, ADDED, GATED, GATED_BY_GELU } Kind;

typedef struct {
    Kind kind;
    int tokens, cols, rows[4];
    Format formats[4];
    bool bias;
    bool rounded;  // the plain backend rounds its input as a prompt in FP8 does, for the FP8 parts in front
} MatmulCase;

typedef struct {
    Kind kind;
    Rows out, in;
    Linear w;
} MatmulCall;

static void product_pass(void *context) {
    MatmulCall *p = context;
    switch (p->kind) {
    case STORED: b->matmul(b, p->out, p->in, &p->w); break;
    case ADDED: b->matmul_add(b, p->out, p->in, &p->w); break;
    case GATED: b->matmul_gated(b, p->out, p->in, &(Mlp){.gate_up = p->w, .activation = SILU}); break;
    case GATED_BY_GELU: b->matmul_gated(b, p->out, p->in, &(Mlp){.gate_up = p->w, .activation = GELU}); break;
    }
}

// Keeps a matmul's output. A GPU stores that of a gated one divided by 16.
static void keep_product(const MatmulCall *p) {
    keep(p->out);
    for (int i = 1; i <= p->out.count && b->is_gpu && p->kind >= GATED; i++) {
        Kept row = results->items[results->count - i];
        for (int j = 0; j < row.count; j++) row.values[j] *= 16;
    }
}

// Each 128 columns of a row become FP8, under a scale that makes their largest 448.
static Rows round_to_fp8(const float *in, int count, int cols) {
    float *x = scrap((size_t)count * cols, sizeof *x);
    for (int i = 0; i < count * cols; i++) {
        int column = i % cols;
        const float *group = in + i - column % 128;
        float largest = 1e-10f;
        for (int j = 0; j < MIN(128, cols - column / 128 * 128); j++)
            largest = fmaxf(largest, fabsf(group[j]));
        x[i] = from_fp8(to_fp8(in[i] * (448 / largest))) * (largest / 448);
    }
    return send_rows(F32, x, count, cols);
}

// Runs the plain backend with a rounded input. The columns of later parts in 16 bits stay as they were.
static void redo_rounded(MatmulCall p, const float *in) {
    int columns = 0;
    for (int i = 0; i < p.w.n_parts && p.w.part[i].type == FP8; i++) columns += p.w.part[i].rows;
    size_t bytes = sizeof(float) * p.out.count * p.out.width;
    const float *exact = memcpy(scrap(bytes, 1), p.out.data, bytes);

    p.in = round_to_fp8(in, p.in.count, p.in.width);
    run(NULL, plain_batch(p.in.count), product_pass, &p);
    for (int i = 0; i < p.out.count * p.out.width; i++)
        if (i % p.out.width >= columns) ((float *)p.out.data)[i] = exact[i];
}

static void product(const void *details) {
    const MatmulCase *c = details;
    MatmulCall p = {.kind = c->kind};
    int width = 0;
    for (int i = 0; i < 4 && c->rows[i]; i++) {
        p.w.part[p.w.n_parts++] = random_matrix(c->formats[i], c->rows[i], c->cols, c->bias);
        width += c->rows[i];
    }

    float *in = random_floats((size_t)c->tokens * c->cols, 1);
    if (c->tokens > 2) in[2 * c->cols - 1] = NAN;  // it must fill row 1, and no other
    for (int i = 0; setup.fp8_prompts && i < c->tokens * c->cols; i++) {
        // Each token and 128 columns need another scale, and token 0 is all zeros.
        int token = i / c->cols;
        in[i] = token ? from_f16(to_f16(in[i] / (float)(1 + (token + i % c->cols / 128 * 3) % 7))) : 0;
    }
    p.in = send_rows(b->input_type, in, c->tokens, c->cols);
    if (c->kind >= GATED) {
        p.out = blank_rows(b->input_type, c->tokens, c->rows[0]);
    } else if (c->kind == ADDED) {
        p.out = send_rows(F32, random_floats((size_t)c->tokens * width, 1), c->tokens, width);
    } else {
        p.out = blank_rows(F32, c->tokens, width);
    }

    // A second run shows that the first left its counters ready.
    bool rounds = c->rounded && !b->is_gpu;
    if (rounds && c->kind == ADDED) p.in = round_to_fp8(in, c->tokens, c->cols);
    for (int again = 0; again < 2; again++) run(NULL, plain_batch(c->tokens), product_pass, &p);
    if (rounds && c->kind != ADDED) redo_rounded(p, in);
    keep_product(&p);
}

static void compare_product(MatmulCase c) {
    char what[128];
    snprintf(what, sizeof what, "kind %d, %s (%d, %d), %d tokens", c.kind, FORMAT_NAMES[c.formats[0]],
             c.rows[0], c.cols, c.tokens);

    // A gated product is rounded to f16, and so is a packed weight.
    double tolerance = c.kind >= GATED ? 1e-3 : 1e-4;
    if (c.formats[0] >= N_FORMATS || c.formats[1] >= N_FORMATS) tolerance = c.kind >= GATED ? 3e-3 : 1.5e-3;
    compare(what, product, &c, (Setup){0}, tolerance);
}

TEST(products_are_right_in_every_tile_and_format) {
    static const int tokens[] = {1, 8, 9, 16, 17, 32, 33, 64, 65, 131, 257};
    static const int shapes[][2] = {{1, 96},    {6, 160},  {70, 16}, {133, 320},
                                    {257, 144}, {37, 448}, {64, 128}};
    int n = 0;
    for (size_t t = 0; t < COUNT(tokens); t++)
        for (Format f = 0; f < N_FORMATS; f++) {
            int rows = shapes[n % COUNT(shapes)][0];
            int cols = shapes[n % COUNT(shapes)][1];
            Kind kind = (t + f) % 3;
            compare_product((MatmulCase){
                kind, tokens[t], cols, {rows, kind == GATED ? rows : 0}, {f, f}, .bias = n % 4 == 0});
            n++;
        }
    report_error();
}

TEST(blocks_split_the_columns_of_long_rows) {
    static const int tokens[] = {3, 13, 20, 40, 258};
    for (size_t t = 0; t < COUNT(tokens); t++) {
        compare_product((MatmulCase){ADDED, tokens[t], 2192, {130}, {FP8_BLOCKS}, .bias = true});
        Format f = t % 2 ? FP8_ROWS : OF_BF16;
        compare_product((MatmulCase){GATED, tokens[t], 1040, {20, 20}, {f, f}, .bias = true});
    }
    report_error();
}

TEST(the_parts_of_a_linear_may_differ_in_type) {
    for (int tokens = 5; tokens < 100; tokens += 70) {
        compare_product((MatmulCase){
            STORED, tokens, 1040, {70, 129, 3, 3}, {FP8_BLOCKS, FP8_ROWS, OF_BF16, OF_F32}, .bias = false});
        compare_product((MatmulCase){GATED_BY_GELU, tokens, 144, {70, 70}, {OF_BF16, OF_F16}, .bias = true});
        compare_product((MatmulCase){GATED, tokens, 272, {140, 140}, {FP8_BLOCKS, FP8_WHOLE}, .bias = false});
    }
    report_error();
}

TEST(packed_products_are_right_in_every_form) {
    static const int tokens[] = {1, 9, 33, 8, 70};
    static const int shapes[][2] = {{70, 544}, {13, 96}, {133, 288}, {37, 80}};
    for (Format f = N_FORMATS; f < END_OF_PACKED; f++) {
        const int *shape = shapes[f % COUNT(shapes)];
        int rows = shape[0];
        int cols = f >= ROTATED_4 ? shape[1] / 32 * 32 : shape[1];
        Kind kind = f % 3;
        compare_product((MatmulCase){
            kind, tokens[f % COUNT(tokens)], cols, {rows, kind == GATED ? rows : 0}, {f, f}, .bias = f % 2});
        compare_product((MatmulCase){STORED, 2, 608, {17}, {f}, .bias = false});
    }
    report_error();
}

// In each tile, and with enough columns for split-K.
TEST(packed_parts_may_differ_and_lie_beside_others) {
    static const MatmulCase cases[] = {
        {STORED, 3, 1040, {70, 9, 20}, {Q4_K, FULLEST, Q6_K}, true, false},
        {STORED, 17, 1120, {3, 130, 3, 5}, {OF_BF16, ROTATED_4, FP8_ROWS, ROTATED_6}, false, false},
        {ADDED, 66, 400, {9, 3}, {FULLEST, OF_F16}, true, false},
        {GATED, 4, 1040, {35, 35}, {Q4_0, Q8_0}, true, false},
        {GATED, 32, 400, {41, 41}, {FULLEST, IQ4_XS}, false, false},
        {GATED_BY_GELU, 40, 224, {70, 70}, {ROTATED_6, ROTATED_4}, false, false},
    };
    for (size_t i = 0; i < COUNT(cases); i++) compare_product(cases[i]);
    report_error();
}

TEST(packed_weights_take_about_the_bytes_of_their_file) {
    enum { ROWS = 256, COLS = 2048 };
    setenv("PONDER_CUDA_OFF", "slabs", 1);
    b = open_gpu_for((Setup){0});
    unsetenv("PONDER_CUDA_OFF");
    REQUIRE(b, "%s", error.message);

    // A real card rounds what it gives to 2 MB.
    static const double bits[] = {
        [Q4_0] = 4.5, [Q4_K] = 4.5, [Q5_1] = 6, [Q6_K] = 6.5625, [Q8_0] = 8.5, [IQ4_XS] = 4.25};
    for (Format f = Q4_0; f <= IQ4_XS && strstr(b->name, "emulated"); f++) {
        size_t before, after, total;
        b->memory(b, &before, &total);
        packed_matrix(f, ROWS, COLS, false);
        b->memory(b, &after, &total);
        double share = 8.0 * (double)(before - after) / (bits[f] * ROWS * COLS);
        CHECK(share >= 1 && share < 1.07, "%s takes %.3f times its bytes", FORMAT_NAMES[f], share);
    }
    clean_up();
}

static Setup fp8_prompts(int cols) { return (Setup){cols, .fp8_prompts = true, .sm = "89"}; }

static bool card_has_fp8_prompts(void) {
    Backend *gpu = open_gpu_for(fp8_prompts(16));
    bool has = gpu && gpu->fp8_prompts;
    if (gpu) gpu->close(gpu);
    if (!has) test_skip("FP8 x FP8 needs a card and a build for sm_89 or sm_120, and CUDA 12.4");
    return has;
}

// The rounding moves these products by 1e-2, so they pass only if both sides round alike. What is left is
// the tensor cores' 13 bits.
TEST(prompts_in_fp8_match_a_reference_that_is_rounded_alike) {
    static const MatmulCase cases[] = {
        {STORED, 257, 400, {133}, {FP8_BLOCKS}, true, true},
        {ADDED, 300, 1168, {70}, {FP8_ROWS}, true, true},  // with split-K
        {GATED, 259, 272, {70, 70}, {FP8_BLOCKS, FP8_WHOLE}, true, true},
        {GATED_BY_GELU, 257, 16, {3, 3}, {FP8_ROWS, FP8_ROWS}, false, true},
        {STORED, 258, 144, {70, 9, 3, 20}, {FP8_BLOCKS, FP8_ROWS, OF_BF16, FP8_ROWS}, false, true},
    };
    if (!card_has_fp8_prompts()) return;
    for (size_t i = 0; i < COUNT(cases); i++) {
        char what[32];
        snprintf(what, sizeof what, "case %zu", i);
        compare(what, product, &cases[i], fp8_prompts(cases[i].cols), 2e-3);
    }
    report_error();
}

TEST(prompts_in_fp8_stay_near_the_exact_product_and_short_steps_stay_exact) {
    if (!card_has_fp8_prompts()) return;
    MatmulCase c = {STORED, 256, 144, {40}, {FP8_BLOCKS}, false, false};
    compare("256 tokens", product, &c, fp8_prompts(c.cols), 1e-4);
    c.tokens++;
    compare("257 tokens", product, &c, fp8_prompts(c.cols), 8e-2);
    CHECK(worst_error > 1e-2, "nothing was rounded");
    report_error();
}

// Each code meets a 1 in one token, and zeros in all others.
static void all_codes(const void *details) {
    (void)details;
    uint8_t *codes = scrap(16, 16);
    float *identity = scrap(256, sizeof(float));
    for (int i = 0; i < 256; i++) {
        codes[i] = i % 128 == 127 ? 0 : i;
        identity[i] = i % 17 == 0;
    }

    MatmulCall p = {STORED,
                    blank_rows(F32, 16, 16),
                    send_rows(b->input_type, identity, 16, 16),
                    {1, {{FP8, 16, 16, .data = codes}}}};
    CHECK(b->load(b, &p.w.part[0], false, &error), "%s", error.message);
    run(NULL, plain_batch(16), product_pass, &p);
    keep(p.out);
}

TEST(all_finite_fp8_codes_are_exact) { compare("codes", all_codes, NULL, (Setup){0}, 0); }

// Weights far outside the range of f16, and in the last row a NaN that must not spoil the others.
static void extreme_weights(const void *size) {
    float *x = random_floats(48, 1);
    float *in = random_floats(16, 1);
    uint16_t *weights = scrap(48, 2);
    for (int i = 0; i < 48; i++) weights[i] = to_bf16(i == 47 ? NAN : *(const float *)size * x[i]);
    MatmulCall p = {STORED,
                    blank_rows(F32, 1, 3),
                    send_rows(b->input_type, in, 1, 16),
                    {1, {{BF16, 3, 16, .data = weights}}}};
    CHECK(b->load(b, &p.w.part[0], false, &error), "%s", error.message);
    run(NULL, plain_batch(1), product_pass, &p);
    keep(p.out);
    for (int i = 0; i < 3; i++) results->items[0].values[i] /= *(const float *)size;
}

TEST(bf16_weights_keep_their_range) {
    compare("large", extreme_weights, &(float){1e20f}, (Setup){0}, 1e-5);
    compare("small", extreme_weights, &(float){1e-9f}, (Setup){0}, 1e-5);
}

static void overflow(const void *details) {
    (void)details;
    float *large = scrap(16, sizeof(float));
    for (int i = 0; i < 16; i++) large[i] = 100;
    Matrix w = {F32, 1, 16, .data = large};
    CHECK(b->load(b, &w, false, &error), "%s", error.message);
    MatmulCall p = {
        GATED, blank_rows(b->input_type, 1, 1), send_rows(b->input_type, large, 1, 16), {2, {w, w}}};
    run(NULL, plain_batch(1), product_pass, &p);
    keep_product(&p);
    if (!b->is_gpu) results->items[0].values[0] = fminf(results->items[0].values[0], 16 * 65504);
}

TEST(an_outlier_is_clamped_not_infinite) { compare("overflow", overflow, NULL, (Setup){0}, 0); }

// Rows that reach far past the end of f16, that lie below its start, of zeros, and with a NaN. Each result is
// divided by its row's size.
static void raw_input(const void *details) {
    static const float sizes[] = {1, 3e7f, 1e-9f, 0, 1};
    const MatmulCase *c = details;
    float *in = random_floats((size_t)c->tokens * c->cols, 1);
    for (int i = 0; i < c->tokens * c->cols; i++) in[i] *= sizes[i / c->cols % COUNT(sizes)];
    in[5 * c->cols - 1] = NAN;

    MatmulCall p = {STORED, .out = blank_rows(F32, c->tokens, c->rows[0])};
    p.in = send_rows(F32, in, c->tokens, c->cols);
    p.w = (Linear){1, {random_matrix(c->formats[0], c->rows[0], c->cols, false)}};
    run(NULL, plain_batch(c->tokens), product_pass, &p);
    keep(p.out);
    for (int t = 0; t < c->tokens; t++) {
        float size = sizes[t % COUNT(sizes)];
        for (int i = 0; size && i < c->rows[0]; i++) results->items[t].values[i] /= size;
    }
}

TEST(an_f32_input_keeps_its_range) {
    Setup s = {1536, .layer.input.size = 256};
    compare("a gate", raw_input, &(MatmulCase){STORED, 5, 1536, {40}, {OF_BF16}, false, false}, s, 1e-3);
    compare("two tiles", raw_input, &(MatmulCase){STORED, 70, 256, {20}, {FP8_BLOCKS}, false, false}, s,
            1e-3);
    compare("rotated", raw_input, &(MatmulCase){STORED, 9, 96, {20}, {ROTATED_6}, false, false}, s, 2e-3);
    report_error();
}

TEST(prompts_in_fp8_keep_the_range_of_such_an_input_too) {
    if (!card_has_fp8_prompts()) return;
    Setup s = {48, .layer.input.size = 16, .fp8_prompts = true, .sm = "89"};
    compare("rounded", raw_input, &(MatmulCase){STORED, 257, 48, {40}, {FP8_ROWS}, false, false}, s, 0.12);
    CHECK(worst_error > 1e-2, "nothing was rounded");
    report_error();
}

static void embed_pass(void *context) {
    MatmulCall *p = context;
    b->embed(b, p->out, &p->w.part[0]);
}

static void embedding(const void *format) {
    int cols = *(const Format *)format >= ROTATED_4 ? 352 : 272;  // rotations of 128, 64 and 32
    MatmulCall p = {.out = blank_rows(F32, 4, cols),
                    .w = {1, {random_matrix(*(const Format *)format, 131, cols, false)}}};
    Batch *batch = plain_batch(4);
    for (int step = 0; step < 2; step++) {  // the second replays the graph with other tokens
        for (int t = 0; t < 4; t++) ((Token *)batch->tokens)[t].id = (130 + 43 * t + step) % 131;
        run(NULL, batch, embed_pass, &p);
        keep(p.out);
    }
}

TEST(embedding_reads_any_table) {
    for (Format f = 0; f < N_FORMATS; f++) compare(FORMAT_NAMES[f], embedding, &f, (Setup){0}, 1e-6);
    for (Format f = N_FORMATS; f < END_OF_PACKED; f++)
        compare(FORMAT_NAMES[f], embedding, &f, (Setup){0}, 1.5e-3);
    report_error();
}

// ---- 3. Norms, summaries, experts -------------------------------------------

typedef struct {
    Rows x, outs[3];
    Norm norm;
} Norms;

static void norm_pass(void *context) {
    Norms *n = context;
    for (Pick pick = SAME_ROWS; pick <= SOURCE_ROWS; pick++) b->norm(b, n->outs[pick], n->x, &n->norm, pick);
}

static void norms(const void *details) {
    int width = *(const int *)details;
    float *x = random_floats((size_t)4 * width, 0.05f);
    x[width] = 80000;
    x[2 * width] = NAN;
    Norms n = {
        send_rows(F32, x, 4, width),
        {blank_rows(F32, 4, width), blank_rows(b->input_type, 2, width), blank_rows(b->input_type, 4, width)},
        random_norm(width, 1e-3f)};

    Batch *batch = plain_batch(4);
    batch->n_outputs = 2;
    batch->outputs = (int[]){3, 1};
    batch->sources = (int[]){2, 2, 0, 1};
    run(NULL, batch, norm_pass, &n);
    for (int i = 0; i < 3; i++) keep(n.outs[i]);
}

TEST(norm_picks_rows_of_any_width) {
    static const int widths[] = {16, 96, 2064, 5120, 12288};
    for (size_t i = 0; i < COUNT(widths); i++) compare("norm", norms, &widths[i], (Setup){0}, 6e-4);
    report_error();
}

typedef struct {  // each is (T, L P), but for `gate`, which is (T, P)
    Rows normed, added, in, scaled, capped, cleared, gate;
    Norm whole, part;  // (L P) and (P)
} SmallOperations;

static Rows in_parts(Rows rows, int width) {
    return (Rows){rows.data, F32, rows.count * rows.width / width, width};
}

static void small_pass(void *context) {
    SmallOperations *s = context;
    int P = s->gate.width;
    b->norm(b, s->normed, s->normed, &s->whole, SAME_ROWS);
    b->add_norm(b, s->added, s->in, &s->whole);
    b->add_norm(b, in_parts(s->added, P), in_parts(s->normed, P), &s->part);
    b->scale(b, s->scaled, -39.2f, 0);
    b->scale(b, s->capped, 0.196f, 20);
    b->clear(b, s->cleared);
    b->gate(b, s->gate, s->added, s->added.width - P, GELU);
    b->gate(b, s->gate, s->in, 0, SILU);
}

static Rows random_rows(int count, int width, float size) {
    return send_rows(F32, random_floats((size_t)count * width, size), count, width);
}

static void small_operations(const void *details) {
    enum { T = 2 };
    int L = ((const int *)details)[0];
    int P = ((const int *)details)[1];
    SmallOperations s = {.cleared = blank_rows(F32, T, L * P)};
    s.normed = random_rows(T, L * P, 0.05f);
    s.added = random_rows(T, L * P, 1);
    s.in = random_rows(T, L * P, 3);
    s.scaled = random_rows(T, L * P, 1000);
    s.capped = random_rows(T, L * P, 400);
    s.gate = random_rows(T, P, 4);
    s.whole = random_norm(L * P, 1e-3f);
    s.part = random_norm(P, 0.1f);

    run(NULL, plain_batch(T), small_pass, &s);
    Rows all[] = {s.normed, s.added, s.scaled, s.capped, s.cleared, s.gate};
    for (size_t i = 0; i < COUNT(all); i++) keep(all[i]);
}

TEST(small_operations_norm_in_place_add_scale_cap_clear_and_gate) {
    static const int shapes[][2] = {{1, 16}, {3, 144}, {35, 256}};  // L and P. The last are Gemma 4 E2B's
    for (size_t i = 0; i < COUNT(shapes); i++)
        compare("small", small_operations, shapes[i], (Setup){0}, 2e-6);
    report_error();
}

typedef struct {
    Rows x, normed, hidden;
    Matrix table;
    Norm norm;
    Mlp mlp;
} Stack;

static void stack_pass(void *context) {
    Stack *s = context;
    b->embed(b, s->x, &s->table);
    for (int layer = 0; layer < 2; layer++) {
        b->norm(b, s->normed, s->x, &s->norm, SAME_ROWS);
        b->matmul_gated(b, s->hidden, s->normed, &s->mlp);
        b->matmul_add(b, s->x, s->hidden, &s->mlp.down);
    }
}

static void stack(const void *details) {
    const MatmulCase *shape = details;
    int T = shape->tokens;
    int C = shape->cols;
    int I = shape->rows[0];
    Stack s = {blank_rows(F32, T, C), blank_rows(b->input_type, T, C), blank_rows(b->input_type, T, I),
               .mlp = {.gate_up.n_parts = 2, .down.n_parts = 1}};
    s.table = random_matrix(OF_BF16, 1, C, false);
    s.norm = random_norm(C, 1e-3f);
    for (int i = 0; i < 2; i++) s.mlp.gate_up.part[i] = random_matrix(shape->formats[1], I, C, false);
    s.mlp.down.part[0] = random_matrix(shape->formats[0], C, I, false);
    run(NULL, plain_batch(T), stack_pass, &s);
    keep(s.x);
}

TEST(each_kernel_of_a_layer_waits_for_the_one_before) {
    MatmulCase shape = {.tokens = 3, .cols = 144, .rows = {1040}, .formats = {OF_BF16, FP8_BLOCKS}};
    compare("layers", stack, &shape, (Setup){0}, 3e-3);
    report_error();
}

TEST(rotated_inputs_wait_likewise_and_keep_the_unit_of_an_mlp) {
    MatmulCase shape = {.tokens = 3, .cols = 96, .rows = {160}, .formats = {ROTATED_6, ROTATED_4}};
    compare("layers", stack, &shape, (Setup){0}, 3e-3);
    report_error();
}

TEST(prompts_in_fp8_wait_likewise_and_keep_the_unit_of_an_mlp) {
    if (!card_has_fp8_prompts()) return;
    MatmulCase shape = {.tokens = 257, .cols = 48, .rows = {64}, .formats = {FP8_ROWS, FP8_BLOCKS}};
    Setup s = {48, .layer.mlp.intermediate_size = 64, .fp8_prompts = true, .sm = "120"};
    compare("layers", stack, &shape, s, 0.15);
    report_error();
}

typedef struct {
    Rows x, in, hidden, scores;
    Candidate *choices;
    Mlp mlp;
    Experts experts;
} OneMlp;

static void one_mlp_pass(void *context) {  // once by itself, and once as the only expert
    OneMlp *m = context;
    b->matmul_gated(b, m->hidden, m->in, &m->mlp);
    b->matmul_add(b, m->x, m->hidden, &m->mlp.down);
    b->route(b, m->choices, m->scores, &m->experts.router);
    b->experts(b, m->x, m->in, m->choices, &m->experts);
}

static Matrix identity_matrix(int size) {
    float *cells = scrap((size_t)size * size, sizeof(float));
    for (int i = 0; i < size; i++) cells[i * size + i] = 1;
    Matrix w = {F32, size, size, .data = cells};
    CHECK(b->load(b, &w, false, &error), "%s", error.message);
    return w;
}

// All three matrices are the identity, so the MLP gives silu(x) x, for inputs of up to the given size.
static void one_mlp(const void *details) {
    enum { C = 16 };
    float size = *(const float *)details;
    float *in = random_floats(C, size);
    in[0] = size;
    Matrix w = identity_matrix(C);
    OneMlp m = {.x = send_rows(F32, scrap(C, sizeof(float)), 1, C),
                .in = send_rows(b->input_type, in, 1, C),
                .hidden = blank_rows(b->input_type, 1, C),
                .scores = send_rows(F32, &size, 1, 1),
                .choices = stale(sizeof(Candidate)),
                .mlp = {.gate_up = {2, {w, w}}, .down = {1, {w}}},
                .experts = setup.layer.experts};
    m.experts.mlps = send(&m.mlp, sizeof m.mlp);
    run(NULL, plain_batch(1), one_mlp_pass, &m);
    keep(m.x);
    for (int i = 0; i < C; i++) results->items[0].values[i] /= size * size;
}

TEST(an_mlp_may_pass_the_end_of_f16_and_keeps_small_values) {
    Setup s = {16, .layer.experts = {.router = {.n_experts = 1, .top_k = 1}, .intermediate_size = 16}};
    compare("a million", one_mlp, &(float){1000}, s, 5e-4);
    compare("a five-hundredth", one_mlp, &(float){0.0625f}, s, 5e-4);
    report_error();
}

static void summary_pass(void *logits) { b->summarize(b, *(Rows *)logits); }

static void summaries(const void *details) {
    (void)details;
    enum { ROWS = 8 };
    int V = setup.vocab_size;
    float *x = random_floats((size_t)ROWS * V, 30);
    for (int id = 0; id < V; id++) {
        x[1 * V + id] = rintf(x[1 * V + id] / 40);      // ties, with -0 among them
        x[2 * V + id] = (float)id - 9000;               // each beats all before it
        x[3 * V + id] = id == V / 2 ? 500 : -INFINITY;  // a mask
        x[4 * V + id] += id % 256 < 64 ? 100 : 0;       // the most contenders that a slice can have
        x[6 * V + id] = NAN;
    }
    x[8 * V - 1] = NAN;

    Rows logits = send_rows(F32, x, ROWS, V);
    Batch *batch = plain_batch(ROWS);
    batch->n_outputs = ROWS;
    batch->outputs = scrap(ROWS, sizeof(int));
    Summary out[ROWS];
    run(out, batch, summary_pass, &logits);
    for (int row = 0; row < ROWS; row++) keep_floats(&out[row].total_weight, F32, 1);

    // The same graph runs again, at other temperatures.
    batch->temperatures = (float[ROWS]){7, 0.6f, 3000, 1e-30f, 2, 1e-40f, 1, 0.5f};
    run(out, batch, summary_pass, &logits);
    for (int row = 0; row < ROWS; row++) {
        keep_floats(&out[row].log_sum, F32, 1);
        keep_floats(&out[row].total_weight, F32, 1);
        for (int i = 0; i < N_BEST && row < 6; i++) {
            keep_floats(&(float){(float)out[row].best[i].id}, F32, 1);
            keep_floats(&out[row].best[i].value, F32, 1);
        }
    }
}

TEST(summaries_order_ties_and_report_nan) {
    static const int widths[] = {1, 63, 64, 65, 512, 4097, 21000};
    for (size_t i = 0; i < COUNT(widths); i++)
        compare("summary", summaries, NULL, (Setup){.vocab_size = widths[i]}, 1e-6);
    report_error();
}

typedef struct {
    Rows x, in, scores[2];  // of two layers
    Candidate *choices;
    Experts w;
} Mixture;

static void experts_pass(void *context) {
    Mixture *m = context;
    for (int layer = 0; layer < 2; layer++) {
        b->route(b, m->choices, m->scores[layer], &m->w.router);
        b->experts(b, m->x, m->in, m->choices, &m->w);
    }
}

// A router by sigmoid has biases near 34 that differ by tenths, as GLM-5's do, and gains.
static void give_router_vectors(Router *w) {
    if (!w->by_sigmoid) return;
    float *biases = random_floats(w->n_experts, 0.3f);
    for (int e = 0; e < w->n_experts; e++) biases[e] += 34;
    w->choice_bias = send(biases, w->n_experts * sizeof *biases);
    w->gains = send_random(w->n_experts, 2.5f);
}

static void mixture(const void *details) {
    const MatmulCase *shape = details;
    const Experts *w = &setup.layer.experts;
    int T = shape->tokens;
    int C = setup.hidden_size;
    int E = w->router.n_experts;
    int n = n_scores(&w->router);

    // Experts with biases are clamped too, as gpt-oss's are, at a limit that many of their products pass.
    Mlp *mlps = scrap(n_mlps(&w->router), sizeof *mlps);
    for (int e = 0; e < n_mlps(&w->router); e++) {
        int I = e < E ? w->intermediate_size : w->shared_size;
        Format f = e < E ? shape->formats[0] : shape->formats[1];
        mlps[e].activation = shape->bias ? CLAMPED : e % 2 ? GELU : SILU;
        mlps[e].limit = 1.5f;
        mlps[e].sharpness = 1.702f;
        mlps[e].gate_up.n_parts = 2;
        mlps[e].down.n_parts = 1;
        for (int i = 0; i < 2; i++) mlps[e].gate_up.part[i] = random_matrix(f, I, C, shape->bias);
        mlps[e].down.part[0] = random_matrix(f, C, I, shape->bias);
    }

    float *in = random_floats((size_t)T * C, 2);
    float *scores = random_floats((size_t)T * n, 3);
    for (int t = 0; t < T; t++) scores[t * n + 1] += 4;  // one expert is far more popular than the average
    if (T > 3) {  // token 1 has a tie among all experts, and token 2 is NaN
        for (int e = 0; e < n; e++) {
            scores[n + e] = 0;
            scores[2 * n + e] = NAN;
        }
        in[2 * C] = NAN;
    }

    Mixture m = {.x = send_rows(F32, random_floats((size_t)T * C, 0.1f), T, C)};
    m.in = send_rows(b->input_type, in, T, C);
    m.scores[0] = send_rows(F32, scores, T, n);
    m.scores[1] = send_rows(F32, random_floats((size_t)T * n, 3), T, n);
    m.choices = stale(sizeof(Candidate) * T * n_selected(&w->router));
    m.w = *w;
    m.w.mlps = send(mlps, n_mlps(&w->router) * sizeof *mlps);
    give_router_vectors(&m.w.router);
    run(NULL, plain_batch(T), experts_pass, &m);
    keep(m.x);
}

TEST(experts_are_chosen_weighed_and_summed) {
    static const struct {
        int tokens, C, E, top, hidden, shared;
        bool normalize;
        Format format;
    } cases[] = {
        {1, 1040, 4, 2, 32, 0, true, FP8_BLOCKS}, {5, 96, 8, 3, 32, 80, true, OF_BF16},
        {40, 48, 70, 8, 16, 0, false, FP8_ROWS},  {30, 144, 6, 2, 144, 16, true, FP8_BLOCKS},
        {280, 32, 3, 2, 16, 48, false, OF_F16},   {4, 16, 300, 31, 16, 16, true, OF_F16},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        Router router = {.n_experts = cases[i].E,
                         .top_k = cases[i].top,
                         .normalize = cases[i].normalize,
                         .has_shared = cases[i].shared > 0};
        Setup c = {cases[i].C, .layer.experts = {router, cases[i].hidden, cases[i].shared, NULL}};
        compare("experts", mixture,
                &(MatmulCase){.tokens = cases[i].tokens, .formats = {cases[i].format, OF_BF16}}, c, 2e-3);
    }
    report_error();
}

TEST(packed_experts_may_be_rotated_and_unlike_the_shared_one) {
    static const MatmulCase cases[] = {
        {.tokens = 1, .formats = {Q4_K, Q8_0}},          {.tokens = 5, .formats = {ROTATED_4, ROTATED_6}},
        {.tokens = 12, .formats = {ROTATED_4, OF_BF16}}, {.tokens = 4, .formats = {NVFP4, ROTATED_6}},
        {.tokens = 70, .formats = {AWQ, FP8_BLOCKS}},
    };
    Router router = {.n_experts = 4, .top_k = 2, .normalize = true, .has_shared = true};
    for (size_t i = 0; i < COUNT(cases); i++) {
        Setup s = {160, .layer.experts = {router, 32, 96, NULL}};
        compare(FORMAT_NAMES[cases[i].formats[0]], mixture, &cases[i], s, 3e-3);
    }
    report_error();
}

// 2,880 columns end in half a brick. First gate and up have so many, and then down.
TEST(clamped_experts_have_biases_and_may_be_mxfp4_of_2880_columns) {
    Router router = {.n_experts = 3, .top_k = 2, .normalize = true};
    MatmulCase packed = {.tokens = 4, .formats = {MXFP4}, .bias = true};
    compare("C is 2,880", mixture, &packed, (Setup){2880, .layer.experts = {router, 32, 0, NULL}}, 3e-3);
    compare("I is 2,880", mixture, &packed, (Setup){32, .layer.experts = {router, 2880, 0, NULL}}, 3e-3);
    MatmulCase floats = {.tokens = 20, .formats = {OF_BF16}, .bias = true};
    compare("floats", mixture, &floats, (Setup){96, .layer.experts = {router, 160, 0, NULL}}, 2e-3);
    report_error();
}

static Router by_sigmoid(int E, int top_k, int n_groups, int top_groups, bool normalize) {
    return (Router){E,          top_k, normalize, .has_shared = true, .by_sigmoid = true, n_groups,
                    top_groups, NULL,  NULL};
}

static void route_pass(void *context) {
    Mixture *m = context;
    b->route(b, m->choices, m->scores[0], &m->w.router);
}

// Keeps each choice's expert and weight as rows of their own. Token 1 is NaN.
static void choices(const void *details) {
    enum { T = 12 };
    Mixture m = {.w = setup.layer.experts};
    Router *w = &m.w.router;
    give_router_vectors(w);
    if (*(const bool *)details) w->gains = send_random(w->n_experts, 2);

    float *scores = random_floats((size_t)T * n_scores(w), 3);
    for (int e = 0; e < n_scores(w); e++) scores[n_scores(w) + e] = NAN;
    m.scores[0] = send_rows(F32, scores, T, n_scores(w));
    size_t count = (size_t)T * n_selected(w);
    m.choices = stale(count * sizeof(Candidate));
    run(NULL, plain_batch(T), route_pass, &m);

    Candidate *chosen = scrap(count, sizeof *chosen);
    CHECK(b->read(b, chosen, m.choices, count * sizeof *chosen), "%s cannot be read", b->name);
    for (size_t i = 0; i < count; i++) {
        keep_floats(&(float){(float)chosen[i].id}, F32, 1);
        keep_floats(&chosen[i].value, F32, 1);
    }
}

TEST(routers_choose_by_sigmoid_within_groups_and_have_gains) {
    const struct {
        const char *what;
        Router router;
    } cases[] = {
        {"DeepSeek-V3", by_sigmoid(256, 8, 8, 4, true)},
        {"Kimi K2", by_sigmoid(384, 8, 1, 1, true)},
        {"more groups than lanes", by_sigmoid(120, 5, 40, 2, false)},
        {"groups of one", by_sigmoid(6, 2, 6, 3, true)},
        {"Gemma 4", {.n_experts = 128, .top_k = 8, .normalize = true}},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        bool gains_of_a_softmax = !cases[i].router.by_sigmoid;
        compare(cases[i].what, choices, &gains_of_a_softmax,
                (Setup){16, .layer.experts.router = cases[i].router}, 2e-6);
    }

    Setup s = {48, .layer.experts = {by_sigmoid(12, 3, 4, 2, true), 32, 64, NULL}};
    compare("with its experts", mixture, &(MatmulCase){.tokens = 9, .formats = {FP8_BLOCKS, OF_BF16}}, s,
            2e-3);
    report_error();
}

// ---- 4. Sequences -----------------------------------------------------------

enum { SEQUENCES = 3, SLOTS = 2 * SEQUENCES, MOST_STEPS = 8 };

typedef struct {
    int chunks[MOST_STEPS][SEQUENCES];  // tokens in each step. A negative count takes its last token back
    int unseen;                         // the first steps only fill the cache
    bool normed;
    float size;    // of the inputs
    float values;  // if not 0, the values are this many times larger, in odd tokens
    bool v_normed, sinks;
    bool lends;  // the output is that of a second layer, which borrows the cache
} Script;

typedef struct {
    Rows in, mixed, out;
    Rows borrowed;  // the second layer's qkv, which is only its q
    Attention attention;
    DeltaNet delta;
    bool only_store;
} Mixer;

// The plain backend has no FP8 cache. But it leaves its keys normed and turned beside the values, so they can
// be rounded there as a GPU would round them, and stored again as they are.
static void store_rounded(const Mixer *m) {
    Attention w = m->attention;
    int D = w.head_size;
    for (int t = 0; t < m->in.count; t++)
        for (int head = 0; head < 2 * w.kv_heads; head++) {
            float *x = (float *)m->in.data + t * m->in.width + w.heads * query_stride(&w) + head * D;
            float largest = 0;
            for (int i = 0; i < D; i++) largest = fmaxf(largest, fabsf(x[i]));
            float scale = from_f16(to_f16(fminf(fmaxf(largest / 448, 0x1p-14f), 146)));
            for (int i = 0; i < D; i++) x[i] = scale * from_fp8(to_fp8(x[i] * (1 / scale)));
        }

    w.rotated = 0;
    w.growth = 0;
    w.q_norm.weight = w.k_norm.weight = w.v_norm.weight = NULL;
    b->rotate_and_store(b, m->in, &w);
}

static void mixer_pass(void *context) {
    Mixer *m = context;
    if (m->delta.value_heads) {
        b->convolve(b, m->mixed, m->in, &m->delta);
        b->delta_rule(b, m->out, m->mixed, m->in, &m->delta);
    } else {
        b->rotate_and_store(b, m->in, &m->attention);
        if (setup.layer.attention.fp8_cache && !b->is_gpu) store_rounded(m);

        Attention reader = m->attention;
        reader.borrows = m->borrowed.data ? 1 : 0;
        if (reader.borrows) b->rotate_and_store(b, m->borrowed, &reader);
        if (!m->only_store) b->attend(b, m->out, reader.borrows ? m->borrowed : m->in, &reader);
    }
}

static Mixer make_mixer(const Script *script, int most_tokens, int pages) {
    Mixer m = {.attention = setup.layer.attention, .delta = setup.layer.delta_net};
    Attention *a = &m.attention;
    DeltaNet *d = &m.delta;
    int Hv = d->value_heads;
    int values = Hv * d->value_size;
    int M = mixed_width(d);
    int D = a->head_size;

    m.in = blank_rows(F32, most_tokens, Hv ? projected_width(d) : qkv_width(a));
    m.out = blank_rows(b->input_type, most_tokens, Hv ? values : a->heads * D);
    if (Hv) {
        m.mixed = blank_rows(F32, most_tokens, M);
        d->conv = send_random((size_t)d->conv_taps * M, 1);
        d->norm = random_norm(d->value_size, 1e-3f);
        d->a_log = send_random(Hv, 3);
        d->dt_bias = send_random(Hv, 2);
        d->conv_history = stale(sizeof(float) * SLOTS * (d->conv_taps - 1) * M);
        d->states = stale(sizeof(float) * SLOTS * values * d->key_size);
        return m;
    }
    if (!b->is_gpu) a->fp8_cache = false;
    size_t cache = (size_t)pages * a->kv_heads * PAGE_TOKENS * cached_head_bytes(a);
    a->keys = stale(cache);
    a->values = stale(cache);
    if (script->normed) {
        a->q_norm = random_norm(D, 1e-3f);
        a->k_norm = random_norm(D, 0.1f);
    }
    if (script->v_normed) a->v_norm = random_norm(D, 0.3f);
    if (script->sinks) a->sinks = send_random(a->heads, 8);
    if (script->lends) m.borrowed = blank_rows(F32, most_tokens, a->heads * D);
    return m;
}

// Adds a sequence's chunk to the batch. If the last token is taken back, as a rejected draft is, it still
// overwrites the span's own slot, and the sequence goes on from the slot that the token before it saved.
static void add_span(Batch *batch, int chunk, const int *pages, int *length, int *slot) {
    int n = abs(chunk);
    Token *tokens = (Token *)batch->tokens + batch->n_tokens;
    ((Span *)batch->spans)[batch->n_spans] = (Span){batch->n_tokens, n, pages, *length ? *slot : NO_SLOT};
    for (int i = 0; i < n; i++)
        tokens[i] = (Token){0, (*length)++, batch->n_spans, i == n - 1 ? *slot : NO_SLOT};
    batch->n_tokens += n;
    batch->n_spans++;

    if (chunk > 2) tokens[1].save = *slot ^ 1;  // a save that nobody goes on from
    if (chunk < 0) {
        *length -= 1;
        *slot ^= 1;
        tokens[n - 2].save = *slot;
    }
}

typedef struct {  // how far a script has come
    const Script *script;
    int most_tokens;   // in a step
    int each, *pages;  // (SEQUENCES, each)
    int lengths[SEQUENCES], slots[SEQUENCES];
} Progress;

static Progress start_script(const Script *script) {
    Progress p = {script, .slots = {0, 2, 4}};
    int all_tokens = 0;
    for (int step = 0; step < MOST_STEPS; step++) {
        const int *chunks = script->chunks[step];
        p.most_tokens = MAX(p.most_tokens, abs(chunks[0]) + abs(chunks[1]) + abs(chunks[2]));
        all_tokens += MAX(abs(chunks[0]), MAX(abs(chunks[1]), abs(chunks[2])));
    }

    // The sequences' pages are interleaved, and run backwards.
    p.each = CEIL_DIV(all_tokens, PAGE_TOKENS);
    p.pages = scrap((size_t)SEQUENCES * p.each, sizeof(int));
    for (int i = 0; i < SEQUENCES * p.each; i++)
        p.pages[i] = (p.each - 1 - i % p.each) * SEQUENCES + i / p.each;
    return p;
}

static Batch next_batch(Progress *p, int step) {  // it has no tokens after the script's end
    Batch batch = {.tokens = scrap(p->most_tokens, sizeof(Token)), .spans = scrap(SEQUENCES, sizeof(Span))};
    for (int s = 0; s < SEQUENCES; s++) {
        int chunk = p->script->chunks[step][s];
        if (chunk) add_span(&batch, chunk, p->pages + s * p->each, &p->lengths[s], &p->slots[s]);
    }
    return batch;
}

static void refill(Rows *rows, int count, const float *x) {
    rows->count = count;
    b->write(b, rows->data, x, sizeof(float) * count * rows->width);
}

static void sequences(const void *details) {
    const Script *script = details;
    Progress progress = start_script(script);
    Mixer m = make_mixer(script, progress.most_tokens, SEQUENCES * progress.each);

    for (int step = 0; step < MOST_STEPS; step++) {
        Batch batch = next_batch(&progress, step);
        if (!batch.n_tokens) return;

        size_t n = (size_t)batch.n_tokens * m.in.width;
        float *in = random_floats(n, script->size);
        int n_values = m.attention.kv_heads * m.attention.head_size;
        for (int t = 1; script->values && t < batch.n_tokens; t += 2)
            for (int i = 1; i <= n_values; i++) in[(t + 1) * m.in.width - i] *= script->values;
        if (script->chunks[step][2] < 0)
            memset(in + n - m.in.width, 0xff, m.in.width * sizeof(float));  // a NaN draft
        refill(&m.in, batch.n_tokens, in);
        if (script->lends) refill(&m.borrowed, batch.n_tokens, random_floats(n, script->size));
        batch.rotations =
            random_floats((size_t)batch.n_tokens * (m.attention.rope_offset + m.attention.rotated), 1);

        m.mixed.count = m.out.count = batch.n_tokens;
        m.only_store = step < script->unseen;
        run(NULL, &batch, mixer_pass, &m);
        if (!m.only_store) keep(m.out);
    }
}

static Setup attention(int H, int G, int D, int rotated, bool gated) {
    return (Setup){.layer.attention = {H, G, D, rotated, .scale = 1 / sqrtf(D), .gated = gated}};
}

// Prompts, a prompt's second chunk among decodes, drafts, and two steps that share a graph.
static const Script MIXED = {
    {{31, 1, 5}, {1, 19, -2}, {-3, -2, -4}, {1, 1, 1}, {1, 1, 1}}, 0, true, .size = 2};

TEST(attention_takes_real_head_sizes_and_1_to_8_heads_a_group) {
    for (int group = 1; group <= 8; group++)
        for (int D = 64; D <= 256; D *= 2) {
            char what[64];
            snprintf(what, sizeof what, "%d heads of %d in a group", group, D);
            int G = group < 4 ? 2 : 1;
            Script script = MIXED;
            script.normed = D > 64;
            compare(what, sequences, &script, attention(group * G, G, D, D == 256 ? 64 : D, D == 256), 3e-3);
        }
    compare("heads of 80", sequences, &MIXED, attention(3, 1, 80, 20, true), 3e-3);
    compare("67 heads in a group", sequences, &MIXED, attention(67, 1, 16, 0, false), 3e-3);
    report_error();
}

TEST(attention_splits_long_pasts) {
    static const Script script = {
        {{290, 0, 9}, {290, 0, 0}, {0, 127, 120}, {1, 1, -2}, {1, 1, 1}, {1, 1, 1}, {1, 0, 0}, {40, 2, 0}},
        3,
        true,
        .size = 2};
    compare("64", sequences, &script, attention(4, 2, 64, 64, false), 3e-3);
    compare("128", sequences, &script, attention(4, 1, 128, 128, false), 3e-3);
    Setup small = attention(4, 1, 128, 128, false);
    small.sm = "86";
    compare("128, with 100 KB of shared memory", sequences, &script, small, 3e-3);
    compare("256", sequences, &script, attention(3, 1, 256, 64, true), 3e-3);
    // One head in a group, so that a job has 64 tokens, and a part's last pages lie ahead of its first.
    compare("a split prompt", sequences, &(Script){{{70}, {300}}, 1, true, .size = 2},
            attention(1, 1, 64, 64, false), 3e-3);
    report_error();
}

// The backend is also opened for a layer of another shape, whose plan and RoPE table travel in each step.
TEST(attention_has_its_own_window_scale_and_rope_table) {
    static const Script script = {
        {{290, 0, 9}, {100, 70, 0}, {1, 1, -2}, {1, 1, 1}, {1, 1, 1}}, 1, true, .size = 2};
    static const int windows[] = {1, 40, 200};
    for (size_t i = 0; i < COUNT(windows); i++) {
        Setup s = attention(2, 1, 64, 32, false);
        s.layer.attention.window = windows[i];
        s.layer.attention.scale = 0.2f;
        s.layer.attention.rope_offset = 16;
        s.second = attention(4, 4, 16, 16, false).layer;
        compare("a window", sequences, &script, s, 3e-3);
    }
    report_error();
}

static Setup with_fp8_cache(Setup s, int window) {
    s.layer.attention.fp8_cache = true;
    s.layer.attention.window = window;
    return s;
}

// The rounding moves these outputs by 3e-2. Without a norm both sides have the same keys to the bit, and so
// round them alike. With one, a key here and there may go the other way.
TEST(an_fp8_cache_matches_keys_and_values_that_are_rounded_alike) {
    Script script = MIXED;
    compare("normed", sequences, &script, with_fp8_cache(attention(2, 1, 128, 128, false), 0), 3e-2);
    script.normed = false;
    static const int sizes[] = {16, 64, 80, 128, 256};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        Setup s = with_fp8_cache(attention(6, 2, sizes[i], 16, i % 2), 0);
        compare("each head size", sequences, &script, s, 3e-3);
    }

    // Values that are tiny, and values past the end of f16.
    script.values = 1e-4f;
    compare("tiny", sequences, &script, with_fp8_cache(attention(2, 1, 64, 64, false), 1), 3e-3);
    script.values = 4e4f;
    compare("huge", sequences, &script, with_fp8_cache(attention(2, 1, 64, 64, false), 0), 3e-3);

    // Long pasts, which are split, with and without a window.
    Script lengthy = {
        {{290, 0, 9}, {100, 70, 0}, {1, 1, -2}, {1, 1, 1}, {20, 1, 1}}, 2, false, .size = 2, .values = 3};
    compare("split", sequences, &lengthy, with_fp8_cache(attention(4, 1, 128, 128, false), 0), 3e-3);
    compare("a window", sequences, &lengthy, with_fp8_cache(attention(2, 1, 256, 64, true), 200), 3e-3);
    report_error();
}

// A long past for one sequence, which is split, beside a short one.
static const Script LENGTHY = {{{290, 0, 9}, {1, 3, -2}, {1, 1, 1}, {1, 1, 1}}, 1, true, .size = 2};

TEST(sinks_count_once_and_gates_values_and_queries_have_their_variants) {
    Script script = LENGTHY;
    script.sinks = true;
    Setup s = attention(8, 1, 64, 64, false);
    compare("sinks", sequences, &script, s, 3e-3);
    s.layer.attention.window = 128;
    compare("sinks and a window", sequences, &script, s, 3e-3);

    s = attention(4, 2, 128, 128, true);
    s.layer.attention.gates_last = true;
    compare("gates last", sequences, &MIXED, s, 3e-3);

    s = attention(4, 2, 128, 128, false);
    s.layer.attention.growth = 0.4f;
    s.layer.attention.growth_period = 8;
    compare("growth", sequences, &MIXED, s, 3e-3);

    script = MIXED;
    script.v_normed = true;
    compare("normed values", sequences, &script, attention(2, 1, 256, 256, false), 3e-3);
    script.lends = true;
    compare("a borrowed cache", sequences, &script, attention(4, 2, 256, 256, false), 3e-3);
    report_error();
}

TEST(wide_heads_take_prompts_groups_and_windows) {
    Script script = MIXED;
    script.v_normed = true;
    compare("Gemma 4 31B", sequences, &script, attention(16, 2, 512, 512, false), 3e-3);
    script.lends = true;
    compare("Gemma 4 E2B", sequences, &script, attention(3, 1, 512, 512, false), 3e-3);

    script = MIXED;
    script.sinks = true;
    Setup s = attention(2, 2, 272, 32, true);
    s.layer.attention.window = 7;
    compare("heads of 272", sequences, &script, s, 3e-3);

    // Values past the end of f16, in an FP8 cache.
    script = MIXED;
    script.normed = false;
    script.values = 4e4f;
    compare("FP8", sequences, &script, with_fp8_cache(attention(2, 1, 400, 16, false), 0), 3e-3);
    report_error();
}

TEST(wide_heads_split_long_pasts) {
    Script script = LENGTHY;
    script.sinks = true;
    script.normed = false;
    compare("f16", sequences, &script, attention(4, 2, 512, 128, false), 3e-3);
    compare("FP8", sequences, &script, with_fp8_cache(attention(5, 1, 512, 128, false), 200), 3e-3);
    report_error();
}

static Setup delta_net(int Hk, int Hv, int Dk, int Dv, int taps) {
    return (Setup){.layer.delta_net = {Hk, Hv, Dk, Dv, .conv_taps = taps}};
}

TEST(deltanet_saves_and_restores_at_any_token) {
    Script large = MIXED;
    large.size = 100;
    compare("real heads", sequences, &MIXED, delta_net(1, 3, 128, 128, 4), 1e-3);
    compare("small heads", sequences, &MIXED, delta_net(2, 2, 20, 48, 7), 1e-3);
    compare("one tap", sequences, &MIXED, delta_net(1, 1, 64, 16, 1), 1e-3);
    Script rounds = {{{50, 16, -33}, {-17, 32, 1}, {1, 1, 1}}, .size = 2};
    compare("many rounds and heads", sequences, &rounds, delta_net(3, 9, 8, 16, 4), 1e-3);
    compare("large gates", sequences, &large, delta_net(2, 4, 16, 16, 2), 2e-3);
    report_error();
}

// ---- 5. Latents -------------------------------------------------------------

typedef struct {
    int tokens, heads, rows, cols;
    int more;  // channels after each head's own, of `in` and of `out`. With none, both are in the input_type
    Format format;
} HeadsCase;

typedef struct {
    Rows out, in;
    Matrix w;
    int heads;
} HeadsCall;

static void heads_pass(void *context) {
    HeadsCall *p = context;
    b->matmul_heads(b, p->out, p->in, &p->w, p->heads);
}

static void head_products(const void *details) {
    const HeadsCase *c = details;
    Type type = c->more ? F32 : b->input_type;
    int in_width = c->heads * (c->cols + c->more);
    int out_width = c->heads * (c->rows + c->more);
    float *in = random_floats((size_t)c->tokens * in_width, 1);
    if (c->tokens > 2) in[in_width] = NAN;  // it must fill one head of token 1, and no other

    HeadsCall p = {.in = send_rows(type, in, c->tokens, in_width), .heads = c->heads};
    p.out = send_rows(type, random_floats((size_t)c->tokens * out_width, 1), c->tokens, out_width);
    p.w = random_matrix(c->format, c->heads * c->rows, c->cols, false);
    run(NULL, plain_batch(c->tokens), heads_pass, &p);
    keep(p.out);
}

TEST(each_head_has_its_own_matrix) {
    static const HeadsCase cases[] = {
        {1, 3, 512, 192, 64, OF_BF16},  // GLM's keys
        {9, 2, 128, 512, 0, OF_F32},    // DeepSeek's values
        {35, 5, 96, 48, 8, OF_F16},
        {70, 2, 144, 16, 0, OF_BF16},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        compare("heads", head_products, &cases[i], (Setup){0}, cases[i].more ? 1e-5 : 6e-4);
    report_error();
}

typedef struct {
    Rows q, kv, absorbed, out, index_q, index_k;
    int *positions;
    Latent w;
    bool only_store;
} Latents;

static void choice_pass(void *context) {
    Latents *l = context;
    b->choose_positions(b, l->positions, l->index_q, l->index_k, &l->w);
}

static void latent_pass(void *context) {
    Latents *l = context;
    if (l->w.indexer.top_k) choice_pass(l);
    b->store_latent(b, l->absorbed, l->q, l->kv, &l->w);
    if (!l->only_store) b->attend_latent(b, l->out, l->absorbed, l->positions, &l->w);
}

// An indexer's choice is all or nothing. So all its numbers here are small multiples of a power of two, which
// no rounding moves. Both sides then get the same scores, with many ties among them.
static float *random_steps(size_t count, int most, float step) {
    float *x = scrap(count, sizeof *x);
    for (size_t i = 0; i < count; i++) x[i] = step * (float)((int)random_below(&seed, 2 * most + 1) - most);
    return x;
}

static void make_indexer(Latents *l, int most_tokens, int pages) {
    Indexer *w = &l->w.indexer;
    int Di = w->head_size;
    l->index_q = blank_rows(F32, most_tokens, w->heads * Di);
    l->index_k = blank_rows(F32, most_tokens, Di + w->heads);
    l->positions = stale(sizeof(int) * most_tokens * w->top_k);
    w->keys = stale(sizeof *w->keys * pages * PAGE_TOKENS * Di);

    // A bias is an odd number of quarters, so that no key comes out as nearly 0.
    float *biases = random_steps(Di, 1, 0.5f);
    for (int i = 0; i < Di; i++) biases[i] += 0.25f;
    w->k_bias = send(biases, Di * sizeof(float));
    w->k_weight = send(random_steps(Di, 3, 0.5f), Di * sizeof(float));
}

// Each key is 5 + 3 in half of its channels and 5 - 3 in the rest, which its LayerNorm makes 1 and -1. Every
// pair turns by a multiple of a right angle.
static void feed_indexer(Latents *l, Batch *batch) {
    int T = batch->n_tokens;
    int Di = l->w.indexer.head_size;
    float *k = random_steps((size_t)T * l->index_k.width, 2, 1);
    for (int t = 0; t < T; t++)
        for (int i = 0; i < Di / 2; i++) {
            float *key = k + t * l->index_k.width;
            key[i] = random_below(&seed, 2) ? 8 : 2;
            key[Di - 1 - i] = 10 - key[i];
        }
    refill(&l->index_k, T, k);
    refill(&l->index_q, T, random_steps((size_t)T * l->index_q.width, 2, 1));

    int pairs = l->w.rotated / 2;
    float *table = (float *)batch->rotations + T * l->w.rope_offset;
    for (int i = 0; i < T * pairs; i++) {
        static const float cosines[] = {1, 0, -1, 0, 1};
        int angle = (int)random_below(&seed, 4);
        table[i / pairs * 2 * pairs + i % pairs] = cosines[angle];
        table[i / pairs * 2 * pairs + pairs + i % pairs] = cosines[angle + 1];
    }
}

// Keeps, for each token, how often each position is in its list. So their order does not matter.
static void keep_positions(const Latents *l, const Batch *batch) {
    int top_k = l->w.indexer.top_k;
    int *list = scrap(top_k, sizeof *list);
    for (int t = 0; t < batch->n_tokens; t++) {
        int n = batch->tokens[t].position + 1;
        float *times = scrap(n, sizeof *times);
        CHECK(b->read(b, list, l->positions + t * top_k, top_k * sizeof *list), "%s cannot be read", b->name);
        for (int i = 0; i < MIN(n, top_k); i++)
            if (CHECK(list[i] >= 0 && list[i] < n, "token %d reads position %d", t, list[i]))
                times[list[i]]++;
        keep_floats(times, F32, n);
    }
}

static void latents(const void *details) {
    const Script *script = details;
    Progress progress = start_script(script);
    int pages = SEQUENCES * progress.each;
    Latents l = {.w = setup.layer.latent};
    Latent *w = &l.w;
    l.q = blank_rows(F32, progress.most_tokens, w->heads * (w->plain_size + w->rotated));
    l.kv = blank_rows(F32, progress.most_tokens, latent_width(w));
    l.absorbed = blank_rows(F32, progress.most_tokens, w->heads * latent_width(w));
    l.out = blank_rows(b->input_type, progress.most_tokens, w->heads * w->rank);
    w->kv_norm = random_norm(w->rank, 0.1f);
    w->cache = stale(sizeof *w->cache * pages * PAGE_TOKENS * latent_width(w));
    if (w->indexer.top_k) make_indexer(&l, progress.most_tokens, pages);

    for (int step = 0; step < MOST_STEPS; step++) {
        Batch batch = next_batch(&progress, step);
        size_t T = batch.n_tokens;
        if (!T) return;

        float *kv = random_floats(T * l.kv.width, script->size);
        if (script->chunks[step][2] < 0) kv[(T - 1) * l.kv.width] = NAN;  // a NaN draft
        refill(&l.kv, T, kv);
        refill(&l.q, T, random_floats(T * l.q.width, script->size));
        refill(&l.absorbed, T, random_floats(T * l.absorbed.width, script->size));
        batch.rotations = random_floats(T * (w->rope_offset + w->rotated), 1);
        if (w->indexer.top_k) feed_indexer(&l, &batch);

        l.out.count = T;
        l.only_store = step < script->unseen;
        run(NULL, &batch, latent_pass, &l);
        if (w->indexer.top_k) keep_positions(&l, &batch);
        if (!l.only_store) keep(l.out);
    }
}

static Setup latent(int H, int R, int r, bool neighbours) {
    Latent w = {
        H, .rank = R, .plain_size = 16, .rotated = r, .neighbours = neighbours, .scale = 1 / sqrtf(R)};
    return (Setup){.layer.latent = w};
}

static Setup with_indexer(Setup s, int Hi, int Di, int top_k, bool neighbours) {
    s.layer.latent.indexer = (Indexer){Hi, Di, top_k, .neighbours = neighbours};
    return s;
}

TEST(latent_attention_takes_20_to_128_heads_and_small_latents) {
    compare("GLM-4.7-Flash", latents, &MIXED, latent(20, 512, 64, true), 3e-3);
    Script few = {{{2, 1, -2}, {1, 1, 1}}, .size = 2};
    compare("DeepSeek-V3", latents, &few, latent(128, 512, 64, true), 3e-3);
    Setup small = latent(3, 96, 24, false);
    small.layer.latent.rope_offset = 16;
    compare("a latent of 96", latents, &MIXED, small, 3e-3);
    report_error();
}

// In the second step, the tasks that are split come after many that are not.
TEST(latent_attention_cuts_long_pasts) {
    static const Script script = {{{0, 9, 200}, {24, 0, 1}, {1, 1, -2}, {1, 1, 1}, {1, 1, 1}}, 1, .size = 2};
    compare("two tasks for a token", latents, &script, latent(35, 512, 64, true), 3e-3);
    report_error();
}

TEST(an_indexer_chooses_what_latent_attention_reads) {
    Script script = {{{14, 1, 5}, {1, 9, -2}, {1, 1, 1}, {1, 1, 1}}, .size = 2};
    compare("small", latents, &script, with_indexer(latent(2, 64, 16, true), 3, 48, 6, false), 3e-3);
    report_error();
}

TEST(an_indexers_list_may_be_split_and_serve_many_heads) {
    Script script = {{{150, 0, 9}, {2, 1, -2}, {1, 0, 0}, {1, 0, 0}}, 1, .size = 2};
    compare("GLM-5", latents, &script, with_indexer(latent(64, 512, 64, true), 32, 128, 140, true), 3e-3);
    Script few = {{{20, 0, 0}, {1, 0, 0}}, 1, .size = 2};
    compare("DeepSeek-V3.2", latents, &few, with_indexer(latent(1, 512, 64, true), 64, 128, 7, false), 3e-3);
    report_error();
}

// One token at the end of a long context, whose keys are already in the cache. Then the same graph again,
// with weights of 0: all scores tie, and only the positions' own digits can settle it.
static void long_past(const void *details) {
    (void)details;
    int n = setup.context;
    int n_pages = CEIL_DIV(n, PAGE_TOKENS);
    Latents l = {.w = setup.layer.latent};
    int Di = l.w.indexer.head_size;
    make_indexer(&l, 1, n_pages);
    l.w.indexer.keys =
        send_rows(F16, random_steps((size_t)n_pages * PAGE_TOKENS * Di, 40, 0.25f), n_pages * PAGE_TOKENS, Di)
            .data;

    int *pages = scrap(n_pages, sizeof *pages);
    for (int i = 0; i < n_pages; i++) pages[i] = n_pages - 1 - i;
    Batch batch = {1,
                   1,
                   0,
                   &(Token){0, n - 1, 0, NO_SLOT},
                   &(Span){0, 1, pages, NO_SLOT},
                   .rotations = scrap(l.w.rotated, sizeof(float))};

    for (int step = 0; step < 2; step++) {
        feed_indexer(&l, &batch);
        size_t bytes = l.w.indexer.heads * sizeof(float);
        if (step == 1) b->write(b, (float *)l.index_k.data + Di, scrap(bytes, 1), bytes);
        run(NULL, &batch, choice_pass, &l);
        keep_positions(&l, &batch);
    }
}

TEST(an_indexer_finds_the_best_2048_of_70000) {
    Setup s = with_indexer(latent(1, 16, 16, false), 6, 32, 2048, false);
    s.context = 70001;
    compare("a long past", long_past, NULL, s, 0);
}

// ---- 6. Refusals ------------------------------------------------------------

static void expect_error(bool ok, const char *words) {
    CHECK(!ok && strstr(error.message, words), "expected \"%s\", got \"%s\"", words,
          ok ? "success" : error.message);
}

TEST(shapes_that_the_kernels_lack_are_refused_by_name) {
    const struct {
        Setup setup;
        const char *words;
    } cases[] = {
        {{.hidden_size = 100}, "hidden_size is 100"},
        {{.hidden_size = 16384}, "at most 12288"},
        {{.layer.mlp.intermediate_size = 24}, "intermediate_size is 24"},
        {{.second.attention.head_size = 528}, "head_dim is 528"},
        {{.layer.attention = {.head_size = 256, .window = 9}, .second.attention.head_size = 1024},
         "global_head_dim is 1024"},
        {{.layer.input.size = 24}, "hidden_size_per_layer_input is 24"},
        {{.layer.latent.q_rank = 40}, "q_lora_rank is 40"},
        {{.layer.latent.rank = 1024}, "kv_lora_rank is 1024"},
        {{.layer.latent.plain_size = 24}, "qk_nope_head_dim is 24"},
        {{.layer.latent.rotated = 128}, "qk_rope_head_dim is 128"},
        {{.layer.latent.value_size = 8}, "v_head_dim is 8"},
        {{.layer.latent.indexer.head_size = 512}, "index_head_dim is 512"},
        {{.layer.latent.indexer.heads = 256}, "index_n_heads is 256"},
        {{.vocab_size = 1 << 21}, "vocab_size"},
        {{.layer.delta_net.key_size = 256}, "linear_key_head_dim is 256"},
        {{.layer.experts.router = {.n_experts = 64, .top_k = 32}}, "num_experts_per_tok is 32"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) expect_error(open_gpu_for(cases[i].setup), cases[i].words);
}

TEST(bad_matrices_and_steps_are_refused) {
    b = open_gpu_for((Setup){0});
    REQUIRE(b, "%s", error.message);
    const void *data = scrap(4, 256);
    expect_error(b->load(b, &(Matrix){BF16, 1, 16, .data = data}, true, &error), "--quantization fp8");
    expect_error(b->load(b, &(Matrix){BF16, 1, 24, .data = data}, false, &error), "multiple of 16");
    Packing wide = {.cols = 1 << 16, .bits = 4, .group = 32, .span = 32};
    expect_error(b->load(b, &(Matrix){PACKED, 1 << 24, wide.cols, .packing = &wide}, false, &error),
                 "no room");
    expect_error(b->load(b, &(Matrix){FP8, 1, 256, 1, 64, data, .scales = data}, false, &error), "each 64");
    expect_error(b->load(b, &(Matrix){F16, 1, 16, 1, 16, data, .scales = data}, false, &error), "only FP8");
    expect_error(b->load(b, &(Matrix){BF16, 1 << 24, 1 << 16, .data = data}, false, &error),
                 "no room for 2097152.0 MiB");
    CHECK(!b->allocate(b, (size_t)1 << 41), "2 TB were found");
    MatmulCall p = {
        GATED, blank_rows(F16, 1, 1), blank_rows(F16, 1, 16), {2, {random_matrix(OF_F16, 1, 16, false)}}};
    p.w.part[1] = p.w.part[0];
    expect_error(b->run(b, NULL, plain_batch(LIMITS.max_tokens + 1), product_pass, &p, &error),
                 "larger than");
    run(NULL, plain_batch(1), product_pass, &p);  // none of those has harmed it
    p.w.part[1] = random_matrix(FP8_ROWS, 1, 16, false);
    expect_error(b->run(b, NULL, plain_batch(9), product_pass, &p, &error), "gate and up");
    clean_up();
}
