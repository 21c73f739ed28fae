/* checkpoint.h: what the targets for a model's files share. A model is refused with a reason, or it runs. */
#include "fuzz.h"
#include "load/checkpoint.h"

// `asked` is an input's first line, or NULL. The plain loops run unless it says "cpu": true.
static inline Options options_of(const cJSON *asked) {
    Options options = {.device = json_bool(asked, "cpu", false) ? DEVICE_CPU : DEVICE_PLAIN,
                       .threads = 1,
                       .cache_bytes = 1 << 20,
                       .max_num_batched_tokens = 2};
    if (json_is(asked, "quantization", "int8")) options.quantization = QUANTIZE_INT8;
    if (json_is(asked, "quantization", "fp8")) options.quantization = QUANTIZE_FP8;
    if (json_bool(asked, "mtp", false)) options.speculate = SPECULATE_AUTO;
    return options;
}

static inline void step(Model *model) {
    Summary summary;
    Error error;
    Token tokens[] = {{.position = 0, .save = NO_SLOT}, {.position = 1, .save = 0}};
    Span span = {.count = 2, .pages = (int[]){0}, .state = NO_SLOT};
    Batch batch = {
        .n_tokens = 2, .n_spans = 1, .n_outputs = 1, .tokens = tokens, .spans = &span, .outputs = (int[]){1}};
    if (model_info(model)->limits.max_context >= 2) EXPECT(model_step(&summary, model, &batch, &error));
}

// Returns whether it loaded.
static inline bool load_and_step(const char *path, const Options *options) {
    Error error = {""};
    HubNeed need = options->dummy_weights ? HUB_CONFIG : HUB_EVERYTHING;
    Checkpoint *checkpoint = checkpoint_open(path, need, NULL, &error);
    Model *model = checkpoint ? model_open(checkpoint, options, &error) : NULL;
    bool loaded = model != NULL;
    EXPECT(loaded || *error.message);
    if (loaded) step(model);
    model_close(model);
    checkpoint_close(checkpoint);
    return loaded;
}

// The tokenizer, the templates and the stop ids.
static inline void load_and_encode(const char *path) {
    Error error = {""};
    Tokens ids = {0};
    Checkpoint *c = checkpoint_open(path, HUB_TOKENIZER, NULL, &error);
    bool ok = c && checkpoint_read_text(c, &error);
    if (ok) ok = tokenizer_encode(&ids, c->tokenizer, slice_of("<s>Two aaa é\n\n<|im_end|>"), true, &error);
    EXPECT(ok || *error.message);

    if (ok) {
        for (int i = 0; i < ids.count; i++)
            EXPECT(ids.items[i] >= 0 && ids.items[i] < tokenizer_size(c->tokenizer));
        Slice text = tokenizer_decode(c->tokenizer, ids.items, ids.count);
        EXPECT(is_utf8(text));
        free((void *)text.data);
    }
    free(ids.items);
    checkpoint_close(c);
}
