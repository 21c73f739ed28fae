/* trial_prompts.c: makes the conversations of trial.h from their letters, and renders them. */
#include <stdio.h>

#include "api/trial.h"
#include "lib/unicode.h"

static void add_word(Trial *trial, cJSON *object, const char *name) {
    char word[32];
    snprintf(word, sizeof word, "trial%dx", trial->n_words);
    trial->n_words++;
    cJSON_AddStringToObject(object, name, word);
}

static void add_id(cJSON *object, const char *name, int *count) {
    char id[32];
    snprintf(id, sizeof id, "call_of_the_trial_%d", *count);
    *count += 1;
    cJSON_AddStringToObject(object, name, id);
}

static void add_call(Trial *trial, cJSON *calls, bool is_broken) {
    cJSON *call = json_add_object(calls);
    add_id(call, "id", &trial->n_calls);
    cJSON *function = cJSON_AddObjectToObject(call, "function");
    add_word(trial, function, "name");
    if (is_broken) {
        add_word(trial, function, "arguments");
    } else {
        add_word(trial, cJSON_AddObjectToObject(function, "arguments"), "key");
    }
}

static const char *role_of(char letter) {
    switch (letter) {
    case 'S': return "system";
    case 'D': return "developer";
    case 'U': return "user";
    case 'R': return "tool";
    default: return "assistant";
    }
}

static void add_message(Trial *trial, char letter) {
    cJSON *message = json_add_object(json_get(trial->request, "messages"));
    cJSON_AddStringToObject(message, "role", role_of(letter));
    if (strchr("TWX", letter)) add_word(trial, message, "reasoning_content");
    if (strchr("SDUARMWX", letter)) add_word(trial, message, "content");
    if (letter == 'R') add_id(message, "tool_call_id", &trial->n_results);
    if (!strchr("CPMTBX", letter)) return;

    cJSON *calls = cJSON_AddArrayToObject(message, "tool_calls");
    add_call(trial, calls, letter == 'B');
    if (letter == 'P') add_call(trial, calls, false);
}

Trial trial_new(Slice letters, const char *fields) {
    Trial trial = {.request = cJSON_Parse(fields)};
    cJSON_AddArrayToObject(trial.request, "messages");
    for (size_t i = 0; i < letters.length; i++) add_message(&trial, letters.data[i]);
    return trial;
}

bool render_trial(Text *prompt, const Chat *chat, const Trial *trial) {
    Conversation conversation = {
        .messages = json_get(trial->request, "messages"),
        .tools = json_get(trial->request, "tools"),
        .variables = json_get(trial->request, "chat_template_kwargs"),
        .effort = EFFORT_UNSAID,
        .generation_prompt = json_bool(trial->request, "add_generation_prompt", true)};
    return chat_render(prompt, chat, &conversation, &(Problem){0});
}

Text trial_prompt(const Chat *chat, const char *letters, const char *fields) {
    Trial trial = trial_new(slice_of(letters), fields);
    Text prompt = {0};
    render_trial(&prompt, chat, &trial);
    cJSON_Delete(trial.request);
    return prompt;
}

Slice text_before(const Text *text, const char *word) {
    const char *start = text_slice(text).data;
    const char *found = strstr(start, word);
    return between(start, found ? found : start);
}

Slice trial_in_place_of_word(Slice other, Slice model, const char *word) {
    const char *found = memmem(model.data, model.length, word, strlen(word));
    if (!found) return slice_of("");
    Slice before = between(model.data, found);
    Slice after = between(found + strlen(word), model.data + model.length);
    if (other.length < before.length + after.length) return slice_of("");

    const char *end = other.data + other.length - after.length;
    if (memcmp(other.data, before.data, before.length) || memcmp(end, after.data, after.length))
        return slice_of("");
    return between(other.data + before.length, end);
}
