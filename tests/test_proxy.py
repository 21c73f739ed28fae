"""docs/nginx.conf, with nothing changed but its three ports, in front of two replicas of the mimic."""

import http.client
import json
import os
import shutil
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import pytest
from checkpoints import Json
from paths import ROOT
from serving import Server, wait_until

NGINX = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
CHAT = "/v1/chat/completions"
ENDLESS = {"max_tokens": 30000, "ignore_eos": True, "n": 128}  # one at a time, these outlast any test

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not NGINX, reason="nginx is not installed")]


class Proxy(Server):
    """nginx, to be asked as if it were one server."""

    def __init__(self, folder: Path, replicas: list[Server]) -> None:
        self.replicas = replicas
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        configuration = (ROOT / "docs/nginx.conf").read_text()
        for written, port in [(8000, self.port), (8001, replicas[0].port), (8002, replicas[1].port)]:
            assert configuration.count(f"127.0.0.1:{written}") == 1
            configuration = configuration.replace(f"127.0.0.1:{written}", f"127.0.0.1:{port}")
        (folder / "nginx.conf").write_text(configuration)
        self.process = subprocess.Popen([str(NGINX), "-p", folder, "-c", folder / "nginx.conf", "-g", "daemon off;"])
        wait_until(lambda: (folder / "nginx.pid").exists() or self.process.poll() is not None, "nginx listens")
        assert self.process.poll() is None

    def stream(self, messages: list[Json], **fields: Any) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        body = json.dumps({"messages": messages, "stream": True, "temperature": 0, **fields})
        connection.request("POST", CHAT, body, {"Connection": "close"})
        return connection.getresponse()

    def route(self, path: str, body: Json, **headers: str) -> tuple[int, int]:
        """Gives the replica that did the work, and the prompt tokens that it found in its cache."""
        before = self.replicas[0].metric("generation_tokens_total")
        status, _, data = self.request(path, body | {"max_tokens": 1}, **headers)
        assert status == 200, data
        replica = int(self.replicas[0].metric("generation_tokens_total") == before)
        return replica, json.loads(data)["usage"]["prompt_tokens_details"]["cached_tokens"]

    def opening_for(self, replica: int) -> list[Json]:
        """The ports go into the hash, so which conversation lives where has to be found by trying."""
        openings = (conversation(f"opening {i}", 1) for i in range(100))
        return next(messages for messages in openings if self.route(CHAT, {"messages": messages})[0] == replica)


@pytest.fixture
def proxy(models: Path, tmp_path: Path) -> Iterator[Proxy]:
    flags = ["--max-num-seqs", 1, "--max-queued-requests", 128, "--sse-keep-alive-interval", 0.2]
    flags += ["--allowed-origins", "https://named.example"]
    with ExitStack() as stack:
        replicas = []
        for _ in range(2):
            replicas.append(Server(models / "mimic", *flags))
            stack.enter_context(replicas[-1].process)
            stack.callback(replicas[-1].process.kill)
        nginx = Proxy(tmp_path, replicas)
        stack.enter_context(nginx.process)
        stack.callback(nginx.process.terminate)
        yield nginx


def plain(role: str, text: str) -> Json:
    return {"role": role, "content": text}


def role_last(role: str, text: str) -> Json:
    return {"content": text, "role": role}


def parts(role: str, text: str) -> Json:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def parts_role_last(role: str, text: str) -> Json:
    return {"content": [{"text": text, "type": "text"}], "role": role}


def conversation(topic: str, turns: int, message: Callable[[str, str], Json] = plain) -> list[Json]:
    """All have one system prompt and the same first words, with quotes and braces. Each turn fills a cache page."""
    messages = [message("system", "Be brief."), message("user", 'Say {"a": "\\"} ' + topic + " " + "." * 40)]
    for turn in range(1, turns):
        messages += [message("assistant", "Done."), message("user", f"Turn {turn} " + "." * 40)]
    return messages


def occupy(replica: Server) -> socket.socket:
    """Until this is closed, the replica's one seat is taken, and its queue has room for one more reply."""
    connection = replica.begin("/v1/completions", prompt="a", **ENDLESS)
    wait_until(lambda: replica.metric("num_requests_waiting") == 127, "the queue fills")
    return connection


@pytest.mark.parametrize("message", [plain, role_last, parts, parts_role_last])
def test_conversations_spread_out_and_each_stays_with_its_cache(proxy, message):
    homes = set()
    for topic in range(24):
        known = 0
        for turns in range(1, 4):
            body = {"messages": conversation(f"topic {topic}", turns, message)}
            replica, cached = proxy.route(CHAT, body)
            assert cached >= known
            known = proxy.replicas[0].post("/tokenize", **body)["count"] - 32  # all but a page
            homes.add((topic, replica))
    assert len(homes) == 24 and {replica for _, replica in homes} == {0, 1}


def test_a_long_conversation_stays_too(proxy):
    for replica in range(2):
        body = {"messages": proxy.opening_for(replica), "user": "x" * 2_000_000}
        assert [proxy.route(CHAT, body)[0] for _ in range(3)] == [replica] * 3


def test_a_name_that_the_client_gives_comes_first(proxy):
    bodies = [{"messages": proxy.opening_for(replica)} for replica in (0, 1, 0, 1)]
    assert len({proxy.route(CHAT, body, X_Session_Id="mine")[0] for body in bodies}) == 1
    assert len({proxy.route(CHAT, body | {"prompt_cache_key": "mine"})[0] for body in bodies}) == 1


def test_an_input_string_counts_as_a_first_user_message(proxy):
    for replica in range(2):
        body = {"input": proxy.opening_for(replica)[1]["content"], "prompt": "a"}
        assert [proxy.route("/v1/completions", body)[0] for _ in range(3)] == [replica] * 3


def test_raw_prompts_take_turns(proxy):
    assert {proxy.route("/v1/completions", {"prompt": "a"})[0] for _ in range(24)} == {0, 1}


def test_a_few_bytes_arrive_before_the_reply_has_begun(proxy):
    messages = proxy.replicas[0].dictate("It streams.")
    with occupy(proxy.replicas[0]), occupy(proxy.replicas[1]):
        response = proxy.stream(messages)
        assert response.readline() == b": keep-alive\n"
    events = [line[6:] for line in response.read().splitlines() if line.startswith(b"data: ")]
    assert events.pop() == b"[DONE]"
    assert "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events) == "It streams."


def test_a_client_that_leaves_frees_its_replica(proxy):
    with closing(proxy.stream(proxy.opening_for(0), **ENDLESS)) as response:
        assert response.readline()
    wait_until(lambda: "the client left" in proxy.replicas[0].log, "the replica notices")


def test_a_full_replica_passes_requests_on_and_then_takes_them_again(proxy):
    messages = proxy.opening_for(0)
    body = {"messages": messages, "n": 2, "max_tokens": 1}
    with occupy(proxy.replicas[0]):
        assert proxy.replicas[0].refusal(CHAT, 503, **body)
        assert len(proxy.post(CHAT, **body)["choices"]) == 2
        with occupy(proxy.replicas[1]):
            assert "the queue is full" in proxy.refusal(CHAT, 503, **body)["message"]
    for replica in proxy.replicas:
        wait_until(lambda r=replica: "the client left" in r.log and not r.metric("num_requests_waiting"), "it empties")
    assert proxy.route(CHAT, body)[0] == 0


def test_a_killed_replica_cuts_its_stream_and_the_other_takes_over(proxy):
    messages = proxy.opening_for(1)
    response = proxy.stream(messages, **ENDLESS)
    assert response.readline()
    proxy.replicas[1].process.kill()
    with pytest.raises(http.client.IncompleteRead):
        response.read()
    messages += [plain("assistant", "Done."), plain("user", "Go on. " * 20)]
    (first, cold), (second, warm) = (proxy.route(CHAT, {"messages": messages}) for _ in range(2))
    assert first == second == 0 and warm > cold


def test_the_chat_page_may_call_and_other_pages_may_not(proxy):
    assert proxy.request("/")[1]["Content-Type"].startswith("text/html")
    body = {"messages": conversation("hello", 1), "max_tokens": 1}
    assert proxy.request(CHAT, body, Origin=f"http://127.0.0.1:{proxy.port}")[0] == 200
    assert proxy.request(CHAT, body, Origin="http://other.example")[0] == 403
    # Replicas on loopback with no key trust no domain name, since anyone can point one at them.
    assert proxy.request(CHAT, body, Origin="http://chat.example", Host="chat.example")[0] == 403
    assert proxy.request(CHAT, body, Origin="https://named.example", Host="named.example")[0] == 200
