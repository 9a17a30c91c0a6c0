"""The thread on which requests wait for their images' embeddings, so that no step does."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from sideloop_kernels.c_queue import SimpleQueue

from ..errors import EngineError
from ..runners.base import Spawn
from ..system.deferred import Deferred
from ..vision.layout import PlacedImage
from .mailbox import Ending, Mailbox

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ..vision.tower import Tower

_CACHE_BYTES = 256 * 2**20


class _Unwanted(BaseException):
    """Unwinds the tower, past any handler that catches Exception."""


class _Key(NamedTuple):
    """How soon a reply starts shows whether its image was known, so requests share one only with the same salt."""

    salt_digest: bytes
    image_digest: bytes


@dataclass
class _Entry:
    embeddings: NDArray[Any]
    last_used: float


class ImageEncoder:
    """`run` has a thread of its own. Any thread may call the other methods, which take no lock."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[tuple[Mailbox, Callable[[Mailbox], None]] | None] = SimpleQueue()
        self._waiting: dict[Mailbox, Callable[[Mailbox], None]] = {}
        self._cache: dict[_Key, _Entry] = {}
        self._stopped = False

    def prepare(self, mailbox: Mailbox, then: Callable[[Mailbox], None]) -> None:
        """Call `then` once the mailbox has all its embeddings: at once, if no image of it is new."""
        if self._first_missing(mailbox):
            self._inbox.put((mailbox, then))
        else:
            then(mailbox)

    def stop(self) -> None:
        self._stopped = True
        self._inbox.put(None)

    def run(self, deferred: Deferred[Tower], spawn: Spawn) -> None:
        tower, stack = None, contextlib.ExitStack()
        try:
            while not self._stopped:
                self._read_inbox(wait=not self._waiting)
                if tower is None and self._waiting:  # whoever placed an image in a prompt has made the tower
                    stack.enter_context((tower := deferred.get()).started(spawn))
                if tower is not None:
                    self._encode_next(tower)
        finally:
            stack.close()
            self._waiting.clear()
            self._cache.clear()
            self._inbox = SimpleQueue()

    def _first_missing(self, mailbox: Mailbox) -> PlacedImage | None:
        images = mailbox.request.prompt.images
        for image in images:
            if entry := self._cache.get(_Key(mailbox.salt_digest, image.digest)):
                entry.last_used, mailbox.embeddings[image.digest] = time.monotonic(), entry.embeddings
        return next((image for image in images if image.digest not in mailbox.embeddings), None)

    def _read_inbox(self, *, wait: bool = False) -> None:
        for _ in range(max(wait, self._inbox.qsize())):
            if arrival := self._inbox.get():
                self._waiting[arrival[0]] = arrival[1]
        self._waiting = {mailbox: then for mailbox, then in self._waiting.items() if not mailbox.ending.is_set()}

    def _wanting(self, key: _Key) -> list[Mailbox]:
        return [
            mailbox
            for mailbox in self._waiting
            if any(_Key(mailbox.salt_digest, image.digest) == key for image in mailbox.request.prompt.images)
        ]

    def _check_wanted(self, key: _Key) -> None:
        self._read_inbox()
        if self._stopped or not self._wanting(key):
            raise _Unwanted

    def _encode_next(self, tower: Tower) -> None:
        missing = {mailbox: self._first_missing(mailbox) for mailbox in self._waiting}
        for mailbox in [mailbox for mailbox, image in missing.items() if image is None]:
            self._waiting.pop(mailbox)(mailbox)
        first = min(self._waiting, key=lambda mailbox: mailbox.request.priority, default=None)
        if first is None or not (image := missing[first]):
            return
        key = _Key(first.salt_digest, image.digest)
        try:
            embeddings = tower.encode(image.picture, partial(self._check_wanted, key))
            if len(embeddings) != image.num_tokens:
                raise ValueError(f"the tower gave {len(embeddings)} embeddings for {image.num_tokens} tokens")
        except _Unwanted:
            return
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # a stored error must not hold the tower
            for mailbox in self._wanting(key):
                message = f"Request {mailbox.request.id} failed on an image with {type(error).__name__}: {error}"
                mailbox.ending.set(Ending(error_type=EngineError, message=message, cause=error))
            return
        while self._cache and sum(e.embeddings.nbytes for e in self._cache.values()) + embeddings.nbytes > _CACHE_BYTES:
            del self._cache[min(self._cache, key=lambda known: self._cache[known].last_used)]
        self._cache[key] = _Entry(embeddings, time.monotonic())
