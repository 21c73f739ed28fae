/* families.c: the families of models that ponder runs, each as one row. No other file knows their names. */
#include <stdlib.h>

#include "load/config.h"

// The JSON is written with ' for ", so that they can be read.
#define QWEN3_5_DEFAULTS                                                                     \
    "'max_position_embeddings': 32768, 'head_dim': 256, 'partial_rotary_factor': 0.25,"      \
    "'full_attention_interval': 4, 'linear_conv_kernel_dim': 4, 'linear_num_key_heads': 16," \
    "'linear_num_value_heads': 32, 'linear_key_head_dim': 128, 'linear_value_head_dim': 128"
#define QWEN3_5_TRAITS                                                                           \
    .only = "{'output_gate_type': ['swish', 'silu']}", .qk_norm = true, .gated_attention = true, \
    .norm_adds_one = true, .delta_net = true, .mtp_head = true, .partial_rope = true

#define GEMMA_DEFAULTS                                                                                    \
    "'hidden_size': 2304, 'intermediate_size': 9216, 'num_attention_heads': 8, 'num_key_value_heads': 4," \
    "'head_dim': 256, 'hidden_activation': 'gelu_pytorch_tanh', 'tie_word_embeddings': true,"             \
    "'sliding_window_pattern': 6, 'rope_theta': 1e6, 'rope_local_base_freq': 1e4"
#define GEMMA_TRAITS                                                                                             \
    .only =                                                                                                      \
        "{'attn_logit_softcapping': [], 'use_bidirectional_attention': [false, 'vision'], 'is_causal': [true]}", \
    .branch_norms = true, .soft_cap = true, .embedding = TIMES_ROOT, .qk_norm = true, .scalar_scale = true,      \
    .windows = BY_PATTERN, .rope_by_kind = true
#define GEMMA4_DEFAULTS                                                        \
    GEMMA_DEFAULTS                                                             \
    ", 'vocab_size': 262144, 'num_hidden_layers': 30, 'global_head_dim': 512," \
    "'rope_parameters': {'full_attention': {'rope_type': 'proportional', 'partial_rotary_factor': 0.25}}"

#define DEEPSEEK_DEFAULTS \
    "'n_shared_experts': 1, 'norm_topk_prob': true, 'kv_lora_rank': 512, 'qk_rope_head_dim': 64"
#define DEEPSEEK_V3_DEFAULTS                                                                                \
    DEEPSEEK_DEFAULTS ", 'n_routed_experts': 256, 'num_experts_per_tok': 8, 'moe_intermediate_size': 2048," \
                      "'routed_scaling_factor': 2.5, 'first_k_dense_replace': 3"
#define DEEPSEEK_TRAITS                                                                                             \
    .only =                                                                                                         \
        "{'scoring_func': ['sigmoid'], 'topk_method': ['noaux_tc'], 'moe_layer_freq': [1], 'llama_4_scaling': []}", \
    .experts = BY_SIGMOID

// A row that is zero everywhere is Llama. To add a family that is built like it:
//
//   1. Add a row, with the model_type of its config.json.
//   2. Open its configuration class in transformers. Put each default that differs from LlamaConfig's in
//      `defaults`, since published configs leave those keys out. A null counts as left out, unless
//      has_setting lists its key.
//   3. Set its traits, which config.h lists. A new trait is a field there, which config.c or layers.c turns
//      into the layers' shapes, or weights.c into tensors' names.
//   4. Add a case to tests/checkpoints.py, so that its logits are compared with transformers'.
static const Family families[] = {
    {.model_type = "llama"},
    {
        .model_type = "smollm3",
        .defaults = "{'max_position_embeddings': 32768, 'rope_theta': 2e6, 'num_key_value_heads': 4,"
                    "'tie_word_embeddings': true, 'no_rope_layer_interval': 4}",
        .nope_layers = true,
        .windows = NOPE_LAYERS,
    },
    {
        .model_type = "qwen2",
        .defaults = "{'max_position_embeddings': 32768}",
        .qkv_bias = true,
        .windows = LATER_LAYERS,
    },
    {
        .model_type = "qwen3",
        .defaults = "{'max_position_embeddings': 32768, 'head_dim': 128}",
        .qk_norm = true,
        .windows = LATER_LAYERS,
    },
    {
        .model_type = "qwen3_moe",
        .defaults = "{'max_position_embeddings': 32768, 'num_key_value_heads': 4,"
                    "'num_experts': 128, 'num_experts_per_tok': 8, 'moe_intermediate_size': 768}",
        .qk_norm = true,
        .experts = BY_SOFTMAX,
        .windows = ALL_IF_ASKED,
    },
    {
        .model_type = "qwen3_5",
        .defaults = "{" QWEN3_5_DEFAULTS ", 'num_key_value_heads': 4}",
        QWEN3_5_TRAITS,
    },
    {
        .model_type = "qwen3_5_moe",
        .defaults = "{" QWEN3_5_DEFAULTS ", 'shared_expert_intermediate_size': 512, 'num_key_value_heads': 2,"
                    "'num_experts': 256, 'num_experts_per_tok': 8, 'moe_intermediate_size': 512}",
        QWEN3_5_TRAITS,
        .experts = BY_SOFTMAX,
        .shared_expert = true,
        .normalize_top_k = true,
    },
    {
        .model_type = "qwen3_next",
        .defaults =
            "{" QWEN3_5_DEFAULTS ", 'shared_expert_intermediate_size': 512, 'num_key_value_heads': 2,"
            "'num_experts': 512, 'num_experts_per_tok': 10, 'moe_intermediate_size': 512, 'norm_topk_prob': true}",
        QWEN3_5_TRAITS,
        .experts = BY_SOFTMAX,
        .shared_expert = true,
    },
    {
        .model_type = "mistral",
        .defaults = "{'max_position_embeddings': 131072, 'num_key_value_heads': 8, 'sliding_window': 4096}",
        .only = "{'llama_4_scaling': [], 'is_causal': [true]}",
        .windows = ALL_LAYERS,
    },
    {.model_type = "mistral3", .wraps = "mistral"},
    {
        .model_type = "ministral3",
        .defaults =
            "{'max_position_embeddings': 262144, 'num_key_value_heads': 8, 'head_dim': 128,"
            "'rms_norm_eps': 1e-5, 'rope_parameters': {'rope_type': 'yarn', 'rope_theta': 1e6, 'factor': 16,"
            "'original_max_position_embeddings': 16384, 'mscale': 1, 'mscale_all_dim': 1,"
            "'llama_4_scaling_beta': 0.1}}",
        .only = "{'is_causal': [true]}",
        .windows = ALL_LAYERS,
        .growing_queries = true,
    },
    {
        .model_type = "gemma3",
        .defaults =
            "{" GEMMA_DEFAULTS ", 'vocab_size': 262208, 'num_hidden_layers': 26,"
            "'max_position_embeddings': 131072, 'sliding_window': 4096, 'query_pre_attn_scalar': 256}",
        GEMMA_TRAITS,
        .norm_adds_one = true,
    },
    {
        .model_type = "gemma4",
        .defaults = "{" GEMMA4_DEFAULTS ", 'max_position_embeddings': 131072, 'sliding_window': 512,"
                    "'hidden_size_per_layer_input': 256}",
        GEMMA_TRAITS,
        .two_attentions = true,
        .experts = BESIDE_MLP,
        .normalize_top_k = true,
    },
    {
        .model_type = "gemma4_unified",
        .defaults = "{" GEMMA4_DEFAULTS ", 'max_position_embeddings': 262144, 'sliding_window': 1024}",
        GEMMA_TRAITS,
        .two_attentions = true,
    },
    {
        .model_type = "muse_glimmer",
        .defaults =
            "{'max_position_embeddings': 131072, 'num_key_value_heads': 2, 'head_dim': 128,"
            "'rms_norm_eps': 1e-5, 'post_norm_eps': 1e-8, 'sliding_window': 2048, 'no_rope_layer_interval': 4,"
            "'qk_scale_factor': 3.87, 'output_multiplier': 0.19611613513818404, 'final_logit_softcapping': 20}",
        .only = "{'attn_logit_softcapping': [], 'is_causal': [true]}",
        .norm_adds_one = true,
        .final_norm_plain = true,
        .branch_norms = true,
        .soft_cap = true,
        .embedding = TO_UNIT,
        .qk_to_unit = true,
        .gated_attention = true,
        .gate_matrix = true,
        .windows = FROM_THE_END,
        .nope_layers = true,
    },
    {
        .model_type = "gpt_oss",
        .defaults = "{'max_position_embeddings': 131072, 'num_key_value_heads': 8, 'head_dim': 64,"
                    "'rms_norm_eps': 1e-5, 'sliding_window': 128, 'sliding_window_pattern': 2,"
                    "'num_experts': 128, 'num_experts_per_tok': 4, 'rope_theta': 150000,"
                    "'rope_parameters': {'rope_type': 'yarn', 'factor': 32, 'truncate': false,"
                    "'original_max_position_embeddings': 4096}}",
        .sinks = true,
        .windows = BY_PATTERN,
        .experts = CLAMPED_EXPERTS,
        .normalize_top_k = true,
    },
    {
        .model_type = "glm4_moe",
        .defaults = "{'max_position_embeddings': 131072, 'num_key_value_heads': 8, 'rms_norm_eps': 1e-5,"
                    "'partial_rotary_factor': 0.5, 'n_routed_experts': 128, 'num_experts_per_tok': 8,"
                    "'moe_intermediate_size': 1408, 'n_shared_experts': 1, 'norm_topk_prob': true,"
                    "'first_k_dense_replace': 1}",
        DEEPSEEK_TRAITS,
        .qk_norm_if_asked = true,
        .partial_rope = true,
    },
    {
        .model_type = "glm4_moe_lite",
        .defaults = "{" DEEPSEEK_DEFAULTS ", 'max_position_embeddings': 202752, 'rms_norm_eps': 1e-5,"
                    "'n_routed_experts': 64, 'num_experts_per_tok': 4, 'moe_intermediate_size': 1536,"
                    "'routed_scaling_factor': 1.8, 'first_k_dense_replace': 1,"
                    "'q_lora_rank': 768, 'qk_nope_head_dim': 192, 'v_head_dim': 256}",
        DEEPSEEK_TRAITS,
        .latent = true,
    },
    {
        .model_type = "deepseek_v3",
        .defaults =
            "{" DEEPSEEK_V3_DEFAULTS ", 'max_position_embeddings': 4096, 'n_group': 8, 'topk_group': 4,"
            "'q_lora_rank': 1536, 'qk_nope_head_dim': 128, 'v_head_dim': 128}",
        DEEPSEEK_TRAITS,
        .latent = true,
    },
    {
        .model_type = "deepseek_v32",
        .defaults =
            "{" DEEPSEEK_V3_DEFAULTS ", 'max_position_embeddings': 163840, 'n_group': 8, 'topk_group': 4,"
            "'q_lora_rank': 1536, 'qk_nope_head_dim': 128, 'v_head_dim': 128,"
            "'index_topk': 2048, 'index_n_heads': 64, 'index_head_dim': 128}",
        DEEPSEEK_TRAITS,
        .latent = true,
        .indexer = true,
    },
    {
        .model_type = "glm_moe_dsa",
        .defaults =
            "{" DEEPSEEK_V3_DEFAULTS ", 'max_position_embeddings': 202752, 'rms_norm_eps': 1e-5,"
            "'q_lora_rank': 2048, 'qk_nope_head_dim': 192, 'v_head_dim': 256,"
            "'index_topk': 2048, 'index_n_heads': 32, 'index_head_dim': 128, 'indexer_rope_interleave': true}",
        DEEPSEEK_TRAITS,
        .latent = true,
        .indexer = true,
    },
};

static const Family *find_row(const char *model_type, Error *error) {
    // The language half of a model that can also see has the same name, with "_text" after it.
    for (size_t i = 0; i < COUNT(families); i++) {
        if (!starts_with(model_type, families[i].model_type)) continue;
        const char *rest = model_type + strlen(families[i].model_type);
        if (!*rest || !strcmp(rest, "_text")) return &families[i];
    }

    Text known = {0};
    for (size_t i = 0; i < COUNT(families); i++)
        text_printf(&known, "%s%s", i ? ", " : "", families[i].model_type);
    error_set(error, "the architecture %s is not supported. These are: %s", model_type, known.data);
    text_free(&known);
    return NULL;
}

// A model that can also see keeps its language half under text_config.
static const cJSON *language_half(const cJSON *config) {
    const cJSON *half = json_get(config, "text_config");
    return cJSON_IsObject(half) ? half : config;
}

const Family *family_of(const cJSON *config, Error *error) {
    const Family *family = find_row(json_string(config, "model_type", "(none)"), error);
    if (!family || !family->wraps) return family;

    const Family *inner =
        find_row(json_string(json_get(config, "text_config"), "model_type", family->wraps), error);
    return inner && inner->wraps ? find_row(inner->wraps, error) : inner;
}

static cJSON *parse_row(const char *text) {
    char *json = copy_string(text ? text : "{}");
    for (char *quote = json; (quote = strchr(quote, '\'')); quote++) *quote = '"';
    cJSON *parsed = cJSON_Parse(json);
    free(json);
    return parsed;
}

static bool has_setting(const cJSON *config, const char *key) {
    // Newer configs keep RoPE's settings in an object of their own.
    if (json_get(config, key) || json_get(json_get(config, "rope_parameters"), key)) return true;
    if (!strcmp(key, "rope_parameters")) return cJSON_GetArraySize(json_get(config, "rope_scaling")) > 0;

    // For a few keys, null is an answer: there is none.
    static const char *const may_be_none[] = {"num_key_value_heads",
                                              "tie_word_embeddings",
                                              "sliding_window",
                                              "q_lora_rank",
                                              "n_shared_experts",
                                              "final_logit_softcapping",
                                              "hidden_size_per_layer_input",
                                              "norm_topk_prob"};
    for (size_t i = 0; i < COUNT(may_be_none); i++)
        if (!strcmp(key, may_be_none[i])) return cJSON_GetObjectItemCaseSensitive(config, key) != NULL;
    return false;
}

// `allowed` is a member of a row's `only`. A key that is missing or null is always allowed.
static bool check_setting(const cJSON *settings, const cJSON *allowed, Error *error) {
    const cJSON *given = json_get(settings, allowed->string);
    if (!given) return true;
    for (const cJSON *value = allowed->child; value; value = value->next)
        if (cJSON_Compare(value, given, true)) return true;

    Text text = {0};
    json_write(&text, given, NULL);
    error_set(error, "%s is %.100s, which is not supported", allowed->string, text.data);
    text_free(&text);
    return false;
}

cJSON *family_settings(const Family *family, const cJSON *config, Error *error) {
    const cJSON *given = language_half(config);
    cJSON *only = parse_row(family->only);
    bool ok = true;
    for (const cJSON *item = only->child; item && ok; item = item->next)
        ok = check_setting(given, item, error);
    cJSON_Delete(only);
    if (!ok) return NULL;

    cJSON *settings = cJSON_Duplicate(given, true);
    cJSON *defaults = parse_row(family->defaults);
    for (const cJSON *item = defaults->child; item; item = item->next)
        if (!has_setting(given, item->string)) json_copy(settings, item->string, defaults, item->string);
    cJSON_Delete(defaults);
    return settings;
}
