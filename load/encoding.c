/* encoding.c: tokenizer_encode, as a program may call it: on any thread, and with no account of its own. */
#include "core.h"
#include "lib/account.h"

typedef struct {
    Tokens *out;
    const Tokenizer *tokenizer;
    Slice text;
    bool add_special;
    Error *error;
    bool ok;
} Encoding;

static void encode(void *context) {
    Encoding *e = context;
    e->ok = tokenizer_append(e->out, e->tokenizer, e->text, e->add_special, e->error);
}

bool tokenizer_encode(Tokens *out, const Tokenizer *t, Slice text, bool add_special, Error *error) {
    if (current_account()) return tokenizer_append(out, t, text, add_special, error);

    const bool had_items = out->items != NULL;
    const int old_count = out->count;
    Encoding encoding = {
        .out = out, .tokenizer = t, .text = text, .add_special = add_special, .error = error};
    if (attempt_alone(encode, &encoding, error)) return encoding.ok;

    // A list that the caller brought is still the caller's. One that was begun here has been freed.
    out->count = old_count;
    if (!had_items) *out = (Tokens){0};
    return false;
}
