"""A reply as stretches of reasoning, of text and of one call: Anthropic's blocks, and OpenAI's items."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import sideloop


class Segment:
    def __init__(self, first: sideloop.Event, position: int = 0) -> None:
        self.kind, self.call_id, self.name, self.position = first.kind, first.call_id, first.name, position
        self.pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def takes(self, event: sideloop.Event) -> bool:
        return (event.kind, event.call_id) == (self.kind, self.call_id)

    def arguments(self) -> Any:
        """A call's, or None while they are not whole."""
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            return None


Step = tuple[Literal["open", "grow", "close"], Segment]


class Segments:
    """Of one completion."""

    def __init__(self) -> None:
        self.all: list[Segment] = []

    def steps(self, events: Iterable[sideloop.Event], finished: bool) -> Iterator[Step]:
        """A segment opens empty, and has grown by its last piece."""
        for event in events:
            if not self.all or not self.all[-1].takes(event):
                yield from self._close()
                self.all.append(Segment(event, len(self.all)))
                yield "open", self.all[-1]
            if event.text:
                self.all[-1].pieces.append(event.text)
                yield "grow", self.all[-1]
        if finished:
            yield from self._close()

    def _close(self) -> Iterator[Step]:
        if self.all:
            yield "close", self.all[-1]
