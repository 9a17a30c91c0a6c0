"""Adding each row's own low-rank adapter to a linear layer's output.

A row names its adapter by the address of a table, so one launch, and one CUDA graph, serves any mix of adapters and
ranks. The table is int64 [modules, 3]: the addresses of down [rank, inputs] and up [rank, outputs], and the rank.
Both matrices are float32. An address of 0, or a rank of 0, leaves the row alone.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiling import LAUNCH_OPTIONS

MAX_RANK = 256
_RANKS, _INPUTS, _OUTPUTS = 8, 512, 256  # of a tile


@triton.jit(do_not_specialize=["module"])
def shrink_kernel(
    middle: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    tables: tl.tensor,
    module: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * RANKS
    table = tl.load(tables + row)
    if table != 0:
        entry = table.to(tl.pointer_type(tl.int64)) + 3 * module
        rank = tl.load(entry + 2)
        if first < rank:
            down, ranks = tl.load(entry).to(tl.pointer_type(tl.float32)), first + tl.arange(0, RANKS)
            sums = tl.zeros([RANKS, COLUMNS], tl.float32)
            for start in range(0, size, COLUMNS):
                columns = start + tl.arange(0, COLUMNS)
                values = tl.load(x + row * x_stride + columns, mask=columns < size, other=0.0).to(tl.float32)
                inside = (ranks < rank)[:, None] & (columns < size)[None, :]
                sums += (
                    tl.load(down + ranks[:, None] * size + columns[None, :], mask=inside, other=0.0) * values[None, :]
                )
            tl.store(middle + row * WIDTH + ranks, tl.sum(sums, 1))


@triton.jit(do_not_specialize=["module"])
def expand_kernel(
    output: tl.tensor,
    output_stride: tl.tensor,
    middle: tl.tensor,
    tables: tl.tensor,
    module: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    table = tl.load(tables + row)
    if table != 0:
        entry = table.to(tl.pointer_type(tl.int64)) + 3 * module
        up, rank = tl.load(entry + 1).to(tl.pointer_type(tl.float32)), tl.load(entry + 2).to(tl.int32)
        sums = tl.zeros([RANKS, COLUMNS], tl.float32)
        for first in range(0, rank, RANKS):
            ranks = first + tl.arange(0, RANKS)
            inside = (ranks < rank)[:, None] & (columns < size)[None, :]
            weights = tl.load(up + ranks[:, None] * size + columns[None, :], mask=inside, other=0.0)
            sums += weights * tl.load(middle + row * WIDTH + ranks)[:, None]
        places = output + row * output_stride + columns
        total = tl.load(places, mask=columns < size, other=0.0).to(tl.float32) + tl.sum(sums, 0)
        tl.debug_barrier()  # several warps may each load an element that one of them then overwrites
        tl.store(places, total.to(output.dtype.element_ty), mask=columns < size)


def add_adapters(output: Tensor, x: Tensor, tables: Tensor, module: int) -> None:
    """output[row] += x[row] @ down.T @ up, for the first len(tables) rows. Each row of both must be contiguous."""
    count, (inputs, outputs) = len(tables), (x.shape[1], output.shape[1])
    middle = x.new_empty(count, MAX_RANK, dtype=torch.float32)
    with torch.cuda.device_of(x):
        shrink_kernel[count, MAX_RANK // _RANKS](
            middle, x, x.stride(0), tables, module, inputs, MAX_RANK, _RANKS, _INPUTS, **LAUNCH_OPTIONS
        )
        expand_kernel[count, math.ceil(outputs / _OUTPUTS)](
            output, output.stride(0), middle, tables, module, outputs, MAX_RANK, _RANKS, _OUTPUTS, **LAUNCH_OPTIONS
        )
