"""Rounding rows to 8 bits, in groups that each have a scale.

A row becomes one record of `RECORD_WORDS` for each block of two groups: 16 words of bytes, and then four for each
group. A tile's integer sum begins at the first of those. Its bits, read as a float, are then ROUNDER plus the dot
product, and one multiply-add by the next two gives the scaled product without a conversion. The last is the sum of
the group's values, for weights with an offset, or else the start for its second half.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .codings import GROUP, INT8, Coded, Coding
from .jit import Native, helper
from .memory import lazy_floats
from .pointers import Floats, Ints, address_of, as_floats, read
from .program import GROUPS, ROWS, Group, Phase, phase_arguments
from .target import HOST
from .vectors import LANES, ROUNDER, lane_max, lane_sum, load, maximum, splat, store_low_bytes

BLOCK = 2 * GROUP
BYTE_WORDS = BLOCK // 4
GROUP_WORDS = 4
RECORD_WORDS = BYTE_WORDS + 2 * GROUP_WORDS
_SMALLEST_SCALE = 2.0**-60


def records_for(rows: int, depth: int) -> NDArray[np.float32]:
    """[rows, blocks, RECORD_WORDS], laid out by block so that a tile finds its rows at fixed offsets."""
    rows = rows // 4 * 4 + 6  # makes each block an odd number of cache lines
    return lazy_floats(-(-depth // BLOCK), rows, RECORD_WORDS).transpose(1, 0, 2)


@helper
def _quantize_row(x: Floats, groups: int, out: Floats, block_stride: int, weights_zero: int, halved: int) -> None:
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
        first = lane_sum(low - rounder) if halved else total
        words[0] = np.float32(ROUNDER) - np.float32(weights_zero) * first
        words[1] = scale + total * np.float32(0)  # a NaN stays one
        words[2] = -np.float32(ROUNDER) * scale
        words[3] = np.float32(ROUNDER) - np.float32(weights_zero) * (total - first) if halved else scale * total


class _Quantize(NamedTuple):
    x: Floats
    x_stride: int
    depth: int
    out: Floats
    out_stride: int
    block_stride: int
    weights_zero: int
    halved: int
    order: Ints  # [experts, depth] or none
    groups: int  # the address of `Group` records, or 0 if the items are rows


@Native
def quantize_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a, expert = read(_Quantize, arguments, 0), 0
    if a.groups:
        expert, first, end = read(Group, a.groups, first)
    for row in range(first, end):
        x = a.x + row * a.x_stride
        if address_of(a.order):
            for i in range(a.depth):
                as_floats(scratch)[i] = x[a.order[expert * a.depth + i]]
            x = as_floats(scratch)
        _quantize_row(x, a.depth // GROUP, a.out + row * a.out_stride, a.block_stride, a.weights_zero, a.halved)


def quantize(
    x: NDArray[np.float32],
    depth: int,
    out: NDArray[np.float32],
    coding: Coding,
    over: int = ROWS,
    order: NDArray[np.int64] | None = None,
    groups: NDArray[np.int64] | None = None,
) -> Phase:
    """Round x[:, :depth], which is a whole number of groups, or else x[:, order], with an order for each expert."""
    by_expert = order is not None and groups is not None
    arguments = phase_arguments(
        _Quantize,
        x=x,
        x_stride=x.strides[0] // 4,
        depth=depth,
        out=out,
        out_stride=out.strides[0] // 4,
        block_stride=out.strides[1] // 4,
        weights_zero=HOST.zero(coding),
        halved=coding.group < GROUP,
        order=0 if order is None else order,
        groups=groups if by_expert else 0,
    )
    items = (GROUPS, 1) if by_expert else (over, 8)
    return Phase(quantize_kernel, arguments, *items, scratch_floats=0 if order is None else depth)


def round_to_int8(rows: NDArray[np.float32]) -> Coded:
    """Weights go through the same code as activations."""
    count, groups = len(rows), -(-rows.shape[1] // GROUP)
    missing = -rows.shape[1] % BLOCK
    rows = np.ascontiguousarray(np.pad(rows, ((0, 0), (0, missing))) if missing else rows)
    out = np.empty((count, rows.shape[1] // BLOCK, RECORD_WORDS), np.float32)
    quantize(rows, rows.shape[1], out, INT8).run_now(count)
    codes = (out.view(np.uint32)[..., :BYTE_WORDS] ^ np.uint32(0x80808080)).view(np.uint8).reshape(count, -1)
    scales = (out.view(np.uint32)[..., BYTE_WORDS + 1 :: GROUP_WORDS] >> 16).astype(np.uint16).reshape(count, -1)
    return Coded(INT8, codes[:, : groups * GROUP], scales[:, :groups])
