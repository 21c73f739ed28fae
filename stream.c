/* stream.c: tokens to a reply. Which part is thinking, where it stops, and which tools it calls.
 *
 *   token -> reasoning counter -> call reader -+- thought ----------------+-> characters -> events
 *                                              +- calls ------------------+
 *                                              +- content -> stop matcher +
 *
 * Nothing here looks back. Each stage keeps a small state and sees each token or byte once, so the millionth
 * token costs what the first did. A reply is the same whether streamed or not: a whole reply is only its
 * events, joined. The comments cite the rules of docs/replies.md by their numbers, such as R1 or S1.
 *
 *   1. The reasoning counter   token ids -> thinking or answer, by a pair of markers or by headers
 *   2. The thinking budget     ends a thought that runs too long
 *   3. The stop matcher        bytes -> those that are safe to send
 *   4. The output              those bytes -> events of whole characters
 *   5. Tool calls              what lib/calls.c finds -> events; and calls inside a thought
 *   6. The stream              one token through all of it
 *
 * A first reading can skip 2, 5 and the headers. The examples are in Qwen's tags. A tag that is one token is
 * a marker, and a family's way of writing thoughts and calls is its syntax: see lib/syntax.h. */
#include <ctype.h>
#include <stdlib.h>

#include "core.h"
#include "lib/headers.h"

// ---- 1. The reasoning counter -----------------------------------------------
// Thinking is marked by token ids, never by text. So a tag spelt out of ordinary tokens means nothing, and
// a token that holds only half a character counts like any other.
//
//   token    \n         <think>    Hm         </think>    Four
//   part     leading    frame      thought    frame       answer
//   phase    UNDECIDED  THINKING   THINKING   ANSWERING   ANSWERING
//   count    0          1          2          3           3

typedef enum { TAG_NONE, TAG_OPEN, TAG_CLOSE, TAG_BLANK } Tag;  // a blank is all white space

typedef enum {
    PART_ANSWER,
    PART_THOUGHT,
    PART_FRAME,    // the two tags themselves
    PART_LEADING,  // white space at the very start, which a thought may yet follow
    PART_HEADER,   // of a message; or the end of one that is no thought
} Part;

typedef struct {
    Phase phase;
    int count;     // of reasoning tokens. Both tags are among them (R3)
    bool reopens;  // the tags are reserved tokens, which no answer quotes (R9)
} Counter;

static Part count_token(Counter *c, Tag tag) {
    // As a rule, only the first word may open a thought (R2).
    if (c->phase == UNDECIDED && tag == TAG_BLANK) return PART_LEADING;
    bool may_open = c->phase == UNDECIDED || (c->phase == ANSWERING && c->reopens);
    if (may_open && tag == TAG_OPEN) {
        c->phase = THINKING;
        c->count++;
        return PART_FRAME;
    }

    // It runs through its closing tag.
    if (c->phase == THINKING) {
        c->count++;
        if (tag != TAG_CLOSE) return PART_THOUGHT;
        c->phase = ANSWERING;
        return PART_FRAME;
    }

    // All else is the answer, where a tag means nothing (R6).
    c->phase = ANSWERING;
    return PART_ANSWER;
}

// Some models write a row of messages instead, each with a header that says what it is (H1). That is known
// only when the header ends, so a thought's header is counted then, all at once (H2).
//
//   token    <|channel|>  analysis   <|message|>  Hm        <|end|>    <|start|>  ...  <|message|>  Four
//   part     header       header     header       thought   frame      header          header       answer
//   phase    UNDECIDED    UNDECIDED  THINKING     THINKING  UNDECIDED  UNDECIDED       ANSWERING    ANSWERING
//   count    0            0          3            4         5          5               5            5

static Part count_headed_token(Counter *c, Header *header, const Markers *m, int id) {
    Marker marker = marker_of(m, id);

    // A message runs through its end.
    if (marker == END_MARKER || marker == LAST_MARKER || marker == OTHER_LAST_MARKER) {
        bool ends_thought = c->phase == THINKING;
        if (ends_thought) c->count++;
        c->phase = UNDECIDED;
        header_clear(header);
        return ends_thought ? PART_FRAME : PART_HEADER;
    }

    // A model may leave that out, and go straight on to the next header (H3).
    if (marker == START_MARKER || (marker == CHANNEL_MARKER && c->phase != UNDECIDED)) {
        c->phase = UNDECIDED;
        header_clear(header);
    }

    if (c->phase == ANSWERING) return PART_ANSWER;
    if (c->phase == THINKING) {
        c->count++;
        return PART_THOUGHT;
    }

    header_add(header, tokenizer_bytes(m->tokenizer, id));
    if (marker == BODY_MARKER) {
        c->phase = header_kind(header, &m->syntax->headers) == THOUGHT_MESSAGE ? THINKING : ANSWERING;
        if (c->phase == THINKING) c->count += header->n_tokens;
    }
    return PART_HEADER;
}

// ---- 2. The thinking budget -------------------------------------------------
// A thought that has used up its budget is ended for the model: the next few tokens are forced, not drawn.
// A bare </think> is not enough. The model has only ever seen that tag with the template's white space
// around it, and without that it seldom goes on to an answer. So the whole ending is forced:
//
//   ... the capital of Aus   \n  </think>  \n\n   Canberra ...
//                drawn <-- | ---- forced ---- | --> drawn

enum { GRACE_TOKENS = 1 };  // how far a thought may overrun its budget, to finish a character

typedef struct {
    bool is_limited;
    int tokens_left;  // of the budget
    int deadline;     // the length of the reply at which the ending must begin, to leave room for an answer

    // How the thought so far ends.
    const char *label;  // what it still lacks of its first words, such as Gemma's "thought\n"
    char last_byte;
    bool has_bytes, has_words;
    int missing_bytes;  // of its last character

    Tokens ending;       // empty until it begins
    int n_forced;        // how much of it has been written
    bool has_ended_one;  // an earlier thought of this reply
} Budget;

// In UTF-8 a character's first byte gives its length, and each of the others looks like 10xxxxxx.
static bool continues_character(char byte) { return (byte & 0xc0) == 0x80; }

static int bytes_to_follow(uint8_t first) {
    if (first >= 0xf0) return 3;
    if (first >= 0xe0) return 2;
    return first >= 0xc0 ? 1 : 0;
}

// How many bytes the last character lacks once `bytes` are added.
static int missing_after(int missing, Slice bytes) {
    for (size_t i = 0; i < bytes.length; i++) {
        if (!continues_character(bytes.data[i])) {
            missing = bytes_to_follow(bytes.data[i]);
        } else if (missing) {
            missing--;
        }
    }
    return missing;
}

static bool is_space(char byte) { return isspace((uint8_t)byte); }

static bool is_blank(Slice bytes) {
    for (size_t i = 0; i < bytes.length; i++)
        if (!is_space(bytes.data[i])) return false;
    return bytes.length > 0;
}

// Charges one token of the thought to the budget.
static void spend_token(Budget *b, Slice bytes) {
    b->tokens_left--;
    if (!bytes.length) return;

    b->last_byte = bytes.data[bytes.length - 1];
    b->has_bytes = true;
    if (!is_blank(bytes)) b->has_words = true;
    b->missing_bytes = missing_after(b->missing_bytes, bytes);
}

static void add_id(Tokens *ids, int id) { PUSH(ids, id); }

// With headers, the ending goes on to begin the answer. But a model that has tools must be free to call one,
// so it writes that header itself, unless it has used the freedom to think again.
static void put_after_close(Text *text, const Budget *b, const Rules *rules) {
    const HeaderSyntax *headers = &rules->syntax->headers;
    if (syntax_has_headers(rules->syntax) && rules->tools && !b->has_ended_one) {
        text_printf(text, "%s%s", headers->start, headers->role);
    } else {
        text_put(text, rules->syntax->thought.after_close);
    }
}

// Gives the tokens that end the thought from where it stands.
static Tokens spell_ending(const Budget *b, const Markers *m, const Rules *rules) {
    const ThoughtSyntax *thought = &rules->syntax->thought;
    Slice message = rules->budget_message;

    // Text is encoded differently at the start of a prompt, so a tag goes first and is dropped.
    Text text = {0};
    text_put(&text, thought->close);
    text_put(&text, b->has_bytes ? b->label : thought->after_open);

    // The message gets a line of its own, unless it begins with white space.
    bool line_ended = *b->label || (b->has_words && b->last_byte == '\n');
    if (message.length) {
        if (b->has_words && !line_ended && !is_space(message.data[0])) text_put(&text, "\n");
        text_add(&text, message.data, message.length);
        line_ended = message.data[message.length - 1] == '\n';
    }

    if (!line_ended) text_put(&text, thought->before_close);
    text_put(&text, thought->close);
    put_after_close(&text, b, rules);

    // A message that cannot be encoded leaves only the tag.
    Tokens ids = {0};
    if (tokenizer_encode(&ids, m->tokenizer, text_slice(&text), false, &(Error){0})) {
        ids.count--;
        memmove(ids.items, ids.items + 1, ids.count * sizeof *ids.items);
    } else {
        add_id(&ids, m->think_close);
    }
    text_free(&text);
    return ids;
}

static Budget budget_start(const Markers *m, const Rules *rules) {
    Budget b = {.tokens_left = INT32_MAX, .deadline = INT32_MAX, .label = ""};
    if (rules->thinking_budget >= 0) {
        b.is_limited = true;
        b.tokens_left = rules->thinking_budget;
    }

    // The ending takes tokens too, and they must not come out of the answer's share.
    if (rules->answer_reserve > 0 && m->think_open >= 0) {
        Tokens ending = spell_ending(&(Budget){.label = "", .has_bytes = true, .has_words = true}, m, rules);
        b.is_limited = true;
        b.deadline = MAX(rules->max_tokens - rules->answer_reserve, 0) - ending.count - GRACE_TOKENS;
        free(ending.items);
    }
    return b;
}

// All the thoughts of a reply share the budget, but each has an ending of its own.
static void begin_thought(Budget *b, const ThoughtSyntax *syntax) {
    free(b->ending.items);
    *b = (Budget){.is_limited = b->is_limited,
                  .tokens_left = b->tokens_left,
                  .deadline = b->deadline,
                  .label = or_empty(syntax->label),
                  .has_ended_one = b->has_ended_one || b->ending.count};
}

// ---- 3. The stop matcher ----------------------------------------------------
// A stop string ends the reply and is not sent. It may begin in one token and end in another, so text that
// might be the start of one is held back. This is Knuth, Morris and Pratt's method: for each stop, remember
// how much of it the text now ends with. With the stop "aab" and the text "xaaab":
//
//   byte   matched   held   released
//   x      0                x
//   a      1         a
//   a      2         aa
//   a      2         aa     a          "aaa" fails. Fall back to the "a" that ends "aa", and go on from there
//   b      3                           the stop is complete, and the reply is "xa"
//
// No byte is read twice. What is held needs no buffer either, since it is the start of a stop.

typedef struct {
    Text text;
    size_t matched;
    size_t *fallback;  // [n]: what still matches when a match of n bytes cannot go on. For "aab": 0 0 1 0
} Stop;

typedef struct {
    Stop stops[MAX_STOPS];
    int n_stops;
    Slice held;  // the longest of the partial matches (S3)
} StopMatcher;

typedef struct {
    Slice earlier, now;  // safe to send: some of what was held, then some of the new bytes
    const Stop *stop;    // that matched; or NULL
} Released;

// How much of the stop matches after one more byte.
static size_t extend_match(const Stop *stop, size_t matched, char byte) {
    while (matched && stop->text.data[matched] != byte) matched = stop->fallback[matched];
    return stop->text.data[matched] == byte ? matched + 1 : 0;
}

static void add_stop(StopMatcher *m, Slice text) {
    if (!text.length) return;  // an empty stop is ignored (S9)
    Stop *stop = &m->stops[m->n_stops++];
    *stop = (Stop){.fallback = allocate(text.length + 1, sizeof *stop->fallback)};
    text_add(&stop->text, text.data, text.length);

    // The table comes from matching the stop against itself, less its first byte.
    for (size_t n = 1; n < text.length; n++)
        stop->fallback[n + 1] = extend_match(stop, stop->fallback[n], text.data[n]);
}

// Shows one byte to every stop. Returns the longest that it completes (S2), or NULL.
static const Stop *match_byte(StopMatcher *m, char byte) {
    const Stop *found = NULL;
    for (int i = 0; i < m->n_stops; i++) {
        Stop *stop = &m->stops[i];
        stop->matched = extend_match(stop, stop->matched, byte);
        if (stop->matched < stop->text.length) continue;

        if (!found || stop->text.length > found->text.length) found = stop;
        stop->matched = stop->fallback[stop->matched];
    }
    return found;
}

// The text has ended. Forgets the partial matches, and gives what was held for them.
static Slice release_held(StopMatcher *m) {
    for (int i = 0; i < m->n_stops; i++) m->stops[i].matched = 0;
    Slice held = m->held;
    m->held.length = 0;
    return held;
}

static Slice longest_match(const StopMatcher *m) {
    Slice longest = {0};
    for (int i = 0; i < m->n_stops; i++)
        if (m->stops[i].matched > longest.length)
            longest = (Slice){m->stops[i].text.data, m->stops[i].matched};
    return longest;
}

// Takes the next bytes of the text. A stop counts only if `armed`: once min_tokens have passed (S6).
static Released match_stops(StopMatcher *m, Slice bytes, bool armed, bool include_stop) {
    // Read up to the first byte that completes a stop.
    const Stop *found = NULL;
    size_t n_read = 0;
    while (n_read < bytes.length && !found) {
        const Stop *completed = match_byte(m, bytes.data[n_read++]);
        if (armed) found = completed;
    }

    // The unsent text is what was held, and then what was read. Keep back a stop, or what may become one.
    Slice was_held = m->held;
    size_t safe = was_held.length + n_read;
    if (found) {
        release_held(m);
        if (!include_stop) safe -= found->text.length;
    } else {
        m->held = longest_match(m);
        safe -= m->held.length;
    }

    Slice earlier = {was_held.data, MIN(was_held.length, safe)};
    return (Released){.earlier = earlier, .now = {bytes.data, safe - earlier.length}, .stop = found};
}

static void free_stops(StopMatcher *m) {
    for (int i = 0; i < m->n_stops; i++) {
        text_free(&m->stops[i].text);
        free(m->stops[i].fallback);
    }
}

// ---- 4. The output ----------------------------------------------------------
// All text leaves through here. A token may end inside a character, and a client must never get half of one,
// so the tokenizer's decoder holds such bytes until the rest arrives.

typedef struct {
    Events *events;  // the queue, during a push
    int choice;
    Decoder decoder;
    EventKind kind;      // of the text that is being decoded
    bool skip_newlines;  // a tag came last, and the newlines after one are only its frame (R7)

    StopMatcher matcher;
    bool armed, include_stop;
    const Stop *stopped_by;
    bool needs_care[256];  // for is_ordinary: the bytes that begin a stop, or are not ASCII
} Output;

// The decoder writes straight into the queue's text. This gives what it wrote since `start` to an event: the
// last one, if that is of the same kind.
static void claim_text(Output *out, size_t start) {
    Events *events = out->events;
    if (events->text.length == start) return;

    Event *last = events->list.count ? &events->list.items[events->list.count - 1] : NULL;
    if (!last || last->kind != out->kind) last = events_add(events, out->kind, out->choice, (Slice){0});
    last->text.length += events->text.length - start;
}

// A character that is still unfinished becomes U+FFFD.
static void end_text(Output *out) {
    size_t start = out->events->text.length;
    decoder_flush(&out->events->text, &out->decoder);
    claim_text(out, start);
}

static void say(Output *out, EventKind kind, Slice bytes) {
    if (!bytes.length) return;
    if (kind != out->kind) end_text(out);
    out->kind = kind;

    size_t start = out->events->text.length;
    decoder_push(&out->events->text, &out->decoder, bytes);
    claim_text(out, start);
}

// Only content meets the stop strings (S4): a stop inside the thinking would leave no answer.
static void say_content(Output *out, Slice bytes) {
    if (out->stopped_by) return;
    Released released = match_stops(&out->matcher, bytes, out->armed, out->include_stop);
    say(out, EVENT_CONTENT, released.earlier);
    say(out, EVENT_CONTENT, released.now);
    out->stopped_by = released.stop;
}

// What was held was no stop after all (S3).
static void end_content(Output *out) {
    say(out, EVENT_CONTENT, release_held(&out->matcher));
    end_text(out);
}

// A shortcut, which halves the cost of a token. Most are ASCII that begins no stop and follows nothing held,
// and the matcher and the decoder would pass them as they are.
static bool is_ordinary(const Output *out, Slice bytes) {
    for (size_t i = 0; i < bytes.length; i++)
        if (out->needs_care[(uint8_t)bytes.data[i]]) return false;
    return bytes.length && !out->matcher.held.length && !out->decoder.n_held && !out->stopped_by;
}

// ---- 5. Tool calls ----------------------------------------------------------
// With tools on offer, all text goes through the call reader of lib/calls.c. That gives back pieces: a tool's
// name, its arguments as JSON, and whatever text is no call.
//
// A thought may quote the marker, or draft a whole call. Yet some models call with the thought still open,
// and stop. So a call inside a thought is held, with all that follows it, until it is known which (R5):
//
//   <think> Hm <tool_call> ... </tool_call> Yes </think>     the thought closes: all of it was thinking
//   <think> Hm <tool_call> ... </tool_call> EOS              the reply ends: the thought ended at the call

typedef struct {
    const Rules *rules;
    const Markers *markers;
    Output *out;
    bool are_wanted;
    CallReader *reader;  // each thought, answer or message has one of its own
    bool in_thought;
    int n_held;         // tokens of the thought, which are not yet counted as such
    CallTally tally;    // of the calls that were sent
    CallTally earlier;  // and of those among them that earlier readers found
} Calls;

static void say_thought(Calls *c, Slice bytes) {
    if (c->rules->separate_reasoning) {
        say(c->out, EVENT_REASONING, bytes);
    } else {
        say_content(c->out, bytes);
    }
}

static void say_pieces(Calls *c) {
    Output *out = c->out;
    for (Piece piece; !out->stopped_by && calls_take(&piece, c->reader);) {
        if (piece.kind == PIECE_TEXT) {
            say_content(out, piece.text);
        } else if (piece.kind == PIECE_NAME) {
            end_content(out);
            say(out, EVENT_CALL, piece.text);
        } else {
            say(out, EVENT_ARGUMENTS, piece.text);
        }
    }

    c->tally = calls_tally(c->reader);
    c->tally.n_whole += c->earlier.n_whole;
    c->tally.n_unfinished += c->earlier.n_unfinished;
}

// `tool` is NULL, or the name in the header of a message that is a call.
static void open_reader(Calls *c, bool in_thought, const Slice *tool) {
    c->in_thought = in_thought;
    c->earlier = c->tally;
    c->reader = calls_open(&(CallRules){.tools = c->rules->tools,
                                        .own = c->rules->syntax,
                                        .ids = c->markers->ids,
                                        .tool = tool,
                                        .in_thought = in_thought,
                                        .bare = c->rules->bare_calls && !in_thought,
                                        .exact = c->rules->exact_calls,
                                        .single = c->rules->single_call});
}

static void read_calls(Calls *c, int id, Slice bytes, bool in_thought) {
    if (!c->reader) open_reader(c, in_thought, NULL);
    calls_read(c->reader, bytes, marker_of(c->markers, id));

    if (!in_thought) {
        say_pieces(c);
        return;
    }

    // Send the thought as far as it is surely one, and count the tokens that are left.
    say_thought(c, calls_take_text(c->reader));
    size_t held = calls_held(c->reader).length;
    if (held <= bytes.length) c->n_held = 0;
    if (held) c->n_held++;
}

// The text that the reader was given has ended: by a marker, by the model's EOS, or because it `was_cut`. A
// thought that was cut short might yet have been closed, so only EOS makes its calls count.
static void close_reader(Calls *c, bool was_cut, bool at_eos) {
    if (!c->reader) return;
    calls_end(c->reader, was_cut);

    if (!c->in_thought) {
        say_pieces(c);
    } else if (at_eos && calls_tally(c->reader).n_whole) {
        say_pieces(c);
        c->n_held++;  // the EOS
    } else {
        say_thought(c, calls_held(c->reader));
        c->n_held = 0;
    }
    calls_close(c->reader);
    c->reader = NULL;
}

static bool has_its_only_call(const Calls *c) { return c->tally.n_whole && c->rules->single_call; }

// ---- 6. The stream ----------------------------------------------------------

enum { MAX_LEADING = 8 };  // tokens of white space that may come before a thought

struct Stream {
    const Markers *markers;
    Rules rules;
    Tokens enders;  // the ids that end the reply
    int n_tokens;

    int leading[MAX_LEADING], n_leading;  // held back until it is known whether a thought follows
    bool strip_space;                     // SentencePiece puts a space before a whole text

    Counter counter;
    Header header;  // the latest, if the syntax has such
    Budget budget;
    Calls calls;
    Output out;
};

static bool is_among(int id, const int *ids, int n) {
    for (int i = 0; i < n; i++)
        if (ids[i] == id) return true;
    return false;
}

static size_t leading_newlines(Slice bytes) {
    size_t n = 0;
    while (n < bytes.length && bytes.data[n] == '\n') n++;
    return n;
}

// The place of the last thinking tag in the prompt's last turn, or -1. That turn follows the last control
// token that is no marker.
static int find_last_tag(const Markers *m, const Tokens *prompt) {
    for (int i = prompt->count - 1; i >= 0; i--) {
        int id = prompt->items[i];
        if (id == m->think_open || id == m->think_close) return i;
        if (tokenizer_is_control(m->tokenizer, id) && !is_marker(m, id)) break;
    }
    return -1;
}

// A template may open the thought for the model, or close it. The reply goes on from there (R1).
static void read_prompt(Stream *s, const Tokens *prompt) {
    int tag = find_last_tag(s->markers, prompt);
    if (tag < 0) return;
    s->out.skip_newlines = s->rules.separate_reasoning;
    if (prompt->items[tag] == s->markers->think_open) {
        s->counter.phase = THINKING;
        begin_thought(&s->budget, &s->rules.syntax->thought);
    } else {
        s->counter.phase = ANSWERING;
    }

    // What follows the tag is treated as if the reply had begun with it.
    for (int i = tag + 1; i < prompt->count; i++) {
        Slice bytes = tokenizer_bytes(s->markers->tokenizer, prompt->items[i]);
        if (s->counter.phase == THINKING) spend_token(&s->budget, bytes);
        if (bytes.length) s->budget.label = "";
        if (leading_newlines(bytes) < bytes.length) s->out.skip_newlines = false;
    }
}

// The reply goes on with the prompt's last message. After a prompt that has none, it is plain text (H4).
static void read_headed_prompt(Stream *s, const Tokens *prompt) {
    int start = prompt->count - 1;
    while (start >= 0 && prompt->items[start] != s->markers->ids[START_MARKER]) start--;

    // Only a thought that is still open is charged to the budget.
    Budget unspent = s->budget;
    s->counter.phase = ANSWERING;
    for (int i = start; start >= 0 && i < prompt->count; i++) {
        int id = prompt->items[i];
        if (count_headed_token(&s->counter, &s->header, s->markers, id) == PART_THOUGHT) {
            spend_token(&s->budget, tokenizer_bytes(s->markers->tokenizer, id));
        } else {
            s->budget = unspent;
        }
    }

    // The prompt's tokens never count.
    s->counter.count = 0;
    s->header.n_tokens = 0;
}

// A special token adds no text, so a stop string that spells one acts as its id (S8). Gives that id, or -1.
static int stop_as_id(const Stream *s, Slice stop) {
    int id = tokenizer_find(s->markers->tokenizer, stop);
    return id >= 0 && tokenizer_is_special(s->markers->tokenizer, id) ? id : -1;
}

Stream *stream_open(const Markers *markers, const Rules *rules, const Tokens *prompt, int choice) {
    Stream *s = allocate(1, sizeof *s);
    s->markers = markers;
    s->rules = *rules;
    if (!rules->syntax) s->rules.syntax = markers->syntax;
    s->out = (Output){.choice = choice, .include_stop = rules->include_stop};
    s->calls = (Calls){.rules = &s->rules, .markers = markers, .out = &s->out};

    // How the reply begins.
    s->budget = budget_start(markers, &s->rules);
    if (s->budget.deadline < 0) s->rules.budget_message.length = 0;  // it would take the answer's room
    if (syntax_has_headers(markers->syntax)) {
        read_headed_prompt(s, prompt);
    } else {
        s->counter.reopens = markers->syntax->thought.is_reserved;
        s->calls.are_wanted = rules->tools != NULL;
        read_prompt(s, prompt);
    }
    s->strip_space = decoder_start(markers->tokenizer, rules->fresh_text).strip_space;

    // What ends it.
    for (int i = 0; i < markers->n_eos && !rules->ignore_eos; i++) add_id(&s->enders, markers->eos[i]);
    if (rules->end_of_turn && !rules->ignore_eos) add_id(&s->enders, *rules->end_of_turn);
    for (int i = 0; i < rules->n_stop_ids; i++) add_id(&s->enders, rules->stop_ids[i]);
    for (int i = 0; i < rules->n_stops; i++) {
        add_stop(&s->out.matcher, rules->stops[i]);
        int id = stop_as_id(s, rules->stops[i]);
        if (id >= 0) add_id(&s->enders, id);
    }

    // Which bytes cannot take the shortcut.
    memset(s->out.needs_care + 128, true, 128);
    for (int i = 0; i < s->out.matcher.n_stops; i++)
        s->out.needs_care[(uint8_t)s->out.matcher.stops[i].text.data[0]] = true;
    return s;
}

// A special token adds no text unless that is asked for, and nor does a reserved marker (R9).
static bool is_hidden(const Stream *s, int id, bool is_for_reader) {
    const Markers *m = s->markers;
    bool is_thought_tag = id == m->think_open || id == m->think_close;
    bool is_reserved = m->syntax->thought.is_reserved;
    if (!is_thought_tag) is_reserved = m->syntax->calls.is_reserved && marker_of(m, id) != NO_MARKER;

    // The call reader needs the text of its markers, and hides them itself.
    if (s->rules.keep_special || (is_reserved && is_for_reader && !is_thought_tag)) return false;
    if (is_reserved && s->rules.separate_reasoning) return true;
    return tokenizer_is_special(m->tokenizer, id) && !(s->rules.keep_markers && is_marker(m, id));
}

// The bytes that a token adds to the reply.
static inline Slice visible_bytes(Stream *s, int id, bool is_for_reader) {
    if (is_hidden(s, id, is_for_reader)) return slice_of("");
    Slice bytes = tokenizer_bytes(s->markers->tokenizer, id);
    if (!bytes.length) return bytes;

    // Drop the newlines after a tag, or else the space before the first word.
    size_t skip = s->out.skip_newlines ? leading_newlines(bytes) : 0;
    if (skip < bytes.length) s->out.skip_newlines = false;
    if (s->strip_space && bytes.data[0] == ' ') skip = 1;
    s->strip_space = false;
    return (Slice){bytes.data + skip, bytes.length - skip};
}

// A thought's label is not sent (R10). Gives what is left of a token's bytes.
static Slice read_label(Stream *s, Slice bytes) {
    Budget *b = &s->budget;
    size_t most = MIN(bytes.length, strlen(b->label));
    size_t n = 0;
    while (n < most && bytes.data[n] == b->label[n]) n++;
    b->label += n;
    Slice rest = {bytes.data + n, bytes.length - n};

    // If the thought goes on otherwise, then what looked like a label was its first words.
    if (rest.length && *b->label) {
        const char *label = s->rules.syntax->thought.label;
        if (s->rules.separate_reasoning) say(&s->out, EVENT_REASONING, (Slice){label, b->label - label});
        b->label = "";
    }
    return s->rules.separate_reasoning ? rest : bytes;
}

// A header has ended. Only a message that is addressed to a tool is read for calls (H1).
static void begin_message(Stream *s) {
    const HeaderSyntax *syntax = &s->markers->syntax->headers;
    bool is_left_whole = !s->rules.separate_reasoning && !s->rules.tools;
    s->calls.are_wanted = header_kind(&s->header, syntax) == CALL_MESSAGE && !is_left_whole;

    Slice tool = header_tool(&s->header, syntax);
    if (s->calls.are_wanted) open_reader(&s->calls, false, &tool);
}

// Sends a token's text where it belongs: to the reasoning, to a call, or to the content.
static void send_token(Stream *s, int id, Part part) {
    // A frame or a header ends the text before it.
    bool is_between = part == PART_FRAME || part == PART_HEADER;
    if (is_between) close_reader(&s->calls, false, false);
    if (part == PART_HEADER && s->counter.phase != UNDECIDED) begin_message(s);
    if (is_between && s->rules.separate_reasoning) {
        end_content(&s->out);
        s->out.skip_newlines = !syntax_has_headers(s->markers->syntax);
        return;
    }

    // With tools on offer, the call reader takes the text.
    bool is_for_reader = s->calls.are_wanted && (part == PART_ANSWER || part == PART_THOUGHT);
    Slice bytes = visible_bytes(s, id, is_for_reader);
    if (part == PART_THOUGHT && *s->budget.label) bytes = read_label(s, bytes);
    if (is_for_reader) {
        read_calls(&s->calls, id, bytes, part == PART_THOUGHT);
        return;
    }

    // Otherwise a thought goes straight out, and content by way of the stop matcher.
    EventKind kind = part == PART_THOUGHT && s->rules.separate_reasoning ? EVENT_REASONING : EVENT_CONTENT;
    if (is_ordinary(&s->out, bytes)) {
        events_add(s->out.events, kind, s->out.choice, bytes);
    } else if (kind == EVENT_REASONING) {
        say(&s->out, kind, bytes);
    } else {
        say_content(&s->out, bytes);
    }
}

// No thought followed the leading white space, so it is the start of the answer after all.
static void release_leading(Stream *s) {
    for (int i = 0; i < s->n_leading; i++) {
        s->out.armed = i >= s->rules.min_tokens;
        send_token(s, s->leading[i], PART_ANSWER);
    }
    s->n_leading = 0;
}

static Tag tag_of(const Stream *s, int id, bool is_ender) {
    const Markers *m = s->markers;
    if (id == m->think_open) return TAG_OPEN;
    if (id == m->think_close) return TAG_CLOSE;

    bool may_lead = s->n_tokens <= MAX_LEADING && m->think_open >= 0 && !is_ender;
    return may_lead && is_blank(tokenizer_bytes(m->tokenizer, id)) ? TAG_BLANK : TAG_NONE;
}

// Counts a token by whichever of section 1's two counters suits the syntax.
static Part find_part(Stream *s, int id, bool is_ender) {
    bool was_thinking = s->counter.phase == THINKING;
    Part part = syntax_has_headers(s->markers->syntax)
                    ? count_headed_token(&s->counter, &s->header, s->markers, id)
                    : count_token(&s->counter, tag_of(s, id, is_ender));
    if (s->counter.phase == THINKING && !was_thinking) begin_thought(&s->budget, &s->rules.syntax->thought);
    return part;
}

static Event *add_counted_event(Stream *s, EventKind kind, Slice text, int id) {
    Event *event = events_add(s->out.events, kind, s->out.choice, text);
    event->token = id;
    event->usage.completion = s->n_tokens;
    event->usage.reasoning = s->counter.count - s->calls.n_held;
    return event;
}

static bool is_eos(const Stream *s, int id) {
    bool ends_turn = s->rules.end_of_turn && id == *s->rules.end_of_turn;
    return !s->rules.ignore_eos && (ends_turn || is_among(id, s->markers->eos, s->markers->n_eos));
}

// Says why the reply ended. `ender` is the id that ended it, or -1.
static void add_finish(Stream *s, int ender) {
    const Stop *stopped_by = s->out.stopped_by;
    const CallTally *calls = &s->calls.tally;

    // The model may have ended by itself, or a stop may have ended it. The length comes last (S7).
    Finish finish = FINISH_LENGTH;
    if (is_eos(s, ender) || (ender < 0 && has_its_only_call(&s->calls))) {
        finish = calls->n_whole && !calls->n_unfinished ? FINISH_TOOL_CALLS : FINISH_STOP;
    } else if (ender >= 0 || stopped_by) {
        finish = FINISH_STOP;
    }

    // Name the stop string, also if it acted as an id.
    Slice stop = stopped_by ? text_slice(&stopped_by->text) : (Slice){0};
    for (int i = 0; i < s->rules.n_stops && ender >= 0 && !is_eos(s, ender); i++)
        if (stop_as_id(s, s->rules.stops[i]) == ender) stop = s->rules.stops[i];

    add_counted_event(s, EVENT_FINISH, stop, ender)->finish = finish;
}

Pushed stream_push(Events *events, Stream *s, int id) {
    Output *out = &s->out;
    out->events = events;
    s->n_tokens++;
    bool is_ender = is_among(id, s->enders.items, s->enders.count);
    bool is_at_limit = s->n_tokens >= s->rules.max_tokens;
    bool may_stop = s->n_tokens > s->rules.min_tokens;

    // Count the token, and charge it to the budget.
    int count_before = s->counter.count;
    Part part = find_part(s, id, is_ender);
    if (part == PART_THOUGHT && s->budget.is_limited)
        spend_token(&s->budget, tokenizer_bytes(s->markers->tokenizer, id));
    if (s->budget.ending.count) s->budget.n_forced++;

    // White space before a thought is dropped (R2), so it waits for the first word.
    bool must_wait = part == PART_LEADING && s->rules.separate_reasoning;
    if (must_wait) s->leading[s->n_leading++] = id;
    if (part == PART_FRAME) s->n_leading = 0;
    if (part == PART_ANSWER || is_at_limit) release_leading(s);

    // An ender is no part of a call.
    if (is_ender) {
        out->armed = may_stop;
        close_reader(&s->calls, false, is_eos(s, id));
        s->calls.are_wanted = false;
    }

    // Send its text. An ender's is sent only on request, and then no stop string cuts it (S7).
    bool is_sent = !must_wait && (!is_ender || s->rules.include_stop);
    out->armed = may_stop && !is_ender;
    if (is_sent) send_token(s, id, part);

    // If the reply ends here, send all that is still held.
    bool is_last = is_ender || is_at_limit || out->stopped_by || has_its_only_call(&s->calls);
    if (is_last) {
        close_reader(&s->calls, true, false);
        end_content(out);
    }

    // Report the token after its text, and the finish after the token.
    int place = events->list.count;
    add_counted_event(s, EVENT_TOKEN, (Slice){0}, id);
    if (is_last) add_finish(s, is_ender && !out->stopped_by ? id : -1);

    // Adding an event may move the others, so their addresses are taken last.
    Pushed pushed = {.is_reasoning = s->counter.count > count_before, .is_header = part == PART_HEADER};
    pushed.token = &events->list.items[place];
    pushed.token->is_reasoning = pushed.is_reasoning;
    if (is_last) pushed.finish = &events->list.items[place + 1];
    return pushed;
}

// Before it draws the next token, the engine asks what the reply so far allows.

Phase stream_phase(const Stream *s) { return s->counter.phase; }

const Tokens *stream_enders(const Stream *s) { return &s->enders; }

// How many more tokens the model may add to its thought.
static int thought_room(const Stream *s) {
    return MIN(s->budget.tokens_left, s->budget.deadline - s->n_tokens);
}

int stream_forced_token(Stream *s) {
    Budget *b = &s->budget;
    bool must_end = s->counter.phase == THINKING && thought_room(s) <= 0 && !b->missing_bytes;
    if (must_end && !b->ending.count) b->ending = spell_ending(b, s->markers, &s->rules);
    return b->n_forced < b->ending.count ? b->ending.items[b->n_forced] : -1;
}

// A thought never ends inside a character. Each missing byte may take a token of its own, so a character is
// begun only if there is room for that many.
int stream_fit_token(Stream *s, int drawn) {
    Budget *b = &s->budget;
    if (s->counter.phase != THINKING) return drawn;
    Slice bytes = tokenizer_bytes(s->markers->tokenizer, drawn);
    int missing = missing_after(b->missing_bytes, bytes);
    bool fits = !missing || 1 + missing - GRACE_TOKENS <= thought_room(s);
    if (fits) return drawn;

    // One token may finish a character and begin the next. Then take only a byte of it.
    bool continues = b->missing_bytes && bytes.length && continues_character(bytes.data[0]);
    int byte_token = continues ? tokenizer_byte_token(s->markers->tokenizer, bytes.data[0]) : -1;
    if (byte_token >= 0) return byte_token;

    b->ending = spell_ending(b, s->markers, &s->rules);
    return b->ending.items[0];
}

HeldCall stream_held_call(const Stream *s) {
    if (!s->calls.reader || !s->calls.n_held) return NO_CALL_HELD;
    return calls_tally(s->calls.reader).n_whole ? WHOLE_CALL_HELD : PART_OF_CALL_HELD;
}

const CallSyntax *stream_call_syntax(const Stream *s) { return s->calls.tally.syntax; }

void stream_close(Stream *s) {
    if (!s) return;
    calls_close(s->calls.reader);
    free_stops(&s->out.matcher);
    free(s->enders.items);
    free(s->budget.ending.items);
    free(s);
}
