/* gguf_keys.h: what a GGUF's keys say of its model, as llama.cpp understands them. */
#ifndef PONDER_GGUF_KEYS_H
#define PONDER_GGUF_KEYS_H

#include "load/config.h"
#include "load/gguf.h"

typedef struct {             // what llama.cpp does with a family, beyond what the family's own row implies
    const char *name;        // general.architecture, which also begins the model's keys
    const char *model_type;  // in families.c
    int window_period;       // all but the last of so many layers slide, unless a key says otherwise; or 0
    bool pairs_adjacent;     // the converter has reordered the rows of q and k
    bool heads_in_turns;     // and here the DeltaNet's value heads
    bool exact_yarn;         // YaRN's bounds are not rounded, which older files do not say
} Architecture;

const Architecture *gguf_architecture(const Gguf *g, Error *error);
const Family *gguf_family(const Architecture *a);

// Each `key` is what follows the architecture's name.
const cJSON *gguf_key(const Gguf *g, const char *key);  // or NULL
double gguf_setting(const Gguf *g, const char *key, double otherwise);
// The key has one number for all layers, or a list. A truth counts as 1 or 0.
double gguf_layer_setting(const Gguf *g, const char *key, int layer, double otherwise);

int gguf_layers(const Gguf *g);  // not counting an MTP head's
bool gguf_is_recurrent(const Gguf *g, int layer);
bool gguf_is_sliding(const Gguf *g, const Architecture *a, int layer);
double gguf_head_size(const Gguf *g, bool sliding);
double gguf_kv_heads(const Gguf *g, int layer);

typedef struct {
    const char *key, *name;  // in a GGUF, and in transformers. NULL ends a table
} Renaming;

void gguf_copy_settings(cJSON *to, const Gguf *g, const Renaming *table);  // those that the file has

static inline void set_number(cJSON *to, const char *name, double number) {
    json_set(to, name, cJSON_CreateNumber(number));
}

#endif
