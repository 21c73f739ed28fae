/* template.c: any chat template, through the trials that learn its syntax, its switches and its mends. Then a
 * conversation must render, or be refused with a reason. jinja.c is the target for the language itself. */
#include "service.h"

static const char request[] =
    "{\"messages\": [{\"role\": \"developer\", \"content\": \"d\"}, {\"role\": \"user\", \"content\": \"u\"},"
    " {\"role\": \"assistant\", \"content\": \"a\", \"reasoning_content\": \"r\", \"tool_calls\": [{\"id\": \"1\","
    " \"function\": {\"name\": \"f\", \"arguments\": \"{}\"}}]}, {\"role\": \"tool\", \"content\": \"t\"},"
    " {\"role\": \"assistant\", \"content\": \"b\"}], \"tools\": [{\"function\": {\"name\": \"f\"}}]}";

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    // Without the comment, it could be taken for the name of a file.
    Text source = {0};
    text_put(&source, "{#{{#}");
    text_add(&source, data, size);
    Error error = {""};
    Chat *chat = chat_open(engine_checkpoint(tiny_service()->engine), source.data, NULL, &error);
    EXPECT(chat || *error.message);
    text_free(&source);
    if (!chat) return 0;

    cJSON *body = json_parse(request, strlen(request), &error);
    Conversation conversation = {.messages = json_get(body, "messages"),
                                 .tools = size % 2 ? json_get(body, "tools") : NULL,
                                 .mode = size % 3,
                                 .effort = chat_nearest_effort(chat, EFFORT_HIGH),
                                 .open_end = size % 5 == 0,
                                 .generation_prompt = size % 5 != 0};
    Text prompt = {0};
    Problem problem = {0};
    EXPECT(chat_render(&prompt, chat, &conversation, &problem) || *problem.error.message);

    text_free(&prompt);
    cJSON_Delete(body);
    chat_close(chat);
    return 0;
}
