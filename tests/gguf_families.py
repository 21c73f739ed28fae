"""The keys that llama.cpp's converter writes for the families beyond Llama's and Qwen's. write_gguf.py has the rest."""

from checkpoints import Json

GEMMA: Json = {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
SIGMOID: Json = {"n_shared_experts": 1, "norm_topk_prob": True}
OSS_YARN: Json = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}

# What transformers assumes where the configs of the tests are silent. The converter asks transformers.
DEFAULTS: dict[str, Json] = {
    "gemma3": GEMMA | {"query_pre_attn_scalar": 256},
    "gemma4": GEMMA | {"num_kv_shared_layers": 0},
    "muse-glimmer": {"output_multiplier": 0.19611613513818404},
    "gpt-oss": {"rope_scaling": OSS_YARN},
    "glm4moe": SIGMOID | {"partial_rotary_factor": 0.5},
    "deepseek2": SIGMOID,
    "deepseek32": SIGMOID,
    "glm-dsa": SIGMOID,
}


def sliding_layers(c: Json) -> list[bool]:
    layers = c["num_hidden_layers"]
    by_muse_s_rule = [(layers - 1 - i) % 4 != 0 for i in range(layers)]
    return [kind == "sliding_attention" for kind in c.get("layer_types", [])] or by_muse_s_rule


def full_layer_sizes(c: Json) -> tuple[int, int | None]:
    """Of Gemma 4: the size of a head, and the number of key heads if it is their own."""
    for own in c.get("per_layer_config", {}).values():
        return own["head_dim"], own["num_key_value_heads"]
    return c["global_head_dim"], c.get("num_global_key_value_heads")


def gemma_keys(c: Json) -> Json:
    keys = {"attention.sliding_window": c["sliding_window"], "rope.freq_base_swa": c["rope_local_base_freq"]}
    keys["final_logit_softcapping"] = c.get("final_logit_softcapping")
    # llama.cpp reads this one, but its converter takes it to be 6 and never writes it.
    return keys | {"attention.sliding_window_pattern": c.get("sliding_window_pattern")}


def gemma4_keys(c: Json) -> Json:
    sliding, (head, kv_heads), shared = sliding_layers(c), full_layer_sizes(c), c["num_kv_shared_layers"]
    keys = gemma_keys(c) | {"attention.sliding_window_pattern": sliding, "attention.shared_kv_layers": shared}
    keys["embedding_length_per_layer_input"] = c["hidden_size_per_layer_input"]
    for size in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {size: head, f"{size}_swa": c["head_dim"]}
    if kv_heads:
        keys["attention.head_count_kv"] = [c["num_key_value_heads"] if slides else kv_heads for slides in sliding]
    if c.get("use_double_wide_mlp"):
        width = c["intermediate_size"]
        keys["feed_forward_length"] = [width] * (len(sliding) - shared) + [2 * width] * shared
    return keys | {"expert_used_count": c.get("top_k_experts")}


def muse_keys(c: Json) -> Json:
    keys = {"attention.sliding_window": c["sliding_window"], "attention.sliding_window_pattern": sliding_layers(c)}
    return keys | {"final_logit_softcapping": c["final_logit_softcapping"], "logit_scale": c["output_multiplier"]}


def sigmoid_keys(c: Json, architecture: str) -> Json:
    keys = {"expert_count": c["n_routed_experts"], "expert_shared_count": c["n_shared_experts"]}
    keys |= {"expert_group_count": c["n_group"], "expert_group_used_count": c["topk_group"]}
    keys |= {"expert_weights_scale": c["routed_scaling_factor"], "expert_weights_norm": c["norm_topk_prob"] or None}
    keys["leading_dense_block_count"] = c["first_k_dense_replace"]
    return keys | {"expert_gating_func": 2 if "scoring_func" in c or architecture == "glm4moe" else None}


def latent_keys(c: Json, rope: Json) -> Json:
    rank, rotated = c["kv_lora_rank"], c["qk_rope_head_dim"]
    sizes = {"head_count_kv": 1, "q_lora_rank": c["q_lora_rank"], "kv_lora_rank": rank}
    sizes |= {"key_length": rank + rotated, "value_length": rank}
    sizes |= {"key_length_mla": c["qk_nope_head_dim"] + rotated, "value_length_mla": c["v_head_dim"]}
    sizes |= {"indexer.head_count": c.get("index_n_heads"), "indexer.key_length": c.get("index_head_dim")}
    sizes["indexer.top_k"] = c.get("index_topk")
    sizes["indexer.types"] = [kind == "full" for kind in c.get("indexer_types", [])] or None

    keys = {f"attention.{key}": value for key, value in sizes.items()} | {"rope.dimension_count": rotated}
    return keys | {"rope.scaling.yarn_log_multiplier": 0.1 * rope.get("mscale_all_dim", 0) or None}


def family_keys(c: Json, rope: Json, architecture: str) -> Json:
    """They go on top of those that all families have. One whose value is None is left out."""
    if architecture == "mistral3":
        keys = {"rope.scaling.yarn_log_multiplier": rope["mscale_all_dim"]}
        return keys | {"attention.temperature_scale": rope["llama_4_scaling_beta"]}
    if architecture == "gpt-oss":
        return {"attention.sliding_window": c["sliding_window"], "expert_feed_forward_length": c["intermediate_size"]}
    if "n_routed_experts" in c:
        return sigmoid_keys(c, architecture) | (latent_keys(c, rope) if "kv_lora_rank" in c else {})
    writers = {"gemma3": gemma_keys, "gemma4": gemma4_keys, "muse-glimmer": muse_keys}
    return writers[architecture](c) if architecture in writers else {}


def lost_settings(c: Json) -> Json:
    """What no key can say, where it is not as in the published models. A test gives it as --hf-overrides."""
    usual = {"query_pre_attn_scalar": c.get("head_dim"), "swiglu_limit": 7, "swiglu_alpha": 1.702}
    usual |= {"rope_interleave": True} | ({"norm_topk_prob": True} if c["model_type"].startswith("qwen") else {})
    lost = {key: c[key] for key, value in usual.items() if c.get(key, value) != value}
    if c["model_type"] == "mistral":
        lost |= {"model_type": "mistral", "sliding_window": c["sliding_window"]}
    return lost
