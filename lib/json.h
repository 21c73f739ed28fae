/* json.h: JSON through cJSON, with its traps closed.
 *
 * Left alone, cJSON cuts a string at \u0000, passes invalid UTF-8, ignores trailing text, forgets that
 * 1.0 was a float, rounds 64-bit integers and finds members case-blind. So parse with json_parse, look
 * up with json_get and write with json_write; cJSON's own calls serve to walk, build and delete trees.
 *
 * Inside a tree U+0000 is spelt as the two bytes C0 80, so that every string is still a C string. */
#ifndef PONDER_JSON_H
#define PONDER_JSON_H

#include <cjson/cJSON.h>

#include "base.h"

enum { JSON_MAX_DEPTH = 128, JSON_MAX_VALUES = 4000000, JSON_MAX_FILE = 256 << 20 };

// Strict JSON, after an optional byte-order mark. A lone surrogate becomes U+FFFD. Free with cJSON_Delete.
cJSON *json_parse(const char *text, size_t length, Error *error);
cJSON *json_load(const char *path, Error *error);  // the file must hold an object

// The member with exactly this name (the last, if repeated). NULL if it is absent or null, or if `object`
// is no object. The other getters return `otherwise` in those cases and for a value of another type.
cJSON *json_get(const cJSON *object, const char *name);
const char *json_string(const cJSON *object, const char *name, const char *otherwise);
double json_number(const cJSON *object, const char *name, double otherwise);
bool json_bool(const cJSON *object, const char *name, bool otherwise);
bool json_is(const cJSON *object, const char *name, const char *string);  // the member is that string

// Adds the member, or replaces it. The object takes the value.
void json_set(cJSON *object, const char *name, cJSON *value);
void json_copy(cJSON *to, const char *new_name, const cJSON *from, const char *name);  // if it is there
cJSON *json_add_object(cJSON *list);              // an empty one, at its end
void json_merge(cJSON *into, const cJSON *from);  // copies members; objects in both are merged in turn

bool json_is_float(const cJSON *number);               // written with a point or an exponent
bool json_integer(int64_t *out, const cJSON *number);  // exact in 64 bits; 2.0 counts as 2
void json_bytes(Text *out, const char *string);        // appends a tree's string, with true NUL bytes
cJSON *json_from_bytes(Slice bytes);                   // the reverse
char *json_copy_string(Slice text);                    // in memory that cJSON_Delete may free

// ---- Types, as JSON Schema tells them apart: 2.0 is an integer ----

typedef int JsonTypes;  // a set of these
enum { JSON_NULLS = 1, JSON_BOOLEANS = 2, JSON_INTEGERS = 4, JSON_FRACTIONS = 8, JSON_STRINGS = 16 };
enum { JSON_ARRAYS = 32, JSON_OBJECTS = 64, JSON_NUMBERS = JSON_INTEGERS | JSON_FRACTIONS, JSON_ANY = 127 };

JsonTypes json_type_of(const cJSON *value);

// ---- Writing, as Python's json.dumps does: chat templates depend on every space ----

typedef struct {
    const char *comma, *colon;  // ", " and ": " in Python
    const char *indent;         // one level's white space, or NULL for a single line
    bool ascii, sort_keys;
} JsonStyle;

void json_write(Text *out, const cJSON *value, const JsonStyle *style);  // a NULL style is compact
void json_write_float(Text *out, double number);                         // the shortest exact: 1.0, 1e-07
void json_quote(Text *out, Slice bytes);   // a string; bytes that are not UTF-8 become U+FFFD
void json_escape(Text *out, Slice bytes);  // the same without the quotes

#endif
