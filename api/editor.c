/* editor.c: see editor.h. libedit does the editing and keeps the history, and keyboard.c feeds it the keys.
 *
 * No editor can draw a line that is taller than the screen. So a long paste is put aside, and the line holds
 * only a label such as [paste 1: 6000 characters] until Enter is pressed.
 *
 *   1. Pastes
 *   2. With libedit
 *   3. Without it
 *   4. Either way */
#include "api/editor.h"

#include <stdlib.h>
#include <unistd.h>

#include "api/console.h"
#include "api/keyboard.h"
#include "lib/unicode.h"
#include "load/disk.h"

#ifdef HAS_LIBEDIT
#include <histedit.h>
#include <locale.h>
#include <sys/stat.h>
#ifdef __APPLE__
#include <xlocale.h>
#endif
#endif

#define CONTROL(letter) ((letter)&0x1f)
enum { ESCAPE = 0x1b, DELETE = 0x7f };

typedef struct {
    char label[64];
    Text text;
} Paste;

struct Editor {
    FILE *screen;
    bool has_person;
    int last_line_end;  // of piped input: LF, CR or EOF; 0 before the first line
    const char *const *words;
    const char *prompt;
    bool is_cancelled;
    Text paste;           // the latest
    ARRAY(Paste) pastes;  // those with labels. They stay, since the history may bring a label back
#ifdef HAS_LIBEDIT
    EditLine *libedit;  // or NULL
    HistoryW *history;
    Path history_file;  // empty for none
    locale_t utf8;
#endif
};

// ---- 1. Pastes --------------------------------------------------------------

// Appends what the line is to hold for the latest paste: the text itself if it can be edited, or its label.
static void place_paste(Text *out, Editor *e, bool begins_line, int most_lines) {
    enum { MOST_BYTES = 600 };
    const Slice text = text_slice(&e->paste);
    bool is_printable = utf8_valid_prefix(text.data, text.length) == text.length;
    int n_lines = 1;
    for (size_t i = 0; i < text.length; i++) {
        uint8_t c = text.data[i];
        if (c == '\n') n_lines++;
        if (c == DELETE || (c < ' ' && c != '\n' && c != '\t')) is_printable = false;
        if (c == 0xc2 && (uint8_t)text.data[i + 1] < 0xa0) is_printable = false;  // U+0080 to U+009F
    }

    if (begins_line && has_mark_after_spaces(text.data)) text_put_char(out, ' ');
    if (is_printable && n_lines <= most_lines && text.length <= MOST_BYTES) {
        text_put(out, text.data);
        return;
    }

    Paste kept = {.text = e->paste};
    snprintf(kept.label, sizeof kept.label, "[paste %d: %zu characters]", e->pastes.count + 1,
             utf8_count(text.data, text.length));
    text_put(out, kept.label);
    PUSH(&e->pastes, kept);
    e->paste = (Text){0};
}

// The length of the label that the text ends with, or 0. One Backspace takes away all of it.
static int label_at_end(const Editor *e, Slice text) {
    for (int i = 0; i < e->pastes.count; i++) {
        const char *label = e->pastes.items[i].label;
        size_t length = strlen(label);
        if (length <= text.length && !memcmp(text.data + text.length - length, label, length))
            return (int)length;
    }
    return 0;
}

static const Paste *paste_labelled(const Editor *e, const char *at) {
    for (int i = 0; *at == '[' && i < e->pastes.count; i++)
        if (starts_with(at, e->pastes.items[i].label)) return &e->pastes.items[i];
    return NULL;
}

static void expand_labels(Text *out, const Editor *e, const char *line) {
    while (*line) {
        const Paste *paste = paste_labelled(e, line);
        if (paste) {
            text_add(out, paste->text.data, paste->text.length);
            line += strlen(paste->label);
        } else {
            text_put_char(out, *line);
            line++;
        }
    }
}

// ---- 2. With libedit --------------------------------------------------------
// It works on wide characters, and drops any that the locale cannot spell. Models speak UTF-8, so the thread
// takes on such a locale while it is in libedit, whatever LANG says.

#ifdef HAS_LIBEDIT

enum { HISTORY_LINES = 1000, EDITABLE_LINES = 8 };
enum { PASTE_KEY = CONTROL('\\') };  // stands for a paste. Nobody can type it, since it sends SIGQUIT

static Editor *editor_of(EditLine *libedit) {
    void *e = NULL;
    el_get(libedit, EL_CLIENTDATA, &e);
    return e;
}

static void put_wide(Text *out, const wchar_t *start, const wchar_t *end) {
    text_put(out, "");
    for (const wchar_t *c = start; c < end; c++) text_put_utf8(out, *c);
}

static wchar_t *widen(const char *text) {
    size_t room = strlen(text) + 1;
    wchar_t *wide = allocate(room, sizeof *wide);
    mbstowcs(wide, text, room);
    return wide;
}

static unsigned char insert(EditLine *libedit, const char *text) {
    wchar_t *wide = widen(text);
    el_winsertstr(libedit, wide);
    free(wide);
    return CC_REFRESH;
}

static Text before_cursor(EditLine *libedit) {
    const LineInfoW *line = el_wline(libedit);
    Text text = {0};
    put_wide(&text, line->buffer, line->cursor);
    return text;
}

// What three keys do: a paste, Alt-Enter and Tab.
static unsigned char insert_paste(EditLine *libedit, wint_t key) {
    (void)key;
    const LineInfoW *line = el_wline(libedit);
    Text placed = {0};
    place_paste(&placed, editor_of(libedit), line->cursor == line->buffer, EDITABLE_LINES);
    insert(libedit, text_slice(&placed).data);
    text_free(&placed);
    return CC_REFRESH;
}

static unsigned char insert_line_end(EditLine *libedit, wint_t key) {
    (void)key;
    return insert(libedit, "\n");
}

static unsigned char complete_word(EditLine *libedit, wint_t key) {
    (void)key;
    Text typed = before_cursor(libedit);
    const char *rest = NULL;
    int n_fitting = 0;
    for (const char *const *word = editor_of(libedit)->words; *word; word++) {
        if (!starts_with(*word, typed.data)) continue;
        rest = *word + typed.length;
        n_fitting++;
    }

    bool is_command = starts_with(typed.data, COMMAND_MARK);
    text_free(&typed);
    if (!is_command) return insert(libedit, "\t");
    return n_fitting == 1 ? insert(libedit, rest) : CC_ERROR;
}

static char *give_prompt(EditLine *libedit) { return (char *)editor_of(libedit)->prompt; }

// libedit asks for each key here. After Ctrl-C it is given Enter, so that it moves below the line and
// returns.
static int give_key(EditLine *libedit, wchar_t *out) {
    Editor *e = editor_of(libedit);
    int key = e->is_cancelled ? KEY_INTERRUPT : keyboard_next(&e->paste);
    while (key == KEY_REDRAW) {
        fputs("\r\033[K", e->screen);
        el_resize(libedit);
        el_set(libedit, EL_REFRESH);
        key = keyboard_next(&e->paste);
    }

    if (key == KEY_INTERRUPT) {
        e->is_cancelled = true;
        key = '\n';
    } else if (key == KEY_PASTE) {
        key = PASTE_KEY;
    } else if (key == DELETE || key == '\b') {
        Text typed = before_cursor(libedit);
        el_deletestr(libedit, MAX(label_at_end(e, text_slice(&typed)) - 1, 0));
        text_free(&typed);
    }
    *out = key;
    return key != KEY_END;
}

static void bind_keys(EditLine *libedit) {
    el_wset(libedit, EL_ADDFN, L"paste", L"Insert what was pasted", insert_paste);
    el_wset(libedit, EL_ADDFN, L"line-end", L"Begin another line", insert_line_end);
    el_wset(libedit, EL_ADDFN, L"complete", L"Complete a command", complete_word);

    // A key, and what it does. libedit's own choices come from csh, and these are what people know from bash.
    static const char *const bindings[][2] = {
        {"^\\", "paste"},
        {"\\e\\r", "line-end"},
        {"\\e\\n", "line-end"},
        {"^I", "complete"},
        {"^R", "em-inc-search-prev"},
        {"^W", "ed-delete-prev-word"},
        {"^U", "vi-kill-line-prev"},
        {"\\e[3~", "ed-delete-next-char"},  // Delete
        {"\\e[1~", "ed-move-to-beg"},       // Home and End, as tmux sends them
        {"\\e[4~", "ed-move-to-end"},
        {"\\e[5~", "ed-prev-history"},  // Page Up and Page Down
        {"\\e[6~", "ed-next-history"},
        {"\\e[1;5D", "ed-prev-word"},  // Ctrl with an arrow
        {"\\e[1;5C", "em-next-word"},
    };
    for (size_t i = 0; i < COUNT(bindings); i++)
        el_set(libedit, EL_BIND, bindings[i][0], bindings[i][1], NULL);
}

// The file is PONDER_HISTORY, or else ponder/history in the folder for programs' state.
static Path find_history_file(void) {
    const char *chosen = getenv("PONDER_HISTORY");
    const char *home = environment_or("HOME", NULL);
    Path path = {0};
    if (chosen) {
        snprintf(path.text, sizeof path.text, "%s", chosen);
    } else if (home) {
        Path usual = path_join(home, ".local/state");
        path = path_join(environment_or("XDG_STATE_HOME", usual.text), "ponder/history");
    }
    return path;
}

// Sets *is_foreign if the file holds something else than a history.
static HistoryW *load_history(const Path *file, bool *is_foreign) {
    HistoryW *history = history_winit();
    HistEventW event;
    history_w(history, &event, H_SETSIZE, HISTORY_LINES);
    history_w(history, &event, H_SETUNIQUE, 1);

    struct stat status;
    bool has_content = stat(file->text, &status) == 0 && status.st_size > 0;
    *is_foreign = has_content && history_w(history, &event, H_LOAD, file->text) < 0;
    return history;
}

// The file is read anew, since another chat may have added to it. libedit makes it private to its owner.
static void add_to_history_file(Editor *e, const wchar_t *line) {
    bool is_foreign;
    HistoryW *history = load_history(&e->history_file, &is_foreign);
    HistEventW event;
    history_w(history, &event, H_ENTER, line);

    disk_make_folders_above(e->history_file.text, 0700);
    if (is_foreign || history_w(history, &event, H_SAVE, e->history_file.text) < 0) {
        fprintf(stderr, "ponder: warning: the history cannot be kept in %s\n", e->history_file.text);
        e->history_file = (Path){0};
    }
    history_wend(history);
}

// A label would mean nothing in the next chat.
static void remember_line(Editor *e, const char *line) {
    if (!line[strspn(line, " \t\n")]) return;
    wchar_t *wide = widen(line);
    HistEventW event;
    history_w(e->history, &event, H_ENTER, wide);

    bool is_lasting = *e->history_file.text && !e->is_cancelled && !strstr(line, "[paste ");
    if (is_lasting) add_to_history_file(e, wide);
    free(wide);
}

static void configure_libedit(Editor *e) {
    EditLine *libedit = e->libedit;
    e->history_file = find_history_file();
    e->history = load_history(&e->history_file, &(bool){false});
    el_wset(libedit, EL_HIST, history_w, e->history);
    el_set(libedit, EL_CLIENTDATA, e);
    el_set(libedit, EL_PROMPT, give_prompt);
    el_wset(libedit, EL_GETCFN, give_key);

    el_set(libedit, EL_EDITOR, "emacs");
    el_source(libedit, NULL);  // ~/.editrc
    el_set(libedit, EL_EDITMODE, 1);
    bind_keys(libedit);

    // Its modes between lines (-x) and within one (-d) are to be those of keyboard_take.
    el_set(libedit, EL_SETTY, "-x", "-icanon", "-echo", "-icrnl", NULL);
    el_set(libedit, EL_SETTY, "-d", "-inlcr", "-icrnl", NULL);
}

static void open_libedit(Editor *e) {
    if (!terminal_knows_escapes()) return;
    e->utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    if (!e->utf8) e->utf8 = newlocale(LC_CTYPE_MASK, "en_US.UTF-8", (locale_t)0);
    if (!e->utf8) return;

    locale_t usual = uselocale(e->utf8);
    e->libedit = el_init("ponder", stdin, e->screen, stderr);
    if (e->libedit) configure_libedit(e);
    uselocale(usual);
}

static void close_libedit(Editor *e) {
    if (e->libedit) el_end(e->libedit);
    if (e->history) history_wend(e->history);
    if (e->utf8) freelocale(e->utf8);
}

static bool edit_with_libedit(Text *line, Editor *e) {
    locale_t usual = uselocale(e->utf8);
    int length;
    const wchar_t *wide = el_wgets(e->libedit, &length);
    if (wide) {
        put_wide(line, wide, wide + length - 1);  // less its line end
        remember_line(e, line->data);
    }
    uselocale(usual);
    return wide != NULL;
}

#endif

// ---- 3. Without it ----------------------------------------------------------
// Text can be added to the line's end, and taken from there.

// Such as an arrow's: ESC [ A. It ends with its first letter, or with a tilde.
static void skip_escape_sequence(Editor *e) {
    int key = keyboard_next(&e->paste);
    if (key != '[' && key != 'O') return;
    do {
        key = keyboard_next(&e->paste);
    } while (key >= ' ' && key < '@');
}

static void rub_out(Text *line, const Editor *e) {
    if (!line->length) return;
    int n_characters = MAX(label_at_end(e, text_slice(line)), 1);
    for (int i = 0; i < n_characters; i++) {
        const char *last = last_character(line->data, line->data + line->length);
        text_truncate(line, last - line->data);
        fputs("\b \b", e->screen);
    }
}

static void apply_key(Text *line, Editor *e, int key) {
    const size_t old_length = line->length;
    if (key == KEY_PASTE) {
        place_paste(line, e, !line->length, 1);
    } else if (key == KEY_REDRAW) {
        fprintf(e->screen, "\r%s%s", e->prompt, line->data);
    } else if (key == ESCAPE) {
        skip_escape_sequence(e);
    } else if (key == DELETE || key == '\b') {
        rub_out(line, e);
    } else if (key == CONTROL('U')) {
        while (line->length) rub_out(line, e);
    } else if (key >= ' ' || key == '\t') {
        text_put_utf8(line, key);
    }
    if (line->length > old_length) fputs(line->data + old_length, e->screen);
}

static bool edit_plainly(Text *line, Editor *e) {
    fputs(e->prompt, e->screen);
    for (;;) {
        fflush(e->screen);
        int key = keyboard_next(&e->paste);
        if (key == KEY_END || (key == CONTROL('D') && !line->length)) return false;
        e->is_cancelled = key == KEY_INTERRUPT;
        if (key == '\r' || key == '\n' || e->is_cancelled) break;
        apply_key(line, e, key);
    }
    fputs("\n", e->screen);
    return true;
}

static bool read_piped_line(Text *line, Editor *e) {
    if (isatty(fileno(e->screen))) fputs(e->prompt, e->screen);
    fflush(e->screen);

    // A line ends with LF, CRLF or CR. To look past a CR at once might wait for the next line.
    int c = getchar();
    if (c == '\n' && e->last_line_end == '\r') c = getchar();
    if (c == EOF) return false;

    while (c != EOF && c != '\n' && c != '\r') {
        text_put_char(line, (char)c);
        if (!e->last_line_end && !without_byte_order_mark(text_slice(line)).length) text_truncate(line, 0);
        c = getchar();
    }
    e->last_line_end = c;
    return true;
}

// ---- 4. Either way ----------------------------------------------------------

Editor *editor_open(FILE *screen, const char *const *words) {
    Editor *e = allocate(1, sizeof *e);
    e->screen = screen;
    e->words = words;
    e->has_person = isatty(STDIN_FILENO) && isatty(fileno(screen));
    if (!e->has_person) return e;

    keyboard_open(screen);
#ifdef HAS_LIBEDIT
    open_libedit(e);
#endif
    keyboard_take();
    return e;
}

bool editor_has_person(const Editor *e) { return e->has_person; }

void editor_close(Editor *e) {
#ifdef HAS_LIBEDIT
    close_libedit(e);
#endif
    keyboard_close();

    for (int i = 0; i < e->pastes.count; i++) text_free(&e->pastes.items[i].text);
    free(e->pastes.items);
    text_free(&e->paste);
    free(e);
}

static bool edit(Text *line, Editor *e) {
#ifdef HAS_LIBEDIT
    if (e->libedit) return edit_with_libedit(line, e);
#endif
    return edit_plainly(line, e);
}

static bool read_typed_line(Text *line, Editor *e) {
    Text shown = {0};
    text_put(&shown, "");
    keyboard_begin_line();
    bool has_line = edit(&shown, e);
    expand_labels(line, e, shown.data);
    text_free(&shown);
    return has_line;
}

LineOutcome editor_read(Text *line, Editor *e, const char *prompt) {
    e->prompt = prompt;
    e->is_cancelled = false;
    text_truncate(line, 0);
    interrupts_catch(e->has_person);
    bool has_line = e->has_person ? read_typed_line(line, e) : read_piped_line(line, e);
    if (has_line) return e->is_cancelled ? LINE_CANCELLED : LINE_READ;

    if (isatty(fileno(e->screen))) fputs("\n", e->screen);  // the cursor is still after the prompt
    return LINES_ENDED;
}
