"""Which requests a server answers, and which of its callers share cached prefixes."""

from __future__ import annotations

import hashlib
import ipaddress
import json
import os
import re
import socket
from collections.abc import Iterable, Sequence

from sideloop_engine.errors import InvalidRequestError, SideloopError

from .caller import Caller
from .notebooks import came_through_jupyter, is_colab_name

# A web page can reach a server as its own origin by pointing a DNS name of its own at the server's address. These names
# are not in the public DNS, so no stranger can do that with them, nor with a bare IP address.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
_NETWORK_NAMES = ("*.local", "*.internal")

_HOST_AND_PORT = re.compile(r"(?P<name>[\w.-]+?|\[[0-9a-f:.]+\])\.?(:\d*)?")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")


class RefusedError(SideloopError):
    """A request that the server does not answer. `status` is the HTTP status that says so."""

    def __init__(self, message: str, status: int = 403) -> None:
        super().__init__(message)
        self.status = status


def _listed(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def _name_in(host: str) -> str:
    """A Host header's name without its port, or "" if it is malformed."""
    match = _HOST_AND_PORT.fullmatch(host.lower())
    return match["name"] if match else ""


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name.endswith(pattern[1:]) if pattern.startswith("*") else name == pattern for pattern in patterns)


def _host_pattern(given: object) -> str:
    if isinstance(given, str):
        if given == "*" or _ip_address(given):
            return given
        wildcard = "*." if given.startswith("*.") else ""
        if (name := _name_in(given.removeprefix(wildcard))) and not name.startswith("."):
            return wildcard + name
    raise SideloopError(
        f"allowed_hosts has {given!r}, which is not a host's name. Pass one without a scheme or a path, such as "
        "'llm.example.org' or '*.example.org', or '*' for any."
    )


class Access:
    """A server's rules for its callers.

    Args:
        allowed_hosts: Names to answer besides the local ones, such as a proxy's: "llm.example.org", "*.example.org",
            or "*" for any. By default, those in SIDELOOP_ALLOWED_HOSTS, which has commas between them.
        allowed_origins: Other web pages that may call the server, such as "http://localhost:3000", or "*" for any.
        share_prefix_cache: Let callers reuse each other's prompts. One can then confirm a guess at another's.

    Raises:
        SideloopError: If a name or an origin is malformed.
    """

    def __init__(
        self,
        allowed_hosts: str | Sequence[str] | None = None,
        allowed_origins: str | Sequence[str] | None = None,
        share_prefix_cache: bool = False,
    ) -> None:
        if allowed_hosts is None:
            allowed_hosts = os.environ.get("SIDELOOP_ALLOWED_HOSTS", "").replace(",", " ").split()
        self.allowed_hosts = [_host_pattern(host) for host in _listed(allowed_hosts)]
        self.allowed_origins = _listed(allowed_origins)
        for origin in self.allowed_origins:
            if not isinstance(origin, str) or not _ORIGIN.fullmatch(origin):
                raise SideloopError(
                    f"allowed_origins has {origin!r}, which no browser would send. "
                    "Pass '*', or a scheme and a host without a path, such as 'http://localhost:3000'."
                )
        self.share_prefix_cache = share_prefix_cache
        self._own_names = {socket.gethostname().lower()}

    def add_own_name(self, name: str) -> None:
        """Also answer to `name`, such as the one that the server was told to listen on."""
        self._own_names.add(name.lower())

    def check(self, caller: Caller, *, needs_login: bool = False) -> None:
        """Refuse a request that a stranger's web page may have sent.

        Args:
            caller: Who sent it.
            needs_login: Whether the server demands a key or a login, which such a page does not have. Then the request
                need only keep to `allowed_hosts`, if there are any.

        Raises:
            RefusedError: If it is for a name that the server was not given, or comes from another site's page.
        """
        if self.allowed_hosts or not needs_login:
            self._check_host(caller)
        if not needs_login:
            self._check_origin(caller)

    def cache_salt(self, caller: Caller, chosen: object = None) -> str | None:
        """The `cache_salt` for a caller's requests, so that it shares prefixes with nobody it can be told apart from.

        Args:
            caller: Who asks.
            chosen: The salt in the caller's request, if any. It divides the caller's own part of the cache further.

        Raises:
            InvalidRequestError: If `chosen` is neither None nor a string with something in it.
        """
        if chosen is not None and not (isinstance(chosen, str) and chosen):
            raise InvalidRequestError("cache_salt must be a string that is not empty.")
        if self.share_prefix_cache and chosen is None:
            return None
        identity = None if self.share_prefix_cache else [caller.login, caller.route]
        return hashlib.sha256(json.dumps([identity, chosen]).encode()).hexdigest()

    def _check_host(self, caller: Caller) -> None:
        if "host" not in caller.headers:  # every browser sends one
            return
        name = _name_in(caller.headers["host"])
        if not name:
            raise RefusedError("The Host header is not a name with an optional port.", 400)
        if self._answers_to(name, caller.server_address):
            return
        if came_through_jupyter(caller):
            self.add_own_name(name)  # the look at Jupyter's connections is too slow for every request
            return
        name = name[:253]
        raise RefusedError(
            f"This server does not answer to the name {name}. If that is its name, or its proxy's, start it with "
            f"--allowed-hosts {name}, or in Python with allowed_hosts=[{name!r}]."
        )

    def _answers_to(self, name: str, server_address: str) -> bool:
        if _ip_address(name) or name in self._own_names or is_colab_name(name):
            return True
        if _matches(name, [*_LOCAL_NAMES, *self.allowed_hosts]):
            return True
        # Other machines and containers call a server by names that only their own network knows.
        reached_at = _ip_address(server_address)
        is_on_network = reached_at is None or not reached_at.is_loopback
        return is_on_network and ("." not in name or _matches(name, _NETWORK_NAMES))

    def _check_origin(self, caller: Caller) -> None:
        origin = caller.headers.get("origin")
        site = caller.headers.get("sec-fetch-site")  # a page cannot set either header
        if site in ("same-origin", "none") or {"*", origin} & set(self.allowed_origins):
            return
        if origin is None:
            if site is None or caller.method in ("GET", "HEAD"):  # no browser, or a link or a frame
                return
        elif site is None and self._is_own_page(origin, caller):
            return
        page = origin[:300] if origin and _ORIGIN.fullmatch(origin) else "ORIGIN"
        raise RefusedError(
            "This server does not answer another site's page. To let that page call it, start it with "
            f"--allowed-origins {page}, or in Python with allowed_origins=[{page!r}]."
        )

    def _is_own_page(self, origin: str, caller: Caller) -> bool:
        """Browsers send no Sec-Fetch-Site over plain HTTP, and a proxy may drop it or change the Host."""
        host = origin.partition("://")[2]
        name = _name_in(host)
        named = [pattern for pattern in self.allowed_hosts if pattern != "*"]
        return host == caller.headers.get("host") or _matches(name, named) or is_colab_name(name)
