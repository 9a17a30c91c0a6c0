"""Rows in 8 bits, as the tiles read them.

A row has one record of `RECORD_WORDS` for each block of two groups: 16 words of bytes, and then four for each
group. A tile's integer sum begins at the first of those. Its bits, read as a float, are then ROUNDER plus the dot
product, and one multiply-add by the next two gives the scaled product without a conversion. The last is the sum of
the group's values, for weights with an offset, or else the start for its second half.

Where a target splits signs, the bytes are sizes, and half a block further on is a byte of ones for each negative value.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from .codings import GROUP, INT8, Coding
from .jit import helper
from .memory import lazy_floats
from .pointers import I32, I64
from .target import HOST, Target
from .vectors import FLOATS, ROUNDER, WORDS, constant, emit_load, emit_multiply_add, emit_splat

BLOCK = 2 * GROUP
BYTE_WORDS = BLOCK // 4
GROUP_WORDS = 4
RECORD_WORDS = BYTE_WORDS + 2 * GROUP_WORDS
_FOUR_WORDS = ir.VectorType(I32, 4)


def words_in_block(rows: int, splits_signs: int) -> int:
    """From one block's records to the next's, in a pass of so many rows. A few rows then lie on a few pages."""
    if rows > 2:
        rows = (rows + 1) // 4 * 4 + 2  # an odd number of cache lines in a plane, or they would crowd into a few sets
    return rows * RECORD_WORDS * (1 + splits_signs)


block_words = helper(words_in_block)


def records_for(rows: int, depth: int) -> NDArray[np.float32]:
    """Room for them. They lie by block and then by row, so that a tile finds its rows at fixed offsets."""
    return lazy_floats(-(-depth // BLOCK) * words_in_block(rows, HOST.splits_signs(INT8)))


class RowReader:
    """Emits the reading of one group of each row. Every value comes in all lanes."""

    def __init__(self, b: Any, target: Target, coding: Coding, records: Any, block_stride: Any, group: Any) -> None:
        self._b, self._target = b, target
        record, odd = b.gep(records, [b.mul(b.lshr(group, I64(1)), block_stride)]), b.and_(group, I64(1))
        self._planes = [b.gep(record, [b.mul(odd, I64(GROUP // 4))])]
        if target.splits_signs(coding):
            self._planes.append(b.gep(self._planes[0], [b.lshr(block_stride, I64(1))]))
        self._extras = b.gep(record, [b.add(b.mul(odd, I64(GROUP_WORDS)), I64(BYTE_WORDS))])
        self._loaded: dict[int, Any] = {}

    def _word(self, first_row: Any, row: int, word: int) -> Any:
        return emit_splat(self._b, self._b.load(self._b.gep(first_row, [I64(row * RECORD_WORDS + word)])))

    def load_ahead(self, rows: range, quad: int) -> None:
        """Arm's dot product takes any word of a register, so one load serves four quads."""
        if self._target.byte_product == "dotprod" and quad % 4 == 0:
            for row in rows:
                words = self._b.gep(self._planes[0], [I64(row * RECORD_WORDS + quad)])
                self._loaded[row] = emit_load(self._b, words, _FOUR_WORDS)

    def quad(self, row: int, index: int) -> list[Any]:
        if (words := self._loaded.get(row)) is not None:
            return [self._b.shuffle_vector(words, words, constant(index % 4, WORDS))]
        return [self._b.bitcast(self._word(plane, row, index), WORDS) for plane in self._planes]

    def start(self, row: int, half: int) -> Any:
        return self._b.bitcast(self._word(self._extras, row, 3 * half), WORDS)

    def total(self, row: int) -> Any:
        return self._word(self._extras, row, 3)

    def scaled(self, row: int, dot: Any) -> Any:
        b, raised, scale = self._b, self._b.bitcast(dot, FLOATS), self._word(self._extras, row, 1)
        if self._target.fuses_multiply_add:
            return emit_multiply_add(b, raised, scale, self._word(self._extras, row, 2))
        return b.fmul(b.fsub(raised, constant(ROUNDER)), scale)  # rounding before the shift would lose the low bits
