/* gguf_tensors.c: presents a GGUF's tensors under transformers' names, and with transformers' values.
 *
 * llama.cpp's converter does more than rename, and a reader that misses one change gives fluent nonsense:
 *
 *   - It stacks a layer's experts, and may join matrices that read the same input.
 *   - transformers' RoPE pairs channel i of a head with channel i + D/2. For Llama, llama.cpp's pairs 2i with
 *     2i + 1, so the rows of q and k are moved.
 *   - A DeltaNet has several value heads for each key head. transformers keeps those of one key head
 * together. llama.cpp has the first of each, then the second of each, and so on.
 *   - A hybrid's norms multiply by 1 + w, and 1 + w is what is stored. In place of A_log it has -exp(A_log).
 *
 * A tensor that was not changed is left in the mapped file, and so is every packed one. Others are copied.
 *
 *   1. Names
 *   2. Undoing the changes
 *   3. Cutting tensors apart
 *   4. All the tensors */
#include <stdio.h>
#include <stdlib.h>

#include "load/gguf_model.h"
#include "load/shuffle.h"

// ---- 1. Names ---------------------------------------------------------------

typedef enum {
    AS_IT_IS,
    ROPE_PAIRS,         // in each head
    VALUE_ROWS,         // the rows are the value heads' channels
    MIXED_ROWS,         // they are the queries' and the keys', and then those
    HEAD_ROWS,          // a row for each value head
    VALUE_COLUMNS,      // the columns are the value heads' channels
    NORM_PLUS_ONE,      // in a hybrid
    MINUS_EXPONENTIAL,  // and a row for each value head
    NEEDS_FLOATS,       // no change, but weights.c cuts it across its blocks
} Change;

// Where a tensor is several joined, each has an entry that says how many of the rows are its own.
typedef enum { THE_REST, HALF, QUERIES, KEYS, MIXED } Share;

typedef struct {
    const char *stored, *name;  // less any .weight or .bias. NULL ends a table
    Change change;
    Share share;
} Naming;

// clang-format off
static const Naming end_names[] = {
    {"token_embd",         "model.embed_tokens",            AS_IT_IS,      THE_REST},
    {"output_norm",        "model.norm",                    NORM_PLUS_ONE, THE_REST},
    {"output",             "lm_head",                       AS_IT_IS,      THE_REST},
    {.stored = NULL},
};

static const Naming layer_names[] = {
    {"attn_norm",           "input_layernorm",              NORM_PLUS_ONE, THE_REST},
    {"ffn_norm",            "post_attention_layernorm",     NORM_PLUS_ONE, THE_REST},
    {"post_attention_norm", "post_attention_layernorm",     NORM_PLUS_ONE, THE_REST},
    {"ffn_gate",            "mlp.gate_proj",                AS_IT_IS,      THE_REST},
    {"ffn_up",              "mlp.up_proj",                  AS_IT_IS,      THE_REST},
    {"ffn_down",            "mlp.down_proj",                AS_IT_IS,      THE_REST},
    {"ffn_gate_inp",        "mlp.gate",                     AS_IT_IS,      THE_REST},
    // Each expert's, after mlp.experts.N.
    {"ffn_gate_exps",       "gate_proj",                    AS_IT_IS,      THE_REST},
    {"ffn_up_exps",         "up_proj",                      AS_IT_IS,      THE_REST},
    {"ffn_down_exps",       "down_proj",                    AS_IT_IS,      THE_REST},
    {"ffn_gate_up_exps",    "gate_proj",                    AS_IT_IS,      HALF},
    {"ffn_gate_up_exps",    "up_proj",                      AS_IT_IS,      THE_REST},
    // The shared expert's.
    {"ffn_gate_inp_shexp",  "mlp.shared_expert_gate",       AS_IT_IS,      THE_REST},
    {"ffn_gate_shexp",      "mlp.shared_expert.gate_proj",  AS_IT_IS,      THE_REST},
    {"ffn_up_shexp",        "mlp.shared_expert.up_proj",    AS_IT_IS,      THE_REST},
    {"ffn_down_shexp",      "mlp.shared_expert.down_proj",  AS_IT_IS,      THE_REST},
    {.stored = NULL},
};

static const Naming attention_names[] = {
    {"attn_q",              "self_attn.q_proj",             ROPE_PAIRS,    THE_REST},
    {"attn_k",              "self_attn.k_proj",             ROPE_PAIRS,    THE_REST},
    {"attn_v",              "self_attn.v_proj",             AS_IT_IS,      THE_REST},
    {"attn_qkv",            "self_attn.q_proj",             ROPE_PAIRS,    QUERIES},
    {"attn_qkv",            "self_attn.k_proj",             ROPE_PAIRS,    KEYS},
    {"attn_qkv",            "self_attn.v_proj",             AS_IT_IS,      THE_REST},
    {"attn_output",         "self_attn.o_proj",             AS_IT_IS,      THE_REST},
    {"attn_q_norm",         "self_attn.q_norm",             NORM_PLUS_ONE, THE_REST},
    {"attn_k_norm",         "self_attn.k_norm",             NORM_PLUS_ONE, THE_REST},
    {.stored = NULL},
};

static const Naming delta_net_names[] = {
    {"attn_qkv",            "linear_attn.in_proj_qkv",      MIXED_ROWS,    THE_REST},
    {"attn_gate",           "linear_attn.in_proj_z",        VALUE_ROWS,    THE_REST},
    {"attn_qkv_gate",       "linear_attn.in_proj_qkv",      MIXED_ROWS,    MIXED},
    {"attn_qkv_gate",       "linear_attn.in_proj_z",        VALUE_ROWS,    THE_REST},
    {"ssm_beta",            "linear_attn.in_proj_b",        HEAD_ROWS,     THE_REST},
    {"ssm_alpha",           "linear_attn.in_proj_a",        HEAD_ROWS,     THE_REST},
    {"ssm_beta_alpha",      "linear_attn.in_proj_b",        HEAD_ROWS,     HALF},
    {"ssm_beta_alpha",      "linear_attn.in_proj_a",        HEAD_ROWS,     THE_REST},
    {"ssm_conv1d",          "linear_attn.conv1d",           MIXED_ROWS,    THE_REST},
    {"ssm_a",               "linear_attn.A_log",            MINUS_EXPONENTIAL, THE_REST},
    {"ssm_dt.bias",         "linear_attn.dt_bias",          HEAD_ROWS,     THE_REST},
    {"ssm_norm",            "linear_attn.norm",             AS_IT_IS,      THE_REST},
    {"ssm_out",             "linear_attn.out_proj",         VALUE_COLUMNS, THE_REST},
    {.stored = NULL},
};

// An MTP head is stored as one more layer, which has these as well.
static const Naming mtp_names[] = {
    {"nextn.eh_proj",          "fc",                        NEEDS_FLOATS,  THE_REST},
    {"nextn.enorm",            "pre_fc_norm_embedding",     NORM_PLUS_ONE, THE_REST},
    {"nextn.hnorm",            "pre_fc_norm_hidden",        NORM_PLUS_ONE, THE_REST},
    {"nextn.shared_head_norm", "norm",                      NORM_PLUS_ONE, THE_REST},
    {.stored = NULL},
};
// clang-format on

// ---- 2. Undoing the changes -------------------------------------------------

typedef struct {
    Gguf *g;
    const Architecture *architecture;
    Tensors *tensors;  // NULL while the file is only being checked
    Error *error;

    int D, query_rows, key_rows;  // of attention
    int Hk, Hv, Dk, Dv;           // of a DeltaNet: its key and value heads, and their sizes
} Presenter;

typedef struct {  // a matrix within a stored tensor. A vector is a matrix of one column
    const GgufTensor *from;
    Type type;
    const char *data;
    const Packing *packing;
    int rows, cols;
} Submatrix;

static size_t float_bytes(const Submatrix *w) { return (size_t)w->rows * w->cols * type_size(w->type); }

static void *keep(Presenter *p, size_t bytes) {
    void *memory = allocate(1, bytes);
    PUSH(&p->g->owned, memory);
    return memory;
}

static void *room_for_copy(Presenter *p, const Submatrix *w, size_t bytes) {
    void *memory = gguf_allocate(p->g, bytes);
    if (!memory) error_set(p->error, "out of memory: cannot make a copy of tensor %s", w->from->name);
    return memory;
}

static Shuffle find_shuffle(const Presenter *p, Change change) {
    if (change == ROPE_PAIRS && p->architecture->pairs_adjacent)
        return (Shuffle){.down = 2, .across = p->D / 2, .run = 1};

    Shuffle heads = {.down = p->Hk, .across = p->Hv / p->Hk, .run = p->Dv};
    if (change == MIXED_ROWS) heads.start = 2 * p->Hk * p->Dk;
    if (change == HEAD_ROWS || change == MINUS_EXPONENTIAL) heads.run = 1;
    bool has_heads = change == VALUE_ROWS || change == MIXED_ROWS || change == HEAD_ROWS ||
                     change == VALUE_COLUMNS || change == MINUS_EXPONENTIAL;
    return has_heads ? heads : (Shuffle){0};
}

static bool fail_shape(const Presenter *p, const GgufTensor *t) {
    return fail(p->error, "tensor %s does not have the shape that the keys imply", t->name);
}

static bool check_shuffle(const Presenter *p, const Submatrix *w, Change change) {
    Shuffle s = find_shuffle(p, change);
    if (!shuffle_moves(s)) return true;
    if (!shuffle_fits(s, change == VALUE_COLUMNS ? w->cols : w->rows)) return fail_shape(p, w->from);
    if (change == VALUE_COLUMNS && w->type == PACKED && s.run % 16)
        return fail(p->error, "tensor %s is packed, and its heads are no multiple of 16 wide", w->from->name);
    return true;
}

static bool restore_order(Presenter *p, Submatrix *w, Change change) {
    Shuffle s = find_shuffle(p, change);
    if (!shuffle_moves(s)) return true;

    if (w->type == PACKED) {
        ShuffledPacking *view = keep(p, sizeof *view);
        if (change == VALUE_COLUMNS) {
            unshuffle_packed_columns(view, w->packing, s);
        } else {
            unshuffle_packed_rows(view, w->packing, s);
        }
        w->packing = &view->packing;
        return true;
    }

    char *copy = room_for_copy(p, w, float_bytes(w));
    if (!copy) return false;
    if (change == VALUE_COLUMNS) {
        unshuffle_columns(copy, w->data, s, w->rows, w->cols, type_size(w->type));
    } else {
        unshuffle_rows(copy, w->data, s, w->rows, w->cols * type_size(w->type));
    }
    release_pages(w->data, float_bytes(w));
    w->data = copy;
    return true;
}

static bool restore_values(Presenter *p, Submatrix *w, Change change) {
    bool plus_one = change == NORM_PLUS_ONE && p->architecture->hybrid;
    if (!plus_one && change != MINUS_EXPONENTIAL && !(change == NEEDS_FLOATS && w->type == PACKED))
        return true;

    size_t count = (size_t)w->rows * w->cols;
    float *values = room_for_copy(p, w, count * sizeof *values);
    if (!values) return false;
    if (w->type == PACKED) {
        for (int r = 0; r < w->rows; r++) packed_decode(values + (size_t)r * w->cols, w->packing, r);
    } else {
        for (size_t i = 0; i < count; i++) values[i] = float_at(w->data, w->type, i);
    }

    for (size_t i = 0; i < count; i++) {
        if (plus_one) values[i] -= 1;
        if (change == MINUS_EXPONENTIAL) values[i] = logf(-values[i]);
    }
    *w = (Submatrix){
        .from = w->from, .type = F32, .data = (const char *)values, .rows = w->rows, .cols = w->cols};
    return true;
}

// ---- 3. Cutting tensors apart -----------------------------------------------

static const char *suffix_of(const char *name) {  // or the empty end of the name
    const char *dot = strrchr(name, '.');
    return dot && (!strcmp(dot, ".weight") || !strcmp(dot, ".bias")) ? dot : name + strlen(name);
}

// NVFP4 keeps a last factor in a tensor of its own: one for the matrix, or one for each expert.
static bool find_factor(float *factor, const Presenter *p, const GgufTensor *t, int expert) {
    *factor = 1;
    const char *suffix = suffix_of(t->name);
    const GgufTensor *scale = gguf_tensor(p->g, "%.*s.scale", (int)(suffix - t->name), t->name);
    if (!scale || strcmp(suffix, ".weight")) return true;

    bool fits =
        scale->type == F32 && scale->rank == 1 && (scale->sizes[0] == 1 || scale->sizes[0] == t->sizes[2]);
    if (!fits || t->type != PACKED)
        return fail(p->error, "tensor %s is not one float for each packed matrix", scale->name);
    *factor = float_at(scale->data, F32, scale->sizes[0] == 1 ? 0 : expert);
    return true;
}

static void add_tensor(Presenter *p, const Submatrix *w, const char *name) {
    Tensor t = {
        .name = copy_string(name),
        .is_float = w->type != PACKED,
        .type = w->type,
        .packing = w->packing,
        .n_dimensions = w->from->rank == 1 ? 1 : 2,
        .shape = {w->rows, w->cols},
        .count = (size_t)w->rows * w->cols,
        .bytes = w->packing ? w->rows * w->from->row_bytes : float_bytes(w),
        .data = w->data,
    };
    static const char *const floats[] = {[F32] = "F32", [F16] = "F16", [BF16] = "BF16"};
    snprintf(t.dtype, sizeof t.dtype, "%s", w->type == PACKED ? w->from->blocks->name : floats[w->type]);
    tensors_add(p->tensors, t);
}

static bool present_piece(Presenter *p, Submatrix w, Change change, int expert, const char *name) {
    float factor;
    if (!check_shuffle(p, &w, change) || !find_factor(&factor, p, w.from, expert)) return false;
    if (!p->tensors) return true;

    if (w.type == PACKED) {
        Packing *packing = keep(p, sizeof *packing);
        *packing = block_packing(w.from->blocks, w.data, w.rows, w.cols);
        packing->unit *= factor;
        w.packing = packing;
    }
    if (!restore_order(p, &w, change) || !restore_values(p, &w, change)) return false;
    add_tensor(p, &w, name);
    return true;
}

static int rows_of_share(const Presenter *p, Share share, int rows_left) {
    if (share == HALF) return rows_left / 2;
    if (share == QUERIES) return p->query_rows;
    if (share == KEYS) return p->key_rows;
    if (share == MIXED) return 2 * p->Hk * p->Dk + p->Hv * p->Dv;
    return rows_left;
}

// `first` is the first of the tensor's entries. Their names go between `scope` and `suffix`.
static bool present_pieces(Presenter *p, const GgufTensor *t, const Naming *first, const char *scope,
                           const char *suffix) {
    bool is_stack = strstr(first->stored, "_exps") != NULL;
    bool is_vector = t->rank == 1;
    if (t->sizes[3] > 1 || t->sizes[2] > (is_stack ? MAX_EXPERTS : 1) || (is_vector && t->type == PACKED))
        return fail_shape(p, t);

    Submatrix w = {.from = t, .type = t->type, .data = t->data, .cols = is_vector ? 1 : (int)t->sizes[0]};
    size_t row_bytes = is_vector ? type_size(t->type) : t->row_bytes;
    for (int expert = 0; expert < t->sizes[2]; expert++) {
        int rows_left = (int)t->sizes[is_vector ? 0 : 1];
        for (const Naming *n = first; rows_left; n++) {
            w.rows = rows_of_share(p, n->share, rows_left);
            if (w.rows < 1 || (n->share != THE_REST && w.rows >= rows_left)) return fail_shape(p, t);

            char part[64];
            char name[256];
            snprintf(part, sizeof part, "mlp.experts.%d.", expert);
            snprintf(name, sizeof name, "%s%s%s%s", scope, is_stack ? part : "", n->name, suffix);
            if (!present_piece(p, w, n->change, expert, name)) return false;

            w.data += w.rows * row_bytes;
            rows_left -= w.rows;
        }
    }
    return true;
}

// ---- 4. All the tensors -----------------------------------------------------

// The entry for a name, and the suffix that is to be kept. Or NULL.
static const Naming *find_naming(const char **suffix, const Naming *table, const char *name) {
    for (const Naming *n = table; n->stored; n++) {
        if (!starts_with(name, n->stored)) continue;
        *suffix = name + strlen(n->stored);
        if (!**suffix || *suffix == suffix_of(name)) return n;
    }
    return NULL;
}

// The first two are read along with something else. The others are for rounding activations, as ponder does
// not.
static bool is_passed_over(const char *name) {
    const char *dot = strrchr(name, '.');
    if (!strcmp(name, "rope_freqs.weight") || (dot && !strcmp(dot, ".scale"))) return true;
    return dot && (!strcmp(dot, ".input_scale") || !strcmp(dot, ".k_scale") || !strcmp(dot, ".v_scale"));
}

static bool present_tensor(Presenter *p, const GgufTensor *t) {
    if (is_passed_over(t->name)) return true;
    const char *suffix;
    const Naming *n = find_naming(&suffix, end_names, t->name);
    if (n) return present_pieces(p, t, n, "", suffix);

    // The others are named blk.LAYER.PART.
    char *dot = NULL;
    long layer = starts_with(t->name, "blk.") ? strtol(t->name + strlen("blk."), &dot, 10) : -1;
    if (layer >= 0 && layer < gguf_setting(p->g, "block_count", 0) && layer < 4096 && *dot == '.') {
        char scope[64];
        int past = (int)layer - gguf_layers(p->g);
        snprintf(scope, sizeof scope, "%s.layers.%d.", past < 0 ? "model" : "mtp",
                 past < 0 ? (int)layer : past);

        const Naming *mixer = gguf_is_recurrent(p->g, (int)layer) ? delta_net_names : attention_names;
        n = find_naming(&suffix, layer_names, dot + 1);
        if (!n) n = find_naming(&suffix, mixer, dot + 1);
        if (n) return present_pieces(p, t, n, scope, suffix);

        n = past >= 0 ? find_naming(&suffix, mtp_names, dot + 1) : NULL;
        if (n) return present_pieces(p, t, n, past ? scope : "mtp.", suffix);
    }

    // To run the model without it would be to run another.
    return fail(p->error, "tensor %s is no part of the architecture %s as ponder knows it", t->name,
                p->architecture->name);
}

// config.c refuses what is out of range. Here it must only do no harm.
static int bounded(double size) { return (int)fmax(1, fmin(size, 4096)); }

static bool present_all(Presenter *p) {
    for (int i = 0; i < p->g->tensors.count; i++)
        if (!present_tensor(p, &p->g->tensors.items[i])) return false;
    return true;
}

Tensors *gguf_present_tensors(Gguf *g, Error *error) {
    Presenter p = {.g = g, .architecture = gguf_architecture(g, error), .error = error};
    int heads = bounded(gguf_setting(g, "attention.head_count", 1));
    p.D = bounded(gguf_head_size(g));
    p.query_rows = heads * p.D * (p.architecture->hybrid ? 2 : 1);  // with the gates
    p.key_rows = bounded(gguf_setting(g, "attention.head_count_kv", heads)) * p.D;
    p.Hk = bounded(gguf_setting(g, "ssm.group_count", 1));
    p.Hv = bounded(gguf_setting(g, "ssm.time_step_rank", 1));
    p.Dk = bounded(gguf_setting(g, "ssm.state_size", 1));
    p.Dv = bounded(gguf_setting(g, "ssm.inner_size", 1) / p.Hv);

    // Once to check them, and only then to make the copies.
    bool ok = present_all(&p);
    if (ok) {
        p.tensors = tensors_new();
        ok = present_all(&p) && tensors_sort(p.tensors, "it", error);
    }
    if (ok) return p.tensors;

    error_set(error, "%s: %s", g->path.text, error->message);
    tensors_close(p.tensors);
    return NULL;
}
