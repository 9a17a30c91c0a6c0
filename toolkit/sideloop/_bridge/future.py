"""The future that `submit` returns."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from sideloop_engine.errors import EngineError
from sideloop_engine.outputs import RequestOutput
from sideloop_engine.serving.mailbox import CANCELLED, Mailbox
from sideloop_engine.system.latch import Latch

from .dispatcher import Dispatcher
from .host import is_exiting, leave_quietly_at_exit
from .mailbox_waits import await_for, refuse_if_inherited, wait_for
from .threads import Thread, start_detached
from .waiting import refuse_on_own_thread

_logger = logging.getLogger("sideloop")


def _start_or_run(start: Callable[[Callable[[], None]], object], job: Callable[[], None]) -> None:
    try:
        start(job)
    except RuntimeError:  # no thread can be had, and late is better than never
        job()


class _Waiters(list[Any]):
    """`concurrent.futures.wait` and `as_completed` sign up here, which is the chance to refuse a hopeless wait."""

    def __init__(self, future: RequestFuture) -> None:
        self._future = weakref.proxy(future)

    def append(self, waiter: Any) -> None:
        future = self._future
        if future._state == "PENDING":
            refuse_if_inherited(future._mailbox)  # noqa: SLF001
            refuse_on_own_thread()
            if getattr(future._condition._lock, "_recursion_count", int)() > 1:
                raise EngineError("This wait interrupted another use of the same future. Call its result() instead.")
        super().append(waiter)


class RequestFuture(concurrent.futures.Future[RequestOutput]):
    """A standard future that can also be awaited. It stays pending until it ends, and runs on if dropped.

    Its own methods answer from the mailbox and wait for no lock. The base class's state mirrors the mailbox, for
    `concurrent.futures.wait` and `as_completed`.
    """

    def __init__(self, mailbox: Mailbox, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._mailbox = mailbox
        self._waiters = _Waiters(self)
        self._outcome: Latch[RequestOutput | BaseException] = Latch()
        self._callbacks: deque[Callable[[RequestFuture], object]] = deque()
        self._delivered = False

        undelivered = [self._deliver]  # keeps a dropped future alive until it ends

        def on_end() -> None:
            if undelivered:
                dispatcher.post(deliver_once)

        def deliver_once() -> None:
            with contextlib.suppress(IndexError):
                undelivered.pop()()

        mailbox.ending.listeners.add(on_end)

    @property
    def request_id(self) -> str:
        return self._mailbox.request.id

    def done(self) -> bool:
        return self._mailbox.ending.is_set()

    def cancelled(self) -> bool:
        return self._mailbox.ending.value is CANCELLED

    def cancel(self) -> bool:
        """Stop the request, at any point. False if it has already finished or failed."""
        if self._mailbox.process_id == os.getpid():
            self._mailbox.cancel()
            self._try_to_mirror()
        return self.cancelled()

    def result(self, timeout: float | None = None) -> RequestOutput:
        if isinstance(outcome := self._wait(timeout), BaseException):
            leave_quietly_at_exit()
            raise outcome
        return outcome

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return outcome if isinstance(outcome := self._wait(timeout), BaseException) else None

    async def _await_result(self) -> RequestOutput:
        await await_for(self._mailbox)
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

    def _wait(self, timeout: float | None) -> RequestOutput | BaseException:
        if not wait_for(self._mailbox, timeout=timeout):
            raise concurrent.futures.TimeoutError(f"Request {self.request_id} is still running.")
        self._try_to_mirror()
        if self.cancelled():
            raise concurrent.futures.CancelledError
        return self._final_outcome()

    def _final_outcome(self) -> RequestOutput | BaseException:
        return self._outcome.value or self._outcome.set(self._mailbox.error() or self._mailbox.output())

    def _mirror(self) -> None:
        with self._condition:
            if self._state != "PENDING":
                return
            if self.cancelled():
                super().cancel()
                self.set_running_or_notify_cancel()  # `wait` and `as_completed` hear of a cancel only through this
            elif isinstance(outcome := self._final_outcome(), BaseException):
                self.set_exception(outcome)
            else:
                self.set_result(outcome)

    def _try_to_mirror(self) -> bool:
        """Mirror only if that cannot block: a finalizer or a signal handler may have interrupted a lock's holder."""
        condition: Any = self._condition
        if condition._is_owned() or self._waiters:  # each waiter has locks of its own
            return False
        if not condition.acquire(blocking=False):
            return False
        try:
            if mirrored := not self._waiters:
                self._mirror()
            return mirrored
        finally:
            condition.release()

    def _deliver(self) -> None:
        """The dispatcher's job."""
        if self._try_to_mirror():
            self._delivered = True
            if not self._callbacks:
                return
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
