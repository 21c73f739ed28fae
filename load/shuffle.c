/* shuffle.c: reads a matrix whose rows or columns were stored in another order. shuffle.h has the order. */
#include "load/shuffle.h"

bool shuffle_moves(Shuffle s) { return s.down > 1 && s.across > 1; }

bool shuffle_fits(Shuffle s, int count) {
    int64_t grid = (int64_t)s.down * s.across * s.run;
    return grid > 0 && count > s.start && (count - s.start) % grid == 0;
}

static size_t stored_place(Shuffle s, int item) {
    if (item < s.start) return item;
    int within_grid = (item - s.start) % (s.down * s.across * s.run);
    int run = within_grid / s.run;
    int stored_run = run % s.across * s.down + run / s.across;
    return item + (stored_run - run) * s.run;
}

// ---- Floats -----------------------------------------------------------------

void unshuffle_rows(char *out, const char *stored, Shuffle s, int rows, size_t row_bytes) {
    for (int r = 0; r < rows; r++)
        memcpy(out + r * row_bytes, stored + stored_place(s, r) * row_bytes, row_bytes);
}

void unshuffle_columns(char *out, const char *stored, Shuffle s, int rows, int cols, size_t item_bytes) {
    // To move the runs of one row is to move the rows of a matrix that is one run wide.
    Shuffle of_runs = {.down = s.down, .across = s.across, .run = 1};
    size_t row_bytes = cols * item_bytes;
    for (int r = 0; r < rows; r++)
        unshuffle_rows(out + r * row_bytes, stored + r * row_bytes, of_runs, cols / s.run,
                       s.run * item_bytes);
}

// ---- Packed weights ---------------------------------------------------------

static void read_shuffled_rows(PackedRows out, const Packing *p, int row, int n) {
    const ShuffledPacking *source = p->source;
    const Packing *stored = &source->stored;
    for (int r = 0; r < n; r++) {
        int place = (int)stored_place(source->shuffle, row + r);
        stored->read(packed_from_row(out, p, r), stored, stored->first_row + place, 1);
    }
}

// Each group takes along its codes and its steps, and each span the scale of the stored span that it lay in.
static void read_shuffled_columns(PackedRows out, const Packing *p, int row, int n) {
    const ShuffledPacking *source = p->source;
    const Packing *stored = &source->stored;
    PackedRows all = packed_read(stored, row, n);

    for (int r = 0; r < n; r++) {
        PackedRows from = packed_from_row(all, stored, r);
        PackedRows to = packed_from_row(out, p, r);
        for (int c = 0; c < p->cols; c += p->group) {
            size_t place = stored_place(source->shuffle, c);
            memcpy(to.codes + c, from.codes + place, p->group);
            to.scales[c / p->span] = from.scales[place / stored->span];
            if (p->has_mins) to.mins[c / p->span] = from.mins[place / stored->span];
            if (p->has_steps) to.steps[c / p->group] = from.steps[place / stored->group];
            if (p->has_min_steps) to.min_steps[c / p->group] = from.min_steps[place / stored->group];
        }
    }
    packed_free(all);
}

void unshuffle_packed_rows(ShuffledPacking *out, const Packing *stored, Shuffle s) {
    *out = (ShuffledPacking){.packing = *stored, .stored = *stored, .shuffle = s};
    out->packing.read = read_shuffled_rows;
    out->packing.first_row = 0;
    out->packing.source = out;
}

void unshuffle_packed_columns(ShuffledPacking *out, const Packing *stored, Shuffle s) {
    unshuffle_packed_rows(out, stored, s);

    // Columns that share a scale must stay together. So a span that is longer than a run is cut into several.
    Packing *p = &out->packing;
    while (s.run % p->span) p->span /= 2;
    p->group = MIN(p->group, p->span);
    p->read = read_shuffled_columns;
}
