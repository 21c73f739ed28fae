/* values.c: the grammar rule for the values that fit one JSON Schema.
 *
 * The grammar must hold no text that a validator would reject. It need not hold every valid one: properties
 * come in the schema's order, and white space and digits are bounded. What cannot be enforced is refused,
 * with the name of its property, unless the schema is loose. Then as much of it holds as can.
 *
 * demand.c says what is asked of each value. Each distinct Demand becomes one rule, which is how recursion
 * ends.
 *
 *   1. The compiler   where in the schema it is
 *   2. Strings        lengths, patterns and formats
 *   3. Arrays
 *   4. Objects
 *   5. Values         enums and choices
 *   6. A whole schema */
#include "values.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "numbers.h"
#include "string_formats.h"

enum {
    MAX_DEMANDS = 50000,  // distinct ones
    MAX_LISTED = 5000,    // values of an enum: a mask visits each one that a token begins
    MAX_WAYS = 1200,      // optional properties in a row, or branches of a choice
    MAX_OVERLAPS = 64,    // pairs of a oneOf's branches that one value could fit
    MAX_NESTED_SETS = 4,  // objects within objects whose keys are counted
    MAX_SHARED_KEYS = 4,  // among more patternProperties than this, a key matches only one

    UNION_WORK = GRAMMAR_MAX_WORK / 16,  // for a try at joining patterns
};

// ---- 1. The compiler --------------------------------------------------------

typedef struct {
    int rule;
    int open_at;  // while it is being compiled, the number of arrays and objects around it; then -1
    int n_ways;   // in which it may begin
} Compiled;

typedef struct {
    char *path;
    int rule;
} Needed;

typedef struct {
    const char *name;  // NULL if it has none of the object's names
    int key, value;    // rules
} Member;

typedef struct {  // the members that an object must choose among, to have enough of them
    char *path;
    ARRAY(Member) members;
    int needed;
} Supply;

typedef struct {  // for one schema
    Grammar *g;
    const Common *common;
    Resolver *r;
    Numbering demands;
    ARRAY(Compiled) compiled;  // one for each
    int nesting;
    int raw_text;       // the pattern for a text that does not hold its closing tag; ANY_TEXT until needed
    bool cannot_unite;  // patterns were once too many to join

    // To say what is at fault.
    Text path;             // to the current value, as in "guests[].name". After a refusal it stays there
    int n_optional;        // steps of that path that a reply need not take
    ARRAY(Needed) needed;  // the values that every reply has, each before the one around it
    ARRAY(Supply) supplies;
} Compiler;

typedef struct {
    size_t length;
    int n_optional;
} Trail;

// Steps into a property, or for NULL into an item. Returns the way back.
static Trail enter(Compiler *c, const char *name, bool is_needed) {
    Trail back = {.length = c->path.length, .n_optional = c->n_optional};
    if (!is_needed) c->n_optional++;
    if (grammar_failure(c->g)) return back;
    text_printf(&c->path, "%s%.64s", name && c->path.length ? "." : "", name ? name : "[]");
    return back;
}

static int leave(Compiler *c, Trail back, int rule) {
    if (grammar_spend(c->g, c->path.length)) {
        if (!c->n_optional) PUSH(&c->needed, (Needed){.path = copy_string(c->path.data), .rule = rule});
        text_truncate(&c->path, back.length);
    }
    c->n_optional = back.n_optional;
    return rule;
}

static int value_rule(Compiler *c, const Demand *d);

// The rule for a value inside an array or an object.
static int inner_rule(Compiler *c, Demand d) {
    c->nesting++;
    int rule = value_rule(c, &d);
    c->nesting--;
    return rule;
}

static int literal(Compiler *c, const char *text, int next) {
    return grammar_bytes(c->g, slice_of(text), next);
}

// Appends a syntax's own text as a grammar sees it, where a marker has bytes of its own.
static void put_markup(Text *out, const Common *common, const char *text) {
    while (text && *text) {
        Marker found = NO_MARKER;
        for (Marker marker = OPENING_MARKER; marker < N_MARKERS && !found; marker++)
            if (common->markers[marker] && starts_with(text, common->markers[marker])) found = marker;

        Slice bytes = found ? marker_in_grammar(found) : (Slice){text, 1};
        text_add(out, bytes.data, bytes.length);
        text += found ? strlen(common->markers[found]) : 1;
    }
}

int markup_rule(const Common *common, const char *text, int next) {
    Text bytes = {0};
    put_markup(&bytes, common, text);
    next = grammar_bytes(common->g, text_slice(&bytes), next);
    text_free(&bytes);
    return next;
}

static int markup(Compiler *c, const char *text, int next) { return markup_rule(c->common, text, next); }

// The marker that stands in place of a string's quotes, as in Gemma's calls; or NULL.
static const char *quote_marker(const Compiler *c) {
    return c->common->syntax ? c->common->syntax->quote : NULL;
}

// White space or none, and then `next`.
static int spaced(Compiler *c, int next) {
    return grammar_either(c->g, next, grammar_call(c->g, c->common->space, next));
}

// A bracket or a separator. A set's own is marked.
static int punctuation(Compiler *c, const char *text, bool of_set, int next) {
    return literal(c, text, of_set ? grammar_mark(c->g, next) : next);
}

static int comma(Compiler *c, bool of_set, int next) { return punctuation(c, ",", of_set, spaced(c, next)); }

// Where strings stand between markers, a key needs none unless it would be misread.
#define NOT_IN_BARE_KEYS ":,{}[]\"'\\\t\r\n\xc0"
#define BARE_KEY_WORD "[^:,{}\\[\\]\"'\\\\\\x00-\\x20]+"

static void put_marked_string(Text *out, Compiler *c, const char *string, bool is_key) {
    size_t length = strlen(string);
    bool has_words_at_ends = length && string[0] != ' ' && string[length - 1] != ' ';
    const char *quote =
        is_key && has_words_at_ends && !strpbrk(string, NOT_IN_BARE_KEYS) ? NULL : quote_marker(c);
    put_markup(out, c->common, quote);
    json_bytes(out, string);
    put_markup(out, c->common, quote);
}

static void put_marked_value(Text *out, Compiler *c, const cJSON *value) {
    bool is_object = cJSON_IsObject(value);
    if (cJSON_IsString(value)) {
        put_marked_string(out, c, value->valuestring, false);
    } else if (is_object || cJSON_IsArray(value)) {
        text_put(out, is_object ? "{" : "[");
        for (const cJSON *each = value->child; each; each = each->next) {
            if (each != value->child) text_put(out, ",");
            if (is_object) put_marked_string(out, c, each->string, true);
            if (is_object) text_put(out, ":");
            put_marked_value(out, c, each);
        }
        text_put(out, is_object ? "}" : "]");
    } else {
        json_write(out, value, NULL);
    }
}

// One value or key, as it must be written.
static Text json_text(Compiler *c, const cJSON *value, bool is_key) {
    Text text = {0};
    if (!quote_marker(c)) {
        json_write(&text, value, &(JsonStyle){.comma = ", ", .colon = ": "});
    } else if (is_key) {
        put_marked_string(&text, c, or_empty(value->valuestring), true);
    } else {
        put_marked_value(&text, c, value);
    }
    resolver_spend(c->r, 64 + text.length);
    return text;
}

static int quoted_name(Compiler *c, const char *name, int next) {
    Text text = json_text(c, &(cJSON){.type = cJSON_String, .valuestring = (char *)name}, true);
    next = grammar_bytes(c->g, text_slice(&text), next);
    text_free(&text);
    return next;
}

// ---- 2. Strings -------------------------------------------------------------

// The rule for what follows a raw value.
static int end_of_value(Compiler *c) {
    return markup(c, c->common->syntax->padding, markup(c, c->common->syntax->value_close, END));
}

// From `min` to `max` characters of a JSON string, and then `end`.
static int counted_characters(Compiler *c, int min, int max, int end) {
    Grammar *g = c->g;
    int loop = grammar_forward(g);
    int more = grammar_count(g, min, max, grammar_call(g, c->common->character, loop));
    return grammar_define(g, loop, grammar_either(g, grammar_enough(g, min, end), more));
}

static int regexp_or(Compiler *c, const char *source, RegexpSense sense, int otherwise) {
    if (source) resolver_regexp(&otherwise, c->r, source, sense);
    return otherwise;
}

// The strings in a list.
static int listed_texts(Compiler *c, const cJSON *list) {
    Patterns *p = resolver_patterns(c->r);
    int texts = NO_TEXT;
    for (const cJSON *each = first_of(list); each; each = each->next)
        texts = pattern_either(p, texts, pattern_literal(p, each->valuestring, EMPTY_TEXT));
    return texts;
}

// The texts that fit every pattern and format. If `any_time`, the formats that name a time of day are left
// out.
static int string_pattern(Compiler *c, const Demand *d, bool any_time) {
    Resolver *r = c->r;
    Patterns *p = resolver_patterns(r);
    int texts = d->pattern;
    for (int i = 0; i < d->n_parts; i++) {
        const char *pattern = cJSON_GetStringValue(resolver_keyword(r, d->parts[i], "pattern"));
        const char *format = cJSON_GetStringValue(resolver_keyword(r, d->parts[i], "format"));
        const char *unmatched = cJSON_GetStringValue(resolver_keyword(r, d->parts[i], KEYWORD_UNMATCHED));
        if (format && any_time && strstr(format, "time")) format = NULL;

        texts = pattern_both(p, texts, regexp_or(c, pattern, REGEXP_SURELY_FOUND, ANY_TEXT));
        texts = pattern_both(p, texts,
                             regexp_or(c, format ? string_format(format) : NULL, REGEXP_WHOLE, ANY_TEXT));
        texts = pattern_except(p, texts, regexp_or(c, unmatched, REGEXP_MAYBE_FOUND, NO_TEXT));
        texts = pattern_except(p, texts, listed_texts(c, resolver_keyword(r, d->parts[i], KEYWORD_UNLISTED)));
    }
    return texts;
}

// A string between markers is raw text. But distinct.c reads a set as JSON, so in one it needs no escapes.
static int spell_marked_string(Compiler *c, const Demand *d, int texts, TextForm form, int64_t allowance) {
    bool is_bare = d->spelling == AS_BARE_KEY;
    const char *limit = d->in_set || d->n_sets ? "[^\"\\\\]*" : NULL;
    if (is_bare) limit = BARE_KEY_WORD "( " BARE_KEY_WORD ")*";
    Patterns *p = resolver_patterns(c->r);
    texts = pattern_both(p, texts, regexp_or(c, limit, REGEXP_WHOLE, ANY_TEXT));

    const char *quote = is_bare ? NULL : quote_marker(c);
    form.escaped = false;
    form.end = markup(c, quote, END);
    int rule = pattern_rule(p, c->g, texts, form, allowance);
    return rule == TOO_INTRICATE ? rule : markup(c, quote, rule);
}

// The rule for a whole string of the pattern, as long as the demand allows; or TOO_INTRICATE.
static int spell_string(Compiler *c, const Demand *d, int texts, int64_t allowance) {
    Patterns *p = resolver_patterns(c->r);
    TextForm form = {.escaped = d->spelling == AS_JSON};
    form.min = demand_size(c->r, d, "minLength");
    form.max = demand_size(c->r, d, "maxLength");
    if (form.min > form.max) return NEVER;
    if (quote_marker(c)) return spell_marked_string(c, d, texts, form, allowance);

    // Raw text must not hold its closing tag.
    if (!form.escaped) {
        if (c->raw_text == ANY_TEXT) {
            int tag = pattern_literal(p, c->common->syntax->value_close, ANY_TEXT);
            c->raw_text = pattern_except(p, ANY_TEXT, pattern_search(p, tag));
        }
        form.end = end_of_value(c);
        return pattern_rule(p, c->g, pattern_both(p, texts, c->raw_text), form, allowance);
    }

    // A pattern spells each character in one way. A free string may also use any escape.
    form.end = literal(c, "\"", END);
    bool is_free = texts == ANY_TEXT && !d->in_set;
    int rule = is_free ? counted_characters(c, form.min, form.max, form.end)
                       : pattern_rule(p, c->g, texts, form, allowance);
    return rule == TOO_INTRICATE ? rule : literal(c, "\"", rule);
}

static int string_rule(Compiler *c, const Demand *d) {
    int64_t allowance = *c->r->budget / 2;
    int rule = spell_string(c, d, string_pattern(c, d, false), allowance);

    // zod calls a time with no offset a "time" too, and says what it means with a pattern.
    if (rule == NEVER && demand_keyword(c->r, d, "pattern"))
        rule = spell_string(c, d, string_pattern(c, d, true), allowance);
    if (rule != TOO_INTRICATE) return rule;

    const char *source = cJSON_GetStringValue(demand_keyword(c->r, d, "pattern"));
    if (source) resolver_unsupported(c->r, "the pattern \"%.200s\" is too complex", source);
    resolver_unsupported(c->r, "the string's constraints are too complex");

    // A loose schema goes without them.
    Demand plain = {.spelling = d->spelling, .in_set = d->in_set, .n_sets = d->n_sets};
    rule = spell_string(c, &plain, d->pattern, allowance / 4);
    return rule == TOO_INTRICATE ? NEVER : rule;
}

// ---- 3. Arrays --------------------------------------------------------------

typedef struct {
    int rule;      // for one item or member
    int min, max;  // of them
    bool of_set;
    bool adjacent;  // there are no commas between them
} Series;

// From 1 to `max`, and `min` at least, and then `close`.
static int series_rule(Compiler *c, Series s, int close) {
    Grammar *g = c->g;
    if (s.rule == NEVER || s.max < MAX(s.min, 1)) return NEVER;
    int after = grammar_forward(g);
    int one = grammar_call(g, s.rule, after);
    int more = grammar_count(g, s.min, s.max, s.adjacent ? one : comma(c, s.of_set, one));
    grammar_define(g, after, grammar_either(g, grammar_enough(g, s.min, close), more));
    return grammar_count(g, s.min, s.max, one);
}

// A set's members must not run out before it may close. Their rules are all finished, as none leads outside.
static void check_supply(Compiler *c, int size_before, int rule, int needed, const char *keyword) {
    grammar_prune(c->g, size_before);
    if (needed > 1 && !grammar_has_values(c->g, rule, needed))
        resolver_refuse(c->r, "\"%s\" asks for more distinct values than can be written", keyword);
}

static bool is_set(Compiler *c, const Demand *d, int tuple_length, int min, int max) {
    Resolver *r = c->r;
    bool is_asked = false;
    for (int i = 0; i < d->n_parts; i++)
        is_asked |= cJSON_IsTrue(resolver_keyword(r, d->parts[i], "uniqueItems"));
    if (!is_asked || max < 2) return false;

    // A tuple's first item could take the one value that its second must have.
    if (d->in_set) return resolver_unsupported(r, "\"uniqueItems\" is not supported within another set");
    if (tuple_length && min > 1)
        return resolver_unsupported(r, "\"uniqueItems\" is not supported for a tuple");

    // Lists and objects lose some of their forms in a set, which a loose schema is better off without.
    Demand item = demand_of_item(r, d, tuple_length);
    return !r->is_loose || !(demand_types(r, &item) & (JSON_ARRAYS | JSON_OBJECTS));
}

static int item_rule(Compiler *c, const Demand *array, int index, bool of_set, int needed) {
    Trail back = enter(c, NULL, needed > 0);
    int size = grammar_size(c->g);
    Demand item = demand_of_item(c->r, array, index);
    item.in_set |= of_set;
    int rule = inner_rule(c, item);
    if (of_set) check_supply(c, size, rule, needed, "minItems");
    return leave(c, back, rule);
}

static int array_rule(Compiler *c, const Demand *d) {
    Grammar *g = c->g;
    int min = demand_size(c->r, d, "minItems");
    int max = demand_size(c->r, d, "maxItems");
    if (min > max) return NEVER;
    int n = demand_tuple_length(c->r, d);
    n = MIN(n, max);
    bool of_set = is_set(c, d, n, min, max);
    int bracket = punctuation(c, "]", of_set, END);
    int close = spaced(c, bracket);

    // Going backwards, `items` writes one or more of those that remain: any past the tuple, then the tuple's.
    Series later = {.min = min - n, .max = max == UNBOUNDED ? max : max - n, .of_set = of_set};
    later.rule = item_rule(c, d, n, of_set, later.min);
    int items = series_rule(c, later, close);
    for (int i = n - 1; i >= 0 && grammar_spend(g, 1); i--) {
        int after = grammar_either(g, comma(c, of_set, items), i + 1 >= min ? close : NEVER);
        items = grammar_call(g, item_rule(c, d, i, of_set, i < min), after);
    }
    return punctuation(c, "[", of_set, spaced(c, grammar_either(g, items, min ? NEVER : bracket)));
}

// ---- 4. Objects -------------------------------------------------------------

typedef struct {
    const Demand *d;
    bool is_json;  // or else its members are a call's pairs
    Names names;
    bool of_set;  // its keys are watched for repeats
} Object;

// The tag that holds a key, less its close.
static int key_tag(Compiler *c, const char *name, int next) {
    if (strpbrk(name, NOT_IN_TAGS))
        return resolver_unsupported(c->r, "the name \"%.100s\" cannot stand in an XML tag", name);
    return markup(c, c->common->syntax->key_open, literal(c, name, next));
}

// That close, which may say whether the value is a string; and all else that comes before the value.
static int after_key(Compiler *c, bool is_json, int value) {
    const CallSyntax *syntax = c->common->syntax;
    value = markup(c, syntax->padding, value);
    if (syntax->value_open) value = markup(c, syntax->gap, markup(c, syntax->value_open, value));
    return markup(c, is_json && syntax->json_key_close ? syntax->json_key_close : syntax->key_close, value);
}

// Where strings have no quotes, a value is JSON if it cannot be a string, or if it can be anything at all.
static bool is_always_json(JsonTypes types) { return !(types & JSON_STRINGS) || types == JSON_ANY; }

// The raw texts that a reader could take for JSON of one of these types.
static int lookalikes(Compiler *c, JsonTypes types) {
    static const struct {
        JsonTypes types;
        const char *source;
    } kinds[] = {
        {JSON_NULLS, "^\\uFEFF?\\s*null\\s*$"},
        {JSON_BOOLEANS, "^\\uFEFF?\\s*(true|false)\\s*$"},
        {JSON_NUMBERS, "^\\uFEFF?\\s*-?\\d+(\\.\\d+)?([eE][-+]?\\d+)?\\s*$"},
        {JSON_ARRAYS | JSON_OBJECTS, "^\\uFEFF?\\s*[{\\[]"},
    };
    int texts = NO_TEXT;
    for (size_t i = 0; i < COUNT(kinds); i++) {
        if (!(types & kinds[i].types)) continue;
        int kind = regexp_or(c, kinds[i].source, REGEXP_SURELY_FOUND, NO_TEXT);
        texts = pattern_either(resolver_patterns(c->r), texts, kind);
    }
    return texts;
}

// The rule for a pair, from the end of its key on. Whoever reads it does not know which branch of the schema
// it was written for, so it is spelt for all the types that the reader expects.
static int pair_value(Compiler *c, const char *name, Demand d) {
    int64_t work;
    JsonTypes expected = demand_parameter_types(c->r->root, name, &work);
    grammar_spend(c->g, work);
    JsonTypes types = demand_types(c->r, &d);
    if (is_always_json(expected))
        return after_key(c, true, grammar_call(c->g, inner_rule(c, d), end_of_value(c)));

    // Every type but a string is JSON.
    d.types &= ~JSON_STRINGS;
    int json = grammar_call(c->g, inner_rule(c, d), end_of_value(c));

    // A string is raw text, which must not look like one of those. A null will do no harm if it is allowed.
    d.types = types & JSON_STRINGS;
    d.spelling = AS_TEXT;
    d.pattern =
        pattern_except(resolver_patterns(c->r), ANY_TEXT, lookalikes(c, expected & ~(types & JSON_NULLS)));
    return grammar_either(c->g, after_key(c, true, json), after_key(c, false, inner_rule(c, d)));
}

// The rule for the keys of a pattern that propertyNames also allows.
static int key_rule(Compiler *c, const Object *o, int texts) {
    Demand key = {.types = JSON_STRINGS, .pattern = texts, .in_set = o->of_set || o->d->in_set};
    for (int i = 0; i < o->d->n_parts; i++)
        demand_add(c->r, &key, resolver_keyword(c->r, o->d->parts[i], "propertyNames"));

    int size = grammar_size(c->g);
    int rule = inner_rule(c, key);

    // In a set, a key may have only one spelling.
    if (quote_marker(c) && !key.in_set && !o->d->n_sets) {
        key.spelling = AS_BARE_KEY;
        rule = grammar_either(c->g, rule, inner_rule(c, key));
    }
    grammar_prune(c->g, size);
    return rule;
}

static int member_rule(Compiler *c, const Object *o, Member m, int next) {
    Grammar *g = c->g;
    const CallSyntax *syntax = c->common->syntax;
    if (o->is_json)
        return grammar_call(g, m.key,
                            punctuation(c, ":", o->of_set, spaced(c, grammar_call(g, m.value, next))));

    int value = grammar_call(g, m.value, markup(c, syntax->gap, next));
    return m.key == NEVER ? NEVER : key_tag(c, m.name, value);
}

static Member named_member(Compiler *c, const Object *o, const char *name, bool is_needed) {
    Trail back = enter(c, name, is_needed);
    Member m = {.name = name, .key = quoted_name(c, name, END)};
    if (demand_keyword(c->r, o->d, "propertyNames")) {
        int allowed = key_rule(c, o, pattern_literal(resolver_patterns(c->r), name, EMPTY_TEXT));
        if (grammar_is_dead(c->g, allowed)) m.key = NEVER;
    }

    Demand d = demand_of_property(c->r, o->d, name);
    d.n_sets += o->of_set;
    m.value = o->is_json ? inner_rule(c, d) : pair_value(c, name, d);
    leave(c, back, m.key == NEVER ? NEVER : m.value);
    return m;
}

// Any pair at all, for a loose schema that names none.
static int any_pair(Compiler *c) {
    const CallSyntax *syntax = c->common->syntax;
    int value = inner_rule(c, (Demand){.types = JSON_STRINGS, .spelling = AS_TEXT});
    int rest = after_key(c, false, grammar_call(c->g, value, markup(c, syntax->gap, END)));
    TextForm form = {.max = UNBOUNDED, .end = rest};
    int keys = regexp_or(c, "[^<>\\x00-\\x1f]+", REGEXP_WHOLE, NO_TEXT);
    int key = pattern_rule(c->r->patterns, c->g, keys, form, *c->r->budget);
    return key == TOO_INTRICATE ? NEVER : markup(c, syntax->key_open, key);
}

// A model that is offered more members than the schema speaks of makes them up. So the schema must ask for
// them.
static bool wants_any_key(Compiler *c, const Demand *d) {
    bool speaks = demand_keyword(c->r, d, "patternProperties");
    for (int i = 0; i < d->n_parts; i++)
        speaks |= resolver_keyword(c->r, d->parts[i], "properties") &&
                  !resolver_member(c->r, d->parts[i], KEYWORD_OPEN);
    return !speaks || demand_keyword(c->r, d, "additionalProperties");
}

// The keys that match exactly these entries of patternProperties, and are none of the object's names.
static int other_keys(Compiler *c, const Object *o, const KeyPatterns *patterns, unsigned matched) {
    Patterns *p = resolver_patterns(c->r);
    int keys = ANY_TEXT;
    int taken = NO_TEXT;
    for (int i = 0; i < o->names.count; i++)
        taken = pattern_either(p, taken, pattern_literal(p, o->names.items[i], EMPTY_TEXT));

    for (int i = 0; i < patterns->count; i++) {
        const char *source = patterns->entries[i]->string;
        if (matched >> i & 1) {
            keys = pattern_both(p, keys, regexp_or(c, source, REGEXP_SURELY_FOUND, ANY_TEXT));
        } else {
            taken = pattern_either(p, taken, regexp_or(c, source, REGEXP_MAYBE_FOUND, NO_TEXT));
        }
    }
    return pattern_except(p, keys, taken);
}

// The rule for a member that has none of the names. There must be `needed` distinct keys for such.
static int other_member(Compiler *c, const Object *o, int needed) {
    Grammar *g = c->g;
    bool wants_any = wants_any_key(c, o->d);
    if (!o->is_json) {
        bool is_open =
            wants_any && !o->names.count && demand_of_other(c->r, o->d, &(KeyPatterns){0}, 0).types;
        return c->r->is_loose && is_open ? any_pair(c) : NEVER;
    }

    int members = NEVER;
    Supply supply = {.needed = needed};
    KeyPatterns patterns = demand_key_patterns(c->r, o->d);
    for (unsigned matched = !wants_any; matched < 1u << patterns.count && grammar_spend(g, 1); matched++) {
        if (patterns.count > MAX_SHARED_KEYS && (matched & (matched - 1))) continue;
        Trail back = enter(c, "*", false);
        Demand value = demand_of_other(c->r, o->d, &patterns, matched);
        value.n_sets += o->of_set;

        Member m = {0};
        if (demand_types(c->r, &value)) m.key = key_rule(c, o, other_keys(c, o, &patterns, matched));
        if (!grammar_is_dead(g, m.key)) {
            m.value = inner_rule(c, value);
            members = grammar_either(g, members, member_rule(c, o, m, END));
            if (o->of_set) PUSH(&supply.members, m);
        }
        leave(c, back, END);
    }

    if (supply.members.count) {
        supply.path = copy_string(text_slice(&c->path).data);
        PUSH(&c->supplies, supply);
    }
    return members;
}

// A key counts only if some value can follow it. A value may lead back to the object around it, so that is
// known only when the whole schema is compiled and pruned.
static void check_keys(Compiler *c, const Supply *supply) {
    if (grammar_failure(c->g)) return;
    int keys = NEVER;
    for (int i = 0; i < supply->members.count; i++) {
        Member m = supply->members.items[i];
        if (!grammar_is_dead(c->g, m.value)) keys = grammar_either(c->g, keys, m.key);
    }

    if (keys != NEVER) check_supply(c, grammar_size(c->g), keys, supply->needed, "minProperties");
    if (grammar_failure(c->g)) text_put(&c->path, supply->path);
}

// Going backwards, members[k] writes one or more of the remaining ones if k have been written, skipping only
// the optional. Most objects need no count, and have k = 0 throughout.
static int members_rule(Compiler *c, const Object *o, Series other, int n_required, int close) {
    Grammar *g = c->g;
    int n = o->names.count;
    bool is_counted = other.max < n || other.min > MAX(n_required, 1);
    int top =
        !is_counted ? 0 : MIN(n, other.max == UNBOUNDED ? other.min : other.max);  // higher counts are alike
    int *members = allocate(top + 1, sizeof *members);
    for (int k = 0; k <= top; k++) {
        Series rest = other;
        rest.min = is_counted ? other.min - k : 0;
        if (other.max != UNBOUNDED) rest.max -= is_counted ? k : n;
        if (o->d->in_set) rest.max = MIN(rest.max, 1);  // two could come in either order
        members[k] = series_rule(c, rest, close);
    }

    bool may_close = true;
    for (int i = n - 1, n_optional = 0; i >= 0 && grammar_spend(g, 1 + top); i--) {
        bool is_needed = demand_need(c->r, o->d, o->names.items[i]) != OPTIONAL;
        Member m = named_member(c, o, o->names.items[i], is_needed);
        for (int k = 0; k <= MIN(i, top); k++) {
            int more = members[MIN(k + 1, top)];
            bool is_enough = may_close && (!is_counted || k + 1 >= other.min);
            int after =
                grammar_either(g, o->is_json ? comma(c, false, more) : more, is_enough ? close : NEVER);
            int named = k < other.max ? member_rule(c, o, m, after) : NEVER;
            members[k] = is_needed ? named : grammar_either(g, named, members[k]);
        }

        may_close &= !is_needed;
        n_optional = is_needed ? 0 : n_optional + 1;
        if (n_optional > MAX_WAYS)
            resolver_refuse(c->r, "there are over %d optional properties in one place", MAX_WAYS);
    }

    int rule = members[0];
    free(members);
    return rule;
}

static int compare_names(const void *a, const void *b) {
    const char *first = *(const char *const *)a;
    const char *second = *(const char *const *)b;
    int order = strcasecmp(first, second);
    return order ? order : strcmp(first, second);
}

// Gemma has only ever seen keys in the alphabet's order. In any other it would pass over optional ones.
static Names names_in_order(Compiler *c, const Demand *d) {
    Names names = demand_names(c->r, d);
    if (quote_marker(c) && names.count)
        qsort((void *)names.items, names.count, sizeof *names.items, compare_names);
    return names;
}

static int object_rule(Compiler *c, const Demand *d) {
    Resolver *r = c->r;
    Series other = {.min = demand_size(r, d, "minProperties"), .max = demand_size(r, d, "maxProperties")};
    if (other.min > other.max) return NEVER;
    Object o = {.d = d, .is_json = d->spelling == AS_JSON, .names = names_in_order(c, d)};
    int n_required = 0;
    for (int i = 0; i < o.names.count && grammar_spend(c->g, 1); i++)
        n_required += demand_need(r, d, o.names.items[i]) != OPTIONAL;

    // A key that comes twice counts once. That matters only if the minimum leans on two that have no name.
    int needed = other.min - n_required;
    o.of_set = needed > 1 && o.is_json && !d->in_set;
    if (o.of_set && d->n_sets == MAX_NESTED_SETS)
        resolver_refuse(r, "\"minProperties\" is supported for up to %d objects within one another",
                        MAX_NESTED_SETS);
    other.rule = other_member(c, &o, needed);
    other.adjacent = !o.is_json;
    if (d->in_set && d->types == JSON_OBJECTS && other.rule != NEVER)
        resolver_refuse(r, "\"uniqueItems\" is supported for objects only if they name all their properties");

    int brace = markup(c, o.is_json ? "}" : c->common->syntax->body_close, END);
    int members = members_rule(c, &o, other, n_required, o.is_json ? spaced(c, brace) : brace);
    free((void *)o.names.items);

    members = grammar_either(c->g, members, n_required || other.min ? NEVER : brace);
    return o.is_json ? punctuation(c, "{", o.of_set && other.rule != NEVER, spaced(c, members)) : members;
}

// ---- 5. Values --------------------------------------------------------------

// A value of any type that the demand leaves.
static int typed_rule(Compiler *c, const Demand *d) {
    Grammar *g = c->g;
    int rule = d->types & JSON_NULLS ? literal(c, "null", END) : NEVER;
    if (d->types & JSON_BOOLEANS)
        rule = grammar_either(g, rule, grammar_either(g, literal(c, "true", END), literal(c, "false", END)));
    if (d->types & JSON_NUMBERS)
        rule = grammar_either(g, rule, numbers_rule(c->r, d, c->common->integer, c->common->number));
    if (d->types & JSON_STRINGS) rule = grammar_either(g, rule, string_rule(c, d));
    if (d->types & JSON_ARRAYS) rule = grammar_either(g, rule, array_rule(c, d));
    if (d->types & JSON_OBJECTS) rule = grammar_either(g, rule, object_rule(c, d));
    return rule;
}

// 1e999 is read as infinity, which JSON cannot spell.
static bool is_finite(const cJSON *value) {
    for (const cJSON *each = value->child; each; each = each->next)
        if (!is_finite(each)) return false;
    return isfinite(value->valuedouble);
}

static int listed_values(Compiler *c, const Demand *d, const cJSON *k) {
    if (d->spelling == AS_PARAMETERS)
        return resolver_refuse(c->r, "\"%s\" is not supported for a whole XML call", k->string);

    Texts texts = {0};
    for (const cJSON *v = first_listed(k); v && resolver_spend(c->r, 4); v = next_listed(k, v)) {
        if (!(json_type_of(v) & d->types)) continue;
        Text text = json_text(c, v, d->spelling == AS_BARE_KEY);
        if (d->spelling == AS_TEXT) {
            text_truncate(&text, 0);
            json_bytes(&text, v->valuestring);
            put_markup(&text, c->common, c->common->syntax->padding);
            put_markup(&text, c->common, c->common->syntax->value_close);
        }
        PUSH(&texts, text);
        if (texts.count > MAX_LISTED) resolver_refuse(c->r, "an enum has more than %d values", MAX_LISTED);
        if (!is_finite(v)) resolver_refuse(c->r, "\"%s\" lists a number that is too large", k->string);
    }
    return grammar_any_text(c->g, texts, END);
}

// The listed values that also pass the other keywords, if there are any.
static int enum_rule(Compiler *c, const Demand *d) {
    JsonTypes types = demand_types(c->r, d);
    int rule = -1;
    bool others = d->spelling == AS_TEXT || d->pattern != ANY_TEXT || (d->in_set && types & ~JSON_STRINGS);
    if (quote_marker(c) && (d->in_set || d->n_sets)) others = true;
    for (int i = 0; i < d->n_parts; i++) {
        for (const cJSON *k = d->parts[i]->child; k && grammar_spend(c->g, 32); k = k->next) {
            if (resolver_check(c->r, d->parts[i], k) != ROLE_VALUE) continue;
            if (strcmp(k->string, "enum") && strcmp(k->string, "const")) {
                others = true;
                continue;
            }
            int values = listed_values(c, d, k);
            rule = rule < 0 ? values : grammar_intersect(c->g, rule, values);
        }
    }
    if (rule < 0) return NEVER;
    if (!others) return rule;

    Demand rest = *d;
    rest.types &= types | (types & JSON_NUMBERS ? JSON_NUMBERS : 0);
    return grammar_intersect(c->g, rule, typed_rule(c, &rest));
}

static bool is_plain_string(Compiler *c, const Demand *d) {
    return d->types & JSON_STRINGS && !d->n_choices && !demand_listing(c->r, d);
}

static bool have_same_lengths(Compiler *c, const Demand *a, const Demand *b) {
    return demand_size(c->r, a, "minLength") == demand_size(c->r, b, "minLength") &&
           demand_size(c->r, a, "maxLength") == demand_size(c->r, b, "maxLength");
}

typedef ARRAY(Demand) Demands;

// Branches that allow a string stay open together, and each mask would pay for them all. So those that differ
// only in their patterns become one rule, if that is not too much work. They keep only their other types.
static int unite_strings(Compiler *c, Demands *branches) {
    const Demand *leader = NULL;
    ARRAY(int) united = {0};
    for (int i = 0; i < branches->count && !c->cannot_unite; i++) {
        const Demand *d = &branches->items[i];
        if (!is_plain_string(c, d) || (leader && !have_same_lengths(c, leader, d))) continue;
        if (demand_keyword(c->r, d, "format") && demand_keyword(c->r, d, "pattern")) continue;
        if (!leader) leader = d;
        PUSH(&united, i);
    }

    int rule = NEVER;
    if (united.count > 1) {
        int texts = NO_TEXT;
        for (int i = 0; i < united.count; i++) {
            int its = string_pattern(c, &branches->items[united.items[i]], false);
            texts =
                its == ANY_TEXT || texts == ANY_TEXT ? ANY_TEXT : pattern_either(c->r->patterns, texts, its);
        }
        rule = spell_string(c, leader, texts, UNION_WORK);
        c->cannot_unite = rule == TOO_INTRICATE;
        for (int i = 0; i < united.count && !c->cannot_unite; i++)
            branches->items[united.items[i]].types &= ~JSON_STRINGS;
    }
    free(united.items);
    return rule == TOO_INTRICATE ? NEVER : rule;
}

// oneOf is anyOf, provided that no value fits two branches. Where one might, each is told to fail the other.
static void separate_branches(Compiler *c, const Demand *d, Demands *branches) {
    int n_overlaps = 0;
    Demand *narrowed = duplicate(branches->items, branches->count * sizeof(Demand));
    const cJSON *a = last_choice(d)->child;
    for (int i = 0; i < branches->count; i++) {
        const cJSON *b = a->next;
        for (int j = i + 1; j < branches->count && grammar_spend(c->g, 1); j++) {
            if (!demand_excludes(c->r, &branches->items[i], &branches->items[j])) {
                n_overlaps++;
                demand_rule_out(c->r, &narrowed[i], d, b);
                demand_rule_out(c->r, &narrowed[j], d, a);
            }
            if (n_overlaps > MAX_OVERLAPS)
                resolver_refuse(c->r, "\"oneOf\" has too many branches that overlap: use anyOf");
            b = b->next;
        }
        a = a->next;
    }
    memcpy(branches->items, narrowed, branches->count * sizeof(Demand));
    free(narrowed);
}

// Two branches could write one object's properties in different orders, and a set would not see the repeat.
static void refuse_two_spellings(Compiler *c, const Demands *branches) {
    for (int i = 0; i < branches->count; i++) {
        Demand a = branches->items[i];
        a.types &= JSON_ARRAYS | JSON_OBJECTS;
        for (int j = 0; j < i && a.types && grammar_spend(c->g, 1); j++)
            if (!demand_excludes(c->r, &a, &branches->items[j]))
                resolver_refuse(
                    c->r,
                    "\"uniqueItems\" is not supported for lists or objects that could fit two branches");
    }
}

static Compiled compile_demand(Compiler *c, const Demand *d);

static Compiled choice_rule(Compiler *c, const Demand *d) {
    const char *too_wide = "there are too many branches in one place";
    if (cJSON_GetArraySize(last_choice(d)) > MAX_WAYS) resolver_refuse(c->r, "%s", too_wide);
    Demands branches = {0};
    for (const cJSON *each = last_choice(d)->child; each && grammar_spend(c->g, 2 * sizeof *d);
         each = each->next)
        PUSH(&branches, demand_choose(c->r, *d, each));
    bool is_one_of = !strcmp(last_choice(d)->string, "oneOf") && !c->r->is_loose;
    if (is_one_of && branches.count) separate_branches(c, d, &branches);
    if (d->in_set) refuse_two_spellings(c, &branches);

    Compiled choice = {.rule = unite_strings(c, &branches)};
    c->n_optional++;
    for (int i = 0; i < branches.count; i++) {
        Compiled branch = compile_demand(c, &branches.items[i]);
        choice.rule = grammar_either(c->g, choice.rule, branch.rule);
        choice.n_ways += branch.n_ways;
        if (choice.n_ways > MAX_WAYS) resolver_refuse(c->r, "%s", too_wide);
    }
    c->n_optional--;
    free(branches.items);
    return choice;
}

static Compiled compile_demand(Compiler *c, const Demand *d) {
    Resolver *r = c->r;
    if (r->depth >= MAX_SCHEMA_DEPTH) resolver_refuse(r, "the schema has over %d levels", MAX_SCHEMA_DEPTH);
    if (c->compiled.count > MAX_DEMANDS)
        resolver_refuse(r, "the schema is too large: over %d parts", MAX_DEMANDS);
    if (!d->types || !grammar_spend(c->g, 128)) return (Compiled){.rule = NEVER};

    // A demand gets its node before it is compiled, so that it can refer to itself.
    bool fresh;
    int index = numbering_add(&c->demands, d, sizeof *d, &fresh);
    if (fresh) {
        PUSH(&c->compiled, (Compiled){.rule = grammar_forward(c->g), .open_at = c->nesting, .n_ways = 1});
        r->depth++;
        Compiled made = {.n_ways = 1};
        if (d->n_choices) {
            made = choice_rule(c, d);
        } else {
            made.rule = demand_listing(r, d) ? enum_rule(c, d) : typed_rule(c, d);
        }
        r->depth--;

        Compiled *entry = &c->compiled.items[index];
        *entry = (Compiled){
            .rule = grammar_define(c->g, entry->rule, made.rule), .open_at = -1, .n_ways = made.n_ways};
    }

    if (c->compiled.items[index].open_at == c->nesting)
        resolver_refuse(r, "the schema has a $ref cycle that enters no array or object");
    return c->compiled.items[index];
}

// The rule for the values that meet the demand.
static int value_rule(Compiler *c, const Demand *d) { return compile_demand(c, d).rule; }

// ---- 6. A whole schema ------------------------------------------------------

// The value with no text that lies deepest, among those that every reply must have.
static void blame_dead_end(Compiler *c) {
    for (int i = 0; i < c->needed.count && !c->path.length; i++)
        if (grammar_is_dead(c->g, c->needed.items[i].rule)) text_put(&c->path, c->needed.items[i].path);
    grammar_refuse(c->g, "no value can be written for the schema");
}

int values_rule(const Common *common, const cJSON *schema, Demand d, bool is_loose, Error *error) {
    Grammar *g = common->g;
    Resolver r = {.root = schema, .g = g, .budget = grammar_budget(g), .is_loose = is_loose};
    Compiler c = {.g = g, .common = common, .r = &r};
    int size = grammar_size(g);
    demand_add(&r, &d, schema);
    int rule = value_rule(&c, &d);
    grammar_prune(g, size);
    for (int i = 0; i < c.supplies.count; i++) check_keys(&c, &c.supplies.items[i]);
    if (grammar_spend(g, 0) && grammar_is_dead(g, rule)) blame_dead_end(&c);

    if (grammar_failure(g)) {
        error_set(error, "%s", grammar_failure(g));
        if (c.path.length) error_set(error, "property \"%.300s\": %s", c.path.data, grammar_failure(g));
        grammar_take_back(g, size);
        rule = NEVER;
    }

    for (int i = 0; i < c.needed.count; i++) free(c.needed.items[i].path);
    free(c.needed.items);
    for (int i = 0; i < c.supplies.count; i++) {
        free(c.supplies.items[i].path);
        free(c.supplies.items[i].members.items);
    }
    free(c.supplies.items);
    text_free(&c.path);
    free(c.compiled.items);
    numbering_free(&c.demands);
    resolver_free(&r);
    return rule;
}
