/* hub.h: from the MODEL that a user types to a folder that holds its files, or to a GGUF file. */
#ifndef PONDER_HUB_H
#define PONDER_HUB_H

#include "lib/base.h"
#include "load/download.h"

// `model` is a folder, used as it is, or a hub name, OWNER/NAME. A name is looked for in models/ beside the
// binary (~/.cache/ponder where there is none), then in the Hugging Face cache, and is otherwise downloaded
// to the former, with progress on stderr. Call it before starting threads: it may start curl.
//
// `model` may also be a .gguf file, or either of the above with a :TAG that picks one. What is found is then
// that file, as it is where a folder or a repository has only such files.
bool hub_resolve(Path *folder, const char *model, HubNeed need, ConfigCheck check, Error *error);

// The same for everything, and it also asks the hub for any extra file (see files.h) that a folder may lack.
bool hub_pull(Path *folder, const char *model, ConfigCheck check, Error *error);

#endif
