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
static void add_weights(Text *out, const Checkpoint *c) {
    FileNames paths = checkpoint_weight_files(c);
    for (int i = 0; i < paths.count; i++) {
        struct stat status;
        if (stat(paths.items[i], &status) != 0) continue;
        text_printf(out, "file %llx, changed at %lld.%09ld\n", (unsigned long long)disk_stamp(paths.items[i]),
                    (long long)status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
    }
    file_names_free(&paths);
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
        text_put(out, last->kernels ? last->kernels->name : "plain loops");
        return;
    }
    for (const Model *m = last; m; m = m->previous)
        text_printf(out, "%s, FP8 cache %d, FP8 prompts %d\n", m->backend->name, o->fp8_cache,
                    m->backend->fp8_prompts);
}
