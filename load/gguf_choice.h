/* gguf_choice.h: which of the GGUF files in a folder or a repository a tag such as Q4_K_M stands for. */
#ifndef PONDER_GGUF_CHOICE_H
#define PONDER_GGUF_CHOICE_H

#include "load/disk.h"

// These lists hold each model's one file or first shard, with any folder before it.
void gguf_names_add_published(FileNames *names, const char *name);  // if it is such a file, plainly named
FileNames gguf_names_in(const char *folder);                        // and in the folders directly within it
FileNames gguf_shards(const char *name);                            // all those of one model

// `tag` may be empty, or a file's whole name. `place` is for the message, which lists the tags that there
// are.
const char *gguf_choose(const FileNames *names, const char *tag, const char *place, Error *error);
Slice gguf_tag_of(const char *name);
bool gguf_tag_is(const char *name, const char *tag);       // all of its own tag, and no mere word of it
bool gguf_is_whole(const char *folder, const char *name);  // all its shards are there
bool gguf_name_is_narrow(const char *name);                // it says that its weights have 1 to 3 bits

#endif
