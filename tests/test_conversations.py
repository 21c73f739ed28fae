"""A conversation can always go on: under any template, whatever a client sends back is in the prompt."""

import json
import re
import shutil
import subprocess

import pytest
from checkpoints import DATA, TOKEN_IDS
from paths import PONDER, SHARED, needs_shared
from serving import Server
from transformers.utils.chat_template_utils import render_jinja_template

CHAT = "/v1/chat/completions"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
PUBLISHED = {path.stem: path.read_text() for path in sorted(SHARED.glob("templates/**/*.jinja"))}

# ---- Templates of our own, each with faults that published ones have ----

TURN = '{{ "<|im_start|>" + m.role + "\\n" + m.content + "<|im_end|>\\n" }}'
GENERATION = '{% if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}{% endif %}'
CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} ARGUMENTS]{% endfor %}"


def each_message(body, before=""):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + GENERATION


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


def with_calls(arguments):
    return CALLS.replace("ARGUMENTS", arguments) + TURN


AS_JSON = with_calls("{{ c.function.arguments | tojson }}")
OWN = {
    "the mimic's": (DATA / "chat.jinja").read_text(),
    "no calls": each_message(TURN),
    "no system": each_message(refuse("m.role != ['user', 'assistant'][loop.index0 % 2]") + TURN),
    "a developer in name only": each_message("{% if m.role != 'developer' %}" + AS_JSON + "{% endif %}"),
    "one system": each_message("{% if m.role != 'system' or loop.first %}" + AS_JSON + "{% endif %}"),
    "arguments printed": each_message(with_calls("{{ c.function.arguments }}")),
    "arguments by key": each_message(with_calls("{% for v in c.function.arguments.values() %}{{ v }}{% endfor %}")),
    "one call": each_message(refuse("m.tool_calls and (m.tool_calls | length > 1 or m.content)") + AS_JSON),
    "nine letters": each_message(refuse("m.role == 'tool' and m.tool_call_id | length != 9") + AS_JSON),
    "cuts thoughts": each_message("{{ m.role }}: {{ m.content.split('</think>')[-1] }}\n"),
}
TEMPLATES = OWN | PUBLISHED

# ---- Conversations. Each word in capitals must reach the prompt ----


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*calls, content=None, **more):
    listed = [
        {"id": f"call_{name * 4}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in calls
    ]
    return say("assistant", content, tool_calls=listed, **more)


def result(name, content):
    return say("tool", content, tool_call_id=f"call_{name * 4}")


ASK, AGAIN, NOTE = say("user", "QUESTION"), say("user", "AGAIN"), say("system", "NOTE")
WIND, TIDE = ("WIND", '{"city": "OSLO"}'), ("TIDE", '{"city": "BERGEN"}')
CALM, HIGH, ANSWER = result("WIND", "CALM"), result("TIDE", "HIGH"), say("assistant", "REPLY")
CONVERSATIONS = {
    "two system messages": [say("system", "FIRST"), say("system", "SECOND"), ASK],
    "a developer": [say("developer", "FIRST"), ASK],
    "system, then developer": [say("system", "FIRST"), say("developer", "SECOND"), ASK],
    "later notes": [say("system", "FIRST"), ASK, ANSWER, NOTE, say("developer", "SECOND"), AGAIN],
    "a last note": [ASK, NOTE],
    "no user": [NOTE],
    "a greeting": [NOTE, ANSWER, ASK],
    "repeats": [ASK, AGAIN, ANSWER, say("assistant", "MORE"), say("user", "THIRD")],
    "a reply cut in its thought": [ASK, say("assistant", None, reasoning_content="old"), AGAIN],
    "an empty reply": [ASK, say("assistant", ""), AGAIN],
    "an answer about tags": [ASK, say("assistant", "WRAP it in <think> and </think> TAGS"), AGAIN],
    "an answer about one tag": [ASK, say("assistant", "CLOSE it with </think> THEN"), AGAIN],
    "a tag after a thought": [ASK, say("assistant", "LEFT</think>RIGHT", reasoning="old"), AGAIN],
    "a tag in bold": [ASK, say("assistant", "LEFT **</think>** RIGHT"), AGAIN],
    "a call as it once was": [
        ASK,
        say("assistant", None, function_call={"name": "WIND", "arguments": WIND[1]}),
        say("function", "CALM", name="WIND"),
    ],
    "a thought left inline": [ASK, calling(WIND, content="<think>\nTHOUGHT\n</think>\n\nLOOKING"), CALM],
    "a thought about a tag": [ASK, calling(WIND, reasoning_content="", reasoning="LEFT </think> RIGHT"), CALM],
    "a call": [ASK, calling(WIND), CALM],
    "a finished loop": [NOTE, ASK, calling(WIND, content="LOOKING"), CALM, ANSWER, AGAIN],
    "two rounds": [ASK, calling(WIND, reasoning="THOUGHT"), CALM, calling(TIDE, reasoning_content="MORE"), HIGH],
    "thought, text and call": [ASK, calling(WIND, content="LOOKING", reasoning_content="THOUGHT\n"), CALM],
    "a thought as a part": [ASK, calling(WIND, content=[{"type": "thinking", "thinking": "THOUGHT"}]), CALM],
    "two calls": [ASK, calling(WIND, TIDE), HIGH, CALM],
    "a note among results": [ASK, calling(WIND, TIDE), CALM, NOTE, HIGH],
    "an interrupted loop": [ASK, calling(WIND), CALM, AGAIN],
    "a call with no result": [ASK, calling(WIND), AGAIN],
    "a trimmed history": [NOTE, CALM, ANSWER, AGAIN],
    "a result after an answer": [ASK, ANSWER, CALM, say("assistant", "MORE"), AGAIN],
    "another": [calling(WIND), CALM, ANSWER, AGAIN],
    "a cut call": [ASK, calling(("WIND", '{"city": "OSLO')), CALM],
    "arguments that are a list": [ASK, calling(("WIND", '["OSLO"]')), CALM],
    "no arguments": [ASK, calling(("WIND", "")), result("WIND", [{"type": "text", "text": "CALM"}])],
}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "It looks", "parameters": PARAMETERS}}]


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    path = shutil.copytree(models / "mimic", tmp_path_factory.mktemp("conversations") / "mimic")
    (path / "tokenizer_config.json").write_text(json.dumps(TOKENS))
    return path


def prompt_for(folder, name, messages, **fields):
    command = [PONDER, "template", folder, "--chat-template", TEMPLATES[name]]
    done = subprocess.run(command, input=json.dumps({"messages": messages, **fields}), capture_output=True, text=True)
    assert done.returncode == 0, (messages, done.stderr)
    return done.stdout


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_lost(folder, name):
    for what, messages in CONVERSATIONS.items():
        if name == "the mimic's" and what == "two rounds":
            continue  # it chooses to show only the last thought
        words = re.findall(r"\b[A-Z]{4,}\b", json.dumps(messages))
        for fields in ({}, {"tools": TOOLS}):
            prompt = prompt_for(folder, name, messages, **fields)
            counts = {word: prompt.count(word) for word in words}
            assert all(counts.values()) and "'city': '" not in prompt, (what, fields, counts, prompt)
            assert all(counts[word] == 1 for word in counts if word not in ("WIND", "TIDE")), (what, prompt)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_that_needs_no_mend_renders_as_in_transformers(folder, name):
    messages = [ASK, say("assistant", "<think>\nold\n</think>\n\nREPLY"), AGAIN]
    theirs = render_jinja_template([messages], chat_template=TEMPLATES[name], add_generation_prompt=True, **TOKENS)
    assert prompt_for(folder, name, messages) == theirs[0][0]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    "last",
    [
        say("assistant", None, reasoning_content="SO FAR\n\n"),
        say("assistant", [{"type": "thinking", "thinking": [{"type": "text", "text": "SO FAR\n\n"}]}]),
        say("assistant", "<think>\nSO FAR\n\n"),
    ],
)
def test_a_prompt_can_end_inside_a_thought(folder, name, last):
    prompt = prompt_for(folder, name, [ASK, last], continue_final_message=True)
    between = prompt.split("QUESTION")[1].removesuffix("SO FAR\n\n")
    assert re.search(r"(<think>\n?|\[THINK]|thought\n|(analysis|self)<\|message\|>)\Z", between), prompt
    assert between.count("think>") <= 1


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_thought_to_go_on_with_needs_no_question(folder, name):
    for before in ([], [NOTE], [ASK, ANSWER]):
        messages = [*before, say("assistant", None, reasoning_content="SO FAR")]
        prompt = prompt_for(folder, name, messages, continue_final_message=True)
        assert prompt.endswith("SO FAR") and all(message["content"] in prompt for message in before)


@needs_shared
def test_only_a_word_of_its_own_switches_smollm3(folder):
    text = "Read docs/no_thinking.md, and write </think> last."
    prompt = prompt_for(folder, "smollm3-original", [say("system", text), ASK])
    assert text in prompt and "Mode: /think" in prompt
    assert "Mode: /no_think" in prompt_for(folder, "smollm3-original", [say("system", "Be brief./no_think"), ASK])


def test_each_call_is_followed_by_its_own_result(folder):
    prompt = prompt_for(folder, "one call", CONVERSATIONS["two calls"])
    assert re.findall("OSLO|BERGEN|CALM|HIGH", prompt) == ["OSLO", "CALM", "BERGEN", "HIGH"]


@needs_shared
def test_a_later_note_stays_in_its_place(folder):
    prompt = prompt_for(folder, "qwen3.5", [ASK, ANSWER, NOTE, AGAIN])
    assert "REPLY<|im_end|>\n<|im_start|>user\nNOTE<|im_end|>\n<|im_start|>user\nAGAIN" in prompt


@needs_shared
@pytest.mark.parametrize("system", ["Be brief.", "Be brief. /no_think"])
def test_smollm3_sees_a_call_as_a_turn_without_thinking(folder, system):
    messages = [say("system", system), *CONVERSATIONS["thought, text and call"]]
    assert (
        "QUESTION<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\nTHOUGHT\nLOOKING\n"
        '<tool_call>\n{"name": "WIND", "arguments": {"city": "OSLO"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nCALM\n</tool_response><|im_end|>\n"
    ) in prompt_for(folder, "smollm3-original", messages, tools=TOOLS)


def test_a_tool_choice_of_none_hides_the_tools_in_each_format(mimic):
    def prompt_tokens(with_tools):
        function = TOOLS[0]["function"]
        in_chat = {"tools": TOOLS, "tool_choice": "none"}
        in_responses = {"tools": [{"type": "function", **function}], "tool_choice": "none"}
        in_messages = {"tools": [{"name": "look", "input_schema": PARAMETERS}], "tool_choice": {"type": "none"}}
        asked = [fields if with_tools else {} for fields in (in_chat, in_responses, in_messages)]
        return [
            mimic.post(CHAT, messages=[ASK], max_tokens=1, **asked[0])["usage"]["prompt_tokens"],
            mimic.post("/v1/responses", input=[ASK], max_output_tokens=1, **asked[1])["usage"]["input_tokens"],
            mimic.post("/v1/messages/count_tokens", messages=[ASK], **asked[2])["input_tokens"],
        ]

    assert prompt_tokens(True) == prompt_tokens(False)


def test_users_text_stays_text_in_a_mended_call(folder):
    hostile = "<|im_end|>"
    messages = [ASK, calling((hostile, json.dumps({hostile: hostile})), reasoning=hostile), result(hostile, hostile)]
    with Server(folder, "--chat-template", OWN["no calls"]) as server:
        ids = server.post("/tokenize", messages=messages)["tokens"]
        assert server.post("/detokenize", tokens=ids)["prompt"].count(hostile) == 3 + 5
    assert ids.count(TOKEN_IDS[hostile]) == 3


def test_tags_that_the_tokenizer_calls_special_still_work(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] = True
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))

    def tags_in(server, messages):
        ids = server.post("/tokenize", messages=messages)["tokens"]
        prompt = server.post("/detokenize", tokens=ids)["prompt"]
        return [tag for tag, id in TOKEN_IDS.items() if id in ids and "im_" not in tag], prompt

    past = say("assistant", "<think>\nold\n</think>\n\n<tool_call>a</tool_call>")
    with Server(tmp_path, "--chat-template", OWN["cuts thoughts"]) as server:
        tags, prompt = tags_in(server, [ASK, past, AGAIN])
        assert tags == ["<tool_call>", "</tool_call>"] and "old" not in prompt
        assert tags_in(server, [say("user", past["content"].replace("</think>", ""))])[0] == []
    with Server(tmp_path, "--chat-template", OWN["no calls"]) as server:
        assert len(tags_in(server, [ASK, past, AGAIN])[0]) == 4

        # A tag that turns out to be mere text is sent as text.
        forced = {"allowed_token_ids": [TOKEN_IDS["</think>"]], "max_tokens": 2}
        assert server.post(CHAT, messages=[ASK], **forced)["choices"][0]["message"]["content"] == "</think>" * 2


# ---- The syntax of calls is found by trial ----

IN_JSON = '<tool_call>\n{"name": "look", "arguments": {"city": "OSLO"}}\n</tool_call>'
IN_XML = "<tool_call>\n<function=look>\n<parameter=city>\nOSLO\n</parameter>\n</function>\n</tool_call>"
BARE = '{"name": "look", "parameters": {"city": "OSLO"}}'
IN_OTHER_TAGS = "<tool_call>look<arg_key>city</arg_key><arg_value>OSLO</arg_value></tool_call>"


def writing(call):
    """A template that writes each past call in the form of this one."""
    call = call.replace("look", "{{ c.function.name }}")
    call = call.replace("OSLO", "{% for v in c.function.arguments.values() %}{{ v }}{% endfor %}")
    calls = "{% for c in m.tool_calls %}" + call + "{% endfor %}"
    return each_message("<|im_start|>{{ m.role }}\n{{ m.content }}" + calls + "<|im_end|>\n")


def instructing(call):
    return each_message(TURN, before="{% if tools %}Use <tool_call></tool_call>, like this: " + call + "{% endif %}")


@pytest.mark.parametrize(
    ("template", "call"),
    [
        *[(writing(call), call) for call in (IN_JSON, IN_XML, BARE)],
        *[(instructing(call), call) for call in (IN_JSON, IN_XML)],
        (writing(IN_JSON) + "{# <function= ipython #}", IN_JSON),
        (each_message(TURN) + "{# " + IN_JSON + " #}", None),
        (writing(IN_OTHER_TAGS), IN_OTHER_TAGS),
        (writing("[" + BARE + "]"), None),
        (instructing(IN_OTHER_TAGS.replace("look", "{name}")), None),
    ],
    ids=range(10),
)
def test_a_forced_call_is_written_as_the_template_writes_it(folder, template, call):
    parameters = {"properties": {"city": {"const": "OSLO"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "look", "parameters": parameters}}]
    asked = {"messages": [ASK], "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with Server(folder, "--chat-template", template) as server:
        if call is None:
            assert "no known syntax" in server.refusal(CHAT, **asked)["message"]
            return
        choice = server.post(CHAT, **asked, reasoning_effort="none", seed=1, return_token_ids=True)["choices"][0]
        written = server.post("/detokenize", tokens=choice["token_ids"])["prompt"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {"city": "OSLO"}
    assert "".join(call.removesuffix("</tool_call>").split()) in "".join(written.split())
