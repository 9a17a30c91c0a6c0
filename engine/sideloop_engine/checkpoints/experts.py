"""One expert's part of a tensor that holds all of a layer's experts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .tensors import DTYPES, Readable


@dataclass(frozen=True)
class _Stretch(Readable):
    whole: Readable
    first: int  # in elements

    def read(self, start: int, length: int) -> bytes | NDArray[np.uint8]:
        return self.whole.read(self.first * DTYPES[self.dtype].itemsize + start, length)


@dataclass(frozen=True)
class _Columns(Readable):
    """Some columns of one expert's tensor, as rows."""

    expert: Readable
    columns: slice

    def _values(self) -> NDArray[Any]:
        dtype = DTYPES[self.dtype]
        stored = np.frombuffer(self.expert.read(0, math.prod(self.expert.shape) * dtype.itemsize), dtype)
        return np.ascontiguousarray(stored.reshape(self.expert.shape).T[self.columns])

    def read(self, start: int, length: int) -> NDArray[np.uint8]:
        return self._values().reshape(-1).view(np.uint8)[start : start + length]

    def slabs(self, row_multiple: int, rows: range | None = None) -> Iterator[tuple[int, NDArray[Any]]]:
        rows = rows or range(self.shape[0])
        yield rows.start, self._values()[rows.start : rows.stop]  # any row takes reading them all


def split_expert(whole: Readable, index: int, parts: int, *, transposed: bool) -> list[Readable]:
    """Each is [outputs, inputs], or a bias. The parts' outputs follow each other, or take turns if it is transposed."""
    origin, dtype, shape = whole.origin, whole.dtype, whole.shape[1:]
    outputs, *inputs = reversed(shape) if transposed else shape
    own, size = (outputs // parts, *inputs), math.prod(shape)
    if transposed:
        expert = _Stretch(origin, dtype, shape, whole, index * size)
        return [_Columns(origin, dtype, own, expert, slice(part, None, parts)) for part in range(parts)]
    return [_Stretch(origin, dtype, own, whole, index * size + part * size // parts) for part in range(parts)]
