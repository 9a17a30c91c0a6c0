"""CSV and TSV. Every cell is read as text, so none is changed."""

from __future__ import annotations

import csv
import re
import tempfile
import uuid
from pathlib import Path
from typing import Any

import duckdb

from . import grid
from .table import Reading, Table, TableError
from .values import as_text

_OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_QUOTE_ADVICE = (
    "Look for a quote that is never closed, or text after a closing one. If nothing is quoted, give --quote ''."
)


def _rows(text: str, reading: Reading, delimiter: str | None) -> list[tuple[str | None, ...]]:
    """Padded with None to the longest. An empty cell is ""."""
    quote = '"' if reading.quote is None else reading.quote
    options: dict[str, Any] = {"quotechar": quote, "escapechar": quote, "comment": "", "na_values": uuid.uuid4().hex}
    if delimiter:
        options["sep"] = delimiter
    elif grid.num_named(re.split(r'[,;|\t"\r]', text.partition("\n")[0]), reading.wanted):
        options["skiprows"] = 0  # no title, so the delimiter must suit the first line and not just the text below
    # A copy, since DuckDB downloads an extension for most encodings, and takes a name such as a[1].csv for a pattern.
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=_OFFLINE) as database:
        (copy := Path(folder, "table.csv")).write_bytes(text.encode())
        database.execute("SET enable_progress_bar = false")
        try:
            return database.read_csv(
                str(copy), header=False, all_varchar=True, null_padding=True, sample_size=-1, parallel=False, **options
            ).fetchall()
        except RuntimeError as error:
            if "interrupted" in str(error):  # DuckDB's form of Ctrl-C
                raise KeyboardInterrupt from None
            raise
        except duckdb.Error as error:
            if "sniffing" not in str(error):
                raise TableError(str(error).partition("\n\n")[0]) from None
            raise TableError(
                f"it cannot be cut into rows and cells. {_QUOTE_ADVICE} "
                "A mix of Windows and Unix line ends does this too, and so does a row of over 2 MB."
            ) from None


def read(path: Path, reading: Reading, delimiter: str | None = None) -> Table:
    rows = [*filter(grid.is_filled, _rows(reading.text(path), reading, reading.delimiter or delimiter))]
    if not rows:
        return Table([])
    header = grid.header_position(rows, reading.wanted)
    names = [cell for cell in rows[header] if cell is not None]
    absent = [name for name in reading.wanted if not grid.num_named(names, [name])]
    if absent and len(names) == 1 and re.search("[,;\t|]", names[0]):
        raise TableError(
            f"the header {names[0][:200]!r} was not cut into columns, so there is no {absent[0]!r}. "
            f"A row may have more cells than the header: give the --delimiter to learn which. {_QUOTE_ADVICE}"
        )
    for number, row in enumerate([] if absent else rows[header + 1 :], 1):
        if grid.is_filled(row[len(names) :]):
            raise TableError(
                f"row {number:,}, which starts with {(row[0] or '')[:60]!r}, has more cells than the header's "
                f"{len(names)}. Put quotes around text that holds the delimiter, or give the right --delimiter."
            )
    return grid.to_table(rows, header)


def _cell(value: Any, is_generated: bool) -> str | None:
    """CSV has no types, so only an apostrophe keeps a spreadsheet from running what the model wrote."""
    if is_generated and isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        value = "'" + value
    return as_text(value)


def write(path: Path, table: Table, delimiter: str = ",") -> None:
    are_generated = [column.is_generated for column in table.columns]
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(as_text(column.heading) for column in table.columns)
        writer.writerows(map(_cell, row, are_generated) for row in table.rows())
