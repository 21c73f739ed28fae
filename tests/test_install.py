"""Getting ponder out of its checkout: the tarball, a clone, the libraries, the Python package, and `make run`."""

import hashlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import urllib.request
import zipfile
from collections import namedtuple
from unittest import mock

import pytest
from paths import ROOT
from serving import Server, wait_until

pytestmark = pytest.mark.heavy
QUICKLY = ["-j2", "CFLAGS=-O0", "NVCC="]
PLAIN = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
LIBRARIES = "-lponder -lcjson -lpcre2-8 -lutf8proc -lm -pthread".split()
STRICTLY = ["-Wall", "-Wextra", "-Werror"]
PROMPT = "hello".ljust(512, "~")  # the mimic continues it by repeating it
COMPLETION = PROMPT[:32] + "\n[32 tokens, 0 reasoning]\n"  # as examples/complete.c prints that
EXAMPLE_OF_RELEASE_0_1_0 = "1305a8c896855ad114f4e825d1fc38b407900c4919fc3a3ca1b9b9bd1f787387"  # its SHA-256
Installation = namedtuple("Installation", "home prefix")


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=PLAIN | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_tarball(folder):
    tarball = re.search(r"ponder-\S+\.tar\.gz", run("make", "dist", cwd=ROOT))[0]
    run("tar", "-xf", shutil.move(ROOT / tarball, folder.parent), "--strip-components=1", cwd=folder)


def from_clone(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    run("git", "clone", "-q", ROOT.as_uri(), ".", cwd=folder)


def install(fetch, home, models):
    """Leaves in `home` an installation, the examples and a cached model, but no source."""
    source, prefix = home / "source", home / "my prefix"
    source.mkdir()
    fetch(source)
    run("make", *QUICKLY, "install", f"PREFIX={prefix}", cwd=source)
    shutil.copytree(source / "examples", home / "examples")
    shutil.rmtree(source)
    shutil.copytree(models / "mimic", home / ".cache" / "ponder" / "some" / "mimic")
    return Installation(home, prefix)


@pytest.fixture(scope="module")
def installed(models, tmp_path_factory):
    """One installation from the tarball, for all the tests that only use it."""
    return install(from_tarball, tmp_path_factory.mktemp("home"), models)


@pytest.fixture
def installed_from_clone(models, tmp_path):
    return install(from_clone, tmp_path, models)


def run_at_home(installation, *command, **environment):
    home = installation.home
    places = {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache"), "HF_HUB_OFFLINE": "1"}
    return run(*command, cwd=home, **places, **environment)


def build_and_run(installation, compiler, *arguments):
    """Links a program with the installed library, and gives what it makes of the mimic and the prompt."""
    folders = [f"-I{installation.prefix}/include/ponder", f"-L{installation.prefix}/lib"]
    run_at_home(installation, compiler, *arguments, *folders, *LIBRARIES, "-o", "program")
    return run_at_home(installation, "./program", "some/mimic", PROMPT)


@pytest.mark.parametrize("which", ["installed", "installed_from_clone"], ids=["from_tarball", "from_clone"])
def test_what_is_installed_works_without_its_source(request, which):
    installation = request.getfixturevalue(which)
    command = [installation.prefix / "bin" / "ponder", "run", "some/mimic", PROMPT, "--raw", "--max-tokens", "5"]
    assert run_at_home(installation, *command) == "hello\n"
    assert build_and_run(installation, "cc", "examples/complete.c") == COMPLETION


def test_the_tarball_has_each_source_folder_and_no_other(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    from_tarball(source)
    for folder in ("load", "api", "lib"):
        assert sorted(os.listdir(source / folder)) == sorted(os.listdir(ROOT / folder))
    assert not (source / "cli").exists()
    assert (source / "python" / "hatch_build.py").exists() and (source / "python" / "ponder" / "py.typed").exists()


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("man/man1/ponder.1", "manual"),
        ("bash-completion/completions/ponder", "completions bash"),
        ("zsh/site-functions/_ponder", "completions zsh"),
    ],
)
def test_the_man_page_and_the_completions_are_installed(installed, file, command):
    written = run_at_home(installed, installed.prefix / "bin" / "ponder", *command.split())
    assert "serve" in written and (installed.prefix / "share" / file).read_text() == written


# ---- The library ----

CPP_PROGRAM = """
int main(int, char **argv) {
    Error error{};
    Options options{};
    options.device = DEVICE_CPU;
    Engine *engine = engine_open(argv[1], &options, &error);
    if (!engine) return 1;

    Tokens prompt{};
    if (!tokenizer_encode(&prompt, engine_tokenizer(engine), slice_of(argv[2]), true, &error)) return 2;
    Request request = engine_defaults(engine);
    request.prompts = &prompt;
    request.rules.max_tokens = 5;
    request.sampling.temperature = 0;
    Refusal refusal;
    Job *job = engine_submit(engine, &request, &refusal, &error);
    if (!job) return 3;

    while (const Event *event = job_next(job))
        if (event->kind == EVENT_CONTENT) std::cout.write(event->text.data, event->text.length);
    job_close(job);
    engine_close(engine);
    return std::cout.fail();  // a macro named fail would break this line
}
"""


@pytest.mark.parametrize("order", [("<iostream>", '"ponder.h"'), ('"ponder.h"', "<iostream>")], ids=["after", "before"])
def test_the_header_works_from_cpp_beside_iostream(installed, order):
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    (installed.home / "program.cpp").write_text("".join(f"#include {header}\n" for header in order) + CPP_PROGRAM)
    assert build_and_run(installed, "c++", *STRICTLY, "program.cpp") == "hello"


@pytest.mark.parametrize("library", [["lib/libponder.a"], ["--dynamic", "lib/ponder/libponder.so"]], ids=["a", "so"])
def test_a_library_exports_its_public_calls_and_no_other_name(installed, library):
    listing = run("nm", "--extern-only", "--defined-only", *library, cwd=installed.prefix)
    exported = {line.split()[-1] for line in listing.splitlines() if " " in line}
    headers = "".join(path.read_text() for path in (ROOT / "ponder.h", *ROOT.glob("api/*.h")))
    assert exported == {"error_set", *re.findall(r"(?m)^PUBLIC .*?(\w+)\(", headers)}
    assert {"engine_open", "job_next", "tokenizer_encode", "assistant_chat", "session_trace"} <= exported


def test_pkg_config_gives_the_shared_library_and_where_to_find_it(installed):
    if not shutil.which("pkg-config"):
        pytest.skip("there is no pkg-config")

    def ask(*words):
        return run_at_home(installed, "pkg-config", *words, PKG_CONFIG_PATH=str(installed.prefix / "lib/pkgconfig"))

    run_at_home(installed, "cc", "examples/complete.c", *shlex.split(ask("--cflags", "--libs", "ponder")), "-o", "lean")
    assert run_at_home(installed, "./lean", "some/mimic", PROMPT) == COMPLETION

    # The structs may grow in any release, so a program must never meet another's library.
    needed = run_at_home(installed, "ldd", "lean")
    assert f"libponder.so.{ask('--modversion', 'ponder').strip()} => {installed.prefix}" in needed
    assert "libedit" not in needed

    flags = shlex.split(ask("--cflags", "--libs", "ponder", "libcjson"))
    run_at_home(installed, "cc", *STRICTLY, "examples/chat.c", *flags, "-o", "chat")
    assert "reasoning]" in run_at_home(installed, "./chat", "some/mimic", "hello")


def test_a_program_may_have_names_that_the_library_uses_inside(installed):
    # If the library called one of these in place of its own, the program would abort.
    names = ["allocate", "text_add", "json_parse", "model_open"]
    definitions = "".join(f"void {name}(void) {{ abort(); }}\n" for name in names)
    (installed.home / "own.c").write_text("#include <stdlib.h>\n" + definitions)
    assert build_and_run(installed, "cc", "examples/complete.c", "own.c") == COMPLETION


def test_the_example_of_the_first_release_builds_as_its_comment_says(installed):
    example = (installed.home / "examples" / "complete.c").read_bytes()
    assert hashlib.sha256(example).hexdigest() == EXAMPLE_OF_RELEASE_0_1_0

    # The comment installs to $HOME/.local, and its command goes on over two lines.
    (installed.home / ".local").symlink_to(installed.prefix)
    command = re.search(r"^ \*\s+(cc .*)", example.decode().replace("\\\n *", ""), re.MULTILINE)[1]
    run_at_home(installed, *(word.replace("$HOME", str(installed.home)) for word in shlex.split(command)))
    assert run_at_home(installed, "./a.out", "some/mimic", PROMPT) == COMPLETION


# ---- The Python package ----

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by pip from the repository's last commit, unoptimized and for one instruction set to save time."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    folder = tmp_path_factory.mktemp("wheel")
    quickly = {"CFLAGS": "-O0", "NVCC": "", "MAKEFLAGS": "ARCH=native"}
    run(*PIP, "wheel", "--no-deps", f"git+{ROOT.as_uri()}", cwd=folder, **quickly)
    (built,) = folder.glob("*.whl")
    return built


def test_a_wheel_holds_the_typed_package_and_no_other(wheel):
    assert re.fullmatch(r"ponder_llm-[\d.]+-py3-none-(linux|macosx)_\w+\.whl", wheel.name)
    names = zipfile.ZipFile(wheel).namelist()
    assert "ponder/py.typed" in names
    assert {name.split("/")[0].split("-")[0] for name in names} == {"ponder", "ponder_llm"}


def test_a_wheel_works_in_a_fresh_environment(wheel, models, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    python = str(tmp_path / "venv" / "bin" / "python")
    run(*PIP, "--python", python, "install", "--no-deps", wheel, cwd=tmp_path)
    code = f"""
import ponder
engine = ponder.Engine({str(models / "mimic")!r})
print(engine.complete({PROMPT!r}, temperature=0, max_tokens=5).content)
print(engine.chat([dict(role="user", content="hello")], temperature=0, max_tokens=3).usage.completion_tokens)
"""
    assert run(python, "-c", code, cwd=tmp_path) == "hello\n3\n"
    with Server(models / "mimic", binary=tmp_path / "venv" / "bin" / "ponder") as server:
        assert server.post("/v1/completions", prompt=PROMPT, max_tokens=5)["choices"][0]["text"] == "hello"


def test_a_wheel_is_built_for_any_cpu_whatever_the_environment_says(tmp_path, monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "hatchling.builders.hooks.plugin.interface", mock.Mock(BuildHookInterface=object))
    for name, value in {"MAKEFLAGS": "--dry-run", "NVCC": "", "ARCH": "native", "CFLAGS": "-pipe"}.items():
        monkeypatch.setenv(name, value)
    runpy.run_path(str(ROOT / "python" / "hatch_build.py"))["build"](tmp_path)

    compilations = [line for line in capfd.readouterr().out.splitlines() if " -c -o " in line]
    assert sum(line.endswith(" cpu.c") for line in compilations) > 1
    assert [line for line in compilations if "native" in line or "-O3 -pipe" not in line] == []


def test_a_missing_system_library_is_named_before_anything_is_compiled(tmp_path):
    (tmp_path / "utf8proc.h").write_text("#error as if it were not installed\n")
    environment = PLAIN | {"CPPFLAGS": f"-I{tmp_path}"}
    command = [*PIP, "wheel", "--no-deps", ROOT]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode and re.search(r"ponder needs utf8proc\. Run: .* \S*utf8proc", done.stdout + done.stderr)


# ---- make ----


def test_the_commands_for_macos_use_only_what_apple_has(tmp_path):
    """No Mac runs these tests, so this reads what make would do there."""
    source = tmp_path / "source"
    source.mkdir()
    from_tarball(source)
    for name, output in {"cc": "arm64-apple-darwin24.1.0", "brew": "/opt/homebrew"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {output}\n")
        (tmp_path / name).chmod(0o755)
    plan = run("make", "--dry-run", "NVCC=", "install", cwd=source, PATH=f"{tmp_path}:{os.environ['PATH']}")
    for word in ("cpu-neon-i8mm.o", "-I/opt/homebrew/include", "-dynamiclib", "-u _engine_open", "libponder.dylib"):
        assert word in plan
    assert not re.search("objcopy|-soname|version-script|libponder.so", plan)


def test_make_run_says_why_it_takes_the_smaller_model(models, tmp_path):
    source, log = tmp_path / "source", tmp_path / "log"
    source.mkdir()
    from_tarball(source)
    shutil.copytree(models / "mimic", source / "models" / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    environment = PLAIN | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    with log.open("w") as file:
        make = subprocess.Popen(["make", *QUICKLY[1:], "run", "PORT=0"], cwd=source, env=environment, stderr=file)
    try:
        url = wait_until(
            lambda: make.poll() is not None or re.search(r"serving on (.*)\n", log.read_text()), "it serves"
        )
        assert re.search(r"HF_HUB_OFFLINE.*\n.*Qwen3-0.6B-FP8 cannot be used", log.read_text())
        assert b"SmolLM2" in urllib.request.urlopen(url[1] + "/v1/models").read()
    finally:
        make.terminate()
        make.wait()


def test_each_target_installs_python_before_it_runs_it(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    from_tarball(source)
    rules = run("make", "--dry-run", "--print-data-base", "clean", cwd=source)
    in_order = {}
    for target in re.search(r"^\.PHONY: (.*)", rules, re.MULTILINE)[1].split():
        plan = subprocess.run(["make", "--dry-run", "-k", target], cwd=source, env=PLAIN, capture_output=True).stdout
        before, python, _ = plan.partition(b".venv/bin/python")
        if python:
            in_order[target] = b"scripts/setup.sh" in before
    assert {"test", "bench", "coverage", "fuzz"} <= in_order.keys()
    assert [target for target, right in in_order.items() if not right] == []
