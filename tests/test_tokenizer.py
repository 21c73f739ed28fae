"""`ponder tokenize` against the `tokenizers` library, on tokenizers trained here and on published ones."""

import functools
import gzip
import itertools
import json
import random
import subprocess
import unicodedata

import pytest
from paths import PONDER, ROOT, SHARED, needs_shared
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

WHITE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + WHITE
QWEN_MARKS = QWEN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
LLAMA = QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
CASED = r"[^\r\n\p{L}\p{N}]?\p{Lu}*[\p{Ll}\p{Lo}\p{M}]+|\p{Lu}+|\d{1,3}| ?[\p{P}\p{S}]+[\r\n/]*|" + WHITE

# gpt-oss's and Mistral's tell upper from lower case. DeepSeek's takes numbers first, then CJK, then the rest.
UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
ENDING, SYMBOLS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r" ?[^\s\p{L}\p{N}]+[\r\n/]*|"
O200K = rf"{UPPER}*{LOWER}+{ENDING}|{UPPER}+{LOWER}*{ENDING}|\p{{N}}{{1,3}}|" + SYMBOLS + WHITE
TEKKEN = O200K.replace(ENDING, "").replace("{1,3}", "")
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + WHITE,
]

ADDED = [
    AddedToken("<|end|>", special=True, normalized=False),
    AddedToken("<|end|>x", normalized=False),
    AddedToken("<think>", normalized=False),
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken(" \n", rstrip=True, normalized=False),
    AddedToken("<K 中>", normalized=True),
    AddedToken("Sat", single_word=True, normalized=False),
]

ATOMS = [
    *"abdelmstLS'''   \n\n\r\t0179._-/<|>\0\x04\x0b\x1c\x7f",
    *"\x85\xa0\xad\u1680\u180e\u2003\u200b\u200d\u2028\u2029\u202f\u3000\ufeff",  # white space, and look-alikes
    *"\u0301\u0323\u0308\u0338\u0344\u05b0\u093c\u0f73\u3099\uff9e\u09c7\u09be",  # marks
    *"\u1100\u1161\u11a8\u11a7가각\u314f",  # Hangul, which composes by arithmetic
    *"éſßİжκאعक\u0958ำ中、かカ½²٣Ⅷⓐ\u212a\ufb01\ufdfa😀▁Ġ\ufffd\U0010ffff",
    *["  ", "\r\n", "'re", "'LL", " the", "2024", "<0x41>", "<\u212a 中>", "<s>", "</s>", "<|im_end|>", "<｜User｜>"],
    *[token.content for token in ADDED],
]
CODE = (ROOT / "lib" / "base.c").read_text()
EDGES = ["", " ", "a", " a", "  a ", "▁a", "\u0301", "<think> a<think>a", "<right> \n a", "가\u11a7"]
LOOK_ALIKES = "".join(
    f" samestart{a}{b}" for a in "abcdefghijklmnop" for b in "abcdefghijklmnop"
)  # for the piece cache


def mixture(seed, count):
    return "".join(random.Random(seed).choices(ATOMS, k=count))


def split(pattern, behavior="isolated", invert=False):
    return pre.Split(Regex(pattern), behavior, invert)


def byte_level(*steps):
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


# name: (normalizer, pre-tokenizer, options of the model)
FALLBACK = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
KINDS = {
    "gpt2": (None, pre.ByteLevel(add_prefix_space=True), {}),
    "smol": (None, pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)]), {}),
    "qwen": (norm.NFC(), byte_level(split(QWEN)), {}),
    "qwen-marks": (norm.NFC(), byte_level(split(QWEN_MARKS)), {}),
    "llama3": (None, byte_level(split(LLAMA)), {"ignore_merges": True}),  # GLM's too
    "gpt-oss": (None, byte_level(split(O200K)), {"ignore_merges": True}),
    "tekken": (None, byte_level(split(TEKKEN)), {"ignore_merges": True}),
    "deepseek": (norm.Sequence([]), byte_level(*map(split, DEEPSEEK)), {}),
    "other-patterns": (norm.NFKC(), byte_level(pre.Digits(False), split(r"[\p{Han}\u3040-\u30ff]+"), split(CASED)), {}),
    "matches-only": (None, byte_level(split(QWEN, "removed", True), split(r"[^\x{a0}7]+", "removed", True)), {}),
    "replace": (norm.Sequence([norm.NFKC(), norm.Replace(" ", "▁")]), None, FALLBACK),
    "prepend": (norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]), None, FALLBACK),
    "metaspace-first": (None, pre.Metaspace(prepend_scheme="first", split=False), FALLBACK),
    "metaspace-always": (None, pre.Metaspace(prepend_scheme="always", split=True), FALLBACK),
    "gemma": (norm.Replace(" ", "▁"), pre.Split(" ", "merged_with_previous"), FALLBACK),
    "merged-with-previous": (None, byte_level(pre.Split(" ", "merged_with_previous"), pre.Split("'L", "isolated")), {}),
    "merged-with-next": (None, byte_level(pre.Split(" ", "merged_with_next"), pre.Split("中", "removed")), {}),
    "contiguous": (None, byte_level(pre.Split(" ", "contiguous"), pre.Split("\r\n", "contiguous")), {}),
    "metaspace-never": (None, pre.Sequence([pre.Metaspace(prepend_scheme="never"), pre.Digits(True)]), FALLBACK),
}


@functools.cache
def train(kind):
    """The file of a small tokenizer. It has not seen every character or byte that the tests use."""
    normalizer, pre_tokenizer, options = KINDS[kind]
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    # Trained without splitting, so that a piece cut in the wrong place has merges to show it.
    if "unk_token" in options:
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
        tokenizer.pre_tokenizer = pre.Metaspace(split=False)
    else:
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.pre_tokenizer = byte_level()
    lines = [*CODE.splitlines(keepends=True), *(mixture(seed, 4) for seed in range(1500))]
    lines += [c * 16 for c in "a \n7"] * 9
    lines = [line.translate(dict.fromkeys(map(ord, "\x04жあ😀|"))) for line in lines]
    tokenizer.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=2000, show_progress=False, max_token_length=5))
    tokenizer.pre_tokenizer = pre_tokenizer
    if kind == "gemma":  # it puts no space before a text, and so takes none off
        tokenizer.decoder = decoders.Sequence(steps[:-1])
    file = json.loads(tokenizer.to_str())
    vocab = file["model"]["vocab"]
    for spelling in ["<unk>", "Ġreturn", *(f"<0x{byte:02X}>" for byte in range(256))]:  # no merge makes these
        vocab.setdefault(spelling, len(vocab))
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.add_tokens(ADDED)
    return tokenizer.to_str()


def ponder(folder, data, *flags):
    done = subprocess.run([PONDER, "tokenize", folder, *flags], input=data, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(folder, file):
    (folder / "tokenizer.json").write_text(file)
    return Tokenizer.from_str(file)


def check_ids(folder, reference, text):
    got, wanted = json.loads(ponder(folder, text.encode())), reference.encode(text, add_special_tokens=False).ids
    if got != wanted:
        at = next((i for i, (a, b) in enumerate(zip(got, wanted, strict=False)) if a != b), min(len(got), len(wanted)))
        near = [[reference.id_to_token(i) for i in ids[max(at - 3, 0) : at + 4]] for ids in (got, wanted)]
        pytest.fail(f"token {at} of {text[:20]!a}: got {near[0]!a}, not {near[1]!a}")
    return got


def decode(folder, ids):
    return ponder(folder, json.dumps(ids).encode(), "--decode").decode()


def check_both_ways(folder, file, texts):
    reference = install(folder, file)
    for text in texts:
        ids = check_ids(folder, reference, text)
    # The library decodes a normalized added token to its normalized spelling; ponder gives its content.
    changed = {i for i, token in reference.get_added_tokens_decoder().items() if token.normalized}
    ids = [i for i in ids if i not in changed]
    assert decode(folder, ids).split(" ") == reference.decode(ids, skip_special_tokens=False).split(" ")


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(tmp_path, kind):
    # A byte-level vocabulary that lacks bytes drops them, so both sides also decode broken characters.
    check_both_ways(tmp_path, train(kind), [*EDGES, LOOK_ALIKES, CODE + mixture(-1, 12000)])


def test_merges_spelt_as_strings_in_an_ascii_file(tmp_path):
    file = json.loads(train("qwen"))
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    check_both_ways(tmp_path, json.dumps(file, indent=1, sort_keys=True), [CODE + mixture(-2, 2000)])


def test_decoding_is_pythons_lossy_decoding(tmp_path):
    reference = install(tmp_path, train("metaspace-first"))
    edges = bytes.fromhex("00 41 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ec ed ee ef f0 f1 f3 f4 f5 ff")
    data = bytes(random.Random(3).choices(edges, k=100_000)) + b"\xf0\x9f"
    ids = {byte: reference.token_to_id(f"<0x{byte:02X}>") for byte in edges}
    assert decode(tmp_path, [ids[byte] for byte in data]).split("A") == data.decode(errors="replace").split("A")


def test_invalid_utf8_is_refused(tmp_path):
    install(tmp_path, train("qwen"))
    done = subprocess.run([PONDER, "tokenize", tmp_path], input=b"caf\xe9", capture_output=True, timeout=60)
    assert done.returncode == 1 and b"UTF-8" in done.stderr and not done.stdout


RUNS = ["a", " ", "\n", "7", "\u0301\u0323"]  # the two marks are out of order, so the run has to be sorted


def test_case_aware_patterns_on_runs_that_make_them_backtrack(tmp_path):
    runs = ["A", "A中", "Aa", "中", "A\u0301", "ǅʰ", "A'S", "/", "\t ", " \n"]
    check_ids(tmp_path, install(tmp_path, train("gpt-oss")), "".join("." + run * 3000 for run in runs))


@pytest.mark.parametrize("kind", ["qwen", "other-patterns", "metaspace-first"])
def test_long_runs(tmp_path, kind):
    check_ids(tmp_path, install(tmp_path, train(kind)), "".join("x" + run * 20_000 for run in RUNS))


@pytest.mark.parametrize("kind", ["llama3", "prepend"])
def test_a_piece_of_many_windows(tmp_path, kind):
    """It has letters that the vocabulary lacks, which the one kind drops and the other spells in bytes."""
    words = ["text", "return", "length", "a", "aaa", "é", "ж", "中", "あ", *([" "] if kind == "prepend" else [])]
    file = json.loads(train(kind))
    file["model"]["ignore_merges"] = True  # or SentencePiece's text would be cut into short pieces
    check_ids(tmp_path, install(tmp_path, json.dumps(file)), "".join(random.Random(1).choices(words, k=60_000)))


def test_merges_that_reach_far_back_across_windows(tmp_path):
    """Each pair of neighbours outranks the pair before it, so the end of a chain decides how all of it is paired."""
    chain = [chr(0x4E00 + i) for i in range(1001)]
    merges = list(itertools.pairwise(chain))[::-1]
    spellings = [*(f"<0x{byte:02X}>" for byte in range(256)), *chain, *map("".join, merges)]
    model = models.BPE({s: i for i, s in enumerate(spellings)}, merges, byte_fallback=True, ignore_merges=True)
    text = "".join("".join(chain[: 1001 - i]) for i in range(60))
    check_ids(tmp_path, install(tmp_path, Tokenizer(model).to_str()), text)


@pytest.mark.heavy
@pytest.mark.parametrize("run", RUNS, ids=ascii)
@pytest.mark.parametrize("kind", ["qwen", "other-patterns", "metaspace-first"])
def test_very_long_runs(tmp_path, kind, run):
    """Quadratic time on three million would be hours."""
    reference = install(tmp_path, train(kind))
    if kind != "other-patterns":  # on which the library is too slow
        check_ids(tmp_path, reference, run * (300_000 // len(run)))
    count = 3_000_000 // len(run)
    ordered = "".join(c * count for c in unicodedata.normalize("NFC", run))
    text = decode(tmp_path, json.loads(ponder(tmp_path, ("=" + run * count).encode())))
    same = text == "=" + (run * count if kind == "metaspace-first" else ordered)
    assert same


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["qwen-marks", "other-patterns"])
def test_every_old_character(tmp_path, kind):
    """Each character of Unicode 3.2 beside a letter, a digit and a mark. docs/models.md covers new ones."""
    known = [c for c in map(chr, range(0x20000)) if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs", "Co")]
    check_ids(tmp_path, install(tmp_path, train(kind)), "".join(f"a{c}\u0323 {c}7" for c in known))


@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "qwen3/tokenizer",
        "mistral-7b/tokenizer",
        "mistral-7b/tokenizer.prepend",
        pytest.param("qwen3.5/tokenizer", marks=pytest.mark.heavy),
        pytest.param("deepseek-v3/tokenizer", marks=pytest.mark.heavy),
        pytest.param("gemma-4/tokenizer", marks=pytest.mark.heavy),
        pytest.param("mistral-tekken/tokenizer", marks=pytest.mark.heavy),
    ],
)
def test_published(tmp_path, name):
    file = gzip.decompress((SHARED / "tokenizers" / f"{name}.json.gz").read_bytes()).decode()
    check_both_ways(tmp_path, file, [" Hi<s>Hi", CODE + mixture(-4, 20000) + "".join(run * 3000 for run in RUNS)])


@pytest.mark.heavy
@needs_shared
@pytest.mark.parametrize("name", ["gemma-4", "mistral-tekken"])
def test_published_on_runs_that_make_a_pattern_backtrack(tmp_path, name):
    file = gzip.decompress((SHARED / "tokenizers" / name / "tokenizer.json.gz").read_bytes()).decode()
    runs = [*RUNS, "A", "A中", "Aa", "中", "A\u0301", "/", "\t ", " \n", "▁", "<|turn", "[INST]"]
    check_both_ways(tmp_path, file, ["".join("." + run * 10_000 for run in runs)])


@needs_shared
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen3_5"])
def test_tiny_checkpoints(tmp_path, name):
    check_both_ways(tmp_path, (SHARED / "golden" / name / "tokenizer.json").read_text(), [CODE + mixture(-5, 3000)])
