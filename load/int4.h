/* int4.h: --quantization int4, which rounds a checkpoint's matrices to about four bits as it is loaded.
 *
 *   int4_plan.c    which matrices, with how many bits, and where each lies in the result
 *   int4_probe.c   a short text through the model, to see how large each matrix's inputs are
 *   int4_rows.c    rounding a row, and reading it back
 *   int4_file.c    the result as a file, so that all this is done once
 *   int4.c         the steps in order
 *
 * The result is a set of PACKED tensors, which the loader takes in place of the checkpoint's own. */
#ifndef PONDER_INT4_H
#define PONDER_INT4_H

#include "lib/progress.h"
#include "load/config.h"

// Where in the model a Linear is.
typedef enum {
    AT_TABLE,  // an embedding that is not the output matrix too
    AT_LAYER_TABLE,
    AT_HEAD,
    AT_MIXER_IN,  // of latent attention, its kv_down
    AT_Q_DOWN,
    AT_Q_UP,
    AT_MIXER_OUT,
    AT_GATE_UP,
    AT_DOWN,
} Int4Site;

enum { NO_EXPERT = -1 };

typedef struct {
    char name[96];     // its tensor's
    int use;           // which decides its bits: see int4_plan.c
    int expert, part;  // its place in Experts.mlps, or NO_EXPERT; and in its Linear
    int rows;
    size_t at;  // where its rows begin in the result
    Packing packing;
    const Matrix *source;  // in the probe's model, while there is one
} Int4Matrix;

typedef struct {  // matrices that share their input_scales: a Linear's parts, or those of a layer's experts
    int layer;
    Int4Site site;
    int first, count;  // in the list of matrices
    int cols;
    size_t at;        // where its input_scales are in the result
    double *squares;  // (cols) from the probe: each column's sum of squared inputs
} Int4Set;

typedef struct Int4 {
    ARRAY(Int4Set) sets;
    ARRAY(Int4Matrix) matrices;
    int n_too_odd;  // the matrices that are left as they are

    char *bytes;  // the result, exactly as its file holds it. It is a mapping
    size_t size;
    Tensors *tensors;
} Int4;

enum { INT4_GROUP = 32, INT4_HEADER_BYTES = 64 };

// ---- int4.c ----

// `with_mtp` says whether there is an MTP head. It is rounded whether or not this start will use it.
Int4 *int4_open(const Config *c, const Checkpoint *checkpoint, bool with_mtp, const Options *o, Error *error);

// ---- int4_plan.c ----

void int4_plan(Int4 *q, const Config *c, bool with_mtp);  // the sets, the matrices and the size
void int4_find_sources(Int4 *q, const Model *m);
void int4_make_tensors(Int4 *q);  // once it has its bytes
// Tensors of the result's shapes that hold only zeros, to measure a load with. NULL if it would be too large.
Int4 *int4_outline(const Config *c, bool with_mtp, double most_bytes);
void int4_close(Int4 *q);

// ---- int4_probe.c ----

// Fills in the sets' squares and the matrices' sources. Those last until the model is given to build_free.
Model *int4_probe(Int4 *q, const Config *c, const Checkpoint *checkpoint, bool with_mtp, int threads,
                  Progress *progress, Error *error);
// Gives back the pages of one of that model's matrices, if the system can read them again.
void int4_release(const Model *m, const Matrix *w);

// ---- int4_rows.c ----

typedef struct Int4Grid Int4Grid;  // what rounding to so many bits needs. Free it

Packing int4_packing(int cols, int bits);  // with no bytes to read yet. Those will be its stored[0]
size_t int4_row_bytes(const Packing *p);
Int4Grid *int4_grid(int bits);
void int4_round_row(char *out, const float *weights, int cols, const Int4Grid *grid);

// ---- int4_file.c ----

#define INT4_ENDING ".ponder-int4"
#define INT4_FOLDER ".int4"  // in one of ponder's places

typedef struct {
    Path places[3];  // beside the model, in the place chosen for models, and in ~/.cache/ponder. Any may be
                     // empty
    uint64_t source;
} Int4File;

Int4File int4_file_places(const char *model);  // for a folder or a GGUF file. It leaves `source` as 0
Int4File int4_file_find(const Int4 *q, const Checkpoint *checkpoint);
bool int4_file_read(Int4 *q, const Int4File *f);   // gives q its bytes, if a file is fresh and whole
void int4_file_write(Int4 *q, const Int4File *f);  // or says why it cannot

#endif
