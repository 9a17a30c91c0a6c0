"""Putting the protocols together on one core."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

import sideloop

from ..services import wire
from ..services.fastapi_app import run_until_stopped
from . import completions, embeddings, messages, responses, status, tokenizing
from .core import Core
from .errors import install_handlers
from .guard import Guard

_MAX_BODY_BYTES_WITH_IMAGES = 64 * 2**20


def _listed(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def create_app(
    handle: sideloop.Handle,
    *,
    served_model_name: str | Sequence[str] | None = None,
    api_key: str | None = None,
    allowed_origins: str | Sequence[str] | None = None,
) -> FastAPI:
    """The app does not close the handle. Adapters that are loaded by name, then or later, are served as models."""
    if api_key == "":
        raise sideloop.SideloopError("api_key is empty. Pass a key, or None for no authentication.")
    for origin in (origins := _listed(allowed_origins)):
        if not isinstance(origin, str) or not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
            raise sideloop.SideloopError(
                f"allowed_origins has {origin!r}, which no browser would send. "
                "Pass '*', or a scheme and a host without a path, such as 'http://localhost:3000'."
            )
    core = Core(handle, _listed(served_model_name) or [handle.model_name])
    app = FastAPI(title="sideloop", version=sideloop.__version__, docs_url=None, redoc_url=None)  # those fetch scripts
    for protocol in (completions, responses, messages, embeddings, tokenizing, status):
        protocol.add_routes(app, core)
    install_handlers(app)
    app.add_middleware(
        Guard,
        api_key=api_key,
        max_body_bytes=_MAX_BODY_BYTES_WITH_IMAGES if handle.takes_images else wire.MAX_BODY_BYTES,
    )
    if origins:  # outside the guard, since a browser's preflight has no key
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    return app


def serve(handle: sideloop.Handle, host: str, port: int, **options: Any) -> None:
    """Serve until a signal comes, and then close the handle."""
    run_until_stopped(create_app(handle, **options), host, port, lambda: handle)
