"""The future that `submit` returns."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import os
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from sideloop_engine.mailbox import Mailbox
from sideloop_engine.outputs import RequestOutput

from ._courier import Courier
from ._host import is_exiting, leave_quietly_at_exit
from ._reading import await_for, wait_for
from ._threads import Thread

_logger = logging.getLogger("sideloop")


class RequestFuture(concurrent.futures.Future[RequestOutput]):
    """A standard future that can also be awaited. It stays pending until it ends, and runs on if dropped.

    The mailbox decides the outcome, and the future mirrors it. Whoever sees the ending first does the mirroring,
    so a waiter depends on no other thread.
    """

    def __init__(self, mailbox: Mailbox, courier: Courier) -> None:
        super().__init__()
        self._mailbox = mailbox
        self._callbacks: deque[Callable[[RequestFuture], object]] = deque()
        self._delivered = False
        self._cancel_unannounced = [True]

        def on_end() -> None:
            courier.post(self._deliver)
            mailbox.ending.listeners.discard(on_end)  # until now, this kept the future alive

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
        self._mirror()
        already_delivered, self._delivered = self._delivered, True
        if self._callbacks and not already_delivered and not is_exiting():
            try:
                Thread("callback", self._run_callbacks)
            except RuntimeError:  # no thread can be had, and late is better than never
                self._run_callbacks()

    def _run_callbacks(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._call(self._callbacks.popleft())

    def _call(self, callback: Callable[[RequestFuture], object]) -> None:
        try:
            callback(self)
        except Exception:
            _logger.exception("A callback of request %s raised.", self.request_id)
