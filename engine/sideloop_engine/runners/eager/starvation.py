"""Keeping an eager step alive beside a thread that runs Python.

torch gives up the GIL at every operation, and then waits a whole switch interval, 5 ms, to have it back.
"""

from __future__ import annotations

import os
import sys
import time

from sideloop_kernels.c_queue import SimpleQueue

from ...system.sleeper import Sleeper

_SHORT_INTERVAL = 1e-5
_NAP_SECONDS = 1e-4  # long enough for a thread that wants the GIL to take it
_SECONDS_BETWEEN_LOOKS = 0.05


class _SwitchInterval:
    """The process's one interval, short while any runner is starved."""

    def __init__(self) -> None:
        self._holders: set[object] = set()
        self._usual: list[float] = []
        self._turn: SimpleQueue[None] = SimpleQueue()  # a lock that works across real threads under gevent
        self._turn.put(None)

    def hold(self, holder: object, short: bool) -> None:
        self._turn.get()
        try:
            (self._holders.add if short else self._holders.discard)(holder)
            if not self._holders:
                self._restore()
            elif not _is_short():
                self._usual = [sys.getswitchinterval()]
                sys.setswitchinterval(_SHORT_INTERVAL)
        finally:
            self._turn.put(None)

    def _restore(self) -> None:
        if self._usual and _is_short():  # else the user has set one of their own meanwhile
            sys.setswitchinterval(self._usual[0] + 5e-7)  # Python rounds down to whole microseconds
        self._usual = []

    def reset_after_fork(self) -> None:
        self._restore()
        self._holders, self._turn = set(), SimpleQueue()
        self._turn.put(None)


def _is_short() -> bool:
    return sys.getswitchinterval() < 1.5 * _SHORT_INTERVAL


_interval = _SwitchInterval()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_interval.reset_after_fork)


class Starvation:
    """One runner's watch. Only the engine's thread uses it."""

    def __init__(self) -> None:
        self.starved = False
        self._next_look = 0.0
        self._sleeper = Sleeper()

    def look(self) -> None:
        """Call this often. It costs a nap now and then."""
        if not self.starved and time.perf_counter() >= self._next_look:
            if self._kept_waiting() and self._kept_waiting() and self._kept_waiting():
                self.starved = True
                _interval.hold(self, short=True)
            self._next_look = time.perf_counter() + _SECONDS_BETWEEN_LOOKS

    def rest(self) -> None:
        if self.starved:
            self.starved = False
            _interval.hold(self, short=False)

    def _kept_waiting(self) -> bool:
        started = time.perf_counter()
        self._sleeper.sleep(_NAP_SECONDS)
        return time.perf_counter() - started > _NAP_SECONDS + 0.9 * sys.getswitchinterval()
