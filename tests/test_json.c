/* test_json.c: the traps of cJSON are closed, and the small number formats round as they should.
 * Expected texts are those of Python's json module. */
#include "lib/floats.h"
#include "lib/json.h"
#include "tests/test.h"

static void check_round_trip(const char *input, const JsonStyle *style, const char *expected) {
    Error error;
    cJSON *value = json_parse(input, strlen(input), &error);
    REQUIRE(value, "%s: %s", input, error.message);

    Text out = {0};
    json_write(&out, value, style);
    CHECK(!strcmp(out.data, expected), "%s was written as %s", input, out.data);
    text_free(&out);
    cJSON_Delete(value);
}

TEST(json_keeps_what_cjson_forgets) {
    static const char *cases[][2] = {
        {"[1, 1.0, 1e-7, 1E2, -0.5, 1e16, 0.0001, 0.1]", "[1,1.0,1e-07,100.0,-0.5,1e+16,0.0001,0.1]"},
        {"[9223372036854775807, {\"a\": [2, 2.0]}, 3]", "[9223372036854775807,{\"a\":[2,2.0]},3]"},
        {"\"a\\u0000b\"", "\"a\\u0000b\""},
        {"\"\\\\u0000\"", "\"\\\\u0000\""},
        {"\"\\ud83e\\udda9 \\ud83e \\udda9\"", "\"🦩 \xef\xbf\xbd \xef\xbf\xbd\""},
        {"\xef\xbb\xbf {\"a\": \"</é\\n\"}\r\n", "{\"a\":\"</é\\n\"}"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) check_round_trip(cases[i][0], NULL, cases[i][1]);

    JsonStyle indented = {.comma = ",", .colon = ": ", .indent = " ", .ascii = true, .sort_keys = true};
    check_round_trip("{\"b\":[1,[]],\"a\":\"é🦩\"}", &indented,
                     "{\n \"a\": \"\\u00e9\\ud83e\\udda9\",\n \"b\": [\n  1,\n  []\n ]\n}");
}

// Python would write Infinity, and a saved chat or a reply that held it could not be read.
TEST(json_writes_json_for_a_number_too_large) { check_round_trip("[2e308, -1e999]", NULL, "[1e999,-1e999]"); }

TEST(json_refuses_what_cjson_lets_through) {
    static const char *cases[] = {"",          " ",        "{} x", "01",          "1.",     "-",
                                  "1.5.5",     "\"\xff\"", "[1",   "\"a",         "\"\n\"", "\"\\x\"",
                                  "\"\\u12\"", "[1,]",     "\1 1", "\"\xc0\x80\""};
    Error error;
    for (size_t i = 0; i < COUNT(cases); i++) {
        char *exact = duplicate(cases[i], strlen(cases[i]));  // no NUL after it, so an over-read shows
        CHECK(!json_parse(exact, strlen(cases[i]), &error), "accepted %s", cases[i]);
        free(exact);
    }

    // One level too many.
    char deep[2 * JSON_MAX_DEPTH + 2];
    memset(deep, '[', sizeof deep / 2);
    memset(deep + sizeof deep / 2, ']', sizeof deep / 2);
    CHECK(!json_parse(deep, sizeof deep, &error) && strstr(error.message, "nesting"), "%s", error.message);
}

TEST(json_members_and_integers_are_exact) {
    const char *text = "{\"Seed\":1,\"seed\":-9223372036854775807,\"n\":2.0,\"x\":2.5,\"none\":null}";
    Error error;
    cJSON *root = json_parse(text, strlen(text), &error);

    int64_t n = 0;
    CHECK(json_integer(&n, json_get(root, "seed")) && n == -INT64_MAX, "the seed was rounded");
    CHECK(json_integer(&n, json_get(root, "n")) && n == 2, "2.0 is 2");
    CHECK(!json_integer(&n, json_get(root, "x")), "2.5 is no integer");
    CHECK(!json_get(root, "N") && !json_get(root, "none"), "found what is not there");
    cJSON_Delete(root);
}

// Each code has the value that its fields define, and the point halfway to the next goes to the even one.
TEST(small_floats_round_to_nearest_even) {
    for (int code = 0; code < 0x7f; code++) {
        int e = code >> 3;
        int m = code & 7;
        float exact = e ? ldexpf(1 + m / 8.0f, e - 7) : ldexpf(m / 8.0f, -6);
        CHECK(from_fp8(code) == exact && from_fp8(code | 0x80) == -exact && to_fp8(exact) == code, "FP8 %#x",
              code);
        if (code < 0x7e)
            CHECK(to_fp8((exact + from_fp8(code + 1)) / 2) == code + (code & 1), "tie at %#x", code);
    }

    for (int code = 0; code < 0x7bff; code++) {
        int e = code >> 10;
        int m = code & 1023;
        float exact = e ? ldexpf(1 + m / 1024.0f, e - 15) : ldexpf(m / 1024.0f, -14);
        CHECK(from_f16(code) == exact && to_f16(exact) == code, "F16 %#x", code);
        CHECK(to_f16((exact + from_f16(code + 1)) / 2) == code + (code & 1), "tie at %#x", code);
    }

    CHECK(to_fp8(1e9f) == 0x7e && to_f16(-1e9f) == 0xfbff && isnan(from_fp8(0xff)), "the ends of the range");
}
