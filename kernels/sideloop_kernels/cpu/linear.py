"""Kernels that read a packed matrix: the linear layer and the embedding lookup."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native
from .matrix import PAIR, Matrix
from .panels import INT8, LINE_BYTES, STORAGES, panel_element
from .pointers import Floats, read
from .program import ROWS, Batch, Phase, phase_arguments
from .quantize import quantize
from .tiles import max_rows, multiply
from .vectors import LANES
import os
_ROWS_PER_TASK = int(os.environ.get("RPT", 96))  # their inputs stay in the L2 cache while panels stream past
_BYTES_PER_TASK = int(os.environ.get("BPT", 512)) * 1024  # long enough to stream well, short enough to share evenly


class _Linear(NamedTuple):
    x: Floats
    x_stride: int
    panels: Floats
    panel_bytes: int
    depth: int
    pairs: int
    parts: int
    bias: Floats
    out: Floats
    out_stride: int
    near: int
    quads: int


def _linear_kernel(storage: int) -> Native:
    """One for each storage, so that a model compiles only what it needs."""
    tall, short = max_rows(storage, 2), max_rows(storage, 4)

    def linear_kernel(arguments: int, batch: int, first: int, end: int, part: int, scratch: int) -> None:
        a = read(_Linear, arguments, 0)
        column, end_column = part * a.pairs // a.parts * PAIR, (part + 1) * a.pairs // a.parts * PAIR
        count = end - first
        tiles = (count + tall - 1) // tall
        while column < end_column:
            panels = (a.panels + column // LANES * (a.panel_bytes // 4), LINE_BYTES, a.panel_bytes)
            bias = (a.bias + column, 0)
            if a.quads and count <= short and end_column - column >= 2 * PAIR:  # bound by memory, which likes more streams
                x, out = (a.x + first * a.x_stride, a.x_stride), (a.out + (first * a.out_stride + column), a.out_stride)
                multiply(storage, 4, count, a.depth, x, panels, (a.near if a.near else 4 * a.panel_bytes, LINE_BYTES), bias, out)
                column += 2 * PAIR
                continue
            for tile in range(tiles):
                row, end_row = first + tile * count // tiles, first + (tile + 1) * count // tiles
                x, out = (a.x + row * a.x_stride, a.x_stride), (a.out + (row * a.out_stride + column), a.out_stride)
                # Each tile fetches its share of the next pair, so that memory is busy all the while.
                ahead = (2 * a.panel_bytes + tile * a.panel_bytes // tiles, (LINE_BYTES + tiles - 1) // tiles)
                if tiles == 1 and a.near:
                    ahead = (a.near, LINE_BYTES)
                multiply(storage, 2, end_row - row, a.depth, x, panels, ahead, bias, out)
            column += PAIR

    linear_kernel.__name__ += f"_{storage}_{os.environ.get('LOC', 2)}"
    return Native(linear_kernel)


LINEAR_KERNELS = {storage: _linear_kernel(storage) for storage in STORAGES}


def linear(
    x: NDArray[np.float32],
    matrix: Matrix,
    out: NDArray[np.float32],
    threads: int,
    rounded: NDArray[np.float32],
    over: int = ROWS,
) -> list[Phase]:
    """out[:, :width] = x[:, :depth] @ matrix.T + bias. For an int8 matrix, `rounded` takes x in 8 bits first."""
    before = [quantize(x, matrix.depth, rounded, over)] if matrix.storage == INT8 else []
    x, pairs = rounded if before else x, matrix.width // PAIR
    parts = min(pairs, threads * -(-matrix.panels.nbytes // (threads * _BYTES_PER_TASK)))  # as many for each thread
    arguments = phase_arguments(
        _Linear,
        x=x,
        x_stride=x.strides[0] // 4,
        panels=matrix.panels,
        panel_bytes=matrix.panels[0].nbytes,
        depth=matrix.depth,
        pairs=pairs,
        parts=parts,
        bias=matrix.bias,
        out=out,
        out_stride=out.strides[0] // 4,
        near=int(os.environ.get("NEAR", 0)),
        quads=int(os.environ.get("QUADS", 1)),
    )
    return [*before, Phase(LINEAR_KERNELS[matrix.storage], arguments, over, _ROWS_PER_TASK, parts)]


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
