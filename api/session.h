/* session.h: the inside of a Session, for a trace to look at. */
#ifndef PONDER_SESSION_H
#define PONDER_SESSION_H

#include "load/checkpoint.h"

struct Session {
    Checkpoint *checkpoint;
    Model *model;
    int length;     // the tokens that have been through the model
    int *pages;     // it has the whole cache to itself, so this is 0, 1, 2...
    Token *tokens;  // (max_tokens) room for a step
    float *logits;  // (V)
    Hooks hooks;    // a trace's, while it runs
};

// Could these ids follow the first `length` tokens of a text?
bool session_check_ids(const Session *s, int length, const int *ids, int count, Error *error);

#endif
