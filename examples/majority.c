/* majority.c: several thoughts about one question, and a vote among their answers. Wrong answers tend to
 * differ, and right ones agree. The prompt is computed once, and the thoughts then run in one batch.
 *
 *   cc examples/majority.c $(pkg-config --cflags --libs ponder) -o majority
 *   echo '{"messages": [{"role": "user", "content": "What is 37 * 43?"}]}' | ponder template MODEL |
 *       ./majority MODEL 128 */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "ponder.h"

enum { N = 8, ANSWER_TOKENS = 200 };

typedef struct {  // the last whole number in an answer so far
    char digits[32];
    size_t length;
    bool has_ended;
} Vote;

static Error error = {"usage: majority MODEL THINKING_BUDGET < PROMPT"};

static void give_up(void) {
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

static void read_answer(Vote *vote, Slice text) {
    for (const char *c = text.data; c < text.data + text.length; c++) {
        if (!isdigit((unsigned char)*c)) {
            if (*c != ',') vote->has_ended = true;  // 1,591 is one number
            continue;
        }
        if (vote->has_ended) *vote = (Vote){0};
        if (vote->length < sizeof vote->digits - 1) vote->digits[vote->length++] = *c;
    }
}

static void count_votes(const Vote *votes) {
    const char *winner = "none";
    int most = 0;
    for (int i = 0; i < N; i++) {
        int count = 0;
        for (int j = 0; j < N; j++) count += votes[i].length && !strcmp(votes[i].digits, votes[j].digits);
        if (count <= most) continue;
        winner = votes[i].digits;
        most = count;
    }
    printf("%s, by %d of %d\n", winner, most, N);
}

int main(int argc, char **argv) {
    static char text[1 << 16];
    if (argc != 3 || !fread(text, 1, sizeof text - 1, stdin) || !feof(stdin)) give_up();
    Engine *engine = engine_open(argv[1], NULL, &error);
    Tokens prompt = {0};
    if (!engine || !tokenizer_encode(&prompt, engine_tokenizer(engine), slice_of(text), false, &error))
        give_up();

    Request request = engine_defaults(engine);
    request.prompts = &prompt;
    request.n = N;
    request.sampling.seed = 1;
    request.rules.thinking_budget = (int)strtol(argv[2], NULL, 10);
    request.rules.max_tokens = request.rules.thinking_budget + ANSWER_TOKENS;
    Job *job = engine_submit(engine, &request, &(Refusal){0}, &error);
    if (!job) give_up();

    // The choices' events come mixed. Only answers vote, not thoughts.
    Vote votes[N] = {0};
    const Event *e;
    while ((e = job_next(job))) {
        if (e->kind == EVENT_CONTENT) read_answer(&votes[e->choice], e->text);
        if (e->kind != EVENT_FINISH) continue;
        printf("%s, after %d tokens of thought. %d of the prompt's %d were shared\n", votes[e->choice].digits,
               e->usage.reasoning, e->usage.cached, e->usage.prompt);
    }
    count_votes(votes);
    job_close(job);
    engine_close(engine);
}
