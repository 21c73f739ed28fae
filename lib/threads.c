/* threads.c: a pool of threads, and the cores and memory that this process can really have.
 *
 * A loop is cut into one range of indices per thread. A thread works through its own range, then helps with
 * the others. The loop ends when its tasks are done, not when every thread has reported, so a thread that has
 * lost its core to another program delays nothing but the one task in its hands.
 *
 *   indices   0  1  2  3 | 4  5  6  7 | 8  9 10 11      x is claimed
 *             x  x  x  x | x  x  .  . | x  .  .  .
 *             thread 0     thread 1     thread 2        thread 0 has run out, so it claims index 6 next
 *
 * No lock is taken while there is work. Between loops a thread spins for a moment, and then sleeps, so that
 * an idle pool uses no CPU. Every access to an atomic variable is sequentially consistent, as C makes it,
 * unless it says otherwise. What threads write often has a cache line of 64 bytes to itself.
 *
 *   1. Starting a thread
 *   2. The pool
 *   3. The limits of macOS
 *   4. The limits of Linux */
#include "lib/threads.h"

#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#ifdef __APPLE__
#include <mach/mach.h>
#include <sys/sysctl.h>
#undef MIN  // base.h has its own
#undef MAX
#else
#include <malloc.h>
#endif

#include "lib/account.h"

// ---- 1. Starting a thread ---------------------------------------------------

int thread_start(pthread_t *thread, size_t stack_bytes, void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    if (!thread) pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);

    pthread_t unwanted;
    int failure = pthread_create(thread ? thread : &unwanted, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    return failure;
}

// ---- 2. The pool ------------------------------------------------------------

enum { MAX_THREADS = 512 };
static const double SPIN_SECONDS = 200e-6;  // longer than the gaps within a step; then a thread sleeps
static const double YIELD_SECONDS = 20e-6;  // after this, the thread that it waits for may need its core

typedef struct {
    _Alignas(64) _Atomic uint64_t range;  // end << 32 | next, so that one addition claims an index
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
    Signal started, finished;            // counts of loops
    _Alignas(64) atomic_int unfinished;  // tasks of the present loop
    Task *task;
    void *context;
    atomic_bool has_failed;  // a task of the present loop found no memory
    atomic_bool closing;
    atomic_int size;
    Worker workers[MAX_THREADS];  // the first stands for the caller of pool_run
};

// No wake-up is lost: this writes `value` and then reads `sleepers`, and a sleeper does the reverse, so at
// least one of the two sees the other.
static void signal_raise(Signal *s) {
    s->value++;
    if (!s->sleepers) return;

    pthread_mutex_lock(&s->lock);
    pthread_cond_broadcast(&s->changed);
    pthread_mutex_unlock(&s->lock);
}

// Tells the CPU that this is a spin, so that it can favour another thread on the same core.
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

    // Nothing came, so sleep.
    pthread_mutex_lock(&s->lock);
    s->sleepers++;
    while (s->value == old) pthread_cond_wait(&s->changed, &s->lock);
    s->sleepers--;
    pthread_mutex_unlock(&s->lock);
}

typedef struct {  // one thread's part in a loop
    Pool *pool;
    int thread;
    int n_claimed;  // tasks
} Shift;

// Runs tasks from one worker's range until none is left there. A claimed index keeps its loop from ending, so
// `task` and `context` hold still while they are read.
static void drain_range(Shift *shift, Worker *owner) {
    const Pool *pool = shift->pool;
    for (;;) {
        uint64_t range = atomic_fetch_add(&owner->range, 1);
        uint32_t index = (uint32_t)range;
        uint32_t end = (uint32_t)(range >> 32);
        if (index >= end) return;
        shift->n_claimed++;
        pool->task(pool->context, (int)index, shift->thread);
    }
}

// Its own range, and then what is left of each other one.
static void drain_ranges(void *context) {
    Shift *shift = context;
    const int size = shift->pool->size;
    for (int i = 0; i < size; i++) drain_range(shift, &shift->pool->workers[(shift->thread + i) % size]);
}

static void work(Pool *pool, int thread) {
    // A task that is cut short for want of memory counts as done, and the thread goes on with the rest.
    Shift shift = {.pool = pool, .thread = thread};
    Error ignored;
    while (!attempt_alone(drain_ranges, &shift, &ignored)) pool->has_failed = true;
    if (!shift.n_claimed) return;

    // Whoever reports the last tasks ends the loop.
    int unfinished = atomic_fetch_sub(&pool->unfinished, shift.n_claimed) - shift.n_claimed;
    if (unfinished == 0) signal_raise(&pool->finished);
}

static void *worker_main(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    const int thread = (int)(worker - pool->workers);

    for (;;) {
        // The count is read first, so that a loop which starts during this one's work is not slept through.
        unsigned loop = pool->started.value;
        if (pool->closing) return NULL;
        work(pool, thread);
        signal_wait(&pool->started, loop);
    }
}

static void release_pool(void *pool) { pool_close(pool); }

Pool *pool_open(int threads) {
    Pool *pool = adopt(aligned_alloc(64, sizeof *pool));
    const Signal quiet = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    *pool = (Pool){.started = quiet, .finished = quiet, .size = 1};

    // If the system refuses a thread, make do with those so far.
    while (pool->size < MIN(threads, MAX_THREADS)) {
        Worker *worker = &pool->workers[pool->size];
        worker->pool = pool;
        if (thread_start(&worker->thread, USUAL_STACK, worker_main, worker) != 0) break;
        pool->size++;
    }
    hold(pool, release_pool);
    return pool;
}

void pool_close(Pool *pool) {
    let_go(pool);
    pool->closing = true;
    signal_raise(&pool->started);
    for (int i = 1; i < pool->size; i++) pthread_join(pool->workers[i].thread, NULL);
    free(pool);
}

int pool_size(const Pool *pool) { return pool->size; }

void pool_run(Pool *pool, int count, Task *task, void *context) {
    // With nothing to share, wake nobody.
    const uint64_t size = pool->size;
    if (count <= 1 || size == 1) {
        for (int i = 0; i < count; i++) task(context, i, 0);
        return;
    }

    unsigned loop = pool->finished.value;
    pool->task = task;
    pool->context = context;
    pool->unfinished = count;

    // Deal out the indices. Each store is a release: a thread that claims an index also sees the task above.
    for (uint64_t i = 0; i < size; i++) {
        uint64_t first = count * i / size;
        uint64_t end = count * (i + 1) / size;
        atomic_store_explicit(&pool->workers[i].range, (end << 32) | first, memory_order_release);
    }

    // Wake the others, work beside them, and wait for the last task.
    signal_raise(&pool->started);
    work(pool, 0);
    signal_wait(&pool->finished, loop);

    // If a task was cut short, so is the caller, now that no thread needs its variables.
    if (!pool->has_failed) return;
    pool->has_failed = false;
    out_of_memory();
}

#ifdef __APPLE__
// ---- 3. The limits of macOS -------------------------------------------------

size_t system_number(const char *name) {
    // Some have 32 bits. Those fill the low half, since every Mac is little-endian.
    size_t number = 0;
    size_t bytes = sizeof number;
    return sysctlbyname(name, &number, &bytes, NULL, 0) == 0 ? number : 0;
}

// Apple's efficiency cores are several times slower, and each loop would wait for the tasks in their hands.
int usable_cores(void) {
    size_t fast_cores = system_number("hw.perflevel0.physicalcpu");
    return fast_cores ? (int)fast_cores : (int)sysconf(_SC_NPROCESSORS_ONLN);
}

void usable_memory(size_t *available, size_t *total) {
    *total = system_number("hw.memsize");

    // The kernel counts its pages by their use. If it does not answer, all the counts stay 0.
    vm_statistics64_data_t pages = {0};
    mach_msg_type_number_t words = HOST_VM_INFO64_COUNT;
    host_statistics64(mach_host_self(), HOST_VM_INFO64, (host_info64_t)&pages, &words);

    // It can drop a file's pages. It cannot drop programs' own, compressed or not, nor those that are wired.
    size_t kept = (size_t)pages.internal_page_count + pages.compressor_page_count + pages.wire_count;
    *available = *total - MIN(kept * vm_kernel_page_size, *total);
}

size_t address_space_left(void) { return SIZE_MAX; }
void spare_address_space(void) {}

void advise_huge_pages(void *mapping, size_t bytes, bool wanted) {
    (void)mapping;
    (void)bytes;
    (void)wanted;
}

#else
// ---- 4. The limits of Linux -------------------------------------------------
// In a container the machine's own figures mislead: Linux holds the process to those of its control group
// (cgroup), a folder of small files under /sys/fs/cgroup. Versions 1 and 2 name these files differently. A
// missing file reads as 0, so the sum of the two versions' figures is whichever one is there.

// What follows `key` on the first line of a file that has it. Empty if there is none.
static Path text_after(const char *folder, const char *name, const char *key) {
    Path rest = {""};
    FILE *file = fopen(path_join(folder, name).text, "r");
    if (!file && errno == ENOMEM) out_of_memory();
    if (!file) return rest;

    Path line;
    while (!rest.text[0] && fgets(line.text, sizeof line.text, file)) {
        const char *found = strstr(line.text, key);
        if (!found) continue;
        const char *after = found + strlen(key);
        memcpy(rest.text, after, strcspn(after, "\n"));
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
    Path v1 = text_after("/proc/self", "cgroup", key_v1);
    if (v1.text[0]) return path_join(root_v1, v1.text);

    Path v2 = text_after("/proc/self", "cgroup", "0::");
    return path_join("/sys/fs/cgroup", v2.text);
}

// A group is bound by the limits of those above it too. This is false once there is none above.
static bool go_up(Path *folder) {
    char *slash = strrchr(folder->text, '/');
    if (slash) *slash = 0;
    return starts_with(folder->text, "/sys/fs/cgroup");
}

int usable_cores(void) {
    // The cores that this process may run on.
    int cores = (int)sysconf(_SC_NPROCESSORS_ONLN);
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);

    // A group may have only a quota of CPU time in each period: twice the period is two cores' worth.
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
    // The machine's own figures.
    double all = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    double spare = 1024 * number_after("/proc", "meminfo", "MemAvailable:");
    if (spare <= 0) spare = all;

    // A group's limit may lower both. Only anonymous memory counts as used: the system can drop a file's
    // pages.
    Path group = cgroup_folder("/sys/fs/cgroup/memory", "memory:");
    do {
        const char *at = group.text;
        double limit = number_after(at, "memory.max", "") + number_after(at, "memory.limit_in_bytes", "");
        double used =
            number_after(at, "memory.stat", "anon ") + number_after(at, "memory.stat", "total_rss ");
        if (limit > 0) {
            all = MIN(all, limit);
            spare = MIN(spare, MAX(limit - used, 0));
        }
    } while (go_up(&group));

    *available = (size_t)spare;
    *total = (size_t)all;
}

size_t address_space_left(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return SIZE_MAX;
    double used = 1024 * number_after("/proc/self", "status", "VmSize:");
    return (size_t)MAX((double)limit.rlim_cur - used, 0);
}

// glibc gives threads heaps of their own, up to eight for each core, and each takes 64 MiB of addresses.
void spare_address_space(void) {
#ifdef M_ARENA_MAX
    if (address_space_left() != SIZE_MAX) mallopt(M_ARENA_MAX, 1);
#endif
}

void advise_huge_pages(void *mapping, size_t bytes, bool wanted) {
    madvise(mapping, bytes, wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}
#endif
