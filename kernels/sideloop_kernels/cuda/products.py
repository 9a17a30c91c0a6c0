"""Multiplying rows by a `DeviceMatrix`, or each row by its own expert's part of one.

cuBLAS takes floats of the rows' own type. For other weights, a few rows are bound by the bytes read, so a kernel
unpacks as it multiplies. Many rows are bound by arithmetic, so the weights are unpacked a slab at a time for cuBLAS.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .experts import Choices
from .matrix import DeviceMatrix
from .tiling import LAUNCH_OPTIONS, chip_of, power_of_two, uses_tensor_cores
from .unpacking import matrix_arguments, read_tile, unpack

_FEW, _SOME, _MANY = 4, 16, 64
ROW_COUNTS = (1, _FEW + 1, _SOME + 1, _MANY + 1)  # which between them take every way through this module
_SLAB_BYTES = 2**26


class Tile(NamedTuple):
    rows: int
    columns: int
    depths: int
    warps: int


_ONE_ROW = Tile(1, 8, 1024, 8)


def tile_for(x: Tensor, matrix: DeviceMatrix, choices: Choices | None = None) -> Tile | None:
    """None for cuBLAS."""
    rows = len(choices.weights if choices else x)
    if not choices and matrix.storage == str(x.dtype).removeprefix("torch."):
        return None
    if not uses_tensor_cores(x.dtype, chip_of(x.device).capability):
        return _ONE_ROW if rows <= _SOME else Tile(32, 32, 32, 4) if choices else None
    if rows <= _FEW:
        return _ONE_ROW
    if rows <= (_MANY if choices else _SOME):
        return Tile(16, 32, 256, 4)
    return Tile(64, 64, 64, 4) if choices else Tile(64, 32, 128, 4) if rows <= _MANY else None


@triton.jit
def _expert_tile(
    tile: tl.tensor, bounds: tl.tensor, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its expert, its first place among the sorted rows, and the end of that expert's. A spare tile gets 0 for each."""
    numbers = tl.arange(0, WIDTH)
    starts = tl.load(bounds + numbers, mask=numbers < EXPERTS, other=0).to(tl.int32)
    ends = tl.load(bounds + 1 + numbers, mask=numbers < EXPERTS, other=0).to(tl.int32)
    counts = tl.cdiv(ends - starts, ROWS)
    before = tl.cumsum(counts, 0) - counts
    is_own = ((before <= tile) & (tile < before + counts)).to(tl.int32)
    return tl.sum(is_own * numbers, 0), tl.sum(is_own * (starts + (tile - before) * ROWS), 0), tl.sum(is_own * ends, 0)


@triton.jit(do_not_specialize=["count"])
def product_kernel(
    output: tl.tensor,
    output_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,  # of the output's rows
    outputs: tl.tensor,  # of one expert
    experts: tl.tensor,  # each row's, if there are experts and ROWS is 1. Otherwise None
    by_expert: tl.tensor,  # the rows in the order of their experts, if there are any and ROWS is more
    bounds: tl.tensor,  # with those, where each expert's start
    bias: tl.tensor,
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
    EXPERTS: tl.constexpr,
    EXPERTS_WIDTH: tl.constexpr,
    USES: tl.constexpr,  # rows of the output for each row of x
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTHS: tl.constexpr,
) -> None:
    """The grid is [tiles of rows, tiles of columns], so programs that read the same weights run together."""
    expert, first, end = tl.zeros([], tl.int32), tl.program_id(0) * ROWS, count
    if bounds is not None:
        expert, first, end = _expert_tile(tl.program_id(0), bounds, EXPERTS, EXPERTS_WIDTH, ROWS)
    if first >= end:
        return
    if experts is not None:
        expert = tl.load(experts + first)
    places = first + tl.arange(0, ROWS)
    rows = tl.minimum(places, end - 1).to(tl.int64)
    if by_expert is not None:
        rows = tl.load(by_expert + rows)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    lines = expert.to(tl.int64) * outputs + tl.minimum(columns, outputs - 1)

    GROUPS: tl.constexpr = DEPTHS // GROUP
    sums = tl.zeros([COLUMNS, GROUPS, GROUP] if ROWS == 1 else [ROWS, COLUMNS], tl.float32)
    for start in range(0, DEPTH, DEPTHS):
        groups = (start // GROUP + tl.arange(0, GROUPS))[None, :, None]
        if ROWS == 1:
            depths, starts = groups * GROUP + tl.arange(0, GROUP)[None, None, :], (rows // USES)[:, None, None]
        else:
            depths, starts = start + tl.arange(0, DEPTHS)[None, :], (rows // USES)[:, None]
        inside = depths < INPUTS
        if order is not None:
            depths = tl.load(order + expert * DEPTH + depths, mask=inside, other=0)
        values = tl.load(x + starts * x_stride + depths, mask=inside, other=0.0)
        # After x. Triton keeps the layout of the later load, and moves the other tensor through shared memory.
        tile = read_tile(
            lines[:, None, None], groups, weights, high, scales, offsets, multipliers, offset_multipliers, table,
            DEPTH, BITS, LOWEST, SPAN, GROUP,
        )  # fmt: skip
        if ROWS == 1:
            sums += tile * values.to(tl.float32)
        else:
            flat = tl.reshape(tile, [COLUMNS, DEPTHS]).to(values.dtype)
            sums = tl.dot(values, tl.trans(flat), sums, input_precision="ieee")
    result = tl.sum(tl.sum(sums, 2), 1)[None, :] if ROWS == 1 else sums
    if bias is not None:
        result += tl.load(bias + lines)[None, :]
    inside_output = (places < end)[:, None] & (columns < outputs)[None, :]
    targets = output + rows[:, None] * output_stride + columns[None, :]
    tl.store(targets, result.to(output.dtype.element_ty), mask=inside_output)


def multiply(output: Tensor, x: Tensor, matrix: DeviceMatrix, choices: Choices | None = None) -> None:
    """output = x @ matrix.T + bias. Each row of both is contiguous.

    With `choices`, the output has a row for each choice, and `x` has one for each choice or for each token.
    """
    if (tile := tile_for(x, matrix, choices)) is None:
        return _through_cublas(output, x, matrix)
    count, outputs = output.shape
    by_expert, bounds = choices.grouped if choices and tile.rows > 1 else (None, None)
    experts = choices.count if choices else 1
    tiles = math.ceil(count / tile.rows) + (0 if bounds is None else min(experts, count))
    with torch.cuda.device_of(x):
        product_kernel[tiles, math.ceil(outputs / tile.columns)](
            *(output, output.stride(0), x, x.stride(0), count, outputs),
            *(choices.experts if choices and tile.rows == 1 else None, by_expert, bounds, matrix.fields.get("bias")),
            **matrix_arguments(matrix),
            EXPERTS=experts,
            EXPERTS_WIDTH=power_of_two(experts),
            USES=count // len(x),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTHS=min(tile.depths, max(32, power_of_two(matrix.depth))),
            num_warps=tile.warps,
            num_stages=2,
            **LAUNCH_OPTIONS,
        )
    return None


def _through_cublas(output: Tensor, x: Tensor, matrix: DeviceMatrix) -> None:
    if (plain := matrix.plain) is not None and plain.dtype == x.dtype:
        torch.mm(x, plain.T, out=output)
    else:
        step = 32 * max(1, _SLAB_BYTES // (32 * matrix.inputs * x.itemsize))
        scratch = x.new_empty(min(step, matrix.width), matrix.inputs)
        for first in range(0, matrix.width, step):
            unpack(slab := scratch[: matrix.width - first], matrix, first)
            torch.mm(x, slab.T, out=output[:, first : first + step])
    if "bias" in matrix.fields:
        output += matrix.fields["bias"]
