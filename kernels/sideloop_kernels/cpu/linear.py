"""Kernels that read a packed matrix: the linear layer and the embedding lookup."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native
from .matrix import PAIR, Matrix
from .pointers import Floats, read
from .program import ROWS, Batch, Phase, phase_arguments
from .tiles import MAX_ROWS, multiply_pair, multiply_row_by_two_pairs, panel_element
from .vectors import LANES

_ROWS_PER_TASK = 8 * MAX_ROWS  # their inputs stay in the L2 cache while panels stream past
_BYTES_PER_TASK = 512 * 1024  # long enough to stream well, short enough to share evenly


class _Linear(NamedTuple):
    x: Floats
    x_stride: int
    panels: Floats
    panel_bytes: int
    storage: int
    depth: int
    pairs: int
    parts: int
    bias: Floats
    out: Floats
    out_stride: int


@Native
def linear_kernel(arguments: int, batch: int, first: int, end: int, part: int, scratch: int) -> None:
    a = read(_Linear, arguments, 0)
    next_column, end_column = part * a.pairs // a.parts * PAIR, (part + 1) * a.pairs // a.parts * PAIR
    while next_column < end_column:
        column = next_column
        panels = (a.panels + column // LANES * (a.panel_bytes // 4), a.panel_bytes // a.depth, a.panel_bytes)
        if end - first == 1 and end_column - column >= 2 * PAIR:  # one row is bound by memory, which likes more streams
            x, out = a.x + first * a.x_stride, a.out + (first * a.out_stride + column)
            multiply_row_by_two_pairs(a.storage, 1, a.depth, (x, 0), panels, (a.bias + column, 0), (out, 0))
            next_column += 2 * PAIR
            continue
        next_column += PAIR
        row = first
        while row < end:
            left = end - row
            rows = 4 if MAX_ROWS < left <= 8 else min(left, MAX_ROWS)  # two middling tiles beat a full and a thin one
            x, out = a.x + row * a.x_stride, a.out + (row * a.out_stride + column)
            multiply_pair(a.storage, rows, a.depth, (x, a.x_stride), panels, (a.bias + column, 0), (out, a.out_stride))
            row += rows


def linear(x: NDArray[np.float32], matrix: Matrix, out: NDArray[np.float32], threads: int, over: int = ROWS) -> Phase:
    """out[:, :width] = x[:, :depth] @ matrix.T + bias"""
    pairs = matrix.width // PAIR
    parts = min(pairs, threads * -(-matrix.panels.nbytes // (threads * _BYTES_PER_TASK)))  # as many for each thread
    arguments = phase_arguments(
        _Linear,
        x=x,
        x_stride=x.shape[1],
        panels=matrix.panels,
        panel_bytes=matrix.panels[0].nbytes,
        storage=matrix.storage,
        depth=matrix.depth,
        pairs=pairs,
        parts=parts,
        bias=matrix.bias,
        out=out,
        out_stride=out.shape[1],
    )
    return Phase(linear_kernel, arguments, over, _ROWS_PER_TASK, parts)


class _Embed(NamedTuple):
    panels: Floats
    panel_bytes: int
    storage: int
    depth: int
    out: Floats
    out_stride: int


@Native
def embed_kernel(arguments: int, batch: int, first: int, end: int, part: int, scratch: int) -> None:
    a, tokens = read(_Embed, arguments, 0), read(Batch, batch, 0).tokens
    for row in range(first, end):
        panel = a.panels + tokens[row] // LANES * (a.panel_bytes // 4)
        for i in range(a.depth):
            a.out[row * a.out_stride + i] = panel_element(a.storage, panel, i, tokens[row] % LANES)


def embed(table: Matrix, out: NDArray[np.float32]) -> Phase:
    """out[row] = table[token]. Reading the packed form lets tied embeddings be stored once."""
    arguments = phase_arguments(
        _Embed,
        panels=table.panels,
        panel_bytes=table.panels[0].nbytes,
        storage=table.storage,
        depth=table.depth,
        out=out,
        out_stride=out.shape[1],
    )
    return Phase(embed_kernel, arguments, ROWS, items_per_task=4)
