/* trace_compare.c: finds the first layer at which two traces differ by more than rounding.
 *
 * A fault in one layer spoils all that follows, so only the first difference tells where to look. Tensors are
 * compared token by token, as the length of the difference over that of the longer vector. A whole tensor's
 * figure would hide a fault, since the first token's values are often thousands of times the others'.
 *
 * One trace is often another program's. It may have a batch axis, narrower numbers, or only some tensors.
 *
 *   1. What to compare     in the order in which a model computes it
 *   2. Two tensors
 *   3. Two traces */
#include <stdio.h>
#include <stdlib.h>

#include "api/trace_parts.h"

// ---- 1. What to compare -----------------------------------------------------

// In the order of a layer's work.
typedef enum { ATTENTIONS, EXPERTS, EXPERT_WEIGHTS, HIDDEN_STATES, LOGITS, N_KINDS } Kind;

static const char *const stems[N_KINDS] = {"attentions", "experts", "expert_weights", "hidden_states",
                                           "logits"};

enum { EMBEDDING = -1, MOST_LAYERS = 1 << 20, OUTPUT_MATRIX, UNKNOWN_LAYER };  // in place of a layer's number

typedef struct {
    const char *name;
    Kind kind;
    int layer;            // that made it
    const Tensor *a, *b;  // one may be NULL
} Pair;

typedef ARRAY(Pair) Pairs;

// The N of stem.N, or -1.
static int number_in(const char *name, const char *stem) {
    if (!starts_with(name, stem) || name[strlen(stem)] != '.') return -1;
    const char *digits = name + strlen(stem) + 1;
    if (!*digits || digits[strspn(digits, "0123456789")]) return -1;
    long number = strtol(digits, NULL, 10);
    return number < MOST_LAYERS ? (int)number : -1;
}

static int highest_number(const Tensors *trace, Kind kind) {
    int highest = -1;
    for (int i = 0; i < tensors_count(trace); i++) {
        int number = number_in(tensors_at(trace, i)->name, stems[kind]);
        highest = MAX(highest, number);
    }
    return highest;
}

// A hybrid model has fewer maps than layers, and only ponder's own traces say whose they are.
static int layer_of_map(const Tensors *trace, int number) {
    const Tensor *list = tensors_find(trace, "attention_layers");
    if (list && holds_integers(list) && (size_t)number < list->count)
        return (int)fmin(fmax(tensor_element(list, number), 0), UNKNOWN_LAYER);

    bool all_have_one = highest_number(trace, ATTENTIONS) + 1 == highest_number(trace, HIDDEN_STATES);
    return all_have_one ? number : UNKNOWN_LAYER;
}

// False for a name that no layer's tensor has.
static bool make_pair(Pair *p, const char *name, const Tensors *a, const Tensors *b) {
    *p = (Pair){.name = name,
                .kind = LOGITS,
                .layer = OUTPUT_MATRIX,
                .a = tensors_find(a, name),
                .b = tensors_find(b, name)};
    if (!strcmp(name, stems[LOGITS])) return true;

    for (p->kind = 0; p->kind < LOGITS; p->kind++) {
        int number = number_in(name, stems[p->kind]);
        if (number < 0) continue;

        p->layer = p->kind == HIDDEN_STATES ? number - 1 : number;
        if (p->kind == ATTENTIONS) p->layer = layer_of_map(a, number);
        if (p->layer == UNKNOWN_LAYER) p->layer = layer_of_map(b, number);
        return true;
    }
    return false;
}

static int by_order_of_work(const void *first, const void *second) {
    const Pair *x = first;
    const Pair *y = second;
    if (x->layer != y->layer) return x->layer - y->layer;
    if (x->kind != y->kind) return (int)x->kind - (int)y->kind;
    return number_in(x->name, stems[x->kind]) - number_in(y->name, stems[y->kind]);
}

static Pairs list_pairs(const Tensors *a, const Tensors *b) {
    Pairs pairs = {0};
    Pair p;
    for (int i = 0; i < tensors_count(a); i++)
        if (make_pair(&p, tensors_at(a, i)->name, a, b)) PUSH(&pairs, p);
    for (int i = 0; i < tensors_count(b); i++)
        if (make_pair(&p, tensors_at(b, i)->name, a, b) && !p.a) PUSH(&pairs, p);

    if (pairs.count) qsort(pairs.items, pairs.count, sizeof p, by_order_of_work);
    return pairs;
}

// ---- 2. Two tensors ---------------------------------------------------------

// A tensor is (tokens, width), or (heads, tokens, width). Any axes of 1 before those are a batch.
static void describe_shape(Text *out, const Tensor *t, Kind kind) {
    int first = 0;
    while (t->n_dimensions - first > (kind == ATTENTIONS ? 3 : 2) && t->shape[first] == 1) first++;

    text_put(out, "(");
    for (int i = first; i < t->n_dimensions; i++)
        text_printf(out, "%s%lld", i > first ? ", " : "", (long long)t->shape[i]);
    text_put(out, ")");
}

static bool check_shapes(const Pair *p, Error *why) {
    Text a = {0};
    Text b = {0};
    describe_shape(&a, p->a, p->kind);
    describe_shape(&b, p->b, p->kind);

    bool ok = !strcmp(a.data, b.data) && p->a->n_dimensions >= 2 && p->a->count;
    if (!ok) error_set(why, "has the shapes %s and %s", a.data, b.data);
    text_free(&a);
    text_free(&b);
    return ok;
}

static int by_value(const void *first, const void *second) {
    double x = *(const double *)first;
    double y = *(const double *)second;
    return (x > y) - (x < y);
}

typedef struct {
    size_t heads, tokens, width;
} Extents;

static Extents extents_of(const Tensor *t) {
    Extents e = {.tokens = t->shape[t->n_dimensions - 2], .width = t->shape[t->n_dimensions - 1]};
    e.heads = t->count / e.tokens / e.width;
    return e;
}

// One token's numbers, in all heads. The order of its experts means nothing.
static void read_token(double *out, const Tensor *t, Kind kind, size_t token) {
    Extents e = extents_of(t);
    for (size_t h = 0; h < e.heads; h++)
        for (size_t i = 0; i < e.width; i++)
            out[h * e.width + i] = tensor_element(t, (h * e.tokens + token) * e.width + i);
    if (kind == EXPERTS || kind == EXPERT_WEIGHTS) qsort(out, e.heads * e.width, sizeof *out, by_value);
}

// |a - b| / max(|a|, |b|). Equal infinities, as in logits that are ruled out, count for nothing.
static double distance(const double *a, const double *b, size_t n) {
    double apart = 0;
    double a_squares = 0;
    double b_squares = 0;
    for (size_t i = 0; i < n; i++) {
        if (isinf(a[i]) && a[i] == b[i]) continue;
        apart += (a[i] - b[i]) * (a[i] - b[i]);
        a_squares += a[i] * a[i];
        b_squares += b[i] * b[i];
    }
    return apart == 0 ? 0 : sqrt(apart / fmax(a_squares, b_squares));
}

static bool is_finite(const double *x, size_t n) {
    for (size_t i = 0; i < n; i++)
        if (!isfinite(x[i])) return false;
    return true;
}

typedef struct {
    double largest;  // of the tokens' distances
    size_t n_over;   // tokens whose distance is more than rounding
} Gap;

// `why` is told of the first token that differs.
static Gap measure_gap(const Pair *p, double tolerance, Error *why) {
    Extents e = extents_of(p->a);
    size_t n = e.heads * e.width;
    double *a = allocate(n, sizeof *a);
    double *b = allocate(n, sizeof *b);

    Gap gap = {0};
    for (size_t token = 0; token < e.tokens; token++) {
        read_token(a, p->a, p->kind, token);
        read_token(b, p->b, p->kind, token);
        double apart = distance(a, b, n);
        if (isnan(apart) || apart > gap.largest) gap.largest = apart;
        if (apart <= (p->kind == EXPERTS ? 0 : tolerance)) continue;

        gap.n_over++;
        if (gap.n_over > 1) continue;
        if (isnan(apart)) {
            const char *which = is_finite(a, n)   ? "the second trace"
                                : is_finite(b, n) ? "the first trace"
                                                  : "both traces";
            error_set(why, "holds NaN or infinity at position %zu, in %s", token, which);
        } else if (p->kind == EXPERTS) {
            error_set(why, "has other experts at position %zu", token);
        } else {
            error_set(why, "is off by %.3g%% at position %zu", 100 * apart, token);
        }
    }
    free(a);
    free(b);
    return gap;
}

// Prints a line of the table.
static bool pair_agrees(const Pair *p, double tolerance, Error *why) {
    printf("%-18s", p->name);
    if (!check_shapes(p, why)) {
        printf("%s\n", why->message);
        return false;
    }

    Gap gap = measure_gap(p, tolerance, why);
    if (p->kind == EXPERTS) {
        printf("%9s", gap.n_over ? "other" : "same");
    } else if (isnan(gap.largest)) {
        printf("%9s", "NaN");
    } else {
        printf("%8.3f%%", 100 * gap.largest);
    }
    if (gap.n_over) printf("  differs at %zu of %zu positions", gap.n_over, extents_of(p->a).tokens);
    putchar('\n');
    return !gap.n_over;
}

// ---- 3. Two traces ----------------------------------------------------------

// docs/experiments.md has the measurements behind these.
static const double USUAL_TOLERANCE = 0.02;
static const double BF16_TOLERANCE = 0.25;

// A model that ran in BF16 may have been saved in float32. But then the last 16 bits of its numbers are
// zeros.
static bool ran_in_bf16(const Tensors *trace) {
    bool has_any = false;
    for (int i = 0; i < tensors_count(trace); i++) {
        const Tensor *t = tensors_at(trace, i);
        if (!t->is_float) continue;
        has_any = true;
        for (size_t j = 0; j < t->count; j++)
            if (float_bits(float_at(t->data, t->type, j)) & 0xffff) return false;
    }
    return has_any;
}

static bool check_same_ids(const Tokens *a, const Tokens *b, Error *error) {
    for (int i = 0; i < MIN(a->count, b->count); i++)
        if (a->items[i] != b->items[i])
            return fail(error, "the traces are of different tokens: position %d has the ids %d and %d", i,
                        a->items[i], b->items[i]);
    if (a->count == b->count) return true;
    return fail(error, "the traces are of different tokens: one has %d, and the other %d", a->count,
                b->count);
}

static bool check_same_text(const Tensors *a, const Tensors *b, Error *error) {
    if (!tensors_find(a, "input_ids") || !tensors_find(b, "input_ids")) {
        puts("Without input_ids in both, the traces are taken to be of the same tokens.");
        return true;
    }

    Tokens ids[2] = {0};
    bool ok = trace_read_ids(&ids[0], a, error) && trace_read_ids(&ids[1], b, error);
    if (!ok) error_set(error, "a trace cannot be compared: %s", error->message);
    if (ok) ok = check_same_ids(&ids[0], &ids[1], error);
    free(ids[0].items);
    free(ids[1].items);
    return ok;
}

static bool check_comparable(const Pairs *pairs, Error *error) {
    bool has_any = false;
    for (const Pair *p = pairs->items; p < pairs->items + pairs->count; p++) {
        if (!p->a || !p->b) continue;
        const Tensor *odd = p->a->is_float || holds_integers(p->a) ? p->b : p->a;
        if (!odd->is_float && !holds_integers(odd))
            return fail(error, "%s is of %s. Save it as float32", p->name, odd->dtype);
        has_any = true;
    }
    if (has_any) return true;
    return fail(error, "the traces have no logits, hidden_states.N or attentions.N in common");
}

static void print_unmatched(const Pairs *pairs) {
    for (Kind kind = 0; kind < N_KINDS; kind++) {
        int count = 0;
        const char *first = NULL;
        for (const Pair *p = pairs->items; p < pairs->items + pairs->count; p++) {
            if (p->kind != kind || (p->a && p->b)) continue;
            if (!first) first = p->name;
            count++;
        }

        if (count == 1) printf("Not compared, since one trace lacks it: %s\n", first);
        if (count > 1) printf("Not compared, since one trace lacks them: %s and %d more\n", first, count - 1);
    }
}

static void blame(Error *error, const Pair *p, const Error *why) {
    char place[32];
    snprintf(place, sizeof place, "layer %d", p->layer);
    if (p->layer == EMBEDDING) snprintf(place, sizeof place, "the embedding");
    if (p->layer == OUTPUT_MATRIX) snprintf(place, sizeof place, "the logits");
    if (p->layer == UNKNOWN_LAYER) snprintf(place, sizeof place, "an attention map");
    error_set(error, "the first difference is in %s: %s %s", place, p->name, why->message);
}

static bool all_agree(const Pairs *pairs, double tolerance, Error *error) {
    bool agree = true;
    printf("%-18s%9s  (the largest at any position; up to %g%% counts as rounding)\n", "tensor", "off by",
           100 * tolerance);
    for (const Pair *p = pairs->items; p < pairs->items + pairs->count; p++) {
        Error why;
        if (!p->a || !p->b || pair_agrees(p, tolerance, &why)) continue;
        if (agree) blame(error, p, &why);
        agree = false;
    }

    print_unmatched(pairs);
    if (agree) puts("The traces agree.");
    return agree;
}

bool trace_compare(const Tensors *a, const Tensors *b, Error *error) {
    Pairs pairs = list_pairs(a, b);
    bool ok = check_comparable(&pairs, error) && check_same_text(a, b, error);
    if (ok)
        ok = all_agree(&pairs, ran_in_bf16(a) || ran_in_bf16(b) ? BF16_TOLERANCE : USUAL_TOLERANCE, error);
    free(pairs.items);

    fflush(stdout);  // the table comes before the verdict
    return ok;
}
