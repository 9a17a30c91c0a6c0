"""The async engine: an inbox that any thread may write to, and the loop that drives the step function."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from sideloop_kernels.c_queue import SimpleQueue

from ..errors import EngineError, OverloadedError
from ..outputs import Stats
from ..runners.base import RunnerDiedError
from ..system.latch import Latch
from .core import EngineCore
from .image_encoder import ImageEncoder
from .mailbox import Ending, Mailbox


class Engine:
    """`serve` runs on the engine's thread. Every other method is for any thread, takes no lock and never waits."""

    def __init__(self, total_blocks: int, max_queued_requests: int) -> None:
        self.ending: Latch[Ending] = Latch()
        self.image_encoder = ImageEncoder()
        self._max_queued_requests = max_queued_requests
        self._inbox: SimpleQueue[Mailbox] = SimpleQueue()  # each mailbox arrives when submitted and when ended
        self._unfinished: set[Mailbox] = set()  # from submit until the loop has let go of it
        self._open: set[Mailbox] = set()  # from submit until it ends, which a cancel does sooner
        self._stats = Stats(total_blocks=total_blocks)
        self._wake_loop: Callable[[], object] | None = None  # set while the loop sleeps
        self._draining = False
        self._sleep_orders: dict[Latch[Ending], set[Mailbox]] = {}  # each with the requests that it waits for

    def submit(self, mailbox: Mailbox) -> None:
        self.check_open()
        if len(self._open) >= self._max_queued_requests:
            raise OverloadedError(
                f"{len(self._open):,} requests are unfinished, which is the limit. "
                "Wait for some to end, or load with a higher max_queued_requests."
            )
        mailbox.ending.listeners.add(partial(self._on_end, weakref.ref(mailbox)))
        self._open.add(mailbox)
        self._unfinished.add(mailbox)
        self.image_encoder.prepare(mailbox, self._post)
        if self.ending.is_set():  # `stop` may have swept the set just before this joined it
            self.stop(Ending())

    def check_open(self) -> None:
        if (ending := self.ending.value) and (error := ending.error()):
            raise error

    def stop(self, ending: Ending) -> None:
        """End every request, now, and refuse later ones. The first call's `ending` holds."""
        ending = self.ending.set(ending)
        self.image_encoder.stop()
        for mailbox in self._unfinished.copy():
            mailbox.ending.set(ending)
            self._unfinished.discard(mailbox)
        self._wake()

    def drain(self) -> None:
        """Make `serve` return once no request is left."""
        self._draining = True
        self._wake()

    @contextlib.contextmanager
    def ordering_sleep(self) -> Iterator[Latch[Ending]]:
        """Give back the memory once the unfinished requests have ended, unless a later one needs it by then."""
        done: Latch[Ending] = Latch()
        try:
            self._sleep_orders[done] = self._unfinished.copy()
            self._wake()
            yield done
        finally:
            self._sleep_orders.pop(done, None)

    @property
    def has_open_requests(self) -> bool:
        """Unlike `stats`, this leaves out a request from the moment that it ends."""
        return not all(mailbox.ending.is_set() for mailbox in self._open.copy())

    def stats(self) -> Stats:
        stats = self._stats
        if self.ending.is_set():
            return dataclasses.replace(stats, running=0, waiting=0, used_blocks=0)
        return dataclasses.replace(stats, waiting=max(0, len(self._unfinished) - stats.running))

    def _on_end(self, reference: Callable[[], Mailbox | None]) -> None:
        self._open.discard(mailbox := reference())
        if mailbox in self._unfinished:
            self._post(mailbox)

    def _post(self, mailbox: Mailbox) -> None:
        self._inbox.put(mailbox)
        self._wake()

    def _wake(self) -> None:
        if wake := self._wake_loop:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                wake()

    async def serve(self, core: EngineCore) -> None:
        """Step until stopped or drained. Between steps it does not poll for I/O, which would give up the GIL."""
        try:
            while not self.ending.is_set():
                self._read_inbox(core)
                if self._sleep_orders:
                    self._obey_sleep_orders(core)
                if core.busy:
                    self._settle(core, await core.step())
                elif self._draining and not self._unfinished:
                    return
                else:
                    await self._idle(core.alarms())
        finally:
            self._inbox = SimpleQueue()

    def _read_inbox(self, core: EngineCore) -> None:
        ended = []
        for _ in range(count := self._inbox.qsize()):  # later arrivals wait, so that a flood cannot stop the steps
            mailbox = self._inbox.get()
            if ending := mailbox.ending.value:
                core.remove(mailbox)
                ended.append((mailbox, ending))
            else:
                try:
                    core.add(mailbox)
                except Exception as error:
                    message = f"Request {mailbox.request.id} could not start: {type(error).__name__}: {error}"
                    ended.append((mailbox, Ending(False, EngineError, message, error)))
        if count:
            self._settle(core, ended)

    def _settle(self, core: EngineCore, ended: list[tuple[Mailbox, Ending]]) -> None:
        # Stats first: a caller who has a result must find its blocks returned.
        self._stats = core.stats()
        if not core.busy:
            core.rest()
        for mailbox, ending in ended:
            self._unfinished.discard(mailbox)
            mailbox.adapter, mailbox.embeddings = None, {}
            mailbox.ending.set(ending)

    def _due_sleep_orders(self) -> list[Latch[Ending]]:
        orders = self._sleep_orders.copy().items()
        return [done for done, awaited in orders if not done.is_set() and awaited.isdisjoint(self._unfinished)]

    def _obey_sleep_orders(self, core: EngineCore) -> None:
        if core.busy and not core.requests:  # cancelled work is still in flight
            return
        for done in self._due_sleep_orders():
            try:
                if not core.requests:
                    core.sleep()
            except RunnerDiedError:
                raise
            except Exception as error:
                done.set(Ending(False, EngineError, f"The memory could not be given back: {error}", error))
            done.set(Ending())

    async def _idle(self, alarms: Sequence[socket.socket]) -> None:
        woken, loop = asyncio.Event(), asyncio.get_running_loop()
        self._wake_loop = partial(loop.call_soon_threadsafe, woken.set)
        # Checked after the line above, so that whoever comes later sees a way to wake the loop.
        drained = self._draining and not self._unfinished
        if self._inbox.empty() and not (self.ending.is_set() or drained or self._due_sleep_orders()):
            for alarm in alarms:
                loop.add_reader(alarm, woken.set)
            await woken.wait()
            for alarm in alarms:
                loop.remove_reader(alarm)
        self._wake_loop = None
