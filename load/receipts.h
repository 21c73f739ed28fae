/* receipts.h: which of a folder's files are known to be just as the hub published them. */
#ifndef PONDER_RECEIPTS_H
#define PONDER_RECEIPTS_H

#include "load/places.h"

#define RECEIPTS_NOTE "receipts.json"

// Gives `name` a receipt for the file that is now at `path`. The caller holds the folder's lock.
bool receipt_write(const Download *d, const char *name, const char *path);

FileNames receipts_valid(const Download *d);  // the files that have one, and have not changed since. Free it
FileNames receipts_all(const Download *d);    // those that have changed or gone too

#endif
