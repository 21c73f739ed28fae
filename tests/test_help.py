"""--help, the man page and the completions, in the programs that read them."""

import os
import re
import shutil
import subprocess

import pytest
from paths import PONDER
from screens import Screen


def ponder(*arguments):
    return subprocess.run([PONDER, *arguments], capture_output=True, text=True, check=True).stdout


def commands():
    return re.findall(r"^  ponder (\w+)", ponder("--help"), re.MULTILINE)


def flags(command):
    return re.findall(r"^  (--[-\w]+)", ponder(command, "--help"), re.MULTILINE)


def test_help_fits_a_terminal_and_is_grouped():
    assert {"serve", "list", "rm", "trace", "completions", "manual"} < set(commands())
    for text in [ponder("--help"), *(ponder("help", command) for command in commands())]:
        assert max(map(len, text.splitlines())) <= 80 and ":\n\n" not in text
    assert re.search(r"\nThinking:\n  --thinking-budget N +end the thinking", ponder("chat", "--help"))
    assert "The server:" not in ponder("chat", "--help")


@pytest.mark.parametrize(
    ("line", "cause"),
    [("completions", "which shell?"), ("completions fish", "bash and zsh"), ("manual x", "one argument too many")],
)
def test_a_wrong_argument_is_named(line, cause):
    done = subprocess.run([PONDER, *line.split()], capture_output=True, text=True)
    assert done.returncode and cause in done.stderr and not done.stdout


@pytest.mark.skipif(not shutil.which("groff"), reason="groff is not installed")
def test_the_man_page_has_every_command_and_flag():
    groff = ["groff", "-man", "-ww", "-Tutf8", "-P-cbou"]
    done = subprocess.run(groff, input=ponder("manual"), capture_output=True, text=True, check=True)
    assert not done.stderr
    terms = set(re.findall(r"^ {5,7}(\S+)", done.stdout, re.MULTILINE))
    for command in commands():
        assert {command, *flags(command)} <= terms
    assert "Also --max-running-requests --parallel -np" in " ".join(done.stdout.split())


# What is typed before Tab, and the arguments that the line then holds.
COMPLETED = {
    "compl": "completions",
    "completions z": "completions|zsh",
    "serve m --max-num-s": "serve|m|--max-num-seqs",
    "chat m --device pl": "chat|m|--device|plain",
    "chat m --device=pl": "chat|m|--device=plain",
    "chat m -q f": "chat|m|-q|fp8",
    "run m --reasoning-effort xh": "run|m|--reasoning-effort|xhigh",
    "run m --chat-template two": "run|m|--chat-template|two words.jinja",
    "run m --system two": "run|m|--system|two",
    "run m --port": "run|m|--port",
    "run m Acme/T": "run|m|Acme/T",
    "chat Acme/T": "chat|Acme/Tiny",
    "chat --threads 2 Acme/T": "chat|--threads|2|Acme/Tiny",
    "rm Acme/Packed:Q8": "rm|Acme/Packed:Q8_0",
    "perplexity m --against Acme/T": "perplexity|m|--against|Acme/Tiny",
    "chat ./loc": "chat|./local.gguf",
}

STAND_IN = """#!/bin/sh
if [ "$1" = list ]; then
    printf '{"name":"%s","bytes":1}\\n' Acme/Tiny Acme/Packed:Q4_K_M Acme/Packed:Q8_0 '$(touch${IFS}ran)'
else
    IFS='|'; echo "got[$*]done"
fi
"""


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        ("bash --norc", "source ./_ponder"),
        ("zsh -f", "autoload compinit; compinit -D -u; source ./_ponder"),
        ("zsh -f", "fpath+=($PWD); autoload compinit; compinit -D -u"),
    ],
)
def test_tab_completes_in_a_real_shell(tmp_path, shell, setup):
    name = shell.split()[0]
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    (tmp_path / "_ponder").write_text(ponder("completions", name))
    (tmp_path / "two words.jinja").touch()
    (tmp_path / "local.gguf").touch()
    (tmp_path / "ponder").write_text(STAND_IN)
    (tmp_path / "ponder").chmod(0o755)

    settings = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TERM": "xterm", "HOME": tmp_path, "PS1": "ready> "}
    with Screen(*shell.split(), cwd=tmp_path, env=settings) as screen:
        screen.until("ready> ")
        screen.until("ready> ", setup + "\r")
        for typed, expected in COMPLETED.items():
            assert f"got[{expected}]done" in screen.until("]done", f"ponder {typed}\t\r")
            screen.until("ready> ")
    assert not (tmp_path / "ran").exists()
