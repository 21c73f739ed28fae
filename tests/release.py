"""What a user can see of a release, as facts that two releases can be compared by.

record_release.py takes these facts from release 0.1.0, and test_release.py from today's build. A fact is a path into
some JSON and the values found there. Of a value that may differ between two runs, only the type is kept.
"""

import hashlib
import json
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import test_hub
from checkpoints import DATA, LAG, Json
from paths import PONDER
from serving import Server

RECORD = DATA / "release-0.1.0.json"
ABSENT = "(absent)"

# ---- Facts ----

VARYING = re.compile(
    r"\b(id|call_id|item_id|created|created_at|completed_at|sequence_number|version|root|signature|device)$"
    r"|error\.message$|top_logprobs|prompt_logprobs|logprob$|token_logprobs|second|ns_per_token|perplexity"
)
KEYED_BY_TOKEN = re.compile(r"(?<!\])\.(top_logprobs|prompt_logprobs)\[\]$|^prompt_logprobs\[\]$")
SENT_IN_PIECES = re.compile(r"\b(content|reasoning|reasoning_content|text|delta|arguments|partial_json|thinking)$")
TYPES = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null", list: "list", dict: "map"}


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The items of a list share a path. Choices do not, since a stream mixes them in any order."""
    if isinstance(value, dict) and value:
        for key, member in value.items():
            yield from leaves(member, f"{path}.{'*' if KEYED_BY_TOKEN.search(path) else key}".lstrip("."))
    elif isinstance(value, list) and value:
        for item in value:
            yield from leaves(item, f"{path}[{item['index'] if path.endswith('choices') else ''}]")
    else:
        yield path, value


def summarize(path: str, values: list[Any], is_stream: bool) -> Any:
    if VARYING.search(path):
        return " or ".join(sorted({f"({TYPES[type(value)]})" for value in values}))

    # How a stream is cut into events depends on timing.
    if is_stream and SENT_IN_PIECES.search(path) and any(isinstance(value, str) for value in values):
        values = ["".join(value or "" for value in values)]
    elif is_stream:
        values = [value for value, _ in groupby(values)]

    summary = values[0] if len(values) == 1 else values
    text = json.dumps(summary)
    return summary if len(text) < 150 else f"({len(text)} bytes, {hashlib.sha256(text.encode()).hexdigest()[:8]})"


def facts_of(documents: list[tuple[str, Any]], is_stream: bool = False) -> Json:
    """Each document comes with the start of its paths."""
    found = defaultdict(list)
    for name, document in documents:
        for path, value in leaves(document, name):
            found[path].append(value)
    return {path: summarize(path, values, is_stream) for path, values in found.items()}


def changes(facts: Json, base: Json) -> Json:
    """Most requests differ from their group's first in one field, so only what that changed is recorded."""
    return {path: facts.get(path, ABSENT) for path in base | facts if facts.get(path, ABSENT) != base.get(path, ABSENT)}


# ---- Requests ----

TURNS = "<|im_end|>\n<|im_start|>assistant\nx<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n"


def fill_in(server: Server, body: Json) -> Json:
    """Puts for CONVERSATION or PROMPT one to which the mimic replies with the body's `says`."""
    body = dict(body)
    says = body.pop("says", "")
    for name, value in body.items():
        if value == "CONVERSATION":
            turns = [("user", says), ("assistant", "x"), ("user", "~" * (LAG - len(server.encode(says + TURNS))))]
            body[name] = [*body.get("history", []), *({"role": role, "content": text} for role, text in turns)]
        elif value == "PROMPT":
            body[name] = says + "~" * (LAG - len(server.encode(says)))
    body.pop("history", None)
    return body


def stream_facts(text: str) -> Json:
    events = re.findall(r"(?m)^(?:event: (.*)\n)?data: (.*)\n\n", text)
    events = [(name, data) for name, data in events if name != "ping"]
    order = [name for name, _ in groupby(name or (data if data == "[DONE]" else "chunk") for name, data in events)]
    documents = [(name, json.loads(data)) for name, data in events if data != "[DONE]"]
    return {"events": " ".join(order)} | facts_of(documents, is_stream=True)


def metric_facts(text: str) -> Json:
    """Each metric's type and labels. Counts of tokens and requests keep their values too."""
    facts = dict(re.findall(r"(?m)^# TYPE (\S+) (\S+)$", text))
    samples = defaultdict(list)
    for name, labels, value in re.findall(r"(?m)^([\w:]+)\{(.*)\} (\S+)$", text):
        bound = re.search(r',le="(.*?)"', labels)
        if bound:
            samples[f"{name} bounds"].append(bound[1])
        else:
            is_timed = re.search(r"seconds_(sum|total)|spec_decode|num_requests|usage", name)
            samples[f"{name}{{{labels}}}"].append("(number)" if is_timed else value)
    return facts | {name: " ".join(values) for name, values in samples.items()}


def ask(server: Server, request: Json) -> Json:
    """`route` is the method and the path, `headers` and `raw` are sent as they are, and the rest is the body."""
    body = dict(request)
    method, path = body.pop("route").split()
    headers, raw = body.pop("headers", {}), body.pop("raw", None)
    sent = raw.encode() if raw is not None else fill_in(server, body) if method == "POST" else None
    status, answered, data = server.request(path, sent, method, **headers)

    kind = answered.get("Content-Type", "").split(";")[0]
    facts = {"HTTP status": status, "Content-Type": kind}
    facts |= {name: value for name, value in answered.items() if name.startswith(("Access-", "Allow", "WWW-"))}
    if kind == "application/json" and data:
        facts |= facts_of([("", json.loads(data))])
    elif kind == "text/event-stream":
        facts |= stream_facts(data.decode())
    elif path == "/metrics":
        facts |= metric_facts(data.decode())
    return facts


def ask_group(models: Path, group: Json) -> list[Json]:
    """A group has a server of its own. Each of its requests is the group's base, with some fields changed."""
    flags = ["--served-model-name", "m", *group["flags"]]
    with Server(models / group["model"], *flags, cwd=models, env=os.environ | group["environment"]) as server:
        ask(server, group["base"])  # so that the first case finds its prompt cached, as the others do
        return [ask(server, group["base"] | case["fields"]) for case in group["cases"]]


# ---- Commands ----


def run_line(models: Path, line: str) -> Json:
    """Runs a line of shell in the folder of models. `pad TEXT N` is the text with N tildes after it."""
    functions = 'ponder() { "$0" "$@"; }; pad() { printf %s "$1"; printf "%$2s" "" | tr " " "~"; }; '
    done = subprocess.run(
        ["sh", "-c", functions + line, PONDER], cwd=models, stdin=subprocess.DEVNULL, capture_output=True, timeout=300
    )
    output = done.stdout.decode(errors="replace")
    if "--json" in line:
        return {"exit status": done.returncode} | facts_of([("", json.loads(row)) for row in output.splitlines()])
    return {"exit status": done.returncode, "output": summarize("output", [output], is_stream=False)}


def refusal(command: str, words: list[str]) -> str:
    """What a command says against these flags, if anything. With --help it reads them all, and then only prints."""
    done = subprocess.run([PONDER, command, *words, "--help"], capture_output=True, text=True)
    return done.stderr if done.returncode else ""


def flag_word(name: str, value: str | None) -> str:
    return name if value is None else f"{name}={value}"


# ---- The library ----


def run_example(source: str, root: Path, library: Path, models: Path, scratch: Path) -> str:
    """Builds a program against the header in `root`, and gives what it makes of the mimic."""
    (scratch / "example.c").write_text(source)
    libraries = [str(library), "-lcjson", "-lpcre2-8", "-lutf8proc", "-lm", "-pthread"]
    subprocess.run(["cc", "-Wall", "-Wextra", "-Werror", f"-I{root}", "example.c", *libraries], cwd=scratch, check=True)
    command = [str(scratch / "a.out"), str(models / "mimic"), "<think>hm</think>hello".ljust(LAG + 13, "~")]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


# ---- Downloads ----


def published(download: str) -> dict[str, bytes]:
    """The files on the mock hub, for the download of that name."""
    files = test_hub.sharded("a.safetensors", "b.safetensors") if "shards" in download else test_hub.repository()
    return test_hub.without(files, "chat_template.jinja")
