/* text_files.c: a checkpoint's small files: its tokenizer's settings, its templates, its stop ids and advice,
 * and the older pair of vocab.json and merges.txt. The first @ stands for the 256 tokens of single bytes. */
#include "checkpoint.h"

static void put_byte_tokens(Text *out) {
    int next_hidden = 256;
    for (int byte = 0; byte < 256; byte++) {
        bool is_visible = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
        text_printf(out, "%s\"\\u%04x\":%d", byte ? "," : "", is_visible ? byte : next_hidden, byte);
        if (!is_visible) next_hidden++;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static Text byte_tokens;
    if (!byte_tokens.length) put_byte_tokens(&byte_tokens);

    Slice input = {(const char *)data, size};
    Text files = text_copy(take_until(&input, "@"));
    if (input.length) text_put(&files, byte_tokens.data);
    text_add(&files, input.data, input.length);

    write_files(scratch_folder(), text_slice(&files));
    load_and_encode(scratch_folder());
    text_free(&files);
    return 0;
}
