"""Matrices in the host's memory, as the packer makes them."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from sideloop_kernels.cpu.codings import Coded
from sideloop_kernels.cpu.matrix import Matrix
from sideloop_kernels.cpu.memory import Arena

from ...checkpoints.tensors import DTYPES, convert
from ..packed.weights import Form


class HostMatrices:
    runner = "fused"

    def __init__(self) -> None:
        self._arena = Arena()

    def allocate(self, width: int, inputs: int, form: Form) -> Matrix:
        return Matrix(self._arena, width, inputs, DTYPES[form] if isinstance(form, str) else form)

    def fill(self, matrix: Matrix, first: int, rows: NDArray[Any] | Coded, form: Form) -> None:
        matrix.fill(first, convert(rows, form) if isinstance(form, str) and not isinstance(rows, Coded) else rows)
