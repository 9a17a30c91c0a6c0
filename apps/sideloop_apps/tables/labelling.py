"""A file's table on its way into a batch, and out again with the new columns."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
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


def cut_replies(batch: sideloop.Batch, max_tokens: int | None, context_length: int) -> dict[int, Exception]:
    """Wait for the batch, and return an error for each row whose reply was cut by a limit that the user did not set.

    `max_tokens` is the user's own limit, if any. Raises if the engine stops.
    """
    errors: dict[int, Exception] = {}
    for position, output in batch.as_completed():
        if not isinstance(output, sideloop.RequestOutput) or output.finish_reason != "length":
            continue
        # A table's row keeps its tokens only if it was cut by another limit than max_tokens.
        if (length := len(output.token_ids)) in (0, max_tokens):
            continue
        if len(output.prompt_token_ids) + length >= context_length:
            cause = (
                f"the end of the context, which holds {context_length:,}. Shorten the prompt, or raise --max-model-len"
            )
        else:
            cause = "a batch's default limit. Give a larger --max-tokens"
        errors[position] = sideloop.IncompleteOutputError(f"The reply was cut after {length:,} tokens by {cause}.")
    return errors


def with_answers(table: Table, batch: sideloop.Batch, cut: Mapping[int, Exception]) -> Table:
    """A row in `cut` keeps its text, and has that error beside it."""
    frame = batch.to_frame()
    *answer_names, error_name = batch.columns
    errors = frame[error_name].to_pylist()
    for position, error in cut.items():
        errors[position] = f"{type(error).__name__}: {error}"
    answers = [Column(name, frame[name]) for name in answer_names]
    error_column = Column(error_name, pa.chunked_array([errors], frame[error_name].type))
    return dataclasses.replace(table, columns=[*table.columns, *answers, error_column])
