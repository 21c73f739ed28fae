/* lookup.c: finds the longest end of a text that has come before, and guesses what followed it then.
 *
 * A trie counts every run of up to DEPTH tokens. After "a b a b a c", with each node's count:
 *
 *     root -+- a 3 -+- b 2 --- a 2 ...         A text that ends in "a" went on with "b" two times in three.
 *           |       +- c 1
 *           +- b 2 --- a 2 ...
 *           +- c 1
 *
 * A cursor holds the node of each end of the text: its last token, its last two, and so on. A new token moves
 * each of those down one edge, so it costs DEPTH steps however long the text is. A match that is longer than
 * the trie is deep needs no search: the cursor stays with the passage, for as long as the text copies it.
 *
 * Each guess has a chance. That starts from the counts, and is corrected by how often guesses from matches of
 * that length have been right in this text. They are checked at every token, whether or not anyone used them.
 *
 *   1. The trie
 *   2. One guess
 *   3. Reading and guessing */
#include "lookup.h"

#include <math.h>
#include <stdlib.h>

#include "account.h"
#include "tables.h"

// ---- 1. The trie ------------------------------------------------------------

enum { DEPTH = 6, LONGEST = DEPTH - 1, ROOT = 0, NO_NODE = -1 };
enum { MOST_NODES = 1 << PAIR_KEY_BITS };  // past this it learns no new runs
enum { N_KINDS = LONGEST + 5 };            // of match: each length up to LONGEST, and then by powers of two

typedef struct {            // a run of tokens
    int count, n_followed;  // how often it has come; and how often with a token after it
    int best, best_count;   // the commonest of those tokens. Among equals, the latest
    int followed_at;        // where the latest of them is
} Node;

typedef struct {
    int nodes[DEPTH];         // [n] is the run of the text's last n tokens, or NO_NODE
    int copy_from, n_copied;  // the next place in a passage of which the text has matched so many tokens
} Cursor;

struct Lookup {
    Pairs edges;  // (node, token) -> node
    ARRAY(Node) nodes;
    Cursor cursor;  // at the end of what it has read
    int n_read, n_given;
    float n_right[N_KINDS], n_expected[N_KINDS];
};

// Guesses are only a help, so they must not use up the memory of the reply that they serve. When the nodes
// have filled their room it doubles, and the edges will take about as much again.
static bool can_add_node(const Lookup *l) {
    if (l->nodes.count == MOST_NODES) return false;
    return l->nodes.count < l->nodes.room || can_spare_memory(2 * sizeof(Node) * l->nodes.room);
}

// Notes that `token`, at that position, followed a run. Gives the run that is one longer.
static int count_run(Lookup *l, int parent, int token, int position) {
    int child = pairs_get(&l->edges, parent, token);
    if (child == NO_NODE) {
        if (!can_add_node(l)) return NO_NODE;
        child = l->nodes.count;
        PUSH(&l->nodes, (Node){0});
        pairs_set(&l->edges, parent, token, child);
    }
    int count = ++l->nodes.items[child].count;

    Node *node = &l->nodes.items[parent];
    node->n_followed++;
    node->followed_at = position;
    if (count >= node->best_count) {
        node->best = token;
        node->best_count = count;
    }
    return child;
}

// The most tokens at the text's end that have come before with another after them, up to LONGEST.
static int longest_match(const Lookup *l, const Cursor *c) {
    int n = LONGEST;
    while (n > 0 && (c->nodes[n] == NO_NODE || !l->nodes.items[c->nodes[n]].n_followed)) n--;
    return n;
}

// After the nodes have moved: stays with the passage if the token was its next, or else takes up another.
static void follow_passage(Cursor *c, const Lookup *l, bool was_copied) {
    if (was_copied) {
        c->copy_from++;
        c->n_copied++;
    } else if (longest_match(l, c) == LONGEST) {
        c->copy_from = l->nodes.items[c->nodes[LONGEST]].followed_at;
        c->n_copied = LONGEST;
    } else {
        c->n_copied = 0;
    }
}

// ---- 2. One guess -----------------------------------------------------------

typedef struct {
    int id, kind;
    float expected;  // its chance, before this text's record corrects that
} Guess;

// These were fitted to a real model's thoughts, by tests/bench_replay.c. A short match is doubted as if so
// many other tokens had followed it. A passage has a chance by its length: under 8, 16, 32, or more.
static const float DOUBTS[DEPTH] = {30, 5.0f, 2.0f, 1.2f, 0.9f, 0.6f};
static const float COPY_CHANCES[] = {0.70f, 0.78f, 0.88f, 0.95f};

// `copied` is the passage's next token, if there is a passage.
static Guess guess_next(const Lookup *l, const Cursor *c, int copied) {
    if (c->n_copied > LONGEST) {
        int level = 0;
        while (level + 1 < (int)COUNT(COPY_CHANCES) && c->n_copied >= 8 << level) level++;
        return (Guess){.id = copied, .kind = DEPTH + level, .expected = COPY_CHANCES[level]};
    }

    int n = longest_match(l, c);
    const Node *node = &l->nodes.items[c->nodes[n]];
    float expected = (float)node->best_count / ((float)node->n_followed + DOUBTS[n]);
    return (Guess){.id = node->best, .kind = n, .expected = expected};
}

static float chance_of(const Lookup *l, Guess guess) {
    const float trust = 4;  // in the fitted numbers: as much as in so many right guesses
    float correction = (l->n_right[guess.kind] + trust) / (l->n_expected[guess.kind] + trust);
    return fminf(guess.expected * correction, 0.99f);
}

// Older results count for less, since a reply may turn from thinking to copying.
static void keep_score(Lookup *l, Guess guess, bool is_right) {
    const float memory = 0.98f;
    l->n_right[guess.kind] = memory * l->n_right[guess.kind] + (is_right ? 1.0f : 0.0f);
    l->n_expected[guess.kind] = memory * l->n_expected[guess.kind] + guess.expected;
}

// ---- 3. Reading and guessing ------------------------------------------------

Lookup *lookup_open(int n_given) {
    Lookup *l = allocate(1, sizeof *l);
    l->n_given = n_given;
    pairs_reserve(&l->edges, 1024);
    PUSH(&l->nodes, (Node){0});
    for (int n = 1; n < DEPTH; n++) l->cursor.nodes[n] = NO_NODE;
    return l;
}

void lookup_close(Lookup *l) {
    if (!l) return;
    pairs_free(&l->edges);
    free(l->nodes.items);
    free(l);
}

static void read_token(Lookup *l, const int *text) {
    Cursor *c = &l->cursor;
    int position = l->n_read++;
    int token = text[position];
    if (position >= MAX(l->n_given, 1)) {
        Guess guess = guess_next(l, c, text[c->copy_from]);
        keep_score(l, guess, guess.id == token);
    }

    // The run of the last n tokens, with this one, becomes that of the last n + 1.
    for (int n = LONGEST; n >= 0; n--) {
        int longer = c->nodes[n] == NO_NODE ? NO_NODE : count_run(l, c->nodes[n], token, position);
        if (n < LONGEST) c->nodes[n + 1] = longer;
    }
    follow_passage(c, l, c->n_copied && text[c->copy_from] == token);
}

void lookup_guess(Guesses *out, Lookup *l, const int *text, int length, int most, float least) {
    // A long prompt is read over several calls, so that none takes much over half a millisecond.
    enum { MOST_READ = 1024 };
    out->count = 0;
    for (int i = 0; i < MOST_READ && l->n_read < length; i++) read_token(l, text);
    if (l->n_read < length) return;

    // A second cursor goes on ahead, as if each guess were right. A passage may run on into the guesses.
    Cursor c = l->cursor;
    float chance = 1;
    while (length && out->count < MIN(most, MAX_GUESSES)) {
        int copied = c.copy_from < length ? text[c.copy_from] : out->ids[c.copy_from - length];
        Guess guess = guess_next(l, &c, copied);
        chance *= chance_of(l, guess);
        if (chance < least) break;
        out->ids[out->count] = guess.id;
        out->chances[out->count] = chance;
        out->count++;

        for (int n = LONGEST; n > 0; n--)
            c.nodes[n] = c.nodes[n - 1] == NO_NODE ? NO_NODE : pairs_get(&l->edges, c.nodes[n - 1], guess.id);
        follow_passage(&c, l, c.n_copied && copied == guess.id);
    }
}
