"""The whole program with cuda.cu on the emulator. `make test-cuda` builds what these tests run."""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import checkpoints
import gguf
import numpy as np
import pytest
from checkpoints import CASES, Case
from paths import GOLDEN, PONDER, ROOT, SHARED, needs_shared
from serving import Server, check_logprobs
from test_gguf import SHAPES, TEXT, encode_as, logprobs
from write_gguf import Type, as_it_is, convert, write_file

EMULATED, MEASURE = ROOT / "build" / "ponder-emulated", ROOT / "build" / "emulated" / "measure"
SEEDED = [name for name, case in CASES.items() if not case.gap]
# An indexer's choice is all or nothing, and in these two it is so close that 16-bit inputs may change it.
INDEXED = ["families/deepseek_v32-fp8", "families/glm_moe_dsa"]
SMALL_CARD = os.environ | {"PONDER_EMULATOR_MB": "160"}

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not EMULATED.exists(), reason="`make emulated` has not run; it needs the CUDA Toolkit"),
]


def serve(folder, *flags, cache=("--kv-cache-memory-bytes", "12M")):
    flags = ("--device", "cuda", "--max-num-batched-tokens", 256, *cache, *flags)
    server = Server(folder, *flags, binary=EMULATED, env=SMALL_CARD)
    assert "emulated GPU" in server.log
    return server


def prompt_logprobs(server):
    reply = server.post("/v1/completions", prompt=list(TEXT[:40]), max_tokens=0, echo=True, logprobs=0)
    return np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def run(folder, *flags, binary=EMULATED, **settings):
    command = [binary, "run", folder, "hi", "--max-tokens", 4, "--temperature", 0, *flags]
    done = subprocess.run(list(map(str, command)), env=SMALL_CARD | settings, capture_output=True, timeout=600)
    return done.returncode, done.stdout, done.stderr.decode().splitlines()


@needs_shared
@pytest.mark.parametrize("name", [name for name in GOLDEN if name not in INDEXED])
def test_golden_checkpoint_gives_transformers_logprobs_and_tokens(name):
    with serve(SHARED / "golden" / name) as server:
        check_logprobs(server, SHARED / "golden" / name, largest=0.1, rms=0.02)


@needs_shared
@pytest.mark.parametrize("name", INDEXED)
def test_golden_indexer_that_keeps_every_position_agrees_with_the_cpu(name):
    folder, flags = SHARED / "golden" / name, ("--hf-overrides", '{"index_topk": 2048}')
    with serve(folder, *flags) as server:
        got = prompt_logprobs(server)
    assert np.abs(got - logprobs(folder, "--device", "cpu", *flags)[:39]).max() < 0.03


@needs_shared
@pytest.mark.parametrize("name", [name for name in GOLDEN if not name.startswith("families/")])
def test_golden_checkpoint_gives_the_same_on_two_cards(name):
    with serve(SHARED / "golden" / name, "--pipeline-parallel-size", 2) as server:
        assert "on 2 cards" in server.log
        check_logprobs(server, SHARED / "golden" / name, largest=0.1, rms=0.02)


@pytest.mark.parametrize(("name", "flags"), [("qwen3", []), ("drafter", ["--speculate", "mtp"])])
def test_two_cards_give_the_bits_of_one(models, name, flags):
    def reply(*flags):
        with serve(models / name, *flags) as server:
            asked = {"prompt": "The tide turns. " * 3, "seed": 1, "max_tokens": 6, "ignore_eos": True, "logprobs": 2}
            return [server.post("/v1/completions", **asked)["choices"][0] for _ in ("cold", "cached")]

    assert reply(*flags, "--pipeline-parallel-size", 2) == reply(*flags)


# An even share would part a layer from the cache that it borrows, or from the choice that it reuses.
BORROWERS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0}
BORROWERS |= {"layer_types": ["sliding_attention"] + ["full_attention"] * 3}
REUSERS = {"num_hidden_layers": 4, "indexer_types": ["full", "full", "shared", "shared"], "index_topk": 3}


@pytest.mark.parametrize(("name", "changes"), [("gemma4-e", BORROWERS), ("glm_moe_dsa", REUSERS)])
def test_two_cards_keep_together_the_layers_that_share_more_than_the_residual(models, name, changes):
    flags = ("--device", "cuda", "--load-format", "dummy", "--hf-overrides", json.dumps(changes), "-b", 16, "-c", 64)
    status, reply, lines = run(models / name, *flags, "--pipeline-parallel-size", 2)
    assert status == 0 and reply == run(models / name, *flags)[1], lines

    # As they are published, these two have no layer at which a card could begin.
    status, _, (line,) = run(models / name, "--device", "cuda", "-b", 8, "--pipeline-parallel-size", 2)
    assert status == 1 and "cannot be cut for so many cards" in line


def test_an_fp8_cache_says_that_latents_stay_f16(models):
    flags = ("--device", "cuda", "-b", 8, "-c", 64, "--kv-cache-dtype", "fp8")
    status, _, (line,) = run(models / "glm4_moe_lite", *flags)
    assert status == 0 and "--kv-cache-dtype fp8 is not honoured with latent attention" in line


# Six layers of 12 MiB. A card's workspace takes about 35 MiB.
LARGE = {"num_hidden_layers": 6, "hidden_size": 128, "intermediate_size": 16384}
LARGE_FLAGS = ("--device", "cuda", "--load-format", "dummy", "--hf-overrides", json.dumps(LARGE), "-b", 8, "-c", 64)


@pytest.mark.parametrize(
    ("megabytes", "cards", "words"),
    [
        ("100", 1, ["the weights need 0.07 GiB", "smaller model"]),
        ("100", 2, None),
        ("120,64", 2, None),  # an even share would not fit the second card
        ("64", 2, ["the weights need 0.07 GiB", "the cards have", "more cards"]),
        ("100", 3, ["--pipeline-parallel-size 3", "this machine shows 2"]),
    ],
)
def test_cards_share_a_model_that_one_cannot_hold(models, megabytes, cards, words):
    flags = (*LARGE_FLAGS, "--pipeline-parallel-size", cards)
    status, _, lines = run(models / "qwen3", *flags, PONDER_EMULATOR_MB=megabytes)
    if words:
        assert status == 1 and len(lines) == 1 and all(word in lines[0] for word in words), lines
    else:
        assert status == 0, lines


def test_after_a_fault_the_reply_ends_and_so_does_the_server(models):
    flags = ("--device", "cuda", "--max-num-batched-tokens", 8, "--kv-cache-memory-bytes", "12M")
    server = Server(models / "qwen3", *flags, binary=EMULATED, env=SMALL_CARD | {"PONDER_EMULATOR_FAULT_STEP": "6"})
    try:
        error = server.refusal("/v1/completions", 500, prompt="hi", max_tokens=20, ignore_eos=True)
        assert "illegal memory access" in error["message"]
        assert server.process.wait(120) == 1 and "illegal memory access" in server.log
    finally:
        server.process.kill()


@pytest.mark.parametrize("name", SEEDED)
def test_seeded_checkpoint_gives_transformers_logprobs(models, name):
    with serve(models / name) as server:
        check_logprobs(server, models / name, largest=0.05, rms=0.01)


# A mixture of types, as in a Q4_K_M file, by a part of the tensor's name. The others are Q4_K.
MIXTURE = {"token_embd": Type.Q6_K, "attn_v": Type.Q6_K, "ffn_up": Type.IQ4_XS, "ffn_down": Type.Q5_1}


@pytest.mark.parametrize("name", ["llama", "experts"])
def test_a_gguf_runs_as_the_floats_that_the_package_decodes(tmp_path, name):
    keys, tensors = convert(checkpoints.write_case(tmp_path / "source", Case(SHAPES[name], gains={"embed": 0.15}), 0))

    def packed(tensor, w):
        kind = next((kind for part, kind in MIXTURE.items() if part in tensor), Type.Q4_K)
        return encode_as(kind, tensor, w), kind

    def floats(tensor, w):
        return as_it_is(tensor, gguf.dequantize(*packed(tensor, w)))

    wanted = logprobs(write_file(tmp_path / "floats.gguf", keys, tensors, floats), "--device", "cpu")
    with serve(write_file(tmp_path / "packed.gguf", keys, tensors, packed)) as server:
        got = prompt_logprobs(server)
    assert wanted.std() > 0.3 and np.abs(got - wanted[:39]).max() < 0.03


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_int4_gives_the_logprobs_of_the_plain_loops(models, name, tmp_path):
    folder = shutil.copytree(models / name, tmp_path / "model")
    wanted = logprobs(folder, "--device", "plain", "--quantization", "int4")
    with serve(folder, "--quantization", "int4") as server:
        got = prompt_logprobs(server)
    unrounded = logprobs(folder, "--device", "plain")
    assert np.abs(got - wanted[:39]).max() < 0.03 < np.abs(got - unrounded[:39]).max()


@needs_shared
@pytest.mark.parametrize(("name", "speculate"), [("qwen3-fp8", "ngram"), ("qwen3_5", "mtp")])
def test_batches_chunks_cached_prefixes_and_drafts_keep_the_greedy_tokens(name, speculate):
    expected = json.loads((SHARED / "golden" / name / "expected.json").read_text())
    ids, greedy = expected["input_ids"], expected["greedy_ids"]
    with serve(SHARED / "golden" / name, "--max-num-batched-tokens", 48, "--speculate", speculate) as server:

        def continues(known):
            asked = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "max_tokens": 5}
            reply = server.post("/v1/completions", prompt=ids + greedy[:known], **asked)
            return reply["choices"][0]["token_ids"] == greedy[known : known + 5]

        assert continues(0)
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(continues, [0, 4, 11]))
        assert server.metric("prefix_cache_hits_total") > 0


@pytest.mark.parametrize(
    ("fault", "why"), [("mma", "its kernels differ from the CPU's"), ("driver", "there is no NVIDIA driver")]
)
def test_auto_says_why_and_uses_the_cpu_where_cuda_fails(models, fault, why):
    _, on_cpu, _ = run(models / "qwen3", "--device", "cpu")
    status, reply, (line,) = run(models / "qwen3", "--device", "auto", PONDER_EMULATOR_FAULT=fault)
    assert status == 0 and reply == on_cpu and "using the CPU" in line and why in line
    status, reply, (line,) = run(models / "qwen3", "--device", "cuda", PONDER_EMULATOR_FAULT=fault)
    assert status == 1 and not reply and why in line


def test_auto_takes_a_gpu_that_passes_and_sizes_the_cache_from_its_memory(models):
    def cache_tokens(share):
        with serve(models / "qwen3", "--device", "auto", cache=("--gpu-memory-utilization", share)) as server:
            assert "using the CPU" not in server.log
            return int(re.search(r"cache of (\d+)", server.log)[1])

    token_bytes = 2 * 2 * 2 * 64 * 2  # layers, keys and values, heads, channels, f16
    assert (cache_tokens(0.75) - cache_tokens(0.5)) * token_bytes == pytest.approx(40 << 20, rel=0.01)


def test_the_real_build_says_in_one_line_that_it_has_no_card(models):
    status, _, (line,) = run(models / "qwen3", "--device", "auto", binary=PONDER, CUDA_VISIBLE_DEVICES="")
    assert status == 0 and "using the CPU" in line


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--quantization", "int8"], ["int8", "--quantization fp8"]),
        (["--load-format", "dummy", "--hf-overrides", '{"head_dim": 72}'], ["head_dim is 72"]),
        (["--load-format", "dummy", "--hf-overrides", '{"intermediate_size": 262144}'], ["GiB", "no room"]),
        (["--gpu-memory-utilization", 0.05], ["the weights need", "GiB"]),
        (["--kv-cache-memory-bytes", "1G"], ["--kv-cache-memory-bytes asks for 1.00 GiB"]),
    ],
)
def test_what_the_gpu_cannot_do_says_so(models, flags, words):
    status, reply, (line,) = run(models / "qwen3", "--device", "cuda", *flags)
    assert status == 1 and not reply and all(word in line for word in words), line


def test_every_planned_matmul_keeps_enough_weights_in_flight():
    if not MEASURE.exists():
        pytest.skip("`make test-cuda` has not run")
    tables = subprocess.run([MEASURE, "plan"], capture_output=True, text=True, check=True).stdout
    in_flight = [int(cell.split()[-2]) for cell in tables.split("|") if cell.endswith(" KB ")]
    assert len(in_flight) == 110 and min(in_flight) >= 18
