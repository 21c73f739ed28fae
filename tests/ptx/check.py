"""Runs the kernel tests on nvcc's real PTX, and shows that they would notice a fault in any asm statement of cuda.cu.

    python tests/ptx/check.py [--every-test] PROGRAM PTX_FILE...

1. The tests must pass, on the PTX of each target.
2. Between them they must have run every kernel, and every asm statement in each target that has it.
3. Faults are planted in each statement, one at a time, and a test must fail for each. They are planted in the PTX, at
   every line that came from that statement, so nothing is compiled again.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent.parent
TEST_FILES = ["ptx/test_numbers.cc", "cuda/test_inside.cu", "cuda/test_operations.c", "cuda/test_models.c"]
UNREADABLE = 4  # the interpreter's exit status for PTX that it does not know

# Interpreting is slow, so all targets run the small tests, and share out the large ones. These are parts of names.
SMALL_TESTS = ["documented", "fp8_codes", "rounded_to_even", "embedding", "each_kernel_of_a_layer"]
LARGE_TESTS = {
    80: ["formats_convert", "tensor_cores_cut", "parts_of_a_linear", "an_fp8_cache", "bank_conflicts", "an_f32_input"],
    89: ["prompts_in_fp8_match", "a_model_with_fp8_experts", "packed_parts", "small_operations", "each_head"],
    90: ["products_are_right_in_every_tile", "attention_splits", "a_hybrid_and_its_mtp_head", "an_indexer_chooses"],
    120: ["prompts_in_fp8_stay_near", "a_dense_model", "packed_experts", "wide_heads_split", "routers_choose"],
}

# What may be wrong with an asm statement, as a pattern in its PTX and a replacement. All are still valid PTX.
REGISTER, VECTOR = r"\s*[%\w]+\s*", r"\s*\{[^}]*\}\s*"
SWAP = rf"(?P<x>{REGISTER}),(?P<y>{REGISTER})"
SWAPPED = r"\1\g<y>,\g<x>"
FAULTS: list[tuple[str, str, str | Callable[[re.Match[str]], str]]] = [
    ("two results swapped", rf"((?:mma|ldmatrix)\S+\s*\{{){SWAP}", SWAPPED),
    ("two registers of A swapped", rf"(mma\S+{VECTOR},\s*\{{{REGISTER},){SWAP}", SWAPPED),
    ("the registers of B swapped", rf"(mma\S+{VECTOR},{VECTOR},\s*\{{){SWAP}", SWAPPED),
    ("two registers of C swapped", rf"(mma\S+{VECTOR},{VECTOR},{VECTOR},\s*\{{){SWAP}", SWAPPED),
    (".trans left out", r"\.trans\b", ""),
    (".trans put in", r"(ldmatrix\S+\.x\d)(\.shared)", r"\1.trans\2"),
    ("the halves of a word swapped", rf"(mov\.b32[^;{{]*\{{){SWAP}", SWAPPED),
    ("a factor in place of the other", rf"(mul\S+f16x2{REGISTER},)({REGISTER}),{REGISTER}", r"\1\2,\2"),
    ("a factor and the addend swapped", rf"(fma\S+f16x2{REGISTER},{REGISTER},){SWAP}", SWAPPED),
    ("half of a chunk copied", r"cp\.async\.cg(.*\]),\s*16\b.*;", r"cp.async.ca\1,8;"),
    ("half of a word read", r"(cp\.async\.ca.*\]),\s*4\b.*;", r"\1,4,2;"),
    ("no zeros for what is not real", rf"(cp\.async\.c.*\],\s*\d+),{REGISTER};", r"\1;"),
    ("no commit", r"cp\.async\.commit_group;", ""),
    ("a wait for one group too few", r"(cp\.async\.wait_group\s+)(\d+)", lambda m: f"{m[1]}{int(m[2]) + 1}"),
    ("no wait", r"griddepcontrol\.wait;", ""),
]
CHANGES_ONLY_SPEED = "griddepcontrol.launch_dependents"  # so no fault in it can be seen without a card

# ---- The asm statements, and what became of them ----


@dataclass(frozen=True)
class Statement:
    lines: range  # in cuda.cu
    function: str

    def __str__(self) -> str:
        return f"cuda.cu:{self.lines.start} ({self.function})"


def find_statements() -> list[Statement]:
    """Reads the source as text, and so finds those in every branch of every #if."""
    # Strings and comments become just their line breaks.
    strings_and_comments = r'"(?:\\.|[^"\\\n])*"|//.*|/\*[\s\S]*?\*/'
    code = re.sub(strings_and_comments, lambda m: "\n" * m[0].count("\n"), (ROOT / "cuda.cu").read_text())

    statements = []
    for match in re.finditer(r"\b(asm|__asm|__asm__)\b[^;]*;", code):
        before = code[: match.start()]
        first = before.count("\n") + 1
        function = re.findall(r"^\w[^(\n]*?(\w+)\(", before, re.MULTILINE)[-1]
        statements.append(Statement(range(first, first + match[0].count("\n") + 1), function))
    return statements


@dataclass
class Target:
    path: Path
    number: int
    text: list[str]  # by line number, from 1
    kernels: dict[str, set[int]] = field(default_factory=dict)  # the lines of each
    copies: dict[Statement, set[int]] = field(default_factory=dict)  # the lines that came from each
    counts: dict[str, dict[int, int]] = field(default_factory=dict)  # for each test, how often each line ran

    def tests_that_ran(self, lines: set[int]) -> list[str]:
        """The quickest first."""
        tests = [test for test, counts in self.counts.items() if not lines.isdisjoint(counts)]
        return sorted(tests, key=lambda test: sum(self.counts[test].values()))


def read_target(path: Path, statements: list[Statement]) -> Target:
    """nvcc marks each copy of an asm statement with comments, and the last .loc before it tells where it is from."""
    text = path.read_text()
    number = re.findall(r"^\.target sm_(\d+)", text, re.MULTILINE)[0]
    source = re.findall(r'\.file\s+(\d+) "(?:.*/)?cuda\.cu"', text)[0]
    target = Target(path, int(number), ["", *text.splitlines()])

    kernel: set[int] = set()
    origin, inside = None, False
    for i, line in enumerate(target.text):
        if entry := re.search(r"\.entry (\w+)", line):
            kernel = target.kernels.setdefault(entry[1], set())
        elif place := re.match(r"\s*\.loc\s+(\d+) (\d+)", line):
            origin = next((s for s in statements if place[1] == source and int(place[2]) in s.lines), None)
        elif marker := re.search(r"// (begin|end) inline asm", line):
            inside = marker[1] == "begin"
        elif inside and origin:
            target.copies.setdefault(origin, set()).add(i)
        kernel.add(i)
    return target


# ---- 1. The tests ----


def choose_tests(target: Target, every_test: bool) -> list[str]:
    """What is only for the emulator, nvcc does not build."""
    text = "".join((ROOT / "tests" / name).read_text() for name in TEST_FILES)
    text = re.sub(r"^#ifdef EMULATED[\s\S]*?^#endif", "", text, flags=re.MULTILINE)
    tests = re.findall(r"^TEST\((\w+)\)", text, re.MULTILINE)

    words = SMALL_TESTS + LARGE_TESTS[target.number]
    if stale := [word for word in words if not any(word in test for test in tests)]:
        sys.exit(f"no test has these in its name: {stale}")
    return [test for test in tests if every_test or any(word in test for word in words)]


def run_test(program: str, target: Target, test: str) -> None:
    counts = target.path.with_suffix(".counts")
    environment = os.environ | {"PONDER_PTX": str(target.path), "PONDER_PTX_COUNTS": str(counts)}
    done = subprocess.run([program, test], env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{test} fails on {target.path}, with status {done.returncode}")

    print(f"{target.path.stem}: {done.stdout.splitlines()[-2]}", flush=True)
    pairs = (line.split() for line in counts.read_text().splitlines())
    target.counts[test] = {int(line): int(times) for line, times in pairs}


# ---- 2. What they did not run ----


def find_gaps(targets: list[Target], statements: list[Statement]) -> Iterator[str]:
    for statement in statements:
        if not any(statement in target.copies for target in targets):
            yield f"{statement} is in no target's PTX: nothing calls it, or it needs a newer nvcc or another target"

    for target in targets:
        for statement, lines in target.copies.items():
            if not target.tests_that_ran(lines):
                yield f"no test ran {statement} in {target.path}"

    kernels = {name for target in targets for name in target.kernels}
    ran = {name for target in targets for name, lines in target.kernels.items() if target.tests_that_ran(lines)}
    for name in sorted(kernels - ran):
        yield f"no test ran the kernel {name}: add one to LARGE_TESTS"


# ---- 3. Planted faults ----


def status_with(program: str, path: Path, test: str) -> int:
    """The test's exit status. It is ended at its first complaint, since the rest would only take time."""
    environment = os.environ | {"PONDER_PTX": str(path)}
    with subprocess.Popen(
        [program, test], env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        if any(re.match(r"  \S+:\d+: ", line) for line in process.stdout or []):
            process.kill()
    return process.returncode


def plant_faults(program: str, target: Target, statement: Statement) -> Iterator[str]:
    lines = target.copies[statement]
    faulty = target.path.with_name("faulty.ptx")
    planted = False
    for fault, pattern, replacement in FAULTS:
        text = [re.sub(pattern, replacement, line) if i in lines else line for i, line in enumerate(target.text)]
        if text == target.text:
            continue
        faulty.write_text("\n".join(text[1:]))
        planted = True

        # It is no catch if the interpreter merely cannot read the fault.
        for test in target.tests_that_ran(lines):
            status = status_with(program, faulty, test)
            if status == UNREADABLE:
                yield f"{statement}, {fault}: the interpreter cannot read this fault"
                break
            if status:
                print(f"caught in {statement}: {fault}, by {test}", flush=True)
                break
        else:
            yield f"{statement}, {fault}: no test fails on {target.path.stem}"

    if not planted and not any(CHANGES_ONLY_SPEED in target.text[i] for i in lines):
        yield f"no fault fits {statement}: add one to FAULTS"


def plant_unknowns(program: str, target: Target) -> Iterator[str]:
    """The interpreter must refuse what it does not know, even in a kernel that the test does not run."""
    faulty = target.path.with_name("faulty.ptx")
    for known, unknown in [("neg.f32", "tanh.approx.f32"), ("fma.rn.f32", "fma.rn.sat.f32"), ("%tid.x", "%clock")]:
        faulty.write_text("\n".join(target.text[1:]).replace(known, unknown, 1))
        if status_with(program, faulty, SMALL_TESTS[0]) != UNREADABLE:
            yield f"the interpreter does not refuse {unknown}"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--every-test", action="store_true")
    parser.add_argument("program")
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()

    statements = find_statements()
    targets = [read_target(path, statements) for path in arguments.files]
    for target in targets:
        for test in choose_tests(target, arguments.every_test):
            run_test(arguments.program, target, test)

    if gaps := list(find_gaps(targets, statements)):
        sys.exit("\n".join(gaps))

    # A statement is the same text in every target, so its faults are planted in the first that has it.
    misses = list(plant_unknowns(arguments.program, targets[0]))
    for statement in statements:
        first = next(target for target in targets if statement in target.copies)
        misses += plant_faults(arguments.program, first, statement)
    if misses:
        sys.exit("\n".join(misses))
    print(f"test-ptx: all {len(statements)} asm statements ran, and every planted fault was caught")


if __name__ == "__main__":
    main()
