"""The typed columns that a JSON schema stands for."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from datetime import date, datetime, timezone
from functools import partial
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import pydantic

from sideloop_engine.protocol.schemas import is_pydantic, read_schema

Schema = dict[str, Any]
_DEEPEST = 8  # a schema may refer to itself
_MOST_COLUMNS = 1000
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}


class Field(NamedTuple):
    path: tuple[str, ...]  # of keys
    dtype: nw.dtypes.DType
    convert: Callable[[Any], Any]  # a JSON value that is not null

    @property
    def name(self) -> str:
        return ".".join(self.path) or "value"

    def of(self, value: Any) -> Any:
        for key in self.path:
            value = value.get(key) if isinstance(value, dict) else None
        try:
            return None if value is None else self.convert(value)
        except (ValueError, TypeError, OverflowError):
            raise ValueError(
                f"The field {self.name!r} is {value!r}, which a column of {self.dtype} cannot hold."
            ) from None


def _integer(value: Any) -> int:
    if not -(2**63) <= value < 2**63:
        raise OverflowError
    return int(value)


def _moment(text: str) -> datetime:
    moment = _moments.validate_python(text)
    return moment.astimezone(timezone.utc) if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


def _each(convert: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    return [None if item is None else convert(item) for item in items]


def _string(value: Any) -> str:
    str(value).encode()  # JSON can spell half of an emoji, which would spoil the whole column
    return str(value)


def as_json(value: Any) -> str:
    """Half of an emoji stays an escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


_moments = pydantic.TypeAdapter(datetime)
_SCALARS: dict[object, tuple[nw.dtypes.DType, Callable[[Any], Any]]] = {
    "string": (nw.String(), _string),
    "integer": (nw.Int64(), _integer),
    "number": (nw.Float64(), float),
    "boolean": (nw.Boolean(), bool),
    ("string", "date"): (nw.Date(), date.fromisoformat),
    ("string", "date-time"): (nw.Datetime("us", "UTC"), _moment),
}


def fields_of(json_schema: Any) -> list[Field]:
    """Objects are flattened, lists of scalars stay lists, and what no one type holds becomes JSON text."""
    generation = {"mode": "serialization", "by_alias": False} if is_pydantic(json_schema) else {}
    reader = _Reader(read_schema("json_schema", json_schema, **generation))  # type: ignore[arg-type]
    return list(reader.fields(reader.root, (), ()))


def json_value(parsed: Any) -> Any:
    """As `fields_of` describes it, so after a class's validators."""
    return parsed.model_dump(mode="json", by_alias=False) if isinstance(parsed, pydantic.BaseModel) else parsed


class _Reader:
    def __init__(self, root: Schema) -> None:
        self.root, self._count = root, 0

    def fields(self, schema: Any, path: tuple[str, ...], within: tuple[int, ...]) -> Iterator[Field]:
        options = self._options(schema)
        properties = options[0].get("properties") if len(options) == 1 else None
        if properties and id(properties) not in within and self._count < _MOST_COLUMNS:
            for key, member in properties.items():
                yield from self.fields(member, (*path, key), (*within, id(properties)))
            return
        self._count += 1
        is_list = len(options) == 1 and options[0].get("type") == "array" and "prefixItems" not in options[0]
        if is_list and (item := _scalar(self._options(options[0].get("items")))):
            yield Field(path, nw.List(item[0]), partial(_each, item[1]))
        else:
            yield Field(path, *(_scalar(options) or (nw.String(), as_json)))

    def _options(self, schema: Any, depth: int = 0) -> list[Schema]:
        """What a value may be, less null, each with at most one "type"."""
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return [{}]
        members: list[Any]
        if "$ref" in schema:
            members = [self._target(schema["$ref"])]
        elif "enum" in schema or "const" in schema:
            kinds = {_JSON_TYPES.get(type(value)) for value in schema.get("enum", [schema.get("const")])}
            members = [{"type": kind} for kind in kinds]
        elif isinstance(schema.get("type"), list):
            members = [schema | {"type": kind} for kind in schema["type"]]
        elif "type" not in schema and "properties" not in schema:
            members = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or [None]
        else:
            return [schema] * (schema.get("type") != "null")
        return [option for member in members for option in self._options(member, depth + 1)]

    def _target(self, reference: str) -> Any:
        node: Any = self.root
        for key in reference.split("/")[1:]:
            node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node


def _scalar(options: list[Schema]) -> tuple[nw.dtypes.DType, Callable[[Any], Any]] | None:
    kinds = {option.get("type") for option in options}
    formats = {option.get("format") for option in options}
    if len(kinds := {"number"} if kinds == {"integer", "number"} else kinds) != 1:
        return None
    kind = kinds.pop()
    return _SCALARS.get((kind, formats.pop() if len(formats) == 1 else None)) or _SCALARS.get(kind)
