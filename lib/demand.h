/* demand.h: all that a JSON Schema asks of one value. The grammar and the reader of calls both go by this. */
#ifndef PONDER_DEMAND_H
#define PONDER_DEMAND_H

#include "resolver.h"

enum {
    MAX_PARTS = 16,          // schemas that apply to one value
    MAX_SCHEMA_DEPTH = 256,  // of schemas within schemas, through references too
};

// In a call of the shape NAME_THEN_PAIRS, as in XML, a string is raw text and the arguments are pairs.
// In Gemma's, AS_JSON puts a string between markers, and a key may have nothing around it.
typedef enum { AS_JSON, AS_TEXT, AS_PARAMETERS, AS_BARE_KEY } Spelling;

// It starts as zeros, but for its types. It is compared as bytes, so it has no padding and unused entries are
// NULL.
typedef struct {
    JsonTypes types;
    int n_parts, n_choices;

    // What the value's place in the text adds.
    Spelling spelling;
    int pattern;  // that a string must match
    bool in_set;  // it is part of an item that must be distinct, so each value may have only one spelling
    bool unused;
    int16_t n_sets;  // objects around it whose keys must be distinct

    const cJSON *parts[MAX_PARTS];    // the schemas that say more than a type
    const cJSON *choices[MAX_PARTS];  // lists of anyOf and oneOf, from which a branch is yet to be added
} Demand;

void demand_add(Resolver *r, Demand *d,
                const cJSON *schema);  // the value must fit this too, if it is not NULL

// ---- Choices ----

static inline const cJSON *last_choice(const Demand *d) { return d->choices[d->n_choices - 1]; }
Demand demand_choose(Resolver *r, Demand d, const cJSON *branch);  // of its last choice

// True only if what is written for either can never satisfy the other: by type, by value or by a tag.
bool demand_excludes(Resolver *r, const Demand *a, const Demand *b);
// Narrows a branch of the last choice so that it does not fit a rival branch.
void demand_rule_out(Resolver *r, Demand *branch, const Demand *choice, const cJSON *rival);

// ---- Keywords ----

const cJSON *demand_keyword(Resolver *r, const Demand *d, const char *name);  // from any part
// Of those that are numbers, the largest (sign 1) or the smallest (sign -1).
const cJSON *demand_tightest(Resolver *r, const Demand *d, const char *name, int sign);
long double exact_value(const cJSON *number);
int demand_size(Resolver *r, const Demand *d, const char *name);  // such as minItems or maxLength
JsonTypes demand_types(Resolver *r, const Demand *d);  // those left once enums and choices are looked into

// The keyword that lists all the values allowed, or NULL; and its values: those of an enum, or a const alone.
const cJSON *demand_listing(Resolver *r, const Demand *d);
const cJSON *first_listed(const cJSON *k);
const cJSON *next_listed(const cJSON *k, const cJSON *value);

// ---- Items and members ----

int demand_tuple_length(Resolver *r, const Demand *array);  // the first items have a schema each
Demand demand_of_item(Resolver *r, const Demand *array, int index);

typedef ARRAY(const char *) Names;
Names demand_names(Resolver *r, const Demand *object);  // `properties`, then the required; in any branch

// A tagged union's tag is always written, even if it has a default: without it no branch is singled out.
typedef enum { OPTIONAL, TAG, REQUIRED } Need;
Need demand_need(Resolver *r, const Demand *object, const char *name);

Demand demand_of_property(Resolver *r, const Demand *object, const char *name);

// Members that no schema names differ by which entries of patternProperties their keys match: a bit for each.
typedef struct {
    int count;
    const cJSON *entries[MAX_PARTS];
} KeyPatterns;
KeyPatterns demand_key_patterns(Resolver *r, const Demand *object);
Demand demand_of_other(Resolver *r, const Demand *object, const KeyPatterns *patterns, unsigned matched);

// ---- For a reader of calls. These refuse nothing: what they cannot make sense of allows any type ----

Names demand_parameter_names(const cJSON *parameters);
JsonTypes demand_parameter_types(const cJSON *parameters, const char *name, int64_t *work_done);

#endif
