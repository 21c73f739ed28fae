/* memory.c: shares out a device's memory: activations for the largest step, and a cache as large as fits.
 *
 *   1. Activations
 *   2. The cache     pages of keys and values, and slots of recurrent state
 *   3. Copies        one page or slot, to the host and back */
#include "load/memory.h"

#include <stdio.h>
#include <stdlib.h>

#include "lib/threads.h"

static int all_layers(const Model *m) { return m->n_layers + (m->has_drafter ? 1 : 0); }

double memory_left(Backend *b, const Options *o) {
    size_t available, total;
    b->memory(b, &available, &total);
    if (!b->is_gpu) return 0.95 * (double)available;

    double share = o->gpu_memory_utilization ? o->gpu_memory_utilization : 0.9;
    return fmax(0, (double)available - (1 - share) * (double)total);
}

// ---- 1. Activations ---------------------------------------------------------

static Rows rows_of(Type type, int count, int width) {
    return (Rows){.type = type, .count = count, .width = width};
}

// Widens the rows to hold what one layer puts in them.
static void widen(Rows *rows, Type type, int count, int width) {
    *rows = rows_of(type, count, MAX(rows->width, width));
}

static void *reserve(Backend *b, size_t bytes, Error *error) {
    void *memory = b->allocate(b, bytes);
    if (!memory)
        error_set(
            error,
            "%s has no room for %.2f GiB of activations. Lower --max-num-batched-tokens or --max-num-seqs",
            b->name, (double)bytes / GIB);
    return memory;
}

// What only some families' layers need.
static void widen_for_others(RunState *s, const Layer *w, Type input_type, int T) {
    widen(&s->scores, F32, T, n_scores(&w->experts.router));
    widen(&s->projected, F32, T, projected_width(&w->delta_net));
    widen(&s->mixed, F32, T, mixed_width(&w->delta_net));
    widen(&s->gated, input_type, T, w->delta_net.value_heads * w->delta_net.value_size);
    widen(&s->input_gate, F32, T, w->input.size);

    const Latent *latent = &w->latent;
    widen(&s->low_q, F32, T, latent->q_rank);
    widen(&s->normed_q, input_type, T, latent->q_rank);
    widen(&s->q, F32, T, latent->heads * (latent->plain_size + latent->rotated));
    widen(&s->kv, F32, T, latent_width(latent));
    widen(&s->absorbed, F32, T, latent->heads * latent_width(latent));
    widen(&s->gathered, input_type, T, latent->heads * latent->rank);
    widen(&s->heads, input_type, T, latent->heads * latent->value_size);
    widen(&s->index_q, F32, T, latent->indexer.heads * latent->indexer.head_size);
    widen(&s->index_k, F32, T, latent->indexer.head_size + latent->indexer.heads);
}

bool memory_for_activations(Model *m, int hidden_size, Error *error) {
    Backend *b = m->backend;
    RunState *s = &m->state;
    int T = m->info.limits.max_tokens;
    int outputs = m->info.limits.max_outputs;

    // What only a matmul reads may be in the backend's narrower input_type.
    s->x = rows_of(F32, T, hidden_size);
    s->final = rows_of(F32, T, hidden_size);
    s->normed = rows_of(b->input_type, T, hidden_size);
    s->chosen = rows_of(b->input_type, outputs, hidden_size);
    s->logits = rows_of(F32, outputs, m->info.vocab_size);
    s->branch = rows_of(F32, T, hidden_size);
    s->sum = rows_of(F32, T, hidden_size);
    s->embedded = rows_of(F32, T, m->n_layers * m->layer_embedding.size);
    s->reprojected = s->embedded;

    // The rest must suit the widest layer.
    int selected = 0;
    int positions = 0;
    for (int i = 0; i < all_layers(m); i++) {
        const Layer *w = &m->layers[i];
        widen(&s->qkv, F32, T, qkv_width(&w->attention));
        widen(&s->heads, b->input_type, T, w->attention.heads * w->attention.head_size);
        widen(&s->intermediate, b->input_type, T, w->mlp.intermediate_size);
        widen_for_others(s, w, b->input_type, T);
        selected = MAX(selected, n_selected(&w->experts.router));
        positions = MAX(positions, w->latent.indexer.top_k);
    }

    Rows *all[] = {&s->x,           &s->final,      &s->normed,   &s->qkv,          &s->heads,
                   &s->projected,   &s->mixed,      &s->gated,    &s->intermediate, &s->scores,
                   &s->chosen,      &s->logits,     &s->branch,   &s->sum,          &s->embedded,
                   &s->reprojected, &s->input_gate, &s->low_q,    &s->normed_q,     &s->q,
                   &s->kv,          &s->absorbed,   &s->gathered, &s->index_q,      &s->index_k};
    for (size_t i = 0; i < COUNT(all); i++) {
        if (all[i]->width == 0) continue;
        all[i]->data = reserve(b, (size_t)all[i]->count * all[i]->width * type_size(all[i]->type), error);
        if (!all[i]->data) return false;
    }
    if (selected) {
        s->selected = reserve(b, (size_t)T * selected * sizeof *s->selected, error);
        if (!s->selected) return false;
    }
    if (positions) {
        s->positions = reserve(b, (size_t)T * positions * sizeof *s->positions, error);
        if (!s->positions) return false;
    }

    int rotated = 0;
    for (int i = 0; i < m->n_ropes; i++) rotated += m->ropes[i].rotated;
    s->rotations = allocate((size_t)T * rotated, sizeof *s->rotations);
    if (m->previous) s->passed = allocate((size_t)T * hidden_size, sizeof *s->passed);
    return true;
}

// ---- 2. The cache -----------------------------------------------------------

// One layer's share of a page: its keys, which take as much as its values; or its latents and its indexer's
// keys. Then its share of a slot's two parts.
static size_t key_bytes(const Attention *w) {
    return w->borrows ? 0 : (size_t)w->kv_heads * PAGE_TOKENS * cached_head_bytes(w);
}

static size_t latent_bytes(const Latent *w) { return sizeof *w->cache * PAGE_TOKENS * latent_width(w); }

static size_t index_bytes(const Indexer *w) {
    return w->reuses ? 0 : sizeof *w->keys * PAGE_TOKENS * w->head_size;
}

static size_t history_bytes(const DeltaNet *w) {
    return (size_t)MAX(w->conv_taps - 1, 1) * mixed_width(w) * sizeof *w->conv_history;
}

static size_t state_bytes(const DeltaNet *w) {
    return (size_t)w->value_heads * w->key_size * w->value_size * sizeof *w->states;
}

static const char *way_to_more_cache(const ModelInfo *info, const Options *o) {
    if (o->cache_bytes) return ", or raise --kv-cache-memory-bytes";
    return info->is_gpu ? ", or raise --gpu-memory-utilization" : "";
}

// Shares `room` bytes between pages and slots.
static bool plan_cache(ModelInfo *info, const Options *o, double room, Error *error) {
    Limits *limits = &info->limits;
    int context_pages = CEIL_DIV(limits->max_context, PAGE_TOKENS);
    double one_context = context_pages * info->page_bytes;
    double all_slots = (2 * limits->max_spans + 32) * info->slot_bytes;

    // A GPU's cache takes all the room. A CPU's is content with one full context or 4 GiB of pages, and two
    // states for each sequence.
    double bytes = info->is_gpu ? room : fmin(room, fmax(4 * GIB, one_context) + all_slots);

    // Under `ulimit -v` even untouched pages count, and the requests and their threads need addresses too.
    if (!info->is_gpu) bytes = fmin(bytes, (double)address_space_left() / 2);
    if (o->cache_bytes) bytes = (double)o->cache_bytes;
    if (bytes > room)
        return fail(error, "--kv-cache-memory-bytes asks for %.2f GiB, and %.2f GiB is free", bytes / GIB,
                    room / GIB);

    // The slots get what one context leaves, up to three quarters. If memory is short they still get a
    // quarter, at the cost of a context that nobody asked for.
    double for_slots = fmin(bytes * 3 / 4, bytes - one_context);
    for_slots = fmax(for_slots, o->max_model_len ? 0 : bytes / 4);
    if (info->slot_bytes) info->n_slots = (int)fmax(2, fmin(for_slots, all_slots) / info->slot_bytes);

    // The pages get the rest.
    double pages = floor((bytes - info->n_slots * info->slot_bytes) / fmax(info->page_bytes, 1));
    info->n_pages = (int)fmin(pages, fmax(context_pages, 1 << 17));
    if (pages >= context_pages) return true;

    // They cannot hold a whole context. Shorten it, unless its length was asked for.
    if (pages < 1 || o->max_model_len)
        return fail(error,
                    "a context of %d tokens needs %.3g GiB of cache, and there is room for %.3g GiB. Lower "
                    "--max-model-len%s",
                    limits->max_context, (one_context + 2 * info->slot_bytes) / GIB, bytes / GIB,
                    way_to_more_cache(info, o));
    limits->max_context = info->n_pages * PAGE_TOKENS;
    fprintf(stderr, "ponder: the cache holds %d tokens, so that is the longest context\n",
            limits->max_context);
    return true;
}

static bool give_cache(Layer *layer, Backend *b, const ModelInfo *info) {
    if (layer->recurrent) {
        DeltaNet *w = &layer->delta_net;
        w->conv_history = b->allocate(b, info->n_slots * history_bytes(w));
        w->states = b->allocate(b, info->n_slots * state_bytes(w));
        return w->conv_history && w->states;
    }
    if (layer->compressed) {
        Latent *w = &layer->latent;
        size_t for_index = info->n_pages * index_bytes(&w->indexer);
        w->cache = b->allocate(b, info->n_pages * latent_bytes(w));
        if (for_index) w->indexer.keys = b->allocate(b, for_index);
        return w->cache && (w->indexer.keys || !for_index);
    }

    Attention *w = &layer->attention;
    if (w->borrows) {
        const Attention *lender = &(layer - w->borrows)->attention;
        w->keys = lender->keys;
        w->values = lender->values;
        return true;
    }
    w->keys = b->allocate(b, info->n_pages * key_bytes(w));
    w->values = b->allocate(b, info->n_pages * key_bytes(w));
    return w->keys && w->values;
}

typedef struct {
    double page, slot;
} CacheBytes;

// One page, or one slot, has a part in each layer.
static CacheBytes cache_bytes_of(const Model *stage) {
    CacheBytes bytes = {0};
    for (int i = 0; i < all_layers(stage); i++) {
        const Layer *w = &stage->layers[i];
        if (w->recurrent) {
            bytes.slot += (double)(history_bytes(&w->delta_net) + state_bytes(&w->delta_net));
        } else if (w->compressed) {
            bytes.page += (double)(latent_bytes(&w->latent) + index_bytes(&w->latent.indexer));
        } else {
            bytes.page += 2 * (double)key_bytes(&w->attention);
        }
    }
    return bytes;
}

// Each stage of a pipeline holds its share of the cache, so the first to fill up sets the size of the whole.
static double room_for_cache(const Model *last) {
    double room = INFINITY;
    for (const Model *m = last; m; m = m->previous) {
        CacheBytes own = cache_bytes_of(m);
        double of_pages = own.page ? own.page / last->info.page_bytes : 0;
        double of_slots = own.slot ? own.slot / last->info.slot_bytes : 0;
        room = fmin(room, m->room / fmax(of_pages, of_slots));
    }
    return room;
}

bool memory_for_cache(Model *last, const Options *o, Error *error) {
    ModelInfo *info = &last->info;
    const Model *stage = last;
    do {
        CacheBytes own = cache_bytes_of(stage);
        info->page_bytes += own.page;
        info->slot_bytes += own.slot;
        stage = stage->previous;
    } while (stage);
    if (!plan_cache(info, o, room_for_cache(last), error)) return false;

    for (Model *m = last; m; m = m->previous) {
        Backend *b = m->backend;
        for (int i = 0; i < all_layers(m); i++) {
            if (give_cache(&m->layers[i], b, info)) continue;
            double bytes = info->n_pages * info->page_bytes + info->n_slots * info->slot_bytes;
            const char *flag =
                b->is_gpu && !o->cache_bytes ? "gpu-memory-utilization" : "kv-cache-memory-bytes";
            return fail(error, "%s has no room for a cache of %.2f GiB. Lower --%s", b->name, bytes / GIB,
                        flag);
        }
    }
    return true;
}

// ---- 3. Copies --------------------------------------------------------------

typedef struct {  // of one cell, part by part
    Cell cell;
    bool to_host;
    char *host;  // where the next part is, or goes
    bool ok;
} Copy;

static void copy_part(Copy *copy, const Model *stage, void *array, size_t bytes) {
    if (!bytes || !copy->ok) return;
    Backend *b = stage->backend;
    char *part = (char *)array + copy->cell.number * bytes;
    if (copy->to_host) {
        copy->ok = b->read(b, copy->host, part, bytes);
    } else {
        b->write(b, part, copy->host, bytes);
    }
    copy->host += bytes;
}

// Takes a cell's parts in the order of the layers, however those are shared among cards.
static void copy_cell(Copy *copy, const Model *stage) {
    if (stage->previous) copy_cell(copy, stage->previous);
    for (int i = 0; i < all_layers(stage); i++) {
        const Layer *w = &stage->layers[i];
        if (w->recurrent != copy->cell.is_slot) continue;
        if (w->recurrent) {
            copy_part(copy, stage, w->delta_net.conv_history, history_bytes(&w->delta_net));
            copy_part(copy, stage, w->delta_net.states, state_bytes(&w->delta_net));
        } else if (w->compressed) {
            copy_part(copy, stage, w->latent.cache, latent_bytes(&w->latent));
            copy_part(copy, stage, w->latent.indexer.keys, index_bytes(&w->latent.indexer));
        } else {
            copy_part(copy, stage, w->attention.keys, key_bytes(&w->attention));
            copy_part(copy, stage, w->attention.values, key_bytes(&w->attention));
        }
    }
}

bool memory_read_cell(void *host, const Model *last, Cell cell) {
    Copy copy = {.cell = cell, .to_host = true, .host = host, .ok = true};
    copy_cell(&copy, last);
    return copy.ok;
}

void memory_write_cell(const Model *last, Cell cell, const void *host) {
    copy_cell(&(Copy){.cell = cell, .host = (char *)host, .ok = true}, last);
}
