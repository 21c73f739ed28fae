/* schema.c: the grammar of a whole reply: a JSON value, one of some texts, a match, or tool calls.
 *
 * Each file here leans on those below it:
 *
 *     schema.c      a reply
 *     values.c      the values that fit one schema, with numbers.c and string_formats.c
 *     demand.c      what a schema asks of one value, with logic.c and resolver.c
 *     regexp.c      regular expressions, which pattern.c makes deterministic
 *     grammar.c     grammars and their masks, with distinct.c
 *
 *   1. Common rules   and what becomes of a loose schema
 *   2. Answers
 *   3. Calls
 *   4. A whole reply  an answer or calls, and the headers before them
 *   5. Reading        the types of a call's raw values, for whoever reads it back */
#include "schema.h"

#include <stdlib.h>
#include <string.h>

#include "values.h"

enum { LOOSE_WORK = GRAMMAR_MAX_WORK / 4 };  // the most that one loose schema may take

// ---- 1. Common rules --------------------------------------------------------

#define HEX "[0-9a-fA-F]"
#define SURROGATE_PAIR "[dD][89abAB]" HEX "{2}\\\\u[dD][c-fC-F]"
#define CODE_ESCAPE "\\\\u([0-9a-cefA-CEF]" HEX "|[dD][0-7]|" SURROGATE_PAIR ")" HEX "{2}"

// The texts that a regular expression matches from end to end, and then `end`.
static int regexp_rule(Grammar *g, const char *source, int end) {
    Patterns *p = patterns_new(grammar_budget(g));
    Error error;
    int pattern;
    int rule =
        regexp_compile(&pattern, p, source, REGEXP_WHOLE, &error)
            ? pattern_rule(p, g, pattern, (TextForm){.max = UNBOUNDED, .end = end}, GRAMMAR_MAX_WORK / 2)
            : grammar_refuse(g, "%s", error.message);
    patterns_free(p);
    return rule == TOO_INTRICATE ? grammar_refuse(g, "the pattern \"%.200s\" is too complex", source) : rule;
}

static Common common_new(const ReplyShape *shape) {
    Grammar *g = grammar_new();
    Common common = {.g = g, .syntax = &shape->syntax->calls};
    for (Marker marker = NO_MARKER; marker < N_MARKERS; marker++)
        if (!shape->ids || shape->ids[marker] >= 0)
            common.markers[marker] = syntax_marker(shape->syntax, marker);

    common.space = regexp_rule(g, " |\n[ \t]{0,64}", END);
    common.integer = regexp_rule(g, "-?(0|[1-9]\\d{0,19})", END);
    common.number = regexp_rule(g, "-?(0|[1-9]\\d{0,19})(\\.\\d{1,20})?([eE][-+]?[01]?\\d?\\d)?", END);
    common.character = regexp_rule(g, "[^\"\\\\\\x00-\\x1f]|\\\\[\"\\\\/bfnrt]|" CODE_ESCAPE, END);
    return common;
}

// A little white space may come before a value or a call.
static int after_white_space(Grammar *g, int next) { return regexp_rule(g, "[ \n]{0,4}", next); }

// As much of a loose schema as can be had for its share of the work. If that is nothing, the rule
// `otherwise`.
static int loose_rule(const Common *common, const cJSON *schema, Demand d, int otherwise) {
    int64_t *budget = grammar_budget(common->g);
    int64_t held_back = MAX(*budget - LOOSE_WORK, 0);
    *budget -= held_back;
    int rule = *budget > 0 ? values_rule(common, schema, d, true, &(Error){0}) : NEVER;
    *budget = MAX(*budget, 0) + held_back;
    return rule == NEVER ? otherwise : rule;
}

// ---- 2. Answers -------------------------------------------------------------

static int json_rule(Common common, const cJSON *schema, bool is_loose) {
    common.syntax = NULL;  // an answer is plain JSON, however the model spells its calls
    Demand d = {.types = JSON_ANY};
    Error reason = {"the schema is missing"};
    int rule = NEVER;
    if (is_loose) {
        Demand any = {.types = json_is(schema, "type", "object") ? JSON_OBJECTS : JSON_ANY};
        rule = loose_rule(&common, schema, d, values_rule(&common, NULL, any, true, &reason));
    } else if (schema) {
        rule = values_rule(&common, schema, d, false, &reason);
    }
    return rule == NEVER ? grammar_refuse(common.g, "%s", reason.message) : rule;
}

static int choice_rule(Grammar *g, const cJSON *choices) {
    Texts texts = {0};
    for (const cJSON *each = first_of(choices); each && cJSON_IsString(each); each = each->next) {
        PUSH(&texts, (Text){0});
        json_bytes(&texts.items[texts.count - 1], each->valuestring);
    }
    if (!texts.count || texts.count != cJSON_GetArraySize(choices))
        grammar_refuse(g, "the choices must be a list of one or more strings");
    return grammar_any_text(g, texts, END);
}

// The rule for an answer that has a form; else NEVER.
static int answer_rule(const Common *common, const ReplyShape *shape) {
    switch (shape->answer) {
    case JSON_ANSWER: return json_rule(*common, shape->schema, false);
    case LOOSE_JSON_ANSWER: return json_rule(*common, shape->schema, true);
    case CHOICE_ANSWER: return choice_rule(common->g, shape->schema);
    case REGEX_ANSWER: return regexp_rule(common->g, shape->regex, END);
    default: return NEVER;
    }
}

// ---- 3. Calls ---------------------------------------------------------------

// The tools come last, since a loose one may use up what room there is. Until then each has a node that
// waits.
typedef struct {
    const cJSON *function;
    int arguments;
} Callable;

typedef struct {
    Grammar *g;
    const Common *common;
    const CallSyntax *syntax;
    const HeaderSyntax *headers;  // or NULL
    ARRAY(Callable) waiting;
} Calls;

static int literal(Calls *c, const char *text, int next) { return grammar_bytes(c->g, slice_of(text), next); }
static int markup(Calls *c, const char *text, int next) { return markup_rule(c->common, text, next); }

static int quoted_name(Calls *c, const cJSON *name, int next) {
    Text text = {0};
    json_write(&text, name, NULL);
    next = grammar_bytes(c->g, text_slice(&text), next);
    text_free(&text);
    return next;
}

static bool is_strict(const cJSON *function) { return json_bool(function, "strict", false); }

// A name that has no quotes must not hold what would end it.
static bool can_name(const Calls *c, const char *name) {
    if (c->syntax->body == NAME_IN_JSON) return true;
    bool is_in_tag = c->syntax->body == NAME_THEN_PAIRS && c->syntax->name_open && !c->headers;
    return !strpbrk(name, is_in_tag ? NOT_IN_TAGS : NOT_IN_TAGS " \t\r[{");
}

static int arguments_rule(Calls *c, const cJSON *function) {
    if (!json_get(function, "parameters"))
        return markup(c, c->syntax->body == NAME_THEN_PAIRS ? c->syntax->body_close : "{}", END);

    int arguments = grammar_forward(c->g);
    PUSH(&c->waiting, (Callable){.function = function, .arguments = arguments});
    return arguments;
}

// From a tool's name to the end of its arguments.
static int named_rule(Calls *c, const cJSON *function) {
    const CallSyntax *syntax = c->syntax;
    int arguments = arguments_rule(c, function);
    if (syntax->body == NAME_IN_JSON) {
        int keyed = literal(c, syntax->arguments_key, literal(c, ": ", arguments));
        return quoted_name(c, json_get(function, "name"), literal(c, ", ", keyed));
    }

    const char *name = json_string(function, "name", "");
    return literal(c, name, markup(c, syntax->name_close, markup(c, syntax->gap, arguments)));
}

// A whole call, with the text that is the same for every tool put around a `named` rule.
static int framed_rule(Calls *c, int named) {
    const CallSyntax *syntax = c->syntax;

    // After the arguments. Pairs end with a gap of their own.
    int after = markup(c, syntax->close, END);
    bool ends_in_pairs = syntax->body == NAME_THEN_PAIRS && !syntax->body_close;
    if (syntax->close && !ends_in_pairs) after = markup(c, syntax->gap, after);
    if (syntax->body != NAME_THEN_PAIRS)
        after = markup(c, syntax->body == NAME_IN_JSON ? "}" : syntax->body_close, after);

    // Before the name.
    int body = markup(c, syntax->name_open, grammar_call(c->g, named, after));
    if (syntax->body == NAME_IN_JSON)
        body = literal(c, "{", literal(c, syntax->name_key, literal(c, ": ", body)));
    bool begins_with_name = syntax->body != NAME_IN_JSON && !syntax->name_open;
    if (syntax->open && !begins_with_name) body = markup(c, syntax->gap, body);
    return markup(c, syntax->open, body);
}

// A message to one tool, from its header on. Its body may name the tool again.
static int message_rule(Calls *c, const cJSON *function) {
    bool is_named_again = c->syntax->body == NAME_THEN_PAIRS;
    int body = is_named_again ? framed_rule(c, named_rule(c, function)) : arguments_rule(c, function);

    int rule = NEVER;
    for (size_t i = 0; i < COUNT(c->headers->calls) && c->headers->calls[i].before_name; i++) {
        int after_name = markup(c, c->headers->calls[i].after_name, body);
        int from_name = literal(c, json_string(function, "name", ""), after_name);
        rule = grammar_either(c->g, rule, markup(c, c->headers->calls[i].before_name, from_name));
    }
    return rule;
}

// One call of any of the tools.
static int call_rule(Calls *c, const cJSON *tools) {
    int any_tool = NEVER;
    for (const cJSON *tool = tools->child; tool && grammar_spend(c->g, 64); tool = tool->next) {
        const cJSON *function = json_get(tool, "function");
        const char *name = json_string(function, "name", "");
        if (!*name) return grammar_refuse(c->g, "a tool needs a function with a name");

        if (can_name(c, name)) {
            int rule = c->headers ? message_rule(c, function) : named_rule(c, function);
            any_tool = grammar_either(c->g, any_tool, rule);
        } else if (is_strict(function)) {
            grammar_refuse(c->g, "tool \"%.100s\": the name cannot stand in an XML tag, or without quotes",
                           name);
        }
    }
    if (any_tool == NEVER)
        grammar_refuse(c->g, "no tool has a name that can stand in an XML tag, or without quotes");
    return c->headers ? any_tool : framed_rule(c, any_tool);
}

// One call, or if `parallel` one or more, in any list that the syntax puts them in.
static int calls_rule(Calls *c, const cJSON *tools, bool parallel) {
    const CallSyntax *syntax = c->syntax;
    if (syntax->body == NO_CALLS_KNOWN)
        return grammar_refuse(c->g, "this model has no known syntax for tool calls");
    if (!tools || !cJSON_IsArray(tools) || !tools->child)
        return grammar_refuse(c->g, "a tool call needs a list of tools");

    int end = syntax->list_close ? markup(c, syntax->gap, markup(c, syntax->list_close, END)) : END;
    if (syntax->is_json_list) end = literal(c, "]", end);

    int calls = grammar_forward(c->g);
    int more = parallel && syntax->between ? markup(c, syntax->between, calls) : NEVER;
    grammar_define(c->g, calls, grammar_call(c->g, call_rule(c, tools), grammar_either(c->g, end, more)));

    if (syntax->is_json_list) calls = literal(c, "[", calls);
    return syntax->list_open ? markup(c, syntax->list_open, markup(c, syntax->gap, calls)) : calls;
}

// The strict tools first, so that no other can be the cause of their refusal.
static void define_arguments(const Common *common, const Calls *c) {
    Grammar *g = common->g;
    Demand d = {.types = JSON_OBJECTS,
                .spelling = common->syntax->body == NAME_THEN_PAIRS ? AS_PARAMETERS : AS_JSON};
    Error error;
    int any_arguments = values_rule(common, NULL, d, true, &error);

    for (int i = 0; i < c->waiting.count && !grammar_failure(g); i++) {
        Callable tool = c->waiting.items[i];
        if (!is_strict(tool.function)) continue;
        int rule = values_rule(common, json_get(tool.function, "parameters"), d, false, &error);
        if (rule == NEVER)
            grammar_refuse(g, "tool \"%.100s\": %s", json_string(tool.function, "name", ""), error.message);
        grammar_define(g, tool.arguments, rule);
    }

    for (int i = 0; i < c->waiting.count && !grammar_failure(g); i++) {
        Callable tool = c->waiting.items[i];
        if (is_strict(tool.function)) continue;
        grammar_define(g, tool.arguments,
                       loose_rule(common, json_get(tool.function, "parameters"), d, any_arguments));
    }
}

// ---- 4. A whole reply -------------------------------------------------------

// Any text, and then `next`. It cannot hold a marker, nor the tag that begins a call where that is no token.
static int text_rule(const Calls *c, int next) {
    Patterns *p = patterns_new(grammar_budget(c->g));
    bool is_spelt =
        !c->headers && !c->common->markers[OPENING_MARKER] && !c->common->markers[LIST_OPENING_MARKER];
    const char *openers[] = {c->syntax->open, c->syntax->list_open};

    int texts = ANY_TEXT;
    for (size_t i = 0; i < COUNT(openers) && is_spelt; i++)
        if (openers[i])
            texts = pattern_except(p, texts, pattern_search(p, pattern_literal(p, openers[i], ANY_TEXT)));

    int rule = pattern_rule(p, c->g, texts, (TextForm){.max = UNBOUNDED, .end = next}, GRAMMAR_MAX_WORK / 2);
    patterns_free(p);
    return rule == TOO_INTRICATE ? grammar_refuse(c->g, "the schema is too large") : rule;
}

// Between a pair of markers, a thought is none of the grammar's business.
static int plain_reply_rule(Calls *c, const ReplyShape *shape, int answer, int calls) {
    if (shape->answer != ANY_ANSWER)
        return grammar_either(c->g, answer, calls == NEVER ? NEVER : after_white_space(c->g, calls));

    int reply = grammar_forward(c->g);
    int after_text = grammar_either(c->g, END, grammar_call(c->g, calls, reply));
    return grammar_define(c->g, reply, text_rule(c, after_text));
}

static int next_message(Calls *c, int header) {
    return markup(c, c->headers->start, markup(c, c->headers->role, header));
}

// There is at most one thought, and it comes first. So a budget that ends it has ended the thinking.
static int headed_reply_rule(Calls *c, const ReplyShape *shape, int answer, int calls) {
    const HeaderSyntax *headers = c->headers;
    int message = grammar_forward(c->g);
    int another = markup(c, headers->end, next_message(c, message));

    // Free text may be on any channel but the thought's, and more messages may follow it.
    bool is_free = shape->answer == ANY_ANSWER;
    if (is_free) answer = text_rule(c, grammar_either(c->g, END, another));
    int answers = markup(c, headers->answers[0], answer);
    if (is_free && headers->answers[1])
        answers = grammar_either(c->g, answers, markup(c, headers->answers[1], answer));
    grammar_define(c->g, message, grammar_either(c->g, answers, calls));

    int after_thought = next_message(c, message);
    if (shape->start == AFTER_THOUGHT) return after_thought;
    if (shape->start == IN_ANSWER) return answer == NEVER ? another : answer;
    return grammar_either(c->g, markup(c, shape->syntax->thought.open, after_thought), message);
}

Grammar *schema_compile_reply(const ReplyShape *shape, Error *error) {
    Common common = common_new(shape);
    Grammar *g = common.g;
    Calls c = {.g = g, .common = &common, .syntax = common.syntax};
    if (syntax_has_headers(shape->syntax)) c.headers = &shape->syntax->headers;

    // First the frame, in which a node waits for the answer.
    bool has_form = shape->answer != NO_ANSWER && shape->answer != ANY_ANSWER;
    int value = has_form ? grammar_forward(g) : NEVER;
    bool is_json = shape->answer == JSON_ANSWER || shape->answer == LOOSE_JSON_ANSWER;
    int answer = is_json ? after_white_space(g, value) : value;
    int calls = shape->tools || !has_form ? calls_rule(&c, shape->tools, shape->parallel) : NEVER;
    int start =
        c.headers ? headed_reply_rule(&c, shape, answer, calls) : plain_reply_rule(&c, shape, answer, calls);

    // Then the schemas, which may use up all the room that is left.
    if (has_form && !grammar_failure(g)) grammar_define(g, value, answer_rule(&common, shape));
    if (calls != NEVER && !grammar_failure(g)) define_arguments(&common, &c);
    free(c.waiting.items);
    return grammar_finish(g, start, error);
}

static Grammar *compile_answer(ReplyShape shape, Error *error) {
    shape.syntax = &syntaxes[JSON_IN_TAGS];
    return schema_compile_reply(&shape, error);
}

Grammar *schema_compile(const cJSON *schema, Error *error) {
    return compile_answer((ReplyShape){.answer = JSON_ANSWER, .schema = schema}, error);
}

Grammar *schema_compile_loosely(const cJSON *schema, Error *error) {
    return compile_answer((ReplyShape){.answer = LOOSE_JSON_ANSWER, .schema = schema}, error);
}

Grammar *schema_compile_choice(const cJSON *choices, Error *error) {
    return compile_answer((ReplyShape){.answer = CHOICE_ANSWER, .schema = choices}, error);
}

Grammar *schema_compile_regex(const char *source, Error *error) {
    return compile_answer((ReplyShape){.answer = REGEX_ANSWER, .regex = source}, error);
}

Grammar *schema_compile_calls(const cJSON *tools, const Syntax *syntax, bool parallel, Error *error) {
    return schema_compile_reply(&(ReplyShape){.tools = tools, .parallel = parallel, .syntax = syntax}, error);
}

// ---- 5. Reading -------------------------------------------------------------

ParameterNames schema_parameter_names(const cJSON *parameters) {
    Names names = demand_parameter_names(parameters);
    return (ParameterNames){.items = names.items, .count = names.count, .room = names.room};
}

JsonTypes schema_parameter_types(const cJSON *parameters, const char *name) {
    return demand_parameter_types(parameters, name, &(int64_t){0});
}
