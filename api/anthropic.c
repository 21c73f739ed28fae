/* anthropic.c: Anthropic's Messages format, /v1/messages, which Claude Code speaks. This file writes the
 * reply, and anthropic_request.c reads the request.
 *
 * A message is a list of blocks: thinking, text, calls and their results. A call's input is an object here,
 * not a string, so a call is held back until it is known to be one. Then no client can run half a call, and a
 * stream says what a whole reply says.
 *
 *   1. Blocks     how a thought, a text and a call are spelt
 *   2. The message around them
 *   3. The routes, and errors */
#include "api/api.h"
#include "api/blocks.h"
#include "api/writing.h"

// ---- 1. Blocks --------------------------------------------------------------
// A stream sends each block empty, then its deltas, then its end. A whole reply writes it once, at its end.

typedef struct {
    Relay relay;
    BlockWriter blocks;
    Text *out;
    const Report *report;
    bool seals_thoughts;
    int n_calls;
    int n_silent;    // tokens since the last delta
    Text signature;  // of the latest thought, once that has ended
    Text stop;       // the stop sequence that ended the reply
} MessageWriter;

// Clients want a thought to be signed, and send the signature back. If they asked not to see the thought, the
// signature carries it, so that the model sees it again. Otherwise nothing reads it, and any text will do.
static void sign_thought(MessageWriter *w) {
    text_truncate(&w->signature, 0);
    if (w->seals_thoughts) {
        seal_thought(&w->signature, text_slice(&w->blocks.text));
    } else {
        text_put(&w->signature, w->relay.reply.id);
    }
}

static void put_block(MessageWriter *w, const char *name, BlockKind kind, Slice text) {
    Text *out = w->out;
    const char *id = w->relay.reply.id;
    begin_object(out, name);
    if (kind == THOUGHT_BLOCK) {
        put_string(out, "type", "thinking");
        put_slice(out, "signature", w->report->stream ? slice_of("") : text_slice(&w->signature));
        put_slice(out, "thinking", w->report->hide_reasoning ? slice_of("") : text);
    } else if (kind == TEXT_BLOCK) {
        put_string(out, "type", "text");
        put_slice(out, "text", text);
    } else {
        put_string(out, "type", "tool_use");
        put_name(out, "id");
        text_printf(out, "\"toolu_%s_%d\"", id, w->n_calls);
        put_slice(out, "name", text_slice(&w->blocks.name));
        put_json(out, "input", text.length ? text.data : "{}");
    }
    end_object(out);
}

static void send_block_start(MessageWriter *w, BlockKind kind) {
    begin_event(w->out, "content_block_start");
    put_int(w->out, "index", w->blocks.index);
    put_block(w, "content_block", kind, slice_of(""));
    end_event(w->out);
}

static void send_delta(MessageWriter *w, const char *type, const char *member, Slice text) {
    w->n_silent = 0;
    begin_event(w->out, "content_block_delta");
    put_int(w->out, "index", w->blocks.index);
    begin_object(w->out, "delta");
    put_id(w->out, "type", type, "_delta");
    put_slice(w->out, member, text);
    end_object(w->out);
    end_event(w->out);
}

static void send_block_stop(MessageWriter *w) {
    begin_event(w->out, "content_block_stop");
    put_int(w->out, "index", w->blocks.index);
    end_event(w->out);
}

// Writes all of a block at once.
static void write_block(MessageWriter *w, BlockKind kind, Slice text) {
    if (!w->report->stream) {
        put_block(w, ITEM, kind, text);
        return;
    }
    send_block_start(w, kind);
    if (kind == CALL_BLOCK) {
        send_delta(w, "input_json", "partial_json", text);
    } else {
        send_delta(w, "text", "text", text);
    }
    send_block_stop(w);
}

// A call that was left unfinished cannot be a tool_use. It needs no block, since its text follows as content.
static void write_call(MessageWriter *w) {
    Slice arguments = text_slice(&w->blocks.text);
    cJSON *input = json_parse(arguments.data, arguments.length, &(Error){0});
    if (cJSON_IsObject(input)) {
        write_block(w, CALL_BLOCK, arguments);
        w->n_calls++;
    } else {
        w->blocks.index--;
    }
    cJSON_Delete(input);
}

static void on_begin(void *writer) {
    MessageWriter *w = writer;
    if (w->report->stream && w->blocks.kind != CALL_BLOCK) send_block_start(w, w->blocks.kind);
}

static void on_delta(void *writer, Slice text) {
    MessageWriter *w = writer;
    if (!w->report->stream) return;
    if (w->blocks.kind == TEXT_BLOCK) {
        send_delta(w, "text", "text", text);
    } else if (w->blocks.kind == THOUGHT_BLOCK && !w->report->hide_reasoning) {
        send_delta(w, "thinking", "thinking", text);
    }
}

static void on_end(void *writer) {
    MessageWriter *w = writer;
    BlockKind kind = w->blocks.kind;
    if (kind == THOUGHT_BLOCK) sign_thought(w);
    if (kind == CALL_BLOCK) {
        write_call(w);
    } else if (!w->report->stream) {
        write_block(w, kind, text_slice(&w->blocks.text));
    } else {
        if (kind == THOUGHT_BLOCK) send_delta(w, "signature", "signature", text_slice(&w->signature));
        send_block_stop(w);
    }
}

static void send_ping(void *writer) {
    MessageWriter *w = writer;
    begin_event(w->out, "ping");
    end_event(w->out);
}

// While tokens bring nothing to send, an occasional ping shows that the stream is alive.
static void ping_if_silent(MessageWriter *w) {
    enum { TOKENS_PER_PING = 32 };
    w->n_silent++;
    if (w->report->stream && w->n_silent % TOKENS_PER_PING == 0) send_ping(w);
}

// ---- 2. The message around them ---------------------------------------------

// Unlike OpenAI's count, input_tokens leaves out what came from the cache.
static void put_usage(Text *out, Usage usage) {
    begin_object(out, "usage");
    put_int(out, "input_tokens", usage.prompt - usage.cached);
    put_int(out, "cache_read_input_tokens", usage.cached);
    put_int(out, "cache_creation_input_tokens", 0);
    put_int(out, "output_tokens", usage.completion);
    begin_object(out, "output_tokens_details");
    put_int(out, "thinking_tokens", usage.reasoning);
    end_object(out);
    end_object(out);
}

static const char *stop_reason(const MessageWriter *w) {
    if (w->relay.reply.finish == FINISH_LENGTH) return "max_tokens";
    if (w->stop.length) return "stop_sequence";
    return w->n_calls ? "tool_use" : "end_turn";
}

static void put_stop(const MessageWriter *w) {
    put_string(w->out, "stop_reason", stop_reason(w));
    put_slice_or_null(w->out, "stop_sequence", text_slice(&w->stop));
}

// Leaves the message open, inside its list of blocks.
static void begin_message(const MessageWriter *w, const char *name) {
    begin_object(w->out, name);
    put_id(w->out, "id", "msg_", w->relay.reply.id);
    put_string(w->out, "type", "message");
    put_string(w->out, "role", "assistant");
    put_string(w->out, "model", w->relay.x->service->name);
    begin_list(w->out, "content");
}

static void end_message(const MessageWriter *w) {
    end_list(w->out);
    put_stop(w);
    put_usage(w->out, w->relay.reply.usage);
    end_object(w->out);
}

// A stream opens with a message that is whole but empty, and ends with the changes to it.
static void send_message_start(const MessageWriter *w) {
    begin_event(w->out, "message_start");
    begin_message(w, "message");
    end_list(w->out);
    put_null(w->out, "stop_reason");
    put_null(w->out, "stop_sequence");
    put_usage(w->out, (Usage){.prompt = w->relay.ask.prompts.items[0].count});
    end_object(w->out);
    end_event(w->out);
}

static void send_message_stop(const MessageWriter *w) {
    begin_event(w->out, "message_delta");
    begin_object(w->out, "delta");
    put_stop(w);
    end_object(w->out);
    put_usage(w->out, w->relay.reply.usage);
    end_event(w->out);

    begin_event(w->out, "message_stop");
    end_event(w->out);
}

static void on_event(void *format, const Event *e) {
    MessageWriter *w = format;
    if (e->kind == EVENT_TOKEN) {
        ping_if_silent(w);
    } else if (e->kind == EVENT_FINISH) {
        blocks_end(&w->blocks, e->finish == FINISH_LENGTH);
        text_add(&w->stop, e->text.data, e->text.length);
    } else {
        blocks_push(&w->blocks, e);
    }
}

static void write_message(MessageWriter *w) {
    if (w->report->stream) {
        send_message_start(w);
    } else {
        begin_message(w, ITEM);
    }

    w->relay.write_event = on_event;
    relay_run(&w->relay);

    // A reply that broke off gets no ending: the error takes its place.
    if (!reply_succeeded(&w->relay.reply)) return;
    if (w->report->stream) {
        send_message_stop(w);
    } else {
        end_message(w);
    }
}

// ---- 3. The routes, and errors ----------------------------------------------

void serve_messages(Exchange *x) {
    MessageWriter w = {.out = &x->out, .report = &w.relay.ask.report};
    w.relay = (Relay){.x = x, .ask.service = x->service, .keep_alive = send_ping, .format = &w};
    w.blocks = (BlockWriter){.begin = on_begin, .delta = on_delta, .end = on_end, .format = &w};

    read_anthropic_request(&w.relay.ask, x->body, &x->problem);
    w.seals_thoughts = w.report->hide_reasoning;  // by `display`: include_reasoning is not yet read
    if (relay_start(&w.relay)) write_message(&w);

    relay_end(&w.relay);
    blocks_free(&w.blocks);
    text_free(&w.signature);
    text_free(&w.stop);
}

void serve_count_tokens(Exchange *x) {
    Ask ask = {.service = x->service, .only_tokens = true};
    read_anthropic_request(&ask, x->body, &x->problem);
    if (ask_read(&ask, x->body, &x->problem) && ask_prepare(&ask, &x->problem)) {
        begin_object(&x->out, ITEM);
        put_int(&x->out, "input_tokens", ask.prompts.items[0].count);
        end_object(&x->out);
    }
    ask_respell(&ask, &x->problem);
    ask_free(&ask);
}

static const char *error_type(int status) {
    if (status == 401) return "authentication_error";
    if (status == 403) return "permission_error";
    if (status == 503) return "overloaded_error";
    return status >= 500 ? "api_error" : "invalid_request_error";
}

// This format's errors have no place for the field but the message. So where a message might not say which
// field it is about, as those of the schema compiler do not, the field's name goes first.
static bool needs_field_name(const Problem *p) {
    if (starts_with(p->error.message, p->field)) return false;
    for (const FieldName *name = anthropic_field_names; name->own; name++)
        if (!strcmp(p->field, name->own)) return true;
    return !strcmp(p->field, "tools");
}

void write_anthropic_error(Exchange *x, bool in_stream) {
    Text *out = &x->out;
    const Problem *p = &x->problem;
    char room[2 * sizeof(Error)];
    Text message = text_in(room, sizeof room);
    if (p->code && !strcmp(p->code, "context_length_exceeded"))
        text_put(&message, "prompt is too long: ");  // Anthropic's words, which clients look for
    if (needs_field_name(p)) text_printf(&message, "%s: ", p->field);
    text_put(&message, p->error.message);

    if (in_stream) text_put(out, "event: error\ndata: ");
    begin_object(out, ITEM);
    put_string(out, "type", "error");
    begin_object(out, "error");
    put_string(out, "type", error_type(p->status));
    put_slice(out, "message", text_slice(&message));
    end_object(out);
    end_object(out);
    if (in_stream) text_put(out, "\n\n");
}
