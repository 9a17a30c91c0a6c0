"""The activations of a step, and the phases that have been laid out over them so far."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.linear import linear
from sideloop_kernels.cpu.lora import adapt
from sideloop_kernels.cpu.matrix import Matrix, row_floats
from sideloop_kernels.cpu.memory import lazy_floats
from sideloop_kernels.cpu.program import ROWS, Phase
from sideloop_kernels.cpu.records import records_for
from sideloop_kernels.cpu.rowwise import Addend, add_and_norm

from ...families.layers import Norm, Stack
from ...families.spec import ModelSpec
from ..packed.adapters import first_slots
from ..packed.weights import PackedWeights, Pieces, slice_offsets

Array = NDArray[np.float32]
T = TypeVar("T")


def slices_of(stack: Stack, projected: Array) -> list[Array]:
    """Each with its padding."""
    return np.hsplit(projected, slice_offsets(stack)[1:])[:-1]


class Layout:
    def __init__(self, spec: ModelSpec, weights: PackedWeights[Matrix], rows: int, threads: int) -> None:
        self.weights, self.rows, self._threads = weights, rows, threads
        self.phases: list[Phase] = []
        self._first_slots = first_slots(spec)
        self._shared: dict[Hashable, Any] = {}

    def shared(self, use: Hashable, make: Callable[..., T], *sizes: int) -> T:
        """Blocks share a buffer only if its sizes are the same, since its padding must stay zero."""
        if (use, sizes) not in self._shared:
            self._shared[use, sizes] = make(*sizes)
        buffer: T = self._shared[use, sizes]
        return buffer

    def activations(self, use: str, width: int, per_row: int = 1) -> Array:
        return self.shared((use, width), lazy_floats, self.rows * per_row, row_floats(width))

    def multiply(
        self, x: Array, pieces: Pieces[Matrix], out: Array, over: int = ROWS, groups: NDArray[np.int64] | None = None
    ) -> None:
        for matrix in pieces:
            rounded = self.shared("rounded", records_for, len(x), matrix.depth)
            self.phases += linear(x, matrix, out, self._threads, rounded, over, groups)
            out = out[:, matrix.width // (1 if groups is None else len(groups)) :]

    def linear(self, x: Array, stack: Stack, out: Array) -> None:
        self.multiply(x, self.weights.matrices[stack], out)
        self.phases.append(adapt(x, self._first_slots[stack[0].name], slice_offsets(stack)[:-1], out))

    def project(self, x: Array, stack: Stack, use: str = "projected") -> Array:
        self.linear(x, stack, out := self.activations(use, slice_offsets(stack)[-1]))
        return out

    def norm(self, x: Array, norm: Norm | None, out: Array, addend: Addend | None = None, over: int = ROWS) -> None:
        gain, epsilon = (self.weights.gain(norm), norm.epsilon) if norm else (None, 0.0)
        self.phases.append(add_and_norm(x, addend, gain, epsilon, out, over))
