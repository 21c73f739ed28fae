/* archive_folder.h: the files of --prefix-cache-dir. Any thread of any process may make these calls. */
#ifndef PONDER_ARCHIVE_FOLDER_H
#define PONDER_ARCHIVE_FOLDER_H

#include "core.h"
#include "lib/sha256.h"

typedef struct {              // says what a page, or the state at a page's end, was computed from
    Digest parent;            // the key of the page before. The first page has one of the model and the salt
    int depth;                // the pages before it
    int tokens[PAGE_TOKENS];  // all -1 for a state
} Label;

typedef struct {
    Label label;
    Digest key;   // the label's SHA-256, which names the file
    size_t size;  // of the content
} Entry;

typedef struct {
    int handle;     // of the open folder
    int64_t limit;  // the most bytes that its entries may take
} Folder;

bool folder_open(Folder *f, const char *path, int64_t limit, Error *error);  // makes it, if need be
void folder_close(Folder *f);

int64_t entry_file_size(size_t content_size);

bool folder_holds(const Folder *f, const Digest *key);
bool folder_touch(const Folder *f, const Digest *key);  // marks it as just used. False if it is not there
bool folder_read(void *content, const Folder *f, const Entry *entry);  // false unless it is there and sound

// These two may wait for another process. They fail only if the system refuses something. An entry is left
// out, with no error, if it has no use or no room.
bool folder_write(const Folder *f, const Entry *entry, const void *content, Error *error);
bool folder_trim(const Folder *f, Error *error);  // to its limit

#endif
