/* repl.c: `ponder chat`, a loop that reads a message and prints the reply.
 *
 * Whatever goes wrong or is interrupted, the conversation stays as it was before, and the loop goes on.
 *
 *   1. A turn
 *   2. Commands
 *   3. The loop */
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include "api/editor.h"
#include "api/keyboard.h"
#include "api/terminal.h"

typedef struct {
    const Settings *settings;
    Editor *editor;
    FILE *aside;  // for all but the answers: stdout if that is a terminal, and else stderr
    cJSON *messages;
    cJSON *wishes;  // what /think asks for, as a request's fields
    ChatFile file;
    bool has_ended;
} Repl;

// A dim line, in the program's own voice.
static PRINTF_LIKE(2) void remark(const Repl *r, const char *format, ...) {
    Error line;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line.message, sizeof line.message, format, arguments);
    va_end(arguments);
    console_show(r->aside, slice_of(line.message), true);
    console_show(r->aside, slice_of("\n"), false);
}

// ---- 1. A turn --------------------------------------------------------------

static void show_counts(const Repl *r, const Reply *reply) {
    const Usage *usage = &reply->usage;
    double seconds = reply->times[0].latest - reply->times[0].first;
    double rate = seconds > 0 ? (usage->completion - 1) / seconds : 0;

    const char *ending = "";
    if (reply->finish == FINISH_ABANDONED) {
        ending = ", interrupted";
    } else if (reply->finish == FINISH_LENGTH) {
        int context = engine_model(r->settings->service.engine)->limits.max_context;
        ending = usage->prompt + usage->completion < context ? ", cut at the limit" : ", the context is full";
    }
    remark(r, "[%d tokens, %d reasoning, %.1f tok/s%s]", usage->completion, usage->reasoning, rate, ending);
}

static void keep_reply(Repl *r, const TerminalTurn *turn) {
    cJSON *reply = new_message("assistant", text_slice(&turn->answer));
    if (turn->thought.length)
        json_set(reply, "reasoning_content", json_from_bytes(text_slice(&turn->thought)));
    cJSON_AddItemToArray(r->messages, reply);
}

static void explain_failure(const Repl *r, const Problem *problem) {
    if (problem->status) show_error(&problem->error);
    bool is_too_long = problem->code && !strcmp(problem->code, "context_length_exceeded");
    remark(r, "[%sthe message was taken back%s]", problem->status ? "" : "interrupted: ",
           is_too_long ? ". Send a shorter one, or /clear the conversation" : "");
}

// A reply that Ctrl-C has cut short is kept as far as it came. A question that got none is taken back.
static void take_turn(Repl *r, Slice text) {
    cJSON *question = new_message("user", text);
    cJSON_AddItemToArray(r->messages, question);

    TerminalTurn turn = terminal_begin_turn(r->settings, r->messages);
    interrupts_catch(true);
    if (terminal_run_turn(&turn, r->wishes, r->aside) && turn.reply.first_token) {
        show_counts(r, &turn.reply);
        keep_reply(r, &turn);
    } else {
        explain_failure(r, &turn.problem);
        cJSON_Delete(cJSON_DetachItemViaPointer(r->messages, question));
    }
    terminal_free_turn(&turn);
}

// ---- 2. Commands ------------------------------------------------------------
// Each is given the rest of its line, with no space around it.

typedef bool ChatAction(Repl *r, const char *argument, Error *error);

static cJSON *system_message(const Repl *r) {
    cJSON *first = r->messages->child;
    return json_is(first, "role", "system") || json_is(first, "role", "developer") ? first : NULL;
}

static bool clear_chat(Repl *r, const char *argument, Error *error) {
    (void)argument;
    (void)error;
    cJSON *fresh = cJSON_CreateArray();
    if (system_message(r)) cJSON_AddItemToArray(fresh, cJSON_DetachItemFromArray(r->messages, 0));
    cJSON_Delete(r->messages);
    r->messages = fresh;

    r->file = (ChatFile){0};  // which holds the old conversation, and must not be saved over
    remark(r, "[a new conversation%s]", fresh->child ? ", with the same system prompt" : "");
    return true;
}

// The start of a message's text, if that is a plain string.
static void show_excerpt(const Repl *r, const cJSON *message) {
    enum { MOST_BYTES = 400 };
    const char *text = json_string(message, "content", "...");
    size_t length = utf8_valid_prefix(text, MIN(strlen(text), MOST_BYTES));
    remark(r, "%s: %.*s%s", json_string(message, "role", ""), (int)length, text, text[length] ? "..." : "");
}

static bool set_system(Repl *r, const char *text, Error *error) {
    (void)error;
    if (*text) {
        cJSON *messages = cJSON_CreateArray();
        if (strcmp(text, "none") != 0) cJSON_AddItemToArray(messages, new_message("system", slice_of(text)));

        // The other messages follow it.
        if (system_message(r)) cJSON_DeleteItemFromArray(r->messages, 0);
        while (r->messages->child) cJSON_AddItemToArray(messages, cJSON_DetachItemFromArray(r->messages, 0));
        cJSON_Delete(r->messages);
        r->messages = messages;
    }

    if (system_message(r)) {
        show_excerpt(r, system_message(r));
    } else {
        remark(r, "[no system prompt]");
    }
    return true;
}

static cJSON *read_thinking_wish(const char *word) {
    char *end;
    long budget = strtol(word, &end, 10);
    cJSON *wishes = cJSON_CreateObject();
    if (!strcmp(word, "on") || !strcmp(word, "off")) {
        json_set(wishes, "enable_thinking", cJSON_CreateBool(!strcmp(word, "on")));
    } else if (find_effort(word) != EFFORT_UNSAID) {
        json_set(wishes, "reasoning_effort", cJSON_CreateString(word));
    } else if (!*end && budget >= 0 && budget <= INT32_MAX) {
        json_set(wishes, "enable_thinking", cJSON_CreateBool(budget > 0));
        json_set(wishes, "thinking_budget", cJSON_CreateNumber((double)budget));
    } else if (strcmp(word, "default") != 0) {
        cJSON_Delete(wishes);
        return NULL;
    }
    return wishes;
}

// Says what comes of the wishes, the flags and the template together.
static void describe_thinking(const Repl *r) {
    const Service *service = &r->settings->service;
    Thinking t = thinking_read(r->wishes, service->defaults, service->chat, &(Problem){0});
    if (t.is_off) {
        remark(r, "[thinking is off]");
        return;
    }

    Text details = {0};
    if (t.effort != EFFORT_UNSAID) text_printf(&details, ", with %s effort", effort_names[t.effort]);
    if (t.budget >= 0) text_printf(&details, ", for at most %d tokens", t.budget);
    remark(r, "[thinking is %s%s]", t.mode == MODE_ON ? "on" : "as the template has it",
           text_slice(&details).data);
    text_free(&details);
}

static bool set_thinking(Repl *r, const char *word, Error *error) {
    const Service *service = &r->settings->service;
    if (engine_markers(service->engine)->think_open < 0 && !chat_has_switch(service->chat))
        return fail(error, "this model does not think before it answers");

    if (*word) {
        cJSON *wishes = read_thinking_wish(word);
        if (!wishes)
            return fail(error, "/think takes on, off, low, medium, high, a number of tokens, or default");
        cJSON_Delete(r->wishes);
        r->wishes = wishes;
    }
    describe_thinking(r);
    return true;
}

// A name as a shell would take it: perhaps in quotes, as when a file is dropped on the window, or from ~/.
static bool read_path(Path *path, const char *name, Error *error) {
    int length = (int)strlen(name);
    if (length >= 2 && strchr("'\"", name[0]) && name[length - 1] == name[0]) {
        name++;
        length -= 2;
    }
    if (!length) return fail(error, "which FILE? Give its name after the command");

    const char *home = starts_with(name, "~/") ? environment_or("HOME", "~") : "";
    const int skipped = *home ? 1 : 0;
    int whole = snprintf(path->text, sizeof path->text, "%s%.*s", home, length - skipped, name + skipped);
    if (whole >= (int)sizeof path->text) return fail(error, "that name is too long for a file");
    return true;
}

static bool save_as(Repl *r, const char *name, bool replace, Error *error) {
    Path path = r->file.path;
    if ((*name || !*path.text) && !read_path(&path, name, error)) return false;
    if (!chat_file_save(&r->file, &path, r->messages, r->settings->model, replace, error)) return false;
    remark(r, "[saved %d messages in %s]", cJSON_GetArraySize(r->messages), path.text);
    return true;
}

static bool save_chat(Repl *r, const char *name, Error *error) { return save_as(r, name, false, error); }
static bool save_over(Repl *r, const char *name, Error *error) { return save_as(r, name, true, error); }

static bool load_chat(Repl *r, const char *name, Error *error) {
    Path path;
    if (!read_path(&path, name, error)) return false;
    cJSON *messages = chat_file_load(&r->file, &path, r->settings->service.chat, error);
    if (!messages) return false;
    cJSON_Delete(r->messages);
    r->messages = messages;

    // The last exchange shows where the conversation stood.
    int count = cJSON_GetArraySize(messages);
    for (int i = MAX(count - 2, 0); i < count; i++) show_excerpt(r, cJSON_GetArrayItem(messages, i));
    remark(r, "[loaded %d messages from %s]", count, path.text);
    return true;
}

static bool leave(Repl *r, const char *argument, Error *error) {
    (void)argument;
    (void)error;
    r->has_ended = true;
    return true;
}

static ChatAction show_help;

// clang-format off
static const struct {
    const char *name, *argument;  // "" if it takes none
    ChatAction *act;
    const char *help;  // NULL for another name of a command
} chat_commands[] = {
    {"/clear",  "",       clear_chat,   "start a new conversation, with the same system prompt"},
    {"/system", "[TEXT]", set_system,   "set the system prompt, or show it; none removes it"},
    {"/think",  "[HOW]",  set_thinking, "on, off, low, medium, high, a number of tokens, or default"},
    {"/save",   "[FILE]", save_chat,    "write the conversation as JSON; /save! replaces any file"},
    {"/save!",  "[FILE]", save_over,    NULL},
    {"/load",   "FILE",   load_chat,    "go on with a saved conversation, in place of this one"},
    {"/help",   "",       show_help,    "show this"},
    {"/?",      "",       show_help,    NULL},
    {"/exit",   "",       leave,        "leave, as Ctrl-D does"},
    {"/quit",   "",       leave,        NULL},
    {"/bye",    "",       leave,        NULL},
};
// clang-format on

static bool show_help(Repl *r, const char *argument, Error *error) {
    (void)argument;
    (void)error;
    for (size_t i = 0; i < COUNT(chat_commands); i++) {
        if (!chat_commands[i].help) continue;
        int width = fprintf(r->aside, "  %s %s", chat_commands[i].name, chat_commands[i].argument);
        fprintf(r->aside, "%*s%s\n", 18 - width, "", chat_commands[i].help);
    }
    fputs("\n"
          "  A paste is one message. To type several lines, put " BLOCK_MARK " before and after them.\n"
          "  Ctrl-C ends a reply, or drops what you have typed. The conversation stays.\n"
          "  To send a message that begins with /, put a space before it.\n",
          r->aside);
    return true;
}

static bool obey(Repl *r, Text *line, Error *error) {
    static const char white[] = " \t\n";
    while (strchr(white, line->data[line->length - 1])) text_truncate(line, line->length - 1);
    Slice name = {line->data, strcspn(line->data, white)};
    const char *argument = line->data + name.length + strspn(line->data + name.length, white);

    for (size_t i = 0; i < COUNT(chat_commands); i++) {
        if (!slice_is(name, chat_commands[i].name)) continue;
        if (*argument && !*chat_commands[i].argument)
            return fail(error, "%s takes nothing after it", chat_commands[i].name);
        return chat_commands[i].act(r, argument, error);
    }
    return fail(error, "%.*s is not a command: see /help. To send it as text, put a space before it",
                (int)MIN(name.length, 40), name.data);
}

// ---- 3. The loop ------------------------------------------------------------

// A path such as /etc/hosts is no command.
static bool is_command(const char *line) {
    return starts_with(line, COMMAND_MARK) && !memchr(line + 1, '/', strcspn(line + 1, " \t\n"));
}

// Less the space that kept a mark from having its meaning.
static Slice as_text(const Text *line) {
    size_t skipped = line->data[0] == ' ' && has_mark_after_spaces(line->data) ? 1 : 0;
    return (Slice){line->data + skipped, line->length - skipped};
}

// Appends a line of a block, and returns whether it was the last.
static bool add_to_block(Text *block, Slice line, bool is_first) {
    const size_t mark = strlen(BLOCK_MARK);
    bool is_last = line.length >= mark && !memcmp(line.data + line.length - mark, BLOCK_MARK, mark);
    if (is_last) line.length -= mark;

    // A mark on a line of its own brings no line end with it.
    if (!is_first && (line.length || !is_last)) text_put_char(block, '\n');
    text_add(block, line.data, line.length);
    return is_last;
}

// Replaces what is in `message` from `start` on, which is the mark that opens a block, with the block's text.
static LineOutcome read_block(Repl *r, Text *message, size_t start) {
    Text line = {0};
    size_t after_mark = start + strlen(BLOCK_MARK);
    text_add(&line, message->data + after_mark, message->length - after_mark);
    text_truncate(message, start);

    bool is_first = !line.length;
    bool has_ended = add_to_block(message, text_slice(&line), true);
    LineOutcome outcome = LINE_READ;
    while (!has_ended) {
        outcome = editor_read(&line, r->editor, ". ");
        if (outcome != LINE_READ) break;
        has_ended = add_to_block(message, as_text(&line), is_first);
        is_first = false;
    }
    text_free(&line);

    // The end of the input closes a block too.
    return outcome == LINE_CANCELLED ? LINE_CANCELLED : LINE_READ;
}

static bool is_blank(Slice text) { return strspn(text.data, " \t\n") == text.length; }

static bool act_on_line(Repl *r, Text *line, Error *error) {
    static const char system_block[] = "/system " BLOCK_MARK;
    const bool is_for_us = is_command(line->data);
    Slice text = as_text(line);
    if (starts_with(line->data, BLOCK_MARK) || starts_with(line->data, system_block)) {
        size_t start = strstr(line->data, BLOCK_MARK) - line->data;
        if (read_block(r, line, start) == LINE_CANCELLED) return true;
        text = text_slice(line);
    }

    if (!check_utf8(text, "the message", error)) return false;
    if (is_for_us) return obey(r, line, error);
    if (!is_blank(text)) take_turn(r, text);
    return true;
}

static void converse(Repl *r) {
    const bool has_person = editor_has_person(r->editor);
    if (has_person) remark(r, "/help lists the commands. Ctrl-C ends a reply, and Ctrl-D leaves.");

    Text line = {0};
    while (!r->has_ended) {
        LineOutcome outcome = editor_read(&line, r->editor, "> ");
        Error error;
        if (outcome == LINES_ENDED) {
            r->has_ended = true;
        } else if (outcome == LINE_CANCELLED) {
            if (!line.length) remark(r, "[Ctrl-D or /exit leaves]");
        } else if (!act_on_line(r, &line, &error)) {
            show_error(&error);
        }
    }
    text_free(&line);
}

bool command_chat(Settings *s, Error *error) {
    const char *words[COUNT(chat_commands) + 1] = {NULL};
    int n_words = 0;
    for (size_t i = 0; i < COUNT(chat_commands); i++)
        if (chat_commands[i].help) words[n_words++] = chat_commands[i].name;

    // The editor opens first, so that nothing is lost of what is pasted while the model loads.
    Repl r = {.settings = s, .aside = isatty(STDOUT_FILENO) ? stdout : stderr};
    r.editor = editor_open(r.aside, words);
    r.messages = first_messages(s);

    // A model with no chat template would fail at every turn.
    bool ok = service_open(s, error) && can_go_on(r.messages, s->service.chat, error);
    if (ok) converse(&r);

    editor_close(r.editor);
    cJSON_Delete(r.messages);
    cJSON_Delete(r.wishes);
    return ok;
}
