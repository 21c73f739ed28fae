/* safetensors.h: a checkpoint's tensors, mapped from one file or from shards, and found by name. */
#ifndef PONDER_SAFETENSORS_H
#define PONDER_SAFETENSORS_H

#include "lib/packed.h"

enum { MAX_DIMENSIONS = 8 };

typedef struct {
    char *name;      // the usual one: see names.c
    int precedence;  // of two with one name, the higher is kept
    char dtype[16];  // as the file spells it
    bool is_float;   // F32, F16, BF16 or F8_E4M3; only then do `type` and `data` mean anything
    Type type;
    int n_dimensions;
    int64_t shape[MAX_DIMENSIONS];
    size_t count, bytes;     // elements, and the room that they take
    const char *data;        // row-major, at any alignment. Valid until tensors_close
    const Packing *packing;  // of a matrix whose type is PACKED, or else NULL
} Tensor;

typedef struct Tensors Tensors;

// Opens `file`, which holds tensors or is an index of such files. For NULL, model.safetensors or else its
// index.
Tensors *tensors_open(const char *folder, const char *file, Error *error);
Tensors *tensors_open_file(const char *path, Error *error);      // one that is no part of a checkpoint
const Tensor *tensors_find(const Tensors *c, const char *name);  // or NULL
int tensors_count(const Tensors *c);
const Tensor *tensors_at(const Tensors *c, int index);
bool tensors_have_packed(const Tensors *c);  // a matrix of 4 to 8 bits. False for NULL
void tensors_close(Tensors *c);

// For tensors from another kind of file, whose data their maker keeps. Add each, and then sort them.
Tensors *tensors_new(void);
void tensors_add(Tensors *c, Tensor t);  // it takes the name
bool tensors_sort(Tensors *c, const char *folder, Error *error);

// Gives the system back the whole pages of weights that will not be read again.
void release_pages(const void *data, size_t bytes);

#endif
