"""The other families' prompts: each switch as its template spells it, and histories as its model wrote them.

What is expected is what transformers renders, from variables and messages that are put in the template's own terms
here by hand. The model is the mimic, with each family's control tokens.
"""

import gzip
import json
import re
import shutil
import subprocess
from contextlib import ExitStack
from typing import Literal

import pydantic
import pytest
from checkpoints import VOCAB, tokenizer_file
from paths import PONDER, SHARED, needs_shared
from serving import Server
from test_conversations import AGAIN, ANSWER, ASK, CALM, HIGH, NOTE, PUBLISHED, TIDE, TOOLS, WIND, calling, say
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

pytestmark = needs_shared
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"

# ---- The families' tokens ----

DEEPSEEK = [f"<｜tool▁{what}▁{edge}｜>" for what in ("calls", "call", "outputs", "output") for edge in ("begin", "end")]
GEMMA = [f"<|{word}> <{word}|>" for word in ("turn", "channel", "tool", "tool_call", "tool_response")]
MISTRAL = [f"[{word}] [/{word}]" for word in ("INST", "THINK", "SYSTEM_PROMPT", "AVAILABLE_TOOLS", "TOOL_RESULTS")]
TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"

# The templates whose names begin so: their BOS, stop tokens, other special tokens, and added ones that are not special.
TOKENS = {
    "deepseek": (
        "<｜begin▁of▁sentence｜>",
        "<｜end▁of▁sentence｜>",
        "",
        " ".join(["<think> </think> <｜User｜> <｜Assistant｜> <｜tool▁sep｜>", *DEEPSEEK]),
    ),
    "gemma-3": ("<bos>", "<eos> <end_of_turn>", "<start_of_turn>", ""),
    "gemma-4": ("<bos>", "<eos> <turn|> <|tool_response>", " ".join([*GEMMA, '<|"|> <|think|>']), ""),
    "glm": (
        "[gMASK]",
        "<|endoftext|> <|user|> <|observation|>",
        "<sop> <|system|> <|assistant|>",
        TAGS + " <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "gpt-oss": (
        "<|startoftext|>",
        "<|return|> <|endoftext|> <|call|>",
        "<|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        "",
    ),
    "mi": ("<s>", "</s>", " ".join([*MISTRAL, "[TOOL_CALLS] [ARGS] [MODEL_SETTINGS] [/MODEL_SETTINGS]"]), ""),
    "muse": ("<|begin_of_text|>", "<|end_of_text|> <|eot|>", "<|start|> <|message|> <|eom|>", ""),
    "qwen": ("<|endoftext|>", "<|im_end|>", "<|im_start|>", TAGS),
}
NAMES = [path.stem for path in sorted(SHARED.glob("templates/families/*")) if "smollm3" not in path.stem]


class Family:
    """A folder with the mimic's weights, and one family's template and tokens."""

    def __init__(self, name, mimic, folder, all_special=True):
        bos, stops, special, plain = next(tokens for start, tokens in TOKENS.items() if name.startswith(start))
        self.name, self.folder, self.stops = name, shutil.copytree(mimic, folder), stops.split()
        self.roles = {"bos_token": bos, "eos_token": self.stops[0]}
        special = [bos, *self.stops, *special.split()]
        marked = [t for t in special if all_special or "|" not in t]

        file = tokenizer_file()
        self.ids = {t: i for i, t in enumerate(dict.fromkeys(special + plain.split()), len(file["model"]["vocab"]))}
        self.controls = [t for t in self.ids if t in special or "｜" in t]
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        file["added_tokens"] = [{"id": id, "content": t, "special": t in marked, **flags} for t, id in self.ids.items()]
        assert max(self.ids.values()) < VOCAB

        (folder / "tokenizer.json").write_text(json.dumps(file))
        (folder / "tokenizer_config.json").write_text(json.dumps(self.roles | {"chat_template": PUBLISHED[name]}))
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [self.ids[t] for t in self.stops]}))

    def theirs(self, messages, tools=None, **variables):
        """Their calls' arguments are objects, but for DeepSeek's."""
        messages = json.loads(json.dumps(messages))
        for message in messages:
            message["content"] = message["content"] or ""
            for call in message.get("tool_calls", []) if "deepseek" not in self.name else []:
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        asked = {"chat_template": PUBLISHED[self.name], "tools": tools, "add_generation_prompt": True}
        return render_jinja_template([messages], **asked, **self.roles, **variables)[0][0]

    def ids_of(self, path=CHAT, **body):
        if path == CHAT:
            return self.server.post("/tokenize", **body)["tokens"]
        if path == RESPONSES:
            body["input"] = body.pop("messages")
        return self.server.post(path + "/render", **body)["token_ids"]

    def controls_in(self, ids):
        return [id for id in ids if id in map(self.ids.get, self.controls)]

    def text_of(self, ids):
        return self.server.post("/detokenize", tokens=ids)["prompt"]

    def ours(self, messages, path=CHAT, **fields):
        return self.text_of(self.ids_of(path, messages=messages, **fields))


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    """Gives a family by its template's name, with a server that lasts as long as this file's tests."""
    families = {}
    with ExitStack() as servers:

        def get(name):
            if name not in families:
                family = Family(name, models / "mimic", tmp_path_factory.mktemp("family") / name)
                family.server = servers.enter_context(Server(family.folder))
                families[name] = family
            return families[name]

        yield get


# ---- Thinking ----

ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}
LEVELS = ["minimal", "low", "medium", "high", "xhigh", "max"]


def efforts(words, name="reasoning_effort"):
    return [{name: word} for word in words.split()]


# The variables that say off, on, and each of LEVELS.
SPELLINGS = {
    "deepseek-r1-0528": [{}] * 8,
    "deepseek-v3.1": [{"thinking": False}] + [{"thinking": True}] * 7,
    "gemma-3": [{}] * 8,
    "gemma-4": [OFF] + [ON] * 7,
    "gemma-4-e": [OFF] + [ON] * 7,
    "glm-4.7": [OFF] + [ON] * 7,
    "glm-5": [OFF] + [ON] * 7,
    "glm-5.2": [OFF, *efforts("max high high high high max max")],
    "glm-5.3": efforts("low max low low high high max max"),
    "gpt-oss": efforts("low medium low low medium high high high"),
    "ministral-3-reasoning": [{}] * 8,
    "mistral-medium-3.5": efforts("none high high high high high high high"),
    "muse-glimmer": efforts("low high low low medium high xhigh xhigh", "reasoning_strength"),
    "qwen3-coder-next": [{}] * 8,
}


def ways_to_ask_for(effort):
    yield CHAT, {"reasoning_effort": effort}
    yield RESPONSES, {"reasoning": {"effort": effort}}
    yield MESSAGES, {"output_config": {"effort": effort}}


WAYS = [
    [*ways_to_ask_for("none"), (CHAT, OFF), (MESSAGES, {"thinking": {"type": "disabled"}})],
    [(CHAT, ON), (CHAT, {"reasoning": {"enabled": True}}), (MESSAGES, {"thinking": {"type": "adaptive"}})],
    *[list(ways_to_ask_for(level)) for level in LEVELS],
]


@pytest.mark.parametrize("name", NAMES)
def test_each_format_switches_thinking_as_the_template_spells_it(served, name):
    family = served(name)
    assert family.ours([ASK]) == family.theirs([ASK])
    for ways, variables in zip(WAYS, SPELLINGS[name], strict=True):
        expected = family.theirs([ASK], **variables)
        for path, fields in ways:
            assert family.ours([ASK], path, **fields) == expected, (path, fields)


@pytest.mark.parametrize(
    ("name", "given", "spelt"),
    [
        ("deepseek-v3.1", ON, {"thinking": True}),
        ("deepseek-v3.1", ON | {"thinking": False}, {"thinking": False}),
        ("gemma-4", {"thinking": True}, ON),
        ("gemma-4", OFF | {"thinking": True}, OFF),
        ("mistral-medium-3.5", ON, {"reasoning_effort": "high"}),
        ("mistral-medium-3.5", ON | {"reasoning_effort": "none"}, {}),
        ("muse-glimmer", {"reasoning_effort": "max"}, {"reasoning_strength": "xhigh"}),
        ("muse-glimmer", {"reasoning_effort": "low", "reasoning_strength": "own"}, {"reasoning_strength": "own"}),
        ("gpt-oss", {"reasoning_effort": "max"}, {"reasoning_effort": "max"}),
    ],
)
def test_another_familys_variable_works_unless_the_templates_own_is_given(served, name, given, spelt):
    assert served(name).ours([ASK], chat_template_kwargs=given) == served(name).theirs([ASK], **spelt)


@pytest.mark.parametrize(
    "flags",
    [
        ["--reasoning", "on"],
        ["--reasoning-effort", "medium"],
        ["--default-chat-template-kwargs", '{"reasoning_effort": "high"}'],
    ],
)
def test_flags_turn_on_a_template_whose_only_switch_is_its_effort(served, flags):
    family = served("mistral-medium-3.5")
    with Server(family.folder, *flags) as server:
        for fields, effort in [({}, "high"), (ON, "high"), (OFF, "none"), ({"chat_template_kwargs": OFF}, "none")]:
            ids = server.post(CHAT + "/render", messages=[ASK], **fields)["token_ids"]
            assert family.text_of(ids) == family.theirs([ASK], reasoning_effort=effort), fields


def test_the_terminal_spells_its_flags_in_the_same_way(served):
    """It shows no prompt, but says how long one is that does not fit."""
    family = served("muse-glimmer")
    for effort, strength in ("minimal", "low"), ("max", "xhigh"):
        command = [PONDER, "run", family.folder, "QUESTION", "--reasoning-effort", effort, "--device", "cpu"]
        done = subprocess.run([*command, "--max-model-len", "8"], capture_output=True, text=True)
        length = len(family.server.encode(family.theirs([ASK], reasoning_strength=strength)))
        assert re.search(rf"\b{length}\b", done.stderr), done.stderr


def test_a_level_that_the_template_cannot_say_is_a_budget(served):
    endless = {"allowed_token_ids": [ord("a")], "max_tokens": 40, "messages": [ASK]}
    for fields, tokens in [
        ({"reasoning_effort": "minimal"}, 40),  # it is told "low"
        ({"chat_template_kwargs": {"reasoning_effort": "minimal"}}, 17),  # it takes that word for "max"
        ({"reasoning_effort": "none"}, 1),
        ({"chat_template_kwargs": {"reasoning_effort": "none"}}, 1),
        ({"chat_template_kwargs": OFF}, 1),
    ]:
        assert served("glm-5.3").server.post(CHAT, **endless, **fields)["usage"]["reasoning_tokens"] == tokens, fields


def test_ministral_is_asked_to_think_in_its_own_words(served):
    family = served("ministral-3-reasoning")
    usual = re.search(r"\[SYSTEM_PROMPT](.*)\[/SYSTEM_PROMPT]", family.theirs([ASK]), re.S)[1]
    assert family.ours([NOTE, ASK]) == family.theirs([NOTE, ASK])
    expected = family.theirs([say("system", "NOTE\n\n" + usual), ASK])
    assert family.ids_of(messages=[NOTE, ASK], reasoning_effort="high") == family.server.encode(expected)

    # Its model card sends those words itself, in parts.
    parts = [
        {"type": "text", "text": "So:"},
        {"type": "thinking", "thinking": "A draft"},
        {"type": "text", "text": "."},
    ]
    expected = family.theirs([say("system", parts), ASK])
    assert family.ids_of(messages=[say("system", parts), ASK], **ON) == family.server.encode(expected)


# ---- Histories ----

THOUGHT = {"reasoning_content": "THOUGHT"}
FULL = calling(WIND, content="LOOKING", **THOUGHT)
AS_PARTS = [{"type": "thinking", "thinking": "THOUGHT"}, {"type": "text", "text": "LOOKING"}]
HISTORIES = [  # a template, what a client sends after its question, and what that template needs in its place
    *[(name, [FULL, CALM], [FULL, CALM]) for name in ("glm-4.7", "glm-5", "glm-5.2", "glm-5.3", "mistral-medium-3.5")],
    ("ministral-3-reasoning", [FULL, CALM], [calling(WIND, content=AS_PARTS), CALM]),
    ("deepseek-r1-0528", [FULL, CALM, ANSWER, AGAIN], [FULL, CALM, ANSWER, AGAIN]),
    ("deepseek-v3.1", [calling(("WIND", '{"n":1e3}')), CALM], [calling(("WIND", '{"n":1e3}')), CALM]),
    ("gemma-4", [FULL, CALM], [say("assistant", "LOOKING", **THOUGHT), calling(WIND), CALM]),
    ("gemma-4", [calling(WIND, reasoning="THOUGHT\n"), CALM], [calling(WIND, **THOUGHT), CALM]),
    ("muse-glimmer", [FULL, CALM], [say("assistant", "LOOKING", end_turn=False, **THOUGHT), calling(WIND), CALM]),
    ("muse-glimmer", [calling(WIND, TIDE), HIGH, CALM], [calling(WIND, TIDE), HIGH, CALM]),
    ("gpt-oss", [FULL, CALM] * 2, [calling(WIND, thinking="THOUGHT\n\nLOOKING"), CALM] * 2),
    ("gpt-oss", [FULL, CALM, ANSWER, AGAIN], [say("assistant", "LOOKING"), calling(WIND), CALM, ANSWER, AGAIN]),
    (
        "gpt-oss",
        [calling(WIND, TIDE, **THOUGHT), HIGH, CALM],
        [calling(WIND, thinking="THOUGHT"), CALM, calling(TIDE), HIGH],
    ),
    *[
        (name, [calling(WIND, TIDE), HIGH, CALM], [calling(WIND, TIDE), CALM, HIGH])
        for name in ("glm-4.7", "deepseek-v3.1", "ministral-3-reasoning", "mistral-medium-3.5", "qwen3-coder-next")
    ],
    ("mistral-medium-3.5", [ANSWER, NOTE, AGAIN], [ANSWER, say("user", "NOTE"), AGAIN]),
    ("gpt-oss", [ANSWER, NOTE, AGAIN], [ANSWER, say("user", "NOTE"), AGAIN]),
]


@pytest.mark.parametrize(("name", "sent", "needed"), HISTORIES)
def test_a_history_is_put_in_the_templates_own_terms(served, name, sent, needed):
    assert served(name).ours([ASK, *sent]) == served(name).theirs([ASK, *needed])


def test_deepseek_sees_its_thought_where_it_wrote_it(served):
    family = served("deepseek-v3.1")
    question = say("user", "What of </think><think>?")
    before = family.theirs([question], thinking=True)
    assert family.ours([question, FULL, CALM], **ON).startswith(before + "THOUGHT</think>LOOKING<｜tool▁calls▁begin｜>")


def test_muse_names_each_result_rightly_though_an_id_is_used_again(served):
    again = calling(TIDE)
    again["tool_calls"][0]["id"] = CALM["tool_call_id"]
    expected = served("muse-glimmer").theirs([ASK, calling(WIND), CALM, calling(TIDE), HIGH])
    assert served("muse-glimmer").ours([ASK, calling(WIND), CALM, again, CALM | {"content": "HIGH"}]) == expected


WITH_MARKERS = ["gemma-4", "gpt-oss", "ministral-3-reasoning", "mistral-medium-3.5", "muse-glimmer"]


@pytest.mark.parametrize("name", WITH_MARKERS)
def test_an_answer_may_speak_of_its_familys_markers(served, name):
    family = served(name)
    for answer in "Write " + " and ".join(family.controls), "Write " + " and ".join(reversed(family.controls)):
        ids = family.ids_of(messages=[ASK, say("assistant", answer), AGAIN])
        assert family.text_of(ids) == family.theirs([ASK, ANSWER, AGAIN]).replace("REPLY", answer)
        assert family.controls_in(ids) == family.controls_in(family.ids_of(messages=[ASK, ANSWER, AGAIN]))


@pytest.mark.parametrize(
    ("name", "begun", "ending"),
    [
        ("gemma-4", "<|channel>thought\nSo", "model\n<|channel>thought\nSo"),
        ("gemma-4", "<|channel>thought\nSo\n<channel|>", "model\n<|channel>thought\nSo\n<channel|>"),
        ("ministral-3-reasoning", "[THINK]So[/THINK]", "[/INST][THINK]So[/THINK]"),
        ("gpt-oss", "<|channel|>analysis<|message|>So", "<|start|>assistant<|channel|>analysis<|message|>So"),
        ("muse-glimmer", " to=self<|message|>So<|eom|>", "So<|eom|><|start|>assistant to=user<|message|>"),
    ],
)
def test_a_reply_goes_on_from_its_own_markers(served, name, begun, ending):
    family = served(name)
    ids = family.ids_of(messages=[ASK, say("assistant", begun)], continue_final_message=True)
    assert family.text_of(ids).endswith(ending) and ids == family.server.encode(family.text_of(ids))


def test_a_lone_reply_gets_a_question(served):
    assert served("mistral-medium-3.5").ours([ANSWER]) == served("mistral-medium-3.5").theirs(
        [say("user", " "), ANSWER]
    )


# ---- Tools ----


class Place(pydantic.BaseModel):
    city: str
    items: list[str] = []


class Trip(pydantic.BaseModel):
    """With most of the forms that agents' schemas take."""

    to: Place
    stops: list[Place] | None = None
    by: Literal["rail", "sea"] = "sea"
    prices: dict[str, float] = {}
    span: tuple[int, int]
    items: bool = pydantic.Field(False, description="Whether to list them")


def tool(**function):
    return {"type": "function", "function": {"name": "look", **function}}


def choosing(default):
    properties = {"days": {"type": ["integer", "null"], "enum": [1, 2, None], "default": default}}
    return tool(description="It looks", parameters={"type": "object", "properties": properties})


WITH_CALLS = [name for name in NAMES if name != "gemma-3"]


@pytest.mark.parametrize("name", [name for name in WITH_CALLS if "deepseek" not in name])
def test_tools_are_shown_as_in_transformers(served, name):
    tools = [tool(description="It plans", parameters=Trip.model_json_schema()), choosing("1")]
    assert served(name).ours([NOTE, ASK], tools=tools) == served(name).theirs([NOTE, ASK], tools)


@pytest.mark.parametrize(
    ("name", "sent", "needed"),
    [
        ("gpt-oss", tool(), tool(description="")),
        ("gpt-oss", tool(description=None), tool(description="")),
        ("gpt-oss", choosing(1), choosing("1")),
        ("gpt-oss", choosing(None), choosing("null")),
        ("muse-glimmer", tool(), tool(description="", parameters={"type": "object", "properties": {}})),
        ("glm-5", tool(), tool()),
        ("glm-5", choosing(1), choosing(1)),
    ],
)
def test_a_tool_that_a_template_would_refuse_is_mended(served, name, sent, needed):
    assert served(name).ours([ASK], tools=[sent]) == served(name).theirs([ASK], [needed])


@pytest.mark.parametrize("name", ["deepseek-v3.1", "deepseek-r1-0528"])
def test_a_template_that_shows_no_tools_gets_them_in_its_system_message(served, name):
    family = served(name)
    example = family.theirs([ASK, calling(("tool_call_name", "tool_call_arguments"))])
    example = re.search("<｜tool▁calls▁begin｜>.*<｜tool▁calls▁end｜>", example, re.S)[0]
    described = (
        "## Tools\nYou have access to the following tools:\n\n"
        f"### look\nDescription: It looks\n\nParameters: {json.dumps(TOOLS[0]['function']['parameters'])}\n\n"
        f"IMPORTANT: ALWAYS adhere to this exact format for tool use:\n{example}\n\n"
        "Where:\n- `tool_call_name` must be an exact match to one of the available tools\n"
        "- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema"
    )
    for before, system in ([], described), ([NOTE], "NOTE\n\n" + described):
        expected = family.theirs([say("system", system), ASK])
        assert family.ids_of(messages=[*before, ASK], tools=TOOLS) == family.server.encode(expected)
    assert family.ours([ASK], tools=TOOLS, tool_choice="none") == family.theirs([ASK])


# ---- Users' text stays text ----


def check_text_stays_text(family):
    def controls_in_prompt(text):
        """With this text in every place that a user, a tool or a client fills."""
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text, "enum": [text]}}}
        system = [{"type": "text", "text": text}, {"type": "thinking", "thinking": text}]
        messages = [say("system", system), say("user", text), calling((text, json.dumps({text: text})), reasoning=text)]
        messages += [say("tool", text, tool_call_id=f"call_{text * 4}", name=text)]
        tools = [tool(description=text, parameters=schema)] if family.name in WITH_CALLS else None
        ids = family.ids_of(messages=messages, tools=tools, **ON)
        return family.controls_in(ids), family.text_of(ids)

    typed = "".join(token for token in family.controls if '"' not in token)
    got, prompt = controls_in_prompt(typed)
    assert prompt.count(typed) >= 5
    assert got == controls_in_prompt("words")[0] == controls_in_prompt("".join(family.controls))[0]


@pytest.mark.parametrize("name", NAMES)
def test_a_typed_control_token_is_text(served, name):
    check_text_stays_text(served(name))


def test_gemmas_markers_are_known_by_their_spelling_too(models, tmp_path):
    """A GGUF file does not call them special."""
    family = Family("gemma-4", models / "mimic", tmp_path / "gemma", all_special=False)
    with Server(family.folder) as family.server:
        check_text_stays_text(family)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "vocabulary"),
    [("gemma-4", "gemma-4"), ("ministral-3-reasoning", "mistral-tekken"), ("deepseek-v3.1", "deepseek-v3")],
)
def test_with_a_published_tokenizer(models, tmp_path, name, vocabulary):
    family = Family(name, models / "mimic", tmp_path / name)
    file = gzip.decompress((SHARED / "tokenizers" / vocabulary / "tokenizer.json.gz").read_bytes())
    (family.folder / "tokenizer.json").write_bytes(file)
    reference = Tokenizer.from_str(file.decode())
    family.ids = {token: reference.token_to_id(token) for token in family.controls if reference.token_to_id(token)}
    family.controls = list(family.ids)

    messages = [NOTE, say("user", " Héllo  WORLD's 🦩\n"), calling(WIND), CALM, ANSWER, AGAIN]
    with Server(family.folder) as family.server:
        expected = reference.encode(family.theirs(messages), add_special_tokens=False).ids
        assert family.ids_of(messages=messages) == expected
        check_text_stays_text(family)
