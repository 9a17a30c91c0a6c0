"""The two bridges: a blocking wait and an async wait, for a condition that another thread makes true.

A wait adds a waker to some listeners, checks the condition, and sleeps. It keeps nothing afterwards, so the
next wait may come from another thread or another loop, and a loop that has closed harms nobody.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import signal
import sys
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from sideloop_engine.errors import EngineError
from sideloop_engine.system.latch import Listeners
from sideloop_engine.system.sleeper import Sleeper, gevent_is_active

from .threads import on_main_thread, role

# An interrupt may reach neither a blocked lock (on Windows, or when the signal lands on another thread)
# nor a sleeping Jupyter loop, until that thread next runs Python.
_TICK_SECONDS = 0.05

_interrupted_runs: weakref.WeakSet[Any] = weakref.WeakSet()

Condition = Callable[[], bool]
Waker = Callable[[], None]


def refuse_on_own_thread() -> None:
    if role.hand_off is not None:
        raise EngineError(
            "This call would wait on one of sideloop's own threads, which would then wait for itself. "
            "Finalizers can run there: use handle.submit(...).add_done_callback(...) instead."
        )


@contextlib.contextmanager
def _listening(sources: Sequence[Listeners], wake: Waker) -> Iterator[None]:
    try:
        for listeners in sources:
            listeners.add(wake)
        yield
    finally:
        for listeners in sources:
            listeners.discard(wake)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _pass_on_deferred_interrupt() -> None:
    """From Python 3.11, `asyncio.run` answers Ctrl-C by cancelling its task, which a blocking call would never see."""
    if running_loop() is not None and on_main_thread():
        handler: Any = signal.getsignal(signal.SIGINT)
        runner = getattr(getattr(handler, "func", None), "__self__", None)
        if getattr(runner, "_interrupt_count", 0) and runner not in _interrupted_runs:
            _interrupted_runs.add(runner)  # once, so that clean-up code can still make calls
            raise asyncio.CancelledError


def wait(ready: Condition, sources: Sequence[Listeners], timeout: float | None = None) -> bool:
    """Block until `ready()`, which is checked whenever a source notifies. False if the time runs out first."""
    _pass_on_deferred_interrupt()
    if ready():
        return True
    if timeout is not None and timeout <= 0:
        return False
    refuse_on_own_thread()
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    tick = _TICK_SECONDS if gevent_is_active() or on_main_thread() else math.inf
    sleeper = _GreenletSleeper() if gevent_is_active() else Sleeper()
    with _listening(sources, sleeper.wake):
        while not ready():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            sleeper.sleep(min(left, tick))
            _pass_on_deferred_interrupt()
    return True


class _GreenletSleeper:
    """Like `Sleeper`, but it blocks one greenlet alone."""

    def __init__(self) -> None:
        import gevent.event

        self._woken, self._loop = gevent.event.Event(), gevent.get_hub().loop

    def sleep(self, seconds: float) -> None:
        self._woken.wait(seconds)
        self._woken.clear()

    def wake(self) -> None:
        with contextlib.suppress(Exception):  # the hub has gone
            self._loop.run_callback_threadsafe(self._woken.set)


async def wait_async(ready: Condition, sources: Sequence[Listeners]) -> None:
    """Like `wait`, on the asyncio or trio loop that is running now."""
    if ready():  # yield all the same, or a slow reader could never be cancelled
        await (sys.modules["trio"].lowlevel.checkpoint() if in_trio_task() else asyncio.sleep(0))
    while not ready():
        refuse_on_own_thread()
        sleep, wake_loop = _trio_sleeper() if in_trio_task() else _asyncio_sleeper()
        with _listening(sources, _once_off_the_engine(wake_loop)):
            if not ready():
                await sleep()


def _once_off_the_engine(wake_loop: Callable[[], object]) -> Waker:
    """Waking a loop writes to a socket, which gives up the GIL, so the engine's thread leaves that to another."""
    unused = [True]

    def wake_now() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            wake_loop()

    def wake() -> None:
        if unused:
            (role.hand_off or (lambda job: job()))(wake_now)
            unused.clear()

    return wake


def in_trio_task() -> bool:
    if "trio" in sys.modules:
        with contextlib.suppress(RuntimeError, AttributeError):  # not in trio, or another thread is importing it
            return bool(sys.modules["trio"].lowlevel.current_task())
    return False


def _trio_sleeper() -> tuple[Callable[[], Awaitable[object]], Callable[[], object]]:
    trio = sys.modules["trio"]
    woken, token = trio.Event(), trio.lowlevel.current_trio_token()
    return woken.wait, lambda: token.run_sync_soon(woken.set)


def _asyncio_sleeper() -> tuple[Callable[[], Awaitable[object]], Callable[[], object]]:
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    async def sleep() -> None:
        with keeping_jupyter_awake():
            await woken.wait()

    return sleep, lambda: loop.call_soon_threadsafe(woken.set)


class _Ticker:
    """Keeps a kernel's loop turning while anyone waits on it. One timer serves all waiters, on the main thread."""

    def __init__(self) -> None:
        self._waiters = 0
        self._loop: asyncio.AbstractEventLoop | None = None

    @contextlib.contextmanager
    def keeping_awake(self) -> Iterator[None]:
        loop = running_loop()
        if "ipykernel" not in sys.modules or loop is None or not on_main_thread():
            yield
            return
        self._waiters += 1
        try:
            if self._loop is not loop:
                self._loop = loop
                self._tick(loop)
            yield
        finally:
            self._waiters -= 1

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._loop is loop:
            if self._waiters:
                loop.call_later(_TICK_SECONDS, self._tick, loop)
            else:
                self._loop = None


keeping_jupyter_awake = _Ticker().keeping_awake
