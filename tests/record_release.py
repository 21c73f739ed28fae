"""Records what release 0.1.0 does, in data/release-0.1.0.json, for test_release.py to hold later releases to.

    mkdir /tmp/first && git archive cda40a8 | tar -x -C /tmp/first
    make -C /tmp/first NVCC= install PREFIX=/tmp/first/installed
    PONDER=/tmp/first/ponder python tests/record_release.py

The questions are here, and every answer comes from that program. The record holds both, so the test needs no history.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import checkpoints
import release
import test_hub
from checkpoints import TOKEN_IDS, Json
from paths import PONDER

SOURCE = PONDER.parent
COMMANDS = ["serve", "chat", "run", "pull", "tokenize", "template", "bench", "perplexity"]

# ---- Flags: every name in its table, with each command, and cut as short as it allows ----

EXAMPLES = {"N": "2", "X": "0.5", "[X]": "1", "SECONDS": "1.5", "BYTES": "4M", "JSON": "{}", "0-3": "3"}


def flag_table() -> list[tuple[str, list[Any]]]:
    """Each name, with the values to try."""
    table = (SOURCE / "cli/flags.c").read_text().split("flags[] = {")[1].split("};")[0]
    flags = []
    for names, value in re.findall(r'\{("-.*?"),\s+(NULL|".*?"),', re.sub(r'"\s+"', "", table), re.DOTALL):
        value = value.strip('"')
        values = [None] if value == "NULL" else EXAMPLES.get(value, value).split("|")
        flags += [(name.replace("*", "draft-model-path"), values) for name in names.strip('"').split()]
    return flags


def shortest(command: str, name: str, value: str | None) -> str:
    while len(name) > 3 and not release.refusal(command, [release.flag_word(name[:-1], value)]):
        name = name[:-1]
    return name


def record_flags() -> list[Json]:
    rows = []
    for name, values in flag_table():
        words = [release.flag_word(name, value) for value in values]
        commands = [command for command in COMMANDS if not release.refusal(command, words)]
        assert commands, name
        rows.append({"name": name, "values": values, "shortest": {c: shortest(c, name, values[0]) for c in commands}})
    return rows


# ---- Commands, as scripts use them ----

CHAT_REQUEST = """echo '{"messages": [{"role": "user", "content": "hi"}]}' | ponder template mimic"""
GREEDY = "ponder run qwen3 'Two plus two' --raw --max-tokens 8"
QUESTIONS, ANSWER = "printf 'one\\ntwo\\n'", 'ponder run mimic "$(pad $q 497)" --max-tokens 3'
LINES = [
    "ponder",
    "ponder nothing",
    "ponder help > /dev/null",
    "ponder --version | grep -c '^ponder [0-9][0-9.]*$'",
    "ponder run",
    "ponder run mimic hi --colour",
    "ponder run mimic hi again",
    "ponder run mimic hi --temperature 9",
    "ponder run mimic ''",
    "ponder run ./nowhere hi",
    "ponder pull mimic",
    """ponder run mimic "$(pad '<think>hm</think>yes$' 492)" --stop '$'""",
    """ponder run mimic "$(pad '<think>hm</think>yes$' 492)" --stop '$' 2>&1 > /dev/null | grep hm""",
    """ponder run mimic "$(pad '<think>hm</think>yes$' 492)" --max-tokens 2""",
    """ponder run mimic "$(pad '<think>hmmm</think>yes$' 490)" --stop '$' --thinking-budget 1""",
    """ponder run -m mimic "$(pad abcdef 494)" --system be --stop e --stop c""",
    """ponder run --model mimic --raw --max_tokens=4 -- "$(pad -abc 508)" """,
    "(pad 'yes$' 496; echo) | ponder run mimic --stop '$'",
    "pad 'yes$' 496 | ponder run mimic - --stop '$'",
    "pad 'yes$' 508 | ponder run mimic --raw --stop '$'",
    f"{QUESTIONS} | while read q; do {ANSWER}; done",
    f"{QUESTIONS} | while read q; do {ANSWER} < /dev/null; done",
    f"file=$(mktemp); {QUESTIONS} > $file; while read q; do {ANSWER}; done < $file; rm $file",
    "(pad 'one$' 496; printf '\\n/clear\\n'; pad 'two$' 496; printf '\\n/exit\\n') | ponder chat mimic --stop '$'"
    " | grep -o 'one\\|two'",
    f"{GREEDY} --temp 0",
    f"{GREEDY} --temp 0 --speculate ngram --num-speculative-tokens 3 -t 2 -b 2 -c 64 --device cpu",
    f"{GREEDY} --temp 0 --repeat-penalty 0.2",
    f"{GREEDY} --temp 0 --presence-penalty -2 --frequency-penalty -2",
    f"{GREEDY} --top-k 1",
    f"{GREEDY} --top-p .001",
    f"{GREEDY} --min-p 1",
    f"""[ "$({GREEDY} --seed 1)" = "$({GREEDY} --seed 1)" ]""",
    f"{GREEDY} --temp 0 --hf-overrides.rope_theta 10",
    f"{GREEDY} -q int8 > /dev/null && {GREEDY} -q fp8 > /dev/null && {GREEDY} -q awq > /dev/null",
    f"{GREEDY} --load-format dummy --kv-cache-memory-bytes 1M --gpu-memory-utilization .5 > /dev/null",
    "ponder run drafter 'Two plus two' --raw --max-tokens 8 --temp 0 --speculate mtp",
    "printf 'Two plus🦩<think>\\r\\n' | ponder tokenize mimic",
    "printf 'Two plus🦩<think>' | ponder tokenize mimic --pieces",
    "echo '[104, 105]' | ponder tokenize mimic --decode",
    "echo '[999]' | ponder tokenize mimic --decode",
    CHAT_REQUEST,
    f"{CHAT_REQUEST} --chat-template-kwargs.opened true",
    f"{CHAT_REQUEST} --chat-template '{{{{ messages[0].content }}}}!'",
    "ponder bench qwen3 --json --prompt-tokens 8 --decode-tokens 2 --streams 2 --depth 3 --device cpu -t 1",
    "printf 'Two plus two' | ponder bench qwen3 --json --suite tokenizer",
    "printf 'Two plus two is Four, in Oslo' | ponder perplexity qwen3 --json --window 8",
]

# ---- Requests ----

THOUGHT = "<think>\nhm hm\n</think>\n\nFour is it"
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CHAT = {"route": "POST /v1/chat/completions", "messages": "CONVERSATION", "says": THOUGHT, "max_tokens": 80}
TEXT = {"route": "POST /v1/completions", "prompt": "PROMPT", "says": THOUGHT + "<|im_end|>", "max_tokens": 80}
RESPONSES = {"route": "POST /v1/responses", "input": "CONVERSATION", "says": THOUGHT, "max_output_tokens": 80}
MESSAGES = CHAT | {"route": "POST /v1/messages"}
STREAM = {"stream": True}


def each(**fields: Any) -> list[Json]:
    """A case for each field."""
    return [{name: value} for name, value in fields.items()]


def turn(role: str, content: Any, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


ENDINGS = each(max_completion_tokens=3, max_tokens=0, stop="is", stop_token_ids=[ord("i")], n=2, unknown=1, seed=None)
ENDINGS += each(stop=["", " it", "hm"], max_tokens=12.0, truncate_prompt_tokens=-1, return_token_ids=True, echo=True)
ENDINGS += each(thinking_token_budget=2, reasoning_budget_tokens=2, thinking_budget_tokens=2, thinking_budget=0)
ENDINGS += each(custom_params={"thinking_budget": 2}, thinking={"type": "enabled", "budget_tokens": 2})
ENDINGS += each(cache_salt="s", cache_prompt=False, add_special_tokens=False, best_of=1, suffix="", model="any")
ENDINGS += [
    {"max_tokens": None, "n_predict": 3},
    {"stop": "is", "include_stop_str_in_output": True},
    {"stop": "is", "no_stop_trim": True},
    {"stop": "Four", "min_tokens": 14},
    {"ignore_eos": True, "max_tokens": 20, "skip_special_tokens": False},
    {"says": '{"a": 1}', "max_tokens": 8, "response_format": {"type": "json_object"}},
    {"says": '{"a": 1}', "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}},
    {"says": '{"a": 1}', "structured_outputs": {"json": {"const": 7}}},
]
CHAT_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
CHAT_CASES = each(include_reasoning=False, separate_reasoning=False, reasoning_format="none", stream_reasoning=False)
CHAT_CASES += each(reasoning_effort="none", reasoning={"effort": "high"}, thinking={"type": "disabled"})
CHAT_CASES += each(reasoning_effort="low", chat_template_kwargs={"opened": True}, documents=[{"text": "d"}])
CHAT_CASES += each(chat_template_kwargs={"enable_thinking": False}, add_generation_prompt=False)
CHAT_CASES += [
    {"logprobs": True, "top_logprobs": 2, "max_tokens": 3},
    {"logprobs": True, "return_tokens_as_token_ids": True, "max_tokens": 3},
    {"history": [turn("developer", "be"), turn("user", [{"type": "text", "text": "a"}] * 2), turn("assistant", "b")]},
    {
        "history": [
            turn("user", "a"),
            turn("assistant", "", tool_calls=[CHAT_CALL]),
            turn("tool", "1", tool_call_id="c"),
        ]
    },
    {"says": CALL, "tools": TOOLS},
    {"says": CALL * 2, "tools": TOOLS, "max_tokens": 200},
    {"says": CALL * 2, "tools": TOOLS, "parallel_tool_calls": False},
    {"says": CALL, "tools": TOOLS, "tool_choice": "none"},
    {"says": CALL, "tools": TOOLS, "tool_choice": "required"},
    {"says": CALL, "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
    {"says": CALL, "tools": TOOLS, "max_tokens": 36},
]
TEXT_CASES = each(logprobs=2, max_tokens=None)
TEXT_CASES += [{"echo": True, "logprobs": 0, "max_tokens": 1}]
USAGES = [{"stream_options": {"include_usage": True}}, {"stream_options": {"continuous_usage_stats": True}}]

SAMPLING = each(repetition_penalty=0.2, repeat_penalty=0.2, presence_penalty=-2, frequency_penalty=-2)
SAMPLING += each(logit_bias={"65": 100}, allowed_token_ids=[65, 66], truncate_prompt_tokens=1, prompt=[84, 119])
SAMPLING += each(prompt=["Two", "Oslo"]) + each(prompt=[[84], [119, 7]], prompt_logprobs=1)
SAMPLING += [{"temperature": 1} | narrow for narrow in each(top_k=1, top_p=0, min_p=1)]

RESPONSE_TOOLS = [{"type": "function", **FUNCTION}]
RESPONSE_CASES = each(max_output_tokens=3, instructions="be", reasoning={"effort": "none"}, temperature=0, top_p=0.5)
RESPONSE_CASES += each(store=True, metadata={"a": "b"}, prompt_cache_key="k", include=[], text={"verbosity": "low"})
RESPONSE_CASES += [
    {"says": "7", "text": {"format": {"type": "json_schema", "name": "n", "schema": {"const": 7}}}},
    {"says": CALL, "tools": [*RESPONSE_TOOLS, {"type": "web_search"}]},
    {"says": CALL * 2, "tools": RESPONSE_TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    {"says": CALL, "tools": RESPONSE_TOOLS, "max_output_tokens": 36},
    {"says": CALL.replace('"a": 1', '"input": "x"'), "tools": [{"type": "custom", "name": "f"}]},
    {"says": CALL.replace('"f"', '"n.f"'), "tools": [{"type": "namespace", "name": "n", "tools": RESPONSE_TOOLS}]},
    {
        "history": [
            turn("user", [{"type": "input_text", "text": "a"}], type="message"),
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ]
    },
]
MESSAGE_TOOLS = [{"name": "f", "description": "d", "input_schema": SCHEMA}]
MESSAGE_CASES = each(max_tokens=3, system="be", stop_sequences=["is"], top_k=1, metadata={"user_id": "u"})
MESSAGE_CASES += each(thinking={"type": "disabled"}, output_config={"effort": "low"})
MESSAGE_CASES += [
    {"thinking": {"type": "enabled", "budget_tokens": 2}},
    {"thinking": {"type": "adaptive", "display": "omitted"}},
    {"says": "7", "output_config": {"format": {"type": "json_schema", "schema": {"const": 7}}}},
    {"says": CALL, "tools": MESSAGE_TOOLS},
    {"says": CALL * 2, "tools": MESSAGE_TOOLS, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
    {"says": CALL, "tools": MESSAGE_TOOLS, "max_tokens": 36},
    {
        "history": [
            turn("user", [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]),
            turn("assistant", [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]),
            turn("user", [{"type": "tool_result", "tool_use_id": "c", "content": "1", "is_error": True}]),
            turn("assistant", "b"),
        ]
    },
]

HELLO = [turn("user", "hi")]
ROUTES: list[Json] = [{"route": f"GET {path}"} for path in ("/", "/version", "/v1/models", "/v1/models/m", "/nowhere")]
ROUTES += [{"route": route} for route in ("GET /tokenizer_info", "GET /tokenize", "HEAD /health", "OPTIONS /tokenize")]
ROUTES += [
    {"route": "POST /tokenize", "prompt": "Two plus🦩", "return_token_strs": True},
    {"route": "POST /tokenize", "messages": HELLO, "tools": TOOLS},
    {"route": "POST /tokenize", "messages": [*HELLO, turn("assistant", "Fo")], "continue_final_message": True},
    {"route": "POST /detokenize", "tokens": [104, TOKEN_IDS["<|im_end|>"]]},
    {"route": "POST /detokenize", "tokens": [-1]},
    {"route": "POST /v1/messages/count_tokens", "messages": HELLO, "system": "be", "tools": MESSAGE_TOOLS},
    CHAT,
    CHAT | {"max_tokens": 2},
    {"route": "GET /metrics"},
]

FAULTS = each(raw="{", temperature=3, n=0, stop=[1], seed=0.5, max_tokens="many", logit_bias={"999": 1}, messages=[])
FAULTS += each(raw="[]", top_logprobs=2, best_of=2, tool_choice="required", tools=[{}], grammar="x", min_tokens=99)
FAULTS += each(messages=[turn("user", "a" * 100)], response_format={"type": "yaml"}, reasoning_effort="bogus")
FAULTS += each(messages=[turn("user", [{"type": "image_url", "image_url": {"url": "x"}}])])
FAULTS += each(headers={"Origin": "http://elsewhere.example"}, messages=[turn("user", "\x01")])
FAULTS += [{"messages": [turn("user", "\x01")], "stream": True}]

KEYED: list[Json] = [{"headers": {"Authorization": "Bearer k"}}, {"headers": {"X-Api-Key": "k"}}]
KEYED += [{"route": route} for route in ("GET /health", "POST /v1/messages", "POST /v1/responses")]
INVITED = {"Origin": "http://page.example", "Access-Control-Request-Method": "POST"}

# Other engines' launch lines, which started a server.
PASTED = [
    "--tensor-parallel-size 8 --dtype half --revision r --seed 1 -ctk q8_0 --reasoning-config.a=b --quantization gptq",
    "--reasoning-parser qwen3 --tool-call-parser hermes --enable-auto-tool-choice --enforce-eager -fa -ngl 99 --jinja",
    "--pipeline-parallel-size 2",
    "--kv-cache-dtype fp8",
    "--kv-cache-dtype fp8_e5m2",
    "--kv-cache-dtype bfloat16",
    "--download-dir /nowhere",
    '--speculative-config {"method":"mtp","num_speculative_tokens":2}',
    '--speculative-config {"method":"ngram","num_speculative_tokens":32}',
    '--speculative-config {"model":"a/b"}',
    "--speculative-algorithm NEXTN --speculative-num-steps 3 --speculative-draft-model-path a/b",
    "--max-num-seqs 1 --max-queued-requests 1 --max-connections 9 --timeout 99 --sse-ping-interval 0 --log-requests",
]


def group(name: str, base: Json, cases: list[Json], flags: str = "", model: str = "mimic", **environment: str) -> Json:
    rows = [{"fields": fields} for fields in [Json(), *cases]]
    return dict(name=name, model=model, flags=flags.split(), environment=environment, base=base, cases=rows)


def groups() -> list[Json]:
    seeded = TEXT | {"prompt": "Two plus two", "says": "", "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    short = {"route": CHAT["route"], "messages": HELLO, "max_tokens": 1, "logit_bias": {"65": 100}, "temperature": 0}
    defaults = [
        "--enable-force-include-usage --no-enable-prefix-caching",
        "--stream-response-default-include-usage --reasoning-format none",
        "--reasoning off",
        "--reasoning-effort low --reasoning-budget 1",
        '--override-generation-config {"max_new_tokens":3} --chat-template-kwargs {"opened":true}',
        "-n 4 --generation-config vllm",
    ]
    return [
        group("chat", CHAT, ENDINGS + CHAT_CASES),
        group("chat, streamed", CHAT | STREAM, USAGES + ENDINGS[:5] + CHAT_CASES[:4] + CHAT_CASES[-11:]),
        group("completions", TEXT, ENDINGS + TEXT_CASES),
        group("completions, streamed", TEXT | STREAM, USAGES + ENDINGS[:5] + TEXT_CASES),
        group("sampling", seeded, SAMPLING, model="qwen3"),
        group("responses", RESPONSES, RESPONSE_CASES),
        group("responses, streamed", RESPONSES | STREAM, [RESPONSE_CASES[i] for i in (0, -6, -3)]),
        group("messages", MESSAGES, MESSAGE_CASES),
        group("messages, streamed", MESSAGES | STREAM, [MESSAGE_CASES[i] for i in (0, 2, -4)]),
        group("routes", {"route": "GET /health"}, ROUTES, "--enable-tokenizer-info-endpoint"),
        group("errors", short | {"logit_bias": None, "n": -1}, [{"n": 1} | fault for fault in FAULTS], "-c 64"),
        group("errors of responses", RESPONSES | {"input": 1}, each(raw="{", previous_response_id="r", input="\x01")),
        group("errors of messages", MESSAGES | {"messages": 1}, each(raw="{", container="c", messages=[])),
        group("--api-key", short, KEYED, "--api-key k"),
        group("PONDER_API_KEY", short, KEYED[:1], PONDER_API_KEY="k"),
        group("VLLM_API_KEY", short, KEYED[:1], VLLM_API_KEY="k"),
        group(
            "--allowed-origins",
            {"route": "OPTIONS /tokenize", "headers": INVITED},
            [{"route": "GET /health"}],
            "--allowed-origins http://page.example",
        ),
        *(group(flags, CHAT | STREAM | {"max_tokens": None}, [], flags) for flags in defaults),
        *(group(flags, {"route": "GET /health"}, [], flags) for flags in PASTED),
    ]


def record_group(models: Path, asked: Json) -> Json:
    first, *others = release.ask_group(models, asked)
    answers = [first, *(release.changes(facts, first) for facts in others)]
    return asked | {"cases": [case | {"facts": facts} for case, facts in zip(asked["cases"], answers, strict=True)]}


# ---- The library: the calls marked PUBLIC, and all that they take and return ----

STRUCTS = "Slice Error Tokens Options Candidate Sampling Rules Constraint Request Usage Score Event".split()
ENUMS = "Device Quantization Speculation Refusal EventKind Finish".split()


def record_library(models: Path, scratch: Path) -> Json:
    expand = ["cc", "-E", "-P", f"-I{SOURCE}", str(SOURCE / "ponder.h")]
    header = " ".join(subprocess.run(expand, capture_output=True, text=True, check=True).stdout.split())

    def body(kind: str, name: str) -> str:
        return re.findall(rf"typedef {kind} \{{ ([^{{}}]*) \}} {name};", header)[0]

    example = (SOURCE / "examples/complete.c").read_text()
    installed = SOURCE / "installed"
    output = release.run_example(example, installed / "include/ponder", installed / "lib/libponder.a", models, scratch)
    return {
        "calls": re.findall(r"(?m)^PUBLIC (.*?;)", (SOURCE / "ponder.h").read_text()),
        "structs": {name: body("struct", name) for name in STRUCTS},
        "enums": {name: re.findall(r"\w+", body("enum", name)) for name in ENUMS},
        "example": example,
        "output": output,
    }


# ---- Downloads ----


def record_download(scratch: Path, name: str, command: str, cut: str = "", place: str = "beside") -> Json:
    """What is on the disk afterwards. A file is a note's text, or so many bytes from the start of a published one."""
    (scratch / name).mkdir()
    with test_hub.Hub() as hub:
        files = hub.commits[test_hub.OLD] = release.published(name)
        user = test_hub.User(scratch / name, hub)
        if place == "home":
            (user.binary.parent / "models").rmdir()
        hub.cut(cut)
        user.start(command=command).communicate()

    user.binary.unlink()
    layout: Json = {}
    for path in sorted(path for path in (scratch / name).rglob("*") if path.is_file()):
        data = path.read_bytes()
        origin = [file for file in files if path.name.startswith(file) and data and files[file].startswith(data)]
        layout[str(path.relative_to(scratch / name))] = [origin[0], len(data)] if origin else data.decode()
    return {"name": name, "place": place, "layout": layout}


def record_downloads(scratch: Path) -> list[Json]:
    return [
        record_download(scratch, "finished", "pull"),
        record_download(scratch, "finished, with no models folder", "pull", place="home"),
        record_download(scratch, "cut in the weights", "pull", cut=test_hub.WEIGHTS),
        record_download(scratch, "cut in the tokenizer", "pull", cut="tokenizer.json", place="home"),
        record_download(scratch, "cut in the second of two shards", "pull", cut="b.safetensors"),
        record_download(scratch, "the tokenizer alone", "tokenize"),
    ]


# ---- The file ----


def lay_out(value: Any, depth: int = 0) -> str:
    """JSON with a line for each flag, command and request."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return "[\n" + ",\n".join(lay_out(item, depth + 1) for item in value) + "\n]"
    if isinstance(value, dict) and (depth < 2 or "cases" in value):
        return "{" + ", ".join(f'"{key}": {lay_out(item, depth + 1)}' for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def main(scratch: Path) -> None:
    assert subprocess.run([PONDER, "--version"], capture_output=True).stdout == b"ponder 0.1.0\n"
    assert (SOURCE / "cli").is_dir(), "set PONDER to the program in a checkout of release 0.1.0"
    models = checkpoints.write_all(scratch / "models")
    record = {
        "flags": record_flags(),
        "commands": [{"line": line, "facts": release.run_line(models, line)} for line in LINES],
        "requests": [record_group(models, asked) for asked in groups()],
        "library": record_library(models, scratch),
        "downloads": record_downloads(scratch),
    }
    release.RECORD.write_text(lay_out(record) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
