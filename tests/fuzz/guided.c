/* guided.c: gives libFuzzer the changes of mutate.c, beside its own. */
#include "fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
    // libFuzzer makes several changes in a row, and one of its own mostly spoils JSON.
    bool has_json = memmem(data, size, "\":", 2) && !memchr(data, 0, size);
    if (seed % 8 < (has_json ? 1 : 6)) return LLVMFuzzerMutate(data, size, room);

    Text input = text_copy((Slice){(const char *)data, size});
    mutate(&input, seed);
    size = MIN(input.length, room);
    memcpy(data, input.data, size);
    text_free(&input);
    return size;
}
