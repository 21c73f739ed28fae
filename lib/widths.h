/* widths.h: what a step costs at each width, in tokens; and from that, how many guesses are worth running. */
#ifndef PONDER_WIDTHS_H
#define PONDER_WIDTHS_H

#include "lookup.h"

enum { MAX_WIDTH = 64 };  // of a step with guesses in it

typedef struct {
    float costs[MAX_WIDTH + 1];   // as multiples of a step of one token
    float rises[MAX_WIDTH + 1];   // log(costs[width] / costs[width - 1])
    float doubts[MAX_WIDTH + 1];  // the variance of each rise
    int widest;                   // that has been timed

    int64_t n_timed;              // steps
    int n_sequences, last_width;  // of the latest
    double last_seconds;
} Widths;

Widths widths_start(float slope);  // what each further token is taken to cost, until steps have been timed
void widths_learn(Widths *w, int n_sequences, int width, double seconds);

// Each of n sequences has one token of its own in a step. This chooses how many of its guesses join it, and
// at most `room` in all.
void widths_choose(int *counts, const Widths *w, const Guesses *const *guesses, int n, int room);

#endif
