/* model_name.h: the ways in which people name a model, brought to one form. */
#ifndef PONDER_MODEL_NAME_H
#define PONDER_MODEL_NAME_H

#include "lib/base.h"

typedef struct {
    Path model;  // a path that exists, or else OWNER/NAME
    Path tag;    // which of its GGUF files: a word such as Q4_K_M, or a file's name. Or empty
} ModelName;

// `typed` is a path, a hub name, the URL of a hub's page, or the bare name of a model on this machine; and
// may end in :TAG. It uses no network.
bool model_name_read(ModelName *name, const char *typed, Error *error);

#endif
