"""Writes a 16-bit checkpoint again in the layout of Qwen's FP8 releases.

    python tests/write_fp8.py SOURCE TARGET

Each projection of the layers is cut into blocks of 128 x 128. A block is stored as E4M3 codes, and `weight_scale_inv`
holds what to multiply them by. The embedding, the output matrix and the norms stay as they are.
"""

import json
import shutil
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from checkpoints import BF16, FP8, Tensors, write_safetensors

BLOCK = 128
LARGEST_CODE = 448
TYPES = {"BF16": BF16, "F16": np.float16, "F32": np.float32, "F8_E4M3": FP8, "U8": np.uint8}
SHARD_BYTES = 500 << 20


def read_tensors(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    for path in sorted(folder.glob("*.safetensors")):
        data = np.memmap(path, mode="r")
        start = 8 + struct.unpack("<Q", data[:8].tobytes())[0]
        header = json.loads(data[8:start].tobytes())
        header.pop("__metadata__", None)
        for name, entry in header.items():
            first, end = entry["data_offsets"]
            yield (
                name,
                np.asarray(data[start + first : start + end]).view(TYPES[entry["dtype"]]).reshape(entry["shape"]),
            )


def round_to_fp8(x: np.ndarray) -> np.ndarray:
    """The same as x.astype(FP8), and several times faster.

    Only the upper 16 bits of a float32 decide the result, and whether any of the others is set. So a table serves.
    """
    bits: np.ndarray = x.view(np.uint32)
    return CODES[(bits >> 16).astype(np.uint16) | (bits.astype(np.uint16) != 0)].view(FP8)


with np.errstate(invalid="ignore"):
    CODES = np.arange(1 << 16, dtype=np.uint16).view(BF16).astype(FP8).view(np.uint8)


def quantize(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the codes and the scales. The last block of a row or a column may be short."""
    rows, cols = weight.shape
    codes, scales = [], []
    for top in range(0, rows, BLOCK):
        band: np.ndarray = weight[top : top + BLOCK].astype(np.float32)
        largest = np.maximum.reduceat(np.abs(band).max(axis=0), range(0, cols, BLOCK))
        scale = np.maximum(largest, 1e-12) / np.float32(LARGEST_CODE)
        codes.append(round_to_fp8(band / scale.repeat(BLOCK)[:cols]))
        scales.append(scale)
    return np.concatenate(codes), np.stack(scales)


def shards_of(source: Path) -> Iterator[Tensors]:
    shard: Tensors = {}
    for name, tensor in read_tensors(source):
        if name.endswith("_proj.weight"):
            shard[name], shard[name + "_scale_inv"] = quantize(tensor)
        else:
            shard[name] = tensor
        if sum(t.nbytes for t in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard


def write_fp8(source: Path, target: Path) -> Path:
    target.mkdir(parents=True)
    for path in source.iterdir():
        if path.suffix in (".json", ".jinja"):
            shutil.copyfile(path, target / path.name)

    homes: dict[str, str] = {}
    for number, shard in enumerate(shards_of(source), start=1):
        home = f"model-{number:05}.safetensors"
        write_safetensors(target / home, shard)
        homes |= dict.fromkeys(shard, home)
    (target / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))

    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [BLOCK, BLOCK],
    }
    (target / "config.json").write_text(json.dumps(config, indent=2))
    return target


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    write_fp8(Path(sys.argv[1]), Path(sys.argv[2]))
