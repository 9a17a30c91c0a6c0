"""Which parts of a finished reply are held to which schema."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..protocol.checks import brief
from .reply import Reply
from .tool_calls import Tools


class Faults(NamedTuple):
    """How a reply breaks its schemas, in sentences for the user."""

    answer: str | None = None
    call: str | None = None


@dataclass(frozen=True)
class SchemaCheck:
    """For the rules that a grammar cannot hold. It runs on the thread that reads a reply, and never on the engine's."""

    find_fault: Callable[[Mapping[str, Any], str], str | None]
    answer_schema: Mapping[str, Any] | None
    tools: Tools | None

    def faults(self, reply: Reply, *, is_whole: bool) -> Faults:
        """A reply that was cut short is not `is_whole`, and only the calls that it completed are checked."""
        calls = [call for call in reply.calls if call.arguments is not None]
        if self.tools is not None:
            for call in calls:
                if fault := self.find_fault(self.tools.declared.get(call.name, {}), call.json):
                    return Faults(call=f"The call of {call.name!r} does not fit the tool's schema: {fault}.")
            if is_whole and self.tools.choice != "auto" and len(calls) < max(1, len(reply.calls)):
                return Faults(call=f"The model's call cannot be read: {brief(reply.text)}.")
        if is_whole and not calls and self.answer_schema is not None:
            fault = self.find_fault(self.answer_schema, reply.text)
            return Faults(answer=fault and f"The reply does not fit its JSON schema: {fault}.")
        return Faults()
