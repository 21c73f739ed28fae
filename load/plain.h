/* plain.h: what run.c shares with its appendix, plain.c. run.c explains each declaration. */
#ifndef PONDER_PLAIN_H
#define PONDER_PLAIN_H

#include "core.h"

typedef struct {
    Backend backend;
    const Batch *batch;  // of the step that is running
    Summary *summaries;
    ARRAY(void *) blocks;  // all that it has allocated
} Plain;

static inline const Batch *batch_of(Backend *b) { return ((Plain *)b)->batch; }

static inline float *row(Rows rows, int i) { return (float *)rows.data + (size_t)i * rows.width; }

static inline Rows new_rows(int count, int width) {  // of zeros. Free its data
    float *data = allocate((size_t)count * width, sizeof *data);
    return (Rows){.data = data, .type = F32, .count = count, .width = width};
}

// Llama's operations. core.h has them as members of Backend.
void plain_embed(Backend *b, Rows x, const Matrix *table);
void plain_norm(Backend *b, Rows out, Rows x, const Norm *w, Pick pick);
void plain_clear(Backend *b, Rows x);
void plain_matmul(Backend *b, Rows out, Rows in, const Linear *w);
void plain_matmul_add(Backend *b, Rows x, Rows in, const Linear *linear);
void plain_rotate_and_store(Backend *b, Rows qkv, const Attention *w);
void plain_attend(Backend *b, Rows out, Rows qkv, const Attention *w);
void plain_matmul_gated(Backend *b, Rows out, Rows in, const Mlp *w);
void plain_summarize(Backend *b, Rows logits);

// Their parts.
void read_weights(float *out, const Matrix *w, int r);
double dot(const float *a, const float *b, int n);
double dot_with_cached(const float *q, const uint16_t *cached, int n);
void rms_norm(float *out, const float *x, int n, const Norm *w);
const float *rotation_of(const Batch *batch, int t, int rope_offset, int rotated);
void rotate(float *head, const float *rotation, int rotated, bool neighbours);
double log_sum_exp(const float *x, int n);
double sigmoid(double x);
double silu(double x);
double activate(double x, Activation activation);
void find_best(Candidate *best, int k, const float *x, int n);
void summarize_row(Summary *summary, const float *logits, int n, double temperature);

// Ministral 3 lengthens its queries far into a text, where the softmax would otherwise be spread thin.
static inline void lengthen_query(float *q, const Attention *w, int position) {
    int periods = position / w->growth_period;
    for (int d = 0; d < w->head_size; d++) q[d] *= 1 + w->growth * log(1 + periods);
}

// gpt-oss limits both numbers, which keeps their product within what a few bits can follow.
static inline double clamped_swiglu(double gate, double up, const Mlp *w) {
    if (gate > w->limit) gate = w->limit;
    if (fabs(up) > w->limit) up = copysign(w->limit, up);
    return gate * sigmoid(w->sharpness * gate) * (up + 1);
}

#endif
