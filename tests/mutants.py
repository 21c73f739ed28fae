"""Plants faults in stream.c, its two helpers and sample.c, one at a time, and fails if the tests let one through.

    python tests/mutants.py [FILE [FUNCTION ...]]

FILE may also be one of the call reader's, in lib/. Those are tried only when named, and lib/calls.c has survivors.

The faults are made by rule, in every function: a condition is forced, one side of && or || is dropped, a comparison
is off by one, a statement is left out, a loop ends early. All are compiled into one program, and an environment
variable switches one on. Each is tried by the tests that reach it, the quickest first, and then under the sanitizers.

A fault that changes nothing is listed in tests/mutants/NAME.txt: its line as this program prints it, and under that,
indented, the reason. Several lines may share one reason. A line that no longer survives must be taken out.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "mutants"
TESTS = dict.fromkeys(["stream.c", "lib/headers.c", "api/markers.c"], "test_all.c")
TESTS |= {"sample.c": "tests/test_sample.c"}
BY_DEFAULT = list(TESTS)
TESTS |= {f"lib/{name}.c": "tests/test_calls.c" for name in ("calls", "arguments", "literal")}

# ---- Reading C, as far as is needed ----

TOKEN = re.compile(
    r"""(?P<skip>//.*|/\*[\s\S]*?\*/|^[ \t]*\#(?:.*\\\n)*.*|\s)
      | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | \d(?:[eEpP][-+]|[\w.])* | \w+
      | <<=|>>=|->|\+\+|--|<<|>>|&&|\|\||[-+*/%&|^<>=!]= | .""",
    re.MULTILINE | re.VERBOSE,
)
OPENERS, CLOSERS = {"(", "[", "{"}, {")", "]", "}"}
ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="}
BOUNDS = {"?", ":", ",", ";", "return", *ASSIGNMENTS}  # of an expression


class Source:
    def __init__(self, text: str) -> None:
        self.text = text
        self.spans = [match.span() for match in TOKEN.finditer(text) if not match["skip"]]
        self.words = [text[start:end] for start, end in self.spans]
        self.partner: dict[int, int] = {}  # each bracket's other half
        opened = []
        for i, word in enumerate(self.words):
            if word in OPENERS:
                opened.append(i)
            elif word in CLOSERS:
                self.partner[i] = opened.pop()
                self.partner[self.partner[i]] = i

    def quote(self, first: int, last: int) -> str:
        return " ".join(re.sub(r"//.*", "", self.text[self.spans[first][0] : self.spans[last][1]]).split())

    def reach(self, i: int, step: int, bounds: set[str]) -> int:
        """The farthest token from i, forwards or backwards, before one of `bounds` or an enclosing bracket."""
        inward, outward = (OPENERS, CLOSERS) if step > 0 else (CLOSERS, OPENERS)
        while (word := self.words[i + step]) not in bounds | outward:
            if word == ")" and step < 0 and self.words[self.partner[i - 1] - 1] in ("if", "while", "for"):
                break
            i = self.partner[i + step] if word in inward else i + step
        return i

    def functions(self) -> Iterator[tuple[str, int]]:
        """Each one's name, and the brace that opens its body."""
        i = 0
        while i < len(self.words):
            if self.words[i] == "{" and self.words[i - 1] == ")":
                yield self.words[self.partner[i - 1] - 1], i
            i = self.partner[i] + 1 if self.words[i] in OPENERS else i + 1


# ---- Making faults. In the text that they add, @ stands for "this fault is switched on" ----


@dataclass
class Fault:
    what: str
    first: int  # the tokens around which the text goes
    last: int
    before: str
    after: str = ""
    name: str = ""


def faults_in_expression(s: Source, i: int) -> Iterator[Fault]:
    word = s.words[i]
    if word in ("&&", "||"):
        bounds = BOUNDS | {word, "||"}
        sides = [(i + 1, s.reach(i, 1, bounds))]
        if s.words[s.reach(i, -1, bounds) - 1] != word:
            sides.append((s.reach(i, -1, bounds), i - 1))
        for first, last in sides:
            yield Fault(
                f"dropped from {word}: {s.quote(first, last)}",
                first,
                last,
                "(@ || (" if word == "&&" else "(!@ && (",
                "))",
            )
    elif word in ("<", "<=", ">", ">="):
        bounds = BOUNDS | {"&&", "||"}
        comparison = s.quote(s.reach(i, -1, bounds), s.reach(i, 1, bounds))
        yield Fault(f"off by one: {comparison}", i + 1, i + 1, "@ + " if word in ("<", ">=") else "-@ + ")
    elif word == "?":
        first = s.reach(i, -1, BOUNDS)
        yield Fault(f"turned round: {s.quote(first, i)}", first, i - 1, "(@ != !!(", "))")
    elif word == "1" and s.words[i - 1] in ("+", "-"):
        yield Fault(f"0 for 1: {s.quote(s.reach(i, -1, BOUNDS), i)}", i, i, "(!@ * ", ")")
    elif word in ("true", "false"):
        yield Fault(f"turned round: {s.quote(s.reach(i, -1, {';'}), i)}", i, i, "(@ != ", ")")
    elif word in ("MIN", "MAX"):
        one = s.reach(i + 1, 1, {","})
        for first, last in ((i + 2, one), (one + 2, s.partner[i + 1] - 1)):
            only = s.quote(first, last)
            yield Fault(f"always {only}: {s.quote(i, s.partner[i + 1])}", i, s.partner[i + 1], f"(@ ? ({only}) : ", ")")


def is_declaration(s: Source, i: int) -> bool:
    after = i + 1
    while s.words[after] == "*":
        after += 1
    return s.words[i].isidentifier() and s.words[after].isidentifier()


def faults_in_statement(s: Source, i: int) -> Iterator[Fault]:
    word = s.words[i]
    if word == "if":
        first, last = i + 2, s.partner[i + 1] - 1
        yield Fault(f"never: if ({s.quote(first, last)})", first, last, "(!@ && (", "))")
        yield Fault(f"always: if ({s.quote(first, last)})", first, last, "(@ || (", "))")
    elif word in ("for", "while"):
        last = s.partner[i + 1] - 1
        first = i + 2 if word == "while" else s.reach(i + 1, 1, {";"}) + 2
        last = last if word == "while" else s.reach(first - 1, 1, {";"})
        for most in (1, 3) if first <= last and s.words[s.partner[i + 1] + 1] != ";" else ():
            turns = f"turns_{i}_{most}"
            what = f"at most {most} turns: {s.quote(i, s.partner[i + 1])}"
            yield Fault("", i, i, f"for (int {turns} = 0; {turns} >= 0; {turns} = -1) ")
            yield Fault(what, first, last, "((", f") && !(@ && {turns}++ == {most}))")
    elif word in ("break", "continue") or s.words[i : i + 2] == ["return", ";"] or is_effect(s, i):
        yield Fault(f"left out: {s.quote(i, s.reach(i - 1, 1, {';'}))}", i, i, "if (@) {} else ")


def is_effect(s: Source, i: int) -> bool:
    others = ("{", "}", ";", "return", "else", "do", "switch", "case", "default", "goto", "enum", "struct")
    return s.words[i] not in others and not is_declaration(s, i) and s.words[i : i + 3] != ["(", "void", ")"]


def faults_in_function(s: Source, body: int) -> Iterator[Fault]:
    starts = {body + 1}  # of statements
    headers_end = 0  # of the `for (...)` that is being read
    i = body + 1
    while i < s.partner[body]:
        word = s.words[i]
        if word in ("static", "enum", "assert", "case"):  # these need constants, or only check
            i = s.reach(i, 1, {":" if word == "case" else ";"}) + 2
            starts.add(i)
            continue
        if i in starts:
            yield from faults_in_statement(s, i)
            if word in ("if", "for", "while", "switch") or word == "cJSON_ArrayForEach":
                headers_end = s.partner[i + 1]
                starts.add(headers_end + 1)
            elif word in ("{", "else", "do", "default"):
                starts.add(i + 1 + (word == "default"))
                if word == "{":
                    starts.add(s.partner[i] + 1)
        if word == ";" and i > headers_end:
            starts.add(i + 1)
        yield from faults_in_expression(s, i)
        i += 1


def plant_faults(source: Source) -> tuple[list[Fault], str]:
    """Gives the faults, and the text that holds them all. One with no name only prepares for the next."""
    faults = []
    for function, body in source.functions():
        for fault in faults_in_function(source, body):
            fault.name = f"{function}: {fault.what}" if fault.what else ""
            faults.append(fault)

    # Where several meet, the text of a statement goes outermost, and then that of the longest expression.
    insertions: list[tuple[int, int, tuple[int, ...], str]] = []
    for n, fault in enumerate(faults):
        depth = (bool(fault.after) or fault.before.endswith("+ "), fault.first - fault.last, bool(fault.after), n)
        switch = f"IS_PLANTED({n})"
        insertions.append((source.spans[fault.first][0], 1, depth, fault.before.replace("@", switch)))
        insertions.append((source.spans[fault.last][1], 0, tuple(-x for x in depth), fault.after.replace("@", switch)))
    pieces, done = [], 0
    for place, _, _, text in sorted(insertions):
        pieces += [source.text[done:place], text]
        done = place
    return faults, "".join(pieces) + source.text[done:]


# ---- Trying them ----

SWITCH = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static int planted = -1;
static char reached[N_FAULTS];
#define IS_PLANTED(n) ((reached[n] = 1) && planted == (n))
__attribute__((constructor)) static void plant(void) { planted = atoi(getenv("FAULT")); }
__attribute__((destructor)) static void list_reached(void) {
    for (int n = 0; n < N_FAULTS && planted < 0; n++)
        if (reached[n]) printf("reached %d\n", n);
}
#define test_fail fail_at_once
void fail_at_once(const char *file, int line, const char *format, ...) { _exit(1); }
"""


def build(file: str, n_faults: int, name: str, flags: str) -> Path:
    program = WORK / f"{Path(file).stem}-{name}"
    test = WORK / Path(TESTS[file]).name  # beside the faulty file, which it then includes
    text = (ROOT / TESTS[file]).read_text()
    inclusion = f'#include "{file}"\n'
    test.write_text(f"#define N_FAULTS {n_faults}\n{SWITCH}{'' if inclusion in text else inclusion}{text}")
    options = f"-std=c11 -D_GNU_SOURCE -I. -iquote lib -w -march=native -ffp-contract=off {flags}"
    rest = "tests/runner.c build/parts.a -pthread -lcjson -lpcre2-8 -lutf8proc -lm"
    subprocess.run(["cc", *options.split(), "-o", program, test, *rest.split()], cwd=ROOT, check=True)
    return program


def run(program: Path, test: str, fault: int, seconds: float) -> str | None:
    """What a test printed, or None if it failed, crashed or hung. The limit is on CPU time, and on memory."""
    memory = "" if program.name.endswith("sanitized") else "ulimit -v 2000000;"
    command = ["sh", "-c", f'ulimit -c 0; ulimit -t {int(seconds) + 1}; {memory} exec "$0" "$1"']
    environment = os.environ | {"FAULT": str(fault), "ASAN_OPTIONS": "hard_rss_limit_mb=2000", "TMPDIR": str(WORK)}
    done = subprocess.run([*command, program, test], cwd=ROOT, env=environment, capture_output=True)
    return None if done.returncode else done.stdout.decode(errors="replace")


def find_survivors(file: str, functions: list[str]) -> tuple[set[str], int]:
    for other in TESTS:  # a test must not include the faulty file that an earlier run has left
        (WORK / other).unlink(missing_ok=True)
    faults, text = plant_faults(Source((ROOT / file).read_text()))
    (WORK / file).write_text(text)
    alive = [n for n, f in enumerate(faults) if f.name and (not functions or f.name.split(":")[0] in functions)]
    n_planted = len(alive)

    sanitizers = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    for name, flags in (("quick", "-O1"), ("sanitized", sanitizers)):
        if not alive:
            break
        program = build(file, len(faults), name, flags)
        tests = []  # how long each takes, its name, and the faults that it reaches
        for test in re.findall(r"^TEST\((\w+)\)", (ROOT / TESTS[file]).read_text(), re.MULTILINE):
            start = time.monotonic()
            printed = run(program, test, -1, 600)
            if printed is None:
                sys.exit(f"{test} fails with no fault planted")
            tests.append((time.monotonic() - start, test, {int(n) for n in re.findall(r"reached (\d+)", printed)}))

        def survives(n: int, program: Path = program, tests: list[tuple[float, str, set[int]]] = tests) -> bool:
            return all(run(program, test, n, 4 * took) is not None for took, test, seen in sorted(tests) if n in seen)

        with ThreadPoolExecutor(int(os.environ.get("JOBS", os.cpu_count() or 1))) as pool:
            alive = [n for n, lives in zip(alive, pool.map(survives, alive), strict=True) if lives]
    return {faults[n].name for n in alive}, n_planted


def read_harmless(file: str) -> set[str]:
    path = ROOT / "tests" / "mutants" / f"{Path(file).stem}.txt"
    lines = [line for line in path.read_text().splitlines() if line.strip()] if path.exists() else []
    if lines and not lines[-1].startswith(" "):
        sys.exit(f"{path}: the last fault has no reason")
    return {line for line in lines if not line.startswith((" ", "#"))}


def main(files: list[str], functions: list[str]) -> int:
    subprocess.run(["make", "-s", "build/libponder.a", "build/fixtures/made"], cwd=ROOT, check=True)
    for folder in ("lib", "api"):
        (WORK / folder).mkdir(parents=True, exist_ok=True)
    n_passed = n_failed = 0
    for file in files:
        survivors, n_planted = find_survivors(file, functions)
        harmless = {name for name in read_harmless(file) if not functions or name.split(":")[0] in functions}
        for title, names in (("survived", survivors - harmless), ("are listed, but did not", harmless - survivors)):
            if names:
                print(f"{file}: these faults {title}:", *sorted(names), sep="\n")
        print(f"{file}: {n_planted} faults planted, {len(survivors & harmless)} of them listed as changing nothing")
        n_failed += len(survivors ^ harmless)
        n_passed += n_planted - len(survivors - harmless)
    print(f"{n_passed} passed, {n_failed} failed")
    return 1 if n_failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:2] or BY_DEFAULT, sys.argv[2:]))
