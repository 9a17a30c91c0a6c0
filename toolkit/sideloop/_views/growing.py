"""Rendering Markdown that only grows, at a cost that does not."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from .markup import markdown_parser

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_LINE_END = re.compile(r"\r\n?|\n")
_OPEN_BLOCKS = 2  # the last block can still turn out to belong to the one before, as "2" does once it is "2. Stir"
_SHORT = 2000  # characters
_REST_FACTOR = 20  # so one long block, such as a table, takes a twentieth of a core at most


class GrowingMarkdown:
    """Each top-level block is rendered once more when it is complete, and never again. One thread at a time."""

    def __init__(self, render: Callable[[str], str], parser: MarkdownIt | None = None) -> None:
        """`parser` finds the blocks, and must do so as the page that shows them will. The default is our own."""
        self._render = render
        self._parser = parser or markdown_parser()
        self._settled: list[str] = []
        self._open: list[str] = []
        self._settled_length = self._rendered_length = 0
        self._rests_until = 0.0
        self._is_final = False

    def parts(self, text: str, *, final: bool = False) -> list[str]:
        """In order. The `final` text is rendered whole, since a link can be defined after its use."""
        is_new = len(text) != self._rendered_length
        if final and (is_new or not self._is_final):
            self._settled, self._open, self._settled_length = [], [self._render(text)] * bool(text), 0
            self._rendered_length, self._is_final = len(text), True
        elif is_new and (len(text) - self._settled_length < _SHORT or time.monotonic() >= self._rests_until):
            cpu_before = time.thread_time()
            self._advance(text[self._settled_length :])
            self._rests_until = time.monotonic() + min(1.0, _REST_FACTOR * (time.thread_time() - cpu_before))
            self._rendered_length, self._is_final = len(text), False
        return self._settled + self._open

    def _advance(self, rest: str) -> None:
        parser, tokens = self._parser, []  # type: ignore[var-annotated]
        parser.block.parse(_LINE_END.sub("\n", rest), parser, {}, tokens)
        first_lines = [token.map[0] for token in tokens if token.level == 0 and token.map]
        if len(first_lines) > _OPEN_BLOCKS:
            cut = [match.end() for match in _LINE_END.finditer(rest)][first_lines[-_OPEN_BLOCKS] - 1]
            self._settled.append(self._render(rest[:cut]))
            self._settled_length, rest = self._settled_length + cut, rest[cut:]
        self._open = [self._render(rest)]
