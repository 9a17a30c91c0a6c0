"""A request for a message, or for the count of its prompt's tokens."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

import sideloop

from ..errors import CodedError
from ..fields import Body, Entries, SampledOnce, Variables, few_parts, text_as
from ..turn import THINKING, Effort, Turn, check_functions, function_tool, joined
from .blocks import Blocks, Text


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class _Tool(BaseModel):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def for_handle(self) -> str | dict[str, Any]:
        if self.type == "tool":
            return {"name": self.name}
        return "required" if self.type == "any" else self.type


class _Thinking(Body):
    hints = {"display"}  # noqa: RUF012

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None


class _Format(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Body):
    effort: Effort | None = None
    format: _Format | None = None


class Prompt(SampledOnce):
    hints = Body.hints | {"cache_control", "context_management", "diagnostics", "inference_geo", "speed"}

    messages: Annotated[Entries[_Message], Field(min_length=1), few_parts]
    system: Annotated[Entries[Text], text_as("text")] | None = None
    tools: Entries[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the older place of output_config's format
    stop_sequences: Entries[str] | None = None
    chat_template_kwargs: Variables | None = None

    def turn(self) -> Turn:
        check_functions((tool.type for tool in self.tools or ()), "custom")
        pieces = [block.piece("system") for block in self.system or () if block.text]
        messages = joined(pieces + [block.piece(m.role) for m in self.messages for block in m.content])
        if not messages:
            raise sideloop.InvalidRequestError("messages has no content. Pass a string, or at least one block.")
        last, choice = messages[-1], self.tool_choice or _ToolChoice(type="auto")
        return Turn(
            messages,
            [function_tool(tool.name, tool.description, tool.input_schema) for tool in self.tools or ()],
            choice.for_handle(),
            one_call=bool(choice.disable_parallel_tool_use),
            thinking=self._thinking(),
            variables=self.chat_template_kwargs or {},
            continues=last["role"] == "assistant" and "tool_calls" not in last,
        )

    def _thinking(self) -> bool | str:
        """Off unless asked for, since clients then take the first block for the answer."""
        if self.thinking and self.thinking.type == "disabled":
            return False
        return THINKING.get(self.output_config.effort if self.output_config else None, self.thinking is not None)


class Create(Prompt):
    max_tokens: int
    thread: dict[str, Any] | None = None

    def settings(self) -> dict[str, Any]:
        if self.thread is not None:  # the client's tool runner asks for one, and on this code goes on without
            message = "This server keeps no threads. Drop thread, and send the whole conversation."
            raise CodedError(message, "thread", "thread_unsupported_request")
        settings = self.sampling()
        settings["stop"] += filter(None, self.stop_sequences or ())
        if self.thinking and self.thinking.budget_tokens is not None:
            settings["thinking_token_budget"] = self.thinking.budget_tokens
        if wanted := (self.output_config and self.output_config.format) or self.output_format:
            settings["json_schema"] = wanted.schema_
        return settings
