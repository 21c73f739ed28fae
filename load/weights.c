/* weights.c: the name and shape of every tensor that a model asks its checkpoint for.
 *
 * Each layer starts as its shape from the config, and this file adds the weights, by transformers' names.
 * mixer_weights.c and expert_weights.c have the larger parts of a layer.
 *
 *   1. A layer
 *   2. The whole model, and its MTP head */
#include <stdio.h>
#include <stdlib.h>

#include "load/formats.h"
#include "load/loader.h"

// ---- 1. A layer -------------------------------------------------------------

static Norm load_branch_norm(Loader *l, const char *name) {
    Norm norm = loader_norm(l, name, l->config->hidden_size);
    norm.epsilon = l->config->branch_epsilon;
    return norm;
}

// post_attention_layernorm is the MLP's input norm in Llama. Where branches end in a norm, it is attention's.
static void load_norms(Loader *l, Layer *w) {
    int C = l->config->hidden_size;
    w->mixer_norm = loader_norm(l, "input_layernorm", C);
    if (!l->config->family->branch_norms) {
        w->feed_forward_norm = loader_norm(l, "post_attention_layernorm", C);
        return;
    }
    w->attention.out_norm = load_branch_norm(l, "post_attention_layernorm");
    w->feed_forward_norm = loader_norm(l, "pre_feedforward_layernorm", C);
    w->mlp.out_norm = load_branch_norm(l, "post_feedforward_layernorm");
}

static void load_beside_norms(Loader *l, BesideNorms *w) {
    int C = l->config->hidden_size;
    w->mlp_out = loader_norm(l, "post_feedforward_layernorm_1", C);
    w->experts_in = loader_norm(l, "pre_feedforward_layernorm_2", C);
    w->experts_out = loader_norm(l, "post_feedforward_layernorm_2", C);

    // The router's weights are stored sqrt(C) times too large.
    float *weight = loader_read_floats(l, "router.scale", "", 1, C);
    for (int c = 0; weight && c < C; c++) weight[c] /= sqrtf(C);
    w->router =
        (Norm){.weight = loader_on_device(l, weight, C * sizeof *weight), .epsilon = l->config->norm_epsilon};
    free(weight);
}

static void load_layer_input(Loader *l, LayerInput *w, int layer) {
    int C = l->config->hidden_size;
    w->column = layer * w->size;
    loader_add(l, &w->gate, "per_layer_input_gate", w->size, C, PRECISE);
    loader_add(l, &w->out, "per_layer_projection", C, w->size, PRECISE);
    w->out_norm = loader_norm(l, "post_per_layer_input_norm", C);
}

static float load_residual_scale(Loader *l) {
    float *stored = loader_read_floats(l, "layer_scalar", "", 1, 1);
    float scale = stored && l->tensors ? *stored : 1;
    free(stored);
    if (scale == 0)
        loader_fault(l, "tensor %slayer_scalar is 0, which would leave nothing of the text", l->scope);
    return scale;
}

static void load_layer(Loader *l, int i) {
    Layer *w = &l->model->layers[i];
    *w = l->config->layers[l->model->first_layer + i];
    w->attention.fp8_cache = l->fp8_cache;
    load_norms(l, w);

    if (w->recurrent) {
        weights_delta_net(l, &w->delta_net);
    } else if (w->compressed) {
        weights_latent(l, &w->latent);
    } else {
        weights_attention(l, &w->attention);
    }

    if (w->mlp.intermediate_size) loader_mlp(l, &w->mlp, "mlp");
    if (w->sparse) weights_experts(l, &w->experts);
    if (w->sparse && w->mlp.intermediate_size) load_beside_norms(l, &w->beside);

    if (w->input.size) load_layer_input(l, &w->input, i);
    if (l->config->family->two_attentions) w->residual_scale = load_residual_scale(l);
}

// ---- 2. The whole model, and its MTP head -----------------------------------

// A Packing has only whole rows. This rounds a little, which can only change what is guessed.
static Matrix unpack_to_bf16(Loader *l, Matrix w) {
    uint16_t *data = loader_on_host(l, (size_t)w.rows * w.cols * sizeof *data);
    float *row = allocate(w.cols, sizeof *row);
    for (int r = 0; data && r < w.rows; r++) {
        packed_decode(row, w.packing, r);
        for (int c = 0; c < w.cols; c++) data[(size_t)r * w.cols + c] = to_bf16(row[c]);
    }
    free(row);
    return (Matrix){.type = BF16, .rows = w.rows, .cols = w.cols, .data = data};
}

// The left (0) or right (1) half of the columns of fc. With them apart, its two inputs need not be joined.
static Linear half_of(Loader *l, Matrix fc, int half) {
    size_t row_bytes = format_bytes(fc.type, fc.cols / 2);
    char *data = loader_on_host(l, fc.rows * row_bytes);
    if (data && fc.data) {
        for (size_t r = 0; r < (size_t)fc.rows; r++)
            memcpy(data + r * row_bytes, (const char *)fc.data + (2 * r + half) * row_bytes, row_bytes);
    }

    fc.data = data;
    fc.cols /= 2;
    return (Linear){.n_parts = 1, .part = {loader_hand_over(l, fc, PRECISE)}};
}

static void load_drafter(Loader *l, Drafter *w) {
    int C = l->config->hidden_size;
    strcpy(l->scope, "mtp.");
    if (!l->config->family->mtp_head || (l->tensors && !loader_has(l, "fc", ".weight")))
        loader_fault(
            l, "--speculate mtp needs an MTP head, and this checkpoint has none. Try --speculate ngram");

    Matrix fc = loader_require(l, "fc", ".weight", C, 2 * C, l->config->float_type);
    if (fc.type == FP8) loader_fault(l, "tensor mtp.fc.weight must not be FP8");
    if (fc.type == PACKED) fc = unpack_to_bf16(l, fc);
    w->from_embedding = half_of(l, fc, 0);
    w->from_state = half_of(l, fc, 1);
    w->embedding_norm = loader_norm(l, "pre_fc_norm_embedding", C);
    w->state_norm = loader_norm(l, "pre_fc_norm_hidden", C);
    w->final_norm = loader_norm(l, "norm", C);

    strcpy(l->scope, "mtp.layers.0.");
    load_layer(l, l->model->n_layers);
}

static void load_layer_embedding(Loader *l, LayerEmbedding *w) {
    const Config *c = l->config;
    w->size = c->layers[0].input.size;
    int width = c->n_layers * w->size;

    l->share = 0;
    w->table = loader_matrix(l, "model.embed_tokens_per_layer", c->vocab_size, width, PRECISE, false);
    l->share = 1;
    w->projection = (Linear){0};
    loader_add(l, &w->projection, "model.per_layer_model_projection", width, c->hidden_size, PRECISE);

    // The projection is meant to be divided by sqrt(C) before its norm. All that changes is the epsilon.
    w->norm = loader_norm(l, "model.per_layer_projection_norm", w->size);
    w->norm.epsilon *= (float)c->hidden_size;
}

// The embedding table, the last norm and the output matrix.
static void load_ends(Loader *l) {
    Model *m = l->model;
    const Config *c = l->config;

    // A token reads one row of the table, which is next to nothing, unless it is the output matrix too.
    bool is_output = c->tied && m->is_last;
    if (!m->previous || is_output || m->has_drafter) {
        l->share = is_output ? 1 : 0;
        MatrixRole role = c->tied ? OUTPUT : PRECISE;
        const char *name = c->table_is_head ? "lm_head" : "model.embed_tokens";
        m->embedding = loader_matrix(l, name, c->vocab_size, c->hidden_size, role, false);
    }
    l->share = 1;

    if (c->family->embedding == TIMES_ROOT) m->embedding_scale = sqrtf(c->hidden_size);
    if (c->family->embedding == TO_UNIT) m->embedding_norm = loader_constant_norm(l, c->hidden_size, 1);
    if (c->layers[0].input.size) load_layer_embedding(l, &m->layer_embedding);

    // Of a pipeline's stages, only the last makes logits.
    if (!m->is_last) return;
    bool adds_one = c->norm_adds_one && !c->family->final_norm_plain;
    m->final_norm = loader_stored_norm(l, "model.norm", c->hidden_size, adds_one);
    m->logit_scale = c->logit_scale;
    m->logit_cap = c->logit_cap;
    m->output = (Linear){0};
    if (c->tied) {
        linear_add(&m->output, m->embedding);
    } else {
        loader_add(l, &m->output, "lm_head", c->vocab_size, c->hidden_size, OUTPUT);
    }
}

bool weights_load(Loader l) {
    Model *m = l.model;
    l.progress = progress_start();
    l.all_bytes = m->info.weight_bytes;
    m->info.weight_bytes = m->info.active_bytes = m->info.active_flops = 0;

    load_ends(&l);
    for (int i = 0; i < m->n_layers && !l.failed; i++) {
        snprintf(l.scope, sizeof l.scope, "model.layers.%d.", m->first_layer + i);
        load_layer(&l, i);
    }

    l.share = 0;  // an ordinary step does not read the MTP head
    if (m->has_drafter) load_drafter(&l, &m->drafter);
    loader_end(&l);
    return !l.failed;
}
