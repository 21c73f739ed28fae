/* verify.c: looks at a downloaded file's bytes.
 *
 * The hub announces a SHA-256 only for large files, and a mirror may announce none. So each format also has a
 * quick test, of its two ends or of its header. The tests are lenient: they are to tell a file from an error
 * page or a stump, and whatever else is wrong with it is for its reader to say.
 *
 *   1. Formats
 *   2. Hashing */
#include "load/verify.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "lib/account.h"
#include "lib/progress.h"
#include "load/files.h"
#include "load/gguf.h"

// ---- 1. Formats -------------------------------------------------------------

enum { GLANCE_BYTES = 4096, MAX_TENSOR_HEADER = 100 << 20 };

typedef struct {
    int file;
    int64_t size;
    char start[GLANCE_BYTES + 1], end[GLANCE_BYTES + 1];  // its first and last bytes, and then a 0
    const char *text;                                     // in `start`, after any byte-order mark and space
} Glance;

static bool is_markup(const Glance *g) {
    static const char *const openings[] = {"<!doctype", "<?xml", "<html", "<head",  "<body",
                                           "<title",    "<meta", "<h1",   "<error", "<script"};
    if (starts_with(g->text, "<!--")) return true;

    // A chat template may open with a tag of its own, such as <header> or <meta_start>.
    for (size_t i = 0; i < COUNT(openings); i++) {
        const size_t length = strlen(openings[i]);
        if (!strncasecmp(g->text, openings[i], length) && strchr("> \t\r\n", g->text[length])) return true;
    }
    return false;
}

// Such as {"error": "Entry not found"}. In a checkpoint these keys can only be tokens, each with its id.
static bool is_json_error(const Glance *g) {
    static const char *const keys[] = {"error", "errors", "message", "msg", "detail"};
    cJSON *json = json_parse(g->text, strlen(g->text), &(Error){0});
    bool is_error = false;
    for (size_t i = 0; i < COUNT(keys); i++)
        if (json_get(json, keys[i]) && !cJSON_IsNumber(json_get(json, keys[i]))) is_error = true;
    cJSON_Delete(json);
    return is_error;
}

static bool is_json_object(const Glance *g) {
    size_t length = strlen(g->end);
    while (length > 0 && isspace((unsigned char)g->end[length - 1])) length--;
    return g->text[0] == '{' && length > 0 && g->end[length - 1] == '}';
}

static bool is_template(const Glance *g) {
    return !g->size || strstr(g->text, "{{") || strstr(g->text, "{%") || strstr(g->text, "{#");
}

// Eight bytes give the header's length. The header gives each tensor's place in the rest, which they fill.
static bool is_safetensors(const Glance *g) {
    uint64_t length;
    memcpy(&length, g->start, sizeof length);
    if (length > MAX_TENSOR_HEADER || (int64_t)(sizeof length + length) > g->size) return false;

    char *text = allocate(length, 1);
    bool was_read = pread(g->file, text, length, sizeof length) == (ssize_t)length;
    cJSON *header = was_read ? json_parse(text, length, &(Error){0}) : NULL;
    free(text);

    double end = 0;
    const cJSON *tensor;
    cJSON_ArrayForEach (tensor, header) {
        const cJSON *offset = cJSON_GetArrayItem(json_get(tensor, "data_offsets"), 1);
        if (cJSON_IsNumber(offset)) end = MAX(end, offset->valuedouble);
    }
    bool is_whole = cJSON_IsObject(header) && (double)(sizeof length + length) + end == (double)g->size;
    cJSON_Delete(header);
    return is_whole;
}

static bool has_format(const Glance *g, const char *name) {
    if (is_lfs_pointer(g->start, (size_t)g->size)) return false;
    if (is_weights_name(name)) return is_safetensors(g);
    if (is_gguf_name(name)) return starts_with(g->start, "GGUF");
    if (has_suffix(name, ".json")) return is_json_object(g);
    if (has_suffix(name, ".jinja")) return is_template(g);
    return true;
}

static Form form_of(Glance *g, const char *name) {
    if (pread(g->file, g->start, GLANCE_BYTES, 0) < 0) return WELL_FORMED;
    if (pread(g->file, g->end, GLANCE_BYTES, MAX(g->size - GLANCE_BYTES, 0)) < 0) return WELL_FORMED;
    g->text = without_byte_order_mark(slice_of(g->start)).data;
    g->text += strspn(g->text, " \t\r\n");

    if (is_markup(g) || is_json_error(g)) return ERROR_PAGE;
    return has_format(g, name) ? WELL_FORMED : MALFORMED;
}

Form verify_form(const char *path, const char *name) {
    Glance g = {.file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC), .size = disk_size(path)};
    if (g.file < 0) return WELL_FORMED;

    hold_file(g.file);
    Form form = form_of(&g, name);
    close_file(g.file);
    return form;
}

const char *verify_find_malformed(const char *folder, const FileNames *names) {
    for (int i = 0; i < names->count; i++)
        if (verify_form(path_join(folder, names->items[i]).text, names->items[i]) != WELL_FORMED)
            return names->items[i];
    return NULL;
}

// ---- 2. Hashing -------------------------------------------------------------

bool verify_hash(Sha256 *hash, const char *path, const char *name, Error *error) {
    int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file < 0) return fail(error, "cannot open %s: %s", path, strerror(errno));

    const double size = (double)disk_size(path);
    Progress progress = progress_start();
    char bytes[1 << 16];
    ssize_t length;
    while ((length = read(file, bytes, sizeof bytes)) > 0) {
        sha256_add(hash, bytes, length);
        progress_show(&progress, "  checking %s, %.0f%%", name, 100 * (double)hash->length / size);
    }
    if (length < 0) error_set(error, "cannot read %s: %s", path, strerror(errno));

    progress_end(&progress);
    close(file);
    return length == 0;
}
