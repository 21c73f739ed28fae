/* jinja_builtins.c: the filters, tests, methods and functions that a template can call.
 *
 * All have one shape. The tables at the end give each its name and its parameters, so to add one, write a
 * function and a row. Near twins, such as min and max, share a function and differ in the row's `variant`.
 *
 *   1. Strings     2. Formats and JSON     3. Numbers     4. Collections     5. Tests and functions
 *   6. The tables */
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <utf8proc.h>

#include "jinja_private.h"

enum { MAX_PARAMETERS = 4, ANY = -1, MAX_RANGE = 100000, MAX_WIDTH = 1000 };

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

static int64_t integer_or(Run *r, Value v, int64_t otherwise) {
    return is_given(v) ? value_integer(r, v) : otherwise;
}

static const char *c_string(Run *r, Value s) {
    return memcpy(run_allocate(r, s.length + 1), s.text, s.length);
}

static Value retyped(Value v, Type type) {
    v.type = type;
    return v;
}

static Value reversed(Run *r, Value v) { return value_slice(r, v, (Value){0}, (Value){0}, new_integer(-1)); }

// ---- 1. Strings -------------------------------------------------------------

static Value to_string(Run *r, const Call *c) { return value_string(r, c->self); }

static Value escape(Run *r, const Call *c) { return string_escape(r, value_string(r, c->self)); }

static Value mark_safe(Run *r, const Call *c) {
    Value s = value_string(r, c->self);
    s.markup = true;
    return s;
}

static Value strip(Run *r, const Call *c) {
    if (is_given(c->arg[0])) need_string(r, c->arg[0]);
    return string_strip(r, value_string(r, c->self), c->arg[0], c->variant);
}

enum { LOWER, UPPER, CAPITALIZE, TITLE_METHOD, TITLE_FILTER, DIGIT, ALPHA, ALNUM, SPACE };

static bool is_cased(int code) { return utf8proc_islower(code) || utf8proc_isupper(code); }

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
        if (upper && code == 0xdf) run_put(r, style == UPPER || style == TITLE_FILTER ? "SS" : "Ss");  // ß
        if (!upper || code != 0xdf) run_put_code(r, upper ? utf8proc_toupper(code) : utf8proc_tolower(code));
        bool parts_words = code_is_space(code) || (code > 0 && code < 0x80 && strchr("-({[<", code));
        upper = style == TITLE_METHOD   ? !is_cased(code)
                : style == TITLE_FILTER ? parts_words
                                        : style == UPPER;
    }
    return string_take(r, start);
}

static Value change_case(Run *r, const Call *c) { return recase(r, value_string(r, c->self), c->variant); }

static bool code_is(int code, int kind) {
    utf8proc_category_t category = utf8proc_category(code);
    bool letter = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
    switch (kind) {
    case LOWER: return utf8proc_islower(code);
    case UPPER: return utf8proc_isupper(code);
    case DIGIT: return category == UTF8PROC_CATEGORY_ND;
    case ALPHA: return letter;
    case ALNUM: return letter || (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO);
    default: return code_is_space(code);
    }
}

static Value is_all(Run *r, const Call *c) {
    Value s = value_string(r, c->self);
    bool any = false;
    for (int at = 0; at < s.length;) {
        int code = string_code(s, &at);
        run_spend(r, 2);
        if (code < 0 || (c->variant <= UPPER && !is_cased(code))) continue;
        if (!code_is(code, c->variant)) return new_boolean(false);
        any = true;
    }
    return new_boolean(any);
}

static bool has_at(Run *r, Value s, Value part, int end) {
    if (need_string(r, part).length > s.length) return false;
    int from = end == LEFT ? 0 : s.length - part.length;
    return value_equal(r, string_part(s, from, from + part.length), part);
}

// The part of the string that the optional arguments `start` and `end` choose.
static Value window(Run *r, const Call *c) {
    if (!is_given(c->arg[1]) && !is_given(c->arg[2])) return c->self;
    return value_slice(r, c->self, c->arg[1], c->arg[2], (Value){0});
}

static Value has_affix(Run *r, const Call *c) {
    Value s = window(r, c), affixes = c->arg[0];
    if (affixes.type != TUPLE) return new_boolean(has_at(r, s, affixes, c->variant));
    run_spend(r, affixes.length);
    for (int i = 0; i < affixes.length; i++)
        if (has_at(r, s, affixes.items[i], c->variant)) return new_boolean(true);
    return new_boolean(false);
}

static Value remove_affix(Run *r, const Call *c) {
    int n = has_at(r, c->self, c->arg[0], c->variant) ? c->arg[0].length : 0;
    return c->variant == LEFT ? string_part(c->self, n, c->self.length)
                              : string_part(c->self, 0, c->self.length - n);
}

// The byte position of the match that is nearest to one end, or -1.
static int find_from(Run *r, Value s, Value part, int end) {
    if (end == LEFT) return string_find(r, s, need_string(r, part), 0);
    for (int to = s.length; to >= need_string(r, part).length; to--)
        if (has_at(r, string_part(s, 0, to), part, RIGHT)) return to - part.length;
    return -1;
}

enum { OR_FAIL = 4 };

static Value find(Run *r, const Call *c) {
    Value s = window(r, c);
    int at = find_from(r, s, c->arg[0], c->variant & ~OR_FAIL);
    if (at < 0 && c->variant & OR_FAIL) run_fail(r, "substring not found");
    if (at < 0) return new_integer(-1);
    Value start = is_given(c->arg[1]) ? c->arg[1] : new_integer(0);
    int skipped = value_length(r, value_slice(r, c->self, (Value){0}, start, (Value){0}));
    return new_integer(skipped + value_length(r, string_part(s, 0, at)));
}

// Where the white space nearest to one end begins, or -1.
static int find_space(Run *r, Value s, int end) {
    for (int i = 0; i < s.length; i++) {
        int at = end == LEFT ? i : s.length - 1 - i, after = at;
        run_spend(r, 1);
        if (code_is_space(string_code(s, &after))) return at;
    }
    return -1;
}

// Cuts at up to `limit` separators (all, if negative), starting from one end. With no separator, it cuts at
// runs of white space.
static Value split_string(Run *r, Value s, Value separator, int64_t limit, int end) {
    bool at_spaces = !is_given(separator);
    if (!at_spaces && !need_string(r, separator).length) run_fail(r, "the separator is empty");
    Value parts = {.type = LIST};
    for (;; limit -= limit > 0) {
        if (at_spaces) s = string_strip(r, s, separator, end);
        int from = !limit      ? -1
                   : at_spaces ? find_space(r, s, end)
                               : find_from(r, s, separator, end),
            to = from;
        if (from < 0) break;
        if (at_spaces) string_code(s, &to);
        if (!at_spaces) to += separator.length;
        Value before = string_part(s, 0, from), after = string_part(s, to, s.length);
        array_push(r, &parts, end == LEFT ? before : after);
        s = end == LEFT ? after : before;
    }
    if (s.length || !at_spaces) array_push(r, &parts, s);
    return end == LEFT ? parts : reversed(r, parts);
}

static Value split(Run *r, const Call *c) {
    return split_string(r, c->self, c->arg[0], integer_or(r, c->arg[1], -1), c->variant);
}

static Value partition(Run *r, const Call *c) {
    Value parts = split_string(r, c->self, need_string(r, c->arg[0]), 1, c->variant), empty = string_of("");
    Value triple = {.type = TUPLE};
    bool found = parts.length == 2;
    array_push(r, &triple, found || c->variant == LEFT ? parts.items[0] : empty);
    array_push(r, &triple, found ? c->arg[0] : empty);
    array_push(r, &triple, found || c->variant == RIGHT ? parts.items[found] : empty);
    return triple;
}

static Value count_substring(Run *r, const Call *c) {
    if (!need_string(r, c->arg[0]).length) return new_integer(value_length(r, window(r, c)) + 1);
    return new_integer(split_string(r, window(r, c), c->arg[0], -1, LEFT).length - 1);
}

static Value lines_of(Run *r, Value s, bool keep_ends) {
    Value lines = {.type = LIST};
    int from = 0;
    run_spend(r, s.length);
    for (int at = 0; at < s.length;) {
        int end = at, c = string_code(s, &at);
        if (!(c >= '\n' && c <= '\r') && !(c >= 0x1c && c <= 0x1e) && c != 0x85 && c != 0x2028 && c != 0x2029)
            continue;
        at += c == '\r' && at < s.length && s.text[at] == '\n';
        array_push(r, &lines, string_part(s, from, keep_ends ? at : end));
        from = at;
    }
    if (from < s.length) array_push(r, &lines, string_part(s, from, s.length));
    return lines;
}

static Value split_lines(Run *r, const Call *c) { return lines_of(r, c->self, value_truth(c->arg[0])); }

static Value replace(Run *r, const Call *c) {
    Value s = value_string(r, c->self), old = value_string(r, c->arg[0]), new = value_string(r, c->arg[1]);
    size_t start = r->out->length;
    int done = 0;
    for (int64_t left = integer_or(r, c->arg[2], -1), from = 0; left; left -= left > 0) {
        int at = string_find(r, s, old, (int)from);
        if (at < 0) break;
        run_add(r, s.text + done, at - done);
        value_print(r, new);
        done = at + old.length;
        from = old.length ? done : string_next(s, at);  // an empty string is found before each character
    }
    run_add(r, s.text + done, s.length - done);
    return string_take(r, start);
}

// An indent is a string, or a number of spaces.
static Value indentation(Run *r, Value width) {
    return width.type == STRING ? width : value_operate(r, MULTIPLY, string_of(" "), width);
}

static Value indent(Run *r, const Call *c) {
    Value margin = indentation(r, is_given(c->arg[0]) ? c->arg[0] : new_integer(4));
    Value lines = lines_of(r, value_operate(r, ADD, need_string(r, c->self), string_of("\n")), false);
    size_t start = r->out->length;
    for (int i = 0; i < lines.length; i++) {
        if (i) run_put(r, "\n");
        if (i ? lines.items[i].length || value_truth(c->arg[2]) : value_truth(c->arg[1]))
            value_print(r, margin);
        value_print(r, lines.items[i]);
    }
    return string_take(r, start);
}

static Value shorten(Run *r, const Call *c) {
    Value end = is_given(c->arg[2]) ? need_string(r, c->arg[2]) : string_of("...");
    int64_t length = integer_or(r, c->arg[0], 255), leeway = integer_or(r, c->arg[3], 5);
    if (length < value_length(r, end)) run_fail(r, "truncate's length is less than its ending");
    if (value_length(r, c->self) - length <= leeway) return c->self;
    Value stop = new_integer(length - value_length(r, end));
    Value s = value_slice(r, need_string(r, c->self), (Value){0}, stop, (Value){0});
    if (!value_truth(c->arg[1])) s = split_string(r, s, string_of(" "), 1, RIGHT).items[0];
    return value_operate(r, JOIN, s, end);
}

// ---- 2. Formats and JSON ----------------------------------------------------

typedef struct {
    char align;  // '<', '>', '0' for zeros, or 0 for the default
    int width, precision;
    char type;
} Format;

static int read_width(Run *r, const char **at) {
    int width = 0;
    while (isdigit((uint8_t) * *at) && width <= MAX_WIDTH) width = 10 * width + *(*at)++ - '0';
    if (width > MAX_WIDTH) run_fail(r, "a number in a format is over %d", MAX_WIDTH);
    return width;
}

// Reads what % and str.format have in common: "-8", "05d", ".2f".
static Format read_format(Run *r, const char **at, const char *alignments) {
    Format f = {.precision = -1};
    if (**at && strchr(alignments, **at)) f.align = *(*at)++;
    if (f.align == '-') f.align = '<';
    f.width = read_width(r, at);
    if (**at == '.') ++*at, f.precision = read_width(r, at);
    if (isalpha((uint8_t) * *at)) f.type = *(*at)++;
    return f;
}

static int64_t whole_part(Run *r, Value v) {
    if (v.type != FLOAT) return value_integer(r, v);
    if (!(fabs(v.real) < 0x1p63)) run_fail(r, "an integer is too long for 64 bits");
    return (int64_t)v.real;
}

static void put_formatted(Run *r, Format f, Value v) {
    size_t start = r->out->length;
    run_spend(r, 100 + 10 * MAX(f.precision, 0));
    if (f.type == 's' || f.type == 'r') {
        f.type == 's' ? value_print(r, v) : value_repr(r, v);
    } else if (f.type == 'd' || f.type == 'i') {
        value_print(r, new_integer(whole_part(r, v)));
    } else if (f.type == 'x' || f.type == 'X') {
        uint64_t size = value_integer(r, v) < 0 ? -(uint64_t)v.integer : (uint64_t)v.integer;
        text_printf(r->out, f.type == 'x' ? "%s%jx" : "%s%jX", v.integer < 0 ? "-" : "", (uintmax_t)size);
    } else if (f.type == 'f' || f.type == 'e' || f.type == 'g') {
        text_printf(r->out,
                    f.type == 'f'   ? "%.*f"
                    : f.type == 'e' ? "%.*e"
                                    : "%.*g",
                    f.precision, value_real(r, v));
    } else {
        run_fail(r, "unsupported format");
    }
    Value s = string_take(r, start);
    if (f.precision >= 0 && (f.type == 's' || f.type == 'r'))
        s = value_slice(r, s, (Value){0}, new_integer(f.precision), (Value){0});
    int padding = f.width - value_length(r, s);
    int before = f.align == '<' ? s.length : f.align == '0' && *s.text == '-' && s.length;  // bytes before it
    run_add(r, s.text, before);
    while (padding-- > 0) run_put(r, f.align == '0' ? "0" : " ");
    run_add(r, s.text + before, s.length - before);
}

static Value read_until(Run *r, const char **at, const char *stops) {
    Value s = {.type = STRING, .text = *at};
    while (!strchr(stops, s.text[s.length])) s.length++;
    *at += s.length;
    if (!**at) run_fail(r, "a format is not closed");
    return s;
}

static Value named_argument(Run *r, const Dict *named, Value name) {
    const Value *found = dict_find(r, named, name);
    if (!found) run_fail(r, "a format needs '%.*s'", SHOWN(name));
    return *found;
}

static Value numbered_argument(Run *r, Value values, int i) {
    if (i >= values.length) run_fail(r, "a format needs more values");
    return values.items[i];
}

Value builtin_percent(Run *r, Value format, Value given) {
    Value values = given.type == TUPLE ? given : (Value){.type = TUPLE, .items = &given, .length = 1};
    size_t start = r->out->length;
    int n_used = 0;
    for (const char *at = c_string(r, format); *at;) {
        if (*at++ != '%' || *at == '%') {
            run_add(r, at - 1, 1);
            at += at[-1] == '%';
            continue;
        }
        Value v;
        if (*at == '(') {
            at++;
            v = named_argument(r, given.type == DICT ? given.dict : NULL, read_until(r, &at, ")"));
            at++;
        } else {
            v = numbered_argument(r, values, n_used++);
        }
        put_formatted(r, read_format(r, &at, "-0"), v);
    }
    if (n_used < values.length && given.type != DICT) run_fail(r, "a format was given too many values");
    return string_take(r, start);
}

static Value format_filter(Run *r, const Call *c) {
    Value values = c->all->named ? (Value){.type = DICT, .dict = c->all->named} : c->all->positional;
    return builtin_percent(r, value_string(r, c->self), values);
}

static Value format_method(Run *r, const Call *c) {
    size_t start = r->out->length;
    int n_used = 0;
    for (const char *at = c_string(r, c->self); *at; at++) {
        if (*at != '{' || at[1] == '{') {
            if (*at == '}' && at[1] != '}') run_fail(r, "a format has a single '}'");
            run_add(r, at, 1);
            at += *at == '{' || *at == '}';
            continue;
        }
        at++;
        Value v = isdigit((uint8_t)*at)      ? numbered_argument(r, c->all->positional, read_width(r, &at))
                  : *at == ':' || *at == '}' ? numbered_argument(r, c->all->positional, n_used++)
                                             : named_argument(r, c->all->named, read_until(r, &at, ":}"));
        Format f = {.precision = -1};
        if (*at == ':') at++, f = read_format(r, &at, "<>0");
        if (*at != '}' || (!f.type && f.precision >= 0 && v.type != STRING))
            run_fail(r, "unsupported format");
        if (!f.align && !is_number(v)) f.align = '<';
        if (!f.type) f.type = 's';
        put_formatted(r, f, v);
    }
    return string_take(r, start);
}

typedef struct {
    Value comma, colon, indent;  // the indent is MISSING for a single line
    bool ascii, sort_keys;
} JsonLayout;

static Value sorted(Run *r, Value items, Value keys, bool descending);

static void put_json_scalar(Run *r, Value v, bool ascii) {
    if (v.type == STRING) {
        // A piece at a time, so that the memory limit is kept although escapes are six times as long.
        char piece[1024];
        cJSON string = {.type = cJSON_String, .valuestring = piece};
        run_put(r, "\"");
        for (int from = 0, to; from < v.length; from = to) {
            to = MIN(from + (int)sizeof piece - 4, v.length);
            for (int extra = 0; extra < 3 && to < v.length && (v.text[to] & 0xc0) == 0x80; extra++) to++;
            *(char *)mempcpy(piece, v.text + from, to - from) = 0;
            size_t start = r->out->length;
            json_write(r->out, &string, &(JsonStyle){.ascii = ascii});
            Value quoted = string_take(r, start);
            run_spend(r, quoted.length);
            run_add(r, quoted.text + 1, quoted.length - 2);
        }
        run_put(r, "\"");
    } else if (v.type == NONE || v.type == BOOLEAN) {
        run_put(r, v.type == NONE ? "null" : v.integer ? "true" : "false");
    } else if (v.type == FLOAT && !v.digits && !isfinite(v.real)) {
        json_write_float(r->out, v.real);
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

// json_write cannot do the containers: it keeps no limits, and a template's dicts have keys of any type.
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
            if (item.type != STRING) run_put(r, "\"");
            put_json_scalar(r, item, layout->ascii);
            if (item.type != STRING) run_put(r, "\"");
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

// ---- 3. Numbers -------------------------------------------------------------

// The number that a value is or spells, or MISSING.
static Value read_number(Run *r, Value v, int64_t base) {
    if (v.type == UNDEFINED) value_refuse(r, "a number", v);
    if (v.type != STRING) return is_number(v) ? v : (Value){0};
    if (base < 2 || base > 36) run_fail(r, "a base must be from 2 to 36");
    const char *digits = c_string(r, string_strip(r, v, (Value){0}, LEFT | RIGHT));
    run_spend(r, 20 + v.length);
    char *end;
    errno = 0;
    int64_t integer = strtoll(digits, &end, (int)base);
    if (end > digits && !*end && !errno) return new_integer(integer);
    double real = strtod(digits, &end);
    return end > digits && !*end && !strpbrk(digits, "xX(") ? new_float(real) : (Value){0};
}

static Value to_integer(Run *r, const Call *c) {
    Value v = read_number(r, c->self, integer_or(r, c->arg[1], 10));
    if (v.type == FLOAT && v.digits) return v;
    if (v.type != MISSING && isfinite(value_real(r, v))) return new_integer(whole_part(r, v));
    return c->arg[0].type == MISSING ? new_integer(0) : c->arg[0];
}

static Value to_float(Run *r, const Call *c) {
    Value v = read_number(r, c->self, 10);
    if (v.type != MISSING) return new_float(value_real(r, v));
    return c->arg[0].type == MISSING ? new_float(0) : c->arg[0];
}

static Value absolute(Run *r, const Call *c) {
    return value_operate(r, MULTIPLY, c->self, new_integer(signbit(value_real(r, c->self)) ? -1 : 1));
}

static Value round_number(Run *r, const Call *c) {
    int64_t places = integer_or(r, c->arg[0], 0);
    if (places < 0 || places > 100) run_fail(r, "round takes from 0 to 100 places");
    Value method = is_given(c->arg[1]) ? need_string(r, c->arg[1]) : string_of("common");
    double x = value_real(r, c->self), scale = pow(10, (double)places);
    if (string_is(method, "ceil")) return new_float(ceil(x * scale) / scale + 0.0);
    if (string_is(method, "floor")) return new_float(floor(x * scale) / scale + 0.0);
    if (!string_is(method, "common")) run_fail(r, "round's method must be common, ceil or floor");
    if (is_integer(c->self)) return new_integer(c->self.integer);
    size_t start = r->out->length;
    put_formatted(r, (Format){.precision = (int)places, .type = 'f'}, c->self);  // exact, as Python's is
    return new_float(strtod(c_string(r, string_take(r, start)), NULL));
}

// ---- 4. Collections ---------------------------------------------------------

static Value length(Run *r, const Call *c) { return new_integer(value_length(r, c->self)); }

static Value to_list(Run *r, const Call *c) { return value_list(r, c->self); }

static Value item_at_end(Run *r, const Call *c) {
    Value list = value_list(r, c->self);
    if (!list.length) return value_undefined((Value){0});
    return list.items[c->variant == LEFT ? 0 : list.length - 1];
}

static Value reverse(Run *r, const Call *c) {
    if (c->self.type == STRING) return reversed(r, c->self);
    return retyped(reversed(r, value_list(r, c->self)), c->self.type == GENERATOR ? LIST : GENERATOR);
}

static Value fall_back(Run *r, const Call *c) {
    (void)r;
    if (c->self.type != UNDEFINED && (value_truth(c->self) || !value_truth(c->arg[1]))) return c->self;
    return c->arg[0].type == MISSING ? string_of("") : c->arg[0];
}

// The items, or with a path such as "function.name", that attribute of each.
static Value pluck(Run *r, Value items, Value path, Value otherwise) {
    items = value_list(r, items);
    if (!is_given(path)) return items;
    Value keys = split_string(r, value_string(r, path), string_of("."), -1, LEFT), found = {.type = LIST};
    for (int k = 0; k < keys.length; k++, items = found) {
        Value key = keys.items[k];
        if (is_all(r, &(Call){.self = key, .variant = DIGIT}).integer)
            key = to_integer(r, &(Call){.self = key});
        found = (Value){.type = LIST};
        for (int i = 0; i < items.length; i++) {
            Value v = value_item(r, items.items[i], key);
            array_push(r, &found, v.type == UNDEFINED && is_given(otherwise) ? otherwise : v);
        }
    }
    return items;
}

// What to order the items by. Jinja ignores case unless told otherwise.
static Value sort_keys(Run *r, Value items, Value path, Value case_sensitive) {
    Value plain = pluck(r, items, path, (Value){0}), folded = {.type = LIST};
    if (value_truth(case_sensitive)) return plain;
    for (int i = 0; i < plain.length; i++)
        array_push(r, &folded,
                   plain.items[i].type == STRING ? recase(r, plain.items[i], LOWER) : plain.items[i]);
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
    int best = 0;
    run_spend(r, items.length);
    for (int i = 1; i < items.length; i++)
        if (value_operate(r, c->variant, keys.items[i], keys.items[best]).integer) best = i;
    return items.length ? items.items[best] : value_undefined((Value){0});
}

static Value unique(Run *r, const Call *c) {
    Value items = value_list(r, c->self), keys = sort_keys(r, items, c->arg[1], c->arg[0]);
    Dict *seen = new_dict(r).dict;
    for (int i = 0; i < items.length; i++)
        if (!dict_find(r, seen, keys.items[i])) dict_set(r, seen, keys.items[i], items.items[i]);
    return (Value){.type = GENERATOR, .items = seen->values, .length = seen->count};
}

static Value sum(Run *r, const Call *c) {
    Value items = pluck(r, c->self, c->arg[0], (Value){0});
    Value total = c->arg[1].type == MISSING ? new_integer(0) : c->arg[1];
    run_spend(r, items.length);
    for (int i = 0; i < items.length; i++) total = value_operate(r, ADD, total, items.items[i]);
    return total;
}

static Value joined(Run *r, Value items, Value separator) {
    size_t start = r->out->length;
    for (int i = 0; i < items.length; i++) {
        run_spend(r, 1);
        if (i && separator.type != MISSING) value_print(r, separator);
        value_print(r, items.items[i]);
    }
    return string_take(r, start);
}

static Value join_filter(Run *r, const Call *c) {
    return joined(r, pluck(r, c->self, c->arg[1], (Value){0}), c->arg[0]);
}

static Value join_method(Run *r, const Call *c) {
    Value items = value_list(r, c->arg[0]);
    for (int i = 0; i < items.length; i++) need_string(r, items.items[i]);
    return joined(r, items, c->self);
}

// Applies the filter or test named by the argument at `position`, with the arguments that follow it.
static Value apply_to_each(Run *r, Family family, Value items, const Arguments *all, int position) {
    if (position >= all->positional.length) run_fail(r, "an argument is missing");
    Value name = need_string(r, all->positional.items[position]), results = {.type = GENERATOR};
    const Builtin *builtin = builtin_find(family, name);
    if (!builtin) run_fail(r, "unknown %s '%.*s'", family == TEST ? "test" : "filter", SHOWN(name));
    Value rest = value_slice(r, all->positional, new_integer(position + 1), (Value){0}, (Value){0});
    run_descend(r);
    for (int i = 0; i < items.length; i++)
        array_push(r, &results, builtin_call(r, builtin, items.items[i], &(Arguments){rest, all->named}));
    r->depth--;
    return results;
}

static Value map(Run *r, const Call *c) {
    if (!value_truth(c->self)) return (Value){.type = GENERATOR};
    const Value *path = dict_find(r, c->all->named, string_of("attribute"));
    if (!path || c->all->positional.length)
        return apply_to_each(r, FILTER, value_list(r, c->self), c->all, 0);
    const Value *otherwise = dict_find(r, c->all->named, string_of("default"));
    return retyped(pluck(r, c->self, *path, otherwise ? *otherwise : (Value){0}), GENERATOR);
}

enum { BY_ATTRIBUTE = 1, REJECT = 2 };

static Value choose(Run *r, const Call *c) {
    Value chosen = {.type = GENERATOR}, given = c->all->positional;
    if (!value_truth(c->self)) return chosen;
    int n_paths = c->variant & BY_ATTRIBUTE;
    if (given.length < n_paths) run_fail(r, "the attribute's name is missing");
    Value items = value_list(r, c->self),
          verdicts = n_paths ? pluck(r, items, given.items[0], (Value){0}) : items;
    if (given.length > n_paths) verdicts = apply_to_each(r, TEST, verdicts, c->all, n_paths);
    run_spend(r, items.length);
    for (int i = 0; i < items.length; i++)
        if (value_truth(verdicts.items[i]) == !(c->variant & REJECT)) array_push(r, &chosen, items.items[i]);
    return chosen;
}

static Value count_items(Run *r, const Call *c) {
    int count = 0;
    for (int i = 0; i < c->self.length; i++) count += value_equal(r, c->self.items[i], c->arg[0]);
    return new_integer(count);
}

static Value index_of_item(Run *r, const Call *c) {
    for (int i = 0; i < c->self.length; i++)
        if (value_equal(r, c->self.items[i], c->arg[0])) return new_integer(i);
    run_fail(r, "the value is not in the list");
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

// The variant is the result's type: a view, or GENERATOR for the filter `items`.
static Value view(Run *r, const Call *c) {
    if (c->self.type == UNDEFINED) return (Value){.type = GENERATOR};
    if (c->variant != KEYS && c->variant != VALUES) return retyped(pairs_of(r, c->self), c->variant);
    const Dict *d = c->self.dict;
    return (Value){.type = c->variant, .items = c->variant == KEYS ? d->keys : d->values, .length = d->count};
}

static Value sort_dict(Run *r, const Call *c) {
    Value pairs = pairs_of(r, c->self),
          by = is_given(c->arg[1]) ? need_string(r, c->arg[1]) : string_of("key");
    if (!string_is(by, "key") && !string_is(by, "value")) run_fail(r, "dictsort sorts by 'key' or 'value'");
    Value keys = sort_keys(r, pairs, new_integer(string_is(by, "value")), c->arg[0]);
    return sorted(r, pairs, keys, value_truth(c->arg[2]));
}

static Value get(Run *r, const Call *c) {
    const Value *found = dict_find(r, c->self.dict, c->arg[0]);
    return found ? *found : c->arg[1].type == MISSING ? (Value){.type = NONE} : c->arg[1];
}

static Value copy(Run *r, const Call *c) {
    (void)r;
    return c->self;  // nothing can change either
}

static Value cycle(Run *r, const Call *c) {
    Value choices = c->all->positional;
    if (!choices.length) run_fail(r, "loop.cycle needs values");
    return choices.items[value_item(r, c->self, string_of("index0")).integer % choices.length];
}

// ---- 5. Tests and functions -------------------------------------------------

#define ONE_OF(first, last) ((2 << (last)) - (1 << (first)))  // a set of types, as bits
#define ONLY(type) (1 << (type))

static Value has_type(Run *r, const Call *c) {
    (void)r;
    bool long_integer = c->self.type == FLOAT && c->self.digits;
    return new_boolean(c->variant & ONLY(long_integer ? INTEGER : c->self.type));
}

static Value is_constant(Run *r, const Call *c) {
    (void)r;
    return new_boolean(c->self.type == BOOLEAN && c->self.integer == c->variant);
}

static Value is_same(Run *r, const Call *c) {
    Value a = c->self, b = c->arg[0];
    if (a.type != b.type || a.type == UNDEFINED) return new_boolean(false);
    return new_boolean(a.type <= STRING ? value_equal(r, a, b) : a.items == b.items && a.length == b.length);
}

static Value is_related(Run *r, const Call *c) { return value_operate(r, c->variant, c->self, c->arg[0]); }

static Value has_remainder(Run *r, const Call *c) {
    Value divisor = c->arg[0].type == MISSING ? new_integer(2) : c->arg[0];
    return value_operate(r, EQUAL, value_operate(r, MODULO, c->self, divisor), new_integer(c->variant));
}

static Value is_builtin(Run *r, const Call *c) {
    run_spend(r, 20);
    return new_boolean(c->self.type == STRING && builtin_find(c->variant, c->self));
}

static Value make_range(Run *r, const Call *c) {
    bool only_stop = c->arg[1].type == MISSING;
    int64_t start = only_stop ? 0 : value_integer(r, c->arg[0]), stop = value_integer(r, c->arg[!only_stop]);
    int64_t step = integer_or(r, c->arg[2], 1);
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

// ---- 6. The tables ----------------------------------------------------------

// Each row: name, function, variant, how many arguments it needs, and the names of all that it takes.
static const Builtin filters[] = {
    {"abs", absolute, 0, 0, {0}},
    {"capitalize", change_case, CAPITALIZE, 0, {0}},
    {"count", length, 0, 0, {0}},
    {"d", fall_back, 0, 0, {"default_value", "boolean"}},
    {"default", fall_back, 0, 0, {"default_value", "boolean"}},
    {"dictsort", sort_dict, 0, 0, {"case_sensitive", "by", "reverse"}},
    {"e", escape, 0, 0, {0}},
    {"escape", escape, 0, 0, {0}},
    {"first", item_at_end, LEFT, 0, {0}},
    {"float", to_float, 0, 0, {"default"}},
    {"format", format_filter, 0, ANY, {0}},
    {"indent", indent, 0, 0, {"width", "first", "blank"}},
    {"int", to_integer, 0, 0, {"default", "base"}},
    {"items", view, GENERATOR, 0, {0}},
    {"join", join_filter, 0, 0, {"d", "attribute"}},
    {"last", item_at_end, RIGHT, 0, {0}},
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
    {"round", round_number, 0, 0, {"precision", "method"}},
    {"safe", mark_safe, 0, 0, {0}},
    {"select", choose, 0, ANY, {0}},
    {"selectattr", choose, BY_ATTRIBUTE, ANY, {0}},
    {"sort", sort, 0, 0, {"reverse", "case_sensitive", "attribute"}},
    {"string", to_string, 0, 0, {0}},
    {"sum", sum, 0, 0, {"attribute", "start"}},
    {"title", change_case, TITLE_FILTER, 0, {0}},
    {"tojson", to_json, 0, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", strip, LEFT | RIGHT, 0, {"chars"}},
    {"truncate", shorten, 0, 0, {"length", "killwords", "end", "leeway"}},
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
    {"callable", has_type, ONLY(UNDEFINED) | ONE_OF(LOOP, BUILTIN), 0, {0}},
    {"true", is_constant, true, 0, {0}},
    {"false", is_constant, false, 0, {0}},
    {"sameas", is_same, 0, 1, {"other"}},
    {"in", is_related, IN, 1, {"seq"}},
    {"==", is_related, EQUAL, 1, {"b"}},
    {"eq", is_related, EQUAL, 1, {"b"}},
    {"equalto", is_related, EQUAL, 1, {"b"}},
    {"!=", is_related, UNEQUAL, 1, {"b"}},
    {"ne", is_related, UNEQUAL, 1, {"b"}},
    {"<", is_related, LESS, 1, {"b"}},
    {"lt", is_related, LESS, 1, {"b"}},
    {"lessthan", is_related, LESS, 1, {"b"}},
    {"<=", is_related, LESS_OR_EQUAL, 1, {"b"}},
    {"le", is_related, LESS_OR_EQUAL, 1, {"b"}},
    {">", is_related, GREATER, 1, {"b"}},
    {"gt", is_related, GREATER, 1, {"b"}},
    {"greaterthan", is_related, GREATER, 1, {"b"}},
    {">=", is_related, GREATER_OR_EQUAL, 1, {"b"}},
    {"ge", is_related, GREATER_OR_EQUAL, 1, {"b"}},
    {"even", has_remainder, 0, 0, {0}},
    {"odd", has_remainder, 1, 0, {0}},
    {"divisibleby", has_remainder, 0, 1, {"num"}},
    {"lower", is_all, LOWER, 0, {0}},
    {"upper", is_all, UPPER, 0, {0}},
    {"filter", is_builtin, FILTER, 0, {0}},
    {"test", is_builtin, TEST, 0, {0}},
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
    {"startswith", has_affix, LEFT, 1, {"prefix", "start", "end"}},
    {"endswith", has_affix, RIGHT, 1, {"suffix", "start", "end"}},
    {"removeprefix", remove_affix, LEFT, 1, {"prefix"}},
    {"removesuffix", remove_affix, RIGHT, 1, {"suffix"}},
    {"strip", strip, LEFT | RIGHT, 0, {"chars"}},
    {"lstrip", strip, LEFT, 0, {"chars"}},
    {"rstrip", strip, RIGHT, 0, {"chars"}},
    {"split", split, LEFT, 0, {"sep", "maxsplit"}},
    {"rsplit", split, RIGHT, 0, {"sep", "maxsplit"}},
    {"splitlines", split_lines, 0, 0, {"keepends"}},
    {"partition", partition, LEFT, 1, {"sep"}},
    {"rpartition", partition, RIGHT, 1, {"sep"}},
    {"find", find, LEFT, 1, {"sub", "start", "end"}},
    {"rfind", find, RIGHT, 1, {"sub", "start", "end"}},
    {"index", find, LEFT | OR_FAIL, 1, {"sub", "start", "end"}},
    {"rindex", find, RIGHT | OR_FAIL, 1, {"sub", "start", "end"}},
    {"count", count_substring, 0, 1, {"sub", "start", "end"}},
    {"replace", replace, 0, 2, {"old", "new", "count"}},
    {"join", join_method, 0, 1, {"iterable"}},
    {"format", format_method, 0, ANY, {0}},
    {"lower", change_case, LOWER, 0, {0}},
    {"upper", change_case, UPPER, 0, {0}},
    {"capitalize", change_case, CAPITALIZE, 0, {0}},
    {"title", change_case, TITLE_METHOD, 0, {0}},
    {"islower", is_all, LOWER, 0, {0}},
    {"isupper", is_all, UPPER, 0, {0}},
    {"isdigit", is_all, DIGIT, 0, {0}},
    {"isalpha", is_all, ALPHA, 0, {0}},
    {"isalnum", is_all, ALNUM, 0, {0}},
    {"isspace", is_all, SPACE, 0, {0}},
    {0},
};

static const Builtin list_methods[] = {
    {"copy", copy, 0, 0, {0}},
    {"count", count_items, 0, 1, {"value"}},
    {"index", index_of_item, 0, 1, {"value"}},
    {0},
};

static const Builtin dict_methods[] = {
    {"copy", copy, 0, 0, {0}},    {"get", get, 0, 1, {"key", "default"}}, {"items", view, ITEMS, 0, {0}},
    {"keys", view, KEYS, 0, {0}}, {"values", view, VALUES, 0, {0}},       {0},
};

static const Builtin loop_methods[] = {{"cycle", cycle, 0, ANY, {0}}, {0}};

const Builtin *builtin_find(Family family, Value name) {
    static const Builtin *const tables[] = {filters,      tests,        functions,   string_methods,
                                            list_methods, dict_methods, loop_methods};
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
