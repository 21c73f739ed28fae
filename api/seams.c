/* seams.c: keeps a chat template from making control tokens out of pieces of users' text.
 *
 * Messages are disarmed before the template sees them. But it may then delete, recase or join, and so spell a
 * token that no message held:
 *
 *   the message   <|im/think_end|>     the template   content.replace("/think", "")
 *   the prompt    <|im_end|>           its origins    SgggSggggg      S for a seam, g for given
 *
 * So a control token counts only if it is all the template's own, or all one piece of a variable. The second
 * kind is there on purpose, or disarming would have broken it.
 *
 *   1. Tokens as they are spelt
 *   2. Tokens in disguise   those that only normalizing brings out
 *   3. Breaking them */
#include "api/seams.h"

#include <stdlib.h>

#include "lib/jinja.h"
#include "lib/unicode.h"
#include "load/vocabulary.h"

typedef ARRAY(uint64_t) Places;  // in the prompt, each just after a given character

// ---- 1. Tokens as they are spelt --------------------------------------------

typedef struct {
    size_t sound_end;  // where the longest token that counts ends, or 0
    bool is_forged;    // there is one that does not
} Found;

static bool is_seam(const char *origins, size_t at) {
    if (origins[at] == ORIGIN_OWN) return origins[at - 1] != ORIGIN_OWN;
    return origins[at] == ORIGIN_SEAM;
}

static Found find_controls(const Trie *controls, Slice prompt, const char *origins, size_t start) {
    Found found = {0};
    if (!controls->starts[(uint8_t)prompt.data[start]]) return found;

    bool has_seam = false;
    int node = 0;
    for (size_t at = start; at < prompt.length && !found.is_forged; at++) {
        node = trie_step(controls, node, prompt.data[at]);
        if (node < 0) break;
        if (at > start && is_seam(origins, at)) has_seam = true;
        if (controls->values.items[node] < 0) continue;

        found.is_forged = has_seam;
        if (!has_seam) found.sound_end = at + 1;
    }
    return found;
}

// The break goes after the token's first given character.
static void find_forged(Places *breaks, const Trie *controls, Slice prompt, const char *origins) {
    bool owes_break = false;
    for (size_t at = 0; at < prompt.length; at++) {
        if (find_controls(controls, prompt, origins, at).is_forged) owes_break = true;
        if (!owes_break || origins[at] == ORIGIN_OWN) continue;

        int length = utf8_length(prompt.data + at, prompt.length - at);
        if (!length) continue;
        PUSH(breaks, at + length);
        owes_break = false;
    }
}

// ---- 2. Tokens in disguise --------------------------------------------------
// NFKC makes <|end|> of the template's <｜ and a user's end|>. So the prompt is read once more, as the
// tokenizer will see it. It is normalized a cluster at a time, to know where each byte has come from.

typedef struct {   // a control token, as far as the text has spelt it
    int node;      // of the trie
    size_t start;  // of the cluster in which it began
} Beginning;

typedef ARRAY(Beginning) Beginnings;

// Keeps those that go on with this byte, which may also begin another.
static void read_byte(Beginnings *open, const Trie *controls, char byte, size_t cluster) {
    if (controls->starts[(uint8_t)byte]) PUSH(open, (Beginning){.node = 0, .start = cluster});

    int n_kept = 0;
    for (int i = 0; i < open->count; i++) {
        Beginning b = open->items[i];
        b.node = trie_step(controls, b.node, byte);
        if (b.node >= 0) open->items[n_kept++] = b;
    }
    open->count = n_kept;
}

// A token with any given character in it must have counted as it was spelt. If not, the last gets a break.
static void find_disguised(Places *breaks, const Tokenizer *t, Slice prompt, const char *origins) {
    Beginnings open = {0};
    Text store = {0};
    size_t given_end = 0;
    for (size_t at = 0; at < prompt.length;) {
        Slice cluster =
            between(prompt.data + at, skip_cluster(prompt.data + at, prompt.data + prompt.length));
        for (size_t i = at; i < at + cluster.length; i++)
            if (origins[i] != ORIGIN_OWN) given_end = i + 1;

        Slice normal = vocabulary_normalize(&store, &t->vocabulary, cluster, false);
        for (size_t i = 0; i < normal.length; i++) {
            read_byte(&open, &t->controls, normal.data[i], at);
            for (int k = 0; k < open.count; k++) {
                Beginning b = open.items[k];
                if (t->controls.values.items[b.node] < 0 || given_end <= b.start) continue;
                if (find_controls(&t->controls, prompt, origins, b.start).sound_end <= at)
                    PUSH(breaks, given_end);
            }
        }
        at += cluster.length;
    }
    free(open.items);
    text_free(&store);
}

// ---- 3. Breaking them -------------------------------------------------------

void disarm_seams(Text *out, const Tokenizer *t, Slice prompt, const char *origins) {
    Places breaks = {0};
    find_forged(&breaks, &t->controls, prompt, origins);
    if (t->disguises) find_disguised(&breaks, t, prompt, origins);
    sort_numbers(breaks.items, breaks.count);

    size_t done = 0;
    for (int i = 0; i < breaks.count; i++) {
        text_add(out, prompt.data + done, breaks.items[i] - done);
        text_put_char(out, TOKEN_BREAK);
        done = breaks.items[i];
    }
    text_add(out, prompt.data + done, prompt.length - done);
    free(breaks.items);
}
