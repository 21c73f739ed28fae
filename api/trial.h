/* trial.h: the small conversations by which a chat template is tried, and what each trial finds.
 *
 * Nothing is concluded from the model's name: people tune one family with another's template, and edit
 * templates by hand. */
#ifndef PONDER_TRIAL_H
#define PONDER_TRIAL_H

#include "api/conversation.h"

// ---- trial_prompts.c ----
// A conversation is written as one letter for each message:
//
//   S  system      A  a reply         C  a call                  T  a thought and a call
//   D  developer   E  an empty reply  P  two calls               B  a call with broken arguments
//   U  user        R  a call's result M  some text and a call    W  a thought and a reply
//                                     X  a thought, some text and a call
//
// Each piece of text in it is a word of its own: trial0x, trial1x, ... The prompt must hold them all.

typedef struct {
    cJSON *request;
    int n_words, n_calls, n_results;
} Trial;

#define SWITCHED(on) "\"chat_template_kwargs\":{\"enable_thinking\":" on ",\"thinking\":" on "}"
#define ONE_TOOL                                                                            \
    "\"tools\":[{\"type\":\"function\",\"function\":{\"name\":\"f\",\"description\":\"d\"," \
    "\"parameters\":{\"type\":\"object\",\"properties\":{\"key\":{\"type\":\"string\",\"description\":\"d\"}}}}}]"

// `fields` are the request's other fields, as JSON.
Trial trial_new(Slice letters, const char *fields);
bool render_trial(Text *prompt, const Chat *chat, const Trial *trial);
// Both at once. The caller frees the prompt, which is empty if the template raised an error.
Text trial_prompt(const Chat *chat, const char *letters, const char *fields);

static inline bool same_text(const Text *a, const Text *b) {
    return slice_is(text_slice(a), text_slice(b).data);
}

Slice text_before(const Text *text, const char *word);  // empty if the word is not there
// Two prompts differ only in one place, where `model` has this word. Gives what `other` has there, or nothing
// if they differ elsewhere too.
Slice trial_in_place_of_word(Slice other, Slice model, const char *word);

// ---- What trials.c calls. Each fills in a part of chat->habits ----

void find_switches(Chat *chat);                // trial_switches.c
void find_mends(Chat *chat, bool with_tools);  // trial_mends.c
void find_tool_mends(Chat *chat);              // the same. The syntax of calls must be known

#endif
