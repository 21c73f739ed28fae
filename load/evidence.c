/* evidence.c: corrects a config by what the tensors show.
 *
 * A script that merges an adapter, resizes a vocabulary or undoes quantization changes the tensors, and often
 * saves the old config.json beside them. The tensors are what was trained, so where the two disagree ponder
 * believes the tensors, and says so.
 *
 *   1. The two ends   the embedding table and the output matrix
 *   2. The layers     adapters, quantization, norms, and their number */
#include <stdio.h>

#include "load/config.h"

#define HEAD "lm_head.weight"

// ---- 1. The two ends --------------------------------------------------------

// A module's matrix, or the codes of one that is packed; or NULL.
static const Tensor *find_matrix(const Tensors *tensors, const char *module) {
    char name[64];
    snprintf(name, sizeof name, "%s.weight", module);
    const Tensor *t = tensors_find(tensors, name);
    return t ? t : quantized_codes(tensors, module);
}

// Many tied checkpoints store a copy as the head. It is compared a stretch at a time and let go again, since
// it will not be read after this.
static bool is_copy(const Tensor *head, const Tensor *table) {
    enum { STRETCH = 8 << 20 };
    if (strcmp(head->dtype, table->dtype) || head->bytes != table->bytes) return false;

    for (size_t done = 0; done < head->bytes; done += STRETCH) {
        size_t bytes = MIN(STRETCH, head->bytes - done);
        if (memcmp(head->data + done, table->data + done, bytes)) return false;
        release_pages(head->data + done, bytes);
    }
    return true;
}

// The class that saved the model, if it is one that has no output matrix to save. Otherwise NULL.
static const char *headless_class(const cJSON *config) {
    const char *class = cJSON_GetStringValue(cJSON_GetArrayItem(json_get(config, "architectures"), 0));
    if (!class || strstr(class, "ForCausalLM") || strstr(class, "ForConditionalGeneration")) return NULL;
    return class;
}

static bool believe_tying(Config *c, const Checkpoint *checkpoint, Error *error) {
    const Tensor *table = find_matrix(checkpoint->tensors, "model.embed_tokens");
    const Tensor *head = find_matrix(checkpoint->tensors, "lm_head");

    // Tied tensors are saved once, and some tools keep the head's name.
    c->table_is_head = c->tied && head && !table;
    if (!table) return true;

    if (c->tied && head && !is_copy(head, table)) {
        load_warning("tie_word_embeddings is true, but " HEAD " differs from the embeddings. Using " HEAD);
        c->tied = false;
    } else if (!c->tied && !head) {
        const char *class = headless_class(checkpoint->config);
        if (class)
            return fail(error, "it was saved as a %s, without " HEAD ", and so cannot write text", class);
        load_warning("tie_word_embeddings is false, but there is no " HEAD
                     ". Using the embeddings in its place");
        c->tied = true;
    }
    return true;
}

static void believe_vocab_size(Config *c, const Tensors *tensors) {
    const Tensor *table = find_matrix(tensors, c->table_is_head ? "lm_head" : "model.embed_tokens");
    if (!table || table->n_dimensions != 2) return;

    // MLX's words of codes are fewer than the columns.
    if (table->shape[1] != c->hidden_size && strcmp(table->dtype, "U32")) return;

    int64_t rows = table->shape[0];
    if (rows == c->vocab_size || rows < 1 || rows > MAX_VOCAB) return;
    load_warning("vocab_size is %d, but the embeddings have %d rows. Using all %d", c->vocab_size, (int)rows,
                 (int)rows);
    c->vocab_size = (int)rows;
}

// ---- 2. The layers ----------------------------------------------------------

LayerWeights evidence_of_layers(const Tensors *tensors) {
    LayerWeights found = WIDE_FLOATS;
    for (int i = 0; i < tensors_count(tensors); i++) {
        const Tensor *t = tensors_at(tensors, i);
        if (!starts_with(t->name, "model.layers.")) continue;
        if (!t->is_float) return OTHER_TYPES;
        if (t->type == FP8) found = SOME_FP8;
    }
    return found;
}

// To run the model without these would be to run the one from before the training.
static bool check_no_adapter(const Tensors *tensors, Error *error) {
    for (int i = 0; i < tensors_count(tensors); i++) {
        const char *name = tensors_at(tensors, i)->name;
        if (strstr(name, ".lora_"))
            return fail(error, "its weights hold an adapter that was not merged, such as %s. " MERGE_ADVICE,
                        name);
    }
    return true;
}

// When mlx-lm saves a hybrid, it adds the 1 to its norms, and turns each convolution from (M, 1, taps) to
// (M, taps, 1). It tells such a file by that shape itself.
static void believe_norms(Config *c, const Tensors *tensors) {
    for (int i = 0; i < tensors_count(tensors); i++) {
        const Tensor *t = tensors_at(tensors, i);
        if (!strstr(t->name, "linear_attn.conv1d.weight") || t->n_dimensions != 3) continue;
        if (t->shape[1] > 1 && t->shape[2] == 1) c->norm_adds_one = false;
    }
}

// People lower num_hidden_layers on purpose, to try a part of a model. So this alone is left as it is.
static void note_spare_layers(const Config *c, const Tensors *tensors) {
    char name[64];
    snprintf(name, sizeof name, "model.layers.%d.input_layernorm.weight", c->n_layers + c->n_spare_layers);
    if (tensors_find(tensors, name))
        load_warning("num_hidden_layers is %d, and the layers that are stored after those are not used",
                     c->n_layers);
}

bool evidence_correct(Config *c, const Checkpoint *checkpoint, Error *error) {
    if (!check_no_adapter(checkpoint->tensors, error)) return false;
    if (!believe_tying(c, checkpoint, error)) return false;
    believe_vocab_size(c, checkpoint->tensors);
    believe_norms(c, checkpoint->tensors);
    note_spare_layers(c, checkpoint->tensors);
    return true;
}
