/* keyboard.c: see keyboard.h.
 *
 * Left alone, the system gathers each line before a program sees it, and drops all that is past 4,095 bytes
 * (1,024 on macOS). So its "canonical mode" stays off for the whole chat: what is typed or pasted while the
 * model speaks then waits, whole and unseen, for the next prompt.
 *
 *   1. The terminal's modes
 *   2. Signals
 *   3. Bytes
 *   4. Keys and pastes */
#include "api/keyboard.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <termios.h>
#include <unistd.h>

#include "api/console.h"
#include "lib/unicode.h"

// ---- 1. The terminal's modes ------------------------------------------------
// A terminal can be asked for "bracketed paste", and then sends a mark before and after what is pasted.

#define BRACKETS_ON "\033[?2004h"
#define BRACKETS_OFF "\033[?2004l"
#define PASTE_BEGINS "\033[200~"
#define PASTE_ENDS "\033[201~"
#define PLAIN_STYLE "\033[0m"

static struct termios first_modes;
static int screen_file;
static bool knows_escapes;
static atomic_bool is_open;

// A signal's handler may call these three.
static void send_escape(const char *escape) {
    if (!knows_escapes) return;
    ssize_t written = write(screen_file, escape, strlen(escape));
    (void)written;  // the terminal may have gone
}

static void give_back(void) {
    send_escape(BRACKETS_OFF PLAIN_STYLE);
    tcsetattr(STDIN_FILENO, TCSANOW, &first_modes);
}

static void set_modes(const struct termios *modes) {
    tcsetattr(STDIN_FILENO, TCSANOW, modes);
    send_escape(BRACKETS_ON);
}

void keyboard_take(void) {
    struct termios modes = first_modes;
    modes.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    modes.c_iflag &= ~(tcflag_t)ICRNL;  // or a pasted CRLF would be two line ends
    modes.c_cc[VMIN] = 1;
    modes.c_cc[VTIME] = 0;
    set_modes(&modes);
}

void keyboard_close(void) {
    if (atomic_exchange(&is_open, false)) give_back();
}

// ---- 2. Signals -------------------------------------------------------------
// Any thread may get a signal. So a handler sets a flag, and wakes the one that reads by writing to a pipe.

static atomic_bool is_catching, interrupted, must_redraw;
static int alarm_pipe[2] = {-1, -1};

static void handle(int number, void (*handler)(int)) {
    // With SA_NODEFER a handler can raise its own signal again, to have the usual effect at once.
    sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART | SA_NODEFER}, NULL);
}

static void raise_flag(atomic_bool *flag) {
    int old_errno = errno;
    *flag = true;
    ssize_t written = write(alarm_pipe[1], "", 1);
    (void)written;  // a full pipe wakes the reader as well
    errno = old_errno;
}

static void on_fatal_signal(int number) {
    keyboard_close();
    handle(number, SIG_DFL);
    raise(number);
}

static void on_interrupt(int number) {
    if (is_catching) {
        raise_flag(&interrupted);
    } else {
        on_fatal_signal(number);
    }
}

static void on_resize(int number) {
    (void)number;
    raise_flag(&must_redraw);
}

// Ctrl-Z lends the terminal to the shell, until `fg`.
static void on_suspend(int number) {
    struct termios modes;
    bool is_ours = is_open && tcgetattr(STDIN_FILENO, &modes) == 0;
    if (is_ours) give_back();

    handle(number, SIG_DFL);
    raise(number);
    handle(number, on_suspend);

    if (is_ours) set_modes(&modes);
    raise_flag(&must_redraw);
}

// A signal that is ignored, as under nohup, or that has a handler already, is left as it is.
static void handle_if_free(int number, void (*handler)(int)) {
    struct sigaction old;
    sigaction(number, NULL, &old);
    if (old.sa_handler == SIG_DFL) handle(number, handler);
}

void interrupts_catch(bool catching) {
    interrupted = false;
    is_catching = catching;
    handle(SIGINT, on_interrupt);
}

bool was_interrupted(void) { return interrupted; }

void keyboard_open(FILE *screen) {
    screen_file = fileno(screen);
    knows_escapes = terminal_knows_escapes();
    is_open = tcgetattr(STDIN_FILENO, &first_modes) == 0;
    atexit(keyboard_close);

    if (pipe(alarm_pipe) == 0) {
        for (int end = 0; end < 2; end++) {
            fcntl(alarm_pipe[end], F_SETFL, O_NONBLOCK);
            fcntl(alarm_pipe[end], F_SETFD, FD_CLOEXEC);
        }
    }

    static const int fatal[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE, SIGABRT, SIGSEGV, SIGBUS};
    for (size_t i = 0; i < COUNT(fatal); i++) handle_if_free(fatal[i], on_fatal_signal);
    handle_if_free(SIGTSTP, on_suspend);
    handle_if_free(SIGWINCH, on_resize);
}

// ---- 3. Bytes ---------------------------------------------------------------

enum { FOR_EVER = -1, PAUSE_MS = 30 };  // the bytes of one key or one paste come with no such pause between

static Text bytes;  // read from the terminal
static size_t n_used;
static bool has_ended;

static Slice unused(void) { return (Slice){text_slice(&bytes).data + n_used, bytes.length - n_used}; }

// Returns whether more bytes have come. A signal ends the wait.
static bool read_more(int milliseconds) {
    struct pollfd files[] = {{.fd = STDIN_FILENO, .events = POLLIN}, {.fd = alarm_pipe[0], .events = POLLIN}};
    if (has_ended || poll(files, COUNT(files), milliseconds) <= 0) return false;

    char block[4096];
    if (files[1].revents)
        while (read(alarm_pipe[0], block, sizeof block) > 0) continue;
    if (!files[0].revents || interrupted) return false;

    ssize_t n = read(STDIN_FILENO, block, sizeof block);
    if (n > 0) text_add(&bytes, block, n);
    has_ended = n == 0 || (n < 0 && errno != EINTR && errno != EAGAIN);
    return n > 0;
}

// What is waiting was typed ahead, at some unknown pace. Reading it now keeps it from passing for a burst.
void keyboard_begin_line(void) {
    while (read_more(0)) continue;
}

// ---- 4. Keys and pastes -----------------------------------------------------

static int take_paste(Text *paste, size_t length) {
    text_truncate(paste, 0);
    put_unix_lines(paste, (Slice){unused().data, length});
    n_used += length;
    return KEY_PASTE;
}

static int read_bracketed_paste(Text *paste) {
    const size_t mark = strlen(PASTE_ENDS);
    n_used += strlen(PASTE_BEGINS);

    // Each byte is looked at once, as it comes.
    size_t length = 0;
    while (!has_ended && !interrupted) {
        if (length + mark > unused().length) {
            read_more(FOR_EVER);
        } else if (memcmp(unused().data + length, PASTE_ENDS, mark) != 0) {
            length++;
        } else {
            take_paste(paste, length);
            n_used += mark;
            return KEY_PASTE;
        }
    }
    return take_paste(paste, unused().length);
}

// Some terminals have no brackets. There a paste shows itself by coming in one burst: more text than a person
// can type in a moment, with no editing keys in it. Returns its length, less the Enter at its end; or else 0.
static size_t measure_burst(void) {
    enum { LONG_BURST = 256 };
    if (unused().length < 2 || unused().data[0] == '\033') return 0;
    while (read_more(PAUSE_MS)) continue;

    Slice burst = unused();
    while (burst.length && strchr("\r\n", burst.data[burst.length - 1])) burst.length--;
    bool has_lines = false;
    for (size_t i = 0; i < burst.length; i++) {
        uint8_t c = burst.data[i];
        if (c == '\r' || c == '\n') {
            has_lines = true;
        } else if (c == 0x7f || (c < ' ' && c != '\t')) {
            return 0;
        }
    }
    return has_lines || burst.length > LONG_BURST ? burst.length : 0;
}

// Could the bytes be the start of a character, or of a paste's mark, whose rest is on its way?
static bool is_unfinished(Slice rest) {
    if (rest.length < strlen(PASTE_BEGINS) && !memcmp(rest.data, PASTE_BEGINS, rest.length)) return true;
    return rest.length < 4 && (uint8_t)rest.data[0] >= 0xc0 && !utf8_length(rest.data, rest.length);
}

static int take_key(Text *paste) {
    while (is_unfinished(unused()) && read_more(PAUSE_MS)) continue;
    Slice rest = unused();
    if (has_prefix(rest, PASTE_BEGINS)) return read_bracketed_paste(paste);

    const char *next = rest.data;
    int code = next_code(&next, rest.data + rest.length);
    n_used += next - rest.data;
    return code;
}

int keyboard_next(Text *paste) {
    for (;;) {
        // Ctrl-C also drops whatever was typed before it.
        if (atomic_exchange(&interrupted, false)) {
            n_used = bytes.length;
            return KEY_INTERRUPT;
        }
        if (atomic_exchange(&must_redraw, false)) return KEY_REDRAW;
        if (unused().length) return take_key(paste);
        if (has_ended) return KEY_END;

        text_truncate(&bytes, 0);
        n_used = 0;
        size_t burst = read_more(FOR_EVER) ? measure_burst() : 0;
        if (burst) return take_paste(paste, burst);
    }
}
