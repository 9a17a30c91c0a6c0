"""A reply as a message, and as the events that build it."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from typing import Any

import sideloop

from ..encoding import named_event
from ..errors import Failure
from ..run import Run, Update
from ..segments import Segment, Segments, Step

_SIGNATURE = "sideloop"  # it proves nothing, but clients send back only the thinking that has one
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_call": ("input_json_delta", "partial_json"),
}


def _event(kind: str, **fields: Any) -> str:
    return named_event({"type": kind, **fields})


def _block(segment: Segment) -> dict[str, Any]:
    if segment.kind == "tool_call":
        return {"type": "tool_use", "id": segment.call_id, "name": segment.name, "input": segment.arguments() or {}}
    if segment.kind == "reasoning":
        return {"type": "thinking", "thinking": segment.text, "signature": _SIGNATURE if segment.pieces else ""}
    return {"type": "text", "text": segment.text}


def _step_events(step: str, segment: Segment) -> Iterator[str]:
    index = segment.position
    if step == "open":
        yield _event("content_block_start", index=index, content_block=_block(segment))
    elif step == "grow":
        kind, key = _DELTAS[segment.kind]
        yield _event("content_block_delta", index=index, delta={"type": kind, key: segment.pieces[-1]})
    else:
        if segment.kind == "reasoning":
            yield _event("content_block_delta", index=index, delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield _event("content_block_stop", index=index)


class MessageWriter:
    def __init__(self, run: Run, max_tokens: int) -> None:
        self._run, self._max_tokens, self._segments = run, max_tokens, Segments()
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": run.model}
        self._stop: dict[str, Any] = dict.fromkeys(("stop_reason", "stop_sequence"))
        self._begun = False

    def begin(self) -> str:
        return ""  # the first event counts the cached tokens, which only the first update knows

    def add(self, update: Update) -> str:
        opening, self._begun = "" if self._begun else _event("message_start", message=self.whole()), True
        if update.output.finished:
            self._stop |= self._why_it_ended(update.output.outputs[0])
        steps = self._checked(self._segments.steps(update.events, update.output.finished), update.output)
        return opening + "".join(event for step in steps for event in _step_events(*step))

    def _checked(self, steps: Iterator[Step], output: sideloop.RequestOutput) -> Iterator[Step]:
        """These clients complete a call's partial JSON and run it, so only an error can take one back."""
        for step, segment in steps:
            is_broken = step == "close" and segment.kind == "tool_call" and segment.arguments() is None
            if is_broken and (output.tool_calls or output.finish_reason in (None, "stop")):
                raise sideloop.EngineError(f"The model's call of {segment.name!r} was malformed or cut off. Try again.")
            yield step, segment

    async def end(self) -> str:
        return _event("message_delta", delta=self._stop, usage=self._usage()) + _event("message_stop")

    def fail(self, failure: Failure) -> str:
        return named_event(failure.for_anthropic())

    def whole(self) -> dict[str, Any]:
        return {**self._head, "content": list(map(_block, self._segments.all)), **self._stop, "usage": self._usage()}

    def _why_it_ended(self, completion: sideloop.CompletionOutput) -> dict[str, Any]:
        if completion.finish_reason != "stop":
            had_more = len(completion.token_ids) < self._max_tokens
            return {"stop_reason": "model_context_window_exceeded" if had_more else "max_tokens"}
        if completion.tool_calls:
            return {"stop_reason": "tool_use"}
        if isinstance(completion.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": completion.stop_reason}
        return {"stop_reason": "end_turn"}

    def _usage(self) -> dict[str, int]:
        """Here the cached tokens are not among the input tokens."""
        prompt, cached, written = self._run.usage()
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": written if self._begun else 0,
        }
