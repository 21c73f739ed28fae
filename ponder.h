/* ponder.h: the map. The types and calls that pass between the files, in reading order.
 *
 *   client -> server.c -> api/ -> chat template -> tokenizer.c -> engine.c -> run.c -> cpu.c | cuda.cu
 *   client <- server.c <- api/ <-            stream.c           <-  tokens
 *
 *   1. Tokenizer   tokenizer.c       text <-> ids
 *   2. Weights     run.c             what a model is made of
 *   3. Backend     cpu.c, cuda.cu    the operations of the forward pass
 *   4. Model       run.c             one step: tokens -> logits
 *   5. Stream      stream.c          tokens -> a reply
 *   6. Engine      engine.c          requests -> events
 *
 * PUBLIC marks the calls that a program may rely on in every later release, with the types that they
 * take and return. Those structs may gain fields. All else is the engine's own business. */
#ifndef PONDER_H
#define PONDER_H

#include "lib/base.h"
#include "lib/floats.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PONDER_VERSION "0.1.0"
#define PUBLIC

// ---- 1. Tokenizer -----------------------------------------------------------

typedef struct Tokenizer Tokenizer;  // read-only once open: any thread may use it
typedef ARRAY(int) Tokens;

Tokenizer *tokenizer_open(const char *folder, Error *error);  // reads tokenizer.json
void tokenizer_close(Tokenizer *t);

// Appends the ids of UTF-8 text. With add_special, also those that the file puts around a text (a BOS).
PUBLIC bool tokenizer_encode(Tokens *out, const Tokenizer *t, Slice text, bool add_special, Error *error);
// The bytes that an id stands for: perhaps part of a character, and none for an id past the vocabulary.
PUBLIC Slice tokenizer_bytes(const Tokenizer *t, int id);
int tokenizer_size(const Tokenizer *t);                 // the largest id, plus one
int tokenizer_find(const Tokenizer *t, Slice text);     // the added token spelt so, or -1
bool tokenizer_is_special(const Tokenizer *t, int id);  // left out of a reply, unless asked for
bool tokenizer_is_control(const Tokenizer *t, int id);  // special, or added and spelt <|...|>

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

// ---- 2. Weights -------------------------------------------------------------
// C channels, H query heads, G key-value heads, D channels per head, I hidden width, V vocabulary, E experts.
// In a DeltaNet: Hk key heads of Dk channels, Hv value heads of Dv, and M = 2 Hk Dk + Hv Dv mixed channels.
// Every pointer to numbers is in the backend's memory.

typedef struct {
    int n_layers, channels, hidden, vocab, context;               // -, C, I, V, the most positions
    int heads, kv_heads, head_size, rotated;                      // H, G, D; RoPE turns `rotated` of D
    int n_experts, top_experts, expert_hidden, shared_hidden;     // all 0 in a dense model
    int key_heads, value_heads, key_size, value_size, conv_taps;  // Hk, Hv, Dk, Dv; all 0 without DeltaNet
    float norm_epsilon;
    bool gated_attention;  // each query head is followed by D gate values
    bool normalize_top;    // the chosen experts' weights are made to sum to 1
} Config;

// y = W x + bias, where W[r][c] = data[r][c] * scales[r / block_rows][c / block_cols]. One scale per row, or
// one in all, is the same thing with larger blocks. The last block of a row or column may be short.
typedef struct {
    Type type;
    int rows, cols, block_rows, block_cols;
    const void *data;     // (rows, cols), as in the checkpoint until Backend.load has it
    const float *scales;  // or NULL
    const float *bias;    // (rows), or NULL
} Matrix;

typedef struct {  // matrices that read the same input, run as one. Their outputs lie side by side
    int n_parts;
    Matrix part[4];
} Linear;

typedef struct {
    Linear gate_up;  // (I, C), (I, C)
    Linear down;     // (C, I)
} Mlp;

typedef struct {
    Linear qkv;                    // (H D, C), or (H 2 D, C) if gated; (G D, C); (G D, C)
    Linear out;                    // (C, H D)
    const float *q_norm, *k_norm;  // (D), or NULL
    uint16_t *keys, *values;       // (pages, G, PAGE_TOKENS * D) f16. The backend chooses the order within
} Attention;

typedef struct {
    Linear in;                     // q, k and v (M, C); z (Hv Dv, C); a (Hv, C); b (Hv, C)
    Linear out;                    // (C, Hv Dv)
    const float *conv;             // (taps, M): the last tap meets the current token
    const float *a_log, *dt_bias;  // (Hv)
    const float *norm;             // (Dv)
    float *windows;                // (slots, taps - 1, M): the inputs that the convolution still needs
    float *states;                 // (slots, Hv, Dk * Dv). The backend chooses the order within
} DeltaNet;

typedef struct {
    Linear router;    // (E, C); then (1, C), the gate of the shared expert, if there is one
    const Mlp *mlps;  // (E); then the shared expert. This table is in the backend's memory too
    Type type;        // of the routed experts' matrices
} Experts;

// ---- 3. Backend -------------------------------------------------------------

enum { PAGE_TOKENS = 32, N_BEST = 64, NO_SLOT = -1 };

// A step is a flat list of T tokens: prefill chunks, decodes and drafts alike. All of it is host memory.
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

typedef struct {
    int n_tokens, n_spans, n_outputs;
    const Token *tokens;  // (T)
    const Span *spans;    // (n_spans)
    const int *outputs;   // (n_outputs) the tokens whose logits are wanted
    const int *sources;  // (T) in a draft pass, the row of the pass before that each token follows; else NULL
    const float *rotations;  // (T, rotated): the cosines, then the sines. model_step fills this in
} Batch;

typedef struct {  // activations, (count, width)
    void *data;
    Type type;  // F32; or, where a matmul is the only reader, the backend's input_type
    int count, width;
} Rows;

typedef struct {
    int id;
    float value;
} Candidate;

typedef struct {             // what most sampling needs of a row of logits
    float log_sum;           // log sum exp(logits); not finite if the row holds NaN
    Candidate best[N_BEST];  // largest first, and the lower id first among equals. Past V: {-1, -infinity}
} Summary;

typedef enum { SAME_ROWS, OUTPUT_ROWS, SOURCE_ROWS } Pick;  // row i reads i, outputs[i] or sources[i]

typedef struct {
    int max_tokens, max_spans, max_outputs;  // in one step
    int max_context;                         // positions in one sequence
} Limits;

// Outputs come first. Unless said otherwise, each operation runs on all the rows of its output.
typedef struct Backend Backend;
struct Backend {
    char name[128];
    Config config;
    Type input_type;
    bool is_gpu;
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

    void (*embed)(Backend *b, Rows x, const Matrix *table);                      // x = table[token]
    void (*norm)(Backend *b, Rows out, Rows x, const float *weight, Pick pick);  // weight x / rms(x)
    void (*matmul)(Backend *b, Rows out, Rows in, const Linear *w);              // out = W in
    void (*matmul_add)(Backend *b, Rows x, Rows in, const Linear *w);            // x += W in
    void (*matmul_gated)(Backend *b, Rows out, Rows in, const Linear *gate_up);  // silu(gate in) * (up in)
    // Norms and rotates each head of q (in place) and of k, and appends k and v to the cache.
    void (*rotate_and_store)(Backend *b, Rows qkv, const Attention *w);
    // out = softmax(q k' / sqrt(D)) v over each token's own past and itself; times sigmoid(gate) if gated.
    void (*attend)(Backend *b, Rows out, Rows qkv, const Attention *w);
    // mixed (T, M) = silu(the causal convolution of the first M columns of `projected`)
    void (*convolve)(Backend *b, Rows mixed, Rows projected, const DeltaNet *w);
    // The gated delta rule on the q, k and v in `mixed`, then out = norm(o) * silu(z), head by head.
    void (*delta_rule)(Backend *b, Rows out, Rows mixed, Rows projected, const DeltaNet *w);
    // x += the weighted sum of the top experts by softmax(scores), and of the shared one by sigmoid(its
    // score).
    void (*experts)(Backend *b, Rows x, Rows in, Rows scores, const Experts *w);
    void (*summarize)(Backend *b, Rows logits);  // one Summary for each row, for `run` to return
};

Backend *cpu_open(const Config *config, const Limits *limits, int threads);  // 0: the cores that it has
Backend *cuda_open(const Config *config, const Limits *limits, Error *error);
// The machine's limits, for benchmarks: bytes read from memory, and float32 operations, in a second.
void cpu_measure(int threads, double *bytes_per_second, double *flops);

#ifdef __cplusplus
}
#endif
#endif
