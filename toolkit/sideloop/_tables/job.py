"""A template over a table: each row's prompt, and the columns that its reply fills."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import narwhals.stable.v2 as nw

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.outputs import Classification, RequestOutput

from .fields import as_json, fields_of, json_value
from .frames import Column, table_of
from .template import Template

Outcome = RequestOutput | Classification | Exception


class TableJob:
    """As an iterable, it gives each row's prompt, or the error that the row has in its place."""

    def __init__(
        self, table: Any, template: Any, settings: Mapping[str, Any], *, classifies: bool, chats: bool
    ) -> None:
        """If it `chats`, a string is a user's message."""
        self.table = table_of(table)
        if chats and isinstance(template, str):
            template = [{"role": "user", "content": template}]
        # An empty list of dicts has no columns to check the template against.
        self._template = Template(template, self.table.names) if self.table.length or self.table.names else None
        self._fields = fields_of(settings["json_schema"]) if "json_schema" in settings else None
        self._has_tools = "tools" in settings
        types: list[tuple[str, nw.dtypes.DType]] = [("text", nw.String()), ("finish_reason", nw.String())]
        if classifies:
            types = [("label", nw.String()), ("probability", nw.Float64())]
        elif self._fields is not None:
            types = [(field.name, field.dtype) for field in self._fields]
        types += [("tool_calls", nw.String())] * self._has_tools
        error, *names = _free_names(["error", *(name for name, _ in types)], self.table.names)
        self.columns, self._dtypes = [*names, error], [*(dtype for _, dtype in types), nw.String()]

    def __len__(self) -> int:
        return self.table.length

    def __iter__(self) -> Iterator[Any]:
        if self._template is None:
            return
        for row in self.table.rows(self._template.used):
            try:
                yield self._template.fill(row)
            except InvalidRequestError as error:
                yield InvalidRequestError(str(error))  # without the frames, which hold the row

    def cells(self, outcome: RequestOutput | Classification) -> list[Any]:
        """Raises if the reply does not fit its columns."""
        if isinstance(outcome, Classification):
            return [outcome.label, outcome.probs[outcome.label]]
        calls = [{"name": call.name, "arguments": call.arguments} for call in outcome.tool_calls]
        tool_cells = [as_json(calls)] * self._has_tools
        value = json_value(outcome.parsed)  # which also fails a row that has a schema of its own, and breaks it
        if self._fields is None:
            return [outcome.text, outcome.finish_reason, *tool_cells]
        return [*(field.of(value) for field in self._fields), *tool_cells]

    def frame(self, outcomes: list[Outcome], errors: list[Exception | None], positions: list[int] | None) -> Any:
        values: list[list[Any]] = [[] for _ in self.columns]
        for outcome, error in zip(outcomes, errors, strict=True):
            if error is None and not isinstance(outcome, Exception):
                row = [*self.cells(outcome), None]
            else:
                row = [
                    *[None] * (len(values) - 1),
                    f"{type(error).__name__}: {error}".encode(errors="replace").decode(),
                ]
            for column, cell in zip(values, row, strict=True):
                column.append(cell)
        return self.table.with_columns(list(map(Column, self.columns, self._dtypes, values)), positions)


def _free_names(wanted: list[str], taken: list[Any]) -> list[str]:
    """Whatever their case, since spreadsheets and databases do not tell "Label" from "label"."""
    used, names = {str(name).casefold() for name in taken}, []
    for name in wanted:
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        names.append(next(candidate for candidate in candidates if candidate.casefold() not in used))
        used.add(names[-1].casefold())
    return names
