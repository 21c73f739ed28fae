/* loop.c: the smallest whole program. It writes its own loop: forward, sample, decode.
 *
 *   cc examples/loop.c $(pkg-config --cflags --libs ponder) -o loop
 *   ./loop HuggingFaceTB/SmolLM2-135M-Instruct "The capital of Norway is" */
#include <stdio.h>
#include <stdlib.h>

#include "ponder.h"

static Error error = {"usage: loop MODEL PROMPT"};

static void give_up(void) {
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

// The simplest sampler is greedy: it takes the likeliest token.
static int likeliest(const float *logits, int vocab_size) {
    int best = 0;
    for (int id = 1; id < vocab_size; id++)
        if (logits[id] > logits[best]) best = id;
    return best;
}

int main(int argc, char **argv) {
    Session *session = argc == 3 ? session_open(argv[1], NULL, &error) : NULL;
    if (!session) give_up();

    // Prefill: the whole prompt goes through the model at once.
    const Tokenizer *tokenizer = session_tokenizer(session);
    Tokens prompt = {0};
    if (!tokenizer_encode(&prompt, tokenizer, slice_of(argv[2]), true, &error)) give_up();
    const float *logits = session_forward(session, prompt.items, prompt.count, &error);
    if (!logits) give_up();

    // Decode: each token is drawn, shown and fed back. The session remembers all that came before it.
    for (int i = 0; i < 32; i++) {
        int id = likeliest(logits, session_shape(session).vocab_size);
        if (session_is_end(session, id)) break;

        Slice bytes = tokenizer_bytes(tokenizer, id);
        fwrite(bytes.data, 1, bytes.length, stdout);
        fflush(stdout);

        logits = session_forward(session, &id, 1, &error);
        if (!logits) give_up();
    }

    putchar('\n');
    free(prompt.items);
    session_close(session);
}
