/* gguf_tensors.c: presents a GGUF's tensors under transformers' names, and with transformers' values.
 *
 * llama.cpp's converter does more than rename, and a reader that misses one change gives fluent nonsense:
 *
 *   - It stacks a layer's experts, and may join matrices that read the same input.
 *   - transformers' RoPE pairs channel i of a head with channel i + D/2. For Llama, Mistral and Muse,
 *     llama.cpp's pairs 2i with 2i + 1, so the rows of q and k are moved.
 *   - A DeltaNet has several value heads for each key head. transformers keeps those of one key head
 *     together. For Qwen3.5, llama.cpp has the first of each, then the second of each, and so on.
 *   - Where a norm multiplies by 1 + w, 1 + w is what is stored. In place of A_log there is -exp(A_log).
 *
 * gguf_names.c says which tensor has which change. One that has none is left in the mapped file, and so is
 * every packed one. Others are copied.
 *
 *   1. Undoing the changes
 *   2. Cutting tensors apart
 *   3. All the tensors */
#include <stdio.h>
#include <stdlib.h>

#include "lib/progress.h"
#include "load/gguf_model.h"
#include "load/gguf_names.h"
#include "load/shuffle.h"

// ---- 1. Undoing the changes -------------------------------------------------

typedef struct {
    Gguf *g;
    const Architecture *architecture;
    const Family *family;
    Tensors *tensors;  // NULL while the file is only being checked
    Error *error;

    int D, query_rows, key_rows;  // of attention, in the layer at hand
    int Hk, Hv, Dk, Dv;           // of a DeltaNet: its key and value heads, and their sizes
} Presenter;

typedef struct {  // a matrix within a stored tensor. A vector is a matrix of one column
    const GgufTensor *from;
    bool is_vector;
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
    return has_heads && p->architecture->heads_in_turns ? heads : (Shuffle){0};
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
    bool is_shifted_norm = change == NORM_PLUS_ONE || (change == LAST_NORM && !p->family->final_norm_plain);
    bool plus_one = is_shifted_norm && p->family->norm_adds_one;
    if (!plus_one && change != MINUS_EXPONENTIAL) return true;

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
    w->type = F32;
    w->data = (const char *)values;
    w->packing = NULL;
    return true;
}

// ---- 2. Cutting tensors apart -----------------------------------------------

// NVFP4 keeps a last factor in a tensor of its own: one for the matrix, or one for each expert.
static bool find_factor(float *factor, const Presenter *p, const GgufTensor *t, int expert) {
    *factor = 1;
    const char *suffix = gguf_suffix(t->name);
    const GgufTensor *scale = gguf_tensor(p->g, "%.*s.scale", (int)(suffix - t->name), t->name);
    if (!scale || strcmp(suffix, ".weight")) return true;

    // Two of Gemma 4's tensors are named so, and are parts of its router.
    if (gguf_match_name(p->g, p->family, scale->name).first) return true;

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
        .n_dimensions = w->is_vector ? 1 : 2,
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

// Presents each of the matrices that were joined to make `whole`.
static bool present_shares(Presenter *p, Submatrix whole, const NameMatch *match, int expert) {
    size_t row_bytes = whole.is_vector ? type_size(whole.type) : whole.from->row_bytes;
    Submatrix w = whole;
    int rows_left = whole.rows;
    for (const Naming *n = match->first; rows_left; n++) {
        w.rows = rows_of_share(p, n->share, rows_left);
        if (w.rows < 1 || (n->share != THE_REST && w.rows >= rows_left)) return fail_shape(p, w.from);

        char part[32] = "";
        char name[256];
        if (n->change == BY_EXPERT) snprintf(part, sizeof part, "mlp.experts.%d.", expert);
        snprintf(name, sizeof name, "%s%s%s%s", match->scope, part, n->name, match->suffix);
        if (!present_piece(p, w, n->change, expert, name)) return false;

        w.data += w.rows * row_bytes;
        rows_left -= w.rows;
    }
    return true;
}

static bool present_stack(Presenter *p, const GgufTensor *t, const NameMatch *match) {
    // The experts' biases are a stack of vectors, and so have one dimension less than their matrices.
    Change change = match->first->change;
    bool is_vector = t->rank == 1 || (change == BY_EXPERT && !strcmp(match->suffix, ".bias"));
    int64_t rows = t->sizes[is_vector ? 0 : 1];
    int64_t count = t->sizes[2] * (is_vector ? t->sizes[1] : 1);
    size_t bytes_of_each = t->bytes / count;

    if (change == BY_HEAD) {
        rows *= count;
        count = 1;
    }
    if (change == TOKEN_ROWS) rows = MIN(rows, gguf_tensor(p->g, "token_embd.weight")->sizes[1]);
    if (t->sizes[3] > 1 || count > (change == BY_EXPERT ? MAX_EXPERTS : 1) ||
        (is_vector && t->type == PACKED))
        return fail_shape(p, t);

    Submatrix w = {.from = t, .is_vector = is_vector, .type = t->type, .rows = (int)rows};
    w.cols = is_vector ? 1 : (int)t->sizes[0];
    for (int expert = 0; expert < count; expert++) {
        w.data = t->data + expert * bytes_of_each;
        if (!present_shares(p, w, match, expert)) return false;
    }
    return true;
}

// ---- 3. All the tensors -----------------------------------------------------

// The first two are read along with something else. The others are for rounding activations, as ponder does
// not.
static bool is_passed_over(const char *name) {
    const char *dot = strrchr(name, '.');
    if (!strcmp(name, "rope_freqs.weight") || (dot && !strcmp(dot, ".scale"))) return true;
    return dot && (!strcmp(dot, ".input_scale") || !strcmp(dot, ".k_scale") || !strcmp(dot, ".v_scale"));
}

// config.c refuses what is out of range. Here it must only do no harm.
static int bounded(double size) { return (int)fmax(1, fmin(size, 4096)); }

static void measure_attention(Presenter *p, int layer) {
    bool gates_among_queries = p->family->gated_attention && !p->family->gate_matrix;
    int heads = bounded(gguf_setting(p->g, "attention.head_count", 1));
    p->D = bounded(gguf_head_size(p->g, gguf_is_sliding(p->g, p->architecture, layer)));
    p->query_rows = heads * p->D * (gates_among_queries ? 2 : 1);
    p->key_rows = bounded(gguf_kv_heads(p->g, layer)) * p->D;
}

static bool present_tensor(Presenter *p, const GgufTensor *t) {
    // ponder does not use every family's MTP head.
    NameMatch match = gguf_match_name(p->g, p->family, t->name);
    if (match.layer >= gguf_layers(p->g) && !p->family->mtp_head) return true;

    if (match.layer >= 0) measure_attention(p, match.layer);
    if (match.first) return present_stack(p, t, &match);
    if (is_passed_over(t->name)) return true;

    // To run the model without it would be to run another.
    return fail(p->error, "tensor %s is no part of the architecture %s as ponder knows it", t->name,
                p->architecture->name);
}

static bool present_all(Presenter *p) {
    const int count = p->g->tensors.count;
    Progress progress = progress_start();
    bool ok = true;
    for (int i = 0; ok && i < count; i++) {
        progress_show(&progress, "ponder: rearranging the GGUF's tensors, %d%%", 100 * i / count);
        ok = present_tensor(p, &p->g->tensors.items[i]);
    }
    progress_end(&progress);
    return ok;
}

Tensors *gguf_present_tensors(Gguf *g, Error *error) {
    Presenter p = {.g = g, .architecture = gguf_architecture(g, error), .error = error};
    p.family = gguf_family(p.architecture);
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
