/* gguf_choice.c: picks one of a model's GGUF files by a tag.
 *
 * People publish a model in many precisions side by side, and tell them apart only by name:
 *
 *   Qwen3-8B-Q4_K_M.gguf                        the tag is Q4_K_M
 *   Q8_0/Qwen3-235B-Q8_0-00001-of-00006.gguf    shards often have a folder
 *   mmproj-F16.gguf                             no model, but the part of one that sees
 *
 * As in llama.cpp, a tag is any whole word of the name, in any letter case. So F16 does not pick BF16.
 * A file's whole name picks that file alone. */
#include "load/gguf_choice.h"

#include <ctype.h>
#include <strings.h>

#include "load/files.h"
#include "load/gguf.h"

// These go with a model: its part for images, the statistics that it was quantized by, and its drafters.
static bool is_companion(const char *name) {
    static const char *const marks[] = {"mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"};
    for (size_t i = 0; i < COUNT(marks); i++)
        if (strstr(base_name(name), marks[i])) return true;
    return false;
}

static void add_name(FileNames *names, const char *name) {
    if (is_gguf_name(name) && !is_companion(name)) file_names_add(names, shard_path(name, 1).text);
}

void gguf_names_add_published(FileNames *names, const char *name) {
    enum { MAX_MODELS = 1024 };
    if (is_plain_path(name) && names->count < MAX_MODELS) add_name(names, name);
}

// `within` is a folder in `folder`, or NULL for that one itself.
static void add_listing(FileNames *names, const char *folder, const char *within) {
    FileNames listing = disk_list(within ? path_join(folder, within).text : folder);
    for (int i = 0; i < listing.count; i++) {
        if (listing.items[i][0] == '.') continue;
        Path joined = path_join(within ? within : "", listing.items[i]);
        const char *name = within ? joined.text : listing.items[i];
        if (!folder_exists(path_join(folder, name).text)) {
            add_name(names, name);
        } else if (!within) {
            add_listing(names, folder, name);
        }
    }
    file_names_free(&listing);
}

FileNames gguf_names_in(const char *folder) {
    FileNames names = {0};
    add_listing(&names, folder, NULL);
    return names;
}

FileNames gguf_shards(const char *name) {
    FileNames shards = {0};
    for (int number = 1; number <= MAX(shard_of(name).count, 1); number++)
        PUSH(&shards, copy_string(shard_path(name, number).text));
    return shards;
}

static bool parts_words(char c) { return !c || strchr("-./", c); }

static bool has_tag(const char *name, const char *tag) {
    if (is_gguf_name(tag)) return !strcmp(name, shard_path(tag, 1).text);

    size_t length = strlen(tag);
    for (const char *at = name; *at; at++)
        if ((at == name || parts_words(at[-1])) && !strncasecmp(at, tag, length) && parts_words(at[length]))
            return true;
    return false;
}

// The last word of a name, before the number of any shard. Unsloth's own mixes have a UD before that.
Slice gguf_tag_of(const char *name) {
    const char *end = name + shard_of(name).stem_length;
    const char *start = end;
    while (start > name && !parts_words(start[-1])) start--;
    if (start - name >= 3 && starts_with(start - 3, "UD-")) start -= 3;
    return (Slice){start, end - start};
}

bool gguf_tag_is(const char *name, const char *tag) {
    if (is_gguf_name(tag)) return has_tag(name, tag);

    Slice own = gguf_tag_of(name);
    return own.length == strlen(tag) && !strncasecmp(own.data, tag, own.length);
}

// Of several, the shortest name has the least besides the tag: Q4_K_M, and not UD-Q4_K_M.
static bool is_better(const char *name, const char *other) {
    return strlen(name) != strlen(other) ? strlen(name) < strlen(other) : strcmp(name, other) < 0;
}

static const char *find_tagged(const FileNames *names, const char *tag) {
    int best = -1;
    for (int i = 0; i < names->count; i++)
        if (has_tag(names->items[i], tag) && (best < 0 || is_better(names->items[i], names->items[best])))
            best = i;
    return best < 0 ? NULL : names->items[best];
}

const char *gguf_choose(const FileNames *names, const char *tag, const char *place, Error *error) {
    const char *name = find_tagged(names, *tag ? tag : "Q4_K_M");
    if (!name && !*tag) name = names->count == 1 ? names->items[0] : find_tagged(names, "Q8_0");
    if (name) return name;

    Text tags = {0};
    for (int i = 0; i < names->count; i++) {
        Slice other = gguf_tag_of(names->items[i]);
        text_printf(&tags, "%s%.*s", i ? ", " : "", (int)other.length, other.data);
    }
    if (!names->count) {
        error_set(error, "%s has no GGUF file of a model", place);
    } else if (*tag) {
        error_set(error, "%s has no GGUF file with the tag %s. It has: %s", place, tag, tags.data);
    } else {
        error_set(error, "%s has several GGUF files. Choose one as %s:TAG, from: %s", place, place,
                  tags.data);
    }
    text_free(&tags);
    return NULL;
}

bool gguf_is_whole(const char *folder, const char *name) {
    for (int number = 1; number <= MAX(shard_of(name).count, 1); number++)
        if (!folder_has(folder, shard_path(name, number).text)) return false;
    return true;
}

// Such as Q2_K, IQ3_XXS, TQ1_0 and UD-Q3_K_XL.
bool gguf_name_is_narrow(const char *name) {
    Slice tag = gguf_tag_of(name);
    for (size_t i = 0; i + 2 < tag.length; i++) {
        const char *at = tag.data + i;
        if (toupper((unsigned char)at[0]) == 'Q' && at[1] >= '1' && at[1] <= '3' && at[2] == '_') return true;
    }
    return false;
}
