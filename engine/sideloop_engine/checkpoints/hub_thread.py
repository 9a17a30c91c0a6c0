"""A call to the Hub library that can be given up. The library itself has no way to cancel one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import Any, TypeVar

from huggingface_hub.utils import _xet

_T = TypeVar("_T")
_POLL_SECONDS = 0.05
_current: ContextVar[HubThread | None] = ContextVar("hub_thread", default=None)


class _AbandonedError(BaseException):
    """Unwinds the library, which then deletes its partial file and lets go of its lock."""


class HubThread:
    """Runs one call, while the caller watches for a cancellation or a long silence."""

    def __init__(self, check_cancelled: Callable[[], None], patience_seconds: float) -> None:
        self._check_cancelled, self._patience_seconds = check_cancelled, patience_seconds
        self._last_progress = time.monotonic()
        self._is_abandoned = False
        self._xet_sessions: Any = _xet.XetSessionHolder()

    def run(self, call: Callable[[], _T], is_worth_waiting: Callable[[], bool] = lambda: False) -> _T:
        self._check_cancelled()
        outcome: Future[_T] = Future()
        try:
            threading.Thread(target=self._work, args=(call, outcome), name="sideloop-hub", daemon=True).start()
            while not wait([outcome], _POLL_SECONDS).done:
                self._check_cancelled()
                if time.monotonic() - self._last_progress > self._patience_seconds and not is_worth_waiting():
                    raise TimeoutError(f"nothing arrived for {self._patience_seconds} seconds")
        except BaseException:
            self._is_abandoned = True
            self._xet_sessions.sigint_abort()
            raise
        return outcome.result()

    def _work(self, call: Callable[[], _T], outcome: Future[_T]) -> None:
        _current.set(self)
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    def on_progress(self) -> None:
        self._last_progress = time.monotonic()
        if self._is_abandoned and _current.get() is self:  # hf_xet's own threads would only print an error
            raise _AbandonedError

    def xet_session(self) -> Any:
        session = self._xet_sessions.get()
        self.on_progress()  # an abort that came earlier has missed it
        return session


def _xet_session(shared: Callable[[], Any] = _xet.get_xet_session) -> Any:
    return thread.xet_session() if (thread := _current.get()) else shared()


# hf_xet hangs up only when a whole session is aborted, and the library has one for the process and takes no other.
# So each of our calls gets its own, and everyone else's get the shared one.
_xet.get_xet_session = _xet_session
