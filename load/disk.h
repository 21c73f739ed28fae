/* disk.h: small dealings with files and folders, for the code that keeps models on the disk. */
#ifndef PONDER_DISK_H
#define PONDER_DISK_H

#include <dirent.h>

#include "lib/base.h"

#ifdef __cplusplus
extern "C" {
#endif

#define DRAFT_ENDING ".partial"  // of a file that is being written, and will then take the name without it

typedef ARRAY(char *) FileNames;

void file_names_add(FileNames *names, const char *name);  // a copy, unless it is there already
bool file_names_have(const FileNames *names, const char *name);
void file_names_free(FileNames *names);

PRINTF_LIKE(1) Path disk_path(const char *format, ...);  // as with path_join, one too long is left empty
Path disk_parent(const char *path);                      // with its last slash; or empty

FileNames disk_list(const char *folder);  // in order, with hidden names but not . and ..
int64_t disk_size(const char *path);      // or -1, if it is no regular file or link to one
uint64_t disk_stamp(const char *path);    // a hash of its size and the time of its last change; or 0
bool disk_is_link(const char *path);
bool disk_is_same(const char *a, const char *b);  // two names of one file or folder
void disk_hold_listing(DIR *listing);             // as `hold` in lib/account.h

void disk_make_folders_above(const char *path, int mode);  // as far as it can
bool disk_make_folders(const char *path, Error *error);    // as mkdir -p
bool disk_cannot_write(const char *path, Error *error);    // says so, with errno's reason, and is false
// Writes a small file, and any folders above it. A reader finds the old text or the new, and never a part.
bool disk_write_text(const char *path, const char *text, Error *error);

typedef struct {
    char text[24];
} SizeText;

SizeText size_text(double bytes);  // such as "6.15 GB"

#ifdef __cplusplus
}
#endif
#endif
