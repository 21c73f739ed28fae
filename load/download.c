/* download.c: fetches a model's files from the Hugging Face hub, so that it can be stopped at any moment.
 *
 * A downloaded folder holds the published files under their own names, and a file gets its name only once
 * it is whole. All else lives in .incomplete/, which is made before the first file and removed after the
 * last. So a folder without it needs no network, and may as well have been filled by hand.
 *
 *   .incomplete/commit         the commit that every file of this folder comes from
 *   .incomplete/NAME           empty: the hub has no such file (the hub's own cache calls these .no_exist)
 *   .incomplete/NAME.VERSION   a part: the first bytes of that version of the file
 *
 * Release 0.1.0 fetched fewer files, and its finished folders look like any other. So the notes of the extra
 * files (see files.h) are kept when a download ends, in .NAME.notes/ beside the folder.
 *
 * A later release must be able to finish what an earlier one began, so these names do not change.
 *
 *   1. Revisions   which commit the files come from
 *   2. Requests    the URL, the token, and what the hub's headers say
 *   3. One file    resuming, progress, the size check
 *   4. One model   the order of its files, the pinned commit, the lock
 *   5. Extras      completing a finished folder
 *   6. GGUF        listing a repository, and fetching one file of it */
#include "load/download.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "load/curl.h"
#include "load/gguf.h"

#define COMMIT_NOTE "commit"

static bool cannot_write(const Download *d, const char *path) {
    return fail(d->error, "cannot write %s: %s", path, strerror(errno));
}

// As mkdir -p. If a folder on the way cannot be made, the last one fails too and says why.
static bool make_folders(const Download *d, Path path) {
    for (size_t i = 0; path.text[i]; i++) {
        if (i == 0 || path.text[i] != '/') continue;
        path.text[i] = 0;
        mkdir(path.text, 0777);
        path.text[i] = '/';
    }

    if (folder_exists(path.text)) return true;
    if (mkdir(path.text, 0777) != 0) return cannot_write(d, path.text);
    return true;
}

// ---- 1. Revisions -----------------------------------------------------------

static bool is_commit(const char *text) {
    return strspn(text, "0123456789abcdef") == COMMIT_LENGTH && !text[COMMIT_LENGTH];
}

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

// ---- 2. Requests ------------------------------------------------------------

enum { MAX_TOKEN_BYTES = 2048, MAX_HEADER_BYTES = 256 << 10 };
enum { HEADERS_ONLY = -1 };  // in place of the first byte wanted

typedef struct {    // what the hub says of a file
    int status;     // HTTP's; 0 if the headers did not all come
    int64_t size;   // of the whole file; -1 if not told
    int64_t first;  // where in the file the body begins
    char commit[COMMIT_LENGTH + 1];
    char hash[128];  // the ETag, which changes whenever the file does
} HubHeaders;

static const char *endpoint(void) { return environment_or("HF_ENDPOINT", "https://huggingface.co"); }

static bool is_offline(void) {
    const char *value = environment_or("HF_HUB_OFFLINE", "0");
    return !strcmp(value, "1") || !strcasecmp(value, "true") || !strcasecmp(value, "yes") ||
           !strcasecmp(value, "on");
}

static int patience_in_seconds(void) {
    double seconds = strtod(environment_or("HF_HUB_DOWNLOAD_TIMEOUT", "0"), NULL);
    return seconds >= 1 ? (int)MIN(seconds, 86400) : 30;
}

// Appends a header line with the user's token, if there is one.
static void put_authorization(Text *out, const Download *d) {
    Text stored = {0};
    file_read(&stored, d->token_file.text, MAX_TOKEN_BYTES, &(Error){0});
    const char *token = environment_or("HF_TOKEN", text_slice(&stored).data);

    // Only its first word counts.
    token += strspn(token, " \t\r\n");
    size_t length = strcspn(token, " \t\r\n");
    if (length) text_printf(out, "Authorization: Bearer %.*s\n", (int)MIN(length, MAX_TOKEN_BYTES), token);
    text_free(&stored);
}

// Asks for a file from byte `first` on; or with no name, for what the hub knows of the repository.
static bool start_request(Curl *curl, const Download *d, const char *name, int64_t first) {
    Text url = {0};
    text_put(&url, endpoint());
    while (url.length && url.data[url.length - 1] == '/') text_truncate(&url, url.length - 1);
    if (name) {
        text_printf(&url, "/%s/resolve/%s/%s", d->model, d->revision, name);
    } else {
        text_printf(&url, "/api/models/%s/revision/%s", d->model, d->revision);
    }

    // Sizes and ranges must count the file's own bytes, so nothing may be compressed on the way.
    Text headers = {0};
    text_put(&headers, "Accept-Encoding: identity\n");
    if (first > 0) text_printf(&headers, "Range: bytes=%lld-\n", (long long)first);
    put_authorization(&headers, d);

    CurlRequest request = {
        .url = url.data,
        .headers = text_slice(&headers),
        .head = first == HEADERS_ONLY,
        .patience = patience_in_seconds(),
    };
    bool ok = curl_start(curl, &request, d->error);
    text_free(&url);
    text_free(&headers);
    return ok;
}

static bool is_header(const char *line, const char *name) { return !strncasecmp(line, name, strlen(name)); }

// The number in "HTTP/1.1 200 OK", or the first in "bytes 100-199/200".
static int64_t number_after_space(const char *text) { return strtoll(text + strcspn(text, " "), NULL, 10); }

// The hub redirects to a large file, and describes it in the redirect (X-Linked-…). That outranks what the
// server at the other end says.
static void note_header(HubHeaders *h, const char *line) {
    if (starts_with(line, "HTTP/")) {
        h->status = (int)number_after_space(line);
        return;
    }

    const char *colon = strchr(line, ':');
    if (!colon) return;
    const char *value = colon + 1 + strspn(colon + 1, " \t");
    bool lacks_hash = h->status / 100 == 2 && !h->hash[0];
    bool lacks_size = h->status == 200 && h->size < 0;

    if (is_header(line, "X-Repo-Commit:")) {
        if (!h->commit[0] && is_commit(value)) memcpy(h->commit, value, sizeof h->commit);
    } else if (is_header(line, "X-Linked-Etag:") || (lacks_hash && is_header(line, "ETag:"))) {
        snprintf(h->hash, sizeof h->hash, "%.127s", value);
    } else if (is_header(line, "X-Linked-Size:") || (lacks_size && is_header(line, "Content-Length:"))) {
        h->size = strtoll(value, NULL, 10);
    } else if (h->status == 206 && is_header(line, "Content-Range:")) {
        h->first = number_after_space(value);
    }
}

// Reads up to the body, a byte at a time so as to take none of that.
static HubHeaders read_headers(Curl *curl) {
    HubHeaders h = {.size = -1};
    char line[512];  // the tail of a longer line is of no interest
    size_t length = 0;

    for (size_t total = 0; total < MAX_HEADER_BYTES; total++) {
        char c;
        if (!curl_read(curl, &c, 1)) break;
        if (c != '\n') {
            if (c != '\r' && length + 1 < sizeof line) line[length++] = c;
            continue;
        }

        // A blank line ends a reply's headers. Another reply follows a prelude (1xx) or a redirect (3xx).
        if (length == 0 && h.status >= 200 && h.status / 100 != 3) return h;
        line[length] = 0;
        note_header(&h, line);
        length = 0;
    }
    return (HubHeaders){0};
}

static bool fail_with_status(const Download *d, const char *name, int status) {
    if (status != 401 && status != 403)
        return fail(d->error, "%s answered HTTP %d for %s of %s: try again later", endpoint(), status, name,
                    d->model);
    return fail(d->error,
                "%s is no folder here, and %s refused it (HTTP %d): check the spelling; a gated or private "
                "model needs a token with access to it in HF_TOKEN",
                d->model, endpoint(), status);
}

static bool check_online(const Download *d) {
    if (!is_offline()) return true;
    return fail(d->error, "%s is not all in %s or the Hugging Face cache, and HF_HUB_OFFLINE is set",
                d->model, d->folder.text);
}

// Asks about a file without fetching it. On success the status is 200 or 404.
static bool ask(HubHeaders *h, const Download *d, const char *name) {
    if (!check_online(d)) return false;

    Curl curl;
    if (!start_request(&curl, d, name, HEADERS_ONLY)) return false;
    *h = read_headers(&curl);
    Error why = curl_finish(&curl);

    if (!h->status) return fail(d->error, "cannot get %s from %s: %s", d->model, endpoint(), why.message);
    if (h->status != 200 && h->status != 404) return fail_with_status(d, name, h->status);
    return true;
}

bool download_ask_exists(bool *exists, const Download *d, const char *name) {
    HubHeaders h;
    if (!ask(&h, d, name)) return false;
    *exists = h.status == 200;
    return true;
}

// ---- 3. One file ------------------------------------------------------------

typedef struct {
    const char *name;
    HubHeaders published;  // what the hub said when it was asked about the file
    Path part;
    int file;      // the part, open for writing
    int64_t have;  // bytes in it
} Transfer;

static void show_progress(const Transfer *t, double bytes_per_second, bool in_place) {
    double size = (double)t->published.size;
    double have = (double)t->have;
    int percent = have < size ? (int)(100 * have / size) : 100;
    bool small = size < 1e6;

    // "\r" goes back to the start of the line, and "\033[K" clears the rest of it.
    fprintf(stderr, "%s  %-34s %3d%% of %.1f %s, %.1f MB/s%s", in_place ? "\r" : "", t->name, percent,
            size / (small ? 1e3 : 1e6), small ? "kB" : "MB", bytes_per_second / 1e6,
            in_place ? "\033[K" : "\n");
}

static bool append_to_part(Transfer *t, const char *bytes, int64_t length, const Download *d) {
    if (length > t->published.size - t->have) {
        unlink(t->part.text);
        return fail(d->error, "%s sent more of %s than the %lld bytes that it announced", endpoint(), t->name,
                    (long long)t->published.size);
    }

    // A write may take only some of the bytes.
    while (length > 0) {
        ssize_t written = pwrite(t->file, bytes, length, t->have);
        if (written <= 0) return cannot_write(d, t->part.text);
        bytes += written;
        length -= written;
        t->have += written;
    }
    return true;
}

static bool copy_body(Transfer *t, Curl *curl, const Download *d) {
    // A terminal gets one line of progress, redrawn. A log gets a new one now and then.
    const bool terminal = isatty(STDERR_FILENO);
    const double interval = terminal ? 0.2 : 10;
    const double began = clock_seconds();
    const int64_t had = t->have;
    double shown = began;
    double speed = 0;

    bool ok = true;
    while (ok) {
        char bytes[1 << 16];
        size_t length = curl_read(curl, bytes, sizeof bytes);
        if (!length) break;
        ok = append_to_part(t, bytes, (int64_t)length, d);

        double now = clock_seconds();
        speed = (double)(t->have - had) / MAX(now - began, 1e-3);
        if (now - shown >= interval) {
            show_progress(t, speed, terminal);
            shown = now;
        }
    }

    // A whole file leaves one line behind.
    if (terminal) fputs("\r\033[K", stderr);
    if (ok && t->have == t->published.size) show_progress(t, speed, false);
    return ok;
}

// A server may ignore the range and send the whole file, but not another stretch or another version.
static bool receive_body(Transfer *t, Curl *curl, const HubHeaders *h, const Download *d) {
    if (h->status != 200 && h->status != 206) return fail_with_status(d, t->name, h->status);
    if (h->status == 200) t->have = 0;

    // A commit's files cannot change, but "main" may have moved since the hub was asked.
    bool same_version = is_commit(d->revision) || !h->hash[0] || !strcmp(h->hash, t->published.hash);
    if (!same_version || h->first != t->have)
        return fail(d->error, "%s sent other bytes of %s than those asked for: try again", endpoint(),
                    t->name);

    return copy_body(t, curl, d);
}

static bool check_disk_room(const Transfer *t, const Download *d) {
    // Some file systems do not tell. A full disk then shows as a failed write.
    struct statvfs disk;
    if (fstatvfs(t->file, &disk) != 0 || disk.f_blocks == 0) return true;

    double lacking = (double)(t->published.size - t->have);
    double room = (double)disk.f_bfree * disk.f_frsize;
    if (room >= lacking) return true;
    return fail(d->error, "the disk is too full for %s: it needs %.1f MB more, and %s has %.1f MB free",
                t->name, lacking / 1e6, d->folder.text, room / 1e6);
}

// Fetches the bytes that the part lacks.
static bool complete_part(Transfer *t, const Download *d) {
    if (t->have == t->published.size) return true;
    if (!check_disk_room(t, d)) return false;

    Curl curl;
    if (!start_request(&curl, d, t->name, t->have)) return false;
    HubHeaders h = read_headers(&curl);
    bool ok = true;
    if (h.status) ok = receive_body(t, &curl, &h, d);
    Error why = curl_finish(&curl);
    if (!ok) return false;

    // Nothing was wrong with what came, but it may not be all.
    if (t->have == t->published.size) return true;
    return fail(d->error, "the download of %s stopped at %lld of %lld bytes (%s): run again to resume",
                t->name, (long long)t->have, (long long)t->published.size, why.message);
}

// A part's name carries its version, so that the start of one is never joined to the end of another.
static Path part_path(const Download *d, const char *name, const HubHeaders *published) {
    // The version is a hash of the file's size and label. With no label it is random, and never resumed.
    const char *label = published->hash[0] ? published->hash : published->commit;
    uint64_t version = label[0] ? (uint64_t)published->size : fresh_seed();
    for (const char *c = label; *c; c++) version = scramble(version + (unsigned char)*c);

    char part[MAX_PLAIN_NAME + 18];
    snprintf(part, sizeof part, "%s.%016llx", base_name(name), (unsigned long long)version);
    return path_join(d->incomplete.text, part);
}

// The bytes must be on the disk before the name is, or a crash could leave a file that only looks whole.
static bool give_final_name(const Transfer *t, const Download *d) {
    Path whole = path_join(d->folder.text, t->name);
    Path parent = whole;
    parent.text[base_name(whole.text) - whole.text] = 0;
    if (!make_folders(d, parent)) return false;

    if (fsync(t->file) != 0) return cannot_write(d, whole.text);
    if (rename(t->part.text, whole.text) != 0) return cannot_write(d, whole.text);
    return true;
}

static bool download_file(const Download *d, const char *name, const HubHeaders *published) {
    if (published->size < 0) return fail(d->error, "%s does not tell the size of %s", endpoint(), name);

    // Go on from the end of the part, if an earlier try left one.
    Transfer t = {.name = name, .published = *published, .part = part_path(d, name, published)};
    t.file = open(t.part.text, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (t.file < 0) return cannot_write(d, t.part.text);
    t.have = lseek(t.file, 0, SEEK_END);

    bool ok = complete_part(&t, d);
    if (ok) ok = give_final_name(&t, d);
    close(t.file);
    return ok;
}

// A note is a small file in .incomplete/, or beside a finished folder.
static bool write_note(const Download *d, const Path *place, const char *name, const char *text) {
    Path path = path_join(place->text, base_name(name));
    FILE *file = fopen(path.text, "w");
    if (!file) return cannot_write(d, path.text);

    fputs(text, file);
    if (fclose(file) != 0) return cannot_write(d, path.text);
    return true;
}

// As explain_lack, for the hub's files. It is called whenever a required one is lacking.
static bool explain_lack_on_hub(const Download *d, const char *name) {
    *d->lacks_file = true;
    for (const StandIn *s = STAND_INS; s->lacking; s++) {
        bool exists = false;
        if (strcmp(s->lacking, name) || !download_ask_exists(&exists, d, s->found) || !exists) continue;
        error_set(d->error, "%s has no %s. Its %s is %s", d->model, name, s->found, s->advice);
        return true;
    }
    return false;
}

// Sees to it that the folder has the file or, if it is optional, a note that the hub has none.
static bool fetch(const Download *d, const char *name, FileWant want) {
    if (want == FILE_UNWANTED || folder_has(d->folder.text, name)) return true;
    if (want == FILE_OPTIONAL && folder_has(d->incomplete.text, base_name(name))) return true;

    HubHeaders h;
    if (!ask(&h, d, name)) return false;
    if (h.status == 200) return download_file(d, name, &h);
    if (want == FILE_OPTIONAL) return write_note(d, &d->incomplete, name, "");
    if (explain_lack_on_hub(d, name)) return false;
    return fail(d->error, "%s has no %s (HTTP 404 from %s)", d->model, name, endpoint());
}

// ---- 4. One model -----------------------------------------------------------

// Weights that the Hugging Face cache holds of the same commit get a second name, where links allow.
static bool link_or_fetch(const Download *d, const char *name, FileWant want) {
    Path theirs = path_join(download_cache_folder(d, "snapshots").text, name);
    Path ours = path_join(d->folder.text, name);
    if (linkat(AT_FDCWD, theirs.text, AT_FDCWD, ours.text, AT_SYMLINK_FOLLOW) == 0) return true;
    return fetch(d, name, want);
}

// The older pair of files is fetched only where there is no tokenizer.json.
static bool fetch_tokenizer(const Download *d, FileWant want) {
    if (!fetch(d, TOKENIZER_FILE, FILE_OPTIONAL)) return false;
    if (folder_has_tokenizer(d->folder.text)) return true;

    if (!fetch(d, MERGES_FILE, FILE_OPTIONAL)) return false;
    if (folder_has(d->folder.text, MERGES_FILE) && !fetch(d, VOCAB_FILE, FILE_OPTIONAL)) return false;
    if (folder_has_tokenizer(d->folder.text)) return true;
    return fetch(d, TOKENIZER_FILE, want);  // which says what is wrong, if it is required
}

static bool fetch_weights(const Download *d) {
    // A small model has them in one file.
    const char *folder = d->folder.text;
    if (!link_or_fetch(d, WEIGHTS_FILE, FILE_OPTIONAL)) return false;
    if (folder_has(folder, WEIGHTS_FILE)) return true;

    // A large one has an index.
    if (!fetch(d, WEIGHTS_INDEX_FILE, FILE_OPTIONAL)) return false;
    if (!folder_has(folder, WEIGHTS_INDEX_FILE)) {
        if (explain_lack_on_hub(d, WEIGHTS_FILE)) return false;
        return fail(d->error, "%s has neither %s nor %s: only safetensors weights are read", d->model,
                    WEIGHTS_FILE, WEIGHTS_INDEX_FILE);
    }
    cJSON *index = shard_index_load(folder, d->error);
    if (!index) return false;

    // That names a shard for each tensor, so most are here already when their turn comes.
    bool ok = true;
    for (const cJSON *shard = json_get(index, "weight_map")->child; ok && shard; shard = shard->next)
        ok = link_or_fetch(d, shard->valuestring, FILE_REQUIRED);
    cJSON_Delete(index);
    return ok;
}

static bool remove_incomplete(const Download *d) {
    DIR *listing = opendir(d->incomplete.text);
    if (listing) {
        const struct dirent *entry;
        while ((entry = readdir(listing))) unlinkat(dirfd(listing), entry->d_name, 0);
        closedir(listing);
    }

    if (rmdir(d->incomplete.text) != 0) return cannot_write(d, d->incomplete.text);
    return true;
}

static bool keep_notes_of_extras(const Download *d) {
    if (!make_folders(d, d->notes)) return false;
    for (const SmallFile *file = SMALL_FILES; file->name; file++) {
        if (!file->is_extra || folder_has(d->folder.text, file->name)) continue;
        if (!write_note(d, &d->notes, file->name, "")) return false;
    }
    return true;
}

static bool fill_folder(Download *d, const char *newest_commit) {
    if (!make_folders(d, d->incomplete)) return false;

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
    if (!d->check.passes(d->folder.text, d->check.overrides, d->error))
        return fail(d->error, "the weights of %s are not fetched: %s", d->model, d->error->message);
    if (!fetch_weights(d)) return false;
    if (!keep_notes_of_extras(d)) return false;
    return remove_incomplete(d);
}

// One question comes before anything is written, so that a wrong name leaves no folder, and a commit that the
// hub has lost is not taken for one that lacks the optional files.
static bool ask_about_model(HubHeaders *h, Download *d) {
    const char *name = d->need == HUB_TOKENIZER ? TOKENIZER_FILE : CONFIG_FILE;
    bool pinned = download_read_revision(d, d->incomplete.text, COMMIT_NOTE);
    if (!ask(h, d, name)) return false;
    if (h->status == 404 && d->need == HUB_TOKENIZER && !ask(h, d, MERGES_FILE)) return false;
    if (h->status == 200) return true;

    if (pinned)
        return fail(d->error, "%s has no %s in commit %s, which %s was begun from: delete it to start anew",
                    endpoint(), name, d->revision, d->folder.text);
    if (explain_lack_on_hub(d, name)) return false;
    return fail(d->error, "%s is no folder here, and %s has no such model with a %s (HTTP 404)", d->model,
                endpoint(), name);
}

// The system frees the lock however this process ends. A file system that has no locks goes without.
static void wait_for_lock(int folder, const char *model) {
    if (flock(folder, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;

    fprintf(stderr, "Waiting for another process that is downloading %s\n", model);
    while (flock(folder, LOCK_EX) != 0 && errno == EINTR) continue;
}

bool download_model(Download *d) {
    HubHeaders h;
    if (!ask_about_model(&h, d)) return false;

    // One process at a time writes to a folder.
    if (!make_folders(d, d->folder)) return false;
    int lock = open(d->folder.text, O_RDONLY | O_CLOEXEC);
    if (lock < 0) return cannot_write(d, d->folder.text);
    wait_for_lock(lock, d->model);

    // The one before may have left nothing to do.
    bool ok = true;
    if (!folder_is_ready(d->folder.text, d->need)) ok = fill_folder(d, h.commit);
    close(lock);
    return ok;
}

// ---- 5. Extras --------------------------------------------------------------

static bool is_unsettled_extra(const SmallFile *file, const Download *d) {
    return file->is_extra && file_is_unsettled(file, d->need, d->folder.text, d->notes.text);
}

// A finished folder does not say which commit it came from, and a newer one's files might not go with it. So
// those of its small files that the hub has too must at least have the same sizes there.
static bool check_same_version(Download *d) {
    for (const SmallFile *file = SMALL_FILES; file->name; file++) {
        struct stat ours;
        if (file->is_extra || stat(path_join(d->folder.text, file->name).text, &ours) != 0) continue;

        HubHeaders h;
        if (!ask(&h, d, file->name)) return false;
        if (h.commit[0]) memcpy(d->revision, h.commit, sizeof d->revision);
        bool same = h.status == 200 ? h.size == ours.st_size : file->want[d->need] == FILE_OPTIONAL;
        if (!same)
            return fail(d->error, "its %s is not the one on the hub. Delete the folder to get that version",
                        file->name);
    }
    return true;
}

bool download_extras(Download *d) {
    const SmallFile *file = SMALL_FILES;
    while (file->name && !is_unsettled_extra(file, d)) file++;
    if (!file->name) return true;
    if (is_offline()) return fail(d->error, "HF_HUB_OFFLINE is set");
    if (!check_same_version(d)) return false;

    int lock = open(d->folder.text, O_RDONLY | O_CLOEXEC);
    if (lock < 0) return cannot_write(d, d->folder.text);
    wait_for_lock(lock, d->model);

    // The parts go with the notes, so that the folder stays whole whatever happens.
    d->incomplete = d->notes;
    bool ok = make_folders(d, d->notes);
    for (; ok && file->name; file++)
        if (file->is_extra) ok = fetch(d, file->name, FILE_OPTIONAL);
    close(lock);
    return ok;
}

// ---- 6. GGUF ----------------------------------------------------------------
// A repository holds many GGUF files, and each is a whole model. So the folder is never finished or
// unfinished as a whole, and the parts go with the notes.

enum { MAX_LISTING_BYTES = 32 << 20 };

static bool receive_listing(Text *body, const Download *d) {
    Curl curl;
    if (!check_online(d) || !start_request(&curl, d, NULL, 0)) return false;
    HubHeaders h = read_headers(&curl);
    while (h.status == 200 && body->length < MAX_LISTING_BYTES) {
        char bytes[1 << 16];
        size_t length = curl_read(&curl, bytes, sizeof bytes);
        if (!length) break;
        text_add(body, bytes, length);
    }
    Error why = curl_finish(&curl);

    if (!h.status) return fail(d->error, "cannot get %s from %s: %s", d->model, endpoint(), why.message);
    if (h.status == 404)
        return fail(d->error, "%s is no folder here, and %s has no such model (HTTP 404)", d->model,
                    endpoint());
    return h.status == 200 || fail_with_status(d, "the list of files", h.status);
}

// The hub answers {"sha": COMMIT, "siblings": [{"rfilename": NAME}, ...], ...}.
bool download_list_gguf(GgufNames *names, Download *d) {
    Text body = {0};
    memcpy(d->revision, "main", sizeof "main");
    bool ok = receive_listing(&body, d);
    cJSON *about = ok ? json_parse(text_slice(&body).data, body.length, d->error) : NULL;
    text_free(&body);

    const cJSON *files = json_get(about, "siblings");
    if (ok && !cJSON_IsArray(files))
        ok = fail(d->error, "%s sent no whole list of the files of %s: try again", endpoint(), d->model);

    const cJSON *file;
    cJSON_ArrayForEach (file, files) gguf_names_add_published(names, json_string(file, "rfilename", ""));
    const char *commit = json_string(about, "sha", "");
    if (is_commit(commit)) memcpy(d->revision, commit, sizeof d->revision);
    cJSON_Delete(about);
    return ok;
}

bool download_keep_note(const Download *d, const char *name, const char *text) {
    return make_folders(d, d->notes) && write_note(d, &d->notes, name, text);
}

static bool fetch_shards(Download *d, const char *name) {
    // All the shards must come from one commit, even if they take several tries.
    char pin[MAX_PLAIN_NAME + 16];
    snprintf(pin, sizeof pin, "%s." COMMIT_NOTE, base_name(name));
    bool pinned = download_read_revision(d, d->notes.text, pin);
    if (!pinned && !download_keep_note(d, pin, d->revision)) return false;

    fprintf(stderr, "Downloading %s to %s\n", d->model, d->folder.text);
    Path pin_path = path_join(d->notes.text, pin);
    for (int number = 1; number <= MAX(shard_of(name).count, 1); number++) {
        *d->lacks_file = false;
        if (link_or_fetch(d, shard_path(name, number).text, FILE_REQUIRED)) continue;
        if (!pinned || !*d->lacks_file) return false;
        return fail(d->error, "%s. It was begun from commit %s: delete its shards and %s to start anew",
                    d->error->message, d->revision, pin_path.text);
    }
    unlink(pin_path.text);
    return true;
}

bool download_gguf(Download *d, const char *name) {
    if (!make_folders(d, d->folder)) return false;
    int lock = open(d->folder.text, O_RDONLY | O_CLOEXEC);
    if (lock < 0) return cannot_write(d, d->folder.text);
    wait_for_lock(lock, d->model);

    d->incomplete = d->notes;
    bool ok = gguf_is_whole(d->folder.text, name) || fetch_shards(d, name);
    close(lock);
    return ok;
}
