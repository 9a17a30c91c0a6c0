"""Results, as plain data with vLLM's field names."""

from __future__ import annotations

import dataclasses
import json
import pickle
from dataclasses import dataclass
from typing import Any, Literal

from .errors import IncompleteOutputError, InvalidOutputError

_LONG_PROMPT_TOKENS = 200


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None = None
    """Counted from 1."""
    decoded_token: str | None = None
    hex_bytes: str | None = dataclasses.field(default=None, repr=False, compare=False)
    """The token's bytes, where they are not whole characters and `decoded_token` has U+FFFD in their place."""


@dataclass(frozen=True)
class RequestMetrics:
    time_to_first_token: float | None = None
    """Seconds from submit to the first token, queueing included."""
    tokens_per_second: float | None = None
    """The first completion's pace after its first token. None until it has two."""


@dataclass(frozen=True)
class PromptProgress:
    """How far the model has read a prompt."""

    num_tokens: int
    num_read: int
    """With the cached ones."""
    num_cached: int
    """Tokens that the prefix cache supplied, which took no time."""
    seconds_left: float | None
    """An estimate from the speed so far. None in the first half second."""

    @property
    def fraction(self) -> float:
        """From 0 to 1, of the tokens that were not cached."""
        return max(0, self.num_read - self.num_cached) / max(1, self.num_tokens - self.num_cached)

    @property
    def is_long(self) -> bool:
        """Whether there is enough to read for its progress to be worth showing."""
        return self.num_tokens - self.num_cached >= _LONG_PROMPT_TOKENS

    def summary(self) -> str:
        """Such as "35% · about 12 s left"."""
        share = f"{int(100 * self.fraction)}%"
        if self.seconds_left is None:
            return share
        seconds = max(1, round(self.seconds_left))
        if seconds >= 100:
            return f"{share} · about {round(seconds / 60)} min left"
        return f"{share} · about {seconds if seconds < 20 else 5 * round(seconds / 5)} s left"

    def __str__(self) -> str:
        return f"Reading {self.num_tokens:,} tokens: {self.summary()}"


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """As an assistant message's `tool_calls` holds it."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class Event:
    """A new piece of a reply."""

    kind: Literal["reasoning", "text", "tool_call"]
    text: str
    """For a call, a fragment of the JSON of its arguments."""
    index: int = 0
    """Of the completion."""
    call_id: str | None = None
    name: str | None = None
    """Of the tool."""


@dataclass(frozen=True)
class Score:
    """How likely one continuation is."""

    continuation: str | list[int]
    logprob: float
    """The sum of `token_logprobs`."""
    token_ids: list[int]
    token_logprobs: list[float]


@dataclass(frozen=True)
class Classification:
    label: str
    """The likeliest."""
    probs: dict[str, float]
    """Each label's share, in the order given. They sum to 1."""


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    """One of "stop", "length" and "abort", or None while the completion runs."""
    stop_reason: int | str | None = None
    """The stop string or stop token id that ended it. None for the model's own end of sequence."""
    reasoning: str = ""
    """The thinking block of a templated reply, which `text` leaves out."""
    raw_text: str = ""
    """Everything that the model wrote."""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    json_type: type | None = dataclasses.field(default=None, repr=False, compare=False)
    """What `parsed` gives: a Pydantic class, or `dict` for plain JSON."""
    hidden_states: dict[int, Any] | None = dataclasses.field(default=None, repr=False, compare=False)
    """Once the request has ended, for each layer that it asked for, float32 [tokens computed, hidden size]."""
    schema_error: str | None = dataclasses.field(default=None, repr=False, compare=False, kw_only=True)
    """How a reply that ended with "stop" breaks its `json_schema`, if it does. `parsed` then raises."""

    @property
    def parsed(self) -> Any:
        """The reply to a request with `json_schema`. None for any other, or if it called a tool instead.

        Raises `IncompleteOutputError` if the reply was cut short, Pydantic's `ValidationError` if its class refuses
        it, and `InvalidOutputError` if it breaks its schema in any other way.
        """
        if self.json_type is None or self.tool_calls:
            return None
        if self.finish_reason != "stop":
            why = {"length": "was cut short by max_tokens or the context. Raise max_tokens", "abort": "was cancelled"}
            raise IncompleteOutputError(
                f"The JSON is incomplete: the reply {why.get(self.finish_reason or '', 'is still running')}."
            )
        value = getattr(self.json_type, "model_validate_json", json.loads)(self.text)
        if self.schema_error:
            raise InvalidOutputError(self.schema_error)
        return value

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickle.dumps(self.json_type)
        except (pickle.PicklingError, AttributeError):  # a class that was defined in a function, or defined again
            return vars(self) | {"json_type": dict}
        return vars(self)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    """The text that the model saw, after the chat template. None for a prompt of tokens."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics = dataclasses.field(default_factory=RequestMetrics)
    num_cached_tokens: int = 0

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def reasoning(self) -> str:
        return self.outputs[0].reasoning

    @property
    def raw_text(self) -> str:
        return self.outputs[0].raw_text

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def finish_reason(self) -> str | None:
        return self.outputs[0].finish_reason

    @property
    def logprobs(self) -> list[dict[int, Logprob]] | None:
        return self.outputs[0].logprobs

    @property
    def hidden_states(self) -> dict[int, Any] | None:
        return self.outputs[0].hidden_states

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.outputs[0].tool_calls

    @property
    def parsed(self) -> Any:
        return self.outputs[0].parsed

    def to_dict(self) -> dict[str, Any]:
        """Every field, plus the first completion's `text` and `finish_reason`, in types that survive JSON."""
        fields = dataclasses.asdict(self)
        fields["prompt_logprobs"] = _each_step(fields["prompt_logprobs"], str, dict)
        for completion in fields["outputs"]:
            completion["logprobs"] = _each_step(completion["logprobs"], str, dict)
            completion["json_type"] = completion["json_type"] and completion["json_type"].__name__
            if completion["schema_error"] is None:
                del completion["schema_error"]
            if states := completion.pop("hidden_states"):
                completion["hidden_states"] = {str(layer): rows.tolist() for layer, rows in states.items()}
        return {"text": self.text, "finish_reason": self.finish_reason, **fields}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> RequestOutput:
        """The inverse of `to_dict`, except that `parsed` gives plain JSON in place of a Pydantic object."""
        outputs = [CompletionOutput(**completion) for completion in fields["outputs"]]
        for completion, stored in zip(outputs, fields["outputs"], strict=True):
            completion.logprobs = _each_step(stored["logprobs"], int, Logprob)
            completion.tool_calls = [ToolCall(**call) for call in stored.get("tool_calls", ())]
            completion.json_type = dict if stored.get("json_type") else None
            if states := stored.get("hidden_states"):
                import numpy as np

                completion.hidden_states = {int(layer): np.array(rows, np.float32) for layer, rows in states.items()}
        own = {name: value for name, value in fields.items() if name not in ("text", "finish_reason")}
        own.update(outputs=outputs, metrics=RequestMetrics(**fields["metrics"]))
        own.update(prompt_logprobs=_each_step(fields["prompt_logprobs"], int, Logprob))
        return cls(**own)

    def summary(self) -> str:
        """One line on the first completion's length and speed, and on what is wrong with it, if anything."""
        count, first, pace = len(self.token_ids), self.metrics.time_to_first_token, self.metrics.tokens_per_second
        parts = [
            f"{count:,} token{'s' * (count != 1)}",
            pace is not None and f"{pace:,.0f} tokens/s",
            first is not None and f"first after {first:.2f} s",
            {"abort": "stopped", "length": "reached the length limit"}.get(self.finish_reason or ""),
            self.outputs[0].schema_error and "does not fit its schema",
        ]
        return " · ".join(part for part in parts if isinstance(part, str))

    def __repr__(self) -> str:
        others = f", n={len(self.outputs)}" if len(self.outputs) > 1 else ""
        details = f"finish_reason={self.finish_reason!r}, tokens={len(self.token_ids)}{others}"
        calls = f"tool_calls={self.tool_calls!r}, " if self.tool_calls else ""
        return f"RequestOutput(text={self.text!r}, {calls}{details})"

    def __str__(self) -> str:
        return self.text


def _each_step(steps: Any, key: type, entry: type) -> Any:
    return steps and [step and {key(token): entry(**fields) for token, fields in step.items()} for step in steps]


@dataclass(frozen=True)
class Stats:
    """The engine as of its last step. The token and step counts are totals since loading."""

    running: int = 0
    """Requests that hold cache blocks."""
    waiting: int = 0
    used_blocks: int = 0
    """Blocks held by live requests. Blocks kept only for prefix reuse count as free."""
    total_blocks: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that the prefix cache supplied."""
    generated_tokens: int = 0
    steps: int = 0
