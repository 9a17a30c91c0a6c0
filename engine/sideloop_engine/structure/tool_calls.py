"""Separating a model's calls of tools from its answer."""

from __future__ import annotations

import enum
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from .markers import partial_marker_length

OPEN, CLOSE, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
_SPACE, _SEPARATORS = re.compile(r"\s*"), re.compile(r"[\s;,]*")

Call = tuple[str, dict[str, Any]]  # a name and its arguments


class ToolFormat(enum.Enum):
    HERMES = enum.auto()  # JSON objects between OPEN and CLOSE, anywhere in the reply; Qwen's too
    LLAMA = enum.auto()  # the reply is JSON objects, perhaps after PYTHON_TAG


@dataclass(frozen=True)
class Tools:
    format: ToolFormat
    parameters: Mapping[str, Mapping[str, Any]]  # each tool's schema, by name
    choice: str  # "auto", "required" or "named"
    chosen_name: str | None = None


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


_decoder = json.JSONDecoder(parse_constant=_not_json, strict=False)


def _decode(text: str, start: int, tools: Tools) -> tuple[Call | None, int] | None:
    """The call at `start`, or None for other JSON, with where it ends. None if no whole object stands there."""
    try:
        value, end = _decoder.raw_decode(text, start) if text.startswith("{", start) else (None, 0)
        if value is None:
            return None
    except (ValueError, RecursionError):
        return None
    name, arguments = value.get("name"), value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):  # some models copy OpenAI's habit of JSON within a string
        try:
            arguments = _decoder.decode(arguments)
        except (ValueError, RecursionError):
            return None, end
    is_call = isinstance(name, str) and name in tools.parameters and isinstance(arguments, dict)
    if tools.format is ToolFormat.LLAMA:  # no marker sets it apart from an answer that has a "name"
        is_call = is_call and ("parameters" in value or "arguments" in value)
    return (name, arguments) if is_call else None, end


def split_tool_calls(text: str, tools: Tools, *, final: bool) -> tuple[str, list[Call]]:
    """Return the answer and the calls. As `text` grows, both only grow. What is no valid call stays in the answer."""
    return (_split_hermes if tools.format is ToolFormat.HERMES else _split_llama)(text, tools, final)


def _split_hermes(text: str, tools: Tools, final: bool) -> tuple[str, list[Call]]:
    pieces, calls, start, searched = [], [], 0, 0
    while (opening := text.find(OPEN, searched)) >= 0:
        searched = opening + len(OPEN)
        body = _skip(_SPACE, text, searched)
        decoded = _decode(text, body, tools)
        call, end = decoded or (None, body)
        end = _skip(_SPACE, text, end)
        closed, may_close = text.startswith(CLOSE, end), CLOSE.startswith(text[end:])
        if not final and (text[body : body + 1] in ("", "{") if decoded is None else call and may_close and not closed):
            text = text[:opening]  # too soon to tell
            break
        if call and (closed or may_close):
            pieces.append(text[start:opening])
            calls.append(call)
            start = searched = end + len(CLOSE)
    else:
        text = text if final else text[: len(text) - partial_marker_length(text, OPEN)]
    pieces.append(text[start:])
    if not calls:
        return pieces[0] if final else pieces[0].rstrip(), calls
    return "\n".join(filter(None, [pieces[0].rstrip(), *map(str.strip, pieces[1:])])), calls


def _split_llama(text: str, tools: Tools, final: bool) -> tuple[str, list[Call]]:
    start = _skip(_SPACE, text, 0)
    if not final and PYTHON_TAG.startswith(text[start:]):
        return "", []
    if text.startswith(PYTHON_TAG, start):
        start = _skip(_SPACE, text, start + len(PYTHON_TAG))
    calls = []
    while (decoded := _decode(text, start, tools)) and decoded[0]:
        calls.append(decoded[0])
        start = _skip(_SEPARATORS, text, decoded[1])
    if not final and decoded is None and text[start : start + 1] in ("", "{"):
        return "", calls
    return text[start:] if calls else text, calls


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
