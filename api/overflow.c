/* overflow.c: finds out, at little cost, that a text is too long for the model's context.
 *
 * Normalizing, splitting and merging all take time and memory in proportion to the text, and any of them may
 * need the whole of a word that is megabytes long. So a long text is not given to the tokenizer at once. Its
 * beginning is tried, and then twice as much, until there are too many tokens or there is no more text. The
 * cost then goes by the size of the context, and not by that of the text. */
#include "api/overflow.h"

#include "lib/unicode.h"

enum {
    BYTES_PER_TOKEN = 8,       // twice what prose has, so a prompt that fits is seldom encoded more than once
    SHORTEST_TRY = 256 << 10,  // bytes. Up to here a refusal can afford to give the exact count
    UNSURE_TOKENS = 1024,      // those next to the cut might have been others, had the text gone on
};

Encoded encode_up_to(Tokens *ids, int most, const Tokenizer *t, Slice text, bool add_special, Error *error) {
    const int first = ids->count;
    for (size_t length = SHORTEST_TRY + (size_t)most * BYTES_PER_TOKEN; length < text.length; length *= 2) {
        Slice beginning = between(text.data, last_character(text.data, text.data + length));
        if (!tokenizer_encode(ids, t, beginning, add_special, error)) return ENCODING_FAILED;

        int sure = ids->count - first - UNSURE_TOKENS;
        if (sure > most) {
            ids->count = first + sure;
            return ENCODED_PART;
        }
        ids->count = first;
    }
    return tokenizer_encode(ids, t, text, add_special, error) ? ENCODED_ALL : ENCODING_FAILED;
}

void describe_overflow(Error *error, int context, int count, Encoded encoded) {
    error_set(error,
              "This model's maximum context length is %d tokens. However, the prompt has %s%d tokens, which "
              "leaves no room for a reply",
              context, encoded == ENCODED_PART ? "over " : "", count);
}
