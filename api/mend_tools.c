/* mend_tools.c: rewrites a request's tools so that a chat template can show them, as mend.c does messages.
 *
 *   1. Definitions   what a template raises an error on
 *   2. Describing    for a template that never shows them */
#include "api/conversation.h"

// ---- 1. Definitions ---------------------------------------------------------

// The formats ask for no more than a name.
static void complete_function(cJSON *function) {
    if (!json_get(function, "description")) json_set(function, "description", cJSON_CreateString(""));
    if (!json_get(function, "parameters"))
        json_set(function, "parameters", cJSON_Parse("{\"type\":\"object\",\"properties\":{}}"));
}

// gpt-oss's template takes the default of a choice to be a string, though it may be a number or null.
static void write_defaults_as_text(const cJSON *function) {
    const cJSON *properties = json_get(json_get(function, "parameters"), "properties");
    cJSON *property;
    cJSON_ArrayForEach (property, properties) {
        if (!json_get(property, "enum") && !json_get(property, "oneOf")) continue;
        const cJSON *value = cJSON_GetObjectItemCaseSensitive(property, "default");
        if (!value || cJSON_IsString(value)) continue;

        Text text = {0};
        json_write(&text, value, &PYTHON_STYLE);
        json_set(property, "default", cJSON_CreateString(text.data));
        text_free(&text);
    }
}

void tools_mend(cJSON *tools, unsigned mends) {
    const cJSON *tool;
    cJSON_ArrayForEach (tool, tools) {
        cJSON *function = json_get(tool, "function");
        if (!cJSON_IsObject(function)) continue;
        if (mends & COMPLETE_TOOLS) complete_function(function);
        if (mends & DEFAULTS_AS_TEXT) write_defaults_as_text(function);
    }
}

// ---- 2. Describing ----------------------------------------------------------
// DeepSeek's templates write past calls, but leave it to the caller to tell the model of its tools. The
// wording here follows the model card of DeepSeek-V3.1, and the example of a call is the template's own.

static void describe_function(Text *out, const cJSON *function) {
    text_printf(out, "### %s\n", json_string(function, "name", ""));
    text_printf(out, "Description: %s\n\n", json_string(function, "description", ""));

    text_put(out, "Parameters: ");
    if (json_get(function, "parameters")) {
        json_write(out, json_get(function, "parameters"), &PYTHON_STYLE);
    } else {
        text_put(out, "{}");
    }
    text_put(out, "\n\n");
}

void tools_describe(Text *out, const cJSON *tools, const char *example_call) {
    text_put(out, "## Tools\nYou have access to the following tools:\n\n");
    for (const cJSON *tool = tools->child; tool; tool = tool->next)
        describe_function(out, json_get(tool, "function"));

    text_printf(out, "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n%s\n\n", example_call);
    text_put(out, "Where:\n"
                  "- `" EXAMPLE_NAME "` must be an exact match to one of the available tools\n"
                  "- `" EXAMPLE_ARGUMENTS
                  "` must be valid JSON that strictly follows the tool's Parameters Schema");
}
