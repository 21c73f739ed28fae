/* mailbox.h: all that passes between the engine's thread and the others, and every lock that guards it.
 *
 *   any thread --- jobs ---> Inbox ---> the engine's thread --- events ---> Job ---> the job's reader */
#ifndef PONDER_MAILBOX_H
#define PONDER_MAILBOX_H

#include <pthread.h>
#include <stdatomic.h>

#include "api/guest.h"
#include "core.h"
#include "lib/account.h"
#include "lib/watch.h"

// macOS declares POSIX's semaphores, but sem_init always fails there. It has a kind of its own.
#ifdef __APPLE__
#include <dispatch/dispatch.h>
typedef dispatch_semaphore_t Semaphore;
#else
#include <semaphore.h>
typedef sem_t Semaphore;
#endif

// ---- A job: one request, and its events on their way out ----

// Does a sleeping reader's work on the engine's thread: it takes that many events with job_next, and must
// never wait. It returns false if the reader has to be woken all the same.
typedef bool Deputy(void *context, int n_events);

struct Job {
    Request request;
    int n_choices;
    atomic_bool cancelled;
    Inbox *inbox;
    Job *next_arrival;  // in the inbox

    // All the memory that either side takes for it. That is the submitter's account, or if it has none, one
    // of the job's own. Then its constraint is a guest.
    Account *account;
    Account own_account;
    Guest *guest;

    // The engine's own.
    struct Sequence *sequences;  // (n_choices) they point at each other, so they are freed with the job
    int64_t asked_at;            // the step in which request.abandoned was last called
    bool has_undelivered;        // events that are due at the next job_deliver
    bool is_locked;              // by job_lock

    Semaphore changed;     // a condition variable would cost one more system call for each token
    pthread_mutex_t lock;  // guards the next five
    Events produced;
    bool has_news;   // the reader should take what was produced
    int n_live;      // choices that the engine has not let go of
    Deputy *deputy;  // or NULL
    void *deputy_context;

    // The reader's own, or its deputy's while it has one.
    Events taken;
    int n_read;
    Event last_words;     // a finish that the engine had no memory to report
    bool has_finished[];  // (n_choices) the reader has been told so
};

Job *job_new(const Request *request, MemoryBudget *budget);  // NULL without memory
void job_free(Job *job);                                     // one that the engine does not have
static inline bool job_has_failed(const Job *job) { return job->account->shortage != NO_SHORTAGE; }

// Whatever the engine does for a job that may allocate, it does through this. False if there was no memory,
// now or before. The job then counts as abandoned, and all that it had allocated must be left alone.
typedef void JobWork(EngineCore *e, void *subject);
bool job_attempt(Job *job, JobWork *work, EngineCore *e, void *subject);

// The engine's side. Events that are not due wait for later ones that are, or for job_release.
Events *job_lock(Job *job);  // gives the queue to add events to, until job_unlock
void job_unlock(Job *job, bool is_due);
void job_finish(Job *job, Event finish);        // adds an event that no token caused, which is not due
void job_deliver(Job *job);                     // hands on what is due, once a step's tokens are drawn
bool job_is_abandoned(Job *job, int64_t step);  // asks the request at most once in a step
void job_release(Job *job);                     // once for each choice. After the last, the job may be gone

// The reader's side is job_wait, job_next and job_close, in ponder.h, and this. With nothing unread, it
// sleeps until there are events that the deputy does not take, the deputy gives up, or the time is over.
void job_sleep(Job *job, double seconds, Deputy *deputy, void *context);

// ---- The inbox: jobs on their way in ----

struct Inbox {
    pthread_mutex_t lock;  // guards all the rest
    pthread_cond_t has_work;
    Job *first_arrival, *last_arrival;
    int n_unfinished;   // choices, here or in the engine
    atomic_int n_jobs;  // that those belong to
    bool closing;
    Statistics statistics;  // as of the last step

    Watchlist weights;  // the files that the model is mapped from. Only the engine's thread looks at them
};

void inbox_open(Inbox *inbox);
bool inbox_add(Inbox *inbox, Job *job, int64_t most_unfinished);  // false if it is too busy
Statistics inbox_statistics(Inbox *inbox);
void inbox_close(Inbox *inbox);

// The engine's side.
bool inbox_wait(Inbox *inbox);  // sleeps while no choice is unfinished. False once the inbox is closed
Job *inbox_take(Inbox *inbox);  // the oldest arrival, or NULL
void inbox_turn_back(Inbox *inbox, Job *job);  // lets go of one that it took, and could not begin
void inbox_report(Inbox *inbox, const Statistics *statistics, int n_finished);

#endif
