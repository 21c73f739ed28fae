/* transfer.h: brings one file from the hub, and gives it its name only if it is right. */
#ifndef PONDER_TRANSFER_H
#define PONDER_TRANSFER_H

#include "load/remote.h"

typedef enum {
    TRANSFER_DONE,
    TRANSFER_NO_SUCH_FILE,  // what came was this server's way of saying so
    TRANSFER_FAILED,
} TransferEnd;

// `published` is what remote_ask said of it. `among` is its place among several, such as "2/5 ", or empty.
TransferEnd transfer_file(const Download *d, const char *name, const HubHeaders *published,
                          const char *among);

int64_t transfer_lacking(const Download *d, const char *name, const HubHeaders *published);  // bytes to come

// Whether the file at `path` is the published one. Without an announced SHA-256, a small file is fetched to
// compare, and a large one of the right size and format can only be called ALIKE.
typedef enum { SAME, ALIKE, DIFFERENT } Likeness;
bool transfer_compare(Likeness *likeness, const Download *d, const char *name, const HubHeaders *published,
                      const char *path);

#endif
