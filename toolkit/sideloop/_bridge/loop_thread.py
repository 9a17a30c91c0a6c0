"""The background thread that runs an engine, with the threads that serve it."""

from __future__ import annotations

import asyncio
import logging
import selectors
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from sideloop_engine.errors import ClosedError, EngineError
from sideloop_engine.runners.base import RunnerDiedError
from sideloop_engine.serving.core import EngineCore
from sideloop_engine.serving.engine import Engine
from sideloop_engine.serving.mailbox import Ending
from sideloop_engine.system.latch import Latch

from .dispatcher import Dispatcher
from .threads import Thread, role

if TYPE_CHECKING:
    from sideloop_engine.loading.loader import LoadedModel
    from sideloop_engine.system.deferred import Deferred
    from sideloop_engine.vision.tower import Tower

CLOSED = Ending(error_type=ClosedError, message="The handle is closed. Call sideloop.load for a new one.")
_logger = logging.getLogger("sideloop")


class LoopThread:
    """One process's run of a model. Requests may be submitted before `start`. Any thread may call any method."""

    def __init__(self, model: LoadedModel) -> None:
        self.engine = Engine(model.scheduling.reported_blocks, model.options.max_queued_requests)
        self.dispatcher = Dispatcher()
        self.finished: Latch[bool] = Latch()  # the model's memory is free
        self._runner = model.current
        self._unstarted = [True]
        self._threads: list[Thread] = []

    @property
    def started(self) -> bool:
        return not self._unstarted

    def start(self, model: LoadedModel) -> None:
        """Start the threads, unless another call has."""
        try:
            self._unstarted.pop()
        except IndexError:
            return
        try:
            self._spawn("dispatcher", self.dispatcher.run)
            self._spawn("engine", partial(self._run, model))
        except BaseException as error:
            self._finish(_death(error))
            raise

    def stop(self, ending: Ending = CLOSED) -> None:
        self.engine.stop(ending)
        self._runner.interrupt()

    def join(self, timeout: float) -> None:
        if role.hand_off is None:  # our own threads must not wait for each other
            deadline = time.monotonic() + timeout
            for thread in self._threads:  # the list may still grow, from threads that are earlier in it
                thread.join(deadline - time.monotonic())

    def _spawn(self, name: str, target: Callable[[], None]) -> None:
        self._threads.append(Thread(name, target))

    def _run(self, model: LoadedModel) -> None:
        role.hand_off = self.dispatcher.post
        ending = CLOSED
        try:
            core = EngineCore(self._runner, self._spawn, model.vocabulary, lambda: model.updater.revision)
            if model.tower is not None:
                self._spawn("vision", partial(self._encode_images, model.tower))
            # Made directly, so that the user's loop policy plays no part. Unlike epoll, poll keeps no state
            # in the kernel that a forked child would share.
            loop = asyncio.SelectorEventLoop(getattr(selectors, "PollSelector", selectors.SelectSelector)())
            loop.set_debug(False)
            try:
                loop.run_until_complete(self.engine.serve(core))
            finally:
                loop.close()
        except BaseException as error:
            ending = _death(error)
        finally:
            self._finish(ending)
        if (first := self.engine.ending.value) and first.error_type is EngineError:  # nobody may have been waiting
            _logger.error("%s", first.message)

    def _encode_images(self, tower: Deferred[Tower]) -> None:
        role.hand_off = self.dispatcher.post
        try:
            self.engine.image_encoder.run(tower, self._spawn)
        except BaseException as error:
            self.stop(_death(error))

    def _finish(self, ending: Ending) -> None:
        try:
            self.engine.stop(ending)
            self._runner.close()
        finally:
            self.finished.set(True)
            self.dispatcher.stop()


def _death(error: BaseException) -> Ending:
    why = f", because {error}" if isinstance(error, RunnerDiedError) else f" after {type(error).__name__}: {error}"
    message = f"The engine has stopped{why}. Call sideloop.load for a new handle."
    return Ending(error_type=EngineError, message=message, cause=error)
