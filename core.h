/* core.h: the map. The types and calls that pass between the files, in reading order.
 *
 *   client -> server.c -> api/ -> chat template -> tokenizer.c -> engine.c -> run.c -> cpu.c | cuda.cu
 *   client <- server.c <- api/ <-             stream.c    <-     sample.c  <-  logits
 *
 *   1. The model's layers   what a model is made of. load/ fills them in, from a row of load/families.c
 *   2. A step               the tokens that go through the model together
 *   3. Backends             the operations of the forward pass
 *   4. The model            run.c         a step -> logits
 *   5. The tokenizer        tokenizer.c   text <-> token ids
 *   6. The sampler          sample.c      logits -> a token
 *   7. The engine           engine.c      requests -> steps
 *   8. The stream           stream.c      tokens -> a reply
 *
 * ponder.h has the types that a program sees too. These few helpers, from lib/, are used everywhere:
 *
 *   Slice, Text            bytes that someone else owns, such as between(start, end); bytes that grow
 *   ARRAY(T), PUSH(&a, x)  an array that grows, with `items` and `count`. It starts as {0}
 *   allocate(n, size)      zeros, and never NULL
 *   fail(error, ...)       writes a message as printf would, and is false
 *   scramble(x)            a 64-bit hash
 *   Type                   a number format: F32, F16, BF16, FP8, INT8, or PACKED for 4 to 8 bits */
#ifndef PONDER_CORE_H
#define PONDER_CORE_H

#include "lib/base.h"
#include "lib/calls.h"
#include "lib/floats.h"
#include "lib/packed.h"
#include "ponder.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- 1. The model's layers -------------------------------------------------
// Each layer carries its own shape beside its weights. Loading fills both in, and nothing after that knows
// which family of models it runs. Every pointer to numbers is in the memory of the backend that computes,
// which may be a GPU's, and not in that of the host, the CPU. Shapes use letters:
//
//   T  tokens in a step    H  query heads        I  intermediate size    Hk, Hv  DeltaNet's key and value
//   C  hidden size         G  key-value heads    E  experts                      heads, of size Dk and Dv
//   V  vocabulary size     D  head size          K  experts per token    M       its q, k and v together
//
// A field that is zero does nothing. Those under "Other families" are all zero in Llama, and a first reading
// can skip them, the structs between Mlp and Layer, and the widths after Layer.

// y = W x + bias, where W[r][c] = data[r][c] * scales[r / block_rows][c / block_cols]. One scale per row, or
// one in all, is the same thing with larger blocks. The last block of a row or column may be short.
typedef struct {
    Type type;
    int rows, cols, block_rows, block_cols;
    const void *data;        // (rows, cols), as in the checkpoint until Backend.load has it
    const float *scales;     // or NULL
    const float *bias;       // (rows), or NULL
    const Packing *packing;  // in host memory. A PACKED matrix has this in place of data, scales and blocks
} Matrix;

typedef struct {  // matrices that read the same input, run as one. Their outputs lie side by side
    int n_parts;
    Matrix part[4];
} Linear;

typedef struct {  // RMSNorm: weight * x / sqrt(mean(x^2) + epsilon)
    const float *weight;
    float epsilon;
} Norm;

typedef struct {  // grouped-query attention: H / G query heads share each head of keys and values
    int heads, kv_heads, head_size;  // H, G, D
    int rotated;                     // the channels of a head that RoPE turns; 0 in a layer without RoPE
    int rope_offset;                 // which table of angles it uses: see Batch.rotations
    int window;                      // the positions that a query sees, its own among them; 0 for all
    float scale;                     // multiplies q.k, usually by 1 / sqrt(D)

    Linear qkv;               // (H D, C); (G D, C); (G D, C)
    Linear out;               // (C, H D)
    uint16_t *keys, *values;  // the KV cache: (pages, G, PAGE_TOKENS * D) f16, in the backend's own order
    bool fp8_cache;           // on a GPU only: each D values of the cache are FP8, with an f32 scale

    // Other families.
    Norm q_norm, k_norm, v_norm;  // (D), for each head
    Norm out_norm;                // (C), for the branch's result
    const float *sinks;           // (H): one more score in each softmax, which has no value
    bool gated;                   // each query head is followed by D values that gate its output...
    bool gates_last;              // ...or else all those follow v, from a fourth matrix (H D, C)
    int borrows;                  // it makes no k and v, and reads the cache of the layer so many before
    float growth;                 // q is multiplied by 1 + growth * log(1 + position / growth_period),
    int growth_period;            // where the division rounds down
} Attention;

// GELU is the form with tanh. CLAMPED is a SiLU with limits, and only experts have it.
typedef enum { SILU, GELU, CLAMPED } Activation;

typedef struct {     // down(activation(gate x) * up x). With SiLU this is called SwiGLU
    Linear gate_up;  // (I, C), (I, C)
    Linear down;     // (C, I)
    Activation activation;
    int intermediate_size;  // I

    // Other families.
    Norm out_norm;           // (C), for the branch's result
    float limit, sharpness;  // of CLAMPED
} Mlp;

enum { MAX_EXPERTS = 1024 };

typedef struct {  // chooses experts for each token
    int n_experts, top_k;
    bool normalize;   // the weights of the top k are made to sum to 1
    bool has_shared;  // expert number E is always selected, last
    Linear scores;    // (E, C); then (1, C) for the shared expert's gate

    bool by_sigmoid;           // each score stands alone, with no softmax. Then the shared expert has no gate
    int n_groups, top_groups;  // by_sigmoid: the top k come from the best few of so many equal groups
    const float *choice_bias;  // by_sigmoid: (E), which counts in the choice and not in the weights
    const float *gains;        // (E), which multiply the weights at the end; or NULL
} Router;

typedef struct {  // a mixture of experts
    Router router;
    int intermediate_size, shared_size;  // I of each routed expert, and of the shared one or 0
    const Mlp *mlps;                     // (E); then the shared one. The table is in the backend's memory too
} Experts;

typedef struct {  // gated DeltaNet: linear attention, with a state of fixed size in place of a KV cache
    int key_heads, value_heads, key_size, value_size;  // Hk, Hv, Dk, Dv
    int conv_taps;

    Linear in;                     // q, k and v (M, C); z (Hv Dv, C); a (Hv, C); b (Hv, C)
    Linear out;                    // (C, Hv Dv)
    const float *conv;             // (taps, M): the last tap meets the current token
    const float *a_log, *dt_bias;  // (Hv)
    Norm norm;                     // (Dv)
    float *conv_history;           // (slots, taps - 1, M): the inputs that the convolution still needs
    float *states;                 // (slots, Hv, Dk * Dv), in the backend's own order
} DeltaNet;

typedef struct {  // chooses the positions that latent attention reads, by a small attention of its own
    int heads, head_size;  // Hi, Di
    int top_k;             // how many positions. 0: there is no indexer, and all are read
    bool reuses;           // the choice is that of the layer before, and this one has no weights or keys
    bool neighbours;       // as in Latent. It turns the first r channels of a head

    Linear q;                        // (Hi Di, Q), from the normed low-rank query
    Linear key_and_weights;          // (Di, C); (Hi, C)
    const float *k_weight, *k_bias;  // (Di), of the key's LayerNorm, whose epsilon is 1e-6
    uint16_t *keys;                  // its cache: (pages, PAGE_TOKENS, Di) f16
} Indexer;

typedef struct {  // multi-head latent attention (MLA): all heads' keys and values come from one short vector
    int heads;    // H
    int q_rank, rank;         // Q, the low-rank query's size, or 0 for none; and R, the latent's
    int plain_size, rotated;  // n and r: a query or a key has n channels without RoPE, and then r with it
    int value_size;           // Dv
    int rope_offset;
    bool neighbours;  // RoPE pairs channels 2 i and 2 i + 1, not i and i + r / 2
    float scale;

    Linear q_down, q_up;      // (Q, C) and (H (n + r), Q). Without a low rank, only q_up: (H (n + r), C)
    Linear kv_down;           // (R + r, C)
    Norm q_norm, kv_norm;     // (Q) and (R)
    Matrix key_up, value_up;  // for each head, K' and V: (H R, n) and (H Dv, R). Floats, with no scales
    Linear out;               // (C, H Dv)
    uint16_t *cache;          // (pages, PAGE_TOKENS, R + r) f16
    Indexer indexer;
} Latent;

typedef struct {  // the norms, each (C), of a layer that has both an MLP and experts
    Norm router, experts_in, experts_out, mlp_out;
} BesideNorms;

typedef struct {       // a third branch, which brings in a layer's own embedding of the token
    int size, column;  // P, and where this layer's P begin among those of all layers
    Activation activation;
    Linear gate, out;  // (P, C) and (C, P)
    Norm out_norm;     // (C)
} LayerInput;

typedef struct {                         // the parts that a layer does not use are all zero
    Norm mixer_norm, feed_forward_norm;  // (C)
    Attention attention;
    Mlp mlp;

    // Other families.
    bool recurrent, compressed;  // it mixes tokens by DeltaNet, or by latent attention
    bool sparse;           // its feed-forward is a mixture of experts; beside the MLP, if that has a size
    float residual_scale;  // multiplies x at the layer's end
    DeltaNet delta_net;
    Latent latent;
    Experts experts;
    BesideNorms beside;
    LayerInput input;
} Layer;

// The widths that follow from those shapes.
static inline int query_stride(const Attention *w) {
    return (w->gated && !w->gates_last ? 2 : 1) * w->head_size;
}
static inline int kv_width(const Attention *w) { return w->borrows ? 0 : 2 * w->kv_heads * w->head_size; }
static inline int qkv_width(const Attention *w) {
    return (w->gated ? 2 : 1) * w->heads * w->head_size + kv_width(w);
}
static inline int gate_offset(const Attention *w) {  // from a query head to its gate
    return w->gates_last ? w->heads * w->head_size + kv_width(w) : w->head_size;
}
static inline int cached_head_bytes(const Attention *w) {  // one position's key, or its value, in one head
    return w->fp8_cache ? w->head_size + 4 : 2 * w->head_size;
}
static inline int n_selected(const Router *w) { return w->top_k + (w->has_shared ? 1 : 0); }  // K
static inline int n_mlps(const Router *w) { return w->n_experts + (w->has_shared ? 1 : 0); }
static inline int n_scores(const Router *w) { return w->by_sigmoid ? w->n_experts : n_mlps(w); }
static inline int latent_width(const Latent *w) { return w->rank + w->rotated; }  // R + r
static inline int mixed_width(const DeltaNet *w) {                                // M
    return 2 * w->key_heads * w->key_size + w->value_heads * w->value_size;
}
static inline int projected_width(const DeltaNet *w) {
    return mixed_width(w) + w->value_heads * (w->value_size + 2);
}

// ---- 2. A step -------------------------------------------------------------
// The model runs in steps, and a step is a flat list of T tokens from any number of sequences. They are of
// three kinds, which the model treats alike: a prompt's tokens (prefill), the token just drawn for a reply
// (decode), and guesses at the tokens after that (drafts). A sequence's keys and values live in pages, of
// PAGE_TOKENS positions each, and its DeltaNet state in a slot. The engine hands out both, by number.
// All that is described here is in host memory.

enum { PAGE_TOKENS = 32, N_BEST = 64, NO_SLOT = -1 };

typedef struct {
    int id, position;
    int span;  // the span that it belongs to
    int save;  // the slot that receives the recurrent state after this token, or NO_SLOT
} Token;

typedef struct {       // consecutive tokens of one sequence
    int first, count;  // in the list of tokens
    const int *pages;  // position p lives in page pages[p / PAGE_TOKENS]
    int state;         // the slot with the recurrent state before them, or NO_SLOT for zeros. The span's
} Span;                // last token may save into this same slot; no other span writes to it

typedef struct {  // the reply that a span belongs to, for its request's hooks
    const Hooks *hooks;
    int choice;
} Owner;

typedef struct {
    int n_tokens, n_spans, n_outputs;
    const Token *tokens;        // (T)
    const Span *spans;          // (n_spans)
    const int *outputs;         // (n_outputs) the tokens whose logits are wanted
    const int *sources;         // (T) only for model_draft; else NULL
    const float *temperatures;  // (n_outputs) for each Summary's total_weight, above 0. NULL for all 1
    // RoPE's tables, one after another, which model_step fills in. A layer's table begins at T * rope_offset.
    // It is (T, rotated): for each token the cosines, then the sines.
    const float *rotations;
    const Owner *owners;  // (n_spans), or NULL
} Batch;

typedef struct {             // what most sampling needs of a row of logits
    float log_sum;           // log sum exp(logits); not finite if the row holds NaN
    float total_weight;      // sum exp((logits - the largest) / temperature)
    Candidate best[N_BEST];  // largest first, and the lower id first among equals. Past V: {-1, -infinity}
} Summary;

typedef struct {
    int max_tokens, max_spans, max_outputs;  // in one step
    int max_context;                         // positions in one sequence
} Limits;

// ---- 3. Backends: run.c, cpu.c, cuda.cu ------------------------------------
// A backend is a few operations, coarse enough for a GPU to fuse. run.c defines each one in plain loops.

typedef struct {  // activations, (count, width)
    void *data;
    Type type;  // F32; or, where a matmul is the only reader, perhaps the backend's input_type
    int count, width;
} Rows;

typedef enum { SAME_ROWS, OUTPUT_ROWS, SOURCE_ROWS } Pick;  // row i reads i, outputs[i] or sources[i]

// Outputs come first. Unless said otherwise, each operation runs on all the rows of its output.
typedef struct Backend Backend;
struct Backend {
    char name[128];
    Type input_type;
    bool is_gpu;
    bool fp8_prompts;           // Workload.fp8_prompts was asked for, and this card and this build can do it
    void (*close)(Backend *b);  // frees all that it allocated

    // Memory. `allocate` gives zeros, aligned to 64, or NULL; on a CPU they cost nothing until touched.
    void (*memory)(Backend *b, size_t *available, size_t *total);
    void *(*allocate)(Backend *b, size_t bytes);
    void (*write)(Backend *b, void *to, const void *host, size_t bytes);
    bool (*read)(Backend *b, void *host, const void *from, size_t bytes);
    // Points w->data and w->scales at a form that the kernels can read: where they are if that serves (both
    // outlive the backend), else a copy. With int8 it quantizes, and may change the type and the blocks.
    bool (*load)(Backend *b, Matrix *w, bool int8, Error *error);

    // Runs pass(context), which calls the operations below, and leaves the batch's summaries on the host.
    // A pass makes the same calls whenever n_tokens, n_spans and n_outputs are the same: a GPU may replay it.
    bool (*run)(Backend *b, Summary *out, const Batch *batch, void (*pass)(void *), void *context,
                Error *error);

    void (*embed)(Backend *b, Rows x, const Matrix *table);                // x = table[token]
    void (*norm)(Backend *b, Rows out, Rows x, const Norm *w, Pick pick);  // out = RMSNorm(x)
    void (*matmul)(Backend *b, Rows out, Rows in, const Linear *w);        // out = W in
    void (*matmul_add)(Backend *b, Rows x, Rows in, const Linear *w);      // x += W in
    // Norms and rotates each head of q (in place) and of k, and appends k and the normed v to the cache.
    void (*rotate_and_store)(Backend *b, Rows qkv, const Attention *w);
    // out = softmax(scale q k') v over each token's window; times sigmoid(gate) if gated.
    void (*attend)(Backend *b, Rows out, Rows qkv, const Attention *w);
    // out = activation(gate in) * (up in)
    void (*matmul_gated)(Backend *b, Rows out, Rows in, const Mlp *w);
    void (*summarize)(Backend *b, Rows logits);  // one Summary for each row, for `run` to return

    // The rest are for other families.
    void (*add_norm)(Backend *b, Rows x, Rows in, const Norm *w);  // x += RMSNorm(in)
    void (*scale)(Backend *b, Rows x, float factor, float cap);    // x *= factor; then any cap tanh(x / cap)
    void (*clear)(Backend *b, Rows x);                             // x = 0
    // x = activation(x) * those columns of `factors` that begin at `column`
    void (*gate)(Backend *b, Rows x, Rows factors, int column, Activation activation);

    // selected (T, K) = the top experts with their weights; then the shared one.
    void (*route)(Backend *b, Candidate *selected, Rows scores, const Router *w);
    // x += the chosen experts' weighted outputs. One call follows each `route`, which may prepare for it.
    void (*experts)(Backend *b, Rows x, Rows in, const Candidate *selected, const Experts *w);

    // mixed (T, M) = silu(the causal convolution of the first M columns of `projected`)
    void (*convolve)(Backend *b, Rows mixed, Rows projected, const DeltaNet *w);
    // The gated delta rule on the q, k and v in `mixed`, then out = norm(o) * silu(z), head by head.
    // It may overwrite `mixed`.
    void (*delta_rule)(Backend *b, Rows out, Rows mixed, Rows projected, const DeltaNet *w);

    // Each head has its own rows of w. They read the start of its part of `in`, and fill the start of its
    // part of `out`.
    void (*matmul_heads)(Backend *b, Rows out, Rows in, const Matrix *w, int heads);
    // Rotates the end of each head of q into the end of that of `absorbed`. Norms the start of kv, rotates
    // its end, and appends it to the cache. It may overwrite q and kv.
    void (*store_latent)(Backend *b, Rows absorbed, Rows q, Rows kv, const Latent *w);
    // Appends the indexer's key to its cache. Then the token at position p gets its best p + 1 or top_k
    // positions, whichever is fewer, in any order. `positions` is (T, top_k). It may overwrite q and k.
    void (*choose_positions)(Backend *b, int *positions, Rows q, Rows k, const Latent *w);
    // out (T, H R) = softmax(scale absorbed cache') times the cache's first R columns. With an indexer, over
    // the chosen positions.
    void (*attend_latent)(Backend *b, Rows out, Rows absorbed, const int *positions, const Latent *w);
};

typedef struct {  // what a GPU must check, and reserve room for, when it is opened
    Limits limits;
    int hidden_size, vocab_size;
    int n_layers;
    const Layer *layers;  // only their shapes are read
    int card;             // which of the machine's GPUs, from 0
    bool fp8_prompts;     // long steps may round their activations to FP8, where the card gains by it
    bool no_graphs;       // launch each kernel on its own
} Workload;

typedef struct {  // cpu.c, as compiled for one instruction set
    const char *name;
    bool rounds_inputs;                // to BF16, where the weights are BF16 or FP8
    Backend *(*open)(int threads);     // 0: the cores that it has
    double (*keep_busy)(float *data);  // for `ponder bench`: does arithmetic on 1 kB, and returns how much
} CpuKernels;

const CpuKernels *cpu_choose(Error *error);  // load/simd_sets.c: the best set here, or PONDER_SIMD's
const CpuKernels *cpu_choose_exact(void);    // the best that leaves inputs as they are

Backend *plain_open(void);
Backend *cuda_open(const Workload *workload, Error *error);

// ---- 4. The model: load/model.c opens it, and run.c runs it ----------------

typedef struct Archive Archive;  // cached prefixes on disk: see load/archive.h

typedef struct {
    int vocab_size;
    Limits limits;
    int n_pages, n_slots;  // of the cache. A model without DeltaNet has no slots
    const char *device;
    bool is_gpu, has_experts;
    bool has_drafter;  // an MTP head
    double weight_bytes, page_bytes, slot_bytes;
    double active_bytes, active_flops;  // one token's reading, and its arithmetic in the layers' matrices
    int n_layers, hidden_size;
    uint64_t steering_hash;  // of all that --steer adds; 0 if that is nothing
    Archive *archive;        // with --prefix-cache-dir; else NULL
} ModelInfo;

typedef struct Model Model;
typedef struct Checkpoint Checkpoint;  // a model's files, as load/checkpoint.h reads them

// The checkpoint must outlive the model.
Model *model_open(Checkpoint *checkpoint, const Options *options, Error *error);
const ModelInfo *model_info(const Model *m);
Shape model_shape(const Model *m);  // the public part of that
bool model_step(Summary *out, Model *m, const Batch *batch, Error *error);
// The same through the multi-token prediction (MTP) head, which guesses the token after next. Here the token
// at position p is the text's token p + 1, and sources[t] is the row of the last pass with p's hidden state.
bool model_draft(Summary *out, Model *m, const Batch *batch, Error *error);
bool model_logits(float *out, Model *m, int output);  // (V): one whole row of the last pass
void model_close(Model *m);

// Runs model_step or model_draft so that a want of memory cuts short only that pass. The keys, values and
// states that it was writing are then worthless, but the model can go on.
typedef bool Pass(Summary *out, Model *m, const Batch *batch, Error *error);
typedef enum { PASS_DONE, PASS_FAILED, PASS_CUT_SHORT } PassEnd;
PassEnd model_attempt(Pass *pass, Summary *out, Model *m, const Batch *batch, Error *error);

// ---- 5. The tokenizer: tokenizer.c -----------------------------------------
// Text to ids and back. ponder.h has tokenizer_bytes, and tokenizer_encode, whose work this one does:
bool tokenizer_append(Tokens *out, const Tokenizer *t, Slice text, bool add_special, Error *error);

// load/tokenizer_json.c opens one, and load/vocabulary.c keeps its tables.
Tokenizer *tokenizer_open(const char *folder, Error *error);  // its tokenizer.json; for NULL, plain bytes
void tokenizer_close(Tokenizer *t);

// An added token, such as <think>, is found in a text by its spelling and not by merging.
int tokenizer_size(const Tokenizer *t);                   // the largest id, plus one
int tokenizer_find(const Tokenizer *t, Slice text);       // the added token spelt so, or -1
int tokenizer_byte_token(const Tokenizer *t, char byte);  // the token of this byte alone, or -1
bool tokenizer_is_special(const Tokenizer *t, int id);    // left out of a reply, unless asked for
bool tokenizer_is_control(const Tokenizer *t, int id);    // special, or added and spelt <|...|>

// Users' text stays text. This copies it with a TOKEN_BREAK inside each control token's spelling. No UTF-8
// holds that byte; tokenizer_encode drops it once the added tokens are cut out, and so sees plain text.
#define TOKEN_BREAK '\xff'
void tokenizer_disarm(Text *out, const Tokenizer *t, Slice text);

// Turns tokens' bytes into whole characters. What is invalid becomes U+FFFD, as in a lossy decode of it all.
typedef struct {
    char held[4];  // the start of a character that the next token may finish
    int n_held;
    bool strip_space;  // SentencePiece puts a space before a whole text
} Decoder;

Decoder decoder_start(const Tokenizer *t, bool whole_text);  // false: it continues a prompt
void decoder_push(Text *out, Decoder *d, Slice bytes);
void decoder_flush(Text *out, Decoder *d);

// ---- 6. The sampler: sample.c ----------------------------------------------

// One token's logits. The summary is already on the host; the whole row is fetched only if it is needed.
typedef struct {
    int vocab;  // V
    const Summary *summary;
    bool (*fetch)(float *row, Model *model, int output);  // model_logits, with its two arguments below
    Model *model;
    int output;
    float *row;             // room to work in: (V, rounded up to a multiple of 64)
    float *weights;         // the same: (V)
    int *links;             // the same: (V)
    Candidate *candidates;  // the same: (V)
} Logits;

typedef struct {  // what one reply's sampling remembers from token to token
    const Sampling *settings;
    bool may_raise;  // a bias or a penalty can make a token likelier, and not only less likely
    Tokens seen;     // the ids that the penalties apply to, each once
    bool *is_seen;   // (V), or NULL without penalties
    int *counts;     // (V) how often the reply has used each id
} Sampler;

Sampler sampler_open(const Sampling *settings, int vocab, const Tokens *prompt);
void sampler_count(Sampler *s, int id);  // the reply has gained this token
void sampler_close(Sampler *s);

double sample_chance(uint64_t seed, int choice, int position);  // the random number, from 0 to under 1
float sample_temperature(const Sampling *settings);             // for Batch.temperatures
// Both return the token that `chance` picks, or -1 if none is possible. `mask` is NULL, or has bit id % 64
// of word id / 64 set for each token that is allowed.
int sample(const Sampler *s, const Logits *logits, const uint64_t *mask, double chance);
int sample_plainly(const Sampler *s, const Logits *logits, const uint64_t *mask, double chance);
// What the raw logits say of a token. The score points to `top`, which receives the n_top likeliest.
Score score_token(Candidate *top, int n_top, const Logits *logits, int id);
// api/hooks.c: lets the request's hook change the row, and summarizes it anew.
void logits_hook(Summary *summary, const Logits *logits, const Request *r, int choice, const Tokens *so_far);

// ---- 7. The engine: engine.c -----------------------------------------------
// An Engine (api/library.c) is what any thread may call. Its core (engine.c) belongs to the one thread that
// runs the model. Jobs go in, and events come out, through the mailboxes of api/mailbox.h.

typedef struct {
    int running, waiting;
    double model_seconds, sampling_seconds;  // in steps; from their logits to their events
    double cache_in_use;                     // from 0 to 1
    int64_t prompt_tokens, cached_tokens, generated_tokens, reasoning_tokens;
    int64_t prefilled_tokens;  // those of prompt_tokens that have been through the model so far
    int64_t preemptions;
    int64_t drafted, drafts_accepted;
} Statistics;

typedef struct EngineCore EngineCore;
typedef struct Inbox Inbox;
typedef struct Markers Markers;  // section 8

// The model, the markers and the inbox must outlive the core.
EngineCore *engine_core_open(Model *model, const Options *options, const Markers *markers, Inbox *inbox);
// Takes in new jobs, runs the model once, and reports. If it fails, the device has, and for good.
bool engine_core_step(EngineCore *e, Error *error);
void engine_core_close(EngineCore *e);

const Checkpoint *engine_checkpoint(const Engine *e);
const ModelInfo *engine_model(const Engine *e);
const Markers *engine_markers(const Engine *e);
Statistics engine_statistics(Engine *e);
struct MemoryBudget *engine_budget(Engine *e);  // of its requests' memory: see lib/account.h
// Both before the first request. The syntax outlives the requests; without one, the tokenizer decides.
void engine_use_syntax(Engine *e, const Syntax *syntax);
// Its thread will call this once, if the device fails.
void engine_on_failure(Engine *e, void (*tell)(const Error *cause));

// ---- 8. The stream: stream.c -----------------------------------------------
// Each choice of a request has a Stream. The engine pushes every token into it as soon as that is drawn, and
// the stream adds events to a queue: the text that is now safe to send, then the token, and last the finish.

enum { MAX_EOS_IDS = 16 };

struct Markers {  // the tags that are single tokens, and the EOS ids; -1 where the tokenizer lacks one
    const Tokenizer *tokenizer;
    const Syntax *syntax;  // how the model writes thoughts and calls: see lib/syntax.h
    int think_open, think_close;
    int ids[N_MARKERS];           // those of calls and headers
    int eos[MAX_EOS_IDS], n_eos;  // "end of sequence". The tokenizer's own comes first
};

// api/markers.c finds all but the EOS ids, which the model's configs name.
Markers markers_of(const Syntax *syntax, const Tokenizer *t, int vocab);
Markers markers_find(const Tokenizer *t);  // those of the first syntax whose thoughts it can mark
void markers_add_eos(Markers *m, int id);
bool can_mark_thoughts(const Syntax *syntax, const Tokenizer *t);
Marker marker_of(const Markers *m, int id);  // what it does in a call or a header
bool is_marker(const Markers *m, int id);    // of those, or of a thought

// The queue (api/events.c). It allocates nothing once it has grown. The events' texts and `top` lists lie end
// to end beside them, and events_link fills in the pointers to those when nothing moves any more.
typedef struct {
    ARRAY(Event) list;
    Text text;
    ARRAY(Candidate) top;
} Events;

Event *events_add(Events *events, EventKind kind, int choice, Slice text);  // valid until the next is added
void events_link(Events *events);
void events_clear(Events *events);
void events_free(Events *events);

typedef enum { UNDECIDED, THINKING, ANSWERING } Phase;  // of a reply: before, in or after its thought
typedef struct Stream Stream;

Stream *stream_open(const Markers *markers, const Rules *rules, const Tokens *prompt, int choice);
void stream_close(Stream *s);

typedef struct {  // what came of a token. The two events are the caller's to complete, with times and scores
    bool is_reasoning;
    bool is_header;  // a part of one, or the end of a message that is no thought
    Event *token;
    Event *finish;  // NULL unless it ended the reply
} Pushed;

Pushed stream_push(Events *events, Stream *s, int id);

// What the reply so far means for its next token.
Phase stream_phase(const Stream *s);
const Tokens *stream_enders(const Stream *s);  // the ids that would end the reply
HeldCall stream_held_call(const Stream *s);    // in a thought that is still open
int stream_forced_token(Stream *s);            // the token that must come next, or -1
int stream_fit_token(Stream *s, int drawn);    // `drawn`, or its stand-in if the budget has no room for it

const CallSyntax *stream_call_syntax(const Stream *s);  // the row by which the last call was read

#ifdef __cplusplus
}
#endif
#endif
