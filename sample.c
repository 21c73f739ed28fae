/* sample.c: logits to a token.
 *
 * The model gives each token of the vocabulary a score, its logit. Sampling adjusts the scores, turns them
 * into probabilities, drops the unlikely tokens, and draws one of the rest. The order is vLLM's:
 *
 *   biases and masks -> penalties -> temperature and softmax -> min_p -> top_k -> top_p -> the draw
 *
 *   1. Adjusting the logits   biases, masks and penalties
 *   2. The plain way          sort the whole vocabulary, cut it short, and draw
 *   3. The best few           a shortcut to the same token, which nearly always needs only 64 logits
 *   4. The whole row          another, for the rest of the time
 *   5. Logprobs               what the raw logits said of a token */
#include <stdlib.h>

#include "core.h"

// ---- 1. Adjusting the logits ------------------------------------------------

static void mark_seen(Sampler *s, int id) {
    if (!s->is_seen[id]) PUSH(&s->seen, id);
    s->is_seen[id] = true;
}

Sampler sampler_open(const Sampling *settings, int vocab, const Tokens *prompt) {
    // The shortcut of section 3 holds only while no logit can go up.
    Sampler s = {.settings = settings};
    s.may_raise =
        settings->repetition_penalty < 1 || settings->presence_penalty < 0 || settings->frequency_penalty < 0;
    for (int i = 0; i < settings->n_biases; i++)
        if (settings->biases[i].value > 0) s.may_raise = true;

    // Penalties need to know which tokens have been seen. Only the repetition penalty looks at the prompt.
    bool penalizes_prompt = settings->repetition_penalty != 1;
    if (!penalizes_prompt && !settings->presence_penalty && !settings->frequency_penalty) return s;

    s.is_seen = allocate(vocab, sizeof *s.is_seen);
    s.counts = allocate(vocab, sizeof *s.counts);
    if (penalizes_prompt)
        for (int i = 0; i < prompt->count; i++) mark_seen(&s, prompt->items[i]);
    return s;
}

void sampler_count(Sampler *s, int id) {
    if (!s->is_seen) return;
    mark_seen(s, id);
    s->counts[id]++;
}

void sampler_close(Sampler *s) {
    free(s->seen.items);
    free(s->is_seen);
    free(s->counts);
}

static void add_biases(float *row, const Sampling *p) {
    for (int i = 0; i < p->n_biases; i++) row[p->biases[i].id] += p->biases[i].value;
}

// For a token that has been seen. The repetition penalty scales its logit down, whatever the sign. The
// presence penalty is subtracted once, and the frequency penalty once for each use.
static float penalized(const Sampler *s, int id, float logit) {
    const Sampling *p = s->settings;
    float scaled = logit > 0 ? logit / p->repetition_penalty : logit * p->repetition_penalty;
    float presence = s->counts[id] ? p->presence_penalty : 0;
    return scaled - (p->frequency_penalty * (float)s->counts[id] + presence);
}

// Fills logits->row with the logits as the request would have them.
static bool fetch_adjusted(const Sampler *s, const Logits *logits, const uint64_t *mask) {
    float *row = logits->row;
    if (!logits->fetch(row, logits->model, logits->output)) return false;
    add_biases(row, s->settings);

    // A masked token gets -infinity, which the softmax turns into a probability of 0.
    for (int first = 0; mask && first < logits->vocab; first += 64) {
        for (uint64_t banned = ~mask[first / 64]; banned; banned &= banned - 1)  // clears the lowest bit
            row[first + __builtin_ctzll(banned)] = -INFINITY;                    // finds the lowest bit
    }

    for (int i = 0; i < s->seen.count; i++) {
        int id = s->seen.items[i];
        row[id] = penalized(s, id, row[id]);
    }
    return true;
}

// ---- 2. The plain way -------------------------------------------------------
// An example, at a temperature of 1, with min_p 0.1, top_k 3, top_p 0.8 and a random `chance` of 0.9:
//
//   logits, sorted   4     3     2     1.9   0
//   weights          1     0.37  0.14  0.12  0.02   exp(logit - 4)
//   min_p            1     0.37  0.14  0.12         those of 0.1 or more
//   top_k            1     0.37  0.14               the first three, which total 1.5
//   top_p            1     0.37                     the fewest that reach 0.8 * 1.5
//   the draw               ^                        0.9 * 1.37 falls in the second

typedef struct {       // the tokens that may still be drawn, the likeliest first
    Candidate *items;  // their values are logits until the softmax, and weights after it
    int count;
    double total;  // of the weights. A token's probability is weight / total
} Shortlist;

static bool is_greedy(const Sampling *p) { return p->temperature < 1e-5f; }

// The larger value wins, and of equal values the lower id.
static bool is_better(Candidate a, Candidate b) {
    return a.value != b.value ? a.value > b.value : a.id < b.id;
}

static int best_first(const void *a, const void *b) {
    return is_better(*(const Candidate *)a, *(const Candidate *)b) ? -1 : 1;
}

// The softmax, less its division by the total. Subtracting the largest logit changes no probability, keeps
// exp from overflowing, and gives the likeliest token a weight of exactly 1.
static float weight_of(float logit, float largest, float temperature) {
    return expf((logit - largest) / temperature);
}

static void softmax(Shortlist *list, float temperature) {
    float largest = list->items[0].value;
    for (int i = 0; i < list->count; i++)
        list->items[i].value = weight_of(list->items[i].value, largest, temperature);
}

static void keep_first(Shortlist *list, int count) {
    list->count = count;
    list->total = 0;
    for (int i = 0; i < count; i++) list->total += list->items[i].value;
}

static void drop_lighter_than(Shortlist *list, double least) {
    int kept = 0;
    while (kept < list->count && list->items[kept].value >= least && list->items[kept].value > 0) kept++;
    keep_first(list, kept);
}

// Lays the weights end to end, and takes the token that lies at `mark`. Past the end there is none: -1.
static int token_at(const Shortlist *list, double mark) {
    double sum = 0;
    for (int i = 0; i < list->count; i++) {
        sum += list->items[i].value;
        if (sum > mark) return list->items[i].id;
    }
    return -1;
}

static int filter_and_draw(Shortlist *list, const Sampling *p, double chance) {
    // min_p is a fraction of the likeliest token's probability, and so it is a weight.
    drop_lighter_than(list, p->min_p);
    if (p->top_k) keep_first(list, MIN(p->top_k, list->count));

    // top_p keeps the nucleus: the fewest tokens that together hold that much of the probability.
    int nucleus = 0;
    for (double sum = 0; nucleus < list->count && sum < p->top_p * list->total; nucleus++)
        sum += list->items[nucleus].value;
    keep_first(list, nucleus);

    // A FILTER OF YOUR OWN goes here. The shortcuts do not know of it: let `sample` take the plain way.
    return token_at(list, chance * list->total);
}

// The chance is a hash, and needs no generator with a state. So a reply depends neither on its neighbours in
// the batch, nor on whether its tokens had been drafted. The top 53 bits make the fraction of a double.
double sample_chance(uint64_t seed, int choice, int position) {
    uint64_t bits = scramble(scramble(scramble(seed) + choice) + position);
    return (double)(bits >> 11) * 0x1p-53;
}

int sample_plainly(const Sampler *s, const Logits *logits, const uint64_t *mask, double chance) {
    const Sampling *p = s->settings;
    if (!fetch_adjusted(s, logits, mask)) return -1;

    // List every possible token, the likeliest first. Greedy decoding takes that one.
    Shortlist list = {.items = logits->candidates};
    for (int id = 0; id < logits->vocab; id++)
        if (logits->row[id] > -INFINITY) list.items[list.count++] = (Candidate){id, logits->row[id]};
    if (!list.count) return -1;
    qsort(list.items, list.count, sizeof *list.items, best_first);
    if (is_greedy(p)) return list.items[0].id;

    softmax(&list, p->temperature);
    return filter_and_draw(&list, p, chance);
}

// ---- 3. The best few --------------------------------------------------------
// Sorting 150,000 logits takes longer than a GPU takes to compute them, and even copying them to the host
// leaves the card idle. But the backend has already found each row's N_BEST best, and the total weight of the
// row. Of the other tokens, the tail, we then know enough: none beats the last of the best, and what they
// weigh together. Penalties and masks only make the tail lighter, by some unknown amount. So we draw twice,
// with the lightest tail that is possible and with the heaviest. If both give one token, so would the truth:
//
//                 | "the"            | "a"      | "one" | the tail
//   lightest      |------------------|-----^----|-------|
//   heaviest      |------------------|-------^--|-------|.....|       a chance of 0.63 is "a" either way

enum { UNSETTLED = -1 };  // which is also what token_at gives for a draw that lands in the tail

static bool is_adjusted(const Sampler *s, const uint64_t *mask) {
    return s->settings->n_biases || mask || s->is_seen;
}

// Lists the summary's tokens with their adjusted logits, the likeliest first.
static Shortlist adjust_best(const Sampler *s, const Logits *logits, const uint64_t *mask) {
    const Candidate *best = logits->summary->best;
    int n = MIN(N_BEST, logits->vocab);
    for (int i = 0; i < n; i++) logits->row[best[i].id] = best[i].value;
    add_biases(logits->row, s->settings);  // to others too, which nothing will read

    Shortlist list = {.items = logits->candidates};
    for (int i = 0; i < n; i++) {
        int id = best[i].id;
        bool is_masked = mask && !(mask[id / 64] >> id % 64 & 1);
        float value = s->is_seen && s->is_seen[id] ? penalized(s, id, logits->row[id]) : logits->row[id];
        if (!is_masked && value > -INFINITY) list.items[list.count++] = (Candidate){id, value};
    }
    if (is_adjusted(s, mask)) qsort(list.items, list.count, sizeof *list.items, best_first);
    return list;
}

// The weight of the nucleus, if all tokens together weigh `total`. If it reaches past the list, it is known
// only to pass its mark by less than one token of the tail, and `overshoot` is the guess at that.
static double weigh_nucleus(const Shortlist *list, double total, float top_p, double overshoot) {
    double sum = 0;
    for (int i = 0; i < list->count; i++) {
        sum += list->items[i].value;
        if (sum >= top_p * total) return sum;
    }
    return fmin(total, top_p * total + overshoot);
}

static int sample_from_summary(const Sampler *s, const Logits *logits, const uint64_t *mask, double chance) {
    const Sampling *p = s->settings;
    const Summary *summary = logits->summary;
    if (s->may_raise) return UNSETTLED;

    // A token that has fallen behind the last of the raw best may have tokens of the tail before it.
    Shortlist list = adjust_best(s, logits, mask);
    Candidate bar = summary->best[N_BEST - 1];
    int n_sure = 0;
    while (n_sure < list.count && !is_better(bar, list.items[n_sure])) n_sure++;
    if (!n_sure) return UNSETTLED;
    if (is_greedy(p)) return list.items[0].id;

    // Often min_p or top_k cuts off the whole tail. Then this is the plain way, on a short list.
    float largest = list.items[0].value;
    float bar_weight = weight_of(bar.value, largest, p->temperature);
    softmax(&list, p->temperature);
    if (bar_weight == 0 || bar_weight < p->min_p || (p->top_k && p->top_k <= n_sure))
        return filter_and_draw(&list, p, chance);

    // Otherwise weigh the tail. The backend's total is on the scale of the raw best, and has been rounded.
    double unlisted = summary->total_weight * weight_of(summary->best[0].value, largest, p->temperature);
    double rounding = 1e-4 * unlisted;
    for (int i = 0; i < N_BEST; i++) unlisted -= weight_of(summary->best[i].value, largest, p->temperature);
    keep_first(&list, list.count);  // which totals the list
    double heaviest = list.total + unlisted + rounding;

    // Unless the request leaves the tail alone, it may weigh nothing at all.
    keep_first(&list, n_sure);
    bool is_tail_whole = !is_adjusted(s, mask) && !p->top_k && !p->min_p;
    double lightest = is_tail_whole ? heaviest - 2 * rounding : list.total;

    int early = token_at(&list, chance * weigh_nucleus(&list, lightest, p->top_p, 0));
    int late = token_at(&list, chance * weigh_nucleus(&list, heaviest, p->top_p, bar_weight));
    return early == late ? early : UNSETTLED;
}

// ---- 4. The whole row -------------------------------------------------------
// Where the best few leave the draw open, the row is fetched. It still need not be sorted. Each filter keeps
// a front part of the sorted list, and the draw too only asks where in that list a sum is reached. So one
// pass puts the tokens in buckets, by their weight, and then just the bucket in which a cut falls is sorted.

// exp(x) for x <= 0, to 5 digits or more, in a form that the compiler vectorizes. It is 2^n 2^f, where n is
// whole and f is from -1/2 to 1/2: a polynomial gives 2^f, and n is added to its exponent's bits.
static inline float quick_exp(float x) {
    const float rounder = 0x1.8p23f;  // a sum this large has no bits for a fraction, and n in its lowest
    float power = x * 1.44269504f;    // x / ln 2
    float rounded = power + rounder;
    float f = power - (rounded - rounder);
    float p = 0.00961844f + f * (0.00133989f + f * 0.00015353f);
    p = 1 + f * (0.69314718f + f * (0.24022648f + f * (0.05550333f + f * p)));
    uint32_t unless_tiny = x > -80 ? UINT32_MAX : 0;  // further down, the exponent would wrap around
    return float_from_bits((float_bits(p) + (float_bits(rounded) << 23)) & unless_tiny);
}

static Candidate best_in_row(const float *row, int vocab) {
    Candidate best = {.id = -1, .value = -INFINITY};
    for (int id = 0; id < vocab; id++)
        if (row[id] > best.value) best = (Candidate){id, row[id]};
    return best;
}

// The softmax and min_p on a whole row.
static void weigh_row(float *weights, const float *row, int vocab, float largest, const Sampling *p) {
    float scale = 1 / p->temperature;
    float min_p = p->min_p;
    for (int id = 0; id < vocab; id++) {
        float weight = quick_exp((row[id] - largest) * scale);
        weights[id] = weight >= min_p ? weight : 0;
    }
}

// Positive floats are in the order of their bits. The top 16 of those give 128 buckets for each power of two.
enum { N_BUCKETS = 128 * 128 };
static int bucket_of(float weight) { return (int)(float_bits(weight) >> 16); }

typedef struct {  // some tokens: those of a bucket, or a front part of the sorted list
    int count;
    int last;  // the id that was added last. In a front part, that is its least likely token
    double weight;
} Tally;

// Returns the tally of all the buckets. Each token links to the one that came into its bucket before it, so
// that a bucket's members can be listed without another pass over the row.
static Tally fill_buckets(Tally *buckets, const Logits *logits) {
    Tally all = {0};
    for (int id = 0; id < logits->vocab; id++) {
        float weight = logits->weights[id];
        if (weight == 0) continue;
        Tally *bucket = &buckets[bucket_of(weight)];
        logits->links[id] = bucket->last;
        *bucket = (Tally){.count = bucket->count + 1, .last = id, .weight = bucket->weight + weight};
        all.count++;
        all.weight += weight;
    }
    return all;
}

// The fewest of the best tokens that are `most` in number, or else weigh more than `mark`.
static Tally find_front(const Tally *buckets, const Logits *logits, int most, double mark) {
    // Take whole buckets, the heaviest first, up to the one in which the cut falls.
    Tally front = {0};
    int b = N_BUCKETS - 1;
    while (front.count + buckets[b].count < most && front.weight + buckets[b].weight <= mark) {
        front.count += buckets[b].count;
        front.weight += buckets[b].weight;
        b--;
    }

    // Sort that one, and take its tokens one by one.
    Candidate *members = logits->candidates;
    int n = buckets[b].count;
    int id = buckets[b].last;
    for (int i = 0; i < n; i++) {
        members[i] = (Candidate){id, logits->row[id]};
        id = logits->links[id];
    }
    qsort(members, n, sizeof *members, best_first);
    for (int i = 0; i < n && front.count < most && front.weight <= mark; i++) {
        front.count++;
        front.weight += logits->weights[members[i].id];
        front.last = members[i].id;
    }
    return front;
}

static int sample_from_row(const Sampler *s, const Logits *logits, const uint64_t *mask, double chance) {
    const Sampling *p = s->settings;
    const float *row = logits->row;
    if (!fetch_adjusted(s, logits, mask)) return -1;

    // The summary names the likeliest token, unless the logits have been adjusted since.
    Candidate best = is_adjusted(s, mask) ? best_in_row(row, logits->vocab) : logits->summary->best[0];
    if (is_greedy(p)) return best.id;

    // Weigh the tokens, and tally those that min_p leaves.
    weigh_row(logits->weights, row, logits->vocab, best.value, p);
    Tally buckets[N_BUCKETS] = {{0}};
    Tally kept = fill_buckets(buckets, logits);
    if (!kept.count) return -1;

    // Each step keeps a front part of what the one before kept. The nucleus may end right on its mark.
    if (p->top_k) kept = find_front(buckets, logits, MIN(p->top_k, kept.count), INFINITY);
    if (p->top_p < 1) kept = find_front(buckets, logits, kept.count, nextafter(p->top_p * kept.weight, 0));
    return find_front(buckets, logits, kept.count, chance * kept.weight).last;
}

// The temperature at which the backend must weigh a row. A greedy draw needs none, and 1 costs the least.
float sample_temperature(const Sampling *p) { return is_greedy(p) ? 1 : p->temperature; }

// What the engine calls. For the same chance it gives the plain way's token, except for rounding.
int sample(const Sampler *s, const Logits *logits, const uint64_t *mask, double chance) {
    int id = sample_from_summary(s, logits, mask, chance);
    return id != UNSETTLED ? id : sample_from_row(s, logits, mask, chance);
}

// ---- 5. Logprobs ------------------------------------------------------------
// A logprob is the logarithm of a probability: logit - log(sum(exp(logits))), before any adjustment.

Score score_token(Candidate *top, int n_top, const Logits *logits, int id) {
    const Candidate *best = logits->summary->best;
    float log_sum = logits->summary->log_sum;
    Score score = {.n_top = MIN(n_top, logits->vocab), .top = top};
    for (int i = 0; i < score.n_top; i++) top[i] = (Candidate){best[i].id, best[i].value - log_sum};

    // The token is usually among the best few.
    for (int i = 0; i < N_BEST; i++) {
        if (best[i].id != id) continue;
        score.logprob = best[i].value - log_sum;
        score.rank = i + 1;
        return score;
    }

    // If not, count the tokens that beat it. It ranks after those few even if it ties with some.
    const float *row = logits->row;
    logits->fetch(logits->row, logits->model, logits->output);
    int n_better = 0;
    for (int other = 0; other < logits->vocab; other++) n_better += row[other] > row[id];
    score.logprob = row[id] - log_sum;
    score.rank = MAX(n_better, N_BEST) + 1;
    return score;
}
