"""--quantization int4: how near it stays to the weights, and the file that it saves."""

import fcntl
import json
import os
import re
import resource
import shutil
import signal
import struct
import subprocess
from dataclasses import replace

import checkpoints
import numpy as np
import pytest
from checkpoints import BLOCKS, CASES, EXPERTS, HYBRID, VOCAB, Case, shape
from paths import PONDER
from serving import Server
from write_gguf import Type, convert, quantizing, write_file

TEXT = bytes(range(32, 127))
SAVED = "model.ponder-int4"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models / "qwen3", tmp_path / "model")


def command(model, *flags):
    return [str(word) for word in (PONDER, "perplexity", model, "--json", "-q", "int4", "--threads", 1, *flags)]


def score(model, *flags, **options):
    """The result, and the log."""
    done = subprocess.run(command(model, *flags), input=TEXT, capture_output=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr.decode()


def refusal(model, *flags):
    done = subprocess.run(command(model, *flags), input=TEXT, capture_output=True, timeout=600)
    assert done.returncode == 1, done
    return done.stderr.decode().splitlines()[-1]


# ---- The weights ----

WHOLE_EXPERTS = EXPERTS | {"moe_intermediate_size": 64}
HYBRID_EXPERTS = shape("qwen3_5_moe", shared_expert_intermediate_size=96, **HYBRID, **WHOLE_EXPERTS)
KINDS = {name: CASES[name] for name in ("llama", "llama-biases", "qwen2", "qwen3_5", "llama-fp8-row")}
KINDS |= {name: CASES[name] for name in ("gemma4-moe", "gemma4-e", "muse_glimmer", "gpt_oss", "glm4_moe-fp8")}
KINDS |= {name: Case(CASES[name].config | {"v_head_dim": 96}) for name in ("glm4_moe_lite", "glm_moe_dsa")}
KINDS |= {
    "experts": Case(CASES["qwen3_moe"].config | WHOLE_EXPERTS),
    "fused experts": Case(HYBRID_EXPERTS, fused=True),
    "FP8 experts": Case(HYBRID_EXPERTS | {"quantization_config": BLOCKS}, fp8="block", scale_name="weight_scale_inv"),
    "woven FP8 hybrid": replace(
        CASES["qwen3_next-fp8"],
        config=CASES["qwen3_next-fp8"].config | WHOLE_EXPERTS | {"shared_expert_intermediate_size": 96},
    ),
    "odd MLP": CASES["qwen3-fp8-block"],
    "odd experts": CASES["qwen3_5_moe"],
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_stays_near_its_source_on_both_devices(tmp_path, kind):
    checkpoints.write_case(tmp_path, KINDS[kind], 0)
    cpu, log = score(tmp_path, "--against", tmp_path)
    plain, _ = score(tmp_path, "--against", tmp_path, "--device", "plain")
    assert ("stay as they are" in log) == kind.startswith("odd")
    assert 0.001 < plain["kl"] < 0.15  # random weights bear rounding badly
    assert cpu["kl"] == pytest.approx(plain["kl"], rel=0.1)


def hadamard(n):
    return np.kron([[1, 1], [1, -1]], hadamard(n // 2)) / np.sqrt(2) if n > 1 else np.ones((1, 1))


def read_plane(plane, width):
    return np.hstack([plane >> bit & (1 << width) - 1 for bit in range(0, 8, width)])


def read_matrix(data, at, rows, input_scales, bits):
    """By the words of docs/models.md. Gives the weights, and where the next matrix is."""
    cols = len(input_scales)
    size = rows * (4 + cols // 32 + cols * bits // 8)
    table = np.frombuffer(data, np.uint8, size, at).reshape(rows, -1)
    scale, steps, low, high = np.hsplit(table, np.cumsum([4, cols // 32, cols // 2]))
    if bits == 4:
        bell = [-31, -25, -19, -15, -11, -8, -5, -2, 1, 3, 6, 9, 12, 16, 20, 26]
        values = np.array(bell)[read_plane(low, 4)]
    else:
        values = read_plane(low, 4) + 16.0 * read_plane(high, bits - 4) - 2 ** (bits - 1)
    w = scale.copy().view(np.float32) * steps.view(np.int8).repeat(32, 1) * values

    done = 0
    for n in [128] * (cols // 128) + [n for n in (64, 32) if cols & n]:
        w[:, done : done + n] = w[:, done : done + n] @ hadamard(n)
        done += n
    return w * input_scales, at + -(-size // 64) * 64


def test_the_file_is_as_documented_and_its_errors_are_those_of_its_bits(tmp_path):
    case = Case(shape("llama", num_hidden_layers=1, hidden_size=224, intermediate_size=1024), np.float32)
    source = checkpoints.make_weights(case, 0)
    loud = [3, 70]
    source["model.layers.0.post_attention_layernorm.weight"][loud] = 20
    checkpoints.write_folder(tmp_path / "source", case.config, source)
    got, _ = score(tmp_path / "source", "--device", "plain")
    data = (tmp_path / "source" / SAVED).read_bytes()
    assert data[:16] == b"ponder-int4\0" + struct.pack("<I", 2)

    # The bits are not stored. Only the right number gives weights that are near the source's.
    errors = {4: 0.08, 5: 0.045, 6: 0.023, 8: 0.006}
    sets = [["model.embed_tokens"], ["lm_head"]]
    for parts in (["self_attn.q", "self_attn.k", "self_attn.v"], ["self_attn.o"], ["mlp.gate", "mlp.up"], ["mlp.down"]):
        sets.append([f"model.layers.0.{part}_proj" for part in parts])
    at, decoded, budget = 64, dict(source), 0.0
    for names in sets:
        input_scales = np.frombuffer(data, np.float32, source[names[0] + ".weight"].shape[1], at)
        at += input_scales.nbytes
        if "gate" in names[0]:
            assert input_scales[loud].max() < 0.35 * np.median(input_scales)
        for name in names:
            w = source[name + ".weight"]
            for bits, bound in errors.items():
                with np.errstate(all="ignore"):
                    rounded, end = read_matrix(data, at, len(w), input_scales, bits)
                    if np.linalg.norm((rounded - w) / input_scales) < bound * np.linalg.norm(w / input_scales):
                        break
            else:
                pytest.fail(f"{name} is not near its source")
            decoded[name + ".weight"], at = rounded.astype(np.float32), end
            budget += w.size / 8 * (6.5625 if "head" in name else 5.53 if "v_" in name or "down" in name else 4.5)
    assert at == len(data) <= budget

    checkpoints.write_folder(tmp_path / "decoded", case.config, decoded)
    expected, _ = score(tmp_path / "decoded", "--device", "plain", "-q", "none")
    assert got["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-3)


def test_the_probe_runs_experts_that_are_all_alike_as_it_does_one_mlp(tmp_path):
    sizes = {"tie_word_embeddings": True, "intermediate_size": 64}
    dense, sparse = shape("qwen3", **sizes), shape("qwen3_moe", norm_topk_prob=True, **sizes, **WHOLE_EXPERTS)
    one = checkpoints.make_weights(Case(dense, gains={"embed": 0.15}), 0)
    many = checkpoints.make_weights(Case(sparse), 0)
    many = {name: one.get(re.sub(r"experts\.\d\.", "", name), w) for name, w in many.items()}

    def last_input_scales(folder):  # those of the output matrix, which come first
        score(folder)
        return np.frombuffer((folder / SAVED).read_bytes(), np.float32, 96, 64)

    expected = last_input_scales(checkpoints.write_folder(tmp_path / "dense", dense, one))
    got = last_input_scales(checkpoints.write_folder(tmp_path / "sparse", sparse, many))
    assert got == pytest.approx(expected, rel=1e-4)


def test_experts_that_the_probe_never_reaches_are_rounded_like_the_rest(tmp_path):
    """Only one token chooses the last expert, and the probe's text lacks it."""
    case = Case(shape("qwen3_moe", num_hidden_layers=1, **WHOLE_EXPERTS), np.float32)
    tensors = checkpoints.make_weights(case, 0)
    tensors["model.embed_tokens.weight"][:, 0] = -8
    tensors["model.embed_tokens.weight"][2, 0] = 8
    tensors["model.layers.0.mlp.gate.weight"][:, 0] = [0, 0, 0, 0, 0, 10]
    checkpoints.write_folder(tmp_path, case.config, tensors)
    done = subprocess.run(command(tmp_path, "--against", tmp_path), input=b"a\2b\2c\2d\2e", capture_output=True)
    assert json.loads(done.stdout)["kl"] < 0.1


def test_the_mtp_head_drafts_from_the_same_file(models, tmp_path):
    shutil.copytree(models / "drafter", tmp_path / "model")
    replies = []
    for speculate in ("none", "mtp"):
        with Server(tmp_path / "model", "-q", "int4", "--speculate", speculate) as server:
            prompts = ["Two", "The tide", "One day", "If only"]
            reply = server.post("/v1/completions", prompt=prompts, max_tokens=60, temperature=0, ignore_eos=True)
            replies.append([choice["text"] for choice in reply["choices"]])
            assert ("quantized to int4" in server.log) == (speculate == "none")
            assert (server.metric("spec_decode_num_accepted_tokens_total") > 0) == (speculate == "mtp")
    assert replies[0] == replies[1]


def test_a_gguf_of_floats_is_taken_and_one_of_blocks_is_refused(folder, tmp_path):
    path = write_file(tmp_path / "a-BF16.gguf", *convert(folder), quantizing(Type.BF16))
    assert score(path)[0]["perplexity"] == pytest.approx(score(folder)[0]["perplexity"], rel=0.02)
    assert (tmp_path / "a-BF16.gguf.ponder-int4").exists()
    assert "quantized to int4" not in score(path)[1]
    assert "quantized already" in refusal(write_file(tmp_path / "b.gguf", *convert(folder), quantizing(Type.Q8_0)))


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
def test_made_up_weights_need_no_probe_and_no_file(models, name):
    got, log = score(models / name, "--load-format", "dummy", "--hf-overrides", '{"moe_intermediate_size": 64}')
    assert got["perplexity"] == pytest.approx(VOCAB, rel=0.2)
    assert "saved" not in log


def test_what_cannot_be_done_says_so(folder):
    huge = json.dumps({"hidden_size": 65536, "intermediate_size": 262144, "num_hidden_layers": 500})
    assert "GiB as int4" in refusal(folder, "--load-format", "dummy", "--hf-overrides", huge)
    assert "does not have the shape" in refusal(folder, "--hf-overrides", '{"intermediate_size": 128}')
    assert not list(folder.glob("*int4*"))


@pytest.mark.parametrize("bytes_a_weight, advice", [(1.6, "int8"), (0.85, "int4"), (0.3, None)])
def test_a_model_too_large_for_memory_names_the_quantization_that_fits(folder, bytes_a_weight, advice):
    def refuse(width, layers):
        sizes = {"hidden_size": 8192, "intermediate_size": width, "num_hidden_layers": layers, "dtype": "bfloat16"}
        sizes |= {"layer_types": None, "torch_dtype": None}
        return refusal(folder, "-q", "none", "--load-format", "dummy", "--hf-overrides", json.dumps(sizes))

    # The MLPs are nearly all of it, and are sized to the memory that this machine has to give.
    room = float(re.search(r"has ([\d.]+) GiB to give", refuse(262144, 500))[1]) * 2**30
    layers = min(8 + int(room / 2**30), 500)
    width = int(room / bytes_a_weight / (3 * 8192 * layers)) // 32 * 32
    named = re.search(r"--quantization (\w+), which needs ([\d.]+) GiB", refuse(width, layers))
    assert (named and named[1]) == advice
    assert not named or float(named[2]) * 2**30 < room


# ---- The saved file ----


def test_the_second_start_reads_the_file_and_threads_do_not_change_it(folder):
    original, _ = score(folder, "-q", "none")
    first, log = score(folder)
    assert f"as {folder / SAVED}" in log
    second, log = score(folder)
    assert second == first != original and "quantized" not in log
    assert score(folder, "-q", "none")[0] == original

    saved = (folder / SAVED).read_bytes()
    (folder / SAVED).unlink()
    score(folder, "--threads", 3)
    assert (folder / SAVED).read_bytes() == saved


def test_a_damaged_file_is_made_again(folder):
    expected, _ = score(folder)
    good = (folder / SAVED).read_bytes()

    def flipped(at):
        return good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]

    damaged = [b"", good[:40], good[:-64], good + bytes(64), *map(flipped, (0, 24, 64, len(good) // 2, len(good) - 1))]
    for bad, why in [(flipped(12), "another version"), *((bad, "is damaged") for bad in damaged)]:
        (folder / SAVED).write_bytes(bad)
        got, log = score(folder)
        assert got == expected and why in log
        assert (folder / SAVED).read_bytes() == good


def test_a_stale_file_is_made_again(folder):
    score(folder)
    assert "another config" in score(folder, "--hf-overrides", '{"rms_norm_eps": 0.5}')[1]
    assert "another config" in score(folder)[1]

    # One weight changes.
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    assert "other weights" in score(folder)[1]

    # All of them do, and the file keeps its time.
    before = weights.stat()
    checkpoints.write_case(folder, CASES["qwen3"], 1234)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "other weights" in score(folder)[1]


def test_weights_in_a_folder_below_are_watched_too(folder):
    (folder / "below").mkdir()
    weights = (folder / "model.safetensors").rename(folder / "below" / "w.safetensors")
    named = ("--hf-overrides", '{"transformers_weights": "below/w.safetensors"}')
    score(folder, *named)
    assert "quantized" not in score(folder, *named)[1]
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    assert "other weights" in score(folder, *named)[1]


def test_where_the_folder_cannot_be_written_the_cache_is_used_or_nothing(folder, home):
    (folder / (SAVED + ".partial")).mkdir()  # which stops even root
    expected, _ = score(folder)
    assert len(list(home.glob(".cache/ponder/.int4/model-*.ponder-int4"))) == 1
    got, log = score(folder)
    assert got == expected and "quantized" not in log

    shutil.rmtree(home)
    home.touch()
    got, log = score(folder)
    assert got == expected and "cannot be saved" in log


def test_hugging_faces_cache_is_not_written_in(folder, home, tmp_path):
    snapshot = shutil.copytree(folder, tmp_path / "models--a--b" / "snapshots" / "0123")
    assert f"as {home}" in score(snapshot)[1]
    assert not list(snapshot.glob("*int4*"))


def limit_files(on_excess):
    def limit():
        signal.signal(signal.SIGXFSZ, on_excess)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000))

    return limit


def test_a_failed_write_or_a_death_leaves_nothing_in_the_way(folder, tmp_path):
    expected, log = score(folder, preexec_fn=limit_files(signal.SIG_IGN))
    assert "cannot be saved" in log and not list(tmp_path.rglob("*ponder-int4*"))

    died = subprocess.run(command(folder), input=TEXT, capture_output=True, preexec_fn=limit_files(signal.SIG_DFL))
    assert died.returncode == -signal.SIGXFSZ
    assert [path.name for path in folder.glob("*int4*")] == [SAVED + ".partial"]
    assert score(folder)[0] == expected
    assert [path.name for path in folder.glob("*int4*")] == [SAVED]


def test_processes_that_start_together_leave_one_good_file(folder):
    with (folder / (SAVED + ".partial")).open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        expected, log = score(folder)
        assert "another process is saving" in log and not (folder / SAVED).exists()

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen(command(folder), **pipes) for _ in range(4)]
    for process in processes:
        process.stdin.write(TEXT)
        process.stdin.close()
    for process in processes:
        with process:
            assert json.load(process.stdout) == expected
    got, log = score(folder)
    assert got == expected and "quantized" not in log
    assert [path.name for path in folder.glob("*int4*")] == [SAVED]
