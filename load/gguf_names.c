/* gguf_names.c: llama.cpp's names of tensors, beside transformers'.
 *
 * A family is offered only the tables of the traits that it has. So a tensor that it would not use finds no
 * name, and the file is refused.
 *
 *   1. Llama's and Qwen's
 *   2. Those of other traits
 *   3. Finding a name */
#include "load/gguf_names.h"

#include <stdio.h>
#include <stdlib.h>

// ---- 1. Llama's and Qwen's --------------------------------------------------

// clang-format off
static const Naming end_names[] = {
    {"token_embd",              "model.embed_tokens",                  UNCHANGED,         THE_REST},
    {"output_norm",             "model.norm",                          LAST_NORM,         THE_REST},
    {"output",                  "lm_head",                             UNCHANGED,         THE_REST},
    {.stored = NULL},
};

static const Naming layer_names[] = {
    {"attn_norm",               "input_layernorm",                     NORM_PLUS_ONE,     THE_REST},
    {"ffn_norm",                "post_attention_layernorm",            NORM_PLUS_ONE,     THE_REST},
    {"post_attention_norm",     "post_attention_layernorm",            NORM_PLUS_ONE,     THE_REST},
    {"ffn_gate",                "mlp.gate_proj",                       UNCHANGED,         THE_REST},
    {"ffn_up",                  "mlp.up_proj",                         UNCHANGED,         THE_REST},
    {"ffn_down",                "mlp.down_proj",                       UNCHANGED,         THE_REST},
    {"ffn_gate_inp",            "mlp.gate",                            UNCHANGED,         THE_REST},
    {"ffn_gate_exps",           "gate_proj",                           BY_EXPERT,         THE_REST},
    {"ffn_up_exps",             "up_proj",                             BY_EXPERT,         THE_REST},
    {"ffn_down_exps",           "down_proj",                           BY_EXPERT,         THE_REST},
    {"ffn_gate_up_exps",        "gate_proj",                           BY_EXPERT,         HALF},
    {"ffn_gate_up_exps",        "up_proj",                             BY_EXPERT,         THE_REST},
    {"ffn_gate_inp_shexp",      "mlp.shared_expert_gate",              UNCHANGED,         THE_REST},
    {"ffn_gate_shexp",          "mlp.shared_expert.gate_proj",         UNCHANGED,         THE_REST},
    {"ffn_up_shexp",            "mlp.shared_expert.up_proj",           UNCHANGED,         THE_REST},
    {"ffn_down_shexp",          "mlp.shared_expert.down_proj",         UNCHANGED,         THE_REST},
    {.stored = NULL},
};

static const Naming attention_names[] = {
    {"attn_q",                  "self_attn.q_proj",                    ROPE_PAIRS,        THE_REST},
    {"attn_k",                  "self_attn.k_proj",                    ROPE_PAIRS,        THE_REST},
    {"attn_v",                  "self_attn.v_proj",                    UNCHANGED,         THE_REST},
    {"attn_qkv",                "self_attn.q_proj",                    ROPE_PAIRS,        QUERIES},
    {"attn_qkv",                "self_attn.k_proj",                    ROPE_PAIRS,        KEYS},
    {"attn_qkv",                "self_attn.v_proj",                    UNCHANGED,         THE_REST},
    {"attn_output",             "self_attn.o_proj",                    UNCHANGED,         THE_REST},
    {"attn_q_norm",             "self_attn.q_norm",                    NORM_PLUS_ONE,     THE_REST},
    {"attn_k_norm",             "self_attn.k_norm",                    NORM_PLUS_ONE,     THE_REST},
    {.stored = NULL},
};

// Qwen3-Next's ssm_in, which only its first files have, and its ssm_ba are woven as they were published.
static const Naming delta_net_names[] = {
    {"attn_qkv",                "linear_attn.in_proj_qkv",             MIXED_ROWS,        THE_REST},
    {"attn_gate",               "linear_attn.in_proj_z",               VALUE_ROWS,        THE_REST},
    {"attn_qkv_gate",           "linear_attn.in_proj_qkv",             MIXED_ROWS,        MIXED},
    {"attn_qkv_gate",           "linear_attn.in_proj_z",               VALUE_ROWS,        THE_REST},
    {"ssm_beta",                "linear_attn.in_proj_b",               HEAD_ROWS,         THE_REST},
    {"ssm_alpha",               "linear_attn.in_proj_a",               HEAD_ROWS,         THE_REST},
    {"ssm_beta_alpha",          "linear_attn.in_proj_b",               HEAD_ROWS,         HALF},
    {"ssm_beta_alpha",          "linear_attn.in_proj_a",               HEAD_ROWS,         THE_REST},
    {"ssm_in",                  "linear_attn.in_proj_qkvz",            UNCHANGED,         THE_REST},
    {"ssm_ba",                  "linear_attn.in_proj_ba",              UNCHANGED,         THE_REST},
    {"ssm_conv1d",              "linear_attn.conv1d",                  MIXED_ROWS,        THE_REST},
    {"ssm_a",                   "linear_attn.A_log",                   MINUS_EXPONENTIAL, THE_REST},
    {"ssm_dt.bias",             "linear_attn.dt_bias",                 HEAD_ROWS,         THE_REST},
    {"ssm_norm",                "linear_attn.norm",                    UNCHANGED,         THE_REST},
    {"ssm_out",                 "linear_attn.out_proj",                VALUE_COLUMNS,     THE_REST},
    {.stored = NULL},
};

// An MTP head is stored as one more layer, which has these as well.
static const Naming mtp_names[] = {
    {"nextn.eh_proj",           "fc",                                  UNCHANGED,         THE_REST},
    {"nextn.enorm",             "pre_fc_norm_embedding",               NORM_PLUS_ONE,     THE_REST},
    {"nextn.hnorm",             "pre_fc_norm_hidden",                  NORM_PLUS_ONE,     THE_REST},
    {"nextn.shared_head_norm",  "norm",                                NORM_PLUS_ONE,     THE_REST},
    {.stored = NULL},
};

// ---- 2. Those of other traits -----------------------------------------------

// Here ffn_norm is not what it is in Llama.
static const Naming branch_norm_names[] = {
    {"ffn_norm",                "pre_feedforward_layernorm",           NORM_PLUS_ONE,     THE_REST},
    {"post_ffw_norm",           "post_feedforward_layernorm",          NORM_PLUS_ONE,     THE_REST},
    {.stored = NULL},
};

static const Naming gemma4_end_names[] = {
    {"per_layer_token_embd",    "model.embed_tokens_per_layer",        TOKEN_ROWS,        THE_REST},
    {"per_layer_model_proj",    "model.per_layer_model_projection",    UNCHANGED,         THE_REST},
    {"per_layer_proj_norm",     "model.per_layer_projection_norm",     UNCHANGED,         THE_REST},
    {.stored = NULL},
};

static const Naming gemma4_names[] = {
    {"layer_output_scale.weight","layer_scalar",                        UNCHANGED,         THE_REST},
    {"inp_gate",                "per_layer_input_gate",                UNCHANGED,         THE_REST},
    {"proj",                    "per_layer_projection",                UNCHANGED,         THE_REST},
    {"post_norm",               "post_per_layer_input_norm",           UNCHANGED,         THE_REST},
    {"post_ffw_norm_1",         "post_feedforward_layernorm_1",        UNCHANGED,         THE_REST},
    {"pre_ffw_norm_2",          "pre_feedforward_layernorm_2",         UNCHANGED,         THE_REST},
    {"post_ffw_norm_2",         "post_feedforward_layernorm_2",        UNCHANGED,         THE_REST},
    {"ffn_gate_inp.scale",      "router.scale",                        UNCHANGED,         THE_REST},
    {"ffn_down_exps.scale",     "router.per_expert_scale",             UNCHANGED,         THE_REST},
    {.stored = NULL},
};

static const Naming gate_names[] = {
    {"attn_gate",               "self_attn.gate_proj",                 UNCHANGED,         THE_REST},
    {.stored = NULL},
};

static const Naming sink_names[] = {
    {"attn_sinks.weight",       "self_attn.sinks",                     UNCHANGED,         THE_REST},
    {.stored = NULL},
};

static const Naming sigmoid_router_names[] = {
    {"exp_probs_b.bias",        "mlp.gate.e_score_correction_bias",    UNCHANGED,         THE_REST},
    {.stored = NULL},
};

// Older files have attn_kv_b. Newer ones have its two parts, as ponder wants them: see mixer_weights.c.
static const Naming latent_names[] = {
    {"attn_q",                  "self_attn.q_proj",                    UNCHANGED,         THE_REST},
    {"attn_q_a",                "self_attn.q_a_proj",                  UNCHANGED,         THE_REST},
    {"attn_q_a_norm",           "self_attn.q_a_layernorm",             UNCHANGED,         THE_REST},
    {"attn_q_b",                "self_attn.q_b_proj",                  UNCHANGED,         THE_REST},
    {"attn_kv_a_mqa",           "self_attn.kv_a_proj_with_mqa",        UNCHANGED,         THE_REST},
    {"attn_kv_a_norm",          "self_attn.kv_a_layernorm",            UNCHANGED,         THE_REST},
    {"attn_kv_b",               "self_attn.kv_b_proj",                 UNCHANGED,         THE_REST},
    {"attn_k_b",                "self_attn.k_b_proj",                  BY_HEAD,           THE_REST},
    {"attn_v_b",                "self_attn.v_b_proj",                  BY_HEAD,           THE_REST},
    {"attn_output",             "self_attn.o_proj",                    UNCHANGED,         THE_REST},
    {.stored = NULL},
};

static const Naming indexer_names[] = {
    {"indexer.attn_q_b",        "self_attn.indexer.wq_b",              UNCHANGED,         THE_REST},
    {"indexer.attn_k",          "self_attn.indexer.wk",                UNCHANGED,         THE_REST},
    {"indexer.k_norm",          "self_attn.indexer.k_norm",            UNCHANGED,         THE_REST},
    {"indexer.proj",            "self_attn.indexer.weights_proj",      UNCHANGED,         THE_REST},
    {.stored = NULL},
};
// clang-format on

// ---- 3. Finding a name ------------------------------------------------------

const char *gguf_suffix(const char *stored) {
    const char *dot = strrchr(stored, '.');
    return dot && (!strcmp(dot, ".weight") || !strcmp(dot, ".bias")) ? dot : stored + strlen(stored);
}

// The first table that has the name decides.
static void search(NameMatch *match, const Naming *table, const char *stored) {
    for (const Naming *n = table; n->stored && !match->first; n++) {
        if (!starts_with(stored, n->stored)) continue;
        match->suffix = stored + strlen(n->stored);
        if (!*match->suffix || match->suffix == gguf_suffix(stored)) match->first = n;
    }
}

static void search_layer(NameMatch *match, const Family *family, bool recurrent, const char *part) {
    if (family->branch_norms) search(match, branch_norm_names, part);
    if (family->two_attentions) search(match, gemma4_names, part);
    if (family->experts == BY_SIGMOID) search(match, sigmoid_router_names, part);
    search(match, layer_names, part);

    if (recurrent && family->delta_net) {
        search(match, delta_net_names, part);
    } else if (family->latent) {
        search(match, latent_names, part);
        if (family->indexer) search(match, indexer_names, part);
    } else {
        search(match, attention_names, part);
        if (family->gate_matrix) search(match, gate_names, part);
        if (family->sinks) search(match, sink_names, part);
    }
}

NameMatch gguf_match_name(const Gguf *g, const Family *family, const char *stored) {
    NameMatch match = {.layer = -1};
    search(&match, end_names, stored);
    if (family->two_attentions) search(&match, gemma4_end_names, stored);
    if (match.first || !starts_with(stored, "blk.")) return match;

    // The others are named blk.LAYER.PART.
    char *dot;
    long layer = strtol(stored + strlen("blk."), &dot, 10);
    if (layer < 0 || layer >= gguf_setting(g, "block_count", 0) || layer > MAX_LAYERS || *dot != '.')
        return match;
    match.layer = (int)layer;
    search_layer(&match, family, gguf_is_recurrent(g, match.layer), dot + 1);

    // The layers past the model's own are an MTP head's.
    int past = match.layer - gguf_layers(g);
    if (past < 0) {
        snprintf(match.scope, sizeof match.scope, "model.layers.%d.", match.layer);
    } else if (match.first || past > 0) {
        snprintf(match.scope, sizeof match.scope, "mtp.layers.%d.", past);
    } else {
        strcpy(match.scope, "mtp.");
    }
    if (past >= 0) search(&match, mtp_names, dot + 1);
    return match;
}
