"""The models on a machine: where they go, the names that they answer to, `ponder list` and `ponder rm`."""

import json
import re
import shutil
import subprocess

import pytest
import test_hub
from test_hub import MODEL, OFFLINE, OLD, SIZE, WEIGHTS, contents, hf_cache, repository, write
from write_gguf import convert, write_file

SHARDS = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
GGUFS = {
    name: b"GGUF" + name.encode() * 99 for name in ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "x/m-Q4_K_M.gguf", *SHARDS]
}

hub, user = test_hub.hub, test_hub.user  # fixtures


def say(user, command, model=None, *flags, status=0, env=None):
    process = user.start(model, command, flags, env=env)
    output, log = process.communicate(timeout=60)
    assert process.returncode == status, log
    return output + (log if status else "")


def listed(user, **options):
    return [json.loads(line) for line in say(user, "list", None, "--json", **options).splitlines()]


def quantize(user, model, **options):
    say(user, "run", model, "hi", "-q", "int4", "--max-tokens", "1", "--threads", "1", "--device", "cpu", **options)


def all_files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


# ---- Places ----


@pytest.mark.parametrize("variable, below", [("PONDER_MODELS", ""), ("HF_HOME", "ponder")])
def test_the_place_can_be_chosen(user, variable, below):
    env = {variable: str(user.home / "large")}
    assert user.pull(env=env) == user.home / "large" / below / MODEL
    assert [row["name"] for row in listed(user, env=env)] == [MODEL] and not listed(user)


def test_a_few_small_files_do_not_keep_the_weights_in_the_old_place(user):
    user.start(command="tokenize").communicate(timeout=60)
    assert user.pull(flags=["--download-dir", f"{user.home}/large/"]) == user.home / "large" / MODEL


def test_a_gguf_is_resumed_where_it_began(hub, user):
    hub.commits[OLD] = GGUFS
    hub.cut(SHARDS[0])
    user.error(MODEL + ":Q8_0")
    for _ in range(2):
        assert user.pull(MODEL + ":Q8_0", flags=["--download-dir", user.home / "large"]) == user.folder / SHARDS[0]
    assert len(hub.bodies(SHARDS[0])) == 2


# ---- Names ----


@pytest.mark.parametrize(
    "url, file",
    [
        ("https://huggingface.co/owner/model", ""),
        ("https://www.HuggingFace.co/owner/model/?library=transformers#use", ""),
        ("huggingface.co/owner/model/tree/main", ""),
        ("https://hf.co/owner/model/blob/main/config.json", ""),
        ("https://huggingface.co/owner/model/discussions/3", ""),
        ("{mirror}/owner/model", ""),
        ("hf.co/owner/model:q4_k_m", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/owner/model/blob/main/m-UD-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"),
        ("https://huggingface.co/owner/model/resolve/main/x/m-Q4_K_M.gguf?download=true", "x/m-Q4_K_M.gguf"),
        ("https://huggingface.co/owner/model?show_file_info=" + SHARDS[1].replace("/", "%2F"), SHARDS[0]),
        ("https://huggingface.co/owner/model/tree/main/Q8_0", SHARDS[0]),
    ],
)
def test_a_page_of_the_hub_names_its_model(hub, user, url, file):
    hub.commits[OLD] |= GGUFS
    url = url.format(mirror=hub.url)
    if not file:
        write(user.folder, repository())
    assert user.pull(url, env={} if file else OFFLINE) == user.pull(url, env=OFFLINE) == user.folder / file


@pytest.mark.parametrize(
    "typed, advice",
    [
        ("https://huggingface.co/owner/model/tree/v2", "only the main branch"),
        ("https://huggingface.co/datasets/owner/model", "not that of a model's page"),
        ("https://huggingface.co/owner?token=secret", "not that of a model's page"),
        ("https://huggingface.co/owner/model/blob/main/..%2F..%2Fx.gguf", "no plain name"),
        ("https://me:secret@example.invalid/owner/model", "set HF_ENDPOINT"),
        ("qwen3:8b", "Type Qwen/Qwen3-8B"),
        ("qwen3:30b-a3b-q4_K_M", "Type Qwen/Qwen3-30B-A3B"),
        ("deepseek-r1:14b", "Type deepseek-ai/DeepSeek-R1-Distill-Qwen-14B"),
        ("llama3.2", "Type meta-llama/Llama-3.2-3B-Instruct"),
        ("phi4:14b", "Type OWNER/NAME"),
        ("model", "`ponder list`"),
    ],
)
def test_a_name_that_cannot_work_says_what_to_type(hub, user, typed, advice):
    message = user.error(typed)
    assert advice in message and "secret" not in message and not hub.requests


def test_a_bare_name_stands_for_the_one_model_that_has_it(user):
    user.pull()
    assert user.pull("MODEL", env=OFFLINE) == user.folder
    shutil.copytree(user.folder, user.folder.parent.parent / "other/model")
    assert "other/model, owner/model" in user.error("model")
    assert "Choose one" in user.error("model", "rm") and contents(user.folder) == repository()


def test_a_bare_name_finds_a_gguf_and_the_hugging_face_cache(hub, user):
    hub.commits[OLD] = GGUFS
    assert user.pull(MODEL + ":Q8_0") == user.pull("model", env=OFFLINE)
    assert user.pull(MODEL + ":Q4_K_M") == user.pull("model:q4_k_m", env=OFFLINE)
    assert f"{MODEL}:Q8_0, {MODEL}:Q4_K_M" in user.error("model")
    say(user, "rm", MODEL)
    snapshot = hf_cache(user.home / ".cache/huggingface/hub", repository())
    assert user.pull("model", env=OFFLINE) == snapshot


# ---- Refusals and waits ----


def with_q3_k(data):
    """Gives the embeddings that type. It follows their name, their rank and two sizes."""
    at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    return data[:at] + bytes([11]) + data[at + 1 :]


@pytest.mark.parametrize(
    "keys, change, cause",
    [({"general.architecture": "gemma2"}, bytes, "the architecture gemma2"), ({}, with_q3_k, "is Q3_K")],
)
def test_a_gguf_is_refused_from_its_header(hub, user, models, tmp_path, keys, change, cause):
    all_keys, tensors = convert(models / "qwen3")
    data = change(write_file(tmp_path / "m.gguf", all_keys | keys, tensors).read_bytes())
    hub.commits[OLD] = {"m-Q8_0.gguf": data.ljust(34 << 20)}
    hub.spoil = lambda _, data: data[: 33 << 20]  # its end never comes
    assert cause in user.error(MODEL + ":Q8_0") and not listed(user)

    hub.commits[OLD] = {"m-Q8_0.gguf": data}
    say(user, "tokenize", MODEL + ":Q8_0")


def test_a_gguf_whose_header_was_read_early_runs_as_soon_as_it_has_come(hub, user, models, tmp_path):
    keys, tensors = convert(models / "qwen3")
    file = write_file(tmp_path / "m.gguf", keys | {"general.description": "long" * (9 << 20)}, tensors)
    hub.commits[OLD] = {"m-Q8_0.gguf": file.read_bytes()}
    user.pull(MODEL + ":Q8_0", "run", ["hi", "--max-tokens", "1", "--threads", "1", "--device", "cpu"])


def test_each_stage_of_a_slow_load_shows_its_progress(user, models, tmp_path):
    (tmp_path / "clock.c").write_text(
        "#include <time.h>\n"
        "static _Atomic long seconds;\n"
        "int clock_gettime(clockid_t id, struct timespec *t) { *t = (struct timespec){seconds += 11}; return 0; }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "clock.c", "-o", "clock.so"], cwd=tmp_path, check=True)
    slow = {"LD_PRELOAD": "../clock.so", "ASAN_OPTIONS": "verify_asan_link_order=0"}
    model = write_file(tmp_path / "m.gguf", *convert(models / "qwen3"))

    def stages(quantization):
        flags = ["hi", "-q", quantization, "--max-tokens", "1", "--threads", "1", "--device", "cpu"]
        user.pull(model, "run", flags, env=slow)
        return set(re.findall(r"^ponder: (.*), \d+%$", user.log, re.MULTILINE))

    assert {"rearranging the GGUF's tensors", "quantizing to int8"} <= stages("int8")
    assert {
        "quantizing to int4: reading a short text",
        "quantizing to int4: rounding the weights",
        "saving the int4 weights",
        "loading the weights",
    } <= stages("int4")


# ---- ponder list ----


def test_the_list_has_every_kind_and_each_name_leads_to_its_path(hub, user, models):
    assert say(user, "list") == ""
    files = contents(models / "qwen3")
    hub.commits[OLD] = files | GGUFS
    for tag in ("", ":Q8_0", ":UD-Q4_K_M", ":Q4_K_M", ":x/m-Q4_K_M.gguf"):
        user.pull(MODEL + tag)
    quantize(user, MODEL)
    cache = user.home / ".cache/huggingface/hub"
    hf_cache(cache, files)
    (cache / "models--owner--model").rename(cache / "models--them--theirs")
    quantize(user, "them/theirs", env=OFFLINE)

    hub.requests.clear()
    rows = listed(user)
    assert not hub.requests
    header = files[WEIGHTS][8 : 8 + int.from_bytes(files[WEIGHTS][:8], "little")]
    dtype = json.loads(header)["model.embed_tokens.weight"]["dtype"]
    assert [(row["name"], row["precision"], row["source"]) for row in rows] == [
        (MODEL, dtype, "ponder"),
        (MODEL, "int4", "quantized"),
        (f"{MODEL}:Q8_0", "Q8_0", "ponder"),
        (f"{MODEL}:Q4_K_M", "Q4_K_M", "ponder"),
        (f"{MODEL}:UD-Q4_K_M", "UD-Q4_K_M", "ponder"),
        (f"{MODEL}:x/m-Q4_K_M.gguf", "Q4_K_M", "ponder"),
        ("them/theirs", dtype, "huggingface"),
        ("them/theirs", "int4", "quantized"),
    ]
    assert rows[2]["bytes"] == sum(len(GGUFS[name]) for name in SHARDS)
    assert rows[0]["bytes"] == rows[6]["bytes"] > len(files[WEIGHTS])
    for row in rows:
        assert row["state"] == ("damaged" if ":" in row["name"] else "ready")  # these GGUFs have no header
        assert row["source"] == "quantized" or str(user.pull(row["name"], env=OFFLINE)) == row["path"]

    table = say(user, "list").splitlines()
    assert table[0].split() == ["NAME", "SIZE", "PRECISION", "WHERE"] and len(table) == 1 + len(rows)
    assert table[7].endswith(f"~/.cache/huggingface/hub/models--them--theirs/snapshots/{OLD}")


@pytest.mark.parametrize(
    "scheme, precision",
    [({"quant_method": "fp8"}, "FP8"), ({"quant_method": "awq", "bits": 4, "group_size": 32}, "awq-4-bit")],
)
def test_a_quantized_checkpoint_is_listed_as_such(user, models, scheme, precision):
    files = contents(models / "qwen3")
    config = json.loads(files["config.json"]) | {"quantization_config": scheme}
    write(user.folder, files | {"config.json": json.dumps(config).encode()})
    assert listed(user)[0]["precision"] == precision


def test_what_cannot_be_run_is_listed_with_its_state(hub, user):
    hub.commits[OLD] |= GGUFS
    hub.cut(WEIGHTS)
    hub.cut(SHARDS[0])
    user.error()
    user.error(MODEL + ":Q8_0")
    write(user.folder.parent / "odd", repository() | {"config.json": b'{"model_type": "bert"}'})
    write(user.folder.parent / "page", repository() | {WEIGHTS: b"<html>", "m-Q8_0.gguf": b"<html>"})

    rows = listed(user)
    assert [(row["name"], row["state"]) for row in rows] == [
        (MODEL, "unfinished"),
        (f"{MODEL}:Q8_0", "unfinished"),
        ("owner/odd", "unsupported"),
        ("owner/page", "damaged"),
        ("owner/page:Q8_0", "damaged"),
    ]
    assert SIZE // 2 < rows[0]["bytes"] < SIZE and rows[1]["bytes"] == len(GGUFS[SHARDS[0]]) // 2
    assert say(user, "list").count("(unfinished)") == 2


def test_a_gguf_is_listed_by_what_its_header_says(user, models, tmp_path):
    keys, tensors = convert(models / "qwen3")

    def made(changes):
        return write_file(tmp_path / "m.gguf", keys | changes, tensors).read_bytes()

    files = {
        "ready": made({}),
        "unsupported-architecture": made({"general.architecture": "mamba"}),
        "unsupported-tokenizer": made({"tokenizer.ggml.model": "bert"}),
        "unsupported-rope": made({"qwen3.rope.scaling.type": "longrope"}),
        "damaged-end": made({})[:-100],
    }
    write(user.folder, {f"{name}.gguf": data for name, data in files.items()})
    states = {row["path"].split("/")[-1]: row["state"] for row in listed(user)}
    assert states == {f"{name}.gguf": name.split("-")[0] for name in files}


# ---- ponder rm ----


@pytest.mark.parametrize("is_finished", [True, False])
def test_rm_leaves_nothing_of_a_download_and_needs_no_network(hub, user, models, is_finished):
    hub.commits[OLD] = contents(models / "qwen3") | GGUFS | {"additional_chat_templates/tool_use.jinja": b"{{ 1 }}"}
    if is_finished:
        user.pull(MODEL + ":Q8_0")
        quantize(user, MODEL)
    else:
        hub.cut(WEIGHTS)
        hub.cut(SHARDS[1])
        user.error()
        user.error(MODEL + ":Q8_0")

    hub.requests.clear()
    assert "Left" not in say(user, "rm", MODEL) and not hub.requests
    assert all_files(user.binary.parent / "models") == set()
    assert "is not on this machine" in say(user, "rm", MODEL, status=1)


def test_rm_with_a_tag_takes_only_that_file(hub, user):
    hub.commits[OLD] = GGUFS
    for tag in ("Q8_0", "UD-Q4_K_M"):
        user.pull(f"{MODEL}:{tag}")
    assert "is not on this machine" in say(user, "rm", f"{MODEL}:Q4_K_M", status=1)
    say(user, "rm", f"{MODEL}:q8_0")
    assert all_files(user.folder) == {"m-UD-Q4_K_M.gguf"}
    say(user, "rm", f"{MODEL}:UD-Q4_K_M")
    assert all_files(user.binary.parent / "models") == set()


def test_rm_leaves_what_the_user_put_there_and_says_so(hub, user):
    hub.commits[OLD] |= GGUFS
    user.pull()
    own = {"notes.txt": b"mine", "m-Q4_K_M.gguf": GGUFS["m-Q4_K_M.gguf"], "config.json": b'{"seed": 9}'}
    write(user.folder, own)
    (user.folder / WEIGHTS).rename(user.home / WEIGHTS)
    (user.folder / WEIGHTS).symlink_to(user.home / WEIGHTS)

    output = say(user, "rm", MODEL)
    assert contents(user.folder) == own | {WEIGHTS: repository()[WEIGHTS]}
    assert all(f"Left {user.folder / name}: " in output for name in [*own, WEIGHTS])


@pytest.mark.parametrize("typed", ["me/mine", "{path}"])
def test_rm_takes_only_the_int4_from_a_users_own_folder(user, models, typed):
    folder = shutil.copytree(models / "qwen3", user.binary.parent / "models/me/mine")
    before = contents(folder)
    quantize(user, str(folder))
    assert "Deleted 1 file," in say(user, "rm", typed.format(path=folder))
    assert contents(folder) == before
    assert "nothing was deleted" in say(user, "rm", typed.format(path=folder), status=1)


def test_rm_leaves_a_clone(user):
    write(user.folder, repository() | {".git/HEAD": b""})
    assert "another tool" in say(user, "rm", MODEL, status=1) and (user.folder / WEIGHTS).exists()


@pytest.mark.parametrize("linked", ["owner", MODEL])
def test_rm_deletes_nothing_through_a_link(user, linked):
    write(user.pull(), {"model.ponder-int4": b"made"})
    link = user.binary.parent / "models" / linked
    link.symlink_to(link.rename(user.home / "elsewhere"))
    before = all_files(user.home / "elsewhere")
    for typed in (MODEL, "model", str(user.folder), str(user.folder / "model.ponder-int4")):
        assert f"Left {link}: it is a link" in say(user, "rm", typed, status=1)
    assert all_files(user.home / "elsewhere") == before and link.is_symlink()


def test_rm_leaves_the_hugging_face_cache_and_takes_the_int4_made_of_it(user, models):
    env = OFFLINE | {"HF_HOME": str(user.home / "large")}
    snapshot = hf_cache(user.home / "large/hub", contents(models / "qwen3"))
    before = all_files(user.home / "large/hub")
    quantize(user, MODEL, env=env)
    assert len(list(user.home.glob("large/ponder/.int4/*"))) == 1

    assert f"Left {snapshot}: it is in the Hugging Face cache" in say(user, "rm", MODEL, env=env)
    assert all_files(user.home / "large/hub") == before and not list(user.home.glob("large/ponder/.int4/*"))


def test_an_int4_that_outlived_its_model_can_be_found_and_deleted(user):
    write(user.home / ".cache/ponder/.int4", {"gone-0123456789abcdef.ponder-int4": b"made"})
    (row,) = listed(user)
    say(user, "rm", row["name"])
    assert not listed(user)


def test_rm_does_not_disturb_a_download(hub, user):
    hub.pause(WEIGHTS)
    pull = user.start()
    assert hub.paused.wait(60)
    assert "another process" in say(user, "rm", MODEL, status=1)
    hub.released.set()
    pull.communicate(timeout=60)
    assert contents(user.folder) == repository()
