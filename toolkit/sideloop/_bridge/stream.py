"""A reply in the making, for sync and async readers alike."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from sideloop_engine.outputs import Event, PromptProgress, RequestOutput
from sideloop_engine.serving.mailbox import Mailbox

from .events import EventReader
from .mailbox_waits import await_for, raise_if_failed, wait_for

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
_NOTHING = slice(0, 0)


def _answer(mailbox: Mailbox) -> str:
    return mailbox.texts(mailbox.view()[0][0])[1]


def _version(mailbox: Mailbox) -> int:
    completions, ended = mailbox.view()
    return sum(completion.num_tokens for completion in completions) + ended


class _Cursor:
    """A reader's place in something that only grows. Each stretch goes to one reader, however many share this."""

    def __init__(self, mailbox: Mailbox, size: Callable[[Mailbox], int]) -> None:
        self._mailbox, self._size, self._place = mailbox, size, 0

    def skip_to(self, place: int) -> None:
        self._place = max(self._place, place)

    def _has_more(self) -> bool:
        return self._size(self._mailbox) > self._place

    def _take(self) -> slice | None:
        """The new stretch, which may be empty. None at the end."""
        ended = self._mailbox.ending.is_set()
        size = self._size(self._mailbox)
        start = self._place
        if size > start:  # no call between reading and writing the place, so no other thread gets in
            self._place = size
            return slice(start, size)
        if not ended:
            return _NOTHING
        raise_if_failed(self._mailbox)
        return None

    def next(self, timeout: float | None = None) -> slice | None:
        while True:
            in_time = wait_for(self._mailbox, self._has_more, timeout)
            if (stretch := self._take()) is not _NOTHING or not in_time:
                return stretch

    async def anext(self) -> slice | None:
        while True:
            await await_for(self._mailbox, self._has_more)
            if (stretch := self._take()) is not _NOTHING:
                return stretch


class Updates(Generic[T]):
    """An iterator for `for` and `async for`. Either way to take the next update gives None at the end."""

    def __init__(
        self, take: Callable[[], Any], atake: Callable[[], Awaitable[Any]], present: Callable[[Any], T]
    ) -> None:
        self._take, self._atake, self._present = take, atake, present

    def __iter__(self) -> Updates[T]:
        return self

    def __next__(self) -> T:
        if (update := self._take()) is None:
            raise StopIteration
        return self._present(update)

    def __aiter__(self) -> Updates[T]:
        return self

    async def __anext__(self) -> T:
        if (update := await self._atake()) is None:
            raise StopAsyncIteration
        return self._present(update)


def _text_cursor(mailbox: Mailbox) -> _Cursor:
    return _Cursor(mailbox, lambda box: len(_answer(box)))


class MailboxStream(Updates[str]):
    """All of a `Stream` but its display. A slow reader gets fewer, larger updates."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._cursor = mailbox, _text_cursor(mailbox)
        self._events = EventReader(mailbox)
        super().__init__(self._cursor.next, self._cursor.anext, lambda stretch: _answer(mailbox)[stretch])

    @property
    def request_id(self) -> str:
        return self._mailbox.request.id

    @property
    def text(self) -> str:
        """The answer so far, whether or not it has been read."""
        return _answer(self._mailbox)

    @property
    def reasoning(self) -> str:
        """The model's thinking so far."""
        return self._mailbox.texts(self._mailbox.view()[0][0])[0]

    @property
    def prompt_progress(self) -> PromptProgress | None:
        """How far the model has read the prompt. None while the request waits, and from its first token on."""
        return self._mailbox.prompt_progress()

    def texts(self) -> Updates[str]:
        """The whole answer so far, each time that it grows."""
        cursor = _text_cursor(self._mailbox)
        return Updates(cursor.next, cursor.anext, lambda stretch: self.text[: stretch.stop])

    def outputs(self) -> Updates[RequestOutput]:
        """A snapshot of every completion, each time that there are new tokens. The last one is `finished`."""
        cursor = _Cursor(self._mailbox, _version)

        def snapshot(_: slice) -> RequestOutput:
            output = self._mailbox.output()
            cursor.skip_to(sum(len(completion.token_ids) for completion in output.outputs) + output.finished)
            if output.finished:
                raise_if_failed(self._mailbox)
            return output

        return Updates(cursor.next, cursor.anext, snapshot)

    def events(self) -> Updates[Event]:
        """Every completion's reasoning, text and calls, piece by piece from their start."""
        cursor, reader, due = _Cursor(self._mailbox, _version), EventReader(self._mailbox), deque[Event]()

        def take() -> Event | None:
            while not due and cursor.next() is not None:
                due.extend(reader.take())
            return due.popleft() if due else None

        async def atake() -> Event | None:
            while not due and await cursor.anext() is not None:
                due.extend(reader.take())
            return due.popleft() if due else None

        return Updates(take, atake, self._unchanged)

    def _unchanged(self, event: Event) -> Event:
        """A method, so that the iterator holds the stream, which cancels when it is dropped."""
        return event

    def new_events(self) -> list[Event]:
        """Those since the last call, without waiting."""
        return self._events.take()

    def snapshot(self) -> RequestOutput:
        """Every completion so far, without waiting."""
        return self._mailbox.output()

    def read(self, timeout: float | None = None) -> str | None:
        """The next text, "" if none comes within `timeout` seconds, or None at the end."""
        stretch = self._cursor.next(timeout)
        return None if stretch is None else self._present(stretch)

    def result(self, timeout: float | None = None) -> RequestOutput:
        """Wait for the end. A TimeoutError from this wait leaves the request running."""
        if not wait_for(self._mailbox, timeout=timeout):
            raise TimeoutError(f"Request {self.request_id} is still running after a wait of {timeout} seconds.")
        raise_if_failed(self._mailbox)
        return self._mailbox.output()

    async def _result(self) -> RequestOutput:
        await await_for(self._mailbox)
        return self.result()

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        return self._result().__await__()

    def cancel(self) -> None:
        """Stop the request without waiting. The stream then ends normally, with finish_reason "abort"."""
        if self._mailbox.process_id == os.getpid():
            self._mailbox.cancel()

    def close(self) -> None:
        self.cancel()

    async def aclose(self) -> None:
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if not self._mailbox.ending.is_set():
            self.cancel()

    def __repr__(self) -> str:
        (first, *_), ended = self._mailbox.view()
        state = "failed" if self._mailbox.error() else first.finish_reason if ended else "running"
        return f"<sideloop.Stream {self.request_id}: {state}, {first.num_tokens} tokens>"


def mailbox_of(stream: MailboxStream) -> Mailbox:
    return stream._mailbox  # noqa: SLF001
