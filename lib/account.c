/* account.c: memory that may run out, for code that never asks whether it did.
 *
 * To test the result of every allocation would bury a program in code that hardly ever runs. So `allocate`
 * never gives NULL. Instead, work is run as an attempt, on behalf of an account, which notes each block that
 * the work allocates. When one cannot be had, `allocate` jumps back to where the attempt began:
 *
 *     attempt(&account, respond, c)                   the account owns
 *       ^   respond -> json_parse -> allocate         { tree }
 *       |           -> render     -> allocate         { tree, prompt }
 *       +---------- -> encode     -> allocate fails
 *     account_close(&account)                         { }
 *
 * The jump may leave any structure half changed. So an account that has failed takes no more work, and nobody
 * reads its blocks again: they are only freed, straight from its list. Two rules follow for all other code.
 *
 *   - What must outlive the work, such as a cache, is made by attempt_alone, or by the C library's own calls.
 *   - What is no block, such as a lock or a file, is not kept across an allocation, unless by `hold`.
 *
 * A block carries no mark: it is plain memory from malloc, and the account keeps only its address. So outside
 * an account these calls are just the C library's, and a finished block can be handed to any program.
 *
 *   1. The budget     who is refused
 *   2. An account     a set of addresses
 *   3. Attempts       the jump
 *   4. Holding        what is no block
 *   5. Allocating     the calls of base.h */
#include "account.h"
#undef free  // here it is the C library's

#include <setjmp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __APPLE__
#include <malloc/malloc.h>
#define malloc_usable_size malloc_size
#else
#include <malloc.h>
#endif

// ---- 1. The budget ----------------------------------------------------------
// An account must leave free a part of the budget that grows with what it takes. So as the budget fills, the
// largest are refused first, and a small one still finds room. One alone gets half.

const char *shortage_text(Shortage why) {
    if (why == WORK_IS_GREEDY)
        return OUT_OF_MEMORY ": it needs more than half of the budget for all requests";
    if (why == BUDGET_IS_SHORT) return OUT_OF_MEMORY ": other requests hold too much of the budget";
    return OUT_OF_MEMORY;
}

enum { DRAW_BYTES = 4096 };  // the budget is drawn on in such lumps, so that threads seldom meet there

static size_t in_lumps(size_t bytes) { return CEIL_DIV(bytes, DRAW_BYTES) * DRAW_BYTES; }

// It is better to turn work away than to end it half done. So a newcomer must leave many times what it holds,
// and work that is under way only as much as it has added since it began.
static size_t must_leave(const Account *a, size_t wanted) {
    enum { NEWCOMER_FACTOR = 8 };
    if (a->is_under_way) return wanted - MIN(a->drawn_at_start, wanted);
    return MIN(NEWCOMER_FACTOR * wanted, a->budget->limit / 2);
}

// Sees to it that the account has drawn enough for `more` bytes.
static Shortage draw(Account *a, size_t more) {
    MemoryBudget *budget = a->budget;
    if (!budget) return NO_SHORTAGE;
    if (more > budget->limit / 2) return WORK_IS_GREEDY;

    size_t wanted = in_lumps(a->bytes + more);
    if (wanted <= a->drawn) return NO_SHORTAGE;
    if (wanted > budget->limit / 2) return WORK_IS_GREEDY;

    // If another thread draws in between, the exchange fails and gives the new figure to try again with.
    size_t used = budget->used;
    size_t after;
    do {
        after = used + wanted - a->drawn;
        if (after + must_leave(a, wanted) > budget->limit) return BUDGET_IS_SHORT;
    } while (!atomic_compare_exchange_weak(&budget->used, &used, after));
    a->drawn = wanted;
    return NO_SHORTAGE;
}

// Pays back what it has drawn and does not use.
static void settle(Account *a) {
    size_t needed = in_lumps(a->bytes);
    if (!a->budget || needed >= a->drawn) return;
    a->budget->used -= a->drawn - needed;
    a->drawn = needed;
}

// ---- 2. An account ----------------------------------------------------------
// A hash set with linear probing: a block is in its home slot, or in a later one with no gap in between.

// Blocks that lie close together are mostly made and freed together. So they get neighbouring homes, and one
// trip to memory serves them all.
static size_t home_of(const Account *a, const void *block) {
    uintptr_t address = (uintptr_t)block;
    return (scramble(address / 512) + address % 512 / 32) & (a->n_slots - 1);
}

static size_t next_slot(const Account *a, size_t slot) { return (slot + 1) & (a->n_slots - 1); }

// The slot that has the block, or else the gap where it would go.
static size_t find_slot(const Account *a, const void *block) {
    size_t slot = home_of(a, block);
    while (a->slots[slot] && a->slots[slot] != block) slot = next_slot(a, slot);
    return slot;
}

// Sees to it that the set can take one more block, and still be half empty.
static Shortage make_room_in_set(Account *a) {
    if (2 * a->n_blocks < a->n_slots) return NO_SHORTAGE;
    size_t n_slots = MAX(2 * a->n_slots, 128);
    Shortage shortage = draw(a, n_slots * sizeof *a->slots);
    if (shortage) return shortage;
    void **slots = calloc(n_slots, sizeof *slots);
    if (!slots) return SYSTEM_IS_SHORT;

    // In a larger set each block has another home.
    void **old = a->slots;
    size_t n_old = a->n_slots;
    a->slots = slots;
    a->n_slots = n_slots;
    for (size_t i = 0; i < n_old; i++)
        if (old[i]) slots[find_slot(a, old[i])] = old[i];
    a->bytes += (n_slots - n_old) * sizeof *slots;
    free((void *)old);
    return NO_SHORTAGE;
}

// malloc keeps a word of its own before each block. With millions of small ones, that tells.
static size_t cost_of(void *block) { return malloc_usable_size(block) + sizeof(size_t); }

static void add_block(Account *a, void *block) {
    a->slots[find_slot(a, block)] = block;
    a->n_blocks++;
    a->bytes += cost_of(block);
}

// False if it is not the account's.
static bool remove_block(Account *a, void *block) {
    if (!a->n_blocks) return false;
    size_t gap = find_slot(a, block);
    if (!a->slots[gap]) return false;

    // The gap must not cut a later block off from its home. Such a block moves into it, and leaves the next.
    size_t mask = a->n_slots - 1;
    for (size_t slot = next_slot(a, gap); a->slots[slot]; slot = next_slot(a, slot)) {
        size_t from_home = (slot - home_of(a, a->slots[slot])) & mask;
        size_t from_gap = (slot - gap) & mask;
        if (from_home < from_gap) continue;
        a->slots[gap] = a->slots[slot];
        gap = slot;
    }
    a->slots[gap] = NULL;

    a->n_blocks--;
    a->bytes -= cost_of(block);
    return true;
}

void account_open(Account *a, MemoryBudget *budget) {
    *a = (Account){.budget = budget, .lock = PTHREAD_MUTEX_INITIALIZER};
}

void account_get_under_way(Account *a) {
    pthread_mutex_lock(&a->lock);
    a->is_under_way = true;
    a->drawn_at_start = a->drawn;
    pthread_mutex_unlock(&a->lock);
}

// Its blocks become ordinary ones.
static void dissolve(Account *a) {
    free((void *)a->slots);
    a->bytes = 0;
    settle(a);
    pthread_mutex_destroy(&a->lock);
}

void account_close(Account *a) {
    for (size_t i = 0; i < a->n_slots; i++) free(a->slots[i]);
    dissolve(a);
}

// ---- 3. Attempts ------------------------------------------------------------

typedef struct {
    enum { THING, DESCRIPTOR, MAPPING } kind;
    void *thing;    // or the mapping
    Work *release;  // of a thing
    size_t number;  // the descriptor, or the mapping's bytes
} Held;

struct Attempt {
    sigjmp_buf start;
    Account *account;
    Attempt *outer;  // the one that this is a part of, or NULL
    ARRAY(Held) held;
};

static _Thread_local Attempt *innermost;

static void release(Held held) {
    switch (held.kind) {
    case THING: held.release(held.thing); break;
    case DESCRIPTOR: close((int)held.number); break;
    case MAPPING: munmap(held.thing, held.number); break;
    }
}

static void end_innermost(void) {
    free(innermost->held.items);
    innermost = innermost->outer;
}

bool attempt(Account *a, Work *work, void *context) {
    if (a->shortage) return false;
    Attempt own;  // clearing it all would take longer than the rest of this function
    own.account = a;
    own.outer = innermost;
    memset(&own.held, 0, sizeof own.held);

    // This call gives 0 now, and returns a second time, with 1, after a jump.
    if (sigsetjmp(own.start, 0)) return false;
    innermost = &own;
    work(context);
    end_innermost();
    return true;
}

// The first reason stands.
static void mark_as_failed(Account *a, Shortage why) {
    Shortage none = NO_SHORTAGE;
    bool is_first = atomic_compare_exchange_strong(&a->shortage, &none, why);
    if (is_first && a->budget) a->budget->n_failures++;
}

void account_fail(Account *a) { mark_as_failed(a, SYSTEM_IS_SHORT); }

static _Noreturn void cut_short(Shortage why) {
    Attempt *own = innermost;
    if (!own) {  // there is nowhere to go back to
        fputs("ponder: " OUT_OF_MEMORY "\n", stderr);
        _Exit(1);
    }
    mark_as_failed(own->account, why);

    // This comes before the jump, while the work's own variables are still there.
    while (own->held.count) {
        own->held.count--;
        release(own->held.items[own->held.count]);
    }
    end_innermost();
    siglongjmp(own->start, 1);
}

void out_of_memory(void) { cut_short(SYSTEM_IS_SHORT); }

bool attempt_alone(Work *work, void *context, Error *error) {
    Account own;
    account_open(&own, NULL);
    if (attempt(&own, work, context)) {
        dissolve(&own);
        return true;
    }
    account_close(&own);
    strcpy(error->message, OUT_OF_MEMORY);
    return false;
}

Account *current_account(void) { return innermost ? innermost->account : NULL; }

Attempt *attempt_pause(void) {
    Attempt *paused = innermost;
    innermost = NULL;
    return paused;
}

void attempt_resume(Attempt *paused) { innermost = paused; }

// ---- 4. Holding -------------------------------------------------------------

// If even the list cannot grow, the thing is released at once.
static void add_held(Held held) {
    Attempt *own = innermost;
    if (!own) return;
    if (own->held.count == own->held.room) {
        int room = 2 * own->held.room + 8;
        Held *items = realloc(own->held.items, room * sizeof *items);
        if (!items) {
            release(held);
            out_of_memory();
        }
        own->held.items = items;
        own->held.room = room;
    }
    own->held.items[own->held.count] = held;
    own->held.count++;
}

static void remove_held(Held held) {
    for (Attempt *own = innermost; own; own = own->outer) {
        for (int i = own->held.count - 1; i >= 0; i--) {
            Held *found = &own->held.items[i];
            if (found->kind != held.kind || found->thing != held.thing || found->number != held.number)
                continue;
            own->held.count--;
            memmove(found, found + 1, (own->held.count - i) * sizeof *found);
            return;
        }
    }
}

void hold(void *thing, Work *release_thing) {
    add_held((Held){.kind = THING, .thing = thing, .release = release_thing});
}

void let_go(void *thing) { remove_held((Held){.kind = THING, .thing = thing}); }

void hold_file(int file) { add_held((Held){.kind = DESCRIPTOR, .number = file}); }

void close_file(int file) {
    Held held = {.kind = DESCRIPTOR, .number = file};
    remove_held(held);
    release(held);
}

void hold_mapping(const void *data, size_t bytes) {
    add_held((Held){.kind = MAPPING, .thing = (void *)data, .number = bytes});
}

void close_mapping(const void *data, size_t bytes) {
    Held held = {.kind = MAPPING, .thing = (void *)data, .number = bytes};
    remove_held(held);
    release(held);
}

// ---- 5. Allocating ----------------------------------------------------------

// Whether the account may have one more block, of this size. The lock is held.
static Shortage admit_block(Account *a, size_t bytes) {
    if (a->shortage) return a->shortage;  // on another thread, perhaps
    Shortage shortage = make_room_in_set(a);
    return shortage ? shortage : draw(a, bytes);
}

static void *ask_system(void *old, size_t bytes, bool zeroed) {
    return zeroed ? calloc(bytes, 1) : realloc(old, bytes);
}

// A block that moves keeps its owner, even if that is nobody. If it cannot move, it stays as it was.
static void *ask_account(Account *a, void *old, size_t bytes, bool zeroed, Shortage *shortage) {
    pthread_mutex_lock(&a->lock);
    bool is_ours = !old || remove_block(a, old);
    if (is_ours) *shortage = admit_block(a, bytes);
    void *block = *shortage ? NULL : ask_system(old, bytes, zeroed);
    if (is_ours && (block || old)) add_block(a, block ? block : old);
    pthread_mutex_unlock(&a->lock);
    return block;
}

static void *get_block(void *old, size_t count, size_t size, bool zeroed) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes)) out_of_memory();
    bytes = MAX(bytes, 1);  // the system may answer a request for none with NULL

    Account *a = current_account();
    Shortage shortage = NO_SHORTAGE;
    void *block = a ? ask_account(a, old, bytes, zeroed, &shortage) : ask_system(old, bytes, zeroed);
    if (!block) cut_short(shortage ? shortage : SYSTEM_IS_SHORT);
    return block;
}

void *allocate(size_t count, size_t size) { return get_block(NULL, count, size, true); }
void *reallocate(void *memory, size_t count, size_t size) { return get_block(memory, count, size, false); }

void deallocate(void *memory) {
    Account *a = current_account();
    if (memory && a) {
        pthread_mutex_lock(&a->lock);
        if (remove_block(a, memory)) settle(a);
        pthread_mutex_unlock(&a->lock);
    }
    free(memory);
}

void *allocate_for_library(size_t bytes, void *unused) {
    (void)unused;
    return reallocate(NULL, bytes, 1);
}

void free_for_library(void *block, void *unused) {
    (void)unused;
    deallocate(block);
}

void *adopt(void *block) {
    if (!block) out_of_memory();
    Account *a = current_account();
    if (!a) return block;

    pthread_mutex_lock(&a->lock);
    Shortage shortage = admit_block(a, cost_of(block));
    if (!shortage) add_block(a, block);
    pthread_mutex_unlock(&a->lock);
    if (!shortage) return block;

    free(block);
    cut_short(shortage);
}

void expect_memory(size_t bytes) {
    Account *a = current_account();
    if (!a) return;

    pthread_mutex_lock(&a->lock);
    Shortage shortage = a->shortage ? a->shortage : draw(a, bytes);
    settle(a);
    pthread_mutex_unlock(&a->lock);
    if (shortage) cut_short(shortage);
}

bool can_spare_memory(size_t bytes) {
    const Account *a = current_account();
    return !a || !a->budget || a->budget->used + bytes <= a->budget->limit / 4;
}
