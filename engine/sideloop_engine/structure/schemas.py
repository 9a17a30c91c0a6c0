"""Checking a JSON schema before a compiler sees it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from .. import limits
from ..checks import brief, check
from ..errors import InvalidRequestError

_DATA = ("const", "enum", "default", "examples")  # keywords whose values are not schemas
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NARROWER = {
    "time": "^[0-9]{2}:[0-9]{2}:[0-5]",  # no leap second
    "date-time": "^[0-9-]{10}T[0-9]{2}:[0-9]{2}:[0-5]",
    "uuid4": "^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$",
}
_OPENERS = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}


def is_pydantic(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def read_schema(name: str, given: Any, *, closed: bool = False) -> dict[str, Any]:
    """A checked copy. A Pydantic class is always `closed`: its objects get no property that it does not list."""
    if is_pydantic(given):
        try:
            given, closed = given.model_json_schema(), True
        except Exception as error:
            raise InvalidRequestError(f"{name}: {given.__name__} has no JSON schema. {error}") from error
    elif isinstance(given, str):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{name} is a string that is not JSON: {error}") from None
    if not isinstance(given, Mapping):
        check.refuse(name, given, "a JSON schema as a dict, or a Pydantic class")
    _check_size(name, given)
    try:
        schema: dict[str, Any] = json.loads(
            json.dumps(given, allow_nan=False, ensure_ascii=False, default=_as_dict).encode()
        )
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{name} is not JSON: {error}") from None
    parts = list(_subschemas(schema))
    references = [part["$ref"] for part in parts if isinstance(part.get("$ref"), str)]
    if outside := next((reference for reference in references if not reference.startswith("#")), None):
        raise InvalidRequestError(f"{name} refers to {brief(outside)}, and nothing is fetched. Copy it into $defs.")
    if sum(_depth(_resolve(schema, reference)) for reference in set(references)) > limits.MAX_CHAINED_DEPTH:
        raise InvalidRequestError(
            f"{name} has too many definitions: their depths add up to over {limits.MAX_CHAINED_DEPTH}."
        )
    patterns = [p for part in parts for p in (part.get("pattern"), *_keys(part.get("patternProperties")))]
    if any(isinstance(pattern, str) and len(pattern) > limits.MAX_REGEX_CHARACTERS for pattern in patterns):
        raise InvalidRequestError(f"{name} has a pattern of over {limits.MAX_REGEX_CHARACTERS:,} characters.")
    if closed and not any(
        "allOf" in part or ("properties" in part and part.keys() & {"anyOf", "oneOf", "$ref"}) for part in parts
    ):
        for part in parts:
            listed, required = part.get("properties"), part.get("required", [])
            if (
                isinstance(listed, dict)
                and not part.keys() & _OPENERS
                and isinstance(required, list)
                and all(key in listed for key in map(str, required))
            ):
                part["additionalProperties"] = False
    return schema


def enforceable(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the formats that are only remarks, and narrowed where Python is stricter than JSON Schema."""
    copied: dict[str, Any] = json.loads(json.dumps(schema))
    for part in _subschemas(copied):
        if isinstance(kind := part.get("format"), str):
            if kind in _NARROWER:
                part.setdefault("pattern", _NARROWER[kind])
            if kind not in _FORMATS:
                del part["format"]
    return copied


def _keys(value: object) -> list[Any]:
    return list(value) if isinstance(value, dict) else []


def _resolve(schema: Any, reference: str) -> Any:
    """What a reference points to, or the whole schema if that is unclear."""
    part = schema
    try:
        for step in reference.split("/")[1:]:
            part = part[int(step) if isinstance(part, list) else step]
    except (LookupError, TypeError, ValueError):
        return schema
    return part


def _depth(schema: Any) -> int:
    if isinstance(schema, list):
        return max(map(_depth, schema), default=0)
    return (
        1 + _depth([part for keyword, part in _children(schema) if keyword not in _DEFINITIONS])
        if isinstance(schema, dict)
        else 0
    )


def _children(schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for keyword, value in schema.items():
        if keyword not in _DATA:
            yield keyword, list(value.values()) if keyword in _BY_NAME and isinstance(value, dict) else value


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {brief(value)}")
    return dict(value)


def _check_size(name: str, schema: object) -> None:
    """Without recursion, and stopping early, so that even a dict that holds itself is refused at once."""
    size, pending = 0, [(schema, 1)]
    while pending:
        value, depth = pending.pop()
        size += len(value) if isinstance(value, str | Mapping | list | tuple) else 1
        if size > limits.MAX_GRAMMAR_CHARACTERS:
            raise InvalidRequestError(
                f"{name} is too large: the limit is {limits.MAX_GRAMMAR_CHARACTERS:,} characters."
            )
        if depth > limits.MAX_GRAMMAR_DEPTH:
            raise InvalidRequestError(
                f"{name} is nested more than {limits.MAX_GRAMMAR_DEPTH} deep. Flatten it with $defs."
            )
        members = (
            [*value, *value.values()]
            if isinstance(value, Mapping)
            else value
            if isinstance(value, list | tuple)
            else ()
        )
        pending += [(member, depth + 1) for member in members]


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for member in schema:
            yield from _subschemas(member)
    elif isinstance(schema, dict):
        yield schema
        for _, part in _children(schema):
            yield from _subschemas(part)
