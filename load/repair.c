/* repair.c: takes out of a folder what an earlier download left wrong there.
 *
 * Release 0.1.0 checked only a file's length, so a mirror's error page could become a model's config or its
 * weights. Any file without a receipt is therefore compared with the hub's. One that differs need not be
 * wrong, though: the user may have edited it, or the hub may have a newer version. So:
 *
 *   an error page, or an empty file            is deleted, and fetched again
 *   weights that differ, a malformed
 *   file, or one that fails only its SHA-256   is moved to the notes, and fetched again
 *   any other small file that differs          stays
 *
 * A finished folder of that release does not say which commit it came from. If a small file differs there,
 * the folder may be an older version, whose files must not be mixed with newer ones. Then it stays as it is,
 * unless it cannot be used: in that case all that differs is replaced.
 *
 *   1. Judging a file
 *   2. Taking it out
 *   3. Whole models */
#include "load/repair.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "load/gguf.h"
#include "load/receipts.h"
#include "load/transfer.h"
#include "load/verify.h"

// ---- 1. Judging a file ------------------------------------------------------

typedef enum {
    SOUND,     // as published; or well formed, with nothing to hold against it
    EDITED,    // a small file that differs
    SUSPECT,   // to be fetched again, but it may be worth something to the user
    UNUSABLE,  // the same, and it keeps the model from loading
    RUBBISH,
} Verdict;

static bool is_plain_file(const char *path) { return disk_size(path) >= 0 && !disk_is_link(path); }

FileNames repair_doubtful(const Download *d, const FileNames *names) {
    if (download_is_another_tools(d)) return (FileNames){0};

    FileNames valid = receipts_valid(d);
    FileNames doubtful = {0};
    for (int i = 0; i < names->count; i++) {
        const Path path = path_join(d->folder.text, names->items[i]);
        if (is_plain_file(path.text) && !file_names_have(&valid, names->items[i]))
            file_names_add(&doubtful, names->items[i]);
    }
    file_names_free(&valid);
    return doubtful;
}

static Verdict verdict_on_different(const char *path, const char *name, const HubHeaders *published) {
    const bool is_weights = is_weights_name(name) || is_gguf_name(name);
    const Form form = verify_form(path, name);
    if (form == ERROR_PAGE || (form == MALFORMED && disk_size(path) == 0)) return RUBBISH;
    if (form == MALFORMED) return UNUSABLE;

    // A reply that names no commit may be a mirror's error page, which says nothing against a well-formed
    // file.
    if (published->status == 404) return SOUND;
    if (!published->commit[0]) return is_weights ? SOUND : EDITED;

    const bool fails_only_hash = published->sha256.hex[0] && published->size == disk_size(path);
    return is_weights || fails_only_hash ? SUSPECT : EDITED;
}

static bool judge(Verdict *verdict, const Download *d, const char *name) {
    const Path path = path_join(d->folder.text, name);
    *verdict = SOUND;
    if (!is_plain_file(path.text)) return true;

    HubHeaders published;
    Likeness likeness;
    if (!remote_ask(&published, d, name)) return false;
    if (!transfer_compare(&likeness, d, name, &published, path.text)) return false;
    if (likeness == DIFFERENT) *verdict = verdict_on_different(path.text, name, &published);
    return likeness != SAME || receipt_write(d, name, path.text);
}

// ---- 2. Taking it out -------------------------------------------------------

static bool take_out(const Download *d, const char *name, Verdict verdict) {
    const Path path = path_join(d->folder.text, name);
    if (verdict == RUBBISH) {
        fprintf(stderr, "%s is an error page or is empty, and is deleted\n", path.text);
        return unlink(path.text) == 0 || disk_cannot_write(path.text, d->error);
    }

    // What an earlier repair kept is not written over.
    Path kept = disk_path("%s/%s" REPLACED_ENDING, d->notes.text, base_name(name));
    for (int n = 2; file_exists(kept.text); n++)
        kept = disk_path("%s/%s" REPLACED_ENDING "-%d", d->notes.text, base_name(name), n);

    if (!disk_make_folders(d->notes.text, d->error)) return false;
    if (rename(path.text, kept.text) != 0) return disk_cannot_write(kept.text, d->error);
    fprintf(stderr, "%s is not the file on the hub. It is kept as %s, which you may delete\n", path.text,
            kept.text);
    return true;
}

// ---- 3. Whole models --------------------------------------------------------

// Sets the revision to the folder's own commit, if it has noted one that the hub still has; else to the
// newest.
static bool choose_revision(bool *is_known, Download *d) {
    HubHeaders h = {0};
    *is_known = download_read_revision(d, d->incomplete.text, COMMIT_NOTE) ||
                download_read_revision(d, d->notes.text, COMMIT_NOTE);
    if (*is_known && !remote_ask(&h, d, CONFIG_FILE)) return false;
    if (h.status == 200) return true;

    *is_known = false;
    strcpy(d->revision, "main");
    if (!remote_ask(&h, d, CONFIG_FILE)) return false;
    if (h.status == 404) return fail(d->error, "%s has no such model (HTTP 404)", remote_name().text);
    if (h.commit[0]) memcpy(d->revision, h.commit, sizeof d->revision);
    return true;
}

// From here on the folder counts as unfinished, so a download that is cut short will be resumed.
static bool reopen(const Download *d) {
    if (!disk_make_folders(d->incomplete.text, d->error)) return false;
    if (!is_commit(d->revision)) return true;
    return disk_write_text(path_join(d->incomplete.text, COMMIT_NOTE).text, d->revision, d->error);
}

static bool carry_out(const Download *d, const FileNames *names, const Verdict *verdicts,
                      bool is_commit_known) {
    const char *edited = NULL;
    bool is_usable = folder_has_required(d->folder.text, HUB_EVERYTHING);
    for (int i = 0; i < names->count; i++) {
        if (verdicts[i] == EDITED) edited = names->items[i];
        if (verdicts[i] >= UNUSABLE) is_usable = false;
    }

    const bool may_be_older = edited && !is_commit_known && is_commit(d->revision);
    if (may_be_older && is_usable)
        return fail(d->error, "its %s is not the one on the hub. Delete the folder to get that version",
                    edited);

    for (int i = 0; i < names->count; i++) {
        if (verdicts[i] == EDITED && !may_be_older) {
            load_warning("%s of %s is not the one on the hub, and stays as it is", names->items[i], d->model);
        } else if (verdicts[i] != SOUND) {
            if (!reopen(d) || !take_out(d, names->items[i], verdicts[i])) return false;
        }
    }

    // What is left belongs to this commit, and so must whatever is still to come.
    if (!is_usable) return reopen(d);
    return !is_commit(d->revision) ||
           disk_write_text(path_join(d->notes.text, COMMIT_NOTE).text, d->revision, d->error);
}

static bool judge_checkpoint(Download *d, const FileNames *files) {
    // A model that seems sound does not wait for a hub that is down.
    const bool seems_sound =
        folder_is_ready(d->folder.text, HUB_EVERYTHING) && !verify_find_malformed(d->folder.text, files);
    bool is_commit_known;
    d->is_impatient = seems_sound;
    if (!choose_revision(&is_commit_known, d)) return false;
    d->is_impatient = false;

    // A receipt shows that a file was right once, and not that it goes with a commit that is chosen now.
    const bool judges_all = !is_commit_known && is_commit(d->revision);
    FileNames doubtful = repair_doubtful(d, files);
    Verdict *verdicts = allocate(files->count, sizeof *verdicts);

    bool ok = true;
    for (int i = 0; ok && i < files->count; i++) {
        if (judges_all || file_names_have(&doubtful, files->items[i]))
            ok = judge(&verdicts[i], d, files->items[i]);

        // What may be an older version will stay as it is. Its weights, which come last, need no hashing.
        if (judges_all && seems_sound && verdicts[i] == EDITED) break;
    }
    if (ok) ok = carry_out(d, files, verdicts, is_commit_known);

    free(verdicts);
    file_names_free(&doubtful);
    return ok;
}

bool repair_checkpoint(Download *d) {
    if (download_is_another_tools(d)) return true;

    FileNames files = folder_checkpoint_files(d->folder.text);
    bool ok = !files.count || judge_checkpoint(d, &files);
    file_names_free(&files);
    return ok;
}

// If one shard is in doubt, all are judged, so that they end up from one commit.
bool repair_gguf(const Download *d, const FileNames *shards) {
    FileNames doubtful = repair_doubtful(d, shards);
    bool ok = true;
    for (int i = 0; ok && doubtful.count && i < shards->count; i++) {
        Verdict verdict;
        ok = judge(&verdict, d, shards->items[i]);
        if (ok && verdict != SOUND) ok = take_out(d, shards->items[i], verdict);
    }
    file_names_free(&doubtful);
    return ok;
}
