/* config.c: fuzzes config.json, beside the weights of a dense FP8 model and of a hybrid with experts. */
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *names[] = {"qwen3-fp8-block", "qwen3_5_moe"};
    for (size_t i = 0; i < COUNT(names); i++) {
        Path folder = path_join("build/fuzz", names[i]), original = path_join("../../fixtures", names[i]);
        if (!mkdir(folder.text, 0777) && symlink(path_join(original.text, "model.safetensors").text,
                                                 path_join(folder.text, "model.safetensors").text))
            abort();
        write_file(folder.text, "config.json", data, size);
        load_and_step(folder.text);
    }
    return 0;
}
