"""The Engine: all that a program calls."""

from __future__ import annotations

import ctypes
import difflib
import json
import math
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from . import _c
from ._handle import Handle, interruptibly
from ._turn import Stream, Turn
from ._types import ChatFields, Error, Fields, Json, Prompt, Reply, RequestError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from typing_extensions import Self, Unpack

Path = str | os.PathLike[str]
NO_QUEUE_LIMIT = 1 << 30  # a batch of any size waits its turn

# ---- Checking arguments: ctypes would take a wrong one without a word ----


def choice(name: str, value: str, choices: list[str]) -> int:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return choices.index(value)


def count(name: str, value: int | None, least: int, most: int) -> int:
    """None becomes 0, by which C asks for the default."""
    if value is not None and not least <= operator.index(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return value or 0


def share(name: str, value: float | None) -> float:
    if value is not None and not 0.01 <= value <= 1:
        raise ValueError(f"{name} must be from 0.01 to 1, not {value}")
    return value or 0


def c_string(name: str, value: Path | None) -> bytes | None:
    encoded = None if value is None else os.fsencode(value)
    if encoded is not None and (not encoded or b"\0" in encoded):
        raise ValueError(f"{name} must not be empty, or hold a NUL")
    return encoded


def check_keywords(fields: Mapping[str, Any], known: frozenset[str]) -> None:
    """The server lets an unknown field pass. Here it is far more likely to be a slip."""
    for name in fields.keys() - known:
        advice = "".join(f". Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, 1))
        if name in ("n", "stream"):
            advice = ". The _batch methods take n, and the _stream methods stream"
        raise TypeError(f"unexpected keyword argument {name!r}{advice}")


def chat_body(messages: Sequence[Json], fields: ChatFields) -> dict[str, Any]:
    check_keywords(fields, ChatFields.__optional_keys__)
    return {"messages": messages, **fields}


def completion_body(prompt: Prompt, fields: Fields) -> dict[str, Any]:
    check_keywords(fields, Fields.__optional_keys__)
    # The inner list keeps a list of texts from passing for a batch.
    return {"prompt": [prompt], **fields}


# ---- Traces ----


class TraceMemory:
    """A trace's arrays lie in C's memory. Each refers to this, so that is freed when the last of them has gone."""

    def __init__(self, trace: int) -> None:
        weakref.finalize(self, _c.trace_close, trace).atexit = False


def arrays_of(trace: int) -> dict[str, NDArray[Any]]:
    owner = TraceMemory(trace)
    import numpy as np

    arrays = {}
    for i in range(_c.trace_count(trace)):
        tensor = _c.trace_tensor(trace, i).contents
        shape = tensor.shape[: tensor.n_dimensions]
        dtype = np.dtype({b"F32": "float32", b"I64": "int64"}[tensor.dtype])
        memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(tensor.data)
        memory.owner = owner
        arrays[tensor.name.decode()] = np.frombuffer(memory, dtype).reshape(shape)
    return arrays


def session_options(options: _c.Options) -> _c.Options:
    """The same model, for one text on the CPU. The strings stay those of `options`."""
    own = _c.Options.from_buffer_copy(options)
    if _c.DEVICES[own.device] != "plain":
        own.device = _c.DEVICES.index("cpu")
    own.prefix_cache_dir = None
    own.prefix_cache_dir_bytes = own.pipeline_parallel_size = own.gpu_memory_utilization = 0
    own.fp8_cache = own.fp8_prompts = own.enforce_eager = False
    return own


# ---- The engine ----


class Engine:
    """A loaded model. Any number of threads may use it, and their requests share its steps.

    `model` is a folder, a GGUF file or a hub name. The keywords are the flags of `ponder serve`, and None asks for
    the flag's default.
    """

    vocab_size: int
    n_layers: int
    hidden_size: int
    max_context: int

    def __init__(
        self,
        model: Path,
        *,
        device: Literal["auto", "cpu", "cuda", "plain"] = "auto",
        quantization: Literal["none", "fp8", "int8", "int4"] | None = None,
        threads: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        kv_cache_memory_bytes: int | None = None,
        speculate: Literal["none", "ngram", "mtp", "auto"] = "auto",
        num_speculative_tokens: int | None = None,
        enable_prefix_caching: bool = True,
        prefix_cache_dir: Path | None = None,
        prefix_cache_dir_bytes: int | None = None,
        request_memory_bytes: int | None = None,
        chat_template: Path | None = None,
        steer: Path | tuple[Path, float] | None = None,
        hf_overrides: Json | None = None,
        load_format: Literal["auto", "dummy"] = "auto",
        gpu_memory_utilization: float | None = None,
        pipeline_parallel_size: int | None = None,
        kv_cache_dtype: Literal["auto", "fp8"] = "auto",
        fp8_prompts: bool = False,
        enforce_eager: bool = False,
    ) -> None:
        if isinstance(steer, tuple):
            steer = f"{os.fspath(steer[0])}:{float(steer[1])}"
        self._model = c_string("model", os.fspath(model))
        self._options = _c.Options(
            device=choice("device", device, _c.DEVICES),
            quantization=choice("quantization", quantization or "none", _c.QUANTIZATIONS),
            speculate=choice("speculate", speculate, _c.SPECULATIONS),
            threads=count("threads", threads, 1, 1024),
            max_model_len=count("max_model_len", max_model_len, 1, 1 << 24),
            max_num_seqs=count("max_num_seqs", max_num_seqs, 1, 1024),
            max_num_batched_tokens=count("max_num_batched_tokens", max_num_batched_tokens, 1, 1 << 20),
            max_queue=NO_QUEUE_LIMIT,
            max_drafts=count("num_speculative_tokens", num_speculative_tokens, 1, 15),
            gpu_memory_utilization=share("gpu_memory_utilization", gpu_memory_utilization),
            cache_bytes=count("kv_cache_memory_bytes", kv_cache_memory_bytes, 1, 10**15),
            dummy_weights=choice("load_format", load_format, ["auto", "dummy"]),
            no_prefix_caching=not enable_prefix_caching,
            hf_overrides=None if hf_overrides is None else json.dumps(dict(hf_overrides)).encode(),
            pipeline_parallel_size=count("pipeline_parallel_size", pipeline_parallel_size, 1, 64),
            fp8_cache=choice("kv_cache_dtype", kv_cache_dtype, ["auto", "fp8"]),
            fp8_prompts=fp8_prompts,
            enforce_eager=enforce_eager,
            steer=c_string("steer", steer),
            prefix_cache_dir=c_string("prefix_cache_dir", prefix_cache_dir),
            prefix_cache_dir_bytes=count("prefix_cache_dir_bytes", prefix_cache_dir_bytes, 1, 10**15),
            request_memory_bytes=count("request_memory_bytes", request_memory_bytes, 2**20, 10**15),
        )
        self._session: Handle | None = None
        self._tracing = threading.Lock()
        self._assistant = Handle("engine", _c.assistant_close)
        self._load(c_string("chat_template", chat_template))

    def _load(self, template: bytes | None) -> None:
        assistant, error = self._assistant, _c.Error()
        try:
            if not interruptibly(
                lambda: assistant.open(_c.assistant_open, self._model, self._options, template, error)
            ):
                raise Error(error.text())
            weakref.finalize(self, assistant.collect)
        except KeyboardInterrupt:
            assistant.close(wait=False)
            raise

        shape = assistant.use(lambda pointer: _c.engine_shape(_c.assistant_engine(pointer)))
        self.vocab_size, self.n_layers = shape.vocab_size, shape.n_layers
        self.hidden_size, self.max_context = shape.hidden_size, shape.max_context

    def close(self) -> None:
        """Cancels all replies and frees the model. It also happens when the engine is collected, and at exit."""
        self._assistant.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # ---- Conversations ----

    def chat(self, messages: Sequence[Json], **fields: Unpack[ChatFields]) -> Reply:
        """The reply to messages in the form of OpenAI's chat completions."""
        return self._run(_c.assistant_chat, [chat_body(messages, fields)], 1)[0]

    def chat_stream(self, messages: Sequence[Json], **fields: Unpack[ChatFields]) -> Stream:
        return self._stream(_c.assistant_chat, chat_body(messages, fields))

    def chat_batch(
        self, conversations: Iterable[Sequence[Json]], *, n: int = 1, **fields: Unpack[ChatFields]
    ) -> list[Reply]:
        """They run together. Item c * n + i is the i-th reply to conversation c, and those n share one prefill."""
        return self._run(_c.assistant_chat, [chat_body(messages, fields) for messages in conversations], n)

    # ---- Raw text ----

    def complete(self, prompt: Prompt, **fields: Unpack[Fields]) -> Reply:
        """Continues a text, or token ids, with no template. As on the server, max_tokens is 16 unless it is given."""
        return self._run(_c.assistant_complete, [completion_body(prompt, fields)], 1)[0]

    def complete_stream(self, prompt: Prompt, **fields: Unpack[Fields]) -> Stream:
        return self._stream(_c.assistant_complete, completion_body(prompt, fields))

    def complete_batch(self, prompts: Iterable[Prompt], *, n: int = 1, **fields: Unpack[Fields]) -> list[Reply]:
        """As chat_batch."""
        if isinstance(prompts, str):
            raise TypeError("complete_batch takes a list of prompts, not one text")
        return self._run(_c.assistant_complete, [completion_body(prompt, fields) for prompt in prompts], n)

    def _run(self, call: Any, bodies: list[dict[str, Any]], n: int) -> list[Reply]:
        batch = Handle("batch", None, self._assistant)
        try:
            # All are submitted before any is read, which is what lets them share steps.
            turns = [Turn(batch) for _ in bodies]
            for turn, body in zip(turns, bodies, strict=True):
                turn.submit(call, self._assistant, body | {"n": n})

            replies = []
            for turn in turns:
                replies += [turn.reply(i) for i in range(n)]
                turn.close()  # or all the batch's events would stay in the budget for requests
        except BaseException:
            batch.close(wait=False)  # the step in progress may be long
            raise
        batch.close()
        return replies

    def _stream(self, call: Any, body: dict[str, Any]) -> Stream:
        turn = Turn(self._assistant)
        try:
            turn.submit(call, self._assistant, body)
            return Stream(self, turn)
        except BaseException:
            turn.close(wait=False)
            raise

    # ---- Tokens ----

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids that `complete` would run. The special tokens are those that the tokenizer adds, such as a BOS."""
        data, tokens, error = text.encode(), _c.Tokens(), _c.Error()
        span = _c.Slice(ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value, len(data))
        try:
            if not self._use_tokenizer(lambda t: _c.tokenizer_encode(tokens, t, span, add_special_tokens, error)):
                raise RequestError(error.text())
            return tokens.ids()
        finally:
            _c.free(tokens.items)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these ids, special tokens included."""
        array = self._c_ids(ids)
        span: _c.Slice = self._use_tokenizer(lambda t: _c.tokenizer_decode(t, array, len(array)))
        if not span.data:
            raise MemoryError
        try:
            return span.text()
        finally:
            _c.free(span.data)

    def _use_tokenizer(self, work: Callable[[int], Any]) -> Any:
        return self._assistant.use(lambda pointer: work(_c.engine_tokenizer(_c.assistant_engine(pointer))))

    def _c_ids(self, ids: Iterable[int]) -> ctypes.Array[ctypes.c_int]:
        checked = [operator.index(id) for id in ids]
        for id in checked:
            if not 0 <= id < self.vocab_size:
                raise RequestError(f"the model has ids from 0 to {self.vocab_size - 1}, and not {id}")
        return (ctypes.c_int * len(checked))(*checked)

    # ---- Traces ----

    def trace(self, prompt: Prompt) -> dict[str, NDArray[Any]]:
        """What happens inside as the model reads a text: input_ids, logits, hidden_states.N, attentions.N...

        The first trace opens the model a second time, on the CPU.
        """
        ids = self._c_ids(self.encode(prompt) if isinstance(prompt, str) else prompt)
        return interruptibly(lambda: self._trace(ids))

    def _trace(self, ids: ctypes.Array[ctypes.c_int]) -> dict[str, NDArray[Any]]:
        with self._tracing:
            self._session = self._session or self._open_session()

        error = _c.Error()
        trace = self._session.use(lambda session: _c.session_trace(session, ids, len(ids), error))
        if not trace:
            raise Error(error.text())
        return arrays_of(trace)

    def _open_session(self) -> Handle:
        session, error = Handle("engine", _c.session_close, self._assistant), _c.Error()
        if not session.open(_c.session_open, self._model, session_options(self._options), error):
            raise Error(error.text())
        return session
