"""One request on its way through the engine: how it is submitted, hooked and read."""

from __future__ import annotations

import ctypes
import json
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _c
from ._handle import PATIENCE, Handle, holding, this_thread
from ._types import ContextLengthError, Delta, Error, LogitsHook, Logprob, Reply, RequestError, ToolCall, Usage

if TYPE_CHECKING:
    from typing_extensions import Self

TEXT_KINDS = {"reasoning", "content", "call", "arguments"}


def call_hook(hook: LogitsHook, so_far: _c.Tokens, logits: Any, vocab_size: int) -> None:
    """The hook gets copies, since it may keep them for longer than C's last."""
    import numpy as np

    row = np.ctypeslib.as_array(logits, (vocab_size,))
    own = row.copy()
    returned = hook(np.ctypeslib.as_array(so_far.items, (so_far.count,)).copy(), own)
    result = own if returned is None else np.asarray(returned)
    if result.shape != row.shape:
        raise ValueError(f"logits_hook must return None or an array of the shape {row.shape}, not {result.shape}")
    row[:] = result


def hooks_for(hook: LogitsHook, errors: list[BaseException]) -> _c.Hooks:
    def callback(context: None, choice: int, so_far: Any, logits: Any, vocab_size: int) -> None:
        this_thread.in_hook = True
        try:
            call_hook(hook, so_far.contents, logits, vocab_size)
        except BaseException as error:
            # No exception can pass through C. Logits that are NaN end the reply, whose reader then raises it.
            errors.append(error)
            ctypes.memset(logits, 0xFF, vocab_size * ctypes.sizeof(ctypes.c_float))
        finally:
            this_thread.in_hook = False

    return _c.Hooks(logits=_c.LogitsCallback(callback))


def logprob_of(event: _c.Event) -> Logprob:
    top = {candidate.id: candidate.value for candidate in event.score.top[: event.score.n_top]}
    return Logprob(event.token, event.score.logprob, top)


class Turn(Handle):
    def __init__(self, parent: Handle) -> None:
        super().__init__("reply", _c.turn_close, parent)
        self.hook_errors: list[BaseException] = []
        self.scores: dict[tuple[str, int], list[Logprob]] = defaultdict(list)  # by the kind of event, and the choice
        self.scored_kinds = {"prompt_token"}
        self.has_ended = False

    def submit(self, call: Callable[..., Any], assistant: Handle, body: dict[str, Any]) -> None:
        if this_thread.in_hook:
            raise Error("a logits_hook cannot make a request, because the engine is waiting for the hook")
        hook = body.pop("logits_hook", None)
        text = json.dumps(body, allow_nan=False, default=plain).encode()
        hooks = hooks_for(hook, self.hook_errors) if hook is not None else None
        if body.get("logprobs") is not None and body["logprobs"] is not False:  # a count of 0 asks for them
            self.scored_kinds.add("token")

        refusal, error = ctypes.c_int(), _c.Error()
        if not assistant.use(lambda pointer: self.open(call, pointer, text, hooks, refusal, error)):
            is_too_long = _c.REFUSALS[refusal.value] == "too_long"
            raise (ContextLengthError if is_too_long else RequestError)(error.text())

    def cancel(self) -> None:
        def tell() -> None:
            if self.box and self.box[0]:
                _c.turn_cancel(self.box[0])

        if not self.freeing.locked():  # else it is being closed, which cancels it
            holding(self.freeing, tell)

    def next_delta(self) -> Delta | None:
        """Reads events up to the next that has text. None at the end."""
        if this_thread.in_hook:
            raise Error("a logits_hook cannot wait for a reply, because the engine is waiting for the hook")
        while not self.has_ended:
            if delta := self.use(self.read_event):
                return delta
        return None

    def read_event(self, turn: int | None) -> Delta | None:
        if not _c.turn_wait(turn, PATIENCE):
            return None
        if not (pointer := _c.turn_next(turn)):
            self.has_ended = True
            return None

        event = pointer.contents
        kind = _c.EVENT_KINDS[event.kind]
        if kind in self.scored_kinds:
            self.scores[kind, event.choice].append(logprob_of(event))
        return Delta(kind, event.text.text()) if kind in TEXT_KINDS else None

    def reply(self, choice: int) -> Reply:
        while self.next_delta():
            pass
        if self.hook_errors:
            raise self.hook_errors[0]
        return self.use(lambda turn: self.read_answer(turn, choice))

    def read_answer(self, turn: int | None, choice: int) -> Reply:
        error = _c.Error()
        if not (pointer := _c.turn_answer(turn, choice, error)):
            raise Error(error.text())

        answer, usage = pointer.contents, pointer.contents.usage
        calls = answer.calls[: answer.n_calls]
        return Reply(
            content=answer.content.text(),
            reasoning=answer.reasoning.text(),
            tool_calls=[ToolCall(call.id.text(), call.name.text(), call.arguments.text()) for call in calls],
            finish_reason=_c.FINISHES[answer.finish],
            usage=Usage(usage.prompt, usage.cached, usage.completion, usage.reasoning),
            message=json.loads(answer.message.text()),
            token_ids=answer.tokens.contents.ids(),
            prompt_token_ids=answer.prompt.contents.ids(),
            logprobs=self.scores["token", choice],
            prompt_logprobs=self.scores["prompt_token", choice],
        )


def plain(value: Any) -> Any:
    """What json.dumps can write, for a value that it cannot: numpy's arrays and numbers, and other containers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    hint = ". Append reply.message to the messages" if isinstance(value, Reply) else ""
    raise TypeError(f"a {type(value).__name__} cannot be part of a request{hint}")


class Stream:
    """A reply as it is made. Iterate over it for the pieces. Closing it, or dropping it, cancels the reply."""

    def __init__(self, engine: object, turn: Turn) -> None:
        self._engine = engine  # which must not be collected first
        self._turn = turn
        self._reply: Reply | None = None

        # Python discards a KeyboardInterrupt that is raised in a finalizer, so this one must not wait for a step.
        self._finalizer = weakref.finalize(self, turn.close, wait=False)
        self._finalizer.atexit = False  # then the engine closes it

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if self._reply:
            raise StopIteration
        try:
            if delta := self._turn.next_delta():
                return delta
            self._reply = self._turn.reply(0)
        except BaseException:
            self._turn.close(wait=False)  # the step in progress may be long
            raise
        self.close()
        raise StopIteration

    def reply(self) -> Reply:
        """The whole reply, pieces already read included. It waits for the rest."""
        for _ in self:
            pass
        assert self._reply
        return self._reply

    def close(self) -> None:
        self._turn.close()
        self._finalizer.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
