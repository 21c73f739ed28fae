/* chat.c: messages to a prompt, by the model's own Jinja template.
 *
 * Clients and templates disagree on small things: content as parts or as a string, a call's arguments as text
 * or as an object. So messages are first put in the form that this template expects. What it expects is
 * found once, by rendering a few trial conversations, and never from the model's name.
 *
 *   1. Messages    checked, and put in the template's form
 *   2. Rendering   variables -> a prompt
 *   3. Opening     find the template, and try it out */
#include <ctype.h>
#include <stdlib.h>

#include "api/api.h"
#include "lib/jinja.h"

enum { MAX_MESSAGES = 100000, MAX_TEMPLATE_BYTES = 1 << 20 };

static const char *efforts[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};

struct Chat {
    const Tokenizer *tokenizer;
    Text source, tool_source;  // a few models have a second template, for requests with tools
    Template *template, *tool_template;
    Error unusable;  // why there is no template. Completions still work
    cJSON *variables;
    CallSyntax call_syntax;
    const char *part_separator;
    bool knows_developer, one_system;   // the second: it takes no more than one system message
    bool raw_calls;                     // it wants a past call's arguments as text, and its content as none
    bool takes_effort[COUNT(efforts)];  // some templates raise an error on the others
};

// ---- 1. Messages ------------------------------------------------------------

static bool is_one_of(const char *word, const char *const *words, size_t n) {
    while (n--)
        if (!strcmp(word, words[n])) return true;
    return false;
}

static void join_parts(const Chat *chat, cJSON *message, const cJSON *parts, Problem *p) {
    static const char *textual[] = {"text", "input_text", "output_text", "refusal"};
    Text joined = {0};
    for (const cJSON *part = parts->child; part; part = part->next) {
        const char *type = json_string(part, "type", "text");
        const char *text = cJSON_IsString(part)
                               ? part->valuestring
                               : json_string(part, strcmp(type, "refusal") ? "text" : type, NULL);
        if (!is_one_of(type, textual, COUNT(textual)))
            problem_set(
                p, 400, "messages",
                "content of the type %.40s is not supported: this server reads text, not images, audio or files",
                type);
        if (!text) problem_set(p, 400, "messages", "a part of a message's content has no text");
        if (part != parts->child) text_put(&joined, chat->part_separator);
        text_put(&joined, text ? text : "");
    }
    json_set(message, "content", cJSON_CreateString(text_slice(&joined).data));
    text_free(&joined);
}

// Text that is no JSON, such as a call that was cut off, stays text. Templates that write XML cannot take
// text, and get no arguments: else one cut call would end the whole conversation.
static void prepare_call(const Chat *chat, cJSON *call, Problem *p) {
    cJSON *function = json_get(call, "function");
    if (!json_string(function, "name", NULL))
        problem_set(p, 400, "messages", "a tool call has no function.name");
    cJSON *arguments = field(p, function, "arguments", cJSON_String | cJSON_Object), *other = NULL;
    if (p->status) return;
    Text text = {0};
    if (cJSON_IsString(arguments)) json_bytes(&text, arguments->valuestring);
    if (cJSON_IsObject(arguments)) json_write(&text, arguments, &(JsonStyle){.comma = ", ", .colon = ": "});
    if (!text.length) text_put(&text, "{}");
    other = chat->raw_calls ? json_from_bytes(text_slice(&text))
                            : json_parse(text.data, text.length, &(Error){0});
    if (chat->call_syntax == CALLS_XML && !cJSON_IsObject(other))
        cJSON_Delete(other), other = cJSON_CreateObject();
    if (other) json_set(function, "arguments", other);
    if (!json_get(call, "type")) json_set(call, "type", cJSON_CreateString("function"));
    text_free(&text);
}

static void prepare_message(const Chat *chat, cJSON *message, Problem *p) {
    static const char *roles[] = {"system", "developer", "user", "assistant", "tool", "ipython"};
    const char *role = json_string(message, "role", "");
    if (!is_one_of(role, roles, COUNT(roles))) {
        problem_set(p, 400, "messages",
                    "each message needs a role of system, developer, user, assistant or tool");
        return;
    }
    if (!strcmp(role, "developer") && !chat->knows_developer)
        json_set(message, "role", cJSON_CreateString("system"));

    cJSON *calls = field(p, message, "tool_calls", cJSON_Array), *call;
    cJSON_ArrayForEach (call, calls) prepare_call(chat, call, p);
    bool has_calls = calls && calls->child;
    // Templates ask whether the member is there, not whether it is empty.
    if (!has_calls) cJSON_DeleteItemFromObjectCaseSensitive(message, "tool_calls");

    const cJSON *content = field(p, message, "content", cJSON_String | cJSON_Array);
    if (cJSON_IsArray(content)) join_parts(chat, message, content, p);
    if (!content)
        json_set(message, "content",
                 has_calls && chat->raw_calls ? cJSON_CreateNull() : cJSON_CreateString(""));

    const char *thought =
        field_string(p, message, "reasoning_content", field_string(p, message, "reasoning", NULL));
    if (thought) json_set(message, "thinking", cJSON_CreateString(thought));  // some templates' name for it
    if (thought) json_set(message, "reasoning_content", cJSON_CreateString(thought));
    if (!thought) cJSON_DeleteItemFromObjectCaseSensitive(message, "reasoning_content");
}

static void join_leading_system(cJSON *messages) {
    Text joined = {0};
    int n = 0;
    for (const cJSON *m = messages->child; m && json_is(m, "role", "system"); m = m->next)
        text_printf(&joined, n++ ? "\n\n%s" : "%s", json_string(m, "content", ""));
    if (n > 1) json_set(messages->child, "content", cJSON_CreateString(joined.data));
    while (n-- > 1) cJSON_DeleteItemFromArray(messages, 1);
    text_free(&joined);
}

static void disarm_string(const Chat *chat, char **string, Text *scratch) {
    text_truncate(scratch, 0);
    tokenizer_disarm(scratch, chat->tokenizer, slice_of(*string));
    if (scratch->length == strlen(*string)) return;
    free(*string);
    *string = copy_string(scratch->data);
}

// No string that came from the client, not even a key, can then spell a control token.
static cJSON *disarm(const Chat *chat, cJSON *value, Text *scratch) {
    if (cJSON_IsString(value)) disarm_string(chat, &value->valuestring, scratch);
    for (cJSON *member = value->child; member; member = member->next) {
        if (member->string) disarm_string(chat, &member->string, scratch);
        disarm(chat, member, scratch);
    }
    return value;
}

// ---- 2. Rendering -----------------------------------------------------------

const char *chat_effort(const cJSON *body, Problem *p) {
    const cJSON *reasoning = json_get(body, "reasoning");
    const char *effort =
        field_string(p, body, "reasoning_effort", field_string(p, reasoning, "effort", NULL));
    bool off =
        !field_bool(p, reasoning, "enabled", true) || json_is(json_get(body, "thinking"), "type", "disabled");
    if (effort && !is_one_of(effort, efforts, COUNT(efforts)))
        problem_set(p, 400, "reasoning_effort",
                    "reasoning_effort must be none, minimal, low, medium, high, xhigh or max");
    return off ? "none" : p->status ? NULL : effort;
}

// Of two that are equally near, the higher.
static const char *nearest_effort(const Chat *chat, const char *effort) {
    int wanted = 0, n = COUNT(efforts);
    while (strcmp(efforts[wanted], effort)) wanted++;
    for (int distance = 0; wanted && distance < n; distance++) {
        if (wanted + distance < n && chat->takes_effort[wanted + distance]) return efforts[wanted + distance];
        if (wanted - distance > 0 && chat->takes_effort[wanted - distance]) return efforts[wanted - distance];
    }
    return effort;
}

static void set_thinking(const Chat *chat, cJSON *variables, const cJSON *body, Problem *p) {
    const char *effort = chat_effort(body, p);
    bool off = effort && !strcmp(effort, "none");
    if (effort && (!off || chat->takes_effort[0]))
        json_set(variables, "reasoning_effort", cJSON_CreateString(nearest_effort(chat, effort)));
    if (!effort && !json_get(json_get(body, "thinking"), "type") &&
        !json_get(json_get(body, "reasoning"), "enabled"))
        return;
    json_set(variables, "enable_thinking", cJSON_CreateBool(!off));
    json_set(variables, "thinking", cJSON_CreateBool(!off));  // DeepSeek's name for it
}

// Later members hide earlier ones: the model's, then the request's switches, its own variables, its messages.
static cJSON *gather_variables(const Chat *chat, const cJSON *body, bool generation_prompt, Problem *p) {
    static const char *lists[] = {"messages", "tools", "documents"};
    cJSON *variables = cJSON_Duplicate(chat->variables, true);
    Text scratch = {0};
    set_thinking(chat, variables, body, p);
    const cJSON *given, *arguments = field(p, body, "chat_template_kwargs", cJSON_Object);
    if (cJSON_GetArraySize(arguments) > 256)
        problem_set(p, 400, "chat_template_kwargs", "chat_template_kwargs takes 256 members at most");
    cJSON_ArrayForEach (given, arguments)
        if (!p->status)
            json_set(variables, given->string, disarm(chat, cJSON_Duplicate(given, true), &scratch));
    for (size_t i = 0; i < COUNT(lists); i++) {
        given = field(p, body, lists[i], cJSON_Array);
        cJSON *list = given && given->child ? cJSON_Duplicate(given, true) : cJSON_CreateNull();
        for (cJSON *message = i == 0 ? list->child : NULL; message; message = message->next)
            prepare_message(chat, message, p);
        if (i == 0 && chat->one_system) join_leading_system(list);
        json_set(variables, lists[i], disarm(chat, list, &scratch));
    }
    json_set(variables, "add_generation_prompt", cJSON_CreateBool(generation_prompt));
    text_free(&scratch);
    return variables;
}

// To leave the last message open, end it with a mark and cut the prompt there, as transformers does. If the
// template trimmed the space after the mark, it would have trimmed the message too.
#define OPEN_END "CONTINUE_FINAL_MESSAGE_TAG"

static void mark_last_message(cJSON *messages) {
    cJSON *last = messages->child->prev;
    Text content = {0};
    text_printf(&content, "%s" OPEN_END " ", json_string(last, "content", ""));
    json_set(last, "content", cJSON_CreateString(content.data));
    text_free(&content);
}

static bool cut_at_mark(Text *text, Problem *p) {
    const char *mark = NULL;
    for (const char *at = text_slice(text).data; (at = strstr(at, OPEN_END)); at++) mark = at;
    if (!mark) return refuse(p, "continue_final_message", "the chat template leaves out the last message");
    size_t length = mark - text->data;
    while (!starts_with(mark, OPEN_END " ") && length && isspace((uint8_t)text->data[length - 1])) length--;
    text_truncate(text, length);
    return true;
}

bool chat_render(Text *prompt, const Chat *chat, const cJSON *body, Problem *p) {
    int n_messages = cJSON_GetArraySize(field(p, body, "messages", cJSON_Array));
    if (n_messages < 1 || n_messages > MAX_MESSAGES)
        return refuse(p, "messages", "messages must be a list of 1 to %d messages", MAX_MESSAGES);
    if (!chat->template) return refuse(p, "messages", "%s", chat->unusable.message);
    bool open_end = field_bool(p, body, "continue_final_message", false);
    bool generation_prompt = field_bool(p, body, "add_generation_prompt", !open_end);
    if (open_end && generation_prompt)
        return refuse(p, "continue_final_message",
                      "continue_final_message and add_generation_prompt cannot both be true");

    cJSON *variables = gather_variables(chat, body, generation_prompt, p);
    if (open_end && !p->status) mark_last_message(json_get(variables, "messages"));
    const Template *template =
        chat->tool_template && json_get(variables, "tools") ? chat->tool_template : chat->template;
    Text text = {0};
    Error error;
    if (!p->status && !jinja_render(&text, template, variables, &error))
        problem_set(p, 400, "messages", "the chat template refused the request: %s", error.message);
    if (!p->status && (!open_end || cut_at_mark(&text, p))) json_bytes(prompt, text_slice(&text).data);
    text_free(&text);
    cJSON_Delete(variables);
    return !p->status;
}

bool chat_encode(Tokens *ids, const Chat *chat, const cJSON *body, Problem *p) {
    Text prompt = {0};
    Error error;
    bool add_special = field_bool(p, body, "add_special_tokens", false);  // a template writes its own BOS
    bool ok = chat_render(&prompt, chat, body, p) &&
              (tokenizer_encode(ids, chat->tokenizer, text_slice(&prompt), add_special, &error) ||
               refuse(p, "messages", "%s", error.message));
    text_free(&prompt);
    return ok;
}

// ---- 3. Opening -------------------------------------------------------------

// Does the template take this request, and write `expected` somewhere?
static bool renders(const Chat *chat, const char *request, const char *expected) {
    cJSON *body = json_parse(request, strlen(request), &(Error){0});
    Text prompt = {0};
    bool ok = chat_render(&prompt, chat, body, &(Problem){0}) && strstr(text_slice(&prompt).data, expected);
    text_free(&prompt);
    cJSON_Delete(body);
    return ok;
}

static CallSyntax find_call_syntax(const char *source, const Tokenizer *t) {
    bool tagged = strstr(source, "<tool_call>") && markers_find(t).call_open >= 0;
    if (tagged && strstr(source, "<function=")) return CALLS_XML;
    if (tagged && !strstr(source, "<arg_key>")) return CALLS_JSON;
    return strstr(source, "\"parameters\": ") && strstr(source, "ipython") ? CALLS_BARE : CALLS_NONE;
}

static void try_out(Chat *chat) {
    static const char *with_call =
        "{\"messages\":[{\"role\":\"user\",\"content\":\"a\"},{\"role\":\"assistant\",\"tool_calls\":"
        "[{\"id\":\"123456789\",\"function\":{\"name\":\"trial_call\",\"arguments\":\"{}\"}}]}]}";
    const char *source = chat->source.data;
    // A template that can read parts itself puts nothing between them. For the others, vLLM puts a newline.
    chat->part_separator = strstr(source, ".text") || strstr(source, "['text']") ? "" : "\n";
    chat->knows_developer = strstr(source, "developer");
    chat->one_system = !renders(
        chat, "{\"messages\":[{\"role\":\"system\"},{\"role\":\"system\"},{\"role\":\"user\"}]}", "");
    if (!renders(chat, with_call, "trial_call")) {
        chat->raw_calls = true;
        chat->raw_calls = renders(chat, with_call, "trial_call");
    }
    for (size_t i = 0; i < COUNT(efforts); i++) {
        Text request = {0};
        text_printf(&request,
                    "{\"messages\":[{\"role\":\"user\",\"content\":\"a\"}],\"chat_template_kwargs\":"
                    "{\"enable_thinking\":true,\"reasoning_effort\":\"%s\"}}",
                    efforts[i]);
        chat->takes_effort[i] = renders(chat, request.data, "");
        text_free(&request);
    }
    chat->call_syntax =
        find_call_syntax(chat->tool_template ? chat->tool_source.data : source, chat->tokenizer);
}

static bool read_sources(Chat *chat, const char *folder, const cJSON *config, const char *override,
                         Error *error) {
    Path apart = path_join(folder, "chat_template.jinja");
    if (override && !file_exists(override) && (strstr(override, "{{") || strstr(override, "{%")))
        return text_put(&chat->source, override), true;
    if (override || file_exists(apart.text))
        return file_read(&chat->source, override ? override : apart.text, MAX_TEMPLATE_BYTES, error);
    const cJSON *stored = json_get(config, "chat_template");
    if (cJSON_IsString(stored)) text_put(&chat->source, stored->valuestring);
    for (const cJSON *entry = stored ? stored->child : NULL; entry; entry = entry->next) {
        const char *name = json_string(entry, "name", ""), *source = json_string(entry, "template", "");
        if (!strcmp(name, "default")) text_put(&chat->source, source);
        if (!strcmp(name, "tool_use")) text_put(&chat->tool_source, source);
    }
    return chat->source.length ||
           fail(error,
                "this model has no chat template. Use /v1/completions, or start with --chat-template FILE");
}

static Template *parse_template(const Text *source, Error *error) {
    Template *template = jinja_parse(text_slice(source), error);
    if (!template) error_set(error, "the chat template cannot be read: %s", error->message);
    return template;
}

Chat *chat_open(const char *folder, const Tokenizer *t, const char *override, const cJSON *defaults,
                Error *error) {
    static const char *names[] = {"bos_token", "eos_token", "unk_token", "pad_token",
                                  "sep_token", "cls_token", "mask_token"};
    Path path = path_join(folder, "tokenizer_config.json");
    cJSON *config = file_exists(path.text) ? json_load(path.text, error) : cJSON_CreateObject();
    if (!config) return NULL;
    Chat *chat = allocate(1, sizeof *chat);
    chat->tokenizer = t;
    chat->variables = cJSON_CreateObject();
    for (size_t i = 0; i < COUNT(names); i++) {
        const char *token =
            json_string(json_get(config, names[i]), "content", json_string(config, names[i], NULL));
        if (token) json_set(chat->variables, names[i], cJSON_CreateString(token));
    }
    const cJSON *given;
    cJSON_ArrayForEach (given, defaults)
        json_set(chat->variables, given->string, cJSON_Duplicate(given, true));
    if (read_sources(chat, folder, config, override, &chat->unusable) &&
        (!chat->tool_source.length ||
         (chat->tool_template = parse_template(&chat->tool_source, &chat->unusable))))
        chat->template = parse_template(&chat->source, &chat->unusable);
    cJSON_Delete(config);
    if (chat->template) try_out(chat);
    if (chat->template || !override) return chat;
    *error = chat->unusable;
    chat_close(chat);
    return NULL;
}

CallSyntax chat_call_syntax(const Chat *chat) { return chat->call_syntax; }
const char *chat_source(const Chat *chat) { return text_slice(&chat->source).data; }
const cJSON *chat_variables(const Chat *chat) { return chat->variables; }

void chat_close(Chat *chat) {
    if (!chat) return;
    if (chat->template) jinja_free(chat->template);
    if (chat->tool_template) jinja_free(chat->tool_template);
    text_free(&chat->source);
    text_free(&chat->tool_source);
    cJSON_Delete(chat->variables);
    free(chat);
}
