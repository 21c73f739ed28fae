/* config.c: any config.json, of any family and with any quantization_config. The weights are made up to fit
 * it, so all that it is allowed to say reaches the forward pass. */
#include "checkpoint.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice input = {(const char *)data, size};
    cJSON *asked = take_json_line(&input);
    Options options = options_of(asked);
    options.dummy_weights = true;
    if (json_is(asked, "quantization", "int4")) options.quantization = QUANTIZE_INT4;
    cJSON_Delete(asked);

    write_files(scratch_folder(), input);
    load_and_step(scratch_folder(), &options);
    return 0;
}
