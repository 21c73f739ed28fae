/* options.c: the fields of chat completions, which every way in shares, read into an Ask.
 *
 * A wire format first fills in what it spells in its own way. This file reads the rest, so top_k, seed and
 * chat_template_kwargs work alike on every route. A field comes from the request, or else from the server's
 * flags, or else from the checkpoint's advice.
 *
 * A null is an absent field. An unknown field is ignored, as the other servers do; a known one that would
 * change the reply and is not implemented is refused.
 *
 *   1. Fields      the request's, over the server's
 *   2. Sampling
 *   3. Rules       how the reply ends, and its thinking
 *   4. Reporting   what the client is told
 *   5. Tools, and the form of the answer
 *   6. The prompt
 *   7. All of them */
#include <float.h>
#include <stdlib.h>

#include "api/ask.h"
#include "api/parts.h"
#include "lib/calls.h"

enum { MAX_N = 128, MAX_SCHEMA_WIDTH = 10000, COMPLETION_TOKENS = 16 };

static int vocab_size(const Ask *ask) { return engine_model(ask->service->engine)->vocab_size; }

// ---- 1. Fields --------------------------------------------------------------

// Other servers' names for one field. Where a request has several, the first wins.
static const char *const synonyms[][4] = {
    {"max_completion_tokens", "max_tokens", "n_predict", NULL},
    {"repetition_penalty", "repeat_penalty", NULL},
    {"include_stop_str_in_output", "no_stop_trim", NULL},
    {"return_token_ids", "return_prompt_token_ids", NULL},
    {"input_ids", "prompt_token_ids", NULL},
};

static bool is_listed(const char *name, const char *const *names) {
    for (; *names; names++)
        if (!strcmp(name, *names)) return true;
    return false;
}

// The name under which this field is given. If it is not given, the name that was asked for.
static const char *given_name(const cJSON *fields, const char *name) {
    for (size_t row = 0; row < COUNT(synonyms); row++) {
        if (!is_listed(name, synonyms[row])) continue;
        for (const char *const *synonym = synonyms[row]; *synonym; synonym++)
            if (json_get(fields, *synonym)) return *synonym;
    }
    return name;
}

// The member at a path such as "stop_sequences" or "output_config.effort".
static cJSON *find_member(const cJSON *object, const char *path) {
    const char *dot = strchr(path, '.');
    if (!dot) return json_get(object, path);

    Text outer = {0};
    text_add(&outer, path, dot - path);
    cJSON *found = find_member(json_get(object, outer.data), dot + 1);
    text_free(&outer);
    return found;
}

// One object in which to look a field up. Its members only refer to their values, so nothing large is copied.
// Of two members with one name, json_get finds the later.
const cJSON *ask_gather_fields(Ask *ask, const cJSON *body) {
    cJSON *fields = ask_keep(ask, cJSON_CreateObject());
    cJSON *member;
    cJSON_ArrayForEach (member, body) cJSON_AddItemReferenceToObject(fields, member->string, member);

    // The format's own name for a field beats chat's.
    for (const FieldName *name = ask->names; name && name->chat; name++) {
        cJSON *value = name->is_alias ? find_member(body, name->own) : NULL;
        if (value) cJSON_AddItemReferenceToObject(fields, name->chat, value);
    }
    if (ask->later_effort) cJSON_AddItemReferenceToObject(fields, "reasoning_effort", ask->later_effort);

    // The server's defaults fill the gaps. thinking_read weighs those that it knows, one wish at a time.
    cJSON_ArrayForEach (member, ask->service->defaults) {
        bool is_given = json_get(fields, given_name(fields, member->string));
        if (!is_given && !is_thinking_field(member->string))
            cJSON_AddItemReferenceToObject(fields, member->string, member);
    }
    return fields;
}

// A field is harmless if it is false, empty, or a number that turns it off: 0 or less, or else `off`.
static bool is_in_use(const cJSON *value, double off) {
    if (cJSON_IsNumber(value)) return value->valuedouble > 0 && value->valuedouble != off;
    if (cJSON_IsString(value)) return value->valuestring[0] != 0;
    return cJSON_IsTrue(value) || value->child;
}

static void refuse_unimplemented(const cJSON *fields, Problem *p) {
    static const char *const off_at_one[] = {"best_of", "typical_p", "tfs_z", NULL};
    // clang-format off
    static const char *const off_at_zero[] = {
        "structural_tag", "repetition_detection", "watermark", "vllm_xargs", "diffusion_reads", "task",
        "session_params", "lora", "lora_request", "input_embeds", "image_data", "audio_data", "video_data",
        "n_indent", "t_max_predict_ms", "moderation", "logprob_token_ids", "token_ids_logprob", "n_probs",
        "return_hidden_states", "return_routed_experts", "return_sampling_mask", "return_meta_info",
        "return_prompt_text", "return_token_offsets", "return_assistant_tokens_mask",
        "return_input_ids_in_sglext", "return_output_ids_in_sglext", "enable_response_messages",
        "no_repeat_ngram_size",
        "suffix", "functions", "function_call", "audio", "web_search_options",
        "chat_template", "prompt_embeds", "lora_path", "logits_processors", "custom_logit_processor",
        "bad_words", "stop_regex", "ebnf", "grammar", "json_schema",
        "guided_grammar",
        "use_beam_search", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range",
        "top_n_sigma", "top_a", "samplers", "repeat_last_n", NULL};
    // clang-format on

    const cJSON *value;
    cJSON_ArrayForEach (value, fields) {
        const char *name = value->string;
        if ((is_listed(name, off_at_one) && is_in_use(value, 1)) ||
            (is_listed(name, off_at_zero) && is_in_use(value, 0)))
            problem_set(p, 400, name, "%s is not supported", name);
    }
}

// ---- 2. Sampling ------------------------------------------------------------

// A seed of -1, or none, leaves the random one that the request began with.
static void read_seed(Sampling *sampling, const cJSON *fields, Problem *p) {
    const cJSON *given = field(p, fields, "seed", cJSON_Number);
    if (!given) return;

    int64_t seed;
    if (!json_integer(&seed, given)) {
        problem_set(p, 400, "seed", "seed must be a whole number that fits in 64 bits, with a sign");
    } else if (seed != -1) {
        sampling->seed = seed;
    }
}

// logit_bias is {"ID": BIAS, ...}. A bias is clipped to between -100 and 100.
static void read_biases(Ask *ask, const cJSON *fields, Problem *p) {
    const int vocab = vocab_size(ask);
    const cJSON *biases = field(p, fields, "logit_bias", cJSON_Object);
    const cJSON *bias;
    cJSON_ArrayForEach (bias, biases) {
        char *end;
        long id = strtol(bias->string, &end, 10);
        bool is_id = end != bias->string && !*end && id >= 0 && id < vocab;
        if (!is_id || !cJSON_IsNumber(bias) || ask->biases.count == vocab) {
            problem_set(p, 400, "logit_bias", "logit_bias must map token ids from 0 to %d to numbers",
                        vocab - 1);
            return;
        }
        float value = (float)fmax(-100, fmin(bias->valuedouble, 100));
        PUSH(&ask->biases, (Candidate){.id = (int)id, .value = value});
    }
}

static bool are_all_below(const Tokens *ids, int limit) {
    for (int i = 0; i < ids->count; i++)
        if (ids->items[i] >= limit) return false;
    return true;
}

// Every id that is not listed gets a bias of minus infinity.
static void read_allowed_ids(Ask *ask, const cJSON *fields, Problem *p) {
    static const char name[] = "allowed_token_ids";
    const int vocab = vocab_size(ask);
    const cJSON *list = field(p, fields, name, cJSON_Array);
    if (!list) return;

    Tokens ids = {0};
    field_tokens(&ids, p, list, name);
    if (!ids.count || !are_all_below(&ids, vocab))
        problem_set(p, 400, name, "%s must list ids from 0 to %d", name, vocab - 1);

    if (!p->status) {
        bool *allowed = allocate(vocab, sizeof *allowed);
        for (int i = 0; i < ids.count; i++) allowed[ids.items[i]] = true;
        for (int id = 0; id < vocab; id++)
            if (!allowed[id]) PUSH(&ask->biases, (Candidate){.id = id, .value = -INFINITY});
        free(allowed);
    }
    free(ids.items);
}

// The request already holds the checkpoint's advice, which stands where no field is given.
static void read_sampling(Ask *ask, const cJSON *fields, Problem *p) {
    Sampling *s = &ask->request.sampling;
    ask->request.n = ask->one_choice ? 1 : field_int(p, fields, "n", 1, 1, MAX_N);

    // Which tokens may be drawn. A top_p of 0 keeps the best one, and a top_k of -1 is off, like 0.
    s->temperature = (float)field_number(p, fields, "temperature", s->temperature, 0, 2);
    double top_p = field_number(p, fields, "top_p", s->top_p, 0, 1);
    s->top_p = (float)fmax(top_p, FLT_MIN);
    s->min_p = (float)field_number(p, fields, "min_p", s->min_p, 0, 1);
    int top_k = field_int(p, fields, "top_k", s->top_k, -1, INT32_MAX);
    s->top_k = MAX(top_k, 0);

    // Penalties on the tokens that have been used.
    const char *repetition = given_name(fields, "repetition_penalty");
    s->presence_penalty = (float)field_number(p, fields, "presence_penalty", s->presence_penalty, -2, 2);
    s->frequency_penalty = (float)field_number(p, fields, "frequency_penalty", s->frequency_penalty, -2, 2);
    s->repetition_penalty = (float)field_number(p, fields, repetition, s->repetition_penalty, 1e-6, 1e6);

    read_seed(s, fields, p);
    read_biases(ask, fields, p);
    read_allowed_ids(ask, fields, p);
    s->biases = ask->biases.items;
    s->n_biases = ask->biases.count;
}

// ---- 3. Rules ---------------------------------------------------------------

static void read_length(Ask *ask, const cJSON *fields, Problem *p) {
    Rules *rules = &ask->request.rules;
    int usual = ask->is_chat || ask->unlimited ? INT32_MAX : COMPLETION_TOKENS;

    // As in llama.cpp, -1 is no limit.
    const char *name = given_name(fields, "max_tokens");
    rules->max_tokens = field_int(p, fields, name, usual, -1, INT32_MAX);
    if (rules->max_tokens < 0) rules->max_tokens = INT32_MAX;

    rules->min_tokens = field_int(p, fields, "min_tokens", 0, 0, rules->max_tokens);
}

static void add_stop(Ask *ask, const cJSON *stop, Problem *p) {
    if (cJSON_IsString(stop) && !*stop->valuestring) return;
    if (!cJSON_IsString(stop) || strlen(stop->valuestring) > MAX_STOP_BYTES ||
        ask->stops.count == MAX_STOPS) {
        problem_set(p, 400, "stop", "stop takes up to %d strings of up to %d bytes", MAX_STOPS,
                    MAX_STOP_BYTES);
        return;
    }
    Slice bytes = ask_keep_bytes(ask, stop->valuestring);
    PUSH(&ask->stops, bytes);
}

static void read_stops(Ask *ask, const cJSON *fields, Problem *p) {
    Rules *rules = &ask->request.rules;

    // One string, or a list of them.
    const cJSON *stops = field(p, fields, "stop", cJSON_String | cJSON_Array);
    const cJSON *stop;
    if (cJSON_IsString(stops)) {
        add_stop(ask, stops, p);
    } else {
        cJSON_ArrayForEach (stop, stops)
            if (!p->status) add_stop(ask, stop, p);
    }
    rules->stops = ask->stops.items;
    rules->n_stops = ask->stops.count;

    // Token ids.
    static const char name[] = "stop_token_ids";
    const int vocab = vocab_size(ask);
    const cJSON *ids = field(p, fields, name, cJSON_Array);
    field_tokens(&ask->stop_ids, p, ids, name);
    if (ask->stop_ids.count > MAX_STOP_IDS || !are_all_below(&ask->stop_ids, vocab))
        problem_set(p, 400, name, "%s takes up to %d ids from 0 to %d", name, MAX_STOP_IDS, vocab - 1);
    rules->stop_ids = ask->stop_ids.items;
    rules->n_stop_ids = ask->stop_ids.count;

    // What becomes of an EOS, of the stop string itself, and of other special tokens.
    rules->ignore_eos = field_bool(p, fields, "ignore_eos", false);
    rules->include_stop = field_bool(p, fields, given_name(fields, "no_stop_trim"), false);
    rules->keep_special = !field_bool(p, fields, "skip_special_tokens", true);
}

static void read_thinking(Ask *ask, const cJSON *fields, Problem *p) {
    const Service *service = ask->service;
    Rules *rules = &ask->request.rules;
    Report *report = &ask->report;

    // Where the thought goes. Only a chat has a place for it apart from the answer.
    bool is_excluded = field_bool(p, json_get(fields, "reasoning"), "exclude", false);
    if (ask->is_chat && !report->hide_reasoning)
        report->hide_reasoning = !field_bool(p, fields, "include_reasoning", !is_excluded);
    report->hold_reasoning = !field_bool(p, fields, "stream_reasoning", true);
    const char *format = field_string(p, fields, "reasoning_format", "");
    bool apart = field_bool(p, fields, "separate_reasoning", strcmp(format, "none") != 0);
    rules->separate_reasoning = ask->is_chat && (apart || report->hide_reasoning);

    // How long it may be, and its last words if it is ended for the model.
    ask->thinking = thinking_read(fields, service->defaults, ask->is_chat ? service->chat : NULL, p);
    rules->answer_reserve = field_int(p, fields, "reserve_answer_tokens", 0, 0, INT32_MAX);
    const char *message = field_string(p, fields, "reasoning_budget_message", NULL);
    if (message && !ask->thinking.is_off) rules->budget_message = ask_keep_bytes(ask, message);
    if (rules->budget_message.length) check_budget_message(service->engine, rules->budget_message, p);
}

// Requests share cached prefixes only if their salts agree. One that asks not to use the cache gets a salt
// that no other has.
static uint64_t read_salt(const cJSON *fields, Problem *p) {
    uint64_t salt = field_bool(p, fields, "cache_prompt", true) ? 0 : fresh_seed();
    for (const char *c = field_string(p, fields, "cache_salt", ""); *c; c++)
        salt = scramble(salt) + (uint8_t)*c;
    for (const char *c = field_string(p, fields, "extra_key", ""); *c; c++)  // SGLang's second salt
        salt = scramble(salt) - (uint8_t)*c;
    return salt;
}

// ---- 4. Reporting -----------------------------------------------------------

static void read_logprobs(Ask *ask, const cJSON *fields, Problem *p) {
    Request *request = &ask->request;
    Report *report = &ask->report;

    // A chat has a switch, `logprobs`, and a count. A completion's `logprobs` is the count.
    const char *name = ask->is_chat ? "top_logprobs" : "logprobs";
    int count = cJSON_IsFalse(json_get(fields, name)) ? -1 : field_int(p, fields, name, -1, 0, MAX_LOGPROBS);
    report->logprobs = ask->is_chat ? field_bool(p, fields, "logprobs", false) : count >= 0;
    if (!report->logprobs && count > 0)
        problem_set(p, 400, "top_logprobs", "top_logprobs needs logprobs to be true");
    request->logprobs = report->logprobs ? MAX(count, 0) : -1;

    // The prompt is scored if that is asked for, or if a completion with logprobs echoes it.
    request->prompt_logprobs = field_int(p, fields, "prompt_logprobs", -1, 0, MAX_LOGPROBS);
    report->prompt_logprobs = request->prompt_logprobs >= 0;
    if (report->prompt_logprobs && report->stream)
        problem_set(p, 400, "prompt_logprobs", "prompt_logprobs cannot be streamed");
    if (report->echo && !ask->is_chat)
        request->prompt_logprobs = MAX(request->prompt_logprobs, request->logprobs);
}

static void read_report(Ask *ask, const cJSON *fields, Problem *p) {
    const Service *service = ask->service;
    Report *report = &ask->report;

    // Streaming.
    const cJSON *options = field(p, fields, "stream_options", cJSON_Object);
    if (!report->stream) report->stream = field_bool(p, fields, "stream", false);
    bool usage_at_end = field_bool(p, options, "include_usage", service->default_usage);
    bool usage_always = field_bool(p, options, "continuous_usage_stats", false);
    report->include_usage = usage_at_end || service->force_usage;
    report->continuous_usage = usage_always || service->force_usage;
    ask->request.whole = !report->stream;

    // The prompt and the tokens themselves.
    report->echo = field_bool(p, fields, "echo", false);
    report->token_ids = field_bool(p, fields, given_name(fields, "return_token_ids"), false);
    report->ids_as_tokens = field_bool(p, fields, "return_tokens_as_token_ids", false);
    read_logprobs(ask, fields, p);
}

// ---- 5. Tools, and the form of the answer -----------------------------------

static void read_tool_choice(ToolChoice *choice, const cJSON *fields, Problem *p) {
    bool is_unsaid = choice->mode == CALLING_UNSAID;
    const cJSON *given = is_unsaid ? field(p, fields, "tool_choice", cJSON_String | cJSON_Object) : NULL;
    if (!choice->single) choice->single = !field_bool(p, fields, "parallel_tool_calls", true);
    if (!is_unsaid) return;

    choice->name = json_string(json_get(given, "function"), "name", NULL);
    if (!given || json_is(fields, "tool_choice", "auto")) {
        choice->mode = CALLING_AUTO;
    } else if (json_is(fields, "tool_choice", "none")) {
        choice->mode = CALLING_NONE;
    } else if (json_is(fields, "tool_choice", "required") || choice->name) {
        choice->mode = CALLING_REQUIRED;
    } else {
        problem_set(p, 400, "tool_choice",
                    "tool_choice must be none, auto, required, or an object with function.name");
    }
}

// The engine's thread looks up types in a tool's schema, so no part of one may take long to search.
static bool is_too_wide(const cJSON *value) {
    int width = 0;
    const cJSON *member;
    cJSON_ArrayForEach (member, value) {
        width++;
        if (width > MAX_SCHEMA_WIDTH || is_too_wide(member)) return true;
    }
    return false;
}

// These hold for the tools of every format.
static void check_tools(const Ask *ask, Problem *p) {
    const ToolChoice *choice = &ask->tool_choice;
    int n_tools = cJSON_GetArraySize(ask->tools);
    if (n_tools > MAX_TOOLS || is_too_wide(ask->tools))
        problem_set(p, 400, "tools", "tools takes up to %d tools, and no list or object of over %d members",
                    MAX_TOOLS, MAX_SCHEMA_WIDTH);

    // Each is a function, and one of them must meet the choice.
    bool can_be_met = false;
    const cJSON *tool;
    cJSON_ArrayForEach (tool, ask->tools) {
        const cJSON *function = json_get(tool, "function");
        const char *name = json_string(function, "name", "");
        if (!*name) problem_set(p, 400, "tools", "each of tools must be a function, with function.name");
        field(p, function, "parameters", cJSON_Object);
        if (!choice->name || !strcmp(name, choice->name)) can_be_met = true;
    }
    if (choice->mode == CALLING_REQUIRED && !can_be_met)
        problem_set(p, 400, "tool_choice", "tool_choice asks for a tool that is not in tools");

    // The model's calls must be of a syntax that the stream can read.
    if (n_tools && choice->mode != CALLING_NONE && !syntax_has_calls(chat_syntax(ask->service->chat)))
        problem_set(p, 400, "tools",
                    "this model's chat template has no known syntax for tool calls. "
                    "Leave out tools, or set tool_choice to none");
}

// SGLang lets a system message bring tools too.
static const cJSON *gather_tools(Ask *ask, const cJSON *fields, Problem *p) {
    cJSON *all = ask_keep(ask, cJSON_CreateArray());
    cJSON *tools = field(p, fields, "tools", cJSON_Array);
    cJSON *tool;
    cJSON_ArrayForEach (tool, tools) cJSON_AddItemReferenceToArray(all, tool);

    const cJSON *messages = json_get(fields, "messages");
    const cJSON *message;
    cJSON_ArrayForEach (message, messages) {
        if (!json_is(message, "role", "system") && !json_is(message, "role", "developer")) continue;
        tools = field(p, message, "tools", cJSON_Array);
        cJSON_ArrayForEach (tool, tools) cJSON_AddItemReferenceToArray(all, tool);
    }
    return all;
}

static void read_tools(Ask *ask, const cJSON *fields, Problem *p) {
    if (!ask->tools) ask->tools = gather_tools(ask, fields, p);
    read_tool_choice(&ask->tool_choice, fields, p);
    check_tools(ask, p);
}

static void read_response_format(Ask *ask, const cJSON *format, Problem *p) {
    const cJSON *schema = json_get(json_get(format, "json_schema"), "schema");
    if (json_is(format, "type", "text")) {
        ask->form = ANSWER_TEXT;
    } else if (json_is(format, "type", "json_object")) {
        ask->form = ANSWER_JSON;
        ask->schema = json_get(format, "schema");
    } else if (json_is(format, "type", "json_schema") && schema) {
        ask->form = ANSWER_JSON;
        ask->schema = schema;
        ask->loose_schema = !json_bool(json_get(format, "json_schema"), "strict", true);
    } else {
        problem_set(
            p, 400, "response_format",
            "response_format must be of the type text, json_object, or json_schema with json_schema.schema");
    }
}

static void read_answer_form(Ask *ask, const cJSON *fields, Problem *p) {
    // vLLM's fields beat all else. Next comes the format's own field, and then response_format.
    if (ask_read_outputs(ask, fields, p) || ask->form != ANSWER_UNSAID) return;
    const cJSON *format = field(p, fields, "response_format", cJSON_Object);
    if (format) {
        read_response_format(ask, format, p);
    } else {
        bool any_object = json_bool(json_get(fields, "structured_outputs"), "json_object", false);
        ask->form = any_object ? ANSWER_JSON : ANSWER_TEXT;
    }
}

// ---- 6. The prompt ----------------------------------------------------------

// The thinking, the tools and the choice among them have been read.
static void read_conversation(Ask *ask, const cJSON *fields, Problem *p) {
    Conversation *c = &ask->conversation;
    c->mode = ask->thinking.mode;
    c->effort = ask->thinking.effort;

    c->add_special = field_bool(p, fields, "add_special_tokens", false);
    if (!c->messages) {
        c->messages = field(p, fields, "messages", cJSON_Array);
        if (!cJSON_GetArraySize(ask->tools)) check_lone_question(c->messages, p);
    }
    if (!c->open_end) c->open_end = field_bool(p, fields, "continue_final_message", false);
    c->generation_prompt = field_bool(p, fields, "add_generation_prompt", !c->open_end);
    c->variables = field(p, fields, "chat_template_kwargs", cJSON_Object);
    c->documents = field(p, fields, "documents", cJSON_Array);

    // A model that is shown tools calls them, so with a tool_choice of none it is shown none.
    c->tools = ask->head_tools ? ask->head_tools : ask->tools;
    if (ask->tool_choice.mode == CALLING_NONE) c->tools = NULL;
}

// No call will follow, so the tools are shown to the template as they are, unchecked.
void ask_read_conversation(Ask *ask, const cJSON *fields, Problem *p) {
    ask->tools = gather_tools(ask, fields, p);
    if (json_is(fields, "tool_choice", "none")) ask->tool_choice.mode = CALLING_NONE;
    read_conversation(ask, fields, p);
}

static void read_prompt(Ask *ask, const cJSON *prompt, const cJSON *fields, Problem *p) {
    if (ask->prompts.count == MAX_CHOICES) {
        problem_set(p, 400, "prompt", "prompt takes up to %d prompts", MAX_CHOICES);
    } else if (cJSON_IsArray(prompt)) {
        field_tokens(ask_add_ids(ask), p, prompt, "prompt");
    } else if (prompt && cJSON_IsString(prompt)) {
        bool add_special = field_bool(p, fields, "add_special_tokens", true);
        ask_add_text(ask, ask_keep_bytes(ask, prompt->valuestring), add_special);
    } else {
        problem_set(p, 400, "prompt", "prompt must be text, token ids, or a list of either");
    }
}

// A completion's prompt is a text or a list of ids, or else a batch: a list of those.
static void read_prompts(Ask *ask, const cJSON *fields, Problem *p) {
    ask->conversation.open_end =
        json_bool(fields, "continue_final_message", false);  // it rules out a grammar
    if (ask->prompts.count || p->status) return;

    const cJSON *given = json_get(fields, "prompt");
    bool is_batch = given && cJSON_IsArray(given) && given->child && !cJSON_IsNumber(given->child);
    if (!is_batch) {
        read_prompt(ask, given, fields, p);
        return;
    }
    for (const cJSON *prompt = given->child; prompt && !p->status; prompt = prompt->next)
        read_prompt(ask, prompt, fields, p);
}

// SGLang's input_ids take the place of the prompt, or of what the template would write.
static void read_input_ids(Ask *ask, const cJSON *fields, Problem *p) {
    const char *name = given_name(fields, "input_ids");
    const cJSON *ids = field(p, fields, name, cJSON_Array);
    if (ids && !ask->prompts.count) field_tokens(ask_add_ids(ask), p, ids, name);
}

static void read_truncation(Ask *ask, const cJSON *fields, Problem *p) {
    const char *side = field_string(p, fields, "truncation_side", "left");
    ask->truncate_right = !strcmp(side, "right");
    if (!ask->truncate_right && strcmp(side, "left"))
        problem_set(p, 400, "truncation_side", "truncation_side must be left or right");

    static const char name[] = "truncate_prompt_tokens";
    if (!json_get(fields, name)) return;
    ask->truncate_to = field_int(p, fields, name, 0, -1, INT32_MAX);
    if (!ask->truncate_to) problem_set(p, 400, name, "%s must be -1, or at least 1", name);
}

// ---- 7. All of them ---------------------------------------------------------

bool ask_read(Ask *ask, const cJSON *body, Problem *p) {
    if (p->status) return false;
    const cJSON *fields = ask_gather_fields(ask, body);
    field(p, fields, "model", cJSON_String);  // any name will do: agents send their vendor's
    refuse_unimplemented(fields, p);

    // How to generate.
    ask->request = engine_defaults(ask->service->engine);
    read_sampling(ask, fields, p);
    read_length(ask, fields, p);
    read_stops(ask, fields, p);
    read_thinking(ask, fields, p);
    ask->request.cache_salt = read_salt(fields, p);
    ask->request.no_disk_cache = !field_bool(p, fields, "cache_prompt", true);
    read_report(ask, fields, p);

    // From what, and in what form.
    read_input_ids(ask, fields, p);
    if (ask->is_chat) {
        read_tools(ask, fields, p);
        read_conversation(ask, fields, p);
    } else {
        read_prompts(ask, fields, p);
    }
    read_answer_form(ask, fields, p);
    read_truncation(ask, fields, p);
    return !p->status;
}
