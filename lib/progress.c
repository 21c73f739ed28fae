/* progress.c: see progress.h. */
#include "progress.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#define WIPE_REST_OF_LINE "\x1b[K"

Progress progress_start(void) {
    bool on_terminal = isatty(STDERR_FILENO);
    return (Progress){.on_terminal = on_terminal, .next_time = clock_seconds() + (on_terminal ? 0.5 : 1)};
}

void progress_show(Progress *p, const char *format, ...) {
    double now = clock_seconds();
    if (now < p->next_time) return;
    p->next_time = now + (p->on_terminal ? 0.1 : 10);
    p->is_showing = true;

    char line[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, p->on_terminal ? "%s" WIPE_REST_OF_LINE "\r" : "%s\n", line);
}

void progress_end(Progress *p) {
    if (p->is_showing && p->on_terminal) fputs(WIPE_REST_OF_LINE, stderr);
    p->is_showing = false;
}
