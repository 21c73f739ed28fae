"""The mimic of checkpoints.py with another family's markers and chat template, and how each family writes a reply.

A marker that a user types stays text, so a message cannot dictate one. Each marker therefore has an alias: an ordinary
added token with the marker's embedding. Where the mimic meets the alias, it repeats the marker.
"""

import json
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from checkpoints import DATA, LAG, Json, tokenizer_file, write_mimic
from paths import SHARED
from serving import Server

Call = tuple[str, Json]  # a name, and the arguments


def raw(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def gemma_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def gemma_call(name: str, arguments: Json) -> str:
    return f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>"


def glm_call(name: str, arguments: Json, gap: str = "") -> str:
    pairs = (f"<arg_key>{k}</arg_key>{gap}<arg_value>{raw(v)}</arg_value>{gap}" for k, v in arguments.items())
    return f"<tool_call>{name}{gap}{''.join(pairs)}</tool_call>"


def muse_call(name: str, arguments: Json) -> str:
    pairs = "".join(f'<atem:parameter name="{k}">{raw(v)}</atem:parameter>\n' for k, v in arguments.items())
    invoke = f'<atem:invoke name="{name}">\n{pairs}</atem:invoke>'
    return f" to={name}<|message|><atem:function_calls>\n{invoke}\n</atem:function_calls>"


def dsml_call(name: str, arguments: Json) -> str:
    pair = '<｜DSML｜parameter name="{}" string="{}">{}</｜DSML｜parameter>\n'
    pairs = "".join(pair.format(k, json.dumps(isinstance(v, str)), raw(v)) for k, v in arguments.items())
    return f'<｜DSML｜invoke name="{name}">\n{pairs}</｜DSML｜invoke>'


def filled(form: str) -> Callable[[str, Json], str]:
    return lambda name, arguments: form.replace("NAME", name).replace("JSON", json.dumps(arguments))


@dataclass(frozen=True)
class Family:
    special: str  # its added tokens
    plain: str
    eos: str  # the first ends an answer, and the last a reply with calls
    thought: tuple[str, str]  # what the model writes before and after one
    call: Callable[[str, Json], str]
    calls: tuple[str, str | None, str] = ("", "", "")  # before, between and after. None if there can be only one
    next_message: str = ""
    answer: str = ""  # its header

    def write_thought(self, text: str) -> str:
        return self.thought[0] + text + self.thought[1]

    def write_calls(self, calls: list[Call]) -> str:
        before, between, after = self.calls
        return before + (between or "").join(self.call(*call) for call in calls) + after

    def write(self, thought: str, answer: str | list[Call]) -> str:
        """A whole reply, with its EOS."""
        start = self.write_thought(thought) + self.next_message
        if isinstance(answer, str):
            return start + self.answer + answer + self.eos.split()[0]
        return start + self.write_calls(answer) + self.eos.split()[-1]


def deepseek(opening: str, call: Callable[[str, Json], str], between: str, tags: str) -> Family:
    special = "<｜User｜> <｜Assistant｜> <｜end▁of▁sentence｜> <｜tool▁output▁begin｜> <｜tool▁output▁end｜>"
    calls = ("<｜tool▁calls▁begin｜>", between, "<｜tool▁calls▁end｜>")
    return Family(special, tags, "<｜end▁of▁sentence｜>", (opening, "</think>"), call, calls)


def mistral(call: Callable[[str, Json], str], calls: tuple[str, str, str]) -> Family:
    special = "</s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CALLS] [ARGS] [THINK] [/THINK]"
    return Family(special + " [TOOL_RESULTS] [/TOOL_RESULTS]", "", "</s>", ("[THINK]", "[/THINK]"), call, calls)


def glm(gap: str) -> Family:
    special, plain = (
        "<|user|> <|assistant|> <|system|> <|observation|>",
        "<arg_key> </arg_key> <arg_value> </arg_value>",
    )
    return Family(
        special, plain, "<|user|> <|observation|>", ("", "</think>"), partial(glm_call, gap=gap), ("", gap, "")
    )


DEEPSEEK_TAGS = "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>"
R1_CALL = filled("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nJSON\n```<｜tool▁call▁end｜>")
GEMMA = Family(
    special='<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
    plain="",
    eos="<turn|> <|tool_response>",
    thought=("<|channel>thought\n", "<channel|>"),
    call=gemma_call,
)
HARMONY = Family(
    special="<|start|> <|channel|> <|message|> <|end|> <|constrain|> <|return|> <|call|>",
    plain="",
    eos="<|return|> <|call|>",
    thought=("<|channel|>analysis<|message|>", "<|end|>"),
    call=filled(" to=functions.NAME<|channel|>commentary json<|message|>JSON"),
    calls=("", None, ""),
    next_message="<|start|>assistant",
    answer="<|channel|>final<|message|>",
)
MUSE = Family(
    special="<|start|> <|message|> <|eom|> <|eot|>",
    plain="",
    eos="<|eot|>",
    thought=(" to=self<|message|>", "<|eom|>"),
    call=muse_call,
    calls=("", "<|eom|><|start|>assistant", ""),
    next_message="<|start|>assistant",
    answer=" to=user<|message|>",
)
MISTRAL = mistral(filled("[TOOL_CALLS]NAME[ARGS]JSON"), ("", "", ""))
V31 = deepseek("", filled("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>JSON<｜tool▁call▁end｜>"), "", DEEPSEEK_TAGS)
DSML = Family(
    V31.special,
    "｜DSML｜",
    V31.eos,
    V31.thought,
    dsml_call,
    ("<｜DSML｜function_calls>\n", "\n", "\n</｜DSML｜function_calls>"),
)

# By the name of a template. Those of tests/data/syntaxes are our own, and the others are published ones.
OWN = {
    "labelled": GEMMA,
    "headed": HARMONY,
    "in-lines": glm("\n"),
    "json-list": mistral(filled('{"name": "NAME", "arguments": JSON}'), ("[TOOL_CALLS][", ", ", "]")),
    "dsml": DSML,
}
PUBLISHED = {
    "gemma-4": GEMMA,
    "gemma-4-e": GEMMA,
    "gpt-oss": HARMONY,
    "muse-glimmer": MUSE,
    "ministral-3-reasoning": MISTRAL,
    "mistral-medium-3.5": MISTRAL,
    **dict.fromkeys(["glm-4.7", "glm-5", "glm-5.2", "glm-5.3"], glm("")),
    "deepseek-v3.1": V31,
    "deepseek-r1-0528": deepseek("<think>", R1_CALL, "\n", DEEPSEEK_TAGS),
    "deepseek-r1-0528 on Qwen's tokens": deepseek("<think>", R1_CALL, "\n", ""),
}
FAMILIES = OWN | PUBLISHED


def template_path(name: str) -> Path:
    folder = DATA / "syntaxes" if name in OWN else SHARED / "templates" / "families"
    return folder / f"{name.split()[0]}.jinja"


def alias(number: int) -> str:
    return f"⟦{number}⟧"


def copy_embeddings(path: Path, sources: dict[int, int]) -> None:
    data = bytearray(path.read_bytes())
    size = struct.unpack_from("<Q", data)[0]
    entry = json.loads(data[8 : 8 + size])["model.embed_tokens.weight"]
    start, end = (8 + size + offset for offset in entry["data_offsets"])
    table = np.frombuffer(data[start:end], np.float32).reshape(entry["shape"])
    table[list(sources)] = table[list(sources.values())]
    path.write_bytes(data[:start] + table.tobytes() + data[end:])


class Parrot(Server):
    """Its tokenizer keeps Qwen's markers too, so that only the template can tell which syntax is meant."""

    def __init__(self, folder: Path, name: str, *flags: Any) -> None:
        self.name = name
        self.family = family = FAMILIES[name]
        self.template = template_path(name).read_text()
        self.markers = [*family.special.split(), *family.plain.split()]

        tokenizer = tokenizer_file()
        added = tokenizer["added_tokens"]
        for text in [*self.markers, *map(alias, range(len(self.markers)))]:
            added.append(
                added[-1] | {"id": added[-1]["id"] + 1, "content": text, "special": text in family.special.split()}
            )
        self.ids = {token["content"]: token["id"] for token in added}

        # harmony's <|call|> is left out, as its first generation_config.json left it.
        eos = [token for token in family.eos.split() if token != "<|call|>"]
        files = {
            "tokenizer.json": tokenizer,
            "tokenizer_config.json": {
                "bos_token": "<|endoftext|>",
                "eos_token": eos[0],
                "chat_template": self.template,
            },
            "generation_config.json": {"eos_token_id": [self.ids[token] for token in eos]},
        }
        write_mimic(folder)
        for file, content in files.items():
            (folder / file).write_text(json.dumps(content))
        copy_embeddings(
            folder / "model.safetensors", {self.ids[alias(n)]: self.ids[m] for n, m in enumerate(self.markers)}
        )
        super().__init__(folder, *flags)

    def dictate(self, reply: str, **fields: Any) -> list[Json]:
        """Messages to which it answers `reply`. The field `conversation` may say which of them holds the script."""
        conversation = fields.pop("conversation", lambda script: [{"role": "user", "content": script}])
        pattern = "|".join(map(re.escape, self.markers))
        script = "^" + re.sub(pattern, lambda match: alias(self.markers.index(match[0])), reply) + "~"

        ids = self.post("/tokenize", **(fields | {"messages": conversation(script), "stream": False}))["tokens"]
        padding = LAG - ids[::-1].index(ord("^"))
        assert padding >= 0, "the reply is too long"
        return conversation(script + "~" * padding)
