"""A model's weights on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sideloop_kernels.cpu.codings import Coded
from sideloop_kernels.cuda.matrix import DeviceMatrix

from ...families.layers import Norm, Parameter
from ...families.spec import ModelSpec
from ...modules.source import Source
from ...protocol.options import LoadOptions
from ..packed.reading import read_weights
from ..packed.weights import Form, PackedWeights


class _DeviceMatrices:
    runner = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, width: int, inputs: int, form: Form) -> DeviceMatrix:
        return DeviceMatrix(width, inputs, form, self._device)

    def fill(self, matrix: DeviceMatrix, first: int, rows: NDArray[Any] | Coded, form: Form) -> None:
        matrix.fill(first, rows)


class DeviceWeights:
    """Read a slab at a time, so the host never holds them. `options.dtype` is the activations' type."""

    def __init__(
        self,
        source: Source,
        spec: ModelSpec,
        options: LoadOptions,
        device: torch.device,
        check_cancelled: Callable[[], None],
        earlier: DeviceWeights | None = None,
    ) -> None:
        self.device, self.dtype = device, getattr(torch, options.dtype)
        self.packed: PackedWeights[DeviceMatrix] = read_weights(
            source, spec, options, check_cancelled, _DeviceMatrices(device), earlier.packed if earlier else None
        )
        for matrix in self.packed.distinct:
            matrix.finish()
        self.gains = {norm: self._upload(self.packed.gain(norm)) for norm in spec.find(Norm)}
        self.parameters: dict[Parameter, Tensor] = {p: self._upload(v) for p, v in self.packed.parameters.items()}
        self.frequencies = {rope: self._upload(np.tile(own, 2)) for rope, (own, _) in self.packed.rope_tables.items()}
        self._is_offloaded = False

    def _upload(self, values: NDArray[np.float32]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def offload(self) -> None:
        self._is_offloaded = True
        self._move(torch.device("cpu"))

    def restore(self) -> None:
        if self._is_offloaded:
            self._move(self.device)
            self._is_offloaded = False

    def _move(self, device: torch.device) -> None:
        for matrix in self.packed.distinct:
            matrix.move(device)
