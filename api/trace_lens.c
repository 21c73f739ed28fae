/* trace_lens.c: the logit lens: what the model would predict if it stopped after each layer.
 *
 * Every layer adds to the same residual stream, so the final norm and the output matrix can read it at any
 * depth. Early layers give little sense, and then the answer takes shape. The last row is the model's own. */
#include <stdio.h>
#include <stdlib.h>

#include "api/console.h"
#include "api/trace_parts.h"
#include "load/plain.h"

// ---- The guesses ----

enum { ROWS_AT_ONCE = 64 };

// The likeliest token, with its probability.
static Candidate guess_from(const float *logits, int vocab) {
    Candidate best;
    find_best(&best, 1, logits, vocab);
    best.value = exp(best.value - log_sum_exp(logits, vocab));
    return best;
}

// Returns (L + 1, N) guesses, to be freed.
static Candidate *find_guesses(const Trace *t, const Model *m) {
    size_t N = t->n_tokens;
    Candidate *guesses = allocate((t->n_layers + 1) * N, sizeof *guesses);
    Rows normed = new_rows(ROWS_AT_ONCE, m->info.hidden_size);
    Rows logits = new_rows(ROWS_AT_ONCE, m->info.vocab_size);
    Progress progress = progress_start();

    for (int depth = 0; depth <= t->n_layers; depth++) {
        for (size_t first = 0; first < N; first += ROWS_AT_ONCE) {
            progress_show(&progress, "ponder: the lens is at layer %d of %d", depth, t->n_layers);
            int count = (int)MIN(ROWS_AT_ONCE, N - first);
            trace_predict(logits.data, normed.data, m, t->layers[depth].input + first * normed.width, count);
            for (int i = 0; i < count; i++)
                guesses[depth * N + first + i] = guess_from(row(logits, i), logits.width);
        }
    }

    progress_end(&progress);
    free(normed.data);
    free(logits.data);
    return guesses;
}

// ---- The table ----
// A cell is a percentage and a token. Positions that do not fit go into another table below.

enum {
    LABEL_COLUMNS = 5,
    CHANCE_COLUMNS = 5,
    TOKEN_COLUMNS = 10,
    CELL_COLUMNS = CHANCE_COLUMNS + TOKEN_COLUMNS
};

// Black on one of xterm's colours, from white for a wild guess to blue for a sure one.
static void start_shade(float probability) {
    static const int shades[] = {231, 195, 153, 117, 75, 33};
    const int darkest = COUNT(shades) - 1;
    int step = isfinite(probability) ? (int)lroundf(probability * darkest) : 0;
    printf("\033[38;5;16;48;5;%dm", shades[step]);
}

static void print_cell(Candidate guess, const Tokenizer *tokenizer, bool in_colour) {
    if (in_colour) start_shade(guess.value);
    if (isfinite(guess.value)) {
        printf("%*.0f ", CHANCE_COLUMNS - 1, 100 * guess.value);
        print_token(tokenizer, guess.id, TOKEN_COLUMNS);
    } else {
        printf("%*s%-*s", CHANCE_COLUMNS, "", TOKEN_COLUMNS, "NaN");
    }
    if (in_colour) fputs("\033[0m", stdout);
}

static void print_table(const Trace *t, const Tokenizer *tokenizer, const Candidate *guesses, int first,
                        int end) {
    bool in_colour = takes_colour(stdout);

    printf("\n%-*s", LABEL_COLUMNS, "layer");
    for (int p = first; p < end; p++) {
        printf("%*s", CHANCE_COLUMNS, "");
        print_token(tokenizer, (int)t->ids[p], TOKEN_COLUMNS);
    }
    putchar('\n');

    for (int depth = 0; depth <= t->n_layers; depth++) {
        if (depth == 0) {
            printf("%-*s", LABEL_COLUMNS, "embed");
        } else {
            printf("%-*d", LABEL_COLUMNS, depth - 1);
        }
        for (int p = first; p < end; p++)
            print_cell(guesses[(size_t)depth * t->n_tokens + p], tokenizer, in_colour);
        putchar('\n');
    }
}

void trace_show_lens(const Trace *t, const Session *s) {
    Candidate *guesses = find_guesses(t, s->model);
    int across = MAX(1, (terminal_columns() - LABEL_COLUMNS) / CELL_COLUMNS);

    puts("\nThe next token as each layer would predict it, after its chance in percent");
    for (int first = 0; first < t->n_tokens; first += across)
        print_table(t, session_tokenizer(s), guesses, first, MIN(first + across, t->n_tokens));
    free(guesses);
}
