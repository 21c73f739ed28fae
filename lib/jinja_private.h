/* jinja_private.h: what the four files of the Jinja interpreter share.
 *
 *   jinja_parse.c      source -> a tree of Nodes
 *   jinja_render.c     walks the tree: scopes, loops, macros
 *   jinja_value.c      Python's values and operators, and the memory that they live in
 *   jinja_builtins.c   filters, tests, methods and functions
 *
 * Two decisions keep them short. All memory belongs to the Run, so nothing is freed piece by piece and an
 * error can simply jump out. And every new string is written at the end of the output, then taken back off
 * it, so there is one buffer and one place that checks its size. */
#ifndef PONDER_JINJA_PRIVATE_H
#define PONDER_JINJA_PRIVATE_H

#include <setjmp.h>

#include "jinja.h"

// ---- A run: one parse, or one render ----

typedef struct Block Block;

typedef struct {
    jmp_buf escape;  // where run_fail lands
    Error *error;
    int line;
    Text *out;
    Block *blocks;  // every allocation, newest first
    size_t used;    // their bytes. A past value of it is a mark, for run_release
    size_t pinned;  // the age of the oldest thing that was made to point at newer memory
    size_t max_memory, steps, max_steps;
    int depth, max_depth;
} Run;

PRINTF_LIKE(2) _Noreturn void run_fail(Run *r, const char *format, ...);
void run_spend(Run *r, size_t steps);
void run_descend(Run *r);                  // before a recursion; r->depth-- after it
void *run_allocate(Run *r, size_t bytes);  // zeroed
void run_release(Run *r, size_t mark);     // frees all that is newer than the mark
void run_reserve(Run *r, size_t bytes);    // before writing to r->out directly
void run_add(Run *r, const char *bytes, size_t length);
void run_put(Run *r, const char *string);
void run_put_code(Run *r, int code_point);

// ---- Values ----

typedef enum {
    MISSING,  // an argument that was not given
    UNDEFINED,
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
    NAMESPACE,
    LOOP,
    MACRO,
    BUILTIN,
} Type;

typedef struct Value Value;
typedef struct Dict Dict;
typedef struct Node Node;
typedef struct Builtin Builtin;

struct Value {
    Type type : 8;
    bool markup;  // a string that has passed `safe`
    int length;   // bytes of a string, or items
    union {
        int64_t integer;  // also a boolean, and a range's start
        double real;
        const char *text;  // also the name of what is undefined. No NUL follows it
        const Value *items;
        Dict *dict;
        struct Loop *loop;
        const Node *macro;
        const Builtin *builtin;
    };
    union {
        struct Spare *spare;  // room after a string or an array, if any
        const char *digits;   // a FLOAT that stands for an integer too long for 64 bits
        int64_t step;         // of a range
        struct Scope *scope;  // where a macro was defined
        const Value *self;    // what a method was taken from
    };
};

struct Dict {  // keeps the order of insertion
    Value *keys, *values;
    int *slots;  // a hash table of 2 * room positions, counted from 1; NULL while the dict is small
    int count, room;
    size_t age;  // r->used when it was made
};

typedef enum {
    ADD,
    SUBTRACT,
    JOIN,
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

enum { LEFT = 1, RIGHT = 2 };  // the ends of a string

#define SHOWN(string) MIN((string).length, 400), (string).text  // for "%.*s" in a message

static inline Value new_boolean(bool truth) { return (Value){.type = BOOLEAN, .integer = truth}; }
static inline Value new_integer(int64_t number) { return (Value){.type = INTEGER, .integer = number}; }
static inline Value new_float(double number) { return (Value){.type = FLOAT, .real = number}; }
static inline bool is_integer(Value v) { return v.type == BOOLEAN || v.type == INTEGER; }
static inline bool is_number(Value v) { return is_integer(v) || v.type == FLOAT; }
static inline bool is_array(Value v) { return v.type >= LIST && v.type <= GENERATOR; }
static inline bool is_given(Value v) { return v.type != MISSING && v.type != NONE; }

Value string_of(const char *string);
Value string_take(Run *r, size_t start);  // cuts the output off at `start`, and returns what was cut
Value string_part(Value s, int from, int to);
bool string_is(Value s, const char *string);
int string_code(Value s, int *at);  // the code point at a byte, or -1 for a stray byte. Moves past it
int string_next(Value s, int at);   // where the next character starts
int string_find(Run *r, Value s, Value part, int from);      // a byte position, or -1
Value string_strip(Run *r, Value s, Value chars, int ends);  // white space, unless chars is a string
bool code_is_space(int code_point);

void array_push(Run *r, Value *array, Value item);
Value array_item(Value array_or_range, int i);
Value new_dict(Run *r);
Value *dict_find(Run *r, const Dict *d, Value key);  // NULL if absent, or if d is NULL
void dict_set(Run *r, Dict *d, Value key, Value value);

_Noreturn void value_refuse(Run *r, const char *expected, Value found);
Value value_undefined(Value name);
bool value_truth(Value v);
int64_t value_integer(Run *r, Value v);
double value_real(Run *r, Value v);
int value_length(Run *r, Value v);
Value value_list(Run *r, Value v);    // what iterating over it gives
Value value_string(Run *r, Value v);  // Python's str()
bool value_equal(Run *r, Value a, Value b);
int value_compare(Run *r, Value a, Value b);
Value value_operate(Run *r, Operator op, Value a, Value b);
Value value_slice(Run *r, Value v, Value start, Value stop, Value step);
Value value_item(Run *r, Value v, Value key);  // v[key]. In jinja_render.c, since v may be a loop
void value_print(Run *r, Value v);

// ---- Built-in functions ----

typedef struct {
    Value positional;  // a tuple
    Dict *named;       // or NULL
} Arguments;

typedef enum { FILTER, TEST, FUNCTION, STRING_METHOD, DICT_METHOD } Family;

const Builtin *builtin_find(Family family, Value name);
Value builtin_call(Run *r, const Builtin *builtin, Value self, const Arguments *arguments);

// ---- The tree ----

typedef enum {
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
    Block *blocks;
};

#endif
