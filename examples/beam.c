/* beam.c: beam search. Greedy decoding takes the likeliest token at each step, and may miss the likeliest
 * text. This keeps the best few texts, tries each one's best few next tokens, and keeps the best few again.
 *
 *   cc examples/beam.c $(pkg-config --cflags --libs ponder) -o beam
 *   ./beam HuggingFaceTB/SmolLM2-135M-Instruct "The best thing about Norway is" */
#include <stdio.h>
#include <stdlib.h>

#include "ponder.h"

enum { WIDTH = 4, NEW_TOKENS = 16, ROOM = 1024 };

typedef struct {
    int ids[ROOM];
    double logprob;  // of all its new tokens
} Beam;

static Error error = {"usage: beam MODEL PROMPT, with a prompt of up to 1000 tokens"};

static void give_up(void) {
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

static int likeliest_first(const void *a, const void *b) {
    double difference = ((const Beam *)b)->logprob - ((const Beam *)a)->logprob;
    return (difference > 0) - (difference < 0);
}

// One request runs all the beams in one step. The prefix cache spares all but their last few tokens.
static void lengthen(Beam *beams, int n_beams, int length, Engine *engine) {
    Tokens prompts[WIDTH];
    for (int i = 0; i < n_beams; i++) prompts[i] = (Tokens){.items = beams[i].ids, .count = length};
    Request request = engine_defaults(engine);
    request.prompts = prompts;
    request.n_prompts = n_beams;
    request.rules.max_tokens = 1;
    request.logprobs = WIDTH;
    Job *job = engine_submit(engine, &request, &(Refusal){0}, &error);
    if (!job) give_up();

    // The token that was drawn is of no interest, only the list of the likeliest.
    static Beam longer[WIDTH * WIDTH];
    const Event *event;
    while ((event = job_next(job))) {
        if (event->kind == EVENT_FINISH && event->finish == FINISH_ERROR) {
            error_set(&error, "%.*s", (int)event->text.length, event->text.data);
            give_up();
        }
        for (int i = 0; event->kind == EVENT_TOKEN && i < WIDTH; i++) {
            Beam *beam = &longer[event->choice * WIDTH + i];
            *beam = beams[event->choice];
            beam->ids[length] = event->score.top[i].id;
            beam->logprob += event->score.top[i].value;
        }
    }
    job_close(job);

    qsort(longer, (size_t)n_beams * WIDTH, sizeof *longer, likeliest_first);
    memcpy(beams, longer, WIDTH * sizeof *beams);
}

int main(int argc, char **argv) {
    Engine *engine = argc == 3 ? engine_open(argv[1], NULL, &error) : NULL;
    if (!engine) give_up();
    Tokens prompt = {0};
    bool is_encoded = tokenizer_encode(&prompt, engine_tokenizer(engine), slice_of(argv[2]), true, &error);
    if (!is_encoded || prompt.count > ROOM - NEW_TOKENS) give_up();

    static Beam beams[WIDTH];
    for (int i = 0; i < prompt.count; i++) beams[0].ids[i] = prompt.items[i];
    for (int step = 0; step < NEW_TOKENS; step++)
        lengthen(beams, step ? WIDTH : 1, prompt.count + step, engine);

    for (const Beam *beam = beams; beam < beams + WIDTH; beam++) {
        printf("%.2f ", beam->logprob);
        for (int i = 0; i < NEW_TOKENS; i++) {
            Slice bytes = tokenizer_bytes(engine_tokenizer(engine), beam->ids[prompt.count + i]);
            fwrite(bytes.data, 1, bytes.length, stdout);
        }
        putchar('\n');
    }
    free(prompt.items);
    engine_close(engine);
}
