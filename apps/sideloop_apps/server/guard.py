"""What a request must pass before its body is read."""

from __future__ import annotations

import secrets

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..services import wire
from .errors import Failure, route_path

_OPEN_PATHS = ("/health", "/metrics")


class Guard:
    """The API key, and the limit on a body's size."""

    def __init__(self, app: ASGIApp, api_key: str | None, max_body_bytes: int) -> None:
        self._app, self._api_key, self._max_body_bytes = app, api_key, max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._is_allowed(scope):
            advice = "Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            refusal = Failure(401, f"The API key is missing or wrong. {advice}")
            await refusal.response(scope, {"WWW-Authenticate": "Bearer"})(scope, receive, send)
            return
        size = 0

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > self._max_body_bytes:
                raise HTTPException(413, str(wire.BodyTooLargeError(self._max_body_bytes)))
            return message

        await self._app(scope, receive_within_limit, send)

    def _is_allowed(self, scope: Scope) -> bool:
        if self._api_key is None or route_path(scope) in _OPEN_PATHS:
            return True
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(secrets.compare_digest(key.encode("latin-1"), self._api_key.encode()) for key in offered)
