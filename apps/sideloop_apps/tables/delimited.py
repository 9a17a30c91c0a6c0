"""CSV and TSV. Every cell is read as text, so none is changed."""

from __future__ import annotations

import csv
import dataclasses
import numbers
import re
import tempfile
import uuid
from pathlib import Path
from typing import Any

import duckdb

from . import grid
from .quotes import Quotes
from .table import Reading, Table, TableError
from .values import as_text

_OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
# A spreadsheet may skip spaces, NULs and a byte-order mark, and in East Asia takes the full-width signs too.
_FORMULA = re.compile(r"[\s\0\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_HARMLESS = re.compile(r"[+-]([0-9]+([.,][0-9]+)*|\.[0-9]+)([eE][+-]?[0-9]+)?%?|-+|\++")  # a number, or only signs
_QUOTE_ADVICE = (
    "Look for a quote that is never closed, or text after a closing one. If nothing is quoted, give --quote ''."
)


def _with_quote(text: str, reading: Reading, usual_delimiter: str) -> Reading:
    """Settle whether quotes enclose cells. If they may have swallowed rows, or would lose text, raise."""
    if '"' not in text or reading.quote not in (None, '"'):
        return reading
    quotes = Quotes(text, reading.delimiter or usual_delimiter + ",;|\t".replace(usual_delimiter, ""), reading.wanted)
    if reading.quote is None:
        if quotes.are_text():
            return dataclasses.replace(reading, delimiter=quotes.delimiter, quote="")
        quotes.check_unambiguous()
    quotes.check_closed()
    return reading


def _rows(text: str, reading: Reading) -> list[tuple[str | None, ...]]:
    """Padded with None to the longest. An empty cell is ""."""
    quote = '"' if reading.quote is None else reading.quote
    options: dict[str, Any] = {"quotechar": quote, "escapechar": quote, "comment": "", "na_values": uuid.uuid4().hex}
    if reading.delimiter:
        options["sep"] = reading.delimiter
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


def read(path: Path, reading: Reading, delimiter: str | None = None, usual_delimiter: str = ",") -> Table:
    """`delimiter` is the one that the file's name fixes. `usual_delimiter` is assumed where the header has none."""
    text = reading.text(path)
    reading = dataclasses.replace(reading, delimiter=reading.delimiter or delimiter)
    rows = [*filter(grid.is_filled, _rows(text, _with_quote(text, reading, usual_delimiter)))]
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
    table = grid.to_table(rows, header)
    columns = [dataclasses.replace(column, file_suffix=path.suffix.lower()) for column in table.columns]
    return dataclasses.replace(table, columns=columns)


def _cell(value: Any, stays_unchanged: bool) -> str | None:
    """CSV has no types, so only an apostrophe keeps a spreadsheet from running text as a formula."""
    text = as_text(value)
    if text is None or stays_unchanged or isinstance(value, numbers.Number):
        return text
    return f"'{text}" if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text


def _may_look_like_rows(table: Table, delimiter: str) -> bool:
    """Whether some cell has both line breaks and delimiters, other than the commas of prose.

    With one column, a line break is enough.
    """
    between_cells = re.compile("\t" if delimiter == "\t" else f"{re.escape(delimiter)}(?! )")
    texts = (value for row in table.rows() for value in row if isinstance(value, str))
    with_breaks = (text for text in texts if "\n" in text or "\r" in text)
    return any(len(table.columns) == 1 or between_cells.search(text) for text in with_breaks)


def write(path: Path, table: Table, delimiter: str = ",") -> None:
    # Text such as =A1 was a formula already in a CSV file, or in a file of the very format that is written.
    own_suffix = ".tsv" if delimiter == "\t" else ".csv"
    stay_unchanged = [column.file_suffix in (".csv", own_suffix) for column in table.columns]
    # Quoted headings tell `read` that the quotes around such a cell are not stray ones.
    header_quoting: Any = csv.QUOTE_ALL if _may_look_like_rows(table, delimiter) else csv.QUOTE_MINIMAL
    with open(path, "w", encoding="utf-8", newline="") as file:
        headings = map(_cell, [column.heading for column in table.columns], stay_unchanged)
        csv.writer(file, delimiter=delimiter, quoting=header_quoting).writerow(headings)
        csv.writer(file, delimiter=delimiter).writerows(map(_cell, row, stay_unchanged) for row in table.rows())
