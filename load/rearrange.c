/* rearrange.c: picks rows out of a stored matrix, or turns parts of it on their side.
 *
 * Some families store several matrices as one, with their rows mixed. Sorting that out once, at load, spares
 * every backend a special case.
 *
 *   1. Picking rows
 *   2. As floats */
#include "load/rearrange.h"

#include <stdlib.h>

#include "load/formats.h"

// ---- 1. Picking rows --------------------------------------------------------

enum { MOST_RUNS = 3 };

typedef struct {  // a packed matrix needs no copy. It gets a Packing that reads through the stored one
    Packing packing, stored;
    Runs runs[MOST_RUNS];
} PickedPacking;

static int stored_row(const Runs *runs, int row) {
    while (row >= runs->count * runs->length) {
        row -= runs->count * runs->length;
        runs++;
    }
    return runs->first + row / runs->length * runs->stride + row % runs->length;
}

static void read_picked_rows(PackedRows out, const Packing *p, int row, int n) {
    const PickedPacking *source = p->source;
    const Packing *stored = &source->stored;
    for (int r = 0; r < n; r++)
        stored->read(packed_from_row(out, p, r), stored,
                     stored->first_row + stored_row(source->runs, row + r), 1);
}

static const Packing *pick_packed(Loader *l, const Packing *stored, const Runs *runs, int n) {
    PickedPacking *p = allocate(1, sizeof *p);
    *p = (PickedPacking){.packing = *stored, .stored = *stored};
    memcpy(p->runs, runs, n * sizeof *runs);
    p->packing.read = read_picked_rows;
    p->packing.first_row = 0;
    p->packing.source = p;
    return loader_keep(l, &p->packing);
}

// Rows take their scales along: block by block if whole blocks move, and otherwise one by one.
static void pick_scales(Loader *l, Matrix *w, const Matrix *stored, const Runs *runs) {
    for (int r = 0; r < w->rows; r++) {
        int top = r - r % w->block_rows;  // of its new block
        if (stored_row(runs, r) / stored->block_rows != stored_row(runs, top) / stored->block_rows)
            w->block_rows = 1;
    }

    size_t across = CEIL_DIV(w->cols, w->block_cols);
    size_t down = CEIL_DIV(w->rows, w->block_rows);
    float *scales = loader_on_host(l, down * across * sizeof *scales);
    for (size_t i = 0; scales && i < down; i++) {
        size_t from = stored_row(runs, (int)i * w->block_rows) / stored->block_rows;
        memcpy(scales + i * across, stored->scales + from * across, across * sizeof *scales);
    }
    w->scales = scales;
}

Matrix rearrange_rows(Loader *l, Matrix stored, const Runs *runs, int n) {
    Matrix w = stored;
    w.rows = 0;
    for (int i = 0; i < n; i++) w.rows += runs[i].count * runs[i].length;
    if (l->failed) return w;
    if (stored.packing) {
        w.packing = pick_packed(l, stored.packing, runs, n);
        return w;
    }

    size_t row_bytes = format_bytes(w.type, w.cols);
    char *data = loader_on_host(l, w.rows * row_bytes);
    for (int r = 0; data && r < w.rows; r++)
        memcpy(data + r * row_bytes, (const char *)stored.data + stored_row(runs, r) * row_bytes, row_bytes);
    w.data = data;

    if (stored.block_rows) pick_scales(l, &w, &stored, runs);
    return w;
}

// ---- 2. As floats -----------------------------------------------------------

void matrix_read_row(float *out, const Matrix *w, int row) {
    if (w->packing) {
        packed_decode(out, w->packing, row);
        return;
    }

    format_decode(out, w->type, w->data, (size_t)row * w->cols, w->cols);
    if (!w->scales) return;
    const float *scales = w->scales + (size_t)(row / w->block_rows) * CEIL_DIV(w->cols, w->block_cols);
    for (int c = 0; c < w->cols; c++) out[c] *= scales[c / w->block_cols];
}

static void store_float(void *data, Type type, size_t i, float x) {
    if (type == F32) ((float *)data)[i] = x;
    if (type == F16) ((uint16_t *)data)[i] = to_f16(x);
    if (type == BF16) ((uint16_t *)data)[i] = to_bf16(x);
}

Matrix rearrange_as_floats(Loader *l, Matrix stored, Runs runs, bool transposed) {
    // Floats keep their type, and so their values. F16 has far more digits than any quantized weight.
    bool is_quantized = stored.type == FP8 || stored.type == PACKED;
    Matrix w = {
        .type = is_quantized ? F16 : stored.type,
        .rows = runs.count * (transposed ? stored.cols : runs.length),
        .cols = transposed ? runs.length : stored.cols,
    };
    void *data = loader_on_host(l, format_bytes(w.type, (size_t)w.rows * w.cols));
    if (!data) return w;

    float *row = allocate(stored.cols, sizeof *row);
    for (int r = 0; r < runs.count * runs.length; r++) {
        matrix_read_row(row, &stored, stored_row(&runs, r));
        size_t run = (size_t)(r / runs.length) * runs.length * stored.cols;  // where its run begins
        size_t within = r % runs.length;
        for (size_t c = 0; c < (size_t)stored.cols; c++)
            store_float(data, w.type, run + (transposed ? c * w.cols + within : within * w.cols + c), row[c]);
    }
    free(row);
    w.data = data;
    return w;
}
