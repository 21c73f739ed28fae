/* checksum.h: a sum of bytes that keeps up with memory. It shows damage, but not forgery. */
#ifndef PONDER_CHECKSUM_H
#define PONDER_CHECKSUM_H

#include "base.h"

uint64_t checksum(const void *bytes, size_t size);

// The same in pieces. It starts as {0}, and each piece but the last is a multiple of its size.
typedef struct {
    uint64_t lanes[8];
} Checksum;

void checksum_add(Checksum *sum, const void *bytes, size_t size);
uint64_t checksum_end(const Checksum *sum);

#endif
