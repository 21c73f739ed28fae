"""Fails the first allocation, then the second, and so on, as SQLite's tests do. `make test-shortage` runs this.

The programs are built with the sanitizers, which end them at a bad access, and with tests/shortage/faults.c. A leak
shows in the status with which they end. Each allocation fails once alone, and once with all those after it.
"""

import ctypes
import http.client
import itertools
import json
import mmap
import os
import random
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import write_gguf
from paths import ROOT
from serving import Server, wait_until
from test_hub import Hub

TRIES = int(os.environ.get("SHORTAGE_TRIES", 0))  # in each sweep, at most
PROGRAMS = ROOT / "build" / "shortage"
FOR_EVER = 2**62

pytestmark = pytest.mark.skipif(not TRIES, reason="`make test-shortage` runs these")

# ---- A server ----


class Faults(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("count", "first", "end", "n_failed", "n_mappings", "n_threads")]


class FaultyServer(Server):
    def __init__(self, folder, model, *flags):
        path = folder / "faults"
        path.write_bytes(bytes(ctypes.sizeof(Faults)))
        with path.open("r+b") as file:
            self.faults = Faults.from_buffer(mmap.mmap(file.fileno(), 0))
        super().__init__(model, *flags, binary=PROGRAMS / "ponder", env=os.environ | {"FAULTS_FILE": str(path)})
        self.n_threads_at_rest = self.faults.n_threads

    def request(self, path, body=None):
        """In one write. A client that is turned away while it is still writing may never read why."""
        data = b"" if body is None else json.dumps(body).encode()
        head = f"{'POST' if data else 'GET'} {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.port), timeout=120) as connection:
            connection.sendall(head.encode() + data)
            with http.client.HTTPResponse(connection) as response:
                response.begin()
                return response.status, response.headers, response.read()

    @contextmanager
    def refusing(self, first, end):
        self.rest()
        self.faults.count = self.faults.n_failed = 0
        self.faults.first, self.faults.end = first, end
        try:
            yield
            self.rest()
        finally:
            self.faults.end = 0

    def rest(self):
        while self.faults.n_threads > self.n_threads_at_rest:
            assert self.process.poll() is None, self.log[-5000:]
            os.sched_yield()

    def sweep(self, play, check, tries=TRIES):
        """Gives `check` what `play` returns, under each fault."""
        with self.refusing(0, 0):
            play()
        count = self.faults.count
        for first in range(count) if count <= tries else random.Random(count).sample(range(count), tries):
            for end in first + 1, FOR_EVER:
                try:
                    with self.refusing(first, end):
                        result = play()
                    check(result)
                except Exception as error:
                    raise AssertionError(f"refusing {first} to {end}: {self.log[-5000:]}") from error
        print(f" {count} allocations")

        # All that is left in the budget is the request that asks.
        assert self.metric("request_memory_bytes") <= 8192
        assert self.metric("num_requests_running") == self.metric("num_requests_waiting") == 0
        assert self.metric("kv_cache_usage_perc") == 0


def events_of(body):
    """A stream's events, or a whole reply as one. What differs from time to time is struck out."""
    text = re.sub(r'[0-9a-f]{24}|(?<="created":)\d+|(?<="created_at":)\d+', "0", body.decode())
    return text.removesuffix("\n\n").split("\n\n")


def data_of(event):
    return json.loads(event.rpartition("data: ")[2])


def check_reply(server, reply, expected):
    """The reply is the right one, or a 503, or the start of the right stream and then an error."""
    status, headers, body = reply
    events = events_of(body)
    if status == 200 and events == expected:
        return
    assert server.faults.n_failed

    if status == 200:
        if events[-1] == "data: [DONE]":
            events.pop()
        assert events[:-1] == expected[: len(events) - 1]
        assert events[-1].startswith("data: " if expected[0].startswith("data: ") else "event: error\ndata: ")
    else:
        assert (status, headers["Retry-After"], len(events)) == (503, "1", 1)
    assert re.match("out of memory|the server has too many connections", data_of(events[-1])["error"]["message"])


@pytest.fixture(scope="module")
def faulty_mimic(models, tmp_path_factory):
    with FaultyServer(tmp_path_factory.mktemp("faults"), models / "mimic", "--max-model-len", 2048) as server:
        yield server


CITY = {"type": "object", "properties": {"city": {"type": "string", "pattern": "^O"}}, "required": ["city"]}
CITY["additionalProperties"] = False
THOUGHT = "<think>\nHm\n</think>\n\n"
REPLIES = {
    "text": THOUGHT + "Four é",
    "tools": THOUGHT + '<tool_call>\n{"name": "sun", "arguments": {"city": "Oslo"}}\n</tool_call>',
    "schema": THOUGHT + '{"city": "Oslo"}',
}
SUN = {"name": "sun", "parameters": CITY, "strict": True}
FIELDS = {
    ("chat/completions", "text"): {"stop": ["ur!"], "logprobs": True, "top_logprobs": 2, "presence_penalty": 0.1},
    ("chat/completions", "tools"): {"tools": [{"type": "function", "function": SUN}]},
    ("chat/completions", "schema"): {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
    ("completions", "text"): {"echo": True, "max_tokens": 5, "return_token_ids": True},
    ("completions", "schema"): {"guided_json": CITY, "max_tokens": 30},
    ("responses", "text"): {"include": ["reasoning.encrypted_content"]},
    ("responses", "tools"): {"tools": [{"type": "function", **SUN}]},
    ("responses", "schema"): {"text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}}},
    ("messages", "text"): {"max_tokens": 99, "stop_sequences": ["ur!"]},
    ("messages", "tools"): {"max_tokens": 99, "tools": [{"name": "sun", "input_schema": CITY}]},
    ("messages", "schema"): {"max_tokens": 99, "output_config": {"format": {"type": "json_schema", "schema": CITY}}},
}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(("route", "kind"), FIELDS)
def test_a_request_of_each_format_ends_rightly_or_with_a_503(faulty_mimic, route, kind, stream):
    server = faulty_mimic
    body = FIELDS[route, kind] | {"temperature": 0, "stream": stream}
    if route == "completions":
        body["prompt"] = server.dictate_ids(REPLIES[kind].removeprefix(THOUGHT))
    else:
        # The tools come first in the prompt, so they do not move the reply from its place.
        body["input" if route == "responses" else "messages"] = server.dictate(REPLIES[kind])

    def play():
        return server.request("/v1/" + route, body)

    play()  # from now on the prompt is in the cache
    status, _, right = play()
    assert status == 200 and ("é" if kind == "text" else "Oslo").encode() in right, right
    server.sweep(play, lambda reply: check_reply(server, reply, events_of(right)))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/health", None),
        ("/tokenize", {"prompt": "Two plus two", "return_token_strs": True}),
        ("/detokenize", {"tokens": [84, 119]}),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "Hi"}]}),
    ],
)
def test_so_does_one_that_runs_no_model(faulty_mimic, path, body):
    server = faulty_mimic
    right = events_of(server.request(path, body)[2])
    server.sweep(lambda: server.request(path, body), lambda reply: check_reply(server, reply, right))


def test_the_metrics_hold_no_lock_when_they_are_cut_short(faulty_mimic):
    statuses = set()
    faulty_mimic.sweep(lambda: faulty_mimic.request("/metrics")[0], statuses.add)
    assert 503 in statuses and statuses <= {200, 503}


def test_the_vocabulary_is_indexed_by_the_first_request_that_can(models, tmp_path):
    """The index outlives that request. Refusing each allocation for good, in turn, meets all of its making."""
    body = {"prompt": "Hi", "guided_choice": ["a"], "temperature": 0}
    with FaultyServer(tmp_path, models / "qwen3") as server:
        for first in itertools.count():
            with server.refusing(first, FOR_EVER):
                status = server.request("/v1/completions", body)[0]
            if status != 503:
                break
        assert status == 200
        assert server.post("/v1/completions", **body)["choices"][0]["text"] == "a"


def test_pcre2_may_be_refused_too(faulty_mimic):
    server = faulty_mimic
    body = {"prompt": server.dictate_ids(" "), "guided_regex": r"\p{Zs}", "temperature": 0}
    server.request("/v1/completions", body)
    right = events_of(server.request("/v1/completions", body)[2])
    server.sweep(
        lambda: server.request("/v1/completions", body),
        lambda reply: check_reply(server, reply, right),
        min(TRIES, 500),
    )


@pytest.mark.parametrize(
    ("model", "flags"),
    [("drafter", ["--speculate", "mtp"]), ("qwen3_moe", ["--speculate", "ngram"]), ("qwen3", ["--device", "plain"])],
)
def test_one_fault_ends_one_request_and_its_neighbours_keep_every_bit(models, tmp_path, model, flags):
    """With two threads, too few places for all, and the prefix cache on disk. No two runs are alike."""
    asked = {"max_tokens": 6, "seed": 1, "ignore_eos": True, "logprobs": 1}
    bodies = [
        asked | {"prompt": [40, 41] * 20, "n": 2, "guided_regex": "[a-f]+"},
        asked | {"prompt": [40, 41] * 17 + [42], "stream": True},
        asked | {"prompt": list(range(50, 80)), "echo": True},
    ]
    flags = [*flags, "--threads", 2, "--max-num-seqs", 3, "--prefix-cache-dir", tmp_path / "cache"]
    with FaultyServer(tmp_path, models / model, *flags) as server, ThreadPoolExecutor(3) as clients:

        def ask(body):
            status, headers, reply = server.request("/v1/completions", body)
            return status, headers, re.sub(rb'"cached_tokens":\d+', b'"cached_tokens":0', reply)

        def check(replies):
            for reply, right in zip(replies, alone, strict=True):
                check_reply(server, reply, right)
            n_ended = sum(events_of(reply[2]) != right for reply, right in zip(replies, alone, strict=True))
            assert n_ended <= server.faults.n_failed

        alone = [events_of(ask(body)[2]) for body in bodies]
        wait_until(lambda: server.metric("prefix_cache_dir_pending") == 0, "the prompts are saved")
        server.sweep(lambda: list(clients.map(ask, bodies)), check, min(TRIES, 500))


# ---- A program that embeds the library ----


def sweep_library(scene, model, *options, tries=TRIES, **environment):
    command = [PROGRAMS / "library", scene, model, str(tries), *options]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr[-8000:]

    # An error must name its cause, and never blame the files.
    *errors, count = result.stdout.splitlines()
    assert errors and count.startswith("allocations: ")
    for error in set(errors):
        assert re.search("memory|no room|temporarily unavailable|no text", error), error
    print(f" {count.split()[1]} allocations")


@pytest.mark.parametrize(
    ("scene", "model", "options"),
    [
        ("engine", "qwen3", []),
        ("engine", "drafter", ["mtp", "int8"]),
        ("session", "qwen3_moe", ["plain"]),
        ("assistant", "mimic", []),
        ("jobs", "qwen3", []),
        ("turns", "qwen3", []),
    ],
)
def test_a_public_call_gives_its_result_or_an_error(models, scene, model, options):
    # The trials of a chat template render it hundreds of times, through code that each request runs too.
    sweep_library(scene, models / model, *options, tries=min(TRIES, 500) if scene == "assistant" else TRIES)


def test_so_does_a_load_from_shards_of_gguf(models, tmp_path):
    write_gguf.write_file(tmp_path / "model.gguf", *write_gguf.convert(models / "qwen3"), split_max_tensors=15)
    sweep_library("engine", min(tmp_path.glob("*.gguf")))


def test_so_does_one_with_a_split_pattern_and_a_cache_on_disk(models, tmp_path):
    folder = shutil.copytree(models / "mimic", tmp_path / "model")
    file = json.loads((folder / "tokenizer.json").read_text())
    split = {"type": "Split", "pattern": {"Regex": r" ?\p{L}+|."}, "behavior": "Isolated", "invert": False}
    file["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, file["pre_tokenizer"]]}
    (folder / "tokenizer.json").write_text(json.dumps(file))
    sweep_library("engine", folder, f"dir={tmp_path / 'cache'}")
    sweep_library("jobs", folder)


def test_so_does_one_that_quantizes_to_int4(models, tmp_path):
    folder = shutil.copytree(models / "mimic", tmp_path / "model")
    sweep_library("engine", folder, "int4", HOME=str(tmp_path))

    # That read the saved file. Now there is nowhere to save one, so each load rounds the weights anew.
    (folder / "model.ponder-int4").unlink()
    (folder / "model.ponder-int4").mkdir()
    sweep_library("engine", folder, "int4", tries=min(TRIES // 3, 300), HOME="/dev/null")


def test_so_does_one_that_downloads(models, tmp_path):
    with Hub() as hub:
        hub.publish({path.name: path.read_bytes() for path in (models / "mimic").iterdir()})
        places = {
            "HF_ENDPOINT": hub.url,
            "PONDER_MODELS": str(tmp_path),
            "HF_HOME": str(tmp_path),
            "PONDER_RETRIES": "0",
        }
        sweep_library("engine", "owner/model", f"wipe={tmp_path}", tries=min(TRIES // 6, 200), **places)
