/* weights.c: a config.json and safetensors files, in any family's layout and any quantized format. */
#include "checkpoint.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice input = {(const char *)data, size};
    cJSON *asked = take_json_line(&input);
    Options options = options_of(asked);
    cJSON_Delete(asked);

    write_files(scratch_folder(), input);
    load_and_step(scratch_folder(), &options);
    return 0;
}
