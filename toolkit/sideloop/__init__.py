"""Run a language model inside your own Python process, from any thread and any event loop.

import sideloop

handle = sideloop.load("HuggingFaceTB/SmolLM2-360M-Instruct")
for text in handle.stream("Why is the sky blue?"):
    print(text, end="")
"""

from sideloop_engine.errors import (
    ClosedError,
    EngineError,
    InvalidRequestError,
    LoadError,
    OverloadedError,
    RequestTimeoutError,
    SideloopError,
)
from sideloop_engine.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, Stats
from sideloop_engine.params import SamplingParams

from ._future import RequestFuture
from ._handle import Handle
from ._loading import DEFAULT_MODEL, aload, load
from ._nesting import allow_nested_loops
from ._stream import Stream

__version__ = "0.1.0"

__all__ = [
    "DEFAULT_MODEL",
    "ClosedError",
    "CompletionOutput",
    "EngineError",
    "Handle",
    "InvalidRequestError",
    "LoadError",
    "Logprob",
    "OverloadedError",
    "RequestFuture",
    "RequestMetrics",
    "RequestOutput",
    "RequestTimeoutError",
    "SamplingParams",
    "SideloopError",
    "Stats",
    "Stream",
    "allow_nested_loops",
    "aload",
    "load",
]
