/* jinja_builtins.c: the filters, tests, methods and functions that published chat templates call.
 *
 * All have one shape. The tables at the end give each its name and its parameters, so to add one, write a
 * function and a row. Near twins, such as min and max, share a function and differ in the row's `variant`.
 *
 *   1. Strings and numbers
 *   2. Collections
 *   3. JSON
 *   4. Tests and functions
 *   5. The tables */
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <utf8proc.h>

#include "jinja_private.h"

enum { MAX_PARAMETERS = 4, ANY = -1, MAX_RANGE = 100000 };

typedef struct {
    Value self;                 // what is filtered or tested, or whose method this is
    Value arg[MAX_PARAMETERS];  // in the order of the parameters; MISSING if not given
    const Arguments *all;       // for those that take ANY
    int variant;
} Call;

struct Builtin {
    const char *name;
    Value (*run)(Run *r, const Call *c);
    int variant;
    int n_required;
    const char *parameters[MAX_PARAMETERS];
};

static Value need_string(Run *r, Value v) {
    if (v.type != STRING) value_refuse(r, "a string", v);
    return v;
}

static Value argument_or(Value v, Value otherwise) { return v.type == MISSING ? otherwise : v; }

static char *c_string(Run *r, Value s) { return memcpy(run_allocate(r, s.length + 1), s.text, s.length); }

static Value retyped(Value v, Type type) {
    v.type = type;
    return v;
}

// ---- 1. Strings and numbers -------------------------------------------------

enum { SAFE = 1 };

static Value to_string(Run *r, const Call *c) {
    Value s = value_string(r, c->self);
    s.markup |= c->variant == SAFE;
    return s;
}

static Value strip(Run *r, const Call *c) {
    if (is_given(c->arg[0])) need_string(r, c->arg[0]);
    return string_strip(r, value_string(r, c->self), c->arg[0], c->variant);
}

enum { LOWER, UPPER, CAPITALIZE, TITLE };

static Value recase(Run *r, Value s, int style) {
    size_t start = r->out->length;
    bool upper = style != LOWER;
    for (int at = 0; at < s.length;) {
        int code = string_code(s, &at);
        run_spend(r, 2);
        if (code < 0) {
            run_add(r, s.text + at - 1, 1);
            continue;
        }
        run_put_code(r, upper ? utf8proc_toupper(code) : utf8proc_tolower(code));
        upper = style == UPPER || (style == TITLE && !utf8proc_islower(code) && !utf8proc_isupper(code));
    }
    return string_take(r, start);
}

static Value change_case(Run *r, const Call *c) { return recase(r, value_string(r, c->self), c->variant); }

static Value has_affix(Run *r, const Call *c) {
    Value s = c->self, affixes = c->arg[0];
    if (affixes.type != TUPLE) affixes = (Value){.type = TUPLE, .items = c->arg, .length = 1};
    run_spend(r, affixes.length);
    for (int i = 0; i < affixes.length; i++) {
        Value affix = need_string(r, affixes.items[i]);
        int from = c->variant == LEFT ? 0 : s.length - affix.length;
        if (affix.length <= s.length && value_equal(r, string_part(s, from, from + affix.length), affix))
            return new_boolean(true);
    }
    return new_boolean(false);
}

// Cuts at the first `limit` separators, or at all of them if that is negative.
static Value split_at(Run *r, Value s, Value separator, int64_t limit) {
    if (!need_string(r, separator).length) run_fail(r, "the separator is empty");
    Value parts = {.type = LIST};
    int from = 0;
    for (int at; parts.length != limit && (at = string_find(r, s, separator, from)) >= 0;) {
        array_push(r, &parts, string_part(s, from, at));
        from = at + separator.length;
    }
    array_push(r, &parts, string_part(s, from, s.length));
    return parts;
}

static Value split_words(Run *r, Value s) {
    Value words = {.type = LIST};
    run_spend(r, s.length);
    for (int from = 0, at = 0; from < s.length;) {
        int end = at;
        if (at < s.length && !code_is_space(string_code(s, &at))) continue;
        if (end > from) array_push(r, &words, string_part(s, from, end));
        from = at;
    }
    return words;
}

static Value split(Run *r, const Call *c) {
    if (!is_given(c->arg[0]) && !is_given(c->arg[1])) return split_words(r, c->self);
    return split_at(r, c->self, c->arg[0], value_integer(r, argument_or(c->arg[1], new_integer(-1))));
}

static Value replace(Run *r, const Call *c) {
    Value s = value_string(r, c->self), old = value_string(r, c->arg[0]), new = value_string(r, c->arg[1]);
    int64_t left = is_given(c->arg[2]) ? value_integer(r, c->arg[2]) : -1;
    size_t start = r->out->length;
    int done = 0;
    for (int from = 0, at; left && (at = string_find(r, s, old, from)) >= 0; left -= left > 0) {
        run_add(r, s.text + done, at - done);
        value_print(r, new);
        done = at + old.length;
        from = old.length ? done : string_next(s, at);  // an empty string is found before each character
    }
    run_add(r, s.text + done, s.length - done);
    return string_take(r, start);
}

// Only the plain field, {}.
static Value format(Run *r, const Call *c) {
    Value pieces = split_at(r, c->self, string_of("{}"), -1), values = c->all->positional;
    if (values.length < pieces.length - 1) run_fail(r, "a format needs more values");
    size_t start = r->out->length;
    for (int i = 0; i < pieces.length; i++) {
        if (strpbrk(c_string(r, pieces.items[i]), "{}")) run_fail(r, "a format may hold no braces but {}");
        if (i) value_print(r, values.items[i - 1]);
        value_print(r, pieces.items[i]);
    }
    return string_take(r, start);
}

// An indent is a string, or a number of spaces.
static Value indentation(Run *r, Value width) {
    return width.type == STRING ? width : value_operate(r, MULTIPLY, string_of(" "), width);
}

static Value indent(Run *r, const Call *c) {
    Value margin = indentation(r, argument_or(c->arg[0], new_integer(4)));
    Value lines = split_at(r, need_string(r, c->self), string_of("\n"), -1);
    size_t start = r->out->length;
    for (int i = 0; i < lines.length; i++) {
        if (i) run_put(r, "\n");
        if (i ? lines.items[i].length : value_truth(c->arg[1])) value_print(r, margin);
        value_print(r, lines.items[i]);
    }
    return string_take(r, start);
}

// The number that a string spells, or MISSING.
static Value read_number(Run *r, Value s) {
    char *digits = c_string(r, string_strip(r, s, (Value){0}, LEFT | RIGHT)), *end;
    run_spend(r, 20 + s.length);
    if (!*digits || digits[strspn(digits, "+-.0123456789eE")]) return (Value){0};
    errno = 0;
    int64_t integer = strtoll(digits, &end, 10);
    if (!*end && !errno) return new_integer(integer);
    double real = strtod(digits, &end);
    return *end ? (Value){0} : new_float(real);
}

// The variant is the result's type.
static Value to_number(Run *r, const Call *c) {
    if (c->self.type == UNDEFINED) value_refuse(r, "a number", c->self);
    Value v = c->self.type == STRING ? read_number(r, c->self) : c->self;
    if (!is_number(v)) return argument_or(c->arg[0], c->variant == FLOAT ? new_float(0) : new_integer(0));
    if (c->variant == FLOAT) return new_float(value_real(r, v));
    if (is_integer(v)) return new_integer(v.integer);
    if (!(fabs(v.real) < 0x1p63)) run_fail(r, "an integer is too long for 64 bits");
    return new_integer((int64_t)v.real);
}

// ---- 2. Collections ---------------------------------------------------------

static Value length(Run *r, const Call *c) { return new_integer(value_length(r, c->self)); }

static Value to_list(Run *r, const Call *c) { return value_list(r, c->self); }

static Value item_at_end(Value list, int end) {
    if (!list.length) return value_undefined((Value){0});
    return list.items[end == LEFT ? 0 : list.length - 1];
}

static Value first_or_last(Run *r, const Call *c) { return item_at_end(value_list(r, c->self), c->variant); }

static Value reverse(Run *r, const Call *c) {
    Value v = c->self.type == STRING ? c->self : value_list(r, c->self);
    v = value_slice(r, v, (Value){0}, (Value){0}, new_integer(-1));
    return v.type == STRING || c->self.type == GENERATOR ? v : retyped(v, GENERATOR);
}

static Value join(Run *r, const Call *c) {
    Value items = value_list(r, c->self), separator = argument_or(c->arg[0], string_of(""));
    size_t start = r->out->length;
    run_spend(r, items.length);
    for (int i = 0; i < items.length; i++) {
        if (i) value_print(r, separator);
        value_print(r, items.items[i]);
    }
    return string_take(r, start);
}

static Value fall_back(Run *r, const Call *c) {
    (void)r;
    bool lacking = c->self.type == UNDEFINED || (value_truth(c->arg[1]) && !value_truth(c->self));
    return lacking ? argument_or(c->arg[0], string_of("")) : c->self;
}

// The items, or with a path such as "function.name" or "0", that part of each.
static Value pluck(Run *r, Value items, Value path) {
    if (!is_given(path)) return items;
    Value keys = split_at(r, value_string(r, path), string_of("."), -1);
    for (int k = 0; k < keys.length; k++) {
        Value index = read_number(r, keys.items[k]), key = index.type == INTEGER ? index : keys.items[k];
        Value parts = {.type = LIST};
        for (int i = 0; i < items.length; i++) array_push(r, &parts, value_item(r, items.items[i], key));
        items = parts;
    }
    return items;
}

// What to order the items by. Jinja ignores case unless told otherwise.
static Value sort_keys(Run *r, Value items, Value path, Value case_sensitive) {
    Value keys = pluck(r, items, path), folded = {.type = LIST};
    if (value_truth(case_sensitive)) return keys;
    for (int i = 0; i < keys.length; i++) {
        Value key = keys.items[i];
        array_push(r, &folded, key.type == STRING ? recase(r, key, LOWER) : key);
    }
    return folded;
}

// A merge sort of positions: stable like Python's, and unlike qsort, safe to jump out of.
static Value sorted(Run *r, Value items, Value keys, bool descending) {
    int n = items.length, *order = run_allocate(r, 2 * sizeof(int) * n), *merged = order + n;
    for (int i = 0; i < n; i++) order[i] = i;
    for (int width = 1; width < n; width *= 2) {
        run_spend(r, 2 * (size_t)n);
        for (int from = 0; from < n; from += 2 * width) {
            int middle = MIN(from + width, n), to = MIN(middle + width, n);
            for (int a = from, b = middle, i = from; i < to; i++) {
                bool both = a < middle && b < to;
                int sign = both ? value_compare(r, keys.items[order[a]], keys.items[order[b]]) : 0;
                merged[i] = order[a == middle || (descending ? sign < 0 : sign > 0) ? b++ : a++];
            }
        }
        memcpy(order, merged, n * sizeof(int));
    }
    Value result = {.type = LIST};
    for (int i = 0; i < n; i++) array_push(r, &result, items.items[order[i]]);
    return result;
}

static Value sort(Run *r, const Call *c) {
    Value items = value_list(r, c->self);
    return sorted(r, items, sort_keys(r, items, c->arg[2], c->arg[1]), value_truth(c->arg[0]));
}

static Value extreme(Run *r, const Call *c) {
    Value items = value_list(r, c->self), keys = sort_keys(r, items, c->arg[1], c->arg[0]);
    return item_at_end(sorted(r, items, keys, c->variant == GREATER), LEFT);
}

static Value unique(Run *r, const Call *c) {
    Value items = value_list(r, c->self), keys = sort_keys(r, items, c->arg[1], c->arg[0]);
    Dict *seen = new_dict(r).dict;
    for (int i = 0; i < items.length; i++)
        if (!dict_find(r, seen, keys.items[i])) dict_set(r, seen, keys.items[i], items.items[i]);
    return (Value){.type = GENERATOR, .items = seen->values, .length = seen->count};
}

// Applies the filter or test named by the argument at `position`, with the arguments that follow it.
static Value apply_to_each(Run *r, Family family, Value items, const Arguments *all, int position) {
    if (position >= all->positional.length) run_fail(r, "an argument is missing");
    Value name = need_string(r, all->positional.items[position]), results = {.type = GENERATOR};
    Value rest = value_slice(r, all->positional, new_integer(position + 1), (Value){0}, (Value){0});
    const Builtin *builtin = builtin_find(family, name);
    if (!builtin) run_fail(r, "unknown %s '%.*s'", family == TEST ? "test" : "filter", SHOWN(name));
    run_descend(r);
    for (int i = 0; i < items.length; i++)
        array_push(r, &results, builtin_call(r, builtin, items.items[i], &(Arguments){rest, all->named}));
    r->depth--;
    return results;
}

static Value map(Run *r, const Call *c) {
    if (!value_truth(c->self)) return (Value){.type = GENERATOR};
    Value items = value_list(r, c->self);
    const Value *path = dict_find(r, c->all->named, string_of("attribute"));
    if (!path || c->all->positional.length) return apply_to_each(r, FILTER, items, c->all, 0);
    if (c->all->named->count > 1) run_fail(r, "'map' takes no other argument beside 'attribute'");
    return retyped(pluck(r, items, *path), GENERATOR);
}

enum { BY_ATTRIBUTE = 1, REJECT = 2 };

static Value choose(Run *r, const Call *c) {
    Value chosen = {.type = GENERATOR}, given = c->all->positional;
    if (!value_truth(c->self)) return chosen;
    int n_paths = c->variant & BY_ATTRIBUTE;
    if (given.length < n_paths) run_fail(r, "the attribute's name is missing");
    Value items = value_list(r, c->self);
    Value verdicts = n_paths ? pluck(r, items, given.items[0]) : items;
    if (given.length > n_paths) verdicts = apply_to_each(r, TEST, verdicts, c->all, n_paths);
    run_spend(r, items.length);
    for (int i = 0; i < items.length; i++)
        if (value_truth(verdicts.items[i]) == !(c->variant & REJECT)) array_push(r, &chosen, items.items[i]);
    return chosen;
}

static Value pairs_of(Run *r, Value dict) {
    if (dict.type != DICT) value_refuse(r, "a dict", dict);
    Value pairs = {.type = LIST}, *both = run_allocate(r, 2 * sizeof(Value) * dict.dict->count);
    for (int i = 0; i < dict.dict->count; i++, both += 2) {
        both[0] = dict.dict->keys[i];
        both[1] = dict.dict->values[i];
        array_push(r, &pairs, (Value){.type = TUPLE, .items = both, .length = 2});
    }
    return pairs;
}

// The variant is the result's type.
static Value dict_items(Run *r, const Call *c) {
    return c->self.type == UNDEFINED ? (Value){.type = GENERATOR} : retyped(pairs_of(r, c->self), c->variant);
}

static Value keys_or_values(Run *r, const Call *c) {
    (void)r;
    const Dict *d = c->self.dict;
    return (Value){.type = VIEW, .items = c->variant == LEFT ? d->keys : d->values, .length = d->count};
}

static Value sort_dict(Run *r, const Call *c) {
    Value pairs = pairs_of(r, c->self);
    return sorted(r, pairs, sort_keys(r, value_list(r, c->self), (Value){0}, c->arg[0]), false);
}

static Value get(Run *r, const Call *c) {
    const Value *found = dict_find(r, c->self.dict, c->arg[0]);
    return found ? *found : argument_or(c->arg[1], (Value){.type = NONE});
}

// ---- 3. JSON ----------------------------------------------------------------

typedef struct {
    Value comma, colon, indent;  // the indent is MISSING for a single line
    bool ascii, sort_keys;
} JsonLayout;

static void put_json_scalar(Run *r, Value v, bool ascii) {
    if (v.type == STRING) {
        cJSON string = {.type = cJSON_String, .valuestring = c_string(r, v)};
        size_t start = r->out->length;
        run_reserve(r, 6 * (size_t)v.length + 2);  // at worst each byte becomes \u001f
        json_write(r->out, &string, &(JsonStyle){.ascii = ascii});
        run_spend(r, r->out->length - start);
    } else if (v.type == NONE || v.type == BOOLEAN) {
        run_put(r, v.type == NONE ? "null" : v.integer ? "true" : "false");
    } else {
        if (!is_number(v)) value_refuse(r, "something that JSON can hold", v);
        value_print(r, v);
    }
}

static void put_json_newline(Run *r, const JsonLayout *layout, int level) {
    if (layout->indent.type == MISSING) return;
    run_put(r, "\n");
    while (level--) value_print(r, layout->indent);
}

// json_write cannot do the containers, since it keeps no limits.
static void put_json(Run *r, Value v, const JsonLayout *layout, int level) {
    if (v.type != LIST && v.type != TUPLE && v.type != DICT) {
        put_json_scalar(r, v, layout->ascii);
        return;
    }
    Value items = value_list(r, v);
    if (v.type == DICT && layout->sort_keys) items = sorted(r, items, items, false);
    run_descend(r);
    run_put(r, v.type == DICT ? "{" : "[");
    for (int i = 0; i < items.length; i++) {
        Value item = items.items[i];
        if (i) value_print(r, layout->comma);
        put_json_newline(r, layout, level + 1);
        if (v.type == DICT) {
            put_json_scalar(r, need_string(r, item), layout->ascii);
            value_print(r, layout->colon);
            item = value_item(r, v, item);
        }
        put_json(r, item, layout, level + 1);
    }
    if (items.length) put_json_newline(r, layout, level);
    run_put(r, v.type == DICT ? "}" : "]");
    r->depth--;
}

static Value to_json(Run *r, const Call *c) {
    JsonLayout layout = {.comma = string_of(is_given(c->arg[1]) ? "," : ", "), .colon = string_of(": ")};
    layout.ascii = value_truth(c->arg[0]);
    layout.sort_keys = value_truth(c->arg[3]);
    if (is_given(c->arg[1])) layout.indent = indentation(r, c->arg[1]);
    if (is_given(c->arg[2])) {
        Value separators = value_list(r, c->arg[2]);
        if (separators.length != 2) run_fail(r, "tojson needs two separators");
        layout.comma = need_string(r, separators.items[0]);
        layout.colon = need_string(r, separators.items[1]);
    }
    size_t start = r->out->length;
    put_json(r, c->self, &layout, 0);
    return string_take(r, start);
}

// ---- 4. Tests and functions -------------------------------------------------

#define ONE_OF(first, last) ((2 << (last)) - (1 << (first)))  // a set of types, as bits
#define ONLY(type) (1 << (type))

static Value has_type(Run *r, const Call *c) {
    (void)r;
    bool long_integer = c->self.type == FLOAT && c->self.digits;
    return new_boolean(c->variant & ONLY(long_integer ? INTEGER : c->self.type));
}

// `is true`, `is false`, and `is sameas` either of those or none.
static Value is_constant(Run *r, const Call *c) {
    Value constant = argument_or(c->arg[0], new_boolean(c->variant));
    if (constant.type != BOOLEAN && constant.type != NONE) value_refuse(r, "true, false or none", constant);
    return new_boolean(c->self.type == constant.type && value_equal(r, c->self, constant));
}

static Value is_related(Run *r, const Call *c) { return value_operate(r, c->variant, c->self, c->arg[0]); }

static Value make_range(Run *r, const Call *c) {
    bool only_stop = c->arg[1].type == MISSING;
    int64_t start = only_stop ? 0 : value_integer(r, c->arg[0]), stop = value_integer(r, c->arg[!only_stop]);
    int64_t step = value_integer(r, argument_or(c->arg[2], new_integer(1)));
    if (!step) run_fail(r, "a range's step cannot be zero");
    long double count = ceill(((long double)stop - start) / step);
    if (count > MAX_RANGE) run_fail(r, "a range has more than %d items", MAX_RANGE);
    return (Value){.type = RANGE, .integer = start, .step = step, .length = count > 0 ? (int)count : 0};
}

// dict() and namespace(): from a dict or from pairs, then from keywords.
static Value make_dict(Run *r, const Call *c) {
    Value made = new_dict(r), given = c->all->positional;
    if (given.length > 1) run_fail(r, "too many arguments");
    Value pairs = given.length ? given.items[0] : given;
    pairs = pairs.type == DICT ? pairs_of(r, pairs) : value_list(r, pairs);
    for (int i = 0; i < pairs.length; i++) {
        Value pair = value_list(r, pairs.items[i]);
        if (pair.length != 2) run_fail(r, "a dict is made from pairs");
        dict_set(r, made.dict, pair.items[0], pair.items[1]);
    }
    const Dict *named = c->all->named;
    for (int i = 0; named && i < named->count; i++) dict_set(r, made.dict, named->keys[i], named->values[i]);
    return retyped(made, c->variant);
}

static Value raise_exception(Run *r, const Call *c) {
    Value message = value_string(r, c->arg[0]);
    run_fail(r, "%.*s", MIN(message.length, (int)sizeof(Error)), message.text);
}

static Value format_time(Run *r, const Call *c) {
    enum { ROOM = 1024 };
    char *text = run_allocate(r, ROOM);
    const char *format = c_string(r, need_string(r, c->arg[0]));
    struct tm now;
    run_spend(r, 500);
    if (!localtime_r(&(time_t){time(NULL)}, &now) || (!strftime(text, ROOM, format, &now) && *format))
        run_fail(r, "the date does not fit in %d bytes", ROOM);
    return string_of(text);
}

// ---- 5. The tables ----------------------------------------------------------

// Each row: name, function, variant, how many arguments it needs, and the names of all that it takes.
static const Builtin filters[] = {
    {"capitalize", change_case, CAPITALIZE, 0, {0}},
    {"default", fall_back, 0, 0, {"default_value", "boolean"}},
    {"dictsort", sort_dict, 0, 0, {"case_sensitive"}},
    {"first", first_or_last, LEFT, 0, {0}},
    {"float", to_number, FLOAT, 0, {"default"}},
    {"indent", indent, 0, 0, {"width", "first"}},
    {"int", to_number, INTEGER, 0, {"default"}},
    {"items", dict_items, GENERATOR, 0, {0}},
    {"join", join, 0, 0, {"d"}},
    {"last", first_or_last, RIGHT, 0, {0}},
    {"length", length, 0, 0, {0}},
    {"list", to_list, 0, 0, {0}},
    {"lower", change_case, LOWER, 0, {0}},
    {"map", map, 0, ANY, {0}},
    {"max", extreme, GREATER, 0, {"case_sensitive", "attribute"}},
    {"min", extreme, LESS, 0, {"case_sensitive", "attribute"}},
    {"reject", choose, REJECT, ANY, {0}},
    {"rejectattr", choose, REJECT | BY_ATTRIBUTE, ANY, {0}},
    {"replace", replace, 0, 2, {"old", "new", "count"}},
    {"reverse", reverse, 0, 0, {0}},
    {"safe", to_string, SAFE, 0, {0}},
    {"select", choose, 0, ANY, {0}},
    {"selectattr", choose, BY_ATTRIBUTE, ANY, {0}},
    {"sort", sort, 0, 0, {"reverse", "case_sensitive", "attribute"}},
    {"string", to_string, 0, 0, {0}},
    {"tojson", to_json, 0, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", strip, LEFT | RIGHT, 0, {"chars"}},
    {"unique", unique, 0, 0, {"case_sensitive", "attribute"}},
    {"upper", change_case, UPPER, 0, {0}},
    {0},
};

static const Builtin tests[] = {
    {"defined", has_type, ~ONLY(UNDEFINED), 0, {0}},
    {"undefined", has_type, ONLY(UNDEFINED), 0, {0}},
    {"none", has_type, ONLY(NONE), 0, {0}},
    {"boolean", has_type, ONLY(BOOLEAN), 0, {0}},
    {"integer", has_type, ONLY(INTEGER), 0, {0}},
    {"float", has_type, ONLY(FLOAT), 0, {0}},
    {"number", has_type, ONE_OF(BOOLEAN, FLOAT), 0, {0}},
    {"string", has_type, ONLY(STRING), 0, {0}},
    {"mapping", has_type, ONLY(DICT), 0, {0}},
    {"sequence", has_type, ONLY(UNDEFINED) | ONE_OF(STRING, TUPLE) | ONE_OF(RANGE, DICT), 0, {0}},
    {"iterable", has_type, ONLY(UNDEFINED) | ONE_OF(STRING, DICT) | ONLY(LOOP), 0, {0}},
    {"true", is_constant, true, 0, {0}},
    {"false", is_constant, false, 0, {0}},
    {"sameas", is_constant, 0, 1, {"other"}},
    {"in", is_related, IN, 1, {"seq"}},
    {"==", is_related, EQUAL, 1, {"b"}},
    {"eq", is_related, EQUAL, 1, {"b"}},
    {"equalto", is_related, EQUAL, 1, {"b"}},
    {"!=", is_related, UNEQUAL, 1, {"b"}},
    {"ne", is_related, UNEQUAL, 1, {"b"}},
    {0},
};

static const Builtin functions[] = {
    {"dict", make_dict, DICT, ANY, {0}},
    {"namespace", make_dict, NAMESPACE, ANY, {0}},
    {"raise_exception", raise_exception, 0, 1, {"message"}},
    {"range", make_range, 0, 1, {"start", "stop", "step"}},
    {"strftime_now", format_time, 0, 1, {"format"}},
    {0},
};

static const Builtin string_methods[] = {
    {"startswith", has_affix, LEFT, 1, {"prefix"}},
    {"endswith", has_affix, RIGHT, 1, {"suffix"}},
    {"strip", strip, LEFT | RIGHT, 0, {"chars"}},
    {"lstrip", strip, LEFT, 0, {"chars"}},
    {"rstrip", strip, RIGHT, 0, {"chars"}},
    {"split", split, 0, 0, {"sep", "maxsplit"}},
    {"replace", replace, 0, 2, {"old", "new", "count"}},
    {"format", format, 0, ANY, {0}},
    {"lower", change_case, LOWER, 0, {0}},
    {"upper", change_case, UPPER, 0, {0}},
    {"capitalize", change_case, CAPITALIZE, 0, {0}},
    {"title", change_case, TITLE, 0, {0}},
    {0},
};

static const Builtin dict_methods[] = {
    {"get", get, 0, 1, {"key", "default"}},
    {"items", dict_items, VIEW, 0, {0}},
    {"keys", keys_or_values, LEFT, 0, {0}},
    {"values", keys_or_values, RIGHT, 0, {0}},
    {0},
};

const Builtin *builtin_find(Family family, Value name) {
    static const Builtin *const tables[] = {filters, tests, functions, string_methods, dict_methods};
    for (const Builtin *row = tables[family]; row->name; row++)
        if (string_is(name, row->name)) return row;
    return NULL;
}

static void bind_arguments(Run *r, Call *c, const Builtin *b) {
    const Dict *named = c->all->named;
    int count = 0;
    while (count < MAX_PARAMETERS && b->parameters[count]) count++;
    if (c->all->positional.length > count) run_fail(r, "too many arguments for '%s'", b->name);
    for (int i = 0; i < c->all->positional.length; i++) c->arg[i] = c->all->positional.items[i];
    for (int k = 0; named && k < named->count; k++) {
        int i = c->all->positional.length;
        while (i < count && !string_is(named->keys[k], b->parameters[i])) i++;
        if (i == count) run_fail(r, "unexpected argument '%.*s' for '%s'", SHOWN(named->keys[k]), b->name);
        c->arg[i] = named->values[k];
    }
    for (int i = 0; i < b->n_required; i++)
        if (c->arg[i].type == MISSING) run_fail(r, "'%s' needs its argument '%s'", b->name, b->parameters[i]);
}

Value builtin_call(Run *r, const Builtin *builtin, Value self, const Arguments *arguments) {
    Call c = {.self = self, .all = arguments, .variant = builtin->variant};
    run_spend(r, 2);
    if (builtin->n_required != ANY) bind_arguments(r, &c, builtin);
    return builtin->run(r, &c);
}
