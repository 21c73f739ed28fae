/* checkpoint.h: all that a model's makers published. One owner reads each file, once, and all else asks that
 * owner.
 *
 * The struct says what a checkpoint holds, and nothing of how it was stored: nobody who uses it opens a file
 * or needs a file's name. So GGUF, which keeps everything in one file, is only another way to fill these
 * fields: see gguf_model.h.
 *
 *   the call                  fills                  in the form of                       from a folder's
 *   checkpoint_open           config                 JSON, with transformers' keys        config.json
 *   checkpoint_read_tensors   tensors                arrays, with transformers' names     safetensors files
 *   checkpoint_read_text      tokenizer, templates,  tables, Jinja source, and numbers    the other files
 *                             stop ids and advice
 *
 * The parts are read in the order in which their faults matter: a model that ponder cannot run is refused
 * from its config, before a word about its tensors or its tokenizer. */
#ifndef PONDER_CHECKPOINT_H
#define PONDER_CHECKPOINT_H

#include "core.h"
#include "lib/json.h"
#include "load/hub.h"
#include "load/safetensors.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MAX_TEMPLATE_BYTES = 1 << 20 };

struct Checkpoint {
    // From checkpoint_open.
    Path folder;        // where its files are
    HubNeed need;       // which of its parts are sure to be there
    Path config_path;   // the file that the config came from, for messages
    struct Gguf *gguf;  // what all the rest is read from, or NULL
    cJSON *config;      // with the overrides, and with a quantization_config wherever that was kept

    // From checkpoint_read_tensors.
    Tensors *tensors;

    // From checkpoint_read_text.
    Tokenizer *tokenizer;
    Text chat_template, tool_template;  // a few models have a second one, for requests with tools
    Error no_template;                  // why chat_template is empty, if it is
    cJSON *special_tokens;              // bos_token, eos_token and the like, as a template knows them
    Tokens eos_ids;                     // each id that some file names. The tokenizer's own comes first
    Sampling advice;                    // how its makers would have it sampled
};

// `model` is as for hub_resolve. `overrides` is a JSON object to merge into the config, or NULL. With
// HUB_TOKENIZER there is no config.
Checkpoint *checkpoint_open(const char *model, HubNeed need, const char *overrides, Error *error);
bool checkpoint_read_tensors(Checkpoint *c, Error *error);
bool checkpoint_read_text(Checkpoint *c, Error *error);  // in text_files.c
void checkpoint_close(Checkpoint *c);

// Both in weight_files.c.
const char *checkpoint_named_weights(const Checkpoint *c);  // the file or index in its config; or NULL
FileNames checkpoint_weight_files(const Checkpoint *c);     // the paths of all that may hold them. Free it

// Only downloads it. Like checkpoint_open, it fetches no weights for a config that ponder cannot run.
bool checkpoint_pull(Path *folder, const char *model, const char *overrides, Error *error);

#ifdef __cplusplus
}
#endif
#endif
