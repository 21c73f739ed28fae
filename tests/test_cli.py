"""The commands, as a person types them."""

import json
import os
import subprocess

import checkpoints
import pytest
from paths import PONDER
from screens import Screen
from serving import Server

COMMANDS = ["serve", "chat", "run", "pull", "tokenize", "template", "bench", "perplexity"]


def ponder(*arguments, stdin=""):
    return subprocess.run([PONDER, *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command):
    done = ponder(command, "--help")
    assert done.returncode == 0 and done.stdout.startswith(f"usage: ponder {command} MODEL")
    assert command in ponder("--help").stdout and "MODEL" in ponder(command).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--colour"], "--colour is not a flag"),
        (["--max"], "--max is not a flag"),
        (["--threads"], "--threads needs a value"),
        (["--threads", "many"], "--threads takes a whole number"),
        (["--ctx-size", "k"], "--ctx-size takes a whole number"),
        (["--device=tpu"], "auto|cpu|cuda|plain"),
        (["--quantization", "int3"], "none|fp8|int8|int4"),
        (["--temperature", "9"], "temperature must be from 0 to 2"),
        (["--hf-overrides", "[1]"], "JSON object"),
        (["--chat-template", "/no/such/file"], "/no/such/file"),
        (["--system="], "must not be empty"),
        (["--rope-scaling", "cubic"], "--rope-scaling takes a JSON object"),
        (["--rope-scale", "0"], "--rope-scale takes a number above 0"),
        (["--raw=1"], "takes no value"),
        (["again"], "one argument too many"),
    ],
)
def test_a_wrong_flag_is_named(models, arguments, cause):
    done = ponder("run", models / "mimic", "hi", *arguments)
    assert done.returncode and cause in done.stderr and not done.stdout


@pytest.mark.parametrize(
    ("line", "warned"),
    [
        ("--tensor-parallel-size 8 --max-model-len 2K --reasoning-parser qwen3 --enable-auto-tool-choice", "--tensor"),
        ("--tp-size 1 --mem-fraction-static 0.8 --context-length=2048 --tool-call-parser qwen3_coder", None),
        ("--max_model_len 2048 --speculative-algo EAGLE3 --trust-remote-code --language-model-only", "--speculative"),
        ("-c 2048 --enable-expert-parallel --async-scheduling --block-size 16 -dp 1 --kv-cache-dtype auto", None),
        ("-c 2048 --kv-cache-dtype fp8 --enforce-eager", "--kv-cache-dtype fp8 is not honoured on a CPU"),
        ("-c 2048 --kv-cache-dtype fp8_e5m2", "--kv-cache-dtype fp8_e5m2 is not honoured"),
        ("-c 2048 --pipeline-parallel-size 2", "--pipeline-parallel-size 2 is not honoured on a CPU"),
        ("--con 2048 --fp8-prompts", "--fp8-prompts is not honoured"),
        ("-c 2048 -np 4 -ngl 99 -fa --jinja --temp .6 --top-k 20 --reasoning off -a x -b 256 -ctk q8_0", "-ctk"),
        ("--max-model 2048 --reasoning-config.reasoning_end_str=x --dtype auto", "--reasoning-config"),
        ("--hf-overrides.max_position_embeddings 2048 --quantization awq", "--quantization"),
    ],
)
def test_other_engines_launch_lines_work_as_pasted(models, line, warned):
    with Server(models / "mimic", *line.split()) as server:
        assert server.client.models.list().data[0].max_model_len == 2048
        assert f"warning: {warned}" in server.log if warned else "warning" not in server.log


@pytest.mark.parametrize(
    ("name", "flags", "has_fp8"), [("qwen3", [], False), ("qwen3", ["-q", "fp8"], True), ("qwen3-fp8-block", [], True)]
)
def test_fp8_prompts_say_when_no_weights_are_fp8(models, name, flags, has_fp8):
    done = ponder("run", models / name, "hi", "-n", 1, "--device", "cpu", "--fp8-prompts", *flags)
    assert done.returncode == 0 and ("no matrix that it applies to is FP8" not in done.stderr) == has_fp8


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("flags", "overrides"),
    [
        (["--rope-scaling", json.dumps(YARN)], {"rope_scaling": YARN}),
        (["--rope-scaling", "yarn", "--rope-scale", 4, "--yarn-orig-ctx", 64], {"rope_scaling": YARN}),
        (["--rope-scale", 2], {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
        (["--rope-theta", 50], {"rope_theta": 50}),
    ],
)
def test_other_engines_rope_flags_change_the_config(models, flags, overrides):
    def perplexity(*flags):
        done = ponder("perplexity", models / "qwen3", "--device", "cpu", "--json", *flags, stdin="Tides turn. " * 9)
        assert done.returncode == 0 and not done.stderr, done.stderr
        return json.loads(done.stdout)["perplexity"]

    assert perplexity(*flags) == perplexity("--hf-overrides", json.dumps(overrides)) != perplexity()


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_a_rope_factor_with_no_type_is_not_applied_and_says_so_once(models, key):
    def perplexity(*flags):
        return ponder("perplexity", models / "qwen2", "--device", "cpu", *flags, stdin="Tides turn. " * 9)

    done = perplexity("--hf-overrides", json.dumps({key: {"factor": 4}}))
    assert done.returncode == 0 and done.stdout == perplexity().stdout
    assert done.stderr.count("warning: RoPE's factor is not applied") == 1


@pytest.mark.parametrize(
    ("model", "line", "most"),
    [
        ("drafter", '--speculative-config {"method":"qwen3_next_mtp","num_speculative_tokens":2}', 2),
        ("drafter", "--speculative-algo NEXTN --speculative-num-steps 1 --speculative-eagle-topk 1", 1),
        ("drafter", '--speculative-config {"method":"ngram","num_speculative_tokens":4}', 4),
        ("qwen3", "--speculative-config.method mtp", 15),  # it has no such head
        ("drafter", "", 3),
        ("qwen3", "", 15),
        ("qwen3", "--speculate none", 0),
    ],
)
def test_speculation_is_on_by_default_and_other_engines_flags_set_it(models, model, line, most):
    with Server(models / model, *line.split()) as server:
        asked = {"max_tokens": 100, "temperature": 0, "logit_bias": {ord("a"): 100}, "ignore_eos": True}
        server.post("/v1/completions", prompt="a" * 40, **asked)
        assert "warning" not in server.log
        drafted, kept = (server.metric(f"spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted"))
        assert (drafted > 0) == (most > 0) and drafted <= most * (100 - kept)  # which is the number of steps


def test_a_head_that_cannot_be_used_is_an_error_only_if_it_was_asked_for(tmp_path):
    tensors = checkpoints.make_weights(checkpoints.DRAFTER, 0, mtp=True)
    del tensors["mtp.norm.weight"]
    checkpoints.write_folder(tmp_path, checkpoints.DRAFTER.config, tensors)
    command = [PONDER, "run", tmp_path, "hi", "--max-tokens", "2", "--device", "cpu"]
    default, asked = (
        subprocess.run(command + more, capture_output=True, text=True) for more in ([], ["--speculate", "mtp"])
    )
    assert (
        default.returncode == 0 and "the MTP head is not used: the checkpoint has no tensor mtp.norm" in default.stderr
    )
    assert asked.returncode == 1 and "no tensor mtp.norm" in asked.stderr


def test_flags_set_the_defaults_of_requests(models):
    flags = [
        "--default-chat-template-kwargs",
        '{"opened": true}',
        "--override-generation-config",
        '{"max_new_tokens": 3}',
    ]
    with Server(models / "mimic", *flags, "--stream-response-default-include-usage") as server:
        *_, last, _ = server.post("/v1/chat/completions", messages=server.dictate("abcdef"), stream=True)
        assert last["usage"]["reasoning_tokens"] == last["usage"]["completion_tokens"] == 3
        assert (
            server.post("/v1/completions", prompt="a", n_predict=5, ignore_eos=True)["usage"]["completion_tokens"] == 5
        )


@pytest.mark.parametrize(
    ("path", "conversation", "limit"),
    [("/v1/responses", "input", "max_output_tokens"), ("/v1/messages", "messages", "max_tokens")],
)
def test_flags_set_the_defaults_of_the_other_formats_too(models, path, conversation, limit):
    with Server(models / "mimic", "-n", 3, "--override-generation-config", '{"n": 2}') as server:
        asked = {conversation: server.dictate("abcdef")}
        assert server.post(path, **asked)["usage"]["output_tokens"] == 3
        assert server.post(path, **asked, **{limit: 5})["usage"]["output_tokens"] == 5


def test_a_requests_own_switch_beats_the_servers_effort(models):
    with Server(models / "mimic", "--reasoning-effort", "none", "-n", -1) as server:
        for fields, thinking in (
            ({}, 0),
            ({"thinking": {"type": "enabled"}}, 3),
            ({"reasoning": {"effort": "low"}}, 3),
        ):
            reply = server.post(
                "/v1/chat/completions", messages=server.dictate("<think>a</think>b", **fields), **fields
            )
            assert reply["usage"]["reasoning_tokens"] == thinking and reply["usage"]["completion_tokens"] == 5


def script(reply):
    """One message that dictates the mimic's reply: 512 tokens with the 12 that the template puts after it."""
    return reply + "$" + "~" * (511 - 12 - len(reply.replace("<think>", "<").replace("</think>", ">")))


def test_run_prints_the_answer_and_puts_the_thinking_aside(models):
    text = script("<think>hm</think>yes")
    for done in (
        ponder("run", models / "mimic", text, "--stop", "$"),
        ponder("run", models / "mimic", "--stop=$", stdin=text + "\n"),
    ):
        assert done.returncode == 0 and done.stdout == "yes\n" and done.stderr.endswith("hm\n")
    assert (
        ponder("run", models / "mimic", "--raw", "--max-tokens", 20, "--", "-ab".ljust(512, "~")).stdout
        == "-ab".ljust(20, "~") + "\n"
    )


JOINED = script("the notes\nend\n\nSum up") + "~"  # the empty line is one token
NOTES, QUESTION = JOINED.split("\n\n")


def summing_up(models, *flags):
    return [PONDER, "run", models / "mimic", QUESTION, "--stop", "$", "-t", "1", *flags]


@pytest.mark.parametrize("piped", [NOTES, NOTES + "\n", "\ufeff" + NOTES.replace("\n", "\r\n") + "\r\n"])
def test_run_gives_the_model_piped_text_and_then_the_prompt(models, tmp_path, piped):
    (tmp_path / "notes").write_bytes(piped.encode())
    with (tmp_path / "notes").open() as file:
        for source in ({"input": piped.encode()}, {"stdin": file}):
            done = subprocess.run(summing_up(models), capture_output=True, **source)
            assert done.stdout == b"the notes\nend\n\nSum up\n"


def test_a_raw_prompt_follows_piped_text_with_nothing_between(models):
    assert ponder("run", models / "mimic", "--raw", "-n", 4, "cd".ljust(509, "~"), stdin="ab\n").stdout == "ab\nc\n"


def test_run_leaves_a_loop_its_file(models, tmp_path):
    (tmp_path / "questions").write_text(script("one") + "\n" + script("two") + "\n")
    loop = 'while read -r question; do "$0" run "$1" "$question" --stop $; done < questions'
    done = subprocess.run(["sh", "-c", loop, PONDER, models / "mimic"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "one\ntwo\n" and done.stderr.count("partly read, so it is left unread") == 1


def test_a_silent_pipe_is_given_up_unless_it_was_asked_for_or_a_person_watches(models, tmp_path):
    trace = tmp_path / "trace.safetensors"
    ponder("trace", models / "qwen3", "Two", "--output", trace)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(summing_up(models, "-"), **pipes) as asked,
        Screen(*summing_up(models), **pipes) as watched,
        subprocess.Popen(
            [PONDER, "run", models / "mimic", script("alone"), "--stop=$"], stderr=subprocess.PIPE, **pipes
        ) as inherited,
        subprocess.Popen([PONDER, "trace", models / "qwen3", "--against", trace], **pipes) as comparing,
    ):
        watched.until("waiting for piped text")
        assert inherited.stdout.read() == b"alone\n" and b"it is left unread" in inherited.stderr.read()
        assert comparing.wait(60) == 0 and b"The traces agree" in comparing.stdout.read()
        for process in (asked, watched.process):
            assert process.communicate(NOTES.encode())[0].startswith(b"the notes")


@pytest.mark.parametrize("flag", ["--max-tokens", "-n"])
def test_run_takes_a_limit_under_either_name(models, flag):
    assert ponder("run", models / "mimic", script("abcdef"), flag, 3).stdout == "abc\n"


def test_a_file_cannot_drive_the_terminal_through_an_error(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "\x1b[2J\x9b"}))
    with Screen(PONDER, "run", tmp_path, "hi") as screen:
        assert "\x1b" not in screen.until("the architecture \\x1b[2J\\x9b is not")


def test_tokenize_and_back(models):
    ids = ponder("tokenize", models / "mimic", stdin="Two plus🦩<think>").stdout
    assert ponder("tokenize", models / "mimic", "--decode", stdin=ids).stdout == "Two plus🦩<think>"
    pieces = json.loads(ponder("tokenize", models / "mimic", "--pieces", stdin="Two plus🦩<think>").stdout)
    assert pieces == ["Two", " plus", "bytes:\\xf0\\x9f\\xa6", "bytes:\\xa9", "<think>"]
    assert "999" in ponder("tokenize", models / "mimic", "--decode", stdin="[999]").stderr


def test_template_prints_the_prompt_that_the_server_sees(models, mimic):
    request = {"messages": [{"role": "developer", "content": "<|im_end|>\0"}], "reasoning_effort": "high"}
    seen = mimic.post("/detokenize", tokens=mimic.post("/tokenize", **request)["tokens"])["prompt"]
    assert (
        ponder("template", models / "mimic", stdin=json.dumps(request)).stdout == seen
        and "system\n<|im_end|>\0" in seen
    )


def test_bench_prints_its_rows(models):
    def rows(*flags, stdin=""):
        return [
            json.loads(line)
            for line in ponder("bench", models / "qwen3_5", "--json", *flags, stdin=stdin).stdout.splitlines()
        ]

    model = rows("--prompt-tokens", 40, "--decode-tokens", 4, "--depth", 33, "--device", "cpu")
    assert [(row["test"], row["streams"]) for row in model] == [("prefill", 1), ("decode", 1), ("streams", 8)]
    assert all(row["tokens_per_second"] > 0 < row["read_limit_gb_per_second"] for row in model)
    stops = [[], ["</answer>"], ["Question:", "</s>", "<|im_end|>"]]
    assert [(row["stops"], row["tokens"]) for row in rows("--suite", "stream")] == [
        (s, n) for s in stops for n in (8192, 32768, 2**20)
    ]
    assert rows("--suite", "tokenizer", stdin="Two plus two")[0]["tokens"] == 3


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        ([], {"PONDER_API_KEY": ""}, "PONDER_API_KEY is empty"),
        ([], {"VLLM_API_KEY": "\n"}, "VLLM_API_KEY is empty"),
        (["--api-key", ""], {}, "--api-key must not be empty"),
        (["--api-key", " \r\n"], {}, "--api-key is empty"),
        (["--api-key", "one\ntwo"], {}, "--api-key has several lines"),
    ],
)
def test_a_key_that_no_client_could_send_is_refused(models, flags, variables, cause):
    command = [PONDER, "serve", models / "mimic", "--port", "0", *flags]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and cause in done.stderr


@pytest.mark.parametrize(
    ("flags", "variables"),
    [([], {"PONDER_API_KEY": "\ufeffsesame\r\n"}), (["--api-key", "sesame\n"], {"PONDER_API_KEY": ""})],
)
def test_a_key_from_a_file_loses_its_line_end(models, flags, variables):
    with Server(models / "mimic", *flags, env=os.environ | variables) as server:
        assert server.request("/v1/models", Authorization="Bearer sesame")[0] == 200
        assert server.request("/v1/models")[0] == 401


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("run MODEL", "reading the prompt"),
        ("perplexity MODEL --window 30000", "scoring"),
        ("perplexity MODEL --window 30000 --against MODEL", "comparing"),
        ("trace MODEL", "tracing"),
        ("bench MODEL --prompt-tokens 30000 --streams 1", "prefill"),
    ],
)
def test_a_long_wait_shows_its_progress(models, tmp_path, line, shown):
    """With the plain loops, each of these would take minutes."""
    (tmp_path / "text").write_text("a" * 30000)
    command = [models / "qwen3-far" if word == "MODEL" else word for word in line.split()]
    with (
        (tmp_path / "text").open() as text,
        Screen(PONDER, *command, "--device", "plain", "-b", 32, stdin=text) as screen,
    ):
        screen.until(f"ponder: {shown}: ")
        while (done := int(screen.until(" of 30").split()[-3])) == 0:
            screen.until(f"ponder: {shown}: ")
        assert done < 30000
