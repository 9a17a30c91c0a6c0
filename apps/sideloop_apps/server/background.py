"""Serving from a thread, beside a notebook or any other program."""

from __future__ import annotations

import asyncio
import socket
import threading
from typing import Any

import uvicorn
from fastapi import FastAPI

import sideloop
from sideloop.hosting import TimedProtocol

from .app import create_app

_GRACE_SECONDS = 5
_WAYS_IN = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # for the addresses that stand for every interface


class _Uvicorn(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would wait for every reply to end. Hanging up frees their requests, and leaves the handle open."""
        for server in self.servers:
            server.close()
        await asyncio.sleep(0.01)  # a connection that was just accepted takes a few turns of the loop to be listed
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


class Server:
    """Made by `start`. It serves at `url` until it is closed, or the process ends."""

    def __init__(self, app: FastAPI, listener: socket.socket) -> None:
        host, self.port = listener.getsockname()[:2]
        host = _WAYS_IN.get(host, host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        # Logging and the loop policy are the user's, so neither uvicorn's configuration nor its `run` is used.
        config = uvicorn.Config(
            app,
            http=TimedProtocol,
            log_config=None,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self._server = _Uvicorn(config)
        self._thread = threading.Thread(target=self._run, args=[listener], name="sideloop-server", daemon=True)
        self._thread.start()

    def _run(self, listener: socket.socket) -> None:
        async def serve() -> None:
            await self._server.serve([listener])
            if self._server.started and listener.fileno() >= 0:  # older uvicorn skips it after a stop in mid-start
                await self._server.shutdown([listener])

        with listener:
            asyncio.run(serve())

    def close(self) -> None:
        """Hang up on every client, and free the port. The handle stays open."""
        self._server.should_exit = True
        if threading.current_thread() is not self._thread:
            self._thread.join(2 * _GRACE_SECONDS)

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<sideloop server at {self.url}{'' if self._thread.is_alive() else ': closed'}>"


def start(handle: sideloop.Handle, host: str = "127.0.0.1", port: int = 0, **options: Any) -> Server:
    """Serve in the background, by default on a free port. Clients may connect at once. `options` are `create_app`'s."""
    app = create_app(handle, **options)
    app.state.access.add_own_name(host)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise sideloop.SideloopError(
            f"The server cannot listen on {host}, port {port}: {error}. Leave out port to get a free one."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own making
    return Server(app, listener)
