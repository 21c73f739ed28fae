/* download.h: fetches a model's files from the Hugging Face hub, into a folder that hub.c has chosen. */
#ifndef PONDER_DOWNLOAD_H
#define PONDER_DOWNLOAD_H

#include "load/files.h"
#include "load/gguf_choice.h"

enum { COMMIT_LENGTH = 40 };  // hexadecimal digits

typedef struct {  // what the small files must pass before the weights are fetched
    bool (*passes)(const char *folder, const char *overrides, Error *error);
    const char *overrides;
} ConfigCheck;

typedef struct {
    const char *model;  // OWNER/NAME
    HubNeed need;
    ConfigCheck check;
    Path folder, incomplete;  // where the files go, and its .incomplete/
    Path notes;       // beside the folder: which extra files the hub lacks, once the folder is finished
    Path cache;       // this model's place in the Hugging Face cache
    Path token_file;  // where Hugging Face's tools keep the user's token
    char revision[COMMIT_LENGTH + 1];  // "main", until a commit is known
    Error *error;
    bool *lacks_file;  // set if the fault was that the hub has no such file
} Download;

// Fetches what the folder lacks for the need, with progress on stderr. A second call resumes a failed one.
bool download_model(Download *d);

// Adds the extra files to a finished folder, unless its notes show that it has all that are published.
bool download_extras(Download *d);

// Adds the GGUF files that the hub lists. Their commit becomes the revision.
bool download_list_gguf(GgufNames *names, Download *d);

// Fetches one of them, with its other shards. A second call resumes a failed one.
bool download_gguf(Download *d, const char *name);

// Writes a small file into the folder of notes.
bool download_keep_note(const Download *d, const char *name, const char *text);

// Asks the hub whether the revision has this file. It fails if the hub cannot say.
bool download_ask_exists(bool *exists, const Download *d, const char *name);

// If the file holds a commit, that becomes the revision.
bool download_read_revision(Download *d, const char *folder, const char *name);

// The Hugging Face cache's folder for the revision: `kind` is "snapshots" or ".no_exist".
Path download_cache_folder(const Download *d, const char *kind);

#endif
