/* test_all.c: the exhaustive tests of stream.c, against slow versions that are plainly right.
 *
 * The slow versions do what the real ones must never do: they keep the whole history and search it again.
 * `make mutants` plants faults in stream.c to see that these tests notice. The other C tests are in tests/,
 * and tests/runner.c runs them all. */
#include "stream.c"

#include "lib/json.h"
#include "tests/test.h"

#define PICK(seed, array) ((array)[random_below(seed, COUNT(array))])

static int random_up_to(uint64_t *seed, int most) { return (int)random_below(seed, most + 1); }
static bool one_in(uint64_t *seed, int n) { return random_below(seed, n) == 0; }

// ---- The reasoning counter --------------------------------------------------

enum { TEXT, OPEN, CLOSE, BLANK, N_KINDS };

// The place of the first token that is not white space before a thought.
static int first_word(Phase start, const int *kinds, int n) {
    int first = 0;
    while (start == UNDECIDED && first < n && kinds[first] == BLANK) first++;
    return first;
}

// The thinking runs from the first word, if it opens or the prompt did, through the first close.
static int count_slowly(Phase start, const int *kinds, int n) {
    int first = first_word(start, kinds, n);
    if (first == n || start == ANSWERING || (start == UNDECIDED && kinds[first] != OPEN)) return 0;
    for (int i = first; i < n; i++)
        if (kinds[i] == CLOSE) return i + 1 - first;
    return n - first;
}

static Part part_slowly(Phase start, const int *kinds, int n, int place) {
    int first = first_word(start, kinds, n);
    if (place < first) return PART_LEADING;
    if (place >= first + count_slowly(start, kinds, n)) return PART_ANSWER;
    bool opens = place == first && start == UNDECIDED;
    return opens || kinds[place] == CLOSE ? PART_FRAME : PART_THOUGHT;
}

// Where the tags are reserved, a token is in a thought if the last tag before it opened one.
static Part reserved_part_slowly(Phase start, const int *kinds, int n, int place) {
    bool in_thought = start == THINKING;
    for (int i = 0; i < place; i++)
        if (kinds[i] == OPEN || kinds[i] == CLOSE) in_thought = kinds[i] == OPEN;

    if (kinds[place] == (in_thought ? CLOSE : OPEN)) return PART_FRAME;
    if (in_thought) return PART_THOUGHT;
    return place < first_word(start, kinds, n) ? PART_LEADING : PART_ANSWER;
}

static bool is_reasoning_part(Part part) { return part == PART_THOUGHT || part == PART_FRAME; }

static int reserved_count_slowly(Phase start, const int *kinds, int n) {
    int count = 0;
    for (int i = 0; i < n; i++) count += is_reasoning_part(reserved_part_slowly(start, kinds, n, i));
    return count;
}

static void extend_sequence(Phase start, Counter counter, int *kinds, int n) {
    static const Tag tags[N_KINDS] = {TAG_NONE, TAG_OPEN, TAG_CLOSE, TAG_BLANK};
    for (int kind = 0; kind < N_KINDS && n < 8; kind++) {
        kinds[n] = kind;
        Counter next = counter;
        Part part = count_token(&next, tags[kind]);
        int expected = (counter.reopens ? reserved_count_slowly : count_slowly)(start, kinds, n + 1);
        Part expected_part = (counter.reopens ? reserved_part_slowly : part_slowly)(start, kinds, n + 1, n);
        CHECK(next.count == expected && part == expected_part,
              "from phase %d, token %d of kind %d: count %d, not %d; part %d", start, n, kind, next.count,
              expected, part);
        extend_sequence(start, next, kinds, n + 1);
    }
}

TEST(counter_on_every_sequence_of_8_tokens) {
    for (Phase start = UNDECIDED; start <= ANSWERING; start++) {
        extend_sequence(start, (Counter){.phase = start}, (int[8]){0}, 0);
        extend_sequence(start, (Counter){.phase = start, .reopens = true}, (int[8]){0}, 0);
    }
}

// ---- The stop matcher -------------------------------------------------------

// Word number n over two letters: "", "a", "b", "aa", ... There are 2^(k+1) - 1 of up to k letters.
static Slice spell(char *out, unsigned n) {
    size_t length = 0;
    for (n++; n > 1; n /= 2) out[length++] = "ab"[n & 1];
    return (Slice){out, length};
}

// How much of the text may be sent, and the length of the stop that ended it, or 0.
static size_t send_slowly(size_t *stop_length, Slice text, const Slice stops[2], bool include) {
    *stop_length = 0;
    for (size_t end = 1; end <= text.length; end++) {
        for (const Slice *s = stops; s < stops + 2; s++)
            if (s->length <= end && !memcmp(text.data + end - s->length, s->data, s->length))
                *stop_length = MAX(*stop_length, s->length);
        if (*stop_length) return include ? end : end - *stop_length;
    }
    for (size_t sent = 0; sent < text.length; sent++)
        for (const Slice *s = stops; s < stops + 2; s++)
            if (text.length - sent < s->length && !memcmp(text.data + sent, s->data, text.length - sent))
                return sent;
    return text.length;
}

// Feeds the text from `from` on, when `sent` bytes have gone out. Returns false once a stop has matched.
static bool check_chunk(StopMatcher *m, size_t *sent, Slice text, size_t from, const Slice stops[2],
                        bool include) {
    Released r = match_stops(m, (Slice){text.data + from, text.length - from}, true, include);
    size_t stop_length;
    size_t expected = send_slowly(&stop_length, text, stops, include);
    bool same_bytes = *sent + r.earlier.length + r.now.length == expected &&
                      (!r.earlier.length || !memcmp(r.earlier.data, text.data + *sent, r.earlier.length)) &&
                      !memcmp(r.now.data, text.data + *sent + r.earlier.length, r.now.length);
    CHECK(same_bytes && (r.stop ? r.stop->text.length : 0) == stop_length,
          "\"%.*s\" from %zu with \"%.*s\" and \"%.*s\"", (int)text.length, text.data, from,
          (int)stops[0].length, stops[0].data, (int)stops[1].length, stops[1].data);
    *sent = expected;
    return !r.stop;
}

// Goes on from a text in every way: by each chunk of up to `longest` bytes, until it has `most`.
static void extend_text(StopMatcher *m, char *text, size_t length, size_t sent, const Slice stops[2],
                        size_t most, size_t longest, bool include) {
    size_t matched[] = {m->stops[0].matched, m->stops[1].matched};
    Slice held = m->held;
    for (unsigned word = 1; word < (2u << MIN(longest, most - length)) - 1; word++) {
        m->stops[0].matched = matched[0];
        m->stops[1].matched = matched[1];
        m->held = held;

        size_t longer = length + spell(text + length, word).length;
        size_t now_sent = sent;
        if (check_chunk(m, &now_sent, (Slice){text, longer}, length, stops, include))
            extend_text(m, text, longer, now_sent, stops, most, longest, include);
    }
}

static void check_every_pair(int longest_stop, size_t longest_text, size_t longest_chunk, bool include) {
    unsigned n_words = (2u << longest_stop) - 1;
    for (unsigned pair = 0; pair < n_words * n_words; pair++) {
        char first[8], second[8], text[16];
        Slice stops[] = {spell(first, pair / n_words), spell(second, pair % n_words)};
        StopMatcher m = {0};
        add_stop(&m, stops[0]);
        add_stop(&m, stops[1]);
        extend_text(&m, text, 0, 0, stops, longest_text, longest_chunk, include);
        free_stops(&m);
    }
}

TEST(matcher_on_every_text_of_10_and_pair_of_stops_of_5) { check_every_pair(5, 10, 1, false); }

TEST(matcher_on_every_chunking_of_6_and_pair_of_stops_of_3) {
    check_every_pair(3, 6, 6, false);
    check_every_pair(3, 6, 6, true);
}

// A text that follows a stop for a while and then leaves it tries each entry of that stop's table.
TEST(matcher_on_every_way_to_leave_every_stop_of_12) {
    for (unsigned word = (1u << 12) - 1; word < (2u << 12) - 1; word++) {
        char letters[12];
        Slice stop = spell(letters, word);
        StopMatcher m = {0};
        add_stop(&m, stop);
        for (size_t length = 1; length <= stop.length; length++) {
            char text[12];
            memcpy(text, letters, length);
            text[length - 1] = letters[length - 1] == 'a' ? 'b' : 'a';
            release_held(&m);
            check_chunk(&m, &(size_t){0}, (Slice){text, length}, 0, (Slice[2]){stop, slice_of("c")}, false);
        }
        free_stops(&m);
    }
}

// ---- Running a stream -------------------------------------------------------

// A byte-fallback tokenizer: a token for each byte, then some words, then the added tokens.
static const char *const words[] = {
    "▁",     "\\n\\n", "\\n▁\\n\\n\\n", "}}",   "}a",   "ab",     "ba",    "aab",           "▁a",
    "é",     "aéb",    "\\na",          "b\\n", "🦩", "<think", "\\\":", "\\n\\n\\n\\na", "ccccab",
    "ababab"};

enum { WORD = 256, SPACE_WORD = WORD, TWO_NEWLINES, LONG_BLANK, TWO_BRACES, BRACE_AND_LETTER };
enum { EOS = WORD + COUNT(words), START, THINK, UNTHINK, CALL_BEGIN, CALL_END, NO_TEXT };

// `tags` are the spellings of THINK to CALL_END. One added token may change ids with the byte 0.
static Markers open_markers_with(const char *const tags[4], bool are_special, int at_zero) {
    Text json = {0};
    text_printf(
        &json,
        "{\"post_processor\":{\"type\":\"TemplateProcessing\",\"single\":[{\"SpecialToken\":{\"id\":\"s\"}},"
        "{\"Sequence\":{\"id\":\"A\"}}],\"special_tokens\":{\"s\":{\"ids\":[%d]}}},",
        START);
    text_put(
        &json,
        "\"decoder\":{\"type\":\"Sequence\",\"decoders\":[{\"type\":\"Replace\",\"pattern\":{\"String\":\"▁\"},"
        "\"content\":\" \"},{\"type\":\"ByteFallback\"},{\"type\":\"Fuse\"},{\"type\":\"Strip\",\"content\":\" \","
        "\"start\":1,\"stop\":0}]},\"model\":{\"type\":\"BPE\",\"byte_fallback\":true,\"merges\":[],\"vocab\":{");
    for (int id = 0; id < WORD; id++)
        text_printf(&json, "%s\"<0x%02X>\":%d", id ? "," : "", id, id ? id : at_zero);
    for (int id = WORD; id < EOS; id++) text_printf(&json, ",\"%s\":%d", words[id - WORD], id);

    const char *added[] = {"<|end|>", "<|start|>", tags[0], tags[1], tags[2], tags[3]};
    for (int id = EOS; id < NO_TEXT; id++)
        text_printf(&json, ",\"%s\":%d", added[id - EOS], id == at_zero ? 0 : id);
    for (int id = EOS; id < NO_TEXT; id++)
        text_printf(&json, "%s{\"id\":%d,\"content\":\"%s\",\"special\":%s,\"normalized\":false}",
                    id > EOS ? "," : "}},\"added_tokens\":[", id == at_zero ? 0 : id, added[id - EOS],
                    id <= START || are_special ? "true" : "false");
    text_put(&json, "]}");
    test_write("tokenizer.json", json.data, json.length);
    text_free(&json);

    Error error;
    Tokenizer *t = tokenizer_open(test_folder(), &error);
    if (!CHECK(t, "%s", error.message)) exit(1);
    Markers markers = markers_find(t);
    markers.eos[markers.n_eos++] = tokenizer_find(t, slice_of(added[0]));
    return markers;
}

static const char *const usual_tags[] = {"<think>", "</think>", "<tool_call>", "</tool_call>"};

static Markers open_markers(void) { return open_markers_with(usual_tags, false, 0); }
static void close_markers(Markers *m) { tokenizer_close((Tokenizer *)m->tokenizer); }

// The other two kinds of syntax, with words so short that random tokens spell them. In both, the four tags
// have the same ids as in the usual one.
static const Syntax labelled = {
    .thought = {.open = "<o>",
                .after_open = "ab",
                .label = "ab",
                .before_close = "2",
                .close = "<e>",
                .is_reserved = true},
    .calls = {.body = NAME_THEN_JSON, .open = "<c>", .close = "<l>", .is_reserved = true}};

static const Syntax headed = {
    .thought = {.open = "<c>a<o>", .close = "<e>", .after_close = "<|start|>r<c>b<o>", .is_reserved = true},
    .calls = {.body = NAME_THEN_JSON, .is_reserved = true},
    .headers = {.start = "<|start|>",
                .role = "r",
                .channel = "<c>",
                .body = "<o>",
                .end = "<e>",
                .last = {"<|end|>", "<l>"},
                .thought_channel = "a",
                .thought_recipient = "self",
                .tool_prefix = "t."}};

enum { BODY = THINK, MESSAGE_END = UNTHINK, CHANNEL = CALL_BEGIN, OTHER_LAST = CALL_END };

static Markers open_markers_of(const Syntax *syntax, bool are_special, int at_zero) {
    Markers usual = open_markers_with((const char *[]){"<o>", "<e>", "<c>", "<l>"}, are_special, at_zero);
    Markers m = markers_of(syntax, usual.tokenizer, NO_TEXT);
    markers_add_eos(&m, usual.eos[0]);
    return m;
}

// @ stands for the one token }}, $ for the one token }a, ~ for the first half of an é, and ^ for the id 0.
static Tokens encode(const Markers *m, const char *text) {
    Tokens ids = {0};
    tokenizer_encode(&ids, m->tokenizer, slice_of(text), false, &(Error){0});
    for (int i = 0; i < ids.count; i++) {
        if (ids.items[i] == '@') ids.items[i] = TWO_BRACES;
        if (ids.items[i] == '$') ids.items[i] = BRACE_AND_LETTER;
        if (ids.items[i] == '~') ids.items[i] = 0xc3;
        if (ids.items[i] == '^') ids.items[i] = 0;
    }
    return ids;
}

typedef struct {
    Text reasoning, content, stop;
    Text calls;   // each as [name]arguments
    Text answer;  // the content and the calls together, in order
    bool is_finished;
    int completion, thinking, token;
    Finish finish;
} Outcome;

static void free_outcome(Outcome *o) {
    Text *texts[] = {&o->reasoning, &o->content, &o->stop, &o->calls, &o->answer};
    for (size_t i = 0; i < COUNT(texts); i++) text_free(texts[i]);
}

static const char *string_of(const Text *text) { return text_slice(text).data; }

static void add_event_text(Text *out, const Event *e) {
    if (e->kind == EVENT_CALL) text_put(out, "[");
    text_add(out, e->text.data, e->text.length);
    if (e->kind == EVENT_CALL) text_put(out, "]");
}

enum { CHOICE = 7 };

// Takes the events from the queue.
static void collect(Outcome *o, Events *events) {
    events_link(events);
    for (int i = 0; i < events->list.count; i++) {
        const Event *e = &events->list.items[i];
        CHECK(!o->is_finished && e->choice == CHOICE, "an event after the finish, or of another choice");
        CHECK(utf8_valid_prefix(e->text.data, e->text.length) == e->text.length, "half a character was sent");
        CHECK(e->text.length || e->kind == EVENT_TOKEN || e->kind == EVENT_FINISH, "an event is empty");

        if (e->kind == EVENT_REASONING) {
            add_event_text(&o->reasoning, e);
        } else if (e->kind == EVENT_FINISH) {
            add_event_text(&o->stop, e);
            o->is_finished = true;
            o->completion = e->usage.completion;
            o->thinking = e->usage.reasoning;
            o->token = e->token;
            o->finish = e->finish;
        } else if (e->kind != EVENT_TOKEN) {
            add_event_text(e->kind == EVENT_CONTENT ? &o->content : &o->calls, e);
            add_event_text(&o->answer, e);
        }
    }
    events_clear(events);
}

// Pushes the ids until they, or the reply, end.
static Outcome run_stream(const Markers *m, const Rules *rules, const Tokens *ids) {
    Outcome o = {0};
    Events events = {0};
    Stream *s = stream_open(m, rules, &(Tokens){0}, CHOICE);
    for (int i = 0; i < ids->count && !o.is_finished; i++) {
        stream_push(&events, s, ids->items[i]);
        collect(&o, &events);
    }
    stream_close(s);
    events_free(&events);
    return o;
}

// ---- The slow reply ---------------------------------------------------------

enum { MOST_TOKENS = 40, MOST_PROMPT = 12, MOST_BYTES = 16 * (MOST_TOKENS + MOST_PROMPT) };

typedef struct {  // a request, and its reply so far
    Markers markers;
    Rules rules;
    int prompt[MOST_PROMPT], n_prompt;
    int ids[MOST_TOKENS], n;
    int n_endings;  // that a budget has forced
} History;

static Slice bytes_of(const History *h, int id) { return tokenizer_bytes(h->markers.tokenizer, id); }

static bool is_eos_slowly(const History *h, int id) {
    for (int i = 0; i < h->markers.n_eos; i++)
        if (id == h->markers.eos[i]) return !h->rules.ignore_eos;
    return false;
}

static bool is_spelt_by_stop(const History *h, int id) {
    for (int i = 0; i < h->rules.n_stops && tokenizer_is_special(h->markers.tokenizer, id); i++)
        if (slice_is(bytes_of(h, id), h->rules.stops[i].data)) return true;
    return false;
}

static bool is_ender_slowly(const History *h, int id) {
    for (int i = 0; i < h->rules.n_stop_ids; i++)
        if (id == h->rules.stop_ids[i]) return true;
    return is_eos_slowly(h, id) || is_spelt_by_stop(h, id);
}

typedef struct {
    Phase start, phase;  // after the prompt, and now
    int after_tag;       // the place in the prompt that follows the tag which sets the start
    Part parts[MOST_TOKENS];
    int count;
    bool is_reasoning;  // the last token
} Division;

static bool is_headed(const History *h) { return h->markers.syntax == &headed; }
static bool is_labelled(const History *h) { return h->markers.syntax == &labelled; }
static bool ends_message(int id) { return id == MESSAGE_END || id == EOS || id == OTHER_LAST; }

typedef struct {
    int end;   // the place after its last token
    int body;  // the place after its header; or -1 while that is unfinished
    bool is_thought;
} Message;

// The message that begins at `start`. Text that comes before any header is one too.
static Message find_message(const History *h, const int *ids, int n, int start, bool has_header) {
    Message m = {.end = start, .body = has_header ? -1 : start};
    for (; m.end < n && (m.end == start || !ends_message(ids[m.end - 1])); m.end++) {
        bool is_first = m.end == start && has_header;
        if (!is_first && (ids[m.end] == START || (ids[m.end] == CHANNEL && m.body >= 0))) break;
        if (ids[m.end] == BODY && m.body < 0) m.body = m.end + 1;
    }

    // A thought has the word "a" after its first channel marker.
    char header[MOST_BYTES] = "";
    for (int i = start; i < m.body; i++)
        strncat(header, bytes_of(h, ids[i]).data, bytes_of(h, ids[i]).length);
    const char *channel = strstr(header, "<c>");
    char word[3] = "";
    if (channel) sscanf(channel + 3 + strspn(channel + 3, " "), "%2[^ \n<]", word);
    m.is_thought = !strcmp(word, "a");
    return m;
}

static Part part_in_message(const Message *m, int id, int place) {
    if (m->body < 0 || place < m->body) return PART_HEADER;
    if (ends_message(id)) return m->is_thought ? PART_FRAME : PART_HEADER;
    return m->is_thought ? PART_THOUGHT : PART_ANSWER;
}

// Cuts all that follows the prompt's last start into messages.
static Division divide_messages_slowly(const History *h) {
    int ids[MOST_PROMPT + MOST_TOKENS];
    int n = h->n_prompt + h->n;
    memcpy(ids, h->prompt, h->n_prompt * sizeof *ids);
    memcpy(ids + h->n_prompt, h->ids, h->n * sizeof *ids);
    int start = h->n_prompt;
    for (int i = 0; i < h->n_prompt; i++)
        if (ids[i] == START) start = i;

    Division d = {.start = UNDECIDED, .phase = ANSWERING};
    for (bool has_header = start < h->n_prompt; start < n; has_header = true) {
        Message m = find_message(h, ids, n, start, has_header);
        for (int i = MAX(start, h->n_prompt); i < m.end; i++) {
            d.parts[i - h->n_prompt] = part_in_message(&m, ids[i], i);
            d.count += m.is_thought;
        }
        d.is_reasoning = m.is_thought;
        d.phase = m.is_thought ? THINKING : ANSWERING;
        if (m.end > start && (m.body < 0 || ends_message(ids[m.end - 1]))) d.phase = UNDECIDED;
        start = m.end;
    }
    return d;
}

static Division divide_slowly(const History *h) {
    if (is_headed(h)) return divide_messages_slowly(h);
    Division d = {.start = UNDECIDED};
    for (int i = 0; i < h->n_prompt; i++) {
        int id = h->prompt[i];
        if (id == h->markers.think_open || id == h->markers.think_close) {
            d.start = id == THINK ? THINKING : ANSWERING;
            d.after_tag = i + 1;
        } else if (tokenizer_is_control(h->markers.tokenizer, id) && id != CALL_BEGIN && id != CALL_END) {
            d.start = UNDECIDED;
        }
    }

    int kinds[MOST_TOKENS + 1] = {0};
    for (int i = 0; i < h->n && h->markers.think_open >= 0; i++) {
        int id = h->ids[i];
        bool is_white = id == '\n' || id == ' ' || (id >= SPACE_WORD && id <= LONG_BLANK);
        if (is_white && i < 8 && !is_ender_slowly(h, id)) kinds[i] = BLANK;
        if (id == THINK) kinds[i] = OPEN;
        if (id == UNTHINK) kinds[i] = CLOSE;
    }
    Part (*part_at)(Phase, const int *, int, int) = is_labelled(h) ? reserved_part_slowly : part_slowly;
    d.count = (is_labelled(h) ? reserved_count_slowly : count_slowly)(d.start, kinds, h->n);
    for (int i = 0; i < h->n; i++) d.parts[i] = part_at(d.start, kinds, h->n, i);
    d.is_reasoning = h->n && is_reasoning_part(d.parts[h->n - 1]);

    // The phase shows in what one more word would be.
    d.phase = part_at(d.start, kinds, h->n + 1, h->n) == PART_THOUGHT ? THINKING : ANSWERING;
    if (d.start == UNDECIDED && first_word(d.start, kinds, h->n) == h->n) d.phase = UNDECIDED;
    return d;
}

static void extend_messages(History *h, Counter counter, const Header *header) {
    static const int kinds[] = {'a', 'b', START, CHANNEL, BODY, MESSAGE_END, EOS};
    for (size_t i = 0; i < COUNT(kinds) && h->n < 6; i++) {
        h->ids[h->n++] = kinds[i];
        Counter next = counter;
        Header next_header = *header;
        Part part = count_headed_token(&next, &next_header, &h->markers, kinds[i]);
        Division d = divide_messages_slowly(h);
        CHECK(next.count == d.count && part == d.parts[h->n - 1] && next.phase == d.phase,
              "after a prompt of %d, token %d is %d: count %d, not %d; part %d", h->n_prompt, h->n, kinds[i],
              next.count, d.count, part);
        extend_messages(h, next, &next_header);
        h->n--;
    }
}

// The prompt ends before any message, in a header, and in a thought.
TEST(headed_counter_on_every_sequence_of_6_tokens) {
    History h = {.markers = open_markers_of(&headed, true, 0), .prompt = {START, CHANNEL, 'a', BODY}};
    static const int lengths[] = {0, 1, 4};
    for (size_t i = 0; i < COUNT(lengths); i++) {
        h.n_prompt = lengths[i];
        Stream *s =
            stream_open(&h.markers, &(Rules){0}, &(Tokens){.items = h.prompt, .count = h.n_prompt}, 0);
        extend_messages(&h, s->counter, &s->header);
        stream_close(s);
    }
    close_markers(&h.markers);
}

typedef struct {
    char bytes[MOST_BYTES];
    int tokens[MOST_BYTES];  // the place in the reply of each byte's token
    size_t length;
} Bytes;

static void add_byte(Bytes *b, char byte, int token) {
    b->bytes[b->length] = byte;
    b->tokens[b->length] = token;
    b->length++;
}

static bool is_hidden_slowly(const History *h, int id) {
    const Rules *r = &h->rules;
    if (is_ender_slowly(h, id) && !r->include_stop) return true;
    if (r->keep_special) return false;

    bool is_tag = (id >= THINK && id <= CALL_END) || (is_headed(h) && (id == START || id == EOS));
    if (is_tag && r->separate_reasoning && (is_headed(h) || is_labelled(h))) return true;
    return tokenizer_is_special(h->markers.tokenizer, id) && !(is_tag && r->keep_markers);
}

enum { WALL = 1 };  // a byte that stands between two parts of the reply. No stop or character goes through it

// Gives what the thought that is the end of these bytes still lacks of its label. If they are `apart` from
// the content, they lose the label, or what there is of it.
static const char *take_label_slowly(Bytes *b, size_t start, const char *label, bool apart) {
    size_t n = MIN(strlen(label), b->length - start);
    if (memcmp(b->bytes + start, label, n) != 0) return "";
    if (apart) {
        memmove(b->bytes + start, b->bytes + start + n, b->length - start - n);
        b->length -= n;
    }
    return label + n;
}

// Shares the reply's bytes out between the thought and the content. Gives what the last label lacks.
static const char *split_slowly(Bytes *thought, Bytes *content, const History *h, const Division *d) {
    bool separate = h->rules.separate_reasoning;
    thought->length = content->length = 0;
    bool is_first = true;
    bool only_newlines = separate && d->start != UNDECIDED;  // since a tag
    const char *label = d->start == THINKING && is_labelled(h) ? "ab" : "";
    for (int i = d->after_tag; i < h->n_prompt; i++) {
        Slice bytes = bytes_of(h, h->prompt[i]);
        for (size_t j = 0; j < bytes.length; j++) only_newlines &= bytes.data[j] == '\n';
        if (bytes.length) label = "";
    }

    Bytes *labelled_bytes = separate ? thought : content;
    size_t label_start = 0;
    int first_word = 0;
    while (first_word < h->n && d->parts[first_word] == PART_LEADING) first_word++;
    bool leads_to_thought =
        first_word < h->n ? d->parts[first_word] == PART_FRAME : h->n < h->rules.max_tokens;

    for (int i = 0; i < h->n; i++) {
        if (separate && d->parts[i] == PART_LEADING && leads_to_thought) continue;
        bool is_between = d->parts[i] == PART_FRAME || d->parts[i] == PART_HEADER;
        if (is_between) take_label_slowly(labelled_bytes, label_start, label, separate);
        if (is_between && separate) {
            only_newlines = !is_headed(h);
            add_byte(thought, WALL, i);
            add_byte(content, WALL, i);
        }

        bool is_dropped = is_hidden_slowly(h, h->ids[i]) || (is_between && separate);
        Slice bytes = is_dropped ? (Slice){0} : bytes_of(h, h->ids[i]);
        for (size_t j = 0; j < bytes.length; j++) {
            only_newlines &= bytes.data[j] == '\n';
            is_dropped = only_newlines || (is_first && h->rules.fresh_text && bytes.data[j] == ' ');
            is_first = false;
            if (!is_dropped)
                add_byte(separate && d->parts[i] == PART_THOUGHT ? thought : content, bytes.data[j], i);
        }

        if (!is_between) continue;
        label = is_labelled(h) && h->ids[i] == THINK ? "ab" : "";
        label_start = labelled_bytes->length;
    }
    return take_label_slowly(labelled_bytes, label_start, label, separate);
}

// The longest of the stops that end first, and that place; or NULL. A stop counts if it ends in a token after
// the first min_tokens, and not in one that ends the reply.
static const Slice *find_stop_slowly(size_t *end, const History *h, const Bytes *content) {
    const Rules *r = &h->rules;
    for (*end = 1; *end <= content->length; ++*end) {
        const Slice *found = NULL;
        for (const Slice *s = r->stops; s < r->stops + r->n_stops; s++) {
            if (!s->length || s->length > *end || (found && found->length > s->length)) continue;
            if (!memcmp(content->bytes + *end - s->length, s->data, s->length)) found = s;
        }
        int token = content->tokens[*end - 1];
        if (found && token >= r->min_tokens && !is_ender_slowly(h, h->ids[token])) return found;
    }
    return NULL;
}

// The content less its longest tail that begins a stop.
static size_t safe_length(const Rules *r, const Bytes *content) {
    for (size_t safe = 0; safe < content->length; safe++) {
        size_t tail = content->length - safe;
        for (const Slice *s = r->stops; s < r->stops + r->n_stops; s++)
            if (tail < s->length && !memcmp(content->bytes + safe, s->data, tail)) return safe;
    }
    return content->length;
}

// Each longest start of a character that cannot be finished becomes one U+FFFD. If the text goes on, one that
// may yet be finished is left out.
static void decode_slowly(Text *out, const char *bytes, size_t length, bool goes_on) {
    size_t n;
    for (size_t at = 0; at < length; at += n) {
        n = utf8_length(bytes + at, length - at);
        if (n) {
            if (bytes[at] != WALL) text_add(out, bytes + at, n);
            continue;
        }
        for (n = 1; n < 3 && at + n < length; n++) {
            char finished[4] = {'\x80', '\x80', '\x80', '\x80'};
            if (utf8_length(memcpy(finished, bytes + at, n + 1), 4) < (int)n + 2) break;
        }
        bool is_lead = (uint8_t)bytes[at] >= 0xc2 && (uint8_t)bytes[at] <= 0xf4;
        if (!(goes_on && is_lead && at + n == length)) text_put(out, "\xef\xbf\xbd");
    }
}

// All that must have been said by now.
static Outcome reply_slowly(const History *h, const Division *d) {
    const Rules *r = &h->rules;
    static Bytes thought, content;
    split_slowly(&thought, &content, h, d);

    Outcome o = {
        .is_finished = true, .completion = h->n, .thinking = d->count, .token = -1, .finish = FINISH_STOP};
    int last = h->ids[h->n - 1];
    size_t end;
    const Slice *stop = find_stop_slowly(&end, h, &content);
    if (stop) {
        content.length = r->include_stop ? end : end - stop->length;
        text_put(&o.stop, stop->data);
    } else if (is_ender_slowly(h, last)) {
        o.token = last;
        Slice bytes = bytes_of(h, last);
        if (is_spelt_by_stop(h, last) && !is_eos_slowly(h, last)) text_add(&o.stop, bytes.data, bytes.length);
    } else if (h->n == r->max_tokens) {
        o.finish = FINISH_LENGTH;
    } else {
        o = (Outcome){0};
        content.length = safe_length(r, &content);
    }

    decode_slowly(&o.reasoning, thought.bytes, thought.length, !o.is_finished && d->phase == THINKING);
    decode_slowly(&o.content, content.bytes, content.length, !o.is_finished);
    return o;
}

// ---- The slow budget --------------------------------------------------------

// How many bytes the last character of the text lacks.
static int missing_slowly(Slice text) {
    size_t start = text.length;
    while (start && ((uint8_t)text.data[start - 1] & 0xc0) == 0x80) start--;
    if (!start) return 0;

    int length = 0;  // is the number of ones with which its first byte begins
    while (length < 4 && (uint8_t)text.data[start - 1] << length & 0x80) length++;
    return MAX(length - 1 - (int)(text.length - start), 0);
}

// The tokens that end this thought, which lacks this much of a label. The first is a tag, and is not forced.
static Tokens ending_slowly(const History *h, const char *thought, const char *label, const char *message) {
    const ThoughtSyntax *syntax = &h->rules.syntax->thought;
    bool has_words = thought[strspn(thought, " \n")];
    bool line_is_open = has_words && thought[strlen(thought) - 1] != '\n' && !*label;
    bool ends_line = *message ? message[strlen(message) - 1] == '\n' : (has_words || *label) && !line_is_open;
    bool needs_line = line_is_open && *message && !strchr(" \n", *message);
    bool may_call = is_headed(h) && h->rules.tools && !h->n_endings;

    Text text = {0};
    text_printf(&text, "<|end|>%s%s%s%s%s%s", *thought ? label : syntax->after_open, needs_line ? "\n" : "",
                message, ends_line ? "" : syntax->before_close, syntax->close,
                may_call ? "<|start|>r" : syntax->after_close);
    Tokens ids = encode(&h->markers, text.data);
    text_free(&text);
    return ids;
}

// The place where the prompt's share of a thought begins; or its end.
static int thought_in_prompt(const History *h, const Division *d) {
    if (!is_headed(h)) return d->start == THINKING ? d->after_tag : h->n_prompt;
    History prompt = *h;
    prompt.n = 0;
    if (divide_messages_slowly(&prompt).phase != THINKING) return h->n_prompt;

    // Shorten it for as long as it ends in a thought.
    while (divide_messages_slowly(&prompt).phase == THINKING) prompt.n_prompt--;
    return prompt.n_prompt + 1;
}

// Gives the last thought so far, with the prompt's share of it. Returns the number of all thoughts' tokens.
static int thought_slowly(Text *thought, const History *h, const Division *d) {
    int n = 0;
    for (int i = thought_in_prompt(h, d); i < h->n_prompt; i++) {
        text_add(thought, bytes_of(h, h->prompt[i]).data, bytes_of(h, h->prompt[i]).length);
        n++;
    }
    for (int i = 0; i < h->n; i++) {
        if (d->parts[i] != PART_THOUGHT) {
            text_truncate(thought, 0);
            continue;
        }
        text_add(thought, bytes_of(h, h->ids[i]).data, bytes_of(h, h->ids[i]).length);
        n++;
    }
    return n;
}

// The ending, if it must begin in place of the token that the model has drawn. Else an empty list.
static Tokens budget_slowly(const History *h, const Division *d, int drawn) {
    const Rules *r = &h->rules;
    if (d->phase != THINKING || (r->thinking_budget < 0 && !r->answer_reserve)) return (Tokens){0};
    Text thought = {0};
    int spent = thought_slowly(&thought, h, d);
    int room = r->thinking_budget < 0 ? MOST_TOKENS : r->thinking_budget - spent;

    // A reserve leaves room for the longest ending, and for one token more.
    const char *message = r->budget_message.data;
    if (r->answer_reserve) {
        History first = *h;
        first.n_endings = 0;
        Tokens longest = ending_slowly(&first, "a", "", message);
        int before_ending = r->max_tokens - r->answer_reserve - longest.count;
        if (before_ending < 0) message = "";
        room = MIN(room, before_ending - h->n);
        free(longest.items);
    }

    size_t length = thought.length;
    bool is_spent = room <= 0 && !missing_slowly(text_slice(&thought));
    text_add(&thought, bytes_of(h, drawn).data, bytes_of(h, drawn).length);
    int missing = missing_slowly(text_slice(&thought));
    bool goes_on_with_character = drawn >= 0x80 && drawn < 0xc0;
    bool cannot_finish = missing && missing > room && !goes_on_with_character;
    text_truncate(&thought, length);

    static Bytes said, content;
    const char *label = split_slowly(&said, &content, h, d);
    Tokens ending = is_spent || cannot_finish ? ending_slowly(h, thought.data, label, message) : (Tokens){0};
    text_free(&thought);
    return ending;
}

// ---- Random streams ---------------------------------------------------------

static int random_byte(uint64_t *seed) {
    static const int alphabet[] = {'a',  'b',  'a',  'b',  '\n', ' ',  0xc3, 0xa9, 0xf0,
                                   0x9f, 0xa6, 0xa9, 0xff, 0xe0, 0xed, 0xc0, 0x80};
    return PICK(seed, alphabet);
}

static int random_token(uint64_t *seed) {
    int kind = random_up_to(seed, 19);
    if (kind < 10) return random_byte(seed);
    if (kind < 16) return WORD + random_up_to(seed, NO_TEXT - WORD);
    if (kind < 18) return WORD + random_up_to(seed, EOS - 1 - WORD);
    return kind < 19 ? UNTHINK : THINK + random_up_to(seed, NO_TEXT - THINK);
}

// Writes a few headers over some of the tokens, most of them a thought's.
static void add_headers(int *ids, int n, uint64_t *seed) {
    for (int i = 0; i + 5 <= n; i += 1 + random_up_to(seed, 5)) {
        if (one_in(seed, 2)) ids[i++] = one_in(seed, 2) ? MESSAGE_END : START;
        ids[i++] = CHANNEL;
        if (one_in(seed, 8)) ids[i++] = ' ';
        ids[i++] = one_in(seed, 3) ? 'b' : 'a';
        ids[i++] = BODY;
    }
}

static void make_prompt(History *h, uint64_t *seed) {
    static const int marks[] = {THINK, THINK, UNTHINK, START};
    static const int blanks[] = {'\n', TWO_NEWLINES, NO_TEXT};
    h->n_prompt = random_up_to(seed, MOST_PROMPT);
    bool is_wordy = one_in(seed, 2);
    for (int i = 0; i < h->n_prompt; i++) {
        h->prompt[i] = is_wordy ? random_token(seed) : PICK(seed, blanks);
        if (one_in(seed, 6)) h->prompt[i] = PICK(seed, marks);
    }
    if (is_headed(h) && one_in(seed, 2)) add_headers(h->prompt, h->n_prompt, seed);
}

// What the model would write, if it were left alone. It often begins with white space, or a thought, or both.
static void make_wanted(int wanted[MOST_TOKENS], uint64_t *seed) {
    static const int blanks[] = {'\n', ' ', SPACE_WORD, TWO_NEWLINES, LONG_BLANK};
    for (int i = 0; i < MOST_TOKENS; i++) wanted[i] = random_token(seed);
    int n_blanks = one_in(seed, 3) ? random_up_to(seed, 10) : 0;
    for (int i = 0; i < n_blanks; i++) wanted[i] = PICK(seed, blanks);
    if (one_in(seed, 2)) wanted[n_blanks] = THINK;
}

// Lists are mostly short. A long one has only a few entries that can ever match, anywhere in it.
static void make_stops(History *h, Slice stops[MAX_STOPS], int stop_ids[MAX_STOP_IDS], uint64_t *seed) {
    static const char *const texts[] = {
        "",     "a",  "ab", "aab",       "bab",     "abab", "é",        "aéb",         "🦩", "\n\n",
        "b\na", " a", "k>", "<|start|>", "<|end|>", "bbb",  "</think>", "abababababb", "\n",   " "};
    Rules *r = &h->rules;
    r->stops = stops;
    r->n_stops = random_up_to(seed, one_in(seed, 16) ? MAX_STOPS : 3);
    for (int i = 0; i < r->n_stops; i++)
        stops[i] = slice_of(random_up_to(seed, r->n_stops - 1) < 3 ? PICK(seed, texts) : "z");

    r->stop_ids = stop_ids;
    r->n_stop_ids = one_in(seed, 4) ? 1 + random_up_to(seed, 7) : 0;
    for (int i = 0; i < r->n_stop_ids; i++)
        stop_ids[i] = one_in(seed, r->n_stop_ids) ? random_token(seed) : 'z';

    Markers *m = &h->markers;
    m->n_eos = one_in(seed, 4) ? 1 + random_up_to(seed, MAX_EOS_IDS - 1) : 1;
    for (int i = 1; i < m->n_eos; i++) m->eos[i] = one_in(seed, m->n_eos) ? random_token(seed) : 'z';
}

static Rules random_rules(uint64_t *seed) {
    static const char *const messages[] = {"", "", "Go", " Go", "Go\n"};
    static const Syntax odd = {.thought = {.open = "<think>",
                                           .after_open = "1",
                                           .before_close = "2",
                                           .close = "</think>",
                                           .after_close = "3"}};
    Rules r = {.thinking_budget = -1};
    r.max_tokens = 1 + random_up_to(seed, MOST_TOKENS - 1);
    if (one_in(seed, 2)) r.min_tokens = random_up_to(seed, 11);

    r.ignore_eos = one_in(seed, 2);
    r.include_stop = one_in(seed, 2);
    r.keep_special = one_in(seed, 2);
    r.keep_markers = one_in(seed, 2);
    r.separate_reasoning = !one_in(seed, 4);
    r.fresh_text = one_in(seed, 2);

    if (one_in(seed, 4)) r.thinking_budget = random_up_to(seed, 8);
    if (one_in(seed, 8)) r.answer_reserve = random_up_to(seed, 12);
    r.budget_message = slice_of(PICK(seed, messages));
    r.syntax = one_in(seed, 2) ? &odd : &syntaxes[0];
    return r;
}

static bool same_text(const Text *a, const Text *b) { return slice_is(text_slice(a), string_of(b)); }

static bool same_outcome(const Outcome *a, const Outcome *b) {
    return same_text(&a->reasoning, &b->reasoning) && same_text(&a->content, &b->content) &&
           same_text(&a->stop, &b->stop) && a->is_finished == b->is_finished &&
           a->completion == b->completion && a->thinking == b->thinking && a->token == b->token &&
           a->finish == b->finish;
}

// Drives a stream as the engine does, and compares all that it says on the way with the slow versions.
static void check_stream(History *h, const int *wanted, uint64_t *seed, int number) {
    Stream *s =
        stream_open(&h->markers, &h->rules, &(Tokens){.items = h->prompt, .count = h->n_prompt}, CHOICE);
    const Tokens *enders = stream_enders(s);
    for (int i = 0; i < enders->count; i++)
        CHECK(is_ender_slowly(h, enders->items[i]), "stream %d: %d ends it", number, enders->items[i]);

    Events events = {0};
    Outcome got = {0};
    Division d = divide_slowly(h);
    Tokens ending = {0};
    int next_forced = 1;
    for (bool ok = true; ok && !got.is_finished;) {
        // The next token.
        int drawn = wanted[h->n];
        if (next_forced >= ending.count) {
            free(ending.items);
            ending = budget_slowly(h, &d, drawn);
            next_forced = 1;
            if (ending.count) h->n_endings++;
        }
        int id = next_forced < ending.count ? ending.items[next_forced++] : drawn;
        int forced = stream_forced_token(s);
        ok &= stream_phase(s) == d.phase && id == (forced >= 0 ? forced : stream_fit_token(s, drawn));
        ok &= is_among(id, enders->items, enders->count) == is_ender_slowly(h, id);

        // Its own event.
        h->ids[h->n++] = id;
        d = divide_slowly(h);
        Pushed pushed = stream_push(&events, s, id);
        const Event *e = pushed.token;
        const Event *last = &events.list.items[events.list.count - 1];
        CHECK(pushed.finish == (last->kind == EVENT_FINISH ? last : NULL) &&
                  pushed.is_reasoning == e->is_reasoning,
              "what was returned is not what the events say");
        ok &= e->kind == EVENT_TOKEN && e->token == id && e->is_reasoning == d.is_reasoning;
        ok &= pushed.is_header == (d.parts[h->n - 1] == PART_HEADER);
        ok &= e->usage.completion == h->n && e->usage.reasoning == d.count;
        CHECK(ok, "stream %d: token %d should be %d", number, h->n, id);

        // The events are not read after every token, since a step may yield several.
        bool is_last = e != &events.list.items[events.list.count - 1] || h->n == h->rules.max_tokens;
        if (!is_last && !one_in(seed, 4)) continue;
        collect(&got, &events);
        Outcome expected = reply_slowly(h, &d);
        ok &= CHECK(same_outcome(&got, &expected), "stream %d, token %d: \"%s\" \"%s\", not \"%s\" \"%s\"",
                    number, h->n, string_of(&got.reasoning), string_of(&got.content),
                    string_of(&expected.reasoning), string_of(&expected.content));
        free_outcome(&expected);
    }

    // Nor may it have ended late.
    if (h->n > 1) {
        h->n--;
        d = divide_slowly(h);
        Outcome before = reply_slowly(h, &d);
        CHECK(!before.is_finished, "stream %d ran past its end", number);
        free_outcome(&before);
    }
    stream_close(s);
    events_free(&events);
    free_outcome(&got);
    free(ending.items);
}

// Tries so many replies of each of the models, and closes those.
static void check_random_streams(Markers *models, int n_models, int n_each) {
    cJSON *tools = cJSON_CreateArray();
    for (int number = 0; number < n_models * n_each; number++) {
        uint64_t seed = scramble(number);
        History h = {.markers = models[number % n_models]};
        h.rules = random_rules(&seed);
        if (is_headed(&h) || is_labelled(&h)) h.rules.syntax = h.markers.syntax;
        Slice stops[MAX_STOPS];
        int stop_ids[MAX_STOP_IDS], wanted[MOST_TOKENS];
        make_stops(&h, stops, stop_ids, &seed);
        make_prompt(&h, &seed);
        make_wanted(wanted, &seed);
        if (is_headed(&h)) add_headers(wanted, MOST_TOKENS, &seed);

        // Tools on offer change nothing if none is called. Replies with calls are tried further down.
        if (one_in(&seed, 4)) h.rules.tools = tools;
        for (int i = 0; i < MOST_TOKENS && h.rules.tools && !is_headed(&h); i++)
            if (wanted[i] == CALL_BEGIN || (wanted[i] == CALL_END && is_labelled(&h))) wanted[i] = '{';
        check_stream(&h, wanted, &seed, number);
    }

    cJSON_Delete(tools);
    for (int i = 0; i < n_models; i++) close_markers(&models[i]);
}

TEST(random_streams_equal_the_slow_reply) {
    const char *no_thoughts[] = {"<a>", "<b>", usual_tags[2], usual_tags[3]};
    Markers models[] = {open_markers(),
                        open_markers(),
                        open_markers(),
                        open_markers_with(usual_tags, true, 0),
                        open_markers_with(usual_tags, true, 0),
                        open_markers_with(no_thoughts, false, 0)};
    check_random_streams(models, COUNT(models), 4400);
}

TEST(random_labelled_streams_equal_the_slow_reply) {
    Markers models[] = {open_markers_of(&labelled, true, 0), open_markers_of(&labelled, false, 0)};
    check_random_streams(models, COUNT(models), 6000);
}

TEST(random_headed_streams_equal_the_slow_reply) {
    Markers models[] = {open_markers_of(&headed, true, 0), open_markers_of(&headed, false, 0)};
    check_random_streams(models, COUNT(models), 6000);
}

// ---- Budgets ----------------------------------------------------------------

// Gives every token's bytes, the tags' too. The model wants to write `ids`, and after the thought dots.
static Text run_budgeted(const Markers *m, const Rules *rules, const char *prompt_text, const Tokens *ids) {
    Tokens prompt = encode(m, prompt_text);
    Stream *s = stream_open(m, rules, &prompt, 0);
    Events events = {0};
    Text written = {0};
    int next = 0;
    for (int n = 0; n < rules->max_tokens; n++) {
        int id = stream_forced_token(s);
        if (id < 0) {
            bool is_over = stream_phase(s) == ANSWERING;
            id = stream_fit_token(s, next < ids->count && !is_over ? ids->items[next++] : '.');
        }
        Slice bytes = tokenizer_bytes(m->tokenizer, id);
        text_add(&written, bytes.data, bytes.length);
        stream_push(&events, s, id);
    }
    stream_close(s);
    events_free(&events);
    free(prompt.items);
    return written;
}

TEST(a_budget_ends_a_thought_as_the_template_would) {
    static const Syntax tight = {.thought = {.open = "<think>", .close = "</think>"}};
    // clang-format off
    static const struct {
        const char *why, *prompt, *wanted;
        int budget, reserve, max_tokens;
        const char *message;
        const Syntax *spelling;
        const char *written;
    } cases[] = {
        {"the model's own tag is free", "x", "<think>cdefg", 3, 0, 10, "", NULL, "<think>cde\n</think>\n\n.."},
        {"the prompt's tokens are not", "<think>\n", "cdefg", 3, 0, 7, "", NULL, "cd\n</think>\n\n."},
        {"the prompt has overspent", "<think>\ncdefg", "hij", 2, 0, 5, "", NULL, "\n</think>\n\n."},
        {"an empty thought", "x", "<think>cde", 0, 0, 7, "", NULL, "<think>\n\n</think>\n\n."},
        {"one that the prompt began", "<think>\n", "cde", 0, 0, 5, "", NULL, "\n</think>\n\n."},
        {"a line that has ended", "x", "<think>c\nde", 2, 0, 7, "", NULL, "<think>c\n</think>\n\n."},
        {"no white space", "<think>", "cde", 2, 0, 4, "", &tight, "cd</think>."},
        {"white space before it is free", "x", "\n<think>cde", 1, 0, 5, "", &tight, "\n<think>c</think>."},
        {"a thought that ends in time", "x", "<think>c</think>", 2, 0, 5, "no", NULL, "<think>c</think>.."},
        {"the thinking is over", "<think></think>", "", 0, 1, 2, "", NULL, ".."},
        {"no limit", "<think>", "cde", -1, 0, 3, "", NULL, "cde"},
        {"a character is finished", "<think>", "cüd", 2, 0, 5, "", &tight, "cü</think>."},
        {"or not begun", "<think>", "c€d", 2, 0, 3, "", &tight, "c</think>."},
        {"a message", "<think>", "cde", 2, 0, 10, "Go", NULL, "cd\nGo\n</think>\n\n."},
        {"with its own white space", "<think>", "cde", 2, 0, 10, "\tGo\n", NULL, "cd\tGo\n</think>\n\n."},
        {"after a line", "<think>", "c\nde", 2, 0, 6, "Go", &tight, "c\nGo</think>."},
        {"and nothing else", "<think>", "c", 0, 0, 8, "Go", NULL, "\nGo\n</think>\n\n."},
        {"a reserve", "<think>", "cdefgh", -1, 2, 7, "", &tight, "cde</think>..."},
        {"a budget that comes first", "<think>", "cdefgh", 1, 2, 7, "", &tight, "c</think>....."},
        {"a reserve and a message", "<think>", "cdefgh", -1, 2, 8, "Go", &tight, "c\nGo</think>..."},
        {"a message that is no text", "<think>", "cde", 1, 0, 3, "\xc3", NULL, "c</think>."},
        {"the largest reserve", "<think>", "cdefgh", -1, INT32_MAX, 2, "Go", &tight, "</think>."},
        {"no room for the message", "<think>", "cdefgh", -1, 2, 4, "Go", &tight, "</think>..."},
    };
    // clang-format on
    Markers m = open_markers();
    for (size_t i = 0; i < COUNT(cases); i++) {
        Rules rules = {.max_tokens = cases[i].max_tokens,
                       .thinking_budget = cases[i].budget,
                       .answer_reserve = cases[i].reserve,
                       .budget_message = slice_of(cases[i].message),
                       .syntax = cases[i].spelling};
        Tokens ids = encode(&m, cases[i].wanted);
        Text got = run_budgeted(&m, &rules, cases[i].prompt, &ids);
        CHECK(!strcmp(got.data, cases[i].written), "%s: %s", cases[i].why, got.data);
        text_free(&got);
        free(ids.items);
    }
    close_markers(&m);
}

// The mimic's tokenizer has a token that ends inside a character. This one also has tokens that span two.
static Markers open_markers_with_split_characters(void) {
    Error error;
    cJSON *file = json_load("build/fixtures/mimic/tokenizer.json", &error);
    if (!CHECK(file, "%s", error.message)) exit(1);
    cJSON *vocab = json_get(json_get(file, "model"), "vocab");
    cJSON_AddNumberToObject(vocab, "©ð", 380);    // A9 F0: the last byte of one, and the first of the next
    cJSON_AddNumberToObject(vocab, "¦©ðŁ", 381);  // A6 A9 F0 9F
    json_set(vocab, "©", cJSON_CreateNumber(0));  // A9 alone gets the id that is easiest to mistake for none
    json_set(vocab, "Ā", cJSON_CreateNumber(0xa9));
    Text text = {0};
    json_write(&text, file, NULL);
    test_write("tokenizer.json", text.data, text.length);
    Tokenizer *t = tokenizer_open(test_folder(), &error);
    if (!CHECK(t, "%s", error.message)) exit(1);
    text_free(&text);
    cJSON_Delete(file);
    return markers_find(t);
}

// A model that writes flamingos, F0 9F A6 A9, and cuts them into tokens in the way that `seed` says.
static int next_flamingo_token(size_t bytes_written, uint64_t *seed) {
    static const int alone[] = {0xf0, 0x9f, 0xa6, 0};
    static const int joined[] = {0xf0, 0x9f, 381, 380};
    return (random_below(seed, 2) ? alone : joined)[bytes_written % 4];
}

TEST(a_budget_never_ends_inside_a_character_nor_counts_over_4_more) {
    Markers m = open_markers_with_split_characters();
    for (uint64_t trial = 0; trial < 4000; trial++) {
        uint64_t seed = scramble(trial);
        int limit = (int)(trial / 2 % 20);
        bool by_reserve = trial % 2;
        Rules rules = {.max_tokens = 30, .thinking_budget = by_reserve ? -1 : limit};
        rules.answer_reserve = by_reserve ? limit + 1 : 0;
        Stream *s = stream_open(&m, &rules, &(Tokens){0}, 0);
        Events events = {0};
        Text thought = {0};
        int n = 0;
        int count = 0;
        for (int id = m.think_open; id != m.think_close && n < rules.max_tokens; n++) {
            if (n) id = stream_forced_token(s);
            if (id < 0) id = stream_fit_token(s, next_flamingo_token(thought.length, &seed));
            Slice bytes = tokenizer_bytes(m.tokenizer, id);
            if (!is_marker(&m, id)) text_add(&thought, bytes.data, bytes.length);
            count = stream_push(&events, s, id).token->usage.reasoning;
        }
        int most = by_reserve ? rules.max_tokens - rules.answer_reserve - 1 : limit + 4;  // "\n\n" follows
        CHECK(utf8_valid_prefix(thought.data, thought.length) == thought.length && count == n &&
                  count <= most && count >= most - 4,
              "trial %d: %d reasoning tokens of %d, for at most %d", (int)trial, count, n, most);
        stream_close(s);
        events_free(&events);
        text_free(&thought);
    }

    // With no character to finish, nothing of such a token is taken.
    Stream *s = stream_open(&m, &(Rules){.max_tokens = 9, .thinking_budget = 1},
                            &(Tokens){.items = &m.think_open, .count = 1}, 0);
    Slice taken = tokenizer_bytes(m.tokenizer, stream_fit_token(s, 380));
    CHECK(is_blank(taken), "the ending did not begin");
    stream_close(s);
    close_markers(&m);
}

// ---- Markers ----------------------------------------------------------------

TEST(any_added_token_may_have_the_id_0) {
    cJSON *tools = cJSON_Parse("[{\"function\":{\"name\":\"f\"}}]");
    Rules rules = {.max_tokens = 40,
                   .thinking_budget = -1,
                   .stops = &(Slice){"<|start|>", 9},
                   .n_stops = 1,
                   .separate_reasoning = true,
                   .tools = tools};
    for (int at_zero = EOS; at_zero < NO_TEXT; at_zero++) {
        Markers m = open_markers_with(usual_tags, false, at_zero);
        Tokens ids = encode(&m, "\n<think>a</think>b<tool_call>{\"name\":\"f\"}</tool_call>c<|start|>d");
        Outcome o = run_stream(&m, &rules, &ids);
        CHECK(slice_is(text_slice(&o.reasoning), "a") && slice_is(text_slice(&o.answer), "b[f]{}c") &&
                  slice_is(text_slice(&o.stop), "<|start|>") && o.finish == FINISH_STOP,
              "token %d: %s", at_zero, string_of(&o.answer));
        free_outcome(&o);

        Text written = run_budgeted(&m, &(Rules){.max_tokens = 3, .thinking_budget = -1, .answer_reserve = 9},
                                    "<think>", &ids);
        CHECK(slice_is(text_slice(&written), "\n\n</think>"), "token %d: %s", at_zero, written.data);
        text_free(&written);
        free(ids.items);
        close_markers(&m);
    }
    cJSON_Delete(tools);
}

TEST(a_thought_that_cannot_be_closed_does_not_open) {
    for (int lacking = 0; lacking < 4; lacking++) {
        const char *tags[4];
        memcpy(tags, usual_tags, sizeof tags);
        tags[lacking] = "<other>";
        Markers m = open_markers_with(tags, false, 0);
        Stream *s = stream_open(&m, &(Rules){.max_tokens = 1},
                                &(Tokens){.items = (int[]){THINK, UNTHINK}, .count = 2}, 0);
        CHECK(stream_phase(s) == (lacking < 2 ? UNDECIDED : ANSWERING) && stream_forced_token(s) < 0,
              "without tag %d", lacking);
        stream_close(s);
        close_markers(&m);
    }
    stream_close(NULL);
}

TEST(markers_are_found_only_where_a_model_can_write_them) {
    Markers m = open_markers_of(&headed, true, 0);
    const Tokenizer *t = m.tokenizer;
    Syntax other_start = headed;
    other_start.headers.start = "<other>";
    CHECK(can_mark_thoughts(&headed, t) && !can_mark_thoughts(&other_start, t), "the start of a header");
    CHECK(markers_of(&headed, t, CHANNEL).think_open == -1 &&
              markers_of(&headed, t, CHANNEL).think_close == -1 &&
              markers_of(&headed, t, OTHER_LAST).think_open == BODY &&
              markers_of(&headed, t, OTHER_LAST).ids[OTHER_LAST_MARKER] == -1,
          "ids past the logits");
    close_markers(&m);

    // Any marker may have the id 0.
    for (int at_zero = EOS; at_zero < NO_TEXT; at_zero++) {
        m = open_markers_of(&headed, true, at_zero);
        Tokens ids = encode(&m, "<|start|><c>a<o>H<e><|start|><c>b<o>i<|end|>");
        Outcome o = run_stream(
            &m, &(Rules){.max_tokens = 99, .thinking_budget = -1, .separate_reasoning = true}, &ids);
        CHECK(can_mark_thoughts(&headed, m.tokenizer) && slice_is(text_slice(&o.content), "i") &&
                  o.thinking == 6,
              "token %d: %s", at_zero, string_of(&o.content));
        free_outcome(&o);
        free(ids.items);
        close_markers(&m);
    }
}

// A program that uses the library has no template to go by.
TEST(a_tokenizer_alone_gives_the_first_syntax_that_it_can_mark) {
    static const struct {
        const char *tags[4];
        int row;
    } cases[] = {
        {{"<|channel>", "<channel|>", "<think>", "</think>"}, JSON_IN_TAGS},
        {{"<|channel>", "<channel|>", "[THINK]", "[/THINK]"}, MARKED_STRINGS},
        {{"<|message|>", "<|eom|>", "<a>", "<b>"}, ATEM},
        {{"<|channel>", "[/THINK]", "<a>", "<b>"}, JSON_IN_TAGS},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        Markers m = open_markers_with(cases[i].tags, true, 0);
        CHECK(m.syntax == &syntaxes[cases[i].row], "case %zu: row %td", i, m.syntax - syntaxes);
        close_markers(&m);
    }
}

TEST(each_eos_is_kept_once_while_there_is_room) {
    Markers m = {0};
    for (int id = -1; id <= MAX_EOS_IDS; id++) {
        markers_add_eos(&m, id);
        markers_add_eos(&m, id);
    }
    CHECK(m.n_eos == MAX_EOS_IDS, "%d are kept", m.n_eos);
    for (int i = 0; i < MAX_EOS_IDS; i++) CHECK(m.eos[i] == i, "number %d is %d", i, m.eos[i]);
}

// ---- Tool calls -------------------------------------------------------------
// tests/test_calls.c tries the reader. These try what the stream makes of its pieces.

static cJSON *parse_tools(void) {
    return cJSON_Parse(
        "[{\"function\":{\"name\":\"g\"}},{\"function\":{\"name\":\"f\",\"parameters\":{\"properties\":{"
        "\"s\":{\"type\":\"string\"},\"n\":{\"type\":\"integer\"},\"o\":{\"type\":[\"string\",\"null\"]}}}}}]");
}

#define TAGGED(text) "<tool_call>\n" text "\n</tool_call>"
#define XML(name, parameters) TAGGED("<function=" name ">\n" parameters "</function>")
#define VALUE(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define CALL_G TAGGED("{\"name\":\"g\"}")

#define FOUR_TIMES(text) text text text text
#define LONG_TEXT FOUR_TIMES(FOUR_TIMES("cccccccccccccccc"))
#define STOPPED_BY(string) .stops = &(Slice){string, sizeof(string) - 1}, .n_stops = 1

enum { GOES_ON = -1, STOP = FINISH_STOP, LENGTH = FINISH_LENGTH, CALLS = FINISH_TOOL_CALLS };

// Runs the whole text, with the limit at its last token only if it is to end by that.
static Outcome run_with_tools(const Markers *m, Rules rules, const char *written, int finish) {
    Tokens ids = encode(m, written);
    cJSON *tools = parse_tools();
    rules.tools = tools;
    rules.max_tokens = finish == LENGTH ? ids.count : ids.count + 1;
    Outcome o = run_stream(m, &rules, &ids);
    cJSON_Delete(tools);
    free(ids.items);
    return o;
}

static int finish_of(const Outcome *o) { return o->is_finished ? (int)o->finish : GOES_ON; }

// All that has been said once the text is written, and how the reply has ended, if it has.
TEST(calls_become_events_and_end_as_they_must) {
    static const Syntax own = {
        .calls = {
            .body = NAME_IN_JSON, .open = "<tool_call>", .name_key = "\"n\"", .arguments_key = "\"a\""}};
    const Slice several[] = {slice_of("1"), slice_of("2"), slice_of("3"), slice_of("xyz")};
    // clang-format off
    const struct {
        const char *why, *written, *said;
        int finish;
        Rules rules;
    } cases[] = {
        {"a short call waits", "<tool_call>{\"name\":\"f\",\"arguments\":{\"s\":\"a", "", GOES_ON, {.n_stops = 0}},
        {"and is text if it is cut", "<tool_call>{\"name\":\"f\",\"arguments\":{}", "<tool_call>{\"name\":\"f\",\"arguments\":{}", LENGTH, {.n_stops = 0}},
        {"but not if the model ends it", "<tool_call>{\"name\":\"f\",\"arguments\":{}<|end|>", "[f]{}", CALLS, {.n_stops = 0}},
        {"a long one is sent as it comes", "<tool_call><function=f><parameter=s>" LONG_TEXT, "[f]{\"s\":\"" LONG_TEXT, GOES_ON, {.n_stops = 0}},
        {"and stays unfinished if it fails", CALL_G "<tool_call><function=f><parameter=s>" LONG_TEXT "<|end|>",
         "[g]{}[f]{\"s\":\"" LONG_TEXT "<tool_call><function=f><parameter=s>" LONG_TEXT, STOP, {.n_stops = 0}},
        {"a whole call, and a limit", CALL_G, "[g]{}", LENGTH, {.n_stops = 0}},
        {"a call, and one that is text", CALL_G TAGGED("no") "<|end|>", "[g]{}" TAGGED("no"), CALLS, {.n_stops = 0}},
        {"half a character", XML("f", VALUE("s", "~")), "[f]{\"s\":\"\xef\xbf\xbd\"}", GOES_ON, {.n_stops = 0}},
        {"an ender's text is no part of a call", "<tool_call>{\"name\":\"g\"}<|end|>", "[g]{}<|end|>", CALLS, {.include_stop = true, .keep_special = true}},
        {"many pieces from one token", "{\"name\":\"f\",\"parameters\":{\"n\":\"x\"}$", "[f]{}n: \"x\"\na", GOES_ON, {.bare_calls = true}},

        {"the end of a turn is an EOS", CALL_G "^", "[g]{}", CALLS, {.end_of_turn = &(int){0}}},
        {"and is ignored like one", "a^b", "a", GOES_ON, {.end_of_turn = &(int){0}, .ignore_eos = true}},
        {"but a stop id is none", CALL_G "!", "[g]{}", STOP, {.end_of_turn = &(int){0}, .stop_ids = (int[]){'!'}, .n_stop_ids = 1}},
        {"the closing marker makes a call", "{\"name\":\"g\"}</tool_call>", "[g]{}", GOES_ON, {.n_stops = 0}},
        {"arguments that fail in half a character", "<tool_call><function=f><parameter=s>" LONG_TEXT "~<|end|>",
         "[f]{\"s\":\"" LONG_TEXT "\xef\xbf\xbd<tool_call><function=f><parameter=s>" LONG_TEXT "\xef\xbf\xbd", STOP, {.n_stops = 0}},
        {"text that was held counts as the ender's", "<tool_call>{\"xyz<|end|>", "<tool_call>{\"", STOP, {.min_tokens = 6, STOPPED_BY("xyz")}},
        {"only the first is wanted", CALL_G CALL_G, "[g]{}", CALLS, {.single_call = true}},
        {"and the rest of its token is dropped", "{\"name\":\"g\"$", "[g]{}", CALLS, {.single_call = true, .bare_calls = true}},
        {"a stop id comes before the only call", "<tool_call>{\"name\":\"g\"}^", "[g]{}", STOP, {.single_call = true, .stop_ids = (int[]){0}, .n_stop_ids = 1}},

        {"held text comes before a call", "xy" CALL_G, "xy[g]{}", GOES_ON, {STOPPED_BY("xyz")}},
        {"no stop spans or enters a call", "xy" XML("f", VALUE("s", "xyz")) "z xyz!", "xy[f]{\"s\":\"xyz\"}z ", STOP, {STOPPED_BY("xyz")}},
        {"nor one of several", "xy" XML("g", "") "z", "xy[g]{}z", GOES_ON, {.stops = several, .n_stops = COUNT(several)}},
        {"one meets what was no call", TAGGED("{\"xyz\": 1} x"), "<tool_call>\n{\"", STOP, {STOPPED_BY("xyz")}},
        {"also at the very end", "<tool_call>{\"xyz<|end|>", "<tool_call>{\"", STOP, {STOPPED_BY("xyz")}},
        {"and at the limit", "<tool_call>{\"xyz", "<tool_call>{\"", STOP, {STOPPED_BY("xyz")}},
        {"no call comes after a stop", "<think>" "<function=f><parameter=s>x</parameter></function>" CALL_G "<|end|>",
         "<think><function=f><parameter=s>", STOP, {.single_call = true, STOPPED_BY("x")}},
        {"not even from a thought", "<think>" CALL_G "x" CALL_G "<|end|>", "<think>[g]{}", STOP, {STOPPED_BY("x")}},

        {"a grammar's calls need their marker", "<function=g></function></tool_call>", "<function=g></function></tool_call>", GOES_ON, {.exact_calls = true}},
        {"a row of the model's own", TAGGED("{\"n\":\"g\"}") "<|end|>", "[g]{}", CALLS, {.syntax = &own}},
        {"a bare call begins the answer", "<think>a</think>{\"name\":\"g\"}<|end|>", "<think>a</think>[g]{}", CALLS, {.bare_calls = true, STOPPED_BY(">!")}},
        {"and not the thought", "<think>{\"name\":\"g\"}<|end|>", "<think>{\"name\":\"g\"}", STOP, {.bare_calls = true}},
        {"white space may lead to either", "\n<think>a</think>{\"name\":\"g\"}<|end|>", "\n<think>a</think>[g]{}", CALLS, {.bare_calls = true}},
        {"white space before an answer stays", "<think></think> a", " a", GOES_ON, {.bare_calls = true, .separate_reasoning = true}},
    };
    // clang-format on
    Markers m = open_markers();
    for (size_t i = 0; i < COUNT(cases); i++) {
        Rules rules = cases[i].rules;
        rules.thinking_budget = -1;
        bool is_cut = cases[i].finish == LENGTH || starts_with(cases[i].why, "and at the limit");
        Outcome o = run_with_tools(&m, rules, cases[i].written, is_cut ? LENGTH : GOES_ON);
        CHECK(!strcmp(string_of(&o.answer), cases[i].said) && finish_of(&o) == cases[i].finish,
              "%s: %s, finish %d", cases[i].why, string_of(&o.answer), finish_of(&o));
        CHECK(!starts_with(string_of(&o.content), "\xef\xbf\xbd"), "%s: a call's byte is content",
              cases[i].why);
        free_outcome(&o);
    }
    close_markers(&m);
}

TEST(what_one_token_releases_is_one_event) {
    Markers m = open_markers();
    Stream *s = stream_open(&m, &(Rules){.max_tokens = 9, STOPPED_BY("xyz")}, &(Tokens){0}, 0);
    Events events = {0};
    stream_push(&events, s, 'x');
    stream_push(&events, s, 'a');
    CHECK(events.list.count == 3 && events.list.items[1].text.length == 2, "%d events", events.list.count);

    stream_close(s);
    events_free(&events);
    close_markers(&m);
}

// Each byte is a token here, as is each marker. CALL_G has 16.
TEST(a_call_in_a_thought_counts_only_if_that_is_never_closed) {
    // clang-format off
    static const struct {
        const char *why, *written, *reasoning, *answer;
        int count, finish;
    } cases[] = {
        {"never closed", "<think>Hm" CALL_G "<|end|>", "Hm", "[g]{}", 3, CALLS},
        {"with more after it", "<think>Hm" CALL_G "\nok" CALL_G "<|end|>", "Hm", "[g]{}ok[g]{}", 3, CALLS},
        {"and no marker", "<think>H\n<function=g></function><|end|>", "H\n", "[g]{}", 3, CALLS},
        {"a quoted marker", "<think>No <tool_call> is due</think>Noon<|end|>", "No <tool_call> is due", "Noon", 13, STOP},
        {"is sent without delay", "<think>No <tool_call> i", "No <tool_call> i", "", 0, GOES_ON},
        {"and may come before a call", "<think><tool_call>?" CALL_G "<|end|>", "<tool_call>?", "[g]{}", 3, CALLS},
        {"so may what begins no call", "<think>{" CALL_G "<|end|>", "{", "[g]{}", 2, CALLS},
        {"a draft", "<think>" CALL_G "\nYes</think>" CALL_G "<|end|>", CALL_G "\nYes", "[g]{}", 22, CALLS},
        {"a draft that is dropped", "<think>" CALL_G "</think>No<|end|>", CALL_G, "No", 18, STOP},
        {"half a draft", "<think><tool_call>{\"n</think>No<|end|>", "<tool_call>{\"n", "No", 6, STOP},
        {"half a call", "<think><tool_call>{\"n<|end|>", "<tool_call>{\"n", "", 6, STOP},
        {"a limit", "<think>" CALL_G "\nH", CALL_G "\nH", "", 19, LENGTH},
        {"a stop id", "<think>" CALL_G "^", CALL_G, "", 18, STOP},
    };
    // clang-format on
    Markers m = open_markers();
    Rules rules = {
        .thinking_budget = -1, .separate_reasoning = true, .stop_ids = (int[]){0}, .n_stop_ids = 1};
    for (size_t i = 0; i < COUNT(cases); i++) {
        Outcome o = run_with_tools(&m, rules, cases[i].written, cases[i].finish);
        CHECK(!strcmp(string_of(&o.reasoning), cases[i].reasoning) &&
                  !strcmp(string_of(&o.answer), cases[i].answer) && o.thinking == cases[i].count &&
                  finish_of(&o) == cases[i].finish,
              "%s: \"%s\", \"%s\", %d tokens, finish %d", cases[i].why, string_of(&o.reasoning),
              string_of(&o.answer), o.thinking, finish_of(&o));
        free_outcome(&o);
    }
    close_markers(&m);
}

TEST(a_header_says_what_its_message_is) {
    static const struct {
        const char *text;
        int row;
        MessageKind kind;
    } cases[] = {
        {"assistant<|channel|>analysis<|message|>", HARMONY, THOUGHT_MESSAGE},
        {"assistant<|channel|>analysis to=python code<|message|>", HARMONY, THOUGHT_MESSAGE},
        {"assistant<|channel|>analysis to=functions.f<|message|>", HARMONY, CALL_MESSAGE},
        {"assistant<|channel|>commentary<|message|>", HARMONY, ANSWER_MESSAGE},
        {"assistant<|channel|>final <|constrain|>json<|message|>", HARMONY, ANSWER_MESSAGE},
        {"assistant to=self<|message|>", ATEM, THOUGHT_MESSAGE},
        {"assistant to=selfie<|message|>", ATEM, CALL_MESSAGE},
        {"assistant to=user<|message|>", ATEM, ANSWER_MESSAGE},
        {"assistant<|message|>", ATEM, ANSWER_MESSAGE},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        const HeaderSyntax *syntax = &syntaxes[cases[i].row].headers;
        Header header = {0};
        header_add(&header, slice_of(cases[i].text));
        CHECK(header_kind(&header, syntax) == cases[i].kind, "%s", cases[i].text);
        header_clear(&header);
        CHECK(header_kind(&header, syntax) == ANSWER_MESSAGE, "%s is not cleared", cases[i].text);
    }
}

// Each byte is a token here. In `headed`, a thought is on the channel a, and a tool's name follows "t.".
TEST(messages_and_reserved_calls_become_events) {
    // clang-format off
    const struct {
        const char *why;
        const Syntax *syntax;
        const char *written, *reasoning, *answer;
        int count, finish;
        Rules rules;
    } cases[] = {
#define APART .separate_reasoning = true
        {"a call after a thought", &headed, "<|start|><c>a<o>Hm<e><|start|>r<c>b to=t.f j<o>{\"n\":1}<|end|>", "Hm", "[f]{\"n\":1}", 7, CALLS, {APART}},
        {"on the thought's channel", &headed, "<|start|>r to=t.g<c>a<o>{}<|end|>", "", "[g]{}", 0, CALLS, {APART}},
        {"with no prefix", &headed, "<c>b to=g\n<o>{}<|end|>", "", "[g]{}", 0, CALLS, {APART}},
        {"which leaves a thought one", &headed, "<c>a to=g<o>{}<|end|>", "{}", "", 11, STOP, {APART}},
        {"a thought by its recipient", &headed, "<|start|> to=self<o>Hm<|end|>", "Hm", "", 13, STOP, {APART}},
        {"an answer by its recipient", &headed, "<|start|> to=user<o><c>to=user\t<o>{}", "", "{}", 0, GOES_ON, {APART}},
        {"an empty body", &headed, "<c> to=t.g<o><|end|>", "", "[g]{}", 0, CALLS, {APART}},
        {"before another message", &headed, "<c> to=t.g<o><e>", "", "[g]{}", 0, GOES_ON, {APART}},
        {"but not one that is cut", &headed, "<c> to=t.g<o>", "", "", 0, LENGTH, {APART}},
        {"two calls, and text", &headed, "<c> to=t.g<o>{}<e><c> to=t.f<o>{}<c>b<o>{}<|end|>", "", "[g]{}[f]{}{}", 0, CALLS, {APART}},
        {"only the first", &headed, "<c> to=t.g<o>{}<e><c>b<o>no", "", "[g]{}", 0, CALLS, {APART, .single_call = true}},
        {"a call, and one that is text", &headed, "<c> to=t.g<o>{}<e><c> to=t.x<o>{}<|end|>", "", "[g]{}{}", 0, CALLS, {APART}},
        {"an unfinished call is not forgotten", &headed, "<c> to=t.f<o>{\"s\":\"" LONG_TEXT "<e><c> to=t.g<o>{}<|end|>", "",
         "[f]{\"s\":\"" LONG_TEXT "{\"s\":\"" LONG_TEXT "[g]{}", 0, STOP, {APART}},
        {"a header too long to keep", &headed, "<c>a " LONG_TEXT LONG_TEXT " to=t.g<o>Hm<|end|>", "Hm", "", 526, STOP, {APART}},
        {"a thought after a call", &headed, "<c> to=t.g<o>{}<c>a<o>{}<|end|>", "{}", "[g]{}", 6, CALLS, {APART}},
        {"the text left whole", &headed, "<c>a<o>Hm<e><c> to=t.g<o>{}<|end|>", "", "<c>a<o>Hm<e><c> to=t.g<o>[g]{}", 6, CALLS, {.keep_markers = true}},

        {"a call after a label", &labelled, "<o>abHm<e><c>f{\"n\":1}<l><|end|>", "Hm", "[f]{\"n\":1}", 6, CALLS, {APART}},
        {"a thought between calls", &labelled, "<c>g{}<o>abHm<e><c>g{}<l><|end|>", "Hm", "[g]{}[g]{}", 6, CALLS, {APART}},
        {"a call in an open thought", &labelled, "<o>abH<c>g{}<l><|end|>", "H", "[g]{}", 4, CALLS, {APART}},
        {"whose EOS is no part of it", &labelled, "<o>abH<c>g{}<l><|end|>", "H", "[g]{}", 4, CALLS, {APART, .include_stop = true}},
        {"a draft stays as it was written", &labelled, "<o>ab<c>g{}<l><o><e>No<e><|end|>", "<c>g{}<l>", "No", 10, STOP, {APART}},
        {"a marker in a value is text", &labelled, "<c>f{\"s\":\"<l>\"}<l><|end|>", "", "[f]{\"s\":\"<l>\"}", 0, CALLS, {APART}},
        {"a failed call loses its markers", &labelled, "a<c>x{}<l>b<l><|end|>", "", "ax{}b", 0, STOP, {APART}},
#undef APART
    };
    // clang-format on
    for (size_t i = 0; i < COUNT(cases); i++) {
        Markers m = open_markers_of(cases[i].syntax, true, 0);
        Rules rules = cases[i].rules;
        rules.thinking_budget = -1;
        Outcome o = run_with_tools(&m, rules, cases[i].written, cases[i].finish);
        CHECK(!strcmp(string_of(&o.reasoning), cases[i].reasoning) &&
                  !strcmp(string_of(&o.answer), cases[i].answer) && o.thinking == cases[i].count &&
                  finish_of(&o) == cases[i].finish,
              "%s: \"%s\", \"%s\", %d tokens, finish %d", cases[i].why, string_of(&o.reasoning),
              string_of(&o.answer), o.thinking, finish_of(&o));
        free_outcome(&o);
        close_markers(&m);
    }
}

TEST(a_label_may_be_one_token_and_a_prompts_answer_costs_no_budget) {
    Syntax syntax = labelled;
    syntax.thought.label = "cccca";
    Markers m = open_markers_of(&syntax, true, 0);
    Tokens prompt = encode(&m, "<e>xyz");
    Rules rules = {.max_tokens = 9, .thinking_budget = 2, .separate_reasoning = true};
    Stream *s = stream_open(&m, &rules, &prompt, CHOICE);

    Events events = {0};
    Outcome o = {0};
    stream_push(&events, s, THINK);
    stream_push(&events, s, EOS - 2);  // the word ccccab
    collect(&o, &events);
    CHECK(slice_is(text_slice(&o.reasoning), "b") && stream_forced_token(s) < 0, "%s",
          string_of(&o.reasoning));

    s->budget.label = "a";
    CHECK(read_label(s, (Slice){"a\0", 2}).length == 1, "a NUL was taken for the label's own");

    stream_close(s);
    events_free(&events);
    free_outcome(&o);
    free(prompt.items);
    close_markers(&m);
}

// The reader hides a failed call's markers, which a reply that is left whole must keep.
TEST(a_message_to_a_tool_is_text_if_there_are_no_tools) {
    Syntax with_markers = headed;
    with_markers.headers.last[1] = NULL;
    with_markers.calls.inner_markers[0] = "<l>";
    Markers m = open_markers_of(&with_markers, false, 0);
    Tokens ids = encode(&m, "<c> to=t.g<o>{<l>}");
    for (int apart = 0; apart < 2; apart++) {
        Rules rules = {
            .max_tokens = 99, .thinking_budget = -1, .separate_reasoning = apart, .keep_special = true};
        Outcome o = run_stream(&m, &rules, &ids);
        CHECK(!strcmp(string_of(&o.answer), apart ? "{}" : "<c> to=t.g<o>{<l>}"), "%s", string_of(&o.answer));
        free_outcome(&o);
    }
    free(ids.items);
    close_markers(&m);
}

// The count never goes back, and the engine can see what the thought holds.
TEST(a_held_call_is_counted_once_the_thought_closes) {
    Markers m = open_markers();
    cJSON *tools = parse_tools();
    Tokens ids = encode(&m, "<think>H" CALL_G "H</think>" CALL_G);
    Stream *s =
        stream_open(&m, &(Rules){.max_tokens = 99, .thinking_budget = -1, .tools = tools}, &(Tokens){0}, 0);
    Events events = {0};
    for (int n = 1; n <= ids.count; n++) {
        int count = stream_push(&events, s, ids.items[n - 1]).token->usage.reasoning;
        HeldCall held = n < 18 ? PART_OF_CALL_HELD : WHOLE_CALL_HELD;
        if (n <= 2 || n >= 20) held = NO_CALL_HELD;
        CHECK(count == (n < 20 ? MIN(n, 2) : 20) && stream_held_call(s) == held, "token %d: %d", n, count);
    }
    CHECK(stream_call_syntax(s) == &syntaxes[JSON_IN_TAGS].calls, "it was read by another row");
    stream_close(s);

    // Once the reply has ended, nothing is held.
    s = stream_open(&m, &(Rules){.max_tokens = 99, .thinking_budget = -1, .tools = tools}, &(Tokens){0}, 0);
    for (int i = 0; i <= 18; i++) stream_push(&events, s, i < 18 ? ids.items[i] : EOS);
    CHECK(stream_held_call(s) == NO_CALL_HELD, "a call is held");

    stream_close(s);
    events_free(&events);
    free(ids.items);
    cJSON_Delete(tools);
    close_markers(&m);
}

// Adds a random call of f to what the model writes, and to what must be said.
static void add_random_call(Text *written, Text *said, uint64_t *seed) {
    static const struct {
        const char *key, *raw, *json;
    } arguments[] = {
        {"s", "xyz", "\"xyz\""},
        {"s", "12", "\"12\""},
        {"s", "", "\"\""},
        {"s", "ü€\\", "\"ü€\\\\\""},
        {"s", "\"}\n</tool_call>", "\"\\\"}\\n</tool_call>\""},
        {"n", "12", "12"},
        {"x", "[[],{\"a\":1}]", "[[],{\"a\":1}]"},
        {"o", "null", "null"},
        {"o", "a long \"one\"", "\"a long \\\"one\\\"\""},
    };
    Text json = {0};
    Text pairs = {0};
    for (int n = random_up_to(seed, 3); n > 0; n--) {
        int i = random_up_to(seed, COUNT(arguments) - 1);
        if (strstr(string_of(&pairs), (char[]){'=', arguments[i].key[0], 0})) continue;  // each key once
        text_printf(&json, "%s\"%s\":%s", json.length ? "," : "", arguments[i].key, arguments[i].json);
        text_printf(&pairs, VALUE("%s", "%s"), arguments[i].key, arguments[i].raw);
    }

    int form = random_up_to(seed, 2);
    if (form == 0) text_printf(written, XML("f", "%s"), string_of(&pairs));
    if (form == 1) text_printf(written, TAGGED("{\"name\": \"f\", \"arguments\": {%s}}"), string_of(&json));
    if (form == 2) text_printf(written, TAGGED("{\"arguments\": {%s}, \"name\": \"f\"}"), string_of(&json));
    text_printf(said, "[f]{%s}", string_of(&json));
    text_free(&json);
    text_free(&pairs);
}

// Each is built from parts, so what it must say is known: perhaps a thought, then texts and calls in turn.
TEST(random_replies_with_calls_say_what_they_were_built_from) {
    static const char *const thoughts[] = {"", "<think>xyz</think>", "<think>xyz"};
    static const char *const texts[] = {"", "", "x", "xy", "z", "yz\n", "a xyz b", "<b>{}", "é"};
    Markers m = open_markers();
    cJSON *tools = parse_tools();
    for (int number = 0; number < 400; number++) {
        uint64_t seed = scramble(number);
        Rules rules = {.thinking_budget = -1, .separate_reasoning = true, .tools = tools, STOPPED_BY("xyz")};
        rules.single_call = one_in(&seed, 4);
        int thought = random_up_to(&seed, 2);
        Text written = {0};
        Text said = {0};
        text_put(&written, thoughts[thought]);

        // A thought that is left open must run into a call.
        Finish finish = FINISH_STOP;
        for (int turn = 0; turn < 4; turn++) {
            const char *text = turn == 0 && thought == 2 ? "" : PICK(&seed, texts);
            const char *stop = strstr(text, "xyz");
            text_put(&written, text);
            text_add(&said, text, stop ? (size_t)(stop - text) : strlen(text));
            if (stop) finish = FINISH_STOP;
            if (stop || (turn && one_in(&seed, 3))) break;

            add_random_call(&written, &said, &seed);
            if (one_in(&seed, 2)) text_put(&written, "\n\n");
            finish = FINISH_TOOL_CALLS;
            if (rules.single_call) break;
        }

        Tokens ids = encode(&m, written.data);
        PUSH(&ids, EOS);
        rules.max_tokens = ids.count;
        Outcome o = run_stream(&m, &rules, &ids);
        CHECK(same_text(&o.answer, &said) && o.finish == finish &&
                  slice_is(text_slice(&o.reasoning), thought ? "xyz" : ""),
              "%s gave %s, finish %d", written.data, string_of(&o.answer), o.finish);
        free_outcome(&o);
        free(ids.items);
        text_free(&written);
        text_free(&said);
    }
    cJSON_Delete(tools);
    close_markers(&m);
}

// ---- Cost -------------------------------------------------------------------

// The sanitizers' allocator calls these hooks. Without a sanitizer the function is absent.
__attribute__((weak)) int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void *, size_t),
                                                                    void (*)(const volatile void *));
static _Thread_local size_t n_allocations;
static void on_allocate(const volatile void *memory, size_t size) { n_allocations += memory || size; }
static void on_free(const volatile void *memory) { (void)memory; }

// The reply begins with a thought, and then every thousand tokens changes from that to an answer or back.
static void check_no_allocations(Markers m, const char *to_thought, const char *to_answer) {
    Slice stops[] = {slice_of("Question:"), slice_of("</s>"), slice_of("ababababababababc"),
                     slice_of("\n\n\n!")};
    Rules rules = {
        .max_tokens = 60000, .thinking_budget = -1, .stops = stops, .n_stops = 4, .separate_reasoning = true};
    Tokens changes[] = {encode(&m, to_thought), encode(&m, to_answer)};
    Stream *s = stream_open(&m, &rules, &(Tokens){0}, 0);
    Events events = {0};
    size_t when_warm = 0;
    uint64_t seed = 0;
    for (int i = 0; i < 50000; i++) {
        if (i == 3000) when_warm = n_allocations;
        const Tokens *change = &changes[i / 1000 % 2];
        int word = 0xc0 + (int)random_below(&seed, EOS - 0xc0);
        stream_push(&events, s, i % 1000 < change->count ? change->items[i % 1000] : word);
        events_clear(&events);
    }
    CHECK(when_warm && n_allocations == when_warm, "%s: %zu allocations", to_thought,
          n_allocations - when_warm);

    stream_close(s);
    events_free(&events);
    free(changes[0].items);
    free(changes[1].items);
    close_markers(&m);
}

TEST(a_token_allocates_nothing) {
    if (!__sanitizer_install_malloc_and_free_hooks) {
        test_skip("it needs a sanitizer's allocator");
        return;
    }
    __sanitizer_install_malloc_and_free_hooks(on_allocate, on_free);
    check_no_allocations(open_markers(), "<think>", "</think>");
    check_no_allocations(open_markers_of(&labelled, true, 0), "<o>ab", "<e>");
    check_no_allocations(open_markers_of(&headed, true, 0), "<e><|start|>r<c>a<o>", "<e><|start|>r<c>b<o>");
}
