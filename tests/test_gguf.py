"""GGUF files, from the outside: their weights, their text, how one is chosen and fetched, and bad ones.

test_model.c holds a GGUF of each family to transformers' logits. test_gguf_families.py has what only some have.
"""

import gzip
import json
import shutil
import struct
import subprocess

import checkpoints
import gguf
import numpy as np
import pytest
import test_hub
import tokenizers
from checkpoints import EXPERTS, HYBRID, TOKEN_IDS, Case, shape
from paths import PONDER, SHARED, needs_shared
from serving import Server, check_logprobs
from test_hub import MODEL, NEW, OLD, hub, user  # noqa: F401
from test_tokenizer import CODE, EDGES, check_ids, mixture, train
from write_gguf import Type, as_it_is, convert, join_tensors, quantizing, text_keys, write_file

TEXT = bytes(range(32, 127))


def ponder(*arguments, stdin=b""):
    done = subprocess.run([PONDER, *map(str, arguments)], input=stdin, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def logprobs(model, *flags):
    with Server(model, *flags) as server:
        reply = server.post("/v1/completions", prompt=list(TEXT), max_tokens=0, echo=True, logprobs=0)
    return np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


@pytest.fixture
def qwen3(models):
    return convert(models / "qwen3")


# ---- Weights ----

# Rows of 256 take every type. A grid of 2 x 3 value heads is not its own transpose, and a head is a part of a block.
WIDE = {"hidden_size": 256, "intermediate_size": 256}
UNEVEN = HYBRID | WIDE | {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 32}
SHAPES = {
    "llama": shape("llama", **WIDE, tie_word_embeddings=True),
    "hybrid": shape("qwen3_5", **UNEVEN),
    "experts": shape("qwen3_5_moe", shared_expert_intermediate_size=256, **UNEVEN, **EXPERTS)
    | {"moe_intermediate_size": 256},
}
# The package cannot encode these. Each has the places of its F16 scales, and a size for them that keeps weights small.
MADE_UP = {Type.Q4_K: ([0, 2], 2e-4), Type.Q5_K: ([0, 2], 1e-4), Type.Q6_K: ([208], 4e-5)}
MADE_UP |= {Type.IQ4_XS: ([0], 5e-5), Type.IQ4_NL: ([0], 1e-3), Type.NVFP4: ([], 0)}


def encode_as(kind, name, w):
    if kind not in MADE_UP:
        return quantizing(kind)(name, w)[0]
    places, scale = MADE_UP[kind]
    rng = np.random.default_rng(list(name.encode()))
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (w.size // weights, size), np.uint8)
    if kind == Type.NVFP4:
        blocks[:, :4] %= 20  # its scales, in FP8
    for place in places:
        size = 1.5e-3 if place == 2 else scale  # the K types' minimums centre their codes
        blocks[:, place : place + 2] = (size * rng.uniform(0.3, 1, (len(blocks), 1))).astype(np.float16).view(np.uint8)
    return blocks.reshape(*w.shape[:-1], -1)


def test_value_heads_return_to_their_order(tmp_path):
    source = checkpoints.write_case(tmp_path / "source", Case(SHAPES["hybrid"]), 0)
    file = write_file(tmp_path / "model.gguf", *convert(source))
    assert np.abs(logprobs(file) - logprobs(source)).max() < 0.005


@pytest.mark.parametrize(
    ("name", "kind"),
    [("llama", Type[name]) for name in ("Q4_0", "Q4_1", "Q5_0", "Q8_0", "Q5_K", "IQ4_NL", "MXFP4")]
    + [("hybrid", Type[name]) for name in ("Q4_K", "Q6_K", "Q5_1", "NVFP4")]
    + [("experts", Type.IQ4_XS)],
    ids=lambda value: getattr(value, "name", value),
)
def test_each_type_of_block_runs_as_the_floats_that_the_package_decodes(tmp_path, name, kind):
    case = Case(SHAPES[name], gains={"embed": 0.15})
    keys, tensors = convert(checkpoints.write_case(tmp_path / "source", case, 0, mtp=name == "hybrid"))
    tensors = join_tensors(tensors)
    packed = write_file(tmp_path / "packed.gguf", keys, tensors, lambda *tensor: (encode_as(kind, *tensor), kind))
    floats = write_file(
        tmp_path / "floats.gguf", keys, tensors, lambda n, w: as_it_is(n, gguf.dequantize(encode_as(kind, n, w), kind))
    )

    # The fast kernels round their inputs to 8 bits.
    wanted = logprobs(floats)
    assert wanted.std() > 0.3 and np.abs(logprobs(packed, "--device", "plain") - wanted).max() < 0.01
    assert np.abs(logprobs(packed, "--speculate", "auto") - wanted).mean() < 0.1


def test_each_tensor_may_have_a_type_of_its_own(tmp_path):
    """As in published mixtures, even among matrices that run as one."""
    kinds = [Type.Q4_K, Type.F16, Type.Q6_K, Type.Q8_0, Type.F32, Type.IQ4_XS, Type.BF16]
    keys, tensors = convert(checkpoints.write_case(tmp_path / "source", Case(SHAPES["experts"]), 0))
    chosen = {name: kinds[i % len(kinds)] for i, name in enumerate(sorted(tensors))}

    def encode(name, w):
        return encode_as(chosen[name], name, w).view(np.uint8), chosen[name]

    mixed = write_file(tmp_path / "mixed.gguf", keys, tensors, encode)
    floats = write_file(
        tmp_path / "floats.gguf", keys, tensors, lambda n, w: as_it_is(n, gguf.dequantize(*encode(n, w)))
    )
    assert np.abs(logprobs(mixed) - logprobs(floats)).mean() < 0.1


def test_a_factor_kept_apart_scales_its_matrix_or_its_expert(tmp_path):
    keys, tensors = convert(checkpoints.write_case(tmp_path / "source", Case(SHAPES["experts"]), 0))
    plain = write_file(tmp_path / "plain.gguf", keys, tensors, quantizing(Type.Q8_0))
    for name, factors in {"blk.0.ssm_out": [4], "blk.1.ffn_up_exps": [1, 2, 4, 8, 0.5, 2]}.items():
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"] / np.float32(factors).reshape(-1, 1, 1).squeeze(
            0 if len(factors) == 1 else ()
        )
        tensors |= {f"{name}.scale": np.float32(factors), f"{name}.input_scale": np.float32([3])}
    apart = write_file(tmp_path / "apart.gguf", keys, tensors, quantizing(Type.Q8_0))
    assert np.abs(logprobs(apart, "--device", "plain") - logprobs(plain, "--device", "plain")).max() < 0.01


def test_moved_rows_are_quantized_at_load_as_the_source_s_are(models, tmp_path):
    file = write_file(tmp_path / "model.gguf", *convert(models / "smollm3"))
    assert np.array_equal(logprobs(file, "-q", "int8"), logprobs(models / "smollm3", "-q", "int8"))


# ---- Text ----

PUBLISHED = {"qwen3": "qwen2", "qwen3.5": "qwen35", "deepseek-v3": "deepseek-v3", "mistral-tekken": "tekken"}


@needs_shared
@pytest.mark.parametrize(
    ("path", "pre"),
    [(f"{name}/tokenizer", pre) for name, pre in PUBLISHED.items()]
    + [("mistral-7b/tokenizer", ""), ("mistral-7b/tokenizer.prepend", "")],
)
def test_ids_equal_those_of_the_published_tokenizer(tmp_path, path, pre):
    source = gzip.decompress((SHARED / "tokenizers" / f"{path}.json.gz").read_bytes()).decode()
    file = write_file(tmp_path / "vocabulary.gguf", text_keys(json.loads(source), {}, pre), {})
    reference = tokenizers.Tokenizer.from_str(source)
    for text in [CODE + mixture(1, 20000), *(EDGES[:4] if not pre else [])]:
        ids = check_ids(file, reference, text)
    decoded = ponder("tokenize", file, "--decode", stdin=json.dumps(ids).encode()).decode()
    assert decoded == reference.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("kind", "pre"),
    [("llama3", "llama-bpe"), ("llama3", "smaug-bpe"), ("smol", "smollm"), ("qwen-marks", "qwen35")]
    + [("llama3", "glm4"), ("gpt-oss", "gpt-4o"), ("gpt-oss", "llama4"), ("tekken", "pixtral")],
)
def test_ids_equal_those_of_a_tokenizer_trained_here(tmp_path, kind, pre):
    source = json.loads(train(kind))
    flags = ("lstrip", "rstrip", "single_word", "normalized")  # which a GGUF cannot hold
    source["added_tokens"] = [token | dict.fromkeys(flags, False) for token in source["added_tokens"]]
    file = write_file(tmp_path / "vocabulary.gguf", text_keys(source, {}, pre), {})
    check_ids(file, tokenizers.Tokenizer.from_str(json.dumps(source)), CODE + mixture(2, 20000))


def test_scores_rank_sentencepiece_s_merges(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "ab", "bc"]
    keys = {"model": "llama", "tokens": pieces, "token_type": [2, 3, 3] + [6] * 256 + [1] * 6}
    for scores, wanted in [([-1.0, -2.0], ["▁", "ab", "c"]), ([-2.0, -1.0], ["▁", "a", "bc"])]:
        named = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"scores": [0.0] * 263 + scores}).items()}
        ids = json.loads(ponder("tokenize", write_file(tmp_path / "v.gguf", named, {}), stdin=b"abc!</s>"))
        assert [pieces[id] for id in ids] == [*wanted, "<0x21>", "</s>"]


def test_stop_ids_bos_templates_and_advice_come_from_the_file(models, tmp_path):
    keys, tensors = convert(models / "mimic")
    keys |= {"tokenizer.ggml.eot_token_id": ord("#"), "tokenizer.chat_template.tool_use": "{{ bos_token }}tools"}
    keys |= {"tokenizer.ggml.bos_token_id": TOKEN_IDS["<|im_start|>"], "tokenizer.ggml.add_bos_token": True}
    with Server(write_file(tmp_path / "model.gguf", keys, tensors)) as server:
        assert server.encode("a") == [TOKEN_IDS["<|im_start|>"], ord("a")]
        for stop in (ord("#"), TOKEN_IDS["<|im_end|>"], TOKEN_IDS["<|endoftext|>"]):
            reply = server.post("/v1/completions", prompt=server.dictate_ids([*b"Hi", stop]), max_tokens=9)
            assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("Hi", "stop")

    request = {"messages": [{"role": "user", "content": "Hi"}]}
    with_tools = request | {"tools": [{"type": "function", "function": {"name": "f"}}]}
    usual = ponder("template", models / "mimic", stdin=json.dumps(request).encode())
    assert ponder("template", tmp_path, stdin=json.dumps(request).encode()) == usual
    assert ponder("template", tmp_path, stdin=json.dumps(with_tools).encode()).strip() == b"<|im_start|>tools"


def test_advice_on_sampling_is_taken(qwen3, tmp_path):
    def reply(advice, *flags):
        file = write_file(tmp_path / "model.gguf", qwen3[0] | advice, qwen3[1])
        return ponder("run", file, "Hi", "--max-tokens", 24, "--seed", 1, "--threads", 1, *flags)

    greedy = reply({}, "--temperature", 0)
    assert reply({}) != greedy
    for key, value in {"temp": 0.0, "top_k": 1, "top_p": 0.001, "min_p": 1.0}.items():
        assert reply({f"general.sampling.{key}": value}) == greedy


# ---- Which file ----


def test_a_model_is_a_file_any_shard_or_a_folder(models, qwen3, tmp_path):
    write_file(tmp_path / "one" / "Model.GGUF", *qwen3)
    write_file(tmp_path / "one" / "mmproj-F16.gguf", {"general.architecture": "clip"}, {})
    shutil.copy(models / "llama" / "config.json", tmp_path / "one")  # as some repositories have
    write_file(tmp_path / "cut" / "m.gguf", *qwen3, split_max_tensors=12, small_first_shard=True)
    wanted = json.loads(ponder("perplexity", tmp_path / "one" / "Model.GGUF", "--json", stdin=TEXT))["perplexity"]
    for model in ("one", "cut", "cut/m-00003-of-00004.gguf"):
        assert json.loads(ponder("perplexity", tmp_path / model, "--json", stdin=TEXT))["perplexity"] == wanted
    with Server(tmp_path / "cut") as server:
        check_logprobs(server, models / "qwen3", largest=0.05, rms=0.01)


@pytest.mark.parametrize("flags", [["--suite", "tokenizer"], ["--suite", "stream"], ["--load-format", "dummy"]])
def test_bench_takes_a_gguf(qwen3, tmp_path, flags):
    file = write_file(tmp_path / "model.gguf", *qwen3)
    assert json.loads(ponder("bench", file, "--json", "--threads", 1, *flags, stdin=TEXT).splitlines()[0])


SHARDS = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
NAMES = [
    "m-UD-Q4_K_M.gguf",
    "m-Q4_K_M.gguf",
    "m-BF16.gguf",
    "m.f16.gguf",
    "m-IQ3_XXS.gguf",
    *SHARDS,
    "m-UD-Q6_K_XL.gguf",
]
FILES = {name: name.encode() * 999 for name in [*NAMES, "mmproj-F32.gguf", "../m-Q5_0.gguf", "README.md"]}


def ggufs(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.gguf")}


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        (":Q4_K_M", [NAMES[1]]),
        (":ud-q4_k_m", [NAMES[0]]),
        (":F16", ["m.f16.gguf"]),
        (":Q8_0", SHARDS),
        (":Q6_K_XL", NAMES[-1:]),
        ("", [NAMES[1]]),
    ],
)
def test_a_tag_fetches_only_its_files_and_then_needs_no_network(hub, user, tag, names):  # noqa: F811
    hub.commits[OLD] = FILES
    assert user.pull(MODEL + tag) == user.folder / names[0]
    assert ggufs(user.folder) == {name: FILES[name] for name in names}
    hub.requests.clear()
    assert user.pull(MODEL + tag) == user.folder / names[0] and not hub.requests


def test_a_repository_with_no_tag_may_have_a_config_or_one_file_or_no_clear_choice(hub, user):  # noqa: F811
    hub.commits[OLD] = {"config.json": b"{}", "m-Q5_K_M.gguf": b"5", "m-Q6_K.gguf": b"6"}
    assert f"Choose one as {MODEL}:TAG, from: Q5_K_M, Q6_K" in user.error()
    del hub.commits[OLD]["m-Q5_K_M.gguf"]
    assert user.pull() == user.pull(user.folder) == user.folder / "m-Q6_K.gguf"


def test_a_file_that_is_here_does_not_hide_a_better_match(hub, user):  # noqa: F811
    hub.commits[OLD] = FILES
    assert [user.pull(f"{MODEL}:{tag}").name for tag in ("UD-Q4_K_M", "Q4_K_M")] == NAMES[:2]


def test_a_gguf_does_not_take_the_place_of_safetensors(hub, user):  # noqa: F811
    hub.commits[OLD] |= FILES
    assert user.pull(MODEL + ":BF16") == user.pull(f"{user.folder}:bf16") == user.folder / "m-BF16.gguf"
    assert user.pull() == user.pull(user.folder) == user.folder and (user.folder / test_hub.WEIGHTS).exists()


def test_a_tag_that_cannot_be_had_is_refused_before_any_download(hub, user):  # noqa: F811
    assert "has no GGUF file of a model" in user.error(MODEL + ":Q4_K_M")
    hub.commits[OLD] = FILES
    for tag in ("Q4_K", "F32", "Q5_0"):
        assert f"the tag {tag}. It has: UD-Q4_K_M, Q4_K_M, BF16, f16, IQ3_XXS, Q8_0" in user.error(f"{MODEL}:{tag}")
    assert "1 to 3 bits" in user.error(MODEL + ":IQ3_XXS")
    assert "has no such model" in user.error("owner/other:Q4_K_M")
    assert "HF_HUB_OFFLINE" in user.error(MODEL + ":Q4_K_M", env={"HF_HUB_OFFLINE": "1"})
    assert "there is no file owner/m.gguf" in user.error("owner/m.gguf")
    assert not user.folder.exists()


def test_shards_resume_from_the_commit_that_they_began_with(hub, user):  # noqa: F811
    hub.commits[OLD] = FILES
    hub.cut(SHARDS[1])
    assert "run again to resume" in user.error(MODEL + ":Q8_0")
    hub.publish({name: data[::-1] for name, data in FILES.items()})
    user.pull(MODEL + ":Q8_0")
    assert ggufs(user.folder) == {name: FILES[name] for name in SHARDS}
    assert hub.bodies(SHARDS[1]) == [None, f"bytes={len(FILES[SHARDS[1]]) // 2}-"]
    assert user.pull(MODEL + ":BF16").read_bytes() == hub.commits[NEW]["m-BF16.gguf"]


def test_a_file_that_llama_cpp_fetched_is_used_where_it_lies(hub, user):  # noqa: F811
    cache = user.home / ".cache/huggingface/hub/models--owner--model"
    test_hub.write(cache / "snapshots" / OLD, {"m-Q4_K_M.gguf": b"4"})
    test_hub.write(cache / "refs", {"main": OLD.encode()})
    assert user.pull(MODEL + ":Q4_K_M") == cache / "snapshots" / OLD / "m-Q4_K_M.gguf" and not hub.requests


# ---- Bad files ----


def refusal(model, *flags):
    command = [PONDER, "run", model, "hi", "--device", "cpu", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and not done.stdout, done
    return done.stderr


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "gemma2"}, "the architecture gemma2 is not supported. These are: llama, smollm3"),
        ({"general.architecture": "clip"}, "(mmproj)"),
        ({"general.architecture": "llama", "llama.expert_count": 8}, "Mixtral"),
        ({"tokenizer.ggml.pre": "falcon"}, "the split pattern falcon (tokenizer.ggml.pre) is not supported"),
        ({"tokenizer.ggml.pre": None}, "the split pattern (none)"),
        ({"tokenizer.ggml.model": "t5"}, "the tokenizer model t5"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "normalizer.lowercase is not supported"),
        ({"tokenizer.ggml.merges": ["no such"]}, "needs a token that the vocabulary lacks"),
        ({"qwen3.rope.scaling.type": "longrope"}, "RoPE scaling of the type longrope"),
        ({"qwen3.rope.dimension_count": 32}, "rope.dimension_count"),
        ({"qwen3.attention.causal": False}, "cannot write text"),
        ({"qwen3.embedding_length": 128}, "does not have the shape"),
        ({"qwen3.block_count": 1}, "tensor blk.1.attn_k.weight is no part of the architecture"),
        ({"prism.hadamard.version": 1}, "rotated"),
        ({"split.count": 2}, "it is shard 1 of 2, and must be named so"),
        ({"general.alignment": 48}, "no power of two"),
    ],
)
def test_what_a_key_asks_for_in_vain_is_refused_by_name(qwen3, tmp_path, keys, message):
    assert message in refusal(write_file(tmp_path / "model.gguf", qwen3[0] | keys, qwen3[1]))


def test_damage_is_refused_by_name(qwen3, tmp_path):
    file = write_file(tmp_path / "model.gguf", *qwen3, quantizing(Type.Q4_0))
    whole = file.read_bytes()
    entry = whole.index(b"token_embd.weight") + len("token_embd.weight")  # a rank, two sizes, a type, an offset
    tokens = whole.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens")  # two types, a count, a length

    def patched(at, form, value):
        return whole[:at] + struct.pack(form, value) + whole[at + struct.calcsize(form) :]

    cases = [
        (whole[:-100], "it is cut short: tensor"),
        (whole[: entry + 6], "cut short within its header"),
        (whole[:10], "cut short"),
        (whole + bytes(64), "bytes follow the last tensor"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"tjgg" + whole[4:], "the format from before GGUF"),
        (b"<!DO" + whole[4:], "not a GGUF file"),
        (patched(4, "<I", 1), "GGUF version 1 is not supported"),
        (patched(4, ">I", 3), "big-endian"),
        (patched(8, "<Q", 2**62), "The limits are"),
        (patched(tokens + 8, "<Q", 2**30), "a length there is wrong"),
        (patched(tokens + 16, "<Q", 2**64 - 8), "a length there is wrong"),
        (patched(entry, "<I", 5), "5 dimensions"),
        (patched(entry + 4, "<Q", 80), "no whole number of Q4_0 blocks"),
        (patched(entry + 12, "<Q", 2**61), "impossible shape"),
        (patched(entry + 12, "<Q", 300), "a gap or an overlap"),
        (patched(entry + 20, "<I", 99), "the type 99 (unknown)"),
    ]
    narrow = [kind for kind in Type if kind.name.lstrip("IT")[:3] in ("Q1_", "Q2_", "Q3_")]
    cases += [(patched(entry + 20, "<I", kind), f"is {kind.name}. Types of 1 to 3 bits") for kind in narrow]
    assert len(narrow) >= 11
    for data, message in cases:
        file.write_bytes(data)
        assert message in refusal(file) and str(file) in refusal(file)


def test_a_missing_or_misplaced_shard_is_named(qwen3, tmp_path):
    write_file(tmp_path / "m.gguf", *qwen3, split_max_tensors=12)
    first, second, third = sorted(tmp_path.iterdir())
    third.rename(second)
    assert f"{second}: it is shard 3 of 3" in refusal(tmp_path)
    second.unlink()
    assert f"{second}: shard 2 of 3 is missing" in refusal(first)
    first.rename(third)
    assert f"{first}: shard 1 of 3 is missing" in refusal(tmp_path)
