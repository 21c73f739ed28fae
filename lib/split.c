/* split.c: finding the matches of a tokenizer's split pattern.
 *
 * PCRE2 can run any pattern. Nearly every model uses one of a few, and those are written out in C:
 * on PCRE2's JIT, encoding prose takes over three times the instructions, and twice without count_effort.
 *
 *   1. The common patterns   GPT-2, Qwen, Llama 3, digits
 *   2. Any other             PCRE2, held to linear time
 *   3. Compiling             from Oniguruma's syntax to PCRE2's */
#include "split.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdlib.h>

#include "account.h"
#include "unicode.h"

enum {
    MAX_PATTERN = 8192,  // bytes
    MAX_EFFORT = 500,    // steps of a pattern for each byte that it splits
};

struct Pattern {
    enum { REGEX, GPT2, GPT4, NUMBERS } kind;
    int letters, digits;  // the classes that make a word, and the most digits in a piece
    pcre2_code *regex;
};

// ---- 1. The common patterns -------------------------------------------------
// Each match_ function returns the end of the match that starts at `at`.

static const struct {
    const char *source;
    Pattern pattern;
} written_out[] = {
    {GPT2_PATTERN, {.kind = GPT2}},
    {QWEN_PATTERN, {.kind = GPT4, .letters = LETTER, .digits = 1}},
    {LLAMA3_PATTERN, {.kind = GPT4, .letters = LETTER, .digits = 3}},
    {QWEN3_5_PATTERN, {.kind = GPT4, .letters = LETTER | MARK, .digits = 1}},
    {"\\p{N}", {.kind = NUMBERS, .digits = 1}},
    {"\\p{N}{1,3}", {.kind = NUMBERS, .digits = 3}},
};

static uint8_t ascii_classes[128];
__attribute__((constructor)) static void fill_ascii_classes(void) {
    for (int code = 0; code < 128; code++) ascii_classes[code] = unicode_class(code);
}

// Steps over one character and returns its class; at the end, 0.
static inline int next_class(const char **at, const char *end) {
    if (*at == end) return 0;
    uint8_t byte = **at;
    if (byte >= 0x80) return unicode_class(next_code(at, end));
    *at += 1;
    return ascii_classes[byte];
}

static inline const char *skip_class(const char *at, const char *end, int classes) {
    for (const char *next = at; next_class(&next, end) & classes;) at = next;
    return at;
}

// 's|'t|'re|'ve|'m|'ll|'d
static const char *match_contraction(const char *at, const char *end, bool any_case) {
    static const char *const endings[] = {"s", "t", "re", "ve", "m", "ll", "d"};
    if (any_case && has_prefix(between(at, end), "'\xc5\xbf")) return at + 3;  // the long s folds to s
    int lower_case = any_case ? 0x20 : 0;
    for (size_t i = 0; i < COUNT(endings); i++) {
        const char *next = at + 1, *ending = endings[i];
        while (*ending && next < end && (*next | lower_case) == *ending) {
            next++;
            ending++;
        }
        if (!*ending) return next;
    }
    return at;
}

// \s*[\r\n]+ if lines count, then \s+(?!\S)|\s+: the last space of a run goes to the word after it.
static const char *match_white(const char *at, const char *end, bool lines) {
    const char *stop = skip_class(at, end, WHITE);
    for (const char *p = stop; lines && p > at; p--)
        if (p[-1] == '\r' || p[-1] == '\n') return p;

    if (stop == at || stop == end) return stop;
    const char *last = last_character(at, stop);
    return last > at ? last : stop;
}

static const char *match_number(const Pattern *p, const char *at, const char *end) {
    const char *next = at;
    for (int n = 0; n < p->digits && next_class(&next, end) == NUMBER; n++) at = next;
    return at;
}

static const char *match_gpt2(const char *at, const char *end) {
    const char *next = *at == '\'' ? match_contraction(at, end, false) : at;
    if (next > at) return next;

    // A word, a number or symbols, with the space before them. Failing that, white space.
    if (*at == ' ') next++;
    int class = next_class(&next, end);
    if (class & (LETTER | NUMBER)) return skip_class(next, end, class);
    if (class & ~WHITE) return skip_class(next, end, MARK | OTHER);
    return match_white(at, end, false);
}

static const char *match_gpt4(const Pattern *p, const char *at, const char *end) {
    const char *second = *at == '\'' ? match_contraction(at, end, true) : at;
    if (second > at) return second;

    // A number; or a word, with any one character before it but a newline.
    int class = next_class(&second, end);
    if (class == NUMBER) return match_number(p, at, end);
    const char *stop = class == NEWLINE ? second : skip_class(second, end, p->letters);
    if (stop > second || class & p->letters) return stop;

    // Symbols, with the space before them and the newlines after. Failing that, white space.
    const char *first = *at == ' ' ? at + 1 : at;
    stop = skip_class(first, end, (MARK | OTHER) & ~p->letters);
    if (stop > first) return skip_class(stop, end, NEWLINE);
    return match_white(at, end, true);
}

// ---- 2. Any other -----------------------------------------------------------

struct Search {
    pcre2_match_data *match;
    pcre2_match_context *context;
    int64_t effort_left;
    size_t position;  // where the pattern last was
};

// PCRE2 calls this before each item of a pattern. Its own limit holds for one match and overlooks plain
// scanning; this one counts every step and every byte passed over, so no pattern takes more than linear time.
static int count_effort(pcre2_callout_block *block, void *search) {
    Search *s = search;
    s->effort_left -= 1 + llabs((long long)block->current_position - (long long)s->position);
    s->position = block->current_position;
    return s->effort_left < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
}

void search_free(Search *s) {
    if (!s) return;
    pcre2_match_data_free(s->match);
    pcre2_match_context_free(s->context);
    free(s);
}

static Search *search_make(void) {
    Search *s = allocate(1, sizeof *s);
    pcre2_general_context *memory =
        pcre2_general_context_create(allocate_for_library, free_for_library, NULL);
    s->match = pcre2_match_data_create(1, memory);
    s->context = pcre2_match_context_create(memory);
    pcre2_general_context_free(memory);

    s->effort_left = 100 * MAX_EFFORT;
    pcre2_set_callout(s->context, count_effort, s);
    pcre2_set_match_limit(s->context, UINT32_MAX);
    pcre2_set_heap_limit(s->context, 256 << 10);  // KiB
    return s;
}

static Slice find_by_regex(const pcre2_code *regex, Search *s, Slice text, size_t start) {
    if (!start) s->effort_left += MAX_EFFORT * (int64_t)text.length;
    s->position = start;

    PCRE2_SPTR subject = (PCRE2_SPTR)text.data;
    int found = pcre2_match(regex, subject, text.length, start, PCRE2_NO_UTF_CHECK, s->match, s->context);
    if (found == PCRE2_ERROR_JIT_STACKLIMIT)  // the interpreter keeps its stack on the heap
        found = pcre2_match(regex, subject, text.length, start, PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT, s->match,
                            s->context);

    if (found == PCRE2_ERROR_NOMATCH) return (Slice){text.data + text.length, 0};
    const PCRE2_SIZE *ends = pcre2_get_ovector_pointer(s->match);
    if (found < 0 || ends[0] < start || ends[1] <= ends[0]) return (Slice){0};
    return between(text.data + ends[0], text.data + ends[1]);
}

Slice pattern_find(const Pattern *p, Search **search, Slice text, const char *at) {
    const char *end = text.data + text.length;
    if (p->kind == GPT4) return between(at, match_gpt4(p, at, end));  // these two match wherever they start
    if (p->kind == GPT2) return between(at, match_gpt2(at, end));
    if (p->kind == NUMBERS) {
        at = skip_class(at, end, ~NUMBER);
        return between(at, match_number(p, at, end));
    }
    if (!*search) *search = search_make();
    return find_by_regex(p->regex, *search, text, at - text.data);
}

// ---- 3. Compiling -----------------------------------------------------------

// The file's patterns are Oniguruma's. These respell what PCRE2 would read otherwise. Each translates one
// item and returns its length, or 0 if the two differ in a way that it cannot mend.
static size_t translate_escape(Text *out, const char *at, bool in_class) {
    static const char white[] = "\\t-\\r\\x{85}\\p{Z}";  // PCRE2's own \s also takes U+180E
    if (at[1] == 's') {
        text_printf(out, in_class ? "%s" : "[%s]", white);
        return 2;
    }
    if (at[1] == 'S' && !in_class) {
        text_printf(out, "[^%s]", white);
        return 2;
    }
    if (at[1] == 'u' && strspn(at + 2, "0123456789abcdefABCDEF") >= 4) {
        text_printf(out, "\\x{%.4s}", at + 2);
        return 6;
    }

    // \p{...}, \P{...} and \x{...}. Without sc:, PCRE2's \p{Han} takes what Han text merely uses.
    const char *close = at[1] && at[2] == '{' ? strchr(at, '}') : NULL;
    if (close && strchr("pPx", at[1])) {
        int length = (int)(close - at) + 1;
        bool is_script = at[1] != 'x' && length > 6;  // a category's name has one letter or two
        text_printf(out, "%.3s%s%.*s", at, is_script ? "sc:" : "", length - 3, at + 3);
        return length;
    }

    if (!at[1] || (isalnum((uint8_t)at[1]) && !strchr("dDrntfAz", at[1]))) return 0;
    text_add(out, at, 2);
    return 2;
}

static size_t translate_item(Text *out, const char *at, bool *in_class) {
    static const char *const groups[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    if (*at == '\\') return translate_escape(out, at, *in_class);

    bool same = true;  // both read this character alike
    if (*in_class) {
        same = *at != '[' && !starts_with(at, "&&");
        *in_class = *at != ']';
    } else if (*at == '[') {
        same = !starts_with(at, "[]") && !starts_with(at, "[^]");
        *in_class = true;
    } else if (*at == '(') {
        same = at[1] != '?' && at[1] != '*';
        for (size_t i = 0; i < COUNT(groups); i++)
            if (starts_with(at, groups[i])) same = true;
    } else if (*at == '{') {  // {,3} and {1,3}+ mean other things; a long count would escape count_effort
        size_t digits = strspn(at + 1, "0123456789");
        const char *close = at + strspn(at, "{0123456789,");
        same = digits >= 1 && digits <= 3 && *close == '}' && close[1] != '+' && close[1] != '?';
    }
    text_put_char(out, *at);
    return same ? 1 : 0;
}

static bool translate_pattern(Text *out, const char *at, Error *error) {
    for (bool in_class = false; *at;) {
        size_t length = translate_item(out, at, &in_class);
        if (!length) return fail(error, "unsupported syntax in a split pattern, at %s", at);
        at += length;
    }
    return true;
}

static void release_regex(void *regex) { pcre2_code_free(regex); }

static pcre2_code *compile(Slice source, Error *error) {
    uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_AUTO_CALLOUT;
    int code = 0;
    pcre2_code *regex =
        pcre2_compile((PCRE2_SPTR)source.data, source.length, options, &code, &(PCRE2_SIZE){0}, NULL);
    if (!regex && code == PCRE2_ERROR_HEAP_FAILED) out_of_memory();
    if (!regex) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(code, reason, sizeof reason);
        error_set(error, "bad split pattern: %s", (char *)reason);
        return NULL;
    }

    uint32_t may_be_empty = 0;
    pcre2_pattern_info(regex, PCRE2_INFO_MATCHEMPTY, &may_be_empty);
    if (may_be_empty) {
        error_set(error, "unsupported split pattern: it can match an empty string");
        pcre2_code_free(regex);
        return NULL;
    }
    pcre2_jit_compile(regex, PCRE2_JIT_COMPLETE);  // where there is no JIT, the interpreter runs
    hold(regex, release_regex);
    return regex;
}

Pattern *pattern_make(const char *source, Error *error) {
    for (size_t i = 0; i < COUNT(written_out); i++)
        if (!strcmp(source, written_out[i].source))
            return duplicate(&written_out[i].pattern, sizeof(Pattern));
    if (strlen(source) > MAX_PATTERN) {
        error_set(error, "a split pattern has over %d bytes", MAX_PATTERN);
        return NULL;
    }

    Text translated = {0};
    Pattern pattern = {.kind = REGEX};
    if (translate_pattern(&translated, source, error))
        pattern.regex = compile(text_slice(&translated), error);
    text_free(&translated);
    return pattern.regex ? duplicate(&pattern, sizeof pattern) : NULL;
}

void pattern_free(Pattern *pattern) {
    if (!pattern) return;
    let_go(pattern->regex);
    pcre2_code_free(pattern->regex);
    free(pattern);
}
