/* seams.c: keeps a chat template from making control tokens out of pieces of users' text.
 *
 * Messages are disarmed before the template sees them. But it may then delete, recase or join, and so spell a
 * token that no message held:
 *
 *   the message   <|im/think_end|>     the template   content.replace("/think", "")
 *   the prompt    <|im_end|>           its origins    SgggSggggg      S for a seam, g for given
 *
 * So a control token counts only if it is all the template's own, or all one piece of a variable. The second
 * kind is there on purpose, or disarming would have broken it. */
#include "api/seams.h"

#include "lib/jinja.h"
#include "load/vocabulary.h"

typedef struct {
    size_t sound_end;  // where the longest token that counts ends, or 0
    bool is_forged;    // there is one that does not
} Found;

static bool is_seam(const char *origins, size_t at) {
    if (origins[at] == ORIGIN_OWN) return origins[at - 1] != ORIGIN_OWN;
    return origins[at] == ORIGIN_SEAM;
}

static Found find_controls(const Trie *controls, Slice prompt, const char *origins, size_t start) {
    Found found = {0};
    if (!controls->starts[(uint8_t)prompt.data[start]]) return found;

    bool has_seam = false;
    int node = 0;
    for (size_t at = start; at < prompt.length && !found.is_forged; at++) {
        node = trie_step(controls, node, prompt.data[at]);
        if (node < 0) break;
        if (at > start && is_seam(origins, at)) has_seam = true;
        if (controls->values.items[node] < 0) continue;

        found.is_forged = has_seam;
        if (!has_seam) found.sound_end = at + 1;
    }
    return found;
}

void disarm_seams(Text *out, const Tokenizer *t, Slice prompt, const char *origins) {
    size_t done = 0, sound_end = 0;
    bool owes_break = false;
    for (size_t at = 0; at < prompt.length; at++) {
        Found found = find_controls(&t->controls, prompt, origins, at);
        sound_end = MAX(sound_end, found.sound_end);
        if (found.is_forged) owes_break = true;
        if (origins[at] == ORIGIN_OWN) continue;

        // The break goes after the token's first given character. Where normalizing can bring out a token,
        // any character that it may change gets one too.
        bool may_disguise = t->disguises && (uint8_t)prompt.data[at] >= 0x80 && at >= sound_end;
        if (!owes_break && !may_disguise) continue;
        int length = utf8_length(prompt.data + at, prompt.length - at);
        if (!length) continue;

        text_add(out, prompt.data + done, at + length - done);
        text_put_char(out, TOKEN_BREAK);
        done = at + length;
        owes_break = false;
    }
    text_add(out, prompt.data + done, prompt.length - done);
}
