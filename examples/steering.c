/* steering.c: a steering vector from two sets of prompts, one to a line. It is the mean of the residual
 * stream over the first set, less that over the second. The files should differ in just one way.
 *
 *   cc examples/steering.c $(pkg-config --cflags --libs ponder) -o steering
 *   ./steering MODEL examples/glad.txt examples/sad.txt 18 > glad.safetensors
 *   ponder run MODEL "How was your day?" --steer glad.safetensors:2 */
#include <stdio.h>
#include <stdlib.h>

#include "ponder.h"

typedef struct {
    int depth, n_tokens;
    float *sum;  // (hidden size)
} Total;

static Error error = {"usage: steering MODEL TOWARDS.txt AWAY_FROM.txt DEPTH > FILE.safetensors"};

static void give_up(void) {
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

// The first token is left out. Models park their attention there, and its residual is far the largest.
static void add_up(void *context, const Residual *at) {
    Total *total = context;
    if (at->depth != total->depth || at->position == 0) return;
    for (int c = 0; c < at->width; c++) total->sum[c] += at->x[c];
    total->n_tokens++;
}

// The text lasts until the next call. Some editors begin a file with a byte order mark, which is left out.
static char *read_file(const char *path) {
    static char text[1 << 20];
    FILE *file = fopen(path, "r");
    size_t length = file ? fread(text, 1, sizeof text - 1, file) : 0;
    text[length] = 0;

    error_set(&error, "%s cannot be read, or is not UTF-8 text of under 1 MiB", path);
    if (!file || !feof(file) || strlen(text) < length) give_up();
    fclose(file);
    return strncmp(text, "\xef\xbb\xbf", 3) ? text : text + 3;
}

static Total read_prompts(Engine *engine, const char *path, int depth) {
    Total total = {.depth = depth, .sum = calloc(engine_shape(engine).hidden_size, sizeof(float))};
    for (char *line = strtok(read_file(path), "\r\n"); line; line = strtok(NULL, "\r\n")) {
        Tokens prompt = {0};
        if (!tokenizer_encode(&prompt, engine_tokenizer(engine), slice_of(line), true, &error)) give_up();

        // With no reply, the model only reads.
        Request request = engine_defaults(engine);
        request.prompts = &prompt;
        request.rules.max_tokens = 0;
        request.hooks = (Hooks){.residual = add_up, .context = &total};
        Job *job = engine_submit(engine, &request, &(Refusal){0}, &error);
        if (!job) give_up();
        while (job_next(job)) continue;
        job_close(job);
        free(prompt.items);
    }

    error_set(&error, "%s has no prompts, or the model has no depth %d", path, depth);
    if (!total.n_tokens) give_up();
    return total;
}

int main(int argc, char **argv) {
    Engine *engine = argc == 5 ? engine_open(argv[1], &(Options){.device = DEVICE_CPU}, &error) : NULL;
    if (!engine) give_up();
    int width = engine_shape(engine).hidden_size;
    int depth = (int)strtol(argv[4], NULL, 10);
    Total towards = read_prompts(engine, argv[2], depth);
    Total away = read_prompts(engine, argv[3], depth);

    // A safetensors file is the length of its header, the header in JSON, and then the numbers.
    const char form[] = "{\"hidden_states.%d\":{\"dtype\":\"F32\",\"shape\":[%d],\"data_offsets\":[0,%d]}}";
    uint64_t length = snprintf(NULL, 0, form, depth, width, 4 * width);
    fwrite(&length, sizeof length, 1, stdout);
    printf(form, depth, width, 4 * width);
    for (int c = 0; c < width; c++) {
        float difference = towards.sum[c] / (float)towards.n_tokens - away.sum[c] / (float)away.n_tokens;
        fwrite(&difference, sizeof difference, 1, stdout);
    }

    free(towards.sum);
    free(away.sum);
    engine_close(engine);
}
