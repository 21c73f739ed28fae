/* build.c: puts a model on a device: opens the backend, loads the weights, and sizes the cache.
 *
 * A model is a chain of stages, linked from the last to the first. Usually there is just one. With
 * --pipeline-parallel-size there is one for each card, and each has some of the layers with their part of the
 * cache. A page's number means the same in all of them, so the engine sees one model.
 *
 *   1. Opening the backends
 *   2. Sharing out the layers
 *   3. Loading */
#include "load/build.h"

#include <stdio.h>
#include <stdlib.h>

#include "lib/account.h"
#include "load/int4.h"
#include "load/loader.h"
#include "load/memory.h"

// ---- 1. Opening the backends ------------------------------------------------

// cuda.cu replaces this function.
__attribute__((weak)) Backend *cuda_open(const Workload *workload, Error *error) {
    (void)workload;
    error_set(error, "this binary was built without CUDA");
    return NULL;
}

// A card is opened for all the layers, since its share of them will depend on the memory that it then has.
static Backend *open_card(const Config *c, int card, Limits limits, const Options *o, Error *error) {
    Layer *layers = duplicate(c->layers, (c->n_layers + 1) * sizeof *layers);
    for (int i = 0; i <= c->n_layers; i++) layers[i].attention.fp8_cache = o->fp8_cache;

    Workload workload = {
        .limits = limits,
        .hidden_size = c->hidden_size,
        .vocab_size = c->vocab_size,
        .n_layers = c->n_layers + (o->speculate == SPECULATE_MTP ? 1 : 0),
        .layers = layers,
        .card = card,
        .fp8_prompts = o->fp8_prompts,
        .no_graphs = o->enforce_eager,
    };
    Backend *b = cuda_open(&workload, error);
    free(layers);
    return b;
}

static void release_backend(void *b) { ((Backend *)b)->close(b); }

static Model *start_stage(const Config *c, Placement place, int stage, const Options *o, Error *error) {
    const CpuKernels *kernels = NULL;
    Backend *b;
    if (place.device == DEVICE_CUDA) {
        b = open_card(c, place.first_card + stage, place.limits, o, error);
    } else if (place.device == DEVICE_PLAIN) {
        b = plain_open();
    } else {
        bool is_exact = place.is_reference || (o->exact_inputs && !environment_or("PONDER_SIMD", NULL));
        kernels = is_exact ? cpu_choose_exact() : cpu_choose(error);
        b = kernels ? kernels->open(o->threads) : NULL;
    }
    if (!b) return NULL;
    hold(b, release_backend);

    Model *m = allocate(1, sizeof *m);
    m->backend = b;
    m->kernels = kernels;
    m->is_last = stage == place.n_stages - 1;
    m->has_drafter = m->is_last && o->speculate == SPECULATE_MTP;
    m->info = (ModelInfo){.vocab_size = c->vocab_size,
                          .limits = place.limits,
                          .device = b->name,
                          .is_gpu = b->is_gpu,
                          .has_drafter = m->has_drafter};
    for (int i = 0; i < c->n_layers; i++)
        if (c->layers[i].sparse) m->info.has_experts = true;
    m->n_layers = c->n_layers;
    m->layers = allocate(c->n_layers + 1, sizeof *m->layers);
    m->n_ropes = c->n_ropes;
    memcpy(m->ropes, c->ropes, sizeof m->ropes);
    return m;
}

Model *build_start(const Config *c, Placement place, const Options *o, Error *error) {
    if (place.n_stages > c->n_layers) {
        error_set(error, "%d cards are more than the model's %d layers", place.n_stages, c->n_layers);
        return NULL;
    }

    Model *last = NULL;
    Model **link = &last;
    for (int stage = place.n_stages - 1; stage >= 0; stage--) {
        *link = start_stage(c, place, stage, o, error);
        if (!*link) {
            build_free(last);
            return NULL;
        }
        link = &(*link)->previous;
    }

    if (place.n_stages > 1) {
        snprintf(last->devices, sizeof last->devices, "%d cards (%s)", place.n_stages, last->backend->name);
        last->info.device = last->devices;
    }
    return last;
}

void build_free(Model *m) {
    if (!m) return;
    build_free(m->previous);
    let_go(m->backend);
    m->backend->close(m->backend);
    for (int i = 0; i < m->buffers.count; i++) free(m->buffers.items[i]);
    free(m->buffers.items);
    free(m->layers);
    free(m->state.rotations);
    free(m->state.passed);
    free(m);
}

// ---- 2. Sharing out the layers ----------------------------------------------

// One walk over a stage's tensors. While measuring, it only checks their names and shapes and adds up bytes.
static bool walk(Model *stage, Loader loader, bool measuring) {
    loader.model = stage;
    loader.measuring = measuring;
    return weights_load(loader);
}

// Only the residual stream passes from card to card. So a stage cannot begin where a later layer needs more
// of an earlier one: its cache, its indexer's choice, or what was made of the embedding.
static bool may_begin_stage(const Config *c, int first) {
    if (c->layers[first].latent.indexer.reuses || c->layers[first].input.size) return false;
    for (int i = first; i < c->n_layers; i++)
        if (i - c->layers[i].attention.borrows < first) return false;
    return true;
}

// The layer nearest to `wanted`, from `least` to under `end`, at which a stage may begin; or -1.
static int find_cut(const Config *c, int wanted, int least, int end) {
    int best = -1;
    for (int i = least; i < end; i++)
        if (may_begin_stage(c, i) && (best < 0 || abs(i - wanted) < abs(best - wanted))) best = i;
    return best;
}

// The first stage also holds the embedding, and the last the output matrix. Each takes layers in proportion
// to the memory that it has beside those, so that about the same is left for each layer's cache on every
// card.
static bool share_layers(Model *last, Loader loader, const Options *o) {
    int n_layers = loader.config->n_layers;
    int n_stages = 0;
    double all_room = 0;
    for (Model *m = last; m; m = m->previous) {
        m->first_layer = n_layers;
        m->n_layers = 0;
        if (!walk(m, loader, true)) return false;
        m->room = fmax(memory_left(m->backend, o) - m->info.weight_bytes, 1);
        all_room += m->room;
        n_stages++;
    }

    // Deal them out from the end. Every stage gets at least one.
    for (Model *m = last; m; m = m->previous) {
        n_stages--;
        int share = (int)lround(n_layers * m->room / all_room);
        m->first_layer = m->previous ? find_cut(loader.config, n_layers - share, n_stages, n_layers) : 0;
        if (m->first_layer < 0)
            return fail(loader.error,
                        "this model's layers share more than the residual stream, and cannot be "
                        "cut for so many cards. Lower --pipeline-parallel-size");
        m->n_layers = n_layers - m->first_layer;
        n_layers = m->first_layer;
        all_room -= m->room;
    }
    return true;
}

// ---- 3. Loading -------------------------------------------------------------

// The bytes of all the stages' weights, loaded in another way. It spoils their counts, so no load may follow.
static double measure_otherwise(Model *last, Loader loader, Quantization quantization,
                                const Tensors *stand_ins) {
    loader.quantization = quantization;
    loader.error = &(Error){0};
    double bytes = 0;
    for (Model *m = last; m; m = m->previous) {
        m->stand_ins = stand_ins;
        bytes += walk(m, loader, true) ? m->info.weight_bytes : INFINITY;
        m->stand_ins = NULL;
    }
    return bytes;
}

static double measure_int4(Model *last, Loader loader, double room) {
    // It cannot apply to weights that are packed already.
    bool is_packed = loader.config->scheme.bits > 0 || tensors_have_packed(loader.tensors);

    Int4 *q = is_packed ? NULL : int4_outline(loader.config, last->has_drafter, room);
    const double bytes = q ? measure_otherwise(last, loader, QUANTIZE_NONE, q->tensors) : INFINITY;
    int4_close(q);
    return bytes;
}

// Names the quantization that loses least, of those that leave some room for a cache.
static Path way_to_fit(Model *last, Loader loader, double room) {
    static const struct {
        const char *name;
        Quantization quantization;
    } ways[] = {{"int8", QUANTIZE_INT8}, {"fp8", QUANTIZE_FP8}, {"int4", QUANTIZE_INT4}};

    for (size_t i = 0; i < COUNT(ways) && !last->int4; i++) {
        const Quantization q = ways[i].quantization;
        if (q == loader.quantization || (q == QUANTIZE_INT8 && last->info.is_gpu)) continue;

        const double bytes =
            q == QUANTIZE_INT4 ? measure_int4(last, loader, room) : measure_otherwise(last, loader, q, NULL);
        if (bytes <= 0.95 * room)
            return disk_path("--quantization %s, which needs %.2f GiB, or ", ways[i].name, bytes / GIB);
    }
    return disk_path("%s", last->info.is_gpu ? "a higher --gpu-memory-utilization, or " : "");
}

// Measures every stage and reserves its activations. So a wrong file, or a model that is too large, fails
// before any weight is read.
static bool check_fit(Model *last, Loader loader, const Options *o) {
    const Config *c = loader.config;
    const Model *overfull = NULL;
    double all_bytes = 0;
    double all_room = 0;
    for (Model *m = last; m; m = m->previous) {
        if (!walk(m, loader, true)) return false;
        if (!memory_for_activations(m, c->hidden_size, loader.error)) return false;
        m->room = memory_left(m->backend, o);
        if (m->info.weight_bytes > m->room) overfull = m;
        all_bytes += m->info.weight_bytes;
        all_room += m->room;
    }
    if (!overfull) return true;

    const double overfull_bytes = overfull->info.weight_bytes;
    const Path advice = way_to_fit(last, loader, all_room);
    if (!last->previous)
        return fail(loader.error,
                    "the weights need %.2f GiB, and %s has %.2f GiB to give. Try %sa smaller model",
                    all_bytes / GIB, last->backend->name, all_room / GIB, advice.text);
    return fail(
        loader.error,
        "the weights need %.2f GiB, and the cards have %.2f GiB to give: layers %d to %d need %.2f GiB "
        "of one that has %.2f. Try more cards, or %sa smaller model",
        all_bytes / GIB, all_room / GIB, overfull->first_layer,
        overfull->first_layer + overfull->n_layers - 1, overfull_bytes / GIB, overfull->room / GIB,
        advice.text);
}

bool build_fill(Model *last, const Config *c, const Tensors *tensors, const Options *o, Error *error) {
    Loader loader = {.config = c,
                     .tensors = tensors,
                     .quantization = o->quantization,
                     .fp8_cache = o->fp8_cache && last->info.is_gpu,
                     .error = error};
    if (last->previous && !share_layers(last, loader, o)) return false;
    if (!check_fit(last, loader, o)) return false;

    for (Model *m = last; m; m = m->previous) {
        if (!walk(m, loader, false)) return false;

        // Mapped weights count as free memory until they are needed, so a CPU's room is worked out, not
        // asked.
        m->room = m->info.is_gpu ? memory_left(m->backend, o) : m->room - m->info.weight_bytes;
    }

    // The last stage speaks for them all.
    for (const Model *m = last->previous; m; m = m->previous) {
        last->info.weight_bytes += m->info.weight_bytes;
        last->info.active_bytes += m->info.active_bytes;
        last->info.active_flops += m->info.active_flops;
    }
    return memory_for_cache(last, o, error);
}
