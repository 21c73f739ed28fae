/* test_model.c: the forward pass against transformers' logits, and against itself in other groupings.
 * Each checkpoint goes through the CPU's kernels, and through the plain loops of run.c.
 *
 * It runs on the seeded checkpoints that tests/checkpoints.py writes to build/fixtures, and on the larger
 * ones of ../shared/golden where that exists. Each folder holds an expected.json. tests/write_gguf.py writes
 * some of both again as GGUF files, to build/gguf. */
#include <glob.h>

#include "load/checkpoint.h"
#include "tests/test.h"

typedef struct {
    const char *folder;
    Device device;
    Model *model;
    cJSON *expected;
    Tokens ids;
    int vocab;
    bool is_packed;
    int gap;  // positions skipped after the first page. Their keys and values are zeros
} Case;

// Feeds the ids in chunks of the sizes given, over and over, and returns all logits: (ids, V).
// With `drafts`, also runs the MTP head on each chunk, and returns its logits instead.
static float *feed(const Case *c, const int *sizes, int n_sizes, bool drafts) {
    enum { MOST = 128 };
    float *logits = allocate((size_t)c->ids.count * c->vocab, sizeof *logits);
    int *pages = allocate(c->gap / PAGE_TOKENS + 4, sizeof *pages), rows[MOST];
    for (int i = 0; i < 4; i++) pages[i ? i + c->gap / PAGE_TOKENS : 0] = 1 + (3 * i + 2) % 7;
    Token tokens[MOST];
    Summary *summaries = allocate(MOST, sizeof *summaries);
    Error error;

    int done = 0;
    for (int turn = 0; done < c->ids.count; turn++) {
        int end = c->gap && done < PAGE_TOKENS ? PAGE_TOKENS : c->ids.count;
        int n = MIN(sizes[turn % n_sizes], end - done);
        int position = done + (done >= PAGE_TOKENS ? c->gap : 0);
        for (int t = 0; t < n; t++) {
            tokens[t] = (Token){.id = c->ids.items[done + t], .position = position + t, .save = NO_SLOT};
            rows[t] = t;
        }

        // The recurrent state is saved now into the slot that it came from, now into the other.
        tokens[n - 1].save = turn / 2 % 2;
        Span span = {.count = n, .pages = pages, .state = done ? (turn - 1) / 2 % 2 : NO_SLOT};
        Batch batch = {
            .n_tokens = n, .n_spans = 1, .n_outputs = n, .tokens = tokens, .spans = &span, .outputs = rows};
        CHECK(model_step(summaries, c->model, &batch, &error), "%s", error.message);

        if (drafts) {
            for (int t = 0; t < n; t++) tokens[t].id = c->ids.items[(done + t + 1) % c->ids.count];
            batch.sources = rows;
            CHECK(model_draft(summaries, c->model, &batch, &error), "%s", error.message);
        }
        for (int t = 0; t < n; t++) model_logits(logits + (size_t)(done + t) * c->vocab, c->model, t);
        done += n;
    }
    free(summaries);
    free(pages);
    return logits;
}

// The only rounding below float32 is the f16 cache, so the limits are far inside BF16's (0.5 and 0.08).
// But the SIMD path also rounds the inputs of gpt-oss's MXFP4 experts, to 8 bits.
static void compare(const Case *c, const float *logits, const char *positions, const char *key) {
    double largest = 0, squares = 0, count = 0;
    const cJSON *row = json_get(c->expected, key)->child;
    for (const cJSON *at = json_get(c->expected, positions)->child; at; at = at->next) {
        const float *got = logits + (size_t)at->valueint * c->vocab;
        for (const cJSON *value = row->child; value; value = value->next) {
            double difference = fabs(*got++ - value->valuedouble);  // a NaN shows in the squares
            largest = fmax(largest, difference);
            squares += difference * difference;
            count++;
        }
        row = row->next;
    }
    double slack = c->device == DEVICE_CPU && c->is_packed ? 4 : 1;
    CHECK(largest < 0.05 * slack && sqrt(squares / count) < 0.008 * slack,
          "%s %s: largest difference %g, rms %g", c->folder, key, largest, sqrt(squares / count));
}

static void check_same_bits(const Case *c, const float *expected, int chunk) {
    float *logits = feed(c, &chunk, 1, false);
    CHECK(!memcmp(logits, expected, (size_t)c->ids.count * c->vocab * sizeof *logits),
          "%s: chunks of %d give other bits", c->folder, chunk);
    free(logits);
}

static void check_case(const Case *c) {
    float *uneven = feed(c, (int[]){3, 30, 1, 2, 41, 7}, 6, false);
    compare(c, uneven, "positions", "logits");
    if (c->device == DEVICE_CPU) {
        check_same_bits(c, uneven, 128);
        check_same_bits(c, uneven, 1);
    }
    free(uneven);

    if (json_get(c->expected, "mtp_logits")) {
        float *drafted = feed(c, (int[]){50, 1, 9}, 3, true);
        compare(c, drafted, "mtp_positions", "mtp_logits");
        free(drafted);
    }
}

static void check_folder(const char *folder, Device device) {
    Error error;
    Case c = {.folder = folder,
              .device = device,
              .expected = json_load(path_join(folder, "expected.json").text, &error)};
    REQUIRE(c.expected, "%s", error.message);
    Options options = {.device = device, .threads = 1, .cache_bytes = 64 << 20};
    c.gap = (int)json_number(c.expected, "gap", 0);
    options.speculate = json_get(c.expected, "mtp_logits") ? SPECULATE_MTP : SPECULATE_NONE;
    const char *overrides = json_string(c.expected, "overrides", NULL);
    Checkpoint *checkpoint = checkpoint_open(folder, HUB_EVERYTHING, overrides, &error);
    c.model = checkpoint ? model_open(checkpoint, &options, &error) : NULL;
    for (cJSON *id = json_get(c.expected, "input_ids")->child; id; id = id->next) PUSH(&c.ids, id->valueint);
    if (CHECK(c.model, "%s", error.message)) {
        c.vocab = model_info(c.model)->vocab_size;
        c.is_packed = json_is(json_get(checkpoint->config, "quantization_config"), "quant_method", "mxfp4");
        check_case(&c);
    }
    model_close(c.model);
    checkpoint_close(checkpoint);
    cJSON_Delete(c.expected);
    free(c.ids.items);
}

static size_t check_folders(const char *pattern, Device device) {
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        *strrchr(found.gl_pathv[i], '/') = 0;
        if (!strstr(found.gl_pathv[i], "qwen4")) check_folder(found.gl_pathv[i], device);
    }
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static void check_seeded(Device device) {
    CHECK(check_folders("build/fixtures/*/expected.json", device), "no checkpoints: run `make test`");
}

static void check_golden(Device device) {
    if (!check_folders("../shared/golden/*/expected.json", device))
        test_skip("no larger test data in ../shared");
    check_folders("../shared/golden/families/*/expected.json", device);
}

TEST(seeded_checkpoints_give_transformers_logits) { check_seeded(DEVICE_CPU); }
TEST(golden_checkpoints_give_transformers_logits) { check_golden(DEVICE_CPU); }
TEST(seeded_checkpoints_give_transformers_logits_in_plain_loops) { check_seeded(DEVICE_PLAIN); }
TEST(golden_checkpoints_give_transformers_logits_in_plain_loops) { check_golden(DEVICE_PLAIN); }

TEST(gguf_files_give_transformers_logits) {
    CHECK(check_folders("build/gguf/*/expected.json", DEVICE_CPU), "no GGUF files: run `make test`");
}
