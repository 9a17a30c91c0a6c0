"""Starting the local workers, and waiting for every stage to connect."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import secrets
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from ..errors import LoadError
from ..protocol.options import LoadOptions, parse_address
from ..runners.base import RunnerDiedError
from . import wire
from .links import TICK_SECONDS, Link, Links, LocalWorker

LOCAL_JOIN_SECONDS, REMOTE_JOIN_SECONDS = 60, 600
_HELLO_BYTES = 4096
# Unlike -m, this keeps the current folder off the path, where a stray queue.py would be imported.
_START = f"import sys; sys.path[:] = filter(None, sys.path); from {__package__}.worker import run_local; run_local()"


def gather(options: LoadOptions, devices: list[str], check_cancelled: Callable[[], None]) -> Links:
    """`devices` has an entry for each stage to start here. Those are the first stages."""
    address = options.pipeline_address
    host, port = parse_address("pipeline_address", address) if address else ("127.0.0.1", 0)
    try:
        listener = wire.listen(host, port)
    except OSError as error:
        raise LoadError(f"pipeline_address={address!r} cannot be listened on: {error}.") from error
    with listener, contextlib.ExitStack() as undo:
        host, port = listener.getsockname()[:2]
        if devices and ipaddress.ip_address(host).is_unspecified:
            raise LoadError(f"With local_stages, pipeline_address must be one that other hosts can reach, not {host}.")
        # Without an address, the token keeps out this machine's other users.
        token, workers = secrets.token_hex(16), []
        for number, device in enumerate(devices):
            workers.append(worker := _start(f"[{host}]:{port}", number, device, token))
            undo.callback(worker.end)
        lobby = _Lobby(listener, options.pipeline_parallel_size, workers, token, undo)
        deadline = time.monotonic() + (REMOTE_JOIN_SECONDS if address else LOCAL_JOIN_SECONDS)
        while missing := [number for number in range(options.pipeline_parallel_size) if number not in lobby.links]:
            check_cancelled()
            for number, worker in enumerate(workers):
                if worker.process.poll() is not None:
                    raise RunnerDiedError(f"stage {number} could not start: it {worker.last_words()}")
            if time.monotonic() > deadline:
                raise RunnerDiedError(f"stage {missing[0]} did not join at {host}:{port} in time")
            lobby.admit()
        lobby.turn_away_the_rest()
        undo.pop_all()
    return Links([link for _, link in sorted(lobby.links.items())])


def _start(address: str, number: int, device: str, token: str) -> LocalWorker:
    # Not multiprocessing, which would import the user's script again or fork their threads.
    command = [sys.executable, "-c", _START, address, str(number), device]
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    environment = os.environ | {wire.TOKEN_VARIABLE: token, "PYTHONPATH": paths}
    log = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        return LocalWorker(
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment), log
        )
    except OSError as error:
        log.close()
        raise RunnerDiedError(f"stage {number} could not start: {error}") from error


class _Lobby:
    def __init__(
        self, listener: socket.socket, size: int, workers: list[LocalWorker], token: str, undo: contextlib.ExitStack
    ) -> None:
        self.links: dict[int, Link] = {}
        self._listener, self._size, self._workers, self._token, self._undo = listener, size, workers, token, undo
        self._strangers: dict[socket.socket, wire.Unframer] = {}

    def admit(self) -> None:
        with selectors.DefaultSelector() as selector:
            for connection in (self._listener, *self._strangers):
                selector.register(connection, selectors.EVENT_READ, connection)
            ready = [key.data for key, _ in selector.select(TICK_SECONDS)]
        for connection in ready:
            try:
                if connection is self._listener:
                    self._strangers[self._undo.enter_context(connection.accept()[0])] = wire.Unframer(_HELLO_BYTES)
                else:
                    self._hear(connection)
            except (OSError, ValueError):
                if self._strangers.pop(connection, None):
                    connection.close()

    def _hear(self, connection: socket.socket) -> None:
        if not (received := connection.recv(_HELLO_BYTES)):
            raise ConnectionError
        if (hello := next(self._strangers[connection].feed(received), None)) is None:
            return
        if isinstance(number := self._seat(hello), str):
            connection.sendall(wire.frame({"kind": "refused", "reason": number}))
            raise ConnectionError
        local = self._workers[number] if number < len(self._workers) else None
        where = f"process {local.process.pid}" if local else connection.getpeername()[0]
        wire.tune(connection)
        connection.setblocking(False)
        self.links[number] = Link(connection, self._strangers.pop(connection), f"stage {number} ({where})", local)

    def _seat(self, hello: wire.Message) -> int | str:
        """A stage's number, or why there is none."""
        if hello.get("protocol") != wire.PROTOCOL:
            return "the driver runs another release of sideloop"
        is_local, num_local = hello.get("token") == self._token, len(self._workers)
        free = [n for n in (range(num_local) if is_local else range(num_local, self._size)) if n not in self.links]
        stage, rank = hello.get("stage"), hello.get("rank")
        wanted = stage if stage is not None else num_local + rank if isinstance(rank, int) else next(iter(free), None)
        if isinstance(wanted, int) and wanted in free:
            return wanted
        return f"stage {wanted} is not free. The free ones are {free}" if free else "every stage is taken"

    def turn_away_the_rest(self) -> None:
        for connection in self._strangers:
            connection.close()
