"""Learning what steps cost, to keep them short: a cancel is then prompt, and a long prompt freezes no neighbour."""

from __future__ import annotations

import math
import sys

from ..protocol.plan import DENSE, Plan, Routing
from .sequence import Sequence

_TARGET_SECONDS = 0.2
# While nobody streams, a step may last this many of the quickest, so that its fixed cost counts for little.
_UNWATCHED_STEPS, _LONGEST_UNWATCHED_SECONDS = 12, 0.8
_MIN_PREFILL_TOKENS = 16  # fewer would take about as long, since the weights must be read either way
_SHORTEST_WAIT = 1e-3  # below this, the engine's thread is not being kept from the GIL
_WAIT_SMOOTHING = 1 / 16 if sys.platform == "win32" else 1 / 4
_WAITS_PER_CALL, _LONGEST_CALL_SECONDS = 12, 0.1


class Pacer:
    """Learns how much work fits in a step. One unit of work is one token with no context."""

    def __init__(self, attention_parity: float, routing: Routing = DENSE, *, computes_here: bool = True) -> None:
        """Where others compute, the thread's time off the CPU is the work itself, and no wait for the GIL."""
        self._attention_parity, self._computes_here = attention_parity, computes_here
        self._routing = routing
        self._work_per_second = 2 * _MIN_PREFILL_TOKENS / _TARGET_SECONDS
        self._quickest_step = math.inf
        self._last_pass = math.inf  # seconds
        self._wait = 0.0  # the seconds that a step has lately spent off the CPU

    def _work(self, position: float) -> float:
        return 1 + position / self._attention_parity

    def work_between(self, start: int, end: int) -> float:
        """Of the tokens at these positions, each of which attends to all before it."""
        return (end - start) * self._work((start + end) / 2)

    def prefill_budget(self, decoding: list[Sequence], prefilling: list[Sequence]) -> int:
        seconds = _TARGET_SECONDS
        if self._quickest_step < math.inf and not any(sequence.watched for sequence in (*decoding, *prefilling)):
            seconds = max(seconds, min(_UNWATCHED_STEPS * self._quickest_step, _LONGEST_UNWATCHED_SECONDS))
        left = seconds * self._work_per_second - sum(self._work(sequence.num_computed) for sequence in decoding)
        dearest = self._work(max(sequence.num_computed for sequence in prefilling))
        # An expert gets only its share of the rows, so it takes more to be worth reading. No reply waits for that.
        fewest = _MIN_PREFILL_TOKENS if decoding else _MIN_PREFILL_TOKENS / self._routing.chosen_share
        return int(max(fewest, left / dearest))

    def seconds(self, rows: int, passes: int = 1, drafting: float = 0.0) -> float:
        """Roughly, for a decoding step. Reading the weights and multiplying overlap, so the first rows cost little.

        `drafting` is the draft model's work, in passes of one row through the model.
        """
        memory_bound = max(1e-6, min(self._quickest_step, _TARGET_SECONDS))
        multiplying = rows * min(1 / self._work_per_second, memory_bound / 3)
        one_pass = math.hypot(memory_bound * self._routing.weights_read(rows), multiplying)
        return passes * one_pass + drafting * memory_bound + max(self._wait, 0)

    def break_even(self, rows: int, tokens: float, drafting: float = 0.0, more: float = 0.0) -> float:
        """How likely one more row must be to give a token, for a step of this many to give more of them a second."""
        return tokens * (self.seconds(rows + 1, 1, drafting + more) / self.seconds(rows, 1, drafting) - 1)

    def passes_worth_joining(self) -> int:
        """How many to make in one call, so that the wait to get the GIL back counts for little."""
        if self._wait < _SHORTEST_WAIT:
            return 1
        return max(1, round(min(_WAITS_PER_CALL * self._wait, _LONGEST_CALL_SECONDS) / self._last_pass))

    def observe(self, plan: Plan, seconds: float, cpu_seconds: float) -> None:
        passes = 1 + max(len(chunk.extra_passes) for chunk in plan)
        self._last_pass = max(seconds / passes, 1e-6)
        self._quickest_step = min(self._quickest_step, self._last_pass)
        if self._computes_here:
            # Not clamped at zero: Windows counts CPU time in ticks, whose errors must cancel out.
            self._wait += (min(seconds - cpu_seconds, _LONGEST_CALL_SECONDS) - self._wait) * _WAIT_SMOOTHING
        if passes == 1 and sum(len(chunk.token_ids) for chunk in plan) >= _MIN_PREFILL_TOKENS:
            work = sum(self.work_between(chunk.first_position, chunk.end_position) for chunk in plan)
            measured = work / max(seconds, 1e-6)
            # Slow down at once and speed up by halves, because one long step is what a user notices.
            self._work_per_second = min(measured, (self._work_per_second + measured) / 2)
