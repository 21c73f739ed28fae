/* terminal.h: what `ponder run` and `ponder chat` share: a reply that is shown as it comes, and its messages.
 */
#ifndef PONDER_TERMINAL_H
#define PONDER_TERMINAL_H

#include "api/commands.h"

// ---- terminal.c ----

typedef struct {  // one question, and what the model said to it
    Ask ask;
    Reply reply;
    Problem problem;
    Text thought, answer;
} TerminalTurn;

// With no messages, the caller adds a bare prompt to the Ask.
TerminalTurn terminal_begin_turn(const Settings *s, const cJSON *messages);
// Shows the answer on stdout, and the thought on `aside`. `fields` are a request's, which beat the flags; or
// NULL. If it fails, turn->problem says why.
bool terminal_run_turn(TerminalTurn *turn, const cJSON *fields, FILE *aside);
bool has_only_thought(const TerminalTurn *turn);
void terminal_free_turn(TerminalTurn *turn);

cJSON *new_message(const char *role, Slice content);
cJSON *first_messages(const Settings *s);  // a list, with any system prompt
// Would the template take these messages, and one more question?
bool can_go_on(const cJSON *messages, const Chat *chat, Error *error);

// ---- saved_chat.c ----

typedef struct {  // the file that a chat was last saved in or loaded from. It starts as zeros, for none
    Path path;
    uint64_t hash;  // of what it held then
} ChatFile;

// Any other file that is there already is written over only with `replace`. Failure changes nothing.
bool chat_file_save(ChatFile *file, const Path *path, const cJSON *messages, const char *model, bool replace,
                    Error *error);
cJSON *chat_file_load(ChatFile *file, const Path *path, const Chat *chat, Error *error);  // the messages

#endif
