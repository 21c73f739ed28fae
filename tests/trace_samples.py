"""A few numbers that stand for each tensor of a trace, so that the stored reference stays small."""

import numpy as np
from checkpoints import Json, Tensors, noise

POSITIONS = [1, 33, 71]


def sample(name: str, tensor: np.ndarray) -> np.ndarray:
    """Each is a sum over a whole row with random weights, so a fault in any column of that row shows."""
    rows: np.ndarray = tensor[..., POSITIONS, :].astype(np.float64)
    if name.startswith("expert"):
        return np.sort(rows)
    if name.startswith("attentions"):
        return rows @ noise("positions", 0, rows.shape[-1])
    return rows @ noise("channels", 0, rows.shape[-1], 3) / np.sqrt(rows.shape[-1])


def summarize(trace: Tensors) -> Json:
    return {
        name: {
            "shape": list(tensor.shape),
            "samples": [float(f"{x:.4g}") for x in sample(name, tensor).ravel().tolist()],
        }
        for name, tensor in trace.items()
    }
