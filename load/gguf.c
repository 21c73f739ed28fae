/* gguf.c: reads the container of GGUF, the format of llama.cpp.
 *
 * One file holds all of a model. Its numbers are little-endian, and a string is a u64 length and then bytes.
 *
 *   | "GGUF" | u32 version | u64 tensors | u64 keys | the keys | the entries | padding | the tensors |
 *
 *   a key      a string, a u32 type, and a value: a number, a string, or a type, a count and an array
 *   an entry   a tensor's name, a u32 rank, u64 sizes, a u32 type, and its u64 offset among the tensors
 *
 * A large model is cut into shards, each a file of this form. The first has the model's keys.
 *
 * The file is mapped, and nothing in it is trusted: each length is held against the bytes that are left, and
 * the tensors must tile the rest of the file.
 *
 *   1. Names of files
 *   2. Values
 *   3. Keys
 *   4. Tensors
 *   5. Files and shards */
#include "load/gguf.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include "lib/account.h"
#include "lib/watch.h"

enum { HEADER_BYTES = 24, MAX_KEYS = 4096, MAX_TENSORS = 1 << 16, MAX_SHORT_ARRAY = 1024 };

// ---- 1. Names of files ------------------------------------------------------

#define EXTENSION ".gguf"
#define SHARD_FORM "-00000-of-00000"

bool is_gguf_name(const char *name) {
    size_t length = strlen(name);
    return length > strlen(EXTENSION) && !strcasecmp(name + length - strlen(EXTENSION), EXTENSION);
}

Shard shard_of(const char *name) {
    Shard whole = {.number = 1, .count = 1, .stem_length = (int)strlen(name) - (int)strlen(EXTENSION)};
    int stem_length = whole.stem_length - (int)strlen(SHARD_FORM);
    if (stem_length < 1) return whole;

    const char *tail = name + stem_length;
    for (int i = 0; SHARD_FORM[i]; i++) {
        int c = tolower((unsigned char)tail[i]);
        if (SHARD_FORM[i] == '0' ? !isdigit(c) : c != SHARD_FORM[i]) return whole;
    }
    return (Shard){.number = (int)strtol(tail + strlen("-"), NULL, 10),
                   .count = (int)strtol(tail + strlen("-00000-of-"), NULL, 10),
                   .stem_length = stem_length};
}

Path shard_path(const char *any_shard, int number) {
    Path path;
    Shard shard = shard_of(any_shard);
    if (shard.count < 2) {
        snprintf(path.text, sizeof path.text, "%s", any_shard);
    } else {
        const char *rest = any_shard + shard.stem_length + strlen("-00000");
        snprintf(path.text, sizeof path.text, "%.*s-%05d%s", shard.stem_length, any_shard, number, rest);
    }
    return path;
}

// ---- 2. Values --------------------------------------------------------------

enum { U8, I8, U16, I16, U32, I32, FLOAT32, BOOL, STRING, LIST, U64, I64, FLOAT64, N_VALUE_TYPES };
static const uint8_t value_sizes[N_VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

typedef struct {  // past the end it gives zeros, so that fields can be listed without a test after each
    const char *at, *end;
    bool cut;
} Reader;

static Slice take(Reader *r, uint64_t count, size_t size) {
    if (count > (size_t)(r->end - r->at) / size) r->cut = true;
    if (r->cut) return slice_of("");
    Slice bytes = {r->at, count * size};
    r->at += bytes.length;
    return bytes;
}

// Every CPU that ponder runs on is little-endian too.
static uint64_t take_unsigned(Reader *r, size_t size) {
    uint64_t number = 0;
    Slice bytes = take(r, 1, size);
    memcpy(&number, bytes.data, bytes.length);
    return number;
}

static Slice take_string(Reader *r) { return take(r, take_unsigned(r, 8), 1); }

static double take_number(Reader *r, uint32_t type) {
    uint64_t bits = take_unsigned(r, value_sizes[type]);
    if (type == I8) return (int8_t)bits;
    if (type == I16) return (int16_t)bits;
    if (type == I32) return (int32_t)bits;
    if (type == I64) return (double)(int64_t)bits;
    if (type == FLOAT32) return float_from_bits((uint32_t)bits);
    if (type != FLOAT64) return (double)bits;

    double number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

static cJSON *take_scalar(Reader *r, uint32_t type) {
    if (type == STRING) return json_from_bytes(take_string(r));
    double number = take_number(r, type);
    if (type == BOOL) return cJSON_CreateBool(number != 0);
    return isfinite(number) ? cJSON_CreateNumber(number) : cJSON_CreateNull();
}

// Lists were measured when the file was opened, so these two need no end.
Slice gguf_next_string(GgufList *list) {
    uint64_t length = take_unsigned(&(Reader){.at = list->at, .end = list->at + 8}, 8);
    Slice string = {list->at + 8, length};
    list->at = string.data + length;
    list->count--;
    return string;
}

double gguf_next_number(GgufList *list, double otherwise) {
    if (!list->count) return otherwise;
    Reader r = {.at = list->at, .end = list->at + value_sizes[list->type]};
    list->at = r.end;
    list->count--;
    return take_number(&r, list->type);
}

static bool is_printable(Slice text) {
    for (size_t i = 0; i < text.length; i++)
        if (text.data[i] < ' ' || text.data[i] > '~') return false;
    return text.length > 0 && text.length < GGUF_MAX_NAME;
}

const char *gguf_shown(const char *text) { return is_printable(slice_of(text)) ? text : "(unreadable)"; }

static bool fail_cut(Error *error) {
    return fail(error, "it is cut short within its header, or a length there is wrong. Download it again");
}

// Names are shown in messages, so they must be fit to show.
static bool take_name(char *name, Reader *r, Error *error) {
    Slice text = take_string(r);
    if (r->cut) return fail_cut(error);
    if (!is_printable(text)) return fail(error, "its header is damaged: a name is too long, or is not text");
    memcpy(name, text.data, text.length);
    name[text.length] = 0;
    return true;
}

// ---- 3. Keys ----------------------------------------------------------------

static bool read_array(Gguf *g, const char *key, Reader *r, Error *error) {
    uint32_t type = take_unsigned(r, 4);
    uint64_t count = take_unsigned(r, 8);
    if (type >= N_VALUE_TYPES || type == LIST)
        return fail(error, "key %s is an array of the unknown type %u", key, type);
    if (count > INT32_MAX) return fail(error, "key %s claims %llu items", key, (unsigned long long)count);

    // Step over the items.
    const char *first = r->at;
    if (type == STRING) {
        for (uint64_t i = 0; i < count && !r->cut; i++) take_string(r);
    } else {
        take(r, count, value_sizes[type]);
    }
    if (r->cut) return fail_cut(error);

    // A vocabulary stays where it lies. A setting for each layer joins the other settings.
    bool is_short = type != STRING && count <= MAX_SHORT_ARRAY;
    Reader items = {.at = first, .end = r->at};
    cJSON *value = is_short ? cJSON_CreateArray() : cJSON_CreateNull();
    for (uint64_t i = 0; is_short && i < count; i++) cJSON_AddItemToArray(value, take_scalar(&items, type));
    cJSON_AddItemToObject(g->keys, key, value);
    PUSH(&g->arrays, (GgufArray){value->string, {.at = first, .type = type, .count = (int)count}});
    return true;
}

static bool read_key(Gguf *g, Reader *r, Error *error) {
    char key[GGUF_MAX_NAME];
    if (!take_name(key, r, error)) return false;
    if (cJSON_GetObjectItemCaseSensitive(g->keys, key)) return fail(error, "key %s comes twice", key);

    uint32_t type = take_unsigned(r, 4);
    if (type >= N_VALUE_TYPES) return fail(error, "key %s has the unknown type %u", key, type);
    if (type == LIST) return read_array(g, key, r, error);

    cJSON_AddItemToObject(g->keys, key, take_scalar(r, type));
    return !r->cut || fail_cut(error);
}

static bool check_version(Reader *r, Error *error) {
    if (is_lfs_pointer(r->at, r->end - r->at))
        return fail(error, "it is a Git LFS pointer, not the model: run `git lfs pull`");

    // The formats before it began with "ggml", "ggmf" or "ggjt", spelt backwards.
    Slice magic = take(r, 4, 1);
    if (slice_is(magic, "lmgg") || slice_is(magic, "fmgg") || slice_is(magic, "tjgg"))
        return fail(error, "it is in GGML, the format from before GGUF. Get a newer file");
    if (!slice_is(magic, "GGUF")) return fail(error, "it is not a GGUF file");

    // Version 3 is version 2, but may be big-endian.
    uint32_t version = take_unsigned(r, 4);
    if (version == 2 || version == 3) return true;
    if (version && version % 65536 == 0)
        return fail(error, "it is big-endian, and only little-endian files are read");
    return fail(error, "GGUF version %u is not supported. These are: 2, 3", version);
}

static bool read_keys(Gguf *g, Slice file, Error *error) {
    Reader r = {.at = file.data, .end = file.data + file.length};
    if (!check_version(&r, error)) return false;

    uint64_t n_tensors = take_unsigned(&r, 8);
    uint64_t n_keys = take_unsigned(&r, 8);
    if (n_tensors > MAX_TENSORS || n_keys > MAX_KEYS)
        return fail(error, "it claims %llu tensors and %llu keys. The limits are %d and %d",
                    (unsigned long long)n_tensors, (unsigned long long)n_keys, MAX_TENSORS, MAX_KEYS);

    for (uint64_t i = 0; i < n_keys; i++)
        if (!read_key(g, &r, error)) return false;
    g->n_entries = (int)n_tensors;
    g->entries = r.at;
    return true;
}

static GgufList find_array(const Gguf *g, const char *key, bool of_strings) {
    for (int i = 0; i < g->arrays.count; i++) {
        const GgufArray *array = &g->arrays.items[i];
        if (!strcmp(array->key, key) && (array->list.type == STRING) == of_strings) return array->list;
    }
    return (GgufList){0};
}

GgufList gguf_strings(const Gguf *g, const char *key) { return find_array(g, key, true); }
GgufList gguf_numbers(const Gguf *g, const char *key) { return find_array(g, key, false); }

// ---- 4. Tensors -------------------------------------------------------------

static bool refuse_type(const GgufTensor *t, uint32_t id, Error *error) {
    static const char *const narrow[] = {
        [10] = "Q2_K",  [11] = "Q3_K",  [16] = "IQ2_XXS", [17] = "IQ2_XS", [18] = "IQ3_XXS",
        [19] = "IQ1_S", [21] = "IQ3_S", [22] = "IQ2_S",   [29] = "IQ1_M",  [34] = "TQ1_0",
        [35] = "TQ2_0", [41] = "Q1_0",  [42] = "Q2_0"};
    static const char *const others[] = {
        [9] = "Q8_1", [15] = "Q8_K",     [24] = "I8",       [25] = "I16",      [26] = "I32",    [27] = "I64",
        [28] = "F64", [31] = "Q4_0_4_4", [32] = "Q4_0_4_8", [33] = "Q4_0_8_8", [43] = "F8_E4M3"};

    if (id < COUNT(narrow) && narrow[id])
        return fail(error, "tensor %s is %s. " NARROW_ADVICE, t->name, narrow[id]);
    return fail(error, "tensor %s has the type %u (%s), which is not supported", t->name, id,
                id < COUNT(others) && others[id] ? others[id] : "unknown");
}

static bool read_type(GgufTensor *t, uint32_t id, Error *error) {
    enum { ID_F32 = 0, ID_F16 = 1, ID_BF16 = 30 };
    if (id == ID_F32 || id == ID_F16 || id == ID_BF16) {
        t->type = id == ID_F32 ? F32 : id == ID_F16 ? F16 : BF16;
        t->row_bytes = t->sizes[0] * type_size(t->type);
        return true;
    }

    // The others are blocks, which run along each row.
    t->type = PACKED;
    t->blocks = block_type_find((int)id);
    if (!t->blocks) return refuse_type(t, id, error);
    if (t->sizes[0] % t->blocks->weights)
        return fail(error, "tensor %s has rows that are no whole number of %s blocks", t->name,
                    t->blocks->name);
    t->row_bytes = t->sizes[0] / t->blocks->weights * t->blocks->bytes;
    return true;
}

static bool read_entry(GgufTensor *t, Reader *r, Error *error) {
    if (!take_name(t->name, r, error)) return false;
    uint32_t rank = take_unsigned(r, 4);
    if (r->cut) return fail_cut(error);
    if (rank < 1 || rank > GGUF_MAX_RANK) return fail(error, "tensor %s has %u dimensions", t->name, rank);
    t->rank = (int)rank;

    // With these limits the rows fit an int, and the bytes cannot overflow.
    uint64_t rows = 1;
    for (int i = 0; i < GGUF_MAX_RANK; i++) {
        uint64_t size = i < t->rank ? take_unsigned(r, 8) : 1;
        if (r->cut) return fail_cut(error);
        if (i > 0) rows *= size;
        if (size < 1 || size > 1 << 24 || rows > 1 << 28)
            return fail(error, "tensor %s has an impossible shape", t->name);
        t->sizes[i] = (int64_t)size;
    }

    uint32_t id = take_unsigned(r, 4);
    t->offset = take_unsigned(r, 8);
    if (r->cut) return fail_cut(error);
    if (!read_type(t, id, error)) return false;
    t->bytes = rows * t->row_bytes;
    return true;
}

bool gguf_check_entries(const Gguf *g, Error *error) {
    const Slice file = g->mappings.items[0];
    Reader r = {.at = g->entries, .end = file.data + file.length};
    for (int i = 0; i < g->n_entries; i++)
        if (!read_entry(&(GgufTensor){0}, &r, error)) return r.cut;
    return true;
}

static size_t round_up(size_t bytes, size_t alignment) { return CEIL_DIV(bytes, alignment) * alignment; }

// Adds the tensors of one shard, which may be `g` itself.
static bool read_entries(Gguf *g, const Gguf *shard, Error *error) {
    Slice file = shard->mappings.items[0];
    Reader r = {.at = shard->entries, .end = file.data + file.length};
    int first = g->tensors.count;
    if (first + shard->n_entries > MAX_TENSORS) return fail(error, "there are over %d tensors", MAX_TENSORS);
    for (int i = 0; i < shard->n_entries; i++) {
        GgufTensor t = {0};
        if (!read_entry(&t, &r, error)) return false;
        PUSH(&g->tensors, t);
    }

    double given = json_number(shard->keys, "general.alignment", 32);
    size_t alignment = given >= 1 && given <= 1 << 30 ? (size_t)given : 0;
    if (!alignment || alignment & (alignment - 1)) return fail(error, "general.alignment is no power of two");

    // Each tensor begins where the one before it ends, but for padding. So a size that lies is found out.
    size_t start = round_up(r.at - file.data, alignment);
    size_t next = 0;
    for (int i = first; i < g->tensors.count; i++) {
        GgufTensor *t = &g->tensors.items[i];
        if (t->offset != next)
            return fail(error, "a gap or an overlap comes before tensor %s: a size is wrong", t->name);
        if (start + next + t->bytes > file.length)
            return fail(error, "it is cut short: tensor %s ends %zu bytes past its end. Download it again",
                        t->name, start + next + t->bytes - file.length);
        t->data = file.data + start + next;
        next += round_up(t->bytes, alignment);
    }
    if (start + next < file.length) return fail(error, "bytes follow the last tensor: a size is wrong");
    return true;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const GgufTensor *)a)->name, ((const GgufTensor *)b)->name);
}

const GgufTensor *gguf_tensor(const Gguf *g, const char *format, ...) {
    GgufTensor wanted;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(wanted.name, sizeof wanted.name, format, arguments);
    va_end(arguments);
    return bsearch(&wanted, g->tensors.items, g->tensors.count, sizeof wanted, by_name);
}

// ---- 5. Files and shards ----------------------------------------------------

static bool map_file(Gguf *g, bool is_whole, Error *error) {
    int file = open(g->path.text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);  // opening a named pipe must not wait
    if (file < 0) return fail(error, "cannot open it: %s", strerror(errno));
    hold_file(file);

    struct stat status;
    bool fit = fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_size >= HEADER_BYTES;
    void *data = fit ? mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
    int fault = errno;
    if (data != MAP_FAILED) hold_mapping(data, status.st_size);
    if (data != MAP_FAILED && is_whole) watch_file(file, g->path.text);  // a part will grow
    close_file(file);

    if (!fit) return fail(error, "it is cut short, or no regular file");
    if (data == MAP_FAILED) return fail(error, "cannot map it: %s", strerror(fault));
    PUSH(&g->mappings, (Slice){.data = data, .length = status.st_size});
    return true;
}

// Its keys must agree with its name about its place among the shards. A file that was merged from shards
// has a count of 0.
static bool check_place(const Gguf *g, Error *error) {
    Shard named = shard_of(g->path.text);
    double number = json_number(g->keys, "split.no", 0) + 1;
    double count = fmax(json_number(g->keys, "split.count", 1), 1);
    if (number == named.number && count == named.count) return true;
    return fail(error, "it is shard %g of %g, and must be named so, as in NAME-%05g-of-%05g" EXTENSION,
                number, count, number, count);
}

static Gguf *open_shard(const char *any_shard, int number, Error *error) {
    Gguf *g = allocate(1, sizeof *g);
    g->path = shard_path(any_shard, number);
    g->keys = cJSON_CreateObject();

    int count = shard_of(any_shard).count;
    bool ok = count < 2 || file_exists(g->path.text);
    if (!ok) error_set(error, "shard %d of %d is missing", number, count);
    if (ok) ok = map_file(g, true, error);
    if (ok) ok = read_keys(g, g->mappings.items[0], error);
    if (ok) ok = check_place(g, error);
    if (ok) return g;

    error_set(error, "%s: %s", g->path.text, error->message);
    gguf_close(g);
    return NULL;
}

Gguf *gguf_open(const char *path, Error *error) { return open_shard(path, 1, error); }

Gguf *gguf_open_part(const char *path) {
    Gguf *g = allocate(1, sizeof *g);
    snprintf(g->path.text, sizeof g->path.text, "%s", path);
    g->keys = cJSON_CreateObject();
    if (map_file(g, false, &(Error){0}) && read_keys(g, g->mappings.items[0], &(Error){0})) return g;

    gguf_close(g);
    return NULL;
}

static bool add_shard(Gguf *g, int number, Error *error) {
    Gguf *shard = open_shard(g->path.text, number, error);
    if (!shard) return false;
    bool ok = read_entries(g, shard, error);
    if (!ok) error_set(error, "%s: %s", shard->path.text, error->message);

    // Only its mapping is kept.
    PUSH(&g->mappings, shard->mappings.items[0]);
    shard->mappings.count = 0;
    gguf_close(shard);
    return ok;
}

bool gguf_read_tensors(Gguf *g, Error *error) {
    const char *path = g->path.text;
    if (!read_entries(g, g, error)) return fail(error, "%s: %s", path, error->message);
    for (int number = 2; number <= shard_of(path).count; number++)
        if (!add_shard(g, number, error)) return false;

    int count = g->tensors.count;
    if (!count) return fail(error, "%s holds no tensors", path);
    if (json_number(g->keys, "split.tensors.count", count) != count)
        return fail(error, "%s: split.tensors.count is not the %d that the shards hold", path, count);

    GgufTensor *tensors = g->tensors.items;
    qsort(tensors, count, sizeof *tensors, by_name);
    for (int i = 1; i < count; i++)
        if (!by_name(&tensors[i - 1], &tensors[i]))
            return fail(error, "%s: tensor %s is stored twice", path, tensors[i].name);
    return true;
}

void *gguf_allocate(Gguf *g, size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    hold_mapping(memory, bytes);
    PUSH(&g->mappings, (Slice){.data = memory, .length = bytes});
    return memory;
}

void gguf_close(Gguf *g) {
    if (!g) return;
    for (int i = 0; i < g->mappings.count; i++)
        close_mapping(g->mappings.items[i].data, g->mappings.items[i].length);
    for (int i = 0; i < g->owned.count; i++) free(g->owned.items[i]);
    free(g->mappings.items);
    free((void *)g->owned.items);
    free(g->tensors.items);
    free(g->arrays.items);
    cJSON_Delete(g->keys);
    free(g);
}
