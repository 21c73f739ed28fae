/* model.h: a loaded model, which load/ fills in and run.c runs. core.h has the letters of the shapes. */
#ifndef PONDER_MODEL_H
#define PONDER_MODEL_H

#include "core.h"

enum { MAX_HEAD_SIZE = 1024, MAX_ROPES = 4 };

typedef struct {  // one way of turning positions into angles. Many layers share it
    int rotated;  // the channels that turn, in pairs
    int offset;   // the sum of `rotated` over the tables before it, as in Attention.rope_offset
    float gain;   // multiplies the sines and cosines; 1 except with YaRN
    float frequencies[MAX_HEAD_SIZE / 2];  // radians a position, for each pair
} Rope;

typedef struct {  // the multi-token prediction (MTP) head. Its layer follows the model's own in Model.layers
    Norm embedding_norm, state_norm, final_norm;  // (C)
    Linear from_embedding, from_state;            // (C, C): the two halves of mtp.fc
} Drafter;

typedef struct {        // what makes each layer's own embedding of a token, for its LayerInput
    int size;           // P, or 0 in a model without
    Matrix table;       // (V, L P), for L layers
    Linear projection;  // (L P, C)
    Norm norm;          // (P)
} LayerEmbedding;

// Room for the activations of the largest step and the widest layer. The layers take turns with it.
typedef struct {
    Rows x, normed;                // (T, C) the residual stream, and its norm
    Rows qkv, heads;               // attention: (T, H D + 2 G D) and (T, H D)
    Rows intermediate;             // an MLP: (T, I)
    Rows chosen, logits;           // (outputs, C) and (outputs, V)
    Rows scores;                   // experts: (T, E)
    Candidate *selected;           //          (T, K)
    Rows projected, mixed, gated;  // DeltaNet: (T, M + Hv Dv + 2 Hv), (T, M) and (T, Hv Dv)
    Rows branch, sum;              // (T, C) a branch's result before its norm; and two such, added
    Rows embedded, reprojected;    // LayerEmbedding: both (T, L P)
    Rows input_gate;               // LayerInput: (T, P)
    Rows low_q, normed_q, q, kv;   // Latent: (T, Q) twice, (T, H (n + r)) and (T, R + r)
    Rows absorbed, gathered;       //         (T, H (R + r)) and (T, H R)
    Rows index_q, index_k;         // Indexer: (T, Hi Di) and (T, Di + Hi)
    int *positions;                //          (T, top_k)
    Rows final;                    // (T, C) the last layer's normed output, kept for the MTP head
    float *rotations;              // on the host: Batch.rotations
    Batch batch;                   // the step that is running
    float *passed;                 // on the host: (T, C) x on its way from the stage before
} RunState;

struct Model {
    Matrix embedding;  // (V, C)
    int n_layers;
    Layer *layers;
    Norm final_norm;  // (C)
    Linear output;    // (V, C)

    int n_ropes;
    Rope ropes[MAX_ROPES];
    bool has_drafter;
    Drafter drafter;

    // What other families do at the two ends. Each does nothing if it is zero.
    Norm embedding_norm;
    float embedding_scale;
    LayerEmbedding layer_embedding;
    float logit_scale, logit_cap;

    // One stage of a pipeline has only some of the layers. The last stage stands for the whole model.
    Model *previous;  // the stage before this one, or NULL
    bool is_last;
    int first_layer;    // the number that layers[0] has in the checkpoint
    double room;        // the bytes that its device has for weights, or once they are loaded, for the cache
    char devices[160];  // in the last stage: the name of them all

    // With --steer: what is added to x before each of this stage's layers, and after the last.
    const float **steering;  // (n_layers + 1) vectors (C), of which any may be NULL; or NULL
    Rows ones;               // (T, C)

    // With --quantization int4: its matrices, which the loader takes in place of the checkpoint's.
    struct Int4 *int4;
    const struct Tensors *stand_ins;

    Backend *backend;
    const CpuKernels *kernels;  // that the backend was opened from, if it is cpu.c's
    RunState state;
    ModelInfo info;
    ARRAY(void *) buffers;  // host memory that the backend may point into
};

#endif
