/* hub.c: finds a model's folder on this machine, and has it downloaded if there is none.
 *
 * MODEL is a folder, or a name on the Hugging Face hub, OWNER/NAME. A name is looked for in each of ponder's
 * places, and then in the cache of Hugging Face's own tools: places.c has both. Either kind of MODEL may end
 * in :TAG, which picks one of its GGUF files.
 *
 *   1. Places
 *   2. GGUF files
 *   3. Checkpoints
 *   4. The search */
#include "load/hub.h"

#include <stdio.h>
#include <stdlib.h>

#include "load/download.h"
#include "load/gguf.h"
#include "load/model_name.h"
#include "load/remote.h"
#include "load/repair.h"
#include "load/verify.h"

// ---- 1. Places --------------------------------------------------------------

typedef struct {
    ARRAY(Download) places;  // the model's paths in each of ponder's places. New downloads go to the first
    const char *tag;
    bool is_pull;
} Search;

// A download that has begun goes on where it is, whichever place has been chosen since.
static Download *place_of(const Search *s, bool (*has_begun)(const Download *d)) {
    for (int i = 0; i < s->places.count; i++)
        if (has_begun(&s->places.items[i])) return &s->places.items[i];
    return &s->places.items[0];
}

// A model that was there before can be used although it could not be checked, unless it is plainly damaged.
static bool use_unchecked(const Download *d, const FileNames *files) {
    const char *damaged = verify_find_malformed(d->folder.text, files);
    if (damaged)
        return fail(d->error, "%s/%s is damaged, and cannot be fetched again: %s", d->folder.text, damaged,
                    d->error->message);

    load_warning("%s is used as it is, unchecked, and may lack optional files: %s", d->folder.text,
                 d->error->message);
    return true;
}

// ---- 2. GGUF files ----------------------------------------------------------

static bool has_gguf(const char *folder) {
    FileNames names = gguf_names_in(folder);
    bool any = names.count > 0;
    file_names_free(&names);
    return any;
}

static bool choose_in_folder(Path *file, const char *folder, const char *tag, Error *error) {
    FileNames names = gguf_names_in(folder);
    const char *name = gguf_choose(&names, tag, folder, error);
    if (name) *file = path_join(folder, name);
    file_names_free(&names);
    return name != NULL;
}

// A folder with only some of a repository's files cannot show that the hub has no better match. So a name
// must have the very tag: Q4_K_M does not take UD-Q4_K_M here.
static bool find_downloaded(Path *file, const char *folder, const char *tag) {
    if (!choose_in_folder(file, folder, tag, &(Error){0})) return false;
    const char *name = file->text + strlen(folder) + 1;
    return gguf_tag_is(name, tag) && gguf_is_whole(folder, name);
}

// A note keeps the name of the file that a tag, or the lack of one, stood for on the hub.
static Path note_of_tag(const Download *d, const char *tag) {
    return disk_path("%s/" TAG_NOTE "%s", d->notes.text, *tag ? tag : "default");
}

static bool find_noted(Path *file, const Download *d, const char *tag) {
    Text name = {0};
    Path note = note_of_tag(d, tag);
    bool found = file_read(&name, note.text, sizeof(Path), &(Error){0}) &&
                 is_gguf_name(text_slice(&name).data) && gguf_is_whole(d->folder.text, name.data);
    if (found) *file = path_join(d->folder.text, name.data);
    text_free(&name);
    return found;
}

static bool fetch_chosen(Path *file, Download *d, const FileNames *names, const char *tag) {
    const char *name = gguf_choose(names, tag, d->model, d->error);
    if (!name) return false;
    if (gguf_name_is_narrow(name))
        return fail(d->error, "%s of %s is not fetched. " NARROW_ADVICE, name, d->model);

    *file = path_join(d->folder.text, name);
    return download_gguf(d, name, is_gguf_name(tag) ? NULL : note_of_tag(d, tag).text);
}

static bool mend_gguf(Download *d, const char *path) {
    const char *name = path + strlen(d->folder.text) + 1;
    FileNames shards = gguf_shards(name);
    FileNames doubtful = repair_doubtful(d, &shards);

    // The list of files sets the commit.
    FileNames published = {0};
    bool ok = !doubtful.count || (download_list_gguf(&published, d) && download_gguf(d, name, NULL));
    if (!ok && gguf_is_whole(d->folder.text, name)) ok = use_unchecked(d, &doubtful);

    file_names_free(&published);
    file_names_free(&doubtful);
    file_names_free(&shards);
    return ok;
}

// The place that has the file, or NULL.
static Download *find_our_gguf(Path *file, const Search *s) {
    for (Download *d = s->places.items; d < s->places.items + s->places.count; d++)
        if (find_noted(file, d, s->tag) || (*s->tag && find_downloaded(file, d->folder.text, s->tag)))
            return d;
    return NULL;
}

static bool resolve_tag(Path *file, const Search *s) {
    Download *d = find_our_gguf(file, s);
    if (d) return !s->is_pull || mend_gguf(d, file->text);

    // llama.cpp keeps its downloads in Hugging Face's cache too.
    d = place_of(s, download_has_begun_gguf);
    if (download_read_revision(d, d->cache.text, "refs/main") &&
        find_downloaded(file, download_cache_folder(d, "snapshots").text, s->tag))
        return true;

    FileNames names = {0};
    bool ok = download_list_gguf(&names, d) && fetch_chosen(file, d, &names, s->tag);
    file_names_free(&names);
    return ok;
}

// For a repository that lacks a file of the usual kind. If it has no GGUF either, that stays the fault.
static bool fall_back_on_gguf(Path *file, Download *d) {
    Error first = *d->error;
    FileNames names = {0};
    bool any = download_list_gguf(&names, d) && names.count;
    if (!any) *d->error = first;

    bool ok = any && fetch_chosen(file, d, &names, "");
    file_names_free(&names);
    return ok;
}

// ---- 3. Checkpoints ---------------------------------------------------------

// A snapshot holds only the files that someone asked for, so the hub is asked about the optional ones that
// it lacks. When the hub cannot say, the snapshot is all there is.
static bool lacks_published_file(const char *snapshot, const Download *d, bool with_extras) {
    Path absences = download_cache_folder(d, ".no_exist");
    bool reachable = true;

    for (const SmallFile *file = SMALL_FILES; file->name; file++) {
        if (file->is_extra && !with_extras) continue;
        if (!file_is_unsettled(file, d->need, snapshot, absences.text)) continue;

        bool published = false;
        if (reachable) reachable = remote_has(&published, d, file->name);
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
    d.is_impatient = true;

    *snapshot = download_cache_folder(&d, "snapshots");
    if (!folder_has_required(snapshot->text, d.need)) return false;
    return !lacks_published_file(snapshot->text, &d, with_extras);
}

static bool mend_checkpoint(Download *d) {
    if (download_mend(d)) return true;
    if (!folder_is_ready(d->folder.text, d->need)) return false;

    FileNames files = folder_checkpoint_files(d->folder.text);
    FileNames doubtful = repair_doubtful(d, &files);
    bool ok = use_unchecked(d, &doubtful);
    file_names_free(&doubtful);
    file_names_free(&files);
    return ok;
}

// A few small files are not worth staying for, when the user has chosen a larger disk for the weights.
static bool has_begun_weights(const Download *d) { return folder_has_begun_weights(d->folder.text); }

static bool resolve_untagged(Path *folder, const Search *s) {
    for (Download *d = s->places.items; d < s->places.items + s->places.count; d++) {
        *folder = d->folder;
        if (folder_is_ready(d->folder.text, d->need)) return !s->is_pull || mend_checkpoint(d);
    }

    // Hugging Face's tools may have fetched it already, or it may have turned out to be a GGUF.
    if (find_in_hf_cache(folder, s->places.items[0], s->is_pull)) return true;
    Download *d = find_our_gguf(folder, s);
    if (d) return !s->is_pull || mend_gguf(d, folder->text);

    d = place_of(s, has_begun_weights);
    *folder = d->folder;
    if (download_model(d)) return true;
    return d->lacks_file && fall_back_on_gguf(folder, place_of(s, download_has_begun_gguf));
}

// ---- 4. The search ----------------------------------------------------------

static bool resolve_name(Path *folder, const ModelName *name, HubNeed need, RunCheck check, bool is_pull,
                         Error *error) {
    Search s = {.tag = name->tag.text, .is_pull = is_pull};
    FileNames places = places_ours();
    int i = 0;
    do {
        Download d = download_in(places.items[i], name->model.text, error);
        d.need = need;
        d.check = check;
        PUSH(&s.places, d);
    } while (++i < places.count);

    bool ok = *s.tag ? resolve_tag(folder, &s) : resolve_untagged(folder, &s);
    file_names_free(&places);
    free(s.places.items);
    return ok;
}

static bool resolve(Path *folder, const char *typed, HubNeed need, RunCheck check, bool is_pull,
                    Error *error) {
    ModelName name;
    if (!model_name_read(&name, typed, error)) return false;
    const char *model = name.model.text;
    const char *tag = name.tag.text;
    *folder = name.model;

    // A folder is used as it is, unless it is a download that has not come far enough.
    if (folder_exists(model)) {
        if (*tag || (has_gguf(model) && !folder_has_required(model, need)))
            return choose_in_folder(folder, model, tag, error);
        if (!folder_has(model, INCOMPLETE_FOLDER) || folder_is_ready(model, need)) return true;
        if (!is_hub_name(model))
            return fail(error, "%s is an unfinished download: `ponder pull OWNER/NAME` completes it", model);
    } else if (file_exists(model)) {
        if (!*tag && is_gguf_name(model)) return true;
        return fail(error,
                    "%s is a file: give the folder that holds " CONFIG_FILE
                    " and the weights, or a .gguf file",
                    typed);
    }
    return resolve_name(folder, &name, need, check, is_pull, error);
}

bool hub_resolve(Path *folder, const char *model, HubNeed need, RunCheck check, Error *error) {
    return resolve(folder, model, need, check, false, error);
}

bool hub_pull(Path *folder, const char *model, RunCheck check, Error *error) {
    return resolve(folder, model, HUB_EVERYTHING, check, true, error);
}

void hub_advise_repair(const char *folder, Error *error) {
    FileNames places = places_ours();
    FileNames files = folder_checkpoint_files(folder);
    for (int i = 0; i < places.count; i++) {
        const Path start = path_join(places.items[i], "");
        if (!starts_with(folder, start.text)) continue;

        const char *model = folder + strlen(start.text);
        if (is_hub_name(model) && verify_find_malformed(folder, &files))
            error_set(error, "%s. `ponder pull %s` repairs this download", error->message, model);
    }
    file_names_free(&files);
    file_names_free(&places);
}
