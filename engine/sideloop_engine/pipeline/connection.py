"""A worker's connection to its driver. The process ends with it."""

from __future__ import annotations

import contextlib
import math
import os
import queue
import socket
import sys
import threading
import time
from typing import NoReturn

from . import wire
from .wire import Message

_BEAT_SECONDS = 0.25


def leave(status: int, reason: str = "") -> NoReturn:
    """At once, since the main thread may be in a kernel or waiting for a stage that is gone."""
    with contextlib.suppress(OSError):
        print(f"sideloop: {reason}" if reason else "", end="\n" * bool(reason), file=sys.stderr, flush=True)
    os._exit(status)


class DriverConnection:
    """One thread reads, and another tells the driver that we are alive, but only while there is work."""

    def __init__(self, connection: socket.socket) -> None:
        self.host: str = connection.getsockname()[0]
        self.receiving = False  # the main thread waits for the stage before
        self.joining = False  # or to be linked up with its neighbours
        self._connection, self._sending, self._busy = connection, threading.Lock(), threading.Event()
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        for target in (self._read, self._beat):
            threading.Thread(target=target, daemon=True).start()

    def next_order(self) -> Message:
        self._busy.clear()
        order = self._orders.get()
        self._busy.set()
        return order

    def send(self, message: Message) -> None:
        with self._sending, contextlib.suppress(OSError):  # the reader meets it too
            self._connection.sendall(wire.frame(message))

    def _read(self) -> None:
        unframer, heard = wire.Unframer(math.inf), time.monotonic()
        try:
            while received := self._connection.recv(2**20):
                messages = list(unframer.feed(received))
                for message in messages:
                    if message["kind"] == "refused":
                        leave(1, f"The driver refused this worker: {message['reason']}.")
                    self._orders.put(message)
                if not messages and time.monotonic() > heard + _BEAT_SECONDS:  # a large message on a slow link
                    self.send({"kind": "alive"})
                    heard = time.monotonic()
        except ConnectionResetError:
            pass
        except Exception as error:  # whatever it is, nobody else would notice the driver leave
            leave(1, f"The connection to the driver was lost: {error}")
        leave(0)

    def _beat(self) -> None:
        while self._busy.wait():
            time.sleep(_BEAT_SECONDS)
            self.send({"kind": "alive", "receiving": self.receiving, "joining": self.joining})
