"""A request with every default filled in and every value checked against the model."""

from __future__ import annotations

import dataclasses
import math
import secrets
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import InvalidRequestError, PromptTooLongError
from ..params import SamplingParams
from ..protocol.checks import brief
from ..protocol.plan import Sampling
from ..structure.reasoning import Thinking
from ..structure.reply import ReplyFormat
from ..structure.schema_check import Faults
from ..text.prompt import Prompt
from .inside import Inside

if TYPE_CHECKING:
    from ..structure.constraint import Constraint


@dataclass(frozen=True)
class Stopping:
    """What ends a completion."""

    max_tokens: int
    min_tokens: int
    eos_token_ids: frozenset[int]
    stop_token_ids: frozenset[int]
    stop_strings: tuple[str, ...]
    include_stop_string: bool
    thinking_tokens: int | None = None
    vocab_size: int = 0  # for the mask that closes thinking


@dataclass(frozen=True)
class Request:
    id: str
    prompt: Prompt
    n: int
    sampling: Sampling
    stopping: Stopping
    skip_special_tokens: bool
    priority: int = 0
    prompt_logprobs: int | None = None
    logits_processors: tuple[Callable[..., Any], ...] = ()
    constraint: Constraint | None = None
    json_type: type | None = None  # what `.parsed` gives: a Pydantic class, or `dict` for plain JSON
    continuations: tuple[tuple[int, ...], ...] = ()  # the completions' tokens, if they are given and not sampled
    in_turn: bool = False  # they are scored one after another: less work, but more steps
    pooling: str | None = None  # "mean" or "last", to embed each of `continuations`
    reply_start: tuple[int, ...] = ()  # each completion's first tokens
    inside: Inside = dataclasses.field(default_factory=Inside)
    final_states: tuple[array[float], ...] = ()  # for each completion, rows of which only the logits are wanted

    def faults(self, raw_text: str, finish_reason: str | None) -> Faults:
        """How a completion that has ended breaks the schema of its answer, or of a tool that it called."""
        check = self.constraint.schema_check if self.constraint else None
        if check is None or finish_reason not in ("stop", "length"):
            return Faults()
        reply = self.prompt.reply.parse(raw_text, final=True, is_constrained=True)
        return check.faults(reply, is_whole=finish_reason == "stop")


@dataclass(frozen=True)
class RequestRules:
    """The model's defaults and bounds."""

    vocab_size: int
    context_length: int
    eos_token_ids: frozenset[int]
    samples_by_default: bool
    defaults: SamplingParams
    generate_eos_token_ids: frozenset[int] = frozenset()  # those at which transformers' `generate` would stop

    def resolve(self, params: SamplingParams) -> SamplingParams:
        """The settings, with the temperature, top-p and length that they would run with, for controls to start from."""
        sampling, length = self._sampling(params), self._stopping(params, 0).max_tokens
        return dataclasses.replace(params, temperature=sampling.temperature, top_p=sampling.top_p, max_tokens=length)

    def check_token_ids(self, name: str, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise InvalidRequestError(
                    f"{name} has the token id {brief(token)}, and this model's ids run from 0 to {self.vocab_size - 1}."
                )

    def make_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        priority: int,
        default_max_tokens: int | None = None,
    ) -> Request:
        """`default_max_tokens` stands in for an unset `max_tokens`, and grows by any thinking budget."""
        self.check_token_ids("The prompt" if prompt.text is None else "The tokenizer's output", prompt.token_ids)
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self.check_token_ids(name, getattr(params, name) or ())
        sampling, stopping = self._sampling(params), self._stopping(params, len(prompt.token_ids), default_max_tokens)
        if (
            params.thinking_token_budget is not None
            and not prompt.templated
            and prompt.reply.thinking is Thinking.NEVER
        ):
            raise InvalidRequestError("thinking_token_budget needs a chat template, and this prompt has none. Drop it.")
        stopping = _for_reply(stopping, params, prompt.reply)
        self._check_some_token_is_possible(sampling, stopping)
        skip_special_tokens = params.skip_special_tokens is not False
        prompt_logprobs = None if params.prompt_logprobs is None else min(params.prompt_logprobs, self.vocab_size)
        request = Request(request_id, prompt, params.n or 1, sampling, stopping, skip_special_tokens, priority)
        processors = tuple(params.logits_processors or ())
        return dataclasses.replace(request, prompt_logprobs=prompt_logprobs, logits_processors=processors)

    def starting_with(self, request: Request, tokens: tuple[int, ...]) -> Request:
        self.check_token_ids("reply_start", tokens)
        sampling, stopping = request.sampling, request.stopping
        ends, last = stopping.eos_token_ids | stopping.stop_token_ids, tokens[-1]
        if len(tokens) > stopping.max_tokens:
            raise InvalidRequestError(
                f"reply_start has {len(tokens):,} tokens, and max_tokens and the context leave the reply "
                f"{stopping.max_tokens:,}. Shorten it, or raise max_tokens."
            )
        if not ends.isdisjoint(tokens[:-1]):
            raise InvalidRequestError("reply_start goes on after a token that ends a reply. Cut it there.")
        is_banned = sampling.logit_bias.get(last) == -math.inf or (last in ends and len(tokens) <= stopping.min_tokens)
        if is_banned or last not in (sampling.allowed_token_ids or [last]):
            raise InvalidRequestError(
                f"reply_start ends with the token {last}, which allowed_token_ids, logit_bias or min_tokens forbids."
            )
        return dataclasses.replace(request, reply_start=tokens)

    def make_scoring(
        self, request_id: str, prompt: Prompt, given: Sequence[tuple[int, ...]], priority: int, pooling: str | None
    ) -> Request:
        """A request that scores or embeds the given tokens."""
        self.check_token_ids("The prompt", prompt.token_ids)
        unread = bool(prompt.token_ids)  # a continuation's last token is scored, but takes no position
        for tokens in given:
            self.check_token_ids("A text", tokens)
            if len(prompt.token_ids) + len(tokens) - unread > self.context_length:
                raise PromptTooLongError(
                    f"The prompt has {len(prompt.token_ids):,} tokens and a continuation {len(tokens):,}, and the "
                    f"context holds {self.context_length:,}. Shorten one."
                )
        stopping = Stopping(0, 0, frozenset(), frozenset(), (), False)
        request = Request(request_id, prompt, len(given), Sampling(logprobs=0), stopping, True, priority)
        return dataclasses.replace(request, continuations=tuple(given), pooling=pooling)

    def _sampling(self, params: SamplingParams) -> Sampling:
        several = (params.n or 1) > 1
        if several and params.temperature == 0:
            raise InvalidRequestError(
                f"n={params.n} with temperature=0 would repeat one greedy reply. Raise temperature, or drop n."
            )
        knobs = (params.temperature, params.top_k, params.top_p, params.min_p, params.seed)
        samples = self.samples_by_default or several or any(knob is not None for knob in knobs)
        settings: dict[str, Any] = self.defaults.given() | params.given()
        seed = secrets.randbits(64) if params.seed is None or params.seed == -1 else params.seed
        top_k = settings.get("top_k", 0)
        return Sampling(
            temperature=settings.get("temperature", 1.0) if samples else 0.0,
            top_k=top_k if 0 < top_k < self.vocab_size else 0,
            top_p=settings.get("top_p", 1.0),
            min_p=settings.get("min_p", 0.0),
            seed=(seed + 2**63) % 2**64 - 2**63,
            repetition_penalty=settings.get("repetition_penalty", 1.0),
            presence_penalty=settings.get("presence_penalty", 0.0),
            frequency_penalty=settings.get("frequency_penalty", 0.0),
            logit_bias=dict(params.logit_bias or {}),
            allowed_token_ids=tuple(params.allowed_token_ids or ()),
            logprobs=None if params.logprobs is None else min(params.logprobs, self.vocab_size),
        )

    def _stopping(self, params: SamplingParams, prompt_length: int, default_max_tokens: int | None = None) -> Stopping:
        room, min_tokens = self.context_length - prompt_length, params.min_tokens or 0
        usual = room if default_max_tokens is None else default_max_tokens + (params.thinking_token_budget or 0)
        if min_tokens > room:
            raise InvalidRequestError(
                f"min_tokens is {min_tokens:,}, but the prompt leaves room for {room:,} of the context's "
                f"{self.context_length:,} tokens. Lower min_tokens, or shorten the prompt."
            )
        return Stopping(
            max_tokens=min(room, params.max_tokens or max(usual, min_tokens)),
            min_tokens=min_tokens,
            eos_token_ids=frozenset() if params.ignore_eos else self.eos_token_ids,
            stop_token_ids=frozenset(params.stop_token_ids or ()),
            stop_strings=tuple(params.stop or ()),
            include_stop_string=bool(params.include_stop_str_in_output),
            vocab_size=self.vocab_size,
        )

    def _check_some_token_is_possible(self, sampling: Sampling, stopping: Stopping) -> None:
        banned = {token for token, bias in sampling.logit_bias.items() if bias == -math.inf}
        if stopping.min_tokens:
            banned |= stopping.eos_token_ids | stopping.stop_token_ids
        if banned.issuperset(sampling.allowed_token_ids or range(self.vocab_size)):
            raise InvalidRequestError(
                "No token could be chosen: logit_bias and min_tokens ban every one of allowed_token_ids. "
                "Allow more tokens, or drop the bans."
            )


def _for_reply(stopping: Stopping, params: SamplingParams, reply: ReplyFormat) -> Stopping:
    """Unless the caller has chosen a length, thinking leaves a quarter of the room for the answer."""
    budget = params.thinking_token_budget if reply.may_think else 0
    if budget is None and not params.max_tokens:
        budget = stopping.max_tokens * 3 // 4
    return dataclasses.replace(
        stopping,
        eos_token_ids=stopping.eos_token_ids | (frozenset() if params.ignore_eos else reply.end_token_ids),
        thinking_tokens=None if reply.thinking is Thinking.NEVER else budget,
    )
