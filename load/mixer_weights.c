/* mixer_weights.c: the tensors of the three ways in which a layer mixes tokens.
 *
 *   1. Attention
 *   2. DeltaNet
 *   3. Latent attention */
#include "load/formats.h"
#include "load/rearrange.h"

// ---- 1. Attention -----------------------------------------------------------

static void load_keys_and_values(Loader *l, Attention *w) {
    const Config *c = l->config;
    int C = c->hidden_size;
    int D = w->head_size;
    bool bias = c->family->qkv_bias;

    // Where one matrix makes both, they still differ: only the keys get a norm's weights and RoPE.
    Matrix k = loader_matrix(l, "self_attn.k_proj", w->kv_heads * D, C, PROJECTION, bias);
    linear_add(&w->qkv, k);
    if (c->v_from_k && !w->window) {
        linear_add(&w->qkv, k);
    } else {
        linear_add(&w->qkv, loader_matrix(l, "self_attn.v_proj", w->kv_heads * D, C, PROJECTION, bias));
    }

    if (c->qk_norm) w->k_norm = loader_norm(l, "self_attn.k_norm", D);
    if (c->family->qk_to_unit) w->k_norm = loader_constant_norm(l, D, 1);
    if (c->family->two_attentions) w->v_norm = loader_constant_norm(l, D, 1);

    // Gemma 4 leaves the scores' scale to this norm. Made-up weights near 1 would make each softmax all or
    // nothing, and then no two devices would agree.
    if (c->family->two_attentions && !l->tensors) w->k_norm = loader_constant_norm(l, D, 1 / sqrtf(D));
}

void weights_attention(Loader *l, Attention *w) {
    const Config *c = l->config;
    int C = c->hidden_size;
    int D = w->head_size;

    linear_add(&w->qkv, loader_matrix(l, "self_attn.q_proj", w->heads * query_stride(w), C, PROJECTION,
                                      c->family->qkv_bias));
    if (!w->borrows) load_keys_and_values(l, w);
    if (w->gates_last) loader_add(l, &w->qkv, "self_attn.gate_proj", w->heads * D, C, PROJECTION);
    loader_add(l, &w->out, "self_attn.o_proj", C, w->heads * D, PROJECTION);

    if (c->qk_norm) w->q_norm = loader_norm(l, "self_attn.q_norm", D);
    if (c->family->qk_to_unit) w->q_norm = loader_constant_norm(l, D, c->q_factor);
    if (c->family->sinks) w->sinks = loader_floats(l, "self_attn.sinks", "", 1, w->heads, 0);
}

// ---- 2. DeltaNet ------------------------------------------------------------

static void add_rows(Loader *l, Linear *w, Matrix stored, const Runs *runs, int n, MatrixRole role) {
    linear_add(w, loader_hand_over(l, rearrange_rows(l, stored, runs, n), role));
}

// Qwen3-Next stores the four inputs as two. Their rows go key head by key head, each with its g value heads:
//
//     in_proj_qkvz    | q (Dk) | k (Dk) | v (g Dv) | z (g Dv) |  and so on, Hk times
//     in_proj_ba      | b (g) | a (g) |
static void load_woven_inputs(Loader *l, DeltaNet *w) {
    int C = l->config->hidden_size;
    int Hk = w->key_heads;
    int Dk = w->key_size;
    int values = w->value_heads / Hk * w->value_size;
    int stride = 2 * Dk + 2 * values;

    Matrix qkvz = loader_stored(l, "linear_attn.in_proj_qkvz", Hk * stride, C, PROJECTION);
    const Runs runs[] = {
        {.first = 0, .length = Dk, .stride = stride, .count = Hk},
        {.first = Dk, .length = Dk, .stride = stride, .count = Hk},
        {.first = 2 * Dk, .length = values, .stride = stride, .count = Hk},
        {.first = 2 * Dk + values, .length = values, .stride = stride, .count = Hk},
    };
    add_rows(l, &w->in, qkvz, runs, 3, PROJECTION);
    add_rows(l, &w->in, qkvz, runs + 3, 1, PROJECTION);
    if (qkvz.data) release_pages(qkvz.data, format_bytes(qkvz.type, (size_t)qkvz.rows * C));
}

static void load_woven_rates(Loader *l, DeltaNet *w) {
    int C = l->config->hidden_size;
    int Hk = w->key_heads;
    int g = w->value_heads / Hk;
    Matrix ba = loader_stored(l, "linear_attn.in_proj_ba", 2 * w->value_heads, C, PRECISE);
    add_rows(l, &w->in, ba, &(Runs){.first = g, .length = g, .stride = 2 * g, .count = Hk}, 1, PRECISE);
    add_rows(l, &w->in, ba, &(Runs){.first = 0, .length = g, .stride = 2 * g, .count = Hk}, 1, PRECISE);
}

// A GGUF has only the second of them woven, and stand-ins have neither.
static bool is_woven(const Loader *l, const char *woven, const char *part) {
    return !loader_has(l, part, ".weight") && loader_has(l, woven, ".weight");
}

void weights_delta_net(Loader *l, DeltaNet *w) {
    int C = l->config->hidden_size;
    int M = mixed_width(w);
    int Hv = w->value_heads;
    int Dv = w->value_size;

    if (is_woven(l, "linear_attn.in_proj_qkvz", "linear_attn.in_proj_qkv")) {
        load_woven_inputs(l, w);
    } else {
        loader_add(l, &w->in, "linear_attn.in_proj_qkv", M, C, PROJECTION);
        loader_add(l, &w->in, "linear_attn.in_proj_z", Hv * Dv, C, PROJECTION);
    }
    if (is_woven(l, "linear_attn.in_proj_ba", "linear_attn.in_proj_a")) {
        load_woven_rates(l, w);
    } else {
        loader_add(l, &w->in, "linear_attn.in_proj_a", Hv, C, PRECISE);
        loader_add(l, &w->in, "linear_attn.in_proj_b", Hv, C, PRECISE);
    }
    loader_add(l, &w->out, "linear_attn.out_proj", C, Hv * Dv, PROJECTION);

    w->conv = loader_floats(l, "linear_attn.conv1d", ".weight", M, w->conv_taps, 0);
    w->a_log = loader_floats(l, "linear_attn.A_log", "", 1, Hv, 0);
    w->dt_bias = loader_floats(l, "linear_attn.dt_bias", "", 1, Hv, 0);
    w->norm =
        loader_stored_norm(l, "linear_attn.norm", Dv, false);  // unlike the others, stored as it is used
}

// ---- 3. Latent attention ----------------------------------------------------

// transformers gives these two norms this epsilon, whatever the config says.
static Norm load_inner_norm(Loader *l, const char *name, int size) {
    Norm norm = loader_norm(l, name, size);
    norm.epsilon = 1e-6f;
    return norm;
}

// kv_b_proj has, for each head, the n rows of K and then the Dv rows of V. Heads straddle the blocks of its
// scales, and K is needed transposed, so both become plain floats.
static void load_head_matrices(Loader *l, Latent *w) {
    int n = w->plain_size;
    int stride = n + w->value_size;
    Matrix both = loader_stored(l, "self_attn.kv_b_proj", w->heads * stride, w->rank, PROJECTION);

    Runs keys = {.first = 0, .length = n, .stride = stride, .count = w->heads};
    Runs values = {.first = n, .length = w->value_size, .stride = stride, .count = w->heads};
    w->key_up = loader_hand_over(l, rearrange_as_floats(l, both, keys, true), PRECISE);
    w->value_up = loader_hand_over(l, rearrange_as_floats(l, both, values, false), PRECISE);
    if (both.data) release_pages(both.data, format_bytes(both.type, (size_t)both.rows * both.cols));
}

// GGUF and MLX have the two apart, and K transposed already. They may have quantized them.
static Matrix load_head_matrix(Loader *l, const char *name, int rows, int cols) {
    Matrix w = loader_stored(l, name, rows, cols, PRECISE);
    if (w.type == PACKED || w.type == FP8)
        w = rearrange_as_floats(l, w, (Runs){.length = rows, .count = 1}, false);
    return loader_hand_over(l, w, PRECISE);
}

// Its choices are all or nothing, so none of it is quantized at load.
static void load_indexer(Loader *l, Indexer *w, int q_rank) {
    int C = l->config->hidden_size;
    int Di = w->head_size;
    loader_add(l, &w->q, "self_attn.indexer.wq_b", w->heads * Di, q_rank, PRECISE);
    loader_add(l, &w->key_and_weights, "self_attn.indexer.wk", Di, C, PRECISE);
    loader_add(l, &w->key_and_weights, "self_attn.indexer.weights_proj", w->heads, C, PRECISE);
    w->k_weight = loader_norm(l, "self_attn.indexer.k_norm", Di).weight;
    w->k_bias = loader_floats(l, "self_attn.indexer.k_norm", ".bias", 1, Di, 0);
}

void weights_latent(Loader *l, Latent *w) {
    int C = l->config->hidden_size;
    int queries = w->heads * (w->plain_size + w->rotated);
    if (w->q_rank) {
        loader_add(l, &w->q_down, "self_attn.q_a_proj", w->q_rank, C, PROJECTION);
        w->q_norm = load_inner_norm(l, "self_attn.q_a_layernorm", w->q_rank);
        loader_add(l, &w->q_up, "self_attn.q_b_proj", queries, w->q_rank, PROJECTION);
    } else {
        loader_add(l, &w->q_up, "self_attn.q_proj", queries, C, PROJECTION);
    }

    loader_add(l, &w->kv_down, "self_attn.kv_a_proj_with_mqa", latent_width(w), C, PROJECTION);
    w->kv_norm = load_inner_norm(l, "self_attn.kv_a_layernorm", w->rank);
    if (loader_has(l, "self_attn.k_b_proj", ".weight")) {
        w->key_up = load_head_matrix(l, "self_attn.k_b_proj", w->heads * w->rank, w->plain_size);
        w->value_up = load_head_matrix(l, "self_attn.v_b_proj", w->heads * w->value_size, w->rank);
    } else {
        load_head_matrices(l, w);
    }
    loader_add(l, &w->out, "self_attn.o_proj", C, w->heads * w->value_size, PROJECTION);
    if (w->indexer.top_k && !w->indexer.reuses) load_indexer(l, &w->indexer, w->q_rank);
}
