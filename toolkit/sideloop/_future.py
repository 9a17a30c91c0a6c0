"""The future that `submit` returns."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import os
from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from sideloop_engine.mailbox import Mailbox
from sideloop_engine.outputs import RequestOutput

from ._courier import Courier
from ._host import is_exiting, leave_quietly_at_exit
from ._reading import await_for, refuse_if_inherited, wait_for
from ._threads import Thread, start_detached
from ._waiting import refuse_on_own_thread

_logger = logging.getLogger("sideloop")


def _start_or_run(start: Callable[[Callable[[], None]], object], job: Callable[[], None]) -> None:
    try:
        start(job)
    except RuntimeError:  # no thread can be had, and late is better than never
        job()


class _Waiters(list[Any]):
    """`concurrent.futures.wait` and `as_completed` sign up here, which is the chance to refuse a hopeless wait."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox

    def append(self, waiter: Any) -> None:
        if not self._mailbox.ending.is_set():
            refuse_if_inherited(self._mailbox)
            refuse_on_own_thread()
        super().append(waiter)


class RequestFuture(concurrent.futures.Future[RequestOutput]):
    """A standard future that can also be awaited. It stays pending until it ends, and runs on if dropped.

    The mailbox decides the outcome, and the future mirrors it. Whoever sees the ending first does the mirroring,
    so a waiter depends on no other thread.
    """

    def __init__(self, mailbox: Mailbox, courier: Courier) -> None:
        super().__init__()
        self._mailbox = mailbox
        self._waiters = _Waiters(mailbox)
        self._callbacks: deque[Callable[[RequestFuture], object]] = deque()
        self._delivered = False
        self._cancel_unannounced = [True]

        undelivered = [self._deliver]  # keeps a dropped future alive until it ends

        def on_end() -> None:
            with contextlib.suppress(IndexError):
                courier.post(undelivered.pop())

        mailbox.ending.listeners.add(on_end)

    @property
    def request_id(self) -> str:
        return self._mailbox.request.id

    def cancel(self) -> bool:
        """Stop the request, at any point. False if it has already finished or failed."""
        if self._mailbox.process_id == os.getpid():
            self._mailbox.cancel()
            self._mirror()
        return self.cancelled()

    def result(self, timeout: float | None = None) -> RequestOutput:
        if self.exception(timeout):
            leave_quietly_at_exit()
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        wait_for(self._mailbox, timeout=timeout)
        self._mirror()
        return super().exception(0)

    async def _await_result(self) -> RequestOutput:
        try:
            await await_for(self._mailbox)
        finally:
            self._mirror()
        return self.result()

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        return self._await_result().__await__()

    def add_done_callback(self, fn: Callable[[RequestFuture], object]) -> None:
        """Call `fn(future)` at the end, on a thread that serves this future alone. If it has ended, call it now."""
        if self.done():
            self._call(fn)
            return
        self._callbacks.append(fn)
        if self._delivered:
            self._run_callbacks()

    def _mirror(self) -> None:
        ending = self._mailbox.ending.value
        if ending is None:
            return
        if ending.cancelled:
            super().cancel()
            with contextlib.suppress(IndexError):
                self._cancel_unannounced.pop()
                self.set_running_or_notify_cancel()  # `wait` and `as_completed` hear of a cancel only through this
        elif not self.done():
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # another thread was quicker
                if error := self._mailbox.error():
                    self.set_exception(error)
                else:
                    self.set_result(self._mailbox.output())

    def _deliver(self) -> None:
        """The courier's job, which must not block: a finalizer may hold any lock while it waits on the courier."""
        if self._condition.acquire(blocking=False):
            try:
                if not self._waiters:  # each has locks of its own
                    self._mirror()
                    self._delivered = True
                    if not self._callbacks:
                        return
            finally:
                self._condition.release()
        _start_or_run(start_detached, self._finish_delivery)

    def _finish_delivery(self) -> None:
        self._mirror()
        self._delivered = True
        if self._callbacks and not is_exiting():
            _start_or_run(partial(Thread, "callback"), self._run_callbacks)

    def _run_callbacks(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._call(self._callbacks.popleft())

    def _call(self, callback: Callable[[RequestFuture], object]) -> None:
        try:
            callback(self)
        except Exception:
            _logger.exception("A callback of request %s raised.", self.request_id)
