/* thinking.c: whether the model is to think, and how much. Every spelling of that is read here, once.
 *
 * There are three wishes: a switch, an effort and a budget. A request may state any of them and leave the
 * others to the server's flags. The template carries out what it can, and a budget does the rest. */
#include <stdlib.h>

#include "api/ask.h"

// What an effort means where the template cannot say it. The higher ones have no limit.
static const int effort_budgets[] = {
    [EFFORT_NONE] = 0, [EFFORT_MINIMAL] = 16, [EFFORT_LOW] = 96, [EFFORT_MEDIUM] = 1024};

enum { NO_LIMIT = -1, BUDGET_UNSAID = -2, MAX_BUDGET_MESSAGE = 1024 };

// ---- What one request, or the server, says ----------------------------------

static int read_budget(const cJSON *fields, Problem *p) {
    // Each server and vendor has its own place for it. A later one wins.
    static const struct {
        const char *inside, *name;
    } places[] = {
        {.inside = "reasoning", .name = "max_tokens"},
        {.name = "thinking_budget"},
        {.name = "thinking_budget_tokens"},
        {.name = "reasoning_budget_tokens"},
        {.name = "thinking_token_budget"},
        {.inside = "custom_params", .name = "thinking_budget"},
        {.inside = "thinking", .name = "budget_tokens"},
    };

    int budget = BUDGET_UNSAID;
    for (size_t i = 0; i < COUNT(places); i++) {
        const cJSON *object = places[i].inside ? json_get(fields, places[i].inside) : fields;
        budget = field_int(p, object, places[i].name, budget, NO_LIMIT, INT32_MAX);
    }
    return budget;
}

// A switch under Qwen's name or DeepSeek's, among a request's fields or a template's variables.
static ThinkingMode read_switch(const cJSON *object) {
    const cJSON *value = json_get(object, "enable_thinking");
    if (!value) value = json_get(object, "thinking");
    if (!cJSON_IsBool(value)) return MODE_UNSAID;
    return cJSON_IsTrue(value) ? MODE_ON : MODE_OFF;
}

static Thinking read_wishes(const cJSON *fields, Problem *p) {
    const cJSON *reasoning = json_get(fields, "reasoning");
    const cJSON *thinking = json_get(fields, "thinking");

    const char *effort = field_string(p, reasoning, "reasoning_effort", NULL);
    effort = field_string(p, reasoning, "effort", effort);
    effort = field_string(p, fields, "reasoning_effort", effort);
    Thinking wishes = {.mode = MODE_UNSAID, .effort = find_effort(effort)};
    wishes.budget = read_budget(fields, p);
    if (effort && wishes.effort == EFFORT_UNSAID)
        problem_set(p, 400, "reasoning_effort",
                    "reasoning_effort must be none, minimal, low, medium, high, xhigh or max");

    // An effort is a switch too. If the switches disagree, off wins.
    const char *enabled = json_get(reasoning, "enabled") ? "enabled" : "enable";
    bool said = effort || json_get(reasoning, enabled) || json_get(thinking, "type");
    ThinkingMode plain_switch = read_switch(fields);
    bool off = wishes.effort == EFFORT_NONE || !field_bool(p, reasoning, enabled, true) ||
               json_is(thinking, "type", "disabled") || plain_switch == MODE_OFF;
    if (off) {
        wishes.mode = MODE_OFF;
    } else if (said || plain_switch == MODE_ON) {
        wishes.mode = MODE_ON;
    }
    return wishes;
}

// ---- What comes of both -----------------------------------------------------

// An effort needs no budget where the template takes it, or another that is also less than high.
static int budget_for(Effort effort, const Chat *chat) {
    if (effort == EFFORT_UNSAID || effort >= EFFORT_HIGH) return NO_LIMIT;
    if (effort == EFFORT_NONE) return 0;
    Effort given = chat ? chat_nearest_effort(chat, effort) : EFFORT_UNSAID;
    return given != EFFORT_UNSAID && given < EFFORT_HIGH ? NO_LIMIT : effort_budgets[effort];
}

// A variable reaches the template as it was written, so there a level that is only near is of no use.
static int budget_for_variable(Effort effort, const Chat *chat) {
    if (effort == EFFORT_UNSAID || effort >= EFFORT_HIGH) return NO_LIMIT;
    return effort != EFFORT_NONE && chat_takes_effort(chat, effort) ? NO_LIMIT : effort_budgets[effort];
}

// A budget below 0 is no limit, whether that was said or not.
static int lesser_limit(int a, int b) {
    if (a < 0 && b < 0) return NO_LIMIT;
    if (a < 0 || b < 0) return MAX(a, b);
    return MIN(a, b);
}

Thinking thinking_read(const cJSON *fields, const cJSON *defaults, const Chat *chat, Problem *p) {
    Thinking asked = read_wishes(fields, p);
    Thinking usual = read_wishes(defaults, p);
    const cJSON *own_variables = chat ? json_get(fields, "chat_template_kwargs") : NULL;
    const cJSON *usual_variables = chat ? chat_variables(chat) : NULL;

    // The switch: the request's beats the server's, and a variable of the request beats both.
    Thinking t = {.mode = asked.mode ? asked.mode : usual.mode};
    ThinkingMode by_variable = read_switch(own_variables);
    if (!by_variable && !asked.mode && read_switch(usual_variables) == MODE_OFF) by_variable = MODE_OFF;
    if (by_variable && by_variable != t.mode) t.mode = MODE_UNSAID;

    // The effort, likewise. "none" is only another word for off.
    t.effort = asked.effort != EFFORT_UNSAID ? asked.effort : usual.effort;
    if (t.effort == EFFORT_NONE) t.effort = EFFORT_UNSAID;
    if (t.mode == MODE_OFF) t.effort = EFFORT_NONE;

    // A budget of 0 turns thinking off even where the template has no switch.
    t.is_off = t.mode == MODE_OFF || (by_variable == MODE_OFF && !chat_has_switch(chat));
    if (t.is_off && t.effort != EFFORT_UNSAID) t.effort = EFFORT_NONE;
    if (t.is_off) return t;

    // The efforts that a budget may have to carry out. A template's variable can state one too.
    Effort own_variable = find_effort(json_string(own_variables, "reasoning_effort", NULL));
    Effort usual_variable = find_effort(json_string(usual_variables, "reasoning_effort", NULL));

    // A budget beats an effort from the same source. The server's budget also bounds a request's effort.
    if (asked.budget != BUDGET_UNSAID) {
        t.budget = asked.budget;
    } else if (own_variable != EFFORT_UNSAID) {
        t.budget = lesser_limit(budget_for_variable(own_variable, chat), usual.budget);
    } else if (asked.effort > EFFORT_NONE) {
        t.budget = lesser_limit(budget_for(asked.effort, chat), usual.budget);
    } else if (usual.budget != BUDGET_UNSAID) {
        t.budget = usual.budget;
    } else if (t.effort != EFFORT_UNSAID || t.mode) {
        t.budget = budget_for(t.effort, chat);
    } else {
        t.budget = budget_for_variable(usual_variable, chat);
    }
    return t;
}

bool is_thinking_field(const char *name) {
    static const char *const names[] = {"reasoning_effort",
                                        "reasoning",
                                        "thinking",
                                        "enable_thinking",
                                        "custom_params",
                                        "thinking_budget",
                                        "thinking_budget_tokens",
                                        "thinking_token_budget",
                                        "reasoning_budget_tokens"};
    for (size_t i = 0; i < COUNT(names); i++)
        if (!strcmp(name, names[i])) return true;
    return false;
}

// The message is forced into the thought token by token, so it must be plain words.
bool check_budget_message(const Engine *engine, Slice message, Problem *p) {
    static const char name[] = "reasoning_budget_message";
    const Markers *markers = engine_markers(engine);

    Tokens ids = {0};
    bool ok = message.length <= MAX_BUDGET_MESSAGE && !memchr(message.data, TOKEN_BREAK, message.length);
    if (ok) ok = tokenizer_encode(&ids, markers->tokenizer, message, false, &(Error){0});
    if (!ok) problem_set(p, 400, name, "%s takes up to %d bytes of UTF-8", name, MAX_BUDGET_MESSAGE);

    for (int i = 0; ok && i < ids.count; i++) {
        int id = ids.items[i];
        Slice token = tokenizer_bytes(markers->tokenizer, id);
        if (is_marker(markers, id) || tokenizer_is_control(markers->tokenizer, id))
            ok = refuse(p, name, "%s must not hold %.*s. The end of the thought is added after it", name,
                        (int)token.length, token.data);
    }
    free(ids.items);
    return ok;
}
