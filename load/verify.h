/* verify.h: whether a file's bytes can be what its name says, and whether they are the ones published. */
#ifndef PONDER_VERIFY_H
#define PONDER_VERIFY_H

#include "lib/sha256.h"
#include "load/disk.h"

typedef enum {
    WELL_FORMED,  // or it cannot be read, which is no fault of its bytes
    MALFORMED,    // cut short, or not of its name's format
    ERROR_PAGE,   // what a server says when it has no file to give, in HTML, XML or JSON
} Form;

// `name` is the one that the file at `path` has, or is to have. This reads little of it.
Form verify_form(const char *path, const char *name);

// Adds all of a file's bytes to the hash, with progress.
bool verify_hash(Sha256 *hash, const char *path, const char *name, Error *error);

// The first of those files of the folder that is not well formed; or NULL.
const char *verify_find_malformed(const char *folder, const FileNames *names);

#endif
