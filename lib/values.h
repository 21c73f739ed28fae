/* values.h: the grammar rule for the values that fit one JSON Schema. */
#ifndef PONDER_VALUES_H
#define PONDER_VALUES_H

#include "calls.h"
#include "demand.h"

typedef struct {  // what all the schemas of one grammar share
    Grammar *g;
    const CallSyntax *syntax;               // if the grammar is for calls
    int space, character, integer, number;  // rules
    const char *markers[N_MARKERS];         // the text of each that is a token; else NULL
} Common;

// Some of a syntax's own text, which may be NULL, and then `next`. Only its markers' tokens can spell those.
int markup_rule(const Common *common, const char *text, int next);

// A name in a tag, as in <function=f>, cannot hold these, nor a NUL.
#define NOT_IN_TAGS "<>\n\xc0"

// The values that meet the demand and fit the schema, which may be NULL. After a refusal the rule is NEVER,
// the reason names the property, and the grammar is as it was.
int values_rule(const Common *common, const cJSON *schema, Demand d, bool is_loose, Error *error);

#endif
