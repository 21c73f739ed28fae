/* regexp.c: a regular expression to a pattern, by Thompson's construction.
 *
 * The expression is parsed into terms, and each term becomes a few nodes of an NFA:
 *
 *     ^a[0-9]*$      start --> 'a' --> fork --> the end
 *                                      |  ^
 *                                      v  |
 *                                      [0-9]
 *
 * Validators disagree about \d, \w, \s, the dot and $. So each has a narrow meaning, which all of them
 * accept, and a wide one, which holds whatever any of them accepts. A negation swaps the two.
 *
 *   1. Classes    \d, \p{L} and their kin
 *   2. Parsing    text -> terms
 *   3. Emitting   terms -> nodes */
#include "regexp.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "account.h"
#include "unicode.h"

enum { MAX_GROUP_DEPTH = 64, MAX_COPIES = 1 << 24, NO_TERM = -1 };

typedef struct {
    enum {
        TERM_CHARACTER,  // a, \d or [a-z]
        TERM_GROUP,      // (a|b)
        TERM_BRANCH,     // one of a group's alternatives
        TERM_REPEAT,     // a*, a+, a? or a{m,n}
        TERM_AHEAD,      // (?=a)
        TERM_NOT_AHEAD,  // (?!a)
        TERM_START,      // ^
        TERM_END,        // $
    } kind;
    int inner;     // a character's set; else the last of the terms or branches within
    bool wide;     // of a $
    int min, max;  // repetitions
    int before;    // the previous term of its sequence, or branch of its group
} Term;

typedef struct {
    Patterns *p;
    const char *source, *at;
    bool wide;               // inside a negation
    bool any_case, dot_all;  // the flags i and s
    int depth;
    ARRAY(Term) terms;
    Error error;  // empty until something is refused
} Regex;

// Keeps the first reason. Returns 0.
static int unsupported(Regex *r, const char *what) {
    if (!r->error.message[0])
        error_set(&r->error, "the pattern \"%.200s\" has %s, which is not supported", r->source, what);
    return 0;
}

// False after a refusal, or once the budget has run out. That ends each loop.
static bool spend(Regex *r, size_t work) { return patterns_spend(r->p, work) && !r->error.message[0]; }

// ---- 1. Classes -------------------------------------------------------------

// Moves the ranges, or all that they leave out, into the set.
static void add_ranges(Characters *set, Characters ranges, bool negated) {
    characters_tidy(&ranges);
    if (negated) {
        int gap = 0;  // the first code point after the ranges so far
        for (int i = 0; i < ranges.count; i++) {
            PUSH(set, (CodeRange){.first = gap, .last = ranges.items[i].first - 1});
            gap = ranges.items[i].last + 1;
        }
        PUSH(set, (CodeRange){.first = gap, .last = MAX_CODE});
    } else {
        for (int i = 0; i < ranges.count; i++) PUSH(set, ranges.items[i]);
    }
    free(ranges.items);
}

// Adds \d, \w, \s or the line ends (n), or for a capital all other characters.
static void add_class(Characters *set, char letter, bool wide) {
    static const struct {
        char letter;
        int n_narrow;  // the wide meaning has all the ranges
        CodeRange ranges[12];
    } classes[] = {
        // clang-format off
        {'d', 1, {{'0', '9'}, {0x80, MAX_CODE}}},
        {'w', 4, {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}, {0x80, MAX_CODE}}},
        {'n', 1, {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}},
        {'s', 2, {{'\t', '\r'}, {' ', ' '}, {0x1c, 0x1f}, {0x85, 0x85}, {0xa0, 0xa0}, {0x1680, 0x1680},
                  {0x2000, 0x200a}, {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f}, {0x3000, 0x3000},
                  {0xfeff, 0xfeff}}},
        // clang-format on
    };

    // The narrow \D is all that the wide \d leaves out.
    bool negated = isupper((uint8_t)letter);
    if (negated) wide = !wide;

    for (size_t i = 0; i < COUNT(classes); i++) {
        if (classes[i].letter != tolower((uint8_t)letter)) continue;
        Characters ranges = {0};
        int n = wide ? (int)COUNT(classes[i].ranges) : classes[i].n_narrow;
        for (int j = 0; j < n && classes[i].ranges[j].last; j++) PUSH(&ranges, classes[i].ranges[j]);
        add_ranges(set, ranges, negated);
    }
}

static void release_code(void *code) { pcre2_code_free(code); }

// The characters that have a Unicode property. PCRE2 knows them: it is shown all there are, and finds the
// runs.
static Characters with_property(Regex *r, Slice name) {
    Characters ranges = {0};
    char source[80];
    snprintf(source, sizeof source, "\\p{%.*s}+", (int)name.length, name.data);
    int fault;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED, PCRE2_UTF, &fault, &(PCRE2_SIZE){0}, NULL);
    if (!code && fault == PCRE2_ERROR_HEAP_FAILED) out_of_memory();
    if (!code) {
        unsupported(r, "an unknown Unicode property");
        return ranges;
    }
    hold(code, release_code);
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // where there is no JIT, the interpreter runs

    Text all = {0};
    for (int c = 0; c <= MAX_CODE; c++)
        if (c < 0xd800 || c > 0xdfff) text_put_utf8(&all, c);

    pcre2_general_context *memory =
        pcre2_general_context_create(allocate_for_library, free_for_library, NULL);
    pcre2_match_data *match = pcre2_match_data_create(1, memory);
    size_t from = 0;
    while (pcre2_match(code, (PCRE2_SPTR)all.data, all.length, from, PCRE2_NO_UTF_CHECK, match, NULL) > 0) {
        const PCRE2_SIZE *run = pcre2_get_ovector_pointer(match);
        const char *first = all.data + run[0];
        const char *last = last_character(first, all.data + run[1]);
        PUSH(&ranges, (CodeRange){.first = pattern_next_code(&first), .last = pattern_next_code(&last)});
        from = run[1];
    }
    pcre2_match_data_free(match);
    pcre2_general_context_free(memory);
    let_go(code);
    pcre2_code_free(code);
    text_free(&all);
    return ranges;
}

// Under the flag i. The narrow meaning pairs only ASCII letters.
static void add_other_case(Characters *set, bool wide) {
    for (int i = 0, n = set->count; i < n; i++) {
        CodeRange its = set->items[i];
        PUSH(set, (CodeRange){.first = MAX(its.first, 'a') - 32, .last = MIN(its.last, 'z') - 32});
        PUSH(set, (CodeRange){.first = MAX(its.first, 'A') + 32, .last = MIN(its.last, 'Z') + 32});

        // Other letters may fold to any beyond ASCII, and a few to these: the Kelvin sign is a K.
        if (wide && its.last >= 'A') PUSH(set, (CodeRange){.first = 0x80, .last = MAX_CODE});
        for (const char *letter = "IKSiks"; wide && its.last >= 0x80 && *letter; letter++)
            PUSH(set, (CodeRange){.first = *letter, .last = *letter});
    }
}

// ---- 2. Parsing -------------------------------------------------------------

// By recursive descent.

// Steps over this text, if it comes next.
static bool take(Regex *r, const char *text) {
    bool found = starts_with(r->at, text);
    if (found) r->at += strlen(text);
    return found;
}

// The code point of \n and its kin, \xHH or \uHHHH. The backslash has been read.
static int parse_letter_escape(Regex *r) {
    static const char controls[] = "tnvfr";  // in the order of their codes
    char letter = *r->at++;
    const char *control = strchr(controls, letter);
    if (control) return '\t' + (int)(control - controls);

    char escape[] = {'\\', letter, '\0'};
    if (letter != 'x' && letter != 'u') return unsupported(r, escape);

    char hex[5] = {0};
    int n_digits = letter == 'x' ? 2 : 4;
    for (int i = 0; i < n_digits; i++) {
        if (!isxdigit((uint8_t)*r->at)) return unsupported(r, escape);
        hex[i] = *r->at++;
    }
    return (int)strtol(hex, NULL, 16);
}

// One code point. A backslash before anything but a letter or digit only takes away its special meaning.
static int parse_code(Regex *r) {
    bool backslash = take(r, "\\");
    if (backslash && isalnum((uint8_t)*r->at)) return parse_letter_escape(r);
    if (!*r->at) return unsupported(r, "an unfinished class or escape");
    return pattern_next_code(&r->at);
}

// \p{Name}, or for \P all other characters.
static void parse_property(Regex *r, Characters *set) {
    bool negated = r->at[1] == 'P';
    r->at += strlen("\\p{");
    Slice name = {.data = r->at};
    while (isalnum((uint8_t)*r->at) || *r->at == '_' || *r->at == '=') r->at++;
    name.length = r->at - name.data;
    if (!take(r, "}") || name.length > 64) unsupported(r, "a malformed \\p{...}");
    if (spend(r, 1 << 21)) add_ranges(set, with_property(r, name), negated);
}

// A class such as \d, a single character, or in brackets a range such as a-z.
static void parse_member(Regex *r, Characters *set, bool wide, bool in_brackets) {
    if (r->at[0] == '\\' && r->at[1] && strchr("dDwWsS", r->at[1])) {
        add_class(set, r->at[1], wide);
        r->at += 2;
        return;
    }
    if (starts_with(r->at, "\\p{") || starts_with(r->at, "\\P{")) {
        parse_property(r, set);
        return;
    }

    int first = parse_code(r);
    int last = first;
    if (in_brackets && r->at[0] == '-' && r->at[1] != ']') {
        r->at++;
        last = parse_code(r);
    }
    if (last < first) unsupported(r, "a backward range");
    PUSH(set, (CodeRange){.first = first, .last = last});
}

// What follows an opening bracket.
static void parse_brackets(Regex *r, Characters *set) {
    bool negated = take(r, "^");
    bool wide = negated ? !r->wide : r->wide;
    if (*r->at == ']') unsupported(r, "an empty class");

    Characters members = {0};
    while (!take(r, "]") && spend(r, 256)) parse_member(r, &members, wide, true);
    if (r->any_case) add_other_case(&members, wide);
    add_ranges(set, members, negated);
}

// Anything that matches one character. Returns its set.
static int parse_character(Regex *r) {
    Characters set = {0};
    if (take(r, "[\\s\\S]") || (r->dot_all && take(r, "."))) {  // anything, on which all agree
        PUSH(&set, (CodeRange){.first = 0, .last = MAX_CODE});
    } else if (take(r, ".")) {
        add_class(&set, 'N', r->wide);
    } else if (take(r, "[")) {
        parse_brackets(r, &set);
    } else {
        parse_member(r, &set, r->wide, false);
        if (r->any_case) add_other_case(&set, r->wide);
    }
    return pattern_set(r->p, set);
}

static int add_term(Regex *r, Term term, int before) {
    term.before = before;
    PUSH(&r->terms, term);
    return r->terms.count - 1;
}

static int parse_count(Regex *r, int otherwise) {
    if (!isdigit((uint8_t)*r->at)) return otherwise;
    char *end;
    long count = strtol(r->at, &end, 10);
    r->at = end;
    return (int)MIN(count, MAX_COPIES);
}

// Reads *, +, ? or {m,n} into a term of the kind TERM_REPEAT. Returns false if none comes next.
static bool parse_quantifier(Regex *r, Term *repeat) {
    *repeat = (Term){.kind = TERM_REPEAT, .min = 0, .max = UNBOUNDED};
    if (take(r, "{")) {
        repeat->min = parse_count(r, -1);
        repeat->max = repeat->min;
        if (take(r, ",")) repeat->max = parse_count(r, UNBOUNDED);
        bool closed = take(r, "}");
        if (!closed || repeat->min < 0 || repeat->max < repeat->min) unsupported(r, "a malformed {m,n}");
    } else if (take(r, "+")) {
        repeat->min = 1;
    } else if (take(r, "?")) {
        repeat->max = 1;
    } else if (!take(r, "*")) {
        return false;
    }
    take(r, "?");  // lazy or greedy, the same texts match
    return true;
}

// What follows an opening parenthesis, up to the group's first branch.
static Term parse_group_opening(Regex *r) {
    Term group = {.kind = TERM_GROUP, .inner = NO_TERM};
    if (take(r, "?=")) {
        group.kind = TERM_AHEAD;
    } else if (take(r, "?!")) {
        group.kind = TERM_NOT_AHEAD;
    } else if (take(r, "?P<") || take(r, "?<")) {  // a name, which means nothing here
        while (isalnum((uint8_t)*r->at) || *r->at == '_') r->at++;
        if (!take(r, ">")) unsupported(r, "a look-behind");
    } else if (take(r, "?")) {
        if (!take(r, ":")) unsupported(r, "a flag other than (?i) or (?s) at its start");
    }
    return group;
}

static int parse_sequence(Regex *r);

// Sequences with a | between them. Returns the last.
static int parse_branches(Regex *r) {
    int last = NO_TERM;
    do {
        Term branch = {.kind = TERM_BRANCH, .inner = parse_sequence(r)};
        last = add_term(r, branch, last);
    } while (spend(r, 256) && take(r, "|"));
    return last;
}

static Term parse_group(Regex *r) {
    Term group = parse_group_opening(r);

    // A negative look-ahead swaps the narrow and wide meanings.
    bool wide_outside = r->wide;
    if (group.kind == TERM_NOT_AHEAD) r->wide = !r->wide;
    r->depth++;
    if (r->depth > MAX_GROUP_DEPTH) unsupported(r, "more than 64 levels of groups");
    group.inner = parse_branches(r);
    r->depth--;
    r->wide = wide_outside;

    if (!take(r, ")")) unsupported(r, "an unclosed group");
    return group;
}

// What a quantifier may follow.
static Term parse_atom(Regex *r) {
    if (strchr("*+?", *r->at)) unsupported(r, "a quantifier with nothing to repeat");
    if (take(r, "^") || take(r, "\\A")) return (Term){.kind = TERM_START};
    if (take(r, "$") || take(r, "\\Z") || take(r, "\\z")) return (Term){.kind = TERM_END, .wide = r->wide};
    if (take(r, "(")) return parse_group(r);
    return (Term){.kind = TERM_CHARACTER, .inner = parse_character(r)};
}

// Terms up to a | or a ). Returns the last, from which the others are linked.
static int parse_sequence(Regex *r) {
    int last = NO_TERM;
    while (spend(r, 256) && *r->at && *r->at != '|' && *r->at != ')') {
        Term term = parse_atom(r);

        // A quantifier wraps the term in another.
        Term repeat;
        if (parse_quantifier(r, &repeat)) {
            repeat.inner = add_term(r, term, NO_TERM);
            term = repeat;
        }
        last = add_term(r, term, last);
    }
    return last;
}

// (?i), (?s) or both, before all else.
static void parse_flags(Regex *r) {
    if (!starts_with(r->at, "(?")) return;
    const char *flags = r->at + 2;
    size_t n = strspn(flags, "is");
    if (!n || flags[n] != ')') return;
    r->any_case = memchr(flags, 'i', n);
    r->dot_all = memchr(flags, 's', n);
    r->at = flags + n + 1;
}

// ---- 3. Emitting ------------------------------------------------------------

// Nodes are built from the last term to the first, so `next` is always the pattern for all the rest of the
// text. That makes an assertion easy: the rest must match both it and `next`.

static int emit_sequence(Regex *r, int last, int next);

// a{2,} is a, a and a loop. a{2,4} is a, a and two copies that may be left out: aa(a(a)?)?.
static int emit_repeat(Regex *r, Term repeat, int next) {
    Patterns *p = r->p;
    int node = next;
    int copies = repeat.max;
    if (repeat.max == UNBOUNDED) {
        node = pattern_forward(p);
        int again = emit_sequence(r, repeat.inner, node);
        pattern_define(p, node, pattern_either(p, next, again));
        copies = repeat.min;
    }

    for (int i = copies; i > 0 && spend(r, 8); i--) {
        node = emit_sequence(r, repeat.inner, node);
        if (i > repeat.min) node = pattern_either(p, node, next);
    }
    return node;
}

static int emit_branches(Regex *r, int last, int next) {
    int ways = NO_TEXT;
    for (int i = last; i != NO_TERM && spend(r, 8); i = r->terms.items[i].before) {
        int way = emit_sequence(r, r->terms.items[i].inner, next);
        ways = pattern_either(r->p, ways, way);
    }
    return ways;
}

static int emit_term(Regex *r, Term term, int next) {
    Patterns *p = r->p;
    switch (term.kind) {
    case TERM_CHARACTER: return pattern_character(p, term.inner, next);
    case TERM_REPEAT: return emit_repeat(r, term, next);
    case TERM_AHEAD: return pattern_both(p, next, emit_branches(r, term.inner, ANY_TEXT));
    case TERM_NOT_AHEAD: return pattern_except(p, next, emit_branches(r, term.inner, ANY_TEXT));
    case TERM_START: return pattern_at_start(p, next);
    case TERM_END: {  // in its wide meaning it also matches before a last newline
        int newline = term.wide ? pattern_literal(p, "\n", EMPTY_TEXT) : NO_TEXT;
        return pattern_both(p, next, pattern_either(p, EMPTY_TEXT, newline));
    }
    default: return emit_branches(r, term.inner, next);
    }
}

static int emit_sequence(Regex *r, int last, int next) {
    for (int i = last; i != NO_TERM && spend(r, 8); i = r->terms.items[i].before)
        next = emit_term(r, r->terms.items[i], next);
    return next;
}

bool regexp_compile(int *pattern, Patterns *p, const char *source, RegexpSense sense, Error *error) {
    Regex r = {.p = p, .source = source, .at = source, .wide = sense == REGEXP_MAYBE_FOUND};
    parse_flags(&r);
    int last = parse_branches(&r);
    if (*r.at && spend(&r, 1)) unsupported(&r, "an unmatched )");

    // Anything may come before and after a match that is searched for.
    if (sense == REGEXP_WHOLE) {
        *pattern = emit_branches(&r, last, EMPTY_TEXT);
    } else {
        *pattern = pattern_search(p, emit_branches(&r, last, ANY_TEXT));
    }
    free(r.terms.items);

    bool is_refused =
        r.error.message[0] && patterns_spend(p, 0);  // without a budget, the reason means nothing
    if (is_refused) *error = r.error;
    return !is_refused;
}
