/* unicode.c: stepping through UTF-8, and character classes and normal forms from utf8proc's tables.
 *
 *   1. Bytes and characters
 *   2. Normal forms */
#include "unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

// ---- 1. Bytes and characters ------------------------------------------------

void replace_all(Text *out, Slice text, char from, const char *to) {
    const char *done = text.data, *end = done + text.length, *at;
    while ((at = memchr(done, from, end - done))) {
        text_add(out, done, at - done);
        text_put(out, to);
        done = at + 1;
    }
    text_add(out, done, end - done);
}

// Only a character's second byte has a narrowed range, and that range always includes 80 or BF. So it is
// enough to try two endings.
bool begins_character(const char *bytes, int n) {
    char low[] = "\x80\x80\x80\x80", high[] = "\xbf\xbf\xbf\xbf";
    memcpy(low, bytes, n);
    memcpy(high, bytes, n);
    return utf8_length(low, 4) || utf8_length(high, 4);
}

static inline const char *skip_ascii(const char *at, const char *end) {
    for (; end - at >= 8; at += 8) {  // eight bytes at a time
        uint64_t word;
        memcpy(&word, at, 8);
        if (word & 0x8080808080808080u) break;
    }
    while (at < end && (uint8_t)*at < 0x80) at++;
    return at;
}

size_t utf8_prefix_with_breaks(Slice text) {
    const char *end = text.data + text.length;
    const char *at = skip_ascii(text.data, end);
    while (at < end) {
        int length = *at == UNICODE_BREAK ? 1 : utf8_length(at, end - at);
        if (!length) break;
        at = skip_ascii(at + length, end);
    }
    return at - text.data;
}

int unicode_class(int code) {
    if (code == '\r' || code == '\n') return NEWLINE;
    if ((code >= '\t' && code <= '\f') || code == 0x85) return BLANK;
    utf8proc_category_t category = utf8proc_category(code);
    if (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO) return LETTER;
    if (category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME) return MARK;
    if (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO) return NUMBER;
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP ? BLANK : OTHER;
}

const char *skip_white(const char *at, const char *end) {
    while (at < end) {
        const char *next = at;
        if (!(unicode_class(next_code(&next, end)) & WHITE)) break;
        at = skip_breaks(next, end);
    }
    return at;
}

const char *skip_white_back(const char *start, const char *at) {
    for (const char *before = at; before > start;) {
        before = last_character(start, before);
        if (*before == UNICODE_BREAK) continue;
        const char *next = before;
        if (!(unicode_class(next_code(&next, at)) & WHITE)) break;
        at = before;
    }
    return at;
}

// As Unicode's regular expressions define \w: what is alphabetic, a mark, a digit, or joins two of those.
static bool is_word_character(int code) {
    utf8proc_category_t category = utf8proc_category(code);
    bool is_enclosed_letter = (code >= 0x24b6 && code <= 0x24e9) || (code >= 0x1f130 && code <= 0x1f149) ||
                              (code >= 0x1f150 && code <= 0x1f169) || (code >= 0x1f170 && code <= 0x1f189);
    bool joins = category == UTF8PROC_CATEGORY_PC || code == 0x200c || code == 0x200d;
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || is_enclosed_letter ||
           joins;
}

bool touches_word(Slice text, const char *start, const char *end) {
    const char *text_end = text.data + text.length;
    if (end < text_end && is_word_character(next_code(&end, text_end))) return true;

    while (start > text.data && start[-1] == UNICODE_BREAK) start--;
    if (start == text.data) return false;
    const char *before = last_character(text.data, start);
    return is_word_character(next_code(&before, start));
}

// ---- 2. Normal forms --------------------------------------------------------
// A normal form works on clusters: a base and the marks that follow it. Each is taken apart, its marks are
// sorted, and it is put together again. utf8proc can do all that in one call, but its sort takes quadratic
// time on a long run of marks.

enum { MOST_PARTS = 32 };  // of a character that is taken apart. The longest has 18

typedef struct {
    ARRAY(int32_t) codes;
    ARRAY(uint64_t) order;
    bool has_break;
} Cluster;

static bool attaches(int code) {  // a mark, or the vowel or tail of a Hangul syllable
    return unicode_class(code) == MARK || (code >= 0x1161 && code <= 0x1175) ||
           (code >= 0x11a8 && code <= 0x11c2);
}

// The widest form is assumed, in which a character may become a mark.
const char *skip_cluster(const char *at, const char *end) {
    next_code(&at, end);
    for (at = skip_breaks(at, end); at < end && (uint8_t)*at >= 0x80;) {
        const char *next = at;
        int32_t parts[MOST_PARTS];
        utf8proc_decompose_char(next_code(&next, end), parts, MOST_PARTS, UTF8PROC_COMPOSE | UTF8PROC_COMPAT,
                                NULL);
        if (!attaches(parts[0])) break;
        at = skip_breaks(next, end);
    }
    return at;
}

// Sorts each run of marks by combining class, then by place. A character of class 0 ends a run.
static void sort_marks(Cluster *c) {
    int32_t *codes = c->codes.items;
    for (int first = 0; first < c->codes.count; first += c->order.count + 1) {
        // A mark's class, its place and its 21 bits of code make one number to sort by.
        c->order.count = 0;
        for (int i = first; i < c->codes.count; i++) {
            uint64_t combining = (uint64_t)utf8proc_get_property(codes[i])->combining_class;
            if (!combining) break;
            PUSH(&c->order, combining << 53 | (uint64_t)i << 21 | (uint64_t)codes[i]);
        }

        sort_numbers(c->order.items, c->order.count);
        for (int k = 0; k < c->order.count; k++) codes[first + k] = c->order.items[k] & 0x1fffff;
    }
}

static void flush_cluster(Text *out, Cluster *c) {
    if (!c->codes.count) return;
    sort_marks(c);
    utf8proc_ssize_t n =
        utf8proc_normalize_utf32(c->codes.items, c->codes.count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (int i = 0; i < n; i++) {
        text_put_utf8(out, c->codes.items[i]);
        if (c->has_break) text_put_char(out, UNICODE_BREAK);
    }
    c->codes.count = 0;
    c->has_break = false;
}

// Skips the characters that need no work, but for the last, to which a mark may attach.
static const char *skip_normal(const char *at, const char *end) {
    const char *last = at;
    while (at < end && *at != UNICODE_BREAK) {
        const char *next = at;
        int code = next_code(&next, end);
        if (code < 0x80) {
            at = skip_ascii(next, end);
            last = at - 1;
            continue;
        }
        if (attaches(code)) break;
        if (utf8proc_get_property(code)->decomp_seqindex != UINT16_MAX) break;  // it can be taken apart
        last = at;
        at = next;
    }
    return last;
}

void unicode_compose(Text *out, Slice text, bool compatible, size_t limit) {
    utf8proc_option_t form = UTF8PROC_COMPOSE | (compatible ? UTF8PROC_COMPAT : 0);
    Cluster cluster = {0};
    for (const char *at = text.data, *end = at + text.length; at < end && out->length <= limit;) {
        if (*at == UNICODE_BREAK) {
            cluster.has_break = cluster.codes.count > 0;  // one that opens the text belongs to no character
            at++;
            continue;
        }

        // Take the next character apart, after any that need no work.
        Slice normal = between(at, skip_normal(at, end));
        at += normal.length;
        int code = next_code(&at, end);
        int32_t parts[MOST_PARTS];
        utf8proc_ssize_t n = utf8proc_decompose_char(code, parts, COUNT(parts), form, NULL);

        // It joins the cluster at hand, or begins another.
        if (!attaches(parts[0])) flush_cluster(out, &cluster);
        text_add(out, normal.data, normal.length);
        for (int i = 0; i < n; i++) PUSH(&cluster.codes, parts[i]);
    }
    flush_cluster(out, &cluster);
    free(cluster.codes.items);
    free(cluster.order.items);
}
