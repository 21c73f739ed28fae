/* removal.c: deletes what ponder downloaded or made of a model.
 *
 * People keep their own things among their downloads: an edited config, a fine-tune, a link to another disk.
 * So nothing is deleted for lying in a folder. Each file must be shown to be ponder's:
 *
 *   a downloaded file   by its receipt. Release 0.1.0 wrote none, so then by being the hub's very file
 *   a note or a part    by its name, in one of the two folders that ponder keeps for those
 *   an int4 file        by its name
 *
 * A folder goes only when that has left it empty. No link is deleted, and none below a place is followed.
 *
 *   1. Single files
 *   2. A download
 *   3. What the user named */
#include "load/removal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/file.h>
#include <unistd.h>

#include "load/gguf.h"
#include "load/gguf_choice.h"
#include "load/int4.h"
#include "load/inventory.h"
#include "load/model_name.h"
#include "load/receipts.h"
#include "load/repair.h"
#include "load/transfer.h"
#include "load/verify.h"

// ---- 1. Single files --------------------------------------------------------

// A path is left for one reason: the first that was found.
static void leave(Removal *r, const char *path, const char *why) {
    const Path start = disk_path("%s: ", path);
    for (int i = 0; i < r->left.count; i++)
        if (starts_with(r->left.items[i], start.text)) return;
    file_names_add(&r->left, disk_path("%s%s", start.text, why).text);
}

// Whether the path is a link, or passes through one after its first `trusted` bytes. That link is left.
static bool meets_link(Removal *r, const char *path, size_t trusted) {
    for (size_t end = trusted + 1; end <= strlen(path); end++) {
        if (path[end] && path[end] != '/') continue;
        const Path step = disk_path("%.*s", (int)end, path);
        if (!disk_is_link(step.text)) continue;

        leave(r, step.text, "it is a link, and nothing is deleted through one");
        return true;
    }
    return false;
}

// `folder` has been found to be no link.
static void delete_in(Removal *r, const char *folder, const char *name) {
    const Path path = disk_path("%s%s%s", folder, has_suffix(folder, "/") ? "" : "/", name);
    const int64_t size = disk_size(path.text);
    if (size < 0 || meets_link(r, path.text, strlen(folder))) return;

    if (unlink(path.text) != 0) {
        leave(r, path.text, strerror(errno));
        r->has_failed = true;
        return;
    }
    r->n_deleted++;
    r->bytes += (double)size;
    if (strchr(name, '/')) rmdir(disk_parent(path.text).text);
}

// Of the folders above it, only the last is ponder's to mistrust.
static void delete_int4(Removal *r, const char *path) {
    const Path folder = disk_parent(path);
    if (meets_link(r, folder.text, MAX(strlen(folder.text), 2) - 2)) return;
    delete_in(r, folder.text, base_name(path));
    delete_in(r, folder.text, disk_path("%s" DRAFT_ENDING, base_name(path)).text);
}

static void delete_int4_of(Removal *r, const char *model) {
    const Int4File file = int4_file_places(model);
    for (size_t i = 0; i < COUNT(file.places); i++)
        if (*file.places[i].text) delete_int4(r, file.places[i].text);
}

// ---- 2. A download ----------------------------------------------------------

static void leave_all_in(Removal *r, const char *folder) {
    FileNames names = disk_list(folder);
    for (int i = 0; i < names.count; i++) {
        const bool was_replaced = strstr(names.items[i], REPLACED_ENDING);
        leave(r, path_join(folder, names.items[i]).text,
              was_replaced ? "a repair set it aside, and it may be your own work"
                           : "ponder did not download it");
    }
    file_names_free(&names);
}

// An empty note says that the hub lacks a file of that name.
static bool is_note(const char *folder, const char *name) {
    if (strstr(name, REPLACED_ENDING)) return false;
    if (!strcmp(name, COMMIT_NOTE) || has_suffix(name, "." COMMIT_NOTE)) return true;
    if (starts_with(name, RECEIPTS_NOTE) || starts_with(name, TAG_NOTE) || has_suffix(name, DRAFT_ENDING))
        return true;
    return *name_of_part(name).text || disk_size(path_join(folder, name).text) == 0;
}

static void delete_notes(Removal *r, const char *folder) {
    if (meets_link(r, folder, strlen(folder) - 1)) return;
    FileNames names = disk_list(folder);
    for (int i = 0; i < names.count; i++)
        if (is_note(folder, names.items[i])) delete_in(r, folder, names.items[i]);
    file_names_free(&names);

    if (rmdir(folder) != 0) leave_all_in(r, folder);
}

// Deletes the parts of one file, and its note of a commit.
static void delete_parts(Removal *r, const char *folder, const char *name) {
    if (meets_link(r, folder, strlen(folder) - 1)) return;
    FileNames names = disk_list(folder);
    for (int i = 0; i < names.count; i++)
        if (!strcmp(name_of_part(names.items[i]).text, name)) delete_in(r, folder, names.items[i]);
    delete_in(r, folder, disk_path("%s." COMMIT_NOTE, name).text);
    file_names_free(&names);
}

typedef enum { OURS, THEIRS, UNKNOWN } Whose;

static Whose ask_hub_whose(const Download *d, const char *name) {
    const Path path = path_join(d->folder.text, name);
    if (verify_form(path.text, name) == ERROR_PAGE) return OURS;

    HubHeaders published;
    Likeness likeness;
    if (!remote_ask(&published, d, name) || !transfer_compare(&likeness, d, name, &published, path.text))
        return UNKNOWN;
    return likeness == SAME ? OURS : THEIRS;
}

// Once the hub has failed to answer, it is asked no more.
static void delete_downloaded(Removal *r, const Download *d, const FileNames *names) {
    FileNames receipts = receipts_valid(d);
    bool hub_answers = true;

    // From the last, so that an index outlasts any shard that must stay, and can lead to it next time.
    for (int i = names->count - 1; i >= 0; i--) {
        const char *name = names->items[i];
        const Path path = path_join(d->folder.text, name);
        if (disk_size(path.text) < 0 || meets_link(r, path.text, strlen(d->folder.text))) continue;

        Whose whose = hub_answers || strcmp(name, WEIGHTS_INDEX_FILE) ? OURS : UNKNOWN;
        if (!file_names_have(&receipts, name)) whose = hub_answers ? ask_hub_whose(d, name) : UNKNOWN;
        if (whose == UNKNOWN) hub_answers = false;

        if (whose == OURS) delete_in(r, d->folder.text, name);
        if (whose == THEIRS)
            leave(r, path.text, "it is not known to be the hub's file, and may be your own work");
        if (whose == UNKNOWN)
            leave(r, path.text, "only the hub can tell whether ponder downloaded it, and it cannot be asked");
    }
    file_names_free(&receipts);
}

static void delete_whole(Removal *r, Download *d) {
    if (!download_read_revision(d, d->incomplete.text, COMMIT_NOTE))
        download_read_revision(d, d->notes.text, COMMIT_NOTE);

    FileNames names = folder_checkpoint_files(d->folder.text);
    FileNames receipts = receipts_all(d);
    for (int i = 0; i < receipts.count; i++) file_names_add(&names, receipts.items[i]);
    delete_downloaded(r, d, &names);
    file_names_free(&receipts);
    file_names_free(&names);

    delete_notes(r, d->incomplete.text);
    delete_notes(r, d->notes.text);
    if (rmdir(d->folder.text) != 0) leave_all_in(r, d->folder.text);
}

static void delete_gguf(Removal *r, const Download *d, const char *name) {
    FileNames receipts = receipts_all(d);
    FileNames shards = gguf_shards(name);
    FileNames downloaded = {0};
    for (int i = 0; i < shards.count; i++) {
        const char *shard = shards.items[i];
        delete_parts(r, d->notes.text, base_name(shard));
        if (file_names_have(&receipts, shard)) {
            file_names_add(&downloaded, shard);
        } else if (folder_has(d->folder.text, shard)) {
            leave(r, path_join(d->folder.text, shard).text, "ponder did not download it");
        }
    }
    delete_downloaded(r, d, &downloaded);
    file_names_free(&downloaded);
    file_names_free(&shards);
    file_names_free(&receipts);
}

// The folder is empty, and no other GGUF is on its way there.
static bool is_spent(const Download *d) {
    FileNames files = disk_list(d->folder.text);
    const bool is_empty = files.count == 0;
    file_names_free(&files);
    return is_empty && !download_has_begun_gguf(d);
}

static bool holds(const Download *d, const Holding *h) {
    return h->origin == KEPT_BY_PONDER &&
           starts_with(path_join(h->path, "").text, path_join(d->folder.text, "").text);
}

// `chosen` are the holdings to delete. With `is_whole`, all else of the repository goes too.
static void delete_from_folder(Removal *r, Download *d, const Inventory *chosen, bool is_whole) {
    for (int i = 0; i < chosen->count; i++) {
        const Holding *h = &chosen->items[i];
        if (!holds(d, h) || meets_link(r, disk_parent(h->path).text, strlen(d->folder.text))) continue;
        delete_int4_of(r, h->path);
        if (!is_whole) delete_gguf(r, d, h->gguf);
    }

    if (is_whole && download_is_another_tools(d)) {
        leave(r, d->folder.text, "another tool downloaded it");
    } else if (is_whole) {
        delete_whole(r, d);
    } else if (is_spent(d)) {
        delete_notes(r, d->notes.text);
        rmdir(d->folder.text);
    }
}

static void delete_from_place(Removal *r, const char *place, const ModelName *name, const Inventory *chosen) {
    Download d = download_in(place, name->model.text, &(Error){0});
    d.is_impatient = true;
    if (!folder_exists(d.folder.text) || meets_link(r, d.folder.text, strlen(place))) return;

    // A download holds this lock.
    int lock = open(d.folder.text, O_RDONLY | O_CLOEXEC);
    if (lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        leave(r, d.folder.text, "another process is downloading it");
        r->has_failed = true;
    } else {
        delete_from_folder(r, &d, chosen, !*name->tag.text);
    }
    if (lock >= 0) close(lock);
    rmdir(disk_parent(d.folder.text).text);  // the owner's folder, if that was its last model
}

// ---- 3. What the user named -------------------------------------------------

// A tag must be the very one that `ponder list` shows, or the file's name: Q4_K_M does not take UD-Q4_K_M.
static bool is_named(const Holding *h, const ModelName *name) {
    const char *tag = name->tag.text;
    if (h->origin == MADE_AS_INT4 || strcmp(h->model, name->model.text)) return false;
    if (!*tag) return true;
    return *h->gguf &&
           (is_gguf_name(tag) ? gguf_tag_is(h->gguf, tag) : !strcasecmp(strrchr(h->name, ':') + 1, tag));
}

static void remove_by_name(Removal *r, const ModelName *name) {
    Inventory all = inventory_take();
    Inventory chosen = {0};  // which only borrows from it
    for (int i = 0; i < all.count; i++)
        if (is_named(&all.items[i], name)) PUSH(&chosen, all.items[i]);

    FileNames places = places_ours();
    for (int i = 0; i < places.count; i++) delete_from_place(r, places.items[i], name, &chosen);
    file_names_free(&places);

    for (int i = 0; i < chosen.count; i++) {
        if (chosen.items[i].origin != IN_HF_CACHE) continue;
        delete_int4_of(r, chosen.items[i].path);
        leave(r, chosen.items[i].path, "it is in the Hugging Face cache, which other programs share");
    }
    free(chosen.items);
    inventory_free(&all);
}

// Of what is given by its path, only an int4 file is ponder's. A download is deleted by its name.
static bool remove_by_path(Removal *r, const ModelName *name, Error *error) {
    Path path = name->model;
    if (*name->tag.text) {
        FileNames names = gguf_names_in(name->model.text);
        const char *file = gguf_choose(&names, name->tag.text, name->model.text, error);
        if (file) path = path_join(name->model.text, file);
        file_names_free(&names);
        if (!file) return false;
    }

    // A GGUF may itself be a link, as in the Hugging Face cache. Its int4 lies beside the link.
    const Path folder = folder_exists(path.text) ? path : disk_parent(path.text);
    if (meets_link(r, folder.text, 0)) return true;

    if (has_suffix(path.text, INT4_ENDING)) {
        delete_in(r, *folder.text ? folder.text : ".", base_name(path.text));
    } else {
        delete_int4_of(r, path.text);
        leave(r, path.text,
              "of a path, only its int4 is deleted. Give a download by its name, as `ponder list` shows it");
    }
    return true;
}

bool removal_run(Removal *r, const char *typed, Error *error) {
    ModelName name;
    if (!model_name_read(&name, typed, error)) return false;
    if (file_exists(name.model.text)) return remove_by_path(r, &name, error);

    remove_by_name(r, &name);
    if (r->n_deleted || r->left.count) return true;
    return fail(error, "%s%s%s is not on this machine. `ponder list` shows what is", name.model.text,
                *name.tag.text ? ":" : "", name.tag.text);
}
