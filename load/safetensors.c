/* safetensors.c: maps a checkpoint's tensors into memory, and finds them by name.
 *
 * A safetensors file is a length, that many bytes of JSON, and then the tensors, end to end:
 *
 *   | N: 8 bytes | the header: N bytes of JSON | tensor a | tensor b     | tensor c |
 *                                              0          12             36
 *
 *   {"b": {"dtype": "F32", "shape": [2, 3], "data_offsets": [12, 36]}, ...}
 *
 * Nothing is copied: a Tensor points into the mapped file, and the system reads each page when it is first
 * touched. Nothing in the header is trusted: the ranges must tile the data exactly. A large model has several
 * such files, its shards, and an index that names them.
 *
 *   1. One tensor
 *   2. One file
 *   3. All the files */
#include "load/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/account.h"
#include "lib/json.h"
#include "lib/watch.h"
#include "load/files.h"
#include "load/names.h"

enum { LENGTH_BYTES = 8, MAX_HEADER = 100000000, MAX_SHARDS = 4096 };

struct Tensors {
    ARRAY(Slice) files;     // as mapped
    ARRAY(Tensor) tensors;  // sorted by name once all are read
    ARRAY(Slice) narrowed;  // the float32 copies of float64 tensors
    bool is_read_once;      // so it does not matter if the file changes later
};

// ---- 1. One tensor ----------------------------------------------------------

// A type that ponder cannot compute with is no error here, since nobody may ask for that tensor.
static void read_type(Tensor *t, const char *dtype) {
    static const char *const dtypes[] = {[F32] = "F32", [F16] = "F16", [BF16] = "BF16", [FP8] = "F8_E4M3"};
    snprintf(t->dtype, sizeof t->dtype, "%s", dtype);

    for (size_t i = 0; i < COUNT(dtypes); i++) {
        if (strcmp(t->dtype, dtypes[i]) != 0) continue;
        t->is_float = true;
        t->type = (Type)i;
    }
}

static bool read_shape(Tensor *t, const cJSON *shape) {
    if (!cJSON_IsArray(shape)) return false;

    t->count = 1;
    for (const cJSON *item = shape->child; item; item = item->next) {
        int64_t size;
        if (t->n_dimensions == MAX_DIMENSIONS) return false;
        if (!json_integer(&size, item) || size < 0) return false;
        t->shape[t->n_dimensions++] = size;

        // Below 2^60 elements, the number of bytes cannot overflow either.
        bool overflowed = __builtin_mul_overflow(t->count, size, &t->count);
        if (overflowed || t->count >> 60) return false;
    }
    return true;
}

static bool read_range(int64_t *begin, int64_t *end, const cJSON *range) {
    if (!json_integer(begin, cJSON_GetArrayItem(range, 0))) return false;
    if (!json_integer(end, cJSON_GetArrayItem(range, 1))) return false;
    return 0 <= *begin && *begin <= *end;
}

// `entry` is a member of the header, and `data` is all that follows the header.
static bool read_tensor(Tensor *t, const cJSON *entry, Slice data, Error *error) {
    const char *name = entry->string;
    read_type(t, json_string(entry, "dtype", "(none)"));

    int64_t begin, end;
    bool ok = read_shape(t, json_get(entry, "shape"));
    if (ok) ok = read_range(&begin, &end, json_get(entry, "data_offsets"));
    if (!ok) return fail(error, "tensor %s has a bad shape or range", name);

    // Its bytes must lie within the file, and be as many as its shape implies.
    if ((size_t)end > data.length)
        return fail(error, "it is cut short: tensor %s ends %zu bytes past its end. Download it again", name,
                    (size_t)(end - data.length));
    t->data = data.data + begin;
    t->bytes = end - begin;
    if (t->is_float && t->bytes != t->count * type_size(t->type))
        return fail(error, "tensor %s has %zu bytes, which does not fit its shape", name, t->bytes);

    t->name = usual_tensor_name(name);
    return true;
}

// Nothing computes in float64, so such a tensor alone is copied.
static bool narrow_to_f32(Tensors *c, Tensor *t, Error *error) {
    if (strcmp(t->dtype, "F64") || t->bytes != t->count * sizeof(double)) return true;

    // A shared mapping keeps its content after release_pages, as a file does.
    size_t room = (t->count + 1) * sizeof(float);
    float *values = mmap(NULL, room, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (values == MAP_FAILED) return fail(error, "out of memory: cannot make a float32 copy of %s", t->name);
    hold_mapping(values, room);
    PUSH(&c->narrowed, (Slice){.data = (char *)values, .length = room});

    for (size_t i = 0; i < t->count; i++) {
        double value;
        memcpy(&value, t->data + i * sizeof value, sizeof value);
        values[i] = (float)value;
    }
    release_pages(t->data, t->bytes);

    read_type(t, "F32");
    t->data = (const char *)values;
    t->bytes = t->count * sizeof *values;
    return true;
}

// ---- 2. One file ------------------------------------------------------------

// An empty tensor comes before one that begins at the same byte.
static int by_place(const void *a, const void *b) {
    const Tensor *x = a;
    const Tensor *y = b;
    if (x->data != y->data) return x->data < y->data ? -1 : 1;
    if ((x->bytes == 0) == (y->bytes == 0)) return 0;
    return x->bytes == 0 ? -1 : 1;
}

// Of this file's tensors, which are those from `first` on, each must begin where the one before it ends.
static bool check_tiling(Tensors *c, int first, Slice data, Error *error) {
    int count = c->tensors.count - first;
    if (count) qsort(c->tensors.items + first, count, sizeof(Tensor), by_place);

    const char *next = data.data;
    for (int i = first; i < c->tensors.count; i++) {
        const Tensor *t = &c->tensors.items[i];
        if (t->data != next) return fail(error, "a gap or an overlap comes before %s", t->name);
        next += t->bytes;
    }

    if (next != data.data + data.length) return fail(error, "bytes follow the last tensor");
    return true;
}

static bool read_tensors(Tensors *c, const cJSON *header, Slice data, Error *error) {
    if (!cJSON_IsObject(header)) return fail(error, "its header is not a JSON object");

    int first = c->tensors.count;
    for (const cJSON *entry = header->child; entry; entry = entry->next) {
        if (!strcmp(entry->string, "__metadata__")) continue;
        Tensor t = {0};
        if (!read_tensor(&t, entry, data, error)) return false;

        // As in transformers, a later shard overrides an earlier one. A tensor that needed no renaming
        // overrides any that did.
        t.precedence = c->files.count + (strcmp(t.name, entry->string) ? 0 : MAX_SHARDS);
        PUSH(&c->tensors, t);
    }
    if (!check_tiling(c, first, data, error)) return false;

    for (int i = first; i < c->tensors.count; i++)
        if (!narrow_to_f32(c, &c->tensors.items[i], error)) return false;
    return true;
}

static bool read_header(Tensors *c, Slice file, Error *error) {
    if (is_lfs_pointer(file.data, file.length))
        return fail(error, "it is a Git LFS pointer, not the weights: run `git lfs pull`");

    // The length is little-endian, as is every CPU that ponder runs on.
    uint64_t length;
    memcpy(&length, file.data, LENGTH_BYTES);
    if (length > MAX_HEADER) return fail(error, "it is not a safetensors file");
    if (length > file.length - LENGTH_BYTES)
        return fail(error, "it is cut short within its header. Download it again");

    cJSON *header = json_parse(file.data + LENGTH_BYTES, length, error);
    if (!header) return false;

    size_t data_start = LENGTH_BYTES + length;
    Slice data = {.data = file.data + data_start, .length = file.length - data_start};
    bool ok = read_tensors(c, header, data, error);
    cJSON_Delete(header);
    return ok;
}

static bool map_file(Slice *out, int file, const char *path, Error *error) {
    struct stat status;
    if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size < LENGTH_BYTES)
        return fail(error, "cannot map %s: it is cut short, or no regular file", path);

    void *data = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (data == MAP_FAILED) return fail(error, "cannot map %s: %s", path, strerror(errno));
    hold_mapping(data, status.st_size);
    *out = (Slice){.data = data, .length = status.st_size};
    return true;
}

static bool open_file(Tensors *c, const char *folder, const char *name, Error *error) {
    Path path = path_join(folder, name);
    int file = open(path.text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);  // opening a named pipe must not wait
    if (file < 0) return fail(error, "cannot open %s: %s", path.text, strerror(errno));

    // The mapping outlives the descriptor.
    hold_file(file);
    Slice whole;
    bool mapped = map_file(&whole, file, path.text, error);
    if (mapped && !c->is_read_once) watch_file(file, path.text);
    close_file(file);
    if (!mapped) return false;
    PUSH(&c->files, whole);

    if (!read_header(c, whole, error)) return fail(error, "%s: %s", path.text, error->message);
    return true;
}

// ---- 3. All the files -------------------------------------------------------

static bool is_within_folder(const char *name) { return name[0] && name[0] != '/' && !strstr(name, ".."); }

static int by_text(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

// The map gives each tensor's shard, so it names each shard many times. Only those names are trusted: each
// shard's own header says what is in it.
static bool open_shards(Tensors *c, const char *folder, const cJSON *weight_map, Error *error) {
    if (!cJSON_IsObject(weight_map) || !weight_map->child)
        return fail(error, WEIGHTS_INDEX_FILE " has no weight_map");

    ARRAY(const char *) names = {0};
    for (const cJSON *entry = weight_map->child; entry; entry = entry->next)
        PUSH(&names, cJSON_IsString(entry) ? entry->valuestring : "");
    qsort((void *)names.items, names.count, sizeof *names.items, by_text);

    bool ok = true;
    for (int i = 0; ok && i < names.count; i++) {
        const char *name = names.items[i];
        if (i > 0 && !strcmp(name, names.items[i - 1])) continue;

        if (!is_within_folder(name)) {
            ok = fail(error, WEIGHTS_INDEX_FILE " names \"%s\", which is not within the folder", name);
        } else if (c->files.count == MAX_SHARDS) {
            ok = fail(error, "the checkpoint has more than %d files", MAX_SHARDS);
        } else {
            ok = open_file(c, folder, name, error);
        }
    }
    free((void *)names.items);
    return ok;
}

static bool open_files(Tensors *c, const char *folder, const char *file, Error *error) {
    if (!file && folder_has(folder, WEIGHTS_FILE)) file = WEIGHTS_FILE;
    if (!file && folder_has(folder, WEIGHTS_INDEX_FILE)) file = WEIGHTS_INDEX_FILE;
    if (!file) {
        if (explain_lack(folder, WEIGHTS_FILE, error)) return false;
        return fail(error, "%s has neither " WEIGHTS_FILE " nor " WEIGHTS_INDEX_FILE, folder);
    }
    if (!is_within_folder(file)) return fail(error, "the weights \"%s\" are not within the folder", file);
    if (!strstr(file, ".index.json")) return open_file(c, folder, file, error);

    cJSON *index = settings_load(folder, file, error);
    if (!index) return false;
    bool ok = open_shards(c, folder, json_get(index, "weight_map"), error);
    cJSON_Delete(index);
    return ok;
}

static int by_name(const void *a, const void *b) {
    const Tensor *x = a;
    const Tensor *y = b;
    return strcmp(x->name, y->name);
}

static int by_name_and_precedence(const void *a, const void *b) {
    const Tensor *x = a;
    const Tensor *y = b;
    int order = by_name(x, y);
    return order ? order : y->precedence - x->precedence;
}

bool tensors_sort(Tensors *c, const char *folder, Error *error) {
    Tensor *tensors = c->tensors.items;
    if (!c->tensors.count) return fail(error, "%s holds no tensors", folder);
    qsort(tensors, c->tensors.count, sizeof(Tensor), by_name_and_precedence);

    // Two of one name are now neighbours. If they came from one file, nothing says which is meant.
    for (int i = 1; i < c->tensors.count; i++)
        if (by_name_and_precedence(&tensors[i - 1], &tensors[i]) == 0)
            return fail(error, "tensor %s is stored twice", tensors[i].name);

    // Otherwise the first is kept.
    int n_kept = 1;
    for (int i = 1; i < c->tensors.count; i++) {
        if (by_name(&tensors[n_kept - 1], &tensors[i])) {
            tensors[n_kept++] = tensors[i];
        } else {
            free(tensors[i].name);
        }
    }
    if (n_kept < c->tensors.count)
        load_warning("%s has spare copies of tensors, %d in all. Using those in the last shard that has them",
                     folder, c->tensors.count - n_kept);
    c->tensors.count = n_kept;
    return true;
}

Tensors *tensors_new(void) { return allocate(1, sizeof(Tensors)); }
void tensors_add(Tensors *c, Tensor t) { PUSH(&c->tensors, t); }

Tensors *tensors_open(const char *folder, const char *file, Error *error) {
    Tensors *c = tensors_new();
    bool ok = open_files(c, folder, file, error);
    if (ok) ok = tensors_sort(c, folder, error);
    if (ok) return c;

    tensors_close(c);
    return NULL;
}

Tensors *tensors_open_file(const char *path, Error *error) {
    // A name alone is in the current folder.
    const char *name = base_name(path);
    Path folder = {"."};
    if (name > path) snprintf(folder.text, sizeof folder.text, "%.*s", (int)MAX(name - path - 1, 1), path);

    Tensors *c = tensors_new();
    c->is_read_once = true;
    if (open_file(c, folder.text, name, error) && tensors_sort(c, path, error)) return c;
    tensors_close(c);
    return NULL;
}

const Tensor *tensors_find(const Tensors *c, const char *name) {
    Tensor wanted = {.name = (char *)name};
    return bsearch(&wanted, c->tensors.items, c->tensors.count, sizeof(Tensor), by_name);
}

int tensors_count(const Tensors *c) { return c->tensors.count; }
const Tensor *tensors_at(const Tensors *c, int index) { return &c->tensors.items[index]; }

bool tensors_have_packed(const Tensors *c) {
    for (int i = 0; c && i < c->tensors.count; i++)
        if (c->tensors.items[i].packing) return true;
    return false;
}

void release_pages(const void *data, size_t bytes) {
    size_t page = sysconf(_SC_PAGESIZE);
    size_t skip = -(uintptr_t)data % page;
    if (bytes > skip) madvise((char *)data + skip, (bytes - skip) / page * page, MADV_DONTNEED);
}

void tensors_close(Tensors *c) {
    if (!c) return;
    for (int i = 0; i < c->files.count; i++) close_mapping(c->files.items[i].data, c->files.items[i].length);
    for (int i = 0; i < c->tensors.count; i++) free(c->tensors.items[i].name);
    for (int i = 0; i < c->narrowed.count; i++)
        close_mapping(c->narrowed.items[i].data, c->narrowed.items[i].length);
    free(c->narrowed.items);
    free(c->files.items);
    free(c->tensors.items);
    free(c);
}
