/* unicode.c: character classes and normal forms, from utf8proc's tables.
 *
 * A normal form works on clusters: a base and the marks that follow it. Each is taken apart, its marks are
 * sorted, and it is put together again. utf8proc can do all that in one call, but its sort takes quadratic
 * time on a long run of marks. */
#include "unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

#define TAG '\xff'

int unicode_class(int code) {
    if (code == '\r' || code == '\n') return NEWLINE;
    if ((code >= '\t' && code <= '\f') || code == 0x85) return BLANK;
    utf8proc_category_t category = utf8proc_category(code);
    if (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO) return LETTER;
    if (category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME) return MARK;
    if (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO) return NUMBER;
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP ? BLANK : OTHER;
}

typedef struct {
    ARRAY(int32_t) codes;
    ARRAY(uint64_t) order;
    bool tagged;
} Cluster;

static bool attaches(int code) {  // a mark, or the vowel or tail of a Hangul syllable
    return unicode_class(code) == MARK || (code >= 0x1161 && code <= 0x1175) ||
           (code >= 0x11a8 && code <= 0x11c2);
}

static int ascending(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void sort_marks(Cluster *c) {
    for (int first = 0, i = 0; first < c->codes.count; first = ++i) {
        c->order.count = 0;
        for (; i < c->codes.count; i++) {  // by combining class, then by place; class 0 never moves
            uint64_t combining = (uint64_t)utf8proc_get_property(c->codes.items[i])->combining_class;
            if (!combining) break;
            PUSH(&c->order, combining << 53 | (uint64_t)i << 21 | (uint64_t)c->codes.items[i]);
        }
        if (c->order.count > 1) qsort(c->order.items, c->order.count, sizeof(uint64_t), ascending);
        for (int k = 0; k < c->order.count; k++) c->codes.items[first + k] = c->order.items[k] & 0x1fffff;
    }
}

static void flush_cluster(Text *out, Cluster *c) {
    if (!c->codes.count) return;
    sort_marks(c);
    utf8proc_ssize_t n =
        utf8proc_normalize_utf32(c->codes.items, c->codes.count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (int i = 0; i < n; i++) {
        text_put_utf8(out, c->codes.items[i]);
        if (c->tagged) text_put_char(out, TAG);
    }
    c->codes.count = 0;
    c->tagged = false;
}

// Skips the characters that need no work, but for the last, to which a mark may attach.
static const char *skip_normal(const char *at, const char *end) {
    const char *last = at;
    for (const char *next = at; at < end && *at != TAG; last = at, at = next) {
        int code = next_code(&next, end);
        if (code < 0x80) {
            next = skip_ascii(next, end);
            at = next - 1;
            continue;
        }
        if (attaches(code)) break;
        if (utf8proc_get_property(code)->decomp_seqindex != UINT16_MAX) break;
    }
    return last;
}

void unicode_compose(Text *out, Slice text, bool compatible, size_t limit) {
    utf8proc_option_t form = UTF8PROC_COMPOSE | (compatible ? UTF8PROC_COMPAT : 0);
    Cluster cluster = {0};
    for (const char *at = text.data, *end = at + text.length; at < end && out->length <= limit;) {
        if (*at == TAG) {
            cluster.tagged = cluster.codes.count > 0;  // one that opens the text belongs to no character
            at++;
            continue;
        }
        Slice normal = between(at, skip_normal(at, end));
        at += normal.length;
        int32_t parts[32];  // the longest decomposition has 18
        utf8proc_ssize_t n = utf8proc_decompose_char(next_code(&at, end), parts, COUNT(parts), form, NULL);
        if (!attaches(parts[0])) flush_cluster(out, &cluster);
        text_add(out, normal.data, normal.length);
        for (int i = 0; i < n; i++) PUSH(&cluster.codes, parts[i]);
    }
    flush_cluster(out, &cluster);
    free(cluster.codes.items);
    free(cluster.order.items);
}
