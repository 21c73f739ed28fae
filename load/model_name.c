/* model_name.c: reads the MODEL that a user types. A path that exists is always taken as that.
 *
 *   Qwen/Qwen3-8B, unsloth/Qwen3-8B-GGUF:Q4_K_M       a hub name, perhaps with a tag
 *   https://huggingface.co/Qwen/Qwen3-8B/tree/main    from a browser's address bar
 *   hf.co/unsloth/Qwen3-8B-GGUF:Q4_K_M                as other programs take it
 *   qwen3-8b                                          without its owner, if it is on this machine
 *   qwen3:8b                                          Ollama's, which gets advice
 *
 *   1. URLs
 *   2. Bare names
 *   3. Ollama's names
 *   4. Telling them apart */
#include "load/model_name.h"

#include <strings.h>

#include "load/gguf.h"
#include "load/inventory.h"
#include "load/remote.h"

// Cuts the tag off MODEL:TAG.
static void cut_tag(ModelName *name) {
    char *colon = strrchr(name->model.text, ':');
    if (!colon || !is_plain_path(colon + 1) || (strchr(colon, '/') && !is_gguf_name(colon + 1))) return;
    name->tag = disk_path("%s", colon + 1);
    *colon = 0;
}

// ---- 1. URLs ----------------------------------------------------------------

static const char *after_scheme(const char *url) {
    const char *slashes = strstr(url, "://");
    return slashes ? slashes + strlen("://") : url;
}

// The path of a URL on the hub or on the user's mirror, without its first slash; or NULL.
static const char *path_on_hub(const char *url) {
    const Path mirror = remote_name();
    const char *const hosts[] = {"huggingface.co", "www.huggingface.co", "hf.co", after_scheme(mirror.text)};
    const char *host = after_scheme(url);
    for (size_t i = 0; i < COUNT(hosts); i++) {
        const size_t length = strlen(hosts[i]);
        if (length && !strncasecmp(host, hosts[i], length) && host[length] == '/') return host + length + 1;
    }
    return NULL;
}

static Path decoded(const char *text, const char *stops) {
    Text plain = {0};
    url_decode(&plain, (Slice){text, strcspn(text, stops)});
    Path path = disk_path("%s", text_slice(&plain).data);
    text_free(&plain);
    return path;
}

// Gives the next step of a path, and moves past it.
static Path take_step(const char **path) {
    const size_t length = strcspn(*path, "/");
    const Path step = disk_path("%.*s", (int)length, *path);
    *path += length + ((*path)[length] == '/');
    return step;
}

// After OWNER/NAME may come a tab of the page, or tree, blob or resolve with a revision and a file or folder.
static bool read_page(ModelName *name, const char *rest, Error *error) {
    const Path view = take_step(&rest);
    const bool is_tree = !strcmp(view.text, "tree");
    const bool is_file =
        !strcmp(view.text, "blob") || !strcmp(view.text, "resolve") || !strcmp(view.text, "raw");
    if (!is_tree && !is_file && strcmp(view.text, "commit")) return true;

    const Path revision = take_step(&rest);
    if (*revision.text && strcmp(revision.text, "main"))
        return fail(
            error,
            "ponder fetches only the main branch, and this URL names the revision %s. For main, give %s",
            revision.text, name->model.text);

    // Shards often have a folder that is named after their tag.
    if (is_file && is_gguf_name(rest)) name->tag = disk_path("%s", rest);
    if (is_tree && *rest) name->tag = take_step(&rest);
    return true;
}

// No message here quotes the URL, whose query may hold a token.
static bool read_url(ModelName *name, const char *path_and_query, Error *error) {
    const Path path = decoded(path_and_query, "?#");
    const char *rest = path.text;
    const Path owner = take_step(&rest);
    name->model = path_join(owner.text, take_step(&rest).text);
    cut_tag(name);

    const bool is_other_kind = !strcmp(owner.text, "datasets") || !strcmp(owner.text, "spaces") ||
                               !strcmp(owner.text, "collections");
    if (is_other_kind || !is_hub_name(name->model.text))
        return fail(error,
                    "this URL is not that of a model's page, such as https://huggingface.co/OWNER/NAME");
    if (!read_page(name, rest, error)) return false;

    // The page that describes one GGUF file names it in its query.
    const char *shown = strstr(path_and_query, "show_file_info=");
    const Path file = decoded(shown ? strchr(shown, '=') + 1 : "", "&#");
    if (is_gguf_name(file.text)) name->tag = file;

    if (!*name->tag.text || is_plain_path(name->tag.text)) return true;
    return fail(error, "the file in this URL has no plain name. Download it yourself, and give its path");
}

// ---- 2. Bare names ----------------------------------------------------------

// What the name could stand for. A tag is for the repository to settle, and its safetensors need none.
static FileNames find_choices(const ModelName *name) {
    FileNames choices = {0};
    Inventory all = inventory_take();
    for (int i = 0; i < all.count; i++) {
        const Holding *h = &all.items[i];
        if (!*h->model || !starts_with(h->name, h->model) ||
            strcasecmp(base_name(h->model), name->model.text))
            continue;

        if (*name->tag.text) {
            file_names_add(&choices, disk_path("%s:%s", h->model, name->tag.text).text);
        } else if (!file_names_have(&choices, h->model)) {
            file_names_add(&choices, h->name);
        }
    }
    inventory_free(&all);
    return choices;
}

static bool take_only_choice(ModelName *name, const FileNames *choices, const char *typed, Error *error) {
    if (choices->count == 1) {
        *name = (ModelName){.model = disk_path("%s", choices->items[0])};
        cut_tag(name);
        return true;
    }

    Text list = {0};
    for (int i = 0; i < choices->count; i++) text_printf(&list, "%s%s", i ? ", " : "", choices->items[i]);
    error_set(error, "several models here are called %s. Choose one of: %s", typed, list.data);
    text_free(&list);
    return false;
}

// ---- 3. Ollama's names ------------------------------------------------------
// Those are FAMILY:SIZE, and lead to a registry of Ollama's own. Nothing is fetched on the strength of this
// table: it only gives advice.

static const struct {
    const char *family, *before, *after;  // the hub's name is before, a size, and after
    const char *sizes[9];                 // the first is for a name with none
} OLLAMA[] = {
    {"qwen3", "Qwen/Qwen3-", "", {"8B", "0.6B", "1.7B", "4B", "14B", "32B", "30B-A3B", "235B-A22B"}},
    {"qwen2.5", "Qwen/Qwen2.5-", "-Instruct", {"7B", "0.5B", "1.5B", "3B", "14B", "32B", "72B"}},
    {"qwen2.5-coder", "Qwen/Qwen2.5-Coder-", "-Instruct", {"7B", "0.5B", "1.5B", "3B", "14B", "32B"}},
    {"qwq", "Qwen/QwQ-", "", {"32B"}},
    {"deepseek-r1", "deepseek-ai/DeepSeek-R1-0528-Qwen3-", "", {"8B"}},
    {"deepseek-r1", "deepseek-ai/DeepSeek-R1-Distill-Qwen-", "", {"1.5B", "7B", "14B", "32B"}},
    {"llama3.1", "meta-llama/Llama-3.1-", "-Instruct", {"8B", "70B"}},
    {"llama3.2", "meta-llama/Llama-3.2-", "-Instruct", {"3B", "1B"}},
    {"llama3.3", "meta-llama/Llama-3.3-", "-Instruct", {"70B"}},
    {"gemma3", "google/gemma-3-", "-it", {"4b", "1b", "12b", "27b"}},
    {"gpt-oss", "openai/gpt-oss-", "", {"20b", "120b"}},
    {"mistral", "mistralai/Mistral-", "-Instruct-v0.3", {"7B"}},
    {"smollm2", "HuggingFaceTB/SmolLM2-", "-Instruct", {"1.7B", "135M", "360M"}},
};

// Only the first word counts, so that 30b-a3b-q4_K_M is 30B-A3B.
static bool is_size(const char *tag, const char *size) {
    const size_t length = strcspn(tag, "-");
    return !*tag || !strcmp(tag, "latest") ||
           (length == strcspn(size, "-") && !strncasecmp(tag, size, length));
}

static bool advise(const ModelName *name, const char *typed, Error *error) {
    for (size_t i = 0; i < COUNT(OLLAMA); i++) {
        if (strcasecmp(name->model.text, OLLAMA[i].family)) continue;
        for (const char *const *size = OLLAMA[i].sizes; *size; size++)
            if (is_size(name->tag.text, *size))
                return fail(error,
                            "%s is one of Ollama's names, and ponder takes Hugging Face's. Type %s%s%s",
                            typed, OLLAMA[i].before, *size, OLLAMA[i].after);
    }

    if (*name->tag.text)
        return fail(
            error,
            "%s looks like one of Ollama's names, and ponder takes Hugging Face's. Type OWNER/NAME, as found at "
            "https://huggingface.co/models?search=%s",
            typed, name->model.text);
    return fail(
        error,
        "%s is neither a folder nor a hub name of the form OWNER/NAME. `ponder list` shows the models here",
        typed);
}

// ---- 4. Telling them apart --------------------------------------------------

bool model_name_read(ModelName *name, const char *typed, Error *error) {
    *name = (ModelName){.model = disk_path("%s", typed)};
    if (file_exists(typed)) return true;

    if (path_on_hub(typed)) return read_url(name, path_on_hub(typed), error);
    if (strstr(typed, "://"))
        return fail(error,
                    "this URL is not on huggingface.co. For a mirror, set HF_ENDPOINT and give OWNER/NAME");

    cut_tag(name);
    const char *model = name->model.text;
    if (file_exists(model)) return true;
    if (!*name->tag.text && is_gguf_name(model)) return fail(error, "there is no file %s", model);
    if (is_hub_name(model)) return true;

    // A mistyped path is not sent to the hub.
    if (!is_plain_file_name(model, strlen(model)))
        return fail(error, "%s is neither a folder nor a hub name of the form OWNER/NAME", typed);

    FileNames choices = find_choices(name);
    bool ok = choices.count ? take_only_choice(name, &choices, typed, error) : advise(name, typed, error);
    file_names_free(&choices);
    return ok;
}
