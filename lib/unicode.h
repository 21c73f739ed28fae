/* unicode.h: characters: stepping over them, their classes, and the normal forms NFC and NFKC. */
#ifndef PONDER_UNICODE_H
#define PONDER_UNICODE_H

#include <string.h>

#include "base.h"

// ---- Bytes ----

static inline Slice between(const char *start, const char *end) { return (Slice){start, end - start}; }

static inline bool has_prefix(Slice text, const char *prefix) {
    return text.length >= strlen(prefix) && !memcmp(text.data, prefix, strlen(prefix));
}

void replace_all(Text *out, Slice text, char from, const char *to);  // appends, with `to` for each `from`

// ---- Characters ----
// In UTF-8 a character's first byte gives its length, and each of the others looks like 10xxxxxx.

static inline bool continues_character(char byte) { return (byte & 0xc0) == 0x80; }
bool begins_character(const char *bytes, int n);  // whether more bytes could make a character of these

// Steps over one character, and returns its code point. A byte that begins none counts as U+FFFD.
static inline int next_code(const char **at, const char *end) {
    const uint8_t *b = (const uint8_t *)*at;
    int length = b[0] < 0x80 ? 1 : utf8_length(*at, end - *at);
    *at += MAX(length, 1);
    if (length == 0) return 0xfffd;
    if (length == 1) return b[0];

    int code = b[0] & (0x7f >> length);
    for (int i = 1; i < length; i++) code = code << 6 | (b[i] & 0x3f);
    return code;
}

static inline const char *last_character(const char *start, const char *end) {
    const char *at = end - 1;
    while (at > start && continues_character(*at)) at--;
    return at;
}

// The classes that split patterns tell apart: \p{L}, \p{M}, \p{N}, \r or \n, the rest of \s, and all else.
enum { LETTER = 1, MARK = 2, NUMBER = 4, NEWLINE = 8, BLANK = 16, OTHER = 32, WHITE = NEWLINE | BLANK };
int unicode_class(int code);

// ---- Text with breaks ----
// The byte FF, which UTF-8 never holds, is a "break" on the character before it. These calls see through it.

#define UNICODE_BREAK '\xff'

static inline const char *skip_breaks(const char *at, const char *end) {
    while (at < end && *at == UNICODE_BREAK) at++;
    return at;
}

size_t utf8_prefix_with_breaks(Slice text);                         // how many bytes are valid
const char *skip_white(const char *at, const char *end);            // over white space
const char *skip_white_back(const char *start, const char *at);     // and the other way
bool touches_word(Slice text, const char *start, const char *end);  // a \w comes right before or after

// Appends the text in NFC, or in NFKC if `compatible`, and stops early once `out` is longer than `limit`.
// Whatever is made of a character with a break keeps it.
void unicode_compose(Text *out, Slice text, bool compatible, size_t limit);
// Steps over a character and the marks that follow it. Normalizing joins nothing across such a step.
const char *skip_cluster(const char *at, const char *end);

#endif
