/* int4.c: rounds a checkpoint's matrices to about four bits, or finds that done already.
 *
 * Rounding each weight to the nearest of 16 values does a model real harm. Two changes beforehand undo much
 * of it, and neither alters a product, since the backend makes the opposite change to the inputs:
 *
 *   - An error costs most in a column that meets large inputs. Such a column is scaled up, so that the same
 *     error is a smaller part of it.
 *   - A Hadamard rotation then spreads each large weight over 128 columns, so that it takes no group's range.
 *
 *   1. Rounding the matrices
 *   2. The steps in order */
#include "load/int4.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "lib/account.h"
#include "lib/threads.h"
#include "load/build.h"
#include "load/memory.h"
#include "load/rearrange.h"

// ---- 1. Rounding the matrices -----------------------------------------------

enum { SAMPLED_ROWS = 1024, TASK_ROWS = 32 };

// Each column's sum of squared weights, over a sample of the rows of `count` matrices.
static void measure_weights(double *squares, const Model *m, const Int4Matrix *matrices, int count) {
    int64_t all_rows = 0;
    for (int i = 0; i < count; i++) all_rows += matrices[i].rows;
    const int stride = (int)(all_rows / SAMPLED_ROWS) | 1;  // odd, so as not to keep in step with the heads

    const int cols = matrices->packing.cols;
    float *row = allocate(cols, sizeof *row);
    for (int i = 0; i < count; i++) {
        const Matrix *w = matrices[i].source;
        for (int r = 0; r < w->rows; r += stride) {
            matrix_read_row(row, w, r);
            for (int c = 0; c < cols; c++) squares[c] += pow(row[c], 2);
        }
        int4_release(m, w);
    }
    free(row);
}

// Turns sums of squares into sizes with a mean of 1, and none under 0.05. With nothing to go by, all are 1.
static void relative_sizes(double *squares, int n) {
    double mean = 0;
    for (int c = 0; c < n; c++) mean += sqrt(squares[c]) / n;
    for (int c = 0; c < n; c++) squares[c] = isnormal(mean) ? fmax(sqrt(squares[c]) / mean, 0.05) : 1;
}

// The output's error grows with the size of the scaled weights, times that of the scaled inputs. That product
// is least when each column's weights are multiplied by sqrt(x / w), where x and w are its two sizes.
static void choose_input_scales(float *out, const Model *m, const Int4Set *set, const Int4Matrix *matrices) {
    double *x = set->squares;
    double *w = allocate(set->cols, sizeof *w);
    measure_weights(w, m, matrices,
                    set->site == AT_MIXER_IN ? 1 : set->count);  // q has fewer bits than k and v
    relative_sizes(x, set->cols);
    relative_sizes(w, set->cols);
    for (int c = 0; c < set->cols; c++) out[c] = (float)sqrt(w[c] / x[c]);
    free(w);
}

typedef struct {
    char *out;
    const Int4Matrix *matrix;
    const float *input_scales;
    const Int4Grid *grid;
} Rounding;

static void round_rows_task(void *context, int task, int thread) {
    (void)thread;
    const Rounding *r = context;
    const Matrix *w = r->matrix->source;
    const int first = task * TASK_ROWS;
    const int count = MIN(TASK_ROWS, w->rows - first);

    float *row = allocate(w->cols, sizeof *row);
    for (int i = first; i < first + count; i++) {
        matrix_read_row(row, w, i);
        for (int c = 0; c < w->cols; c++) row[c] /= r->input_scales[c];
        packed_rotate(row, w->cols);
        int4_round_row(r->out + i * int4_row_bytes(&r->matrix->packing), row, w->cols, r->grid);
    }
    free(row);
}

static void round_matrices(Int4 *q, const Model *m, int threads, Progress *progress) {
    Pool *pool = pool_open(threads > 0 ? threads : usable_cores());
    Int4Grid *grids[] = {[4] = int4_grid(4), [5] = int4_grid(5), [6] = int4_grid(6), [8] = int4_grid(8)};

    for (int i = 0; i < q->sets.count; i++) {
        const Int4Set *set = &q->sets.items[i];
        const Int4Matrix *matrices = q->matrices.items + set->first;
        float *input_scales = (float *)(q->bytes + set->at);
        choose_input_scales(input_scales, m, set, matrices);

        for (const Int4Matrix *w = matrices; w < matrices + set->count; w++) {
            Rounding r = {.out = q->bytes + w->at,
                          .matrix = w,
                          .input_scales = input_scales,
                          .grid = grids[w->packing.bits]};
            progress_show(progress, "ponder: quantizing to int4: rounding the weights, %.0f%%",
                          100 * (double)w->at / (double)q->size);
            pool_run(pool, CEIL_DIV(w->rows, TASK_ROWS), round_rows_task, &r);
            int4_release(m, w->source);
        }
    }

    for (size_t bits = 0; bits < COUNT(grids); bits++) free(grids[bits]);
    pool_close(pool);
}

// For --load-format dummy: a few rows of noise, again and again. They are from -1/32 to 1/32, as loader.c's.
static void make_up_matrix(char *out, const Int4Matrix *w) {
    enum { FRESH_ROWS = 61 };
    const int cols = w->packing.cols;
    const size_t row_bytes = int4_row_bytes(&w->packing);
    Int4Grid *grid = int4_grid(w->packing.bits);
    float *row = allocate(cols, sizeof *row);

    for (size_t r = 0; r < (size_t)MIN(w->rows, FRESH_ROWS); r++) {
        for (int c = 0; c < cols; c++)
            row[c] = ((float)(scramble(w->at + r * cols + c) >> 40) / (1 << 23) - 1) / 32;
        int4_round_row(out + r * row_bytes, row, cols, grid);
    }
    for (int r = FRESH_ROWS; r < w->rows; r++)
        memcpy(out + r * row_bytes, out + r % FRESH_ROWS * row_bytes, row_bytes);
    free(row);
    free(grid);
}

static void make_up_matrices(Int4 *q) {
    for (int i = 0; i < q->sets.count; i++) {
        const Int4Set *set = &q->sets.items[i];
        for (int c = 0; c < set->cols; c++) ((float *)(q->bytes + set->at))[c] = 1;
    }
    for (int i = 0; i < q->matrices.count; i++)
        make_up_matrix(q->bytes + q->matrices.items[i].at, &q->matrices.items[i]);
}

// ---- 2. The steps in order --------------------------------------------------

// The loader gives back each matrix's pages once the backend has its own copy, so this is never held twice.
static bool reserve_result(Int4 *q, Error *error) {
    size_t available, total;
    usable_memory(&available, &total);
    void *bytes = MAP_FAILED;
    if (q->size < available)
        bytes = mmap(NULL, q->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        return fail(error, "the weights need %.2f GiB as int4, and %.2f GiB is free. Try a smaller model",
                    (double)q->size / GIB, (double)available / GIB);
    hold_mapping(bytes, q->size);
    q->bytes = bytes;
    return true;
}

static bool quantize(Int4 *q, const Config *c, const Checkpoint *checkpoint, bool with_mtp, int threads,
                     Error *error) {
    const double start = clock_seconds();
    Progress progress = progress_start();
    Model *source = int4_probe(q, c, checkpoint, with_mtp, threads, &progress, error);
    if (source) round_matrices(q, source, threads, &progress);
    progress_end(&progress);
    if (!source) return false;

    build_free(source);
    fprintf(stderr, "ponder: quantized to int4 in %.0f s: %.2f GB\n", clock_seconds() - start,
            (double)q->size / 1e9);
    return true;
}

static bool check_widths(const Int4 *q, Error *error) {
    if (!q->matrices.count)
        return fail(error, "--quantization int4 needs widths that are multiples of %d. Try int8", INT4_GROUP);
    if (q->n_too_odd)
        load_warning("%d matrices stay as they are: int4 needs widths that are multiples of %d", q->n_too_odd,
                     INT4_GROUP);
    return true;
}

static bool get_bytes(Int4 *q, const Config *c, const Checkpoint *checkpoint, bool with_mtp, const Options *o,
                      Error *error) {
    if (o->dummy_weights) {
        if (!reserve_result(q, error)) return false;
        make_up_matrices(q);
        return true;
    }

    const Int4File file = int4_file_find(q, checkpoint);
    if (int4_file_read(q, &file)) return true;
    if (!reserve_result(q, error) || !quantize(q, c, checkpoint, with_mtp, o->threads, error)) return false;
    int4_file_write(q, &file);
    return true;
}

Int4 *int4_open(const Config *c, const Checkpoint *checkpoint, bool with_mtp, const Options *o,
                Error *error) {
    Int4 *q = allocate(1, sizeof *q);
    int4_plan(q, c, with_mtp);
    if (check_widths(q, error) && get_bytes(q, c, checkpoint, with_mtp, o, error)) {
        int4_make_tensors(q);
        return q;
    }
    int4_close(q);
    return NULL;
}
