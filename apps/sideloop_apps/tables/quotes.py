"""Whether the quotes in a delimited file enclose cells, or are a part of their text.

Spreadsheets and CSV libraries put quotes around some cells. Databases and scripts often write text as it is, above all
with tabs. If such a file is read the first way, `"Great"` loses its quotes, and all that lies between `"Best TV ever`
and a later `27"` becomes one cell. No parser objects to either, so the file is examined here before it is parsed.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import grid
from .table import TableError

_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_QUOTED = "\ud800"  # stands for a quoted cell. It is half of a character, so no decoded file holds it
_NEEDED_QUOTES_TO_A_SUSPECT = 5  # so many cells that need their quotes outweigh one whose quotes may be stray
_ENDS_IN_SIZE = re.compile(r"[0-9][.,]?[0-9]\Z")  # as in 27", 100" and 6.1"
_LIST_SEPARATORS = ",;"  # Excel quotes a cell for the locale's one, even between tabs


class _Record(NamedTuple):
    """One row, on the assumption that quotes enclose cells."""

    line_number: int  # of its first line
    text: str  # as the file has it
    quoted: list[str]  # what its quoted cells hold
    outline: str  # its text, with _QUOTED in place of each of those cells

    def lines(self) -> list[str]:
        return [line for line in _LINE_BREAK.split(self.text) if line.strip()]


def _records(text: str, delimiter: str) -> Iterator[_Record]:
    """A quote that does not enclose a whole cell stays in the outline."""
    edge = re.escape(delimiter) + r"\r\n"
    at_start = rf"(?:(?<![^{edge}])|(?<=[{edge}] )|(?<=\A ))"  # the parser allows one space before a quote
    quoted_cell = re.compile(rf'{at_start}"([^"]*(?:""[^"]*)*)"(?= *(?![^{edge}]))')
    line_number = 1
    for match in re.finditer(rf'(?:[^"\r\n]+|{quoted_cell.pattern}|")*(?:\r\n|\r|\n|\Z)', text):
        record = match[0].rstrip("\r\n")
        if record.strip():
            yield _Record(line_number, record, quoted_cell.findall(record), quoted_cell.sub(_QUOTED, record))
        line_number += len(_LINE_BREAK.findall(match[0]))


def _find_header(text: str, delimiters: str, wanted: Sequence[str]) -> tuple[str, int]:
    """The delimiter that cuts the header best, or else the first, and the number of records above the header."""
    found = []
    for delimiter in delimiters:
        top = itertools.islice(_records(text, delimiter), grid.MAX_TITLE_ROWS + 1)
        rows = [record.text.replace('"', "").split(delimiter) for record in top]
        position = grid.header_position(rows, wanted)
        found.append(((grid.num_named(rows[position], wanted), len(rows[position])), delimiter, position))
    _, delimiter, position = max(found, key=lambda candidate: candidate[0])
    return delimiter, position


class Quotes:
    """What the rows of a file with quotes show about the program that wrote it.

    `delimiters` has those that the file may use. The first is assumed if it has one column.
    """

    def __init__(self, text: str, delimiters: str, wanted: Sequence[str]) -> None:
        self.delimiter, num_title_rows = _find_header(text, delimiters, wanted)
        self._records = list(_records(text, self.delimiter))[num_title_rows:]
        self._header = self._records[0]
        self._num_delimiters = self._header.outline.count(self.delimiter)
        # In prose a space follows each comma. Between cells there is none, unless the header has them too.
        allows_space = self.delimiter == "\t" or f"{self.delimiter} " in self._header.outline
        not_in_number = r"(?!(?<=[0-9],)[0-9]{3}(?![0-9]))"  # as in $1,200
        self._between_cells = re.compile(re.escape(self.delimiter) + not_in_number + ("" if allows_space else "(?! )"))
        self._row_shapes = {(self._num_delimiters, False), *(self._shape(row.outline) for row in self._records[1:])}
        self._rows_are_numbered = all(self._starts_with_number(row.outline) for row in self._records[1:])
        # A program that quotes cells would have quoted one that holds a quote.
        self._has_bare_quote = any('"' in record.outline for record in self._records)
        self._suspects = list(filter(self._may_be_unquoted, self._records))
        self._num_needing_quotes = sum(map(self._needs_its_quotes, self._records))
        self._shows_quoting = bool(self._header.quoted or self._num_needing_quotes)

    def are_text(self) -> bool:
        """True if the file shows that its writer quoted nothing."""
        if self._shows_quoting or (self._suspects and not self._num_delimiters) or self._quote_a_whole_column():
            return False
        if self.delimiter != "\t":  # in CSV, a quote that is never closed may mean that the file was cut off
            return self._has_bare_quote and self._first_unclosed() is None
        return self._has_bare_quote or not (self._suspects or self._follow_a_rule())

    def check_closed(self) -> None:
        """Raise unless each cell that starts with a quote ends with its pair."""
        if record := self._first_unclosed():
            raise TableError(
                f"line {record.line_number:,}, which starts with {record.text[:60]!r}, has a quote that is never "
                "closed, or text after a closing one. Mend that cell, or if no cell is quoted, give --quote ''."
            )

    def check_unambiguous(self) -> None:
        """Raise if a pair of stray quotes may have joined several rows, or several cells."""
        if len(self._header.quoted) > self._num_delimiters:  # only a program quotes every heading
            return
        suspects = self._suspects
        is_between_tabs = self.delimiter == "\t" and self._num_delimiters  # real cells hardly ever hold tabs
        if self._shows_quoting and not self._has_bare_quote and not is_between_tabs:
            # Among many real cells of several lines, some look like rows by chance. A lone one may look like two.
            has_other_breaks = sum(len(record.lines()) > 1 for record in self._records) > len(suspects)
            if has_other_breaks or self._num_needing_quotes >= _NEEDED_QUOTES_TO_A_SUSPECT * len(suspects):
                return
            suspects = [record for record in suspects if self._num_delimiters and len(record.lines()) > 2]
        if suspects:
            first = suspects[0]
            last_line_number = first.line_number + len(_LINE_BREAK.findall(first.text))
            joined = f"{len(first.lines())} rows" if len(first.lines()) > 1 else "cells"
            raise TableError(
                f"line {first.line_number:,}, which starts with {first.lines()[0][:60]!r}, opens a quote that closes "
                f"on line {last_line_number:,}, and would join what look like {joined}. "
                """If quotes are a part of the text, give --quote ''. If they enclose cells, give --quote '"'."""
            )

    def _first_unclosed(self) -> _Record | None:
        opening = re.compile(rf'(?:^|{re.escape(self.delimiter)}) ?"')
        return next((record for record in self._records if opening.search(record.outline)), None)

    def _shape(self, line: str) -> tuple[int, bool]:
        """How many delimiters a line has, and whether all are at one end, as in indented code or "Dear Ann,"."""
        count = len(self._between_cells.findall(line))
        return count, line.startswith(self.delimiter * count) or line.endswith(self.delimiter * count)

    def _starts_with_number(self, line: str) -> bool:
        return line.partition(self.delimiter)[0].isdigit()

    def _looks_like_row(self, line: str) -> bool:
        if self._rows_are_numbered and not self._starts_with_number(line):
            return False
        count, are_at_one_end = self._shape(line)
        return count > 0 and (count, are_at_one_end) in self._row_shapes

    def _may_be_unquoted(self, record: _Record) -> bool:
        """Whether it would be more rows or more cells, and ordinary ones, if its quotes were text."""
        if not record.quoted:
            return False
        lines = record.lines()
        if len(lines) == 1:
            is_short = record.outline.count(self.delimiter) < self._num_delimiters
            return is_short and self._looks_like_row(record.text)
        if not self._num_delimiters:
            # With one column any line is a row. A plain list of lines is the usual content of a .txt or .tsv file.
            # In CSV, only a quote that is text tells, or one that may be an inch mark and ends a cell with no comma.
            cell = record.quoted[-1]
            ends_in_size = len(lines) > 2 and bool(_ENDS_IN_SIZE.search(cell)) and self.delimiter not in cell
            return self._has_bare_quote or ends_in_size or (self.delimiter == "\t" and '""' not in cell)
        fits = list(map(self._looks_like_row, lines))
        return fits[0] and fits[-1] and sum(fits) > len(fits) / 2

    def _needs_its_quotes(self, record: _Record) -> bool:
        if any('""' in cell for cell in record.quoted):
            return True
        holds_edge = any(edge in cell for cell in record.quoted for edge in (self.delimiter, "\r", "\n"))
        return holds_edge and not self._may_be_unquoted(record)

    def _quote_a_whole_column(self) -> bool:
        """Or nearly, as programs do that quote all text."""
        filled: Counter[int] = Counter()
        quoted: Counter[int] = Counter()
        for record in self._records[1:]:
            for column, cell in enumerate(record.outline.split(self.delimiter)):
                filled[column] += bool(cell)
                quoted[column] += _QUOTED in cell
        return any(count > max(1, 0.75 * filled[column]) for column, count in quoted.items())

    def _follow_a_rule(self) -> bool:
        """Whether they are all around cells that some program would quote: empty, padded or with a list separator."""
        always_quoted = {mark for mark in _LIST_SEPARATORS if not any(mark in row.outline for row in self._records)}
        return all(
            not cell or cell != cell.strip() or not always_quoted.isdisjoint(cell)
            for record in self._records
            for cell in record.quoted
        )
