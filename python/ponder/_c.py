"""ponder.h for ctypes. The library lies beside this file, so the two are always of one version."""

import ctypes
from ctypes import POINTER, Structure, c_bool, c_char, c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from . import _system

# ---- The enums, as lists of names ----

DEVICES = ["auto", "cpu", "cuda", "plain"]
QUANTIZATIONS = ["none", "fp8", "int8", "int4"]
SPECULATIONS = ["none", "ngram", "mtp", "auto"]
REFUSALS = ["invalid", "too_long", "busy"]
EVENT_KINDS = ["reasoning", "content", "call", "arguments", "token", "prompt_token", "finish"]
FINISHES = ["stop", "length", "tool_calls", "abandoned", "error", "dead_end"]

# ---- The structs ----


def members(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Slice(Structure):
    _fields_ = members(data=c_void_p, length=c_size_t)

    def text(self) -> str:
        return ctypes.string_at(self.data, self.length).decode(errors="replace")


class Error(Structure):
    _fields_ = members(message=c_char * 1024)

    def text(self) -> str:
        return bytes(self.message).decode(errors="replace")


class Tokens(Structure):
    _fields_ = members(items=POINTER(c_int), count=c_int, room=c_int)

    def ids(self) -> list[int]:
        return list(self.items[: self.count])


class Options(Structure):
    _fields_ = members(
        device=c_int,
        quantization=c_int,
        speculate=c_int,
        threads=c_int,
        max_model_len=c_int,
        max_num_seqs=c_int,
        max_num_batched_tokens=c_int,
        max_queue=c_int,
        max_drafts=c_int,
        gpu_memory_utilization=c_double,
        cache_bytes=c_int64,
        dummy_weights=c_bool,
        no_prefix_caching=c_bool,
        hf_overrides=c_char_p,
        pipeline_parallel_size=c_int,
        fp8_cache=c_bool,
        fp8_prompts=c_bool,
        enforce_eager=c_bool,
        steer=c_char_p,
        prefix_cache_dir=c_char_p,
        prefix_cache_dir_bytes=c_int64,
        exact_inputs=c_bool,
        request_memory_bytes=c_int64,
    )


LogitsCallback = ctypes.CFUNCTYPE(None, c_void_p, c_int, POINTER(Tokens), POINTER(c_float), c_int)


class Hooks(Structure):
    _fields_ = members(context=c_void_p, logits=LogitsCallback, residual=c_void_p)


class Candidate(Structure):
    _fields_ = members(id=c_int, value=c_float)


class Usage(Structure):
    _fields_ = members(prompt=c_int, cached=c_int, completion=c_int, reasoning=c_int)


class Score(Structure):
    _fields_ = members(logprob=c_float, rank=c_int, n_top=c_int, top=POINTER(Candidate))


class Event(Structure):
    _fields_ = members(
        kind=c_int,
        choice=c_int,
        text=Slice,
        token=c_int,
        finish=c_int,
        is_reasoning=c_bool,
        usage=Usage,
        score=Score,
        time=c_double,
        start_time=c_double,
    )


class Shape(Structure):
    _fields_ = members(vocab_size=c_int, n_layers=c_int, hidden_size=c_int, max_context=c_int)


class AnswerCall(Structure):
    _fields_ = members(id=Slice, name=Slice, arguments=Slice)


class Answer(Structure):
    _fields_ = members(
        reasoning=Slice,
        content=Slice,
        calls=POINTER(AnswerCall),
        n_calls=c_int,
        finish=c_int,
        usage=Usage,
        message=Slice,
        prompt=POINTER(Tokens),
        tokens=POINTER(Tokens),
    )


class TraceTensor(Structure):
    _fields_ = members(name=c_char_p, dtype=c_char_p, n_dimensions=c_int, shape=c_int64 * 4, data=c_void_p)


# ---- The calls ----


def load() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(Path(__file__).with_name(_system.LIBRARY)))
    except OSError as error:
        # The loader names only the first library that it misses, so the advice is for all of them.
        if any(f"lib{name.lower()}" in str(error) for name in _system.LIBRARIES):
            raise ImportError(f"{error}\n{_system.advice(_system.LIBRARIES)}") from None
        raise ImportError(f"cannot load ponder's library: {error}") from None


library = load()


def declare(name: str, result: Any, *arguments: Any, source: ctypes.CDLL = library) -> Any:
    function = source[name]
    function.restype, function.argtypes = result, arguments
    return function


opaque, error = c_void_p, POINTER(Error)

free = declare("free", None, c_void_p, source=ctypes.CDLL(None))

tokenizer_encode = declare("tokenizer_encode", c_bool, POINTER(Tokens), opaque, Slice, c_bool, error)
tokenizer_decode = declare("tokenizer_decode", Slice, opaque, POINTER(c_int), c_int)
engine_tokenizer = declare("engine_tokenizer", opaque, opaque)
engine_shape = declare("engine_shape", Shape, opaque)

assistant_open = declare("assistant_open", opaque, c_char_p, POINTER(Options), c_char_p, error)
assistant_engine = declare("assistant_engine", opaque, opaque)
assistant_chat = declare("assistant_chat", opaque, opaque, c_char_p, POINTER(Hooks), POINTER(c_int), error)
assistant_complete = declare("assistant_complete", opaque, opaque, c_char_p, POINTER(Hooks), POINTER(c_int), error)
assistant_close = declare("assistant_close", None, opaque)

turn_wait = declare("turn_wait", c_bool, opaque, c_double)
turn_next = declare("turn_next", POINTER(Event), opaque)
turn_answer = declare("turn_answer", POINTER(Answer), opaque, c_int, error)
turn_cancel = declare("turn_cancel", None, opaque)
turn_close = declare("turn_close", None, opaque)

session_open = declare("session_open", opaque, c_char_p, POINTER(Options), error)
session_trace = declare("session_trace", opaque, opaque, POINTER(c_int), c_int, error)
session_close = declare("session_close", None, opaque)
trace_count = declare("trace_count", c_int, opaque)
trace_tensor = declare("trace_tensor", POINTER(TraceTensor), opaque, c_int)
trace_close = declare("trace_close", None, opaque)
