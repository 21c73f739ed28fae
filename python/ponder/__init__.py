"""ponder from Python: a thin layer over the calls of ponder.h. docs/library.md is its manual.

    import ponder

    engine = ponder.Engine("HuggingFaceTB/SmolLM3-3B")
    reply = engine.chat([{"role": "user", "content": "Why is the sky blue?"}], temperature=0)
    print(reply.reasoning, reply.content, reply.usage)

_engine.py has the calls, _turn.py reads a reply, and _types.py has what goes in and comes out. Below them, _handle.py
decides when C's memory is freed, and _c.py declares what ponder.h does.
"""

from ._engine import Engine
from ._turn import Stream
from ._types import (
    ChatFields,
    ContextLengthError,
    Delta,
    Error,
    Fields,
    Logprob,
    Reply,
    RequestError,
    ToolCall,
    Usage,
)

__version__ = "0.2.0"  # that of ponder.h
__all__ = [
    "ChatFields",
    "ContextLengthError",
    "Delta",
    "Engine",
    "Error",
    "Fields",
    "Logprob",
    "Reply",
    "RequestError",
    "Stream",
    "ToolCall",
    "Usage",
]
