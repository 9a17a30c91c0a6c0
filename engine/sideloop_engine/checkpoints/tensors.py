"""Tensors in files and in memory, read a slab at a time so that a model is never held twice."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

# NumPy has no bfloat16, so uint16 carries its bits.
DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(np.uint16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}
_CODES = {"U8": "uint8", "I8": "int8"}  # of quantized layers that transformers reads
_SLAB_BYTES = 2**20


def convert(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Convert between the `DTYPES`, rounding to the nearest even."""
    if values.dtype == DTYPES[dtype]:
        return values
    wide = (values.astype(np.uint32) << 16).view(np.float32) if values.dtype == np.uint16 else values.astype(np.float32)
    if dtype != "bfloat16":
        return wide.astype(DTYPES[dtype])
    bits = wide.view(np.uint32)
    return np.where(np.isnan(wide), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def as_torch(values: NDArray[Any], dtype: str) -> torch.Tensor:
    import torch

    return torch.from_numpy(values).view(getattr(torch, dtype))


@dataclass(frozen=True)
class Readable:
    origin: str  # for errors
    dtype: str
    shape: tuple[int, ...]

    def read(self, start: int, length: int) -> bytes | NDArray[np.uint8]:
        """A stretch of the tensor's bytes."""
        raise NotImplementedError

    def slabs(self, row_multiple: int, rows: range | None = None) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield each slab's first row and its rows. All slabs but the last have a multiple of `row_multiple`."""
        dtype, rows, rest = DTYPES[self.dtype], rows or range(self.shape[0]), self.shape[1:]
        row_bytes = dtype.itemsize * math.prod(rest)
        per_slab = row_multiple * max(1, _SLAB_BYTES // (row_multiple * row_bytes))
        for first in rows[::per_slab]:
            content = self.read(first * row_bytes, min(per_slab, rows.stop - first) * row_bytes)
            yield first, np.frombuffer(content, dtype).reshape(-1, *rest)

    def mapped(self, maps: dict[str, Any]) -> torch.Tensor:
        """The whole tensor, which takes memory only as it is read. `maps` shares a file's map, which holds it open."""
        raise NotImplementedError

    def floats(self) -> NDArray[np.float32]:
        return np.concatenate([convert(slab, "float32") for _, slab in self.slabs(1)])


@dataclass(frozen=True)
class StoredTensor(Readable):
    offset: int

    def read(self, start: int, length: int) -> bytes:
        with Path(self.origin).open("rb") as file:
            file.seek(self.offset + start)
            return file.read(length)

    def mapped(self, maps: dict[str, Any]) -> torch.Tensor:
        name = _CODES.get(self.dtype, self.dtype)
        if self.dtype not in (*DTYPES, *_CODES):  # such as the position ids that old checkpoints hold
            return as_torch(np.empty(0, np.float32), "float32")
        if self.origin not in maps:
            maps[self.origin] = np.memmap(self.origin, np.uint8, "c")
        values = np.frombuffer(maps[self.origin], DTYPES.get(name, name), math.prod(self.shape), self.offset)
        return as_torch(values, name).view(self.shape)


class StoredDoubles(StoredTensor):
    """Stored as float64, and read as float32."""

    def read(self, start: int, length: int) -> bytes:
        first, end = start // 4, -(-(start + length) // 4)
        values = np.frombuffer(super().read(8 * first, 8 * (end - first)), np.float64)
        return values.astype(np.float32).tobytes()[start % 4 :][:length]

    def mapped(self, maps: dict[str, Any]) -> torch.Tensor:
        content = bytearray(self.read(0, 4 * math.prod(self.shape)))
        return as_torch(np.frombuffer(content, np.float32), "float32").view(self.shape)


@dataclass(frozen=True)
class HeldTensor(Readable):
    """A torch tensor, on any device."""

    tensor: torch.Tensor

    @classmethod
    def of(cls, origin: str, tensor: torch.Tensor) -> HeldTensor:
        dtype = str(tensor.dtype).removeprefix("torch.").replace("float64", "float32")
        return cls(origin, dtype, tuple(tensor.shape), tensor.detach())

    def mapped(self, maps: dict[str, Any]) -> torch.Tensor:
        return self.tensor

    def read(self, start: int, length: int) -> NDArray[np.uint8]:
        import torch

        row_bytes = max(1, getattr(torch, self.dtype).itemsize * math.prod(self.shape[1:]))
        rows = slice(start // row_bytes, -(-(start + length) // row_bytes))
        values = torch.atleast_1d(self.tensor)[rows].to("cpu", getattr(torch, self.dtype))
        content: NDArray[np.uint8] = values.contiguous().view(-1).view(torch.uint8).numpy()
        return content[start % row_bytes :][:length]
