"""A worker process's connection to its driver. It is made before the slow imports, and the process ends with it."""

from __future__ import annotations

import contextlib
import math
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from ..errors import LoadError
from ..protocol.options import parse_address
from . import wire
from .wire import Message

_BEAT_SECONDS = 0.25


def _leave(status: int, reason: str = "") -> NoReturn:
    """At once, since the main thread may be in a kernel or waiting for a stage that is gone."""
    with contextlib.suppress(OSError):
        print(f"sideloop: {reason}" if reason else "", end="\n" * bool(reason), file=sys.stderr, flush=True)
    os._exit(status)


class DriverConnection:
    """One thread reads, and another tells the driver that we are alive, but only while there is work."""

    def __init__(self, connection: socket.socket) -> None:
        self.host: str = connection.getsockname()[0]
        self.receiving = False  # the main thread waits for the stage before
        self.joining = False  # or for all the others
        self.foresee: Callable[[Message], Message] = lambda order: order  # on the reading thread, so it must not block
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
                        _leave(1, f"The driver refused this worker: {message['reason']}.")
                    self._orders.put(self.foresee(message))
                if not messages and time.monotonic() > heard + _BEAT_SECONDS:  # a large message on a slow link
                    self.send({"kind": "alive"})
                    heard = time.monotonic()
        except ConnectionResetError:
            pass
        except Exception as error:  # whatever it is, nobody else would notice the driver leave
            _leave(1, f"The connection to the driver was lost: {error}")
        _leave(0)

    def _beat(self) -> None:
        while self._busy.wait():
            time.sleep(_BEAT_SECONDS)
            self.send({"kind": "alive", "receiving": self.receiving, "joining": self.joining})


def _connect(address: str, seconds: float) -> socket.socket:
    target, deadline = parse_address("The driver's address", address), time.monotonic() + seconds
    while True:
        try:
            connection = socket.create_connection(target, timeout=5)
        except OSError as error:
            if time.monotonic() >= deadline:
                raise LoadError(f"No driver answered at {address} within {seconds:g} seconds: {error}") from None
            time.sleep(0.2)
        else:
            connection.settimeout(None)
            wire.tune(connection)
            return connection


def run(
    address: str, stage: int | None, device: str, num_threads: int | None, trust_remote_code: bool, wait: float
) -> NoReturn:
    driver, rank = DriverConnection(_connect(address, wait)), os.environ.get("RANK", "")
    hello = {"kind": "hello", "protocol": wire.PROTOCOL, "stage": stage, "token": os.environ.get(wire.TOKEN_VARIABLE)}
    try:
        driver.send(hello | {"rank": int(rank) if rank.isdecimal() else None})
        _serve(driver, device, num_threads, trust_remote_code)
    except BaseException:  # if the caller caught it and lived on, the connection would go on saying that we are alive
        _leave(130, "The worker was interrupted.")
    _leave(1)


def _serve(driver: DriverConnection, device: str, num_threads: int | None, trust_remote_code: bool) -> None:
    order = driver.next_order()
    try:
        from .orders import serve

        serve(driver, order, device, num_threads, trust_remote_code)
    except Exception as error:
        reason = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
        with contextlib.suppress(OSError):
            print(f"sideloop: {reason}", file=sys.stderr, flush=True)
        driver.send({"kind": "broken", "reason": f"failed: {reason.rstrip('.')}"})
    time.sleep(10)  # the driver closes the connection first, once it knows which stage to blame


def run_local() -> NoReturn:
    # Ctrl-C, and Jupyter's interrupt, go to the driver's whole process group.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # the system also wakes and ends such a group if its parent dies while it is stopped
    run(sys.argv[1], int(sys.argv[2]), sys.argv[3], None, True, 0)
