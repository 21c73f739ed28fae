/* grammar.h: constrained decoding: which tokens may come next, if the reply is to match a grammar.
 * schema.h makes grammars, with the calls in the second part of this file. */
#ifndef PONDER_GRAMMAR_H
#define PONDER_GRAMMAR_H

#include "base.h"
#include "numbering.h"

// ---- Following a grammar ----

typedef struct Grammar Grammar;        // replies can share it. Only its shared masks ever change
typedef struct TokenIndex TokenIndex;  // the vocabulary as a trie. Read-only; one for a model
typedef struct Matcher Matcher;        // one reply's position in a grammar

void grammar_free(Grammar *g);  // like the other _free calls here, it takes NULL

// From now on its matchers make each mask once between them. They must have one index, and one thread.
void grammar_share_masks(Grammar *g);
int64_t grammar_shared_walks(const Grammar *g);  // how many masks they have made so

// tokens[id] are the bytes of each token, and outlive the index. An empty token is never allowed.
TokenIndex *token_index_new(const Slice *tokens, int n);
void token_index_free(TokenIndex *index);

Matcher *matcher_new(const Grammar *g, const TokenIndex *index);
// The mask: bit id % 64 of word id / 64 is set for each token that may come next. Valid until the next call.
// No bit is set if the text is complete and cannot go on, or if it is nested too deeply (it is then not
// complete).
const uint64_t *matcher_allowed(Matcher *m);
bool matcher_accept(Matcher *m, int id);  // false if the token was not allowed, or nests too deeply
bool matcher_complete(const Matcher *m);  // the text so far is a whole value: EOS may follow
void matcher_free(Matcher *m);

// ---- Building a grammar ----
//
// A grammar is a graph, built from the end backwards: each call takes the node that comes `next` and returns
// a new one. A rule is any node from which the paths lead to END. After a failure the calls do nothing and
// return NEVER, so only grammar_finish needs checking.

enum { NEVER, END };  // the two nodes that every grammar has
enum { UNBOUNDED = INT32_MAX };
enum { GRAMMAR_MAX_NODES = 1 << 20, GRAMMAR_MAX_WORK = 1 << 27 };

Grammar *grammar_new(void);
Grammar *grammar_finish(Grammar *g, int start, Error *error);            // frees g if it fails
PRINTF_LIKE(2) int grammar_refuse(Grammar *g, const char *format, ...);  // keeps the first reason
bool grammar_spend(Grammar *g, size_t work);    // charges the budget for compiling; false after any failure
int64_t *grammar_budget(Grammar *g);            // what is left of that
const char *grammar_failure(const Grammar *g);  // the reason, or NULL

// These concern the nodes that were added since the grammar had this size. No older node may lead to them.
int grammar_size(const Grammar *g);
void grammar_take_back(Grammar *g, int size);      // drops them, and forgets any failure
void grammar_prune(Grammar *g, int size);          // kills those that cannot reach END. All must be defined
bool grammar_is_dead(const Grammar *g, int rule);  // once it is pruned

int grammar_range(Grammar *g, int min, int max, int next);  // one byte from min to max
int grammar_bytes(Grammar *g, Slice bytes, int next);
int grammar_either(Grammar *g, int a, int b);
int grammar_call(Grammar *g, int rule, int next);  // the rule must take a byte at least
int grammar_forward(Grammar *g);                   // a node to define later: for loops and recursion
int grammar_define(Grammar *g, int forward, int node);
// Each call of a rule has one counter. A count node adds 1 to it, and passes while it is at most `max`.
int grammar_count(Grammar *g, int min, int max, int next);
int grammar_enough(Grammar *g, int min, int next);  // passes once the counter is at least `min`

// A set is a JSON array that repeats no item, or an object that repeats no key. A mark follows each byte of
// its own punctuation, as distinct.h says. For it to have n members, their pruned rule must have n distinct
// values.
int grammar_mark(Grammar *g, int next);
bool grammar_has_values(Grammar *g, int rule, int n);

// Any one of the texts, as a trie: however many they are, few ways are open at once. Frees them.
typedef ARRAY(Text) Texts;
int grammar_any_text(Grammar *g, Texts texts, int next);

// A finite automaton given as C functions. Its states are `size` bytes, and it starts from `start`.
typedef struct {
    const void *start;
    size_t size;
    bool (*step)(void *context, void *state, int byte);  // false if the byte cannot come next
    bool (*accepts)(void *context, const void *state);
    void *context;
} Machine;
int grammar_machine(Grammar *g, const Machine *machine);

// The rule for the texts of rule a that are also texts of rule b. Neither may hold a set.
int grammar_intersect(Grammar *g, int a, int b);

#endif
