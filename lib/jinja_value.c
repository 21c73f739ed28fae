/* jinja_value.c: Python's values and operators, as far as a template can see them.
 *
 * A Value is three words, passed by copy. Only a namespace ever changes, so a slice shares its bytes or
 * items with the whole, and the request's strings are never copied in. Whatever takes time in proportion
 * to its input also spends steps in proportion: that is what bounds a hostile template.
 *
 *   1. The run      errors, limits, memory, output
 *   2. Strings      UTF-8, counted in code points
 *   3. Containers   arrays that grow in place, and dicts
 *   4. Conversions  truth, numbers, length, iteration
 *   5. Operators    comparison, arithmetic, slices
 *   6. Printing     str() and repr() */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "jinja_private.h"

enum { BYTES_PER_STEP = 16, SMALL_DICT = 8 };

// ---- 1. The run -------------------------------------------------------------

struct Block {
    Block *older;
    size_t mark;  // r->used before it
};

void run_fail(Run *r, const char *format, ...) {
    char cause[sizeof r->error->message - 32];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set(r->error, "line %d: %s", r->line, cause);
    longjmp(r->escape, 1);
}

void run_spend(Run *r, size_t steps) {
    r->steps += steps;
    if (r->steps > r->max_steps) run_fail(r, "the template takes more than %zu steps", r->max_steps);
}

void run_descend(Run *r) {
    run_spend(r, 1);
    if (++r->depth > r->max_depth) run_fail(r, "the template nests or recurses over %d deep", r->max_depth);
}

void run_reserve(Run *r, size_t bytes) {
    if (r->used + r->out->length + bytes > r->max_memory)
        run_fail(r, "the template needs more than %zu MB of memory", r->max_memory >> 20);
    run_spend(r, 1 + bytes / BYTES_PER_STEP);
}

void *run_allocate(Run *r, size_t bytes) {
    run_reserve(r, sizeof(Block) + bytes);
    Block *block = allocate(1, sizeof(Block) + bytes);
    *block = (Block){r->blocks, r->used};
    r->blocks = block;
    r->used += sizeof(Block) + bytes;
    return block + 1;
}

void run_release(Run *r, size_t mark) {
    while (r->blocks && r->blocks->mark >= mark) {
        Block *block = r->blocks;
        r->blocks = block->older;
        r->used = block->mark;
        free(block);
    }
}

void run_add(Run *r, const char *bytes, size_t length) {
    run_reserve(r, length);
    text_add(r->out, bytes, length);
}

void run_put(Run *r, const char *string) { run_add(r, string, strlen(string)); }

void run_put_code(Run *r, int code_point) {
    run_reserve(r, 4);
    if (code_point) {
        text_put_utf8(r->out, code_point);
    } else {
        text_put(r->out, "\xc0\x80");
    }
}

// ---- 2. Strings -------------------------------------------------------------

Value string_of(const char *string) {
    return (Value){.type = STRING, .text = string, .length = (int)strlen(string)};
}

Value string_take(Run *r, size_t start) {
    size_t length = r->out->length - start;
    char *copy = memcpy(run_allocate(r, length + 1), text_slice(r->out).data + start, length);
    text_truncate(r->out, start);
    return (Value){.type = STRING, .text = copy, .length = (int)length};
}

Value string_part(Value s, int from, int to) {
    s.text += from;
    s.length = to - from;
    return s;
}

bool string_is(Value s, const char *string) {
    int i = 0;
    while (i < s.length && s.text[i] == string[i]) i++;  // s holds no NUL, so this stops at the other's end
    return i == s.length && !string[i];
}

int string_code(Value s, int *at) {
    const uint8_t *bytes = (const uint8_t *)s.text + *at;
    int32_t code = 0;
    bool nul = *bytes == 0xc0 && *at + 1 < s.length;
    int length = nul ? 2 : (int)utf8proc_iterate(bytes, s.length - *at, &code);
    *at += MAX(length, 1);
    return length > 0 ? code : -1;
}

// The byte FF counts with the character before it, so it moves no index and no slice can leave it out.
static bool starts_character(char byte) { return (byte & 0xc0) != 0x80 && byte != '\xff'; }

int string_next(Value s, int at) {
    do at++;
    while (at < s.length && !starts_character(s.text[at]));
    return at;
}

int string_find(Run *r, Value s, Value part, int from) {
    if (part.length > s.length - from) return -1;
    const char *start = s.text + from, *found = memmem(start, s.length - from, part.text, part.length);
    run_spend(r, 1 + part.length + ((found ? found : s.text + s.length) - start) / 4);
    return found ? (int)(found - s.text) : -1;
}

bool code_is_space(int c) {
    if (c < 0x80) return c == ' ' || (c >= '\t' && c <= '\r') || (c >= 0x1c && c <= 0x1f);
    return c == 0x85 || c == 0x2028 || c == 0x2029 || utf8proc_category(c) == UTF8PROC_CATEGORY_ZS;
}

static bool is_stripped(Run *r, Value character, Value chars) {
    run_spend(r, 1);
    if (chars.type == STRING) return string_find(r, chars, character, 0) >= 0;
    int end = 0;
    return code_is_space(string_code(character, &end)) && end == character.length;
}

Value string_strip(Run *r, Value s, Value chars, int ends) {
    int from = 0, to = s.length;
    while (ends & LEFT && from < to) {
        int next = string_next(s, from);
        run_spend(r, (next - from) / 4);
        if (!is_stripped(r, string_part(s, from, next), chars)) break;
        from = next;
    }
    while (ends & RIGHT && from < to) {
        int last = to - 1;
        while (last > from && !starts_character(s.text[last])) last--;
        run_spend(r, (to - last) / 4);
        if (!is_stripped(r, string_part(s, last, to), chars)) break;
        to = last;
    }
    return string_part(s, from, to);
}

static Value string_escape(Run *r, Value s) {
    static const char plain[] = "&<>'\"", *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (s.markup) return s;
    size_t start = r->out->length;
    for (int i = 0; i < s.length; i++) {
        const char *special = strchr(plain, s.text[i]);
        if (special) {
            run_put(r, entities[special - plain]);
        } else {
            run_add(r, s.text + i, 1);
        }
    }
    s = string_take(r, start);
    s.markup = true;
    return s;
}

// ---- 3. Containers ----------------------------------------------------------

typedef struct Spare {
    char *next, *end;
} Spare;

// Lengthens a string or an array. The first value to grow into spare room takes it, and the shorter values
// that share the buffer cannot tell. So a loop of `set ns.text = ns.text + more` is linear.
static void append(Run *r, Value *v, const void *more, int count) {
    size_t unit = v->type == STRING ? 1 : sizeof(Value), have = v->length * unit, extra = count * unit;
    if (!count) return;
    if (!v->spare || v->spare->next != v->text + have || (size_t)(v->spare->end - v->spare->next) < extra) {
        size_t room = (have + extra) / 2 * 3 + 3 * unit;
        v->spare = run_allocate(r, sizeof(Spare) + room);
        char *buffer = (char *)(v->spare + 1);
        if (have) memcpy(buffer, v->text, have);
        *v->spare = (Spare){buffer + have, buffer + room};
        v->text = buffer;
    }
    run_spend(r, 1 + extra / BYTES_PER_STEP);
    memcpy(v->spare->next, more, extra);
    v->spare->next += extra;
    v->length += count;
}

void array_push(Run *r, Value *array, Value item) { append(r, array, &item, 1); }

Value array_item(Value v, int i) {
    if (v.type != RANGE) return v.items[i];
    return new_integer((int64_t)((uint64_t)v.integer + (uint64_t)i * (uint64_t)v.step));
}

Value new_dict(Run *r) {
    size_t age = r->used;
    Dict *d = run_allocate(r, sizeof *d);
    d->age = age;
    return (Value){.type = DICT, .dict = d};
}

// Equal keys hash alike: 1, 1.0 and true are one key.
static uint64_t hash(Run *r, Value key) {
    uint64_t h = 0;
    if (is_number(key)) memcpy(&h, &(double){value_real(r, key) + 0.0}, sizeof h);
    if (key.type == STRING) run_spend(r, key.length / 4);
    for (int i = 0; key.type == STRING && i < key.length; i++)
        h = (h ^ (uint8_t)key.text[i]) * 0x100000001b3u;
    return scramble(h);
}

// The slot that holds the key, or the empty one where it would go.
static int *find_slot(Run *r, const Dict *d, Value key) {
    for (uint64_t h = hash(r, key);; h++) {
        int *slot = &d->slots[h & (2 * d->room - 1)];
        if (!*slot || value_equal(r, d->keys[*slot - 1], key)) return slot;
    }
}

Value *dict_find(Run *r, const Dict *d, Value key) {
    if (d && d->slots) {
        int position = *find_slot(r, d, key);
        return position ? &d->values[position - 1] : NULL;
    }
    for (int i = 0; d && i < d->count; i++) {
        if (key.type == STRING && d->keys[i].length != key.length) continue;  // the usual case, quickly
        if (value_equal(r, d->keys[i], key)) return &d->values[i];
    }
    return NULL;
}

static void dict_grow(Run *r, Dict *d) {
    Dict old = *d;
    d->room = MAX(2 * d->room, 4);
    d->keys = run_allocate(r, 2 * sizeof(Value) * d->room);
    d->values = d->keys + d->room;
    d->slots = d->room > SMALL_DICT ? run_allocate(r, 2 * sizeof(int) * d->room) : NULL;
    for (int i = 0; i < d->count; i++) {
        d->keys[i] = old.keys[i];
        d->values[i] = old.values[i];
        if (d->slots) *find_slot(r, d, d->keys[i]) = i + 1;
    }
}

void dict_set(Run *r, Dict *d, Value key, Value value) {
    Value *known = dict_find(r, d, key);
    if (known) {
        *known = value;
        return;
    }
    if (d->count == d->room) dict_grow(r, d);
    if (d->slots) *find_slot(r, d, key) = d->count + 1;
    d->keys[d->count] = key;
    d->values[d->count++] = value;
}

// ---- 4. Conversions ---------------------------------------------------------

void value_refuse(Run *r, const char *expected, Value found) {
    static const char *const names[] = {"nothing", "undefined", "none",  "bool",      "int",       "float",
                                        "string",  "list",      "tuple", "dict view", "generator", "range",
                                        "dict",    "namespace", "loop",  "macro",     "function"};
    if (found.type == UNDEFINED && found.length) run_fail(r, "'%.*s' is undefined", SHOWN(found));
    run_fail(r, "expected %s, found %s", expected, names[found.type]);
}

Value value_undefined(Value name) {
    if (name.type != STRING) name = string_of("");
    return (Value){.type = UNDEFINED, .text = name.text, .length = name.length};
}

bool value_truth(Value v) {
    if (is_number(v)) return v.type == FLOAT ? v.real != 0 : v.integer != 0;
    if (v.type == DICT) return v.dict->count > 0;
    if (v.type == GENERATOR || v.type > DICT) return true;
    return v.type >= STRING && v.length > 0;
}

int64_t value_integer(Run *r, Value v) {
    if (!is_integer(v)) value_refuse(r, "an integer", v);
    return v.integer;
}

double value_real(Run *r, Value v) {
    if (!is_number(v)) value_refuse(r, "a number", v);
    return v.type == FLOAT ? v.real : (double)v.integer;
}

int value_length(Run *r, Value v) {
    if (v.type == UNDEFINED) return 0;
    if (v.type == DICT) return v.dict->count;
    if (v.type < STRING || v.type == GENERATOR || v.type > DICT)
        value_refuse(r, "something with a length", v);
    if (v.type != STRING) return v.length;
    run_spend(r, v.length / 4);
    int count = v.length > 0;
    for (int i = 1; i < v.length; i++) count += starts_character(v.text[i]);
    return count;
}

Value value_list(Run *r, Value v) {
    Value list = {.type = LIST};
    if (is_array(v)) {
        v.type = LIST;
        return v;
    } else if (v.type == DICT) {
        return (Value){.type = LIST, .items = v.dict->keys, .length = v.dict->count};
    } else if (v.type == RANGE) {
        for (int i = 0; i < v.length; i++) array_push(r, &list, array_item(v, i));
    } else if (v.type == STRING) {
        run_spend(r, v.length / 4);
        v.markup = false;
        for (int at = 0, next; at < v.length; at = next) {
            next = string_next(v, at);
            array_push(r, &list, string_part(v, at, next));
        }
    } else if (v.type != UNDEFINED) {
        value_refuse(r, "something to iterate over", v);
    }
    return list;
}

Value value_string(Run *r, Value v) {
    if (v.type == STRING) return v;
    size_t start = r->out->length;
    value_print(r, v);
    return string_take(r, start);
}

// ---- 5. Operators -----------------------------------------------------------

static bool containers_equal(Run *r, Value a, Value b) {
    int count = a.type == DICT ? a.dict->count : a.length;
    bool equal = count == (b.type == DICT ? b.dict->count : b.length);
    run_descend(r);
    for (int i = 0; equal && i < count; i++) {
        const Value *other = a.type == DICT ? dict_find(r, b.dict, a.dict->keys[i]) : NULL;
        equal = a.type == DICT ? other && value_equal(r, a.dict->values[i], *other)
                               : value_equal(r, array_item(a, i), array_item(b, i));
    }
    r->depth--;
    return equal;
}

bool value_equal(Run *r, Value a, Value b) {
    run_spend(r, 1);
    if (is_integer(a) && is_integer(b)) return a.integer == b.integer;
    if (is_number(a) && is_number(b)) return value_real(r, a) == value_real(r, b);
    if (a.type != b.type || a.type <= NONE) return a.type == b.type;
    if (a.type == STRING) return a.length == b.length && value_compare(r, a, b) == 0;
    return a.type <= DICT ? containers_equal(r, a, b) : a.dict == b.dict;
}

int value_compare(Run *r, Value a, Value b) {
    if (is_integer(a) && is_integer(b)) return (a.integer > b.integer) - (a.integer < b.integer);
    if (is_number(a)) return (value_real(r, a) > value_real(r, b)) - (value_real(r, a) < value_real(r, b));
    if (a.type != STRING || b.type != STRING)
        value_refuse(r, "two numbers or two strings to compare", a.type == STRING ? b : a);
    int shared = MIN(a.length, b.length), order = memcmp(a.text, b.text, shared);
    run_spend(r, shared / BYTES_PER_STEP);
    return order ? order : a.length - b.length;
}

static bool contains(Run *r, Value whole, Value part) {
    if (whole.type == DICT) return dict_find(r, whole.dict, part) != NULL;
    if (whole.type == STRING) {
        if (part.type != STRING) value_refuse(r, "a string before 'in'", part);
        return string_find(r, whole, part, 0) >= 0;
    }
    whole = value_list(r, whole);
    for (int i = 0; i < whole.length; i++)
        if (value_equal(r, whole.items[i], part)) return true;
    return false;
}

static Value integer_arithmetic(Run *r, Operator op, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflow = op == ADD        ? __builtin_add_overflow(a, b, &result)
                    : op == SUBTRACT ? __builtin_sub_overflow(a, b, &result)
                    : op == MULTIPLY ? __builtin_mul_overflow(a, b, &result)
                                     : a == INT64_MIN && b == -1;
    if (overflow) run_fail(r, "an integer is too long for 64 bits");
    if (op != FLOOR_DIVIDE && op != MODULO) return new_integer(result);
    // Python rounds a quotient down, so a remainder takes the sign of the divisor.
    bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    return new_integer(op == MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up);
}

static Value arithmetic(Run *r, Operator op, Value a, Value b) {
    double x = value_real(r, a), y = value_real(r, b);
    if (op >= DIVIDE && y == 0) run_fail(r, "division by zero");
    if (op == DIVIDE) return new_float(x / y);
    if (op > DIVIDE || (is_integer(a) && is_integer(b)))
        return integer_arithmetic(r, op, value_integer(r, a), value_integer(r, b));
    return new_float(op == ADD ? x + y : op == SUBTRACT ? x - y : x * y);
}

static bool is_sequence(Value v) { return v.type == STRING || v.type == LIST || v.type == TUPLE; }

static Value add_sequences(Run *r, Value a, Value b) {
    if (a.type != b.type)
        value_refuse(r, a.type == STRING ? "a string after '+'" : "two of a kind to add", b);
    if (a.markup || b.markup) {  // as in Python: what is added to a safe string gets escaped
        a = string_escape(r, a);
        b = string_escape(r, b);
    }
    append(r, &a, b.text, b.length);
    return a;
}

static Value repeat(Run *r, Value sequence, int64_t times) {
    Value result = {.type = sequence.type, .text = ""};
    for (; times > 0 && sequence.length; times--) append(r, &result, sequence.text, sequence.length);
    return result;
}

Value value_operate(Run *r, Operator op, Value a, Value b) {
    if (op == EQUAL || op == UNEQUAL) return new_boolean(value_equal(r, a, b) == (op == EQUAL));
    if (op == IN || op == NOT_IN) return new_boolean(contains(r, b, a) == (op == IN));
    if (op == LESS || op == GREATER_OR_EQUAL)
        return new_boolean((value_compare(r, a, b) < 0) == (op == LESS));
    if (op == GREATER || op == LESS_OR_EQUAL)
        return new_boolean((value_compare(r, a, b) > 0) == (op == GREATER));
    if (op == JOIN) {
        a = value_string(r, a);
        b = value_string(r, b);
        a.markup = b.markup = false;
    }
    if ((op == ADD || op == JOIN) && is_sequence(a)) return add_sequences(r, a, b);
    if (op == MULTIPLY && is_sequence(a)) return repeat(r, a, value_integer(r, b));
    if (op == MULTIPLY && is_sequence(b)) return repeat(r, b, value_integer(r, a));
    return arithmetic(r, op, a, b);
}

// Going backwards, a slice's bounds lie from -1 to length - 1.
static int slice_bound(Run *r, Value bound, int length, bool backwards, int otherwise) {
    if (!is_given(bound)) return otherwise;
    int64_t index = value_integer(r, bound);
    if (index < 0) index += length;
    return (int)MIN(MAX(index, -backwards), length - backwards);
}

static Value drop_characters(Value s, int count) {
    int at = 0;
    while (count--) at = string_next(s, at);
    return string_part(s, at, s.length);
}

Value value_slice(Run *r, Value v, Value start, Value stop, Value step) {
    if (v.type == RANGE) v = value_list(r, v);
    if (!is_sequence(v)) value_refuse(r, "a string or a list to slice", v);
    int64_t stride = is_given(step) ? value_integer(r, step) : 1;
    if (!stride) run_fail(r, "a slice's step cannot be zero");
    int length = value_length(r, v);
    int from = slice_bound(r, start, length, stride < 0, stride < 0 ? length - 1 : 0);
    int to = slice_bound(r, stop, length, stride < 0, stride < 0 ? -1 : length);
    if (stride == 1 && from < to && v.type == STRING) {
        v = drop_characters(v, from);
        return string_part(v, 0, v.length - drop_characters(v, to - from).length);
    }
    if (stride == 1 && from < to)
        return (Value){.type = v.type, .items = v.items + from, .length = to - from};
    Value all = value_list(r, v), part = {.type = v.type, .text = ""};
    stride = MIN(MAX(stride, INT32_MIN), INT32_MAX);
    for (int64_t i = from; stride < 0 ? i > to : i < to; i += stride) {
        Value item = all.items[i];
        if (v.type == STRING) {
            append(r, &part, item.text, item.length);
        } else {
            array_push(r, &part, item);
        }
    }
    return part;
}

// ---- 6. Printing ------------------------------------------------------------

static bool is_printable(int code) {
    if (code < 0x7f) return code >= ' ' || code < 0;
    utf8proc_category_t category = utf8proc_category(code);
    return category != UTF8PROC_CATEGORY_CN &&
           category < UTF8PROC_CATEGORY_ZS;  // spaces and controls are last
}

static void repr_string(Run *r, Value s) {
    char quote = memchr(s.text, '\'', s.length) && !memchr(s.text, '"', s.length) ? '"' : '\'';
    if (s.markup) run_put(r, "Markup(");
    run_add(r, &quote, 1);
    for (int at = 0; at < s.length;) {
        int first = at, code = string_code(s, &at);
        if (code == quote || code == '\\') run_put(r, "\\");
        if (is_printable(code)) {
            run_add(r, s.text + first, at - first);
        } else if (code == '\n' || code == '\r' || code == '\t') {
            run_put(r, code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t");
        } else {
            run_reserve(r, 10 * BYTES_PER_STEP);
            text_printf(r->out, code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", code);
        }
    }
    run_add(r, &quote, 1);
    if (s.markup) run_put(r, ")");
}

static void repr(Run *r, Value v);

static void repr_container(Run *r, Value v) {
    run_put(r, v.type == DICT ? "{" : v.type == TUPLE ? "(" : "[");
    run_descend(r);
    for (int i = 0, count = value_length(r, v); i < count; i++) {
        if (i) run_put(r, ", ");
        if (v.type == DICT) {
            repr(r, v.dict->keys[i]);
            run_put(r, ": ");
        }
        repr(r, v.type == DICT ? v.dict->values[i] : v.items[i]);
    }
    r->depth--;
    run_put(r, v.type == DICT ? "}" : v.type != TUPLE ? "]" : v.length == 1 ? ",)" : ")");
}

static void repr_float(Run *r, double number) {
    size_t start = r->out->length;
    run_reserve(r, 32);
    json_write_float(r->out, number);
    run_spend(r, 100 * (r->out->length - start));  // it searches for the shortest form, digit by digit
}

static void repr(Run *r, Value v) {
    switch (v.type) {
    case UNDEFINED: run_put(r, "Undefined"); break;
    case NONE: run_put(r, "None"); break;
    case BOOLEAN: run_put(r, v.integer ? "True" : "False"); break;
    case FLOAT:
        if (v.digits) {
            run_put(r, v.digits);
        } else {
            repr_float(r, v.real);
        }
        break;
    case STRING: repr_string(r, v); break;
    case INTEGER:
        run_reserve(r, 20);
        text_put_int(r->out, v.integer);
        break;
    case LIST:
    case TUPLE:
    case DICT: repr_container(r, v); break;
    default: value_refuse(r, "something printable", v);  // for most of these Python prints an address
    }
}

void value_print(Run *r, Value v) {
    if (v.type == STRING) run_add(r, v.text, v.length);
    if (v.type != STRING && v.type != UNDEFINED) repr(r, v);
}
