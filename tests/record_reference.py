"""Records in data/reference.json what transformers computes from the checkpoints of checkpoints.py.

    python tests/record_reference.py [NAME...]

Run it after adding a case there, with that case's name. It needs torch, which the tests themselves do not.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from checkpoints import (
    CASES,
    DATA,
    Case,
    Json,
    as_language_half,
    fuse_experts,
    is_llama_or_qwen,
    stored_and_exact,
    write_folder,
)
from torch.overrides import TorchFunctionMode

IDS = [(37 * i * i + 11 * i + 5) % 250 + 2 for i in range(72)]
POSITIONS = [0, 1, 31, 32, 33, 64, 71]
KEPT = 48  # logits at each of them; the logprobs cover the rest


def load_as_published(settings: Json, case: Case, seed: int) -> Any:
    """transformers renames and joins tensors as it reads a folder."""
    weights = stored_and_exact(case, seed)[1]
    maker: Any = transformers.AutoModelForCausalLM
    if settings["model_type"].startswith("muse"):
        settings, weights = as_language_half(settings, weights)
        tower = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        settings |= {"vision_config": tower, "out_hidden_size": 64, "projector_hidden_size": 16}
        maker = transformers.AutoModelForImageTextToText
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), settings, weights)
        model, report = maker.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
    odd = [name for name in [*report["missing_keys"], *report["unexpected_keys"]] if "vis" not in name]
    assert not odd and not report["mismatched_keys"], report
    return model.eval()


def load(case: Case, seed: int) -> Any:
    settings = json.loads(json.dumps(case.config))
    for key in ("quantization_config", *case.unsaid):
        settings.pop(key, None)
    if not is_llama_or_qwen(settings):
        return load_as_published(settings, case, seed)
    kind = settings.pop("model_type")
    config = transformers.AutoConfig.for_model(kind + "_text" * kind.startswith("qwen3_5"), **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    weights = fuse_experts(stored_and_exact(case, seed)[1], case.config)
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    model.load_state_dict({name: torch.from_numpy(w) for name, w in weights.items()})
    return model


def logits_of(model: Any, gap: int) -> torch.Tensor:
    ids = torch.tensor([IDS])
    if not gap:
        return model(ids).logits[0]
    first = model(ids[:, :32], use_cache=True)
    zeros = torch.zeros(1, model.config.num_key_value_heads, gap, model.config.head_dim)
    first.past_key_values.update(zeros, zeros, 0)
    return torch.cat([first.logits[0], model(ids[:, 32:], past_key_values=first.past_key_values).logits[0]])


class Margins(TorchFunctionMode):
    """Watches each choice of the best few, and keeps the smallest gap after the last one chosen."""

    least = 1.0  # in standard deviations of the scores

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, torch.Tensor.topk):
            k = args[1] if len(args) > 1 else kwargs["k"]
            for row in args[0].flatten(0, -2):
                scores = row[row > -1e30].sort(descending=True).values
                if len(scores) > k:
                    self.least = min(self.least, float((scores[k - 1] - scores[k]) / scores.std()))
        return func(*args, **kwargs)


def record(case: Case, seed: int) -> Json:
    """Takes the first seed at which no choice of experts or positions is so close that rounding could change it."""
    model, margins = load(case, seed), [1.0]

    def note_margin(router: Any, inputs: Any) -> None:
        scores = (inputs[0].reshape(len(IDS), -1) @ router.weight.T).sort(descending=True).values
        k = case.config["num_experts_per_tok"]
        margins.append(float((scores[:, k - 1] - scores[:, k]).min()))

    for name, module in model.named_modules():
        if name.endswith("mlp.gate") and is_llama_or_qwen(case.config):
            module.register_forward_pre_hook(note_margin)
    with Margins() as watched:
        logits = logits_of(model, case.gap)
    least = 0.004 if "index_topk" in case.config else 0.012
    if min(margins) < 0.02 or (not is_llama_or_qwen(case.config) and watched.least < least):
        return record(case, seed + 1)
    logprobs = logits.log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]
    return {
        "made_with": f"transformers {transformers.__version__}, float32",
        "seed": seed,
        "gap": case.gap,
        "input_ids": IDS,
        "positions": POSITIONS,
        "logits": [[round(x, 3) for x in logits[p, :KEPT].tolist()] for p in POSITIONS],
        "logprobs": [round(x, 3) for x in logprobs.tolist()],
    }


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    recorded = json.loads((DATA / "reference.json").read_text())
    recorded |= {name: record(CASES[name], 0) for name in sys.argv[1:] or CASES}
    lines = [f'"{name}":{json.dumps(recorded[name], separators=(",", ":"))}' for name in CASES if name in recorded]
    (DATA / "reference.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
