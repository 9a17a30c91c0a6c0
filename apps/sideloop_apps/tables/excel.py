"""Excel's workbooks: the values of one sheet, and their number formats."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import decimal
import itertools
import math
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles.numbers import is_datetime

from . import grid
from .table import Reading, Table, TableError
from .values import as_text

_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARACTERS, _MAX_DIGITS = 1_048_575, 16_384, 32_767, 15
# A workbook spells what XML cannot hold as _x000D_, and openpyxl leaves that to its user.
_ESCAPED = re.compile("_x([0-9A-Fa-f]{4})_")
_TO_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_ZERO_PADDED = re.compile("00+")


class _UnsavedFormula(str):
    """The text of a formula that no program has calculated."""

    __slots__ = ()


def _value(cell: Any, formulas: Mapping[str, str], zero_is_placeholder: bool) -> Any:
    value = cell.value
    has_no_value = value is None or (value == 0 and zero_is_placeholder)
    # A formula that was calculated, and gave empty text, has the type of text.
    if has_no_value and cell.data_type == "n" and (formula := formulas.get(getattr(cell, "coordinate", ""))):
        return _UnsavedFormula(formula)
    if isinstance(value, str):
        return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), value)
    if type(value) is int and value >= 0 and _ZERO_PADDED.fullmatch(cell.number_format):
        return str(value).zfill(len(cell.number_format))  # a code such as 007, which the sheet shows with its zeros
    is_midnight = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return value.date() if is_midnight and is_datetime(cell.number_format.lower()) == "date" else value


def _rows(
    sheet: Any, formulas: Mapping[str, str] = {}, zero_is_placeholder: bool = False
) -> Iterator[tuple[list[Any], dict[int, str]]]:
    """Each row that is not empty: its values, and its number formats by column."""
    sheet.reset_dimensions()  # many programs write a wrong size
    for cells in sheet.iter_rows():
        if grid.is_filled(values := [_value(cell, formulas, zero_is_placeholder) for cell in cells]):
            formats = {i: cells[i].number_format for i, v in enumerate(values) if not isinstance(v, str | None)}
            yield values, {i: code for i, code in formats.items() if code != "General"}


def _has_columns(sheet: Any, reading: Reading) -> bool:
    top = [values for values, _ in itertools.islice(_rows(sheet), grid.MAX_TITLE_ROWS + 1)]
    return bool(top) and grid.num_named(top[grid.header_position(top, reading.wanted)], reading.wanted) == len(
        reading.wanted
    )


def _sheet(book: Any, reading: Reading) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if reading.sheet is not None:
        if reading.sheet not in sheets:
            raise TableError(f"there is no sheet {reading.sheet!r}. The sheets are: {', '.join(map(repr, sheets))}.")
        return sheets[reading.sheet]
    shown = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible" and next(_rows(sheet), None)]
    if len(shown) < 2:
        return sheets[shown[0]] if shown else book.worksheets[0]
    if len(fitting := [title for title in shown if _has_columns(sheets[title], reading)]) != 1:
        raise TableError(
            f"{'several sheets have' if fitting else 'no sheet has'} the template's columns. "
            f"Choose one with --sheet: {', '.join(map(repr, fitting or shown))}."
        )
    return sheets[fitting[0]]


def _formulas(file: BinaryIO, title: str) -> dict[str, str]:
    """A sheet's formulas by their cells, such as "B2". openpyxl reads either these or their values."""
    with contextlib.closing(openpyxl.load_workbook(file, read_only=True)) as book:
        book[title].reset_dimensions()
        cells = (cell for row in book[title].iter_rows() for cell in row if cell.data_type == "f")
        return {cell.coordinate: str(getattr(cell.value, "text", cell.value)) for cell in cells}


def _asks_for_calculation(file: BinaryIO) -> bool:
    """XlsxWriter, which pandas uses, saves 0 for each formula, and asks whoever opens the file to calculate them."""
    with zipfile.ZipFile(file) as archive:
        parts = [name for name in archive.namelist() if name.endswith("workbook.xml")]
        return any(b'fullCalcOnLoad="1"' in archive.read(name) for name in parts)


def _with_unsaved_formulas_told(table: Table, reading: Reading) -> Table:
    """Raises if the template would use one. In other columns they stay as text."""
    used = [table.column(field) for field in reading.wanted] if table.columns else []
    notes = list(table.notes)
    for column in table.columns:
        if formula := next((value for value in column.cells() if isinstance(value, _UnsavedFormula)), None):
            fault = f"the column {column.heading!r} has formulas with no saved value, such as {formula[:60]!r}"
            if any(column is other for other in used):
                raise TableError(f"{fault}. Open the file in Excel or LibreOffice, calculate it, and save it again.")
            notes.append(f"{fault}. The output has their text.")
    return dataclasses.replace(table, notes=notes)


def read(path: Path, reading: Reading) -> Table:
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which are not kept
        try:
            with contextlib.closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                sheet = _sheet(book, reading)
                found = list(_rows(sheet, _formulas(file, sheet.title), _asks_for_calculation(file)))
        except TableError:
            raise
        except Exception as error:  # openpyxl has no error class of its own for a damaged file
            raise TableError(
                f"it cannot be read as a workbook ({error}). Save it again as .xlsx, without a password."
            ) from None
    rows = [values for values, _ in found]
    table = grid.to_table(rows, grid.header_position(rows, reading.wanted), [formats for _, formats in found])
    return _with_unsaved_formulas_told(table, reading)


def check_replaceable(path: Path) -> None:
    """Raise if it is a workbook of several sheets. `write` makes none, so they hold somebody's own work."""
    titles = []
    with contextlib.suppress(Exception), open(path, "rb") as file, warnings.catch_warnings():  # it may be no workbook
        warnings.simplefilter("ignore")
        titles = openpyxl.load_workbook(file, read_only=True).sheetnames
    if len(titles) > 1:
        raise TableError(
            f"it has the sheets {', '.join(map(repr, titles))}, and the output would replace them all with its one. "
            "Choose another name, or delete the file first."
        )


def _is_native(value: Any) -> bool:
    """Whether Excel has a type that holds it. It has no time zones, and no dates before 1900."""
    if isinstance(value, datetime.date | datetime.time):
        return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
    if isinstance(value, int | decimal.Decimal):
        return len(decimal.Decimal(value).as_tuple().digits) <= _MAX_DIGITS
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, datetime.timedelta)


def _cell(sheet: Any, value: Any, number_format: str | None = None) -> Any:
    if _is_native(value):
        cell = WriteOnlyCell(sheet, value)
        if number_format:
            cell.number_format = number_format
        return cell
    if (text := as_text(value)) is None:
        return None
    text = _TO_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    if len(text.encode("utf-16-le")) > 2 * _MAX_CHARACTERS:
        raise TableError(
            f"the text that starts with {text[:40]!r} is over Excel's {_MAX_CHARACTERS:,} characters for a cell. "
            "Choose another format."
        )
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"  # and not a formula, whatever it starts with
    return cell


def write(path: Path, table: Table) -> None:
    if len(table) > _MAX_ROWS or len(table.columns) > _MAX_COLUMNS:
        raise TableError(
            f"the table has {len(table):,} rows and {len(table.columns):,} columns, and a sheet holds "
            f"{_MAX_ROWS:,} and {_MAX_COLUMNS:,}. Choose another format."
        )
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Sheet1")
    with contextlib.closing(sheet):
        sheet.append([_cell(sheet, column.heading) for column in table.columns])
        for number, row in enumerate(table.rows()):
            cells = zip(row, table.columns, strict=True)
            sheet.append([_cell(sheet, value, column.number_formats.get(number)) for value, column in cells])
    book.save(path)
