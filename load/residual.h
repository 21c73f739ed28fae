/* residual.h: what experiments do to the residual stream between the layers. */
#ifndef PONDER_RESIDUAL_H
#define PONDER_RESIDUAL_H

#include "load/model.h"

// x has been through so many of this stage's layers. Adds any steering vector, and then calls any hooks.
void residual_hook(const Model *m, int n_layers_done);

#endif
