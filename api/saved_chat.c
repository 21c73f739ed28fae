/* saved_chat.c: the files of `/save` and `/load`.
 *
 *     {"format": "ponder-chat", "version": 1, "model": "...", "messages": [{"role": "user", ...}, ...]}
 *
 * The messages are those of OpenAI's chat completions, so the file can be posted to a server as it is. And
 * the body of such a request can be loaded, or a bare list of messages.
 *
 *   1. Saving
 *   2. Loading */
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "api/terminal.h"
#include "lib/checksum.h"
#include "load/disk.h"

#define CHAT_FORMAT "ponder-chat"
enum { CHAT_VERSION = 1 };

static uint64_t hash_text(const Text *text) { return checksum(text->data, text->length); }

// ---- 1. Saving --------------------------------------------------------------

static void write_chat(Text *out, const cJSON *messages, const char *model) {
    cJSON *root = cJSON_CreateObject();
    json_set(root, "format", cJSON_CreateString(CHAT_FORMAT));
    json_set(root, "version", cJSON_CreateNumber(CHAT_VERSION));
    json_set(root, "model", cJSON_CreateString(model));
    json_set(root, "messages", cJSON_Duplicate(messages, true));
    json_write(out, root, &(JsonStyle){.comma = ",", .colon = ": ", .indent = "  "});
    text_put_char(out, '\n');
    cJSON_Delete(root);
}

// Does the file hold just what this chat last saved or loaded? If so, it is only an earlier state of the
// chat.
static bool is_own_file(const ChatFile *file, const char *path) {
    Text text = {0};
    bool is_own = file_read(&text, path, JSON_MAX_FILE, &(Error){0}) && hash_text(&text) == file->hash;
    text_free(&text);
    return is_own;
}

// On failure, errno says why.
static bool write_and_close(int descriptor, const Text *text) {
    FILE *file = fdopen(descriptor, "w");
    if (!file) {
        close(descriptor);
        return false;
    }
    bool ok =
        fwrite(text->data, 1, text->length, file) == text->length && !fflush(file) && !fsync(descriptor);
    return fclose(file) == 0 && ok;
}

// The text takes the name only once it is all on the disk, so a full one cannot spoil an earlier file.
static bool replace_file(const char *path, const Text *text, mode_t mode, Error *error) {
    Text draft = {0};
    text_printf(&draft, "%s.XXXXXX", path);
    int descriptor = mkstemp(draft.data);
    if (descriptor >= 0) fchmod(descriptor, mode);

    bool ok = descriptor >= 0 && write_and_close(descriptor, text) && rename(draft.data, path) == 0;
    if (!ok) disk_cannot_write(path, error);
    if (!ok && descriptor >= 0) unlink(draft.data);
    text_free(&draft);
    return ok;
}

bool chat_file_save(ChatFile *file, const Path *path, const cJSON *messages, const char *model, bool replace,
                    Error *error) {
    // A new file is private. An old one keeps its mode, and any link that leads to it.
    Path target = *path;
    struct stat old = {.st_mode = 0600};
    if (stat(path->text, &old) == 0) {
        if (!S_ISREG(old.st_mode)) return fail(error, "%s is not a regular file", path->text);
        if (!replace && !is_own_file(file, path->text))
            return fail(error, "%s holds something else. Give another name, or replace it with /save!",
                        path->text);
        if (access(path->text, W_OK) != 0 || !realpath(path->text, target.text))
            return disk_cannot_write(path->text, error);
    }

    Text text = {0};
    write_chat(&text, messages, model);
    bool ok = replace_file(target.text, &text, old.st_mode & 0777, error);
    if (ok) *file = (ChatFile){.path = *path, .hash = hash_text(&text)};
    text_free(&text);
    return ok;
}

// ---- 2. Loading -------------------------------------------------------------

// Messages that would fail at the next turn are refused now, while the old ones are still here.
static cJSON *copy_messages(const cJSON *root, const Chat *chat, Error *error) {
    const cJSON *messages = cJSON_IsArray(root) ? root : json_get(root, "messages");
    if (json_is(root, "format", CHAT_FORMAT) && json_number(root, "version", 0) != CHAT_VERSION) {
        error_set(error, "its version is not %d, the only one that this ponder reads", CHAT_VERSION);
    } else if (!cJSON_IsArray(messages)) {
        error_set(error, "it has no list of messages");
    } else if (can_go_on(messages, chat, error)) {
        return cJSON_Duplicate(messages, true);
    }
    return NULL;
}

cJSON *chat_file_load(ChatFile *file, const Path *path, const Chat *chat, Error *error) {
    Text text = {0};
    if (!file_read(&text, path->text, JSON_MAX_FILE, error)) {
        text_free(&text);
        return NULL;
    }

    cJSON *root = NULL;
    if (check_utf8(text_slice(&text), "it", error)) root = json_parse(text.data, text.length, error);
    cJSON *messages = root ? copy_messages(root, chat, error) : NULL;
    if (messages) {
        // Another program's file may hold more than messages, which saving over it would lose.
        bool is_ours = json_is(root, "format", CHAT_FORMAT);
        *file = (ChatFile){.path = *path, .hash = is_ours ? hash_text(&text) : 0};
    } else {
        error_set(error, "cannot load %s: %s", path->text, error->message);
    }

    cJSON_Delete(root);
    text_free(&text);
    return messages;
}
