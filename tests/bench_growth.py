"""How a request's cost grows with each of its sizes: at a usual one, then ten and a hundred times that.

    make bench-growth [TEMPLATE=FILE]

Each cell is a new server's CPU time and added peak memory for one request. The prompt is rendered and encoded whole,
and then cut to its last token, so that the model adds nothing.
"""

import json
import re
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paths import ROOT
from serving import Server

LINE = "It was the best of times, it was the worst of times. "
HELLO = [{"role": "user", "content": "Hello"}]


def post(path: str, headers: str = "", **body: Any) -> bytes:
    data = json.dumps({"max_tokens": 1, "truncate_prompt_tokens": 1, "reasoning_effort": "none"} | body).encode()
    return f"POST {path} HTTP/1.1\r\nConnection: close\r\n{headers}Content-Length: {len(data)}\r\n\r\n".encode() + data


def chat(messages: list[Any] = HELLO, **body: Any) -> bytes:
    return post("/v1/chat/completions", messages=messages, **body)


def turns(n: int) -> list[Any]:
    return [{"role": "assistant" if i % 2 else "user", "content": LINE} for i in range(n - 1)]


def schema(n: int) -> Any:
    names = [f"field_{i}" for i in range(n)]
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}


def tools(n: int) -> list[Any]:
    return [{"type": "function", "function": {"name": f"tool_{i}", "parameters": schema(5)}} for i in range(n)]


def calls(n: int, arguments: int = 1) -> list[Any]:
    function = {"name": "tool_0", "arguments": json.dumps({f"key_{i}": i for i in range(arguments)})}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
    return HELLO + [call, {"role": "tool", "content": LINE, "tool_call_id": "a"}] * n


def formatted(schema: Any) -> bytes:
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def chunked(n: int) -> bytes:
    data = json.dumps({"prompt": "a", "max_tokens": 1}).encode().ljust(n)
    head = b"POST /v1/completions HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
    return head + b"".join(b"1\r\n%c\r\n" % byte for byte in data) + b"0\r\n\r\n"


SIZES: dict[str, tuple[int, Callable[[int], bytes]]] = {
    "bytes of a message": (100_000, lambda n: chat([{"role": "user", "content": LINE * (n // len(LINE))}])),
    "messages": (1000, lambda n: chat(turns(n))),
    "parts of a message": (1000, lambda n: chat([{"role": "user", "content": [{"type": "text", "text": LINE}] * n}])),
    "past tool calls": (400, lambda n: chat(calls(n))),
    "arguments of a past call": (1000, lambda n: chat(calls(1, n))),
    "tools, one of them required": (10, lambda n: chat(tools=tools(n), tool_choice="required")),
    "properties of a schema": (40, lambda n: formatted(schema(n))),
    "values of an enum": (50, lambda n: formatted({"enum": [f"value {i}" for i in range(n)]})),
    "unknown fields": (1000, lambda n: chat(HELLO, **{f"field_{i}": i for i in range(n)})),
    "prompts": (10, lambda n: post("/v1/completions", prompt=[LINE] * n)),
    "items of `/v1/responses`": (1000, lambda n: post("/v1/responses", input=turns(n))),
    "messages of `/v1/messages`": (1000, lambda n: post("/v1/messages", messages=turns(n))),
    "headers": (50, lambda n: chat(headers="Expect: x\r\n" * n)),
    "chunks of a body": (1000, chunked),
}


def cost(request: bytes, flags: list[str]) -> tuple[float, float]:
    """In milliseconds and megabytes."""
    with Server(ROOT / "build/fixtures/mimic", *flags) as server:

        def used() -> tuple[float, float]:
            peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[0]
            return 1e3 * server.cpu_seconds(), int(peak) / 1e3

        server.post("/v1/completions", prompt="a", max_tokens=1)
        before = used()
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(request)
            reply = connection.makefile("rb").read()
        assert reply.startswith(b"HTTP/1.1 200"), reply[-500:]
        after = used()
    return after[0] - before[0], after[1] - before[1]


if __name__ == "__main__":
    flags = ["--chat-template", sys.argv[1]] if sys.argv[1:] else []
    print("| what grows | usual size | ms, MB | at 10× | at 100× |\n|---|---|---|---|---|")
    for name, (usual, make) in SIZES.items():
        cells = [min(cost(make(usual * factor), flags) for _ in range(3)) for factor in (1, 10, 100)]
        print(f"| {name} | {usual:,} | " + " | ".join(f"{ms:.1f}, {mb:.1f}" for ms, mb in cells) + " |", flush=True)
