"""The API keys, on top of what every server checks before it reads a body."""

from __future__ import annotations

import secrets

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Scope

from sideloop.hosting import Access, Caller, Guard, RefusedError

from .errors import Failure, route_path

_OPEN_PATHS = ("/health", "/metrics")
_VERIFIED_KEY = "sideloop.api_key"  # in a request's scope


def caller_of(scope: Scope) -> Caller:
    """The sender of a request that has passed the guard. Its login is its key, if the server has keys."""
    return Caller.from_asgi(scope, scope.get(_VERIFIED_KEY))


class KeyGuard(Guard):
    def __init__(self, app: ASGIApp, access: Access, max_body_bytes: int, api_keys: list[str]) -> None:
        super().__init__(app, access, max_body_bytes)
        self._api_keys = api_keys

    def check(self, scope: Scope) -> None:
        self.access.check(Caller.from_asgi(scope), needs_login=bool(self._api_keys))
        if self._api_keys and route_path(scope) not in _OPEN_PATHS:
            scope[_VERIFIED_KEY] = self._verified_key(Headers(scope=scope))

    def describe(self, scope: Scope, refusal: RefusedError) -> Response:
        headers = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else None
        return Failure(refusal.status, str(refusal)).response(scope, headers)

    def _verified_key(self, headers: Headers) -> str:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for offered in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            for key in self._api_keys:
                if secrets.compare_digest(offered.encode("latin-1"), key.encode()):
                    return key
        advice = "Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        raise RefusedError(f"The API key is missing or wrong. {advice}", 401)
