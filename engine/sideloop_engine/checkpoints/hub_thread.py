"""A call to the Hub library that can be given up. The library itself has no way to cancel one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from ..system.libraries import private_member

_T = TypeVar("_T")
_POLL_SECONDS = 0.05
_current: ContextVar[HubThread | None] = ContextVar("hub_thread", default=None)
_XET = "huggingface_hub.utils._xet"
# Without these, a call that is given up still returns at once, but its Xet download runs on to the end.
_CAN_ABORT_XET = all(
    private_member(f"{_XET}:{name}")
    for name in ("get_xet_session", "XetSessionHolder.get", "XetSessionHolder.sigint_abort")
)


class _AbandonedError(BaseException):
    """Unwinds the library, which then deletes its partial file and lets go of its lock."""


class HubThread:
    """Runs one call, while the caller watches for a cancellation or a long silence."""

    def __init__(self, check_cancelled: Callable[[], None], patience_seconds: float) -> None:
        self._check_cancelled, self._patience_seconds = check_cancelled, patience_seconds
        self._last_progress = time.monotonic()
        self._is_abandoned = False
        self._xet_sessions: Any = private_member(f"{_XET}:XetSessionHolder")() if _CAN_ABORT_XET else None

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
            if self._xet_sessions is not None:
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


def _xet_session(shared: Callable[[], Any]) -> Any:
    return thread.xet_session() if (thread := _current.get()) else shared()


# hf_xet hangs up only when a whole session is aborted, and the library has one for the process and takes no other.
# So each of our calls gets its own, and everyone else's get the shared one.
if _CAN_ABORT_XET:
    _xet = private_member(_XET)
    _xet.get_xet_session = partial(_xet_session, _xet.get_xet_session)
