"""Times ponder's tokenizer beside the `tokenizers` library, on one thread.

    python tests/bench_tokenizer.py MODEL [--text FILE]

MODEL is a folder with a tokenizer.json. Each round starts a new process for each side, loads the file and
encodes the text once, so no cache is warm. The best round of each side counts.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from paths import PONDER

# encode_batch_fast is the library's quickest call: it tracks no offsets.
PEER = """
import json, sys, time, tokenizers
text = sys.stdin.buffer.read().decode()
start = time.perf_counter()
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1] + "/tokenizer.json")
loaded = time.perf_counter()
tokens = len(getattr(tokenizer, sys.argv[2])([text], add_special_tokens=False)[0])
speed = len(text.encode()) / (time.perf_counter() - loaded)
print(json.dumps({"load_seconds": loaded - start, "tokens": tokens, "bytes_per_second": speed}))
"""


def default_text() -> bytes:
    """Prose and code that every Python has, none of it repeated: the help topics, then asyncio."""
    from pydoc_data.topics import topics

    sources = sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("*.py"))
    return "".join(topics.values()).encode() + b"".join(path.read_bytes() for path in sources)


def measure(command: list[str], text: bytes) -> dict[str, float]:
    one_thread = {**os.environ, "TOKENIZERS_PARALLELISM": "false"}
    done = subprocess.run(command, input=text, stdout=subprocess.PIPE, env=one_thread, check=True)
    return dict(json.loads(done.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to encode")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    text = options.text.read_bytes() if options.text else default_text()
    commands = {
        "ponder": [str(PONDER), "bench", options.model, "--suite", "tokenizer", "--json"],
        "encode_batch": [sys.executable, "-c", PEER, options.model, "encode_batch"],
        "encode_batch_fast": [sys.executable, "-c", PEER, options.model, "encode_batch_fast"],
    }
    rounds = [{name: measure(c, text) for name, c in commands.items()} for _ in range(options.rounds)]
    counts = {result["tokens"] for results in rounds for result in results.values()}
    if len(counts) != 1:
        sys.exit(f"the two sides disagree on the number of tokens: {counts}")
    load = {name: min(results[name]["load_seconds"] for results in rounds) for name in commands}
    speed = {name: max(results[name]["bytes_per_second"] for results in rounds) for name in commands}
    print(f"{len(text):,} bytes, {counts.pop():,} tokens, best of {options.rounds}")
    for name in commands:
        print(
            f"{name:18} load {1e3 * load[name]:6.1f} ms ({load[name] / load['ponder']:4.1f}x)"
            f"   encode {speed[name] / 1e6:6.2f} MB/s ({speed['ponder'] / speed[name]:4.1f}x)"
        )


if __name__ == "__main__":
    main()
