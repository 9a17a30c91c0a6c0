"""How far a prompt has been read, and how long the rest will take."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..outputs import PromptProgress

_MEMORY_SECONDS = 15.0  # older steps count for less, since the machine's load changes
_LEAST_SECONDS = 0.5  # of reading, before its speed is trusted


class PromptClock(NamedTuple):
    """A prompt as of the start of one of its steps. Work is in the pacer's unit, so later tokens count for more.

    Its speed is work done over time passed. So steps that it shares or waits for slow it, and cache hits do not count.
    """

    num_read: int
    num_cached: int
    work_left: float  # with this step's
    step_work: float
    step_started_at: float
    recent_work: float = 0.0
    recent_seconds: float = 0.0

    def after(self, earlier: PromptClock | None) -> PromptClock:
        """With the speed of the steps up to `earlier`, which has just ended."""
        if earlier is None:
            return self
        seconds = self.step_started_at - earlier.step_started_at
        kept = math.exp(-seconds / _MEMORY_SECONDS)
        return self._replace(
            recent_work=kept * earlier.recent_work + earlier.step_work,
            recent_seconds=kept * earlier.recent_seconds + seconds,
        )

    def progress(self, num_tokens: int, now: float) -> PromptProgress:
        seconds_left = None
        if self.recent_seconds >= _LEAST_SECONDS:
            seconds_per_work = self.recent_seconds / self.recent_work
            spent = min(now - self.step_started_at, self.step_work * seconds_per_work)
            seconds_left = self.work_left * seconds_per_work - spent
        return PromptProgress(num_tokens, self.num_read, self.num_cached, seconds_left)
