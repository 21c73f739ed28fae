/* rig.c: opens a model with made-up weights, from ponder's own flags. */
#include "tests/cuda/rig.h"

#include <stdarg.h>
#include <stdlib.h>

#include "api/commands.h"
#include "load/checkpoint.h"

void give_up(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("FAILED: ");
    vprintf(format, arguments);
    printf("\n");
    va_end(arguments);
    exit(EXIT_FAILURE);
}

Options rig_options(char **arguments) {
    Settings settings;
    Error error;
    if (!settings_read(&settings, BENCH, arguments, &error)) give_up("%s", error.message);
    if (settings.engine.hf_overrides) give_up("write the changes into config.json");

    Options options = settings.engine;
    settings_free(&settings);
    return options;
}

Model *rig_open(char **arguments, Device device) {
    // The CPU is the reference, and takes none of a GPU's options.
    Options options = rig_options(arguments);
    if (device == DEVICE_CPU)
        options = (Options){
            .threads = options.threads, .quantization = options.quantization, .max_num_batched_tokens = 2048};
    options.device = device;
    options.exact_inputs = true;
    options.dummy_weights = true;

    // The checkpoint must outlive the model, so it stays open until the program ends.
    Error error;
    double start = clock_seconds();
    Checkpoint *checkpoint = checkpoint_open(arguments[0], HUB_CONFIG, NULL, &error);
    Model *m = checkpoint ? model_open(checkpoint, &options, &error) : NULL;
    if (!m && strstr(error.message, "the weights need")) {
        printf(SUMMARY "skipped: %s\n", error.message);
        exit(EXIT_SUCCESS);
    }
    if (!m) give_up("%s", error.message);

    const ModelInfo *info = model_info(m);
    printf("%s: %.2f GB of weights in %.1f s, of which a token reads %.2f\n", info->device,
           info->weight_bytes / 1e9, clock_seconds() - start, info->active_bytes / 1e9);
    return m;
}
