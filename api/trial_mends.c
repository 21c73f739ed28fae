/* trial_mends.c: finds the least rewriting (mend.c) with which a chat template loses nothing. */
#include <stdio.h>

#include "api/trial.h"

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
    {"S", {SOME_USER}},
    {"US UASU", {LATER_SYSTEM_AS_USER}},
    {"SUASU SUS", {RIVAL_SYSTEM_AS_USER}},
    {"DU SDU SUADU", {DEVELOPER_AS_SYSTEM}},
    {"UCR",
     {ARGUMENTS_AS_TEXT, NULL_CONTENT, ARGUMENTS_AS_TEXT | NULL_CONTENT, SHORT_IDS, RESULTS_AS_USER,
      CALLS_IN_CONTENT, CALLS_IN_CONTENT | RESULTS_AS_USER}},
    {"UCRU", {REPLY_BEFORE_USER}},
    {"CRAU", {USER_FIRST}},
    {"UR UAR", {ORPHANS_AS_USER}},
    {"UPRR", {ONE_CALL_A_TURN}},
    {"UMRAU", {TEXT_APART}},
    {"UBR", {ONLY_OBJECTS}},
    {"UTR", {THOUGHT_AS_PART, THOUGHT_IN_CONTENT, THOUGHT_IN_CONTENT | HIDE_THOUGHT_END}},
};

// For a template that has no place for calls, two more things decide whether its model can follow a tool
// loop.
static unsigned find_loop_mends(const Chat *chat, bool with_tools) {
    const char *fields = with_tools ? "{" ONE_TOOL "}" : "{}";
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
    if (*mends & CALLS_IN_CONTENT) *mends |= find_loop_mends(chat, with_tools);
}
