"""--steer, and the examples of docs/experiments.md. test_hooks.c has the hooks themselves."""

import json
import subprocess

import numpy as np
import pytest
import tokenizers
from checkpoints import BF16, CASES, DATA, LAG, POISON, tokenizer_file, write_safetensors
from experiments import BEAM_PROMPT, SCALE, STEERED, steering_vectors
from paths import PONDER, ROOT, SHARED, needs_shared
from serving import Server

RECORDED = json.loads((DATA / "experiments.json").read_text())
IDS = json.loads((DATA / "reference.json").read_text())["qwen3"]["input_ids"]
WIDTH, LAYERS = CASES["qwen3"].config["hidden_size"], CASES["qwen3"].config["num_hidden_layers"]
TOKENIZER = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_file()))
EMULATED = ROOT / "build" / "ponder-emulated"


def run(*command, stdin=b"", status=0):
    done = subprocess.run([str(word) for word in command], input=stdin, capture_output=True, timeout=300)
    assert done.returncode == status, done.stderr
    return done.stderr.decode() if status else done.stdout


# ---- Steering ----


def vectors_file(folder, tensors, name="vectors.safetensors"):
    write_safetensors(folder / name, tensors)
    return folder / name


def logprobs(model, *flags, **how):
    with Server(model, *flags, **how) as server:
        reply = server.post("/v1/completions", prompt=IDS, max_tokens=0, echo=True, logprobs=0)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


@pytest.mark.parametrize(("name", "device"), [*((name, "cpu") for name in STEERED), ("qwen3", "plain")])
def test_steering_gives_what_transformers_does_with_the_same_vectors_added(models, tmp_path, name, device):
    file = vectors_file(tmp_path, steering_vectors(name))
    got = logprobs(models / name, "--steer", f"{file}:{SCALE}", "--device", device, "--max-num-batched-tokens", 64)
    assert got == pytest.approx(RECORDED["steered"][name], abs=0.02)


@pytest.mark.heavy
@pytest.mark.skipif(not EMULATED.exists(), reason="`make emulated` has not run; it needs the CUDA Toolkit")
@pytest.mark.parametrize("cards", [1, 2])
def test_steering_on_emulated_cards(models, tmp_path, cards):
    file = vectors_file(tmp_path, steering_vectors("qwen3"))
    flags = ["--device", "cuda", "-pp", cards, "--max-num-batched-tokens", 128, "--kv-cache-memory-bytes", "12M"]
    got = logprobs(models / "qwen3", "--steer", f"{file}:{SCALE}", *flags, binary=EMULATED)
    assert got == pytest.approx(RECORDED["steered"]["qwen3"], abs=0.05)


def test_a_scale_of_zero_changes_no_bit(models, tmp_path):
    file = vectors_file(tmp_path, steering_vectors("qwen3"))
    assert logprobs(models / "qwen3", "--steer", f"{file}:0") == logprobs(models / "qwen3")


def test_a_vector_may_be_saved_and_scaled_in_several_ways(models, tmp_path):
    def reply(*flags):
        return run(PONDER, "run", models / "qwen3", "hi", "--raw", "--temperature", 0, "--max-tokens", 16, *flags)

    vector = np.resize([1.0, -2.0, 0.5], WIDTH).astype(np.float32)
    wanted = reply("--steer", vectors_file(tmp_path, {"hidden_states.1": vector}))
    assert wanted != reply()

    doubled = {"hidden_states.1": (2 * vector).astype(BF16).reshape(1, 1, -1), "input_ids": np.arange(3)}
    assert reply("--steer", f"{vectors_file(tmp_path, doubled)}:+.5") == wanted
    assert reply("--steer", vectors_file(tmp_path, {"hidden_states.1": vector}, "saved at 12:30")) == wanted


@pytest.mark.parametrize(
    ("name", "tensor", "scale", "cause"),
    [
        ("hidden_states.1", np.ones(WIDTH + 1, np.float32), "", f"the model's hidden size is {WIDTH}"),
        (f"hidden_states.{LAYERS + 1}", np.ones(WIDTH, np.float32), "", f"the model has {LAYERS} layers"),
        ("hidden_states.-1", np.ones(WIDTH, np.float32), "", "should be named hidden_states.N"),
        ("hidden_states.1", np.ones((3, WIDTH), np.float32), "", "holds 3 vectors"),
        ("hidden_states.1", np.ones(WIDTH, np.int64), "", "is of I64"),
        ("hidden_states.1", np.full(WIDTH, np.nan, np.float32), ":0", "NaN or infinite"),
        ("direction.1", np.ones(WIDTH, np.float32), "", "no tensor named hidden_states.N"),
        ("hidden_states.1", np.ones(WIDTH, np.float32), ":1,5", '"1,5" is no scale'),
        ("hidden_states.1", np.ones(WIDTH, np.float32), "s:2", "vectors.safetensorss"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_vector_is_refused_with_its_cause(models, tmp_path, name, tensor, scale, cause):
    file = vectors_file(tmp_path, {name: tensor})
    assert cause in run(PONDER, "run", models / "qwen3", "hi", "--steer", f"{file}{scale}", status=1)


# ---- The examples ----


@pytest.fixture
def example(tmp_path):
    library = ROOT / "build" / "libponder.a"
    if not library.exists():
        pytest.skip("`make build/libponder.a` has not run")

    def build(name):
        libraries = ["-lcjson", "-lpcre2-8", "-lutf8proc", "-lm", "-pthread"]
        run("cc", f"-I{ROOT}", ROOT / "examples" / f"{name}.c", library, *libraries, "-o", tmp_path / name)
        return tmp_path / name

    return build


def dictated(reply):
    """A prompt that the mimic continues with `reply`."""
    return reply + "~" * (LAG - len(TOKENIZER.encode(reply).ids))


def test_the_smallest_program_stops_at_the_end_of_the_text(example, models):
    assert run(example("loop"), models / "mimic", dictated("Four 🦩!<|im_end|>")).decode() == "Four 🦩!\n"


def test_a_sampler_that_keeps_only_the_best_is_greedy_at_any_temperature(example, models):
    greedy = run(PONDER, "run", models / "qwen3", "Two", "--raw", "--temperature", 0, "--max-tokens", 32)
    sampler = example("sampler")
    assert run(sampler, models / "qwen3", "Two", 0) == greedy
    assert run(sampler, models / "qwen3", "Two", 3) != greedy


def test_wait_takes_the_place_of_the_end_of_a_thought(example, models):
    # The mimic would end its thought three times. "Wait" is four tokens here, and so covers the dots too.
    prompt = dictated("<think>a</think>...b</think>...c</think>Four<|im_end|>")
    printed = run(example("wait"), models / "mimic", 2, stdin=prompt.encode()).decode()
    assert printed == "<think>aWaitbWaitc</think>Four\n[13 tokens of thought]\n"


def test_the_majority_counts_answers_and_shares_the_prompt(example, models):
    prompt = dictated("<think>Is it 7?</think>37 by 43 is 1,591.<|im_end|>")
    lines = run(example("majority"), models / "mimic", 64, stdin=prompt.encode()).decode().splitlines()
    each = "1591, after 10 tokens of thought. {} of the prompt's 512 were shared"
    assert sorted(lines[:8]) == [each.format(0)] + 7 * [each.format(480)]
    assert lines[8:] == ["1591, by 8 of 8"]


def check_beams(program, folder, beams):
    """A tokenizer's library gives text, and these beams hold parts of characters. So both sides are decoded."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    rest = run(program, folder, BEAM_PROMPT).decode(errors="replace")
    for beam in beams:
        logprob, _, rest = rest.partition(" ")
        text = tokenizer.decode(beam["ids"], skip_special_tokens=False) + "\n"
        assert float(logprob) == pytest.approx(beam["logprob"], abs=0.02) and rest.startswith(text)
        rest = rest.removeprefix(text)
    assert rest == ""


def test_beam_search_finds_the_beams_of_transformers(example, models):
    check_beams(example("beam"), models / "qwen3", RECORDED["seeded_beams"])


def test_beam_search_says_when_the_model_fails(example, models):
    assert "NaN" in run(example("beam"), models / "mimic", chr(POISON), status=1)


@needs_shared
def test_beam_search_finds_them_on_a_golden_checkpoint(example):
    check_beams(example("beam"), SHARED / "golden" / "qwen3", RECORDED["golden_beams"])


def test_a_steering_vector_is_the_difference_of_the_means_in_transformers(example, models, tmp_path):
    prompts = [ROOT / "examples" / "glad.txt", ROOT / "examples" / "sad.txt"]
    written = run(example("steering"), models / "qwen3", *prompts, 1)
    assert np.frombuffer(written[-4 * WIDTH :], np.float32) == pytest.approx(RECORDED["vector"], abs=0.001)

    (tmp_path / "glad.safetensors").write_bytes(written)
    run(PONDER, "run", models / "qwen3", "hi", "--max-tokens", 1, "--steer", tmp_path / "glad.safetensors")


def test_prompts_give_the_same_vector_however_their_file_was_saved(example, models, tmp_path):
    program, glad, sad = example("steering"), ROOT / "examples" / "glad.txt", ROOT / "examples" / "sad.txt"
    other = tmp_path / "glad.txt"
    other.write_text(glad.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert run(program, models / "qwen3", other, sad, 1) == run(program, models / "qwen3", glad, sad, 1)

    other.write_text(glad.read_text(), encoding="utf-16-le")
    assert "not UTF-8" in run(program, models / "qwen3", other, sad, 1, status=1)
