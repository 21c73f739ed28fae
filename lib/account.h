/* account.h: how work ends when there is no memory for it. account.c explains the idea. */
#ifndef PONDER_ACCOUNT_H
#define PONDER_ACCOUNT_H

#include <pthread.h>
#include <stdatomic.h>

#include "base.h"

#define OUT_OF_MEMORY "out of memory"

// ---- Accounts ----

typedef struct MemoryBudget {  // what several accounts share
    size_t limit;              // in bytes
    atomic_size_t used;
    atomic_int_least64_t n_failures;  // accounts that have failed, for any reason
} MemoryBudget;

typedef enum {
    NO_SHORTAGE,
    SYSTEM_IS_SHORT,
    BUDGET_IS_SHORT,  // others hold too much of it
    WORK_IS_GREEDY,   // it would be refused even if it had the budget to itself
} Shortage;

const char *shortage_text(Shortage why);  // a sentence, which begins with OUT_OF_MEMORY

typedef struct {
    MemoryBudget *budget;       // or NULL
    _Atomic Shortage shortage;  // once it has failed, why

    pthread_mutex_t lock;  // guards the rest, since several threads may work for one account
    void **slots;          // (n_slots) a hash set of its blocks
    size_t n_slots, n_blocks;
    size_t bytes;  // of the blocks and the set
    size_t drawn;  // from the budget: those bytes, rounded up
    bool is_under_way;
    size_t drawn_at_start;  // when it got under way
} Account;

void account_open(Account *a, MemoryBudget *budget);
void account_get_under_way(Account *a);  // from now on it goes before newcomers to the budget
void account_fail(Account *a);           // as if the system had refused it a block
void account_close(Account *a);          // frees the blocks that it still owns

// ---- Attempts ----

typedef void Work(void *context);
typedef struct Attempt Attempt;

// Runs work(context), and the account owns what that allocates. False if the work was cut short for want of
// memory, or not begun because the account has failed before.
bool attempt(Account *a, Work *work, void *context);
// The same in an account of its own, with no budget. If it succeeds, its blocks become ordinary ones. If not,
// nothing is left of it. It must not free or move a block of another account.
bool attempt_alone(Work *work, void *context, Error *error);

Account *current_account(void);  // of this thread's innermost attempt, or NULL

// Somebody else's code must run between these two, so that none of its memory is taken for ours.
Attempt *attempt_pause(void);
void attempt_resume(Attempt *paused);

// ---- Within an attempt ----

void expect_memory(size_t bytes);     // cuts it short now, if the budget would not give so much more
bool can_spare_memory(size_t bytes);  // whether the budget has ample room, for what the work could do without
// Takes a block from the C library's own calls, as if `allocate` had given it. NULL cuts the attempt short.
__attribute__((returns_nonnull)) void *adopt(void *block);

// `allocate` and `free`, in the form that a library such as PCRE2 takes.
void *allocate_for_library(size_t bytes, void *unused);
void free_for_library(void *block, void *unused);

// What is no block of memory must be held, for as long as the attempt may allocate. If that is cut short, it
// calls release(thing) for all that it holds, the newest first. Those calls must not allocate.
void hold(void *thing, Work *release);
void let_go(void *thing);

// The same for descriptors and mappings. These let go, whether or not anything held them.
void hold_file(int file);
void close_file(int file);
void hold_mapping(const void *data, size_t bytes);
void close_mapping(const void *data, size_t bytes);

#endif
