"""A reply as a response object, and as the events that build it."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

import sideloop

from ..core import Core
from ..encoding import named_event
from ..errors import Failure
from ..run import Run, Update
from ..segments import Segment, Segments
from .store import item_id

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "tool_call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "tool_call": "function_call_arguments"}


def _part(segment: Segment) -> dict[str, Any]:
    extra: dict[str, Any] = {"annotations": [], "logprobs": []} if segment.kind == "text" else {}
    return {"type": _STREAMS[segment.kind], "text": segment.text, **extra}


class ResponseWriter:
    _output: sideloop.RequestOutput

    def __init__(
        self, core: Core, run: Run, echo: dict[str, Any], keep: Callable[[dict[str, Any]], None] | None
    ) -> None:
        self._core, self._run, self._keep = core, run, keep
        self._segments, self._numbers = Segments(), itertools.count()
        self._response: dict[str, Any] = echo | {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "model": run.model,
        }
        self._response |= {"created_at": int(time.time()), "status": "in_progress", "output": []}
        self._response |= dict.fromkeys(("error", "incomplete_details", "usage"))

    def begin(self) -> str:
        return "".join(self._event(kind, response=self._response) for kind in ("created", "in_progress"))

    def add(self, update: Update) -> str:
        self._output = update.output
        write = {"open": self._open, "grow": self._grow, "close": self._close}
        steps = self._segments.steps(update.events, update.output.finished)
        return "".join(event for step, segment in steps for event in write[step](segment))

    async def end(self) -> str:
        reason = self._output.finish_reason
        status = "completed" if reason == "stop" else "incomplete"
        self._response |= {"status": status, "usage": await self._usage()}
        if reason == "stop":
            self._response["completed_at"] = int(time.time())
        elif reason == "length":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        # Clients run every call that is listed, whatever its status.
        valid = {None, *(call.id for call in self._output.tool_calls)}
        self._response["output"] = [item for item in self._response["output"] if item.get("call_id") in valid]
        if self._keep and reason != "abort":
            self._keep(self._response)
        return self._event(status, response=self._response)

    def fail(self, failure: Failure) -> str:
        """Some clients look for the one event, and some for the other. OpenAI's own raises only on a nested error."""
        error = {"code": "invalid_prompt" if failure.status < 500 else "server_error", "message": failure.message}
        event = {"type": "error", "sequence_number": next(self._numbers), "param": None, **error}
        failed = self._response | {"status": "failed", "error": error}
        return named_event(event | failure.for_openai()) + self._event("failed", response=failed)

    def whole(self) -> dict[str, Any]:
        return self._response

    def _open(self, segment: Segment) -> Iterator[str]:
        yield self._event("output_item.added", output_index=segment.position, item=self._item(segment, "in_progress"))
        if segment.kind != "tool_call":
            yield self._within(segment, "content_part.added", part=_part(segment))

    def _grow(self, segment: Segment) -> Iterator[str]:
        yield self._of_text(segment, "delta", delta=segment.pieces[-1])

    def _close(self, segment: Segment) -> Iterator[str]:
        if segment.kind == "tool_call":
            is_whole = segment.arguments() is not None
            yield self._of_text(segment, "done", name=segment.name, arguments=segment.text)
        else:
            is_whole = segment is not self._segments.all[-1] or self._output.finish_reason in (None, "stop")
            yield self._of_text(segment, "done", text=segment.text)
            yield self._within(segment, "content_part.done", part=_part(segment))
        self._response["output"].append(item := self._item(segment, "completed" if is_whole else "incomplete"))
        yield self._event("output_item.done", output_index=segment.position, item=item)

    def _item(self, segment: Segment, status: str) -> dict[str, Any]:
        item: dict[str, Any] = {"id": self._id(segment), "status": status}
        if segment.kind == "tool_call":
            call = {"call_id": segment.call_id, "name": segment.name, "arguments": segment.text}
            return item | {"type": "function_call", **call}
        item["content"] = [] if status == "in_progress" else [_part(segment)]
        if segment.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _id(self, segment: Segment) -> str:
        return item_id(_ID_PREFIXES[segment.kind], self._response["id"], segment.position)

    def _of_text(self, segment: Segment, stage: str, **fields: Any) -> str:
        if segment.kind == "text":
            fields["logprobs"] = []
        return self._within(segment, f"{_STREAMS[segment.kind]}.{stage}", **fields)

    def _within(self, segment: Segment, kind: str, **fields: Any) -> str:
        if segment.kind != "tool_call":
            fields["content_index"] = 0
        return self._event(kind, item_id=self._id(segment), output_index=segment.position, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

    async def _usage(self) -> dict[str, Any]:
        (prompt, cached, written), reasoning, thought = self._run.usage(), self._output.reasoning, []
        if reasoning:
            thought = await self._core.with_tokenizer(
                lambda tokenizer: tokenizer.encode(reasoning, add_special_tokens=False, verbose=False)
            )
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": min(len(thought), written)},
            "total_tokens": prompt + written,
        }
