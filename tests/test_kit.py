"""The GPU kit, its script, and the CUDA part of the build. `make test-cuda` builds the kit and rehearses it."""

import os
import platform
import re
import shutil
import subprocess

import pytest
from paths import ROOT

KIT, SCRIPT = ROOT / "build" / "gpu-kit", ROOT / "tests" / "cuda" / "gpu_check.sh"
PROGRAMS = ["ponder", "test", "measure", "compare", "client"]
RUNTIMES = r"linux-vdso|ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so"
TOOLS = "sh env awk sed grep cat cut head tail tee wc date dirname mktemp mkdir touch rm timeout"


def write_program(path, text):
    path.write_text("#!/bin/sh\n" + text + "\n")
    path.chmod(0o755)


def check(kit, *steps):
    """Runs a kit's script from another folder, with only the tools that every Linux has."""
    tools, out = kit.parent / "tools", kit.parent / "out"
    tools.mkdir()
    out.mkdir()
    for tool in TOOLS.split():
        (tools / tool).symlink_to(shutil.which(tool))
    env = {"PATH": str(tools), "OUT": str(out), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([kit / "gpu_check.sh", *steps], cwd="/", env=env, capture_output=True, text=True)
    report = out / "gpu-report.txt"
    return done.returncode, done.stdout + done.stderr, report.read_text() if report.exists() else ""


# ---- The real kit, moved elsewhere ----


@pytest.fixture
def moved(tmp_path):
    if not (KIT / "gpu_check.sh").exists():
        pytest.skip("`make gpu-kit` has not run; it needs the CUDA Toolkit")
    return shutil.copytree(KIT, tmp_path / "another place", symlinks=True)


@pytest.mark.heavy
def test_the_kit_is_small_and_brings_its_own_libraries(moved):
    files = [path for path in moved.rglob("*") if not path.is_dir()]
    assert sum(path.stat().st_size for path in files) <= 60 << 20
    assert not any(path.is_symlink() for path in files)

    for program in PROGRAMS:
        lines = subprocess.run(["ldd", moved / program], capture_output=True, text=True, check=True).stdout
        others = [line for line in lines.splitlines() if not re.search(RUNTIMES, line)]
        assert others and all(f"=> {moved}/lib/" in line for line in others), lines


@pytest.mark.heavy
def test_without_a_card_the_kit_says_so(moved):
    status, screen, report = check(moved)
    assert status == 3 and "no usable GPU was found" in screen.splitlines()[-1]
    assert re.search("no NVIDIA driver|no CUDA-capable device", screen) and "==== kernels" not in report


@pytest.mark.heavy
def test_the_kit_runs_on_the_first_cpu_with_avx2(moved, models):
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("it needs x86-64 and qemu-user")
    command = [moved / "ponder", "run", models / "qwen3", "hi", "--max-tokens", "2", "--device", "cpu", "-t", "1"]
    subprocess.run(["qemu-x86_64", "-cpu", "Haswell", *command], capture_output=True, check=True)


# ---- The script, with stand-ins for the programs ----

CARD = """case $1 in
card) echo '=> 1 x NVIDIA H100 80GB HBM3: sm_90, 132 SMs'; echo '=> overlap on, FP8 prompts not on this card' ;;
model) echo '=>  1 x    1 tokens after   128:    3.40 ms,'; echo '=>  1 x 2048 tokens after     0:  100.00 ms,' ;;
esac"""


@pytest.fixture
def fake(tmp_path):
    kit = tmp_path / "kit"
    kit.mkdir()
    shutil.copy(SCRIPT, kit)
    for program in PROGRAMS:
        write_program(kit / program, f"echo a detail of {program}")
    write_program(kit / "measure", CARD)
    return kit


def test_the_time_limits_add_up_to_under_eight_minutes(fake):
    status, usage, _ = check(fake, "no-such-step")
    seconds = [int(n) for n in re.findall(r"(?m)^\S+ +(\d+)  ", usage)]
    assert status == 2 and len(seconds) > 10
    assert f"ALL_SECONDS={sum(seconds)}\n" in SCRIPT.read_text() and sum(seconds) + len(seconds) < 480


def test_a_failed_step_does_not_stop_the_rest(fake):
    write_program(fake / "test", "echo 'FAIL some_kernel'; echo '3 passed, 1 failed'; exit 1")
    status, screen, report = check(fake)
    assert status == 1 and "FAILED: kernels ptx," in screen.splitlines()[-1]
    assert "! FAIL some_kernel" in screen and "moe: ok" in screen and "two-cards: skipped" in screen
    assert "a detail of compare" in report and "a detail of compare" not in screen


def test_the_summary_stays_short_when_everything_fails(fake):
    for program in PROGRAMS:
        write_program(fake / program, f"for i in 1 2 3; do echo FAIL {'x' * 300}; echo {'y' * 300}; done; exit 1")
    failing = (fake / "test").read_text()
    write_program(fake / "measure", f"[ $1 = card ] && echo '=> 2 x sm_89, FP8 prompts possible' && exit\n{failing}")
    status, screen, _ = check(fake)
    assert status == 1 and screen.count("FAILED, in") == 16 and len(screen) < 12000


def test_a_feature_that_fails_the_trial_is_turned_off_for_the_rest(fake):
    write_program(fake / "ponder", '[ "$PONDER_CUDA_OFF" = graphs ]')
    write_program(fake / "client", 'echo "=> served without $PONDER_CUDA_OFF"')
    status, screen, _ = check(fake, "start", "serve")
    assert status == 1 and "FAILED: start," in screen and "served without graphs" in screen


def test_a_step_that_hangs_is_stopped(fake):
    script = fake / "gpu_check.sh"
    script.write_text(re.sub(r"(?m)^(eager +)\d+", r"\g<1>1", script.read_text()))
    write_program(fake / "client", f"trap '' TERM; exec {shutil.which('sleep')} 600")
    status, screen, _ = check(fake, "eager", "sweep")
    assert status == 1 and "stopped at the time limit" in screen and "sweep: ok" in screen


def test_chosen_steps_run_alone_and_the_floors_are_judged(fake):
    status, screen, report = check(fake, "8b")
    assert status == 0 and re.findall("(?m)^==== (.*)", report) == ["card", "8b", "Summary"]
    assert "3.40 ms. The floor on an H100 is 3.5 ms: met" in screen
    assert "100.00 ms. The floor on an H100 is 60 ms: MISSED" in screen


# ---- The build, with a stand-in for nvcc ----


def make(tmp_path, nvcc, *arguments):
    tree = tmp_path / "tree"
    (tree / "tests").mkdir(parents=True)
    for name in ["Makefile", "tests/cuda.mk", "cuda.cu", "core.h", "ponder.h"]:
        shutil.copy(ROOT / name, tree / name)
    write_program(tmp_path / "nvcc", nvcc)
    command = ["make", "-s", f"NVCC={tmp_path / 'nvcc'}", *arguments]
    done = subprocess.run(command, cwd=tree, env=os.environ | {"MAKEFLAGS": ""}, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("goal", ["build/cuda/cuda.o", "build/portable/cuda.o"])
def test_an_nvcc_that_fails_points_to_the_cpu_build(tmp_path, goal):
    status, output = make(tmp_path, "echo 'error: unsupported GNU version!' >&2; exit 1", goal)
    assert status != 0 and output.count("unsupported GNU version") == 1 and "`make NVCC=` builds for the CPU" in output


@pytest.mark.parametrize(("home", "named"), [("/usr", False), ("/opt/cuda", True)])
def test_the_systems_own_headers_are_not_named_again(tmp_path, home, named):
    status, output = make(tmp_path, "", "-n", f"CUDA_HOME={home}", "build/emulated/cuda.o")
    assert status == 0 and "emulator.h" in output and ("-isystem" in output) == named


@pytest.mark.parametrize(
    ("line", "passes"),
    [
        ("0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", True),
        ("16 bytes stack frame, 12 bytes spill stores, 12 bytes spill loads", True),
        ("64 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", False),
        ("cuda.cu(7): warning #177-D: variable was declared but never referenced", False),
    ],
)
def test_only_a_few_spilled_registers_pass(tmp_path, line, passes):
    nvcc = f"echo \"ptxas info    : Compiling entry function 'attend' for 'sm_120'\n    {line}\" >&2"
    status, output = make(tmp_path, nvcc, "test-spills")
    assert (status == 0) == passes and ("'attend' for 'sm_120'" in output) != passes
