"""Rounding rows to 8 bits, in groups that each have a scale. Weights and activations go through the same code.

A row becomes one record of `RECORD_WORDS` for each block of two groups: 16 words of bytes, and then each group's
start, scale and shift. A tile's integer sum begins at `start`. Its bits, read as a float, are then ROUNDER plus the dot
product, and one multiply-add by `scale` and `shift` gives the scaled product without a conversion.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native, helper
from .memory import lazy_floats
from .panels import BLOCK, GROUP
from .pointers import Floats, read
from .program import ROWS, Phase, phase_arguments
from .target import HOST
from .vectors import LANES, ROUNDER, lane_max, lane_sum, load, maximum, splat, store_low_bytes

BYTE_WORDS = BLOCK // 4
GROUP_WORDS = 4  # start, scale, shift and a spare
RECORD_WORDS = BYTE_WORDS + 2 * GROUP_WORDS
_WEIGHT_OFFSET = HOST.weight_offset
_SMALLEST_SCALE = 2.0**-60


def records_for(rows: int, depth: int) -> NDArray[np.float32]:
    """[rows, blocks, RECORD_WORDS], laid out by block so that a tile finds its rows at fixed offsets."""
    rows = rows // 4 * 4 + 6  # makes each block an odd number of cache lines
    return lazy_floats(-(-depth // BLOCK), rows, RECORD_WORDS).transpose(1, 0, 2)


@helper
def _quantize_row(x: Floats, groups: int, out: Floats, block_stride: int) -> None:
    zero, rounder = splat(0.0), splat(ROUNDER)
    for group in range(groups):
        low, high = load(x + group * GROUP), load(x + (group * GROUP + LANES))
        peak = lane_max(maximum(maximum(low, zero - low), maximum(high, zero - high)))
        exact = np.float32(max(peak * np.float32(1 / 127), np.float32(_SMALLEST_SCALE)))
        # Rounded up to a bfloat16, so that no byte passes 127, and the shift below is exact.
        scale = np.int32((exact.view(np.int32) + 0xFFFF) & -0x10000).view(np.float32)
        inverse = splat(np.float32(1) / scale)
        low, high = low * inverse + rounder, high * inverse + rounder
        record = out + group // 2 * block_stride
        store_low_bytes(record + group % 2 * (GROUP // 4), low)
        store_low_bytes(record + (group % 2 * (GROUP // 4) + LANES // 4), high)
        total = lane_sum((low - rounder) + (high - rounder))
        words = record + (BYTE_WORDS + group % 2 * GROUP_WORDS)
        words[0] = np.float32(ROUNDER) - np.float32(_WEIGHT_OFFSET) * total
        words[1] = scale + total * np.float32(0)  # a NaN stays one
        words[2] = -np.float32(ROUNDER) * scale


class _Quantize(NamedTuple):
    x: Floats
    x_stride: int
    groups: int
    out: Floats
    out_stride: int
    block_stride: int


@Native
def quantize_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a = read(_Quantize, arguments, 0)
    for row in range(first, end):
        _quantize_row(a.x + row * a.x_stride, a.groups, a.out + row * a.out_stride, a.block_stride)


def quantize(x: NDArray[np.float32], depth: int, out: NDArray[np.float32], over: int = ROWS) -> Phase:
    """Round x[:, :depth], which is a whole number of groups."""
    arguments = phase_arguments(
        _Quantize,
        x=x,
        x_stride=x.strides[0] // 4,
        groups=depth // GROUP,
        out=out,
        out_stride=out.strides[0] // 4,
        block_stride=out.strides[1] // 4,
    )
    return Phase(quantize_kernel, arguments, over, items_per_task=8)


def quantize_now(rows: NDArray[np.float32]) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """For rows of whole blocks: the bytes [rows, blocks, 16 words], and the bits of the scales [rows, blocks, 2]."""
    rows = np.ascontiguousarray(rows)
    out = np.empty((len(rows), rows.shape[1] // BLOCK, RECORD_WORDS), np.float32)
    arguments = quantize(rows, rows.shape[1], out).packed_arguments()
    quantize_kernel.releasing_gil()(Floats.to(arguments), 0, 0, len(rows), 0, 0)
    words = out.view(np.uint32)
    return words[..., :BYTE_WORDS], words[..., BYTE_WORDS + 1 :: GROUP_WORDS]
