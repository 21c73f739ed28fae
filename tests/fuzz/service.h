/* service.h: a tiny model with made-up weights, for the targets that need an engine or a tokenizer. */
#include "api/api.h"
#include "fuzz.h"

static inline void add_token(cJSON *added, const char *text) {
    const cJSON *token;
    cJSON_ArrayForEach (token, added)
        if (!text || json_is(token, "content", text)) return;

    cJSON *copy = cJSON_Duplicate(added->child, true);
    json_set(copy, "id", cJSON_CreateNumber(json_number(added->child->prev, "id", 0) + 1));
    json_set(copy, "content", cJSON_CreateString(text));
    cJSON_AddItemToArray(added, copy);
}

static inline void add_markers(cJSON *added, const Syntax *row) {
    if (!syntax_has_headers(row)) add_token(added, row->thought.open);
    add_token(added, row->thought.close);
    for (Marker marker = NO_MARKER; marker < N_MARKERS; marker++) {
        const char *text = syntax_marker(row, marker);
        if (text && !strstr(text, "function_calls")) add_token(added, text);
    }
}

// The model that seeds.py wrote, with the markers of every syntax added to its tokenizer.
static inline Path write_tiny_model(void) {
    Path folder = path_join(scratch_folder(), "tiny");
    Text files = read_file(SEEDS "/tiny.files");
    write_files(folder.text, text_slice(&files));
    text_free(&files);

    cJSON *file = json_load(path_join(folder.text, "tokenizer.json").text, &(Error){0});
    for (const Syntax *row = syntaxes; row < syntaxes + N_SYNTAXES; row++)
        add_markers(json_get(file, "added_tokens"), row);

    Text text = {0};
    json_write(&text, file, NULL);
    write_file(folder.text, "tokenizer.json", text_slice(&text));
    text_free(&text);
    cJSON_Delete(file);
    return folder;
}

static inline const Service *tiny_service(void) {
    static Service service = {.name = "m", .root = "m", .tokenizer_info = true};
    if (service.engine) return &service;

    Options options = {.device = DEVICE_CPU,
                       .threads = 1,
                       .cache_bytes = 1 << 20,
                       .max_model_len = 512,
                       .max_num_batched_tokens = 128,
                       .speculate = SPECULATE_NGRAM};
    Error error;
    service.engine = engine_open(write_tiny_model().text, &options, &error);
    if (service.engine) service.chat = chat_open(engine_checkpoint(service.engine), NULL, NULL, &error);
    if (!service.chat) give_up(__FILE__, __LINE__, error.message);

    engine_use_syntax(service.engine, chat_syntax(service.chat));
    service.defaults = cJSON_Parse("{\"max_tokens\":8,\"seed\":1}");
    return &service;
}
