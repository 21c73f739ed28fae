/* faults.h: makes chosen allocations fail. faults.c says how. */
#ifndef PONDER_FAULTS_H
#define PONDER_FAULTS_H

#include <stdatomic.h>
#include <stdint.h>

typedef struct {                 // tests/test_shortage.py has the same layout
    _Atomic int64_t count;       // allocations so far
    _Atomic int64_t first, end;  // those with these numbers fail
    _Atomic int64_t n_failed;
    _Atomic int64_t n_mappings, n_threads;  // that are there now
} Faults;

extern Faults *faults;

#endif
