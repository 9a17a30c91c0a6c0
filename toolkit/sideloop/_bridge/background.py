"""Slow work with models, done for a caller on a thread of its own.

An interrupt then frees the caller at once without leaving a library half imported or a lock held, and the
caller's thread-local torch modes play no part.
"""

from __future__ import annotations

import math
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from sideloop_engine.errors import LoadError, SideloopError
from sideloop_engine.serving.mailbox import Ending
from sideloop_engine.system.latch import Latch

from .threads import role, start_for_caller
from .waiting import refuse_on_own_thread, wait, wait_async

T = TypeVar("T")
CheckCancelled = Callable[[], None]


class _Abandoned(BaseException):
    """Unwinds work that nobody waits for, past libraries that catch Exception."""


class OverdueError(Exception):
    pass


class BackgroundTask(Generic[T]):
    """Starts at once. Wait for it exactly once. `failure` begins the message of an unforeseen error."""

    def __init__(self, work: Callable[[CheckCancelled], T], failure: str) -> None:
        refuse_on_own_thread()
        self._done: Latch[bool] = Latch()
        self._outcome: list[T | BaseException] = []
        self._abandoned = False
        self._thread = start_for_caller("load", partial(self._run, work, failure))

    def _run(self, work: Callable[[CheckCancelled], T], failure: str) -> None:
        try:
            self._outcome.append(work(self._check_cancelled))
        except BaseException as error:
            cause: BaseException | None = error
            while cause is not None:  # a stored error must not hold half a model
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__cause__ or cause.__context__
            self._outcome.append(_as_load_error(error, failure))
        finally:
            self._done.set(True)

    def _check_cancelled(self) -> None:
        if self._abandoned and not self._done.is_set():  # what the work made may keep this, and call it later
            raise _Abandoned

    def result(self, deadline: float = math.inf, ending: Latch[Ending] | None = None) -> T:
        """Raises OverdueError at `deadline`, by `time.monotonic`, and the error of `ending` once that is set."""
        latches: list[Latch[Any]] = [self._done, ending or self._done]
        try:
            if not wait(
                lambda: any(map(Latch.is_set, latches)), [x.listeners for x in latches], deadline - time.monotonic()
            ):
                raise OverdueError
            if ending and ending.value and (error := ending.value.error()):
                raise error
            return self._take()
        finally:
            self._leave()

    async def aresult(self) -> T:
        try:
            await wait_async(self._done.is_set, [self._done.listeners])
            return self._take()
        finally:
            self._leave()

    def _take(self) -> T:
        self._thread.join(1)
        if isinstance(outcome := self._outcome[0], BaseException):
            raise outcome
        return outcome

    def _leave(self) -> None:
        self._abandoned = True
        self._done.listeners.add(self._outcome.clear)
        self._outcome.clear()


def run_apart(work: Callable[[], T]) -> T:
    """For the part of a load that was put off until a feature needed it. Our own threads cannot wait, so they work."""
    if role.hand_off is not None:
        return work()
    return BackgroundTask(lambda _: work(), "The rest of the model could not be loaded.").result()


def _as_load_error(error: BaseException, failure: str) -> BaseException:
    if isinstance(error, SideloopError | KeyboardInterrupt):  # a greenlet can be the one to get Ctrl-C
        return error
    wrapped = LoadError(f"{failure} {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
