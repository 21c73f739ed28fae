/* watch.h: notices when a file that is mapped into memory is written over or cut short. */
#ifndef PONDER_WATCH_H
#define PONDER_WATCH_H

#include "base.h"

#define WATCH_ADVICE "Start again. To replace a file that is in use, write a new one and rename it"

typedef struct WatchedFile WatchedFile;

typedef struct {  // it starts as {0}
    ARRAY(WatchedFile) files;
    const char *changed;  // the name of the first that was seen to have changed, or NULL
} Watchlist;

// Files are mapped deep inside loaders. Between these two calls, this thread's watch_file adds to the list.
// At other times it does nothing.
void watch_begin(Watchlist *list);
void watch_end(void);
void watch_file(int file, const char *path);  // the caller may then close its descriptor

// One system call for each file. Once it has failed, it always does.
bool watch_check(Watchlist *list, Error *error);
void watch_free(Watchlist *list);

#endif
