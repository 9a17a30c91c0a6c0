"""A reader's place in each part of a request's replies."""

from __future__ import annotations

from collections.abc import Iterator

from sideloop_engine.outputs import Event
from sideloop_engine.serving.mailbox import Mailbox


class EventReader:
    """For one reader at a time."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._places: dict[tuple[int, object], int] = {}  # by completion, and by a kind or a call's number

    def take(self) -> list[Event]:
        return list(self._new_events())

    def _new(self, key: tuple[int, object], text: str) -> str:
        start = self._places.get(key, 0)
        self._places[key] = max(start, len(text))
        return text[start:]

    def _new_events(self) -> Iterator[Event]:
        for index, progress in enumerate(self._mailbox.view()[0]):
            reply = self._mailbox.reply(progress)
            begun: list[Event] = []
            fresh: list[Event] = []
            for number, call in enumerate(reply.calls):
                is_known = (index, number) in self._places
                # Its last brace waits until it is valid, so the fragments of one that is not never join to JSON.
                shown = call.json if call.arguments is not None else call.json.removesuffix("}")
                if not call.is_broken and ((fragment := self._new((index, number), shown)) or not is_known):
                    event = Event("tool_call", fragment, index, self._mailbox.call_id(index, number), call.name)
                    (begun if is_known else fresh).append(event)
            if reasoning := self._new((index, "reasoning"), reply.reasoning):
                yield Event("reasoning", reasoning, index)
            yield from begun  # so that no text comes between one call's fragments
            if text := self._new((index, "text"), reply.text):
                yield Event("text", text, index)
            yield from fresh
