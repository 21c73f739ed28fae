"""Writes the checkpoints that the tests run on. None needs a download.

    python tests/checkpoints.py FOLDER

Those in CASES have seeded weights, one for each architecture and storage layout. What transformers computes from
them is stored in data/reference.json by record_reference.py. The mimic is a model that says what its prompt dictates.
"""

import json
import math
import struct
import sys
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from family_shapes import family_shapes

DATA = Path(__file__).resolve().parent / "data"
BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
VOCAB = 384  # more rows than the tokenizer has tokens, as in real models
Json = dict[str, Any]
Tensors = dict[str, np.ndarray]

# ---- The tokenizer: bytes, a few words, and Qwen's tags ----

WORDS = [word.encode() for word in ["Two", " plus", " two", "Four", "stream", "Oslo", "\n\n", " the", "user"]]
WORDS += ["🦩".encode()[:3]]  # so that one token ends inside a character
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


def tokenizer_file() -> Json:
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]
    vocab, merges = {letter: byte for byte, letter in enumerate(letters)}, []
    for word in WORDS:
        spelt = "".join(letters[byte] for byte in word)
        for n in range(2, len(spelt) + 1):
            if spelt[:n] not in vocab:
                vocab[spelt[:n]] = len(vocab)
                merges.append([spelt[: n - 1], spelt[n - 1]])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": len(vocab) + i, "content": t, "special": t in SPECIAL, **flags} for i, t in enumerate(SPECIAL + TAGS)
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return {"added_tokens": added, "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}


TOKEN_IDS = {token["content"]: token["id"] for token in tokenizer_file()["added_tokens"]}


def write_folder(folder: Path, config: Json, tensors: Tensors, shards: int = 1) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "config.json": config,
        "tokenizer.json": tokenizer_file(),
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": (DATA / "chat.jinja").read_text()},
        "generation_config.json": {"eos_token_id": [TOKEN_IDS["<|im_end|>"], TOKEN_IDS["<|endoftext|>"]]},
    }
    homes = {
        name: f"part-{i % shards}.safetensors" if shards > 1 else "model.safetensors" for i, name in enumerate(tensors)
    }
    if shards > 1:
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": homes}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    for home in set(homes.values()):
        write_safetensors(folder / home, {name: t for name, t in tensors.items() if homes[name] == home})
    return folder


def write_safetensors(path: Path, tensors: Tensors) -> None:
    """The header is not padded, so the tensors lie at any alignment, as the format allows."""
    names = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float8_e4m3fn": "F8_E4M3", "uint8": "U8"}
    names |= {"float64": "F64", "int32": "I32", "uint32": "U32", "int64": "I64"}
    header: Json = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": names[tensor.dtype.name], "shape": tensor.shape, "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors.values():
            file.write(tensor.tobytes())


# ---- Seeded checkpoints ----


@dataclass
class Case:
    config: Json
    dtype: Any = BF16
    fp8: str = ""  # block, row or tensor
    scale_name: str = "weight_scale"
    fused: bool = False
    mxfp4: bool = False  # of gpt-oss's experts
    shards: int = 1
    gap: int = 0  # empty positions after the first 32 tokens
    gains: dict[str, float] = field(default_factory=dict)  # for tensors whose names hold the key
    outliers: bool = False
    unsaid: tuple[str, ...] = ()  # keys that config.json leaves to their defaults


def shape(model_type: str, **changes: Any) -> Json:
    config = {"model_type": model_type, "vocab_size": VOCAB, "hidden_size": 96, "intermediate_size": 160}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    config |= {"max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
    return config | changes


EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
HYBRID: Json = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 4}
HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "partial_rotary_factor": 0.25}
HYBRID |= {"layer_types": ["linear_attention", "full_attention"]}
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 64}
WIDE = {"hidden_size": 160, "intermediate_size": 208}


def compressed(**weights: Any) -> Json:
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8, **weights}}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


CASES = {
    "llama": Case(shape("llama", rope_scaling=LLAMA3 | TRAINED, tie_word_embeddings=True), gains={"embed": 0.15}),
    "llama-biases": Case(
        shape("llama", attention_bias=True, mlp_bias=True, rope_scaling={"type": "linear", "factor": 4.0}), np.float32
    ),
    "smollm3": Case(shape("smollm3", num_hidden_layers=3, no_rope_layers=[1, 0, 1], pad_token_id=0)),
    "smollm3-defaults": Case(  # every fourth layer lacks RoPE, and the head is tied
        shape("smollm3", num_hidden_layers=4, pad_token_id=0, tie_word_embeddings=True, rope_theta=2e6),
        gains={"embed": 0.15},
        unsaid=("tie_word_embeddings", "rope_theta"),
    ),
    "qwen2": Case(shape("qwen2", num_attention_heads=3, num_key_value_heads=1), np.float16, shards=3),
    "qwen3": Case(shape("qwen3", rope_scaling={"rope_type": "yarn", "factor": 64.0} | TRAINED)),
    "qwen3-epsilon": Case(shape("qwen3", rms_norm_eps=0.01), gains={"embed": 0.05, "q_proj": 0.1, "k_proj": 0.1}),
    "qwen3-outliers": Case(shape("qwen3"), outliers=True),
    "qwen3-far": Case(
        shape("qwen3", num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, rope_theta=1e6)
        | {"max_position_embeddings": 262144},
        gap=131072,
        gains={"q_norm": 6},
    ),
    "qwen3-fp8-block": Case(
        shape("qwen3", quantization_config=BLOCKS, **WIDE), fp8="block", scale_name="weight_scale_inv"
    ),
    "llama-fp8-block": Case(
        shape("llama", quantization_config=compressed(strategy="block", block_structure=[128, 128]), **WIDE),
        fp8="block",
    ),
    "llama-fp8-row": Case(shape("llama", quantization_config=compressed(strategy="channel")), fp8="row"),
    "llama-fp8-tensor": Case(shape("llama"), fp8="tensor"),  # as ModelOpt writes it: nothing in the config
    "qwen3_moe": Case(shape("qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1], norm_topk_prob=False, **EXPERTS)),
    "qwen3_5": Case(shape("qwen3_5", **HYBRID)),
    "qwen3_5_moe": Case(shape("qwen3_5_moe", shared_expert_intermediate_size=80, **HYBRID, **EXPERTS), fused=True),
    "qwen3_5_moe-fp8": Case(
        shape("qwen3_5_moe", shared_expert_intermediate_size=80, quantization_config=BLOCKS, **HYBRID, **EXPERTS),
        fp8="block",
        scale_name="weight_scale_inv",
    ),
}

# The other families. Their sizes and settings differ from those of ../shared/golden/families, on purpose.
SLIDING, FULL = "sliding_attention", "full_attention"
YARN: Json = {"rope_type": "yarn", "factor": 64.0, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e4} | TRAINED
GEMMA: Json = {"tie_word_embeddings": True, "sliding_window": 20, "final_logit_softcapping": 5.0, "rope_theta": 1e6}
GEMMA4: Json = GEMMA | {"hidden_size_per_layer_input": 0, "layer_types": [SLIDING, FULL], "global_head_dim": 128}
GEMMA_GAINS = {"embed_tokens.": 0.15, "q_norm": 0.4, "k_norm": 0.4, "router.scale": 15}
OSS: Json = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9, "attention_bias": True}
OSS |= {"swiglu_limit": 1.0, "swiglu_alpha": 1.2, "rope_theta": 150000.0, "max_position_embeddings": 131072}
SIGMOID: Json = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1}
SIGMOID |= {"topk_group": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
LATENT: Json = SIGMOID | {"kv_lora_rank": 96, "q_lora_rank": 32, "qk_nope_head_dim": 48, "qk_rope_head_dim": 32}
LATENT |= {"v_head_dim": 80, "num_attention_heads": 5, "num_key_value_heads": 5, "head_dim": 32}
INDEXER: Json = LATENT | {"index_n_heads": 12, "index_head_dim": 64, "first_k_dense_replace": 2}
FAMILY_CASES = {
    "mistral": Case(shape("mistral", sliding_window=33)),
    "ministral3": Case(
        shape(
            "ministral3", rope_parameters=YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}
        )
        | {"max_position_embeddings": 1024}
    ),
    "gemma3": Case(
        shape("gemma3_text", sliding_window_pattern=2, query_pre_attn_scalar=24, rope_local_base_freq=500.0, **GEMMA),
        gains={"embed_tokens.": 0.15},
    ),
    "gemma4-moe": Case(  # as transformers saves it anew
        shape("gemma4_text", enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=32, **GEMMA4)
        | {"attention_k_eq_v": True, "per_layer_config": {"1": {"head_dim": 96, "num_key_value_heads": 1}}},
        gains=GEMMA_GAINS,
    ),
    "gemma4-e": Case(
        shape("gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, use_double_wide_mlp=True, **GEMMA4)
        | {"layer_types": [SLIDING, FULL] * 2, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB},
        gains=GEMMA_GAINS | {"embed_tokens_per_layer": 0.2},
    ),
    "gemma4_unified": Case(
        shape("gemma4_unified_text", attention_k_eq_v=True, num_global_key_value_heads=1, **GEMMA4), gains=GEMMA_GAINS
    ),
    "muse_glimmer": Case(  # the last layer is full and has no RoPE, which the config leaves to the family's rule
        shape("muse_glimmer_text", sliding_window=20, qk_scale_factor=1.5, final_logit_softcapping=4.0),
        gains={"lm_head": 8},
    ),
    "gpt_oss": Case(shape("gpt_oss", **OSS), gains={"sinks": 8, "router": 2}),
    "gpt_oss-mxfp4": Case(
        shape("gpt_oss", quantization_config={"quant_method": "mxfp4"}, **OSS), mxfp4=True, gains={"router": 2}
    ),
    "qwen3_next-fp8": Case(
        shape("qwen3_next", shared_expert_intermediate_size=80, quantization_config=BLOCKS, **HYBRID, **EXPERTS)
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "norm_topk_prob": False},
        fp8="block",
        scale_name="weight_scale_inv",
    ),
    "glm4_moe-fp8": Case(
        shape("glm4_moe", attention_bias=True, quantization_config=compressed(strategy="channel"), **SIGMOID), fp8="row"
    ),
    "glm4_moe_lite": Case(
        shape("glm4_moe_lite", **LATENT) | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
    ),
    "deepseek_v3-fp8": Case(
        shape("deepseek_v3", rope_scaling=YARN, n_shared_experts=2, quantization_config=BLOCKS, **LATENT)
        | {"n_group": 3, "topk_group": 2},
        fp8="block",
        scale_name="weight_scale_inv",
        gains={"q_b_proj": 0.6},
    ),
    "deepseek_v32": Case(shape("deepseek_v32", index_topk=56, **INDEXER)),
    "glm_moe_dsa": Case(shape("glm_moe_dsa", index_topk=40, indexer_types=["full", "shared"], **INDEXER)),
}
CASES |= FAMILY_CASES

# Its layers add little, so that its MTP head, which sees only the embedding, often guesses right.
DRAFTER = Case(shape("qwen3_5", **HYBRID), gains={"o_proj": 0.3, "out_proj": 0.3, "down_proj": 0.2})


def noise(name: str, seed: int, *size: int) -> np.ndarray:
    """Uniform, with a variance of 1. From a hash, since numpy's generators may change between versions."""
    x = np.arange(math.prod(size), dtype=np.uint64) + np.uint64(zlib.crc32(f"{name} {seed}".encode()) << 24)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        x *= np.uint64(multiplier)
        x ^= x >> np.uint64(29)
    return ((x >> np.uint64(40)).astype(np.float64) / 2**23 - 1).reshape(size) * math.sqrt(3)


def layer_shapes(c: Json, kind: str, sparse: bool) -> dict[str, tuple[int, ...]]:
    width, hybrid, head = c["hidden_size"], c["model_type"].startswith("qwen3_5"), c["head_dim"]
    queries, keys = c["num_attention_heads"] * head, c["num_key_value_heads"] * head
    parts: dict[str, tuple[int, ...]] = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}

    def mlp(name: str, hidden: int) -> None:
        parts.update({f"{name}.gate_proj": (hidden, width), f"{name}.up_proj": (hidden, width)})
        parts[f"{name}.down_proj"] = (width, hidden)

    mixer: dict[str, tuple[int, ...]]
    if kind == "full_attention":
        mixer = {"q_proj": (queries * (1 + hybrid), width), "k_proj": (keys, width), "v_proj": (keys, width)}
        mixer["o_proj"] = (width, queries)
        mixer |= {"q_norm": (head,), "k_norm": (head,)} if c["model_type"].startswith("qwen3") else {}
    else:
        heads, size = c["linear_num_value_heads"], c["linear_value_head_dim"]
        mixed = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + heads * size
        mixer = {"in_proj_qkv": (mixed, width), "in_proj_z": (heads * size, width), "out_proj": (width, heads * size)}
        mixer |= {"in_proj_a": (heads, width), "in_proj_b": (heads, width), "A_log": (heads,), "dt_bias": (heads,)}
        mixer |= {"conv1d": (mixed, 1, c["linear_conv_kernel_dim"]), "norm": (size,)}
    parts |= {("self_attn." if kind == "full_attention" else "linear_attn.") + name: s for name, s in mixer.items()}
    if not sparse:
        mlp("mlp", c["intermediate_size"])
    for expert in range(c["num_experts"] if sparse else 0):
        parts["mlp.gate"] = (c["num_experts"], width)
        mlp(f"mlp.experts.{expert}", c["moe_intermediate_size"])
    if sparse and hybrid:
        parts["mlp.shared_expert_gate"] = (1, width)
        mlp("mlp.shared_expert", c["shared_expert_intermediate_size"])
    shapes = {name + ("" if name.endswith(("A_log", "dt_bias")) else ".weight"): s for name, s in parts.items()}
    biased = ("q_proj", "k_proj", "v_proj") if c["model_type"] == "qwen2" else ("_proj",) if c.get("mlp_bias") else ()
    return shapes | {name + ".bias": s[:1] for name, s in parts.items() if name.endswith(biased)}


def is_llama_or_qwen(c: Json) -> bool:
    return c["model_type"].startswith(("llama", "smollm3", "qwen")) and c["model_type"] != "qwen3_next"


def adds_one(c: Json, name: str) -> bool:
    """Whether that norm is stored less the 1 that the model adds."""
    if "linear_attn" in name or (name == "model.norm.weight" and c["model_type"].startswith("muse")):
        return False
    return c["model_type"].startswith(("qwen3_5", "qwen3_next", "gemma3", "muse"))


def make_weights(case: Case, seed: int, mtp: bool = False) -> Tensors:
    c, width = case.config, case.config["hidden_size"]
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (VOCAB, width), "model.norm.weight": (width,)}
    shapes |= {} if c["tie_word_embeddings"] else {"lm_head.weight": (VOCAB, width)}
    kinds = c.get("layer_types", ["full_attention"] * c["num_hidden_layers"])
    if not is_llama_or_qwen(c):
        shapes, kinds = shapes | family_shapes(c), []
    for i, kind in enumerate(kinds):
        sparse = "num_experts" in c and i not in c.get("mlp_only_layers", [])
        shapes |= {f"model.layers.{i}.{name}": s for name, s in layer_shapes(c, kind, sparse).items()}
    if mtp:
        shapes |= {f"mtp.layers.0.{name}": s for name, s in layer_shapes(c, "full_attention", False).items()}
    weights = {}
    for name, size in shapes.items():
        w = noise(name, seed, *size)
        if "norm" in name or name.endswith(("scale", "scalar")):
            w = 0.3 * w + (not adds_one(c, name))
        elif "embed" not in name:
            w = w / math.sqrt(size[-1]) if len(size) > 1 else 0.3 * w - 2 * ("A_log" in name)
        gains = {"lm_head": 2, "mlp.gate.": 2} | case.gains
        weights[name] = w * math.prod(gain for key, gain in gains.items() if key in name)
    if case.outliers:  # two channels far above the rest, from the start, as in real models; and an MLP that sees them
        weights["model.embed_tokens.weight"][:, [3, 70]] = [40000, -70000]
        for name in weights:
            if name.endswith(("layernorm.weight", "model.norm.weight")):
                weights[name] *= np.where(np.isin(np.arange(width), [3, 70]), 0.1, 8000)
        weights["model.layers.0.mlp.up_proj.weight"] *= 2048
        weights["model.layers.0.mlp.down_proj.weight"] /= 2048
    if mtp:
        weights |= {f"mtp.pre_fc_norm_{part}.weight": np.zeros(width) for part in ("embedding", "hidden")}
        weights |= {"mtp.norm.weight": weights["model.norm.weight"], "mtp.fc.weight": np.eye(width, 2 * width)}
    return {name: w.astype(np.float32).astype(case.dtype) for name, w in weights.items()}


def quantize(w: np.ndarray, scheme: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives the codes, the scales, and the weights that the two stand for. Neighbouring scales differ widely."""
    rows, cols = {"block": (128, 128), "row": (1, w.shape[1]), "tensor": w.shape}[scheme]
    down, across = -(-w.shape[0] // rows), -(-w.shape[1] // cols)
    spread = 1 + (np.arange(down)[:, None] + 2 * np.arange(across)) % 3
    scales = (spread * float(np.abs(w.astype(np.float32)).max()) / 440).astype(np.float32)
    each = scales.repeat(rows, 0).repeat(cols, 1)[: w.shape[0], : w.shape[1]]
    codes = (w.astype(np.float32) / each).astype(FP8)
    return codes, scales.reshape(()) if scheme == "tensor" else scales, codes.astype(np.float32) * each


def to_mxfp4(name: str, w: np.ndarray) -> tuple[Tensors, np.ndarray]:
    """A stack of transposed matrices as gpt-oss publishes it, and the stack that this stands for."""
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
    blocks = w.transpose(0, 2, 1).reshape(len(w), w.shape[2], -1, 32)
    powers = np.round(np.log2(np.abs(blocks).max(-1, keepdims=True) / 6)) + np.arange(blocks.shape[2])[:, None] % 2
    sizes = np.abs(np.abs(blocks / 2**powers)[..., None] - values).argmin(-1)
    codes = sizes + 8 * (blocks < 0)
    stored = {f"{name}_blocks": (codes[..., ::2] | codes[..., 1::2] << 4).astype(np.uint8)}
    stored[f"{name}_scales"] = (powers[..., 0] + 127).astype(np.uint8)
    exact = (np.sign(blocks) * values[sizes] * 2**powers).reshape(len(w), w.shape[2], -1).transpose(0, 2, 1)
    return stored, np.ascontiguousarray(exact, np.float32)


def stored_and_exact(case: Case, seed: int, mtp: bool = False) -> tuple[Tensors, Tensors]:
    """The tensors as the checkpoint holds them, and the float32 weights that they mean."""
    stored = make_weights(case, seed, mtp)
    exact: Tensors = {name: w.astype(np.float32) for name, w in stored.items()}
    for name in exact:
        if case.fp8 and name.endswith(("_proj.weight", "_qkv.weight", "_z.weight", "_qkvz.weight", "_mqa.weight")):
            stored[name], stored[name.removesuffix("weight") + case.scale_name], exact[name] = quantize(
                exact[name], case.fp8
            )
        if case.mxfp4 and name.endswith(("gate_up_proj", "down_proj")):
            packed, exact[name] = to_mxfp4(name, stored.pop(name).astype(np.float32))
            stored |= packed
    return fuse_experts(stored, case.config) if case.fused else stored, exact


def fuse_experts(tensors: Tensors, config: Json) -> Tensors:
    fused = {name: t for name, t in tensors.items() if ".experts." not in name}
    for prefix in [name.removesuffix("gate.weight") + "experts." for name in fused if name.endswith("mlp.gate.weight")]:
        gate, up, down = (
            np.stack([tensors[f"{prefix}{e}.{part}_proj.weight"] for e in range(config["num_experts"])])
            for part in ("gate", "up", "down")
        )
        fused |= {prefix + "gate_up_proj": np.concatenate([gate, up], axis=1), prefix + "down_proj": down}
    return fused


def as_language_half(config: Json, tensors: Tensors) -> tuple[Json, Tensors]:
    """Some are published only as one half of a model that also sees."""
    family = config["model_type"].removesuffix("_text")
    outer = {key: value for key, value in config.items() if key == "quantization_config"}
    outer |= {"model_type": family, "text_config": config | {"model_type": family + "_text"}}
    tensors = {name.replace("model.", "model.language_model."): t for name, t in tensors.items()}
    return outer, tensors | {"model.visual.patch_embed.proj.weight": np.zeros((2, 3, 2, 4, 4), BF16)}


def write_case(folder: Path, case: Case, seed: int, mtp: bool = False) -> Path:
    config = {key: value for key, value in case.config.items() if key not in case.unsaid}
    tensors = stored_and_exact(case, seed, mtp)[0]
    if config["model_type"].startswith(("qwen3_5", "muse")):
        config, tensors = as_language_half(config, tensors)
    return write_folder(folder, config, tensors, case.shards)


# ---- The mimic ----

LAG = 512
POISON = 0x01  # the token of this byte makes the mimic's logits NaN


def write_mimic(folder: Path) -> Path:
    """A model whose next token is always the one LAG places earlier.

    A token's embedding is its id in binary, as signs. The one attention head has the same key everywhere, and a query
    that RoPE brings into line with it at exactly one distance. It copies the signs from there into spare channels,
    which the output matrix reads.
    """
    width, digits, pairs = 64, 9, 32
    config = shape("qwen3", hidden_size=width, intermediate_size=width, num_hidden_layers=1)
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 32768}
    layer = {name: np.full(s, float(len(s) == 1)) for name, s in layer_shapes(config, "full_attention", False).items()}
    signs = np.array([[1.0 if id >> digit & 1 else -1.0 for digit in range(digits)] for id in range(VOCAB)])
    table = np.hstack([signs, np.zeros((VOCAB, width - digits - 1)), np.ones((VOCAB, 1))])
    table[POISON] = np.nan
    back = np.exp(-1j * (LAG - 1) * config["rope_theta"] ** (-np.arange(pairs) / pairs))
    layer["self_attn.q_proj.weight"][:, -1] = [*back.real, *back.imag]
    layer["self_attn.k_proj.weight"][:pairs, -1] = 1
    layer["self_attn.q_norm.weight"] *= 128
    layer["self_attn.v_proj.weight"] = np.eye(width)
    layer["self_attn.o_proj.weight"][digits : 2 * digits, :digits] = np.eye(digits)
    output = np.hstack([0 * signs, 8 * signs, np.zeros((VOCAB, width - 2 * digits))])
    tensors = {"model.embed_tokens.weight": table, "model.norm.weight": np.ones(width), "lm_head.weight": output}
    tensors |= {"model.layers.0." + name: t for name, t in layer.items()}
    return write_folder(folder, config, {name: t.astype(np.float32) for name, t in tensors.items()})


def write_all(folder: Path) -> Path:
    for name, expected in json.loads((DATA / "reference.json").read_text()).items():
        write_case(folder / name, CASES[name], expected["seed"])
        (folder / name / "expected.json").write_text(json.dumps(expected))
    write_case(folder / "drafter", DRAFTER, 0, mtp=True)
    write_mimic(folder / "mimic")
    return folder


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
