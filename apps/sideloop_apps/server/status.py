"""The routes that say what is served, and how it fares."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from .core import Core
from .encoding import respond
from .errors import Failure


def add_routes(app: FastAPI, core: Core) -> None:
    handle, names, created = core.handle, core.names, int(time.time())

    def card(name: str) -> dict[str, Any]:
        extra = {"max_model_len": handle.max_model_len, "parent": None if name in names else names[0]}
        return {"id": name, "object": "model", "created": created, "owned_by": "sideloop", **extra}

    @app.get("/v1/models")
    async def models() -> Response:
        return respond({"object": "list", "data": list(map(card, [*names, *handle.loras]))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return respond(card(core.select(name)[0]))

    @app.get("/health")
    async def health(request: Request) -> Response:
        if handle.closed:
            return Failure(503, "The engine has stopped.").response(request.scope)
        return respond({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(core.metrics.render(), media_type=CONTENT_TYPE_LATEST)
