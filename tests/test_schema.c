/* Schemas and grammars: what is accepted, what is refused, masks and limits. test_schema.py compares with a
 * validator. Here ' stands for " in schemas and texts. */
#include "lib/schema.h"
#include "test.h"

static const char *const pieces[] = {"",  "ab",     "ab", "abc",      "\"a",  "\",",     "\": [",   "]}",
                                     "é", "\xa9\"", "12", "\xf0\x9f", "true", CALL_OPEN, CALL_CLOSE};
enum { N_TOKENS = 256 + COUNT(pieces) };  // every byte, and then those

static Slice token(int id) {
    static char bytes[256];
    if (id >= 256) return slice_of(pieces[id - 256]);
    bytes[id] = (char)id;
    return (Slice){bytes + id, 1};
}

static TokenIndex *small_vocabulary(void) {
    Slice tokens[N_TOKENS];
    for (int id = 0; id < N_TOKENS; id++) tokens[id] = token(id);
    return token_index_new(tokens, N_TOKENS);
}

static cJSON *parse(const char *schema, Error *error) {
    char *text = copy_string(schema);
    for (char *at = text; *at; at++)
        if (*at == '\'') *at = '"';
    cJSON *tree = json_parse(text, strlen(text), error);
    free(text);
    return tree;
}

// With a syntax, `schema` is a list of tools.
static Grammar *compile(const char *schema, const Syntax *syntax, bool parallel, Error *error) {
    cJSON *tree = parse(schema, error);
    if (!tree) return NULL;
    Grammar *g = syntax ? schema_compile_calls(tree, syntax, parallel, error) : schema_compile(tree, error);
    cJSON_Delete(tree);
    return g;
}

static bool feed(Matcher *m, const char *text) {
    while (*text && matcher_accept(m, *text == '\'' ? '"' : (uint8_t)*text)) text++;
    return !*text;
}

static bool accepts(const Grammar *g, const char *text) {
    TokenIndex *v = small_vocabulary();
    Matcher *m = matcher_new(g, v);
    bool accepted = feed(m, text) && matcher_complete(m);
    matcher_free(m);
    token_index_free(v);
    return accepted;
}

static bool allows(Matcher *m, int id) { return matcher_allowed(m)[id / 64] >> id % 64 & 1; }

static void repeat(Text *out, const char *piece, int n) {
    while (n--) text_put(out, piece);
}

TEST(schemas_accept_and_reject) {
    static const struct {
        const char *schema, *good[4], *bad[5];
    } cases[] = {
        {"true",
         {"\n\n[1, {'a': null}]", "-0.5e+10", "'\\ud83e\\udda9'"},
         {"     1", "[1,]", "01", "1e999", "[1,  2]"}},
        {"{'type':'string','minLength':2,'maxLength':2}",
         {"'é🦩'", "'\\n\\u00e9'"},
         {"'é'", "'abc'", "'a\\ud83e'", "'a\xed\xa0\x80'", "'a\xc0\x80'"}},
        {"{'type':'integer','minimum':-12,'exclusiveMaximum':300}",
         {"-12", "0", "299"},
         {"-13", "300", "1.5", "-"}},
        {"{'type':'number','exclusiveMinimum':0.3,'maximum':1}",
         {"0.31", "1.000"},
         {"0.30000000000000000001", "1.01"}},
        {"{'type':'integer','maximum':9223372036854775807}",
         {"9223372036854775807"},
         {"9223372036854775808"}},
        {"{'allOf':[{'multipleOf':4},{'multipleOf':6}]}", {"12", "-36", "null"}, {"8", "18"}},
        {"{'enum':['ab','a','abc','b','ab',1,12,-1]}",
         {"'a'", "'abc'", "1", "12"},
         {"''", "'ac'", "'bc'", "2", "-12"}},
        {"{'pattern':'^[a-z]+ .{2,20}$'}", {"'ab c d'"}, {"'ab c'"}},
        {"{'pattern':'^.{2,4000}$'}", {"'ab'"}, {"'a'"}},
        {"{'enum':['a','abc',1,null],'type':'string','minLength':2}", {"'abc'"}, {"'a'", "1", "null"}},
        {"{'properties':{'a':{},'b':{},'c':false},'required':['b']}",
         {"{'b':1}", "{ 'a': 1,\n'b': 2 }"},
         {"{}", "{'a':1}", "{'b':1,'b':1}", "{'b':1,'c':1}"}},
        {"{'properties':{'a':{'type':'null'}},'additionalProperties':{'type':'integer'}}",
         {"{'a':null,'ab':1,'':2}"},
         {"{'a':1}", "{'\\u0061':1}", "{'b':null}"}},
        {"{'prefixItems':[{'const':1}],'items':{'const':2},'minItems':2,'maxItems':3}",
         {"[1,2]", "[1,2,2]"},
         {"[]", "[1]", "[2,2]", "[1,2,2,2]"}},
        {"{'$ref':'#/$defs/a%20b','$defs':{'a b':{'type':'array','items':{'$ref':'#'}}}}",
         {"[[],[[]]]"},
         {"[1]", "[[]"}},
        {"{'pattern':'^(?!ab$)[a-c]{2}$|é'}", {"'ac'", "'xéx'"}, {"'ab'", "'acc'", "''"}},
        {"{'format':'date'}",
         {"'2024-02-29'", "'2000-02-29'"},
         {"'1900-02-29'", "'2023-04-31'", "'0000-01-01'"}},
        {"{'enum required':[],'format':'colour','x-':{'not':{}},'then':false}", {"'teal'", "{}"}, {"teal"}},
        {"{'not':{'enum':['a',1,true]}}",
         {"'ab'", "1.5", "false", "null"},
         {"'a'", "'\\u0061'", "1.0", "true"}},
        {"{'properties':{'a':{},'b':{},'c':{}},'minProperties':2,'maxProperties':2}",
         {"{'a':1,'b':1}", "{'a':1,'c':1}", "{'b':1,'c':1}"},
         {"{}", "{'c':1}", "{'a':1,'b':1,'c':1}"}},
        {"{'minProperties':2}",
         {"{'a':{'a':1},'ab':'a'}"},
         {"{'a':1}", "{'a':1,'a':2}", "{'a':1,'\\u0061':2}"}},
        {"{'properties':{'k':{},'n':{}},'if':{'properties':{'k':{'const':1}}},'then':{'required':['n']}}",
         {"{'k':1,'n':1}", "{'k':2}"},
         {"{'k':1}"}},
        {"{'format':'hostname'}", {"'a-1.example.org'"}, {"'-a'", "'a..b'"}},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        Error error;
        Grammar *g = compile(cases[i].schema, NULL, false, &error);
        if (!CHECK(g, "%s: %s", cases[i].schema, error.message)) continue;
        for (size_t j = 0; j < COUNT(cases[i].good) && cases[i].good[j]; j++)
            CHECK(accepts(g, cases[i].good[j]), "%s rejects %s", cases[i].schema, cases[i].good[j]);
        for (size_t j = 0; j < COUNT(cases[i].bad) && cases[i].bad[j]; j++)
            CHECK(!accepts(g, cases[i].bad[j]), "%s accepts %s", cases[i].schema, cases[i].bad[j]);
        grammar_free(g);
    }
}

static void check_refused(const char *schema, const Syntax *syntax, const char *reason) {
    Error error = {0};
    Grammar *g = compile(schema, syntax, false, &error);
    CHECK(!g && strstr(error.message, reason), "%.80s: wanted \"%s\", got \"%s\"", schema, reason,
          error.message);
    grammar_free(g);
}

TEST(schemas_are_refused_with_the_reason) {
    static const char *const cases[][2] = {
        {"{'contains':{}}", "\"contains\" is not supported"},
        {"{'properties':{'a':{'items':{'properties':{'b':{'unevaluatedItems':false}}}}}}",
         "property \"a[].b\": "},
        {"{'not':{'multipleOf':2}}", "cannot rule out this \"multipleOf\""},
        {"{'multipleOf':0.12345}", "multipleOf"},
        {"{'uniqueItems':true,'items':{'uniqueItems':true}}", "within another set"},
        {"{'uniqueItems':true,'items':{'type':'object'}}", "name all their properties"},
        {"{'uniqueItems':true,'items':{'anyOf':[{'required':['a','b']},{'required':['b','a']}]}}",
         "two branches"},
        {"{'uniqueItems':true,'minItems':2,'prefixItems':[{},{}]}", "a tuple"},
        {"{'uniqueItems':true,'minItems':4,'items':{'enum':[1,1.0,1.5,null]}}", "more distinct values"},
        {"{'uniqueItems':true,'enum':[[1,1]]}", "also be a set"},
        {"{'minProperties':3,'propertyNames':{'enum':['a','b']}}", "more distinct values"},
        {"{'properties':{'o':{'minProperties':2,'patternProperties':{'^a$':{},'^[bc]$':{'enum':[]}}}}}",
         "property \"o\": \"minProperties\" asks for more distinct values"},
        {"{'items':{'$id':'other.json','items':{'$ref':'#'}}}", "inner \"$id\""},
        {"{'type':'object','required':['a','b'],'properties':{'b':{'type':'object','required':['c'],'properties':{'c':{'enum':[]}}}}}",
         "property \"b.c\": no value"},
        {"{'minimum':'1'}", "wrong type"},
        {"{'maximum':1e999}", "wrong type"},
        {"{'const':[1e999]}", "too large"},
        {"{'maxItems':-1}", "whole number"},
        {"{'type':['text']}", "unknown type"},
        {"{'required':[1]}", "must list strings"},
        {"{'anyOf':[[1]]}", "an object or a boolean"},
        {"{'$ref':'other.json'}", "points to nothing"},
        {"{'$ref':'#/$defs/a'}", "points to nothing"},
        {"{'$ref':'#'}", "cycle"},
        {"{'anyOf':[{'$ref':'#'},{'type':'null'}]}", "cycle"},
        {"false", "no value"},
        {"{'type':'integer','minimum':0.2,'maximum':0.8}", "no value"},
        {"{'type':'string','pattern':'^a{3}$','maxLength':2}", "no value"},
        {"{'type':'object','properties':{'a':{'$ref':'#'}},'required':['a']}", "no value"},
        {"{'pattern':'(a)\\\\1'}", "\\1"},
        {"{'pattern':'(?<=a)b'}", "look-behind"},
        {"{'pattern':'(?m)a'}", "a flag"},
        {"{'pattern':'\\\\p{Nothing}'}", "unknown Unicode property"},
        {"{'pattern':'((?=a))*'}", "too complex"},
        {"{'pattern':'[a'}", "unfinished"},
        {"{'pattern':'(a'}", "unclosed"},
        {"{'pattern':'a)'}", "unmatched"},
        {"{'pattern':'a{2,1}'}", "malformed"},
        {"{'pattern':'((a{999}){999}){999}'}", "too complex"},
        {"{'properties':{'p':{'pattern':'a.{40}$'}}}",
         "property \"p\": the pattern \"a.{40}$\" is too complex"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) check_refused(cases[i][0], NULL, cases[i][1]);
    check_refused("[]", &syntaxes[JSON_IN_TAGS], "a list of tools");
    check_refused("[{'function':{}}]", &syntaxes[JSON_IN_TAGS], "a name");
    check_refused("[{'function':{'name':'a>'}}]", &syntaxes[XML_IN_TAGS], "XML tag");
    check_refused(
        "[{'function':{'name':'f'}},{'function':{'name':'g','strict':true,'parameters':{'properties':{'p':{'contains':{}}}}}}]",
        &syntaxes[JSON_IN_TAGS], "tool \"g\": property \"p\": ");
    check_refused(
        "[{'function':{'name':'f'}},{'function':{'name':'g','strict':true,'parameters':{'type':'null'}}}]",
        &syntaxes[JSON_IN_TAGS], "tool \"g\": no value");
    check_refused("[{'function':{'name':'a'}}]", &(Syntax){0}, "no known syntax");
}

// Definitions 0 to n, each of which refers to the next where its format has %1$d.
static void check_chain_refused(const char *link, int n, const char *reason) {
    Text schema = {0};
    text_put(&schema, "{'$ref':'#/$defs/0','$defs':[");
    for (int i = 1; i <= n; i++) text_printf(&schema, link, i);
    text_put(&schema, "{}]}");
    check_refused(schema.data, NULL, reason);
    text_free(&schema);
}

// A list of n entries, in each of which %d stands for its number.
static Text wide_schema(const char *opening, const char *entry, int n, const char *closing) {
    Text schema = {0};
    for (int i = 0; i < n; i++) {
        text_put(&schema, i ? "," : opening);
        text_printf(&schema, entry, i);
    }
    text_put(&schema, closing);
    return schema;
}

TEST(wide_choices_are_served_or_refused_at_once) {
    static const struct {
        const char *opening, *entry, *closing, *reply, *reason;
        int served, refused;
    } cases[] = {
        {"{'items':{'enum':[", "'a common start %d'", "]}}", "['a common start 7']", "5000 values", 5000,
         5001},
        {"{'properties':{", "'key %d':true", "}}", "{\n 'key 999': 1}", "in one place", 1000, 1300},
        {"{'anyOf':[", "{'const':%d}", "]}", "999", "in one place", 1000, 1300},
    };
    TokenIndex *v = small_vocabulary();
    for (size_t i = 0; i < COUNT(cases); i++) {
        Text schema = wide_schema(cases[i].opening, cases[i].entry, cases[i].refused, cases[i].closing);
        check_refused(schema.data, NULL, cases[i].reason);
        text_free(&schema);
        schema = wide_schema(cases[i].opening, cases[i].entry, cases[i].served, cases[i].closing);
        Error error;
        Grammar *g = compile(schema.data, NULL, false, &error);
        text_free(&schema);
        if (!CHECK(g, "case %zu: %s", i, error.message)) continue;
        Matcher *m = matcher_new(g, v);
        for (const char *at = cases[i].reply; *at; at++) {
            int id = *at == '\'' ? '"' : *at;
            if (!CHECK(allows(m, id) && matcher_accept(m, id), "case %zu stops before %s", i, at)) break;
        }
        CHECK(matcher_complete(m), "case %zu", i);
        matcher_free(m);
        grammar_free(g);
    }
    token_index_free(v);
}

TEST(schemas_have_limits) {
    check_chain_refused("{'items':{'$ref':'#/$defs/%1$d'}},", 300, "256 levels");
    check_chain_refused("{'minimum':1,'$ref':'#/$defs/%1$d'},", 20, "more than 16");
    check_chain_refused("{'allOf':[{'$ref':'#/$defs/%1$d'},{'$ref':'#/$defs/%1$d'}]},", 60, "too complex");
    Text schema = {0};
    text_put(&schema, "{'pattern':'");
    repeat(&schema, "(", 100000);
    text_put(&schema, "'}");
    check_refused(schema.data, NULL, "64 levels");
    text_free(&schema);
}

// Searching each of the three lists for each name would pass the limit on work.
TEST(long_lists_of_names_cost_linear_work) {
    enum { N = 12000 };
    Text schema = {0};
    text_put(&schema, "{'properties':{");
    for (int i = 0; i < N; i++) text_printf(&schema, "%s'%d':{'$ref':'#/$defs/%d'}", i ? "," : "", i, i);
    text_put(&schema, "},'$defs':{");
    for (int i = 0; i < N; i++) text_printf(&schema, "%s'%d':{'type':'null'}", i ? "," : "", i);
    text_put(&schema, "},'required':[");
    for (int i = 0; i < N; i++) text_printf(&schema, "%s'%d'", i ? "," : "", i);
    text_put(&schema, "]}");
    Error error;
    Grammar *g = compile(schema.data, NULL, false, &error);
    text_free(&schema);
    REQUIRE(g, "%s", error.message);
    CHECK(!accepts(g, "{'0': null}"), "the other properties are required too");
    grammar_free(g);
}

TEST(calls_are_spelt_in_each_syntax) {
#define JSON_CALL(text) CALL_OPEN "\n{'name': " text "}\n" CALL_CLOSE
#define XML_CALL(name, text) CALL_OPEN "\n<function=" name ">\n" text "</function>\n" CALL_CLOSE
#define PARAMETER(name, text) "<parameter=" name ">\n" text "\n</parameter>\n"
    static const char tools[] =
        "[{'function':{'name':'f','parameters':{'properties':{'s':{'type':['string','null']},'n':{'type':'integer'},'u':{'type':['string','integer','array'],'minimum':5}},"
        "'required':['s']}}},{'function':{'name':'g'}}]";
    static const struct {
        int row;
        bool parallel, accepted;
        const char *text;
    } cases[] = {
        {JSON_IN_TAGS, false, true, "\n\n" JSON_CALL("'f', 'arguments': {'s': null, 'n': 1}")},
        {JSON_IN_TAGS, false, false, JSON_CALL("'g', 'arguments': {'s': null}")},
        {JSON_IN_TAGS, true, true, JSON_CALL("'g', 'arguments': {}") "\n" JSON_CALL("'g', 'arguments': {}")},
        {JSON_IN_TAGS, false, false,
         JSON_CALL("'g', 'arguments': {}") "\n" JSON_CALL("'g', 'arguments': {}")},
        {XML_IN_TAGS, true, true,
         XML_CALL("f", PARAMETER("s", "<a>\n'b</p") PARAMETER("n", "1")) "\n" XML_CALL("g", "")},
        {XML_IN_TAGS, true, false, XML_CALL("f", PARAMETER("s", "a<</parameter>"))},
        {XML_IN_TAGS, true, false, XML_CALL("f", PARAMETER("s", "") PARAMETER("n", "x"))},
        {XML_IN_TAGS, true, true, XML_CALL("f", PARAMETER("s", "") PARAMETER("u", "1 Main St"))},
        {XML_IN_TAGS, true, true, XML_CALL("f", PARAMETER("s", "") PARAMETER("u", "[1]"))},
        {XML_IN_TAGS, true, true, XML_CALL("f", PARAMETER("s", "") PARAMETER("u", "7"))},
        {XML_IN_TAGS, true, false,
         XML_CALL("f", PARAMETER("s", "") PARAMETER("u", "1"))},  // read as a number
        {XML_IN_TAGS, true, false, XML_CALL("f", PARAMETER("s", "") PARAMETER("u", "[1"))},
        {XML_IN_TAGS, true, false, XML_CALL("f", "")},
        {BARE_JSON, true, true, "{'name': 'f', 'parameters': {'s': 'a'}}"},
        {BARE_JSON, true, false, "{'name': 'g', 'parameters': {}}\n{'name': 'g', 'parameters': {}}"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        Error error;
        Grammar *g = compile(tools, &syntaxes[cases[i].row], cases[i].parallel, &error);
        REQUIRE(g, "%s", error.message);
        CHECK(accepts(g, cases[i].text) == cases[i].accepted, "case %zu", i);
        grammar_free(g);
    }
}

// The reader does not know which branch a value was written for.
TEST(raw_values_are_spelt_for_all_branches) {
    static const char tools[] =
        "[{'function':{'name':'f','strict':true,'parameters':{'anyOf':[{'properties':{'p':{'type':'string'}}},"
        "{'properties':{'p':{'enum':[7,true]}}}]}}},{'function':{'name':'g','parameters':{'$ref':'#'}}},"
        "{'function':{'name':'h','parameters':{'additionalProperties':false}}}]";
    Error error;
    Grammar *g = compile(tools, &syntaxes[XML_IN_TAGS], false, &error);
    REQUIRE(g, "%s", error.message);
    CHECK(accepts(g, XML_CALL("f", PARAMETER("p", "7"))) && accepts(g, XML_CALL("f", PARAMETER("p", "8 a"))),
          "valid");
    CHECK(!accepts(g, XML_CALL("f", PARAMETER("p", "8"))) &&
              !accepts(g, XML_CALL("f", PARAMETER("p", "false"))),
          "a string that would be read as something else");
    CHECK(accepts(g, XML_CALL("g", PARAMETER("any", "a") PARAMETER("other", "[1]"))),
          "a loose tool takes any pairs");
    CHECK(accepts(g, XML_CALL("h", "")) && !accepts(g, XML_CALL("h", PARAMETER("any", "a"))),
          "unless it forbids them");
    grammar_free(g);
}

// The grammar must follow the row, whatever its text is. This one has GLM's tags.
TEST(a_new_row_needs_no_new_code) {
    static const Syntax row = {.calls = {.body = NAME_THEN_PAIRS,
                                         .open = "<c>",
                                         .close = "</c>",
                                         .gap = "",
                                         .name_open = "",
                                         .name_close = "",
                                         .body_close = "",
                                         .key_open = "<arg_key>",
                                         .key_close = "</arg_key><arg_value>",
                                         .value_close = "</arg_value>"}};
    const char *tools =
        "[{'function':{'name':'f','parameters':{'properties':{'s':{'type':'string'}},'required':['s']}}}]";
    Error error;
    Grammar *g = compile(tools, &row, false, &error);
    REQUIRE(g, "%s", error.message);
    CHECK(accepts(g, CALL_OPEN "f<arg_key>s</arg_key><arg_value></parameter></arg_value>" CALL_CLOSE),
          "its own tags");
    CHECK(!accepts(g, CALL_OPEN "f<arg_key>s</arg_key><arg_value></arg_value></arg_value>" CALL_CLOSE),
          "a tag in a value");
    grammar_free(g);
}

TEST(a_parameter_has_the_types_of_its_schema) {
#define OF_P(schema) "{'properties':{'p':" schema "},'$defs':{'a/b c':{'anyOf':[{'type':'string'}]}}}"
    static const struct {
        const char *parameters;
        JsonTypes types;
    } cases[] = {
        {OF_P("{'type':['string','integer']}"), JSON_STRINGS | JSON_INTEGERS},
        {OF_P("{'type':['string','integer'],'enum':['1']}"), JSON_STRINGS},
        {OF_P("{'anyOf':[{'type':'string'},{'const':null}]}"), JSON_STRINGS | JSON_NULLS},
        {OF_P("{'type':'number','nullable':true}"), JSON_NUMBERS | JSON_NULLS},
        {OF_P("{'anyOf':[{'type':'string'},{}]}"), JSON_ANY},
        {OF_P("{'$ref':'#/$defs/a~1b%20c/anyOf/0'}"), JSON_STRINGS},
        // From further out.
        {"{'allOf':[{'required':['q']},{'properties':{'p':{'type':'string'}}}]}", JSON_STRINGS},
        {"{'oneOf':[{'properties':{'p':{'type':'string'}}},{'required':['q']},{'properties':{'p':{'const':1}}}]}",
         JSON_STRINGS | JSON_INTEGERS},
        {"{'patternProperties':{'^p':{'type':'string'}},'additionalProperties':{'type':'null'}}",
         JSON_STRINGS},
        {"{'if':{'required':['q']},'then':{'properties':{'p':{'type':'string'}}}}", JSON_STRINGS},
        // What no strict grammar would take.
        {OF_P("'string'"), JSON_STRINGS},
        {OF_P("{'type':'string','enum':null,'not':{'const':'a'},'contains':[1]}"), JSON_STRINGS},
        {OF_P("[{'type':'string'}]"), JSON_ANY},
        {OF_P("{'$ref':'#/nowhere'}"), JSON_ANY},
        {OF_P("{'allOf':[{'$ref':'#/properties/p'},{'$ref':'#/properties/p'}]}"), JSON_ANY},
        {OF_P("{'anyOf':[{'$ref':'#/properties/p'},{'$ref':'#/properties/p'},{'$ref':'#/properties/p'}]}"),
         JSON_ANY},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        cJSON *parameters = parse(cases[i].parameters, &(Error){0});
        JsonTypes types = schema_parameter_types(parameters, "p");
        CHECK(parameters && types == cases[i].types, "%s gives %d", cases[i].parameters, types);
        cJSON_Delete(parameters);
    }
}

// The trie and its cached masks must say what a new matcher says when it is fed the bytes one by one.
TEST(masks_agree_with_single_bytes) {
    Error error;
    Grammar *g = compile("{'additionalProperties':{'items':{'maxLength':3}}}", NULL, false, &error);
    TokenIndex *v = small_vocabulary();
    Matcher *m = matcher_new(g, v);
    const char *reply = "{\"abé\": [12, \"aé\", true]}";
    for (size_t at = 0; reply[at]; matcher_accept(m, (uint8_t)reply[at++])) {
        CHECK(allows(m, (uint8_t)reply[at]) && !allows(m, 256) && !allows(m, N_TOKENS), "at %zu", at);
        for (int id = 257; id < N_TOKENS; id++) {
            Matcher *fresh = matcher_new(g, v);
            Text text = {0};
            text_printf(&text, "%.*s%s", (int)at, reply, token(id).data);
            CHECK(allows(m, id) == feed(fresh, text.data), "%s", text.data);
            text_free(&text);
            matcher_free(fresh);
        }
    }
    CHECK(matcher_complete(m) && !matcher_accept(m, 256) && !matcher_accept(m, -1) &&
              !matcher_accept(m, N_TOKENS),
          "only the end may follow");
    matcher_free(m);
    token_index_free(v);
    grammar_free(g);
}

// Each level could be either branch until it closes: 2^100 readings, which must share their work.
TEST(ambiguous_recursion_stays_small) {
    Error error;
    Grammar *g = compile(
        "{'anyOf':[{'prefixItems':[{'$ref':'#'},{'const':1}]},{'prefixItems':[{'$ref':'#'},{'const':2}]}]}",
        NULL, false, &error);
    Text reply = {0};
    repeat(&reply, "[", 100);
    text_put(&reply, "0");
    repeat(&reply, ",1],2]", 50);
    CHECK(accepts(g, reply.data), "rejected");
    text_free(&reply);
    grammar_free(g);
}

TEST(a_long_reply_outlives_the_cache) {
    Error error;
    Grammar *g = compile("{'items':{'items':{'maxLength':20000}}}", NULL, false, &error);
    TokenIndex *v = small_vocabulary();
    Matcher *m = matcher_new(g, v);
    bool ok = feed(m, "[['");
    for (int i = 0; i < 20000; i++) ok &= matcher_accept(m, 'a');  // each count is a new state
    CHECK(ok && !allows(m, 'a') && feed(m, "'],[]]") && matcher_complete(m), "it lost its place");
    matcher_free(m);

    m = matcher_new(g, v);
    int depth = 0;
    while (depth < 100000 && matcher_accept(m, '[')) depth++;
    CHECK(depth > 1000 && depth < 100000 && !allows(m, ']') && !matcher_complete(m), "nested %d deep", depth);
    matcher_free(m);
    token_index_free(v);
    grammar_free(g);
}

// Every text of one to four of these letters, so that a mask meets thousands of states.
enum { N_LETTERS = 10, N_WORDS = 10 + 100 + 1000 + 10000 };

static TokenIndex *wordy_vocabulary(void) {
    static char words[N_WORDS][4];
    static Slice tokens[256 + N_WORDS];
    for (int id = 0; id < 256; id++) tokens[id] = token(id);
    for (int i = 0; i < N_WORDS; i++) {
        size_t length = 0;
        for (int rest = i; rest >= 0; rest = rest / N_LETTERS - 1)
            words[i][length++] = (char)('a' + rest % N_LETTERS);
        tokens[256 + i] = (Slice){words[i], length};
    }
    return token_index_new(tokens, 256 + N_WORDS);
}

// Branches that all stay open while each goes its own way. Joined, they cost no more than one. If they cannot
// be joined, the mask falls back on short tokens. Either way the reply goes on.
TEST(a_costly_mask_never_ends_a_reply) {
    static const struct {
        const char *branch;
        int n;
        bool has_long_tokens;
    } cases[] = {
        {"{'pattern':'%1$c.*%1$c'}", 8, true},
        {"{'type':'string','pattern':'%1$c.*%1$c','maxLength':%2$d}", 60, false},
    };
    TokenIndex *v = wordy_vocabulary();
    for (size_t i = 0; i < COUNT(cases); i++) {
        Text schema = {0};
        for (int j = 0; j < cases[i].n; j++) {
            text_put(&schema, j ? "," : "{'anyOf':[");
            text_printf(&schema, cases[i].branch, 'a' + j % N_LETTERS, 100 + j);
        }
        text_put(&schema, "]}");
        Error error;
        Grammar *g = compile(schema.data, NULL, false, &error);
        text_free(&schema);
        if (!CHECK(g, "case %zu: %s", i, error.message)) continue;

        Matcher *m = matcher_new(g, v);
        CHECK(feed(m, "'") && allows(m, 'b') && allows(m, 0xc3) && !allows(m, '"'), "case %zu", i);
        CHECK(allows(m, 256 + N_WORDS - 1) == cases[i].has_long_tokens, "case %zu", i);
        CHECK(feed(m, "bab") && allows(m, '"') && feed(m, "'") && matcher_complete(m), "case %zu", i);
        matcher_free(m);
        grammar_free(g);
    }
    token_index_free(v);
}

// 1,000 branches stay open, each with several ways to go on.
TEST(a_text_with_too_many_readings_keeps_some) {
    Text schema =
        wide_schema("{'anyOf':[", "{'type':'array','maxItems':1%d,'items':{'maxLength':9}}", 1000, "]}");
    Error error;
    Grammar *g = compile(schema.data, NULL, false, &error);
    text_free(&schema);
    REQUIRE(g, "%s", error.message);
    CHECK(accepts(g, "['a', [1]]") && !accepts(g, "['0123456789']"), "wrong verdict");
    grammar_free(g);
}
