"""scripts/setup.sh on a pretend machine: PATH holds only fakes and a few harmless tools, so nothing is installed."""

import os
import shutil
import subprocess

import pytest
from paths import ROOT

LIBRARIES = ["-lcjson", "-lpcre2-8", "-lutf8proc"]
# Each fake logs its call. It fails if one of its arguments is a line of $FAKE/broken.
FAKE = """#!/bin/sh
echo "${0##*/} $*" >> "$FAKE/calls"
for word; do if grep -qxF -e "$word" "$FAKE/broken"; then exit 1; fi; done
"""
INSTALL = 'case $* in update) ;; *) : > "$FAKE/broken" ;; esac'
# Only package managers are passed on: what else the script would do as root is just logged.
SUDO = 'case $* in *apt-get* | dnf* | pacman* | apk* | zypper*) exec "$@" ;; esac'
PYTHON = 'if [ "$2" = venv ]; then mkdir -p .venv/bin && cp "$0" .venv/bin/python; fi'


class Machine:
    def __init__(self, root):
        self.root, self.project = root, root / "my project"
        for folder in ("bin", "my project/scripts", "my project/tests"):
            (root / folder).mkdir(parents=True)
        shutil.copy(ROOT / "scripts/setup.sh", self.project / "scripts")
        (self.project / "tests/requirements.txt").write_text("pytest\n")
        for tool in ("cat", "cp", "dirname", "env", "grep", "mkdir", "mktemp", "rm"):
            (root / "bin" / tool).symlink_to(shutil.which(tool))
        for name, body in {"cc": "", "curl": "", "id": "echo 1000", "sudo": SUDO, "python3": PYTHON}.items():
            self.add(name, body)
        self.lacks()

    def add(self, name, body=""):
        (self.root / "bin" / name).write_text(FAKE + body + "\n")
        (self.root / "bin" / name).chmod(0o755)

    def lacks(self, *words):
        (self.root / "broken").write_text("".join(word + "\n" for word in words))

    def setup(self, goal, status=0, **env):
        (self.root / "calls").write_text("")
        env |= {"PATH": str(self.root / "bin"), "FAKE": str(self.root)}
        script = self.project / "scripts/setup.sh"
        result = subprocess.run([script, goal], env=env, cwd=self.root, capture_output=True, text=True, timeout=60)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        return result.stderr

    def calls(self, prefix):
        return [line for line in (self.root / "calls").read_text().splitlines() if line.startswith(prefix)]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_silent_when_nothing_is_missing(machine):
    machine.add("apt-get", INSTALL)
    assert machine.setup("build") == ""
    assert not machine.calls("apt-get") and not (machine.project / ".venv").exists()


@pytest.mark.parametrize(
    "manager, packages",
    [
        ("apt-get", "libcjson-dev libpcre2-dev libutf8proc-dev"),
        ("dnf", "cjson-devel pcre2-devel utf8proc-devel"),
        ("pacman", "cjson pcre2 libutf8proc"),
        ("apk", "cjson-dev pcre2-dev utf8proc-dev"),
        ("zypper", "cJSON-devel pcre2-devel utf8proc-devel"),
        ("brew", "cjson pcre2 utf8proc"),
    ],
)
def test_each_manager_installs_its_own_names(machine, manager, packages):
    machine.add(manager, INSTALL)
    machine.lacks(*LIBRARIES)
    said = machine.setup("build")
    assert machine.calls(manager)[-1].endswith(" " + packages)
    assert "missing cJSON, PCRE2, utf8proc" in said and machine.calls(manager)[-1] in said
    assert bool(machine.calls("sudo")) == (manager != "brew")


def test_root_needs_no_sudo_and_only_what_is_missing_is_installed(machine):
    machine.add("id", "echo 0")
    machine.add("dnf", INSTALL)
    machine.lacks("-lpcre2-8")
    machine.setup("build")
    assert (machine.calls("dnf"), machine.calls("sudo")) == (["dnf install -y pcre2-devel"], [])


@pytest.mark.parametrize("has_sudo", [True, False])
def test_a_failed_install_prints_the_command(machine, has_sudo):
    machine.add("dnf", "exit 1")
    (machine.root / "bin/curl").unlink()
    if not has_sudo:
        (machine.root / "bin/sudo").unlink()
    assert machine.setup("build", status=1).endswith("\n    sudo dnf install -y curl\n")


def test_an_install_that_does_not_help_is_tried_once(machine):
    machine.add("brew")
    machine.lacks("-lcjson")
    assert "still cannot use cJSON" in machine.setup("build", status=1)
    assert len(machine.calls("brew")) == 1


def test_no_package_manager(machine):
    (machine.root / "bin/cc").unlink()
    assert "install a C compiler, cJSON, PCRE2, utf8proc" in machine.setup("build", status=1)


def test_the_compiler_and_its_flags_are_honoured(machine):
    machine.add("other-cc")
    machine.setup("build", CC="other-cc -m64", CPPFLAGS="-I/a -I/b", LDFLAGS="-L/c")
    assert len(machine.calls("other-cc -m64 -I/a -I/b ")) == 4 and not machine.calls("cc")
    assert all(" -L/c " in call for call in machine.calls("other-cc"))


def test_the_probes_pass_with_the_real_compiler_and_libraries(machine):
    (machine.root / "bin/cc").write_text(f'#!/bin/sh\nPATH="{os.environ["PATH"]}"\nexec ${{REAL_CC:-cc}} "$@"\n')
    flags = {name: os.environ.get(name, "") for name in ("CPPFLAGS", "LDFLAGS")}
    assert machine.setup("build", REAL_CC=os.environ.get("CC", ""), **flags) == ""


def test_the_venv_is_filled_once_and_again_when_its_list_changes_or_it_breaks(machine):
    def work():
        said = machine.setup("test")
        return len(machine.calls("python3 -m venv")), len(machine.calls("python -m pip install")), bool(said)

    assert (work(), work()) == ((1, 1, True), (0, 0, False))
    (machine.project / "tests/requirements.txt").write_text("pytest\nnumpy\n")
    assert (work(), work()) == ((0, 1, True), (0, 0, False))
    (machine.project / ".venv/bin/python").unlink()
    assert work() == (1, 1, True)


def test_a_failed_pip_is_taken_up_again(machine):
    machine.lacks("tests/requirements.txt")
    assert "Run: .venv/bin/python -m pip install" in machine.setup("test", status=1)
    machine.lacks()
    machine.setup("test")
    assert machine.calls("python -m pip install")


@pytest.mark.parametrize(
    "manager, word, packages",
    [
        ("apt-get", "import ensurepip, venv", "python3-venv"),
        ("dnf", "-fsanitize=address,undefined", "libasan libubsan"),
    ],
)
def test_what_only_the_tests_need(machine, manager, word, packages):
    machine.add(manager, INSTALL)
    machine.lacks(word)
    assert machine.setup("build") == ""
    machine.setup("test")
    assert machine.calls(manager)[-1].endswith(" " + packages)


def test_lint_adds_the_clang_tools(machine):
    machine.add("dnf", 'for tool in format tidy; do cp "$FAKE/bin/curl" "$FAKE/bin/clang-$tool"; done')
    machine.setup("lint")
    assert machine.calls("dnf") == ["dnf install -y clang-tools-extra"]


def test_heavy_goes_on_past_a_failure_and_holds_services_back(machine):
    machine.add("apt-get")
    machine.lacks("qemu-user")
    assert "going on without qemu-user" in machine.setup("heavy")
    installed = [call.split()[-1] for call in machine.calls("apt-get install")]
    assert installed[:3] == ["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "chromium"]
    as_root = machine.calls("sudo")
    assert as_root[1].startswith("sudo install") and as_root[1].endswith("/usr/sbin/policy-rc.d")
    assert as_root[-1] == "sudo rm -f /usr/sbin/policy-rc.d"


def test_heavy_leaves_an_existing_service_policy_alone(machine):
    machine.add("apt-get")
    machine.lacks("-e")
    machine.setup("heavy")
    assert machine.calls("apt-get install") and not machine.calls(("sudo install", "sudo rm"))


def test_heavy_without_apt_only_says_so(machine):
    machine.add("dnf")
    assert "some heavy tests are skipped" in machine.setup("heavy")
    assert not machine.calls("dnf")


def test_an_unknown_goal(machine):
    assert "usage" in machine.setup("everything", status=1)
