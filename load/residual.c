/* residual.c: what experiments do to the residual stream between the layers: --steer, and Hooks.residual. */
#include "load/residual.h"

#include "lib/account.h"

// x += vector, in each row. A row of ones has a norm of 1, so every backend has this operation already.
static void steer(const Model *m, const float *vector) {
    m->backend->add_norm(m->backend, m->state.x, m->ones, &(Norm){.weight = vector});
}

// Only a CPU gets here, so x is in the host's memory.
static void show_span(const Model *m, const Span *span, Owner owner, int depth) {
    Rows x = m->state.x;
    for (int t = span->first; t < span->first + span->count; t++) {
        const Token *token = &m->state.batch.tokens[t];
        Residual at = {.depth = depth,
                       .choice = owner.choice,
                       .position = token->position,
                       .token = token->id,
                       .width = x.width,
                       .x = (float *)x.data + (size_t)t * x.width};
        Attempt *paused = attempt_pause();
        owner.hooks->residual(owner.hooks->context, &at);
        attempt_resume(paused);
    }
}

void residual_hook(const Model *m, int n_layers_done) {
    if (m->steering && m->steering[n_layers_done]) steer(m, m->steering[n_layers_done]);

    const Batch *batch = &m->state.batch;
    for (int i = 0; batch->owners && i < batch->n_spans; i++)
        if (batch->owners[i].hooks->residual) show_span(m, &batch->spans[i], batch->owners[i], n_layers_done);
}
