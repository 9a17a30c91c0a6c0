"""Checking a conversation, and bringing it to the one shape that templates get."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .. import limits
from ..checks import brief, check
from ..errors import InvalidRequestError
from ..outputs import ToolCall
from ..vision.picture import Picture
from ..vision.reading import ImageReader

_ROLE = re.compile(r"[\w-]{1,64}")
_IMAGE_KEYS = ("image", "image_pil", "url", "path", "base64")

Message = dict[str, Any]


def normalize_messages(messages: Sequence[Any], system: str | None, reader: ImageReader) -> list[Message]:
    """Copies of the messages. Content becomes a string, or if it has an image, a list of text and image parts."""
    if len(messages) > limits.MAX_MESSAGES:
        raise InvalidRequestError(
            f"The prompt has {len(messages):,} messages, and the limit is {limits.MAX_MESSAGES:,}. Drop the oldest."
        )
    result = [_message(f"messages[{i}]", message, reader) for i, message in enumerate(messages)]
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
    """One string, unless a part is an image."""
    return parts if any(part["type"] == "image" for part in parts) else text_of(parts)


def text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def image_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [part for message in messages for part in parts_of(message["content"]) if part["type"] == "image"]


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


def _message(name: str, message: object, reader: ImageReader) -> Message:
    if not isinstance(message, Mapping):
        check.refuse(name, message, "a dict with 'role' and 'content'")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not _ROLE.fullmatch(role):
        check.refuse(f"{name}['role']", role, "one word, such as 'user', 'assistant' or 'system'")
    if isinstance(content, list | tuple):
        content = content_of([_part(f"{name}['content'][{i}]", part, reader) for i, part in enumerate(content)])
    elif content is None and message.get("tool_calls"):
        content = ""
    elif not isinstance(content, str):
        check.refuse(f"{name}['content']", content, "a string or a list of parts")
    if isinstance(calls := message.get("tool_calls"), list | tuple):
        return {**message, "content": content, "tool_calls": list(map(_tool_call, calls))}
    return {**message, "content": content}


def _tool_call(call: Any) -> Any:
    """Templates expect arguments as a dict, and would quote OpenAI's string a second time."""
    call = call.to_dict() if isinstance(call, ToolCall) else call
    with contextlib.suppress(TypeError, LookupError, ValueError, RecursionError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call


def _part(name: str, part: Any, reader: ImageReader) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in ("image", "image_pil", "image_url", "input_image"):
        return _image_part(name, part, reader)
    text = part.get("text") if kind == "text" else part
    if not isinstance(text, str):
        check.refuse(name, part, "{'type': 'text', 'text': ...}, or for a vision model {'type': 'image', 'image': ...}")
    return {"type": "text", "text": text}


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
