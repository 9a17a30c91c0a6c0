"""How fast the machine reads memory."""

from __future__ import annotations

import time
from functools import partial

import numpy as np
import torch


class Bandwidth:
    """The better of a sum and a matrix-vector product, through torch, over far more memory than any cache holds."""

    def __init__(self) -> None:
        self._matrix = torch.from_numpy(np.ones((2**16, 2**12), np.float32))  # NumPy asks for huge pages

    def bytes_per_second(self) -> float:
        vector, rates = self._matrix[0].clone(), []
        for read in (partial(torch.sum, self._matrix), partial(torch.mv, self._matrix, vector)):
            started = time.perf_counter()
            for _ in range(4):
                read()
            rates.append(4 * self._matrix.nbytes / (time.perf_counter() - started))
        return max(rates)
