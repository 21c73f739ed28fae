/* base.c: what C lacks and every file needs. base.h describes each call.
 *
 * Two rules keep the callers short. A call that can fail returns false or NULL and leaves one sentence in an
 * Error, to which each caller may add its context. And no caller sees an allocation fail: account.c
 * ends the whole piece of work instead.
 *
 *   1. Errors
 *   2. Memory
 *   3. Text
 *   4. UTF-8
 *   5. Files, the environment, time and chance */
#include "base.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "account.h"

// ---- 1. Errors --------------------------------------------------------------

void error_set(Error *error, const char *format, ...) {
    // The message is made apart, since the old one may be among the arguments.
    Error fresh;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    va_end(arguments);
    *error = fresh;
}

// ---- 2. Memory --------------------------------------------------------------

void *duplicate(const void *memory, size_t bytes) {
    void *copy = reallocate(NULL, bytes, 1);
    if (bytes) memcpy(copy, memory, bytes);
    return copy;
}

char *copy_string(const char *string) { return duplicate(string, strlen(string) + 1); }

static int ascending(const void *a, const void *b) {
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    if (x == y) return 0;
    return x < y ? -1 : 1;
}

void sort_numbers(uint64_t *numbers, int count) {
    if (count > 1) qsort(numbers, count, sizeof *numbers, ascending);
}

// ---- 3. Text ----------------------------------------------------------------

bool slice_is(Slice slice, const char *string) {
    return slice.length == strlen(string) && (!slice.length || !memcmp(slice.data, string, slice.length));
}

bool starts_with(const char *string, const char *prefix) { return !strncmp(string, prefix, strlen(prefix)); }

bool has_suffix(const char *string, const char *suffix) {
    size_t length = strlen(string);
    return length >= strlen(suffix) && !strcmp(string + length - strlen(suffix), suffix);
}

Slice without_byte_order_mark(Slice text) {
    bool has_mark = text.length >= 3 && !memcmp(text.data, "\xef\xbb\xbf", 3);
    return has_mark ? (Slice){text.data + 3, text.length - 3} : text;
}

// Lengthens the text, and returns where the new bytes go.
static char *text_extend(Text *text, size_t length) {
    if (!text->data || text->length + length >= text->room) {
        size_t room = MAX(2 * text->room, text->length + length + 64);
        text->data = reallocate(text->data, room, 1);
        text->room = room;
    }

    char *end = text->data + text->length;
    text->length += length;
    end[length] = 0;
    return end;
}

void text_add(Text *text, const void *bytes, size_t length) {
    char *end = text_extend(text, length);
    if (length) memcpy(end, bytes, length);
}

void text_put(Text *text, const char *string) { text_add(text, string, strlen(string)); }

void text_put_char(Text *text, char c) {
    char *end = text_extend(text, 1);
    *end = c;
}

// As text_printf with %lld, but several times faster.
void text_put_int(Text *text, int64_t number) {
    char digits[20];  // enough for -2^63
    size_t first = sizeof digits;

    // Division gives the last digit first, so the buffer is filled from its end.
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
    do {
        digits[--first] = (char)('0' + rest % 10);
        rest /= 10;
    } while (rest);
    if (number < 0) digits[--first] = '-';

    text_add(text, digits + first, sizeof digits - first);
}

void text_printf(Text *text, const char *format, ...) {
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);

    // The first pass only measures.
    int length = vsnprintf(NULL, 0, format, arguments);
    if (length >= 0) {
        char *end = text_extend(text, length);
        vsnprintf(end, length + 1, format, again);
    }

    va_end(again);
    va_end(arguments);
}

void text_truncate(Text *text, size_t length) {
    text->length = MIN(length, text->length);
    text_extend(text, 0);  // for the NUL
}

Slice text_slice(const Text *text) {
    return (Slice){.data = text->data ? text->data : "", .length = text->length};
}

void text_free(Text *text) {
    free(text->data);
    *text = (Text){0};
}

// ---- 4. UTF-8 ---------------------------------------------------------------
// A character's first byte tells its length. Each of the others, its continuation bytes, holds six bits.
//
//   below U+0080    0xxxxxxx
//   below U+0800    110xxxxx 10xxxxxx
//   below U+10000   1110xxxx 10xxxxxx 10xxxxxx
//   to U+10FFFF     11110xxx 10xxxxxx 10xxxxxx 10xxxxxx

static bool is_continuation(uint8_t byte) { return (byte & 0xc0) == 0x80; }

void text_put_utf8(Text *text, uint32_t code_point) {
    static const uint8_t first_marks[] = {0x00, 0xc0, 0xe0, 0xf0};
    int continuations = 0;
    if (code_point >= 0x80) continuations = 1;
    if (code_point >= 0x800) continuations = 2;
    if (code_point >= 0x10000) continuations = 3;

    // The highest bits go first.
    int shift = 6 * continuations;
    text_put_char(text, (char)(first_marks[continuations] | (code_point >> shift)));
    for (shift -= 6; shift >= 0; shift -= 6)
        text_put_char(text, (char)(0x80 | ((code_point >> shift) & 0x3f)));
}

int utf8_length(const char *bytes, size_t available) {
    const uint8_t *b = (const uint8_t *)bytes;
    if (!available) return 0;
    if (b[0] < 0x80) return 1;

    // The first byte gives the length.
    if (b[0] < 0xc2 || b[0] > 0xf4) return 0;
    size_t length = 2;
    if (b[0] >= 0xe0) length = 3;
    if (b[0] >= 0xf0) length = 4;
    if (length > available) return 0;

    for (size_t i = 1; i < length; i++)
        if (!is_continuation(b[i])) return 0;

    // Some sequences fit the pattern and are still forbidden. The second byte tells which.
    switch (b[0]) {
    case 0xe0: return b[1] < 0xa0 ? 0 : 3;  // two bytes would have done
    case 0xed: return b[1] > 0x9f ? 0 : 3;  // a surrogate, which only UTF-16 may use
    case 0xf0: return b[1] < 0x90 ? 0 : 4;  // three bytes would have done
    case 0xf4: return b[1] > 0x8f ? 0 : 4;  // past U+10FFFF
    default: return (int)length;
    }
}

size_t utf8_valid_prefix(const char *bytes, size_t length) {
    size_t at = 0;
    int character;
    while ((character = utf8_length(bytes + at, length - at))) at += character;
    return at;
}

size_t utf8_count(const char *bytes, size_t length) {
    size_t count = 0;
    for (size_t i = 0; i < length; i++)
        if (!is_continuation(bytes[i])) count++;
    return count;
}

// ---- 5. Files, the environment, time and chance -----------------------------

Path path_join(const char *folder, const char *name) {
    Path path;
    int length = snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    if (length >= (int)sizeof path.text) path.text[0] = 0;
    return path;
}

bool file_exists(const char *path) { return access(path, F_OK) == 0; }

bool folder_exists(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool is_lfs_pointer(const char *bytes, size_t length) {
    static const char opening[] = "version https://git-lfs";
    return length >= sizeof opening && length < 1024 && !memcmp(bytes, opening, sizeof opening - 1);
}

static bool read_whole(Text *out, int file, const char *path, size_t limit, Error *error) {
    struct stat status;
    if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode))
        return fail(error, "%s is not a regular file", path);
    size_t size = status.st_size;
    if (size > limit) return fail(error, "%s has %zu bytes; the limit is %zu", path, size, limit);

    // A read may give only some of the bytes.
    char *bytes = text_extend(out, size);
    for (size_t done = 0; done < size;) {
        ssize_t n = read(file, bytes + done, size - done);
        if (n <= 0) return fail(error, "cannot read %s: %s", path, n ? strerror(errno) : "it shrank");
        done += n;
    }
    if (is_lfs_pointer(bytes, size))
        return fail(error, "%s is a Git LFS pointer, not the file itself: run `git lfs pull`", path);

    Slice text = without_byte_order_mark((Slice){bytes, size});
    if (text.length < size) {
        memmove(bytes, text.data, text.length);
        text_truncate(out, out->length - size + text.length);
    }
    return true;
}

bool file_read(Text *out, const char *path, size_t limit, Error *error) {
    int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);  // opening a named pipe must not wait
    if (file < 0) return fail(error, "cannot open %s: %s", path, strerror(errno));

    hold_file(file);
    bool ok = read_whole(out, file, path, limit, error);
    close_file(file);
    return ok;
}

#ifndef POLLRDHUP
#define POLLRDHUP 0  // Linux must be asked. macOS says POLLHUP of its own accord
#endif

bool has_hung_up(int socket) {
    struct pollfd state = {.fd = socket, .events = POLLIN | POLLRDHUP};
    return poll(&state, 1, 0) > 0 && state.revents != POLLIN;
}

static void exit_as_if_killed(int number) { _exit(128 + number); }  // the status that a shell would report

// Linux spares process 1 any signal that has no handler.
void end_at_next_signal(void) {
    struct sigaction action = {.sa_handler = getpid() == 1 ? exit_as_if_killed : SIG_DFL};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

const char *environment_or(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && value[0] ? value : otherwise;
}

double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

uint64_t fresh_seed(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t moment = scramble((uint64_t)now.tv_sec * 1000000000u + now.tv_nsec);

    // Two calls in one tick of the clock differ in their process, or in their number within it.
    static atomic_uint_fast64_t calls;
    uint64_t call = atomic_fetch_add(&calls, 1);
    uint64_t caller = scramble(((uint64_t)getpid() << 40) ^ call);
    return scramble(moment + caller);
}
