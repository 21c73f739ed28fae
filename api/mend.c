/* mend.c: rewrites what a chat template cannot show into something that it can.
 *
 * A conversation must always be able to go on, with nothing lost. Yet one template ignores past calls,
 * another keeps only the last system message, and a third raises an error unless the roles alternate.
 * trial_mends.c finds out which mends a template needs. Where it needs none, the messages pass unchanged.
 *
 * Each step below is one pass over the messages, which it changes in place.
 *
 *   1. Messages   small helpers
 *   2. Thoughts
 *   3. Calls and their results
 *   4. System messages
 *   5. The order of turns
 *   6. All the steps, in order */
#include <inttypes.h>
#include <stdio.h>

#include "api/conversation.h"

// ---- 1. Messages ------------------------------------------------------------

#define BLANK " "  // content for a message that must exist, and may not be empty

static bool has_role(const cJSON *message, const char *role) { return json_is(message, "role", role); }

static cJSON *calls_of(const cJSON *message) {
    return has_role(message, "assistant") ? json_get(message, "tool_calls") : NULL;
}

static const char *content_of(const cJSON *message) { return json_string(message, "content", ""); }

static void set_string(cJSON *object, const char *name, const char *string) {
    json_set(object, name, cJSON_CreateString(string));
}

// Takes the text, and leaves it empty.
static void set_text(cJSON *object, const char *name, Text *text) {
    set_string(object, name, text_slice(text).data);
    text_free(text);
}

static void add_piece(Text *text, const char *separator, const char *piece) {
    if (text->length && *piece) text_put(text, separator);
    text_put(text, piece);
}

static cJSON *new_message(const char *role, const char *content) {
    cJSON *message = cJSON_CreateObject();
    set_string(message, "role", role);
    set_string(message, "content", content);
    return message;
}

// A step that adds or reorders messages first takes them all out, and then puts them back one by one.
static cJSON *take_all(cJSON *messages) {
    cJSON *taken = cJSON_CreateArray();
    taken->child = messages->child;
    messages->child = NULL;
    return taken;
}

static cJSON *take_first(cJSON *list) { return cJSON_DetachItemViaPointer(list, list->child); }

static cJSON *last_of(const cJSON *list) { return list->child ? list->child->prev : NULL; }

static int count_role(const cJSON *messages, const char *role) {
    int count = 0;
    for (const cJSON *message = messages->child; message; message = message->next)
        if (has_role(message, role)) count++;
    return count;
}

static cJSON *first_turn(const cJSON *messages) {
    cJSON *message = messages->child;
    while (message && is_instruction(message)) message = message->next;
    return message;
}

// ---- 2. Thoughts ------------------------------------------------------------

// It stands before a thought that may have to be reopened. No user's text holds it, because of the break.
#define THOUGHT_MARK "THOUGHT\xff_MARK"
_Static_assert(TOKEN_BREAK == '\xff', "the mark must hold a break");

static void put_thought(Text *out, Slice thought, const ThoughtSyntax *syntax) {
    text_printf(out, "%s%s", syntax->open, syntax->after_open);
    text_add(out, thought.data, thought.length);
    text_printf(out, "%s%s%s", syntax->before_close, syntax->close, syntax->after_close);
}

static void hide_every_tag(Text *text, const char *tag) {
    Text hidden = {0};
    const char *done = text_slice(text).data;
    for (const char *at = strstr(done, tag); at; at = strstr(done, tag)) {
        text_add(&hidden, done, at - done);
        put_hidden_tag(&hidden, tag);
        done = at + strlen(tag);
    }
    text_put(&hidden, done);

    text_free(text);
    *text = hidden;
}

// A model whose template has no place for calls has seen few tool loops, and SmolLM3 has seen them end only
// without thinking. After a call that follows a thought, or no tags at all, it mostly calls again or gives no
// answer. After one that is spelt as its template spells a turn without thinking, it answers.
static void write_thought_in_content(cJSON *message, unsigned mends, const ThoughtSyntax *syntax) {
    Slice thought = slice_of(json_string(message, "reasoning_content", ""));
    while (thought.length && thought.data[thought.length - 1] == '\n') thought.length--;

    Text content = {0};
    if (mends & EMPTY_THOUGHT_AT_CALLS && calls_of(message) &&
        !starts_with(content_of(message), syntax->open)) {
        put_thought(&content, slice_of(""), syntax);
        text_add(&content, thought.data, thought.length);
        if (thought.length) text_put(&content, "\n");
    } else if (thought.length) {
        if (mends & REOPEN_THOUGHT) text_put(&content, THOUGHT_MARK);
        put_thought(&content, thought, syntax);
    }
    text_put(&content, content_of(message));
    if (mends & HIDE_THOUGHT_END) hide_every_tag(&content, syntax->close);
    set_text(message, "content", &content);
    cJSON_DeleteItemFromObjectCaseSensitive(message, "reasoning_content");
}

// Thinking models are trained to see only the thoughts since the user last spoke, so older ones stay out.
static void write_thoughts_in_content(cJSON *messages, unsigned mends, const ThoughtSyntax *syntax) {
    cJSON *since_user = messages->child;
    for (cJSON *message = messages->child; message; message = message->next)
        if (has_role(message, "user")) since_user = message->next;

    for (cJSON *message = since_user; message; message = message->next)
        if (has_role(message, "assistant")) write_thought_in_content(message, mends, syntax);
}

// With thinking off, which a word in the system prompt may ask for, the template writes an empty thought too.
static void drop_doubled_thoughts(Text *prompt, const ThoughtSyntax *syntax) {
    Text twice = {0};
    put_thought(&twice, slice_of(""), syntax);
    size_t once = twice.length;
    put_thought(&twice, slice_of(""), syntax);

    Text kept = {0};
    const char *done = text_slice(prompt).data;
    for (const char *at = strstr(done, twice.data); at; at = strstr(done, twice.data)) {
        text_add(&kept, done, at - done);
        done = at + once;
    }
    text_put(&kept, done);

    text_free(prompt);
    *prompt = kept;
    text_free(&twice);
}

// The model saw an opening tag and wrote its thought. It never saw the closing tag that is now before those.
static void reopen_thoughts(Text *prompt, const ThoughtSyntax *syntax) {
    const size_t tag_length = strlen(syntax->close);
    Text kept = {0};
    const char *done = text_slice(prompt).data;
    for (const char *at = strstr(done, THOUGHT_MARK); at; at = strstr(done, THOUGHT_MARK)) {
        bool follows_tag = (size_t)(at - done) >= tag_length && starts_with(at - tag_length, syntax->close);
        text_add(&kept, done, at - done - (follows_tag ? tag_length : 0));
        done = at + strlen(THOUGHT_MARK);
    }
    text_put(&kept, done);

    text_free(prompt);
    *prompt = kept;
}

static void trim_thoughts(cJSON *messages) {
    for (cJSON *message = messages->child; message; message = message->next) {
        const cJSON *thought = json_get(message, "reasoning_content");
        size_t length = thought ? strlen(thought->valuestring) : 0;
        if (length && thought->valuestring[length - 1] == '\n') thought->valuestring[length - 1] = '\0';
    }
}

static void write_thought_as_part(cJSON *message) {
    cJSON *parts = cJSON_CreateArray();
    cJSON *thought = json_add_object(parts);
    set_string(thought, "type", "thinking");
    json_copy(thought, "thinking", message, "reasoning_content");

    cJSON *answer = json_add_object(parts);
    set_string(answer, "type", "text");
    set_string(answer, "text", content_of(message));

    json_set(message, "content", parts);
    cJSON_DeleteItemFromObjectCaseSensitive(message, "reasoning_content");
}

static void name_thoughts(cJSON *messages, unsigned mends) {
    for (cJSON *message = messages->child; message; message = message->next) {
        bool has_thought = *json_string(message, "reasoning_content", "") && has_role(message, "assistant");
        if (has_thought && mends & THOUGHT_AS_PART) write_thought_as_part(message);

        // Templates have three names for it.
        json_copy(message, "thinking", message, "reasoning_content");
        json_copy(message, "reasoning", message, "reasoning_content");
    }
}

// ---- 3. Calls and their results ---------------------------------------------

enum { FARTHEST = 256 };  // that a search for a call's result, or for a result's call, goes

// A string as it is, and anything else as JSON.
static void put_value(Text *out, const cJSON *value) {
    if (cJSON_IsString(value)) {
        text_put(out, value->valuestring);
    } else {
        json_write(out, value, &PYTHON_STYLE);
    }
}

static void put_json_body(Text *out, const cJSON *function, const CallSyntax *syntax) {
    text_printf(out, "{%s: ", syntax->name_key);
    json_write(out, json_get(function, "name"), NULL);
    text_printf(out, ", %s: ", syntax->arguments_key);
    put_value(out, json_get(function, "arguments"));
    text_put(out, "}");
}

static void put_pairs_body(Text *out, const cJSON *function, const CallSyntax *syntax) {
    const char *gap = syntax->gap;
    text_printf(out, "%s%s%s%s", syntax->name_open, json_string(function, "name", ""), syntax->name_close,
                gap);

    const cJSON *arguments = json_get(function, "arguments");
    if (cJSON_IsObject(arguments)) {
        for (const cJSON *value = arguments->child; value; value = value->next) {
            text_printf(out, "%s%s%s%s", syntax->key_open, value->string, syntax->key_close, syntax->padding);
            put_value(out, value);
            text_printf(out, "%s%s%s", syntax->padding, syntax->value_close, gap);
        }
    } else {
        put_value(out, arguments);
    }
    text_put(out, syntax->body_close);
}

static void put_call(Text *out, const cJSON *function, const CallSyntax *syntax) {
    if (syntax->open) text_printf(out, "%s%s", syntax->open, syntax->gap);
    if (syntax->body == NAME_IN_JSON) {
        put_json_body(out, function, syntax);
    } else {
        put_pairs_body(out, function, syntax);
    }
    if (syntax->close) text_printf(out, "%s%s", syntax->gap, syntax->close);
}

static void write_calls_in_content(cJSON *messages, const Syntax *syntax) {
    // A template with no syntax of its own gets the commonest.
    if (!syntax_has_calls(syntax)) syntax = &syntaxes[JSON_IN_TAGS];

    for (cJSON *message = messages->child; message; message = message->next) {
        const cJSON *calls = calls_of(message);
        if (!calls) continue;

        Text content = {0};
        text_put(&content, content_of(message));
        for (const cJSON *call = calls->child; call; call = call->next) {
            if (content.length && content.data[content.length - 1] != '\n') text_put(&content, "\n");
            put_call(&content, json_get(call, "function"), &syntax->calls);
        }
        set_text(message, "content", &content);
        cJSON_DeleteItemFromObjectCaseSensitive(message, "tool_calls");
    }
}

static void mend_arguments(cJSON *messages, unsigned mends) {
    for (cJSON *message = messages->child; message; message = message->next) {
        const cJSON *calls = calls_of(message);
        if (!calls) continue;

        Text content = {0};
        text_put(&content, content_of(message));
        for (const cJSON *call = calls->child; call; call = call->next) {
            cJSON *function = json_get(call, "function");
            Text arguments = {0};
            put_value(&arguments, json_get(function, "arguments"));
            if (mends & ARGUMENTS_AS_TEXT) {
                set_string(function, "arguments", arguments.data);
            } else if (!cJSON_IsObject(json_get(function, "arguments"))) {
                add_piece(&content, "\n", arguments.data);
                json_set(function, "arguments", cJSON_CreateObject());
            }
            text_free(&arguments);
        }
        set_text(message, "content", &content);
    }
}

// A hash, so that a call and its result still agree.
static void shorten_id(cJSON *object, const char *name) {
    uint64_t hash = 0;
    for (const char *c = json_string(object, name, ""); *c; c++) hash = scramble(hash + (uint8_t)*c);

    char id[10];
    snprintf(id, sizeof id, "%09" PRIx64, hash >> 28);
    if (strlen(json_string(object, name, "")) != strlen(id)) set_string(object, name, id);
}

static void shorten_ids(cJSON *messages) {
    for (cJSON *message = messages->child; message; message = message->next) {
        cJSON *calls = calls_of(message);
        cJSON *call;
        cJSON_ArrayForEach (call, calls) shorten_id(call, "id");
        if (has_role(message, "tool")) shorten_id(message, "tool_call_id");
    }
}

static void name_results(cJSON *messages) {
    const cJSON *calls = NULL;
    for (cJSON *message = messages->child; message; message = message->next) {
        if (!has_role(message, "tool")) calls = calls_of(message);
        if (!has_role(message, "tool") || !calls || json_get(message, "name")) continue;

        const char *id = json_string(message, "tool_call_id", "");
        const cJSON *call = calls->child;
        for (int i = 0; call && i < FARTHEST; i++) {
            if (json_is(call, "id", id)) json_copy(message, "name", json_get(call, "function"), "name");
            call = call->next;
        }
    }
}

static void give_results_to_user(cJSON *messages, bool only_orphans) {
    bool follows_call = false;
    for (cJSON *message = messages->child; message; message = message->next) {
        if (!has_role(message, "tool")) {
            follows_call = calls_of(message);
        } else if (!only_orphans || !follows_call) {
            Text content = {0};
            bool is_tagged = starts_with(content_of(message), "<tool_response>");
            text_printf(&content, is_tagged ? "%s" : "<tool_response>\n%s\n</tool_response>",
                        content_of(message));
            set_text(message, "content", &content);
            set_string(message, "role", "user");
        }
    }
}

// gpt-oss's template shows the text beside a call as its thought, and refuses both at once. Nor can the text
// have a message of its own, which would be an answer, and end the loop: all thoughts before that are
// dropped.
static void move_text_to_thoughts(cJSON *messages) {
    cJSON *since_answer = messages->child;
    for (cJSON *message = messages->child; message; message = message->next)
        if (has_role(message, "assistant") && !calls_of(message)) since_answer = message->next;

    for (cJSON *message = since_answer; message; message = message->next) {
        if (!calls_of(message) || !*content_of(message)) continue;
        Text thought = {0};
        text_put(&thought, json_string(message, "reasoning_content", ""));
        add_piece(&thought, "\n\n", content_of(message));
        set_text(message, "reasoning_content", &thought);
        set_string(message, "content", "");
    }
}

// The thought came before the text, so it goes with that.
static cJSON *take_text(cJSON *message) {
    cJSON *text = new_message("assistant", content_of(message));
    json_copy(text, "reasoning_content", message, "reasoning_content");
    json_set(text, "end_turn", cJSON_CreateFalse());  // Muse's word for it

    set_string(message, "content", "");
    cJSON_DeleteItemFromObjectCaseSensitive(message, "reasoning_content");
    return text;
}

static void set_text_apart(cJSON *messages) {
    cJSON *pending = take_all(messages);
    while (pending->child) {
        cJSON *message = take_first(pending);
        if (calls_of(message) && *content_of(message)) cJSON_AddItemToArray(messages, take_text(message));
        cJSON_AddItemToArray(messages, message);
    }
    cJSON_Delete(pending);
}

// Takes a call's result from the results at the front of `pending`. Clients send results in the order of the
// calls or of their finishing, so the search is short. Without ids, the next result is the call's.
static cJSON *take_result(cJSON *pending, const cJSON *call) {
    const char *id = json_string(call, "id", NULL);
    cJSON *result = pending->child;
    for (int i = 0; i < FARTHEST && has_role(result, "tool"); i++) {
        bool matches = !id || !json_get(result, "tool_call_id") || json_is(result, "tool_call_id", id);
        if (matches) return cJSON_DetachItemViaPointer(pending, result);
        result = result->next;
    }
    return NULL;
}

static void order_results(cJSON *messages) {
    cJSON *pending = take_all(messages);
    while (pending->child) {
        cJSON *message = take_first(pending);
        cJSON_AddItemToArray(messages, message);

        const cJSON *calls = calls_of(message);
        const cJSON *call;
        cJSON_ArrayForEach (call, calls) {
            cJSON *result = take_result(pending, call);
            if (result) cJSON_AddItemToArray(messages, result);
        }
    }
    cJSON_Delete(pending);
}

static void give_each_call_a_turn(cJSON *messages) {
    cJSON *pending = take_all(messages);
    while (pending->child) {
        cJSON *message = take_first(pending);
        cJSON_AddItemToArray(messages, message);
        if (!calls_of(message)) continue;

        // The first call stays with the message's text and thought.
        cJSON *calls = take_all(calls_of(message));
        for (bool first = true; calls->child; first = false) {
            if (!first) {
                message = new_message("assistant", "");
                json_set(message, "tool_calls", cJSON_CreateArray());
                cJSON_AddItemToArray(messages, message);
            }
            cJSON *call = take_first(calls);
            cJSON_AddItemToArray(calls_of(message), call);
            cJSON *result = take_result(pending, call);
            if (result) cJSON_AddItemToArray(messages, result);
        }
        cJSON_Delete(calls);
    }
    cJSON_Delete(pending);
}

// ---- 4. System messages -----------------------------------------------------

static void rename_role(cJSON *from, const char *role, const char *new_role) {
    for (cJSON *message = from; message; message = message->next)
        if (has_role(message, role)) set_string(message, "role", new_role);
}

// A note that comes between a call and its results would part them, so it waits until they are through.
static void move_notes_after_results(cJSON *messages) {
    cJSON *pending = take_all(messages);
    cJSON *notes = cJSON_CreateArray();
    bool in_results = false;
    while (pending->child || notes->child) {
        const cJSON *next = pending->child;
        if (in_results && is_instruction(next)) {
            cJSON_AddItemToArray(notes, take_first(pending));
        } else if (notes->child && !has_role(next, "tool")) {
            cJSON_AddItemToArray(messages, take_first(notes));
        } else {
            in_results = calls_of(next) || (in_results && has_role(next, "tool"));
            cJSON_AddItemToArray(messages, take_first(pending));
        }
    }
    cJSON_Delete(notes);
    cJSON_Delete(pending);
}

// Joins to a message all that follow it with the same role: their text, their thoughts and their calls.
static void absorb_repeats(cJSON *messages, cJSON *message) {
    const char *role = json_string(message, "role", "");
    if (!has_role(message->next, role)) return;

    Text content = {0};
    Text thought = {0};
    text_put(&content, content_of(message));
    text_put(&thought, json_string(message, "reasoning_content", ""));
    while (has_role(message->next, role)) {
        cJSON *repeat = cJSON_DetachItemViaPointer(messages, message->next);
        add_piece(&content, "\n\n", content_of(repeat));
        add_piece(&thought, "\n\n", json_string(repeat, "reasoning_content", ""));

        cJSON *calls = calls_of(repeat);
        if (calls && !calls_of(message)) json_set(message, "tool_calls", cJSON_CreateArray());
        while (calls && calls->child) cJSON_AddItemToArray(calls_of(message), take_first(calls));
        cJSON_Delete(repeat);
    }
    set_text(message, "content", &content);
    if (thought.length) set_text(message, "reasoning_content", &thought);
    text_free(&thought);
}

static void mend_system_messages(cJSON *messages, unsigned mends) {
    if (mends & DEVELOPER_AS_SYSTEM) rename_role(messages->child, "developer", "system");
    bool has_rivals = mends & RIVAL_SYSTEM_AS_USER && count_role(messages, "system") > 1;
    if (mends & LATER_SYSTEM_AS_USER || has_rivals) rename_role(first_turn(messages), "system", "user");
    if (!messages->child || !has_role(messages->child, "system")) return;

    if (mends & (JOIN_SYSTEM | SYSTEM_IN_USER)) absorb_repeats(messages, messages->child);
    if (mends & SYSTEM_IN_USER) {
        set_string(messages->child, "role", "user");
        absorb_repeats(messages, messages->child);
    }
}

void add_to_system_message(cJSON *messages, const char *text) {
    // Of several at the start, it goes in the last.
    cJSON *system = NULL;
    for (cJSON *message = messages->child; is_instruction(message); message = message->next) system = message;

    if (system) {
        Text content = {0};
        text_put(&content, content_of(system));
        add_piece(&content, "\n\n", text);
        set_text(system, "content", &content);
    } else {
        cJSON *rest = take_all(messages);
        cJSON_AddItemToArray(messages, new_message("system", text));
        while (rest->child) cJSON_AddItemToArray(messages, take_first(rest));
        cJSON_Delete(rest);
    }
}

// ---- 5. The order of turns --------------------------------------------------

static void join_repeats(cJSON *messages) {
    for (cJSON *message = messages->child; message; message = message->next)
        if (has_role(message, "user") || has_role(message, "assistant")) absorb_repeats(messages, message);
}

static void add_blank_turns(cJSON *messages, unsigned mends) {
    const cJSON *first = first_turn(messages);
    bool lacks_user = (mends & USER_FIRST && first && !has_role(first, "user")) ||
                      (mends & SOME_USER && !count_role(messages, "user"));

    cJSON *pending = take_all(messages);
    while (is_instruction(pending->child)) cJSON_AddItemToArray(messages, take_first(pending));
    if (lacks_user) cJSON_AddItemToArray(messages, new_message("user", BLANK));

    while (pending->child) {
        bool in_tool_loop = has_role(last_of(messages), "tool") || calls_of(last_of(messages));
        if (mends & REPLY_BEFORE_USER && in_tool_loop && has_role(pending->child, "user"))
            cJSON_AddItemToArray(messages, new_message("assistant", BLANK));
        cJSON_AddItemToArray(messages, take_first(pending));
    }
    cJSON_Delete(pending);
}

static void mend_empty_replies(cJSON *messages, unsigned mends) {
    for (cJSON *message = messages->child; message; message = message->next) {
        const char *content = json_string(message, "content", NULL);  // NULL if it is a list of parts
        if (!has_role(message, "assistant") || !content || *content) continue;
        if (mends & NULL_CONTENT && calls_of(message)) json_set(message, "content", cJSON_CreateNull());
        if (mends & FILL_EMPTY && !calls_of(message)) set_string(message, "content", BLANK);
    }
}

// ---- 6. All the steps, in order ---------------------------------------------

void messages_mend(cJSON *messages, unsigned mends, const Habits *habits) {
    // Thoughts go first, while only the user's own messages have that role.
    if (mends & THOUGHT_IN_CONTENT) write_thoughts_in_content(messages, mends, &habits->syntax.thought);
    if (mends & TRIM_THOUGHT) trim_thoughts(messages);

    // Results follow their calls.
    move_notes_after_results(messages);
    if (mends & RESULTS_IN_ORDER) order_results(messages);
    if (mends & NAME_RESULTS) name_results(messages);

    // Then all that changes a message's role.
    mend_system_messages(messages, mends);
    if (mends & (RESULTS_AS_USER | ORPHANS_AS_USER))
        give_results_to_user(messages, !(mends & RESULTS_AS_USER));

    // Then the calls, which may add to the content.
    if (mends & CALLS_IN_CONTENT) write_calls_in_content(messages, &habits->syntax);
    if (mends & (ARGUMENTS_AS_TEXT | ONLY_OBJECTS)) mend_arguments(messages, mends);
    if (mends & SHORT_IDS) shorten_ids(messages);

    // Then the number and order of the messages.
    if (mends & JOIN_REPEATS) join_repeats(messages);
    if (mends & TEXT_IN_THOUGHT) move_text_to_thoughts(messages);
    if (mends & TEXT_APART) set_text_apart(messages);
    if (mends & ONE_CALL_A_TURN) give_each_call_a_turn(messages);
    add_blank_turns(messages, mends);

    // Last, all that leaves the standard form.
    name_thoughts(messages, mends);
    mend_empty_replies(messages, mends);
}

void prompt_mend(Text *prompt, unsigned mends, const Habits *habits) {
    if (mends & EMPTY_THOUGHT_AT_CALLS) drop_doubled_thoughts(prompt, &habits->syntax.thought);
    if (mends & REOPEN_THOUGHT) reopen_thoughts(prompt, &habits->syntax.thought);
}
