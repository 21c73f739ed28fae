/* jinja_render.c: walks a template's tree and writes its output.
 *
 *   1. Look-up      names in scopes; attributes and items of values
 *   2. Expressions  and calls of macros
 *   3. Loops        with the `loop` variable, and the freeing of what each pass made
 *   4. Statements
 *   5. Variables    from JSON, and the limits that grow with them */
#include <string.h>

#include "jinja_private.h"

// A larger conversation earns more steps and memory, up to a ceiling. Its size is the bytes of its strings,
// and SIZE_OF_VALUE for each value.
enum {
    MAX_DEPTH = 300,  // fits a stack of 1 MB, even with the sanitizers' large frames
    BASE_STEPS = 20 * 1000 * 1000,
    STEPS_PER_BYTE = 200,
    MAX_STEPS = 500 * 1000 * 1000,
    BASE_MEMORY = 64 << 20,
    MEMORY_PER_BYTE = 32,
    MAX_MEMORY = 1 << 30,
    SIZE_OF_VALUE = 32,
};

// The template, each pass of a loop and each macro or block has a scope; `if` has none.
typedef struct Scope {
    Dict variables;
    struct Scope *outer;
} Scope;

typedef struct Loop {
    const Node *node;
    Scope *scope;
    Value source;  // an array or a range
    Value kept;    // those of its first n_tried items that met the loop's condition
    int n_tried, index;
    size_t age;
} Loop;

typedef enum { GO_ON, BREAK, CONTINUE } Flow;

static Value evaluate(Run *r, Scope *s, const Node *n);
static Flow execute(Run *r, Scope *s, const Node *n);
static Value loop_attribute(Run *r, Loop *loop, Value name);

// ---- 1. Look-up -------------------------------------------------------------

static Scope *new_scope(Run *r, Scope *outer) {
    Scope *s = run_allocate(r, sizeof *s);
    s->outer = outer;
    return s;
}

static Value look_up(Run *r, const Scope *s, Value name) {
    for (; s; s = s->outer) {
        run_spend(r, 1);
        const Value *found = dict_find(r, &s->variables, name);
        if (found) return *found;
    }
    const Builtin *function = builtin_find(FUNCTION, name);
    return function ? (Value){.type = BUILTIN, .builtin = function} : value_undefined(name);
}

// A true attribute, such as a method, or MISSING.
static Value find_attribute(Run *r, Value v, Value name) {
    if (v.type == LOOP) return loop_attribute(r, v.loop, name);
    const Value *member = v.type == NAMESPACE ? dict_find(r, v.dict, name) : NULL;
    if (member) return *member;
    if (v.type != STRING && v.type != DICT) return (Value){0};
    const Builtin *method = builtin_find(v.type == STRING ? STRING_METHOD : DICT_METHOD, name);
    if (!method) return (Value){0};
    Value *self = run_allocate(r, sizeof *self);
    *self = v;
    return (Value){.type = BUILTIN, .builtin = method, .self = self};
}

// A dict's member or a sequence's item, or MISSING.
static Value find_item(Run *r, Value v, Value key) {
    if (v.type == UNDEFINED) value_refuse(r, "something with members", v);
    const Value *member = v.type == DICT ? dict_find(r, v.dict, key) : NULL;
    if (member) return *member;
    bool indexed = v.type == STRING || v.type == LIST || v.type == TUPLE || v.type == RANGE;
    if (!indexed || !is_integer(key)) return (Value){0};
    int length = value_length(r, v);
    int64_t i = key.integer < 0 ? key.integer + length : key.integer;
    if (i < 0 || i >= length) return (Value){0};
    if (v.type != STRING) return array_item(v, (int)i);
    return value_slice(r, v, new_integer(i), new_integer(i + 1), (Value){0});
}

// v.name and v['name'] each fall back on the other. They differ only in which they try first.
static Value value_attribute(Run *r, Value v, Value name) {
    Value found = find_attribute(r, v, name);
    if (found.type == MISSING) found = find_item(r, v, name);
    return found.type == MISSING ? value_undefined(name) : found;
}

Value value_item(Run *r, Value v, Value key) {
    Value found = find_item(r, v, key);
    if (found.type == MISSING && key.type == STRING) found = find_attribute(r, v, key);
    return found.type == MISSING ? value_undefined(key) : found;
}

static void set_attribute(Run *r, Value space, Value name, Value v) {
    if (space.type != NAMESPACE) value_refuse(r, "a namespace to assign to", space);
    bool is_plain = v.type >= NONE && v.type <= FLOAT;
    if (!is_plain || !dict_find(r, space.dict, name)) r->pinned = MIN(r->pinned, space.dict->age);
    dict_set(r, space.dict, name, v);
}

static void assign(Run *r, Scope *s, const Node *target, Value v) {
    if (target->kind == NODE_NAME) {
        dict_set(r, &s->variables, target->value, v);
    } else if (target->kind == NODE_ATTRIBUTE) {
        set_attribute(r, look_up(r, s, target->subject->value), target->value, v);
    } else {
        Value parts = value_list(r, v);
        int i = 0;
        for (target = target->items; target && i < parts.length; target = target->next)
            assign(r, s, target, parts.items[i++]);
        if (target || i < parts.length) run_fail(r, "too %s values to unpack", target ? "few" : "many");
    }
}

// ---- 2. Expressions ---------------------------------------------------------

static void add_named(Run *r, Arguments *a, Value name, Value v) {
    if (name.type != STRING) value_refuse(r, "a string as an argument's name", name);
    if (!a->named) a->named = new_dict(r).dict;
    dict_set(r, a->named, name, v);
}

static void add_spread(Run *r, Arguments *a, Value v) {
    if (v.type != DICT) value_refuse(r, "a dict after '**'", v);
    for (int i = 0; i < v.dict->count; i++) add_named(r, a, v.dict->keys[i], v.dict->values[i]);
}

static Arguments evaluate_arguments(Run *r, Scope *s, const Node *call) {
    Arguments a = {.positional.type = TUPLE};
    for (const Node *n = call->items; n; n = n->next) {
        Value v = evaluate(r, s, n->kind == NODE_KEYWORD || n->kind == NODE_SPREAD ? n->subject : n);
        if (n->kind == NODE_KEYWORD) {
            add_named(r, &a, n->value, v);
        } else if (n->kind == NODE_SPREAD) {
            add_spread(r, &a, v);
        } else {
            array_push(r, &a.positional, v);
        }
    }
    r->line = call->line;
    return a;
}

static Value capture(Run *r, Scope *s, const Node *body) {
    size_t start = r->out->length;
    execute(r, s, body);
    return string_take(r, start);
}

static Value call_macro(Run *r, Value callee, const Arguments *a) {
    const Node *macro = callee.macro;
    Scope *s = new_scope(r, callee.scope);
    int n_positional = 0, n_named = 0;  // those that a parameter took
    for (const Node *parameter = macro->items; parameter; parameter = parameter->next) {
        const Value *named = dict_find(r, a->named, parameter->value);
        Value v = value_undefined(parameter->value);
        if (n_positional < a->positional.length) {
            v = a->positional.items[n_positional++];
        } else if (named) {
            v = *named;
            n_named++;
        } else if (parameter->subject) {
            v = evaluate(r, s, parameter->subject);
        }
        dict_set(r, &s->variables, parameter->value, v);
    }
    if (n_positional < a->positional.length || (a->named && n_named < a->named->count))
        run_fail(r, "unexpected argument for '%.*s'", SHOWN(macro->value));
    return capture(r, s, macro->body);
}

static Value evaluate_call(Run *r, Scope *s, const Node *n) {
    Value callee = evaluate(r, s, n->subject);
    Arguments a = evaluate_arguments(r, s, n);
    if (callee.type == MACRO) return call_macro(r, callee, &a);
    if (callee.type == BUILTIN)
        return builtin_call(r, callee.builtin, callee.self ? *callee.self : (Value){0}, &a);
    if (callee.type == UNDEFINED && n->subject->kind == NODE_ATTRIBUTE)
        run_fail(r, "unknown method '%.*s'", SHOWN(n->subject->value));
    value_refuse(r, "something to call", callee);
}

static Value apply_builtin(Run *r, Scope *s, const Node *n, Value subject) {
    Arguments a = evaluate_arguments(r, s, n);
    if (!n->builtin)
        run_fail(r, "unknown %s '%.*s'", n->kind == NODE_TEST ? "test" : "filter", SHOWN(n->value));
    return builtin_call(r, n->builtin, subject, &a);
}

static Value evaluate_container(Run *r, Scope *s, const Node *n) {
    Value container = n->kind == NODE_DICT ? new_dict(r) : n->value;
    for (const Node *item = n->items; item; item = item->next) {
        Value v = evaluate(r, s, item);
        if (n->kind == NODE_ARRAY) {
            array_push(r, &container, v);
        } else {
            item = item->next;
            dict_set(r, container.dict, v, evaluate(r, s, item));
        }
    }
    return container;
}

static Value evaluate_slice(Run *r, Scope *s, const Node *n, Value subject) {
    Value start = evaluate(r, s, n->items), stop = evaluate(r, s, n->items->next);
    return value_slice(r, subject, start, stop, evaluate(r, s, n->items->next->next));
}

static Value evaluate_binary(Run *r, Scope *s, const Node *n, Value left) {
    if (n->op == AND || n->op == OR)
        return value_truth(left) == (n->op == OR) ? left : evaluate(r, s, n->items);
    return value_operate(r, n->op, left, evaluate(r, s, n->items));
}

static Value evaluate_comparisons(Run *r, Scope *s, const Node *n, Value left) {
    for (const Node *link = n->items; link; link = link->next) {
        Value right = evaluate(r, s, link->items);
        if (!value_operate(r, link->op, left, right).integer) return new_boolean(false);
        left = right;
    }
    return new_boolean(true);
}

// The nodes that start from the value of their subject.
static Value evaluate_operation(Run *r, Scope *s, const Node *n) {
    Value subject = evaluate(r, s, n->subject);
    switch (n->kind) {
    case NODE_ATTRIBUTE: return value_attribute(r, subject, n->value);
    case NODE_ITEM: return value_item(r, subject, evaluate(r, s, n->items));
    case NODE_SLICE: return evaluate_slice(r, s, n, subject);
    case NODE_NOT: return new_boolean(!value_truth(subject));
    case NODE_NEGATE:
        return value_operate(r, SUBTRACT, subject.type == FLOAT ? new_float(-0.0) : new_integer(0), subject);
    case NODE_BINARY: return evaluate_binary(r, s, n, subject);
    case NODE_COMPARE: return evaluate_comparisons(r, s, n, subject);
    default: return apply_builtin(r, s, n, subject);
    }
}

static Value evaluate_node(Run *r, Scope *s, const Node *n) {
    switch (n->kind) {
    case NODE_LITERAL: return n->value;
    case NODE_NAME: return look_up(r, s, n->value);
    case NODE_ARRAY:
    case NODE_DICT: return evaluate_container(r, s, n);
    case NODE_CALL: return evaluate_call(r, s, n);
    case NODE_BLOCK: return capture(r, new_scope(r, s), n->body);
    case NODE_MACRO: return (Value){.type = MACRO, .macro = n, .scope = s};
    case NODE_CHOICE:
        n = value_truth(evaluate(r, s, n->test)) ? n->body : n->otherwise;
        return n ? evaluate(r, s, n) : value_undefined((Value){0});
    default: return evaluate_operation(r, s, n);
    }
}

static Value evaluate(Run *r, Scope *s, const Node *n) {
    int outer_line = r->line;
    r->line = n->line;
    run_descend(r);
    Value v = evaluate_node(r, s, n);
    r->depth--;
    r->line = outer_line;
    return v;
}

// ---- 3. Loops ---------------------------------------------------------------

// What a pass of a loop allocates is garbage when it ends, unless it was stored in something older: a
// namespace, which then lowers r->pinned to its age. Freeing it keeps a long loop's memory flat.
typedef struct {
    Scope *scope;
    size_t mark, pinned_before;
} Pass;

static Pass begin_pass(Run *r, const Loop *loop, Value item) {
    Pass pass = {.mark = r->used, .pinned_before = r->pinned};
    r->pinned = SIZE_MAX;
    pass.scope = new_scope(r, loop->scope);
    assign(r, pass.scope, loop->node->target, item);
    return pass;
}

static void end_pass(Run *r, Pass pass) {
    if (r->pinned >= pass.mark) run_release(r, pass.mark);
    r->pinned = MIN(r->pinned, pass.pinned_before);
}

// Whether the loop has an item i. Its condition is tried no sooner than needed, since the body may change
// what it reads: {% for m in messages if not ns.done %}.
static bool loop_reaches(Run *r, Loop *loop, int i) {
    while (loop->kept.length <= i && loop->n_tried < loop->source.length) {
        Value item = array_item(loop->source, loop->n_tried++);
        Pass pass = begin_pass(r, loop, item);
        bool keep = value_truth(evaluate(r, pass.scope, loop->node->test));
        end_pass(r, pass);
        if (!keep) continue;
        array_push(r, &loop->kept, item);
        r->pinned = MIN(r->pinned, loop->age);
    }
    return i >= 0 && i < loop->kept.length;
}

static Value loop_attribute(Run *r, Loop *loop, Value name) {
    int i = loop->index;
    if (string_is(name, "index0")) return new_integer(i);
    if (string_is(name, "index")) return new_integer(i + 1);
    if (string_is(name, "first")) return new_boolean(i == 0);
    if (string_is(name, "last")) return new_boolean(!loop_reaches(r, loop, i + 1));
    if (string_is(name, "previtem") || string_is(name, "nextitem")) {
        i += string_is(name, "nextitem") ? 1 : -1;
        return loop_reaches(r, loop, i) ? array_item(loop->kept, i) : value_undefined(name);
    }
    // An error, not undefined: Jinja has more of these, and a silent gap would change the prompt.
    if (!string_is(name, "length")) run_fail(r, "unknown attribute 'loop.%.*s'", SHOWN(name));
    loop_reaches(r, loop, INT32_MAX);
    return new_integer(loop->kept.length);
}

static void execute_for(Run *r, Scope *s, const Node *n) {
    Value source = evaluate(r, s, n->subject);
    if (source.type != RANGE) source = value_list(r, source);
    size_t age = r->used;
    Loop *loop = run_allocate(r, sizeof *loop);
    *loop = (Loop){.node = n, .scope = s, .source = source, .kept.type = LIST, .age = age};
    if (!n->test) {
        loop->kept = source;
        loop->n_tried = source.length;
    }
    Flow flow = GO_ON;
    for (int i = 0; flow != BREAK && loop_reaches(r, loop, i); i++) {
        r->line = n->line;
        loop->index = i;
        Pass pass = begin_pass(r, loop, array_item(loop->kept, i));
        dict_set(r, &pass.scope->variables, string_of("loop"), (Value){.type = LOOP, .loop = loop});
        flow = execute(r, pass.scope, n->body);
        end_pass(r, pass);
    }
}

// ---- 4. Statements ----------------------------------------------------------

static Flow execute_if(Run *r, Scope *s, const Node *n) {
    while (!value_truth(evaluate(r, s, n->test))) {
        n = n->otherwise;
        bool is_elif = n && n->kind == NODE_IF && !n->next;  // a long chain of them needs no recursion
        if (!is_elif) return execute(r, s, n);
    }
    return execute(r, s, n->body);
}

static Flow execute(Run *r, Scope *s, const Node *n) {
    Flow flow = GO_ON;
    run_descend(r);
    for (; n && flow == GO_ON; n = n->next) {
        r->line = n->line;
        switch (n->kind) {
        case NODE_PRINT: value_print(r, evaluate(r, s, n->subject)); break;
        case NODE_SET: assign(r, s, n->target, evaluate(r, s, n->subject)); break;
        case NODE_IF: flow = execute_if(r, s, n); break;
        case NODE_FOR: execute_for(r, s, n); break;
        default: flow = n->kind == NODE_BREAK ? BREAK : CONTINUE;
        }
    }
    r->depth--;
    return flow;
}

// ---- 5. Variables -----------------------------------------------------------

static void earn_limits(Run *r, size_t size) {
    r->max_steps = MIN(r->max_steps + STEPS_PER_BYTE * size, MAX_STEPS);
    r->max_memory = MIN(r->max_memory + MEMORY_PER_BYTE * size, MAX_MEMORY);
}

static Value import_string(Run *r, const char *string) {
    size_t length = strlen(string);
    if (length > MAX_MEMORY) run_fail(r, "a variable is longer than %d MB", MAX_MEMORY >> 20);
    earn_limits(r, length);
    return (Value){.type = STRING, .text = string, .length = (int)length};
}

static Value import_number(const cJSON *json) {
    int64_t integer;
    if (json_is_float(json)) return new_float(json->valuedouble);
    if (json_integer(&integer, json)) return new_integer(integer);
    return (Value){.type = FLOAT, .real = json->valuedouble, .digits = json->valuestring};
}

// cJSON's linked lists become arrays and hash tables, once.
static Value import(Run *r, const cJSON *json) {
    earn_limits(r, SIZE_OF_VALUE);
    if (cJSON_IsString(json)) return import_string(r, json->valuestring);
    if (cJSON_IsNumber(json)) return import_number(json);
    if (cJSON_IsBool(json)) return new_boolean(cJSON_IsTrue(json));
    if (!cJSON_IsArray(json) && !cJSON_IsObject(json)) return (Value){.type = NONE};
    Value container = cJSON_IsObject(json) ? new_dict(r) : (Value){.type = LIST};
    run_descend(r);
    for (const cJSON *child = json->child; child; child = child->next) {
        Value v = import(r, child);
        if (container.type == DICT) dict_set(r, container.dict, import_string(r, child->string), v);
        if (container.type == LIST) array_push(r, &container, v);
    }
    r->depth--;
    return container;
}

static bool render(Run *r, const Template *t, const cJSON *variables) {
    if (setjmp(r->escape)) return false;
    Value given = import(r, variables);
    if (given.type != DICT) value_refuse(r, "an object of variables", given);
    Scope *s = new_scope(r, NULL);
    s->variables = *given.dict;
    execute(r, s, t->body);
    return true;
}

bool jinja_render(Text *out, const Template *t, const cJSON *variables, Error *error) {
    size_t start = out->length;
    Run r = {.error = error, .line = 1, .out = out, .max_depth = MAX_DEPTH};
    r.max_steps = BASE_STEPS;
    r.max_memory = BASE_MEMORY;
    bool ok = render(&r, t, variables);
    run_release(&r, 0);
    text_truncate(out, ok ? out->length : start);
    return ok;
}
