"""From rows of cells, as CSV and Excel have them, to a table with a header."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import Any

from .table import Column, Table, spellings
from .values import as_text

Row = Sequence[Any]
MAX_TITLE_ROWS = 30


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_filled(row: Row) -> bool:
    return not all(map(is_blank, row))


def num_named(row: Row, wanted: Sequence[str]) -> int:
    cells = {cell.strip() for cell in map(as_text, row) if cell}
    return sum(not cells.isdisjoint(spellings(field)) for field in wanted)


def header_position(rows: Sequence[Row], wanted: Sequence[str]) -> int:
    """The first row that names the template's columns, or else the likeliest one, for the message that follows.

    A value may be spelled like a name, so one name counts only below lone cells or narrower rows.
    """
    top = [[text for cell in row if (text := as_text(cell)) and text.strip()] for row in rows[: MAX_TITLE_ROWS + 1]]

    def likelihood(i: int) -> tuple[int, bool, bool]:
        has_near_name = any(difflib.get_close_matches(field, top[i]) for field in wanted)
        return num_named(top[i], wanted), has_near_name, len(top[i]) > 1

    def may_be_header(i: int) -> bool:
        widest_above = max(map(len, top[:i]), default=0)
        return widest_above < max(2, len(top[i])) or num_named(top[i], wanted) > 1

    return max(filter(may_be_header, range(len(top))), key=likelihood, default=0)


def to_table(rows: Sequence[Row], header: int, formats: Sequence[dict[int, str]] = ()) -> Table:
    """`rows` has no empty ones, and may be ragged. `formats` has each row's number formats, by column."""
    body, columns = rows[header + 1 :], []
    for i in range(max(map(len, rows[header:]), default=0)):
        heading = (as_text(rows[header][i]) or "") if i < len(rows[header]) else ""
        values = [row[i] if i < len(row) and row[i] != "" else None for row in body]
        if heading.strip() or is_filled(values):
            by_row = {number: row[i] for number, row in enumerate(formats[header + 1 :]) if i in row}
            columns.append(Column(heading, values, by_row))
    return Table(columns, notes=[_left_out(rows[:header])] if header else [])


def _left_out(title_rows: Sequence[Row]) -> str:
    count = len(title_rows)
    first = next(as_text(cell) or "" for cell in title_rows[0] if not is_blank(cell))
    return f"leaving out {count} row{'s' * (count != 1)} above the header, starting with {first[:60]!r}."
