/* layers.c: which of a model's layers has which parts, and how its attention differs from its neighbours'.
 *
 * A config may list its layers' kinds. Older ones leave that to a rule of their family's.
 *
 *   1. Mixers and feed-forwards
 *   2. Sliding windows
 *   3. Gemma 4's two kinds of attention
 *   4. RoPE
 *   5. Indexers
 *   6. All of them in order */
#include <stdlib.h>

#include "load/sizes.h"

// ---- 1. Mixers and feed-forwards --------------------------------------------

static Layer make_layer(const Layer *parts, const Family *family, bool recurrent, bool sparse) {
    Layer layer = *parts;
    layer.recurrent = recurrent;
    layer.sparse = sparse;
    if (recurrent) {
        layer.attention = (Attention){0};
    } else {
        layer.delta_net = (DeltaNet){0};
    }
    if (!sparse) {
        layer.experts = (Experts){0};
    } else if (family->experts != BESIDE_MLP) {
        layer.mlp = (Mlp){0};
    }
    return layer;
}

static bool is_listed(const cJSON *list, int number) {
    const cJSON *item;
    cJSON_ArrayForEach (item, list)
        if (item->valueint == number) return true;
    return false;
}

// A layer's word in one of the config's lists; or NULL.
static const char *listed_word(const Sizes *s, const char *list, int layer) {
    return cJSON_GetStringValue(cJSON_GetArrayItem(json_get(s->json, list), layer));
}

// The type that the config lists for a layer, by its present name. NULL if there is no list.
static const char *listed_type(const Sizes *s, int layer) {
    const char *type = listed_word(s, "layer_types", layer);
    if (!type) return NULL;
    if (!strcmp(type, "attention")) return "full_attention";
    if (!strcmp(type, "mamba")) return "linear_attention";

    bool is_indexed = !strcmp(type, "indexed_attention") || !strcmp(type, "deepseek_sparse_attention");
    return is_indexed && s->family->indexer ? "full_attention" : type;
}

static bool is_dense(Sizes *s, int i) {
    if (s->family->experts == BY_SIGMOID) {
        const char *type = listed_word(s, "mlp_layer_types", i);
        return type ? strcmp(type, "sparse") != 0 : i < read_count(s, "first_k_dense_replace", MAX_LAYERS);
    }
    int interval = read_size(s, "decoder_sparse_step", 1, MAX_LAYERS);
    return (i + 1) % interval || is_listed(json_get(s->json, "mlp_only_layers"), i);
}

static bool read_kinds(Config *c, const Layer *parts, Sizes *s) {
    int attention_interval = read_size(s, "full_attention_interval", 1, MAX_LAYERS);
    bool has_experts = parts->experts.router.n_experts > 0;

    c->layers = allocate(c->n_layers + 1, sizeof *c->layers);
    for (int i = 0; i < c->n_layers; i++) {
        // A config lists its layers' types, or says how often attention comes.
        const char *type = listed_type(s, i);
        if (!type) type = (i + 1) % attention_interval ? "linear_attention" : "full_attention";
        bool recurrent = s->family->delta_net && !strcmp(type, "linear_attention");
        bool sliding = s->family->windows && !strcmp(type, "sliding_attention");
        if (!recurrent && !sliding && strcmp(type, "full_attention"))
            return fail(s->error, "layers of the type %s are not supported", type);

        c->layers[i] = make_layer(parts, s->family, recurrent, !is_dense(s, i) && has_experts);
    }
    c->layers[c->n_layers] = make_layer(parts, s->family, false, has_experts);  // an MTP head's
    return !s->failed;
}

// ---- 2. Sliding windows -----------------------------------------------------

// Marks the layers that see no positions ("NoPE"). Despite its name, no_rope_layers has a 0 for each.
static bool find_layers_without_rope(bool *without, int n_layers, Sizes *s) {
    bool from_end = s->family->windows == FROM_THE_END;
    const char *key = from_end ? "layer_rope_theta" : "no_rope_layers";
    int interval = read_size(s, "no_rope_layer_interval", REQUIRED, INT32_MAX);
    if (s->failed) return false;

    const cJSON *list = json_get(s->json, key);
    for (int i = 0; i < n_layers; i++) {
        const cJSON *has_rope = cJSON_GetArrayItem(list, i);
        if (!list) {
            without[i] = (from_end ? n_layers - 1 - i : i + 1) % interval == 0;
        } else if (cJSON_IsNumber(has_rope) || cJSON_IsBool(has_rope)) {
            without[i] = !cJSON_IsTrue(has_rope) && has_rope->valuedouble == 0;
        } else {
            return fail(s->error, "%s must list a 0 or a %s for each of the %d layers", key,
                        from_end ? "theta" : "1", n_layers);
        }
        if (list && from_end && !without[i] && has_rope->valuedouble != rope_theta(s->json))
            return fail(s->error, "a layer_rope_theta that is neither 0 nor rope_theta is not supported");
    }
    return true;
}

// The positions that a query sees in a layer with a sliding window, or 0 if the config has no window.
static int read_window(Sizes *s) {
    // Qwen2.5's configs give a size that they do not use.
    bool is_qwen = s->family->windows == LATER_LAYERS || s->family->windows == ALL_IF_ASKED;
    if (is_qwen && !json_bool(s->json, "use_sliding_window", false)) return 0;

    const cJSON *given = cJSON_GetObjectItemCaseSensitive(s->json, "sliding_window");
    if (!given) return is_qwen ? 4096 : 0;
    return cJSON_IsNull(given) ? 0 : read_size(s, "sliding_window", REQUIRED, INT32_MAX);
}

static bool is_sliding(Sizes *s, int i, int n_layers, int window, bool lacks_rope) {
    Windows rule = s->family->windows;
    if (rule == ALL_IF_ASKED) return window > 0;
    if (s->family->two_attentions && i == n_layers - 1) return false;

    const char *type = listed_type(s, i);
    if (type) return !strcmp(type, "sliding_attention");
    if (rule == ALL_LAYERS) return window > 0;
    if (rule == BY_PATTERN) return (i + 1) % read_size(s, "sliding_window_pattern", REQUIRED, INT32_MAX) != 0;
    if (rule == FROM_THE_END) return (n_layers - 1 - i) % 4 != 0;

    if (!window || !json_bool(s->json, "use_sliding_window", false)) return false;
    return rule == NOPE_LAYERS ? lacks_rope : i >= json_number(s->json, "max_window_layers", 28);
}

static bool read_windows(Config *c, const bool *without_rope, Sizes *s) {
    if (s->family->windows == NO_WINDOWS) return true;
    int window = read_window(s);

    for (int i = 0; i < c->n_layers && !s->failed; i++) {
        if (!is_sliding(s, i, c->n_layers, window, without_rope[i])) continue;
        if (!window)
            return fail(s->error, "layer %d is sliding_attention, but no sliding_window is in use", i);
        c->layers[i].attention.window = MIN(window, 1 << 24);  // no context is longer
    }
    return !s->failed;
}

// ---- 3. Gemma 4's two kinds of attention ------------------------------------
// Its full layers have larger heads than its sliding ones, and may have fewer of them for keys and values.

// transformers saves those sizes anew as per_layer_config, under each layer's number.
static bool read_own_sizes(Attention *w, int i, Sizes *s) {
    const cJSON *list = json_get(s->json, "per_layer_config");
    const cJSON *own;
    cJSON_ArrayForEach (own, list) {
        if (!own->string || atoi(own->string) != i) continue;
        for (const cJSON *key = own->child; key; key = key->next) {
            const char *name = key->string ? key->string : "a list";
            if (strcmp(name, "head_dim") && strcmp(name, "num_key_value_heads"))
                return fail(s->error, "%s in per_layer_config is not supported", name);
        }

        Sizes sizes = {.json = own, .error = s->error};
        w->head_size = read_size(&sizes, "head_dim", w->head_size, MAX_HEAD_SIZE);
        w->kv_heads = read_size(&sizes, "num_key_value_heads", w->kv_heads, w->heads);
        if (sizes.failed) return false;
    }
    return true;
}

static bool read_head_sizes(Config *c, Sizes *s) {
    for (int i = 0; i < c->n_layers; i++) {
        Attention *w = &c->layers[i].attention;
        if (json_get(s->json, "per_layer_config")) {
            if (!read_own_sizes(w, i, s)) return false;
        } else if (!w->window) {
            w->head_size = read_size(s, "global_head_dim", REQUIRED, MAX_HEAD_SIZE);
            if (c->v_from_k) w->kv_heads = read_size(s, "num_global_key_value_heads", w->kv_heads, w->heads);
        }
        if (s->failed) return false;
        if (w->heads % w->kv_heads)
            return fail(s->error, "the heads do not divide evenly among the key heads");
    }
    return true;
}

// The last few layers may have no cache. Each borrows that of the last layer of its kind that has one.
static bool read_borrowers(Config *c, Sizes *s) {
    int n_owners = c->n_layers - read_count(s, "num_kv_shared_layers", c->n_layers - 1);
    for (int i = n_owners; i < c->n_layers; i++) {
        Attention *w = &c->layers[i].attention;
        int owner = n_owners - 1;
        while (owner >= 0 && c->layers[owner].attention.window != w->window) owner--;

        const Attention *lender = &c->layers[MAX(owner, 0)].attention;
        if (owner < 0 || lender->head_size != w->head_size || lender->kv_heads != w->kv_heads)
            return fail(s->error, "num_kv_shared_layers leaves layer %d with no cache of its kind to read",
                        i);
        w->borrows = i - owner;
        if (json_bool(s->json, "use_double_wide_mlp", false)) c->layers[i].mlp.intermediate_size *= 2;
    }
    return !s->failed;
}

// ---- 4. RoPE ----------------------------------------------------------------

// Layers whose angles are the same share a table. NULL if there are too many.
static const Rope *add_rope(Config *c, Rope rope) {
    for (const Rope *old = c->ropes; old < c->ropes + c->n_ropes; old++) {
        bool same = old->rotated == rope.rotated && old->gain == rope.gain;
        for (int i = 0; same && i < rope.rotated / 2; i++) same = old->frequencies[i] == rope.frequencies[i];
        if (same) return old;
        rope.offset += old->rotated;
    }
    if (c->n_ropes == MAX_ROPES) return NULL;
    c->ropes[c->n_ropes] = rope;
    return &c->ropes[c->n_ropes++];
}

static bool read_rope(Config *c, Layer *layer, Sizes *s) {
    Attention *w = &layer->attention;
    RopeUse use = {
        .head_size = layer->compressed ? layer->latent.rotated : w->head_size,
        .partial = s->family->partial_rope,
        .by_kind = s->family->rope_by_kind,
        .sliding = w->window > 0,
    };
    RopeSettings read = {.context = c->stated_context};
    if (!rope_read(&read, s->json, use, s->error)) return false;
    const Rope *rope = add_rope(c, read.rope);
    if (!rope) return fail(s->error, "more than %d kinds of RoPE in one model are not supported", MAX_ROPES);
    c->context = MAX(c->context, read.context);
    if (read.has_idle_factor) c->has_idle_rope_factor = true;

    if (layer->compressed) {
        layer->latent.rope_offset = rope->offset;
        layer->latent.scale *= read.latent_gain;
        return true;
    }
    w->rotated = rope->rotated;
    w->rope_offset = rope->offset;
    if (s->family->growing_queries) {
        w->growth = read.growth;
        w->growth_period = read.growth_period;
    }
    return true;
}

// ---- 5. Indexers ------------------------------------------------------------

// A config says which layers reuse the last choice in one of three ways: a list, a pattern, or an interval.
static bool reuses_choice(Sizes *s, int i) {
    const char *type = listed_word(s, "indexer_types", i);
    if (!type) type = listed_word(s, "index_topk_pattern", i);
    if (type) return !strcmp(type, "shared");

    const char *pattern = json_string(s->json, "index_topk_pattern", "");
    if ((size_t)i < strlen(pattern)) return pattern[i] == 'S';

    int interval = MAX(read_count(s, "index_topk_freq", MAX_LAYERS), 1);
    int offset =
        json_get(s->json, "index_skip_topk_offset") ? read_count(s, "index_skip_topk_offset", MAX_LAYERS) : 2;
    return MAX(i - offset + 1, 0) % interval != 0;
}

static bool read_indexers(Config *c, Sizes *s) {
    for (int i = 0; i < c->n_layers; i++) c->layers[i].latent.indexer.reuses = reuses_choice(s, i);
    if (s->failed) return false;
    if (c->layers[0].latent.indexer.reuses)
        return fail(s->error, "indexer_types must begin with a full layer");
    return true;
}

// ---- 6. All of them in order ------------------------------------------------

bool layers_read(Config *c, const Layer *parts, Sizes *s) {
    const Family *family = s->family;
    bool without_rope[MAX_LAYERS + 1] = {false};
    if (!read_kinds(c, parts, s)) return false;
    if (family->nope_layers && !find_layers_without_rope(without_rope, c->n_layers, s)) return false;
    if (!read_windows(c, without_rope, s)) return false;
    if (family->two_attentions && !(read_head_sizes(c, s) && read_borrowers(c, s))) return false;
    if (family->indexer && !read_indexers(c, s)) return false;

    // Where there can be no MTP head, the shape that stands for its layer is the last one's.
    if (family->two_attentions) c->layers[c->n_layers] = c->layers[c->n_layers - 1];
    for (int i = 0; i <= c->n_layers; i++) {
        if (c->layers[i].recurrent || without_rope[i]) continue;
        if (!read_rope(c, &c->layers[i], s)) return false;
    }
    return true;
}
