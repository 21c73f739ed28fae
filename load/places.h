/* places.h: where models are kept on this machine, and the paths of one model's download. */
#ifndef PONDER_PLACES_H
#define PONDER_PLACES_H

#include "load/files.h"

enum { COMMIT_LENGTH = 40 };  // hexadecimal digits

#define NOTES_ENDING ".notes"
#define COMMIT_NOTE "commit"
#define TAG_NOTE "tag."  // and then the tag
#define HF_CACHE_PREFIX "models--"

// ponder's own folders, each of which holds OWNER/NAME/. New downloads go to the first. Free it.
FileNames places_ours(void);
Path places_chosen(void);  // the one that the user chose; or empty
Path places_hf_cache(void);
Path places_hf_token(void);  // the file in which Hugging Face's tools keep the user's token

typedef struct {  // what a model must pass before its weights are fetched
    bool (*config_passes)(const char *folder, const char *overrides, Error *error);
    bool (*gguf_passes)(const char *part, Error *error);  // given the file's start
    const char *overrides;
} RunCheck;

typedef struct {
    const char *model;  // OWNER/NAME
    HubNeed need;
    RunCheck check;
    Path folder, incomplete;           // where the files go, and its .incomplete/
    Path notes;                        // beside the folder: what ponder keeps of it once it is finished
    Path cache;                        // this model's place in the Hugging Face cache
    char revision[COMMIT_LENGTH + 1];  // "main", until a commit is known
    bool is_impatient;                 // a request that fails is not made again
    bool lacks_file;                   // the fault was that the hub has no such file
    Error *error;
} Download;

// The paths that a model has, or would have, in one of ponder's places. `model` must be a hub name.
Download download_in(const char *place, const char *model, Error *error);
bool is_hub_name(const char *model);
bool is_commit(const char *text);

// If the file holds a commit, that becomes the revision.
bool download_read_revision(Download *d, const char *folder, const char *name);

// The Hugging Face cache's folder for the revision: `kind` is "snapshots" or ".no_exist".
Path download_cache_folder(const Download *d, const char *kind);

bool download_has_begun_gguf(const Download *d);    // and has not finished it
bool download_is_another_tools(const Download *d);  // git or `hf download` filled the folder

// A part is the start of a file, named NAME.VERSION. This gives its NAME, or nothing for any other file.
Path name_of_part(const char *part);

double size_in(const char *folder, const char *name);  // a file's bytes; or 0

// The bytes of a folder's files whose names have that ending, and of the parts of such files.
double size_with_parts(const char *folder, const char *ending);
bool folder_has_begun_weights(const char *folder);  // it holds some bytes of safetensors

#endif
