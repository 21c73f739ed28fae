/* jinja.c: an interpreter for Jinja, the language of chat templates.
 *
 * A model comes with a template that turns a conversation into its prompt:
 *
 *     {% for m in messages %}<{{ m.role | upper }}>{% endfor %}
 *
 * The lexer cuts the inside of each tag into lexemes: for, m, in, messages. The parser builds a syntax tree
 * from those and from the text between the tags, once for a model:
 *
 *     FOR m in NAME messages
 *         PRINT "<"
 *         PRINT FILTER upper of ATTRIBUTE role of NAME m
 *         PRINT ">"
 *
 * For each request the renderer walks that tree. It gives every pass of the loop a scope in which `m` is one
 * message, evaluates the expressions to values that behave as Python's do, and writes <USER><ASSISTANT>.
 *
 * Two decisions keep this short. All memory comes from an arena, so nothing is freed piece by piece and an
 * error can simply jump out. And every new string is written at the end of the output, then taken back off
 * it, so there is one buffer and one place that checks its size.
 *
 * A template is not trusted. Whatever takes time in proportion to its input also spends steps in proportion,
 * and steps, memory and depth all have limits.
 *
 *   Values       1. The run: errors, limits, the arena, output
 *                2. Values
 *                3. Strings
 *                4. Arrays and dicts
 *                5. Conversions
 *                6. Printing
 *                7. Operators
 *   Parsing      8. The syntax tree
 *                9. The lexer
 *               10. Parsing expressions
 *               11. Text and white space
 *               12. Parsing statements, and jinja_parse
 *   Rendering   13. Scopes and look-up
 *               14. Evaluating expressions
 *               15. Loops
 *               16. Executing statements
 *               17. Variables from JSON, and jinja_render
 *   Builtins    18. How a builtin is called
 *               19. Builtins for strings and numbers
 *               20. Builtins for collections
 *               21. tojson
 *               22. Tests and functions
 *               23. The tables of builtins */
#include "jinja.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <utf8proc.h>

// ---- 1. The run: errors, limits, the arena, output --------------------------

// A larger conversation earns more steps and memory, up to a ceiling. Its size is the bytes of its strings,
// and SIZE_OF_VALUE for each value.
enum {
    MAX_NESTING = 100,  // while parsing
    MAX_DEPTH = 300,    // while rendering. It fits a stack of 1 MB, even with the sanitizers' large frames
    BASE_STEPS = 20 * 1000 * 1000,
    STEPS_PER_BYTE = 200,
    MAX_STEPS = 500 * 1000 * 1000,
    BASE_MEMORY = 64 << 20,
    MEMORY_PER_BYTE = 32,
    MAX_MEMORY = 1 << 30,
    SIZE_OF_VALUE = 32,
    BYTES_PER_STEP = 16,  // copying or comparing this many costs one step
};

// The arena is a stack of allocations, each behind this header. The bytes in use at some moment are a mark,
// and all that is newer than a mark can be freed at once.
typedef struct ArenaBlock {
    struct ArenaBlock *older;
    size_t mark;  // the bytes in use before it
} ArenaBlock;

// One parse, or one render.
typedef struct {
    jmp_buf escape;  // where run_fail lands
    Error *error;
    int line;  // of the source, for an error's message
    Text *out;
    Text origins;  // of each byte of `out`. Those past its end are the template's own

    ArenaBlock *blocks;  // the arena, newest first
    size_t used;         // its bytes
    size_t pinned;       // the mark of the oldest thing that was made to point at newer memory

    size_t max_memory;  // for the arena and the output together
    size_t steps, max_steps;
    int depth, max_depth;
} Run;

PRINTF_LIKE(2) _Noreturn static void run_fail(Run *r, const char *format, ...) {
    char cause[sizeof r->error->message - 32];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);

    error_set(r->error, "line %d: %s", r->line, cause);
    longjmp(r->escape, 1);
}

static void run_spend(Run *r, size_t steps) {
    r->steps += steps;
    if (r->steps > r->max_steps) run_fail(r, "the template takes more than %zu steps", r->max_steps);
}

// These two enclose every recursion.
static void run_descend(Run *r) {
    run_spend(r, 1);
    r->depth++;
    if (r->depth > r->max_depth) run_fail(r, "the template nests or recurses over %d deep", r->max_depth);
}

static void run_ascend(Run *r) { r->depth--; }

// Pays for bytes that are about to be allocated, or written to r->out.
static void run_reserve(Run *r, size_t bytes) {
    if (r->used + r->out->length + bytes > r->max_memory)
        run_fail(r, "the template needs more than %zu MB of memory", r->max_memory >> 20);
    run_spend(r, 1 + bytes / BYTES_PER_STEP);
}

// Zeroed memory from the arena.
static void *run_allocate(Run *r, size_t bytes) {
    run_reserve(r, sizeof(ArenaBlock) + bytes);
    ArenaBlock *block = allocate(1, sizeof(ArenaBlock) + bytes);
    *block = (ArenaBlock){.older = r->blocks, .mark = r->used};
    r->blocks = block;
    r->used += sizeof(ArenaBlock) + bytes;
    return block + 1;
}

// Frees all that is newer than the mark.
static void run_release(Run *r, size_t mark) {
    while (r->blocks && r->blocks->mark >= mark) {
        ArenaBlock *block = r->blocks;
        r->blocks = block->older;
        r->used = block->mark;
        free(block);
    }
}

static void run_add(Run *r, const char *bytes, size_t length) {
    run_reserve(r, length);
    text_add(r->out, bytes, length);
}

static void run_put(Run *r, const char *string) { run_add(r, string, strlen(string)); }

// Gives the origins of the output from `start` on, to be read or written.
static char *run_origins(Run *r, size_t start) {
    static const char own[256] = {ORIGIN_OWN};
    while (r->origins.length < r->out->length)
        text_add(&r->origins, own, MIN(sizeof own, r->out->length - r->origins.length));
    return (char *)text_slice(&r->origins).data + start;
}

// U+0000 is spelt C0 80, as in json.h, so that no string holds a NUL.
static void run_put_code(Run *r, int code_point) {
    run_reserve(r, 4);
    if (code_point) {
        text_put_utf8(r->out, code_point);
    } else {
        text_put(r->out, "\xc0\x80");
    }
}

// ---- 2. Values --------------------------------------------------------------

// A Value is a tagged union of three words, passed by copy. Only a namespace ever changes, so a slice shares
// its bytes or items with the whole, and the request's strings are never copied in.

typedef enum {
    MISSING,    // no value at all, such as an argument that was not given. A template never sees it
    UNDEFINED,  // an unknown name or member. It prints as nothing, and is false and empty
    NONE,
    BOOLEAN,
    INTEGER,
    FLOAT,
    STRING,
    LIST,  // from here to GENERATOR all are arrays. They differ in what Python lets one do with them
    TUPLE,
    VIEW,  // a dict's keys, values or items
    GENERATOR,
    RANGE,
    DICT,
    NAMESPACE,  // a dict whose members can be set, so that a value outlives a pass of a loop
    LOOP,       // the variable `loop`
    MACRO,
    BUILTIN,
} ValueType;

typedef struct Value Value;
typedef struct Dict Dict;
typedef struct Spare Spare;
typedef struct Node Node;
typedef struct Scope Scope;
typedef struct Loop Loop;
typedef struct Builtin Builtin;

struct Value {
    ValueType type : 8;
    bool markup;  // a string that has passed the filter `safe`
    bool given;   // a string that is all one piece of a variable. One with a `spare` has its origins there
    int length;   // bytes of a string, or items
    union {
        int64_t integer;  // also a boolean, and a range's start
        double real;
        const char *text;  // also the name of what is undefined. No NUL follows it
        const Value *items;
        Dict *dict;
        Loop *loop;
        const Node *macro;
        const Builtin *builtin;
    };
    union {
        Spare *spare;        // room after a string or an array, if any
        const char *digits;  // a FLOAT that stands for an integer too long for 64 bits
        int64_t step;        // of a range
        Scope *scope;        // where a macro was defined
        const Value *self;   // what a method was taken from
    };
};

struct Spare {  // the unused end of a buffer, which several values may share
    char *next, *end;
    size_t room;  // the buffer's size. A string's has a second half, with the origin of each byte
};

#define NO_VALUE ((Value){.type = MISSING})
#define SHOWN(string) MIN((string).length, 400), (string).text  // for "%.*s" in a message

static Value new_boolean(bool truth) { return (Value){.type = BOOLEAN, .integer = truth}; }
static Value new_integer(int64_t number) { return (Value){.type = INTEGER, .integer = number}; }
static Value new_float(double number) { return (Value){.type = FLOAT, .real = number}; }

// The name is kept for an error's message, if it is a string.
static Value new_undefined(Value name) {
    if (name.type != STRING) return (Value){.type = UNDEFINED, .text = ""};
    return (Value){.type = UNDEFINED, .text = name.text, .length = name.length};
}

static bool is_given(Value v) { return v.type != MISSING && v.type != NONE; }
static bool is_integer(Value v) { return v.type == BOOLEAN || v.type == INTEGER; }
static bool is_number(Value v) { return is_integer(v) || v.type == FLOAT; }
static bool is_array(Value v) { return v.type >= LIST && v.type <= GENERATOR; }
static bool is_sequence(Value v) { return v.type == STRING || v.type == LIST || v.type == TUPLE; }

// A type error.
_Noreturn static void value_refuse(Run *r, const char *expected, Value found) {
    static const char *const names[] = {"nothing", "undefined", "none",  "bool",      "int",       "float",
                                        "string",  "list",      "tuple", "dict view", "generator", "range",
                                        "dict",    "namespace", "loop",  "macro",     "function"};
    if (found.type == UNDEFINED && found.length) run_fail(r, "'%.*s' is undefined", SHOWN(found));
    run_fail(r, "expected %s, found %s", expected, names[found.type]);
}

static int64_t value_integer(Run *r, Value v) {
    if (!is_integer(v)) value_refuse(r, "an integer", v);
    return v.integer;
}

static double value_real(Run *r, Value v) {
    if (!is_number(v)) value_refuse(r, "a number", v);
    return v.type == FLOAT ? v.real : (double)v.integer;
}

// ---- 3. Strings -------------------------------------------------------------

// A string is UTF-8. The positions here are in bytes, though a template counts in code points.

enum { LEFT = 1, RIGHT = 2 };  // the ends of a string

static Value string_of(const char *string) {
    return (Value){.type = STRING, .text = string, .length = (int)strlen(string)};
}

// A buffer of `room` bytes follows it. Origins count as memory, but cost the template no steps.
static Spare *new_spare(Run *r, size_t room, bool with_origins) {
    size_t origins = with_origins ? room : 0;
    Spare *spare = run_allocate(r, sizeof(Spare) + room + origins);
    r->steps -= origins / BYTES_PER_STEP;
    return spare;
}

// Cuts the output off at `start`, and returns what was cut. This is how a new string is made.
static Value string_take(Run *r, size_t start) {
    size_t length = r->out->length - start;
    size_t room = length + 1;
    bool has_origins = r->origins.length > start;
    Spare *spare = new_spare(r, room, has_origins);
    char *copy = (char *)(spare + 1);
    *spare = (Spare){.next = copy + length, .end = copy + length, .room = room};

    memcpy(copy, text_slice(r->out).data + start, length);
    if (has_origins) {
        memcpy(copy + room, run_origins(r, start), length);
        text_truncate(&r->origins, start);
    }
    text_truncate(r->out, start);
    return (Value){.type = STRING, .text = copy, .length = (int)length, .spare = has_origins ? spare : NULL};
}

// Writes the origins that a string's bytes have when it is put after something else.
static void copy_origins(char *out, Value s) {
    if (!s.length) return;
    if (s.spare) {
        memcpy(out, s.text + s.spare->room, s.length);
    } else {
        memset(out, s.given ? ORIGIN_GIVEN : ORIGIN_OWN, s.length);
    }
    if (out[0] == ORIGIN_GIVEN) out[0] = ORIGIN_SEAM;
}

static void string_print(Run *r, Value s) {
    size_t start = r->out->length;
    run_add(r, s.text, s.length);
    if (s.spare || s.given) copy_origins(run_origins(r, start), s);
}

// The output from `start` on is `s` in another spelling. If any of that was given, no two bytes are one
// piece.
static void note_respelling(Run *r, size_t start, Value s) {
    bool given = !s.spare && s.given;
    for (int i = 0; s.spare && i < s.length && !given; i++) given = s.text[s.spare->room + i] != ORIGIN_OWN;
    if (given) memset(run_origins(r, start), ORIGIN_SEAM, r->out->length - start);
}

static Value string_part(Value s, int from, int to) {
    s.text += from;
    s.length = to - from;
    return s;
}

static bool string_is(Value s, const char *string) {
    int i = 0;
    while (i < s.length && s.text[i] == string[i]) i++;  // s holds no NUL, so this stops at the other's end
    return i == s.length && !string[i];
}

// Reads the code point at a byte, and moves past it. A stray byte gives -1.
static int string_read_code(Value s, int *at) {
    const uint8_t *bytes = (const uint8_t *)s.text + *at;
    if (bytes[0] == 0xc0 && *at + 1 < s.length) {  // U+0000
        *at += 2;
        return 0;
    }

    int32_t code = 0;
    int length = (int)utf8proc_iterate(bytes, s.length - *at, &code);
    *at += MAX(length, 1);
    return length > 0 ? code : -1;
}

// The byte FF counts with the character before it, so it moves no index and no slice can leave it out.
static bool starts_character(char byte) { return (byte & 0xc0) != 0x80 && byte != '\xff'; }

// Where the next character starts.
static int string_next(Value s, int at) {
    at++;
    while (at < s.length && !starts_character(s.text[at])) at++;
    return at;
}

// The first place from `from` on where the part stands, or -1.
static int string_find(Run *r, Value s, Value part, int from) {
    if (part.length > s.length - from) return -1;
    const char *found = memmem(s.text + from, s.length - from, part.text, part.length);
    int reached = found ? (int)(found - s.text) : s.length;
    run_spend(r, 1 + part.length + (reached - from) / 4);
    return found ? reached : -1;
}

// As Python's isspace.
static bool code_is_space(int c) {
    if (c < 0x80) return c == ' ' || (c >= '\t' && c <= '\r') || (c >= 0x1c && c <= 0x1f);
    return c == 0x85 || c == 0x2028 || c == 0x2029 || utf8proc_category(c) == UTF8PROC_CATEGORY_ZS;
}

static bool is_stripped(Run *r, Value character, Value chars) {
    run_spend(r, 1);
    if (chars.type == STRING) return string_find(r, chars, character, 0) >= 0;

    int end = 0;
    int code = string_read_code(character, &end);
    return code_is_space(code) && end == character.length;  // one with an FF attached must stay
}

// Takes the characters in `chars` off the LEFT, the RIGHT or both. If that is no string, takes white space.
static Value string_strip(Run *r, Value s, Value chars, int ends) {
    int from = 0;
    while ((ends & LEFT) && from < s.length) {
        int next = string_next(s, from);
        run_spend(r, (next - from) / 4);
        if (!is_stripped(r, string_part(s, from, next), chars)) break;
        from = next;
    }

    int to = s.length;
    while ((ends & RIGHT) && from < to) {
        int last = to - 1;
        while (last > from && !starts_character(s.text[last])) last--;
        run_spend(r, (to - last) / 4);
        if (!is_stripped(r, string_part(s, last, to), chars)) break;
        to = last;
    }
    return string_part(s, from, to);
}

// Escapes a string for HTML, unless it is markup already.
static Value string_escape(Run *r, Value s) {
    static const char specials[] = "&<>'\"";
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (s.markup) return s;

    size_t start = r->out->length;
    for (int i = 0; i < s.length; i++) {
        const char *special = strchr(specials, s.text[i]);
        if (special) {
            run_put(r, entities[special - specials]);
        } else {
            string_print(r, string_part(s, i, i + 1));
        }
    }

    Value escaped = string_take(r, start);
    escaped.markup = true;
    return escaped;
}

// ---- 4. Arrays and dicts ----------------------------------------------------

// Lengthens a string or an array. The first value to grow into spare room takes it, and the shorter values
// that share the buffer cannot tell. So a loop of `set ns.text = ns.text + more` is linear.
static void grow(Run *r, Value *v, const void *more, int count) {
    size_t unit = v->type == STRING ? 1 : sizeof(Value);
    size_t have = v->length * unit;
    size_t extra = count * unit;

    // Move to a larger buffer, unless enough room follows the value directly.
    bool touches_spare = v->spare && v->spare->next == v->text + have;
    if (!touches_spare || (size_t)(v->spare->end - v->spare->next) < extra) {
        size_t room = (have + extra) / 2 * 3 + 3 * unit;
        Spare *spare = new_spare(r, room, v->type == STRING);
        char *buffer = (char *)(spare + 1);
        if (have) memcpy(buffer, v->text, have);
        if (v->type == STRING) copy_origins(buffer + room, *v);
        *spare = (Spare){.next = buffer + have, .end = buffer + room, .room = room};
        v->spare = spare;
        v->text = buffer;
    }

    // Take the room.
    run_spend(r, 1 + extra / BYTES_PER_STEP);
    memcpy(v->spare->next, more, extra);
    v->spare->next += extra;
    v->length += count;
}

// Two strings, or two arrays.
static void append(Run *r, Value *v, Value more) {
    if (!more.length) return;
    grow(r, v, more.text, more.length);
    if (v->type == STRING) copy_origins(v->spare->next - more.length + v->spare->room, more);
}

static void array_push(Run *r, Value *array, Value item) { grow(r, array, &item, 1); }

// An item of an array or of a range. A range stores none, and computes each.
static Value array_item(Value v, int i) {
    if (v.type != RANGE) return v.items[i];
    return new_integer((int64_t)((uint64_t)v.integer + (uint64_t)i * (uint64_t)v.step));
}

enum { SMALL_DICT = 8 };  // up to this size, a dict is searched from end to end

// Like Python's, a dict keeps the order of insertion: its members lie in arrays, which a hash table indexes.
struct Dict {
    Value *keys, *values;
    int *slots;  // the table: 2 * room positions, counted from 1. NULL while the dict is small
    int count, room;
    size_t mark;  // of the arena, when the dict was made
};

static bool value_equal(Run *r, Value a, Value b);

static Value new_dict(Run *r) {
    size_t mark = r->used;
    Dict *d = run_allocate(r, sizeof *d);
    d->mark = mark;
    return (Value){.type = DICT, .dict = d};
}

// Equal keys hash alike: 1, 1.0 and true are one key.
static uint64_t hash_key(Run *r, Value key) {
    uint64_t hash = 0;
    if (is_number(key)) {
        double real = value_real(r, key) + 0.0;  // the sum turns -0.0 into 0.0
        memcpy(&hash, &real, sizeof hash);
    } else if (key.type == STRING) {
        run_spend(r, key.length / 4);
        for (int i = 0; i < key.length; i++) hash = (hash ^ (uint8_t)key.text[i]) * 0x100000001b3u;
    }
    return scramble(hash);
}

// The slot that holds the key, or the empty one where it would go.
static int *find_slot(Run *r, const Dict *d, Value key) {
    for (uint64_t probe = hash_key(r, key);; probe++) {
        int *slot = &d->slots[probe & (2 * d->room - 1)];
        if (!*slot || value_equal(r, d->keys[*slot - 1], key)) return slot;
    }
}

// The key's place in the arrays, or -1.
static int dict_position(Run *r, const Dict *d, Value key) {
    if (d->slots) return *find_slot(r, d, key) - 1;

    for (int i = 0; i < d->count; i++) {
        if (key.type == STRING && d->keys[i].length != key.length) continue;  // the usual case, quickly
        if (value_equal(r, d->keys[i], key)) return i;
    }
    return -1;
}

static bool dict_has(Run *r, const Dict *d, Value key) { return dict_position(r, d, key) >= 0; }

// NULL if the key is absent, or if d is NULL.
static const Value *dict_find(Run *r, const Dict *d, Value key) {
    if (!d) return NULL;
    int position = dict_position(r, d, key);
    return position < 0 ? NULL : &d->values[position];
}

static void dict_grow(Run *r, Dict *d) {
    Dict old = *d;
    d->room = MAX(2 * d->room, 4);
    d->keys = run_allocate(r, 2 * sizeof(Value) * d->room);
    d->values = d->keys + d->room;
    if (d->room > SMALL_DICT) d->slots = run_allocate(r, 2 * sizeof(int) * d->room);

    for (int i = 0; i < d->count; i++) {
        d->keys[i] = old.keys[i];
        d->values[i] = old.values[i];
        if (d->slots) *find_slot(r, d, d->keys[i]) = i + 1;
    }
}

static void dict_set(Run *r, Dict *d, Value key, Value value) {
    int position = dict_position(r, d, key);
    if (position >= 0) {
        d->values[position] = value;
        return;
    }

    if (d->count == d->room) dict_grow(r, d);
    if (d->slots) *find_slot(r, d, key) = d->count + 1;
    d->keys[d->count] = key;
    d->values[d->count] = value;
    d->count++;
}

// ---- 5. Conversions ---------------------------------------------------------

// Python's bool().
static bool value_truth(Value v) {
    switch (v.type) {
    case MISSING:
    case UNDEFINED:
    case NONE: return false;
    case BOOLEAN:
    case INTEGER: return v.integer != 0;
    case FLOAT: return v.real != 0;
    case STRING:
    case LIST:
    case TUPLE:
    case VIEW:
    case RANGE: return v.length > 0;
    case DICT: return v.dict->count > 0;
    default: return true;  // even a generator with no items
    }
}

static int count_characters(Run *r, Value s) {
    run_spend(r, s.length / 4);
    if (!s.length) return 0;

    int count = 1;  // whatever the first byte is
    for (int i = 1; i < s.length; i++) count += starts_character(s.text[i]);
    return count;
}

// Python's len().
static int value_length(Run *r, Value v) {
    switch (v.type) {
    case UNDEFINED: return 0;
    case STRING: return count_characters(r, v);
    case LIST:
    case TUPLE:
    case VIEW:
    case RANGE: return v.length;
    case DICT: return v.dict->count;
    default: value_refuse(r, "something with a length", v);
    }
}

// Python's list(): what iterating over a value gives.
static Value value_list(Run *r, Value v) {
    // These have their items in an array already.
    if (is_array(v)) {
        v.type = LIST;
        return v;
    }
    if (v.type == DICT) return (Value){.type = LIST, .items = v.dict->keys, .length = v.dict->count};

    // The others need a new one.
    Value list = {.type = LIST};
    if (v.type == RANGE) {
        for (int i = 0; i < v.length; i++) array_push(r, &list, array_item(v, i));
    } else if (v.type == STRING) {
        run_spend(r, v.length / 4);
        v.markup = false;
        int at = 0;
        while (at < v.length) {
            int next = string_next(v, at);
            array_push(r, &list, string_part(v, at, next));
            at = next;
        }
    } else if (v.type != UNDEFINED) {
        value_refuse(r, "something to iterate over", v);
    }
    return list;
}

// ---- 6. Printing ------------------------------------------------------------

// A template that prints a list or a dict gets Python's repr() of it, and the model was trained on that.

static bool is_printable(int code) {
    if (code < 0) return true;  // a stray byte passes through
    if (code < 0x7f) return code >= ' ';

    // The categories of spaces and controls are the last ones. CN is that of unassigned code points.
    utf8proc_category_t category = utf8proc_category(code);
    return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

static void repr_unprintable(Run *r, int code) {
    switch (code) {
    case '\n': run_put(r, "\\n"); break;
    case '\r': run_put(r, "\\r"); break;
    case '\t': run_put(r, "\\t"); break;
    default:
        run_reserve(r, 10 * BYTES_PER_STEP);
        text_printf(r->out, code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", code);
    }
}

static void repr_string(Run *r, Value s) {
    // Single quotes, unless double ones save all escaping of quotes.
    char quote = '\'';
    if (memchr(s.text, '\'', s.length) && !memchr(s.text, '"', s.length)) quote = '"';
    size_t start = r->out->length;
    if (s.markup) run_put(r, "Markup(");
    run_add(r, &quote, 1);

    int at = 0;
    while (at < s.length) {
        int first = at;
        int code = string_read_code(s, &at);
        if (code == quote || code == '\\') run_put(r, "\\");
        if (is_printable(code)) {
            run_add(r, s.text + first, at - first);
        } else {
            repr_unprintable(r, code);
        }
    }

    run_add(r, &quote, 1);
    if (s.markup) run_put(r, ")");
    note_respelling(r, start, s);
}

static void repr_float(Run *r, Value v) {
    if (v.digits) {
        run_put(r, v.digits);
        return;
    }

    size_t start = r->out->length;
    run_reserve(r, 32);
    json_write_float(r->out, v.real);
    run_spend(r, 100 * (r->out->length - start));  // it searches for the shortest form, digit by digit
}

static void repr(Run *r, Value v);

static void repr_array(Run *r, Value v, const char *opener, const char *closer) {
    run_put(r, opener);
    run_descend(r);
    for (int i = 0; i < v.length; i++) {
        if (i > 0) run_put(r, ", ");
        repr(r, v.items[i]);
    }
    run_ascend(r);
    run_put(r, closer);
}

static void repr_dict(Run *r, const Dict *d) {
    run_put(r, "{");
    run_descend(r);
    for (int i = 0; i < d->count; i++) {
        if (i > 0) run_put(r, ", ");
        repr(r, d->keys[i]);
        run_put(r, ": ");
        repr(r, d->values[i]);
    }
    run_ascend(r);
    run_put(r, "}");
}

static void repr(Run *r, Value v) {
    switch (v.type) {
    case UNDEFINED: run_put(r, "Undefined"); break;
    case NONE: run_put(r, "None"); break;
    case BOOLEAN: run_put(r, v.integer ? "True" : "False"); break;
    case INTEGER:
        run_reserve(r, 20);
        text_put_int(r->out, v.integer);
        break;
    case FLOAT: repr_float(r, v); break;
    case STRING: repr_string(r, v); break;
    case LIST: repr_array(r, v, "[", "]"); break;
    case TUPLE: repr_array(r, v, "(", v.length == 1 ? ",)" : ")"); break;
    case DICT: repr_dict(r, v.dict); break;
    default: value_refuse(r, "something printable", v);  // for most of these Python prints an address
    }
}

// What {{ v }} writes.
static void value_print(Run *r, Value v) {
    if (v.type == STRING) {
        string_print(r, v);
    } else if (v.type != UNDEFINED) {
        repr(r, v);
    }
}

// Python's str().
static Value value_string(Run *r, Value v) {
    if (v.type == STRING) return v;
    size_t start = r->out->length;
    value_print(r, v);
    return string_take(r, start);
}

// ---- 7. Operators -----------------------------------------------------------

typedef enum {  // those of one precedence stand together
    ADD,
    SUBTRACT,
    JOIN,  // ~, which makes strings of both sides
    MULTIPLY,
    DIVIDE,
    FLOOR_DIVIDE,
    MODULO,
    EQUAL,
    UNEQUAL,
    LESS,
    LESS_OR_EQUAL,
    GREATER,
    GREATER_OR_EQUAL,
    IN,
    NOT_IN,
    AND,
    OR,
} Operator;

// The bytes of UTF-8 sort as the code points do.
static int compare_strings(Run *r, Value a, Value b) {
    int shared = MIN(a.length, b.length);
    int order = memcmp(a.text, b.text, shared);
    run_spend(r, shared / BYTES_PER_STEP);
    return order ? order : a.length - b.length;
}

// Negative if a < b, positive if a > b, and else 0.
static int value_compare(Run *r, Value a, Value b) {
    if (is_integer(a) && is_integer(b)) return a.integer < b.integer ? -1 : a.integer > b.integer;
    if (is_number(a)) {
        double x = value_real(r, a);
        double y = value_real(r, b);
        return x < y ? -1 : x > y;
    }

    if (a.type != STRING || b.type != STRING)
        value_refuse(r, "two numbers or two strings to compare", a.type == STRING ? b : a);
    return compare_strings(r, a, b);
}

static bool arrays_equal(Run *r, Value a, Value b) {
    bool equal = a.length == b.length;
    run_descend(r);
    for (int i = 0; equal && i < a.length; i++) equal = value_equal(r, array_item(a, i), array_item(b, i));
    run_ascend(r);
    return equal;
}

// The order of their members does not matter.
static bool dicts_equal(Run *r, const Dict *a, const Dict *b) {
    bool equal = a->count == b->count;
    run_descend(r);
    for (int i = 0; equal && i < a->count; i++) {
        const Value *other = dict_find(r, b, a->keys[i]);
        equal = other && value_equal(r, a->values[i], *other);
    }
    run_ascend(r);
    return equal;
}

static bool value_equal(Run *r, Value a, Value b) {
    run_spend(r, 1);

    // Only numbers can be equal across types.
    if (is_integer(a) && is_integer(b)) return a.integer == b.integer;
    if (is_number(a) && is_number(b)) return value_real(r, a) == value_real(r, b);
    if (a.type != b.type) return false;

    if (a.type == STRING) return a.length == b.length && compare_strings(r, a, b) == 0;
    if (a.type == MISSING || a.type == UNDEFINED || a.type == NONE) return true;
    if (is_array(a) || a.type == RANGE) return arrays_equal(r, a, b);
    if (a.type == DICT) return dicts_equal(r, a.dict, b.dict);
    return a.dict == b.dict;  // the rest are pointers, and equal only to themselves
}

static bool contains(Run *r, Value whole, Value part) {
    if (whole.type == DICT) return dict_has(r, whole.dict, part);
    if (whole.type == STRING) {
        if (part.type != STRING) value_refuse(r, "a string before 'in'", part);
        return string_find(r, whole, part, 0) >= 0;
    }

    Value list = value_list(r, whole);
    for (int i = 0; i < list.length; i++)
        if (value_equal(r, list.items[i], part)) return true;
    return false;
}

_Noreturn static void refuse_overflow(Run *r) { run_fail(r, "an integer is too long for 64 bits"); }

// Python rounds a quotient down where C rounds it towards zero, so a remainder takes the divisor's sign.
static Value integer_division(Run *r, Operator op, int64_t a, int64_t b) {
    if (a == INT64_MIN && b == -1) refuse_overflow(r);
    int64_t quotient = a / b;
    int64_t remainder = a % b;
    if (remainder != 0 && (a < 0) != (b < 0)) {
        quotient--;
        remainder += b;
    }
    return new_integer(op == MODULO ? remainder : quotient);
}

static Value integer_arithmetic(Run *r, Operator op, int64_t a, int64_t b) {
    int64_t result;
    bool overflow;
    switch (op) {
    case ADD: overflow = __builtin_add_overflow(a, b, &result); break;
    case SUBTRACT: overflow = __builtin_sub_overflow(a, b, &result); break;
    case MULTIPLY: overflow = __builtin_mul_overflow(a, b, &result); break;
    default: return integer_division(r, op, a, b);
    }
    if (overflow) refuse_overflow(r);
    return new_integer(result);
}

static Value arithmetic(Run *r, Operator op, Value a, Value b) {
    double x = value_real(r, a);
    double y = value_real(r, b);
    bool needs_integers = op == FLOOR_DIVIDE || op == MODULO;
    if ((op == DIVIDE || needs_integers) && y == 0) run_fail(r, "division by zero");

    // Two integers give an integer, except under "/".
    if (op == DIVIDE) return new_float(x / y);
    if (needs_integers || (is_integer(a) && is_integer(b))) {
        int64_t right = value_integer(r, b);
        int64_t left = value_integer(r, a);
        return integer_arithmetic(r, op, left, right);
    }

    if (op == ADD) return new_float(x + y);
    if (op == SUBTRACT) return new_float(x - y);
    return new_float(x * y);
}

static Value concatenate(Run *r, Value a, Value b) {
    if (a.type != b.type)
        value_refuse(r, a.type == STRING ? "a string after '+'" : "two of a kind to add", b);

    // As in Python, what is added to a safe string gets escaped.
    if (a.markup || b.markup) {
        a = string_escape(r, a);
        b = string_escape(r, b);
    }
    append(r, &a, b);
    return a;
}

static Value join_as_strings(Run *r, Value a, Value b) {
    a = value_string(r, a);
    b = value_string(r, b);
    a.markup = false;
    append(r, &a, b);
    return a;
}

static Value repeat(Run *r, Value sequence, int64_t times) {
    Value result = {.type = sequence.type, .text = ""};
    if (!sequence.length) return result;
    for (int64_t i = 0; i < times; i++) append(r, &result, sequence);
    return result;
}

// Any operator but `and` and `or`, which may leave their right side unevaluated.
static Value value_operate(Run *r, Operator op, Value a, Value b) {
    switch (op) {
    case EQUAL: return new_boolean(value_equal(r, a, b));
    case UNEQUAL: return new_boolean(!value_equal(r, a, b));
    case LESS: return new_boolean(value_compare(r, a, b) < 0);
    case LESS_OR_EQUAL: return new_boolean(value_compare(r, a, b) <= 0);
    case GREATER: return new_boolean(value_compare(r, a, b) > 0);
    case GREATER_OR_EQUAL: return new_boolean(value_compare(r, a, b) >= 0);
    case IN: return new_boolean(contains(r, b, a));
    case NOT_IN: return new_boolean(!contains(r, b, a));
    case JOIN: return join_as_strings(r, a, b);
    default: break;
    }

    // Sequences can be added and multiplied, as numbers can.
    if (op == ADD && is_sequence(a)) return concatenate(r, a, b);
    if (op == MULTIPLY && is_sequence(a)) return repeat(r, a, value_integer(r, b));
    if (op == MULTIPLY && is_sequence(b)) return repeat(r, b, value_integer(r, a));
    return arithmetic(r, op, a, b);
}

// A slice's bound, held within its sequence. A negative one counts from the end.
static int slice_bound(Run *r, Value bound, int length, bool backwards) {
    int64_t index = value_integer(r, bound);
    if (index < 0) index += length;

    int lowest = backwards ? -1 : 0;
    int highest = backwards ? length - 1 : length;
    return (int)MIN(MAX(index, lowest), highest);
}

static Value drop_characters(Value s, int count) {
    int at = 0;
    for (int i = 0; i < count; i++) at = string_next(s, at);
    return string_part(s, at, s.length);
}

// Neighbouring items or characters of a sequence, which need no copy.
static Value shared_slice(Value v, int from, int to) {
    if (v.type != STRING) return (Value){.type = v.type, .items = v.items + from, .length = to - from};

    Value rest = drop_characters(v, from);
    Value after = drop_characters(rest, to - from);
    return string_part(rest, 0, rest.length - after.length);
}

// v[start:stop:step]. Any of the three may be MISSING or NONE.
static Value value_slice(Run *r, Value v, Value start, Value stop, Value step) {
    if (v.type == RANGE) v = value_list(r, v);
    if (!is_sequence(v)) value_refuse(r, "a string or a list to slice", v);
    int64_t stride = is_given(step) ? value_integer(r, step) : 1;
    if (!stride) run_fail(r, "a slice's step cannot be zero");

    // Find the bounds. Without any, the slice runs from one end to the other.
    bool backwards = stride < 0;
    int length = value_length(r, v);
    int from = backwards ? length - 1 : 0;
    int to = backwards ? -1 : length;
    if (is_given(start)) from = slice_bound(r, start, length, backwards);
    if (is_given(stop)) to = slice_bound(r, stop, length, backwards);
    if (stride == 1 && from < to) return shared_slice(v, from, to);

    // Any other slice is gathered item by item.
    Value all = value_list(r, v);
    Value part = {.type = v.type, .text = ""};
    stride = MIN(MAX(stride, INT32_MIN), INT32_MAX);  // so that i cannot overflow
    for (int64_t i = from; backwards ? i > to : i < to; i += stride) {
        Value item = all.items[i];
        if (v.type == STRING) {
            append(r, &part, item);
        } else {
            array_push(r, &part, item);
        }
    }
    return part;
}

// ---- 8. The syntax tree -----------------------------------------------------

// Beside each kind stands the source that it comes from, written with the fields of the Node that it uses.
typedef enum {
    // Expressions
    NODE_LITERAL,    // value
    NODE_NAME,       // value
    NODE_ARRAY,      // [items] or (items), as value.type says
    NODE_DICT,       // {items}, keys and values by turns
    NODE_ATTRIBUTE,  // subject.value
    NODE_ITEM,       // subject[items]
    NODE_SLICE,      // subject[items], three of them
    NODE_CALL,       // subject(items)
    NODE_FILTER,     // subject | value(items)
    NODE_TEST,       // subject is value(items)
    NODE_KEYWORD,    // value=subject, among arguments and parameters
    NODE_SPREAD,     // **subject, among arguments
    NODE_NOT,        // not subject
    NODE_NEGATE,     // -subject
    NODE_BINARY,     // subject op items
    NODE_COMPARE,    // subject items, each a NODE_BINARY with no subject: a < b <= c
    NODE_CHOICE,     // body if test else otherwise
    NODE_BLOCK,      // what body prints
    NODE_MACRO,      // {% macro value(items) %} body. It is a value, which a NODE_SET names

    // Statements
    NODE_PRINT,  // {{ subject }}, and plain text
    NODE_IF,     // {% if test %} body {% else %} otherwise
    NODE_FOR,    // {% for target in subject if test %} body
    NODE_SET,    // {% set target = subject %}
    NODE_BREAK,
    NODE_CONTINUE,
} NodeKind;

struct Node {
    NodeKind kind;
    Operator op;
    int line;
    Value value;
    const Builtin *builtin;  // NULL for an unknown filter or test, which is an error only if it is reached
    Node *subject, *items, *target, *test, *body, *otherwise;
    Node *next;  // in `items`, or in a body
};

struct Template {
    Node *body;
    ArenaBlock *blocks;  // the parser's arena, which holds the tree and the source
};

// Builtins are the parts of the language that are written in C. Sections 18 to 23 have them, and the parser
// and the renderer need only these two calls.
typedef enum {
    FILTER,         // x | upper
    TEST,           // x is defined
    FUNCTION,       // range(3)
    STRING_METHOD,  // x.strip()
    DICT_METHOD,    // x.keys()
} BuiltinKind;

typedef struct {
    Value positional;  // a tuple
    Dict *named;       // or NULL
} Arguments;

static const Builtin *builtin_find(BuiltinKind kind, Value name);  // NULL if there is none
static Value builtin_call(Run *r, const Builtin *builtin, Value self, const Arguments *arguments);

// ---- 9. The lexer -----------------------------------------------------------

// A lexeme is what compilers call a token: a name, a literal or a symbol. Inside a tag the lexer holds one
// lexeme of look-ahead. It never looks past the tag's end, since what follows that is text.

typedef enum { LEXEME_NAME, LEXEME_LITERAL, LEXEME_SYMBOL, LEXEME_TAG_END } LexemeKind;

typedef struct {
    Run run;
    const char *start, *at, *end;  // of the source. A NUL follows it, and none is in it

    LexemeKind kind;  // of the current lexeme
    Value spelling;   // its place in the source
    Value literal;    // its value, if it is a literal

    const char *closer;  // of the open tag: "}}" or "%}"
    int brackets;        // while one is open, "}}" does not end the tag
    bool in_loop;        // `break` and `continue` may stand here
} Parser;

static Value source_between(const char *from, const char *to) {
    return (Value){.type = STRING, .text = from, .length = (int)(to - from)};
}

// Moves forward, and counts the lines on the way.
static void move_to(Parser *p, const char *to) {
    for (; p->at < to; p->at++)
        if (*p->at == '\n') p->run.line++;
}

static const char *after_space(Parser *p, const char *at) {
    return string_strip(&p->run, source_between(at, p->end), NO_VALUE, LEFT).text;
}

static bool is_quote(char c) { return c == '"' || c == '\''; }

static bool is_name_byte(char c) { return isalnum((uint8_t)c) || c == '_' || (uint8_t)c >= 0x80; }

static int lex_hex(Parser *p, int n_digits) {
    char digits[5] = {0};
    for (int i = 0; i < n_digits && isxdigit((uint8_t)*p->at); i++) digits[i] = *p->at++;

    int code = (int)strtol(digits, NULL, 16);
    bool too_short = !digits[n_digits - 1];
    bool surrogate = code >= 0xd800 && code < 0xe000;
    if (too_short || surrogate) run_fail(&p->run, "a string has an escape that is not a character");
    return code;
}

// What follows a backslash. As in Python, one that starts no escape stands for itself.
static void lex_escape(Parser *p) {
    static const char letters[] = "\\'\"abfnrtv";
    static const char meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char c = *p->at;
    if (!c) return;
    move_to(p, p->at + 1);

    const char *letter = strchr(letters, c);
    if (letter) {
        run_put_code(&p->run, meanings[letter - letters]);
    } else if (c == 'x' || c == 'u') {
        run_put_code(&p->run, lex_hex(p, c == 'x' ? 2 : 4));
    } else if (strchr("01234567NU", c)) {
        run_fail(&p->run, "the escape \\%c is not supported", c);
    } else if (c != '\n') {  // a backslash at the end of a line joins it to the next
        run_add(&p->run, p->at - 2, 2);
    }
}

// Writes what stands between a quote and its partner, and moves past that.
static void lex_quoted(Parser *p, const char *quote) {
    move_to(p, quote + 1);
    int first_line = p->run.line;

    while (*p->at != *quote) {
        if (p->at == p->end) {
            p->run.line = first_line;
            run_fail(&p->run, "a string has no closing quote");
        }

        char c = *p->at;
        move_to(p, p->at + 1);
        if (c == '\\') {
            lex_escape(p);
        } else {
            run_add(&p->run, &c, 1);
        }
    }
    p->at++;
}

// Adjacent literals make one string: 'a' "b" is "ab".
static Value lex_string(Parser *p) {
    size_t start = p->run.out->length;
    for (const char *next = p->at; is_quote(*next); next = after_space(p, p->at)) lex_quoted(p, next);
    return string_take(&p->run, start);
}

static Value lex_number(Parser *p) {
    char *end;
    errno = 0;
    Value number = new_integer(strtoll(p->at, &end, 10));

    // What follows the digits may make it a float. But x.0.1 is two indices.
    bool has_point = *end == '.' && isdigit((uint8_t)end[1]) && p->at[-1] != '.';
    if (has_point || *end == 'e' || *end == 'E') {
        number = new_float(strtod(p->at, &end));
    } else if (errno) {
        refuse_overflow(&p->run);
    }
    p->at = end;
    return number;
}

static void lex_symbol(Parser *p) {
    char c = *p->at;
    if (!strchr("+-*/%~[](){}=<>!.:|,", c)) run_fail(&p->run, "unexpected character in a tag");
    if (strchr("[({", c)) p->brackets++;
    if (strchr("])}", c)) p->brackets--;

    bool doubled = strchr("*/", c) && p->at[1] == c;
    bool compares = strchr("=<>!", c) && p->at[1] == '=';
    p->at += doubled || compares ? 2 : 1;
}

// The length of the tag's closer if it comes next, with its sign if it has one, or else 0.
static int closer_length(const Parser *p) {
    if (p->brackets > 0) return 0;
    bool has_sign = *p->at == '-' || (*p->at == '+' && *p->closer == '%');
    if (has_sign) return starts_with(p->at + 1, p->closer) ? 3 : 0;
    return starts_with(p->at, p->closer) ? 2 : 0;
}

// Makes the next lexeme the current one.
static void advance(Parser *p) {
    move_to(p, after_space(p, p->at));
    const char *first = p->at;
    if (first == p->end) run_fail(&p->run, "the template ends inside a tag: expected '%s'", p->closer);

    int closer = closer_length(p);
    if (closer) {
        p->kind = LEXEME_TAG_END;
        p->at += closer;
    } else if (is_quote(*first)) {
        p->kind = LEXEME_LITERAL;
        p->literal = lex_string(p);
    } else if (isdigit((uint8_t)*first)) {
        p->kind = LEXEME_LITERAL;
        p->literal = lex_number(p);
    } else if (is_name_byte(*first)) {
        p->kind = LEXEME_NAME;
        while (is_name_byte(*p->at)) p->at++;
    } else {
        p->kind = LEXEME_SYMBOL;
        lex_symbol(p);
    }
    p->spelling = source_between(first, p->at);
}

// The parser has three ways to ask for a lexeme. `sees` only looks, `accept` steps over it if it is there,
// and `expect` fails if it is not.
static bool sees(const Parser *p, const char *spelling) { return string_is(p->spelling, spelling); }

static bool accept(Parser *p, const char *spelling) {
    if (!sees(p, spelling)) return false;
    advance(p);
    return true;
}

static void expect(Parser *p, const char *spelling) {
    if (!accept(p, spelling)) run_fail(&p->run, "expected '%s', found '%.*s'", spelling, SHOWN(p->spelling));
}

_Noreturn static void unexpected(Parser *p, const char *expected) {
    run_fail(&p->run, "expected %s, found '%.*s'", expected, SHOWN(p->spelling));
}

static Value expect_name(Parser *p) {
    if (p->kind != LEXEME_NAME) unexpected(p, "a name");
    Value name = p->spelling;
    advance(p);
    return name;
}

// ---- 10. Parsing expressions ------------------------------------------------

// The parser works by recursive descent, with a function for each rule. From the tightest binding up:
//
//     primary      a name, a literal, (...), [...] or {...}
//     postfix      a primary, and any of  .name  [index]  [from:to]  (arguments)
//     filtered     a postfix with or without a minus, and any of  | filter  is test
//     operators    * / // %   then ~   then + -   then comparisons   then not   then and   then or
//     expression   a if b else c

static Node *parse_expression(Parser *p);

static Node *new_node(Parser *p, NodeKind kind, Node *subject) {
    Node *node = run_allocate(&p->run, sizeof *node);
    *node = (Node){.kind = kind, .line = p->run.line, .subject = subject};
    return node;
}

static Node *new_leaf(Parser *p, NodeKind kind, Value value) {
    Node *node = new_node(p, kind, NULL);
    node->value = value;
    return node;
}

static Node *new_none(Parser *p) { return new_leaf(p, NODE_LITERAL, (Value){.type = NONE}); }

// Puts a node at the end of a list, and returns the new end.
static Node **link_node(Node **tail, Node *node) {
    *tail = node;
    return &node->next;
}

// Steps to the next item of a bracketed list. If there is none, steps over the bracket and returns false.
static bool next_item(Parser *p, const Node *list, const char *bracket) {
    bool follows_item = list->items != NULL;
    if (follows_item && !accept(p, ",")) {
        expect(p, bracket);
        return false;
    }
    return !accept(p, bracket);
}

// One item, or a tuple of them if there is a comma.
static Node *parse_tuple(Parser *p, Node *(*parse_item)(Parser *)) {
    Node *first = parse_item(p);
    if (!sees(p, ",")) return first;

    Node **tail = &first->next;
    while (accept(p, ",")) {
        bool was_trailing = p->kind == LEXEME_TAG_END || sees(p, ")") || sees(p, "in");
        if (was_trailing) break;
        tail = link_node(tail, parse_item(p));
    }

    Node *tuple = new_leaf(p, NODE_ARRAY, (Value){.type = TUPLE});
    tuple->items = first;
    return tuple;
}

// A variable, or one of the three constants.
static Node *parse_name(Parser *p) {
    Node *node = new_node(p, NODE_LITERAL, NULL);
    Value name = expect_name(p);
    if (string_is(name, "true") || string_is(name, "True")) {
        node->value = new_boolean(true);
    } else if (string_is(name, "false") || string_is(name, "False")) {
        node->value = new_boolean(false);
    } else if (string_is(name, "none") || string_is(name, "None")) {
        node->value = (Value){.type = NONE};
    } else {
        node->kind = NODE_NAME;
        node->value = name;
    }
    return node;
}

static Node *parse_literal(Parser *p) {
    Node *node = new_leaf(p, NODE_LITERAL, p->literal);
    advance(p);
    return node;
}

// The next three start after their opening bracket.
static Node *parse_parenthesized(Parser *p) {
    Node *node;
    if (sees(p, ")")) {
        node = new_leaf(p, NODE_ARRAY, (Value){.type = TUPLE});
    } else {
        node = parse_tuple(p, parse_expression);
    }
    expect(p, ")");
    return node;
}

static Node *parse_list(Parser *p) {
    Node *list = new_leaf(p, NODE_ARRAY, (Value){.type = LIST});
    Node **tail = &list->items;
    while (next_item(p, list, "]")) tail = link_node(tail, parse_expression(p));
    return list;
}

static Node *parse_dict(Parser *p) {
    Node *dict = new_node(p, NODE_DICT, NULL);
    Node **tail = &dict->items;
    while (next_item(p, dict, "}")) {
        tail = link_node(tail, parse_expression(p));
        expect(p, ":");
        tail = link_node(tail, parse_expression(p));
    }
    return dict;
}

static Node *parse_primary(Parser *p) {
    if (p->kind == LEXEME_NAME) return parse_name(p);
    if (p->kind == LEXEME_LITERAL) return parse_literal(p);
    if (accept(p, "(")) return parse_parenthesized(p);
    if (accept(p, "[")) return parse_list(p);
    if (accept(p, "{")) return parse_dict(p);
    unexpected(p, "an expression");
}

static Node *parse_argument(Parser *p) {
    if (accept(p, "**")) return new_node(p, NODE_SPREAD, parse_expression(p));

    // A name turns out to be a keyword if "=" follows it.
    Node *node = parse_expression(p);
    if (node->kind == NODE_NAME && accept(p, "=")) {
        node->kind = NODE_KEYWORD;
        node->subject = parse_expression(p);
    }
    return node;
}

static void parse_arguments(Parser *p, Node *call) {
    expect(p, "(");
    Node **tail = &call->items;
    while (next_item(p, call, ")")) tail = link_node(tail, parse_argument(p));
}

// A part of a slice that follows a colon. One that is left out is none.
static Node *parse_bound(Parser *p) {
    if (sees(p, ":") || sees(p, "]")) return new_none(p);
    return parse_expression(p);
}

// What follows "[": an index, or a slice.
static Node *parse_subscript(Parser *p, Node *subject) {
    Node *node = new_node(p, NODE_ITEM, subject);
    node->items = sees(p, ":") ? new_none(p) : parse_expression(p);

    if (accept(p, ":")) {
        Node *stop = parse_bound(p);
        Node *step = accept(p, ":") ? parse_bound(p) : new_none(p);
        node->kind = NODE_SLICE;
        node->items->next = stop;
        stop->next = step;
    }
    expect(p, "]");
    return node;
}

static Node *parse_attribute(Parser *p, Node *subject) {
    Node *node = new_node(p, NODE_ATTRIBUTE, subject);
    node->value = expect_name(p);
    return node;
}

// What follows ".": an attribute, or an index, since x.0 is x[0].
static Node *parse_member(Parser *p, Node *subject) {
    if (p->kind != LEXEME_LITERAL) return parse_attribute(p, subject);

    if (p->literal.type != INTEGER) unexpected(p, "a name or an index");
    Node *node = new_node(p, NODE_ITEM, subject);
    node->items = parse_literal(p);
    return node;
}

static Node *parse_postfix(Parser *p) {
    Node *node = parse_primary(p);
    for (;;) {
        if (accept(p, ".")) {
            node = parse_member(p, node);
        } else if (accept(p, "[")) {
            node = parse_subscript(p, node);
        } else if (sees(p, "(")) {
            node = new_node(p, NODE_CALL, node);
            parse_arguments(p, node);
        } else {
            return node;
        }
    }
}

static Node *parse_signed(Parser *p) {
    if (accept(p, "-")) return new_node(p, NODE_NEGATE, parse_postfix(p));
    return parse_postfix(p);
}

static bool sees_operand(const Parser *p) {
    if (p->kind == LEXEME_NAME) return !sees(p, "else") && !sees(p, "or") && !sees(p, "and");
    return p->kind == LEXEME_LITERAL || sees(p, "[") || sees(p, "{");
}

// The name and the arguments of a filter or a test.
static Node *parse_builtin(Parser *p, BuiltinKind kind, Node *subject) {
    Node *node = new_node(p, kind == TEST ? NODE_TEST : NODE_FILTER, subject);
    node->value = expect_name(p);
    node->builtin = builtin_find(kind, node->value);

    if (sees(p, "(")) {
        parse_arguments(p, node);
    } else if (kind == TEST && sees_operand(p)) {  // one argument needs no brackets: x is sameas false
        node->items = parse_postfix(p);
    }
    return node;
}

static Node *parse_filtered(Parser *p) {
    Node *node = parse_signed(p);
    for (;;) {
        if (accept(p, "|")) {
            node = parse_builtin(p, FILTER, node);
        } else if (accept(p, "is")) {
            bool negated = accept(p, "not");
            node = parse_builtin(p, TEST, node);
            if (negated) node = new_node(p, NODE_NOT, node);
        } else {
            return node;
        }
    }
}

// Precedences, from the loosest to the tightest.
enum { BINDS_OR, BINDS_AND, BINDS_NOT, BINDS_COMPARISON, BINDS_SUM, BINDS_JOIN, BINDS_PRODUCT };

// Takes an operator of this precedence, if one is next.
static bool accept_operator(Parser *p, int precedence, Operator *found) {
    static const char *const spellings[] = {
        "+", "-", "~", "*", "/", "//", "%", "==", "!=", "<", "<=", ">", ">=", "in", "not", "and", "or"};
    static const struct {
        Operator first, last;
    } levels[] = {
        [BINDS_OR] = {OR, OR},         [BINDS_AND] = {AND, AND},    [BINDS_COMPARISON] = {EQUAL, NOT_IN},
        [BINDS_SUM] = {ADD, SUBTRACT}, [BINDS_JOIN] = {JOIN, JOIN}, [BINDS_PRODUCT] = {MULTIPLY, MODULO},
    };

    for (Operator op = levels[precedence].first; op <= levels[precedence].last; op++) {
        if (!accept(p, spellings[op])) continue;
        if (op == NOT_IN) expect(p, "in");
        *found = op;
        return true;
    }
    return false;
}

static Node *parse_operators(Parser *p, int precedence);

// The next operator of this precedence with its right side, or NULL. The caller supplies the left side.
static Node *parse_right_side(Parser *p, int precedence) {
    Operator op;
    if (!accept_operator(p, precedence, &op)) return NULL;

    Node *binary = new_node(p, NODE_BINARY, NULL);
    binary->op = op;
    binary->items = parse_operators(p, precedence + 1);
    return binary;
}

// Comparisons form a chain and not a tree: a < b < c means a < b and b < c.
static Node *parse_comparisons(Parser *p) {
    Node *left = parse_operators(p, BINDS_COMPARISON + 1);
    Node *link = parse_right_side(p, BINDS_COMPARISON);
    if (!link) return left;

    Node *chain = new_node(p, NODE_COMPARE, left);
    chain->items = link;
    for (; link; link = link->next) link->next = parse_right_side(p, BINDS_COMPARISON);
    return chain;
}

static Node *parse_negation(Parser *p) {
    if (!accept(p, "not")) return parse_comparisons(p);

    run_descend(&p->run);
    Node *operand = parse_negation(p);
    run_ascend(&p->run);
    return new_node(p, NODE_NOT, operand);
}

// Precedence climbing: an expression whose operators bind at least this tightly. Each operand is parsed one
// level up, so in 1 + 2 * 3 the right side of "+" takes all of 2 * 3.
static Node *parse_operators(Parser *p, int precedence) {
    if (precedence > BINDS_PRODUCT) return parse_filtered(p);
    if (precedence == BINDS_NOT) return parse_negation(p);

    // Operators of one level group to the left: 1 - 2 - 3 is (1 - 2) - 3.
    Node *left = parse_operators(p, precedence + 1);
    Node *binary;
    while ((binary = parse_right_side(p, precedence))) {
        binary->subject = left;
        left = binary;
    }
    return left;
}

// An expression with no inline `if`: in a for tag, that word starts the loop's condition.
static Node *parse_condition(Parser *p) { return parse_operators(p, BINDS_OR); }

static Node *parse_expression(Parser *p) {
    run_descend(&p->run);
    Node *node = parse_condition(p);

    while (accept(p, "if")) {
        Node *choice = new_node(p, NODE_CHOICE, NULL);
        choice->body = node;
        choice->test = parse_condition(p);
        if (accept(p, "else")) choice->otherwise = parse_expression(p);
        node = choice;
    }
    run_ascend(&p->run);
    return node;
}

// What `for` and `set` assign to: a name, or a namespace's attribute.
static Node *parse_target(Parser *p) {
    Node *node = parse_name(p);
    if (node->kind != NODE_NAME) run_fail(&p->run, "cannot assign to a constant");
    if (accept(p, ".")) return parse_attribute(p, node);
    return node;
}

// ---- 11. Text and white space -----------------------------------------------

// There are three kinds of tag: {{ an expression }}, {% a statement %} and {# a comment #}. All else is text,
// less the white space that the tags beside it remove. A sign just inside a delimiter says how much.

// The next tag, or the end of the source.
static const char *find_tag(const char *at) {
    while (*at && !(at[0] == '{' && (at[1] == '{' || at[1] == '%' || at[1] == '#'))) at++;
    return at;
}

static bool is_sign(char c) { return c == '-' || c == '+'; }

static const char *after_opener(const char *tag) { return is_sign(tag[2]) ? tag + 3 : tag + 2; }

// The text from here to a tag, or to the end. "{%-" takes all white space before it, and "{%+" none.
// A bare "{%" or "{#" takes its line's indentation (Jinja's lstrip_blocks).
static Value text_before(Parser *p, const char *tag) {
    Value text = source_between(p->at, tag);
    if (tag == p->end || tag[2] == '+') return text;

    Value stripped = string_strip(&p->run, text, NO_VALUE, RIGHT);
    if (tag[2] == '-') return stripped;
    if (tag[1] == '{') return text;

    // The white space before the tag is indentation if it reaches back to the start of a line.
    const char *line = tag;
    while (line > p->at + stripped.length && line[-1] != '\n') line--;
    bool starts_line = line == p->start || line[-1] == '\n';
    return starts_line ? source_between(p->at, line) : text;
}

// Moves to the next tag. Returns a statement that prints the text on the way, or NULL if there is none.
static Node *parse_text(Parser *p) {
    const char *tag = find_tag(p->at);
    Value text = text_before(p, tag);
    Node *node = NULL;
    if (text.length) node = new_node(p, NODE_PRINT, new_leaf(p, NODE_LITERAL, text));
    move_to(p, tag);
    return node;
}

// "-%}" takes all white space after it, and "+%}" none. A bare "%}" or "#}" takes a newline (trim_blocks).
static void skip_after_tag(Parser *p, char sign, bool trims) {
    if (sign == '-') {
        move_to(p, after_space(p, p->at));
    } else if (sign != '+' && trims && *p->at == '\n') {
        move_to(p, p->at + 1);
    }
}

static void open_tag(Parser *p) {
    p->closer = p->at[1] == '{' ? "}}" : "%}";
    p->brackets = 0;
    p->at = after_opener(p->at);
    advance(p);
}

static void close_tag(Parser *p) {
    bool is_statement = *p->closer == '%';
    if (p->kind != LEXEME_TAG_END) unexpected(p, is_statement ? "'%}'" : "'}}'");
    skip_after_tag(p, p->spelling.text[0], is_statement);
}

static void skip_comment(Parser *p) {
    const char *inside = after_opener(p->at);
    const char *closer = inside;
    while (*closer && !(closer[0] == '#' && closer[1] == '}')) closer++;
    if (!*closer) run_fail(&p->run, "a comment has no end");

    move_to(p, closer + 2);
    skip_after_tag(p, closer > inside ? closer[-1] : '\0', true);
}

// ---- 12. Parsing statements, and jinja_parse --------------------------------

static Node *parse_statement(Parser *p, const char *awaited);

// Statements up to a tag that ends or divides a block, whose name is then the current lexeme.
// `awaited` is the name of the block's last tag, or NULL for the whole template.
static Node *parse_statements(Parser *p, const char *awaited, int first_line) {
    Node *first = NULL;
    Node **tail = &first;

    // Text and tags come by turns.
    for (;;) {
        Node *text = parse_text(p);
        if (text) tail = link_node(tail, text);
        if (p->at == p->end) break;

        char tag = p->at[1];
        if (tag == '#') {
            skip_comment(p);
            continue;
        }

        open_tag(p);
        if (tag == '{') {
            Node *printed = parse_tuple(p, parse_expression);
            tail = link_node(tail, new_node(p, NODE_PRINT, printed));
        } else if (awaited && (sees(p, awaited) || sees(p, "else") || sees(p, "elif"))) {
            return first;
        } else {
            tail = link_node(tail, parse_statement(p, awaited));
        }
        close_tag(p);
    }

    // The source has ended, which it may do only outside every block.
    p->run.line = first_line;
    if (awaited) run_fail(&p->run, "the block that starts here has no '%s'", awaited);
    return first;
}

// Closes the tag that opens a block, and parses what is in the block.
static Node *parse_body(Parser *p, const char *awaited) {
    int line = p->run.line;
    close_tag(p);

    run_descend(&p->run);
    Node *body = parse_statements(p, awaited, line);
    run_ascend(&p->run);
    return body;
}

// The body of a loop, or of something that `break` and `continue` cannot leave, and its closing tag.
static Node *parse_closed_body(Parser *p, const char *awaited, bool is_loop) {
    bool was_in_loop = p->in_loop;
    p->in_loop = is_loop;
    Node *body = parse_body(p, awaited);
    p->in_loop = was_in_loop;

    expect(p, awaited);
    return body;
}

// Each `elif` becomes an `if` in the `else` of the one before.
static Node *parse_if(Parser *p) {
    Node *first = NULL;
    Node **otherwise = &first;
    do {
        Node *branch = new_node(p, NODE_IF, NULL);
        branch->test = parse_condition(p);
        branch->body = parse_body(p, "endif");
        *otherwise = branch;
        otherwise = &branch->otherwise;
    } while (accept(p, "elif"));

    if (accept(p, "else")) *otherwise = parse_body(p, "endif");
    expect(p, "endif");
    return first;
}

static Node *parse_for(Parser *p) {
    Node *node = new_node(p, NODE_FOR, NULL);
    node->target = parse_tuple(p, parse_target);
    expect(p, "in");
    node->subject = parse_condition(p);
    if (accept(p, "if")) node->test = parse_expression(p);
    node->body = parse_closed_body(p, "endfor", true);
    return node;
}

// A body whose output is a value. Its filters, if any, stand in the opening tag.
static Node *parse_block(Parser *p, bool has_filter, const char *awaited) {
    Node *block = new_node(p, NODE_BLOCK, NULL);
    Node *filtered = block;
    while (has_filter) {
        filtered = parse_builtin(p, FILTER, filtered);
        has_filter = accept(p, "|");
    }

    block->body = parse_closed_body(p, awaited, false);
    return filtered;
}

static Node *parse_set(Parser *p) {
    Node *node = new_node(p, NODE_SET, NULL);
    node->target = parse_tuple(p, parse_target);

    if (accept(p, "=")) {
        node->subject = parse_tuple(p, parse_expression);
    } else {  // {% set x %} text {% endset %}
        bool has_filter = accept(p, "|");
        node->subject = parse_block(p, has_filter, "endset");
    }
    return node;
}

static Node *parse_macro(Parser *p) {
    // Defining a macro is setting a variable to it.
    Value name = expect_name(p);
    Node *macro = new_leaf(p, NODE_MACRO, name);
    Node *set = new_node(p, NODE_SET, macro);
    set->target = new_leaf(p, NODE_NAME, name);

    // Its parameters read as arguments do: names, with or without a default.
    parse_arguments(p, macro);
    for (const Node *n = macro->items; n; n = n->next)
        if (n->kind != NODE_NAME && n->kind != NODE_KEYWORD) run_fail(&p->run, "a parameter must be a name");

    macro->body = parse_closed_body(p, "endmacro", false);
    return set;
}

static Node *parse_jump(Parser *p, NodeKind kind) {
    if (!p->in_loop) run_fail(&p->run, "'%.*s' is not directly inside a loop", SHOWN(p->spelling));
    advance(p);
    return new_node(p, kind, NULL);
}

static Node *parse_statement(Parser *p, const char *awaited) {
    if (accept(p, "if")) return parse_if(p);
    if (accept(p, "for")) return parse_for(p);
    if (accept(p, "set")) return parse_set(p);
    if (accept(p, "macro")) return parse_macro(p);
    if (sees(p, "break")) return parse_jump(p, NODE_BREAK);
    if (sees(p, "continue")) return parse_jump(p, NODE_CONTINUE);
    if (accept(p, "filter")) return new_node(p, NODE_PRINT, parse_block(p, true, "endfilter"));

    // This one marks the assistant's text for training, and changes nothing in it.
    if (accept(p, "generation")) return new_node(p, NODE_PRINT, parse_block(p, false, "endgeneration"));

    if (awaited) run_fail(&p->run, "unknown tag '%.*s' before '%s'", SHOWN(p->spelling), awaited);
    run_fail(&p->run, "unknown tag '%.*s'", SHOWN(p->spelling));
}

// The tree points into the source, so it needs a copy of its own.
static void copy_source(Parser *p, Slice source) {
    char *copy = run_allocate(&p->run, 2 * source.length + 1);
    size_t length = 0;

    // Jinja reads CR LF and a lone CR as LF.
    for (size_t i = 0; i < source.length; i++) {
        char c = source.data[i];
        if (c == '\n' && i > 0 && source.data[i - 1] == '\r') continue;
        if (c == '\0') {
            copy[length++] = '\xc0';
            copy[length++] = '\x80';
        } else {
            copy[length++] = c == '\r' ? '\n' : c;
        }
    }

    // It drops one newline at the very end.
    if (length > 0 && copy[length - 1] == '\n') length--;
    copy[length] = '\0';

    p->start = copy;
    p->at = copy;
    p->end = copy + length;
}

static Template *parse_template(Parser *p, Slice source) {
    if (setjmp(p->run.escape)) {  // an error lands here
        run_release(&p->run, 0);
        return NULL;
    }

    copy_source(p, source);
    Node *body = parse_statements(p, NULL, 1);

    Template *t = allocate(1, sizeof *t);
    *t = (Template){.body = body, .blocks = p->run.blocks};
    return t;
}

Template *jinja_parse(Slice source, Error *error) {
    if (source.length > JINJA_MAX_SOURCE) {
        error_set(error, "the template has %zu bytes; the limit is %d", source.length, JINJA_MAX_SOURCE);
        return NULL;
    }
    size_t valid = utf8_valid_prefix(source.data, source.length);
    if (valid < source.length) {
        error_set(error, "the template is not UTF-8 at byte %zu", valid);
        return NULL;
    }

    // Without its byte order mark, plain text in UTF-16 is valid UTF-8 in which every other byte is a NUL.
    if (source.length >= 4 && !source.data[1] && !source.data[3]) {
        error_set(error, "the template is in UTF-16. Save it as UTF-8");
        return NULL;
    }

    // Steps and memory need no limits here. Both are linear in the source, which has its own.
    Text scratch = {0};
    Parser p = {.run = {.error = error, .line = 1, .out = &scratch, .max_depth = MAX_NESTING}};
    p.run.max_steps = SIZE_MAX;
    p.run.max_memory = SIZE_MAX;

    Template *t = parse_template(&p, source);
    text_free(&scratch);
    return t;
}

void jinja_free(Template *t) {
    if (!t) return;
    Run owner = {.blocks = t->blocks};
    run_release(&owner, 0);
    free(t);
}

// ---- 13. Scopes and look-up -------------------------------------------------

// A scope holds variables. The template has one, and so has each pass of a loop and each macro or block;
// `if` has none. `set` writes to the innermost, so what a loop sets is gone after the pass.
struct Scope {
    Dict variables;
    Scope *outer;
};

static Value loop_attribute(Run *r, Loop *loop, Value name);

static Scope *new_scope(Run *r, Scope *outer) {
    Scope *s = run_allocate(r, sizeof *s);
    s->outer = outer;
    return s;
}

// Searches from the innermost scope outwards, and last among the functions.
static Value look_up(Run *r, const Scope *s, Value name) {
    for (; s; s = s->outer) {
        run_spend(r, 1);
        const Value *found = dict_find(r, &s->variables, name);
        if (found) return *found;
    }

    const Builtin *function = builtin_find(FUNCTION, name);
    if (!function) return new_undefined(name);
    return (Value){.type = BUILTIN, .builtin = function};
}

// A dict's or a namespace's member, or MISSING.
static Value find_member(Run *r, const Dict *d, Value key) {
    const Value *member = dict_find(r, d, key);
    return member ? *member : NO_VALUE;
}

// A method, bound to the value that it was taken from, or MISSING.
static Value find_method(Run *r, BuiltinKind kind, Value v, Value name) {
    const Builtin *method = builtin_find(kind, name);
    if (!method) return NO_VALUE;

    Value *self = run_allocate(r, sizeof *self);
    *self = v;
    return (Value){.type = BUILTIN, .builtin = method, .self = self};
}

// What Python's v.name would find, or MISSING.
static Value find_attribute(Run *r, Value v, Value name) {
    switch (v.type) {
    case STRING: return find_method(r, STRING_METHOD, v, name);
    case DICT: return find_method(r, DICT_METHOD, v, name);
    case NAMESPACE: return find_member(r, v.dict, name);
    case LOOP: return loop_attribute(r, v.loop, name);
    default: return NO_VALUE;
    }
}

// What Python's v[key] would find, or MISSING.
static Value find_item(Run *r, Value v, Value key) {
    if (v.type == UNDEFINED) value_refuse(r, "something with members", v);
    if (v.type == DICT) return find_member(r, v.dict, key);
    bool indexed = is_sequence(v) || v.type == RANGE;
    if (!indexed || !is_integer(key)) return NO_VALUE;

    // A negative index counts from the end.
    int length = value_length(r, v);
    int64_t i = key.integer < 0 ? key.integer + length : key.integer;
    if (i < 0 || i >= length) return NO_VALUE;

    if (v.type == STRING) return value_slice(r, v, new_integer(i), new_integer(i + 1), NO_VALUE);
    return array_item(v, (int)i);
}

// In Jinja, v.name and v['name'] each fall back on the other. They differ only in which they try first.
static Value value_attribute(Run *r, Value v, Value name) {
    Value found = find_attribute(r, v, name);
    if (found.type == MISSING) found = find_item(r, v, name);
    return found.type == MISSING ? new_undefined(name) : found;
}

static Value value_item(Run *r, Value v, Value key) {
    Value found = find_item(r, v, key);
    if (found.type == MISSING && key.type == STRING) found = find_attribute(r, v, key);
    return found.type == MISSING ? new_undefined(key) : found;
}

static void set_attribute(Run *r, Value space, Value name, Value v) {
    if (space.type != NAMESPACE) value_refuse(r, "a namespace to assign to", space);

    // The namespace may come to point at newer memory, which must then outlast the pass of a loop.
    // It cannot if the value holds no pointer into the arena, and the member is there already.
    bool is_plain = v.type == NONE || is_number(v);
    if (!is_plain || !dict_has(r, space.dict, name)) r->pinned = MIN(r->pinned, space.dict->mark);
    dict_set(r, space.dict, name, v);
}

static void assign(Run *r, Scope *s, const Node *target, Value v) {
    if (target->kind == NODE_NAME) {
        dict_set(r, &s->variables, target->value, v);
        return;
    }
    if (target->kind == NODE_ATTRIBUTE) {
        Value space = look_up(r, s, target->subject->value);
        set_attribute(r, space, target->value, v);
        return;
    }

    // A tuple of targets unpacks the value: {% for key, value in d.items() %}.
    Value parts = value_list(r, v);
    int n_taken = 0;
    for (const Node *part = target->items; part; part = part->next) {
        if (n_taken == parts.length) run_fail(r, "too few values to unpack");
        assign(r, s, part, parts.items[n_taken]);
        n_taken++;
    }
    if (n_taken < parts.length) run_fail(r, "too many values to unpack");
}

// ---- 14. Evaluating expressions ---------------------------------------------

// The renderer is two functions that call each other. `evaluate` gives an expression's value. `execute` runs
// a list of statements, and says whether a `break` or `continue` cut it short.
typedef enum { GO_ON, BREAK, CONTINUE } Flow;

static Value evaluate(Run *r, Scope *s, const Node *n);
static Flow execute(Run *r, Scope *s, const Node *n);

static void add_named(Run *r, Arguments *a, Value name, Value v) {
    if (name.type != STRING) value_refuse(r, "a string as an argument's name", name);
    if (!a->named) a->named = new_dict(r).dict;
    dict_set(r, a->named, name, v);
}

static void add_spread(Run *r, Arguments *a, Value v) {
    if (v.type != DICT) value_refuse(r, "a dict after '**'", v);
    for (int i = 0; i < v.dict->count; i++) add_named(r, a, v.dict->keys[i], v.dict->values[i]);
}

static Arguments evaluate_arguments(Run *r, Scope *s, const Node *call) {
    Arguments a = {.positional.type = TUPLE};
    for (const Node *n = call->items; n; n = n->next) {
        if (n->kind == NODE_KEYWORD) {
            add_named(r, &a, n->value, evaluate(r, s, n->subject));
        } else if (n->kind == NODE_SPREAD) {
            add_spread(r, &a, evaluate(r, s, n->subject));
        } else {
            array_push(r, &a.positional, evaluate(r, s, n));
        }
    }
    r->line = call->line;
    return a;
}

// Executes a body, and returns what it printed in place of printing it.
static Value capture(Run *r, Scope *s, const Node *body) {
    size_t start = r->out->length;
    execute(r, s, body);
    return string_take(r, start);
}

static Value call_macro(Run *r, Value callee, const Arguments *a) {
    // A macro is a closure: it sees the scope where it was defined, and not its caller's.
    const Node *macro = callee.macro;
    Scope *s = new_scope(r, callee.scope);

    // Each parameter takes the next positional argument, or else its named one, or else its default.
    int n_positional = 0;
    int n_named = 0;
    for (const Node *parameter = macro->items; parameter; parameter = parameter->next) {
        const Value *named = dict_find(r, a->named, parameter->value);
        Value v = new_undefined(parameter->value);
        if (n_positional < a->positional.length) {
            v = a->positional.items[n_positional];
            n_positional++;
        } else if (named) {
            v = *named;
            n_named++;
        } else if (parameter->subject) {
            v = evaluate(r, s, parameter->subject);
        }
        dict_set(r, &s->variables, parameter->value, v);
    }

    // No argument may be left over.
    if (n_positional < a->positional.length || (a->named && n_named < a->named->count))
        run_fail(r, "unexpected argument for '%.*s'", SHOWN(macro->value));
    return capture(r, s, macro->body);
}

static Value evaluate_call(Run *r, Scope *s, const Node *n) {
    Value callee = evaluate(r, s, n->subject);
    Arguments a = evaluate_arguments(r, s, n);

    if (callee.type == MACRO) return call_macro(r, callee, &a);
    if (callee.type == BUILTIN) {
        Value self = callee.self ? *callee.self : NO_VALUE;
        return builtin_call(r, callee.builtin, self, &a);
    }

    if (callee.type == UNDEFINED && n->subject->kind == NODE_ATTRIBUTE)
        run_fail(r, "unknown method '%.*s'", SHOWN(n->subject->value));
    value_refuse(r, "something to call", callee);
}

static Value evaluate_filter_or_test(Run *r, Scope *s, const Node *n, Value subject) {
    Arguments a = evaluate_arguments(r, s, n);
    if (!n->builtin)
        run_fail(r, "unknown %s '%.*s'", n->kind == NODE_TEST ? "test" : "filter", SHOWN(n->value));
    return builtin_call(r, n->builtin, subject, &a);
}

static Value evaluate_array(Run *r, Scope *s, const Node *n) {
    Value array = n->value;  // an empty list or tuple
    for (const Node *item = n->items; item; item = item->next) array_push(r, &array, evaluate(r, s, item));
    return array;
}

static Value evaluate_dict(Run *r, Scope *s, const Node *n) {
    Value dict = new_dict(r);
    for (const Node *pair = n->items; pair; pair = pair->next->next) {
        Value key = evaluate(r, s, pair);
        Value value = evaluate(r, s, pair->next);
        dict_set(r, dict.dict, key, value);
    }
    return dict;
}

static Value evaluate_slice(Run *r, Scope *s, const Node *n, Value subject) {
    Value start = evaluate(r, s, n->items);
    Value stop = evaluate(r, s, n->items->next);
    Value step = evaluate(r, s, n->items->next->next);
    return value_slice(r, subject, start, stop, step);
}

// Subtracts from zero. For a float that is -0.0, since 0.0 - 0.0 would lose the sign.
static Value negate(Run *r, Value v) {
    Value zero = v.type == FLOAT ? new_float(-0.0) : new_integer(0);
    return value_operate(r, SUBTRACT, zero, v);
}

static Value evaluate_binary(Run *r, Scope *s, const Node *n, Value left) {
    // `and` and `or` short-circuit, and their value is that of the side that decides.
    if (n->op == AND && !value_truth(left)) return left;
    if (n->op == OR && value_truth(left)) return left;

    Value right = evaluate(r, s, n->items);
    if (n->op == AND || n->op == OR) return right;
    return value_operate(r, n->op, left, right);
}

static Value evaluate_comparisons(Run *r, Scope *s, const Node *n, Value left) {
    for (const Node *link = n->items; link; link = link->next) {
        Value right = evaluate(r, s, link->items);
        Value holds = value_operate(r, link->op, left, right);
        if (!holds.integer) return new_boolean(false);
        left = right;
    }
    return new_boolean(true);
}

static Value evaluate_choice(Run *r, Scope *s, const Node *n) {
    Value test = evaluate(r, s, n->test);
    const Node *chosen = value_truth(test) ? n->body : n->otherwise;
    if (!chosen) return new_undefined(NO_VALUE);
    return evaluate(r, s, chosen);
}

// The nodes that start from the value of their subject.
static Value evaluate_operation(Run *r, Scope *s, const Node *n) {
    Value subject = evaluate(r, s, n->subject);
    switch (n->kind) {
    case NODE_ATTRIBUTE: return value_attribute(r, subject, n->value);
    case NODE_ITEM: return value_item(r, subject, evaluate(r, s, n->items));
    case NODE_SLICE: return evaluate_slice(r, s, n, subject);
    case NODE_NOT: return new_boolean(!value_truth(subject));
    case NODE_NEGATE: return negate(r, subject);
    case NODE_BINARY: return evaluate_binary(r, s, n, subject);
    case NODE_COMPARE: return evaluate_comparisons(r, s, n, subject);
    default: return evaluate_filter_or_test(r, s, n, subject);
    }
}

static Value evaluate_node(Run *r, Scope *s, const Node *n) {
    switch (n->kind) {
    case NODE_LITERAL: return n->value;
    case NODE_NAME: return look_up(r, s, n->value);
    case NODE_ARRAY: return evaluate_array(r, s, n);
    case NODE_DICT: return evaluate_dict(r, s, n);
    case NODE_CALL: return evaluate_call(r, s, n);
    case NODE_CHOICE: return evaluate_choice(r, s, n);
    case NODE_BLOCK: return capture(r, new_scope(r, s), n->body);
    case NODE_MACRO: return (Value){.type = MACRO, .macro = n, .scope = s};
    default: return evaluate_operation(r, s, n);
    }
}

// While a node is evaluated, an error names its line.
static Value evaluate(Run *r, Scope *s, const Node *n) {
    int outer_line = r->line;
    r->line = n->line;
    run_descend(r);

    Value v = evaluate_node(r, s, n);

    run_ascend(r);
    r->line = outer_line;
    return v;
}

// ---- 15. Loops --------------------------------------------------------------

struct Loop {
    const Node *node;
    Scope *scope;  // the one around the loop
    Value source;  // an array or a range
    Value kept;    // those of its first n_tried items that met the loop's condition
    int n_tried;
    int index;    // of the current item, in `kept`
    size_t mark;  // of the arena, when the loop began
};

// What a pass of a loop allocates is garbage when it ends, unless it was stored in something older: a
// namespace, which then lowers r->pinned to its own mark. Freeing garbage keeps a long loop's memory flat.
typedef struct {
    Scope *scope;
    size_t mark, pinned_before;
} LoopPass;

static LoopPass begin_pass(Run *r, const Loop *loop, Value item) {
    LoopPass pass = {.mark = r->used, .pinned_before = r->pinned};
    r->pinned = SIZE_MAX;

    pass.scope = new_scope(r, loop->scope);
    assign(r, pass.scope, loop->node->target, item);
    return pass;
}

static void end_pass(Run *r, LoopPass pass) {
    if (r->pinned >= pass.mark) run_release(r, pass.mark);
    r->pinned = MIN(r->pinned, pass.pinned_before);  // an outer loop must know too
}

// Whether the loop has an item i. Its condition is tried no sooner than needed, since the body may change
// what it reads: {% for m in messages if not ns.done %}.
static bool loop_reaches(Run *r, Loop *loop, int i) {
    while (loop->kept.length <= i && loop->n_tried < loop->source.length) {
        Value item = array_item(loop->source, loop->n_tried);
        loop->n_tried++;

        // The condition gets a pass of its own.
        LoopPass pass = begin_pass(r, loop, item);
        bool keep = value_truth(evaluate(r, pass.scope, loop->node->test));
        end_pass(r, pass);
        if (!keep) continue;

        // `loop.last` comes here in the middle of a pass, which must then not free the list.
        array_push(r, &loop->kept, item);
        r->pinned = MIN(r->pinned, loop->mark);
    }
    return i >= 0 && i < loop->kept.length;
}

static Value loop_item(Run *r, Loop *loop, int i, Value name) {
    if (!loop_reaches(r, loop, i)) return new_undefined(name);
    return array_item(loop->kept, i);
}

static Value loop_attribute(Run *r, Loop *loop, Value name) {
    int i = loop->index;
    if (string_is(name, "index0")) return new_integer(i);
    if (string_is(name, "index")) return new_integer(i + 1);
    if (string_is(name, "first")) return new_boolean(i == 0);
    if (string_is(name, "last")) return new_boolean(!loop_reaches(r, loop, i + 1));
    if (string_is(name, "previtem")) return loop_item(r, loop, i - 1, name);
    if (string_is(name, "nextitem")) return loop_item(r, loop, i + 1, name);
    if (string_is(name, "length")) {
        loop_reaches(r, loop, INT32_MAX);  // tries all the items
        return new_integer(loop->kept.length);
    }

    // An error, not undefined: Jinja has more of these, and a silent gap would change the prompt.
    run_fail(r, "unknown attribute 'loop.%.*s'", SHOWN(name));
}

static Loop *new_loop(Run *r, Scope *s, const Node *n, Value source) {
    size_t mark = r->used;
    Loop *loop = run_allocate(r, sizeof *loop);
    *loop = (Loop){.node = n, .scope = s, .source = source, .kept.type = LIST, .mark = mark};

    // With no condition, every item is kept.
    if (!n->test) {
        loop->kept = source;
        loop->n_tried = source.length;
    }
    return loop;
}

static void execute_for(Run *r, Scope *s, const Node *n) {
    Value source = evaluate(r, s, n->subject);
    if (source.type != RANGE) source = value_list(r, source);
    Loop *loop = new_loop(r, s, n, source);

    for (int i = 0; loop_reaches(r, loop, i); i++) {
        r->line = n->line;
        loop->index = i;

        // The body runs in a new scope, which holds the item and `loop`.
        LoopPass pass = begin_pass(r, loop, array_item(loop->kept, i));
        dict_set(r, &pass.scope->variables, string_of("loop"), (Value){.type = LOOP, .loop = loop});
        Flow flow = execute(r, pass.scope, n->body);
        end_pass(r, pass);
        if (flow == BREAK) break;
    }
}

// ---- 16. Executing statements -----------------------------------------------

// It walks along the `elif`s in a loop, so that a long chain of them needs no depth.
static Flow execute_if(Run *r, Scope *s, const Node *n) {
    for (;;) {
        Value test = evaluate(r, s, n->test);
        if (value_truth(test)) return execute(r, s, n->body);

        n = n->otherwise;
        bool is_elif = n && n->kind == NODE_IF && !n->next;
        if (!is_elif) return execute(r, s, n);
    }
}

static Flow execute(Run *r, Scope *s, const Node *n) {
    Flow flow = GO_ON;
    run_descend(r);
    for (; n && flow == GO_ON; n = n->next) {
        r->line = n->line;
        switch (n->kind) {
        case NODE_PRINT: value_print(r, evaluate(r, s, n->subject)); break;
        case NODE_SET: assign(r, s, n->target, evaluate(r, s, n->subject)); break;
        case NODE_IF: flow = execute_if(r, s, n); break;
        case NODE_FOR: execute_for(r, s, n); break;
        case NODE_BREAK: flow = BREAK; break;
        default: flow = CONTINUE;
        }
    }
    run_ascend(r);
    return flow;
}

// ---- 17. Variables from JSON, and jinja_render ------------------------------

static void earn_limits(Run *r, size_t size) {
    r->max_steps = MIN(r->max_steps + STEPS_PER_BYTE * size, MAX_STEPS);
    r->max_memory = MIN(r->max_memory + MEMORY_PER_BYTE * size, MAX_MEMORY);
}

static Value import_string(Run *r, const char *string, bool given) {
    size_t length = strlen(string);
    if (length > MAX_MEMORY) run_fail(r, "a variable is longer than %d MB", MAX_MEMORY >> 20);
    earn_limits(r, length);
    return (Value){.type = STRING, .given = given, .text = string, .length = (int)length};
}

static Value import_number(const cJSON *json) {
    if (json_is_float(json)) return new_float(json->valuedouble);
    int64_t integer;
    if (json_integer(&integer, json)) return new_integer(integer);

    // An integer too long for 64 bits keeps its digits, to be printed with.
    return (Value){.type = FLOAT, .real = json->valuedouble, .digits = json->valuestring};
}

// cJSON's linked lists become arrays and hash tables, once.
static Value import(Run *r, const cJSON *json) {
    earn_limits(r, SIZE_OF_VALUE);
    if (cJSON_IsString(json)) return import_string(r, json->valuestring, !(json->type & JINJA_OWN));
    if (cJSON_IsNumber(json)) return import_number(json);
    if (cJSON_IsBool(json)) return new_boolean(cJSON_IsTrue(json));
    if (!cJSON_IsArray(json) && !cJSON_IsObject(json)) return (Value){.type = NONE};

    Value container = {.type = LIST};
    if (cJSON_IsObject(json)) container = new_dict(r);
    run_descend(r);
    for (const cJSON *child = json->child; child; child = child->next) {
        Value v = import(r, child);
        if (container.type == DICT) {
            dict_set(r, container.dict, import_string(r, child->string, true), v);
        } else {
            array_push(r, &container, v);
        }
    }
    run_ascend(r);
    return container;
}

static bool render(Run *r, const Template *t, const cJSON *variables) {
    if (setjmp(r->escape)) return false;  // an error lands here

    // The caller's variables are the outermost scope.
    Value given = import(r, variables);
    if (given.type != DICT) value_refuse(r, "an object of variables", given);
    Scope *s = new_scope(r, NULL);
    s->variables = *given.dict;

    execute(r, s, t->body);
    return true;
}

bool jinja_render_traced(Text *out, Text *origins, const Template *t, const cJSON *variables, Error *error) {
    Run r = {
        .error = error,
        .line = 1,
        .out = out,
        .max_memory = BASE_MEMORY,
        .max_steps = BASE_STEPS,
        .max_depth = MAX_DEPTH,
    };
    size_t start = out->length;
    bool ok = render(&r, t, variables);

    run_release(&r, 0);
    text_truncate(out, ok ? out->length : start);
    if (ok && origins) text_add(origins, run_origins(&r, start), out->length - start);
    text_free(&r.origins);
    return ok;
}

bool jinja_render(Text *out, const Template *t, const cJSON *variables, Error *error) {
    return jinja_render_traced(out, NULL, t, variables, error);
}

// ---- 18. How a builtin is called --------------------------------------------

// The rest of the file is the filters, tests, methods and functions that published chat templates call.
// All have one shape. The tables at the end give each its name and its parameters, so to add one, write a
// function and a row. Near twins, such as min and max, share a function and differ in the row's `variant`.

enum { MAX_PARAMETERS = 4 };
enum { ANY = -1 };  // in place of n_required: the builtin sorts out its own arguments

typedef struct {
    Value self;                 // what is filtered or tested, or whose method this is
    Value arg[MAX_PARAMETERS];  // in the order of the parameters; MISSING if not given
    const Arguments *all;       // for those that take ANY
    int variant;
} BuiltinCall;

struct Builtin {
    const char *name;
    Value (*run)(Run *r, const BuiltinCall *c);
    int variant;
    int n_required;
    const char *parameters[MAX_PARAMETERS];
};

// Puts each argument in its parameter's place.
static void bind_arguments(Run *r, BuiltinCall *c, const Builtin *b) {
    int n_parameters = 0;
    while (n_parameters < MAX_PARAMETERS && b->parameters[n_parameters]) n_parameters++;

    // The positional arguments fill the first places.
    Value positional = c->all->positional;
    if (positional.length > n_parameters) run_fail(r, "too many arguments for '%s'", b->name);
    for (int i = 0; i < positional.length; i++) c->arg[i] = positional.items[i];

    // Each named one must name one of the others.
    const Dict *named = c->all->named;
    for (int k = 0; named && k < named->count; k++) {
        Value name = named->keys[k];
        int i = positional.length;
        while (i < n_parameters && !string_is(name, b->parameters[i])) i++;
        if (i == n_parameters) run_fail(r, "unexpected argument '%.*s' for '%s'", SHOWN(name), b->name);
        c->arg[i] = named->values[k];
    }

    for (int i = 0; i < b->n_required; i++)
        if (c->arg[i].type == MISSING) run_fail(r, "'%s' needs its argument '%s'", b->name, b->parameters[i]);
}

static Value builtin_call(Run *r, const Builtin *builtin, Value self, const Arguments *arguments) {
    BuiltinCall c = {.self = self, .all = arguments, .variant = builtin->variant};
    run_spend(r, 2);
    if (builtin->n_required != ANY) bind_arguments(r, &c, builtin);
    return builtin->run(r, &c);
}

static Value argument_or(Value v, Value otherwise) { return v.type == MISSING ? otherwise : v; }

static Value need_string(Run *r, Value v) {
    if (v.type != STRING) value_refuse(r, "a string", v);
    return v;
}

// A copy with a NUL after it, for the C library.
static char *c_string(Run *r, Value s) {
    char *copy = run_allocate(r, s.length + 1);
    memcpy(copy, s.text, s.length);
    return copy;
}

static Value retyped(Value v, ValueType type) {
    v.type = type;
    return v;
}

// ---- 19. Builtins for strings and numbers -----------------------------------

enum { SAFE = 1 };

// string and safe.
static Value to_string(Run *r, const BuiltinCall *c) {
    Value s = value_string(r, c->self);
    if (c->variant == SAFE) s.markup = true;
    return s;
}

// trim, strip, lstrip and rstrip. The variant is the ends.
static Value strip(Run *r, const BuiltinCall *c) {
    Value chars = c->arg[0];
    if (is_given(chars)) need_string(r, chars);
    return string_strip(r, value_string(r, c->self), chars, c->variant);
}

enum { LOWER, UPPER, CAPITALIZE, TITLE };

static Value recase(Run *r, Value s, int style) {
    size_t start = r->out->length;
    bool upper = style != LOWER;  // for the next character
    int at = 0;
    while (at < s.length) {
        int first = at;
        int code = string_read_code(s, &at);
        run_spend(r, 2);
        if (code < 0) {  // a stray byte passes through
            string_print(r, string_part(s, first, at));
            continue;
        }
        size_t letter = r->out->length;
        run_put_code(r, upper ? utf8proc_toupper(code) : utf8proc_tolower(code));
        note_respelling(r, letter, string_part(s, first, at));

        // In a title, a word starts after each character that has no case.
        bool ends_word = style == TITLE && !utf8proc_islower(code) && !utf8proc_isupper(code);
        upper = style == UPPER || ends_word;
    }
    return string_take(r, start);
}

static Value change_case(Run *r, const BuiltinCall *c) {
    return recase(r, value_string(r, c->self), c->variant);
}

// startswith and endswith, which take one string or a tuple of them.
static Value has_affix(Run *r, const BuiltinCall *c) {
    Value s = c->self;
    Value affixes = c->arg[0];
    if (affixes.type != TUPLE) affixes = (Value){.type = TUPLE, .items = &c->arg[0], .length = 1};

    run_spend(r, affixes.length);
    for (int i = 0; i < affixes.length; i++) {
        Value affix = need_string(r, affixes.items[i]);
        if (affix.length > s.length) continue;
        int from = c->variant == LEFT ? 0 : s.length - affix.length;
        if (value_equal(r, string_part(s, from, from + affix.length), affix)) return new_boolean(true);
    }
    return new_boolean(false);
}

enum { EVERY = -1 };  // as a limit on splits or replacements; so is any negative number

// Cuts at the first `limit` separators.
static Value split_at(Run *r, Value s, Value separator, int64_t limit) {
    need_string(r, separator);
    if (!separator.length) run_fail(r, "the separator is empty");

    Value parts = {.type = LIST};
    int from = 0;
    while (parts.length != limit) {
        int at = string_find(r, s, separator, from);
        if (at < 0) break;
        array_push(r, &parts, string_part(s, from, at));
        from = at + separator.length;
    }
    array_push(r, &parts, string_part(s, from, s.length));
    return parts;
}

// Cuts at each run of white space, and gives no empty parts.
static Value split_words(Run *r, Value s) {
    Value words = {.type = LIST};
    run_spend(r, s.length);

    int from = 0;  // where the current word starts
    int at = 0;
    while (at < s.length) {
        int end = at;
        int code = string_read_code(s, &at);
        if (!code_is_space(code)) continue;
        if (end > from) array_push(r, &words, string_part(s, from, end));
        from = at;
    }
    if (at > from) array_push(r, &words, string_part(s, from, at));
    return words;
}

static Value split(Run *r, const BuiltinCall *c) {
    Value separator = c->arg[0];
    Value limit = c->arg[1];
    if (!is_given(separator) && !is_given(limit)) return split_words(r, c->self);

    limit = argument_or(limit, new_integer(EVERY));
    return split_at(r, c->self, separator, value_integer(r, limit));
}

static Value replace(Run *r, const BuiltinCall *c) {
    Value s = value_string(r, c->self);
    Value old = value_string(r, c->arg[0]);
    Value new = value_string(r, c->arg[1]);
    int64_t limit = is_given(c->arg[2]) ? value_integer(r, c->arg[2]) : EVERY;

    size_t start = r->out->length;
    int done = 0;  // the bytes of s that are written or replaced
    int from = 0;  // where the search goes on
    for (int64_t n_replaced = 0; n_replaced != limit; n_replaced++) {
        int at = string_find(r, s, old, from);
        if (at < 0) break;

        string_print(r, string_part(s, done, at));
        value_print(r, new);
        done = at + old.length;
        from = old.length ? done : string_next(s, at);  // an empty string is found before each character
    }
    string_print(r, string_part(s, done, s.length));
    return string_take(r, start);
}

// format, with only the plain field, {}.
static Value fill_fields(Run *r, const BuiltinCall *c) {
    Value pieces = split_at(r, c->self, string_of("{}"), EVERY);
    Value values = c->all->positional;
    if (values.length < pieces.length - 1) run_fail(r, "a format needs more values");

    size_t start = r->out->length;
    for (int i = 0; i < pieces.length; i++) {
        const char *piece = c_string(r, pieces.items[i]);
        if (strpbrk(piece, "{}")) run_fail(r, "a format may hold no braces but {}");
        if (i > 0) value_print(r, values.items[i - 1]);
        value_print(r, pieces.items[i]);
    }
    return string_take(r, start);
}

// An indent is a string, or a number of spaces.
static Value indentation(Run *r, Value width) {
    if (width.type == STRING) return width;
    return repeat(r, string_of(" "), value_integer(r, width));
}

static Value indent(Run *r, const BuiltinCall *c) {
    Value margin = indentation(r, argument_or(c->arg[0], new_integer(4)));
    bool indent_first = value_truth(c->arg[1]);
    Value lines = split_at(r, need_string(r, c->self), string_of("\n"), EVERY);

    // The first line is indented only on request, and the others unless they are empty.
    size_t start = r->out->length;
    for (int i = 0; i < lines.length; i++) {
        bool indented = i == 0 ? indent_first : lines.items[i].length > 0;
        if (i > 0) run_put(r, "\n");
        if (indented) value_print(r, margin);
        value_print(r, lines.items[i]);
    }
    return string_take(r, start);
}

// The number that a string spells, or MISSING.
static Value read_number(Run *r, Value s) {
    // C would also read hexadecimal, "inf" and "nan".
    const char *digits = c_string(r, string_strip(r, s, NO_VALUE, LEFT | RIGHT));
    run_spend(r, 20 + s.length);
    bool is_decimal = digits[strspn(digits, "+-.0123456789eE")] == '\0';
    if (!*digits || !is_decimal) return NO_VALUE;

    // Try it as an integer, and then as a float.
    char *end;
    errno = 0;
    int64_t integer = strtoll(digits, &end, 10);
    if (!*end && !errno) return new_integer(integer);

    double real = strtod(digits, &end);
    return *end ? NO_VALUE : new_float(real);
}

// int and float. The variant is the result's type.
static Value to_number(Run *r, const BuiltinCall *c) {
    Value v = c->self;
    if (v.type == UNDEFINED) value_refuse(r, "a number", v);
    if (v.type == STRING) v = read_number(r, v);

    // What is no number gives the default.
    Value zero = c->variant == FLOAT ? new_float(0) : new_integer(0);
    if (!is_number(v)) return argument_or(c->arg[0], zero);

    if (c->variant == FLOAT) return new_float(value_real(r, v));
    if (is_integer(v)) return new_integer(v.integer);
    if (isnan(v.real) || fabs(v.real) >= 0x1p63) refuse_overflow(r);
    return new_integer((int64_t)v.real);
}

// ---- 20. Builtins for collections -------------------------------------------

static Value length_of(Run *r, const BuiltinCall *c) { return new_integer(value_length(r, c->self)); }

static Value to_list(Run *r, const BuiltinCall *c) { return value_list(r, c->self); }

static Value item_at_end(Value list, int end) {
    if (!list.length) return new_undefined(NO_VALUE);
    return list.items[end == LEFT ? 0 : list.length - 1];
}

static Value first_or_last(Run *r, const BuiltinCall *c) {
    return item_at_end(value_list(r, c->self), c->variant);
}

static Value reverse(Run *r, const BuiltinCall *c) {
    Value v = c->self;
    if (v.type != STRING) v = value_list(r, v);
    Value reversed = value_slice(r, v, NO_VALUE, NO_VALUE, new_integer(-1));

    // As in Jinja, a string gives a string, a generator a list, and all else a generator.
    if (c->self.type == STRING || c->self.type == GENERATOR) return reversed;
    return retyped(reversed, GENERATOR);
}

static Value join(Run *r, const BuiltinCall *c) {
    Value items = value_list(r, c->self);
    Value separator = argument_or(c->arg[0], string_of(""));
    run_spend(r, items.length);

    size_t start = r->out->length;
    for (int i = 0; i < items.length; i++) {
        if (i > 0) value_print(r, separator);
        value_print(r, items.items[i]);
    }
    return string_take(r, start);
}

// default, which replaces what is undefined, and on request whatever is false.
static Value fall_back(Run *r, const BuiltinCall *c) {
    (void)r;
    bool replaces_false = value_truth(c->arg[1]);
    bool lacking = c->self.type == UNDEFINED || (replaces_false && !value_truth(c->self));
    return lacking ? argument_or(c->arg[0], string_of("")) : c->self;
}

// The items, or with a path such as "function.name" or "0", that part of each.
static Value pluck(Run *r, Value items, Value path) {
    if (!is_given(path)) return items;
    Value keys = split_at(r, value_string(r, path), string_of("."), EVERY);

    // Each key of the path takes every item one level down.
    for (int k = 0; k < keys.length; k++) {
        Value index = read_number(r, keys.items[k]);
        Value key = index.type == INTEGER ? index : keys.items[k];
        Value parts = {.type = LIST};
        for (int i = 0; i < items.length; i++) array_push(r, &parts, value_item(r, items.items[i], key));
        items = parts;
    }
    return items;
}

// What to order the items by. Jinja ignores case unless told otherwise.
static Value sort_keys(Run *r, Value items, Value path, Value case_sensitive) {
    Value keys = pluck(r, items, path);
    if (value_truth(case_sensitive)) return keys;

    Value folded = {.type = LIST};
    for (int i = 0; i < keys.length; i++) {
        Value key = keys.items[i];
        if (key.type == STRING) key = recase(r, key, LOWER);
        array_push(r, &folded, key);
    }
    return folded;
}

// Merges two sorted runs of positions in `keys`: order[0..middle) and order[middle..end).
static void merge(Run *r, int *merged, const int *order, int middle, int end, Value keys, bool descending) {
    int left = 0;
    int right = middle;
    for (int i = 0; i < end; i++) {
        // Of two equal keys the left goes first, which makes the sort stable.
        bool take_right = left == middle;
        if (left < middle && right < end) {
            int sign = value_compare(r, keys.items[order[left]], keys.items[order[right]]);
            take_right = descending ? sign < 0 : sign > 0;
        }

        if (take_right) {
            merged[i] = order[right++];
        } else {
            merged[i] = order[left++];
        }
    }
}

// A merge sort: stable like Python's, and unlike qsort, safe for an error to jump out of.
static Value sorted(Run *r, Value items, Value keys, bool descending) {
    int n = items.length;
    int *order = run_allocate(r, 2 * sizeof(int) * n);
    int *merged = order + n;
    for (int i = 0; i < n; i++) order[i] = i;

    // Sort the positions: merge runs of 1 into runs of 2, those into runs of 4, and so on.
    for (int width = 1; width < n; width *= 2) {
        run_spend(r, 2 * (size_t)n);
        for (int from = 0; from < n; from += 2 * width) {
            int middle = MIN(width, n - from);
            int end = MIN(2 * width, n - from);
            merge(r, merged + from, order + from, middle, end, keys, descending);
        }
        memcpy(order, merged, n * sizeof(int));
    }

    // Gather the items in that order.
    Value result = {.type = LIST};
    for (int i = 0; i < n; i++) array_push(r, &result, items.items[order[i]]);
    return result;
}

static Value sort(Run *r, const BuiltinCall *c) {
    bool descending = value_truth(c->arg[0]);
    Value case_sensitive = c->arg[1];
    Value path = c->arg[2];

    Value items = value_list(r, c->self);
    Value keys = sort_keys(r, items, path, case_sensitive);
    return sorted(r, items, keys, descending);
}

// min and max.
static Value extreme(Run *r, const BuiltinCall *c) {
    Value case_sensitive = c->arg[0];
    Value path = c->arg[1];

    Value items = value_list(r, c->self);
    Value keys = sort_keys(r, items, path, case_sensitive);
    return item_at_end(sorted(r, items, keys, c->variant == GREATER), LEFT);
}

static Value unique(Run *r, const BuiltinCall *c) {
    Value case_sensitive = c->arg[0];
    Value path = c->arg[1];
    Value items = value_list(r, c->self);
    Value keys = sort_keys(r, items, path, case_sensitive);

    // A dict keeps the first item for each key, in order.
    Dict *seen = new_dict(r).dict;
    for (int i = 0; i < items.length; i++)
        if (!dict_has(r, seen, keys.items[i])) dict_set(r, seen, keys.items[i], items.items[i]);
    return (Value){.type = GENERATOR, .items = seen->values, .length = seen->count};
}

// Applies the filter or test named by the argument at `position`, with the arguments that follow it.
static Value apply_to_each(Run *r, BuiltinKind kind, Value items, const Arguments *all, int position) {
    if (position >= all->positional.length) run_fail(r, "an argument is missing");
    Value name = need_string(r, all->positional.items[position]);
    Arguments rest = {.named = all->named};
    rest.positional = value_slice(r, all->positional, new_integer(position + 1), NO_VALUE, NO_VALUE);

    const Builtin *builtin = builtin_find(kind, name);
    if (!builtin) run_fail(r, "unknown %s '%.*s'", kind == TEST ? "test" : "filter", SHOWN(name));

    Value results = {.type = GENERATOR};
    run_descend(r);
    for (int i = 0; i < items.length; i++) {
        Value result = builtin_call(r, builtin, items.items[i], &rest);
        array_push(r, &results, result);
    }
    run_ascend(r);
    return results;
}

// map('filter', arguments...), or map(attribute='path').
static Value map(Run *r, const BuiltinCall *c) {
    if (!value_truth(c->self)) return (Value){.type = GENERATOR};
    Value items = value_list(r, c->self);

    const Value *path = dict_find(r, c->all->named, string_of("attribute"));
    if (!path || c->all->positional.length) return apply_to_each(r, FILTER, items, c->all, 0);

    if (c->all->named->count > 1) run_fail(r, "'map' takes no other argument beside 'attribute'");
    return retyped(pluck(r, items, *path), GENERATOR);
}

enum { BY_ATTRIBUTE = 1, REJECT = 2 };

// select('test', arguments...) and selectattr('path', 'test', arguments...), and their twins that reject.
static Value choose(Run *r, const BuiltinCall *c) {
    Value chosen = {.type = GENERATOR};
    if (!value_truth(c->self)) return chosen;

    Value given = c->all->positional;
    bool by_attribute = c->variant & BY_ATTRIBUTE;
    if (by_attribute && !given.length) run_fail(r, "the attribute's name is missing");

    // An item's verdict is the item itself, or its attribute, put to the test if one is named.
    Value items = value_list(r, c->self);
    Value verdicts = items;
    if (by_attribute) verdicts = pluck(r, items, given.items[0]);
    int test_position = by_attribute ? 1 : 0;
    if (given.length > test_position) verdicts = apply_to_each(r, TEST, verdicts, c->all, test_position);

    // Keep the items that have the verdict wanted.
    bool wanted = !(c->variant & REJECT);
    run_spend(r, items.length);
    for (int i = 0; i < items.length; i++)
        if (value_truth(verdicts.items[i]) == wanted) array_push(r, &chosen, items.items[i]);
    return chosen;
}

// A list of the tuples (key, value).
static Value pairs_of(Run *r, Value dict) {
    if (dict.type != DICT) value_refuse(r, "a dict", dict);
    const Dict *d = dict.dict;

    Value pairs = {.type = LIST};
    Value *members = run_allocate(r, 2 * sizeof(Value) * d->count);
    for (int i = 0; i < d->count; i++) {
        Value *pair = members + 2 * i;
        pair[0] = d->keys[i];
        pair[1] = d->values[i];
        array_push(r, &pairs, (Value){.type = TUPLE, .items = pair, .length = 2});
    }
    return pairs;
}

// items, as a filter and as a method. The variant is the result's type.
static Value dict_items(Run *r, const BuiltinCall *c) {
    if (c->self.type == UNDEFINED) return (Value){.type = GENERATOR};
    return retyped(pairs_of(r, c->self), c->variant);
}

enum { KEYS, VALUES };

static Value keys_or_values(Run *r, const BuiltinCall *c) {
    (void)r;
    const Dict *d = c->self.dict;
    return (Value){.type = VIEW, .items = c->variant == KEYS ? d->keys : d->values, .length = d->count};
}

static Value sort_dict(Run *r, const BuiltinCall *c) {
    Value case_sensitive = c->arg[0];
    Value pairs = pairs_of(r, c->self);
    Value keys = sort_keys(r, value_list(r, c->self), NO_VALUE, case_sensitive);
    return sorted(r, pairs, keys, false);
}

static Value get(Run *r, const BuiltinCall *c) {
    const Value *found = dict_find(r, c->self.dict, c->arg[0]);
    return found ? *found : argument_or(c->arg[1], (Value){.type = NONE});
}

// ---- 21. tojson -------------------------------------------------------------

// This is how tools reach a prompt, so it must match Python's json.dumps to the last space.

typedef struct {
    Value comma, colon;
    Value indent;  // MISSING for a single line
    bool ascii, sort_keys;
} JsonLayout;

static void put_json_string(Run *r, Value s, bool ascii) {
    cJSON string = {.type = cJSON_String, .valuestring = c_string(r, s)};
    size_t start = r->out->length;
    run_reserve(r, 6 * (size_t)s.length + 2);  // at worst each byte becomes \u001f
    json_write(r->out, &string, &(JsonStyle){.ascii = ascii});
    note_respelling(r, start, s);
    run_spend(r, r->out->length - start);
}

static void put_json_newline(Run *r, const JsonLayout *layout, int level) {
    if (layout->indent.type == MISSING) return;
    run_put(r, "\n");
    for (int i = 0; i < level; i++) value_print(r, layout->indent);
}

static void put_json(Run *r, Value v, const JsonLayout *layout, int level);

// json_write cannot do the containers, since it keeps no limits.
static void put_json_container(Run *r, Value v, const JsonLayout *layout, int level) {
    bool is_dict = v.type == DICT;
    Value items = value_list(r, v);  // of a dict, the keys
    if (is_dict && layout->sort_keys) items = sorted(r, items, items, false);

    run_descend(r);
    run_put(r, is_dict ? "{" : "[");
    for (int i = 0; i < items.length; i++) {
        if (i > 0) value_print(r, layout->comma);
        put_json_newline(r, layout, level + 1);

        Value item = items.items[i];
        if (is_dict) {
            Value key = need_string(r, item);
            put_json_string(r, key, layout->ascii);
            value_print(r, layout->colon);
            item = value_item(r, v, key);
        }
        put_json(r, item, layout, level + 1);
    }

    if (items.length) put_json_newline(r, layout, level);
    run_put(r, is_dict ? "}" : "]");
    run_ascend(r);
}

static void put_json(Run *r, Value v, const JsonLayout *layout, int level) {
    switch (v.type) {
    case NONE: run_put(r, "null"); break;
    case BOOLEAN: run_put(r, v.integer ? "true" : "false"); break;
    case INTEGER:
    case FLOAT: value_print(r, v); break;
    case STRING: put_json_string(r, v, layout->ascii); break;
    case LIST:
    case TUPLE:
    case DICT: put_json_container(r, v, layout, level); break;
    default: value_refuse(r, "something that JSON can hold", v);
    }
}

static Value to_json(Run *r, const BuiltinCall *c) {
    Value width = c->arg[1];
    Value separators = c->arg[2];
    JsonLayout layout = {
        .comma = string_of(", "),
        .colon = string_of(": "),
        .ascii = value_truth(c->arg[0]),
        .sort_keys = value_truth(c->arg[3]),
    };

    // With an indent a comma ends its line, and needs no space.
    if (is_given(width)) {
        layout.indent = indentation(r, width);
        layout.comma = string_of(",");
    }
    if (is_given(separators)) {
        separators = value_list(r, separators);
        if (separators.length != 2) run_fail(r, "tojson needs two separators");
        layout.comma = need_string(r, separators.items[0]);
        layout.colon = need_string(r, separators.items[1]);
    }

    size_t start = r->out->length;
    put_json(r, c->self, &layout, 0);
    return string_take(r, start);
}

// ---- 22. Tests and functions ------------------------------------------------

// A set of types, with a bit for each.
#define ONLY(type) (1 << (type))
#define ONE_OF(first, last) ((2 << (last)) - (1 << (first)))

// The variant is the set of types that pass.
static Value has_type(Run *r, const BuiltinCall *c) {
    (void)r;
    bool long_integer = c->self.type == FLOAT && c->self.digits;
    ValueType type = long_integer ? INTEGER : c->self.type;
    return new_boolean(c->variant & ONLY(type));
}

// `is true`, `is false`, and `is sameas` either of those or none.
static Value is_constant(Run *r, const BuiltinCall *c) {
    Value constant = argument_or(c->arg[0], new_boolean(c->variant));
    if (constant.type != BOOLEAN && constant.type != NONE) value_refuse(r, "true, false or none", constant);
    return new_boolean(c->self.type == constant.type && value_equal(r, c->self, constant));
}

// The variant is the operator.
static Value is_related(Run *r, const BuiltinCall *c) {
    return value_operate(r, c->variant, c->self, c->arg[0]);
}

enum { MAX_RANGE = 100000 };

// range(stop), or range(start, stop, step).
static Value make_range(Run *r, const BuiltinCall *c) {
    int64_t start = 0;
    int64_t stop = value_integer(r, c->arg[0]);
    if (c->arg[1].type != MISSING) {
        start = stop;
        stop = value_integer(r, c->arg[1]);
    }
    int64_t step = value_integer(r, argument_or(c->arg[2], new_integer(1)));
    if (!step) run_fail(r, "a range's step cannot be zero");

    // In integers, the difference could overflow.
    long double count = ceill(((long double)stop - start) / step);
    if (count > MAX_RANGE) run_fail(r, "a range has more than %d items", MAX_RANGE);
    return (Value){.type = RANGE, .integer = start, .step = step, .length = count > 0 ? (int)count : 0};
}

static void add_pairs(Run *r, Dict *d, Value source) {
    Value pairs = source.type == DICT ? pairs_of(r, source) : value_list(r, source);
    for (int i = 0; i < pairs.length; i++) {
        Value pair = value_list(r, pairs.items[i]);
        if (pair.length != 2) run_fail(r, "a dict is made from pairs");
        dict_set(r, d, pair.items[0], pair.items[1]);
    }
}

// dict and namespace. The variant is the result's type.
static Value make_dict(Run *r, const BuiltinCall *c) {
    Value made = new_dict(r);

    // It starts from another dict or from a list of pairs, if one is given.
    Value given = c->all->positional;
    if (given.length > 1) run_fail(r, "too many arguments");
    if (given.length == 1) add_pairs(r, made.dict, given.items[0]);

    // The named arguments come on top.
    const Dict *named = c->all->named;
    for (int i = 0; named && i < named->count; i++) dict_set(r, made.dict, named->keys[i], named->values[i]);
    return retyped(made, c->variant);
}

static Value raise_exception(Run *r, const BuiltinCall *c) {
    Value message = value_string(r, c->arg[0]);
    run_fail(r, "%.*s", MIN(message.length, (int)sizeof(Error)), message.text);
}

// strftime_now, with which a template tells the model today's date.
static Value format_time(Run *r, const BuiltinCall *c) {
    enum { ROOM = 1024 };
    char *text = run_allocate(r, ROOM);
    const char *format = c_string(r, need_string(r, c->arg[0]));
    run_spend(r, 500);

    time_t now = time(NULL);
    struct tm local;
    bool ok = localtime_r(&now, &local) != NULL;
    if (ok && *format) ok = strftime(text, ROOM, format, &local) > 0;
    if (!ok) run_fail(r, "the date does not fit in %d bytes", ROOM);

    size_t start = r->out->length;
    run_put(r, text);
    note_respelling(r, start, c->arg[0]);
    return string_take(r, start);
}

// ---- 23. The tables of builtins ---------------------------------------------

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
    {"length", length_of, 0, 0, {0}},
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
    {"format", fill_fields, 0, ANY, {0}},
    {"lower", change_case, LOWER, 0, {0}},
    {"upper", change_case, UPPER, 0, {0}},
    {"capitalize", change_case, CAPITALIZE, 0, {0}},
    {"title", change_case, TITLE, 0, {0}},
    {0},
};

static const Builtin dict_methods[] = {
    {"get", get, 0, 1, {"key", "default"}},
    {"items", dict_items, VIEW, 0, {0}},
    {"keys", keys_or_values, KEYS, 0, {0}},
    {"values", keys_or_values, VALUES, 0, {0}},
    {0},
};

static const Builtin *builtin_find(BuiltinKind kind, Value name) {
    static const Builtin *const tables[] = {
        [FILTER] = filters,           [TEST] = tests,
        [FUNCTION] = functions,       [STRING_METHOD] = string_methods,
        [DICT_METHOD] = dict_methods,
    };
    for (const Builtin *row = tables[kind]; row->name; row++)
        if (string_is(name, row->name)) return row;
    return NULL;
}
