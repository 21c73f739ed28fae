"""One binary chooses its instruction set when it starts."""

import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from paths import PONDER

# Each set of x86-64, and the flags that Linux shows for it.
NEEDS = {
    "plain": set(),
    "AVX2": {"avx2"},
    "AVX2-AMD": {"avx2"},
    "AVX-VNNI": {"avx2", "avx_vnni"},
    "AVX512": {"avx512bw"},
    "AVX512-VNNI": {"avx512_vnni"},
    "AVX512-BF16": {"avx512_bf16", "avx512vbmi"},
}
FLAGS = set(Path("/proc/cpuinfo").read_text().split())


def ponder(simd, *arguments, cpu=None):
    emulator = ["qemu-x86_64", "-cpu", cpu] if cpu else []
    command = [*emulator, PONDER, *arguments, "--threads", "1"]
    text = bytes(range(32, 127)).decode()
    return subprocess.run(command, input=text, capture_output=True, text=True, env=os.environ | {"PONDER_SIMD": simd})


def start(model, simd, cpu=None):
    """A benchmark of nothing names the device, and runs one step."""
    return ponder(simd, "bench", model, "--device", "cpu", "--prompt-tokens", "0", "--decode-tokens", "0", cpu=cpu)


def set_of(done):
    assert done.returncode == 0, done.stderr
    return re.search(r"CPU \(([^,]+),", done.stdout)[1]


def perplexity(model, simd, device):
    return json.loads(ponder(simd, "perplexity", model, "--json", "--device", device).stdout)["perplexity"]


@pytest.fixture(scope="module")
def every_set(models):
    if platform.machine() != "x86_64" or "plain," not in start(models / "qwen3", "?").stderr:
        pytest.skip("it needs a build for x86-64 without ARCH")


def test_an_unknown_set_is_refused_by_name(models):
    done = start(models / "qwen3", "mmx")
    assert done.returncode == 1 and 'no set "mmx"' in done.stderr and "or exact" in done.stderr


@pytest.mark.parametrize("name", NEEDS)
def test_a_set_agrees_with_the_plain_loops_or_is_refused(every_set, models, name):
    done = start(models / "qwen3", name.lower())
    if not NEEDS[name] <= FLAGS:
        assert done.returncode == 1 and f"this CPU lacks {name}." in done.stderr
        return

    assert set_of(done) == name
    wanted = perplexity(models / "qwen3", "", "plain")
    tolerance = 0.02 if name == "AVX512-BF16" else 1e-3
    assert perplexity(models / "qwen3", name, "cpu") == pytest.approx(wanted, rel=tolerance)


@pytest.mark.parametrize(
    ("cpu", "name"), [("qemu64", "plain"), ("SandyBridge", "plain"), ("Haswell", "AVX2"), ("EPYC", "AVX2-AMD")]
)
def test_an_older_cpu_gets_its_own_set(every_set, models, cpu, name):
    if not shutil.which("qemu-x86_64"):
        pytest.skip("it needs qemu-user")
    assert set_of(start(models / "qwen3", "", cpu=cpu)) == name
