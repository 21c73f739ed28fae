/* tokens.c: tokens as clients see them, and the routes that use the tokenizer but not the model.
 *
 *   1. Writing tokens
 *   2. /tokenize and /render
 *   3. /detokenize and /tokenizer_info */
#include <stdlib.h>

#include "api/api.h"
#include "api/writing.h"

enum { MAX_DECODED_BYTES = 64 << 20 };

// ---- 1. Writing tokens ------------------------------------------------------

// A token that is no whole text gets a spelling of its own, or two of them could not be keys of one object.
void write_token(Text *out, const Tokenizer *t, int id, bool as_id) {
    Slice bytes = tokenizer_bytes(t, id);
    if (as_id || !bytes.length) {
        text_printf(out, "\"token_id:%d\"", id);
    } else if (utf8_valid_prefix(bytes.data, bytes.length) == bytes.length) {
        json_quote(out, bytes);
    } else {
        text_put(out, "\"bytes:");
        for (size_t i = 0; i < bytes.length; i++) text_printf(out, "\\\\x%02x", (uint8_t)bytes.data[i]);
        text_put_char(out, '"');
    }
}

void write_tokens(Text *out, const char *name, const Tokenizer *t, const Tokens *ids) {
    begin_list(out, name);
    for (int i = 0; i < ids->count; i++) {
        put_name(out, ITEM);
        write_token(out, t, ids->items[i], false);
    }
    end_list(out);
}

void write_ids(Text *out, const char *name, const Tokens *ids) {
    begin_list(out, name);
    for (int i = 0; i < ids->count; i++) put_int(out, ITEM, ids->items[i]);
    end_list(out);
}

void decode_ids(Text *out, const Tokenizer *t, const Tokens *ids, int first) {
    Decoder decoder = decoder_start(t, true);
    for (int i = first; i < ids->count; i++) decoder_push(out, &decoder, tokenizer_bytes(t, ids->items[i]));
    decoder_flush(out, &decoder);
}

// ---- 2. /tokenize and /render -----------------------------------------------

// The text is vLLM's `prompt`, or llama.cpp's `content`.
static void read_text(Ask *ask, const cJSON *fields, Problem *p) {
    const char *content = field_string(p, fields, "content", NULL);
    const char *prompt = field_string(p, fields, "prompt", content);
    if (!prompt) {
        problem_set(p, 400, "prompt", "prompt or messages is required");
        return;
    }

    bool add_special = field_bool(p, fields, "add_special_tokens", true);
    ask_add_text(ask, ask_keep_bytes(ask, prompt), add_special);
}

static void write_tokenized(Text *out, const Engine *engine, const Tokens *ids, bool with_strings) {
    begin_object(out, ITEM);
    put_int(out, "count", ids->count);
    put_int(out, "max_model_len", engine_model(engine)->limits.max_context);
    write_ids(out, "tokens", ids);
    if (with_strings) {
        write_tokens(out, "token_strs", engine_tokenizer(engine), ids);
    } else {
        put_null(out, "token_strs");
    }
    end_object(out);
}

// Messages give exactly the ids that a chat completion would run.
void serve_tokenize(Exchange *x) {
    Problem *p = &x->problem;
    Ask ask = {.service = x->service, .only_tokens = true};
    const cJSON *fields = ask_gather_fields(&ask, x->body);
    bool with_strings = field_bool(p, fields, "return_token_strs", false);
    ask.thinking = thinking_read(fields, x->service->defaults, x->service->chat, p);

    ask.is_chat = json_get(fields, "messages") != NULL;
    if (ask.is_chat) {
        ask_read_conversation(&ask, fields, p);
    } else {
        read_text(&ask, fields, p);
    }

    if (!p->status && ask_encode(&ask, p))
        write_tokenized(&x->out, x->service->engine, &ask.prompts.items[0], with_strings);
    ask_free(&ask);
}

// A batch of prompts gives a list.
void write_rendered(Text *out, const Ask *ask) {
    if (ask->prompts.count > 1) begin_list(out, ITEM);
    for (int i = 0; i < ask->prompts.count; i++) {
        begin_object(out, ITEM);
        write_ids(out, "token_ids", &ask->prompts.items[i]);
        end_object(out);
    }
    if (ask->prompts.count > 1) end_list(out);
}

// ---- 3. /detokenize and /tokenizer_info -------------------------------------

// A model may have more ids than its tokenizer. Those stand for no text.
static void check_decodable(const Engine *engine, const Tokens *ids, Problem *p) {
    const Tokenizer *t = engine_tokenizer(engine);
    const int vocab = MAX(engine_model(engine)->vocab_size, tokenizer_size(t));
    size_t bytes = 0;
    for (int i = 0; i < ids->count; i++) {
        bytes += tokenizer_bytes(t, ids->items[i]).length;
        if (ids->items[i] >= vocab || bytes > MAX_DECODED_BYTES)
            problem_set(p, 400, "tokens", "tokens must be ids from 0 to %d, for 64 MiB of text at most",
                        vocab - 1);
    }
}

void serve_detokenize(Exchange *x) {
    Problem *p = &x->problem;
    const cJSON *list = field(p, x->body, "tokens", cJSON_Array);
    if (!list) problem_set(p, 400, "tokens", "tokens is required");
    Tokens ids = {0};
    field_tokens(&ids, p, list, "tokens");
    check_decodable(x->service->engine, &ids, p);

    if (!p->status) {
        Text text = {0};
        decode_ids(&text, engine_tokenizer(x->service->engine), &ids, 0);

        // The text goes under vLLM's name, SGLang's and llama.cpp's.
        begin_object(&x->out, ITEM);
        put_slice(&x->out, "prompt", text_slice(&text));
        put_slice(&x->out, "text", text_slice(&text));
        put_slice(&x->out, "content", text_slice(&text));
        end_object(&x->out);
        text_free(&text);
    }
    free(ids.items);
}

// Off by default, as in vLLM: where lm-eval finds it, it takes a path that cannot apply a chat template.
void serve_tokenizer_info(Exchange *x) {
    if (!x->service->tokenizer_info) {
        problem_set(&x->problem, 404, NULL, "/tokenizer_info needs --enable-tokenizer-info-endpoint");
        return;
    }
    cJSON *info = cJSON_Duplicate(chat_variables(x->service->chat), true);
    json_set(info, "chat_template", cJSON_CreateString(chat_source(x->service->chat)));
    json_write(&x->out, info, NULL);
    cJSON_Delete(info);
}
