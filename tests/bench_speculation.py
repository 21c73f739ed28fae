"""Speculation on a real model. docs/speed.md has the method.

    python tests/bench_speculation.py record MODEL [FLAG...] > tests/data/thoughts.txt    for tests/bench_replay.c
    python tests/bench_speculation.py time MODEL [--tasks TASK...] [FLAG...]              auto beside none

The flags go to the server. The prompts that are timed are not those that were recorded, on which drafting was tuned.
"""

import argparse
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from paths import ROOT
from serving import Server

USUAL = ("--served-model-name", "any", "--threads", len(os.sched_getaffinity(0)))

# Each with the number of tokens to keep of its thought.
RECORDED = [
    ("How many ordered pairs of positive integers (a, b) satisfy lcm(a, b) = 360 and a < b?", 2400),
    ("Write a Python function that finds the longest palindromic substring in linear time.", 2400),
    ("Find the sum of all real x with x^4 - 6x^3 + 11x^2 - 6x = 24.", 700),
    ("A fair die is rolled until two sixes come in a row. What is the expected number of rolls?", 700),
    ("A triangle has sides 13, 14 and 15. Find the radius of its inscribed circle.", 700),
    ("What is the remainder when 7^2025 is divided by 1000?", 700),
    ("Write a C function that reverses a singly linked list in groups of k nodes.", 700),
    ("Implement an LRU cache in Python with O(1) get and put, without OrderedDict.", 700),
    ("Write a SQL query for each department's three best paid employees, with ties.", 700),
    ("Write a function that evaluates an arithmetic expression with brackets, given as a string.", 700),
    ("Why did the Western Roman Empire fall?", 700),
    ("Should I learn the violin or the piano at the age of forty?", 700),
]

MATHS = [
    "How many four-digit numbers have digits that sum to 20 and no digit 0?",
    "Two pipes fill a tank in 12 and 18 minutes, and a drain empties it in 24. All open for 4 minutes, and then "
    "the drain is shut. When is the tank full?",
]
CODE = [
    "Write a Python function that counts the islands in a grid of 0s and 1s, where diagonal cells touch.",
    "Write a JavaScript function that merges k sorted arrays into one, efficiently.",
]
HARD = ["How many ways are there to tile a 4 by 6 rectangle with dominoes? Derive the recurrence."]
FILE = "".join((ROOT / "tests" / "report_coverage.py").read_text().splitlines(keepends=True)[:40])
REWRITE = [f"Give me this whole file again, with one comment added at the top.\n\n```python\n{FILE}```"]
STORY = ["Write a poem of unusual words, in which no word comes twice."]
CROWD = [f"Is {n} a prime number? Explain." for n in range(1001, 1017, 2)]

# Each is some rounds of questions that are asked together, and a limit of tokens.
TASKS = {"maths": ([[q] for q in MATHS], 700), "code": ([[q] for q in CODE], 700), "rewrite": ([REWRITE], 500)}
TASKS |= {"poem": ([STORY], 200), "crowd": ([CROWD], 150), "long": ([HARD], 3000)}


def ask(server: Server, question: str, tokens: int) -> Any:
    """At the model's own temperature. With a system prompt of ours it would often not think."""
    messages = [{"role": "user", "content": question}]
    return server.client.with_options(timeout=7200).chat.completions.create(
        model="any",
        messages=messages,  # type: ignore[arg-type]
        max_tokens=tokens,
        seed=1,
        extra_body={"return_token_ids": True, "enable_thinking": question not in REWRITE + STORY},
    )


def record(model: str, flags: list[str]) -> None:
    """A line for each reply: the lengths of its prompt and of itself, and then their ids."""
    with Server(model, *USUAL, "--speculate", "none", *flags) as server, ThreadPoolExecutor(len(RECORDED)) as pool:
        for reply in pool.map(lambda asked: ask(server, *asked), RECORDED):
            prompt, ids = reply.prompt_token_ids, reply.choices[0].token_ids
            print(len(prompt), len(ids), *prompt, *ids, flush=True)


def decode(server: Server, question: str, tokens: int) -> list[int]:
    return list(ask(server, question, tokens).choices[0].token_ids)


def race(servers: list[Server], questions: list[str], tokens: int) -> tuple[int, list[float]]:
    """The tokens of the replies, and each server's seconds for them. The machine's pace wanders, so the servers
    take turns of two seconds, each stopped during the other's."""
    for server in servers:  # so that the prompts are in the cache, and hardly count
        for question in questions:
            ask(server, question, 1)
        server.process.send_signal(signal.SIGSTOP)

    seconds = [0.0] * len(servers)
    with ThreadPoolExecutor(len(servers) * len(questions)) as pool:
        replies = [[pool.submit(decode, server, question, tokens) for question in questions] for server in servers]
        while not all(reply.done() for own in replies for reply in own):
            for i, server in enumerate(servers):
                start = time.perf_counter()
                server.process.send_signal(signal.SIGCONT)
                wait(replies[i], timeout=2)
                server.process.send_signal(signal.SIGSTOP)
                seconds[i] += time.perf_counter() - start

    for server in servers:
        server.process.send_signal(signal.SIGCONT)
    plain, guessed = ([reply.result() for reply in own] for own in replies)
    assert plain == guessed, "speculation changed a reply"
    return sum(map(len, plain)), seconds


def compare(model: str, tasks: list[str], flags: list[str]) -> None:
    print("| task | tokens | none, tok/s | auto, tok/s | ratio | drafts kept |\n|---|---|---|---|---|---|")
    with Server(model, *USUAL, "--speculate", "none", *flags) as plain, Server(model, *USUAL, *flags) as guessing:
        for task in tasks:
            rounds, limit = TASKS[task]
            counters = ["spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total"]
            before = [guessing.metric(name) for name in counters]
            results = [race([plain, guessing], questions, limit) for questions in rounds]
            kept, drafted = (guessing.metric(name) - count for name, count in zip(counters, before, strict=True))

            tokens = sum(count for count, _ in results)
            slow, fast = (sum(seconds[i] for _, seconds in results) for i in range(2))
            speeds = f"{tokens / slow:.1f} | {tokens / fast:.1f} | {slow / fast:.2f}"
            print(f"| {task} | {tokens} | {speeds} | {kept:.0f} of {drafted:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("action", choices=["record", "time"])
    parser.add_argument("model")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments, server_flags = parser.parse_known_args()
    if arguments.action == "record":
        record(arguments.model, server_flags)
    else:
        compare(arguments.model, arguments.tasks, server_flags)
