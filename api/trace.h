/* trace.h: a trace is a record of what happens inside a model as it reads one text. */
#ifndef PONDER_TRACE_H
#define PONDER_TRACE_H

#include "ponder.h"

// ---- Traces -----------------------------------------------------------------

typedef struct Trace Trace;  // what happened inside a model as it read one text

typedef struct {
    const char *name;   // input_ids, logits, hidden_states.N, attentions.N...: see docs/experiments.md
    const char *dtype;  // "F32" or "I64", as safetensors spells them
    int n_dimensions;
    int64_t shape[4];
    const void *data;  // row-major
} TraceTensor;

// Runs the ids, which replace the session's text. The trace may outlive the session. A session on a GPU is
// refused, and so is a trace that would not fit in memory.
PUBLIC Trace *session_trace(Session *s, const int *ids, int count, Error *error);
PUBLIC int trace_count(const Trace *t);
PUBLIC const TraceTensor *trace_tensor(const Trace *t, int i);  // NULL past the last
PUBLIC void trace_close(Trace *t);

#endif
