"""Reading a call's arguments as JSON while they arrive. As the reply grows, that JSON only grows."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import regex

from .formats import Tags
from .markers import partial_marker_length, search

Schema = Mapping[str, Any]

_STRING = re.compile(r'"[^"\\]*(?:\\.?[^"\\]*)*("?)', re.DOTALL)
_FLAT = r'[^{}\[\]"<\0-\37]*(?:"[^"\\\0-\37]*(?:\\.[^"\\\0-\37]*)*"[^{}\[\]"<\0-\37]*)*'
_AS_IT_IS = re.compile(rf"{_FLAT}(?:[{{\[]{_FLAT}[}}\]]{_FLAT})*")  # long stretches, at one step each
_WORD = re.compile(r'[^{}\[\],:"<]*')
_CONTROLS = {code: f"\\u{code:04x}" for code in range(0x20)}
_PYTHONS = {"None": "null", "True": "true", "False": "false"}
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_STRING_RULES = ("pattern", "format", "minLength", "maxLength")
_DEEPEST_REFERENCE, _DEEPEST_VALUE = 8, 200


class Reading(NamedTuple):
    json: str
    end: int | None = None  # in the reply, once they are whole
    is_broken: bool = False


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def decode(text: str) -> Any:
    """Raises ValueError."""
    try:
        value = json.loads(text, parse_constant=_not_json, strict=False)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # refuses 1e999 and lone surrogates
        return value
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _open_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[:-1]


def read_object(text: str, start: int, quote: str = "") -> Reading:
    """Up to the bracket that closes the one at `start`. With a `quote`, keys may be bare."""
    if not text.startswith("{", start):
        return Reading("", is_broken=start < len(text))
    pieces, depth, at = [], 0, start
    while at < len(text):
        character = text[at]
        if quote and text.startswith(quote, at):
            body, closed, _ = text[at + len(quote) :].partition(quote)
            at += len(body) + 2 * len(quote)
            held = 0 if closed else partial_marker_length(body, quote)
            pieces.append(_open_string(body[: len(body) - held]) + '"' * bool(closed))
        elif depth and not quote and (stretch := _AS_IT_IS.match(text, at)) and stretch[0]:
            pieces.append(stretch[0])
            at = stretch.end()
        elif character == "<":  # the start of a quote, or else of the block's closer
            return Reading("".join(pieces), is_broken=not (quote and quote.startswith(text[at:])))
        elif string := _STRING.match(text, at):
            pieces.append(string[0].translate(_CONTROLS))
            at = string.end()
        elif character in "{}[],:":
            pieces.append(character)
            at, depth = at + 1, depth + (character in "{[") - (character in "}]")
            if not 0 < depth <= _DEEPEST_VALUE:
                return Reading("".join(pieces), None if depth else at, is_broken=bool(depth))
        elif (word := _WORD.match(text, at)) and (at := word.end()) < len(text):
            bare = word[0].strip() if quote else ""
            pieces.append(_open_string(bare) + '"' if bare and text[at] == ":" else _PYTHONS.get(bare, word[0]))
    return Reading("".join(pieces))


def branches(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """The alternatives that a value's schema allows, past references."""
    if not isinstance(schema, Mapping) or depth > _DEEPEST_REFERENCE:
        return [{}]
    if isinstance(reference := schema.get("$ref"), str):
        group, _, name = reference.removeprefix("#/").partition("/")
        return branches(root[group].get(name) if isinstance(root.get(group), Mapping) else None, root, depth + 1)
    if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        shared = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf")}
        merged = [shared | dict(option) if isinstance(option, Mapping) else shared for option in options]
        return [branch for option in merged for branch in branches(option, root, depth + 1)]
    if isinstance(parts := schema.get("allOf"), list) and len(parts) == 1 and isinstance(parts[0], Mapping):
        return branches({key: schema[key] for key in schema if key != "allOf"} | dict(parts[0]), root, depth + 1)
    kinds, values = schema.get("type"), [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return [{"type": _TYPE_NAMES.get(type(value), "string"), "const": value} for value in values]
    return [{**schema, "type": kind} for kind in kinds] if isinstance(kinds, list) else [schema]


def is_plain_string(branch: Schema) -> bool:
    """Any other string is forced to have JSON's quotes, within which the grammar can hold it to its rules."""
    return branch.get("type") == "string" and not any(rule in branch for rule in _STRING_RULES)


def _typed(text: str, kinds: set[str]) -> Any:
    """As one of these types if it can be, and otherwise as it is. Templates write Python's True, None and dicts."""
    is_python = re.match(r"\s*([\[{]|(True|False|None)\s*\Z)", text)
    for read in (decode, ast.literal_eval)[: 1 + bool(is_python)]:
        with contextlib.suppress(Exception):
            value = decode(json.dumps(read(text.strip()), allow_nan=False))
            kind = _TYPE_NAMES.get(type(value), "string")
            if "None" in kinds or kind in kinds or (kind == "integer" and "number" in kinds):
                return value
            if kind == "number" and "integer" in kinds and value.is_integer():
                return int(value)
    return text


def read_tags(text: str, start: int, tags: Tags, closer: str, schema: Schema, is_constrained: bool) -> Reading:
    """Up to where the block's `closer` stands."""
    written, at = "{", start
    properties = given if isinstance(given := schema.get("properties"), Mapping) else {}
    while True:
        opening, closing = (regex.match(each, text, pos=at, partial=True) for each in (tags.opener, closer))
        if closing and not closing.partial:
            return Reading(written + "}", at)
        if not opening or opening.partial or opening.end() == len(text):
            return Reading(written, is_broken=not opening and not closing)
        written += ", " * (at != start) + _open_string(opening["key"]) + '": '
        options = branches(properties.get(opening["key"]), schema)
        ending = search(tags.closer, text, opening.end())
        value = text[opening.end() : ending.start() if ending else None]
        quoted = [o for o in options if o.get("type") != "string" or (is_constrained and not is_plain_string(o))]
        if not ending or ending.partial:
            return Reading(written + _open_string(value) * (not quoted))
        written += json.dumps(_typed(value, {str(o.get("type")) for o in quoted}), ensure_ascii=False)
        at = ending.end()
