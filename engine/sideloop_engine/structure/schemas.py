"""Checking a JSON schema before a compiler sees it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from .. import limits
from ..checks import brief, check
from ..errors import InvalidRequestError

_DATA = ("const", "enum", "default", "examples")  # keywords whose values are not schemas
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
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
        schema: dict[str, Any] = json.loads(json.dumps(given, allow_nan=False, default=_as_dict))
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{name} is not JSON: {error}") from None
    parts = list(_subschemas(schema))
    references = [part["$ref"] for part in parts if isinstance(part.get("$ref"), str)]
    if outside := next((reference for reference in references if not reference.startswith("#")), None):
        raise InvalidRequestError(f"{name} refers to {brief(outside)}, and nothing is fetched. Copy it into $defs.")
    if len(set(references)) > limits.MAX_SCHEMA_REFERENCES:
        raise InvalidRequestError(
            f"{name} refers to over {limits.MAX_SCHEMA_REFERENCES} definitions, which is the limit."
        )
    if closed and not any(
        "allOf" in part or ("properties" in part and part.keys() & {"anyOf", "oneOf", "$ref"}) for part in parts
    ):
        for part in parts:
            listed, required = part.get("properties"), part.get("required", [])
            if (
                isinstance(listed, dict)
                and not part.keys() & _OPENERS
                and all(key in listed for key in map(str, required))
            ):
                part["additionalProperties"] = False
    return schema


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
        for keyword, value in schema.items():
            if keyword not in _DATA:
                yield from _subschemas(
                    list(value.values()) if keyword in _BY_NAME and isinstance(value, dict) else value
                )
