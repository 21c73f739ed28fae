/* repair.h: finds the files that an earlier download left wrong, and takes them out of the way. */
#ifndef PONDER_REPAIR_H
#define PONDER_REPAIR_H

#include "load/places.h"

#define REPLACED_ENDING ".replaced"  // of a file that is kept in the notes. A number may follow

// Those of the files that no receipt speaks for. A link, and all in a folder that another tool filled, is the
// user's own, and is not among them. Free it.
FileNames repair_doubtful(const Download *d, const FileNames *names);

// Checks the checkpoint's doubtful files against the hub, and sets the revision. If one must be fetched
// again, the folder is an unfinished download afterwards. The caller holds the lock.
bool repair_checkpoint(Download *d);

// The same for a GGUF's shards, at the revision that is set. A wrong one is simply missing afterwards.
bool repair_gguf(const Download *d, const FileNames *shards);

#endif
