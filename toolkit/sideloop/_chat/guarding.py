"""The rules of `sideloop.hosting`, on Gradio's server."""

from __future__ import annotations

import inspect
import os
import re
import warnings
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import fastapi
import gradio as gr
from gradio.context import LocalContext
from starlette.middleware import Middleware
from starlette.types import Scope

from .._views.gradio_page import NO_URLS
from ..hosting import Access, Caller, Guard, RefusedError, TimedProtocol

_MAX_BODY_BYTES = 512 * 2**20  # a question brings all its chat's pictures. Chromium can build no longer string
_REMOTE_FILE = re.compile(r"/file[=/]\s*https?:", re.IGNORECASE)  # Gradio would fetch it, and pass it on


def _check(access: Access, scope: Scope) -> None:
    app = scope["app"]
    blocks = app.get_blocks()
    if blocks.space_id:  # a Hugging Face Space is reached only through the Hub's proxy, and is made to be embedded
        return
    # The names that `launch` was given, or has made. A share link comes only once the server runs.
    for url in (blocks.local_url, blocks.share_url, blocks.root_path):
        if name := urlsplit(url or "").hostname:
            access.add_own_name(name)
    access.check(Caller.from_asgi(scope), needs_login=app.auth is not None or app.auth_dependency is not None)


async def _login(request: fastapi.Request) -> str | None:
    """Gradio tells an event who has logged in, but not a component's function."""
    app = request.app
    if app.auth_dependency is None:
        return next((app.tokens[cookie] for cookie in request.cookies.values() if cookie in app.tokens), None)
    user = app.auth_dependency(request)
    return str(await user if inspect.isawaitable(user) else user)


async def admit(access: Access, request: Any, chosen_salt: str | None) -> str | None:
    """Check a call, and give its cache salt. This holds on any server, also one that the user's own Blocks started.

    `request` is FastAPI's, or None for a call from Python.
    """
    if request is None:
        return chosen_salt
    _check(access, request.scope)
    return access.cache_salt(Caller.from_asgi(request.scope, await _login(request)), chosen_salt)


def current_request() -> Any:
    """FastAPI's request for the event that is running, if any."""
    request = LocalContext.request.get(None)
    return request.request if isinstance(request, gr.Request) else request


class _PageGuard(Guard):
    def check(self, scope: Scope) -> None:
        _check(self.access, scope)
        if _REMOTE_FILE.search(scope["path"]):
            raise RefusedError(NO_URLS)


class GuardedPage(gr.ChatInterface):
    """A page whose own server checks every request, and hangs up on clients that stall."""

    def __init__(self, *arguments: Any, access: Access, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._access = access
        self.extra_startup_events.append(self._time_connections)

    def launch(
        self,
        inline: bool | None = None,
        inbrowser: bool = False,
        share: bool | None = None,
        *arguments: Any,
        app_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """As Gradio's, but in Colab it makes no public link unasked. The page shows through Colab's own proxy."""
        if share is None and gr.utils.colab_check():
            share = os.environ.get("GRADIO_SHARE", "").lower() == "true"
        given: Sequence[Middleware] = (app_kwargs or {}).get("middleware") or ()
        guard = Middleware(_PageGuard, self._access, _MAX_BODY_BYTES)
        options["app_kwargs"] = {**(app_kwargs or {}), "middleware": [guard, *given]}
        return super().launch(inline, inbrowser, share, *arguments, **options)

    async def _time_connections(self) -> None:
        """Gradio takes no settings for uvicorn, which reads this one anew for each connection."""
        if self.local_url is None:  # the server is another Blocks', or the user's own
            return
        config: Any = getattr(getattr(self, "server", None), "config", None)
        if hasattr(config, "http_protocol_class"):
            config.http_protocol_class = TimedProtocol
        else:
            warnings.warn("With this release of Gradio or uvicorn, stalled connections stay open.", stacklevel=1)
