/* removal.h: deletes what ponder downloaded or made of a model, and nothing else. */
#ifndef PONDER_REMOVAL_H
#define PONDER_REMOVAL_H

#include "load/disk.h"

typedef struct {
    int n_deleted;    // files
    double bytes;     // that they held
    FileNames left;   // a line for each thing that stays: its path, and why. Free it
    bool has_failed;  // something that was to be deleted could not be
} Removal;

// `typed` is as for model_name_read. It fails, with nothing deleted, if no such model is here.
bool removal_run(Removal *r, const char *typed, Error *error);

#endif
