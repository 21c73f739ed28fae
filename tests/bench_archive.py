"""How much sooner a long prompt is answered after a restart, with --prefix-cache-dir.

make bench-archive MODEL=... [FLAGS="-q int4"]
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from paths import ROOT
from serving import Server

CACHED_TOKENS = 4000


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with open(path) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token(model: str, flags: list[Any]) -> tuple[float, float, Any]:
    """Starts a server, and gives the seconds to a first token, the server's CPU seconds in those, and the reply."""
    with Server(model, "--threads", len(os.sched_getaffinity(0)), *flags) as server:
        prose = server.encode((ROOT / "tests" / "data" / "prose.txt").read_text())
        ids = (prose * CACHED_TOKENS)[: CACHED_TOKENS + 8]
        server.post("/v1/completions", prompt="Hello", max_tokens=1)  # so that every weight has been touched

        start, cpu_start = time.perf_counter(), server.cpu_seconds()
        body = {"prompt": ids, "max_tokens": 1, "temperature": 0, "logprobs": 5}
        reply = server.client.with_options(timeout=None).post("/completions", body=body, cast_to=object)
        return time.perf_counter() - start, server.cpu_seconds() - cpu_start, reply


def main(model: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:  # /tmp may be in memory
        all_flags = ["--prefix-cache-dir", folder, *flags]
        cold, cpu, expected = first_token(model, all_flags)
        files = list(Path(folder).glob("*/*.entry"))
        print(f"{len(files)} files of {sum(path.stat().st_size for path in files) / 1e6:.0f} MB in all")
        print("| the prompt | cached tokens | first token, s | CPU time, s | times sooner |")
        print(f"| is computed | 0 | {cold:.2f} | {cpu:.2f} | |", flush=True)

        for place in ("the system's page cache", "the disk"):
            if place == "the disk":
                drop_from_page_cache(files)
            seconds, cpu, reply = first_token(model, all_flags)
            assert reply["choices"] == expected["choices"]
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            print(f"| is read from {place} | {cached} | {seconds:.2f} | {cpu:.2f} | {cold / seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
