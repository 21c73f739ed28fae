/* gguf_names.h: for each tensor of a GGUF, its name in transformers and what the converter did to it. */
#ifndef PONDER_GGUF_NAMES_H
#define PONDER_GGUF_NAMES_H

#include "load/gguf_keys.h"

typedef enum {
    UNCHANGED,
    ROPE_PAIRS,         // in each head
    VALUE_ROWS,         // the rows are the value heads' channels
    MIXED_ROWS,         // they are the queries' and the keys', and then those
    HEAD_ROWS,          // a row for each value head
    VALUE_COLUMNS,      // the columns are the value heads' channels
    NORM_PLUS_ONE,      // if the family's norms add 1
    LAST_NORM,          // the same, unless the family leaves this one plain
    MINUS_EXPONENTIAL,  // and a row for each value head
    BY_EXPERT,          // a stack. Each expert's part is named after mlp.experts.N.
    BY_HEAD,            // a stack, which is taken as one matrix
    TOKEN_ROWS,         // it may have spare rows that were cut from the embedding table
} Change;

// Where a tensor is several joined, each has an entry that says how many of the rows are its own.
typedef enum { THE_REST, HALF, QUERIES, KEYS, MIXED } Share;

typedef struct {
    const char *stored, *name;  // less any .weight or .bias that both have. NULL ends a table
    Change change;
    Share share;
} Naming;

typedef struct {
    const Naming *first;  // of the tensor's entries; or NULL if it has none
    char scope[32];       // their names go between this
    const char *suffix;   // and this
    int layer;            // or -1
} NameMatch;

NameMatch gguf_match_name(const Gguf *g, const Family *family, const char *stored);
const char *gguf_suffix(const char *stored);  // its .weight or .bias; or else its empty end

#endif
