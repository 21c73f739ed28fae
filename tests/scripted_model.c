/* scripted_model.c: stands in for run.c in tests/bench_stream.py. It computes nothing, so the CPU time of a
 * server linked with it is that of everything else: scheduler, stream, JSON, threads and sockets.
 *
 * A step sleeps, as if on a GPU, long enough that each token gets a write of its own. This file also stands
 * in for libc's `send`, to time the writes where they happen. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <time.h>

#include "load/checkpoint.h"

// ---- The clock ----

static int64_t thread_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

// CPU time in ns: in the model's steps, in the writes, and in reading the clock for those two.
static atomic_int_least64_t in_model, writing, timing;
static atomic_int_least64_t n_writes;
static _Thread_local int64_t own_timing;  // this thread's part of `timing`

// A reading of this clock is a system call. Of the two around a span, half of each falls within it. A third
// reading, right after, tells what one costs.
static void add_time_since(atomic_int_least64_t *total, int64_t start) {
    int64_t end = thread_ns();
    int64_t reading = thread_ns() - end;
    *total += end - start - reading;
    timing += 3 * reading;
    own_timing += 3 * reading;
}

ssize_t send(int socket, const void *bytes, size_t length, int flags) {
    int64_t start = thread_ns();
    ssize_t sent = sendto(socket, bytes, length, flags, NULL, 0);
    add_time_since(&writing, start);
    n_writes++;
    return sent;
}

// ---- The model ----

struct Model {
    ModelInfo info;
    uint64_t n_tokens;
    int64_t first_step, last_step;  // on the CPU clock of the model's thread, less its readings
};

Model *model_open(Checkpoint *checkpoint, const Options *options, Error *error) {
    (void)options;
    Tokenizer *t = tokenizer_open(checkpoint->folder.text, error);
    if (!t) return NULL;
    Model *m = allocate(1, sizeof *m);
    m->info =
        (ModelInfo){.vocab_size = tokenizer_size(t),
                    .limits = {.max_tokens = 512, .max_spans = 64, .max_outputs = 128, .max_context = 32768},
                    .n_pages = 16384,
                    .device = "a script",
                    .active_flops = 1};
    tokenizer_close(t);
    return m;
}

const ModelInfo *model_info(const Model *m) { return &m->info; }

bool model_step(Summary *out, Model *m, const Batch *batch, Error *error) {
    (void)error;
    int64_t start = thread_ns();
    m->last_step = start - own_timing;
    if (!m->first_step) m->first_step = m->last_step;
    nanosleep(&(struct timespec){0, 200000 + 50000L * batch->n_spans}, NULL);
    for (int i = 0; i < batch->n_outputs; i++) {
        double u = (double)(scramble(m->n_tokens++) >> 11) * 0x1p-53;  // low ids are the common ones
        out[i].log_sum = 0;
        out[i].total_weight = 1;
        out[i].best[0] = (Candidate){(int)(m->info.vocab_size * u * u * u * u), 0};
        for (int k = 1; k < N_BEST; k++)
            out[i].best[k] = (Candidate){(out[i].best[0].id + k) % m->info.vocab_size, -100 - (float)k};
    }
    add_time_since(&in_model, start);
    return true;
}

bool model_draft(Summary *out, Model *m, const Batch *batch, Error *error) {
    return model_step(out, m, batch, error);
}

bool model_logits(float *out, Model *m, int output) {
    (void)out;
    (void)m;
    (void)output;
    return false;
}

void model_close(Model *m) {
    if (!m) return;
    fprintf(stderr, "spent: in_model %lld writing %lld timing %lld model_thread %lld writes %lld\n",
            (long long)in_model, (long long)writing, (long long)timing,
            (long long)(m->last_step - m->first_step), (long long)n_writes);
    free(m);
}
