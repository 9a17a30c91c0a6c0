"""The bodies of the completion, embedding and tokenizer routes: OpenAI's fields, and vLLM's extra ones."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

import sideloop

from .fields import MAX_ENTRIES, Body, Entries, Prompts, Sampled, Tokens, Variables, at_most
from .turn import THINKING, Turn, check_functions, only_allowed

_MAX_TOKENIZED_CHARACTERS = 2**22  # a million take about a second


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchemaFormat(Body):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Body):
    json_: dict[str, Any] | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Tokens[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class Generation(Sampled):
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Tokens[str] | None = None
    guided_grammar: str | None = None

    def settings(self) -> dict[str, Any]:
        """The keywords of `handle.stream`."""
        nested = self.structured_outputs or StructuredOutputs()
        constraints: list[tuple[str, Any]] = [
            *(("json_schema", schema) for schema in (self.guided_json, nested.json_, self._format_schema())),
            ("json_schema", {"type": "object"} if nested.json_object else None),
            *(("regex", regex) for regex in (self.guided_regex, nested.regex)),
            *(("choices", choices) for choices in (self.guided_choice, nested.choice)),
            *(("grammar", grammar) for grammar in (self.guided_grammar, nested.grammar)),
        ]
        if len(given := [(name, value) for name, value in constraints if value is not None]) > 1:
            raise sideloop.InvalidRequestError("Pass only one of response_format, structured_outputs and guided_*.")
        return self.sampling() | dict(given)

    def _format_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.json_schema is None:
            raise sideloop.InvalidRequestError("response_format has the type 'json_schema', but no json_schema.")
        return wanted.json_schema.schema_


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # clients send back whole replies

    role: str
    # The handle checks what is in these, once it has measured all the messages together.
    content: Annotated[Any, at_most(MAX_ENTRIES)] = None
    tool_calls: Annotated[Any, at_most(MAX_ENTRIES)] = None

    def as_given(self) -> dict[str, Any]:
        given = {name: value for name, value in self if name in self.model_fields_set}
        if reasoning := given.pop("reasoning_content", None):
            given["reasoning"] = reasoning
        return given | {"role": "system" if self.role == "developer" else self.role}


_SCHEMA_KEYS = {"function", "parameters", "input_schema", "inputSchema", "parameters_json_schema"}


class _ChatPrompt(Body):
    """What goes to the chat template, besides the messages."""

    tools: Entries[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Variables | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None

    def turn(self, messages: list[Message]) -> Turn:
        if self.add_generation_prompt == bool(self.continue_final_message):
            raise sideloop.InvalidRequestError(
                "Exactly one of add_generation_prompt and continue_final_message must be true."
            )
        check_functions(tool.get("type") if _SCHEMA_KEYS.isdisjoint(tool) else None for tool in self.tools or ())
        tools, choice = self.tools or [], self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            tools, choice = only_allowed(tools, choice.get("allowed_tools"))
        # A template that lacks one of these ignores it, as OpenAI's models do.
        own_effort = None if self.reasoning_effort in THINKING else self.reasoning_effort
        wishes = {name: v for name, v in (("verbosity", self.verbosity), ("reasoning_effort", own_effort)) if v}
        return Turn(
            [message.as_given() for message in messages],
            tools,
            choice,
            one_call=self.parallel_tool_calls is False,
            thinking=THINKING.get(self.reasoning_effort),
            variables=wishes | (self.chat_template_kwargs or {}),
            continues=bool(self.continue_final_message),
        )


class Chat(Generation, _ChatPrompt):
    messages: Annotated[Entries[Message], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    modalities: Entries[Literal["text"]] | None = None


class Completion(Generation):
    prompt: Prompts
    echo: bool | None = None
    logprobs: int | None = None
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None


class Embedding(Body):
    input: Prompts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    own_token_ids: bool | None = None
    cache_salt: str | None = None


class Tokenize(_ChatPrompt):
    model: str | None = None
    prompt: Annotated[str, Field(max_length=_MAX_TOKENIZED_CHARACTERS)] | None = None
    messages: Annotated[Entries[Message], Field(min_length=1)] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class Detokenize(Body):
    model: str | None = None
    tokens: Tokens[StrictInt]
