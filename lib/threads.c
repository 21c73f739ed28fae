/* threads.c: a pool of threads, and the cores and memory that this process can really have.
 *
 * A loop is cut into one range of indices per thread. A thread works through its own range, then helps with
 * the others. The loop ends when its tasks are done, not when every thread has reported, so a thread that has
 * lost its core to another program delays nothing but the one task in its hands.
 *
 *   1. The pool
 *   2. The system's limits */
#include "lib/threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base.h"

// ---- 1. The pool ------------------------------------------------------------

enum { MAX_THREADS = 512 };
static const double SPIN_SECONDS = 200e-6;  // longer than the gaps within a step; then a thread sleeps
static const double YIELD_SECONDS = 20e-6;  // after this, the thread that it waits for may need its core

typedef struct {
    _Alignas(64) _Atomic uint64_t range;  // end << 32 | next: one addition claims an index
    Pool *pool;
    pthread_t thread;
} Worker;

typedef struct {  // a number that threads can wait on
    _Alignas(64) atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Signal;

struct Pool {
    Signal started, finished;  // counts of loops
    _Alignas(64) atomic_int unfinished;
    Task *task;
    void *context;
    atomic_bool closing;
    atomic_int size;
    Worker workers[MAX_THREADS];
};

static void signal_raise(Signal *s) {
    s->value++;
    if (!s->sleepers) return;
    pthread_mutex_lock(&s->lock);
    pthread_cond_broadcast(&s->changed);
    pthread_mutex_unlock(&s->lock);
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Returns once the value is no longer `old`. Waking a thread takes longer than many a loop, so spin first.
static void signal_wait(Signal *s, unsigned old) {
    const double start = clock_seconds();
    for (;;) {
        if (s->value != old) return;
        const double waited = clock_seconds() - start;
        if (waited > SPIN_SECONDS) break;
        if (waited > YIELD_SECONDS) sched_yield();
        relax();
    }
    pthread_mutex_lock(&s->lock);
    s->sleepers++;
    while (s->value == old) pthread_cond_wait(&s->changed, &s->lock);
    s->sleepers--;
    pthread_mutex_unlock(&s->lock);
}

// A claimed index keeps its loop from ending, so `task` and `context` hold still while they are read.
static void work(Pool *pool, int thread) {
    for (int i = 0, size = pool->size; i < size; i++) {
        Worker *owner = &pool->workers[(thread + i) % size];
        int done = 0;
        for (uint64_t range; range = owner->range++, (uint32_t)range < range >> 32; done++)
            pool->task(pool->context, (int)(uint32_t)range, thread);
        if (done && atomic_fetch_sub(&pool->unfinished, done) == done) signal_raise(&pool->finished);
    }
}

static void *worker_main(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    for (;;) {
        unsigned loop = pool->started.value;
        if (pool->closing) return NULL;
        work(pool, (int)(worker - pool->workers));
        signal_wait(&pool->started, loop);
    }
}

Pool *pool_open(int threads) {
    Pool *pool = aligned_alloc(64, sizeof *pool);
    if (!pool) return NULL;
    const Signal quiet = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    *pool = (Pool){.started = quiet, .finished = quiet, .size = 1};
    for (; pool->size < MIN(threads, MAX_THREADS); pool->size++) {
        Worker *worker = &pool->workers[pool->size];
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, worker_main, worker)) break;
    }
    return pool;
}

void pool_close(Pool *pool) {
    pool->closing = true;
    signal_raise(&pool->started);
    for (int i = 1; i < pool->size; i++) pthread_join(pool->workers[i].thread, NULL);
    free(pool);
}

int pool_size(const Pool *pool) { return pool->size; }

void pool_run(Pool *pool, int count, Task *task, void *context) {
    const uint64_t size = pool->size;
    if (count <= 1 || size == 1) {
        for (int i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    unsigned loop = pool->finished.value;
    pool->task = task, pool->context = context, pool->unfinished = count;
    for (uint64_t i = 0; i < size; i++)
        atomic_store_explicit(&pool->workers[i].range, count * (i + 1) / size << 32 | count * i / size,
                              memory_order_release);
    signal_raise(&pool->started);
    work(pool, 0);
    signal_wait(&pool->finished, loop);
}

// ---- 2. The system's limits -------------------------------------------------

// What follows `key` on the first line of a file that has it. Empty if there is none.
static Path text_after(const char *folder, const char *name, const char *key) {
    Path line, rest = {""};
    FILE *file = fopen(path_join(folder, name).text, "r");
    if (!file) return rest;
    while (!rest.text[0] && fgets(line.text, sizeof line.text, file)) {
        const char *at = strstr(line.text, key);
        if (at) memcpy(rest.text, at + strlen(key), strcspn(at + strlen(key), "\n"));
    }
    fclose(file);
    return rest;
}

static double number_after(const char *folder, const char *name, const char *key) {
    Path rest = text_after(folder, name, key);
    return strtod(rest.text, NULL);  // 0 for "max", and for a missing file
}

// This process's folder among the control groups: the controller's own in version 1, else version 2's.
static Path cgroup_folder(const char *root_v1, const char *key_v1) {
    Path v1 = text_after("/proc/self", "cgroup", key_v1), v2 = text_after("/proc/self", "cgroup", "0::");
    return v1.text[0] ? path_join(root_v1, v1.text) : path_join("/sys/fs/cgroup", v2.text);
}

// A group is bound by the limits of those above it too.
static bool go_up(Path *folder) {
    char *slash = strrchr(folder->text, '/');
    if (slash) *slash = 0;
    return starts_with(folder->text, "/sys/fs/cgroup");
}

int usable_cores(void) {
    cpu_set_t allowed;
    int cores = (int)sysconf(_SC_NPROCESSORS_ONLN);
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
    Path group = cgroup_folder("/sys/fs/cgroup/cpu", "cpuacct:");
    do {
        const char *at = group.text;
        double quota = number_after(at, "cpu.max", "") + number_after(at, "cpu.cfs_quota_us", "");
        double period = number_after(at, "cpu.max", " ") + number_after(at, "cpu.cfs_period_us", "");
        if (quota > 0 && period > 0) cores = (int)MIN(cores, quota / period + 0.5);
    } while (go_up(&group));
    return MAX(cores, 1);
}

void usable_memory(size_t *available, size_t *total) {
    double all = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    double spare = 1024 * number_after("/proc", "meminfo", "MemAvailable:");
    if (spare <= 0) spare = all;
    Path group = cgroup_folder("/sys/fs/cgroup/memory", "memory:");
    do {  // Only anonymous memory counts as used: the system can drop a file's pages.
        const char *at = group.text;
        double limit = number_after(at, "memory.max", "") + number_after(at, "memory.limit_in_bytes", "");
        double used =
            number_after(at, "memory.stat", "anon ") + number_after(at, "memory.stat", "total_rss ");
        if (limit > 0) all = MIN(all, limit), spare = MIN(spare, MAX(limit - used, 0));
    } while (go_up(&group));
    *available = (size_t)spare, *total = (size_t)all;
}
