/* markers.c: finds the ids of a syntax's markers in a tokenizer. stream.c and the grammars go by those. */
#include "core.h"

// A tokenizer may have more ids than the model has logits. Those can never be drawn, so they mark nothing.
static int find_marker(const Tokenizer *t, const char *text, int vocab) {
    int id = text ? tokenizer_find(t, slice_of(text)) : -1;
    return id < vocab ? id : -1;
}

void markers_add_eos(Markers *m, int id) {
    for (int i = 0; i < m->n_eos; i++)
        if (m->eos[i] == id) return;
    if (id >= 0 && m->n_eos < MAX_EOS_IDS) m->eos[m->n_eos++] = id;
}

Markers markers_of(const Syntax *syntax, const Tokenizer *t, int vocab) {
    Markers m = {.tokenizer = t, .syntax = syntax};
    for (Marker marker = NO_MARKER; marker < N_MARKERS; marker++)
        m.ids[marker] = find_marker(t, syntax_marker(syntax, marker), vocab);

    // With headed messages, a thought opens where its header ends.
    const ThoughtSyntax *thought = &syntax->thought;
    m.think_open = syntax_has_headers(syntax) ? m.ids[BODY_MARKER] : find_marker(t, thought->open, vocab);
    m.think_close = find_marker(t, thought->close, vocab);

    // A thought that could not be closed, or told from an answer, must not open.
    bool lacks_start = syntax->headers.start && m.ids[START_MARKER] < 0;
    bool lacks_channel = syntax->headers.channel && m.ids[CHANNEL_MARKER] < 0;
    if (m.think_open < 0 || m.think_close < 0 || lacks_start || lacks_channel) {
        m.think_open = -1;
        m.think_close = -1;
    }
    return m;
}

bool can_mark_thoughts(const Syntax *syntax, const Tokenizer *t) {
    return markers_of(syntax, t, INT32_MAX).think_open >= 0;
}

Markers markers_find(const Tokenizer *t) {
    for (const Syntax *row = syntaxes; row < syntaxes + N_SYNTAXES; row++)
        if (can_mark_thoughts(row, t)) return markers_of(row, t, INT32_MAX);
    return markers_of(&syntaxes[JSON_IN_TAGS], t, INT32_MAX);
}

Marker marker_of(const Markers *m, int id) {
    for (Marker marker = OPENING_MARKER; marker < N_MARKERS; marker++)
        if (id == m->ids[marker]) return marker;
    return NO_MARKER;
}

bool is_marker(const Markers *m, int id) {
    return id == m->think_open || id == m->think_close || marker_of(m, id) != NO_MARKER;
}
