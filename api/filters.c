/* filters.c: `ponder tokenize` and `ponder template`. Both turn standard input into standard output, with the
 * tokenizer's files alone: no weights are fetched or loaded. */
#include <stdlib.h>

#include "api/commands.h"
#include "api/writing.h"
#include "lib/unicode.h"
#include "load/checkpoint.h"

static Checkpoint *open_without_weights(const Settings *s, Error *error) {
    Checkpoint *checkpoint = checkpoint_open(s->model, HUB_TOKENIZER, NULL, error);
    if (checkpoint && !checkpoint_read_text(checkpoint, error)) {
        checkpoint_close(checkpoint);
        return NULL;
    }
    return checkpoint;
}

// ---- tokenize ---------------------------------------------------------------

static bool encode_input(Text *out, const Tokenizer *t, Slice input, bool as_pieces, Error *error) {
    Tokens ids = {0};
    bool ok = tokenizer_encode(&ids, t, input, false, error);
    if (as_pieces) {
        write_tokens(out, ITEM, t, &ids);
    } else {
        write_ids(out, ITEM, &ids);
    }
    text_put_char(out, '\n');
    free(ids.items);
    return ok;
}

static bool read_ids(Tokens *ids, const Tokenizer *t, const cJSON *list, Error *error) {
    if (!cJSON_IsArray(list) || !field_tokens(ids, &(Problem){0}, list, ""))
        return fail(error, "--decode takes a JSON array of token ids");

    const int last = tokenizer_size(t) - 1;
    for (int i = 0; i < ids->count; i++)
        if (ids->items[i] > last)
            return fail(error, "the id %d is past the tokenizer's last, %d", ids->items[i], last);
    return true;
}

static bool decode_input(Text *out, const Tokenizer *t, Slice input, Error *error) {
    cJSON *list = json_parse(input.data, input.length, error);
    if (!list) return false;

    Tokens ids = {0};
    bool ok = read_ids(&ids, t, list, error);
    if (ok) decode_ids(out, t, &ids, 0);
    cJSON_Delete(list);
    free(ids.items);
    return ok;
}

static bool convert(Text *out, const Settings *s, const Tokenizer *t, Slice input, Error *error) {
    if (!check_utf8(input, "the input", error)) return false;
    if (s->decode) return decode_input(out, t, input, error);
    return encode_input(out, t, without_byte_order_mark(input), s->pieces, error);
}

bool command_tokenize(Settings *s, Error *error) {
    Checkpoint *checkpoint = open_without_weights(s, error);
    if (!checkpoint) return false;

    Text input = {0};
    Text out = {0};
    bool ok = read_stdin(&input, error);
    if (ok) ok = convert(&out, s, checkpoint->tokenizer, text_slice(&input), error);
    if (ok) console_show(stdout, text_slice(&out), false);

    text_free(&input);
    text_free(&out);
    checkpoint_close(checkpoint);
    return ok;
}

// ---- template ---------------------------------------------------------------

static bool print_prompt(const Chat *chat, Slice input, Error *error) {
    cJSON *request = json_parse(input.data, input.length, error);
    if (!request) return false;

    Problem problem = {0};
    Ask ask = {.thinking = thinking_read(request, NULL, chat, &problem)};
    ask_read_conversation(&ask, request, &problem);

    Text prompt = {0};
    bool ok = chat_render(&prompt, chat, &ask.conversation, &problem);
    if (!ok) error_set(error, "%s", problem.error.message);

    // The breaks inside a user's control tokens are for the tokenizer, not for a reader.
    Text shown = {0};
    replace_all(&shown, text_slice(&prompt), TOKEN_BREAK, "");
    if (ok) console_show(stdout, text_slice(&shown), false);

    text_free(&shown);
    text_free(&prompt);
    ask_free(&ask);
    cJSON_Delete(request);
    return ok;
}

bool command_template(Settings *s, Error *error) {
    Checkpoint *checkpoint = open_without_weights(s, error);
    if (!checkpoint) return false;

    Chat *chat = chat_open(checkpoint, s->chat_template, s->variables, error);
    Text input = {0};
    bool ok = chat != NULL;
    if (ok) ok = read_stdin(&input, error);
    if (ok) ok = print_prompt(chat, text_slice(&input), error);

    text_free(&input);
    chat_close(chat);
    checkpoint_close(checkpoint);
    return ok;
}
