/* int4_file.c: keeps the result of --quantization int4 in a file, so that the next start need only read it.
 *
 * The file is the result just as it lies in memory. All numbers are little-endian:
 *
 *     | "ponder-int4" and a 0 | version: u32 | source: u64 | checksum: u64 | zeros, up to 64 bytes |
 *     | a set's input_scales: an f32 for each column | its matrices, each padded to 64 bytes | the next
 * set...
 *
 * int4_plan.c gives the sets and their order, and int4_rows.c a matrix's rows. No size or offset is stored,
 * so none can lie. `source` is a hash of all that the result was made from, and `checksum` one of all that
 * follows the header. If anything is amiss the file is simply made again. Its name ends in neither
 * .safetensors nor .gguf, so no tool takes it for a part of the model.
 *
 *   1. Hashes
 *   2. Places
 *   3. Reading and writing */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/account.h"
#include "lib/checksum.h"
#include "lib/tables.h"
#include "lib/watch.h"
#include "load/int4.h"

#define MAGIC "ponder-int4"

enum { VERSION = 2 };         // of the layout and of the recipe
enum { STRETCH = 16 << 20 };  // the bytes between two looks at the progress

typedef struct {
    char magic[sizeof MAGIC];
    uint32_t version;
    uint64_t source, checksum;
    char unused[32];
} Header;

_Static_assert(sizeof(Header) == INT4_HEADER_BYTES, "the plan leaves this much room");

// ---- 1. Hashes --------------------------------------------------------------

static uint64_t hash_number(uint64_t hash, uint64_t number) { return scramble(hash ^ number); }

// Of all that follows the header.
static uint64_t checksum_of(const char *bytes, size_t size) {
    Checksum sum = {0};
    Progress progress = progress_start();
    for (size_t at = sizeof(Header); at < size; at += STRETCH) {
        progress_show(&progress, "ponder: checking the int4 weights, %.0f%%",
                      100 * (double)at / (double)size);
        checksum_add(&sum, bytes + at, MIN(size - at, STRETCH));
    }
    progress_end(&progress);
    return checksum_end(&sum);
}

static uint64_t hash_files(const Checkpoint *c) {
    uint64_t sum = 0;
    FileNames paths = checkpoint_weight_files(c);
    for (int i = 0; i < paths.count; i++) sum += disk_stamp(paths.items[i]);
    file_names_free(&paths);
    return sum;
}

// To read all the weights would take as long as a start should. Their files' times show any change, and where
// some tool has kept a time, a few bytes from the middle of each tensor show another model.
static uint64_t hash_source(const Int4 *q, const Checkpoint *c) {
    Text config = {0};
    json_write(&config, c->config, NULL);
    uint64_t hash = hash_bytes(hash_files(c), text_slice(&config));
    text_free(&config);

    for (int i = 0; i < tensors_count(c->tensors); i++) {
        const Tensor *t = tensors_at(c->tensors, i);
        hash = hash_number(hash_bytes(hash, slice_of(t->name)), t->bytes);
        if (!t->is_float || t->packing) continue;
        hash = hash_bytes(hash, (Slice){.data = t->data + t->bytes / 2, .length = MIN(t->bytes / 2, 256)});
        release_pages(t->data, t->bytes);
    }

    for (int i = 0; i < q->matrices.count; i++) {
        const Int4Matrix *w = &q->matrices.items[i];
        hash = hash_number(hash_bytes(hash, slice_of(w->name)), w->at);
    }
    return hash;
}

// ---- 2. Places --------------------------------------------------------------

Int4File int4_file_places(const char *model) {
    Int4File f = {0};
    const bool is_gguf = !folder_exists(model);
    char *folder = realpath(is_gguf ? disk_path("%s.", disk_parent(model).text).text : model, NULL);
    if (!folder && errno != ENOMEM) return f;
    folder = adopt(folder);
    const Path stem = path_join(folder, is_gguf ? base_name(model) : "model");

    // Hugging Face's cache is for its own tools to write in.
    const bool is_theirs = strstr(folder, "/" HF_CACHE_PREFIX) && strstr(folder, "/snapshots/");
    if (!is_theirs && *stem.text) f.places[0] = disk_path("%s" INT4_ENDING, stem.text);

    // In ours, a model has one file, which is named after its path. So a stale one is replaced, and not left.
    const Path name =
        disk_path(INT4_FOLDER "/%.100s-%016llx" INT4_ENDING, base_name(is_gguf ? stem.text : folder),
                  (unsigned long long)hash_bytes(0, slice_of(stem.text)));
    const char *home = environment_or("HOME", NULL);
    if (*places_chosen().text) f.places[1] = path_join(places_chosen().text, name.text);
    if (home) f.places[2] = disk_path("%s/.cache/ponder/%s", home, name.text);
    if (!strcmp(f.places[1].text, f.places[2].text)) f.places[1].text[0] = 0;
    free(folder);
    return f;
}

Int4File int4_file_find(const Int4 *q, const Checkpoint *c) {
    Int4File f = int4_file_places(c->gguf ? c->config_path.text : c->folder.text);
    f.source = hash_source(q, c);
    return f;
}

// ---- 3. Reading and writing -------------------------------------------------

// Gives NULL, or what is wrong with the file.
static const char *map_saved(Int4 *q, int file, uint64_t source) {
    Header header;
    struct stat status;
    if (pread(file, &header, sizeof header, 0) != sizeof header || fstat(file, &status) != 0)
        return "damaged";
    if (memcmp(header.magic, MAGIC, sizeof MAGIC)) return "damaged";
    if (header.version != VERSION) return "from another version of ponder";
    if (header.source != source) return "from other weights or another config";
    if ((size_t)status.st_size != q->size) return "damaged";

    char *bytes = mmap(NULL, q->size, PROT_READ, MAP_PRIVATE, file, 0);
    if (bytes == MAP_FAILED) return "too large to map";
    if (checksum_of(bytes, q->size) != header.checksum) {
        munmap(bytes, q->size);
        return "damaged";
    }
    release_pages(bytes, q->size);
    hold_mapping(bytes, q->size);
    q->bytes = bytes;
    return NULL;
}

bool int4_file_read(Int4 *q, const Int4File *f) {
    const char *faults[COUNT(f->places)] = {NULL};
    for (size_t i = 0; i < COUNT(f->places); i++) {
        int file = open(f->places[i].text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        if (file < 0) continue;
        hold_file(file);
        faults[i] = map_saved(q, file, f->source);
        if (!faults[i]) watch_file(file, f->places[i].text);
        close_file(file);
        if (!faults[i]) return true;
    }

    for (size_t i = 0; i < COUNT(f->places); i++)
        if (faults[i]) fprintf(stderr, "ponder: %s is %s. Making it again\n", f->places[i].text, faults[i]);
    return false;
}

static bool write_all(int file, const char *bytes, size_t size) {
    Progress progress = progress_start();
    size_t done = 0;
    while (done < size) {
        progress_show(&progress, "ponder: saving the int4 weights, %.0f%%",
                      100 * (double)done / (double)size);
        ssize_t written = write(file, bytes + done, MIN(size - done, STRETCH));
        if (written < 0 && errno == EINTR) continue;
        if (written <= 0) break;
        done += written;
    }
    progress_end(&progress);
    return done == size;
}

static bool is_named(int file, const char *path) {
    struct stat ours, named;
    return !fstat(file, &ours) && !stat(path, &named) && ours.st_dev == named.st_dev &&
           ours.st_ino == named.st_ino;
}

// The file gets its name only when it is whole. Until then it has a second one, which is always the same, so
// that what a killed process left is written over. A lock keeps out a process that is alive.
static bool save(const Int4 *q, const char *path, Error *error) {
    const Path partial = disk_path("%s" DRAFT_ENDING, path);
    int file = open(partial.text, O_WRONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0666);
    if (file < 0) return fail(error, "%s: %s", path, strerror(errno));

    // The holder of the lock may also have finished since the file was opened.
    bool is_locked = flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (is_locked || !is_named(file, partial.text)) {
        fprintf(stderr, "ponder: another process is saving %s\n", path);
        close(file);
        return true;
    }

    bool ok = !ftruncate(file, 0) && write_all(file, q->bytes, q->size) && !rename(partial.text, path);
    if (ok) {
        fprintf(stderr, "ponder: saved it for the next start, as %s\n", path);
    } else {
        error_set(error, "%s: %s", path, strerror(errno));
        unlink(partial.text);
    }
    close(file);
    return ok;
}

void int4_file_write(Int4 *q, const Int4File *f) {
    const Header header = {
        .magic = MAGIC, .version = VERSION, .source = f->source, .checksum = checksum_of(q->bytes, q->size)};
    memcpy(q->bytes, &header, sizeof header);

    Error error = {"HOME is not set"};
    for (size_t i = 0; i < COUNT(f->places); i++) {
        const char *path = f->places[i].text;
        if (*path && disk_make_folders(disk_parent(path).text, &error) && save(q, path, &error)) return;
    }
    load_warning("the int4 weights cannot be saved, so the next start will make them again: %s",
                 error.message);
}
