"""What goes into a request, and what comes out of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Json = Mapping[str, Any]
Prompt = str | Sequence[int]
LogitsHook = Callable[["NDArray[np.int32]", "NDArray[np.float32]"], "NDArray[Any] | None"]

# ---- Errors ----


class Error(Exception):
    """ponder could not do it."""


class RequestError(Error, ValueError):
    """The request was refused before it ran."""


class ContextLengthError(RequestError):
    """The prompt leaves no room for a reply."""


# ---- Requests ----


class Fields(TypedDict, total=False):
    """The keywords of every request. They mean what the server's fields of these names do, and None is the default."""

    max_tokens: int | None
    max_completion_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None

    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None

    thinking_budget: int | None
    reasoning_budget_message: str | None
    reserve_answer_tokens: int | None

    response_format: Json | None
    structured_outputs: Json | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None
    cache_salt: str | None

    logprobs: bool | int | None
    prompt_logprobs: int | None

    # Not the server's. It is called with the ids so far and the logits, before each draw.
    logits_hook: LogitsHook | None


class ChatFields(Fields, total=False):
    """The keywords that only a conversation takes."""

    tools: Sequence[Json] | None
    tool_choice: str | Json | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    enable_thinking: bool | None
    separate_reasoning: bool | None
    chat_template_kwargs: Json | None
    documents: Sequence[Json] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    top_logprobs: int | None


# ---- Replies ----


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # those of the prompt that the cache held
    completion_tokens: int
    reasoning_tokens: int  # those of the completion that were thinking

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, unless the reply was cut short


@dataclass(frozen=True)
class Logprob:
    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest ids, from the first


@dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: str  # "stop", "length" or "tool_calls"
    usage: Usage
    message: dict[str, Any] = field(repr=False)  # to append to the conversation
    token_ids: list[int] = field(repr=False)
    prompt_token_ids: list[int] = field(repr=False)
    logprobs: list[Logprob] = field(repr=False)  # empty unless asked for
    prompt_logprobs: list[Logprob] = field(repr=False)  # the same. They begin at the prompt's second token


@dataclass(frozen=True)
class Delta:
    """A piece of a streamed reply. A "call" has a tool's name, and the "arguments" after it join to JSON."""

    kind: str  # "reasoning", "content", "call" or "arguments"
    text: str
