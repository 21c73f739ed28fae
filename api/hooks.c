/* hooks.c: Hooks.logits, by which a program changes a reply as it is made. load/residual.c has the other. */
#include "lib/account.h"
#include "load/model.h"
#include "load/plain.h"

void logits_hook(Summary *summary, const Logits *logits, const Request *r, int choice, const Tokens *so_far) {
    // The engine ends a reply whose summary is not finite.
    if (!model_logits(logits->row, logits->model, logits->output)) summary->log_sum = NAN;
    if (!isfinite(summary->log_sum)) return;

    Attempt *paused = attempt_pause();
    r->hooks.logits(r->hooks.context, choice, so_far, logits->row, logits->vocab);
    attempt_resume(paused);

    // The row goes back where it came from, so that all that follows takes it for the model's own.
    Backend *b = logits->model->backend;
    float *rows = logits->model->state.logits.data;  // (outputs, V)
    b->write(b, rows + (size_t)logits->output * logits->vocab, logits->row, logits->vocab * sizeof *rows);
    summarize_row(summary, logits->row, logits->vocab, sample_temperature(&r->sampling));
}
