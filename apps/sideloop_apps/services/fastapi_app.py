"""A FastAPI service that loads its model at start-up."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

import sideloop

from . import wire


def create_app(model: str = sideloop.DEFAULT_MODEL, **options: Any) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with await sideloop.aload(model, **options) as app.state.handle:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.post("/generate")
    async def generate(request: Request) -> Response:
        stream = wire.start(app.state.handle, await _read_body(request))
        with _tied_to_client(stream, request):
            return Response(json.dumps((await stream).to_dict()), media_type="application/json")

    @app.post("/stream")
    async def stream_events(request: Request) -> Response:
        stream = wire.start(app.state.handle, await _read_body(request))  # a bad request fails before any event

        async def events() -> AsyncIterator[str]:
            with _tied_to_client(stream, request):
                try:
                    async for text in stream:
                        yield wire.event(text=text)
                    yield wire.event(finish_reason=(await stream).finish_reason)
                except sideloop.SideloopError as error:
                    yield wire.event(error=str(error))

        return StreamingResponse(events(), media_type="text/event-stream")

    @app.exception_handler(sideloop.SideloopError)
    async def refuse(request: Request, error: sideloop.SideloopError) -> Response:
        return Response(*wire.failure(error), media_type="application/json")

    return app


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > wire.MAX_BODY_BYTES:
                raise wire.BodyTooLargeError
    except ClientDisconnect:
        raise sideloop.InvalidRequestError("The client left before it had sent the whole body.") from None
    return bytes(body)


@contextlib.contextmanager
def _tied_to_client(stream: sideloop.Stream, request: Request) -> Iterator[None]:
    """Cancel the stream if the client goes away. The clean-up does not await, so a cancelled task can run it."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        stream.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        stream.cancel()


def serve(model: str, host: str, port: int, **options: Any) -> None:
    app = create_app(model, **options)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: Any = None) -> None:
            await app.state.handle.aclose()  # first, since uvicorn would wait for every reply to end
            await super().shutdown(sockets)

    server = Server(uvicorn.Config(app, host=host, port=port, timeout_graceful_shutdown=5))
    server.run()
    if not server.started:
        raise SystemExit(1)
