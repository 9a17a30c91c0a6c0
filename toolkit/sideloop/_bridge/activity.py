"""What a handle is doing, for its view to list. It leads back to neither the handle nor its model."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from sideloop_engine.serving.mailbox import Mailbox
from sideloop_engine.system.latch import Latch, Listeners


class Activity:
    """Any thread may use it. Each change is one operation on a dict, so none needs a lock."""

    def __init__(self) -> None:
        self.requests: dict[Mailbox, str] = {}  # the unfinished ones, with what their callers hold
        self.batches: dict[Any, Callable[[], Any]] = {}  # each with what tells its progress
        self.started = Listeners()

    def add_request(self, mailbox: Mailbox, kind: str) -> None:
        self.requests[mailbox] = kind
        self._list_until(mailbox.ending, self.requests, mailbox)

    def add_batch(self, batch: Any, progress: Callable[[], Any], done: Latch[bool]) -> None:
        self.batches[batch] = progress
        self._list_until(done, self.batches, batch)

    def _list_until(self, end: Latch[Any], listing: dict[Any, Any], key: object) -> None:
        reference = weakref.ref(key)  # which holds the latch

        def remove() -> None:
            listing.pop(reference(), None)

        end.listeners.add(remove)
        if end.is_set():
            remove()
        self.started.notify()
