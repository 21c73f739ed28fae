/* bench_replay.c: what speculation would gain on recorded replies, with no model.
 *
 *     build/bench-replay tests/data/thoughts.txt
 *
 * A reply does not depend on its drafts, so a recording tells exactly which would have been kept. The speeds
 * follow from an assumed cost for each further token in a step. tests/bench_speculation.py makes recordings.
 */
#include <stdio.h>
#include <stdlib.h>

#include "lib/widths.h"

typedef struct {
    int n_prompt, n_reply;
    int *ids;
} Recording;

typedef struct {
    double tokens, steps, cost;
} Totals;

static int read_number(FILE *file) {  // or -1
    char word[16];
    return fscanf(file, "%15s", word) == 1 ? atoi(word) : -1;
}

static bool read_recording(Recording *r, FILE *file) {
    r->n_prompt = read_number(file);
    r->n_reply = read_number(file);
    if (r->n_prompt < 1 || r->n_reply < 1) return false;
    r->ids = allocate(r->n_prompt + r->n_reply, sizeof *r->ids);
    for (int i = 0; i < r->n_prompt + r->n_reply; i++) {
        int id = read_number(file);
        r->ids[i] = MAX(id, 0);
    }
    return true;
}

static void replay(Totals *totals, const Recording *r, int most_tokens, float slope) {
    const Widths widths = widths_start(slope);
    Lookup *lookup = lookup_open(r->n_prompt);
    int end = r->n_prompt + MIN(r->n_reply, most_tokens);

    for (int length = r->n_prompt + 1; length < end;) {
        Guesses guesses;
        int count;
        lookup_guess(&guesses, lookup, r->ids, length, end - length - 1, 0.01f);
        widths_choose(&count, &widths, (const Guesses *[]){&guesses}, 1, MAX_GUESSES);

        int kept = 0;
        while (kept < count && guesses.ids[kept] == r->ids[length + kept]) kept++;
        length += kept + 1;
        totals->tokens += kept + 1;
        totals->steps++;
        totals->cost += widths.costs[count + 1];
    }
    lookup_close(lookup);
}

int main(int argc, char **argv) {
    FILE *file = argc == 2 ? fopen(argv[1], "r") : NULL;
    if (!file) {
        fputs("usage: bench-replay RECORDING\n", stderr);
        return 1;
    }
    ARRAY(Recording) all = {0};
    Recording next;
    while (read_recording(&next, file)) PUSH(&all, next);
    fclose(file);

    static const float slopes[] = {0.03f, 0.06f, 0.15f, 0.4f};
    static const int lengths[] = {700, 2000};  // the second is for the replies that are longer than the first
    puts("| replies | a further token costs | tokens a step | speed |\n|---|---|---|---|");
    for (size_t l = 0; l < COUNT(lengths); l++) {
        for (size_t s = 0; s < COUNT(slopes); s++) {
            Totals totals = {0};
            for (int i = 0; i < all.count; i++) {
                if (l == 0) replay(&totals, &all.items[i], lengths[0], slopes[s]);
                if (l == 1 && all.items[i].n_reply > lengths[1])
                    replay(&totals, &all.items[i], INT32_MAX, slopes[s]);
            }
            printf("| %s %d | %.2f | %.3f | %.3f |\n", l ? "longer than" : "the first", lengths[l], slopes[s],
                   totals.tokens / totals.steps, totals.tokens / totals.cost);
        }
    }
    for (int i = 0; i < all.count; i++) free(all.items[i].ids);
    free(all.items);
    return 0;
}
