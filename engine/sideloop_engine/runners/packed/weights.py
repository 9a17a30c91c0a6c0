"""Everything that the kernels read of a model."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.codings import Coded, Coding
from sideloop_kernels.cpu.matrix import whole_pairs

from ...checkpoints.computed import RowTensor
from ...checkpoints.tensors import Readable
from ...errors import LoadError
from ...families.bodies import Experts
from ...families.layers import Norm, Parameter, Rope, Stack
from ...families.spec import ModelSpec

Form = Coding | str  # or the name of a type of float


class PackedMatrix(Protocol):
    """The CPU's or the GPU's."""

    width: int
    coding: Coding | None
    bias: NDArray[np.float32]
    order: NDArray[np.int64] | None

    @property
    def storage(self) -> object: ...

    @property
    def num_bytes(self) -> int: ...

    def copy(self, first: int, source: Any, source_first: int, count: int) -> None: ...

    def rows(self, first: int, end: int) -> NDArray[Any]: ...


M = TypeVar("M", bound=PackedMatrix)
Pieces = tuple[M, ...]  # side by side. There are several where a stack's layers are stored in different ways


class Matrices(Protocol[M]):
    """Makes one runner's."""

    runner: str

    def allocate(self, width: int, inputs: int, form: Form) -> M: ...

    def fill(self, matrix: M, first: int, rows: NDArray[Any] | Coded, form: Form) -> None:
        """Floats come as they are stored, which may not be in `form`."""


def slice_offsets(stack: Stack) -> list[int]:
    """Where each slice starts among a matrix's outputs, which is on a pair of panels, and where the last ends."""
    return [0, *itertools.accumulate(whole_pairs(size) for linear in stack for size in linear.slices)]


def gain_of(parameters: Mapping[Parameter, NDArray[np.float32]], norm: Norm) -> NDArray[np.float32]:
    weight = parameters[norm.weight] if norm.weight else np.zeros(norm.size, np.float32)
    return weight * np.float32(norm.factor) + np.float32(norm.offset)


@dataclass(frozen=True, eq=False)
class PackedRows(RowTensor):
    """One slice's part of a matrix. In codes it can be copied, but not read."""

    matrix: PackedMatrix
    offset: int
    order: NDArray[np.int64] | None

    def rows(self, rows: range) -> NDArray[Any]:
        if self.matrix.coding:
            raise LoadError("A layer's experts are quantized alike, so update either all of them or none.")
        return self.matrix.rows(self.offset + rows.start, self.offset + rows.stop)


@dataclass(frozen=True)
class PackedWeights(Generic[M]):
    matrices: dict[Stack, Pieces[M]]  # a tied head is the same object as its embedding
    experts: dict[Experts, tuple[Pieces[M], ...]]  # every expert's gate and up, and every expert's output
    parameters: dict[Parameter, NDArray[np.float32]]
    rope_tables: dict[Rope, tuple[NDArray[np.float32], float]]
    tensors: dict[str, Readable]  # the checkpoint as it was packed, for an update to take what it leaves alone

    @property
    def distinct(self) -> set[M]:
        return set(itertools.chain(*self.matrices.values(), *itertools.chain(*self.experts.values())))

    @property
    def num_bytes(self) -> int:
        return sum(matrix.num_bytes for matrix in self.distinct)

    def bytes_per_token(self, spec: ModelSpec) -> float:
        """That a pass of one row reads."""
        dense = sum(matrix.num_bytes for stack in (*spec.stacks, (spec.head,)) for matrix in self.matrices[stack])
        return dense + sum(
            matrix.num_bytes * experts.chosen / experts.count
            for experts, stacks in self.experts.items()
            for matrix in itertools.chain(*stacks)
        )

    def gain(self, norm: Norm) -> NDArray[np.float32]:
        return gain_of(self.parameters, norm)
