/* editor.h: reads the lines of a chat, of any length, from a person or from a pipe. */
#ifndef PONDER_EDITOR_H
#define PONDER_EDITOR_H

#include <stdio.h>

#include "lib/base.h"

// A line that begins with either of these means something to the chat, unless a space goes before it. The
// editor puts such a space before a paste, which is always mere text.
#define COMMAND_MARK "/"
#define BLOCK_MARK "\"\"\""

static inline bool has_mark_after_spaces(const char *line) {
    line += strspn(line, " ");
    return starts_with(line, COMMAND_MARK) || starts_with(line, BLOCK_MARK);
}

typedef struct Editor Editor;
typedef enum { LINE_READ, LINE_CANCELLED, LINES_ENDED } LineOutcome;

// `screen` shows the prompts and what is typed. Tab completes the `words`, which end with NULL.
Editor *editor_open(FILE *screen, const char *const *words);
bool editor_has_person(const Editor *e);  // and not a pipe
void editor_close(Editor *e);

// The line has no ending, but may hold others from a paste. After Ctrl-C it is what had been typed.
LineOutcome editor_read(Text *line, Editor *e, const char *prompt);

#endif
