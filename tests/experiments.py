"""The inputs that record_experiments.py gives to transformers, and test_experiments.py to ponder."""

import numpy as np
from checkpoints import CASES, Tensors, noise

STEERED = ["qwen3", "gemma3", "qwen3_5"]  # plain; with a scaled embedding; a hybrid
SCALE = -1.5
BEAM_PROMPT = "The tide comes in twice a day, and goes out again. Why?"


def steering_vectors(name: str) -> Tensors:
    """At the embedding, between two layers, and after the last."""
    config = CASES[name].config
    depths = [0, 1, config["num_hidden_layers"]]
    return {f"hidden_states.{n}": (0.3 * noise("steer", n, config["hidden_size"])).astype(np.float32) for n in depths}
