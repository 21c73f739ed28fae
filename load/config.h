/* config.h: what a model is to be, before any weight is read: its family's row and config.json, as shapes. */
#ifndef PONDER_CONFIG_H
#define PONDER_CONFIG_H

#include "load/checkpoint.h"
#include "load/model.h"
#include "load/quantized.h"

// ---- families.c ----

typedef enum {  // which layers have a sliding window, where layer_types does not say
    NO_WINDOWS,
    LATER_LAYERS,  // these three only if use_sliding_window is true: those from max_window_layers on,
    NOPE_LAYERS,   // those without RoPE,
    ALL_IF_ASKED,  // or all
    ALL_LAYERS,    // unless sliding_window is null
    BY_PATTERN,    // all but the last of each sliding_window_pattern
    FROM_THE_END,  // all but the last and every fourth before it. Those without RoPE are counted so too
} Windows;

typedef enum {
    NO_EXPERTS,
    BY_SOFTMAX,  // Qwen's
    BY_SIGMOID,  // DeepSeek's: in groups, with a bias for the choice and a shared expert that has no gate
    BESIDE_MLP,  // Gemma's, if enable_moe_block is true
    CLAMPED_EXPERTS,  // gpt-oss's: with biases and limits, and with gate and up stored in alternate rows
} ExpertKind;

typedef enum { AS_IT_IS, TIMES_ROOT, TO_UNIT } Embedding;  // times sqrt(C); or RMSNorm with no weights

typedef struct {  // how a family differs from Llama
    const char *model_type;
    const char *wraps;     // it only holds a text_config, whose model_type this is if it names none
    const char *defaults;  // JSON: what transformers assumes where config.json is silent
    const char *only;      // JSON: keys that change the maths, each with the values that are implemented

    // Norms, and the two ends.
    bool norm_adds_one;     // a norm multiplies by 1 + w...
    bool final_norm_plain;  // ...but not the last one
    bool branch_norms;      // each branch's result is normed too
    bool soft_cap;          // final_logit_softcapping and output_multiplier apply
    Embedding embedding;

    // Attention.
    bool qkv_bias;          // q, k and v must have a bias. Any other bias is used if the checkpoint has it
    bool qk_norm;           // each head of q and k is normed before RoPE...
    bool qk_norm_if_asked;  // ...or only if use_qk_norm is true...
    bool qk_to_unit;        // ...or with no weights, and q is then multiplied by qk_scale_factor
    bool gated_attention;   // each query head brings a gate for its output...
    bool gate_matrix;       // ...from a matrix of its own
    bool scalar_scale;      // q.k is divided by the root of query_pre_attn_scalar, not of the head's size
    bool sinks;
    bool two_attentions;  // Gemma 4: see layers.c. Also a norm on v, layer inputs and layer_scalar
    bool latent;          // latent attention...
    bool indexer;         // ...over the positions that an indexer chooses
    Windows windows;

    // Positions.
    bool nope_layers;      // a list may name layers that have no RoPE
    bool partial_rope;     // partial_rotary_factor says how much of each head turns
    bool rope_by_kind;     // sliding and full layers each have their own settings
    bool growing_queries;  // llama_4_scaling_beta applies

    // The other parts.
    ExpertKind experts;
    bool shared_expert;    // one more, which every token uses through a gate
    bool normalize_top_k;  // the chosen experts' weights sum to 1, whatever norm_topk_prob says
    bool delta_net;        // layer_types may list linear_attention
    bool mtp_head;         // a checkpoint may have a multi-token prediction head that ponder can use
} Family;

const Family *family_of(const cJSON *config, Error *error);
// The language model's settings: a copy, with the defaults. Delete it. NULL if one is not implemented.
cJSON *family_settings(const Family *family, const cJSON *config, Error *error);

// ---- config.c ----

enum { MAX_VOCAB = 1 << 21, MAX_LAYERS = 512 };

typedef struct {
    const Family *family;
    int hidden_size, vocab_size;  // C, V
    int context, stated_context;  // the most positions; and as the config gives it, before RoPE is stretched
    float norm_epsilon, branch_epsilon;
    float logit_scale, logit_cap;  // 0 for none
    bool qk_norm;
    float q_factor;      // with qk_to_unit
    bool v_from_k;       // in layers with no window, the keys' matrix makes the values too
    bool norm_adds_one;  // as the family does, unless the 1 is in the stored weights already
    bool tied;           // the output matrix is the embedding table
    bool table_is_head;  // and that is stored under the output matrix's name

    int n_layers;
    Layer *layers;       // their shapes, with no weights yet; then the shape of an MTP head's layer. Free it
    int n_spare_layers;  // that are stored after those, as an MTP head which ponder does not use
    Mlp expert;          // the activation that all experts have
    float expert_gain;   // multiplies the routed experts' weights
    int n_ropes;
    Rope ropes[MAX_ROPES];
    bool has_idle_rope_factor;  // in any layer's RopeSettings

    Scheme scheme;               // of packed weights
    int block_rows, block_cols;  // of FP8 scales
    bool fp8;                    // the config says that the weights are quantized
    Type float_type;             // and what it says of the rest. Only made-up weights follow these two
} Config;

// Where the checkpoint's tensors have been read, it believes them over the config.
bool config_read(Config *c, const Checkpoint *checkpoint, Error *error);

// ---- scheme.c ----

// `json` is the quantization_config. It and `tensors` may be NULL.
bool scheme_read(Config *c, const cJSON *json, const Tensors *tensors, Error *error);

// ---- evidence.c ----

typedef enum { WIDE_FLOATS, SOME_FP8, OTHER_TYPES } LayerWeights;  // the last: some are integers, say

LayerWeights evidence_of_layers(const Tensors *tensors);
bool evidence_correct(Config *c, const Checkpoint *checkpoint, Error *error);

// ---- rope.c ----

typedef struct {  // what a layer needs a table for
    int head_size;
    bool partial;           // as Family.partial_rope
    bool by_kind, sliding;  // as Family.rope_by_kind; and which kind it is
} RopeUse;

typedef struct {
    Rope rope;
    int context;        // it starts as the config's, and grows if the table is stretched for more positions
    float latent_gain;  // what YaRN multiplies the scale of latent attention by
    float growth;       // as in Attention
    int growth_period;
    bool has_idle_factor;  // a factor is given, but no type of scaling
} RopeSettings;

bool rope_read(RopeSettings *out, const cJSON *settings, RopeUse use, Error *error);
double rope_theta(const cJSON *settings);

#endif
