/* complete.c: ponder as a library. It continues a prompt, and prints the text as it comes.
 *
 *   make install PREFIX=$HOME/.local
 *   cc examples/complete.c -I$HOME/.local/include/ponder -L$HOME/.local/lib \
 *      -lponder -lcjson -lpcre2-8 -lutf8proc -lm -pthread
 *   ./a.out HuggingFaceTB/SmolLM2-135M-Instruct "The capital of Norway is" */
#include <stdio.h>
#include <stdlib.h>

#include "ponder.h"

static bool complete(Engine *engine, const char *text, Error *error) {
    Tokens prompt = {0};
    Request request = engine_defaults(engine);
    request.prompts = &prompt;
    request.rules.max_tokens = 32;
    request.sampling.temperature = 0;
    Refusal refusal;
    bool ok = tokenizer_encode(&prompt, engine_tokenizer(engine), slice_of(text), true, error);
    Job *job = ok ? engine_submit(engine, &request, &refusal, error) : NULL;
    for (const Event *e; job && (e = job_next(job)); fflush(stdout)) {
        if (e->kind == EVENT_CONTENT) fwrite(e->text.data, 1, e->text.length, stdout);
        if (e->kind != EVENT_FINISH) continue;
        printf("\n[%d tokens, %d reasoning]\n", e->usage.completion, e->usage.reasoning);
        if (e->finish >= FINISH_ERROR) ok = fail(error, "%.*s", (int)e->text.length, e->text.data);
    }
    ok = ok && job;
    job_close(job);
    free(prompt.items);
    return ok;
}

int main(int argc, char **argv) {
    Error error = {"usage: complete MODEL PROMPT"};
    Engine *engine = argc == 3 ? engine_open(argv[1], &(Options){.device = DEVICE_CPU}, &error) : NULL;
    bool ok = engine && complete(engine, argv[2], &error);
    if (!ok) fprintf(stderr, "%s\n", error.message);
    engine_close(engine);
    return !ok;
}
