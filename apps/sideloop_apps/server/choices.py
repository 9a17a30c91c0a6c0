"""One completion in OpenAI's two shapes. A whole reply is the same as a stream's only piece."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, Protocol

import sideloop

from .run import Update

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity
_MOST_SPLIT_CHARACTERS = 64  # in a row, each of several tokens

Step = dict[int, sideloop.Logprob]


class Choice(Protocol):
    def news(self, update: Update, completion: sideloop.CompletionOutput) -> dict[str, Any] | None:
        """What has been added since the last call, if anything."""


def _likeliest(step: Step, count: int) -> list[sideloop.Logprob]:
    return sorted(step.values(), key=lambda entry: entry.rank or 0)[:count]


def _described(entry: sideloop.Logprob) -> dict[str, Any]:
    token = entry.decoded_token or ""
    return {
        "token": token,
        "logprob": max(entry.logprob, _LOWEST_LOGPROB),
        "bytes": [*(bytes.fromhex(entry.hex_bytes) if entry.hex_bytes else token.encode())],
    }


class ChatChoice:
    def __init__(self, streamed: bool, top_logprobs: int) -> None:
        self._streamed, self._top_logprobs = streamed, top_logprobs
        self._sent = (0, False)
        self._begun = False
        self._call_indices: dict[str | None, int] = {}

    def news(self, update: Update, completion: sideloop.CompletionOutput) -> dict[str, Any] | None:
        events, steps = [event for event in update.events if event.index == completion.index], completion.logprobs or []
        # A call that breaks its schema fails the request only at its end, and no client may run it before that.
        finish_reason = None if completion.tool_calls and not update.output.finished else completion.finish_reason
        sent, self._sent = self._sent, (len(steps), finish_reason is not None)
        if sent == self._sent and not events:
            return None
        entries = [
            _described(step[token]) | {"top_logprobs": list(map(_described, _likeliest(step, self._top_logprobs)))}
            for token, step in zip(completion.token_ids[sent[0] :], steps[sent[0] :], strict=False)
        ]
        called = completion.tool_calls and finish_reason == "stop"
        return {
            "delta" if self._streamed else "message": self._message(events),
            "logprobs": None if completion.logprobs is None else {"content": entries},
            "finish_reason": "tool_calls" if called else finish_reason,
            "stop_reason": completion.stop_reason,
        }

    def _message(self, events: list[sideloop.Event]) -> dict[str, Any]:
        text, reasoning = ("".join(e.text for e in events if e.kind == kind) for kind in ("text", "reasoning"))
        fragments = itertools.groupby((e for e in events if e.kind == "tool_call"), lambda e: (e.call_id, e.name))
        calls = [self._call(*call, "".join(event.text for event in own)) for call, own in fragments]
        message: dict[str, Any] = {} if self._begun else {"role": "assistant"}
        self._begun = True
        if text or message:
            message["content"] = text if text or not calls else None
        if reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}  # clients know one name or the other
        return message | ({"tool_calls": calls} if calls else {})

    def _call(self, call_id: str | None, name: str | None, arguments: str) -> dict[str, Any]:
        if call_id in self._call_indices:  # clients would join a repeated id or name to the first
            return {"index": self._call_indices[call_id], "function": {"arguments": arguments}}
        index = self._call_indices[call_id] = len(self._call_indices)
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        return call | ({"index": index} if self._streamed else {})


class TextChoice:
    def __init__(self, echo: bool, only_prompt: bool, decode: Callable[[list[int]], str]) -> None:
        self._echo, self._only_prompt, self._decode = echo, only_prompt, decode
        self._sent: tuple[int, ...] = (0, 0, False)
        self._offset, self._whole = 0, ""

    def news(self, update: Update, completion: sideloop.CompletionOutput) -> dict[str, Any] | None:
        text, steps = ("", []) if self._only_prompt else (completion.text, completion.logprobs or [])
        sent, self._sent = self._sent, (len(text), len(steps), completion.finished())
        if sent == self._sent:
            return None
        text = text[sent[0] :]
        scored: list[tuple[int, Step | None]] = list(
            zip(completion.token_ids[sent[1] :], steps[sent[1] :], strict=False)
        )
        if self._echo:
            self._echo, output = False, update.output
            tokens = output.prompt_token_ids
            text = (self._decode(tokens) if output.prompt is None else output.prompt) + text
            scored[:0] = zip(tokens, output.prompt_logprobs or (), strict=False)
        self._whole += text
        return {
            "text": text,
            "logprobs": None if completion.logprobs is None else self._logprobs(scored),
            "finish_reason": "length" if self._only_prompt else completion.finish_reason,
            "stop_reason": completion.stop_reason,
        }

    def _logprobs(self, scored: list[tuple[int, Step | None]]) -> dict[str, Any]:
        tokens = [(step[token].decoded_token or "") if step else self._decode([token]) for token, step in scored]
        offsets = list(map(self._locate, tokens))
        return {
            "tokens": tokens,
            "text_offset": offsets,
            "token_logprobs": [step and max(step[token].logprob, _LOWEST_LOGPROB) for token, step in scored],
            "top_logprobs": [
                step and {e.decoded_token: max(e.logprob, _LOWEST_LOGPROB) for e in _likeliest(step, len(step))[::-1]}
                for _, step in scored
            ],
        }

    def _locate(self, token: str) -> int:
        """Where a token starts in the text. A skipped special token, or part of a character, takes up no room."""
        start = self._whole.find(token, self._offset, self._offset + len(token) + _MOST_SPLIT_CHARACTERS)
        if (
            start < 0
            and token
            and token.startswith(self._whole[self._offset :])
            and token.isascii()
            and not token.startswith("<")
        ):
            start = self._offset  # its text is still held back
        if start < 0:
            return self._offset
        self._offset = start + len(token)
        return start
