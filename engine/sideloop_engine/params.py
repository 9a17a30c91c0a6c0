"""Sampling settings as users give them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from .errors import InvalidRequestError
from .protocol import limits
from .protocol.checks import brief, check, check_keywords
from .protocol.plain import as_list
from .protocol.schemas import is_pydantic, read_schema
from .protocol.settings import declared_by, setting, summary

CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")

# What people who come from transformers or OpenAI's API type.
KEYWORD_ADVICE = {
    "sampling_params": "Pass the SamplingParams as the second argument.",
    "max_new_tokens": "Use 'max_tokens'.",
    "max_completion_tokens": "Use 'max_tokens'.",
    "max_length": "Use 'max_tokens', which counts the reply alone.",
    "min_new_tokens": "Use 'min_tokens'.",
    "do_sample": "Use 'temperature': 0 is greedy, and anything higher samples.",
    "num_return_sequences": "Use 'n'.",
    "stop_strings": "Use 'stop'.",
    "eos_token_id": "Use 'stop_token_ids'.",
    "response_format": "Use 'json_schema'.",
    "guided_json": "Use 'json_schema'.",
    "guided_choice": "Use 'choices'.",
    "lora_request": "Use 'lora'.",
    "top_logprobs": "Use 'logprobs', with the number of alternatives.",
}


def _items(name: str, value: Any, limit: int, wanted: str) -> Any:
    value = as_list(value)
    if not isinstance(value, list | tuple | set | frozenset | range):
        check.refuse(name, value, wanted)
    if len(value) > limit:
        raise InvalidRequestError(f"{name} has {len(value):,} entries, and the limit is {limit:,}.")
    return sorted(value, key=brief) if isinstance(value, set | frozenset) else value  # the same order in every process


def _token_ids(name: str, value: object) -> tuple[int, ...]:
    tokens = _items(name, value, limits.MAX_LISTED_TOKENS, "a list of token ids")
    return tuple(t if type(t) is int and t >= 0 else check.integer(f"Each of {name}", t, 0) for t in tokens)


def _allowed_token_ids(name: str, value: object) -> tuple[int, ...]:
    return _token_ids(name, value) or check.refuse(name, value, "a list with at least one token id")


def _stop_strings(name: str, value: object) -> tuple[str, ...]:
    listed = [value] if isinstance(value, str) else value
    stops = tuple(_items(name, listed, limits.MAX_STOP_STRINGS, "a string or a list of strings"))
    for stop in stops:
        if not isinstance(stop, str) or not 0 < len(stop) <= limits.MAX_STOP_CHARACTERS:
            check.refuse("Each stop", stop, f"a string of 1 to {limits.MAX_STOP_CHARACTERS:,} characters")
    return stops


def _logit_bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        check.refuse(name, value, "a dict from token id to bias")
    tokens = _token_ids(f"{name}'s keys", list(value))
    return {
        token: bias
        if type(bias) is float and bias < math.inf
        else check.number(f"{name}[{token}]", bias, lambda x: x < math.inf, "below infinity")
        for token, bias in zip(tokens, value.values(), strict=True)
    }


def _processors(name: str, value: object) -> tuple[Callable[..., Any], ...]:
    if not isinstance(value, list | tuple) or not all(map(callable, value)):
        check.refuse(name, value, "a list of functions")
    return tuple(value)


def _pattern(name: str, value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= limits.MAX_GRAMMAR_CHARACTERS:
        check.refuse(name, value, f"a string of 1 to {limits.MAX_GRAMMAR_CHARACTERS:,} characters")
    if re.search("[\ud800-\udfff]", value):
        check.refuse(name, value, "text without a lone surrogate")
    return value


def _choices(name: str, value: object) -> tuple[str, ...]:
    choices = tuple(_items(name, value, limits.MAX_GRAMMAR_CHARACTERS, "a list of strings"))
    if not choices or not all(isinstance(choice, str) and choice for choice in choices):
        check.refuse(name, value, "a list of one or more strings that are not empty")
    _pattern(f"{name}, taken together,", "".join(choices))
    return choices


def _schema(name: str, value: object) -> object:
    return value if is_pydantic(value) else read_schema(name, value)


def _regex(name: str, value: Any) -> str:
    return _pattern(name, value.pattern if getattr(value, "flags", 0) == re.UNICODE else value)


def _integer(low: int, high: float = math.inf) -> Callable[[str, Any], int]:
    return partial(check.integer, low=low, high=high)


_logprobs = _integer(0, limits.MAX_LOGPROBS)
_temperature = partial(check.number, accepts=lambda x: 0 <= x < math.inf, wanted="of at least 0")
_top_p = partial(check.number, accepts=lambda x: 0 < x <= 1, wanted="above 0 and at most 1")
_fraction = partial(check.number, accepts=lambda x: 0 <= x <= 1, wanted="from 0 to 1")
_positive = partial(check.number, accepts=lambda x: 0 < x < math.inf, wanted="above 0")
_penalty = partial(check.number, accepts=lambda x: -2 <= x <= 2, wanted="from -2 to 2")


@dataclass(frozen=True, kw_only=True, repr=False)
class SamplingParams:
    """How to choose tokens and when to stop. A field left as None takes the model's default at submit."""

    n: int | None = setting(int, _integer(1, limits.MAX_COMPLETIONS), "the number of completions")
    temperature: float | None = setting(float, _temperature, "0 is greedy")
    top_k: int | None = setting(int, _integer(-1), "keep the k likeliest tokens; 0 and -1 keep all")
    top_p: float | None = setting(float, _top_p, "keep the fewest likeliest tokens whose probabilities reach this sum")
    min_p: float | None = setting(float, _fraction, "keep the tokens at least this fraction as likely as the likeliest")
    seed: int | None = setting(int, check.integer, "makes sampling repeatable; -1 means no seed")
    repetition_penalty: float | None = setting(float, _positive, "above 1, discourages each token of the text so far")
    presence_penalty: float | None = setting(float, _penalty, "taken from the logit of each token in the reply so far")
    frequency_penalty: float | None = setting(float, _penalty, "taken from a token's logit for each use in the reply")
    logit_bias: Mapping[int, float] | None = setting(
        dict[int, float], _logit_bias, "added to logits, by token id; -inf bans a token"
    )
    allowed_token_ids: Sequence[int] | None = setting(list[int], _allowed_token_ids, "the only tokens to choose from")
    stop: str | Sequence[str] | None = setting(list[str], _stop_strings, "strings that end the reply")
    stop_token_ids: Sequence[int] | None = setting(list[int], _token_ids, "more tokens that end the reply")
    include_stop_str_in_output: bool | None = setting(bool, check.flag, "keep the string that ended the reply")
    min_tokens: int | None = setting(int, _integer(0), "only max_tokens and the context can end the reply sooner")
    max_tokens: int | None = setting(int, _integer(1), "the longest reply (default: what fits; in a batch, 2,048)")
    ignore_eos: bool | None = setting(bool, check.flag, "go on past the model's end-of-sequence tokens")
    skip_special_tokens: bool | None = setting(bool, check.flag, "leave special tokens out of the text (default: on)")
    logprobs: int | None = setting(int, _logprobs, "report each token's raw log probability, and this many likeliest")
    prompt_logprobs: int | None = setting(int, _logprobs, "as logprobs, for each token of the prompt")
    logits_processors: Sequence[Callable[..., Any]] | None = setting(None, _processors, "functions that change logits")
    json_schema: Any = setting(dict[str, Any], _schema, "the reply is JSON that fits this schema or Pydantic class")
    regex: str | None = setting(str, _regex, "the whole reply matches this")
    choices: Sequence[str] | None = setting(list[str], _choices, "the reply is one of these")
    grammar: str | None = setting(str, _pattern, "the reply follows this Lark or GBNF grammar")
    thinking_token_budget: int | None = setting(int, _integer(0), "thinking is closed after this many tokens")

    def __new__(cls, *args: Any, **fields: Any) -> SamplingParams:
        check_keywords(fields, SAMPLING_FIELDS, KEYWORD_ADVICE)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            object.__setattr__(self, name, SAMPLING_FIELDS[name].check(name, value))
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            check.refuse("min_tokens", self.min_tokens, f"at most max_tokens ({self.max_tokens})")
        if len(kinds := [kind for kind in CONSTRAINTS if getattr(self, kind) is not None]) > 1:
            raise InvalidRequestError(f"{kinds[0]} and {kinds[1]} both constrain the reply. Pass only one.")

    def given(self) -> dict[str, Any]:
        """The fields that are set."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def __repr__(self) -> str:
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"


SAMPLING_FIELDS = declared_by(SamplingParams)
SamplingParams.__doc__ = f"{SamplingParams.__doc__}\n\n{summary(SAMPLING_FIELDS)}"
