/* trial_switches.c: finds how a chat template is told whether its model is to think, and how much.
 *
 * Templates do it in four ways, and some in more than one:
 *
 *   a switch                enable_thinking, or thinking           Qwen, Gemma 4, GLM, DeepSeek
 *   an effort               reasoning_effort, reasoning_strength   gpt-oss, Muse, GLM-5.2
 *   an effort of "none"     is the only switch                     Mistral Medium
 *   a default system prompt asks for a thought                     Ministral
 *
 * render.c then speaks to the template in its own way, whichever way the request spoke in. */
#include <stdio.h>

#include "api/trial.h"

// ---- The switch -------------------------------------------------------------

static bool find_switch(const Chat *chat) {
    Text off = trial_prompt(chat, "U", "{" SWITCHED("false") "}");
    Text on = trial_prompt(chat, "U", "{" SWITCHED("true") "}");
    bool differs = !same_text(&on, &off);
    text_free(&off);
    text_free(&on);
    return differs;
}

// A system message takes the place of the default one. If that showed the model how to write a thought, the
// model then seldom writes any.
static void find_thinking_prompt(Chat *chat) {
    Text with_default = trial_prompt(chat, "U", "{}");
    Text with_own = trial_prompt(chat, "SU", "{}");

    // The question's word is the first of one conversation, and the second of the other.
    Slice usual = trial_in_place_of_word(text_before(&with_default, "trial0x"),
                                         text_before(&with_own, "trial1x"), "trial0x");
    const char *open = chat->habits.syntax.thought.open;
    if (memmem(usual.data, usual.length, open, strlen(open)))
        text_add(&chat->habits.thinking_prompt, usual.data, usual.length);

    text_free(&with_default);
    text_free(&with_own);
}

// ---- The effort -------------------------------------------------------------

#define NO_LEVEL "unheard-of"

// A template that prints any word it is given does not show which its model was trained on. Then those are
// taken to be the levels from low to `highest`, which are what the variable's inventor documents.
typedef struct {
    const char *name;
    Effort highest;
} EffortVariable;

static const EffortVariable effort_variables[] = {
    {.name = "reasoning_effort", .highest = EFFORT_HIGH},     // OpenAI's
    {.name = "reasoning_strength", .highest = EFFORT_XHIGH},  // Meta's
};

static Text render_effort(const Chat *chat, const char *variable, const char *effort) {
    char fields[256];
    snprintf(fields, sizeof fields,
             "{\"chat_template_kwargs\":{\"enable_thinking\":true,\"thinking\":true,\"%s\":\"%s\"}}",
             variable, effort);
    return trial_prompt(chat, "U", fields);
}

// Is the word in the text, with these right before and after it?
static bool has_word(const Text *text, const char *before, const char *word, const char *after) {
    char sought[32];
    snprintf(sought, sizeof sought, "%s%s%s", before, word, after);
    return strcasestr(text_slice(text).data, sought) != NULL;
}

static void drop_untrained_levels(bool takes[N_EFFORTS], const Chat *chat, Effort highest) {
    for (int effort = 0; effort < N_EFFORTS; effort++) {
        const char *name = effort_names[effort];
        bool is_usual = effort >= EFFORT_LOW && effort <= (int)highest;
        bool is_named = has_word(&chat->source, "'", name, "'") || has_word(&chat->source, "\"", name, "\"");
        if (!is_usual && !is_named) takes[effort] = false;
    }
}

// Returns whether the template reads this variable.
static bool find_levels(bool takes[N_EFFORTS], const Chat *chat, const EffortVariable *variable) {
    // It takes a level if it treats it otherwise than a word that means nothing.
    Text unknown = render_effort(chat, variable->name, NO_LEVEL);
    bool renders[N_EFFORTS];
    bool is_read = false;
    for (int effort = 0; effort < N_EFFORTS; effort++) {
        Text prompt = render_effort(chat, variable->name, effort_names[effort]);
        renders[effort] = prompt.length > 0;
        takes[effort] = renders[effort] && !same_text(&prompt, &unknown);
        if (takes[effort]) is_read = true;
        text_free(&prompt);
    }

    // One level may be what the template does by default, as GLM does max. Then its prompt names it.
    for (int effort = EFFORT_LOW; effort < N_EFFORTS && is_read; effort++)
        if (renders[effort] && has_word(&unknown, " ", effort_names[effort], "")) takes[effort] = true;

    if (has_word(&unknown, "", NO_LEVEL, "")) drop_untrained_levels(takes, chat, variable->highest);
    text_free(&unknown);
    return is_read;
}

static bool has_no_effort_by_default(const Chat *chat, const char *variable) {
    Text none = render_effort(chat, variable, effort_names[EFFORT_NONE]);
    Text unsaid = trial_prompt(chat, "U", "{" SWITCHED("true") "}");
    bool is_same = same_text(&none, &unsaid);
    text_free(&none);
    text_free(&unsaid);
    return is_same;
}

// ---- All of them ------------------------------------------------------------

void find_switches(Chat *chat) {
    // The template's own default is in question here, so the server's variables are set aside.
    Chat bare = *chat;
    bare.variables = cJSON_Duplicate(chat->variables, true);
    for (size_t i = 0; i < COUNT(effort_variables); i++)
        cJSON_DeleteItemFromObjectCaseSensitive(bare.variables, effort_variables[i].name);

    Habits *h = &chat->habits;
    h->has_switch = find_switch(&bare);
    for (size_t i = 0; i < COUNT(effort_variables) && !h->effort_variable; i++)
        if (find_levels(h->takes_effort, &bare, &effort_variables[i]))
            h->effort_variable = effort_variables[i].name;
    if (h->takes_effort[EFFORT_NONE]) h->needs_effort = has_no_effort_by_default(&bare, h->effort_variable);
    cJSON_Delete(bare.variables);

    if (!h->has_switch) find_thinking_prompt(chat);
}
