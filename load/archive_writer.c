/* archive_writer.c: takes pages and states from the device to the archive's folder, with no step waiting.
 *
 * Something that is to be saved stays where it is, in the prefix cache, until the disk is nearly ready for
 * it. So a prompt of any length is saved whole, through a small buffer. A chore goes through three queues:
 *
 *     to_check  -------------->  to_copy  ------------------------>  to_write  -------------->
 *               is it on disk             device to buffer, while              buffer to disk
 *               already?                  the buffer has room
 *
 * The writer's thread does the first and the last. The copy needs the device, so the engine's thread makes it
 * at the end of each step, and the writer's only while the engine rests. No queue lets a chore overtake, so a
 * page reaches the disk before those that follow it. If the engine needs a page back before it has been
 * copied, the engine wins, and the page is not saved. Nor is one for which there is no memory. */
#include "load/archive_writer.h"
#include "lib/account.h"
#include "lib/threads.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

#include "load/files.h"

enum { BUFFER_BYTES = 64 << 20 };  // the last copy may go past this

typedef struct Chore {
    Cell cell;
    Entry entry;
    bool is_new;    // it was just computed, and replaces any file of its name, which may be damaged
    void *content;  // once it is copied
    struct Chore *next;
} Chore;

typedef struct {
    Chore *first, *last;
} Queue;

typedef struct {   // what is known of a page, or a slot
    Digest key;    // of the entry that it holds, or zeros
    Chore *chore;  // that is saving that entry, or NULL
} Record;

struct Writer {
    const Folder *folder;
    const Model *model;
    pthread_t thread;
    bool has_warned;  // the thread's own

    pthread_mutex_t lock;  // guards all the rest. Nobody holds it while waiting for the disk
    pthread_cond_t has_work;
    Record *records;  // (pages + slots)
    Queue to_check, to_copy, to_write;
    size_t buffered;  // the bytes of the chores' contents
    bool is_stepping, is_closing;
    ArchiveCounts counts;
};

// ---- Tasks. All of these need the lock ----

static void queue_add(Queue *q, Chore *chore) {
    chore->next = NULL;
    if (q->first) {
        q->last->next = chore;
    } else {
        q->first = chore;
    }
    q->last = chore;
}

static Chore *queue_take(Queue *q) {
    Chore *chore = q->first;
    q->first = chore->next;
    return chore;
}

static int count_cells(const Model *m) { return m->info.n_pages + m->info.n_slots; }

static Record *record_of(const Writer *w, Cell cell) {
    return &w->records[cell.is_slot ? w->model->info.n_pages + cell.number : cell.number];
}

static void end_chore(Writer *w, Chore *chore) {
    Record *record = record_of(w, chore->cell);
    if (record->chore == chore) record->chore = NULL;
    if (chore->content) w->buffered -= chore->entry.size;
    w->counts.pending--;
    free(chore->content);
    free(chore);
}

static void copy_next(Writer *w) {
    Chore *chore = queue_take(&w->to_copy);
    bool is_forgotten = record_of(w, chore->cell)->chore != chore;
    if (is_forgotten) {
        end_chore(w, chore);
        return;
    }

    chore->content = malloc(chore->entry.size);
    if (chore->content) w->buffered += chore->entry.size;
    if (chore->content && memory_read_cell(chore->content, w->model, chore->cell)) {
        queue_add(&w->to_write, chore);
    } else {
        end_chore(w, chore);
    }
}

// ---- The writer's thread. It lets go of the lock for each use of the disk ----

static void check_next(Writer *w) {
    Chore *chore = w->to_check.first;  // it stays in the queue meanwhile, so that none overtakes it
    pthread_mutex_unlock(&w->lock);
    bool is_saved = !chore->is_new && folder_touch(w->folder, &chore->entry.key);
    pthread_mutex_lock(&w->lock);

    queue_take(&w->to_check);
    if (is_saved) {
        end_chore(w, chore);
    } else {
        queue_add(&w->to_copy, chore);
    }
}

static void warn_once(Writer *w, const Error *error) {
    if (!w->has_warned) load_warning("a prefix cannot be saved in --prefix-cache-dir: %s", error->message);
    w->has_warned = true;
}

typedef struct {
    const Folder *folder;
    const Chore *chore;  // to write; or NULL, only to bring the folder within its limit
    bool ok;
    Error error;
} Errand;

static void run_errand(void *errand) {
    Errand *e = errand;
    if (e->chore) {
        e->ok = folder_write(e->folder, &e->chore->entry, e->chore->content, &e->error);
    } else {
        e->ok = folder_trim(e->folder, &e->error);
    }
}

static bool use_folder(Writer *w, const Chore *chore) {
    Errand errand = {.folder = w->folder, .chore = chore};
    attempt_alone(run_errand, &errand, &errand.error);
    if (!errand.ok) warn_once(w, &errand.error);
    return errand.ok;
}

static void write_next(Writer *w) {
    Chore *chore = queue_take(&w->to_write);
    pthread_mutex_unlock(&w->lock);
    bool ok = use_folder(w, chore);
    pthread_mutex_lock(&w->lock);

    if (!ok) w->counts.failures++;
    end_chore(w, chore);
}

static void *writer_thread(void *writer) {
    Writer *w = writer;

    // A write past `ulimit -f` raises this signal. Blocked, it leaves the write to fail like any other.
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);

    // The limit may be lower than it was at the last start.
    use_folder(w, NULL);

    pthread_mutex_lock(&w->lock);
    while (w->counts.pending || !w->is_closing) {
        if (w->to_check.first) {
            check_next(w);
        } else if (w->to_write.first) {
            write_next(w);
        } else if (w->to_copy.first && !w->is_stepping) {
            copy_next(w);
        } else {
            pthread_cond_wait(&w->has_work, &w->lock);
        }
    }
    pthread_mutex_unlock(&w->lock);
    return NULL;
}

// ---- The engine's side ----

void writer_begin_step(Writer *w) {
    pthread_mutex_lock(&w->lock);
    w->is_stepping = true;
    pthread_mutex_unlock(&w->lock);
}

void writer_end_step(Writer *w) {
    pthread_mutex_lock(&w->lock);
    while (w->to_copy.first && w->buffered < BUFFER_BYTES) copy_next(w);
    w->is_stepping = false;
    if (w->counts.pending) pthread_cond_signal(&w->has_work);
    pthread_mutex_unlock(&w->lock);
}

void writer_save(Writer *w, Cell cell, const Entry *entry, bool was_read) {
    pthread_mutex_lock(&w->lock);
    Record *record = record_of(w, cell);

    // Behind a disk that hangs, chores for forgotten cells would pile up without end.
    bool is_wanted = !record->chore && w->counts.pending < 2 * count_cells(w->model);
    Chore *chore = is_wanted ? malloc(sizeof *chore) : NULL;
    if (chore) {
        bool is_known = was_read || digests_are_equal(&record->key, &entry->key);
        *chore = (Chore){.cell = cell, .entry = *entry, .is_new = !is_known};
        *record = (Record){.key = entry->key, .chore = chore};
        w->counts.pending++;

        // With nothing ahead of it to check, a new one can be copied in this very step.
        bool is_ready = chore->is_new && !w->to_check.first;
        queue_add(is_ready ? &w->to_copy : &w->to_check, chore);
    }
    pthread_mutex_unlock(&w->lock);
}

void writer_forget(Writer *w, Cell cell) {
    pthread_mutex_lock(&w->lock);
    *record_of(w, cell) = (Record){0};
    pthread_mutex_unlock(&w->lock);
}

// ---- Opening and closing ----

static void writer_free(Writer *w) {
    pthread_mutex_destroy(&w->lock);
    pthread_cond_destroy(&w->has_work);
    free(w->records);
    free(w);
}

static void release_writer(void *w) { writer_close(w); }

Writer *writer_open(const Folder *folder, const Model *model, Error *error) {
    Writer *w = allocate(1, sizeof *w);
    w->folder = folder;
    w->model = model;
    w->records = allocate(count_cells(model), sizeof *w->records);
    pthread_mutex_init(&w->lock, NULL);
    pthread_cond_init(&w->has_work, NULL);

    int failure = thread_start(&w->thread, USUAL_STACK, writer_thread, w);
    if (!failure) {
        hold(w, release_writer);
        return w;
    }
    error_set(error, "cannot start its thread: %s", strerror(failure));
    writer_free(w);
    return NULL;
}

void writer_close(Writer *w) {
    if (!w) return;
    let_go(w);
    pthread_mutex_lock(&w->lock);
    w->is_closing = true;
    pthread_cond_signal(&w->has_work);
    pthread_mutex_unlock(&w->lock);

    pthread_join(w->thread, NULL);
    writer_free(w);
}

ArchiveCounts writer_counts(Writer *w) {
    pthread_mutex_lock(&w->lock);
    ArchiveCounts counts = w->counts;
    pthread_mutex_unlock(&w->lock);
    return counts;
}
