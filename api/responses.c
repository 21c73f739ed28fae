/* responses.c: OpenAI's Responses format, /v1/responses, which Codex speaks. This file writes the reply,
 * and responses_request.c reads the request.
 *
 * Its word for a block is an item: a thought, a message, a call or a call's output. Each item of the reply is
 * built by the same code whether or not the events that tell of it are sent, and a stream's last event holds
 * the whole reply. So the two cannot disagree.
 *
 *   1. Items      how a thought, a text and a call are spelt
 *   2. The response around them
 *   3. The route, and errors */
#include "api/api.h"
#include "api/blocks.h"
#include "api/writing.h"

typedef struct {  // the words for one kind of item
    const char *type, *id_prefix;
    const char *part_type;                 // of the one part that holds its text; NULL for a call
    const char *delta_event, *done_event;  // that carry its text
    const char *member;                    // the name of that text
} ItemSpelling;

typedef struct {
    Relay relay;
    BlockWriter blocks;
    Text *out;
    Toolbox toolbox;
    bool seals_thoughts;  // the client wants them in encrypted_content too
    Text settings;        // as JSON: the members of the request that a response repeats
    Text output;          // as JSON: the finished items

    // The item in progress.
    const ItemSpelling *item;  // NULL between items
    char id[ID_SIZE];
    const Tool *tool;  // of a call. NULL if the model invented it, as the client will tell it
} ResponseWriter;

// ---- 1. Items ---------------------------------------------------------------
// A stream tells of an item in layers. A call has no part, and so lacks the middle layer.
//
//   output_item.added   content_part.added   TEXT.delta ... TEXT.done   content_part.done   output_item.done

static const ItemSpelling reasoning_item = {
    .type = "reasoning",
    .id_prefix = "rs_",
    .part_type = "reasoning_text",
    .delta_event = "response.reasoning_text.delta",
    .done_event = "response.reasoning_text.done",
    .member = "text",
};
static const ItemSpelling message_item = {
    .type = "message",
    .id_prefix = "msg_",
    .part_type = "output_text",
    .delta_event = "response.output_text.delta",
    .done_event = "response.output_text.done",
    .member = "text",
};
static const ItemSpelling function_call_item = {
    .type = "function_call",
    .id_prefix = "fc_",
    .delta_event = "response.function_call_arguments.delta",
    .done_event = "response.function_call_arguments.done",
    .member = "arguments",
};
static const ItemSpelling custom_call_item = {
    .type = "custom_tool_call",
    .id_prefix = "ctc_",
    .delta_event = "response.custom_tool_call_input.delta",
    .done_event = "response.custom_tool_call_input.done",
    .member = "input",
};

// A stock tool's call has a type of its own, and an object for its arguments. It is sent once that is whole.
static const ItemSpelling stock_call_item = {.id_prefix = "tc_"};

static bool is_stream(const ResponseWriter *w) { return w->relay.ask.report.stream; }
static bool is_call(const ResponseWriter *w) { return w->blocks.kind == CALL_BLOCK; }

static void put_part(Text *out, const char *name, const ResponseWriter *w) {
    begin_object(out, name);
    put_string(out, "type", w->item->part_type);
    if (w->item == &message_item) {
        put_json(out, "annotations", "[]");
        put_json(out, "logprobs", "[]");
    }
    put_slice(out, "text", text_slice(&w->blocks.text));
    end_object(out);
}

static void put_call_members(Text *out, const ResponseWriter *w) {
    put_id(out, "call_id", "call_", w->id);
    if (w->item == &stock_call_item) {
        put_json(out, w->tool->stock->member, w->blocks.text.data);
        if (!strcmp(w->tool->name, "tool_search")) put_string(out, "execution", "client");
        return;
    }

    put_slice(out, "name", w->tool ? slice_of(w->tool->name) : text_slice(&w->blocks.name));
    if (w->tool && *w->tool->space) put_string(out, "namespace", w->tool->space);
    put_slice(out, w->item->member, text_slice(&w->blocks.text));
}

static void put_sealed_thought(Text *out, Slice thought) {
    put_name(out, "encrypted_content");
    text_put_char(out, '"');
    seal_thought(out, thought);
    text_put_char(out, '"');
}

static void put_text_members(Text *out, const ResponseWriter *w) {
    if (w->item == &message_item) {
        put_string(out, "role", "assistant");
    } else {
        put_json(out, "summary", "[]");
        if (w->seals_thoughts && w->blocks.text.length) put_sealed_thought(out, text_slice(&w->blocks.text));
    }
    begin_list(out, "content");
    if (w->blocks.text.length) put_part(out, ITEM, w);
    end_list(out);
}

// The item in progress, with all the text that it has so far.
static void put_item(Text *out, const char *name, const ResponseWriter *w, const char *status) {
    begin_object(out, name);
    put_string(out, "type", w->item == &stock_call_item ? w->tool->stock->call_type : w->item->type);
    put_id(out, "id", w->item->id_prefix, w->id);
    put_string(out, "status", status);
    if (w->item->part_type) {
        put_text_members(out, w);
    } else {
        put_call_members(out, w);
    }
    end_object(out);
}

static void begin_numbered_event(ResponseWriter *w, const char *type) {
    begin_event(w->out, type);
    put_int(w->out, "sequence_number", w->relay.x->n_events);
    w->relay.x->n_events++;
}

// An event about an item says which.
static void begin_item_event(ResponseWriter *w, const char *type) {
    begin_numbered_event(w, type);
    put_int(w->out, "output_index", w->blocks.index);
    put_id(w->out, "item_id", w->item->id_prefix, w->id);
    if (!is_call(w)) put_int(w->out, "content_index", 0);
}

// Each of these three sends one event, if the reply is a stream.
static void send_item(ResponseWriter *w, const char *event, const char *status) {
    if (!is_stream(w)) return;
    begin_item_event(w, event);
    put_item(w->out, "item", w, status);
    end_event(w->out);
}

static void send_part(ResponseWriter *w, const char *event) {
    if (!is_stream(w)) return;
    begin_item_event(w, event);
    put_part(w->out, "part", w);
    end_event(w->out);
}

static void send_text(ResponseWriter *w, const char *event, const char *member, Slice text) {
    if (!is_stream(w)) return;
    begin_item_event(w, event);
    if (w->item == &message_item) put_json(w->out, "logprobs", "[]");
    put_slice(w->out, member, text);
    end_event(w->out);
}

static const ItemSpelling *spelling_of_call(const Tool *tool) {
    if (tool && tool->stock) return &stock_call_item;
    return tool && tool->is_custom ? &custom_call_item : &function_call_item;
}

static void on_begin(void *writer) {
    ResponseWriter *w = writer;
    random_id(w->id);
    if (is_call(w)) {
        w->tool = toolbox_find(&w->toolbox, text_slice(&w->blocks.name));
        w->item = spelling_of_call(w->tool);
    } else {
        w->item = w->blocks.kind == THOUGHT_BLOCK ? &reasoning_item : &message_item;
    }

    if (w->item == &stock_call_item) return;
    send_item(w, "response.output_item.added", "in_progress");
    if (!is_call(w)) send_part(w, "response.content_part.added");
}

// A custom tool's input is not known until its call ends. Until then its deltas are empty, as a sign of life.
static void on_delta(void *writer, Slice text) {
    ResponseWriter *w = writer;
    if (w->item == &stock_call_item) return;
    send_text(w, w->item->delta_event, "delta", w->item == &custom_call_item ? slice_of("") : text);
}

// Returns whether a call's arguments are whole. A custom tool's are replaced by the input that they hold.
static bool end_arguments(ResponseWriter *w) {
    Text *text = &w->blocks.text;
    cJSON *arguments = json_parse(text_slice(text).data, text->length, &(Error){0});
    bool is_whole = cJSON_IsObject(arguments);

    if (w->item == &custom_call_item) {
        const char *input = json_string(arguments, "input", NULL);
        is_whole = input != NULL;
        text_truncate(text, 0);
        if (input) json_bytes(text, input);
        send_text(w, w->item->delta_event, "delta", text_slice(text));
    }
    cJSON_Delete(arguments);
    return is_whole;
}

// Returns whether the call is whole. A broken one has no object to send, and goes as a function's would.
static bool end_stock_call(ResponseWriter *w) {
    bool is_whole = !w->blocks.is_cut && end_arguments(w);
    if (is_whole) {
        cJSON *arguments = json_parse(w->blocks.text.data, w->blocks.text.length, &(Error){0});
        text_truncate(&w->blocks.text, 0);
        json_write(&w->blocks.text, arguments, NULL);  // on one line, as an event must be
        cJSON_Delete(arguments);
    } else {
        w->item = &function_call_item;
    }
    send_item(w, "response.output_item.added", "in_progress");
    return is_whole;
}

static void on_end(void *writer) {
    ResponseWriter *w = writer;
    bool is_whole = !w->blocks.is_cut;
    if (w->item == &stock_call_item) {
        is_whole = end_stock_call(w);
    } else if (is_call(w)) {
        // A client runs a call once its arguments are done, so those of a broken call never are.
        if (!end_arguments(w)) is_whole = false;
        if (is_whole) send_text(w, w->item->done_event, w->item->member, text_slice(&w->blocks.text));
    } else {
        send_text(w, w->item->done_event, w->item->member, text_slice(&w->blocks.text));
        send_part(w, "response.content_part.done");
    }

    const char *status = is_whole ? "completed" : "incomplete";
    send_item(w, "response.output_item.done", status);
    put_item(&w->output, ITEM, w, status);
    w->item = NULL;
}

// ---- 2. The response around them --------------------------------------------

// A response repeats these members of its request, just as they were given.
static void keep_settings(Text *settings, const cJSON *body) {
    static const struct {
        const char *name, *otherwise;
    } repeated[] = {
        {"instructions", "null"}, {"max_output_tokens", "null"},
        {"metadata", "{}"},       {"parallel_tool_calls", "true"},
        {"reasoning", "null"},    {"temperature", "null"},
        {"text", "null"},         {"tool_choice", "\"auto\""},
        {"tools", "[]"},          {"top_p", "null"},
    };
    for (size_t i = 0; i < COUNT(repeated); i++) {
        const cJSON *value = json_get(body, repeated[i].name);
        put_name(settings, repeated[i].name);
        if (value) {
            json_write(settings, value, NULL);
        } else {
            text_put(settings, repeated[i].otherwise);
        }
    }
}

static void put_usage(Text *out, Usage usage) {
    begin_object(out, "usage");
    put_int(out, "input_tokens", usage.prompt);
    put_int(out, "output_tokens", usage.completion);
    put_int(out, "total_tokens", (int64_t)usage.prompt + usage.completion);

    begin_object(out, "input_tokens_details");
    put_int(out, "cached_tokens", usage.cached);
    put_int(out, "cache_write_tokens", 0);
    end_object(out);

    begin_object(out, "output_tokens_details");
    put_int(out, "reasoning_tokens", usage.reasoning);
    end_object(out);
    end_object(out);
}

// The status is in_progress, completed, incomplete or failed.
static void put_response(Text *out, const char *name, const ResponseWriter *w, const char *status) {
    const Exchange *x = w->relay.x;
    const Reply *reply = &w->relay.reply;
    begin_object(out, name);
    put_id(out, "id", "resp_", reply->id);
    put_string(out, "object", "response");
    put_int(out, "created_at", reply->created);
    put_string(out, "status", status);
    put_string(out, "model", x->service->name);
    put_json(out, ITEM, w->settings.data);
    put_json(out, "store", "false");
    put_list(out, "output", &w->output);

    // Why it is not completed, if it is not.
    bool is_incomplete = !strcmp(status, "incomplete");
    put_json(out, "incomplete_details", is_incomplete ? "{\"reason\":\"max_output_tokens\"}" : "null");
    if (!strcmp(status, "failed")) {
        begin_object(out, "error");
        put_string(out, "code", "server_error");
        put_string(out, "message", x->problem.error.message);
        end_object(out);
    } else {
        put_null(out, "error");
    }

    if (!strcmp(status, "in_progress")) {
        put_null(out, "usage");
    } else {
        put_usage(out, reply->usage);
    }
    end_object(out);
}

static void send_response(ResponseWriter *w, const char *event, const char *status) {
    begin_numbered_event(w, event);
    put_response(w->out, "response", w, status);
    end_event(w->out);
}

// Codex counts only events as signs of life, and gives up after five minutes of comments.
static void keep_alive(void *writer) { send_response(writer, "response.in_progress", "in_progress"); }

// A stream's last event holds what a client that asked for no stream gets alone.
static void write_ending(ResponseWriter *w, const char *event, const char *status) {
    blocks_end(&w->blocks, strcmp(status, "completed") != 0);
    if (is_stream(w)) {
        send_response(w, event, status);
    } else {
        put_response(w->out, ITEM, w, status);
    }
}

static void on_event(void *format, const Event *e) {
    ResponseWriter *w = format;
    bool is_hidden = e->kind == EVENT_REASONING && w->relay.ask.report.hide_reasoning;
    if (!is_hidden) blocks_push(&w->blocks, e);
}

static void write_response(ResponseWriter *w) {
    if (is_stream(w)) {
        send_response(w, "response.created", "in_progress");
        send_response(w, "response.in_progress", "in_progress");
    }

    w->relay.write_event = on_event;
    relay_run(&w->relay);

    if (!reply_succeeded(&w->relay.reply)) {
        write_ending(w, "response.failed", "failed");
    } else if (w->relay.reply.finish == FINISH_LENGTH) {
        write_ending(w, "response.incomplete", "incomplete");
    } else {
        write_ending(w, "response.completed", "completed");
    }
}

// ---- 3. The route, and errors -----------------------------------------------

static bool includes(const cJSON *body, const char *wish) {
    const cJSON *wishes = json_get(body, "include");
    const cJSON *given;
    cJSON_ArrayForEach (given, wishes)
        if (cJSON_IsString(given) && !strcmp(given->valuestring, wish)) return true;
    return false;
}

void serve_responses(Exchange *x) {
    ResponseWriter w = {.out = &x->out, .seals_thoughts = includes(x->body, "reasoning.encrypted_content")};
    w.relay = (Relay){.x = x, .ask.service = x->service, .keep_alive = keep_alive, .format = &w};
    w.blocks = (BlockWriter){.begin = on_begin, .delta = on_delta, .end = on_end, .format = &w};
    w.toolbox = (Toolbox){.ask = &w.relay.ask, .problem = &x->problem};

    keep_settings(&w.settings, x->body);
    read_responses_request(&w.toolbox, x->body);
    if (relay_start(&w.relay)) write_response(&w);

    relay_end(&w.relay);
    blocks_free(&w.blocks);
    toolbox_free(&w.toolbox);
    text_free(&w.settings);
    text_free(&w.output);
}

// In a stream, response.failed has already said it. But with no memory there is no response left to describe.
void write_responses_error(Exchange *x, bool in_stream) {
    const Problem *p = &x->problem;
    if (!in_stream) write_openai_error(x, false);
    if (!in_stream || !p->code || strcmp(p->code, SHORTAGE_CODE)) return;

    Text *out = &x->out;
    begin_event(out, "error");
    put_int(out, "sequence_number", x->n_events);
    put_string(out, "code", p->code);
    put_string(out, "message", p->error.message);
    put_null(out, "param");
    put_openai_error(out, p);  // this is what makes an SDK raise an exception
    end_event(out);
}
