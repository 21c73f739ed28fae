"""A prompt far past the context is refused before much of it is encoded, and is still counted on request."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from paths import PONDER
from serving import Server

CONTEXT, SIZE = 128, 4_000_000  # the mimic's tokenizer makes one piece of any text, and a token of each letter
LETTERS = "a" * SIZE
TEXTS = {"letters": LETTERS, "marks to sort": "\u0301\u0323" * (SIZE // 8), "NFKC grows it": "\ufdfa" * (SIZE // 6)}
TEXT = "/v1/completions"


def chat(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    folder = shutil.copytree(models / "mimic", tmp_path_factory.mktemp("overflow") / "mimic")
    tokenizer = json.loads((folder / "tokenizer.json").read_text()) | {"normalizer": {"type": "NFKC"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--max-model-len", CONTEXT) as server:
        yield server


def tokens_seen(message):
    found = re.search(
        rf"maximum context length is {CONTEXT} tokens. However, the prompt has over (\d+) tokens", message
    )
    assert found, message
    return int(found[1])


@pytest.mark.parametrize(
    ("path", "field", "body"),
    [
        (TEXT, "prompt", {"prompt": LETTERS}),
        (TEXT, "prompt", {"prompt": ["a", LETTERS], "stream": True}),
        (TEXT, "prompt", {"prompt": LETTERS, "truncate_prompt_tokens": SIZE}),
        (TEXT, "prompt", {"prompt": LETTERS, "truncate_prompt_tokens": SIZE, "truncation_side": "right"}),
        ("/v1/chat/completions", "messages", chat(LETTERS)),
        ("/v1/responses", "input", {"input": LETTERS}),
    ],
    ids=range(6),
)
def test_each_route_stops_encoding(server, path, field, body):
    error = server.refusal(path, **body)
    assert (error["param"], error["code"]) == (field, "context_length_exceeded")
    assert CONTEXT < tokens_seen(error["message"]) < SIZE / 10


def test_anthropics_words_come_first(server):
    message = server.refusal("/v1/messages", **chat(LETTERS))["message"]
    assert message.startswith("prompt is too long: ") and tokens_seen(message) < SIZE / 10


@pytest.mark.parametrize("words", [["run"], ["run", "--raw"], ["chat"], ["trace"], ["trace", "--chat"]], ids=" ".join)
def test_the_terminal_stops_encoding(folder, words):
    command = [
        PONDER,
        words[0],
        folder,
        *words[1:],
        "--device",
        "cpu",
        "--threads",
        "1",
        "--max-model-len",
        str(CONTEXT),
    ]
    told = subprocess.run(command, input=LETTERS, capture_output=True, text=True, timeout=120).stderr
    found = re.search(r"over (\d+) tokens", told)
    assert found and int(found[1]) < SIZE / 10 and f" {CONTEXT}" in told, told


def test_a_prompt_of_modest_size_is_counted_exactly(server):
    assert "the prompt has 200000 tokens" in server.refusal(TEXT, prompt="a" * 200_000)["message"]


def test_truncation_keeps_either_end(server):
    asked = {"prompt": f"xyz{LETTERS}bcd", "truncate_prompt_tokens": 4, "max_tokens": 1, "return_token_ids": True}
    for side, kept in (("left", b"abcd"), ("right", b"xyza")):
        assert server.post(TEXT, truncation_side=side, **asked)["choices"][0]["prompt_token_ids"] == list(kept)


def test_routes_that_count_see_every_token(server):
    text = "a" * 600_000
    around = server.post("/tokenize", **chat("a"))["count"] - 1
    assert server.encode(text) == server.post(TEXT + "/render", prompt=text)["token_ids"] == list(text.encode())
    assert server.post("/tokenize", **chat(text))["count"] == len(text) + around
    assert server.post("/v1/messages/count_tokens", **chat(text))["input_tokens"] == len(text) + around


def peak_bytes(server):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


# Merging one piece at once would take 28 bytes for each of its own.
@pytest.mark.parametrize(
    ("text", "fields", "status"),
    [*((name, {}, 400) for name in TEXTS), ("letters", {"truncate_prompt_tokens": 4}, 200)],
    ids=str,
)
def test_memory_stays_within_a_few_copies_of_the_body(folder, text, fields, status):
    with Server(folder, "--max-model-len", CONTEXT) as server:
        before = peak_bytes(server)
        got = server.request(TEXT, {"prompt": TEXTS[text], "max_tokens": 1} | fields)[0]
        assert got == status and peak_bytes(server) - before < 14 * SIZE
