/* safetensors.c: fuzzes a weight file, for a model of two channels. An input that begins with a brace is the
 * header, and gets its length put before it; the data is its second line. Any other is the whole file. */
#include <sys/stat.h>

#include "checkpoint.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char folder[] = "build/fuzz/weights";
    static const char config[] =
        "{\"model_type\":\"llama\",\"hidden_size\":2,\"intermediate_size\":1,\"vocab_size\":1,"
        "\"num_hidden_layers\":1,\"num_attention_heads\":1,\"tie_word_embeddings\":true}";
    if (!mkdir(folder, 0777)) write_file(folder, "config.json", config, sizeof config - 1);
    const uint8_t *newline = memchr(data, '\n', size);
    Text file = {0};
    if (newline && data[0] == '{') text_add(&file, &(uint64_t){newline + 1 - data}, 8);
    text_add(&file, data, size);
    write_file(folder, "model.safetensors", file.data, file.length);
    load_and_step(folder);
    text_free(&file);
    return 0;
}
