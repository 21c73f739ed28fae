"""Weights that change on disk under a running server give a message, and never a wrong reply."""

import os
import shutil
import signal

import pytest
from serving import Server
from write_gguf import convert, write_file

TEXT = "/v1/completions"
ASKED = {"prompt": "Oslo", "temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 1}


@pytest.fixture(params=["model.safetensors", "model.gguf", "model.ponder-int4"])
def served(request, models, tmp_path):
    """A server, and a file that it has mapped."""
    folder = shutil.copytree(models / "qwen3", tmp_path / "model")
    file = folder / request.param
    arguments = [folder]
    if file.suffix == ".gguf":
        arguments = [write_file(file, *convert(folder))]
    elif file.suffix == ".ponder-int4":
        arguments += ["-q", "int4"]
        with Server(*arguments):
            assert file.exists()
    server = Server(*arguments)
    yield server, file
    server.process.kill()


def overwrite(file):
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size // 2)
        opened.write(bytes(file.stat().st_size // 2))


@pytest.mark.parametrize("change", [overwrite, lambda file: os.truncate(file, 0)], ids=["overwritten", "truncated"])
def test_a_change_in_place_is_named_and_stops_the_server(served, change):
    server, file = served
    server.post(TEXT, **ASKED)
    change(file)
    assert f"{file.name} has changed" in server.refusal(TEXT, 500, **ASKED)["message"]
    assert server.process.wait(120) == 1 and f"{file.name} has changed" in server.log


def test_a_rename_changes_nothing(served, tmp_path):
    server, file = served
    with server:
        before = server.post(TEXT, **ASKED)["choices"]
        file.chmod(0o400)
        (tmp_path / "new").write_text("other weights")
        (tmp_path / "new").rename(file)
        assert server.post(TEXT, **ASKED)["choices"] == before


def test_a_file_cut_short_in_mid_step_is_explained(models):
    server = Server(models / "qwen3")
    server.process.send_signal(signal.SIGBUS)  # as the system does
    assert server.process.wait(120) == 1 and "cut short" in server.log
