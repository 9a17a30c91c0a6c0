"""Zeroed memory that costs nothing until it is touched, and goes back to the system when dropped."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_CACHE_LINE = 64
_ARENA_CHUNK_BYTES = 256 * 2**20


def _map(size: int, *, huge_pages: bool) -> NDArray[np.uint8]:
    if sys.platform == "win32":
        region = mmap.mmap(-1, size)
    else:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # a forked child must not write to its parent
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(region, np.uint8)


def lazy_floats(*shape: int, huge_pages: bool = False, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """An array with a spare cache line after it, since a vector load may run past the last element."""
    size = np.dtype(dtype).itemsize * math.prod(shape)
    return _map(size + _CACHE_LINE, huge_pages=huge_pages)[:size].view(dtype).reshape(shape)


class Arena:
    """Hands out arrays end to end on huge pages, so that weights stream in the order they were packed."""

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        reserved = -(-size // _CACHE_LINE) * _CACHE_LINE
        if reserved > len(self._rest):
            self._rest = _map(max(reserved, _ARENA_CHUNK_BYTES), huge_pages=True)
        taken, self._rest = self._rest[:size], self._rest[reserved:]
        return taken.view(dtype).reshape(shape)
