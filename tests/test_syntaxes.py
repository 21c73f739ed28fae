"""Each family's replies, through the server and its own chat template: whole and streamed, in each wire format.

test_all.c tries the two machines on every short input, and tests/test_calls.c the reader on each syntax's slips.
"""

import json

import anthropic
import jsonschema
import pytest
from checkpoints import DATA
from parrots import FAMILIES, HARMONY, OWN, Parrot
from paths import needs_shared
from test_api import CHAT, TEXT, both_ways, has
from transformers.utils.chat_template_utils import render_jinja_template

THINKS = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}, "temperature": 0}
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "more": {"type": "object"}}
LOOK = ("look", {"city": 'a "b"\n<c>', "days": 2, "more": {"l": [1.5, None, "é"], "on": True}})
NOW = ("now", {})


def tool(name, properties, **more):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters, **more}}


TOOLS = [tool("look", PROPERTIES), tool("now", {})]


@pytest.fixture(scope="module")
def parrots(tmp_path_factory):
    """Gives the server for a template's name. Each is started once."""
    started = {}

    def find(name):
        if name not in started:
            started[name] = Parrot(tmp_path_factory.mktemp("parrot"), name)
        return started[name]

    yield find
    for server in started.values():
        server.__exit__(None)


def serving(names):
    """Runs a test once for each of these templates."""
    cases = [pytest.param(name, marks=[] if name in OWN else needs_shared) for name in names]
    return pytest.mark.parametrize("parrot", cases, indirect=True)


@pytest.fixture
def parrot(parrots, request):
    return parrots(request.param)


every_template = serving(FAMILIES)
every_syntax = serving(name for name in FAMILIES if name not in ("gemma-4-e", "glm-5", "glm-5.2", "glm-5.3"))


def say(parrot, reply, **fields):
    fields = THINKS | {"max_tokens": 450} | fields
    return both_ways(parrot, CHAT, messages=parrot.dictate(reply, **fields), **fields)


def calls_of(result):
    return [(name, json.loads(arguments)) for name, arguments in result["calls"]]


def several(family, *calls):
    return list(calls[: 1 if family.calls[1] is None else None])


def assert_no_markup(parrot, text):
    markup = [*parrot.markers, "<think>", "</think>", "<tool_call>", "<atem:", "</atem:", "<｜"]
    for word in [*markup, "thought", "analysis", "final", "commentary", "assistant", "to="]:
        assert word not in text


# ---- What these tests dictate is what the templates write ----


@every_template
def test_calls_are_dictated_as_jinja2_renders_them(parrot):
    calls = several(parrot.family, ("look", {"city": "Oslo", "days": 2}), NOW)
    written = json.dumps if "deepseek" in parrot.name else dict
    past = [{"type": "function", "function": {"name": name, "arguments": written(a)}} for name, a in calls]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": past}]
    text = render_jinja_template([messages], chat_template=parrot.template, bos_token="", eos_token="")[0][0]
    assert parrot.family.write_calls(calls) in text


# ---- Thoughts ----


@every_template
def test_a_thought_is_split_and_counted(parrot):
    family = parrot.family
    reply = family.write("Two plus two 🦩", "Four 🦩")
    result = say(parrot, reply)
    has(result, reasoning="Two plus two 🦩", content="Four 🦩", finish="stop", tokens=len(parrot.encode(reply)))
    has(result, thinking=len(parrot.encode(family.write_thought("Two plus two 🦩"))))


@every_syntax
def test_a_stop_ends_the_answer_and_not_the_thought(parrot):
    result = say(parrot, parrot.family.write("a; b", "c; d"), stop=[";", "thought", "final", "assistant"])
    has(result, reasoning="a; b", content="c", stop=(";", ";"))


@every_syntax
def test_no_limit_lets_markup_through(parrot):
    reply = parrot.family.write("Hm", [("look", {"city": "Oslo"})])
    fields = THINKS | {"tools": TOOLS}
    messages = parrot.dictate(reply, **fields)
    for limit in range(1, len(parrot.encode(reply)), 2):
        choice = parrot.post(CHAT, messages=messages, max_tokens=limit, **fields)["choices"][0]
        assert choice["finish_reason"] == "length" and "Hm".startswith(choice["message"]["reasoning"] or "")
        if "Qwen" not in parrot.name:  # whose tokens spell DeepSeek's markers as any other text
            assert_no_markup(parrot, choice["message"]["content"] or "")


@every_syntax
def test_a_budget_ends_a_thought_as_the_template_does(parrot):
    family = parrot.family
    result = say(
        parrot, family.write("abcdefghijklmnopqrstuvwxyz" * 4, "Four"), thinking_budget=12, return_token_ids=True
    )
    thought = result["reasoning"]
    assert thought.strip() and "abcdefghijkl".startswith(thought.strip())

    # What the template writes between a thought and its answer.
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "ANSWER"}]
    messages[1] |= dict.fromkeys(["reasoning_content", "thinking"], "THOUGHT")
    text = render_jinja_template([messages], chat_template=parrot.template, bos_token="", eos_token="")[0][0]
    ending = text.split("THOUGHT")[1].split("ANSWER")[0] if "THOUGHT" in text else None

    written = parrot.post("/detokenize", tokens=result["token_ids"])["prompt"]
    assert written.startswith(family.thought[0] + thought.strip() + (ending or thought[len(thought.strip()) :]))
    assert result["thinking"] == len(parrot.encode(family.write_thought(thought))) and result["content"]


@serving(["labelled", "gemma-4", "ministral-3-reasoning"])
def test_a_reserved_marker_opens_a_later_thought(parrot):
    family = parrot.family
    first, second = family.write_thought("a"), family.write_thought("c")
    result = say(parrot, first + "b" + family.thought[1] + second + "d" + family.eos.split()[0])
    has(result, reasoning="ac", content="bd", thinking=len(parrot.encode(first + second)))


@serving(["gemma-4"])
def test_gemma_goes_on_with_the_thought_that_follows_a_result(parrot):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    fields = THINKS | {"tools": TOOLS}

    def conversation(script):
        return [*messages, {"role": "tool", "tool_call_id": "1", "content": script}]

    messages = parrot.dictate("Hm<channel|>Noon<turn|>", conversation=conversation, **fields)
    has(both_ways(parrot, CHAT, messages=messages, **fields), reasoning="Hm", content="Noon", thinking=3)


@serving(["labelled", "headed"])
def test_completions_count_alike_and_leave_the_text_whole(parrot):
    family = parrot.family
    reply = family.write("Hm", "Four")
    prompt = parrot.dictate_ids(reply)
    opening = parrot.encode("<|start|>assistant" if family is HARMONY else "<|turn>assistant\n")
    prompt[-len(opening) :] = opening
    result = both_ways(parrot, TEXT, prompt=prompt, max_tokens=99, temperature=0, skip_special_tokens=False)
    has(
        result,
        content=reply.removesuffix(family.eos.split()[0]),
        thinking=len(parrot.encode(family.write_thought("Hm"))),
    )


# ---- Calls ----


@every_template
def test_calls_are_read(parrot):
    calls = several(parrot.family, LOOK, NOW)
    result = say(parrot, parrot.family.write("Hm", calls), tools=TOOLS)
    has(result, reasoning="Hm", content="", finish="tool_calls")
    assert calls_of(result) == calls

    result = say(parrot, parrot.family.write("Hm", calls), tools=TOOLS, parallel_tool_calls=False)
    assert calls_of(result) == [LOOK] and result["finish"] == "tool_calls"


@every_syntax
@pytest.mark.parametrize("fields", [{"tools": TOOLS[1:]}, {}], ids=["another tool", "no tools"])
def test_a_call_of_no_tool_on_offer_is_text(parrot, fields):
    result = say(parrot, parrot.family.write("Hm", [("look", {"city": "Oslo"})]), **fields)
    assert "Oslo" in result["content"] and not result["calls"] and result["finish"] == "stop"
    if "Qwen" not in parrot.name:
        assert_no_markup(parrot, result["content"])


@serving(["headed", "gpt-oss"])
def test_harmony_as_the_model_writes_it(parrot):
    first, second = HARMONY.write_thought("a"), "<|start|>assistant" + HARMONY.write_thought("b")
    preamble = "<|start|>assistant<|channel|>commentary<|message|>I will look.<|end|>"
    call = '<|start|>assistant<|channel|>analysis to=functions.look <|constrain|>json<|message|>{"days":2}<|call|>'
    result = say(parrot, first + second + preamble + call, tools=TOOLS)
    has(
        result, reasoning="ab", content="I will look.", finish="tool_calls", thinking=len(parrot.encode(first + second))
    )
    assert calls_of(result) == [("look", {"days": 2})]


@every_syntax
def test_responses_and_messages_say_the_same(parrot):
    family = parrot.family
    reply = family.write("Hm", [LOOK])
    thinking = len(parrot.encode(family.write_thought("Hm")))
    messages = parrot.dictate(reply, tools=TOOLS, **THINKS)
    functions = [each["function"] for each in TOOLS]

    asked = {
        "model": "m",
        "input": messages,
        "tools": [f | {"type": "function"} for f in functions],
        "extra_body": THINKS,
    }
    with parrot.client.responses.stream(**asked) as stream:
        streamed = stream.get_final_response()
    for response in (streamed, parrot.client.responses.create(**asked)):
        thought, call = response.output
        assert thought.content[0].text == "Hm" and (call.name, json.loads(call.arguments)) == LOOK
        assert response.usage.output_tokens_details.reasoning_tokens == thinking

    tools = [{"name": f["name"], "description": "d", "input_schema": f["parameters"]} for f in functions]
    asked = {"model": "m", "messages": messages, "tools": tools, "max_tokens": 450, "extra_body": THINKS}
    with anthropic.Anthropic(base_url=parrot.url, api_key="none", max_retries=0) as client:
        with client.messages.stream(**asked) as stream:
            streamed = stream.get_final_message()
        for message in (streamed, client.messages.create(**asked)):
            thought, call = message.content
            assert thought.thinking == "Hm" and (call.name, call.input) == LOOK and message.stop_reason == "tool_use"
        assert message.usage.output_tokens_details.thinking_tokens == thinking


# ---- Grammars ----

BOUNDED = {"city": {"type": "string", "maxLength": 4}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
BOUNDED |= {"more": {"type": "array", "items": {"enum": ["a", 2, {"k": None}]}, "maxItems": 2}}
STRICT = [tool("look", BOUNDED, strict=True), tool("now", {}, strict=True)]
FITTING = ("look", {"city": "Oslo", "days": 2, "more": ["a"]})
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": STRICT[0]["function"]["parameters"]}}


def assert_valid(calls):
    assert calls
    for name, arguments in calls:
        jsonschema.validate(
            arguments, next(t for t in STRICT if t["function"]["name"] == name)["function"]["parameters"]
        )


@every_syntax
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_grammar_lets_the_models_own_calls_through(parrot, choice):
    calls = several(parrot.family, FITTING, NOW)
    reply = parrot.family.write("Hm", calls)
    result = say(parrot, reply, tools=STRICT, tool_choice=choice, return_token_ids=True)
    has(result, reasoning="Hm", content="", finish="tool_calls", token_ids=parrot.encode(reply))
    assert calls_of(result) == calls


@every_syntax
def test_a_strict_tool_leaves_the_text_free_and_mends_a_call(parrot):
    family = parrot.family
    has(say(parrot, family.write("Hm", "It is <so>."), tools=STRICT), content="It is <so>.", calls=[], finish="stop")

    wrong = family.write("Hm", [("look", {"city": "Oslo", "days": 0, "more": []})])
    assert_valid(calls_of(say(parrot, wrong, tools=STRICT, parallel_tool_calls=False, max_tokens=2000)))


@every_syntax
@pytest.mark.parametrize("budget", [-1, 9])
def test_a_model_that_wants_to_answer_is_forced_to_call(parrot, budget):
    named = {"type": "function", "function": {"name": "look"}}
    fields = {"tools": STRICT, "tool_choice": named, "thinking_budget": budget, "max_tokens": 2000}
    result = say(parrot, parrot.family.write("abcdefghijklmnop", "No"), **fields)
    assert_valid(calls_of(result))
    assert result["reasoning"].startswith("a") and not result["content"].strip()


@every_syntax
@pytest.mark.parametrize("budget", [-1, 9])
def test_a_format_holds_the_answer_and_not_the_thought(parrot, budget):
    fields = {"response_format": FORMAT, "thinking_budget": budget, "max_tokens": 2000}
    result = say(parrot, parrot.family.write("abcdefghijklmnop", "No"), **fields)
    assert result["reasoning"].startswith("a") and result["finish"] == "stop"
    assert_valid([("look", json.loads(result["content"]))])


@every_syntax
def test_a_format_with_tools_takes_either(parrot):
    fields = {"response_format": FORMAT, "tools": TOOLS}
    assert calls_of(say(parrot, parrot.family.write("Hm", [NOW]), **fields)) == [NOW]
    has(say(parrot, parrot.family.write("Hm", json.dumps(FITTING[1])), **fields), content=json.dumps(FITTING[1]))


@serving(["headed"])
def test_a_grammar_begins_where_a_prompt_ends(parrot):
    def complete(*prompts):
        return {"prompt": prompts, "guided_choice": ["Oslo"], "max_tokens": 99, "temperature": 0, "thinking_budget": 1}

    in_header, in_thought = "<|start|>assistant", "<|start|>assistant" + HARMONY.thought[0]
    for prompt in ("Plain text", in_header + HARMONY.answer):
        assert parrot.post(TEXT, **complete(prompt))["choices"][0]["text"] == "Oslo"
    for prompt in (in_header, in_thought):
        assert parrot.post(TEXT, **complete(prompt))["choices"][0]["text"].endswith("finalOslo")
    assert "same part" in parrot.refusal(TEXT, **complete(in_header, in_thought))["message"]


# ---- The template decides ----


@pytest.mark.parametrize("name", ["labelled", "headed"])
def test_another_familys_template_brings_its_own_syntax(tmp_path, name):
    with Parrot(tmp_path, name, "--chat-template", DATA / "chat.jinja") as parrot:
        reply = (
            '<think>Hm</think><tool_call>{"name": "now", "arguments": {}}</tool_call>' + parrot.family.eos.split()[0]
        )
        has(say(parrot, reply, tools=TOOLS), reasoning="Hm", content="", calls=[["now", "{}"]], thinking=4)
