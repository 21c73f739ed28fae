"""Records in data/trace.json samples of what transformers holds inside the checkpoints of checkpoints.py.

    python tests/record_trace.py [FOLDER]

With a folder, it also saves each whole trace there, for `ponder trace --against`. It needs torch, which the tests
themselves do not.
"""

import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from checkpoints import CASES, DATA, Tensors, write_safetensors
from record_reference import IDS, load
from trace_samples import summarize

# One for each way of computing. The others differ only in how their weights are stored.
NAMES = ["llama", "smollm3", "qwen3", "qwen3-fp8-block", "qwen3_moe", "qwen3_5_moe", "qwen3_next-fp8", "mistral"]
NAMES += ["ministral3", "gemma3", "gemma4-moe", "gemma4-e", "muse_glimmer", "gpt_oss", "glm4_moe-fp8"]
NAMES += ["glm4_moe_lite", "deepseek_v3-fp8", "deepseek_v32", "glm_moe_dsa"]


def note_experts(trace: Any, layer: str, _: Any, arguments: Any) -> None:
    trace[f"experts.{layer}"], trace[f"expert_weights.{layer}"] = arguments[1:3]


def trace_of(model: Any) -> Tensors:
    trace: dict[str, Any] = {}
    for name, module in model.named_modules():
        if found := re.search(r"layers\.(\d+)\.(mlp\.)?experts$", name):
            module.register_forward_pre_hook(partial(note_experts, trace, found[1]))

    model.set_attn_implementation("eager")
    out = model(torch.tensor([IDS]), output_hidden_states=True, output_attentions=True)
    trace["logits"] = out.logits[0]
    trace |= {f"hidden_states.{n}": x[0] for n, x in enumerate(out.hidden_states)}
    trace |= {f"attentions.{n}": x[0] for n, x in enumerate(out.attentions)}
    return {name: tensor.numpy() for name, tensor in trace.items()}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    reference = json.loads((DATA / "reference.json").read_text())
    lines = [f'"made_with":"transformers {transformers.__version__}, float32, eager attention"']
    for name in NAMES:
        trace = trace_of(load(CASES[name], reference[name]["seed"]))
        lines.append(f'"{name}":{json.dumps(summarize(trace), separators=(",", ":"))}')
        for folder in sys.argv[1:]:
            write_safetensors(Path(folder) / f"{name}.safetensors", trace | {"input_ids": torch.tensor(IDS).numpy()})
    (DATA / "trace.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
