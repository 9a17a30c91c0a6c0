"""Separating a model's calls of tools from its answer."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import regex

from .arguments import Reading, decode, read_object, read_tags
from .formats import Tags, ToolFormat
from .markers import search

_NAME_FIRST = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')


@dataclass(frozen=True)
class Tools:
    format: ToolFormat
    parameters: Mapping[str, Mapping[str, Any]]  # each tool's schema, by name
    choice: str  # "auto", "required" or "named"
    chosen_name: str | None = None
    is_constrained: bool = False
    declared: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # `parameters` as the user gave them


class Call(NamedTuple):
    """One that has begun. It has `arguments` once it is whole and valid."""

    name: str
    json: str
    arguments: dict[str, Any] | None = None
    is_broken: bool = False


class _Attempt(NamedTuple):
    call: Call | None
    end: int | None = None  # of a valid call
    is_pending: bool = False


def _named_call(text: str, start: int, name: str, tools: Tools) -> _Attempt:
    form = tools.format
    if name not in tools.parameters:
        return _Attempt(None)
    if isinstance(form.arguments, Tags):
        reading = read_tags(text, start, form.arguments, form.closer, tools.parameters[name], tools.is_constrained)
    else:
        reading = read_object(text, start, form.quote)
    if (arguments := _value(reading)) is None:
        return _Attempt(Call(name, reading.json), is_pending=reading.end is None and not reading.is_broken)
    return _Attempt(Call(name, reading.json, arguments), reading.end)


def _value(reading: Reading) -> Any:
    try:
        return None if reading.end is None else decode(reading.json)
    except ValueError:
        return None


def _object_call(text: str, start: int, tools: Tools) -> _Attempt:
    reading, begun = read_object(text, start), None
    if (head := _NAME_FIRST.match(reading.json)) and head[1] in tools.parameters:
        begun = Call(head[1], read_object(reading.json, head.end()).json)
    if (value := _value(reading)) is None:
        return _Attempt(begun, is_pending=reading.end is None and not reading.is_broken)
    name, arguments = value.get("name"), value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):  # some models copy OpenAI's habit of JSON within a string
        arguments = _value(Reading(arguments, 0))
    is_call = isinstance(name, str) and name in tools.parameters and isinstance(arguments, dict)
    if not is_call or (tools.format.is_bare and value.keys().isdisjoint(("parameters", "arguments"))):
        return _Attempt(begun)
    return _Attempt(
        Call(name, begun.json if begun else json.dumps(arguments, ensure_ascii=False), arguments), reading.end
    )


def _read_block(text: str, opening: Any, tools: Tools, final: bool, calls: list[Call]) -> tuple[int | None, bool]:
    """Add its calls. Gives where text goes on after the valid ones, if any, and whether it is too soon to tell more."""
    form, at, resume = tools.format, opening.end(), None
    while True:
        is_object = form.arguments == "object"
        call, end, is_pending = (
            _object_call(text, at, tools) if is_object else _named_call(text, at, opening["name"], tools)
        )
        closing = None if end is None else regex.match(form.closer, text, pos=end, partial=True)
        is_open = bool(closing and closing.partial)
        if end is not None and form.separator is None and (closing is None or (is_open and not final)):
            end, is_pending = None, is_open  # such a call stands only with its closer, or at the reply's end
        if end is None:
            is_pending &= not final
            if call:
                calls.append(call._replace(arguments=None, is_broken=not is_pending))
            return resume, is_pending
        assert call is not None
        calls.append(call)
        following = form.separator and regex.match(form.separator, text, pos=end, partial=True)
        if not following or following.partial:
            return closing.end() if closing else end, bool(following or is_open) and not final
        at = resume = following.end()


def split_tool_calls(text: str, tools: Tools, *, final: bool) -> tuple[list[str], list[Call]]:
    """The stretches of text around the calls, and the calls. As `text` grows, all of them only grow.

    What is no valid call stays in the text.
    """
    pieces: list[str] = []
    calls: list[Call] = []
    start, searched, end = 0, 0, len(text)
    while searched < len(text) and (opening := search(tools.format.opener, text, searched, final=final)):
        if not final and (opening.partial or opening.end() == len(text)):
            end = opening.start()
            break
        resume, is_pending = _read_block(text, opening, tools, final, calls)
        if resume is not None:
            pieces.append(text[start : opening.start()])
            start = resume
        if is_pending:
            end = max(start, opening.start())
            break
        searched = max(start, opening.end(), searched + 1)
    return [*pieces, text[start:end]], calls
