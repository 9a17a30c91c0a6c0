"""A LoRA adapter, as plans and runners know it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

MAX_RANK = 256

Factors = Mapping[str, tuple["Tensor", "Tensor"]]
"""By module: float32 matrices on the CPU, down [rank, inputs] and up [outputs, rank], with the scale folded into up."""


@dataclass(frozen=True, eq=False)
class Adapter:
    identity: bytes  # a hash of its factors, which roots the prefix cache's keys
    packed: Any  # the runner's own form of them
