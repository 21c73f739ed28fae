/* console.c: see console.h.
 *
 *   1. Input
 *   2. Input that may not be meant
 *   3. Output */
#include "api/console.h"

#include <errno.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/unicode.h"

// ---- 1. Input ---------------------------------------------------------------

enum { MAX_INPUT = 1 << 30 };

bool read_stdin(Text *out, Error *error) {
    if (isatty(STDIN_FILENO)) fputs("ponder: type the input, and then Ctrl-D on a line of its own\n", stderr);

    text_truncate(out, 0);
    char block[65536];
    while (!feof(stdin) && !ferror(stdin)) {
        size_t n = fread(block, 1, sizeof block, stdin);
        if (out->length + n > MAX_INPUT) return fail(error, "the input is over 1 GiB");
        text_add(out, block, n);
    }
    if (ferror(stdin)) return fail(error, "cannot read the input: %s", strerror(errno));
    return true;
}

bool check_utf8(Slice bytes, const char *what, Error *error) {
    size_t valid = utf8_valid_prefix(bytes.data, bytes.length);
    if (valid < bytes.length) return fail(error, "%s is not UTF-8: see byte %zu", what, valid);
    return true;
}

void put_unix_lines(Text *out, Slice text) {
    for (size_t i = 0; i < text.length; i++) {
        if (text.data[i] != '\r') {
            text_put_char(out, text.data[i]);
        } else if (i + 1 == text.length || text.data[i + 1] != '\n') {
            text_put_char(out, '\n');
        }
    }
}

// How a file was saved is no part of a message. A raw prompt, though, is continued from its very last byte.
bool read_piped_text(Text *out, bool is_raw, Error *error) {
    Text input = {0};
    bool ok = read_stdin(&input, error) && check_utf8(text_slice(&input), "standard input", error);
    Slice text = without_byte_order_mark(text_slice(&input));
    if (is_raw) {
        text_add(out, text.data, text.length);
    } else {
        put_unix_lines(out, text);
        while (out->length && out->data[out->length - 1] == '\n') text_truncate(out, out->length - 1);
    }
    text_free(&input);
    return ok;
}

// ---- 2. Input that may not be meant -----------------------------------------
// Beside a prompt, standard input may be meant for the model: cat notes | ponder run MODEL "Sum up". But it
// may also be merely inherited, from a program that will never write to it or from a loop that is reading it.
// The argument "-" settles that. Without it we must guess, and say so when we leave any input unread.

enum { NOTICE_SECONDS = 3, PATIENCE_SECONDS = 10 };

static bool input_comes_within(int seconds) {
    return poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 1000 * seconds) != 0;
}

// The writer may be slow, as another model is. So where a person watches, who can end the wait, it has no
// limit.
static bool wait_for_pipe(void) {
    if (isatty(STDERR_FILENO)) {
        if (!input_comes_within(NOTICE_SECONDS))
            fputs("ponder: waiting for piped text. If none is meant, add < /dev/null\n", stderr);
        return true;
    }

    if (input_comes_within(PATIENCE_SECONDS)) return true;
    fprintf(stderr,
            "ponder: warning: no text came on standard input in %d seconds, so it is left unread. "
            "Add - to wait for it, or < /dev/null not to\n",
            PATIENCE_SECONDS);
    return false;
}

// As in: while read question; do ponder run MODEL "$question"; done < questions
static bool is_file_for_us(off_t size) {
    off_t place = lseek(STDIN_FILENO, 0, SEEK_CUR);
    if (place > 0 && place < size)
        fputs("ponder: warning: standard input is a file that is partly read, so it is left unread. "
              "Add - to read the rest, or < /dev/null not to\n",
              stderr);
    return place <= 0;
}

bool stdin_seems_meant(void) {
    struct stat input;
    if (fstat(STDIN_FILENO, &input) != 0) return false;
    if (S_ISREG(input.st_mode)) return is_file_for_us(input.st_size);
    return (S_ISFIFO(input.st_mode) || S_ISSOCK(input.st_mode)) && wait_for_pipe();
}

// ---- 3. Output --------------------------------------------------------------

bool terminal_knows_escapes(void) { return strcmp(environment_or("TERM", ""), "dumb") != 0; }

bool takes_colour(FILE *file) {
    return isatty(fileno(file)) && terminal_knows_escapes() && !environment_or("NO_COLOR", NULL);
}

// A terminal obeys control characters, and a model may write any. So they are shown, not sent.
static void show_harmlessly(FILE *file, Slice text) {
    const uint8_t *bytes = (const uint8_t *)text.data;
    for (size_t i = 0; i < text.length; i++) {
        uint8_t c = bytes[i];
        bool is_control = c == 0x7f || (c < ' ' && c != '\n' && c != '\t');

        // U+0080 to U+009F are controls too. In UTF-8 they are C2 80 to C2 9F.
        if (c == 0xc2 && i + 1 < text.length && bytes[i + 1] < 0xa0) {
            i++;
            c = bytes[i];
            is_control = true;
        }

        if (is_control) {
            fprintf(file, "\\x%02x", c);
        } else {
            fputc(c, file);
        }
    }
}

// A file or a pipe gets the text just as it is.
void console_show(FILE *file, Slice text, bool dim) {
    if (!isatty(fileno(file))) {
        fwrite(text.data, 1, text.length, file);
    } else if (dim && takes_colour(file)) {
        fputs("\033[2m", file);
        show_harmlessly(file, text);
        fputs("\033[0m", file);
    } else {
        show_harmlessly(file, text);
    }
    fflush(file);
}

// A message may quote a downloaded file.
void show_error(const Error *error) {
    fputs("ponder: ", stderr);
    console_show(stderr, slice_of(error->message), false);
    fputs("\n", stderr);
}
