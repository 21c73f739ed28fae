/* request.c: a request in any format, through its handler and a real engine.
 *
 * An input's first line is a digit for the route, and then perhaps a letter for another chat template. With
 * one of those the request is mended and rendered, but not run. The rest is the body. */
#include "load/disk.h"
#include "service.h"

static const struct {
    const char *path;
    Handler *handler;
    ErrorWriter *write_error;
} routes[] = {
    {"/v1/chat/completions", serve_chat_completion, write_openai_error},
    {"/v1/completions", serve_completion, write_openai_error},
    {"/v1/responses", serve_responses, write_responses_error},
    {"/v1/messages", serve_messages, write_anthropic_error},
    {"/v1/messages/count_tokens", serve_count_tokens, write_anthropic_error},
    {"/tokenize", serve_tokenize, write_openai_error},
    {"/detokenize", serve_detokenize, write_openai_error},
};

static const Chat *chat_of(uint8_t letter) {
    static FileNames names;
    static Chat *chats[256];
    if (!names.count) names = disk_list(SEEDS "/templates");

    int number = letter % names.count;
    Path path = disk_path(SEEDS "/templates/%d.jinja", number);
    if (!chats[number])
        chats[number] = chat_open(engine_checkpoint(tiny_service()->engine), path.text, NULL, &(Error){0});
    EXPECT(chats[number]);
    return chats[number];
}

// ---- The client ----

static Text heard;
static _Atomic int patience;  // in steps. A request may ask for a thousand long replies

static bool take_events(Exchange *x, bool may_wait) {
    (void)may_wait;
    text_add(&heard, x->out.data, x->out.length);
    text_truncate(&x->out, 0);
    return true;
}

static bool has_left(void *exchange) {
    (void)exchange;
    patience--;
    return patience < 0;
}

static void check_events(Slice events) {
    while (events.length) {
        Slice value = take_until(&events, "\n");
        Slice field = take_until(&value, ": ");
        if (slice_is(field, "data")) {
            EXPECT(is_json(value) || slice_is(value, "[DONE]"));
        } else {
            EXPECT(!field.length || slice_is(field, "event"));
        }
    }
}

// A client's mistake is never a 500, and a reply is always JSON.
static void check_reply(Exchange *x, ErrorWriter *write_error) {
    EXPECT(x->problem.status != 500);
    bool is_stream = x->problem.status ? heard.length > 0 : x->streaming;
    if (x->problem.status) {
        EXPECT(*x->problem.error.message);
        text_truncate(&x->out, 0);
        write_error(x, is_stream);
    }

    take_events(x, true);
    if (is_stream) {
        check_events(text_slice(&heard));
    } else if (!x->abandoned) {
        EXPECT(is_json(text_slice(&heard)));
    }
}

// As in the server, a handler works within an account, which the engine's thread shares.
typedef struct {
    Handler *handler;
    Exchange *x;
} HandlerCall;

static void call_handler(void *context) {
    const HandlerCall *call = context;
    call->handler(call->x);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice input = {(const char *)data, size};
    Slice line = take_until(&input, "\n");
    if (!line.length) return 0;
    size_t route = (uint8_t)(data[0] - '0') % COUNT(routes);

    Service service = *tiny_service();
    if (line.length > 1) service.chat = (Chat *)chat_of(data[1]);
    Path path = disk_path("%s%s", routes[route].path, line.length > 1 ? "/render" : "");

    Exchange x = {.service = &service, .path = path.text, .flush = take_events, .left = has_left};
    x.body = json_parse(input.data, input.length, &(Error){0});
    if (cJSON_IsObject(x.body)) {
        patience = 64;
        text_truncate(&heard, 0);
        EXPECT(attempt_alone(call_handler, &(HandlerCall){routes[route].handler, &x}, &(Error){0}));
        check_reply(&x, routes[route].write_error);
    }
    cJSON_Delete(x.body);
    text_free(&x.out);
    return 0;
}
