"""Some rows of a GGUF tensor, as a matrix."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import LoadError
from ..computed import CodedTensor, ComputedTensor
from ..tensors import DTYPES, Readable
from .blocks import BLOCK_TYPES
from .header import Entry

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
Places = NDArray[np.int64]


def read_rows(entry: Entry, first: int, end: int) -> NDArray[np.uint8]:
    content = np.fromfile(
        entry.path, np.uint8, (end - first) * entry.row_bytes, offset=entry.offset + first * entry.row_bytes
    )
    return content.reshape(end - first, entry.row_bytes)


def matrix_of(entry: Entry, rows: range | Places, columns: Places | None = None) -> Readable:
    """`rows` are the stored row of each output, and `columns` the stored column of each input."""
    origin, shape = str(entry.path), (len(rows), entry.shape[-1])

    def stored(own: range) -> NDArray[np.uint8]:
        wanted = rows[own.start : own.stop]
        if isinstance(wanted, range):
            return read_rows(entry, wanted.start, wanted.stop)
        return np.asarray(read_rows(entry, wanted.min(), wanted.max() + 1)[wanted - wanted.min()])

    if block := BLOCK_TYPES.get(entry.kind):
        order = None if columns is None else np.argsort(columns)
        return CodedTensor(origin, "float32", shape, block.coding, lambda own: block.decode(stored(own)), order)
    dtype = FLOAT_TYPES.get(entry.kind)

    def compute(own: range) -> NDArray[Any]:
        values = stored(own).view(DTYPES[dtype]) if dtype else _dequantize(entry, stored(own))
        return values if columns is None else values[:, columns]

    return ComputedTensor(origin, dtype or "float32", shape, compute, None if dtype else entry.kind)


def _dequantize(entry: Entry, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    import gguf

    try:
        return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[entry.kind]))
    except NotImplementedError as error:
        raise LoadError(
            f"{entry.path} has weights of the type {entry.kind}, which the gguf package cannot read. "
            "Upgrade it, or choose another file, such as Q4_K_M."
        ) from error
