"""A request for a response."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

import sideloop

from ..fields import Body, Entries, SampledOnce, Variables, at_most, few_parts
from ..turn import THINKING, Effort, Message, Turn, check_functions, function_tool, joined, only_allowed, text_part
from .items import Item

_MAX_METADATA = 16


class _Tool(BaseModel):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Choice(BaseModel):
    type: str
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Entries[dict[str, str]] | None = None

    def applied_to(self, tools: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], Any]:
        if self.type == "allowed_tools":
            return only_allowed(tools, self.model_dump(exclude_none=True))
        if self.type != "function":
            raise sideloop.InvalidRequestError(
                f"tool_choice has the type {self.type[:60]!r}, and this server hosts no tools. Name a function."
            )
        return tools, {"name": self.name}


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class _TextOptions(Body):
    format: _Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class _ReasoningOptions(Body):
    hints = {"summary", "generate_summary", "context"}  # noqa: RUF012

    effort: Effort | None = None


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class Create(SampledOnce):
    hints = Body.hints | {"stream_options", "client_metadata", "max_tool_calls"}  # the last counts only hosted tools

    input: Annotated[Entries[Item], few_parts, BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    metadata: Annotated[dict[str, str], at_most(_MAX_METADATA)] | None = None
    max_output_tokens: int | None = None
    tools: Entries[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Choice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _ReasoningOptions | None = None
    text: _TextOptions | None = None
    include: Entries[str] | None = None
    top_logprobs: int | None = None
    truncation: Literal["disabled"] | None = None
    background: Literal[False] | None = None
    chat_template_kwargs: Variables | None = None

    def turn(self, history: list[Message]) -> Turn:
        check_functions(tool.type for tool in self.tools or ())
        tools = [function_tool(tool.name, tool.description, tool.parameters) for tool in self.tools or ()]
        choice: Any = self.tool_choice
        if isinstance(choice, _Choice):
            tools, choice = choice.applied_to(tools)
        system = [{"role": "system", "content": [text_part(self.instructions)]}] if self.instructions else []
        verbosity = self.text and self.text.verbosity
        return Turn(
            joined([*system, *history]),
            tools,
            choice,
            one_call=self.parallel_tool_calls is False,
            thinking=THINKING.get(self.reasoning.effort) if self.reasoning else None,
            variables=({"verbosity": verbosity} if verbosity else {}) | (self.chat_template_kwargs or {}),
        )

    def settings(self) -> dict[str, Any]:
        if self.top_logprobs or "message.output_text.logprobs" in (self.include or ()):
            raise sideloop.InvalidRequestError("This route gives no logprobs. Use /v1/chat/completions for them.")
        settings = self.sampling()
        if self.max_output_tokens is not None:
            settings["max_tokens"] = self.max_output_tokens
        wanted = self.text.format if self.text else None
        if wanted and wanted.type == "json_schema" and wanted.schema_ is None:
            raise sideloop.InvalidRequestError("text.format has the type 'json_schema', but no schema.")
        if wanted and wanted.type != "text":
            settings["json_schema"] = wanted.schema_ if wanted.type == "json_schema" else {"type": "object"}
        return settings

    def echo(self) -> dict[str, Any]:
        """The fields that a response repeats."""
        plain = {"instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "reasoning"}
        given = self.model_dump(include=plain | {"tools", "tool_choice", "text"}, by_alias=True, exclude_none=True)
        text = given.get("text", {})
        return {
            **dict.fromkeys(sorted(plain)),
            "tools": [],
            "tool_choice": "auto",
            **given,
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": {"type": "text"}} | text,
            "metadata": self.metadata or {},
            "store": self.store is not False,
            "truncation": "disabled",
            "background": False,
        }
