/* test_calls.c: the reader of tool calls, with the two files below it: lib/calls.c, arguments.c and
 * literal.c.
 *
 * In these texts ` stands for a double quote and @ for a backtick. The markers count as tokens of their own,
 * unless a | comes before them. */
#include "lib/arguments.h"
#include "tests/spelling.h"
#include "tests/test.h"

// ---- Running the reader -----------------------------------------------------

static const char tools_json[] =
    "[{`function`:{`name`:`h`}},{`function`:{}},{`function`:{`name`:`i`}},{`function`:{`name`:`g`}},"
    "{`function`:{`name`:`f`,`parameters`:{`properties`:{"
    "`s`:{`type`:`string`},`n`:{`type`:`integer`},`x`:{`type`:`number`},`b`:{`type`:`boolean`},"
    "`l`:{`type`:`array`},`d`:{`type`:`object`},`o`:{`anyOf`:[{`type`:`string`},{`type`:`null`}]},"
    "`u`:{`type`:[`string`,`boolean`,`array`]},`e`:{`$ref`:`#/$defs/E`},`c`:{`const`:`7`},"
    "`w`:{`oneOf`:[{`type`:`integer`},{`type`:`null`}]},`a`:{`allOf`:[{},{`type`:`string`}]},`no`:false,"
    "`loop`:{`$ref`:`#/$defs/L`}},`$defs`:{`E`:{`enum`:[`1`,`2`]},`L`:{`$ref`:`#/$defs/L`}}}}},"
    "{`function`:{`name`:`note`,`parameters`:{`allOf`:[{`$ref`:`#/definitions/N`}],`definitions`:{`N`:{"
    "`properties`:{`title`:{`type`:`string`},`id`:{`type`:`integer`},`tags`:{`type`:`array`},"
    "`style`:{`type`:`object`},`pages`:{`type`:`integer`}}}}}}}]";

static const cJSON *offered_tools(void) {
    static cJSON *tools;
    if (tools) return tools;
    Text json = spelt_out(tools_json);
    tools = json_parse(json.data, json.length, &(Error){0});
    text_free(&json);
    return tools;
}

static const Syntax spaced_row = {.calls = {.body = NAME_THEN_PAIRS,
                                            .open = "<tool_call>",
                                            .close = "</tool_call>",
                                            .gap = " ",
                                            .padding = " ",
                                            .name_open = "<invoke name=\"",
                                            .name_close = "\">",
                                            .body_close = "</invoke>",
                                            .key_open = "<k \"",
                                            .key_close = "\">",
                                            .value_close = "</k>"}};

enum { N_FORGIVEN_ROWS = BARE_JSON + 1 };  // the first rows of the table, in which most slips are mended
enum { LLAMA = 1, EXACT = 2, SINGLE = 4, SPACED = 8, IS_CUT = 16, NOT_ENDED = 32 };

typedef struct {
    Text said;  // the text, and each call as [name]arguments
    Text text, calls;
    CallTally tally;
} Read;

static void free_read(Read *read) {
    text_free(&read->said);
    text_free(&read->text);
    text_free(&read->calls);
}

static void take_pieces(Read *read, CallReader *r) {
    for (Piece piece; calls_take(&piece, r);) {
        Text *outs[] = {&read->said, piece.kind == PIECE_TEXT ? &read->text : &read->calls};
        for (size_t i = 0; i < COUNT(outs); i++) {
            if (piece.kind == PIECE_NAME) text_put(outs[i], "[");
            text_add(outs[i], piece.text.data, piece.text.length);
            if (piece.kind == PIECE_NAME) text_put(outs[i], "]");
        }
        CHECK(piece.text.length, "a piece is empty");
    }
}

static CallReader *open_reader(int how) {
    return calls_open(&(CallRules){.tools = offered_tools(),
                                   .own = how & SPACED ? &spaced_row : &syntaxes[JSON_IN_TAGS],
                                   .bare = how & LLAMA,
                                   .exact = how & EXACT,
                                   .single = how & SINGLE});
}

// Gives the reader the next token: a marker, or up to `most` other bytes. Returns what is left.
static const char *give_token(CallReader *r, const char *text, size_t most) {
    bool opens = starts_with(text, "<tool_call>");
    if (opens || starts_with(text, "</tool_call>")) {
        size_t length = strcspn(text, ">") + 1;
        calls_read(r, (Slice){text, length}, opens ? OPENING_MARKER : CLOSING_MARKER);
        return text + length;
    }

    if (*text == '|') text++;
    size_t length = 1;
    while (length < most && text[length] && text[length] != '|' &&
           !starts_with(text + length, "<tool_call>") && !starts_with(text + length, "</tool_call>"))
        length++;
    calls_read(r, (Slice){text, length}, NO_MARKER);
    return text + length;
}

// A seed of 0 makes each byte a token. Any other cuts the tokens, and takes the pieces, at random.
static Read read_text(const char *text, int how, uint64_t seed) {
    Read read = {0};
    CallReader *r = open_reader(how);
    bool by_byte = !seed;
    while (*text) {
        text = give_token(r, text, by_byte ? 1 : 1 + random_below(&seed, 24));
        if (by_byte || random_below(&seed, 4)) take_pieces(&read, r);
    }
    if (!(how & NOT_ENDED)) calls_end(r, how & IS_CUT);
    take_pieces(&read, r);
    read.tally = calls_tally(r);
    calls_close(r);
    return read;
}

static const char *chars(const Text *text) { return text_slice(text).data; }

// ---- Cases ------------------------------------------------------------------

#define TAGGED(text) "<tool_call>\n" text "\n</tool_call>"
#define JSON(name, arguments) TAGGED("{`name`: `" name "`, `arguments`: " arguments "}")
#define BODY(name, pairs) "<function=" name ">\n" pairs "</function>"
#define XML(name, pairs) TAGGED(BODY(name, pairs))
#define PAIR(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define OPEN_PAIR(key, value) "<parameter=" key ">\n" value "\n"
#define TEN(text) text text text text text text text text text text
#define LONG TEN(TEN("abc"))
#define AS_TEXT NULL  // all that was written

typedef struct {
    const char *written, *said;
    int how;
} Case;

static void check_cases(const Case *cases, size_t n) {
    for (const Case *c = cases; c < cases + n; c++) {
        Text written = spelt_out(c->written);
        Text said = spelt_out(c->said ? c->said : c->written);
        for (char *bar; (bar = strchr(said.data, '|'));) memmove(bar, bar + 1, strlen(bar));

        for (uint64_t seed = 0; seed < 3; seed++) {
            Read read = read_text(written.data, c->how, seed);
            CHECK(!strcmp(chars(&read.said), said.data), "%s\n  gave %s", written.data, chars(&read.said));
            free_read(&read);
        }
        text_free(&written);
        text_free(&said);
    }
}

#pragma GCC diagnostic ignored "-Wmissing-field-initializers"  // most cases need no `how`
// clang-format off

TEST(calls_in_json_are_recovered_or_text) {
    static const Case cases[] = {
        // Well-formed. The arguments stay as they were written.
        {JSON("f", "{ `s` : `é}\\`\\\\\\u00e9\\/` , `l`: [1, {`a`: [] }, -2.5e3],\n\t`b`:false }"), "[f]{ `s` : `é}\\`\\\\\\u00e9\\/` , `l`: [1, {`a`: [] }, -2.5e3],\n\t`b`:false }"},
        {"Hi.\n" JSON("f", "{}") "\n" TAGGED("{`name`:`g`}") "\n\nBye\n", "Hi.\n[f]{}[g]{}Bye\n"},
        {JSON("f", "{`s`: `<tool_call></tool_call> <function=g>`}"), "[f]{`s`: `<tool_call></tool_call> <function=g>`}"},

        // The call's own members.
        {TAGGED("{`arguments`: {`s`: `</tool_call>`}, `id`: [2], `name`: `f`}"), "[f]{`s`: `</tool_call>`}"},
        {TAGGED("{`name`:`f`,`parameters`:{`n`:1}} {`name`:`f`,`args`:{`n`:2}},{`function`:`f`,`input`:{`n`:3}}"), "[f]{`n`:1}[f]{`n`:2}[f]{`n`:3}"},
        {TAGGED("{`id`:`1`,`function`:{`name`:`f`,`arguments`:`{\\`n\\`:1} `},`type`:`function`}"), "[f]{`n`:1}"},
        {JSON("g", "null") JSON("g", "``") JSON("g", "[]"), "[g]{}[g]{}[g]{}"},
        {TAGGED("{`name`:`g`,`name`:`g`,`id`:{}}"), "[g]{}"},
        {TAGGED("{`id`:1,`name`:`note`,`arguments`:{`id`:2}}"), "[note]{`id`:2}"},
        {TAGGED("{`name`:`note`,`id`:2}"), AS_TEXT},
        {JSON("note", "{}") JSON("f", "{`s`: `</tool_call>`}"), "[note]{}[f]{`s`: `</tool_call>`}"},
        {TAGGED("{`name`:`f`,`arguments`:null,`arguments`:{`n`:1}}") JSON("f", "{{`n`:1}}") TAGGED("{`name`:`f`,{}"), AS_TEXT},
        {TAGGED("{`function`:{`name`:`g`},`description`:`a`}"), AS_TEXT},
        {TAGGED("{`name`:`f`,`s`:`a`}"), AS_TEXT},
        {TAGGED("{`name`:`f`,`type`:`a`}"), AS_TEXT},
        {TAGGED("{`name`:`f`,`type`:1}"), AS_TEXT},
        {TAGGED("{`name`:`f`,`name`:`g`}"), AS_TEXT},
        {TAGGED("{`name`:{`name`:`g`}}"), AS_TEXT},
        {TAGGED("{`nam`:`g`}") TAGGED("{`nome`:`g`}"), AS_TEXT},
        {TAGGED("{`name`:`f`,`arguments`:{},`arguments`:{`n`:1}}"), AS_TEXT},
        {TAGGED("{`arguments`:{}}") TAGGED("{}") JSON("", "{}") JSON("nobody", "{}"), AS_TEXT},
        {JSON("f", "[1]") JSON("f", "`a`") JSON("f", "`{} {}`") JSON("f", "`{`") JSON("f", "1"), AS_TEXT},
        {TAGGED("{`arguments`:{`n`:1},`s`:1}") JSON("g", "{}"), TAGGED("{`arguments`:{`n`:1},`s`:1}") "[g]{}"},

        // Python's and JavaScript's ways.
        {TAGGED("{'name': 'f', 'arguments': {'s': 'it\\'s `a`', 'l': [True, FALSE, None, Null, (1, 'a'), ()]}}"), "[f]{`s`: `it's \\`a\\``, `l`: [true, false, null, null, [1, `a`], []]}"},
        {TAGGED("{name: `f`, arguments: {l: [1, 2, ], d: {a_1: 1,},\n},}"), "[f]{`l`: [1, 2], `d`: {`a_1`: 1}}"},
        {JSON("f", "{`s`: `a\n\tb\x01`}"), "[f]{`s`: `a\\n\\tb\\u0001`}"},
        {JSON("f", "{`s`: `\\d\\x\\`\\u12 \\u123`, `o`: `\\n`, `a`: '\\d'}"), "[f]{`s`: `\\\\d\\\\x\\`\\\\u12 \\\\u123`, `o`: `\\n`, `a`: `\\\\d`}"},
        {JSON("f", "{`s`: `C:\\dir\\new`}") JSON("f", "{`s`: `\\n\\d`}") JSON("f", "{`s`: '\\x41'}"), AS_TEXT},
        {JSON("f", "{`s`: '\\u'}"), "[f]{`s`: `\\\\u`}"},
        {JSON("f", "{`s`: Oslo}") JSON("f", "{`n`: 007}") JSON("f", "{`x`: NaN}") JSON("f", "{`n`: }") JSON("f", "{`n`: #}"), AS_TEXT},
        {JSON("f", "{`s`: `say `hi` now`}") JSON("f", "{`n`: 1 `x`: 2}") JSON("f", "{`n` 1}") JSON("f", "{`n`=1}") JSON("f", "{`n`}"), AS_TEXT},
        {JSON("f", "{`l`: [1}}") JSON("f", "{`l`: [1,,2]}") JSON("f", "{`l`: [1;2]}") JSON("f", "{`a\nb`: 1}") JSON("f", "{#a#: 1}"), AS_TEXT},
        {JSON("f", "{`l`: " TEN(TEN("[")) TEN(TEN("]")) "}") JSON("f", "{`n`: " TEN(TEN("1")) "}"), AS_TEXT},

        // A key that comes twice.
        {JSON("f", "{`s`: `a`, `n`: 1, `s`: `a`, `n`: `1`, `b`: null, `b`: null}"), "[f]{`s`: `a`, `n`: 1}"},
        {JSON("f", "{`s`: `a`, `s`: `b`}") JSON("f", "{`n`: 1, `n`: 12}") JSON("f", "{`n`: 12, `n`: 1}") JSON("f", "{`n`: null, `n`: `x`}"), AS_TEXT},

        // Braces.
        {TAGGED("{`name`:`f`,`arguments`:{`d`:{`z`:1}}") TAGGED("{`name`:`g`") TAGGED("{`name`:`g`}}"), "[f]{`d`:{`z`:1}}[g]{}[g]{}"},
        {TAGGED("{`name`:`g`,`arguments`:{`d`:{`z`:1}}") TAGGED("{`name`:`f`,`arguments`:{`l`:[1]}") TAGGED("{`name`:`f`,`arguments`:{}"), "[g]{`d`:{`z`:1}}[f]{`l`:[1]}[f]{}"},
        {TAGGED("{{`name`:`g`}}"), "[g]{}"},
        {TAGGED("{`name`:`f`,`arguments`:{`d`:{`z`:1,`y`:1,`v`:1,`n`:2}}"), AS_TEXT},
        {TAGGED("{`name`:`f`,`arguments`:{`n`:1}},`x`:2}}") JSON("f", "{`n`:1}},x:2") JSON("f", "{`s`:`a`}}`}"), AS_TEXT},
        {TAGGED("{`name`:`f`,`arguments`:{`l`:[1") TAGGED("{`name`:`f`,") TAGGED("{`name`:`f`,`id`:[1 "), AS_TEXT},
        {"<tool_call>{`name`:`f`", AS_TEXT},
        {"<tool_call>{`name`:`f`,`arguments`:{`n`:1}", "[f]{`n`:1}"},
        {"<tool_call>{`name`:`f`,`arguments`:{`n`:1}", AS_TEXT, IS_CUT},
        {JSON("f", "{`s`:`a}"), AS_TEXT},

        // Around the body.
        {TAGGED("@@@json\n[{`name`:`g`}, {`name`:`h`}; {`name`:`i`}]\n@@@") "ok", "[g]{}[h]{}[i]{}ok"},
        {"<tool_call>" JSON("g", "{}") "</tool_call>\nok</tool_call>", "[g]{}ok</tool_call>"},
        {"<tool_call>{`name`:`g`}<tool_call>{`name`:`h`,`arguments`:{}<tool_call>{`name`:`i`}\nok", "[g]{}[h]{}[i]{}ok"},
        {"<tool_call>{`name`:`g`}|</tool_call>\nok", "[g]{}ok"},
        {"<tool_call>{`name`:`g`}", "[g]{}", IS_CUT},
        {"<tool_call>@@@\n{`name`:`g`}\n@@@\nok", "[g]{}ok"},
        {"<tool_call>{`name`:`g`}" PAIR("s", "a") "<tool_call>{`name`:`g`}</parameter>", AS_TEXT},
        {TAGGED("; no") TAGGED("") "</tool_call>" TAGGED("son{`a`}") "Use @<tool_call>@ so", AS_TEXT},
        {"<tool_call>{`na<tool_call>{`name`:`g`}<tool_call>{`name`:`f<tool_call>{`name`:`h`}", "<tool_call>{`na[g]{}<tool_call>{`name`:`f[h]{}"},
        {"<tool_call>{`name`:`f`,`argu<tool_call>{`name`:`g`}", "<tool_call>{`name`:`f`,`argu[g]{}"},
        {"|<tool_call>\n{`name`:`g`}\n|</tool_call>", AS_TEXT},
        {TAGGED("{`name`:`g`} {`name`:`h`}") JSON("i", "{}") "ok", "[g]{}", SINGLE},

        // With no opening marker.
        {"So {a} {`name`:`f`,`arguments`:{`n`:1}}\n</tool_call>\n{`name`:`g`}</tool_call>", "So {a} [f]{`n`:1}[g]{}"},
        {"{`name`:`g`}", AS_TEXT},
        {"{`name`:`g`},</tool_call>", AS_TEXT},
        {"{`name`:`g`} is how.\n" JSON("g", "{}"), "{`name`:`g`} is how.\n[g]{}"},
        {"{`name`:`g`}</tool_call>", AS_TEXT, EXACT},
        {"{`name`:`f`,`arguments`:{`s`:?,`d`:{`name`:`g`}</tool_call>{`name`:`h`}</tool_call>", "{`name`:`f`,`arguments`:{`s`:?,`d`:{`name`:`g`}</tool_call>[h]{}"},
        {"<tool_call>{`a`:{`name`:`g`}</tool_call>", AS_TEXT},
        {"<tool_call>? {`name`:`g`}</tool_call>", "<tool_call>? [g]{}"},

        // Llama's, which are bare.
        {" {`name`: `f`, `parameters`: {`n`: `1`}}", "[f]{`n`: 1}", LLAMA},
        {"{`type`:`function`,`name`:`g`}; {`parameters`:{},`name`:`f`} ok", "[g]{}[f]{}ok", LLAMA},
        {"@@@json\n[{`name`:`g`}]\n@@@", "[g]{}", LLAMA},
        {"@@@json\n{`name`:`g`}\n@@@\nThat is how.", AS_TEXT, LLAMA},
        {"{`name`: `Ada`, `age`: 3}", AS_TEXT, LLAMA},
        {"{`name`: `f`, `description`: `a`, `parameters`: {}}", AS_TEXT, LLAMA},
        {"{}{`name`:`f`}", AS_TEXT, LLAMA},
        {"Use {`name`:`f`}", AS_TEXT, LLAMA},
        {"\n" JSON("g", "{}"), "\n[g]{}", LLAMA},
        {BODY("g", "") " is how", AS_TEXT, LLAMA},
    };
    check_cases(cases, COUNT(cases));
}

TEST(calls_in_tags_are_recovered_or_text) {
    static const Case cases[] = {
        // Well-formed.
        {XML("f", PAIR("s", "0070") PAIR("n", "3")) "\n" XML("g", ""), "[f]{`s`:`0070`,`n`:3}[g]{}"},
        {XML("f", PAIR("s", "\n`é` </p> <<a\\\n") PAIR("a", "") "<parameter=e>\n</parameter>"), "[f]{`s`:`\\n\\`é\\` </p> <<a\\\\\\n`,`a`:``,`e`:``}"},
        {"<tool_call><function=f><parameter=s>a</parameter><parameter=n>1</parameter></function></tool_call>", "[f]{`s`:`a`,`n`:1}"},
        {XML("f", "<parameter=s>\na</parameter>\n<parameter=a>\nb</parameter>\n") "ok", "[f]{`s`:`a`,`a`:`b`}ok"},
        {XML("`f`", PAIR("  'n'  ", "1") PAIR("a`b", "2") PAIR(" ", "3")), "[f]{`n`:1,`a\\`b`:2,``:3}"},
        {"<tool_call> <invoke name=`f`> <k `s`> a b </k> </invoke> </tool_call>" JSON("g", "{}"), "[f]{`s`:`a b`}[g]{}", SPACED},

        // Tags that a value quotes.
        {XML("f", PAIR("s", "Close it with </parameter> and go on.")), "[f]{`s`:`Close it with </parameter> and go on.`}"},
        {XML("f", PAIR("s", "It is </parameter>") PAIR("a", "</function> and <tool_call>")), "[f]{`s`:`It is </parameter>`,`a`:`</function> and <tool_call>`}"},
        {XML("f", PAIR("s", "a <parameter=n>, <parameter=n>1</parameter>\n<parameter=z> b") PAIR("n", "2")), "[f]{`s`:`a <parameter=n>, <parameter=n>1</parameter>\\n<parameter=z> b`,`n`:2}"},
        {XML("f", PAIR("s", "a </parameter><parameter=n> b")), "[f]{`s`:`a </parameter><parameter=n> b`}"},
        {XML("f", PAIR("s", "a </parameter></function></tool_call> b")), "[f]{`s`:`a </parameter></function></tool_call> b`}"},
        {XML("f", PAIR("s", "a\n</function>\n</tool_call>\nb")), "[f]{`s`:`a\\n</function>\\n</tool_call>\\nb`}"},
        {XML("f", PAIR("s", XML("f", PAIR("n", "1")) "\n" XML("g", ""))),
         "[f]{`s`:`<tool_call>\\n<function=f>\\n<parameter=n>\\n1\\n</parameter>\\n</function>\\n</tool_call>\\n<tool_call>\\n<function=g>\\n</function>\\n</tool_call>`}"},
        {XML("note", PAIR("title", "a\n</parameter>\n</function>\nb") PAIR("tags", "[]")), "[note]{`title`:`a\\n</parameter>\\n</function>\\nb`,`tags`:[]}"},
        {XML("note", PAIR("title", "a\n</parameter>\n3") PAIR("id", "1") PAIR("pages", "2")), "[note]{`title`:`a\\n</parameter>\\n3`,`id`:1,`pages`:2}"},
        {XML("f", PAIR("s", "</parameter>")), AS_TEXT},
        {XML("f", PAIR("s", "a </parameter> b\nc") "" OPEN_PAIR("o", "a </parameter> b\nc") PAIR("n", "1")), AS_TEXT},
        {XML("f", OPEN_PAIR("s", "a") PAIR("o", "b </parameter> c")), AS_TEXT},
        {XML("f", "<parameter=s>a\nbc</parameter><parameter=o>\n<</parameter>"), "[f]{`s`:`a\\nbc`,`o`:`<`}"},
        {XML("f", PAIR("s", "a\n" PAIR("o", "b") "c")), AS_TEXT},
        {XML("f", PAIR("s", "a\n" PAIR("o", "b\n</parameter>"))), AS_TEXT},
        {XML("f", PAIR("s", "a\n<parameter=n>\nb")), AS_TEXT},
        {XML("f", PAIR("s", "<parameter=n>\n</function>\n</tool_call>") PAIR(" a", "b")) "ok", "[f]{`s`:`<parameter=n>\\n</function>\\n</tool_call>`,` a`:`b`}ok", EXACT},
        {XML("f", PAIR("s", "a") "b\n</parameter>"), AS_TEXT, EXACT},

        // A value's closing tag is dropped, or misspelt.
        {XML("note", OPEN_PAIR("title", "Tides") PAIR("pages", "3")), "[note]{`title`:`Tides`,`pages`:3}"},
        {XML("g", OPEN_PAIR("a", "<b>\nc\n") OPEN_PAIR("b", "2")) "\n" XML("g", ""), "[g]{`a`:`<b>\\nc\\n`,`b`:2}[g]{}"},
        {TAGGED("<function=f><parameter=s>a<parameter=n>1") "\n</tool_call>", "[f]{`s`:`a`,`n`:1}"},
        {"<tool_call>" BODY("f", OPEN_PAIR("s", "a")), "[f]{`s`:`a`}"},
        {"<tool_call>" BODY("f", OPEN_PAIR("s", "a")), AS_TEXT, IS_CUT},
        {XML("f", OPEN_PAIR("s", "a")) "\nok", AS_TEXT},
        {XML("f", OPEN_PAIR("s", "a") PAIR("z", "1")), AS_TEXT},
        {XML("f", OPEN_PAIR("s", "a") PAIR("s", "b")), AS_TEXT},
        {XML("f", PAIR("n", "1") OPEN_PAIR("s", "a") PAIR("n", "1")), AS_TEXT},
        {XML("f", "<parameter=s>\na" PAIR("n", "1")), AS_TEXT},
        {XML("f", OPEN_PAIR("s", "a") "<parameter=n> 1</parameter>\n"), AS_TEXT},
        {XML("f", "<parameter=s>a <parameter=o> b</parameter>\n"), AS_TEXT},
        {XML("f", OPEN_PAIR("s", "a\n</paramter\n\n\n\n") PAIR("n", "1")), AS_TEXT},
        {XML("f", OPEN_PAIR("s", "a\n/parameter>")), AS_TEXT},
        {XML("f", OPEN_PAIR("s", "a <function=g>\nb")), AS_TEXT},

        // A key is dropped, or misspelt.
        {XML("note", PAIR("title", "a") "3\n</parameter>\n"), AS_TEXT},
        {XML("note", PAIR("title", "a") "<paramter=pages>\n3\n</parameter>\n"), AS_TEXT},
        {XML("note", PAIR("title", "a") "3\n</parameter>\n" PAIR("id", "1")), AS_TEXT},
        {XML("g", PAIR("a", "a") "b\n</parameter>\n"), AS_TEXT},
        {XML("f", "<parameter=s\na>\n</parameter>\n") XML("f", "<parameter=s</parameter>") XML("f", "{`n`: 1}"), AS_TEXT},

        // Doubled tags.
        {XML("f", "<function=f>\n</parameter>" PAIR("s", "a") "</parameter>\n" PAIR("s", "a") "</function>"), "[f]{`s`:`a`}"},
        {XML("g", "</function>"), "[g]{}"},
        {XML("f", "<function=g>") XML("f", PAIR("s", "a") PAIR("s", "b")), AS_TEXT},
        {XML("f", OPEN_PAIR("s", "a") PAIR("n", "1") PAIR("n", "2")), AS_TEXT},
        {XML("f", PAIR("s", "b") OPEN_PAIR("s", "a") PAIR("n", "1")), AS_TEXT},

        // The name, and the end of the body.
        {XML("", "") XML("nobody", "") TAGGED(PAIR("s", "a")) TAGGED("<function g>"), AS_TEXT},
        {TAGGED("<function=f>\n" PAIR("n", "1")) "ok" TAGGED("<function=g>") "ok", "[f]{`n`:1}ok[g]{}ok"},
        {TAGGED(BODY("f", PAIR("n", "1")) BODY("g", "") "<function=h></function>"), "[f]{`n`:1}[g]{}[h]{}"},
        {"<tool_call>" BODY("f", PAIR("n", "1")) "<tool_call>" BODY("f", PAIR("n", "2")), "[f]{`n`:1}[f]{`n`:2}"},
        {"<tool_call>" BODY("f", PAIR("n", "1")) "|</tool_call>ok", "[f]{`n`:1}ok"},
        {"<tool_call>" BODY("f", PAIR("n", "1")), "[f]{`n`:1}", IS_CUT},
        {"<tool_call>" BODY("f", PAIR("n", "1")) "\nIt is <b>done", "[f]{`n`:1}It is <b>done"},
        {"<tool_call>" BODY("f", PAIR("n", "1")) "\nIt is", "[f]{`n`:1}", SINGLE},
        {"<tool_call>" BODY("f", PAIR("n", "1")) "\nIt is", AS_TEXT, IS_CUT},
        {"<tool_call>" BODY("f", OPEN_PAIR("s", "a")) "\nIt is", AS_TEXT},
        {"<tool_call>" BODY("f", PAIR("n", "1") PAIR("n", "2")) "\nIt is", AS_TEXT},
        {"<tool_call>" BODY("g", PAIR("a", "a") "b\n</parameter>\n") "\nIt is", AS_TEXT},
        {"<tool_call><function=f>" PAIR("n", "1"), AS_TEXT},
        {"<tool_call><function=f><parameter=s>a\n</par", AS_TEXT},

        // With no opening marker.
        {"So" BODY("note", PAIR("id", "1")) "\n</tool_call>\nok", "So[note]{`id`:1}ok"},
        {"<" BODY("g", "") "</tool_call><fun" XML("h", "") "<fun", "<[g]{}<fun[h]{}<fun"},
        {"So\n  " BODY("g", "") "\n" BODY("f", PAIR("n", "1")) "\n", "So\n  [g]{}[f]{`n`:1}"},
        {"Write " BODY("g", ""), AS_TEXT},
        {BODY("g", ""), AS_TEXT, IS_CUT},
        {BODY("nobody", "") "\n</tool_call> a <b <func", AS_TEXT},
        {BODY("f", PAIR("n", "1")) " is how.\n" XML("g", ""), BODY("f", PAIR("n", "1")) " is how.\n[g]{}"},
        {"@@@\n" BODY("g", "") "\n</tool_call>\n@@@@\n@a@@\n" BODY("h", ""), "@@@\n" BODY("g", "") "\n</tool_call>\n@@@@\n@a@@\n[h]{}"},
        {"|<tool_call>\n" BODY("g", "") "\n|</tool_call>", AS_TEXT},
    };
    check_cases(cases, COUNT(cases));
}

TEST(a_value_has_its_schemas_type_or_is_left_out) {
    static const Case cases[] = {
        // Raw text.
        {XML("f", PAIR("e", "1") PAIR("c", "7") PAIR("a", "2") PAIR("w", " 3 ") PAIR("loop", "4") PAIR("no", "5")), "[f]{`e`:`1`,`c`:`7`,`a`:`2`,`w`:3,`loop`:4,`no`:5}"},
        {XML("note", PAIR("title", "1234") PAIR("tags", "['sea', 'moon']") PAIR("style", "{'a': True}")), "[note]{`title`:`1234`,`tags`:[`sea`, `moon`],`style`:{`a`: true}}"},
        {XML("f", PAIR("n", "3.0") PAIR("x", "`  3.5  `") PAIR("b", "True") PAIR("w", "None") PAIR("l", "'[1]'")), "[f]{`n`:3.0,`x`:3.5,`b`:true,`w`:null,`l`:[1]}"},
        {XML("f", PAIR("o", "null") PAIR("u", "12") PAIR("s", "None")) XML("f", PAIR("o", "`a`") PAIR("u", "False")), "[f]{`o`:null,`u`:`12`,`s`:`None`}[f]{`o`:`\\`a\\``,`u`:false}"},
        {XML("f", PAIR("o", "None") PAIR("u", " ['a']")) XML("f", PAIR("o", "True") PAIR("u", "[a]")) XML("f", PAIR("u", "'a'")), "[f]{`o`:null,`u`:[`a`]}[f]{`o`:`True`,`u`:`[a]`}[f]{`u`:`'a'`}"},
        {XML("g", PAIR("a", "True") PAIR("b", "['a']") PAIR("c", "`a`") PAIR("d", "007")), "[g]{`a`:true,`b`:`['a']`,`c`:`a`,`d`:`007`}"},
        {XML("f", PAIR("o", "None") PAIR("u", "true")), "[f]{`o`:`None`,`u`:true}", EXACT},
        {XML("f", PAIR("n", "three") PAIR("x", "None") PAIR("b", "") PAIR("s", "a") PAIR("w", "3.5")) "ok", "[f]{`s`:`a`}n: three\nw: 3.5\nok"},
        {XML("f", PAIR("l", "[1") PAIR("d", "[]") PAIR("n", "1, 2") PAIR("x", "`'1'`") PAIR("b", "1")), "[f]{}l: [1\nd: []\nn: 1, 2\nx: `'1'`\nb: 1\n"},
        {XML("f", PAIR("l", "[1] a") PAIR("d", "{`a`: b") PAIR("n", "1,")), "[f]{}l: [1] a\nd: {`a`: b\nn: 1,\n"},

        {XML("f", PAIR("n", " \n\t  1 \n\t  ") PAIR("u", "     ") PAIR("w", "  ") PAIR("x", "` \\`1\\``") PAIR("l", "[[1]") PAIR("b", "`true")), "[f]{`n`:1,`u`:`     `}x: ` \\`1\\``\nl: [[1]\nb: `true\n"},

        // JSON.
        {JSON("f", "{`s`: 1234, `n`: `12`, `b`: `false`, `l`: `['a']`, `a`: {`k`: [1]}, `o`: true}"), "[f]{`s`: `1234`, `n`: 12, `b`: false, `l`: [`a`], `a`: `{\\`k\\`: [1]}`, `o`: `true`}"},
        {JSON("f", "{`n`: `many` , `s`: null, `w`: null, `l`: {}, `\\u0078`: `1`, `d`: [], `b`: ``}"), "[f]{ `w`: null, `\\u0078`: 1}n: `many`\nl: {}\nd: []\n"},
    };
    check_cases(cases, COUNT(cases));
}

TEST(a_call_waits_until_it_is_whole_or_long) {
    static const Case cases[] = {
        {"a <b> {c} <function=z> {`age`: 3", AS_TEXT, NOT_ENDED},
        {"a <parameter=", AS_TEXT, NOT_ENDED},
        {"a <function=", AS_TEXT, NOT_ENDED | EXACT},
        {"{`name`: `Ada`", AS_TEXT, NOT_ENDED | LLAMA},
        {"<tool_call>@@@\nj", AS_TEXT, NOT_ENDED},
        {"a<tool_call>{`name`:`g`}", "a", NOT_ENDED},
        {"<tool_call>{`name`:`f`,`arguments`:{`s`:'" LONG, "[f]{`s`:`" LONG, NOT_ENDED},
        {"<tool_call>{`name`:`f`,`arguments`:{`s`:`" LONG, "[f]{`s`:`" LONG, NOT_ENDED},
        {"<tool_call>{`name`:`f`,`arguments`:{`d`:{`a`:`" LONG, "[f]{`d`:{`a`:`" LONG, NOT_ENDED},
        {"{`name`:`f`,`parameters`:{`l`:[`" LONG, "[f]{`l`:[`" LONG, NOT_ENDED | LLAMA},
        {"<tool_call>{`name`:`f`,`arguments`:{`d`:{`" LONG "`:1}}}", "[f]{`d`:{`" LONG "`:1}", NOT_ENDED},
        {"<tool_call><function=f><parameter=s>\n" LONG "\n</parameter>", "[f]{`s`:`" LONG, NOT_ENDED},
        {"<function=f><parameter=s>\n" LONG, "", NOT_ENDED},
        {XML("f", PAIR("s", LONG) PAIR("n", "1")) "ok", "[f]{`s`:`" LONG "`,`n`:1}ok"},
        {JSON("f", "{`s`:`" LONG "`} oops") "ok", "[f]{`s`:`" LONG "`" JSON("f", "{`s`:`" LONG "`} oops") "ok"},
    };
    check_cases(cases, COUNT(cases));
}

// clang-format on

TEST(the_tally_says_how_calls_were_read) {
    static const struct {
        const char *written;
        int how, n_whole, n_unfinished, row;
    } cases[] = {
        {JSON("g", "{}") JSON("nobody", "{}"), 0, 1, 0, JSON_IN_TAGS},
        {XML("g", "") XML("g", "") "<tool_call><function=f><parameter=s>" LONG, 0, 2, 1, XML_IN_TAGS},
        {"{`name`:`g`}", LLAMA, 1, 0, BARE_JSON},
        {BODY("g", ""), 0, 1, 0, -1},
        {"[{`name`:`g`}]", LLAMA, 1, 0, -1},
        {"@@@{`name`:`g`}@@@", LLAMA, 1, 0, -1},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        Text written = spelt_out(cases[i].written);
        Read read = read_text(written.data, cases[i].how, 0);
        CHECK(read.tally.n_whole == cases[i].n_whole && read.tally.n_unfinished == cases[i].n_unfinished &&
                  read.tally.syntax == (cases[i].row < 0 ? NULL : &syntaxes[cases[i].row].calls),
              "%s", written.data);
        free_read(&read);
        text_free(&written);
    }
}

TEST(what_is_not_taken_is_held_as_it_was_written) {
    Text written = spelt_out("a {b} <c> " XML("f", PAIR("n", "x")) "\nd" JSON("g", "{}"));
    CallReader *r = open_reader(0);
    Text taken = {0};
    for (const char *rest = written.data; *rest;) {
        rest = give_token(r, rest, 1);
        Slice text = calls_take_text(r);
        text_add(&taken, text.data, text.length);

        Slice held = calls_held(r);
        CHECK(taken.length + held.length == (size_t)(rest - written.data) &&
                  !memcmp(held.data, written.data + taken.length, held.length),
              "before %s", rest);
    }
    CHECK(!strcmp(chars(&taken), "a {b} <c> ") && !calls_take_text(r).length, "%s", chars(&taken));
    calls_close(r);
    calls_close(NULL);
    text_free(&taken);
    text_free(&written);
}

TEST(a_literal_is_one_whole_value) {
    static const Slice wrong[] = {{"[1,\0 2]", 7}, {"[]\0[", 4}, {"[[1]", 4}, {"'a", 2}, {"1,2", 3}};
    Text json = {0};
    for (size_t i = 0; i < COUNT(wrong); i++) CHECK(!literal_translate(&json, wrong[i]), "%s", wrong[i].data);

    // Between two events, all the bytes are read.
    Slice bytes = slice_of("        ");
    CHECK(literal_next(&json, &(Literal){0}, &bytes) == LITERAL_GOES_ON && !bytes.length, "some are left");
    text_free(&json);
}

// A client writes the schema, so the work of weighing a doubt is bounded.
TEST(with_over_64_parameters_any_text_may_be_a_missing_one) {
    cJSON *schema = cJSON_CreateObject();
    cJSON *properties = cJSON_AddObjectToObject(schema, "properties");
    Arguments a = {0};
    for (int n = 1; n <= 65; n++) {
        cJSON *property = cJSON_AddObjectToObject(properties, (char[]){'p', (char)('0' + n), 0});
        cJSON_AddStringToObject(property, "type", "integer");
        arguments_start(&a, schema, false);
        CHECK(arguments_may_lack(&a, slice_of("text")) == (n > 64), "with %d", n);
    }
    arguments_free(&a);
    cJSON_Delete(schema);
}

// ---- Damage -----------------------------------------------------------------
// Calls are built from parts, so what they mean is known. Then each part in turn is damaged.

enum { MOST_PARTS = 80 };

typedef struct {
    Text parts[MOST_PARTS];
    bool is_tag[MOST_PARTS];  // or a bracket, a quote or a comma of JSON
    int n_parts;
    Text calls[2];  // as [name]arguments
    int n_calls;
} Built;

static void add_part(Built *b, bool is_tag, const char *format, const char *word) {
    Text plain = spelt_out(format);
    text_printf(&b->parts[b->n_parts], plain.data, word);
    b->is_tag[b->n_parts++] = is_tag;
    text_free(&plain);
}

static void add_tag(Built *b, const char *tag) { add_part(b, true, tag, ""); }

static void add_tags(Built *b, const char *bytes) {
    for (; *bytes; bytes++) add_tag(b, (char[]){*bytes, 0});
}

// Written in JSON if `row` is. Each bracket and comma of a value is a part.
static void add_value(Built *b, int row, const char *json) {
    bool is_string = json[0] == '"';
    cJSON *value = cJSON_Parse(json);
    if (row == XML_IN_TAGS) {
        add_part(b, false, "\n%s\n", is_string ? value->valuestring : json);
    } else if (is_string) {
        add_part(b, false, "%s", json);
    } else {
        for (; *json; json++) add_part(b, strchr("{}[]", *json), "%s", (char[]){*json, 0});
    }
    cJSON_Delete(value);
}

// A call of `note` with some of its parameters, in any order.
static void add_call(Built *b, int row, const char *title, uint64_t *seed) {
    Text quoted = {0};
    json_quote(&quoted, slice_of(title));
    const char *keys[] = {"title", "pages", "tags", "style"};
    const char *values[] = {quoted.data, "31", "[4,5]", "{\"k\":1}"};

    bool in_tags = row == XML_IN_TAGS;
    Text *call = &b->calls[b->n_calls++];
    text_put(call, "[note]{");
    if (row != BARE_JSON) add_tag(b, "<tool_call>\n");
    add_tag(b, in_tags ? "<function=note>\n" : "{");
    if (!in_tags) add_part(b, false, "`name`: `note`, %s: ", syntaxes[row].calls.arguments_key);
    if (!in_tags) add_tag(b, "{");

    int first = (int)random_below(seed, 4);
    int n = (int)random_below(seed, 5);
    for (int i = 0; i < n; i++) {
        int k = (first + i) % 4;
        text_printf(call, "%s\"%s\":%s", i ? "," : "", keys[k], values[k]);
        if (i && !in_tags) add_tag(b, ",");
        add_part(b, true, in_tags ? "<parameter=%s>" : "`%s`:", keys[k]);
        add_value(b, row, values[k]);
        if (in_tags) add_tag(b, "</parameter>\n");
    }

    text_put(call, "}");
    if (in_tags) add_tag(b, "</function>\n");
    if (!in_tags) add_tags(b, "}}");
    if (row != BARE_JSON) add_tag(b, "</tool_call>");
    add_part(b, false, "\n", "");
    text_free(&quoted);
}

static Built build(int row, const char *title, uint64_t seed) {
    Built b = {0};
    for (int n = 1 + (int)random_below(&seed, 2); n > 0; n--) add_call(&b, row, title, &seed);
    return b;
}

static void free_built(Built *b) {
    for (int i = 0; i < b->n_parts; i++) text_free(&b->parts[i]);
    for (int i = 0; i < b->n_calls; i++) text_free(&b->calls[i]);
}

// The text with one part written so many times.
static Text join(const Built *b, int damaged, int times) {
    Text text = {0};
    text_put(&text, "");
    for (int i = 0; i < b->n_parts; i++)
        for (int n = i == damaged ? times : 1; n > 0; n--) text_put(&text, b->parts[i].data);
    return text;
}

static int count_of(const char *text, const char *word) {
    int n = 0;
    for (; (text = strstr(text, word)); text++) n++;
    return n;
}

// The rule. Returns the number of calls that were recovered.
static int check_rule(const Built *b, const char *written, int how, uint64_t seed) {
    Read read = read_text(written, how, 0);
    Read chunked = read_text(written, how, seed | 1);
    CHECK(!strcmp(chars(&read.said), chars(&chunked.said)), "the tokens matter in %s", written);

    // Every call is one that was meant. One that was begun and failed is a start of it, with a brace
    // unclosed.
    const char *rest = chars(&read.calls);
    int n_right = 0;
    for (int i = 0; i < b->n_calls; i++) {
        if (!starts_with(rest, b->calls[i].data)) continue;
        rest += b->calls[i].length;
        n_right++;
    }
    if (read.tally.n_unfinished) {
        CHECK(count_of(rest, "{") > count_of(rest, "}"), "%s\n  gave %s", written, rest);
    } else {
        CHECK(!*rest && n_right == read.tally.n_whole, "a wrong call: %s\n  gave %s", written,
              chars(&read.said));
    }

    // No text is lost: with no call all of it is there, and otherwise each word that is in no call.
    if (!read.tally.n_whole)
        CHECK(!strcmp(chars(&read.text), written), "%s\n  gave %s", written, chars(&read.text));
    static const char *const words[] = {"note", "title", "Tides", "pages", "31", "tags", "4", "style"};
    for (size_t i = 0; i < COUNT(words); i++) {
        int n_meant = count_of(chars(&b->calls[0]), words[i]) + count_of(chars(&b->calls[1]), words[i]);
        CHECK(count_of(chars(&read.said), words[i]) >= MIN(count_of(written, words[i]), n_meant),
              "%s is lost: %s\n  gave %s", words[i], written, chars(&read.said));
    }

    int n_whole = read.tally.n_whole;
    free_read(&read);
    free_read(&chunked);
    return n_whole;
}

static int how_for(int row) { return row == BARE_JSON ? LLAMA : 0; }

TEST(a_dropped_or_doubled_tag_gives_the_call_or_its_text) {
    for (int row = 0; row < N_FORGIVEN_ROWS; row++) {
        int n_meant = 0;
        int n_recovered = 0;
        for (uint64_t seed = 0; seed < 24; seed++) {
            Built b = build(row, "Tides", scramble(seed));
            for (int part = 0; part < b.n_parts; part++) {
                for (int times = 0; times <= 2 && b.is_tag[part]; times += 2) {
                    Text written = join(&b, part, times);
                    n_meant += b.n_calls;
                    n_recovered += check_rule(&b, written.data, how_for(row), seed + part);
                    text_free(&written);
                }
            }
            free_built(&b);
        }
        // To call everything text would keep the rule too.
        CHECK(n_recovered > n_meant / 4, "row %d: only %d of %d calls", row, n_recovered, n_meant);
    }
}

TEST(a_cut_at_any_byte_gives_the_call_or_its_text) {
    for (uint64_t seed = 0; seed < 24; seed++) {
        int row = seed % N_FORGIVEN_ROWS;
        Built b = build(row, seed < 18 ? "Tides é" : "Tides " LONG, scramble(seed));
        Text written = join(&b, -1, 1);
        CHECK(check_rule(&b, written.data, how_for(row), seed) == b.n_calls, "%s", written.data);
        while (written.length) {
            text_truncate(&written, written.length - 1);
            if (seed >= 18 && written.length % 7) continue;
            check_rule(&b, written.data, how_for(row) | IS_CUT, written.length);
            check_rule(&b, written.data, how_for(row), written.length);
        }
        text_free(&written);
        free_built(&b);
    }
}

TEST(a_quoted_tag_gives_the_call_or_its_text) {
    static const char *const tags[] = {"<tool_call>",
                                       "</tool_call>",
                                       "<function=note>",
                                       "</function>",
                                       "</parameter>",
                                       "<parameter=pages>",
                                       "<parameter=title>",
                                       "<parameter=other>",
                                       "\"}}",
                                       "</parameter>\n</function>",
                                       "</function>\n</tool_call>"};
    static const char *const places[] = {"Tides %s b", "Tides%sb",     "%s Tides",
                                         "Tides %s",   "Tides\n%s\nb", "%s\nTides"};
    for (size_t i = 0; i < COUNT(tags) * COUNT(places) * N_FORGIVEN_ROWS * 4; i++) {
        size_t tag = i % COUNT(tags);
        size_t place = i / COUNT(tags) % COUNT(places);
        int row = i / COUNT(tags) / COUNT(places) % N_FORGIVEN_ROWS;
        Text title = {0};
        text_printf(&title, places[place], tags[tag]);
        Built b = build(row, title.data, scramble(i));
        Text written = join(&b, -1, 1);

        // In JSON, and in the middle of a sentence, there is no doubt.
        int n_whole = check_rule(&b, written.data, how_for(row), i);
        if (row != XML_IN_TAGS || place == 0) CHECK(n_whole == b.n_calls, "not recovered: %s", written.data);
        text_free(&written);
        text_free(&title);
        free_built(&b);
    }
}
