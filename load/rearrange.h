/* rearrange.h: makes the matrices that a layer needs out of one that a checkpoint stores them mixed in. */
#ifndef PONDER_REARRANGE_H
#define PONDER_REARRANGE_H

#include "load/loader.h"

// `count` runs of `length` rows each. The first begins at row `first`, and each next one `stride` rows later.
typedef struct {
    int first, length, stride, count;
} Runs;

// Each takes a matrix as it is stored, and gives one that is yet to be handed over.
// The rows of n such Runs, one after another, in the format that they have.
Matrix rearrange_rows(Loader *l, Matrix stored, const Runs *runs, int n);
// The rows of the runs as floats with no scales. If `transposed`, each run is turned on its side.
Matrix rearrange_as_floats(Loader *l, Matrix stored, Runs runs, bool transposed);

void matrix_read_row(float *out, const Matrix *w, int row);  // its true values, from any stored format

#endif
