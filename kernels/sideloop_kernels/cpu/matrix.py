"""Weight matrices, packed into the panels that the tiles read."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .codings import Coded, Coding
from .decoding import storage_number
from .memory import Arena
from .panels import BFLOAT16, FLOAT16, FLOAT32
from .target import HOST
from .vectors import LANES, whole_vectors

PAIR = 2 * LANES  # linear layers work on two panels at a time

# NumPy has no bfloat16, so uint16 arrays carry its bits.
_STORAGE: dict[object, int] = {
    np.dtype(np.float32): FLOAT32,
    np.dtype(np.uint16): BFLOAT16,
    np.dtype(np.float16): FLOAT16,
}


def whole_pairs(count: int) -> int:
    return -(-count // PAIR) * PAIR


def row_floats(width: int) -> int:
    """For activations. An odd number of cache lines, or a tile's rows would crowd into a few of the cache's sets."""
    return whole_pairs(width) + LANES


class Matrix:
    """The weights [outputs, inputs] and the bias of a linear layer, with both sizes padded by zeros."""

    def __init__(self, arena: Arena, outputs: int, inputs: int, form: np.dtype[Any] | Coding) -> None:
        self.inputs, self.width = inputs, whole_pairs(outputs)
        self.coding = form if isinstance(form, Coding) else None
        if isinstance(form, Coding):
            spans = -(-inputs // form.span)
            self.depth = spans * form.span
            self.panels = arena.zeros((self.width // LANES, spans, form.span_bytes * LANES), np.uint8)
        else:
            self.depth = whole_vectors(inputs)
            self.panels = arena.zeros((self.width // LANES, self.depth, LANES), form)
        self.bias = np.zeros(self.width, np.float32)
        self.order: NDArray[np.int64] | None = None  # [experts, depth]: the input that each depth of codes is for

    @property
    def storage(self) -> int:
        return storage_number(self.coding) if self.coding else _STORAGE[self.panels.dtype]

    @property
    def num_bytes(self) -> int:
        return self.panels.nbytes

    def fill(self, first: int, rows: NDArray[Any] | Coded) -> None:
        """Pack `rows` as the outputs from `first`, which must start a panel."""
        target = self.panels[first // LANES :]
        if isinstance(rows, Coded):
            panels = rows.panels(signed_bytes=not HOST.zero(rows.coding))
            target[: len(panels)] = panels
            return
        missing = (-len(rows) % LANES, self.depth - rows.shape[1])
        if any(missing):
            rows = np.pad(rows, [(0, count) for count in missing])
        target = target[: len(rows) // LANES]
        if self.storage == BFLOAT16:
            rows, target = rows.view(np.uint32), target.reshape(len(target), -1, PAIR).view(np.uint32)
        target[...] = rows.reshape(len(target), LANES, -1).transpose(0, 2, 1)

    def copy(self, first: int, source: Matrix, source_first: int, count: int) -> None:
        """Take `count` outputs from a matrix of the same storage and inputs. Both places must start a panel."""
        num_panels = -(-count // LANES)
        self.panels[first // LANES :][:num_panels] = source.panels[source_first // LANES :][:num_panels]

    def rows(self, first: int, end: int) -> NDArray[Any]:
        """Undo `fill`, for floats."""
        panels = self.panels[first // LANES : -(-end // LANES)]
        if self.storage == BFLOAT16:
            panels = panels.reshape(len(panels), -1, PAIR).view(np.uint32)
        rows = np.ascontiguousarray(panels.transpose(0, 2, 1)).view(self.panels.dtype).reshape(-1, self.depth)
        return np.ascontiguousarray(rows[first % LANES :][: end - first, : self.inputs])
