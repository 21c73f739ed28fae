/* grammar.h: which tokens may come next, if the reply is to match a grammar. schema.h makes grammars. */
#ifndef PONDER_GRAMMAR_H
#define PONDER_GRAMMAR_H

#include "base.h"

typedef struct Grammar Grammar;        // read-only once compiled, so that replies can share it
typedef struct Vocabulary Vocabulary;  // read-only; one for a model
typedef struct Matcher Matcher;        // one reply's position in a grammar

void grammar_free(Grammar *g);  // like the other _free calls here, it takes NULL

// tokens[id] are the bytes of each token, and outlive the vocabulary. An empty token is never allowed.
Vocabulary *vocabulary_new(const Slice *tokens, int n);
void vocabulary_free(Vocabulary *v);

Matcher *matcher_new(const Grammar *g, const Vocabulary *v);
// Bit id % 64 of word id / 64 is set for each token that may come next. Valid until the next call.
const uint64_t *matcher_allowed(Matcher *m);
bool matcher_accept(Matcher *m, int id);  // false if the token was not allowed, or a limit was passed
bool matcher_complete(const Matcher *m);  // the text so far is a whole value: EOS may follow
void matcher_free(Matcher *m);

#endif
