"""The request bodies: OpenAI's fields, and vLLM's extra ones. Ranges are the handle's to check."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

import sideloop

MAX_PROMPTS = 2048
Prompts = str | list[StrictInt] | Annotated[list[str] | list[list[StrictInt]], Field(max_length=MAX_PROMPTS)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a field that would be ignored is an error

    @model_validator(mode="before")
    @classmethod
    def _drop_unknown_nulls(cls, given: Any) -> Any:
        """Many clients send null for every field that they know of."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None or name in cls.model_fields}


class StreamOptions(_Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchemaFormat(_Body):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(_Body):
    json_: dict[str, Any] | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class _Sampling(_Body):
    """Each has the name and the meaning of one of the handle's keywords."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    skip_special_tokens: bool | None = None
    priority: int | None = None


class Generation(_Sampling):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    user: str | None = None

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
        return {name: getattr(self, name) for name in _Sampling.model_fields} | dict(given)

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
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[dict[str, Any]] | None = None


class Chat(Generation):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    # These have no bearing on a reply.
    modalities: list[Literal["text"]] | None = None
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


class Completion(Generation):
    prompt: Prompts
    echo: bool | None = None
    logprobs: int | None = None
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None


class Embedding(_Body):
    input: Prompts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    user: str | None = None


def each_prompt(given: Prompts) -> list[Any]:
    """An empty list counts as one prompt, which the handle refuses."""
    return [given] if isinstance(given, str) or not given or isinstance(given[0], int) else list(given)
