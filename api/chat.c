/* chat.c: opens a model's chat template.
 *
 * The template is found and parsed here, and its habits are learnt by trial (trials.c). After that a Chat is
 * read-only, and render.c turns conversations into prompts with it. */
#include <stdlib.h>

#include "api/conversation.h"
#include "load/checkpoint.h"

static bool read_sources(Chat *chat, const Checkpoint *checkpoint, const char *override, Error *error) {
    if (!override) {
        text_add(&chat->source, checkpoint->chat_template.data, checkpoint->chat_template.length);
        text_add(&chat->tool_source, checkpoint->tool_template.data, checkpoint->tool_template.length);
        if (!chat->source.length) return fail(error, "%s", checkpoint->no_template.message);
        return true;
    }

    // An override is a file's name, unless it looks like a template.
    if (file_exists(override) || (!strstr(override, "{{") && !strstr(override, "{%"))) {
        if (!file_read(&chat->source, override, MAX_TEMPLATE_BYTES, error)) return false;
        if (!chat->source.length) return fail(error, "the chat template %s is empty", override);
        return true;
    }
    text_put(&chat->source, override);
    return true;
}

static Template *parse_template(const Text *source, Error *error) {
    Template *template = jinja_parse(text_slice(source), error);
    if (!template) error_set(error, "the chat template cannot be read: %s", error->message);
    return template;
}

// Leaves chat->template NULL if that fails, with the reason in chat->unusable.
static void load_templates(Chat *chat, const Checkpoint *checkpoint, const char *override) {
    if (!read_sources(chat, checkpoint, override, &chat->unusable)) return;
    if (chat->tool_source.length) {
        chat->tool_template = parse_template(&chat->tool_source, &chat->unusable);
        if (!chat->tool_template) return;
    }
    chat->template = parse_template(&chat->source, &chat->unusable);
}

Chat *chat_open(const Checkpoint *checkpoint, const char *override, const cJSON *defaults, Error *error) {
    Chat *chat = allocate(1, sizeof *chat);
    chat->tokenizer = checkpoint->tokenizer;
    chat->habits.syntax = syntax_without_calls(markers_find(chat->tokenizer).syntax);
    chat->habits.end_of_turn = -1;

    chat->variables = cJSON_Duplicate(checkpoint->special_tokens, true);
    const cJSON *given;
    cJSON_ArrayForEach (given, defaults)
        json_set(chat->variables, given->string, cJSON_Duplicate(given, true));

    // A model with no usable template can still complete text. But a template that was asked for must work.
    load_templates(chat, checkpoint, override);
    if (!chat->template && override) {
        *error = chat->unusable;
        chat_close(chat);
        return NULL;
    }

    if (chat->template) find_habits(chat);
    return chat;
}

const Syntax *chat_syntax(const Chat *chat) { return &chat->habits.syntax; }
bool chat_has_switch(const Chat *chat) { return chat->habits.has_switch; }

// A model with `vocab` logits cannot write an id past them.
const int *chat_end_of_turn(const Chat *chat, int vocab) {
    const int *id = &chat->habits.end_of_turn;
    return *id >= 0 && *id < vocab ? id : NULL;
}

const char *chat_spelt_end(const Chat *chat) { return chat->habits.spelt_end; }

const char *chat_source(const Chat *chat) { return text_slice(&chat->source).data; }
const cJSON *chat_variables(const Chat *chat) { return chat->variables; }

void chat_close(Chat *chat) {
    if (!chat) return;
    if (chat->template) jinja_free(chat->template);
    if (chat->tool_template) jinja_free(chat->tool_template);
    text_free(&chat->source);
    text_free(&chat->tool_source);
    text_free(&chat->habits.example_call);
    text_free(&chat->habits.thinking_prompt);
    cJSON_Delete(chat->variables);
    free(chat);
}
