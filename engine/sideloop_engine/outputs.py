"""Results, as plain data with vLLM's field names."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None = None
    """Counted from 1."""
    decoded_token: str | None = None


@dataclass(frozen=True)
class RequestMetrics:
    time_to_first_token: float | None = None
    """Seconds from submit to the first token, queueing included."""
    tokens_per_second: float | None = None
    """The first completion's pace after its first token. None until it has two."""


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

    def to_dict(self) -> dict[str, Any]:
        """Every field, plus the first completion's `text` and `finish_reason`, in types that survive JSON."""
        fields = dataclasses.asdict(self)
        for completion in fields["outputs"]:
            if completion["logprobs"] is not None:
                completion["logprobs"] = [{str(k): v for k, v in step.items()} for step in completion["logprobs"]]
        return {"text": self.text, "finish_reason": self.finish_reason, **fields}

    def __str__(self) -> str:
        return self.text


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
