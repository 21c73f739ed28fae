/* download.h: fetches a model's files from the Hugging Face hub, into a folder that hub.c has chosen.
 *
 *   places.c     where the folder is
 *   remote.c     what the hub says, and asking again when it is busy
 *   verify.c     whether a file's bytes can be what its name says
 *   receipts.c   which files are known to be as the hub published them
 *   transfer.c   one file: resuming it, checking it, and giving it its name
 *   repair.c     the files that an earlier download may have left wrong
 *   download.c   one model: the order of its files, its commit, and the lock */
#ifndef PONDER_DOWNLOAD_H
#define PONDER_DOWNLOAD_H

#include "load/gguf_choice.h"
#include "load/places.h"

// Fetches what the folder lacks for the need, with progress on stderr. A second call resumes a failed one.
bool download_model(Download *d);

// For a folder that is ready: fetches again what is wrong in it, and adds any extra file (see files.h) that
// it lacks. It needs no network where receipts and notes show that there is nothing to do.
bool download_mend(Download *d);

// Adds the GGUF files that the hub lists. Their commit becomes the revision.
bool download_list_gguf(FileNames *names, Download *d);

// Fetches one of them, with its other shards, or mends it. A second call resumes a failed one.
// `note` is a file to write its name in afterwards, or NULL.
bool download_gguf(Download *d, const char *name, const char *note);

#endif
