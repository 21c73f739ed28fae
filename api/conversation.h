/* conversation.h: what the files that turn a conversation into a prompt share. Others need only chat.h.
 *
 *   a client's messages -> messages.c -> the standard form -> mend.c -> what the template shows -> render.c
 *
 * In the standard form a message has a role of system, developer, user, assistant or tool, and a string as
 * its content. An assistant's may also have reasoning_content, and tool_calls whose arguments are JSON. */
#ifndef PONDER_CONVERSATION_H
#define PONDER_CONVERSATION_H

#include "api/chat.h"
#include "lib/jinja.h"

// Each of these rewrites something that some templates drop, or raise an error on.
typedef enum {
    DEVELOPER_AS_SYSTEM = 1 << 0,
    JOIN_SYSTEM = 1 << 1,           // the leading system messages become one
    SYSTEM_IN_USER = 1 << 2,        // and that one goes at the head of the first user message
    LATER_SYSTEM_AS_USER = 1 << 3,  // it stays in its place, which keeps the cached prefix
    RIVAL_SYSTEM_AS_USER = 1 << 4,  // the same, but only where there are several

    JOIN_REPEATS = 1 << 5,       // neighbours of one role become one message
    USER_FIRST = 1 << 6,         // a blank user message opens a conversation that the assistant began
    SOME_USER = 1 << 7,          // the same, for a conversation with no user at all
    FILL_EMPTY = 1 << 8,         // an empty reply becomes a blank one
    REPLY_BEFORE_USER = 1 << 9,  // a blank reply ends a tool loop that the user interrupted

    ORPHANS_AS_USER = 1 << 10,    // results that follow no call
    RESULTS_AS_USER = 1 << 11,    // all results
    CALLS_IN_CONTENT = 1 << 12,   // spelt as the model wrote them
    ARGUMENTS_AS_TEXT = 1 << 13,  // not as an object
    ONLY_OBJECTS = 1 << 14,       // arguments that are no object, as in a cut call, move to the content
    NULL_CONTENT = 1 << 15,       // beside calls, in place of an empty string
    SHORT_IDS = 1 << 16,          // nine letters and digits
    TEXT_APART = 1 << 17,         // the text before calls gets a message of its own
    ONE_CALL_A_TURN = 1 << 18,    // each call gets one, followed by its result
    TEXT_IN_THOUGHT = 1 << 19,    // the text before calls ends their thought, while that is shown
    RESULTS_IN_ORDER = 1 << 20,   // that of their calls, where nothing else tells which is whose
    NAME_RESULTS = 1 << 21,       // each gets the name of its call's function

    THOUGHT_AS_PART = 1 << 22,         // a part of the content, of the type "thinking"
    THOUGHT_IN_CONTENT = 1 << 23,      // between its tags
    HIDE_THOUGHT_END = 1 << 24,        // from a template that would cut the content there
    EMPTY_THOUGHT_AT_CALLS = 1 << 25,  // and the real one after it, as text
    REOPEN_THOUGHT = 1 << 26,          // a thought in the content replaces a lone closing tag before it
    TRIM_THOUGHT = 1 << 27,            // of its last newline, which the template writes again

    COMPLETE_TOOLS = 1 << 28,    // each gets a description and parameters, if only empty ones
    DEFAULTS_AS_TEXT = 1 << 29,  // the default of a parameter that is a choice
    TOOLS_IN_SYSTEM = 1 << 30,   // they are described at the end of the system message
} Mend;

typedef struct {        // what the trials found
    unsigned mends[2];  // that the template needs: without tools, and with them
    Syntax syntax;
    const char *part_separator;
    int end_of_turn;     // the token that closes a reply, or -1
    char spelt_end[32];  // or the tag that does, where that is no token
    Text example_call;   // as the template writes one, for TOOLS_IN_SYSTEM

    bool has_switch;              // enable_thinking changes the prompt
    const char *effort_variable;  // the name under which it reads an effort, or NULL
    bool takes_effort[N_EFFORTS];
    bool needs_effort;     // its effort is none unless it is given one, even with the switch on
    Text thinking_prompt;  // its default system message, if that is what asks for a thought
} Habits;

struct Chat {
    const Tokenizer *tokenizer;
    Text source, tool_source;  // a few models have a second template, for requests with tools
    Template *template, *tool_template;
    Error unusable;  // why there is no template. Completions still work
    cJSON *variables;
    Habits habits;
};

static inline bool is_instruction(const cJSON *message) {
    return json_is(message, "role", "system") || json_is(message, "role", "developer");
}

// messages.c. Both change their argument in place.
void messages_standardize(cJSON *messages, const Chat *chat, Problem *p);
cJSON *disarm_json(cJSON *value, const Tokenizer *t);  // no string in it can then spell a control token

// inline.c. The first gives the tag that ends a thought in a reply's content, or NULL. The second moves such
// a thought to reasoning_content, and notes in a member of the reply whether it was closed.
const char *find_inline_thought_end(const char *reply, bool has_thought_apart, const ThoughtSyntax *syntax);
void take_inline_thought(cJSON *reply, const Syntax *syntax);
#define THOUGHT_IS_CLOSED "thought_is_closed"

// mend.c. The messages are in the standard form.
void messages_mend(cJSON *messages, unsigned mends, const Habits *habits);
void prompt_mend(Text *prompt, unsigned mends, const Habits *habits);  // what the template made of them
void add_to_system_message(cJSON *messages, const char *text);         // which is made if there is none

// mend_tools.c. The tools are in the form of chat completions, or NULL.
void tools_mend(cJSON *tools, unsigned mends);
void tools_describe(Text *out, const cJSON *tools, const char *example_call);
#define EXAMPLE_NAME "tool_call_name"
#define EXAMPLE_ARGUMENTS "tool_call_arguments"

static const JsonStyle PYTHON_STYLE = {.comma = ", ", .colon = ": "};

// trials.c
void find_habits(Chat *chat);

// Writes a tag so that a template's string operations cannot find it. See TOKEN_BREAK.
static inline void put_hidden_tag(Text *out, const char *tag) {
    text_printf(out, "%c%c%s", tag[0], TOKEN_BREAK, tag + 1);
}

#endif
