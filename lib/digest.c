/* digest.c: SHA-256, as FIPS 180-4 defines it, and a quick checksum. */
#include "digest.h"

#include <math.h>
#include <pthread.h>

#include "tables.h"

// ---- SHA-256 ----

enum { BLOCK_BYTES = 64, N_ROUNDS = 64 };

// The constants are the first 32 bits after the point, in the square roots and the cube roots of the primes.
static uint32_t first_state[8], round_constants[N_ROUNDS];

static uint32_t fraction_bits(double x) { return (uint32_t)((x - floor(x)) * 0x1p32); }

static bool is_prime(int n) {
    for (int divisor = 2; divisor * divisor <= n; divisor++)
        if (n % divisor == 0) return false;
    return true;
}

static void make_constants(void) {
    int count = 0;
    for (int n = 2; count < N_ROUNDS; n++) {
        if (!is_prime(n)) continue;
        if (count < 8) first_state[count] = fraction_bits(sqrt(n));
        round_constants[count] = fraction_bits(cbrt(n));
        count++;
    }
}

static uint32_t rotate(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

static void mix_block(uint32_t *state, const uint8_t *block) {
    // Stretch the block's 16 big-endian words to one for each round.
    uint32_t w[N_ROUNDS] = {0};
    for (int i = 0; i < BLOCK_BYTES; i++) w[i / 4] = w[i / 4] << 8 | block[i];
    for (int i = 16; i < N_ROUNDS; i++) {
        uint32_t far = rotate(w[i - 15], 7) ^ rotate(w[i - 15], 18) ^ w[i - 15] >> 3;
        uint32_t near = rotate(w[i - 2], 17) ^ rotate(w[i - 2], 19) ^ w[i - 2] >> 10;
        w[i] = w[i - 16] + far + w[i - 7] + near;
    }

    // Each round moves the eight words along by one, and changes two of them.
    uint32_t v[8];
    memcpy(v, state, sizeof v);
    for (int i = 0; i < N_ROUNDS; i++) {
        uint32_t choice = (v[4] & v[5]) ^ (~v[4] & v[6]);
        uint32_t majority = (v[0] & v[1]) ^ (v[0] & v[2]) ^ (v[1] & v[2]);
        uint32_t sum0 = rotate(v[0], 2) ^ rotate(v[0], 13) ^ rotate(v[0], 22);
        uint32_t sum1 = rotate(v[4], 6) ^ rotate(v[4], 11) ^ rotate(v[4], 25);
        uint32_t added = v[7] + sum1 + choice + round_constants[i] + w[i];
        memmove(v + 1, v, 7 * sizeof *v);
        v[4] += added;
        v[0] = added + sum0 + majority;
    }
    for (int i = 0; i < 8; i++) state[i] += v[i];
}

Digest sha256(const void *bytes, size_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_constants);
    uint32_t state[8];
    memcpy(state, first_state, sizeof state);

    size_t n_left = size % BLOCK_BYTES;
    size_t n_whole = size - n_left;
    for (size_t at = 0; at < n_whole; at += BLOCK_BYTES) mix_block(state, (const uint8_t *)bytes + at);

    // What is left is followed by a 1 bit, by zeros, and by the length in bits. That fills one block or two.
    uint8_t end[2 * BLOCK_BYTES] = {0};
    memcpy(end, (const uint8_t *)bytes + n_whole, n_left);
    end[n_left] = 0x80;
    size_t end_size = n_left + 1 + 8 <= BLOCK_BYTES ? BLOCK_BYTES : 2 * BLOCK_BYTES;
    for (int i = 0; i < 8; i++) end[end_size - 1 - i] = (uint8_t)((uint64_t)size * 8 >> 8 * i);
    for (size_t at = 0; at < end_size; at += BLOCK_BYTES) mix_block(state, end + at);

    Digest digest;
    for (int i = 0; i < 32; i++) digest.bytes[i] = (uint8_t)(state[i / 4] >> (24 - i % 4 * 8));
    return digest;
}

bool digests_are_equal(const Digest *a, const Digest *b) { return !memcmp(a, b, sizeof *a); }

// ---- The checksum ----

// Eight words are hashed side by side. Each step can be undone, so a lane shows any change to one word.
uint64_t checksum(const void *bytes, size_t size) {
    uint64_t lanes[8] = {0};
    for (size_t at = 0; at < size; at += sizeof lanes) {
        uint64_t words[COUNT(lanes)] = {0};
        if (size - at >= sizeof words) {
            memcpy(words, (const char *)bytes + at, sizeof words);
        } else {
            memcpy(words, (const char *)bytes + at, size - at);
        }
        for (size_t i = 0; i < COUNT(lanes); i++) lanes[i] = scramble(lanes[i] ^ words[i]);
    }
    return hash_bytes(0, (Slice){.data = (const char *)lanes, .length = sizeof lanes});
}
