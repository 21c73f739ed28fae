/* int4_rows.c: rounds a row of weights to codes of a few bits, and reads such rows back.
 *
 *     weight = scale[row] * step[group] * value(code)
 *
 *     a row   | scale: f32 | steps: a signed byte each | the codes' low nibbles | their higher bits |
 *
 * The nibbles and the higher bits are each a plane. In a plane of n bytes, byte i holds the bits of columns
 * i, i + n, i + 2n and so on, from its lowest bit up.
 *
 *   1. Storing and reading
 *   2. Rounding */
#include <stdlib.h>

#include "load/int4.h"

// ---- 1. Storing and reading -------------------------------------------------

// Rotated weights follow a bell curve, so with only 16 values it pays to crowd them in the middle. They
// lie from -32 to 31, which AVX2 multiplies fastest. Whole bytes would leave 2% less squared error.
static const int8_t bell[16] = {-31, -25, -19, -15, -11, -8, -5, -2, 1, 3, 6, 9, 12, 16, 20, 26};

// A plane has `width` bits of each code, from bit `shift` up.
static void write_plane(uint8_t *restrict plane, const uint8_t *codes, int cols, int shift, int width) {
    const int n = cols / 8 * width;
    const uint8_t mask = (uint8_t)((1 << width) - 1);
    memset(plane, 0, n);
    for (int bit = 0; width && bit < 8; bit += width) {
        for (int i = 0; i < n; i++) plane[i] |= (uint8_t)((codes[i] >> shift & mask) << bit);
        codes += n;
    }
}

static void add_plane(uint8_t *restrict codes, const uint8_t *plane, int cols, int shift, int width) {
    const int n = cols / 8 * width;
    const uint8_t mask = (uint8_t)((1 << width) - 1);
    for (int bit = 0; width && bit < 8; bit += width) {
        for (int i = 0; i < n; i++) codes[i] |= (uint8_t)((plane[i] >> bit & mask) << shift);
        codes += n;
    }
}

size_t int4_row_bytes(const Packing *p) {
    return sizeof(float) + packed_groups(p) + (size_t)p->cols / 8 * p->bits;
}

static void read_rows(PackedRows out, const Packing *p, int stored_row, int n) {
    const size_t groups = packed_groups(p);
    const size_t spans = packed_spans(p);
    for (size_t r = 0; r < (size_t)n; r++) {
        const char *row = p->stored[0].data + (stored_row + r) * int4_row_bytes(p);
        for (size_t i = 0; i < spans; i++) memcpy(&out.scales[r * spans + i], row, sizeof(float));
        memcpy(out.steps + r * groups, row + sizeof(float), groups);

        const uint8_t *nibbles = (const uint8_t *)row + sizeof(float) + groups;
        uint8_t *codes = out.codes + r * p->cols;
        memset(codes, 0, p->cols);
        add_plane(codes, nibbles, p->cols, 0, 4);
        add_plane(codes, nibbles + p->cols / 2, p->cols, 4, p->bits - 4);
    }
}

Packing int4_packing(int cols, int bits) {
    return (Packing){.cols = cols,
                     .bits = bits,
                     .zero = bits == 4 ? 0 : 1 << (bits - 1),
                     .table = bits == 4 ? bell : NULL,
                     .group = INT4_GROUP,
                     .span = 256,
                     .has_steps = true,
                     .scale_type = F32,
                     .unit = 1,
                     .read = read_rows};
}

// ---- 2. Rounding ------------------------------------------------------------
// The obvious scale for a group puts its largest weight on the largest value. A slightly different one often
// suits the other 31 better. So several are tried, with that weight near either end of the values, since a
// scale may be negative. What a trial makes of a weight depends only on that weight's ratio to the largest.
// That is looked up, for all the trials at once.

typedef float Quad __attribute__((vector_size(16)));  // the widest vector that every CPU has

enum { N_TRIALS = 16, TRIAL_QUADS = N_TRIALS / 4, RATIO_STEPS = 255, HALVES = 256 };

struct Int4Grid {
    Quad trials[2 * RATIO_STEPS + 1][TRIAL_QUADS];  // for each ratio from -1 to 1, the value in each trial
    uint8_t nearest[2 * HALVES];                    // the code for each half a unit from -128 to 128
    Packing form;
};

// Values are whole numbers, so the choice between two changes only at a multiple of a half.
static int half_of(float x) {
    int half = (int)(2 * x + HALVES);
    half = MIN(half, 2 * HALVES - 1);
    return MAX(half, 0);
}

Int4Grid *int4_grid(int bits) {
    Int4Grid *grid = allocate(1, sizeof *grid);
    grid->form = int4_packing(0, bits);
    const Packing *p = &grid->form;
    const int last = (1 << bits) - 1;

    int code = 0;
    for (int half = 0; half < 2 * HALVES; half++) {
        if (code < last && half - HALVES >= packed_value(p, code) + packed_value(p, code + 1)) code++;
        grid->nearest[half] = (uint8_t)code;
    }

    // The more values there are, the less far it is worth straying from an end.
    const float reach = 16.0f / (float)(1 << bits);
    for (int trial = 0; trial < N_TRIALS; trial++) {
        const float end = (float)packed_value(p, trial % 2 ? last : 0);
        const int stray = trial / 2 - 4;
        const float largest = end * (1 + 0.05f * reach * (float)stray);
        for (int i = -RATIO_STEPS; i <= RATIO_STEPS; i++)
            grid->trials[RATIO_STEPS + i][trial / 4][trial % 4] =
                (float)packed_value(p, grid->nearest[half_of(largest * (float)i / RATIO_STEPS)]);
    }
    return grid;
}

// For values v, least squares gives the scale x.v / v.v, and leaves the squared error x.x - (x.v)^2 / v.v.
static float best_scale(const float *weights, const Int4Grid *grid) {
    // Floats that are not negative are in the same order as their bits, which a compiler can vectorize.
    uint32_t top = 0;
    for (int i = 0; i < INT4_GROUP; i++) top = MAX(top, float_bits(fabsf(weights[i])));
    int is_positive = 0;
    for (int i = 0; i < INT4_GROUP; i++) is_positive |= float_bits(weights[i]) == top;
    const float largest = is_positive ? float_from_bits(top) : -float_from_bits(top);
    if (!isfinite(largest)) return NAN;
    if (fabsf(largest) < 1e-25f) return 0;

    float x[INT4_GROUP];
    int ratios[INT4_GROUP];
    for (int i = 0; i < INT4_GROUP; i++) {
        x[i] = weights[i] / largest;
        ratios[i] = (int)(x[i] * RATIO_STEPS + (RATIO_STEPS + 0.5f));
    }

    // Each lane of a vector is a trial.
    Quad xv[TRIAL_QUADS] = {0};
    Quad vv[TRIAL_QUADS] = {0};
    for (int i = 0; i < INT4_GROUP; i++) {
        const Quad *v = grid->trials[ratios[i]];
        for (int j = 0; j < TRIAL_QUADS; j++) {
            xv[j] += x[i] * v[j];
            vv[j] += v[j] * v[j];
        }
    }

    float most = 0;
    float scale = 0;
    for (int j = 0; j < TRIAL_QUADS; j++) {
        const Quad scales = xv[j] / vv[j];
        const Quad explained = xv[j] * scales;
        for (int lane = 0; lane < 4; lane++) {
            scale = explained[lane] > most ? scales[lane] : scale;
            most = MAX(explained[lane], most);
        }
    }
    return scale * largest;
}

void int4_round_row(char *out, const float *weights, int cols, const Int4Grid *grid) {
    const int groups = cols / INT4_GROUP;
    float *scales = allocate(groups, sizeof *scales);
    uint8_t *codes = allocate(cols, 1);

    // The group with the largest scale gets a step of 127. A weight that is not finite spoils its row.
    float row_scale = 0;
    for (int g = 0; g < groups; g++) {
        scales[g] = best_scale(weights + g * INT4_GROUP, grid);
        if (fabsf(scales[g]) / 127 > row_scale || isnan(scales[g])) row_scale = fabsf(scales[g]) / 127;
    }
    memcpy(out, &row_scale, sizeof row_scale);

    // Rounding a step changes its group's scale, so the codes are chosen only now.
    int8_t *steps = (int8_t *)out + sizeof row_scale;
    for (int g = 0; g < groups; g++) {
        steps[g] = (int8_t)(row_scale > 0 ? rintf(scales[g] / row_scale) : 0);
        if (!steps[g]) continue;
        const float inverse = 1 / (row_scale * (float)steps[g]);
        int halves[INT4_GROUP];
        for (int i = 0; i < INT4_GROUP; i++) halves[i] = half_of(weights[g * INT4_GROUP + i] * inverse);
        for (int i = 0; i < INT4_GROUP; i++) codes[g * INT4_GROUP + i] = grid->nearest[halves[i]];
    }

    uint8_t *nibbles = (uint8_t *)steps + groups;
    write_plane(nibbles, codes, cols, 0, 4);
    write_plane(nibbles + cols / 2, codes, cols, 4, grid->form.bits - 4);
    free(scales);
    free(codes);
}
