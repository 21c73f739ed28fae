/* trial_switches.c: finds how a chat template is told whether its model is to think, and how much. */
#include <stdio.h>

#include "api/trial.h"

static bool find_switch(const Chat *chat) {
    Text off = trial_prompt(chat, "U", "{" SWITCHED("false") "}");
    Text on = trial_prompt(chat, "U", "{" SWITCHED("true") "}");
    bool differs = !same_text(&on, &off);
    text_free(&off);
    text_free(&on);
    return differs;
}

static Text render_effort(const Chat *chat, const char *effort) {
    char fields[256];
    snprintf(
        fields, sizeof fields,
        "{\"chat_template_kwargs\":{\"enable_thinking\":true,\"thinking\":true,\"reasoning_effort\":\"%s\"}}",
        effort);
    return trial_prompt(chat, "U", fields);
}

// A template takes a level if it treats it otherwise than a word that means nothing.
static void find_efforts(Chat *chat) {
    Habits *h = &chat->habits;
    Text unknown = render_effort(chat, "unheard-of");
    bool renders[N_EFFORTS];
    for (int effort = 0; effort < N_EFFORTS; effort++) {
        Text prompt = render_effort(chat, effort_names[effort]);
        renders[effort] = prompt.length > 0;
        h->takes_effort[effort] = renders[effort] && !same_text(&prompt, &unknown);
        if (h->takes_effort[effort]) h->reads_effort = true;
        text_free(&prompt);
    }

    // One level may be what the template does by default, as GLM does max. Then its prompt names it.
    for (int effort = EFFORT_LOW; effort < N_EFFORTS && h->reads_effort; effort++) {
        Text word = {0};
        text_printf(&word, " %s", effort_names[effort]);
        if (renders[effort] && strcasestr(text_slice(&unknown).data, word.data))
            h->takes_effort[effort] = true;
        text_free(&word);
    }
    text_free(&unknown);
}

void find_switches(Chat *chat) {
    chat->habits.has_switch = find_switch(chat);
    find_efforts(chat);
}
