/* toolbox.c: the tools of a request, as they come and go in its conversation.
 *
 *   1. Stock tools   definitions of those that the vendors leave unsaid
 *   2. Changes       declared, recalled, withdrawn
 *   3. The outcome   what the model is shown, and what it may call */
#include "api/toolbox.h"

#include <stdlib.h>

#include "api/parts.h"

enum { MAX_CHANGES = 20000 };  // each one searches the tools

// ---- 1. Stock tools ---------------------------------------------------------

#define STRING "{\"type\":\"string\"}"
#define INTEGER "{\"type\":\"integer\"}"
#define LIST_OF(item) "{\"type\":\"array\",\"items\":" item "}"
#define OBJECT(properties, required) \
    "{\"type\":\"object\",\"properties\":{" properties "},\"required\":[" required "]}"
#define EDITING                                                                                            \
    "\"path\":" STRING ",\"view_range\":" LIST_OF(INTEGER) ",\"file_text\":" STRING ",\"old_str\":" STRING \
                                                           ",\"new_str\":" STRING                          \
                                                           ",\"insert_line\":" INTEGER                     \
                                                           ",\"insert_text\":" STRING

// clang-format off
static const StockTool stock_tools[] = {
    // OpenAI's.
    {"tool_search", "Finds more tools",
     OBJECT("\"query\":" STRING, "\"query\""),
     .call_type = "tool_search_call", .member = "arguments"},
    {"shell", "Runs shell commands",
     OBJECT("\"commands\":" LIST_OF(STRING) ",\"timeout_ms\":" INTEGER, "\"commands\""),
     .call_type = "shell_call", .member = "action"},
    {"local_shell", "Runs a program, given as the words of its command line",
     OBJECT("\"type\":{\"const\":\"exec\"},\"command\":" LIST_OF(STRING) ",\"env\":{\"type\":\"object\"},"
            "\"working_directory\":" STRING ",\"timeout_ms\":" INTEGER, "\"type\",\"command\",\"env\""),
     .call_type = "local_shell_call", .member = "action"},
    {"apply_patch", "Creates, changes or deletes a file. In a diff, @@ opens a hunk, and each line begins with "
                    "+ if it is added, - if it is removed, or a space if it is context",
     OBJECT("\"type\":{\"enum\":[\"create_file\",\"update_file\",\"delete_file\"]},\"path\":" STRING ","
            "\"diff\":" STRING, "\"type\",\"path\""),
     .call_type = "apply_patch_call", .member = "operation"},

    // Anthropic's.
    {"bash_", "Runs a command in a bash shell that keeps its state, or restarts that shell",
     .parameters = OBJECT("\"command\":" STRING ",\"restart\":{\"type\":\"boolean\"}", "")},
    {"text_editor_", "Views, creates and edits files. str_replace needs an old_str that occurs exactly once",
     .parameters = OBJECT("\"command\":{\"enum\":[\"view\",\"create\",\"str_replace\",\"insert\"]}," EDITING,
                          "\"command\",\"path\"")},
    {"memory_", "Views and edits the files under /memories, which last from one conversation to the next",
     .parameters = OBJECT("\"command\":{\"enum\":[\"view\",\"create\",\"str_replace\",\"insert\",\"delete\","
                          "\"rename\"]}," EDITING ",\"old_path\":" STRING ",\"new_path\":" STRING, "\"command\"")},
};
// clang-format on

const StockTool *find_stock_tool(const char *type) {
    for (const StockTool *stock = stock_tools; stock < stock_tools + COUNT(stock_tools); stock++)
        if (stock->call_type ? !strcmp(type, stock->type) : starts_with(type, stock->type)) return stock;
    return NULL;
}

// ---- 2. Changes -------------------------------------------------------------

const char *tool_shown_name(Ask *ask, const char *space, const char *name) {
    if (!*space) return name;
    Text shown = {0};
    text_printf(&shown, "%s.%s", space, name);
    PUSH(&ask->strings, shown);
    return shown.data;
}

static bool count_change(Toolbox *box) {
    box->n_changes++;
    if (box->n_changes > MAX_CHANGES)
        problem_set(box->problem, 400, "tools", "tools may be changed %d times at most", MAX_CHANGES);
    return !box->problem->status;
}

// {"type": "function", "function": {"name": ..., and then the members of `function`}}
static cJSON *define(const Tool *tool, cJSON *function) {
    cJSON *definition = cJSON_CreateObject();
    cJSON_AddStringToObject(definition, "type", "function");
    cJSON *named = cJSON_AddObjectToObject(definition, "function");
    cJSON_AddStringToObject(named, "name", tool->shown);
    if (tool->stock) {
        cJSON_AddStringToObject(named, "description", tool->stock->description);
        json_set(named, "parameters", cJSON_Parse(tool->stock->parameters));
    }

    while (function->child) {
        cJSON *member = cJSON_DetachItemViaPointer(function, function->child);
        json_set(named, member->string, member);
    }
    cJSON_Delete(function);
    return definition;
}

static void describe_in_head(Toolbox *box, Tool *tool) {
    if (!box->head) box->head = ask_keep(box->ask, cJSON_CreateArray());
    cJSON_AddItemReferenceToArray(box->head, tool->definition);
    tool->is_described = true;
}

// As most templates spell a tool in the head.
static void describe_in_turn(Text *turn, Tool *tool) {
    add_paragraph(turn, "You can now call this tool:\n");
    json_write(turn, tool->definition, &(JsonStyle){.comma = ", ", .colon = ": "});
    tool->is_described = true;
}

// Of two tools with one name, the later stands.
static Tool *keep_tool(Toolbox *box, Tool tool) {
    for (int i = 0; i < box->tools.count; i++) {
        Tool *old = &box->tools.items[i];
        if (strcmp(old->shown, tool.shown)) continue;
        *old = tool;
        return old;
    }
    PUSH(&box->tools, tool);
    return &box->tools.items[box->tools.count - 1];
}

void toolbox_declare(Toolbox *box, Tool tool, cJSON *function, Text *turn) {
    tool.shown = tool_shown_name(box->ask, tool.space, tool.name);
    tool.definition = ask_keep(box->ask, define(&tool, function));
    if (!count_change(box)) return;

    Tool *kept = keep_tool(box, tool);
    if (turn) {
        describe_in_turn(turn, kept);
    } else if (!tool.is_deferred || !box->has_search) {
        describe_in_head(box, kept);
    }
    if (MAX(box->tools.count, cJSON_GetArraySize(box->head)) > MAX_TOOLS)
        problem_set(box->problem, 400, "tools", "tools takes up to %d tools", MAX_TOOLS);
}

static bool is_meant(const Tool *tool, const char *space, const char *name) {
    return (!space || !strcmp(tool->space, space)) && (!name || !strcmp(tool->name, name));
}

static void tell_of(Text *turn, const char *name, const char *news) {
    add_paragraph(turn, "The tool ");
    text_printf(turn, "%s %s.", name, news);
}

void toolbox_recall(Toolbox *box, const char *space, const char *name, Text *turn) {
    if (!count_change(box)) return;
    bool is_told = false;
    for (int i = 0; i < box->tools.count; i++) {
        Tool *tool = &box->tools.items[i];
        if (!is_meant(tool, space, name)) continue;
        tool->is_withdrawn = false;
        if (tool->is_described) continue;
        describe_in_turn(turn, tool);
        is_told = true;
    }
    if (!is_told) tell_of(turn, name ? name : space, "has been loaded");
}

void toolbox_withdraw(Toolbox *box, const char *space, const char *name, Text *turn) {
    if (!count_change(box)) return;
    for (int i = 0; i < box->tools.count; i++)
        if (is_meant(&box->tools.items[i], space, name)) box->tools.items[i].is_withdrawn = true;

    if (name || space) {
        tell_of(turn, name ? name : space, "can no longer be called");
    } else {
        add_paragraph(turn, "The tools that were on offer until now can no longer be called.");
    }
}

// ---- 3. The outcome ---------------------------------------------------------

// Models often leave out a namespace. That will do where only one tool has the name.
static void allow_bare_names(const Toolbox *box, cJSON *callable) {
    int room = MAX_TOOLS - box->tools.count;
    for (int i = 0; i < box->tools.count && room > 0; i++) {
        const Tool *tool = &box->tools.items[i];
        if (!*tool->space || tool->is_withdrawn || toolbox_find(box, slice_of(tool->name)) != tool) continue;
        cJSON *alias = cJSON_Duplicate(tool->definition, true);
        json_set(json_get(alias, "function"), "name", cJSON_CreateString(tool->name));
        cJSON_AddItemToArray(callable, alias);
        room--;
    }
}

void toolbox_close(Toolbox *box) {
    Ask *ask = box->ask;
    cJSON *callable = ask_keep(ask, cJSON_CreateArray());
    const char *forced = ask->tool_choice.name;

    // A template explains how to make a call only if it is given tools, so the head must not stay empty.
    bool is_head_empty = !box->head;
    for (int i = 0; i < box->tools.count; i++) {
        Tool *tool = &box->tools.items[i];
        if (tool->is_withdrawn) continue;
        cJSON_AddItemReferenceToArray(callable, tool->definition);
        bool is_forced = forced && !strcmp(forced, tool->shown);
        if (is_head_empty || (is_forced && !tool->is_described)) describe_in_head(box, tool);
    }
    if (ask->tool_choice.mode != CALLING_REQUIRED) allow_bare_names(box, callable);
    ask->tools = callable;
    ask->head_tools = box->head;
}

// By the name that is shown, or else by a bare name that is its alone.
const Tool *toolbox_find(const Toolbox *box, Slice called) {
    const Tool *namesake = NULL;
    int n_namesakes = 0;
    for (int i = 0; i < box->tools.count; i++) {
        const Tool *tool = &box->tools.items[i];
        if (slice_is(called, tool->shown)) return tool;
        if (!slice_is(called, tool->name)) continue;
        namesake = tool;
        n_namesakes++;
    }
    return n_namesakes == 1 ? namesake : NULL;
}

void toolbox_free(Toolbox *box) { free(box->tools.items); }
