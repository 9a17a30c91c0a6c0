"""Reading a `DeviceMatrix` in a kernel, and writing some of its rows out as floats."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .matrix import DeviceMatrix
from .tiling import LAUNCH_OPTIONS, power_of_two

_FIELDS = ("weights", "high", "scales", "offsets", "multipliers", "offset_multipliers", "table", "order")
_ROWS, _DEPTHS = 8, 512  # of a tile


def matrix_arguments(matrix: DeviceMatrix) -> dict[str, object]:
    coding = matrix.coding
    return {name: matrix.fields.get(name) for name in _FIELDS} | {
        "INPUTS": matrix.inputs,
        "DEPTH": matrix.depth,
        "BITS": coding.bits if coding else 0,
        "LOWEST": coding.values[0] if coding else 0,
        "SPAN": coding.span if coding else 0,
        "GROUP": coding.group if coding else 8,
    }


@triton.jit
def _widen(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32) << 16).to(tl.float32, bitcast=True) if x.dtype == tl.int16 else x.to(tl.float32)


@triton.jit
def _codes(
    plane: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    WORDS: tl.constexpr = GROUP * BITS // 32
    places = rows * (DEPTH * BITS // 32) + groups * WORDS + tl.arange(0, WORDS)[None, None, :]
    words = tl.load(plane + places, mask=groups < DEPTH // GROUP, other=0)
    shifts = tl.arange(0, 32 // BITS)[None, None, None, :] * BITS
    return tl.reshape((words[:, :, :, None] >> shifts) & (2**BITS - 1), [rows.shape[0], groups.shape[1], GROUP])


@triton.jit
def read_tile(
    rows: tl.tensor,  # [rows, 1, 1], int64
    groups: tl.tensor,  # [1, groups, 1], which may run past the end
    weights: tl.tensor,
    high: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    multipliers: tl.tensor,
    offset_multipliers: tl.tensor,
    table: tl.tensor,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    LOWEST: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, groups, GROUP]. Fields that the matrix lacks are None."""
    if BITS == 0:
        depths = groups * GROUP + tl.arange(0, GROUP)[None, None, :]
        values = _widen(tl.load(weights + rows * DEPTH + depths, mask=depths < DEPTH, other=0))
    else:
        if high is None:
            codes = _codes(weights, rows, groups, DEPTH, BITS, GROUP)
        else:
            codes = _codes(weights, rows, groups, DEPTH, 4, GROUP)
            codes |= _codes(high, rows, groups, DEPTH, BITS - 4, GROUP) << 4
        if table is None:  # a code as the low bits of 2**23, since converting an integer is several times slower
            values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 - LOWEST)
        else:
            values = tl.load(table + codes)
        inside = groups < DEPTH // GROUP
        spans, own = rows * (DEPTH // SPAN) + groups // (SPAN // GROUP), rows * (DEPTH // GROUP) + groups
        scale = _widen(tl.load(scales + spans, mask=inside, other=0))
        if offsets is not None:
            offset = tl.load(offsets + spans, mask=inside, other=0).to(tl.float32)
            if offsets.dtype.element_ty == tl.int8:
                offset *= -scale
            if offset_multipliers is not None:
                offset *= tl.load(offset_multipliers + own, mask=inside, other=0).to(tl.float32)
        if multipliers is not None:
            scale *= tl.load(multipliers + own, mask=inside, other=0).to(tl.float32)
        values *= scale
        if offsets is not None:
            values += offset
    return values


@triton.jit(do_not_specialize=["first", "count"], do_not_specialize_on_alignment=["chosen"])
def unpack_kernel(
    output: tl.tensor,
    chosen: tl.tensor,  # [count] rows, or None for those from `first` on
    first: tl.tensor,
    count: tl.tensor,
    factor: tl.tensor,
    weights: tl.tensor,
    high: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    multipliers: tl.tensor,
    offset_multipliers: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    LOWEST: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTHS: tl.constexpr,
) -> None:
    places = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None, None]
    groups = (tl.program_id(1) * (DEPTHS // GROUP) + tl.arange(0, DEPTHS // GROUP))[None, :, None]
    rows = tl.minimum(places, count - 1)
    rows = first + rows if chosen is None else tl.load(chosen + rows)
    tile = read_tile(
        rows, groups, weights, high, scales, offsets, multipliers, offset_multipliers, table,
        DEPTH, BITS, LOWEST, SPAN, GROUP,
    )  # fmt: skip
    columns = groups * GROUP + tl.arange(0, GROUP)[None, None, :]
    inside = columns < INPUTS
    if order is not None:
        columns = tl.load(order + columns, mask=inside, other=0)
    values = (tile * factor).to(output.dtype.element_ty)
    tl.store(output + places * INPUTS + columns, values, mask=(places < count) & inside)


def unpack(output: Tensor, matrix: DeviceMatrix, rows: Tensor | int, factor: float = 1.0) -> None:
    """Fill `output` [count, inputs] with the given rows times `factor`, or with those from a given one on."""
    chosen, first = (None, rows) if isinstance(rows, int) else (rows, 0)
    depths = min(_DEPTHS, max(32, power_of_two(matrix.depth)))
    with torch.cuda.device_of(output):
        unpack_kernel[math.ceil(len(output) / _ROWS), math.ceil(matrix.depth / depths)](
            output,
            chosen,
            first,
            len(output),
            float(factor),
            **matrix_arguments(matrix),
            ROWS=_ROWS,
            DEPTHS=depths,
            **LAUNCH_OPTIONS,
        )


def look_up(matrix: DeviceMatrix, tokens: Tensor, factor: float) -> Tensor:
    """Embeddings, in float32."""
    unpack(output := tokens.new_empty(len(tokens), matrix.inputs, dtype=torch.float32), matrix, tokens, factor)
    return output
