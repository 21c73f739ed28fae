/* terminal.c: what a person types. An input's first line says where:
 *
 *   chat        into `ponder chat`, through a pipe. The rest spells the files "typed" and "saved"
 *   keys        at the line editor, without libedit
 *   burst       the same, but all arrives after the prompt, as a paste does where there are no brackets
 *   any other   on the command line. That line is the number of the command, and each other an argument */
#include "api/keyboard.c"  // to begin each input with a fresh keyboard

#include "api/editor.h"
#include "api/terminal.h"
#include "load/disk.h"
#include "service.h"

static bool has_person;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

int __wrap_isatty(int file) {
    (void)file;
    return has_person;
}

void __wrap_keyboard_open(FILE *screen) { (void)screen; }
void __wrap_interrupts_catch(bool catching) { (void)catching; }

bool __wrap_service_open(Settings *s, Error *error) {
    (void)error;
    s->service = *tiny_service();
    return true;
}

// Whatever name is typed, /save and /load reach only one file.
static Path saved_file(void) { return path_join(scratch_folder(), "files/saved"); }

bool __real_chat_file_save(ChatFile *, const Path *, const cJSON *, const char *, bool, Error *);
cJSON *__real_chat_file_load(ChatFile *, const Path *, const Chat *, Error *);

bool __wrap_chat_file_save(ChatFile *file, const Path *path, const cJSON *messages, const char *model,
                           bool replace, Error *error) {
    (void)path;
    const Path saved = saved_file();
    if (!__real_chat_file_save(file, &saved, messages, model, replace, error)) return false;

    // What was saved can be loaded.
    cJSON *loaded = __real_chat_file_load(file, &saved, tiny_service()->chat, error);
    EXPECT(cJSON_GetArraySize(loaded) == cJSON_GetArraySize(messages));
    cJSON_Delete(loaded);
    return true;
}

cJSON *__wrap_chat_file_load(ChatFile *file, const Path *path, const Chat *chat, Error *error) {
    (void)path;
    const Path saved = saved_file();
    return __real_chat_file_load(file, &saved, chat, error);
}

int __wrap_fsync(int file) {
    (void)file;
    return 0;
}

// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static void chat(const char *folder) {
    Path typed = path_join(folder, "typed");
    if (!file_exists(typed.text)) return;
    EXPECT(freopen(typed.text, "r", stdin));

    Settings s;
    Error error;
    EXPECT(settings_read(&s, CHAT, (char *[]){"m", NULL}, &error));
    EXPECT(command_chat(&s, &error));
    s.service = (Service){0};  // which is kept for the next input
    settings_free(&s);
}

static void type_keys(const char *folder, Slice keys, bool is_burst) {
    write_file(folder, "typed", keys);
    EXPECT(freopen(path_join(folder, "typed").text, "r", stdin));
    text_truncate(&bytes, 0);
    n_used = 0;
    has_ended = false;

    Text line = {0};
    while (is_burst && keyboard_next(&line) != KEY_END) continue;

    setenv("TERM", "dumb", true);
    Editor *e = editor_open(stdout, (const char *const[]){NULL});
    while (editor_read(&line, e, "> ") != LINES_ENDED) console_show(stdout, text_slice(&line), true);
    editor_close(e);
    text_free(&line);
}

static void read_flags(Slice command, Slice lines) {
    ARRAY(char *) arguments = {0};
    while (lines.length) {
        Text argument = text_copy(take_until(&lines, "\n"));
        PUSH(&arguments, copy_string(argument.data));  // with no room after it
        text_free(&argument);
    }
    PUSH(&arguments, NULL);

    int place = 0;
    for (size_t i = 0; i < command.length; i++) place += (uint8_t)command.data[i] - '0';
    Settings s;
    Error error = {""};
    EXPECT(settings_read(&s, 1 << (abs(place) % __builtin_ctz(2 * MANUAL)), arguments.items, &error) ||
           *error.message);

    settings_free(&s);
    for (int i = 0; i < arguments.count; i++) free(arguments.items[i]);
    free((void *)arguments.items);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice input = {(const char *)data, size};
    Slice where = take_until(&input, "\n");
    Path folder = path_join(scratch_folder(), "files");
    has_person = slice_is(where, "keys") || slice_is(where, "burst");

    if (slice_is(where, "chat")) {
        write_files(folder.text, input);
        chat(folder.text);
    } else if (has_person) {
        empty_folder(folder.text);
        type_keys(folder.text, input, slice_is(where, "burst"));
    } else {
        read_flags(where, input);
    }
    return 0;
}
