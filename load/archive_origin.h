/* archive_origin.h: describes all that decides the bits of a cached page, apart from its tokens. */
#ifndef PONDER_ARCHIVE_ORIGIN_H
#define PONDER_ARCHIVE_ORIGIN_H

#include "core.h"

// Both append. The first comes before the weights are opened, and the second once they are loaded.
bool origin_add_files(Text *out, const Checkpoint *checkpoint, const Options *options, Error *error);
void origin_add_model(Text *out, const Model *model, const Options *options);

#endif
