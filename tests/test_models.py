"""Checkpoints, from the outside: the right numbers from good ones, and one clear message from bad ones."""

import json
import shutil
import subprocess

import checkpoints
import numpy as np
import pytest
from checkpoints import CASES
from paths import GOLDEN, PONDER, SHARED, SMALL_MODEL, needs_shared
from serving import Server, check_logprobs
from write_fp8 import read_tensors, write_fp8


def ponder(*arguments, stdin=b""):
    return subprocess.run([PONDER, *map(str, arguments)], input=stdin, capture_output=True, timeout=600)


@pytest.mark.parametrize("device", ["cpu", "plain"])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.gap])
def test_seeded_checkpoint_gives_transformers_logprobs(models, name, device):
    with Server(models / name, "--device", device) as server:
        assert ("plain loops" in server.log) == (device == "plain")
        check_logprobs(server, models / name, largest=0.05, rms=0.01)


@needs_shared
@pytest.mark.parametrize("device", ["cpu", "plain"])
@pytest.mark.parametrize("name", GOLDEN)
def test_golden_checkpoint_gives_transformers_logprobs_and_tokens(name, device):
    with Server(SHARED / "golden" / name, "--device", device) as server:
        check_logprobs(server, SHARED / "golden" / name)


@pytest.mark.parametrize("name", ["qwen2", "qwen3_5_moe"])
def test_quantizing_at_load_stays_near_the_original(models, name):
    def perplexity(kind):
        done = ponder("perplexity", models / name, "--json", "--quantization", kind, stdin=bytes(range(32, 127)) * 4)
        return json.loads(done.stdout)["perplexity"]

    exact = perplexity("none")
    for kind in ("fp8", "int8"):
        assert 0 < abs(perplexity(kind) / exact - 1) < 0.05


def test_the_plain_device_quantizes_to_fp8_as_the_cpu_does_and_refuses_int8(models):
    def perplexity(device):
        done = ponder("perplexity", models / "qwen2", "--json", "-q", "fp8", "--device", device, stdin=b"Two plus two.")
        return json.loads(done.stdout)["perplexity"]

    assert perplexity("plain") == pytest.approx(perplexity("cpu"), rel=1e-3)
    assert "--device plain does not run int8" in refusal(models / "qwen2", "--device", "plain", "-q", "int8")


def test_fp8_at_load_is_the_rounding_that_numpy_gives(models, tmp_path):
    case = CASES["llama-biases"]
    tensors = checkpoints.make_weights(case, 0)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        w = tensors[name]
        for block in (w[r : r + 128, c : c + 128] for r in range(0, len(w), 128) for c in range(0, w.shape[1], 128)):
            scale = np.abs(block).max() / np.float32(448)
            block[:] = (block / scale).astype(checkpoints.FP8).astype(np.float32) * scale
    checkpoints.write_folder(tmp_path, case.config, tensors)
    text = bytes(range(32, 127))
    rounded = json.loads(ponder("perplexity", tmp_path, "--json", stdin=text).stdout)
    at_load = json.loads(ponder("perplexity", models / "llama-biases", "--json", "-q", "fp8", stdin=text).stdout)
    assert at_load["perplexity"] == pytest.approx(rounded["perplexity"], rel=5e-4)


def test_the_fp8_writer_rounds_as_numpy_does_and_its_folder_loads(models, tmp_path):
    """The widths of this checkpoint leave short blocks."""
    source = models / "smollm3"
    original, written = dict(read_tensors(source)), dict(read_tensors(write_fp8(source, tmp_path / "fp8")))
    name = "model.layers.1.mlp.down_proj.weight"
    scales = written[name + "_scale_inv"].repeat(128, 0).repeat(128, 1)[:96, :160]
    assert written[name].tobytes() == (original[name].astype(np.float32) / scales).astype(checkpoints.FP8).tobytes()
    assert np.abs(written[name][:, 128:].astype(np.float32)).max() == 448
    with Server(tmp_path / "fp8") as server:
        check_logprobs(server, source, largest=1, rms=0.25)


def test_perplexity_agrees_with_the_logprobs(models):
    with Server(models / "llama") as server:
        ids = server.encode("Two plus two is Four, in Oslo.")
        scores = server.post("/v1/completions", prompt=ids, max_tokens=0, echo=True, logprobs=0)
    logprobs = scores["choices"][0]["logprobs"]["token_logprobs"][1:]
    got = json.loads(ponder("perplexity", models / "llama", "--json", stdin=b"Two plus two is Four, in Oslo.").stdout)
    assert got["tokens"] == len(ids) - 1
    assert got["perplexity"] == pytest.approx(np.exp(-np.mean(logprobs)), rel=1e-5)


def test_a_null_in_the_config_takes_the_familys_default(models, tmp_path):
    shutil.copytree(models / "qwen3", tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(CASES["qwen3"].config | {"head_dim": None}))
    assert "q_proj.weight does not have the shape that config.json implies, 512 x 96" in refusal(tmp_path)


# ---- Bad checkpoints ----


def refusal(folder, *flags):
    done = ponder("run", folder, "hi", "--max-tokens", 1, "--device", "cpu", *flags)
    lines = done.stderr.decode().splitlines()
    assert done.returncode == 1 and len(lines) == 1 and not done.stdout, done
    return lines[0]


INT8 = checkpoints.compressed(type="int") | {"format": "int-quantized"}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "mamba is not supported. These are: llama, "),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers must list a 0 or a 1 for each of the 2"),
        ({"model_type": "qwen4"}, "qwen4 is not supported"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "bitnet is not supported"),
        ({"rope_scaling": {"type": "longrope", "factor": 2}}, "longrope"),
        ({"rope_parameters": {"full_attention": {}}, "rope_scaling": None}, "each type of layer"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"use_sliding_window": True, "sliding_window": 0}, "sliding_window must be"),
        ({"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "96"}, "hidden_size must be"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2."),
        ({"intermediate_size": 161}, "mlp.gate_proj.weight does not have the shape"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"rope_theta": 0}, "RoPE"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_by_name(models, tmp_path, change, named):
    shutil.copytree(models / "qwen3", tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(CASES["qwen3"].config | change))
    assert named in refusal(tmp_path)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "aqlm"}, "aqlm is not supported. These are: FP8"),
        (INT8, "compressed-tensors int-quantized"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"load_in_4bit": True}, "bitsandbytes is not supported"),
        (None, "INT8_SQ"),
    ],
)
def test_packed_weights_are_refused_by_the_name_of_their_scheme(tmp_path, settings, named):
    tensors = checkpoints.make_weights(CASES["qwen3"], 0)
    tensors["model.layers.1.mlp.up_proj.weight"] = np.zeros((160, 48), np.uint8)
    checkpoints.write_folder(tmp_path, CASES["qwen3"].config | {"quantization_config": settings}, tensors)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "INT8_SQ"}}')
    assert named in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "named"),
    [
        ("config.json", None, "config.json"),
        ("config.json", lambda data: data[:-1], "invalid JSON"),
        ("tokenizer.json", None, "tokenizer.json"),
        ("part-1.safetensors", None, "part-1.safetensors"),
        ("model.safetensors.index.json", None, "model.safetensors"),
        ("part-1.safetensors", lambda data: data[:-1], "cut short"),
        ("part-1.safetensors", lambda data: data[:100], "cut short"),
        ("part-1.safetensors", lambda data: b"", "cut short"),
        ("part-1.safetensors", lambda data: data + b"\0", "bytes follow"),
        ("part-1.safetensors", lambda data: b"<html>" + data, "not a safetensors file"),
        ("part-1.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS"),
        ("tokenizer.json", lambda data: b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS"),
        ("part-1.safetensors", lambda data: data.replace(b'"F16"', b'"I16"'), "the type I16"),
        ("model.safetensors.index.json", lambda data: data.replace(b"part-1", b"../part-1"), "not within the folder"),
        ("model.safetensors.index.json", lambda data: data.replace(b"part-1", b"/part-1"), "not within the folder"),
    ],
)
def test_a_damaged_file_is_named(models, tmp_path, name, damage, named):
    shutil.copytree(models / "qwen2", tmp_path, dirs_exist_ok=True)
    path = tmp_path / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert named in refusal(tmp_path)


@pytest.mark.parametrize("scale", [None, np.ones((3, 3), np.float32)])
def test_an_fp8_weight_needs_its_scales(tmp_path, scale):
    case = CASES["qwen3-fp8-block"]
    tensors, name = checkpoints.stored_and_exact(case, 0)[0], "model.layers.1.mlp.up_proj.weight_scale_inv"
    tensors = {key: scale if key == name else t for key, t in tensors.items() if key != name or scale is not None}
    assert name in refusal(checkpoints.write_folder(tmp_path, case.config, tensors))


def test_what_cannot_be_done_says_so(models):
    assert "MTP head" in refusal(models / "qwen3_5", "--speculate", "mtp")
    assert "4096 positions" in refusal(models / "qwen2", "--max-model-len", 5000)
    assert "Lower --max-model-len" in refusal(
        models / "qwen2", "--max-model-len", 4096, "--kv-cache-memory-bytes", "64K"
    )
    huge = json.dumps({"hidden_size": 65536, "intermediate_size": 262144, "num_hidden_layers": 500})
    assert "the weights need 480" in refusal(models / "qwen2", "--load-format", "dummy", "--hf-overrides", huge)


def test_files_as_windows_and_a_cache_leave_them(models, tmp_path):
    folder = tmp_path / "a modèle"
    folder.mkdir()
    for path in (models / "qwen2").iterdir():
        if path.suffix == ".json":
            text = json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n")
            (folder / path.name).write_text("\ufeff" + text.replace('"hidden_size": 96', '"hidden_size": 96.0'))
        else:
            (folder / path.name).symlink_to(path)
    clean, odd = (ponder("run", f, "hi", "--max-tokens", 20, "--seed", 1) for f in (models / "qwen2", folder))
    assert odd.returncode == 0 and odd.stdout == clean.stdout


# ---- Real sizes ----

HYBRID = {"model_type": "qwen3_5_text", "vocab_size": 248320, "max_position_embeddings": 262144, "head_dim": 256}
REAL_SHAPES = {
    "Qwen3.5-0.8B": HYBRID
    | {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584, "tie_word_embeddings": True}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
    "Qwen3-8B-FP8": {"model_type": "qwen3", "vocab_size": 151936, "quantization_config": checkpoints.BLOCKS}
    | {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
    "Qwen3.8-27B-FP8, 4 layers": HYBRID
    | {"num_hidden_layers": 4, "hidden_size": 5120, "intermediate_size": 17408, "linear_num_value_heads": 48}
    | {"num_attention_heads": 24, "num_key_value_heads": 4, "quantization_config": checkpoints.BLOCKS},
    "Qwen3.5-35B-A3B-FP8, 4 layers": HYBRID
    | {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 4, "hidden_size": 2048}
    | {"num_attention_heads": 16, "num_key_value_heads": 2, "quantization_config": checkpoints.BLOCKS}
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", REAL_SHAPES)
def test_real_shapes_load_from_a_config_alone_and_take_only_their_weights(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(REAL_SHAPES[name]))
    with Server(tmp_path, "--load-format", "dummy", "--threads", 2) as server:
        reply = server.post("/v1/completions", prompt=[1, 151000, 7, 9], max_tokens=3, logprobs=1)
        assert all(-20 < logprob < 0 for logprob in reply["choices"][0]["logprobs"]["token_logprobs"])
        weights = 1e9 * float(server.log.split(" GB of weights")[0].split()[-1])
        peak = 1024 * int(open(f"/proc/{server.process.pid}/status").read().split("VmHWM:")[1].split()[0])
        assert peak < 1.1 * weights


def test_64000_tensors_and_offsets_past_4_gb(models, tmp_path):
    """The tensors that it needs come after 64,000 that it does not, in a sparse file."""
    shutil.copytree(models / "qwen3", tmp_path, dirs_exist_ok=True)
    data = (tmp_path / "model.safetensors").read_bytes()
    length, size, count = int.from_bytes(data[:8], "little"), 70000, 64000
    header = json.loads(data[8 : 8 + length])
    for entry in header.values():
        entry["data_offsets"] = [offset + size * count for offset in entry.get("data_offsets", [])]
    for i in range(count):
        header[f"model.visual.{i}"] = {"dtype": "U8", "shape": [size], "data_offsets": [i * size, (i + 1) * size]}
    text = json.dumps(header).encode()
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.seek(size * count, 1)
        file.write(data[8 + length :])
    with Server(tmp_path) as server:
        check_logprobs(server, tmp_path, largest=0.05, rms=0.01)


# ---- Real weights ----


@needs_shared
def test_smollm2_gives_transformers_replies():
    if ponder("pull", SMALL_MODEL).returncode:
        pytest.skip(f"{SMALL_MODEL} cannot be downloaded here")
    with Server(SMALL_MODEL, "--threads", 2) as server:
        for case in json.loads((SHARED / "golden" / "smollm2-135m-instruct.json").read_text()):
            sure = next((i for i, margin in enumerate(case["margins"]) if margin < 0.1), len(case["margins"]))
            options = {"max_tokens": 40, "temperature": 0, "stream": True, "extra_body": {"return_token_ids": True}}
            chunks = list(
                server.client.chat.completions.create(model=SMALL_MODEL, messages=case["messages"], **options)
            )
            ids = [id for chunk in chunks for id in chunk.choices[0].token_ids]
            assert chunks[0].prompt_token_ids == case["prompt_ids"]
            assert ids[:sure] == case["greedy_ids"][:sure]
            if ids == case["greedy_ids"]:
                text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
                assert text == case["text"].removesuffix("<|im_end|>")
