/* headers.c: the header of one message in a reply, and what it says that message is.
 *
 * A header is a few words and markers, in no fixed order. Only two of its words matter: the channel, and the
 * recipient.
 *
 *   assistant<|channel|>analysis                                       a thought
 *   assistant to=self                                                  a thought
 *   assistant<|channel|>commentary to=functions.f <|constrain|>json    a call of f
 *   assistant to=functions.f<|channel|>analysis                        a call too, whatever its channel
 *   assistant<|channel|>final                                          the answer, as is all else
 *
 * It is gathered as it comes, and read when it is whole. */
#include "headers.h"

void header_clear(Header *h) {
    h->text[0] = '\0';
    h->length = 0;
    h->n_tokens = 0;
}

void header_add(Header *h, Slice bytes) {
    size_t n = MIN(bytes.length, MAX_HEADER_BYTES - h->length);
    memcpy(h->text + h->length, bytes.data, n);
    h->length += n;
    h->text[h->length] = '\0';
    h->n_tokens++;
}

// The word that follows `sign`, up to white space or a marker. It is empty if there is no such sign.
static Slice word_after(const Header *h, const char *sign) {
    const char *word = sign ? strstr(h->text, sign) : NULL;
    if (!word) return slice_of("");

    word += strlen(sign);
    word += strspn(word, " ");
    return (Slice){word, strcspn(word, " \t\r\n<")};
}

static bool word_is(Slice word, const char *column) { return column && slice_is(word, column); }

static bool has_tool_prefix(Slice recipient, const HeaderSyntax *syntax) {
    return syntax->tool_prefix && starts_with(recipient.data, syntax->tool_prefix);
}

MessageKind header_kind(const Header *h, const HeaderSyntax *syntax) {
    Slice channel = word_after(h, syntax->channel);
    Slice recipient = word_after(h, "to=");
    if (has_tool_prefix(recipient, syntax)) return CALL_MESSAGE;

    if (word_is(channel, syntax->thought_channel) || word_is(recipient, syntax->thought_recipient))
        return THOUGHT_MESSAGE;

    // Any other recipient may be a tool, since not every syntax has a prefix and a model may drop it.
    return !recipient.length || slice_is(recipient, "user") ? ANSWER_MESSAGE : CALL_MESSAGE;
}

Slice header_tool(const Header *h, const HeaderSyntax *syntax) {
    Slice recipient = word_after(h, "to=");
    size_t prefix = has_tool_prefix(recipient, syntax) ? strlen(syntax->tool_prefix) : 0;
    return (Slice){recipient.data + prefix, recipient.length - prefix};
}
