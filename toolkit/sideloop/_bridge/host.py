"""A loaded model's life in the process: its loop thread, a new one after a fork, and the end at exit."""

from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from functools import partial
from typing import TYPE_CHECKING

from sideloop_engine.errors import ClosedError
from sideloop_engine.outputs import Stats
from sideloop_engine.serving.mailbox import Ending

from .loop_thread import CLOSED, LoopThread
from .threads import start_detached

if TYPE_CHECKING:
    from sideloop_engine.loading.loader import LoadedModel

_EXITING = Ending(error_type=ClosedError, message="The handle is closed, because the interpreter is exiting.")
_EXIT_WAIT_SECONDS = 5

_live_threads: set[LoopThread] = set()
_exiting_thread: int | None = None


class Host:
    """Holds the model for a handle. Its threads never refer back to the handle, so that one can be dropped."""

    def __init__(self, model: LoadedModel) -> None:
        self._model: LoadedModel | None = model
        self._loop_threads: dict[int, LoopThread] = {}  # by process id
        self._add_loop_thread(model).start(model)

    def model(self) -> LoadedModel:
        if (model := self._model) is None:
            raise ClosedError(CLOSED.message)
        return model

    def loop_thread(self) -> LoopThread:
        """This process's loop thread. A fork takes no threads along, so a child starts its own at first use."""
        thread = self.started_here()
        if thread is None or not thread.started:
            if is_exiting():
                raise ClosedError(_EXITING.message)
            for inherited in list(self._loop_threads.values()):
                inherited.engine.check_open()
            thread = self._add_loop_thread(model := self.model())
            # Not from this thread, which a signal handler could interrupt in order to wait for the engine.
            start_detached(partial(thread.start, model))
            if self._model is None:  # closed meanwhile
                thread.stop()
        return thread

    def _add_loop_thread(self, model: LoadedModel) -> LoopThread:
        fresh = LoopThread(model)
        winner = self._loop_threads.setdefault(os.getpid(), fresh)
        if winner is fresh:
            reference = weakref.ref(fresh)
            fresh.finished.listeners.add(lambda: _live_threads.discard(reference()))
            _live_threads.add(fresh)
        return winner

    @property
    def closed(self) -> bool:
        return self._model is None or any(
            thread.engine.ending.is_set() for thread in self._loop_threads.copy().values()
        )

    def started_here(self) -> LoopThread | None:
        return self._loop_threads.get(os.getpid())

    def stats(self) -> Stats:
        thread = self.started_here()
        return thread.engine.stats() if thread else Stats(total_blocks=self.model().scheduling.reported_blocks)

    def close(self) -> LoopThread | None:
        """End every request at once, and return the thread to wait for."""
        model, self._model = self._model, None
        if thread := self.started_here():
            thread.stop()
        elif model is not None:  # a forked child that never used it
            model.current.close()
        return thread

    def drain(self) -> None:
        """Shut down once the requests have ended."""
        if thread := self.started_here():
            thread.engine.drain()


def is_exiting() -> bool:
    return _exiting_thread is not None


def leave_quietly_at_exit() -> None:
    """Call before raising: at exit, a daemon thread should end without printing a traceback."""
    if _exiting_thread not in (None, threading.get_ident()):
        raise SystemExit


@atexit.register
def _stop_all() -> None:
    # A thread left inside a kernel would read weights that the interpreter is about to free.
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    threads, deadline = _live_threads.copy(), time.monotonic() + _EXIT_WAIT_SECONDS
    for thread in threads:
        thread.stop(_EXITING)
    for thread in threads:
        thread.join(deadline - time.monotonic())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_live_threads.clear)
