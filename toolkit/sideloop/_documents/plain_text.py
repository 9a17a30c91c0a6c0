"""Text files, as editors and shells on any system write them."""

from __future__ import annotations

import webencodings

from sideloop_engine.errors import InvalidRequestError

_MOST_NULS = 0.1  # as a share of the text. A log may have a few, while UTF-16 without its mark is half NULs


def decode(name: str, content: bytes) -> str:
    """As UTF-8, unless a byte-order mark says otherwise."""
    try:
        text: str = webencodings.decode(content, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        raise _refusal(name, f"byte {error.start} is invalid") from None
    if text.count("\0") > _MOST_NULS * len(text):
        raise _refusal(name, "it is full of zero bytes")
    return text.replace("\r\n", "\n")


def _refusal(name: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} is not a text file in UTF-8: {reason}. Save it as one.")
