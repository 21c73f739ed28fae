/* test_engine.c: the cache and the scheduler, against running each request alone.
 *
 * The engine has no thread here. The tests take its steps by hand, so every run is the same. */
#include "engine.c"

#include <sys/file.h>

#include "api/library.c"
#include "lib/grammar.h"
#include "load/archive.c"
#include "tests/test.h"

static void take_step(Engine *e) {
    Error error;
    CHECK(engine_core_step(e->core, &error), "%s", error.message);
}

// ---- Crowds -----------------------------------------------------------------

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
static void write_prompt(Tokens *prompt, int eos, uint64_t *seed) {
    uint64_t family = random_below(seed, 3);
    uint64_t length = 1 + random_below(seed, 130);
    uint64_t shared = random_below(seed, 200);
    for (uint64_t i = 0; i < length; i++) {
        if (i % 37 == 36) {
            PUSH(prompt, eos);
            continue;
        }
        uint64_t source = i < PAGE_TOKENS ? family << 32 | i : i;
        if (i >= shared) source = (*seed)++;
        PUSH(prompt, 2 + (int)(scramble(source) % 250));
    }
}

static void write_script(Script *s, const Engine *e, uint64_t seed) {
    seed = scramble(seed);
    write_prompt(&s->prompt, e->markers.eos[0], &seed);

    Request *r = &s->request;
    *r = engine_defaults(e);
    r->prompts = &s->prompt;
    r->n = 1 + (int)random_below(&seed, MOST_CHOICES);
    r->logprobs = 2;
    r->prompt_logprobs = random_below(&seed, 8) ? NONE : 1;
    r->rules.max_tokens = (int)random_below(&seed, 70);
    r->rules.ignore_eos = true;

    // With the biases, half of the replies repeat themselves.
    static const Candidate two_tokens[] = {{'a', 50}, {'b', 48}};
    r->sampling = (Sampling){.top_p = 0.9f, .repetition_penalty = 1, .biases = two_tokens};
    r->sampling.temperature = random_below(&seed, 2) * 0.7f;
    r->sampling.top_k = 20 * (int)random_below(&seed, 2);
    r->sampling.frequency_penalty = random_below(&seed, 4) ? 0 : 0.1f;
    r->sampling.seed = seed;
    r->sampling.n_biases = 2 * (int)random_below(&seed, 2);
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

static void check_allocator(const Allocator *a, const int *refs, const char *what) {
    int n_untouched = a->size - a->n_touched;
    int n_unused = 0;
    for (int i = 0; i < a->n_touched; i++) {
        CHECK(a->leases[i].refs == refs[i], "%s %d has %d references, not %d", what, i, a->leases[i].refs,
              refs[i]);
        if (!refs[i]) n_unused++;
    }

    int n_listed = 0;
    for (int i = a->leases[a->size].newer; i != a->size && n_listed <= a->size; i = a->leases[i].newer)
        n_listed++;
    CHECK(n_untouched + n_unused == a->n_free && n_listed == n_unused,
          "%ss: %d are untouched, %d unused, %d listed, %d counted", what, n_untouched, n_unused, n_listed,
          a->n_free);
}

// Counts every page's and slot's references afresh, and follows every link between them.
static void check_accounts(const EngineCore *e) {
    int *pages = allocate(e->pages.size, sizeof(int));
    int *slots = allocate(e->slots.size, sizeof(int));
    for (int i = 0; i < e->running.count; i++) {
        const Sequence *s = e->running.items[i];
        for (int p = 0; p < s->page_table.count; p++) {
            const Lease *lease = &e->pages.leases[s->page_table.items[p]];
            pages[s->page_table.items[p]]++;
            CHECK(p < s->n_published ? lease->cached : !lease->cached && lease->refs == 1,
                  "a page being written is shared");
        }
        if (s->recurrence.slot != NO_SLOT) slots[s->recurrence.slot]++;

        int n_running = 0;
        for (int j = 0; j < e->running.count; j++) n_running += e->running.items[j]->job == s->job;
        CHECK(share_of(s)->n_running == n_running, "%d run, not %d", n_running, share_of(s)->n_running);
    }

    for (int i = 0; i < e->slots.n_touched; i++) {
        if (!e->slots.leases[i].cached) continue;
        int page = e->snapshot_pages[i];
        CHECK(e->pages.leases[page].cached && e->snapshot_slots[page] == i, "slot %d has lost its page", i);
    }
    for (int i = 0; i < e->waypoints.count; i++)
        CHECK(e->snapshot_slots[e->waypoints.items[i]] != NO_SLOT, "a waypoint has lost its snapshot");
    check_allocator(&e->pages, pages, "page");
    check_allocator(&e->slots, slots, "slot");
    free(pages);
    free(slots);
}

static void shrink(Allocator *a, int size, int most_idle) {
    free(a->leases);
    *a = allocator_new(size, most_idle);
}

static Engine *open_tiny(const char *name, Options options) {
    Error error;
    options.device = DEVICE_CPU;
    if (!options.max_model_len) options.max_model_len = CONTEXT;
    if (options.dummy_weights)
        options.hf_overrides = "{\"hidden_size\":16,\"intermediate_size\":16,\"head_dim\":16,"
                               "\"linear_key_head_dim\":16,\"linear_value_head_dim\":16}";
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
        while (!read_events(&c)) take_step(e);
        memcpy(scripts[i].alone, c.hashes, sizeof c.hashes);
        job_close(c.job);
    }
    engine_free(e);
}

// Lets requests arrive and leave at random. Whatever finishes must be what it was alone, to the bit.
static Statistics run_crowd(Engine *e, const Script *scripts, int n_scripts, int arrivals) {
    Client clients[MOST_JOBS] = {{0}};
    uint64_t seed = e->core->pages.size;
    for (int turn = 0, open = 0; (arrivals || open) && CHECK(turn < 1000000, "it is stuck"); turn++) {
        Client *c = &clients[random_below(&seed, MOST_JOBS)];
        if (c->job && !random_below(&seed, 8)) c->job->cancelled = true;
        if (!c->job && arrivals) {
            *c = (Client){.script = &scripts[random_below(&seed, n_scripts)]};
            c->job = engine_submit(e, &c->script->request, &(Refusal){0}, &(Error){0});
            arrivals--;
            open++;
        }
        if (e->core->running.count && turn % 41 == 40) {  // for no reason
            preempt(e->core);
            e->core->statistics.preemptions--;
        }
        e->core->seconds_per_token = 0.01 / (1 + random_below(&seed, 4));  // in place of the clock
        take_step(e);
        check_accounts(e->core);
        for (c = clients; c < clients + MOST_JOBS; c++) {
            if (!c->job || !read_events(c)) continue;
            CHECK(c->job->cancelled || !memcmp(c->hashes, c->script->alone, sizeof c->hashes),
                  "script %td differs", c->script - scripts);
            job_close(c->job);
            c->job = NULL;
            open--;
        }
    }
    CHECK(e->core->pages.n_free == e->core->pages.size && e->core->slots.n_free == e->core->slots.size,
          "not all is free at the end");
    return e->core->statistics;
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
        if (s->pages) shrink(&e->core->pages, s->pages, 3);
        if (s->slots) shrink(&e->core->slots, s->slots, 3);
        e->core->widths = widths_start(0.02f);  // so that doubtful drafts run too
        Statistics counts = run_crowd(e, scripts, n_scripts, arrivals);
        CHECK(options.no_prefix_caching == !counts.cached_tokens, "%s, setting %td: %d cached tokens", name,
              s - settings, (int)counts.cached_tokens);
        CHECK(!dummy || !s->pages || counts.preemptions > 0, "%s, setting %td: nothing was preempted", name,
              s - settings);
        CHECK(!options.speculate || (counts.drafts_accepted && counts.drafts_accepted < counts.drafted),
              "%s, setting %td: kept %d of %d drafts", name, s - settings, (int)counts.drafts_accepted,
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

TEST(a_reply_of_any_family_is_the_same_bits_in_any_company) {
    static const char *const names[] = {"gemma4-e", "gemma4-moe", "gpt_oss-mxfp4", "glm_moe_dsa"};
    static const Setting settings[] = {
        {0, 0, {.threads = 3, .speculate = SPECULATE_NGRAM, .max_num_seqs = 4}}};
    for (size_t i = 0; i < COUNT(names); i++) check_settings(names[i], false, settings, 1, 8, 14);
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

// Each start finds what the earlier ones left. A step reads one page for a sequence, so that arrivals,
// preemptions and cancellations fall in the middle of its reading. Returns the tokens that were read.
static int64_t check_restarts(const char *name, int pages, int slots, Options options) {
    Script scripts[N_SCRIPTS] = {0};
    run_alone(scripts, N_SCRIPTS, name, true);
    Path folder = path_join(test_folder(), options.prefix_cache_dir_bytes ? "small" : name);
    options.prefix_cache_dir = folder.text;
    options.dummy_weights = true;
    options.threads = 1;

    int64_t n_read = 0;
    for (int start = 0; start < 3; start++) {
        // In the second the disk seems to hang, so pages are evicted while they wait to be saved.
        FILE *ledger = start == 1 ? fopen(path_join(folder.text, "ponder-prefixes/ledger").text, "r") : NULL;
        if (ledger) flock(fileno(ledger), LOCK_EX);

        Engine *e = open_tiny(name, options);
        Archive *archive = e->core->info.archive;
        archive->reading_seconds = -1;
        if (start < 2) shrink(&e->core->pages, pages, 3);
        if (start < 2 && slots) shrink(&e->core->slots, slots, 3);
        run_crowd(e, scripts, start ? N_SCRIPTS : N_SCRIPTS / 4, 80);
        if (ledger) fclose(ledger);
        if (start) n_read += archive_counts(archive).tokens_loaded;
        engine_free(e);
    }
    for (int i = 0; i < N_SCRIPTS; i++) free(scripts[i].prompt.items);
    return n_read;
}

TEST(a_reply_is_the_same_bits_from_a_prefix_on_disk) {
    CHECK(check_restarts("qwen3", 10, 0, (Options){.speculate = SPECULATE_NGRAM}), "nothing was read");
    CHECK(check_restarts("qwen3_5", 12, 4, (Options){0}), "nothing was read");
    CHECK(check_restarts("drafter", 14, 14, (Options){.speculate = SPECULATE_MTP}), "nothing was read");

    // What is left to read in so small a folder depends on the writer's pace. The replies must not.
    check_restarts("drafter", 14, 14,
                   (Options){.speculate = SPECULATE_MTP, .prefix_cache_dir_bytes = 200000});
}

// ---- Single scenes ----------------------------------------------------------

static void close_all(Engine *e, Job **jobs, Tokens *prompts, int n) {
    for (int i = 0; i < n; i++) jobs[i]->cancelled = true;
    take_step(e);
    for (int i = 0; i < n; i++) {
        job_close(jobs[i]);
        free(prompts[i].items);
    }
    engine_free(e);
}

static Job *submit_long(Engine *e, Tokens *prompt, int length, int id) {
    while (prompt->count < length) PUSH(prompt, id);
    Request r = engine_defaults(e);
    r.prompts = prompt;
    r.rules.ignore_eos = true;
    return engine_submit(e, &r, &(Refusal){0}, &(Error){0});
}

TEST(a_long_prompt_holds_up_nobody_and_leaving_takes_one_step) {
    Engine *e = open_tiny("qwen3", (Options){.threads = 1, .max_num_seqs = 3, .dummy_weights = true});
    Tokens prompts[4] = {{0}};
    Job *jobs[4];
    for (int i = 0; i < 4; i++) {  // a reply in progress, a long prompt, a short one, and one in the queue
        jobs[i] = submit_long(e, &prompts[i], i == 1 ? 180 : 5, 10 + i);
        e->core->seconds_per_token = 1;
        take_step(e);
    }
    const Sequence *first = jobs[0]->sequences;
    const Sequence *slow = jobs[1]->sequences;
    const Sequence *quick = jobs[2]->sequences;
    CHECK(first->usage.completion == 4 && quick->usage.completion && slow->n_computed < 64 &&
              e->core->waiting.count == 1,
          "%d and %d tokens beside a prompt at %d", first->usage.completion, quick->usage.completion,
          slow->n_computed);
    for (int i = 0; i < 4; i++) jobs[i]->cancelled = true;
    take_step(e);
    CHECK(!e->inbox.n_unfinished && e->core->pages.n_free == e->core->pages.size, "%d are still there",
          e->inbox.n_unfinished);
    close_all(e, jobs, prompts, 4);
}

TEST(a_prompt_that_does_not_fit_is_overtaken_but_not_starved) {
    Engine *e = open_tiny("qwen3", (Options){.threads = 1, .dummy_weights = true});
    shrink(&e->core->pages, 6, 6);
    Tokens prompts[4] = {{0}};
    Job *jobs[4];
    for (int i = 0; i < 4; i++) {  // the first is gone by the time that the last comes
        if (i == 3) {
            jobs[0]->cancelled = true;
            take_step(e);
        }
        jobs[i] = submit_long(e, &prompts[i], i == 1 ? 170 : 5, 10 + i);
        take_step(e);
    }
    CHECK(e->core->running.count == 1 && e->core->running.items[0]->job == jobs[2],
          "the third overtakes, the fourth does not");
    jobs[2]->cancelled = true;
    for (int turn = 0; turn < 2; turn++) take_step(e);
    CHECK(jobs[1]->sequences->n_computed, "the long one never began");
    close_all(e, jobs, prompts, 4);
}

static Request request_for(const Engine *e, const Tokens *prompts, int n_prompts, int n, int max_tokens) {
    Request r = engine_defaults(e);
    r.prompts = prompts;
    r.n_prompts = n_prompts;
    r.n = n;
    r.rules.max_tokens = max_tokens;
    r.rules.ignore_eos = true;
    return r;
}

static Job *submit(Engine *e, Request r) { return engine_submit(e, &r, &(Refusal){0}, &(Error){0}); }

TEST(a_small_request_waits_a_few_steps_beside_a_large_one) {
    static const struct {
        const char *why, *model;
        int n_prompts, n, max_tokens, places, pages;
    } cases[] = {
        {"short replies", "qwen3", 1000, 1, 2, 8, 0},
        {"long replies in every place", "qwen3", 1000, 1, 150, 8, 0},
        {"long replies in every page", "qwen3", 1000, 1, 150, 8, 8},
        {"many choices", "qwen3", 1, 100, 150, 8, 0},
        {"a single place", "qwen3", 1000, 1, 2, 1, 0},
        {"a hybrid", "qwen3_5", 1000, 1, 150, 8, 0},
    };
    int ids[70] = {0};
    Tokens prompts[1000];
    for (size_t i = 0; i < COUNT(prompts); i++) prompts[i] = (Tokens){.items = ids, .count = 5};
    Tokens own = {.items = ids, .count = COUNT(ids)};

    for (size_t i = 0; i < COUNT(cases); i++) {
        Options options = {.threads = 1, .dummy_weights = true, .max_num_seqs = cases[i].places};
        options.max_queue = 10;  // the large request fills the queue too
        Engine *e = open_tiny(cases[i].model, options);
        if (cases[i].pages) shrink(&e->core->pages, cases[i].pages, 3);
        Job *large = submit(e, request_for(e, prompts, cases[i].n_prompts, cases[i].n, cases[i].max_tokens));
        for (int step = 0; step < 5; step++) take_step(e);

        Client small = {.job = submit(e, request_for(e, &own, 1, 1, 1))};
        int n_steps = 0;
        for (; !read_events(&small); n_steps++) {
            e->core->seconds_per_token = 1e-9;
            take_step(e);
            check_accounts(e->core);
        }
        CHECK(n_steps <= 2, "%s: it took %d steps", cases[i].why, n_steps);
        job_close(small.job);
        close_all(e, &large, &(Tokens){0}, 1);
    }
}

TEST(a_prompt_that_cannot_fit_yet_takes_nothing_from_a_batch) {
    Options options = {.threads = 1, .dummy_weights = true, .max_num_seqs = 8, .max_model_len = 512};
    Engine *e = open_tiny("qwen3", options);
    shrink(&e->core->pages, 28, 3);
    int ids[2][15 * PAGE_TOKENS] = {{0}, {1}};
    Tokens old = {.items = ids[0], .count = 14 * PAGE_TOKENS - 30};
    Tokens late = {.items = ids[1], .count = 15 * PAGE_TOKENS};
    Tokens small[30];
    for (size_t i = 0; i < COUNT(small); i++) small[i] = (Tokens){.items = ids[0], .count = 5};

    // The old one holds half of the pages. The batch's replies end and are replaced while the late one waits.
    Job *jobs[3] = {submit(e, request_for(e, &old, 1, 1, 25))};
    e->core->seconds_per_token = 1e-9;
    take_step(e);
    jobs[1] = submit(e, request_for(e, small, COUNT(small), 1, 6));
    take_step(e);
    jobs[2] = submit(e, request_for(e, &late, 1, 1, 1));
    for (int step = 0; step < 12; step++) {
        e->core->seconds_per_token = 1e-9;
        take_step(e);
        CHECK(e->core->batch.n_spans == 8, "step %d ran %d", step, e->core->batch.n_spans);
    }
    CHECK(!e->core->statistics.preemptions && !jobs[2]->sequences->has_run, "it was let in by force");
    close_all(e, jobs, (Tokens[3]){0}, 3);
}

TEST(a_prompt_is_scored_once_for_all_its_choices) {
    Engine *e = open_tiny("qwen3", (Options){.threads = 1});
    int ids[100];
    for (int i = 0; i < 100; i++) ids[i] = 10 + i;
    Request r = request_for(e, &(Tokens){.items = ids, .count = 100}, 1, 32, 1);
    r.prompt_logprobs = 1;
    Job *job = submit(e, r);

    int n_rows = 0;
    do {
        take_step(e);
        n_rows += e->core->batch.n_outputs;
    } while (e->inbox.n_unfinished);
    CHECK(n_rows == 99 + 32, "%d rows of logits", n_rows);

    // Each choice still hears of every token.
    int counts[32] = {0};
    double sums[32] = {0};
    for (const Event *event; (event = job_next(job));) {
        if (event->kind != EVENT_PROMPT_TOKEN) continue;
        counts[event->choice]++;
        sums[event->choice] += event->score.logprob + event->score.top[0].value;
    }
    for (int i = 0; i < 32; i++) CHECK(counts[i] == 99 && sums[i] == sums[0], "choice %d differs", i);
    job_close(job);
    engine_free(e);
}

// A grammar that allows anything, and counts its masks.
static void *start_counting(void *count) { return count; }
static bool accept_any(void *count, int id) { return count && id >= 0; }
static bool is_always_complete(void *count) { return count; }
static void end_counting(void *count) { (void)count; }

static const uint64_t *count_mask(void *count) {
    static uint64_t mask[64];
    memset(mask, 0xff, sizeof mask);
    ++*(int *)count;
    for (double start = clock_seconds(); clock_seconds() == start;) continue;  // it takes some time
    return mask;
}

TEST(a_reply_does_not_wait_for_all_the_masks_of_another) {
    Engine *e = open_tiny("qwen3", (Options){.threads = 1, .dummy_weights = true});
    e->core->most_mask_seconds = 0;
    Tokens prompt = {0};
    Job *plain = submit_long(e, &prompt, 1, 10);
    int n_masks = 0;
    Request r = request_for(e, &prompt, 1, 8, 3);
    r.constraint =
        (Constraint){&n_masks, start_counting, count_mask, accept_any, is_always_complete, end_counting};
    Job *masked = submit(e, r);

    for (int step = 1; step <= 8 * 3; step++) {
        take_step(e);
        int n_tokens = plain->sequences->usage.completion;
        CHECK(n_masks == step && n_tokens == step, "step %d: %d masks, %d tokens", step, n_masks, n_tokens);
    }
    CHECK(e->inbox.n_unfinished == 1, "%d are unfinished", e->inbox.n_unfinished);
    job_close(masked);
    close_all(e, &plain, &prompt, 1);
}

// Brackets around up to five letters: "((ab))".
static Grammar *nested_letters(void) {
    Grammar *g = grammar_new();
    int letters = grammar_forward(g);
    int letter = grammar_range(g, 'a', 'b', grammar_either(g, letters, END));
    grammar_define(g, letters, grammar_count(g, 0, 5, letter));
    int nest = grammar_forward(g);
    int inside = grammar_call(g, grammar_either(g, nest, letters), grammar_range(g, ')', ')', END));
    grammar_define(g, nest, grammar_range(g, '(', '(', inside));
    return grammar_finish(g, nest, &(Error){0});
}

TEST(choices_share_their_masks_and_get_the_same_as_alone) {
    static const char *const words[] = {"(", ")", "a", "b", "ab", "))", "a)", "(a", "bbb))"};
    Slice tokens[COUNT(words)];
    for (size_t i = 0; i < COUNT(words); i++) tokens[i] = slice_of(words[i]);
    TokenIndex *index = token_index_new(tokens, COUNT(words));
    Grammar *own = nested_letters();
    Grammar *shared = nested_letters();
    grammar_share_masks(shared);

    uint64_t seed = 1;
    int n_masks = 0;
    for (int choice = 0; choice < 500; choice++) {
        Matcher *a = matcher_new(own, index);
        Matcher *b = matcher_new(shared, index);
        while (!matcher_complete(a)) {
            uint64_t mask = *matcher_allowed(a);
            CHECK(*matcher_allowed(b) == mask, "choice %d differs", choice);
            n_masks++;
            int id = (int)random_below(&seed, COUNT(words));
            while (!is_allowed(&mask, id)) id = (int)random_below(&seed, COUNT(words));
            matcher_accept(a, id);
            matcher_accept(b, id);
        }
        matcher_free(a);
        matcher_free(b);
    }
    int n_walks = (int)grammar_shared_walks(shared);
    CHECK(n_walks && n_walks < n_masks / 20, "%d walks for %d masks", n_walks, n_masks);
    grammar_free(own);
    grammar_free(shared);
    token_index_free(index);
}

TEST(a_reply_flows_while_a_prefix_is_read_from_disk) {
    Path folder = path_join(test_folder(), "flowing");
    Options options = {.threads = 1, .dummy_weights = true, .prefix_cache_dir = folder.text};
    for (int start = 0; start < 2; start++) {
        Engine *e = open_tiny("qwen3", options);
        e->core->info.archive->reading_seconds = -1;
        Tokens prompts[2] = {{0}};
        Job *jobs[2] = {submit_long(e, &prompts[0], 5, 10), submit_long(e, &prompts[1], 170, 11)};
        for (int step = 1; step <= 5; step++) {
            e->core->seconds_per_token = 1e-9;
            take_step(e);
            const Sequence *reply = jobs[0]->sequences;
            CHECK(reply->usage.completion == step, "%d tokens in %d steps", reply->usage.completion, step);
            CHECK(jobs[1]->sequences->has_run == (!start || step == 5), "start %d, step %d", start, step);
        }
        CHECK(jobs[1]->sequences->usage.cached == 160 * start, "%d cached", jobs[1]->sequences->usage.cached);
        close_all(e, jobs, prompts, 2);
    }
}

// The picture in engine.c's section 4.
TEST(prompts_run_in_chunks_beside_the_decodes) {
    static const int lengths[3] = {5, 150, 20};
    static const int expected[5][3] = {{5, 0, 0}, {1, 64, 0}, {1, 44, 20}, {1, 42, 1}, {1, 1, 1}};
    Engine *e = open_tiny("qwen3", (Options){.threads = 1, .dummy_weights = true});
    Tokens prompts[3] = {{0}};
    Job *jobs[3];
    for (int step = 0; step < 5; step++) {
        if (step < 3) jobs[step] = submit_long(e, &prompts[step], lengths[step], 10 + step);
        e->core->seconds_per_token = 0.2 / 64.5;
        take_step(e);

        int counts[3] = {0};
        for (int i = 0; i < e->core->batch.n_spans; i++) {
            const Chunk *chunk = &e->core->chunks[i];
            counts[share_of(chunk->sequence)->ticket] = chunk->span->count;
        }
        CHECK(!memcmp(counts, expected[step], sizeof counts), "step %d ran %d, %d and %d tokens", step + 1,
              counts[0], counts[1], counts[2]);
    }
    close_all(e, jobs, prompts, 3);
}

// The pictures in sections 2 and 3, but for the pages' numbers.
TEST(a_shared_prefix_is_the_last_to_be_evicted) {
    Engine *e = open_tiny("qwen3", (Options){.threads = 1, .dummy_weights = true});
    const Allocator *pages = &e->core->pages;
    Tokens prompts[2] = {{0}};
    Job *jobs[2];
    for (int i = 0; i < 2; i++) {
        while (prompts[i].count < 64) PUSH(&prompts[i], 9);
        jobs[i] = submit_long(e, &prompts[i], 70 + 10 * i, 10 + i);
        take_step(e);
    }
    int cached = jobs[1]->sequences->usage.cached;
    CHECK(cached == 64 && pages->leases[0].refs == 2 && pages->leases[1].refs == 2, "%d cached tokens",
          cached);

    for (int i = 0; i < 2; i++) jobs[i]->cancelled = true;
    take_step(e);
    static const int order[] = {3, 2, 1, 0};  // B's own page, A's, then the prefix from its end
    int page = pages->size;
    for (size_t i = 0; i < COUNT(order); i++) {
        page = pages->leases[page].newer;
        CHECK(page == order[i], "page %d is number %zu in the free list", page, i);
    }
    close_all(e, jobs, prompts, 2);
}

// Runs a prompt of `shared` tokens of one text and `own` of another, and says how many the cache held.
static int count_cached(Engine *e, int text, int shared, int ending, int own) {
    Tokens prompt = {0};
    for (int i = 0; i < shared + own; i++)
        PUSH(&prompt, 10 + (int)(scramble((uint64_t)(i < shared ? text : ending) << 32 | i) % 100));
    Request r = engine_defaults(e);
    r.prompts = &prompt;
    r.rules.max_tokens = 1;

    Client c = {.job = engine_submit(e, &r, &(Refusal){0}, &(Error){""})};
    while (!read_events(&c)) take_step(e);
    check_accounts(e->core);
    int cached = c.job->sequences->usage.cached;
    job_close(c.job);
    free(prompt.items);
    return cached;
}

TEST(a_hybrid_resumes_near_the_end_of_a_document_that_it_has_seen_once) {
    Engine *e = open_tiny("qwen3_5", (Options){.threads = 1, .dummy_weights = true, .max_model_len = 4096});
    shrink(&e->core->slots, 80, 80);
    count_cached(e, 1, 2500, 2, 550);
    int cached = count_cached(e, 1, 2500, 3, 550);
    CHECK(cached == 2432, "%d of the document's 2500 tokens", cached);
    cached = count_cached(e, 1, 300, 4, 50);
    CHECK(cached == 256, "%d of its first 300", cached);

    // Other long prompts push out waypoints that were never used, and nothing better.
    for (int text = 5; text < 9; text++) count_cached(e, text, 3000, 0, 0);
    cached = count_cached(e, 1, 2500, 2, 560);
    CHECK(cached == 3040, "%d when the first prompt goes on", cached);
    cached = count_cached(e, 1, 1000, 9, 50);
    CHECK(cached == 288, "%d of its first 1000, where only a branch point is left", cached);
    engine_free(e);
}

TEST(idle_pages_are_reused_before_much_new_memory_is_touched) {
    Allocator a = allocator_new(100, 4);
    for (int i = 0; i < 50; i++) {
        int page = allocator_take(&a);
        a.leases[page].cached = true;
        allocator_release(&a, page);
    }
    CHECK(a.n_touched == 5, "%d were touched", a.n_touched);
    free(a.leases);
}
