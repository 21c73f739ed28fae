/* build.h: from a config to a model on a device, and the trial that a GPU must pass first. */
#ifndef PONDER_BUILD_H
#define PONDER_BUILD_H

#include "load/config.h"

typedef struct {               // where a model is to run
    Device device;             // not DEVICE_AUTO
    int first_card, n_stages;  // on GPUs, each stage takes the next card. Elsewhere there is one stage
    Limits limits;
    bool is_reference;  // a GPU is checked against it, so it must not round its inputs
} Placement;

// ---- build.c ----

// A model with its backends, and no weights yet. `o->speculate` is not SPECULATE_AUTO.
Model *build_start(const Config *c, Placement place, const Options *o, Error *error);
// Gives it weights, activations and a cache. With no `tensors`, the weights are made up.
bool build_fill(Model *m, const Config *c, const Tensors *tensors, const Options *o, Error *error);
void build_free(Model *m);

// ---- trial.c ----

// Whether that card computes this kind of model as the CPU does, in steps of up to max_tokens.
bool trial_passes(const Config *c, int card, int max_tokens, const Options *o, Error *error);

#endif
