"""Weight matrices, packed into the panels that the tiles read."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .memory import Arena
from .panels import BFLOAT16, BLOCK, FLOAT16, FLOAT32, GROUP, INT8, LINES_PER_BLOCK
from .quantize import quantize_now
from .target import HOST
from .vectors import LANES, whole_vectors

PAIR = 2 * LANES  # linear layers work on two panels at a time

# NumPy has no bfloat16, so uint16 arrays carry its bits.
_STORAGE = {
    np.dtype(np.float32): FLOAT32,
    np.dtype(np.uint16): BFLOAT16,
    np.dtype(np.float16): FLOAT16,
    np.dtype(np.int8): INT8,
}


def whole_pairs(count: int) -> int:
    return -(-count // PAIR) * PAIR


class Matrix:
    """The weights [outputs, inputs] and the bias of a linear layer, with both sizes padded by zeros."""

    def __init__(self, arena: Arena, outputs: int, inputs: int, dtype: np.dtype[Any]) -> None:
        self.storage, self.inputs, self.width = _STORAGE[dtype], inputs, whole_pairs(outputs)
        if self.storage == INT8:
            self.depth = -(-inputs // GROUP) * GROUP
            self.panels = arena.zeros((self.width // LANES, -(-inputs // BLOCK), LINES_PER_BLOCK, LANES), np.uint32)
        else:
            self.depth = whole_vectors(inputs)
            self.panels = arena.zeros((self.width // LANES, self.depth, LANES), dtype)
        self.bias = np.zeros(self.width, np.float32)

    def fill(self, first: int, rows: NDArray[Any]) -> None:
        """Pack `rows` as the outputs from `first`, which must start a panel. For int8 they are float32."""
        depth = self.panels.shape[1] * (BLOCK if self.storage == INT8 else 1)
        missing = (-len(rows) % LANES, depth - rows.shape[1])
        if any(missing):
            rows = np.pad(rows, [(0, count) for count in missing])
        target = self.panels[first // LANES :][: len(rows) // LANES]
        if self.storage == INT8:
            words, scales = quantize_now(rows)
            both = scales[..., :1] >> 16 | scales[..., 1:] & 0xFFFF0000
            rows = np.concatenate([both, words ^ np.uint32(HOST.weight_offset * 0x01010101)], axis=-1)
            target = target.reshape(len(target), -1, LANES)
        elif self.storage == BFLOAT16:
            rows, target = rows.view(np.uint32), target.reshape(len(target), -1, PAIR).view(np.uint32)
        target[...] = rows.reshape(len(target), LANES, -1).transpose(0, 2, 1)

    def copy(self, first: int, source: Matrix, source_first: int, count: int) -> None:
        """Take `count` outputs from a matrix of the same storage and inputs. Both places must start a panel."""
        num_panels = -(-count // LANES)
        self.panels[first // LANES :][:num_panels] = source.panels[source_first // LANES :][:num_panels]

    def rows(self, first: int, end: int) -> NDArray[Any]:
        """Undo `fill`, for any storage but int8."""
        panels = self.panels[first // LANES : -(-end // LANES)]
        if self.storage == BFLOAT16:
            panels = panels.reshape(len(panels), -1, PAIR).view(np.uint32)
        rows = np.ascontiguousarray(panels.transpose(0, 2, 1)).view(self.panels.dtype).reshape(-1, self.depth)
        return np.ascontiguousarray(rows[first % LANES :][: end - first, : self.inputs])
