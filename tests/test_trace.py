"""`ponder trace`: its tensors against transformers', its tables, and the comparison of two traces."""

import json
import os
import pty
import re
import resource
import signal
import subprocess
import unicodedata

import numpy as np
import pytest
from checkpoints import BF16, CASES, DATA, POISON, TOKEN_IDS, VOCAB, stored_and_exact, write_safetensors
from paths import PONDER
from safetensors.numpy import load_file
from trace_samples import sample
from write_gguf import convert, write_file

EXPECTED = json.loads((DATA / "trace.json").read_text())
NAMES = [name for name in EXPECTED if name in CASES]
REFERENCE = json.loads((DATA / "reference.json").read_text())
IDS = np.array(REFERENCE["llama"]["input_ids"], np.int64)


def run(*arguments, stdin="", **options):
    command = [str(word) for word in [PONDER, "trace", *arguments]]
    return subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", **options)


def trace(model, *arguments, **options):
    return run(model, "--threads", 1, *arguments, **options)


def shown(model, *arguments, **options):
    done = trace(model, *arguments, **options)
    told = re.sub(r"ponder: (tracing|saving the trace): .*\n", "", done.stderr)  # as a busy machine may show
    assert (done.returncode, told) == (0, "")
    return done.stdout


def recorded(model, path, *arguments, **options):
    shown(model, "--output", path, *arguments, **options)
    return load_file(path)


def recorded_ids(model, folder, *flags):
    """No text gives the reference's ids, so they come from a file. Its logits are of no account."""
    write_safetensors(folder / "ids.safetensors", {"input_ids": IDS, "logits": np.zeros((1, 1), np.float32)})
    done = trace(model, "--against", folder / "ids.safetensors", "--output", folder / "out.safetensors", *flags)
    assert "logits has the shapes (72, 384) and (1, 1)" in done.stderr
    return load_file(folder / "out.safetensors")


def assert_as_transformers(got, name, tolerance=0.004):
    assert set(got) - {"input_ids", "attention_layers"} == set(EXPECTED[name])
    assert got["input_ids"].tolist() == IDS.tolist()
    for key, expected in EXPECTED[name].items():
        assert list(got[key].shape) == expected["shape"], key
        bound = 0 if key.startswith("experts") else tolerance * np.abs(expected["samples"]).max()
        np.testing.assert_allclose(sample(key, got[key]).ravel(), expected["samples"], rtol=0, atol=bound, err_msg=key)


# ---- The tensors ----


@pytest.mark.parametrize("name", NAMES)
def test_a_trace_is_that_of_transformers_in_one_step_or_several(models, tmp_path, name):
    whole = recorded_ids(models / name, tmp_path)
    assert_as_transformers(whole, name)

    in_steps = recorded_ids(models / name, tmp_path, "--max-num-batched-tokens", 25)
    for key, tensor in whole.items():
        np.testing.assert_array_equal(in_steps[key], tensor, err_msg=key)


@pytest.mark.parametrize("name", ["gemma4-e", "gpt_oss", "glm_moe_dsa"])
def test_the_plain_loops_can_be_traced(models, tmp_path, name):
    assert_as_transformers(recorded_ids(models / name, tmp_path, "--device", "plain"), name)


@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.05), ("fp8", 0.2)])
def test_quantized_weights_can_be_traced(models, tmp_path, quantization, tolerance):
    assert_as_transformers(recorded_ids(models / "qwen3", tmp_path, "-q", quantization), "qwen3", tolerance)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
def test_a_gguf_can_be_traced(models, tmp_path, name):
    model = write_file(tmp_path / "model.gguf", *convert(models / name))
    assert_as_transformers(recorded_ids(model, tmp_path), name)


def test_a_hybrid_says_whose_its_maps_are(models, tmp_path):
    assert recorded(models / "qwen3_5", tmp_path / "out", "Two")["attention_layers"].tolist() == [1]


def test_the_mimic_is_seen_to_look_511_places_back(models, tmp_path):
    got = recorded(models / "mimic", tmp_path / "out", stdin="abcdefg" * 90)
    assert got["attentions.0"][0, 511:].argmax(-1).tolist() == list(range(630 - 511))
    assert not np.triu(got["attentions.0"][0], 1).any()


def test_a_steered_trace_holds_the_vector(models, tmp_path):
    vector = np.linspace(-1, 1, 96, dtype=np.float32)
    write_safetensors(tmp_path / "vector", {"hidden_states.1": vector})
    plain = recorded(models / "qwen3", tmp_path / "out", "Two plus")
    steered = recorded(models / "qwen3", tmp_path / "out", "Two plus", "--steer", f"{tmp_path / 'vector'}:2")
    np.testing.assert_allclose(steered["hidden_states.1"], plain["hidden_states.1"] + 2 * vector, atol=1e-5)


def test_the_prompt_is_raw_unless_a_chat_is_asked_for(models, tmp_path):
    def ids(*arguments, **options):
        return recorded(models / "qwen3", tmp_path / "out", *arguments, **options)["input_ids"].tolist()

    def filtered(command, text):
        return subprocess.check_output([PONDER, command, models / "qwen3"], input=text, text=True)

    assert ids("ab") == ids(stdin="ab") == ids("-", stdin="ab") == [97, 98]
    messages = [{"role": "system", "content": "Oslo"}, {"role": "user", "content": "ab"}]
    expected = json.loads(filtered("tokenize", filtered("template", json.dumps({"messages": messages}))))
    assert ids("--chat", "--system", "Oslo", stdin="ab\r\n") == expected
    assert ids("--chat", "<|endoftext|>").count(TOKEN_IDS["<|endoftext|>"]) == 0


# ---- The tables ----


def test_the_tables_give_shapes_sizes_experts_and_the_likeliest_tokens(models, tmp_path):
    got = recorded(models / "qwen3_moe", tmp_path / "out", "Two plus two")
    text = shown(models / "qwen3_moe", "Two plus two")
    assert "3 tokens\n  Two  ·plus  ·two\n" in text

    rms, largest = re.search(r"(?m)^0 +q 4x64 kv 2x64 +2/6 x 48 +(\S+) +(\S+) +[\d.]+$", text).groups()
    assert float(rms) == pytest.approx(np.sqrt(np.mean(got["hidden_states.1"][-1] ** 2)), rel=0.01)
    assert float(largest) == pytest.approx(np.abs(got["hidden_states.1"]).max(), rel=1e-4)
    assert re.search(r"(?m)^1 +q 4x64 kv 2x64 +MLP 160 ", text)

    experts = re.search(r"(?m)^2 +(\d):\S+ +(\d):\S+$", text).groups()
    assert [int(e) for e in experts] == got["experts.2"][-1].tolist()

    logits = got["logits"][-1]
    rows = re.findall(r"(?m)^ *([\d.]+)% +\S+ +(\d+)  ", text)
    assert [int(id) for _, id in rows] == np.argsort(-logits)[:10].tolist()
    assert float(rows[0][0]) == pytest.approx(100 / np.exp(logits - logits.max()).sum(), abs=0.01)


def test_the_lens_is_the_final_norm_and_the_output_matrix_at_each_depth(models, tmp_path):
    prompt = "The lens works on 64 rows at once, and so this prompt has a few more of them."
    got = recorded(models / "qwen3", tmp_path / "out", prompt)
    weights = stored_and_exact(CASES["qwen3"], REFERENCE["qwen3"]["seed"])[1]
    tables = shown(models / "qwen3", prompt, "--lens").partition("in percent")[2]

    for depth, label in enumerate(["embed", "0", "1"]):
        x = got[f"hidden_states.{depth}"]
        if depth < 2:
            x = weights["model.norm.weight"] * x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6)
        logits = x @ weights["lm_head.weight"].T
        chances = 100 / np.exp(logits - logits.max(-1, keepdims=True)).sum(-1)

        cells = re.findall(r" (\d+) (\S+)", "".join(re.findall(rf"(?m)^{label} (.*)", tables)))
        assert len(cells) > 64
        np.testing.assert_allclose([int(chance) for chance, _ in cells], chances, atol=0.51)
        letters = [(token, chr(id)) for (_, token), id in zip(cells, logits.argmax(-1), strict=True) if 32 < id < 127]
        assert letters and all(token == letter for token, letter in letters)


@pytest.mark.parametrize("name", ["gemma4-moe", "deepseek_v32", "qwen3_5_moe"])
def test_a_pipe_gets_80_columns_with_no_control_character(models, name):
    text = shown(models / name, "\x1b[2J\t\r\x85\u202e 🦩\n\n<|endoftext|>" * 3, "--lens")
    assert max(len(line) for line in text.splitlines()) <= 80
    assert [c for c in text if unicodedata.category(c)[0] == "C" and c != "\n"] == []
    assert all(spelt in text for spelt in [r"\x1b", r"\t", r"\xf0\x9f\xa6", r"\n\n", "<|endofte…"])


@pytest.mark.parametrize(("term", "no_color", "n_cells"), [("xterm", "", 3), ("xterm", "1", 0), ("dumb", "", 0)])
def test_a_terminal_gets_colour_unless_it_asks_for_none(models, term, no_color, n_cells):
    environment = os.environ | {"TERM": term, "NO_COLOR": no_color}
    ours, theirs = pty.openpty()
    command = [PONDER, "trace", models / "qwen3", "a", "--lens", "--threads", "1"]
    with subprocess.Popen(command, stdout=theirs, env=environment):
        text = b""
        while not re.search(rb"in percent(.*\n){6}", text):
            text += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert text.count(b"\x1b[38;5;16;48;5;") == text.count(b"\x1b[0m") == n_cells


def test_nan_is_shown_as_such(models):
    text = shown(models / "mimic", "a" + chr(POISON), "--lens")
    assert "no token is likeliest" in text
    assert re.search(r"(?m)^embed .* NaN", text)


# ---- Two traces ----


@pytest.fixture(scope="module")
def base(models, tmp_path_factory):
    """The file of a trace with three layers, of which the first and the last have experts."""
    path = tmp_path_factory.mktemp("trace") / "base.safetensors"
    shown(models / "qwen3_moe", "Two plus two is Four", "--output", path)
    return path


def compared(base, folder, tensors):
    write_safetensors(folder / "other.safetensors", tensors)
    return run(base, "--against", folder / "other.safetensors")


def as_a_porter_saves(tensors, dtype):
    kept = {name: t for name, t in tensors.items() if name.startswith(("hidden", "logits", "attentions."))}
    return {name: t[None].astype(dtype) for name, t in kept.items()} | {"input_ids": tensors["input_ids"][None]}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16, np.float64])
def test_a_porters_file_agrees(base, tmp_path, dtype):
    done = compared(base, tmp_path, as_a_porter_saves(load_file(base), dtype))
    assert done.returncode == 0
    assert done.stdout.endswith("lacks them: expert_weights.0 and 1 more\nThe traces agree.\n")


def test_more_is_forgiven_of_bf16_even_when_saved_as_float32(base, tmp_path):
    off = {name: t * 1.05 if t.dtype == np.float32 else t for name, t in load_file(base).items()}
    assert compared(base, tmp_path, as_a_porter_saves(off, np.float32)).returncode == 1
    assert compared(base, tmp_path, as_a_porter_saves(off, BF16)).returncode == 0
    assert compared(base, tmp_path, {"logits": off["logits"].astype(BF16).astype(np.float32)}).returncode == 0


@pytest.mark.parametrize(
    ("spoilt", "factor", "verdict"),
    [
        (["hidden_states.0", "logits"], 2, "the embedding: hidden_states.0 is off by 50% at position 2"),
        (["hidden_states.2", "attentions.2"], 0.9, "layer 1: hidden_states.2 is off by 10% at position 2"),
        (["hidden_states.2", "attentions.1"], 0, "layer 1: attentions.1 is off by 100% at position 2"),
        (["hidden_states.3", "experts.2"], -1, "layer 2: experts.2 has other experts at position 2"),
        (["logits"], -1, "the logits: logits is off by 200% at position 2"),
        (["hidden_states.1"], np.nan, "layer 0: hidden_states.1 holds NaN or infinity at position 2, in the second"),
        (["hidden_states.1"], np.inf, "layer 0: hidden_states.1 holds NaN or infinity at position 2, in the second"),
    ],
)
def test_the_first_difference_is_named(base, tmp_path, spoilt, factor, verdict):
    tensors = load_file(base)
    for name in spoilt:
        tensors[name][..., 2, :] *= factor
    done = compared(base, tmp_path, tensors)
    assert done.returncode == 1
    assert done.stderr.startswith("ponder: the first difference is in " + verdict)
    assert done.stdout.count("differs at 1 of") == len(spoilt)


def test_the_order_of_a_tokens_experts_is_no_difference(base, tmp_path):
    tensors = {name: t[:, ::-1] if name.startswith("expert") else t for name, t in load_file(base).items()}
    assert compared(base, tmp_path, tensors).returncode == 0


def test_layer_2_comes_before_layer_10_and_a_large_token_hides_no_small_one(tmp_path):
    x = np.array([[1e6, 1e6], [0.1, 0.1]], np.float32)
    write_safetensors(tmp_path / "first", {f"hidden_states.{n}": x for n in range(12)})
    wrong = {f"hidden_states.{n}": x + np.float32(0.1 * (n > 2)) for n in range(12)}
    assert (
        "layer 2: hidden_states.3 is off by 50% at position 1" in compared(tmp_path / "first", tmp_path, wrong).stderr
    )


def test_a_hybrids_map_is_blamed_on_its_own_layer(models, tmp_path):
    tensors = as_a_porter_saves(recorded(models / "qwen3_5", tmp_path / "first", "Two plus"), np.float32)
    write_safetensors(tmp_path / "porters", tensors)
    tensors["attentions.0"] *= 2
    assert "in layer 1: attentions.0" in compared(tmp_path / "first", tmp_path, tensors).stderr
    assert "in an attention map: attentions.0" in compared(tmp_path / "porters", tmp_path, tensors).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {"input_ids": np.array([t["input_ids"][0], 7], np.int32)}, "position 1 has the ids 261 and 7"),
        (lambda t: t | {"input_ids": t["input_ids"][:3]}, "one has 8, and the other 3"),
        (lambda t: t | {"input_ids": np.stack([t["input_ids"]] * 2)}, "a batch of several"),
        (lambda t: t | {"input_ids": -t["input_ids"]}, "which is no token"),
        (lambda t: t | {"input_ids": t["input_ids"].astype(np.float32)}, "Save them as int64"),
        (lambda t: t | {"logits": t["logits"][None, -1:]}, f"has the shapes (8, {VOCAB}) and (1, {VOCAB})"),
        (lambda t: t | {"logits": t["logits"].astype(np.uint8)}, "logits is of U8"),
        (lambda t: {"input_ids": t["input_ids"], "hidden.0": t["logits"]}, "in common"),
    ],
)
def test_what_cannot_be_compared_is_said(base, tmp_path, change, message):
    done = compared(base, tmp_path, change(load_file(base)))
    assert done.returncode == 1 and message in done.stderr and "agree" not in done.stdout


def test_a_run_is_compared_with_a_file_whose_ids_serve_as_a_prompt(models, base):
    model = models / "qwen3_moe"
    assert shown(model, "--against", base) == shown(model, "Two plus two is Four", "--against", base)
    assert "different tokens" in trace(model, "--against", base, stdin="Oslo").stderr

    done = trace(model, "--against", base, "--hf-overrides", '{"rope_theta": 10}')
    assert done.returncode == 1 and "in layer 0: attentions.0" in done.stderr


# ---- Refusals ----


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["MODEL"], "give a prompt"),
        (["MODEL", ""], "the prompt is empty"),
        (["MODEL", "\udcff"], "not UTF-8"),
        (["MODEL", "abc", "--max-model-len", 2], "3 tokens would pass the context of 2"),
        (["MODEL", "a", "--device", "cuda"], "cannot look inside a GPU"),
        (["MODEL", "a", "--system", "b"], "need --chat"),
        (["MODEL", "a", "--output", "gone/out"], "cannot write gone/out: No such file"),
        (["MODEL", "a", "--output", "."], "no regular file"),
        (["MODEL", "a", "--output", "BASE", "--against", "BASE"], "would replace"),
        (["MODEL", "a", "--against", DATA / "prose.txt"], "not a safetensors file"),
        (["BASE"], "goes with --against"),
        (["BASE", "--against", "BASE", "--lens"], "nothing else"),
        (["BASE", "--against", "BASE", "-q", "int8"], "nothing else"),
        (["gone.safetensors", "--against", "BASE"], "cannot open"),
    ],
)
def test_a_mistake_is_named(models, base, tmp_path, arguments, message):
    done = run(*[{"MODEL": models / "qwen3", "BASE": base}.get(word, word) for word in arguments], cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "") and message in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_trace_that_would_not_fit_is_refused_with_its_size(models, tmp_path):
    """The maps of 64 heads over 2^18 tokens take 2^44 bytes."""
    flags = ["--load-format", "dummy", "--hf-overrides", '{"num_attention_heads": 64}', "--output", tmp_path / "out"]
    done = trace(models / "qwen3-far", *flags, stdin="a" * 2**18)
    assert done.returncode == 1 and re.search(r"262144 tokens needs 16384\.\d\d GiB of memory, and", done.stderr)
    assert not list(tmp_path.iterdir())


def test_a_write_that_fails_leaves_the_old_file(models, tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    (tmp_path / "out").write_text("old")
    done = trace(models / "qwen3", "abc", "--output", tmp_path / "out", preexec_fn=limit_files)
    assert done.returncode == 1 and "File too large" in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "old"}
