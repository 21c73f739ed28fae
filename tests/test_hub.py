"""A checkpoint's files: `ponder pull` against a mock hub on loopback, and how often a server opens each.

The binary is copied, so the checkout's models/ is untouched.
"""

import fcntl
import hashlib
import json
import os
import pty
import random
import re
import resource
import shutil
import signal
import socket
import struct
import subprocess
import termios
import threading
from collections import Counter, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from paths import PONDER
from serving import Server, wait_until

MODEL = "owner/model"
OLD, NEW = "a" * 40, "b" * 40
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SIZE = 300_000
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# The files that release 0.1.0 did not fetch.
EXTRAS = dict.fromkeys(["special_tokens_map.json", "added_tokens.json", "hf_quant_config.json"], b"{ }")
EXTRAS |= dict.fromkeys(["quantize_config.json", "quant_config.json"], b"{ }")
EXTRAS |= {
    "chat_template.json": b"{}",
    "additional_chat_templates/default.jinja": b"{{ 1 }}",
    TOOL_TEMPLATE: b"{{ 2 }}",
}
Request = namedtuple("Request", "method revision name headers")


def safetensors(seed, size=SIZE):
    """A file of that size, with one tensor of random bytes."""
    count = size - 128
    header = json.dumps({"t": {"dtype": "U8", "shape": [count], "data_offsets": [0, count]}}).encode().ljust(120)
    return len(header).to_bytes(8, "little") + header + random.Random(seed).randbytes(count)


def repository(seed=0):
    return {
        "config.json": b'{"seed": %d}' % seed,
        "generation_config.json": b'{"top_k": %d}' % seed,
        "tokenizer.json": b'{"model": {}}',
        "tokenizer_config.json": b"{}",
        "chat_template.jinja": b"{{ messages }}",
        WEIGHTS: safetensors(seed),
    }


def sharded(*names):
    files = repository()
    del files[WEIGHTS]
    files[INDEX] = json.dumps({"weight_map": {f"t{i}": name for i, name in enumerate(names * 2)}}).encode()
    return files | {name: safetensors(name, 9999) for name in names if isinstance(name, str)}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def answer(self, status, body=b"", headers=None):
        self.head(status, {"Content-Length": len(body)} | (headers or {}))
        if self.command == "GET":
            self.wfile.write(body)
        return True

    def list_files(self, hub):
        hub.requests.append(Request(self.command, "main", "(the list)", self.headers))
        if hub.intercept(self, "(the list)"):
            return None
        revision = self.path.removeprefix(f"/api/models/{MODEL}/revision/")
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits:
            return self.head(404, {"Content-Length": 0})
        about = json.dumps({"sha": commit, "siblings": [{"rfilename": name} for name in hub.commits[commit]]})
        self.head(200, {"Content-Length": len(about)})
        self.wfile.write(about.encode())

    def do_GET(self):
        hub = self.server
        if self.path.startswith("/api/models/"):
            return self.list_files(hub)
        model, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        hub.requests.append(Request(self.command, revision, name, self.headers))
        if hub.intercept(self, name):
            return None
        commit = hub.main if revision == "main" else revision
        data = hub.commits.get(commit, {}).get(name) if model == MODEL else None
        if name in hub.statuses or data is None:
            return self.head(hub.statuses.get(name, 404), {"Content-Length": 0})
        # The hub's label is the SHA-256 of a large file, and Git's name for a small one.
        is_large = name.endswith((".safetensors", ".gguf"))
        digest = hashlib.sha256(data) if is_large else hashlib.sha1(b"blob %d\0" % len(data) + data)
        etag = f'"{digest.hexdigest()}"'
        about = {"X-Repo-Commit": commit} if hub.tells_commit else {}
        if hub.storage and name == WEIGHTS:
            about |= {"X-Linked-Etag": etag, "X-Linked-Size": len(data), "Content-Length": 0}
            return self.head(302, about | {"Location": f"{hub.storage.url}{self.path}"})
        about |= {"ETag": etag} if hub.tells_etag else {}
        if self.command == "HEAD":
            return self.head(200, about | {"Content-Length": hub.sizes.get(name, len(data))})
        first = int(self.headers["Range"][6:-1]) if hub.ranges and self.headers["Range"] else 0
        if first:
            first += hub.range_error
            about["Content-Range"] = f"bytes {first}-{len(data) - 1}/{len(data)}"
        self.head(206 if first else 200, about | {"Content-Length": len(data) - first})
        data = hub.spoil(name, data)
        middle = max(first, len(data) // 2)
        self.wfile.write(data[first:middle])
        if hub.halfway.pop(name, lambda: True)():
            self.wfile.write(data[middle:])

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main = {OLD: repository()}, OLD
        self.requests = []
        self.statuses, self.sizes = {}, {}  # by file name: what to answer, and what size to announce
        self.halfway = {}  # by file name: called once in the middle of the body; true to send the rest
        self.intercept = lambda handler, name: False  # true if it has answered in the hub's place
        self.spoil = lambda name, data: data  # the bytes that are really sent
        self.storage = None  # another server, to which the weights are redirected
        self.ranges = self.tells_commit = self.tells_etag = True
        self.range_error = 0
        self.paused, self.released = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # a client that hangs up

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def cut(self, name):
        self.halfway[name] = lambda: False

    def pause(self, name):
        self.halfway[name] = lambda: self.paused.set() or self.released.wait(60)

    def publish(self, files):
        self.commits[NEW], self.main = files, NEW

    def bodies(self, name):
        return [r.headers["Range"] for r in self.requests if r.method == "GET" and r.name == name]


class User:
    def __init__(self, root, hub):
        self.home, self.binary = root / "my hôme", root / "my bin" / "ponder"
        self.folder = self.binary.parent / "models" / MODEL
        self.home.mkdir()
        (self.binary.parent / "models").mkdir(parents=True)
        shutil.copy(PONDER, self.binary)
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "HF_ENDPOINT": hub.url, "PONDER_RETRIES": "0"}

    def start(self, model=MODEL, command="pull", flags=(), env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.home} | options
        arguments = [self.binary, command, *([model] if model else []), *flags]
        return subprocess.Popen(arguments, stdin=subprocess.DEVNULL, env=self.env | (env or {}), text=True, **options)

    def pull(self, *arguments, **options):
        process = self.start(*arguments, **options)
        output, self.log = process.communicate(timeout=60)
        assert process.returncode == 0, self.log
        return Path(output.rstrip("\n"))

    def error(self, *arguments, **options):
        process = self.start(*arguments, **options)
        output, log = process.communicate(timeout=60)
        messages = [line for line in log.splitlines() if not line.startswith(("Downloading ", "  ", str(self.folder)))]
        assert (process.returncode, output, len(messages)) == (1, "", 1), log
        assert messages[0].startswith("ponder: ")
        return messages[0]


@pytest.fixture
def hub():
    with Hub() as server:
        yield server


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, hub)


def contents(folder):
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    found = {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in paths}
    return without(found, "additional_chat_templates")


def without(files, *names):
    return {name: data for name, data in files.items() if name not in names}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def hf_cache(cache, files, absent=()):
    root = cache / "models--owner--model"
    write(root / "refs", {"main": OLD.encode()})
    write(root / "blobs", files)
    write(root / ".no_exist" / OLD, dict.fromkeys(absent, b""))
    write(root / "snapshots" / OLD, {})
    for name in files:
        (root / "snapshots" / OLD / name).symlink_to(f"../../blobs/{name}")
    return root / "snapshots" / OLD


# ---- The stored layout ----


@pytest.mark.parametrize(
    "files",
    [
        repository(),
        without(repository(), "chat_template.jinja", "generation_config.json", "tokenizer_config.json"),
        repository() | {"chat_template.jinja": b""},
        repository() | EXTRAS,
        sharded("model.safetensors-00001-of-00002.safetensors", "layers-0.safetensors"),
    ],
    ids=["all", "no optional files", "an empty file", "extras", "shards"],
)
def test_a_pull_leaves_just_the_published_files_and_then_needs_no_network(hub, user, files):
    hub.commits[OLD] = files | {"pytorch_model.bin": b"unused"}
    assert user.pull(env={"HF_ENDPOINT": hub.url + "/"}) == user.folder
    assert contents(user.folder) == files
    assert "100%" in user.log and "\r" not in user.log and "\033" not in user.log
    hub.requests.clear()
    assert (user.pull(), user.log, hub.requests) == (user.folder, "", [])


def test_a_folder_filled_by_hand_is_whole(hub, user):
    write(user.folder, without(repository(), "chat_template.jinja"))
    user.start(command="tokenize").communicate(timeout=60)
    assert not hub.requests
    assert contents(user.pull()) == without(repository(), "chat_template.jinja")


def test_without_models_beside_the_binary_the_home_cache_is_used(user):
    (user.binary.parent / "models").rmdir()
    assert user.pull() == user.home / ".cache/ponder" / MODEL


def test_a_local_folder_wins_over_a_hub_name(hub, user):
    write(user.home / MODEL, {})
    assert (user.pull(), hub.requests) == (Path(MODEL), [])


@pytest.mark.parametrize("model", ["./typo", "/no/such", "typo", "a/b/c", "../up", "owner/..", "a b/c", "a/b?c", "a/"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, user, model):
    assert f"{model} is neither a folder nor a hub name" in user.error(model)
    assert not hub.requests


def test_a_file_is_not_a_model(user):
    write(user.home / "dir", {"model.safetensors": b"GGUF"})
    assert "is a file" in user.error("dir/model.safetensors")


def test_a_terminal_gets_progress_in_place_and_within_its_width(hub, user):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 50, 0, 0))
    hub.pause(WEIGHTS)
    process = user.start(stderr=theirs)
    os.close(theirs)

    # First the wait shows, and then how far the file has come.
    shown = b""
    while b"waiting for the server" not in shown:
        shown += os.read(ours, 4096)
    hub.released.set()
    while b"100% of 300 kB" not in shown:
        shown += os.read(ours, 4096)
    assert process.communicate(timeout=60)[0] == f"{user.folder}\n"
    os.close(ours)
    assert len(re.search(rb"  model.safetensors +\d+% of.*?(?=\033\[K\r)", shown)[0]) == 49


# ---- Unfinished folders ----


@pytest.mark.parametrize("name", repository())
def test_a_cut_in_any_file_is_resumed_from_the_same_commit(hub, user, name):
    hub.cut(name)
    assert f"the download of {name} stopped" in user.error()
    assert not (user.folder / name).exists()
    assert "HF_HUB_OFFLINE" in user.error(env={"HF_HUB_OFFLINE": "1"})
    assert "unfinished download" in user.error(str(user.folder))
    hub.publish(repository(1))
    assert contents(user.pull()) == repository()
    assert hub.bodies(name) == [None, f"bytes={len(repository()[name]) // 2}-"]


def test_a_download_that_the_first_release_began_is_resumed(hub, user):
    files = hub.commits[OLD] = without(repository(), "chat_template.jinja")
    files[WEIGHTS] = random.Random(0).randbytes(SIZE)
    write(user.folder, without(files, WEIGHTS))
    part = WEIGHTS + ".70d831af81e40668"  # as release 0.1.0 names it, for these weights
    write(user.folder / ".incomplete", {"commit": OLD.encode(), "chat_template.jinja": b"", part: files[WEIGHTS][:999]})
    hub.publish(repository(1))
    assert contents(user.pull()) == files
    assert hub.bodies(WEIGHTS) == ["bytes=999-"]
    assert {request.name for request in hub.requests} == {*files, *EXTRAS}


def test_a_missing_shard_is_fetched_alone(hub, user):
    hub.commits[OLD] = files = sharded("a.safetensors", "b.safetensors")
    (user.pull() / "b.safetensors").unlink()
    assert contents(user.pull()) == files
    assert (len(hub.bodies("a.safetensors")), len(hub.bodies("b.safetensors"))) == (1, 2)


def test_a_tokenizer_fetch_is_small_opens_again_offline_and_is_completed(hub, user):
    hub.commits[OLD] = files = without(repository(), "chat_template.jinja")
    user.start(command="tokenize").communicate(timeout=60)  # what it makes of this tokenizer is no matter here
    assert set(contents(user.folder)) == {"tokenizer.json", "tokenizer_config.json", ".incomplete"}
    hub.requests.clear()
    user.start(command="tokenize").communicate(timeout=60)
    assert not hub.requests
    hub.publish(repository(1))
    assert contents(user.pull()) == files


def test_dummy_weights_need_only_the_config(hub, user):
    hub.commits[OLD] = without(repository(), "tokenizer.json")
    log = user.start(command="bench", flags=["--load-format", "dummy"]).communicate(timeout=60)[1]
    assert set(contents(user.folder)) == set(without(hub.commits[OLD], WEIGHTS)) | {".incomplete"}
    assert "HTTP 404" not in log


def test_a_failed_optional_file_is_not_taken_for_an_absent_one(hub, user):
    write(user.folder, {WEIGHTS: repository()[WEIGHTS]})
    hub.statuses["chat_template.jinja"] = 503
    assert "HTTP 503 for chat_template.jinja" in user.error()
    hub.statuses.clear()
    assert contents(user.pull()) == repository()


def test_a_lost_commit_is_reported(hub, user):
    hub.cut(WEIGHTS)
    user.error()
    hub.publish(hub.commits.pop(OLD))
    assert "delete it to start anew" in user.error()


def test_a_commit_published_during_the_pull_is_left_out(hub, user):
    hub.halfway["config.json"] = lambda: hub.publish(repository(1)) or True
    assert contents(user.pull()) == repository()


@pytest.mark.parametrize("tells_etag", [True, False])
def test_a_part_of_another_version_is_not_resumed(hub, user, tells_etag):
    hub.tells_commit, hub.tells_etag = False, tells_etag
    hub.cut(WEIGHTS)
    user.error()
    hub.publish(repository() | {WEIGHTS: repository(1)[WEIGHTS]})
    assert contents(user.pull()) == hub.commits[NEW]


def test_a_server_may_ignore_the_range(hub, user):
    hub.cut(WEIGHTS)
    user.error()
    hub.ranges = False
    assert contents(user.pull()) == repository()


def test_the_wrong_range_is_refused(hub, user):
    hub.cut(WEIGHTS)
    user.error()
    hub.range_error = -1
    assert "other bytes" in user.error()


def test_a_killed_pull_is_completed(hub, user):
    hub.pause(WEIGHTS)
    first = user.start()
    assert hub.paused.wait(60)
    first.kill()
    first.communicate()
    assert not (user.folder / WEIGHTS).exists()
    assert contents(user.pull()) == repository()


def test_a_second_pull_waits_for_the_first(hub, user):
    hub.pause(WEIGHTS)
    first = user.start()
    assert hub.paused.wait(60)
    second = user.start()
    assert "Waiting for another process" in second.stderr.readline()
    hub.released.set()
    assert [process.communicate(timeout=60)[0] for process in (first, second)] == [f"{user.folder}\n"] * 2
    assert (contents(user.folder), hub.bodies(WEIGHTS)) == (repository(), [None])


# ---- The files that release 0.1.0 did not fetch ----

OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize("name", EXTRAS)
def test_a_cut_in_an_extra_file_leaves_the_folder_unready_and_is_resumed(hub, user, name):
    hub.commits[OLD] = repository() | EXTRAS
    hub.cut(name)
    assert f"the download of {name} stopped" in user.error()
    assert "HF_HUB_OFFLINE" in user.error(command="tokenize", env=OFFLINE)
    assert contents(user.pull()) == repository() | EXTRAS
    assert hub.bodies(name) == [None, f"bytes={len(EXTRAS[name]) // 2}-"]


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_folder_of_the_first_release_opens_with_no_network_and_a_pull_completes_it(hub, user, models, is_finished):
    files = contents(models / "mimic")
    hub.commits[OLD] = files | {TOOL_TEMPLATE: b"{{ tools }}"}
    if is_finished:
        write(user.folder, files)
    else:  # as its `tokenize` leaves one
        write(user.folder, {name: data for name, data in files.items() if name.startswith("tokenizer")})
        write(user.folder / ".incomplete", {"commit": OLD.encode(), "chat_template.jinja": b""})
    for env in ({}, OFFLINE):
        assert user.start(command="tokenize", env=env).communicate(timeout=60) == ("[]\n", "")
    assert not hub.requests

    assert contents(user.pull()) == hub.commits[OLD]
    hub.requests.clear()
    assert (user.pull(), user.log, hub.requests) == (user.folder, "", [])


def test_a_finished_folder_stays_whole_when_its_extras_cannot_be_had(hub, user):
    write(user.folder, repository())
    hub.commits[OLD] = repository() | {TOOL_TEMPLATE: b"{{ tools }}"}
    assert user.pull(env=OFFLINE) == user.folder and "HF_HUB_OFFLINE" in user.log and not hub.requests
    hub.cut(TOOL_TEMPLATE)
    assert contents(user.pull()) == repository() and "may lack optional files" in user.log
    assert contents(user.pull()) == hub.commits[OLD]


def test_the_extras_of_another_version_are_not_mixed_in(hub, user):
    write(user.folder, repository())
    hub.publish(repository() | EXTRAS | {"tokenizer_config.json": b'{"newer": 1}'})
    assert contents(user.pull()) == repository()
    assert "its tokenizer_config.json is not the one on the hub" in user.log


def test_a_pull_passes_over_a_snapshot_that_lacks_an_extra(hub, user):
    hf_cache(user.home / ".cache/huggingface/hub", repository())
    hub.commits[OLD] = repository() | {TOOL_TEMPLATE: b"{{ tools }}"}
    assert (contents(user.pull()), hub.bodies(WEIGHTS)) == (hub.commits[OLD], [])


@pytest.mark.parametrize(
    "lacking, found, advice",
    [
        (WEIGHTS, "pytorch_model.bin", "a Python pickle"),
        ("config.json", "adapter_config.json", "merge_and_unload"),
        ("tokenizer.json", "tokenizer.model", "AutoTokenizer"),
    ],
)
def test_a_file_in_another_form_is_named_and_not_fetched(hub, user, lacking, found, advice):
    hub.commits[OLD] = without(repository(), lacking) | {found: b"{}"}
    message = user.error()
    assert f"has no {lacking}. Its {found} is" in message and advice in message
    assert not hub.bodies(found)


@pytest.mark.parametrize("has_newer", [False, True])
def test_the_older_pair_of_files_is_fetched_only_in_place_of_tokenizer_json(hub, user, has_newer):
    pair = {"vocab.json": b"{}", "merges.txt": b"#version"}
    files = repository() if has_newer else without(repository(), "tokenizer.json") | pair
    hub.commits[OLD] = files | pair
    user.start(command="tokenize").communicate(timeout=60)
    assert ("vocab.json" in contents(user.folder)) != has_newer
    assert contents(user.pull()) == files
    hub.requests.clear()
    assert (user.pull(), user.log, hub.requests) == (user.folder, "", [])


# ---- Bad days ----


@pytest.mark.parametrize("status, advice", [(401, "HF_TOKEN"), (403, "HF_TOKEN"), (404, "no such"), (500, "try again")])
def test_a_refusal_names_its_cause_and_leaves_no_folder(hub, user, status, advice):
    hub.statuses["config.json"] = status
    message = user.error()
    assert f"HTTP {status}" in message and advice in message and MODEL in message
    assert not user.folder.parent.exists()


@pytest.mark.parametrize("name, cause", [(WEIGHTS, "only safetensors"), ("tokenizer.json", "has no tokenizer.json")])
def test_a_repository_that_lacks_a_required_file(hub, user, name, cause):
    del hub.commits[OLD][name]
    assert cause in user.error()


@pytest.mark.parametrize(
    "size, cause", [(SIZE - 1, "another length"), (SIZE + 1, "another length"), (1 << 60, "too full")]
)
def test_a_file_must_have_the_announced_size_and_fit(hub, user, size, cause):
    hub.sizes[WEIGHTS] = size
    assert cause in user.error()
    assert not (user.folder / WEIGHTS).exists()


def test_a_failed_write_is_reported_and_resumed(hub, user):
    def small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    message = user.error(preexec_fn=small_disk)
    assert "cannot write" in message and "File too large" in message
    assert contents(user.pull()) == repository()
    assert hub.bodies(WEIGHTS) == [None, "bytes=1000-"]


def test_a_stall_times_out(hub, user):
    hub.pause("config.json")
    assert "nothing arrived for 1 s" in user.error(env={"HF_HUB_DOWNLOAD_TIMEOUT": "1"})


def test_no_hub(user):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert f"cannot get {MODEL} from {url}: curl: (7)" in user.error(env={"HF_ENDPOINT": url})


def test_no_curl(user):
    assert "needs the curl program" in user.error(env={"PATH": str(user.home)})


@pytest.mark.parametrize("value", ["1", "TRUE", "yes"])
def test_offline_asks_nothing(hub, user, value):
    assert "HF_HUB_OFFLINE" in user.error(env={"HF_HUB_OFFLINE": value})
    assert not hub.requests


@pytest.mark.parametrize("name", ["../out", "{home}/out", "a/../../out", "..", ".incomplete", "", "\033[2J", 7])
def test_an_index_cannot_reach_outside(hub, user, name):
    name = name.format(home=user.home) if isinstance(name, str) else name
    hub.commits[OLD] = sharded("good.safetensors", name)
    message = user.error()
    assert "not a plain file name" in message and "\033" not in message
    assert hub.requests[-1].name == INDEX


@pytest.mark.parametrize("index", [b"<html>", b"{}", b'{"weight_map": {}}', b'{"weight_map": ["a"]}'])
def test_a_damaged_index_is_named(hub, user, index):
    hub.commits[OLD] = sharded() | {INDEX: index}
    assert INDEX in user.error()


# ---- The token ----


@pytest.mark.parametrize("source", ["HF_TOKEN", "HF_TOKEN_PATH", "HF_HOME", "HOME"])
def test_the_token_goes_to_the_hub_alone(hub, user, source):
    folder = user.home / (".cache/huggingface" if source == "HOME" else "hf")
    write(folder, {"token": b"hf_secret\r\n"})
    values = {"HF_TOKEN": "hf_secret", "HF_TOKEN_PATH": folder / "token", "HF_HOME": folder, "HOME": user.home}
    spy = f'#!/bin/sh\necho "$@" >> "$HOME/arguments"\nexec "{shutil.which("curl")}" "$@"\n'
    write(user.home, {"curl": spy.encode(), ".curlrc": b"location-trusted\n"})
    (user.home / "curl").chmod(0o755)
    with Hub() as hub.storage:
        hub.storage.url = hub.storage.url.replace("127.0.0.1", "localhost")
        assert contents(user.pull(env={source: str(values[source]), "PATH": str(user.home)})) == repository()
    assert {r.headers["Authorization"] for r in hub.requests} == {"Bearer hf_secret"}
    assert {r.headers["Authorization"] for r in hub.storage.requests} == {None}
    assert "hf_secret" not in (user.home / "arguments").read_text() + user.log


def test_a_resume_follows_the_redirect(hub, user):
    with Hub() as hub.storage:
        hub.storage.cut(WEIGHTS)
        user.error()
        assert contents(user.pull()) == repository()
    assert hub.storage.bodies(WEIGHTS) == [None, f"bytes={SIZE // 2}-"]
    assert {r.headers["Authorization"] for r in hub.requests} == {None}


# ---- The Hugging Face cache ----


@pytest.mark.parametrize(
    "variable, below",
    [
        ("HOME", ".cache/huggingface/hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HF_HOME", "hub"),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HUB_CACHE", ""),
    ],
)
def test_a_whole_snapshot_is_used_in_place(hub, user, variable, below):
    files = without(repository(), "chat_template.jinja")
    snapshot = hf_cache(user.home / "x" / below, files, absent=["chat_template.jinja", *EXTRAS])
    assert (user.pull(env={variable: str(user.home / "x")}), hub.requests) == (snapshot, [])


def test_a_snapshot_without_weights_is_passed_over(user):
    hf_cache(user.home / ".cache/huggingface/hub", without(repository(), WEIGHTS))
    assert user.pull() == user.folder


def test_the_hub_is_asked_about_an_optional_file_that_a_snapshot_lacks(hub, user):
    snapshot = hf_cache(user.home / ".cache/huggingface/hub", without(repository(), "chat_template.jinja"))
    assert user.pull(env={"HF_HUB_OFFLINE": "1"}) == snapshot
    assert "without chat_template.jinja" in user.log
    hub.statuses["chat_template.jinja"] = 404
    assert (user.pull(), user.log) == (snapshot, "")
    hub.statuses.clear()
    assert user.pull() == user.folder
    assert (contents(user.folder), hub.bodies(WEIGHTS)) == (repository(), [])  # the weights are linked


# ---- One owner reads each file, once ----


@pytest.fixture
def strace():
    if not shutil.which("strace") or subprocess.run(["strace", "true"], capture_output=True).returncode:
        pytest.skip("strace is missing, or may not trace here")


@pytest.mark.parametrize("by_name", [False, True], ids=["a folder", "a hub name"])
@pytest.mark.parametrize("has_shards", [False, True], ids=["one file", "shards"])
def test_a_server_opens_each_file_once(strace, models, user, has_shards, by_name):
    # A checkpoint with every file that ponder can read.
    shutil.copytree(models / "mimic", user.folder)
    write(user.folder, {"chat_template.jinja": b"{{ messages[0].content }}", "hf_quant_config.json": b"{}"})
    others = {"special_tokens_map.json": b"{}", "added_tokens.json": b"{}"}
    write(user.folder, others | {"generation_config.json": b"{}"})
    if has_shards:
        (user.folder / WEIGHTS).rename(user.folder / "shard.safetensors")
        index = {"weight_map": {"one tensor": "shard.safetensors", "another": "shard.safetensors"}}
        write(user.folder, {INDEX: json.dumps(index).encode()})

    # With -D, the server keeps the process id that Server stops. LeakSanitizer cannot run under a tracer.
    trace, traced = user.home / "trace", user.home / "traced"
    traced.write_text('#!/bin/sh\nexec strace -D -f -xx -e trace=/^open -o "$HOME/trace" "$BINARY" "$@"\n')
    traced.chmod(0o755)
    env = user.env | {"BINARY": str(user.binary), "ASAN_OPTIONS": "detect_leaks=0"}
    with Server(MODEL if by_name else user.folder, binary=traced, env=env) as server:
        server.post("/v1/chat/completions", messages=[{"role": "user", "content": "hello"}], max_tokens=1)
    wait_until(lambda: re.search(rf"^{server.process.pid} +\+\+\+", trace.read_text(), re.MULTILINE), "the trace ends")

    # With -xx, strace spells each path in hexadecimal.
    spelt = re.findall(r'"(.*)"', trace.read_text())
    paths = [Path(os.fsdecode(bytes.fromhex(path.replace("\\x", "")))) for path in spelt]
    opened = Counter(path.name for path in paths if path.parent == user.folder)
    expected = dict.fromkeys(repository().keys() - {WEIGHTS} | {"hf_quant_config.json", *others}, 1)
    if has_shards:
        # A name's folder is first searched for every shard, to tell whether one must be downloaded.
        expected |= {"shard.safetensors": 1, INDEX: 2 if by_name else 1}
    else:
        expected |= {WEIGHTS: 1}
    assert opened == expected


# ---- A config that cannot be run ----


@pytest.mark.parametrize("command", [("pull",), ("run", "hi")])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "the architecture mamba is not supported"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping is 50"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes is not supported"),
    ],
)
def test_no_weights_are_fetched_for_a_config_that_cannot_be_run(user, hub, command, change, named):
    config = {"model_type": "gemma3_text"}
    hub.commits[OLD]["config.json"] = json.dumps(config | change).encode()
    message = user.error(command=command[0], flags=command[1:])
    assert named in message and "are not fetched" in message
    assert not [request for request in hub.requests if request.name == WEIGHTS]

    # Overrides that mend it count.
    user.pull(flags=("--hf-overrides", json.dumps(dict.fromkeys(change) | config)))
    assert (user.folder / WEIGHTS).stat().st_size == SIZE
