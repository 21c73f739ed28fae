/* chat.c: a conversation with no server. The model is lent a clock, and is asked again until it has answered.
 *
 *   make install PREFIX=$HOME/.local
 *   export PKG_CONFIG_PATH=$HOME/.local/lib/pkgconfig
 *   cc examples/chat.c $(pkg-config --cflags --libs ponder libcjson)
 *   ./a.out HuggingFaceTB/SmolLM3-3B "What day is it?" */
#include <cjson/cJSON.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "ponder.h"

enum { MOST_TURNS = 4 };

// A request is the body of /v1/chat/completions. This one lacks only its messages.
static const char settings[] =
    "{\"temperature\": 0, \"max_tokens\": 400, \"thinking_budget\": 64, \"tools\": [{\"type\": \"function\","
    " \"function\": {\"name\": \"clock\", \"description\": \"Tells the date and the time\"}}]}";

static cJSON *add_message(cJSON *messages, const char *role, const char *content) {
    cJSON *message = cJSON_CreateObject();
    cJSON_AddStringToObject(message, "role", role);
    cJSON_AddStringToObject(message, "content", content);
    cJSON_AddItemToArray(messages, message);
    return message;
}

// Adds the answer to the conversation, and after it the result of each of its calls.
static void add_answer(cJSON *messages, const Answer *answer) {
    cJSON_AddItemToArray(messages, cJSON_Parse(answer->message.data));
    for (int i = 0; i < answer->n_calls; i++) {
        const AnswerCall *call = &answer->calls[i];
        fprintf(stderr, "[%s %s]\n", call->name.data, call->arguments.data);

        time_t now = time(NULL);
        const char *result = strcmp(call->name.data, "clock") ? "There is no such tool." : ctime(&now);
        cJSON_AddStringToObject(add_message(messages, "tool", result), "tool_call_id", call->id.data);
    }
}

// Shows one reply as it comes. Returns the number of its calls, or -1 after an error.
static int take_turn(Assistant *assistant, cJSON *request, Error *error) {
    char *json = cJSON_PrintUnformatted(request);
    Turn *turn = assistant_chat(assistant, json, NULL, NULL, error);
    free(json);
    if (!turn) return -1;

    // Leave this loop out, and turn_answer simply waits.
    for (const Event *e = turn_next(turn); e; e = turn_next(turn)) {
        if (e->kind == EVENT_REASONING) fwrite(e->text.data, 1, e->text.length, stderr);
        if (e->kind == EVENT_CONTENT) fwrite(e->text.data, 1, e->text.length, stdout);
        fflush(stdout);
    }

    int n_calls = -1;
    const Answer *answer = turn_answer(turn, 0, error);
    if (answer) {
        printf("\n[%d tokens, %d reasoning]\n", answer->usage.completion, answer->usage.reasoning);
        add_answer(cJSON_GetObjectItem(request, "messages"), answer);
        n_calls = answer->n_calls;
    }
    turn_close(turn);
    return n_calls;
}

static bool converse(Assistant *assistant, const char *question, Error *error) {
    cJSON *request = cJSON_Parse(settings);
    add_message(cJSON_AddArrayToObject(request, "messages"), "user", question);

    int n_calls = 1;
    for (int i = 0; i < MOST_TURNS && n_calls > 0; i++) n_calls = take_turn(assistant, request, error);
    cJSON_Delete(request);
    if (n_calls > 0) return fail(error, "after %d turns, the model is still calling tools", MOST_TURNS);
    return n_calls == 0;
}

int main(int argc, char **argv) {
    Error error = {"usage: chat MODEL QUESTION"};
    Assistant *assistant = argc == 3 ? assistant_open(argv[1], NULL, NULL, &error) : NULL;
    bool ok = assistant && converse(assistant, argv[2], &error);
    if (!ok) fprintf(stderr, "%s\n", error.message);
    assistant_close(assistant);
    return !ok;
}
