"""Everything that the kernels read of a model."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.matrix import Matrix, whole_pairs

from ...checkpoints.computed import RowTensor
from ...checkpoints.tensors import Readable
from ...errors import LoadError
from ...families.bodies import Experts
from ...families.layers import Norm, Parameter, Rope, Stack

Pieces = tuple[Matrix, ...]  # side by side. There are several where a stack's layers are stored in different ways


def slice_offsets(stack: Stack) -> list[int]:
    """Where each slice starts among a matrix's outputs, which is on a pair of panels, and where the last ends."""
    return [0, *itertools.accumulate(whole_pairs(size) for linear in stack for size in linear.slices)]


def gain_of(parameters: Mapping[Parameter, NDArray[np.float32]], norm: Norm) -> NDArray[np.float32]:
    weight = parameters[norm.weight] if norm.weight else np.zeros(norm.size, np.float32)
    return weight * np.float32(norm.factor) + np.float32(norm.offset)


@dataclass(frozen=True, eq=False)
class PackedRows(RowTensor):
    """One slice's part of a matrix. In codes it can be copied, but not read."""

    matrix: Matrix
    offset: int
    order: NDArray[np.int64] | None

    def rows(self, rows: range) -> NDArray[Any]:
        if self.matrix.coding:
            raise LoadError("A layer's experts are quantized alike, so update either all of them or none.")
        return self.matrix.rows(self.offset + rows.start, self.offset + rows.stop)


@dataclass(frozen=True)
class PackedWeights:
    matrices: dict[Stack, Pieces]  # a tied head is the same object as its embedding
    experts: dict[Experts, tuple[Pieces, ...]]  # every expert's gate and up, and every expert's output
    parameters: dict[Parameter, NDArray[np.float32]]
    rope_tables: dict[Rope, tuple[NDArray[np.float32], float]]
    tensors: dict[str, Readable]  # the checkpoint as it was packed, for an update to take what it leaves alone

    @property
    def num_bytes(self) -> int:
        stacks = set(self.matrices.values()).union(*self.experts.values())
        return sum(matrix.panels.nbytes for matrix in itertools.chain(*stacks))

    def gain(self, norm: Norm) -> NDArray[np.float32]:
        return gain_of(self.parameters, norm)
