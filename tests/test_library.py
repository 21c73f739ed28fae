"""The shared library, by way of the Python package and of examples/chat.c. Replies are held to the server's."""

import ctypes
import gc
import importlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import parrots
import pytest
from checkpoints import DATA, LAG, write_safetensors
from paths import ROOT
from serving import wait_until

LIBRARY = ROOT / "build" / ("libponder.dylib" if sys.platform == "darwin" else "libponder.so")
HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [
    {"type": "function", "function": {"name": "flip"}},
    {"type": "function", "function": {"name": "note", "parameters": {"properties": {"pin": {"type": "string"}}}}},
]
FLIP = '<tool_call>\n{"name": "flip", "arguments": {}}\n</tool_call>'
NOTE = '<tool_call>\n{"name": "note", "arguments": {"pin": "é"}}\n</tool_call>'
ENDLESS = {"max_tokens": 30000, "ignore_eos": True}  # on the mimic, far longer than a test waits
KINDS = ["reasoning", "content", "call", "arguments"]
ON_CPU = {"device": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the package as a wheel lays it out."""
    assert LIBRARY.exists(), "run `make library` first"
    folder = tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "python" / "ponder", folder / "ponder", ignore=shutil.ignore_patterns("libponder.*"))
    shutil.copy(LIBRARY, folder / "ponder")
    return folder


@pytest.fixture(scope="module")
def ponder(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        return importlib.import_module("ponder")


@pytest.fixture(scope="module")
def engine(ponder, models):
    """The same model as the server `mimic`."""
    with ponder.Engine(models / "mimic", **ON_CPU) as engine:
        yield engine


@pytest.fixture(scope="module")
def random_engine(ponder, models):
    """The same model as the server `babbler`."""
    with ponder.Engine(models / "qwen3", **ON_CPU) as engine:
        yield engine


def script(site, code, *arguments, **environment):
    """Runs Python in a process of its own. The time limit is only there to end one that has hung."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(site)} | environment
    return subprocess.run(command, cwd=site, env=environment, capture_output=True, text=True, timeout=300)


# ---- The same replies as the server's ----


def assert_same(reply, served):
    choice, usage = served["choices"][0], served["usage"]
    message = choice["message"]
    assert (reply.content, reply.reasoning) == (message["content"] or "", message["reasoning"] or "")
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
    assert [(call.name, call.arguments) for call in reply.tool_calls] == calls
    assert (reply.prompt_token_ids, reply.token_ids) == (served["prompt_token_ids"], choice["token_ids"])
    assert reply.finish_reason == choice["finish_reason"]
    for name in ("prompt_tokens", "completion_tokens", "reasoning_tokens", "total_tokens"):
        assert getattr(reply.usage, name) == usage[name]


def served(server, messages, **fields):
    return server.post("/v1/chat/completions", messages=messages, return_token_ids=True, **fields)


@pytest.mark.parametrize(
    ("said", "fields", "reasoning", "content", "calls"),
    [
        ("<think>\nhm é\n</think>\n\nyes\0 😀", {}, "hm é", "yes\0 😀", []),
        ("<think>\nhm\n</think>\n\n" + FLIP + NOTE, {"tools": TOOLS}, "hm", "", ["flip", "note"]),
        (FLIP + NOTE, {"tools": TOOLS, "parallel_tool_calls": False}, "", "", ["flip"]),
        ("one, two", {"stop": ", "}, "", "one", []),
        ("<think>\nabcdefgh", {"max_tokens": 5}, "abc", "", []),
    ],
)
def test_a_reply_whole_and_streamed(engine, mimic, said, fields, reasoning, content, calls):
    messages = mimic.dictate(said, **fields)
    reply = engine.chat(messages, temperature=0, **fields)
    assert (reply.reasoning.strip(), reply.content) == (reasoning, content)
    assert [call.name for call in reply.tool_calls] == calls
    assert len({call.id for call in reply.tool_calls}) == len(calls)
    assert_same(reply, served(mimic, messages, temperature=0, **fields))

    stream = engine.chat_stream(messages, temperature=0, **fields)
    pieces = list(stream)
    joined = {kind: "".join(p.text for p in pieces if p.kind == kind) for kind in KINDS}
    assert (joined["reasoning"], joined["content"], joined["call"]) == (reply.reasoning, content, "".join(calls))
    assert joined["arguments"] == "".join(call.arguments for call in reply.tool_calls)
    assert stream.reply().token_ids == reply.token_ids and stream.reply().usage.cached_tokens > 0


def test_the_syntax_is_found_from_the_template(ponder, tmp_path):
    family = parrots.FAMILIES["headed"]
    with parrots.Parrot(tmp_path / "model", "headed") as parrot, ponder.Engine(tmp_path / "model", **ON_CPU) as engine:
        fields = {"tools": TOOLS, "temperature": 0, "max_tokens": 200}
        messages = parrot.dictate(family.write("hm", [("note", {"pin": "1"})]), **fields)
        reply = engine.chat(messages, **fields)
        assert (reply.reasoning, reply.tool_calls[0].name) == ("hm", "note")
        assert_same(reply, served(parrot, messages, **fields))


def test_a_replys_message_carries_the_conversation_on(engine, mimic):
    messages = mimic.dictate("<think>\nhm\n</think>\n\nso" + NOTE, tools=TOOLS)
    ours = engine.chat(messages, tools=TOOLS, temperature=0)
    theirs = served(mimic, messages, tools=TOOLS, temperature=0)["choices"][0]["message"]
    assert ours.message["tool_calls"][0]["id"] == ours.tool_calls[0].id

    def go_on(message):
        return [*messages, message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "ok"}]

    fields = {"tools": TOOLS, "temperature": 0, "max_tokens": 1}
    reply = engine.chat(go_on(ours.message), **fields)
    assert_same(reply, served(mimic, go_on(theirs), **fields))
    assert engine.decode(reply.prompt_token_ids).count('"pin": "é"') == 2  # as dictated, and as said


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 1.5, "top_k": 5, "repetition_penalty": 1.3, "logit_bias": {65: 3.0}},
        {"response_format": {"type": "json_object"}, "enable_thinking": False},
        {"reasoning_effort": "none", "top_p": None},
    ],
)
def test_sampling_and_its_defaults(random_engine, babbler, fields):
    fields = {"seed": 7, "max_tokens": 24, "logprobs": True, "top_logprobs": 2} | fields
    messages = [{"role": "user", "content": "a <|im_end|> b"}]
    reply, wanted = random_engine.chat(messages, **fields), served(babbler, messages, **fields)
    assert_same(reply, wanted)
    scores = wanted["choices"][0]["logprobs"]["content"]
    assert [score.logprob for score in reply.logprobs] == pytest.approx([score["logprob"] for score in scores])
    assert list(reply.logprobs[0].top.values()) == pytest.approx([top["logprob"] for top in scores[0]["top_logprobs"]])


def test_completion_gives_what_transformers_does(random_engine, models):
    expected = json.loads((models / "qwen3" / "expected.json").read_text())
    reply = random_engine.complete(np.array(expected["input_ids"]), max_tokens=1, prompt_logprobs=0)
    assert reply.prompt_token_ids == expected["input_ids"] and reply.logprobs == []
    assert [score.logprob for score in reply.prompt_logprobs] == pytest.approx(expected["logprobs"], abs=0.02)
    assert len(random_engine.complete("hi", ignore_eos=True, logprobs=0).logprobs) == 16


def test_tokens(engine, mimic):
    text = "é\0 <think>😀"
    assert engine.encode(text) == mimic.encode(text) and engine.decode(engine.encode(text)) == text
    assert (engine.encode(""), engine.decode([]), engine.decode(engine.encode("é")[:1])) == ([], "", "\ufffd")


def test_each_engine_holds_a_grammar_to_its_own_vocabulary(ponder, engine, models, tmp_path):
    # The second model's ids for "a" and "b" are the other way round.
    folder = shutil.copytree(models / "mimic", tmp_path / "model")
    file = json.loads((folder / "tokenizer.json").read_text())
    ids = file["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(file))

    asked = {"structured_outputs": {"regex": "a{3}"}, "temperature": 0}
    with ponder.Engine(folder, **ON_CPU) as other:
        replies = [each.complete("Hi", **asked) for each in (engine, other, engine)]
    assert [reply.content for reply in replies] == ["aaa"] * 3
    assert [reply.token_ids[0] for reply in replies] == [ord("a"), ord("b"), ord("a")]


def test_a_template_of_ones_own(ponder, models):
    with ponder.Engine(models / "mimic", chat_template="[{{ messages[0].content }}]", **ON_CPU) as engine:
        assert engine.decode(engine.chat(HELLO, max_tokens=1).prompt_token_ids) == "[hello]"


# ---- Errors ----


def test_a_bad_request_gets_the_servers_words(ponder, engine, mimic):
    for fields in ({"temperature": 3}, {"stop": [1]}, {"tool_choice": "required"}, {"messages": [{"role": "x"}]}):
        fields = {"messages": HELLO} | fields
        with pytest.raises(ponder.RequestError) as raised:
            engine.chat(**fields)
        assert str(raised.value) == mimic.refusal("/v1/chat/completions", **fields)["message"]
    with pytest.raises(ponder.ContextLengthError, match="maximum context length is 32768"):
        engine.complete([65] * engine.max_context)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda e: e.chat(HELLO, temprature=0), TypeError, "'temprature'. Did you mean 'temperature'"),
        (lambda e: e.chat(HELLO, n=2), TypeError, "_batch methods take n"),
        (lambda e: e.complete("a", tools=TOOLS), TypeError, "'tools'"),
        (lambda e: e.chat("hello"), ValueError, "messages must be a list"),
        (lambda e: e.chat([e.chat(HELLO, max_tokens=1)]), TypeError, "reply.message"),
        (lambda e: e.complete(["a", "b"]), ValueError, "prompt must hold token ids"),
        (lambda e: e.complete_batch("ab"), TypeError, "list of prompts"),
        (lambda e: e.complete_batch(["a"], n=0), ValueError, "n must be from 1"),
        (lambda e: e.decode([2**32]), ValueError, "ids from 0 to"),
        (lambda e: e.complete("\x01"), Exception, "logits are NaN"),
    ],
)
def test_a_slip_is_an_exception(engine, call, kind, words):
    with pytest.raises(kind, match=words):
        call(engine)


def test_a_model_that_cannot_open(ponder, models, tmp_path):
    with pytest.raises(ponder.Error, match="config.json"):
        ponder.Engine(tmp_path)
    with pytest.raises(ponder.Error, match="missing.jinja"):
        ponder.Engine(models / "mimic", chat_template=tmp_path / "missing.jinja", **ON_CPU)
    for options in ({"quantization": "int3"}, {"threads": 2**32}, {"steer": "a\0b"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            ponder.Engine(models / "mimic", **options)


def test_the_c_calls_refuse_what_they_cannot_honour(ponder, engine):
    def refusal(text):
        error = ponder._c.Error()
        assert not engine._assistant.use(lambda a: ponder._c.assistant_chat(a, text.encode(), None, None, error))
        return error.text()

    assert "not JSON" in refusal("{") and "JSON object" in refusal("[]")
    for field in ({"echo": True}, {"include_reasoning": False}, {"stream_reasoning": False}):
        assert next(iter(field)) in refusal(json.dumps({"messages": HELLO} | field))


def test_a_missing_system_library_is_named_at_import(site, tmp_path):
    if sys.platform != "linux":
        pytest.skip("this edits an ELF file")
    shutil.copytree(site / "ponder", tmp_path / "ponder")
    (tmp_path / "ponder" / LIBRARY.name).write_bytes(LIBRARY.read_bytes().replace(b"libcjson.so.1", b"libcjson.so.x"))
    (tmp_path / "dnf").touch(0o755)
    done = script(tmp_path, "import ponder", PATH=str(tmp_path))
    assert re.search(r"ImportError: libcjson.so.x.*\n.*cJSON.*dnf install cjson-devel", done.stderr)


def test_the_advice_names_the_packages_that_setup_installs(ponder):
    setup = (ROOT / "scripts" / "setup.sh").read_text()
    for need in ("a C compiler", *ponder._system.LIBRARIES):
        words = [f'"{word}"' if " " in word else word for word in (need, *ponder._system.PACKAGES[need])]
        assert "lack " + " ".join(words) in setup


# ---- Batches, hooks, steering and traces ----


def test_a_batch_shares_steps_and_changes_no_reply(random_engine):
    prompts, fields = ["a", "bb", "ccc"], {"seed": 3, "max_tokens": 12, "ignore_eos": True}
    alone = [random_engine.complete(prompt, **fields).token_ids for prompt in prompts]

    # The engine is held until the whole batch is in, so that the order of its draws does not depend on timing.
    drawn_for, batch = [], None

    def note(ids, logits):
        nonlocal batch
        if not batch:
            (batch,) = random_engine._assistant.children
            wait_until(lambda: sum(bool(turn.box) for turn in list(batch.children)) == 3, "all are submitted")
        drawn_for.append(chr(ids[0]))

    replies = random_engine.complete_batch(prompts, n=2, logits_hook=note, **fields)
    assert [reply.token_ids for reply in replies[::2]] == alone
    assert [reply.usage.prompt_tokens for reply in replies] == [1, 1, 2, 2, 3, 3]
    assert replies[0].token_ids != replies[1].token_ids
    assert set(drawn_for[:18]) == set("abc")  # one at a time, the first 24 would all be for "a"


def test_a_batch_may_be_larger_than_the_servers_queue(engine):
    assert len(engine.complete_batch(["a"] * 10, n=128, max_tokens=2)) == 1280 and engine.chat_batch([]) == []


def test_a_batch_lets_go_of_each_reply_that_it_has_read(ponder, engine, monkeypatch):
    read, n_open = ponder._turn.Turn.reply, []

    def count_and_read(turn, choice):
        n_open.append(sum(bool(each.box) for each in list(turn.parent.children)))
        return read(turn, choice)

    monkeypatch.setattr(ponder._turn.Turn, "reply", count_and_read)
    assert len(engine.complete_batch(["a", "b", "c"], max_tokens=2)) == 3
    assert n_open == [3, 2, 1]


def test_a_hook_changes_the_logits_in_place_or_returns_new_ones(engine):
    kept = []

    def next_letter(ids, logits):
        kept.append((ids, engine.decode(ids)))
        logits[ids[-1] + 1] = 1e4

    assert engine.complete("a", max_tokens=3, logits_hook=next_letter).content == "bcd"
    assert [(list(ids), text) for ids, text in kept] == [([97], "a"), ([97, 98], "ab"), ([97, 98, 99], "abc")]
    only_z = np.where(np.arange(engine.vocab_size) == ord("z"), 0, -np.inf)
    assert engine.complete("a", max_tokens=2, logits_hook=lambda ids, logits: only_z).content == "zz"


@pytest.mark.parametrize(
    ("hook", "words"),
    [(lambda e: 1 / 0, "division by zero"), (lambda e: 0.0, "of the shape"), (lambda e: e.complete("a"), "waiting")],
)
def test_what_a_hook_raises_reaches_the_caller(engine, hook, words):
    with pytest.raises(Exception, match=words):
        engine.complete("a", logits_hook=lambda ids, logits: hook(engine), **ENDLESS)
    assert engine.complete("a", max_tokens=1).usage.completion_tokens == 1


def test_a_trace_outlives_its_engine_and_shows_the_steering(ponder, models, tmp_path):
    expected = json.loads((models / "qwen3" / "expected.json").read_text())
    ids = expected["input_ids"][:20]
    with ponder.Engine(models / "qwen3", **ON_CPU) as engine:
        engine.trace("another text first")
        trace, plain = engine.trace(ids), engine.complete(ids, temperature=0)
        with pytest.raises(ponder.Error, match="no tokens"):
            engine.trace([])
    assert trace["input_ids"].tolist() == ids and trace["attentions.0"].shape[1:] == (20, 20)

    logits, before = trace["logits"][:-1], trace["hidden_states.1"]
    del trace
    gc.collect()
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert logprobs[np.arange(19), ids[1:]] == pytest.approx(expected["logprobs"][:19], abs=0.02)

    vector = np.resize([1.0, -2.0, 0.5], engine.hidden_size).astype(np.float32)
    write_safetensors(tmp_path / "vector", {"hidden_states.1": vector})
    with ponder.Engine(models / "qwen3", steer=(tmp_path / "vector", 3), **ON_CPU) as steered:
        assert np.allclose(steered.trace(ids)["hidden_states.1"] - before, 3 * vector, atol=1e-3)
        assert steered.complete(ids, temperature=0).token_ids != plain.token_ids


def test_a_trace_takes_no_instruction_set_that_rounds(ponder, models, monkeypatch):
    def logits(simd):
        monkeypatch.setenv("PONDER_SIMD", simd)
        with ponder.Engine(models / "qwen3", **ON_CPU) as engine:
            return engine.trace("Two plus two is Four, and so on")["logits"]

    np.testing.assert_array_equal(logits(""), logits("exact"))


# ---- Threads, collection, closing and Ctrl-C ----


def test_threads_get_the_replies_that_they_would_alone(random_engine):
    def ask(seed):
        return random_engine.chat(HELLO, seed=seed, max_tokens=8).token_ids

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(24))) == list(map(ask, range(24)))


def test_closing_the_engine_ends_the_replies_of_other_threads(ponder, models):
    engine, has_begun = ponder.Engine(models / "mimic", **ON_CPU), threading.Event()
    unread = engine.complete_stream("a", **ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(engine.complete, "a", logits_hook=lambda *_: has_begun.set(), **ENDLESS)
        has_begun.wait()
        engine.close()
        assert isinstance(reply.exception(), ponder.Error)
    for call in (unread.reply, lambda: engine.chat(HELLO), lambda: engine.encode("a"), lambda: engine.trace([1])):
        with pytest.raises(ponder.Error, match="is closed"):
            call()
    engine.close()


def test_a_stream_keeps_its_engine_and_what_is_dropped_is_freed(ponder, models):
    engine, draws = ponder.Engine(models / "mimic", **ON_CPU), []
    handle, is_alive = engine._assistant, weakref.ref(engine)
    stream = engine.complete_stream("a" * 512, temperature=0, logits_hook=lambda *_: draws.append(1), **ENDLESS)
    del engine
    assert next(stream).text.startswith("a") and is_alive()
    del stream
    assert not is_alive() and not handle.box and not handle.children and len(draws) < ENDLESS["max_tokens"]


def test_a_dropped_stream_is_cancelled_without_waiting_for_the_step(engine):
    in_step, may_go_on, draws = threading.Event(), threading.Event(), []

    def stall(ids, logits):
        in_step.set()
        draws.append(may_go_on.wait(60))

    stream = engine.complete_stream("a", logits_hook=stall, **ENDLESS)
    in_step.wait()
    del stream
    may_go_on.set()
    wait_until(lambda: not engine._assistant.children, "the reply is closed")
    assert all(draws) and len(draws) < ENDLESS["max_tokens"]


def test_a_hook_may_drop_a_stream_or_close_the_engine(ponder, models):
    engine = ponder.Engine(models / "mimic", **ON_CPU)
    streams = [engine.complete_stream("a", **ENDLESS)]
    assert engine.complete("a", max_tokens=2, logits_hook=lambda *_: streams.clear()).finish_reason == "length"
    with pytest.raises(ponder.Error):
        engine.complete("a", logits_hook=lambda *_: engine.close(), **ENDLESS)
    wait_until(lambda: not engine._assistant.box, "it is freed")


def test_ctrl_c_cancels_a_batch_and_the_engine_goes_on(engine):
    draws = []

    def press(ids, logits):
        draws.append(1)
        if len(draws) == 5:
            os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            engine.complete_batch(["a", "b"], logits_hook=press, **ENDLESS)
    finally:
        signal.signal(signal.SIGINT, before)
    wait_until(lambda: not engine._assistant.children, "the replies are closed")
    assert len(draws) < ENDLESS["max_tokens"]
    assert engine.complete("a", max_tokens=1).usage.completion_tokens == 1


def test_ctrl_c_ends_a_program_whose_download_hangs(site, tmp_path):
    code = """
        import os, signal, socket, threading, ponder
        signal.signal(signal.SIGINT, signal.default_int_handler)
        hub, callers = socket.create_server(("127.0.0.1", 0)), []
        os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.getsockname()[1]}"
        threading.Thread(target=lambda: (callers.append(hub.accept()), os.kill(os.getpid(), signal.SIGINT))).start()
        ponder.Engine("some/model")
    """
    places = {"HOME": str(tmp_path), "PONDER_MODELS": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    done = script(site, code, HF_HUB_OFFLINE="0", HF_HUB_DOWNLOAD_TIMEOUT="3600", no_proxy="127.0.0.1", **places)
    assert done.returncode == -signal.SIGINT and "\nKeyboardInterrupt\n" in done.stderr


def test_a_program_may_fork_and_exit_with_replies_running(site, models):
    code = """
        import os, sys, ponder
        engine = ponder.Engine(sys.argv[1], device="cpu", threads=1)
        stream = engine.complete_stream("a" * 512, max_tokens=30000, ignore_eos=True, logits_hook=lambda *_: None)
        next(stream)
        if os.fork():
            print("the child gave", os.wait()[1])
        else:
            try:
                engine.complete("a")
            except ponder.Error as error:
                print(error)
    """
    done = script(site, code, models / "mimic")
    assert done.returncode == 0 and re.fullmatch(r".*before a fork.*\nthe child gave 0\n", done.stdout), done.stderr


# ---- From C ----


def test_the_bindings_structs_and_enums_are_the_headers(ponder, tmp_path):
    checks = []
    for name, struct in vars(ponder._c).items():
        if isinstance(struct, type) and issubclass(struct, ctypes.Structure) and struct is not ctypes.Structure:
            checks.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
            for member, kind in struct._fields_:
                checks.append(f"offsetof({name}, {member}) == {getattr(struct, member).offset}")
                checks.append(f"sizeof((({name} *)0)->{member}) == {ctypes.sizeof(kind)}")
    enums = {"DEVICE": "DEVICES", "QUANTIZE": "QUANTIZATIONS", "SPECULATE": "SPECULATIONS", "REFUSED": "REFUSALS"}
    for prefix, names in (enums | {"EVENT": "EVENT_KINDS", "FINISH": "FINISHES"}).items():
        checks += [f"{prefix}_{name.upper()} == {i}" for i, name in enumerate(getattr(ponder._c, names))]

    source = '#include "ponder.h"\n' + "".join(f'_Static_assert({check}, "{check}");\n' for check in checks)
    (tmp_path / "layout.c").write_text(source)
    subprocess.run(["cc", "-fsyntax-only", f"-I{ROOT}", tmp_path / "layout.c"], check=True)
    assert len(checks) > 150
    assert f'PONDER_VERSION "{ponder.__version__}"' in (ROOT / "ponder.h").read_text()


def test_a_program_may_give_cjson_an_allocator_of_its_own(models, tmp_path):
    """Its blocks have a header, so one that went to the wrong `free` would be caught."""
    (tmp_path / "own.c").write_text(r"""
        #include <cjson/cJSON.h>
        #include <stdio.h>
        #include <stdlib.h>
        #include "ponder.h"

        static _Atomic long n_made, n_freed;
        static void *own_malloc(size_t bytes) { return n_made++, (char *)malloc(bytes + 16) + 16; }
        static void own_free(void *block) { if (block) n_freed++, free((char *)block - 16); }
        __attribute__((constructor)) static void choose(void) { cJSON_InitHooks(&(cJSON_Hooks){own_malloc, own_free}); }

        int main(int argc, char **argv) {
            Error error;
            Assistant *a = assistant_open(argv[1], &(Options){.device = DEVICE_CPU, .threads = 1}, NULL, &error);
            Turn *turn = a ? assistant_chat(a, argv[2], NULL, NULL, &error) : NULL;
            if (!turn || !turn_answer(turn, 0, &error)) return puts(error.message), 1;
            turn_close(turn);
            assistant_close(a);
            printf("%ld %ld", n_made, n_freed);
        }
    """)
    build = ["cc", "-fsanitize=address", f"-I{ROOT}", tmp_path / "own.c", ROOT / "build" / "libponder.a"]
    subprocess.run([*build, *"-lcjson -lpcre2-8 -lutf8proc -lm -pthread -o".split(), tmp_path / "own"], check=True)

    body = {"messages": HELLO, "tools": TOOLS, "tool_choice": "required", "max_tokens": 9, "seed": 2**62 + 1}
    done = subprocess.run([tmp_path / "own", models / "mimic", json.dumps(body)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    n_made, n_freed = map(int, done.stdout.split())
    assert n_made == n_freed > 0


def test_the_example_runs_a_tool_loop_and_leaks_nothing(models, mimic, tmp_path):
    build = ["cc", "-fsanitize=address", f"-I{ROOT}", ROOT / "examples" / "chat.c", ROOT / "build" / "libponder.a"]
    subprocess.run([*build, *"-lcjson -lpcre2-8 -lutf8proc -lm -pthread -o".split(), tmp_path / "chat"], check=True)

    def dictated(reply):
        return reply + "<|im_end|>" + "~" * (LAG - 1 - len(mimic.encode(reply)))

    # For this one question the template dictates the replies: a call, and an answer if its result has come back.
    question = 'Which "day"?'
    call = '<think>\nhm\n</think>\n\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    has_result = "messages[2].tool_call_id == messages[1].tool_calls[0].id and ':' in messages[2].content"
    template = (
        f"{{% if messages[0].content != '{question}' %}}{(DATA / 'chat.jinja').read_text()}"
        f"{{% elif messages | length == 1 %}}{dictated(call)}"
        f"{{% elif {has_result} %}}{dictated('Today.')}{{% endif %}}"
    )
    model = shutil.copytree(models / "mimic", tmp_path / "model")
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": template}))

    done = subprocess.run([tmp_path / "chat", model, question], capture_output=True, text=True)
    assert done.returncode == 0 and re.search(r"hm\s*\[clock {}]", done.stderr), done.stderr
    assert re.fullmatch(r"\n\[\d+ tokens, [1-9] reasoning]\nToday.\n\[7 tokens, 0 reasoning]\n", done.stdout)
