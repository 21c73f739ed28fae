/* text_files.c: reads what a checkpoint says about text: its tokens, chat templates, stop ids and advice.
 *
 * transformers has kept each of these in several places over the years, and a folder that has been saved more
 * than once has them in more than one. The order of precedence here is that of transformers 5.
 *
 *   1. The files
 *   2. Tokens      those with a role, such as eos_token, and those that tokenizer.json lacks
 *   3. Templates
 *   4. Replies     the ids that end one, and advice on sampling
 *   5. All of it */
#include <float.h>
#include <stdlib.h>

#include "load/gguf_model.h"
#include "load/tokenizer_json.h"

// ---- 1. The files -----------------------------------------------------------

typedef struct {  // each is NULL if the checkpoint lacks it
    cJSON *tokenizer_config;
    cJSON *special_tokens, *added_tokens;  // the older files
    cJSON *generation_config;
} TextFiles;

static bool read_optional(cJSON **out, const Checkpoint *c, const char *name, Error *error) {
    if (!folder_has(c->folder.text, name)) return true;
    *out = settings_load(c->folder.text, name, error);
    return *out != NULL;
}

static bool read_files(TextFiles *f, const Checkpoint *c, Error *error) {
    if (!read_optional(&f->tokenizer_config, c, TOKENIZER_CONFIG_FILE, error)) return false;
    if (c->config && !read_optional(&f->generation_config, c, GENERATION_CONFIG_FILE, error)) return false;

    // A config that lists the added tokens has taken the place of two older files.
    if (json_get(f->tokenizer_config, "added_tokens_decoder")) return true;
    if (!read_optional(&f->special_tokens, c, SPECIAL_TOKENS_FILE, error)) return false;
    return read_optional(&f->added_tokens, c, ADDED_TOKENS_FILE, error);
}

// ---- 2. Tokens --------------------------------------------------------------
// A file gives a token as a string, or as an object with that string as its content, and with its flags.

static const char *content_of(const cJSON *token) {  // or NULL
    return cJSON_IsString(token) ? token->valuestring : json_string(token, "content", NULL);
}

enum { MAX_ROLES = 256 };

// A null takes the role away.
static void give_role(cJSON *roles, const cJSON *setting) {
    if (!content_of(setting) && !cJSON_IsNull(setting)) return;
    if (cJSON_GetArraySize(roles) < MAX_ROLES)
        json_set(roles, setting->string, cJSON_Duplicate(setting, true));
}

// A role is a setting whose name ends in _token, or any member of one object.
static void gather_roles(cJSON *roles, const cJSON *settings) {
    const cJSON *item;
    cJSON_ArrayForEach (item, settings) {
        const char *last_word = strrchr(item->string, '_');
        if (last_word && !strcmp(last_word, "_token")) give_role(roles, item);
    }

    const cJSON *extra = json_get(settings, "extra_special_tokens");
    if (!cJSON_IsObject(extra)) return;
    cJSON_ArrayForEach (item, extra) give_role(roles, item);
}

// Each role's token, by the last file that gives it one. Their order decides the ids of any that are new.
static cJSON *read_roles(const TextFiles *f) {
    cJSON *given = cJSON_CreateObject();
    gather_roles(given, f->tokenizer_config);
    gather_roles(given, f->special_tokens);

    static const char *const first[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    cJSON *roles = cJSON_CreateObject();
    for (size_t i = 0; i < COUNT(first); i++) {
        cJSON *token = cJSON_DetachItemFromObjectCaseSensitive(given, first[i]);
        if (token) json_set(roles, first[i], token);
    }
    json_merge(roles, given);
    cJSON_Delete(given);
    return roles;
}

// Adds a token to a list for tokenizer_open_with.
static cJSON *list_token(cJSON *list, const cJSON *token) {
    cJSON *item = json_add_object(list);
    static const char *const members[] = {"content", "special", "normalized",
                                          "lstrip",  "rstrip",  "single_word"};
    for (size_t i = 0; i < COUNT(members); i++) json_copy(item, members[i], token, members[i]);
    if (cJSON_IsString(token)) json_set(item, "content", cJSON_CreateString(token->valuestring));
    return item;
}

// The special tokens that have no role. Their list has had two names.
static const cJSON *find_other_specials(const cJSON *settings) {
    const cJSON *list = json_get(settings, "extra_special_tokens");
    if (!cJSON_IsArray(list) || !list->child) list = json_get(settings, "additional_special_tokens");
    return cJSON_IsArray(list) ? list : NULL;
}

typedef struct {
    double id;
    const cJSON *entry;
} Numbered;

static int by_id(const void *a, const void *b) {
    const Numbered *x = a;
    const Numbered *y = b;
    if (x->id == y->id) return 0;
    return x->id < y->id ? -1 : 1;
}

// The newer file maps each id to a token, and the older each spelling to an id. As in transformers, those ids
// give only the order: a token that is new gets the next one that is free.
static void list_numbered_tokens(cJSON *list, const TextFiles *f) {
    const cJSON *newer = json_get(f->tokenizer_config, "added_tokens_decoder");
    const cJSON *entries = cJSON_IsObject(newer) ? newer : f->added_tokens;
    if (!entries || !entries->child) return;

    ARRAY(Numbered) order = {0};
    for (const cJSON *entry = entries->child; entry; entry = entry->next) {
        double id = newer ? (double)strtol(entry->string, NULL, 10) : entry->valuedouble;
        PUSH(&order, (Numbered){.id = id, .entry = entry});
    }
    qsort(order.items, order.count, sizeof *order.items, by_id);

    for (int i = 0; i < order.count; i++) {
        const cJSON *entry = order.items[i].entry;
        cJSON *item = list_token(list, newer ? entry : NULL);
        if (!newer) {
            json_set(item, "content", cJSON_CreateString(entry->string));
            json_set(item, "if_new", cJSON_CreateTrue());
        }
    }
    free(order.items);
}

static void list_special_tokens(cJSON *list, const cJSON *tokens) {
    const cJSON *token;
    cJSON_ArrayForEach (token, tokens) {
        if (!content_of(token)) continue;
        cJSON *item = list_token(list, token);
        json_set(item, "special", cJSON_CreateTrue());
        json_set(item, "if_new", cJSON_CreateTrue());
    }
}

// Each class of tokenizer has tokens for some roles, unless a file says otherwise.
static void assume_roles(cJSON *roles, const Tokenizer *t, const char *class) {
    static const struct {
        const char *class, *role, *token;
    } usual[] = {
        {"Llama", "bos_token", "<s>"},          {"Llama", "eos_token", "</s>"},
        {"Llama", "unk_token", "<unk>"},        {"GPT2", "bos_token", "<|endoftext|>"},
        {"GPT2", "eos_token", "<|endoftext|>"}, {"GPT2", "unk_token", "<|endoftext|>"},
        {"Qwen", "eos_token", "<|endoftext|>"}, {"Qwen", "pad_token", "<|endoftext|>"},
        {"Qwen", "unk_token", "<|endoftext|>"}, {"Gemma", "bos_token", "<bos>"},
        {"Gemma", "eos_token", "<eos>"},
    };
    for (size_t i = 0; i < COUNT(usual); i++) {
        if (!starts_with(class, usual[i].class) || cJSON_GetObjectItemCaseSensitive(roles, usual[i].role))
            continue;
        if (tokenizer_find(t, slice_of(usual[i].token)) >= 0)
            json_set(roles, usual[i].role, cJSON_CreateString(usual[i].token));
    }
}

static bool read_tokens(Checkpoint *c, const TextFiles *f, Error *error) {
    // A token that any file names is a token, whether tokenizer.json has it or not.
    cJSON *roles = read_roles(f);
    cJSON *more = cJSON_CreateArray();
    list_numbered_tokens(more, f);
    list_special_tokens(more, roles);
    list_special_tokens(more, find_other_specials(f->tokenizer_config));
    list_special_tokens(more, find_other_specials(f->special_tokens));

    // Made-up weights need only a config. With no tokenizer, each byte is then a token.
    bool bytes_only = c->need == HUB_CONFIG && !folder_has_tokenizer(c->folder.text);
    c->tokenizer = tokenizer_open_with(bytes_only ? NULL : c->folder.text, f->tokenizer_config, more, error);
    if (c->tokenizer)
        assume_roles(roles, c->tokenizer, json_string(f->tokenizer_config, "tokenizer_class", ""));

    // A template knows each by its role, as a string.
    c->special_tokens = cJSON_CreateObject();
    for (const cJSON *role = roles->child; role; role = role->next)
        if (content_of(role)) json_set(c->special_tokens, role->string, cJSON_CreateString(content_of(role)));

    cJSON_Delete(more);
    cJSON_Delete(roles);
    return c->tokenizer != NULL;
}

// ---- 3. Templates -----------------------------------------------------------

// A setting holds one template, or a list of named ones, or an object from names to templates.
static const char *find_template(const cJSON *settings, const char *name) {
    const cJSON *held = json_get(settings, "chat_template");
    if (cJSON_IsString(held)) return !strcmp(name, "default") ? held->valuestring : "";

    const char *source = json_string(held, name, "");
    const cJSON *entry;
    cJSON_ArrayForEach (entry, held)
        if (json_is(entry, "name", name)) source = json_string(entry, "template", "");
    return source;
}

static void take_templates(Checkpoint *c, const cJSON *settings) {
    text_put(&c->chat_template, find_template(settings, "default"));
    if (!c->tool_template.length) text_put(&c->tool_template, find_template(settings, "tool_use"));
}

static bool read_template_file(Text *out, Checkpoint *c, const char *name) {
    Path path = path_join(c->folder.text, name);
    return !file_exists(path.text) || file_read(out, path.text, MAX_TEMPLATE_BYTES, &c->no_template);
}

// False, with the reason in no_template, if a file cannot be read.
static bool read_templates(Checkpoint *c, const cJSON *tokenizer_config) {
    // Files of their own come first.
    const char *folder = c->folder.text;
    const char *apart =
        folder_has(folder, DEFAULT_TEMPLATE_FILE) ? DEFAULT_TEMPLATE_FILE : CHAT_TEMPLATE_FILE;
    if (!read_template_file(&c->tool_template, c, TOOL_TEMPLATE_FILE)) return false;
    if (folder_has(folder, apart)) return read_template_file(&c->chat_template, c, apart);

    // Older checkpoints keep them in the tokenizer's config, or in a processor's file.
    take_templates(c, tokenizer_config);
    if (c->chat_template.length) return true;
    cJSON *processor = NULL;
    if (!read_optional(&processor, c, PROCESSOR_TEMPLATE_FILE, &c->no_template)) return false;
    take_templates(c, processor);
    cJSON_Delete(processor);

    // If the one for tools is all there is, it has to serve for everything.
    if (!c->chat_template.length) text_put(&c->chat_template, text_slice(&c->tool_template).data);
    return true;
}

// ---- 4. Replies -------------------------------------------------------------

// Keeps each id once. One more than a stream has room for is enough to tell that there are too many.
static void add_eos_id(Tokens *ids, int id) {
    for (int i = 0; i < ids->count; i++)
        if (ids->items[i] == id) return;
    if (id >= 0 && ids->count <= MAX_EOS_IDS) PUSH(ids, id);
}

// The end-of-sequence (EOS) setting is one id, or a list of them.
static void add_eos_ids(Checkpoint *c, const cJSON *settings) {
    const cJSON *ids = json_get(settings, "eos_token_id");
    if (cJSON_IsNumber(ids)) add_eos_id(&c->eos_ids, ids->valueint);

    const cJSON *id;
    cJSON_ArrayForEach (id, ids)
        if (cJSON_IsNumber(id)) add_eos_id(&c->eos_ids, id->valueint);
}

// A reply ends at any id that any file names: a hybrid's config.json alone would never end a turn.
static void read_eos_ids(Checkpoint *c, const cJSON *generation_config) {
    int own = tokenizer_find(c->tokenizer, slice_of(json_string(c->special_tokens, "eos_token", "")));
    add_eos_id(&c->eos_ids, own);

    add_eos_ids(c, generation_config);
    add_eos_ids(c, c->config);
    add_eos_ids(c, json_get(c->config, "text_config"));

    if (c->eos_ids.count > MAX_EOS_IDS) {
        c->eos_ids.count = MAX_EOS_IDS;
        load_warning("only the first %d EOS ids end a reply. Send the others as stop_token_ids", MAX_EOS_IDS);
    }
}

// Advice that no request could give would make every request fail.
static float read_number(const cJSON *settings, const char *name, double neutral, double least, double most) {
    double value = json_number(settings, name, neutral);
    if (value >= least && value <= most) return (float)value;
    load_warning("the checkpoint's %s of %g is out of range, and is not used", name, value);
    return (float)neutral;
}

// These change what transformers writes, and ponder takes none of them from a file.
static void warn_of_unused_advice(const cJSON *settings) {
    static const struct {
        const char *name;
        double neutral;
    } unused[] = {{"num_beams", 1},       {"typical_p", 1},      {"no_repeat_ngram_size", 0},
                  {"min_new_tokens", 0},  {"epsilon_cutoff", 0}, {"eta_cutoff", 0},
                  {"suppress_tokens", 0}, {"bad_words_ids", 0},  {"begin_suppress_tokens", 0},
                  {"sequence_bias", 0},   {"stop_strings", 0}};
    for (size_t i = 0; i < COUNT(unused); i++) {
        const cJSON *value = json_get(settings, unused[i].name);
        bool differs = cJSON_IsNumber(value) && value->valuedouble != unused[i].neutral;
        if (differs || cJSON_IsString(value) || cJSON_GetArraySize(value))
            load_warning("the checkpoint's %s is not honoured", unused[i].name);
    }
}

static Sampling read_advice(const cJSON *settings) {
    Sampling advice = {
        .temperature = read_number(settings, "temperature", 1, 0, 1e6),
        .top_p = read_number(settings, "top_p", 1, 0, 1),
        .min_p = read_number(settings, "min_p", 0, 0, 1),
        .top_k = (int)fmax(0, fmin(json_number(settings, "top_k", 0), INT32_MAX)),
        .repetition_penalty = read_number(settings, "repetition_penalty", 1, 1e-6, 1e6),
        .presence_penalty = read_number(settings, "presence_penalty", 0, -2, 2),
        .frequency_penalty = read_number(settings, "frequency_penalty", 0, -2, 2),
    };
    advice.top_p = fmaxf(advice.top_p, FLT_MIN);  // a top_p of 0 keeps the best token
    if (!json_bool(settings, "do_sample", true)) advice.temperature = 0;

    warn_of_unused_advice(settings);
    return advice;
}

// ---- 5. All of it -----------------------------------------------------------

bool checkpoint_read_text(Checkpoint *c, Error *error) {
    error_set(&c->no_template,
              "this model has no chat template. Use /v1/completions, or start with --chat-template FILE");
    if (c->gguf) {
        c->advice = read_advice(c->config);
        return gguf_read_text(c, error);
    }

    TextFiles f = {0};
    bool ok = read_files(&f, c, error);
    if (ok) ok = read_tokens(c, &f, error);

    if (ok) {
        // A template that cannot be read is no reason to refuse the model: completions need none.
        if (!read_templates(c, f.tokenizer_config)) text_free(&c->chat_template);

        // Before there was a file for it, the advice was in config.json.
        read_eos_ids(c, f.generation_config);
        c->advice = read_advice(f.generation_config ? f.generation_config : c->config);
    }

    cJSON_Delete(f.tokenizer_config);
    cJSON_Delete(f.special_tokens);
    cJSON_Delete(f.added_tokens);
    cJSON_Delete(f.generation_config);
    return ok;
}
