/* unicode.h: characters: stepping over them, their classes, and the normal forms NFC and NFKC. */
#ifndef PONDER_UNICODE_H
#define PONDER_UNICODE_H

#include <string.h>

#include "base.h"

static inline Slice between(const char *start, const char *end) { return (Slice){start, end - start}; }

static inline bool has_prefix(Slice text, const char *prefix) {
    return text.length >= strlen(prefix) && !memcmp(text.data, prefix, strlen(prefix));
}

// Steps over one character. A byte that begins none counts as U+FFFD.
static inline int next_code(const char **at, const char *end) {
    const uint8_t *b = (const uint8_t *)*at;
    int length = b[0] < 0x80 ? 1 : utf8_length(*at, end - *at);
    *at += MAX(length, 1);
    if (length < 2) return length ? b[0] : 0xfffd;
    int code = b[0] & 0x7f >> length;
    for (int i = 1; i < length; i++) code = code << 6 | (b[i] & 0x3f);
    return code;
}

static inline const char *last_character(const char *start, const char *end) {
    do end--;
    while (end > start && (*end & 0xc0) == 0x80);
    return end;
}

static inline const char *skip_ascii(const char *at, const char *end) {
    for (uint64_t word; end - at >= 8 && (memcpy(&word, at, 8), !(word & 0x8080808080808080u));) at += 8;
    while (at < end && (uint8_t)*at < 0x80) at++;
    return at;
}

// The classes that split patterns tell apart: \p{L}, \p{M}, \p{N}, \r or \n, the rest of \s, and all else.
enum { LETTER = 1, MARK = 2, NUMBER = 4, NEWLINE = 8, BLANK = 16, OTHER = 32, WHITE = NEWLINE | BLANK };
int unicode_class(int code);

// Appends the text in NFC, or in NFKC if `compatible`, and stops early once `out` is longer than `limit`.
// The byte FF, which UTF-8 never holds, tags the character before it: whatever is made of that keeps the tag.
void unicode_compose(Text *out, Slice text, bool compatible, size_t limit);

#endif
