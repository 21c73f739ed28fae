"""Soaks a server with mixed requests, and holds each reply to that of a server that gets the request alone.

    python tests/soak.py MODEL [--requests 20000] [flags for both servers]

MODEL is any model, or one of two tiny ones with seeded weights: `transformer`, or `hybrid`, which has an MTP head.
The crowded server speculates, and has too little room for its cache in memory and on disk. The lone one has no
speculation and no prefix cache. Every request is made from its number, so `--first N --requests 1` repeats it.
The run fails if a reply differs, if memory, threads or descriptors grow, or if a mechanism was never used.
"""

import argparse
import json
import os
import re
import socket
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

from checkpoints import DATA, DRAFTER, Case, Json, shape, write_case
from serving import Server, wait_until

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
PROSE = (DATA / "prose.txt").read_text()
ROUNDS = 10
GROWTH_KB = 1500  # from the third round to the last. In 20,000 requests, 110 bytes lost in each would show
FEWEST_TO_JUDGE_MEMORY = 5000  # before that, the allocator and the caches are still filling

TINY = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
SMALL_STATES = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 1}
MODELS = {
    "transformer": Case(shape("qwen3", **TINY)),
    "hybrid": replace(DRAFTER, config=DRAFTER.config | TINY | SMALL_STATES),
}

# ---- Requests ----

SCHEMAS: list[Json] = [
    {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"enum": ["yes", "no"]}}, "required": ["a", "b"]},
    {"type": "object", "properties": {"list": {"type": "array", "items": {"const": "again"}}}, "required": ["list"]},
    {"type": "object", "properties": {"id": {"type": "string", "pattern": "^[a-c]{3}-\\d$"}}, "required": ["id"]},
]
FAULTS: list[Json] = [{"temperature": -1}, {"seed": "x"}, {"logit_bias": {"-1": 1}}, {"tools": [{}]}]
FAULTS += [{"prompt": [-1], "messages": [7], "input": [7]}, {"guided_regex": "("}]


@dataclass
class Request:
    path: str
    body: bytes
    patience: int | None = None  # the client hangs up after so many bytes of the reply, or if negative, of the request


@dataclass
class Writer:
    """Makes up requests."""

    documents: list[str]  # long starts that requests share
    longest_reply: int
    opens_thought: int  # token ids
    letters: list[int]

    def sampling(self, chance: Random) -> Json:
        fields: Json = {"seed": chance.randrange(1 << 40), "temperature": chance.choice([0, 0, 0.7, 1.2])}
        options: list[Json] = [{"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1}, {"repetition_penalty": 1.3}]
        options += [{"presence_penalty": 1}, {"frequency_penalty": -1}, {"cache_salt": "salt"}, {"ignore_eos": True}]
        options += [{"allowed_token_ids": self.letters}]  # so few that the reply repeats itself, and guesses are right
        options += [{"logit_bias": {self.opens_thought: 12}, "thinking_token_budget": chance.randrange(9)}]
        for option in chance.sample(options, chance.randrange(4)):
            fields |= option
        return fields

    def prompt(self, chance: Random, path: str) -> Json:
        # The first documents are the likeliest, so they stay in memory, and the last drop off the disk.
        document = self.documents[int(len(self.documents) * chance.random() ** 2)]
        start = chance.randrange(len(PROSE))
        question = PROSE[start : start + chance.randrange(40)] + chance.choice(["?", " é🦩", "<|im_end|>"])
        turns = [{"role": "user", "content": question}]
        if chance.random() < 0.3:
            turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Yes?"}, *turns]

        limit = chance.randint(1, self.longest_reply)
        if path == TEXT:
            prompts = [document + question, question]
            return {"prompt": prompts if chance.random() < 0.2 else prompts[0], "max_tokens": limit}
        if path == CHAT:
            return {"messages": [{"role": "system", "content": document}, *turns], "max_tokens": limit}
        if path == RESPONSES:
            return {"instructions": document, "input": turns, "max_output_tokens": limit}
        return {"system": document, "messages": turns, "max_tokens": limit}

    def request(self, number: int) -> Request:
        chance = Random(number)
        path = chance.choice([CHAT, CHAT, TEXT, RESPONSES, MESSAGES])
        fields = self.prompt(chance, path) | self.sampling(chance) | {"stream": chance.random() < 0.5}
        fields |= chance.choice([no_more, no_more, with_stops, with_schema, with_tools])(chance, path)
        if path in (CHAT, TEXT):
            fields |= reporting(chance, path, fields["stream"])

        # One in ten is bad, and one in ten has a client that hangs up.
        fate = chance.random()
        if fate < 0.05:
            fields |= chance.choice(FAULTS)
        body = json.dumps(fields).encode()
        if 0.05 <= fate < 0.1:
            body = body[: chance.randrange(len(body))] + chance.choice([b"", b"\xff", b"]"])
        return Request(path, body, chance.choice([-60, 0, 1, 1000]) if fate > 0.9 else None)


def no_more(chance: Random, path: str) -> Json:
    return {}


def with_stops(chance: Random, path: str) -> Json:
    return {"stop_sequences" if path == MESSAGES else "stop": chance.sample(["e", "ab", "ba", "aab", " t", "Os"], 3)}


def with_schema(chance: Random, path: str) -> Json:
    named = {"name": "answer", "schema": chance.choice(SCHEMAS)}
    if path == RESPONSES:
        return {"text": {"format": {"type": "json_schema", **named}}}
    if path == MESSAGES:
        return {"output_config": {"format": {"type": "json_schema", "schema": named["schema"]}}}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def with_tools(chance: Random, path: str) -> Json:
    """A forced call has room to finish."""
    if path == TEXT:
        return {}
    schema, is_forced = chance.choice(SCHEMAS[::2]), chance.random() < 0.7
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    room = {limit: 90, "thinking_token_budget": 2} if is_forced else {}
    if path == MESSAGES:
        choice = {"type": "any" if is_forced else "auto", "disable_parallel_tool_use": True}
        return room | {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": choice}

    function = {"name": "f", "parameters": schema}
    tool = {"type": "function"} | (function if path == RESPONSES else {"function": function})
    return room | {"tools": [tool], "tool_choice": "required" if is_forced else "auto", "parallel_tool_calls": False}


def reporting(chance: Random, path: str, is_streamed: bool) -> Json:
    fields: Json = {"n": chance.choice([1, 1, 1, 2, 4]), "return_token_ids": chance.random() < 0.5}
    if is_streamed:
        fields["stream_options"] = {"include_usage": True}
    if chance.random() < 0.6:
        fields |= {"logprobs": True, "top_logprobs": 2} if path == CHAT else {"logprobs": 2}
    if path == TEXT and chance.random() < 0.1:
        fields["echo"] = True
    return fields


def make_writer(server: Server, options: argparse.Namespace) -> Writer:
    """Each document begins in its own way. The last words of each keep SmolLM3's long system prompt out."""
    chance = Random(0)
    lengths = [
        chance.randint(options.longest_document // 3, options.longest_document) for _ in range(options.documents)
    ]
    documents = [f"{i}. {PROSE[i * 17 :][:length]} /system_override" for i, length in enumerate(lengths)]
    letters = [server.encode(letter)[-1] for letter in "ab"]
    return Writer(documents, options.longest_reply, server.encode("<think>")[-1], letters)


# ---- Replies ----

VARYING = {"id", "call_id", "item_id", "created", "created_at", "completed_at", "signature", "cached_tokens"}


def steady(members: list[tuple[str, Any]]) -> Json:
    """An object less its ids, its times, and what the cache changes. Numbers stay, to their last digit."""
    kept = {name: value for name, value in members if name not in VARYING}
    if "cache_read_input_tokens" in kept:
        kept["input_tokens"] += kept.pop("cache_read_input_tokens")
    return kept


def read_stream(text: str) -> Json:
    """The events of each choice in order, since choices take turns in any way. Signs of life are left out."""
    choices = defaultdict(list)
    for data in re.findall(r"(?m)^data: (.*)$", text):
        event = {"type": data} if data == "[DONE]" else json.loads(data, object_pairs_hook=steady)
        event.pop("sequence_number", None)
        if event.get("type") not in ("ping", "response.in_progress"):
            choices[str(event["choices"][0]["index"]) if event.get("choices") else "all"].append(event)
    return choices


def hang_up(server: Server, request: Request, patience: int) -> None:
    head = f"POST {request.path} HTTP/1.1\r\nContent-Length: {len(request.body)}\r\n\r\n".encode()
    with socket.create_connection(("127.0.0.1", server.port), timeout=300) as connection:
        connection.sendall(head + (request.body[:patience] if patience < 0 else request.body))
        if patience > 0:
            connection.recv(patience)


def send(server: Server, request: Request) -> tuple[int, Json] | None:
    if request.patience is not None:
        hang_up(server, request, request.patience)
        return None
    status, headers, data = server.request(request.path, request.body)
    if headers["Content-Type"].startswith("text/event-stream"):
        return status, read_stream(data.decode())
    return status, json.loads(data, object_pairs_hook=steady)


def first_difference(a: Any, b: Any, path: str = "") -> str:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        a, b = dict(enumerate(a)), dict(enumerate(b))
    if not isinstance(a, dict) or not isinstance(b, dict):
        return f"{path} is {a!r} in the crowd, and {b!r} alone"
    key = next(key for key in a | b if key not in a or key not in b or a[key] != b[key])
    return first_difference(a.get(key), b.get(key), f"{path}/{key}")


def heeds_its_whole_context(server: Server, document: str) -> bool:
    """Were it not so, a wrong page of the cache would change no reply. One token changes, in each page in turn."""
    ids = server.encode(document)

    def scores(prompt: list[int]) -> str:
        reply = server.post(TEXT, prompt=prompt, max_tokens=1, logprobs=2, temperature=0)
        return json.dumps(reply["choices"][0]["logprobs"]["top_logprobs"])

    prompts = [ids, *(ids[:i] + [ids[i] + 1] + ids[i + 1 :] for i in range(0, len(ids), 32))]
    return len({scores(prompt) for prompt in prompts}) == len(prompts)


# ---- The run ----

MECHANISMS = {
    "guesses checked": "spec_decode_num_draft_tokens_total",
    "guesses right": "spec_decode_num_accepted_tokens_total",
    "tokens from the cache": "prompt_tokens_cached_total",
    "tokens from the disk": "prefix_cache_dir_loaded_tokens_total",
    "preemptions": "num_preemptions_total",
}
ENDINGS = {
    "thoughts": r'"(reasoning|thinking)_tokens": [1-9]',
    "stop strings": r'"(matched_stop|stop_sequence)": "',
    "tool calls": r'"tool_calls": \[\{|"tool_use"|"function_call"',
    "logprobs": r'"top_logprobs": \[\{',
}


def footprint(server: Server) -> tuple[int, int, int, int]:
    """Resident kB, those of them that are no file's, threads and descriptors."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    resident, own, threads = (int(re.findall(rf"{key}:\s*(\d+)", status)[0]) for key in ("VmRSS", "RssAnon", "Threads"))
    return resident, own, threads, len(os.listdir(f"/proc/{server.process.pid}/fd"))


def wait_for_rest(server: Server, at_start: tuple[int, ...]) -> None:
    busy = ("num_requests_running", "num_requests_waiting", "prefix_cache_dir_pending", "kv_cache_usage_perc")
    wait_until(lambda: not any(server.metric(name) for name in busy), "all work ends and every page is given back")
    wait_until(lambda: footprint(server)[2:] == at_start[2:], "every thread and descriptor is given back")


def run_round(crowded: Server, lone: Server, requests: dict[int, Request], clients: int, tally: Counter) -> list[str]:
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda request: send(crowded, request), requests.values()))

    faults = []
    for (number, request), reply in zip(requests.items(), replies, strict=True):
        if reply is None:
            tally["hung up"] += 1
            continue
        text = json.dumps(reply)
        tally[f"status {reply[0]}"] += 1
        tally.update(name for name, pattern in ENDINGS.items() if re.search(pattern, text))
        alone = send(lone, request)
        if reply != alone:
            faults.append(f"request {number} to {request.path}: {first_difference(reply, alone)}")
        elif reply[0] not in (200, 400):
            faults.append(f"request {number} to {request.path}: {text}")
    return faults


def run_rounds(crowded: Server, lone: Server, disk: Path, options: argparse.Namespace) -> tuple[list[str], Counter]:
    at_start, writer = footprint(crowded), make_writer(lone, options)
    faults = [] if heeds_its_whole_context(lone, writer.documents[0]) else ["the model ignores some of its context"]
    tally: Counter = Counter()
    entries: set[Path] = set()
    readings = []

    size = max(options.requests // ROUNDS, options.clients)
    print("requests  resident kB  its own kB  kB on disk")
    for done in range(0, options.requests, size):
        numbers = range(options.first + done, options.first + min(done + size, options.requests))
        faults += run_round(crowded, lone, {n: writer.request(n) for n in numbers}, options.clients, tally)

        wait_for_rest(crowded, at_start)
        files = {path: path.stat().st_size for path in disk.rglob("*") if path.is_file()}
        tally["entries seen to leave the disk"] += len(entries - files.keys())
        entries = set(files)
        if sum(files.values()) > options.disk << 10:
            faults.append("the disk cache has passed its limit")
        resident, own, _, _ = footprint(crowded)
        readings.append(own)
        print(f"{done + len(numbers):8} {resident:12} {own:11} {sum(files.values()) >> 10:11}", flush=True)

    if options.requests >= FEWEST_TO_JUDGE_MEMORY and readings[-1] > readings[2] + GROWTH_KB:
        faults.append(f"memory grew by {readings[-1] - readings[2]} kB")
    return faults, tally


def soak(options: argparse.Namespace, flags: list[str], scratch: Path) -> list[str]:
    """Gives all that went wrong."""
    common = ["--max-model-len", options.context, "--disable-log-requests", *flags]
    cramped = ["--kv-cache-memory-bytes", f"{options.memory}K", "--prefix-cache-dir-bytes", f"{options.disk}K"]
    model, disk = options.model, scratch / "disk"
    if model in MODELS:
        model = write_case(scratch / model, MODELS[model], seed=0, mtp=model == "hybrid")

    with (
        Server(model, *common, *cramped, "--prefix-cache-dir", disk) as crowded,
        Server(model, *common, "--speculate", "none", "--no-enable-prefix-caching") as lone,
    ):
        faults, tally = run_rounds(crowded, lone, disk, options)
        tally.update({name: int(crowded.metric(metric)) for name, metric in MECHANISMS.items()})
        if crowded.metric("prefix_cache_dir_failures_total"):
            faults.append("a write to the disk cache failed")

    print(", ".join(f"{name}: {count}" for name, count in sorted(tally.items())))
    wanted = [*MECHANISMS, *ENDINGS, "entries seen to leave the disk", "hung up", "status 200", "status 400"]
    return faults + [f"the run had no {name}" for name in wanted if not tally[name]]


def parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    for name, default, meaning in [
        ("requests", 20000, "how many to send"),
        ("first", 0, "the number of the first"),
        ("clients", 12, "how many send at once"),
        ("documents", 24, "the starts that prompts share"),
        ("longest-document", 360, "in characters"),
        ("longest-reply", 64, "in tokens"),
        ("context", 1000, "in tokens"),
        ("memory", 640, "KiB for the crowded server's cache"),
        ("disk", 3000, "KiB for its cache on disk"),
    ]:
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} ({default})")
    return parser.parse_known_args(words)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = soak(*parse(sys.argv[1:]), Path(folder))
    print("\n".join([*found[:20], f"{len(found)} faults"]))
    sys.exit(bool(found))
