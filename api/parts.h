/* parts.h: the parts of a message's content, in any of the three formats, as text for the model. */
#ifndef PONDER_PARTS_H
#define PONDER_PARTS_H

#include "api/fields.h"

void add_paragraph(Text *out, const char *text);  // after a blank line, unless either is empty

// Each of these adds paragraphs. What the model cannot read becomes a note that says so.
void add_part(Text *out, const cJSON *part, Problem *p);
void add_parts(Text *out, const cJSON *content, Problem *p);   // a string, a part, a list of them, or NULL
void add_record(Text *out, const cJSON *record);               // an object's members, as "name: value"
void add_note(Text *out, const char *type, const char *name);  // the name may be empty

bool is_bookkeeping(const char *member);  // an id, or something sealed: nothing that a model could use

// Refuses a conversation that is one question, about something that the model cannot read.
void check_lone_question(const cJSON *messages, Problem *p);

// A thought as an opaque string, which a client sends back though it was not shown the thought.
void seal_thought(Text *out, Slice thought);
void unseal_thought(Text *out, const char *sealed);  // adds a paragraph; nothing if another server sealed it

#endif
