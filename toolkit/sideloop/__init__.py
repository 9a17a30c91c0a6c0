"""Run a language model inside your own Python process, from any thread and any event loop.

import sideloop

handle = sideloop.load("HuggingFaceTB/SmolLM2-360M-Instruct")
for text in handle.stream("Why is the sky blue?"):
    print(text, end="")
"""

import importlib as _importlib
import typing as _typing

from sideloop_engine.adapters import LoRARequest
from sideloop_engine.errors import (
    ClosedError,
    EngineError,
    IncompleteOutputError,
    InvalidOutputError,
    InvalidRequestError,
    LoadError,
    OverloadedError,
    RequestTimeoutError,
    SideloopError,
)
from sideloop_engine.outputs import (
    Classification,
    CompletionOutput,
    Event,
    Logprob,
    PromptProgress,
    RequestMetrics,
    RequestOutput,
    Score,
    Stats,
    ToolCall,
)
from sideloop_engine.params import SAMPLING_FIELDS, SamplingParams
from sideloop_engine.protocol.options import LOAD_OPTIONS
from sideloop_engine.steering import Steering
from sideloop_engine.vision.picture import Picture

from ._bridge.future import RequestFuture
from ._bridge.nesting import allow_nested_loops
from ._calls.batch import Batch
from ._calls.conversation import Conversation
from ._calls.stream import Stream
from ._documents.document import Document
from ._documents.reading import read_document
from ._handle import Handle
from ._loading import DEFAULT_MODEL, aload, load
from ._views.lens import Lens
from ._worker import run_worker

__version__ = "0.1.0"

__all__ = [
    "DEFAULT_MODEL",
    "LOAD_OPTIONS",
    "SAMPLING_FIELDS",
    "Batch",
    "Classification",
    "ClosedError",
    "CompletionOutput",
    "Conversation",
    "Document",
    "EngineError",
    "Event",
    "Handle",
    "IncompleteOutputError",
    "InvalidOutputError",
    "InvalidRequestError",
    "Lens",
    "LoRARequest",
    "LoadError",
    "Logprob",
    "OverloadedError",
    "Picture",
    "PromptProgress",
    "RequestFuture",
    "RequestMetrics",
    "RequestOutput",
    "RequestTimeoutError",
    "SamplingParams",
    "Score",
    "SideloopError",
    "Stats",
    "Steering",
    "Stream",
    "ToolCall",
    "allow_nested_loops",
    "aload",
    "load",
    "load_ipython_extension",
    "read_document",
    "run_worker",
]


def load_ipython_extension(shell: _typing.Any) -> None:
    """`%load_ext sideloop` calls this, to add the `%%ask` cell magic."""
    from .notebook._magic import register

    register(shell)


if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Most of these are slow to import.
        if name in ("compat", "gradio", "hosting", "lm_eval", "markdown", "models", "notebook", "ray", "trl"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
