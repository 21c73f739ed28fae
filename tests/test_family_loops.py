"""Whole tool loops under each family's template, through the SDKs: every reply is sent back as the SDK gave it.

The parrot is told each reply by the text before it: the question, and then each tool's result.
"""

import json
import re
from dataclasses import replace
from functools import partial

import anthropic
import pytest
from agents import spell_call
from checkpoints import LAG
from parrots import FAMILIES, PUBLISHED, Family, Parrot, alias
from paths import needs_shared

CODER = "qwen3-coder-next"  # it does not think
THINKS = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": True}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
STEPS = [("First Oslo", [("look", {"city": "Oslo", "days": 2})]), ("Then Bergen", [("look", {"city": "Bergen"})])]
STEPS += [("So that is all", "Calm")]


class ChatLoop:
    """Each format keeps its own history. `ask` gives a reply's thought, and its calls or else its answer."""

    path, listed_as = "/v1/chat/completions", "messages"
    tools = ({"type": "function", "function": {"name": "look", "parameters": SCHEMA}},)

    def __init__(self, parrot):
        self.parrot, self.history, self.call_id = parrot, [], None

    def prompt(self, script):
        body = {self.listed_as: [*self.history, self.turn(script)], "tools": self.tools} | THINKS
        return self.parrot.post(self.path + "/render", **body)["token_ids"]

    def turn(self, script):
        return self.result(script) if self.call_id else {"role": "user", "content": script}

    def result(self, text):
        return {"role": "tool", "tool_call_id": self.call_id, "content": text}

    def ask(self, **more):
        asked = {"model": "m", "messages": self.history, "tools": self.tools, "extra_body": THINKS | more}
        message = self.parrot.client.chat.completions.create(**asked, max_tokens=300).choices[0].message
        self.history.append(message.to_dict())
        calls = message.tool_calls or []
        self.call_id = calls[0].id if calls else None
        made = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        return getattr(message, "reasoning_content", None) or "", made or message.content


class InlineLoop(ChatLoop):
    """The thought stays in the content."""

    def ask(self):
        return super().ask(separate_reasoning=False)


class ResponsesLoop(ChatLoop):
    path, listed_as = "/v1/responses", "input"
    tools = ({"type": "function", "name": "look", "parameters": SCHEMA},)

    def result(self, text):
        return {"type": "function_call_output", "call_id": self.call_id, "output": text}

    def ask(self):
        asked = {"model": "m", "input": self.history, "tools": self.tools, "extra_body": THINKS}
        response = self.parrot.client.responses.create(**asked, max_output_tokens=300)
        self.history += [item.to_dict() for item in response.output]
        *thoughts, last = response.output
        self.call_id = getattr(last, "call_id", None)
        thought = "".join(item.content[0].text for item in thoughts)
        return thought, response.output_text or [(last.name, json.loads(last.arguments))]


class MessagesLoop(ChatLoop):
    path = "/v1/messages"
    tools = ({"name": "look", "input_schema": SCHEMA},)

    def result(self, text):
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": self.call_id, "content": text}]}

    def ask(self):
        asked = {"model": "m", "messages": self.history, "tools": self.tools, "extra_body": THINKS}
        with anthropic.Anthropic(base_url=self.parrot.url, api_key="none", max_retries=0) as client:
            with client.messages.stream(**asked, max_tokens=300) as stream:
                blocks = stream.get_final_message().content
        self.history.append({"role": "assistant", "content": [block.to_dict() for block in blocks]})
        *thoughts, last = blocks
        thought = "".join(block.thinking for block in thoughts)
        self.call_id = getattr(last, "id", None)
        return thought, [(last.name, last.input)] if self.call_id else last.text


def write_reply(parrot, loop, thought, answer):
    """As the model would after this prompt, which may or may not have opened the thought."""
    opening, closing = parrot.family.thought
    if parrot.name == CODER:
        return parrot.family.write("", answer)
    if parrot.name.startswith("gemma"):
        closing = "\n" + closing
    if parrot.name.startswith("deepseek"):
        opening, closing = ("<think>\n", "\n</think>\n\n") if "r1" in parrot.name else ("<think>", "</think>")
    if text_of(parrot, loop.prompt("~")).endswith(opening):
        opening = ""
    return replace(parrot.family, thought=(opening, closing)).write(thought, answer)


def text_of(parrot, ids):
    return parrot.post("/detokenize", tokens=ids)["prompt"]


def dictate(parrot, loop, reply):
    """Adds the turn to which the parrot answers so, and gives the prompt."""
    if parrot.name == "gpt-oss":  # its template escapes a result's quotes, and the reader forgives this slip
        reply = reply.replace('"', "'")
    pattern = "|".join(map(re.escape, parrot.markers))
    script = "^" + re.sub(pattern, lambda match: alias(parrot.markers.index(match[0])), reply) + "~"
    script += "~" * (LAG - loop.prompt(script)[::-1].index(ord("^")))
    prompt = loop.prompt(script)
    loop.history.append(loop.turn(script))
    return prompt


def run_loop(parrot, loop):
    """Each prompt must be the one before it, then just what the model wrote, and then the result."""
    so_far = []
    for thought, answer in STEPS:
        reply = write_reply(parrot, loop, thought, answer)
        prompt = dictate(parrot, loop, reply)
        assert text_of(parrot, prompt).startswith(text_of(parrot, so_far)) and prompt[: len(so_far)] == so_far

        thought_read, answer_read = loop.ask()
        if isinstance(loop, InlineLoop):
            assert answer_read == answer or answer_read.endswith(answer)
        else:
            assert (thought_read.strip(), answer_read) == ("" if parrot.name == CODER else thought, answer)
        so_far = prompt + parrot.encode(reply.removesuffix("<|stop|>"))

    # The user speaks again. The thoughts may now be gone, but nothing else.
    after = text_of(parrot, loop.prompt("Thanks")).split("~")[-1]
    assert "Calm" in after.split("Thanks")[0] and "Thanks" in after


@needs_shared
@pytest.mark.parametrize("name", [*PUBLISHED, CODER])
def test_a_loop_goes_on_from_what_the_model_wrote(tmp_path, monkeypatch, name):
    monkeypatch.setitem(FAMILIES, CODER, Family("<|stop|>", "", "<|stop|>", ("", ""), partial(spell_call, "qwen3.5")))
    with Parrot(tmp_path, name) as parrot:
        for loop in ChatLoop, InlineLoop, ResponsesLoop, MessagesLoop:
            run_loop(parrot, loop(parrot))
