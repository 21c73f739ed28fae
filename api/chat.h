/* chat.h: a conversation to a prompt, by the model's own template. */
#ifndef PONDER_CHAT_H
#define PONDER_CHAT_H

#include "api/fields.h"

typedef enum { MODE_UNSAID, MODE_ON, MODE_OFF } ThinkingMode;
typedef enum {
    EFFORT_UNSAID = -1,
    EFFORT_NONE,
    EFFORT_MINIMAL,
    EFFORT_LOW,
    EFFORT_MEDIUM,
    EFFORT_HIGH,
    EFFORT_XHIGH,
    EFFORT_MAX,
    N_EFFORTS,
} Effort;

extern const char *const effort_names[N_EFFORTS];
Effort find_effort(const char *name);  // EFFORT_UNSAID for any other word, and for NULL

typedef struct {            // all that goes into a prompt. A template wants JSON, so much of it stays JSON
    const cJSON *messages;  // a list in the form of chat completions, or NULL
    const cJSON *tools, *documents;  // lists, or NULL
    const cJSON *variables;          // the request's own, for the template; or NULL
    ThinkingMode mode;
    Effort effort;
    bool open_end;           // the reply goes on from the last message
    bool generation_prompt;  // the prompt ends by opening a new reply
    bool add_special;        // the tokenizer adds its BOS, though a template writes its own
} Conversation;

typedef struct Chat Chat;

// `override` is a template or the name of its file, or NULL. `defaults` are variables for every request.
Chat *chat_open(const Checkpoint *checkpoint, const char *override, const cJSON *defaults, Error *error);
void chat_close(Chat *chat);

// Users' control tokens come out with a TOKEN_BREAK in them.
bool chat_render(Text *prompt, const Chat *chat, const Conversation *conversation, Problem *p);

const Syntax *chat_syntax(const Chat *chat);                  // never NULL
const int *chat_end_of_turn(const Chat *chat, int vocab);     // the id that closes a reply, or NULL
const char *chat_spelt_end(const Chat *chat);                 // or a tag that is no token, or ""
bool chat_takes_effort(const Chat *chat, Effort effort);      // the template knows this level
Effort chat_nearest_effort(const Chat *chat, Effort wanted);  // that the template takes, or EFFORT_UNSAID
bool chat_has_switch(const Chat *chat);                       // enable_thinking changes its prompt
const char *chat_source(const Chat *chat);
const cJSON *chat_variables(const Chat *chat);  // bos_token, eos_token and the like

#endif
