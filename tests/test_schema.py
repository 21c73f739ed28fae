"""lib/schema.c through ctypes: all that a grammar allows is valid, and what pydantic writes is allowed."""

import base64
import ctypes
import datetime
import decimal
import enum
import fractions
import ipaddress
import itertools
import json
import random
import re
import subprocess
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import regex
from openai.lib._pydantic import to_strict_json_schema
from paths import ROOT, SHARED

SOURCES = (
    "account base json numbering grammar distinct pattern regexp resolver logic demand numbers string_formats values"
    " schema syntax"
)
SYNTAXES = ["JSON_IN_TAGS", "XML_IN_TAGS", "BARE_JSON"]
OPEN, CLOSE = b"\xfe\xfe", b"\xff\xfe"
PIECES = ['": ', '", "', '"}', "}]", "],", '{"', "\n  ", "true", "null", "12", ".5", "00", "ab", "é", "🦩", "\\u"]
PIECES += [",1", ",1,", '","', '",""', "1,1", "e,t", ".0", "0,", "],[", '":1,"']
PIECES += ["\\ud83e", "\\n", "</", "</parameter>", "\n</parameter>", "\n</parameter>\n", "parameter", "</function>"]
TOKENS = [bytes([b]) for b in range(0xFE)] + [OPEN, CLOSE, b"", b"\xa9\xf0\x9f"] + [p.encode() for p in PIECES]
CLOSERS = np.array([t[:1] in (b'"', b"]", b"}", b",", b"@") or t.startswith(b"\n</") for t in TOKENS])


class Slice(ctypes.Structure):
    _fields_ = [("data", ctypes.c_char_p), ("length", ctypes.c_size_t)]


class Refused(Exception):
    pass


class Library:
    def __init__(self, path, tokens=TOKENS, closers=CLOSERS):
        self.tokens, self.closers = tokens, closers
        self.c = ctypes.CDLL(path)
        p, i, b = ctypes.c_void_p, ctypes.c_int, ctypes.c_bool
        for name, result, arguments in [
            ("json_parse", p, [p, ctypes.c_size_t, p]),
            ("cJSON_Delete", None, [p]),
            ("schema_compile", p, [p, p]),
            ("schema_compile_loosely", p, [p, p]),
            ("schema_compile_regex", p, [p, p]),
            ("schema_compile_calls", p, [p, p, b, p]),
            ("grammar_free", None, [p]),
            ("token_index_new", p, [p, i]),
            ("matcher_new", p, [p, p]),
            ("matcher_allowed", p, [p]),
            ("matcher_accept", b, [p, i]),
            ("matcher_complete", b, [p]),
            ("matcher_free", None, [p]),
        ]:
            getattr(self.c, name).restype, getattr(self.c, name).argtypes = result, arguments
        self.slices = (Slice * len(self.tokens))(*[Slice(t, len(t)) for t in self.tokens])
        self.vocabulary = self.c.token_index_new(self.slices, len(self.tokens))

    def compile(self, schema, syntax=None, loose=False):
        text, error = json.dumps(schema).encode(), ctypes.create_string_buffer(1024)
        tree = self.c.json_parse(text, len(text), error)
        if syntax:
            row = ctypes.c_void_p.in_dll(self.c, "row_" + syntax)
            grammar = self.c.schema_compile_calls(tree, row, True, error)
        else:
            grammar = (self.c.schema_compile_loosely if loose else self.c.schema_compile)(tree, error)
        self.c.cJSON_Delete(tree)
        if not grammar:
            raise Refused(error.value.decode(errors="replace"))
        return grammar

    def accepts(self, grammar, text):
        matcher = self.c.matcher_new(grammar, self.vocabulary)
        ok = all(self.c.matcher_accept(matcher, b) for b in text.encode()) and self.c.matcher_complete(matcher)
        self.c.matcher_free(matcher)
        return ok

    def walk(self, grammar, rng):
        """A random reply, or None if it grows too long. Closing tokens become likelier as it goes."""
        matcher, reply = self.c.matcher_new(grammar, self.vocabulary), b""
        for step in range(600):
            mask = ctypes.string_at(self.c.matcher_allowed(matcher), len(self.tokens) // 8 + 1)
            allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[: len(self.tokens)].astype(bool)
            if self.c.matcher_complete(matcher) and (not allowed.any() or rng.random() < 0.3):
                break
            assert allowed.any(), f"a dead end after {reply}"
            other = rng.randrange(len(self.tokens))
            assert allowed[other] or not self.c.matcher_accept(matcher, other)
            closers = allowed & self.closers
            token = int(
                rng.choice(np.flatnonzero(closers if closers.any() and rng.random() < 0.15 + step / 200 else allowed))
            )
            assert self.c.matcher_accept(matcher, token)
            reply += self.tokens[token]
        else:
            reply = None
        self.c.matcher_free(matcher)
        return reply

    def replies(self, schema, rng, n, syntax=None, loose=False):
        grammar = self.compile(schema, syntax, loose)
        walks = [self.walk(grammar, rng) for _ in range(n)]
        self.c.grammar_free(grammar)
        return [reply for reply in walks if reply is not None]


@pytest.fixture(scope="module")
def lib(tmp_path_factory):
    path = tmp_path_factory.mktemp("schema") / "schema.so"

    rows = "".join(f"const Syntax *row_{name} = &syntaxes[{name}];\n" for name in SYNTAXES)
    path.with_suffix(".c").write_text('#include "lib/syntax.h"\n' + rows)

    sources = [ROOT / "lib" / f"{name}.c" for name in SOURCES.split()]
    command = ["cc", "-std=c11", "-D_GNU_SOURCE", "-I", ROOT, "-shared", "-fPIC", path.with_suffix(".c"), *sources]
    subprocess.run([*command, "-o", path, "-lcjson", "-lpcre2-8", "-lm"], check=True)
    return Library(str(path))


def check(schema, value):
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # no lone surrogate, no infinity
    jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(value)


# ---- Random schemas ----

NAMES = ["a", "ab", "b", "é", 'q"', "", "a/b", "\0"]
VALUES = [None, True, False, 0, 1, 1.0, -2.5, 12, "", "a", "ab", "é\n", [], [1, "a"], {"a": 1}]
BOUNDS = [0, 1, -1, 5, 10, 99, -100, 0.5, -0.25, 0.3, 1e-7, 123.456, 2**53, 2**63 - 1, -(2**63), 1e18, 1e300]
ATOMS = ["a", "b", "é", ".", r"\d", r"\w", r"\s", r"\S", r"\W", "[a-c]", "[^a]", r"[^\d]", r"[\w-]", r"\.", '"', r"\\"]


def random_pattern(rng, depth=0):
    def term():
        if depth < 2 and rng.random() < 0.25:
            return f"({random_pattern(rng, depth + 1)}|{random_pattern(rng, depth + 1)})" + rng.choice(["", "?", "*"])
        return rng.choice(ATOMS) + rng.choice(["", "", "", "*", "+", "?", "{2}", "{1,3}", "{2,}", "+?"])

    body = "".join(term() for _ in range(rng.randint(1, 3)))
    if depth:
        return body
    ahead = rng.choice(["", "", "", f"(?!{term()}{rng.choice(['', '$'])})", f"(?={term()})"])
    return rng.choice(["^", "^", ""]) + ahead + body + rng.choice(["$", "$", ""])


def random_schema(rng, depth, inside=False):
    def child():
        return random_schema(rng, depth - 1, True)

    def some(**keywords):
        return {name: make() for name, make in keywords.items() if rng.random() < 0.4}

    def small():
        return rng.randint(0, 4)

    def bound():
        return rng.choice(BOUNDS)

    def branches():
        return [random_schema(rng, depth - 1, inside) for _ in range(rng.randint(1, 3))]

    kinds = ["integer", "number", "string", "enum", "plain"] + ["ref"] * inside
    compound = ["array", "object", "object", "anyOf", "oneOf", "allOf", "tagged"] * 2 + ["set", "map", "not", "if"]
    kind = rng.choice(kinds + compound * (depth > 0))
    if kind in ("integer", "number"):
        limits = some(minimum=bound, maximum=bound, exclusiveMinimum=bound, exclusiveMaximum=bound)
        return {
            "type": kind,
            **limits,
            **({"multipleOf": rng.choice([2, 7, 10, 0.25, 1.5])} if rng.random() < 0.15 else {}),
        }
    if kind == "string":
        return {"type": kind, **some(minLength=small, maxLength=small, pattern=lambda: random_pattern(rng))}
    if kind == "enum":
        listed = rng.choice([{"enum": rng.sample(VALUES, 4)}, {"const": rng.choice(VALUES)}])
        return listed | some(minLength=small, maximum=bound)
    if kind == "plain":
        return rng.choice([{}, {"type": "boolean"}, {"type": ["string", "null"]}, {"not": {}}, {"format": "date"}])
    if kind == "ref":
        return {"$ref": rng.choice(["#", "#/$defs/D"]), **({"maxItems": 1} if rng.random() < 0.2 else {})}
    if kind == "array":
        prefix = some(prefixItems=lambda: [child(), child()])
        return {"type": kind, **prefix, **some(items=child, minItems=small, maxItems=small)}
    if kind == "object":
        others = some(
            required=lambda: rng.sample(NAMES, rng.randint(0, 2)),
            additionalProperties=lambda: rng.choice([False, True, child()]),
            propertyNames=lambda: {"pattern": "^[ab]*$"},
        )
        sizes = some(minProperties=lambda: rng.randint(1, 3), maxProperties=lambda: rng.randint(1, 5))
        return {"type": kind, "properties": {n: child() for n in rng.sample(NAMES, small())}, **others, **sizes}
    if kind == "set":
        few = [{"type": "boolean"}, {"enum": ["a", "ab", 1, 1.0]}, {"type": "string", "pattern": "^[ab]?$"}]
        few += [{"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.5}]
        items = rng.choice([child(), rng.choice(few), {"type": "array", "items": rng.choice(few), "maxItems": 1}])
        return {"type": "array", "items": items, "uniqueItems": True, **some(minItems=small, maxItems=small)}
    if kind == "map":
        patterns = {rng.choice(["^a", "b$", "^[ab]$", r"\d", "^.?$"]): child() for _ in range(2)}
        others = some(additionalProperties=child, minProperties=small, properties=lambda: {"ab": child()})
        return {"type": "object", "patternProperties": patterns, **others}
    if kind == "not":
        return {"not": random_schema(rng, depth - 1, inside), "allOf": branches()[:1]}
    if kind == "if":
        condition = {name: branches()[0] for name in ("if", "then", "else") if rng.random() < 0.8}
        return condition | some(dependentRequired=lambda: {"a": ["b"]}, properties=lambda: {"a": child()})
    if kind == "tagged":
        tags = rng.choices(["x", "y", "z", 1], k=2)
        cases = [{"properties": {"a": child(), "t": {"const": t}}, **some(required=lambda: ["t"])} for t in tags]
        return {"type": "object", "oneOf": cases, **some(discriminator=lambda: {"propertyName": "t"})}
    return {kind: branches(), **some(maxLength=small)}


def random_document(rng):
    return random_schema(rng, 3) | {"$defs": {"D": random_schema(rng, 2)}}


@pytest.mark.parametrize("seeds", [range(1000), pytest.param(range(1000, 4000), marks=pytest.mark.heavy)])
def test_random_replies_to_random_schemas_are_valid(lib, seeds):
    n_replies = 0
    for seed in seeds:
        rng = random.Random(seed)
        schema = random_document(rng)
        try:
            replies = lib.replies(schema, rng, 5)
        except Refused as refusal:
            assert re.search(
                "no value|rule out|distinct values|too complex|uniqueItems|more than 16|within one|be a set",
                str(refusal),
            ), (seed, schema)
            continue
        backtracks = ")*" in json.dumps(schema)  # then Python's re may take minutes over a long string
        for reply in replies:
            if not backtracks or len(reply) < 24:
                check(schema, json.loads(reply.decode()))
        n_replies += len(replies)
    assert n_replies > 2 * len(seeds)


def test_simple_values_are_accepted_exactly_when_valid(lib):
    values = [None, True, -2.5, 12, 70, "", "a", "ab", "abbab", [], [None], [None, "a", 12], {}]
    for seed in range(500):
        schema = random_document(random.Random(seed))
        try:
            grammar = lib.compile(schema)
        except Refused as refusal:
            if "no value" not in str(refusal):
                continue
            grammar = None
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for value in values:
            accepted = bool(grammar) and lib.accepts(grammar, json.dumps(value))
            may_be_lost = value == {} or (isinstance(value, list) and re.search('"(not|if|oneOf)"', json.dumps(schema)))
            assert accepted == validator.is_valid(value) or (not accepted and may_be_lost), (seed, value)
        lib.c.grammar_free(grammar)


def spoil(rng, schema):
    """The schema with a keyword somewhere that no grammar could take."""
    faults = [{"contains": {}}, {"type": "str"}, {"minimum": "1"}, {"required": True}, {"pattern": "(a)\\1"}]
    faults += [{"$ref": "#/nowhere"}, {"$ref": "#"}, {"enum": []}, {"items": 3}, {"anyOf": {}}, {"maxItems": -1}]
    inner = [name for name, value in schema.items() if isinstance(value, dict)]
    if inner and rng.random() < 0.7:
        name = rng.choice(inner)
        return schema | {name: spoil(rng, schema[name])}
    return schema | rng.choice(faults)


@pytest.mark.parametrize("syntax", [None, *SYNTAXES])
def test_a_loose_schema_is_never_refused(lib, syntax):
    for seed in range(150):
        rng = random.Random(seed)
        schema = spoil(rng, random_document(rng))
        tools = [{"function": {"name": "f", "parameters": schema}}]
        for reply in lib.replies(tools if syntax else schema, rng, 1, syntax, loose=True):
            if syntax:
                assert {name for name, _ in read_calls(reply, syntax, str)} == {"f"}
            else:
                json.loads(reply)


def test_a_loose_schema_keeps_all_that_can_be_kept(lib):
    properties = {
        "a": {"type": "array", "items": {"enum": [1, 2]}, "contains": {"const": 1}, "uniqueItems": True},
        "b": {"type": "string", "pattern": "(a)\\1", "maxLength": 2},
        "c": {"type": "string", "pattern": "a.{40}$"},
        "d": {"type": "int", "maximum": 3, "minimum": "1", "required": True},
    }
    grammar = lib.compile({"type": "object", "properties": properties, "required": ["a"]}, loose=True)
    assert lib.accepts(grammar, json.dumps({"a": [2], "b": "xy", "c": "", "d": -1}))
    for wrong in [{}, {"a": [3]}, {"a": [1, 1]}, {"a": [], "b": "xyz"}, {"a": [], "c": 1}, {"a": [], "d": 4}]:
        assert not lib.accepts(grammar, json.dumps(wrong)), wrong
    lib.c.grammar_free(grammar)


# ---- The JSON Schema test suite ----

SUITE = SHARED / "json-schema-test-suite"


@pytest.mark.skipif(not SUITE.is_dir(), reason="no JSON Schema test suite in ../shared")
@pytest.mark.parametrize("draft, least", [("draft2020-12", 215), ("draft7", 208), ("draft4", 142)])
def test_the_suite_has_no_invalid_instance_that_gets_through(lib, draft, least):
    n_compiled, rng = 0, random.Random(6)
    validator = getattr(jsonschema, draft.capitalize().replace("-", "") + "Validator")
    for case in (case for path in sorted((SUITE / draft).glob("*.json")) for case in json.loads(path.read_text())):
        try:
            grammar = lib.compile(case["schema"])
        except Refused:
            continue
        n_compiled += 1
        for test in case["tests"]:
            assert test["valid"] or not lib.accepts(grammar, json.dumps(test["data"], ensure_ascii=False)), case

        # The validator divides in floating point, and cannot fetch another document.
        is_comparable = not re.search(r'"multipleOf": (0\.|1e-)|localhost|\\\\p', json.dumps(case["schema"]))
        for reply in filter(None, (lib.walk(grammar, rng) for _ in range(3 * is_comparable))):
            validator(case["schema"]).validate(json.loads(reply))
        lib.c.grammar_free(grammar)
    assert n_compiled >= least


# ---- Sets, patterns and numbers ----


@pytest.mark.parametrize(
    "items, values",
    [
        ({"enum": ["red", "rose", "r"]}, ['"red"', '"rose"', '"r"']),
        ({"type": "string"}, ['"a"', '"a,"', '"a\\"]"', '" a"', '""']),
        ({"type": "number"}, ["1", "1.0", "1.50", "1.5", "1.05", "10", "0"]),
        ({"type": "array", "items": {"type": "integer"}}, ["[]", "[1]", "[1,2]", "[ 1, 2 ]", "[12]"]),
        ({"properties": {"a": {}, "b": {}}}, ['{"a":1}', '{"a": 1.0}', '{"a":true}', '{"a":1,"b":[]}', "null"]),
    ],
)
def test_a_set_takes_exactly_the_lists_with_no_repeat(lib, items, values):
    schema = {"type": "array", "items": items, "uniqueItems": True}
    grammar, validator = lib.compile(schema), jsonschema.Draft202012Validator(schema)
    for chosen in itertools.chain(*(itertools.product(values, repeat=n) for n in range(4))):
        text = "[" + ", ".join(chosen) + "]"
        assert lib.accepts(grammar, text) == validator.is_valid(json.loads(text)), text
    for respelt in ['["a","\\u0061"]', "[0,-0]", "[10,1e1]", "[0.3,0.30000000000000000001]", '[{"a":1},{"\\u0061":1}]']:
        assert not lib.accepts(grammar, respelt)
    lib.c.grammar_free(grammar)


@pytest.mark.parametrize(
    "schema",
    [
        {
            "type": "array",
            "items": {"type": "integer", "minimum": 1, "maximum": 12},
            "uniqueItems": True,
            "minItems": 12,
        },
        {
            "type": "object",
            "propertyNames": {"pattern": "^[ab]{0,2}$"},
            "additionalProperties": {"const": 1},
            "minProperties": 7,
        },
        {"type": "array", "items": {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 2}},
        {"anyOf": [{"type": "array", "items": {"enum": [1, "a"]}, "uniqueItems": True}, {"const": [2, 2, 2]}]},
    ],
)
def test_a_set_can_use_up_its_values_with_no_dead_end(lib, schema):
    replies = lib.replies(schema, random.Random(7), 60)
    assert len(replies) > 30
    for reply in replies:
        check(schema, json.loads(reply))


@pytest.mark.parametrize(
    "multiples", [["0.01"], ["0.25"], ["2.5"], ["3600"], ["1e6"], ["0.4", "0.06"], ["20", "0.8"], ["15", "4"]]
)
def test_multiples_agree_with_exact_arithmetic(lib, multiples):
    grammar = lib.compile({"type": "number", "allOf": [{"multipleOf": float(m)} for m in multiples]})
    for digits, exponent in itertools.product([*range(130), -36, -75, 3601, 7200], range(-3, 7)):
        text = f"{decimal.Decimal(digits).scaleb(exponent).normalize():f}"
        expected = all(fractions.Fraction(text) % fractions.Fraction(m) == 0 for m in multiples)
        assert lib.accepts(grammar, text) == expected, text
    lib.c.grammar_free(grammar)


@pytest.mark.parametrize(
    "pattern",
    [
        *[r"(?i)ab|[^c]C", r"(?s)a.b", r"(?:(?!ab).)*", r"(a$|b)+", r"(^a|b)c", r"\Aa*\Z", r"(?=.*a)(?=.*1).{3,}"],
        *[r"\p{Lu}\P{L}*", r"[\p{Greek}1]+", r"[^\p{L}]b?", r"(?=.{1,3}$)[ab]+(1[ab]+)*", r"", r"a|"],
    ],
)
def test_a_regex_matches_from_end_to_end(lib, pattern):
    grammar = lib.c.schema_compile_regex(pattern.encode(), ctypes.create_string_buffer(1024))
    assert grammar
    letters = "abcBC1\n" + "éΩ🦩" * ("\\p" in pattern)
    for text in map("".join, itertools.chain(*(itertools.product(letters, repeat=n) for n in range(4)))):
        expected = bool(regex.fullmatch(pattern, text))
        assert lib.accepts(grammar, text) == expected or (expected and text.endswith("\n") and "$" in pattern), text
    lib.c.grammar_free(grammar)


def test_a_pattern_goes_with_any_length(lib):
    for pattern, text in [("^https?://", "http://"), (r"\.pdf$", ".pdf"), ("^(ab)*c$", "c")]:
        grammar = lib.compile({"type": "string", "pattern": pattern, "minLength": 9, "maxLength": 2048})
        for n in (7, 8, 9, 10, 2047, 2048, 2049):
            filler = ("ab" * n)[: n - len(text)]
            value = text + filler if text == "http://" else filler + text
            assert lib.accepts(grammar, json.dumps(value)) == (9 <= n <= 2048 and bool(re.search(pattern, value)))
        lib.c.grammar_free(grammar)


def test_patterns_agree_with_python(lib):
    rng, n_matches = random.Random(1), 0
    for _ in range(200):
        pattern = random_pattern(rng)
        texts = ["".join(rng.choices('aabc1 ."\\-', k=rng.randint(0, 5))) for _ in range(40)]
        try:
            grammar = lib.compile({"type": "string", "pattern": pattern})
        except Refused as refusal:
            if "too complex" in str(refusal):  # a look-ahead can need exponentially many states
                assert "(?" in pattern
                continue
            grammar = None
        for text in texts:
            expected = bool(re.search(pattern, text))
            assert (bool(grammar) and lib.accepts(grammar, json.dumps(text))) == expected, (pattern, text)
            n_matches += expected
        lib.c.grammar_free(grammar)
    assert n_matches > 1000


@pytest.mark.parametrize("keyword", ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
def test_bounds_agree_with_jsonschema(lib, keyword):
    near = {
        decimal.Decimal(str(b)) + decimal.Decimal(d) for b in BOUNDS[:-1] for d in ("0", "1", "-1", ".001", "-.001")
    }
    texts = [f"{n:f}" for n in near if abs(n) < 1e15 or "." not in f"{n:f}"]
    for bound in BOUNDS[:-1]:
        schema = {"type": "number", keyword: bound}
        grammar, validator = lib.compile(schema), jsonschema.Draft202012Validator(schema)
        for text in texts:
            assert lib.accepts(grammar, text) == validator.is_valid(json.loads(text)), (schema, text)
        lib.c.grammar_free(grammar)


@pytest.mark.parametrize(
    "name, parse",
    [
        ("date", datetime.date.fromisoformat),
        ("time", pydantic.TypeAdapter(datetime.time).validate_python),
        ("date-time", pydantic.TypeAdapter(pydantic.AwareDatetime).validate_python),
        ("duration", pydantic.TypeAdapter(datetime.timedelta).validate_python),
        ("uuid", uuid.UUID),
        ("uuid4", pydantic.TypeAdapter(pydantic.UUID4).validate_python),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
        ("uri", pydantic.AnyUrl),
        ("uuid7", pydantic.TypeAdapter(pydantic.UUID7).validate_python),
        ("ipvanyinterface", ipaddress.ip_interface),
        ("ipvanynetwork", lambda text: ipaddress.ip_network(text, strict=False)),
        ("base64", lambda text: base64.b64decode(text, validate=True)),
        ("fraction", fractions.Fraction),
    ],
)
def test_formats_parse(lib, name, parse):
    replies = lib.replies({"type": "string", "format": name}, random.Random(2), 100)
    assert len(replies) > 50
    for reply in replies:
        parse(json.loads(reply))


# ---- What clients send ----


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(9, ge=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    weight: float = pydantic.Field(1.5, gt=0, lt=99.5)


class Person(pydantic.BaseModel):
    """Somebody."""

    name: str = pydantic.Field(min_length=1, max_length=4, description="short")
    code: str = pydantic.Field("AB-1", pattern=r"^[A-Z]{2}-\d+$", max_length=8)
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]] = pydantic.Field([], max_length=3)
    colour: Colour | None = None
    place: tuple[float, int, str] = (-1e-7, 0, "")
    scores: dict[str, list[int]] = {}
    born: datetime.date = datetime.date(2000, 2, 29)
    seen: datetime.datetime = datetime.datetime(2024, 12, 31, 23, 59, 1, 5000, datetime.UTC)
    wait: datetime.timedelta = datetime.timedelta(days=3, seconds=3605)
    key: uuid.UUID = uuid.UUID(int=2**100)
    site: pydantic.AnyUrl = pydantic.AnyUrl("https://example.org:8080/a%20b?c=d#e")
    address: ipaddress.IPv6Address = ipaddress.IPv6Address("2001:db8::1")
    price: decimal.Decimal = pydantic.Field(decimal.Decimal("12.50"), max_digits=5, decimal_places=2)
    even: int = pydantic.Field(-4, multiple_of=2)
    anything: Any = None
    children: list["Person"] = []


def test_pydantic_instances_are_accepted(lib):
    child = Person(name='🦩"\n\0', pets=[Dog(kind="puppy", weight=0.001), Cat()], colour=Colour.GREEN)
    parent = Person(name="Zoë", scores={"": [], "x": [1, -20]}, anything={"a": [1.5, None, {}]}, children=[child] * 2)
    grammar = lib.compile(Person.model_json_schema())
    for person in (child, parent):
        assert lib.accepts(grammar, person.model_dump_json())
        assert lib.accepts(grammar, person.model_dump_json(indent=4))
        assert lib.accepts(grammar, json.dumps(person.model_dump(mode="json"), ensure_ascii=False))
    assert lib.accepts(grammar, json.dumps({"name": "🦩é🦩é"}))
    assert not lib.accepts(grammar, json.dumps({"name": "🦩é🦩é!"}))
    lib.c.grammar_free(grammar)


def test_replies_to_a_pydantic_schema_are_valid(lib):
    schema = Person.model_json_schema()
    replies = lib.replies(schema, random.Random(3), 100)
    assert len(replies) > 50
    for reply in replies:
        check(schema, json.loads(reply.decode()))


class Point(pydantic.BaseModel, frozen=True):
    x: int


class Label(pydantic.BaseModel):
    text: str


def limited(kind, **limits):
    return Annotated[kind, pydantic.Field(**limits)]


BY_FUNCTION = pydantic.Discriminator(lambda v: "p" if isinstance(v, Point) or "x" in dict(v) else "l")
TYPES = [
    (set[int], {1, 10, -1}),
    (limited(set[str], min_length=2, max_length=4), {"a", "ab"}),
    (limited(frozenset[Colour], min_length=2), frozenset(Colour)),
    (set[tuple[int, float]], {(1, 2.0), (1, 2.5)}),
    (set[Point], [Point(x=1), Point(x=2)]),
    (set[uuid.UUID | None], {None, uuid.UUID(int=1)}),
    (tuple[()], ()),
    (dict[Colour, int], {Colour.GREEN: 1}),
    (dict[uuid.UUID, bool], {uuid.UUID(int=1): True}),
    (dict[limited(str, pattern="^a+$", max_length=3), int], {"a": 1, "aaa": 2}),
    (limited(dict[str, int], min_length=2, max_length=3), {"a": 1, "b": 1}),
    (limited(float, multiple_of=0.5, gt=-1, le=1e308), 2.0),
    (limited(int, multiple_of=3600, ge=0), 86400),
    (limited(str, pattern=r"^\p{Lu}\p{Ll}+$"), "Ωμέγα"),
    (limited(str, pattern="(?i)^[a-f]+$", max_length=5000), "aF"),
    (Annotated[Annotated[Point, pydantic.Tag("p")] | Annotated[Label, pydantic.Tag("l")], BY_FUNCTION], Label(text="")),
    (limited(Cat | Dog, discriminator="kind"), Dog()),
    (fractions.Fraction, fractions.Fraction(-1, 3)),
    (pydantic.AnyUrl, "file:///etc/hosts"),
    (pydantic.IPvAnyAddress, "::1"),
    (pydantic.UUID1, uuid.UUID(int=1, version=1)),
    (pydantic.JsonValue, {"a": [1, None]}),
]


@pytest.mark.parametrize("convert", [pydantic.BaseModel.model_json_schema.__func__, to_strict_json_schema])
@pytest.mark.parametrize("kind, example", TYPES)
def test_pydantic_takes_the_replies_to_its_own_schemas(lib, kind, example, convert):
    model = pydantic.create_model("Model", value=(kind, ...))
    grammar = lib.compile(convert(model))
    dumped = model.model_construct(value=example) if kind == set[Point] else model(value=example)
    is_closed = convert is to_strict_json_schema and kind is pydantic.JsonValue
    assert is_closed or lib.accepts(grammar, dumped.model_dump_json(warnings=False))

    rng = random.Random(8)
    replies = list(filter(None, (lib.walk(grammar, rng) for _ in range(15))))
    lib.c.grammar_free(grammar)
    assert replies
    for reply in replies:
        value = model.model_validate_json(reply).value
        assert not isinstance(value, set | frozenset | dict) or len(value) == len(json.loads(reply)["value"])


ZOD = [  # a schema as zod writes one, a value that it takes, and one that it does not
    ({"type": "string", "format": "time", "pattern": r"^\d\d:\d\d$"}, "10:30", "10:30:00Z"),
    ({"type": "string", "format": "emoji", "pattern": r"^\p{Extended_Pictographic}+$"}, "🦩", "a"),
    ({"type": "string", "format": "jwt", "errorMessage": {"format": "no"}}, "a.b.c", 1),
    ({"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "z$"}], "maxLength": 4000}, "abz", "ab"),
    ({"type": "string", "pattern": r"^(?=.{1,253}$)\w{1,63}(\.\w{1,63})*$"}, "a.b", "a." + "b" * 64),
    ({"type": "string", "anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}, "::1", "1.2.3"),
    ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
    ({"type": "number", "multipleOf": 0.01, "maximum": 1.7976931348623157e308}, 0.07, 0.075),
    ({"type": "array", "uniqueItems": True, "items": {"type": "string", "nullable": True}}, ["a"], ["a", "a"]),
    ({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "required": ["a", "b"]}, {"a": 1, "b": 2}, {"a": 1}),
    ({"allOf": [{"properties": {"a": {"type": "null"}}}, {"required": ["b"]}]}, {"a": None, "b": 1}, {"a": None}),
    ({"oneOf": [{"type": "string", "maxLength": 3}, {"type": "string", "pattern": "^a"}]}, "abcd", "abc"),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 1.0),
    ({"$id": "person", "id": "person", "properties": {"a": {"$id": "age", "type": "integer"}}}, {"a": 1}, {"a": ""}),
]


@pytest.mark.parametrize("schema, good, bad", ZOD)
def test_the_forms_that_zod_writes(lib, schema, good, bad):
    grammar = lib.compile(schema)
    assert lib.accepts(grammar, json.dumps(good, ensure_ascii=False))
    assert not lib.accepts(grammar, json.dumps(bad))
    lib.c.grammar_free(grammar)


def test_what_zod_writes(lib):
    email = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
    properties = {
        "email": {"type": "string", "format": "email", "pattern": email, "maxLength": 254},
        "age": {"type": "integer", "minimum": -(2**53 - 1), "maximum": 2**53 - 1},
        "again": {"$ref": "#/properties/age"},
        "pair": {
            "type": "array",
            "items": [{"type": "boolean"}, {"$ref": "#/definitions/a~1b"}],
            "additionalItems": False,
        },
        "map": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}},
        "maybe": {"anyOf": [{"not": {}}, {"type": "string", "format": "starts_with", "pattern": "^x.*"}]},
    }
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "properties": properties}
    schema |= {"required": list(properties), "definitions": {"a/b": {"type": ["null", "string"]}}}
    value = {"email": "a.b@example.org", "age": 3, "again": -7, "pair": [True, None], "map": {"k": 1.5}, "maybe": "xy"}
    grammar = lib.compile(schema)
    assert lib.accepts(grammar, json.dumps(value))
    assert not lib.accepts(grammar, json.dumps(value | {"email": "a..b@example.org"}))
    lib.c.grammar_free(grammar)
    replies = lib.replies(schema, random.Random(4), 20)
    assert replies
    for reply in replies:
        jsonschema.Draft7Validator(schema).validate(json.loads(reply.decode()))


# ---- Tool calls ----

NOTE = {
    "text": {"type": "string", "minLength": 1, "maxLength": 30},
    "tag": {"anyOf": [{"enum": ["a b", "1"]}, {"type": "null"}]},
    "day": {"type": "string", "format": "date"},
    "sizes": {"type": "array", "items": {"$ref": "#/$defs/N"}},
}
TOOLS = {
    "note": {"properties": NOTE, "required": ["text"], "$defs": {"N": {"type": "integer", "minimum": 3}}},
    "flag": {"properties": {"on": {"$ref": "#/$defs/N"}}, "required": ["on"], "$defs": {"N": {"type": "boolean"}}},
    "now": None,
}


def is_text(key, value):
    return key in ("text", "day") or (key == "tag" and value != "null")


def read_calls(reply, syntax, parse=json.loads):
    if syntax == "BARE_JSON":
        call = json.loads(reply.decode())
        yield call["name"], call["parameters"]
        return
    body = re.fullmatch(rb"\s*" + OPEN + b"\n(.*)\n" + CLOSE, reply, re.S)[1]
    for text in map(bytes.decode, body.split(b"\n" + CLOSE + b"\n" + OPEN + b"\n")):
        if syntax == "JSON_IN_TAGS":
            yield json.loads(text)["name"], json.loads(text)["arguments"]
            continue
        name, rest = re.fullmatch(r"<function=(\w+)>\n(.*)</function>", text, re.S).groups()
        pattern = re.compile(r"<parameter=([^<>\n]*)>\n(.*?)\n</parameter>\n", re.S)
        assert not pattern.sub("", rest)
        yield name, {k: v if is_text(k, v) else parse(v) for k, v in pattern.findall(rest)}


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_calls_are_valid(lib, syntax):
    tools = [{"function": {"name": name, "parameters": p, "strict": name != "flag"}} for name, p in TOOLS.items()]
    calls = [call for reply in lib.replies(tools, random.Random(5), 300, syntax) for call in read_calls(reply, syntax)]
    for name, arguments in calls:
        check(TOOLS[name] or {"const": {}}, arguments)
    assert {name for name, _ in calls} == set(TOOLS)
    assert {key for _, arguments in calls for key in arguments} == {*NOTE, "on"}
    if syntax == "XML_IN_TAGS":  # a string or null, and neither is quoted
        assert {arguments["tag"] for _, arguments in calls if "tag" in arguments} == {"a b", "1", None}
