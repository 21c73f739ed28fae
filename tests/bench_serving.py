"""The engine as clients feel it: many streams, a second turn, and what sampling and grammars add.

    make bench-serving MODEL=... [PARTS="streams turns sampling"]

Each comparison takes turns within one run, and gives the median.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from serving import Server

THREADS = ("--threads", len(os.sched_getaffinity(0)))
PASSAGE = (
    "The lighthouse keeper climbed the stairs at dusk, as he had done for thirty years. He cleaned the lens, "
    "trimmed the wick, and wrote the weather in a large green book. Ships passed far out at sea, and none of the "
    "sailors knew his name. In winter the supply boat came only once a month, bringing flour, oil, and letters from "
    "his sister in the city. He read each letter twice, and then put it away in a tin box under his bed."
)


def token_times(server: Server, messages: list[Any], **fields: Any) -> list[float]:
    """The seconds from asking to each token."""
    start = time.perf_counter()
    body = {"temperature": 0, "return_token_ids": True} | fields
    chunks = server.client.chat.completions.create(model="m", messages=messages, stream=True, extra_body=body)
    return [time.perf_counter() - start for chunk in chunks if getattr(chunk.choices[0], "token_ids", None)]


def user(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


def in_turns(rounds: int, *measures: Callable[[], float]) -> list[float]:
    runs = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def streams(model: str) -> None:
    print("| streams | tok/s in all | first token, s: median, worst | gap, ms: median, 99th percentile |")
    with Server(model, *THREADS, "--speculate", "none") as server:
        token_times(server, user("Hello"), max_tokens=2)
        for n in (1, 8, 64):
            prompts = [user(f"{n}, {i}. {PASSAGE[:100]}") for i in range(n)]
            with ThreadPoolExecutor(n) as pool:
                runs = list(pool.map(partial(token_times, server, max_tokens=96, ignore_eos=True), prompts))
            rate, firsts = sum(map(len, runs)) / max(run[-1] for run in runs), sorted(run[0] for run in runs)
            gaps = sorted(1e3 * (b - a) for run in runs for a, b in zip(run, run[1:], strict=False))
            print(f"| {n} | {rate:.0f} | {firsts[n // 2]:.2f}, {firsts[-1]:.2f} | ", end="")
            print(f"{statistics.median(gaps):.0f}, {gaps[len(gaps) * 99 // 100]:.0f} |")


def turns(model: str) -> None:
    first = user(" ".join(f"Day {i}. {PASSAGE}" for i in range(20)))
    second = [*first, {"role": "assistant", "content": "A quiet life."}, *user("Who wrote to him?")]
    with Server(model, *THREADS) as cached, Server(model, *THREADS, "--no-enable-prefix-caching") as uncached:
        token_times(cached, first, max_tokens=8), token_times(uncached, user("Hello"), max_tokens=1)
        soon, late = (token_times(server, second, max_tokens=1)[0] for server in (cached, uncached))
        count = cached.post("/tokenize", messages=second)["count"]
    print(f"a second turn of {count} tokens starts in {soon:.2f} s, or {late:.2f} s with no cache: {late / soon:.0f}x")


def sampling(model: str) -> None:
    """The difference is far smaller than the noise of a step, so this reads the engine's own two clocks."""
    schema = {"type": "array", "minItems": 99, "items": {"properties": {"name": {"type": "string", "maxLength": 20}}}}
    settings: dict[str, dict[str, Any]] = {
        "greedy": {},
        "top_k 20, top_p 0.95": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
        "the same, with a presence penalty": {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
        "temperature 1, no limits": {"temperature": 1, "top_k": 0, "top_p": 1},
        "top_p 0.9 alone": {"temperature": 0.7, "top_k": 0, "top_p": 0.9},
        "a JSON schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    }
    with Server(model, *THREADS, "--speculate", "none") as server:
        token_times(server, user("Hello"), max_tokens=2)
        for name, fields in settings.items():
            before = [server.metric(part) for part in ("model_seconds_total", "sampling_seconds_total")]
            asked = {"max_tokens": 128, "ignore_eos": True, "reasoning_effort": "none", "seed": 1}
            token_times(server, user("Go on."), **asked, **fields)
            model_time = server.metric("model_seconds_total") - before[0]
            spent = server.metric("sampling_seconds_total") - before[1]
            print(f"{name}: {1e6 * spent / 128:.0f} µs a token, {spent / model_time:.2%} of the model's time")


if __name__ == "__main__":
    for part in (streams, turns, sampling):
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            part(sys.argv[1])
