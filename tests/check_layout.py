"""Holds the code to its layout. `make lint` runs this.

python tests/check_layout.py FOLDER_OF_OBJECTS LIBRARY
"""

import graphlib
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
READERS_PATH = ["run.c", "tokenizer.c", "sample.c", "engine.c", "stream.c", "server.c"]
TOP_LEVEL = [*READERS_PATH, "ponder.h", "core.h", "cpu.c", "cuda.cu", "main.c", "test_all.c"]
MOST_LINES, MOST_EXPORTS = 5000, 49


def symbols(path: Path, kind: str) -> set[str]:
    listing = subprocess.run(["nm", "--extern-only", kind, path], check=True, capture_output=True, text=True).stdout
    return {line.split()[-1] for line in listing.splitlines() if " " in line}


def find_calls(objects: Path) -> dict[str, set[str]]:
    """For each source file, the others whose functions or data it uses."""
    sources = [path.relative_to(ROOT) for folder in (".", "load", "api", "lib") for path in (ROOT / folder).glob("*.c")]
    built = {str(source): objects / source.with_suffix(".o") for source in sources if source.name != "test_all.c"}
    home = {name: source for source, path in built.items() for name in symbols(path, "--defined-only")}
    return {
        source: {home[name] for name in symbols(path, "--undefined-only") if name in home}
        for source, path in built.items()
    }


def find_faults(objects: Path, library: Path) -> Iterator[str]:
    top_level = {path.name for path in ROOT.iterdir() if path.suffix in (".c", ".h", ".cu", ".mk")}
    if odd := top_level ^ set(TOP_LEVEL):
        yield f"the top level must have exactly the book's files. These are missing or extra: {sorted(odd)}"

    lines = sum(len((ROOT / name).read_text().splitlines()) for name in READERS_PATH if name in top_level)
    if lines >= MOST_LINES:
        yield f"the reader's path has {lines} lines, and must stay under {MOST_LINES}"

    try:
        graphlib.TopologicalSorter(find_calls(objects)).prepare()
    except graphlib.CycleError as error:
        yield "these files call each other in a circle: " + " -> ".join(reversed(error.args[1]))

    for path in objects.glob("**/*.o"):
        source = path.relative_to(objects).with_suffix(".c")
        is_product = source.parts[0] not in ("tests", "examples", "test_all.c") and str(source) != "lib/account.c"
        if is_product and "free" in symbols(path, "--undefined-only"):
            yield f"{source} calls the C library's free, which tells no account. Include lib/base.h"

    for path in (ROOT / "lib").iterdir():
        for included in re.findall(r'#include "(.*)"', path.read_text()):
            if not (ROOT / "lib" / included.removeprefix("lib/")).exists():
                yield f"lib/ must know nothing of ponder, but {path.name} includes {included}"

    if len(exported := symbols(library, "--defined-only")) > MOST_EXPORTS:
        yield f"the library exports {len(exported)} names"


if __name__ == "__main__":
    sys.exit("\n".join(find_faults(Path(sys.argv[1]), Path(sys.argv[2]))) or None)
