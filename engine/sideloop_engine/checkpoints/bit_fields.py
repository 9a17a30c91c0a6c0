"""Small codes that share bytes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

FP4_COUNTS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # each 4-bit float, in halves


def bit_fields(packed: NDArray[Any], bits: int, run: int) -> NDArray[np.uint8]:
    """One byte for each code, flat. Each `run` of bytes has its lowest fields first, and then the next."""
    octets, count = np.ascontiguousarray(packed).reshape(-1).view(np.uint8), 8 // bits
    runs = np.empty((len(octets) // run, count), f"V{run}")  # NumPy moves whole runs far faster than their bytes
    for index in range(count):
        runs[:, index] = (octets >> index * bits & 2**bits - 1).view(runs.dtype)
    return runs.reshape(-1).view(np.uint8)
