/* faults.c: numbers every allocation, mapping and new thread, and makes those of a chosen range fail.
 *
 * It takes malloc's place for the whole process, so cJSON, PCRE2 and the C library are refused as ponder is.
 * What it lets through goes to AddressSanitizer. If FAULTS_FILE names a file, the counts are kept in that,
 * for another process to read and set. */
#include "faults.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void *__interceptor_malloc(size_t bytes);
void *__interceptor_calloc(size_t count, size_t size);
void *__interceptor_realloc(void *old, size_t bytes);
void *__interceptor_aligned_alloc(size_t alignment, size_t bytes);

// The linker's --wrap gives these their meaning.
void *__real_mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset);
int __real_munmap(void *address, size_t bytes);
int __real_pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *argument);

static Faults own_faults;
Faults *faults = &own_faults;

// The sanitizer's own allocations, as a thread or the process starts and ends, must not fail.
static _Thread_local bool is_exposed;

__attribute__((constructor)) static void open_faults(void) {
    const char *path = getenv("FAULTS_FILE");
    if (path) {
        int file = open(path, O_RDWR);
        faults = __real_mmap(NULL, sizeof *faults, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
    }
    is_exposed = true;
}

static bool must_fail(void) {
    if (!is_exposed) return false;
    int64_t number = faults->count++;
    if (number < faults->first || number >= faults->end) return false;
    faults->n_failed++;
    errno = ENOMEM;
    return true;
}

#pragma GCC visibility push(default)
void *malloc(size_t bytes) { return must_fail() ? NULL : __interceptor_malloc(bytes); }
void *calloc(size_t count, size_t size) { return must_fail() ? NULL : __interceptor_calloc(count, size); }
void *realloc(void *old, size_t bytes) { return must_fail() ? NULL : __interceptor_realloc(old, bytes); }

void *aligned_alloc(size_t alignment, size_t bytes) {
    return must_fail() ? NULL : __interceptor_aligned_alloc(alignment, bytes);
}
#pragma GCC visibility pop

void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset) {
    void *mapping = must_fail() ? MAP_FAILED : __real_mmap(address, bytes, protection, flags, file, offset);
    if (mapping != MAP_FAILED) faults->n_mappings++;
    return mapping;
}

int __wrap_munmap(void *address, size_t bytes) {
    faults->n_mappings--;
    return __real_munmap(address, bytes);
}

typedef struct {
    void *(*run)(void *);
    void *argument;
} Start;

static void *run_exposed(void *context) {
    Start start = *(Start *)context;
    free(context);

    is_exposed = true;
    void *result = start.run(start.argument);
    is_exposed = false;
    faults->n_threads--;
    return result;
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *),
                          void *argument) {
    if (must_fail()) return EAGAIN;
    Start *start = __interceptor_malloc(sizeof *start);
    *start = (Start){.run = run, .argument = argument};
    faults->n_threads++;

    is_exposed = false;
    int failure = __real_pthread_create(thread, how, run_exposed, start);
    is_exposed = true;
    return failure;
}
