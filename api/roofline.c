/* roofline.c: the two ceilings under which every kernel works. Decoding is held against the first, which is
 * reading memory, and prefill against the second, which is arithmetic. */
#include "api/roofline.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "core.h"
#include "lib/simd.h"
#include "lib/threads.h"

struct Roofline {
    Pool *pool;
    const CpuKernels *kernels;  // only they are compiled for this CPU's widest vectors
    double flops;               // of one task
    void *memory;               // far more than any cache holds. NULL until the first trial
};

enum {
    LINE = 64,    // bytes in a line of the cache
    AHEAD = 512,  // how many bytes before its use a weight is fetched
    STREAMS = 8,  // a core reads memory fastest from about so many places at once
};

// A trial is cut into tasks for the threads, each with its own part of the memory.
enum {
    PROBE_TASKS = 512,
    PROBE_BYTES = 1 << 20,  // that one task reads
};
#define ALL_BYTES ((size_t)PROBE_TASKS * PROBE_BYTES)

static char *part_of(const Roofline *r, int task) { return (char *)r->memory + (size_t)task * PROBE_BYTES; }

// Memory that has never been written is one shared page of zeros, which any cache would hold.
static void fill_task(void *context, int i, int thread) {
    (void)thread;
    memset(part_of(context, i), 1, PROBE_BYTES);
}

// It reads as the kernels do at their best. One plain stream would show a limit a fifth lower.
static void read_task(void *context, int i, int thread) {
    (void)thread;
    enum { LENGTH = PROBE_BYTES / STREAMS };
    char *data = part_of(context, i);

    Vec sum[STREAMS] = {0};
    for (const char *at = data; at < data + LENGTH; at += LINE) {
        UNROLL for (int s = 0; s < STREAMS; s++) {
            __builtin_prefetch(at + s * LENGTH + AHEAD);
            sum[s] += load(at + s * LENGTH);
        }
    }

    // The result is stored, or the compiler would drop the reads.
    sum_each(sum, STREAMS);
    store(data, sum[0] + sum[1]);
}

static void arithmetic_task(void *context, int i, int thread) {
    (void)thread;
    Roofline *r = context;
    const double flops = r->kernels->keep_busy((float *)part_of(r, i));
    if (i == 0) r->flops = flops;
}

static double seconds_of(Roofline *r, Task *task) {
    const double start = clock_seconds();
    pool_run(r->pool, PROBE_TASKS, task, r);
    return clock_seconds() - start;
}

Roofline *roofline_open(int threads) {
    Roofline *r = allocate(1, sizeof *r);
    r->pool = pool_open(threads > 0 ? threads : usable_cores());
    r->kernels = cpu_choose_exact();
    return r;
}

bool roofline_measure(Roofline *r, double *seconds_per_byte, double *seconds_per_flop) {
    if (!r->memory) {
        void *memory = mmap(NULL, ALL_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED) return false;
        r->memory = memory;
        advise_huge_pages(memory, ALL_BYTES, true);
        pool_run(r->pool, PROBE_TASKS, fill_task, r);
    }

    const double seconds = seconds_of(r, arithmetic_task);
    *seconds_per_flop = seconds / (r->flops * PROBE_TASKS);
    *seconds_per_byte = seconds_of(r, read_task) / (double)ALL_BYTES;
    return true;
}

void roofline_close(Roofline *r) {
    if (!r) return;
    if (r->memory) munmap(r->memory, ALL_BYTES);
    pool_close(r->pool);
    free(r);
}
