"""`load` and `aload`."""

from __future__ import annotations

import dataclasses
import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from sideloop_engine.protocol.options import LOAD_OPTIONS, LoadOptions, parse_options
from sideloop_engine.protocol.settings import summary

from . import _output_history, _rerun
from ._bridge.background import BackgroundTask, CheckCancelled, run_apart
from ._bridge.off_loop import import_backends
from ._handle import Handle

if TYPE_CHECKING:
    from torch.nn import Module

    from sideloop_engine.loading.loader import LoadedModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def _load(model: object, options: LoadOptions, check_cancelled: CheckCancelled) -> LoadedModel:
    from sideloop_engine.loading.loader import load_model

    import_backends()
    if options.pipeline_parallel_size == 1:
        return load_model(model, options, check_cancelled, run_apart)
    from sideloop_engine.pipeline.loading import place

    return load_model(model, options, check_cancelled, run_apart, place)


def _on_callers_gpu(model: object, options: LoadOptions) -> LoadOptions:
    """`torch.cuda.set_device` holds for one thread, and the work is done on another."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if options.pipeline_parallel_size > 1 or cuda is None or not getattr(cuda, "is_initialized", bool)():
        return options
    # With `quantization`, "auto" may still fall back to the CPU, so it stays wherever it means the same GPU.
    may_stay = options.needs_fused or (options.quantization and not cuda.current_device())
    if options.device == "cuda" or (options.device == "auto" and isinstance(model, str | os.PathLike) and not may_stay):
        return dataclasses.replace(options, device=f"cuda:{cuda.current_device()}")
    return options


class _Load:
    def __init__(self, model: object, keywords: dict[str, Any]) -> None:
        self._model, self._options = model, _on_callers_gpu(model, parse_options(keywords))
        self._identity = _rerun.call_identity(model, self._options)
        earlier: Handle | None = _rerun.handles.get(self._identity)
        self.earlier = earlier if earlier and not earlier.closed else None

    def start(self) -> BackgroundTask[LoadedModel]:
        _output_history.release()  # first, so that the old model's memory is there for the new one
        model = self._model
        name = repr(os.fspath(model)) if isinstance(model, str | os.PathLike) else f"The {type(model).__name__}"
        return BackgroundTask(partial(_load, model, self._options), f"{name} could not be loaded.")

    def finish(self, model: LoadedModel) -> Handle:
        handle = Handle(model)
        _output_history.watch(handle)
        if self._identity is not None:
            _rerun.handles[self._identity] = handle
        return handle


def load(model: str | os.PathLike[str] | Module = DEFAULT_MODEL, **options: Any) -> Handle:
    """Start an engine on a background thread, for a Hub name, a folder, a GGUF file, or a model with `tokenizer=`."""
    loading = _Load(model, options)
    return loading.earlier or loading.finish(loading.start().result())


load.__doc__ = f"{load.__doc__}\n\n{summary(LOAD_OPTIONS)}"


async def aload(model: str | os.PathLike[str] | Module = DEFAULT_MODEL, **options: Any) -> Handle:
    """Like `load`, without blocking the asyncio or trio loop."""
    loading = _Load(model, options)
    return loading.earlier or loading.finish(await loading.start().aresult())
