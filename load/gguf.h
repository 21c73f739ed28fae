/* gguf.h: a GGUF file, or the shards of one, as keys and tensors. What they mean is for gguf_model.h. */
#ifndef PONDER_GGUF_H
#define PONDER_GGUF_H

#include "lib/json.h"
#include "load/blocks.h"

enum { GGUF_MAX_NAME = 128, GGUF_MAX_RANK = 4 };

#define NARROW_ADVICE "Types of 1 to 3 bits are not supported: take Q4_K_M, or another file of 4 bits or more"

typedef struct {     // an array, left in the file. A copy of it is a cursor
    const char *at;  // the next item
    uint32_t type;   // of the items
    int count;       // of those that are left
} GgufList;

typedef struct {
    char name[GGUF_MAX_NAME];
    int rank;
    int64_t sizes[GGUF_MAX_RANK];  // columns first, and 1 past the rank
    Type type;                     // F32, F16, BF16 or PACKED
    const BlockType *blocks;       // if PACKED
    uint64_t offset;               // as the file gives it
    size_t row_bytes, bytes;
    const char *data;
} GgufTensor;

typedef struct {
    const char *key;
    GgufList list;
} GgufArray;

typedef struct Gguf {
    Path path;    // of the first shard, which has the keys
    cJSON *keys;  // each with its value. Only short arrays of numbers are here
    ARRAY(GgufArray) arrays;

    ARRAY(GgufTensor) tensors;  // from gguf_read_tensors, sorted by name
    const char *entries;        // where the first shard lists its tensors
    int n_entries;
    ARRAY(Slice) mappings;  // the shards, and then the memory of gguf_allocate
    ARRAY(void *) owned;    // to be freed with it
} Gguf;

// `path` may be that of any shard. This reads the keys alone, which are enough to tokenize.
Gguf *gguf_open(const char *path, Error *error);
bool gguf_read_tensors(Gguf *g, Error *error);  // opens the other shards too
void gguf_close(Gguf *g);

// For the start of a file that is still arriving. It is NULL unless all the keys can be read.
Gguf *gguf_open_part(const char *path);
bool gguf_check_entries(const Gguf *g, Error *error);  // those that are there, without their tensors

PRINTF_LIKE(2) const GgufTensor *gguf_tensor(const Gguf *g, const char *format, ...);  // by name; or NULL
void *gguf_allocate(Gguf *g, size_t bytes);  // or NULL. Like a file, it outlasts release_pages

GgufList gguf_strings(const Gguf *g, const char *key);  // empty if there is no such array
GgufList gguf_numbers(const Gguf *g, const char *key);
Slice gguf_next_string(GgufList *list);                     // the list must not be empty
double gguf_next_number(GgufList *list, double otherwise);  // this one may be

// A text from the file, as a message may show it.
const char *gguf_shown(const char *text);

// ---- Names of files ----

typedef struct {  // NAME-00002-of-00003.gguf. A file that is not named so is shard 1 of 1
    int number, count;
    int stem_length;  // of NAME, with any folders before it
} Shard;

bool is_gguf_name(const char *name);  // in any letter case
Shard shard_of(const char *name);
Path shard_path(const char *any_shard, int number);

#endif
