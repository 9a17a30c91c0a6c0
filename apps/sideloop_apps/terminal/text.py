"""Text on its way in from a file or a pipe, and on its way out to a terminal."""

from __future__ import annotations

import sideloop

# Unicode has a picture for each of the first 32 control characters, such as ␛, and none for the later ones.
_VISIBLE = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\t\n"},
    **dict.fromkeys(range(0x7F, 0xA0), "\ufffd"),
    ord("\r"): "",
}


def printable(text: str) -> str:
    """The text without any character that a terminal would obey."""
    return text.translate(_VISIBLE)


def one_line(message: object) -> str:
    return printable(str(message)).replace("\n", " ")


def decode(content: bytes, source: str) -> str:
    """Read text as editors and shells on any system write it."""
    return sideloop.read_document(content, source, as_source=True).text
