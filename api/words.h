/* words.h: a model's vocabulary, as grammars see it. Each engine has one, for all its requests. */
#ifndef PONDER_WORDS_H
#define PONDER_WORDS_H

#include <pthread.h>

#include "core.h"
#include "lib/grammar.h"

typedef struct Words {
    TokenIndex *index;  // NULL until a request has needed it
    Slice *tokens;      // (count): the bytes that each id stands for in a grammar
    int count;
    int call_open;         // the id of <tool_call>
    uint64_t *everything;  // a mask that allows any token
    size_t mask_bytes;
} Words;

void words_need(Words *words, const Markers *m);  // fills them in, if nobody has. Any thread may call it
void words_free(Words *words);

const Words *engine_words(Engine *e);  // api/library.c: its own, filled in

#endif
