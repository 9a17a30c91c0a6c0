"""Making text safe for a Markdown renderer that allows HTML, reversibly, so that a history can be read back."""

from __future__ import annotations

import re
from collections.abc import Callable

from .markup import standard_parser

_CODE_SPAN = re.compile(r"\\[\\`]|(?P<code>(?<!`)(?P<ticks>`+)(?!`).+?(?<!`)(?P=ticks)(?!`))", re.DOTALL)
# A link or a bare URL can take a backtick for itself, and then renderers disagree on what is code.
_MAY_SWALLOW_A_BACKTICK = re.compile(r"""\]\((?![^\s()`"'\\]*\))|(?:://|www\.)\S*`""", re.IGNORECASE)
_ESCAPES = {"&": "&amp;", "<": "&lt;", "![": "!&#91;"}
_UNSAFE, _ESCAPED = re.compile(r"&(?=#?\w+;)|<|!\["), re.compile("|".join(_ESCAPES.values()))
_ORIGINALS = {escaped: original for original, escaped in _ESCAPES.items()}
_DIAGRAM, _DIAGRAM_AS_TEXT = "mermaid", "text mermaid"  # a rendered diagram can fetch images


def _outside_code_spans(text: str, change: Callable[[str], str]) -> str:
    if _MAY_SWALLOW_A_BACKTICK.search(text):
        return change(text)
    parts, done = [], 0
    for match in _CODE_SPAN.finditer(text):
        if match["code"]:
            parts += [change(text[done : match.start()]), match[0]]
            done = match.end()
    return "".join(parts) + change(text[done:])


def _outside_code(text: str, change: Callable[[str], str], rename_fence: tuple[str, str]) -> str:
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)
    parts, done = [], 0
    for token in standard_parser().parse(text):
        if token.map is None or token.map[0] < done or token.type not in ("fence", "code_block", "inline", "tr_open"):
            continue
        first, end = token.map
        block = "".join(lines[first:end])
        if token.type == "inline":
            block = _outside_code_spans(block, change)
        elif token.type == "tr_open":  # a code span cannot cross a cell's edge
            block = "|".join(_outside_code_spans(cell, change) for cell in block.split("|"))
        elif token.info.strip().startswith(rename_fence[0]):
            block = block.replace(*rename_fence, 1)
        parts += [change("".join(lines[done:first])), block]
        done = end
    return "".join(parts) + change("".join(lines[done:]))


def escape(text: str) -> str:
    """Keep the Markdown, but turn tags and images into visible text. Code is shown literally as it is."""
    return _outside_code(text, lambda part: _UNSAFE.sub(lambda m: _ESCAPES[m[0]], part), (_DIAGRAM, _DIAGRAM_AS_TEXT))


def unescape(text: str) -> str:
    return _outside_code(
        text, lambda part: _ESCAPED.sub(lambda m: _ORIGINALS[m[0]], part), (_DIAGRAM_AS_TEXT, _DIAGRAM)
    )
