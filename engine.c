/* engine.c: requests to steps.
 *
 * One thread owns the model and runs it in steps. A step takes one token from every reply in progress, and as
 * much of the new prompts as there is time for. It runs them through the model together, and draws the next
 * token of each reply. This file holds only that policy: it sees page numbers and logits, never a weight.
 *
 *   1. Sequences            what the engine knows of each reply
 *   2. The paged KV cache   where keys and values live: page tables, reference counts, LRU eviction
 *   3. The prefix cache     sequences that begin alike share their pages
 *   4. The scheduler        who is in a step: continuous batching, admission, preemption, chunked prefill
 *   5. A step               run the batch, draw the tokens, report them
 *
 * Those five are a whole engine. The others can be skipped, and so can every call to them:
 *
 *   6. Recurrent states     what a hybrid model needs besides keys and values
 *   7. Speculative decoding guess ahead, so that one step can yield several tokens
 *   8. Prefixes on disk     a prefix cache that outlives the process
 *   9. Constrained decoding a grammar's mask on each draw
 *  10. Taking turns         fairness, when some requests hold many sequences
 *
 * api/library.c starts the thread and checks each request. All locks are in api/mailbox.c. */
#include <assert.h>
#include <stdlib.h>

#include "api/mailbox.h"
#include "core.h"
#include "lib/widths.h"
#include "load/archive.h"

// ---- 1. Sequences -----------------------------------------------------------
// A sequence is a prompt and one reply to it. Its tokens up to n_computed have been through the model, and
// the rest are pending. In prefill much of the prompt is pending; in decode, only the token just drawn.

enum { NONE = -1 };

typedef struct {      // a sequence's recurrent state (section 6)
    int slot;         // where it is, or NO_SLOT
    int last_turn;    // the page boundary before the prompt's last turn
    int stride;       // the positions from one waypoint to the next
    int latest_page;  // the page with its latest snapshot, or NONE
} Recurrence;

typedef struct {  // guesses at a sequence's next tokens (section 7)
    Guesses guesses;
    int n_chosen;              // the first so many are worth running
    Lookup *lookup;            // what makes them from its own text...
    float n_right, n_guessed;  // ...or how well the MTP head has made them, lately
} Drafts;

typedef enum { NOT_WATCHING, FITS_SO_FAR, HAS_STRAYED } Watch;  // of the grammar, over a call in a thought

typedef struct {          // what the scheduler knows of a whole request (section 10)
    int n_running;        // of its sequences
    int64_t ticket;       // its place in line: the lowest has waited longest
    double mask_seconds;  // spent on its masks in this step
} Share;

typedef struct Sequence Sequence;
struct Sequence {
    Job *job;
    int choice;                    // its number in the job
    const Sequence *first_choice;  // of the same prompt; perhaps itself
    Tokens tokens;                 // the prompt, then the reply
    int n_prompt, n_computed;
    int n_scored;  // prompt tokens whose logprobs have been reported, or are not wanted

    ARRAY(int) page_table;
    int n_published;  // the leading pages that are in the prefix cache
    int n_matched;    // tokens, not pages, that it found there. A hybrid may use fewer (section 6)

    Share share;         // only that of a job's first sequence is used
    int64_t skip_step;   // the last in which it was passed over
    int64_t retry_step;  // if it found no room: the step in which it looks again
    int64_t last_step;   // that it was in; 0 if none since it was admitted
    bool has_run, finished;

    Sampler sampler;
    void *constraint;  // its place in the request's grammar (section 9), or NULL
    int frame;         // a token that may come next though the grammar knows nothing of it, or NONE
    Watch watch;
    uint64_t *mask;  // for its next draw, if that was made before the step; else NULL
    Stream *stream;
    Usage usage;
    double start_time;

    Recurrence recurrence;
    Drafts drafts;
    Trail *trail;  // with --prefix-cache-dir (section 8); else NULL
};

typedef ARRAY(Sequence *) Sequences;

typedef struct {  // a sequence's part in a step: pending tokens, and perhaps drafts after them
    Sequence *sequence;
    const Span *span;             // its tokens in the batch
    int first_output, n_outputs;  // its rows of logits
    int n_drafts, n_accepted;
    int n_kept;  // the tokens whose keys and values are good: all but the rejected drafts
} Chunk;

typedef struct {       // what an allocator knows of one page, or of one slot for a recurrent state
    int refs;          // the reference count: how many sequences use it
    int older, newer;  // its neighbours in the free list, while refs is 0
    bool cached;       // it holds something that a later request may want
} Lease;

typedef struct {
    Lease *leases;  // (size + 1): the free list is a ring, and the extra one joins its two ends
    int size, n_free;
    int n_touched;  // those from here on have never been used. They are free, but not in the list
    int most_idle;  // once the list is longer than this, evict sooner than use one that was never used
} Allocator;

typedef struct {              // what the prefix cache knows of a full page
    uint64_t serial, parent;  // a number that is never used again, and that of the page before
    int tokens[PAGE_TOKENS];
    int next;  // in its hash bucket, or NONE
} PageLabel;

struct EngineCore {
    Model *model;
    ModelInfo info;
    Options options;
    const Markers *markers;
    Inbox *inbox;
    Statistics statistics;

    Allocator pages;
    PageLabel *labels;  // (pages)
    int *buckets;       // (pages) the hash table: the first page in each bucket, or NONE
    uint64_t n_serials;

    Sequences waiting, running, leaving;  // each has room for all that could be in it
    int64_t n_steps, n_tickets;
    double seconds_per_token;  // of prefill, lately
    double most_mask_seconds;  // for one request in one step

    Batch batch;  // this step's, which points to the next five
    Token *tokens;
    Span *spans;
    Owner *owners;
    int *outputs;
    float *temperatures;
    Chunk *chunks;       // (spans)
    Summary *summaries;  // (outputs)
    double pass_ended;   // by clock_seconds
    Logits logits;       // the sampler's room to work in
    uint64_t *mask;      // (V / 64)

    Allocator slots;       // section 6
    int *snapshot_slots;   // (pages) the slot with the state at a page's end, or NO_SLOT
    int *snapshot_pages;   // (slots) the reverse
    ARRAY(int) waypoints;  // the pages whose snapshot is only a waypoint, the oldest first
    int *sources;          // section 7: (tokens) for Batch.sources
    Widths widths;
    double mtp_cost;  // of one pass of the MTP head, as a share of a step
};

static int pending(const Sequence *s) { return s->tokens.count - s->n_computed; }
static Share *share_of(const Sequence *s) { return &s->job->sequences[0].share; }

// A request's hook into the residual stream must see each of its tokens once, and may change their keys and
// values. So such a sequence shares no pages and gets no drafts.
static bool is_hooked(const Sequence *s) { return s->job->request.hooks.residual != NULL; }
static bool is_shareable(const EngineCore *e, const Sequence *s) {
    return !e->options.no_prefix_caching && !is_hooked(s);
}

// The calls to section 6. For a plain transformer they do nothing, and never stand in the way.
static void start_recurrence(const EngineCore *e, Sequence *s);
static bool can_resume_after(const EngineCore *e, int page);
static void resume_state(EngineCore *e, Sequence *s, int page);
static void drop_snapshot(EngineCore *e, int page);
static void release_state(EngineCore *e, Sequence *s);
static int most_states(const EngineCore *e);
static int slots_needed(const EngineCore *e, const Sequence *s);
static bool find_slot(EngineCore *e, const Sequence *s, int n_promised);
static void assign_slots(EngineCore *e);
static void keep_states(EngineCore *e, const Chunk *chunk);

// The calls to section 7. With --speculate none there are no drafts.
static void start_speculation(EngineCore *e);
static void propose_drafts(EngineCore *e, double step_seconds);
static void choose_drafts(EngineCore *e);
static int schedule_drafts(EngineCore *e, Sequence *s);
static bool accept_draft(EngineCore *e, Chunk *chunk, int drawn);

// The call to section 8. Without --prefix-cache-dir it does nothing, nor does any to an archive or a trail.
static void restore_prefix(EngineCore *e, Sequence *s);

// The calls to section 9. Without a grammar or min_tokens there is no mask.
static const uint64_t *make_mask(EngineCore *e, const Sequence *s);
static void follow_grammar(const EngineCore *e, Sequence *s, int id, Pushed pushed, bool is_forced);

// The calls to section 10. If each request is one sequence, the oldest is admitted and the newest preempted,
// and none may preempt another to get in.
static void take_ticket(EngineCore *e, Share *share);
static Sequence *next_to_admit(const EngineCore *e);
static bool is_older_running(const EngineCore *e, const Sequence *s);
static int next_to_preempt(const EngineCore *e);
static bool may_preempt(const EngineCore *e, const Sequence *s);
static bool could_fit(const EngineCore *e, const Sequence *s);
static int64_t weighted_length(const Sequence *s);
static bool prepare_mask(EngineCore *e, Sequence *s);

// ---- 2. The paged KV cache --------------------------------------------------
// Attention needs the key and the value of every earlier token, so they are kept: the KV cache. Nobody knows
// how long a reply will be, so the cache is cut into pages of PAGE_TOKENS (32) positions, and a sequence
// takes one more whenever it needs it. Its page table says which it has. A page number stands for those
// positions in every layer. Here A has 70 tokens, B has 80, and their first 64 are the same:
//
//    positions      0-31  32-63  64-95         page         0   1   2   3   4   5
//    A's table    [   4     1      0  ]        refs         1   2   0   1   2   0
//    B's table    [   4     1      3  ]
//                                              free list    (taken first) 5, 2 (taken last)
//
// B's position 70 is in its page 70 / 32 = 2, which is page 3, at row 70 % 32 = 6.
//
// A page that nobody refers to goes to the free list, but keeps its content until it is taken again. If the
// content is of use to the prefix cache it joins at the back, and otherwise at the front. So what is evicted
// is always the least recently used (LRU). When A ends, its part-filled page 0 goes to the front: 0, 5, 2.
// When B ends too, the list is 3, 0, 5, 2, 1, 4. A page that was never used is not in the list. Such a one is
// usually taken before a cached one is evicted.

static Allocator allocator_new(int size, int most_idle) {
    Lease *leases = allocate(size + 1, sizeof *leases);
    leases[size] = (Lease){.older = size, .newer = size};  // an empty ring
    return (Allocator){.leases = leases, .size = size, .n_free = size, .most_idle = most_idle};
}

// Adds a reference. The first takes it out of the free list.
static void allocator_retain(Allocator *a, int i) {
    assert(i >= 0 && i < a->n_touched);
    Lease *lease = &a->leases[i];
    lease->refs++;
    if (lease->refs > 1) return;

    a->leases[lease->older].newer = lease->newer;
    a->leases[lease->newer].older = lease->older;
    a->n_free--;
}

// Drops a reference. The last puts it into the free list.
static void allocator_release(Allocator *a, int i) {
    Lease *lease = &a->leases[i];
    assert(lease->refs > 0);
    lease->refs--;
    if (lease->refs > 0) return;

    int ends = a->size;
    lease->older = lease->cached ? a->leases[ends].older : ends;  // after the newest, or before the oldest
    lease->newer = a->leases[lease->older].newer;
    a->leases[lease->older].newer = i;
    a->leases[lease->newer].older = i;
    a->n_free++;
}

// Gives a free one its first reference. If it is still marked as cached, the caller must evict its content.
static int allocator_take(Allocator *a) {
    assert(a->n_free > 0);
    int oldest = a->leases[a->size].newer;
    int n_untouched = a->size - a->n_touched;
    int n_listed = a->n_free - n_untouched;

    // Memory costs nothing until it is touched. Touch more only if need be, or to spare something cached.
    bool worth_sparing = a->leases[oldest].cached && n_listed <= a->most_idle;
    if (n_untouched && (!n_listed || worth_sparing)) {
        a->leases[a->n_touched].refs = 1;
        a->n_free--;
        return a->n_touched++;
    }
    allocator_retain(a, oldest);
    return oldest;
}

static void evict_page(EngineCore *e, int page);  // from the prefix cache, below

// Lengthens a page table to hold n_tokens, if that leaves `spare` pages free for others.
static bool reserve_pages(EngineCore *e, Sequence *s, int n_tokens, int spare) {
    int missing = CEIL_DIV(n_tokens, PAGE_TOKENS) - s->page_table.count;
    if (missing > 0 && missing + spare > e->pages.n_free) return false;

    for (int i = 0; i < missing; i++) {
        int page = allocator_take(&e->pages);
        if (e->pages.leases[page].cached) evict_page(e, page);
        PUSH(&s->page_table, page);
    }
    return true;
}

// Gives up all that a sequence has in the cache. Its tokens stay, so it could be computed again.
static void release_cache(EngineCore *e, Sequence *s) {
    trail_leave(s->trail, s->page_table.items);  // section 8

    // The last page goes first, to be evicted first: it is of no use without those before it.
    for (int i = s->page_table.count - 1; i >= 0; i--) allocator_release(&e->pages, s->page_table.items[i]);
    release_state(e, s);

    s->page_table.count = 0;
    s->n_published = 0;
    s->n_computed = 0;
    s->drafts.guesses.count = 0;
    s->last_step = 0;
}

// ---- 3. The prefix cache ----------------------------------------------------
// A token's key and value depend only on the tokens up to it. So sequences that begin alike, with the same
// system prompt or the same conversation so far, can share those pages and skip their prefill.
//
// A full page never changes again. It is published in a hash table, under its 32 tokens and the serial number
// of the page before it, which stands for all the earlier tokens. A serial is never used twice, so a chain
// cannot lead through a page that was evicted and filled anew. In the picture above, A published two pages,
// and B looked its prompt up a page at a time:
//
//    (no parent, tokens 0-31)   -> page 4, serial 1     a hit: add a reference
//    (serial 1,  tokens 32-63)  -> page 1, serial 2     a hit: add a reference
//    tokens 64-79 fill no page                          take page 3, and compute only these 16
//
// B's usage reports 64 cached tokens. It would have hit after A's end too, until the two pages were evicted.
// Only full pages are shared, and only a page that is not yet full is written: so none is ever copied.

static int *bucket_of(const EngineCore *e, uint64_t parent, const int *tokens) {
    uint64_t hash = parent;
    for (int i = 0; i < PAGE_TOKENS; i++) hash = scramble(hash) + tokens[i];
    return &e->buckets[scramble(hash) % e->pages.size];
}

// The hash only narrows the search. A hit is exact: the same tokens after the very same page.
static int find_page(const EngineCore *e, uint64_t parent, const int *tokens) {
    for (int page = *bucket_of(e, parent, tokens); page != NONE; page = e->labels[page].next) {
        const PageLabel *label = &e->labels[page];
        if (label->parent == parent && !memcmp(label->tokens, tokens, sizeof label->tokens)) return page;
    }
    return NONE;
}

static void insert_page(EngineCore *e, int page, uint64_t parent, const int *tokens) {
    assert(e->pages.leases[page].refs == 1 && !e->pages.leases[page].cached);  // it was the writer's alone
    int *bucket = bucket_of(e, parent, tokens);
    e->n_serials++;
    e->labels[page] = (PageLabel){.serial = e->n_serials, .parent = parent, .next = *bucket};
    memcpy(e->labels[page].tokens, tokens, sizeof e->labels[page].tokens);
    *bucket = page;
    e->pages.leases[page].cached = true;
}

static void evict_page(EngineCore *e, int page) {
    const PageLabel *label = &e->labels[page];
    int *link = bucket_of(e, label->parent, label->tokens);
    while (*link != page) {
        assert(*link != NONE);  // every cached page is in its bucket
        link = &e->labels[*link].next;
    }
    *link = label->next;
    e->pages.leases[page].cached = false;
    drop_snapshot(e, page);
    archive_forget_page(e->info.archive, page);  // section 8
}

// The parent of a sequence's first unpublished page. For its very first that is the request's salt, with a
// top bit that no serial has: requests with different salts share nothing.
static uint64_t next_parent(const EngineCore *e, const Sequence *s) {
    if (!s->n_published) return s->job->request.cache_salt | 1ull << 63;
    return e->labels[s->page_table.items[s->n_published - 1]].serial;
}

static const int *tokens_of_page(const Sequence *s, int i) { return s->tokens.items + i * PAGE_TOKENS; }

// Makes a published page the sequence's next, in place of any that it had there.
static void share_page(EngineCore *e, Sequence *s, int page) {
    assert(e->pages.leases[page].cached);
    allocator_retain(&e->pages, page);
    if (s->n_published == s->page_table.count) {
        PUSH(&s->page_table, page);
    } else {
        allocator_release(&e->pages, s->page_table.items[s->n_published]);
        s->page_table.items[s->n_published] = page;
    }
    s->n_published++;
}

// After a step: publishes the pages that it filled.
static void publish_pages(EngineCore *e, Sequence *s) {
    if (!is_shareable(e, s)) return;
    while (s->n_published < s->n_computed / PAGE_TOKENS) {
        uint64_t parent = next_parent(e, s);
        const int *tokens = tokens_of_page(s, s->n_published);
        int twin = find_page(e, parent, tokens);
        if (twin == NONE) {
            insert_page(e, s->page_table.items[s->n_published], parent, tokens);
            s->n_published++;
        } else {
            share_page(e, s, twin);  // another sequence computed the same, and one copy is enough
        }
    }
}

// Before a sequence's first step: skips as much of it as the cache holds.
static void reuse_prefix(EngineCore *e, Sequence *s) {
    if (!is_shareable(e, s)) return;

    // Logits are not cached, so the last token must run: a repeated prompt of 96 tokens can skip 95, which is
    // two whole pages. If the prompt's own logprobs are wanted, so must every token that is yet to be scored.
    int n_skippable = s->tokens.count - 1;
    if (s->n_scored < s->n_prompt) n_skippable = s->n_scored - 1;

    // Follow the chain of pages until the first miss.
    int n_hits = s->n_published;
    int n_usable = n_hits;
    uint64_t parent = next_parent(e, s);
    while (n_hits < n_skippable / PAGE_TOKENS) {
        int page = find_page(e, parent, tokens_of_page(s, n_hits));
        if (page == NONE) break;
        parent = e->labels[page].serial;
        n_hits++;
        if (can_resume_after(e, page)) n_usable = n_hits;
    }
    s->n_matched = MAX(n_hits, trail_pages_found(s->trail)) * PAGE_TOKENS;
    if (n_usable == s->n_published) return;

    // Put those pages in its table, and go on from their end.
    while (s->n_published < n_usable)
        share_page(e, s, find_page(e, next_parent(e, s), tokens_of_page(s, s->n_published)));
    s->n_computed = n_usable * PAGE_TOKENS;
    resume_state(e, s, s->page_table.items[n_usable - 1]);
}

// ---- 4. The scheduler -------------------------------------------------------
// Most of a step's time goes on reading the weights, once for all its tokens. So sequences run together, and
// the batch is made anew for each step, with nobody waiting for another to end: continuous batching.
//
//                            admit: its whole prompt fits
//    inbox ---> waiting  ----------------------------------->  running ---> finished
//                        <-----------------------------------
//                          preempt the newest: no page is free
//
// A step that held a whole long prompt would stall every reply. So prompts run in pieces, beside the decodes:
// chunked prefill. Say that there is time for 64 prompt tokens a step, and A is decoding when B arrives with
// 150 tokens, and then C with 20. A star marks a chunk that yields a token:
//
//    step 2    A 1*   B 64              even steps take the oldest prompt first,
//    step 3    A 1*   C 20*  B 44       and odd steps the shortest
//    step 4    A 1*   C 1*   B 42*
//    step 5    A 1*   B 1*   C 1*
//
// Replies grow, so the pages may run out. If A needs one and none is free, C is preempted: it gives up its
// pages and goes to the front of the queue. Once admitted again it runs its tokens so far as a prompt, less
// what is still in the prefix cache. Its reader notices only a pause.

enum { RETRY_STEPS = 8 };   // before a sequence that found no room looks again
enum { MAX_SKIPPED = 64 };  // how many that do not fit may be overtaken in one step

static Sequence *take_out(Sequences *list, int i) {
    Sequence *s = list->items[i];
    list->count--;
    memmove(&list->items[i], &list->items[i + 1], (list->count - i) * sizeof s);
    return s;
}

// A job of n choices for each of its prompts joins the queue as that many sequences.
//
// Like all that allocates for a request, this is called through job_attempt: if memory runs out, that request
// ends and no other. The scheduler's own tables are never left half changed, since they get their room ahead.
static void enqueue(EngineCore *e, void *arrival) {
    Job *job = arrival;
    const Request *r = &job->request;
    int n_all = e->waiting.count + e->running.count + job->n_choices;
    if (n_all > e->waiting.room) RESERVE(&e->waiting, 2 * n_all);
    if (n_all > e->leaving.room) RESERVE(&e->leaving, 2 * n_all);

    job->sequences = allocate(job->n_choices, sizeof *job->sequences);
    for (int i = 0; i < job->n_choices; i++) {
        int n_prompt = r->prompts[i / r->n].count;
        job->sequences[i] = (Sequence){
            .job = job,
            .choice = i,
            .first_choice = &job->sequences[i - i % r->n],
            .n_prompt = n_prompt,
            .n_scored = r->prompt_logprobs >= 0 ? 1 : n_prompt,  // nothing predicts the first token
            .usage = {.prompt = n_prompt},
            .recurrence = {.slot = NO_SLOT, .latest_page = NONE},
        };
        PUSH(&e->waiting, &job->sequences[i]);
    }
    take_ticket(e, share_of(job->sequences));
}

// A sequence gets its memory only when its turn comes, so that a long queue is cheap.
static void start_sequence(EngineCore *e, void *sequence) {
    Sequence *s = sequence;
    const Request *r = &s->job->request;
    const Tokens *prompt = &r->prompts[s->choice / r->n];
    s->start_time = clock_seconds();
    int *copy = duplicate(prompt->items, prompt->count * sizeof *copy);
    s->tokens = (Tokens){.items = copy, .count = prompt->count, .room = prompt->count};
    RESERVE(&s->page_table, CEIL_DIV(e->info.limits.max_context, PAGE_TOKENS));

    Rules rules = r->rules;
    rules.max_tokens = MIN(rules.max_tokens, e->info.limits.max_context - prompt->count);
    s->stream = stream_open(e->markers, &rules, prompt, s->choice);
    s->sampler = sampler_open(&r->sampling, e->info.vocab_size, prompt);
    s->frame = NONE;
    if (r->constraint.start) s->constraint = r->constraint.start(r->constraint.grammar);
    start_recurrence(e, s);
    if (is_shareable(e, s)) s->trail = trail_open(e->info.archive, r, &s->tokens, e->snapshot_slots);
}

static void preempt(EngineCore *e) {
    Sequence *s = take_out(&e->running, next_to_preempt(e));
    share_of(s)->n_running--;
    release_cache(e, s);
    s->retry_step = e->n_steps + RETRY_STEPS;
    e->statistics.preemptions++;

    // Lengthen the queue by one, and put it at the front.
    PUSH(&e->waiting, s);
    memmove(&e->waiting.items[1], &e->waiting.items[0], (e->waiting.count - 1) * sizeof s);
    e->waiting.items[0] = s;
}

static bool has_free_place(const EngineCore *e) {
    return e->running.count < MIN(e->info.limits.max_spans, most_states(e));
}

// Its whole prompt must fit, with a page to spare for each running sequence. Or it would soon be preempted.
static bool try_to_admit(EngineCore *e, Sequence *s) {
    if (e->running.count && e->n_steps < s->retry_step) return false;
    if (!s->stream && !job_attempt(s->job, start_sequence, e, s)) return false;

    reuse_prefix(e, s);

    // While it lacks a place or pages, it takes those of a larger request. If it cannot, it waits.
    while (!has_free_place(e) || !reserve_pages(e, s, s->tokens.count, e->running.count)) {
        if (!may_preempt(e, s) || !could_fit(e, s)) {
            release_cache(e, s);
            s->retry_step = e->n_steps + RETRY_STEPS;
            return false;
        }
        preempt(e);
    }
    return true;
}

static void move_to_running(EngineCore *e, Sequence *s) {
    int i = 0;
    while (e->waiting.items[i] != s) i++;
    take_out(&e->waiting, i);
    PUSH(&e->running, s);
    share_of(s)->n_running++;
}

// Moves sequences from waiting to running, each in its turn. One that does not fit may be overtaken.
static void admit(EngineCore *e) {
    int n_skipped = 0;
    while (n_skipped < MAX_SKIPPED) {
        Sequence *s = next_to_admit(e);
        if (!s) break;
        if (!has_free_place(e) && !may_preempt(e, s)) break;

        if (try_to_admit(e, s)) {
            move_to_running(e, s);
        } else if (is_older_running(e, s)) {
            s->skip_step = e->n_steps;  // it has that one to wait for anyway, so others may overtake it
            n_skipped++;
        } else {
            break;  // it is the oldest of all. If others went on overtaking it, it would starve
        }
    }
}

// Preempts until each sequence that is left has a page for its newest token (and a slot for its state).
static void make_room(EngineCore *e) {
    int n_slots = 0;
    int i = 0;
    while (i < e->running.count) {
        Sequence *s = e->running.items[i];
        if (!s->last_step) reuse_prefix(e, s);  // another may have computed its prefix since it was admitted

        bool has_room = find_slot(e, s, n_slots) && reserve_pages(e, s, s->tokens.count, 0);
        if (has_room) {
            n_slots += slots_needed(e, s);
            i++;
        } else {
            preempt(e);  // perhaps s itself, or one that was counted: so count again
            n_slots = 0;
            i = 0;
        }
    }
}

// When a sequence first runs, what it has not had to compute is what the prefix cache saved.
static void count_prompt(EngineCore *e, Sequence *s) {
    s->has_run = true;
    s->usage.cached = s->n_computed;
    if (s->first_choice != s) return;
    e->statistics.prompt_tokens += s->n_prompt;
    e->statistics.cached_tokens += s->n_computed;
}

// Adds a sequence's next `count` pending tokens to the batch, and after them its first n_drafts drafts.
static void add_chunk(EngineCore *e, Sequence *s, int count, int n_drafts) {
    // Each token has a place in a page, and no published page is written.
    assert(s->n_computed + count + n_drafts <= s->page_table.count * PAGE_TOKENS);
    assert(!e->pages.leases[s->page_table.items[s->n_computed / PAGE_TOKENS]].cached);

    if (!s->has_run) count_prompt(e, s);
    if (!s->usage.completion && s->first_choice == s) e->statistics.prefilled_tokens += count;
    s->last_step = e->n_steps;

    // The span is what the model is told. The chunk is what the engine remembers.
    Batch *b = &e->batch;
    Span *span = &e->spans[b->n_spans];
    Chunk *chunk = &e->chunks[b->n_spans];
    *span = (Span){.first = b->n_tokens,
                   .count = count + n_drafts,
                   .pages = s->page_table.items,
                   .state = s->recurrence.slot};
    *chunk = (Chunk){
        .sequence = s, .span = span, .first_output = b->n_outputs, .n_drafts = n_drafts, .n_kept = count};
    e->owners[b->n_spans] = (Owner){.hooks = &s->job->request.hooks, .choice = s->choice};

    for (int i = 0; i < span->count; i++) {
        int position = s->n_computed + i;
        int id = i < count ? s->tokens.items[position] : s->drafts.guesses.ids[i - count];
        e->tokens[b->n_tokens] = (Token){.id = id, .position = position, .span = b->n_spans, .save = NO_SLOT};

        // Logits are dear. Ask for them only where the next token is unknown, or its logprob is wanted.
        int next = position + 1;
        if (next >= s->tokens.count || (next >= s->n_scored && next < s->n_prompt)) {
            e->outputs[b->n_outputs] = b->n_tokens;
            e->temperatures[b->n_outputs] = sample_temperature(&s->job->request.sampling);
            b->n_outputs++;
            chunk->n_outputs++;
        }
        b->n_tokens++;
    }
    b->n_spans++;
}

// Steps alternate between the oldest prompt first and the shortest first. So a short prompt need not wait for
// a long one to end, and a long one is never starved.
static Sequence *next_prefill(const EngineCore *e) {
    bool shortest_first = e->n_steps % 2;
    Sequence *best = NULL;
    for (int i = 0; i < e->running.count; i++) {
        Sequence *s = e->running.items[i];
        if (s->last_step == e->n_steps || pending(s) == 1) continue;  // it has had its turn in this step
        if (trail_is_reading(s->trail)) continue;                     // section 8
        if (!best || (shortest_first && weighted_length(s) < weighted_length(best))) best = s;
    }
    return best;
}

// How many prompt tokens may join the decodes in the batch. The bound is a time, so that it suits any
// machine: short while replies are flowing, and never so long that a newcomer or a cancellation must wait.
static int prefill_budget(const EngineCore *e) {
    double seconds = e->batch.n_spans ? 0.2 : 1.0;
    int affordable = (int)fmin(seconds / e->seconds_per_token, e->info.limits.max_tokens);
    int at_least = MAX(e->batch.n_tokens, 16);  // however slow the machine, prompts get their share
    return MAX(affordable, at_least);
}

static void build_batch(EngineCore *e) {
    const Limits *limits = &e->info.limits;
    Batch *b = &e->batch;
    *b = (Batch){.tokens = e->tokens,
                 .spans = e->spans,
                 .owners = e->owners,
                 .outputs = e->outputs,
                 .temperatures = e->temperatures};

    // Decodes come first: every reply in progress gets its token, unless it must wait for its mask.
    choose_drafts(e);
    for (int i = 0; i < e->running.count; i++) share_of(e->running.items[i])->mask_seconds = 0;
    for (int i = 0; i < e->running.count; i++) {
        Sequence *s = e->running.items[i];
        if (pending(s) != 1 || !prepare_mask(e, s)) continue;
        int n_drafts = schedule_drafts(e, s);
        add_chunk(e, s, 1, n_drafts);
    }

    // Prefill takes the rest of the step. The last prompt is cut where the budget ends.
    int end = MIN(b->n_tokens + prefill_budget(e), limits->max_tokens);
    while (b->n_tokens < end && b->n_outputs < limits->max_outputs) {
        Sequence *s = next_prefill(e);
        if (!s) break;
        int count = MIN(pending(s), end - b->n_tokens);
        if (s->n_scored < s->n_prompt) count = MIN(count, limits->max_outputs - b->n_outputs);
        add_chunk(e, s, count, 0);
    }
    assign_slots(e);
}

// ---- 5. A step --------------------------------------------------------------
// engine_core_step, near the end of this section, is the whole loop. Before it comes what happens to one row
// of logits: a draw (sample.c), and the token's way to its reader (stream.c).

static void stamp(Event *event, const Sequence *s, double now) {
    event->usage = s->usage;
    event->time = now;
    event->start_time = s->start_time ? s->start_time : now;
}

static void attach_score(Events *out, Event *event, Score score) {
    for (int i = 0; i < score.n_top; i++) PUSH(&out->top, score.top[i]);
    event->score = score;
    event->score.top = NULL;  // until events_link
}

// A finish that no token caused. The reader is woken when the sequence retires.
static void end_early(Sequence *s, Finish finish, const char *why) {
    Event event = {
        .kind = EVENT_FINISH, .choice = s->choice, .text = slice_of(why), .token = -1, .finish = finish};
    stamp(&event, s, clock_seconds());
    job_finish(s->job, event);
    s->finished = true;
}

// A prompt's first choice scores it for all of them, unless a hook may make them differ.
static void report_prompt_token(Sequence *s, const Logits *logits) {
    const Request *r = &s->job->request;
    int id = s->tokens.items[s->n_scored];
    Candidate top[MAX_LOGPROBS];
    Score score = score_token(top, r->prompt_logprobs, logits, id);
    int n_choices = s->first_choice == s && !is_hooked(s) ? r->n : 1;

    Events *out = job_lock(s->job);
    for (Sequence *choice = s; choice < s + n_choices; choice++) {
        if (choice->finished) continue;
        Event *event = events_add(out, EVENT_PROMPT_TOKEN, choice->choice, (Slice){0});
        event->token = id;
        attach_score(out, event, score);
        choice->n_scored++;
    }
    job_unlock(s->job, false);
}

// The token goes through stream.c at once, because whether and how the next is drawn depends on what it
// finds. Of what is returned, the events are no longer ours to read.
static Pushed report_token(Sequence *s, const Logits *logits, int id, double now) {
    const Request *r = &s->job->request;
    Candidate top[MAX_LOGPROBS];
    Score score = {0};
    if (r->logprobs >= 0) score = score_token(top, r->logprobs, logits, id);

    Events *out = job_lock(s->job);
    Pushed pushed = stream_push(out, s->stream, id);
    s->usage.completion = pushed.token->usage.completion;
    s->usage.reasoning = pushed.token->usage.reasoning;
    s->finished = pushed.finish != NULL;

    stamp(pushed.token, s, now);
    attach_score(out, pushed.token, score);
    if (pushed.finish) stamp(pushed.finish, s, now);
    job_unlock(s->job, !r->whole && !s->finished);
    return pushed;
}

// Chooses the reply's next token, appends it and returns it.
static int generate(EngineCore *e, Sequence *s, const Logits *logits, double now) {
    const Request *r = &s->job->request;

    // Draw it, unless the thinking budget has run out and stream.c dictates the end of the thought.
    int id = stream_forced_token(s->stream);
    bool is_forced = id >= 0;
    if (!is_forced) {
        double chance = sample_chance(r->sampling.seed, s->choice % r->n, s->usage.completion);
        int drawn = sample(&s->sampler, logits, s->mask ? s->mask : make_mask(e, s), chance);
        id = stream_fit_token(s->stream, drawn);
    }
    free(s->mask);
    s->mask = NULL;
    if (id < 0 || id >= e->info.vocab_size) {
        end_early(s, FINISH_DEAD_END, "the request's masks and grammar allow no token here");
        return NONE;
    }

    // It is now the sequence's one pending token: the input of its next step.
    PUSH(&s->tokens, id);
    sampler_count(&s->sampler, id);
    int reasoning_before = s->usage.reasoning;
    Pushed pushed = report_token(s, logits, id, now);
    e->statistics.generated_tokens++;
    e->statistics.reasoning_tokens += s->usage.reasoning - reasoning_before;
    if (s->constraint) follow_grammar(e, s, id, pushed, is_forced);
    return id;
}

// A decode has one row of logits, and so has a prompt's last chunk. Drafts and prompt logprobs add more.
static void read_outputs(EngineCore *e, void *context) {
    Chunk *chunk = context;
    Sequence *s = chunk->sequence;
    const Request *r = &s->job->request;
    bool has_no_reply = !r->rules.max_tokens || s->n_prompt == e->info.limits.max_context;
    e->statistics.drafted += chunk->n_drafts;

    for (int i = 0; i < chunk->n_outputs && !s->finished; i++) {
        Summary *summary = &e->summaries[chunk->first_output + i];
        Logits logits = e->logits;
        logits.output = chunk->first_output + i;
        logits.summary = summary;

        bool will_draw = s->n_scored == s->n_prompt && !has_no_reply;
        if (will_draw && r->hooks.logits) logits_hook(summary, &logits, r, s->choice, &s->tokens);

        if (!isfinite(summary->log_sum)) {
            end_early(s, FINISH_ERROR, "the model's logits are NaN or infinite");
        } else if (s->n_scored < s->n_prompt) {
            report_prompt_token(s, &logits);
        } else if (has_no_reply) {
            end_early(s, FINISH_LENGTH, "");
        } else {
            int id = generate(e, s, &logits, e->pass_ended);
            if (!accept_draft(e, chunk, id)) break;
        }
    }
}

// A pass that found no memory leaves nothing of use. The request with the most tokens in it is given up, and
// the rest are preempted, to be computed again.
static void take_back_step(EngineCore *e) {
    const Chunk *largest = e->chunks;
    for (Chunk *chunk = e->chunks; chunk < e->chunks + e->batch.n_spans; chunk++) {
        if (chunk->span->count >= largest->span->count) largest = chunk;
        chunk->n_kept = 0;
        keep_states(e, chunk);
    }
    account_fail(largest->sequence->job->account);
    while (e->running.count) preempt(e);
}

static bool run_batch(EngineCore *e, Error *error) {
    const Batch *b = &e->batch;

    // The forward pass. With enough prefill in it, its time tells the scheduler what a token costs.
    double start = clock_seconds();
    bool ok = watch_check(&e->inbox->weights, error);  // their files may be written over at any moment
    PassEnd end = ok ? model_attempt(model_step, e->summaries, e->model, b, error) : PASS_FAILED;
    if (end == PASS_CUT_SHORT) {
        take_back_step(e);
        return true;
    }
    ok = end == PASS_DONE && watch_check(&e->inbox->weights, error);
    double now = clock_seconds();
    e->pass_ended = now;
    bool is_bound_by_arithmetic = b->n_tokens - b->n_spans >= 15;  // and not by reading the weights
    if (is_bound_by_arithmetic) e->seconds_per_token = fmax((now - start) / b->n_tokens, 1e-9);

    // Draw the tokens.
    for (int i = 0; i < b->n_spans; i++) {
        Chunk *chunk = &e->chunks[i];
        if (ok) {
            job_attempt(chunk->sequence->job, read_outputs, e, chunk);
        } else {
            chunk->n_kept = 0;
            end_early(chunk->sequence, FINISH_ERROR, error->message);
        }
    }
    e->statistics.model_seconds += now - start;
    e->statistics.sampling_seconds += clock_seconds() - now;
    for (int i = 0; i < b->n_spans; i++) job_deliver(e->chunks[i].sequence->job);
    if (ok) propose_drafts(e, now - start);

    // Move each sequence past the tokens that are now in the cache.
    for (int i = 0; i < b->n_spans; i++) {
        Sequence *s = e->chunks[i].sequence;
        s->n_computed += e->chunks[i].n_kept;
        assert(s->n_computed <= s->tokens.count);
        publish_pages(e, s);
        keep_states(e, &e->chunks[i]);
        trail_save(s->trail, s->page_table.items, s->n_published);
    }
    return ok;
}

// Moves the sequences that have finished, or lost their reader, from `list` to `leaving`.
static void collect_finished(EngineCore *e, Sequences *leaving, Sequences *list) {
    int kept = 0;
    for (int i = 0; i < list->count; i++) {
        Sequence *s = list->items[i];
        if (!s->finished && job_is_abandoned(s->job, e->n_steps)) end_early(s, FINISH_ABANDONED, "");
        if (s->finished) {
            PUSH(leaving, s);
        } else {
            list->items[kept++] = s;
        }
    }
    list->count = kept;
}

static void close_sequence(EngineCore *e, void *sequence) {
    (void)e;
    Sequence *s = sequence;
    stream_close(s->stream);
    sampler_close(&s->sampler);
    if (s->constraint) s->job->request.constraint.end(s->constraint);
    free(s->mask);
    free(s->tokens.items);
    free(s->page_table.items);
    lookup_close(s->drafts.lookup);
    trail_close(s->trail);
}

static void retire_finished(EngineCore *e) {
    Sequences *leaving = &e->leaving;
    leaving->count = 0;

    // Those that ran give up their places, and their requests go to the back of the line.
    collect_finished(e, leaving, &e->running);
    for (int i = 0; i < leaving->count; i++) {
        share_of(leaving->items[i])->n_running--;
        take_ticket(e, share_of(leaving->items[i]));
    }

    // A waiting one may have lost its reader too.
    collect_finished(e, leaving, &e->waiting);
    for (int i = 0; i < leaving->count; i++) release_cache(e, leaving->items[i]);

    // Report the counts before any reader hears of its finish, so that it finds them up to date.
    e->statistics.running = e->running.count;
    e->statistics.cache_in_use = 1 - (double)e->pages.n_free / e->pages.size;
    inbox_report(e->inbox, &e->statistics, leaving->count);

    for (int i = 0; i < leaving->count; i++) {
        Sequence *s = leaving->items[i];
        job_attempt(s->job, close_sequence, e, s);
        job_release(s->job);  // its reader may free the job, and s with it, from here on
    }
}

// The engine's thread calls this again and again, for as long as any sequence is unfinished.
bool engine_core_step(EngineCore *e, Error *error) {
    e->n_steps++;
    archive_begin_step(e->info.archive);

    // New requests join the queue.
    Job *job;
    while ((job = inbox_take(e->inbox)))
        if (!job_attempt(job, enqueue, e, job)) inbox_turn_back(e->inbox, job);

    // Choose the sequences that will run, find them pages, and list their tokens.
    admit(e);
    for (int i = 0; i < e->running.count; i++) restore_prefix(e, e->running.items[i]);
    make_room(e);
    build_batch(e);

    // Run them, and let go of those that have ended.
    bool ok = true;
    if (e->batch.n_tokens) ok = run_batch(e, error);
    retire_finished(e);
    archive_end_step(e->info.archive);
    return ok;
}

EngineCore *engine_core_open(Model *model, const Options *options, const Markers *markers, Inbox *inbox) {
    const ModelInfo *info = model_info(model);
    EngineCore *e = allocate(1, sizeof *e);
    *e = (EngineCore){.model = model, .info = *info, .options = *options, .markers = markers, .inbox = inbox};
    start_speculation(e);
    e->seconds_per_token = info->active_flops / (info->is_gpu ? 1e14 : 1e11);  // a guess, until it is timed
    e->most_mask_seconds = 0.01;

    // The cache. Other programs live in a CPU's memory too, so there ended requests keep only 4 GiB of pages.
    double idle_bytes = info->is_gpu || options->cache_bytes ? INFINITY : 0x1p32;
    e->pages = allocator_new(info->n_pages, (int)fmin(idle_bytes / info->page_bytes, info->n_pages));
    e->slots = allocator_new(info->n_slots, (int)fmin(idle_bytes / 2 / info->slot_bytes, info->n_slots));
    e->labels = allocate(info->n_pages, sizeof *e->labels);
    e->buckets = allocate(info->n_pages, sizeof *e->buckets);
    e->snapshot_slots = allocate(info->n_pages, sizeof *e->snapshot_slots);
    e->snapshot_pages = allocate(info->n_slots, sizeof *e->snapshot_pages);
    for (int i = 0; i < info->n_pages; i++) {
        e->buckets[i] = NONE;
        e->snapshot_slots[i] = NO_SLOT;
    }
    RESERVE(&e->waypoints, info->n_slots + 1);

    // Room for the largest step.
    RESERVE(&e->running, info->limits.max_spans);
    RESERVE(&e->waiting, info->limits.max_spans);
    RESERVE(&e->leaving, info->limits.max_spans);
    e->tokens = allocate(info->limits.max_tokens, sizeof *e->tokens);
    e->sources = allocate(info->limits.max_tokens, sizeof *e->sources);
    e->spans = allocate(info->limits.max_spans, sizeof *e->spans);
    e->owners = allocate(info->limits.max_spans, sizeof *e->owners);
    e->chunks = allocate(info->limits.max_spans, sizeof *e->chunks);
    e->outputs = allocate(info->limits.max_outputs, sizeof *e->outputs);
    e->temperatures = allocate(info->limits.max_outputs, sizeof *e->temperatures);
    e->summaries = allocate(info->limits.max_outputs, sizeof *e->summaries);

    // Room to sample in.
    int n_words = CEIL_DIV(info->vocab_size, 64);
    e->mask = allocate(n_words, sizeof *e->mask);
    e->logits = (Logits){.vocab = info->vocab_size, .fetch = model_logits, .model = model};
    e->logits.row = allocate(n_words, 64 * sizeof(float));
    e->logits.weights = allocate(info->vocab_size, sizeof(float));
    e->logits.links = allocate(info->vocab_size, sizeof(int));
    e->logits.candidates = allocate(info->vocab_size, sizeof(Candidate));
    return e;
}

void engine_core_close(EngineCore *e) {
    free(e->pages.leases);
    free(e->slots.leases);
    free(e->labels);
    free(e->buckets);
    free(e->snapshot_slots);
    free(e->snapshot_pages);
    free(e->waypoints.items);
    free(e->waiting.items);
    free(e->running.items);
    free(e->leaving.items);
    free(e->tokens);
    free(e->sources);
    free(e->spans);
    free(e->owners);
    free(e->chunks);
    free(e->outputs);
    free(e->temperatures);
    free(e->summaries);
    free(e->mask);
    free(e->logits.row);
    free(e->logits.weights);
    free(e->logits.links);
    free(e->logits.candidates);
    free(e);
}

// ---- 6. Recurrent states ----------------------------------------------------
// In a hybrid model such as Qwen3.5, most layers keep no keys and values. They fold the whole past into a
// state of fixed size, which each token overwrites. A sequence's state lives in a slot, and slots are handed
// out just as pages are. Span.state names the slot to start from, and Token.save a slot to write to.
//
// A state cannot be rewound, so a prefix hit needs a snapshot: a state that was saved at the very end of one
// of the pages. A state is as large as many pages, so only a few pages have one:
//
//    pages of a known prefix   [ 0-31 ][ 32-63 ][ 64-95 ][ 96-127 ]
//    snapshots                                 ^                       128 tokens match, but it resumes at 64
//
// Some places where a later prompt will branch off can be foreseen. The end of a document, before a question
// about it, cannot. So a prompt also leaves snapshots at even distances: its waypoints. Those are a gamble,
// and together may take only half of the idle slots.

static bool is_hybrid(const EngineCore *e) { return e->slots.size > 0; }

// One slot must be left over, for a sequence that reads a snapshot and writes elsewhere.
static int most_states(const EngineCore *e) { return is_hybrid(e) ? e->slots.size - 1 : INT32_MAX; }

static int most_waypoints(const EngineCore *e) { return e->slots.most_idle / 2; }

static void start_recurrence(const EngineCore *e, Sequence *s) {
    if (!is_hybrid(e)) return;

    // A prompt has up to 32 waypoints, at least four pages apart.
    int n_stretches = MIN(most_waypoints(e), 32) + 1;
    s->recurrence.stride = PAGE_TOKENS * MAX(4, CEIL_DIV(s->n_prompt, n_stretches * PAGE_TOKENS));

    // A chat's last turn begins at the prompt's last control token.
    int turn = s->n_prompt;
    while (turn && !tokenizer_is_control(e->markers->tokenizer, s->tokens.items[turn - 1])) turn--;
    s->recurrence.last_turn = turn - turn % PAGE_TOKENS;
}

static bool can_resume_after(const EngineCore *e, int page) {
    return !is_hybrid(e) || e->snapshot_slots[page] != NO_SLOT;
}

// Gives up the sequence's state for another, to which the caller has added a reference.
static void replace_state(EngineCore *e, Sequence *s, int slot) {
    if (s->recurrence.slot != NO_SLOT) allocator_release(&e->slots, s->recurrence.slot);
    s->recurrence.slot = slot;
}

static void unlist_waypoint(EngineCore *e, int page) {
    int kept = 0;
    for (int i = 0; i < e->waypoints.count; i++)
        if (e->waypoints.items[i] != page) e->waypoints.items[kept++] = e->waypoints.items[i];
    e->waypoints.count = kept;
}

static void resume_state(EngineCore *e, Sequence *s, int page) {
    if (!is_hybrid(e)) return;
    unlist_waypoint(e, page);  // it has proved its worth
    allocator_retain(&e->slots, e->snapshot_slots[page]);
    replace_state(e, s, e->snapshot_slots[page]);
}

static void release_state(EngineCore *e, Sequence *s) {
    replace_state(e, s, NO_SLOT);
    s->recurrence.latest_page = NONE;
}

static void drop_snapshot(EngineCore *e, int page) {
    int slot = e->snapshot_slots[page];
    if (slot == NO_SLOT) return;
    assert(e->slots.leases[slot].cached && e->snapshot_pages[slot] == page);
    e->snapshot_slots[page] = NO_SLOT;
    unlist_waypoint(e, page);
    archive_forget_state(e->info.archive, slot);

    // If the slot is free, this moves it to the front of the free list.
    allocator_retain(&e->slots, slot);
    e->slots.leases[slot].cached = false;
    allocator_release(&e->slots, slot);
}

static int take_slot(EngineCore *e) {
    int slot = allocator_take(&e->slots);
    if (e->slots.leases[slot].cached) drop_snapshot(e, e->snapshot_pages[slot]);
    return slot;
}

// The places where a later prompt is likely to branch off, and so where a snapshot is kept for good.
static bool is_branch_point(const Sequence *s, int position) {
    // Where this prompt left a known prefix. Others will leave it there too, as at a system prompt's end.
    if (position == s->n_matched) return true;

    // Before its last turn. Templates drop old thoughts, so the chat's next prompt differs from there on.
    if (position == s->recurrence.last_turn) return true;

    // At the last page boundary before its final token, where a repeat or another choice resumes.
    return position == (s->n_prompt - 1) / PAGE_TOKENS * PAGE_TOKENS;
}

static bool is_waypoint(const Sequence *s, int position) {
    return position < s->n_prompt && position % s->recurrence.stride == 0;
}

static void keep_snapshot(EngineCore *e, Sequence *s, int position, int slot) {
    int page = s->page_table.items[position / PAGE_TOKENS - 1];
    assert(e->pages.leases[page].cached);
    if (e->snapshot_slots[page] != NO_SLOT) return;
    e->snapshot_slots[page] = slot;
    e->snapshot_pages[slot] = page;
    e->slots.leases[slot].cached = true;

    if (is_branch_point(s, position)) return;
    if (is_waypoint(s, position)) {
        PUSH(&e->waypoints, page);
        if (e->waypoints.count > most_waypoints(e)) drop_snapshot(e, e->waypoints.items[0]);
        return;
    }

    // Of its other snapshots a sequence keeps only the latest, to resume from after a preemption.
    if (s->recurrence.latest_page != NONE) drop_snapshot(e, s->recurrence.latest_page);
    s->recurrence.latest_page = page;
}

// A step overwrites a state in place, unless it is a snapshot or is shared: copy on write.
static int slots_needed(const EngineCore *e, const Sequence *s) {
    if (!is_hybrid(e)) return 0;
    if (s->recurrence.slot == NO_SLOT) return 1;
    const Lease *lease = &e->slots.leases[s->recurrence.slot];
    return lease->cached || lease->refs > 1 ? 1 : 0;
}

// Whether a sequence can get a slot for this step, when n_promised are spoken for.
static bool find_slot(EngineCore *e, const Sequence *s, int n_promised) {
    // Sooner than preempt anyone, let it overwrite the snapshot that it stands on.
    int slot = s->recurrence.slot;
    if (n_promised >= e->slots.n_free && slot != NO_SLOT && e->slots.leases[slot].cached)
        drop_snapshot(e, e->snapshot_pages[slot]);
    return n_promised + slots_needed(e, s) <= e->slots.n_free;
}

// Chooses the tokens of a chunk that save the state after them. Each holds a reference to its slot.
// n_promised slots are spoken for by later chunks.
static void assign_chunk_slots(EngineCore *e, const Chunk *chunk, int n_promised) {
    const Sequence *s = chunk->sequence;
    Token *tokens = &e->tokens[chunk->span->first];
    int last = chunk->span->count - 1;
    int last_certain = last - chunk->n_drafts;

    // The last token always does.
    if (slots_needed(e, s)) {
        tokens[last].save = take_slot(e);
    } else {
        tokens[last].save = s->recurrence.slot;
        allocator_retain(&e->slots, s->recurrence.slot);
    }

    // So does the token before each draft, to go back to if the draft is rejected.
    for (int i = last_certain; i < last; i++) tokens[i].save = take_slot(e);

    // If slots can be spared, so do those at a branch point, a waypoint, and the chunk's last page boundary.
    if (!is_shareable(e, s)) return;
    for (int i = 0; i < last_certain; i++) {
        int end = tokens[i].position + 1;
        if (end % PAGE_TOKENS) continue;
        bool is_wanted = is_branch_point(s, end) || is_waypoint(s, end) || last - i < PAGE_TOKENS;
        if (is_wanted && e->slots.n_free > n_promised) tokens[i].save = take_slot(e);
    }
}

static void assign_slots(EngineCore *e) {
    if (!is_hybrid(e)) return;
    int n_promised = 0;  // to the chunks that have not had their turn
    for (int i = 0; i < e->batch.n_spans; i++)
        n_promised += slots_needed(e, e->chunks[i].sequence) + e->chunks[i].n_drafts;

    for (int i = 0; i < e->batch.n_spans; i++) {
        n_promised -= slots_needed(e, e->chunks[i].sequence) + e->chunks[i].n_drafts;
        assign_chunk_slots(e, &e->chunks[i], n_promised);
    }
}

// After the step: states at the end of a page become snapshots, and that after the last kept token becomes
// the sequence's own. Those after rejected drafts are simply let go.
static void keep_states(EngineCore *e, const Chunk *chunk) {
    for (int i = 0; i < chunk->span->count; i++) {
        const Token *token = &e->tokens[chunk->span->first + i];
        if (token->save == NO_SLOT) continue;

        int end = token->position + 1;
        if (i < chunk->n_kept && end % PAGE_TOKENS == 0 && is_shareable(e, chunk->sequence))
            keep_snapshot(e, chunk->sequence, end, token->save);

        if (i == chunk->n_kept - 1) {
            replace_state(e, chunk->sequence, token->save);
        } else {
            allocator_release(&e->slots, token->save);
        }
    }
}

// ---- 7. Speculative decoding ------------------------------------------------
// A decode step is bound by reading the weights, so a few more tokens in it are nearly free. We guess the
// next tokens cheaply, and run these drafts behind the real one. Each token is still drawn exactly as it
// would be without them. If the draw equals the draft, the draft is accepted: the logits after it are already
// there, and we draw again. So speculation changes the speed and never the reply. With three drafts:
//
//    position   40     41       42       43
//    input      the    quick    brown    dog       the pending token, and the drafts
//    draw       quick  brown    fox      -         "dog" is rejected, so its logits are not read
//
// The step yields three tokens. n_computed goes from 40 to 43, and "fox" is pending. The key and value of
// "dog" are left at position 43, where nothing reads them and "fox" overwrites them in the next step. No page
// is published before n_computed has passed its end, so no other sequence can see them either.
//
// Drafts come from the model's MTP head if it has one, and otherwise from the text itself (lib/lookup.c).
// Each has a chance of being right. lib/widths.c weighs those against the time that a wider step takes.

enum { MAX_MTP_SEQUENCES = 16 };  // with more sequences than this in a step, no MTP drafts are made

// Until steps have been timed, this is what one more token is taken to cost. With experts it reads its own.
static void start_speculation(EngineCore *e) {
    float slope = e->info.is_gpu ? 0.02f : 0.06f;
    e->widths = widths_start(e->info.has_experts ? 0.3f : slope);
    e->mtp_cost = 0.1;
    if (!e->options.max_drafts) e->options.max_drafts = e->info.has_drafter ? 3 : MAX_GUESSES;
    e->options.max_drafts = MIN(e->options.max_drafts, MAX_GUESSES);
}

// Only `auto` goes by the clock. On a GPU it does not, since there the batch changes a reply's last bits.
static bool is_timed(const EngineCore *e) {
    return e->options.speculate == SPECULATE_AUTO && !e->info.is_gpu;
}

// Shares out a step's drafts. Beside a prompt there are none: that step is bound by arithmetic already.
static void choose_drafts(EngineCore *e) {
    int n = e->running.count;
    int widest = e->info.is_gpu || is_timed(e) ? MAX_WIDTH : 16;  // past that, a CPU's drafts are not cheap
    int room = MIN(e->info.limits.max_outputs, widest) - n;
    for (int i = 0; i < n; i++) {
        e->running.items[i]->drafts.n_chosen = 0;
        if (pending(e->running.items[i]) > 1) room = 0;
    }
    if (room <= 0 || !e->options.speculate) return;

    // The guesses of all the sequences compete for that room.
    const Guesses *guesses[MAX_WIDTH] = {0};
    int counts[MAX_WIDTH];
    for (int i = 0; i < n; i++) guesses[i] = &e->running.items[i]->drafts.guesses;
    widths_choose(counts, &e->widths, guesses, n, room);
    for (int i = 0; i < n; i++) e->running.items[i]->drafts.n_chosen = counts[i];
}

// How many of a sequence's drafts go into this step. They must take nobody's pages or slots.
static int schedule_drafts(EngineCore *e, Sequence *s) {
    int n = MIN(s->drafts.n_chosen, e->info.limits.max_context - s->tokens.count - 1);

    // Each draft that is accepted needs a mask too, and a costly grammar has no time for that.
    if (share_of(s)->mask_seconds * MAX_GUESSES > e->most_mask_seconds) return 0;

    // In a hybrid each draft needs a slot, and may evict a snapshot. So together they get at most a quarter.
    if (is_hybrid(e)) {
        int for_drafts = MIN(e->slots.n_free - e->running.count, e->slots.size / 4);
        int n_drafted = e->batch.n_tokens - e->batch.n_spans;  // so far, in this step
        n = MIN(n, for_drafts - n_drafted);
    }

    if (n <= 0 || is_hooked(s) || !reserve_pages(e, s, s->tokens.count + n, e->running.count)) return 0;
    return n;
}

// Compares the token just drawn with the next draft. Returns true if the next row of logits can be used.
static bool accept_draft(EngineCore *e, Chunk *chunk, int drawn) {
    Drafts *d = &chunk->sequence->drafts;
    if (chunk->n_accepted == d->guesses.count) return false;

    // A guess counts even if it was not in the batch, so that a poor guesser can earn its way back. Older
    // guesses fade from the record.
    bool is_right = d->guesses.ids[chunk->n_accepted] == drawn;
    d->n_right = 0.95f * d->n_right + (is_right ? 1.0f : 0.0f);
    d->n_guessed = 0.95f * d->n_guessed + 1;
    if (!is_right || chunk->n_accepted == chunk->n_drafts) return false;

    chunk->n_accepted++;
    chunk->n_kept++;
    e->statistics.drafts_accepted++;
    return true;
}

// Multi-token prediction (MTP): some models come with a small extra layer, trained to guess the token after
// next from a position's hidden state and its next token. Its keys and values use the same page table.
typedef struct {
    Batch batch;
    Sequence *sequences[MAX_MTP_SEQUENCES];  // (n_outputs) whose draft each output is
    int rows[MAX_MTP_SEQUENCES];             // the batch's outputs
    Token tokens[MAX_MTP_SEQUENCES];         // its tokens and spans, after the first pass
    Span spans[MAX_MTP_SEQUENCES];
} MtpPass;

// That the head's next guess is right, and all its others. It starts with the credit of two right in three.
static float next_mtp_chance(const Drafts *d) {
    float so_far = d->guesses.count ? d->guesses.chances[d->guesses.count - 1] : 1;
    return so_far * (d->n_right + 2) / (d->n_guessed + 3);
}

// A guess must pay for the pass that makes it, and for the row that checks it.
static bool is_worth_a_pass(const EngineCore *e, const Drafts *d) {
    int n = e->batch.n_spans;
    double row = n * (e->widths.costs[n + 1] / e->widths.costs[n] - 1);
    return d->guesses.count < e->options.max_drafts && next_mtp_chance(d) > e->mtp_cost + row;
}

// The first pass is the whole step again, each token replaced by the next. So the layer's cache has no gaps.
static void plan_first_mtp_pass(EngineCore *e, MtpPass *pass) {
    int n = 0;
    for (int row = 0; row < e->batch.n_tokens; row++) {
        Token *token = &e->tokens[row];
        Sequence *s = e->chunks[token->span].sequence;
        int newest = s->tokens.count - 1;
        token->id = s->tokens.items[MIN(token->position + 1, newest)];
        e->sources[row] = row;

        // The row that now holds the newest token gives the first draft. A poor guesser tries one step in 16.
        if (token->position + 1 != newest || s->finished || e->batch.n_spans > MAX_MTP_SEQUENCES) continue;
        if (!is_worth_a_pass(e, &s->drafts) && e->n_steps % 16) continue;
        pass->sequences[n] = s;
        pass->rows[n] = row;
        n++;
    }
    pass->batch = e->batch;
    pass->batch.sources = e->sources;
    pass->batch.outputs = pass->rows;
    pass->batch.temperatures = NULL;
    pass->batch.n_outputs = n;
}

// Each later pass feeds the layer its own last guess, for the sequences that want one more.
static void plan_next_mtp_pass(EngineCore *e, MtpPass *pass) {
    int n = 0;
    for (int i = 0; i < pass->batch.n_outputs; i++) {
        Sequence *s = pass->sequences[i];
        const Guesses *d = &s->drafts.guesses;
        int position = s->tokens.count - 2 + d->count;  // one before the guess's own, as in the first pass
        if (!is_worth_a_pass(e, &s->drafts) || position >= e->info.limits.max_context) continue;
        if (!reserve_pages(e, s, position + 1, e->running.count)) continue;

        pass->tokens[n] =
            (Token){.id = d->ids[d->count - 1], .position = position, .span = n, .save = NO_SLOT};
        pass->spans[n] = (Span){.first = n, .count = 1, .pages = s->page_table.items, .state = NO_SLOT};
        e->sources[n] = pass->rows[i];
        pass->sequences[n] = s;
        pass->rows[n] = n;
        n++;
    }
    pass->batch.tokens = pass->tokens;
    pass->batch.spans = pass->spans;
    pass->batch.n_tokens = pass->batch.n_spans = pass->batch.n_outputs = n;
}

static void draft_with_mtp(EngineCore *e, double step_seconds) {
    MtpPass pass;
    plan_first_mtp_pass(e, &pass);
    while (pass.batch.n_tokens) {
        Error ignored;  // drafts are only a help
        double start = clock_seconds();
        if (model_attempt(model_draft, e->summaries, e->model, &pass.batch, &ignored) != PASS_DONE) return;
        if (is_timed(e) && pass.batch.n_outputs)
            e->mtp_cost += (fmin((clock_seconds() - start) / step_seconds, 1) - e->mtp_cost) / 8;

        // The likeliest token of each output is the next draft.
        for (int i = 0; i < pass.batch.n_outputs; i++) {
            const Summary *summary = &e->summaries[i];
            Drafts *d = &pass.sequences[i]->drafts;
            d->guesses.ids[d->guesses.count] = isfinite(summary->log_sum) ? summary->best[0].id : 0;
            d->guesses.chances[d->guesses.count] = next_mtp_chance(d);
            d->guesses.count++;
        }
        plan_next_mtp_pass(e, &pass);
    }
}

static void draft_from_text(EngineCore *e, void *sequence) {
    Sequence *s = sequence;
    Drafts *d = &s->drafts;
    int most = MIN(e->options.max_drafts, s->job->request.rules.max_tokens - s->usage.completion - 1);
    if (most <= 0) return;
    if (!d->lookup) d->lookup = lookup_open(s->n_prompt);
    lookup_guess(&d->guesses, d->lookup, s->tokens.items, s->tokens.count, most, 0.02f);
}

// After a step's draws: learns from its time, and replaces its drafts with guesses for the next step.
static void propose_drafts(EngineCore *e, double step_seconds) {
    if (!e->options.speculate) return;
    bool only_decodes = true;
    for (int i = 0; i < e->batch.n_spans; i++) {
        const Chunk *chunk = &e->chunks[i];
        Sequence *s = chunk->sequence;
        s->drafts.guesses.count = 0;
        if (chunk->span->count != 1 + chunk->n_drafts) only_decodes = false;

        // n_computed has not yet moved past this step's tokens.
        bool will_decode = !s->finished && pending(s) - chunk->n_kept == 1;
        if (e->info.has_drafter || !will_decode || e->batch.n_spans >= MAX_WIDTH) continue;
        job_attempt(s->job, draft_from_text, e, s);
    }

    if (is_timed(e) && only_decodes)
        widths_learn(&e->widths, e->batch.n_spans, e->batch.n_tokens, step_seconds);
    if (e->info.has_drafter) draft_with_mtp(e, step_seconds);
}

// ---- 8. Prefixes on disk ----------------------------------------------------

// Before a sequence's first step: load/archive.c fills its pages, and it goes on as if it had computed them.
static void restore_prefix(EngineCore *e, Sequence *s) {
    int n_pages = s->last_step ? 0 : trail_read_pages(s->trail, s->page_table.items, s->n_published);
    if (n_pages <= s->n_published) return;

    // A hybrid also needs its state at the end of those pages.
    int slot = is_hybrid(e) ? take_slot(e) : NO_SLOT;
    if (!trail_read_state(s->trail, slot)) {
        allocator_release(&e->slots, slot);
        return;
    }

    // Go on from there, and let other sequences share what was read.
    replace_state(e, s, slot);
    s->n_computed = n_pages * PAGE_TOKENS;
    s->n_matched = s->n_computed;
    publish_pages(e, s);
    if (is_hybrid(e)) keep_snapshot(e, s, s->n_computed, slot);
}

// ---- 9. Constrained decoding ------------------------------------------------
// A reply can be made to fit a JSON schema, or the form of a tool call. Before each draw a grammar says which
// tokens may come next, as a mask of one bit for each, and the sampler draws only among those:
//
//    so far      {"age":
//    the mask    "4" yes     " 12" yes     "old" no     "}" no     EOS no
//
// lib/grammar.c makes the masks. Here they are fitted to a reply that may think first.

static bool is_allowed(const uint64_t *mask, int id) { return mask[id / 64] >> id % 64 & 1; }

static void set_allowed(uint64_t *mask, int id, bool allowed) {
    uint64_t bit = 1ull << id % 64;
    mask[id / 64] = allowed ? mask[id / 64] | bit : mask[id / 64] & ~bit;
}

// The answer must follow the grammar, though a thought may come before it.
static void mask_by_grammar(uint64_t *mask, const EngineCore *e, const Sequence *s) {
    const Constraint *grammar = &s->job->request.constraint;
    const Markers *m = e->markers;
    Phase phase = stream_phase(s->stream);
    bool has_headers = syntax_has_headers(m->syntax);  // the grammar has those too, a thought's among them

    if (phase != THINKING) {
        // The model may have more ids than the tokenizer, and the grammar has no bits for those.
        int n_known = MIN(tokenizer_size(m->tokenizer), e->info.vocab_size);
        memset(mask, 0, CEIL_DIV(e->info.vocab_size, 64) * sizeof *mask);
        memcpy(mask, grammar->allowed(s->constraint), CEIL_DIV(n_known, 64) * sizeof *mask);
        for (int id = n_known; id % 64; id++) set_allowed(mask, id, false);
        if (phase == UNDECIDED && m->think_open >= 0 && !has_headers) set_allowed(mask, m->think_open, true);
        if (s->frame != NONE) set_allowed(mask, s->frame, true);
    } else if (m->ids[CHANNEL_MARKER] >= 0) {
        set_allowed(mask, m->ids[CHANNEL_MARKER], false);  // it would begin a header in its middle
    }

    bool thought_calls = s->watch == FITS_SO_FAR && stream_held_call(s->stream) == WHOLE_CALL_HELD;
    bool may_end = (phase != THINKING || thought_calls) && grammar->complete(s->constraint);
    for (int i = 0; i < m->n_eos; i++) set_allowed(mask, m->eos[i], may_end);
    const int *end_of_turn = s->job->request.rules.end_of_turn;
    if (end_of_turn) set_allowed(mask, *end_of_turn, may_end);
}

// The tokens that may come next, or NULL if any may.
static const uint64_t *make_mask(EngineCore *e, const Sequence *s) {
    bool too_early_to_end = s->usage.completion < s->job->request.rules.min_tokens;
    if (!s->constraint && !too_early_to_end) return NULL;

    memset(e->mask, 0xff, CEIL_DIV(e->info.vocab_size, 64) * sizeof *e->mask);
    if (s->constraint) mask_by_grammar(e->mask, e, s);
    if (too_early_to_end) {
        const Tokens *enders = stream_enders(s->stream);
        for (int i = 0; i < enders->count; i++)
            if (enders->items[i] < e->info.vocab_size) set_allowed(e->mask, enders->items[i], false);
    }
    return e->mask;
}

// The white space that the template puts after a thought. A model that is denied it answers at random.
static int frame_of_answer(const EngineCore *e, const Syntax *syntax) {
    Tokens ids = {0};
    if (syntax)
        tokenizer_encode(&ids, e->markers->tokenizer, slice_of(syntax->thought.after_close), false,
                         &(Error){0});
    int frame = ids.count == 1 && ids.items[0] < e->info.vocab_size ? ids.items[0] : NONE;
    free(ids.items);
    return frame;
}

// A call inside a thought may be only a draft, so no mask shapes it. The grammar just watches, and lets the
// reply end there if the call fits. If it was only thinking, the grammar starts anew.
static void watch_thought(const EngineCore *e, Sequence *s, int id) {
    const Constraint *grammar = &s->job->request.constraint;
    if (stream_held_call(s->stream) != NO_CALL_HELD) {
        bool fits = s->watch != HAS_STRAYED && id < tokenizer_size(e->markers->tokenizer) &&
                    is_allowed(grammar->allowed(s->constraint), id) && grammar->accept(s->constraint, id);
        s->watch = fits ? FITS_SO_FAR : HAS_STRAYED;
    } else if (s->watch != NOT_WATCHING) {
        grammar->end(s->constraint);
        s->constraint = grammar->start(grammar->grammar);
        s->watch = NOT_WATCHING;
    }
}

static bool is_eos(const Markers *m, const Rules *rules, int id) {
    for (int i = 0; i < m->n_eos; i++)
        if (m->eos[i] == id) return true;
    return rules->end_of_turn && id == *rules->end_of_turn;
}

// After a draw: moves the sequence's place in its grammar past the new token.
static void follow_grammar(const EngineCore *e, Sequence *s, int id, Pushed pushed, bool is_forced) {
    const Request *r = &s->job->request;
    if (pushed.is_reasoning) watch_thought(e, s, id);

    // A thought that the model itself has ended may be followed by the frame.
    bool is_frame = id == s->frame;
    bool ends_thought = pushed.is_reasoning && !is_forced && id == e->markers->think_close;
    s->frame = ends_thought ? frame_of_answer(e, r->rules.syntax) : NONE;

    // The grammar has only headers and the answer. Under ignore_eos, an EOS neither ends that nor is in it.
    bool is_followed = pushed.is_header || (!pushed.is_reasoning && !is_forced && !is_frame);
    if (s->finished || !is_followed || is_eos(e->markers, &r->rules, id)) return;
    if (!r->constraint.accept(s->constraint, id))
        end_early(s, FINISH_DEAD_END, "the reply passed a limit of its grammar");
}

// ---- 10. Taking turns -------------------------------------------------------
// One request may hold a thousand sequences, so it is requests that take turns. A free place goes to the
// request with the fewest running. One that has none need not wait for a place: it takes one from the request
// with the most. With four places, when A has many prompts:
//
//    A A A A   B arrives   A A A B   C arrives   A A B C   B ends   A A C A

// A request goes to the back of the line when it arrives, and whenever one of its sequences ends.
static void take_ticket(EngineCore *e, Share *share) { share->ticket = e->n_tickets++; }

static bool goes_before(const Share *a, const Share *b) {
    if (a->n_running != b->n_running) return a->n_running < b->n_running;
    return a->ticket < b->ticket;
}

// The other choices of a prompt let the first compute it, and then find it in the prefix cache.
static bool awaits_first_choice(const Sequence *s) {
    const Sequence *first = s->first_choice;
    return first != s && !first->usage.completion && !first->finished;
}

// The waiting sequence whose turn it is, or NULL.
static Sequence *next_to_admit(const EngineCore *e) {
    Sequence *best = NULL;
    for (int i = 0; i < e->waiting.count; i++) {
        Sequence *s = e->waiting.items[i];
        if (s->skip_step == e->n_steps || awaits_first_choice(s)) continue;
        if (!best || goes_before(share_of(s), share_of(best))) best = s;
    }
    return best;
}

static bool is_older_running(const EngineCore *e, const Sequence *s) {
    for (int i = 0; i < e->running.count; i++)
        if (share_of(e->running.items[i])->ticket < share_of(s)->ticket) return true;
    return false;
}

// The newest sequence of the request that has the most running. The newest has the least work to lose.
static int next_to_preempt(const EngineCore *e) {
    int best = 0;
    for (int i = 1; i < e->running.count; i++) {
        int most = share_of(e->running.items[best])->n_running;
        if (share_of(e->running.items[i])->n_running >= most) best = i;
    }
    return best;
}

// A request with nothing running may take the place, and the pages, of one that has several.
static bool may_preempt(const EngineCore *e, const Sequence *s) {
    if (share_of(s)->n_running || !e->running.count) return false;
    return share_of(e->running.items[next_to_preempt(e)])->n_running > 1;
}

static bool is_oldest_of_its_request(const EngineCore *e, int i) {
    for (int before = 0; before < i; before++)
        if (e->running.items[before]->job == e->running.items[i]->job) return false;
    return true;
}

// Would it fit, if each request were left with its oldest sequence? If not, to preempt would gain nothing.
static bool could_fit(const EngineCore *e, const Sequence *s) {
    int missing = CEIL_DIV(s->tokens.count, PAGE_TOKENS) - s->page_table.count;
    int n_left = e->pages.n_free - missing;

    // One that stays needs a page to spare. One that goes frees the pages that it shares with nobody.
    for (int i = 0; i < e->running.count; i++) {
        const Sequence *other = e->running.items[i];
        if (is_oldest_of_its_request(e, i)) {
            n_left--;
            continue;
        }
        for (int p = 0; p < other->page_table.count; p++)
            if (e->pages.leases[other->page_table.items[p]].refs == 1) n_left++;
    }
    return n_left >= 0;
}

// A prompt counts as longer, the more sequences its request has running.
static int64_t weighted_length(const Sequence *s) { return (int64_t)pending(s) * share_of(s)->n_running; }

static void keep_mask(EngineCore *e, void *sequence) {
    Sequence *s = sequence;
    s->mask = duplicate(make_mask(e, s), CEIL_DIV(e->info.vocab_size, 64) * sizeof *s->mask);
}

// A grammar's mask can take milliseconds, and the whole step waits for it. So in company a request has only
// so much time for masks. False if that is spent: the sequence then sits this step out.
static bool prepare_mask(EngineCore *e, Sequence *s) {
    Share *share = share_of(s);
    bool is_alone = share->n_running == e->running.count;
    if (!s->constraint || s->mask || is_alone) return true;
    if (share->mask_seconds > e->most_mask_seconds) return false;

    double start = clock_seconds();
    bool is_made = job_attempt(s->job, keep_mask, e, s);
    share->mask_seconds += clock_seconds() - start;
    return is_made;
}
