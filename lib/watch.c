/* watch.c: notices when a file that is mapped into memory is written over or cut short.
 *
 * A mapping shows the file as it is now, not as it was. But the system sets a file's time of modification
 * before it changes a byte. So if that time and the size are the same after some work as before the mapping
 * was first read, the work saw the right bytes.
 *
 * It is the open file that is watched, and not its name: one that is deleted, or replaced by a rename, lives
 * on unchanged for as long as it is mapped. */
#include "watch.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "account.h"

struct WatchedFile {
    int file;
    char *name;  // without its folder, since a server's clients see the message
    struct stat first;
};

static _Thread_local Watchlist *current;

void watch_begin(Watchlist *list) { current = list; }
void watch_end(void) { current = NULL; }

void watch_file(int file, const char *path) {
    if (!current) return;
    WatchedFile watched = {0};
    watched.file = fstat(file, &watched.first) == 0 ? fcntl(file, F_DUPFD_CLOEXEC, 0) : -1;
    if (watched.file < 0) {
        fprintf(stderr, "ponder: warning: cannot watch %s for changes: %s\n", path, strerror(errno));
        return;
    }

    hold_file(watched.file);
    const char *slash = strrchr(path, '/');
    watched.name = copy_string(slash ? slash + 1 : path);
    PUSH(&current->files, watched);
}

static bool is_unchanged(const WatchedFile *watched) {
    const struct stat *first = &watched->first;
    struct stat now;
    if (fstat(watched->file, &now) != 0 || now.st_size != first->st_size) return false;
    return now.st_mtim.tv_sec == first->st_mtim.tv_sec && now.st_mtim.tv_nsec == first->st_mtim.tv_nsec;
}

bool watch_check(Watchlist *list, Error *error) {
    for (int i = 0; i < list->files.count && !list->changed; i++)
        if (!is_unchanged(&list->files.items[i])) list->changed = list->files.items[i].name;
    if (!list->changed) return true;
    return fail(error, "%s has changed since it was loaded. " WATCH_ADVICE, list->changed);
}

void watch_free(Watchlist *list) {
    for (int i = 0; i < list->files.count; i++) {
        close_file(list->files.items[i].file);
        free(list->files.items[i].name);
    }
    free(list->files.items);
    *list = (Watchlist){0};
}
