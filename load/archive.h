/* archive.h: the prefix cache's pages and states, kept on disk for the next start: --prefix-cache-dir.
 *
 * Without that flag the archive is NULL, and so is every trail, and these calls do nothing. */
#ifndef PONDER_ARCHIVE_H
#define PONDER_ARCHIVE_H

#include "core.h"

// ---- For load/model.c ----

// The first comes before the weights are loaded, and the second after.
Archive *archive_open(const Checkpoint *checkpoint, const Options *options, Error *error);
bool archive_start(Archive *a, const Model *model, const Options *options, Error *error);
void archive_close(Archive *a);  // writes all that is pending, for which it needs the model

// ---- For any thread ----

typedef struct {
    int pending;            // pages and states on their way to the disk
    int64_t failures;       // writes that the system refused
    int64_t tokens_loaded;  // in the pages that were read
} ArchiveCounts;

ArchiveCounts archive_counts(Archive *a);  // not for NULL

// ---- For engine.c, which makes every call below between these two ----

void archive_begin_step(Archive *a);
void archive_end_step(Archive *a);

// The page or the slot has left the prefix cache, and may be overwritten.
void archive_forget_page(Archive *a, int page);
void archive_forget_state(Archive *a, int slot);

// A trail is one sequence's way through the archive. In these calls `pages` is the sequence's page table, of
// which the first n_published are in the prefix cache.
typedef struct Trail Trail;

// `tokens` is the prompt, and will grow. `snapshots` gives the slot of the state at each page's end, or
// NO_SLOT.
Trail *trail_open(Archive *a, const Request *request, const Tokens *tokens, const int *snapshots);
void trail_close(Trail *t);

// Before the sequence runs. It fills more of its pages, for a short while, and says after how many the
// sequence could go on. If that is more than n_published, trail_read_state must succeed too.
int trail_read_pages(Trail *t, const int *pages, int n_published);
bool trail_read_state(Trail *t, int slot);  // true for a model that has no states
bool trail_is_reading(const Trail *t);      // there is more to read in the next step
int trail_pages_found(const Trail *t);      // the leading pages that are known, whether of use or not

void trail_save(Trail *t, const int *pages, int n_published);  // after each of its steps
void trail_leave(Trail *t, const int *pages);                  // before it gives up its pages

#endif
