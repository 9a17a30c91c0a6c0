"""Checking a conversation, and bringing it to the one shape that templates get."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

from ..errors import InvalidRequestError
from ..protocol import limits
from ..protocol.checks import brief, check
from ..protocol.plain import as_dict, as_json, as_list, check_extent, is_null
from ..vision.images import ImageReader
from ..vision.picture import Picture

_ROLE = re.compile(r"[\w-]{1,64}")
_IMAGE_KEYS = ("image", "image_pil", "url", "path", "base64")
_IMAGE_KINDS = ("image", "image_pil", "image_url", "input_image")
_TEXT_KINDS = ("text", "input_text", "output_text", "refusal")
_RESULT_ROLES = ("tool", "function", "ipython")
# With only these keys, a message that lacks its content has not put it under a wrong name.
_BESIDES_CONTENT = {"role", "name", "tool_call_id", "refusal", "annotations", "reasoning", "reasoning_content"}

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

Message = dict[str, Any]


def normalize_messages(messages: Sequence[Any], system: str | None, reader: ImageReader) -> list[Message]:
    """Copies of the messages. Content becomes a string, or if it has an image, a list of text and image parts."""
    if len(messages) > limits.MAX_MESSAGES:
        raise InvalidRequestError(
            f"The prompt has {len(messages):,} messages, and the limit is {limits.MAX_MESSAGES:,}. Drop the oldest."
        )
    plain = list(map(_is_plain, messages))  # most of a long chat
    check_extent("The list of messages", [message for message, easy in zip(messages, plain, strict=True) if not easy])
    result = [
        dict(message) if plain[i] else _message(f"messages[{i}]", message, reader, is_last=i + 1 == len(messages))
        for i, message in enumerate(messages)
    ]
    if system is None:
        return result
    if not isinstance(system, str):
        check.refuse("system", system, "a string")
    if result and result[0]["role"] == "system":
        raise InvalidRequestError("system= was given, but the messages already start with a system message. Keep one.")
    return [{"role": "system", "content": system}, *result]


def parts_of(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def content_of(parts: list[dict[str, Any]]) -> Any:
    """One string, unless a part is an image. Then the texts that stand side by side become one part."""
    if not any(part["type"] == "image" for part in parts):
        return text_of(parts)
    merged: list[dict[str, Any]] = []
    for kind, run in itertools.groupby(parts, lambda part: part["type"]):
        alike = list(run)
        merged += alike if kind == "image" else [{"type": "text", "text": text_of(alike)}]
    return merged


def text_of(content: Any) -> str:
    """A line break goes between two parts that would otherwise run together."""
    if isinstance(content, str):
        return content
    texts = [part["text"] for part in content or () if part.get("text")]
    gaps = ["" if before[-1].isspace() or after[0].isspace() else "\n" for before, after in itertools.pairwise(texts)]
    return "".join(gap + text for gap, text in zip(["", *gaps], texts, strict=False))


def image_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    lists = [message["content"] for message in messages if not isinstance(message["content"], str)]
    return [part for parts in lists for part in parts if part["type"] == "image"]


def attach(messages: list[Message], pictures: Sequence[Picture]) -> None:
    """Put `images=` into the image parts that are blank, or without any, at the start of the last user message."""
    blanks = [part for part in image_parts(messages) if "image" not in part]
    if pictures and not blanks:
        last = next((message for message in reversed(messages) if message["role"] == "user"), None)
        if last is None:
            raise InvalidRequestError("images= needs a user message to go with.")
        blanks = [{"type": "image"} for _ in pictures]
        last["content"] = [*blanks, *(parts_of(last["content"]) if last["content"] else ())]
    if len(blanks) != len(pictures):
        raise InvalidRequestError(
            f"The messages have {len(blanks)} image parts without an image, and images= has {len(pictures)}."
        )
    for blank, picture in zip(blanks, pictures, strict=True):
        blank["image"] = picture


def _is_plain(message: Any) -> bool:
    is_pair = type(message) is dict and len(message) == 2 and type(message.get("content")) is str
    return is_pair and type(role := message.get("role")) is str and role in ("user", "assistant")


def _message(name: str, given: Any, reader: ImageReader, *, is_last: bool) -> Message:
    given = as_dict(given)
    if not isinstance(given, Mapping):
        check.refuse(name, given, "a dict with 'role' and 'content'")
    # Templates ask whether a key is there, and tables and clients fill in those that a message lacks.
    message = {key: value for key, value in given.items() if not is_null(value)}
    role, content = message.get("role"), as_list(message.get("content"))
    if not isinstance(role, str) or not _ROLE.fullmatch(role):
        check.refuse(f"{name}['role']", role, "one word, such as 'user', 'assistant' or 'system'")
    if calls := as_list(message.pop("tool_calls", None)):
        if not isinstance(calls, list | tuple):
            check.refuse(f"{name}['tool_calls']", calls, "a list of calls")
        message["tool_calls"] = list(map(_tool_call, calls))
    if role in _RESULT_ROLES and "content" in given and not isinstance(content, str) and not _are_parts(content):
        content = _as_text(f"{name}['content']", content)
    elif isinstance(content, list | tuple):
        content = content_of([_part(f"{name}['content'][{i}]", part, reader) for i, part in enumerate(content)])
    elif content is None and ("content" in given or calls or message.keys() <= _BESIDES_CONTENT):
        is_the_question = role == "user" and is_last
        content = None if is_the_question else str(message.get("refusal", ""))
    if not isinstance(content, str | list):
        check.refuse(f"{name}['content']", content, "a string or a list of parts")
    return message | {"content": content}


def _are_parts(content: Any) -> bool:
    parts = list(map(as_dict, content)) if isinstance(content, list | tuple) else []
    return bool(parts) and all(map(_is_part, parts))


def _is_part(value: Any) -> bool:
    """As against a record of the tool's own that has a "type"."""
    if not isinstance(value, Mapping) or value.get("type") not in _TEXT_KINDS + _IMAGE_KINDS:
        return False
    return len(value) == 1 or not value.keys().isdisjoint(("text", "refusal", "image_url", *_IMAGE_KEYS))


def _as_json_or_text(value: object) -> Any:
    return str(value) if isinstance(value, date | time | timedelta | Decimal | UUID | PurePath) else as_json(value)


def _as_text(name: str, result: object) -> str:
    try:
        return json.dumps(result, ensure_ascii=False, default=_as_json_or_text)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is a tool's result that is not JSON: {error}. Pass a string.") from None


def _tool_call(call: Any) -> Any:
    """Templates expect arguments as a dict, and would quote OpenAI's string a second time."""
    call = as_dict(call)
    with contextlib.suppress(TypeError, LookupError, ValueError, AttributeError, RecursionError):
        arguments = call["function"].get("arguments")
        text = arguments if isinstance(arguments, str | None) else json.dumps(arguments, default=as_json)
        return {**call, "function": {**call["function"], "arguments": json.loads(text or "{}")}}
    return call


def _part(name: str, part: Any, reader: ImageReader) -> dict[str, Any]:
    part = as_dict(part)
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in _IMAGE_KINDS:
        return _image_part(name, part, reader)
    key = "refusal" if kind == "refusal" else "text"
    text = part[key] if kind in _TEXT_KINDS and key in part else part
    if not isinstance(text, str) and not is_null(text):
        check.refuse(name, part, "{'type': 'text', 'text': ...}, or for a vision model {'type': 'image', 'image': ...}")
    return {"type": "text", "text": text if isinstance(text, str) else ""}


def _image_part(name: str, part: Mapping[str, Any], reader: ImageReader) -> dict[str, Any]:
    reader.check_wanted(name)
    if part["type"] in ("image_url", "input_image"):  # OpenAI's forms, which mostly come from someone else
        url = part.get("image_url")
        url = url.get("url") if isinstance(url, Mapping) else url
        return {"type": "image", "image": reader.read(name, url, must_be_url=True)}
    if unknown := {key for key, value in part.items() if value is not None} - {"type", *_IMAGE_KEYS}:
        raise InvalidRequestError(f"{name} has {brief(min(map(str, unknown)))}, which an image part does not take.")
    key = next((key for key in _IMAGE_KEYS if part.get(key) is not None), None)
    if key is None:
        return {"type": "image"}
    is_bare = key == "base64" and not str(part[key]).startswith("data:")
    return {"type": "image", "image": reader.read(name, f"data:;base64,{part[key]}" if is_bare else part[key])}
