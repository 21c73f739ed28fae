"""Fixtures for all the tests, and the closing line of their report."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import checkpoints
import pytest

pytest.register_assert_rewrite("serving")
from serving import Server  # noqa: E402

# Most tests' bounds are those of float32. test_simd.py has the set that rounds its inputs to BF16.
os.environ.setdefault("PONDER_SIMD", "exact")


@pytest.fixture(scope="session")
def models(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A folder with every checkpoint of checkpoints.py."""
    return checkpoints.write_all(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def mimic(models: Path) -> Iterator[Server]:
    """A server whose replies the tests dictate."""
    with Server(models / "mimic", "--served-model-name", "mimic") as server:
        yield server


@pytest.fixture(scope="session")
def babbler(models: Path) -> Iterator[Server]:
    """A server with random weights, whose replies depend on every sampling setting."""
    with Server(models / "qwen3") as server:
        yield server


def pytest_collection_modifyitems(config: Any, items: list[pytest.Item]) -> None:
    """The tests with other people's programs run only when they are asked for."""
    if config.option.markexpr != "agents":
        items[:] = [item for item in items if not item.get_closest_marker("agents")]


def pytest_unconfigure(config: Any) -> None:
    if hasattr(config, "workerinput"):  # one of xdist's processes, whose reports all reach the first
        return
    counts = {kind: len(reports) for kind, reports in config.pluginmanager.get_plugin("terminalreporter").stats.items()}
    failed = counts.get("failed", 0) + counts.get("error", 0)
    print(f"{counts.get('passed', 0)} passed, {failed} failed, {counts.get('skipped', 0)} skipped")
