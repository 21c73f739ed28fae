/* trace_show.c: a trace as tables, which fit 80 columns.
 *
 *   1. Tokens
 *   2. Layers
 *   3. What comes next */
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <utf8proc.h>

#include "api/trace_parts.h"
#include "lib/unicode.h"
#include "load/plain.h"

enum { USUAL_COLUMNS = 80, TOKEN_COLUMNS = 40, EXPERTS_A_LINE = 8, N_LIKELIEST = 10 };

int terminal_columns(void) {
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || !size.ws_col) return USUAL_COLUMNS;
    return size.ws_col;
}

// ---- 1. Tokens --------------------------------------------------------------

// Controls, odd spaces and the marks that turn a line around cannot be seen. An accent needs a letter.
static bool is_visible(int code, bool is_first) {
    char kind = utf8proc_category_string(code)[0];
    return kind != 'C' && kind != 'Z' && (utf8proc_charwidth(code) > 0 || !is_first);
}

// Steps over one character, or over a byte that begins none. Returns the columns that it has appended.
static int spell_character(Text *out, const char **at, Slice token) {
    const char *start = *at;
    const char *end = token.data + token.length;
    bool is_whole = utf8_length(start, end - start) > 0;
    int code = next_code(at, end);

    if (code == ' ') {
        text_put(out, "·");
        return 1;
    }
    if (is_whole && is_visible(code, start == token.data)) {
        text_add(out, start, *at - start);
        return utf8proc_charwidth(code);
    }

    size_t before = out->length;
    if (code == '\n' || code == '\t') {
        text_put(out, code == '\n' ? "\\n" : "\\t");
    } else if (!is_whole || code < 0x80) {
        text_printf(out, "\\x%02x", (uint8_t)*start);
    } else {
        text_printf(out, code > 0xffff ? "\\U%08x" : "\\u%04x", code);
    }
    return (int)(out->length - before);
}

int spell_token(Text *out, const Tokenizer *tokenizer, int id, int most) {
    // A model may have more rows than its tokenizer has tokens.
    char number[16];
    snprintf(number, sizeof number, "<%d>", id);
    Slice token = tokenizer_bytes(tokenizer, id);
    if (!token.length) token = slice_of(number);

    // Remember the last place that leaves a column for the mark of a cut.
    size_t cut = out->length;
    int columns_at_cut = 0;
    int columns = 0;
    for (const char *at = token.data; at < token.data + token.length;) {
        columns += spell_character(out, &at, token);
        if (columns >= most) continue;
        cut = out->length;
        columns_at_cut = columns;
    }
    if (columns <= most) return columns;

    text_truncate(out, cut);
    text_put(out, "…");
    return columns_at_cut + 1;
}

void print_token(const Tokenizer *tokenizer, int id, int columns) {
    Text spelt = {0};
    int taken = spell_token(&spelt, tokenizer, id, columns);
    printf("%s%*s", spelt.data, columns - taken, "");
    text_free(&spelt);
}

// Each line has so many tokens as fit, and their ids below them.
static void show_tokens(const Trace *t, const Tokenizer *tokenizer) {
    int width = terminal_columns();
    printf("%d token%s\n", t->n_tokens, t->n_tokens == 1 ? "" : "s");

    for (int next = 0; next < t->n_tokens;) {
        Text ids = {0};
        while (next < t->n_tokens) {
            int id = (int)t->ids[next];
            Text spelt = {0};
            int needed = spell_token(&spelt, tokenizer, id, TOKEN_COLUMNS);
            text_free(&spelt);

            int columns = MAX(needed, snprintf(NULL, 0, "%d", id));
            if (ids.length && (int)ids.length + 2 + columns > width) break;
            fputs("  ", stdout);
            print_token(tokenizer, id, columns);
            text_printf(&ids, "  %-*d", columns, id);
            next++;
        }
        printf("\n%s\n", ids.data);
        text_free(&ids);
    }
}

// ---- 2. Layers --------------------------------------------------------------

static void describe_mixer(Text *out, const Layer *w) {
    const Attention *a = &w->attention;
    const Latent *latent = &w->latent;
    const DeltaNet *delta = &w->delta_net;

    if (w->recurrent) {
        text_printf(out, "DeltaNet %dx%dx%d", delta->value_heads, delta->key_size, delta->value_size);
    } else if (w->compressed) {
        text_printf(out, "q %dx%d MLA %d", latent->heads, latent->plain_size + latent->rotated,
                    latent_width(latent));
        if (latent->indexer.top_k) text_printf(out, " top %d", latent->indexer.top_k);
    } else {
        text_printf(out, "q %dx%d kv %dx%d", a->heads, a->head_size, a->kv_heads, a->head_size);
        if (a->window) text_printf(out, " last %d", a->window);
    }
}

static void describe_feed_forward(Text *out, const Layer *w) {
    const Router *router = &w->experts.router;
    if (!w->sparse) {
        text_printf(out, "MLP %d", w->mlp.intermediate_size);
        return;
    }

    text_printf(out, "%d/%d x %d", router->top_k, router->n_experts, w->experts.intermediate_size);
    int for_all = w->experts.shared_size + w->mlp.intermediate_size;
    if (for_all) text_printf(out, "+%d", for_all);
}

// A few channels of the first token are often thousands of times the rest. So the last token's size is given.
static void print_sizes(const float *x, int n_tokens, int width) {
    const float *last = x + (size_t)(n_tokens - 1) * width;
    double rms = sqrt(dot(last, last, width) / width);

    float largest = 0;
    for (size_t i = 0; i < (size_t)n_tokens * width; i++)
        if (isnan(x[i]) || fabsf(x[i]) > largest) largest = fabsf(x[i]);
    printf(" %8.3g %9.5g", rms, largest);
}

#define LAYER_COLUMNS "%-6s %-28s %-17s"

static void show_layers(const Trace *t, const Model *m) {
    int N = t->n_tokens;
    int C = m->info.hidden_size;
    printf("\nThe residual stream, (%d, %d), after each layer\n", N, C);
    printf(LAYER_COLUMNS " %8s %9s %7s\n", "layer", "mixer", "feed-forward", "last rms", "largest", "ms");

    printf(LAYER_COLUMNS, "embed", "", "");
    print_sizes(t->layers[0].input, N, C);
    putchar('\n');

    for (int i = 0; i < t->n_layers; i++) {
        char number[16];
        Text mixer = {0};
        Text feed_forward = {0};
        snprintf(number, sizeof number, "%d", i);
        describe_mixer(&mixer, &m->layers[i]);
        describe_feed_forward(&feed_forward, &m->layers[i]);

        printf(LAYER_COLUMNS, number, mixer.data, feed_forward.data);
        print_sizes(t->layers[i + 1].input, N, C);
        printf(" %7.1f\n", 1e3 * t->layers[i].seconds);
        text_free(&mixer);
        text_free(&feed_forward);
    }

    char shape[32];
    snprintf(shape, sizeof shape, "(1, %d)", m->info.vocab_size);
    printf(LAYER_COLUMNS, "logits", shape, "");
    print_sizes(t->next_logits, 1, m->info.vocab_size);
    printf(" %7.1f\n", 1e3 * t->layers[t->n_layers].seconds);
}

static void show_experts(const Trace *t, const Model *m) {
    puts("\nThe last token's experts, and their weights");
    for (int i = 0; i < t->n_layers; i++) {
        const LayerTrace *layer = &t->layers[i];
        if (!layer->experts) continue;

        size_t k = m->layers[i].experts.router.top_k;
        printf("%-5d", i);
        size_t last = (t->n_tokens - 1) * k;
        for (size_t j = 0; j < k; j++) {
            if (j && j % EXPERTS_A_LINE == 0) printf("\n%5s", "");
            printf(" %3d:%.2f", (int)layer->experts[last + j], layer->expert_weights[last + j]);
        }
        putchar('\n');
    }
}

// ---- 3. What comes next -----------------------------------------------------

static void show_likeliest(const float *logits, int vocab, const Tokenizer *tokenizer) {
    double log_sum = log_sum_exp(logits, vocab);
    if (!isfinite(log_sum)) {
        puts("\nThe logits hold NaN or infinity, so no token is likeliest");
        return;
    }

    Candidate best[N_LIKELIEST];
    find_best(best, N_LIKELIEST, logits, vocab);
    printf("\nThe likeliest next tokens\n%7s %8s %7s  token\n", "chance", "logit", "id");
    for (int i = 0; i < MIN(N_LIKELIEST, vocab); i++) {
        Text spelt = {0};
        spell_token(&spelt, tokenizer, best[i].id, TOKEN_COLUMNS);
        printf("%6.2f%% %8.3f %7d  %s\n", 100 * exp(best[i].value - log_sum), best[i].value, best[i].id,
               spelt.data);
        text_free(&spelt);
    }
}

void trace_show(const Trace *t, const Session *s) {
    show_tokens(t, session_tokenizer(s));
    show_layers(t, s->model);
    if (s->model->info.has_experts) show_experts(t, s->model);
    show_likeliest(t->next_logits, s->model->info.vocab_size, session_tokenizer(s));
}
