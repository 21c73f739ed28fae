/* trace_parts.h: the inside of a Trace, and what the files of `ponder trace` share.
 *
 *   trace_record.c     runs a text, and keeps what it sees. It and the next are a part of the library
 *   trace_attention.c  the shares of attention, which no backend keeps
 *   trace_show.c       tokens, layers and predictions, as tables
 *   trace_lens.c       what each layer would predict
 *   trace_file.c       a trace as a safetensors file
 *   trace_compare.c    the first layer at which two traces differ
 *   trace.c            the command */
#ifndef PONDER_TRACE_PARTS_H
#define PONDER_TRACE_PARTS_H

#include "api/session.h"
#include "lib/progress.h"
#include "load/model.h"

// ---- Recording. N is the number of tokens, L that of layers, and core.h has the other letters ----

typedef struct {
    float *input;           // (N, C) the residual stream, as the layer finds it
    float *attention;       // (H, N, N), or NULL
    uint16_t *keys;         // (G, N, D) f16, from which that is worked out; or NULL
    int64_t *experts;       // (N, top_k), or NULL
    float *expert_weights;  // the same
    double seconds;
} LayerTrace;

struct Trace {
    int n_tokens, n_layers;
    int64_t *ids;        // (N)
    LayerTrace *layers;  // (L + 1). The last stands for the final norm and the output matrix
    float *next_logits;  // (V) after the last token

    ARRAY(TraceTensor) tensors;
    ARRAY(void *) memory;  // all that it owns
};

// The logits at every position and the attention maps are most of a whole trace. A brief one has neither.
typedef enum { BRIEF_TRACE, WHOLE_TRACE } TraceExtent;

// trace_record.c. With no `progress`, it is silent.
Trace *trace_record(Session *s, const int *ids, int count, TraceExtent extent, Progress *progress,
                    Error *error);
// The model's last steps, on any rows (count, C) of the residual stream. They leave (count, C) and (count,
// V).
void trace_predict(float *logits, float *normed, const Model *m, float *x, int count);

// trace_attention.c: each fills in the rows of the step that is running, given its backend operation's
// inputs.
void trace_attention(Trace *t, const Model *m, int layer, Rows qkv);
void trace_latent_attention(Trace *t, const Model *m, int layer, Rows absorbed, const int *positions);

// ---- The command ----

// trace_show.c
void trace_show(const Trace *t, const Session *s);
int terminal_columns(void);
// Appends a token so that each of its characters can be seen, and none acts on a terminal. It is cut to
// `most` columns. Returns the columns that it takes.
int spell_token(Text *out, const Tokenizer *tokenizer, int id, int most);
void print_token(const Tokenizer *tokenizer, int id, int columns);  // the same, filled up with spaces

// trace_lens.c
void trace_show_lens(const Trace *t, const Session *s);

// trace_file.c
bool trace_check_output(const char *path, Error *error);  // before the work that it would waste
bool trace_write(const Trace *t, const char *path, Error *error);
Tensors *trace_as_tensors(const Trace *t, Error *error);  // as if it were read back. They point into it
bool trace_read_ids(Tokens *ids, const Tensors *trace, Error *error);
bool holds_integers(const Tensor *t);
double tensor_element(const Tensor *t, size_t i);  // of floats, or of such integers

// trace_compare.c: prints a table. If the traces differ it fails, and the error says where they first do.
bool trace_compare(const Tensors *a, const Tensors *b, Error *error);

#endif
