"""What an ASGI request must pass before its body is read."""

from __future__ import annotations

import contextlib
import json

import anyio
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from . import timeouts
from .access import Access, RefusedError
from .caller import Caller


class Guard:
    """ASGI middleware that answers for the app when `access` refuses a request, or its body is too large.

    Args:
        app: The app to guard.
        access: The rules. By default, `Access()`.
        max_body_bytes: The largest body. One that is declared larger gets its 413 before any of it is read.
    """

    def __init__(self, app: ASGIApp, access: Access | None = None, max_body_bytes: int = 8 * 2**20) -> None:
        self._app = app
        self.access = access or Access()
        self._max_body_bytes = max_body_bytes

    def check(self, scope: Scope) -> None:
        """Raise `RefusedError` for a request that the app must not see. A subclass may check more."""
        self.access.check(Caller.from_asgi(scope))

    def describe(self, scope: Scope, refusal: RefusedError) -> Response:
        """The answer to a refused request. A subclass may give it another shape."""
        return Response(json.dumps({"error": str(refusal)}), refusal.status, media_type="application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._guard_request(scope, receive, send)
        elif scope["type"] == "websocket":
            await self._guard_websocket(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _guard_websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Browsers let any page open one, and read from it."""
        try:
            self.check(scope)
        except RefusedError:
            await send({"type": "websocket.close"})  # before it is accepted, this is a 403
        else:
            await self._app(scope, receive, send)

    async def _guard_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self.check(scope)
            declared = dict(scope["headers"]).get(b"content-length", b"")
            if declared.isdigit() and int(declared) > self._max_body_bytes:
                raise self._too_large()
        except RefusedError as refusal:
            await _refuse(self.describe(scope, refusal), receive, send, more_body=True)
        else:
            await self._run_within_limit(scope, receive, send)

    async def _run_within_limit(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A chunked body declares no size. Once it passes the limit, the app is told that its client has left."""
        size = 0
        app_has_answered = False

        async def receive_within_limit() -> Message:
            nonlocal size
            if size <= self._max_body_bytes:
                message = await receive()
                size += len(message.get("body", b""))
                if size <= self._max_body_bytes:
                    return message
                if not app_has_answered:
                    response = self.describe(scope, self._too_large())
                    await _refuse(response, receive, send, more_body=message.get("more_body", False))
            return {"type": "http.disconnect"}

        async def send_unless_refused(message: Message) -> None:
            nonlocal app_has_answered
            if app_has_answered or size <= self._max_body_bytes:
                app_has_answered = True
                await send(message)

        with contextlib.suppress(ClientDisconnect):
            await self._app(scope, receive_within_limit, send_unless_refused)

    def _too_large(self) -> RefusedError:
        message = f"The request body is over the limit of {self._max_body_bytes:,} bytes. Shorten the prompt."
        return RefusedError(message, 413)


async def _refuse(response: Response, receive: Receive, send: Send, *, more_body: bool) -> None:
    """Answer at once, and then discard the rest of the body for a while before hanging up.

    Most clients send all of it before they read, and would otherwise report a broken connection and not the answer.
    """
    headers = [*response.raw_headers, (b"connection", b"close")]
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with anyio.move_on_after(timeouts.PATIENCE_SECONDS):
        while more_body:
            more_body = (await receive()).get("more_body", False)
    await send({"type": "http.response.body"})
