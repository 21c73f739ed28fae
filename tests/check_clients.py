"""Runs lm-eval and guidellm, as their users do, against a ponder server that it starts on loopback.

    pip install "lm-eval[api]" guidellm torch transformers accelerate openai pytest ml_dtypes
    python tests/check_clients.py MODEL [--only lm-eval|guidellm] [--keep FOLDER]

MODEL is a folder with a small chat model that does not think, such as SmolLM2-135M-Instruct. lm-eval's results
through the server are held to those of its own transformers backend in float32, and guidellm's token counts to
what it asked for. Nothing is downloaded. This is run by hand, since the two tools are large.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from serving import Server

# For one log-likelihood, in nats. The server's keys and values are f16, and the reference's float32.
TOLERANCE = 0.02

QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Rome", "Zürich", "The capital of France is Paris."]),
    ("What is 12 + 30?", ["42", "32", "forty-two", "12 + 30 = 42"]),
    ("Which planet is closest to the Sun?", ["Mercury", "Venus", "the Moon", "Neptune"]),
    ("What do bees make?", ["Honey", "Milk", "🍯", "Bees make honey and wax."]),
    ("Which keyword defines a function in Python?", ["def", "fn", "lambda x:\n\treturn x", "`def`"]),
    ("How is Tokyo written in Japanese?", ["東京", "大阪", "Tokyo", "とうきょう"]),
    ("Who wrote Hamlet?", ["William Shakespeare", "Homer", "Jane Austen", "Molière"]),
    ("At what temperature does water freeze?", ["0 °C", "100 °C", "32 degrees Celsius", "Never"]),
]
PASSAGE = (
    "The keeper climbed the stairs at dusk, trimmed the wick and wrote the weather in her book. On clear nights "
    "the beam reached ships eighteen miles out; in fog she rang the bell twice a minute until morning."
)

PROMPT = "Question: {{question}}\nAnswer:"
TASKS: dict[str, dict[str, Any]] = {
    "choose": {"output_type": "multiple_choice", "doc_to_text": PROMPT, "doc_to_choice": "choices", "doc_to_target": 0},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "passage"},
    "answer": {
        "output_type": "generate_until",
        "doc_to_text": PROMPT,
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["\n\n", "Question:"], "max_gen_toks": 16, "do_sample": False},
    },
}


def run(tool: str, *arguments: Any) -> None:
    """Runs a tool from this Python's environment, and shows its output only if it fails."""
    words = [str(word) for word in arguments]
    print("$", tool, shlex.join(words), flush=True)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("hub").resolve()), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([Path(sys.executable).with_name(tool), *words], env=environment, capture_output=True)
    if done.returncode:
        sys.exit((done.stdout + done.stderr).decode()[-5000:])


def report(passed: bool, what: str) -> bool:
    print("ok    " if passed else "FAILED", what, flush=True)
    return passed


# ---- lm-eval ----


def write_tasks() -> None:
    Path("tasks").mkdir(exist_ok=True)
    questions = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    passages = [{"passage": PASSAGE}, {"passage": " ".join(f"{q} {choices[0]}" for q, choices in QUESTIONS)}]
    for name, task in TASKS.items():
        rows = Path(f"tasks/{name}.json")
        rows.write_text(json.dumps(passages if name == "read" else questions))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}, "test_split": "test"}
        Path(f"tasks/{name}.yaml").write_text(json.dumps({"task": name} | source | task))  # JSON is YAML


def evaluate(name: str, backend: str, settings: str, tasks: list[str], *flags: Any) -> dict[str, list[Any]]:
    """Gives, for each task, what the model returned for each request, in the order of the documents."""
    where = ["--include_path", "tasks", "--tasks", ",".join(tasks), "--log_samples", "--output_path", name]
    run("lm_eval", "--model", backend, "--model_args", settings, *where, *flags)
    results = {}
    for task in tasks:
        lines = max(Path(name).rglob(f"samples_{task}_*.jsonl")).read_bytes().splitlines()
        samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
        results[task] = [response for sample in samples for (response,) in sample["resps"]]
    return results


def compare_scores(got: list[Any], expected: list[Any], what: str) -> bool:
    errors = [abs(float(a) - float(b)) for a, b in zip(got, expected, strict=True)]
    return report(
        max(errors) < TOLERANCE,
        f"{len(errors)} log-likelihoods of {what}, down to {min(map(float, expected)):.1f}:"
        f" largest difference {max(errors):.4f}, mean {sum(errors) / len(errors):.4f}",
    )


def compare_exactly(got: list[Any], expected: list[Any], what: str) -> bool:
    different = [(a, b) for a, b in zip(got, expected, strict=True) if a != b]
    return report(not different, f"{len(got) - len(different)} of {len(got)} {what} are the same {different or ''}")


def check_lm_eval(server: Server, model: Path) -> list[bool]:
    write_tasks()
    local = f"pretrained={model},dtype=float32"
    remote = f"model={model},base_url={server.url}/v1/completions,num_concurrent=2"
    got = evaluate("completions", "local-completions", remote, list(TASKS), "--batch_size", 4)
    expected = evaluate("transformers", "hf", local, list(TASKS), "--device", "cpu")
    scores, greedy = zip(*got["choose"], strict=True)
    expected_scores, expected_greedy = zip(*expected["choose"], strict=True)
    results = [
        compare_scores(list(scores), list(expected_scores), "choices"),
        compare_scores(got["read"], expected["read"], "passages"),
        compare_exactly(list(greedy), list(expected_greedy), "is_greedy flags"),
        compare_exactly(got["answer"], expected["answer"], "completions"),
    ]
    remote = f"model={model},base_url={server.url}/v1/chat/completions,num_concurrent=2"
    got = evaluate("chat", "local-chat-completions", remote, ["answer"], "--apply_chat_template")
    expected = evaluate("transformers-chat", "hf", local, ["answer"], "--apply_chat_template", "--device", "cpu")
    return [*results, compare_exactly(got["answer"], expected["answer"], "chat replies")]


# ---- guidellm ----


def check_guidellm(server: Server, model: Path) -> list[bool]:
    results = []
    for route in ["/v1/chat/completions", "/v1/completions"]:
        before = server.metric("prompt_tokens_total")
        run(
            *("guidellm", "run", "--backend", f"kind=openai_http,target={server.url},request_format={route}"),
            *("--tokenizer", f"kind=hf_auto,model={model}", "--profile", "kind=concurrent,streams=2"),
            *("--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=16"),
            *("--constraint", "kind=max_requests,count=6", "--output", "kind=json,path=guidellm.json"),
        )
        requests = json.loads(Path("guidellm.json").read_text())["benchmarks"][0]["requests"]
        done = requests["successful"]
        passed = [request["output_tokens"] for request in done] == [16] * 6 and not requests["errored"]
        passed &= sum(request["prompt_tokens"] for request in done) == server.metric("prompt_tokens_total") - before
        passed &= all(request["time_to_first_token_ms"] and request["inter_token_latency_ms"] for request in done)
        results.append(report(passed, f"{len(done)} of 6 requests to {route}, each with its counts and latencies"))
    return results


def main() -> None:
    checks = {"lm-eval": check_lm_eval, "guidellm": check_guidellm}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", choices=checks)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the tasks and the tools' reports here")
    options = parser.parse_args()
    model = options.model.resolve()
    with tempfile.TemporaryDirectory() as scratch, Server(model) as server:
        os.makedirs(options.keep or scratch, exist_ok=True)
        os.chdir(options.keep or scratch)
        chosen = [check for name, check in checks.items() if options.only in (None, name)]
        results = [passed for check in chosen for passed in check(server, model)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
