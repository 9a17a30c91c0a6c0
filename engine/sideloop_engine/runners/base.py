"""The interface that every runner has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from ..plan import ChunkResult, Plan

Spawn = Callable[[str, Callable[[], None]], object]  # starts a named thread, which its owner joins


class Runner(Protocol):
    """Owns the weights and the KV cache. All but `interrupt` is called on the engine's thread."""

    name: str
    attention_parity: float
    """The context length at which a token's attention takes as long as the rest of its work."""

    def start(self, spawn: Spawn) -> None:
        """Set up what belongs to one process. A forked child calls this again."""

    async def execute(self, plan: Plan) -> Sequence[ChunkResult]:
        """Compute each chunk's keys and values, and its draw. After an error, the same chunks can be run again."""

    def interrupt(self) -> None:
        """From any thread: make the current and all later `execute` calls raise soon."""

    def close(self) -> None:
        """End the threads and free the memory, even if the runner itself is still referenced."""
