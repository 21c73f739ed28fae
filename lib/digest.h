/* digest.h: two ways to sum up bytes: one that nobody can forge, and one that keeps up with memory. */
#ifndef PONDER_DIGEST_H
#define PONDER_DIGEST_H

#include "base.h"

typedef struct {
    uint8_t bytes[32];
} Digest;

Digest sha256(const void *bytes, size_t size);
bool digests_are_equal(const Digest *a, const Digest *b);

uint64_t checksum(const void *bytes, size_t size);  // shows damage, but not forgery

#endif
