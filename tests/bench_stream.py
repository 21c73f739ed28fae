"""What a token costs after the model has chosen it.

    make bench-stream MODEL=FOLDER      the folder needs only the tokenizer's files and a config.json

The first table is `ponder bench --suite stream` beside TensorRT-LLM's method: the tokenizers library's DecodeStream
and a search of the text's tail, in Python. The second is the CPU time of a whole server, with no model in it, beside
that of bare writes of the same bytes at the same pace.
"""

import json
import os
import random
import re
import selectors
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

from paths import PONDER, ROOT
from serving import Server
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


def python_ns(tokenizer: Tokenizer, count: int, stops: list[str]) -> float:
    chance, size = random.Random(0), tokenizer.get_vocab_size()
    ids = [int(256 * (size / 256) ** chance.random()) for _ in range(count)]  # as ponder draws them
    stream, tail, keep = DecodeStream(skip_special_tokens=True), "", max(map(len, stops), default=1)
    start = time.process_time()
    for id in ids:
        piece = stream.step(tokenizer, id)
        if piece and stops:
            tail = tail[-keep:] + piece
            for stop in stops:
                tail.find(stop)
    return 1e9 * (time.process_time() - start) / count


def without_a_server(model: Path) -> None:
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    print("| tokens | stops | ponder, ns | Python, ns | ratio |\n|---|---|---|---|---|")
    for line in subprocess.check_output([str(PONDER), "bench", model, "--suite", "stream", "--json"]).splitlines():
        row = json.loads(line)
        ours, theirs = row["ns_per_token"], min(python_ns(tokenizer, row["tokens"], row["stops"]) for _ in range(3))
        print(f"| {row['tokens']} | {len(row['stops'])} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.0f} |")


def drain(connections: list[socket.socket], end: bytes) -> int:
    """Reads each until it closes or has sent `end`, and gives the bytes read."""
    total = 0
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ, connection)
        while selector.get_map():
            for key, _ in selector.select():
                data = key.data.recv(1 << 16)
                total += len(data)
                if not data or data.endswith(end):
                    selector.unregister(key.data)
                    key.data.close()
    return total


def server_us(model: Path, streams: int, tokens: int, usage: bool) -> tuple[float, int]:
    """Gives the microseconds and the bytes for each token."""
    request = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": tokens, "temperature": 0, "stream": True}
    request |= {"ignore_eos": True, "stop": ["</answer>"], "stream_options": {"continuous_usage_stats": usage}}
    with Server(model, binary=ROOT / "build" / "ponder-scripted") as server:
        start = server.cpu_seconds()
        size = drain([server.begin("/v1/chat/completions", **request) for _ in range(streams)], b"\r\n0\r\n\r\n")
        spent = server.cpu_seconds() - start
    spent -= float(re.findall(r"asleep (\S+)", server.log)[0])
    return 1e6 * spent / (streams * tokens), size // (streams * tokens)


def bare_us(streams: int, tokens: int, size: int) -> float:
    with socket.create_server(("127.0.0.1", 0), backlog=streams) as listener:
        if not (reader := os.fork()):
            drain([socket.create_connection(listener.getsockname()) for _ in range(streams)], b"never")
            os._exit(0)
        connections = [listener.accept()[0] for _ in range(streams)]
    for connection in connections:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    data, spent = b"x" * size, 0.0
    for _ in range(tokens):
        time.sleep(200e-6 + 50e-6 * streams)
        before, start = time.thread_time(), time.thread_time()
        for connection in connections:
            connection.send(data)
        spent += time.thread_time() - start - (start - before)
    for connection in connections:
        connection.close()
    os.waitpid(reader, 0)
    return 1e6 * spent / (streams * tokens)


def with_a_server(model: Path) -> None:
    print("\n| streams x tokens | usage | bytes | ponder, µs | bare write, µs | ratio |\n|---|---|---|---|---|---|")
    for streams, tokens in ((1, 8192), (8, 2048), (64, 512)):
        for usage in (False, True):
            runs = []
            for _ in range(3):
                spent, size = server_us(model, streams, tokens, usage)
                runs.append((spent, bare_us(streams, tokens, size)))
            ours, bare = (statistics.median(column) for column in zip(*runs, strict=True))
            kind = "continuous" if usage else "off"
            print(
                f"| {streams} x {tokens} | {kind} | {size} | {ours:.1f} | {bare:.1f} | {ours / bare:.1f} |", flush=True
            )


if __name__ == "__main__":
    if "--server-only" not in sys.argv:
        without_a_server(Path(sys.argv[1]))
    with_a_server(Path(sys.argv[1]))
