/* session.c: the forward pass on one text, with no engine around it. It is also the shortest example of how
 * to fill a Batch. */
#include "api/session.h"

#include <stdlib.h>

#include "lib/account.h"

static Session *session_new(const char *model, const Options *options, Error *error) {
    Options o = options ? *options : (Options){0};
    if (o.prefix_cache_dir) {
        error_set(error, "a session has no prefix cache to keep in prefix_cache_dir");
        return NULL;
    }

    // What serves many replies means nothing for one text.
    o.max_num_seqs = 1;
    o.speculate = SPECULATE_NONE;

    // To whoever compares its numbers with another program's, rounding would look like a fault.
    o.exact_inputs = true;

    Session *s = allocate(1, sizeof *s);
    s->checkpoint =
        checkpoint_open(model, o.dummy_weights ? HUB_CONFIG : HUB_EVERYTHING, o.hf_overrides, error);
    if (s->checkpoint) s->model = model_open(s->checkpoint, &o, error);
    if (!s->model || !checkpoint_read_text(s->checkpoint, error)) {
        session_close(s);
        return NULL;
    }

    const ModelInfo *info = model_info(s->model);
    s->pages = allocate(info->n_pages, sizeof *s->pages);
    for (int i = 0; i < info->n_pages; i++) s->pages[i] = i;
    s->tokens = allocate(info->limits.max_tokens, sizeof *s->tokens);
    s->logits = allocate(info->vocab_size, sizeof *s->logits);
    return s;
}

typedef struct {
    const char *model;
    const Options *options;
    Error *error;
    Session *session;
} SessionOpening;

static void open_session(void *context) {
    SessionOpening *o = context;
    o->session = session_new(o->model, o->options, o->error);
}

Session *session_open(const char *model, const Options *options, Error *error) {
    SessionOpening opening = {.model = model, .options = options, .error = error};
    if (!attempt_alone(open_session, &opening, error))
        error_set(error, "%s while loading %s", error->message, model);
    return opening.session;
}

void session_close(Session *s) {
    if (!s) return;
    model_close(s->model);
    checkpoint_close(s->checkpoint);
    free(s->pages);
    free(s->tokens);
    free(s->logits);
    free(s);
}

const Tokenizer *session_tokenizer(const Session *s) { return s->checkpoint->tokenizer; }
Shape session_shape(const Session *s) { return model_shape(s->model); }
void session_clear(Session *s) { s->length = 0; }

bool session_is_end(const Session *s, int id) {
    const Tokens *ends = &s->checkpoint->eos_ids;
    for (int i = 0; i < ends->count; i++)
        if (ends->items[i] == id) return true;
    return false;
}

bool session_check_ids(const Session *s, int length, const int *ids, int count, Error *error) {
    Shape shape = session_shape(s);
    if (count < 1) return fail(error, "there are no tokens to run");
    if (count > shape.max_context - length)
        return fail(error, "%d %stokens would pass the context of %d", count, length ? "more " : "",
                    shape.max_context);

    for (int i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= shape.vocab_size)
            return fail(error, "the model has ids from 0 to %d, and not %d", shape.vocab_size - 1, ids[i]);
    return true;
}

static bool run_step(Session *s, const int *ids, int count, bool wants_logits, Error *error) {
    for (int t = 0; t < count; t++)
        s->tokens[t] = (Token){.id = ids[t], .position = s->length + t, .save = NO_SLOT};

    // A hybrid model's recurrent state waits in slot 0 for the next step.
    int last = count - 1;
    int slot = model_info(s->model)->n_slots ? 0 : NO_SLOT;
    s->tokens[last].save = slot;

    Span span = {.count = count, .pages = s->pages, .state = s->length ? slot : NO_SLOT};
    Owner owner = {.hooks = &s->hooks};
    Batch batch = {.n_tokens = count,
                   .n_spans = 1,
                   .n_outputs = wants_logits ? 1 : 0,
                   .tokens = s->tokens,
                   .spans = &span,
                   .outputs = &last,
                   .owners = s->hooks.residual ? &owner : NULL};
    Summary summary;
    PassEnd end = model_attempt(model_step, &summary, s->model, &batch, error);
    if (end == PASS_CUT_SHORT) {
        session_clear(s);  // a hybrid's state may be half overwritten
        return fail(error, "%s. The session's text is now empty", error->message);
    }
    if (end == PASS_FAILED) return false;
    s->length += count;
    return true;
}

const float *session_forward(Session *s, const int *ids, int count, Error *error) {
    if (!session_check_ids(s, s->length, ids, count, error)) return NULL;

    // A long text takes several steps.
    int most = model_info(s->model)->limits.max_tokens;
    for (int done = 0; done < count; done += most) {
        int n = MIN(most, count - done);
        if (!run_step(s, ids + done, n, done + n == count, error)) return NULL;
    }

    if (model_logits(s->logits, s->model, 0)) return s->logits;
    error_set(error, "the logits cannot be read from %s", model_info(s->model)->device);
    return NULL;
}
