"""Checkpoints as people save them. What transformers loads, ponder loads to the same result."""

import json
import shutil
import subprocess

import checkpoints
import pytest
from checkpoints import CASES, DATA, TOKEN_IDS
from paths import PONDER
from saved_ways import HEAD, IDS, TABLE, WAYS, Way, write_way
from serving import Server, check_logprobs
from test_tokenizer import mixture, train
from transformers import AutoTokenizer

RECORDED = json.loads((DATA / "saved.json").read_text())
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def ponder(*arguments, stdin=""):
    return subprocess.run([PONDER, *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=600)


def put(folder, files):
    """None deletes a file, a string is its text, and anything else is its JSON."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if content is None:
            path.unlink()
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def warnings(server):
    return [line for line in server.log.splitlines() if "warning" in line and "<think>" not in line]


# ---- Weights and configs ----


@pytest.mark.parametrize("name", WAYS)
def test_it_gives_transformers_logprobs_and_says_what_it_did_not_believe(tmp_path, name):
    way = WAYS[name]
    put(write_way(tmp_path, way), {"expected.json": {"input_ids": IDS, "logprobs": RECORDED[way.like or name]}})
    with Server(tmp_path) as server:
        check_logprobs(server, tmp_path, largest=0.03, rms=0.01)
        assert [way.warning in line for line in warnings(server)] == ([True] if way.warning else [])


def test_ids_without_text_and_text_without_ids(tmp_path):
    with Server(write_way(tmp_path / "padded", WAYS["a padded vocabulary"])) as server:
        reply = server.post(COMPLETIONS, prompt="a", max_tokens=2, logit_bias={"450": 100}, logprobs=2)
        assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("", 2)

    with Server(
        write_way(tmp_path / "cut", WAYS["fewer rows than tokens"]), "--hf-overrides", '{"eos_token_id":0}'
    ) as server:
        assert "ids from 0 to 258" in server.refusal(COMPLETIONS, prompt="<|im_end|>")["message"]
        schema = {"type": "json_schema", "json_schema": {"name": "b", "schema": {"type": "boolean"}}}
        reply = server.post(COMPLETIONS, prompt="a", max_tokens=30, response_format=schema, seed=1)
        assert reply["choices"][0]["text"].strip() in ("true", "false")


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"model.safetensors": None, "pytorch_model.bin": ""}, "pytorch_model.bin is a Python pickle"),
        ({"model.safetensors": None, "pytorch_model.bin.index.json": ""}, "save_pretrained"),
        ({"config.json": None, "adapter_config.json": {}}, "an adapter without its model. Merge it"),
        ({"model.safetensors": None, "adapter_config.json": {}}, "merge_and_unload"),
        ({"tokenizer.json": None, "tokenizer.model": ""}, "AutoTokenizer.from_pretrained"),
        ({"tokenizer.json": None, "tekken.json": ""}, "Its tekken.json is"),
        ({"tokenizer.json": None, "tiktoken.model": ""}, "Its tiktoken.model is"),
        ({"special_tokens_map.json": "{"}, "special_tokens_map.json: invalid JSON"),
        ({"config.json": CASES["qwen3"].config | {"transformers_weights": "../a.safetensors"}}, "not within"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_remedy(tmp_path, files, named):
    done = ponder("run", put(write_way(tmp_path, WAYS["untied"]), files), "hi", "--device", "cpu")
    assert done.returncode == 1 and named in done.stderr


@pytest.mark.parametrize(
    ("way", "named"),
    [
        (Way("qwen3", tensors=lambda t: t | {"model.layers.0.mlp.up_proj.lora_A.weight": t[TABLE]}), "not merged"),
        (Way("llama", {"tie_word_embeddings": False, "architectures": ["LlamaModel"]}), "saved as a LlamaModel"),
        (Way("qwen3", tensors=lambda t: t | {HEAD: t[HEAD][:300]}), "lm_head.weight does not have the shape"),
    ],
)
def test_a_model_that_would_write_rubbish_is_refused(tmp_path, way, named):
    done = ponder("run", write_way(tmp_path, way), "hi", "--device", "cpu")
    assert done.returncode == 1 and named in done.stderr


# ---- Tokens and templates, against the live library ----


def token(content, **flags):
    usual = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word", "special"], False)
    return {"content": content} | usual | flags


def decoder(*more):
    """An added_tokens_decoder, as transformers 4 writes it, with more tokens than tokenizer.json has."""
    own = {
        str(t["id"]): token(t["content"], special=t["special"]) for t in checkpoints.tokenizer_file()["added_tokens"]
    }
    return {"added_tokens_decoder": own | {str(id): t for id, t in more}}


ROLES = "{% for r in [bos_token, eos_token, unk_token, pad_token, sep_token, image_token, end] %}{{ r }},{% endfor %}"
TEXT = "Two<new> <b>  <a>x <pad>!<|im_end|><think> Oslo<s>Four and sand <img> <end>"
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TOKENS = {
    "no config": {},
    "new in the decoder": {CONFIG: decoder((1000, token("<a>")), (999, token("<b>", special=True, rstrip=True)))},
    "new flags in the decoder": {CONFIG: decoder((TOKEN_IDS["<think>"], token("<think>", rstrip=True, special=True)))},
    "a whole word": {CONFIG: decoder((999, token("and", single_word=True)))},
    "new with a role": {CONFIG: {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|im_end|>"}},
    "a role as an object": {CONFIG: {"pad_token": token("<pad>", lstrip=True, special=True, __type="AddedToken")}},
    "a role for a word": {CONFIG: {"eos_token": "Oslo"}},
    "roles of its own": {CONFIG: {"image_token": "<img>", "extra_special_tokens": {"end": "<end>"}}},
    "the older list": {CONFIG: {"additional_special_tokens": ["<new>", "<a>"]}},
    "the newer list": {CONFIG: {"extra_special_tokens": ["<a>", "<new>"]}},
    "the map alone": {MAP: {"eos_token": "<|im_end|>", "pad_token": token("<pad>")}},
    "the map's list": {MAP: {"additional_special_tokens": ["<new>", "<a>"]}},
    "the map over the config": {CONFIG: {"eos_token": "<|endoftext|>"}, MAP: {"eos_token": "<|im_end|>"}},
    "the decoder over the map": {CONFIG: decoder() | {"eos_token": "<|endoftext|>"}, MAP: {"eos_token": "<|im_end|>"}},
    "added_tokens.json": {ADDED: {"<a>": 1000, "<pad>": 999, "<b>": 998}, CONFIG: {"pad_token": "<pad>"}},
    "the decoder over added_tokens.json": {ADDED: {"<a>": 1000}, CONFIG: decoder()},
    "add_bos_token": {CONFIG: {"bos_token": "<|im_start|>", "add_bos_token": True, "add_eos_token": True}},
    "an endless length": {CONFIG: {"model_max_length": float("inf"), "bos_token": None}},
}


@pytest.fixture
def folder(models, tmp_path):
    """A model with no template, and no word of any token outside tokenizer.json."""
    shutil.copytree(models / "llama", tmp_path, dirs_exist_ok=True)
    config = CASES["llama"].config
    return put(tmp_path, {CONFIG: None, "generation_config.json": None, "config.json": config})


def reference(folder):
    return AutoTokenizer.from_pretrained(folder, local_files_only=True)


def render(folder, **request):
    return ponder("template", folder, stdin=json.dumps(request)).stdout


HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("name", TOKENS)
def test_tokens_in_each_of_their_places(folder, name):
    files = TOKENS[name] | {"chat_template.jinja": ROLES}
    put(folder, files | {CONFIG: {"tokenizer_class": "PreTrainedTokenizerFast"} | files.get(CONFIG, {})})
    expected = reference(folder)
    assert render(folder, messages=HI) == expected.apply_chat_template(HI, tokenize=False)

    ids = expected.encode(TEXT)
    with Server(folder) as server:
        assert server.encode(TEXT) == ids

        # Special tokens are left out of a reply.
        for id in set(ids) & set(expected.added_tokens_decoder) - {TOKEN_IDS["<think>"]}:
            reply = server.post(COMPLETIONS, prompt="a", max_tokens=1, logit_bias={str(id): 100}, ignore_eos=True)
            assert reply["choices"][0]["text"] == expected.decode([id], skip_special_tokens=True)


def test_a_pad_token_of_one_character_stays_text(folder):
    put(folder, {CONFIG: {"pad_token": "!", "tokenizer_class": "PreTrainedTokenizerFast"}})
    assert json.loads(ponder("tokenize", folder, stdin="Two!!").stdout) == reference(folder).encode("Two!!")


def test_a_class_of_tokenizer_has_its_usual_tokens(folder):
    put(folder, {CONFIG: {"tokenizer_class": "Qwen2Tokenizer", "unk_token": None, "chat_template": ROLES}})
    assert render(folder, messages=HI) == reference(folder).apply_chat_template(HI, tokenize=False) != ",,,,,,,"


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_vocab_json_and_a_merges_txt(folder, kind):
    model = json.loads(train("qwen"))["model"]  # it has merges across every edge of a piece
    merges = "#version: 0.2\r\n" + "".join(f"{left} {right}\r\n" for left, right in model["merges"])
    added = [token("<|endoftext|>", special=True), token("<think>")]
    config = {"tokenizer_class": kind, "added_tokens_decoder": dict(enumerate(added, len(model["vocab"])))}
    put(folder, {"tokenizer.json": None, "vocab.json": model["vocab"], "merges.txt": merges, CONFIG: config})
    text = mixture(0, 5000).replace("\r", "") + "<|endoftext|>"
    assert json.loads(ponder("tokenize", folder, stdin=text).stdout) == reference(folder).encode(text)

    put(folder, {CONFIG: {"tokenizer_class": "CLIPTokenizer"}})
    assert "Its vocab.json is a tokenizer in an older form" in ponder("tokenize", folder).stderr


def says(word):
    return word + "\r\n{{ messages[0].content }}\r\n"


JINJA, MORE = "chat_template.jinja", "additional_chat_templates/"
NAMED = [{"name": name, "template": says(f"{i} {name}")} for i, name in enumerate(["default", "rag", "tool_use"] * 2)]
TEMPLATES = {
    "a string": (says("config"), {}),
    "a list": (NAMED, {}),
    "an object": ({"default": says("default"), "tool_use": says("tools")}, {}),
    "a file over a string": (says("config"), {JINJA: says("file")}),
    "a file over a list": (NAMED, {JINJA: says("file")}),
    "two files": (NAMED, {JINJA: says("file"), MORE + "tool_use.jinja": says("tools"), MORE + "rag.jinja": "rag"}),
    "a default among the others": (None, {JINJA: says("file"), MORE + "default.jinja": says("other")}),
    "a string over a processor's": (says("config"), {"chat_template.json": {"chat_template": says("processor")}}),
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_in_each_of_their_places(folder, name):
    in_config, files = TEMPLATES[name]
    put(folder, files | {CONFIG: {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": in_config}})
    for tools in (None, TOOLS):
        expected = reference(folder).apply_chat_template(HI, tools=tools, tokenize=False)
        assert render(folder, messages=HI, tools=tools) == expected


@pytest.mark.parametrize(
    "files", [{"chat_template.json": {"chat_template": says("only")}}, {MORE + "tool_use.jinja": says("only")}]
)
def test_the_only_template_is_used_wherever_it_is(folder, files):
    assert render(put(folder, files), messages=HI) == "only\nHi"


# ---- What ends a reply, and advice on sampling ----


@pytest.fixture
def mimic_copy(models, tmp_path):
    return shutil.copytree(models / "mimic", tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("place", ["config.json", "generation_config.json", "--hf-overrides", MAP])
def test_an_eos_in_any_place_ends_a_reply(mimic_copy, place):
    eos, flags = {"eos_token_id": [None, ord("x")]}, []
    if place == "--hf-overrides":
        flags = [place, json.dumps({"eos_token_id": ord("x")})]
    elif place == MAP:
        put(mimic_copy, {MAP: {"eos_token": "x"}})
    else:
        put(mimic_copy, {place: json.loads((mimic_copy / place).read_text()) | eos})
    with Server(mimic_copy, *flags) as server:
        prompt = server.dictate_ids([ord("a"), 0, ord("x"), ord("b")])
        choice = server.post(COMPLETIONS, prompt=prompt, temperature=0)["choices"][0]
        assert (choice["text"], choice["finish_reason"]) == ("a\0", "stop")


@pytest.mark.parametrize(("ids", "warns"), [([*range(100, 110)] * 3, False), ([*range(100, 117)], True)])
def test_more_eos_ids_than_a_stream_has_room_for_get_a_warning(models, ids, warns):
    done = ponder("run", models / "mimic", "Hi", "--max-tokens", 1, "--hf-overrides", json.dumps({"eos_token_id": ids}))
    assert done.returncode == 0 and ("only the first 16 EOS ids" in done.stderr) == warns


@pytest.mark.parametrize(
    ("place", "advice", "meaning", "warning"),
    [
        ("generation_config.json", {"do_sample": False, "temperature": 1.5}, {"temperature": 0}, ""),
        ("generation_config.json", {"do_sample": True, "top_k": 3.0}, {"top_k": 3}, ""),
        ("generation_config.json", {"repetition_penalty": 0, "top_p": 0}, {"top_k": 1}, "repetition_penalty of 0"),
        ("generation_config.json", {"no_repeat_ngram_size": 3, "num_beams": 1}, {}, "no_repeat_ngram_size is not"),
        ("config.json", {"temperature": 0.3}, {"temperature": 0.3}, ""),
    ],
)
def test_advice_is_the_default_of_a_request(folder, place, advice, meaning, warning):
    def reply(server, **fields):
        asked = {"prompt": "a", "max_tokens": 60, "seed": 5, "return_token_ids": True}
        return server.post(COMPLETIONS, **asked, **fields)["choices"][0]["token_ids"]

    with Server(folder) as server:
        plain, meant = reply(server), reply(server, **meaning)
    assert (plain != meant) == bool(meaning)

    put(folder, {place: (CASES["llama"].config if place == "config.json" else {}) | advice})
    with Server(folder) as server:
        assert reply(server) == meant
        assert [warning in line for line in warnings(server)] == ([True] if warning else [])
    with Server(folder, "--generation-config", "vllm") as server:
        assert reply(server) == plain


def test_penalties_are_advice_too(folder):
    penalties = {"presence_penalty": -1.5, "frequency_penalty": -0.5}

    def reply(server, **fields):
        return server.post(COMPLETIONS, prompt="a", max_tokens=60, seed=5, **fields)["choices"][0]["text"]

    with Server(folder) as server:
        plain, meant = reply(server), reply(server, **penalties)
    with Server(put(folder, {"generation_config.json": penalties})) as server:
        assert reply(server) == meant != plain == reply(server, presence_penalty=0, frequency_penalty=0)
    with Server(folder, "--generation-config", "vllm") as server:
        assert reply(server) == plain


# ---- A base model tuned to chat, where no file calls the end of a turn an EOS ----

TEMPLATE = (DATA / "chat.jinja").read_text()


def tuned(folder, template):
    return put(folder, {CONFIG: {"eos_token": "<|endoftext|>"}, "generation_config.json": None, JINJA: template})


@pytest.mark.parametrize("end", ["<|im_end|>", "", "<|spelt|>"], ids=["a token", "the next turn's start", "no token"])
def test_the_templates_end_of_turn_ends_a_chat_reply_only(mimic_copy, end):
    template = TEMPLATE.replace('"<|im_end|>\\n"', f'"{end}"')
    with Server(tuned(mimic_copy, template)) as server:
        asked = {"messages": server.dictate("Oslo"), "temperature": 0, "max_tokens": 20}
        choice = server.post(CHAT, **asked)["choices"][0]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("Oslo", "stop")
        assert server.post(CHAT, **asked, ignore_eos=True)["choices"][0]["finish_reason"] == "length"

        prompt = server.post("/tokenize", messages=asked["messages"])["tokens"]
        assert server.post(COMPLETIONS, prompt=prompt, temperature=0)["choices"][0]["finish_reason"] == "length"


def test_the_end_of_turn_finishes_a_call_and_a_grammar(mimic_copy):
    with Server(tuned(mimic_copy, TEMPLATE)) as server:
        messages = server.dictate('<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>', tools=TOOLS)
        choice = server.post(CHAT, messages=messages, tools=TOOLS, temperature=0, max_tokens=99)["choices"][0]
        assert choice["finish_reason"] == "tool_calls"

        schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
        asked = {"messages": server.dictate("12"), "temperature": 0, "max_tokens": 9, "return_token_ids": True}
        choice = server.post(CHAT, **asked, response_format=schema)["choices"][0]
        assert choice["token_ids"] == [*b"12", TOKEN_IDS["<|im_end|>"]]


# ---- Files from an editor ----


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        (lambda text: text.encode("utf-16"), "UTF-16"),
        (lambda text: text.encode("utf-16-le"), "UTF-16"),
        (lambda text: ("// made 2024-01-05\n" + text).encode(), "a comment at byte 0"),
        (lambda text: f"```json\n{text}\n```".encode(), "code fence"),
        (lambda text: (text.rstrip()[:-1] + ",\r\n}").encode(), "a trailing comma"),
    ],
)
def test_a_slip_in_a_json_file_is_named(folder, saved, named):
    file = folder / "tokenizer_config.json"
    file.write_bytes(saved('{"eos_token": "<|im_end|>"}'))
    done = ponder("tokenize", folder)
    assert done.returncode == 1 and f"{file.name}: invalid JSON" in done.stderr and named in done.stderr


@pytest.mark.parametrize(("saved", "named"), [(b"", "is empty"), ("{{ messages }}".encode("utf-16-le"), "UTF-16")])
def test_a_template_file_that_would_say_nothing_is_refused(folder, saved, named):
    (folder / "mine.jinja").write_bytes(saved)
    request = json.dumps({"messages": [{"role": "user", "content": "Hi"}]})
    done = ponder("template", folder, "--chat-template", folder / "mine.jinja", stdin=request)
    assert done.returncode == 1 and named in done.stderr


def test_a_byte_order_mark_is_no_token(folder):
    assert json.loads(ponder("tokenize", folder, stdin="\ufeffHi").stdout) == [*b"Hi"]
