/* gguf_traits.c: the settings of the traits that Llama and Qwen lack, from a GGUF's keys and tensors.
 *
 * A family's row in families.c says which traits it has, and each has its few lines here. Where a key is
 * missing, the family's default must not step in unless llama.cpp has the same one: a file of the
 * architecture deepseek2 need not be DeepSeek's.
 *
 *   1. Gemma and Muse
 *   2. Experts
 *   3. Latent attention
 *   4. All of a family's */
#include "load/gguf_traits.h"

#include <stdio.h>

// A missing key and a 0 both mean that there is none. To a config, null does.
static void set_number_or_none(cJSON *config, const char *name, double number) {
    json_set(config, name, number ? cJSON_CreateNumber(number) : cJSON_CreateNull());
}

static bool any_layer_has(const Gguf *g, const char *tensor) {
    for (int i = 0, n_layers = gguf_layers(g); i < n_layers; i++)
        if (gguf_tensor(g, "blk.%d.%s", i, tensor)) return true;
    return false;
}

// ---- 1. Gemma and Muse ------------------------------------------------------

static void write_soft_cap(cJSON *config, const Gguf *g) {
    set_number(config, "output_multiplier", gguf_setting(g, "logit_scale", 1));
    set_number_or_none(config, "final_logit_softcapping", gguf_setting(g, "final_logit_softcapping", 0));
    set_number_or_none(config, "attn_logit_softcapping", gguf_setting(g, "attn_logit_softcapping", 0));
}

// No key has Gemma 3's scale. It is that of the head's size in all but the 27B, which its layers give away.
static void write_score_scale(cJSON *config, const Gguf *g) {
    enum { LAYERS_OF_27B = 62 };
    double heads = fmax(gguf_setting(g, "attention.head_count", 1), 1);
    double width_for_each = floor(gguf_setting(g, "embedding_length", 0) / heads);
    set_number(config, "query_pre_attn_scalar",
               gguf_layers(g) == LAYERS_OF_27B ? width_for_each : gguf_head_size(g, false));
}

// llama.cpp has no "proportional" RoPE. The converter stops the slow pairs with divisors of 1e30.
static void write_proportional_rope(cJSON *config, const Gguf *g) {
    const cJSON *divisors = json_get(config, "rope_divisors");
    int turning = cJSON_GetArraySize(divisors);
    while (turning && cJSON_GetArrayItem(divisors, turning - 1)->valuedouble > 1e29) turning--;
    if (turning == cJSON_GetArraySize(divisors)) return;

    // The half keeps the share from being rounded down on its way back.
    cJSON *full = cJSON_AddObjectToObject(json_get(config, "rope_parameters"), "full_attention");
    json_set(full, "rope_type", cJSON_CreateString("proportional"));
    set_number(full, "partial_rotary_factor", (2 * turning + 0.5) / fmax(gguf_head_size(g, false), 1));
}

// Gemma 4's sizes differ from layer to layer, and some of its keys are lists.
static void write_layer_sizes(cJSON *config, const Gguf *g, const Architecture *a) {
    int n_layers = gguf_layers(g);
    cJSON *layers = cJSON_AddObjectToObject(config, "per_layer_config");
    for (int i = 0; i < n_layers; i++) {
        char number[16];
        snprintf(number, sizeof number, "%d", i);
        cJSON *own = cJSON_AddObjectToObject(layers, number);
        set_number(own, "head_dim", gguf_head_size(g, gguf_is_sliding(g, a, i)));
        set_number(own, "num_key_value_heads", gguf_kv_heads(g, i));
    }
    set_number(config, "num_key_value_heads", gguf_kv_heads(g, 0));

    // Only the last layers, which share caches, can have a wider MLP than the first.
    double first = gguf_layer_setting(g, "feed_forward_length", 0, 0);
    double last = gguf_layer_setting(g, "feed_forward_length", n_layers - 1, 0);
    set_number(config, "intermediate_size", first);
    json_set(config, "use_double_wide_mlp", cJSON_CreateBool(last != first));
}

static bool write_two_attentions(cJSON *config, const Gguf *g, const Architecture *a, Error *error) {
    int n_layers = gguf_layers(g);
    if (n_layers && gguf_is_sliding(g, a, n_layers - 1))
        return fail(error, "an attention.sliding_window_pattern whose last layer slides is not supported");
    write_layer_sizes(config, g, a);
    write_proportional_rope(config, g);
    set_number(config, "num_kv_shared_layers", gguf_setting(g, "attention.shared_kv_layers", 0));
    set_number(config, "hidden_size_per_layer_input", gguf_setting(g, "embedding_length_per_layer_input", 0));

    // If the first full layer has keys and no values, its keys' matrix makes both.
    int full = 0;
    while (full < n_layers && gguf_is_sliding(g, a, full)) full++;
    bool has_keys = gguf_tensor(g, "blk.%d.attn_k.weight", full) != NULL;
    bool has_values = gguf_tensor(g, "blk.%d.attn_v.weight", full) != NULL;
    json_set(config, "attention_k_eq_v", cJSON_CreateBool(has_keys && !has_values));
    return true;
}

// The one value that a vector of floats has throughout. Otherwise NaN, which equals nothing.
static float constant_of(const GgufTensor *t) {
    if (!t || t->type == PACKED || t->rank != 1) return NAN;
    float first = float_at(t->data, t->type, 0);
    for (int64_t i = 1; i < t->sizes[0]; i++)
        if (float_at(t->data, t->type, i) != first) return NAN;
    return first;
}

// Muse's norms of q and k have no weights. The converter makes some up: qk_scale_factor for q, and 1 for k.
static bool write_query_factor(cJSON *config, const Gguf *g, Error *error) {
    float factor = constant_of(gguf_tensor(g, "blk.0.attn_q_norm.weight"));
    for (int i = 0, n_layers = gguf_layers(g); i < n_layers; i++) {
        float of_q = constant_of(gguf_tensor(g, "blk.%d.attn_q_norm.weight", i));
        float of_k = constant_of(gguf_tensor(g, "blk.%d.attn_k_norm.weight", i));
        if (of_q != factor || of_k != 1)
            return fail(
                error,
                "blk.%d must have an attn_q_norm of one value, as in all layers, and an attn_k_norm of ones",
                i);
    }
    set_number(config, "qk_scale_factor", isfinite(factor) ? factor : 0);
    return true;
}

// Only its sliding layers have RoPE.
static void write_layer_thetas(cJSON *config, const Gguf *g, const Architecture *a) {
    double theta = json_number(config, "rope_theta", 0);
    cJSON *thetas = cJSON_AddArrayToObject(config, "layer_rope_theta");
    for (int i = 0, n_layers = gguf_layers(g); i < n_layers; i++)
        cJSON_AddItemToArray(thetas, cJSON_CreateNumber(gguf_is_sliding(g, a, i) ? theta : 0));
}

// ---- 2. Experts -------------------------------------------------------------

// DeepSeek-V2's router takes a softmax, and its files say nothing of that. Nor do some of GLM's say that
// theirs does not, but only a sigmoid router has a bias for its choice.
static bool check_sigmoid(const Gguf *g, Error *error) {
    enum { UNSAID, SOFTMAX, SIGMOID };  // in expert_gating_func
    double function = gguf_setting(g, "expert_gating_func", UNSAID);
    if (function == UNSAID) function = any_layer_has(g, "exp_probs_b.bias") ? SIGMOID : SOFTMAX;

    if (function == SIGMOID || !any_layer_has(g, "ffn_gate_inp.weight")) return true;
    return fail(error, "expert_gating_func is %g%s, which is not supported. Only 2, a sigmoid, is", function,
                function == SOFTMAX ? ", a softmax as in DeepSeek-V2" : "");
}

static void write_sigmoid_router(cJSON *config, const Gguf *g) {
    double gain = gguf_setting(g, "expert_weights_scale", 0);
    set_number(config, "routed_scaling_factor", gain ? gain : 1);
    json_set(config, "norm_topk_prob", cJSON_CreateBool(cJSON_IsTrue(gguf_key(g, "expert_weights_norm"))));
    set_number(config, "n_shared_experts", gguf_setting(g, "expert_shared_count", 0));
    set_number(config, "n_group", fmax(gguf_setting(g, "expert_group_count", 1), 1));
    set_number(config, "topk_group", fmax(gguf_setting(g, "expert_group_used_count", 1), 1));

    cJSON *types = cJSON_AddArrayToObject(config, "mlp_layer_types");
    for (int i = 0, n_layers = gguf_layers(g); i < n_layers; i++) {
        bool sparse = gguf_tensor(g, "blk.%d.ffn_gate_inp.weight", i) != NULL;
        cJSON_AddItemToArray(types, cJSON_CreateString(sparse ? "sparse" : "dense"));
    }
}

static bool write_experts(cJSON *config, const Gguf *g, ExpertKind kind, Error *error) {
    if (kind == BESIDE_MLP) {
        json_set(config, "enable_moe_block", cJSON_CreateBool(any_layer_has(g, "ffn_gate_inp.weight")));
        json_copy(config, "top_k_experts", config, "num_experts_per_tok");
    }
    if (kind == CLAMPED_EXPERTS) json_copy(config, "intermediate_size", config, "moe_intermediate_size");
    if (kind == BY_SIGMOID) {
        if (!check_sigmoid(g, error)) return false;
        write_sigmoid_router(config, g);
    }
    return true;
}

// ---- 3. Latent attention ----------------------------------------------------

// key_length and value_length once had the sizes of a head. Now they have those of the cache, and two other
// keys have a head's.
static void write_latent(cJSON *config, const Gguf *g) {
    double key_size = gguf_setting(g, "attention.key_length_mla", gguf_head_size(g, false));
    double value_size = gguf_setting(g, "attention.value_length", 0);
    double rotated = gguf_setting(g, "rope.dimension_count", 0);
    set_number(config, "qk_nope_head_dim", key_size - rotated);
    set_number(config, "qk_rope_head_dim", rotated);
    set_number(config, "v_head_dim", gguf_setting(g, "attention.value_length_mla", value_size));

    set_number(config, "kv_lora_rank", gguf_setting(g, "attention.kv_lora_rank", 0));
    set_number_or_none(config, "q_lora_rank", gguf_setting(g, "attention.q_lora_rank", 0));
}

static bool has_own_indexer(const Gguf *g, int layer) {
    enum { CONTEXT_OF_GLM_5_2 = 1 << 20 };
    if (gguf_key(g, "attention.indexer.types"))
        return gguf_layer_setting(g, "attention.indexer.types", layer, 1) != 0;

    // The first files of GLM-5.2 lack that key. It has an indexer in three layers, and then in every fourth.
    bool is_glm = json_is(g->keys, "general.architecture", "glm-dsa");
    if (is_glm && gguf_setting(g, "context_length", 0) >= CONTEXT_OF_GLM_5_2)
        return layer < 3 || layer % 4 == 2;
    return !layer || gguf_tensor(g, "blk.%d.indexer.attn_k.weight", layer);
}

static void write_indexers(cJSON *config, const Gguf *g) {
    static const Renaming sizes[] = {
        {"attention.indexer.head_count", "index_n_heads"},
        {"attention.indexer.key_length", "index_head_dim"},
        {"attention.indexer.top_k", "index_topk"},
        {NULL, NULL},
    };
    gguf_copy_settings(config, g, sizes);

    cJSON *types = cJSON_AddArrayToObject(config, "indexer_types");
    for (int i = 0, n_layers = gguf_layers(g); i < n_layers; i++)
        cJSON_AddItemToArray(types, cJSON_CreateString(has_own_indexer(g, i) ? "full" : "shared"));
}

// ---- 4. All of a family's ---------------------------------------------------

bool gguf_write_traits(cJSON *config, const Gguf *g, const Architecture *a, Error *error) {
    const Family *family = gguf_family(a);
    if (family->soft_cap) write_soft_cap(config, g);

    // Positions.
    if (a->window_period)
        set_number_or_none(config, "sliding_window", gguf_setting(g, "attention.sliding_window", 0));
    if (family->rope_by_kind)
        set_number(config, "rope_local_base_freq", gguf_setting(g, "rope.freq_base_swa", 10000));
    if (family->windows == FROM_THE_END) write_layer_thetas(config, g, a);

    // Attention.
    if (family->scalar_scale && !family->two_attentions) write_score_scale(config, g);
    if (family->two_attentions && !write_two_attentions(config, g, a, error)) return false;
    if (family->qk_to_unit && !write_query_factor(config, g, error)) return false;
    if (family->qk_norm_if_asked)
        json_set(config, "use_qk_norm", cJSON_CreateBool(any_layer_has(g, "attn_q_norm.weight")));
    if (family->latent) write_latent(config, g);
    if (family->indexer) write_indexers(config, g);

    return write_experts(config, g, family->experts, error);
}
