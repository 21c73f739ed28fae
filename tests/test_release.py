"""All that release 0.1.0 offered still works. record_release.py recorded it from that program."""

import json
import re
import subprocess

import pytest
import release
import test_hub
from paths import ROOT

RECORD = json.loads(release.RECORD.read_text())
hub, user = test_hub.hub, test_hub.user  # fixtures


CUT_CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1'
REST = "\n</think>\n\nFour is it"

# What was changed on purpose, each with its row under "Upgrading" in docs/serving.md. For the cases that match a
# pattern, a fact may have gone from one of these values to the other.
CHANGED = {
    # `run` reads a pipe. No process can tell the pipe that a loop reads from one that is meant for itself.
    r"\| while read q; do [^<]*$": [("one\ntwo\n", "one\n")],
    # With no answer, it prints no empty line.
    r"--max-tokens 2$": [("\n", "")],
    # A thought that is cut short ends as the template ends one, with line breaks. They take the mimic's turns.
    r"budget": [
        *[(2, 3), (4, 5), ("h", "h\n"), ("mm</think>yes\n", "</think>yes\n")],
        *[(f" hm{REST}", f"m{REST}"), (f"hm hm{REST}", f" hm{REST}"), (f"m hm{REST}", f"hm{REST}")],
        (f"<think>\nh</think> hm{REST}", f"<think>\nh\n</think>\n\nm{REST}"),
        (f"<think></think>hm hm{REST}", f"<think>\n\n</think>\n\n hm{REST}"),
    ],
    # A single call ends with its closing tag, which is two tokens more.
    r"parallel_tool|'tool_choice': {'type': 'function'": [(38, 40), (726, 728)],
    # The prompt leaves out tools that may not be called.
    r"'tool_choice': 'none'": [(688, 515), (729, 556), (672, 0)],
}


def differences(case, then, now):
    """A later release may add facts, but must keep those that there were."""
    allowed = [change for pattern, changes in CHANGED.items() if re.search(pattern, case) for change in changes]
    pairs = {path: (value, now.get(path, release.ABSENT)) for path, value in then.items()}
    return {path: pair for path, pair in pairs.items() if pair[0] != pair[1] and pair not in allowed}


@pytest.mark.parametrize("command", sorted({command for flag in RECORD["flags"] for command in flag["shortest"]}))
def test_a_command_takes_each_of_its_flags_and_each_shortened_name(command):
    refusals = []
    for flag in RECORD["flags"]:
        if command in flag["shortest"]:
            name, shortest = flag["name"], flag["shortest"][command]
            names = [name[:length] for length in range(len(shortest), len(name) + 1)]
            words = [release.flag_word(name, value) for name in names for value in flag["values"]]
            refusals.append(release.refusal(command, words))
    assert refusals and "".join(refusals) == ""


@pytest.mark.parametrize("case", RECORD["commands"], ids=lambda case: case["line"][:70])
def test_a_script_gets_the_same_status_and_output(models, case):
    assert differences(case["line"], case["facts"], release.run_line(models, case["line"])) == {}


@pytest.mark.parametrize("group", RECORD["requests"], ids=lambda group: group["name"])
def test_a_client_gets_the_same_replies(models, group):
    first = group["cases"][0]["facts"]
    found = {}
    for case, now in zip(group["cases"], release.ask_group(models, group), strict=True):
        asked = f"{group['flags']} {case['fields']}"
        then = first | case["facts"]

        # On purpose, a call that the limit cuts now comes as text. The counts and the reason stay.
        if re.search(r"tokens': 36", asked):
            assert CUT_CALL in now.values()
            then = {path: value for path, value in then.items() if not re.search("content|tool_calls|^output", path)}
        if changed := differences(asked, then, now):
            found[asked] = changed
    assert found == {}


def members(struct):
    """The names in a struct's body, such as `int a, b; char c[4]; bool (*d)(void *state);`"""
    return re.findall(r"(\w+)(?:\[\d+\])?[,;]", re.sub(r"\(\*(\w+)\)\(.*?\)", r"\1", struct))


def test_the_header_keeps_each_call_member_and_constant():
    library = RECORD["library"]
    lines = ['#include "ponder.h"']

    # C refuses a second declaration that differs from the first.
    for call in library["calls"]:
        lines += [f'_Static_assert(sizeof &{re.search(r"([a-z_]+)[(]", call)[1]}, "");', call]

    # New members must come last, since a program may give a struct's values in order.
    for name, body in library["structs"].items():
        lines.append(f"struct Old{name} {{ {body} }} old{name}; {name} new{name};")
        for member in members(body):
            same_type = f"__builtin_types_compatible_p(__typeof__(old{name}.{member}), __typeof__(new{name}.{member}))"
            same_place = f"offsetof(struct Old{name}, {member}) == offsetof({name}, {member})"
            lines.append(f'_Static_assert({same_type} && {same_place}, "{name}.{member}");')

    for name, constants in library["enums"].items():
        lines += [f'_Static_assert(({name}){constant} == {i}, "{constant}");' for i, constant in enumerate(constants)]

    command = ["cc", "-std=c11", "-fsyntax-only", f"-I{ROOT}", "-x", "c", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_its_example_builds_and_says_the_same(models, tmp_path):
    library = ROOT / "build" / "libponder.a"
    if not library.exists():
        pytest.skip("run `make library` first")
    output = release.run_example(RECORD["library"]["example"], ROOT, library, models, tmp_path)
    assert output == RECORD["library"]["output"]


@pytest.mark.parametrize("download", RECORD["downloads"], ids=lambda download: download["name"])
def test_what_it_downloaded_is_found_and_resumed(hub, user, tmp_path, download):
    files = hub.commits[test_hub.OLD] = release.published(download["name"])
    if download["place"] == "home":
        (user.binary.parent / "models").rmdir()
    had = dict.fromkeys(files, 0)
    for name, content in download["layout"].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (tmp_path / name).write_text(content)
        else:
            origin, had[origin] = content
            (tmp_path / name).write_bytes(files[origin][: had[origin]])
    (folder,) = tmp_path.rglob(test_hub.MODEL)

    # A finished folder needs no network. Any other goes on from its own commit, though there is a newer one.
    if download["name"].startswith("finished"):
        assert user.pull(env=test_hub.OFFLINE) == folder
    else:
        hub.publish(test_hub.repository(1))
    assert user.pull() == folder and test_hub.contents(folder) == files

    # Small files may be fetched again, to check them.
    for name, data in files.items():
        if 0 < had[name] < len(data):
            assert hub.bodies(name) == [f"bytes={had[name]}-"]
        elif had[name] and name.endswith(".safetensors"):
            assert hub.bodies(name) == []
