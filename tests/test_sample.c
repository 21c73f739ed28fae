/* test_sample.c: the shortcuts against the plain way, and the plain way against sums done by hand.
 *
 * No model runs here: a row of logits stands in for one. `make mutants` runs these tests for each fault that
 * it plants in sample.c, so the quickest come first. */
#include "sample.c"

#include "tests/test.h"

enum { MOST = 1024 };  // tokens in a vocabulary

typedef int SampleFunction(const Sampler *, const Logits *, const uint64_t *, double);
static SampleFunction weigh_and_sample;
static SampleFunction *const ways[] = {sample_plainly, weigh_and_sample, sample_from_row};
enum { N_WAYS = COUNT(ways) };

static const Sampling neutral = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};

// ---- A stand-in for the model -----------------------------------------------

typedef struct {
    float values[MOST];
    Summary *summary;
    Logits logits;
    double rounding;  // the relative error of the summary's total_weight
    int n_fetches;
    bool is_broken;
} FakeRow;

static bool fetch_fake(float *row, Model *model, int output) {
    FakeRow *fake = (FakeRow *)model;
    fake->n_fetches++;
    memcpy(row, fake->values, fake->logits.vocab * sizeof *row);
    return output == 7 && !fake->is_broken;
}

// Fills in the summary as a backend would. The room to work in has its exact size, and holds rubbish.
static FakeRow *fake_open(const float *values, int vocab) {
    FakeRow *fake = allocate(1, sizeof *fake);
    memcpy(fake->values, values, vocab * sizeof *values);

    double sum = 0;
    fake->summary = allocate(1, sizeof *fake->summary);
    for (int i = 0; i < N_BEST; i++) fake->summary->best[i] = (Candidate){-1, -INFINITY};
    for (int id = 0; id < vocab; id++) {
        int rank = 0;
        for (int other = 0; other < vocab && rank < N_BEST; other++)
            if (values[other] > values[id] || (values[other] == values[id] && other < id)) rank++;
        if (rank < N_BEST) fake->summary->best[rank] = (Candidate){id, values[id]};
        sum += exp((double)values[id]);
    }
    fake->summary->log_sum = (float)log(sum);

    int room = CEIL_DIV(vocab, 64) * 64;
    fake->logits = (Logits){.vocab = vocab,
                            .summary = fake->summary,
                            .fetch = fetch_fake,
                            .model = (Model *)fake,
                            .output = 7,
                            .row = allocate(room, sizeof(float)),
                            .weights = allocate(vocab, sizeof(float)),
                            .links = allocate(vocab, sizeof(int)),
                            .candidates = allocate(vocab, sizeof(Candidate))};
    for (int id = 0; id < room; id++) fake->logits.row[id] = 1000;
    for (int id = 0; id < vocab; id++) fake->logits.candidates[id] = (Candidate){MOST - 1, 1000};
    return fake;
}

static void fake_close(FakeRow *fake) {
    free(fake->summary);
    free(fake->logits.row);
    free(fake->logits.weights);
    free(fake->logits.links);
    free(fake->logits.candidates);
    free(fake);
}

// A backend is told the temperature before the step, and weighs the row with it.
static int weigh_and_sample(const Sampler *s, const Logits *logits, const uint64_t *mask, double chance) {
    FakeRow *fake = (FakeRow *)logits->model;
    float temperature = sample_temperature(s->settings);
    CHECK(temperature > 0, "a backend would divide by %g", temperature);

    double total = 0;
    for (int id = 0; id < logits->vocab; id++)
        total += exp((double)(fake->values[id] - fake->summary->best[0].value) / temperature);
    fake->summary->total_weight = (float)(total * (1 + fake->rounding));
    return sample(s, logits, mask, chance);
}

static int sample_once(SampleFunction *way, FakeRow *fake, Sampling settings, const uint64_t *mask,
                       double chance) {
    Sampler s = sampler_open(&settings, fake->logits.vocab, &(Tokens){0});
    int id = way(&s, &fake->logits, mask, chance);
    sampler_close(&s);
    return id;
}

// Evenly spaced chances land on each token as often as it is likely, to within one.
static void count_draws(int counts[MOST], SampleFunction *way, const Sampler *s, const Logits *logits,
                        const uint64_t *mask, int n_draws) {
    memset(counts, 0, MOST * sizeof *counts);
    for (int i = 0; i < n_draws; i++) {
        int id = way(s, logits, mask, (i + 0.5) / n_draws);
        REQUIRE(id >= 0 && id < logits->vocab, "it drew %d", id);
        counts[id]++;
    }
}

// ---- By hand ----------------------------------------------------------------

TEST(filters_keep_what_a_sum_by_hand_keeps) {
    // clang-format off
    static const struct {
        const char *why;
        float weights[5];  // whose logarithms are the logits
        float temperature, min_p;
        int top_k;
        float top_p;
        double shares[5];
    } cases[] = {
        {"the softmax",               {2, 8, 1, 4, 0}, 1,     0,     0, 1,     {2, 8, 1, 4, 0}},
        {"a temperature",             {2, 8, 1, 4, 0}, 0.5f,  0,     0, 1,     {4, 64, 1, 16, 0}},
        {"the same with top_k",       {2, 8, 1, 4, 0}, 0.5f,  0,     9, 1,     {4, 64, 1, 16, 0}},
        {"greedy, with a tie",        {2, 8, 8, 4, 8}, 0,     0,     3, 1,     {0, 1, 0, 0, 0}},
        {"nearly 0 is greedy",        {2, 8, 8, 4, 8}, 9e-6f, 0,     0, 1,     {0, 1, 0, 0, 0}},
        {"the least that is not",     {2, 8, 8, 4, 8}, 1e-5f, 0,     0, 1,     {0, 1, 1, 0, 1}},
        {"min_p",                     {2, 8, 1, 4, 1}, 1,     0.24f, 0, 1,     {2, 8, 0, 4, 0}},
        {"after the temperature",     {2, 8, 1, 4, 1}, 0.5f,  0.24f, 4, 1,     {0, 4, 0, 1, 0}},
        {"min_p keeps its equal",     {2, 8, 8, 4, 1}, 1,     1,     0, 1,     {0, 1, 1, 0, 0}},
        {"with top_k too",            {2, 8, 8, 4, 1}, 1,     1,     4, 1,     {0, 1, 1, 0, 0}},
        {"top_k takes the lower id",  {4, 8, 4, 4, 1}, 1,     0,     2, 1,     {4, 8, 0, 0, 0}},
        {"top_k of 1",                {4, 8, 4, 4, 1}, 1,     0,     1, 1,     {0, 1, 0, 0, 0}},
        {"top_p passes its mark",     {2, 8, 1, 4, 1}, 1,     0,     0, 0.76f, {2, 8, 0, 4, 0}},
        {"or stops right on it",      {1, 1, 1, 1, 0}, 1,     0,     0, 0.5f,  {1, 1, 0, 0, 0}},
        {"wherever the mark is",      {1, 1, 1, 1, 0}, 1,     0,     0, 0.75f, {1, 1, 1, 0, 0}},
        {"even at the first",         {1, 1, 1, 1, 0}, 1,     0,     4, 0.25f, {1, 0, 0, 0, 0}},
        {"top_p of what top_k left",  {2, 8, 1, 4, 1}, 1,     0,     3, 0.8f,  {0, 8, 0, 4, 0}},
        {"or what min_p left",        {2, 8, 1, 4, 1}, 1,     0.2f,  0, 0.8f,  {0, 8, 0, 4, 0}},
        {"a tiny top_p keeps one",    {1, 1, 1, 1, 1}, 1,     0,     0, 1e-9f, {1, 0, 0, 0, 0}},
        {"top_p over 1 keeps all",    {2, 8, 1, 4, 1}, 1,     0,     0, 1.5f,  {2, 8, 1, 4, 1}},
        {"the first alone",           {1, 0, 0, 0, 0}, 1,     0,     0, 1,     {1, 0, 0, 0, 0}},
        {"the last alone",            {0, 0, 0, 0, 1}, 1,     0,     5, 1,     {0, 0, 0, 0, 1}},
    };
    // clang-format on
    enum { DRAWS = 200 };
    for (size_t i = 0; i < N_WAYS * COUNT(cases); i++) {
        size_t c = i / N_WAYS;
        float values[5];
        double total = 0;
        for (int id = 0; id < 5; id++) {
            values[id] = logf(cases[c].weights[id]) + (c % 2 ? -200 : 200);  // too far from 0 for a bare exp
            total += cases[c].shares[id];
        }
        Sampling settings = {.temperature = cases[c].temperature,
                             .min_p = cases[c].min_p,
                             .top_k = cases[c].top_k,
                             .top_p = cases[c].top_p,
                             .repetition_penalty = 1};
        Sampler s = sampler_open(&settings, 5, &(Tokens){0});
        FakeRow *fake = fake_open(values, 5);

        int counts[MOST];
        count_draws(counts, ways[i % N_WAYS], &s, &fake->logits, NULL, DRAWS);
        for (int id = 0; id < 5; id++)
            CHECK(fabs(counts[id] - DRAWS * cases[c].shares[id] / total) < 0.999,
                  "%s, way %zu: token %d, %d times", cases[c].why, i % N_WAYS, id, counts[id]);
        fake_close(fake);
        sampler_close(&s);
    }
}

TEST(candidates_have_a_strict_order) {
    static const Candidate sorted[] = {{7, 2}, {3, 1}, {4, 1}, {0, -INFINITY}};
    for (size_t a = 0; a < COUNT(sorted); a++)
        for (size_t b = 0; b < COUNT(sorted); b++)
            CHECK((best_first(&sorted[a], &sorted[b]) < 0) == (a < b), "%zu and %zu", a, b);
}

TEST(the_example_in_sample_c_draws_the_second) {
    FakeRow *fake = fake_open((float[]){4, 3, 2, 1.9f, 0}, 5);
    Sampling settings = {.temperature = 1, .min_p = 0.1f, .top_k = 3, .top_p = 0.8f, .repetition_penalty = 1};
    CHECK(sample_once(sample_plainly, fake, settings, NULL, 0.9) == 1, "it did not");
    fake_close(fake);
}

TEST(a_chance_on_a_border_picks_the_later_token) {
    FakeRow *fake = fake_open((float[]){-INFINITY, 0, 0, 0, 0, -500}, 6);
    for (int i = 0; i < 2 * N_WAYS; i++) {
        Sampling settings = neutral;
        settings.top_k = i / N_WAYS * 6;
        SampleFunction *way = ways[i % N_WAYS];
        for (int quarter = 0; quarter < 4; quarter++)
            CHECK(sample_once(way, fake, settings, NULL, quarter / 4.0) == 1 + quarter, "%d: %d/4", i,
                  quarter);

        // Even the largest chance does not draw a token that weighs nothing.
        CHECK(sample_once(way, fake, settings, NULL, 1 - 0x1p-53) == 4, "%d: at the very end", i);
    }
    fake_close(fake);
}

TEST(biases_come_before_penalties) {
    static const Candidate biases[] = {{0, 1}, {5, -2}, {2, 3}, {6, 1}};
    static const float values[] = {1, -0.5f, 3, 0.5f, -1, 6, 7};
    static const int prompt[] = {0, 2, 2, 1};
    static const int reply[] = {2, 3, 4, 3, 3};
    // clang-format off
    static const struct {
        float repetition, presence, frequency;
        int n_biases, n_seen;
        float row[7];
    } cases[] = {
        {1, 0,     0,    0, 0, {1,    -0.5f, 3,     0.5f,  -1,     6, 7}},
        {1, 0,     0,    2, 0, {2,    -0.5f, 3,     0.5f,  -1,     4, 7}},
        {2, 0,     0,    0, 5, {0.5f, -1,    1.5f,  0.25f, -2,     6, 7}},
        {1, 0.25f, 0,    0, 3, {1,    -0.5f, 2.75f, 0.25f, -1.25f, 6, 7}},
        {1, 0,     0.5f, 0, 3, {1,    -0.5f, 2.5f,  -1,    -1.5f,  6, 7}},
        {2, 0.25f, 0.5f, 4, 5, {1,    -1,    2.25f, -1.5f, -2.75f, 4, 8}},
    };
    // clang-format on
    FakeRow *fake = fake_open(values, 7);
    for (size_t i = 0; i < COUNT(cases); i++) {
        Sampling settings = {.repetition_penalty = cases[i].repetition,
                             .presence_penalty = cases[i].presence,
                             .frequency_penalty = cases[i].frequency,
                             .biases = biases,
                             .n_biases = cases[i].n_biases};
        Sampler s = sampler_open(&settings, 7, &(Tokens){.items = (int *)prompt, .count = 4});
        for (size_t t = 0; t < COUNT(reply); t++) sampler_count(&s, reply[t]);
        CHECK(s.seen.count == cases[i].n_seen, "case %zu: %d ids have penalties", i, s.seen.count);

        fetch_adjusted(&s, &fake->logits, NULL);
        for (int id = 0; id < 7; id++)
            CHECK(fake->logits.row[id] == cases[i].row[id], "case %zu: logit %d is %g", i, id,
                  fake->logits.row[id]);
        sampler_close(&s);
    }
    fake_close(fake);
}

TEST(a_mask_can_leave_any_one_token_or_none) {
    enum { VOCAB = 128 };
    float values[VOCAB] = {0};
    FakeRow *fake = fake_open(values, VOCAB);
    fake->logits.row = reallocate(fake->logits.row, VOCAB + 1, sizeof(float));
    fake->logits.row[VOCAB] = 1000;
    for (int only = -1; only < VOCAB; only++) {
        uint64_t mask[VOCAB / 64 + 1] = {0};
        if (only >= 0) mask[only / 64] = 1ull << only % 64;
        for (int i = 0; i < 3 * N_WAYS; i++) {
            Sampling settings = neutral;
            settings.temperature = i < N_WAYS ? 0 : 1;
            settings.top_k = i < 2 * N_WAYS ? 0 : 3;
            int id = sample_once(ways[i % N_WAYS], fake, settings, mask, 0.5);
            CHECK(id == only, "setting %d drew %d, not %d", i, id, only);
        }
    }
    CHECK(fake->logits.row[VOCAB] == 1000, "it wrote past the row");
    fake_close(fake);
}

TEST(a_row_that_is_lost_or_infinite_gives_no_token) {
    FakeRow *fake = fake_open((float[100]){0}, 100);
    Sampling infinite = neutral;
    infinite.biases = &(Candidate){1, INFINITY};
    infinite.n_biases = 1;
    for (int way = 0; way < N_WAYS; way++) {
        fake->is_broken = false;
        CHECK(sample_once(ways[way], fake, infinite, NULL, 0.5) == -1, "way %d, infinite", way);
        fake->is_broken = true;
        CHECK(sample_once(ways[way], fake, neutral, NULL, 0.9) == -1, "way %d, lost", way);
    }
    fake_close(fake);
}

// Token 0 weighs 100 and token 1 weighs 50. The other 98 weigh 1 each, and 36 of those are the tail.
TEST(the_row_is_fetched_only_if_the_best_few_leave_the_draw_open) {
    typedef enum { AS_IS, MASK_FIRST, MASK_BEST, BIAS_DOWN, BIAS_UP, NO_BIAS, PENALTY, REWARD } Change;
    // clang-format off
    static const struct {
        const char *why;
        Change change;
        float temperature, min_p;
        int top_k;
        float top_p;
        double mark;  // the chance, times the 248 that all weigh
        int id, n_fetches;
    } cases[] = {
        {"greedy",                           AS_IS,      0,     0,     90, 1,     240,   0,  0},
        {"greedy, past a mask",              MASK_FIRST, 0,     0,     0,  1,     240,   1,  0},
        {"a mask that bans all the best",    MASK_BEST,  0,     0,     0,  1,     240,   64, 1},
        {"top_k ends before the tail",       AS_IS,      1,     0,     64, 1,     247.9, 63, 0},
        {"top_k reaches into it",            AS_IS,      1,     0,     65, 1,     247.9, 64, 1},
        {"but the draw is far from it",      AS_IS,      1,     0,     65, 1,     140,   1,  0},
        {"a mask moves top_k's end",         MASK_FIRST, 1,     0,     64, 1,     247.9, 64, 1},
        {"min_p cuts the tail off",          AS_IS,      1,     0.02f, 0,  1,     166,   1,  0},
        {"a cold tail weighs nothing",       MASK_FIRST, 0.01f, 0,     0,  1,     247.9, 1,  0},
        {"no filter, among the best",        AS_IS,      1,     0,     0,  1,     211.5, 63, 0},
        {"no filter, in the tail",           AS_IS,      1,     0,     0,  1,     212.5, 64, 1},
        {"too near a border to tell",        AS_IS,      1,     0,     0,  1,     100.002, 1, 1},
        {"the nucleus is among the best",    AS_IS,      1,     0,     0,  0.8f,  247.9, 50, 0},
        {"it is not, but the draw is",       AS_IS,      1,     0,     0,  0.9f,  160,   1,  0},
        {"its end in the tail matters",      AS_IS,      1,     0,     0,  0.9f,  110.9, 1,  1},
        {"a penalty, far from a border",     PENALTY,    1,     0,     0,  1,     20,    1,  0},
        {"a penalty, near one",              PENALTY,    1,     0,     0,  1,     75,    0,  1},
        {"a bias that lowers",               BIAS_DOWN,  0,     0,     0,  1,     0,     1,  0},
        {"a bias of 0",                      NO_BIAS,    0,     0,     0,  1,     0,     0,  0},
        {"a bias that raises",               BIAS_UP,    0,     0,     0,  1,     0,     99, 1},
        {"a penalty that raises",            REWARD,     0,     0,     0,  1,     0,     0,  1},
    };
    // clang-format on
    static const Candidate biases[] = {[BIAS_DOWN] = {0, -9}, [BIAS_UP] = {99, 9}, [NO_BIAS] = {99, 0}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        Change change = cases[i].change;
        FakeRow *fake = fake_open((float[100]){logf(100), logf(50)}, 100);
        Sampling settings = {.temperature = cases[i].temperature,
                             .min_p = cases[i].min_p,
                             .top_k = cases[i].top_k,
                             .top_p = cases[i].top_p,
                             .repetition_penalty = 1};
        if (change == PENALTY) settings.presence_penalty = 1;  // token 0 then weighs 36.8
        if (change == REWARD) settings.presence_penalty = -1;
        if (change == BIAS_DOWN || change == BIAS_UP || change == NO_BIAS) {
            settings.biases = &biases[change];
            settings.n_biases = 1;
        }
        uint64_t mask[2] = {change == MASK_FIRST ? ~1ull : 0, ~0ull};
        bool is_masked = change == MASK_FIRST || change == MASK_BEST;

        Sampler s = sampler_open(&settings, 100, &(Tokens){0});
        sampler_count(&s, 0);
        int id = weigh_and_sample(&s, &fake->logits, is_masked ? mask : NULL, cases[i].mark / 248);
        CHECK(id == cases[i].id && fake->n_fetches == cases[i].n_fetches, "%s: token %d, after %d fetches",
              cases[i].why, id, fake->n_fetches);
        sampler_close(&s);
        fake_close(fake);
    }
}

TEST(a_score_has_the_logprob_the_rank_and_the_likeliest) {
    enum { VOCAB = 100 };
    float values[VOCAB];
    for (int id = 0; id < VOCAB; id++)
        values[id] = -0.125f * (float)((id + 1) % VOCAB);      // the last is the best
    for (int id = 60; id < 70; id++) values[id] = values[60];  // a tie across the summary's end
    FakeRow *fake = fake_open(values, VOCAB);
    fake->logits.row[VOCAB] = 1000;
    float log_sum = fake->summary->log_sum;

    for (int id = 0; id < VOCAB; id++) {
        Candidate top[6] = {{0}};
        fake->n_fetches = 0;
        Score score = score_token(top, 5, &fake->logits, id);
        int rank = id >= 63 && id < 70 ? N_BEST + 1 : (id + 1) % VOCAB + 1;
        CHECK(
            score.logprob == values[id] - log_sum && score.rank == rank && fake->n_fetches == (rank > N_BEST),
            "token %d: logprob %g, rank %d", id, score.logprob, score.rank);
        CHECK(score.n_top == 5 && score.top == top && top[0].id == VOCAB - 1 && top[0].value == -log_sum &&
                  top[4].id == 3 && top[4].value == -0.5f - log_sum && !top[5].id,
              "token %d: the likeliest", id);
    }
    fake_close(fake);

    fake = fake_open(values, 2);
    CHECK(score_token((Candidate[5]){{0}}, 5, &fake->logits, 0).n_top == 2, "more than the vocabulary");
    fake_close(fake);
}

// ---- The shortcuts ----------------------------------------------------------

TEST(quick_exp_is_close_to_exp) {
    for (int i = 0; i < 8000; i++) {
        float x = (float)-i / 100;
        CHECK(fabs(quick_exp(x) / exp((double)x) - 1) < 3e-7 - 1e-7 * x, "exp(%g)", x);
    }
    CHECK(quick_exp(0) == 1, "the likeliest token must pass any min_p");
    CHECK(quick_exp(-80) == 0 && quick_exp(-1e9f) == 0 && quick_exp(-INFINITY) == 0, "far down");
}

typedef struct {
    FakeRow *fake;
    Sampling settings;
    Candidate biases[3];
    Sampler sampler;
    uint64_t bits[MOST / 64];
    const uint64_t *mask;
} Trial;

// A random row and settings. The logits are spread as a model's are: a few are far above the rest.
static void trial_open(Trial *t, int number) {
    static const int vocabs[] = {997, 3, 150, 64, 257};
    static const int top_ks[] = {0, 0, 0, 5, 60, 100, 2000};
    uint64_t seed = scramble(number);
    int vocab = vocabs[number % 5];
    float values[MOST];
    for (int id = 0; id < vocab; id++) {
        float x = random_float(&seed);
        values[id] = 12 * x * x * x * x * x * x * x * x * x;
        if (number % 7 == 0) values[id] = roundf(values[id]);  // many ties
        if (id % 11 == 1) values[id] = -INFINITY;
    }
    *t = (Trial){.fake = fake_open(values, vocab), .settings = neutral};

    Sampling *p = &t->settings;
    p->temperature = 1.1f + random_float(&seed);
    p->top_k = top_ks[number / 5 % 7];
    if (number % 2) p->top_p = 0.55f + 0.44f * random_float(&seed);
    if (number % 3 == 0) p->min_p = number % 9 ? 0.07f : 1e-3f;

    // Most trials adjust the logits, in one of eight ways. They do so among the best and in the tail.
    int adjustment = (int)random_below(&seed, 11);
    for (int i = 0; i < 3; i++)
        t->biases[i] = (Candidate){(int)random_below(&seed, vocab), adjustment ? -3 : 9};
    t->biases[0].id = t->fake->summary->best[1].id;
    for (int i = 0; i < MOST / 64; i++) t->bits[i] = scramble(seed++) | 1;
    p->biases = t->biases;
    if (adjustment <= 1) p->n_biases = 3;
    if (adjustment == 2) t->mask = t->bits;
    if (adjustment == 3) p->presence_penalty = 1.5f;
    if (adjustment == 4) p->repetition_penalty = 1.7f;
    if (adjustment == 5) p->presence_penalty = -2;
    if (adjustment == 6) p->frequency_penalty = -2;
    if (adjustment == 7) p->repetition_penalty = 0.1f;
    t->sampler = sampler_open(p, vocab, &(Tokens){0});
    sampler_count(&t->sampler, t->fake->summary->best[0].id);
    for (int id = 0; id < vocab; id += 3) sampler_count(&t->sampler, id);
    t->fake->rounding = 5e-5 * random_float(&seed);
}

static void trial_close(Trial *t) {
    sampler_close(&t->sampler);
    fake_close(t->fake);
}

TEST(a_seed_gives_the_same_chances_in_every_release) {
    CHECK(sample_chance(1, 2, 3) == 0x1.ab94570702b1ep-2, "the chance is %a", sample_chance(1, 2, 3));
}

TEST(each_shortcut_gives_a_chance_the_plain_ways_token) {
    enum { DRAWS = 40 };
    int n_settled = 0;
    for (int number = 0; number < 420; number++) {
        Trial t;
        trial_open(&t, number);
        for (int i = 0; i < DRAWS; i++) {
            double chance = sample_chance(number, 0, i);
            int expected = sample_plainly(&t.sampler, &t.fake->logits, t.mask, chance);
            int from_row = sample_from_row(&t.sampler, &t.fake->logits, t.mask, chance);
            t.fake->n_fetches = 0;
            int from_either = weigh_and_sample(&t.sampler, &t.fake->logits, t.mask, chance);
            if (!t.fake->n_fetches) n_settled++;
            CHECK(from_row == expected && from_either == expected, "trial %d, chance %g: %d and %d, not %d",
                  number, chance, from_row, from_either, expected);
        }
        trial_close(&t);
    }
    CHECK(n_settled > 420 * DRAWS / 3, "the best few settled only %d draws", n_settled);
}

// In each case the best few, taken at their word, would give the wrong token. They weigh 1 each, and the
// tokens of the tail 0.5, or all but the first weigh nothing.
TEST(the_best_few_are_not_trusted_where_the_tail_may_pass_them) {
    static const Candidate biases[] = {{0, -1}, {1, -1}, {2, -1}, {3, -1}, {99, 9}};
    static const struct {
        const char *why;
        Sampling settings;
        int vocab, first_seen, last_seen;
        bool bans_the_only_token;
    } cases[] = {
        {"the last of five biases raises", {.biases = biases, .n_biases = 5}, 100, 0, -1, false},
        {"a repetition penalty raises", {.repetition_penalty = 0.1f}, 100, 99, 99, false},
        {"all the best fall behind", {.presence_penalty = 2}, 100, 0, N_BEST - 1, false},
        {"most of them do", {.temperature = 1, .presence_penalty = 1}, N_BEST + 1, 1, N_BEST - 1, false},
        {"min_p cuts only the tail", {.temperature = 1, .min_p = 0.6f}, 100, 0, -1, false},
        {"nothing is left", {.temperature = 0}, 100, 0, -1, true},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        const bool bans = cases[i].bans_the_only_token;
        const uint64_t bits[2] = {~1ull, ~0ull};
        const uint64_t *mask = bans ? bits : NULL;
        float values[100];
        for (int id = 0; id < 100; id++) values[id] = id < N_BEST ? 1 : 1 - logf(2);
        for (int id = 1; bans && id < 100; id++) values[id] = -INFINITY;
        FakeRow *fake = fake_open(values, cases[i].vocab);

        Sampling settings = cases[i].settings;
        settings.top_p = 1;
        if (!settings.repetition_penalty) settings.repetition_penalty = 1;
        Sampler s = sampler_open(&settings, cases[i].vocab, &(Tokens){0});
        for (int id = cases[i].first_seen; id <= cases[i].last_seen; id++) sampler_count(&s, id);

        for (int draw = 0; draw < 200; draw++) {
            double chance = sample_chance(1, 0, draw);
            int expected = sample_plainly(&s, &fake->logits, mask, chance);
            int id = weigh_and_sample(&s, &fake->logits, mask, chance);
            CHECK(id == expected, "%s, chance %g: %d, not %d", cases[i].why, chance, id, expected);
        }
        sampler_close(&s);
        fake_close(fake);
    }
}
