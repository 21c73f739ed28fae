/* schema.h: JSON Schema to a grammar. The manual lists the keywords and the limits. */
#ifndef PONDER_SCHEMA_H
#define PONDER_SCHEMA_H

#include "calls.h"
#include "grammar.h"
#include "json.h"

// The JSON texts that are valid under the schema. The grammar keeps no pointer into it.
Grammar *schema_compile(const cJSON *schema, Error *error);
// A loose schema is never refused: the texts fit as much of it as can be enforced.
Grammar *schema_compile_loosely(const cJSON *schema, Error *error);

// Exactly one of a list of strings; and the texts that a regular expression matches from end to end.
Grammar *schema_compile_choice(const cJSON *choices, Error *error);
Grammar *schema_compile_regex(const char *source, Error *error);

// One call of one of the tools, or one or more if `parallel` (but a bare call stands alone).
// `tools` is OpenAI's list: [{"type": "function", "function": {"name", "parameters", "strict"}}].
// A tool that is not strict has a loose schema.
Grammar *schema_compile_calls(const cJSON *tools, const Syntax *syntax, bool parallel, Error *error);

// ---- All of those, for any syntax ----

typedef enum {
    NO_ANSWER,
    ANY_ANSWER,
    JSON_ANSWER,
    LOOSE_JSON_ANSWER,
    CHOICE_ANSWER,
    REGEX_ANSWER
} AnswerKind;
typedef enum { AT_HEADER, AFTER_THOUGHT, IN_ANSWER } ReplyStart;

// A reply that is an answer, or calls, or either. With ANY_ANSWER it is any text, with any calls in it.
// The grammar holds the headers of messages, a thought's too. It never sees a thought's text, or its end.
typedef struct {
    AnswerKind answer;
    const cJSON *schema;  // or the list of choices
    const char *regex;

    const cJSON *tools;  // or NULL
    bool parallel;

    const Syntax *syntax;
    const int *ids;  // (N_MARKERS): -1 for a marker that is no token, and so is spelt. NULL if all are tokens
    ReplyStart start;  // where the prompt has left a reply that has headers
} ReplyShape;

Grammar *schema_compile_reply(const ReplyShape *shape, Error *error);

// ---- For a reader of calls whose values are raw text ----
// It must take each value for the type that the grammar meant. These refuse no schema: what they cannot make
// sense of allows any type.

// Those that the tool declares, each once. They point into `parameters`, which may be NULL. Free the items.
typedef ARRAY(const char *) ParameterNames;
ParameterNames schema_parameter_names(const cJSON *parameters);

JsonTypes schema_parameter_types(const cJSON *parameters, const char *name);  // `parameters` may be NULL

#endif
