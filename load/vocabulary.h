/* vocabulary.h: a tokenizer's tables: the tokens, the merges, and how text is made ready for them.
 *
 * There are two families. A byte-level vocabulary (GPT-2, Qwen, Llama 3) builds its tokens from bytes.
 * A SentencePiece one (Llama 2, Mistral) builds them from characters, writes a space as METASPACE, and
 * falls back on a token for each byte of a character that it lacks. */
#ifndef PONDER_VOCABULARY_H
#define PONDER_VOCABULARY_H

#include "core.h"
#include "lib/split.h"
#include "lib/tables.h"

#define METASPACE "\xe2\x96\x81"  // U+2581

enum {
    MAX_IDS = 1 << PAIR_KEY_BITS,
    MAX_TEXT = 64 << 20,      // bytes that one call may encode
    MAX_PIPELINE_STEPS = 16,  // splits of the pre-tokenizer; ids put before a text, and after it
};

// ---- The tables ----

typedef struct {               // what is known of one id
    uint32_t spelling, bytes;  // where they lie in the pool: as the file writes it, and what it stands for
    uint16_t spelling_length, length;
    bool in_model : 1, fallback : 1;           // BPE may give it; it is one of BPE's <0xNN>
    bool added : 1, special : 1, control : 1;  // an added token is looked for in the text before all else,
    bool normalized : 1;                       // or once the text is normalized,
    bool lstrip : 1, rstrip : 1;               // and may swallow the white space beside it
    bool single_word : 1;                      // it does not count inside a longer word
} TokenInfo;

typedef struct {
    Pattern *pattern;
    bool drop_gaps;  // only the matches are kept, not what lies between them
} Split;

typedef struct {  // what a model's file says
    Text pool;
    ARRAY(TokenInfo) tokens;  // by id
    uint32_t *by_spelling;    // a hash table of ids
    uint64_t seed;
    size_t mask;

    bool byte_level;       // the family
    bool ignore_merges;    // a piece that is itself a token is taken whole
    int alphabet[256];     // the id of each byte alone, or -1 for one that is dropped
    Pairs ranks;           // (left id, right id) -> the merge's rank: its place in the list
    ARRAY(int) merged;     // by rank, the id that the merge makes
    bool joins[256][256];  // [a][b]: some merge puts byte b of a spelling right after byte a

    struct {  // the normalizer, in the order of its steps
        enum { AS_IT_IS, NFC, NFKC } form;
        bool prepend, mark_spaces;  // a METASPACE before the text; one for each space
    } normalizer;
    struct {  // the pre-tokenizer, likewise
        bool mark_spaces;
        enum { PREFIX_NEVER, PREFIX_FIRST, PREFIX_ALWAYS } prefix;  // which plain texts get a space in front
        ARRAY(Split) splits;
    } pre;
    ARRAY(int) before, after;  // the post-processor: the ids to put around a text
    bool strip_space;          // the decoder: it drops a space from the start of a text
} Vocabulary;

typedef struct {
    uint32_t special : 1;
    uint32_t start : 31;  // of the token's bytes, which end where the next id's start
} PackedToken;

struct Tokenizer {  // a vocabulary, and the indexes that are made from it
    Vocabulary vocabulary;
    Trie raw, normalized;  // the added tokens, by when they are looked for
    Trie controls;         // every spelling of a control token
    bool disguises;        // normalizing may turn other text into a control token

    // All that a reply needs of a token, packed so that it stays in the CPU's cache.
    Text bytes;           // of all the tokens, end to end
    PackedToken *packed;  // by id, and one more
};

// ---- Looking things up ----

Slice vocabulary_spelling(const Vocabulary *v, int id);
int vocabulary_find(const Vocabulary *v, Slice spelling);  // among all tokens; or -1
// The token of BPE's that is all of this plain text, or -1. It is never a control token.
int vocabulary_find_plain(const Vocabulary *v, Slice text, Text *scratch);
void vocabulary_put_plain(Text *out, const Vocabulary *v, int id);  // appends the text that merges into it

// Gives one spelling to text that has several, such as é and e with a combining accent. The result lies in
// `store`, or is `text` itself. One that outgrows MAX_TEXT is left unfinished.
Slice vocabulary_normalize(Text *store, const Vocabulary *v, Slice text, bool may_prepend);

// ---- Filling the tables ----
// The reader of a file's format allocates a zeroed Tokenizer, sets the vocabulary's family and its pipeline,
// and then makes these calls in this order. After a failure it calls tokenizer_close.

bool vocabulary_add_split(Vocabulary *v, const char *pattern, bool drop_gaps, Error *error);

bool vocabulary_reserve_tokens(Vocabulary *v, int most, Error *error);
bool vocabulary_add_token(Vocabulary *v, int id, Slice spelling, bool in_model, Error *error);
bool vocabulary_mark_added(Vocabulary *v, int id, bool special, Error *error);
bool vocabulary_find_alphabet(Vocabulary *v, bool byte_fallback, bool has_unknown_token, Error *error);

bool vocabulary_reserve_merges(Vocabulary *v, int most, Error *error);
// The next in rank. Its two tokens are spelt end to end in `both`, and meet at `middle`.
bool vocabulary_add_merge(Vocabulary *v, Slice both, size_t middle, Error *error);

bool tokenizer_build_indexes(Tokenizer *t, Error *error);

#endif
