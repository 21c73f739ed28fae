/* receipts.c: remembers which files have been checked against the hub.
 *
 * To hash a model takes a while and needs the network, so it is done once. A receipt then holds a stamp of
 * the file's size and time, and counts for as long as those stay the same. It spares a later `ponder pull`
 * the check, and tells `ponder rm` that the file is ponder's and not the user's. All of a model's receipts
 * are in one of its notes:
 *
 *   {"version": 1, "files": {"config.json": "5f0c9d1e22b7a843", ...}}
 *
 * If that is lost, damaged or of another version, the files are simply checked again. */
#include "load/receipts.h"

enum { VERSION = 1 };

static cJSON *read_receipts(const Download *d) {
    cJSON *note = json_load(path_join(d->notes.text, RECEIPTS_NOTE).text, &(Error){0});
    if (json_number(note, "version", 0) == VERSION && cJSON_IsObject(json_get(note, "files"))) return note;
    cJSON_Delete(note);

    note = cJSON_CreateObject();
    json_set(note, "version", cJSON_CreateNumber(VERSION));
    json_set(note, "files", cJSON_CreateObject());
    return note;
}

static Path stamp_of(const char *path) { return disk_path("%016llx", (unsigned long long)disk_stamp(path)); }

bool receipt_write(const Download *d, const char *name, const char *path) {
    cJSON *note = read_receipts(d);
    json_set(json_get(note, "files"), name, cJSON_CreateString(stamp_of(path).text));
    Text text = {0};
    json_write(&text, note, NULL);
    cJSON_Delete(note);

    bool ok = disk_write_text(path_join(d->notes.text, RECEIPTS_NOTE).text, text.data, d->error);
    text_free(&text);
    return ok;
}

static bool is_valid(const Download *d, const cJSON *receipt) {
    const Path path = path_join(d->folder.text, receipt->string);
    return cJSON_IsString(receipt) && file_exists(path.text) &&
           !strcmp(receipt->valuestring, stamp_of(path.text).text);
}

// A name that could lead out of the folder is none that ponder wrote.
static FileNames list_receipts(const Download *d, bool only_valid) {
    FileNames names = {0};
    cJSON *note = read_receipts(d);
    const cJSON *receipt;
    cJSON_ArrayForEach (receipt, json_get(note, "files"))
        if (is_plain_path(receipt->string) && (!only_valid || is_valid(d, receipt)))
            file_names_add(&names, receipt->string);
    cJSON_Delete(note);
    return names;
}

FileNames receipts_valid(const Download *d) { return list_receipts(d, true); }
FileNames receipts_all(const Download *d) { return list_receipts(d, false); }
