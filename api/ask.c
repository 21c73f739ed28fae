/* ask.c: the typed request, and how it becomes the engine's.
 *
 * An Ask says what a client wants in the client's terms: messages, tools, a schema. The engine's Request
 * knows only token ids, rules and a mask. ask_prepare goes from the one to the other.
 *
 *   1. Memory      what the Ask points into
 *   2. Prompts     a conversation, a text or ids
 *   3. Preparing   an Ask -> a Request
 *   4. Problems    in the format's own words */
#include "api/ask.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "api/overflow.h"
#include "lib/calls.h"
#include "lib/grammar.h"

// ---- 1. Memory --------------------------------------------------------------

void ask_free(Ask *ask) {
    grammar_free(ask->grammar);
    for (int i = 0; i < ask->prompts.count; i++) free(ask->prompts.items[i].items);
    for (int i = 0; i < ask->strings.count; i++) text_free(&ask->strings.items[i]);
    for (int i = 0; i < ask->trees.count; i++) cJSON_Delete(ask->trees.items[i]);

    free(ask->prompts.items);
    free(ask->texts.items);
    free(ask->stops.items);
    free(ask->stop_ids.items);
    free(ask->biases.items);
    free(ask->strings.items);
    free((void *)ask->trees.items);
}

// ---- 2. Prompts -------------------------------------------------------------

static Tokens *add_prompt(Ask *ask, Slice text) {
    PUSH(&ask->texts, text);
    PUSH(&ask->prompts, (Tokens){0});
    return &ask->prompts.items[ask->prompts.count - 1];
}

Tokens *ask_add_ids(Ask *ask) { return add_prompt(ask, (Slice){0}); }

void ask_add_text(Ask *ask, Slice text, bool add_special) {
    add_prompt(ask, text);
    ask->add_special = add_special;
}

static int context_of(const Ask *ask) { return engine_model(ask->service->engine)->limits.max_context; }

// How many tokens truncation leaves to a prompt.
static int tokens_kept(const Ask *ask) {
    if (!ask->truncate_to) return INT_MAX;
    if (ask->truncate_to > 0) return ask->truncate_to;

    // Leave room for the whole reply if it has a limit that can fit, or else for one token.
    int context = context_of(ask);
    int max_tokens = ask->request.rules.max_tokens;
    return context - (max_tokens < context ? max_tokens : 1);
}

// How far a prompt must be encoded: to where it is sure to be refused, or to be cut off.
static int tokens_needed(const Ask *ask) {
    int keep = tokens_kept(ask);
    if (keep > context_of(ask) && !ask->only_tokens) return context_of(ask);
    return ask->truncate_right ? keep : INT_MAX;
}

// A prompt that is too long loses its beginning, or else its end.
static void truncate_prompt(Tokens *prompt, const Ask *ask) {
    int keep = tokens_kept(ask);
    if (prompt->count <= keep) return;
    if (!ask->truncate_right)
        memmove(prompt->items, prompt->items + prompt->count - keep, keep * sizeof *prompt->items);
    prompt->count = keep;
}

// With no data in `text`, the prompt has its ids already.
static bool finish_prompt(Tokens *prompt, const Ask *ask, Slice text, Problem *p) {
    const char *name = ask->is_chat ? "messages" : "prompt";
    const Tokenizer *t = engine_tokenizer(ask->service->engine);
    bool add_special = ask->is_chat ? ask->conversation.add_special : ask->add_special;

    Error error;
    Encoded encoded = ENCODED_ALL;
    if (text.data) encoded = encode_up_to(prompt, tokens_needed(ask), t, text, add_special, &error);
    if (encoded == ENCODING_FAILED) return refuse(p, name, "%s", error.message);
    truncate_prompt(prompt, ask);

    // The engine would refuse it too, but only when all the other prompts had been encoded.
    if (prompt->count <= context_of(ask) || ask->only_tokens) return true;
    describe_overflow(&error, context_of(ask), prompt->count, encoded);
    problem_set(p, 400, name, "%s", error.message);
    p->code = "context_length_exceeded";
    return false;
}

static bool encode_conversation(Ask *ask, Problem *p) {
    Text text = {0};
    bool ok = chat_render(&text, ask->service->chat, &ask->conversation, p);
    if (ok) ok = finish_prompt(ask_add_ids(ask), ask, text_slice(&text), p);
    text_free(&text);
    return ok;
}

// A chat that came with its ids needs no template.
bool ask_encode(Ask *ask, Problem *p) {
    if (ask->is_chat && !ask->prompts.count) return encode_conversation(ask, p);
    for (int i = 0; i < ask->prompts.count; i++)
        if (!finish_prompt(&ask->prompts.items[i], ask, ask->texts.items[i], p)) return false;
    return true;
}

// ---- 3. Preparing -----------------------------------------------------------

// Tells the stream how this model writes a reply, and whether to look for calls in it.
static void prepare_rules(Ask *ask) {
    Rules *rules = &ask->request.rules;
    rules->syntax = chat_syntax(ask->service->chat);
    rules->thinking_budget = ask->thinking.budget;
    rules->keep_markers = ask->is_chat;
    rules->fresh_text = ask->is_chat && !ask->conversation.open_end;

    if (ask->tool_choice.mode == CALLING_NONE || !cJSON_GetArraySize(ask->tools)) return;
    rules->tools = ask->tools;
    rules->bare_calls = syntax_has_bare_calls(rules->syntax);
    rules->single_call = ask->tool_choice.single || ask->tool_choice.name;
}

// In chat, what the template puts after a reply ends one, whether or not any file calls it an EOS.
static void prepare_end_of_turn(Ask *ask) {
    Rules *rules = &ask->request.rules;
    const Chat *chat = ask->service->chat;
    rules->end_of_turn = chat_end_of_turn(chat, engine_model(ask->service->engine)->vocab_size);

    // If that is no token, it can only be a stop string.
    if (!*chat_spelt_end(chat) || rules->ignore_eos || ask->stops.count == MAX_STOPS) return;
    PUSH(&ask->stops, slice_of(chat_spelt_end(chat)));
    rules->stops = ask->stops.items;
    rules->n_stops = ask->stops.count;
}

bool ask_prepare(Ask *ask, Problem *p) {
    if (!ask_encode(ask, p)) return false;
    ask->request.prompts = ask->prompts.items;
    ask->request.n_prompts = ask->prompts.count;

    prepare_rules(ask);
    if (ask->is_chat) prepare_end_of_turn(ask);
    return ask_constrain(ask, p);
}

// ---- 4. Problems ------------------------------------------------------------

// The code that all formats share names a field as chat completions do: as the problem's field, and often as
// the first word of its message.
void ask_respell(const Ask *ask, Problem *p) {
    for (const FieldName *name = ask->names; name && name->chat; name++) {
        if (strcmp(p->field, name->chat)) continue;
        if (starts_with(p->error.message, name->chat))
            error_set(&p->error, "%s%s", name->own, p->error.message + strlen(name->chat));
        snprintf(p->field, sizeof p->field, "%s", name->own);
        return;
    }
}
