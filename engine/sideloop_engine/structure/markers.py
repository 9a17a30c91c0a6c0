"""Looking for a marker in text that is still arriving."""

from __future__ import annotations

from typing import Any

import regex

_LONGEST = 512  # of a marker with a name in it


def partial_marker_length(text: str, marker: str) -> int:
    """The length of the longest end of `text` that could still grow into `marker`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return 0 if start < 0 else len(text) - start


def search(pattern: str, text: str, start: int, *, final: bool = False) -> Any:
    """A match, or else one that the text may still grow into. Looking for those everywhere takes quadratic time."""
    whole = regex.search(pattern, text, pos=start)
    return whole or (None if final else regex.search(pattern, text, pos=max(start, len(text) - _LONGEST), partial=True))
