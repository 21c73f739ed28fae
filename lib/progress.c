/* progress.c: see progress.h. */
#include "progress.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define WIPE_REST_OF_LINE "\x1b[K"

Progress progress_start(void) {
    bool on_terminal = isatty(STDERR_FILENO);
    return (Progress){.on_terminal = on_terminal, .next_time = clock_seconds() + (on_terminal ? 0.5 : 1)};
}

bool progress_is_due(const Progress *p) { return clock_seconds() >= p->next_time; }

// A line that wrapped could not be written over. This many bytes, with their closing 0, fit on one.
static size_t room_for_line(const Progress *p, size_t most) {
    struct winsize window;
    if (!p->on_terminal || ioctl(STDERR_FILENO, TIOCGWINSZ, &window) != 0 || !window.ws_col) return most;
    return MIN(window.ws_col, most);
}

void progress_show(Progress *p, const char *format, ...) {
    if (!progress_is_due(p)) return;
    p->next_time = clock_seconds() + (p->on_terminal ? 0.1 : 10);
    p->is_showing = true;

    char line[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, room_for_line(p, sizeof line), format, arguments);
    va_end(arguments);
    fprintf(stderr, p->on_terminal ? "%s" WIPE_REST_OF_LINE "\r" : "%s\n", line);
}

void progress_end(Progress *p) {
    if (p->is_showing && p->on_terminal) fputs(WIPE_REST_OF_LINE, stderr);
    p->is_showing = false;
}
