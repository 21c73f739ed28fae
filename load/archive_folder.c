/* archive_folder.c: keeps the archive's entries in files, within a limit, and trusts none that it reads.
 *
 *   FOLDER/ponder-prefixes/       only its owner may enter. Nothing else in FOLDER is touched
 *       3fa9...c1.entry           | "ponder-prefix" | version | label | checksum | the content |
 *       partial                   the entry that is being written. It is renamed once it is whole
 *       ledger                    the bytes that all the entries take. Whoever writes holds a lock on it
 *
 * So a process that is killed leaves at most a partial file, which the next writer replaces, and a ledger
 * that says too much, which the next count corrects. Readers need no lock. Nothing is synced: what a power
 * cut spoils fails its checksum.
 *
 *   1. The folder
 *   2. Reading
 *   3. Eviction
 *   4. Writing */
#include "load/archive_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/account.h"
#include "lib/checksum.h"
#include "load/disk.h"

#define INNER_FOLDER "ponder-prefixes"
#define PARTIAL "partial"
#define LEDGER "ledger"
#define ENDING ".entry"
#define MAGIC "ponder-prefix"

enum { VERSION = 1 };
enum { PLAINLY = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC };  // follow no link, and wait for no named pipe

typedef struct {
    char magic[16];
    uint32_t version;
    Label label;
    uint64_t checksum;  // of the content
} Header;

_Static_assert(sizeof(Header) == 16 + 4 + sizeof(Label) + 8,
               "headers are compared whole, so have no padding");

int64_t entry_file_size(size_t content_size) { return (int64_t)(sizeof(Header) + content_size); }

static Header header_of(const Entry *entry, const void *content) {
    return (Header){.magic = MAGIC,
                    .version = VERSION,
                    .label = entry->label,
                    .checksum = checksum(content, entry->size)};
}

// ---- 1. The folder ----------------------------------------------------------

static bool system_fault(Error *error) { return fail(error, "%s", strerror(errno)); }

// Entries hold prompts, and whoever can plant one can change a reply.
static bool check_privacy(int folder, Error *error) {
    struct stat status;
    if (fstat(folder, &status) != 0) return system_fault(error);
    if (status.st_uid != geteuid()) return fail(error, "it belongs to another user");
    if (status.st_mode & (S_IWGRP | S_IWOTH))
        return fail(error, "others may write in it. Give it `chmod 700`, or name a new folder");
    return true;
}

// Gives a handle, or -1.
static int open_private_folder(int within, const char *name, int flags, Error *error) {
    int folder = -1;
    if (mkdirat(within, name, 0700) == 0 || errno == EEXIST)
        folder = openat(within, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC | flags);
    if (folder < 0) {
        system_fault(error);
        return -1;
    }

    if (check_privacy(folder, error)) return folder;
    close(folder);
    return -1;
}

static int open_ledger(const Folder *f, Error *error) {
    int ledger = openat(f->handle, LEDGER, O_RDWR | O_CREAT | PLAINLY, 0600);
    if (ledger < 0) {
        error_set(error, INNER_FOLDER "/" LEDGER ": %s", strerror(errno));
        return -1;
    }

    struct stat status;
    if (fstat(ledger, &status) == 0 && S_ISREG(status.st_mode) && status.st_nlink <= 1) return ledger;
    error_set(error, INNER_FOLDER "/" LEDGER " is not a plain file");
    close(ledger);
    return -1;
}

bool folder_open(Folder *f, const char *path, int64_t limit, Error *error) {
    *f = (Folder){.handle = -1, .limit = limit};
    disk_make_folders_above(path, 0700);  // whatever fails shows when it is opened
    int outer = open_private_folder(AT_FDCWD, path, 0, error);
    if (outer < 0) return false;

    f->handle = open_private_folder(outer, INNER_FOLDER, O_NOFOLLOW, error);
    close(outer);
    if (f->handle < 0) return fail(error, INNER_FOLDER ": %s", error->message);
    hold_file(f->handle);
    if (fchmod(f->handle, 0700) != 0) return system_fault(error);

    // A folder that cannot be written in should say so now.
    int ledger = open_ledger(f, error);
    if (ledger < 0) return false;
    close(ledger);
    return true;
}

void folder_close(Folder *f) {
    if (f->handle >= 0) close_file(f->handle);
}

typedef struct {
    char text[2 * sizeof(Digest) + sizeof ENDING];
} Name;

static Name name_of(const Digest *key) {
    static const char digits[] = "0123456789abcdef";
    Name name;
    for (size_t i = 0; i < sizeof key->bytes; i++) {
        name.text[2 * i] = digits[key->bytes[i] / 16];
        name.text[2 * i + 1] = digits[key->bytes[i] % 16];
    }
    memcpy(name.text + 2 * sizeof key->bytes, ENDING, sizeof ENDING);
    return name;
}

static bool is_entry_name(const char *name) {
    size_t n_digits = strspn(name, "0123456789abcdef");
    return n_digits == 2 * sizeof(Digest) && !strcmp(name + n_digits, ENDING);
}

// ---- 2. Reading -------------------------------------------------------------

static bool find_plain_file(struct stat *status, const Folder *f, const char *name) {
    return fstatat(f->handle, name, status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(status->st_mode);
}

bool folder_holds(const Folder *f, const Digest *key) {
    struct stat status;
    return find_plain_file(&status, f, name_of(key).text);
}

bool folder_touch(const Folder *f, const Digest *key) {
    return folder_holds(f, key) && utimensat(f->handle, name_of(key).text, NULL, AT_SYMLINK_NOFOLLOW) == 0;
}

// Gives a stream for a file in the folder, or NULL.
static FILE *open_stream(const Folder *f, const char *name, int flags) {
    int file = openat(f->handle, name, flags | PLAINLY, 0600);
    if (file < 0) return NULL;

    FILE *stream = fdopen(file, flags == O_RDONLY ? "rb" : "wb");
    if (!stream) close(file);
    return stream;
}

// It must have the very size, the very label, and content that fits its checksum.
static bool read_entry(void *content, FILE *file, const Entry *entry) {
    Header found;
    if (fread(&found, sizeof found, 1, file) != 1) return false;
    if (fread(content, 1, entry->size, file) != entry->size || fgetc(file) != EOF) return false;

    Header wanted = header_of(entry, content);
    return !memcmp(&found, &wanted, sizeof found);
}

bool folder_read(void *content, const Folder *f, const Entry *entry) {
    Name name = name_of(&entry->key);
    FILE *file = open_stream(f, name.text, O_RDONLY);
    if (!file) return false;

    bool is_sound = read_entry(content, file, entry);
    fclose(file);
    if (!is_sound) unlinkat(f->handle, name.text, 0);  // or it would be read again and again
    return is_sound;
}

// ---- 3. Eviction ------------------------------------------------------------
// The least recently used go first. An entry is of no use without those before it, so it counts as used
// whenever one after it is, and among equals the deepest goes first. So a chain shrinks from its tail.

typedef struct {
    Name name, parent;
    int depth;
    int64_t size;
    double used;  // when, in seconds
} Listed;

typedef ARRAY(Listed) Listing;

static double time_of_use(const struct stat *status) {
    return (double)status->st_mtim.tv_sec + 1e-9 * (double)status->st_mtim.tv_nsec;
}

// An entry whose header cannot be read stands alone.
static void read_place_in_chain(Listed *listed, const Folder *f) {
    FILE *file = open_stream(f, listed->name.text, O_RDONLY);
    if (!file) return;

    Header header;
    if (fread(&header, sizeof header, 1, file) == 1 && header.version == VERSION) {
        listed->parent = name_of(&header.label.parent);
        listed->depth = header.label.depth;
    }
    fclose(file);
}

static bool list_entries(Listing *out, const Folder *f, Error *error) {
    int handle = openat(f->handle, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (handle < 0) return system_fault(error);
    DIR *folder = fdopendir(handle);
    if (!folder) {
        system_fault(error);
        close(handle);
        return false;
    }

    disk_hold_listing(folder);
    for (const struct dirent *item = readdir(folder); item; item = readdir(folder)) {
        struct stat status;
        if (!is_entry_name(item->d_name) || !find_plain_file(&status, f, item->d_name)) continue;
        Listed listed = {.size = status.st_size, .used = time_of_use(&status)};
        memcpy(listed.name.text, item->d_name, sizeof listed.name.text);
        PUSH(out, listed);
    }
    let_go(folder);
    closedir(folder);
    return true;
}

static int by_depth_and_name(const void *a, const void *b) {
    const Listed *x = a;
    const Listed *y = b;
    if (x->depth != y->depth) return x->depth < y->depth ? -1 : 1;
    return strcmp(x->name.text, y->name.text);
}

static int by_turn_to_go(const void *a, const void *b) {
    const Listed *x = a;
    const Listed *y = b;
    if (x->used != y->used) return x->used < y->used ? -1 : 1;
    return by_depth_and_name(b, a);
}

// The listing must be sorted by depth and name.
static void pass_use_to_parent(Listing *all, const Listed *child) {
    if (child->depth <= 0) return;
    const Listed wanted = {.name = child->parent, .depth = child->depth - 1};
    Listed *parent = bsearch(&wanted, all->items, all->count, sizeof wanted, by_depth_and_name);
    if (parent) parent->used = fmax(parent->used, child->used);
}

// The entries that `newcomer` depends on come last, with an infinite time.
static void sort_for_eviction(Listing *all, const Folder *f, const Label *newcomer) {
    for (int i = 0; i < all->count; i++) read_place_in_chain(&all->items[i], f);
    qsort(all->items, all->count, sizeof *all->items, by_depth_and_name);

    const Listed child = {.parent = name_of(&newcomer->parent), .depth = newcomer->depth, .used = INFINITY};
    pass_use_to_parent(all, &child);
    for (int i = all->count - 1; i >= 0; i--) pass_use_to_parent(all, &all->items[i]);
    qsort(all->items, all->count, sizeof *all->items, by_turn_to_go);
}

// Counts the entries' bytes. If `size` more would not fit it evicts, and frees a tenth of the limit besides,
// so that the folder need not be listed for every entry.
static bool count_and_evict(int64_t *total, const Folder *f, const Label *newcomer, int64_t size,
                            Error *error) {
    Listing all = {0};
    if (!list_entries(&all, f, error)) return false;
    *total = 0;
    for (int i = 0; i < all.count; i++) *total += all.items[i].size;

    if (all.count && *total + size > f->limit) {
        sort_for_eviction(&all, f, newcomer);
        const int64_t goal = f->limit - f->limit / 10;
        for (int i = 0; i < all.count && (*total + size > goal); i++) {
            const Listed *oldest = &all.items[i];
            if (isinf(oldest->used)) break;
            if (unlinkat(f->handle, oldest->name.text, 0) == 0) *total -= oldest->size;
        }
    }
    free(all.items);
    return true;
}

// ---- 4. Writing -------------------------------------------------------------

// Gives the ledger's handle, which holds the lock until it is closed; or -1. A process that is suspended may
// keep the lock for ever, so there is an end to the waiting.
static int lock_ledger(const Folder *f, Error *error) {
    int ledger = open_ledger(f, error);
    if (ledger < 0) return -1;

    double deadline = clock_seconds() + 10;
    while (flock(ledger, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK || clock_seconds() > deadline) {
            error_set(error, "%s",
                      errno == EWOULDBLOCK ? "another process keeps it locked" : strerror(errno));
            close(ledger);
            return -1;
        }
        poll(NULL, 0, 1);
    }
    hold_file(ledger);
    return ledger;
}

static bool write_ledger(int ledger, int64_t total, Error *error) {
    return pwrite(ledger, &total, sizeof total, 0) == sizeof total || system_fault(error);
}

static bool write_entry(const Folder *f, const Header *header, const Entry *entry, const void *content,
                        Error *error) {
    unlinkat(f->handle, PARTIAL, 0);
    FILE *file = open_stream(f, PARTIAL, O_WRONLY | O_CREAT | O_EXCL);
    if (!file) return system_fault(error);

    // A full disk may show at any of these calls.
    bool ok =
        fwrite(header, sizeof *header, 1, file) == 1 && fwrite(content, 1, entry->size, file) == entry->size;
    if (fclose(file) != 0) ok = false;
    if (ok && renameat(f->handle, PARTIAL, f->handle, name_of(&entry->key).text) == 0) return true;

    system_fault(error);
    unlinkat(f->handle, PARTIAL, 0);
    return false;
}

// Enters `size` more bytes in the ledger, if there is room for them or it can be made.
static bool book_room(bool *has_room, const Folder *f, int ledger, const Label *newcomer, int64_t size,
                      Error *error) {
    int64_t total;
    bool is_known = pread(ledger, &total, sizeof total, 0) == sizeof total && total >= 0;
    bool must_count = !is_known || total > f->limit - size;
    if (must_count && !count_and_evict(&total, f, newcomer, size, error)) return false;

    *has_room = total + size <= f->limit;
    return write_ledger(ledger, *has_room ? total + size : total, error);
}

static bool is_orphan(const Folder *f, const Label *label) {
    return label->depth > 0 && !folder_holds(f, &label->parent);
}

bool folder_write(const Folder *f, const Entry *entry, const void *content, Error *error) {
    if (is_orphan(f, &entry->label)) return true;  // no look-up would get as far as this one
    const Header header = header_of(entry, content);

    int ledger = lock_ledger(f, error);
    if (ledger < 0) return false;
    bool has_room = false;
    bool ok = book_room(&has_room, f, ledger, &entry->label, entry_file_size(entry->size), error);
    if (ok && has_room) ok = write_entry(f, &header, entry, content, error);
    close_file(ledger);
    return ok;
}

bool folder_trim(const Folder *f, Error *error) {
    int ledger = lock_ledger(f, error);
    if (ledger < 0) return false;
    unlinkat(f->handle, PARTIAL, 0);

    int64_t total;
    bool ok = count_and_evict(&total, f, &(Label){0}, 0, error) && write_ledger(ledger, total, error);
    close_file(ledger);
    return ok;
}
