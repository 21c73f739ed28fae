/* archive_writer.h: the thread that takes pages and states from the device to the archive's folder. */
#ifndef PONDER_ARCHIVE_WRITER_H
#define PONDER_ARCHIVE_WRITER_H

#include "load/archive.h"
#include "load/archive_folder.h"
#include "load/memory.h"

typedef struct Writer Writer;

Writer *writer_open(const Folder *folder, const Model *model, Error *error);  // both must outlive it
void writer_close(Writer *w);                                                 // once all is written
ArchiveCounts writer_counts(Writer *w);                                       // any thread may ask

// The engine's thread has the device between the first two, and makes the other calls only then.
void writer_begin_step(Writer *w);
void writer_end_step(Writer *w);
// The cell holds this entry's content, until writer_forget. `was_read` if that came from the folder.
void writer_save(Writer *w, Cell cell, const Entry *entry, bool was_read);
void writer_forget(Writer *w, Cell cell);

#endif
