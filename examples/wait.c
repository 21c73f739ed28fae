/* wait.c: a longer thought. Where the model would end its thought, this writes "Wait", and the model looks at
 * its work again. The method is called budget forcing (Muennighoff and others, 2025).
 *
 *   cc examples/wait.c $(pkg-config --cflags --libs ponder) -o wait
 *   echo '{"messages": [{"role": "user", "content": "Is 91 prime?"}]}' | ponder template MODEL |
 *       ./wait MODEL 2 */
#include <stdio.h>
#include <stdlib.h>

#include "ponder.h"

typedef struct {
    Tokens end, word;  // the ids of "</think>" and of "Wait"
    int n_left;        // times that the thought is still to be lengthened
    int n_written;     // of the word's ids, while it is being written
} Delay;

static Error error = {"usage: wait MODEL TIMES < PROMPT"};

static void give_up(void) {
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

static void say_wait(void *context, int choice, const Tokens *so_far, float *logits, int vocab_size) {
    (void)choice;
    (void)so_far;
    Delay *d = context;
    if (!d->n_left) return;

    // The thought may not end yet. Would that have been the likeliest token?
    int end = d->end.items[0];
    bool would_end = true;
    for (int id = 0; id < vocab_size; id++)
        if (logits[id] > logits[end]) would_end = false;
    logits[end] = -INFINITY;
    if (!would_end && !d->n_written) return;

    // Then leave no choice but the word's next token.
    for (int id = 0; id < vocab_size; id++) logits[id] = id == d->word.items[d->n_written] ? 0 : -INFINITY;
    d->n_written = (d->n_written + 1) % d->word.count;
    if (!d->n_written) d->n_left--;
}

static Tokens encode(const Engine *engine, const char *text) {
    Tokens ids = {0};
    if (!tokenizer_encode(&ids, engine_tokenizer(engine), slice_of(text), false, &error)) give_up();
    return ids;
}

int main(int argc, char **argv) {
    static char text[1 << 16];
    if (argc != 3 || !fread(text, 1, sizeof text - 1, stdin) || !feof(stdin)) give_up();
    Engine *engine = engine_open(argv[1], NULL, &error);
    if (!engine) give_up();

    Tokens prompt = encode(engine, text);
    Delay delay = {encode(engine, "</think>"), encode(engine, "Wait"),
                   .n_left = (int)strtol(argv[2], NULL, 10)};
    error_set(&error, "this model has no token </think>");
    if (delay.end.count != 1) give_up();

    Request request = engine_defaults(engine);
    request.prompts = &prompt;
    request.sampling.seed = 1;
    request.rules.separate_reasoning = false;  // so the tags are printed too
    request.hooks = (Hooks){.logits = say_wait, .context = &delay};
    Job *job = engine_submit(engine, &request, &(Refusal){0}, &error);
    if (!job) give_up();

    const Event *event;
    while ((event = job_next(job))) {
        fwrite(event->text.data, 1, event->text.length, stdout);
        if (event->kind == EVENT_FINISH) printf("\n[%d tokens of thought]\n", event->usage.reasoning);
        fflush(stdout);
    }
    job_close(job);
    engine_close(engine);
}
