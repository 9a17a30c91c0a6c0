"""The keywords that every call takes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from sideloop_engine.adapters import LoRARequest
from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.params import KEYWORD_ADVICE, SAMPLING_FIELDS, SamplingParams
from sideloop_engine.protocol import limits
from sideloop_engine.protocol.checks import check, check_keywords
from sideloop_engine.protocol.plain import as_list, is_null
from sideloop_engine.steering import Steering

PROMPT_KEYWORDS = (
    "raw",
    "system",
    "chat_template_kwargs",
    "continue_final_message",
    "tools",
    "tool_choice",
    "thinking",
    "images",
    "allow_local_images",
)


class QueueSettings(TypedDict, total=False):
    """The keywords of every call: its adapter and steering, whom it shares caches with, and how to queue it."""

    lora: str | os.PathLike[str] | LoRARequest | Literal[False] | None
    steer: Steering | Sequence[Steering] | None
    cache_salt: str | None
    priority: int
    request_id: object
    timeout: float | None


class PromptSettings(QueueSettings, total=False):
    """With those for how to read a prompt."""

    raw: bool
    system: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool
    images: Any
    allow_local_images: bool


class Settings(PromptSettings, total=False):
    """With those for writing a reply: tools, its start, and for type checkers alone, `SamplingParams`' fields."""

    tools: Sequence[Any] | None
    tool_choice: Any
    thinking: bool | Literal["low", "medium", "high"] | None
    hidden_states: Sequence[int] | None
    reply_start: Sequence[int] | None
    n: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    min_tokens: int | None
    max_tokens: int | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    logits_processors: Sequence[Callable[..., Any]] | None
    json_schema: Any
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    thinking_token_budget: int | None


def check_settings(params: object, settings: Mapping[str, Any], kind: type = Settings) -> dict[str, Any]:
    """Merge a call's keywords over its `SamplingParams`, and check all that needs no model. None means unset."""
    every = Settings.__annotations__.keys() | SAMPLING_FIELDS
    if kind is Settings:
        check_keywords(settings, every, KEYWORD_ADVICE)
    else:
        advice = dict.fromkeys(every, "This call writes no reply, so it has no use for it.")
        check_keywords(settings, kind.__annotations__, advice)
    if params is not None and not isinstance(params, SamplingParams):
        if type(params).__name__ == "SamplingParams":
            raise InvalidRequestError(
                "The second argument is vLLM's kind of SamplingParams, whose defaults differ. "
                "Use `from sideloop import SamplingParams`, or pass this one to sideloop.compat's classes."
            )
        check.refuse("The second argument", params, "a sideloop.SamplingParams")
    unset = {name for name, value in settings.items() if value is None or (name in PROMPT_KEYWORDS and is_null(value))}
    given = (params.given() if params else {}) | {name: value for name, value in settings.items() if name not in unset}
    if "timeout" in given:
        given["timeout"] = check.number("timeout", given["timeout"], lambda s: s >= 0, "of seconds, at least 0")
    if "priority" in given:
        given["priority"] = check.integer("priority", given["priority"])
    if "cache_salt" in given:
        salt, longest = given["cache_salt"], limits.MAX_CACHE_SALT_CHARACTERS
        if not isinstance(salt, str) or not 0 < len(salt) <= longest:
            check.refuse("cache_salt", salt, f"a string of 1 to {longest:,} characters")
    if "reply_start" in given:
        if not isinstance(tokens := as_list(given["reply_start"]), list | tuple):
            check.refuse("reply_start", tokens, "a list of token ids. To begin with text, use continue_final_message")
        given["reply_start"] = tuple(check.integer("Each of reply_start", token, 0) for token in tokens)
    return given | sampling_params(given).given()


def sampling_params(settings: Mapping[str, Any]) -> SamplingParams:
    return SamplingParams(**{name: value for name, value in settings.items() if name in SAMPLING_FIELDS})
