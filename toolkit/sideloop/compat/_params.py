"""vLLM's sampling settings."""

from __future__ import annotations

import copy
import enum
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from sideloop_engine import params as own
from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.protocol.checks import check, check_keywords
from sideloop_engine.protocol.plain import as_list
from sideloop_engine.protocol.schemas import read_schema

T = TypeVar("T")
_COLDEST = 0.01
_ALL_THE_CONTEXT = 2**62
_MAX_LOGPROB_TOKEN_IDS = 128
_PASSED_ON = [name for name in own.SAMPLING_FIELDS if name not in own.CONSTRAINTS]


class Strict:
    """For a mutable dataclass: a misspelt keyword or attribute is an error that suggests the right name."""

    __dataclass_fields__: dict[str, Any]

    def __new__(cls, *args: Any, **fields: Any) -> Any:
        check_keywords(fields, cls.__dataclass_fields__, {"max_new_tokens": "Use 'max_tokens'."})
        return super().__new__(cls)

    def __setattr__(self, name: str, value: object) -> None:
        check_keywords([name], self.__dataclass_fields__, {})
        super().__setattr__(name, value)


def also_taking(names: Iterable[str]) -> Callable[[type[T]], type[T]]:
    """Before `dataclass`: after vLLM's own fields, add those of sideloop's that it lacks."""

    def extend(owner: type[T]) -> type[T]:
        for name in [name for name in names if name not in owner.__annotations__]:
            owner.__annotations__[name] = "Any"
            setattr(owner, name, None)
        return owner

    return extend


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class StructuredOutputsParams(Strict):
    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    backend: str | None = None
    disable_fallback: bool = False
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    @classmethod
    def from_optional(cls, **fields: Any) -> StructuredOutputsParams | None:
        return (
            cls(**fields)
            if any(fields.get(name) for name in ("json", "regex", "choice", "grammar", "json_object"))
            else None
        )

    def settings(self) -> dict[str, Any]:
        for name in ("structural_tag", "whitespace_pattern"):
            if getattr(self, name) is not None:
                check.refuse(name, getattr(self, name), "None, since sideloop does not implement it")
        given = {"json_schema": self.json, "regex": self.regex, "choices": self.choice, "grammar": self.grammar}
        given = {name: value for name, value in given.items() if value is not None}
        if len(given) + bool(self.json_object) != 1:
            raise InvalidRequestError("Set exactly one of json, regex, choice, grammar and json_object.")
        if self.disable_additional_properties and self.json is not None:
            return {"json_schema": read_schema("json", self.json, closed=True)}
        return given or {"json_schema": {"type": "object"}}


GuidedDecodingParams = StructuredOutputsParams


@dataclass
@also_taking(_PASSED_ON)
class SamplingParams(Strict):
    """Unlike `sideloop.SamplingParams`, it is mutable, and its defaults are vLLM's and not the model's."""

    n: int = 1
    best_of: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logits_processors: list[Callable[..., Any]] | None = None
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    logprob_token_ids: list[int] | None = None
    thinking_token_budget: int | None = None

    def __post_init__(self) -> None:
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        self.settings()

    @classmethod
    def from_optional(cls, **fields: Any) -> SamplingParams:
        return cls(**{name: value for name, value in fields.items() if value is not None or name == "max_tokens"})

    def clone(self) -> SamplingParams:
        shared = {id(processor): processor for processor in self.logits_processors or ()}
        return copy.deepcopy(self, shared)

    def settings(self) -> dict[str, Any]:
        """The keywords of a sideloop call, from the fields as they are now."""
        if self.best_of not in (None, self.n):
            check.refuse("best_of", self.best_of, "None or n. Ask for n with logprobs=0, and keep the best yourself")
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop needs detokenize=True.")
        if not isinstance(self.output_kind, RequestOutputKind):
            check.refuse("output_kind", self.output_kind, "a RequestOutputKind")
        settings = {name: getattr(self, name) for name in _PASSED_ON}
        temperature = own.SAMPLING_FIELDS["temperature"].check("temperature", self.temperature)
        settings["temperature"] = temperature and max(temperature, _COLDEST)
        settings["max_tokens"] = _ALL_THE_CONTEXT if self.max_tokens is None else self.max_tokens
        if self.thinking_token_budget == -1:  # unlimited
            del settings["thinking_token_budget"]
        if self.scored_token_ids():
            settings["logprobs"] = 0
        if structure := self.structured_outputs or self.guided_decoding:
            if not isinstance(structure, StructuredOutputsParams):
                check.refuse("structured_outputs", structure, "a StructuredOutputsParams")
            settings |= structure.settings()
        return own.SamplingParams(**settings).given()

    def scored_token_ids(self) -> tuple[int, ...]:
        tokens = () if self.logprob_token_ids is None else as_list(self.logprob_token_ids)
        if not isinstance(tokens, list | tuple | range) or len(tokens) > _MAX_LOGPROB_TOKEN_IDS:
            check.refuse("logprob_token_ids", tokens, f"a list of up to {_MAX_LOGPROB_TOKEN_IDS} token ids")
        if tokens and self.logprobs not in (None, len(tokens)):
            check.refuse("logprobs", self.logprobs, f"None or the number of logprob_token_ids ({len(tokens)})")
        return tuple(check.integer("Each of logprob_token_ids", token, 0) for token in tokens)


def banning(words: list[str], tokenizer: Any) -> Callable[[list[int], Any], None]:
    """A logits processor that keeps a reply from completing any of the words, with or without a space before it."""
    if not all(isinstance(word, str) and word.strip() for word in words) or isinstance(words, str):
        check.refuse("bad_words", words, "a list of words")
    spellings = [
        tokenizer.encode(space + word.lstrip(), add_special_tokens=False) for word in words for space in ("", " ")
    ]

    def ban_bad_words(reply: list[int], logits: Any) -> None:
        for *start, last in spellings:
            if not start or reply[-len(start) :] == start:
                logits[last] = -math.inf

    return ban_bad_words
