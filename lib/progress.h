/* progress.h: tells the user, on stderr, how far a long wait has come. A short one shows nothing.
 *
 * A terminal gets one line, which is written over and then wiped. A log gets a new line now and then. */
#ifndef PONDER_PROGRESS_H
#define PONDER_PROGRESS_H

#include "base.h"

typedef struct {
    bool on_terminal;
    bool is_showing;
    double next_time;  // by clock_seconds
} Progress;

Progress progress_start(void);
PRINTF_LIKE(2) void progress_show(Progress *p, const char *format, ...);  // call it as often as you like
bool progress_is_due(const Progress *p);  // for a caller whose line costs something to make
void progress_end(Progress *p);

#endif
