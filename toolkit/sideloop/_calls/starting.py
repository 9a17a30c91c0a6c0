"""The one way in which a request reaches the engine: it is prepared, which may be slow, and then launched."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from sideloop_engine.errors import SideloopError
from sideloop_engine.serving.mailbox import Mailbox
from sideloop_engine.vision.images import ImageReader

from .._bridge.activity import Activity
from .._bridge.background import BackgroundTask, OverdueError
from .._bridge.dispatcher import Dispatcher
from .._bridge.future import RequestFuture
from .._bridge.host import Host, leave_quietly_at_exit
from .._bridge.off_loop import off_the_loop
from . import branches, requests
from .settings import check_settings, sampling_params

if TYPE_CHECKING:
    from sideloop_engine.loading.fingerprints import Fingerprint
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
    """All that a call needs of a handle. The engine runs for as long as this is held. Any thread may use it."""

    def __init__(self, host: Host) -> None:
        self._host, self._numbers, self.model = host, itertools.count(1), host.model
        model = host.model()  # these three outlast a close
        self.model_name, self.context_length, self.images = model.name, model.rules.context_length, model.images
        self.activity = Activity()
        weakref.finalize(self, host.drain).atexit = False

    def check_open(self) -> None:
        self._host.loop_thread().engine.check_open()

    @property
    def has_open_requests(self) -> bool:
        return self._host.loop_thread().engine.has_open_requests

    def dispatcher(self) -> Dispatcher:
        return self._host.loop_thread().dispatcher

    def generation(
        self, prompt: object, params: object, settings: Mapping[str, Any], streamed: bool = False
    ) -> Callable[[float], Prepared]:
        make = partial(requests.generation, prompt)
        return lambda started: self.prepare(make, check_settings(params, settings), started, streamed)

    def resolved(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """With the model's defaults, for a page's controls to start from."""
        return self.model().rules.resolve(sampling_params(check_settings(None, settings))).given()

    def history_reader(self, settings: Mapping[str, Any]) -> ImageReader:
        allowed = settings.get("allow_local_images")
        return self.images.reader(True if allowed is None else allowed, bounded=False)

    def fingerprint(self) -> Fingerprint:
        """How a checkpoint knows the model as it is now."""
        finish = partial(BackgroundTask.result, ending=self._host.loop_thread().engine.ending)
        self._refresh_weights(finish, is_in_use=lambda: False)
        fingerprint: Fingerprint = finish(BackgroundTask(self.model().fingerprint, "The weights could not be read."))
        return fingerprint

    def start(self, prepare: Callable[[float], Prepared], reader: Callable[[Mailbox], T]) -> T:
        """`prepare` gets the time of the call, from which a timeout counts."""
        with _quiet_at_exit():
            started = time.monotonic()
            return self._launch(prepare(started), started, reader)

    async def astart(self, prepare: Callable[[float], Prepared], reader: Callable[[Mailbox], T]) -> T:
        with _quiet_at_exit():
            started = time.monotonic()
            self.check_open()  # at exit there may be no thread to be had
            return self._launch(await off_the_loop(partial(prepare, started)), started, reader)

    def prepare(self, make: MakeRequest, given: Mapping[str, Any], started: float, streamed: bool = False) -> Prepared:
        engine, timeout = self._host.loop_thread().engine, given.get("timeout", math.inf)
        engine.check_open()
        request_id = str(given.get("request_id", f"{os.getpid():x}-{next(self._numbers)}"))
        request = requests.with_inside(make(self.model(), request_id, given), self.model(), given)
        mailbox = Mailbox(request, given.get("cache_salt", ""))
        mailbox.streamed = streamed
        try:
            finish = partial(BackgroundTask.result, deadline=started + timeout, ending=engine.ending)
            self._refresh_weights(finish, is_in_use=lambda: engine.has_open_requests)
            mailbox.adapter = requests.find_adapter(self.model(), given.get("lora"), finish)
        except OverdueError:  # it then times out without having run
            return Prepared(mailbox, timeout, is_overdue=True)
        self.model().check_servable(mailbox.request, mailbox.adapter)
        if not self.model().reuses_prefixes:
            mailbox.prefix_nonce = os.urandom(16)
        branches.remember(self, mailbox, given)
        return Prepared(mailbox, timeout, is_overdue=False)

    def follow_optimizer(self) -> None:
        """Read again all that takes gradients. Unlike `update_weights`, this leaves a frozen base model as packed."""
        weights = self.model().updater
        weights.is_stale()  # on a GPU, this waits for the optimizer step that the caller has queued
        refresh = partial(weights.refresh, was_trained=True)
        BackgroundTask(refresh, NOT_UPDATED).result(ending=self._host.loop_thread().engine.ending)

    def _refresh_weights(self, finish: Callable[[BackgroundTask[Any]], Any], is_in_use: Callable[[], bool]) -> None:
        weights = self.model().updater
        if weights.is_stale(is_in_use):
            finish(BackgroundTask(weights.refresh, NOT_UPDATED))

    def _launch(self, prepared: Prepared, started: float, reader: Callable[[Mailbox], T]) -> T:
        mailbox, thread = prepared.mailbox, self._host.loop_thread()
        try:
            result = reader(mailbox)
            if not prepared.is_overdue:
                thread.engine.submit(mailbox)
            if prepared.timeout < math.inf:
                thread.dispatcher.time_out(mailbox, prepared.timeout, started)
            if result is not mailbox:  # as for a batch's rows, which are listed together
                self.activity.add_request(mailbox, _kind(mailbox, result))
            return result
        except BaseException:
            mailbox.cancel()  # an interrupt must not leave a request that nobody holds
            raise


def _kind(mailbox: Mailbox, reader: object) -> str:
    return "Future" if isinstance(reader, RequestFuture) else "Stream" if mailbox.streamed else "Call"


class HasStarter:
    """A handle, as the layers below it see one."""

    def __init__(self, starter: Starter) -> None:
        self._starter = starter


def starter_of(handle: HasStarter) -> Starter:
    return handle._starter  # noqa: SLF001


@contextlib.contextmanager
def _quiet_at_exit() -> Iterator[None]:
    try:
        yield
    except SideloopError:
        leave_quietly_at_exit()
        raise
