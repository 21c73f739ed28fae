/* widths.c: weighs guesses against the time that they add to a step.
 *
 * While a step waits for memory, one more token is nearly free. Once it is bound by arithmetic, or if each
 * token reads experts of its own, that token costs nearly as much as the first. Where the one turns into the
 * other depends on the model, the machine and the load, so it is measured as the steps go by.
 *
 *     width                       1     2     3     4        With guesses whose chances are 0.6, 0.3 and 0.1,
 *     cost                        1.00  1.05  1.15  1.40     two are run.
 *     tokens to expect            1     1.6   1.9   2.0
 *     tokens for a cost of 1      1.00  1.52  1.65  1.43 */
#include "widths.h"

#include <math.h>

// A rise is from nothing to about that of a step whose time is in proportion to its width.
static float first_doubt(int width) { return powf(0.5f * logf((float)width / (float)(width - 1)), 2); }

Widths widths_start(float slope) {
    Widths w = {.costs[1] = 1};
    for (int width = 2; width <= MAX_WIDTH; width++) {
        w.costs[width] = 1 + slope * (float)(width - 1);
        w.rises[width] = logf(w.costs[width] / w.costs[width - 1]);
        w.doubts[width] = first_doubt(width);
    }
    return w;
}

// One measurement of log(costs[wide] / costs[narrow]). The rises between them share the surprise in
// proportion to their doubts, and then are less in doubt: a Kalman filter.
static void correct_rises(Widths *w, int narrow, int wide, float measured) {
    float surprise = measured - logf(w->costs[wide] / w->costs[narrow]);

    // Times are off by a fifth. A large surprise is more likely an interruption than news, and counts for
    // less.
    float variance = 0.2f * 0.2f + surprise * surprise / 2;
    for (int width = narrow + 1; width <= wide; width++) variance += w->doubts[width];

    for (int width = narrow + 1; width <= wide; width++) {
        float share = w->doubts[width] / variance;
        w->rises[width] = fmaxf(w->rises[width] + share * surprise, 0.005f);  // no token is free
        w->doubts[width] *= 1 - share;
    }
    w->widest = MAX(w->widest, wide);
    for (int width = narrow + 1; width <= w->widest; width++)
        w->costs[width] = w->costs[width - 1] * expf(w->rises[width]);

    // Past the widest step so far, each token is taken to add what they have added on average.
    float slope = (w->costs[w->widest] - 1) / (float)(w->widest - 1);
    for (int width = w->widest + 1; width <= MAX_WIDTH; width++) {
        w->costs[width] = w->costs[width - 1] + slope;
        w->rises[width] = logf(w->costs[width] / w->costs[width - 1]);
    }
}

// The machine's pace changes with the context and with other programs. So a step is compared only with the
// one just before it.
void widths_learn(Widths *w, int n_sequences, int width, double seconds) {
    if (width > MAX_WIDTH || !(seconds > 0)) return;
    if (n_sequences == w->n_sequences) {
        float ratio = (float)log(seconds / w->last_seconds);
        if (width > w->last_width) correct_rises(w, w->last_width, width, ratio);
        if (width < w->last_width) correct_rises(w, width, w->last_width, -ratio);
    }
    w->n_timed++;
    w->n_sequences = n_sequences;
    w->last_width = width;
    w->last_seconds = seconds;

    // Costs change too, as the context grows. So doubt creeps back.
    for (int i = 2; i <= MAX_WIDTH; i++) w->doubts[i] += (first_doubt(i) - w->doubts[i]) / 8192;
}

void widths_choose(int *counts, const Widths *w, const Guesses *const *guesses, int n, int room) {
    for (int i = 0; i < n; i++) counts[i] = 0;
    if (n == 0 || n >= MAX_WIDTH) return;

    // Steps of one width teach nothing. So now and then one has no guesses, and one has a guess too many,
    // if that should lose little.
    bool tries_none = w->n_timed % 64 == 16 || w->n_timed == 2 || w->n_timed == 6;
    bool tries_more = w->n_timed % 64 == 48;
    if (tries_none) return;

    // Widen the step a token at a time, always by the likeliest guess that is left.
    int taken[MAX_WIDTH] = {0};
    float expected = (float)n;
    float best_rate = 1.02f * expected / w->costs[n];  // a smaller gain than this may well be a loss
    for (int width = n + 1; width <= MIN(n + room, MAX_WIDTH); width++) {
        int likeliest = -1;
        float chance = 0;
        for (int i = 0; i < n; i++) {
            if (taken[i] == guesses[i]->count || guesses[i]->chances[taken[i]] <= chance) continue;
            likeliest = i;
            chance = guesses[i]->chances[taken[i]];
        }
        if (likeliest < 0) return;
        taken[likeliest]++;
        expected += chance;

        // Keep the width that gives the most tokens for its time.
        float rate = expected / w->costs[width];
        bool is_trial = tries_more && rate <= best_rate && rate > 0.8f * best_rate;
        if (rate <= best_rate && !is_trial) continue;
        if (is_trial) tries_more = false;
        best_rate = fmaxf(rate, best_rate);
        memcpy(counts, taken, n * sizeof *counts);
    }
}
