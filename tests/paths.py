"""Where the tests find the program and the optional test data."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PONDER = Path(os.environ.get("PONDER", ROOT / "ponder"))
SHARED = Path(os.environ.get("PONDER_SHARED", ROOT.parent / "shared"))

SMALL_MODEL, THINKING_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"

# The golden checkpoints of the families that ponder runs.
GOLDEN = sorted(str(path.parent.relative_to(SHARED / "golden")) for path in SHARED.glob("golden/**/expected.json"))
GOLDEN = [name for name in GOLDEN if "qwen4" not in name]

needs_shared = pytest.mark.skipif(not (SHARED / "golden").is_dir(), reason="no larger test data in ../shared")
