"""Looking for a marker in text that is still arriving."""

from __future__ import annotations


def partial_marker_length(text: str, marker: str) -> int:
    """The length of the longest end of `text` that could still grow into `marker`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return 0 if start < 0 else len(text) - start
