/* test_reserved.c: lib/calls.c on the syntaxes whose markers are reserved, which is all but Qwen's and
 * Llama's.
 *
 * In these texts ` stands for a double quote and @ for a backtick. A row's markers are tokens of their own,
 * unless a ^ comes before them. */
#include "lib/json.h"
#include "tests/spelling.h"
#include "tests/test.h"

#pragma GCC diagnostic ignored "-Wmissing-field-initializers"  // most cases leave out `how`

// ---- Running the reader -----------------------------------------------------

static const cJSON *offered_tools(void) {
    static cJSON *tools;
    if (tools) return tools;
    Text json = spelt_out(
        "[{`function`:{`name`:`g`}},{`function`:{`name`:`a:b`}},{`function`:{`name`:`f`,`parameters`:{"
        "`properties`:{`s`:{`type`:`string`},`n`:{`type`:`integer`},`o`:{`type`:`object`}}}}}]");
    tools = json_parse(json.data, json.length, &(Error){0});
    text_free(&json);
    return tools;
}

enum {
    EXACT = 1,
    IS_CUT = 2,
    NOT_ENDED = 4,
    NO_TOKENS = 8
};  // the last: the tokenizer has none of the markers

// Muse's and DSML's outer tags are no tokens.
static bool is_token(const Syntax *row, Marker marker, int how) {
    const char *text = syntax_marker(row, marker);
    return text && !(how & NO_TOKENS) && !strstr(text, "function_calls");
}

static Marker marker_at(const char *text, const Syntax *row, int how) {
    for (Marker marker = OPENING_MARKER; marker < N_MARKERS; marker++)
        if (is_token(row, marker, how) && starts_with(text, syntax_marker(row, marker))) return marker;
    return NO_MARKER;
}

// Gives the reader the next token: a marker, or up to `most` other bytes. Returns what is left.
static const char *give_token(CallReader *r, const char *text, const Syntax *row, int how, size_t most) {
    Marker marker = marker_at(text, row, how);
    size_t length = marker ? strlen(syntax_marker(row, marker)) : 1;
    if (*text == '^') text++;
    while (!marker && length < most && text[length] && text[length] != '^' &&
           !marker_at(text + length, row, how))
        length++;

    calls_read(r, (Slice){text, length}, marker);
    return text + length;
}

static void take_pieces(Text *said, CallReader *r) {
    for (Piece piece; calls_take(&piece, r);) {
        if (piece.kind == PIECE_NAME) text_put(said, "[");
        text_add(said, piece.text.data, piece.text.length);
        if (piece.kind == PIECE_NAME) text_put(said, "]");
    }
}

// Gives the text, and each call as [name]arguments. A seed of 0 makes each byte a token.
static Text read_text(const char *text, int row_number, int how, uint64_t seed) {
    const Syntax *row = &syntaxes[row_number];
    int ids[N_MARKERS];
    for (Marker marker = NO_MARKER; marker < N_MARKERS; marker++)
        ids[marker] = is_token(row, marker, how) ? 0 : -1;

    CallRules rules = {.tools = offered_tools(), .own = row, .ids = ids, .exact = how & EXACT};
    Slice tool = slice_of("f");
    if (syntax_has_headers(row)) rules.tool = &tool;
    CallReader *r = calls_open(&rules);

    Text said = {0};
    bool by_byte = !seed;
    while (*text) {
        text = give_token(r, text, row, how, by_byte ? 1 : 1 + random_below(&seed, 24));
        take_pieces(&said, r);
    }
    if (!(how & NOT_ENDED)) calls_end(r, how & IS_CUT);
    take_pieces(&said, r);
    calls_close(r);
    return said;
}

typedef struct {
    const char *written, *said;
    int how;
} Case;

static void check_cases(int row, const Case *cases, size_t n) {
    for (const Case *c = cases; c < cases + n; c++) {
        Text written = spelt_out(c->written);
        Text expected = spelt_out(c->said);
        for (uint64_t seed = 0; seed < 4; seed++) {
            Text said = read_text(written.data, row, c->how, seed);
            CHECK(slice_is(text_slice(&said), expected.data), "%s\n  gave %s", written.data,
                  text_slice(&said).data);
            text_free(&said);
        }
        text_free(&written);
        text_free(&expected);
    }
}

// ---- Each syntax ------------------------------------------------------------

// clang-format off
#define TEN(text) text text text text text text text text text text
#define LONG TEN(TEN("abc"))

#define GEMMA(body) "<|tool_call>call:" body "<tool_call|>"
#define Q(text) "<|`|>" text "<|`|>"

TEST(gemmas_calls_are_read) {
    static const Case cases[] = {
        {"a" GEMMA("f{n:2,s:" Q("x") "}") GEMMA("g{}") "b", "a[f]{`n`:2,`s`:`x`}[g]{}b"},
        {GEMMA("f{o:{b:true,l:[1e-07,null," Q("") ",{k:{}}]}}"), "[f]{`o`:{`b`:true,`l`:[1e-07,null,``,{`k`:{}}]}}"},
        {GEMMA("f{s:" Q("a `b`\\n\n},'é") "}"), "[f]{`s`:`a \\`b\\`\\\\n\\n},'é`}"},
        {GEMMA("f{s:" Q("<tool_call|><|tool_call> ^<|`|>") "}"), "[f]{`s`:`<tool_call|><|tool_call> <|\\`|>`}"},
        {GEMMA("g{first name:1,$é:2," Q("a:b") ":3}"), "[g]{`first name`:1,`$é`:2,`a:b`:3}"},
        {GEMMA("a:b{}"), "[a:b]{}"},
        {GEMMA("f{s:12,n:" Q("12") "}"), "[f]{`s`:`12`,`n`:12}"},
        {"<|tool_call>call:f{s:<|`|>" LONG, "[f]{`s`:`" LONG, NOT_ENDED},

        // Slips that have one meaning.
        {GEMMA("f{ n : 2, `s`: `x`, }"), "[f]{ `n`: 2, `s`: `x`}"},
        {GEMMA("g"), "[g]{}"},
        {"<|tool_call>call:g{}", "[g]{}"},
        {"<|tool_call>{`name`:`g`}<tool_call|>", "[g]{}"},

        // What is no call is text, but for its markers.
        {GEMMA("x{s:" Q("y") "}") "z", "call:x{s: y }z"},
        {GEMMA("f{s:y}"), "call:f{s:y}"},
        {GEMMA("f{s" Q("y") "}"), "call:f{s y }"},
        {GEMMA("f{n:1,n:2}"), "call:f{n:1,n:2}"},
        {GEMMA("f{n:1"), "call:f{n:1"},
        {GEMMA("f(n=1)"), "call:f(n=1)"},
        {"<|tool_call>g{}<tool_call|>", "g{}"},
        {"<|tool_call>call:f{s:<|`|>y", "call:f{s: y", IS_CUT},
        {"a<|`|>b<tool_call|>c", "abc"},
        {"^<|tool_call>call:g{}", "<|tool_call>call:g{}"},
        {"{`name`:`g`}<tool_call|> <function=g></function>", "{`name`:`g`} <function=g></function>"},
    };
    check_cases(MARKED_STRINGS, cases, COUNT(cases));
}

TEST(mistrals_calls_are_read) {
    static const Case cases[] = {
        {"a[TOOL_CALLS]f[ARGS]{`n`: 2}[TOOL_CALLS]g[ARGS]{}", "a[f]{`n`: 2}[g]{}"},
        {"[TOOL_CALLS]f[ARGS]{`s`: `[TOOL_CALLS]g[ARGS]`}", "[f]{`s`: `[TOOL_CALLS]g[ARGS]`}"},
        {"[TOOL_CALLS]g[CALL_ID]abcdef123[ARGS]{}", "[g]{}"},
        {"[TOOL_CALLS] g {} Done.", "[g]{}Done."},
        {"[TOOL_CALLS]g[ARGS]{}", "[g]{}", IS_CUT},
        {"[TOOL_CALLS][{`name`: `g`}, {`name`: `f`, `arguments`: {'n': 1}}]", "[g]{}[f]{`n`: 1}"},
        {"[TOOL_CALLS]f[ARGS]{`n`: 1[TOOL_CALLS]g[ARGS]{}", "f {`n`: 1[g]{}"},
        {"[TOOL_CALLS]g[ARGS]", "g "},
        {"[TOOL_CALLS]g[ARGS][1]", "g [1]"},
        {"No [TOOL_CALLS] is due", "No  is due", NOT_ENDED},
        {"[TOOL_CALLS]" LONG LONG, LONG LONG, NOT_ENDED},
    };
    check_cases(NAME_AND_ARGS, cases, COUNT(cases));
}

#define GLM(body) "<tool_call>" body "</tool_call>"
#define ARG(key, value) "<arg_key>" key "</arg_key><arg_value>" value "</arg_value>"

TEST(glms_calls_are_read) {
    static const Case cases[] = {
        {"a" GLM("f" ARG("s", "12") ARG("n", "12") ARG("o", "{`k`: [1]}")) GLM("g"), "a[f]{`s`:`12`,`n`:12,`o`:{`k`: [1]}}[g]{}"},
        {GLM("f\n<arg_key>s</arg_key>\n<arg_value>x</arg_value>\n") "\n" GLM("g\n"), "[f]{`s`:`x`}[g]{}"},
        {GLM("f" ARG("s", "\n x \n")), "[f]{`s`:`\\n x \\n`}"},
        {GLM("f" ARG("s", "")), "[f]{`s`:``}"},
        {GLM("f" ARG("s", "a</arg_value> b </tool_call> c")), "[f]{`s`:`a</arg_value> b </tool_call> c`}"},
        {GLM("f" ARG("s", "see <arg_key>")), "[f]{`s`:`see <arg_key>`}"},
        {GLM("f" ARG("s", "<arg_key>n</arg_key><arg_value>1")), "[f]{`s`:`<arg_key>n</arg_key><arg_value>1`}", EXACT},
        {GLM("f<arg_key>s</arg_key><arg_value>x" ARG("n", "1")), "[f]{`s`:`x`,`n`:1}"},
        {"<tool_call>f" ARG("n", "1"), "f n  1 "},
        {GLM("f" ARG("s", "x") "<arg_value>1</arg_value>"), "f s  x  1 "},
        {GLM("x" ARG("s", "y")), "x s  y "},
        {GLM("f<arg_key>s</arg_key>y</arg_value>"), "f s y "},
        {GLM("f<arg_key>s<arg_value>y</arg_value>" ARG("n", "1")), "f s y  n  1 "},
        {"<tool_call>g", "g"},
    };
    check_cases(KEYS_AND_VALUES, cases, COUNT(cases));
}

#define LISTED(calls) "<｜tool▁calls▁begin｜>" calls "<｜tool▁calls▁end｜>"
#define DEEPSEEK(body) "<｜tool▁call▁begin｜>" body "<｜tool▁call▁end｜>"
#define FENCED(name, json) DEEPSEEK("function<｜tool▁sep｜>" name "\n@@@json\n" json "\n@@@")

TEST(deepseeks_calls_are_read) {
    static const Case cases[] = {
        {"a" LISTED(DEEPSEEK("f<｜tool▁sep｜>{`n`: 1}") DEEPSEEK("g<｜tool▁sep｜>")) "b", "a[f]{`n`: 1}[g]{}b"},
        {DEEPSEEK("g<｜tool▁sep｜>{}"), "[g]{}"},
        {LISTED(DEEPSEEK("x<｜tool▁sep｜>{}") DEEPSEEK("g<｜tool▁sep｜>{}")), "x {}[g]{}"},
        {LISTED(DEEPSEEK("f<｜tool▁sep｜>1")), "f 1"},
        {LISTED(""), ""},
    };
    check_cases(LISTED_JSON, cases, COUNT(cases));

    static const Case fenced[] = {
        {LISTED(FENCED("f", "{`n`: 1}") "\n" FENCED("g", "{}")), "[f]{`n`: 1}[g]{}"},
        {"a<b" LISTED(FENCED("f", "{`n`: 1}") "\n" FENCED("g", "{}")), "a<b[f]{`n`: 1}[g]{}", NO_TOKENS},
        {LISTED(DEEPSEEK("g<｜tool▁sep｜>{}")), "g {}"},
    };
    check_cases(LISTED_FENCED_JSON, fenced, COUNT(fenced));
}

#define DSML_LIST(calls) "<｜DSML｜function_calls>\n" calls "</｜DSML｜function_calls>"
#define INVOKE(name, pairs) "<｜DSML｜invoke name=`" name "`>\n" pairs "</｜DSML｜invoke>\n"
#define PARAMETER(key, is_string, value) "<｜DSML｜parameter name=`" key "` string=`" is_string "`>" value "</｜DSML｜parameter>\n"

TEST(dsml_says_which_values_are_strings) {
    static const Case cases[] = {
        {DSML_LIST(INVOKE("g", PARAMETER("a", "true", "1") PARAMETER("b", "false", "1")) INVOKE("f", "")), "[g]{`a`:`1`,`b`:1}[f]{}"},
        {DSML_LIST(INVOKE("f", PARAMETER("n", "true", "1") PARAMETER("s", "false", "1"))), "[f]{`n`:1,`s`:`1`}"},
        {DSML_LIST(INVOKE("x", PARAMETER("a", "true", "1"))), "\n x \n a 1 \n \n"},
        {INVOKE("g", ""), "<invoke name=`g`>\n</invoke>\n"},
    };
    check_cases(DSML, cases, COUNT(cases));
}

#define ATEM_CALL(name, pairs) "<atem:function_calls>\n<atem:invoke name=`" name "`>\n" pairs "</atem:invoke>\n</atem:function_calls>"
#define ATEM_PAIR(key, value) "<atem:parameter name=`" key "`>" value "</atem:parameter>\n"

// Here the header has named f.
TEST(the_bodies_of_messages_to_tools_are_read) {
    static const Case harmony[] = {
        {" {`n`: 1}\n", "[f]{`n`: 1}"},
        {"", "[f]{}"},
        {"", "", IS_CUT},
        {"{`n`: 1", "{`n`: 1"},
        {"print(1)", "print(1)"},
    };
    check_cases(HARMONY, harmony, COUNT(harmony));

    static const Case muse[] = {
        {ATEM_CALL("f", ATEM_PAIR("s", " a\n`b`>\n") ATEM_PAIR("n", "1")), "[f]{`s`:` a\\n\\`b\\`>\\n`,`n`:1}"},
        {ATEM_CALL("f", ATEM_PAIR("s", "<atem:function_calls> <a>")), "[f]{`s`:`<atem:function_calls> <a>`}"},
        {"<atem:invoke name=`g`>\n</atem:invoke>", "[g]{}"},
        {ATEM_CALL("x", ATEM_PAIR("s", "y")), "\n x \n s y \n \n"},
        {"Hello", "Hello"},
    };
    check_cases(ATEM, muse, COUNT(muse));
}

static const struct {
    int row;
    const char *written;
} whole_calls[] = {
    {MARKED_STRINGS, GEMMA("f{n:12,s:" Q("xy") "}")},
    {NAME_AND_ARGS, "[TOOL_CALLS]f[ARGS]{`n`:12,`s`:`xy`}"},
    {MARKED_JSON_LIST, "[TOOL_CALLS][{`name`:`f`,`arguments`:{`n`:12,`s`:`xy`}}]"},
    {KEYS_AND_VALUES, GLM("f" ARG("n", "12") ARG("s", "xy"))},
    {LISTED_JSON, LISTED(DEEPSEEK("f<｜tool▁sep｜>{`n`:12,`s`:`xy`}"))},
    {LISTED_FENCED_JSON, LISTED(FENCED("f", "{`n`:12,`s`:`xy`}"))},
    {HARMONY, "{`n`:12,`s`:`xy`}"},
    {ATEM, ATEM_CALL("f", ATEM_PAIR("n", "12") ATEM_PAIR("s", "xy"))},
};
// clang-format on

// ---- Damage -----------------------------------------------------------------

TEST(a_reserved_call_that_is_cut_is_whole_or_shows_no_markup) {
    Text call = spelt_out("[f]{`n`:12,`s`:`xy`}");
    for (size_t i = 0; i < COUNT(whole_calls); i++) {
        const Syntax *row = &syntaxes[whole_calls[i].row];
        Text written = spelt_out(whole_calls[i].written);
        int n_whole = 0;

        // A limit comes between two tokens.
        for (size_t end = 0; end < written.length;) {
            Marker marker = marker_at(written.data + end, row, 0);
            end += marker ? strlen(syntax_marker(row, marker)) : 1;
            Text cut = {0};
            text_add(&cut, written.data, end);

            Text said = read_text(cut.data, whole_calls[i].row, IS_CUT, 0);
            const char *text = text_slice(&said).data;
            bool has_markup =
                strpbrk(text, "<>|") || strstr(text, "[TOOL") || strstr(text, "[ARGS") || strstr(text, "[f]");
            n_whole += !strcmp(text, call.data);
            CHECK(!strcmp(text, call.data) || !has_markup, "%s\n  gave %s", cut.data, text);
            text_free(&said);
            text_free(&cut);
        }
        CHECK(n_whole, "%s is never a call", written.data);
        text_free(&written);
    }
    text_free(&call);
}
