"""The smallest parts of a spec. A `name` is a module's path, which its tensors' names begin with."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Linear:
    """Its name is also its LoRA target."""

    name: str
    inputs: int
    slices: tuple[int, ...]  # of its outputs: several where one tensor holds, say, both gate and up
    bias: bool = False

    @property
    def outputs(self) -> int:
        return sum(self.slices)

    @property
    def rows(self) -> list[range]:
        """Each slice's, in the tensor."""
        return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(self.slices)])))


Stack = tuple[Linear, ...]  # layers that read the same inputs


def count_weights(linears: Iterable[Linear]) -> int:
    return sum(linear.inputs * linear.outputs for linear in linears)


@dataclass(frozen=True)
class Parameter:
    """A small tensor, under its whole name."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Norm:
    """An RMS norm, whose gain is offset + factor * weight."""

    name: str
    size: int
    epsilon: float
    weight: Parameter | None
    offset: float = 0.0
    factor: float = 1.0


@dataclass(frozen=True)
class Rope:
    name: str
    size: int  # it rotates this many first values of each head
    kind: str
    settings: tuple[tuple[str, Any], ...]  # the rest of transformers' `rope_parameters`
    layer_type: str | None = None  # where the module has a table for each


@dataclass(frozen=True)
class Activation:
    """gate * sigmoid(gate * (slope + cubic * gate**2)) * (up + shift), with gate and up first held to the limit."""

    slope: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float = math.inf


SILU = Activation()
GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
