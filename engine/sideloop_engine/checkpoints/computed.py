"""Matrices whose rows are worked out from what a file holds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.codings import Coded, Coding

from .tensors import DTYPES, Readable, as_torch, convert

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class RowTensor(Readable):
    def rows(self, rows: range) -> NDArray[Any]:
        """In its `dtype`."""
        raise NotImplementedError

    def read(self, start: int, length: int) -> NDArray[np.uint8]:
        row_bytes = DTYPES[self.dtype].itemsize * math.prod(self.shape[1:])
        values = self.rows(range(start // row_bytes, -(-(start + length) // row_bytes)))
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8)[start % row_bytes :][:length]

    def mapped(self, maps: dict[str, Any]) -> torch.Tensor:
        return as_torch(np.concatenate([slab for _, slab in self.slabs(1)]), self.dtype)


@dataclass(frozen=True, eq=False)
class ArrayTensor(RowTensor):
    values: NDArray[Any]

    def rows(self, rows: range) -> NDArray[Any]:
        return self.values[rows.start : rows.stop]


@dataclass(frozen=True, eq=False)
class ComputedTensor(RowTensor):
    compute: Callable[[range], NDArray[Any]]
    widened_from: str | None = None  # a quantized format that the kernels lack

    def rows(self, rows: range) -> NDArray[Any]:
        return self.compute(rows)


@dataclass(frozen=True, eq=False)
class CodedTensor(RowTensor):
    """The kernels take its codes as they are. Anything else reads it as float32."""

    coding: Coding
    coded: Callable[[range], Coded]
    order: NDArray[np.int64] | None = None  # the input that each column of codes is for

    def rows(self, rows: range) -> NDArray[np.float32]:
        values = self.coded(rows).floats()
        return values if self.order is None else values[:, np.argsort(self.order)]


@dataclass(frozen=True, eq=False)
class JoinedTensor(RowTensor):
    """The rows of each part in turn."""

    parts: tuple[Readable, ...]

    @classmethod
    def of(cls, parts: list[Readable]) -> Readable:
        if len(parts) == 1:
            return parts[0]
        dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else "float32"
        return cls(parts[0].origin, dtype, (sum(part.shape[0] for part in parts), *parts[0].shape[1:]), tuple(parts))

    def within(self, rows: range) -> Iterator[tuple[Readable, range]]:
        """The parts that hold these rows, and the rows of each."""
        starts = itertools.accumulate((part.shape[0] for part in self.parts), initial=0)
        for part, start in zip(self.parts, starts, strict=False):
            if own := range(max(0, rows.start - start), min(part.shape[0], rows.stop - start)):
                yield part, own

    def rows(self, rows: range) -> NDArray[Any]:
        return np.concatenate(
            [convert(s, self.dtype) for part, own in self.within(rows) for _, s in part.slabs(1, own)]
        )


def is_quantized(tensor: Readable) -> bool:
    if isinstance(tensor, JoinedTensor):
        return any(map(is_quantized, tensor.parts))
    return isinstance(tensor, CodedTensor) or widened_from(tensor) is not None


def widened_from(tensor: Readable) -> str | None:
    return tensor.widened_from if isinstance(tensor, ComputedTensor) else None
