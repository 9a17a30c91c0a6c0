"""Formats from a tokenizer's own `response_template`, as transformers defines it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import regex

from ..structure.formats import NAME, Tags, ThinkingFormat, ToolFormat

_VALUE = re.compile(r"\(\?P<value>[^()]*\)")
_UNUSABLE = (LookupError, TypeError, AttributeError, ValueError, regex.error)


def _pattern(field: Mapping[str, Any], side: str) -> str:
    if (given := field.get(side)) is None:
        return f"(?s:{field[f'{side}_pattern']})"
    return f"(?:{'|'.join(map(re.escape, [given] if isinstance(given, str) else given))})"


def _text(field: Mapping[str, Any], side: str) -> str:
    """Raises ValueError for a pattern that is more than one text and the space around it."""
    if isinstance(given := field.get(side), str):
        return given.strip()
    pattern = re.sub(r"\\[sn][*?+]?", "", field[f"{side}_pattern"])
    if not (text := re.sub(r"\\(\W)", r"\1", pattern)) or not regex.fullmatch(pattern, text):
        raise ValueError(pattern)
    return text


def thinking_format(description: Any) -> ThinkingFormat | None:
    for name in ("reasoning_content", "thinking", "reasoning"):
        with contextlib.suppress(*_UNUSABLE):
            field = description["fields"][name]
            return ThinkingFormat(_text(field, "open"), _text(field, "close"))
    return None


def tool_format(description: Any, sample: str, name: str) -> ToolFormat | None:
    """How a call is written is read off `sample`, in which the template has called `name`."""
    with contextlib.suppress(*_UNUSABLE):
        field = description["fields"]["tool_calls"]
        opener, closer = _pattern(field, "open") + r"\s*", r"\s*" + _pattern(field, "close")
        opening: Any = [m for m in regex.finditer(opener, sample) if m.start() <= sample.rindex(name)][-1]
        closing: Any = regex.search(closer, sample, pos=opening.end())
        head, tail, settings = opening[0].replace(name, NAME), closing[0].rstrip(), field.get("content_args", {})
        if field["content"] == "xml-inline":
            before, after = _VALUE.split(settings["tag_pattern"])
            start: Any = regex.search(before, sample, pos=opening.end())
            end: Any = regex.search(after, sample, pos=start.end())
            written = start[0][: start.start("key") - start.start()] + NAME + sample[start.end("key") : start.end()]
            if between := sample[end.end() : closing.start()].strip():  # such as </function>, which it passes over
                closer, tail = rf"\s*{re.escape(between)}{closer}", between + tail
            return ToolFormat(opener, closer, head, tail, arguments=Tags(r"\s*" + before, after, written, end[0]))
        if field["content"] == "json" and NAME in head:
            return ToolFormat(opener, closer, head, tail, quote=settings.get("string_delims", [[""]])[0][0])
        if field["content"] == "json":
            return ToolFormat(
                opener, closer, f'{head}{{"name": "{NAME}", "arguments": ', "}" + tail, arguments="object"
            )
    return None
