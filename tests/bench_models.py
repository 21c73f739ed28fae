"""Writes models of real shapes with random weights, for timing: as checkpoints for ponder, as GGUF for llama.cpp.

Both get the same made-up tokenizer of the true size. The weights repeat a block of random numbers, which is as slow
to read as any others and much quicker to write.
"""

import functools
import itertools
import json
import math
import string
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from checkpoints import BF16, FP8, Json, layer_shapes, tokenizer_file

SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
CONTEXT = 16384


def shape(model_type: str, *sizes: int, **more: Any) -> Json:
    common = {"tie_word_embeddings": True, "max_position_embeddings": CONTEXT, "rms_norm_eps": 1e-6, "eos_token_id": 0}
    return {"model_type": model_type, **dict(zip(SIZES.split(), sizes, strict=True)), **common, **more}


DELTA = {"num_key_heads": 16, "num_value_heads": 16, "key_head_dim": 128, "value_head_dim": 128, "conv_kernel_dim": 4}
SHAPES = {
    "qwen3-0.6b": shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
    "qwen3-0.6b-seventh": shape("qwen3", 4, 1024, 3072, 16, 8, 128, 21760),  # quicker to fill to a depth
    "smollm2-135m": shape("llama", 30, 576, 1536, 9, 3, 64, 49152),
    "qwen3.5-0.8b": shape("qwen3_5_text", 24, 1024, 3584, 8, 2, 256, 248320)
    | {f"linear_{key}": size for key, size in DELTA.items()},
}
GGUF_NAMES = dict(
    pair.split("=")
    for pair in """embed_tokens=token_embd norm=output_norm input_layernorm=attn_norm post_attention_layernorm=ffn_norm
    self_attn.q_proj=attn_q self_attn.k_proj=attn_k self_attn.v_proj=attn_v self_attn.o_proj=attn_output
    self_attn.q_norm=attn_q_norm self_attn.k_norm=attn_k_norm mlp.gate_proj=ffn_gate mlp.up_proj=ffn_up
    mlp.down_proj=ffn_down linear_attn.in_proj_qkv=attn_qkv linear_attn.in_proj_z=attn_gate
    linear_attn.in_proj_a=ssm_alpha linear_attn.in_proj_b=ssm_beta linear_attn.out_proj=ssm_out
    linear_attn.conv1d=ssm_conv1d linear_attn.norm=ssm_norm linear_attn.A_log=ssm_a linear_attn.dt_bias=ssm_dt.bias
    """.split()
)


def is_hybrid(config: Json) -> bool:
    return "linear_key_head_dim" in config


def tensors(config: Json) -> Iterator[tuple[int | None, str, tuple[int, ...]]]:
    """Gives each tensor's layer, name and shape."""
    yield None, "embed_tokens.weight", (config["vocab_size"], config["hidden_size"])
    yield None, "norm.weight", (config["hidden_size"],)
    for layer in range(config["num_hidden_layers"]):
        kind = "linear_attention" if is_hybrid(config) and layer % 4 != 3 else "full_attention"
        yield from ((layer, name, size) for name, size in layer_shapes(config, kind, False).items())


def vocabulary(size: int) -> tuple[list[str], list[str]]:
    """The bytes, then short words, each merged from a shorter one and a letter."""
    words = ("".join(word) for n in (2, 3, 4) for word in itertools.product(string.ascii_letters, repeat=n))
    tokens = [*list(tokenizer_file()["model"]["vocab"])[:256], *itertools.islice(words, size - 256)]
    return tokens, [f"{word[:-1]} {word[-1]}" for word in tokens[256:]]


@functools.cache
def block(kind: str | float) -> bytes:
    """Random weights in that storage type, or a float32 constant."""
    if not isinstance(kind, str):
        return np.full(1024, kind, np.float32).tobytes()
    noise = np.random.default_rng(0).standard_normal((100003, 32)).clip(-4, 4)
    if kind == "Q8_0":
        scales: np.ndarray = np.full((len(noise), 1), 0.02 / 30, np.float16)
        return np.hstack([scales.view(np.int8), np.rint(noise * 30).astype(np.int8)]).tobytes()
    dtype = {"F32": np.float32, "F16": np.float16, "BF16": BF16, "F8_E4M3": FP8}[kind]
    return (noise * (100 if dtype is FP8 else 0.02)).astype(dtype).tobytes()


def byte_count(kind: str | float, size: tuple[int, ...]) -> int:
    return int(math.prod(size) * {"F16": 2, "BF16": 2, "F8_E4M3": 1, "Q8_0": 34 / 32}.get(str(kind), 4))


def write_values(file: BinaryIO, kind: str | float, count: int) -> None:
    for start in range(0, count, len(block(kind))):
        file.write(block(kind)[: count - start])


def write_checkpoint(folder: Path, config: Json, fp8: bool) -> None:
    entries: list[tuple[str, str | float, tuple[int, ...]]] = []
    for layer, name, size in tensors(config):
        name = f"model.{name}" if layer is None else f"model.layers.{layer}.{name}"
        if fp8 and layer is not None and len(size) == 2 and size[0] >= 128:
            entries += [(name, "F8_E4M3", size), (name + "_scale_inv", 2e-4, tuple(math.ceil(n / 128) for n in size))]
        else:
            entries.append((name, 1.0 if len(size) == 1 else "BF16", size))
    header, end = {}, 0
    for name, kind, size in entries:
        start, end = end, end + byte_count(kind, size)
        header[name] = {"dtype": kind if isinstance(kind, str) else "F32", "shape": size, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(exist_ok=True)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, kind, size in entries:
            write_values(file, kind, byte_count(kind, size))
    tokens, merges = vocabulary(config["vocab_size"])
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_file() | {"added_tokens": [], "model": model}))
    scheme = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}
    (folder / "config.json").write_text(json.dumps(config | scheme if fp8 else config))


def gguf_value(value: Any) -> tuple[int, bytes]:
    """Gives the number of its type, and its bytes."""
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    return (6, struct.pack("<f", value)) if isinstance(value, float) else (4, struct.pack("<I", value))


def gguf_metadata(config: Json) -> Json:
    architecture = "qwen35" if is_hybrid(config) else config["model_type"]
    names = "block_count embedding_length feed_forward_length attention.head_count attention.head_count_kv"
    keys = {name: config[key] for name, key in zip(names.split(), SIZES.split(), strict=False)}
    keys |= dict.fromkeys(["attention.key_length", "attention.value_length"], config["head_dim"])
    keys |= {"context_length": CONTEXT, "attention.layer_norm_rms_epsilon": 1e-6}
    if is_hybrid(config):
        keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "ssm.conv_kernel": 4}
        keys |= {"ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 16, "ssm.inner_size": 16 * 128}
    tokens, merges = vocabulary(config["vocab_size"])
    tokenizer = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": merges, "eos_token_id": 0}
    return (
        {"general.architecture": architecture}
        | {f"{architecture}.{key}": value for key, value in keys.items()}
        | {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    )


def write_gguf(path: Path, config: Json, matrices: str) -> None:
    names = GGUF_NAMES | ({"post_attention_layernorm": "post_attention_norm"} if is_hybrid(config) else {})
    metadata, contents, offset = gguf_metadata(config), [], 0
    header = b"GGUF" + struct.pack("<IQQ", 3, len(list(tensors(config))), len(metadata))
    for key, value in metadata.items():
        number, data = gguf_value(value)
        header += gguf_value(key)[1] + struct.pack("<I", number) + data
    for layer, name, size in tensors(config):
        stem = name.removesuffix(".weight")
        kind: str | float = (
            matrices if len(size) == 2 else "F32" if len(size) == 3 else -1.0 if "A_log" in name else 1.0
        )
        lengths = [n for n in reversed(size) if n > 1]
        number = {"F16": 1, "Q8_0": 8, "BF16": 30}.get(str(kind), 0)
        header += gguf_value(("" if layer is None else f"blk.{layer}.") + name.replace(stem, names[stem]))[1]
        header += struct.pack(f"<I{len(lengths)}QIQ", len(lengths), *lengths, number, offset)
        contents.append((kind, byte_count(kind, size)))  # each a multiple of 32, as the format wants
        offset += contents[-1][1]
    with open(path, "wb") as file:
        file.write(header + bytes(-len(header) % 32))
        for kind, count in contents:
            write_values(file, kind, count)


def model_path(folder: Path, name: str, form: str) -> Path:
    """Writes it if need be. The forms are bf16 and fp8 (folders), and f16.gguf, bf16.gguf and q8_0.gguf."""
    path = folder / f"{name}-{form}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{path.name}.partial"
        if form.endswith(".gguf"):
            write_gguf(partial, SHAPES[name], form.removesuffix(".gguf").upper())
        else:
            write_checkpoint(partial, SHAPES[name], form == "fp8")
        partial.rename(path)
    return path
