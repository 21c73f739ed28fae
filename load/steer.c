/* steer.c: reads steering vectors, and gives them to a model.
 *
 * A direction in the residual stream often stands for something: a mood, a language, a readiness to stop
 * thinking. To add it to every token is to steer the model that way. The file has a vector for each depth at
 * which to do so, named as in a trace: hidden_states.N is added after N layers. */
#include "load/steer.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/json.h"
#include "load/formats.h"
#include "load/safetensors.h"

#define PREFIX "hidden_states"

// ---- Reading ----

// A file's own name may hold a colon too.
static bool split_scale(Path *file, float *scale, const char *given, Error *error) {
    const char *colon = strrchr(given, ':');
    bool has_scale = colon && !file_exists(given);
    int length = (int)(has_scale ? (size_t)(colon - given) : strlen(given));
    snprintf(file->text, sizeof file->text, "%.*s", length, given);
    *scale = 1;
    if (!has_scale) return true;

    // Read as JSON, a number is the same in any locale.
    Text number = {0};
    const char *digits = colon + 1 + (colon[1] == '+' || colon[1] == '-');
    text_printf(&number, "%s%s%s", colon[1] == '-' ? "-" : "", *digits == '.' ? "0" : "", digits);
    cJSON *value = json_parse(number.data, number.length, &(Error){0});
    *scale = cJSON_IsNumber(value) ? (float)value->valuedouble : NAN;
    cJSON_Delete(value);
    text_free(&number);

    if (isfinite(*scale)) return true;
    return fail(error, "there is no such file, and \"%s\" is no scale", colon + 1);
}

// The N of hidden_states.N, or -1.
static long depth_of(const char *name) {
    const char *dot = name + strlen(PREFIX);
    if (*dot != '.' || !isdigit((unsigned char)dot[1])) return -1;
    char *end;
    long depth = strtol(dot + 1, &end, 10);
    return *end ? -1 : depth;
}

static bool check_vector(const Steering *s, const Tensor *t, long depth, Error *error) {
    if (depth < 0) return fail(error, "%s should be named " PREFIX ".N, for a number of layers N", t->name);
    if (depth >= s->n_depths)
        return fail(error, "it has %s, but the model has %d layers", t->name, s->n_depths - 1);
    if (s->vectors[depth]) return fail(error, "it has two vectors for the depth %ld", depth);
    if (!t->is_float) return fail(error, "%s is of %s. Save it as float32", t->name, t->dtype);

    long long width = t->n_dimensions ? t->shape[t->n_dimensions - 1] : 1;
    if (width != s->width)
        return fail(error, "%s has %lld channels, but the model's hidden size is %d", t->name, width,
                    s->width);
    if (t->count != (size_t)width)
        return fail(error, "%s holds %zu vectors, as a trace does. Take one, or their mean", t->name,
                    t->count / s->width);
    return true;
}

static bool read_vector(Steering *s, const Tensor *t, float scale, Error *error) {
    long depth = depth_of(t->name);
    if (!check_vector(s, t, depth, error)) return false;

    float *vector = allocate(s->width, sizeof *vector);
    s->vectors[depth] = vector;
    format_decode(vector, t->type, t->data, 0, s->width);
    for (int c = 0; c < s->width; c++) {
        vector[c] *= scale;
        if (!isfinite(vector[c])) return fail(error, "%s, times the scale, is NaN or infinite", t->name);
    }
    return true;
}

static bool read_vectors(Steering *s, const Tensors *tensors, float scale, Error *error) {
    bool has_any = false;
    for (int i = 0; i < tensors_count(tensors); i++) {
        const Tensor *t = tensors_at(tensors, i);
        if (!starts_with(t->name, PREFIX)) continue;
        if (!read_vector(s, t, scale, error)) return false;
        has_any = true;
    }
    if (has_any) return true;
    return fail(error, "it has no tensor named " PREFIX ".N. Its first is %s", tensors_at(tensors, 0)->name);
}

bool steering_read(Steering *out, const char *file_and_scale, int n_layers, int hidden_size, Error *error) {
    *out = (Steering){.n_depths = n_layers + 1, .width = hidden_size};
    out->vectors = allocate(out->n_depths, sizeof *out->vectors);

    Path file;
    float scale;
    Tensors *tensors = NULL;
    if (split_scale(&file, &scale, file_and_scale, error)) tensors = tensors_open_file(file.text, error);
    bool ok = tensors && read_vectors(out, tensors, scale, error);
    tensors_close(tensors);
    if (!ok) return fail(error, "--steer %s: %s", file_and_scale, error->message);

    // Even to add zeros could change a bit, since -0 + 0 is 0.
    if (scale == 0) steering_free(out);
    return true;
}

void steering_free(Steering *steering) {
    for (int i = 0; i < steering->n_depths; i++) free(steering->vectors[i]);
    free((void *)steering->vectors);
    *steering = (Steering){0};
}

// ---- Installing ----

static float *copy_to_backend(Backend *b, const float *values, size_t count) {
    float *copy = b->allocate(b, count * sizeof *copy);
    if (copy) b->write(b, copy, values, count * sizeof *copy);
    return copy;
}

static bool install_in_stage(Model *m, const Steering *s) {
    // residual.c needs a row of ones for each token.
    size_t count = (size_t)m->info.limits.max_tokens * s->width;
    float *ones = allocate(count, sizeof *ones);
    for (size_t i = 0; i < count; i++) ones[i] = 1;
    m->ones = (Rows){.type = F32, .count = m->info.limits.max_tokens, .width = s->width};
    m->ones.data = copy_to_backend(m->backend, ones, count);
    free(ones);
    if (!m->ones.data) return false;

    // The depth between two stages belongs to the later one.
    m->steering = allocate(m->n_layers + 1, sizeof *m->steering);
    PUSH(&m->buffers, (void *)m->steering);
    for (int i = 0; i < m->n_layers + (m->is_last ? 1 : 0); i++) {
        const float *vector = s->vectors[m->first_layer + i];
        if (!vector) continue;
        m->steering[i] = copy_to_backend(m->backend, vector, s->width);
        if (!m->steering[i]) return false;
    }
    return true;
}

static uint64_t hash_of(const Steering *s) {
    uint64_t hash = 0;
    for (int depth = 0; depth < s->n_depths; depth++) {
        hash = scramble(hash);
        for (int c = 0; s->vectors[depth] && c < s->width; c++)
            hash = scramble(hash + float_bits(s->vectors[depth][c]));
    }
    return hash;
}

bool steering_install(Model *last, const Steering *steering, Error *error) {
    if (!steering->vectors) return true;
    last->info.steering_hash = hash_of(steering);
    for (Model *m = last; m; m = m->previous)
        if (!install_in_stage(m, steering))
            return fail(error, "%s has no room for --steer", m->backend->name);
    return true;
}
