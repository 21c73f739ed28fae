"""GGUF files of the families beyond Llama's and Qwen's: quantized, in their older forms, refused, and their text.

test_model.c holds each one's file of floats to transformers' logits. Here other files are held to such files.
"""

import functools
import gzip
import json
import struct

import checkpoints
import gguf
import numpy as np
import pytest
import tokenizers
from checkpoints import CASES, Case, shape
from paths import SHARED, needs_shared
from serving import Server
from test_gguf import TEXT, logprobs, ponder, refusal
from test_tokenizer import CODE, EDGES, check_ids, mixture, train
from write_gguf import TINY, Type, as_it_is, convert, quantizing, read_floats, text_keys, write_file

converted = functools.cache(convert)


def perplexity(model, *flags):
    return json.loads(ponder("perplexity", model, "--json", "--threads", 1, *flags, stdin=TEXT))["perplexity"]


def write_changed(path, source, changes, tensors=None):
    """The changes are to keys, named without their architecture. A tensor or a key that is None is left out."""
    keys, stored = converted(source)
    keys = keys | {f"{keys['general.architecture']}.{key}": value for key, value in changes.items()}
    return write_file(path, keys, {name: w for name, w in (stored | (tensors or {})).items() if w is not None})


# ---- Weights ----


@pytest.mark.parametrize(
    ("name", "kind"),
    [("gemma4-e", "Q8_0"), ("gemma4-moe", "Q4_0"), ("muse_glimmer", "Q4_0"), ("gpt_oss", "MXFP4")]
    + [("qwen3_next-fp8", "Q8_0"), ("deepseek_v32", "Q4_0")],
)
def test_quantized_weights_run_as_the_floats_that_the_package_decodes(tmp_path, name, kind):
    # With rows of 64, latent attention's K is quantized too.
    config = CASES[name].config | ({"qk_nope_head_dim": 64, "index_topk": 128} if "deepseek" in name else {})
    config.pop("quantization_config", None)
    keys, tensors = convert(checkpoints.write_case(tmp_path / "source", Case(config, gains=CASES[name].gains), 0))
    encode = quantizing(Type[kind])

    def decoded(name, w):
        return as_it_is(name, w if w.shape[-1] % 32 else gguf.dequantize(*encode(name, w)))

    packed = write_file(tmp_path / "packed.gguf", keys, tensors, encode)
    wanted = logprobs(write_file(tmp_path / "floats.gguf", keys, tensors, decoded))

    # The fast kernels round their inputs to 8 bits.
    assert wanted.std() > 0.3 and np.abs(logprobs(packed, "--device", "plain") - wanted).max() < 0.01
    assert np.abs(logprobs(packed) - wanted).mean() < 0.1


@pytest.mark.parametrize(("layers", "scalar"), [(6, 8), (62, 16)])
def test_gemma_3_s_scale_is_its_head_s_but_in_the_27b(tmp_path, layers, scalar):
    sizes = TINY | {"num_hidden_layers": layers, "head_dim": 8, "query_pre_attn_scalar": scalar}
    config = shape("gemma3_text", **sizes | checkpoints.GEMMA)
    source = checkpoints.write_case(tmp_path / "source", Case(config, gains={"embed": 0.15, "q_norm": 5}), 0)
    wanted = perplexity(source)
    assert perplexity(write_file(tmp_path / "model.gguf", *convert(source))) == pytest.approx(wanted, 1e-4)
    assert perplexity(source, "--hf-overrides", '{"query_pre_attn_scalar": 12}') != pytest.approx(wanted, 1e-3)


def test_gemma_s_embedding_table_may_have_lost_its_spare_rows(models, tmp_path):
    """The converter cuts them from that table, and not from the one for each layer."""
    source = models / "gemma4-e"
    tables = {name: w[:320] for name, w in converted(source)[1].items() if "token_embd" in name}
    both = write_changed(tmp_path / "both.gguf", source, {}, tables)
    one = write_changed(tmp_path / "one.gguf", source, {}, {"token_embd.weight": tables["token_embd.weight"]})
    assert perplexity(one) == perplexity(both)


# ---- Older forms ----


@pytest.mark.parametrize(
    ("name", "older", "newer"),
    [
        ("gpt_oss", {"rope.scaling.yarn_truncate": None}, {}),
        ("gpt_oss", {"rope.scaling.type": None, "rope.scaling.factor": None}, {"rope.scaling.factor": 1.0}),
        ("gpt_oss", {"attention.sliding_window": None}, {"attention.sliding_window": 4096}),
        ("ministral3", {"rope.scaling.type": "none"}, {"rope.scaling.factor": 1.0}),
        ("muse_glimmer", {"attention.sliding_window_pattern": 2}, {}),
        ("muse_glimmer", {"final_logit_softcapping": None}, {"final_logit_softcapping": 0.0}),
        ("glm_moe_dsa", {"attention.indexer.types": None}, {}),
        ("glm4_moe_lite", {"expert_group_count": None, "expert_group_used_count": None}, {}),
        ("glm4_moe_lite", {"expert_weights_scale": None}, {"expert_weights_scale": 1.0}),
    ],
)
def test_a_missing_key_means_what_it_does_in_llama_cpp_or_in_the_model(models, tmp_path, name, older, newer):
    wanted = perplexity(write_changed(tmp_path / "newer.gguf", models / name, newer))
    assert perplexity(write_changed(tmp_path / "older.gguf", models / name, older)) == pytest.approx(wanted, 1e-6)


def test_the_first_files_of_glm_5_2_do_not_say_which_indexers_are_used(tmp_path):
    config = CASES["glm_moe_dsa"].config | {"num_hidden_layers": 8, "indexer_types": ["full"] * 8, "index_topk": 8}
    source = checkpoints.write_case(tmp_path / "source", Case(config | {"hidden_size": 32}), 0)

    def with_types(types, context):
        changes = {"attention.indexer.types": types, "context_length": context}
        return perplexity(write_changed(tmp_path / "model.gguf", source, changes), "--max-model-len", 256)

    some = with_types([True, True, True, False, False, False, True, False], 4096)
    assert with_types(None, 1 << 20) == some != with_types(None, 4096)


def test_latent_attention_s_matrices_may_be_whole(models, tmp_path):
    source = models / "deepseek_v3-fp8"
    tensors = {}
    for layer in (0, 1):
        tensors[f"blk.{layer}.attn_kv_b.weight"] = read_floats(source)[
            f"model.layers.{layer}.self_attn.kv_b_proj.weight"
        ]
        tensors |= {f"blk.{layer}.attn_k_b.weight": None, f"blk.{layer}.attn_v_b.weight": None}
    keys = {
        "head_count_kv": 5,
        "key_length": 48 + 32,
        "value_length": 80,
        "key_length_mla": None,
        "value_length_mla": None,
    }
    older = write_changed(tmp_path / "older.gguf", source, {f"attention.{key}": n for key, n in keys.items()}, tensors)
    assert perplexity(older) == perplexity(write_changed(tmp_path / "newer.gguf", source, {}))


def test_qwen3_next_s_inputs_may_be_woven(models, tmp_path):
    source = models / "qwen3_next-fp8"
    tensors = {"blk.0.ssm_in.weight": read_floats(source)["model.layers.0.linear_attn.in_proj_qkvz.weight"]}
    tensors |= {"blk.0.attn_qkv.weight": None, "blk.0.attn_gate.weight": None}
    older = write_changed(tmp_path / "older.gguf", source, {}, tensors)
    assert perplexity(older) == perplexity(write_changed(tmp_path / "newer.gguf", source, {}))


# ---- Refusals ----


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("glm4_moe_lite", {"expert_gating_func": 1}, {}, "expert_gating_func is 1, a softmax as in DeepSeek-V2"),
        ("glm4_moe_lite", {}, {"blk.1.exp_probs_b.bias": None}, "DeepSeek-V2"),
        ("glm4_moe_lite", {"attention.temperature_scale": 0.1}, {}, "attention.temperature_scale is 0.1"),
        ("glm4_moe_lite", {}, {"blk.0.indexer.k_norm.bias": np.ones(8)}, "no part of the architecture deepseek2"),
        ("glm4_moe_lite", {}, {"blk.0.attn_v_b.weight": None}, "no tensor model.layers.0.self_attn.v_b_proj"),
        ("ministral3", {"expert_count": 8}, {}, "the architecture mistral3 with experts"),
        ("ministral3", {"rope.scaling.alpha": 1000.0}, {}, "rope.scaling.alpha is 1000"),
        ("ministral3", {}, {"blk.0.attn_sinks.weight": np.ones(4)}, "no part of the architecture mistral3"),
        ("gpt_oss", {"rope.freq_base_swa": 100.0}, {}, "rope.freq_base_swa is 100"),
        ("gpt_oss", {"expert_group_count": 2}, {}, "an expert_group_count above 1"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, {}, "attn_logit_softcapping is 50"),
        ("gemma3", {"attention.key_length_swa": 32}, {}, "attention.key_length_swa is 32"),
        ("gemma4-e", {"rope.dimension_count_swa": 32}, {}, "rope.dimension_count_swa is 32"),
        ("gemma4-e", {"attention.sliding_window_pattern": [False, True] * 2}, {}, "whose last layer slides"),
        ("muse_glimmer", {}, {"blk.1.attn_q_norm.weight": np.ones(64)}, "blk.1 must have an attn_q_norm of one value"),
        ("muse_glimmer", {}, {"blk.0.attn_k_norm.weight": np.arange(1, 65)}, "an attn_k_norm of ones"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(models, tmp_path, name, keys, tensors, message):
    assert message in refusal(write_changed(tmp_path / "model.gguf", models / name, keys, tensors))


# ---- Text ----

GEMMA4_VISIBLE = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>']
SPACED = "".join(f"a{blank * n}" for blank in (" ", "\n", "\t", "▁", " ▁") for n in (1, 2, 3, 30, 31, 32, 33, 70))


def gemma4_keys(source):
    keys = text_keys(source, {"bos_token": "<bos>"}, "gemma4")
    types = zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"], strict=True)
    changed = dict.fromkeys(GEMMA4_VISIBLE, gguf.TokenType.USER_DEFINED) | {"<eos>": gguf.TokenType.NORMAL}
    keys["tokenizer.ggml.token_type"] = [int(changed.get(token, kind)) for token, kind in types]
    return keys | {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.pre": None}


def add_tokens(source, contents, special):
    flags, vocab = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False), source["model"]["vocab"]
    for content in contents:
        id = vocab.setdefault(content, len(vocab))
        source["added_tokens"].append({"id": id, "content": content, "special": special, **flags})


def write_large_vocabulary(path, keys):
    """Only the keys, and far faster than the package writes them."""

    def encode(value):
        if isinstance(value, str):
            return struct.pack("<Q", len(value.encode())) + value.encode()
        return struct.pack("<i" if isinstance(value, int) else "<f", value)

    kinds, chunks = {int: 5, float: 6, str: 8}, []
    for key, value in keys.items():
        if isinstance(value, list):
            chunks.append(encode(key) + struct.pack("<IIQ", 9, kinds[type(value[0])], len(value)))
            chunks[-1] += b"".join(map(encode, value))
        elif value is not None:
            chunks.append(encode(key) + struct.pack("<I", kinds[type(value)]) + encode(value))
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, len(chunks)) + b"".join(chunks))
    return path


@needs_shared
def test_gemma_s_ids_equal_those_of_the_published_tokenizer(tmp_path):
    """Gemma 3's is made from Gemma 4's. It has scores for merges, and its runs of white space are added tokens."""
    source = json.loads(gzip.decompress((SHARED / "tokenizers" / "gemma-4" / "tokenizer.json.gz").read_bytes()))
    reference = tokenizers.Tokenizer.from_str(json.dumps(source))
    text = " <bos>" + SPACED + "<|turn> a<|channel><eos>" + CODE + mixture(1, 20000)
    check_ids(write_large_vocabulary(tmp_path / "4.gguf", gemma4_keys(source)), reference, text)

    blanks = [token for token in source["model"]["vocab"] if not token.strip("▁\n\t") and token != "▁"]
    add_tokens(source, blanks, special=False)
    reference.add_tokens([tokenizers.AddedToken(blank, normalized=False) for blank in blanks])
    keys = text_keys(source, {}, "") | {"general.architecture": "gemma3"}
    for id in map(reference.token_to_id, blanks):
        keys["tokenizer.ggml.tokens"][id] = keys["tokenizer.ggml.tokens"][id].replace("▁", " ")
        keys["tokenizer.ggml.scores"][id] = -1000.0
    check_ids(write_large_vocabulary(tmp_path / "3.gguf", keys), reference, text)


def test_gemma_4_s_markers_are_special_and_its_ids_those_of_a_tokenizer_trained_here(models, tmp_path):
    source = json.loads(train("gemma")) | {"added_tokens": []}
    add_tokens(source, ["<bos>", "<eos>", *GEMMA4_VISIBLE], special=True)
    reference = tokenizers.Tokenizer.from_str(json.dumps(source))
    keys = gemma4_keys(source)
    file = write_file(tmp_path / "vocabulary.gguf", keys, {})
    for text in [CODE + "<eos> <|channel>" + mixture(2, 20000), *EDGES[:4]]:
        check_ids(file, reference, text)

    # A model that gives the same answer to all: whichever token its logit_bias names.
    model_keys, tensors = converted(models / "qwen3")
    tables = {
        name: np.zeros((reference.get_vocab_size(), 96), np.float32) for name in ("token_embd.weight", "output.weight")
    }
    keys |= {key: value for key, value in model_keys.items() if not key.startswith("tokenizer")}
    with Server(write_file(tmp_path / "model.gguf", keys, tensors | tables)) as server:
        assert server.encode("a") == [reference.token_to_id(token) for token in ("<bos>", "a")]
        for token, shown in [("a", "a"), ("<|channel>", ""), ('<|"|>', "")]:
            assert say(server, reference.token_to_id(token)) == (shown, "length")
        assert say(server, reference.token_to_id("<eos>")) == ("", "stop")


def say(server, id):
    reply = server.post("/v1/completions", prompt="a", max_tokens=1, temperature=0, logit_bias={id: 100})
    return reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]


def test_each_family_s_stop_ids_are_known_by_sight(models, tmp_path):
    stops = ["<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|eot|>", "<|user|>"]
    stops += ["<|observation|>"]
    others = ["<|end|>", "<|eom|>", "<tool_call|>"]
    keys, tensors = converted(models / "qwen3")
    tokens, types = keys["tokenizer.ggml.tokens"][:320], keys["tokenizer.ggml.token_type"][:320]
    changes = {"tokens": tokens + stops + others, "token_type": types + [3] * len(stops + others)}
    keys = keys | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    with Server(write_file(tmp_path / "model.gguf", keys, tensors)) as server:
        for id, token in enumerate(stops + others, 320):
            assert say(server, id)[1] == ("stop" if token in stops else "length"), token
