"""The thread that does, for the engine, whatever could block or give up the GIL, and that keeps the deadlines."""

from __future__ import annotations

import heapq
import itertools
import logging
import math
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

from sideloop_engine.errors import RequestTimeoutError
from sideloop_engine.serving.mailbox import Ending, Mailbox
from sideloop_engine.system.sleeper import Sleeper

from .threads import role

_logger = logging.getLogger("sideloop")

Callback = Callable[[], None]


class Dispatcher:
    """`run` is the thread's body, and it alone touches the deadlines. Any thread may call the other methods."""

    def __init__(self) -> None:
        self._callbacks: deque[Callback] = deque()
        self._sleeper = Sleeper()
        self._stopping = self._stopped = False
        self._deadlines: list[tuple[float, int, float, weakref.ref[Mailbox]]] = []  # a heap
        self._prune_at = 64
        self._order = itertools.count()

    def post(self, callback: Callback) -> None:
        """Have a callback run exactly once: by the dispatcher, or by the caller if the dispatcher has gone."""
        self._callbacks.append(callback)
        self._sleeper.wake()
        if self._stopped:
            self._run_leftovers()

    def time_out(self, mailbox: Mailbox, seconds: float, started: float) -> None:
        self.post(partial(self._add_deadline, started + seconds, seconds, weakref.ref(mailbox)))

    def stop(self) -> None:
        self._stopping = True
        self.post(lambda: None)

    def run(self) -> None:
        role.hand_off = self.post
        try:
            while not self._stopping:
                seconds_to_deadline = self._expire()
                if not self._run_next():
                    self._sleeper.sleep(seconds_to_deadline)
        finally:
            self._stopped = True
            self._run_leftovers()

    def _run_next(self) -> bool:
        try:
            callback = self._callbacks.popleft()
        except IndexError:
            return False
        try:
            callback()
        except Exception:
            _logger.exception("A result could not be delivered.")
        return True

    def _run_leftovers(self) -> None:
        while self._run_next():
            pass

    def _add_deadline(self, deadline: float, seconds: float, mailbox: weakref.ref[Mailbox]) -> None:
        if len(self._deadlines) >= self._prune_at:  # long timeouts must not pile up after their requests
            self._deadlines = sorted(e for e in self._deadlines if (live := e[3]()) and not live.ending.is_set())
            self._prune_at = 2 * len(self._deadlines) + 64
        heapq.heappush(self._deadlines, (deadline, next(self._order), seconds, mailbox))

    def _expire(self) -> float:
        """End the requests that are overdue, and return the time to the next deadline."""
        while self._deadlines:
            left = self._deadlines[0][0] - time.monotonic()
            if left > 0:
                return left
            _, _, seconds, reference = heapq.heappop(self._deadlines)
            if (mailbox := reference()) and not mailbox.ending.is_set():
                message = (
                    f"Request {mailbox.request.id} outran timeout={seconds:g} seconds. "
                    "Its text so far is in .partial; raise timeout, or lower max_tokens."
                )
                mailbox.ending.set(Ending(error_type=RequestTimeoutError, message=message))
        return math.inf
