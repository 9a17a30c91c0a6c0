"""A request for the assistant's next turn, in the one form that every protocol is brought to."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import sideloop

Message = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
THINKING: dict[str | None, bool | str] = {
    "none": False,
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}


@dataclass(frozen=True)
class Turn:
    messages: list[Message]
    tools: list[dict[str, Any]]
    tool_choice: Any
    one_call: bool = False
    thinking: bool | str | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # the chat template's
    continues: bool = False  # the last message, instead of answering it


def check_functions(kinds: Iterable[Any], function: str = "function") -> None:
    for index, kind in enumerate(kinds):
        if kind not in (None, function):
            raise sideloop.InvalidRequestError(
                f"tools[{index}] has the type {str(kind)[:60]!r}. This server hosts no tools, and takes only "
                "functions with a JSON schema, which the client runs. Drop it."
            )


def function_tool(name: str, description: str | None, parameters: dict[str, Any] | None) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def only_allowed(tools: list[dict[str, Any]], allowed: Any) -> tuple[list[dict[str, Any]], Any]:
    """The tools and the choice that OpenAI's `allowed_tools` stands for."""
    try:
        names = {tool.get("function", tool)["name"] for tool in allowed["tools"]}
        return [tool for tool in tools if tool["function"]["name"] in names], allowed["mode"]
    except (LookupError, TypeError, AttributeError):
        raise sideloop.InvalidRequestError("allowed_tools must have a mode, and tools with function names.") from None


def tool_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def joined(pieces: Iterable[Message]) -> list[Message]:
    """One message for each run of pieces with one role, since templates want turns to alternate.

    A piece has a list of parts for its content, and perhaps reasoning or calls. Tools' results stay apart.
    Instructions go first, which is the only place where many templates take them.
    """
    messages: list[Message] = []
    ordered = sorted(pieces, key=lambda piece: piece["role"] != "system")
    for role, run in itertools.groupby(ordered, lambda piece: piece["role"]):
        alike = list(run)
        if role == "tool":
            messages += [piece | {"content": piece["content"] or ""} for piece in alike]
            continue
        content, calls = ([item for piece in alike for item in piece.get(key, ())] for key in ("content", "tool_calls"))
        reasoning = "\n".join(piece["reasoning"] for piece in alike if piece.get("reasoning"))
        optional = {"reasoning": reasoning, "tool_calls": calls}
        messages.append({"role": role, "content": content or ""} | {k: v for k, v in optional.items() if v})
    return messages
