/* template.c: any chat template, through the trials that learn its syntax, its switches and its mends. Then a
 * conversation must render, or be refused with a reason. jinja.c is the target for the language itself. */
#include "lib/jinja.h"
#include "service.h"

static const char request[] =
    "{\"messages\": [{\"role\": \"developer\", \"content\": \"d\"}, {\"role\": \"user\", \"content\": \"u\"},"
    " {\"role\": \"assistant\", \"content\": \"a\", \"reasoning_content\": \"r\", \"tool_calls\": [{\"id\": \"1\","
    " \"function\": {\"name\": \"f\", \"arguments\": \"{}\"}}]}, {\"role\": \"tool\", \"content\": \"t\"},"
    " {\"role\": \"assistant\", \"content\": \"b\"}], \"tools\": [{\"function\": {\"name\": \"f\"}}]}";

// A template that runs into a limit would do so in each of many trials. Once is enough.
static Error limit;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

bool __real_jinja_render_traced(Text *, Text *, const Template *, const cJSON *, Error *);

bool __wrap_jinja_render_traced(Text *out, Text *origins, const Template *t, const cJSON *variables,
                                Error *error) {
    if (*limit.message) return fail(error, "%s", limit.message);
    if (__real_jinja_render_traced(out, origins, t, variables, error)) return true;
    if (strstr(error->message, " more than ")) limit = *error;
    return false;
}

// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    limit = (Error){""};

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
