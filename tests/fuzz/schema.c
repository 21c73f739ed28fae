/* schema.c: any JSON as a schema, a list of tools or of choices, or a regular expression, in the reply of any
 * syntax. If it compiles, random walks through its grammar must meet no dead end, and each that is a whole
 * answer to a schema must be JSON.
 *
 * An input's first line chooses the syntax and the kind of reply, by its hash. If it is empty, the reply is a
 * plain answer. */
#include "lib/schema.h"
#include "fuzz.h"

// A small budget for compiling, to try more schemas. The linker sends every call of grammar_new here.
Grammar *__real_grammar_new(void);  // NOLINT

Grammar *__wrap_grammar_new(void) {  // NOLINT
    Grammar *g = __real_grammar_new();
    *grammar_budget(g) = GRAMMAR_MAX_WORK / 256;
    return g;
}

static const char *const pieces[] = {"\",", "\":", "]}", "true", "12", "é", "\\ud83e", "\n</parameter>"};
enum { N_TOKENS = 256 + COUNT(pieces) };
enum { MAX_TOKENS = 96 };  // no reply can then nest too deep to parse, or to follow

static Slice tokens[N_TOKENS];

static TokenIndex *small_vocabulary(void) {
    static char bytes[256];
    for (int id = 0; id < N_TOKENS; id++) {
        if (id < 256) bytes[id] = (char)id;
        tokens[id] = id < 256 ? (Slice){bytes + id, 1} : slice_of(pieces[id - 256]);
    }
    return token_index_new(tokens, N_TOKENS);
}

static bool allows(const uint64_t *mask, int id) { return mask[id / 64] >> id % 64 & 1; }

// Any allowed token, or -1. Half the time it is one that closes something, so that replies end.
static int pick(const uint64_t *mask, uint64_t chance) {
    for (const char *closer = "\"]}"; chance & 1 && *closer; closer++)
        if (allows(mask, *closer)) return *closer;
    for (int i = 0; i < N_TOKENS; i++) {
        int id = (int)((chance / 2 + i) % N_TOKENS);
        if (allows(mask, id)) return id;
    }
    return -1;
}

static void walk(const Grammar *g, uint64_t seed, bool must_be_json) {
    static TokenIndex *vocabulary;
    if (!vocabulary) vocabulary = small_vocabulary();

    Matcher *m = matcher_new(g, vocabulary);
    Text reply = {0};
    for (int n = 0; n < MAX_TOKENS; n++) {
        int id = pick(matcher_allowed(m), scramble(seed + n));
        EXPECT(id >= 0 || matcher_complete(m));
        if (id < 0) break;

        text_add(&reply, tokens[id].data, tokens[id].length);
        EXPECT(matcher_accept(m, id));
        if (must_be_json && matcher_complete(m)) EXPECT(is_json(text_slice(&reply)));
    }
    text_free(&reply);
    matcher_free(m);
}

static ReplyShape shape_of(const cJSON *json, Slice line) {
    uint64_t chance = 0;
    for (size_t i = 0; i < line.length; i++) chance = scramble(chance + (uint8_t)line.data[i]);
    ReplyShape shape = {.syntax = &syntaxes[chance % N_SYNTAXES], .start = (chance >> 8) % 3};

    if (cJSON_IsString(json)) {
        shape.answer = REGEX_ANSWER;
        shape.regex = json->valuestring;
    } else if (cJSON_IsArray(json) && !cJSON_IsObject(json->child)) {
        shape.answer = CHOICE_ANSWER;
        shape.schema = json;
    } else if (cJSON_IsArray(json)) {
        shape.answer = shape.syntax->calls.is_reserved && chance >> 16 & 1 ? ANY_ANSWER : NO_ANSWER;
        shape.tools = json;
        shape.parallel = chance >> 17 & 1;
    } else {
        shape.answer = JSON_ANSWER;
        shape.schema = json;
    }
    return shape;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice input = {(const char *)data, size};
    Slice line = take_until(&input, "\n");
    cJSON *json = json_parse(input.data, input.length, &(Error){0});
    if (!json) return 0;

    // A reader of calls must survive any schema too.
    schema_parameter_types(json, "a");
    free((void *)schema_parameter_names(json).items);

    ReplyShape shape = shape_of(json, line);
    Error error = {0};
    Grammar *g = schema_compile_reply(&shape, &error);
    EXPECT(g || *error.message);
    if (!g && shape.answer == JSON_ANSWER) {
        shape.answer = LOOSE_JSON_ANSWER;
        g = schema_compile_reply(&shape, &error);
        EXPECT(g);
    }

    // The grammar keeps no pointer into the schema.
    bool must_be_json = shape.schema && shape.answer != CHOICE_ANSWER && !syntax_has_headers(shape.syntax);
    cJSON_Delete(json);
    if (g && size % 2) grammar_share_masks(g);
    for (uint64_t i = 0; g && i < 2; i++) walk(g, scramble(2 * size + i), must_be_json);
    grammar_free(g);
    return 0;
}
