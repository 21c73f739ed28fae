/* mailbox.c: carries jobs to the engine's thread, and events back. mailbox.h describes each call.
 *
 * A job has two queues of events. The engine adds to one while the reader goes through the other, and the
 * reader swaps them when it has run out. So it takes the lock once for any number of events, and a slow
 * reader never holds up the engine.
 *
 * Waking a thread for each token costs many times more than the little that it then does. So a reader may
 * name a deputy before it sleeps: a function that the engine's thread calls in its place. The lock is held
 * over the call, so the reader cannot get up in the middle of it.
 *
 * If a job's account fails, on either thread, the engine drops the job as if its reader had left. Each of its
 * choices that has not finished then ends with FINISH_ERROR.
 *
 *   1. Semaphores
 *   2. A job
 *   3. A job, from the engine's side
 *   4. A job, from the reader's side
 *   5. The inbox */
#include "api/mailbox.h"

#include <errno.h>
#include <stdlib.h>
#include <time.h>

// ---- 1. Semaphores ----------------------------------------------------------
// A semaphore counts posts, and a wait takes one away, sleeping while there is none. So a post that comes
// before the wait is not lost. semaphore_take is false if the deadline came first.

#ifdef __APPLE__
typedef dispatch_time_t Deadline;

static Deadline deadline_in(int64_t nanoseconds) { return dispatch_time(DISPATCH_TIME_NOW, nanoseconds); }

static void semaphore_open(Semaphore *s) { *s = dispatch_semaphore_create(0); }
static void semaphore_close(Semaphore *s) { dispatch_release(*s); }
static void semaphore_post(Semaphore *s) { dispatch_semaphore_signal(*s); }
static bool semaphore_take(Semaphore *s, Deadline deadline) { return !dispatch_semaphore_wait(*s, deadline); }

#else
typedef struct timespec Deadline;

static Deadline deadline_in(int64_t nanoseconds) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    nanoseconds += now.tv_nsec;
    return (Deadline){.tv_sec = now.tv_sec + nanoseconds / 1000000000, .tv_nsec = nanoseconds % 1000000000};
}

static void semaphore_open(Semaphore *s) { sem_init(s, 0, 0); }
static void semaphore_close(Semaphore *s) { sem_destroy(s); }
static void semaphore_post(Semaphore *s) { sem_post(s); }
static bool semaphore_take(Semaphore *s, Deadline deadline) {
    return !sem_timedwait(s, &deadline) || errno != ETIMEDOUT;
}
#endif

// ---- 2. A job ---------------------------------------------------------------

Job *job_new(const Request *request, MemoryBudget *budget) {
    int n_choices = request->n * request->n_prompts;
    Job *job = calloc(1, sizeof *job + n_choices * sizeof *job->has_finished);
    if (!job) return NULL;
    job->request = *request;
    job->n_choices = n_choices;
    job->n_live = n_choices;
    pthread_mutex_init(&job->lock, NULL);
    semaphore_open(&job->changed);

    job->account = current_account();
    if (job->account) return job;

    // It comes straight from a program.
    account_open(&job->own_account, budget);
    job->account = &job->own_account;
    if (!request->constraint.start) return job;
    job->guest = guest_open(&job->request.constraint, n_choices);
    if (job->guest) return job;
    job_free(job);
    return NULL;
}

static void free_contents(void *context) {
    Job *job = context;
    events_free(&job->produced);
    events_free(&job->taken);
    free(job->sequences);
}

void job_free(Job *job) {
    attempt(job->account, free_contents, job);  // an account that has failed will free them itself
    if (job->account == &job->own_account) account_close(job->account);
    guest_close(job->guest);
    pthread_mutex_destroy(&job->lock);
    semaphore_close(&job->changed);
    free(job);
}

static void swap_queues(Job *job) {
    if (job_has_failed(job)) events_clear(&job->produced);  // the last may be half written
    Events spent = job->taken;
    events_clear(&spent);
    job->taken = job->produced;
    job->produced = spent;
    job->n_read = 0;
    job->has_news = false;
}

// ---- 3. A job, from the engine's side ---------------------------------------

Events *job_lock(Job *job) {
    pthread_mutex_lock(&job->lock);
    job->is_locked = true;
    return &job->produced;
}

// An event takes many times the memory of its text. So even if none is due, they do not pile up for long.
void job_unlock(Job *job, bool is_due) {
    enum { MOST_HELD_BACK = 4096 };
    if (job->produced.list.count >= MOST_HELD_BACK) is_due = true;

    job->is_locked = false;
    pthread_mutex_unlock(&job->lock);
    if (is_due) job->has_undelivered = true;
}

typedef struct {
    JobWork *work;
    EngineCore *engine;
    void *subject;
} JobCall;

static void call_work(void *context) {
    const JobCall *call = context;
    call->work(call->engine, call->subject);
}

bool job_attempt(Job *job, JobWork *work, EngineCore *e, void *subject) {
    bool ok = attempt(job->account, call_work, &(JobCall){.work = work, .engine = e, .subject = subject});
    if (job->is_locked) job_unlock(job, false);  // it was cut short in between
    return ok;
}

typedef struct {
    Events *queue;
    Event event;
} Finishing;

static void add_finish(void *context) {
    Finishing *f = context;
    Event *added = events_add(f->queue, EVENT_FINISH, f->event.choice, f->event.text);
    *added = f->event;
}

void job_finish(Job *job, Event finish) {
    attempt(job->account, add_finish, &(Finishing){.queue = job_lock(job), .event = finish});
    job_unlock(job, false);
}

// A choice's start and its finish may mean work in proportion to the prompt or the reply. Those are never
// left to a deputy, whose time is the model's.
static bool is_mid_reply(const Events *events) {
    for (int i = 0; i < events->list.count; i++) {
        const Event *e = &events->list.items[i];
        if (e->kind == EVENT_PROMPT_TOKEN || e->kind == EVENT_FINISH) return false;
        if (e->kind == EVENT_TOKEN && e->usage.completion == 1) return false;
    }
    return true;
}

static void call_deputy(void *context) {
    Job *job = context;
    job->has_news = !job->deputy(job->deputy_context, job->taken.list.count);
}

// Returns whether the reader can sleep on.
static bool give_to_deputy(Job *job) {
    if (!job->deputy || !is_mid_reply(&job->produced)) return false;
    swap_queues(job);
    events_link(&job->taken);
    return attempt(job->account, call_deputy, job) && !job->has_news;
}

void job_deliver(Job *job) {
    if (!job->has_undelivered) return;
    job->has_undelivered = false;

    // One waking is enough, until the reader has looked.
    pthread_mutex_lock(&job->lock);
    bool must_wake = false;
    if (!job->has_news) must_wake = !give_to_deputy(job);
    if (must_wake) job->has_news = true;
    pthread_mutex_unlock(&job->lock);
    if (must_wake) semaphore_post(&job->changed);
}

bool job_is_abandoned(Job *job, int64_t step) {
    const Request *r = &job->request;
    if (r->abandoned && job->asked_at != step) {
        job->asked_at = step;
        if (r->abandoned(r->context)) job->cancelled = true;
    }
    return job->cancelled || job_has_failed(job);
}

void job_release(Job *job) {
    if (job->n_live == 1) {
        guest_close(job->guest);  // on this thread, like all the other calls to it
        job->guest = NULL;
    }

    pthread_mutex_lock(&job->lock);
    job->n_live--;
    if (!job->n_live) job->inbox->n_jobs--;
    job->has_news = true;
    semaphore_post(&job->changed);  // under the lock, since the reader may free the job once it has that
    pthread_mutex_unlock(&job->lock);
}

// ---- 4. A job, from the reader's side ---------------------------------------

static bool has_unread(const Job *job) { return job->n_read < job->taken.list.count; }

// The lock is held before and after. A post may be left over from news that was already taken.
static void sleep_until_news(Job *job, double seconds) {
    Deadline deadline = deadline_in((int64_t)(fmin(seconds, 1e6) * 1e9));
    bool late = false;
    while (!job->has_news && job->n_live && !late) {
        pthread_mutex_unlock(&job->lock);
        late = !semaphore_take(&job->changed, deadline);
        pthread_mutex_lock(&job->lock);
    }
}

void job_sleep(Job *job, double seconds, Deputy *deputy, void *context) {
    pthread_mutex_lock(&job->lock);
    job->deputy = deputy;
    job->deputy_context = context;
    sleep_until_news(job, seconds);
    job->deputy = NULL;
    pthread_mutex_unlock(&job->lock);
}

bool job_wait(Job *job, double seconds) {
    if (has_unread(job)) return true;

    pthread_mutex_lock(&job->lock);
    if (seconds > 0) sleep_until_news(job, seconds);
    if (job->has_news) swap_queues(job);
    bool has_ended = !job->n_live;
    pthread_mutex_unlock(&job->lock);

    if (!has_unread(job)) return has_ended;
    events_link(&job->taken);
    return true;
}

// Every choice ends with a finish, even if there was no memory for one. NULL once all have.
static const Event *next_missing_finish(Job *job) {
    for (int choice = 0; choice < job->n_choices; choice++) {
        if (job->has_finished[choice]) continue;
        double now = clock_seconds();
        job->last_words = (Event){.kind = EVENT_FINISH,
                                  .choice = choice,
                                  .text = slice_of(shortage_text(job->account->shortage)),
                                  .token = -1,
                                  .finish = FINISH_ERROR,
                                  .time = now,
                                  .start_time = now};
        return &job->last_words;
    }
    return NULL;
}

const Event *job_next(Job *job) {
    while (!job_wait(job, 3600)) continue;
    const Event *e = has_unread(job) ? &job->taken.list.items[job->n_read++] : next_missing_finish(job);
    if (e && e->kind == EVENT_FINISH) job->has_finished[e->choice] = true;
    return e;
}

void job_close(Job *job) {
    if (!job) return;
    let_go(job);
    job->cancelled = true;
    while (job_next(job)) continue;  // until the engine has let go of every choice
    job_free(job);
}

// ---- 5. The inbox -----------------------------------------------------------

void inbox_open(Inbox *inbox) {
    *inbox = (Inbox){0};
    pthread_mutex_init(&inbox->lock, NULL);
    pthread_cond_init(&inbox->has_work, NULL);
}

bool inbox_add(Inbox *inbox, Job *job, int64_t most_unfinished) {
    pthread_mutex_lock(&inbox->lock);

    // An idle engine takes a job of any size, or a large one could never run.
    bool fits = !inbox->n_unfinished || inbox->n_unfinished + job->n_choices <= most_unfinished;

    // Large jobs cannot shut out one of a single choice: against that, each counts as one.
    if (job->n_choices == 1 && inbox->n_jobs < most_unfinished) fits = true;
    if (fits) {
        job->inbox = inbox;
        inbox->n_jobs++;
        if (inbox->first_arrival) {
            inbox->last_arrival->next_arrival = job;
        } else {
            inbox->first_arrival = job;
        }
        inbox->last_arrival = job;
        inbox->n_unfinished += job->n_choices;
        pthread_cond_signal(&inbox->has_work);
    }

    pthread_mutex_unlock(&inbox->lock);
    return fits;
}

Statistics inbox_statistics(Inbox *inbox) {
    pthread_mutex_lock(&inbox->lock);
    Statistics statistics = inbox->statistics;
    statistics.waiting = inbox->n_unfinished - statistics.running;
    pthread_mutex_unlock(&inbox->lock);
    return statistics;
}

void inbox_close(Inbox *inbox) {
    pthread_mutex_lock(&inbox->lock);
    inbox->closing = true;
    pthread_cond_signal(&inbox->has_work);
    pthread_mutex_unlock(&inbox->lock);
}

bool inbox_wait(Inbox *inbox) {
    pthread_mutex_lock(&inbox->lock);
    while (!inbox->n_unfinished && !inbox->closing) pthread_cond_wait(&inbox->has_work, &inbox->lock);
    bool is_open = !inbox->closing;
    pthread_mutex_unlock(&inbox->lock);
    return is_open;
}

Job *inbox_take(Inbox *inbox) {
    pthread_mutex_lock(&inbox->lock);
    Job *job = inbox->first_arrival;
    if (job) inbox->first_arrival = job->next_arrival;
    pthread_mutex_unlock(&inbox->lock);
    return job;
}

void inbox_turn_back(Inbox *inbox, Job *job) {
    pthread_mutex_lock(&inbox->lock);
    inbox->n_unfinished -= job->n_choices;
    pthread_mutex_unlock(&inbox->lock);
    for (int n_left = job->n_choices; n_left > 0; n_left--) job_release(job);
}

void inbox_report(Inbox *inbox, const Statistics *statistics, int n_finished) {
    pthread_mutex_lock(&inbox->lock);
    inbox->n_unfinished -= n_finished;
    inbox->statistics = *statistics;
    pthread_mutex_unlock(&inbox->lock);
}
