"""Markdown that is drawn while it grows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from markdown_it import MarkdownIt
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from sideloop.markdown import replies_plugin

from .text import printable

# The rules that are off would hide text, or decode it into control characters.
_PARSER = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"]).use(replies_plugin)
_PARSER.disable(["autolink", "entity", "image", "reference"])
_WINDOW_CHARACTERS = 2048
_HEAD_CHARACTERS = 400


class _Code(markdown.CodeBlock):
    """In the terminal's own colours and without a margin, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(self.text.plain.rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Table(markdown.TableElement):
    """Folds a word that is too wide for its column, which rich would cut."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(markdown.Markdown):
    elements = markdown.Markdown.elements | {"fence": _Code, "code_block": _Code, "table_open": _Table}

    def __init__(self, source: str, style: str) -> None:
        super().__init__("", style=style, hyperlinks=False)
        self.parsed = _PARSER.parse(source)
        for token in (child for parent in self.parsed for child in parent.children or ()):
            if token.type == "softbreak":  # a model means its line breaks, as in a poem
                token.type = "hardbreak"
            elif token.type == "formula":  # a terminal cannot typeset, so it shows the source
                token.type = "text"


def _row(segments: list[Segment]) -> Text:
    row = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
    row.rstrip()
    return row


class GrowingMarkdown:
    """Gives the rows of each finished block once, and a preview of the block that is still open.

    A terminal cannot redraw what has scrolled away, so only the preview may change.
    """

    def __init__(self, console: Console, style: str = "none") -> None:
        self._console, self._style = console, style
        self._open = ""
        self._next_parse_length = 0

    def add(self, text: str) -> list[Text]:
        """The rows of the blocks that this text finishes."""
        self._open += printable(text)
        if len(self._open) < self._next_parse_length:
            return []
        rows = list(self._take_finished())
        # A long block is parsed again only when it has grown by a share, which keeps the total work linear.
        self._next_parse_length = len(self._open) * 9 // 8 if len(self._open) > _WINDOW_CHARACTERS else 0
        return rows

    def finish(self) -> list[Text]:
        self._open += "\n"
        rows = [*self._take_finished(), *self._rows(self._open)]
        self._open = ""
        return rows

    def preview(self) -> list[Text]:
        """Of a long block, only the end, after the first lines, which say whether it is code or a table."""
        start = (len(self._open) // _WINDOW_CHARACTERS - 1) * _WINDOW_CHARACTERS  # in strides, so that rows hold still
        if start <= 0:
            return self._rows(self._open)[:-1]
        head, tail = self._open[:_HEAD_CHARACTERS].rpartition("\n")[0], self._open[start:]
        first_whole_line = tail.find("\n", 0, _HEAD_CHARACTERS) + 1
        return self._rows(f"{head}\n{tail[first_whole_line:]}")[:-1]

    def _take_finished(self) -> Iterator[Text]:
        lines = self._open.split("\n")
        tokens = _PARSER.parse("\n".join(lines[:-1]))  # half a line can mislead: "2" may become the item "2."
        starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
        for start, end in pairwise(starts):
            yield from self._rows("\n".join(lines[start:end]))
        self._open = "\n".join(lines[max(starts, default=0) :])

    def _rows(self, source: str) -> list[Text]:
        """With one blank row after them, if there are any."""
        rows = list(map(_row, self._console.render_lines(_Markdown(source, self._style), pad=False)))
        filled = [index for index, row in enumerate(rows) if row]
        return [*rows[filled[0] : filled[-1] + 1], Text()] if filled else []
