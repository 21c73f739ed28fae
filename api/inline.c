/* inline.c: finds a thought that was left in a reply's content, as it is with separate_reasoning: false.
 *
 * Templates whose thoughts are in <think> tags look for one there themselves. The other families' do not:
 * gpt-oss's raises an error, and Gemma's joins the thought to the answer. For those it is taken out.
 *
 *   1. Between a pair of markers
 *   2. In headed messages
 *   3. Either */
#include "api/conversation.h"

typedef struct {
    Text thought, answer;
    bool is_closed;  // the reply has gone past its thought
} Parted;

// ---- 1. Between a pair of markers -------------------------------------------

const char *find_inline_thought_end(const char *reply, bool has_thought_apart, const ThoughtSyntax *syntax) {
    const char *open = strstr(reply, syntax->open);
    const char *close = strstr(reply, syntax->close);
    if (!close) return NULL;
    if (open && open < close) return open == reply + strspn(reply, " \t\r\n") ? close : NULL;

    if (has_thought_apart) return NULL;

    // The opening tag may have been the prompt's. Then the closing one has the template's white space around
    // it, while an answer that speaks of the tag sets it off as a word.
    size_t before = strlen(syntax->before_close);
    bool is_framed = (size_t)(close - reply) >= before && starts_with(close - before, syntax->before_close) &&
                     starts_with(close + strlen(syntax->close), syntax->after_close);
    bool is_quoted = close > reply && strchr(" `'\"([*_", close[-1]);
    return (is_framed || syntax->is_reserved) && !is_quoted ? close : NULL;
}

static const char *skip_prefix(const char *text, const char *prefix) {
    return starts_with(text, prefix) ? text + strlen(prefix) : text;
}

static bool part_at_markers(Parted *out, const char *reply, const ThoughtSyntax *syntax) {
    const char *close = find_inline_thought_end(reply, false, syntax);
    const char *start = reply + strspn(reply, " \t\r\n");
    if (starts_with(start, syntax->open)) {
        start = skip_prefix(start + strlen(syntax->open), syntax->after_open);
    } else if (!close) {
        return false;
    }

    // A reply that was cut may be all thought.
    const char *end = close ? close : start + strlen(start);
    if (end > start) text_add(&out->thought, start, end - start);
    if (close) text_put(&out->answer, close + strlen(syntax->close));
    out->is_closed = close != NULL;
    return true;
}

// ---- 2. In headed messages --------------------------------------------------

// The text of the message whose header begins here; or NULL if none does.
static const char *skip_header(const char *at, const HeaderSyntax *syntax) {
    bool has_channel = syntax->channel && starts_with(at, syntax->channel);
    if (!has_channel && !starts_with(at, " to=")) return NULL;
    const char *body = strstr(at, syntax->body);
    return body && !memchr(at, '\n', body - at) ? body + strlen(syntax->body) : NULL;
}

static bool part_at_headers(Parted *out, const char *reply, const Syntax *syntax) {
    const HeaderSyntax *headers = &syntax->headers;
    const char *at = reply;
    for (const char *text = skip_header(at, headers); text; text = skip_header(at, headers)) {
        // A message runs to its end marker, or to the end of the reply.
        const char *end = strstr(text, headers->end);
        bool is_thought = starts_with(at, syntax->thought.open);
        out->is_closed = !is_thought || end;
        if (!end) end = text + strlen(text);
        text_add(is_thought ? &out->thought : &out->answer, text, end - text);

        at = skip_prefix(end, headers->end);
        if (starts_with(at, headers->start)) at = skip_prefix(at + strlen(headers->start), headers->role);
    }
    text_put(&out->answer, at);
    return at != reply;
}

// ---- 3. Either --------------------------------------------------------------

void take_inline_thought(cJSON *reply, const Syntax *syntax) {
    if (*json_string(reply, "reasoning_content", "")) return;
    const char *content = json_string(reply, "content", "");
    Parted parted = {0};
    bool is_found = syntax_has_headers(syntax) ? part_at_headers(&parted, content, syntax)
                                               : part_at_markers(&parted, content, &syntax->thought);
    if (is_found) {
        json_set(reply, "reasoning_content", cJSON_CreateString(text_slice(&parted.thought).data));
        json_set(reply, "content", cJSON_CreateString(text_slice(&parted.answer).data));
        json_set(reply, THOUGHT_IS_CLOSED, cJSON_CreateBool(parted.is_closed));
    }
    text_free(&parted.thought);
    text_free(&parted.answer);
}
