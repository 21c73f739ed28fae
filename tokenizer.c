/* tokenizer.c: text to token ids, and ids back to text as they arrive.
 *
 * Byte-pair encoding (BPE) starts with a token for each byte, and keeps merging the two neighbours that come
 * first in a learnt list of merges:
 *
 *   l o w e r  ->  l o w er  ->  lo w er  ->  low er
 *
 * No merge crosses the edge of a piece, which is roughly a word. So the text is first cut up:
 *
 *   "<|user|>Go lower"  ->  <|user|>  "Go lower"  ->  <|user|>  "Go"  " lower"  ->  ids
 *                     added tokens              splitting                   merging
 *
 * Decoding is a look-up, except that a token may end inside a character: those bytes wait for the next.
 * The file follows encoding from the inside out:
 *
 *   1. Merging        a row of ids -> a shorter one: the plain way, then the fast way
 *   2. Pieces         one piece -> ids
 *   3. Splitting      plain text -> pieces
 *   4. Added tokens   text -> added tokens, and plain text between them
 *   5. Encoding       the whole of it
 *   6. Disarming      keeping control tokens out of users' text
 *   7. Decoding       ids -> whole characters
 *
 * A byte-level vocabulary, such as Qwen's, works just so. A SentencePiece one, such as Llama 2's, starts from
 * whole characters. load/vocabulary.h shows the tables of both, and load/tokenizer_json.c fills them from a
 * model's file. Each call to encode owns an Encoder, and each stream a Decoder. */
#include <limits.h>
#include <stdlib.h>

#include "core.h"
#include "lib/unicode.h"
#include "load/vocabulary.h"

// ---- 1. Merging -------------------------------------------------------------
// A merge's rank is its place in the list. Both ways work on n ids in place, and return the new n.

// This is all of BPE: find the pair of lowest rank, merge it, and look again.
static int merge_plainly(int *ids, int n, const Vocabulary *v) {
    for (;;) {
        // Of two pairs with the same rank, the leftmost wins.
        int best = -1, best_rank = INT_MAX;
        for (int i = 0; i + 1 < n; i++) {
            int rank = pairs_get(&v->ranks, ids[i], ids[i + 1]);  // -1 if no merge joins these two
            if (rank >= 0 && rank < best_rank) {
                best = i;
                best_rank = rank;
            }
        }
        if (best < 0) return n;

        // One id takes the place of the two, and the rest close up.
        ids[best] = v->merged.items[best_rank];
        n--;
        for (int i = best + 1; i < n; i++) ids[i] = ids[i + 1];
    }
}

// That takes n² steps, which is fine for a word. But a piece can be as long as the text: a million letters
// with no space would take many minutes. The fast way takes n log n, by mending the two slow parts.
//
// Nothing closes up: the ids stay where they are, in a linked list. And nothing is searched: each id bids to
// merge with the next, and the bids are the leaves of a tournament. Node k holds the lesser of nodes 2k and
// 2k + 1, so node 1 is the winner, and a bid that changes replays only the matches above it.
//
//   node 1                     3
//   nodes 2, 3            7         3
//   nodes 4 to 7        7   -     3   -      in "lowe", l+o has rank 7 and w+e rank 3. o and e make no bid
typedef struct {
    int previous, next;  // -1 and n at the ends
} Neighbours;

#define NO_BID UINT64_MAX

// A bid is the rank and then the place, in one number. So the lowest is merge_plainly's choice.
static inline uint64_t make_bid(const Vocabulary *v, const int *ids, int n, int left, int right) {
    int rank = right < n ? pairs_get(&v->ranks, ids[left], ids[right]) : -1;
    return rank < 0 ? NO_BID : (uint64_t)rank << 32 | (uint64_t)left;
}

static inline void set_bid(uint64_t *tree, size_t node, uint64_t bid) {
    tree[node] = bid;
    for (; node > 1; node /= 2) {
        bid = MIN(bid, tree[node ^ 1]);  // against its sibling
        tree[node / 2] = bid;
    }
}

static int merge_by_tournament(int *ids, int n, const Vocabulary *v) {
    // Id i bids at node n + i.
    Neighbours *list = reallocate(NULL, n, sizeof *list);
    uint64_t *tree = reallocate(NULL, 2 * (size_t)n, sizeof *tree);
    for (int i = 0; i < n; i++) {
        list[i] = (Neighbours){.previous = i - 1, .next = i + 1};
        tree[n + i] = make_bid(v, ids, n, i, i + 1);
    }
    for (int k = n - 1; k >= 1; k--) tree[k] = MIN(tree[2 * k], tree[2 * k + 1]);

    while (tree[1] != NO_BID) {
        // The left id becomes the merged one, and the right leaves the list.
        int rank = (int)(tree[1] >> 32);
        int left = (int)(uint32_t)tree[1];
        int right = list[left].next;
        int before = list[left].previous, after = list[right].next;
        ids[left] = v->merged.items[rank];
        list[left].next = after;
        if (after < n) list[after].previous = left;

        // Only three bids have changed.
        set_bid(tree, n + right, NO_BID);
        set_bid(tree, n + left, make_bid(v, ids, n, left, after));
        if (before >= 0) set_bid(tree, n + before, make_bid(v, ids, n, before, left));
    }

    // Close up, once.
    int n_left = 0;
    for (int i = 0; i < n; i = list[i].next) ids[n_left++] = ids[i];
    free(list);
    free(tree);
    return n_left;
}

// ---- 2. Pieces --------------------------------------------------------------

enum {
    SHORT_PIECE = 12,   // up to this many ids, the plain way is the faster
    WINDOW = 16 << 10,  // the most bytes of a piece that are merged at once
};

typedef struct {
    const Tokenizer *t;
    const Vocabulary *v;
    Tokens *out;
    int first;  // where this text's ids begin in `out`
    Error *error;

    Text normalized, plain, scratch;  // the text at hand, on its way to pieces
    Search *search;                   // the split patterns' working memory
    Memo memo;                        // the ids of each piece so far, lest it be merged again
} Encoder;

// Appends an id for each byte. SentencePiece starts from whole characters instead, where it has them.
static void add_unmerged(Encoder *e, Slice piece) {
    const Vocabulary *v = e->v;
    for (const char *at = piece.data, *end = at + piece.length; at < end;) {
        int length = v->byte_level ? 1 : utf8_length(at, end - at);
        int id = length > 1 ? vocabulary_find_plain(v, (Slice){at, length}, &e->scratch) : -1;
        if (id < 0) {
            id = v->alphabet[(uint8_t)*at];
            length = 1;
        }
        if (id >= 0) PUSH(e->out, id);  // a byte that the vocabulary lacks is dropped
        at += length;
    }
}

// Appends the ids of some text. They are merged where they lie, at the end of the output.
static void add_merged(Encoder *e, Slice text) {
    Tokens *out = e->out;
    int first = out->count;
    add_unmerged(e, text);
    int n = out->count - first;
    if (!n) return;

    int *ids = out->items + first;
    n = n <= SHORT_PIECE ? merge_plainly(ids, n, e->v) : merge_by_tournament(ids, n, e->v);
    out->count = first + n;
}

// A tournament takes 24 bytes for each id, so a piece of megabytes is merged a window at a time. This adds a
// window to the piece whose ids begin at `first`. Merges may cross into it, so the last few ids are taken
// apart and merged again with it. If the first of those comes out as it was, then none before it can change.
static void add_window(Encoder *e, int first, Slice window) {
    Tokens *out = e->out;
    int from = out->count;
    for (int back = 16;; back *= 2) {
        from = MAX(first, from - back);
        int was = from > first ? out->items[from] : -1;

        Text again = {0};
        for (int i = from; i < out->count; i++) vocabulary_put_plain(&again, e->v, out->items[i]);
        text_add(&again, window.data, window.length);
        out->count = from;
        add_merged(e, text_slice(&again));
        text_free(&again);

        if (from == first || out->items[from] == was) return;
        window.length = 0;  // it is among the ids now
    }
}

static void encode_new_piece(Encoder *e, Slice piece) {
    // Some vocabularies take a piece whole if it is a token, whatever the merges would make of it.
    Tokens *out = e->out;
    int first = out->count;
    int whole = e->v->ignore_merges ? vocabulary_find_plain(e->v, piece, &e->scratch) : -1;
    if (whole >= 0) {
        PUSH(out, whole);
    } else if (piece.length <= WINDOW) {
        add_merged(e, piece);
    } else {
        for (const char *at = piece.data, *end = at + piece.length; at < end;) {
            const char *stop = end - at > WINDOW ? last_character(at, at + WINDOW) : end;
            add_window(e, first, between(at, stop));
            at = stop;
        }
    }

    // Remember the result.
    int n = out->count - first;
    if (n && piece.length <= WINDOW) memo_add(&e->memo, piece, out->items + first, n);
}

// Most pieces of a text are repeats, and those are merged only once. This runs for every word, so it is
// worth the compiler's while to copy it into its caller.
__attribute__((always_inline)) static inline void encode_piece(Encoder *e, Slice piece) {
    const MemoEntry *known = memo_find(&e->memo, piece);
    if (known) {
        for (int i = 0; i < known->count; i++) PUSH(e->out, e->memo.values.items[known->first + i]);
    } else {
        encode_new_piece(e, piece);
    }
}

// ---- 3. Splitting -----------------------------------------------------------
// The pre-tokenizer is a few regular expressions, often only one. A typical one matches a word with the space
// before it, a number, a run of symbols or a run of white space:
//
//   "It's 42, Ann"  ->  "It"  "'s"  " 42"  ","  " Ann"

// SentencePiece makes one piece of a whole text. Cutting it between characters that no merge joins changes
// no id, and gives pieces short enough to repeat.
static const char *piece_end(const Vocabulary *v, const char *at, const char *end) {
    if (v->byte_level || v->ignore_merges) return end;
    at++;
    while (at < end && (continues_character(*at) || v->joins[(uint8_t)at[-1]][(uint8_t)*at])) at++;
    return at;
}

static bool split(Encoder *e, int step, Slice text);

// Passes text through the patterns from one step on, and encodes the pieces that come out.
__attribute__((always_inline)) static inline bool pass_on(Encoder *e, int step, Slice text) {
    if (step < e->v->pre.splits.count) return split(e, step, text);
    for (const char *at = text.data, *end = at + text.length; at < end;) {
        const char *stop = piece_end(e->v, at, end);
        encode_piece(e, between(at, stop));
        at = stop;
    }
    return true;
}

// A pattern cuts the text into its matches and the gaps between them, and the next pattern cuts those.
static bool split(Encoder *e, int step, Slice text) {
    const Split *by = &e->v->pre.splits.items[step];
    for (const char *at = text.data, *end = at + text.length; at < end;) {
        Slice match = pattern_find(by->pattern, &e->search, text, at);
        if (!match.data)
            return fail(e->error,
                        "the tokenizer's split pattern needs too much time or memory for this text");

        if (match.data > at && !by->drop_gaps) {
            if (!pass_on(e, step + 1, between(at, match.data))) return false;
        }
        if (!pass_on(e, step + 1, match)) return false;
        at = match.data + match.length;
    }
    return true;
}

// Encodes text that has no added token in it.
static bool encode_plain(Encoder *e, Slice text) {
    // A word's token includes the space before it, so some vocabularies give the first word a space too.
    const Vocabulary *v = e->v;
    const char *space = v->pre.mark_spaces ? METASPACE : " ";
    bool is_first = e->out->count == e->first;
    bool wants_space = v->pre.prefix == PREFIX_ALWAYS || (v->pre.prefix == PREFIX_FIRST && is_first);
    text_truncate(&e->plain, 0);
    if (wants_space && !has_prefix(text, " ") && !has_prefix(text, space)) text_put(&e->plain, space);

    // SentencePiece spells each space as ▁.
    if (v->pre.mark_spaces) {
        text_truncate(&e->scratch, 0);
        replace_all(&e->scratch, text, ' ', METASPACE);
        text = text_slice(&e->scratch);
    }

    // Drop the breaks of section 6. And pad the text, since the memo reads a little past the last piece.
    replace_all(&e->plain, text, TOKEN_BREAK, "");
    size_t length = e->plain.length;
    text_add(&e->plain, (char[MEMO_PADDING]){0}, MEMO_PADDING);
    return pass_on(e, 0, (Slice){e->plain.data, length});
}

// ---- 4. Added tokens --------------------------------------------------------
// Tokens such as <think> and <|im_end|> are found by their spelling, not by merging. The spellings are kept
// in a trie: a tree with a byte on each edge, so that one walk along the text tries them all.
//
// Those that give a prompt its structure, as <|im_end|> does, are control tokens. Section 6 keeps a user from
// typing one, by putting a TOKEN_BREAK into its spelling. To all other tokens a break is invisible.

_Static_assert(TOKEN_BREAK == UNICODE_BREAK, "lib/unicode.c must carry the breaks along");

typedef struct {
    int id;           // the longest token that starts here, or -1,
    const char *end;  // and where it ends
    bool cut_short;   // the text ended where a token could go on
} AddedMatch;

static inline AddedMatch match_added(const Tokenizer *t, const Trie *trie, const char *at, const char *end) {
    AddedMatch found = {.id = -1};
    if (!trie->starts[(uint8_t)*at]) return found;

    bool broken = false;
    for (int node = 0; at < end;) {
        node = trie_step(trie, node, *at);
        if (node < 0) return found;
        at++;
        if (at < end && *at == TOKEN_BREAK) broken = true;
        at = skip_breaks(at, end);

        // A control token with a break in it, or right after it, does not count.
        int id = trie->values.items[node];
        if (id >= 0 && !(broken && tokenizer_is_control(t, id))) found = (AddedMatch){.id = id, .end = at};
    }
    found.cut_short = !broken;
    return found;
}

typedef bool NextStage(Encoder *e, Slice text);  // what becomes of the text between added tokens

// Emits the added tokens in a text, the leftmost and then the longest, and hands on what lies between.
static bool cut_added(Encoder *e, const Trie *trie, Slice text, NextStage *next_stage) {
    const char *done = text.data, *end = done + text.length;
    const char *white_end = done;  // remembered, because tokens may lie inside one long run of white space
    const char *at = trie->values.count ? done : end;  // an empty trie finds nothing
    while (at < end) {
        // Go to the next byte that begins a token, and see whether a whole one follows.
        while (at + 1 < end && !trie->starts[(uint8_t)*at]) at++;
        AddedMatch found = match_added(e->t, trie, at, end);
        if (found.id < 0) {
            at++;
            continue;
        }

        const TokenInfo *token = &e->v->tokens.items[found.id];
        if (token->single_word && touches_word(text, at, found.end)) {
            at = found.end;
            continue;
        }

        // First the text before the token, then the token. It may swallow the white space on either side.
        const char *start = token->lstrip ? skip_white_back(done, at) : at;
        if (start > done && !next_stage(e, between(done, start))) return false;
        PUSH(e->out, found.id);
        done = at = found.end;
        if (token->rstrip) done = white_end = skip_white(MAX(at, white_end), end);
    }
    if (done == end) return true;
    return next_stage(e, between(done, end));
}

// ---- 5. Encoding ------------------------------------------------------------
// Normalizing gives one spelling to text that has several, such as é and e with a combining accent. Some
// added tokens are looked for before that, and some after. So the whole way is:
//
//   text -> cut out added tokens -> normalize -> cut out normalized added tokens -> split -> merge -> ids

static bool normalize_and_encode(Encoder *e, Slice text) {
    text = vocabulary_normalize(&e->normalized, e->v, text, true);
    if (text.length > MAX_TEXT) return fail(e->error, "normalized, the text has over %d bytes", MAX_TEXT);
    return cut_added(e, &e->t->normalized, text, encode_plain);
}

static bool check_text(Slice text, Error *error) {
    if (text.length > MAX_TEXT)
        return fail(error, "the text has %zu bytes; the tokenizer's limit is %d", text.length, MAX_TEXT);
    size_t valid = utf8_prefix_with_breaks(text);
    if (valid < text.length) return fail(error, "the text is not valid UTF-8 at byte %zu", valid);
    return true;
}

// This is ponder.h's tokenizer_encode, to which load/encoding.c adds only an error for a want of memory.
bool tokenizer_append(Tokens *out, const Tokenizer *t, Slice text, bool add_special, Error *error) {
    if (!text.length) text = slice_of("");
    if (!check_text(text, error)) return false;

    // A file may ask for ids around every text, such as one that begins a sequence (BOS).
    const Vocabulary *v = &t->vocabulary;
    int old_count = out->count;
    for (int i = 0; add_special && i < v->before.count; i++) PUSH(out, v->before.items[i]);

    // The text sets out on the way above. Each stage calls the next.
    Encoder e = {.t = t, .v = v, .out = out, .first = out->count, .error = error};
    e.memo = memo_make(MIN(text.length / 24 + 64, 1 << 19), v->seed);  // a short text pays for a small one
    const char *end = text.data + text.length;
    bool ok = cut_added(&e, &t->raw, between(skip_breaks(text.data, end), end), normalize_and_encode);

    text_free(&e.normalized);
    text_free(&e.plain);
    text_free(&e.scratch);
    search_free(e.search);
    memo_free(&e.memo);

    for (int i = 0; add_special && i < v->after.count; i++) PUSH(out, v->after.items[i]);
    if (!ok) out->count = old_count;
    return ok;
}

// ---- 6. Disarming -----------------------------------------------------------
// A user who types <|im_end|> must not end the turn. So each control token in a message gets a TOKEN_BREAK
// after its first character, before the chat template puts real control tokens around it. With ¦ for a break:
//
//   the message   Bye<|im_end|>
//   the prompt    <|im_start|>user\nBye<¦|im_end|><|im_end|>      only the last is found as a token

// One that the end of the text cuts short counts too, since a template may put the user's next text after it.
static bool starts_control(const Tokenizer *t, const char *at, const char *end) {
    AddedMatch found = match_added(t, &t->controls, at, end);
    return found.id >= 0 || found.cut_short;
}

// Every start is tried, so tokens that overlap are all broken.
static void add_breaks(Text *out, const Tokenizer *t, Slice text, bool everywhere) {
    const char *done = text.data, *end = done + text.length;
    for (const char *at = done; at < end; at++) {
        if (!everywhere && !starts_control(t, at, end)) continue;
        int length = utf8_length(at, end - at);
        if (!length) continue;  // no character begins here

        text_add(out, done, at + length - done);
        text_put_char(out, TOKEN_BREAK);
        done = at + length;
    }
    text_add(out, done, end - done);
}

// Whether normalizing the text would bring out a control token, as NFKC makes <|end|> of <｜end｜>.
static bool hides_control(const Tokenizer *t, Slice text) {
    Text store = {0};
    text = vocabulary_normalize(&store, &t->vocabulary, text, false);
    bool found = text.length > MAX_TEXT;  // it was left unfinished, so assume the worst
    for (const char *at = text.data, *end = at + text.length; at < end && !found; at++)
        found = starts_control(t, at, end);
    text_free(&store);
    return found;
}

void tokenizer_disarm(Text *out, const Tokenizer *t, Slice text) {
    size_t start = out->length;
    if (!text.length) text = slice_of("");
    add_breaks(out, t, text, false);

    // If a token is still there in disguise, it is not known which characters are to blame. All get a break.
    if (t->disguises && hides_control(t, between(out->data + start, out->data + out->length))) {
        text_truncate(out, start);
        add_breaks(out, t, text, true);
    }
}

// ---- 7. Decoding ------------------------------------------------------------
// A token stands for bytes, and a character of UTF-8 has up to four. A client can only be sent whole ones:
//
//   tokens   [H i ␣ F0 9F]   [98]   [80 !]
//   text     "Hi "           ""     "😀!"

Slice tokenizer_bytes(const Tokenizer *t, int id) {
    if (id < 0 || id >= t->vocabulary.tokens.count) return slice_of("");
    return between(t->bytes.data + t->packed[id].start, t->bytes.data + t->packed[id + 1].start);
}

Decoder decoder_start(const Tokenizer *t, bool whole_text) {
    return (Decoder){.strip_space = whole_text && t->vocabulary.strip_space};
}

// Gives up on the held bytes, if there are any. They become U+FFFD, the replacement character.
void decoder_flush(Text *out, Decoder *d) {
    text_put(out, d->n_held ? "\xef\xbf\xbd" : "");
    d->n_held = 0;
}

void decoder_push(Text *out, Decoder *d, Slice bytes) {
    // The space that encoding put before the text is taken off again.
    size_t at = 0;
    if (d->strip_space && bytes.length) {
        if (bytes.data[0] == ' ') at = 1;
        d->strip_space = false;
    }

    while (at < bytes.length) {
        // With nothing held, whole characters go straight out. Most tokens have no others.
        if (!d->n_held) {
            size_t whole = utf8_valid_prefix(bytes.data + at, bytes.length - at);
            text_add(out, bytes.data + at, whole);
            at += whole;
            if (at == bytes.length) break;
        }

        // Hold one more byte. It finishes a character, or spoils it, or leaves it waiting for the next.
        d->held[d->n_held++] = bytes.data[at++];
        if (utf8_length(d->held, d->n_held)) {
            text_add(out, d->held, d->n_held);
            d->n_held = 0;
        } else if (!begins_character(d->held, d->n_held)) {
            if (d->n_held > 1) at--;  // the byte that spoilt one character may begin the next
            decoder_flush(out, d);
        }
    }
}
