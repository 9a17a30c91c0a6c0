"""The one way in which a request reaches the engine: it is prepared, which may be slow, and then launched."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from sideloop_engine.errors import SideloopError
from sideloop_engine.serving.mailbox import Mailbox

from .._bridge.background import BackgroundTask, OverdueError
from .._bridge.host import Host, leave_quietly_at_exit
from .._bridge.off_loop import off_the_loop
from . import requests

if TYPE_CHECKING:
    from sideloop_engine.loading.loader import LoadedModel
    from sideloop_engine.serving.request import Request

    MakeRequest = Callable[[LoadedModel, str, Mapping[str, Any]], Request]  # from the model, an id and the settings

T = TypeVar("T")
NOT_UPDATED = "The weights could not be updated."


class Prepared(NamedTuple):
    """Nothing knows of it yet, so it may simply be dropped."""

    mailbox: Mailbox
    timeout: float
    is_overdue: bool


class Starter:
    """Any thread may call any method."""

    def __init__(self, host: Host) -> None:
        self._host, self._numbers = host, itertools.count(1)

    def start(self, prepare: Callable[[float], Prepared], reader: Callable[[Mailbox], T]) -> T:
        """`prepare` gets the time of the call, from which a timeout counts."""
        with _quiet_at_exit():
            started = time.monotonic()
            return self._launch(prepare(started), started, reader)

    async def astart(self, prepare: Callable[[float], Prepared], reader: Callable[[Mailbox], T]) -> T:
        with _quiet_at_exit():
            started = time.monotonic()
            self._host.loop_thread().engine.check_open()  # at exit there may be no thread to be had
            return self._launch(await off_the_loop(partial(prepare, started)), started, reader)

    def prepare(self, make: MakeRequest, given: Mapping[str, Any], started: float, streamed: bool = False) -> Prepared:
        engine, timeout = self._host.loop_thread().engine, given.get("timeout", math.inf)
        engine.check_open()
        request_id = str(given.get("request_id", f"{os.getpid():x}-{next(self._numbers)}"))
        mailbox = Mailbox(make(self._host.model(), request_id, given))
        mailbox.streamed = streamed
        try:
            finish = partial(BackgroundTask.result, deadline=started + timeout, ending=engine.ending)
            self.refresh_weights(finish)
            mailbox.adapter = requests.find_adapter(self._host.model(), given.get("lora"), finish)
        except OverdueError:  # it then times out without having run
            return Prepared(mailbox, timeout, is_overdue=True)
        if not self._host.model().reuses_prefixes:
            mailbox.cache_salt = os.urandom(16)
        return Prepared(mailbox, timeout, is_overdue=False)

    def refresh_weights(self, finish: Callable[[BackgroundTask[Any]], Any] = BackgroundTask.result) -> None:
        weights = self._host.model().updater
        if weights.is_stale():
            finish(BackgroundTask(weights.refresh, NOT_UPDATED))

    def _launch(self, prepared: Prepared, started: float, reader: Callable[[Mailbox], T]) -> T:
        mailbox, thread = prepared.mailbox, self._host.loop_thread()
        try:
            result = reader(mailbox)
            if not prepared.is_overdue:
                thread.engine.submit(mailbox)
            if prepared.timeout < math.inf:
                thread.dispatcher.time_out(mailbox, prepared.timeout, started)
            return result
        except BaseException:
            mailbox.cancel()  # an interrupt must not leave a request that nobody holds
            raise


@contextlib.contextmanager
def _quiet_at_exit() -> Iterator[None]:
    try:
        yield
    except SideloopError:
        leave_quietly_at_exit()
        raise
