/* loader.h: brings tensors to a backend, by name and shape, from a checkpoint or made up.
 *
 * After the first fault every call does nothing, which lets weights.c list the tensors without a test after
 * each. While `measuring`, the calls only check names and shapes and add up bytes. */
#ifndef PONDER_LOADER_H
#define PONDER_LOADER_H

#include "lib/progress.h"
#include "load/config.h"

typedef struct {
    Model *model;
    const Config *config;
    const Tensors *tensors;  // NULL to make weights up
    Quantization quantization;
    bool fp8_cache;
    bool measuring;

    char scope[128];  // what goes before each name
    double share;     // of tokens that read these weights: below 1 for an expert
    bool failed;
    Error *error;

    ARRAY(Packing *) measured;  // which need not outlast the measuring
    bool met_packed;

    Progress progress;
    double all_bytes;  // of this stage's weights, as they were measured

    uint64_t seed;
    char *noise[FP8 + 1];  // for each type, the values that made-up tensors repeat
} Loader;

// How a matrix bears quantizing. --quantization fp8 takes the first kind, and int8 the first two.
typedef enum { PROJECTION, OUTPUT, PRECISE } MatrixRole;

// ---- loader.c ----

PRINTF_LIKE(2) void loader_fault(Loader *l, const char *format, ...);
const Tensor *loader_find(const Loader *l, const char *name, const char *suffix);  // or NULL
bool loader_has(const Loader *l, const char *name, const char *suffix);  // that tensor, or its codes
void *loader_on_host(Loader *l, size_t bytes);  // room that lasts as long as the model; or NULL
const void *loader_on_device(Loader *l, const void *host, size_t bytes);  // a copy; or NULL
const Packing *loader_keep(Loader *l, Packing *p);                        // for as long as it may be read

// A tensor that must exist, as it is stored: `rows` rows (its leading dimensions together) of `cols`.
Matrix loader_require(Loader *l, const char *name, const char *suffix, int rows, int cols, Type if_made_up);
// Piece `index` of such a matrix, which is a stack of pieces with `rows` rows each.
Matrix loader_piece(Loader *l, Matrix stack, int index, int rows);
// The same for name.weight, with its scales.
Matrix loader_stored(Loader *l, const char *name, int rows, int cols, MatrixRole role);
// Quantizes such a matrix if that was asked for, counts it, and gives it to the backend.
Matrix loader_hand_over(Loader *l, Matrix w, MatrixRole role);
// Both, with any bias.
Matrix loader_matrix(Loader *l, const char *name, int rows, int cols, MatrixRole role, bool needs_bias);
// A small tensor as float32 on the host, to free. NULL while measuring, or after a fault.
float *loader_read_floats(Loader *l, const char *name, const char *suffix, int rows, int cols);
// The same on the device, with `add` added and its two dimensions swapped.
const float *loader_floats(Loader *l, const char *name, const char *suffix, int rows, int cols, float add);
const float *loader_constant(Loader *l, int count, float value);  // so many of it, on the device
void loader_end(Loader *l);

// What several parts of a layer are made of.
void linear_add(Linear *w, Matrix part);
void loader_add(Loader *l, Linear *w, const char *name, int rows, int cols,
                MatrixRole role);  // one more part
Norm loader_stored_norm(Loader *l, const char *name, int size, bool adds_one);
Norm loader_norm(Loader *l, const char *name, int size);  // as the family stores them
Norm loader_constant_norm(Loader *l, int size, float weight);
void loader_mlp(Loader *l, Mlp *w, const char *name);

// ---- mixer_weights.c ----

void weights_attention(Loader *l, Attention *w);
void weights_delta_net(Loader *l, DeltaNet *w);
void weights_latent(Loader *l, Latent *w);

// ---- expert_weights.c ----

void weights_experts(Loader *l, Experts *w);

// ---- weights.c ----

// Fills in all of a model's weights and counts them in its info. The loader is a fresh one.
bool weights_load(Loader l);

#endif
