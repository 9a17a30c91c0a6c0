"""A handle, and what is running on it."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from sideloop_engine.serving.mailbox import Mailbox
from sideloop_engine.system.latch import Listeners

from .._bridge.activity import Activity
from . import markup
from .scene import Scene, stop_button

_MOST_LISTED = 20


def _key(running: object) -> str:
    """A click may come late, when another request has the same address."""
    return f"{id(running)} {running.request.id if isinstance(running, Mailbox) else ''}"


def _request_row(mailbox: Mailbox, kind: str) -> list[str]:
    completions, request = mailbox.view()[0], mailbox.request
    count = sum(completion.num_tokens for completion in completions)
    state = f"{count:,} token{'s' * (count != 1)}" if count else "reading" if mailbox.started.is_set() else "waiting"
    if request.continuations:  # a part of a score would be a wrong one
        return ["", *markup.cells((kind, state, ""))]
    return [stop_button(_key(mailbox), kind), *markup.cells((kind, state, completions[0].text))]


class HandleScene(Scene):
    """It holds the handle weakly, and lasts for as long as that is open or its work goes on."""

    def __init__(self, handle: Any, description: str, activity: Activity, closed: Listeners) -> None:
        self._name, self._description, self._activity, self._closed = handle.model_name, description, activity, closed
        self._dropped = dropped = Listeners()
        self._handle = weakref.ref(handle, lambda _: dropped.notify())
        self._was_busy = False  # as last drawn

    def html(self, *, live: bool) -> str:
        heading = f"<b>{markup.plain_html(self._name)}</b>{markup.faint(self._state())}"
        if not live or self.is_over():
            return heading
        batches, requests = self._activity.batches.copy(), self._activity.requests.copy()
        self._was_busy = bool(batches or requests)
        rows = [
            [stop_button(_key(batch), "Batch"), *markup.cells(("Batch", now.summary(), now.notes.prompts.get(0, "")))]
            for batch, now in ((batch, progress()) for batch, progress in batches.items())
        ]
        rows += itertools.starmap(_request_row, itertools.islice(requests.items(), _MOST_LISTED))
        if not rows:
            return heading + markup.faint("Nothing is running.")
        others = len(requests) - _MOST_LISTED
        return heading + markup.table_html((), rows, 3) + (markup.faint(f"And {others:,} more.") if others > 0 else "")

    def text(self) -> str:
        return f"<sideloop.Handle {self._name!r}: {self._state()}>"

    def version(self) -> object:
        return object() if self.is_moving() else self._state()

    def is_over(self) -> bool:
        return not self._is_open() and not self._is_busy()

    def is_moving(self) -> bool:
        return self._was_busy or self._is_busy()

    def sources(self) -> list[Listeners]:
        return [self._activity.started, self._closed, self._dropped]

    def act(self, message: Any) -> None:
        for running in [*self._activity.batches.copy(), *self._activity.requests.copy()]:
            if _key(running) == message["stop"]:
                running.cancel()

    def _is_busy(self) -> bool:
        return bool(self._activity.requests or self._activity.batches)

    def _is_open(self) -> bool:
        handle = self._handle()
        return handle is not None and not handle.closed

    def _state(self) -> str:
        return self._description if self._is_open() or self._is_busy() else "closed"
