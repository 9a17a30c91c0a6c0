"""The driver's sockets to its stages. Nothing here blocks without a deadline."""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import socket
import subprocess
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import IO

from ..runners.base import RunnerDiedError
from . import wire
from .wire import Message

TICK_SECONDS = 0.1
_BLAME_SECONDS = 0.5  # for a stage that has died to show it, after its neighbour has complained


class LocalWorker:
    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self.process, self._log, self._parent = process, log, os.getpid()

    def last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.2)
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        status = self.process.returncode
        if status is None:
            return "closed its connection"
        return f"was killed by signal {-status}" if status < 0 else ": ".join([f"exited with status {status}", *lines])

    def end(self) -> None:
        if os.getpid() == self._parent:
            self.process.kill()  # it holds nothing worth saving, and may be frozen
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(2)
        self._log.close()


class Link:
    """One stage's connection. Every request gets one reply, in order."""

    def __init__(self, connection: socket.socket, name: str, local: LocalWorker | None) -> None:
        self.connection, self.name, self.local = connection, name, local
        self.replies: deque[Message] = deque()
        self.num_asked = self.num_answered = 0
        self.silence = 0.0
        self.waits_for_input = False
        self.unsent: deque[memoryview] = deque()
        self._unframer = wire.Unframer(math.inf)

    def send(self, message: Message, *, answered: bool = True) -> None:
        self.num_asked += answered
        self.unsent.append(memoryview(wire.frame(message)))
        with contextlib.suppress(OSError):  # the next wait meets it again
            self.write()

    def write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.unsent:
                self.unsent[0] = self.unsent[0][self.connection.send(self.unsent[0]) :]
                if not self.unsent[0]:
                    self.unsent.popleft()

    def read(self) -> list[Message]:
        try:
            received = self.connection.recv(2**20)
        except BlockingIOError:
            return []
        if not received:
            raise ConnectionError("closed its connection")
        return list(self._unframer.feed(received))


_open_links: weakref.WeakSet[Links] = weakref.WeakSet()


class Links:
    """One thread at a time uses it, but for `interrupt`."""

    def __init__(self, links: list[Link]) -> None:
        self.links = links
        self._interrupted = False
        self.close = weakref.finalize(self, _close, links)
        self.close.atexit = False
        _open_links.add(self)

    def replies(self, patience: float, between: Callable[[], None] = lambda: None) -> list[Message]:
        """Each stage's next reply. One that owes a reply may be silent for `patience` seconds."""
        while not all(link.replies for link in self.links):
            between()
            self._exchange(patience)
        return [link.replies.popleft() for link in self.links]

    def check(self) -> None:
        if complaint := self._poll(0):
            raise RunnerDiedError(complaint)

    def _exchange(self, patience: float) -> None:
        started, complaint = time.monotonic(), self._poll()
        # A stretch in which this process itself stood still is not the stages' fault.
        elapsed = min(time.monotonic() - started, 2 * TICK_SECONDS)
        if complaint:
            while time.monotonic() < started + _BLAME_SECONDS:
                self._poll()
            raise RunnerDiedError(complaint)
        for link in sorted(self.links, key=lambda link: link.waits_for_input):  # a mute one is the likelier cause
            link.silence = link.silence + elapsed if link.num_answered < link.num_asked else 0.0
            if link.silence > patience:
                fault = "is cut off from another stage" if link.waits_for_input else "is frozen or cut off"
                raise RunnerDiedError(f"{link.name} {fault}: nothing came for {patience:g} seconds")

    def _poll(self, seconds: float = TICK_SECONDS) -> str | None:
        """Move what bytes can be moved. Returns any stage's report that it cannot go on."""
        complaint = None
        with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
            for number, link in enumerate(self.links):
                selector.register(
                    link.connection, selectors.EVENT_READ | selectors.EVENT_WRITE * bool(link.unsent), number
                )
            ready = selector.select(seconds)
        if self._interrupted:
            raise RunnerDiedError("the pipeline was stopped")
        for key, _ in ready:
            link = self.links[key.data]
            try:
                messages = link.read()
                link.write()
            except (OSError, ValueError) as error:
                fate = link.local.last_words() if link.local else f"is gone ({error})"
                raise RunnerDiedError(f"{link.name} {fate}") from None
            for message in messages:
                if message["kind"] == "broken":
                    complaint = f"{link.name} {message['reason']}"
                else:
                    self._take(key.data, message)
        return complaint

    def _take(self, number: int, message: Message) -> None:
        link = self.links[number]
        if message["kind"] != "alive":
            link.replies.append(message)
            link.num_answered += 1
        # Waiting for activations that the stage before has already sent, or to be linked up, is no sign of health.
        link.waits_for_input = bool(message.get("joining")) or (
            bool(message.get("receiving")) and self.links[number - 1].num_answered > link.num_answered
        )
        if not link.waits_for_input:
            link.silence = 0.0

    def interrupt(self) -> None:
        self._interrupted = True


def _close(links: list[Link]) -> None:
    for link in links:
        link.connection.close()
        if link.local:
            link.local.end()


def _close_after_fork() -> None:
    """A worker learns of its driver's death when the socket closes, so no child may keep that open."""
    for links in list(_open_links):
        links.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_after_fork)
