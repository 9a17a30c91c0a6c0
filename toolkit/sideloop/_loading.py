"""`load` and `aload`.

The work is done on a thread of its own. An interrupt then frees the caller at once without leaving a library
half imported, and the caller's thread-local torch modes play no part.
"""

from __future__ import annotations

import contextvars
import os
import traceback
from functools import partial
from typing import TYPE_CHECKING, Any

from sideloop_engine.checks import brief
from sideloop_engine.errors import LoadError
from sideloop_engine.latch import Latch
from sideloop_engine.options import LoadOptions, parse_options

from . import _rerun
from ._handle import Handle
from ._threads import Thread
from ._waiting import wait, wait_async

if TYPE_CHECKING:
    from sideloop_engine.model.loading import LoadedModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class _Abandoned(BaseException):
    """Unwinds a load that nobody waits for, past libraries that catch Exception."""


class _Load:
    def __init__(self, model: object, keywords: dict[str, Any]) -> None:
        options = parse_options(keywords)
        if not isinstance(model, str | os.PathLike):
            raise LoadError(
                f"model must be a Hub name or a folder, not {brief(model)}. "
                "For a model in memory, call its save_pretrained(folder), and its tokenizer's, then load the folder."
            )
        self.done: Latch[bool] = Latch()
        self._outcome: list[LoadedModel | BaseException] = []
        self._abandoned = False
        self._identity = _rerun.call_identity(model, options)
        earlier = _rerun.handles.get(self._identity)
        self._earlier = earlier if earlier and not earlier.closed else None
        if self._earlier:
            self.done.set(True)
            return
        # In the caller's context, so that Jupyter shows progress in the caller's cell.
        run = partial(contextvars.copy_context().run, self._run, model, options)
        # Some imports start a subprocess, which gevent allows only on the main thread.
        self._thread = Thread("load", run, greenlet_under_gevent=True)

    def _run(self, model: str | os.PathLike[str], options: LoadOptions) -> None:
        try:
            from sideloop_engine.model.loading import load_model

            self._outcome.append(load_model(model, options, self._check_cancelled))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # a stored error must not hold half a model
            self._outcome.append(_as_load_error(error, model))
        finally:
            self.done.set(True)

    def _check_cancelled(self) -> None:
        if self._abandoned:
            raise _Abandoned

    def __enter__(self) -> _Load:
        return self

    def __exit__(self, *exception: object) -> None:
        self._abandoned = True
        self.done.listeners.add(self._outcome.clear)
        self._outcome.clear()

    def handle(self) -> Handle:
        if self._earlier:
            return self._earlier
        self._thread.join(1)
        if isinstance(outcome := self._outcome[0], BaseException):
            raise outcome
        handle = Handle(outcome)
        if self._identity is not None:
            _rerun.handles[self._identity] = handle
        return handle


def _as_load_error(error: BaseException, model: str | os.PathLike[str]) -> BaseException:
    if isinstance(error, LoadError | KeyboardInterrupt):  # a greenlet can be the one to get Ctrl-C
        return error
    wrapped = LoadError(f"{os.fspath(model)!r} could not be loaded. {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped


def load(model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> Handle:
    """Load a model from the Hugging Face Hub or a folder, and start its engine on a background thread.

    The options are `tokenizer`, `revision`, `trust_remote_code`, `dtype`, `device`, `runner`, `num_threads`,
    `max_model_len`, `max_num_seqs`, `max_num_batched_tokens`, `max_queued_requests`, `block_size`,
    `kv_cache_memory_bytes`, `gpu_memory_utilization` and `enable_prefix_caching`. None is needed.
    """
    with _Load(model, options) as loading:
        wait(loading.done.is_set, [loading.done.listeners])
        return loading.handle()


async def aload(model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> Handle:
    """Like `load`, without blocking the asyncio or trio loop."""
    with _Load(model, options) as loading:
        await wait_async(loading.done.is_set, [loading.done.listeners])
        return loading.handle()
