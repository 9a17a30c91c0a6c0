"""Hanging up on a client that does not finish its request. Neither uvicorn nor Werkzeug does.

The clock runs only while the server waits for the client's bytes, so it never ends a long reply or a wait in the queue.
"""

from __future__ import annotations

import asyncio
import contextlib
import io
import socket
import time
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from .caller import PEER

PATIENCE_SECONDS = 30.0
_SLOWEST_BYTES_PER_SECOND = 100


def _extended(seconds_left: float, num_bytes: int) -> float:
    """Each byte buys a little time. So a slow upload goes on, while a byte now and then does not hold a connection."""
    return min(max(seconds_left, 0) + num_bytes / _SLOWEST_BYTES_PER_SECOND, PATIENCE_SECONDS)


class TimedProtocol(H11Protocol):
    """HTTP/1.1 for `uvicorn.Config(http=...)`. It closes a connection whose request is 30 seconds overdue."""

    _due: float  # by the loop's clock

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, PEER: self.client}  # uvicorn lets X-Forwarded-For replace a scope's client
        self._renew()
        self._timer = self.loop.call_at(self._due, self._close_if_overdue)

    def data_received(self, data: bytes) -> None:
        now = self.loop.time()
        self._due = now + _extended(self._due - now, len(data))
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._renew()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _renew(self) -> None:
        self._due = self.loop.time() + PATIENCE_SECONDS

    def _close_if_overdue(self) -> None:
        if self.transport.is_closing() or self.transport.get_protocol() is not self:  # a WebSocket has taken it over
            return
        is_clients_turn = self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not self.flow.read_paused
        if not is_clients_turn:
            self._renew()
        if self._due <= self.loop.time():
            self.transport.close()
        else:
            self._timer = self.loop.call_at(self._due, self._close_if_overdue)


class TimedReader(io.RawIOBase):
    """The same rule for a threaded server, such as Werkzeug's: read a request through this, and close it afterwards.

    Args:
        connection: The client's socket. It is shut down once the request is overdue, and reads then give no bytes.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._seconds_left = PATIENCE_SECONDS

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        began = time.monotonic()
        num_bytes = self._receive(buffer, self._seconds_left)
        self._seconds_left = _extended(self._seconds_left - (time.monotonic() - began), num_bytes)
        return num_bytes

    def close(self) -> None:
        """End the reply, and discard what the client still sends for a while, so that it gets to read a refusal."""
        if not self.closed:
            due = time.monotonic() + PATIENCE_SECONDS
            discarded = bytearray(2**16)
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_WR)
                while time.monotonic() < due and self._receive(discarded, due - time.monotonic()):
                    pass
        super().close()

    def _receive(self, buffer: Any, seconds: float) -> int:
        self._connection.settimeout(max(seconds, 0))
        try:
            return self._connection.recv_into(buffer)
        except (TimeoutError, BlockingIOError):
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
            return 0
        finally:
            self._connection.settimeout(None)  # writing the reply has no time limit
