"""An image's bytes from a URL."""

from __future__ import annotations

import base64
import binascii
import time
import urllib.parse
from collections.abc import Collection

from ..errors import InvalidRequestError
from ..protocol import limits
from ..protocol.checks import brief

_SECONDS, _MAX_REDIRECTS = 10, 5


def read_data_url(name: str, url: str) -> bytes:
    header, _, body = url.partition(",")
    content = urllib.parse.unquote_to_bytes(body.encode(errors="replace"))
    if not header.lower().endswith(";base64"):
        return content
    try:
        return base64.b64decode(b"".join(content.split()).rstrip(b"=") + b"==", altchars=b"-_")
    except binascii.Error as error:
        raise InvalidRequestError(f"{name} is a data URL whose base64 is damaged: {error}.") from None


def fetch(name: str, url: str, domains: Collection[str]) -> bytes:
    """Each redirect must stay within `domains` too."""
    import httpx

    deadline = time.monotonic() + _SECONDS
    try:
        target = httpx.URL(url)
        for _ in range(1 + _MAX_REDIRECTS):
            if target.host not in domains:
                raise InvalidRequestError(
                    f"{name} is on {brief(target.host)}, which is not among allowed_media_domains. "
                    "Pass the image itself or a data URL, or list that domain when the model is loaded."
                )
            left, headers = max(0.1, deadline - time.monotonic()), {"User-Agent": "sideloop"}
            with httpx.stream("GET", target, timeout=left, headers=headers) as response:
                if response.next_request is not None:
                    target = response.next_request.url
                    continue
                if not response.is_success:
                    raise ValueError(f"the server answered {response.status_code}")
                content = bytearray()
                for piece in response.iter_bytes():
                    content += piece
                    if len(content) > limits.MAX_FETCHED_BYTES or time.monotonic() > deadline:
                        raise ValueError(f"it takes over {limits.MAX_FETCHED_BYTES:,} bytes or {_SECONDS} seconds")
                return bytes(content)
        raise ValueError(f"it redirects more than {_MAX_REDIRECTS} times")
    except InvalidRequestError:
        raise
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise InvalidRequestError(f"{name} could not be fetched from {brief(url)}: {error}.") from None
