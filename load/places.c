/* places.c: where models are kept on this machine.
 *
 * ponder has up to four places of its own. New downloads go to the first, and all are searched, so that
 * nothing is fetched twice when the user chooses another. Release 0.1.0 knew only the last two.
 *
 *   $PONDER_MODELS                which --download-dir sets
 *   $HF_HOME/ponder               whoever sets that has chosen a disk for models
 *   models/ beside the binary     in a checkout
 *   ~/.cache/ponder
 *
 * It also reads the cache of Hugging Face's own tools, and never changes it:
 *
 *   hub/models--OWNER--NAME/
 *       refs/main                 the commit that they last saw
 *       snapshots/COMMIT/NAME     each file that they fetched
 *       .no_exist/COMMIT/NAME     empty: the hub has no such file
 *
 *   1. ponder's places
 *   2. Hugging Face's
 *   3. One model's paths */
#include "load/places.h"

#include <unistd.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

#define HEX_DIGITS "0123456789abcdef"

// ---- 1. ponder's places -----------------------------------------------------

static Path beside_binary(void) {
    Path binary = {""};
#ifdef __APPLE__
    if (_NSGetExecutablePath(binary.text, &(uint32_t){sizeof binary.text}) != 0) return (Path){""};
#else
    if (readlink("/proc/self/exe", binary.text, sizeof binary.text - 1) <= 0) return (Path){""};
#endif
    Path models = disk_path("%smodels", disk_parent(binary.text).text);
    return folder_exists(models.text) ? models : (Path){""};
}

static Path in_hf_home(void) {
    const char *home = environment_or("HF_HOME", NULL);
    return home ? path_join(home, "ponder") : (Path){""};
}

Path places_chosen(void) {
    Path chosen = disk_path("%s", environment_or("PONDER_MODELS", in_hf_home().text));
    for (size_t end = strlen(chosen.text); end > 1 && chosen.text[end - 1] == '/'; end--)
        chosen.text[end - 1] = 0;
    return chosen;
}

static void add_place(FileNames *places, const char *place) {
    for (int i = 0; i < places->count; i++)
        if (disk_is_same(places->items[i], place)) return;
    if (*place) file_names_add(places, place);
}

FileNames places_ours(void) {
    FileNames places = {0};
    add_place(&places, places_chosen().text);
    add_place(&places, in_hf_home().text);
    add_place(&places, beside_binary().text);
    add_place(&places, path_join(environment_or("HOME", "."), ".cache/ponder").text);
    if (!places.count) file_names_add(&places, ".");  // HOME is too long for a path
    return places;
}

// ---- 2. Hugging Face's ------------------------------------------------------
// Each variable outranks the one before it, as in Hugging Face's tools.

static Path under_hf_home(const char *name) {
    Path caches = path_join(environment_or("HOME", "."), ".cache");
    Path home = path_join(environment_or("XDG_CACHE_HOME", caches.text), "huggingface");
    return path_join(environment_or("HF_HOME", home.text), name);
}

Path places_hf_cache(void) {
    Path usual = under_hf_home("hub");
    const char *cache = environment_or("HUGGINGFACE_HUB_CACHE", usual.text);
    return disk_path("%s", environment_or("HF_HUB_CACHE", cache));
}

Path places_hf_token(void) {
    return disk_path("%s", environment_or("HF_TOKEN_PATH", under_hf_home("token").text));
}

// ---- 3. One model's paths ---------------------------------------------------

bool is_hub_name(const char *model) {
    const char *slash = strchr(model, '/');
    return slash && is_plain_file_name(model, slash - model) &&
           is_plain_file_name(slash + 1, strlen(slash + 1));
}

Download download_in(const char *place, const char *model, Error *error) {
    const int owner_length = (int)strcspn(model, "/");
    const char *name = base_name(model);
    const Path folder = path_join(place, model);
    return (Download){
        .model = model,
        .need = HUB_EVERYTHING,
        .folder = folder,
        .incomplete = path_join(folder.text, INCOMPLETE_FOLDER),
        .notes = disk_path("%s/%.*s/.%s" NOTES_ENDING, place, owner_length, model, name),
        .cache =
            disk_path("%s/" HF_CACHE_PREFIX "%.*s--%s", places_hf_cache().text, owner_length, model, name),
        .revision = "main",
        .error = error,
    };
}

bool is_commit(const char *text) { return strspn(text, HEX_DIGITS) == COMMIT_LENGTH && !text[COMMIT_LENGTH]; }

bool download_read_revision(Download *d, const char *folder, const char *name) {
    // A line ending may follow the digits.
    Text text = {0};
    bool was_read = file_read(&text, path_join(folder, name).text, COMMIT_LENGTH + 2, &(Error){0});
    text_truncate(&text, COMMIT_LENGTH);

    bool found = was_read && is_commit(text.data);
    if (found) memcpy(d->revision, text.data, sizeof d->revision);
    text_free(&text);
    return found;
}

Path download_cache_folder(const Download *d, const char *kind) {
    return path_join(path_join(d->cache.text, kind).text, d->revision);
}

// Until its last shard has come, a GGUF has a note of its commit.
bool download_has_begun_gguf(const Download *d) {
    FileNames notes = disk_list(d->notes.text);
    bool has_begun = false;
    for (int i = 0; i < notes.count; i++)
        if (has_suffix(notes.items[i], "." COMMIT_NOTE)) has_begun = true;
    file_names_free(&notes);
    return has_begun;
}

bool download_is_another_tools(const Download *d) {
    return folder_has(d->folder.text, ".git") || folder_has(d->folder.text, ".cache/huggingface");
}

Path name_of_part(const char *part) {
    enum { VERSION_DIGITS = 16 };
    const char *dot = strrchr(part, '.');
    bool is_part = dot && strspn(dot + 1, HEX_DIGITS) == VERSION_DIGITS && !dot[1 + VERSION_DIGITS];
    return disk_path("%.*s", is_part ? (int)(dot - part) : 0, part);
}

double size_in(const char *folder, const char *name) {
    return (double)MAX(disk_size(path_join(folder, name).text), 0);
}

double size_with_parts(const char *folder, const char *ending) {
    FileNames names = disk_list(folder);
    double bytes = 0;
    for (int i = 0; i < names.count; i++) {
        const Path whole = name_of_part(names.items[i]);
        if (has_suffix(*whole.text ? whole.text : names.items[i], ending))
            bytes += size_in(folder, names.items[i]);
    }
    file_names_free(&names);
    return bytes;
}

bool folder_has_begun_weights(const char *folder) {
    const Path incomplete = path_join(folder, INCOMPLETE_FOLDER);
    return size_with_parts(folder, ".safetensors") + size_with_parts(incomplete.text, ".safetensors") > 0;
}
