/* jinja.c: any bytes as a chat template. It must be refused with a reason, or render to UTF-8. */
#include "lib/jinja.c"  // for render(), to run it under lower limits and so try more templates
#include "fuzz.h"

static const char conversation[] =
    "{\"messages\": [{\"role\": \"user\", \"content\": \" H\\u00e9 \\u0000\\ud83e\\udda9\\n\"},"
    " {\"role\": \"assistant\", \"content\": \"<think>a</think> b\", \"tool_calls\": [{\"function\":"
    " {\"name\": \"f\", \"arguments\": {\"k\": [1.0, true, null]}}}]}], \"tools\": null,"
    " \"xs\": [3, -1, 2.5, 18446744073709551615, 1e999], \"d\": {\"b\": \"x\", \"A\": {}, \"\": []}}";

// UTF-8, but for the two odd spellings that jinja.h lets through.
static bool is_text(Slice text) {
    size_t at = utf8_valid_prefix(text.data, text.length);
    while (at < text.length) {
        if (text.data[at] == '\xff') {
            at += 1;
        } else if (starts_with(text.data + at, "\xc0\x80")) {
            at += 2;
        } else {
            return false;
        }
        at += utf8_valid_prefix(text.data + at, text.length - at);
    }
    return !memchr(text.data, 0, text.length);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static cJSON *variables;
    Error error = {0};
    if (!variables) {
        variables = json_parse(conversation, strlen(conversation), &error);
        cJSON_AddStringToObject(variables, "s", "\xff <\xff|end|>");  // a disarmed control token
    }

    Template *t = jinja_parse((Slice){(const char *)data, size}, &error);
    Text out = {0};
    Run r = {.error = &error, .line = 1, .out = &out, .max_memory = 1 << 20, .max_depth = MAX_DEPTH};
    if (t && render(&r, t, variables)) {
        EXPECT(is_text(text_slice(&out)));
        EXPECT(r.depth == 0);
    } else {
        EXPECT(starts_with(error.message, "line ") || starts_with(error.message, "the template "));
    }

    run_release(&r, 0);
    text_free(&r.origins);
    text_free(&out);
    jinja_free(t);
    return 0;
}
