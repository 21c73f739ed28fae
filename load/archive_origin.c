/* archive_origin.c: describes all that decides the bits of a cached page, apart from its tokens.
 *
 * Every key in the archive comes from this description. So an entry from other weights, or from other
 * arithmetic, is never even looked at. To say too much costs one prefill. To say too little gives wrong
 * replies. Threads, batches and the cache's size change no bit, and are left out. */
#include "load/archive_origin.h"

#include <stdlib.h>
#include <sys/stat.h>
#ifdef __APPLE__
#include <dlfcn.h>
#else
#include <link.h>
#endif

#include "lib/checksum.h"
#include "load/checkpoint.h"
#include "load/files.h"
#include "load/gguf.h"
#include "load/int4.h"
#include "load/model.h"

// The file that this code is in: the executable, or the shared library that another program has loaded.
#ifdef __APPLE__
static const char *find_program(void) {
    Dl_info object;
    return dladdr((const void *)origin_add_files, &object) ? object.dli_fname : "";
}
#else
static int name_if_ours(struct dl_phdr_info *object, size_t size, void *name) {
    (void)size;
    uintptr_t ours = (uintptr_t)name_if_ours - object->dlpi_addr;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD && ours - segment->p_vaddr < segment->p_memsz)
            *(const char **)name = object->dlpi_name;
    }
    return 0;
}

static const char *find_program(void) {
    const char *name = "";  // which is the executable's
    dl_iterate_phdr(name_if_ours, (void *)&name);
    return *name ? name : "/proc/self/exe";
}
#endif

// A release's number says nothing of a fork, a compiler or its flags. The program's own bytes do.
static bool add_program(Text *out, Error *error) {
    Text program = {0};
    bool ok = file_read(&program, find_program(), INT32_MAX, error);
    if (ok)
        text_printf(out, "ponder " PONDER_VERSION " %llx\n",
                    (unsigned long long)checksum(program.data, program.length));
    text_free(&program);
    return ok;
}

// To read all the weights would take longer than a start should. A tool can give another file the same size
// and time of modification, but only the system sets the time of its last change of status.
static void add_file(Text *out, const char *path) {
    struct stat status;
    if (stat(path, &status) != 0) return;
#ifdef __APPLE__
    const struct timespec times[] = {status.st_mtimespec, status.st_ctimespec};
#else
    const struct timespec times[] = {status.st_mtim, status.st_ctim};
#endif
    text_printf(out, "file of %lld bytes", (long long)status.st_size);
    for (size_t i = 0; i < COUNT(times); i++)
        text_printf(out, " %lld.%09ld", (long long)times[i].tv_sec, times[i].tv_nsec);
    text_put_char(out, '\n');
}

// A file of tensors, or an index and the shards that it names.
static void add_safetensors(Text *out, const char *folder, const char *name) {
    add_file(out, path_join(folder, name).text);
    if (!strstr(name, ".index.json")) return;

    cJSON *index = settings_load(folder, name, &(Error){0});
    const char *previous = "";
    const cJSON *shard;
    cJSON_ArrayForEach (shard, json_get(index, "weight_map")) {
        if (!cJSON_IsString(shard) || !strcmp(shard->valuestring, previous)) continue;
        add_file(out, path_join(folder, shard->valuestring).text);
        previous = shard->valuestring;
    }
    cJSON_Delete(index);
}

static void add_weights(Text *out, const Checkpoint *c) {
    if (c->gguf) {
        for (int number = 1; number <= shard_of(c->config_path.text).count; number++)
            add_file(out, shard_path(c->config_path.text, number).text);
        return;
    }

    const char *usual = folder_has(c->folder.text, WEIGHTS_FILE) ? WEIGHTS_FILE : WEIGHTS_INDEX_FILE;
    add_safetensors(out, c->folder.text, json_string(c->config, "transformers_weights", usual));
}

bool origin_add_files(Text *out, const Checkpoint *checkpoint, const Options *o, Error *error) {
    json_write(out, checkpoint->config, NULL);
    if (o->dummy_weights) {
        text_put(out, "dummy weights\n");
    } else {
        add_weights(out, checkpoint);
    }
    return add_program(out, error);
}

void origin_add_model(Text *out, const Model *last, const Options *o) {
    const ModelInfo *info = &last->info;
    text_printf(out, "quantization %d, steering %llx, MTP %d\n", (int)o->quantization,
                (unsigned long long)info->steering_hash, info->has_drafter);

    // What int4 made of the weights may have been made by another build. Its header has its checksum.
    if (last->int4) text_add(out, last->int4->bytes, INT4_HEADER_BYTES);

    // A CPU's own name would count its threads too.
    if (!info->is_gpu) {
        text_put(out, o->device == DEVICE_PLAIN ? "plain loops" : cpu_choose(&(Error){0})->name);
        if (o->exact_inputs && !environment_or("PONDER_SIMD", NULL)) text_put(out, ", with exact inputs");
        return;
    }
    for (const Model *m = last; m; m = m->previous)
        text_printf(out, "%s, FP8 cache %d, FP8 prompts %d\n", m->backend->name, o->fp8_cache,
                    m->backend->fp8_prompts);
}
