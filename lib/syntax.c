/* syntax.c: the table of the ways in which models write thoughts and calls.
 *
 * Each family is trained to write in a way of its own, and each way is a row here. The readers (stream.c,
 * headers.c and calls.c) and the grammar of a reply (schema.c) all work from the row.
 * syntax.h explains the columns. */
#include "syntax.h"

// clang-format off
#define THINK_TAGS {.open = "<think>", .after_open = "\n", \
                    .before_close = "\n", .close = "</think>", .after_close = "\n\n"}
#define MISTRAL_THOUGHT {.open = "[THINK]", .close = "[/THINK]", .is_reserved = true}

#define TOOL_CALL_TAGS .open = "<tool_call>", .close = "</tool_call>"
#define NAME_AND_ARGUMENTS .body = NAME_IN_JSON, .name_key = "\"name\"", .arguments_key = "\"arguments\""

#define GLM_CALL .body = NAME_THEN_PAIRS, TOOL_CALL_TAGS, \
                 .key_open = "<arg_key>", .key_close = "</arg_key>", \
                 .value_open = "<arg_value>", .value_close = "</arg_value>", \
                 .inner_markers = {"<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"}, .is_reserved = true

#define DEEPSEEK_CALL .body = NAME_THEN_JSON, .open = "<｜tool▁call▁begin｜>", .close = "<｜tool▁call▁end｜>", \
                      .list_open = "<｜tool▁calls▁begin｜>", .list_close = "<｜tool▁calls▁end｜>", \
                      .inner_markers = {"<｜tool▁sep｜>"}, .is_reserved = true

const Syntax syntaxes[N_SYNTAXES] = {
    // Qwen2.5, Qwen3, SmolLM3:  <tool_call> {"name": "f", "arguments": {"n": 1}} </tool_call>
    [JSON_IN_TAGS] = {
        .thought = THINK_TAGS,
        .calls = {NAME_AND_ARGUMENTS, TOOL_CALL_TAGS, .gap = "\n", .between = "\n"}},

    // Qwen3.5 on:  <tool_call> <function=f> <parameter=n> 1 </parameter> </function> </tool_call>
    [XML_IN_TAGS] = {
        .thought = THINK_TAGS,
        .calls = {.body = NAME_THEN_PAIRS, TOOL_CALL_TAGS, .gap = "\n", .between = "\n",
                  .name_open = "<function=", .name_close = ">", .body_close = "</function>",
                  .key_open = "<parameter=", .key_close = ">", .padding = "\n", .value_close = "</parameter>"}},

    // Llama 3, as the whole reply:  {"name": "f", "parameters": {"n": 1}}
    [BARE_JSON] = {
        .thought = THINK_TAGS,
        .calls = {.body = NAME_IN_JSON, .name_key = "\"name\"", .arguments_key = "\"parameters\""}},

    // GLM-4.7 on:  <tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>
    [KEYS_AND_VALUES] = {.thought = THINK_TAGS, .calls = {GLM_CALL, .between = ""}},

    // GLM-4.5 and 4.6: the same, with a line for the name and for each key and value
    [KEYS_AND_VALUES_IN_LINES] = {.thought = THINK_TAGS, .calls = {GLM_CALL, .gap = "\n", .between = "\n"}},

    // Gemma 4:  <|tool_call>call:f{city:<|"|>Oslo<|"|>,n:1}<tool_call|>
    [MARKED_STRINGS] = {
        .thought = {.open = "<|channel>", .after_open = "thought\n", .label = "thought\n",
                    .before_close = "\n", .close = "<channel|>", .is_reserved = true},
        .calls = {.body = NAME_THEN_JSON, .open = "<|tool_call>", .close = "<tool_call|>", .between = "",
                  .name_open = "call:", .quote = "<|\"|>", .is_reserved = true}},

    // Mistral:  [TOOL_CALLS]f[ARGS]{"n": 1}       Mistral Small 3.2 puts an id after the name
    [NAME_AND_ARGS] = {
        .thought = MISTRAL_THOUGHT,
        .calls = {.body = NAME_THEN_JSON, .open = "[TOOL_CALLS]", .between = "", .name_close = "[ARGS]",
                  .inner_markers = {"[ARGS]", "[CALL_ID]"}, .is_reserved = true}},

    // Older Mistrals:  [TOOL_CALLS][{"name": "f", "arguments": {"n": 1}}]
    [MARKED_JSON_LIST] = {
        .thought = MISTRAL_THOUGHT,
        .calls = {NAME_AND_ARGUMENTS, .list_open = "[TOOL_CALLS]", .is_json_list = true, .between = ", ",
                  .is_reserved = true}},

    // DeepSeek-V3.1, within its list:  <｜tool▁call▁begin｜>f<｜tool▁sep｜>{"n": 1}<｜tool▁call▁end｜>
    [LISTED_JSON] = {.thought = THINK_TAGS, .calls = {DEEPSEEK_CALL, .between = "", .name_close = "<｜tool▁sep｜>"}},

    // DeepSeek-V3 and R1:  <｜tool▁call▁begin｜>function<｜tool▁sep｜>f ```json {"n": 1} ```<｜tool▁call▁end｜>
    [LISTED_FENCED_JSON] = {
        .thought = THINK_TAGS,
        .calls = {DEEPSEEK_CALL, .between = "\n",
                  .name_open = "function<｜tool▁sep｜>", .name_close = "\n```json\n", .body_close = "\n```"}},

    // DeepSeek-V3.2, within its list:
    //     <｜DSML｜invoke name="f"> <｜DSML｜parameter name="n" string="false">1</｜DSML｜parameter> </｜DSML｜invoke>
    [DSML] = {
        .thought = THINK_TAGS,
        .calls = {.body = NAME_THEN_PAIRS, .gap = "\n", .between = "\n",
                  .list_open = "<｜DSML｜function_calls>", .list_close = "</｜DSML｜function_calls>",
                  .name_open = "<｜DSML｜invoke name=\"", .name_close = "\">", .body_close = "</｜DSML｜invoke>",
                  .key_open = "<｜DSML｜parameter name=\"", .key_close = "\" string=\"true\">",
                  .json_key_close = "\" string=\"false\">", .value_close = "</｜DSML｜parameter>",
                  .inner_markers = {"｜DSML｜"}, .is_reserved = true}},

    // gpt-oss:  <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}<|call|>
    [HARMONY] = {
        .thought = {.open = "<|channel|>analysis<|message|>", .close = "<|end|>",
                    .after_close = "<|start|>assistant<|channel|>final<|message|>", .is_reserved = true},
        .calls = {.body = NAME_THEN_JSON, .inner_markers = {"<|constrain|>"}, .is_reserved = true},
        .headers = {.start = "<|start|>", .role = "assistant", .channel = "<|channel|>", .body = "<|message|>",
                    .end = "<|end|>", .last = {"<|return|>", "<|call|>"},
                    .thought_channel = "analysis", .tool_prefix = "functions.",
                    .answers = {"<|channel|>final<|message|>", "<|channel|>commentary<|message|>"},
                    .calls = {{"<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"},
                              {" to=functions.", "<|channel|>commentary json<|message|>"}}}},

    // Muse:  to=f<|message|><atem:function_calls> <atem:invoke name="f">
    //        <atem:parameter name="n">1</atem:parameter> </atem:invoke> </atem:function_calls><|eot|>
    [ATEM] = {
        .thought = {.open = " to=self<|message|>", .close = "<|eom|>",
                    .after_close = "<|start|>assistant to=user<|message|>", .is_reserved = true},
        .calls = {.body = NAME_THEN_PAIRS, .open = "<atem:function_calls>", .close = "</atem:function_calls>",
                  .gap = "\n", .between = "<|eom|><|start|>assistant",
                  .name_open = "<atem:invoke name=\"", .name_close = "\">", .body_close = "</atem:invoke>",
                  .key_open = "<atem:parameter name=\"", .key_close = "\">", .value_close = "</atem:parameter>",
                  .is_reserved = true},
        .headers = {.start = "<|start|>", .role = "assistant", .body = "<|message|>",
                    .end = "<|eom|>", .last = {"<|eot|>"},
                    .thought_recipient = "self",
                    .answers = {" to=user<|message|>"}, .calls = {{" to=", "<|message|>"}}}},
};
// clang-format on

const char *syntax_marker(const Syntax *s, Marker marker) {
    // A model with no markers for its calls may still slip into the commonest.
    bool has_markers = syntax_has_headers(s) || s->calls.open || s->calls.list_open;
    const CallSyntax *calls = has_markers ? &s->calls : &syntaxes[JSON_IN_TAGS].calls;

    switch (marker) {
    case NO_MARKER: return NULL;
    case OPENING_MARKER: return calls->open;
    case CLOSING_MARKER: return calls->close;
    case LIST_OPENING_MARKER: return calls->list_open;
    case LIST_CLOSING_MARKER: return calls->list_close;
    case QUOTE_MARKER: return calls->quote;
    case START_MARKER: return s->headers.start;
    case CHANNEL_MARKER: return s->headers.channel;
    case BODY_MARKER: return s->headers.body;
    case END_MARKER: return s->headers.end;
    case LAST_MARKER: return s->headers.last[0];
    case OTHER_LAST_MARKER: return s->headers.last[1];
    default: return calls->inner_markers[marker - INNER_MARKER];
    }
}

Slice marker_in_grammar(Marker marker) {
    // The quote's second byte is JSON's own, by which distinct.c sees where a string begins and ends.
    static const char bytes[N_MARKERS][3] = {"",      CALL_OPEN, CALL_CLOSE, "\xfeL", "\xfel", "\xfe\"",
                                             "\xfeI", "\xfeJ",   "\xfeK",    "\xfeM", "\xfeS", "\xfeT",
                                             "\xfeU", "\xfeV",   "\xfeW",    "\xfeX"};
    return slice_of(bytes[marker]);
}
