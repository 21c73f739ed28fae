/* trace_file.c: a trace as a safetensors file. load/safetensors.c explains the format, and reads it. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "api/trace_parts.h"
#include "load/disk.h"

#define TRACE_VERSION "1"

static bool is_of_integers(const TraceTensor *t) { return !strcmp(t->dtype, "I64"); }

static size_t count_of(const TraceTensor *t) {
    size_t count = 1;
    for (int i = 0; i < t->n_dimensions; i++) count *= t->shape[i];
    return count;
}

static size_t bytes_of(const TraceTensor *t) {
    return count_of(t) * (is_of_integers(t) ? sizeof(int64_t) : sizeof(float));
}

// ---- Writing ----

// Readers like each tensor to begin at a multiple of its element's size, so the wider ones go first.
static TraceTensor *widest_first(const Trace *t) {
    TraceTensor *ordered = allocate(trace_count(t), sizeof *ordered);
    int n = 0;
    for (int i = 0; i < trace_count(t); i++)
        if (is_of_integers(trace_tensor(t, i))) ordered[n++] = *trace_tensor(t, i);
    for (int i = 0; i < trace_count(t); i++)
        if (!is_of_integers(trace_tensor(t, i))) ordered[n++] = *trace_tensor(t, i);
    return ordered;
}

static void write_header(Text *out, const TraceTensor *tensors, int count) {
    text_put(out, "{\"__metadata__\":{\"ponder_trace\":\"" TRACE_VERSION "\"}");

    size_t offset = 0;
    for (const TraceTensor *t = tensors; t < tensors + count; t++) {
        text_printf(out, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[", t->name, t->dtype);
        for (int i = 0; i < t->n_dimensions; i++)
            text_printf(out, "%s%lld", i ? "," : "", (long long)t->shape[i]);
        text_printf(out, "],\"data_offsets\":[%zu,%zu]}", offset, offset + bytes_of(t));
        offset += bytes_of(t);
    }

    text_put(out, "}");
    while (out->length % sizeof(int64_t)) text_put(out, " ");
}

// It closes the file. A write that fails leaves its mark on the stream.
static bool write_and_close(FILE *file, const Trace *t) {
    TraceTensor *tensors = widest_first(t);
    Text header = {0};
    write_header(&header, tensors, trace_count(t));

    uint64_t length = header.length;
    fwrite(&length, sizeof length, 1, file);
    fwrite(header.data, 1, header.length, file);
    Progress progress = progress_start();
    for (int i = 0; i < trace_count(t) && !ferror(file); i++) {
        progress_show(&progress, "ponder: saving the trace: %d of %d tensors", i, trace_count(t));
        fwrite(tensors[i].data, 1, bytes_of(&tensors[i]), file);
    }
    progress_end(&progress);
    text_free(&header);
    free(tensors);

    bool is_whole = !ferror(file);
    return fclose(file) == 0 && is_whole;
}

// The file gets its name only when it is whole, so a failure leaves any older one as it was.
static FILE *open_partial(Text *name, const char *path) {
    text_printf(name, "%s.%ld" DRAFT_ENDING, path, (long)getpid());
    return fopen(name->data, "wbx");
}

bool trace_check_output(const char *path, Error *error) {
    struct stat status;
    if (lstat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return fail(error, "cannot write %s: it is there already, and is no regular file", path);

    Text partial = {0};
    FILE *file = open_partial(&partial, path);
    if (file) {
        fclose(file);
        unlink(partial.data);
    } else {
        disk_cannot_write(path, error);
    }
    text_free(&partial);
    return file != NULL;
}

bool trace_write(const Trace *t, const char *path, Error *error) {
    Text partial = {0};
    FILE *file = open_partial(&partial, path);
    bool ok = file && write_and_close(file, t) && rename(partial.data, path) == 0;
    if (!ok) {
        disk_cannot_write(path, error);
        unlink(partial.data);
    }
    text_free(&partial);
    return ok;
}

// ---- Reading ----

Tensors *trace_as_tensors(const Trace *t, Error *error) {
    Tensors *tensors = tensors_new();
    for (int i = 0; i < trace_count(t); i++) {
        const TraceTensor *from = trace_tensor(t, i);
        Tensor to = {.name = copy_string(from->name),
                     .is_float = !is_of_integers(from),
                     .type = F32,
                     .n_dimensions = from->n_dimensions,
                     .count = count_of(from),
                     .bytes = bytes_of(from),
                     .data = from->data};
        snprintf(to.dtype, sizeof to.dtype, "%s", from->dtype);
        memcpy(to.shape, from->shape, sizeof from->shape);
        tensors_add(tensors, to);
    }

    if (tensors_sort(tensors, "the trace", error)) return tensors;
    tensors_close(tensors);
    return NULL;
}

bool holds_integers(const Tensor *t) {
    if (!strcmp(t->dtype, "I64")) return t->bytes == t->count * sizeof(int64_t);
    return !strcmp(t->dtype, "I32") && t->bytes == t->count * sizeof(int32_t);
}

double tensor_element(const Tensor *t, size_t i) {
    if (t->is_float) return float_at(t->data, t->type, i);

    if (t->bytes == t->count * sizeof(int32_t)) {
        int32_t narrow;
        memcpy(&narrow, t->data + i * sizeof narrow, sizeof narrow);
        return narrow;
    }
    int64_t wide;
    memcpy(&wide, t->data + i * sizeof wide, sizeof wide);
    return (double)wide;
}

bool trace_read_ids(Tokens *ids, const Tensors *trace, Error *error) {
    const Tensor *t = tensors_find(trace, "input_ids");
    if (!t) return fail(error, "it has no input_ids");
    if (!holds_integers(t)) return fail(error, "its input_ids are of %s. Save them as int64", t->dtype);
    if (t->n_dimensions && (size_t)t->shape[t->n_dimensions - 1] != t->count)
        return fail(error, "its input_ids are a batch of several texts. Save one");

    for (size_t i = 0; i < t->count; i++) {
        double id = tensor_element(t, i);
        if (id < 0 || id > INT32_MAX) return fail(error, "its input_ids hold %.0f, which is no token", id);
        PUSH(ids, (int)id);
    }
    return true;
}
