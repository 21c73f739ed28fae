/* arguments.h: the arguments of one tool call, built up as strict JSON in which each value has its type. */
#ifndef PONDER_ARGUMENTS_H
#define PONDER_ARGUMENTS_H

#include "literal.h"
#include "schema.h"

typedef struct {
    bool is_given;
    size_t start, end;  // of its value in the JSON
} Parameter;

typedef struct {
    Text json;      // so far. It only grows, and the closing brace is the caller's to add
    Text left_out;  // a line for each value that could not have its type

    const cJSON *schema;
    bool is_exact;  // a grammar wrote the values
    ParameterNames declared;
    Numbering keys;               // those that the schema declares, and then any others
    ARRAY(Parameter) parameters;  // one for each
    bool has_members;

    // The argument that is being read.
    int key;  // its number
    JsonTypes types;
    bool flows;  // its value goes straight into the JSON, and is not gathered to be judged at its end
    Text name, lead, value;  // the lead is the JSON that goes before the value
    Literal literal;

    // Where strings stand between markers.
    bool in_raw_string;
    Text bare_key, respelt;
} Arguments;

void arguments_start(Arguments *a, const cJSON *schema, bool is_exact);  // `a` is {0}, or was used before
void arguments_free(Arguments *a);

// ---- Written as one JSON object ----

// Takes bytes off the front. Gives LITERAL_GOES_ON, LITERAL_ENDS when the object does, or LITERAL_WRONG.
LiteralEvent arguments_read_json(Arguments *a, Slice *bytes);

// The same in Gemma's spelling: {city:<|"|>Oslo<|"|>,n:2}. It takes one byte, or one whole marker.
LiteralEvent arguments_read_marked(Arguments *a, Slice bytes, bool is_quote);

// ---- Written as pairs of a key and raw text ----

void arguments_begin_raw(Arguments *a, Slice key, bool is_string);  // the model has said that it is one
void arguments_add_raw(Arguments *a, Slice bytes);
bool arguments_end_raw(Arguments *a);  // false if the key already has another value

// ---- What the schema says of a doubtful reading ----

bool arguments_lack(Arguments *a, Slice key);      // it is declared, or nothing is; and it is not yet given
bool arguments_may_lack(Arguments *a, Slice raw);  // this text may be an argument that is missing
bool arguments_end_in_others(Arguments *a);  // the last value is an object, and holds one that is missing

#endif
