"""Writes each fuzz target's first inputs to FOLDER/NAME/, and the words for mutate.c to FOLDER/NAME.words.

    PYTHONPATH=tests python tests/fuzz/seeds.py FOLDER

Short inputs are in NAME.seeds, between lines of "----". Checkpoints are made here, as small as they can be.
"""

import json
import re
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import checkpoints
import gguf
import write_gguf
import write_quantized
from checkpoints import Case, Json, Tensors
from paths import SHARED

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent

# ---- Words: the strings in each parser's source ----

SOURCES = {
    "schema": "lib/demand.c lib/logic.c lib/resolver.c lib/schema.c lib/string_formats.c lib/values.c",
    "reply": "lib/syntax.c lib/calls.c lib/literal.c",
    "jinja": "lib/jinja.c",
    "gguf": "load/gguf*.c",
    "config": "load/config.c load/families.c load/layers.c load/rope.c load/scheme.c load/sizes.c",
    "request": "api/anthropic_request.c api/responses_request.c api/options.c api/openai.c api/thinking.c api/parts.c "
    "api/messages.c api/toolbox.c api/blocks.c api/structured.c api/tokens.c lib/syntax.c",
    "template": "lib/syntax.c api/trial*.c api/render.c",
    "http": "lib/http.c",
    "hub": "load/remote.c load/files.[ch] load/model_name.c load/gguf_choice.c load/verify.c",
    "stored": "api/trace_compare.c api/trace_file.c load/safetensors.c",
    "terminal": "api/flags.c api/pasted.c api/repl.c api/messages.c",
    "text_files": "load/text_files.c load/tokenizer_pair.c",
    "tokenizer_json": "load/tokenizer_json.c",
    "weights": "load/*weights.c load/evidence.c load/names.c load/quantized.c load/safetensors.c load/scheme.c",
}


def words_in(patterns: str) -> list[str]:
    """A string may hold JSON, whose own strings count too."""
    text = "".join(path.read_text() for pattern in patterns.split() for path in sorted(ROOT.glob(pattern)))
    strings = re.findall(r"""(?<=["'`])[^\s"'`\\%]{1,48}(?=\\?["'`])""", re.sub("#include.*", "", text))
    flags = re.findall(r"--[a-z][a-z-]+", text) if "flags.c" in patterns else []
    return sorted({*strings, *flags})


# ---- Seeds ----


def compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def spell_files(options: Json, files: dict[str, Any]) -> bytes:
    """As write_files reads them. What is not bytes is written as JSON."""
    parts = [f"\n== {name}\n".encode() + (c if isinstance(c, bytes) else compact(c)) for name, c in files.items()]
    return compact(options) + b"".join(parts)


DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float8_e4m3fn": "F8_E4M3", "uint8": "U8"}
DTYPES |= {"int32": "I32", "uint32": "U32", "int64": "I64"}


def header_of(tensors: Tensors, has_their_data: bool = False) -> Json:
    """Some tensors' values are checked, so they can stay only where all the data is to be theirs."""
    checked = () if has_their_data else (".g_idx", ".weight_shape")
    kept = {name: t for name, t in tensors.items() if not name.endswith(checked)}
    return {name: {"dtype": DTYPES[t.dtype.name], "shape": t.shape} for name, t in kept.items()}


def in_turn(number: int) -> Json:
    """The options of checkpoint.h."""
    return {
        "cpu": number % 2 == 1,
        "quantization": ["none", "int8", "none", "none", "fp8", "none"][number % 6],
        "mtp": True,
    }


SMALLER = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "vocab_size_per_layer_input": 8}


def smaller(config: Json) -> Json:
    sizes = SMALLER | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "moe_intermediate_size": 32}
    return {key: sizes.get(key, value) for key, value in config.items()}


def configs() -> Iterator[bytes]:
    for number, case in enumerate(checkpoints.CASES.values()):
        config = smaller(case.config)
        if config["model_type"].startswith(("qwen3_5", "muse")):
            config = checkpoints.as_language_half(config, {})[0]
        options = in_turn(number) | ({"quantization": "int4"} if number % 10 == 0 else {})
        yield spell_files(options, {"config.json": config})
    for number, form in enumerate(write_quantized.FORMATS.values()):
        config = smaller(checkpoints.shape("llama", num_hidden_layers=1, quantization_config=form.config))
        yield spell_files(in_turn(number), {"config.json": config | {"hidden_size": 128, "intermediate_size": 128}})


def few_tokens(tensors: Tensors) -> Tensors:
    return {name: t[:8] if "embed_tokens" in name or "lm_head" in name else t for name, t in tensors.items()}


def weights() -> Iterator[bytes]:
    def spell(number: int, config: Json, tensors: Tensors, data: bytes | None = None) -> bytes:
        content = compact(header_of(tensors, data is not None)) + b"\n" + (data or b"<<<<")
        return spell_files(in_turn(number), {"config.json": config, "model.safetensors": content})

    # One of each family and of each layout, and one with an MTP head.
    cases = {(case.config["model_type"], case.fp8, case.mxfp4): case for case in checkpoints.CASES.values()}
    for number, case in enumerate(cases.values()):
        config = smaller(case.config)
        case = replace(case, config=config | {"vocab_size_per_layer_input": checkpoints.VOCAB}, outliers=False)
        has_head = config["model_type"] == "qwen3_5"
        yield spell(number, config, few_tokens(checkpoints.stored_and_exact(case, 0, has_head)[0]))

    dense = checkpoints.shape("llama", vocab_size=8, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    dense |= {"num_attention_heads": 1, "num_key_value_heads": 1, "tie_word_embeddings": True}
    sparse = dense | {
        "model_type": "qwen3_moe",
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 64,
    }
    for number, (name, form) in enumerate(write_quantized.FORMATS.items()):
        config = sparse if name in ("mlx", "nvfp4") else dense
        floats = few_tokens(checkpoints.make_weights(Case(config), 0))
        tensors = write_quantized.quantized_and_exact(config, form, floats)[0]
        config = config | {"quantization" if form.is_mlx else "quantization_config": form.config}
        yield spell(number, config, tensors, {"gptq-8": bytes(1), "w8a16": struct.pack("<q", 64)}.get(name))


def describe_gguf(number: int, keys: Json, tensors: Tensors, kind: int) -> bytes:
    """Matrices take the type `kind`, if their rows are whole blocks of it."""
    block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)][0]
    entries = {}
    for name, w in tensors.items():
        stays = w.ndim == 1 or w.shape[-1] % block or re.search("conv1d|gate_inp|bias", name)
        entries[name] = [0 if stays else kind, *reversed(w.shape)]
    kept = {key: value for key, value in keys.items() if value is not None}
    return compact(in_turn(number) | {"keys": kept, "tensors": entries}) + b"\n<<<<"


def gguf_files() -> Iterator[bytes]:
    wide = checkpoints.shape("qwen3", **write_gguf.TINY | {"hidden_size": 256})
    others = [checkpoints.CASES[name].config for name in ("gemma3", "ministral3", "glm4_moe-fp8", "smollm3")]
    shapes = [*write_gguf.TINY_SHAPES, *(c | write_gguf.TINY | {"quantization_config": None} for c in others)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, config in enumerate([*shapes, wide]):
            keys, tensors = write_gguf.convert(checkpoints.write_case(folder / str(number), Case(config), 0))
            if number == 0:
                yield write_gguf.write_file(folder / "whole.gguf", keys, tensors).read_bytes()
                yield describe_gguf(number, keys, tensors, 8)

            # A vocabulary would be most of an input, and so take most of the changes.
            keys = {key: value for key, value in keys.items() if not key.startswith("tokenizer")}
            keys |= {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2"}
            kinds = [12, 13, 14, 23, 40] if config is wide else [[2, 3, 6, 7, 20, 39, 30, 1][number % 8]]
            for kind in kinds:
                yield describe_gguf(number, keys, write_gguf.join_tensors(tensors) if number % 2 else tensors, kind)

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "aa", "▁a", "▁aa"]
    text: Json = {"tokens": pieces, "token_type": [2, 3, 3] + [6] * 256 + [1] * 5, "bos_token_id": 1, "eos_token_id": 2}
    for more in ({"model": "llama", "scores": [1.0] * 264}, {"model": "gemma4", "merges": ["a a", "▁ a"]}):
        yield describe_gguf(0, {f"tokenizer.ggml.{key}": value for key, value in (text | more).items()}, {}, 0)


def templates() -> list[bytes]:
    """The project's own, and the published ones where there is a ../shared."""
    own = sorted(checkpoints.DATA.rglob("*.jinja"))
    return [path.read_bytes() for path in own + sorted((SHARED / "templates").rglob("*.jinja"))]


def short_templates() -> Iterator[bytes]:
    return (template for template in templates() if len(template) < 5000)


def conversations() -> Iterator[bytes]:
    """For each template, one that needs most of the mends."""
    calls = [{"id": name, "function": {"name": name, "arguments": text}} for name, text in (("f", "{}"), ("g", '{"a'))]
    turns = [("system", "s"), ("developer", "d"), ("assistant", "<think>r</think>a"), ("user", "u"), ("user", "<|im_")]
    messages: list[Json] = [{"role": role, "content": content} for role, content in turns]
    messages += [{"role": "assistant", "content": "b", "reasoning_content": "r\n", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": name, "content": "t"} for name in "gfh"]
    messages += [{"role": "system", "content": "s"}, {"role": "user", "content": ""}]
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": {"enum": [1], "default": 1}}}}}]
    for number in range(len(templates())):
        yield bytes([ord("0"), 32 + number]) + b"\n" + compact({"messages": messages, "tools": tools})


def flag_lines() -> Iterator[bytes]:
    """The flags of other engines, whose values are read by code of their own."""
    for name in re.findall(r'"(--[a-z-]+)"', (ROOT / "api/pasted.c").read_text()):
        yield f"0\nm\n{name}\n1".encode()


def hub_answers() -> Iterator[bytes]:
    """From a mirror that announces no hash, so that each file's format must speak for it."""
    header = compact({"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}})
    key, value = b"general.architecture", b"llama"
    files = {
        "config.json": compact(checkpoints.shape("llama")),
        "tokenizer.json": b"{}",
        "chat_template.jinja": b"{{ a }}",
        "model.safetensors": struct.pack("<Q", len(header)) + header + b"data",
        "main": compact({"siblings": [{"rfilename": "m-Q8_0.gguf"}]}),
        "m-Q8_0.gguf": b"GGUF" + struct.pack("<IQQQ20sIQ5s", 3, 0, 1, len(key), key, 8, len(value), value),
    }
    replies = {name: b"HTTP/1.1 200 OK\nContent-Length: @\n\n" + body for name, body in files.items()}
    for name in (b"o/m", b"o/m:q8_0"):
        yield name + spell_files({}, replies).removeprefix(b"{}")


def tiny_model() -> bytes:
    config = checkpoints.shape("qwen3", **write_gguf.TINY)
    tensors = header_of(checkpoints.make_weights(Case(config), 0))
    settings = {"eos_token": "<|im_end|>", "chat_template": (checkpoints.DATA / "chat.jinja").read_text()}
    files = {"config.json": config, "tokenizer.json": checkpoints.tokenizer_file(), "tokenizer_config.json": settings}
    numbers = (0.3 * checkpoints.noise("tiny", 0, 1001)).astype(checkpoints.BF16).tobytes()
    return spell_files({}, files | {"model.safetensors": compact(tensors) + b"\n" + numbers})


MADE: dict[str, Callable[[], Iterator[bytes]]] = {"config": configs, "weights": weights, "gguf": gguf_files}
MADE |= {"template": short_templates, "jinja": short_templates, "request": conversations, "terminal": flag_lines}
MADE |= {"hub": hub_answers}


def main(folder: Path) -> None:
    for listed in HERE.glob("*.seeds"):
        name = listed.stem
        seeds = re.split(rb"(?m)^----\n", listed.read_bytes()) + (list(MADE[name]()) if name in MADE else [])
        (folder / name).mkdir(parents=True)
        for number, seed in enumerate(seeds):
            (folder / name / f"{number:03}").write_bytes(seed)
        (folder / f"{name}.words").write_text("\n".join(words_in(SOURCES.get(name, ""))))

    # For service.h and request.c.
    (folder / "tiny.files").write_bytes(tiny_model())
    (folder / "templates").mkdir()
    for number, template in enumerate(templates()):
        (folder / "templates" / f"{number}.jinja").write_bytes(template)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
