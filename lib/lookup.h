/* lookup.h: guesses how a text of tokens goes on, from how it went on before. It is known as prompt lookup.
 */
#ifndef PONDER_LOOKUP_H
#define PONDER_LOOKUP_H

#include "base.h"

enum { MAX_GUESSES = 15 };

typedef struct {
    int count;
    int ids[MAX_GUESSES];
    float chances[MAX_GUESSES];  // that this one is right, and all those before it
} Guesses;

typedef struct Lookup Lookup;

// The first n_given tokens are a prompt. They can be copied, but say nothing of how well the rest is guessed.
Lookup *lookup_open(int n_given);
void lookup_close(Lookup *l);

// Gives up to `most` guesses, and none whose chance is under `least`. The text may only grow between calls,
// and only its new tokens are read. While it is catching up with a long one, it gives none.
void lookup_guess(Guesses *out, Lookup *l, const int *text, int length, int most, float least);

#endif
