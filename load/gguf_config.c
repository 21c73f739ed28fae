/* gguf_config.c: writes the config.json that a GGUF's keys stand for.
 *
 * Most settings are only renamed, and config.c then checks them as it does any others. Where llama.cpp and
 * transformers assume different things of a missing setting, llama.cpp's is written out. Some facts are in no
 * key, and show only in which tensors there are. This file has what all families share, and gguf_traits.c the
 * rest.
 *
 *   1. Settings that are renamed
 *   2. Settings that are refused
 *   3. Settings that are worked out
 *   4. The whole config */
#include "load/gguf_model.h"
#include "load/gguf_traits.h"

// ---- 1. Settings that are renamed -------------------------------------------

static const Renaming sizes[] = {
    {"context_length", "max_position_embeddings"},
    {"embedding_length", "hidden_size"},
    {"feed_forward_length", "intermediate_size"},
    {"attention.head_count", "num_attention_heads"},
    {"attention.head_count", "num_key_value_heads"},  // unless the next is there
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.rope_pattern", "no_rope_layers"},
    {"expert_count", "num_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
    {"ssm.conv_kernel", "linear_conv_kernel_dim"},
    {"ssm.state_size", "linear_key_head_dim"},
    {"ssm.group_count", "linear_num_key_heads"},
    {"ssm.time_step_rank", "linear_num_value_heads"},
    {NULL, NULL},
};

static const Renaming stretch[] = {
    {"rope.scale_linear", "factor"},  // its name in the first files
    {"rope.scaling.factor", "factor"},
    {"rope.scaling.type", "rope_type"},
    {"rope.scaling.original_context_length", "original_max_position_embeddings"},
    {"rope.scaling.yarn_beta_fast", "beta_fast"},
    {"rope.scaling.yarn_beta_slow", "beta_slow"},
    {"rope.scaling.yarn_truncate", "truncate"},
    {"attention.temperature_scale", "llama_4_scaling_beta"},
    {NULL, NULL},
};

static const Renaming advice[] = {
    {"general.sampling.temp", "temperature"},
    {"general.sampling.top_k", "top_k"},
    {"general.sampling.top_p", "top_p"},
    {"general.sampling.min_p", "min_p"},
    {"general.sampling.penalty_repeat", "repetition_penalty"},
    {NULL, NULL},
};

// ---- 2. Settings that are refused -------------------------------------------

static bool check_is(const Gguf *g, const char *key, double implemented, Error *error) {
    double given = gguf_setting(g, key, implemented);
    return given == implemented ||
           fail(error, "%s is %g, which is not supported: it must be %g", key, given, implemented);
}

// Values are as long as keys, and in most families RoPE turns the whole head.
static bool check_heads(const Gguf *g, const Family *family, Error *error) {
    double D = gguf_head_size(g, false);
    if (!check_is(g, "attention.value_length", D, error)) return false;
    if (!family->partial_rope && !check_is(g, "rope.dimension_count", D, error)) return false;

    // The same holds for sliding layers, whose heads may have a size of their own in Gemma 4 alone.
    if (family->two_attentions) D = gguf_head_size(g, true);
    return check_is(g, "attention.key_length_swa", D, error) &&
           check_is(g, "attention.value_length_swa", D, error) &&
           check_is(g, "rope.dimension_count_swa", D, error);
}

static bool check_rope(const Gguf *g, const Family *family, Error *error) {
    double theta = gguf_setting(g, "rope.freq_base", 10000);
    if (!family->rope_by_kind && !check_is(g, "rope.freq_base_swa", theta, error)) return false;
    if (!family->growing_queries && !check_is(g, "attention.temperature_scale", 0, error)) return false;
    return check_is(g, "rope.scaling.attn_factor", 1, error) && check_is(g, "rope.scaling.alpha", 0, error);
}

// llama.cpp gives the name of one architecture to some models that are built otherwise.
static bool check_variant(const Gguf *g, const Architecture *a, Error *error) {
    const Family *family = gguf_family(a);
    if (!family->experts && gguf_setting(g, "expert_count", 0) > 0)
        return fail(error, "the architecture %s with experts, as in Mixtral, is not supported", a->name);
    if (family->experts != BY_SIGMOID && gguf_setting(g, "expert_group_count", 1) > 1)
        return fail(error, "an expert_group_count above 1 is not supported in the architecture %s", a->name);
    if (cJSON_IsFalse(gguf_key(g, "attention.causal")))
        return fail(error, "attention.causal is false, so this model cannot write text");
    if (!family->latent && !check_heads(g, family, error)) return false;
    if (!check_rope(g, family, error)) return false;

    for (const cJSON *key = g->keys->child; key; key = key->next)
        if (starts_with(key->string, "prism.hadamard."))
            return fail(error, "weights that were rotated, as %s says, are not supported", key->string);
    return true;
}

// ---- 3. Settings that are worked out ----------------------------------------

// Of YaRN's two multipliers a file has only mscale_all_dim. With latent attention it has a tenth of that, and
// the other is the same. Elsewhere the other is 1.
static void write_yarn_multipliers(cJSON *scaling, const Gguf *g, bool latent) {
    double all = gguf_setting(g, "rope.scaling.yarn_log_multiplier", 0);
    if (all == 0) return;
    if (latent) all *= 10;
    set_number(scaling, "mscale_all_dim", all);
    set_number(scaling, "mscale", latent ? all : 1);
}

static void write_rope(cJSON *config, const Gguf *g, const Architecture *a) {
    // The half keeps the share of the head from being rounded down on its way back.
    double D = gguf_head_size(g, false);
    set_number(config, "partial_rotary_factor",
               (gguf_setting(g, "rope.dimension_count", D) + 0.5) / fmax(D, 1));
    set_number(config, "rope_theta", gguf_setting(g, "rope.freq_base", 10000));

    // A factor with no type is linear.
    cJSON *scaling = cJSON_CreateObject();
    json_set(scaling, "rope_type", cJSON_CreateString("linear"));
    if (a->exact_yarn) json_set(scaling, "truncate", cJSON_CreateFalse());
    gguf_copy_settings(scaling, g, stretch);
    write_yarn_multipliers(scaling, g, gguf_family(a)->latent);

    // Some families stretch RoPE unless their config has rope_parameters, so there always are some.
    cJSON *unstretched = cJSON_AddObjectToObject(config, "rope_parameters");
    bool no_factor = json_is(scaling, "rope_type", "linear") && json_number(scaling, "factor", 0) == 0;
    if (no_factor || json_is(scaling, "rope_type", "none")) {
        json_copy(unstretched, "llama_4_scaling_beta", scaling, "llama_4_scaling_beta");
        json_copy(unstretched, "original_max_position_embeddings", scaling,
                  "original_max_position_embeddings");
        cJSON_Delete(scaling);
    } else {
        json_set(config, "rope_scaling", scaling);
    }

    // The converter writes this key for either of two settings, which mean different things.
    if (gguf_key(g, "rope.scaling.yarn_attn_factor"))
        load_warning("rope.scaling.yarn_attn_factor is not honoured, as it is not in llama.cpp");
}

// Llama 3's stretch is no setting at all, but a tensor with a divisor for each frequency.
static bool write_rope_divisors(cJSON *config, const Gguf *g, Error *error) {
    const GgufTensor *t = gguf_tensor(g, "rope_freqs.weight");
    if (!t) return true;
    if (t->type == PACKED || t->rank != 1 || t->sizes[0] > MAX_HEAD_SIZE)
        return fail(error, "tensor %s is not a float for each pair of a head", t->name);

    cJSON *divisors = cJSON_CreateArray();
    for (int i = 0; i < t->sizes[0]; i++) {
        float divisor = float_at(t->data, t->type, i);
        cJSON_AddItemToArray(divisors, cJSON_CreateNumber(isfinite(divisor) ? divisor : 0));
    }
    json_set(config, "rope_divisors", divisors);
    return true;
}

static void write_layer_types(cJSON *config, const Gguf *g, const Architecture *a) {
    cJSON *types = cJSON_AddArrayToObject(config, "layer_types");
    for (int i = 0, n_layers = gguf_layers(g); i < n_layers; i++) {
        const char *type = gguf_is_sliding(g, a, i) ? "sliding_attention" : "full_attention";
        if (gguf_is_recurrent(g, i)) type = "linear_attention";
        cJSON_AddItemToArray(types, cJSON_CreateString(type));
    }
}

static void write_layers(cJSON *config, const Gguf *g, const Architecture *a) {
    int n_layers = gguf_layers(g);
    set_number(config, "num_hidden_layers", n_layers);
    if (a->window_period || gguf_family(a)->delta_net) write_layer_types(config, g, a);

    // A layer with no router has no experts.
    cJSON *dense = cJSON_AddArrayToObject(config, "mlp_only_layers");
    for (int i = 0; i < n_layers; i++)
        if (!gguf_tensor(g, "blk.%d.ffn_gate_inp.weight", i))
            cJSON_AddItemToArray(dense, cJSON_CreateNumber(i));
    json_set(config, "norm_topk_prob", cJSON_CreateTrue());

    set_number(config, "head_dim", gguf_head_size(g, false));
    double Hv = gguf_setting(g, "ssm.time_step_rank", 0);
    if (Hv >= 1) set_number(config, "linear_value_head_dim", gguf_setting(g, "ssm.inner_size", 0) / Hv);
}

static bool write_ends(cJSON *config, const Gguf *g, Error *error) {
    const GgufTensor *table = gguf_tensor(g, "token_embd.weight");
    if (!table) return fail(error, "it has no tensor token_embd.weight");
    set_number(config, "vocab_size", (double)table->sizes[1]);
    json_set(config, "tie_word_embeddings", cJSON_CreateBool(!gguf_tensor(g, "output.weight")));
    return true;
}

// ---- 4. The whole config ----------------------------------------------------

static bool write_config(cJSON *config, const Gguf *g, const Architecture *a, Error *error) {
    json_set(config, "model_type", cJSON_CreateString(a->model_type));
    gguf_copy_settings(config, g, sizes);
    for (const Renaming *r = advice; r->key; r++) json_copy(config, r->name, g->keys, r->key);

    write_layers(config, g, a);
    write_rope(config, g, a);
    if (!write_rope_divisors(config, g, error) || !write_ends(config, g, error)) return false;
    return gguf_write_traits(config, g, a, error);
}

// What no other file of this model would mend is said first.
bool gguf_check_header(const Gguf *g, Error *error) {
    const Architecture *a = gguf_architecture(g, error);
    return a && check_variant(g, a, error) && gguf_check_tokenizer(g, error) && gguf_check_entries(g, error);
}

cJSON *gguf_config(Gguf *g, Error *error) {
    if (!gguf_check_header(g, error)) {
        error_set(error, "%s: %s", g->path.text, error->message);
        return NULL;
    }
    if (!gguf_read_tensors(g, error)) return NULL;

    cJSON *config = cJSON_CreateObject();
    if (write_config(config, g, gguf_architecture(g, error), error)) return config;
    error_set(error, "%s: %s", g->path.text, error->message);
    cJSON_Delete(config);
    return NULL;
}
