"""A FastAPI service that loads its model at start-up."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

import anyio.to_thread
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse

import sideloop
from sideloop.hosting import Access, Caller, Guard, TimedProtocol

from . import wire


def create_app(
    model: str = sideloop.DEFAULT_MODEL,
    *,
    allowed_hosts: str | Sequence[str] | None = None,
    allowed_origins: str | Sequence[str] | None = None,
    share_prefix_cache: bool = False,
    **options: Any,
) -> FastAPI:
    """The service as an app. `options` are `sideloop.load`'s, and the other keywords `sideloop.hosting.Access`'s."""

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with await sideloop.aload(model, **options) as app.state.handle:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    access = app.state.access = Access(allowed_hosts, allowed_origins, share_prefix_cache)
    app.add_middleware(Guard, access, wire.MAX_BODY_BYTES)
    allow_origins(app, access)

    @app.post("/generate")
    async def generate(request: Request) -> Response:
        stream = await _start(app.state.handle, request, access)
        with tied_to_client(request, stream.cancel):
            return Response(json.dumps(wire.checked(await stream).to_dict()), media_type="application/json")

    @app.post("/stream")
    async def stream_events(request: Request) -> Response:
        stream = await _start(app.state.handle, request, access)  # a bad request fails before any event

        async def events() -> AsyncIterator[str]:
            with tied_to_client(request, stream.cancel):
                try:
                    async for text in stream:
                        yield wire.event(text=text)
                    yield wire.event(finish_reason=wire.checked(await stream).finish_reason)
                except sideloop.SideloopError as error:
                    yield wire.event(error=str(error))

        return StreamingResponse(events(), media_type="text/event-stream")

    @app.exception_handler(Exception)
    @app.exception_handler(sideloop.SideloopError)
    async def refuse(request: Request, error: Exception) -> Response:
        return Response(*wire.failure(error), media_type="application/json")

    return app


async def _start(handle: sideloop.Handle, request: Request, access: Access) -> sideloop.Stream:
    caller = Caller.from_asgi(request.scope)
    fields = await anyio.to_thread.run_sync(wire.read_request, handle, await request.body(), caller, access)
    return await handle.astream(**fields)


def allow_origins(app: FastAPI, access: Access) -> None:
    """Call it after adding the guard, so that it lies outside that: a browser's preflight has no key."""
    if origins := access.allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])


@contextlib.contextmanager
def tied_to_client(request: Request, cancel: Callable[[], object]) -> Iterator[None]:
    """Cancel the work if the client goes away. The clean-up does not await, so a cancelled task can run it."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        cancel()


def serve(model: str, host: str, port: int, **options: Any) -> None:
    app = create_app(model, **options)
    run_until_stopped(app, host, port, lambda: app.state.handle)


def run_until_stopped(app: FastAPI, host: str, port: int, get_handle: Callable[[], sideloop.Handle]) -> None:
    class Server(uvicorn.Server):
        async def shutdown(self, sockets: Any = None) -> None:
            await get_handle().aclose()  # first, since uvicorn would wait for every reply to end
            await super().shutdown(sockets)

    app.state.access.add_own_name(host)
    server = Server(uvicorn.Config(app, host=host, port=port, http=TimedProtocol, timeout_graceful_shutdown=5))
    server.run()
    if not server.started:
        raise SystemExit(1)
