/* names.c: the usual name of a tensor, from the one that it was saved under.
 *
 * A tensor is named by its path through the Python objects that held it. So the same tensor has another name
 * in a model that was wrapped for training, or that is one half of a larger one:
 *
 *   model.layers.0.mlp.up_proj.weight                   the usual name, which weights.c asks for
 *   layers.0.mlp.up_proj.weight                         saved from the model without its head
 *   model.language_model.layers.0.mlp.up_proj.weight    the language half of a model that can also see
 *   _orig_mod.model.layers.0.mlp.up_proj.weight         saved from inside torch.compile
 *
 * And families have different names for the same part of a layer. The usual ones are Qwen's. */
#include "load/names.h"

#include <stdlib.h>

// What torch.compile, DDP, FSDP and activation checkpointing put around a module, at any depth.
static const char *const wrappers[] = {"_orig_mod.", "module.", "_fsdp_wrapped_module.",
                                       "_checkpoint_wrapped_module.", NULL};
// What transformers, peft and trl call a model that another one holds.
static const char *const holders[] = {"model.", "language_model.", "base_model.", "pretrained_model.", NULL};

// The parts of a language model: those whose usual names begin with "model.", and the others.
static const char *const trunk[] = {"embed_tokens.",
                                    "layers.",
                                    "norm.",
                                    "embed_tokens_per_layer.",
                                    "per_layer_model_projection.",
                                    "per_layer_projection_norm.",
                                    NULL};
static const char *const heads[] = {"lm_head.", "mtp.", NULL};

static const struct {
    const char *saved, *usual;  // what follows the layer's number
} synonyms[] = {
    {"experts.switch_glu.", "mlp.switch_mlp."},
    {"experts.", "mlp.experts."},
    {"moe.experts.", "mlp.experts."},
    {"router.proj.", "mlp.gate."},
    {"mlp.router.", "mlp.gate."},
    {"mlp.shared_experts.", "mlp.shared_expert."},
    {"self_attn.embed_q.", "self_attn.k_b_proj."},
    {"self_attn.unembed_out.", "self_attn.v_b_proj."},
};

// Takes the name, and gives it or another.
static char *replace_synonym(char *name) {
    static const char layers[] = "model.layers.";
    const char *dot = starts_with(name, layers) ? strchr(name + strlen(layers), '.') : NULL;
    for (size_t i = 0; dot && i < COUNT(synonyms); i++) {
        if (!starts_with(dot + 1, synonyms[i].saved)) continue;
        Text usual = {0};
        text_printf(&usual, "%.*s.%s%s", (int)(dot - name), name, synonyms[i].usual,
                    dot + 1 + strlen(synonyms[i].saved));
        free(name);
        return usual.data;
    }
    return name;
}

// The length of whichever of the steps begins the name, or 0.
static size_t match_step(const char *name, const char *const *steps) {
    for (; *steps; steps++)
        if (starts_with(name, *steps)) return strlen(*steps);
    return 0;
}

char *usual_tensor_name(const char *saved) {
    // Go down the path as far as a part of the model. The name of anything else is left as it is.
    const char *at = saved;
    while (!match_step(at, trunk) && !match_step(at, heads)) {
        size_t step = match_step(at, wrappers) + match_step(at, holders);
        if (!step) return copy_string(saved);
        at += step;
    }

    // Copy the steps from there on, but for the wrappers.
    Text name = {0};
    text_put(&name, match_step(at, trunk) ? "model." : "");
    while (*at) {
        size_t step = strcspn(at, ".");
        if (at[step]) step++;
        if (!match_step(at, wrappers)) text_add(&name, at, step);
        at += step;
    }
    return replace_synonym(name.data);
}
