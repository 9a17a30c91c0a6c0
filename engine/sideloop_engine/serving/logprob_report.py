"""Asking for other logprobs than the runners report."""

from __future__ import annotations

from dataclasses import dataclass

LOGPROBS_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")


@dataclass(frozen=True)
class LogprobReport:
    """It goes among a request's logits processors, since the engine then has each token's logits in hand."""

    mode: str
    token_ids: tuple[int, ...] = ()  # in place of the likeliest

    def __call__(self, reply: list[int], logits: object) -> None:
        """It changes nothing."""
