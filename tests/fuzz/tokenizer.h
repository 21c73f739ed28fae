/* tokenizer.h: what the tokenizer's two fuzzers share. */
#include "fuzz.h"
#include "load/tokenizer_json.h"
#include "tokenizer.c"

static void put_byte_tokens(Text *json) {  // members of a vocab, with the ids 0 to 255
    for (int i = 0; i < 256; i++) text_printf(json, "%s\"<0x%02X>\":%d", i ? "," : "", i, i);
}

static void decode(Text *out, const Tokenizer *t, Tokens ids) {
    Decoder d = decoder_start(t, true);
    for (int i = 0; i < ids.count; i++) {
        EXPECT(ids.items[i] >= 0 && ids.items[i] < tokenizer_size(t));
        decoder_push(out, &d, tokenizer_bytes(t, ids.items[i]));
    }
    decoder_flush(out, &d);
    EXPECT(utf8_valid_prefix(out->data, out->length) == out->length);
}

// Disarming a message of two parts adds nothing but breaks, and leaves no control token.
static void check_disarming(const Tokenizer *t, Slice first, Slice second) {
    Text safe = {0}, kept = {0}, given = {0};
    Tokens ids = {0};
    tokenizer_disarm(&safe, t, first);
    tokenizer_disarm(&safe, t, second);
    replace_all(&kept, text_slice(&safe), TOKEN_BREAK, "");
    replace_all(&given, first, TOKEN_BREAK, "");
    replace_all(&given, second, TOKEN_BREAK, "");
    EXPECT(same_bytes(text_slice(&kept), text_slice(&given)));
    tokenizer_encode(&ids, t, text_slice(&safe), false, &(Error){0});
    for (int i = 0; i < ids.count; i++) EXPECT(!tokenizer_is_control(t, ids.items[i]));
    free(safe.data);
    free(kept.data);
    free(given.data);
    free(ids.items);
}
