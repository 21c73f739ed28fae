/* tokenizer.c: text to token ids, and ids back to text as they arrive.
 *
 * Encoding cuts the text into word-like pieces, then merges the symbols of each piece, lowest rank first:
 *
 *   text -> cut out added tokens -> normalize -> cut out normalized added tokens -> split -> merge -> ids
 *
 * Decoding is a look-up, except that a token may end inside a character: those bytes wait for the next.
 *
 *   1. Tables        the vocabulary, the merges and the added tokens
 *   2. Characters    their classes, and normalization
 *   3. Merging       one piece -> ids
 *   4. Splitting     text -> pieces
 *   5. Encoding      added tokens, and keeping them out of users' text
 *   6. Decoding      ids -> whole characters
 *   7. Loading       tokenizer.json
 *
 * A Tokenizer is read-only once open. Each call to encode owns an Encoder, and each stream a Decoder. */
#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "lib/json.h"
#include "ponder.h"

enum {
    MAX_IDS = 1 << 21,
    MAX_MERGES = (1 << 22) - 1,
    MAX_SPELLING = 1 << 16,  // bytes of one token
    MAX_ADDED = 512,         // bytes of one added token
    MAX_STEPS = 16,          // of the normalizer; of the pre-tokenizer; ids put around a text
    MAX_PATTERN = 8192,      // bytes
    MAX_EFFORT = 500,        // steps of a pattern for each byte that it splits
    MAX_TEXT = 64 << 20,     // bytes
};

#define METASPACE "\xe2\x96\x81"  // U+2581, SentencePiece's way to write a space

// ---- 1. Tables --------------------------------------------------------------

typedef struct {               // what is known of one id
    uint32_t spelling, bytes;  // where they lie in the pool: as the file writes it, and what it stands for
    uint16_t spelling_length, length;
    bool in_vocab : 1, added : 1, special : 1, control : 1;
    bool lstrip : 1, rstrip : 1, single_word : 1;  // it swallows white space; it may not touch a word
} Entry;

typedef struct {      // a hash table: (left, right) -> value
    uint64_t *slots;  // 21 bits of left, 21 of right and 22 of value + 1; or 0
    uint64_t seed;
    size_t mask;
} Pairs;

typedef struct {  // a set of added tokens. Node 0 is the root
    Pairs edges;  // (node, byte) -> node
    Tokens ids;   // for each node, the token that ends there or -1
    bool starts[256];
} Trie;

typedef struct {  // one step of the normalizer
    enum { UNICODE_FORM, PREPEND, REPLACE } kind;
    utf8proc_option_t form;
    char from[5], to[5];  // one character each
} Rewrite;

// A pattern written out in C. It returns the end of the match that starts at `at`.
typedef struct Step Step;
typedef const char *Matcher(const Step *step, const char *at, const char *end);

struct Step {  // one step of the pre-tokenizer: it cuts the pieces of the step before
    enum { SPLIT, MARK_SPACES, PREFIX_SPACE } kind;
    enum { ISOLATED, REMOVED, WITH_PREVIOUS, WITH_NEXT, CONTIGUOUS } behavior;  // what becomes of a match
    enum { ALWAYS, FIRST, NEVER } prefix;  // which pieces MARK_SPACES starts with a space
    bool invert;
    pcre2_code *regex;    // the pattern,
    Matcher *matcher;     // or its twin in C,
    int letters, digits;  // with the classes that make a word and the most digits in a piece
    const bool *joins;    // for match_joined
};

struct Tokenizer {
    Text pool;
    ARRAY(Entry) entries;   // by id
    uint32_t *by_spelling;  // a hash table of ids
    size_t mask;
    uint64_t seed;  // of every hash, so that no file or text can be made to collide

    Pairs ranks;                 // (left id, right id) -> the merge's place in the list
    Tokens joined;               // by rank, the id that the merge makes
    bool joins[256 * 256];       // [256 a + b]: some merge puts byte b of a spelling right after byte a
    int alphabet[256];           // byte-level: each byte's id, or -1
    int fallback[256], unknown;  // the ids of <0xNN> and of <unk>, or -1
    bool merges_bytes;           // some merge takes an <0xNN>
    bool byte_level, fuse_unknown, ignore_merges, strip_space;

    Trie raw, normalized;  // added tokens, by when they are looked for
    Trie controls;         // every spelling of a control token
    bool disguises;        // normalizing may turn other text into a control token
    ARRAY(Rewrite) rewrites;
    ARRAY(Step) steps;
    Tokens before, after;  // what add_special puts around a text
};

static size_t table_mask(size_t n_keys) {  // for a table that is at most two thirds full
    size_t size = 16;
    while (2 * size < 3 * n_keys) size *= 2;
    return size - 1;
}

static Pairs pairs_make(size_t n_keys, uint64_t seed) {
    size_t mask = table_mask(n_keys);
    return (Pairs){allocate(mask + 1, sizeof(uint64_t)), seed, mask};
}

static uint64_t pair_key(int left, int right) { return (uint64_t)left << 21 | (uint64_t)right; }

static uint64_t *pairs_slot(const Pairs *p, uint64_t key) {
    size_t i = scramble(key ^ p->seed) & p->mask;
    while (p->slots[i] && p->slots[i] >> 22 != key) i = (i + 1) & p->mask;
    return &p->slots[i];
}

static int pairs_get(const Pairs *p, int left, int right) {  // or -1
    return (int)(*pairs_slot(p, pair_key(left, right)) & ((1 << 22) - 1)) - 1;
}

static void pairs_set(Pairs *p, int left, int right, int value) {
    *pairs_slot(p, pair_key(left, right)) = pair_key(left, right) << 22 | (uint64_t)(value + 1);
}

static Slice between(const char *start, const char *end) { return (Slice){start, end - start}; }

static Slice spelling_of(const Tokenizer *t, int id) {
    return (Slice){t->pool.data + t->entries.items[id].spelling, t->entries.items[id].spelling_length};
}

static bool has_prefix(Slice text, const char *prefix) {
    return text.length >= strlen(prefix) && !memcmp(text.data, prefix, strlen(prefix));
}

static bool has_suffix(Slice text, const char *suffix) {
    size_t n = strlen(suffix);
    return text.length >= n && !memcmp(text.data + text.length - n, suffix, n);
}

static inline uint64_t hash_bytes(uint64_t hash, Slice text) {
    for (size_t i = 0; i < text.length; i++) hash = (hash ^ hash >> 32 ^ (uint8_t)text.data[i]) * 0x9e3779b1u;
    return scramble(hash);
}

static bool is_spelt(const Tokenizer *t, int id, Slice text) {
    Slice spelling = spelling_of(t, id);
    return spelling.length == text.length && !memcmp(spelling.data, text.data, text.length);
}

// Returns the id with this spelling, or -1. In that case a `new_id` other than -1 takes the empty slot. Above
// its id + 1 a slot keeps ten bits of the hash, so that a look-up seldom reads a spelling in vain.
static int look_up(const Tokenizer *t, Slice text, int new_id) {
    uint64_t hash = hash_bytes(t->seed, text);
    uint32_t tag = (uint32_t)(hash >> 54) << 22;
    size_t i = hash & t->mask;
    for (; t->by_spelling[i]; i = (i + 1) & t->mask) {
        uint32_t id = (t->by_spelling[i] ^ tag) - 1;
        if (id < MAX_IDS && is_spelt(t, (int)id, text)) return (int)id;
    }
    if (new_id >= 0) t->by_spelling[i] = tag | (uint32_t)(new_id + 1);
    return -1;
}

static int vocab_id(const Tokenizer *t, Slice spelling) {  // or -1
    int id = look_up(t, spelling, -1);
    return id >= 0 && t->entries.items[id].in_vocab ? id : -1;
}

// A byte-level vocabulary spells each byte as a visible character: itself if it is one in Latin-1, and
// otherwise the next from U+0100 on. These two are that map and its inverse.
static int byte_to_code(int byte) {
    return byte <= 32 ? 256 + byte : byte >= 127 && byte <= 160 ? 162 + byte : byte == 173 ? 323 : byte;
}

static int code_to_byte(int code) {  // or -1
    int byte = code < 256 ? code : code <= 288 ? code - 256 : code < 323 ? code - 162 : 173;
    return byte_to_code(byte) == code ? byte : -1;
}

static Slice spell_bytes(Text *scratch, Slice bytes) {
    text_truncate(scratch, 0);
    for (size_t i = 0; i < bytes.length; i++) text_put_utf8(scratch, byte_to_code((uint8_t)bytes.data[i]));
    return text_slice(scratch);
}

int tokenizer_size(const Tokenizer *t) { return t->entries.count; }

static Entry entry_of(const Tokenizer *t, int id) {
    return id >= 0 && id < t->entries.count ? t->entries.items[id] : (Entry){0};
}

bool tokenizer_is_special(const Tokenizer *t, int id) { return entry_of(t, id).special; }

bool tokenizer_is_control(const Tokenizer *t, int id) { return entry_of(t, id).control; }

int tokenizer_find(const Tokenizer *t, Slice text) {
    int id = look_up(t, text, -1);
    return entry_of(t, id).added ? id : -1;
}

// ---- 2. Characters ----------------------------------------------------------

// Steps over one character. A byte that begins none counts as U+FFFD.
static inline int next_code(const char **at, const char *end) {
    const uint8_t *b = (const uint8_t *)*at;
    int length = b[0] < 0x80 ? 1 : utf8_length(*at, end - *at);
    *at += MAX(length, 1);
    if (length < 2) return length ? b[0] : 0xfffd;
    int code = b[0] & 0x7f >> length;
    for (int i = 1; i < length; i++) code = code << 6 | (b[i] & 0x3f);
    return code;
}

static const char *last_character(const char *start, const char *end) {
    do end--;
    while (end > start && (*end & 0xc0) == 0x80);
    return end;
}

static const char *skip_ascii(const char *at, const char *end) {
    for (uint64_t word; end - at >= 8 && (memcpy(&word, at, 8), !(word & 0x8080808080808080u));) at += 8;
    while (at < end && (uint8_t)*at < 0x80) at++;
    return at;
}

// The classes that the patterns tell apart: \p{L}, \p{M}, \p{N}, \p{P} or \p{S}, \r or \n, the rest of \s.
enum { LETTER = 1, MARK = 2, NUMBER = 4, SYMBOL = 8, NEWLINE = 16, BLANK = 32, OTHER = 64 };
enum { WHITE = NEWLINE | BLANK };

static int class_of(int code) {
    if (code == '\r' || code == '\n') return NEWLINE;
    if ((code >= '\t' && code <= '\f') || code == 0x85) return BLANK;
    utf8proc_category_t category = utf8proc_category(code);
    if (category == UTF8PROC_CATEGORY_CN) return OTHER;
    if (category <= UTF8PROC_CATEGORY_LO) return LETTER;
    if (category <= UTF8PROC_CATEGORY_ME) return MARK;
    if (category <= UTF8PROC_CATEGORY_NO) return NUMBER;
    if (category <= UTF8PROC_CATEGORY_SO) return SYMBOL;
    return category <= UTF8PROC_CATEGORY_ZP ? BLANK : OTHER;
}

static uint8_t ascii_classes[128];
__attribute__((constructor)) static void fill_ascii_classes(void) {
    for (int code = 0; code < 128; code++) ascii_classes[code] = class_of(code);
}

// Steps over one character and returns its class; at the end, 0.
static inline int next_class(const char **at, const char *end) {
    if (*at == end) return 0;
    return (uint8_t)(**at) < 0x80 ? ascii_classes[(uint8_t)(*(*at)++)] : class_of(next_code(at, end));
}

static inline const char *skip_class(const char *at, const char *end, int classes) {
    for (const char *next = at; next_class(&next, end) & classes;) at = next;
    return at;
}

// Unicode's normal forms work on clusters: a base and the marks that follow it. Each is taken apart, its
// marks are sorted, and for NFC and NFKC it is put together again. utf8proc can do all that in one call,
// but its sort takes quadratic time on a long run of marks.
typedef struct {
    ARRAY(int32_t) codes;
    ARRAY(uint64_t) order;
    bool broken;  // a TOKEN_BREAK was among them
} Cluster;

static bool attaches(int code) {  // a mark, or the vowel or tail of a Hangul syllable
    return class_of(code) == MARK || (code >= 0x1161 && code <= 0x1175) || (code >= 0x11a8 && code <= 0x11c2);
}

static int ascending(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void sort_marks(Cluster *c) {
    for (int first = 0, i = 0; first < c->codes.count; first = ++i) {
        c->order.count = 0;
        for (; i < c->codes.count; i++) {  // by combining class, then by place; class 0 never moves
            uint64_t combining = (uint64_t)utf8proc_get_property(c->codes.items[i])->combining_class;
            if (!combining) break;
            PUSH(&c->order, combining << 53 | (uint64_t)i << 21 | (uint64_t)c->codes.items[i]);
        }
        if (c->order.count > 1) qsort(c->order.items, c->order.count, sizeof(uint64_t), ascending);
        for (int k = 0; k < c->order.count; k++) c->codes.items[first + k] = c->order.items[k] & 0x1fffff;
    }
}

static void flush_cluster(Text *out, Cluster *c, utf8proc_option_t form) {
    if (!c->codes.count) return;
    sort_marks(c);
    utf8proc_ssize_t n = utf8proc_normalize_utf32(c->codes.items, c->codes.count, form | UTF8PROC_STABLE);
    for (int i = 0; i < n; i++) {
        text_put_utf8(out, c->codes.items[i]);
        if (c->broken) text_put_char(out, TOKEN_BREAK);
    }
    c->codes.count = 0;
    c->broken = false;
}

// Skips the characters that need no work, but for the last, to which a mark may attach.
static const char *skip_normal(const char *at, const char *end, utf8proc_option_t form) {
    const char *last = at;
    for (const char *next = at; at < end && *at != TOKEN_BREAK; last = at, at = next) {
        int code = next_code(&next, end);
        if (code < 0x80) {
            next = skip_ascii(next, end);
            at = next - 1;
            continue;
        }
        if (!(form & UTF8PROC_COMPOSE) || attaches(code)) break;
        if (utf8proc_get_property(code)->decomp_seqindex != UINT16_MAX) break;
    }
    return last;
}

static void to_unicode_form(Text *out, Slice text, utf8proc_option_t form) {
    Cluster cluster = {0};
    for (const char *at = text.data, *end = at + text.length; at < end && out->length <= MAX_TEXT;) {
        if (*at == TOKEN_BREAK) {
            cluster.broken = true;
            at++;
            continue;
        }
        Slice normal = between(at, skip_normal(at, end, form));
        at += normal.length;
        int32_t parts[32];  // the longest decomposition has 18
        utf8proc_ssize_t n = utf8proc_decompose_char(next_code(&at, end), parts, COUNT(parts), form, NULL);
        if (!attaches(parts[0])) flush_cluster(out, &cluster, form);
        text_add(out, normal.data, normal.length);
        for (int i = 0; i < n; i++) PUSH(&cluster.codes, parts[i]);
    }
    flush_cluster(out, &cluster, form);
    free(cluster.codes.items);
    free(cluster.order.items);
}

static void replace_all(Text *out, Slice text, const char *from, const char *to) {
    const char *done = text.data, *end = done + text.length;
    size_t from_length = strlen(from), to_length = strlen(to);
    for (const char *at = done; (at = memchr(at, *from, end - at)); at++) {
        if (from_length > 1 && !has_prefix(between(at, end), from)) continue;
        text_add(out, done, at - done);
        text_add(out, to, to_length);
        done = at + from_length;
    }
    text_add(out, done, end - done);
}

// The result is `text` itself or lies in `store`. One that outgrows MAX_TEXT is left unfinished.
static Slice normalize(Text *store, const Tokenizer *t, Slice text, bool prepend) {
    for (int i = 0; i < t->rewrites.count && text.length <= MAX_TEXT; i++) {
        const Rewrite *r = &t->rewrites.items[i];
        Text next = {0};
        if (r->kind == UNICODE_FORM) to_unicode_form(&next, text, r->form);
        if (r->kind == REPLACE) replace_all(&next, text, r->from, r->to);
        if (r->kind == PREPEND) {
            if (prepend) text_put(&next, r->to);
            text_add(&next, text.data, text.length);
        }
        text_free(store);
        *store = next;
        text = text_slice(store);
    }
    return text;
}

// ---- 3. Merging -------------------------------------------------------------

typedef struct {
    int id, previous, next;  // a linked list: a merge keeps the left symbol and unlinks the right
} Symbol;

typedef struct {       // a piece that this call has met before
    uint64_t head;     // its first eight bytes
    int length, tail;  // where the others are in `tails`
    int first, count;  // where its ids are in the output
    int id;            // the first of them, which is most often the only one
} Memo;

typedef struct {
    const Tokenizer *t;
    Tokens *out;
    Error *error;
    ARRAY(Symbol) symbols;
    uint64_t *tree;
    int tree_room;
    ARRAY(Memo) memos;
    int *by_piece;  // a hash table of a memo's index + 1
    size_t mask;
    Text tails, spelling, normalized, plain, changed[MAX_STEPS];  // `changed` by step
    pcre2_match_data *match;
    pcre2_match_context *context;
    int64_t effort_left;
    size_t position;  // where the pattern last was
} Encoder;

static void add_symbol(Encoder *e, int id) {
    PUSH(&e->symbols, (Symbol){id, e->symbols.count - 1, e->symbols.count + 1});
}

static bool add_fallback(Encoder *e, Slice character) {
    for (size_t i = 0; i < character.length; i++)
        if (e->t->fallback[(uint8_t)character.data[i]] < 0) return false;
    for (size_t i = 0; i < character.length; i++) add_symbol(e, e->t->fallback[(uint8_t)character.data[i]]);
    return true;
}

// One symbol for each character. One that the vocabulary lacks becomes its bytes, or <unk>, or nothing.
static void start_symbols(Encoder *e, Slice piece) {
    const Tokenizer *t = e->t;
    bool unknown = false;  // an <unk> is due
    e->symbols.count = 0;
    for (const char *at = piece.data, *end = at + piece.length; at < end;) {
        Slice character = {at, t->byte_level ? 1 : utf8_length(at, end - at)};
        int id = character.length == 1 ? t->alphabet[(uint8_t)*at] : vocab_id(t, character);
        at += character.length;
        if (id < 0 && add_fallback(e, t->byte_level ? spell_bytes(&e->spelling, character) : character))
            continue;
        if (unknown && (id >= 0 || !t->fuse_unknown)) add_symbol(e, t->unknown);
        if (id >= 0) add_symbol(e, id);
        unknown = id < 0 && t->unknown >= 0;
    }
    if (unknown) add_symbol(e, t->unknown);
}

// Each symbol bids to merge with the next. The lowest bid wins: the lowest rank, and the leftmost of those.
#define NO_BID UINT64_MAX

static inline uint64_t bid(const Encoder *e, int i) {
    const Symbol *s = e->symbols.items;
    int rank = s[i].next < e->symbols.count ? pairs_get(&e->t->ranks, s[i].id, s[s[i].next].id) : -1;
    if (rank < 0) return NO_BID;
    __builtin_prefetch(&e->t->joined.items[rank]);
    return (uint64_t)rank << 32 | (uint64_t)i;
}

static inline void set_bid(uint64_t *tree, size_t leaf, uint64_t value) {
    for (tree[leaf] = value; leaf > 1; leaf /= 2) tree[leaf / 2] = value = MIN(value, tree[leaf ^ 1]);
}

// The bids are the leaves of a tournament: node k holds the lesser of nodes 2k and 2k + 1, so node 1 is the
// winner, and a merge costs log n. That matters because a piece can be as long as the text.
static void merge_symbols(Encoder *e) {
    Symbol *s = e->symbols.items;
    int n = e->symbols.count;
    if (n < 2) return;
    if (n > e->tree_room) e->tree = reallocate(e->tree, e->tree_room = e->symbols.room, 2 * sizeof *e->tree);
    uint64_t *tree = e->tree;
    for (int i = 0; i < n; i++) tree[n + i] = bid(e, i);
    for (int k = n - 1; k >= 1; k--) tree[k] = MIN(tree[2 * k], tree[2 * k + 1]);
    while (tree[1] != NO_BID) {
        int left = (int)(uint32_t)tree[1], right = s[left].next;
        s[left].id = e->t->joined.items[tree[1] >> 32];
        s[left].next = s[right].next;
        if (s[left].next < n) s[s[left].next].previous = left;
        set_bid(tree, n + right, NO_BID);
        set_bid(tree, n + left, bid(e, left));
        if (left) set_bid(tree, n + s[left].previous, bid(e, s[left].previous));
    }
}

static void merge_piece(Encoder *e, Slice piece) {
    const Tokenizer *t = e->t;
    int whole = t->ignore_merges ? vocab_id(t, t->byte_level ? spell_bytes(&e->spelling, piece) : piece) : -1;
    if (whole >= 0 && !tokenizer_is_control(t, whole)) {
        PUSH(e->out, whole);
        return;
    }
    start_symbols(e, piece);
    merge_symbols(e);
    for (int i = 0; i < e->symbols.count; i = e->symbols.items[i].next) PUSH(e->out, e->symbols.items[i].id);
}

// Pieces lie in buffers with eight bytes to spare, so that the first eight of any can be read as one number.
static Slice padded(Text *text) {
    text_add(text, (char[8]){0}, 8);
    return (Slice){text->data, text->length - 8};
}

// Most pieces of a text are repeats, and those are merged only once.
__attribute__((always_inline)) static inline void encode_piece(Encoder *e, Slice piece) {
    Slice tail = {piece.data + 8, MAX(piece.length, 8) - 8};
    uint64_t head;
    memcpy(&head, piece.data, 8);
    head <<= 64 - 8 * (piece.length - tail.length);  // little-endian: this drops what follows a short piece
    size_t i = hash_bytes(head ^ e->t->seed, tail) & e->mask;
    for (; e->by_piece[i]; i = (i + 1) & e->mask) {
        const Memo *memo = &e->memos.items[e->by_piece[i] - 1];
        if (memo->head != head || memo->length != (int)piece.length) continue;
        if (tail.length && memcmp(e->tails.data + memo->tail, tail.data, tail.length)) continue;
        for (int k = 0; k < memo->count; k++) PUSH(e->out, k ? e->out->items[memo->first + k] : memo->id);
        return;
    }
    int first = e->out->count;
    merge_piece(e, piece);
    int count = e->out->count - first;
    if (!count || (size_t)e->memos.count > e->mask / 2) return;  // the table stays half empty
    PUSH(&e->memos, (Memo){head, piece.length, e->tails.length, first, count, e->out->items[first]});
    e->by_piece[i] = e->memos.count;
    text_add(&e->tails, tail.data, tail.length);
}

// ---- 4. Splitting -----------------------------------------------------------
// PCRE2 can run any pattern. Nearly every model uses one of a few, and those are faster written out.

#define GPT2_PATTERN "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define GPT4_PATTERN(word, letters, number)                                                   \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?" word "+|" number "| ?[^\\s" letters \
    "\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

// 's|'t|'re|'ve|'m|'ll|'d
static const char *match_contraction(const char *at, const char *end, bool any_case) {
    static const char *const endings[] = {"s", "t", "re", "ve", "m", "ll", "d"};
    if (any_case && has_prefix(between(at, end), "'\xc5\xbf")) return at + 3;  // the long s folds to s
    for (size_t i = 0; i < COUNT(endings); i++) {
        const char *next = at + 1, *ending = endings[i];
        while (*ending && next < end && (*next | (any_case ? 0x20 : 0)) == *ending) next++, ending++;
        if (!*ending) return next;
    }
    return at;
}

// \s*[\r\n]+ if lines count, then \s+(?!\S)|\s+: the last space of a run goes to the word after it.
static const char *match_white(const char *at, const char *end, bool lines) {
    const char *stop = skip_class(at, end, WHITE);
    for (const char *p = stop; lines && p > at; p--)
        if (p[-1] == '\r' || p[-1] == '\n') return p;
    const char *last = stop == at || stop == end ? at : last_character(at, stop);
    return last > at ? last : stop;
}

static const char *match_number(const Step *step, const char *at, const char *end) {
    const char *next = at;
    for (int n = 0; n < step->digits && next_class(&next, end) == NUMBER; n++) at = next;
    return at;
}

static const char *match_gpt2(const Step *step, const char *at, const char *end) {
    const char *next = *at == '\'' ? match_contraction(at, end, false) : at;
    if (next > at) return next;
    next += *at == ' ';
    int class = next_class(&next, end);
    if (class & (step->letters | NUMBER)) return skip_class(next, end, class);
    if (class & ~WHITE) return skip_class(next, end, MARK | SYMBOL | OTHER);
    return match_white(at, end, false);
}

static const char *match_gpt4(const Step *step, const char *at, const char *end) {
    const char *second = *at == '\'' ? match_contraction(at, end, true) : at;
    if (second > at) return second;
    int class = next_class(&second, end), symbols = (MARK | SYMBOL | OTHER) & ~step->letters;
    if (class == NUMBER) return match_number(step, at, end);
    const char *stop = class == NEWLINE ? second : skip_class(second, end, step->letters);
    if (stop > second || class & step->letters) return stop;
    const char *first = at + (*at == ' ');
    stop = skip_class(first, end, symbols);
    return stop > first ? skip_class(stop, end, NEWLINE) : match_white(at, end, true);
}

// SentencePiece makes one piece of a whole text. Cutting it between characters that no merge joins changes no
// id, and gives pieces short enough to repeat.
static const char *match_joined(const Step *step, const char *at, const char *end) {
    do at++;
    while (at < end && ((*at & 0xc0) == 0x80 || step->joins[256 * (uint8_t)at[-1] + (uint8_t)*at]));
    return at;
}

static const struct {
    const char *pattern;
    Matcher *matcher;
    int letters, digits;
} written_out[] = {
    {GPT2_PATTERN, match_gpt2, LETTER, 0},
    {GPT4_PATTERN("\\p{L}", "\\p{L}", "\\p{N}"), match_gpt4, LETTER, 1},
    {GPT4_PATTERN("\\p{L}", "\\p{L}", "\\p{N}{1,3}"), match_gpt4, LETTER, 3},
    {GPT4_PATTERN("[\\p{L}\\p{M}]", "\\p{L}\\p{M}", "\\p{N}"), match_gpt4, LETTER | MARK, 1},
    {"\\p{N}", match_number, 0, 1},
    {"\\p{N}{1,3}", match_number, 0, 3},
};

// PCRE2 calls this before each item of a pattern. Its own limit holds for one match and overlooks plain
// scanning; this one counts every step and every byte passed over, so no pattern takes more than linear time.
static int count_effort(pcre2_callout_block *block, void *encoder) {
    Encoder *e = encoder;
    e->effort_left -= 1 + llabs((long long)block->current_position - (long long)e->position);
    e->position = block->current_position;
    return e->effort_left < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
}

static bool find_by_regex(Slice *match, Encoder *e, const Step *step, Slice text, const char *at) {
    if (!e->match) e->match = pcre2_match_data_create(1, NULL);
    if (!e->context) e->context = pcre2_match_context_create(NULL);
    if (!e->match || !e->context) return fail(e->error, "out of memory");
    pcre2_set_callout(e->context, count_effort, e);
    pcre2_set_match_limit(e->context, UINT32_MAX);
    pcre2_set_heap_limit(e->context, 256 << 10);  // KiB
    size_t start = e->position = at - text.data;
    PCRE2_SPTR subject = (PCRE2_SPTR)text.data;
    int found =
        pcre2_match(step->regex, subject, text.length, start, PCRE2_NO_UTF_CHECK, e->match, e->context);
    if (found == PCRE2_ERROR_JIT_STACKLIMIT)  // the interpreter keeps its stack on the heap
        found = pcre2_match(step->regex, subject, text.length, start, PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT,
                            e->match, e->context);
    if (found == PCRE2_ERROR_NOMATCH) return true;
    const PCRE2_SIZE *ends = pcre2_get_ovector_pointer(e->match);
    if (found < 0 || ends[0] < start || ends[1] <= ends[0])
        return fail(e->error, "the tokenizer's split pattern needs too much time or memory for this text");
    *match = between(text.data + ends[0], text.data + ends[1]);
    return true;
}

// The first match from `at` on. If there is none, an empty one at the end of the text.
static inline bool find_match(Slice *match, Encoder *e, const Step *step, Slice text, const char *at) {
    const char *end = text.data + text.length;
    *match = between(end, end);
    if (!step->matcher) return find_by_regex(match, e, step, text, at);
    if (step->matcher == match_number) at = skip_class(at, end, ~NUMBER);  // the others match anywhere
    if (at < end) *match = between(at, step->matcher(step, at, end));
    return true;
}

static bool run_step(Encoder *e, int index, Slice text, bool first);

// Passes text through the pre-tokenizer from one step on. `first`: it opens the whole text.
static inline bool run_steps(Encoder *e, int index, Slice text, bool first) {
    if (text.length && index < e->t->steps.count) return run_step(e, index, text, first);
    if (text.length) encode_piece(e, text);
    return true;
}

// The text is a row of spans: matches, and the gaps between them. The behavior says which neighbours stay
// together as one piece.
static bool split(Encoder *e, int index, Slice text, bool first) {
    const Step *step = &e->t->steps.items[index];
    const char *at = text.data, *end = at + text.length, *piece = at;
    bool was_match = false;
    for (Slice match = {at, 0}; at < end;) {
        if (at == match.data + match.length && !find_match(&match, e, step, text, at)) return false;
        bool is_match = (at == match.data) != step->invert;
        bool together = step->behavior == WITH_PREVIOUS ? is_match && !was_match
                        : step->behavior == WITH_NEXT   ? was_match && !is_match
                                                      : step->behavior == CONTIGUOUS && is_match == was_match;
        if (!together) {
            if (!run_steps(e, index + 1, between(piece, at), first && piece == text.data)) return false;
            piece = at;
        }
        at = at == match.data ? at + match.length : match.data;
        if (is_match && step->behavior == REMOVED) piece = at;
        was_match = is_match;
    }
    return run_steps(e, index + 1, between(piece, end), first && piece == text.data);
}

static bool run_step(Encoder *e, int index, Slice text, bool first) {
    const Step *step = &e->t->steps.items[index];
    bool gapless = step->matcher && step->matcher != match_number && step->behavior == ISOLATED;
    if (gapless && index + 1 == e->t->steps.count) {  // the common case, in a tight loop
        for (const char *at = text.data, *end = at + text.length, *stop; at < end; at = stop) {
            stop = step->matcher(step, at, end);
            encode_piece(e, between(at, stop));
        }
        return true;
    }
    if (step->kind == SPLIT) return split(e, index, text, first);
    Text *changed = &e->changed[index];
    text_truncate(changed, 0);
    if (step->kind == PREFIX_SPACE) {
        if (text.data[0] != ' ') text_put_char(changed, ' ');
        text_add(changed, text.data, text.length);
    } else {
        bool wanted = step->prefix == ALWAYS || (step->prefix == FIRST && first);
        if (wanted && text.data[0] != ' ' && !has_prefix(text, METASPACE)) text_put(changed, METASPACE);
        replace_all(changed, text, " ", METASPACE);
    }
    return run_steps(e, index + 1, padded(changed), first);
}

// ---- 5. Encoding ------------------------------------------------------------
// A TOKEN_BREAK says that the character before it is a user's, and so is no part of a control token.
// To everything else it is invisible.

static const char *skip_breaks(const char *at, const char *end) {
    while (at < end && *at == TOKEN_BREAK) at++;
    return at;
}

typedef struct {
    int id;           // the longest token that starts here, or -1,
    const char *end;  // and where it ends
    bool cut_short;   // the text ended where a token could go on
} Added;

static inline Added match_added(const Tokenizer *t, const Trie *trie, const char *at, const char *end) {
    Added found = {.id = -1};
    bool broken = false;
    if (!trie->starts[(uint8_t)*at]) return found;
    for (int node = 0; at < end;) {
        if ((node = pairs_get(&trie->edges, node, (uint8_t)*at++)) < 0) return found;
        broken |= at < end && *at == TOKEN_BREAK;
        at = skip_breaks(at, end);
        int id = trie->ids.items[node];
        if (id >= 0 && !(broken && tokenizer_is_control(t, id))) found = (Added){id, at, false};
    }
    found.cut_short = !broken;
    return found;
}

static bool is_word_character(const char *at, const char *end) {  // \w
    static const int others[][2] = {{0x200c, 0x200d},
                                    {0x24b6, 0x24e9},
                                    {0x1f130, 0x1f149},
                                    {0x1f150, 0x1f169},
                                    {0x1f170, 0x1f189}};  // joiners, boxed letters
    int code = next_code(&at, end);
    for (size_t i = 0; i < COUNT(others); i++)
        if (code >= others[i][0] && code <= others[i][1]) return true;
    return class_of(code) & (LETTER | MARK) || strstr("Nd Nl Pc", utf8proc_category_string(code));
}

static const char *character_before(const char *start, const char *at) {  // breaks aside
    while (at[-1] == TOKEN_BREAK) at--;
    return last_character(start, at);
}

static const char *strip_left(const char *start, const char *at) {
    while (at > start) {
        const char *before = character_before(start, at), *next = before;
        if (!(next_class(&next, at) & WHITE)) break;
        at = before;
    }
    return at;
}

static const char *strip_right(const char *at, const char *end) {
    for (const char *next = at; next_class(&next, end) & WHITE;) at = next = skip_breaks(next, end);
    return at;
}

typedef bool Stage(Encoder *e, Slice text, bool first);

// Emits the added tokens in a text, the leftmost and then the longest, and hands on what lies between.
static bool cut_added(Encoder *e, const Trie *trie, Slice text, bool first, Stage *next_stage) {
    const char *start = text.data, *end = start + text.length, *done = start, *white_end = start;
    for (const char *at = trie->ids.count > 1 ? start : end; at < end;) {
        while (at + 1 < end && !trie->starts[(uint8_t)*at]) at++;
        Added found = match_added(e->t, trie, at, end);
        if (found.id < 0) {
            at++;
            continue;
        }
        const Entry *token = &e->t->entries.items[found.id];
        const char *from = at;
        at = found.end;
        if (token->single_word && ((from > start && is_word_character(character_before(start, from), end)) ||
                                   (at < end && is_word_character(at, end))))
            continue;
        if (token->lstrip) from = strip_left(done, from);
        if (from > done && !next_stage(e, between(done, from), first && done == start)) return false;
        PUSH(e->out, found.id);
        done = token->rstrip ? (white_end = strip_right(MAX(at, white_end), end)) : at;
    }
    return done == end || next_stage(e, between(done, end), first && done == start);
}

static bool encode_plain(Encoder *e, Slice text, bool first) {
    text_truncate(&e->plain, 0);
    replace_all(&e->plain, text, (char[]){TOKEN_BREAK, 0}, "");
    e->effort_left += MAX_EFFORT * (int64_t)text.length;
    return run_steps(e, 0, padded(&e->plain), first);
}

static bool encode_stretch(Encoder *e, Slice text, bool first) {
    text = normalize(&e->normalized, e->t, text, true);
    if (text.length > MAX_TEXT) return fail(e->error, "normalized, the text has over %d bytes", MAX_TEXT);
    return cut_added(e, &e->t->normalized, text, first, encode_plain);
}

static bool check_text(Slice text, Error *error) {
    if (text.length > MAX_TEXT)
        return fail(error, "the text has %zu bytes; the tokenizer's limit is %d", text.length, MAX_TEXT);
    for (const char *at = text.data, *end = at + text.length; (at = skip_ascii(at, end)) < end;) {
        int length = *at == TOKEN_BREAK ? 1 : utf8_length(at, end - at);
        if (!length) return fail(error, "the text is not valid UTF-8 at byte %td", at - text.data);
        at += length;
    }
    return true;
}

static void encoder_free(Encoder *e) {
    free(e->symbols.items);
    free(e->tree);
    free(e->memos.items);
    free(e->by_piece);
    text_free(&e->tails);
    text_free(&e->spelling);
    text_free(&e->normalized);
    text_free(&e->plain);
    for (int i = 0; i < MAX_STEPS; i++) text_free(&e->changed[i]);
    pcre2_match_data_free(e->match);
    pcre2_match_context_free(e->context);
}

bool tokenizer_encode(Tokens *out, const Tokenizer *t, Slice text, bool add_special, Error *error) {
    if (!text.length) text = slice_of("");
    if (!check_text(text, error)) return false;
    const char *start = text.data, *end = start + text.length;
    Encoder e = {.t = t, .out = out, .error = error, .effort_left = 100 * MAX_EFFORT};
    e.mask = table_mask(MIN(text.length / 24 + 64, 1 << 19));  // a short text pays for a small table
    e.by_piece = allocate(e.mask + 1, sizeof(int));
    int old_count = out->count;
    for (int i = 0; add_special && i < t->before.count; i++) PUSH(out, t->before.items[i]);
    bool ok = cut_added(&e, &t->raw, between(skip_breaks(start, end), end), true, encode_stretch);
    for (int i = 0; add_special && i < t->after.count; i++) PUSH(out, t->after.items[i]);
    if (!ok) out->count = old_count;
    encoder_free(&e);
    return ok;
}

// Whether normalizing the text would bring out a control token, as NFKC makes <|end|> of <｜end｜>.
static bool hides_control(const Tokenizer *t, Slice text) {
    Text store = {0};
    text = normalize(&store, t, text, false);
    bool found = text.length > MAX_TEXT;
    for (const char *at = text.data, *end = at + text.length; at < end && !found; at++)
        found = match_added(t, &t->controls, at, end).id >= 0;
    text_free(&store);
    return found;
}

// Every start is tried, so overlapping tokens are all broken. So is one that the end of the text cuts short,
// since a template may put the user's next text right after it.
static void add_breaks(Text *out, const Tokenizer *t, Slice text, bool everywhere) {
    const char *done = text.data, *end = done + text.length;
    for (const char *at = done; at < end; at++) {
        if (!everywhere && !t->controls.starts[(uint8_t)*at]) continue;
        Added found = match_added(t, &t->controls, at, end);
        int length = utf8_length(at, end - at);
        if (!length || !(everywhere || found.id >= 0 || found.cut_short)) continue;
        text_add(out, done, at + length - done);
        text_put_char(out, TOKEN_BREAK);
        done = at + length;
    }
    text_add(out, done, end - done);
}

void tokenizer_disarm(Text *out, const Tokenizer *t, Slice text) {
    size_t start = out->length;
    if (!text.length) text = slice_of("");
    add_breaks(out, t, text, false);
    if (!t->disguises || !hides_control(t, between(out->data + start, out->data + out->length))) return;
    text_truncate(out, start);
    add_breaks(out, t, text, true);
}

// ---- 6. Decoding ------------------------------------------------------------

Slice tokenizer_bytes(const Tokenizer *t, int id) {
    Entry entry = entry_of(t, id);
    return (Slice){t->pool.data + entry.bytes, entry.length};
}

Decoder decoder_start(const Tokenizer *t, bool whole_text) {
    return (Decoder){.strip_space = whole_text && t->strip_space};
}

// Whether the held bytes begin some character. Only the second byte of one has a narrowed range, and that
// range always includes 80 or BF.
static bool may_finish(const Decoder *d) {
    char low[4] = "\x80\x80\x80\x80", high[4] = "\xbf\xbf\xbf\xbf";
    return utf8_length(memcpy(low, d->held, d->n_held), 4) ||
           utf8_length(memcpy(high, d->held, d->n_held), 4);
}

void decoder_flush(Text *out, Decoder *d) {
    text_put(out, d->n_held ? "\xef\xbf\xbd" : "");
    d->n_held = 0;
}

void decoder_push(Text *out, Decoder *d, Slice bytes) {
    size_t at = d->strip_space && bytes.length && bytes.data[0] == ' ';
    if (bytes.length) d->strip_space = false;
    while (at < bytes.length) {
        size_t whole = d->n_held ? 0 : utf8_valid_prefix(bytes.data + at, bytes.length - at);
        text_add(out, bytes.data + at, whole);
        if ((at += whole) == bytes.length) break;
        d->held[d->n_held++] = bytes.data[at++];
        if (utf8_length(d->held, d->n_held)) {
            text_add(out, d->held, d->n_held);
            d->n_held = 0;
        } else if (!may_finish(d)) {
            at -= d->n_held > 1;  // the byte that spoilt a character may begin the next
            decoder_flush(out, d);
        }
    }
}

// ---- 7. Loading -------------------------------------------------------------

static bool is_type(const cJSON *part, const char *type) {
    return !strcmp(json_string(part, "type", ""), type);
}

static bool refuse(Error *error, const char *what, const cJSON *part) {
    Text text = {0};
    json_write(&text, part, NULL);
    error_set(error, "unsupported %s %.*s", what, (int)utf8_valid_prefix(text.data, MIN(text.length, 200)),
              text.data);
    text_free(&text);
    return false;
}

static int index_of(const char *name, const char *const *names) {  // in a list that ends with NULL; or -1
    for (int i = 0; names[i]; i++)
        if (!strcmp(name, names[i])) return i;
    return -1;
}

static int read_id(const cJSON *number) {  // or -1
    int64_t id;
    return json_integer(&id, number) && id >= 0 && id < MAX_IDS ? (int)id : -1;
}

// Reads a part of the file that may be absent, one step, or a Sequence of parts.
typedef bool Reader(Tokenizer *t, const cJSON *part, Error *error);

static bool read_each(Tokenizer *t, const cJSON *part, const char *list, Reader *read, Error *error) {
    if (!part) return true;
    if (!is_type(part, "Sequence")) return read(t, part, error);
    const cJSON *items = json_get(part, list), *item;
    if (!cJSON_IsArray(items)) return fail(error, "a Sequence has no list of %s", list);
    cJSON_ArrayForEach (item, items) {
        if (!read_each(t, item, list, read, error)) return false;
    }
    return true;
}

static bool read_character(char out[5], const char *string) {
    size_t length = strlen(string);
    return length && (size_t)utf8_length(string, length) == length && memcpy(out, string, length + 1);
}

static bool read_normalizer(Tokenizer *t, const cJSON *part, Error *error) {
    int form = index_of(json_string(part, "type", ""), (const char *[]){"NFC", "NFD", "NFKC", "NFKD", NULL});
    Rewrite r = {.kind = form >= 0 ? UNICODE_FORM : is_type(part, "Prepend") ? PREPEND : REPLACE};
    r.form = (form % 2 ? UTF8PROC_DECOMPOSE : UTF8PROC_COMPOSE) | (form >= 2 ? UTF8PROC_COMPAT : 0);
    bool known = form >= 0 || (r.kind == PREPEND && read_character(r.to, json_string(part, "prepend", ""))) ||
                 (is_type(part, "Replace") && read_character(r.to, json_string(part, "content", "")) &&
                  read_character(r.from, json_string(json_get(part, "pattern"), "String", "")));
    if (!known) return refuse(error, "normalizer", part);
    if (t->rewrites.count == MAX_STEPS) return fail(error, "the normalizer has over %d steps", MAX_STEPS);
    PUSH(&t->rewrites, r);
    return true;
}

// The file's patterns are Oniguruma's. These respell what PCRE2 would read otherwise. Each translates one
// item and returns its length, or 0 if the two differ in a way that it cannot mend.
static size_t translate_escape(Text *out, const char *at, bool in_class) {
    static const char white[] = "\\t-\\r\\x{85}\\p{Z}";  // PCRE2's own \s also takes U+180E
    int braces = at[1] && at[2] == '{' && strchr(at, '}') ? (int)(strchr(at, '}') - at) + 1 : 0;
    if (at[1] == 's' || (at[1] == 'S' && !in_class)) {
        text_printf(out, at[1] == 'S' ? "[^%s]" : in_class ? "%s" : "[%s]", white);
        return 2;
    }
    if (at[1] == 'u' && strspn(at + 2, "0123456789abcdefABCDEF") >= 4) {
        text_printf(out, "\\x{%.4s}", at + 2);
        return 6;
    }
    if (braces && strchr("pPx", at[1])) {  // without sc:, PCRE2's \p{Han} takes what Han text merely uses
        text_printf(out, "%.3s%s%.*s", at, at[1] != 'x' && braces > 6 ? "sc:" : "", braces - 3, at + 3);
        return braces;
    }
    if (!at[1] || (isalnum((uint8_t)at[1]) && !strchr("dDrntfAz", at[1]))) return 0;
    text_add(out, at, 2);
    return 2;
}

static size_t translate_item(Text *out, const char *at, bool *in_class) {
    static const char *const groups[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    if (*at == '\\') return translate_escape(out, at, *in_class);
    bool same = true;
    if (*in_class) {
        same = *at != '[' && !starts_with(at, "&&");
        *in_class = *at != ']';
    } else if (*at == '[') {
        same = *in_class = !starts_with(at, "[]") && !starts_with(at, "[^]");
    } else if (*at == '(') {
        same = at[1] != '?' && at[1] != '*';
        for (size_t i = 0; i < COUNT(groups); i++) same |= starts_with(at, groups[i]);
    } else if (*at == '{') {  // {,3} and {1,3}+ mean other things; a long count would escape count_effort
        size_t digits = strspn(at + 1, "0123456789");
        const char *close = at + strspn(at, "{0123456789,");
        same = digits >= 1 && digits <= 3 && *close == '}' && close[1] != '+' && close[1] != '?';
    }
    text_put_char(out, *at);
    return same;
}

static bool translate_pattern(Text *out, const char *at, Error *error) {
    for (bool in_class = false; *at;) {
        size_t length = translate_item(out, at, &in_class);
        if (!length) return fail(error, "unsupported syntax in a split pattern, at %s", at);
        at += length;
    }
    return true;
}

static bool compile_pattern(Step *step, const char *pattern, bool literal, Error *error) {
    for (size_t i = 0; i < COUNT(written_out) && !literal; i++) {
        if (strcmp(pattern, written_out[i].pattern)) continue;
        step->matcher = written_out[i].matcher;
        step->letters = written_out[i].letters;
        step->digits = written_out[i].digits;
        return true;
    }
    if (strlen(pattern) > MAX_PATTERN) return fail(error, "a split pattern has over %d bytes", MAX_PATTERN);
    Text source = {0};
    text_put(&source, literal ? pattern : "");
    bool translated = literal || translate_pattern(&source, pattern, error);
    uint32_t options =
        PCRE2_UTF | PCRE2_AUTO_CALLOUT | (literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE);
    int code = 0;
    PCRE2_SIZE offset;
    if (translated)
        step->regex = pcre2_compile((PCRE2_SPTR)source.data, source.length, options, &code, &offset, NULL);
    text_free(&source);
    if (!translated) return false;
    if (!step->regex) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(code, reason, sizeof reason);
        return fail(error, "bad split pattern: %s", (char *)reason);
    }
    uint32_t may_be_empty = 0;
    pcre2_pattern_info(step->regex, PCRE2_INFO_MATCHEMPTY, &may_be_empty);
    if (may_be_empty) return fail(error, "unsupported split pattern: it can match an empty string");
    pcre2_jit_compile(step->regex, PCRE2_JIT_COMPLETE);  // where there is no JIT, the interpreter runs
    return true;
}

static bool add_split(Tokenizer *t, Step step, const char *pattern, bool literal, Error *error) {
    PUSH(&t->steps, step);
    return compile_pattern(&t->steps.items[t->steps.count - 1], pattern, literal, error);
}

static bool read_split(Tokenizer *t, const cJSON *part, Error *error) {
    static const char *const behaviors[] = {"Isolated",       "Removed",    "MergedWithPrevious",
                                            "MergedWithNext", "Contiguous", NULL};
    int behavior = index_of(json_string(part, "behavior", ""), behaviors);
    const char *regex = json_string(json_get(part, "pattern"), "Regex", NULL);
    const char *string = json_string(json_get(part, "pattern"), "String", NULL);
    if (behavior < 0 || !(regex || string)) return refuse(error, "pre-tokenizer", part);
    Step step = {.behavior = behavior, .invert = json_bool(part, "invert", false)};
    return add_split(t, step, regex ? regex : string, !regex, error);
}

static int read_prefix_scheme(const cJSON *part) {  // of a Metaspace; -1 for one that is not the usual kind
    if (strcmp(json_string(part, "replacement", ""), METASPACE)) return -1;
    if (!json_bool(part, "add_prefix_space", true)) return NEVER;
    return index_of(json_string(part, "prepend_scheme", "always"),
                    (const char *[]){"always", "first", "never", NULL});
}

static bool read_metaspace(Tokenizer *t, const cJSON *part, Error *error) {
    int prefix = read_prefix_scheme(part);
    if (prefix < 0) return refuse(error, "pre-tokenizer", part);
    for (int i = 0; i < t->steps.count; i++)
        if (t->steps.items[i].kind == MARK_SPACES) return refuse(error, "second pre-tokenizer", part);
    PUSH(&t->steps, (Step){.kind = MARK_SPACES, .prefix = prefix});
    return !json_bool(part, "split", true) ||
           add_split(t, (Step){.behavior = WITH_NEXT}, METASPACE, true, error);
}

static bool read_pre_tokenizer(Tokenizer *t, const cJSON *part, Error *error) {
    if (t->byte_level) return refuse(error, "pre-tokenizer after ByteLevel:", part);
    if (t->steps.count + 2 > MAX_STEPS)
        return fail(error, "the pre-tokenizer has over %d steps", MAX_STEPS - 1);
    if (is_type(part, "Split")) return read_split(t, part, error);
    if (is_type(part, "Metaspace")) return read_metaspace(t, part, error);
    if (is_type(part, "Digits")) {
        Step step = {.behavior = json_bool(part, "individual_digits", false) ? ISOLATED : CONTIGUOUS};
        return add_split(t, step, "\\p{N}", false, error);
    }
    if (!is_type(part, "ByteLevel")) return refuse(error, "pre-tokenizer", part);
    t->byte_level = true;
    if (json_bool(part, "add_prefix_space", true)) PUSH(&t->steps, (Step){.kind = PREFIX_SPACE});
    return !json_bool(part, "use_regex", true) || add_split(t, (Step){0}, GPT2_PATTERN, false, error);
}

// What a token stands for follows from how text is encoded. The decoder only has to agree.
static bool read_decoder(Tokenizer *t, const cJSON *part, Error *error) {
    bool of_space = !strcmp(json_string(part, "content", ""), " ");
    const char *replaced = json_string(json_get(part, "pattern"), "String", "");
    if (is_type(part, "Fuse") || is_type(part, t->byte_level ? "ByteLevel" : "ByteFallback")) return true;
    if (is_type(part, "Replace") && !t->byte_level && of_space && !strcmp(replaced, METASPACE)) return true;
    if (is_type(part, "Metaspace") && !t->byte_level && read_prefix_scheme(part) >= 0) {
        t->strip_space = read_prefix_scheme(part) != NEVER;
        return true;
    }
    double start = json_number(part, "start", 0);
    if (!is_type(part, "Strip") || !of_space || start > 1 || json_number(part, "stop", 0) != 0)
        return refuse(error, "decoder", part);
    t->strip_space = start == 1;
    return true;
}

static bool read_post_processor(Tokenizer *t, const cJSON *part, Error *error) {
    if (is_type(part, "ByteLevel")) return true;  // it only moves offsets
    if (!is_type(part, "TemplateProcessing") || t->before.count || t->after.count)
        return refuse(error, "post-processor", part);
    const cJSON *single = json_get(part, "single"), *item, *id;
    if (cJSON_GetArraySize(single) > MAX_STEPS) return refuse(error, "post-processor", part);
    int n_texts = 0;
    cJSON_ArrayForEach (item, single) {
        const char *name = json_string(json_get(item, "SpecialToken"), "id", NULL);
        n_texts += !name;
        if (!name) continue;
        const cJSON *ids = json_get(json_get(json_get(part, "special_tokens"), name), "ids");
        if (!ids || cJSON_GetArraySize(ids) > MAX_STEPS)
            return fail(error, "the post-processor needs at most %d ids for %s", MAX_STEPS, name);
        cJSON_ArrayForEach (id, ids) {
            if (read_id(id) < 0 || read_id(id) >= t->entries.count)
                return fail(error, "the post-processor's id for %s is not in the vocabulary", name);
            PUSH(n_texts ? &t->after : &t->before, read_id(id));
        }
    }
    return n_texts == 1 || refuse(error, "post-processor", part);
}

// Writes the bytes that a spelling stands for, never more than it has itself, and returns their number.
static int unspell(char *out, const Tokenizer *t, Slice spelling) {
    const char *at = spelling.data, *end = at + spelling.length;
    int n = 0;
    while (at < end && !t->byte_level) {
        bool space = has_prefix(between(at, end), METASPACE);
        out[n++] = space ? ' ' : *at;
        at += space ? 3 : 1;
    }
    while (at < end) {
        int byte = code_to_byte(next_code(&at, end));
        if (byte < 0) return memcpy(out, spelling.data, spelling.length), (int)spelling.length;
        out[n++] = (char)byte;
    }
    return n;
}

static bool add_entry(Tokenizer *t, int id, Slice spelling, bool in_vocab, Error *error) {
    if (id < 0 || id >= MAX_IDS)
        return fail(error, "the id of \"%s\" is not a whole number below %d", spelling.data, MAX_IDS);
    if (spelling.length >= MAX_SPELLING)
        return fail(error, "token %d has %d bytes or more", id, MAX_SPELLING);
    while (t->entries.count <= id) PUSH(&t->entries, (Entry){0});
    Entry *entry = &t->entries.items[id];
    if (look_up(t, spelling, id) >= 0) return fail(error, "the vocabulary has \"%s\" twice", spelling.data);
    if (entry->in_vocab || entry->added) return fail(error, "two tokens have the id %d", id);
    *entry = (Entry){.spelling = t->pool.length, .spelling_length = spelling.length, .in_vocab = in_vocab};
    text_add(&t->pool, spelling.data, spelling.length);
    entry->bytes = t->pool.length;
    text_add(&t->pool, spelling.data, spelling.length);
    if (in_vocab || !t->byte_level)  // an added token is not byte-mapped
        text_truncate(&t->pool, entry->bytes + unspell(t->pool.data + entry->bytes, t, spelling));
    entry->length = t->pool.length - entry->bytes;
    return true;
}

// The vocabulary and the merges are nearly all of the file. As a cJSON tree they would be a million
// allocations and most of the time to load, so they are set aside and read straight from the text.
typedef struct {
    const char *at, *end;  // what is left of a JSON object or array
    int count;             // of its items
} Bulk;

static const char *string_end(const char *quote, const char *end) {  // the closing quote, or `end`
    const char *at = quote + 1;
    while (at < end && *at != '"') at += *at == '\\' && at + 1 < end ? 2 : 1;
    return at;
}

// Finds model.vocab and model.merges, and copies the file with null in their place.
static void set_aside(Text *rest, Bulk *vocab, Bulk *merges, Slice file) {
    const char *done = file.data, *end = done + file.length;
    Slice names[3] = {0};  // the last string seen at each depth
    Bulk *open = NULL, found = {0};
    int depth = 0;
    for (const char *at = done; at < end; at++) {
        if (*at == '"') {
            Slice name = between(at + 1, string_end(at, end));
            if (depth == 1 || depth == 2) names[depth] = name;
            at = MIN(name.data + name.length, end - 1);
        } else if ((*at == '{' || *at == '[') && depth++ == 2 && slice_is(names[1], "model")) {
            open = slice_is(names[2], "vocab") ? vocab : slice_is(names[2], "merges") ? merges : NULL;
            found = (Bulk){.at = at, .count = 1};
        } else if ((*at == '}' || *at == ']') && --depth == 2 && open) {
            *open = (Bulk){found.at, at + 1, found.count};
            text_add(rest, done, found.at - done);
            text_put(rest, "null");
            done = at + 1;
            open = NULL;
        } else if (*at == ',' && depth == 3) {
            found.count++;
        }
    }
    text_add(rest, done, end - done);
}

static void skip_space(Bulk *b) {
    while (b->at < b->end && (*b->at == ' ' || *b->at == '\n' || *b->at == '\r' || *b->at == '\t')) b->at++;
}

static bool take(Bulk *b, char c) {
    skip_space(b);
    return b->at < b->end && *b->at == c && ++b->at;
}

static bool take_string(Text *out, Bulk *b) {
    if (!take(b, '"')) return false;
    Slice text = between(b->at, string_end(b->at - 1, b->end));
    b->at += text.length + 1;
    if (!memchr(text.data, '\\', text.length)) {
        text_add(out, text.data, text.length);
        return utf8_valid_prefix(text.data, text.length) == text.length;
    }
    Error ignored;
    cJSON *string = json_parse(text.data - 1, text.length + 2, &ignored);
    if (!string) return false;
    json_bytes(out, string->valuestring);
    cJSON_Delete(string);
    return true;
}

static int take_id(Bulk *b) {  // or -1
    int id = -1;
    for (skip_space(b); b->at < b->end && *b->at >= '0' && *b->at <= '9' && id < MAX_IDS; b->at++)
        id = 10 * MAX(id, 0) + (*b->at - '0');
    return id;
}

static void find_alphabet(Tokenizer *t, bool byte_fallback, Text *scratch) {
    for (int byte = 0; byte < 256; byte++) {
        char character = (char)byte, name[8];
        Slice alone = {&character, 1};
        t->alphabet[byte] = vocab_id(t, t->byte_level ? spell_bytes(scratch, alone) : alone);
        snprintf(name, sizeof name, "<0x%02X>", byte);
        int id = t->fallback[byte] = byte_fallback ? vocab_id(t, slice_of(name)) : -1;
        if (id < 0) continue;
        t->pool.data[t->entries.items[id].bytes] = character;
        t->entries.items[id].length = 1;
    }
}

static bool read_vocab(Tokenizer *t, const cJSON *model, Bulk vocab, Text *scratch, Error *error) {
    if (!take(&vocab, '{')) return fail(error, "the model has no vocab");
    bool sound;
    do {
        text_truncate(scratch, 0);
        sound = take_string(scratch, &vocab) && take(&vocab, ':');
        if (sound && !add_entry(t, take_id(&vocab), text_slice(scratch), true, error)) return false;
    } while (sound && take(&vocab, ','));
    if (!sound || !take(&vocab, '}')) return fail(error, "the vocab is damaged near id %d", t->entries.count);
    find_alphabet(t, json_bool(model, "byte_fallback", false), scratch);
    const char *unknown = json_string(model, "unk_token", NULL);
    t->unknown = unknown ? vocab_id(t, slice_of(unknown)) : -1;
    return true;
}

static void trie_add(Trie *trie, Slice text, int id, uint64_t seed) {
    if (!trie->ids.count) PUSH(&trie->ids, -1);
    if (!trie->edges.slots || trie->edges.mask < table_mask(trie->ids.count + text.length)) {
        Pairs old = trie->edges;
        trie->edges = pairs_make(trie->ids.count + text.length, seed);
        for (size_t i = 0; old.slots && i <= old.mask; i++)
            if (old.slots[i]) *pairs_slot(&trie->edges, old.slots[i] >> 22) = old.slots[i];
        free(old.slots);
    }
    int node = 0;
    for (size_t i = 0; i < text.length; i++) {
        if (pairs_get(&trie->edges, node, (uint8_t)text.data[i]) < 0) {
            pairs_set(&trie->edges, node, (uint8_t)text.data[i], trie->ids.count);
            PUSH(&trie->ids, -1);
        }
        node = pairs_get(&trie->edges, node, (uint8_t)text.data[i]);
    }
    if (trie->ids.items[node] < 0) trie->ids.items[node] = id;
    trie->starts[(uint8_t)text.data[0]] = true;
}

static bool index_added(Tokenizer *t, int id, bool normalized, Text *scratch, Error *error) {
    Slice content = spelling_of(t, id), sought = normalized ? normalize(scratch, t, content, true) : content;
    if (MAX(content.length, sought.length) > MAX_ADDED)
        return fail(error, "added token %d has over %d bytes", id, MAX_ADDED);
    if (MAX(t->raw.ids.count + t->normalized.ids.count, t->controls.ids.count) > MAX_IDS - 2 * MAX_ADDED)
        return fail(error, "the added tokens have over %d bytes in all", MAX_IDS - 2 * MAX_ADDED);
    trie_add(normalized ? &t->normalized : &t->raw, sought, id, t->seed);
    if (!t->entries.items[id].control) return true;
    if (memchr(content.data, 0, content.length)) return fail(error, "control token %d holds a NUL", id);
    trie_add(&t->controls, content, id, t->seed);
    if (normalized) trie_add(&t->controls, normalize(scratch, t, content, false), id, t->seed);
    t->disguises |= normalized && t->rewrites.count;
    return true;
}

// As in the `tokenizers` library, an added token has the vocabulary's id for its spelling, or the next
// after the vocabulary. In a sound file that is the id written beside it.
static bool read_added(Tokenizer *t, const cJSON *list, int next_id, Text *scratch, Error *error) {
    const cJSON *item;
    cJSON_ArrayForEach (item, list) {
        const char *string = json_string(item, "content", NULL);
        if (!string || read_id(json_get(item, "id")) < 0) return refuse(error, "added token", item);
        text_truncate(scratch, 0);
        json_bytes(scratch, string);
        Slice content = text_slice(scratch);
        if (!content.length) continue;
        int id = look_up(t, content, -1);
        if (id < 0 && !add_entry(t, id = next_id, content, false, error)) return false;
        next_id = MAX(next_id, id + 1);
        Entry *entry = &t->entries.items[id];
        entry->added = true;
        entry->special |= json_bool(item, "special", false);
        entry->control = entry->special || (has_prefix(content, "<|") && has_suffix(content, "|>")) ||
                         (has_prefix(content, "<｜") && has_suffix(content, "｜>"));
        entry->lstrip = json_bool(item, "lstrip", false);
        entry->rstrip = json_bool(item, "rstrip", false);
        entry->single_word = json_bool(item, "single_word", false);
        if (!index_added(t, id, json_bool(item, "normalized", !entry->special), scratch, error)) return false;
    }
    return true;
}

// A merge is "left right" or ["left", "right"]. This joins the two, and tells where they meet.
static bool take_merge(Text *joined, size_t *middle, Bulk *b) {
    text_truncate(joined, 0);
    bool is_pair = take(b, '[');
    if (!take_string(joined, b)) return false;
    *middle = joined->length;
    if (is_pair) return take(b, ',') && take_string(joined, b) && take(b, ']');
    char *space = memchr(joined->data, ' ', joined->length);
    if (!space) return false;
    *middle = space - joined->data;
    memmove(space, space + 1, joined->length-- - *middle);
    return true;
}

static bool add_merge(Tokenizer *t, Slice both, size_t middle, Error *error) {
    int left = vocab_id(t, (Slice){both.data, middle});
    int right = vocab_id(t, (Slice){both.data + middle, both.length - middle});
    int id = t->joined.count ? t->joined.items[t->joined.count - 1] + 1 : 0;  // ids tend to follow the ranks
    if (!entry_of(t, id).in_vocab || !is_spelt(t, id, both)) id = vocab_id(t, both);
    if (left < 0 || right < 0 || id < 0 || !middle || middle == both.length)
        return fail(error, "the merge that makes \"%s\" needs a token that the vocabulary lacks", both.data);
    if (tokenizer_is_control(t, id)) return true;  // plain text never adds up to a control token
    pairs_set(&t->ranks, left, right, t->joined.count);
    PUSH(&t->joined, id);
    t->joins[256 * (uint8_t)both.data[middle - 1] + (uint8_t)both.data[middle]] = true;
    if (!t->byte_level && memmem(both.data, both.length, "<0x", 3)) t->merges_bytes = true;
    return true;
}

static bool read_merges(Tokenizer *t, Bulk merges, Text *scratch, Error *error) {
    if (!take(&merges, '[')) return fail(error, "the model has no list of merges");
    if (merges.count > MAX_MERGES) return fail(error, "the model has over %d merges", MAX_MERGES);
    t->ranks = pairs_make(merges.count, t->seed);
    if (take(&merges, ']')) return true;
    for (int i = 0; i < merges.count; i++) {
        size_t middle;
        if (!take_merge(scratch, &middle, &merges) || !take(&merges, i + 1 < merges.count ? ',' : ']'))
            return fail(error, "merge %d is damaged", i);
        if (!add_merge(t, text_slice(scratch), middle, error)) return false;
    }
    return true;
}

// Whether match_joined is safe: each character becomes symbols, and those that merge are spelt as it is.
static bool may_cut_unjoined(const Tokenizer *t) {
    for (int byte = 0; byte < 256; byte++)
        if (t->fallback[byte] < 0) return false;
    return !t->byte_level && !t->ignore_merges && !t->merges_bytes;
}

static bool read_model(Tokenizer *t, const cJSON *file, Bulk vocab, Bulk merges, Error *error) {
    const cJSON *model = json_get(file, "model"), *added = json_get(file, "added_tokens");
    const char *type = json_string(model, "type", "BPE");
    if (strcmp(type, "BPE")) return fail(error, "unsupported model %s: only BPE is implemented", type);
    if (json_number(model, "dropout", 0) != 0) return fail(error, "unsupported option dropout");
    if (*json_string(model, "continuing_subword_prefix", ""))
        return fail(error, "unsupported option continuing_subword_prefix");
    if (*json_string(model, "end_of_word_suffix", ""))
        return fail(error, "unsupported option end_of_word_suffix");
    if (added && !cJSON_IsArray(added)) return fail(error, "added_tokens is not a list");
    int n_tokens = vocab.count + cJSON_GetArraySize(added);
    if (n_tokens > MAX_IDS) return fail(error, "the vocabulary has over %d tokens", MAX_IDS);
    t->mask = table_mask(n_tokens);
    t->by_spelling = allocate(t->mask + 1, sizeof(uint32_t));
    t->fuse_unknown = json_bool(model, "fuse_unk", false);
    t->ignore_merges = json_bool(model, "ignore_merges", false);
    Text scratch = {0};
    bool ok = read_vocab(t, model, vocab, &scratch, error) &&
              read_added(t, added, vocab.count, &scratch, error) && read_merges(t, merges, &scratch, error);
    text_free(&scratch);
    if (ok && may_cut_unjoined(t)) PUSH(&t->steps, (Step){.matcher = match_joined, .joins = t->joins});
    return ok;
}

static bool read_file(Tokenizer *t, Slice text, Error *error) {
    Text rest = {0};
    Bulk vocab = {0}, merges = {0};
    set_aside(&rest, &vocab, &merges, text);
    cJSON *file = json_parse(rest.data, rest.length, error);
    bool ok = file && read_each(t, json_get(file, "normalizer"), "normalizers", read_normalizer, error) &&
              read_each(t, json_get(file, "pre_tokenizer"), "pretokenizers", read_pre_tokenizer, error) &&
              read_model(t, file, vocab, merges, error) &&
              read_each(t, json_get(file, "post_processor"), "processors", read_post_processor, error) &&
              read_each(t, json_get(file, "decoder"), "decoders", read_decoder, error);
    cJSON_Delete(file);
    text_free(&rest);
    return ok;
}

// The smallest tokenizer.json: a token for each byte, and no merges.
static void write_bytes_only(Text *json) {
    text_put(json,
             "{\"decoder\":{\"type\":\"ByteFallback\"},\"model\":{\"type\":\"BPE\",\"byte_fallback\":true,");
    for (int i = 0; i < 256; i++)
        text_printf(json, "%s\"<0x%02X>\":%d", i ? "," : "\"merges\":[],\"vocab\":{", i, i);
    text_put(json, "}}}");
}

Tokenizer *tokenizer_open(const char *folder, Error *error) {
    Path path = path_join(folder ? folder : ".", "tokenizer.json");
    Text text = {0};
    Tokenizer *t = allocate(1, sizeof *t);
    t->seed = fresh_seed();
    if (!folder) write_bytes_only(&text);
    bool found = !folder || file_read(&text, path.text, JSON_MAX_FILE, error);
    bool ok = found && read_file(t, text_slice(&text), error);
    text_free(&text);
    if (ok) return t;
    if (found) error_set(error, "%s: %s", path.text, error->message);
    tokenizer_close(t);
    return NULL;
}

void tokenizer_close(Tokenizer *t) {
    if (!t) return;
    for (int i = 0; i < t->steps.count; i++) pcre2_code_free(t->steps.items[i].regex);
    void *owned[] = {t->pool.data,
                     t->entries.items,
                     t->by_spelling,
                     t->ranks.slots,
                     t->joined.items,
                     t->raw.edges.slots,
                     t->raw.ids.items,
                     t->normalized.edges.slots,
                     t->normalized.ids.items,
                     t->controls.edges.slots,
                     t->controls.ids.items,
                     t->rewrites.items,
                     t->steps.items,
                     t->before.items,
                     t->after.items,
                     t};
    for (size_t i = 0; i < COUNT(owned); i++) free(owned[i]);
}
