"""Doing an async call's slow first part, such as tokenizing or decoding a photo, off the caller's event loop."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import anyio.lowlevel
import anyio.to_thread

from .waiting import in_trio_task, keeping_jupyter_awake

T = TypeVar("T")

# Not anyio's default limiter: a web framework's sync routes can fill that, while they wait for these very calls.
_limiter: anyio.lowlevel.RunVar[anyio.CapacityLimiter] = anyio.lowlevel.RunVar("sideloop")
_THREADS_PER_LOOP = 8
_MOST_COPIED, _DEEPEST_COPIED = 10_000, 8


def import_backends() -> None:
    """Ahead of time, since anyio would do it on the loop."""
    for name in {"asyncio", "trio"} & sys.modules.keys():
        with contextlib.suppress(ImportError):
            importlib.import_module(f"anyio._backends._{name}")


async def off_the_loop(work: Callable[[], T]) -> T:
    """A cancel returns at once and leaves `work` to finish unseen, so it must not start anything."""
    if not in_trio_task() and asyncio.current_task() is None:
        return work()  # anyio needs the task, which nest_asyncio hides from Python 3.14 on
    if (limiter := _limiter.get(None)) is None:
        _limiter.set(limiter := anyio.CapacityLimiter(_THREADS_PER_LOOP))
    with keeping_jupyter_awake():
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=limiter)


def as_it_is_now(value: T) -> T:
    """A copy of a call's arguments, since other tasks may reuse a list or a buffer before the worker has read it.

    It is made on the loop, so past the first 10,000 values, containers are copied but not what they hold.
    """
    left = _MOST_COPIED

    def copied(item: Any, depth: int) -> Any:
        nonlocal left
        if type(item) not in (list, tuple, dict):
            return item.copy() if type(item).__name__ in ("ndarray", "bytearray") else item
        if (left := left - len(item)) < 0 or depth > _DEEPEST_COPIED:
            return type(item)(item)
        if type(item) is dict:
            return {key: copied(member, depth + 1) for key, member in item.items()}
        return type(item)([copied(member, depth + 1) for member in item])

    return cast(T, copied(value, 0))
