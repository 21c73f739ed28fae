/* loader.c: brings one tensor at a time from a checkpoint to a backend, and checks it on the way.
 *
 *   1. Faults and memory
 *   2. Finding tensors    in the checkpoint, or made up for --load-format dummy
 *   3. Matrices           scales, quantizing, and the count of bytes
 *   4. Parts              Linear, Norm and Mlp */
#include "load/loader.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/account.h"
#include "lib/tables.h"
#include "load/formats.h"

// ---- 1. Faults and memory ---------------------------------------------------

void loader_fault(Loader *l, const char *format, ...) {
    if (l->failed) return;
    l->failed = true;

    char message[sizeof l->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error_set(l->error, "%s", message);
}

static bool is_loading(const Loader *l) { return !l->measuring && !l->failed; }

void *loader_on_host(Loader *l, size_t bytes) {
    if (!is_loading(l)) return NULL;
    void *buffer = aligned_alloc(64, CEIL_DIV(bytes + 1, 64) * 64);
    if (buffer) {
        adopt(buffer);
        PUSH(&l->model->buffers, buffer);
    } else {
        loader_fault(l, "out of memory: could not get %zu bytes for the weights", bytes);
    }
    return buffer;
}

const void *loader_on_device(Loader *l, const void *host, size_t bytes) {
    if (!is_loading(l)) return NULL;
    Backend *b = l->model->backend;
    void *copy = b->allocate(b, bytes);
    if (copy) {
        b->write(b, copy, host, bytes);
    } else {
        loader_fault(l, "%s ran out of memory while loading the weights", b->name);
    }
    return copy;
}

const Packing *loader_keep(Loader *l, Packing *p) {
    if (l->measuring) {
        PUSH(&l->measured, p);
    } else {
        PUSH(&l->model->buffers, p);
    }
    return p;
}

void loader_end(Loader *l) {
    progress_end(&l->progress);
    for (int i = 0; i < l->measured.count; i++) free(l->measured.items[i]);
    free((void *)l->measured.items);
    for (size_t type = 0; type < COUNT(l->noise); type++) free(l->noise[type]);
}

// ---- 2. Finding tensors -----------------------------------------------------

enum { NOISE_LENGTH = 65521 };

// Weights from -1/32 to 1/32. FP8's use its whole range, and have this scale.
#define MADE_UP_SCALE (1.0f / 32 / 448)

static char *make_noise(Type type) {
    size_t size = type_size(type);
    char *noise = allocate(NOISE_LENGTH, size);
    for (int i = 0; i < NOISE_LENGTH; i++) {
        float x = (float)(scramble(i) >> 40) / (1 << 23) - 1;  // from -1 to 1
        uint32_t bits = float_bits(x / 32);
        if (type == F16) bits = to_f16(x / 32);
        if (type == BF16) bits = to_bf16(x / 32);
        if (type == FP8) bits = to_fp8(448 * x);
        memcpy(noise + i * size, &bits, size);
    }
    return noise;
}

// Copies stretches of noise again and again, since gigabytes of fresh numbers would take minutes.
static const char *make_up(Loader *l, Type type, size_t count) {
    size_t size = type_size(type);
    char *data = loader_on_host(l, count * size);
    if (!data) return NULL;
    if (!l->noise[type]) l->noise[type] = make_noise(type);

    size_t done = 0;
    while (done < count) {
        size_t from = scramble(l->seed++) % (NOISE_LENGTH / 2);
        size_t n = MIN(count - done, NOISE_LENGTH - from);
        memcpy(data + done * size, l->noise[type] + from * size, n * size);
        done += n;
    }
    return data;
}

// Any bytes will do as codes.
static void make_up_packed(Loader *l, Matrix *w) {
    const Scheme *scheme = &l->config->scheme;
    size_t groups = scheme->group ? CEIL_DIV(w->cols, scheme->group) : 1;
    const char *codes = make_up(l, FP8, (size_t)w->rows * w->cols * scheme->bits / 8);
    const char *scales = make_up(l, F16, w->rows * groups);
    w->packing = loader_keep(l, quantized_make_up(codes, scales, w->rows, w->cols, scheme));
}

const Tensor *loader_find(const Loader *l, const char *name, const char *suffix) {
    char full[256];
    snprintf(full, sizeof full, "%s%s%s", l->scope, name, suffix);
    const Tensor *t = l->model->stand_ins ? tensors_find(l->model->stand_ins, full) : NULL;
    return t || !l->tensors ? t : tensors_find(l->tensors, full);
}

static bool has_codes(const Loader *l, const char *name) {
    char module[256];
    snprintf(module, sizeof module, "%s%s", l->scope, name);
    return l->tensors && quantized_codes(l->tensors, module);
}

bool loader_has(const Loader *l, const char *name, const char *suffix) {
    return loader_find(l, name, suffix) || has_codes(l, name);
}

static void open_packed(Loader *l, Matrix *w, const char *name) {
    if (l->failed) return;
    char module[256];
    snprintf(module, sizeof module, "%s%s", l->scope, name);
    Packing *p = quantized_open(l->tensors, module, w->rows, w->cols, &l->config->scheme, l->error);
    l->failed = !p;
    if (!p) return;
    w->type = PACKED;
    w->packing = loader_keep(l, p);
}

static bool has_shape(const Tensor *t, int rows, int cols) {
    int last = t->n_dimensions - 1;
    if (last == 2 && t->shape[last] == 1 && cols > 1) last--;  // as MLX stores a convolution
    return t->count == (size_t)rows * cols && last >= 0 && t->shape[last] == cols;
}

Matrix loader_require(Loader *l, const char *name, const char *suffix, int rows, int cols, Type if_made_up) {
    Matrix w = {.type = if_made_up, .rows = rows, .cols = cols};
    const Tensor *t = loader_find(l, name, suffix);
    bool is_ready = t && (t->is_float || t->packing);
    if (!t && !l->tensors) {
        // It depends only on its name, and so is the same on whichever card it lands.
        l->seed = hash_bytes(hash_bytes(0, slice_of(l->scope)), slice_of(name));
        if (w.type == PACKED) {
            make_up_packed(l, &w);
        } else {
            w.data = make_up(l, w.type, (size_t)rows * cols);
        }
    } else if (!is_ready && has_codes(l, name)) {
        open_packed(l, &w, name);
    } else if (!t) {
        loader_fault(l, "the checkpoint has no tensor %s%s%s", l->scope, name, suffix);
    } else if (!is_ready) {
        loader_fault(l, "tensor %s has the type %s. Supported: BF16, F16, F32 and F8_E4M3", t->name,
                     t->dtype);
    } else if (!has_shape(t, rows, cols)) {
        loader_fault(l, "tensor %s does not have the shape that config.json implies, %d x %d", t->name, rows,
                     cols);
    } else if (!l->failed) {
        w.type = t->type;
        w.data = t->packing ? NULL : t->data;
        w.packing = t->packing;
    }
    return w;
}

Matrix loader_piece(Loader *l, Matrix stack, int index, int rows) {
    Matrix w = stack;
    w.rows = rows;
    if (w.packing) w.packing = loader_keep(l, quantized_piece(w.packing, index * rows, rows));
    if (w.data) w.data = (const char *)w.data + format_bytes(w.type, (size_t)index * rows * w.cols);
    return w;
}

float *loader_read_floats(Loader *l, const char *name, const char *suffix, int rows, int cols) {
    Matrix w = loader_require(l, name, suffix, rows, cols, F32);
    if (w.type == FP8) loader_fault(l, "tensor %s%s%s must not be FP8", l->scope, name, suffix);
    if (w.type == PACKED) loader_fault(l, "tensor %s%s%s must not be quantized", l->scope, name, suffix);
    if (!is_loading(l) || !w.data) return NULL;

    float *values = allocate((size_t)rows * cols, sizeof *values);
    format_decode(values, w.type, w.data, 0, rows * cols);
    return values;
}

const float *loader_floats(Loader *l, const char *name, const char *suffix, int rows, int cols, float add) {
    float *stored = loader_read_floats(l, name, suffix, rows, cols);
    if (!stored) return NULL;

    float *values = allocate((size_t)rows * cols, sizeof *values);
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < cols; c++) values[c * rows + r] = stored[r * cols + c] + add;
    const float *copy = loader_on_device(l, values, (size_t)rows * cols * sizeof *values);
    free(values);
    free(stored);
    return copy;
}

const float *loader_constant(Loader *l, int count, float value) {
    float *values = allocate(count, sizeof *values);
    for (int i = 0; i < count; i++) values[i] = value;
    const float *copy = loader_on_device(l, values, count * sizeof *values);
    free(values);
    return copy;
}

// ---- 3. Matrices ------------------------------------------------------------

// Every FP8 scheme multiplies by its scale, whatever it calls it. They differ only in the size of a block.
static void attach_scales(Loader *l, Matrix *w, const char *name) {
    const Tensor *t = loader_find(l, name, ".weight_scale_inv");
    if (!t) t = loader_find(l, name, ".weight_scale");

    // The config's blocks, if the tensor agrees with them.
    w->block_rows = l->config->block_rows;
    w->block_cols = l->config->block_cols;
    size_t down = CEIL_DIV(w->rows, w->block_rows);
    size_t count = down * CEIL_DIV(w->cols, w->block_cols);

    if (l->tensors && (!t || !t->is_float)) {
        loader_fault(
            l,
            "%s%s is FP8, but the checkpoint has no %s%s.weight_scale_inv or .weight_scale of a float type",
            l->scope, name, l->scope, name);
    } else if (t && (t->count != count || (size_t)t->shape[0] != down)) {
        // Otherwise a block is the whole matrix, or one row.
        count = t->count;
        w->block_rows = count == 1 ? w->rows : 1;
        w->block_cols = w->cols;
        if (count != 1 && (count != (size_t)w->rows || t->shape[0] != w->rows))
            loader_fault(l, "tensor %s is not one scale for each block, for each row or for the whole",
                         t->name);
    }

    float *scales = loader_on_host(l, count * sizeof *scales);
    if (!scales) return;
    for (size_t i = 0; i < count; i++) scales[i] = t ? float_at(t->data, t->type, i) : MADE_UP_SCALE;
    w->scales = scales;
}

static void quantize_to_fp8(Loader *l, Matrix *w) {
    size_t count = (size_t)w->rows * w->cols;
    size_t blocks = (size_t)CEIL_DIV(w->rows, FP8_BLOCK) * CEIL_DIV(w->cols, FP8_BLOCK);
    uint8_t *codes = loader_on_host(l, count);
    float *scales = loader_on_host(l, blocks * sizeof *scales);
    if (codes && scales) {
        format_to_fp8(codes, scales, w->type, w->data, w->rows, w->cols);
        release_pages(w->data, format_bytes(w->type, count));
    }

    w->type = FP8;
    w->block_rows = FP8_BLOCK;
    w->block_cols = FP8_BLOCK;
    w->data = codes;
    w->scales = scales;
}

static void count_matrix(Loader *l, const Matrix *w, MatrixRole role, bool int8) {
    size_t count = (size_t)w->rows * w->cols;
    double bytes =
        w->packing ? packed_bits(w->packing) / 8 * (double)count : (double)format_bytes(w->type, count);
    if (l->measuring && int8) bytes = 1.125 * (double)count;  // not yet made, so a generous guess
    if (w->block_rows) bytes += sizeof(float) * (double)count / w->block_rows / w->block_cols;

    ModelInfo *info = &l->model->info;
    info->weight_bytes += bytes;
    info->active_bytes += bytes * l->share;
    if (role != OUTPUT) info->active_flops += 2 * (double)count * l->share;
}

static void show_progress(Loader *l) {
    const char *doing = "loading the weights";
    if (l->quantization == QUANTIZE_FP8) doing = "quantizing to fp8";
    if (l->quantization == QUANTIZE_INT8) doing = "quantizing to int8";
    progress_show(&l->progress, "ponder: %s, %.0f%%", doing,
                  fmin(100 * l->model->info.weight_bytes / l->all_bytes, 100));
}

static void release_stored(const Matrix *w) {
    if (w->packing) {
        for (size_t i = 0; i < COUNT(w->packing->stored); i++)
            release_pages(w->packing->stored[i].data, w->packing->stored[i].length);
    } else {
        release_pages(w->data, format_bytes(w->type, (size_t)w->rows * w->cols));
    }
}

Matrix loader_hand_over(Loader *l, Matrix w, MatrixRole role) {
    // To round a packed matrix again would make it both larger and worse.
    Quantization quantization = w.packing ? QUANTIZE_NONE : l->quantization;
    if (quantization != l->quantization && is_loading(l) && !l->met_packed)
        load_warning(
            "matrices that have 4 to 8 bits already stay as they are. --quantization takes the rest");
    if (w.packing) l->met_packed = true;

    if (quantization == QUANTIZE_FP8 && role == PROJECTION && w.type != FP8) quantize_to_fp8(l, &w);
    bool int8 = quantization == QUANTIZE_INT8 && role != PRECISE;

    // The backend may make a copy of its own. Then ours need not stay in memory.
    Matrix stored = w;
    Backend *b = l->model->backend;
    if (is_loading(l)) l->failed = !b->load(b, &w, int8, l->error);
    if (!l->failed && w.data != stored.data) release_stored(&stored);

    count_matrix(l, &w, role, int8);
    if (is_loading(l)) show_progress(l);
    return w;
}

static Type made_up_type(const Config *c, int cols, MatrixRole role) {
    if (!c->fp8 || role != PROJECTION) return c->float_type;
    if (!c->scheme.bits) return FP8;
    return cols % 32 ? c->float_type : PACKED;
}

Matrix loader_stored(Loader *l, const char *name, int rows, int cols, MatrixRole role) {
    Type if_made_up = l->tensors ? BF16 : made_up_type(l->config, cols, role);
    Matrix w = loader_require(l, name, ".weight", rows, cols, if_made_up);
    if (w.type == FP8) attach_scales(l, &w, name);
    return w;
}

Matrix loader_matrix(Loader *l, const char *name, int rows, int cols, MatrixRole role, bool needs_bias) {
    Matrix w = loader_stored(l, name, rows, cols, role);
    if (needs_bias || loader_find(l, name, ".bias")) w.bias = loader_floats(l, name, ".bias", 1, rows, 0);
    return loader_hand_over(l, w, role);
}

// ---- 4. Parts ---------------------------------------------------------------

void linear_add(Linear *w, Matrix part) { w->part[w->n_parts++] = part; }

void loader_add(Loader *l, Linear *w, const char *name, int rows, int cols, MatrixRole role) {
    linear_add(w, loader_matrix(l, name, rows, cols, role, false));
}

// Where a checkpoint stores w - 1, the 1 is added in float32, for BF16 would round most of w away. Made-up
// weights lie near 0, so they get it too.
Norm loader_stored_norm(Loader *l, const char *name, int size, bool adds_one) {
    float add = adds_one || !l->tensors ? 1 : 0;
    return (Norm){.weight = loader_floats(l, name, ".weight", 1, size, add),
                  .epsilon = l->config->norm_epsilon};
}

Norm loader_norm(Loader *l, const char *name, int size) {
    return loader_stored_norm(l, name, size, l->config->norm_adds_one);
}

Norm loader_constant_norm(Loader *l, int size, float weight) {
    return (Norm){.weight = loader_constant(l, size, weight), .epsilon = l->config->norm_epsilon};
}

void loader_mlp(Loader *l, Mlp *w, const char *name) {
    int C = l->config->hidden_size;
    int I = w->intermediate_size;
    size_t outer = strlen(l->scope);

    snprintf(l->scope + outer, sizeof l->scope - outer, "%s.", name);
    loader_add(l, &w->gate_up, "gate_proj", I, C, PROJECTION);
    loader_add(l, &w->gate_up, "up_proj", I, C, PROJECTION);
    loader_add(l, &w->down, "down_proj", C, I, PROJECTION);
    l->scope[outer] = '\0';
}
