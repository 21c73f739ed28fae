/* inventory.c: lists the models on this machine, from the names and sizes of their files.
 *
 * A repository's folder may hold several: its safetensors, each of its GGUF files, and the int4 that ponder
 * made of any of those.
 *
 *   1. One folder
 *   2. All the places */
#include "load/inventory.h"

#include <stdlib.h>

#include "load/gguf.h"
#include "load/gguf_choice.h"
#include "load/int4.h"
#include "load/places.h"

// ---- 1. One folder ----------------------------------------------------------

typedef struct {
    const char *model;
    const char *typed;  // what leads to this folder: the model's name, or else the folder's path
    const char *folder;
    const char *notes;  // or empty
    Origin origin;
} Repository;

static void add(Inventory *all, Holding h) {
    h.name = copy_string(h.name);
    h.model = copy_string(h.model);
    h.gguf = copy_string(h.gguf);
    h.path = copy_string(h.path);
    PUSH(all, h);
}

static void add_with_int4(Inventory *all, Holding h) {
    add(all, h);

    Int4File file = int4_file_places(h.path);
    for (size_t i = 0; i < COUNT(file.places); i++) {
        h.path = file.places[i].text;
        h.bytes = (double)disk_size(h.path);
        h.origin = MADE_AS_INT4;
        if (h.bytes >= 0) add(all, h);
    }
}

static void add_checkpoint(Inventory *all, const Repository *r, bool has_ggufs) {
    const Path incomplete = path_join(r->folder, INCOMPLETE_FOLDER);
    FileNames files = folder_checkpoint_files(r->folder);
    double bytes = size_with_parts(incomplete.text, "");
    for (int i = 0; i < files.count; i++) bytes += size_in(r->folder, files.items[i]);
    file_names_free(&files);

    // A few small files are no model, if they came with a GGUF or some other program asked for them.
    const bool has_weights = folder_has_begun_weights(r->folder);
    if (!has_weights && (has_ggufs || !folder_exists(incomplete.text))) return;
    if (r->origin == IN_HF_CACHE && !folder_has(r->folder, CONFIG_FILE)) return;

    add_with_int4(all, (Holding){.name = (char *)r->typed,
                                 .model = (char *)r->model,
                                 .gguf = "",
                                 .path = (char *)r->folder,
                                 .origin = r->origin,
                                 .is_unfinished = !folder_is_ready(r->folder, HUB_EVERYTHING),
                                 .bytes = bytes});
}

// A file goes by its own tag, if that would choose it; else by its whole name.
static Path tag_for(const FileNames *names, const char *name) {
    const Slice own = gguf_tag_of(name);
    const Path tag = disk_path("%.*s", (int)own.length, own.data);
    const bool is_clear =
        is_plain_file_name(own.data, own.length) && gguf_choose(names, tag.text, "", &(Error){0}) == name;
    return is_clear ? tag : disk_path("%s", name);
}

static void add_gguf(Inventory *all, const Repository *r, const FileNames *names, const char *name) {
    const bool is_whole = gguf_is_whole(r->folder, name);
    FileNames shards = gguf_shards(name);
    double bytes = 0;
    for (int i = 0; i < shards.count; i++) {
        bytes += size_in(r->folder, shards.items[i]);
        if (!is_whole) bytes += size_with_parts(r->notes, base_name(shards.items[i]));
    }
    file_names_free(&shards);

    Path typed = disk_path("%s:%s", r->typed, tag_for(names, name).text);
    Path path = path_join(r->folder, name);
    add_with_int4(all, (Holding){.name = typed.text,
                                 .model = (char *)r->model,
                                 .gguf = (char *)name,
                                 .path = path.text,
                                 .origin = r->origin,
                                 .is_unfinished = !is_whole,
                                 .bytes = bytes});
}

// A GGUF that is on its way has a note of its commit, even before any shard is whole.
static void add_names_of_begun(FileNames *names, const char *notes) {
    FileNames all_notes = disk_list(notes);
    for (int i = 0; i < all_notes.count; i++) {
        char *name = all_notes.items[i];
        if (!has_suffix(name, "." COMMIT_NOTE)) continue;
        name[strlen(name) - strlen("." COMMIT_NOTE)] = 0;

        bool is_known = false;
        for (int j = 0; j < names->count; j++)
            if (!strcmp(base_name(names->items[j]), name)) is_known = true;
        if (!is_known) gguf_names_add_published(names, name);
    }
    file_names_free(&all_notes);
}

static void add_repository(Inventory *all, const Repository *r) {
    FileNames ggufs = gguf_names_in(r->folder);
    add_names_of_begun(&ggufs, r->notes);

    add_checkpoint(all, r, ggufs.count > 0);
    for (int i = 0; i < ggufs.count; i++) add_gguf(all, r, &ggufs, ggufs.items[i]);
    file_names_free(&ggufs);
}

// ---- 2. All the places ------------------------------------------------------

static void add_owner(Inventory *all, const char *place, const char *owner) {
    FileNames names = disk_list(path_join(place, owner).text);
    for (int i = 0; i < names.count; i++) {
        const Path model = path_join(owner, names.items[i]);
        if (!is_hub_name(model.text)) continue;

        const Download d = download_in(place, model.text, NULL);
        add_repository(all,
                       &(Repository){model.text, model.text, d.folder.text, d.notes.text, KEPT_BY_PONDER});
    }
    file_names_free(&names);
}

static void add_place(Inventory *all, const char *place) {
    FileNames owners = disk_list(place);
    for (int i = 0; i < owners.count; i++) add_owner(all, place, owners.items[i]);
    file_names_free(&owners);
}

// A name leads only to the snapshot of the main branch. Any other must be given as a folder.
static void add_snapshots(Inventory *all, const char *model) {
    Download d = download_in("", model, NULL);
    download_read_revision(&d, d.cache.text, "refs/main");

    const Path snapshots = path_join(d.cache.text, "snapshots");
    FileNames commits = disk_list(snapshots.text);
    for (int i = 0; i < commits.count; i++) {
        const Path folder = path_join(snapshots.text, commits.items[i]);
        const char *typed = strcmp(commits.items[i], d.revision) ? folder.text : model;
        add_repository(all, &(Repository){model, typed, folder.text, "", IN_HF_CACHE});
    }
    file_names_free(&commits);
}

static void add_hf_cache(Inventory *all) {
    FileNames names = disk_list(places_hf_cache().text);
    for (int i = 0; i < names.count; i++) {
        if (!starts_with(names.items[i], HF_CACHE_PREFIX)) continue;
        const char *owner = names.items[i] + strlen(HF_CACHE_PREFIX);
        const char *dashes = strstr(owner, "--");
        if (!dashes) continue;

        const Path model = disk_path("%.*s/%s", (int)(dashes - owner), owner, dashes + strlen("--"));
        if (is_hub_name(model.text)) add_snapshots(all, model.text);
    }
    file_names_free(&names);
}

// What was made of a folder that is read-only, or that has gone, goes by its own path.
static void add_stray_int4s(Inventory *all, const char *folder) {
    FileNames names = disk_list(folder);
    for (int i = 0; i < names.count; i++) {
        Path path = path_join(folder, names.items[i]);
        bool is_stray = has_suffix(path.text, INT4_ENDING) && disk_size(path.text) >= 0;
        for (int j = 0; j < all->count; j++)
            if (!strcmp(base_name(all->items[j].path), names.items[i])) is_stray = false;

        if (is_stray)
            add(all, (Holding){.name = path.text,
                               .model = "",
                               .gguf = "",
                               .path = path.text,
                               .origin = MADE_AS_INT4,
                               .bytes = (double)disk_size(path.text)});
    }
    file_names_free(&names);
}

Inventory inventory_take(void) {
    Inventory all = {0};
    FileNames places = places_ours();
    for (int i = 0; i < places.count; i++) add_place(&all, places.items[i]);
    add_hf_cache(&all);
    for (int i = 0; i < places.count; i++)
        add_stray_int4s(&all, path_join(places.items[i], INT4_FOLDER).text);
    file_names_free(&places);
    return all;
}

void inventory_free(Inventory *all) {
    for (Holding *h = all->items; h && h < all->items + all->count; h++) {
        free(h->name);
        free(h->model);
        free(h->gguf);
        free(h->path);
    }
    free(all->items);
}
