/* model.c: opens a model: reads its config, and chooses the device on which build.c is to put it. */
#include <stdio.h>
#include <stdlib.h>

#include "lib/account.h"
#include "load/archive.h"
#include "load/build.h"
#include "load/int4.h"
#include "load/steer.h"

static Limits choose_limits(const Config *c, const Options *o, bool gpu) {
    int spans = o->max_num_seqs ? o->max_num_seqs : 64;
    int tokens = o->max_num_batched_tokens;
    if (!tokens) tokens = MAX(gpu ? 2048 : 512, spans);
    return (Limits){
        .max_tokens = tokens,
        .max_spans = MIN(spans, tokens),
        .max_outputs = MIN(MAX(2 * spans, 64), tokens),
        .max_context = o->max_model_len ? o->max_model_len : c->context,
    };
}

// The first card has passed its trial. Whoever asks for more wants them, so there is no going back to the
// CPU.
static Model *start_pipeline(const Config *c, Placement place, const Options *o, Error *error) {
    Model *m = NULL;
    int card = place.n_stages - 1;  // the last first, since it is the one that may be missing
    while (card > 0 && trial_passes(c, card, place.limits.max_tokens, o, error)) card--;
    if (card == 0) m = build_start(c, place, o, error);

    if (!m) error_set(error, "--pipeline-parallel-size %d cannot be had: %s", place.n_stages, error->message);
    return m;
}

static Model *start_on_best_device(const Config *c, const Options *o, Error *error) {
    if (o->device == DEVICE_AUTO || o->device == DEVICE_CUDA) {
        Placement gpu = {.device = DEVICE_CUDA,
                         .n_stages = MAX(o->pipeline_parallel_size, 1),
                         .limits = choose_limits(c, o, true)};
        if (trial_passes(c, 0, gpu.limits.max_tokens, o, error)) {
            if (gpu.n_stages > 1) return start_pipeline(c, gpu, o, error);
            Model *m = build_start(c, gpu, o, error);
            if (m) return m;
        }
        if (o->device == DEVICE_CUDA) {
            error_set(error, "cannot use a GPU: %s", error->message);
            return NULL;
        }
        fprintf(stderr, "ponder: using the CPU, not a GPU: %s\n", error->message);
    }

    Placement cpu = {.device = o->device == DEVICE_PLAIN ? DEVICE_PLAIN : DEVICE_CPU,
                     .n_stages = 1,
                     .limits = choose_limits(c, o, false)};
    return build_start(c, cpu, o, error);
}

// A launch line that was meant for other hardware still runs, and no less exactly.
static void warn_of_unused_options(const Model *m, const Config *c, const Options *o) {
    if (o->pipeline_parallel_size > 1 && !m->info.is_gpu)
        fprintf(stderr, "ponder: warning: --pipeline-parallel-size %d is not honoured on a CPU\n",
                o->pipeline_parallel_size);
    if (o->fp8_cache && !m->info.is_gpu)
        fputs("ponder: warning: --kv-cache-dtype fp8 is not honoured on a CPU, whose cache stays f16\n",
              stderr);
    if (o->fp8_cache && m->info.is_gpu && c->layers[0].compressed)
        fputs(
            "ponder: warning: --kv-cache-dtype fp8 is not honoured with latent attention, whose cache stays f16\n",
            stderr);
    if (o->fp8_prompts && !m->backend->fp8_prompts)
        fputs(
            "ponder: warning: --fp8-prompts is not honoured: it needs a card of sm_89 or sm_120, and a build "
            "for that card with CUDA 12.4 or later\n",
            stderr);
}

// Experts are left out, as --fp8-prompts leaves them out.
static bool has_fp8_matrices(const Model *last) {
    for (const Model *m = last; m; m = m->previous) {
        for (const Layer *w = m->layers; w < m->layers + m->n_layers; w++) {
            const Linear *all[] = {&w->attention.qkv, &w->attention.out, &w->mlp.gate_up, &w->mlp.down,
                                   &w->delta_net.in,  &w->delta_net.out, &w->latent.q_up, &w->latent.out};
            for (size_t i = 0; i < COUNT(all); i++)
                if (all[i]->n_parts && all[i]->part[0].type == FP8) return true;
        }
    }
    return false;
}

static bool has_mtp_head(const Config *c, const Tensors *tensors) {
    if (!c->family->mtp_head) return false;
    return !tensors || tensors_find(tensors, "mtp.fc.weight") || quantized_codes(tensors, "mtp.fc");
}

// The ordinary load then finds those matrices among the tensors, and has nothing left to quantize.
static bool quantize_to_int4(Model *m, const Config *c, const Checkpoint *checkpoint, Options *o,
                             Error *error) {
    bool with_mtp = has_mtp_head(c, o->dummy_weights ? NULL : checkpoint->tensors);
    m->int4 = int4_open(c, checkpoint, with_mtp, o, error);
    if (!m->int4) return false;
    m->stand_ins = m->int4->tensors;
    o->quantization = QUANTIZE_NONE;
    return true;
}

// A GPU's trial makes up weights of the kind that the config names. A GGUF's config names none, and int4 is
// only an option, so for those two it is told to try packed ones.
static Config config_for_trial(const Config *c, const Tensors *tensors, const Options *o) {
    bool is_packed = o->quantization == QUANTIZE_INT4 || tensors_have_packed(tensors);

    Config tried = *c;
    if (is_packed) {
        tried.fp8 = true;
        tried.scheme = (Scheme){.bits = 4, .group = 32};
    }
    return tried;
}

static Model *open_with_config(const Config *c, Checkpoint *checkpoint, Options asked, Error *error) {
    Options o = asked;
    if (!o.dummy_weights && !checkpoint_read_tensors(checkpoint, error)) return NULL;
    if (o.max_model_len > c->context) {
        error_set(error, "--max-model-len %d is more than the model's %d positions", o.max_model_len,
                  c->context);
        return NULL;
    }
    const Tensors *tensors = o.dummy_weights ? NULL : checkpoint->tensors;
    bool may_go_without_head = o.speculate == SPECULATE_AUTO && tensors && has_mtp_head(c, tensors);
    if (o.speculate == SPECULATE_AUTO) o.speculate = may_go_without_head ? SPECULATE_MTP : SPECULATE_NGRAM;

    const Config tried = config_for_trial(c, tensors, &o);
    Model *m = start_on_best_device(&tried, &o, error);
    if (!m) return NULL;
    warn_of_unused_options(m, c, &o);
    bool ok = o.quantization != QUANTIZE_INT4 || quantize_to_int4(m, c, checkpoint, &o, error);
    if (ok && build_fill(m, c, tensors, &o, error)) return m;
    model_close(m);
    if (!ok || !may_go_without_head) return NULL;

    // Nobody asked for the head, so a fault in it, or its size, must not keep the model from running.
    Error with_head = *error;
    asked.speculate = SPECULATE_NGRAM;
    m = open_with_config(c, checkpoint, asked, error);
    if (m) load_warning("the MTP head is not used: %s", with_head.message);
    return m;
}

// The config does not outlive this call. All that the forward pass needs of it is then in the layers.
static Model *load_model(Checkpoint *checkpoint, const Options *o, Error *error) {
    // Tensors that cannot be read are no fault of the config's, whose faults come first.
    if (checkpoint->need == HUB_EVERYTHING) checkpoint_read_tensors(checkpoint, &(Error){0});

    // Steering vectors are checked first, so that a wrong file fails before a long load.
    Config config;
    Steering steering = {0};
    bool ok = config_read(&config, checkpoint, error);
    if (ok && config.has_idle_rope_factor)
        load_warning("RoPE's factor is not applied: it needs a rope_type beside it, such as linear or yarn");
    if (ok && o->steer) ok = steering_read(&steering, o->steer, config.n_layers, config.hidden_size, error);

    Model *m = ok ? open_with_config(&config, checkpoint, *o, error) : NULL;
    if (m) {
        m->info.n_layers = config.n_layers;
        m->info.hidden_size = config.hidden_size;
    }
    if (m && o->fp8_prompts && !has_fp8_matrices(m))
        load_warning("--fp8-prompts is not honoured: no matrix that it applies to is FP8. "
                     "Use an FP8 checkpoint, or --quantization fp8");
    if (m && !steering_install(m, &steering, error)) {
        model_close(m);
        m = NULL;
    }

    steering_free(&steering);
    free(config.layers);
    return m;
}

Model *model_open(Checkpoint *checkpoint, const Options *o, Error *error) {
    if (o->prefix_cache_dir_bytes && !o->prefix_cache_dir) {
        error_set(error, "--prefix-cache-dir-bytes needs --prefix-cache-dir");
        return NULL;
    }
    if (!o->prefix_cache_dir) return load_model(checkpoint, o, error);

    // The archive comes first, so that a wrong folder fails before a long load.
    Archive *archive = archive_open(checkpoint, o, error);
    Model *m = archive ? load_model(checkpoint, o, error) : NULL;
    if (m && archive_start(archive, m, o, error)) {
        m->info.archive = archive;
        return m;
    }
    archive_close(archive);
    model_close(m);
    return NULL;
}

const ModelInfo *model_info(const Model *m) { return &m->info; }

Shape model_shape(const Model *m) {
    return (Shape){.vocab_size = m->info.vocab_size,
                   .n_layers = m->info.n_layers,
                   .hidden_size = m->info.hidden_size,
                   .max_context = m->info.limits.max_context};
}

typedef struct {
    Pass *pass;
    Summary *out;
    Model *model;
    const Batch *batch;
    Error *error;
    bool ok;
} PassCall;

static void call_pass(void *context) {
    PassCall *call = context;
    call->ok = call->pass(call->out, call->model, call->batch, call->error);
}

PassEnd model_attempt(Pass *pass, Summary *out, Model *m, const Batch *batch, Error *error) {
    PassCall call = {.pass = pass, .out = out, .model = m, .batch = batch, .error = error};
    if (!attempt_alone(call_pass, &call, error)) return PASS_CUT_SHORT;
    return call.ok ? PASS_DONE : PASS_FAILED;
}

void model_close(Model *m) {
    if (!m) return;
    archive_close(m->info.archive);
    Int4 *int4 = m->int4;
    build_free(m);
    int4_close(int4);
}
