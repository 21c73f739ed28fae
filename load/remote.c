/* remote.c: speaks to the Hugging Face hub, or to a mirror of it.
 *
 *   HEAD or GET  /OWNER/NAME/resolve/REVISION/FILE         a file. For a large one, a redirect to its storage
 *   GET          /api/models/OWNER/NAME/revision/REVISION  the list of files, as JSON
 *
 * Much may stand between ponder and the hub: a mirror, a proxy, a hotel's page for signing in. So a status of
 * 200 does not show that a file exists, nor a failure that it cannot be had.
 *
 *   1. Settings        the address, and the secrets
 *   2. One request     and what its headers say
 *   3. Trying again
 *   4. Questions */
#include "load/remote.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

#include "lib/base64.h"

// ---- 1. Settings ------------------------------------------------------------

enum { MAX_TOKEN_BYTES = 2048 };

typedef struct {  // HF_ENDPOINT, as [scheme][login]@[rest]. A login is USER:PASSWORD
    Slice scheme, login;
    const char *rest;
} Endpoint;

static Endpoint endpoint(void) {
    const char *url = environment_or("HF_ENDPOINT", "https://huggingface.co");
    const char *slashes = strstr(url, "://");
    const char *start = slashes ? slashes + strlen("://") : url;
    Endpoint e = {.scheme = {url, start - url}, .login = slice_of(""), .rest = start};

    // Step over what may be HOST:PORT.
    const char *path = start + strcspn(start, ":/");
    if (*path == ':') path += 1 + strspn(path + 1, "0123456789");

    // People paste passwords that hold a / or an @, so a login runs to the last @, unless that begins a step
    // of the path.
    const char *at = strrchr(start, '@');
    const bool is_in_path = at && at > path && at[-1] == '/' && *path == '/';
    if (at && !is_in_path) {
        e.login = (Slice){start, at - start};
        e.rest = at + 1;
    }
    return e;
}

// Some mirrors take a key as a part of the path, so that is left out too.
Path remote_name(void) {
    const Endpoint e = endpoint();
    return disk_path("%.*s%.*s", (int)e.scheme.length, e.scheme.data, (int)strcspn(e.rest, "/?#"), e.rest);
}

static bool is_switched_on(const char *variable) {
    const char *value = environment_or(variable, "0");
    return !strcmp(value, "1") || !strcasecmp(value, "true") || !strcasecmp(value, "yes") ||
           !strcasecmp(value, "on");
}

bool remote_is_offline(void) { return is_switched_on("HF_HUB_OFFLINE"); }
static bool withholds_token(void) { return is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"); }

static int patience_in_seconds(void) {
    double seconds = strtod(environment_or("HF_HUB_DOWNLOAD_TIMEOUT", "0"), NULL);
    return seconds >= 1 ? (int)MIN(seconds, 86400) : 30;
}

// A login goes as a header, like the token, and so stays out of curl's arguments and its complaints.
static void put_login(Text *headers, Slice login) {
    Text plain = {0};
    url_decode(&plain, (Slice){login.data, MIN(login.length, MAX_TOKEN_BYTES)});
    if (!memchr(login.data, ':', login.length)) text_put_char(&plain, ':');

    text_put(headers, "Authorization: Basic ");
    base64_encode(headers, text_slice(&plain));
    text_put_char(headers, '\n');
    text_free(&plain);
}

static void put_token(Text *headers) {
    Text stored = {0};
    file_read(&stored, places_hf_token().text, MAX_TOKEN_BYTES, &(Error){0});
    const char *token = environment_or("HF_TOKEN", text_slice(&stored).data);

    // Only its first word counts.
    token += strspn(token, " \t\r\n");
    size_t length = strcspn(token, " \t\r\n");
    if (length)
        text_printf(headers, "Authorization: Bearer %.*s\n", (int)MIN(length, MAX_TOKEN_BYTES), token);
    text_free(&stored);
}

// ---- 2. One request ---------------------------------------------------------

enum { MAX_HEADER_BYTES = 256 << 10 };
enum { HEADERS_ONLY = -1 };  // in place of the first byte wanted

// With no name, it asks for the list of files.
static bool start_request(Curl *curl, const Download *d, const char *name, int64_t first) {
    if (remote_is_offline())
        return fail(d->error, "%s is not all in %s or the Hugging Face cache, and HF_HUB_OFFLINE is set",
                    d->model, d->folder.text);

    const Endpoint e = endpoint();
    Text url = {0};
    text_add(&url, e.scheme.data, e.scheme.length);
    text_put(&url, e.rest);
    while (url.length && url.data[url.length - 1] == '/') text_truncate(&url, url.length - 1);
    if (name) {
        text_printf(&url, "/%s/resolve/%s/%s", d->model, d->revision, name);
    } else {
        text_printf(&url, "/api/models/%s/revision/%s", d->model, d->revision);
    }

    // Sizes and ranges must count the file's own bytes, so nothing may be compressed on the way.
    Text headers = {0};
    text_put(&headers, "Accept-Encoding: identity\n");
    if (first > 0) text_printf(&headers, "Range: bytes=%lld-\n", (long long)first);
    if (e.login.length) {
        put_login(&headers, e.login);
    } else if (!withholds_token()) {
        put_token(&headers);
    }

    CurlRequest request = {
        .url = url.data,
        .headers = text_slice(&headers),
        .head = first == HEADERS_ONLY,
        .patience = patience_in_seconds(),
    };
    bool ok = curl_start(curl, &request, d->error);
    text_free(&url);
    text_free(&headers);
    return ok;
}

static bool is_header(const char *line, const char *name) { return !strncasecmp(line, name, strlen(name)); }

// The number in "HTTP/1.1 200 OK", or the first in "bytes 100-199/200".
static int64_t number_after_space(const char *text) { return strtoll(text + strcspn(text, " "), NULL, 10); }

static void begin_reply(HubHeaders *h, int status) {
    if (h->status / 100 == 3) h->was_redirected = true;
    h->status = status;
    h->length = -1;
    h->is_from_hub = false;
    h->is_html = false;
}

// The hub redirects to a large file, and describes it in the redirect (X-Linked-…). That outranks what the
// server at the other end says.
static void note_header(HubHeaders *h, const char *line) {
    if (starts_with(line, "HTTP/")) {
        begin_reply(h, (int)number_after_space(line));
        return;
    }

    const char *colon = strchr(line, ':');
    if (!colon) return;
    const char *value = colon + 1 + strspn(colon + 1, " \t");

    if (is_header(line, "X-Repo-Commit:")) {
        h->is_from_hub = true;
        if (!h->commit[0] && is_commit(value)) memcpy(h->commit, value, sizeof h->commit);
    } else if (is_header(line, "X-Linked-Etag:")) {
        h->is_linked = true;
        snprintf(h->label, sizeof h->label, "%.127s", value);
    } else if (is_header(line, "ETag:") && h->status / 100 == 2 && !h->label[0]) {
        snprintf(h->label, sizeof h->label, "%.127s", value);
    } else if (is_header(line, "X-Linked-Size:")) {
        h->size = strtoll(value, NULL, 10);
    } else if (is_header(line, "Content-Length:")) {
        h->length = strtoll(value, NULL, 10);
    } else if (is_header(line, "Content-Range:") && h->status == 206) {
        h->first = number_after_space(value);
    } else if (is_header(line, "Content-Type:")) {
        h->is_html = is_header(value, "text/html");
    } else if (is_header(line, "Retry-After:")) {
        h->pause = strtod(value, NULL);  // its other form, a date, begins with a word and counts as 0
    } else if (is_header(line, "RateLimit:") && h->status == 429 && strstr(value, ";t=")) {
        h->pause = strtod(strstr(value, ";t=") + strlen(";t="), NULL);
    }
}

// The hub's label for a large file is its SHA-256. The storage's own ETag may have 64 digits too, and be
// another kind of hash.
static HubHeaders conclude_headers(HubHeaders h) {
    if (h.status == 200 && h.size < 0) h.size = h.length;

    const char *digits = h.label + strspn(h.label, "W/\"");
    if ((h.is_linked || h.is_from_hub) && strspn(digits, "0123456789abcdef") == SHA256_DIGITS)
        memcpy(h.sha256.hex, digits, SHA256_DIGITS);
    return h;
}

// Reads up to the body, a byte at a time so as to take none of that.
static HubHeaders read_headers(Curl *curl) {
    HubHeaders h = {.size = -1};
    char line[512];  // the tail of a longer line is of no interest
    size_t length = 0;

    for (size_t total = 0; total < MAX_HEADER_BYTES; total++) {
        char c;
        if (!curl_read(curl, &c, 1)) break;
        if (c != '\n') {
            if (c != '\r' && length + 1 < sizeof line) line[length++] = c;
            continue;
        }

        // A blank line ends a reply's headers. Another reply follows a prelude (1xx) or a redirect (3xx).
        if (length == 0 && h.status >= 200 && h.status / 100 != 3) return conclude_headers(h);
        line[length] = 0;
        note_header(&h, line);
        length = 0;
    }
    return (HubHeaders){.was_redirected = h.was_redirected || h.status / 100 == 3};
}

bool remote_get(Curl *curl, HubHeaders *h, const Download *d, const char *name, int64_t first) {
    if (!start_request(curl, d, name, first)) return false;
    *h = read_headers(curl);
    return true;
}

bool remote_is_page(const HubHeaders *h) { return h->status == 200 && h->is_html && !h->is_from_hub; }

bool remote_fail_with_status(const Download *d, const char *name, int status) {
    if (status != 401 && status != 403)
        return fail(d->error, "%s answered HTTP %d for %s of %s: try again later", remote_name().text, status,
                    name, d->model);
    return fail(d->error,
                "%s is no folder here, and %s refused it (HTTP %d): check the spelling; a gated or private "
                "model needs a token with access to it in HF_TOKEN%s",
                d->model, remote_name().text, status,
                withholds_token() ? ", which HF_HUB_DISABLE_IMPLICIT_TOKEN now keeps from being sent" : "");
}

bool remote_fail_with_page(const Download *d, const char *name) {
    return fail(d->error,
                "%s sent a web page in place of %s of %s: an error page, or one for signing in. Check "
                "HF_ENDPOINT, HF_TOKEN and any proxy",
                remote_name().text, name, d->model);
}

// ---- 3. Trying again --------------------------------------------------------

bool remote_is_busy(int status) { return status == 408 || status == 429 || (status >= 500 && status != 501); }

// Each pause is twice the one before, or as long as the server asks, up to five minutes.
bool remote_pause(int *failures, const Download *d, double asked_seconds) {
    const long retries = strtol(environment_or("PONDER_RETRIES", "5"), NULL, 10);
    if (d->is_impatient || *failures >= retries) return false;
    const double seconds = fmin(fmax(asked_seconds, ldexp(0.5, *failures)), 300);
    *failures += 1;

    // A message ends in advice for the user, which does not apply yet.
    const char *message = d->error->message;
    const char *advice = strstr(message, ": try again");
    if (!advice) advice = strstr(message, ": run again");
    fprintf(stderr, "  %.*s. Trying again in %g s\n",
            (int)(advice ? (size_t)(advice - message) : strlen(message)), message, seconds);

    struct timespec pause = {.tv_sec = (time_t)seconds, .tv_nsec = (long)(fmod(seconds, 1) * 1e9)};
    nanosleep(&pause, NULL);
    return true;
}

// ---- 4. Questions -----------------------------------------------------------

enum { MAX_LISTING_BYTES = 32 << 20 };

typedef struct {
    HubHeaders headers;
    Text *body;  // or NULL, if only the headers are wanted
    CurlEnd end;
} Answer;

static void read_body(Text *body, Curl *curl) {
    text_truncate(body, 0);
    while (body->length < MAX_LISTING_BYTES) {
        char bytes[1 << 16];
        size_t length = curl_read(curl, bytes, sizeof bytes);
        if (!length) break;
        text_add(body, bytes, length);
    }
}

static bool request(Answer *a, const Download *d, const char *name, int64_t first) {
    Curl curl;
    if (!remote_get(&curl, &a->headers, d, name, first)) return false;
    if (a->body && a->headers.status == 200) read_body(a->body, &curl);
    a->end = curl_finish(&curl);
    if (a->body && a->end.has_failed) a->headers.status = 0;
    return true;
}

// A storage's signed address may be good for GET alone, and some mirrors know no HEAD.
static bool may_have_refused_head(const HubHeaders *h) {
    if (h->status == 404 && !h->is_linked) return false;
    if (h->was_redirected) return h->status != 200;
    return h->status == 400 || h->status == 403 || h->status == 405 || h->status == 501;
}

// Asks until the status is 200 or 404, or there is no hope of either.
static bool ask(Answer *a, const Download *d, const char *name) {
    const HubHeaders *h = &a->headers;
    for (int failures = 0;;) {
        if (!request(a, d, name, a->body ? 0 : HEADERS_ONLY)) return false;
        if (!a->body && may_have_refused_head(h) && !request(a, d, name, 0)) return false;
        if (h->status == 200 || (h->status == 404 && !h->is_linked)) return true;

        if (h->status) {
            remote_fail_with_status(d, name ? name : "the list of files", h->status);
        } else {
            error_set(d->error, "cannot get %s from %s: %s", d->model, remote_name().text,
                      a->end.why.message);
        }
        const bool may_pass = h->status ? remote_is_busy(h->status) : !a->end.is_unreachable;
        if (!may_pass || !remote_pause(&failures, d, h->pause)) return false;
    }
}

// The hub answers {"sha": COMMIT, "siblings": [{"rfilename": NAME}, ...], ...}.
bool remote_list(FileNames *names, char commit[COMMIT_LENGTH + 1], const Download *d) {
    Text body = {0};
    Answer a = {.body = &body};
    bool ok = ask(&a, d, NULL);
    cJSON *about = json_parse(text_slice(&body).data, body.length, &(Error){0});
    text_free(&body);

    const cJSON *files = json_get(about, "siblings");
    if (ok && a.headers.status == 404)
        ok = fail(d->error, "%s is no folder here, and %s has no such model (HTTP 404)", d->model,
                  remote_name().text);
    if (ok && remote_is_page(&a.headers) && !about) ok = remote_fail_with_page(d, "the list of files");
    if (ok && !cJSON_IsArray(files))
        ok = fail(d->error, "%s sent no whole list of the files of %s: try again", remote_name().text,
                  d->model);

    const cJSON *file;
    cJSON_ArrayForEach (file, files) PUSH(names, copy_string(json_string(file, "rfilename", "")));
    if (is_commit(json_string(about, "sha", "")))
        memcpy(commit, json_string(about, "sha", ""), COMMIT_LENGTH + 1);
    cJSON_Delete(about);
    return ok;
}

static bool is_alike(const HubHeaders *a, const HubHeaders *b) {
    return a->status == b->status && a->size == b->size && a->is_html == b->is_html;
}

// A server that sends some page for every missing file sends it for a made-up name too. One that is out of
// order sends it even for config.json.
static bool is_reply_to_any_missing_file(const Download *d, const char *name, const HubHeaders *h) {
    Path made_up = disk_path("%s", name);  // of the same length, since the page may quote it
    made_up.text[base_name(name) - name] = '0';

    Answer a = {0};
    if (!ask(&a, d, made_up.text) || !is_alike(&a.headers, h)) return false;
    return ask(&a, d, CONFIG_FILE) && !is_alike(&a.headers, h);
}

bool remote_lacks(const Download *d, const char *name, const HubHeaders *h) {
    Download quiet = *d;
    quiet.error = &(Error){0};
    quiet.is_impatient = true;

    // The list of files settles it, where there is one.
    FileNames names = {0};
    const bool is_listed = remote_list(&names, (char[COMMIT_LENGTH + 1]){0}, &quiet);
    const bool is_in_list = file_names_have(&names, name);
    file_names_free(&names);
    if (is_listed) return !is_in_list;

    if (!is_reply_to_any_missing_file(&quiet, name, h)) return false;
    fprintf(stderr, "  %s is taken not to exist: the server sends the same for a made-up name\n", name);
    return true;
}

bool remote_ask(HubHeaders *h, const Download *d, const char *name) {
    Answer a = {0};
    if (!ask(&a, d, name)) return false;
    *h = a.headers;
    if (!remote_is_page(h)) return true;

    if (!remote_lacks(d, name, h)) return remote_fail_with_page(d, name);
    *h = (HubHeaders){.status = 404};
    return true;
}

bool remote_has(bool *exists, const Download *d, const char *name) {
    HubHeaders h;
    if (!remote_ask(&h, d, name)) return false;
    *exists = h.status == 200;
    return true;
}
