/* sampler.c: a sampler of one's own. Top-n-sigma keeps the tokens whose logits are within n standard
 * deviations of the best. That set is the same at any temperature, so a hot reply stays sensible.
 *
 *   cc examples/sampler.c $(pkg-config --cflags --libs ponder) -lm -o sampler
 *   ./sampler HuggingFaceTB/SmolLM2-135M-Instruct "Once upon a time" 1 */
#include <stdio.h>
#include <stdlib.h>

#include "ponder.h"

static Error error = {"usage: sampler MODEL PROMPT N"};

static void give_up(void) {
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

static void top_n_sigma(void *n, int choice, const Tokens *so_far, float *logits, int vocab_size) {
    (void)choice;
    (void)so_far;
    double best = -INFINITY;
    double mean = 0;
    for (int id = 0; id < vocab_size; id++) {
        best = fmax(best, logits[id]);
        mean += (double)logits[id] / vocab_size;
    }

    double variance = 0;
    for (int id = 0; id < vocab_size; id++) variance += pow(logits[id] - mean, 2) / vocab_size;

    // A logit of minus infinity has no chance. The engine draws among the rest.
    double least = best - *(double *)n * sqrt(variance);
    for (int id = 0; id < vocab_size; id++)
        if (logits[id] < least) logits[id] = -INFINITY;
}

int main(int argc, char **argv) {
    Engine *engine = argc == 4 ? engine_open(argv[1], NULL, &error) : NULL;
    if (!engine) give_up();
    Tokens prompt = {0};
    if (!tokenizer_encode(&prompt, engine_tokenizer(engine), slice_of(argv[2]), true, &error)) give_up();

    double n = strtod(argv[3], NULL);
    Request request = engine_defaults(engine);
    request.prompts = &prompt;
    request.rules.max_tokens = 32;
    request.sampling = (Sampling){.temperature = 3, .top_p = 1, .repetition_penalty = 1, .seed = 1};
    request.hooks = (Hooks){.logits = top_n_sigma, .context = &n};

    Job *job = engine_submit(engine, &request, &(Refusal){0}, &error);
    if (!job) give_up();
    const Event *event;
    while ((event = job_next(job))) fwrite(event->text.data, 1, event->text.length, stdout);

    putchar('\n');
    job_close(job);
    free(prompt.items);
    engine_close(engine);
}
