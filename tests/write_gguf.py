"""Writes a checkpoint again as GGUF, with the `gguf` package and the conventions of llama.cpp's converter.

    python tests/write_gguf.py FOLDER    the fixtures of test_model.c and of the fuzzer

The names of tensors and keys are the package's own. The changes to the tensors are written out here.
"""

import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import checkpoints
import gguf
import numpy as np
from checkpoints import Case, Json, Tensors, shape
from gguf_families import DEFAULTS, family_keys, full_layer_sizes, lost_settings
from paths import GOLDEN, SHARED
from write_fp8 import read_tensors

Type = gguf.GGMLQuantizationType
Encoder = Callable[[str, np.ndarray], tuple[np.ndarray, Any]]  # from a name and a matrix, to its bytes and type

ARCHITECTURES = {"qwen3_moe": "qwen3moe", "qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe", "qwen3_next": "qwen3next"}
ARCHITECTURES |= {"mistral": "llama", "ministral3": "mistral3", "gemma4_unified": "gemma4", "gpt_oss": "gpt-oss"}
ARCHITECTURES |= {"muse_glimmer": "muse-glimmer", "glm4_moe": "glm4moe", "glm4_moe_lite": "deepseek2"}
ARCHITECTURES |= {"deepseek_v3": "deepseek2", "deepseek_v32": "deepseek32", "glm_moe_dsa": "glm-dsa"}
# The architectures whose names of tensors are tried in turn, where an architecture's own will not do.
NAMED_AS = dict.fromkeys(["llama", "smollm3", "qwen2", "qwen3", "qwen3moe"], ("qwen3", "qwen3moe"))
NAMED_AS |= dict.fromkeys(["qwen35", "qwen35moe"], ("qwen35", "qwen35moe"))
NAMED_AS |= {"muse-glimmer": ("gemma3", "afmoe"), "deepseek32": ("glm-dsa", "deepseek2")}
MTP_NAMES = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
MTP_NAMES |= {"norm": "shared_head_norm"}


def load_json(path: Path) -> Json:
    return json.loads(path.read_text()) if path.exists() else {}


def read_config(source: Path) -> tuple[str, Json]:
    """The architecture, and the settings of the language model."""
    root = load_json(source / "config.json")
    c = root.get("text_config", root)
    model_type = c["model_type"].removesuffix("_text")
    architecture = ARCHITECTURES.get(model_type, model_type)
    return architecture, DEFAULTS.get(architecture, {}) | c


# ---- Keys ----


def rope_of(c: Json) -> Json:
    rope = c | (c.get("rope_scaling") or c.get("rope_parameters") or {})
    return rope | {"rope_type": rope.get("rope_type", rope.get("type"))}


def model_keys(c: Json, architecture: str, n_mtp: int) -> Json:
    head, rope = c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"], rope_of(c)
    keys = {
        "block_count": c["num_hidden_layers"] + n_mtp,
        "nextn_predict_layers": n_mtp or None,
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "feed_forward_length": c.get("intermediate_size"),
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.key_length": c.get("head_dim"),
        "attention.value_length": c.get("head_dim"),
        "attention.layer_norm_rms_epsilon": float(c["rms_norm_eps"]),
        "attention.rope_pattern": [bool(has) for has in c.get("no_rope_layers", [])] or None,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head * rope.get("partial_rotary_factor", 1)),
        "expert_count": c.get("num_experts", c.get("num_local_experts")),
        "expert_used_count": c.get("num_experts_per_tok"),
        "expert_feed_forward_length": c.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": c.get("shared_expert_intermediate_size"),
    }
    if architecture in ("gemma3", "muse-glimmer", "gpt-oss"):
        del keys["rope.dimension_count"]
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
        keys |= {f"rope.scaling.yarn_{key}": rope.get(key) for key in ("truncate", "beta_fast", "beta_slow")}
    if "linear_num_key_heads" in c:
        keys |= {"ssm.conv_kernel": c["linear_conv_kernel_dim"], "ssm.state_size": c["linear_key_head_dim"]}
        keys |= {"ssm.group_count": c["linear_num_key_heads"], "ssm.time_step_rank": c["linear_num_value_heads"]}
        keys["ssm.inner_size"] = c["linear_num_value_heads"] * c["linear_value_head_dim"]
    return keys | family_keys(c, rope, architecture)


def text_keys(file: Json, settings: Json, pre: str, rows: int = 0) -> Json:
    """From a tokenizer.json and its config. With no `pre` it is SentencePiece's kind, which has scores."""
    model, added = file["model"], {token["content"]: token for token in file["added_tokens"]}
    ids = model["vocab"] | {content: token["id"] for content, token in added.items()}
    spellings = {id: spelling for spelling, id in ids.items()}
    tokens = [spellings.get(id, f"[PAD{id}]") for id in range(max(rows, len(ids)))]

    def kind(token: str) -> int:
        if token in added:
            return gguf.TokenType.CONTROL if added[token]["special"] else gguf.TokenType.USER_DEFINED
        if not pre and re.fullmatch("<0x..>", token):
            return gguf.TokenType.BYTE
        return gguf.TokenType.NORMAL if token in ids else gguf.TokenType.UNUSED

    keys: Json = {"model": "gpt2" if pre else "llama", "pre": pre or "default", "tokens": tokens}
    keys["token_type"] = [int(kind(token)) for token in tokens]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if pre:
        keys["merges"] = [" ".join(merge) for merge in merges]
    else:
        scores = {"".join(merge): -float(rank) for rank, merge in enumerate(merges)}
        keys["scores"] = [scores.get(token, -1e6) for token in tokens]
        keys["metaspace.prepend_scheme"] = (file["pre_tokenizer"] or {}).get("prepend_scheme")
    for role in ("bos", "eos"):
        token = settings.get(f"{role}_token")
        keys[f"{role}_token_id"] = ids.get(token["content"] if isinstance(token, dict) else token)
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return keys | {"tokenizer.chat_template": settings.get("chat_template")}


def advice_keys(generation: Json) -> Json:
    names = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}
    return {f"general.sampling.{key}": generation.get(name) for name, key in names.items()}


# ---- Tensors ----


def transpose_grid(w: np.ndarray, before: int, down: int, across: int) -> np.ndarray:
    """Takes the rows as `before` grids of down x across runs, and transposes each grid."""
    return w.reshape(before, down, across, -1).swapaxes(1, 2).reshape(w.shape)


def read_floats(source: Path) -> Tensors:
    """The language model's tensors, with FP8 and MXFP4 decoded."""
    stored = {
        re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", name).replace("model.lm_head", "lm_head"): w
        for name, w in read_tensors(source)
        if not re.search("visual|vision|projector|activation_scale", name)
    }
    for name in list(stored):
        if found := re.fullmatch(r"(.*weight)_scale(_inv)?", name):
            scales, codes = np.atleast_2d(stored.pop(name)).astype(np.float32), stored[found[1]]
            for axis, size in enumerate(codes.shape):
                if scales.shape[axis] not in (1, size):
                    scales = scales.repeat(128, axis).take(range(size), axis)
            stored[found[1]] = codes.astype(np.float32) * scales
        elif name.endswith("_blocks"):
            pairs = stored.pop(name)
            powers: np.ndarray = stored.pop(name.replace("_blocks", "_scales")).astype(np.float32)
            codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*powers.shape, 32)
            values = np.array(gguf.quants.MXFP4.kvalues, np.float32)[codes] * 2 ** (powers[..., None] - 128)
            stored[name.removesuffix("_blocks")] = values.reshape(*powers.shape[:2], -1).swapaxes(1, 2)
    return stored


def change_delta_net(name: str, w: np.ndarray, c: Json) -> np.ndarray:
    """Qwen3-Next's value heads stay in their order, as those of a grid with one row do."""
    key_heads, value_heads = c["linear_num_key_heads"], c["linear_num_value_heads"]
    grid = (1, 1, value_heads) if c["model_type"] == "qwen3_next" else (1, key_heads, value_heads // key_heads)
    if re.search(r"in_proj_qkv|conv1d", name):
        w, values = w.squeeze(), 2 * key_heads * c["linear_key_head_dim"]
        return np.concatenate([w[:values], transpose_grid(w[values:], *grid)])
    if re.search(r"in_proj_[zab]|A_log|dt_proj", name):
        return transpose_grid(-np.exp(w.astype(np.float32)) if "A_log" in name else w, *grid)
    return transpose_grid(w.T, *grid).T if "out_proj" in name else w


def rope_divisors(rope: Json, head: int) -> np.ndarray:
    turns = rope["original_max_position_embeddings"] * rope["rope_theta"] ** (-np.arange(0, head, 2) / head) / 2 / np.pi
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return 1 / (kept + (1 - kept) / rope["factor"])


def stack_experts(tensors: Tensors, architecture: str) -> Iterator[tuple[str, np.ndarray]]:
    for name, w in tensors.items():
        suffix = ".bias" if name.endswith("_bias") else ".weight"
        if ".experts.0." in name:
            count = len(tensors[name.split("experts.")[0] + "gate.weight"])
            experts = [tensors[name.replace("experts.0.", f"experts.{e}.")] for e in range(count)]
            yield name.replace("experts.0.", "experts."), np.stack(experts)
        elif ".experts." not in name:
            yield name, w
        elif not re.search(r"experts\.\d", name):
            # gpt-oss's are transposed, and its gate and up alternate. Gemma 4's stay joined.
            name, alternates = name.removesuffix("_bias") + suffix, architecture == "gpt-oss"
            w = w.swapaxes(1, -1) if alternates else w
            if "gate_up" not in name or architecture == "gemma4":
                yield name, w
            else:
                gate, up = (w[:, ::2], w[:, 1::2]) if alternates else np.split(w, 2, axis=1)
                yield from [(name.replace("gate_up", "gate"), gate), (name.replace("gate_up", "up"), up)]


def cut_or_add(name: str, w: np.ndarray, c: Json) -> Tensors:
    """The tensors that the converter makes of one."""
    if "kv_b_proj" in name:
        keys, values = np.split(w.reshape(c["num_attention_heads"], -1, w.shape[1]), [c["qk_nope_head_dim"]], axis=1)
        return {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): values}
    if "in_proj_qkvz" in name:
        heads, size = c["linear_num_key_heads"], c["linear_key_head_dim"]
        woven = w.reshape(heads, -1, w.shape[1])
        parts = np.split(woven, [size, 2 * size, size + woven.shape[1] // 2], axis=1)
        *qkv, z = (part.reshape(-1, w.shape[1]) for part in parts)
        return {name.replace("qkvz", "qkv"): np.concatenate(qkv), name.replace("qkvz", "z"): z}
    if "qk_scale_factor" in c and "q_proj" in name:
        ones: np.ndarray = np.ones(c["head_dim"], np.float32)
        norms = {"q_norm": c["qk_scale_factor"] * ones, "k_norm": ones}
        return {name: w} | {name.replace("q_proj", norm): weights for norm, weights in norms.items()}
    return {name: w}


def change_values(name: str, w: np.ndarray, c: Json, architecture: str) -> np.ndarray:
    if architecture in ("llama", "smollm3", "mistral3", "muse-glimmer") and re.search("[qk]_proj", name):
        heads = c["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        return transpose_grid(w, heads, 2, len(w) // heads // 2)
    if "linear_attn" in name:
        return change_delta_net(name, w, c)
    if "norm" in name and checkpoints.adds_one(c, name):
        return w.astype(np.float32) + 1
    return w[0] if "shared_expert_gate" in name and architecture == "qwen35moe" else w


def name_finder(architecture: str, layers: int) -> Callable[[str], str]:
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    maps = [gguf.get_tensor_name_map(numbers[like], layers + 1) for like in NAMED_AS.get(architecture, [architecture])]
    by_hand = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
    by_hand |= {"linear_attn.in_proj_qkv.weight": "attn_qkv.weight", "linear_attn.in_proj_z.weight": "attn_gate.weight"}

    def find(name: str) -> str:
        if (found := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)) and found[2] in by_hand:
            return f"blk.{found[1]}.{by_hand[found[2]]}"
        if name.startswith("mtp."):
            return f"blk.{layers}.nextn.{MTP_NAMES[name.split('.')[1]]}.weight"
        name = re.sub("(sinks|layer_scalar)$", r"\1.weight", name).replace("correction_bias", "correction.bias")
        names: list[str] = [known for names in maps if (known := names.get_name(name, (".weight", ".bias")))]
        assert names, f"the package has no name for {name}"
        return names[0]

    return find


def convert_tensors(tensors: Tensors, c: Json, architecture: str) -> Iterator[tuple[str, np.ndarray]]:
    if rope_of(c)["rope_type"] == "llama3":
        yield "rope_freqs.weight", rope_divisors(rope_of(c), c["head_dim"])
    if architecture == "gemma4":  # a quarter of the pairs turn
        pairs = full_layer_sizes(c)[0] // 2
        yield "rope_freqs.weight", np.where(np.arange(pairs) < pairs // 4, 1, 1e30)

    layers = c["num_hidden_layers"]
    find_name = name_finder(architecture, layers)
    for name, w in stack_experts(tensors, architecture):
        name = name.replace("dt_bias", "dt_proj.bias").replace("mtp.layers.0.", f"model.layers.{layers}.")
        for part, values in cut_or_add(name, change_values(name, w, c, architecture), c).items():
            yield find_name(part), values


def join_tensors(tensors: Tensors) -> Tensors:
    """The converter may join matrices that read the same input."""
    joins = {"attn_qkv_gate": ["attn_qkv", "attn_gate"], "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"]}
    joins |= {"attn_qkv": ["attn_q", "attn_k", "attn_v"], "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"]}
    for joined, parts in joins.items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            names = [name.replace(parts[0], part) for part in parts]
            if all(each in tensors for each in names) and "exps.bias" not in name:
                pieces = [tensors.pop(each) for each in names]
                tensors[name.replace(parts[0], joined)] = np.concatenate(pieces, axis=int("exps" in joined))
    return tensors


# ---- Files ----


def as_it_is(_: str, w: np.ndarray) -> tuple[np.ndarray, Any]:
    return w.view(np.uint8), {"bfloat16": Type.BF16, "float16": Type.F16, "float32": Type.F32}[w.dtype.name]


def quantizing(kind: Any) -> Encoder:
    def encode(name: str, w: np.ndarray) -> tuple[np.ndarray, Any]:
        return as_it_is(name, w) if w.shape[-1] % 32 else (gguf.quantize(w, kind), kind)

    return encode


def write_file(path: Path, keys: Json, tensors: Tensors, encode: Encoder = as_it_is, **options: Any) -> Path:
    """A key whose value is None is left out. The options are those of gguf.GGUFWriter."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, keys.get("general.architecture", "llama"), **options)
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, w in tensors.items():
        if w.ndim == 1 or re.search("conv1d|gate_inp|bias", name):
            writer.add_tensor(name, np.ascontiguousarray(w, np.float32))
        else:
            data, kind = encode(name, np.ascontiguousarray(w))
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert(source: Path, pre: str = "qwen2") -> tuple[Json, Tensors]:
    """The keys and the tensors for write_file."""
    architecture, c = read_config(source)
    stored = read_floats(source)
    n_mtp = int(any(name.endswith(("mtp.fc.weight", "eh_proj.weight")) for name in stored))

    settings = load_json(source / "tokenizer_config.json")
    if (source / "chat_template.jinja").exists():
        settings["chat_template"] = (source / "chat_template.jinja").read_text()
    keys = {f"{architecture}.{key}": value for key, value in model_keys(c, architecture, n_mtp).items()}
    keys |= {"general.architecture": architecture} | advice_keys(load_json(source / "generation_config.json"))
    keys |= text_keys(load_json(source / "tokenizer.json"), settings, pre, c["vocab_size"])
    return keys, dict(convert_tensors(stored, c, architecture))


# ---- Fixtures ----

SEEDED = ["llama", "llama-biases", "smollm3", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"]
SEEDED += checkpoints.FAMILY_CASES
LARGER = ["llama", "qwen3-yarn", "qwen3_moe", "qwen3_5", "qwen3_5_moe"]
LARGER += [name for name in GOLDEN if name.startswith("families/")]
TINY: Json = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "tie_word_embeddings": True}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
TINY_HYBRID = checkpoints.HYBRID | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_hidden_layers": 2}
TINY_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "shared_expert_intermediate_size": 32}
TINY_HYBRID |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
TINY_GEMMA4 = checkpoints.GEMMA4 | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention"] + ["full_attention"] * 2,
}
TINY_GEMMA4 |= {"global_head_dim": 32, "num_kv_shared_layers": 1, "hidden_size_per_layer_input": 4}
TINY_GEMMA4 |= {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 32}
TINY_INDEXER = checkpoints.INDEXER | {"num_attention_heads": 2, "kv_lora_rank": 32, "qk_nope_head_dim": 32}
TINY_INDEXER |= {"v_head_dim": 16, "index_n_heads": 2, "index_head_dim": 32, "index_topk": 1, "n_routed_experts": 4}
TINY_SHAPES = [
    shape("llama", **TINY, rope_scaling=checkpoints.LLAMA3 | checkpoints.TRAINED),
    shape("qwen3_5_moe", **TINY | TINY_HYBRID),
    shape("qwen3_next", **TINY | TINY_HYBRID),
    shape("gemma4_text", **TINY | TINY_GEMMA4),
    shape("muse_glimmer_text", **TINY, sliding_window=1, qk_scale_factor=1.5, final_logit_softcapping=4.0),
    shape("gpt_oss", **TINY | checkpoints.OSS),
    shape("glm_moe_dsa", **TINY | TINY_INDEXER | {"first_k_dense_replace": 0}),
]


def write_fixtures(folder: Path) -> None:
    """Each has the expected.json of its source. Every other one has joined matrices, and is in shards."""
    sources = [folder.parent / "fixtures" / name for name in SEEDED]
    sources += [SHARED / "golden" / name for name in LARGER if name in GOLDEN]
    for i, source in enumerate(sources):
        keys, tensors = convert(source)
        target = folder / f"{i}-{source.name}"
        if i % 2:
            write_file(target / "model.gguf", keys, join_tensors(tensors), split_max_tensors=9)
        else:
            write_file(target / "model.gguf", keys, tensors)

        overrides = {"overrides": json.dumps(lost_settings(read_config(source)[1]))}
        (target / "expected.json").write_text(json.dumps(load_json(source / "expected.json") | overrides))


def write_fuzzer_inputs(folder: Path) -> None:
    for config in TINY_SHAPES:
        name = config["model_type"]
        keys, tensors = convert(checkpoints.write_case(folder / name, Case(config), 0))
        write_file(folder / f"{name}.gguf", keys, join_tensors(tensors), quantizing(Type.Q4_1))

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "aa", "▁a", "▁aa"]
    keys = {"model": "llama", "tokens": pieces, "token_type": [2, 3, 3] + [6] * 256 + [1] * 5, "scores": [1.0] * 264}
    write_file(folder / "pieces.gguf", {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, {})


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
    write_fuzzer_inputs(Path(sys.argv[1]) / "tiny")
