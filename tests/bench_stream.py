"""What a token costs after the model has chosen it.

    make bench-stream MODEL=FOLDER      the folder needs only the tokenizer's files and a config.json

The first table is `ponder bench --suite stream` beside TensorRT-LLM's method: the tokenizers library's DecodeStream
and a search of the text's tail, in Python. The second is the CPU time of a whole server, with no model in it: that
of its writes, and the rest.

    python tests/bench_stream.py FOLDER --server-only [BINARY ...]      the second alone, for several builds in turns
"""

import json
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


def drain(connections: list[socket.socket]) -> None:
    """Reads each to the end of its stream."""
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ, connection)
        while selector.get_map():
            for key, _ in selector.select():
                data = key.data.recv(1 << 16)
                if not data or data.endswith(b"\r\n0\r\n\r\n"):
                    selector.unregister(key.data)
                    key.data.close()


def server_costs(binary: Path, model: Path, streams: int, tokens: int, usage: bool) -> list[float]:
    """For each token: the writes, and the µs in them, in all the rest, and on the model's thread."""
    request = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": tokens, "temperature": 0, "stream": True}
    request |= {"ignore_eos": True, "stop": ["</answer>"], "stream_options": {"continuous_usage_stats": usage}}
    with Server(model, "--speculate", "none", binary=binary) as server:
        start = server.cpu_seconds()
        drain([server.begin("/v1/chat/completions", **request) for _ in range(streams)])
        whole = 1e9 * (server.cpu_seconds() - start)

    spent = {name: int(n) for name, n in re.findall(r"(\w+) (\d+)", server.log.split("spent:")[1])}
    rest = whole - spent["in_model"] - spent["timing"] - spent["writing"]
    times = [spent["writing"], rest, spent["model_thread"] - spent["in_model"]]
    return [n / (streams * tokens) for n in (spent["writes"], *(ns / 1000 for ns in times))]


def with_a_server(model: Path, binaries: list[Path]) -> None:
    print("\n| build | streams x tokens | usage | writes | the write, µs | the rest, µs | on the model's thread, µs |")
    print("|---|---|---|---|---|---|---|")
    for streams, tokens in ((1, 4096), (8, 1024), (64, 512)):
        for usage in (False, True):
            rounds = [[server_costs(binary, model, streams, tokens, usage) for binary in binaries] for _ in range(3)]
            for binary, runs in zip(binaries, zip(*rounds, strict=True), strict=True):
                medians = " | ".join(f"{statistics.median(column):.2f}" for column in zip(*runs, strict=True))
                kind = "continuous" if usage else "off"
                print(f"| {binary.name} | {streams} x {tokens} | {kind} | {medians} |", flush=True)


if __name__ == "__main__":
    if "--server-only" not in sys.argv:
        without_a_server(Path(sys.argv[1]))
    with_a_server(Path(sys.argv[1]), [Path(name) for name in sys.argv[3:]] or [ROOT / "build" / "ponder-scripted"])
