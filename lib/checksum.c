/* checksum.c: eight words are hashed side by side. Each step can be undone, so a lane shows any change to one
 * word. */
#include "checksum.h"

#include "tables.h"

void checksum_add(Checksum *sum, const void *bytes, size_t size) {
    Checksum own = *sum;  // a copy, which can stay in registers
    for (size_t at = 0; at < size; at += sizeof own) {
        uint64_t words[COUNT(own.lanes)] = {0};
        if (size - at >= sizeof words) {
            memcpy(words, (const char *)bytes + at, sizeof words);
        } else {
            memcpy(words, (const char *)bytes + at, size - at);
        }
        for (size_t i = 0; i < COUNT(words); i++) own.lanes[i] = scramble(own.lanes[i] ^ words[i]);
    }
    *sum = own;
}

uint64_t checksum_end(const Checksum *sum) {
    return hash_bytes(0, (Slice){.data = (const char *)sum->lanes, .length = sizeof sum->lanes});
}

uint64_t checksum(const void *bytes, size_t size) {
    Checksum sum = {0};
    checksum_add(&sum, bytes, size);
    return checksum_end(&sum);
}
