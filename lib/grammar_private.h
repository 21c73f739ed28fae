/* grammar_private.h: two more ways to build a grammar, for grammar_regex.c and schema.c. */
#ifndef PONDER_GRAMMAR_PRIVATE_H
#define PONDER_GRAMMAR_PRIVATE_H

#include "grammar.h"

enum { GRAMMAR_MAX_NODES = 1 << 20 };

int grammar_range(Grammar *g, int min, int max, int next);  // one byte from min to max

// Any one of the texts, as a trie: however many they are, few ways are open at once. Frees them.
typedef ARRAY(Text) Texts;
int grammar_any_text(Grammar *g, Texts texts, int next);

#endif
