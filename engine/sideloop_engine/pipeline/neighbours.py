"""Passing activations from stage to stage.

torch.distributed's TCP store and gloo let in whoever reaches their ports, so neither is used. Neighbours are joined by
a socket that has passed the handshake. On CPUs it carries the activations, and on GPUs only what NCCL needs to start.
"""

from __future__ import annotations

import contextlib
import datetime
import math
import queue
import socket
import struct
import threading
import time
from collections import deque
from typing import Any, NamedTuple, Protocol, cast

import torch
import torch.distributed
from torch import Tensor

from ..protocol.stage import Stage
from . import handshake, wire

_CONNECT_SECONDS = 30
_NO_TIMEOUT = datetime.timedelta(days=20)  # the driver judges whether a stage is stuck
_MIRROR_SECONDS = 0.02
_SIZE = struct.Struct("<Q")


class Sockets(NamedTuple):
    before: socket.socket | None
    after: socket.socket | None


def open_gate(host: str, stage: Stage, secret: str) -> handshake.Gate | None:
    """Where the stage before this one will call."""
    return None if stage.is_first else handshake.Gate(host, 0, f"stage {stage.number}", secret)


def link_up(gate: handshake.Gate | None, next_address: str | None, stage: Stage, secret: str) -> Sockets:
    """Wait for the stage before, and then call the next. Afterwards this stage listens on no port."""
    before = after = None
    if gate is not None:
        with contextlib.closing(gate):
            while not (admitted := gate.admit(_CONNECT_SECONDS)):  # the driver keeps time
                pass
        before = admitted[0]
    if next_address is not None:
        after = handshake.connect(next_address, f"stage {stage.number + 1}", secret, _CONNECT_SECONDS)
    return Sockets(before, after)


class Neighbours(Protocol):
    def receive(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        """The next activations from the stage before."""

    def send(self, tensor: Tensor) -> None:
        """Returns at once, so that this stage can go on to its next plan."""


class SocketNeighbours:
    """Each socket has a thread, so that activations travel while the stages compute."""

    def __init__(self, sockets: Sockets) -> None:
        self._arrived: queue.SimpleQueue[Tensor | Exception] = queue.SimpleQueue()
        self._unsent: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
        for work, connection in ((self._read, sockets.before), (self._write, sockets.after)):
            if connection is not None:
                threading.Thread(target=work, args=[connection], daemon=True).start()

    def receive(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        if isinstance(arrived := self._arrived.get(), Exception):
            raise arrived
        return arrived.view(dtype).view(shape)

    def send(self, tensor: Tensor) -> None:
        self._unsent.put(tensor.cpu().contiguous().view(-1).view(torch.uint8))

    def _read(self, connection: socket.socket) -> None:
        try:
            with connection, connection.makefile("rb") as stream:
                while len(header := stream.read(_SIZE.size)) == _SIZE.size:
                    content = torch.empty(_SIZE.unpack(header), dtype=torch.uint8)
                    if stream.readinto(content.numpy().data) < len(content):
                        break
                    self._arrived.put(content)
            raise ConnectionError("the stage before it closed their connection")
        except Exception as error:
            self._arrived.put(error)

    def _write(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):  # the next stage meets it too, and tells the driver
            while True:
                content = self._unsent.get()
                connection.sendall(_SIZE.pack(len(content)))
                connection.sendall(content.numpy().data)


class GroupNeighbours:
    """A process group that torch's default one knows nothing of. `backend` is its class, such as ProcessGroupNCCL."""

    def __init__(self, sockets: Sockets, stage: Stage, backend: Any, device: torch.device) -> None:
        self._stage, self._device = stage, device
        self._sends: deque[tuple[Any, Tensor]] = deque()
        store, started = cast(Any, torch.distributed).HashStore(), threading.Event()
        for connection in filter(None, sockets):
            threading.Thread(target=_mirror, args=[store, connection, started], daemon=True).start()
        self._group = backend(store, stage.number, stage.of, _NO_TIMEOUT)
        # NCCL connects two stages when they first talk, and has no use for the store after that.
        if not stage.is_first:
            self.receive([1], torch.float32)
        if not stage.is_last:
            self.send(torch.zeros(1))
            self._sends.popleft()[0].wait()
        started.set()

    def receive(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self._group.recv([tensor], self._stage.number - 1, 0).wait()
        if tensor.is_cuda:  # the runner reads it on a stream of its own
            torch.cuda.current_stream(self._device).synchronize()
        return tensor

    def send(self, tensor: Tensor) -> None:
        while len(self._sends) > self._stage.of:  # the driver has had those plans' results
            self._sends.popleft()[0].wait()
        tensor = tensor.to(self._device).contiguous()
        self._sends.append((self._group.send([tensor], self._stage.number + 1, 0), tensor))


def _mirror(store: Any, connection: socket.socket, started: threading.Event) -> None:
    """Swap a store's new entries with a neighbour's, until both stages have started their group."""
    shared: set[str] = set()
    with connection, contextlib.suppress(OSError):  # the driver notices a stage that is gone
        while True:
            has_started = started.is_set()
            ours = {key: store.get(key) for key in store.list_keys() if key not in shared}
            connection.sendall(wire.frame({"kind": "entries", "entries": ours, "started": has_started}))
            theirs = wire.receive(connection, math.inf)
            for key, value in theirs["entries"].items():
                store.set(key, bytes(value))
            shared.update(ours, theirs["entries"])
            if has_started and theirs["started"]:
                return
            time.sleep(_MIRROR_SECONDS)
