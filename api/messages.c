/* messages.c: a client's messages, checked and put in the standard form of conversation.h.
 *
 * Clients disagree on small things: content as parts or as a string, four names for a thought, a call's
 * arguments as text or as an object. All of that ends here. So does any power of a user's text to act as a
 * control token.
 *
 *   1. Disarming   text stays text
 *   2. Content     parts -> a thought and a string
 *   3. Messages */
#include <ctype.h>
#include <stdlib.h>

#include "api/conversation.h"
#include "api/parts.h"

// ---- 1. Disarming -----------------------------------------------------------

static void replace_string(char **string, Text *text) {
    char *copy = json_copy_string(text_slice(text));
    cJSON_free(*string);
    *string = copy;
    text_free(text);
}

static void disarm_string(char **string, const Tokenizer *t) {
    Text safe = {0};
    tokenizer_disarm(&safe, t, slice_of(*string));
    replace_string(string, &safe);
}

cJSON *disarm_json(cJSON *value, const Tokenizer *t) {
    if (cJSON_IsString(value)) disarm_string(&value->valuestring, t);
    for (cJSON *member = value->child; member; member = member->next) {
        if (member->string) disarm_string(&member->string, t);
        disarm_json(member, t);
    }
    return value;
}

// The tags in a past reply are the model's own, and stay tokens even where the tokenizer calls them special.
// But many templates drop all that comes before a </think>, so one that ends no thought is hidden from them.
static void disarm_reply(char **reply, bool has_thought_apart, const Chat *chat) {
    const ThoughtSyntax *thought = &chat->habits.syntax.thought;
    const CallSyntax *calls = &chat->habits.syntax.calls;
    if (!calls->open || calls->is_reserved) calls = &syntaxes[JSON_IN_TAGS].calls;
    const char *tags[] = {thought->open, thought->close, calls->open, calls->close};
    const char first_bytes[] = {tags[0][0], tags[1][0], tags[2][0], tags[3][0], '\0'};
    const char *thought_end = find_inline_thought_end(*reply, has_thought_apart, thought);

    // Disarm the text between the tags.
    const char *done = *reply;
    Text safe = {0};
    for (const char *at = strpbrk(done, first_bytes); at; at = strpbrk(at + 1, first_bytes)) {
        for (size_t i = 0; i < COUNT(tags); i++) {
            if (!starts_with(at, tags[i])) continue;
            tokenizer_disarm(&safe, chat->tokenizer, (Slice){done, at - done});
            if (tags[i] == thought->close && at != thought_end) {
                put_hidden_tag(&safe, tags[i]);
            } else {
                text_put(&safe, tags[i]);
            }
            done = at + strlen(tags[i]);
        }
    }
    tokenizer_disarm(&safe, chat->tokenizer, slice_of(done));
    replace_string(reply, &safe);
}

// In a system prompt /think and /no_think are switches, which some templates obey and delete wherever they
// find them. One that is only a part of a word, as in docs/thinking.md or </think>, is hidden from them.
static void hide_false_switches(char **prompt) {
    static const char *const switches[] = {"/think", "/no_think"};
    const char *done = *prompt;
    Text safe = {0};
    for (const char *at = strchr(done, '/'); at; at = strchr(at + 1, '/')) {
        for (size_t i = 0; i < COUNT(switches); i++) {
            if (!starts_with(at, switches[i])) continue;
            char next = at[strlen(switches[i])];
            if (!isalnum((uint8_t)next) && !(next && strchr("_-/>", next))) continue;
            text_add(&safe, done, at + 1 - done);
            text_put_char(&safe, TOKEN_BREAK);
            done = at + 1;
        }
    }
    text_put(&safe, done);
    replace_string(prompt, &safe);
}

// The content of any message but a reply was disarmed when its parts were joined. Reserved markers are never
// sent as content, so what spells one there is text.
static void disarm_message(cJSON *message, const Chat *chat) {
    const Tokenizer *t = chat->tokenizer;
    const cJSON *content = json_get(message, "content");
    bool is_reply = json_is(message, "role", "assistant");
    for (cJSON *member = message->child; member; member = member->next) {
        disarm_string(&member->string, t);
        if (member != content) {
            disarm_json(member, t);
        } else if (is_reply && chat->habits.syntax.thought.is_reserved) {
            disarm_string(&member->valuestring, t);
        } else if (is_reply) {
            disarm_reply(&member->valuestring, json_get(message, "reasoning_content"), chat);
        }
    }
    if (is_instruction(message)) hide_false_switches(&json_get(message, "content")->valuestring);
}

// ---- 2. Content -------------------------------------------------------------

static bool is_one_of(const char *word, const char *const *words, size_t n) {
    for (size_t i = 0; i < n; i++)
        if (!strcmp(word, words[i])) return true;
    return false;
}

// Anthropic's clients give a thought as a string, and Mistral's as a list of text parts.
static void add_thought_part(Text *thought, const cJSON *part) {
    if (thought->length) text_put(thought, "\n\n");
    text_put(thought,
             json_string(part, "thinking", json_string(part, "reasoning", json_string(part, "text", ""))));

    const cJSON *pieces = json_get(part, "thinking");
    const cJSON *piece;
    cJSON_ArrayForEach (piece, pieces) text_put(thought, json_string(piece, "text", ""));
}

static void add_text_part(Text *content, const cJSON *part, Problem *p) {
    Text text = {0};
    if (cJSON_IsObject(part) && !part->child)
        problem_set(p, 400, "messages", "a part of a message's content is empty");
    add_part(&text, part, p);
    text_put(content, text_slice(&text).data);
    text_free(&text);
}

// Disarms the text onto the end of `out`, and leaves it empty.
static void move_disarmed(Text *out, Text *text, const Chat *chat) {
    tokenizer_disarm(out, chat->tokenizer, text_slice(text));
    text_truncate(text, 0);
}

// The system prompt that Mistral publishes shows the model how to think, by a thought of its own.
static void add_example_thought(Text *out, const cJSON *part, const Chat *chat) {
    Text example = {0};
    add_thought_part(&example, part);
    text_put(out, chat->habits.syntax.thought.open);
    move_disarmed(out, &example, chat);
    text_put(out, chat->habits.syntax.thought.close);
    text_free(&example);
}

// Joins the parts of the content into a string, but for a reply's thought.
static void join_parts(cJSON *message, Text *thought, const Chat *chat, Problem *p) {
    static const char *const thoughtful[] = {"thinking", "reasoning", "reasoning_text"};
    bool is_reply = json_is(message, "role", "assistant");
    bool takes_example = is_instruction(message) && chat->habits.mends[false] & THOUGHT_AS_PART;
    Text safe = {0};  // what is disarmed already
    Text text = {0};  // what follows that

    const cJSON *given = field(p, message, "content", cJSON_String | cJSON_Array);
    text_put(&text, json_string(message, given ? "content" : "refusal", ""));
    bool is_first_text = true;
    const cJSON *part;
    cJSON_ArrayForEach (part, given) {
        bool is_thought = is_one_of(json_string(part, "type", ""), thoughtful, COUNT(thoughtful));
        if (is_thought && is_reply) {
            add_thought_part(thought, part);
        } else if (is_thought && takes_example) {
            move_disarmed(&safe, &text, chat);
            add_example_thought(&safe, part, chat);
        } else if (!is_reply || !json_is(part, "type", "redacted_thinking")) {
            if (!is_first_text) text_put(&text, chat->habits.part_separator);
            is_first_text = false;
            add_text_part(&text, part, p);
        }
    }

    // A reply's tags may be the model's own, so disarm_reply deals with those.
    if (!is_reply) move_disarmed(&safe, &text, chat);
    json_set(message, "content", cJSON_CreateString(is_reply ? text.data : safe.data));
    text_free(&safe);
    text_free(&text);
}

// Makes the content a string, and gathers the thought from wherever the client put it.
static void standardize_content(cJSON *message, const Chat *chat, Problem *p) {
    Text thought = {0};
    join_parts(message, &thought, chat, p);

    // A client that gives a thought in two places gives the same one twice, or leaves one empty.
    const char *apart[] = {field_string(p, message, "reasoning_content", NULL),
                           field_string(p, message, "reasoning", NULL),
                           json_string(message, "thinking", NULL)};
    for (size_t i = 0; i < COUNT(apart); i++)
        if (apart[i] && !thought.length) text_put(&thought, apart[i]);
    cJSON_DeleteItemFromObjectCaseSensitive(message, "reasoning_content");
    cJSON_DeleteItemFromObjectCaseSensitive(message, "reasoning");
    cJSON_DeleteItemFromObjectCaseSensitive(message, "thinking");
    if (thought.data) json_set(message, "reasoning_content", cJSON_CreateString(thought.data));
    text_free(&thought);
}

// ---- 3. Messages ------------------------------------------------------------

// A custom tool takes free text, and is shown as a function of one string.
static void rename_custom_call(cJSON *call) {
    const cJSON *custom = json_get(call, "custom");
    if (!custom || json_get(call, "function")) return;

    cJSON *function = cJSON_CreateObject();
    json_copy(function, "name", custom, "name");
    json_copy(cJSON_AddObjectToObject(function, "arguments"), "input", custom, "input");
    json_set(call, "function", function);
    json_set(call, "type", cJSON_CreateString("function"));
}

// Arguments that are no JSON, as in a call that was cut off, stay a string. So do those for a template that
// wants one, which then shows them as they were written.
static void standardize_call(cJSON *call, const Chat *chat, Problem *p) {
    rename_custom_call(call);
    cJSON *function = json_get(call, "function");
    if (!json_string(function, "name", NULL))
        problem_set(p, 400, "messages", "a tool call has no function.name");
    const cJSON *arguments = field(p, function, "arguments", cJSON_String | cJSON_Object);
    if (p->status) return;

    if (!json_get(call, "type")) json_set(call, "type", cJSON_CreateString("function"));
    if (cJSON_IsObject(arguments)) return;

    Text text = {0};
    json_bytes(&text, json_string(function, "arguments", ""));
    cJSON *parsed = text.length ? json_parse(text.data, text.length, &(Error){0}) : cJSON_CreateObject();
    if (cJSON_IsNull(parsed)) {
        cJSON_Delete(parsed);
        parsed = cJSON_CreateObject();
    } else if (text.length && chat->habits.mends[true] & ARGUMENTS_AS_TEXT) {
        cJSON_Delete(parsed);
        parsed = NULL;
    }
    if (parsed) json_set(function, "arguments", parsed);
    text_free(&text);
}

// DeepSeek's name for a later system message, Llama's for a tool's result, and what OpenAI had before tools.
static void rename_older_forms(cJSON *message) {
    if (json_is(message, "role", "latest_reminder")) json_set(message, "role", cJSON_CreateString("system"));
    if (json_is(message, "role", "ipython") || json_is(message, "role", "function"))
        json_set(message, "role", cJSON_CreateString("tool"));
    if (!json_get(message, "function_call") || cJSON_GetArraySize(json_get(message, "tool_calls"))) return;

    cJSON *calls = cJSON_CreateArray();
    json_copy(json_add_object(calls), "function", message, "function_call");
    json_set(message, "tool_calls", calls);
    cJSON_DeleteItemFromObjectCaseSensitive(message, "function_call");
}

static void standardize_message(cJSON *message, const Chat *chat, Problem *p) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    rename_older_forms(message);
    if (!is_one_of(json_string(message, "role", ""), roles, COUNT(roles))) {
        problem_set(p, 400, "messages",
                    "each message needs a role of system, developer, user, assistant or tool");
        return;
    }

    // Templates ask whether the member is there, not whether it is empty.
    cJSON *calls = field(p, message, "tool_calls", cJSON_Array);
    cJSON *call;
    cJSON_ArrayForEach (call, calls) standardize_call(call, chat, p);
    if (!calls || !calls->child) cJSON_DeleteItemFromObjectCaseSensitive(message, "tool_calls");

    standardize_content(message, chat, p);
    const Habits *h = &chat->habits;
    bool wants_thought_apart = h->syntax.thought.is_reserved || h->mends[true] & REOPEN_THOUGHT;
    if (wants_thought_apart && json_is(message, "role", "assistant"))
        take_inline_thought(message, &h->syntax);
    disarm_message(message, chat);
}

void messages_standardize(cJSON *messages, const Chat *chat, Problem *p) {
    for (cJSON *message = messages->child; message && !p->status; message = message->next)
        standardize_message(message, chat, p);
}
