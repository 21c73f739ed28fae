/* overflow.h: finds out, at little cost, that a text is too long for the model's context. */
#ifndef PONDER_OVERFLOW_H
#define PONDER_OVERFLOW_H

#include "core.h"

typedef enum { ENCODING_FAILED, ENCODED_ALL, ENCODED_PART } Encoded;

// As tokenizer_encode, but it may stop once it has more than `most` ids.
Encoded encode_up_to(Tokens *ids, int most, const Tokenizer *t, Slice text, bool add_special, Error *error);

// Writes the refusal of a prompt that has `count` tokens, or more if it was encoded in part.
void describe_overflow(Error *error, int context, int count, Encoded encoded);

#endif
