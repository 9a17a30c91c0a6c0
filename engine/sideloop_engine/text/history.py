"""Fitting a history's calls and reasoning to what one template can take."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..structure.formats import NAME, ToolFormat
from .messages import REASONING_KEYS, Message, parts_of, text_of


class Needs(NamedTuple):
    spelt_calls: ToolFormat | None  # it leaves calls out, so they go into the content, in this format
    single_calls: bool
    short_ids: bool  # of nine letters and digits
    reasoning_as_chunk: bool  # of the content
    text_or_reasoning: bool  # not both, beside a call
    late_text: bool  # a call's text would follow its results and end the turn, so it becomes reasoning


def may_need_fitting(message: Message) -> bool:
    return len(message) > 2 and message["role"] == "assistant"


def fit(messages: list[Message], needs: Needs) -> list[Message]:
    last_question = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
    fitted: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if message["role"] == "assistant":
            message = _with_reasoning(message, needs, is_current=at > last_question)
        if not _has_calls(message):
            fitted.append(message)
            continue
        while needs.single_calls and at < len(messages) and _is_only_calls(messages[at]):
            message, at = message | {"tool_calls": message["tool_calls"] + messages[at]["tool_calls"]}, at + 1
        end = next((i for i in range(at, len(messages)) if messages[i]["role"] != "tool"), len(messages))
        fitted += _exchange(message, messages[at:end], needs, at)
        at = end
    return fitted


def _has_calls(message: Message) -> bool:
    calls = message.get("tool_calls") or ()
    return bool(calls) and all(isinstance(call, dict) and isinstance(call.get("function"), dict) for call in calls)


def _is_only_calls(message: Message) -> bool:
    return _has_calls(message) and not message["content"]


def _with_reasoning(message: Message, needs: Needs, is_current: bool) -> Message:
    reasoning, content = next(filter(None, map(message.get, REASONING_KEYS)), None), message["content"]
    if needs.late_text and content and message.get("tool_calls") and reasoning is None:
        reasoning = ""
    if not isinstance(reasoning, str):
        return message
    rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if (needs.text_or_reasoning or needs.late_text) and content and message.get("tool_calls"):
        return rest | {"content": "", "reasoning": f"{reasoning}\n\n{text_of(content)}".lstrip()}
    if needs.reasoning_as_chunk and is_current:
        return rest | {"content": [{"type": "thinking", "thinking": reasoning}, *parts_of(content or [])]}
    return message


def _exchange(message: Message, results: list[Message], needs: Needs, place: int) -> Iterator[Message]:
    """An assistant's calls, and the results that follow them."""
    calls = message["tool_calls"]
    ids = [call.get("id") for call in calls]
    is_by_id = len(set(map(repr, ids))) == len(ids) and all(result.get("tool_call_id") in ids for result in results)
    owners = [ids.index(r.get("tool_call_id")) if is_by_id else min(i, len(calls) - 1) for i, r in enumerate(results)]
    if needs.short_ids:
        short = [_short_id(given or (place, i)) for i, given in enumerate(ids)]
        calls = [call | {"id": own} for call, own in zip(calls, short, strict=True)]
        results = [result | {"tool_call_id": short[owner]} for result, owner in zip(results, owners, strict=True)]
    if (form := needs.spelt_calls) is not None:
        text = "\n".join(filter(None, [text_of(message["content"]), _spelt(calls, form)]))
        yield from [message | {"content": text}, *results]
    elif needs.single_calls:
        for i, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if i else message) | {"tool_calls": [call]}
            yield from (result for result, owner in zip(results, owners, strict=True) if owner == i)
    else:
        yield from [message | {"tool_calls": calls}, *results]


def _short_id(given: object) -> str:
    is_short = isinstance(given, str) and len(given) == 9 and given.isalnum()
    return str(given) if is_short else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _spelt(calls: list[dict[str, Any]], form: ToolFormat) -> str:
    written = (
        form.head.replace(NAME, str(function.get("name")))
        + json.dumps(function.get("arguments", {}), ensure_ascii=False)
        + form.tail
        for function in (call["function"] for call in calls)
    )
    return form.block[0] + (form.between or "; ").join(written) + form.block[1]
