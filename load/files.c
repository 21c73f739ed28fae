/* files.c: which of a checkpoint's files a command needs, and whether a folder has them.
 *
 * A required file is simply there or not. An optional one is harder: if it is missing, either the model has
 * none, or it has not been fetched yet. Until a download has noted which, the file is unsettled.
 *
 *   1. The table
 *   2. Reading
 *   3. The shards
 *   4. Whole folders */
#include "load/files.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

// ---- 1. The table -----------------------------------------------------------

// A folder is ready without the extra files. They come before the other optional ones, so that a download
// cannot be cut short between being ready and having them.
// clang-format off
const SmallFile SMALL_FILES[] = {
    //                         HUB_CONFIG     HUB_TOKENIZER  HUB_EVERYTHING  is_extra
    {CONFIG_FILE,             {FILE_REQUIRED, FILE_UNWANTED, FILE_REQUIRED}, false},
    {MODELOPT_CONFIG_FILE,    {FILE_OPTIONAL, FILE_UNWANTED, FILE_OPTIONAL}, true},
    {GPTQ_CONFIG_FILE,        {FILE_OPTIONAL, FILE_UNWANTED, FILE_OPTIONAL}, true},
    {AWQ_CONFIG_FILE,         {FILE_OPTIONAL, FILE_UNWANTED, FILE_OPTIONAL}, true},
    {SPECIAL_TOKENS_FILE,     {FILE_OPTIONAL, FILE_OPTIONAL, FILE_OPTIONAL}, true},
    {ADDED_TOKENS_FILE,       {FILE_OPTIONAL, FILE_OPTIONAL, FILE_OPTIONAL}, true},
    {DEFAULT_TEMPLATE_FILE,   {FILE_OPTIONAL, FILE_OPTIONAL, FILE_OPTIONAL}, true},
    {TOOL_TEMPLATE_FILE,      {FILE_OPTIONAL, FILE_OPTIONAL, FILE_OPTIONAL}, true},
    {PROCESSOR_TEMPLATE_FILE, {FILE_OPTIONAL, FILE_OPTIONAL, FILE_OPTIONAL}, true},
    {GENERATION_CONFIG_FILE,  {FILE_OPTIONAL, FILE_UNWANTED, FILE_OPTIONAL}, false},
    {TOKENIZER_FILE,          {FILE_OPTIONAL, FILE_REQUIRED, FILE_REQUIRED}, false},
    {TOKENIZER_CONFIG_FILE,   {FILE_OPTIONAL, FILE_OPTIONAL, FILE_OPTIONAL}, false},
    {CHAT_TEMPLATE_FILE,      {FILE_OPTIONAL, FILE_OPTIONAL, FILE_OPTIONAL}, false},
    {.name = NULL},
};
// clang-format on

#define PICKLE_ADVICE                                                                       \
    "a Python pickle, and only safetensors weights are read. Convert it: in transformers, " \
    "AutoModelForCausalLM.from_pretrained(MODEL, dtype=\"auto\").save_pretrained(FOLDER)"
#define TOKENIZER_ADVICE                                          \
    "a tokenizer in an older form. Convert it: in transformers, " \
    "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)"
#define TIKTOKEN_ADVICE                                                                \
    "a tokenizer in tiktoken's form, which is not read. Convert it: in transformers, " \
    "integrations.tiktoken.convert_tiktoken_to_fast(ENCODING, FOLDER)"
#define ADAPTER_ADVICE "an adapter without its model. " MERGE_ADVICE

const StandIn STAND_INS[] = {
    {CONFIG_FILE, ADAPTER_CONFIG_FILE, ADAPTER_ADVICE},
    {WEIGHTS_FILE, "pytorch_model.bin", PICKLE_ADVICE},
    {WEIGHTS_FILE, "pytorch_model.bin.index.json", PICKLE_ADVICE},
    {WEIGHTS_FILE, ADAPTER_CONFIG_FILE, ADAPTER_ADVICE},
    {TOKENIZER_FILE, "tokenizer.model", TOKENIZER_ADVICE},
    {TOKENIZER_FILE, VOCAB_FILE, TOKENIZER_ADVICE},
    {TOKENIZER_FILE, "tekken.json", TOKENIZER_ADVICE},
    {TOKENIZER_FILE, "tiktoken.model", TIKTOKEN_ADVICE},
    {.lacking = NULL},
};

bool folder_has(const char *folder, const char *name) { return file_exists(path_join(folder, name).text); }

const char *base_name(const char *name) {
    const char *slash = strrchr(name, '/');
    return slash ? slash + 1 : name;
}

bool explain_lack(const char *folder, const char *name, Error *error) {
    if (folder_has(folder, name)) return false;
    for (const StandIn *s = STAND_INS; s->lacking; s++) {
        if (strcmp(s->lacking, name) || !folder_has(folder, s->found)) continue;
        error_set(error, "%s has no %s. Its %s is %s", folder, name, s->found, s->advice);
        return true;
    }
    return false;
}

// ---- 2. Reading -------------------------------------------------------------

static size_t odd_number_length(const char *at) {  // or 0
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < COUNT(words); i++)
        if (*at == words[i][0] && starts_with(at, words[i])) return strlen(words[i]);
    return 0;
}

static void replace_odd_numbers(Text *out, Slice text) {
    const char *done = text.data, *end = done + text.length;
    bool in_string = false;
    for (const char *at = done; at < end; at++) {
        if (*at == '"') {
            in_string = !in_string;
        } else if (in_string) {
            if (*at == '\\') at++;
        } else if (odd_number_length(at)) {
            text_add(out, done, at - done);
            text_put(out, "null");
            done = at + odd_number_length(at);
            at = done - 1;
        }
    }
    text_add(out, done, end - done);
}

cJSON *settings_load(const char *folder, const char *name, Error *error) {
    Path path = path_join(folder, name);
    Text text = {0};
    Text strict = {0};
    cJSON *root = NULL;
    if (file_read(&text, path.text, JSON_MAX_FILE, error)) {
        replace_odd_numbers(&strict, text_slice(&text));
        root = json_parse(strict.data, strict.length, error);
        if (!cJSON_IsObject(root)) {
            error_set(error, "%s: %s", path.text, root ? "expected a JSON object" : error->message);
            cJSON_Delete(root);
            root = NULL;
        }
    }
    text_free(&text);
    text_free(&strict);
    return root;
}

void load_warning(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("ponder: warning: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
}

// ---- 3. The shards ----------------------------------------------------------

bool is_plain_file_name(const char *name, size_t length) {
    if (length == 0 || length > MAX_PLAIN_NAME || name[0] == '.') return false;

    for (size_t i = 0; i < length; i++)
        if (!isalnum((unsigned char)name[i]) && !strchr("._-", name[i])) return false;
    return true;
}

// A name from the hub becomes a path on this disk, and a part of a URL.
bool is_plain_path(const char *name) {
    const char *base = base_name(name);
    if (base != name && !is_plain_file_name(name, base - 1 - name)) return false;
    return is_plain_file_name(base, strlen(base));
}

// The map's values become names in URLs and on this disk, and whoever published the model chose them.
static bool check_weight_map(const cJSON *map, const char *path, Error *error) {
    if (!cJSON_IsObject(map) || !map->child) return fail(error, "%s has no weight_map", path);

    const cJSON *shard;
    cJSON_ArrayForEach (shard, map) {
        if (cJSON_IsString(shard) && is_plain_file_name(shard->valuestring, strlen(shard->valuestring)))
            continue;

        // Shown as JSON, its control characters cannot reach the terminal.
        Text shown = {0};
        json_write(&shown, shard, NULL);
        error_set(error, "%s names %.200s, which is not a plain file name", path, shown.data);
        text_free(&shown);
        return false;
    }
    return true;
}

static void add_shards(FileNames *names, const cJSON *map) {
    const cJSON *shard;
    cJSON_ArrayForEach (shard, map)
        if (cJSON_IsString(shard)) file_names_add(names, shard->valuestring);
}

bool shard_names(FileNames *names, const char *folder, Error *error) {
    cJSON *index = settings_load(folder, WEIGHTS_INDEX_FILE, error);
    const cJSON *map = json_get(index, "weight_map");
    bool ok = index && check_weight_map(map, path_join(folder, WEIGHTS_INDEX_FILE).text, error);
    if (ok) add_shards(names, map);
    cJSON_Delete(index);
    return ok;
}

bool is_weights_name(const char *name) { return has_suffix(name, ".safetensors"); }

// ---- 4. Whole folders -------------------------------------------------------

static bool has_weights(const char *folder) {
    if (folder_has(folder, WEIGHTS_FILE)) return true;

    // Otherwise it takes the index, and every shard that the index names. This is the one file that the
    // search for a model looks into before the checkpoint is opened.
    FileNames shards = {0};
    bool whole = shard_names(&shards, folder, &(Error){0});
    for (int i = 0; i < shards.count; i++)
        if (!folder_has(folder, shards.items[i])) whole = false;

    file_names_free(&shards);
    return whole;
}

FileNames folder_checkpoint_files(const char *folder) {
    static const char *const others[] = {VOCAB_FILE, MERGES_FILE, WEIGHTS_INDEX_FILE, WEIGHTS_FILE};
    FileNames all = {0};
    for (const SmallFile *file = SMALL_FILES; file->name; file++) file_names_add(&all, file->name);
    for (size_t i = 0; i < COUNT(others); i++) file_names_add(&all, others[i]);
    shard_names(&all, folder, &(Error){0});

    FileNames present = {0};
    for (int i = 0; i < all.count; i++)
        if (disk_size(path_join(folder, all.items[i]).text) >= 0) file_names_add(&present, all.items[i]);
    file_names_free(&all);
    return present;
}

FileNames folder_weight_files(const char *folder, const char *named) {
    // Those that are read may lie in a folder below, or have another ending.
    const char *first = named ? named : WEIGHTS_INDEX_FILE;
    cJSON *index = strstr(first, ".index.json") ? settings_load(folder, first, &(Error){0}) : NULL;
    FileNames names = {0};
    file_names_add(&names, first);
    add_shards(&names, json_get(index, "weight_map"));
    cJSON_Delete(index);

    FileNames all = disk_list(folder);
    for (int i = 0; i < all.count; i++)
        if (strstr(all.items[i], ".safetensors")) file_names_add(&names, all.items[i]);
    file_names_free(&all);

    FileNames paths = {0};
    for (int i = 0; i < names.count; i++) file_names_add(&paths, path_join(folder, names.items[i]).text);
    file_names_free(&names);
    return paths;
}

bool folder_has_tokenizer(const char *folder) {
    if (folder_has(folder, TOKENIZER_FILE)) return true;
    return folder_has(folder, VOCAB_FILE) && folder_has(folder, MERGES_FILE);
}

bool folder_has_required(const char *folder, HubNeed need) {
    for (const SmallFile *file = SMALL_FILES; file->name; file++) {
        bool is_tokenizer = !strcmp(file->name, TOKENIZER_FILE);
        bool is_there = is_tokenizer ? folder_has_tokenizer(folder) : folder_has(folder, file->name);
        if (file->want[need] == FILE_REQUIRED && !is_there) return false;
    }

    return need != HUB_EVERYTHING || has_weights(folder);
}

bool file_is_unsettled(const SmallFile *file, HubNeed need, const char *folder, const char *absences) {
    if (file->want[need] != FILE_OPTIONAL) return false;
    if (folder_has(folder, file->name)) return false;

    // Hugging Face's tools keep a note under the file's whole name, and ponder under its last part.
    return !folder_has(absences, file->name) && !folder_has(absences, base_name(file->name));
}

bool folder_is_ready(const char *folder, HubNeed need) {
    // Where no download is unfinished, an optional file that is not here is taken not to exist.
    Path incomplete = path_join(folder, INCOMPLETE_FOLDER);
    if (folder_exists(incomplete.text)) {
        for (const SmallFile *file = SMALL_FILES; file->name; file++)
            if (!file->is_extra && file_is_unsettled(file, need, folder, incomplete.text)) return false;
    }

    return folder_has_required(folder, need);
}
