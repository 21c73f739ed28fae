/* threads.h: a pool of threads for loops that last microseconds, and what the system allows this process. */
#ifndef PONDER_THREADS_H
#define PONDER_THREADS_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

// A thread's stack is as large as Linux makes it only if it asks: macOS gives 512 KB, and musl 128 KB.
enum { USUAL_STACK = 8 << 20 };

// Returns 0, or the errno of what failed. If `thread` is NULL, nobody joins it, and it cleans up after
// itself.
int thread_start(pthread_t *thread, size_t stack_bytes, void *(*run)(void *), void *argument);

typedef struct Pool Pool;
typedef void Task(void *context, int index, int thread);

Pool *pool_open(int threads);  // the caller counts as one. There may be fewer, if the system refuses some
void pool_close(Pool *pool);
int pool_size(const Pool *pool);
// Calls task for each index below count, and returns when all are done. A thread mostly gets consecutive
// indices, in rising order. One caller at a time. A task must free what it allocates. If it is cut short
// for want of memory, so is the caller.
void pool_run(Pool *pool, int count, Task *task, void *context);

int usable_cores(void);  // by affinity and cgroup quota. On a Mac, the performance cores
void usable_memory(size_t *available, size_t *total);  // by the system's figures and cgroup limit

// `ulimit -v` counts every mapping and every thread's stack, touched or not. Only Linux enforces it.
size_t address_space_left(void);  // SIZE_MAX with no limit
void spare_address_space(void);   // under a limit, has malloc take less. Call it before any thread starts

// Asks that a mapping be made of huge pages, or not. Only Linux takes such advice.
void advise_huge_pages(void *mapping, size_t bytes, bool wanted);

#ifdef __APPLE__
size_t system_number(const char *name);  // as `sysctl NAME` prints it, or 0 if this Mac has no such name
#endif

#endif
