"""Messages between the driver and a stage: JSON, followed by raw bytes. Nothing is ever pickled."""

from __future__ import annotations

import json
import socket
import struct
import time
from collections.abc import Iterator
from typing import Any

PROTOCOL = 5
_SIZES = struct.Struct("<QQ")  # of the JSON, and of the bytes after it
_SILENCE_SECONDS = 20

Message = dict[str, Any]


def frame(message: Message) -> bytes:
    """`bytes` and byte views may stand anywhere within the message."""
    blobs: list[bytes | memoryview] = []
    size = 0

    def refer(blob: bytes | memoryview) -> dict[str, list[int]]:
        nonlocal size
        blobs.append(blob)
        return {"$bytes": [size, size := size + len(blob)]}

    text = json.dumps(message, default=refer, separators=(",", ":")).encode()
    return b"".join([_SIZES.pack(len(text), size), text, *blobs])


class Unframer:
    def __init__(self, limit: float) -> None:
        self._limit = limit  # on a message's size
        self._buffer = bytearray()

    def feed(self, received: bytes) -> Iterator[Message]:
        """Raises ValueError for what is not a message of ours."""
        buffer = self._buffer
        buffer += received
        while len(buffer) >= _SIZES.size:
            text_size, blob_size = _SIZES.unpack_from(buffer)
            if text_size + blob_size > self._limit:
                raise ValueError("the message is too large")
            start = _SIZES.size + text_size
            if len(buffer) < start + blob_size:
                return

            def resolve(fields: dict[str, Any], start: int = start) -> Any:
                span = fields.get("$bytes")
                return fields if span is None else buffer[start + span[0] : start + span[1]]

            try:
                message = json.loads(buffer[_SIZES.size : start], object_hook=resolve)
                message["kind"]
            except (TypeError, LookupError, RecursionError) as error:
                raise ValueError("the message is malformed") from error
            del buffer[: start + blob_size]
            yield message


def receive(connection: socket.socket, limit: float, deadline: float | None = None) -> Message:
    """One short message. It is read a byte at a time, so that whatever follows is left for the next reader."""
    unframer = Unframer(limit)
    while True:
        if deadline is not None:
            if (seconds_left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            connection.settimeout(seconds_left)
        if not (received := connection.recv(1)):
            raise ConnectionError("the connection was closed")
        for message in unframer.feed(received):
            return message


def tune(connection: socket.socket) -> None:
    """The kernel's own probes notice a dead host or a cut link while both ends are idle."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    idle = "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"
    settings = {idle: 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 1000 * _SILENCE_SECONDS}
    for name, value in settings.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
