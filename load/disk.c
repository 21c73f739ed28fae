/* disk.c: small dealings with files and folders. disk.h describes each call.
 *
 *   1. Names
 *   2. Looking
 *   3. Writing */
#include "load/disk.h"

#include <dirent.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "lib/account.h"

// ---- 1. Names ---------------------------------------------------------------

bool file_names_have(const FileNames *names, const char *name) {
    // From the end, since an index names one shard many times in a row.
    for (int i = names->count - 1; i >= 0; i--)
        if (!strcmp(names->items[i], name)) return true;
    return false;
}

void file_names_add(FileNames *names, const char *name) {
    if (!file_names_have(names, name)) PUSH(names, copy_string(name));
}

void file_names_free(FileNames *names) {
    for (int i = 0; i < names->count; i++) free(names->items[i]);
    free((void *)names->items);
    *names = (FileNames){0};
}

Path disk_path(const char *format, ...) {
    Path path;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    if (length >= (int)sizeof path.text) path.text[0] = 0;
    return path;
}

Path disk_parent(const char *path) {
    const char *slash = strrchr(path, '/');
    return disk_path("%.*s", slash ? (int)(slash + 1 - path) : 0, path);
}

// ---- 2. Looking -------------------------------------------------------------

static int by_name(const void *a, const void *b) { return strcmp(*(char *const *)a, *(char *const *)b); }

static void release_listing(void *listing) { closedir(listing); }
void disk_hold_listing(DIR *listing) { hold(listing, release_listing); }

FileNames disk_list(const char *folder) {
    FileNames names = {0};
    DIR *listing = opendir(folder);
    if (!listing && errno == ENOMEM) out_of_memory();
    if (!listing) return names;
    disk_hold_listing(listing);

    for (const struct dirent *entry = readdir(listing); entry; entry = readdir(listing))
        if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))
            PUSH(&names, copy_string(entry->d_name));
    let_go(listing);
    closedir(listing);

    if (names.count) qsort((void *)names.items, names.count, sizeof *names.items, by_name);
    return names;
}

int64_t disk_size(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : -1;
}

uint64_t disk_stamp(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0) return 0;
    return scramble(scramble(scramble(status.st_size) ^ status.st_mtim.tv_sec) ^ status.st_mtim.tv_nsec);
}

bool disk_is_link(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0 && S_ISLNK(status.st_mode);
}

bool disk_is_same(const char *a, const char *b) {
    struct stat x, y;
    return !stat(a, &x) && !stat(b, &y) && x.st_dev == y.st_dev && x.st_ino == y.st_ino;
}

SizeText size_text(double bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    size_t unit = 0;
    while (bytes >= 999.5 && unit + 1 < COUNT(units)) {
        bytes /= 1000;
        unit++;
    }

    SizeText size;
    snprintf(size.text, sizeof size.text, "%.3g %s", bytes, units[unit]);
    return size;
}

// ---- 3. Writing -------------------------------------------------------------

bool disk_cannot_write(const char *path, Error *error) {
    return fail(error, "cannot write %s: %s", path, strerror(errno));
}

void disk_make_folders_above(const char *path, int mode) {
    for (int i = 0; path[i]; i++)
        if (i > 0 && path[i] == '/') mkdir(disk_path("%.*s", i, path).text, mode);
}

// If a folder on the way cannot be made, the last one fails too and says why.
bool disk_make_folders(const char *path, Error *error) {
    disk_make_folders_above(path, 0777);
    return mkdir(path, 0777) == 0 || folder_exists(path) || disk_cannot_write(path, error);
}

bool disk_write_text(const char *path, const char *text, Error *error) {
    if (!disk_make_folders(disk_parent(path).text, error)) return false;

    const Path draft = disk_path("%s" DRAFT_ENDING, path);
    FILE *file = fopen(draft.text, "w");
    if (!file) return disk_cannot_write(path, error);
    fputs(text, file);
    if (fclose(file) != 0 || rename(draft.text, path) != 0) return disk_cannot_write(path, error);
    return true;
}
