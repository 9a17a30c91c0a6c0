"""Checking a JSON schema before a compiler sees it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import InvalidRequestError
from . import limits
from .checks import brief, check
from .plain import as_json

_DATA = ("const", "enum", "default", "examples")  # keywords whose values are not schemas
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_OPENERS = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}
_REPEAT_SYNTAX = re.compile(r"\\[xuU]\{\w*\}|\\.|\{\s*([0-9]{1,18})[0-9,\s]*\}|.", re.DOTALL)
BYTE_ORDER_MARK = "\ufeff"  # a file that was read as UTF-8 may start with one


def is_pydantic(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def read_schema(name: str, given: Any, *, closed: bool = False, **generation: Any) -> dict[str, Any]:
    """A checked copy. A Pydantic class is always `closed`: its objects get no property that it does not list.

    `generation` goes to the class's `model_json_schema`. Without it, the result is part of a stored batch's keys.
    """
    if is_pydantic(given):
        try:
            given, closed = given.model_json_schema(**generation), True
        except Exception as error:
            raise InvalidRequestError(f"{name}: {given.__name__} has no JSON schema. {error}") from error
    elif isinstance(given, str):
        try:
            given = json.loads(given.removeprefix(BYTE_ORDER_MARK))
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{name} is a string that is not JSON: {error}") from None
    if not isinstance(given, Mapping):
        check.refuse(name, given, "a JSON schema as a dict, or a Pydantic class")
    _check_size(name, given)
    try:
        schema: dict[str, Any] = json.loads(json.dumps(given, ensure_ascii=False, default=as_json).encode())
        for part in subschemas(schema):
            for remark in part.keys() & {"default", "examples"}:
                try:
                    json.dumps(part[remark], allow_nan=False)
                except ValueError:  # as for a field whose default is infinity
                    del part[remark]
        json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{name} is not JSON: {error}") from None
    parts = list(subschemas(schema))
    references = [part["$ref"] for part in parts if isinstance(part.get("$ref"), str)]
    if outside := next((reference for reference in references if not reference.startswith("#")), None):
        raise InvalidRequestError(f"{name} refers to {brief(outside)}, and nothing is fetched. Copy it into $defs.")
    if sum(_depth(resolve(schema, reference)) for reference in set(references)) > limits.MAX_CHAINED_DEPTH:
        raise InvalidRequestError(
            f"{name} has too many definitions: their depths add up to over {limits.MAX_CHAINED_DEPTH}."
        )
    _check_costs(name, parts)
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


def _check_costs(name: str, parts: list[dict[str, Any]]) -> None:
    for part in parts:
        for pattern in (part.get("pattern"), *_keys(part.get("patternProperties"))):
            if isinstance(pattern, str):
                if len(pattern) > limits.MAX_REGEX_CHARACTERS:
                    raise InvalidRequestError(
                        f"{name} has a pattern of over {limits.MAX_REGEX_CHARACTERS:,} characters."
                    )
                check_repeats(name, pattern)
        required = part.get("required")
        optional = set(_keys(part.get("properties"))).difference(
            map(str, required if isinstance(required, list) else ())
        )
        if len(optional) > limits.MAX_OPTIONAL_PROPERTIES:
            raise InvalidRequestError(
                f"{name} has an object with {len(optional):,} optional properties, and the limit is "
                f"{limits.MAX_OPTIONAL_PROPERTIES:,}. Require some, or group them in several objects."
            )


def check_repeats(name: str, pattern: str) -> None:
    """llguidance spells out the text that a pattern forces, and repeats within repeats multiply it."""
    most, last = [1], 1  # the most repeats in each open group, and in what was read last
    for match in _REPEAT_SYNTAX.finditer(pattern):
        if match[0] == "(":
            most.append(1)
        elif match[0] == ")" and len(most) > 1:
            last = most.pop()
        elif match[1]:
            last *= int(match[1])
        elif not match[0].isspace():
            last = 1
        if last > limits.MAX_REPEATS:
            raise InvalidRequestError(
                f"{name} demands {last:,} repeats or more, and the limit is {limits.MAX_REPEATS:,}. Lower its counts."
            )
        most[-1] = max(most[-1], last)


def drop_nulls(schema: Any) -> None:
    """Arrow gives every schema in a column the keys of all the others, as nulls."""
    for part in subschemas(schema):
        properties = part.get("properties")
        for entries, kept in ((part, ("const", "default")), (properties if isinstance(properties, dict) else {}, ())):
            for key in [key for key, value in entries.items() if value is None and key not in kept]:
                del entries[key]


def _keys(value: object) -> list[Any]:
    return list(value) if isinstance(value, dict) else []


def resolve(schema: Any, reference: str) -> Any:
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


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for member in schema:
            yield from subschemas(member)
    elif isinstance(schema, dict):
        yield schema
        for _, part in _children(schema):
            yield from subschemas(part)
