/* hub.c: finds a model's folder on this machine, and has it downloaded if there is none.
 *
 * MODEL is a folder, or a name on the Hugging Face hub, OWNER/NAME. A name is looked for in two places:
 *
 *   models/OWNER/NAME/            ours, which download.c fills
 *   hub/models--OWNER--NAME/      the cache of Hugging Face's own tools, which ponder only reads
 *       refs/main                   the commit that they last saw
 *       snapshots/COMMIT/NAME       each file that they fetched
 *       .no_exist/COMMIT/NAME       empty: the hub has no such file
 *
 * Either may end in :TAG, which picks one of its GGUF files.
 *
 *   1. Places
 *   2. GGUF files
 *   3. The search */
#include "load/hub.h"

#include <stdio.h>
#include <unistd.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

#include "load/download.h"
#include "load/gguf.h"

// ---- 1. Places --------------------------------------------------------------

static bool find_own_folder(Path *folder) {
    *folder = (Path){""};
#ifdef __APPLE__
    if (_NSGetExecutablePath(folder->text, &(uint32_t){sizeof folder->text}) != 0) return false;
#else
    if (readlink("/proc/self/exe", folder->text, sizeof folder->text - 1) <= 0) return false;
#endif

    // Cut off the binary's name.
    char *slash = strrchr(folder->text, '/');
    if (!slash) return false;
    *slash = 0;
    return true;
}

// A checkout has models/ beside the binary. An installed binary uses the user's cache.
static Path our_models(void) {
    Path own;
    if (find_own_folder(&own)) {
        Path beside = path_join(own.text, "models");
        if (folder_exists(beside.text)) return beside;
    }
    return path_join(environment_or("HOME", "."), ".cache/ponder");
}

// Here and below, each variable outranks the one before it, as in Hugging Face's tools.
static Path under_hf_home(const char *name) {
    Path caches = path_join(environment_or("HOME", "."), ".cache");
    Path home = path_join(environment_or("XDG_CACHE_HOME", caches.text), "huggingface");
    return path_join(environment_or("HF_HOME", home.text), name);
}

static Path place_in_hf_cache(const char *model) {
    Path usual = under_hf_home("hub");
    const char *cache = environment_or("HUGGINGFACE_HUB_CACHE", usual.text);
    cache = environment_or("HF_HUB_CACHE", cache);

    char name[2 * MAX_PLAIN_NAME + 16];
    int owner_length = (int)strcspn(model, "/");
    snprintf(name, sizeof name, "models--%.*s--%s", owner_length, model, model + owner_length + 1);
    return path_join(cache, name);
}

static Path hf_token_file(void) {
    Path usual = under_hf_home("token");
    Path path;
    snprintf(path.text, sizeof path.text, "%s", environment_or("HF_TOKEN_PATH", usual.text));
    return path;
}

// ---- 2. GGUF files ----------------------------------------------------------

static bool has_gguf(const char *folder) {
    GgufNames names = gguf_names_in(folder);
    bool any = names.count > 0;
    gguf_names_free(&names);
    return any;
}

static bool choose_in_folder(Path *file, const char *folder, const char *tag, Error *error) {
    GgufNames names = gguf_names_in(folder);
    const char *name = gguf_choose(&names, tag, folder, error);
    if (name) *file = path_join(folder, name);
    gguf_names_free(&names);
    return name != NULL;
}

// A folder with only some of a repository's files cannot show that the hub has no better match. So a name
// must have the very tag: Q4_K_M does not take UD-Q4_K_M here.
static bool find_downloaded(Path *file, const char *folder, const char *tag) {
    return choose_in_folder(file, folder, tag, &(Error){0}) && gguf_tag_is(file->text, tag) &&
           gguf_is_whole(folder, file->text + strlen(folder) + 1);
}

// A note keeps the name of the file that a tag, or the lack of one, stood for on the hub.
static Path note_of_tag(const char *tag) {
    Path name;
    snprintf(name.text, sizeof name.text, "tag.%s", *tag ? tag : "default");
    return name;
}

static bool find_noted(Path *file, const Download *d, const char *tag) {
    Text name = {0};
    Path note = path_join(d->notes.text, note_of_tag(tag).text);
    bool found = file_read(&name, note.text, sizeof(Path), &(Error){0}) &&
                 is_gguf_name(text_slice(&name).data) && gguf_is_whole(d->folder.text, name.data);
    if (found) *file = path_join(d->folder.text, name.data);
    text_free(&name);
    return found;
}

static bool fetch_chosen(Path *file, Download *d, const GgufNames *names, const char *tag) {
    const char *name = gguf_choose(names, tag, d->model, d->error);
    if (!name) return false;
    if (gguf_name_is_narrow(name))
        return fail(d->error, "%s of %s is not fetched. " NARROW_ADVICE, name, d->model);

    *file = path_join(d->folder.text, name);
    return download_gguf(d, name) && download_keep_note(d, note_of_tag(tag).text, name);
}

static bool resolve_tag(Path *file, Download *d, const char *tag) {
    if (find_noted(file, d, tag) || find_downloaded(file, d->folder.text, tag)) return true;

    // llama.cpp keeps its downloads in Hugging Face's cache too.
    if (download_read_revision(d, d->cache.text, "refs/main") &&
        find_downloaded(file, download_cache_folder(d, "snapshots").text, tag))
        return true;

    GgufNames names = {0};
    bool ok = download_list_gguf(&names, d) && fetch_chosen(file, d, &names, tag);
    gguf_names_free(&names);
    return ok;
}

// For a repository that lacks a file of the usual kind. If it has no GGUF either, that stays the fault.
static bool fall_back_on_gguf(Path *file, Download *d) {
    Error first = *d->error;
    GgufNames names = {0};
    bool any = download_list_gguf(&names, d) && names.count;
    if (!any) *d->error = first;

    bool ok = any && fetch_chosen(file, d, &names, "");
    gguf_names_free(&names);
    return ok;
}

// ---- 3. The search ----------------------------------------------------------

// A snapshot holds only the files that someone asked for, so the hub is asked about the optional ones that
// it lacks. When the hub cannot say, the snapshot is all there is.
static bool lacks_published_file(const char *snapshot, const Download *d, bool with_extras) {
    Path absences = download_cache_folder(d, ".no_exist");
    bool reachable = true;

    for (const SmallFile *file = SMALL_FILES; file->name; file++) {
        if (file->is_extra && !with_extras) continue;
        if (!file_is_unsettled(file, d->need, snapshot, absences.text)) continue;

        bool published = false;
        if (reachable) reachable = download_ask_exists(&published, d, file->name);
        if (published) return true;
        if (!reachable && !file->is_extra)
            fprintf(stderr, "Using the Hugging Face cache without %s: cannot ask the hub if %s has one\n",
                    file->name, d->model);
    }
    return false;
}

// `d` is a copy, since a download of our own is not bound to the cache's commit.
static bool find_in_hf_cache(Path *snapshot, Download d, bool with_extras) {
    if (!download_read_revision(&d, d.cache.text, "refs/main")) return false;

    *snapshot = download_cache_folder(&d, "snapshots");
    if (!folder_has_required(snapshot->text, d.need)) return false;
    return !lacks_published_file(snapshot->text, &d, with_extras);
}

static Path notes_beside(const char *model) {
    char name[2 * MAX_PLAIN_NAME + 16];
    int owner_length = (int)strcspn(model, "/");
    snprintf(name, sizeof name, "%.*s/.%s.notes", owner_length, model, model + owner_length + 1);
    return path_join(our_models().text, name);
}

static bool resolve_name(Path *folder, const char *model, const char *tag, HubNeed need, ConfigCheck check,
                         bool with_extras, Error *error) {
    bool lacks_file = false;
    Path ours = path_join(our_models().text, model);
    Download download = {
        .model = model,
        .need = need,
        .check = check,
        .folder = ours,
        .incomplete = path_join(ours.text, INCOMPLETE_FOLDER),
        .notes = notes_beside(model),
        .cache = place_in_hf_cache(model),
        .token_file = hf_token_file(),
        .revision = "main",
        .error = error,
        .lacks_file = &lacks_file,
    };
    if (*tag) return resolve_tag(folder, &download, tag);

    // A folder that is ready can be used, even if its extra files cannot be asked about.
    if (folder_is_ready(ours.text, need)) {
        if (with_extras && !download_extras(&download))
            load_warning("%s is used as it is, and may lack optional files: %s", ours.text, error->message);
        *folder = ours;
        return true;
    }

    // Hugging Face's tools may have fetched it already.
    if (find_in_hf_cache(folder, download, with_extras)) return true;
    if (find_noted(folder, &download, "")) return true;

    *folder = ours;
    if (download_model(&download)) return true;
    return lacks_file && fall_back_on_gguf(folder, &download);
}

static bool is_hub_name(const char *model) {
    const char *slash = strchr(model, '/');
    return slash && is_plain_file_name(model, slash - model) &&
           is_plain_file_name(slash + 1, strlen(slash + 1));
}

// Cuts the tag off MODEL:TAG, and gives it. A path that exists has none, whatever its name.
static const char *cut_tag(Path *model) {
    char *colon = strrchr(model->text, ':');
    if (!colon || file_exists(model->text) || !is_plain_file_name(colon + 1, strlen(colon + 1))) return "";
    *colon = 0;
    return colon + 1;
}

static bool resolve(Path *folder, const char *typed, HubNeed need, ConfigCheck check, bool with_extras,
                    Error *error) {
    Path untagged;
    snprintf(untagged.text, sizeof untagged.text, "%s", typed);
    const char *tag = cut_tag(&untagged);
    const char *model = untagged.text;

    if (!*tag && is_gguf_name(model) && !folder_exists(model)) {
        *folder = untagged;
        return file_exists(model) || fail(error, "there is no file %s", model);
    }

    // A folder is used as it is, unless it is a download that has not come far enough.
    if (folder_exists(model)) {
        if (*tag || (has_gguf(model) && !folder_has_required(model, need)))
            return choose_in_folder(folder, model, tag, error);
        if (!folder_has(model, INCOMPLETE_FOLDER) || folder_is_ready(model, need)) {
            snprintf(folder->text, sizeof folder->text, "%s", model);
            return true;
        }
        if (!is_hub_name(model))
            return fail(error, "%s is an unfinished download: `ponder pull OWNER/NAME` completes it", model);
    } else if (file_exists(model)) {
        return fail(error,
                    "%s is a file: give the folder that holds " CONFIG_FILE
                    " and the weights, or a .gguf file",
                    typed);
    }

    // A mistyped path is not sent to the hub.
    if (!is_hub_name(model))
        return fail(error, "%s is neither a folder nor a hub name of the form OWNER/NAME", typed);
    return resolve_name(folder, model, tag, need, check, with_extras, error);
}

bool hub_resolve(Path *folder, const char *model, HubNeed need, ConfigCheck check, Error *error) {
    return resolve(folder, model, need, check, false, error);
}

bool hub_pull(Path *folder, const char *model, ConfigCheck check, Error *error) {
    return resolve(folder, model, HUB_EVERYTHING, check, true, error);
}
