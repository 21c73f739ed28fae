/* steer.h: --steer FILE[:SCALE]. residual.c adds the vectors, in each step. */
#ifndef PONDER_STEER_H
#define PONDER_STEER_H

#include "load/model.h"

typedef struct {  // it starts as {0}, which steers nothing
    int n_depths, width;
    float **vectors;  // (n_depths) each (width), times the scale; or NULL where there is none
} Steering;

bool steering_read(Steering *out, const char *file_and_scale, int n_layers, int hidden_size, Error *error);
bool steering_install(Model *last, const Steering *steering, Error *error);  // copies it to each stage
void steering_free(Steering *steering);

#endif
