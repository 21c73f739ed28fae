"""What the grammar of a call lets a model write, the reader must give back as arguments that fit the schema."""

import ctypes
import json
import random
import subprocess

import numpy as np
import pytest
from paths import ROOT
from test_schema import CLOSERS, SOURCES, TOKENS, Library, Refused, check, random_document

ROWS = ["KEYS_AND_VALUES", "KEYS_AND_VALUES_IN_LINES", "MARKED_STRINGS", "NAME_AND_ARGS", "MARKED_JSON_LIST"]
ROWS += ["LISTED_JSON", "LISTED_FENCED_JSON", "DSML"]

# Gives a line of JSON for each piece that the reader finds in a reply of a grammar's bytes.
READ_BACK = r"""
#include "lib/calls.h"
#include "lib/json.h"

Slice bytes_of_marker(int marker) { return marker < N_MARKERS ? marker_in_grammar(marker) : slice_of(""); }

const char *read_back(const Syntax *row, const char *tools, const char *reply, size_t length) {
    cJSON *list = json_parse(tools, strlen(tools), &(Error){0});
    CallReader *r = calls_open(&(CallRules){.tools = list, .own = row, .ids = (int[N_MARKERS]){0}, .exact = true});
    for (size_t at = 0; at < length;) {
        Marker found = NO_MARKER;
        for (Marker marker = OPENING_MARKER; marker < N_MARKERS; marker++)
            if (!memcmp(reply + at, marker_in_grammar(marker).data, 2)) found = marker;
        calls_read(r, found ? slice_of(syntax_marker(row, found)) : (Slice){reply + at, 1}, found);
        at += found ? 2 : 1;
    }
    calls_end(r, false);

    static Text lines;
    text_truncate(&lines, 0);
    for (Piece piece; calls_take(&piece, r);) {
        text_printf(&lines, "[%d,", piece.kind);
        json_quote(&lines, piece.text);
        text_put(&lines, "]\n");
    }
    calls_close(r);
    cJSON_Delete(list);
    return text_slice(&lines).data;
}
"""
TEXT, NAME, ARGUMENTS = range(3)


@pytest.fixture(scope="module")
def lib(tmp_path_factory):
    path = tmp_path_factory.mktemp("round_trip") / "both.so"
    rows = "".join(f"const Syntax *row_{name} = &syntaxes[{name}];\n" for name in ROWS)
    path.with_suffix(".c").write_text(READ_BACK + rows)
    sources = [ROOT / "lib" / f"{name}.c" for name in [*SOURCES.split(), "calls", "arguments", "literal"]]
    command = ["cc", "-std=c11", "-D_GNU_SOURCE", "-I", ROOT, "-shared", "-fPIC", path.with_suffix(".c"), *sources]
    subprocess.run([*command, "-o", path, "-lcjson", "-lpcre2-8", "-lm"], check=True)

    c = ctypes.CDLL(str(path))
    c.bytes_of_marker.restype = ctypes.c_char_p  # a Slice begins with its bytes
    markers = [c.bytes_of_marker(marker) for marker in range(3, 16)]
    library = Library(str(path), TOKENS + markers, np.append(CLOSERS, [True] * len(markers)))
    library.c.read_back.restype = ctypes.c_char_p
    library.c.read_back.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t]
    return library


@pytest.mark.parametrize("row", ROWS)
def test_random_calls_to_random_schemas_are_read_back_valid(lib, row):
    n_calls = 0
    seeds = range(400 if row == "MARKED_STRINGS" else 40)  # that row alone spells every value in its own way
    for seed in seeds:
        rng = random.Random(seed)
        value = random_document(rng)
        schema = {"type": "object", "properties": {"v": value}, "required": ["v"], "$defs": value.pop("$defs")}
        tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
        try:
            replies = lib.replies(tools, rng, 3, row)
        except Refused:
            continue

        for reply in replies:
            pointer = ctypes.c_void_p.in_dll(lib.c, "row_" + row)
            lines = lib.c.read_back(pointer, json.dumps(tools).encode(), reply, len(reply))
            pieces = [json.loads(line) for line in lines.splitlines()]
            assert not "".join(text for kind, text in pieces if kind == TEXT).strip(), (seed, reply)
            calls = [text for kind, text in pieces if kind == ARGUMENTS]
            assert calls and len(calls) == pieces.count([NAME, "f"]), (seed, reply)

            backtracks = ")*" in json.dumps(schema)  # then Python's re may take minutes over a long string
            for arguments in calls:
                if not backtracks or len(arguments) < 30:
                    check(schema, json.loads(arguments))
            n_calls += len(calls)
    assert n_calls > len(seeds)
