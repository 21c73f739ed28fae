/* hub.h: from the MODEL that a user types to a folder that holds its files, or to a GGUF file. */
#ifndef PONDER_HUB_H
#define PONDER_HUB_H

#include "load/places.h"

// `model` is a folder, used as it is, or any name that model_name.h reads. A name is looked for in ponder's
// places, then in the Hugging Face cache, and is otherwise downloaded, with progress on stderr. Call it
// before starting threads: it may start curl.
//
// `model` may also be a .gguf file, or either of the above with a :TAG that picks one. What is found is then
// that file, as it is where a folder or a repository has only such files.
bool hub_resolve(Path *folder, const char *model, HubNeed need, RunCheck check, Error *error);

// The same for everything. It also repairs a download, and adds any extra file (see files.h) that it may
// lack.
bool hub_pull(Path *folder, const char *model, RunCheck check, Error *error);

// For a folder that did not load: if it is a download with a damaged file, this adds how to repair it.
void hub_advise_repair(const char *folder, Error *error);

#endif
