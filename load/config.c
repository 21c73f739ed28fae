/* config.c: a family's row and a config.json, turned into the shape of each layer.
 *
 * Most layers of a model are alike. So the shape of each part is read once, and then layers.c gives each
 * layer the parts that it has. Whatever ponder cannot run is refused here, by name, before any weight is
 * read. scheme.c reads what is said of quantization. evidence.c has the last word, where the tensors
 * disagree.
 *
 *   1. The parts       attention, MLP, experts, DeltaNet
 *   2. The whole config */
#include "load/config.h"

#include "load/sizes.h"

// ---- 1. The parts -----------------------------------------------------------

static void read_attention(Attention *w, Config *c, Sizes *s) {
    const Family *family = s->family;
    w->heads = read_size(s, "num_attention_heads", REQUIRED, 512);
    w->kv_heads = read_size(s, "num_key_value_heads", w->heads, w->heads);
    w->head_size = read_size(s, "head_dim", c->hidden_size / w->heads, MAX_HEAD_SIZE);
    w->gated = family->gated_attention;
    w->gates_last = family->gate_matrix;
    w->scale =
        1 / sqrtf(family->scalar_scale ? read_factor(s, "query_pre_attn_scalar", 1) : (float)w->head_size);

    c->qk_norm = family->qk_norm || (family->qk_norm_if_asked && json_bool(s->json, "use_qk_norm", false));
    if (family->qk_to_unit) c->q_factor = read_factor(s, "qk_scale_factor", 1);
    c->v_from_k = family->two_attentions && json_bool(s->json, "attention_k_eq_v", false);
}

static void read_latent(Latent *w, Sizes *s) {
    w->heads = read_size(s, "num_attention_heads", REQUIRED, 512);
    w->q_rank = read_count(s, "q_lora_rank", 1 << 14);
    w->rank = read_size(s, "kv_lora_rank", REQUIRED, 1 << 12);
    w->plain_size = read_size(s, "qk_nope_head_dim", REQUIRED, MAX_HEAD_SIZE);
    w->rotated = read_size(s, "qk_rope_head_dim", REQUIRED, MAX_HEAD_SIZE);
    w->value_size = read_size(s, "v_head_dim", REQUIRED, MAX_HEAD_SIZE);
    w->neighbours = json_bool(s->json, "rope_interleave", true);
    w->scale = 1 / sqrtf((float)(w->plain_size + w->rotated));
    if (!s->family->indexer) return;

    Indexer *indexer = &w->indexer;
    indexer->heads = read_size(s, "index_n_heads", REQUIRED, 512);
    indexer->head_size = read_size(s, "index_head_dim", REQUIRED, MAX_HEAD_SIZE);
    indexer->top_k = read_size(s, "index_topk", REQUIRED, 1 << 16);
    indexer->neighbours = json_bool(s->json, "indexer_rope_interleave", false);
}

// Families spell these keys differently, and transformers takes any spelling.
static const char *first_given(const Sizes *s, const char *key, const char *other) {
    return json_get(s->json, key) ? key : other;
}

static void read_sigmoid_router(Experts *w, Config *c, Sizes *s) {
    Router *router = &w->router;
    router->by_sigmoid = true;
    router->n_groups = read_size(s, "n_group", 1, MAX(router->n_experts / 2, 1));
    router->top_groups = read_size(s, "topk_group", 1, router->n_groups);
    c->expert_gain = read_factor(s, "routed_scaling_factor", 1);

    // Several shared experts are stored as one that is so many times as wide.
    w->shared_size = w->intermediate_size * read_count(s, "n_shared_experts", 16);
    router->has_shared = w->shared_size > 0;
}

static void read_experts(Experts *w, Config *c, Sizes *s) {
    ExpertKind kind = s->family->experts;
    Router *router = &w->router;
    const char *count =
        first_given(s, "num_experts", kind == BY_SIGMOID ? "n_routed_experts" : "num_experts");
    router->n_experts = read_size(s, first_given(s, "num_local_experts", count), REQUIRED, MAX_EXPERTS);
    const char *chosen = kind == BESIDE_MLP ? "top_k_experts" : "num_experts_per_tok";
    router->top_k = read_size(s, chosen, REQUIRED, MIN(router->n_experts, 32));
    router->normalize = s->family->normalize_top_k || json_bool(s->json, "norm_topk_prob", false);
    router->has_shared = s->family->shared_expert;

    const char *width = kind == CLAMPED_EXPERTS ? "intermediate_size" : "moe_intermediate_size";
    w->intermediate_size = read_size(s, width, REQUIRED, 1 << 16);
    if (router->has_shared)
        w->shared_size = read_size(s, "shared_expert_intermediate_size", REQUIRED, 1 << 16);

    if (kind == BY_SIGMOID) read_sigmoid_router(w, c, s);
    if (kind == CLAMPED_EXPERTS) {
        c->expert.activation = CLAMPED;
        c->expert.limit = read_factor(s, "swiglu_limit", 7);
        c->expert.sharpness = read_factor(s, "swiglu_alpha", 1.702);
    }
}

static void read_delta_net(DeltaNet *w, Sizes *s) {
    w->key_heads = read_size(s, "linear_num_key_heads", REQUIRED, 512);
    w->value_heads = read_size(s, "linear_num_value_heads", REQUIRED, 512);
    w->key_size = read_size(s, "linear_key_head_dim", REQUIRED, 256);
    w->value_size = read_size(s, "linear_value_head_dim", REQUIRED, 256);
    w->conv_taps = read_size(s, "linear_conv_kernel_dim", REQUIRED, 8);
}

static bool read_activation(Activation *out, Sizes *s) {
    const char *key = s->family->branch_norms ? "hidden_activation" : "hidden_act";
    const char *name = json_string(s->json, key, "silu");
    if (!strcmp(name, "silu") || !strcmp(name, "swish")) {
        *out = SILU;
    } else if (!strcmp(name, "gelu_pytorch_tanh") || !strcmp(name, "gelu_new")) {
        *out = GELU;
    } else {
        return fail(s->error, "%s %s is not supported. These are: silu, gelu_pytorch_tanh", key, name);
    }
    return true;
}

// Each size may be in its range, and yet they may not go together.
static bool check_parts(const Layer *parts, Error *error) {
    bool uneven = parts->attention.heads && parts->attention.heads % parts->attention.kv_heads;
    if (parts->delta_net.key_heads && parts->delta_net.value_heads % parts->delta_net.key_heads)
        uneven = true;
    if (uneven) return fail(error, "the heads do not divide evenly among the key heads");

    const Router *router = &parts->experts.router;
    if (router->by_sigmoid && router->n_experts % router->n_groups)
        return fail(error, "n_group does not divide the experts evenly");
    if (router->by_sigmoid && router->top_k > router->n_experts / router->n_groups * router->top_groups)
        return fail(error, "num_experts_per_tok is more than topk_group groups hold");

    const Latent *latent = &parts->latent;
    if (latent->indexer.top_k && (!latent->q_rank || latent->indexer.head_size < latent->rotated))
        return fail(error,
                    "an indexer needs a q_lora_rank, and an index_head_dim of at least qk_rope_head_dim");
    return true;
}

// Reads into `parts` every part that the family has.
static bool read_parts(Layer *parts, Config *c, Sizes *s) {
    const Family *family = s->family;
    // With experts there may be no plain MLP, and then its size may be left out.
    parts->mlp.intermediate_size = read_size(s, "intermediate_size", family->experts ? 1 : REQUIRED, 1 << 18);
    if (s->failed || !read_activation(&parts->mlp.activation, s)) return false;
    c->expert.activation = parts->mlp.activation;

    parts->compressed = family->latent;
    if (family->latent) {
        read_latent(&parts->latent, s);
    } else {
        read_attention(&parts->attention, c, s);
    }
    bool has_experts =
        family->experts == BESIDE_MLP ? json_bool(s->json, "enable_moe_block", false) : family->experts;
    if (has_experts) read_experts(&parts->experts, c, s);
    if (family->delta_net) read_delta_net(&parts->delta_net, s);

    if (family->two_attentions) parts->input.size = read_count(s, "hidden_size_per_layer_input", 1 << 12);
    parts->input.activation = parts->mlp.activation;
    return !s->failed && check_parts(parts, s->error);
}

// ---- 2. The whole config ----------------------------------------------------

static Type read_float_type(const cJSON *settings) {
    const char *name = json_string(settings, "dtype", json_string(settings, "torch_dtype", ""));
    if (!strcmp(name, "float32")) return F32;
    return !strcmp(name, "float16") ? F16 : BF16;
}

// What belongs to no one layer.
static bool read_model(Config *c, Sizes *s) {
    c->n_layers = read_size(s, "num_hidden_layers", REQUIRED, MAX_LAYERS);
    c->hidden_size = read_size(s, "hidden_size", REQUIRED, 1 << 16);
    c->vocab_size = read_size(s, "vocab_size", REQUIRED, MAX_VOCAB);
    c->stated_context = read_size(s, "max_position_embeddings", 2048, 1 << 24);
    c->context = c->stated_context;
    c->n_spare_layers = json_number(s->json, "num_nextn_predict_layers", 0) > 0;
    if (s->family->soft_cap) {
        c->logit_scale = read_factor(s, "output_multiplier", 1);
        c->logit_cap = read_factor(s, "final_logit_softcapping", 0);
        if (c->logit_scale == 1 && !c->logit_cap) c->logit_scale = 0;
    }
    if (s->failed) return false;

    c->norm_epsilon = (float)json_number(s->json, "rms_norm_eps", 1e-6);
    if (!(c->norm_epsilon >= 0)) return fail(s->error, "rms_norm_eps must not be negative");
    c->branch_epsilon = read_factor(s, "post_norm_eps", c->norm_epsilon);
    return !s->failed;
}

static bool read_shapes(Config *c, const cJSON *root, const cJSON *settings, Error *error) {
    c->tied = json_bool(root, "tie_word_embeddings", json_bool(settings, "tie_word_embeddings", false));
    c->float_type = read_float_type(settings);
    c->norm_adds_one = c->family->norm_adds_one;

    Sizes sizes = {.json = settings, .family = c->family, .error = error};
    Layer parts = {0};
    return read_model(c, &sizes) && read_parts(&parts, c, &sizes) && layers_read(c, &parts, &sizes);
}

static bool read_settings(Config *c, const Checkpoint *checkpoint, const cJSON *settings, Error *error) {
    if (!read_shapes(c, checkpoint->config, settings, error)) return false;

    const cJSON *quantization = json_get(checkpoint->config, "quantization_config");
    if (!quantization) quantization = json_get(settings, "quantization_config");
    if (!quantization) quantization = json_get(checkpoint->config, "quantization");  // MLX's name for it
    if (!scheme_read(c, quantization, checkpoint->tensors, error)) return false;
    return !checkpoint->tensors || evidence_correct(c, checkpoint, error);
}

bool config_read(Config *c, const Checkpoint *checkpoint, Error *error) {
    *c = (Config){.family = family_of(checkpoint->config, error)};
    cJSON *settings = c->family ? family_settings(c->family, checkpoint->config, error) : NULL;
    bool ok = settings && read_settings(c, checkpoint, settings, error);
    cJSON_Delete(settings);
    if (ok) return true;
    return fail(error, "%s: %s", checkpoint->config_path.text, error->message);
}
