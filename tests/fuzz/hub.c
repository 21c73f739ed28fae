/* hub.c: a model's name as it is typed, and whatever a hub or a mirror may answer to a pull.
 *
 * No request leaves the process, for this file stands in for curl. An input's first line is the name. Then
 * come replies, each after a line "== FILE", where the list of files is called "main". Each request takes the
 * next reply for its file, and the last serves again and again. An @ in a head stands for the body's length,
 * and a ^ for its SHA-256. */
#include <time.h>

#include "fuzz.h"
#include "lib/sha256.h"
#include "load/checkpoint.h"
#include "load/inventory.h"
#include "load/model_name.h"
#include "load/remote.h"

// ---- The hub ----

typedef struct {
    Slice file, text;
    bool is_used;
} Scripted;

static ARRAY(Scripted) script;
static Text reply;
static size_t n_sent;
static int n_requests;

static Slice next_reply(const char *file) {
    Slice found = slice_of("HTTP/1.1 404 Not Found\n\n");
    for (Scripted *s = script.items; s && s < script.items + script.count; s++) {
        if (!slice_is(s->file, file)) continue;
        found = s->text;
        if (s->is_used) continue;
        s->is_used = true;
        break;
    }
    return found;
}

// A redirect's head is followed by another.
static void put_reply(Text *out, Slice text, bool head_only) {
    Slice body = text;
    do {
        take_until(&body, "\n\n");
    } while (body.length > 5 && !memcmp(body.data, "HTTP/", 5));

    Sha256 hash = sha256_start();
    sha256_add(&hash, body.data, body.length);
    for (const char *c = text.data; c < body.data; c++) {
        if (*c == '@') {
            text_put_int(out, (int64_t)body.length);
        } else if (*c == '^') {
            text_put(out, sha256_hex(hash).hex);
        } else {
            text_put_char(out, *c);
        }
    }
    if (!head_only) text_add(out, body.data, body.length);
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

bool __wrap_curl_start(Curl *curl, const CurlRequest *request, Error *error) {
    (void)error;
    // No answer may lead out of the repository, or keep a pull going for ever.
    EXPECT(starts_with(request->url, "http://hub.invalid/"));
    EXPECT(!strstr(request->url, "/../") && !strpbrk(request->url, " ?#\r\n"));
    n_requests++;
    EXPECT(n_requests < 5000);

    *curl = (Curl){0};
    n_sent = 0;
    text_truncate(&reply, 0);
    put_reply(&reply, next_reply(base_name(request->url)), request->head);
    return true;
}

size_t __wrap_curl_read(Curl *curl, char *bytes, size_t room) {
    (void)curl;
    size_t length = MIN(room, reply.length - n_sent);
    memcpy(bytes, reply.data + n_sent, length);
    n_sent += length;
    return length;
}

CurlEnd __wrap_curl_finish(Curl *curl) {
    (void)curl;
    return (CurlEnd){.why = {"the reply was cut short"}};
}

int __wrap_nanosleep(const struct timespec *pause, struct timespec *left) {
    (void)left;
    EXPECT(pause->tv_sec >= 0 && pause->tv_sec <= 300);
    return 0;
}

int __wrap_fsync(int file) {
    (void)file;
    return 0;
}

// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

// ---- The user ----

static void pull(const char *model) {
    Path found;
    Error error = {""};
    if (checkpoint_pull(&found, model, NULL, &error)) {
        EXPECT(starts_with(found.text, scratch_folder()) && file_exists(found.text));
    } else {
        EXPECT(*error.message);
    }
}

// Returns its tag. The model that is pulled is always the same, since a name may also be a path.
static Path read_name(const char *typed) {
    ModelName name;
    Error error = {""};
    if (!model_name_read(&name, typed, &error)) {
        EXPECT(*error.message);
        return (Path){""};
    }
    EXPECT(is_hub_name(name.model.text) || file_exists(name.model.text));
    EXPECT(!*name.tag.text || is_plain_path(name.tag.text));
    return name.tag;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    empty_folder(scratch_folder());
    setenv("HF_ENDPOINT", "http://hub.invalid", true);
    setenv("HF_HUB_OFFLINE", "0", true);
    setenv("PONDER_RETRIES", "2", true);

    Slice input = {(const char *)data, size};
    Text typed = text_copy(take_until(&input, "\n== "));
    script.count = 0;
    n_requests = 0;
    while (input.length) {
        Slice file = take_until(&input, "\n");
        Slice text = take_until(&input, "\n== ");
        PUSH(&script, (Scripted){.file = file, .text = text});
    }

    // The second pull resumes or repairs the first.
    Path tag = read_name(typed.data);
    Path model = disk_path("o/m%s%s", *tag.text ? ":" : "", tag.text);
    for (int i = 0; i < 2 && script.count; i++) pull(model.text);

    // Now a bare name has something to stand for.
    read_name(typed.data);
    text_free(&typed);
    return 0;
}
