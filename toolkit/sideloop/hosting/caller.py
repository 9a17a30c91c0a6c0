"""Who sent a request, in one form for every kind of server."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

PEER = "sideloop.peer"  # in an ASGI scope's state: the socket's other end, which no header can change
_FORWARDING_HEADERS = ("x-forwarded-for", "x-real-ip", "forwarded")
_PORT_AFTER_ADDRESS = re.compile(r"(\.\d+|\]):\d+")


def _joined(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    joined: dict[str, str] = {}
    for spelling, value in headers:
        name = spelling.lower()
        joined[name] = f"{joined[name]}, {value}" if name in joined else value
    return joined


@dataclass(frozen=True)
class Caller:
    """The sender of one request.

    Args:
        address: The IP address of the connection's other end.
        headers: The request's headers, by their names in lower case.
        login: The user name or key that the server has verified, if any.
        method: The HTTP method.
        port: The port of the connection's other end.
        server_address: The address at which the server was reached, or on which it listens.
    """

    address: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    login: str | None = field(default=None, repr=False)
    method: str = "POST"
    port: int = 0
    server_address: str = "127.0.0.1"

    @classmethod
    def from_asgi(cls, scope: Mapping[str, Any], login: str | None = None) -> Caller:
        """The caller of an ASGI request, such as FastAPI's `request.scope`."""
        address, port = scope.get("state", {}).get(PEER) or scope.get("client") or ("", 0)
        headers = _joined((name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"])
        server_address = (scope.get("server") or [""])[0]
        return cls(address, headers, login, scope.get("method", "GET"), port, server_address)

    @classmethod
    def from_wsgi(cls, environ: Mapping[str, Any], login: str | None = None) -> Caller:
        """The caller of a WSGI request, such as Flask's `request.environ`."""
        headers = _joined(
            (key.removeprefix("HTTP_").replace("_", "-"), value)
            for key, value in environ.items()
            if key.startswith("HTTP_")
        )
        address = environ.get("REMOTE_ADDR", "")
        port = int(environ.get("REMOTE_PORT") or 0)
        return cls(address, headers, login, environ["REQUEST_METHOD"], port, environ["SERVER_NAME"])

    @property
    def route(self) -> tuple[str, ...]:
        """The connection's address, and every address that proxies say the request came through.

        A client can write a forwarding header too. So these are added to the address, and never replace it: a forged
        one sets the client apart from everyone, and cannot make it someone else.
        """
        forwarded = (self.headers.get(name, "") for name in _FORWARDING_HEADERS)
        return self.address, *(_PORT_AFTER_ADDRESS.sub(r"\1", value) for value in forwarded)
