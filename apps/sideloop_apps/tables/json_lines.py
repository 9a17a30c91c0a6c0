"""JSON Lines. It is read into Python's values, since one key may have several types."""

from __future__ import annotations

import io
import json
from pathlib import Path

from .table import Column, Reading, Table, TableError
from .values import as_json


def read(path: Path, reading: Reading) -> Table:
    records = []
    for number, line in enumerate(io.StringIO(reading.text(path), newline=None), 1):
        if not line.strip():
            continue
        try:
            records.append(json.loads(line))
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise TableError(f"line {number:,} is not JSON ({reason}). Each line must be one whole object.") from None
        if not isinstance(records[-1], dict):
            raise TableError(f'line {number:,} is not an object. Each line must be one, such as {{"text": "Hi"}}.')
    keys = dict.fromkeys(key for record in records for key in record)
    return Table([Column(key, [record.get(key) for record in records]) for key in keys])


def write(path: Path, table: Table) -> None:
    names = table.names()
    # Half of an emoji goes back to the escape that it came from.
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for row in table.rows():
            file.write(json.dumps(dict(zip(names, as_json(row), strict=True)), ensure_ascii=False) + "\n")
