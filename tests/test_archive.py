"""--prefix-cache-dir: a prefix cache that outlives the server. Each reply is held to one that was computed whole."""

import fcntl
import hashlib
import json
import os
import random
import resource
import shutil
import stat
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import checkpoints
import pytest
from checkpoints import CASES
from experiments import steering_vectors
from paths import PONDER, ROOT
from serving import Server, wait_until
from write_gguf import convert, write_file

LABEL = slice(20, 184)  # in an entry's file: the parent's key, the depth, and 32 tokens


def prompt(length, seed=0):
    return random.Random(seed).choices(range(2, 250), k=length)


def ask(server, ids, **fields):
    """The cached tokens, and the reply with every digit of its logprobs."""
    asked = {"max_tokens": 4, "temperature": 0, "logprobs": 3, "ignore_eos": True, "return_token_ids": True}
    reply = server.post("/v1/completions", prompt=ids, **asked | fields)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def ask_once(model, folder, ids, *flags, fields=None, **popen):
    with Server(model, "--prefix-cache-dir", folder, *flags, **popen) as server:
        return ask(server, ids, **fields or {})


def wait_for_writes(server):
    wait_until(lambda: server.metric("prefix_cache_dir_pending") == 0, "all is written")


def entries(folder, states=False):
    """The files of the pages, or those of the states, by depth."""
    labels = {path: struct.unpack("<32s2i", path.read_bytes()[LABEL][:40]) for path in folder.glob("*/*.entry")}
    return sorted((path for path in labels if (labels[path][2] < 0) == states), key=lambda path: labels[path][1])


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*.entry"))


def run(model, *flags):
    command = [PONDER, "run", model, "x" * 100, "--max-tokens", 2, "--device", "cpu", "--threads", 1, *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", timeout=120)


# ---- Hits ----


@pytest.mark.parametrize(
    "name", ["qwen3", "gemma3", "gemma4-e", "glm_moe_dsa", "deepseek_v3-fp8", "qwen3_5", "drafter"]
)
def test_after_a_restart_the_prompt_is_cached_and_gives_the_same_bits(models, tmp_path, name):
    cached, cold = ask_once(models / name, tmp_path / "new" / "folder", prompt(170))
    assert cached == 0
    flags = ("--prefix-cache-dir", tmp_path / "new" / "folder", "--threads", 2, "--max-num-batched-tokens", 64)
    with Server(models / name, *flags) as server:
        assert ask(server, prompt(170)) == (160, cold)
        assert ask(server, prompt(170)) == (160, cold)
        assert server.metric("prefix_cache_dir_loaded_tokens_total") == 160  # the second time it was in memory


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["qwen3_5", "glm4_moe_lite"])
@pytest.mark.parametrize("flags", [(), ("--pipeline-parallel-size", 2, "--kv-cache-dtype", "fp8")])
def test_on_the_emulated_gpu(models, tmp_path, name, flags):
    emulated = ROOT / "build" / "ponder-emulated"
    if not emulated.exists():
        pytest.skip("`make emulated` has not run; it needs the CUDA Toolkit")
    flags += ("--device", "cuda", "--max-num-batched-tokens", 256, "--kv-cache-memory-bytes", "12M")
    with Server(models / name, "--prefix-cache-dir", tmp_path, *flags, binary=emulated) as server:
        ask(server, prompt(70))
        from_memory = ask(server, prompt(70))  # on a GPU the last bits depend on the batch
    assert ask_once(models / name, tmp_path, prompt(70), *flags, binary=emulated) == (64, from_memory[1])


@pytest.mark.parametrize(("name", "branched"), [("qwen3", 192), ("qwen3_5", 128)])  # a hybrid's waypoint is at 128
def test_a_prompt_that_branches_off_and_one_that_goes_on_from_the_reply(models, tmp_path, name, branched):
    reply = ask_once(models / name, tmp_path, prompt(300), fields={"max_tokens": 60})[1][0]["token_ids"]
    prompts = [prompt(200) + prompt(50, 1), prompt(300) + reply + prompt(9, 2)]
    with Server(models / name, "--no-enable-prefix-caching") as server:
        cold = [ask(server, ids)[1] for ids in prompts]
    assert ask_once(models / name, tmp_path, prompts[0]) == (branched, cold[0])
    assert ask_once(models / name, tmp_path, prompts[1]) == (352, cold[1])
    assert ask_once(models / name, tmp_path, prompt(200) + prompt(50, 3))[0] == 192  # where the other branched off


def test_the_prompts_logprobs_are_still_computed(models, tmp_path):
    first = ask_once(models / "qwen3", tmp_path, prompt(100), fields={"echo": True})
    assert ask_once(models / "qwen3", tmp_path, prompt(100), fields={"echo": True}) == first


def test_run_saves_before_it_ends_and_the_files_are_a_private_chain(models, tmp_path):
    folder = tmp_path / "cache"
    assert run(models / "qwen3", "--raw", "--prefix-cache-dir", folder).returncode == 0
    pages = entries(folder)
    assert len(pages) == 3
    for depth, page in enumerate(pages):
        data = page.read_bytes()
        assert data[:20] == b"ponder-prefix\0\0\0" + struct.pack("<I", 1)
        assert page.stem == hashlib.sha256(data[LABEL]).hexdigest()
        assert data[LABEL][32:] == struct.pack("<33i", depth, *b"x" * 32)
        assert depth == 0 or data[LABEL][:32].hex() == pages[depth - 1].stem
    for path in [folder, *folder.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


# ---- Misses ----


def test_salts_never_cross(models, tmp_path):
    ask_once(models / "qwen3", tmp_path, prompt(70), fields={"cache_salt": "a"})
    with Server(models / "qwen3", "--prefix-cache-dir", tmp_path) as server:
        others = [{}, {"cache_salt": "b"}, {"extra_key": "a"}, {"cache_salt": "a", "cache_prompt": False}]
        assert [ask(server, prompt(70), **fields)[0] for fields in others] == [0, 0, 0, 0]
        assert ask(server, prompt(70), cache_salt="a")[0] == 64


def test_a_request_that_wants_no_cache_leaves_nothing_on_disk(models, tmp_path):
    ask_once(models / "qwen3", tmp_path, prompt(70), fields={"cache_prompt": False})
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size > 1000]


def test_an_entry_is_tied_to_all_that_decides_its_bits(models, tmp_path):
    model, folder = shutil.copytree(models / "drafter", tmp_path / "model"), tmp_path / "cache"
    checkpoints.write_safetensors(tmp_path / "steer.safetensors", steering_vectors("qwen3_5"))
    ways = [
        (),
        ("--speculate", "none"),
        ("-q", "int8"),
        ("-q", "int4"),
        ("--device", "plain"),
        ("--load-format", "dummy", "--speculate", "mtp"),
        ("--hf-overrides", '{"rms_norm_eps": 0.001}'),
        ("--steer", tmp_path / "steer.safetensors"),
        ("--steer", f"{tmp_path}/steer.safetensors:2"),
    ]
    cold = [ask_once(model, folder, prompt(40), *flags) for flags in ways]
    assert [cached for cached, _ in cold] == [0] * len(ways)
    assert [ask_once(model, folder, prompt(40), *flags) for flags in ways] == [(32, reply) for _, reply in cold]

    # A copy of the program is the same program, and one more byte makes it another.
    program = shutil.copy(PONDER, tmp_path / "ponder")
    assert ask_once(model, folder, prompt(40), binary=program)[0] == 32
    with open(program, "ab") as file:
        file.write(b"1")
    assert ask_once(model, folder, prompt(40), binary=program)[0] == 0


def test_an_entry_is_tied_to_the_instruction_set(models, tmp_path):
    plain = os.environ | {"PONDER_SIMD": "plain"}
    probe = subprocess.run([PONDER, "run", models / "qwen3", "hi", "--max-tokens", "1"], env=plain, capture_output=True)
    with Server(models / "qwen3", "--prefix-cache-dir", tmp_path) as server:
        if probe.returncode or "(plain" in server.log:
            pytest.skip("this build has one instruction set for this CPU")
        ask(server, prompt(40))
    assert ask_once(models / "qwen3", tmp_path, prompt(40), env=plain)[0] == 0


@pytest.mark.parametrize("file", ["model.safetensors", "part-1.safetensors", "model.gguf"])
def test_other_weights_of_the_same_size_and_time_are_noticed(tmp_path, file):
    def write(folder, seed):
        checkpoints.write_case(folder, CASES["qwen2" if file.startswith("part") else "qwen3"], seed)
        return write_file(folder / file, *convert(folder)) if file.endswith("gguf") else folder

    model = write(tmp_path / "a", 0)
    write(tmp_path / "b", 1)
    assert [ask_once(model, tmp_path / "cache", prompt(40))[0] for _ in range(2)] == [0, 32]

    old = (tmp_path / "a" / file).stat()
    assert (tmp_path / "a" / file).write_bytes((tmp_path / "b" / file).read_bytes()) == old.st_size
    os.utime(tmp_path / "a" / file, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert ask_once(model, tmp_path / "cache", prompt(40))[0] == 0


def flip(at):
    def damage(path, _):
        data = bytearray(path.read_bytes())
        data[at] ^= 1
        path.write_bytes(data)

    return damage


def link_to_a_sound_copy(path, _):
    path.symlink_to(path.rename(path.parent.parent / path.name))


DAMAGES = {
    "content": flip(-1),
    "version": flip(16),
    "token": flip(60),
    "cut": lambda path, _: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path, _: os.truncate(path, 0),
    "longer": lambda path, _: path.write_bytes(path.read_bytes() + b"\0"),
    "another page": lambda path, other: shutil.copy(other, path),
    "link": link_to_a_sound_copy,
    "pipe": lambda path, _: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("kind", DAMAGES)
def test_damaged_pages_are_passed_over_and_then_replaced(models, tmp_path, kind):
    cold = ask_once(models / "qwen3", tmp_path, prompt(170))[1]
    pages = entries(tmp_path)
    for page in pages[2:]:
        DAMAGES[kind](page, pages[0])
    assert ask_once(models / "qwen3", tmp_path, prompt(170)) == (64, cold)
    assert ask_once(models / "qwen3", tmp_path, prompt(170)) == (160, cold)


@pytest.mark.parametrize("states", [False, True])
def test_a_hybrid_falls_back_to_the_state_before_the_damage(models, tmp_path, states):
    cold = ask_once(models / "qwen3_5", tmp_path, prompt(200))[1]
    flip(-1)(entries(tmp_path, states)[-1], None)
    assert ask_once(models / "qwen3_5", tmp_path, prompt(200)) == (128, cold)
    assert ask_once(models / "qwen3_5", tmp_path, prompt(200)) == (192, cold)


# ---- The folder ----


@pytest.fixture(scope="module")
def page_size(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-page")
    ask_once(models / "qwen3", folder, prompt(40))
    return size_of(folder)


def test_the_least_recently_used_go_first_and_tails_before_heads(models, tmp_path, page_size):
    def cached_after_restart(seeds):
        copy = shutil.copytree(tmp_path / "cache", tmp_path / "copy", dirs_exist_ok=True)
        with Server(models / "qwen3", "--prefix-cache-dir", copy) as server:
            return [ask(server, prompt(130, seed))[0] for seed in seeds]

    flags = ("--prefix-cache-dir", tmp_path / "cache", "--prefix-cache-dir-bytes", 10 * page_size)
    with Server(models / "qwen3", *flags) as server:
        for seed in (1, 2, 1, 3):  # four pages each. The hit in memory counts as a use
            for path in tmp_path.glob("cache/*/*.entry"):
                os.utime(path, (0, path.stat().st_mtime - 10))
            ask(server, prompt(130, seed))
            wait_for_writes(server)
            assert size_of(tmp_path / "cache") <= 10 * page_size
    assert cached_after_restart([1, 2, 3]) == [128, 64, 128]


def test_a_prompt_over_the_limit_keeps_its_head_and_others_files_stay(models, tmp_path, page_size):
    ask_once(models / "qwen3", tmp_path, prompt(330, 1))
    theirs = [tmp_path / ("0" * 64 + ".entry"), tmp_path / "partial", tmp_path / "ponder-prefixes" / "notes.entry"]
    for path in theirs:
        path.write_text("mine")
        os.utime(path, (0, 0))
    link = tmp_path / "ponder-prefixes" / ("1" * 64 + ".entry")
    link.symlink_to(theirs[0])

    lower = ("--prefix-cache-dir-bytes", 4 * page_size)
    with Server(models / "qwen3", "--prefix-cache-dir", tmp_path, *lower):
        pass
    assert size_of(tmp_path) // page_size == 3  # nine tenths of the limit
    assert [ask_once(models / "qwen3", tmp_path, prompt(330), *lower)[0] for _ in range(3)] == [0, 128, 128]
    assert [path.read_text() for path in [*theirs, link]] == ["mine"] * 4


def test_what_was_evicted_from_the_folder_comes_back_from_memory(models, tmp_path):
    with Server(models / "qwen3_5", "--prefix-cache-dir", tmp_path) as server:
        cold = ask(server, prompt(100))[1]
        wait_for_writes(server)
        for path in tmp_path.glob("*/*"):
            path.unlink()
        assert ask(server, prompt(100))[0] == 96
    assert ask_once(models / "qwen3_5", tmp_path, prompt(100)) == (96, cold)


def test_a_disk_that_waits_holds_up_no_reply_and_a_long_prompt_is_saved_whole(models, tmp_path):
    # A page takes 24 MiB, so these five are more than the writer's buffer holds.
    wide = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 24, "head_dim": 256}
    wide |= {"num_attention_heads": 32, "num_key_value_heads": 32}
    flags = ("--load-format", "dummy", "--hf-overrides", json.dumps(wide), "--max-model-len", 192)
    with Server(models / "qwen3", "--prefix-cache-dir", tmp_path, *flags) as server:
        with open(tmp_path / "ponder-prefixes" / "ledger") as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            cold = ask(server, prompt(161), max_tokens=1)[1]
            assert server.metric("prefix_cache_dir_pending") == 5 or server.metric("prefix_cache_dir_failures_total")
            assert size_of(tmp_path) == 0
        failed = server.metric("prefix_cache_dir_failures_total")
    if failed:
        pytest.skip("the reply took longer than the writer waits for a lock")
    assert ask_once(models / "qwen3", tmp_path, prompt(161), *flags, fields={"max_tokens": 1}) == (160, cold)
    shutil.rmtree(tmp_path)


def test_an_idle_server_has_saved_all_and_what_kill_9_leaves_does_no_harm(models, tmp_path):
    server = Server(models / "qwen3_5", "--prefix-cache-dir", tmp_path)
    try:
        cold = ask(server, prompt(170))[1]
        wait_for_writes(server)
        with server.begin("/v1/completions", prompt=[prompt(300, seed) for seed in range(1, 30)], max_tokens=1):
            wait_until(lambda: len(list(tmp_path.glob("*/*.entry"))) > 10, "it writes more")
            server.process.kill()
    finally:
        server.process.kill()
        server.process.wait()
    (tmp_path / "ponder-prefixes" / "partial").write_bytes(b"ponder-pre")
    (tmp_path / "ponder-prefixes" / "ledger").write_bytes(b"\xff\xff\xff")

    with Server(models / "qwen3_5", "--no-enable-prefix-caching") as server:
        interrupted = ask(server, prompt(300, 1))[1]
    with Server(models / "qwen3_5", "--prefix-cache-dir", tmp_path) as server:
        assert ask(server, prompt(170)) == (160, cold)
        assert ask(server, prompt(300, 1))[1] == interrupted
    assert not list(tmp_path.glob("*/partial"))


def test_a_failed_write_costs_one_warning_and_no_reply(models, tmp_path, page_size):
    with Server(models / "qwen3", "--prefix-cache-dir", tmp_path) as server:
        allowed = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (page_size - 1, allowed[1]))
        cold = [ask(server, prompt(100, seed))[1] for seed in (0, 1)]
        wait_for_writes(server)
        assert server.metric("prefix_cache_dir_failures_total") == 2
        assert server.log.count("cannot be saved in --prefix-cache-dir: File too large") == 1
        assert [path.name for path in tmp_path.glob("*/*")] == ["ledger"]

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, allowed)
        assert ask(server, prompt(100)) == (96, cold[0])
    assert ask_once(models / "qwen3", tmp_path, prompt(100)) == (96, cold[0])


def test_two_servers_share_a_folder_and_its_limit(models, tmp_path, page_size):
    prompts = [prompt(64) + prompt(70, seed) for seed in range(1, 13)]
    with Server(models / "qwen3", "--no-enable-prefix-caching") as server:
        cold = [ask(server, ids)[1] for ids in prompts]

    flags = ("--prefix-cache-dir", tmp_path, "--prefix-cache-dir-bytes", 12 * page_size)
    with Server(models / "qwen3", *flags) as one, Server(models / "qwen3", *flags) as other:
        ask(one, prompts[0])
        wait_for_writes(one)
        assert ask(other, prompts[0]) == (128, cold[0])
        with ThreadPoolExecutor(8) as pool:
            asked = [[pool.submit(ask, server, ids) for server in (one, other)] for ids in prompts]
        assert [[reply.result()[1] for reply in pair] for pair in asked] == [[reply] * 2 for reply in cold]
    assert "warning" not in one.log + other.log
    assert 8 * page_size <= size_of(tmp_path) <= 12 * page_size


def test_a_folder_that_cannot_be_used_is_an_error_at_the_start(models, tmp_path):
    def refusal(*flags):
        done = run(models / "qwen3", *flags)
        assert (done.returncode, done.stdout) == (1, "")
        return done.stderr

    (tmp_path / "file").write_text("mine")
    for name in ("open", "linked", "planted/ponder-prefixes"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name).chmod(0o700)
    (tmp_path / "planted").chmod(0o700)
    (tmp_path / "open").chmod(0o777)
    (tmp_path / "linked" / "ponder-prefixes").symlink_to(tmp_path)
    (tmp_path / "planted" / "ponder-prefixes" / "ledger").symlink_to(tmp_path / "file")
    causes = {"file": "Not a directory", "file/below": "Not a directory", "open": "others may write in it"}
    causes |= {"linked": "ponder-prefixes: ", "planted": "ponder-prefixes/ledger: "}
    for name, cause in causes.items():
        assert f"--prefix-cache-dir {tmp_path / name} cannot be used: {cause}" in refusal(
            "--prefix-cache-dir", tmp_path / name
        )
    assert (tmp_path / "file").read_text() == "mine"

    folder = ("--prefix-cache-dir", tmp_path / "fine")
    assert "--no-enable-prefix-caching leaves nothing" in refusal(*folder, "--no-enable-prefix-caching")
    assert "shortest prefix takes" in refusal(*folder, "--prefix-cache-dir-bytes", 1000)
    assert "needs --prefix-cache-dir" in refusal("--prefix-cache-dir-bytes", "1G")
