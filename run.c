/* run.c: the model's maths: the forward pass, and each of its operations as plain loops.
 *
 * A transformer keeps one vector x for each token, the residual stream. It starts as the token's embedding.
 * Each layer reads it twice and adds to it twice, and at the end it is turned into a score for each token
 * that could come next, the logits:
 *
 *     x = embedding[token]
 *     for each layer:
 *         x += attention(RMSNorm(x))    what the token gathers from those before it
 *         x += MLP(RMSNorm(x))          what it makes of that, on its own
 *     logits = output RMSNorm(x)
 *
 * That is Llama. Other families put a mixture of experts in the MLP's place, or DeltaNet or latent attention
 * in attention's, or add a norm here and a scale there. Each such difference is an `if` that Llama passes by.
 *
 * The pass is written once, in terms of a Backend's operations. Sections 3 to 5 are one such backend, which
 * `--device plain` runs: one thread, one value at a time. cpu.c and cuda.cu compute the same things fast, and
 * are tested against it. core.h has the structs and the letters of the shapes, and load/model.h the Model and
 * its RunState. In equations, A' is A transposed, and * works channel by channel.
 *
 *   1. The forward pass
 *   2. Running a step
 *   3. Embeddings, norms and matrix products
 *   4. Attention                RoPE, the paged KV cache, the softmax
 *   5. SwiGLU and the logits
 *   6. Beyond Llama             other families, and several GPUs. A first reading can stop before this */
#include <stdlib.h>

#include "load/formats.h"
#include "load/plain.h"
#include "load/residual.h"

// ---- 1. The forward pass ----------------------------------------------------
// Each call works on all T tokens of a step at once, whichever sequences they belong to. So a weight is read
// once for them all, which is why a small batch costs little more than a single token.

// A RunState's buffers have room for the widest layer. This is the same memory, seen as (count, width).
static Rows shaped(Rows room, int count, int width) {
    return (Rows){.data = room.data, .type = room.type, .count = count, .width = width};
}

// A branch of a layer ends by projecting its result to C channels and adding that to the residual stream.
static void add_to_residual(Backend *b, const RunState *s, Rows result, const Linear *projection, Norm norm) {
    if (!norm.weight) {
        b->matmul_add(b, s->x, result, projection);
        return;
    }

    // Some families norm it first, so that no branch can swamp the stream.
    b->matmul(b, s->branch, result, projection);
    b->add_norm(b, s->x, s->branch, &norm);
}

// x += Wout softmax(scale q k') v
static void attention(Backend *b, const RunState *s, const Attention *w) {
    int T = s->x.count;
    Rows qkv = shaped(s->qkv, T, qkv_width(w));                 // (T, H D + G D + G D)
    Rows heads = shaped(s->heads, T, w->heads * w->head_size);  // (T, H D)

    // Each token makes queries (what it looks for), keys (what it is found by) and values (what it offers).
    b->matmul(b, qkv, s->normed, &w->qkv);

    // RoPE marks q and k with their position. Then k and v join the cache, so they are computed only once.
    b->rotate_and_store(b, qkv, w);

    // Each query takes an average of its sequence's values, weighted by how well their keys match it.
    b->attend(b, heads, qkv, w);
    add_to_residual(b, s, heads, &w->out, w->out_norm);
}

// x += Wdown (silu(Wgate h) * Wup h), where h is the normed x. This is SwiGLU, and holds most of the weights.
static void mlp(Backend *b, const RunState *s, const Mlp *w) {
    Rows intermediate = shaped(s->intermediate, s->x.count, w->intermediate_size);  // (T, I)
    b->matmul_gated(b, intermediate, s->normed, w);
    add_to_residual(b, s, intermediate, &w->down, w->out_norm);
}

// Section 6 has these. Llama skips them, or they do nothing for it.
static void delta_net(Backend *b, const RunState *s, const DeltaNet *w);
static void latent_attention(Backend *b, const RunState *s, const Latent *w);
static void sparse_feed_forward(Backend *b, const RunState *s, const Layer *w);
static void adjust_layer(Backend *b, const RunState *s, const Layer *w);
static void adjust_embedding(const Model *m);
static bool run_earlier_stages(Model *m, Batch batch, Error *error);

// Each branch reads a normed copy of x. The stream itself is never normed, only added to.
static void layer(Backend *b, const RunState *s, const Layer *w) {
    // Mix the tokens: the only place where one learns of another.
    b->norm(b, s->normed, s->x, &w->mixer_norm, SAME_ROWS);
    if (w->recurrent) {
        delta_net(b, s, &w->delta_net);
    } else if (w->compressed) {
        latent_attention(b, s, &w->latent);
    } else {
        attention(b, s, &w->attention);
    }

    // Then work on each token alone.
    b->norm(b, s->normed, s->x, &w->feed_forward_norm, SAME_ROWS);
    if (w->sparse) {
        sparse_feed_forward(b, s, w);
    } else {
        mlp(b, s, &w->mlp);
    }
    adjust_layer(b, s, w);
}

// logits = Woutput RMSNorm(x)
static void predict(const Model *m, const Norm *final_norm) {
    Backend *b = m->backend;
    const RunState *s = &m->state;
    if (m->has_drafter) b->norm(b, s->final, s->x, final_norm, SAME_ROWS);  // kept for section 6's MTP head

    // This is the largest matrix, so only the tokens that need logits go through it: of a prompt, the last.
    if (s->logits.count == 0) return;
    b->norm(b, s->chosen, s->x, final_norm, OUTPUT_ROWS);  // (outputs, C)
    b->matmul(b, s->logits, s->chosen, &m->output);        // (outputs, V)
    if (m->logit_scale) b->scale(b, s->logits, m->logit_scale, m->logit_cap);
    b->summarize(b, s->logits);  // each row's best few, for the sampler
}

// The whole model, as at the top of this file.
static void forward(void *model) {
    const Model *m = model;
    Backend *b = m->backend;

    if (!m->previous) {                          // or else x has come from another GPU
        b->embed(b, m->state.x, &m->embedding);  // (T, C)
        adjust_embedding(m);
    }
    for (int i = 0; i < m->n_layers; i++) {
        residual_hook(m, i);  // where an experiment may read or change x
        layer(b, &m->state, &m->layers[i]);
    }
    residual_hook(m, m->n_layers);
    predict(m, &m->final_norm);
}

// ---- 2. Running a step ------------------------------------------------------

// Rotary position embedding (RoPE) turns pair i of a head's channels by the angle position * frequency[i].
// The frequencies fall geometrically, and load/rope.c finds them and the gain, which is usually 1. Heads and
// layers share these angles, so each step finds them once. `table` is (T, rotated).
static void find_rotations(float *table, const Rope *rope, const Batch *batch) {
    int pairs = rope->rotated / 2;
    for (int t = 0; t < batch->n_tokens; t++) {
        float *cosines = table + (size_t)t * rope->rotated;
        float *sines = cosines + pairs;
        for (int i = 0; i < pairs; i++) {
            // The angle is rounded to float32, as it was in training.
            float angle = (float)batch->tokens[t].position * rope->frequencies[i];
            cosines[i] = cosf(angle) * rope->gain;
            sines[i] = sinf(angle) * rope->gain;
        }
    }
}

static bool run_pass(Summary *out, Model *m, Batch batch, void (*pass)(void *), Error *error) {
    // The buffers get a row for each of this step's tokens, or for each of its outputs.
    RunState *s = &m->state;
    s->x.count = s->normed.count = s->final.count = s->branch.count = s->sum.count = batch.n_tokens;
    s->chosen.count = s->logits.count = batch.n_outputs;

    // Most models have one table of angles. Those with two kinds of layer may have two.
    for (int i = 0; i < m->n_ropes; i++) {
        const Rope *rope = &m->ropes[i];
        find_rotations(s->rotations + (size_t)batch.n_tokens * rope->offset, rope, &batch);
    }
    batch.rotations = s->rotations;
    s->batch = batch;

    // The backend calls the pass itself, since a GPU may record its calls once and replay them thereafter.
    return m->backend->run(m->backend, out, &batch, pass, m, error);
}

bool model_step(Summary *out, Model *m, const Batch *batch, Error *error) {
    if (m->previous && !run_earlier_stages(m, *batch, error)) return false;
    return run_pass(out, m, *batch, forward, error);
}

bool model_logits(float *out, Model *m, int output) {
    size_t V = m->info.vocab_size;
    const float *logits = m->state.logits.data;
    return m->backend->read(m->backend, out, logits + output * V, V * sizeof *out);
}

// ---- 3. Embeddings, norms and matrix products -------------------------------
// Now the operations: `b->norm` above is plain_norm here, and so on. Their sums are in double, so that they
// can judge the fast ones. row(x, t) is token t's row of x, and batch_of(b) the step that is running.

double dot(const float *a, const float *b, int n) {
    double sum = 0;
    for (int i = 0; i < n; i++) sum += (double)a[i] * b[i];
    return sum;
}

// Row r of a matrix, as floats. Weights are stored in few bits, since a decoding step spends its time reading
// them. An FP8 weight is one byte: a sign, 4 bits of exponent and 3 of mantissa. That is so little range that
// each block, usually of 128 x 128 weights, also has a scale, by which its weights are multiplied.
// Weights of four bits need many more scales. lib/packed.h has the one form to which all their formats come.
void read_weights(float *out, const Matrix *w, int r) {
    if (w->type == PACKED) {
        packed_decode(out, w->packing, r);
        return;
    }

    format_decode(out, w->type, w->data, (size_t)r * w->cols, w->cols);
    if (!w->scales) return;

    size_t blocks_across = CEIL_DIV(w->cols, w->block_cols);
    const float *scales = w->scales + r / w->block_rows * blocks_across;
    for (int c = 0; c < w->cols; c++) out[c] *= scales[c / w->block_cols];
}

// x[t] = table[the id of token t]        x (T, C), table (V, C)
void plain_embed(Backend *b, Rows x, const Matrix *table) {
    for (int t = 0; t < x.count; t++) read_weights(row(x, t), table, batch_of(b)->tokens[t].id);
}

// RMSNorm scales a vector so that the root of its mean square is 1, and then weighs each channel:
//
//     out[i] = weight[i] x[i] / sqrt(mean(x^2) + epsilon)
void rms_norm(float *out, const float *x, int n, const Norm *w) {
    double rms = sqrt(dot(x, x, n) / n + w->epsilon);
    for (int i = 0; i < n; i++) out[i] = w->weight[i] * (x[i] / rms);
}

void plain_norm(Backend *b, Rows out, Rows x, const Norm *w, Pick pick) {
    for (int i = 0; i < out.count; i++) {
        int from = i;
        if (pick == OUTPUT_ROWS) from = batch_of(b)->outputs[i];
        if (pick == SOURCE_ROWS) from = batch_of(b)->sources[i];
        rms_norm(row(out, i), row(x, from), x.width, w);
    }
}

// x[t][r] += W[r] . in[t] + bias[r]        x (T, rows), in (T, cols), W (rows, cols)
//
// Nearly all of a model's time goes here. W may be several matrices, whose outputs lie side by side in x.
void plain_matmul_add(Backend *b, Rows x, Rows in, const Linear *linear) {
    (void)b;
    float *weights = allocate(in.width, sizeof *weights);
    int first = 0;  // where this matrix's outputs begin

    for (int part = 0; part < linear->n_parts; part++) {
        const Matrix *w = &linear->part[part];
        for (int r = 0; r < w->rows; r++) {
            // A row of weights is read once, and serves every token of the step.
            read_weights(weights, w, r);
            float bias = w->bias ? w->bias[r] : 0;
            for (int t = 0; t < x.count; t++)
                row(x, t)[first + r] += dot(weights, row(in, t), w->cols) + bias;
        }
        first += w->rows;
    }
    free(weights);
}

void plain_clear(Backend *b, Rows x) {
    (void)b;
    memset(x.data, 0, sizeof(float) * x.count * x.width);
}

void plain_matmul(Backend *b, Rows out, Rows in, const Linear *w) {
    plain_clear(b, out);
    plain_matmul_add(b, out, in, w);
}

// ---- 4. Attention -----------------------------------------------------------
// A token's row of qkv holds H query heads, then G key heads, then G value heads, each of D channels:
//
//     | q0 q1 q2 q3 q4 q5 | k0 k1 | v0 v1 |        H = 6, G = 2
//
// In grouped-query attention, q0 to q2 all read k0 and v0. That makes the cache H / G times smaller.

static float *query_head(Rows qkv, const Attention *w, int t, int h) {
    return row(qkv, t) + h * query_stride(w);
}

// The KV cache is paged, as virtual memory is. A sequence's positions lie in pages of PAGE_TOKENS, which may
// be anywhere, and its span lists them in order. So a sequence takes memory only as it grows, and sequences
// that begin alike can share pages. This finds head g of a position, in the keys or in the values.
//
//     pages = {7, 2, 9}:   positions 0 to 31 are in page 7, 32 to 63 in page 2, and 70 is row 6 of page 9
static size_t place_in_cache(const Attention *w, const Span *span, int position, int g) {
    size_t page = span->pages[position / PAGE_TOKENS];
    int within = position % PAGE_TOKENS;
    return ((page * w->kv_heads + g) * PAGE_TOKENS + within) * w->head_size;  // (pages, G, PAGE_TOKENS, D)
}

// RoPE takes channels i and i + rotated / 2 as a point in a plane, and turns it. A dot product depends only
// on the angle between its two vectors. So after this, q.k depends on how far apart two tokens are, and not
// on where they are. A few families pair neighbouring channels instead.
//
//     (x, y) = (x cos - y sin, y cos + x sin)        rotation: (rotated), the cosines and then the sines
void rotate(float *head, const float *rotation, int rotated, bool neighbours) {
    int pairs = rotated / 2;
    for (int i = 0; i < pairs; i++) {
        int first = neighbours ? 2 * i : i;
        int second = neighbours ? 2 * i + 1 : pairs + i;
        double cosine = rotation[i];
        double sine = rotation[pairs + i];
        double x = head[first];
        double y = head[second];
        head[first] = x * cosine - y * sine;
        head[second] = y * cosine + x * sine;
    }
}

const float *rotation_of(const Batch *batch, int t, int rope_offset, int rotated) {
    const float *table = batch->rotations + (size_t)batch->n_tokens * rope_offset;  // (T, rotated)
    return table + (size_t)t * rotated;
}

void plain_rotate_and_store(Backend *b, Rows qkv, const Attention *w) {
    const Batch *batch = batch_of(b);
    int D = w->head_size;

    for (int t = 0; t < qkv.count; t++) {
        const Token *token = &batch->tokens[t];
        const float *rotation = rotation_of(batch, t, w->rope_offset, w->rotated);

        // The queries are turned where they lie. Some families norm each head first.
        for (int h = 0; h < w->heads; h++) {
            float *q = query_head(qkv, w, t, h);
            if (w->q_norm.weight) rms_norm(q, q, D, &w->q_norm);
            rotate(q, rotation, w->rotated, false);
            if (w->growth) lengthen_query(q, w, token->position);
        }
        if (w->borrows) continue;  // this layer reads the keys and values of an earlier one

        // The keys are turned alike, and go into the cache with the values, as 16-bit floats.
        for (int g = 0; g < w->kv_heads; g++) {
            float *k = query_head(qkv, w, t, w->heads) + g * D;  // they begin where query head H would
            float *v = k + w->kv_heads * D;
            if (w->k_norm.weight) rms_norm(k, k, D, &w->k_norm);
            if (w->v_norm.weight) rms_norm(v, v, D, &w->v_norm);
            rotate(k, rotation, w->rotated, false);

            size_t place = place_in_cache(w, &batch->spans[token->span], token->position, g);
            for (int d = 0; d < D; d++) {
                w->keys[place + d] = to_f16(k[d]);
                w->values[place + d] = to_f16(v[d]);
            }
        }
    }
}

// log(sum(exp(x))), so that softmax(x)[i] = exp(x[i] - this). The largest x is taken out, lest exp overflow.
double log_sum_exp(const float *x, int n) {
    double largest = -INFINITY;
    for (int i = 0; i < n; i++) largest = MAX(x[i], largest);

    double sum = 0;
    for (int i = 0; i < n; i++) sum += exp(x[i] - largest);
    return largest + log(sum);
}

double sigmoid(double x) { return 1 / (1 + exp(-x)); }

double dot_with_cached(const float *q, const uint16_t *cached, int n) {
    double sum = 0;
    for (int i = 0; i < n; i++) sum += (double)q[i] * from_f16(cached[i]);
    return sum;
}

// Query head h, at `position`, against its group's head of the sequence's cache:
//
//     out = the sum, over the positions p that it sees, of softmax(scale q.k)[p] v[p]        out, q (D)
static void attend_head(float *out, const float *q, const Attention *w, const Span *span, int position,
                        int h) {
    int D = w->head_size;
    int g = h / (w->heads / w->kv_heads);

    // The causal mask: a token sees itself and the past, or with a sliding window just the recent past. Later
    // tokens of this step are in the cache already, and are left out.
    int first = w->window ? MAX(0, position + 1 - w->window) : 0;
    int n = position + 1 - first;

    // Score each key. This walk over the past is the one cost that grows with a reply.
    float *scores = allocate(n + 1, sizeof *scores);
    for (int i = 0; i < n; i++) {
        const uint16_t *k = w->keys + place_in_cache(w, span, first + i, g);
        scores[i] = w->scale * dot_with_cached(q, k, D);
    }

    // Some families add a sink: a score with no value, for the share of a head that finds nothing to look at.
    scores[n] = w->sinks ? w->sinks[h] : -INFINITY;

    // The softmax turns the scores into shares that sum to 1. Add up the values in those shares.
    double log_sum = log_sum_exp(scores, n + 1);
    double *sums = allocate(D, sizeof *sums);
    for (int i = 0; i < n; i++) {
        const uint16_t *v = w->values + place_in_cache(w, span, first + i, g);
        double share = exp(scores[i] - log_sum);
        for (int d = 0; d < D; d++) sums[d] += share * from_f16(v[d]);
    }

    // That is the head's output, though in some families it has a gate with which to shut it.
    for (int d = 0; d < D; d++) out[d] = w->gated ? sums[d] * sigmoid(q[gate_offset(w) + d]) : sums[d];
    free(scores);
    free(sums);
}

void plain_attend(Backend *b, Rows out, Rows qkv, const Attention *w) {
    const Batch *batch = batch_of(b);
    for (int t = 0; t < out.count; t++) {
        const Token *token = &batch->tokens[t];
        const Span *span = &batch->spans[token->span];
        for (int h = 0; h < w->heads; h++) {
            const float *q = query_head(qkv, w, t, h);
            attend_head(row(out, t) + h * w->head_size, q, w, span, token->position, h);
        }
    }
}

// ---- 5. SwiGLU and the logits -----------------------------------------------

// Both are smooth forms of max(0, x).
double silu(double x) { return x * sigmoid(x); }
static double gelu(double x) { return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))); }
double activate(double x, Activation activation) { return activation == GELU ? gelu(x) : silu(x); }

// out = activation(Wgate in) * (Wup in)        out (T, I), in (T, C)
void plain_matmul_gated(Backend *b, Rows out, Rows in, const Mlp *w) {
    int I = out.width;
    Rows both = new_rows(out.count, 2 * I);
    plain_matmul(b, both, in, &w->gate_up);

    // Channel by channel, the gate decides how much of `up` passes.
    for (int t = 0; t < out.count; t++) {
        const float *gate = row(both, t);
        const float *up = gate + I;
        for (int i = 0; i < I; i++) {
            if (w->activation == CLAMPED) {
                row(out, t)[i] = clamped_swiglu(gate[i], up[i], w);
            } else {
                row(out, t)[i] = activate(gate[i], w->activation) * up[i];
            }
        }
    }
    free(both.data);
}

// The k largest of n values, by insertion. Among equals the lower index is first. A NaN counts as -infinity.
void find_best(Candidate *best, int k, const float *x, int n) {
    for (int i = 0; i < k; i++) best[i] = (Candidate){.id = -1, .value = -INFINITY};

    for (int id = 0; id < n; id++) {
        float value = isnan(x[id]) ? -INFINITY : x[id];

        // Start behind those that are kept so far, and pass each one that is smaller.
        int place = MIN(id, k);
        while (place > 0 && best[place - 1].value < value) {
            if (place < k) best[place] = best[place - 1];
            place--;
        }
        if (place < k) best[place] = (Candidate){.id = id, .value = value};
    }
}

// A row of logits may be a megabyte. The sampler seldom needs more than its best few and the softmax's sum.
void summarize_row(Summary *summary, const float *logits, int n, double temperature) {
    find_best(summary->best, N_BEST, logits, n);
    summary->log_sum = log_sum_exp(logits, n);

    // The same sum at the reply's temperature tells the sampler how much the other tokens weigh.
    double sum = 0;
    for (int id = 0; id < n; id++) sum += exp((logits[id] - summary->best[0].value) / temperature);
    summary->total_weight = sum;
}

void plain_summarize(Backend *b, Rows logits) {
    for (int i = 0; i < logits.count; i++) {
        double temperature = batch_of(b)->temperatures ? batch_of(b)->temperatures[i] : 1;
        summarize_row(&((Plain *)b)->summaries[i], row(logits, i), logits.width, temperature);
    }
}

// ---- 6. Beyond Llama --------------------------------------------------------
// The rest of the forward pass, again for any backend. Its plain loops are in an appendix, load/plain.c.

// A mixture of experts has many small MLPs, and a router that sends each token to a few. So the model can
// hold far more weights than one token has to read.
//
//     x += the sum, over the chosen e, of weight[e] MLP_e(h)
static void choose_experts(Backend *b, const RunState *s, const Router *w) {
    Rows scores = shaped(s->scores, s->x.count, n_scores(w));  // (T, E)
    b->matmul(b, scores, s->normed, &w->scores);
    b->route(b, s->selected, scores, w);  // (T, K) pairs of an expert and its weight
}

// Gemma keeps the MLP beside its experts, and norms all that goes into either or comes out:
//
//     x += RMSNorm(RMSNorm(MLP(h)) + RMSNorm(experts(RMSNorm(x))))
static void mlp_beside_experts(Backend *b, const RunState *s, const Layer *w) {
    Rows intermediate = shaped(s->intermediate, s->x.count, w->mlp.intermediate_size);  // (T, I)
    b->matmul_gated(b, intermediate, s->normed, &w->mlp);
    b->matmul(b, s->branch, intermediate, &w->mlp.down);
    b->norm(b, s->sum, s->branch, &w->beside.mlp_out, SAME_ROWS);

    // The router and the experts each have their own view of x.
    b->norm(b, s->normed, s->x, &w->beside.router, SAME_ROWS);
    choose_experts(b, s, &w->experts.router);
    b->norm(b, s->normed, s->x, &w->beside.experts_in, SAME_ROWS);
    b->clear(b, s->branch);
    b->experts(b, s->branch, s->normed, s->selected, &w->experts);
    b->add_norm(b, s->sum, s->branch, &w->beside.experts_out);

    b->add_norm(b, s->x, s->sum, &w->mlp.out_norm);
}

static void sparse_feed_forward(Backend *b, const RunState *s, const Layer *w) {
    if (w->mlp.intermediate_size) {
        mlp_beside_experts(b, s, w);
        return;
    }
    choose_experts(b, s, &w->experts.router);
    b->experts(b, s->x, s->normed, s->selected, &w->experts);
}

// Attention's cache grows with each token. DeltaNet keeps in its place one matrix for each head, which maps
// keys to values, so the millionth token costs no more than the first. A hybrid model has both kinds.
static void delta_net(Backend *b, const RunState *s, const DeltaNet *w) {
    int T = s->x.count;
    Rows projected = shaped(s->projected, T, projected_width(w));      // (T, M + Hv Dv + Hv + Hv)
    Rows mixed = shaped(s->mixed, T, mixed_width(w));                  // (T, M)
    Rows gated = shaped(s->gated, T, w->value_heads * w->value_size);  // (T, Hv Dv)

    b->matmul(b, projected, s->normed, &w->in);    // q, k and v; the gate z; and a and b, which set the rates
    b->convolve(b, mixed, projected, w);           // each channel of q, k and v sees its last few values
    b->delta_rule(b, gated, mixed, projected, w);  // update the matrices, and ask them q
    add_to_residual(b, s, gated, &w->out, (Norm){0});
}

// Latent attention caches one short vector c for each token, the latent, and not every head's key and value.
// Those would be K c and V c, with matrices for each head. But they need never be made, since
//
//     q . (K c) = (K'q) . c        and        the sum of share * (V c) = V (the sum of share * c)
//
// So K is absorbed into the query, all heads attend to c itself, and V is applied once, at the end. RoPE
// could not pass through K. It has a few channels of its own, which follow c in the cache.
static void latent_attention(Backend *b, const RunState *s, const Latent *w) {
    int T = s->x.count;
    int H = w->heads;
    Rows q = shaped(s->q, T, H * (w->plain_size + w->rotated));   // (T, H, n + r)
    Rows kv = shaped(s->kv, T, latent_width(w));                  // (T, R + r)
    Rows absorbed = shaped(s->absorbed, T, H * latent_width(w));  // (T, H, R + r)
    Rows gathered = shaped(s->gathered, T, H * w->rank);          // (T, H, R)
    Rows heads = shaped(s->heads, T, H * w->value_size);          // (T, H, Dv)

    // The queries too may come by way of a short vector, which saves weights.
    Rows source = s->normed;
    if (w->q_rank) {
        Rows low_q = shaped(s->low_q, T, w->q_rank);  // (T, Q)
        source = shaped(s->normed_q, T, w->q_rank);
        b->matmul(b, low_q, s->normed, &w->q_down);
        b->norm(b, source, low_q, &w->q_norm, SAME_ROWS);
    }
    b->matmul(b, q, source, &w->q_up);
    b->matmul(b, kv, s->normed, &w->kv_down);

    // An indexer picks the positions that are worth reading, so that attention's cost stops growing.
    const Indexer *indexer = &w->indexer;
    if (indexer->top_k && !indexer->reuses) {
        Rows index_q = shaped(s->index_q, T, indexer->heads * indexer->head_size);  // (T, Hi, Di)
        Rows index_k = shaped(s->index_k, T, indexer->head_size + indexer->heads);  // (T, Di + Hi)
        b->matmul(b, index_q, source, &indexer->q);
        b->matmul(b, index_k, s->normed, &indexer->key_and_weights);
        b->choose_positions(b, s->positions, index_q, index_k, w);
    }

    b->matmul_heads(b, absorbed, q, &w->key_up, H);
    b->store_latent(b, absorbed, q, kv, w);
    b->attend_latent(b, gathered, absorbed, s->positions, w);
    b->matmul_heads(b, heads, gathered, &w->value_up, H);
    add_to_residual(b, s, heads, &w->out, (Norm){0});
}

// Some families norm or scale the embedding. The small Gemmas then make one more for each of their L layers,
// mostly from a table. That is many weights, of which a token reads only one row.
//
//     embedded = (sqrt(P) table[token] + RMSNorm(Wprojection x)) / sqrt(2)
static void adjust_embedding(const Model *m) {
    Backend *b = m->backend;
    const RunState *s = &m->state;
    if (m->embedding_norm.weight) b->norm(b, s->x, s->x, &m->embedding_norm, SAME_ROWS);
    if (m->embedding_scale) b->scale(b, s->x, m->embedding_scale, 0);

    const LayerEmbedding *w = &m->layer_embedding;
    if (!w->size) return;
    int T = s->x.count;
    int L = m->n_layers;
    int P = w->size;
    Rows embedded = shaped(s->embedded, T, L * P);

    b->embed(b, embedded, &w->table);
    b->scale(b, embedded, sqrtf(P), 0);
    b->matmul(b, shaped(s->reprojected, T, L * P), s->x, &w->projection);
    b->add_norm(b, shaped(embedded, T * L, P), shaped(s->reprojected, T * L, P), &w->norm);
    b->scale(b, embedded, sqrtf(0.5f), 0);
}

// Such a layer takes in its own embedding through a gate. And some layers end by scaling the whole stream.
//
//     x += RMSNorm(Wout (activation(Wgate x) * this layer's part of `embedded`))
static void adjust_layer(Backend *b, const RunState *s, const Layer *w) {
    const LayerInput *input = &w->input;
    if (input->size) {
        Rows gate = shaped(s->input_gate, s->x.count, input->size);  // (T, P)
        b->matmul(b, gate, s->x, &input->gate);
        b->gate(b, gate, s->embedded, input->column, input->activation);
        add_to_residual(b, s, gate, &input->out, input->out_norm);
    }
    if (w->residual_scale) b->scale(b, s->x, w->residual_scale, 0);
}

// The multi-token prediction (MTP) head guesses the token after next, at the cost of one layer and not all.
// engine.c offers its guesses to the whole model as drafts.
static void forward_draft(void *model) {
    const Model *m = model;
    Backend *b = m->backend;
    const RunState *s = &m->state;
    const Drafter *w = &m->drafter;

    // Its residual stream starts from the token that came next...
    b->embed(b, s->x, &m->embedding);
    b->norm(b, s->normed, s->x, &w->embedding_norm, SAME_ROWS);
    b->matmul(b, s->x, s->normed, &w->from_embedding);

    // ...plus the final state that the pass before had for this position.
    b->norm(b, s->normed, s->final, &w->state_norm, SOURCE_ROWS);
    b->matmul_add(b, s->x, s->normed, &w->from_state);

    layer(b, s, &m->layers[m->n_layers]);
    predict(m, &w->final_norm);
}

bool model_draft(Summary *out, Model *m, const Batch *batch, Error *error) {
    return run_pass(out, m, *batch, forward_draft, error);
}

// A model that is too large for one GPU is cut into stages, each a Model with some of the layers on a card of
// its own. That is pipeline parallelism. All that passes from one stage to the next is the residual stream.
static bool run_earlier_stages(Model *m, Batch batch, Error *error) {
    Model *before = m->previous;
    batch.n_outputs = 0;  // only the last stage makes logits
    if (!model_step(NULL, before, &batch, error)) return false;

    Rows x = before->state.x;
    size_t bytes = sizeof(float) * x.count * x.width;
    if (!before->backend->read(before->backend, m->state.passed, x.data, bytes))
        return fail(error, "the residual stream cannot be read from %s", before->backend->name);
    m->backend->write(m->backend, m->state.x.data, m->state.passed, bytes);
    return true;
}
