/* weight_files.c: which files hold a checkpoint's weights.
 *
 * What is made from the weights and kept, such as their int4 or the disk cache, must notice a change in any.
 */
#include "load/checkpoint.h"
#include "load/gguf_choice.h"

const char *checkpoint_named_weights(const Checkpoint *c) {
    return json_string(c->config, "transformers_weights", NULL);
}

FileNames checkpoint_weight_files(const Checkpoint *c) {
    if (c->gguf) return gguf_shards(c->config_path.text);
    return folder_weight_files(c->folder.text, checkpoint_named_weights(c));
}
