/* download.c: fetches a model's files from the Hugging Face hub, so that it can be stopped at any moment.
 *
 * A downloaded folder holds the published files under their own names, and a file gets its name only once
 * it is whole and right. All else lives in .incomplete/, which is made before the first file and removed
 * after the last. So a folder without it needs no network, and may as well have been filled by hand.
 *
 *   .incomplete/commit         the commit that every file of this folder comes from
 *   .incomplete/NAME           empty: the hub has no such file (the hub's own cache calls these .no_exist)
 *   .incomplete/NAME.VERSION   a part: the first bytes of that version of the file
 *
 * What is worth keeping when a download ends goes to .NAME.notes/ beside the folder: the commit, the
 * receipts, and the notes of the extra files (see files.h), which release 0.1.0 did not fetch.
 *
 * A later release must be able to finish what an earlier one began, so these names do not change.
 *
 *   1. Small files
 *   2. Weights       which must all fit on the disk
 *   3. One model     the order of its files, the pinned commit, the lock
 *   4. Mending       a folder that looks finished
 *   5. GGUF          listing a repository, and fetching one file of it */
#include "load/download.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "lib/account.h"
#include "lib/progress.h"
#include "load/receipts.h"
#include "load/repair.h"
#include "load/transfer.h"

// ---- 1. Small files ---------------------------------------------------------

// A note is a small file in .incomplete/, or beside a finished folder.
static bool write_note(const Download *d, const Path *place, const char *name, const char *text) {
    return disk_write_text(path_join(place->text, base_name(name)).text, text, d->error);
}

// As explain_lack, for the hub's files. It is called whenever a required one is lacking.
static bool explain_lack_on_hub(Download *d, const char *name) {
    d->lacks_file = true;
    for (const StandIn *s = STAND_INS; s->lacking; s++) {
        bool exists = false;
        if (strcmp(s->lacking, name) || !remote_has(&exists, d, s->found) || !exists) continue;
        error_set(d->error, "%s has no %s. Its %s is %s", d->model, name, s->found, s->advice);
        return true;
    }
    return false;
}

static bool fail_for_lack(Download *d, const char *name) {
    if (explain_lack_on_hub(d, name)) return false;
    return fail(d->error, "%s has no %s (HTTP 404 from %s)", d->model, name, remote_name().text);
}

static TransferEnd fetch_if_published(const Download *d, const char *name) {
    if (folder_has(d->folder.text, name)) return TRANSFER_DONE;

    HubHeaders h;
    if (!remote_ask(&h, d, name)) return TRANSFER_FAILED;
    return h.status == 200 ? transfer_file(d, name, &h, "") : TRANSFER_NO_SUCH_FILE;
}

// Sees to it that the folder has the file or, if it is optional, a note that the hub has none.
static bool fetch(Download *d, const char *name, FileWant want) {
    if (want == FILE_UNWANTED) return true;
    if (want == FILE_OPTIONAL && folder_has(d->incomplete.text, base_name(name))) return true;

    const TransferEnd end = fetch_if_published(d, name);
    if (end != TRANSFER_NO_SUCH_FILE) return end == TRANSFER_DONE;
    return want == FILE_OPTIONAL ? write_note(d, &d->incomplete, name, "") : fail_for_lack(d, name);
}

// The older pair of files is fetched only where there is no tokenizer.json.
static bool fetch_tokenizer(Download *d, FileWant want) {
    if (!fetch(d, TOKENIZER_FILE, FILE_OPTIONAL)) return false;
    if (folder_has_tokenizer(d->folder.text)) return true;

    if (!fetch(d, MERGES_FILE, FILE_OPTIONAL)) return false;
    if (folder_has(d->folder.text, MERGES_FILE) && !fetch(d, VOCAB_FILE, FILE_OPTIONAL)) return false;
    if (folder_has_tokenizer(d->folder.text)) return true;
    return fetch(d, TOKENIZER_FILE, want);  // which says what is wrong, if it is required
}

// ---- 2. Weights -------------------------------------------------------------

// Weights that the Hugging Face cache holds of the same commit get a second name, where links allow.
static bool link_from_cache(const Download *d, const char *name, const HubHeaders *published) {
    const Path theirs = path_join(download_cache_folder(d, "snapshots").text, name);
    const Path ours = path_join(d->folder.text, name);
    Likeness likeness;
    if (!transfer_compare(&likeness, d, name, published, theirs.text) || likeness == DIFFERENT) return false;

    return receipt_write(d, name, theirs.text) &&
           linkat(AT_FDCWD, theirs.text, AT_FDCWD, ours.text, AT_SYMLINK_FOLLOW) == 0;
}

static bool check_disk_room(const Download *d, double lacking) {
    // Some file systems do not tell. A full disk then shows as a failed write.
    struct statvfs disk;
    if (statvfs(d->folder.text, &disk) != 0 || disk.f_blocks == 0) return true;

    const double room = (double)disk.f_bavail * (double)disk.f_frsize;
    if (room >= lacking) return true;
    return fail(
        d->error,
        "the disk is too full for the weights of %s: they need %s more, and %s has %s free. Make room, "
        "or choose another place with --download-dir. Weights that have begun stay where they are until `ponder rm`",
        d->model, size_text(lacking).text, d->folder.text, size_text(room).text);
}

// Asks about each file that is not here, and sees that the disk has room for them all.
static TransferEnd ask_about_all(HubHeaders *published, const char **missing, const Download *d,
                                 const FileNames *names) {
    TransferEnd end = TRANSFER_DONE;
    double bytes = 0;
    Progress progress = progress_start();
    for (int i = 0; end == TRANSFER_DONE && i < names->count; i++) {
        *missing = names->items[i];
        if (folder_has(d->folder.text, *missing)) continue;

        progress_show(&progress, "  asking for the size of file %d of %d", i + 1, names->count);
        if (!remote_ask(&published[i], d, *missing)) {
            end = TRANSFER_FAILED;
        } else if (published[i].status == 404) {
            end = TRANSFER_NO_SUCH_FILE;
        } else if (!link_from_cache(d, *missing, &published[i])) {
            bytes += (double)transfer_lacking(d, *missing, &published[i]);
        }
    }
    progress_end(&progress);

    return end == TRANSFER_DONE && !check_disk_room(d, bytes) ? TRANSFER_FAILED : end;
}

// None is begun unless all exist and all fit. If the hub lacks one, `missing` names it.
static TransferEnd fetch_large(const char **missing, const Download *d, const FileNames *names) {
    HubHeaders *published = allocate(names->count, sizeof *published);
    TransferEnd end = ask_about_all(published, missing, d, names);

    for (int i = 0; end == TRANSFER_DONE && i < names->count; i++) {
        *missing = names->items[i];
        if (folder_has(d->folder.text, *missing)) continue;
        const Path among = names->count > 1 ? disk_path("%d/%d ", i + 1, names->count) : (Path){""};
        end = transfer_file(d, *missing, &published[i], among.text);
    }
    free(published);
    return end;
}

static bool fetch_shards(Download *d, const FileNames *shards) {
    const char *missing = "";
    const TransferEnd end = fetch_large(&missing, d, shards);
    return end == TRANSFER_NO_SUCH_FILE ? fail_for_lack(d, missing) : end == TRANSFER_DONE;
}

// No note is kept of these two files, or believed: a wrong one would leave no way to the weights.
static bool fetch_weights(Download *d) {
    // A small model has them in one file.
    const FileNames one = {.items = (char *[]){WEIGHTS_FILE}, .count = 1};
    TransferEnd end = fetch_large(&(const char *){NULL}, d, &one);
    if (end != TRANSFER_NO_SUCH_FILE) return end == TRANSFER_DONE;

    // A large one has an index, which names its shards.
    end = fetch_if_published(d, WEIGHTS_INDEX_FILE);
    if (end == TRANSFER_FAILED) return false;
    if (end == TRANSFER_NO_SUCH_FILE) {
        if (explain_lack_on_hub(d, WEIGHTS_FILE)) return false;
        return fail(d->error, "%s has neither %s nor %s: only safetensors weights are read", d->model,
                    WEIGHTS_FILE, WEIGHTS_INDEX_FILE);
    }

    FileNames shards = {0};
    bool ok = shard_names(&shards, d->folder.text, d->error) && fetch_shards(d, &shards);
    file_names_free(&shards);
    return ok;
}

// ---- 3. One model -----------------------------------------------------------

static bool remove_incomplete(const Download *d) {
    FileNames names = disk_list(d->incomplete.text);
    for (int i = 0; i < names.count; i++) unlink(path_join(d->incomplete.text, names.items[i]).text);
    file_names_free(&names);

    return rmdir(d->incomplete.text) == 0 || disk_cannot_write(d->incomplete.text, d->error);
}

static bool keep_notes(const Download *d) {
    for (const SmallFile *file = SMALL_FILES; file->name; file++) {
        if (!file->is_extra || folder_has(d->folder.text, file->name)) continue;
        if (!write_note(d, &d->notes, file->name, "")) return false;
    }
    return !is_commit(d->revision) || write_note(d, &d->notes, COMMIT_NOTE, d->revision);
}

static bool fill_folder(Download *d, const char *newest_commit) {
    if (!disk_make_folders(d->incomplete.text, d->error)) return false;

    // Pin the newest commit, unless an earlier download has pinned one. A mirror of the hub may name none.
    bool pinned = download_read_revision(d, d->incomplete.text, COMMIT_NOTE);
    if (!pinned && newest_commit[0]) {
        if (!write_note(d, &d->incomplete, COMMIT_NOTE, newest_commit)) return false;
        memcpy(d->revision, newest_commit, sizeof d->revision);
    }

    fprintf(stderr, "Downloading %s to %s\n", d->model, d->folder.text);
    for (const SmallFile *file = SMALL_FILES; file->name; file++) {
        FileWant want = file->want[d->need];
        bool ok = !strcmp(file->name, TOKENIZER_FILE) ? fetch_tokenizer(d, want) : fetch(d, file->name, want);
        if (!ok) return false;
    }

    // For a lesser need the folder stays unfinished, so that the weights will come from the same commit.
    if (d->need != HUB_EVERYTHING) return true;
    if (!d->check.config_passes(d->folder.text, d->check.overrides, d->error))
        return fail(d->error, "the weights of %s are not fetched: %s", d->model, d->error->message);
    return fetch_weights(d) && keep_notes(d) && remove_incomplete(d);
}

// One question comes before anything is written, so that a wrong name leaves no folder, and a commit that the
// hub has lost is not taken for one that lacks the optional files.
static bool ask_about_model(HubHeaders *h, Download *d) {
    const char *name = d->need == HUB_TOKENIZER ? TOKENIZER_FILE : CONFIG_FILE;
    bool pinned = download_read_revision(d, d->incomplete.text, COMMIT_NOTE);
    if (!remote_ask(h, d, name)) return false;
    if (h->status == 404 && d->need == HUB_TOKENIZER && !remote_ask(h, d, MERGES_FILE)) return false;
    if (h->status == 200) return true;

    if (pinned)
        return fail(d->error, "%s has no %s in commit %s, which %s was begun from: delete it to start anew",
                    remote_name().text, name, d->revision, d->folder.text);
    if (explain_lack_on_hub(d, name)) return false;
    return fail(d->error, "%s is no folder here, and %s has no such model with a %s (HTTP 404)", d->model,
                remote_name().text, name);
}

// One process at a time writes to a folder. This gives a descriptor for close_file, or -1. The system frees
// the lock however the process ends. A file system that has no locks goes without.
static int lock_folder(const Download *d) {
    if (!disk_make_folders(d->folder.text, d->error)) return -1;
    int folder = open(d->folder.text, O_RDONLY | O_CLOEXEC);
    if (folder < 0) {
        disk_cannot_write(d->folder.text, d->error);
        return -1;
    }

    hold_file(folder);
    if (flock(folder, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        fprintf(stderr, "Waiting for another process that is downloading %s\n", d->model);
        while (flock(folder, LOCK_EX) != 0 && errno == EINTR) continue;
    }
    return folder;
}

static bool repair_and_fill(Download *d, const char *newest_commit) {
    // The process before may have left nothing to do.
    if (folder_is_ready(d->folder.text, d->need)) return true;
    if (d->need == HUB_EVERYTHING && !repair_checkpoint(d)) return false;
    return fill_folder(d, newest_commit);
}

bool download_model(Download *d) {
    HubHeaders h;
    if (!ask_about_model(&h, d)) return false;

    int lock = lock_folder(d);
    if (lock < 0) return false;
    bool ok = repair_and_fill(d, h.commit);
    close_file(lock);
    return ok;
}

// ---- 4. Mending -------------------------------------------------------------

static bool may_need_mending(const Download *d) {
    for (const SmallFile *file = SMALL_FILES; file->name; file++)
        if (file->is_extra && file_is_unsettled(file, d->need, d->folder.text, d->notes.text)) return true;

    FileNames files = folder_checkpoint_files(d->folder.text);
    FileNames doubtful = repair_doubtful(d, &files);
    const bool is_in_doubt = doubtful.count > 0;
    file_names_free(&doubtful);
    file_names_free(&files);
    return is_in_doubt || folder_exists(d->incomplete.text);
}

// Their parts go with the notes, so that the folder stays whole whatever happens.
static bool fetch_extras(Download d) {
    d.incomplete = d.notes;
    bool ok = disk_make_folders(d.notes.text, d.error);
    for (const SmallFile *file = SMALL_FILES; ok && file->name; file++)
        if (file->is_extra) ok = fetch(&d, file->name, FILE_OPTIONAL);
    return ok;
}

bool download_mend(Download *d) {
    if (download_is_another_tools(d) || !may_need_mending(d)) return true;
    if (remote_is_offline()) return fail(d->error, "HF_HUB_OFFLINE is set");

    int lock = lock_folder(d);
    if (lock < 0) return false;
    bool ok = repair_checkpoint(d);
    if (ok) ok = folder_exists(d->incomplete.text) ? fill_folder(d, "") : fetch_extras(*d);
    close_file(lock);
    return ok;
}

// ---- 5. GGUF ----------------------------------------------------------------
// A repository holds many GGUF files, and each is a whole model. So the folder is never finished or
// unfinished as a whole, and the parts go with the notes.

bool download_list_gguf(FileNames *names, Download *d) {
    FileNames all = {0};
    strcpy(d->revision, "main");
    bool ok = remote_list(&all, d->revision, d);
    for (int i = 0; i < all.count; i++) gguf_names_add_published(names, all.items[i]);
    file_names_free(&all);
    return ok;
}

// Whether a shard, or a part of one, is here.
static bool has_any_of(const Download *d, const FileNames *shards) {
    FileNames notes = disk_list(d->notes.text);
    bool has_any = false;
    for (int i = 0; i < shards->count; i++) {
        if (folder_has(d->folder.text, shards->items[i])) has_any = true;
        for (int j = 0; j < notes.count; j++)
            if (!strcmp(name_of_part(notes.items[j]).text, base_name(shards->items[i]))) has_any = true;
    }
    file_names_free(&notes);
    return has_any;
}

static bool fetch_gguf(Download *d, const char *name, const FileNames *shards) {
    // All the shards must come from one commit, even if they take several tries.
    const Path pin = disk_path("%s/%s." COMMIT_NOTE, d->notes.text, base_name(name));
    const bool pinned = download_read_revision(d, d->notes.text, base_name(pin.text));
    if (!repair_gguf(d, shards)) return false;
    if (gguf_is_whole(d->folder.text, name)) return true;
    if (!pinned && !disk_write_text(pin.text, d->revision, d->error)) return false;

    fprintf(stderr, "Downloading %s to %s\n", d->model, d->folder.text);
    d->lacks_file = false;
    const bool is_whole = fetch_shards(d, shards);

    // A download of which nothing came is bound neither to this commit nor to this place.
    if (is_whole || !has_any_of(d, shards)) {
        unlink(pin.text);
        return is_whole;
    }
    if (!pinned || !d->lacks_file) return false;
    return fail(d->error, "%s. It was begun from commit %s: delete its shards and %s to start anew",
                d->error->message, d->revision, pin.text);
}

bool download_gguf(Download *d, const char *name, const char *note) {
    int lock = lock_folder(d);
    if (lock < 0) return false;

    d->incomplete = d->notes;
    FileNames shards = gguf_shards(name);
    bool ok = fetch_gguf(d, name, &shards);
    if (ok && note) ok = disk_write_text(note, name, d->error);
    file_names_free(&shards);
    close_file(lock);
    return ok;
}
