"""A LoRA adapter, as plans and runners know it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor

MAX_RANK = 256

Factors = Mapping[str, tuple["Tensor", "Tensor"]]
"""By module: float32 matrices on the CPU, down [rank, inputs] and up [outputs, rank], with the scale folded into up."""


@dataclass(frozen=True, eq=False)
class Adapter:
    identity: bytes  # a hash of its factors, which roots the prefix cache's keys
    packed: Any  # the runner's own form of them
    tower_module: str | None = None  # one that it also changes, which is left out, so that it is good only for text


class Adaptable(Protocol):
    """The part of a runner that takes adapters."""

    name: str

    @property
    def adaptable(self) -> Mapping[str, tuple[int, int]]:
        """The modules that an adapter may change, with their inputs and outputs."""

    def pack_adapter(self, factors: Factors) -> object:
        """From any thread: the form in which a chunk's adapter is to hold these."""
