"""Downloads on bad days: error pages, wrong bytes, busy servers, secrets, and what release 0.1.0 left behind."""

import base64
import hashlib
import json
import shutil
import subprocess
import time

import pytest
import test_hub
from paths import ROOT
from test_hub import (
    EXTRAS,
    INDEX,
    MODEL,
    OFFLINE,
    OLD,
    SIZE,
    WEIGHTS,
    Hub,
    contents,
    hf_cache,
    repository,
    safetensors,
    sharded,
    without,
    write,
)

PAGE = b"\n<!DOCTYPE html>\n<html><body>Something went wrong</body></html>\n"
HTML = {"Content-Type": "text/html; charset=utf-8"}
PATIENT = {"PONDER_RETRIES": ""}  # as a user has it
TEMPLATE = "chat_template.jinja"
SHARDS = ("a.safetensors", "b.safetensors")

hub, user = test_hub.hub, test_hub.user  # fixtures


@pytest.fixture
def no_extras(user):
    """Notes that the hub has none of the extra files. That spares a pull a third of its runs of curl."""
    write(user.folder / ".incomplete", {name.rpartition("/")[2]: b"" for name in EXTRAS})


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    """The downloader of release 0.1.0, built from its own sources."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    folder = tmp_path_factory.mktemp("first-release")
    archive = subprocess.run(["git", "-C", ROOT, "archive", "cda40a8", "lib"], capture_output=True)
    if archive.returncode:
        pytest.skip("the history of release 0.1.0 is not here")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    (folder / "main.c").write_text(
        '#include "lib/hub.h"\n'
        "int main(int n, char **words) { return !hub_resolve(&(Path){0}, words[1], HUB_EVERYTHING, &(Error){0}); }"
    )
    sources = ["main.c", "lib/hub.c", "lib/base.c", "lib/json.c"]
    subprocess.run(["cc", "-D_GNU_SOURCE", *sources, "-lcjson", "-lm", "-o", "pull"], cwd=folder, check=True)
    return folder / "pull"


@pytest.fixture
def old_pull(first_release, user):
    """Pulls as release 0.1.0 did, and tells whether that succeeded."""
    binary = shutil.copy(first_release, user.binary.parent)
    return lambda: subprocess.run([binary, MODEL], env=user.env, capture_output=True).returncode == 0


def replacing(names, body=PAGE, headers=None):
    return lambda handler, name: name in names and handler.answer(200, body, headers)


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def mend(hub):
    hub.intercept, hub.spoil = lambda *_: False, lambda _, data: data


def notes(user):
    return user.folder.parent / ".model.notes"


# ---- Nothing wrong gets its name ----


@pytest.mark.parametrize(
    "name, body, headers",
    [
        ("config.json", PAGE, HTML),
        ("config.json", b'{"error": "Too many requests"}', {}),
        ("tokenizer.json", b"Bad gateway", {}),
        (TEMPLATE, PAGE + b"{{ a script }}", {"X-Repo-Commit": OLD}),
        (TEMPLATE, b"Bad gateway", {}),
        (WEIGHTS, PAGE, {"X-Repo-Commit": OLD, "ETag": hashlib.sha256(PAGE).hexdigest()}),
    ],
)
def test_an_error_page_gets_no_name(hub, user, no_extras, name, body, headers):
    hub.intercept = replacing([name], body, headers)
    message = user.error()
    assert name in message and ("a web page" in message or "not of that format" in message)
    assert not (user.folder / name).exists()


def test_a_file_that_only_looks_like_an_error_page_is_fetched(hub, user):
    hub.commits[OLD] |= {"added_tokens.json": b'{"error": 300}', TEMPLATE: b"<header>{{ messages }}"}
    assert contents(user.pull()) == hub.commits[OLD]


@pytest.mark.parametrize("headers, has_list", [({}, True), (HTML, False)])
def test_a_mirror_may_answer_200_for_a_file_that_does_not_exist(hub, user, no_extras, headers, has_list):
    hub.commits[OLD] = files = without(sharded(*SHARDS), TEMPLATE)
    known = [*files, *(["(the list)"] if has_list else [])]
    hub.intercept = lambda handler, name: name not in known and handler.answer(200, PAGE + name.encode(), headers)
    assert contents(user.pull()) == files


def test_an_outage_is_not_taken_for_missing_files(hub, user, no_extras):
    def go_down():
        hub.intercept = lambda handler, _: handler.answer(200, PAGE, HTML)
        return True

    hub.halfway["tokenizer_config.json"] = go_down
    assert f"a web page in place of {TEMPLATE}" in user.error()
    mend(hub)
    assert contents(user.pull()) == repository()


def test_a_page_for_signing_in_is_named_and_leaves_no_folder(hub, user):
    with Hub() as portal:
        portal.intercept = lambda handler, _: handler.answer(200, PAGE, HTML)
        hub.intercept = lambda handler, _: handler.answer(302, b"", {"Location": f"{portal.url}/login"})
        assert "signing in" in user.error()
        assert "signing in" in user.error(MODEL + ":Q4_K_M")
    assert not user.folder.exists()


def test_a_page_does_not_spoil_a_part(hub, user, no_extras):
    hub.cut(WEIGHTS)
    user.error()
    hub.intercept = lambda handler, name: (handler.command, name) == ("GET", WEIGHTS) and handler.answer(200, PAGE)
    user.error()
    mend(hub)
    user.pull()
    assert hub.bodies(WEIGHTS)[-1] == f"bytes={SIZE // 2}-"


def test_one_wrong_bit_is_caught_by_the_sha256(hub, user, no_extras):
    with Hub() as hub.storage:
        hub.storage.spoil = lambda name, data: flipped(data) if name == WEIGHTS else data
        assert "SHA-256" in user.error()
        assert not (user.folder / WEIGHTS).exists()
        mend(hub.storage)
        assert contents(user.pull()) == repository()


def test_sha256_agrees_with_hashlib_wherever_the_padding_falls(hub, user, no_extras):
    files = {f"{size}.safetensors": safetensors(size, 1024 + size) for size in (0, 1, 54, 55, 56, 57, 63)}
    hub.commits[OLD] = sharded(*files) | files
    assert contents(user.pull()) == hub.commits[OLD]


def test_the_label_of_a_storage_is_not_taken_for_a_sha256(hub, user, no_extras):
    with Hub() as storage:
        storage.intercept = replacing([WEIGHTS], repository()[WEIGHTS], {"ETag": f'"{"c" * 64}"'})
        hub.intercept = lambda handler, name: (
            name == WEIGHTS and handler.answer(302, b"", {"Location": storage.url + handler.path, "X-Repo-Commit": OLD})
        )
        assert contents(user.pull()) == repository()


def test_weights_that_were_cut_on_a_mirror_with_no_hashes_are_refused(hub, user, no_extras):
    hub.intercept = replacing([WEIGHTS], repository()[WEIGHTS][:-1])
    assert "not of that format" in user.error()


def test_wrong_weights_in_the_hugging_face_cache_are_not_linked(hub, user, no_extras):
    wrong = flipped(repository()[WEIGHTS])
    snapshot = hf_cache(user.home / ".cache/huggingface/hub", {WEIGHTS: wrong})
    assert contents(user.pull()) == repository()
    assert (snapshot / WEIGHTS).read_bytes() == wrong


def test_no_shard_is_fetched_unless_all_fit_on_the_disk(hub, user, no_extras):
    hub.commits[OLD] = sharded(*SHARDS)
    hub.sizes = dict.fromkeys(SHARDS, int(0.7 * shutil.disk_usage(user.home).free))
    message = user.error()
    assert "too full" in message and "--download-dir" in message
    assert not hub.bodies(SHARDS[0]) and not hub.bodies(SHARDS[1])


def test_a_gguf_that_does_not_fit_can_go_to_another_place(hub, user):
    hub.commits[OLD] = {"m-Q8_0.gguf": b"GGUF" * 99}
    hub.sizes["m-Q8_0.gguf"] = 1 << 60
    assert "--download-dir" in user.error(MODEL + ":Q8_0")
    hub.sizes.clear()
    assert user.pull(MODEL + ":Q8_0", flags=["--download-dir", user.home]).parent == user.home / MODEL


# ---- Trying again ----


@pytest.mark.parametrize(
    "method, name, status", [("HEAD", "config.json", 429), ("GET", WEIGHTS, 503), ("HEAD", TEMPLATE, None)]
)
def test_one_failure_is_tried_again_after_a_pause(hub, user, no_extras, method, name, status):
    times = []

    def fail_once(handler, asked):
        if (handler.command, asked) != (method, name):
            return False
        times.append(time.monotonic())
        return len(times) == 1 and (not status or handler.answer(status, b"", {"Retry-After": int(status == 429)}))

    hub.intercept = fail_once
    assert contents(user.pull(env=PATIENT)) == repository()
    assert times[1] - times[0] >= (1 if status == 429 else 0.5) and "Trying again" in user.log


def test_cuts_count_for_nothing_while_the_file_grows(hub, user, no_extras):
    ends = iter([SIZE // 4, SIZE // 2, SIZE])
    hub.spoil = lambda name, data: data[: next(ends)] if name == WEIGHTS else data
    assert contents(user.pull(env={"PONDER_RETRIES": "1"})) == repository()
    assert hub.bodies(WEIGHTS) == [None, f"bytes={SIZE // 4}-", f"bytes={SIZE // 2}-"]


@pytest.mark.parametrize("status, tries", [(503, 2), (401, 1)])
def test_the_tries_come_to_an_end(hub, user, status, tries):
    hub.statuses["config.json"] = status
    assert f"HTTP {status}" in user.error(env={"PONDER_RETRIES": "1"})
    assert len(hub.requests) == tries


@pytest.mark.parametrize("status", [403, 404])
def test_a_storage_may_refuse_head(hub, user, no_extras, status):
    with Hub() as hub.storage:
        hub.storage.intercept = lambda handler, _: handler.command == "HEAD" and handler.answer(status)
        assert contents(user.pull()) == repository()


def test_a_mirror_may_know_no_head(hub, user, no_extras):
    hub.intercept = lambda handler, _: handler.command == "HEAD" and handler.answer(501)
    assert contents(user.pull()) == repository()


# ---- Secrets ----


def test_a_password_goes_to_the_mirror_alone_and_is_never_shown(hub, user, no_extras):
    typed, meant = "h@n/%2Fter2", "h@n//ter2"
    spy = f'#!/bin/sh\necho "$@" >> "$HOME/arguments"\nexec "{shutil.which("curl")}" "$@"\n'
    write(user.home, {"curl": spy.encode()})
    (user.home / "curl").chmod(0o755)
    env = {"HF_ENDPOINT": hub.url.replace("//", f"//me:{typed}@"), "PATH": str(user.home), "HF_TOKEN": "hf_secret"}

    hub.statuses["config.json"] = 500
    message = user.error(env=env)
    assert hub.url in message
    hub.statuses.clear()
    with Hub() as hub.storage:
        user.pull(env=env)
    assert {r.headers["Authorization"] for r in hub.requests} == {
        "Basic " + base64.b64encode(f"me:{meant}".encode()).decode()
    }
    assert {r.headers["Authorization"] for r in hub.storage.requests} == {None}
    assert "ter2" not in message + user.log + (user.home / "arguments").read_text()


def test_an_at_sign_in_a_path_makes_no_login(hub, user):
    with Hub() as other:
        user.error(env={"HF_ENDPOINT": f"{hub.url}/@127.0.0.1:{other.server_port}"})
    assert hub.requests and not other.requests


def test_the_token_does_not_follow_a_redirect_to_another_port(hub, user, no_extras):
    with Hub() as hub.storage:
        hub.storage.intercept = lambda handler, _: handler.command == "HEAD" and handler.answer(403)
        user.pull(env={"HF_TOKEN": "hf_secret"})
    assert {r.headers["Authorization"] for r in hub.storage.requests} == {None}


def test_the_token_can_be_withheld(hub, user):
    write(user.home / ".cache/huggingface", {"token": b"hf_stored"})
    hub.statuses["config.json"] = 401
    for env in ({}, {"HF_TOKEN": "hf_secret"}):
        assert "HF_HUB_DISABLE_IMPLICIT_TOKEN" in user.error(env=env | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    assert {r.headers["Authorization"] for r in hub.requests} == {None}


# ---- What release 0.1.0 left ----


@pytest.mark.parametrize("name", ["config.json", WEIGHTS])
def test_a_pull_repairs_an_error_page_that_the_first_release_kept(hub, user, old_pull, name):
    hub.intercept = replacing([name])
    assert old_pull() and (user.folder / name).read_bytes() == PAGE
    assert "is damaged" in user.error(env=OFFLINE)
    mend(hub)
    assert contents(user.pull()) == repository()
    assert len(hub.bodies(WEIGHTS)) == (2 if name == WEIGHTS else 1)
    hub.requests.clear()
    assert (user.pull(), user.log, hub.requests) == (user.folder, "", [])


def test_pages_that_stood_for_missing_files_are_removed(hub, user, old_pull):
    hub.commits[OLD] = files = without(sharded(*SHARDS), TEMPLATE)
    hub.intercept = lambda handler, name: name not in [*files, "(the list)"] and handler.answer(200, PAGE)
    assert old_pull() and (user.folder / WEIGHTS).read_bytes() == PAGE
    assert contents(user.pull()) == files


def test_a_load_that_fails_tells_how_to_repair(hub, user, old_pull):
    hub.intercept = replacing(["config.json"])
    old_pull()
    assert f"`ponder pull {MODEL}` repairs" in user.error(command="run", flags=["hi"])


def test_wrong_bytes_of_the_right_length_are_replaced_and_kept(hub, user, old_pull):
    hub.spoil = lambda name, data: flipped(data) if name == WEIGHTS else data
    assert old_pull()
    mend(hub)
    assert contents(user.pull()) == repository()
    kept = notes(user) / f"{WEIGHTS}.replaced"
    assert kept.read_bytes() == flipped(repository()[WEIGHTS]) and str(kept) in user.log


@pytest.mark.parametrize("damage", [flipped, lambda data: data + bytes(SIZE)], ids=["wrong", "too long"])
def test_a_bad_part_is_fetched_again(hub, user, old_pull, damage):
    hub.cut(WEIGHTS)
    assert not old_pull()
    (part,) = (user.folder / ".incomplete").glob(f"{WEIGHTS}.*")
    part.write_bytes(damage(part.read_bytes()))
    assert contents(user.pull(env=PATIENT)) == repository()


def test_a_wrong_note_that_there_are_no_weights_is_not_believed(hub, user, old_pull):
    hub.statuses[WEIGHTS] = 404
    assert not old_pull() and (user.folder / ".incomplete" / INDEX).exists()
    hub.statuses.clear()
    assert contents(user.pull()) == repository()


@pytest.mark.parametrize("place, is_finished", [("beside", True), ("home", False)])
def test_its_downloads_are_found_and_resumed_when_another_place_is_chosen(hub, user, old_pull, place, is_finished):
    if place == "home":
        (user.binary.parent / "models").rmdir()
        user.folder = user.home / ".cache/ponder" / MODEL
    if not is_finished:
        hub.cut(WEIGHTS)
    assert old_pull() == is_finished
    (user.binary.parent / "models").mkdir(exist_ok=True)

    assert user.pull(flags=["--download-dir", user.home / "large"]) == user.folder
    assert contents(user.folder) == repository()
    assert hub.bodies(WEIGHTS) == ([None] if is_finished else [None, f"bytes={SIZE // 2}-"])


def test_rm_knows_its_files_by_asking_the_hub(hub, user, old_pull):
    assert old_pull()
    write(user.folder, {"generation_config.json": b'{"top_k": 7}'})
    assert "cannot be asked" in user.start(command="rm", env=OFFLINE).communicate(timeout=60)[0]
    assert set(contents(user.folder)) == set(repository())
    assert "Deleted 5 files" in user.start(command="rm").communicate(timeout=60)[0]
    assert set(contents(user.folder)) == {"generation_config.json"}


# ---- What a repair must not harm ----


def test_an_edit_stays_and_damaged_weights_come_from_the_same_commit(hub, user, no_extras):
    user.pull()
    edit = {"config.json": b'{"seed": 9}'}
    write(user.folder, edit | {WEIGHTS: repository()[WEIGHTS][:-5]})
    hub.publish(repository(1))
    assert contents(user.pull()) == repository() | edit and "stays as it is" in user.log
    assert (notes(user) / f"{WEIGHTS}.replaced").read_bytes() == repository()[WEIGHTS][:-5]


def test_a_folder_that_another_tool_filled_is_left_alone(hub, user):
    hub.commits[OLD] |= {"m-Q8_0.gguf": b"GGUF" * 99}
    write(
        user.folder,
        repository() | {WEIGHTS: safetensors("tuned"), "m-Q8_0.gguf": b"GGUF" * 9, ".cache/huggingface": b""},
    )
    before = contents(user.folder)
    user.pull()
    user.pull(MODEL + ":Q8_0")
    assert contents(user.folder) == before and not hub.requests


def test_a_sound_model_does_not_wait_for_a_hub_that_is_down(hub, user):
    write(user.folder, repository())
    hub.statuses["config.json"] = 503
    assert user.pull(env=PATIENT) == user.folder and len(hub.requests) == 1


@pytest.mark.parametrize("is_usable", [True, False])
def test_an_older_version_stays_whole_or_is_replaced_whole(hub, user, is_usable):
    write(user.folder, repository() | ({} if is_usable else {"tokenizer.json": PAGE}))
    hub.publish(repository(1))
    for _ in range(2):
        assert contents(user.pull()) == repository(0 if is_usable else 1)
    assert is_usable == all(r.name != WEIGHTS for r in hub.requests)  # weights that will stay are not compared
    assert is_usable or json.loads((notes(user) / "config.json.replaced").read_text()) == {"seed": 0}


def test_a_bad_mirror_cannot_condemn_good_files(hub, user):
    write(user.folder, repository())
    for names in ([WEIGHTS], list(repository())):
        hub.intercept = replacing(names)
        assert contents(user.pull()) == repository()


def test_a_gguf_is_repaired_too(hub, user):
    hub.commits[OLD] = files = {"m-Q4_K_M.gguf": b"GGUF" * 99}
    write(user.folder, {"m-Q4_K_M.gguf": PAGE})
    assert "is damaged" in user.error(MODEL + ":Q4_K_M", env=OFFLINE)
    user.pull(MODEL + ":Q4_K_M")
    assert contents(user.folder) == files
