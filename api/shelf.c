/* shelf.c: `ponder list` and `ponder rm`. load/inventory.c finds the models, and load/removal.c deletes them.
 *
 *   1. Describing a model
 *   2. The list
 *   3. Deleting */
#include <ctype.h>
#include <stdlib.h>

#include "api/commands.h"
#include "load/config.h"
#include "load/gguf_choice.h"
#include "load/gguf_model.h"
#include "load/inventory.h"
#include "load/removal.h"
#include "load/verify.h"

// ---- 1. Describing a model --------------------------------------------------

typedef struct {
    char precision[32];
    const char *state;  // ready, unfinished, damaged or unsupported
} Description;

// It may come from a downloaded file, so only plain characters are kept.
static void set_precision(Description *d, Slice text) {
    size_t length = 0;
    for (size_t i = 0; i < text.length && length + 1 < sizeof d->precision; i++)
        if (isalnum((unsigned char)text.data[i]) || text.data[i] == '_' || text.data[i] == '-')
            d->precision[length++] = text.data[i];
    d->precision[length] = 0;
}

// The type that holds the most bytes. A config's own word for it is often out of date.
static const char *commonest_type(const Tensors *tensors) {
    static const char *const names[] = {[F32] = "F32", [F16] = "F16", [BF16] = "BF16", [FP8] = "FP8"};
    double bytes[COUNT(names)] = {0};
    size_t best = 0;
    for (int i = 0; i < tensors_count(tensors); i++) {
        const Tensor *t = tensors_at(tensors, i);
        if (!t->is_float) continue;
        bytes[t->type] += (double)t->bytes;
        if (bytes[t->type] > bytes[best]) best = t->type;
    }
    return names[best];
}

static Path precision_of(Checkpoint *c, const Config *config) {
    // Packed weights are mere integers to their file, so only the config can name them.
    const cJSON *scheme = json_get(c->config, "quantization_config");
    const char *method = json_string(scheme, "quant_method", "");
    if (config->scheme.bits) return disk_path("%s%s%d-bit", method, *method ? "-" : "", config->scheme.bits);
    if (config->fp8) return disk_path("FP8");

    const bool was_read = c->tensors || checkpoint_read_tensors(c, &(Error){0});
    return disk_path("%s", was_read ? commonest_type(c->tensors) : "");
}

static void describe_checkpoint(Description *d, const char *folder) {
    FileNames files = folder_checkpoint_files(folder);
    const bool is_damaged = verify_find_malformed(folder, &files);
    file_names_free(&files);
    if (is_damaged) {
        d->state = "damaged";
        return;
    }

    // With a path that has no .incomplete/ left to fill, this asks nothing of the hub.
    Checkpoint *c = checkpoint_open(folder, HUB_EVERYTHING, NULL, &(Error){0});
    Config config = {0};
    if (!c || !config_read(&config, c, &(Error){0})) d->state = "unsupported";
    if (c) set_precision(d, slice_of(precision_of(c, &config).text));
    free(config.layers);
    checkpoint_close(c);
}

// A file that is refused is damaged, unless its header is the reason or all its tensors can be found.
static bool is_damaged_gguf(const char *path) {
    Gguf *g = gguf_open(path, &(Error){0});
    bool is_damaged = !g || (gguf_check_header(g, &(Error){0}) && !gguf_read_tensors(g, &(Error){0}));
    gguf_close(g);
    return is_damaged;
}

// Only its header is read.
static const char *state_of_gguf(const char *path) {
    Checkpoint *c = checkpoint_open(path, HUB_EVERYTHING, NULL, &(Error){0});
    Config config = {0};
    bool can_run = c && config_read(&config, c, &(Error){0});
    free(config.layers);
    checkpoint_close(c);

    if (can_run) return "ready";
    return is_damaged_gguf(path) ? "damaged" : "unsupported";
}

static Description describe(const Holding *h) {
    Description d = {.state = h->is_unfinished ? "unfinished" : "ready"};
    if (h->origin == MADE_AS_INT4) {
        set_precision(&d, slice_of("int4"));
    } else if (*h->gguf) {
        set_precision(&d, gguf_tag_of(h->gguf));
        if (!h->is_unfinished) d.state = state_of_gguf(h->path);
        if (gguf_name_is_narrow(h->gguf)) d.state = "unsupported";
        if (verify_form(h->path, h->gguf) != WELL_FORMED) d.state = "damaged";
    } else if (!h->is_unfinished) {
        describe_checkpoint(&d, h->path);
    }
    return d;
}

// ---- 2. The list ------------------------------------------------------------

// A path may hold anything.
static void print_line(const char *line) {
    console_show(stdout, slice_of(line), false);
    putchar('\n');
}

static void print_as_json(const Holding *h, const Description *d) {
    static const char *const sources[] = {
        [KEPT_BY_PONDER] = "ponder", [IN_HF_CACHE] = "huggingface", [MADE_AS_INT4] = "quantized"};
    Text line = {0};
    text_put(&line, "{\"name\":");
    json_quote(&line, slice_of(h->name));
    text_printf(&line,
                ",\"bytes\":%.0f,\"precision\":\"%s\",\"state\":\"%s\",\"source\":\"%s\",\"path\":", h->bytes,
                d->precision, d->state, sources[h->origin]);
    json_quote(&line, slice_of(h->path));
    printf("%s}\n", line.data);
    text_free(&line);
}

// The home folder is ~, as a shell would take it.
static Path shortened(const char *path) {
    const char *home = environment_or("HOME", "/");
    const bool is_at_home = starts_with(path, path_join(home, "").text);
    return is_at_home ? disk_path("~%s", path + strlen(home)) : disk_path("%s", path);
}

static void print_row(int name_width, const char *name, const char *size, const char *precision,
                      const char *where) {
    Text line = {0};
    text_printf(&line, "%-*s  %7s  %-9s  %s", name_width, name, size, precision, where);
    print_line(line.data);
    text_free(&line);
}

static void print_as_row(const Holding *h, const Description *d, int name_width) {
    Path where = shortened(h->path);
    if (strcmp(d->state, "ready")) where = disk_path("%s  (%s)", where.text, d->state);
    print_row(name_width, h->name, size_text(h->bytes).text, *d->precision ? d->precision : "-", where.text);
}

bool command_list(Settings *s, Error *error) {
    if (s->model) return fail(error, "list takes no MODEL");
    Inventory all = inventory_take();

    // One long name does not push all the columns aside.
    enum { WIDEST_NAME = 64 };
    int name_width = (int)strlen("NAME");
    for (int i = 0; i < all.count; i++)
        if (strlen(all.items[i].name) <= WIDEST_NAME)
            name_width = MAX(name_width, (int)strlen(all.items[i].name));

    if (!s->json && all.count) print_row(name_width, "NAME", "SIZE", "PRECISION", "WHERE");
    if (!s->json && !all.count) fputs("No models here yet. `ponder pull OWNER/NAME` downloads one\n", stderr);
    for (int i = 0; i < all.count; i++) {
        const Description d = describe(&all.items[i]);
        if (s->json) {
            print_as_json(&all.items[i], &d);
        } else {
            print_as_row(&all.items[i], &d, name_width);
        }
    }
    inventory_free(&all);
    return true;
}

// ---- 3. Deleting ------------------------------------------------------------

bool command_rm(Settings *s, Error *error) {
    Removal r = {0};
    if (!removal_run(&r, s->model, error)) return false;

    if (r.n_deleted)
        printf("Deleted %d file%s, %s\n", r.n_deleted, r.n_deleted > 1 ? "s" : "", size_text(r.bytes).text);
    for (int i = 0; i < r.left.count; i++) print_line(disk_path("Left %s", r.left.items[i]).text);
    file_names_free(&r.left);
    fflush(stdout);

    if (!r.n_deleted) return fail(error, "nothing was deleted");
    return !r.has_failed || fail(error, "not all of it could be deleted");
}
