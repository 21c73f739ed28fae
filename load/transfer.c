/* transfer.c: brings one file from the hub.
 *
 * The bytes go into a part, which a later try or a later process can go on with. They are hashed as they
 * come. The part gets the file's name only when its length, its format and its SHA-256 are right.
 *
 *   1. The part
 *   2. One try
 *   3. The tries
 *   4. Comparing   a file that is here already */
#include "load/transfer.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "lib/account.h"
#include "lib/progress.h"
#include "load/gguf.h"
#include "load/receipts.h"
#include "load/verify.h"

// ---- 1. The part ------------------------------------------------------------

typedef struct {
    const Download *d;
    const char *name, *among;
    const HubHeaders *published;  // what the hub said when it was asked about the file
    Path part;
    int file;          // the part, open for writing
    int64_t have;      // bytes in it,
    Sha256 hash;       // and their hash, if there is one to compare it with
    double speed;      // bytes a second, in the last try
    HubHeaders reply;  // of the last try
} Transfer;

// A part's name carries its version, so that the start of one is never joined to the end of another.
static Path part_path(const Download *d, const char *name, const HubHeaders *published) {
    // The version is a hash of the file's size and label. With no label it is random, and never resumed.
    const char *label = published->label[0] ? published->label : published->commit;
    uint64_t version = label[0] ? (uint64_t)published->size : fresh_seed();
    for (const char *c = label; *c; c++) version = scramble(version + (unsigned char)*c);

    return disk_path("%s/%s.%016llx", d->incomplete.text, base_name(name), (unsigned long long)version);
}

int64_t transfer_lacking(const Download *d, const char *name, const HubHeaders *published) {
    int64_t have = disk_size(part_path(d, name, published).text);
    return MAX(published->size - MAX(have, 0), 0);
}

static bool has_sha256(const HubHeaders *published) { return published->sha256.hex[0]; }

static bool empty_part(Transfer *t) {
    t->have = 0;
    t->hash = sha256_start();
    return ftruncate(t->file, 0) == 0 || disk_cannot_write(t->part.text, t->d->error);
}

// Goes on from the end of what an earlier process left.
static bool take_up_part(Transfer *t) {
    t->have = lseek(t->file, 0, SEEK_END);
    t->hash = sha256_start();
    if (t->have > t->published->size) return empty_part(t);
    return !has_sha256(t->published) || verify_hash(&t->hash, t->part.text, t->name, t->d->error);
}

static bool append_to_part(Transfer *t, const char *bytes, int64_t length) {
    if (has_sha256(t->published)) sha256_add(&t->hash, bytes, length);

    // A write may take only some of the bytes.
    while (length > 0) {
        ssize_t written = pwrite(t->file, bytes, length, t->have);
        if (written <= 0) return disk_cannot_write(t->part.text, t->d->error);
        bytes += written;
        length -= written;
        t->have += written;
    }
    return true;
}

// The bytes must be on the disk before the name is, or a crash could leave a file that only looks whole.
static bool give_final_name(const Transfer *t) {
    const Download *d = t->d;
    const Path whole = path_join(d->folder.text, t->name);
    if (!disk_make_folders(disk_parent(whole.text).text, d->error)) return false;
    if (fsync(t->file) != 0) return disk_cannot_write(whole.text, d->error);

    if (!receipt_write(d, t->name, t->part.text)) return false;
    return rename(t->part.text, whole.text) == 0 || disk_cannot_write(whole.text, d->error);
}

// ---- 2. One try -------------------------------------------------------------

typedef enum {
    RIGHT,        // so far
    INTERRUPTED,  // nothing was wrong with what came, but it was not all
    WRONG,        // something else came
    HOPELESS,
} Outcome;

// The part is flushed as it grows, so that the last flush is no long and silent wait.
enum { FLUSH_BYTES = 256 << 20 };

static Path describe_progress(const Transfer *t) {
    const double size = (double)t->published->size;
    const double have = (double)t->have;
    Path line = disk_path("  %s%-32s %3d%% of %s, %s/s", t->among, t->name,
                          have < size ? (int)(100 * have / size) : 100, size_text(size).text,
                          size_text(t->speed).text);
    if (have == size || t->speed <= 0) return line;

    const long left = (long)MIN((size - have) / t->speed, 1e6);
    return disk_path("%s, %ld:%02ld left", line.text, left / 60, left % 60);
}

static Outcome refuse_length(const Transfer *t) {
    error_set(t->d->error, "%s sent another length of %s than the %lld bytes that it announced: try again",
              remote_name().text, t->name, (long long)t->published->size);
    return WRONG;
}

// A GGUF's config is its header, which is judged once, when the part must hold it. The largest vocabularies
// make it about half this long.
enum { GGUF_HEADER_BYTES = 32 << 20 };

static bool can_be_run(const Transfer *t, int64_t n_new) {
    const Download *d = t->d;
    const int64_t enough = MIN(t->published->size, GGUF_HEADER_BYTES);
    if (t->have < enough || t->have - n_new >= enough) return true;
    if (!is_gguf_name(t->name) || shard_of(t->name).number > 1 || d->need == HUB_TOKENIZER) return true;

    return d->check.gguf_passes(t->part.text, d->error) ||
           fail(d->error, "%s of %s is not fetched: %s", t->name, d->model, d->error->message);
}

static Outcome copy_body(Transfer *t, Curl *curl) {
    const double began = clock_seconds();
    const int64_t had = t->have;
    Progress progress = progress_start();

    Outcome outcome = RIGHT;
    while (outcome == RIGHT) {
        char bytes[1 << 16];
        const int64_t length = (int64_t)curl_read(curl, bytes, sizeof bytes);
        if (!length) break;

        if (length > t->published->size - t->have) {
            outcome = empty_part(t) ? refuse_length(t) : HOPELESS;
        } else if (!append_to_part(t, bytes, length)) {
            outcome = HOPELESS;
        } else if (!can_be_run(t, length)) {
            empty_part(t);
            outcome = HOPELESS;
        } else if (t->have % FLUSH_BYTES < length && fsync(t->file) != 0) {
            disk_cannot_write(t->part.text, t->d->error);
            outcome = HOPELESS;
        }

        t->speed = (double)(t->have - had) / MAX(clock_seconds() - began, 1e-3);
        if (progress_is_due(&progress)) progress_show(&progress, "%s", describe_progress(t).text);
    }
    progress_end(&progress);
    return outcome;
}

// Whatever the headers show to be wrong is refused before it can spoil the part.
static Outcome check_reply(const Transfer *t) {
    const Download *d = t->d;
    const HubHeaders *h = &t->reply;
    if (h->status != 200 && h->status != 206) {
        remote_fail_with_status(d, t->name, h->status);
        return remote_is_busy(h->status) ? INTERRUPTED : HOPELESS;
    }
    if (remote_is_page(h)) {
        remote_fail_with_page(d, t->name);
        return WRONG;
    }

    // A server may ignore the range and send the whole file, but not another stretch. A commit's files cannot
    // change, but "main" may have moved since the hub was asked.
    const bool same_version =
        is_commit(d->revision) || !h->label[0] || !strcmp(h->label, t->published->label);
    if (!same_version || (h->status == 206 && h->first != t->have)) {
        error_set(d->error, "%s sent other bytes of %s than those asked for: try again", remote_name().text,
                  t->name);
        return WRONG;
    }
    if (h->status == 200 && h->length >= 0 && h->length != t->published->size) return refuse_length(t);
    return RIGHT;
}

static Outcome receive_body(Transfer *t, Curl *curl) {
    Outcome outcome = check_reply(t);
    if (outcome != RIGHT) return outcome;
    if (t->reply.status == 200 && !empty_part(t)) return HOPELESS;
    return copy_body(t, curl);
}

static Outcome complete_part(Transfer *t) {
    if (t->have == t->published->size) return RIGHT;

    Curl curl;
    if (!remote_get(&curl, &t->reply, t->d, t->name, t->have)) return HOPELESS;
    const Outcome outcome = t->reply.status ? receive_body(t, &curl) : RIGHT;
    const CurlEnd end = curl_finish(&curl);
    if (outcome != RIGHT || t->have == t->published->size) return outcome;

    error_set(t->d->error, "the download of %s stopped at %lld of %lld bytes (%s): run again to resume",
              t->name, (long long)t->have, (long long)t->published->size, end.why.message);
    return INTERRUPTED;
}

// A file with the announced hash is what its makers published. If that is malformed, no other try would mend
// it, and its reader can say more exactly why. But a mirror may have taken an error page for the file.
static bool is_right(const Transfer *t) {
    const Download *d = t->d;
    const Form form = verify_form(t->part.text, t->name);
    if (form == ERROR_PAGE) return remote_fail_with_page(d, t->name);

    if (!has_sha256(t->published))
        return form == WELL_FORMED ||
               fail(d->error, "what %s sent as %s is not of that format: try again later", remote_name().text,
                    t->name);
    return !strcmp(sha256_hex(t->hash).hex, t->published->sha256.hex) ||
           fail(d->error, "%s from %s does not have the SHA-256 that was announced: try again later", t->name,
                remote_name().text);
}

static Outcome try_once(Transfer *t) {
    const Outcome outcome = complete_part(t);
    if (outcome != RIGHT || is_right(t)) return outcome;
    return empty_part(t) ? WRONG : HOPELESS;
}

// ---- 3. The tries -----------------------------------------------------------

// A try that gets further than any before it wipes the count of failures, so a large file survives any number
// of cuts. Wrong bytes get one more try, since the fault may have lain in an old part.
static TransferEnd try_until_right(Transfer *t) {
    int failures = 0;
    int wrongs = 0;
    int64_t furthest = t->have;
    for (;;) {
        const Outcome outcome = try_once(t);
        if (outcome == RIGHT) return TRANSFER_DONE;
        if (outcome == HOPELESS) return TRANSFER_FAILED;

        if (outcome == WRONG) {
            if (remote_lacks(t->d, t->name, t->published)) return TRANSFER_NO_SUCH_FILE;
            wrongs++;
        }
        if (t->have > furthest) failures = 0;
        furthest = MAX(furthest, t->have);
        if (wrongs > 1 || !remote_pause(&failures, t->d, t->reply.pause)) return TRANSFER_FAILED;
    }
}

TransferEnd transfer_file(const Download *d, const char *name, const HubHeaders *published,
                          const char *among) {
    if (published->size < 0) {
        error_set(d->error, "%s does not tell the size of %s", remote_name().text, name);
        return remote_lacks(d, name, published) ? TRANSFER_NO_SUCH_FILE : TRANSFER_FAILED;
    }

    Transfer t = {
        .d = d, .name = name, .among = among, .published = published, .part = part_path(d, name, published)};
    t.file = open(t.part.text, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (t.file < 0) {
        disk_cannot_write(t.part.text, d->error);
        return TRANSFER_FAILED;
    }

    hold_file(t.file);
    TransferEnd end = take_up_part(&t) ? try_until_right(&t) : TRANSFER_FAILED;
    if (end == TRANSFER_DONE && !give_final_name(&t)) end = TRANSFER_FAILED;
    close_file(t.file);

    // A whole file leaves one line behind, and an empty part nothing.
    if (end == TRANSFER_DONE) fprintf(stderr, "%s\n", describe_progress(&t).text);
    if (t.have == 0) unlink(t.part.text);
    return end;
}

// ---- 4. Comparing -----------------------------------------------------------

enum { MAX_COMPARED_BYTES = 32 << 20 };

static bool hash_on_hub(HexDigest *digest, const Download *d, const char *name, int64_t size) {
    for (int failures = 0;;) {
        Curl curl;
        HubHeaders h;
        if (!remote_get(&curl, &h, d, name, 0)) return false;

        Sha256 hash = sha256_start();
        while (h.status == 200 && (int64_t)hash.length <= size) {
            char bytes[1 << 16];
            size_t length = curl_read(&curl, bytes, sizeof bytes);
            if (!length) break;
            sha256_add(&hash, bytes, length);
        }
        curl_finish(&curl);

        *digest = sha256_hex(hash);
        if (h.status == 200 && (int64_t)hash.length == size) return true;
        error_set(d->error, "%s did not send all of %s of %s: try again later", remote_name().text, name,
                  d->model);
        if (!remote_pause(&failures, d, h.pause)) return false;
    }
}

bool transfer_compare(Likeness *likeness, const Download *d, const char *name, const HubHeaders *published,
                      const char *path) {
    // As in is_right, only an announced hash can speak for a malformed file.
    *likeness = DIFFERENT;
    const Form form = verify_form(path, name);
    if (published->status != 200 || published->size != disk_size(path) || form == ERROR_PAGE) return true;
    if (form == MALFORMED && !has_sha256(published)) return true;

    if (!has_sha256(published) && published->size > MAX_COMPARED_BYTES) {
        *likeness = ALIKE;
        return true;
    }

    HexDigest theirs = published->sha256;
    if (!has_sha256(published) && !hash_on_hub(&theirs, d, name, published->size)) return false;
    Sha256 ours = sha256_start();
    if (!verify_hash(&ours, path, name, d->error)) return false;
    if (!strcmp(sha256_hex(ours).hex, theirs.hex)) *likeness = SAME;
    return true;
}
