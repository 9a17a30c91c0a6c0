"""A file's table on its way into a batch, and out again with the new columns."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

import sideloop

from .table import Column, Table
from .values import as_text


def _prompt_text(value: Any, field: str, form: str) -> str | None:
    if isinstance(value, bytes):
        raise sideloop.InvalidRequestError(f"The template has {{{field}}}, and that column holds bytes, not text.")
    if (text := as_text(value)) is None:
        return None
    if form:
        try:
            text = as_text(format(value, form)) or ""
        except (TypeError, ValueError) as error:
            raise sideloop.InvalidRequestError(
                f"The template has {{{field}}}, which does not suit the value {text[:60]!r}: {error}."
            ) from None
    elif isinstance(value, float):
        text = text.removesuffix(".0")
    return text.replace("\r\n", "\n")  # the same prompt, whichever system saved the file


def prompt_cells(table: Table, fields: Sequence[str]) -> pa.Table:
    """A column of text for each of the template's fields. The input's others are empty, and only hold their names."""
    columns = dict.fromkeys(table.names(), pa.nulls(len(table), pa.string()))
    for field in fields:
        column = table.column(field)
        form = "" if column.heading.strip() == field.strip() else field.partition(":")[2]
        columns[field] = pa.array((_prompt_text(value, field, form) for value in column.cells()), pa.string())
    return pa.table({as_text(name): values for name, values in columns.items()})


def with_answers(table: Table, batch: sideloop.Batch) -> Table:
    for _ in batch.as_completed():  # raises if the engine stops, where `to_frame` would only fill in errors
        pass
    frame = batch.to_frame()
    answers = [Column(name, frame[name], is_generated=True) for name in batch.columns]
    return dataclasses.replace(table, columns=[*table.columns, *answers])
