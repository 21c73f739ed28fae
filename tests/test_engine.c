/* test_engine.c: the sampler against a sort, and the scheduler against running each request alone.
 *
 * The engine has no thread here. The tests turn its loop by hand, so every run is the same. */
#include "engine.c"

#include "tests/test.h"

// ---- The sampler ------------------------------------------------------------

static int best_first(const void *a, const void *b) {
    return is_better(*(const Candidate *)b, *(const Candidate *)a) -
           is_better(*(const Candidate *)a, *(const Candidate *)b);
}

// Each token's chance, by sorting the whole row.
static void chances_slowly(double *chances, const float *logits, int vocab, const Sampling *s) {
    Candidate *sorted = allocate(vocab, sizeof *sorted);
    for (int id = 0; id < vocab; id++) sorted[id] = (Candidate){id, logits[id]}, chances[id] = 0;
    qsort(sorted, vocab, sizeof *sorted, best_first);
    double total = 0, kept = 0;
    int n = 0;
    for (; n < (s->top_k ? MIN(s->top_k, vocab) : vocab); n++) {
        double weight = exp(((double)sorted[n].value - sorted[0].value) / s->temperature);
        if (weight < s->min_p) break;
        total += chances[sorted[n].id] = weight;
    }
    for (int i = 0; i < n; i++) {
        if (kept >= s->top_p * total) chances[sorted[i].id] = 0;
        kept += chances[sorted[i].id];
    }
    for (int id = 0; id < vocab; id++) chances[id] /= kept;
    free(sorted);
}

// Evenly spaced chances land on each token as often as it is likely, to within one.
static void check_draws(const float *logits, int vocab, const Sampling *s) {
    enum { DRAWS = 400, MOST = 1024 };
    double expected[MOST];
    int counts[MOST] = {0};
    chances_slowly(expected, logits, vocab, s);
    for (int i = 0; i < DRAWS; i++) {
        Candidate c[MOST];
        float row[MOST];
        double total = 0;
        memcpy(row, logits, vocab * sizeof *row);
        int n = gather_best(c, row, vocab, MAX(s->top_k, 1));
        n = s->top_k ? weigh(c, &total, n, s) : gather_likely(c, &total, row, vocab, c[0].value, s);
        counts[draw(c, n, total, s->top_p, (i + 0.5) / DRAWS)]++;
    }
    for (int id = 0; id < vocab; id++)
        CHECK(fabs(counts[id] - DRAWS * expected[id]) < 1.01 && (expected[id] || !counts[id]),
              "T %g, k %d, p %g, min_p %g: token %d drawn %d times, not %.2f", s->temperature, s->top_k,
              s->top_p, s->min_p, id, counts[id], DRAWS * expected[id]);
}

TEST(sampler_draws_as_a_full_sort_would) {
    static const int ks[] = {0, 0, 1, 5, 100, 2000};
    uint64_t seed = 1;
    for (int trial = 0; trial < 72; trial++) {
        float logits[1000];
        int vocab = trial % 5 ? 997 : 3;
        for (int id = 0; id < vocab; id++) {
            logits[id] = 12 * powf(random_float(&seed), 9);
            if (trial % 7 == 0) logits[id] = roundf(logits[id]);  // many ties
            if (id % 11 == 1) logits[id] = -INFINITY;
        }
        check_draws(logits, vocab,
                    &(Sampling){.temperature = 1.1f + random_float(&seed),
                                .top_k = ks[trial % 6],
                                .top_p = trial / 6 % 2 ? 1 : 0.55f + 0.44f * random_float(&seed),
                                .min_p = trial / 12 % 2 ? 0 : 0.07f});
    }
    for (int i = 0; i < 7900; i++)
        CHECK(fabs(quick_exp(-i / 100.0f) / exp((double)(-i / 100.0f)) - 1) < 1e-5, "exp(%g)", -i / 100.0);
}

// ---- The scheduler ----------------------------------------------------------

enum { N_SCRIPTS = 40, MOST_CHOICES = 2, MOST_JOBS = 24, CONTEXT = 192 };

typedef struct {
    Tokens prompt;
    Request request;
    uint64_t alone[MOST_CHOICES];  // a hash of every token and every bit of its logprobs
} Script;

typedef struct {
    Job *job;
    const Script *script;
    uint64_t hashes[MOST_CHOICES];
} Client;

// Prompts branch off a few long texts, which differ only in their first page.
// Half of the replies repeat themselves.
static void write_script(Script *s, const Engine *e, uint64_t seed) {
    static const Candidate two_tokens[] = {{'a', 50}, {'b', 48}};
    seed = scramble(seed);
    uint64_t family = random_below(&seed, 3), length = 1 + random_below(&seed, 130),
             shared = random_below(&seed, 200);
    for (uint64_t i = 0; i < length; i++)
        PUSH(&s->prompt, i % 37 == 36 ? e->markers.eos[0]
                                      : 2 + (int)(scramble(i >= shared       ? seed++
                                                           : i < PAGE_TOKENS ? family << 32 | i
                                                                             : i) %
                                                  250));
    s->request = engine_defaults(e);
    s->request.prompts = &s->prompt, s->request.n = 1 + (int)random_below(&seed, MOST_CHOICES),
    s->request.logprobs = 2;
    s->request.prompt_logprobs = random_below(&seed, 8) ? NONE : 1;
    s->request.rules.max_tokens = (int)random_below(&seed, 70), s->request.rules.ignore_eos = true;
    s->request.sampling = (Sampling){.temperature = random_below(&seed, 2) * 0.7f,
                                     .top_p = 0.9f,
                                     .top_k = 20 * (int)random_below(&seed, 2),
                                     .repetition_penalty = 1,
                                     .seed = seed,
                                     .frequency_penalty = random_below(&seed, 4) ? 0 : 0.1f,
                                     .biases = two_tokens,
                                     .n_biases = 2 * (int)random_below(&seed, 2)};
}

// Reads what has come. Returns true once the job has ended.
static bool read_events(Client *c) {
    if (!CHECK(c->job, "it was refused")) return true;
    while (job_wait(c->job, 0)) {
        const Event *event = job_next(c->job);
        if (!event) return true;
        uint64_t *hash = &c->hashes[event->choice];
        *hash = scramble(*hash + event->token) + float_bits(event->score.logprob) + event->finish;
        for (int i = 0; i < event->score.n_top; i++)
            *hash = scramble(*hash + event->score.top[i].id) + float_bits(event->score.top[i].value);
        CHECK(event->finish < FINISH_ERROR, "%.*s", (int)event->text.length, event->text.data);
    }
    return false;
}

static void check_stock(const Stock *stock, const int *users, const char *what) {
    int available = stock->size - stock->n_touched, listed = available;
    for (int i = 0; i < stock->n_touched; i++) {
        CHECK(stock->entries[i].users == users[i], "%s %d has %d users, not %d", what, i,
              stock->entries[i].users, users[i]);
        available += !users[i];
    }
    for (int i = stock->entries[stock->size].newer; i != stock->size && listed <= stock->size;
         i = stock->entries[i].newer)
        listed++;
    CHECK(available == stock->n_available && listed == available, "%ss: %d are free, %d listed, %d counted",
          what, available, listed, stock->n_available);
}

// Counts every page's and slot's users afresh, and follows every link between them.
static void check_accounts(const Engine *e) {
    int *pages = allocate(e->pages.size, sizeof(int)), *slots = allocate(e->slots.size, sizeof(int));
    for (int i = 0; i < e->running.count; i++) {
        const Sequence *s = e->running.items[i];
        for (int p = 0; p < s->pages.count; p++) {
            const Entry *entry = &e->pages.entries[s->pages.items[p]];
            pages[s->pages.items[p]]++;
            CHECK(p < s->n_published ? entry->cached : !entry->cached && entry->users == 1,
                  "a page being written is shared");
        }
        if (s->state != NONE) slots[s->state]++;
    }
    for (int i = 0; i < e->slots.n_touched; i++)
        CHECK(!e->slots.entries[i].cached ||
                  (e->pages.entries[e->slot_page[i]].cached && e->page_info[e->slot_page[i]].state == i),
              "slot %d has lost its page", i);
    check_stock(&e->pages, pages, "page"), check_stock(&e->slots, slots, "slot");
    free(pages), free(slots);
}

static Engine *open_tiny(const char *name, Options options) {
    Error error;
    options.device = DEVICE_CPU, options.max_model_len = CONTEXT;
    options.hf_overrides = options.dummy_weights
                               ? "{\"hidden_size\":16,\"intermediate_size\":16,\"head_dim\":16,"
                                 "\"linear_key_head_dim\":16,\"linear_value_head_dim\":16}"
                               : NULL;
    Engine *e = engine_new(path_join("build/fixtures", name).text, &options, &error);
    if (!CHECK(e, "%s", error.message)) exit(1);
    return e;
}

static void run_alone(Script *scripts, int n_scripts, const char *name, bool dummy) {
    Engine *e = open_tiny(
        name, (Options){.threads = 1, .max_num_seqs = 1, .no_prefix_caching = true, .dummy_weights = dummy});
    for (int i = 0; i < n_scripts; i++) {
        write_script(&scripts[i], e, i);
        Client c = {.job = engine_submit(e, &scripts[i].request, &(Refusal){0}, &(Error){""})};
        while (!read_events(&c)) engine_turn(e, false);
        memcpy(scripts[i].alone, c.hashes, sizeof c.hashes);
        job_close(c.job);
    }
    engine_free(e);
}

// Lets requests arrive and leave at random. Whatever finishes must be what it was alone, to the bit.
static Statistics run_crowd(Engine *e, const Script *scripts, int n_scripts, int arrivals) {
    Client clients[MOST_JOBS] = {{0}};
    uint64_t seed = e->pages.size;
    for (int turn = 0, open = 0; (arrivals || open) && CHECK(turn < 1000000, "it is stuck"); turn++) {
        Client *c = &clients[random_below(&seed, MOST_JOBS)];
        if (c->job && !random_below(&seed, 8)) c->job->cancelled = true;
        if (!c->job && arrivals) {
            *c = (Client){.script = &scripts[random_below(&seed, n_scripts)]};
            c->job = engine_submit(e, &c->script->request, &(Refusal){0}, &(Error){0});
            arrivals--, open++;
        }
        if (e->running.count && turn % 41 == 40)
            set_aside_newest(e), e->statistics.set_aside--;          // for no reason
        e->seconds_per_token = 0.01 / (1 + random_below(&seed, 4));  // in place of the clock
        engine_turn(e, false);
        check_accounts(e);
        for (c = clients; c < clients + MOST_JOBS; c++) {
            if (!c->job || !read_events(c)) continue;
            CHECK(c->job->cancelled || !memcmp(c->hashes, c->script->alone, sizeof c->hashes),
                  "script %td differs", c->script - scripts);
            job_close(c->job);
            c->job = NULL, open--;
        }
    }
    CHECK(e->pages.n_available == e->pages.size && e->slots.n_available == e->slots.size,
          "not all is free at the end");
    return e->statistics;
}

typedef struct {
    int pages, slots;  // 0 for plenty
    Options options;
} Setting;

static void check_settings(const char *name, bool dummy, const Setting *settings, size_t n, int n_scripts,
                           int arrivals) {
    Script scripts[N_SCRIPTS] = {0};
    run_alone(scripts, n_scripts, name, dummy);
    for (const Setting *s = settings; s < settings + n; s++) {
        Options options = s->options;
        options.dummy_weights = dummy;
        Engine *e = open_tiny(name, options);
        if (s->pages) free(e->pages.entries), e->pages = stock_new(s->pages, 3);
        if (s->slots) free(e->slots.entries), e->slots = stock_new(s->slots, 3);
        Statistics counts = run_crowd(e, scripts, n_scripts, arrivals);
        CHECK(options.no_prefix_caching == !counts.cached_tokens, "%s, setting %td: %d cached tokens", name,
              s - settings, (int)counts.cached_tokens);
        CHECK(!dummy || !s->pages || counts.set_aside > 0, "%s, setting %td: nothing was set aside", name,
              s - settings);
        CHECK(!options.speculate || (counts.drafts_kept && counts.drafts_kept < counts.drafted),
              "%s, setting %td: kept %d of %d drafts", name, s - settings, (int)counts.drafts_kept,
              (int)counts.drafted);
        engine_free(e);
    }
    for (int i = 0; i < n_scripts; i++) free(scripts[i].prompt.items);
}

TEST(a_dense_reply_is_the_same_bits_in_any_company) {
    static const Setting settings[] = {
        {0, 0, {.threads = 3, .speculate = SPECULATE_NGRAM, .max_num_seqs = 4}}, {6, 0, {.threads = 1}}};
    check_settings("qwen3", false, settings, COUNT(settings), 16, 30);
}

TEST(a_hybrid_reply_is_the_same_bits_in_any_company) {
    static const Setting settings[] = {{0, 0, {.threads = 2, .speculate = SPECULATE_MTP, .max_num_seqs = 4}},
                                       {6, 12, {.threads = 1, .speculate = SPECULATE_NGRAM}}};
    check_settings("drafter", false, settings, COUNT(settings), 16, 30);
}

// The same checks on a model so small that thousands of requests can pass.
TEST(simulated_crowds_keep_the_accounts) {
    static const Setting dense[] = {{10, 0, {.threads = 1, .speculate = SPECULATE_NGRAM}},
                                    {CONTEXT / PAGE_TOKENS, 0, {.threads = 1, .max_num_batched_tokens = 3}},
                                    {14, 0, {.threads = 1, .no_prefix_caching = true}}};
    static const Setting hybrid[] = {{7, 4, {.threads = 1}},
                                     {0, 2, {.threads = 1}},
                                     {9, 14, {.threads = 1, .speculate = SPECULATE_NGRAM}}};
    check_settings("qwen3", true, dense, COUNT(dense), N_SCRIPTS, 350);
    check_settings("qwen3_5", true, hybrid, COUNT(hybrid), N_SCRIPTS, 350);
}

static Job *submit_long(Engine *e, Tokens *prompt, int length, int id) {
    while (prompt->count < length) PUSH(prompt, id);
    Request r = engine_defaults(e);
    r.prompts = prompt, r.rules.ignore_eos = true;
    return engine_submit(e, &r, &(Refusal){0}, &(Error){0});
}

TEST(a_long_prompt_holds_up_nobody_and_leaving_takes_one_step) {
    Engine *e = open_tiny("qwen3", (Options){.threads = 1, .max_num_seqs = 3, .dummy_weights = true});
    Tokens prompts[4] = {{0}};
    Job *jobs[4];
    for (int i = 0; i < 4; i++) {  // a reply in progress, a long prompt, a short one, and one in the queue
        jobs[i] = submit_long(e, &prompts[i], i == 1 ? 180 : 5, 10 + i);
        e->seconds_per_token = 1;
        engine_turn(e, false);
    }
    Sequence *first = jobs[0]->sequences, *slow = jobs[1]->sequences, *quick = jobs[2]->sequences;
    CHECK(first->usage.completion == 4 && quick->usage.completion && slow->n_computed < 64 &&
              e->waiting.count == 1,
          "%d and %d tokens beside a prompt at %d", first->usage.completion, quick->usage.completion,
          slow->n_computed);
    for (int i = 0; i < 4; i++) jobs[i]->cancelled = true;
    engine_turn(e, false);
    CHECK(!e->n_unfinished && e->pages.n_available == e->pages.size, "%d are still there", e->n_unfinished);
    for (int i = 0; i < 4; i++) job_close(jobs[i]), free(prompts[i].items);
    engine_free(e);
}

TEST(a_prompt_that_does_not_fit_is_overtaken_but_not_starved) {
    Engine *e = open_tiny("qwen3", (Options){.threads = 1, .dummy_weights = true});
    free(e->pages.entries), e->pages = stock_new(6, 6);
    Tokens prompts[4] = {{0}};
    Job *jobs[4];
    for (int i = 0; i < 4; i++) {  // the first is gone by the time that the last comes
        if (i == 3) {
            jobs[0]->cancelled = true;
            engine_turn(e, false);
        }
        jobs[i] = submit_long(e, &prompts[i], i == 1 ? 170 : 5, 10 + i);
        engine_turn(e, false);
    }
    CHECK(e->running.count == 1 && e->running.items[0]->job == jobs[2],
          "the third overtakes, the fourth does not");
    jobs[2]->cancelled = true;
    for (int turn = 0; turn < 2; turn++) engine_turn(e, false);
    CHECK(jobs[1]->sequences->n_computed, "the long one never began");
    for (int i = 0; i < 4; i++) jobs[i]->cancelled = true;
    engine_turn(e, false);
    for (int i = 0; i < 4; i++) job_close(jobs[i]), free(prompts[i].items);
    engine_free(e);
}

TEST(idle_pages_are_reused_before_much_new_memory_is_touched) {
    Stock stock = stock_new(100, 4);
    for (int i = 0; i < 50; i++) {
        int page = stock_take(&stock);
        stock.entries[page].cached = true;
        stock_release(&stock, page);
    }
    CHECK(stock.n_touched == 5, "%d were touched", stock.n_touched);
    free(stock.entries);
}
