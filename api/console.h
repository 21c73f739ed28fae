/* console.h: standard input and output, for every command. */
#ifndef PONDER_CONSOLE_H
#define PONDER_CONSOLE_H

#include <stdio.h>

#include "lib/base.h"

bool read_stdin(Text *out, Error *error);
bool check_utf8(Slice bytes, const char *what, Error *error);
void put_unix_lines(Text *out, Slice text);                  // appends, with LF for each CRLF or lone CR
bool read_piped_text(Text *out, bool is_raw, Error *error);  // all those, for a prompt
bool stdin_seems_meant(void);  // for a command that could do without it. This may wait

bool terminal_knows_escapes(void);
bool takes_colour(FILE *file);
void console_show(FILE *file, Slice text, bool dim);  // a terminal is shown controls, and does not obey them
void show_error(const Error *error);

#endif
