"""The request bodies: OpenAI's fields, and vLLM's extra ones. Ranges are the handle's to check."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Sized
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    WrapValidator,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

import sideloop

MAX_PROMPTS = 2048
_MAX_ENTRIES = 10_000
_MAX_TOKENS = 2**20
_MAX_VARIABLES = 256

# These tell a server how to cache, bill, log or schedule, and have no bearing on a reply.
_HINTS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("keep_alive", "cache_prompt", "id_slot", "n_cache_reuse", "timings_per_token", "return_progress", "ttl"),
}


def _check_length(limit: int, value: Any) -> Any:
    if isinstance(value, Sized) and not isinstance(value, str) and len(value) > limit:
        raise PydanticCustomError("too_long", f"It has {len(value):,} entries, and the limit is {limit:,}")
    return value


def _at_most(limit: int) -> BeforeValidator:
    return BeforeValidator(partial(_check_length, limit))


def _until_one_fails(value: Any, validate: Callable[[Any], Any]) -> Any:
    """`fail_fast` for a dict, which Pydantic has only from 2.14."""
    if not isinstance(value, dict):
        return validate(value)
    return dict(validate({key: item}).popitem() for key, item in value.items())


# Pydantic would otherwise look at every item of a list of any length, and describe each wrong one.
T = TypeVar("T")
Entries = Annotated[list[T], Field(fail_fast=True), _at_most(_MAX_ENTRIES)]
Tokens = Annotated[list[T], Field(fail_fast=True), _at_most(_MAX_TOKENS)]
PerPrompt = Annotated[list[T], Field(fail_fast=True), _at_most(MAX_PROMPTS)]
Prompts = str | PerPrompt[str] | PerPrompt[Tokens[StrictInt]] | Tokens[StrictInt]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a field that would be ignored is an error

    @model_validator(mode="before")
    @classmethod
    def _keep_known_fields(cls, given: Any) -> Any:
        """Many clients send null for every field that they know of."""
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in _check_length(_MAX_ENTRIES, given).items():
            if name not in known and name not in _HINTS and value is not None:
                close = difflib.get_close_matches(name[:60], known, n=1)
                guess = f". Did you mean {close[0]!r}?" if close else ""
                raise PydanticCustomError(
                    "unknown_field", f"This server does not take this field{guess}", {"name": ascii(name[:60])[1:-1]}
                )
        return {name: value for name, value in given.items() if name in known}


class StreamOptions(_Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchemaFormat(_Body):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(_Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(_Body):
    json_: dict[str, Any] | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Tokens[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


_BOUNDED = {
    list[int]: Tokens[int],
    list[str]: str | Entries[str],
    dict[int, float]: Annotated[dict[int, float], WrapValidator(_until_one_fails), _at_most(_MAX_TOKENS)],
}
_SPELLED_OTHERWISE = ("logprobs", "prompt_logprobs", "json_schema", "regex", "choices", "grammar")
# Each has the name and the meaning of one of the handle's keywords.
_KEYWORDS: dict[str, Any] = {"priority": (int | None, None)} | {
    name: (_BOUNDED.get(field.kind, field.kind) | None, None)
    for name, field in sideloop.SAMPLING_FIELDS.items()
    if field.kind and name not in _SPELLED_OTHERWISE
}
_Sampling: Any = create_model("_Sampling", __base__=_Body, **_KEYWORDS)


class Generation(_Sampling):  # type: ignore[misc]
    model: str | None = None
    stream: bool | None = None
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
        settings = {name: getattr(self, name) for name in _KEYWORDS} | dict(given)
        # OpenAI's ways to say "nothing" and "the likeliest token", which the handle would take for slips.
        settings["stop"] = [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if stop]
        if self.top_p == 0:
            settings |= {"top_p": None, "top_k": 1}
        if self.temperature == 0 and (self.n or 1) > 1:
            settings |= {"temperature": 1, "top_k": 1}
        return settings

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
    content: Annotated[Any, _at_most(_MAX_ENTRIES)] = None
    tool_calls: Annotated[Any, _at_most(_MAX_ENTRIES)] = None

    def as_given(self) -> dict[str, Any]:
        given = {name: value for name, value in self if name in self.model_fields_set}
        return given | {"role": "system" if self.role == "developer" else self.role}


class Chat(Generation):
    messages: Annotated[Entries[Message], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: Entries[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Annotated[dict[str, Any], _at_most(_MAX_VARIABLES)] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    modalities: Entries[Literal["text"]] | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None

    def tool_settings(self) -> dict[str, Any]:
        choice: Any = self.tool_choice
        if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
            return {"tools": self.tools, "tool_choice": choice}
        try:
            allowed = {tool["function"]["name"] for tool in choice["allowed_tools"]["tools"]}
            tools = [tool for tool in self.tools or () if tool["function"]["name"] in allowed]
            return {"tools": tools, "tool_choice": choice["allowed_tools"]["mode"]}
        except (LookupError, TypeError):
            raise sideloop.InvalidRequestError(
                "allowed_tools must have a mode, and tools with function names."
            ) from None

    def template_variables(self) -> dict[str, Any] | None:
        """A template that lacks one of them ignores it, as OpenAI's models do."""
        wishes = {"reasoning_effort": self.reasoning_effort, "verbosity": self.verbosity}
        given: dict[str, Any] = {name: value for name, value in wishes.items() if value is not None}
        if self.reasoning_effort == "none":
            given["enable_thinking"] = False
        return given | (self.chat_template_kwargs or {}) or None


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
    dimensions: int | None = None


def each_prompt(given: Prompts) -> list[Any]:
    """An empty list counts as one prompt, which the handle refuses."""
    return [given] if isinstance(given, str) or not given or isinstance(given[0], int) else list(given)
