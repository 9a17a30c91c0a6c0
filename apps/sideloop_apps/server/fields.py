"""What every protocol's request bodies are made of. Ranges are the handle's to check."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Sized
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeVar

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
MAX_ENTRIES = 10_000
MAX_TOKENS = 2**20
_MAX_VARIABLES = 256
_MAX_PARTS, _NESTING = 30_000, ("content", "output", "summary")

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


def at_most(limit: int) -> BeforeValidator:
    return BeforeValidator(partial(_check_length, limit))


def _check_parts(entries: Any) -> Any:
    """In all, since Pydantic would otherwise build each one before the handle could count them."""
    level, count = _check_length(MAX_ENTRIES, entries) if isinstance(entries, list) else [], 0
    for _ in range(2):  # a tool's result has parts of its own
        lists = [own for e in level if isinstance(e, dict) for key in _NESTING if isinstance(own := e.get(key), list)]
        if (count := count + sum(map(len, lists))) > _MAX_PARTS:
            raise PydanticCustomError("too_long", f"It has over {_MAX_PARTS:,} parts in all, which is the limit")
        level = [part for parts in lists for part in parts]
    return entries


few_parts = BeforeValidator(_check_parts)


def _until_one_fails(value: Any, validate: Callable[[Any], Any]) -> Any:
    """`fail_fast` for a dict, which Pydantic has only from 2.14."""
    if not isinstance(value, dict):
        return validate(value)
    return dict(validate({key: item}).popitem() for key, item in value.items())


# Pydantic would otherwise look at every item of a list of any length, and describe each wrong one.
T = TypeVar("T")
Entries = Annotated[list[T], Field(fail_fast=True), at_most(MAX_ENTRIES)]
Tokens = Annotated[list[T], Field(fail_fast=True), at_most(MAX_TOKENS)]
PerPrompt = Annotated[list[T], Field(fail_fast=True), at_most(MAX_PROMPTS)]
Variables = Annotated[dict[str, Any], at_most(_MAX_VARIABLES)]
Prompts = str | PerPrompt[str] | PerPrompt[Tokens[StrictInt]] | Tokens[StrictInt]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a field that would be ignored is an error
    hints: ClassVar[set[str]] = _HINTS

    @model_validator(mode="before")
    @classmethod
    def _keep_known_fields(cls, given: Any) -> Any:
        """Many clients send null for every field that they know of."""
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in _check_length(MAX_ENTRIES, given).items():
            if name not in known and name not in cls.hints and value is not None:
                close = difflib.get_close_matches(name[:60], known, n=1)
                guess = f". Did you mean {close[0]!r}?" if close else ""
                raise PydanticCustomError(
                    "unknown_field", f"This server does not take this field{guess}", {"name": ascii(name[:60])[1:-1]}
                )
        return {name: value for name, value in given.items() if name in known}


_BOUNDED = {
    list[int]: Tokens[int],
    list[str]: str | Entries[str],
    dict[int, float]: Annotated[dict[int, float], WrapValidator(_until_one_fails), at_most(MAX_TOKENS)],
}
_SPELLED_OTHERWISE = ("logprobs", "prompt_logprobs", "json_schema", "regex", "choices", "grammar")
# Each has the name and the meaning of one of the handle's keywords.
_KEYWORDS: dict[str, Any] = {"priority": (int | None, None), "cache_salt": (str | None, None)} | {
    name: (_BOUNDED.get(field.kind, field.kind) | None, None)
    for name, field in sideloop.SAMPLING_FIELDS.items()
    if field.kind and name not in _SPELLED_OTHERWISE
}
_Sampling: Any = create_model("_Sampling", __base__=Body, **_KEYWORDS)


class Sampled(_Sampling):  # type: ignore[misc]
    model: str | None = None
    stream: bool | None = None

    def sampling(self) -> dict[str, Any]:
        """Keywords of `handle.stream`."""
        settings = {name: getattr(self, name) for name in _KEYWORDS}
        # OpenAI's ways to say "nothing" and "the likeliest token", which the handle would take for slips.
        settings["stop"] = [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if stop]
        if self.top_p == 0:
            settings |= {"top_p": None, "top_k": 1}
        if self.temperature == 0 and (self.n or 1) > 1:
            settings |= {"temperature": 1, "top_k": 1}
        return settings


class SampledOnce(Sampled):
    """For a protocol whose reply has room for one completion."""

    n: Literal[1] | None = None


def text_as(kind: str) -> BeforeValidator:
    """A string stands for a list of one part."""
    return BeforeValidator(lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given)


def each_prompt(given: Prompts) -> list[Any]:
    """An empty list counts as one prompt, which the handle refuses."""
    return [given] if isinstance(given, str) or not given or isinstance(given[0], int) else list(given)
