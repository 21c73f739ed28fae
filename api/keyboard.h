/* keyboard.h: the terminal that a person types at: keys, pastes and Ctrl-C. A process has only one. */
#ifndef PONDER_KEYBOARD_H
#define PONDER_KEYBOARD_H

#include <stdio.h>

#include "lib/base.h"

// Standard input and `screen` are the terminal. However the process ends, it is left as keyboard_open found
// it.
void keyboard_open(FILE *screen);
void keyboard_take(void);  // from here on keys come one by one, and are not shown
void keyboard_close(void);

enum { KEY_END = -1, KEY_INTERRUPT = -2, KEY_PASTE = -3, KEY_REDRAW = -4 };

void keyboard_begin_line(void);
int keyboard_next(Text *paste);  // a code point, or one of the above. A paste comes whole, in `paste`

// Ctrl-C ends the process, except while it is caught. These need no open keyboard.
void interrupts_catch(bool catching);  // which also forgets an earlier one
bool was_interrupted(void);            // any thread may ask

#endif
