"""Starting the local workers, and waiting for every stage to connect."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from ..errors import LoadError
from ..protocol.options import LoadOptions, parse_address
from ..runners.base import RunnerDiedError
from ..system.progress import notify
from . import handshake, wire
from .links import TICK_SECONDS, Link, Links, LocalWorker

LOCAL_JOIN_SECONDS, REMOTE_JOIN_SECONDS = 60, 600
# Unlike -m, this keeps the current folder off the path, where a stray queue.py would be imported.
_START = f"import sys; sys.path[:] = filter(None, sys.path); from {__package__}.worker import run_local; run_local()"


def gather(options: LoadOptions, devices: list[str], check_cancelled: Callable[[], None]) -> Links:
    """`devices` has an entry for each stage to start here. Those are the first stages."""
    address = options.pipeline_address
    host, port = parse_address("pipeline_address", address) if address else ("127.0.0.1", 0)
    chosen_secret = handshake.given_secret() if address else None
    secret = chosen_secret or handshake.new_secret()
    try:
        gate = handshake.Gate(host, port, handshake.DRIVER, secret)
    except OSError as error:
        raise LoadError(f"pipeline_address={address!r} cannot be listened on: {error}.") from error
    with contextlib.closing(gate), contextlib.ExitStack() as undo:
        host, port = gate.host, gate.port
        on_every_interface = ipaddress.ip_address(host).is_unspecified
        if devices and on_every_interface:
            raise LoadError(f"With local_stages, pipeline_address must be one that other hosts can reach, not {host}.")
        workers = []
        for number, device in enumerate(devices):
            workers.append(worker := _start(f"[{host}]:{port}", number, device, secret))
            undo.callback(worker.end)
        if address:
            reachable = f"{socket.gethostname()}:{port}" if on_every_interface else address
            _invite(options.pipeline_parallel_size - len(devices), reachable, None if chosen_secret else secret)
        lobby = _Lobby(options.pipeline_parallel_size, workers)
        deadline = time.monotonic() + (REMOTE_JOIN_SECONDS if address else LOCAL_JOIN_SECONDS)
        while missing := [number for number in range(options.pipeline_parallel_size) if number not in lobby.links]:
            check_cancelled()
            for number, worker in enumerate(workers):
                if worker.process.poll() is not None:
                    raise RunnerDiedError(f"stage {number} could not start: it {worker.last_words()}")
            if time.monotonic() > deadline:
                raise RunnerDiedError(f"stage {missing[0]} did not join at {host}:{port} in time")
            if admitted := gate.admit(TICK_SECONDS):
                connection, hello = admitted
                lobby.seat(undo.enter_context(connection), hello)
        undo.pop_all()
    return Links([link for _, link in sorted(lobby.links.items())])


def _invite(count: int, address: str, secret: str | None) -> None:
    """`secret` is None if the user chose it. Theirs may serve for many loads, so it is kept out of logs."""
    command = f"sideloop worker {shlex.quote(address)}"
    if secret is None:
        command += f"  # with the same {handshake.SECRET_VARIABLE} as here"
    elif os.name == "nt":
        command = f"$env:{handshake.SECRET_VARIABLE} = '{secret}'; {command}"
    else:
        command = f"{handshake.SECRET_VARIABLE}={secret} {command}"
    notify(f"waiting for {count} more of the pipeline's stages to join.")
    # Not as a notice, which a chat page would show to its visitors.
    print(f"sideloop: start each with: {command}", file=sys.stderr, flush=True)


def _start(address: str, number: int, device: str, secret: str) -> LocalWorker:
    # Not multiprocessing, which would import the user's script again or fork their threads.
    command = [sys.executable, "-c", _START, address, str(number), device]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}
    environment.pop(handshake.SECRET_VARIABLE, None)
    log = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with tempfile.TemporaryFile() as stdin:  # `ps` can show a process's arguments and its environment
            stdin.write(os.fsencode(secret))
            stdin.seek(0)
            return LocalWorker(subprocess.Popen(command, stdin=stdin, stdout=log, stderr=log, env=environment), log)
    except OSError as error:
        log.close()
        raise RunnerDiedError(f"stage {number} could not start: {error}") from error


class _Lobby:
    """Gives stages to the workers that have passed the gate."""

    def __init__(self, size: int, workers: list[LocalWorker]) -> None:
        self.links: dict[int, Link] = {}
        self._size, self._workers = size, workers

    def seat(self, connection: socket.socket, hello: wire.Message) -> None:
        with contextlib.suppress(OSError):  # it has hung up
            if isinstance(number := self._choose(hello), str):
                connection.sendall(wire.frame({"kind": "refused", "reason": number}))
                connection.close()
                return
            local = self._workers[number] if number < len(self._workers) else None
            where = f"process {local.process.pid}" if local else connection.getpeername()[0]
            connection.setblocking(False)
            self.links[number] = Link(connection, f"stage {number} ({where})", local)

    def _choose(self, hello: wire.Message) -> int | str:
        """A stage's number, or why there is none."""
        is_local, num_local = hello.get("is_local"), len(self._workers)
        free = [n for n in (range(num_local) if is_local else range(num_local, self._size)) if n not in self.links]
        stage, rank = hello.get("stage"), hello.get("rank")
        wanted = stage if stage is not None else num_local + rank if isinstance(rank, int) else next(iter(free), None)
        if isinstance(wanted, int) and wanted in free:
            return wanted
        return f"stage {wanted} is not free. The free ones are {free}" if free else "every stage is taken"
