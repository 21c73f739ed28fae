"""Where the tests find the program and the optional test data."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PONDER = Path(os.environ.get("PONDER", ROOT / "ponder"))
SHARED = Path(os.environ.get("PONDER_SHARED", ROOT.parent / "shared"))

needs_shared = pytest.mark.skipif(not (SHARED / "golden").is_dir(), reason="no larger test data in ../shared")
