"""Records in data/experiments.json what transformers gives for steering, beam search and a steering vector.

    python tests/record_experiments.py

It needs torch, which the tests themselves do not.
"""

import json
from typing import Any

import tokenizers
import torch
import transformers
from checkpoints import CASES, DATA, Json, tokenizer_file
from experiments import BEAM_PROMPT, SCALE, STEERED, steering_vectors
from record_reference import IDS, load

ROOT = DATA.parent.parent
SEEDS = {name: case["seed"] for name, case in json.loads((DATA / "reference.json").read_text()).items()}
TOKENIZER = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_file()))


def rounded(values: torch.Tensor) -> list[float]:
    return [round(x, 4) for x in values.tolist()]


def steered_logprobs(name: str) -> list[float]:
    model = load(CASES[name], SEEDS[name])
    readers = [*model.model.layers, model.model.norm]  # of the residual stream, at each depth
    for key, vector in steering_vectors(name).items():
        added = SCALE * torch.from_numpy(vector)
        readers[int(key.split(".")[1])].register_forward_pre_hook(lambda _, args, v=added: (args[0] + v, *args[1:]))
    logits = model(torch.tensor([IDS])).logits[0]
    return rounded(logits.log_softmax(-1)[range(len(IDS) - 1), IDS[1:]])


def beams(model: Any, ids: list[int]) -> list[Json]:
    model.generation_config = transformers.GenerationConfig()  # so that no token ends a beam
    settings = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 16, "length_penalty": 0.0}
    found = model.generate(torch.tensor([ids]), **settings, return_dict_in_generate=True, output_scores=True)
    pairs = zip(found.sequences.tolist(), rounded(found.sequences_scores), strict=True)
    return [{"ids": sequence[len(ids) :], "logprob": logprob} for sequence, logprob in pairs]


def mean_residual(model: Any, file: str) -> torch.Tensor:
    prompts = [TOKENIZER.encode(line).ids for line in (ROOT / "examples" / file).read_text().splitlines()]
    states = [model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0, 1:] for ids in prompts]
    return torch.cat(states).mean(0)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    seeded = load(CASES["qwen3"], SEEDS["qwen3"])
    folder = ROOT.parent / "shared" / "golden" / "qwen3"
    golden = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    recorded = {
        "made_with": f"transformers {transformers.__version__}, float32",
        "steered": {name: steered_logprobs(name) for name in STEERED},
        "seeded_beams": beams(seeded, TOKENIZER.encode(BEAM_PROMPT).ids),
        "golden_beams": beams(golden, transformers.AutoTokenizer.from_pretrained(folder).encode(BEAM_PROMPT)),
        "vector": rounded(mean_residual(seeded, "glad.txt") - mean_residual(seeded, "sad.txt")),
    }
    lines = [f'"{name}":{json.dumps(value, separators=(",", ":"))}' for name, value in recorded.items()]
    (DATA / "experiments.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
