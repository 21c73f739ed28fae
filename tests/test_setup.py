"""scripts/setup.sh on a pretend machine: PATH holds only fakes and a few harmless tools, so nothing is installed."""

import os
import shutil
import subprocess

import pytest
from paths import ROOT

LIBRARIES = ["-lcjson", "-lpcre2-8", "-lutf8proc"]
APT = "apt-get install -y --no-install-recommends"
# Each fake logs its call. It fails if one of its arguments is a line of $FAKE/broken.
FAKE = """#!/bin/sh
echo "${0##*/} $*" >> "$FAKE/calls"
for word; do if grep -qxF -e "$word" "$FAKE/broken"; then exit 1; fi; done
"""
INSTALL = 'case $* in update) ;; *) : > "$FAKE/broken" ;; esac'
# Only apt is passed on: what else the script would do as root is just logged.
SUDO = 'case $* in *apt-get*) exec "$@" ;; esac'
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
        for name in ("cc", "curl", "pkg-config"):
            self.add(name)
        for name, body in {"id": "echo 1000", "sudo": SUDO, "python3": PYTHON}.items():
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


def test_apt_installs_what_is_missing_and_says_so(machine):
    machine.add("apt-get", INSTALL)
    machine.lacks(*LIBRARIES)
    said = machine.setup("build")
    assert machine.calls("apt-get") == ["apt-get update", f"{APT} libcjson-dev libpcre2-dev libutf8proc-dev"]
    assert "missing cJSON, PCRE2, utf8proc" in said and machine.calls("apt-get")[-1] in said
    assert len(machine.calls("sudo")) == 2


@pytest.mark.parametrize(
    "manager, command",
    [
        ("dnf", "sudo dnf install cjson-devel pcre2-devel utf8proc-devel"),
        ("pacman", "sudo pacman -S --needed cjson pcre2 libutf8proc"),
        ("apk", "sudo apk add cjson-dev pcre2-dev utf8proc-dev"),
        ("zypper", "sudo zypper install cJSON-devel pcre2-devel utf8proc-devel"),
        ("brew", "brew install cjson pcre2 utf8proc"),
    ],
)
def test_another_manager_is_never_run_and_its_command_is_printed(machine, manager, command):
    machine.add(manager, INSTALL)
    machine.lacks(*LIBRARIES)
    said = machine.setup("build", status=1)
    assert "missing cJSON, PCRE2, utf8proc" in said and f"\n    {command}\n" in said
    assert not machine.calls((manager, "sudo"))


def test_root_needs_no_sudo_and_only_what_is_missing_is_installed(machine):
    machine.add("id", "echo 0")
    machine.add("apt-get", INSTALL)
    machine.lacks("-lpcre2-8")
    machine.setup("build")
    assert (machine.calls("apt-get install"), machine.calls("sudo")) == ([f"{APT} libpcre2-dev"], [])


@pytest.mark.parametrize("has_sudo", [True, False])
def test_a_failed_install_prints_the_command(machine, has_sudo):
    machine.add("apt-get", "exit 1")
    (machine.root / "bin/curl").unlink()
    if not has_sudo:
        (machine.root / "bin/sudo").unlink()
    assert machine.setup("build", status=1).endswith("; sudo apt-get install curl ca-certificates\n")


def test_an_install_that_does_not_help_is_tried_once(machine):
    machine.add("apt-get")
    machine.lacks("-lcjson")
    assert "still cannot use cJSON" in machine.setup("build", status=1)
    assert len(machine.calls("apt-get install")) == 1


def test_no_package_manager(machine):
    (machine.root / "bin/cc").unlink()
    said = machine.setup("build", status=1)
    assert "missing a C compiler, cJSON, PCRE2, utf8proc" in said and "what Debian calls gcc libc6-dev" in said


@pytest.mark.parametrize("manager, package", [("apt-get", "libedit-dev"), ("dnf", "libedit-devel")])
def test_a_build_that_lacks_only_libedit_offers_it_and_goes_on(machine, manager, package):
    machine.add(manager, INSTALL)
    machine.lacks("-ledit")
    assert machine.setup("build").endswith(f": sudo {manager} install {package}\n")
    assert not machine.calls((manager, "sudo"))


def test_a_build_that_installs_others_takes_libedit_too(machine):
    machine.add("apt-get", 'case $* in *libcjson-dev) echo -ledit > "$FAKE/broken" ;; esac')
    machine.lacks("-lcjson", "-ledit")
    machine.setup("build")
    assert machine.calls("apt-get install") == [f"{APT} libcjson-dev", f"{APT} libedit-dev"]


def test_the_tests_take_libedit_and_pkg_config_if_they_can(machine):
    machine.add("apt-get")
    machine.lacks("-ledit", "libedit-dev")
    (machine.root / "bin/pkg-config").unlink()
    assert "going on without libedit-dev" in machine.setup("test")
    assert machine.calls("apt-get install") == [f"{APT} pkg-config"]


def test_the_compiler_and_its_flags_are_honoured(machine):
    machine.add("other-cc")
    machine.setup("build", CC="other-cc -m64", CPPFLAGS="-I/a -I/b", LDFLAGS="-L/c")
    assert len(machine.calls("other-cc -m64 -I/a -I/b ")) == 5 and not machine.calls("cc")
    assert all(" -L/c " in call for call in machine.calls("other-cc"))


def test_the_probes_pass_with_the_real_compiler_and_libraries(machine):
    (machine.root / "bin/cc").write_text(f'#!/bin/sh\nPATH="{os.environ["PATH"]}"\nexec ${{REAL_CC:-cc}} "$@"\n')
    flags = {name: os.environ.get(name, "") for name in ("CPPFLAGS", "LDFLAGS")}
    said = machine.setup("build", REAL_CC=os.environ.get("CC", ""), **flags)
    assert said == "" or said.startswith("setup: going on without libedit.")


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
    "word, package",
    [("import ensurepip, venv", "python3-venv"), ("-fsanitize=address,undefined", "libclang-rt-dev")],
)
def test_what_only_the_tests_need(machine, word, package):
    machine.add("apt-get", INSTALL)
    machine.lacks(word)
    assert machine.setup("build") == ""
    machine.setup("test")
    assert machine.calls("apt-get install") == [f"{APT} {package}"]


def test_lint_adds_the_clang_tools_and_names_a_package_once(machine):
    machine.add("dnf")
    assert "\n    sudo dnf install clang-tools-extra\n" in machine.setup("lint", status=1)


def test_heavy_goes_on_past_a_failure_and_holds_services_back(machine):
    machine.add("apt-get")
    machine.lacks("qemu-user")
    assert "going on without qemu-user" in machine.setup("heavy")
    installed = [call.split()[-1] for call in machine.calls("apt-get install")]
    assert installed[:5] == ["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "chromium", "zsh", "man-db"]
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
