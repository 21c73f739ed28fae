/* reply.c: fuzzes stream.c, and the reader of tool calls below it, with whatever a model may write. The first
 * byte holds the rules. Each other byte is a token: itself, or from 0xf8 on a tag. */
#include <stdlib.h>

#include "core.h"
#include "lib/json.h"

// The arguments of every call are a JSON object. Those of a long one may be left unfinished.
static void check_arguments(const Text *arguments, Finish finish) {
    cJSON *json = json_parse(text_slice(arguments).data, arguments->length, &(Error){0});
    bool may_be_unfinished = arguments->length > HELD_ARGUMENT_BYTES && finish != FINISH_TOOL_CALLS;
    if (!cJSON_IsObject(json) && !may_be_unfinished) abort();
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
    static Markers m;
    static cJSON *tools;
    if (!tools) {
        tools = cJSON_Parse(
            "[{\"function\":{\"name\":\"f\",\"parameters\":{\"properties\":{\"s\":{\"type\":\"string\"},"
            "\"n\":{\"type\":[\"integer\",\"array\"]},\"u\":{\"type\":[\"string\",\"object\"]}}}}}]");
        m = markers_find(tokenizer_open("build/fixtures/mimic", &(Error){""}));
        m.eos[m.n_eos++] = tokenizer_find(m.tokenizer, slice_of("<|im_end|>"));
    }
    if (size < 2) return 0;
    const int tags[8] = {
        m.ids[OPENING_MARKER], m.ids[CLOSING_MARKER], m.think_open, m.think_close, m.eos[0], 383, 0xfe, 0xff};
    Rules rules = {.max_tokens = (int)size - 1,
                   .thinking_budget = -1,
                   .stops = &(Slice){"a\"a", 3},
                   .n_stops = data[0] & 1,
                   .tools = tools,
                   .bare_calls = data[0] & 2,
                   .single_call = data[0] & 4,
                   .exact_calls = data[0] & 8,
                   .separate_reasoning = data[0] & 16,
                   .include_stop = data[0] & 32,
                   .keep_special = data[0] & 64};
    Stream *s = stream_open(&m, &rules, &(Tokens){0}, 0);
    Events events = {0};
    for (size_t i = 1; i < size && (i == 1 || events.list.items[events.list.count - 1].kind != EVENT_FINISH);
         i++)
        stream_push(&events, s, data[i] >= 0xf8 ? tags[data[i] - 0xf8] : data[i]);
    events_link(&events);
    bool called = false;
    for (int i = 0; i < events.list.count; i++) {  // whole characters; no arguments before a call; one finish
        const Event *e = &events.list.items[i];
        called |= e->kind == EVENT_CALL;
        if (utf8_valid_prefix(e->text.data, e->text.length) < e->text.length ||
            (e->kind == EVENT_ARGUMENTS && !called) ||
            (e->kind == EVENT_FINISH) != (i == events.list.count - 1))
            abort();
    }
    check_calls(&events);
    stream_close(s);
    events_free(&events);
    return 0;
}
