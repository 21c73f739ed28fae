/* packed.c: packed weights as floats, the plain way. packed.h explains the form. */
#include "lib/packed.h"

#include <stdlib.h>

double packed_bits(const Packing *p) {
    double for_group = 8 * (p->has_steps + p->has_min_steps);
    double for_span = 8 * (double)type_size(p->scale_type) * (1 + p->has_mins);
    return p->bits + for_group / p->group + for_span / p->span;
}

PackedRows packed_read(const Packing *p, int row, int n) {
    size_t groups = (size_t)n * packed_groups(p);
    size_t spans = (size_t)n * packed_spans(p);
    PackedRows rows = {
        .codes = allocate(n, p->cols),
        .steps = allocate(groups, 1),
        .min_steps = allocate(groups, 1),
        .scales = allocate(spans, sizeof(float)),
        .mins = allocate(spans, sizeof(float)),
    };
    memset(rows.steps, 1, groups);
    memset(rows.min_steps, 1, groups);
    p->read(rows, p, p->first_row + row, n);
    return rows;
}

PackedRows packed_from_row(PackedRows rows, const Packing *p, size_t row) {
    rows.codes += row * p->cols;
    rows.steps += row * packed_groups(p);
    rows.min_steps += row * packed_groups(p);
    rows.scales += row * packed_spans(p);
    rows.mins += row * packed_spans(p);
    return rows;
}

void packed_free(PackedRows rows) {
    free(rows.codes);
    free(rows.steps);
    free(rows.min_steps);
    free(rows.scales);
    free(rows.mins);
}

void packed_decode(float *out, const Packing *p, int row) {
    PackedRows r = packed_read(p, row, 1);
    for (int first = 0; first < p->cols; first += p->group) {
        int span = first / p->span;
        int group = first / p->group;
        float scale = r.scales[span] * (float)r.steps[group];
        float min = r.mins[span] * (float)r.min_steps[group];
        for (int c = first; c < MIN(first + p->group, p->cols); c++)
            out[c] = p->unit * (scale * (float)packed_value(p, r.codes[c]) - min);
    }
    packed_free(r);

    // What would be done to the input can be done to the weights instead, in the reverse order.
    if (!p->input_scales) return;
    packed_rotate(out, p->cols);
    for (int c = 0; c < p->cols; c++) out[c] *= p->input_scales[c];
}

// The fast Walsh-Hadamard transform. Each round replaces pairs by their sum and their difference, which makes
// the vector longer by sqrt(2).
static void hadamard(float *x, int n) {
    for (int distance = 1; distance < n; distance *= 2) {
        for (int first = 0; first < n; first += 2 * distance) {
            for (int i = first; i < first + distance; i++) {
                float sum = x[i] + x[i + distance];
                x[i + distance] = x[i] - x[i + distance];
                x[i] = sum;
            }
        }
    }
    float shrink = 1 / sqrtf((float)n);
    for (int i = 0; i < n; i++) x[i] *= shrink;
}

void packed_rotate(float *x, int n) {
    int done = 0;
    for (int size = ROTATION_SIZE; size >= 32; size /= 2)
        for (; done + size <= n; done += size) hadamard(x + done, size);
}
