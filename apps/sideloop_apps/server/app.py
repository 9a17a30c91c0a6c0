"""Putting the protocols together on one core."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI

import sideloop
from sideloop.hosting import Access

from ..services import wire
from ..services.fastapi_app import allow_origins, run_until_stopped
from . import completions, embeddings, messages, responses, status, tokenizing
from .core import Core
from .errors import install_handlers
from .guard import KeyGuard

_MAX_BODY_BYTES_WITH_IMAGES = 64 * 2**20


def _listed(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def create_app(
    handle: sideloop.Handle,
    *,
    served_model_name: str | Sequence[str] | None = None,
    api_key: str | Sequence[str] | None = None,
    allowed_hosts: str | Sequence[str] | None = None,
    allowed_origins: str | Sequence[str] | None = None,
    share_prefix_cache: bool = False,
) -> FastAPI:
    """The server as an app. It does not close the handle.

    Args:
        handle: The model. Adapters that are loaded by name, then or later, are served as models too.
        served_model_name: What clients call the model: one name, or several.
        api_key: The key that clients must send, or several, of which each client sends one.
        allowed_hosts: As for `sideloop.hosting.Access`, like the next two: names to answer besides the local ones.
        allowed_origins: Web pages that may call the server.
        share_prefix_cache: Let clients with different keys or addresses reuse each other's prompts.

    Raises:
        SideloopError: If a key is empty, or a host or an origin is malformed.
    """
    api_keys = _listed(api_key)
    if api_key is not None and not (api_keys and all(isinstance(key, str) and key for key in api_keys)):
        raise sideloop.SideloopError("api_key is empty. Pass a key or a list of keys, or None for no authentication.")
    access = Access(allowed_hosts, allowed_origins, share_prefix_cache)
    core = Core(handle, _listed(served_model_name) or [handle.model_name], access)
    app = FastAPI(title="sideloop", version=sideloop.__version__, docs_url=None, redoc_url=None)  # those fetch scripts
    app.state.access = access
    for protocol in (completions, responses, messages, embeddings, tokenizing, status):
        protocol.add_routes(app, core)
    install_handlers(app)
    max_body_bytes = _MAX_BODY_BYTES_WITH_IMAGES if handle.takes_images else wire.MAX_BODY_BYTES
    app.add_middleware(KeyGuard, access, max_body_bytes, api_keys)
    allow_origins(app, access)
    return app


def serve(handle: sideloop.Handle, host: str, port: int, **options: Any) -> None:
    """Serve until a signal comes, and then close the handle."""
    run_until_stopped(create_app(handle, **options), host, port, lambda: handle)
