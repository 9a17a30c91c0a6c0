"""Rounding rows to 8 bits, in groups that each have a scale. `records` has their layout."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .codings import GROUP, INT8, Coded, Coding
from .jit import Native, helper
from .pointers import Floats, Ints, address_of, as_floats, as_ints, read
from .program import GROUPS, ROWS, Group, Phase, phase_arguments
from .records import BLOCK, BYTE_WORDS, GROUP_WORDS, RECORD_WORDS, block_words, words_in_block
from .target import HOST
from .vectors import LANES, ROUNDER, lane_max, lane_sum, load, maximum, minimum, splat, store_low_bytes, where_below

_SMALLEST_SCALE = 2.0**-60


class _Quantize(NamedTuple):
    x: Floats
    x_stride: int
    depth: int
    out: Floats
    over: int  # the kind of item that the rows are
    weights_zero: int
    splits_signs: int
    halved: int
    order: Ints  # [experts, depth] or none
    groups: int  # the address of `Group` records, or 0 if the items are rows


@helper
def _peak(x: Floats) -> float:
    zero, low, high = splat(0.0), load(x), load(x + LANES)
    return lane_max(maximum(maximum(low, zero - low), maximum(high, zero - high)))  # type: ignore[no-any-return]


@helper
def _round(a: _Quantize, x: Floats, inverse: float, out: Floats, block_stride: int) -> tuple[Any, Any]:
    """Write a vector's bytes. Return their values, and what the weights' form adds to a sum of products for each."""
    zero, rounder = splat(0.0), splat(ROUNDER)
    raised = load(x) * splat(inverse) + rounder
    values = raised - rounder
    if not a.splits_signs:
        store_low_bytes(out, raised)
        return values, values * splat(a.weights_zero)
    store_low_bytes(out, maximum(values, zero - values) + rounder)
    store_low_bytes(out + block_stride // 2, where_below(values, zero, splat(ROUNDER - 1), rounder))
    return values, minimum(zero, values)


@helper
def _quantize_row(a: _Quantize, x: Floats, out: Floats, block_stride: int, scales: Floats) -> None:
    """In three short loops, since one would be a chain of results too long for the processor to overlap."""
    groups = a.depth // GROUP
    inverses = scales + groups
    for group in range(groups):
        scales[group] = _peak(x + group * GROUP)
    for group in range(groups):
        exact = np.float32(max(scales[group] * np.float32(1 / 127), np.float32(_SMALLEST_SCALE)))
        # Rounded up to a bfloat16, so that no byte passes 127, and the shift below is exact.
        scales[group] = np.int32((exact.view(np.int32) + 0xFFFF) & -0x10000).view(np.float32)
        inverses[group] = np.float32(1) / scales[group]
    for group in range(groups):
        record, scale = out + group // 2 * block_stride, scales[group]
        codes, words = record + group % 2 * (GROUP // 4), record + (BYTE_WORDS + group % 2 * GROUP_WORDS)
        low, low_excess = _round(a, x + group * GROUP, inverses[group], codes, block_stride)
        high, high_excess = _round(a, x + (group * GROUP + LANES), inverses[group], codes + LANES // 4, block_stride)
        if a.halved:
            first, second = lane_sum(low_excess), lane_sum(high_excess)
            total, words[0], words[3] = first + second, np.float32(ROUNDER) - first, np.float32(ROUNDER) - second
        else:
            total = lane_sum(low + high)
            excess = lane_sum(low_excess + high_excess) if a.splits_signs else np.float32(a.weights_zero) * total
            words[0], words[3] = np.float32(ROUNDER) - excess, scale * total
        words[1] = scale + total * np.float32(0)  # a NaN stays one
        words[2] = -np.float32(ROUNDER) * scale


@Native
def quantize_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a, expert = read(_Quantize, arguments, 0), 0
    if a.groups:
        expert, first, end = read(Group, a.groups, first)
    block_stride = block_words(as_ints(forward)[a.over], a.splits_signs)
    for row in range(first, end):
        x = a.x + row * a.x_stride
        if address_of(a.order):
            for i in range(a.depth):
                as_floats(scratch)[i] = x[a.order[expert * a.depth + i]]
            x = as_floats(scratch)
        _quantize_row(a, x, a.out + row * RECORD_WORDS, block_stride, as_floats(scratch) + a.depth)


def quantize(
    x: NDArray[np.float32],
    depth: int,
    out: NDArray[np.float32],
    coding: Coding | None,
    over: int = ROWS,
    order: NDArray[np.int64] | None = None,
    groups: NDArray[np.int64] | None = None,
) -> Phase:
    """Round x[:, :depth], which is a whole number of groups, or else x[:, order], with an order for each expert.

    The records suit weights of this coding. With none, they hold plain bytes.
    """
    by_expert = order is not None and groups is not None
    arguments = phase_arguments(
        _Quantize,
        x=x,
        x_stride=x.strides[0] // 4,
        depth=depth,
        out=out,
        over=over,
        weights_zero=HOST.zero(coding) if coding else 0,
        splits_signs=coding is not None and HOST.splits_signs(coding),
        halved=coding is not None and coding.group < GROUP,
        order=0 if order is None else order,
        groups=groups if by_expert else 0,
    )
    items = (GROUPS, 1) if by_expert else (over, 8)
    return Phase(quantize_kernel, arguments, *items, scratch_floats=depth + 2 * depth // GROUP)


def round_to_int8(rows: NDArray[np.float32]) -> Coded:
    """Weights go through the same code as activations."""
    count, groups = len(rows), -(-rows.shape[1] // GROUP)
    missing = -rows.shape[1] % BLOCK
    rows = np.ascontiguousarray(np.pad(rows, ((0, 0), (0, missing))) if missing else rows)
    records = np.empty((rows.shape[1] // BLOCK, words_in_block(count, 0)), np.float32)
    quantize(rows, rows.shape[1], records, None).run_now(count)
    out = records[:, : count * RECORD_WORDS].reshape(-1, count, RECORD_WORDS).transpose(1, 0, 2)
    codes = (
        np.bitwise_xor(out.view(np.uint32)[..., :BYTE_WORDS], np.uint32(0x80808080), order="C")
        .view(np.uint8)
        .reshape(count, -1)
    )
    scales = (out.view(np.uint32)[..., BYTE_WORDS + 1 :: GROUP_WORDS] >> 16).astype(np.uint16).reshape(count, -1)
    return Coded(INT8, codes[:, : groups * GROUP], scales[:, :groups])
