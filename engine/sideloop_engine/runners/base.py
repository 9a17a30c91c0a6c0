"""The interface that every runner has."""

from __future__ import annotations

import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from ..errors import UnsupportedError
from ..protocol.adapter import Adaptable
from ..protocol.plan import DENSE, ChunkResult, Interior, Plan, Routing

if TYPE_CHECKING:
    from torch import Tensor

    from ..modules.source import Source

Spawn = Callable[[str, Callable[[], None]], object]  # starts a named thread, which its owner joins


class RunnerDiedError(Exception):
    """The runner can do no more, so there is no point in trying a step again."""


class Runner(Adaptable, Protocol):
    """Owns the weights and the KV cache. Methods are called on the engine's thread, unless they say otherwise."""

    device: str
    depth: int
    """How many plans it can work on at once."""
    overlaps: bool
    """Whether `execute` returns while the work goes on, and takes a next plan whose tokens are `CARRIED`."""
    attention_parity: float
    """The context length at which a token's attention takes as long as the rest of its work."""
    routing: Routing

    @property
    def embeds(self) -> bool:
        """Whether it can give hidden states."""

    @property
    def interior(self) -> Interior | None:
        """None if requests cannot reach its layers."""

    @property
    def shares_weights(self) -> bool:
        """Whether it reads the source's own tensors, and so needs no `rebind` when only their values change."""

    def start(self, spawn: Spawn) -> None:
        """Set up what belongs to one process. A forked child calls this again."""

    def execute(self, plan: Plan) -> Awaitable[Sequence[ChunkResult]]:
        """Compute each chunk's keys and values, and its sample. After an error, the same chunks can be run again.

        Plans take effect in the order of these calls, and are awaited in that order.
        """

    def abandon(self, sequence_id: int) -> None:
        """From any thread: the sequence's results will be thrown away, so work on it may stop."""

    def forget(self, sequence_id: int) -> None:
        """The sequence has ended, or will start again from its first token."""

    def rest(self) -> None:
        """No request is left."""

    def alarms(self) -> Sequence[socket.socket]:
        """While there is no request: raise if the runner has died, and return what becomes readable if it does."""

    def sleep(self) -> None:
        """Give back the cache and the device's memory, until the next `execute`. No sequence is running."""

    def objection_to(self, source: Source) -> UnsupportedError | None:
        """Why another runner had better take these weights, though `rebind` would."""

    def rebind(self, source: Source, check_cancelled: Callable[[], None]) -> None:
        """From one thread at a time: use these weights from the next step on, or raise and change nothing."""

    def interrupt(self) -> None:
        """From any thread: make the current and all later `execute` calls raise soon."""

    def close(self) -> None:
        """End the threads and free the memory, even if the runner itself is still referenced."""


class RunnerDefaults:
    """For a runner that keeps nothing for a sequence, and cannot die while it is idle."""

    routing, overlaps = DENSE, False

    def abandon(self, sequence_id: int) -> None:
        pass

    def forget(self, sequence_id: int) -> None:
        pass

    def rest(self) -> None:
        pass

    def alarms(self) -> Sequence[socket.socket]:
        return ()

    def objection_to(self, source: Source) -> UnsupportedError | None:
        return None


class StageRunner(Runner, Protocol):
    """A runner over some of the layers."""

    weight_bytes: int
    takes: Tensor | None
    """Like one token's incoming activations. None for the first stage."""
    gives: Tensor | None
    """Like one token's outgoing activations. None for the last stage."""

    def run_stage(self, plan: Plan, incoming: Tensor | None) -> tuple[Sequence[ChunkResult], Tensor | None]:
        """The results, which only the last stage has, or else the outgoing activations."""
