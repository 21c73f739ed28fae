/* words.c: indexes a vocabulary for grammars, when the first request needs that. */
#include "api/words.h"

#include "lib/account.h"
#include "lib/schema.h"

// A token that stands for no bytes is never allowed.
static Slice grammar_bytes_of(const Markers *m, int id) {
    if (marker_of(m, id) != NO_MARKER) return marker_in_grammar(marker_of(m, id));
    if (is_marker(m, id) || tokenizer_is_control(m->tokenizer, id)) return slice_of("");

    // No ordinary token may spell a part of what stands for a marker.
    Slice bytes = tokenizer_bytes(m->tokenizer, id);
    if (memchr(bytes.data, CALL_OPEN[0], bytes.length) || memchr(bytes.data, CALL_CLOSE[0], bytes.length))
        return slice_of("");
    return bytes;
}

typedef struct {
    const Markers *markers;
    Words *out;
} Indexing;

static void index_words(void *context) {
    const Indexing *indexing = context;
    const Markers *m = indexing->markers;
    Words words = {.count = tokenizer_size(m->tokenizer), .call_open = m->ids[OPENING_MARKER]};
    words.tokens = allocate(words.count, sizeof *words.tokens);
    for (int id = 0; id < words.count; id++) words.tokens[id] = grammar_bytes_of(m, id);
    words.index = token_index_new(words.tokens, words.count);

    words.mask_bytes = (words.count / 64 + 1) * sizeof *words.everything;
    words.everything = allocate(words.mask_bytes, 1);
    memset(words.everything, 0xff, words.mask_bytes);
    *indexing->out = words;
}

// The index outlives the request that makes it, so it must not be in that request's account.
void words_need(Words *words, const Markers *m) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    bool is_ready = words->index != NULL;
    if (!is_ready)
        is_ready = attempt_alone(index_words, &(Indexing){.markers = m, .out = words}, &(Error){0});
    pthread_mutex_unlock(&lock);
    if (!is_ready) out_of_memory();
}

void words_free(Words *words) {
    token_index_free(words->index);
    free(words->tokens);
    free(words->everything);
}
