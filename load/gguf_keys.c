/* gguf_keys.c: the architectures of GGUF that ponder runs, each as one row, and the reading of their keys.
 *
 *   1. Architectures
 *   2. Keys
 *   3. Layers */
#include "load/gguf_keys.h"

#include <stdio.h>

// ---- 1. Architectures -------------------------------------------------------

// One architecture may stand for several families that are built alike. The first Mistrals are written as
// llama, GLM-4.7-Flash as deepseek2, and Gemma 4's unified form as gemma4.
// clang-format off
static const Architecture architectures[] = {
    {"llama",        .model_type = "llama",        .pairs_adjacent = true},
    {"smollm3",      .model_type = "smollm3",      .pairs_adjacent = true},
    {"qwen2",        .model_type = "qwen2"},
    {"qwen3",        .model_type = "qwen3"},
    {"qwen3moe",     .model_type = "qwen3_moe"},
    {"qwen35",       .model_type = "qwen3_5",      .heads_in_turns = true},
    {"qwen35moe",    .model_type = "qwen3_5_moe",  .heads_in_turns = true},
    {"qwen3next",    .model_type = "qwen3_next"},
    {"mistral3",     .model_type = "ministral3",   .pairs_adjacent = true},
    {"gemma3",       .model_type = "gemma3",       .window_period = 6},
    {"gemma4",       .model_type = "gemma4",       .window_period = 6},
    {"muse-glimmer", .model_type = "muse_glimmer", .window_period = 4, .pairs_adjacent = true},
    {"gpt-oss",      .model_type = "gpt_oss",      .window_period = 2, .exact_yarn = true},
    {"glm4moe",      .model_type = "glm4_moe"},
    {"deepseek2",    .model_type = "deepseek_v3"},
    {"deepseek32",   .model_type = "deepseek_v32"},
    {"glm-dsa",      .model_type = "glm_moe_dsa"},
};
// clang-format on

static const char *architecture_name(const Gguf *g) {
    return gguf_shown(json_string(g->keys, "general.architecture", "(none)"));
}

const Architecture *gguf_architecture(const Gguf *g, Error *error) {
    const char *name = architecture_name(g);
    for (size_t i = 0; i < COUNT(architectures); i++)
        if (!strcmp(name, architectures[i].name)) return &architectures[i];

    Text known = {0};
    for (size_t i = 0; i < COUNT(architectures); i++)
        text_printf(&known, "%s%s", i ? ", " : "", architectures[i].name);
    const char *note = strcmp(name, "clip") ? "" : ", a model's part for images (mmproj),";
    error_set(error, "the architecture %s%s is not supported. These are: %s", name, note, known.data);
    text_free(&known);
    return NULL;
}

const Family *gguf_family(const Architecture *a) {
    cJSON *config = cJSON_CreateObject();
    json_set(config, "model_type", cJSON_CreateString(a->model_type));
    const Family *family = family_of(config, &(Error){0});
    cJSON_Delete(config);
    return family;
}

// ---- 2. Keys ----------------------------------------------------------------

const cJSON *gguf_key(const Gguf *g, const char *key) {
    char full[2 * GGUF_MAX_NAME];
    snprintf(full, sizeof full, "%s.%s", architecture_name(g), key);
    return json_get(g->keys, full);
}

double gguf_setting(const Gguf *g, const char *key, double otherwise) {
    const cJSON *value = gguf_key(g, key);
    return cJSON_IsNumber(value) ? value->valuedouble : otherwise;
}

double gguf_layer_setting(const Gguf *g, const char *key, int layer, double otherwise) {
    const cJSON *value = gguf_key(g, key);
    if (cJSON_IsArray(value)) value = cJSON_GetArrayItem(value, layer);
    if (cJSON_IsBool(value)) return cJSON_IsTrue(value);
    return cJSON_IsNumber(value) ? value->valuedouble : otherwise;
}

void gguf_copy_settings(cJSON *to, const Gguf *g, const Renaming *table) {
    for (const Renaming *r = table; r->key; r++) {
        const cJSON *value = gguf_key(g, r->key);
        if (value) json_set(to, r->name, cJSON_Duplicate(value, true));
    }
}

// ---- 3. Layers --------------------------------------------------------------

int gguf_layers(const Gguf *g) {
    double layers = gguf_setting(g, "block_count", 0) - gguf_setting(g, "nextn_predict_layers", 0);
    return (int)fmax(0, fmin(layers, MAX_LAYERS + 1));  // config.c refuses too many
}

bool gguf_is_recurrent(const Gguf *g, int layer) { return gguf_tensor(g, "blk.%d.ssm_a", layer) != NULL; }

// The pattern is a truth for each layer, or a period. With a period of 0, no layer is ever the last of one.
bool gguf_is_sliding(const Gguf *g, const Architecture *a, int layer) {
    static const char pattern[] = "attention.sliding_window_pattern";
    if (!a->window_period || gguf_setting(g, "attention.sliding_window", 0) == 0) return false;
    if (cJSON_IsArray(gguf_key(g, pattern))) return gguf_layer_setting(g, pattern, layer, 0) != 0;

    double period = gguf_setting(g, pattern, a->window_period);
    return period == 0 || fmod(layer + 1, period) != 0;
}

double gguf_head_size(const Gguf *g, bool sliding) {
    double heads = fmax(gguf_setting(g, "attention.head_count", 1), 1);
    double size =
        gguf_setting(g, "attention.key_length", floor(gguf_setting(g, "embedding_length", 0) / heads));
    return sliding ? gguf_setting(g, "attention.key_length_swa", size) : size;
}

double gguf_kv_heads(const Gguf *g, int layer) {
    return gguf_layer_setting(g, "attention.head_count_kv", layer,
                              gguf_setting(g, "attention.head_count", 1));
}
