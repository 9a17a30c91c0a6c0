"""A table between a reader and a writer."""

from __future__ import annotations

import codecs
import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import webencodings

import sideloop

_ROWS_AT_A_TIME = 4096


class TableError(sideloop.SideloopError):
    """Its message says what is wrong with a file, and follows that file's name."""


@dataclass(frozen=True)
class Reading:
    """What the user has said about the input."""

    wanted: Sequence[str]  # the template's fields, which tell the header
    encoding: str | None = None
    delimiter: str | None = None
    quote: str | None = None
    sheet: str | None = None

    def text(self, path: Path) -> str:
        """A byte-order mark overrules the encoding."""
        name = self.encoding or "UTF-8"
        try:
            return str(
                webencodings.decode(path.read_bytes(), webencodings.Encoding(name, codecs.lookup(name)), "strict")[0]
            )
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise TableError(
                f"line {line:,} is not {name} text. Give the file's --encoding, such as cp1252 for Excel in the West."
            ) from None


@dataclass(frozen=True)
class Column:
    heading: str  # as the file has it, so it may be blank or repeat
    values: list[Any] | pa.ChunkedArray  # a list where the format has no type for a column, and may mix them
    number_formats: Mapping[int, str] = field(default_factory=dict)  # Excel's, by row
    file_suffix: str = ""  # of the delimited file that it was read from, if any

    def cells(self, start: int = 0, stop: int | None = None) -> list[Any]:
        part = self.values[start:stop]
        if isinstance(part, list):
            return part
        if part.type == pa.float32():  # by way of text, so that 0.1 does not become 0.10000000149011612
            part = part.cast(pa.string()).cast(pa.float64())
        return list(part.to_pylist())


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    notes: Sequence[str] = ()  # what the user should know about the reading. Each follows the file's name
    pandas_metadata: bytes | None = None  # from Parquet: the index, and pandas' own types

    def __len__(self) -> int:
        return len(self.columns[0].values) if self.columns else 0

    def names(self) -> list[str]:
        """A name of its own for each column."""
        taken = {column.heading for column in self.columns}
        names: dict[str, None] = {}
        for number, column in enumerate(self.columns, 1):
            name = column.heading
            if not name or name in names:
                name = f"{name or 'column'}_{number}"
                while name in taken or name in names:
                    name += "_"
            names[name] = None
        return list(names)

    def rows(self) -> Iterator[tuple[Any, ...]]:
        for start in range(0, len(self), _ROWS_AT_A_TIME):
            yield from zip(*(column.cells(start, start + _ROWS_AT_A_TIME) for column in self.columns), strict=True)

    def column(self, field: str) -> Column:
        """The one that a template's field names."""
        for name in spellings(field):
            if len(found := [column for column in self.columns if column.heading.strip() == name]) > 1:
                raise TableError(
                    f"{len(found)} columns are named {name!r}, which the template uses. Rename all but one."
                )
            if found:
                return found[0]
        headings = {column.heading.casefold(): column.heading for column in self.columns}
        nearest = headings[difflib.get_close_matches(field.casefold(), headings, n=1, cutoff=0)[0]]
        listed = ", ".join(repr(column.heading[:60]) for column in self.columns[:30]) + ", ..." * (len(headings) > 30)
        raise TableError(
            f"the template has {{{field}}}, and no column has that name. The nearest is {nearest[:60]!r}. "
            f"The columns are {listed}." + " For a brace itself, write {{ or }}." * ('"' in field)
        )


def spellings(field: str) -> tuple[str, str]:
    """The names that a field may mean: all of it, or what comes before a format. Spaces around one do not count."""
    return field.strip(), field.partition(":")[0].strip()
