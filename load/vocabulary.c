/* vocabulary.c: building a tokenizer's tables, and looking things up in them.
 *
 * It knows no file's format. A reader, such as tokenizer_json.c, hands it the tokens and the merges one by
 * one, and it refuses whatever would let encoding go wrong later.
 *
 *   1. Spellings   a token as its file writes it, and the bytes that it stands for
 *   2. Tokens      adding them, and finding one for each byte
 *   3. Merges
 *   4. Pipeline    normalizing, and the split patterns
 *   5. Indexes     what a Tokenizer has besides its vocabulary */
#include "load/vocabulary.h"

#include <stdio.h>
#include <stdlib.h>

#include "lib/unicode.h"

enum {
    MAX_MERGES = (1 << PAIR_VALUE_BITS) - 1,
    MAX_SPELLING = 1 << 16,  // bytes of one token
    MAX_ADDED = 512,         // bytes of one added token
};

// ---- 1. Spellings -----------------------------------------------------------

Slice vocabulary_spelling(const Vocabulary *v, int id) {
    return (Slice){v->pool.data + v->tokens.items[id].spelling, v->tokens.items[id].spelling_length};
}

static bool is_spelt(const Vocabulary *v, int id, Slice text) {
    Slice spelling = vocabulary_spelling(v, id);
    return spelling.length == text.length && !memcmp(spelling.data, text.data, text.length);
}

// Returns the id with this spelling, or -1. In that case a `new_id` other than -1 takes the empty slot. Above
// its id + 1 a slot keeps ten bits of the hash, so that a look-up seldom reads a spelling in vain.
static int look_up(const Vocabulary *v, Slice text, int new_id) {
    uint64_t hash = hash_bytes(v->seed, text);
    uint32_t tag = (uint32_t)(hash >> 54) << 22;
    size_t i = hash & v->mask;
    for (; v->by_spelling[i]; i = (i + 1) & v->mask) {
        uint32_t id = (v->by_spelling[i] ^ tag) - 1;  // too large to be one, unless the tags are the same
        if (id < MAX_IDS && is_spelt(v, (int)id, text)) return (int)id;
    }
    if (new_id >= 0) v->by_spelling[i] = tag | (uint32_t)(new_id + 1);
    return -1;
}

int vocabulary_find(const Vocabulary *v, Slice spelling) { return look_up(v, spelling, -1); }

static int find_in_model(const Vocabulary *v, Slice spelling) {  // or -1
    int id = look_up(v, spelling, -1);
    return id >= 0 && v->tokens.items[id].in_model ? id : -1;
}

// A byte-level vocabulary spells each byte as a visible character: itself if it is one in Latin-1, and
// otherwise the next from U+0100 on. So a space is Ġ. These two are that map and its inverse.
static int byte_to_code(int byte) {
    if (byte <= 32) return 256 + byte;
    if (byte >= 127 && byte <= 160) return 289 + (byte - 127);
    return byte == 173 ? 323 : byte;
}

static int code_to_byte(int code) {  // or -1
    if (code < 256) return byte_to_code(code) == code ? code : -1;
    if (code < 289) return code - 256;
    if (code < 323) return 127 + (code - 289);
    return code == 323 ? 173 : -1;
}

static Slice spell(const Vocabulary *v, Slice text, Text *scratch) {
    if (!v->byte_level) return text;
    text_truncate(scratch, 0);
    for (size_t i = 0; i < text.length; i++) text_put_utf8(scratch, byte_to_code((uint8_t)text.data[i]));
    return text_slice(scratch);
}

// These two write the bytes that a spelling stands for, and return their number. It is never more than the
// spelling's length.
static size_t unspell_byte_level(char *out, Slice spelling) {
    const char *end = spelling.data + spelling.length;
    size_t n = 0;
    for (const char *at = spelling.data; at < end; n++) {
        int byte = code_to_byte(next_code(&at, end));
        if (byte < 0) {  // a spelling that is not mapped stands for itself
            memcpy(out, spelling.data, spelling.length);
            return spelling.length;
        }
        out[n] = (char)byte;
    }
    return n;
}

static size_t unspell_metaspaces(char *out, Slice spelling) {
    const char *end = spelling.data + spelling.length;
    size_t n = 0;
    for (const char *at = spelling.data; at < end; n++) {
        bool is_space = has_prefix(between(at, end), METASPACE);
        out[n] = is_space ? ' ' : *at;
        at += is_space ? strlen(METASPACE) : 1;
    }
    return n;
}

int vocabulary_find_plain(const Vocabulary *v, Slice text, Text *scratch) {
    if (text.length >= MAX_SPELLING) return -1;
    int id = find_in_model(v, spell(v, text, scratch));
    return id >= 0 && !v->tokens.items[id].control ? id : -1;
}

// SentencePiece's plain text has a METASPACE for each space, as its spellings do.
void vocabulary_put_plain(Text *out, const Vocabulary *v, int id) {
    const TokenInfo *token = &v->tokens.items[id];
    if (v->byte_level || token->fallback) {
        text_add(out, v->pool.data + token->bytes, token->length);
    } else {
        text_add(out, v->pool.data + token->spelling, token->spelling_length);
    }
}

// ---- 2. Tokens --------------------------------------------------------------

bool vocabulary_reserve_tokens(Vocabulary *v, int most, Error *error) {
    if (most > MAX_IDS) return fail(error, "the vocabulary has over %d tokens", MAX_IDS);
    v->mask = table_mask(most);
    v->by_spelling = allocate(v->mask + 1, sizeof *v->by_spelling);
    v->seed = fresh_seed();
    return true;
}

bool vocabulary_add_token(Vocabulary *v, int id, Slice spelling, bool in_model, Error *error) {
    int length = (int)spelling.length;
    if (id < 0 || id >= MAX_IDS)
        return fail(error, "the id of \"%.*s\" is not a whole number below %d", length, spelling.data,
                    MAX_IDS);
    if (length >= MAX_SPELLING) return fail(error, "token %d has %d bytes or more", id, MAX_SPELLING);

    while (v->tokens.count <= id) PUSH(&v->tokens, (TokenInfo){0});
    TokenInfo *token = &v->tokens.items[id];
    if (look_up(v, spelling, id) >= 0)
        return fail(error, "the vocabulary has \"%.*s\" twice", length, spelling.data);
    if (token->in_model || token->added) return fail(error, "two tokens have the id %d", id);

    // The pool gets the spelling twice, and the second copy is turned into the bytes.
    *token = (TokenInfo){.spelling = v->pool.length,
                         .bytes = v->pool.length + length,
                         .spelling_length = length,
                         .length = length,
                         .in_model = in_model};
    text_add(&v->pool, spelling.data, length);
    text_add(&v->pool, spelling.data, length);
    if (!v->byte_level) {
        token->length = unspell_metaspaces(v->pool.data + token->bytes, spelling);
    } else if (in_model) {  // a token that is only added is not byte-mapped
        token->length = unspell_byte_level(v->pool.data + token->bytes, spelling);
    }
    text_truncate(&v->pool, token->bytes + token->length);
    return true;
}

static bool is_bracketed(Slice text, const char *open, const char *close) {
    size_t n = strlen(close);
    return has_prefix(text, open) && text.length >= n && !memcmp(text.data + text.length - n, close, n);
}

// Some files do not call their control tokens special, but the spelling gives them away: <|im_end|>,
// DeepSeek's <｜User｜> with its wider bars, and Gemma's pairs such as <|turn> and <turn|>.
static bool is_spelt_as_control(Slice spelling) {
    return is_bracketed(spelling, "<|", ">") || is_bracketed(spelling, "<", "|>") ||
           is_bracketed(spelling, "<｜", "｜>");
}

bool vocabulary_mark_added(Vocabulary *v, int id, bool special, Error *error) {
    TokenInfo *token = &v->tokens.items[id];
    Slice spelling = vocabulary_spelling(v, id);
    token->added = true;
    if (special) token->special = true;
    token->control = token->special || is_spelt_as_control(spelling);
    if (token->control && memchr(spelling.data, 0, spelling.length))
        return fail(error, "control token %d holds a NUL", id);
    return true;
}

// Finds the token <0xNN>, and makes it stand for that byte and not for its own spelling. -1 if there is none.
static int claim_fallback(Vocabulary *v, int byte) {
    char name[8];
    snprintf(name, sizeof name, "<0x%02X>", byte);
    int id = find_in_model(v, slice_of(name));
    if (id < 0) return -1;

    TokenInfo *token = &v->tokens.items[id];
    v->pool.data[token->bytes] = (char)byte;
    token->length = 1;
    token->fallback = true;
    return id;
}

bool vocabulary_find_alphabet(Vocabulary *v, bool byte_fallback, bool has_unknown_token, Error *error) {
    if (!v->byte_level && !byte_fallback)
        return fail(error, "unsupported model: neither ByteLevel nor byte_fallback");

    Text scratch = {0};
    for (int byte = 0; byte < 256; byte++) {
        char alone = (char)byte;
        int id = find_in_model(v, spell(v, (Slice){&alone, 1}, &scratch));
        int fallback = byte_fallback ? claim_fallback(v, byte) : -1;
        v->alphabet[byte] = id < 0 && !v->byte_level ? fallback : id;
    }
    text_free(&scratch);

    // Every byte of UTF-8 needs a token, so that no text is unknown. But where a byte-level file offers
    // nothing in place of a missing one, the `tokenizers` library drops the byte, and SmolLM2 relies on that.
    bool may_drop = v->byte_level && !byte_fallback && !has_unknown_token;
    for (int byte = 0; byte < 256; byte++) {
        int id = v->alphabet[byte];
        bool in_utf8 = byte < 0xc0 || (byte >= 0xc2 && byte <= 0xf4);
        if (id < 0 && in_utf8 && !may_drop)
            return fail(error, "unsupported vocab: no token for the byte %02X", byte);
        if (id >= 0 && v->tokens.items[id].control)
            return fail(error, "unsupported vocab: the byte %02X is a control token", byte);
    }
    return true;
}

// ---- 3. Merges --------------------------------------------------------------

bool vocabulary_reserve_merges(Vocabulary *v, int most, Error *error) {
    if (most > MAX_MERGES) return fail(error, "the model has over %d merges", MAX_MERGES);
    pairs_reserve(&v->ranks, most);
    return true;
}

// Ids tend to follow the ranks, so the id after the last merge's is tried before the hash table.
static int find_merged(const Vocabulary *v, Slice both) {
    int guess = v->merged.count ? v->merged.items[v->merged.count - 1] + 1 : 0;
    if (guess < v->tokens.count && v->tokens.items[guess].in_model && is_spelt(v, guess, both)) return guess;
    return find_in_model(v, both);
}

bool vocabulary_add_merge(Vocabulary *v, Slice both, size_t middle, Error *error) {
    const TokenInfo *tokens = v->tokens.items;
    int left = find_in_model(v, (Slice){both.data, middle});
    int right = find_in_model(v, (Slice){both.data + middle, both.length - middle});
    int id = find_merged(v, both);
    if (left < 0 || right < 0 || id < 0 || !middle || middle == both.length)
        return fail(error, "the merge that makes \"%.*s\" needs a token that the vocabulary lacks",
                    (int)both.length, both.data);
    if (!v->byte_level && (tokens[left].fallback || tokens[right].fallback))
        return fail(error, "unsupported merge of a byte token, in \"%.*s\"", (int)both.length, both.data);
    if (tokens[id].control) return true;  // plain text never adds up to a control token

    pairs_set(&v->ranks, left, right, v->merged.count);
    PUSH(&v->merged, id);
    v->joins[(uint8_t)both.data[middle - 1]][(uint8_t)both.data[middle]] = true;
    return true;
}

// ---- 4. Pipeline ------------------------------------------------------------

Slice vocabulary_normalize(Text *store, const Vocabulary *v, Slice text, bool may_prepend) {
    if (v->normalizer.form == AS_IT_IS && !v->normalizer.prepend && !v->normalizer.mark_spaces) return text;
    text_truncate(store, 0);
    if (v->normalizer.prepend && may_prepend) text_put(store, METASPACE);

    if (v->normalizer.form == AS_IT_IS) {
        text_add(store, text.data, text.length);
    } else {
        unicode_compose(store, text, v->normalizer.form == NFKC, MAX_TEXT);
    }

    if (v->normalizer.mark_spaces) {
        Text unmarked = *store;
        *store = (Text){0};
        replace_all(store, text_slice(&unmarked), ' ', METASPACE);
        text_free(&unmarked);
    }
    return text_slice(store);
}

bool vocabulary_add_split(Vocabulary *v, const char *pattern, bool drop_gaps, Error *error) {
    if (v->pre.splits.count == MAX_PIPELINE_STEPS)
        return fail(error, "the pre-tokenizer has over %d steps", MAX_PIPELINE_STEPS);
    Split split = {.pattern = pattern_make(pattern, error), .drop_gaps = drop_gaps};
    if (!split.pattern) return false;
    PUSH(&v->pre.splits, split);
    return true;
}

// ---- 5. Indexes -------------------------------------------------------------

static void pack_tokens(Tokenizer *t) {
    const Vocabulary *v = &t->vocabulary;
    t->packed = allocate(v->tokens.count + 1, sizeof *t->packed);
    text_truncate(&t->bytes, 0);
    for (int id = 0; id < v->tokens.count; id++) {
        const TokenInfo *token = &v->tokens.items[id];
        t->packed[id] = (PackedToken){.special = token->special, .start = t->bytes.length};
        text_add(&t->bytes, v->pool.data + token->bytes, token->length);
    }
    t->packed[v->tokens.count].start = t->bytes.length;
}

static bool index_added(Tokenizer *t, int id, Text *scratch, Error *error) {
    // A normalized token is looked for as the normalizer would spell it.
    const Vocabulary *v = &t->vocabulary;
    TokenInfo token = v->tokens.items[id];
    Slice spelling = vocabulary_spelling(v, id);
    Slice sought = token.normalized ? vocabulary_normalize(scratch, v, spelling, true) : spelling;

    // A trie's nodes are the keys of its Pairs, and so are as limited as ids are.
    int n_nodes = MAX(t->raw.values.count + t->normalized.values.count, t->controls.values.count);
    if (MAX(spelling.length, sought.length) > MAX_ADDED)
        return fail(error, "added token %d has over %d bytes", id, MAX_ADDED);
    if (n_nodes > MAX_IDS - 2 * MAX_ADDED)
        return fail(error, "the added tokens have over %d bytes in all", MAX_IDS - 2 * MAX_ADDED);

    trie_add(token.normalized ? &t->normalized : &t->raw, sought, id);
    if (token.control) trie_add(&t->controls, spelling, id);
    if (token.control && token.normalized) {
        trie_add(&t->controls, vocabulary_normalize(scratch, v, spelling, false), id);
        t->disguises = v->normalizer.form != AS_IT_IS || v->normalizer.mark_spaces;
    }
    return true;
}

bool tokenizer_build_indexes(Tokenizer *t, Error *error) {
    pack_tokens(t);
    Text scratch = {0};
    bool ok = true;
    for (int id = 0; ok && id < tokenizer_size(t); id++)
        if (t->vocabulary.tokens.items[id].added) ok = index_added(t, id, &scratch, error);
    text_free(&scratch);
    return ok;
}

int tokenizer_size(const Tokenizer *t) { return t->vocabulary.tokens.count; }

static bool is_id(const Tokenizer *t, int id) { return id >= 0 && id < tokenizer_size(t); }

bool tokenizer_is_special(const Tokenizer *t, int id) { return is_id(t, id) && t->packed[id].special; }

bool tokenizer_is_control(const Tokenizer *t, int id) {
    return is_id(t, id) && t->vocabulary.tokens.items[id].control;
}

int tokenizer_find(const Tokenizer *t, Slice text) {
    int id = vocabulary_find(&t->vocabulary, text);
    return id >= 0 && t->vocabulary.tokens.items[id].added ? id : -1;
}

int tokenizer_byte_token(const Tokenizer *t, char byte) { return t->vocabulary.alphabet[(uint8_t)byte]; }

static void vocabulary_free(Vocabulary *v) {
    text_free(&v->pool);
    free(v->tokens.items);
    free(v->by_spelling);
    pairs_free(&v->ranks);
    free(v->merged.items);
    for (int i = 0; i < v->pre.splits.count; i++) pattern_free(v->pre.splits.items[i].pattern);
    free(v->pre.splits.items);
    free(v->before.items);
    free(v->after.items);
}

void tokenizer_close(Tokenizer *t) {
    if (!t) return;
    vocabulary_free(&t->vocabulary);
    trie_free(&t->raw);
    trie_free(&t->normalized);
    trie_free(&t->controls);
    text_free(&t->bytes);
    free(t->packed);
    free(t);
}
