"""Keeping steps short, so that a cancel is prompt and a long prompt does not freeze its neighbours."""

from __future__ import annotations

import math

from .plan import Plan
from .sequence import Sequence

_TARGET_SECONDS = 0.2
# While nobody streams, a step may last this many of the quickest, so that its fixed cost counts for little.
_UNWATCHED_STEPS, _LONGEST_UNWATCHED_SECONDS = 12, 0.8
_MIN_PREFILL_TOKENS = 16  # fewer would take about as long, since the weights must be read either way


class Pacer:
    """Learns how much work fits in a step. One unit of work is one token with no context."""

    def __init__(self, attention_parity: float) -> None:
        self._attention_parity = attention_parity
        self._work_per_second = 2 * _MIN_PREFILL_TOKENS / _TARGET_SECONDS
        self._quickest_step = math.inf

    def _work(self, position: float) -> float:
        return 1 + position / self._attention_parity

    def prefill_budget(self, decoding: list[Sequence], prefilling: list[Sequence]) -> int:
        seconds = _TARGET_SECONDS
        if self._quickest_step < math.inf and not any(sequence.watched for sequence in (*decoding, *prefilling)):
            seconds = max(seconds, min(_UNWATCHED_STEPS * self._quickest_step, _LONGEST_UNWATCHED_SECONDS))
        left = seconds * self._work_per_second - sum(self._work(sequence.num_computed) for sequence in decoding)
        dearest = self._work(max(sequence.num_computed for sequence in prefilling))
        return max(_MIN_PREFILL_TOKENS, int(left / dearest))

    def observe(self, plan: Plan, seconds: float) -> None:
        self._quickest_step = min(self._quickest_step, seconds)
        if sum(len(chunk.token_ids) for chunk in plan) >= _MIN_PREFILL_TOKENS:
            work = sum(len(c.token_ids) * self._work(c.first_position + len(c.token_ids) / 2) for c in plan)
            measured = work / max(seconds, 1e-6)
            # Slow down at once and speed up by halves, because one long step is what a user notices.
            self._work_per_second = min(measured, (self._work_per_second + measured) / 2)
