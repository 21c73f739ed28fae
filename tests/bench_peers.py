"""Times ponder and llama.cpp on the CPU, taking turns, and prints the medians in Markdown tables.

LLAMA_CPP names the folder with llama-bench and llama-server; without it ponder runs alone. Prefill and decode come
from `ponder bench` and llama-bench, which at a depth gets the faster of flash attention on and off. The streams, the
first token and the memory come from the two servers.

The weights are made up, in the shape of a real model. Or --real gives real ones: a checkpoint's folder, which ponder
runs as it is and quantized at load, and GGUF files named as NAME-Q4_K_M.gguf, which both engines run.
"""

import argparse
import http.client
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench_models import SHAPES, model_path
from paths import PONDER, ROOT

PROMPT, REPLY, STREAMS = 512, 64, 8
RIVALS = {"BF16": ["F16", "BF16"], "FP8": ["F16", "BF16"], "int8": ["Q8_0"], "int4": ["Q4_K_M"]}
AT_LOAD = ["FP8", "int8", "int4"]


@dataclass
class Runner:
    engine: str
    weights: str
    model: Path
    threads: int
    quantizes: bool = False
    runs: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def command(self, tool: str, *flags: Any) -> list[str]:
        words: list[Any] = [PONDER, tool, self.model, "--device", "cpu"]
        if self.engine != "ponder":
            words = [Path(os.environ["LLAMA_CPP"], tool), "-m", self.model]
        words += ["--quantization", self.weights.lower()] if self.quantizes else []
        return [str(word) for word in [*words, "--threads", self.threads, *flags]]

    def results(self, tool: str, *flags: Any) -> list[dict[str, Any]]:
        done = subprocess.run(self.command(tool, *flags), capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(done.args)} failed:\n{done.stderr}")
        return [json.loads(line) for line in done.stdout.splitlines()]

    def time_model(self, depth: int) -> None:
        prompt = 0 if depth else PROMPT
        if self.engine == "ponder":
            flags = ["--prompt-tokens", prompt, "--decode-tokens", REPLY, "--depth", depth, "--streams", 1, "--json"]
            for result in self.results("bench", *flags):
                self.runs[result["test"]].append(result["tokens_per_second"])
                if result["test"] == "decode":
                    self.runs["of the read limit"].append(result["gb_per_second"] / result["read_limit_gb_per_second"])
                else:
                    self.runs["of the peak"].append(result["gflop_per_second"] / result["peak_gflop_per_second"])
                self.runs["read limit"].append(result["read_limit_gb_per_second"])
                self.runs["peak"].append(result["peak_gflop_per_second"])
        else:  # its own warm-up would run the whole prompt twice, so a short prompt stands in
            flags = ["-p", f"{2 if prompt else 0},{prompt}", "-n", REPLY, "-d", depth, "-r", 1, "--no-warmup"]
            results = self.results("llama-bench", *flags, "-fa", "on,off" if depth else "auto", "-o", "jsonl")
            self.runs["decode"].append(max(result["avg_ts"] for result in results if result["n_gen"]))
            self.runs["prefill"] += [result["avg_ts"] for result in results if result["n_prompt"] == PROMPT]

    def time_server(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        flags = ["--host", "127.0.0.1", "--port", port]
        if self.engine == "ponder":
            command = self.command("serve", *flags, "--speculate", "none")
        else:  # it fills its whole cache at launch, so it gets no more than these requests need
            command = self.command("llama-server", *flags, "-np", STREAMS, "-c", 256 * STREAMS, "--no-warmup")
        with tempfile.TemporaryFile("w+") as log:
            start = time.perf_counter()
            server = subprocess.Popen(command, stdout=log, stderr=log)
            try:
                while not complete(port, "Hello", 1):
                    if server.poll() is not None or time.perf_counter() - start > 300:
                        log.seek(0)
                        sys.exit(f"{' '.join(command)} does not serve:\n{log.read()}")
                    time.sleep(0.005)
                self.runs["first token"].append(time.perf_counter() - start)
                with ThreadPoolExecutor(STREAMS) as pool:
                    start = time.perf_counter()
                    counts = list(pool.map(lambda i: complete(port, str(i), REPLY), range(STREAMS)))
                    self.runs["streams"].append(sum(counts) / (time.perf_counter() - start))
                assert counts == [REPLY] * STREAMS, counts
                peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
                self.runs["memory"].append(int(peak[0]) * 1024 / 1e9)
            finally:
                server.kill()
                server.wait()

    def median(self, figure: str) -> float:
        return statistics.median(self.runs[figure])


def complete(port: int, prompt: str, tokens: int) -> int:
    """Gives the length of the reply, or 0 while the server is starting."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    try:
        connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
        response = connection.getresponse()
        body = response.read()
    except ConnectionError:
        return 0
    finally:
        connection.close()
    assert response.status in (200, 503), body
    return json.loads(body)["usage"]["completion_tokens"] if response.status == 200 else 0


def report(runners: list[Runner], depth: int) -> None:
    ours = [runner for runner in runners if runner.engine == "ponder"]
    limit, peak = (statistics.median(runner.median(figure) for runner in ours) for figure in ("read limit", "peak"))
    print(f"Read limit {limit:.1f} GB/s, float32 peak {peak:.0f} GFLOP/s, {ours[0].threads} threads.\n")
    columns = {"decode": f"decode at depth {depth}, tok/s" if depth else "decode, tok/s"}
    if not depth:
        columns |= {"prefill": f"prefill of {PROMPT}, tok/s", "streams": f"{STREAMS} streams, tok/s"}
        columns |= {"first token": "first token, s", "memory": "peak memory, GB"}
    shares = {"of the read limit": "decode"} | ({} if depth else {"of the peak": "prefill"})
    print("| " + " | ".join(["engine", *columns.values(), *(f"{test}, {of}" for of, test in shares.items())]) + " |")
    print("|---" * (1 + len(columns) + len(shares)) + "|")
    for runner in runners:
        cells = [f"{runner.engine} {runner.weights}"]
        nearest = RIVALS.get(runner.weights, [runner.weights])
        rivals = [r for r in runners if runner in ours and r not in ours and r.weights in nearest]
        for figure in columns:
            is_rate = figure in ("decode", "prefill", "streams")
            cells.append(f"{runner.median(figure):.{1 if is_rate else 2}f}")
            if rivals and is_rate:
                cells[-1] += f" ({runner.median(figure) / max(rival.median(figure) for rival in rivals):.2f}×)"
        cells += [f"{runner.median(share):.0%}" if runner in ours else "" for share in shares]
        print("| " + " | ".join(cells) + " |")


def is_chosen(args: argparse.Namespace, engine: str, weights: str) -> bool:
    return (engine == "ponder" or "LLAMA_CPP" in os.environ) and (not args.weights or weights in args.weights)


def made_up_runners(args: argparse.Namespace) -> list[Runner]:
    forms = [
        ("ponder", "BF16", "bf16"),
        ("llama.cpp", "F16", "f16.gguf"),
        ("ponder", "FP8", "fp8"),
        ("llama.cpp", "BF16", "bf16.gguf"),
        ("ponder", "int8", "bf16"),
        ("llama.cpp", "Q8_0", "q8_0.gguf"),
    ]
    return [
        Runner(engine, weights, model_path(args.folder, args.shape, form), args.threads, weights == "int8")
        for engine, weights, form in forms
        if is_chosen(args, engine, weights)
    ]


def real_runners(args: argparse.Namespace) -> list[Runner]:
    runners = []
    for path in args.real:
        if path.is_dir():
            runners += [Runner("ponder", form, path, args.threads, form in AT_LOAD) for form in ["BF16", *AT_LOAD]]
        else:
            form = path.stem.rpartition("-")[2].upper()
            runners += [Runner(engine, form, path, args.threads) for engine in ("ponder", "llama.cpp")]
    return [runner for runner in runners if is_chosen(args, runner.engine, runner.weights)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", choices=SHAPES, default="qwen3-0.6b")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--depth", type=int, default=0, help="time only decode, after this many tokens")
    parser.add_argument("--weights", nargs="+", help="time only these, such as BF16 int8 Q8_0")
    parser.add_argument("--real", nargs="+", type=Path, help="a checkpoint's folder, and GGUF files made from it")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/bench", help="for the models: up to 7 GB")
    args = parser.parse_args()
    runners = real_runners(args) if args.real else made_up_runners(args)
    if "LLAMA_CPP" not in os.environ:
        print("LLAMA_CPP names no folder of llama.cpp's binaries, so ponder runs alone.", file=sys.stderr)
    if not any(runner.engine == "ponder" for runner in runners):
        parser.error("--weights leaves ponder out")
    os.sync()  # or the system would write the new files out during the first round
    for _ in range(args.rounds):
        for runner in runners:
            runner.time_model(args.depth)
            if not args.depth:
                runner.time_server()
            latest = ", ".join(f"{figure} {values[-1]:.4g}" for figure, values in runner.runs.items() if values)
            print(f"{runner.engine} {runner.weights}: {latest}", file=sys.stderr)
    print(f"{args.real[0].name if args.real else args.shape}, the median of {args.rounds}. ", end="")
    report(sorted(runners, key=lambda runner: runner.engine != "ponder"), args.depth)


if __name__ == "__main__":
    main()
