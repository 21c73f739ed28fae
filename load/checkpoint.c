/* checkpoint.c: opens a model's files, and reads its config and its tensors.
 *
 * What people publish has grown by custom, so one fact may stand in any of several files and in more than one
 * form. This file and text_files.c know those places, and leave each fact in one field. load/files.h names
 * the files.
 *
 *   1. The config
 *   2. Opening and closing */
#include "load/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>

#include "load/config.h"
#include "load/gguf_model.h"

// ---- 1. The config ----------------------------------------------------------

static bool apply_overrides(cJSON *config, const char *text, Error *error) {
    cJSON *overrides = json_parse(text, strlen(text), error);
    if (!cJSON_IsObject(overrides)) {
        cJSON_Delete(overrides);
        return fail(error, "--hf-overrides must be a JSON object");
    }
    json_merge(config, overrides);

    // A model that can also see keeps its language half under text_config.
    cJSON *language = json_get(config, "text_config");
    if (cJSON_IsObject(language)) json_merge(language, overrides);
    cJSON_Delete(overrides);
    return true;
}

// ModelOpt describes its quantization in a file of its own, as the first tools for GPTQ and AWQ did.
static void find_quantization_config(Checkpoint *c) {
    static const char *const files[] = {MODELOPT_CONFIG_FILE, GPTQ_CONFIG_FILE, AWQ_CONFIG_FILE};
    cJSON *file = NULL;
    for (size_t i = 0; i < COUNT(files) && !file; i++)
        file = settings_load(c->folder.text, files[i], &(Error){0});

    const cJSON *inner = json_get(file, "quantization");
    if (cJSON_GetArraySize(file))
        json_set(c->config, "quantization_config", cJSON_Duplicate(inner ? inner : file, true));
    cJSON_Delete(file);
}

static bool read_config(Checkpoint *c, const char *overrides, Error *error) {
    c->config_path = path_join(c->folder.text, CONFIG_FILE);
    if (explain_lack(c->folder.text, CONFIG_FILE, error)) return false;
    c->config = settings_load(c->folder.text, CONFIG_FILE, error);
    if (!c->config) return false;
    if (overrides && !apply_overrides(c->config, overrides, error))
        return fail(error, "%s: %s", c->config_path.text, error->message);

    if (!json_get(c->config, "quantization_config")) find_quantization_config(c);
    return true;
}

// A header that cannot be read may only have been damaged on its way, which is for the download to find.
static bool gguf_can_be_run(const char *part, Error *error) {
    Gguf *g = gguf_open_part(part);
    bool ok = !g || gguf_check_header(g, error);
    gguf_close(g);
    return ok;
}

// A config that names no family is not judged here. Whoever loads it will say so.
static bool config_can_be_run(const char *folder, const char *overrides, Error *error) {
    Checkpoint c = {0};
    snprintf(c.folder.text, sizeof c.folder.text, "%s", folder);
    Config config = {0};
    bool ok = read_config(&c, overrides, error);
    if (ok && json_get(c.config, "model_type")) ok = config_read(&config, &c, error);

    free(config.layers);
    cJSON_Delete(c.config);
    return ok;
}

static RunCheck run_check(const char *overrides) {
    return (RunCheck){
        .config_passes = config_can_be_run, .gguf_passes = gguf_can_be_run, .overrides = overrides};
}

// ---- 2. Opening and closing -------------------------------------------------

static bool open_gguf(Checkpoint *c, const char *overrides, Error *error) {
    c->gguf = gguf_open(c->folder.text, error);
    if (!c->gguf) return false;
    c->config_path = c->gguf->path;

    // So far `folder` has been the file's path.
    size_t length = base_name(c->folder.text) - c->folder.text;
    strcpy(c->folder.text + length, ".");
    if (c->need == HUB_TOKENIZER) return true;

    c->config = gguf_config(c->gguf, error);
    return c->config && (!overrides || apply_overrides(c->config, overrides, error));
}

Checkpoint *checkpoint_open(const char *model, HubNeed need, const char *overrides, Error *error) {
    Checkpoint *c = allocate(1, sizeof *c);
    c->need = need;
    bool ok = hub_resolve(&c->folder, model, need, run_check(overrides), error);
    if (ok && !folder_exists(c->folder.text)) {
        ok = open_gguf(c, overrides, error);
    } else if (ok && need != HUB_TOKENIZER) {
        ok = read_config(c, overrides, error);
        if (!ok) hub_advise_repair(c->folder.text, error);
    }
    if (ok) return c;

    checkpoint_close(c);
    return NULL;
}

bool checkpoint_pull(Path *folder, const char *model, const char *overrides, Error *error) {
    return hub_pull(folder, model, run_check(overrides), error);
}

bool checkpoint_read_tensors(Checkpoint *c, Error *error) {
    if (c->tensors) return true;
    if (c->gguf) {
        c->tensors = gguf_present_tensors(c->gguf, error);
        return c->tensors != NULL;
    }

    c->tensors = tensors_open(c->folder.text, checkpoint_named_weights(c), error);
    if (!c->tensors) {
        hub_advise_repair(c->folder.text, error);
        return false;
    }

    if (folder_has(c->folder.text, ADAPTER_CONFIG_FILE))
        load_warning("the adapter in %s is not applied. Is it in the weights already? If not: " MERGE_ADVICE,
                     c->folder.text);
    return true;
}

void checkpoint_close(Checkpoint *c) {
    if (!c) return;
    cJSON_Delete(c->config);
    tensors_close(c->tensors);
    gguf_close(c->gguf);
    tokenizer_close(c->tokenizer);
    text_free(&c->chat_template);
    text_free(&c->tool_template);
    cJSON_Delete(c->special_tokens);
    free(c->eos_ids.items);
    free(c);
}
