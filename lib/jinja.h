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

// A template cuts and joins the strings that it is given, and so may spell what none of them did. A traced
// render also appends to `origins` one of these for each byte that it writes.
enum {
    ORIGIN_OWN,    // the template's own text
    ORIGIN_SEAM,   // a variable's, and the first byte of a piece of it
    ORIGIN_GIVEN,  // a variable's, in which it followed the byte before it here
};
enum { JINJA_OWN = 1 << 12 };  // added to a string's cJSON type: it counts as the template's own text
bool jinja_render_traced(Text *out, Text *origins, const Template *t, const cJSON *variables, Error *error);

#endif
