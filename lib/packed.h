/* packed.h: one form for weights of a few bits, whichever tool made them.
 *
 * Four bits can tell only 16 values apart. So each few weights of a row share a scale, and each weight is a
 * small whole number, its code. The formats differ in how many weights share a scale, in whether they also
 * share an offset, and in whether those two are themselves small numbers under a scale. All are this:
 *
 *     weight = unit * (scale[span] * step[group] * value(code)  -  min[span] * min_step[group])
 *
 *     a row     | span                              | span                              |
 *               | group  | group  | group  | group  | group  | group  | group  | group  |
 *     codes     |........|........|........|........|........|........|........|........|
 *
 * A format is then a Packing, whose `read` takes rows apart into those five arrays. packed_decode turns them
 * into floats. A fast backend lays them out anew, in the order in which its kernels read. */
#ifndef PONDER_PACKED_H
#define PONDER_PACKED_H

#include "lib/base.h"
#include "lib/floats.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { ROTATION_SIZE = 128 };  // the columns that one Hadamard rotation mixes

typedef struct {     // n rows, with a byte or a float for each number. What a format lacks, it need not write
    uint8_t *codes;  // (n, cols)
    int8_t *steps;   // (n, groups)
    uint8_t *min_steps;  // (n, groups)
    float *scales;       // (n, spans)
    float *mins;         // (n, spans)
} PackedRows;

typedef struct Packing Packing;
struct Packing {
    // value(code) is table[code], or without a table, code - zero. It lies from -128 to 127.
    int bits;  // 4, 5, 6 or 8. Only codes of 4 bits may have a table
    int zero;
    const int8_t *table;  // (16), or NULL

    int cols;  // a multiple of 16. The last group and the last span of a row may be short

    // Each is 16, 32, 64, 128 or 256, and a group is no larger than a span. A format whose scales reach
    // further repeats them.
    int group, span;
    bool has_steps, has_mins, has_min_steps;  // without them, step = 1, min = 0 and min_step = 1
    Type scale_type;                          // F16, BF16 or F32: one that holds each scale and min exactly
    float unit;

    // Weights round better once their columns are evened out and mixed. If these were, then the inputs must
    // be too: W x = packed . rotate(input_scales * x), and cols is a multiple of 32. In matrices that read
    // the same input, and in the same matrix of all a layer's experts, this is the very same pointer.
    const float *input_scales;  // (cols) in host memory, or NULL for neither scaling nor rotation

    // Any thread may call it. Row 0 of the matrix is row `first_row` of what is stored.
    void (*read)(PackedRows out, const Packing *p, int stored_row, int n);
    int first_row;
    Slice stored[4];     // the bytes that it reads, which need not stay in memory once they are laid out anew
    const void *source;  // whatever else it must know
};

static inline int packed_groups(const Packing *p) { return CEIL_DIV(p->cols, p->group); }
static inline int packed_spans(const Packing *p) { return CEIL_DIV(p->cols, p->span); }
static inline int packed_value(const Packing *p, int code) {
    return p->table ? p->table[code] : code - p->zero;
}

double packed_bits(const Packing *p);  // for each weight, with its share of the scales

PackedRows packed_read(const Packing *p, int row, int n);  // with what the format lacks filled in
PackedRows packed_from_row(PackedRows rows, const Packing *p, size_t row);  // the same, from that one on
void packed_free(PackedRows rows);
void packed_decode(float *out, const Packing *p, int row);  // (cols) the true weights

// The rotation of n values, in place: each ROTATION_SIZE of them by a Hadamard matrix, and what is left over
// by one of 64 and one of 32, as far as it reaches. It keeps dot products, and is its own inverse.
void packed_rotate(float *x, int n);

#ifdef __cplusplus
}
#endif
#endif
