/* anthropic.c: Anthropic's Messages format, /v1/messages, which Claude Code speaks.
 *
 * The request is rewritten, in place, as a chat request. The reply is a list of blocks: thinking, text,
 * calls. A call's input is an object here, not a string, so a call is held back until it is known to be one.
 * Then no client can run half a call, and a stream says what a whole reply says.
 *
 *   1. Messages   blocks -> turns
 *   2. Options    tools, and the other fields
 *   3. Output     events -> blocks
 *   4. The routes, and errors */
#include "api/api.h"

// Gives `wrapper` the member {"function": {"name": ...}}, for a tool, a call or a choice.
static cJSON *add_function(cJSON *wrapper, const cJSON *named, const char *where, Problem *p) {
    if (!*json_string(named, "name", "")) problem_set(p, 400, where, "a tool in %s has no name", where);
    cJSON_AddStringToObject(wrapper, "type", "function");
    cJSON *function = cJSON_AddObjectToObject(wrapper, "function");
    json_copy(function, "name", named, "name");
    return function;
}

// ---- 1. Messages ------------------------------------------------------------

static void add_paragraph(Text *out, const char *text) {
    if (*text) text_put(out, out->length ? "\n\n" : ""), text_put(out, text);
}

static const char *block_text(const cJSON *block, Problem *p) {
    if (!json_is(block, "type", "text") || !json_string(block, "text", NULL))
        problem_set(p, 400, "messages",
                    "a block of the type '%.40s' holds no text: this server reads no images or documents",
                    json_string(block, "type", ""));
    return json_string(block, "text", "");
}

// Adds a member that is a string or text blocks. Claude Code's first block changes with every request, and so
// would leave no prefix to cache.
static void add_text(Text *out, const cJSON *object, const char *name, Problem *p) {
    const cJSON *block, *blocks = field(p, object, name, cJSON_String | cJSON_Array);
    add_paragraph(out, json_string(object, name, ""));
    cJSON_ArrayForEach (block, blocks)
        if (strcmp(name, "system") || !starts_with(block_text(block, p), "x-anthropic-billing-header"))
            add_paragraph(out, block_text(block, p));
}

// Takes the content, and leaves it empty.
static cJSON *add_turn(cJSON *turns, const char *role, Text *content) {
    cJSON *turn = json_add_object(turns);
    cJSON_AddStringToObject(turn, "role", role);
    cJSON_AddStringToObject(turn, "content", text_slice(content).data);
    text_free(content);
    return turn;
}

static void read_result(cJSON *turns, const cJSON *block, Problem *p) {
    Text result = {0};
    if (field_bool(p, block, "is_error", false)) text_put(&result, "Error:");
    add_text(&result, block, "content", p);
    json_copy(add_turn(turns, "tool", &result), "tool_call_id", block, "tool_use_id");
}

// Each tool result is a turn of its own, and the rest of the message follows them.
static void read_message(cJSON *turns, const cJSON *message, const char *role, Problem *p) {
    const cJSON *block, *blocks = field(p, message, "content", cJSON_String | cJSON_Array);
    bool is_assistant = !strcmp(role, "assistant"), has_results = false;
    Text text = {0}, thinking = {0};
    cJSON *calls = cJSON_CreateArray();
    if (!blocks) problem_set(p, 400, "messages", "each of messages needs content");
    add_paragraph(&text, json_string(message, "content", ""));
    cJSON_ArrayForEach (block, blocks) {
        if (is_assistant && json_is(block, "type", "thinking")) {
            add_paragraph(&thinking, field_string(p, block, "thinking", ""));
        } else if (is_assistant && json_is(block, "type", "tool_use")) {
            cJSON *call = json_add_object(calls);
            json_copy(call, "id", block, "id");
            field(p, block, "input", cJSON_Object);
            json_copy(add_function(call, block, "messages", p), "arguments", block, "input");
        } else if (!is_assistant && json_is(block, "type", "tool_result")) {
            read_result(turns, block, p), has_results = true;
        } else if (!json_is(block, "type", "redacted_thinking")) {
            add_paragraph(&text, block_text(block, p));
        }
    }
    cJSON *turn = text.length || !has_results ? add_turn(turns, role, &text) : NULL;
    if (thinking.length) cJSON_AddStringToObject(turn, "reasoning_content", thinking.data);
    if (calls->child) {
        json_set(turn, "tool_calls", calls);
    } else {
        cJSON_Delete(calls);
    }
    text_free(&thinking);
}

// Many templates take one system turn, at the start. A later one stays where it is, as the user's: moved to
// the front, it would change the prefix that is cached.
static void read_messages(cJSON *body, Problem *p) {
    const cJSON *messages = field(p, body, "messages", cJSON_Array), *m = messages ? messages->child : NULL;
    if (!m) problem_set(p, 400, "messages", "messages must hold at least one message");
    cJSON *turns = cJSON_CreateArray();
    Text system = {0};
    add_text(&system, body, "system", p);
    for (; m && json_is(m, "role", "system"); m = m->next) add_text(&system, m, "content", p);
    if (system.length) add_turn(turns, "system", &system);
    for (; m && !p->status; m = m->next) {
        bool is_assistant = json_is(m, "role", "assistant");
        if (!is_assistant && !json_is(m, "role", "user") && !json_is(m, "role", "system"))
            problem_set(p, 400, "messages", "each of messages needs a role of user, assistant or system");
        read_message(turns, m, is_assistant ? "assistant" : "user", p);
        if (m->next || !is_assistant) continue;
        json_set(body, "continue_final_message", cJSON_CreateTrue());  // a prefill: the reply goes on from it
        if (json_get(turns->child->prev, "tool_calls"))
            problem_set(p, 400, "messages", "messages ends with a tool_use that has no tool_result");
    }
    json_set(body, "messages", turns);
}

// ---- 2. Options -------------------------------------------------------------

static void read_tools(cJSON *body, Problem *p) {
    const cJSON *tools = field(p, body, "tools", cJSON_Array);
    cJSON *functions = cJSON_CreateArray();
    for (const cJSON *tool = tools ? tools->child : NULL; tool && !p->status; tool = tool->next) {
        const char *type = field_string(p, tool, "type", "custom");
        if (strcmp(type, "custom"))
            problem_set(p, 400, "tools", "tools of the type %.40s are not supported", type);
        if (!field(p, tool, "input_schema", cJSON_Object))
            problem_set(p, 400, "tools", "each of tools needs an input_schema");
        cJSON *function = add_function(json_add_object(functions), tool, "tools", p);
        json_copy(function, "description", tool, "description");
        json_copy(function, "parameters", tool, "input_schema");
        json_copy(function, "examples", tool, "input_examples");
        json_copy(function, "strict", tool, "strict");
    }
    json_set(body, "tools", functions);
}

static void read_tool_choice(cJSON *body, Problem *p) {
    const cJSON *choice = field(p, body, "tool_choice", cJSON_Object);
    if (!choice) return;
    bool any = json_is(choice, "type", "any"), named = json_is(choice, "type", "tool");
    if (!any && !named && !json_is(choice, "type", "auto") && !json_is(choice, "type", "none"))
        problem_set(p, 400, "tool_choice", "tool_choice.type must be auto, any, tool or none");
    if (field_bool(p, choice, "disable_parallel_tool_use", false))
        json_set(body, "parallel_tool_calls", cJSON_CreateFalse());
    cJSON *mode =
        named ? cJSON_CreateObject() : cJSON_CreateString(any ? "required" : json_string(choice, "type", ""));
    if (named) add_function(mode, choice, "tool_choice", p);
    json_set(body, "tool_choice", mode);
}

static void read_output_config(cJSON *body, Problem *p) {
    const cJSON *config = field(p, body, "output_config", cJSON_Object);
    const cJSON *given = field(p, config, "format", cJSON_Object);
    json_copy(body, "reasoning_effort", config, "effort");
    if (!given && !(given = field(p, body, "output_format", cJSON_Object))) return;  // its earlier name
    if (!json_is(given, "type", "json_schema") || !json_get(given, "schema"))
        problem_set(p, 400, "output_config.format",
                    "output_config.format must be of the type json_schema, with a schema");
    cJSON *format = cJSON_CreateObject();
    json_copy(format, "type", given, "type");
    json_copy(cJSON_AddObjectToObject(format, "json_schema"), "schema", given, "schema");
    json_set(body, "response_format", format);
}

// Claude Code always asks to manage old thinking. Here the chat template decides how much of that is kept.
static void refuse_unimplemented(const cJSON *body, Problem *p) {
    const char *name = json_number(body, "n", 1) != 1                      ? "n"
                       : json_get(body, "container")                       ? "container"
                       : cJSON_GetArraySize(json_get(body, "mcp_servers")) ? "mcp_servers"
                                                                           : NULL;
    if (name) problem_set(p, 400, name, "%s is not supported on /v1/messages", name);
    const cJSON *edit, *edits = json_get(json_get(body, "context_management"), "edits");
    cJSON_ArrayForEach (edit, edits)
        if (!starts_with(json_string(edit, "type", ""), "clear_thinking"))
            problem_set(p, 400, "context_management",
                        "context_management of the type '%.40s' is not supported",
                        json_string(edit, "type", ""));
}

// The chat reader knows `thinking` as it is, and the sampling fields have the same names.
static bool read_request(cJSON *body, Problem *p) {
    refuse_unimplemented(body, p);
    read_messages(body, p);
    read_tools(body, p);
    read_tool_choice(body, p);
    read_output_config(body, p);
    const cJSON *thinking = field(p, body, "thinking", cJSON_Object);
    if (thinking && !json_is(thinking, "type", "enabled") && !json_is(thinking, "type", "adaptive") &&
        !json_is(thinking, "type", "disabled"))
        problem_set(p, 400, "thinking", "thinking.type must be enabled, adaptive or disabled");
    if (json_is(thinking, "display", "omitted")) json_set(body, "include_reasoning", cJSON_CreateFalse());
    json_copy(body, "stop", body, "stop_sequences");
    json_set(body, "n", cJSON_CreateNumber(1));  // whatever the server's default
    return !p->status;
}

// ---- 3. Output --------------------------------------------------------------

enum { TOKENS_PER_PING = 32 };

typedef enum { NO_BLOCK, THINKING_BLOCK, TEXT_BLOCK, CALL_BLOCK } BlockKind;

typedef struct {
    Query query;
    Text *out;
    BlockKind kind;  // of the block in progress
    int n_blocks, n_calls;
    Text name, arguments;  // of the call that is held back
    Text stop;             // the stop sequence that ended the reply
} Reply;

// Writes an event up to its own members. The SDKs skip one that lacks the `event:` line.
static void begin_event(Text *out, const char *type) {
    text_printf(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

static void send_delta(const Reply *r, const char *type, const char *member, Slice text) {
    begin_event(r->out, "content_block_delta");
    text_printf(r->out, ",\"index\":%d,\"delta\":{\"type\":\"%s_delta\",\"%s\":", r->n_blocks, type, member);
    json_quote(r->out, text), text_put(r->out, "}}\n\n");
}

// A whole reply leaves the block open, inside its last value. A stream closes it, empty.
static void begin_block(Reply *r, BlockKind kind) {
    r->kind = kind;
    if (r->query.stream) {
        begin_event(r->out, "content_block_start");
        text_printf(r->out, ",\"index\":%d,\"content_block\":", r->n_blocks);
    } else if (r->n_blocks) {
        text_put_char(r->out, ',');
    }
    if (kind == THINKING_BLOCK)
        text_printf(r->out, "{\"type\":\"thinking\",\"signature\":\"%s\",\"thinking\":\"",
                    r->query.stream ? "" : r->query.id);
    if (kind == TEXT_BLOCK) text_put(r->out, "{\"type\":\"text\",\"text\":\"");
    if (kind == CALL_BLOCK) {
        text_printf(r->out, "{\"type\":\"tool_use\",\"id\":\"toolu_%s_%d\",\"name\":", r->query.id,
                    r->n_calls++);
        json_quote(r->out, text_slice(&r->name)), text_put(r->out, ",\"input\":");
    }
    if (r->query.stream) text_put(r->out, kind == CALL_BLOCK ? "{}}}\n\n" : "\"}}\n\n");
}

// Clients want thinking to be signed. Nothing checks the signature, so the reply's id will do.
static void end_block(Reply *r) {
    if (!r->kind) return;
    if (r->query.stream) {
        if (r->kind == THINKING_BLOCK) send_delta(r, "signature", "signature", slice_of(r->query.id));
        begin_event(r->out, "content_block_stop");
        text_printf(r->out, ",\"index\":%d}\n\n", r->n_blocks);
    } else {
        text_put(r->out, r->kind == CALL_BLOCK ? "}" : "\"}");
    }
    r->kind = NO_BLOCK, r->n_blocks++;
}

static void say(Reply *r, BlockKind kind, Slice text) {
    const char *type = kind == TEXT_BLOCK ? "text" : "thinking";
    if (kind != r->kind) end_block(r), begin_block(r, kind);
    if (kind == THINKING_BLOCK && r->query.hide_reasoning) return;
    if (r->query.stream) {
        send_delta(r, type, type, text);
    } else {
        json_escape(r->out, text);
    }
}

// A call that was cut off, or whose arguments are no object, cannot be a tool_use. It becomes text.
static void release_call(Reply *r) {
    if (!r->name.length) return;
    Slice arguments = text_slice(&r->arguments);
    cJSON *input = json_parse(arguments.data, arguments.length, &(Error){0});
    if (cJSON_IsObject(input)) {
        begin_block(r, CALL_BLOCK);
        if (r->query.stream) {
            send_delta(r, "input_json", "partial_json", arguments);
        } else {
            text_add(r->out, arguments.data, arguments.length);
        }
    } else {
        text_put_char(&r->name, ' '), text_add(&r->name, arguments.data, arguments.length);
        say(r, TEXT_BLOCK, text_slice(&r->name));
    }
    end_block(r);
    cJSON_Delete(input);
    text_free(&r->name), text_free(&r->arguments);
}

static void relay_event(Reply *r, const Event *e) {
    switch (e->kind) {
    case EVENT_REASONING: say(r, THINKING_BLOCK, e->text); break;
    case EVENT_CONTENT: release_call(r), say(r, TEXT_BLOCK, e->text); break;
    case EVENT_CALL: release_call(r), end_block(r), text_add(&r->name, e->text.data, e->text.length); break;
    case EVENT_ARGUMENTS: text_add(&r->arguments, e->text.data, e->text.length); break;
    case EVENT_FINISH: release_call(r), end_block(r), text_add(&r->stop, e->text.data, e->text.length); break;
    default:  // a token. While they bring no text, show that the stream is alive
        if (r->query.stream && e->usage.completion % TOKENS_PER_PING == 0 &&
            (r->name.length || (e->is_reasoning && r->query.hide_reasoning)))
            begin_event(r->out, "ping"), text_put(r->out, "}\n\n");
    }
}

// Unlike OpenAI's count, input_tokens leaves out what came from the cache.
static void put_usage(Text *out, Usage u) {
    text_printf(
        out,
        ",\"usage\":{\"input_tokens\":%d,\"cache_read_input_tokens\":%d,\"cache_creation_input_tokens\":0,"
        "\"output_tokens\":%d,\"output_tokens_details\":{\"thinking_tokens\":%d}}}",
        u.prompt - u.cached, u.cached, u.completion, u.reasoning);
}

static void write_opening(const Reply *r, const char *model) {
    const Query *q = &r->query;
    if (q->stream) begin_event(r->out, "message_start"), text_put(r->out, ",\"message\":");
    text_printf(r->out, "{\"id\":\"msg_%s\",\"type\":\"message\",\"role\":\"assistant\",\"model\":", q->id);
    json_quote(r->out, slice_of(model)), text_put(r->out, ",\"content\":[");
    if (!q->stream) return;
    text_put(r->out, "],\"stop_reason\":null,\"stop_sequence\":null");
    put_usage(r->out, (Usage){.prompt = q->prompts.items->count}), text_put(r->out, "}\n\n");
}

static void write_ending(const Reply *r) {
    const Query *q = &r->query;
    if (q->stream) begin_event(r->out, "message_delta");
    text_printf(r->out, "%s\"stop_reason\":\"%s\",\"stop_sequence\":", q->stream ? ",\"delta\":{" : "],",
                q->finish == FINISH_LENGTH ? "max_tokens"
                : r->stop.length           ? "stop_sequence"
                : r->n_calls               ? "tool_use"
                                           : "end_turn");
    if (r->stop.length) {
        json_quote(r->out, text_slice(&r->stop));
    } else {
        text_put(r->out, "null");
    }
    text_put(r->out, q->stream ? "}" : ""), put_usage(r->out, q->usage);
    if (q->stream) text_put(r->out, "\n\n"), begin_event(r->out, "message_stop"), text_put(r->out, "}\n\n");
}

// ---- 4. The routes, and errors ----------------------------------------------

void serve_messages(Exchange *x) {
    Reply r = {.out = &x->out};
    if (read_request(x->body, &x->problem) && query_from_chat(&r.query, x) && query_submit(&r.query, x)) {
        write_opening(&r, x->service->name);
        for (const Event *e; (e = query_next(&r.query, x));) relay_event(&r, e);
        if (query_succeeded(&r.query)) write_ending(&r);
    }
    query_free(&r.query, x);
    text_free(&r.name), text_free(&r.arguments), text_free(&r.stop);
}

void serve_count_tokens(Exchange *x) {
    Query q = {0};
    if (read_request(x->body, &x->problem) && query_from_chat(&q, x))
        text_printf(&x->out, "{\"input_tokens\":%d}", q.prompts.items->count);
    query_free(&q, x);
}

// This format's errors have no place for the field but the message. There the chat reader's names for fields
// are put back in this format's words.
void write_anthropic_error(Text *out, const Problem *p, bool in_stream) {
    static const char *names[][2] = {{"stop", "stop_sequences"},
                                     {"response_format", "output_config.format"},
                                     {"reasoning_effort", "output_config.effort"},
                                     {"tools", "tools"}};
    const char *message = p->error.message;
    if (in_stream) text_put(out, "event: error\ndata: ");
    text_printf(out, "{\"type\":\"error\",\"error\":{\"type\":\"%s_error\",\"message\":\"",
                p->status == 401   ? "authentication"
                : p->status == 403 ? "permission"
                : p->status == 503 ? "overloaded"
                : p->status >= 500 ? "api"
                                   : "invalid_request");
    if (p->code && !strcmp(p->code, "context_length_exceeded"))
        text_put(out, "prompt is too long: ");  // Anthropic's words, which clients look for
    for (size_t i = 0; i < COUNT(names); i++) {
        if (strcmp(p->field, names[i][0])) continue;
        text_put(out, names[i][1]);
        if (starts_with(message, p->field)) {
            message += strlen(p->field);
        } else {
            text_put(out, ": ");
        }
    }
    json_escape(out, slice_of(message));
    text_put(out, in_stream ? "\"}}\n\n" : "\"}}");
}
