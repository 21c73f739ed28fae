/* grammar.c: constrained decoding: grammars over bytes, and the tokens that they allow next.
 *
 * Before each token is sampled, a mask strikes out those that would take the reply outside its grammar.
 *
 * A grammar is a graph whose nodes take a byte, fork, or call another rule. Without calls it is a
 * nondeterministic finite automaton (NFA); with them it is a pushdown automaton, and can match brackets.
 * Here is the grammar of `[]`, `[[]]`, `[[[]]]` and so on:
 *
 *     list:  '[' --> fork --> call list --> ']' --> END
 *                     |                     ^
 *                     +---------------------+
 *
 * A text may have reached several nodes at once, so a position in it is a set of items, as in Earley's
 * parser. An item is a node, and its origin: the earlier set at which its rule was called. Following the
 * origins back gives the pushdown stack, which no step needs to copy.
 *
 *     after ""      set 1 = { '[' at the top }
 *     after "["     set 2 = { ']' at the top,  call list at the top,  '[' called here }
 *     after "[["    set 3 = { ']' from set 2,  call list from set 2,  '[' called here }
 *     after "[[]"   set 4 = { ']' at the top }       the inner list ended, and its caller in set 2 went on
 *
 * Equal sets get the same number, so they are the states of a deterministic automaton whose table fills as it
 * is used, and a byte that was met before costs one look-up. To find the mask, walk a trie of all the tokens
 * through that table. In set 2 the tokens `]`, `[[` and `[]]` pass. `]]` fails at its second byte, and one
 * look-up rules out every token that starts with `a`. Nodes that cannot reach the end are removed beforehand,
 * so whatever is allowed can be finished.
 *
 *   1. Building                nodes, and the limits on them
 *   2. Finishing               the removal of dead ends
 *   3. Recognising             sets of items as states
 *   4. The token trie
 *   5. Repeats                 what a grammar cannot say: that no item of an array comes twice
 *   6. Masks                   the matcher, and the bounds on its work and its cache
 *   7. Machines                C functions and intersections -> nodes */
#include "grammar.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "distinct.h"

// A grammar comes with a request, so all that it costs is counted. A unit of work is a few nanoseconds.
enum {
    MAX_MASK_WORK = 1 << 24,    // for all the tokens; past it, a mask allows only short ones
    MAX_CACHE_BYTES = 8 << 20,  // of a matcher's states and masks
    MAX_FOLLOWED = 1 << 13,     // items that are followed to make one set
};

// ---- 1. Building ------------------------------------------------------------

typedef struct {
    enum {
        NODE_NEVER,   // matches nothing
        NODE_END,     // the rule is finished
        NODE_BYTE,    // takes one byte from `min` to `max`
        NODE_FORK,    // goes on both at `next` and at `other`
        NODE_CALL,    // matches the rule `other`, and then goes on at `next`
        NODE_COUNT,   // adds 1 to the counter, unless that has reached `max`
        NODE_ENOUGH,  // passes if the counter has reached `min`
        NODE_MARK,    // the byte before it is a set's own punctuation
    } kind;
    int next, other;  // nodes, by their place in the grammar. NEVER where there is none
    int min, max;
} GrammarNode;

typedef struct {              // masks that a grammar's matchers have made for each other (section 6)
    Numbering stacks;         // the states, each written out with its callers
    ARRAY(uint64_t *) masks;  // one for each; NULL if it passed the limit on work
    int64_t n_walks;
} SharedMasks;

static void forget_masks(SharedMasks *shared) {
    for (int i = 0; i < shared->masks.count; i++) free(shared->masks.items[i]);
    free(shared->masks.items);
    numbering_free(&shared->stacks);
    *shared = (SharedMasks){.n_walks = shared->n_walks};
}

struct Grammar {
    SharedMasks *shared;  // or NULL
    ARRAY(GrammarNode) nodes;
    int start;
    bool has_sets;
    int64_t budget;  // the work left for compiling
    Error error;     // empty until something fails
};

Grammar *grammar_new(void) {
    Grammar *g = allocate(1, sizeof *g);
    PUSH(&g->nodes, (GrammarNode){.kind = NODE_NEVER});
    PUSH(&g->nodes, (GrammarNode){.kind = NODE_END});
    g->budget = GRAMMAR_MAX_WORK;
    return g;
}

void grammar_free(Grammar *g) {
    if (!g) return;
    if (g->shared) forget_masks(g->shared);
    free(g->shared);
    free(g->nodes.items);
    free(g);
}

static bool has_failed(const Grammar *g) { return g->error.message[0] != '\0'; }

const char *grammar_failure(const Grammar *g) { return has_failed(g) ? g->error.message : NULL; }
int64_t *grammar_budget(Grammar *g) { return &g->budget; }
int grammar_size(const Grammar *g) { return g->nodes.count; }

void grammar_take_back(Grammar *g, int size) {
    g->nodes.count = size;
    g->error.message[0] = '\0';
}

int grammar_refuse(Grammar *g, const char *format, ...) {
    if (has_failed(g)) return NEVER;

    va_list arguments;
    va_start(arguments, format);
    vsnprintf(g->error.message, sizeof g->error.message, format, arguments);
    va_end(arguments);
    return NEVER;
}

bool grammar_spend(Grammar *g, size_t work) {
    g->budget -= (int64_t)work;
    if (g->budget < 0) grammar_refuse(g, "the schema is too complex: compiling it passes the limit on work");
    return !has_failed(g);
}

static int add_node(Grammar *g, GrammarNode node) {
    if (g->nodes.count == GRAMMAR_MAX_NODES)
        grammar_refuse(g, "the schema is too large: over %d nodes", GRAMMAR_MAX_NODES);
    if (!grammar_spend(g, 8)) return NEVER;

    PUSH(&g->nodes, node);
    return g->nodes.count - 1;
}

int grammar_range(Grammar *g, int min, int max, int next) {
    if (next == NEVER) return NEVER;
    return add_node(g, (GrammarNode){.kind = NODE_BYTE, .next = next, .min = min, .max = max});
}

int grammar_bytes(Grammar *g, Slice bytes, int next) {
    for (size_t n = bytes.length; n > 0 && next != NEVER; n--) {
        uint8_t byte = bytes.data[n - 1];
        next = grammar_range(g, byte, byte, next);
    }
    return next;
}

int grammar_either(Grammar *g, int a, int b) {
    if (a == NEVER) return b;
    if (b == NEVER) return a;
    return add_node(g, (GrammarNode){.kind = NODE_FORK, .next = a, .other = b});
}

int grammar_call(Grammar *g, int rule, int next) {
    return add_node(g, (GrammarNode){.kind = NODE_CALL, .next = next, .other = rule});
}

// A fork that leads nowhere yet.
int grammar_forward(Grammar *g) { return add_node(g, (GrammarNode){.kind = NODE_FORK}); }

int grammar_define(Grammar *g, int forward, int node) {
    if (forward != NEVER) g->nodes.items[forward].next = node;
    return forward;
}

int grammar_count(Grammar *g, int min, int max, int next) {
    return add_node(g, (GrammarNode){.kind = NODE_COUNT, .next = next, .min = min, .max = max});
}

int grammar_enough(Grammar *g, int min, int next) {
    return add_node(g, (GrammarNode){.kind = NODE_ENOUGH, .next = next, .min = min});
}

int grammar_mark(Grammar *g, int next) {
    g->has_sets = true;
    return add_node(g, (GrammarNode){.kind = NODE_MARK, .next = next});
}

// Dictionary order: a prefix comes before the texts that start with it.
static int compare_bytes(Slice a, Slice b) {
    int order = memcmp(a.data, b.data, MIN(a.length, b.length));
    if (order != 0 || a.length == b.length) return order;
    return a.length < b.length ? -1 : 1;
}

static size_t common_prefix(Slice a, Slice b) {
    size_t length = 0;
    while (length < MIN(a.length, b.length) && a.data[length] == b.data[length]) length++;
    return length;
}

static int by_text(const void *a, const void *b) { return compare_bytes(text_slice(a), text_slice(b)); }

// Texts that start alike share their first nodes: "red" and "rose" become r(ed|ose).
int grammar_any_text(Grammar *g, Texts texts, int next) {
    if (texts.count) qsort(texts.items, texts.count, sizeof(Text), by_text);
    ARRAY(int) ways = {0};  // ways[n]: what may follow the first n bytes of the current text
    PUSH(&ways, NEVER);

    for (int i = 0; i < texts.count; i++) {
        Slice text = text_slice(&texts.items[i]);
        if (!grammar_spend(g, text.length)) break;
        while ((size_t)ways.count <= text.length) PUSH(&ways, NEVER);
        ways.items[text.length] = next;

        // In sorted order, no later text has more in common with this one than the next has.
        // So nothing more will branch off the rest of it, and that can be built.
        size_t shared = i + 1 < texts.count ? common_prefix(text, text_slice(&texts.items[i + 1])) : 0;
        for (size_t n = text.length; n > shared; n--) {
            uint8_t byte = text.data[n - 1];
            int way = grammar_range(g, byte, byte, ways.items[ways.count - 1]);
            ways.count--;
            ways.items[n - 1] = grammar_either(g, ways.items[n - 1], way);
        }
    }

    int start = ways.items[0];
    for (int i = 0; i < texts.count; i++) text_free(&texts.items[i]);
    free(texts.items);
    free(ways.items);
    return start;
}

// ---- 2. Finishing -----------------------------------------------------------

bool grammar_is_dead(const Grammar *g, int rule) { return g->nodes.items[rule].kind == NODE_NEVER; }

// A model that was let into a dead end could never finish its reply. So search backwards from the older
// nodes, END among them: a node is alive once one of its successors is, and a call once both are.
void grammar_prune(Grammar *g, int size) {
    GrammarNode *nodes = g->nodes.items + size;
    int n = g->nodes.count - size;
    int *first_edge = allocate(n, sizeof(int));     // 1 + the first of the edges that lead to each node
    int *next_edge = allocate(2 * n, sizeof(int));  // edge 2i is node i's `next`, and 2i + 1 its `other`
    int *missing = allocate(n, sizeof(int));        // how many more live successors each node needs
    ARRAY(int) alive = {0};

    for (int i = 0; i < n; i++) {
        missing[i] = nodes[i].kind == NODE_CALL ? 2 : 1;
        for (int edge = 2 * i; edge < 2 * i + 2 && nodes[i].kind != NODE_NEVER; edge++) {
            int to = edge % 2 ? nodes[i].other : nodes[i].next;
            if (to >= size) {
                next_edge[edge] = first_edge[to - size];
                first_edge[to - size] = 1 + edge;
            } else if (!grammar_is_dead(g, to)) {
                missing[i]--;
            }
        }
        if (missing[i] <= 0) PUSH(&alive, i);
    }

    // Search breadth first, with the list of live nodes as the queue.
    for (int i = 0; i < alive.count; i++) {
        for (int edge = first_edge[alive.items[i]] - 1; edge >= 0; edge = next_edge[edge] - 1) {
            int from = edge / 2;
            missing[from]--;
            if (missing[from] == 0) PUSH(&alive, from);
        }
    }

    // What the search did not reach is dead.
    for (int i = 0; i < n; i++)
        if (missing[i] > 0) nodes[i].kind = NODE_NEVER;
    free(first_edge);
    free(next_edge);
    free(missing);
    free(alive.items);
}

Grammar *grammar_finish(Grammar *g, int start, Error *error) {
    g->start = start;
    grammar_prune(g, END + 1);
    if (grammar_is_dead(g, start)) grammar_refuse(g, "no text can be written that fits");

    if (has_failed(g)) {
        *error = g->error;
        grammar_free(g);
        return NULL;
    }
    return g;
}

// ---- 3. Recognising ---------------------------------------------------------

enum { DEAD = 0, UNKNOWN = -1 };  // states: the empty set, and a gap in the table
enum { HERE = -1, TOP = -2 };     // origins: the item's own set, and no caller at all

typedef struct {
    int node;
    int counter;  // for the count nodes of this call of the rule
    int rule;     // the rule that the node is in
    int origin;   // the state that called the rule
} EarleyItem;
typedef ARRAY(EarleyItem) EarleyItems;

typedef struct {
    int next[256];   // its row of the table: the state after each byte
    bool complete;   // the text may end here
    bool marked;     // the last byte was a set's own punctuation
    uint64_t *mask;  // kept if it was costly
} AutomatonState;

typedef struct {
    const Grammar *grammar;
    Numbering sets;  // each state's items, sorted: those that wait for a byte or a rule, or have finished
    ARRAY(AutomatonState) states;
    int64_t budget;  // the work left; below zero, every new step leads to DEAD
} Automaton;

static const EarleyItem *items_of(const Automaton *a, int state, int *n) {
    Slice set = numbering_get(&a->sets, state);
    *n = (int)(set.length / sizeof(EarleyItem));
    return (const EarleyItem *)set.data;
}

static int by_bytes(const void *a, const void *b) { return memcmp(a, b, sizeof(EarleyItem)); }

// The state that has exactly these items.
static int add_state(Automaton *a, EarleyItem *items, int n) {
    // Once sorted, equal sets are equal bytes, and get the same number.
    if (n) qsort(items, n, sizeof(EarleyItem), by_bytes);
    bool fresh;
    int state = numbering_add(&a->sets, items, n * sizeof(EarleyItem), &fresh);
    if (!fresh) return state;

    // A new state starts with an empty row.
    AutomatonState added = {0};
    memset(added.next, UNKNOWN, sizeof added.next);
    for (int i = 0; i < n; i++) {
        if (items[i].node == END) added.complete = true;
        if (a->grammar->nodes.items[items[i].node].kind == NODE_MARK) added.marked = true;
    }
    PUSH(&a->states, added);
    a->budget -= 512;
    return state;
}

static Automaton automaton_new(const Grammar *g, int64_t budget) {
    Automaton a = {.grammar = g, .budget = budget};
    add_state(&a, NULL, 0);  // DEAD
    return a;
}

static void automaton_free(Automaton *a) {
    for (int i = 0; i < a->states.count; i++) free(a->states.items[i].mask);
    free(a->states.items);
    numbering_free(&a->sets);
}

// An item of `state`, moved past its node into a later set.
static EarleyItem moved(const Automaton *a, EarleyItem item, int state) {
    item.node = a->grammar->nodes.items[item.node].next;
    if (item.origin == HERE) item.origin = state;
    return item;
}

// Earley's completion, which pops the stack: a rule has ended, so the items that called it go on.
static void resume_callers(Automaton *a, EarleyItems *todo, EarleyItem finished) {
    int n;
    const EarleyItem *items = items_of(a, finished.origin, &n);
    for (int i = 0; i < n; i++) {
        const GrammarNode *node = &a->grammar->nodes.items[items[i].node];
        if (node->kind == NODE_CALL && node->other == finished.rule)
            PUSH(todo, moved(a, items[i], finished.origin));
    }
    a->budget -= n;
}

static EarleyItem at_node(EarleyItem item, int node) {
    item.node = node;
    return item;
}

// Adds what follows the item without taking a byte. Returns whether the item itself belongs in the set.
static bool follow(Automaton *a, EarleyItems *todo, EarleyItem item) {
    const GrammarNode *node = &a->grammar->nodes.items[item.node];
    switch (node->kind) {
    case NODE_NEVER: return false;
    case NODE_BYTE: return true;

    case NODE_CALL:  // Earley's prediction, which pushes the stack: the rule starts, and the caller waits
        PUSH(todo, (EarleyItem){.node = node->other, .rule = node->other, .origin = HERE});
        return true;

    case NODE_END:
        if (item.origin >= 0) resume_callers(a, todo, item);
        return item.origin == TOP;

    case NODE_MARK: PUSH(todo, at_node(item, node->next)); return true;

    case NODE_FORK: PUSH(todo, at_node(item, node->other)); break;

    case NODE_COUNT:
        if (item.counter >= node->max) return false;
        // With no maximum, counts past the minimum are all alike, and so are their states.
        if (node->max != UNBOUNDED || item.counter < node->min) item.counter++;
        break;

    case NODE_ENOUGH:
        if (item.counter < node->min) return false;
        break;
    }
    PUSH(todo, at_node(item, node->next));
    return false;
}

// The closure of these items: the state of all that they lead to without taking a byte. Frees them.
static int close_set(Automaton *a, EarleyItems todo) {
    Numbering seen = {0};
    EarleyItems kept = {0};

    // Follow each item once, since forks may run in a circle. Each item can be finished without the others.
    // So where a text has too many readings, some are given up, and the reply goes on with the rest.
    bool can_go_on = false;
    for (int followed = 0; todo.count && (followed < MAX_FOLLOWED || !can_go_on);) {
        EarleyItem item = todo.items[--todo.count];
        a->budget -= 32;
        const GrammarNode *node = &a->grammar->nodes.items[item.node];
        if (node->kind == NODE_FORK && node->other == NEVER) item.node = node->next;  // a fork with one way
        if (item.node == NEVER) continue;

        bool fresh;
        numbering_add(&seen, &item, sizeof item, &fresh);
        if (!fresh) continue;
        followed++;

        if (!follow(a, &todo, item)) continue;
        PUSH(&kept, item);
        can_go_on |= item.node == END || a->grammar->nodes.items[item.node].kind == NODE_BYTE;
    }

    int state = add_state(a, kept.items, kept.count);
    numbering_free(&seen);
    free(kept.items);
    free(todo.items);
    return state;
}

static int first_state(Automaton *a, int rule) {
    EarleyItems todo = {0};
    PUSH(&todo, (EarleyItem){.node = rule, .rule = rule, .origin = TOP});
    return close_set(a, todo);
}

// Fills a gap in the table, and returns the state after this byte.
static int learn_step(Automaton *a, int state, int byte) {
    if (a->budget < 0) return DEAD;
    int n;
    const EarleyItem *items = items_of(a, state, &n);

    // Earley's scan: move the items that take the byte.
    // Meanwhile narrow low..high to the neighbouring bytes that every item treats as it does this one.
    EarleyItems todo = {0};
    int low = 0;
    int high = 255;
    for (int i = 0; i < n; i++) {
        const GrammarNode *node = &a->grammar->nodes.items[items[i].node];
        if (node->kind != NODE_BYTE) continue;

        if (byte < node->min) {
            high = MIN(high, node->min - 1);
        } else if (byte > node->max) {
            low = MAX(low, node->max + 1);
        } else {
            low = MAX(low, node->min);
            high = MIN(high, node->max);
            PUSH(&todo, moved(a, items[i], state));
        }
    }
    a->budget -= 2 * n + 32;

    // All those bytes lead to the same state.
    int next = todo.count ? close_set(a, todo) : DEAD;
    for (int alike = low; alike <= high; alike++) a->states.items[state].next[alike] = next;
    return next;
}

static inline int step(Automaton *a, int state, int byte) {
    int next = a->states.items[state].next[byte];
    if (next == UNKNOWN) return learn_step(a, state, byte);
    return next;
}

// Makes a new automaton of only this state and the callers that it will return to. Returns its number there.
static int copy_stack(Automaton *small, const Automaton *a, int state) {
    *small = automaton_new(a->grammar, a->budget);
    bool *needed = allocate(state + 1, sizeof(bool));
    int *new_number = allocate(state + 1, sizeof(int));

    // Mark the stack. One pass will do, since an origin is older than the states that name it.
    needed[state] = true;
    for (int s = state; s > DEAD; s--) {
        if (!needed[s]) continue;
        int n;
        const EarleyItem *items = items_of(a, s, &n);
        for (int i = 0; i < n; i++)
            if (items[i].origin >= 0) needed[items[i].origin] = true;
    }

    // Copy the marked states, oldest first, and renumber their origins.
    for (int s = DEAD + 1; s <= state; s++) {
        if (!needed[s]) continue;
        int n;
        const EarleyItem *old = items_of(a, s, &n);
        EarleyItem *items = duplicate(old, n * sizeof(EarleyItem));
        for (int i = 0; i < n; i++)
            if (items[i].origin >= 0) items[i].origin = new_number[items[i].origin];
        new_number[s] = add_state(small, items, n);
        free(items);
    }

    int kept = new_number[state];
    free(needed);
    free(new_number);
    return kept;
}

static int keep_only(Automaton *a, int state) {
    Automaton small;
    int kept = copy_stack(&small, a, state);
    automaton_free(a);
    *a = small;
    return kept;
}

// ---- 4. The token trie ------------------------------------------------------

// The trie lies flat, each node before its descendants, so that a walk reads it from left to right.
// The tokens "a", "an", "ant", "at" and "be" make:
//
//     node    0   1   2   3   4   5
//     byte    a   n   t   t   b   e
//     depth   0   1   2   1   0   1
//     skip    4   3   3   4   -   -
typedef struct {
    unsigned byte : 8, depth : 24;
    int token;  // the one that ends here, or else the number of tokens
    int skip;   // the next node that is no descendant, or INT32_MAX
} TrieNode;

struct TokenIndex {
    Slice *tokens;
    int n_tokens;
    size_t longest;  // in bytes
    ARRAY(TrieNode) trie;
    bool *has_comma;  // for each node: it, or one of its descendants, is a comma
};

static int by_spelling(const void *a, const void *b) {
    return compare_bytes(**(Slice *const *)a, **(Slice *const *)b);
}

static void build_trie(TokenIndex *index, Slice *const *sorted, int n) {
    int *path = allocate(index->longest, sizeof(int));  // the nodes of the previous token
    size_t depth = 0;

    for (int i = 0; i < n; i++) {
        // A token shares the previous one's nodes as far as they agree. It never shares its last byte, so
        // that two tokens with the same bytes get a node each.
        const Slice *token = sorted[i];
        Slice stem = {.data = token->data, .length = token->length - 1};
        size_t shared = i > 0 ? common_prefix(*sorted[i - 1], stem) : 0;

        // The previous token's other nodes will have no more descendants.
        while (depth > shared) {
            depth--;
            index->trie.items[path[depth]].skip = index->trie.count;
        }

        // Add a node for each remaining byte.
        for (; depth < token->length; depth++) {
            TrieNode node = {.byte = (uint8_t)token->data[depth], .depth = depth, .skip = INT32_MAX};
            node.token = depth == stem.length ? (int)(token - index->tokens) : index->n_tokens;
            path[depth] = index->trie.count;
            PUSH(&index->trie, node);
        }
    }
    free(path);
}

// Going backwards, the first comma from a node on is either one of its descendants or past them all.
static void find_commas(TokenIndex *index) {
    index->has_comma = allocate(index->trie.count, sizeof(bool));
    int comma = INT32_MAX;
    for (int i = index->trie.count - 1; i >= 0; i--) {
        if (index->trie.items[i].byte == ',') comma = i;
        index->has_comma[i] = comma < index->trie.items[i].skip;
    }
}

TokenIndex *token_index_new(const Slice *tokens, int n) {
    TokenIndex *index = allocate(1, sizeof *index);
    index->tokens = duplicate(tokens, n * sizeof *tokens);
    index->n_tokens = n;

    // Leave out the empty tokens, and any too long for a node's depth.
    ARRAY(Slice *) sorted = {0};
    for (int id = 0; id < n; id++) {
        Slice *token = &index->tokens[id];
        if (token->length >= 1 << 24) token->length = 0;
        if (token->length) PUSH(&sorted, token);
        index->longest = MAX(index->longest, token->length);
    }

    // Dictionary order is the order of the trie's nodes.
    if (sorted.count) qsort(sorted.items, sorted.count, sizeof(Slice *), by_spelling);
    build_trie(index, sorted.items, sorted.count);
    find_commas(index);
    free(sorted.items);
    return index;
}

void token_index_free(TokenIndex *index) {
    if (!index) return;
    free(index->tokens);
    free(index->trie.items);
    free(index->has_comma);
    free(index);
}

// ---- 5. Repeats -------------------------------------------------------------

// distinct.c says when a set repeats an item. That is too late: in a set of "red" and "rose" that has "red"
// already, the mask must strike out the "e". So a place that is still on an old item's path counts only if
// the grammar offers a way off it.

enum { MAX_SEARCH_DEPTH = 1024 };  // bytes. A way off that lies further on is not found

typedef struct {
    int state;
    OpenSets open;
} Cursor;

// Moves the cursor, and adds to what has been seen. False if the grammar or a set forbids the byte.
static bool advance(Automaton *a, Seen *seen, Cursor *cursor, int byte) {
    cursor->state = step(a, cursor->state, byte);
    if (cursor->state == DEAD) return false;
    return distinct_step(seen, &cursor->open, byte, a->states.items[cursor->state].marked);
}

// Depth first. A model tends to list in rising order, so the high bytes are the likelier to be free.
static bool can_be_new(Automaton *a, Seen *seen, const Cursor *cursor, int depth) {
    if (distinct_is_new(seen, &cursor->open)) return true;
    a->budget -= 512;
    if (depth == MAX_SEARCH_DEPTH || a->budget < 0) return false;

    int n_seen = seen->nodes.count;
    bool found = false;
    for (int byte = 255; byte >= 0 && !found; byte--) {
        if (step(a, cursor->state, byte) == DEAD || distinct_ignores(&cursor->open, byte)) continue;
        Cursor next = *cursor;
        found = advance(a, seen, &next, byte) && can_be_new(a, seen, &next, depth + 1);
        distinct_rewind(seen, n_seen);
    }
    return found;
}

// All the rule's texts are written into one trie at once, breadth first, until that has n ways through it.
bool grammar_has_values(Grammar *g, int rule, int n) {
    if (grammar_is_dead(g, rule) || !grammar_spend(g, 1024)) return n <= 0;
    Automaton a = automaton_new(g, g->budget);
    Seen seen = {0};
    ARRAY(Cursor) queue = {0};
    PUSH(&queue, (Cursor){.state = first_state(&a, rule)});
    distinct_step(&seen, &queue.items[0].open, '[', true);

    for (int i = 0; i < queue.count && 1 + seen.n_forks < n && a.budget >= 0; i++) {
        Cursor ended = queue.items[i];
        if (a.states.items[ended.state].complete) distinct_step(&seen, &ended.open, ',', true);

        for (int byte = 0; byte < 256; byte++) {
            Cursor next = queue.items[i];
            if (distinct_ignores(&next.open, byte) || !advance(&a, &seen, &next, byte)) continue;
            PUSH(&queue, next);
            a.budget -= 4 * (int64_t)sizeof next;
        }
    }

    grammar_spend(g, g->budget - a.budget);
    automaton_free(&a);
    free(seen.nodes.items);
    free(queue.items);
    return 1 + seen.n_forks >= n;
}

// ---- 6. Masks ---------------------------------------------------------------

struct Matcher {
    const TokenIndex *index;
    Automaton automaton;
    Cursor cursor;   // after the text so far. Its state is DEAD once that is nested too deeply
    Seen seen;       // the items of its sets
    int *path;       // during a walk, the state at each depth of the trie
    uint64_t *mask;  // a bit for each token, and a spare one
    size_t mask_bytes, n_kept_masks;
};

Matcher *matcher_new(const Grammar *g, const TokenIndex *index) {
    Matcher *m = allocate(1, sizeof *m);
    m->index = index;
    m->automaton = automaton_new(g, 0);
    m->cursor.state = first_state(&m->automaton, g->start);
    m->path = allocate(index->longest + 1, sizeof(int));
    m->mask_bytes = (index->n_tokens / 64 + 1) * sizeof(uint64_t);
    m->mask = allocate(m->mask_bytes, 1);
    return m;
}

void matcher_free(Matcher *m) {
    if (!m) return;
    automaton_free(&m->automaton);
    free(m->seen.nodes.items);
    free(m->path);
    free(m->mask);
    free(m);
}

// A mask that passes its limit on work is made again, for shorter tokens only. The reply then takes more
// tokens, but it can still say all that it could. Single bytes have no limit, as there are only 256 of them.
static const struct {
    size_t longest;
    int64_t budget;
} tries[] = {{SIZE_MAX, MAX_MASK_WORK}, {3, MAX_MASK_WORK / 4}, {1, INT64_MAX}};

// Sets the bit of each token that the state can take. Returns how many nodes it visited.
static inline int walk_trie(Matcher *m, Automaton *a, int start, size_t longest) {
    const TrieNode *trie = m->index->trie.items;
    const int n_nodes = m->index->trie.count;
    uint64_t *mask = m->mask;
    int *path = m->path;
    memset(mask, 0, m->mask_bytes);
    path[0] = start;

    int visited = 0;
    for (int i = 0; i < n_nodes; visited++) {
        // Take the node's byte in its parent's state. If that fails, so does every token below it.
        TrieNode node = trie[i];
        int state = node.depth < longest ? step(a, path[node.depth], node.byte) : DEAD;
        if (state == DEAD) {
            i = node.skip;
            continue;
        }

        path[node.depth + 1] = state;
        mask[node.token >> 6] |= 1ull << (node.token & 63);
        i++;
    }

    // The nodes that end no token have set the spare bit, which saved the loop a branch.
    int spare = m->index->n_tokens;
    mask[spare >> 6] &= ~(1ull << (spare & 63));
    return visited;
}

void grammar_share_masks(Grammar *g) { g->shared = allocate(1, sizeof *g->shared); }
int64_t grammar_shared_walks(const Grammar *g) { return g->shared->n_walks; }

// Each matcher numbers its states in its own way. But two copies of a stack have the same sets.
static int number_stack(SharedMasks *shared, const Automaton *stack, bool *fresh) {
    Text key = {0};
    for (int state = 0; state < stack->states.count; state++) {
        Slice set = numbering_get(&stack->sets, state);
        text_add(&key, (const char *)&set.length, sizeof set.length);
        if (set.length) text_add(&key, set.data, set.length);
    }
    int number = numbering_add(&shared->stacks, key.data, key.length, fresh);
    text_free(&key);
    return number;
}

// Fills in the matcher's mask, unless that passes the limit on work. The walk starts from an empty table, so
// that whether it does depends on the state alone, and never on which reply came to it first.
static bool find_shared_mask(Matcher *m) {
    SharedMasks *shared = m->automaton.grammar->shared;
    size_t n_bytes = shared->stacks.bytes.length + shared->masks.count * m->mask_bytes;
    if (n_bytes > MAX_CACHE_BYTES) forget_masks(shared);

    Automaton stack;
    int state = copy_stack(&stack, &m->automaton, m->cursor.state);
    bool fresh;
    int number = number_stack(shared, &stack, &fresh);
    if (fresh) {
        stack.budget = MAX_MASK_WORK;
        walk_trie(m, &stack, state, SIZE_MAX);
        shared->n_walks++;
        PUSH(&shared->masks, stack.budget < 0 ? NULL : duplicate(m->mask, m->mask_bytes));
    }
    automaton_free(&stack);

    const uint64_t *mask = shared->masks.items[number];
    if (mask) memcpy(m->mask, mask, m->mask_bytes);
    return mask != NULL;
}

static const uint64_t *keep_mask(Matcher *m) {
    m->automaton.states.items[m->cursor.state].mask = duplicate(m->mask, m->mask_bytes);
    m->n_kept_masks++;
    return m->mask;
}

// What the grammar alone allows.
static const uint64_t *grammar_mask(Matcher *m) {
    // States recur: inside a string, most tokens lead back to the state that they came from.
    Automaton *a = &m->automaton;
    const uint64_t *kept = a->states.items[m->cursor.state].mask;
    if (kept) return kept;
    if (a->grammar->shared && find_shared_mask(m)) return keep_mask(m);

    a->budget = tries[0].budget;
    bool is_costly = walk_trie(m, a, m->cursor.state, SIZE_MAX) > m->index->trie.count / 64;
    for (size_t i = 1; a->budget < 0; i++) {
        a->budget = tries[i].budget;
        walk_trie(m, a, m->cursor.state, tries[i].longest);
        is_costly = true;
    }

    return is_costly ? keep_mask(m) : m->mask;
}

// Clears the bits of the tokens from this node of the trie up to `end`.
static void strike_tokens(Matcher *m, int node, int end) {
    for (; node < end; node++) {
        int token = m->index->trie.items[node].token;
        m->mask[token >> 6] &= ~(1ull << (token & 63));
    }
}

// Strikes out the tokens that lead to a repeat, among the siblings from `node` up to `end` and all below
// them.
static void strike_repeats(Matcher *m, const Cursor *cursor, int node, int end, size_t longest) {
    Automaton *a = &m->automaton;
    const TrieNode *trie = m->index->trie.items;
    int n_seen = m->seen.nodes.count;
    bool is_new = distinct_is_new(&m->seen, &cursor->open);

    for (int after; node < end && a->budget >= 0; node = after) {
        // A new item stays new. Only after a comma can another begin, which might not be.
        after = MIN(trie[node].skip, end);
        if (is_new && !m->index->has_comma[node]) continue;
        bool is_short = trie[node].depth < MIN(longest, MAX_SEARCH_DEPTH);
        if (is_short && step(a, cursor->state, trie[node].byte) == DEAD) continue;

        Cursor next = *cursor;
        if (is_short && advance(a, &m->seen, &next, trie[node].byte) && can_be_new(a, &m->seen, &next, 0)) {
            strike_repeats(m, &next, node + 1, after, longest);
        } else {
            strike_tokens(m, node, after);
        }
        distinct_rewind(&m->seen, n_seen);
    }
}

const uint64_t *matcher_allowed(Matcher *m) {
    Automaton *a = &m->automaton;
    if (!a->grammar->has_sets) return grammar_mask(m);

    for (size_t i = 0;; i++) {
        memmove(m->mask, grammar_mask(m), m->mask_bytes);
        a->budget = tries[i].budget;
        strike_repeats(m, &m->cursor, 0, m->index->trie.count, tries[i].longest);
        if (a->budget >= 0) return m->mask;
    }
}

static size_t cache_bytes(const Matcher *m) {
    const Automaton *a = &m->automaton;
    return a->states.count * sizeof(AutomatonState) + a->sets.bytes.length + m->n_kept_masks * m->mask_bytes;
}

bool matcher_accept(Matcher *m, int id) {
    if (id < 0 || id >= m->index->n_tokens) return false;
    Automaton *a = &m->automaton;
    a->budget = INT64_MAX;

    // Step through the token's bytes. If it is not allowed, the matcher stays where it was.
    Slice token = m->index->tokens[id];
    Cursor next = m->cursor;
    int n_seen = m->seen.nodes.count;
    bool is_allowed = token.length > 0;
    for (size_t i = 0; i < token.length && is_allowed; i++)
        is_allowed = advance(a, &m->seen, &next, (uint8_t)token.data[i]);
    if (!is_allowed || !can_be_new(a, &m->seen, &next, 0)) {
        distinct_rewind(&m->seen, n_seen);
        return false;
    }
    m->cursor = next;
    if (!next.open.count) distinct_rewind(&m->seen, 0);

    // Empty a full cache. If the stack alone fills half of it, the text is nested too deeply.
    if (cache_bytes(m) > MAX_CACHE_BYTES) {
        m->cursor.state = keep_only(a, next.state);
        m->n_kept_masks = 0;
        if (cache_bytes(m) > MAX_CACHE_BYTES / 2) m->cursor.state = DEAD;
    }
    return m->cursor.state != DEAD;
}

bool matcher_complete(const Matcher *m) { return m->automaton.states.items[m->cursor.state].complete; }

// ---- 7. Machines ------------------------------------------------------------

// Some sets of texts are easier to test than to draw as a graph. A Machine is such a test, a byte at a time.
// Trying every byte in every state that it can reach draws the graph.

typedef struct {
    Numbering states;  // those found so far
    ARRAY(int) nodes;  // one for each
} Explored;

static int node_of(Grammar *g, Explored *e, const void *state, size_t size) {
    bool fresh;
    int number = numbering_add(&e->states, state, size, &fresh);
    if (fresh) PUSH(&e->nodes, grammar_forward(g));
    grammar_spend(g, 8);
    return e->nodes.items[number];  // NOLINT(clang-analyzer-core.NullDereference): the first is fresh
}

// The ways on from the state with this number. `scratch` has room for one state.
static int explore_state(Grammar *g, const Machine *m, Explored *e, int number, void *scratch) {
    int ways = m->accepts(m->context, numbering_get(&e->states, number).data) ? END : NEVER;

    // Neighbouring bytes with one target share a node. The 257th byte leads nowhere, and ends the last run.
    int run_start = 0;
    int run_target = NEVER;
    for (int byte = 0; byte <= 256; byte++) {
        int target = NEVER;
        if (byte < 256) {
            memcpy(scratch, numbering_get(&e->states, number).data, m->size);
            if (m->step(m->context, scratch, byte)) target = node_of(g, e, scratch, m->size);
        }
        if (target == run_target) continue;

        int run = grammar_range(g, run_start, byte - 1, run_target);
        ways = grammar_either(g, ways, run);
        run_start = byte;
        run_target = target;
    }
    return ways;
}

int grammar_machine(Grammar *g, const Machine *m) {
    Explored e = {0};
    void *scratch = allocate(1, m->size);
    int start = node_of(g, &e, m->start, m->size);

    // The list grows as it is explored, until no new state turns up.
    for (int i = 0; i < e.nodes.count && grammar_spend(g, 512); i++) {
        int ways = explore_state(g, m, &e, i, scratch);
        grammar_define(g, e.nodes.items[i], ways);
    }

    free(scratch);
    free(e.nodes.items);
    numbering_free(&e.states);
    return start;
}

// The product construction: an intersection is the machine that runs two rules side by side.
typedef struct {
    int a, b;
} StatePair;

static bool intersection_step(void *automaton, void *state, int byte) {
    StatePair *pair = state;
    pair->a = step(automaton, pair->a, byte);
    if (pair->a == DEAD) return false;

    pair->b = step(automaton, pair->b, byte);
    return pair->b != DEAD;
}

static bool intersection_accepts(void *automaton, const void *state) {
    const AutomatonState *states = ((const Automaton *)automaton)->states.items;
    const StatePair *pair = state;
    return states[pair->a].complete && states[pair->b].complete;
}

int grammar_intersect(Grammar *g, int a, int b) {
    if (!grammar_spend(g, 1024)) return NEVER;
    const int64_t allowance = MIN(g->budget, GRAMMAR_MAX_WORK / 2);
    Automaton automaton = automaton_new(g, allowance);

    StatePair start;
    start.a = first_state(&automaton, a);
    start.b = first_state(&automaton, b);
    Machine machine = {
        .start = &start,
        .size = sizeof start,
        .step = intersection_step,
        .accepts = intersection_accepts,
        .context = &automaton,
    };
    int rule = grammar_machine(g, &machine);

    // The product has no marks, so it would let a set repeat itself.
    for (int i = 0; i < automaton.states.count; i++)
        if (automaton.states.items[i].marked)
            grammar_refuse(g, "a listed value that must also be a set is not supported");

    // Charge the automaton's work to the grammar. If it ran out, the rule is wrong and must be refused.
    grammar_spend(g, automaton.budget < 0 ? GRAMMAR_MAX_WORK : allowance - automaton.budget);
    automaton_free(&automaton);
    return rule;
}
