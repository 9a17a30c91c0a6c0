"""A prompt with `{column}` in it. A cell's text is put in once, and is never read as a template or as markup."""

from __future__ import annotations

import contextlib
import copy
import difflib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.protocol.checks import brief, check
from sideloop_engine.protocol.plain import as_list, is_null
from sideloop_engine.text.prompt import PartlyLiteral

_MARKUP = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_BRACES = "For a brace itself, write {{ or }}."
_IMAGE_KEYS = ("image", "image_pil", "image_url", "url", "path", "base64")


class _Field(NamedTuple):
    column: Any
    format: str = ""


class _Text(NamedTuple):
    parts: list[str | _Field]


class Template:
    """A string, or messages. `names` are the table's columns, and `used` those that it takes."""

    def __init__(self, given: Any, names: Sequence[Any]) -> None:
        self._names, self.used = {str(name): name for name in names}, list[Any]()
        self._shape: Any
        if isinstance(given, str):
            self._shape = self._parse(given)
        elif isinstance(given, list | tuple) and given and all(isinstance(message, Mapping) for message in given):
            self._shape = [self._parse_message(message) for message in copy.deepcopy(given)]
        else:
            check.refuse("template", given, "a string or a list of messages")
        if not self.used:
            raise InvalidRequestError(
                "The template names no column, so every row would be the same. Write one in braces, as in "
                f"{{{next(iter(self._names), 'text')}}}, and not in an f-string."
            )

    def fill(self, row: Sequence[Any]) -> Any:
        """`row` holds the values of `used`."""
        cells = dict(zip(self.used, row, strict=True))
        for name, value in cells.items():
            if is_null(value) or (isinstance(value, np.generic | datetime) and value != value):  # NaN and NaT
                raise InvalidRequestError(f"The column {name!r} is empty in this row.")

        def filled(node: Any) -> Any:
            if isinstance(node, _Text):
                texts = [part if isinstance(part, str) else _text(part, cells[part.column]) for part in node.parts]
                return PartlyLiteral(texts, [isinstance(part, _Field) for part in node.parts])
            if isinstance(node, _Field):
                return cells[node.column]
            if isinstance(node, dict):
                return {key: filled(value) for key, value in node.items()}
            return list(map(filled, node)) if isinstance(node, list) else node

        return filled(self._shape)

    def _parse_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        content = message.get("content")
        if isinstance(content, list | tuple):
            return {**message, "content": [self._parse_part(part) for part in content]}
        return {**message, "content": self._parse(content)} if isinstance(content, str) else dict(message)

    def _parse_part(self, part: Any) -> Any:
        if not isinstance(part, Mapping):
            return part
        parsed = dict(part)
        for key in part.keys() & {"text", *_IMAGE_KEYS}:
            if key == "image_url" and isinstance(part[key], Mapping):
                parsed[key] = self._parse_part(part[key])
            elif isinstance(part[key], str):
                parsed[key] = text = self._parse(part[key])
                if key != "text" and len(text.parts) == 1:  # the cell itself, which may be a picture or its bytes
                    parsed[key] = text.parts[0]
        return parsed

    def _parse(self, text: str) -> _Text:
        parts, done = list[str | _Field](), 0
        for match in _MARKUP.finditer(text):
            if len(match[0]) == 1:
                raise InvalidRequestError(f"The template has a {match[0]!r} without its pair. {_BRACES}")
            parts += [text[done : match.start()], match[0][0] if match[1] is None else self._field(match[1])]
            done = match.end()
        return _Text([part for part in [*parts, text[done:]] if part != ""])

    def _field(self, written: str) -> _Field:
        name, _, form = (written, "", "") if written in self._names else written.partition(":")
        if name not in self._names:
            raise InvalidRequestError(f"The template has {brief('{' + written + '}')}, and {self._advice(name)}")
        if self._names[name] not in self.used:
            self.used.append(self._names[name])
        return _Field(self._names[name], form)

    def _advice(self, name: str) -> str:
        folded = {known.strip().casefold(): known for known in self._names}
        if name.lstrip().startswith(('"', "'")) and name.strip(" \n\"'").casefold() not in folded:
            return f"no column has that name. {_BRACES}"
        nearest = difflib.get_close_matches(name.strip().casefold(), folded, n=1, cutoff=0)
        if not nearest:
            return "the table has no columns."
        listed = ", ".join(map(repr, list(self._names)[:30])) + ", ..." * (len(self._names) > 30)
        return f"no column has that name. The nearest is {folded[nearest[0]]!r}. The columns are {listed}."


def _text(field: _Field, value: Any) -> str:
    if isinstance(value, bytes):
        raise InvalidRequestError(f"The column {field.column!r} holds bytes in this row, and not text.")
    try:
        if isinstance(plain := as_list(value), list | tuple | dict):
            return json.dumps(plain, ensure_ascii=False, default=_plain)
        if isinstance(value, np.floating):
            value = float(str(value))  # 0.1 in float32 is not 0.10000000149011612
        # pandas makes floats of integers beside a null, and a row's prompt must not depend on other rows.
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            with contextlib.suppress(ValueError):  # a format such as .3 is only for floats
                return format(int(value), field.format)
        return format(value, field.format)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"The column {field.column!r} holds {brief(value)} in this row: {error}") from None


def _plain(value: Any) -> Any:
    return str(value) if (plain := as_list(value)) is value else plain
