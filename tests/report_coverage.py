"""The end of `make coverage`: lines run in each file of the product, and the branches of stream.c.

It fails under 90% of all lines, or if any branch of stream.c was never taken.
"""

import json
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path


def main(build: Path) -> bool:
    lines: defaultdict[str, Counter[int]] = defaultdict(Counter)
    branches: Counter[tuple[int, int]] = Counter()
    for notes in build.rglob("*.gcno"):
        report = json.loads(subprocess.run(["gcov", "-bjt", notes], capture_output=True, check=True).stdout)
        for file in report["files"]:
            name = str(Path(file["file"]))
            for line in [] if name.startswith(("/", "test")) else file["lines"]:
                lines[name][line["line_number"]] += line["count"]
                for i, branch in enumerate(line["branches"] if name == "stream.c" else []):
                    branches[line["line_number"], i] += branch["count"]
    for name, counts in sorted(lines.items()):
        print(f"{name:28} {len(+counts):5} of {len(counts):5} lines")
    share = sum(len(+counts) for counts in lines.values()) / sum(len(counts) for counts in lines.values())
    missed = sorted({line for (line, _), count in branches.items() if not count})
    print(f"all lines: {share:.1%}\nbranches of stream.c: {len(+branches)} of {len(branches)}")
    if missed:
        print("not taken, on the lines", *missed)
    return share >= 0.9 and not missed


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])))
