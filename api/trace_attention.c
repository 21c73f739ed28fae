/* trace_attention.c: attention maps: for each head, the share that each token gives to each before it.
 *
 * A fast backend never holds these. It adds up the values as it goes, and forgets the shares. So they are
 * worked out again here, from the queries and keys that the backend is about to use:
 *
 *     map[h] = softmax(scale q[h] k[h]'), over the positions that each token sees        (N, N)
 *
 * attend_head in run.c explains the masks and the sinks. A trace runs only on a CPU, so all is in its memory.
 */
#include <stdlib.h>

#include "api/trace_parts.h"
#include "load/plain.h"

// The products of one head's queries with all N keys, as the rows of its map that belong to this step. To the
// backend the keys are just a matrix. Those of later positions are not there yet, and will be masked.
static Rows score_head(const Trace *t, const Model *m, int layer, int h, Rows queries, const uint16_t *keys) {
    size_t N = t->n_tokens;
    int first = m->state.batch.tokens[0].position;
    Rows scores = {.data = t->layers[layer].attention + (h * N + first) * N,
                   .type = F32,
                   .count = queries.count,
                   .width = t->n_tokens};

    Matrix matrix = {.type = F16, .rows = t->n_tokens, .cols = queries.width, .data = keys};
    matrix.block_rows = matrix.rows;
    matrix.block_cols = matrix.cols;
    m->backend->matmul(m->backend, scores, queries, &(Linear){.n_parts = 1, .part = {matrix}});
    return scores;
}

// Those columns of each row that begin at `column`.
static void copy_head(Rows head, Rows all, int column) {
    for (int t = 0; t < head.count; t++)
        memcpy(row(head, t), row(all, t) + column, head.width * sizeof(float));
}

// Turns a row of scores into shares. A sink's share is in no column, so with one they sum to less than 1.
static void share_out(float *scores, const bool *is_seen, int n, float scale, float sink) {
    float largest = sink;
    for (int p = 0; p < n; p++)
        if (is_seen[p]) largest = fmaxf(largest, scale * scores[p]);

    double sum = expf(sink - largest);
    for (int p = 0; p < n; p++) {
        scores[p] = is_seen[p] ? expf(scale * scores[p] - largest) : 0;
        sum += scores[p];
    }
    for (int p = 0; p < n; p++) scores[p] /= sum;
}

// ---- Attention ----

// Each backend has its own order within the cache, so the trace keeps a copy of the keys, rounded alike. Both
// backends of a CPU have normed and rotated them where they lie.
static void keep_keys(uint16_t *kept, size_t N, const Batch *batch, Rows qkv, const Attention *w) {
    int D = w->head_size;
    for (int t = 0; t < qkv.count; t++) {
        for (int g = 0; g < w->kv_heads; g++) {
            const float *k = row(qkv, t) + w->heads * query_stride(w) + g * D;
            uint16_t *to = kept + (g * N + batch->tokens[t].position) * D;
            for (int d = 0; d < D; d++) to[d] = to_f16(k[d]);
        }
    }
}

static void mask_window(bool *is_seen, int n, int position, int window) {
    for (int p = 0; p < n; p++) is_seen[p] = p <= position && (!window || p > position - window);
}

void trace_attention(Trace *t, const Model *m, int layer, Rows qkv) {
    const Attention *w = &m->layers[layer].attention;
    const Batch *batch = &m->state.batch;
    int N = t->n_tokens;
    uint16_t *keys = t->layers[layer - w->borrows].keys;  // (G, N, D)
    if (!w->borrows) keep_keys(keys, N, batch, qkv, w);

    Rows queries = new_rows(qkv.count, w->head_size);
    bool *is_seen = allocate(N, sizeof *is_seen);
    for (int h = 0; h < w->heads; h++) {
        size_t g = h / (w->heads / w->kv_heads);
        copy_head(queries, qkv, h * query_stride(w));
        Rows scores = score_head(t, m, layer, h, queries, keys + g * N * w->head_size);

        for (int i = 0; i < scores.count; i++) {
            mask_window(is_seen, N, batch->tokens[i].position, w->window);
            share_out(row(scores, i), is_seen, N, w->scale, w->sinks ? w->sinks[h] : -INFINITY);
        }
    }
    free(queries.data);
    free(is_seen);
}

// ---- Latent attention ----

static void mask_chosen(bool *is_seen, int n, const int *chosen, int n_chosen) {
    memset(is_seen, 0, n * sizeof *is_seen);
    for (int i = 0; i < n_chosen; i++) is_seen[chosen[i]] = true;
}

// All heads have the same keys: the rows of the cache. A session's pages are in order, so those are a matrix.
void trace_latent_attention(Trace *t, const Model *m, int layer, Rows absorbed, const int *positions) {
    const Latent *w = &m->layers[layer].latent;
    int N = t->n_tokens;
    int top_k = w->indexer.top_k;

    Rows queries = new_rows(absorbed.count, latent_width(w));
    bool *is_seen = allocate(N, sizeof *is_seen);
    for (int h = 0; h < w->heads; h++) {
        copy_head(queries, absorbed, h * latent_width(w));
        Rows scores = score_head(t, m, layer, h, queries, w->cache);

        for (int i = 0; i < scores.count; i++) {
            int position = m->state.batch.tokens[i].position;
            if (top_k) {
                mask_chosen(is_seen, N, positions + (size_t)i * top_k, MIN(position + 1, top_k));
            } else {
                mask_window(is_seen, N, position, 0);
            }
            share_out(row(scores, i), is_seen, N, w->scale, -INFINITY);
        }
    }
    free(queries.data);
    free(is_seen);
}
