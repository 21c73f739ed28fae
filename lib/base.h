/* base.h: what C lacks and every file needs: errors, memory, growing text and arrays, files, a clock. */
#ifndef PONDER_BASE_H
#define PONDER_BASE_H

#include <stdlib.h>

#include "types.h"

#ifdef __cplusplus
extern "C" {
#endif

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))

#ifdef __cplusplus
#define fail(...) (error_set(__VA_ARGS__), false)  // types.h has it only for C
#endif

// ---- Memory. None of these gives NULL: with none to be had, the work at hand is cut short (account.c) ----

__attribute__((returns_nonnull)) void *allocate(size_t count, size_t size);  // zeroed
__attribute__((returns_nonnull)) void *reallocate(void *memory, size_t count, size_t size);
__attribute__((returns_nonnull)) void *duplicate(const void *memory, size_t bytes);
__attribute__((returns_nonnull)) char *copy_string(const char *string);
__attribute__((noreturn)) void out_of_memory(void);  // cuts it short, as they do

// A block may belong to an account, which must hear when it is freed. It takes any block from malloc.
void deallocate(void *memory);
#ifndef __cplusplus
#define free(memory) deallocate(memory)
#endif

// A growing array starts as {0}. Free its items. Its room doubles, so a PUSH costs little on average, but may
// move the items. After RESERVE, so many can be pushed with no allocation.
//
//   ARRAY(int) primes = {0};
//   PUSH(&primes, 2);
#define ARRAY(Item)      \
    struct {             \
        Item *items;     \
        int count, room; \
    }
#define RESERVE(array, new_room)                                                       \
    do {                                                                               \
        (array)->items = reallocate((array)->items, new_room, sizeof *(array)->items); \
        (array)->room = (new_room);                                                    \
    } while (0)
#define PUSH(array, ...)                                          \
    do {                                                          \
        if (!(array)->items || (array)->count == (array)->room) { \
            RESERVE(array, 2 * (array)->room + 16);               \
        }                                                         \
        (array)->items[(array)->count] = __VA_ARGS__;             \
        (array)->count++;                                         \
    } while (0)

void sort_numbers(uint64_t *numbers, int count);  // the lowest first

// ---- Text ----

typedef struct {  // bytes that grow. It starts as {0}; after any text_ call a NUL follows them
    char *data;
    size_t length, room;  // bytes in use, and allocated
} Text;

// A text in the caller's own buffer, for when nothing may be allocated. It must never fill, nor be freed.
static inline Text text_in(char *buffer, size_t room) {
    Text text = {buffer, 0, room};
    buffer[0] = 0;
    return text;
}

bool slice_is(Slice slice, const char *string);
bool starts_with(const char *string, const char *prefix);
bool has_suffix(const char *string, const char *suffix);
Slice without_byte_order_mark(Slice text);  // U+FEFF, with which some editors begin a file

// These append.
void text_add(Text *text, const void *bytes, size_t length);
void text_put(Text *text, const char *string);
void text_put_char(Text *text, char c);
void text_put_int(Text *text, int64_t number);
void text_put_utf8(Text *text, uint32_t code_point);
PRINTF_LIKE(2) void text_printf(Text *text, const char *format, ...);

void text_truncate(Text *text, size_t length);  // to at most this length
Slice text_slice(const Text *text);             // never a NULL pointer
void text_free(Text *text);

// The length of the well-formed character at `bytes`, or 0 if there is none.
int utf8_length(const char *bytes, size_t available);
size_t utf8_valid_prefix(const char *bytes, size_t length);  // bytes before the first fault
size_t utf8_count(const char *bytes, size_t length);         // characters

// ---- Files, the environment, time and chance ----

#ifdef __APPLE__  // it has its own names for two of POSIX's times of a file
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

typedef struct {
    char text[4096];
} Path;

Path path_join(const char *folder, const char *name);  // a path too long for the system is left empty
bool file_exists(const char *path);                    // of any kind
bool folder_exists(const char *path);
// Appends a regular file of up to `limit` bytes, less any byte-order mark. A Git LFS pointer is an error.
bool file_read(Text *out, const char *path, size_t limit, Error *error);
// A clone made without Git LFS (Large File Storage) holds a few lines of text in place of each large file.
bool is_lfs_pointer(const char *bytes, size_t length);

// Whether the other end has closed a socket, even behind bytes that are yet to be read. It does not wait.
bool has_hung_up(int socket);
// SIGINT or SIGTERM will end the process, even if it is a container's first. A handler may call this.
void end_at_next_signal(void);

const char *environment_or(const char *name, const char *otherwise);  // an empty variable counts as unset

double clock_seconds(void);  // monotonic

// A 64-bit mix (the finish of SplitMix64): neighbouring inputs give unrelated outputs.
static inline uint64_t scramble(uint64_t x) {
    x += 0x9e3779b97f4a7c15u;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
    return x ^ (x >> 31);
}

uint64_t fresh_seed(void);  // different at each call and in each process

#ifdef __cplusplus
}
#endif
#endif
