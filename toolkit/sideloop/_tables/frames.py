"""The kinds of table, behind one way to read rows and add columns."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.protocol.checks import check

_ROWS_AT_ONCE = 1024  # that become Python objects
_KINDS = "a pandas, polars or Arrow table, a Hugging Face Dataset, or a list of dicts"


class Column(NamedTuple):
    name: str
    dtype: nw.dtypes.DType
    values: list[Any]


class Table:
    """A snapshot, so that editing the user's table while a batch runs shifts no row."""

    names: list[Any]
    length: int
    index: Any = None

    def rows(self, names: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        for start in range(0, self.length, _ROWS_AT_ONCE):
            yield from self._read(names, start, start + _ROWS_AT_ONCE)

    def with_columns(self, columns: Sequence[Column], positions: list[int] | None) -> Any:
        """A new table of the user's kind, of all rows or only those at `positions`."""
        raise NotImplementedError

    def _read(self, names: Sequence[Any], start: int, stop: int) -> Iterable[tuple[Any, ...]]:
        raise NotImplementedError


def _cells(values: list[Any], is_float32: bool) -> list[Any]:
    """As Python's floats, they would have digits that the table does not show."""
    return [np.float32(value) if isinstance(value, float) else value for value in values] if is_float32 else values


def _take(frame: nw.DataFrame[Any], positions: list[int]) -> nw.DataFrame[Any]:
    if not positions:
        return frame.head(0)
    if not frame.implementation.is_pyarrow():
        return frame[positions]
    # Arrow cannot pick rows of the string views that polars hands it, but it can slice them.
    runs = (list(run) for _, run in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0]))
    return nw.concat([frame[run[0][1] : run[-1][1] + 1] for run in runs])


class _Frame(Table):
    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self._frame, self.names, self.length = frame.clone(), frame.columns, len(frame)
        self.index = nw.maybe_get_index(self._frame)

    def _read(self, names: Sequence[Any], start: int, stop: int) -> Iterable[tuple[Any, ...]]:
        columns = map(self._frame[start:stop].get_column, names)
        return zip(*(_cells(column.to_list(), column.dtype == nw.Float32) for column in columns), strict=True)

    def with_columns(self, columns: Sequence[Column], positions: list[int] | None) -> Any:
        frame = self._frame if positions is None else _take(self._frame, positions)
        if not frame.implementation.is_pandas():
            new = [nw.new_series(name, values, dtype, backend=frame.implementation) for name, dtype, values in columns]
            return frame.with_columns(*new).to_native()
        native = frame.to_native().copy()
        for name, dtype, values in columns:  # as arrays, which pandas pairs by position whatever the index
            native[name] = sys.modules["pandas"].Series(values, dtype=_PANDAS_TYPES.get(type(dtype), object)).array
        return native


# Those that can hold a null, which narwhals chooses only where the table already has such columns.
_PANDAS_TYPES = {nw.String: "string", nw.Int64: "Int64", nw.Float64: "float64", nw.Boolean: "boolean"}
_PANDAS_TYPES |= {nw.Datetime: "datetime64[us, UTC]"}


class _Dataset(Table):
    def __init__(self, dataset: Any) -> None:
        self._dataset, self.names, self.length = dataset, dataset.column_names, len(dataset)

    def _read(self, names: Sequence[Any], start: int, stop: int) -> Iterable[tuple[Any, ...]]:
        part = self._dataset.with_format(None, columns=list(names))[start:stop]
        types = {name: getattr(self._dataset.features[name], "dtype", None) for name in names}
        return zip(*(_cells(part[name], types[name] == "float32") for name in names), strict=True)

    def with_columns(self, columns: Sequence[Column], positions: list[int] | None) -> Any:
        datasets = sys.modules["datasets"]
        new = {name: nw.new_series(name, values, dtype, backend="pyarrow") for name, dtype, values in columns}
        old = self._dataset if positions is None else self._dataset.select(positions)
        if not len(old):  # which concatenate_datasets would leave out
            table = nw.from_native(old.data.table.slice(0, 0)).with_columns(**new)
            return datasets.Dataset(table.to_native())
        added = datasets.Dataset(nw.from_dict(new, backend="pyarrow").to_native())
        joined = datasets.concatenate_datasets([old.with_format(None), added], axis=1, split=old.split)
        return joined.with_format(old.format["type"], **old.format["format_kwargs"])


class _Records(Table):
    def __init__(self, records: Sequence[Any]) -> None:
        if stray := next(((i, record) for i, record in enumerate(records) if not isinstance(record, Mapping)), None):
            check.refuse(f"With a template, row {stray[0]}", stray[1], "a dict")
        self._records, self.length = list(map(dict, records)), len(records)
        self.names = list({name: None for record in self._records for name in record})

    def _read(self, names: Sequence[Any], start: int, stop: int) -> Iterable[tuple[Any, ...]]:
        return (tuple(map(record.get, names)) for record in self._records[start:stop])

    def with_columns(self, columns: Sequence[Column], positions: list[int] | None) -> Any:
        records = self._records if positions is None else map(self._records.__getitem__, positions)
        return [record | {name: values[i] for name, _, values in columns} for i, record in enumerate(records)]


def table_of(given: Any) -> Table:
    if isinstance(given, list | tuple):
        return _Records(given)
    if isinstance(given, getattr(sys.modules.get("datasets"), "Dataset", ())):
        return _Dataset(given)
    if nw.dependencies.is_pandas_dataframe(given) and given.columns.nlevels > 1:
        raise InvalidRequestError("The table's columns have several levels. Flatten their names first.")
    try:
        with contextlib.suppress(TypeError):
            return _Frame(nw.from_native(given, eager_only=True))
    except nw.exceptions.DuplicateError as error:
        raise InvalidRequestError(f"Two of the table's columns have the same name. Rename one. {error}") from None
    kind = type(given).__name__
    advice = ". Call its collect() first" if hasattr(given, "collect") else ""
    raise InvalidRequestError(f"With a template, the first argument is {_KINDS}, and not a {kind}{advice}.")
