/* reply.c: fuzzes stream.c, and the reader of tool calls below it, with whatever a model may write. The first
 * byte holds the rules. Each other byte is a token: itself, or from 0xf0 on a tag. A second byte from 0xe0 to
 * 0xef chooses a row of the table of syntaxes. */
#include "service.h"

// The arguments of every call are a JSON object. Those of a long one may be left unfinished.
static void check_arguments(const Text *arguments, Finish finish) {
    cJSON *json = json_parse(text_slice(arguments).data, arguments->length, &(Error){0});
    bool may_be_unfinished = arguments->length > HELD_ARGUMENT_BYTES && finish != FINISH_TOOL_CALLS;
    EXPECT(cJSON_IsObject(json) || may_be_unfinished);
    cJSON_Delete(json);
}

static void check_calls(const Events *events) {
    Finish finish = events->list.items[events->list.count - 1].finish;
    Text arguments = {0};
    for (int i = events->list.count - 1; i >= 0; i--) {
        if (events->list.items[i].kind != EVENT_CALL) continue;
        arguments.length = 0;
        for (const Event *e = &events->list.items[i + 1]; e->kind != EVENT_CALL && e->kind != EVENT_FINISH;
             e++)
            if (e->kind == EVENT_ARGUMENTS) text_add(&arguments, e->text.data, e->text.length);
        check_arguments(&arguments, finish);
    }
    text_free(&arguments);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static Tokenizer *t;
    static cJSON *tools;
    if (!tools) {
        tools = cJSON_Parse(
            "[{\"function\":{\"name\":\"f\",\"parameters\":{\"properties\":{\"s\":{\"type\":\"string\"},"
            "\"n\":{\"type\":[\"integer\",\"array\"]},\"u\":{\"type\":[\"string\",\"object\"]}}}}}]");
        t = tokenizer_open(write_tiny_model().text, &(Error){0});
    }
    if (size < 2) return 0;

    const Syntax *row = &syntaxes[data[1] >> 4 == 0xe ? (data[1] & 15) % N_SYNTAXES : JSON_IN_TAGS];
    Markers m = markers_of(row, t, INT32_MAX);
    markers_add_eos(&m, tokenizer_find(t, slice_of("<|im_end|>")));
    const int *ids = m.ids;
    int opener = syntax_has_headers(row) ? ids[START_MARKER] : ids[LIST_OPENING_MARKER];
    int closer = syntax_has_headers(row) ? ids[CHANNEL_MARKER] : ids[LIST_CLOSING_MARKER];
    const int tags[16] = {opener,
                          closer,
                          ids[QUOTE_MARKER],
                          ids[LAST_MARKER],
                          ids[INNER_MARKER],
                          ids[INNER_MARKER + 1],
                          ids[INNER_MARKER + 2],
                          ids[INNER_MARKER + 3],
                          ids[OPENING_MARKER],
                          ids[CLOSING_MARKER],
                          m.think_open,
                          m.think_close,
                          m.eos[0],
                          383,
                          0xfe,
                          0xff};
    Rules rules = {.max_tokens = (int)size - 1,
                   .thinking_budget = -1,
                   .stops = &(Slice){"a\"a", 3},
                   .n_stops = data[0] & 1,
                   .tools = tools,
                   .bare_calls = data[0] & 2 && !row->calls.is_reserved,
                   .single_call = data[0] & 4,
                   .exact_calls = data[0] & 8,
                   .separate_reasoning = data[0] & 16,
                   .include_stop = data[0] & 32,
                   .keep_special = data[0] & 64};
    Stream *s = stream_open(&m, &rules, &(Tokens){0}, 0);
    Events events = {0};
    for (size_t i = 1; i < size && (i == 1 || events.list.items[events.list.count - 1].kind != EVENT_FINISH);
         i++) {
        int tag = data[i] >= 0xf0 ? tags[data[i] - 0xf0] : -1;
        stream_push(&events, s, tag >= 0 ? tag : data[i]);
    }
    events_link(&events);
    bool called = false;
    for (int i = 0; i < events.list.count; i++) {  // whole characters; no arguments before a call; one finish
        const Event *e = &events.list.items[i];
        called |= e->kind == EVENT_CALL;
        EXPECT(is_utf8(e->text));
        EXPECT(e->kind != EVENT_ARGUMENTS || called);
        EXPECT((e->kind == EVENT_FINISH) == (i == events.list.count - 1));
    }
    check_calls(&events);
    stream_close(s);
    events_free(&events);
    return 0;
}
