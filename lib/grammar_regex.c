/* grammar_regex.c: a regular expression to a rule of a grammar.
 *
 * Validators disagree about \d, \w, \s, the dot and $. So each has a narrow meaning, which all of them
 * accept, and a wide one, which holds whatever any of them accepts. A negation swaps the two.
 *
 *   1. Characters   sets of code points -> the bytes that spell one of them
 *   2. Parsing      text -> terms
 *   3. Emitting     terms -> nodes, from the last to the first */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "grammar_private.h"
#include "json.h"

enum { MAX_CODE = 0x10ffff, MAX_GROUP_DEPTH = 64, SHORT_REPEAT = 6, NO_TERM = -1 };

typedef struct {
    int first, last;
} Range;
typedef ARRAY(Range) Characters;

typedef struct {
    enum { TERM_CHARACTER, TERM_GROUP, TERM_BRANCH, TERM_REPEAT, TERM_AHEAD, TERM_NOT_AHEAD, TERM_END } kind;
    int inner;     // a character's rule; else the last of the terms or branches within
    bool wide;     // of a $
    int min, max;  // repetitions
    int before;    // the previous term of its sequence, or branch of its group
} Term;

typedef struct {
    Grammar *g;
    const char *source, *at;
    bool escaped;    // characters are spelt as in a JSON string
    bool wide;       // inside a negation
    bool varied;     // something so far can match texts of different lengths
    bool ambiguous;  // a long {m,n} may start at many places, each of which would need its own count
    int depth, n_assertions, n_carets;
    ARRAY(Term) terms;
    int end, anything;  // rules: what follows the text; any characters and then that
} Regex;

// ---- 1. Characters ----------------------------------------------------------

// Where to cut a range so that each byte of its UTF-8 has a range of its own, or -1 if that is so already.
static int utf8_cut(int first, int last) {
    static const int ends[] = {0x7f, 0x7ff, 0xd7ff, 0xdfff, 0xffff};  // of each length, and around surrogates
    for (size_t i = 0; i < COUNT(ends); i++)
        if (first <= ends[i] && ends[i] < last) return ends[i];
    for (int tail = 0x3f; first > 0x7f && (first | tail) < last; tail = tail << 6 | 0x3f) {
        if (first & tail) return first | tail;
        if (~last & tail) return (last & ~tail) - 1;
    }
    return -1;
}

static int spell_utf8(Grammar *g, int first, int last) {
    if (first > last || (first >= 0xd800 && last <= 0xdfff)) return NEVER;
    int cut = utf8_cut(first, last), node = END;
    if (cut >= 0) return grammar_either(g, spell_utf8(g, first, cut), spell_utf8(g, cut + 1, last));
    Text both = {0};
    text_put_utf8(&both, first);
    text_put_utf8(&both, last);
    for (size_t length = both.length / 2, i = length; i--;)
        node = grammar_range(g, (uint8_t)both.data[i], (uint8_t)both.data[length + i], node);
    text_free(&both);
    return node;
}

// The rule for one of these characters.
static int spell_characters(Regex *r, const Characters *set) {
    Grammar *g = r->g;
    int plain = NEVER, escapes = NEVER;
    Text escape = {0};
    for (int i = 0; i < set->count && grammar_spend(g, 64); i++) {
        int first = set->items[i].first, last = set->items[i].last;
        for (int c = first; r->escaped && c <= MIN(last, '\\'); c++) {
            if (c >= ' ' && c != '"' && c != '\\') continue;
            text_truncate(&escape, 0);
            json_escape(&escape, (Slice){&(char){(char)c}, 1});
            escapes = grammar_either(g, escapes, grammar_bytes(g, slice_of(escape.data + 1), END));
            plain = grammar_either(g, plain, spell_utf8(g, first, c - 1));
            first = c + 1;
        }
        plain = grammar_either(g, plain, spell_utf8(g, first, last));
    }
    text_free(&escape);
    return grammar_either(g, plain, grammar_range(g, '\\', '\\', escapes));
}

static int by_first(const void *a, const void *b) { return ((Range *)a)->first - ((Range *)b)->first; }

// Moves the ranges, or all that they leave out, into the set.
static void add_ranges(Characters *set, Characters ranges, bool negated) {
    if (ranges.count) qsort(ranges.items, ranges.count, sizeof(Range), by_first);
    int gap = 0;
    for (int i = 0; i < ranges.count; i++) {
        PUSH(set, negated ? (Range){gap, ranges.items[i].first - 1} : ranges.items[i]);
        gap = MAX(gap, ranges.items[i].last + 1);
    }
    if (negated) PUSH(set, (Range){gap, MAX_CODE});
    free(ranges.items);
}

// Adds \d, \w, \s or the line ends (n), or for a capital all other characters.
static void add_class(Characters *set, char letter, bool wide) {
    static const struct {
        char letter;
        int n_narrow;  // the wide meaning has all the ranges
        Range ranges[12];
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
    bool negated = isupper((uint8_t)letter);
    for (size_t i = 0; i < COUNT(classes); i++) {
        if (classes[i].letter != tolower((uint8_t)letter)) continue;
        Characters ranges = {0};
        int n = wide != negated ? (int)COUNT(classes[i].ranges) : classes[i].n_narrow;
        for (int j = 0; j < n && classes[i].ranges[j].last; j++) PUSH(&ranges, classes[i].ranges[j]);
        add_ranges(set, ranges, negated);
    }
}

// ---- 2. Parsing -------------------------------------------------------------

static int unsupported(Regex *r, const char *what) {
    return grammar_refuse(r->g, "the pattern \"%.200s\" has %s, which is not supported", r->source, what);
}

static bool take(Regex *r, const char *text) {
    bool found = starts_with(r->at, text);
    if (found) r->at += strlen(text);
    return found;
}

static int parse_code(Regex *r) {
    static const char letters[] = "tnvfr";
    if (take(r, "\\") && isalnum((uint8_t)*r->at)) {
        char letter = *r->at++, hex[5] = {0};
        if (strchr(letters, letter)) return '\t' + (int)(strchr(letters, letter) - letters);
        int digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 0;
        for (int i = 0; i < digits && isxdigit((uint8_t)*r->at); i++) hex[i] = *r->at++;
        if (!digits || !hex[digits - 1]) return unsupported(r, (char[]){'\\', letter, 0});
        return (int)strtol(hex, NULL, 16);
    }
    if (!*r->at) return unsupported(r, "an unfinished class or escape");
    int code = (uint8_t)*r->at++, more = (code >= 0xc0) + (code >= 0xe0) + (code >= 0xf0);
    if (more) code &= 0x3f >> more;
    while (more-- && *r->at) code = code << 6 | (*r->at++ & 0x3f);
    return MIN(code, MAX_CODE);
}

static void parse_member(Regex *r, Characters *set, bool wide, bool in_brackets) {
    if (r->at[0] == '\\' && r->at[1] && strchr("dDwWsS", r->at[1])) {
        add_class(set, r->at[1], wide);
        r->at += 2;
        return;
    }
    int first = parse_code(r), last = first;
    if (in_brackets && !starts_with(r->at, "-]") && take(r, "-")) last = parse_code(r);
    if (last < first) unsupported(r, "a backward range");
    PUSH(set, (Range){first, last});
}

static int parse_character(Regex *r) {
    Characters set = {0}, members = {0};
    if (take(r, ".")) {
        add_class(&set, 'N', r->wide);
    } else if (take(r, "[\\s\\S]")) {  // the idiom for anything, on which all agree
        PUSH(&set, (Range){0, MAX_CODE});
    } else if (take(r, "[")) {
        bool negated = take(r, "^");
        if (*r->at == ']') unsupported(r, "an empty class");
        while (!take(r, "]") && grammar_spend(r->g, 256)) parse_member(r, &members, r->wide != negated, true);
        add_ranges(&set, members, negated);
    } else {
        parse_member(r, &set, r->wide, false);
    }
    int rule = spell_characters(r, &set);
    free(set.items);
    return rule;
}

static int add_term(Regex *r, Term term, int before) {
    term.before = before;
    PUSH(&r->terms, term);
    return r->terms.count - 1;
}

static int parse_count(Regex *r, int otherwise) {
    if (!isdigit((uint8_t)*r->at)) return otherwise;
    long count = strtol(r->at, (char **)&r->at, 10);
    return (int)MIN(count, GRAMMAR_MAX_NODES);
}

static bool parse_quantifier(Regex *r, Term *repeat) {
    repeat->min = *r->at == '+';
    repeat->max = *r->at == '?' ? 1 : UNBOUNDED;
    if (take(r, "{")) {
        repeat->min = parse_count(r, -1);
        repeat->max = take(r, ",") ? parse_count(r, UNBOUNDED) : repeat->min;
        if (!take(r, "}") || repeat->min < 0 || repeat->max < repeat->min)
            unsupported(r, "a malformed {m,n}");
    } else if (!take(r, "*") && !take(r, "+") && !take(r, "?")) {
        return false;
    }
    int copies = repeat->max == UNBOUNDED ? repeat->min : repeat->max;
    r->ambiguous |= copies > SHORT_REPEAT && (r->varied || !r->n_carets);
    r->varied |= repeat->min != repeat->max;
    take(r, "?");  // lazy or greedy, the same texts match
    return true;
}

static int parse_sequence(Regex *r, bool at_start);

// What follows an opening parenthesis.
static Term parse_group(Regex *r, bool at_start) {
    Term group = {take(r, "?=") ? TERM_AHEAD : take(r, "?!") ? TERM_NOT_AHEAD : TERM_GROUP, .inner = NO_TERM};
    if (group.kind != TERM_GROUP) {
        r->n_assertions++;
    } else if (take(r, "?P<") || take(r, "?<")) {
        while (isalnum((uint8_t)*r->at) || *r->at == '_') r->at++;
        if (!take(r, ">")) unsupported(r, "a look-behind");
    } else if (take(r, "?") && !take(r, ":")) {
        unsupported(r, "a flag");
    }
    if (++r->depth > MAX_GROUP_DEPTH) unsupported(r, "more than 64 levels of groups");
    r->wide ^= group.kind == TERM_NOT_AHEAD;
    do group.inner = add_term(r, (Term){TERM_BRANCH, .inner = parse_sequence(r, at_start)}, group.inner);
    while (grammar_spend(r->g, 256) && take(r, "|"));
    r->wide ^= group.kind == TERM_NOT_AHEAD;
    r->varied |= r->terms.items[group.inner].before != NO_TERM;
    r->depth--;
    if (!take(r, ")")) unsupported(r, "an unclosed group");
    return group;
}

// Returns the last term, from which the others are linked.
static int parse_sequence(Regex *r, bool at_start) {
    int last = NO_TERM;
    while (grammar_spend(r->g, 256) && *r->at && *r->at != '|' && *r->at != ')') {
        int n_assertions = r->n_assertions;
        r->n_assertions += *r->at == '^' || *r->at == '$';
        if (take(r, "^")) {
            if (!at_start) unsupported(r, "a ^ after its start");
            r->n_carets++;
            continue;
        }
        if (strchr("*+?", *r->at)) unsupported(r, "a quantifier with nothing to repeat");
        Term term = take(r, "$")   ? (Term){TERM_END, .wide = r->wide}
                    : take(r, "(") ? parse_group(r, at_start)
                                   : (Term){TERM_CHARACTER, .inner = parse_character(r)};
        at_start &= term.kind == TERM_AHEAD || term.kind == TERM_NOT_AHEAD;
        Term repeat = {.kind = TERM_REPEAT};
        if (parse_quantifier(r, &repeat)) {
            if (repeat.max > 1 && r->n_assertions > n_assertions) unsupported(r, "a repeated assertion");
            repeat.inner = add_term(r, term, NO_TERM);
            term = repeat;
        }
        last = add_term(r, term, last);
    }
    return last;
}

// ---- 3. Emitting ------------------------------------------------------------

static int emit(Regex *r, int last, int next);

static int emit_repeat(Regex *r, Term t, int next) {
    Grammar *g = r->g;
    int node = next;
    if (t.max == UNBOUNDED) {
        node = grammar_forward(g);
        grammar_define(g, node, grammar_either(g, next, emit(r, t.inner, node)));
    }
    for (int i = t.max == UNBOUNDED ? t.min : t.max; i > 0 && grammar_spend(g, 8); i--)
        node = grammar_either(g, emit(r, t.inner, node), i > t.min ? next : NEVER);
    return node;
}

static int emit_branches(Regex *r, int last, int next) {
    int ways = NEVER;
    for (; last != NO_TERM && grammar_spend(r->g, 8); last = r->terms.items[last].before)
        ways = grammar_either(r->g, ways, emit(r, r->terms.items[last].inner, next));
    return ways;
}

// Built backwards, `next` is all the rest of the text. So an assertion is an intersection with it.
static int emit(Regex *r, int last, int next) {
    Grammar *g = r->g;
    for (; last != NO_TERM && grammar_spend(g, 8); last = r->terms.items[last].before) {
        Term t = r->terms.items[last];
        if (t.kind == TERM_CHARACTER) {
            next = grammar_call(g, t.inner, next);
        } else if (t.kind == TERM_REPEAT) {
            next = emit_repeat(r, t, next);
        } else if (t.kind == TERM_GROUP) {
            next = emit_branches(r, t.inner, next);
        } else if (t.kind == TERM_END) {  // in its wide meaning, also before a last newline
            int newline = t.wide ? grammar_bytes(g, slice_of(r->escaped ? "\\n" : "\n"), r->end) : NEVER;
            int end = grammar_either(g, r->end, newline);
            next = next == r->anything ? end : grammar_intersect(g, next, end, false);
        } else {
            next =
                grammar_intersect(g, next, emit_branches(r, t.inner, r->anything), t.kind == TERM_NOT_AHEAD);
        }
    }
    return next;
}

static int skip_characters(Grammar *g, int character, int next) {
    int loop = grammar_forward(g);
    return grammar_define(g, loop, grammar_either(g, next, grammar_call(g, character, loop)));
}

int grammar_regex(Grammar *g, const char *source, bool escaped, int end) {
    Regex r = {.g = g, .source = source, .at = source, .escaped = escaped, .end = end};
    int any = spell_characters(&r, &(Characters){.items = &(Range){0, MAX_CODE}, .count = 1}), rule = NEVER;
    r.anything = skip_characters(g, any, end);
    do {
        r.n_carets = 0;
        int match = emit(&r, parse_sequence(&r, true), r.anything);
        rule = grammar_either(g, rule, r.n_carets ? match : skip_characters(g, any, match));
    } while (grammar_spend(g, 1) && take(&r, "|"));
    if (*r.at) unsupported(&r, "an unmatched )");
    free(r.terms.items);
    // A machine has one way to read each text. If it grows too large, the refusal comes now and not in the
    // middle of a reply. Raw text needs none here, since it is always intersected later.
    return r.ambiguous && escaped ? grammar_intersect(g, rule, rule, false) : rule;
}
