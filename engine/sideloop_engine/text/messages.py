"""Checking a conversation, and bringing it to the one shape that templates get."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .. import limits
from ..checks import check
from ..errors import InvalidRequestError
from ..outputs import ToolCall

_ROLE = re.compile(r"[\w-]{1,64}")


def normalize_messages(messages: Sequence[Any], system: str | None) -> list[dict[str, Any]]:
    """Copies of the messages, each with a string for content."""
    if len(messages) > limits.MAX_MESSAGES:
        raise InvalidRequestError(
            f"The prompt has {len(messages):,} messages, and the limit is {limits.MAX_MESSAGES:,}. Drop the oldest."
        )
    result = [_message(f"messages[{i}]", message) for i, message in enumerate(messages)]
    if system is None:
        return result
    if not isinstance(system, str):
        check.refuse("system", system, "a string")
    if result and result[0]["role"] == "system":
        raise InvalidRequestError("system= was given, but the messages already start with a system message. Keep one.")
    return [{"role": "system", "content": system}, *result]


def _message(name: str, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        check.refuse(name, message, "a dict with 'role' and 'content'")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not _ROLE.fullmatch(role):
        check.refuse(f"{name}['role']", role, "one word, such as 'user', 'assistant' or 'system'")
    if isinstance(content, list | tuple):
        content = "".join(_part(f"{name}['content'][{i}]", part) for i, part in enumerate(content))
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


def _part(name: str, part: object) -> str:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else part
    if not isinstance(text, str):
        check.refuse(name, part, "{'type': 'text', 'text': ...}, since this model reads only text")
    return text
