"""Running the user's functions where their caller cannot: a blocking one from a loop, and an async one from outside."""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import os
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, TypeVar

from sideloop_engine.system.latch import Latch

from .threads import Thread
from .waiting import wait, wait_async

T = TypeVar("T")

# By process id. A loop is used again, since a client that the user keeps binds its connections to the first one.
_idle_loops: dict[int, list[asyncio.AbstractEventLoop]] = {}


class _Call(Generic[T]):
    """On a thread of its own, since in a pool, functions that wait for each other could take every thread."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.done: Latch[bool] = Latch()
        self._outcome: T | BaseException
        Thread("tool", partial(contextvars.copy_context().run, self._run, work))

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._outcome = work()
        except BaseException as error:
            self._outcome = error
        self.done.set(True)

    def result(self) -> T:
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome


async def on_a_thread(work: Callable[[], T]) -> T:
    """A cancel returns at once, and leaves `work` to finish unseen."""
    call = _Call(work)
    await wait_async(call.done.is_set, [call.done.listeners])
    return call.result()


def on_a_loop(work: Callable[[], Awaitable[T]]) -> T:
    """Block until `work` has run on another thread's asyncio loop. An interrupt cancels it, and returns at once."""
    abandoned: Latch[bool] = Latch()

    async def until_abandoned() -> T:
        watcher, task = (
            asyncio.ensure_future(wait_async(abandoned.is_set, [abandoned.listeners])),
            asyncio.current_task(),
        )
        watcher.add_done_callback(lambda _: task and not watcher.cancelled() and task.cancel())
        try:
            return await work()
        finally:
            watcher.cancel()
            await asyncio.wait([watcher])

    def run() -> T:
        if sniffio := sys.modules.get("sniffio"):  # the copied context may say that this is trio
            sniffio.current_async_library_cvar.set(None)
        idle = _idle_loops.setdefault(os.getpid(), [])
        try:
            loop = idle.pop()
        except IndexError:
            loop = asyncio.new_event_loop()
        try:
            return loop.run_until_complete(until_abandoned())
        finally:
            idle.append(loop)

    try:
        call = _Call(run)
        wait(call.done.is_set, [call.done.listeners])
        return call.result()
    finally:
        abandoned.set(True)


@atexit.register
def _close_idle_loops() -> None:
    for loop in _idle_loops.pop(os.getpid(), []):
        loop.close()
