/* seams.h: keeps a chat template from making control tokens out of pieces of users' text. */
#ifndef PONDER_SEAMS_H
#define PONDER_SEAMS_H

#include "core.h"
#include "lib/base.h"

// Appends a rendered prompt, with a TOKEN_BREAK in each such token. `origins` is from jinja_render_traced.
void disarm_seams(Text *out, const Tokenizer *t, Slice prompt, const char *origins);

#endif
