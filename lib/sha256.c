/* sha256.c: SHA-256, as FIPS 180-4 gives it and with its letters.
 *
 * The message is cut into blocks of 64 bytes. Each is stirred into a state of eight words, in 64 rounds. The
 * last block is padded, and ends with the message's length. The state after it is the hash. */
#include "sha256.h"

#include <stdio.h>

// The first 32 bits of the fractions of the first 64 primes' cube roots.
static const uint32_t K[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

// The same of the first eight primes' square roots.
Sha256 sha256_start(void) {
    return (Sha256){.state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c,
                              0x1f83d9ab, 0x5be0cd19}};
}

static uint32_t rotate(uint32_t x, int bits) { return (x >> bits) | (x << (32 - bits)); }

// Word t of the message schedule: the block's 16 big-endian words, and then 48 that are mixed from earlier
// ones.
static inline uint32_t schedule(const uint32_t *w, const uint8_t *block, int t) {
    if (t < 16) {
        const uint8_t *b = block + 4 * t;
        return (uint32_t)b[0] << 24 | b[1] << 16 | b[2] << 8 | b[3];
    }
    uint32_t sigma0 = rotate(w[t - 15], 7) ^ rotate(w[t - 15], 18) ^ (w[t - 15] >> 3);
    uint32_t sigma1 = rotate(w[t - 2], 17) ^ rotate(w[t - 2], 19) ^ (w[t - 2] >> 10);
    return sigma1 + w[t - 7] + sigma0 + w[t - 16];
}

static void compress(uint32_t state[8], const uint8_t *block) {
    uint32_t w[64];
    uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
    uint32_t e = state[4], f = state[5], g = state[6], h = state[7];

    // A round moves each word one place along, and changes two of them. Unrolled, the moves cost nothing.
#pragma GCC unroll 64
    for (int t = 0; t < 64; t++) {
        w[t] = schedule(w, block, t);
        uint32_t choice = (e & f) ^ (~e & g);
        uint32_t majority = (a & b) ^ (a & c) ^ (b & c);
        uint32_t t1 = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + choice + K[t] + w[t];
        uint32_t t2 = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + majority;
        h = g;
        g = f;
        f = e;
        e = d + t1;
        d = c;
        c = b;
        b = a;
        a = t1 + t2;
    }

    const uint32_t stirred[8] = {a, b, c, d, e, f, g, h};
    for (int i = 0; i < 8; i++) state[i] += stirred[i];
}

void sha256_add(Sha256 *s, const void *bytes, size_t length) {
    const uint8_t *next = bytes;
    while (length > 0) {
        size_t used = s->length % SHA256_BLOCK;
        size_t taken = MIN(length, SHA256_BLOCK - used);
        memcpy(s->block + used, next, taken);
        if (used + taken == SHA256_BLOCK) compress(s->state, s->block);

        s->length += taken;
        next += taken;
        length -= taken;
    }
}

static Digest finish(Sha256 s) {
    // The padding is a 1 bit, then zeros, then the length in bits as the last eight bytes of a block.
    const uint64_t bits = 8 * s.length;
    sha256_add(&s, &(uint8_t){0x80}, 1);
    while (s.length % SHA256_BLOCK != SHA256_BLOCK - 8) sha256_add(&s, &(uint8_t){0}, 1);
    for (int shift = 56; shift >= 0; shift -= 8) sha256_add(&s, &(uint8_t){(uint8_t)(bits >> shift)}, 1);

    Digest digest;
    for (int i = 0; i < 32; i++) digest.bytes[i] = (uint8_t)(s.state[i / 4] >> (24 - i % 4 * 8));
    return digest;
}

HexDigest sha256_hex(Sha256 s) {
    const Digest digest = finish(s);
    HexDigest text;
    for (int i = 0; i < 32; i++) snprintf(text.hex + 2 * i, 3, "%02x", digest.bytes[i]);
    return text;
}

Digest sha256(const void *bytes, size_t length) {
    Sha256 s = sha256_start();
    sha256_add(&s, bytes, length);
    return finish(s);
}

bool digests_are_equal(const Digest *a, const Digest *b) { return !memcmp(a, b, sizeof *a); }
