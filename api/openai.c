/* openai.c: OpenAI's chat completions and completions, with the fields that vLLM and SGLang add.
 *
 * Their requests are the common ground of all formats, and options.c reads them. This file writes their
 * replies. Each choice gathers its events as JSON that is ready to send. A stream writes that out and empties
 * it after every token; a whole reply writes it once, at the end. So the two cannot disagree.
 *
 *   1. Logprobs    in their three forms
 *   2. Gathering   events -> pieces of JSON
 *   3. A choice    pieces -> a message, a delta or a text
 *   4. The reply   chunks, or one object
 *   5. The small routes, and errors */
#include <stdlib.h>
#include <time.h>

#include "api/api.h"
#include "api/writing.h"

enum { LARGE_BYTES = 4096, PART_BYTES = 1 << 20 };  // of a text not worth keeping room for; of a reply

// The pieces that a choice gathers.
enum {
    REASONING,  // these two are strings: escaped, but not yet quoted
    CONTENT,
    CALLS,  // the rest are the items of lists
    IDS,
    LOGPROBS,
    TOKENS,  // these three are a completion's other columns of logprobs
    TOP_LOGPROBS,
    OFFSETS,
    N_PIECES,
};

typedef struct {
    Text pieces[N_PIECES];  // since the last chunk
    Text prompt_logprobs;   // the items of a list, too
    bool has_begun;         // a chunk has been sent
    bool has_echoed;
    bool ends_in_thought;  // its latest token was reasoning
    int n_calls;
    size_t offset;  // of the next token in the text, in characters

    // How it ended.
    Finish finish;
    int stop_id;  // or -1
    Text stop;
} ChoiceText;

typedef struct {
    Relay relay;
    const Ask *ask;
    const Report *report;
    const Tokenizer *tokenizer;
    Text *out;
    Text opening;         // the JSON that every chunk begins with, up to its first choice
    ChoiceText *choices;  // (n_choices)
} CompletionWriter;

static const Tokens *prompt_of(const CompletionWriter *w, int choice) {
    return &w->ask->prompts.items[choice / w->ask->request.n];
}

// ---- 1. Logprobs ------------------------------------------------------------

// Enough digits to tell any two floats apart, so that equal logprobs are equal in print, and no others. JSON
// has no minus infinity.
static void write_logprob(Text *out, float logprob) {
    if (logprob == 0) {
        text_put(out, "0.0");
    } else {
        text_printf(out, "%.9g", fmaxf(logprob, -9999));
    }
}

static void put_logprob(Text *out, const char *name, float logprob) {
    put_name(out, name);
    write_logprob(out, logprob);
}

static void put_token(Text *out, const char *name, const CompletionWriter *w, int id) {
    put_name(out, name);
    write_token(out, w->tokenizer, id, w->report->ids_as_tokens);
}

static void put_chat_candidate(Text *out, const CompletionWriter *w, int id, float logprob) {
    put_token(out, "token", w, id);
    put_logprob(out, "logprob", logprob);

    Slice bytes = tokenizer_bytes(w->tokenizer, id);
    begin_list(out, "bytes");
    for (size_t i = 0; i < bytes.length; i++) put_int(out, ITEM, (uint8_t)bytes.data[i]);
    end_list(out);
}

// A chat has an object for each token, with the likeliest tokens in a list inside it.
static void gather_chat_logprob(const CompletionWriter *w, ChoiceText *c, int id, const Score *score) {
    Text *out = &c->pieces[LOGPROBS];
    begin_object(out, ITEM);
    put_chat_candidate(out, w, id, score->logprob);
    begin_list(out, "top_logprobs");
    for (int i = 0; i < score->n_top; i++) {
        begin_object(out, ITEM);
        put_chat_candidate(out, w, score->top[i].id, score->top[i].value);
        end_object(out);
    }
    end_list(out);
    end_object(out);
}

// "TOKEN": LOGPROB
static void put_text_candidate(Text *out, const CompletionWriter *w, int id, float logprob) {
    put_token(out, ITEM, w, id);
    text_put_char(out, ':');
    write_logprob(out, logprob);
}

// A completion has four lists, with an item in each for every token. A prompt's first has no score.
static void gather_text_logprob(const CompletionWriter *w, ChoiceText *c, int id, const Score *score,
                                bool is_in_text) {
    Slice bytes = tokenizer_bytes(w->tokenizer, id);
    put_token(&c->pieces[TOKENS], ITEM, w, id);
    put_int(&c->pieces[OFFSETS], ITEM, (int64_t)c->offset);
    if (is_in_text) c->offset += utf8_count(bytes.data, bytes.length);

    Text *top = &c->pieces[TOP_LOGPROBS];
    if (!score) {
        put_null(&c->pieces[LOGPROBS], ITEM);
        put_null(top, ITEM);
        return;
    }
    put_logprob(&c->pieces[LOGPROBS], ITEM, score->logprob);

    // The likeliest tokens, and then this one if it is not among them.
    int n_top = MIN(score->n_top, w->ask->request.logprobs);
    begin_object(top, ITEM);
    for (int i = 0; i < n_top; i++) put_text_candidate(top, w, score->top[i].id, score->top[i].value);
    if (score->rank > n_top) put_text_candidate(top, w, id, score->logprob);
    end_object(top);
}

// "ID": {"rank": ..., "logprob": ..., "decoded_token": ...}
static void put_ranked_candidate(Text *out, const CompletionWriter *w, int id, float logprob, int rank) {
    put_name(out, ITEM);
    text_printf(out, "\"%d\":{", id);
    put_int(out, "rank", rank);
    put_logprob(out, "logprob", logprob);
    put_name(out, "decoded_token");
    write_token(out, w->tokenizer, id, false);
    end_object(out);
}

// vLLM's prompt_logprobs has an object for each token of the prompt, keyed by ids.
static void gather_prompt_logprob(const CompletionWriter *w, ChoiceText *c, int id, const Score *score) {
    Text *out = &c->prompt_logprobs;
    begin_object(out, ITEM);
    for (int i = 0; i < score->n_top; i++)
        put_ranked_candidate(out, w, score->top[i].id, score->top[i].value, i + 1);
    if (score->rank > score->n_top) put_ranked_candidate(out, w, id, score->logprob, score->rank);
    end_object(out);
}

// ---- 2. Gathering -----------------------------------------------------------

// The last call in the list is left open, inside the string of its arguments, so that more can be appended.
#define END_OF_CALL "\"}}"

// Opens the entry of the latest call. With no name, it continues one that an earlier chunk began.
static void begin_call(const CompletionWriter *w, ChoiceText *c, const Slice *name) {
    Text *out = &c->pieces[CALLS];
    if (out->length) text_put(out, END_OF_CALL);

    begin_object(out, ITEM);
    if (w->report->stream) put_int(out, "index", c->n_calls - 1);
    if (name) {
        char id[ID_SIZE];
        random_id(id);
        put_id(out, "id", "call_", id);
        put_string(out, "type", "function");
    }
    begin_object(out, "function");
    if (name) put_slice(out, "name", *name);
    put_name(out, "arguments");
    text_put_char(out, '"');
}

static void gather_token(const CompletionWriter *w, ChoiceText *c, const Event *e) {
    c->ends_in_thought = e->is_reasoning;
    if (e->is_reasoning && w->report->hide_reasoning) return;

    if (w->report->token_ids) put_int(&c->pieces[IDS], ITEM, e->token);
    if (!w->report->logprobs) return;
    if (w->ask->is_chat) {
        gather_chat_logprob(w, c, e->token, &e->score);
    } else {
        bool is_in_text = w->ask->request.rules.keep_special || !tokenizer_is_special(w->tokenizer, e->token);
        gather_text_logprob(w, c, e->token, &e->score, is_in_text);
    }
}

static void gather_prompt_token(const CompletionWriter *w, ChoiceText *c, const Event *e) {
    const Report *report = w->report;
    if (report->echo && report->logprobs && !w->ask->is_chat)
        gather_text_logprob(w, c, e->token, &e->score, true);
    if (report->prompt_logprobs) gather_prompt_logprob(w, c, e->token, &e->score);
}

static void gather(const CompletionWriter *w, ChoiceText *c, const Event *e) {
    switch (e->kind) {
    case EVENT_REASONING:
        if (!w->report->hide_reasoning) json_escape(&c->pieces[REASONING], e->text);
        break;
    case EVENT_CONTENT: json_escape(&c->pieces[CONTENT], e->text); break;
    case EVENT_CALL:
        c->n_calls++;
        begin_call(w, c, &e->text);
        break;
    case EVENT_ARGUMENTS:
        if (!c->pieces[CALLS].length) begin_call(w, c, NULL);
        json_escape(&c->pieces[CALLS], e->text);
        break;
    case EVENT_TOKEN: gather_token(w, c, e); break;
    case EVENT_PROMPT_TOKEN: gather_prompt_token(w, c, e); break;
    case EVENT_FINISH:
        c->finish = e->finish;
        c->stop_id = e->token;
        text_add(&c->stop, e->text.data, e->text.length);
        break;
    }
}

// With `echo`, a chat repeats the turn that it continues.
static void echo_last_turn(Text *out, const CompletionWriter *w) {
    const cJSON *messages = w->ask->conversation.messages;
    const cJSON *last = messages && messages->child ? messages->child->prev : NULL;
    if (!json_is(last, "role", "assistant")) return;

    Text text = {0};
    json_bytes(&text, json_string(last, "content", ""));
    json_escape(out, text_slice(&text));
    text_free(&text);
}

static Slice text_of_prompt(const CompletionWriter *w, int choice) {  // no data, if it came as ids
    return w->ask->texts.items[choice / w->ask->request.n];
}

static bool was_bos_added(const CompletionWriter *w, int choice) {
    Slice given = text_of_prompt(w, choice);
    int first = prompt_of(w, choice)->items[0];
    Slice spelling = tokenizer_bytes(w->tokenizer, first);
    return given.data && tokenizer_is_special(w->tokenizer, first) &&
           strncmp(given.data, spelling.data, spelling.length) != 0;
}

// With `echo`, a completion repeats its prompt, less any BOS that the tokenizer added to it.
static void echo_prompt(Text *out, const CompletionWriter *w, int choice) {
    Slice given = text_of_prompt(w, choice);
    if (given.data && !w->ask->truncate_to) {
        json_escape(out, given);
        return;
    }
    Text decoded = {0};
    decode_ids(&decoded, w->tokenizer, prompt_of(w, choice), was_bos_added(w, choice) ? 1 : 0);
    json_escape(out, text_slice(&decoded));
    text_free(&decoded);
}

// The echo goes before a choice's text only when that is first written, or every choice would keep a copy.
static void add_echo(const CompletionWriter *w, ChoiceText *c, int choice) {
    if (!w->report->echo || c->has_echoed) return;
    c->has_echoed = true;

    Text content = {0};
    if (w->ask->is_chat) {
        echo_last_turn(&content, w);
    } else {
        echo_prompt(&content, w, choice);
    }
    text_add(&content, c->pieces[CONTENT].data, c->pieces[CONTENT].length);
    text_free(&c->pieces[CONTENT]);
    c->pieces[CONTENT] = content;
}

// ---- 3. A choice ------------------------------------------------------------

typedef enum { FIRST_CHUNK, MIDDLE_CHUNK, LAST_CHUNK, WHOLE_REPLY } ChoiceForm;

static inline void put_piece(Text *out, const char *name, const Text *escaped) {
    put_name(out, name);
    text_put_char(out, '"');
    text_add(out, escaped->data, escaped->length);
    text_put_char(out, '"');
}

// Clients read the thought under one name or the other, so it has both.
static void put_reasoning(Text *out, const ChoiceText *c) {
    put_piece(out, "reasoning", &c->pieces[REASONING]);
    put_piece(out, "reasoning_content", &c->pieces[REASONING]);
}

static void put_calls(Text *out, const ChoiceText *c) {
    begin_list(out, "tool_calls");
    text_add(out, c->pieces[CALLS].data, c->pieces[CALLS].length);
    text_put(out, END_OF_CALL);
    end_list(out);
}

// A delta holds only what is new.
static void put_delta(Text *out, const ChoiceText *c, bool is_first) {
    begin_object(out, "delta");
    if (is_first) put_string(out, "role", "assistant");
    if (is_first || c->pieces[CONTENT].length) put_piece(out, "content", &c->pieces[CONTENT]);
    if (c->pieces[REASONING].length) put_reasoning(out, c);
    if (c->pieces[CALLS].length) put_calls(out, c);
    end_object(out);
}

// A message holds every field, with null for what there was none of.
static void put_message(Text *out, const ChoiceText *c) {
    begin_object(out, "message");
    put_string(out, "role", "assistant");
    if (!c->pieces[CONTENT].length && (c->ends_in_thought || c->n_calls)) {
        put_null(out, "content");
    } else {
        put_piece(out, "content", &c->pieces[CONTENT]);
    }

    if (c->pieces[REASONING].length) {
        put_reasoning(out, c);
    } else {
        put_null(out, "reasoning");
        put_null(out, "reasoning_content");
    }
    if (c->pieces[CALLS].length) put_calls(out, c);
    end_object(out);
}

static void put_logprobs(const CompletionWriter *w, const ChoiceText *c) {
    Text *out = w->out;
    if (!w->report->logprobs || (w->report->stream && !c->pieces[LOGPROBS].length)) {
        put_null(out, "logprobs");
        return;
    }

    begin_object(out, "logprobs");
    if (w->ask->is_chat) {
        put_list(out, "content", &c->pieces[LOGPROBS]);
    } else {
        put_list(out, "tokens", &c->pieces[TOKENS]);
        put_list(out, "token_logprobs", &c->pieces[LOGPROBS]);
        put_list(out, "top_logprobs", &c->pieces[TOP_LOGPROBS]);
        put_list(out, "text_offset", &c->pieces[OFFSETS]);
    }
    end_object(out);
}

static void put_prompt_logprobs(Text *out, const ChoiceText *c) {
    begin_list(out, "prompt_logprobs");
    put_null(out, ITEM);  // nothing comes before the first token, so it has no score
    if (c->prompt_logprobs.length) put_json(out, ITEM, c->prompt_logprobs.data);
    end_list(out);
}

// A call that tool_choice named ends with "stop", as it does at OpenAI.
static const char *finish_reason(const CompletionWriter *w, const ChoiceText *c) {
    if (c->finish == FINISH_TOOL_CALLS && !w->ask->tool_choice.name) return "tool_calls";
    return c->finish == FINISH_LENGTH ? "length" : "stop";
}

static void put_stop(Text *out, const char *name, const Text *string, int id) {
    if (string->length) {
        put_slice(out, name, text_slice(string));
    } else if (id >= 0) {
        put_int(out, name, id);
    } else {
        put_null(out, name);
    }
}

// SGLang's matched_stop names whatever ended the reply. vLLM's stop_reason leaves out the tokenizer's EOS.
static void put_finish(const CompletionWriter *w, const ChoiceText *c) {
    const Markers *markers = engine_markers(w->ask->service->engine);
    bool is_plain_eos = markers->n_eos && c->stop_id == markers->eos[0] && !w->ask->request.rules.ignore_eos;
    put_string(w->out, "finish_reason", finish_reason(w, c));
    put_stop(w->out, "stop_reason", &c->stop, is_plain_eos ? -1 : c->stop_id);
    put_stop(w->out, "matched_stop", &c->stop, c->stop_id);
}

// Writes what a choice has gathered, and empties it.
static void put_choice(const CompletionWriter *w, ChoiceText *c, int index, ChoiceForm form) {
    Text *out = w->out;
    begin_object(out, ITEM);
    put_int(out, "index", index);
    if (!w->ask->is_chat) {
        put_piece(out, "text", &c->pieces[CONTENT]);
    } else if (form == WHOLE_REPLY) {
        put_message(out, c);
    } else {
        put_delta(out, c, form == FIRST_CHUNK);
    }
    put_logprobs(w, c);
    if (form == WHOLE_REPLY || form == LAST_CHUNK) {
        put_finish(w, c);
    } else {
        put_null(out, "finish_reason");
    }
    if (w->report->token_ids) put_list(out, "token_ids", &c->pieces[IDS]);

    // A completion's choices may have different prompts, so each tells of its own. A chat's share one.
    if (!w->ask->is_chat) {
        bool is_first = form == WHOLE_REPLY || form == FIRST_CHUNK;
        if (w->report->token_ids && is_first) write_ids(out, "prompt_token_ids", prompt_of(w, index));
        if (w->report->prompt_logprobs) put_prompt_logprobs(out, c);
    }
    end_object(out);

    for (int i = 0; i < N_PIECES; i++) c->pieces[i].length = 0;
    if (c->pieces[CONTENT].room > LARGE_BYTES) text_free(&c->pieces[CONTENT]);
}

// ---- 4. The reply -----------------------------------------------------------

// Clients read the reasoning count in one place or the other, so it is in both.
static void put_usage(Text *out, Usage usage) {
    begin_object(out, "usage");
    put_int(out, "prompt_tokens", usage.prompt);
    put_int(out, "completion_tokens", usage.completion);
    put_int(out, "total_tokens", (int64_t)usage.prompt + usage.completion);
    put_int(out, "reasoning_tokens", usage.reasoning);

    begin_object(out, "prompt_tokens_details");
    put_int(out, "cached_tokens", usage.cached);
    end_object(out);

    begin_object(out, "completion_tokens_details");
    put_int(out, "reasoning_tokens", usage.reasoning);
    end_object(out);
    end_object(out);
}

// These members are the same in every chunk, so they are written once and copied.
static void prepare_opening(CompletionWriter *w) {
    const Reply *reply = &w->relay.reply;
    Text *out = &w->opening;
    if (w->report->stream) text_put(out, "data: ");

    begin_object(out, ITEM);
    if (w->ask->is_chat) {
        put_id(out, "id", "chatcmpl-", reply->id);
        put_string(out, "object", w->report->stream ? "chat.completion.chunk" : "chat.completion");
    } else {
        put_id(out, "id", "cmpl-", reply->id);
        put_string(out, "object", "text_completion");
    }
    put_int(out, "created", reply->created);
    put_string(out, "model", w->ask->service->name);
    begin_list(out, "choices");
}

static void put_opening(const CompletionWriter *w) { text_add(w->out, w->opening.data, w->opening.length); }

static void send_chunk(const CompletionWriter *w, ChoiceText *c, int index, ChoiceForm form, Usage usage) {
    Text *out = w->out;
    put_opening(w);
    put_choice(w, c, index, form);
    end_list(out);

    if (w->report->continuous_usage) {
        put_usage(out, usage);
    } else if (w->report->include_usage) {
        put_null(out, "usage");
    }
    if (form == FIRST_CHUNK && w->ask->is_chat && w->report->token_ids)
        write_ids(out, "prompt_token_ids", prompt_of(w, index));
    end_event(out);
}

static bool has_gathered(const ChoiceText *c) {
    for (int i = 0; i < N_PIECES; i++)
        if (c->pieces[i].length) return true;
    return false;
}

// Sends what a token, or the finish, has brought.
static void send_chunks(const CompletionWriter *w, ChoiceText *c, const Event *e) {
    // A chat's role has a chunk to itself, before the first text.
    if (w->ask->is_chat && !c->has_begun) {
        Usage of_prompt = {.prompt = e->usage.prompt, .cached = e->usage.cached};
        send_chunk(w, &(ChoiceText){0}, e->choice, FIRST_CHUNK, of_prompt);
        c->has_begun = true;
    }

    // A thought that is held back goes on gathering, until the first token after it.
    if (w->ask->is_chat && w->report->hold_reasoning && e->is_reasoning) return;
    if (has_gathered(c)) {
        send_chunk(w, c, e->choice, c->has_begun ? MIDDLE_CHUNK : FIRST_CHUNK, e->usage);
        c->has_begun = true;
    }

    // The finish has a chunk to itself too.
    if (e->kind == EVENT_FINISH) send_chunk(w, c, e->choice, LAST_CHUNK, e->usage);
}

// The counts of all the choices come in a last chunk, which has no choices.
static void end_stream(const CompletionWriter *w) {
    if (w->report->include_usage) {
        put_opening(w);
        end_list(w->out);
        put_usage(w->out, w->relay.reply.usage);
        end_event(w->out);
    }
    text_put(w->out, "data: [DONE]\n\n");
}

// Many choices can make a reply that is far larger than all that it is made from. So it goes in parts.
// False if the client has gone.
static bool send_if_large(const CompletionWriter *w) {
    if (w->out->length < PART_BYTES) return true;
    text_put_char(w->out, ',');  // the next choice could no longer see that one is due
    return w->relay.x->flush(w->relay.x, true);
}

static void write_whole_reply(const CompletionWriter *w) {
    Text *out = w->out;
    put_opening(w);
    for (int i = 0; i < w->relay.reply.n_choices; i++) {
        if (i > 0 && !send_if_large(w)) return;
        add_echo(w, &w->choices[i], i);
        put_choice(w, &w->choices[i], i, WHOLE_REPLY);
    }
    end_list(out);

    put_usage(out, w->relay.reply.usage);
    if (w->ask->is_chat && w->report->token_ids) write_ids(out, "prompt_token_ids", prompt_of(w, 0));
    if (w->ask->is_chat && w->report->prompt_logprobs) put_prompt_logprobs(out, &w->choices[0]);
    end_object(out);
}

// A token's event comes after the text that it released, so that is the moment to send a chunk.
static void on_event(void *format, const Event *e) {
    const CompletionWriter *w = format;
    ChoiceText *c = &w->choices[e->choice];
    gather(w, c, e);
    if (!w->report->stream || (e->kind != EVENT_TOKEN && e->kind != EVENT_FINISH)) return;
    add_echo(w, c, e->choice);
    send_chunks(w, c, e);
}

static void write_reply(CompletionWriter *w) {
    prepare_opening(w);

    // Of an echoed prompt's logprobs, all but the first token's come as events.
    bool echoes_logprobs = w->report->echo && w->report->logprobs && !w->ask->is_chat;
    for (int i = 0; echoes_logprobs && i < w->relay.reply.n_choices; i++)
        gather_text_logprob(w, &w->choices[i], prompt_of(w, i)->items[0], NULL, !was_bos_added(w, i));

    w->relay.write_event = on_event;
    w->relay.format = w;
    relay_run(&w->relay);

    // A reply that broke off gets no ending: the error takes its place.
    if (!reply_succeeded(&w->relay.reply)) return;
    if (w->report->stream) {
        end_stream(w);
    } else {
        write_whole_reply(w);
    }
}

static void free_choice(ChoiceText *c) {
    for (int i = 0; i < N_PIECES; i++) text_free(&c->pieces[i]);
    text_free(&c->prompt_logprobs);
    text_free(&c->stop);
}

static void serve(Exchange *x, bool is_chat) {
    CompletionWriter w = {
        .relay = {.x = x, .ask = {.service = x->service, .is_chat = is_chat}},
        .ask = &w.relay.ask,
        .report = &w.relay.ask.report,
        .tokenizer = engine_tokenizer(x->service->engine),
        .out = &x->out,
    };
    if (relay_start(&w.relay)) {
        const int n_choices = w.relay.reply.n_choices;
        w.choices = allocate(n_choices, sizeof *w.choices);
        write_reply(&w);

        for (int i = 0; i < n_choices; i++) free_choice(&w.choices[i]);
        free(w.choices);
        text_free(&w.opening);
    }
    relay_end(&w.relay);
}

void serve_chat_completion(Exchange *x) { serve(x, true); }
void serve_completion(Exchange *x) { serve(x, false); }

// ---- 5. The small routes, and errors ----------------------------------------

static void put_model(Text *out, const Service *service) {
    begin_object(out, ITEM);
    put_string(out, "id", service->name);
    put_string(out, "object", "model");
    put_int(out, "created", time(NULL));
    put_string(out, "owned_by", "ponder");
    put_string(out, "root", service->root);
    put_null(out, "parent");
    put_int(out, "max_model_len", engine_model(service->engine)->limits.max_context);
    end_object(out);
}

// /v1/models is the list, and anything under it the one model.
void serve_models(Exchange *x) {
    Text *out = &x->out;
    if (strcmp(x->path, "/v1/models")) {
        put_model(out, x->service);
        return;
    }
    begin_object(out, ITEM);
    put_string(out, "object", "list");
    begin_list(out, "data");
    put_model(out, x->service);
    end_list(out);
    end_object(out);
}

void serve_health(Exchange *x) { text_put(&x->out, "{\"status\":\"ok\"}"); }

void serve_version(Exchange *x) { text_put(&x->out, "{\"version\":\"" PONDER_VERSION "\"}"); }

static const char *error_type(int status) {
    if (status == 401) return "authentication_error";
    return status >= 500 ? "server_error" : "invalid_request_error";
}

void put_openai_error(Text *out, const Problem *p) {
    begin_object(out, "error");
    put_string(out, "message", p->error.message);
    put_string(out, "type", error_type(p->status));
    put_slice_or_null(out, "param", slice_of(p->field));
    put_slice_or_null(out, "code", slice_of(p->code ? p->code : ""));
    end_object(out);
}

void write_openai_error(Exchange *x, bool in_stream) {
    Text *out = &x->out;
    if (in_stream) text_put(out, "data: ");
    begin_object(out, ITEM);
    put_openai_error(out, &x->problem);
    end_object(out);
    if (in_stream) text_put(out, "\n\ndata: [DONE]\n\n");
}
