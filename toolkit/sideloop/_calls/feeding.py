"""Keeping the engine full from a long series of requests, on the caller's own thread."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from sideloop_engine.errors import OverloadedError
from sideloop_engine.serving.mailbox import Mailbox
from sideloop_engine.system.latch import Listeners

from .._bridge.waiting import wait
from .starting import Prepared, Starter

K = TypeVar("K")

_RETRY_SECONDS = 0.05


def run_all(
    starter: Starter, work: Iterable[tuple[K, Callable[[float], Prepared]]], take: Callable[[K, Mailbox], None]
) -> None:
    """`work` is read only as there is room, and `take` gets each request as it ends. Any error cancels the rest."""
    window = 2 * starter.model().scheduling.max_num_seqs  # so that a freed seat never waits for this thread
    running: dict[Mailbox, K] = {}
    changed = Listeners()

    def try_to_start(key: K, prepare: Callable[[float], Prepared]) -> bool:
        held: list[Mailbox] = []

        def hold(mailbox: Mailbox) -> Mailbox:
            running[mailbox] = key  # before it is submitted, so that no interrupt can leave it running
            held.append(mailbox)
            mailbox.ending.listeners.add(changed.notify)
            return mailbox

        try:
            starter.start(prepare, hold)
        except OverloadedError:
            if not held:  # by adapters, which no wait need mend
                raise
            del running[held[0]]
            return False
        return True

    def ended() -> list[Mailbox]:
        return [mailbox for mailbox in running if mailbox.ending.is_set()]

    def collect(timeout: float | None = None) -> None:
        wait(lambda: bool(ended()), [changed], timeout)
        for mailbox in ended():
            key = running.pop(mailbox)
            if error := mailbox.error():
                raise error
            take(key, mailbox)

    try:
        for key, prepare in work:
            while not try_to_start(key, prepare):
                collect(_RETRY_SECONDS)
            collect(None if len(running) >= window else 0)
        while running:
            collect()
    finally:
        for mailbox in running:
            mailbox.cancel()
