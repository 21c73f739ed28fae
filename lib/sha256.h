/* sha256.h: the hash SHA-256 (FIPS 180-4), of bytes that may come in any number of pieces. */
#ifndef PONDER_SHA256_H
#define PONDER_SHA256_H

#include "base.h"

enum { SHA256_BLOCK = 64, SHA256_DIGITS = 64 };

typedef struct {
    uint32_t state[8];
    uint64_t length;              // of all the bytes so far
    uint8_t block[SHA256_BLOCK];  // the last of them, which make no whole block yet
} Sha256;

typedef struct {
    uint8_t bytes[32];
} Digest;

typedef struct {
    char hex[SHA256_DIGITS + 1];  // in lower case
} HexDigest;

Digest sha256(const void *bytes, size_t length);  // in one piece
bool digests_are_equal(const Digest *a, const Digest *b);

Sha256 sha256_start(void);
void sha256_add(Sha256 *s, const void *bytes, size_t length);
HexDigest sha256_hex(Sha256 s);  // of the bytes so far

#endif
