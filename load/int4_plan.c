/* int4_plan.c: which of a model's matrices --quantization int4 rounds, and to how many bits.
 *
 * All of it follows from the config, so the saved file needs no table of contents. Routers, norms, biases,
 * indexers, kv_b_proj, layer inputs' small matrices and mtp.fc stay as they are, and so does a matrix whose
 * columns make no whole number of groups.
 *
 *   1. Listing the matrices   by the names that weights.c will ask for
 *   2. Sharing out the bits
 *   3. Places                 in the result, in a loaded model, and among the tensors */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "lib/account.h"
#include "load/int4.h"

// ---- 1. Listing the matrices ------------------------------------------------

// A DeltaNet's wide inputs count as QUERY, and its a and b as RATE. A shared expert counts as a plain MLP.
typedef enum { TABLE, HEAD, QUERY, KEY, VALUE, RATE, OUT, UP, DOWN, EXPERT_UP, EXPERT_DOWN, N_USES } Use;

typedef struct {
    Int4 *q;
    int C;
    int layer;
    char scope[32];  // what goes before each name
    bool is_odd;     // the set that is being listed is left out
} Lister;

static void begin_set(Lister *l, Int4Site site, int cols, bool is_odd) {
    l->is_odd = is_odd || cols % INT4_GROUP;
    if (l->is_odd) return;
    PUSH(&l->q->sets,
         (Int4Set){.layer = l->layer, .site = site, .first = l->q->matrices.count, .cols = cols});
}

static void add(Lister *l, const char *name, int rows, Use use, int expert, int part) {
    if (l->is_odd) {
        l->q->n_too_odd++;
        return;
    }
    Int4Matrix w = {.use = use, .expert = expert, .part = part, .rows = rows};
    snprintf(w.name, sizeof w.name, "%s%s.weight", l->scope, name);
    Int4Set *set = &l->q->sets.items[l->q->sets.count - 1];
    w.packing.cols = set->cols;
    set->count++;
    PUSH(&l->q->matrices, w);
}

static void list_attention(Lister *l, const Attention *w, bool v_from_k) {
    begin_set(l, AT_MIXER_IN, l->C, false);
    add(l, "self_attn.q_proj", w->heads * query_stride(w), QUERY, 0, 0);
    if (!w->borrows) add(l, "self_attn.k_proj", w->kv_heads * w->head_size, v_from_k ? VALUE : KEY, 0, 1);
    if (!w->borrows && !v_from_k) add(l, "self_attn.v_proj", w->kv_heads * w->head_size, VALUE, 0, 2);
    if (w->gates_last) add(l, "self_attn.gate_proj", w->heads * w->head_size, QUERY, 0, 3);
    begin_set(l, AT_MIXER_OUT, w->heads * w->head_size, false);
    add(l, "self_attn.o_proj", l->C, OUT, 0, 0);
}

static void list_latent(Lister *l, const Latent *w) {
    if (w->q_rank) {
        begin_set(l, AT_Q_DOWN, l->C, false);
        add(l, "self_attn.q_a_proj", w->q_rank, KEY, 0, 0);
    }
    begin_set(l, AT_Q_UP, w->q_rank ? w->q_rank : l->C, false);
    add(l, w->q_rank ? "self_attn.q_b_proj" : "self_attn.q_proj", w->heads * (w->plain_size + w->rotated),
        QUERY, 0, 0);
    begin_set(l, AT_MIXER_IN, l->C, false);
    add(l, "self_attn.kv_a_proj_with_mqa", latent_width(w), VALUE, 0, 0);
    begin_set(l, AT_MIXER_OUT, w->heads * w->value_size, false);
    add(l, "self_attn.o_proj", l->C, OUT, 0, 0);
}

static void list_delta_net(Lister *l, const DeltaNet *w) {
    begin_set(l, AT_MIXER_IN, l->C, false);
    add(l, "linear_attn.in_proj_qkv", mixed_width(w), QUERY, 0, 0);
    add(l, "linear_attn.in_proj_z", w->value_heads * w->value_size, QUERY, 0, 1);
    add(l, "linear_attn.in_proj_a", w->value_heads, RATE, 0, 2);
    add(l, "linear_attn.in_proj_b", w->value_heads, RATE, 0, 3);
    begin_set(l, AT_MIXER_OUT, w->value_heads * w->value_size, false);
    add(l, "linear_attn.out_proj", l->C, OUT, 0, 0);
}

static void list_mlp(Lister *l, const Mlp *w) {
    begin_set(l, AT_GATE_UP, l->C, false);
    add(l, "mlp.gate_proj", w->intermediate_size, UP, NO_EXPERT, 0);
    add(l, "mlp.up_proj", w->intermediate_size, UP, NO_EXPERT, 1);
    begin_set(l, AT_DOWN, w->intermediate_size, false);
    add(l, "mlp.down_proj", l->C, DOWN, NO_EXPERT, 0);
}

static void add_to_expert(Lister *l, int expert, const char *name, int rows, Use use, int part) {
    char full[48];
    snprintf(full, sizeof full, "mlp.experts.%d.%s", expert, name);
    add(l, full, rows, use, expert, part);
}

// A checkpoint may have all the routed experts fused, so either all their matrices are replaced or none is.
static void list_experts(Lister *l, const Experts *w) {
    const int E = w->router.n_experts;
    const int I = w->intermediate_size;
    const bool is_odd = l->C % INT4_GROUP || I % INT4_GROUP;

    begin_set(l, AT_GATE_UP, l->C, is_odd);
    for (int e = 0; e < E; e++) {
        add_to_expert(l, e, "gate_proj", I, EXPERT_UP, 0);
        add_to_expert(l, e, "up_proj", I, EXPERT_UP, 1);
    }
    if (w->router.has_shared) {
        add(l, "mlp.shared_expert.gate_proj", w->shared_size, UP, E, 0);
        add(l, "mlp.shared_expert.up_proj", w->shared_size, UP, E, 1);
    }

    begin_set(l, AT_DOWN, I, is_odd);
    for (int e = 0; e < E; e++) add_to_expert(l, e, "down_proj", l->C, EXPERT_DOWN, 0);
    if (w->router.has_shared) {
        begin_set(l, AT_DOWN, w->shared_size, false);
        add(l, "mlp.shared_expert.down_proj", l->C, DOWN, E, 0);
    }
}

static void list_matrices(Int4 *q, const Config *c, bool with_mtp) {
    Lister l = {.q = q, .C = c->hidden_size};
    if (!c->tied) {
        begin_set(&l, AT_TABLE, l.C, false);
        add(&l, "model.embed_tokens", c->vocab_size, TABLE, 0, 0);
    }
    if (c->layers[0].input.size) {
        begin_set(&l, AT_LAYER_TABLE, c->n_layers * c->layers[0].input.size, false);
        add(&l, "model.embed_tokens_per_layer", c->vocab_size, TABLE, 0, 0);
    }
    begin_set(&l, AT_HEAD, l.C, false);
    add(&l, c->tied && !c->table_is_head ? "model.embed_tokens" : "lm_head", c->vocab_size, HEAD, 0, 0);

    for (l.layer = 0; l.layer < c->n_layers + (with_mtp ? 1 : 0); l.layer++) {
        const Layer *w = &c->layers[l.layer];
        snprintf(l.scope, sizeof l.scope, "model.layers.%d.", l.layer);
        if (l.layer == c->n_layers) strcpy(l.scope, "mtp.layers.0.");

        if (w->recurrent) {
            list_delta_net(&l, &w->delta_net);
        } else if (w->compressed) {
            list_latent(&l, &w->latent);
        } else {
            list_attention(&l, &w->attention, c->v_from_k && !w->attention.window);
        }
        if (w->mlp.intermediate_size) list_mlp(&l, &w->mlp);
        if (w->sparse) list_experts(&l, &w->experts);
    }
}

// ---- 2. Sharing out the bits ------------------------------------------------
// The budget is the size of llama.cpp's Q4_K_M, the file that people would otherwise take. Four bits for
// everything leave some of that spare. Each further bit cuts a matrix's squared error to little over a
// quarter, so the spare ones go first to the matrices that are small, and whose errors do the most harm.

static const struct {
    Use use;
    int bits;
} raises[] = {{RATE, 8}, {VALUE, 5}, {KEY, 5},   {HEAD, 5},        {VALUE, 6}, {HEAD, 6},  {DOWN, 5},
              {OUT, 5},  {KEY, 6},   {QUERY, 5}, {EXPERT_DOWN, 5}, {UP, 5},    {VALUE, 8}, {OUT, 6},
              {DOWN, 6}, {TABLE, 5}, {QUERY, 6}, {UP, 6},          {KEY, 8}};

// Q4_K_M is Q4_K, but has Q6_K for the output matrix, and for v and down in half of the layers.
static double budget_bits(Use use) {
    const double q4_k = 4.5;
    const double q6_k = 6.5625;
    if (use == HEAD) return q6_k;
    return use == VALUE || use == DOWN || use == EXPERT_DOWN ? (q4_k + q6_k) / 2 : q4_k;
}

static void share_out_bits(Int4 *q) {
    double weights[N_USES] = {0};
    for (const Int4Matrix *w = q->matrices.items; w < q->matrices.items + q->matrices.count; w++)
        weights[w->use] += (double)w->rows * w->packing.cols;

    const Packing narrowest = int4_packing(INT4_GROUP, 4);
    int bits[N_USES];
    double spare = 0;
    for (Use use = 0; use < N_USES; use++) {
        bits[use] = 4;
        spare += weights[use] * (budget_bits(use) - packed_bits(&narrowest));
    }
    for (int i = 0; i < q->sets.count; i++) spare -= 32.0 * q->sets.items[i].cols;  // the input_scales

    for (size_t i = 0; i < COUNT(raises); i++) {
        const Use use = raises[i].use;
        const double cost = weights[use] * (raises[i].bits - bits[use]);
        if (cost > spare) continue;
        spare -= cost;
        bits[use] = raises[i].bits;
    }

    for (Int4Matrix *w = q->matrices.items; w < q->matrices.items + q->matrices.count; w++)
        w->packing = int4_packing(w->packing.cols, bits[w->use]);
}

// ---- 3. Places --------------------------------------------------------------

void int4_plan(Int4 *q, const Config *c, bool with_mtp) {
    list_matrices(q, c, with_mtp);
    if (q->matrices.count) share_out_bits(q);

    q->size = INT4_HEADER_BYTES;
    for (int i = 0; i < q->sets.count; i++) {
        Int4Set *set = &q->sets.items[i];
        set->at = q->size;
        q->size += set->cols * sizeof(float);

        for (Int4Matrix *w = q->matrices.items + set->first; w < q->matrices.items + set->first + set->count;
             w++) {
            w->at = q->size;
            q->size += CEIL_DIV(w->rows * int4_row_bytes(&w->packing), 64) * 64;
        }
    }
}

static const Linear *mixer_in(const Layer *w) {
    if (w->recurrent) return &w->delta_net.in;
    return w->compressed ? &w->latent.kv_down : &w->attention.qkv;
}

static const Linear *mixer_out(const Layer *w) {
    if (w->recurrent) return &w->delta_net.out;
    return w->compressed ? &w->latent.out : &w->attention.out;
}

static const Mlp *mlp_of(const Layer *w, int expert) {
    return expert == NO_EXPERT ? &w->mlp : &w->experts.mlps[expert];
}

static const Matrix *find_source(const Model *m, const Int4Set *set, const Int4Matrix *w) {
    const Layer *layer = &m->layers[set->layer];
    const Linear *linear = &m->output;
    switch (set->site) {
    case AT_TABLE: return &m->embedding;
    case AT_LAYER_TABLE: return &m->layer_embedding.table;
    case AT_HEAD: break;
    case AT_MIXER_IN: linear = mixer_in(layer); break;
    case AT_Q_DOWN: linear = &layer->latent.q_down; break;
    case AT_Q_UP: linear = &layer->latent.q_up; break;
    case AT_MIXER_OUT: linear = mixer_out(layer); break;
    case AT_GATE_UP: linear = &mlp_of(layer, w->expert)->gate_up; break;
    case AT_DOWN: linear = &mlp_of(layer, w->expert)->down; break;
    }
    return &linear->part[w->part];
}

void int4_find_sources(Int4 *q, const Model *m) {
    for (int i = 0; i < q->sets.count; i++) {
        const Int4Set *set = &q->sets.items[i];
        Int4Matrix *matrices = q->matrices.items + set->first;
        for (int j = 0; j < set->count; j++) matrices[j].source = find_source(m, set, &matrices[j]);
    }
}

void int4_make_tensors(Int4 *q) {
    q->tensors = tensors_new();
    for (int i = 0; i < q->sets.count; i++) {
        const Int4Set *set = &q->sets.items[i];
        for (Int4Matrix *w = q->matrices.items + set->first; w < q->matrices.items + set->first + set->count;
             w++) {
            Packing *p = &w->packing;
            p->input_scales = (const float *)(q->bytes + set->at);
            p->stored[0] = (Slice){.data = q->bytes + w->at, .length = w->rows * int4_row_bytes(p)};
            tensors_add(q->tensors, (Tensor){.name = copy_string(w->name),
                                             .dtype = "int4",
                                             .type = PACKED,
                                             .n_dimensions = 2,
                                             .shape = {w->rows, p->cols},
                                             .count = (size_t)w->rows * p->cols,
                                             .bytes = p->stored[0].length,
                                             .packing = p});
        }
    }
    tensors_sort(q->tensors, "int4", &(Error){""});  // there are some, and no two have one name
}

Int4 *int4_outline(const Config *c, bool with_mtp, double most_bytes) {
    Int4 *q = allocate(1, sizeof *q);
    int4_plan(q, c, with_mtp);

    // The tensors need addresses, and those cost nothing until they are read.
    void *zeros = MAP_FAILED;
    if (q->matrices.count && (double)q->size <= most_bytes)
        zeros = mmap(NULL, q->size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (zeros == MAP_FAILED) {
        int4_close(q);
        return NULL;
    }
    hold_mapping(zeros, q->size);
    q->bytes = zeros;
    int4_make_tensors(q);
    return q;
}

void int4_close(Int4 *q) {
    if (!q) return;
    tensors_close(q->tensors);
    if (q->bytes) close_mapping(q->bytes, q->size);
    for (int i = 0; i < q->sets.count; i++) free(q->sets.items[i].squares);
    free(q->sets.items);
    free(q->matrices.items);
    free(q);
}
