"""HTTP itself, and many clients at once: variety, limits, bad days and shutting down."""

import http.client
import json
import os
import random
import re
import resource
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from paths import PONDER, ROOT
from serving import Server, wait_until

TEXT = "/v1/completions"
BODY = b'{"prompt": "Oslo"}'
ENDLESS = {"prompt": "a", "ignore_eos": True, "max_tokens": 200000}


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=120)


def read_to_end(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


def raw(server, data):
    connection = connect(server)
    connection.sendall(data)
    return read_to_end(connection)


def post(headers=b"", body=BODY, line=b"POST /tokenize HTTP/1.1"):
    length = b"" if b"ransfer" in headers or b"ength" in headers else b"Content-Length: %d\r\n" % len(body)
    return line + b"\r\nConnection: close\r\n" + length + headers + b"\r\n" + body


# ---- Variety ----


@pytest.mark.parametrize(
    "data",
    [
        post(line=b"POST /tokenize HTTP/1.0"),
        post(line=b"\r\nPOST /tokenize/?beta=true HTTP/1.1"),
        post(line=b"POST http://localhost/tokenize HTTP/1.1"),
        post(b"cOnTeNt-length:\t 18 \r\n"),
        post().replace(b"\r\n", b"\n"),
        post(body=b"\xef\xbb\xbf{\r\n" + BODY[1:] + b"\r\n"),
        post(
            b"Transfer-Encoding: Chunked\r\n",
            b"A;x=1\r\n" + BODY[:10] + b"\r\n8\r\n" + BODY[10:] + b"\r\n0\r\nT: 1\r\n\r\n",
        ),
        post(b"Cookie: " + b"a" * 60000 + b"\r\nEmpty:\r\n"),
    ],
    ids=range(8),
)
def test_every_ordinary_form_gets_the_same_answer(mimic, data):
    assert raw(mimic, data) == raw(mimic, post()) and b'"count":1,' in raw(mimic, data)


def test_a_request_may_come_a_byte_at_a_time_or_several_at_once(mimic):
    connection = connect(mimic)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in post().replace(b"close", b"keep-alive"):
        connection.sendall(bytes([byte]))
    stream = post(line=b"POST /v1/completions HTTP/1.1", body=b'{"prompt":"a","stream":true}').replace(b"close", b"x")
    connection.sendall(stream + b"HEAD /health HTTP/1.1\r\n\r\n" + post())
    replies = read_to_end(connection)
    assert (
        replies.count(b"HTTP/1.1 200 OK") == 4 and b"[DONE]\n\n\r\n0\r\n\r\nHTTP" in replies and b'"ok"' not in replies
    )


def test_expect_100_continue(mimic):
    connection = connect(mimic)
    connection.sendall(post(b"Expect: 100-continue\r\n")[: -len(BODY)])
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(BODY)
    assert read_to_end(connection) == raw(mimic, post())


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_half_closes_is_not_told_that_all_went_well(models, stream):
    with Server(models / "qwen3-far") as server:
        connection = server.begin(TEXT, stream=stream, **ENDLESS)
        connection.shutdown(socket.SHUT_WR)
        reply = read_to_end(connection)
        assert not reply.endswith(b"\r\n\r\n") if stream else reply == b""


def test_http_1_0_streams_without_chunks(mimic):
    reply = raw(mimic, post(line=b"POST /v1/completions HTTP/1.0", body=b'{"prompt":"a","stream":true}'))
    assert b"\r\n\r\ndata: {" in reply and reply.endswith(b"data: [DONE]\n\n") and b"chunked" not in reply


# ---- Refusals ----


@pytest.mark.parametrize(
    ("data", "status", "cause"),
    [
        (b"\x16\x03\x01\x02\x00\x01\n", 400, "not HTTP"),
        (b"GET /\r\n\r\n", 400, "METHOD PATH"),
        (post(b"No colon\r\n"), 400, "NAME: VALUE"),
        (post(b"Content-Length: -1\r\n"), 400, "Content-Length"),
        (post(b"Content-Length: 18\r\nContent-Length: 18\r\n"), 400, "Content-Length"),
        (post(b"Content-Length: 18\r\nTransfer-Encoding: chunked\r\n"), 400, "Transfer-Encoding"),
        (post(b"Transfer-Encoding: chunked\r\n", b"zz\r\n"), 400, "chunk"),
        (post(b"Transfer-Encoding: chunked\r\n", b"1\r\nab\r\n"), 400, "chunk"),
        (post(b"Transfer-Encoding: chunked\r\n", b"f" * 30 + b"\r\n"), 413, "32 MiB"),
        (post(b"Content-Length: " + b"9" * 30 + b"\r\n"), 413, "32 MiB"),
        (post(body=b" " * (33 << 20)), 413, "32 MiB"),
        (post(b"Content-Encoding: gzip\r\n"), 415, "compressed"),
        (post(b"A: b\r\n" * 20000), 431, "headers"),
        (post(body=b""), 400, "invalid JSON"),
        (post(body=b'{"prompt": "\xff"}'), 400, "invalid UTF-8"),
        (post(body=BODY + b"x"), 400, "trailing text"),
        (post(body=b"[" * 100000), 400, "nesting"),
        (post(body=b"[]"), 400, "object"),
        (post(body=b"[" + b"0," * 5000000 + b"0]"), 400, "values"),
        (post(line=b"POST /nowhere HTTP/1.1"), 404, "/nowhere"),
        (post(line=b"PUT /tokenize HTTP/1.1"), 405, "POST"),
    ],
    ids=range(21),
)
def test_a_malformed_request_is_told_why(mimic, data, status, cause):
    head, body = raw(mimic, data).split(b"\r\n\r\n", 1)
    assert head.startswith(b"HTTP/1.1 %d " % status) and cause in json.loads(body)["error"]["message"]


def cap_memory_and_time():
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


@pytest.mark.heavy
def test_requests_past_every_limit_are_refused_under_a_cap(models):
    hello, wide = [{"role": "user", "content": "a"}], {str(i): 0 for i in range(1000000)}
    excesses = [
        ({"messages": hello * 100001}, "100000 messages"),
        ({"messages": hello * 100000}, "maximum context length"),
        ({"messages": [{"role": "user", "content": "a" * 30000000}]}, "maximum context length"),
        ({"tools": [{"function": {"name": "f"}}] * 200000}, "1024 tools"),
        ({"tools": [{"function": {"name": "f", "parameters": wide}}]}, "10000 members"),
        ({"stop": ["a"] * 3000000}, "32 strings"),
        ({"stop_token_ids": [1] * 3000000}, "256 ids"),
        ({"logit_bias": wide}, "logit_bias"),
        ({"chat_template_kwargs": wide}, "256 members"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"properties": wide}}}}, "schema"),
        (wide | {"n": 1e300}, "128"),
    ]
    with Server(models / "mimic", "--kv-cache-memory-bytes", "64M", preexec_fn=cap_memory_and_time) as server:
        for fields, limit in excesses:
            assert limit in server.refusal("/v1/chat/completions", **{"messages": hello} | fields)["message"]


def test_api_key(models):
    with Server(models / "mimic", "--api-key", "sesame") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        for wrong in ("", "Bearer ", "Bearer sesam", "Bearer sesame1", "sesame"):
            assert server.request("/tokenize", BODY, Authorization=wrong)[0] == 401
        assert server.request("/v1/models", Authorization="bearer sesame")[0] == 200
        assert server.request("/v1/models", X_Api_Key="sesame")[0] == server.request("/health")[0] == 200


def test_other_web_pages_are_kept_out_unless_invited(mimic, models):
    own, rebound = f"localhost:{mimic.port}", f"evil.example:{mimic.port}"
    assert mimic.request("/tokenize", BODY, Origin=f"http://{own}", Host=own)[0] == 200
    for origin, host in (
        ("http://evil.example", own),
        ("null", own),
        ("http://localhost:1", own),
        (f"http://{rebound}", rebound),
    ):
        status, headers, _ = mimic.request("/tokenize", BODY, Origin=origin, Host=host)
        assert status == 403 and "Access-Control-Allow-Origin" not in headers
    with Server(models / "mimic", "--allowed-origins", '["http://app.example"]', "--api-key", "k") as server:
        asking = {"Origin": "http://app.example", "Access_Control_Request_Headers": "authorization"}
        status, headers, _ = server.request(TEXT, method="OPTIONS", **asking)
        assert status == 200 and headers["Access-Control-Allow-Origin"] == "http://app.example"
        assert headers["Access-Control-Allow-Headers"] == "authorization"
        assert server.request(TEXT, method="OPTIONS", Origin="http://other.example")[0] == 403


def test_users_text_cannot_forge_a_log_line(models):
    with Server(models / "mimic", "--log-requests") as server:
        server.post(TEXT, prompt="a\nponder: forged \x1b[2J\x9b", echo=True)
        server.refusal(TEXT, prompt="a", structured_outputs={"\nponder: forged\x9b": 1})
        wait_until(lambda: server.log.count("\n") == 6, "both are logged")
        assert "\nponder: forged" not in server.log and re.fullmatch(r"[ -~\n]*", server.log)


# ---- Bad days ----


def test_stalled_clients_are_dropped_and_delay_nobody(models):
    with Server(models / "qwen3-far", "--timeout", 0.5) as server:
        idle, half_head, half_body = connect(server), connect(server), connect(server)
        half_head.sendall(b"POST /tokenize HT")
        half_body.sendall(post()[:-1])
        deaf = server.begin(TEXT, stream=True, logprobs=20, n=8, **ENDLESS)
        assert server.post(TEXT, prompt="a", max_tokens=5, ignore_eos=True)["usage"]["completion_tokens"] == 5
        assert read_to_end(idle) == b""
        assert all(read_to_end(half).startswith(b"HTTP/1.1 408 ") for half in (half_head, half_body))
        wait_until(lambda: "the client left" in server.log, "the one that reads nothing is dropped")
        deaf.close()


def test_a_client_that_pauses_holds_up_no_step_and_loses_nothing(models):
    asked = {"prompt": "a", "n": 8, "max_tokens": 200, "ignore_eos": True, "seed": 1, "return_token_ids": True}

    # Each chunk names the model, so a long name makes the reply far more than a socket holds.
    with Server(models / "qwen3", "--served-model-name", "m" * 10000, "--timeout", 3600) as server:
        with server.begin(TEXT, stream=True, **asked) as connection:
            wait_until(lambda: server.metric("generation_tokens_total") == 8 * 200, "the model is done")
            expected = [choice["token_ids"] for choice in server.post(TEXT, **asked)["choices"]]
            response = http.client.HTTPResponse(connection)
            response.begin()
            *events, done, _ = response.read().split(b"\n\n")

    got = [[] for _ in expected]
    for event in events:
        (choice,) = json.loads(event.removeprefix(b"data: "))["choices"]
        got[choice["index"]] += choice["token_ids"]
    assert got == expected and done == b"data: [DONE]"


def few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))


@pytest.mark.parametrize(("flags", "before"), [(["--max-connections", 12], None), ([], few_descriptors)])
def test_too_many_connections_get_a_503_and_the_rest_go_on(models, flags, before):
    with Server(models / "mimic", *flags, preexec_fn=before) as server:
        held = [connect(server) for _ in range(24)]
        status, headers, body = server.request("/health")
        assert status == 503 and headers["Retry-After"] and b"too many connections" in body
        held[0].sendall(post())
        assert read_to_end(held[0]).startswith(b"HTTP/1.1 200")
        for connection in held:
            connection.close()
        wait_until(lambda: server.request("/health")[0] == 200, "it recovers")


def test_a_full_queue_says_when_to_retry(models):
    with Server(models / "qwen3-far", "--max-num-seqs", 1, "--max-queued-requests", 1) as server:
        held = [server.begin(TEXT, **ENDLESS) for _ in range(2)]
        wait_until(
            lambda: server.metric("num_requests_running") == server.metric("num_requests_waiting") == 1, "both are in"
        )
        status, headers, body = server.request(TEXT, {"prompt": "a", "stream": True})
        assert status == 503 and headers["Retry-After"] and b"queue is full" in body
        for connection in held:
            connection.close()


def test_a_port_in_use_is_said_before_anything_loads(mimic):
    done = subprocess.run(
        [PONDER, "serve", "/no/such/model", "--port", str(mimic.port)], capture_output=True, text=True
    )
    assert done.returncode == 1 and "in use" in done.stderr and "--port" in done.stderr


def test_a_waiting_stream_is_kept_alive(models):
    with Server(models / "qwen3-far", "--sse-keep-alive-interval", 0.02) as server:
        with server.begin(TEXT, prompt="a" * 200000, stream=True) as connection:
            assert b": keep-alive\n\n" in connection.recv(1000)
        hidden = {"chat_template_kwargs": {"opened": True}, "include_reasoning": False, "allowed_token_ids": [97]}
        with server.begin("/v1/chat/completions", messages=[{"role": "user"}], stream=True, **hidden) as connection:
            while b'"role"' not in connection.recv(1000):
                continue
            assert b": keep-alive\n\n" in connection.recv(1000)


def test_sigterm_lets_replies_finish_and_a_second_does_not(models):
    with Server(models / "qwen3") as server:
        idle, busy = connect(server), server.begin(TEXT, stream=True, **ENDLESS | {"max_tokens": 1500})
        busy.recv(1, socket.MSG_PEEK)
        server.process.terminate()
        assert read_to_end(idle) == b"" and b'"finish_reason":"length"' in read_to_end(busy)
        assert server.process.wait(120) == 0
    server = Server(models / "qwen3-far")
    with server.begin(TEXT, stream=True, **ENDLESS) as busy:
        busy.recv(1)
        server.process.terminate()
        wait_until(lambda: "stopping" in server.log, "it has heard")
        server.process.terminate()
        assert server.process.wait(120) == -signal.SIGTERM


def test_a_second_sigterm_ends_a_containers_first_process(models, tmp_path):
    apart = "unshare --user --map-root-user --pid --fork --kill-child"
    if subprocess.run(f"{apart} true", shell=True, capture_output=True).returncode:
        pytest.skip("this system gives no namespace of process ids")
    if not shutil.which("ps"):
        pytest.skip("ps is not installed")
    wrapper = tmp_path / "contained"
    wrapper.write_text(f'#!/bin/sh\nexec {apart} "{PONDER}" "$@"\n')
    wrapper.chmod(0o755)
    server = Server(models / "qwen3-far", binary=wrapper)
    try:
        pid = int(subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(server.process.pid)]))
        with server.begin(TEXT, stream=True, **ENDLESS) as busy:
            busy.recv(1)
            os.kill(pid, signal.SIGTERM)
            wait_until(lambda: "stopping" in server.log, "it has heard")
            os.kill(pid, signal.SIGTERM)
            assert server.process.wait(10) == 128 + signal.SIGTERM
    finally:
        server.process.kill()


def test_a_client_that_sends_one_more_byte_and_closes_is_cancelled(models):
    with Server(models / "qwen3-far") as server:
        with server.begin(TEXT, **ENDLESS) as connection:
            wait_until(lambda: server.metric("num_requests_running") == 1, "it runs")
            connection.sendall(b"\n")
            so_far = server.metric("generation_tokens_total")
            wait_until(lambda: server.metric("generation_tokens_total") > so_far + 10, "it runs on after the byte")
        deadline = time.monotonic() + 20
        while server.metric("num_requests_running"):
            assert time.monotonic() < deadline
        assert server.metric("generation_tokens_total") < ENDLESS["max_tokens"]


def test_a_client_that_reads_nothing_gets_one_timeout(models, tmp_path):
    subprocess.run(["cc", "-shared", "-fPIC", ROOT / "tests" / "deaf_socket.c", "-o", tmp_path / "deaf.so"], check=True)
    env = os.environ | {"LD_PRELOAD": str(tmp_path / "deaf.so"), "ASAN_OPTIONS": "verify_asan_link_order=0"}
    with Server(models / "mimic", "--timeout", 1000, env=env) as server:
        assert not read_to_end(server.begin("/tokenize", prompt="a" * 100_000)).endswith(b"}")
        waited = sum(int(ms) for ms in re.findall(r"^waited (\d+) ms$", server.log, re.MULTILINE)) / 1000
        assert 1000 <= waited < 1200


def test_a_slow_client_gets_its_reply(models):
    with Server(models / "mimic", "--timeout", 1) as server:
        large = {"prompt": "a" * 4_000_000}  # its ids are more than the sockets can hold
        with server.begin("/tokenize", **large) as slow:
            for _ in range(8):
                slow.recv(200_000, socket.MSG_WAITALL)
                time.sleep(0.2)
            assert read_to_end(slow).endswith(b"}")


# ---- Many at once ----


def test_256_streams_all_complete_as_they_would_alone(babbler):
    def ask(i):
        events = babbler.post(TEXT, prompt=f"{i % 16}", seed=i % 16, max_tokens=12, logprobs=1, stream=True)
        return [event["choices"] for event in events[:-1]]

    alone = [ask(i) for i in range(16)]
    with ThreadPoolExecutor(256) as pool:
        assert list(pool.map(ask, range(256))) == alone * 16


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_the_next_turn_reuses_the_last_though_its_thinking_is_dropped(models, name):
    with Server(models / name) as server:

        def cached(messages, **fields):
            usage = server.post("/v1/chat/completions", messages=messages, max_tokens=40, **fields)["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]

        first = [{"role": "system", "content": "s" * 200}, {"role": "user", "content": "u" * 100}]
        none, length = cached(first, chat_template_kwargs={"opened": True})
        second = [*first, {"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
        assert none == 0 and length - 48 < cached(second)[0] < length
        others = [cached([first[0], {"role": "user", "content": letter * 100}])[0] for letter in "vw"]
        assert others[1] == 192  # a hybrid has its state there only once two prompts have parted there
        *events, _ = server.post(
            TEXT, prompt="n" * 100, n=3, stream=True, stream_options={"continuous_usage_stats": True}
        )
        found = {
            event["choices"][0]["index"]: event["usage"]["prompt_tokens_details"]["cached_tokens"] for event in events
        }
        assert found == {0: 0, 1: 96, 2: 96}


@pytest.mark.parametrize("fields", [{}, {"stop": "bcabcx"}, {"thinking_token_budget": 17}, {"max_tokens": 41}])
@pytest.mark.parametrize(("method", "least"), [("ngram", 20), ("auto", 0)])  # auto goes by the clock
def test_speculation_changes_no_text_and_no_count(mimic, models, fields, method, least):
    messages = mimic.dictate("<think>" + "abc" * 9 + "</think>" + "abc" * 9 + "x" + "abc" * 3)
    with (
        Server(models / "mimic", "--speculate", "none") as slow,
        Server(models / "mimic", "--speculate", method) as guessing,
    ):
        plain, guessed = (
            s.post("/v1/chat/completions", messages=messages, logprobs=True, **fields) for s in (slow, guessing)
        )
        assert (
            guessed["choices"] == plain["choices"] and guessing.metric("spec_decode_num_accepted_tokens_total") >= least
        )
        assert all(guessed["usage"][key] == plain["usage"][key] for key in ("completion_tokens", "reasoning_tokens"))


def test_metrics_count_what_was_served(models):
    with Server(models / "mimic") as server:
        server.post(TEXT, prompt=server.dictate_ids("<think>abc</think>d<|im_end|>"), n=2)
        expected = {"prompt_tokens_total": 512, "generation_tokens_total": 14, "reasoning_tokens_total": 10}
        expected |= {"request_success_total": 2, "inter_token_latency_seconds_count": 12, "num_requests_running": 0}
        assert {name: server.metric(name) for name in expected} == expected
        for line in server.request("/metrics")[2].decode().splitlines():
            assert re.fullmatch(r'# (HELP|TYPE) vllm:\w+ .+|vllm:\w+\{(\w+="[^"]*",?)+\} [-+.e\d]+', line)
        assert re.search(r"512 prompt tokens \(0 cached\), 14 generated \(10 reasoning\).* stop\n", server.log)


def footprint(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    memory, threads = (int(re.search(rf"{key}:\s*(\d+)", status)[1]) for key in ("RssAnon", "Threads"))
    return memory, threads, len(os.listdir(f"/proc/{server.process.pid}/fd"))


@pytest.mark.heavy
def test_soak_leaves_memory_threads_and_descriptors_flat(models):
    schema = {"type": "json_schema", "json_schema": {"schema": {"properties": {"a": {"type": "integer"}}}}}
    tools = [{"type": "function", "function": {"name": "f"}}]
    kinds = [{}, {"n": 2, "logprobs": None}, {"response_format": schema}, {"tools": tools}, {"temperature": -1}]
    kinds += [{"stop": ["a", "bc"], "presence_penalty": 1}, {"tools": tools, "tool_choice": "required"}]

    def visit(seed):
        chance = random.Random(seed)
        text = "x" * chance.randrange(40) + str(seed)
        body = {"prompt": text, "input": text, "messages": [{"role": "user", "content": text}], "max_tokens": 4}
        body |= {"stream": chance.random() < 0.5, "max_output_tokens": 4} | chance.choice(kinds)
        path = chance.choice(
            [TEXT, "/v1/chat/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses", "/tokenize"]
        )
        if chance.random() < 0.7:
            assert server.request(path, body)[0] in (200, 400)
        else:
            with server.begin(path, **body) as connection:
                connection.recv(chance.randrange(2))

    with Server(models / "mimic", "--kv-cache-memory-bytes", "1M", "--disable-log-requests") as server:
        at_rest, readings = footprint(server)[1:], []
        for first in range(0, 20000, 5000):
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(visit, range(first, first + 5000)))
            wait_until(lambda: footprint(server)[1:] == at_rest, "every thread and descriptor is given back")
            readings.append(footprint(server)[0])
        assert readings[-1] < readings[0] + 1500, readings  # kB: 100 bytes lost in each request would show
