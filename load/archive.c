/* archive.c: a prefix cache that outlives the process. It says what is saved, and what is read back.
 *
 * In memory a page is published under its tokens and the serial number of the page before it. Serials mean
 * nothing to another process, so on disk their place is taken by keys. A page's key is the SHA-256 of its
 * label, which holds its tokens and the key before it. So each key stands for all that the page depends on:
 *
 *     the model, the salt <-- tokens 0-31 <-- tokens 32-63 <-- tokens 64-95
 *                                                  ^
 *                                                  +-- a hybrid's state after token 63
 *
 * A sequence reads what the folder has into its own pages, and the engine then publishes those as if they had
 * been computed. Like a prefill, that is spread over steps, so that other replies keep flowing.
 *
 *   archive_origin.c   what "the model" is
 *   archive_writer.c   from the device to the disk, on a thread of its own
 *   archive_folder.c   the files, and their eviction
 *
 *   1. The archive
 *   2. Trails
 *   3. Reading
 *   4. Saving */
#include "load/archive.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "load/archive_origin.h"
#include "load/archive_writer.h"

#define DEFAULT_LIMIT (10 * (int64_t)GIB)

// ---- 1. The archive ---------------------------------------------------------

struct Archive {
    Folder folder;
    Text origin;  // all that decides a page's bits, apart from the tokens
    Digest origin_key;

    const Model *model;
    Writer *writer;
    void *content;                     // room to read one entry into
    double reading_seconds, deadline;  // how long a step may read, and when this one must stop
    atomic_int_least64_t tokens_loaded;
};

static bool blame_flag(const Options *o, Error *error) {
    return fail(error, "--prefix-cache-dir %s cannot be used: %s", o->prefix_cache_dir, error->message);
}

static bool check_options(const Options *o, Error *error) {
    if (o->no_prefix_caching) return fail(error, "--no-enable-prefix-caching leaves nothing to keep in it");
    if (o->prefix_cache_dir_bytes < 0) return fail(error, "its limit is negative");
    return true;
}

Archive *archive_open(const Checkpoint *checkpoint, const Options *o, Error *error) {
    Archive *a = allocate(1, sizeof *a);
    a->folder.handle = -1;
    a->reading_seconds = 0.05;
    int64_t limit = o->prefix_cache_dir_bytes ? o->prefix_cache_dir_bytes : DEFAULT_LIMIT;
    bool ok = check_options(o, error) && folder_open(&a->folder, o->prefix_cache_dir, limit, error);
    if (ok && origin_add_files(&a->origin, checkpoint, o, error)) return a;

    blame_flag(o, error);
    archive_close(a);
    return NULL;
}

static size_t page_size(const Archive *a) { return (size_t)a->model->info.page_bytes; }
static size_t state_size(const Archive *a) { return (size_t)a->model->info.slot_bytes; }

bool archive_start(Archive *a, const Model *model, const Options *o, Error *error) {
    a->model = model;
    int64_t least = entry_file_size(page_size(a)) + (state_size(a) ? entry_file_size(state_size(a)) : 0);
    if (a->folder.limit < least)
        return fail(error,
                    "--prefix-cache-dir-bytes is too low: this model's shortest prefix takes %lld bytes",
                    (long long)least);

    origin_add_model(&a->origin, model, o);
    a->origin_key = sha256(a->origin.data, a->origin.length);
    a->content = reallocate(NULL, MAX(page_size(a), state_size(a)), 1);
    a->writer = writer_open(&a->folder, model, error);
    return a->writer || blame_flag(o, error);
}

void archive_close(Archive *a) {
    if (!a) return;
    writer_close(a->writer);
    folder_close(&a->folder);
    text_free(&a->origin);
    free(a->content);
    free(a);
}

ArchiveCounts archive_counts(Archive *a) {
    ArchiveCounts counts = writer_counts(a->writer);
    counts.tokens_loaded = a->tokens_loaded;
    return counts;
}

void archive_begin_step(Archive *a) {
    if (!a) return;
    writer_begin_step(a->writer);
    a->deadline = clock_seconds() + a->reading_seconds;
}

void archive_end_step(Archive *a) {
    if (a) writer_end_step(a->writer);
}

void archive_forget_page(Archive *a, int page) {
    if (a) writer_forget(a->writer, (Cell){.number = page});
}

void archive_forget_state(Archive *a, int slot) {
    if (a) writer_forget(a->writer, (Cell){.is_slot = true, .number = slot});
}

// ---- 2. Trails --------------------------------------------------------------

typedef struct {  // from a sequence's admission until it gives up its pages. All count its leading pages
    bool has_looked, is_reading;
    int n_found;  // those that are in memory or on disk
    int goal;     // those after which it means to go on
    int n_read;   // those that have their content, from memory or from disk
    int n_saved;  // those that the writer has been told of...
    int n_swept;  // ...and of whose snapshots it has
} Headway;

struct Trail {
    Archive *archive;
    const Tokens *tokens;
    const int *snapshots;
    int n_prompt;
    bool must_compute;   // the prompt's logprobs are wanted, and no page holds those
    ARRAY(Digest) keys;  // that of the model and the salt, and then those of the pages, as far as needed
    Headway headway;
};

Trail *trail_open(Archive *a, const Request *request, const Tokens *tokens, const int *snapshots) {
    if (!a || request->no_disk_cache) return NULL;
    Trail *t = allocate(1, sizeof *t);
    *t = (Trail){.archive = a,
                 .tokens = tokens,
                 .snapshots = snapshots,
                 .n_prompt = tokens->count,
                 .must_compute = request->prompt_logprobs >= 0};

    // No later call allocates, since those come while the engine's own tables are changing.
    int64_t longest =
        MIN((int64_t)tokens->count + request->rules.max_tokens, a->model->info.limits.max_context);
    RESERVE(&t->keys, (int)(longest / PAGE_TOKENS) + 1);

    const struct {
        Digest origin;
        uint64_t salt;
    } root = {.origin = a->origin_key, .salt = request->cache_salt};
    PUSH(&t->keys, sha256(&root, sizeof root));
    return t;
}

void trail_close(Trail *t) {
    if (!t) return;
    free(t->keys.items);
    free(t);
}

static Label page_label(const Trail *t, int i) {
    Label label = {.parent = t->keys.items[i], .depth = i};
    memcpy(label.tokens, t->tokens->items + i * PAGE_TOKENS, sizeof label.tokens);
    return label;
}

// The key that stands for the first n_pages. Each is computed once.
static Digest key_after(Trail *t, int n_pages) {
    while (t->keys.count <= n_pages) {
        Label label = page_label(t, t->keys.count - 1);
        PUSH(&t->keys, sha256(&label, sizeof label));
    }
    return t->keys.items[n_pages];
}

static Entry page_entry(Trail *t, int i) {
    Digest key = key_after(t, i + 1);
    return (Entry){.label = page_label(t, i), .key = key, .size = page_size(t->archive)};
}

static Entry state_entry(Trail *t, int n_pages) {
    Label label = {.parent = key_after(t, n_pages), .depth = n_pages};
    for (int i = 0; i < PAGE_TOKENS; i++) label.tokens[i] = -1;
    return (Entry){.label = label, .key = sha256(&label, sizeof label), .size = state_size(t->archive)};
}

// ---- 3. Reading -------------------------------------------------------------

// The most pages, from `least` to `most`, after which the sequence can go on. A hybrid needs a state there.
static int find_goal(Trail *t, int least, int most) {
    if (!state_size(t->archive)) return most;
    for (int n_pages = most; n_pages > least; n_pages--) {
        Entry state = state_entry(t, n_pages);
        if (folder_holds(&t->archive->folder, &state.key)) return n_pages;
    }
    return least;
}

// Follows the chain by the files' names alone, so that no page is read that cannot be used.
static void look_ahead(Trail *t, int n_published) {
    Headway *h = &t->headway;
    int most = (t->tokens->count - 1) / PAGE_TOKENS;  // the last token must run
    for (h->n_found = n_published; h->n_found < most; h->n_found++) {
        Digest key = key_after(t, h->n_found + 1);
        if (!folder_holds(&t->archive->folder, &key)) break;
    }
    h->goal = find_goal(t, n_published, h->n_found);
    h->has_looked = true;
}

static bool read_into(Archive *a, Cell cell, Entry entry) {
    if (!folder_read(a->content, &a->folder, &entry)) return false;
    memory_write_cell(a->model, cell, a->content);
    return true;
}

int trail_read_pages(Trail *t, const int *pages, int n_published) {
    if (!t || t->must_compute) return 0;
    Archive *a = t->archive;
    Headway *h = &t->headway;
    if (!h->has_looked) look_ahead(t, n_published);

    // Another sequence may have brought some in meanwhile. However late it is, each gets a page in each step.
    h->n_read = MAX(h->n_read, n_published);
    while (h->n_read < h->goal) {
        if (!read_into(a, (Cell){.number = pages[h->n_read]}, page_entry(t, h->n_read))) {
            h->goal = find_goal(t, n_published, h->n_read);
            break;
        }
        h->n_read++;
        a->tokens_loaded += PAGE_TOKENS;
        if (clock_seconds() > a->deadline) break;
    }

    // On its way to the goal a hybrid has no state to go on from.
    h->is_reading = h->n_read < h->goal;
    if (!h->is_reading) return h->goal;
    return state_size(a) ? 0 : h->n_read;
}

bool trail_read_state(Trail *t, int slot) {
    Headway *h = &t->headway;
    if (!state_size(t->archive)) return true;
    if (read_into(t->archive, (Cell){.is_slot = true, .number = slot}, state_entry(t, h->goal))) return true;

    // The next step tries the state before this one.
    h->goal = find_goal(t, 0, h->goal - 1);
    h->is_reading = true;
    return false;
}

bool trail_is_reading(const Trail *t) { return t && t->headway.is_reading; }

int trail_pages_found(const Trail *t) { return t ? t->headway.n_found : 0; }

// ---- 4. Saving --------------------------------------------------------------
// The writer hears of all a sequence's pages, even those that it found in memory. So their files count as
// used, and one that was evicted from the folder comes back.

// States are large, and most snapshots are soon replaced by the next. So they are saved at two moments only:
// those that are left when the prompt has been computed, and those that are left when the sequence ends.
static void sweep_snapshots(Trail *t, const int *pages) {
    Headway *h = &t->headway;
    for (; h->n_swept < h->n_saved; h->n_swept++) {
        int slot = t->snapshots[pages[h->n_swept]];
        if (slot == NO_SLOT) continue;
        int n_pages = h->n_swept + 1;
        Entry state = state_entry(t, n_pages);
        writer_save(t->archive->writer, (Cell){.is_slot = true, .number = slot}, &state, n_pages == h->goal);
    }
}

void trail_save(Trail *t, const int *pages, int n_published) {
    if (!t) return;
    Headway *h = &t->headway;
    for (; h->n_saved < n_published; h->n_saved++) {
        Entry page = page_entry(t, h->n_saved);
        writer_save(t->archive->writer, (Cell){.number = pages[h->n_saved]}, &page, h->n_saved < h->n_read);
    }

    int n_reusable = (t->n_prompt - 1) / PAGE_TOKENS;
    if (h->n_swept < n_reusable && n_published >= n_reusable) sweep_snapshots(t, pages);
}

void trail_leave(Trail *t, const int *pages) {
    if (!t) return;
    sweep_snapshots(t, pages);
    t->headway = (Headway){0};
}
