"""Parquet. Its columns stay in Arrow, so they keep their exact types."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .table import Column, Reading, Table, TableError
from .values import as_text


def read(path: Path, reading: Reading) -> Table:
    with open(path, "rb") as file:
        try:
            table = pq.ParquetFile(file).read()
        except (pa.ArrowException, OSError) as error:
            raise TableError(f"it cannot be read as Parquet. {error}") from None
    columns = [Column(name, values) for name, values in zip(table.column_names, table.columns, strict=True)]
    return Table(columns, pandas_metadata=(table.schema.metadata or {}).get(b"pandas"))


def _are_alike(values: list[Any]) -> bool:
    """Whether one of Arrow's types holds them all unchanged. Objects would gain each other's keys."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {list}:
        return _are_alike([item for value in values if value for item in value])
    return kinds == {int, float} or (len(kinds) == 1 and dict not in kinds)


def _array(column: Column) -> Any:
    if not isinstance(column.values, list):
        return column.values
    if _are_alike(column.values):
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(column.values)
    return pa.array(map(as_text, column.values), pa.string())


def write(path: Path, table: Table) -> None:
    metadata = {b"pandas": table.pandas_metadata} if table.pandas_metadata else None
    with open(path, "wb") as file:
        pq.write_table(pa.table([*map(_array, table.columns)], names=table.names(), metadata=metadata), file)
