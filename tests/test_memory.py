"""The budget for requests' memory, and life under `ulimit -v`. test_shortage.py fails each allocation in turn."""

import json
import random
import re
import resource
import select
import socket
import termios
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from paths import PONDER
from screens import Screen
from serving import Server, wait_until

MIB = 2**20
SMALL = {"prompt": "Two plus two", "max_tokens": 4, "temperature": 0}


def mib_of(process, figure):
    return int(re.search(rf"{figure}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) // 1024


def address_space(mib):
    return lambda: resource.setrlimit(resource.RLIMIT_AS, (mib * MIB, mib * MIB))


def complete(server):
    return server.post("/v1/completions", **SMALL)["choices"][0]["text"]


def send_part(server, sent, announced):
    """Begins a body and stalls, so that the request holds memory."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    connection.sendall(f"POST /tokenize HTTP/1.1\r\nContent-Length: {announced}\r\n\r\n".encode() + b" " * sent)
    return connection


def status_of(connection):
    with connection, connection.makefile("rb") as reply:
        return int(reply.readline().split()[1])


@pytest.fixture(scope="module")
def tight(models):
    with Server(models / "mimic", "--request-memory-bytes", 16 * MIB) as server:
        yield server


def test_the_budget_is_in_the_metrics_and_is_all_given_back(tight):
    assert tight.metric("request_memory_limit_bytes") == 16 * MIB
    complete(tight)
    wait_until(lambda: tight.metric("request_memory_bytes") <= 8192, "only the request that asks is left")


def test_a_body_past_the_budget_is_refused_before_it_is_sent(tight):
    failures = tight.metric("request_memory_failures_total")
    assert status_of(send_part(tight, 0, 5 * MIB)) == 413
    assert tight.metric("request_memory_failures_total") == failures + 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_outgrows_half_the_budget_is_told_so(tight, stream):
    greedy = {"prompt": [65] * 900, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": stream}
    error = tight.refusal("/v1/completions", 413, **greedy)
    assert error["code"] == "out_of_memory" and "--request-memory-bytes" in error["message"]


def test_a_large_request_waits_for_another_and_a_small_one_does_not(tight):
    expected = complete(tight)
    large = b'{"tokens": []}'.ljust(39 * MIB // 10)
    holder = send_part(tight, 3 * MIB, 3 * MIB + 1)
    wait_until(lambda: tight.metric("request_memory_bytes") > 3 * MIB, "the body is in")

    status, _, reply = tight.request("/detokenize", large)
    assert status == 503 and b"other requests hold" in reply
    assert complete(tight) == expected

    holder.sendall(b" ")
    assert status_of(holder) == 400  # it is no JSON, but it was all read
    wait_until(lambda: tight.metric("request_memory_bytes") < MIB, "the first has let go")
    assert tight.request("/detokenize", large)[0] == 200


def test_newcomers_are_turned_away_before_an_accepted_request_is_ended(models):
    with Server(models / "mimic", "--request-memory-bytes", 16 * MIB, "--max-num-seqs", 1) as server:
        ahead = server.begin("/v1/completions", prompt="a", n=128, max_tokens=30000, ignore_eos=True)
        wait_until(lambda: server.metric("num_requests_running") == 1, "the only place is taken")
        accepted = server.begin("/v1/completions", **SMALL | {"prompt": [65] * 2000, "user": "a" * MIB})
        wait_until(
            lambda: server.metric("num_requests_waiting") == 128 or select.select([accepted], [], [], 0)[0],
            "the large request is in the queue, or has had its turn",
        )
        assert not server.metric("request_memory_failures_total")

        # Slow clients take all that they are allowed to.
        slow = []
        while not server.metric("request_memory_failures_total"):
            slow.append(send_part(server, MIB // 8, MIB // 8 + 1))
        ahead.close()
        status = status_of(accepted)
        for connection in slow:
            connection.close()
    assert status == 200


def test_a_long_reply_that_is_not_streamed_takes_little_more_than_its_text(models):
    with Server(models / "mimic", "--request-memory-bytes", 8 * MIB, "--speculate", "none") as server:
        reply = server.post("/v1/completions", prompt="a", n=32, max_tokens=700, ignore_eos=True, temperature=0)
    assert reply["usage"]["completion_tokens"] == 32 * 700


def test_speculation_gives_way_before_it_ends_a_request(models):
    asked = {"prompt": random.Random(1).choices(range(97, 123), k=2000), "n": 16, "max_tokens": 8, "temperature": 0}
    replies = []
    for method in "none", "ngram":
        with Server(models / "mimic", "--request-memory-bytes", 4 * MIB, "--speculate", method) as server:
            replies.append(server.post("/v1/completions", ignore_eos=True, **asked)["choices"])
    assert replies[0] == replies[1]


def test_a_body_of_ids_is_not_refused_if_it_fits(tight):
    assert tight.post("/detokenize", tokens=[65] * 50_000)["prompt"] == "A" * 50_000


# 2,000 tokens of six bytes, and 128 copies: a reply of 1.5 MB for each of eight prompts. All would not fit.
ECHOED = {"prompt": ["stream" * 2000] * 8, "n": 128, "echo": True, "max_tokens": 1, "temperature": 0}


def test_a_large_echo_is_sent_in_parts_and_is_whole(models):
    with Server(models / "mimic", "--request-memory-bytes", 20 * MIB, "--max-model-len", 2048) as server:
        status, headers, body = server.request("/v1/completions", ECHOED)
    assert (status, headers["Content-Type"], headers["Transfer-Encoding"]) == (200, "application/json", "chunked")
    assert [(c["index"], c["text"]) for c in json.loads(body)["choices"]] == [(i, "stream" * 2001) for i in range(1024)]


def test_the_rest_of_one_is_not_written_for_a_client_that_has_left(models):
    with Server(models / "mimic", "--request-memory-bytes", 20 * MIB, "--max-model-len", 2048) as server:
        assert status_of(server.begin("/v1/completions", **ECHOED)) == 200
        wait_until(lambda: server.metric("request_memory_bytes") <= 8192, "the request has ended")
        assert server.metric("request_memory_failures_total") == 0


def test_the_default_budget_takes_the_largest_body_of_ids(babbler):
    free = int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1]) * 1024
    limit = Path("/sys/fs/cgroup/memory.max")
    if free < 6 * 1024 * MIB or (limit.exists() and limit.read_text().strip() != "max"):
        pytest.skip("the default budget follows the memory, and this machine has little")
    assert babbler.request("/detokenize", b'{"tokens": [' + b"65," * 3_900_000 + b"65]}")[0] == 200


def test_huge_bodies_stay_small(models):
    with Server(models / "qwen3", "--request-memory-bytes", 512 * MIB) as server:
        numbers = b'{"prompt": [' + b"17," * 3_900_000 + b"17]}"
        assert server.request("/v1/completions", numbers)[0] == 413
        assert mib_of(server.process, "VmHWM") < 40
        assert server.refusal("/v1/completions", prompt="a" * 30_000_000)["code"] == "context_length_exceeded"
        assert mib_of(server.process, "VmHWM") < 150


def test_600_requests_in_1_gib_of_addresses(models):
    with Server(models / "qwen3", preexec_fn=address_space(1024)) as server:
        expected = complete(server)
        connections = [server.begin("/v1/completions", **SMALL) for _ in range(600)]
        statuses = [status_of(connection) for connection in connections]
        assert 200 in statuses and set(statuses) <= {200, 503}

        wait_until(lambda: server.request("/health")[0] == 200, "the connections have closed")
        assert complete(server) == expected
        assert server.metric("request_memory_failures_total") == 0


def test_four_bodies_of_30_mb_in_2_gib_of_addresses(models):
    body = json.dumps({"messages": [{"role": "user", "content": "a" * 30_000_000}]}).encode()
    with Server(models / "qwen3", preexec_fn=address_space(2048)) as server, ThreadPoolExecutor(4) as clients:
        expected = complete(server)
        replies = [clients.submit(server.request, "/v1/chat/completions", body) for _ in range(4)]
        while wait(replies, timeout=0.05).not_done:
            assert complete(server) == expected
        assert {reply.result()[0] for reply in replies} <= {400, 413, 503}
        assert complete(server) == expected


def test_a_chat_that_runs_out_gives_the_terminal_back(models, tmp_path):
    (tmp_path / "long.json").write_text(json.dumps([{"role": "user", "content": "a" * 12_000_000}]))
    with Screen(PONDER, "chat", models / "mimic", cwd=tmp_path, env={"TERM": "xterm"}) as screen:
        screen.until("> ")
        assert not screen.modes()[3] & termios.ECHO
        limit = (mib_of(screen.process, "VmSize") + 4) * MIB
        resource.prlimit(screen.process.pid, resource.RLIMIT_AS, (limit, limit))

        screen.until("ponder: out of memory", "/load long.json\r")
        assert screen.process.wait(60) == 1 and screen.modes() == screen.first_modes
