/* test_digest.c: SHA-256 against Python's hashlib, and the checksum against damage. */
#include "lib/checksum.h"
#include "lib/sha256.h"
#include "tests/test.h"

// hashlib.sha256(b"".join(hashlib.sha256(bytes(range(n))).digest() for n in range(200))).hexdigest()
TEST(sha256_is_right_at_every_length_of_the_last_block) {
    uint8_t bytes[200];
    Digest digests[200];
    for (int n = 0; n < 200; n++) bytes[n] = (uint8_t)n;
    for (int n = 0; n < 200; n++) digests[n] = sha256(bytes, n);

    Digest all = sha256(digests, sizeof digests);
    Text hex = {0};
    for (size_t i = 0; i < sizeof all.bytes; i++) text_printf(&hex, "%02x", all.bytes[i]);
    CHECK(!strcmp(hex.data, "ba7b0fcea7d10c06b855b43d2b4dce1e3e842fff6be0acefb0faf4f2dd05bb47"), "%s",
          hex.data);
    text_free(&hex);
}

TEST(the_checksum_shows_any_flipped_bit) {
    uint8_t bytes[150] = {0};
    uint64_t sound = checksum(bytes, sizeof bytes);
    for (size_t bit = 0; bit < 8 * sizeof bytes; bit++) {
        bytes[bit / 8] = (uint8_t)(1 << bit % 8);
        CHECK(checksum(bytes, sizeof bytes) != sound, "bit %zu", bit);
        bytes[bit / 8] = 0;
    }
}
