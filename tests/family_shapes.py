"""The tensors of the families beyond Llama's and Qwen's, by their published names.

record_reference.py has transformers load them, and stops if it misses one or finds one too many.
"""

from typing import Any

Json = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]


def weights(prefix: str, **shapes: tuple[int, ...]) -> Shapes:
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


def mlp(prefix: str, width: int, hidden: int) -> Shapes:
    return weights(prefix, gate_proj=(hidden, width), up_proj=(hidden, width), down_proj=(width, hidden))


def borrows_cache(c: Json, layer: int) -> bool:
    return layer >= c["num_hidden_layers"] - c.get("num_kv_shared_layers", 0)


def attention(c: Json, layer: int) -> Shapes:
    family, width, head, kv_heads = c["model_type"], c["hidden_size"], c["head_dim"], c["num_key_value_heads"]
    is_global = family.startswith("gemma4") and c["layer_types"][layer] == "full_attention"
    v_from_k = is_global and c.get("attention_k_eq_v")
    if is_global:
        own = c.get("per_layer_config", {}).get(str(layer), {})
        head = own.get("head_dim", c.get("global_head_dim"))
        kv_heads = own.get("num_key_value_heads", c.get("num_global_key_value_heads", kv_heads))
    queries, keys = c["num_attention_heads"] * head, kv_heads * head

    parts: Shapes = {"q_proj": (queries * (1 + (family == "qwen3_next")), width), "o_proj": (width, queries)}
    parts |= {"k_proj": (keys, width)} | ({} if v_from_k else {"v_proj": (keys, width)})
    if family.startswith(("gemma", "qwen")) or c.get("use_qk_norm"):
        parts |= {"q_norm": (head,), "k_norm": (head,)}
    if family.startswith("muse"):
        parts["gate_proj"] = (queries, width)
    if borrows_cache(c, layer):
        parts = {name: shape for name, shape in parts.items() if name[0] not in "kv"}

    shapes = weights("self_attn.", **parts)
    if c.get("attention_bias"):
        biased = ["q_proj", "k_proj", "v_proj"] + ["o_proj"] * (family == "gpt_oss")
        shapes |= {f"self_attn.{name}.bias": parts[name][:1] for name in biased}
    if family == "gpt_oss":
        shapes["self_attn.sinks"] = (c["num_attention_heads"],)
    return shapes


def latent_attention(c: Json, layer: int) -> Shapes:
    width, heads, rank, low = c["hidden_size"], c["num_attention_heads"], c["kv_lora_rank"], c["q_lora_rank"]
    plain, rotated, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    parts: Shapes = {"kv_a_proj_with_mqa": (rank + rotated, width), "kv_a_layernorm": (rank,)}
    parts |= {"kv_b_proj": (heads * (plain + value), rank), "o_proj": (width, heads * value)}
    if low:
        parts |= {"q_a_proj": (low, width), "q_a_layernorm": (low,), "q_b_proj": (heads * (plain + rotated), low)}
    else:
        parts["q_proj"] = (heads * (plain + rotated), width)

    shapes = weights("self_attn.", **parts)
    if "index_topk" in c and c.get("indexer_types", ["full"] * 9)[layer] == "full":
        count, size = c["index_n_heads"], c["index_head_dim"]
        parts = {"wq_b": (count * size, low), "wk": (size, width), "k_norm": (size,), "weights_proj": (count, width)}
        shapes |= weights("self_attn.indexer.", **parts) | {"self_attn.indexer.k_norm.bias": (size,)}
    return shapes


def woven_delta_net(c: Json) -> Shapes:
    width, heads, size = c["hidden_size"], c["linear_num_value_heads"], c["linear_value_head_dim"]
    mixed = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + heads * size
    parts: Shapes = {"in_proj_qkvz": (mixed + heads * size, width), "in_proj_ba": (2 * heads, width)}
    parts |= {"out_proj": (width, heads * size), "conv1d": (mixed, 1, c["linear_conv_kernel_dim"]), "norm": (size,)}
    return weights("linear_attn.", **parts) | {"linear_attn.A_log": (heads,), "linear_attn.dt_bias": (heads,)}


def feed_forward(c: Json, layer: int) -> Shapes:
    width, dense, hidden = c["hidden_size"], c["intermediate_size"], c.get("moe_intermediate_size", 0)
    count = c.get("n_routed_experts") or c.get("num_local_experts") or c.get("num_experts") or 0
    if c.get("use_double_wide_mlp") and borrows_cache(c, layer):
        dense *= 2
    if not count or layer < c.get("first_k_dense_replace", 0):
        return mlp("mlp.", width, dense)

    shapes: Shapes
    if c["model_type"] == "gpt_oss":  # as 16-bit re-saves have them
        shapes = {"mlp.router.weight": (count, width), "mlp.router.bias": (count,)}
        shapes |= {
            "mlp.experts.gate_up_proj": (count, width, 2 * dense),
            "mlp.experts.down_proj": (count, dense, width),
        }
        return shapes | {
            "mlp.experts.gate_up_proj_bias": (count, 2 * dense),
            "mlp.experts.down_proj_bias": (count, width),
        }

    if c.get("enable_moe_block"):
        shapes = {"router.proj.weight": (count, width), "router.scale": (width,), "router.per_expert_scale": (count,)}
        shapes |= {"experts.gate_up_proj": (count, 2 * hidden, width), "experts.down_proj": (count, width, hidden)}
        norms = ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
        return shapes | mlp("mlp.", width, dense) | weights("", **dict.fromkeys(norms, (width,)))

    shapes = {"mlp.gate.weight": (count, width)}
    for expert in range(count):
        shapes |= mlp(f"mlp.experts.{expert}.", width, hidden)
    if c["model_type"] == "qwen3_next":
        shapes["mlp.shared_expert_gate.weight"] = (1, width)
        return shapes | mlp("mlp.shared_expert.", width, c["shared_expert_intermediate_size"])
    shapes["mlp.gate.e_score_correction_bias"] = (count,)
    return shapes | mlp("mlp.shared_experts.", width, hidden * c.get("n_shared_experts", 1))


def family_shapes(c: Json) -> Shapes:
    """All but the embedding table, the last norm and the output matrix."""
    family, width, layers = c["model_type"], c["hidden_size"], c["num_hidden_layers"]
    own = c.get("hidden_size_per_layer_input", 0)
    norms = ["input_layernorm", "post_attention_layernorm"]
    if family.startswith(("gemma", "muse")):
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]

    shapes: Shapes = {}
    for i in range(layers):
        layer = weights("", **dict.fromkeys(norms, (width,))) | feed_forward(c, i)
        if family == "qwen3_next" and c["layer_types"][i] == "linear_attention":
            layer |= woven_delta_net(c)
        else:
            layer |= latent_attention(c, i) if "kv_lora_rank" in c else attention(c, i)
        if own:
            layer |= weights("", per_layer_input_gate=(own, width), per_layer_projection=(width, own))
            layer |= weights("", post_per_layer_input_norm=(width,))
        if family.startswith("gemma4"):
            layer["layer_scalar"] = (1,)
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}

    if own:
        shapes |= weights("model.", embed_tokens_per_layer=(c["vocab_size"], layers * own))
        shapes |= weights("model.", per_layer_model_projection=(layers * own, width), per_layer_projection_norm=(own,))
    return shapes
