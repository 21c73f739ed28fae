"""What is particular to the families beyond Llama's and Qwen's. test_models.py holds them to transformers."""

import json
import shutil

import pytest
from checkpoints import BLOCKS, CASES, FULL, SLIDING, write_folder
from serving import Server, check_logprobs
from test_models import refusal
from write_fp8 import read_tensors

LONG_PROMPT = [(i * i * 31 + i * 7) % 250 + 2 for i in range(1100)]  # three of the CPU's segments


def logprobs(folder, overrides, *flags, prompt=LONG_PROMPT):
    with Server(folder, "--hf-overrides", json.dumps(overrides), *flags) as server:
        reply = server.post("/v1/completions", prompt=prompt, max_tokens=0, echo=True, logprobs=0)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt_oss", {"layer_types": [SLIDING], "sliding_window": 520}),
        ("glm4_moe_lite", {}),
        ("deepseek_v32", {"index_topk": 530}),
        ("deepseek_v32", {"index_topk": 5}),
    ],
)
def test_a_long_past_gives_the_plain_loops_result_and_the_same_bits_in_any_chunks(models, name, changes):
    overrides = changes | {"num_hidden_layers": 1}
    whole = logprobs(models / name, overrides, "--threads", 1, "--max-num-batched-tokens", 2048)
    assert logprobs(models / name, overrides, "--threads", 3, "--max-num-batched-tokens", 7) == whole

    # A close choice of an expert or a position may go either way.
    plain = logprobs(models / name, overrides, "--device", "plain")
    assert sum(abs(a - b) > 0.002 for a, b in zip(whole, plain, strict=True)) < 6


def test_an_indexer_changes_nothing_until_it_must_choose(models):
    prompt = LONG_PROMPT[:60]
    dense = logprobs(models / "deepseek_v32", {"model_type": "deepseek_v3", "n_group": 1}, prompt=prompt)
    sparse = logprobs(models / "deepseek_v32", {"index_topk": 40}, prompt=prompt)
    assert sparse[:40] == dense[:40] and sparse[40] != dense[40]


@pytest.mark.parametrize(
    "spelling",
    [{"index_topk_pattern": "FS"}, {"index_topk_pattern": ["full", "shared"]}]
    + [{"index_topk_freq": 2, "index_skip_topk_offset": 1}],
)
def test_each_spelling_of_which_layers_reuse_a_choice(models, spelling):
    folder, prompt = models / "glm_moe_dsa", LONG_PROMPT[:60]
    assert logprobs(folder, spelling | {"indexer_types": None}, prompt=prompt) == logprobs(folder, {}, prompt=prompt)


def as_mlx_has_it(config, name, t):
    """One tensor, as the tensors that mlx-lm makes of it."""
    module = name.rpartition(".")[0]
    if config["model_type"] == "gpt_oss" and ".experts." in name:
        t, suffix = (t, "bias") if name.endswith("bias") else (t.transpose(0, 2, 1), "weight")
        parts = {"gate": t[:, ::2], "up": t[:, 1::2]} if "gate_up" in name else {"down": t}
        return {f"{module}.{part}_proj.{suffix}": stack for part, stack in parts.items()}
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        half = t.shape[1] // 2
        parts = {"gate": t[:, :half], "up": t[:, half:]} if "gate_up" in name else {"down": t}
        return {f"{module}.switch_glu.{part}_proj.weight": stack for part, stack in parts.items()}
    if "kv_b_proj" in name:
        heads, n = t.reshape(config["num_attention_heads"], -1, t.shape[1]), config["qk_nope_head_dim"]
        parts = {"embed_q": heads[:, :n].transpose(0, 2, 1), "unembed_out": heads[:, n:]}
        return {name.replace("kv_b_proj", part): stack for part, stack in parts.items()}
    return {name: t}


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4-moe", "glm4_moe_lite"])
def test_the_layouts_of_mlx(models, tmp_path, name):
    config, tensors = CASES[name].config, {}
    for stored in read_tensors(models / name):
        tensors |= as_mlx_has_it(config, *stored)
    assert tensors.keys() != dict(read_tensors(models / name)).keys()
    with Server(write_folder(tmp_path, config, tensors)) as server:
        check_logprobs(server, models / name, largest=0.05, rms=0.01)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0, which is not supported"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation relu"),
        ("gemma3", {"final_logit_softcapping": "30"}, "final_logit_softcapping must be a number above 0"),
        ("gemma3", {"rope_parameters": {"rope_type": "linear", "factor": 8}}, "rope_parameters must be given apart"),
        ("gemma3", {"rope_parameters": {"factor": 8}}, "rope_parameters must be given apart"),
        ("gemma4-e", {"use_bidirectional_attention": "all"}, 'use_bidirectional_attention is "all"'),
        ("gemma4-e", {"num_kv_shared_layers": 3}, "leaves layer 1 with no cache of its kind"),
        ("gemma4-e", {"num_kv_shared_layers": 4}, "num_kv_shared_layers must be a whole number from 0 to 3"),
        ("gemma4-moe", {"per_layer_config": {"01": {"sliding_window": 3}}}, "sliding_window in per_layer_config"),
        ("gemma4-moe", {"per_layer_config": {"1": {"num_key_value_heads": 3}}}, "do not divide"),
        ("muse_glimmer", {"layer_rope_theta": [7e4, 0]}, "layer_rope_theta that is neither"),
        ("mistral", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling is"),
        ("qwen3_next-fp8", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("deepseek_v3-fp8", {"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        ("deepseek_v3-fp8", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3-fp8", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("deepseek_v3-fp8", {"n_routed_experts": 7}, "n_group does not divide"),
        ("deepseek_v3-fp8", {"topk_group": 1, "num_experts_per_tok": 3}, "more than topk_group groups hold"),
        ("deepseek_v32", {"q_lora_rank": None}, "an indexer needs a q_lora_rank"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full"]}, "must begin with a full layer"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name_with_no_weights_at_hand(
    models, tmp_path, name, change, named
):
    shutil.copytree(models / name, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "config.json").write_text(json.dumps(CASES[name].config | change))
    assert named in refusal(tmp_path)


# ---- Real widths, with a few layers of each kind and at most 32 experts ----


def sized(family, layers, width, dense, heads, kv_heads, vocab, **rest):
    config = {"model_type": family, "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": dense}
    return config | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocab} | rest


GEMMA4 = {"layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
GEMMA4 |= {"final_logit_softcapping": 30.0, "sliding_window": 1024}
DEEPSEEK = {"first_k_dense_replace": 1, "n_routed_experts": 16, "quantization_config": BLOCKS}
REAL_WIDTHS = {
    "Gemma 3 4B": sized("gemma3_text", 6, 2560, 10240, 8, 4, 262208, sliding_window=1024),
    "Gemma 4 E2B": sized("gemma4_text", 10, 1536, 6144, 8, 1, 262144, layer_types=([SLIDING] * 4 + [FULL]) * 2)
    | {"num_kv_shared_layers": 5, "use_double_wide_mlp": True},
    "Gemma 4 12B": sized("gemma4_unified_text", 2, 3840, 15360, 16, 8, 262144, num_global_key_value_heads=1, **GEMMA4),
    "Gemma 4 26B-A4B": sized("gemma4_text", 2, 2816, 2112, 16, 8, 262144, num_global_key_value_heads=2, **GEMMA4)
    | {"enable_moe_block": True, "num_experts": 32, "top_k_experts": 8, "moe_intermediate_size": 704},
    "Gemma 4 31B": sized("gemma4_text", 2, 5376, 21504, 32, 16, 262144, num_global_key_value_heads=4, **GEMMA4),
    "Muse Glimmer 30B": sized("muse_glimmer_text", 2, 6656, 19968, 32, 2, 202048, quantization_config=BLOCKS),
    "gpt-oss-20b": sized("gpt_oss", 2, 2880, 2880, 64, 8, 201088, num_local_experts=32)
    | {"quantization_config": {"quant_method": "mxfp4"}},
    "Mistral 7B": sized("mistral", 2, 4096, 14336, 32, 8, 32000),
    "Ministral 3 8B": sized("ministral3", 2, 4096, 14336, 32, 8, 131072),
    "Qwen3-Next": sized("qwen3_next", 4, 2048, 5120, 16, 2, 151936, num_experts=32, quantization_config=BLOCKS),
    "GLM-4.5-Air": sized("glm4_moe", 2, 4096, 10944, 96, 8, 151552, head_dim=128, n_routed_experts=16),
    "GLM-4.7-Flash": sized("glm4_moe_lite", 2, 2048, 10240, 20, 20, 154880, n_routed_experts=32),
    "DeepSeek-V3": sized("deepseek_v3", 2, 7168, 18432, 128, 128, 129280, **DEEPSEEK),
    "DeepSeek-V3.2": sized("deepseek_v32", 2, 7168, 18432, 128, 128, 129280, index_topk=2, **DEEPSEEK),
    "GLM-5": sized("glm_moe_dsa", 2, 6144, 12288, 64, 64, 154880, index_topk=2, **DEEPSEEK),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", REAL_WIDTHS)
def test_real_widths_run_on_made_up_weights(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(REAL_WIDTHS[name]))
    with Server(tmp_path, "--load-format", "dummy", "--threads", 2) as server:
        asked = {"prompt": [1, 31000, 7, 9], "logprobs": 1, "temperature": 0, "return_token_ids": True}
        reply = server.post("/v1/completions", max_tokens=3, **asked)["choices"][0]
        decoded = reply["logprobs"]["token_logprobs"]
        assert all(-20 < logprob <= 0 for logprob in decoded)

        # Prefill gives those tokens the bits that decode did.
        asked["prompt"] += reply["token_ids"]
        scored = server.post("/v1/completions", max_tokens=0, echo=True, **asked)["choices"][0]
        assert scored["logprobs"]["token_logprobs"][-3:] == decoded
