/* threads.h: a pool of threads for loops that last microseconds, and what the system allows this process. */
#ifndef PONDER_THREADS_H
#define PONDER_THREADS_H

#include <stddef.h>

typedef struct Pool Pool;
typedef void Task(void *context, int index, int thread);

Pool *pool_open(int threads);  // the caller counts as one. There may be fewer, if the system refuses some
void pool_close(Pool *pool);
int pool_size(const Pool *pool);
// Calls task for each index below count, and returns when all are done. A thread mostly gets consecutive
// indices, in rising order. One caller at a time.
void pool_run(Pool *pool, int count, Task *task, void *context);

int usable_cores(void);                                // by affinity and cgroup quota
void usable_memory(size_t *available, size_t *total);  // by the system's figures and cgroup limit

#endif
