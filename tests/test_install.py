"""Getting ponder out of its checkout: the tarball, a clone, the library, and `make run`."""

import os
import re
import shutil
import subprocess
import urllib.request

import pytest
from paths import ROOT
from serving import wait_until

pytestmark = pytest.mark.heavy
QUICKLY = ["-j2", "CFLAGS=-O0", "NVCC="]
PLAIN = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}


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


@pytest.mark.parametrize("fetch", [from_tarball, from_clone])
def test_what_is_installed_works_without_its_source(models, tmp_path, fetch):
    source, prefix = tmp_path / "source", tmp_path / "my prefix"
    source.mkdir()
    fetch(source)
    run("make", *QUICKLY, "install", f"PREFIX={prefix}", cwd=source)
    shutil.copy(source / "examples" / "complete.c", tmp_path)
    shutil.rmtree(source)

    shutil.copytree(models / "mimic", tmp_path / ".cache" / "ponder" / "some" / "mimic")
    offline = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / ".cache"), "HF_HUB_OFFLINE": "1"}
    prompt = "hello".ljust(512, "~")
    command = [prefix / "bin" / "ponder", "run", "some/mimic", prompt, "--raw", "--max-tokens", "5"]
    assert run(*command, cwd=tmp_path, **offline) == "hello\n"

    libraries = "-lponder -lcjson -lpcre2-8 -lutf8proc -lm -pthread".split()
    run("cc", "complete.c", f"-I{prefix}/include/ponder", f"-L{prefix}/lib", *libraries, cwd=tmp_path)
    assert run("./a.out", "some/mimic", prompt, cwd=tmp_path, **offline) == prompt[:32] + "\n[32 tokens, 0 reasoning]\n"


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
