/* render.c: messages to a prompt, by the model's own Jinja template.
 *
 * The messages are first checked (messages.c) and put in a form that this template can show (mend.c).
 *
 *   1. Thinking    a switch and an effort, as this template spells them
 *   2. Variables   what the template sees
 *   3. Open ends   prompts that stop inside the last message
 *   4. Rendering   a conversation -> a prompt */
#include <ctype.h>

#include "api/conversation.h"
#include "api/seams.h"

enum { MAX_MESSAGES = 100000 };

const char *const effort_names[N_EFFORTS] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};

// ---- 1. Thinking ------------------------------------------------------------

Effort find_effort(const char *name) {
    for (int effort = 0; name && effort < N_EFFORTS; effort++)
        if (!strcmp(name, effort_names[effort])) return effort;
    return EFFORT_UNSAID;
}

bool chat_takes_effort(const Chat *chat, Effort effort) { return chat->habits.takes_effort[effort]; }

// Of two that are equally near, the higher. Only a request for none gets none.
Effort chat_nearest_effort(const Chat *chat, Effort wanted) {
    const bool *takes = chat->habits.takes_effort;
    if (wanted == EFFORT_NONE && !takes[EFFORT_NONE] && chat->habits.has_switch) return EFFORT_UNSAID;
    for (int distance = 0; distance < N_EFFORTS; distance++) {
        int higher = (int)wanted + distance;
        int lower = (int)wanted - distance;
        if (higher < N_EFFORTS && takes[higher]) return higher;
        if (lower > EFFORT_NONE && takes[lower]) return lower;
    }
    return EFFORT_UNSAID;
}

static void set_effort(cJSON *variables, const Chat *chat, Effort wanted) {
    Effort effort = chat_nearest_effort(chat, wanted);
    if (effort != EFFORT_UNSAID)
        json_set(variables, chat->habits.effort_variable, cJSON_CreateString(effort_names[effort]));
}

static void set_switch(cJSON *variables, const Chat *chat, bool on) {
    json_set(variables, "enable_thinking", cJSON_CreateBool(on));
    json_set(variables, "thinking", cJSON_CreateBool(on));  // DeepSeek's name for it

    // A template that takes an effort of none may have no other switch.
    const Habits *h = &chat->habits;
    if (!h->takes_effort[EFFORT_NONE]) return;
    const char *effort = json_string(variables, h->effort_variable, NULL);
    bool has_no_effort = effort ? !strcmp(effort, effort_names[EFFORT_NONE]) : h->needs_effort;
    if (on && has_no_effort) set_effort(variables, chat, EFFORT_HIGH);
    if (!on && !h->has_switch) set_effort(variables, chat, EFFORT_NONE);
}

static void set_thinking(cJSON *variables, const Chat *chat, const Conversation *c) {
    if (c->mode) set_switch(variables, chat, c->mode == MODE_ON);
    if (c->effort != EFFORT_UNSAID) set_effort(variables, chat, c->effort);
}

// Variables that were written for another family's template work with this one too. Where they hold this
// template's own name for a thing, that has the last word.
static void respell_thinking(cJSON *variables, const Chat *chat, const cJSON *given) {
    const cJSON *qwen = json_get(given, "enable_thinking");
    const cJSON *deepseek = json_get(given, "thinking");
    const cJSON *either = qwen ? qwen : deepseek;
    if (cJSON_IsBool(either)) set_switch(variables, chat, cJSON_IsTrue(either));
    json_copy(variables, "thinking", given, "thinking");

    const char *own_name = chat->habits.effort_variable;
    if (!own_name) return;
    Effort effort = find_effort(json_string(given, "reasoning_effort", NULL));
    if (effort != EFFORT_UNSAID) set_effort(variables, chat, effort);
    json_copy(variables, own_name, given, own_name);
}

// ---- 2. Variables -----------------------------------------------------------

// Templates expect none, not an empty list.
static cJSON *copy_list(const Chat *chat, const cJSON *list) {
    if (!list || !list->child) return cJSON_CreateNull();
    return disarm_json(cJSON_Duplicate(list, true), chat->tokenizer);
}

// Later members hide earlier ones: the model's, then the request's switches, its own variables, its lists.
static cJSON *gather_variables(const Chat *chat, const Conversation *c, Problem *p) {
    cJSON *variables = cJSON_Duplicate(chat->variables, true);
    respell_thinking(variables, chat, chat->variables);
    set_thinking(variables, chat, c);
    respell_thinking(variables, chat, c->variables);

    if (cJSON_GetArraySize(c->variables) > 256)
        problem_set(p, 400, "chat_template_kwargs", "chat_template_kwargs takes 256 members at most");
    for (const cJSON *given = c->variables ? c->variables->child : NULL; given && !p->status;
         given = given->next)
        json_set(variables, given->string, disarm_json(cJSON_Duplicate(given, true), chat->tokenizer));

    json_set(variables, "tools", copy_list(chat, c->tools));
    json_set(variables, "documents", copy_list(chat, c->documents));

    cJSON *messages = cJSON_Duplicate(c->messages, true);
    messages_standardize(messages, chat, p);
    json_set(variables, "messages", messages);
    return variables;
}

static unsigned mends_for(const Chat *chat, const cJSON *variables) {
    return chat->habits.mends[json_get(variables, "tools") != NULL];
}

// A request that turns thinking on gets the template's own words for it, which its system message replaced.
static void ask_for_thought(cJSON *variables, const Habits *habits) {
    if (!habits->thinking_prompt.length || !json_bool(variables, "enable_thinking", false)) return;
    cJSON *messages = json_get(variables, "messages");
    const cJSON *first = messages->child;
    if (!is_instruction(first)) return;

    bool asks_already = strstr(json_string(first, "content", ""), habits->syntax.thought.open) != NULL;
    if (!asks_already) add_to_system_message(messages, habits->thinking_prompt.data);
}

static void describe_tools(cJSON *variables, const Habits *habits) {
    Text description = {0};
    tools_describe(&description, json_get(variables, "tools"), text_slice(&habits->example_call).data);
    add_to_system_message(json_get(variables, "messages"), description.data);
    text_free(&description);
}

// A template may make a control token of a role, as in '<|' + role + '|>', or of any word that no client
// wrote.
static void vouch_for_words(cJSON *variables, const Chat *chat) {
    for (cJSON *v = variables->child; v; v = v->next) {
        if (!cJSON_IsString(v)) continue;
        bool is_default = json_is(chat->variables, v->string, v->valuestring);
        if (is_default || find_effort(v->valuestring) != EFFORT_UNSAID) v->type |= JINJA_OWN;
    }

    for (cJSON *message = json_get(variables, "messages")->child; message; message = message->next) {
        cJSON *role = json_get(message, "role");
        if (role) role->type |= JINJA_OWN;
    }
}

static bool render(Text *out, const Chat *chat, cJSON *variables, bool generation_prompt, Problem *p) {
    unsigned mends = mends_for(chat, variables);
    ask_for_thought(variables, &chat->habits);
    if (mends & TOOLS_IN_SYSTEM) describe_tools(variables, &chat->habits);
    tools_mend(json_get(variables, "tools"), mends);
    messages_mend(json_get(variables, "messages"), mends, &chat->habits);
    json_set(variables, "add_generation_prompt", cJSON_CreateBool(generation_prompt));

    bool for_tools = chat->tool_template && json_get(variables, "tools");
    const Template *template = for_tools ? chat->tool_template : chat->template;
    vouch_for_words(variables, chat);
    Text text = {0}, origins = {0};
    Error error;
    bool ok = jinja_render_traced(&text, &origins, template, variables, &error);
    if (ok) disarm_seams(out, chat->tokenizer, text_slice(&text), text_slice(&origins).data);
    text_free(&text);
    text_free(&origins);
    if (!ok) return refuse(p, "messages", "the chat template refused the request: %s", error.message);

    prompt_mend(out, mends, &chat->habits);
    return true;
}

// ---- 3. Open ends -----------------------------------------------------------
// To leave the last message open, end it with a mark and cut the prompt there, as transformers does.

#define OPEN_END "CONTINUE_FINAL_MESSAGE_TAG"

static void add_mark(cJSON *message, const char *member, const char *mark) {
    Text marked = {0};
    text_printf(&marked, "%s%s", json_string(message, member, ""), mark);
    json_set(message, member, cJSON_CreateString(marked.data));
    text_free(&marked);
}

// With `may_trim`: if the template trimmed the space after the mark, it would have trimmed the message too.
static bool cut_at_mark(Text *text, bool may_trim, Problem *p) {
    const char *mark = NULL;
    for (const char *at = strstr(text_slice(text).data, OPEN_END); at; at = strstr(at + 1, OPEN_END))
        mark = at;
    if (!mark) return refuse(p, "continue_final_message", "the chat template leaves out the last message");

    size_t length = mark - text->data;
    bool trims = may_trim && !starts_with(mark, OPEN_END " ");
    while (trims && length && isspace((uint8_t)text->data[length - 1])) length--;
    text_truncate(text, length);
    return true;
}

// Is the message a reply that has not yet finished its thought? If so, that is left in reasoning_content.
static bool ends_in_thought(cJSON *message, const ThoughtSyntax *syntax) {
    if (!json_is(message, "role", "assistant") || json_get(message, "tool_calls")) return false;
    if (json_bool(message, THOUGHT_IS_CLOSED, false)) return false;
    const char *content = json_string(message, "content", "");
    if (*json_string(message, "reasoning_content", "")) return !*content;
    if (!starts_with(content, syntax->open) || strstr(content, syntax->close)) return false;

    const char *thought = content + strlen(syntax->open);
    if (*thought == '\n') thought++;
    if (!*thought) return false;
    json_set(message, "reasoning_content", cJSON_CreateString(thought));
    json_set(message, "content", cJSON_CreateString(""));
    return true;
}

// But for white space.
static bool ends_with(const Text *prompt, const char *tag) {
    size_t length = prompt->length;
    while (length && isspace((uint8_t)prompt->data[length - 1])) length--;
    return length >= strlen(tag) && starts_with(prompt->data + length - strlen(tag), tag);
}

// For a template with no place for a thought: begin a new reply, and write the thought so far into it.
static bool render_open_thought(Text *out, const Chat *chat, cJSON *variables, Problem *p) {
    cJSON *messages = json_get(variables, "messages");
    cJSON *last = cJSON_DetachItemViaPointer(messages, messages->child->prev);
    set_switch(variables, chat, true);
    bool ok = render(out, chat, variables, true, p);

    const ThoughtSyntax *syntax = &chat->habits.syntax.thought;
    if (!ends_with(out, syntax->open)) text_printf(out, "%s%s", syntax->open, syntax->after_open);
    text_put(out, json_string(last, "reasoning_content", ""));
    cJSON_Delete(last);
    return ok;
}

// Templates show a thought only in a reply to something. If there is nothing, a blank message stands in.
static void put_question_before(cJSON *messages, cJSON *last) {
    const cJSON *before = last == messages->child ? NULL : last->prev;
    if (json_is(before, "role", "user") || json_is(before, "role", "tool")) return;

    cJSON_DetachItemViaPointer(messages, last);
    cJSON *question = json_add_object(messages);
    json_set(question, "role", cJSON_CreateString("user"));
    json_set(question, "content", cJSON_CreateString(" "));
    cJSON_AddItemToArray(messages, last);
}

static bool render_open_end(Text *out, const Chat *chat, cJSON *variables, Problem *p) {
    cJSON *messages = json_get(variables, "messages");
    cJSON *last = messages->child->prev;
    bool in_thought = ends_in_thought(last, &chat->habits.syntax.thought);
    if (in_thought) put_question_before(messages, last);
    if (in_thought && mends_for(chat, variables) & THOUGHT_IN_CONTENT)
        return render_open_thought(out, chat, variables, p);

    add_mark(last, in_thought ? "reasoning_content" : "content", OPEN_END " ");
    if (!render(out, chat, variables, false, p)) return false;
    return cut_at_mark(out, !in_thought, p);
}

// ---- 4. Rendering -----------------------------------------------------------

bool chat_render(Text *prompt, const Chat *chat, const Conversation *c, Problem *p) {
    int n_messages = cJSON_GetArraySize(c->messages);
    if (n_messages < 1 || n_messages > MAX_MESSAGES)
        return refuse(p, "messages", "messages must be a list of 1 to %d messages", MAX_MESSAGES);
    if (!chat->template) return refuse(p, "messages", "%s", chat->unusable.message);
    if (c->open_end && c->generation_prompt)
        return refuse(p, "continue_final_message",
                      "continue_final_message and add_generation_prompt cannot both be true");

    cJSON *variables = gather_variables(chat, c, p);
    Text text = {0};
    bool ok;
    if (p->status) {
        ok = false;
    } else if (c->open_end) {
        ok = render_open_end(&text, chat, variables, p);
    } else {
        ok = render(&text, chat, variables, c->generation_prompt, p);
    }

    if (ok) json_bytes(prompt, text_slice(&text).data);
    text_free(&text);
    cJSON_Delete(variables);
    return ok;
}
