"""Real operating-system threads, whether or not gevent has patched the standard library."""

from __future__ import annotations

import contextvars
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from sideloop_engine.system.sleeper import gevent_is_active, unpatched


class _Role(threading.local):
    hand_off: Callable[[Callable[[], None]], None] | None = None
    """Set on the threads that waiters depend on, which therefore must not wait. It runs a job off the engine."""


role = _Role()


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def start_detached(target: Callable[[], None]) -> None:
    """Start a bare thread. Unlike `Thread`, this takes no lock and does not wait for the thread to begin."""
    unpatched("start_new_thread")(target, ())


class Thread:
    """A daemon thread that starts at once. Under gevent it is a real one, unless a greenlet is asked for."""

    def __init__(self, name: str, target: Callable[[], None], *, greenlet_under_gevent: bool = False) -> None:
        self._native_id: int | None = None
        self._target: Callable[[], None] | None = target
        self._running = unpatched("allocate_lock")()
        self._running.acquire()
        self._thread: threading.Thread | None = None
        if gevent_is_active() and not greenlet_under_gevent:
            start_detached(self._run)
        else:
            self._thread = threading.Thread(target=self._run, name=f"sideloop-{name}", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        self._native_id = threading.get_native_id()
        target, self._target = self._target, None
        try:
            if target is not None:
                target()
        finally:
            del target
            self._running.release()

    def join(self, timeout: float) -> None:
        """Wait for the thread to end, unless it is the calling thread."""
        if self._native_id != threading.get_native_id() and self._running.acquire(timeout=max(timeout, 0)):
            self._running.release()
            if self._thread is not None:
                self._thread.join(1)


def start_for_caller(name: str, target: Callable[[], None]) -> Thread:
    """Run in the caller's context, so that Jupyter shows output in the caller's cell.

    Under gevent it is a greenlet: the job may import a library that starts a subprocess, or run the user's code.
    """
    return Thread(name, partial(contextvars.copy_context().run, target), greenlet_under_gevent=True)


def current_shell() -> Any:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None
