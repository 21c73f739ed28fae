/* plain.c: the appendix to run.c: the operations that only other families need, as plain loops; and the
 * backend that lists them all. Section 6 of run.c shows where each is used.
 *
 *   1. Small operations
 *   2. Experts
 *   3. DeltaNet
 *   4. Latent attention   and its indexer
 *   5. The backend */
#include "load/plain.h"

#include <stdlib.h>

#include "lib/account.h"
#include "lib/threads.h"

// ---- 1. Small operations ---------------------------------------------------

static void plain_add_norm(Backend *b, Rows x, Rows in, const Norm *w) {
    (void)b;
    Rows normed = new_rows(1, x.width);
    for (int t = 0; t < x.count; t++) {
        rms_norm(row(normed, 0), row(in, t), x.width, w);
        for (int c = 0; c < x.width; c++) row(x, t)[c] += row(normed, 0)[c];
    }
    free(normed.data);
}

// A soft cap leaves small values as they are, and bends large ones so that none passes the cap.
static void plain_scale(Backend *b, Rows x, float factor, float cap) {
    (void)b;
    for (float *at = row(x, 0); at < row(x, x.count); at++) {
        *at *= factor;
        if (cap) *at = cap * tanh((double)*at / cap);
    }
}

static void plain_gate(Backend *b, Rows x, Rows factors, int column, Activation activation) {
    (void)b;
    for (int t = 0; t < x.count; t++)
        for (int c = 0; c < x.width; c++)
            row(x, t)[c] = activate(row(x, t)[c], activation) * row(factors, t)[column + c];
}

// ---- 2. Experts ------------------------------------------------------------

// The top k scores. An expert's weight is its share of the softmax over all E.
static void choose_by_softmax(Candidate *chosen, const float *scores, const Router *w) {
    find_best(chosen, w->top_k, scores, w->n_experts);
    double log_sum = log_sum_exp(scores, w->n_experts);
    for (int i = 0; i < w->top_k; i++) chosen[i].value = exp(chosen[i].value - log_sum);
}

// An expert's weight is the sigmoid of its score. Training spreads the load by a bias for each expert, which
// counts only in the choice. And since groups of experts lay on different machines, a token keeps to a few.
static void choose_by_sigmoid(Candidate *chosen, const float *scores, const Router *w) {
    int E = w->n_experts;
    int size = E / w->n_groups;
    float *merits = allocate(E, sizeof *merits);
    for (int e = 0; e < E; e++) merits[e] = (float)sigmoid(scores[e]) + w->choice_bias[e];

    // A group is as good as its best two together. Rank the groups, and rule out all but the first few.
    float *sums = allocate(w->n_groups, sizeof *sums);
    Candidate *ranked = allocate(w->n_groups, sizeof *ranked);
    for (int g = 0; g < w->n_groups; g++) {
        Candidate best[2];
        find_best(best, 2, merits + g * size, size);
        sums[g] = best[0].value + best[1].value;
    }
    find_best(ranked, w->n_groups, sums, w->n_groups);
    for (int i = w->top_groups; i < w->n_groups; i++)
        for (int j = 0; j < size; j++) merits[ranked[i].id * size + j] = -INFINITY;

    find_best(chosen, w->top_k, merits, E);
    for (int i = 0; i < w->top_k; i++) chosen[i].value = sigmoid(scores[chosen[i].id]);
    free(merits);
    free(sums);
    free(ranked);
}

// selected[t] = the k experts that scores[t] favours, and their weights        selected (T, K), scores (T, E)
static void plain_route(Backend *b, Candidate *selected, Rows scores, const Router *w) {
    (void)b;
    int E = w->n_experts;
    for (int t = 0; t < scores.count; t++) {
        const float *score = row(scores, t);
        Candidate *chosen = selected + t * n_selected(w);
        if (w->by_sigmoid) {
            choose_by_sigmoid(chosen, score, w);
        } else {
            choose_by_softmax(chosen, score, w);
        }

        // Most families make the chosen weights sum to 1, and some then scale them. The 1e-20 is for 0 / 0.
        double total = 1e-20;
        for (int i = 0; i < w->top_k; i++) total += chosen[i].value;
        for (int i = 0; i < w->top_k; i++) {
            if (w->normalize) chosen[i].value /= total;
            if (w->gains) chosen[i].value *= w->gains[chosen[i].id];
        }

        // A shared expert does not compete. Every token uses it, whole or through a gate of its own.
        if (w->has_shared)
            chosen[w->top_k] = (Candidate){.id = E, .value = w->by_sigmoid ? 1 : sigmoid(score[E])};
    }
}

// x[t] += the sum, over the (e, weight) selected for token t, of weight MLP_e(in[t])        x, in (T, C)
static void plain_experts(Backend *b, Rows x, Rows in, const Candidate *selected, const Experts *w) {
    int K = n_selected(&w->router);
    Rows result = new_rows(1, x.width);

    for (int t = 0; t < x.count; t++) {
        Rows token = {.data = row(in, t), .type = F32, .count = 1, .width = in.width};
        for (int i = 0; i < K; i++) {
            Candidate chosen = selected[t * K + i];
            const Mlp *expert = &w->mlps[chosen.id];

            // An expert is an ordinary MLP.
            Rows intermediate = new_rows(1, expert->down.part[0].cols);
            plain_matmul_gated(b, intermediate, token, expert);
            plain_matmul(b, result, intermediate, &expert->down);
            free(intermediate.data);

            for (int c = 0; c < x.width; c++) row(x, t)[c] += (double)chosen.value * row(result, 0)[c];
        }
    }
    free(result.data);
}

// ---- 3. DeltaNet -----------------------------------------------------------
// Both operations carry a state from token to token. It cannot be wound back, as a KV cache can. So a span
// starts from a copy of one slot, and saves into others wherever the engine may later want to resume.

static float *restore_state(const float *slots, int slot, size_t size) {  // free the copy
    if (slot == NO_SLOT) return allocate(size, sizeof(float));
    return duplicate(slots + slot * size, size * sizeof(float));
}

static void save_state(float *slots, int slot, const float *state, size_t size) {
    if (slot != NO_SLOT) memcpy(slots + slot * size, state, size * sizeof(float));
}

// One token of a causal convolution, in which each channel has its own taps and ignores the others:
//
//     out[c] = silu(the sum over j of conv[j][c] input[j][c])        history (taps - 1, M), then `in` (M)
static void convolve_token(float *out, float *history, const float *in, const DeltaNet *w) {
    size_t M = mixed_width(w);
    size_t past = w->conv_taps - 1;
    for (size_t c = 0; c < M; c++) {
        double sum = (double)w->conv[past * M + c] * in[c];
        for (size_t j = 0; j < past; j++) sum += (double)w->conv[j * M + c] * history[j * M + c];
        out[c] = silu(sum);
    }

    // The oldest input leaves the history, and this one enters it.
    if (past == 0) return;
    memmove(history, history + M, (past - 1) * M * sizeof(float));
    memcpy(history + (past - 1) * M, in, M * sizeof(float));
}

static void plain_convolve(Backend *b, Rows mixed, Rows projected, const DeltaNet *w) {
    const Batch *batch = batch_of(b);
    size_t size = (size_t)(w->conv_taps - 1) * mixed.width;

    for (int i = 0; i < batch->n_spans; i++) {
        const Span *span = &batch->spans[i];
        float *history = restore_state(w->conv_history, span->state, size);
        for (int t = span->first; t < span->first + span->count; t++) {
            convolve_token(row(mixed, t), history, row(projected, t), w);
            save_state(w->conv_history, batch->tokens[t].save, history, size);
        }
        free(history);
    }
}

// One token of the gated delta rule, for value head h. Its state S is a memory: S'k is the value that it
// recalls for the key k. With q and k of length 1:
//
//     S *= decay                      forget a little of everything          S (Dk, Dv)
//     S += k (beta (v - S'k))'        move what it recalls for k towards v   q, k (Dk)
//     o = S'q / sqrt(Dk)              ask it q                               v, o (Dv)
static void delta_token(float *o, float *S, const float *mixed, const float *projected, const DeltaNet *w,
                        int h) {
    int Hk = w->key_heads;
    int Hv = w->value_heads;
    int Dk = w->key_size;
    int Dv = w->value_size;

    // Find this head's inputs. Hv / Hk value heads share each head of q and k.
    const float *q = mixed + h / (Hv / Hk) * Dk;
    const float *k = q + Hk * Dk;
    const float *v = mixed + 2 * Hk * Dk + h * Dv;
    const float *z = projected + mixed_width(w);  // (Hv, Dv)
    const float *a = z + Hv * Dv;                 // (Hv)
    const float *b = a + Hv;                      // (Hv)
    double q_length = sqrt(dot(q, q, Dk) + 1e-6);
    double k_length = sqrt(dot(k, k, Dk) + 1e-6);

    // The token itself chooses how much to forget and how firmly to write, each from 0 to 1.
    double rate = a[h] + w->dt_bias[h];
    double softplus = rate > 20 ? rate : log1p(exp(rate));
    double decay = exp(-exp((double)w->a_log[h]) * softplus);
    double beta = sigmoid(b[h]);

    // Each column of S follows the three lines above on its own.
    for (int j = 0; j < Dv; j++) {
        for (int i = 0; i < Dk; i++) S[i * Dv + j] *= decay;

        double recalled = 0;
        for (int i = 0; i < Dk; i++) recalled += S[i * Dv + j] * (k[i] / k_length);
        for (int i = 0; i < Dk; i++) S[i * Dv + j] += k[i] / k_length * beta * (v[j] - recalled);

        double answer = 0;
        for (int i = 0; i < Dk; i++) answer += S[i * Dv + j] * (q[i] / q_length);
        o[j] = answer / sqrt(Dk);
    }

    // The answer is normed, and gated by z.
    rms_norm(o, o, Dv, &w->norm);
    for (int j = 0; j < Dv; j++) o[j] *= silu(z[h * Dv + j]);
}

static void plain_delta_rule(Backend *b, Rows out, Rows mixed, Rows projected, const DeltaNet *w) {
    const Batch *batch = batch_of(b);
    size_t head = (size_t)w->key_size * w->value_size;
    size_t size = w->value_heads * head;

    for (int i = 0; i < batch->n_spans; i++) {
        const Span *span = &batch->spans[i];
        float *S = restore_state(w->states, span->state, size);  // (Hv, Dk, Dv)
        for (int t = span->first; t < span->first + span->count; t++) {
            for (int h = 0; h < w->value_heads; h++)
                delta_token(row(out, t) + h * w->value_size, S + h * head, row(mixed, t), row(projected, t),
                            w, h);
            save_state(w->states, batch->tokens[t].save, S, size);
        }
        free(S);
    }
}

// ---- 4. Latent attention ---------------------------------------------------

// out[t][h][r] = W[h][r] . in[t][h]        W (H, rows, cols). A head of `out` or `in` may be longer
static void plain_matmul_heads(Backend *b, Rows out, Rows in, const Matrix *w, int heads) {
    (void)b;
    int rows = w->rows / heads;
    float *weights = allocate(w->cols, sizeof *weights);
    for (int h = 0; h < heads; h++) {
        for (int r = 0; r < rows; r++) {
            read_weights(weights, w, h * rows + r);
            for (int t = 0; t < out.count; t++)
                row(out, t)[h * (out.width / heads) + r] =
                    dot(weights, row(in, t) + h * (in.width / heads), w->cols);
        }
    }
    free(weights);
}

// These caches have no heads. A position is one row, of (pages, PAGE_TOKENS, width).
static uint16_t *cached_row(uint16_t *cache, int width, const Span *span, int position) {
    size_t page = span->pages[position / PAGE_TOKENS];
    return cache + (page * PAGE_TOKENS + position % PAGE_TOKENS) * width;
}

static void plain_store_latent(Backend *b, Rows absorbed, Rows q, Rows kv, const Latent *w) {
    const Batch *batch = batch_of(b);
    int R = w->rank;
    int r = w->rotated;

    for (int t = 0; t < kv.count; t++) {
        const Token *token = &batch->tokens[t];
        const float *rotation = rotation_of(batch, t, w->rope_offset, r);

        // An absorbed query has K'q already. Its last r channels are the query's own, turned.
        for (int h = 0; h < w->heads; h++) {
            float *end = row(absorbed, t) + h * (R + r) + R;
            memcpy(end, row(q, t) + h * (w->plain_size + r) + w->plain_size, r * sizeof *end);
            rotate(end, rotation, r, w->neighbours);
        }

        // They will meet r channels that all heads share, which follow the latent.
        float *latent = row(kv, t);
        rms_norm(latent, latent, R, &w->kv_norm);
        rotate(latent + R, rotation, r, w->neighbours);
        uint16_t *cached = cached_row(w->cache, R + r, &batch->spans[token->span], token->position);
        for (int i = 0; i < R + r; i++) cached[i] = to_f16(latent[i]);
    }
}

// LayerNorm is RMSNorm of what is left when the mean is taken away, plus a bias.
static void layer_norm(float *x, int n, const float *weight, const float *bias) {
    double mean = 0;
    for (int i = 0; i < n; i++) mean += (double)x[i] / n;
    for (int i = 0; i < n; i++) x[i] -= mean;
    rms_norm(x, x, n, &(Norm){.weight = weight, .epsilon = 1e-6f});
    for (int i = 0; i < n; i++) x[i] += bias[i];
}

// The indexer still looks at the whole past, but at one short key for each position, and at no values:
//
//     score[p] = the sum, over its heads j, of weight[j] max(0, q[j] . key[p])
static void plain_choose_positions(Backend *b, int *positions, Rows q, Rows k, const Latent *w) {
    const Batch *batch = batch_of(b);
    const Indexer *indexer = &w->indexer;
    int Di = indexer->head_size;

    for (int t = 0; t < q.count; t++) {
        const Token *token = &batch->tokens[t];
        const Span *span = &batch->spans[token->span];
        const float *rotation = rotation_of(batch, t, w->rope_offset, w->rotated);
        float *key = row(k, t);           // (Di)
        const float *weights = key + Di;  // (Hi)

        // The token's own key joins the cache.
        layer_norm(key, Di, indexer->k_weight, indexer->k_bias);
        rotate(key, rotation, w->rotated, indexer->neighbours);
        for (int d = 0; d < Di; d++) cached_row(indexer->keys, Di, span, token->position)[d] = to_f16(key[d]);

        // Score each position up to its own.
        int n = token->position + 1;
        float *scores = allocate(n, sizeof *scores);
        for (int j = 0; j < indexer->heads; j++) {
            float *query = row(q, t) + j * Di;
            rotate(query, rotation, w->rotated, indexer->neighbours);
            for (int p = 0; p < n; p++)
                scores[p] +=
                    weights[j] * fmax(0, dot_with_cached(query, cached_row(indexer->keys, Di, span, p), Di));
        }

        // Keep the best.
        int kept = MIN(n, indexer->top_k);
        Candidate *best = allocate(kept, sizeof *best);
        find_best(best, kept, scores, n);
        for (int i = 0; i < kept; i++) positions[(size_t)t * indexer->top_k + i] = best[i].id;
        free(scores);
        free(best);
    }
}

// As attend_head, where a position's key is its whole row of the cache, and its value the first R of those.
static void plain_attend_latent(Backend *b, Rows out, Rows absorbed, const int *positions, const Latent *w) {
    const Batch *batch = batch_of(b);
    int top_k = w->indexer.top_k;
    int width = latent_width(w);
    plain_clear(b, out);

    for (int t = 0; t < out.count; t++) {
        // List the rows that the token sees.
        const Token *token = &batch->tokens[t];
        int n = top_k ? MIN(token->position + 1, top_k) : token->position + 1;
        const uint16_t **seen = allocate(n, sizeof *seen);
        for (int i = 0; i < n; i++) {
            int position = top_k ? positions[(size_t)t * top_k + i] : i;
            seen[i] = cached_row(w->cache, width, &batch->spans[token->span], position);
        }

        // Each head scores them, and adds up their latents by the softmax's shares.
        float *scores = allocate(n, sizeof *scores);
        for (int h = 0; h < w->heads; h++) {
            for (int i = 0; i < n; i++)
                scores[i] = w->scale * dot_with_cached(row(absorbed, t) + h * width, seen[i], width);
            double log_sum = log_sum_exp(scores, n);
            for (int i = 0; i < n; i++) {
                double share = exp(scores[i] - log_sum);
                for (int d = 0; d < w->rank; d++)
                    row(out, t)[h * w->rank + d] += share * from_f16(seen[i][d]);
            }
        }
        free(scores);
        free((void *)seen);
    }
}

// ---- 5. The backend --------------------------------------------------------
// Its memory is the host's, so there is little to do but list the operations.

static void plain_memory(Backend *b, size_t *available, size_t *total) {
    (void)b;
    usable_memory(available, total);
}

static void *plain_allocate(Backend *b, size_t bytes) {
    char *block = calloc(bytes / 64 + 2, 64);  // with room to align it
    if (!block) return NULL;
    adopt(block);
    PUSH(&((Plain *)b)->blocks, block);
    return block + (64 - (uintptr_t)block % 64);
}

static void plain_write(Backend *b, void *to, const void *host, size_t bytes) {
    (void)b;
    memcpy(to, host, bytes);
}

static bool plain_read(Backend *b, void *host, const void *from, size_t bytes) {
    plain_write(b, host, from, bytes);
    return true;
}

// Weights are read where they lie, in the checkpoint's file.
static bool plain_load(Backend *b, Matrix *w, bool int8, Error *error) {
    (void)b;
    (void)w;
    if (int8) return fail(error, "--device plain does not run int8. Use --quantization fp8, or --device cpu");
    return true;
}

static bool plain_run(Backend *b, Summary *out, const Batch *batch, void (*pass)(void *), void *context,
                      Error *error) {
    (void)error;
    Plain *plain = (Plain *)b;
    plain->batch = batch;
    plain->summaries = out;
    pass(context);
    return true;
}

static void plain_close(Backend *b) {
    Plain *plain = (Plain *)b;
    for (int i = 0; i < plain->blocks.count; i++) free(plain->blocks.items[i]);
    free(plain->blocks.items);
    free(plain);
}

Backend *plain_open(void) {
    Plain *plain = allocate(1, sizeof *plain);
    plain->backend = (Backend){
        .name = "CPU (plain loops)",
        .input_type = F32,
        .close = plain_close,
        .memory = plain_memory,
        .allocate = plain_allocate,
        .write = plain_write,
        .read = plain_read,
        .load = plain_load,
        .run = plain_run,

        .embed = plain_embed,
        .norm = plain_norm,
        .matmul = plain_matmul,
        .matmul_add = plain_matmul_add,
        .rotate_and_store = plain_rotate_and_store,
        .attend = plain_attend,
        .matmul_gated = plain_matmul_gated,
        .summarize = plain_summarize,

        .add_norm = plain_add_norm,
        .scale = plain_scale,
        .clear = plain_clear,
        .gate = plain_gate,
        .route = plain_route,
        .experts = plain_experts,
        .convolve = plain_convolve,
        .delta_rule = plain_delta_rule,
        .matmul_heads = plain_matmul_heads,
        .store_latent = plain_store_latent,
        .choose_positions = plain_choose_positions,
        .attend_latent = plain_attend_latent,
    };
    return &plain->backend;
}
