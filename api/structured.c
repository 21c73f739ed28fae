/* structured.c: constrained decoding. An answer's schema, a forced tool call and strict tools each become a
 * Constraint on sampling.
 *
 * lib/schema.c turns the schema into a grammar, and lib/grammar.c says which tokens fit it next, as a mask
 * with a bit for each id. The engine applies that mask once the thinking has ended.
 *
 *   1. One choice      its place in the grammar
 *   2. The request     which grammar, if any
 *   3. vLLM's fields   a schema, a list of choices or a regex */
#include <ctype.h>
#include <stdlib.h>

#include "api/ask.h"
#include "api/words.h"
#include "lib/schema.h"

// ---- 1. One choice ----------------------------------------------------------
// A choice is held to its grammar in one of three ways, each with its own start:
//
//   bound           the whole answer fits the grammar: a schema, or a forced call
//   bound or call   the same, unless the answer opens with a tool call: a schema, with tools on offer
//   free            the text is free, but each call fits the grammar from <tool_call> on: strict tools
//
// The last two go by Qwen's marker, and leave the rest of the reply as free as it is with no grammar. Where
// markers are reserved, the grammar itself has the call beside the answer, and so is always bound.

typedef struct {
    const Grammar *grammar;
    const Words *words;
    Matcher *matcher;   // NULL while the text is free
    bool calls_only;    // the grammar is that of one call
    uint64_t *or_call;  // while a call may still take the place of the JSON: room for a mask that allows one
} GrammarPlace;

// Each start is given the Ask.
static GrammarPlace *new_place(const Ask *ask) {
    GrammarPlace *place = allocate(1, sizeof *place);
    place->grammar = ask->grammar;
    place->words = ask->words;
    return place;
}

static void *start_bound(void *ask) {
    GrammarPlace *place = new_place(ask);
    place->matcher = matcher_new(place->grammar, place->words->index);
    return place;
}

static void *start_bound_or_call(void *ask) {
    GrammarPlace *place = start_bound(ask);
    place->or_call = allocate(place->words->mask_bytes, 1);
    return place;
}

static void *start_free(void *ask) {
    GrammarPlace *place = new_place(ask);
    place->calls_only = true;
    return place;
}

static const uint64_t *allowed_tokens(void *state) {
    const GrammarPlace *place = state;
    const uint64_t *mask = place->matcher ? matcher_allowed(place->matcher) : place->words->everything;
    if (!place->or_call) return mask;

    memcpy(place->or_call, mask, place->words->mask_bytes);
    place->or_call[place->words->call_open / 64] |= 1ull << (place->words->call_open % 64);
    return place->or_call;
}

static bool is_complete(void *state) {
    const GrammarPlace *place = state;
    return !place->matcher || matcher_complete(place->matcher);
}

static void set_free(GrammarPlace *place) {
    matcher_free(place->matcher);
    place->matcher = NULL;
}

// Judged by its two ends, which is enough at the start of a JSON text.
static bool is_white_space(const Words *words, int id) {
    Slice bytes = id < words->count ? words->tokens[id] : slice_of("");
    return bytes.length && isspace((uint8_t)bytes.data[0]) && isspace((uint8_t)bytes.data[bytes.length - 1]);
}

static bool accept_token(void *state, int id) {
    GrammarPlace *place = state;

    // The first token that is not white space decides between a call and the JSON.
    if (place->or_call && !is_white_space(place->words, id)) {
        if (id == place->words->call_open) set_free(place);
        free(place->or_call);
        place->or_call = NULL;
    }

    // In free text, the grammar holds from a call's opening tag to its end.
    if (place->calls_only && !place->matcher && id == place->words->call_open)
        place->matcher = matcher_new(place->grammar, place->words->index);
    if (!place->matcher) return true;
    if (!matcher_accept(place->matcher, id)) return false;
    if (place->calls_only && matcher_complete(place->matcher)) set_free(place);
    return true;
}

static void end_choice(void *state) {
    GrammarPlace *place = state;
    matcher_free(place->matcher);
    free(place->or_call);
    free(place);
}

// ---- 2. The request ---------------------------------------------------------

static void constrain(Ask *ask, Grammar *grammar, void *(*start)(void *ask)) {
    ask->grammar = grammar;
    ask->words = engine_words(ask->service->engine);
    if (ask->request.n > 1 || ask->prompts.count > 1) grammar_share_masks(grammar);
    ask->request.constraint = (Constraint){
        .grammar = ask,
        .start = start,
        .allowed = allowed_tokens,
        .accept = accept_token,
        .complete = is_complete,
        .end = end_choice,
    };
}

static const char *form_field(const Ask *ask) {
    return ask->form_field ? ask->form_field : "response_format";
}

// The tools that may be called: the one that is named, or else all.
static const cJSON *callable_tools(Ask *ask) {
    const char *named = ask->tool_choice.name;
    cJSON *callable = ask_keep(ask, cJSON_CreateArray());
    cJSON *tool;
    cJSON_ArrayForEach (tool, ask->request.rules.tools)
        if (!named || json_is(json_get(tool, "function"), "name", named))
            cJSON_AddItemReferenceToArray(callable, tool);
    return callable;
}

static ReplyStart start_after(const Ask *ask, const Tokens *prompt) {
    Stream *stream = stream_open(engine_markers(ask->service->engine), &ask->request.rules, prompt, 0);
    Phase phase = stream_phase(stream);
    stream_close(stream);
    if (phase == UNDECIDED) return AT_HEADER;
    return phase == THINKING ? AFTER_THOUGHT : IN_ANSWER;
}

// A grammar that holds headers must begin where the prompt ends.
static bool find_start(ReplyShape *shape, const Ask *ask, Problem *p) {
    for (int i = 0; i < ask->prompts.count && syntax_has_headers(shape->syntax); i++) {
        ReplyStart start = start_after(ask, &ask->prompts.items[i]);
        if (i && start != shape->start)
            return refuse(p, "prompt",
                          "prompts that share a grammar must all end in the same part of a message");
        shape->start = start;
    }
    return true;
}

// A refusal is laid on `field`.
static bool constrain_to(Ask *ask, ReplyShape shape, void *(*start)(void *), const char *field, Problem *p) {
    const Markers *markers = engine_markers(ask->service->engine);
    shape.syntax = markers->syntax;
    shape.ids = markers->ids;
    if (!find_start(&shape, ask, p)) return false;

    Error error;
    Grammar *grammar = schema_compile_reply(&shape, &error);
    if (!grammar) return refuse(p, field, "%s", error.message);
    if (shape.tools) ask->request.rules.exact_calls = true;
    constrain(ask, grammar, start);
    return true;
}

static ReplyShape shape_of_answer(Ask *ask) {
    if (ask->form == ANSWER_CHOICE) return (ReplyShape){.answer = CHOICE_ANSWER, .schema = ask->schema};
    if (ask->form == ANSWER_REGEX)
        return (ReplyShape){.answer = REGEX_ANSWER, .regex = ask->schema->valuestring};
    const cJSON *schema = ask->schema ? ask->schema : ask_keep(ask, cJSON_Parse("{\"type\":\"object\"}"));
    return (ReplyShape){.answer = ask->loose_schema ? LOOSE_JSON_ANSWER : JSON_ANSWER, .schema = schema};
}

static bool constrain_answer(Ask *ask, Problem *p) {
    Rules *rules = &ask->request.rules;
    ReplyShape shape = shape_of_answer(ask);

    // Without tags, a call could not be told from the answer.
    if (rules->bare_calls) rules->tools = NULL;
    if (rules->tools && rules->syntax->calls.is_reserved) {
        shape.tools = rules->tools;
        shape.parallel = !rules->single_call;
    }
    bool may_leave = rules->tools && !shape.tools;
    return constrain_to(ask, shape, may_leave ? start_bound_or_call : start_bound, form_field(ask), p);
}

// Unless they are forced, calls are held to their tools' schemas but need not be made.
static bool constrain_calls(Ask *ask, bool is_forced, Problem *p) {
    const Rules *rules = &ask->request.rules;
    bool is_bound = is_forced || rules->syntax->calls.is_reserved;
    ReplyShape shape = {.answer = is_bound && !is_forced ? ANY_ANSWER : NO_ANSWER,
                        .tools = callable_tools(ask),
                        .parallel = is_bound && !rules->single_call};
    return constrain_to(ask, shape, is_bound ? start_bound : start_free, "tools", p);
}

static bool has_strict_tool(const cJSON *tools) {
    const cJSON *tool;
    cJSON_ArrayForEach (tool, tools)
        if (json_bool(json_get(tool, "function"), "strict", false)) return true;
    return false;
}

bool ask_constrain(Ask *ask, Problem *p) {
    const Rules *rules = &ask->request.rules;
    bool has_form = ask->form > ANSWER_TEXT;
    bool is_forced = ask->tool_choice.mode == CALLING_REQUIRED;

    // In free text, only a tag can say where a strict tool's grammar begins.
    if (!has_form && !is_forced) {
        if (rules->bare_calls || !has_strict_tool(rules->tools)) return true;
        return constrain_calls(ask, false, p);
    }

    // Otherwise the grammar governs the answer from its first token to its last.
    if (has_form && is_forced)
        return refuse(p, form_field(ask), "%s cannot go with a tool_choice that forces a call",
                      form_field(ask));
    if (rules->min_tokens)
        return refuse(p, "min_tokens",
                      "min_tokens cannot go with a grammar, which decides where the reply ends");
    if (ask->conversation.open_end)
        return refuse(p, "continue_final_message",
                      "a reply that is already begun cannot be held to a grammar");
    return has_form ? constrain_answer(ask, p) : constrain_calls(ask, true, p);
}

// ---- 3. vLLM's fields -------------------------------------------------------

// Each is a member of structured_outputs. Older versions of vLLM had a field for each, and SGLang has
// `regex`.
static const struct {
    const char *member, *older[2];
    AnswerForm form;
    int takes;
} outputs[] = {
    {"json", {"guided_json"}, ANSWER_JSON, cJSON_Object | cJSON_String},
    {"choice", {"guided_choice"}, ANSWER_CHOICE, cJSON_Array},
    {"regex", {"guided_regex", "regex"}, ANSWER_REGEX, cJSON_String},
};

static void refuse_other_outputs(const cJSON *given, Problem *p) {
    const cJSON *member;
    cJSON_ArrayForEach (member, given) {
        bool is_known = !strcmp(member->string, "json_object");
        for (size_t i = 0; i < COUNT(outputs); i++) is_known |= !strcmp(member->string, outputs[i].member);
        if (!is_known && !cJSON_IsNull(member) && !cJSON_IsFalse(member))
            problem_set(p, 400, "structured_outputs",
                        "structured_outputs.%.40s is not supported; json, choice and regex are",
                        member->string);
    }
}

static void set_form(Ask *ask, AnswerForm form, const cJSON *value, const char *name, Problem *p) {
    // A schema beats the format's own field, as it does in vLLM. Anything else would be lost.
    if (ask->form_field || (form != ANSWER_JSON && ask->form == ANSWER_JSON))
        problem_set(p, 400, name, "%s: an answer takes only one of a schema, a choice and a regex", name);

    // A schema may come as text.
    if (form == ANSWER_JSON && cJSON_IsString(value)) {
        Error error;
        Slice text = ask_keep_bytes(ask, value->valuestring);
        value = ask_keep(ask, json_parse(text.data, text.length, &error));
        if (!value) problem_set(p, 400, name, "%s: the schema is not JSON: %s", name, error.message);
    }
    ask->form = form;
    ask->schema = value;
    ask->form_field = name;
}

// Clients fill the older fields with such values when they do not use them.
static bool is_blank(const cJSON *value) {
    if (cJSON_IsString(value)) return !*value->valuestring;
    return !value || (!value->child && !cJSON_IsTrue(value) && value->valuedouble == 0);
}

bool ask_read_outputs(Ask *ask, const cJSON *fields, Problem *p) {
    const cJSON *given = field(p, fields, "structured_outputs", cJSON_Object);
    refuse_other_outputs(given, p);

    for (size_t i = 0; i < COUNT(outputs); i++) {
        const char *member = outputs[i].member;
        const cJSON *value =
            cJSON_IsFalse(json_get(given, member)) ? NULL : field(p, given, member, outputs[i].takes);
        if (value) set_form(ask, outputs[i].form, value, "structured_outputs", p);

        for (size_t j = 0; j < COUNT(outputs[i].older) && outputs[i].older[j]; j++) {
            const char *name = outputs[i].older[j];
            value = is_blank(json_get(fields, name)) ? NULL : field(p, fields, name, outputs[i].takes);
            if (value) set_form(ask, outputs[i].form, value, name, p);
        }
    }
    if (!ask->form_field) return false;

    const cJSON *format = json_get(fields, "response_format");
    bool wants_json = json_bool(given, "json_object", false) || (format && !json_is(format, "type", "text"));
    if (wants_json && ask->form != ANSWER_JSON)
        problem_set(p, 400, ask->form_field, "%s cannot go with a request for JSON", ask->form_field);
    ask->loose_schema = false;
    return true;
}
