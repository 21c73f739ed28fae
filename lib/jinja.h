/* jinja.h: the Jinja language, as transformers sets it up for chat templates. See docs/templates.md.
 *
 * A template comes with a downloaded model, so it is not trusted: it sees nothing but its variables and the
 * date, and its size, depth, steps and memory all have limits. An error's message begins with its line. */
#ifndef PONDER_JINJA_H
#define PONDER_JINJA_H

#include "json.h"

enum { JINJA_MAX_SOURCE = 1 << 20 };

typedef struct Template Template;

Template *jinja_parse(Slice source, Error *error);
// Appends to `out`, or fails and adds nothing. `variables` is an object. Threads may share a template.
// U+0000 goes in and comes out as C0 80. The byte FF passes through, and is not counted as a character.
bool jinja_render(Text *out, const Template *t, const cJSON *variables, Error *error);
void jinja_free(Template *t);

#endif
