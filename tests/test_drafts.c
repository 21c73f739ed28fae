/* test_drafts.c: guesses from a text, against a plain search; and their number, against a made-up clock. */
#include "lib/widths.h"
#include "tests/test.h"

// ---- Guesses ----------------------------------------------------------------

static int match_before(const int *text, int place, int length) {  // of what precedes `place`, with the end
    int n = 0;
    while (n < place && text[place - 1 - n] == text[length - 1 - n]) n++;
    return n;
}

// The commonest token after the longest match, and the latest among equals. -1 if the match is over 5 long.
static int guess_plainly(const int *text, int length) {
    int longest = 0;
    for (int place = 0; place < length; place++) longest = MAX(longest, match_before(text, place, length));
    if (longest > 5) return -1;

    int counts[16] = {0};
    int best = 0;
    for (int place = 0; place < length; place++) {
        if (match_before(text, place, length) < longest) continue;
        counts[text[place]]++;
        if (counts[text[place]] >= counts[best]) best = text[place];
    }
    return best;
}

TEST(a_guess_is_the_commonest_token_after_the_longest_match) {
    int checked = 0;
    for (uint64_t seed = 0, round = 0; round < 60; round++) {
        int text[200];
        for (size_t i = 0; i < COUNT(text); i++) text[i] = (int)random_below(&seed, 2 + round % 9);

        Lookup *l = lookup_open((int)round);
        for (int length = 1; length < (int)COUNT(text); length += 1 + (int)random_below(&seed, 3)) {
            Guesses g;
            lookup_guess(&g, l, text, length, 4, 0);
            CHECK(g.count == 4 && g.chances[0] < 1 && g.chances[3] < g.chances[0], "%d guesses", g.count);

            int expected = guess_plainly(text, length);
            if (expected < 0) continue;
            CHECK(g.ids[0] == expected, "round %d, after %d tokens: %d, not %d", (int)round, length, g.ids[0],
                  expected);
            checked++;
        }
        lookup_close(l);
    }
    CHECK(checked > 3000, "only %d were checked", checked);
}

TEST(a_long_match_outweighs_a_commoner_short_one) {
    // A passage of 60 tokens. Its tokens 20 to 24 then come three times with another ending, and then it
    // again.
    int text[200];
    int length = 0;
    for (int i = 0; i < 60; i++) text[length++] = 100 + i;
    for (int i = 0; i < 18; i++) text[length++] = i % 6 < 5 ? 120 + i % 6 : 7;
    for (int i = 0; i < 25; i++) text[length++] = 100 + i;

    Guesses g;
    Lookup *l = lookup_open(78);
    lookup_guess(&g, l, text, length, MAX_GUESSES, 0.02f);
    CHECK(g.count == MAX_GUESSES, "%d guesses", g.count);
    for (int i = 0; i < g.count; i++) CHECK(g.ids[i] == 125 + i, "guess %d is %d", i, g.ids[i]);
    lookup_close(l);
}

TEST(a_long_prompt_is_read_a_little_at_a_time) {
    static int text[5000];
    for (size_t i = 0; i < COUNT(text); i++) text[i] = (int)i % 1999;

    Guesses g = {0};
    Lookup *l = lookup_open(COUNT(text));
    int calls = 0;
    for (; !g.count && calls < 10; calls++) lookup_guess(&g, l, text, COUNT(text), 1, 0.02f);
    CHECK(calls == 5 && g.ids[0] == 5000 % 1999, "%d after %d calls", g.ids[0], calls);
    lookup_close(l);
}

TEST(a_repetition_runs_on_into_its_own_guesses) {
    int text[40];
    for (size_t i = 0; i < COUNT(text); i++) text[i] = (int)i % 3;

    Guesses g;
    Lookup *l = lookup_open(0);
    lookup_guess(&g, l, text, COUNT(text), MAX_GUESSES, 0.02f);
    CHECK(g.count == MAX_GUESSES, "%d guesses", g.count);
    for (int i = 0; i < g.count; i++) CHECK(g.ids[i] == (40 + i) % 3, "guess %d is %d", i, g.ids[i]);
    lookup_close(l);
}

// ---- Their number -----------------------------------------------------------

TEST(the_width_is_that_of_the_example) {
    Widths w = widths_start(0.5f);
    memcpy(w.costs, (float[]){0, 1, 1.05f, 1.15f, 1.4f}, 5 * sizeof(float));
    const Guesses good = {.count = 3, .chances = {0.6f, 0.3f, 0.1f}};
    const Guesses poor = {.count = 1, .chances = {0.04f}};

    int counts[2];
    widths_choose(counts, &w, (const Guesses *[]){&good}, 1, 15);
    CHECK(counts[0] == 2, "%d alone", counts[0]);
    widths_choose(counts, &w, (const Guesses *[]){&good}, 1, 1);
    CHECK(counts[0] == 1, "%d with room for one", counts[0]);
    widths_choose(counts, &w, (const Guesses *[]){&poor, &good}, 2, 15);
    CHECK(counts[0] == 0 && counts[1] == 1, "%d and %d in company", counts[0], counts[1]);
}

typedef struct {
    const char *what;
    int n_sequences;
    double free_tokens, slope;  // a step costs 1 up to so many tokens, and then this much for each
    int alphabet, passage;      // the text: so many kinds of token, repeated with this period
    double least;               // speed, against no drafts
} Scene;

static double true_cost(const Scene *scene, int width) {
    return 1 + scene->slope * fmax(0, width - scene->free_tokens);
}

// The machine's pace wanders, each step is off by up to a fifth, and one in forty takes four times as long.
static double noisy(double cost, int step, uint64_t *seed) {
    double pace = 0.1 * (1.5 + sin(step / 40.0));
    double interruption = random_below(seed, 40) && step != 3 ? 1 : 4;
    return cost * pace * interruption * (0.8 + (double)random_below(seed, 400) / 1000);
}

static double speed_in(const Scene *scene, uint64_t seed) {
    enum { STEPS = 700, MOST = 16, LENGTH = (STEPS + 1) * (MAX_GUESSES + 1) };
    int n = scene->n_sequences;
    int *text = allocate(LENGTH, sizeof *text);
    for (int i = 0; i < LENGTH; i++)
        text[i] = i < scene->passage ? (int)random_below(&seed, scene->alphabet) : text[i - scene->passage];

    Widths widths = widths_start(0.06f);
    Lookup *lookups[MOST];
    Guesses guesses[MOST];
    const Guesses *pointers[MOST] = {0};
    int lengths[MOST];
    for (int i = 0; i < n; i++) {
        lookups[i] = lookup_open(1);
        pointers[i] = &guesses[i];
        lengths[i] = 1;
    }

    double tokens = 0;
    double cost = 0;
    for (int step = 0; step < STEPS; step++) {
        int counts[MOST];
        int width = n;
        for (int i = 0; i < n; i++)
            lookup_guess(&guesses[i], lookups[i], text, lengths[i], MAX_GUESSES, 0.02f);
        widths_choose(counts, &widths, pointers, n, MAX_WIDTH);
        for (int i = 0; i < n; i++) {
            int kept = 0;
            while (kept < counts[i] && guesses[i].ids[kept] == text[lengths[i] + kept]) kept++;
            lengths[i] += kept + 1;
            tokens += kept + 1;
            width += counts[i];
        }
        cost += true_cost(scene, width);
        widths_learn(&widths, n, width, noisy(true_cost(scene, width), step, &seed));
    }

    for (int i = 0; i < n; i++) lookup_close(lookups[i]);
    free(text);
    return tokens / cost / (n / true_cost(scene, n));
}

TEST(drafting_finds_its_worth_by_a_noisy_clock) {
    static const Scene scenes[] = {
        {"a copy, where three tokens are free", 1, 3, 0.3, 1000, 30, 2.8},
        {"half can be guessed, and three tokens are free", 1, 3, 0.3, 2, INT32_MAX, 1.5},
        {"text that does not repeat", 1, 1, 0.1, 30, INT32_MAX, 0.97},
        {"half can be guessed, but each token reads its own experts", 1, 1, 0.9, 2, INT32_MAX, 0.97},
        {"a load that is bound by arithmetic", 16, 3, 0.33, 2, INT32_MAX, 0.97},
    };
    for (const Scene *scene = scenes; scene < scenes + COUNT(scenes); scene++) {
        for (uint64_t seed = 0; seed < 8; seed++) {
            double speed = speed_in(scene, seed << 32);
            CHECK(speed >= scene->least, "%s, seed %d: %.3f", scene->what, (int)seed, speed);
        }
    }
}
