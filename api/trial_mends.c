/* trial_mends.c: finds the least rewriting (mend.c) with which a chat template loses nothing.
 *
 *   1. What is lost     or makes the template raise an error
 *   2. What is garbled  it is all there, but not as the model wrote it
 *   3. Tools */
#include <stdio.h>

#include "api/trial.h"

// ---- 1. What is lost --------------------------------------------------------

// A word right after a single quote is in a list or a dict that the template printed as Python, not knowing
// it.
static bool shows_word(const Text *prompt, int number) {
    char word[32];
    snprintf(word, sizeof word, "trial%dx", number);
    const char *found = strstr(text_slice(prompt).data, word);
    return found && (found == prompt->data || found[-1] != '\'');
}

// Is nothing lost from any of these conversations, with the mends that the chat has now?
static bool shows_all(const Chat *chat, const char *conversations, bool with_tools) {
    const char *fields = with_tools ? "{" SWITCHED("true") "," ONE_TOOL "}" : "{" SWITCHED("true") "}";
    bool ok = true;
    for (const char *at = conversations; ok && *at; at += strspn(at, " ")) {
        Slice letters = {at, strcspn(at, " ")};
        at += letters.length;

        Trial trial = trial_new(letters, fields);
        Text prompt = {0};
        ok = render_trial(&prompt, chat, &trial);
        for (int i = 0; ok && i < trial.n_words; i++) ok = shows_word(&prompt, i);
        text_free(&prompt);
        cJSON_Delete(trial.request);
    }
    return ok;
}

// If a row's conversations lose something, its remedies are tried in turn, and the first that works is kept.
// A row may lean on the mends of those above it.
static const struct {
    const char *conversations;
    unsigned remedies[8];
} rows[] = {
    {"UUAAU", {JOIN_REPEATS}},
    {"AU", {USER_FIRST}},
    {"UEU", {FILL_EMPTY}},
    {"SU", {SYSTEM_IN_USER}},
    {"SSU", {JOIN_SYSTEM}},
    {"S A", {SOME_USER}},
    {"US UASU", {LATER_SYSTEM_AS_USER}},
    {"SUASU SUS", {RIVAL_SYSTEM_AS_USER}},
    {"DU SDU SUADU", {DEVELOPER_AS_SYSTEM}},
    {"UCR",
     {ARGUMENTS_AS_TEXT, NULL_CONTENT, ARGUMENTS_AS_TEXT | NULL_CONTENT, SHORT_IDS, RESULTS_AS_USER,
      CALLS_IN_CONTENT, CALLS_IN_CONTENT | RESULTS_AS_USER}},
    {"UCRU", {REPLY_BEFORE_USER}},
    {"CRAU", {USER_FIRST}},
    {"UR UAR UARA", {ORPHANS_AS_USER}},
    {"UPRR", {ONE_CALL_A_TURN}},
    {"UMRAU", {TEXT_APART}},
    {"UBR", {ONLY_OBJECTS}},
    {"UTR", {THOUGHT_AS_PART, THOUGHT_IN_CONTENT, THOUGHT_IN_CONTENT | HIDE_THOUGHT_END}},
    {"UXRXR", {TEXT_IN_THOUGHT}},
};

// ---- 2. What is garbled -----------------------------------------------------

static cJSON *message_of(const Trial *trial, int index) {
    return cJSON_GetArrayItem(json_get(trial->request, "messages"), index);
}

static void set_string(cJSON *object, const char *name, const char *string) {
    json_set(object, name, cJSON_CreateString(string));
}

// Frees the trial. The caller frees the prompt.
static Text finish_trial(const Chat *chat, Trial *trial) {
    Text prompt = {0};
    render_trial(&prompt, chat, trial);
    cJSON_Delete(trial->request);
    return prompt;
}

// Gemma 4 puts the text that came before a call after its result, and then ends the turn, which leaves the
// model none to reply in.
static bool moves_text_past_result(const Chat *chat, const char *fields) {
    Text prompt = trial_prompt(chat, "UMR", fields);
    const char *result = strstr(text_slice(&prompt).data, "trial4x");
    bool moves = result && strstr(result, "trial1x");
    text_free(&prompt);
    return moves;
}

// If the prompt is the same with two results' ids exchanged, the model can only go by their order.
static bool ignores_whose_result(const Chat *chat, const char *fields) {
    Trial trial = trial_new(slice_of("UPRR"), fields);
    const cJSON *calls = json_get(message_of(&trial, 1), "tool_calls");
    json_copy(message_of(&trial, 2), "tool_call_id", calls->child->next, "id");
    json_copy(message_of(&trial, 3), "tool_call_id", calls->child, "id");

    Text exchanged = finish_trial(chat, &trial);
    Text usual = trial_prompt(chat, "UPRR", fields);
    bool ignores = same_text(&exchanged, &usual);
    text_free(&exchanged);
    text_free(&usual);
    return ignores;
}

// Muse's template finds a result's name by searching all the calls of the conversation for its id. That is
// slow, and wrong for a client that numbers the calls of each turn anew.
static bool confuses_reused_ids(const Chat *chat, const char *fields) {
    Trial trial = trial_new(slice_of("UCRCR"), fields);
    const cJSON *first_result = message_of(&trial, 2);
    json_copy(json_get(message_of(&trial, 3), "tool_calls")->child, "id", first_result, "tool_call_id");
    json_copy(message_of(&trial, 4), "tool_call_id", first_result, "tool_call_id");

    // Then the second call's name comes before the first result.
    Text prompt = finish_trial(chat, &trial);
    const char *name = strstr(text_slice(&prompt).data, "trial4x");
    bool confuses = name && strstr(name, "trial3x");
    text_free(&prompt);
    return confuses;
}

// A thought is sent with the newline before its closing tag. Most templates that write one strip that first.
static bool doubles_last_newline(const Chat *chat, const char *fields) {
    Trial trial = trial_new(slice_of("UTR"), fields);
    set_string(message_of(&trial, 1), "reasoning_content", "trial1x\n");
    Text ended = finish_trial(chat, &trial);
    Text bare = trial_prompt(chat, "UTR", fields);

    bool doubles = strstr(text_slice(&bare).data, "trial1x\n") && !same_text(&ended, &bare);
    text_free(&ended);
    text_free(&bare);
    return doubles;
}

// DeepSeek-V3.1 begins every past reply with a closing tag, as it does a reply without thinking.
static bool closes_before_thought(const Chat *chat, const char *fields) {
    const ThoughtSyntax *syntax = &chat->habits.syntax.thought;
    Text tags = {0};
    text_printf(&tags, "%s%s", syntax->close, syntax->open);
    Text prompt = trial_prompt(chat, "UTR", fields);

    bool closes = strstr(text_slice(&prompt).data, tags.data) != NULL;
    text_free(&tags);
    text_free(&prompt);
    return closes;
}

// For a template that has no place for calls, two more things decide whether its model can follow a tool
// loop.
static unsigned find_loop_mends(const Chat *chat, const char *fields) {
    unsigned mends = 0;

    // A result must not look like something that the user said.
    Text as_result = trial_prompt(chat, "UCR", fields);
    Text as_user = trial_prompt(chat, "UCU", fields);
    if (same_text(&as_result, &as_user)) mends |= RESULTS_AS_USER;

    // Does it put an empty thought before a past reply, when thinking is off?
    Text off = trial_prompt(chat, "UAU", "{" SWITCHED("false") ",\"add_generation_prompt\":false}");
    const char *question = strstr(text_slice(&off).data, "trial0x");
    if (question && strstr(question, chat->habits.syntax.thought.open)) mends |= EMPTY_THOUGHT_AT_CALLS;

    text_free(&as_result);
    text_free(&as_user);
    text_free(&off);
    return mends;
}

void find_mends(Chat *chat, bool with_tools) {
    unsigned *mends = &chat->habits.mends[with_tools];

    // Some templates print any role that they are given, though their model never saw this one.
    if (!strstr(chat->source.data, "developer")) *mends = DEVELOPER_AS_SYSTEM;
    if (!shows_all(chat, "U", with_tools)) return;

    for (size_t row = 0; row < COUNT(rows); row++) {
        // The list of remedies ends with a 0, which leaves the mends as they were.
        unsigned before = *mends;
        for (int i = 0; !shows_all(chat, rows[row].conversations, with_tools); i++) {
            *mends = before | rows[row].remedies[i];
            if (!rows[row].remedies[i]) break;
        }
    }

    const char *fields = with_tools ? "{" ONE_TOOL "}" : "{}";
    if (*mends & CALLS_IN_CONTENT) *mends |= find_loop_mends(chat, fields);
    if (moves_text_past_result(chat, fields)) *mends |= TEXT_APART;
    if (ignores_whose_result(chat, fields)) *mends |= RESULTS_IN_ORDER;
    if (confuses_reused_ids(chat, fields)) *mends |= NAME_RESULTS;
    if (*mends & THOUGHT_IN_CONTENT) {
        if (closes_before_thought(chat, fields)) *mends |= REOPEN_THOUGHT;
    } else if (doubles_last_newline(chat, fields)) {
        *mends |= TRIM_THOUGHT;
    }
}

// ---- 3. Tools ---------------------------------------------------------------

#define TOOL(members) \
    "{\"tools\":[{\"type\":\"function\",\"function\":{\"name\":\"trial_tool\"" members "}}]}"
#define WITH_PARAMETER(schema) \
    ",\"description\":\"d\",\"parameters\":{\"type\":\"object\",\"properties\":{\"key\":" schema "}}"

static bool shows_tool(const Chat *chat, const char *fields) {
    Text prompt = trial_prompt(chat, "U", fields);
    bool shows = strstr(text_slice(&prompt).data, "trial_tool") != NULL;
    text_free(&prompt);
    return shows;
}

// It is what a reply with a call has in place of another reply's text.
static void find_example_call(Chat *chat) {
    static const char fields[] = "{" ONE_TOOL ",\"add_generation_prompt\":false}";
    Trial trial = trial_new(slice_of("UC"), fields);
    cJSON *function = json_get(json_get(message_of(&trial, 1), "tool_calls")->child, "function");
    set_string(function, "name", EXAMPLE_NAME);
    set_string(function, "arguments", EXAMPLE_ARGUMENTS);

    Text call = finish_trial(chat, &trial);
    Text reply = trial_prompt(chat, "UA", fields);
    Slice example = trial_in_place_of_word(text_slice(&call), text_slice(&reply), "trial1x");
    text_add(&chat->habits.example_call, example.data, example.length);
    text_free(&call);
    text_free(&reply);
}

void find_tool_mends(Chat *chat) {
    unsigned *mends = &chat->habits.mends[true];
    if (shows_tool(chat, TOOL(WITH_PARAMETER("{\"type\":\"string\",\"description\":\"d\"}")))) {
        if (!shows_tool(chat, TOOL(""))) *mends |= COMPLETE_TOOLS;
        if (!shows_tool(chat, TOOL(WITH_PARAMETER("{\"type\":\"integer\",\"enum\":[1],\"default\":1}"))))
            *mends |= DEFAULTS_AS_TEXT;
    } else if (syntax_has_calls(&chat->habits.syntax)) {
        find_example_call(chat);
        *mends |= TOOLS_IN_SYSTEM;
    }
}
