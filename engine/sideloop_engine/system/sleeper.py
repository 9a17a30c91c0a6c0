"""Putting a real thread to sleep for a limited time, whether or not gevent has patched the standard library.

A bare lock is the one tool for this. Before Python 3.13, `SimpleQueue.get(timeout=...)` waits for ever if the time
runs out just as the call starts. Events and conditions take a lock in order to wake, which a finalizer may not.
"""

from __future__ import annotations

import _thread
import contextlib
import sys
from typing import Any

_LONGEST_SLEEP_SECONDS = 3600


def gevent_is_active() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def unpatched(name: str) -> Any:
    """A function of `_thread`."""
    return sys.modules["gevent.monkey"].get_original("_thread", name) if gevent_is_active() else getattr(_thread, name)


class Sleeper:
    """One thread sleeps, and checks its condition afterwards. Any thread may wake it, even before it sleeps."""

    def __init__(self) -> None:
        self._gate = unpatched("allocate_lock")()
        self._gate.acquire()

    def sleep(self, seconds: float) -> None:
        # To a lock, -1 means for ever, and a huge number is an error.
        self._gate.acquire(timeout=min(max(seconds, 0), _LONGEST_SLEEP_SECONDS))

    def wake(self) -> None:
        """This neither blocks nor gives up the GIL."""
        with contextlib.suppress(RuntimeError):  # already woken
            self._gate.release()
