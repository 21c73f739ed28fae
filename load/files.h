/* files.h: the names of a checkpoint's files, which of them a command needs, and whether a folder has them.
 *
 * The download and the readers both take the names from here, so that they cannot drift apart. */
#ifndef PONDER_FILES_H
#define PONDER_FILES_H

#include "lib/json.h"
#include "load/disk.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- Names ----

#define CONFIG_FILE "config.json"                          // the model's family and sizes
#define GENERATION_CONFIG_FILE "generation_config.json"    // stop ids, and advice on sampling
#define MODELOPT_CONFIG_FILE "hf_quant_config.json"        // how NVIDIA's ModelOpt quantized the weights
#define GPTQ_CONFIG_FILE "quantize_config.json"            // the same from AutoGPTQ,
#define AWQ_CONFIG_FILE "quant_config.json"                // and from AutoAWQ
#define WEIGHTS_FILE "model.safetensors"                   // all the tensors; or else
#define WEIGHTS_INDEX_FILE "model.safetensors.index.json"  // which of several files, the shards, holds each

#define TOKENIZER_FILE "tokenizer.json"                // the vocabulary and its merges
#define TOKENIZER_CONFIG_FILE "tokenizer_config.json"  // special and added tokens; often the template
#define SPECIAL_TOKENS_FILE "special_tokens_map.json"  // where older checkpoints keep the special tokens,
#define ADDED_TOKENS_FILE "added_tokens.json"          // and the added ones
#define VOCAB_FILE "vocab.json"                        // with the next, an older form of tokenizer.json
#define MERGES_FILE "merges.txt"

#define CHAT_TEMPLATE_FILE "chat_template.jinja"  // the chat template, where it is kept apart
#define DEFAULT_TEMPLATE_FILE "additional_chat_templates/default.jinja"
#define TOOL_TEMPLATE_FILE "additional_chat_templates/tool_use.jinja"  // for requests with tools
#define PROCESSOR_TEMPLATE_FILE "chat_template.json"  // where a model that can also see once kept it

#define ADAPTER_CONFIG_FILE "adapter_config.json"  // a LoRA's, which ponder only tells the user about
#define MERGE_ADVICE "Merge it first: in peft, model.merge_and_unload().save_pretrained(FOLDER)"

#define INCOMPLETE_FOLDER ".incomplete"  // ponder's own, while a download is unfinished. See download.c

// ---- Needs ----

typedef enum {
    HUB_CONFIG,      // config.json, and the tokenizer's files if the repository has them
    HUB_TOKENIZER,   // only the tokenizer's and the chat template's files
    HUB_EVERYTHING,  // all that the engine reads, weights included
} HubNeed;

typedef enum { FILE_UNWANTED, FILE_OPTIONAL, FILE_REQUIRED } FileWant;

typedef struct {  // any file of a checkpoint but the weights, their index, and the older pair
    const char *name;
    FileWant want[HUB_EVERYTHING + 1];  // whether to fetch it, for each need
    bool is_extra;  // release 0.1.0 did not fetch it, so a folder may be whole with no word of it
} SmallFile;

extern const SmallFile SMALL_FILES[];  // in the order of fetching. A NULL name ends them

// ---- What a folder holds ----

bool folder_has(const char *folder, const char *name);
bool folder_has_tokenizer(const char *folder);  // in either form
bool folder_has_required(const char *folder, HubNeed need);
bool folder_is_ready(const char *folder, HubNeed need);  // there is nothing to fetch for this need
// The file is optional and not in `folder`, and no note in `absences` says that the hub lacks it too.
bool file_is_unsettled(const SmallFile *file, HubNeed need, const char *folder, const char *absences);

// The names of the checkpoint's files that are there: of those that a download would fetch. Free it.
FileNames folder_checkpoint_files(const char *folder);
// The paths of its safetensors files and indexes, and of any others that `named` or the usual index leads to.
FileNames folder_weight_files(const char *folder, const char *named);
bool is_weights_name(const char *name);

const char *base_name(const char *name);  // without its folder

// Some files stand where others should be, in a form that ponder does not read.
typedef struct {
    const char *lacking, *found;
    const char *advice;  // what the file is, and what to do
} StandIn;

// A NULL `lacking` ends them.
extern const StandIn STAND_INS[];
bool explain_lack(const char *folder, const char *name, Error *error);  // true if the folder has a stand-in

// ---- Reading ----

// A JSON object that Python wrote. Its NaN and Infinity, which JSON lacks, are read as null.
cJSON *settings_load(const char *folder, const char *name, Error *error);
// Tells the user of something in the files that is not taken as it stands.
PRINTF_LIKE(1) void load_warning(const char *format, ...);

// Safe as one step of a path or of a URL: it cannot climb, hide, or need escaping.
enum { MAX_PLAIN_NAME = 200 };
bool is_plain_file_name(const char *name, size_t length);
bool is_plain_path(const char *name);  // one such step, or two

// Adds the shards that the folder's index names, once every one is known to be plain.
bool shard_names(FileNames *names, const char *folder, Error *error);

#ifdef __cplusplus
}
#endif
#endif
