"""The tour is true: what it names exists, its patches apply, and its commands print what it shows."""

import contextlib
import json
import os
import re
import shutil
import subprocess

import pytest
from paths import PONDER, ROOT, SHARED, SMALL_MODEL, needs_shared
from serving import Server, check_logprobs

TOUR = (ROOT / "docs" / "tour.md").read_text()
PATCHES = [ROOT / "docs" / link for link in re.findall(r"\]\((exercises/[^)]+)\)", TOUR)]
FOLDERS = ["load", "api", "lib"]
heavy = pytest.mark.heavy

# ---- Names ----

FILE = r"[\w./-]+\.(?:c|h|cu|cc|py|sh|json|txt|conf|mk)|[\w./-]+/"
NOT_IN_THE_TREE = ("build/", "include/", "FOLDER/", "/")  # what a command writes
NOT_IN_THE_TREE += ("config.json", "tokenizer.json", "vocab.json", "merges.txt")  # a model's files
FUZZ = ROOT / "tests" / "fuzz"
OTHERS_NAMES = {"is_greedy", "wgmma"}  # lm-eval's, and NVIDIA's


def code():
    """The sources, the tests, the build and the exercises' answers."""
    patterns = ["*.[ch]", "*.cu", "Makefile", "scripts/*", "tests/*.*", "tests/cuda/*", *(f"{f}/*" for f in FOLDERS)]
    paths = [path for pattern in patterns for path in ROOT.glob(pattern) if path.name != "test_tour.py"]
    return "\n".join(path.read_text() for path in paths + PATCHES if path.is_file())


def missing_names(page):
    prose = re.sub(r"(?ms)^ *```.*?^ *```", "", page)
    words = set(re.findall(r"\w+", code())) | OTHERS_NAMES | {target.stem for target in FUZZ.glob("*.c")}
    missing = []
    for name in re.findall(r"`([^`]+)`", prose):
        if re.fullmatch(FILE, name) and not name.startswith(NOT_IN_THE_TREE):
            if not any((ROOT / folder / name).exists() for folder in [".", FUZZ, *FOLDERS]):
                missing.append(name)
        elif re.fullmatch(r"\w+", name) and name not in words:
            missing.append(name)

    # "`name` in `file`" must be in that very file, and not only in a comment there.
    for name, file in re.findall(rf"`(\w+)`\s+in\s+`({FILE})`", prose):
        source = (ROOT / file).read_text() if (ROOT / file).is_file() else ""
        if not re.search(rf"\b{name}\b", re.sub(r"//.*|(?m:^)/\*[\s\S]*?\*/", "", source)):
            missing.append(f"{name} in {file}")
    return missing


@pytest.mark.parametrize("page", ["tour.md", "hacking.md"])
def test_every_file_and_function_that_is_named_exists(page):
    assert missing_names((ROOT / "docs" / page).read_text()) == []


def test_a_wrong_name_is_found():
    page = "`forward` in `run.c`, `api/gone.c`, `no_such_call`, and `softmax` in\n`run.c`"
    assert missing_names(page) == ["api/gone.c", "no_such_call", "softmax in run.c"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_table_of_appendices_has_every_source(folder):
    rows = re.search(rf"(?m)^\| `{folder}/` .*\n((?:\| [^`].*\n)+)", TOUR)[1]
    assert set(re.findall(r"`(\w+\.c)`", rows)) == {path.name for path in (ROOT / folder).glob("*.c")}


# ---- Patches ----


def copy_tree(to):
    for folder in [*FOLDERS, "tests"]:
        shutil.copytree(ROOT / folder, to / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [*ROOT.glob("*.[ch]"), ROOT / "Makefile"]:
        shutil.copy(path, to)


def apply(patch, tree, *flags):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    outside_any_repository = os.environ | {"GIT_CEILING_DIRECTORIES": str(tree.parent)}
    subprocess.run(["git", "apply", *flags, patch], cwd=tree, env=outside_any_repository, check=True)


def test_each_answer_is_linked_and_applies_alone(tmp_path):
    assert sorted(PATCHES) == sorted((ROOT / "docs" / "exercises").iterdir())
    copy_tree(tmp_path)
    for patch in PATCHES:
        apply(patch, tmp_path, "--check")


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    """A built tree with all the answers, since none disturbs another. Only the kernels are worth optimizing."""
    tree = tmp_path_factory.mktemp("solved")
    copy_tree(tree)
    for patch in PATCHES:
        apply(patch, tree)
    for goal in [["CFLAGS=-O1 -Werror", "build/release/cpu.o"], ["CFLAGS=-O0 -Werror", "ponder"]]:
        subprocess.run(
            ["make", "-s", "NVCC=", "ARCH=native", *goal], cwd=tree, env=os.environ | {"MAKEFLAGS": ""}, check=True
        )
    return tree


# ---- Commands ----


def transcripts():
    """Each console block, under the name of its heading, and whether it needs the answers."""
    for section in re.split(r"(?m)^#+ ", TOUR):
        for block in re.findall(r"(?ms)^```console\n(.*?)^```", section):
            yield pytest.param(block, "](exercises/" in section, id=section.splitlines()[0])


def with_numbers_apart(text):
    """Fractions differ a little from one instruction set to another. All else must be the same."""
    parts = re.split(r"(\d+\.\d+)", text.strip())
    return parts[::2], [float(number) for number in parts[1::2]]


@pytest.fixture(scope="module")
def small_model():
    done = subprocess.run([PONDER, "pull", SMALL_MODEL], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"{SMALL_MODEL} cannot be downloaded here")
    return os.path.abspath(done.stdout.strip())


@heavy
@pytest.mark.parametrize("block, is_answer", list(transcripts()))
def test_commands_print_what_the_page_shows(request, small_model, block, is_answer):
    tree = request.getfixturevalue("solved") if is_answer else ROOT
    lines = block.splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith(("$ ", "> ")))
    shown = "\n".join(line for line in lines if not line.startswith(("$ ", "> ")))

    with contextlib.ExitStack() as stack:
        if "curl" in script:
            server = stack.enter_context(Server(small_model, binary=tree / "ponder"))
            script = script.replace("localhost:8000", f"--noproxy '*' {server.url}")
            assert script.count("curl") == script.count(server.url)
        settings = os.environ | {"MODEL": small_model, "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(["bash", "-ec", script], cwd=tree, env=settings, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    words, numbers = with_numbers_apart(shown)
    assert with_numbers_apart(done.stdout) == (words, pytest.approx(numbers, rel=0.02))


# ---- The family of exercise 3 is really Ministral ----


@heavy
@needs_shared
@pytest.mark.parametrize("device", ["cpu", "plain"])
def test_ministral_gives_transformers_logprobs_and_tokens(solved, device):
    folder = SHARED / "golden" / "families" / "mistral"  # the same maths, where no layer_types are listed
    as_ministral = ("--hf-overrides", '{"model_type": "ministral"}')
    with Server(folder, "--device", device, *as_ministral, binary=solved / "ponder") as server:
        check_logprobs(server, folder)


@heavy
def test_ministral_is_llama_exactly_as_far_as_its_window(solved, models):
    def logprobs(**overrides):
        with Server(models / "llama", "--hf-overrides", json.dumps(overrides), binary=solved / "ponder") as server:
            reply = server.post("/v1/completions", prompt=list(range(40, 88)), max_tokens=0, echo=True, logprobs=0)
        return reply["choices"][0]["logprobs"]["token_logprobs"][1:]  # [i] is from the query at position i

    llama = logprobs()
    windowed = logprobs(model_type="ministral", sliding_window=24)
    assert windowed[:24] == llama[:24] and windowed[24] != llama[24]
    assert logprobs(model_type="ministral", sliding_window=None) == llama
