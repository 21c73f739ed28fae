/* http.c: any bytes as HTTP requests. What is read must not depend on how they are cut into packets. */
#include "lib/http.h"
#include "fuzz.h"

typedef struct {
    HttpSource source;
    Slice rest;
    size_t packet_size;
} Client;

static bool receive(void *owner) {
    Client *c = owner;
    if (c->source.unread.length) return true;
    size_t length = MIN(c->rest.length, c->packet_size);
    c->source.unread = (Slice){c->rest.data, length};
    c->rest = (Slice){c->rest.data + length, c->rest.length - length};
    return length > 0;
}

static bool count_body(void *owner, size_t bytes) {
    (void)owner;
    (void)bytes;
    return true;
}

static void describe(Text *out, const HttpRequest *r) {
    text_printf(out, "%s %s %d %d %d %d %d\n", r->method, r->path, http_expects_continue(r),
                http_keeps_alive(r), http_has_key(r, "a"), http_is_same_origin(r, false),
                http_is_same_origin(r, true));
    for (HttpHeader which = 0; which < N_HTTP_HEADERS; which++) {
        // Some are sent back, and must not begin a line of their own there.
        EXPECT(!strpbrk(http_header(r, which), "\r\n"));
        text_put(out, http_header(r, which));
    }
    http_allow_origin(out, r);
    text_add(out, r->body.data, r->body.length);
}

static Text read_requests(Slice input, size_t packet_size) {
    Client c = {.rest = input, .packet_size = packet_size};
    c.source = (HttpSource){.receive = receive, .count_body = count_body, .owner = &c};

    Text log = {0};
    for (bool is_whole = true; is_whole;) {
        HttpRequest r;
        is_whole = http_read_head(&r, &c.source) && http_check_body(&r) && http_read_body(&r, &c.source);
        if (is_whole) describe(&log, &r);
        EXPECT(!r.status || *r.error.message);
        text_put_int(&log, r.status);
        http_request_free(&r);
    }
    return log;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice input = {(const char *)data, size};
    Text at_once = read_requests(input, size);
    Text in_bits = read_requests(input, 1 + size % 3);
    EXPECT(same_bytes(text_slice(&at_once), text_slice(&in_bits)));
    text_free(&at_once);
    text_free(&in_bits);
    return 0;
}
