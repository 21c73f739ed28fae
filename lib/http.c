/* http.c: parsing HTTP/1.1 requests.
 *
 * The parser is strict wherever a proxy in front of it might read the same bytes otherwise.
 *
 *   1. The head   a first line, then headers, then an empty line
 *   2. The body   of a stated length, or in chunks
 *   3. Who asks   keys and origins
 *   4. Replies    a few things to spell */
#include "http.h"

#include <stdlib.h>
#include <strings.h>

#include "account.h"

static bool malformed(HttpRequest *r, int status, const char *reason) {
    r->status = status;
    return fail(&r->error, "%s", reason);
}

// Moves `n` of the unread bytes to the end of `out`.
static void take_bytes(Text *out, HttpSource *source, size_t n) {
    text_add(out, source->unread.data, n);
    source->unread.data += n;
    source->unread.length -= n;
}

// ---- 1. The head ------------------------------------------------------------

static const char *const header_names[N_HTTP_HEADERS] = {
    [HTTP_HOST] = "host",
    [HTTP_ORIGIN] = "origin",
    [HTTP_AUTHORIZATION] = "authorization",
    [HTTP_API_KEY] = "x-api-key",
    [HTTP_CONTENT_LENGTH] = "content-length",
    [HTTP_TRANSFER_ENCODING] = "transfer-encoding",
    [HTTP_CONTENT_ENCODING] = "content-encoding",
    [HTTP_CONNECTION] = "connection",
    [HTTP_EXPECT] = "expect",
    [HTTP_REQUESTED_HEADERS] = "access-control-request-headers",
};

// Reads a line into r->line, without its ending. That is CR LF, but a bare LF will do.
static bool read_line(HttpRequest *r, HttpSource *source) {
    Text *line = &r->line;
    text_truncate(line, 0);
    const char *newline = NULL;
    while (!newline) {
        if (!source->receive(source->owner)) return false;
        Slice unread = source->unread;
        newline = memchr(unread.data, '\n', unread.length);
        size_t n = newline ? (size_t)(newline - unread.data) + 1 : unread.length;
        if (n > r->head_left) {
            r->status = 431;
            return fail(&r->error, "the headers are over %d bytes", HTTP_MAX_HEAD);
        }
        take_bytes(line, source, n);
        r->head_left -= n;
    }

    bool has_return = line->length > 1 && line->data[line->length - 2] == '\r';
    text_truncate(line, line->length - (has_return ? 2 : 1));

    // With no NUL in it, the line is a C string from here on.
    for (size_t i = 0; i < line->length; i++)
        if ((uint8_t)line->data[i] < ' ' && line->data[i] != '\t')
            return malformed(r, 400, "this is not HTTP: a line holds a control character");
    return true;
}

// Cuts a target such as http://host/v1/models/?limit=5 down to /v1/models.
static const char *path_of(char *target) {
    char *after_host = starts_with(target, "http://") ? strchr(target + strlen("http://"), '/') : NULL;
    char *path = after_host ? after_host : target;
    size_t length = strcspn(path, "?#");
    if (length > 1 && path[length - 1] == '/') length--;
    path[length] = 0;
    return path;
}

static bool read_first_line(HttpRequest *r, HttpSource *source) {
    do {  // a client may leave empty lines between its requests
        if (!read_line(r, source)) return false;
    } while (!r->line.length);
    text_put(&r->first_line, r->line.data);

    char *rest;
    const char *method = strtok_r(r->first_line.data, " ", &rest);
    char *target = strtok_r(NULL, " ", &rest);
    const char *version = strtok_r(NULL, "", &rest);
    if (!version || (strcmp(version, "HTTP/1.1") && strcmp(version, "HTTP/1.0")))
        return malformed(r, 400, "the request must begin METHOD PATH HTTP/1.1");

    r->method = method;
    r->path = path_of(target);
    r->is_http_1_1 = !strcmp(version, "HTTP/1.1");
    return true;
}

// A repeated header is joined with commas. So two lengths, which a proxy might read otherwise, are no number.
static void keep_header(HttpRequest *r, const char *name, const char *value) {
    for (int i = 0; i < N_HTTP_HEADERS; i++) {
        if (strcasecmp(name, header_names[i])) continue;
        if (r->headers[i].length) text_put(&r->headers[i], ", ");
        text_put(&r->headers[i], value);
    }
}

// Reads lines of NAME: VALUE, up to an empty one.
static bool read_headers(HttpRequest *r, HttpSource *source, bool keep) {
    Text *line = &r->line;
    while (read_line(r, source)) {
        if (!line->length) return true;
        size_t colon = strcspn(line->data, ": \t");
        if (!colon || line->data[colon] != ':') return malformed(r, 400, "a header must be NAME: VALUE");

        // The white space around a value is no part of it.
        while (strchr(" \t", line->data[line->length - 1])) text_truncate(line, line->length - 1);
        const char *value = line->data + colon + 1;
        value += strspn(value, " \t");

        line->data[colon] = 0;
        if (keep) keep_header(r, line->data, value);
    }
    return false;
}

bool http_read_head(HttpRequest *r, HttpSource *source) {
    *r = (HttpRequest){.method = "", .path = "", .head_left = HTTP_MAX_HEAD};
    if (!read_first_line(r, source)) return false;
    return read_headers(r, source, true);
}

const char *http_header(const HttpRequest *r, HttpHeader which) {
    return text_slice(&r->headers[which]).data;
}

bool http_expects_continue(const HttpRequest *r) {
    return r->is_http_1_1 && !strcasecmp(http_header(r, HTTP_EXPECT), "100-continue");
}

// HTTP/1.1 keeps a connection open unless it is told not to, and 1.0 only if it is told to.
bool http_keeps_alive(const HttpRequest *r) {
    const char *wish = http_header(r, HTTP_CONNECTION);
    if (r->is_http_1_1) return !strcasestr(wish, "close");
    return strcasestr(wish, "keep-alive") != NULL;
}

// ---- 2. The body ------------------------------------------------------------

static size_t content_length(const HttpRequest *r) {  // 0 if there is none
    return strtoull(http_header(r, HTTP_CONTENT_LENGTH), NULL, 10);
}

static bool check_room(HttpRequest *r, size_t more) {
    if (more <= HTTP_MAX_BODY - r->body.length) return true;
    r->status = 413;
    return fail(&r->error, "the body is over %d MiB", HTTP_MAX_BODY >> 20);
}

bool http_check_body(HttpRequest *r) {
    const char *length = http_header(r, HTTP_CONTENT_LENGTH);
    const char *transfer = http_header(r, HTTP_TRANSFER_ENCODING);
    const char *encoding = http_header(r, HTTP_CONTENT_ENCODING);
    if (length[strspn(length, "0123456789")]) return malformed(r, 400, "Content-Length must be one number");
    if (*transfer && (strcasecmp(transfer, "chunked") || *length))
        return malformed(r, 400, "Transfer-Encoding must be chunked, with no Content-Length");
    if (*encoding && strcasecmp(encoding, "identity"))
        return malformed(r, 415, "a compressed body is not supported");
    if (!check_room(r, content_length(r))) return false;

    // The text and what is made of it will be in memory together.
    expect_memory(2 * content_length(r));
    return true;
}

static bool read_body_bytes(HttpRequest *r, HttpSource *source, size_t count) {
    while (count) {
        if (!source->receive(source->owner)) return false;
        size_t n = MIN(count, source->unread.length);
        take_bytes(&r->body, source, n);
        count -= n;
        if (!source->count_body(source->owner, n)) return false;
    }
    return true;
}

// Each chunk is a line with its size in hexadecimal, that many bytes, and a line's ending. The last has the
// size 0, and more headers may follow it.
static bool read_chunks(HttpRequest *r, HttpSource *source) {
    for (;;) {
        r->head_left = HTTP_MAX_HEAD;
        if (!read_line(r, source)) return false;
        size_t digits = strspn(r->line.data, "0123456789abcdefABCDEF");
        char after = r->line.data[digits];
        if (!digits || (after && !strchr("; \t", after)))
            return malformed(r, 400, "a chunk must begin with its size");

        size_t size = strtoull(r->line.data, NULL, 16);
        if (!size) return read_headers(r, source, false);
        if (!check_room(r, size)) return false;
        if (!read_body_bytes(r, source, size)) return false;

        if (!read_line(r, source)) return false;
        if (r->line.length) return malformed(r, 400, "a chunk is longer than its size");
    }
}

bool http_read_body(HttpRequest *r, HttpSource *source) {
    if (r->headers[HTTP_TRANSFER_ENCODING].length) return read_chunks(r, source);
    return read_body_bytes(r, source, content_length(r));
}

void http_request_free(HttpRequest *r) {
    for (int i = 0; i < N_HTTP_HEADERS; i++) text_free(&r->headers[i]);
    text_free(&r->body);
    text_free(&r->line);
    text_free(&r->first_line);
}

// ---- 3. Who asks ------------------------------------------------------------

// Takes as long for a near miss as for a far one, so that timing it tells nothing about the key.
static bool is_key(const char *given, const char *key) {
    size_t length = strlen(given);
    size_t difference = length ^ strlen(key);
    for (size_t i = 0; key[i]; i++) difference |= (uint8_t)(key[i] ^ given[MIN(i, length)]);
    return !difference;
}

// OpenAI's clients send "Authorization: Bearer KEY", and Anthropic's "x-api-key: KEY".
bool http_has_key(const HttpRequest *r, const char *key) {
    const char *authorization = http_header(r, HTTP_AUTHORIZATION);
    const char *bearer = strncasecmp(authorization, "Bearer ", 7) ? "" : authorization + 7;
    return is_key(bearer, key) || is_key(http_header(r, HTTP_API_KEY), key);
}

static bool is_address_or_localhost(const char *host) {
    Slice name = {host, strcspn(host, ":")};  // less its port
    return host[0] == '[' || strspn(host, "0123456789.") == name.length || slice_is(name, "localhost");
}

bool http_is_same_origin(const HttpRequest *r, bool trusts_names) {
    const char *site = strstr(http_header(r, HTTP_ORIGIN), "://");
    if (!site) return false;
    site += strlen("://");
    if (strcasecmp(site, http_header(r, HTTP_HOST))) return false;
    return trusts_names || is_address_or_localhost(site);
}

// ---- 4. Replies -------------------------------------------------------------

static const char *status_text(int status) {
    switch (status) {
    case 200: return "OK";
    case 401: return "Unauthorized";
    case 403: return "Forbidden";
    case 404: return "Not Found";
    case 405: return "Method Not Allowed";
    case 408: return "Request Timeout";
    case 413: return "Content Too Large";
    case 415: return "Unsupported Media Type";
    case 431: return "Request Header Fields Too Large";
    case 500: return "Internal Server Error";
    case 503: return "Service Unavailable";
    default: return "Bad Request";
    }
}

void http_begin_reply(Text *head, int status, const char *content_type, bool keep_alive) {
    text_printf(head, "HTTP/1.1 %d %s\r\nContent-Type: %s\r\nConnection: %s\r\n", status, status_text(status),
                content_type, keep_alive ? "keep-alive" : "close");
    // A browser must not store the reply, guess at its type, or show it inside another site's page.
    text_put(head, "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\nX-Frame-Options: DENY\r\n");

    // Some refusals say what would work.
    if (status == 401) text_put(head, "WWW-Authenticate: Bearer\r\n");
    if (status == 503) text_put(head, "Retry-After: 1\r\n");
}

void http_allow_origin(Text *head, const HttpRequest *r) {
    text_printf(head, "Access-Control-Allow-Origin: %s\r\n", http_header(r, HTTP_ORIGIN));
    text_put(head, "Vary: Origin\r\nAccess-Control-Allow-Methods: GET, POST\r\n");
    text_printf(head, "Access-Control-Allow-Headers: %s\r\n", http_header(r, HTTP_REQUESTED_HEADERS));
}

void http_put_chunk(Text *out, Slice bytes) {
    // The size in hexadecimal. printf would be slow, for something that a stream does at every write.
    for (int shift = 28; shift >= 0; shift -= 4)
        if (bytes.length >> shift) text_put_char(out, "0123456789abcdef"[bytes.length >> shift & 15]);
    text_put(out, "\r\n");
    text_add(out, bytes.data, bytes.length);
    text_put(out, "\r\n");
}
