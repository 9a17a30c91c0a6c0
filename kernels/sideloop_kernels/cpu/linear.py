"""Kernels that read a packed matrix: the linear layer and the embedding lookup."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native
from .matrix import PAIR, Matrix
from .panels import INT8, LINE_BYTES, STORAGES, panel_element
from .pointers import Floats, address_of, as_floats, read
from .program import GROUPS, ROWS, ForwardPass, Phase, phase_arguments, stride_of
from .quantize import quantize
from .tiles import max_rows, multiply
from .vectors import LANES

_ROWS_PER_TASK = 96  # their inputs stay in the L2 cache while panels stream past
_BYTES_PER_TASK = 512 * 1024  # long enough to stream well, short enough to share evenly
_FEWEST_PAIRS = 3  # in a task, for there to be several streams
# How far to prefetch in each stream. With only two, each must reach further to keep memory busy.
_AHEAD, _PAIR_AHEAD = (1024, LINE_BYTES), (3072, LINE_BYTES)


class _Linear(NamedTuple):
    x: Floats
    x_stride: int
    x_step: int  # the stride that a tile takes
    panels: Floats
    panel_bytes: int
    depth: int
    pairs: int
    parts: int
    bias: Floats
    out: Floats
    out_stride: int
    groups: int  # the address of `Group` records, or 0 if the items are rows


class Group(NamedTuple):
    """Consecutive rows that all go through one expert."""

    expert: int
    first_row: int
    end_row: int


def _linear_kernel(storage: int) -> Native:
    """One for each storage, so that a model compiles only what it needs."""
    tall, quad_rows, octet_rows = (max_rows(storage, panels) for panels in (2, 4, 8))

    def linear_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
        a, expert = read(_Linear, arguments, 0), 0
        if a.groups:
            expert, first, end = read(Group, a.groups, first)
        panel, end_panel = part * a.pairs // a.parts * 2, (part + 1) * a.pairs // a.parts * 2
        count, panel_floats = end - first, a.panel_bytes // 4
        weights, bias = a.panels + expert * a.pairs * 2 * panel_floats, a.bias + expert * a.pairs * PAIR

        def stream(width: int, panel: int) -> int:
            """A few rows are bound by memory, which likes several long streams: a panel from each stretch."""
            length, x = (end_panel - panel) // width, (a.x + first * a.x_stride, a.x_step)
            for p in range(panel, panel + length):
                panels = (weights + p * panel_floats, LINE_BYTES, length * a.panel_bytes)
                out = (a.out + (first * a.out_stride + p * LANES), a.out_stride, length * LANES)
                multiply(storage, width, count, a.depth, x, panels, _AHEAD, (bias + p * LANES, 0), out)
            return panel + width * length

        if count <= octet_rows:
            panel = stream(6, stream(8, panel))
        if count <= quad_rows:
            panel = stream(4, panel)
        half, tiles = (end_panel - panel) // 2, (count + tall - 1) // tall
        for p in range(panel, panel + half):
            panels, ahead = (weights + p * panel_floats, LINE_BYTES, half * a.panel_bytes), _PAIR_AHEAD
            for tile in range(tiles):
                row, end_row = first + tile * count // tiles, first + (tile + 1) * count // tiles
                x = (a.x + row * a.x_stride, a.x_step)
                out = (a.out + (row * a.out_stride + p * LANES), a.out_stride, half * LANES)
                if tiles > 1:  # each fetches its share of the next panels, so that memory is busy all the while
                    ahead = (a.panel_bytes + tile * a.panel_bytes // tiles, (LINE_BYTES + tiles - 1) // tiles)
                multiply(storage, 2, end_row - row, a.depth, x, panels, ahead, (bias + p * LANES, 0), out)

    linear_kernel.__name__ += f"{storage}"
    return Native(linear_kernel)


LINEAR_KERNELS = {storage: _linear_kernel(storage) for storage in STORAGES}


def linear(
    x: NDArray[np.float32],
    matrix: Matrix,
    out: NDArray[np.float32],
    threads: int,
    rounded: NDArray[np.float32],
    over: int = ROWS,
    groups: NDArray[np.int64] | None = None,
) -> list[Phase]:
    """out[:, :width] = x[:, :depth] @ matrix.T + bias. For an int8 matrix, `rounded` takes x in 8 bits first.

    `groups` has room for a `Group` for each expert, and the matrix then holds theirs one after another.
    """
    before = [quantize(x, matrix.depth, rounded, over)] if matrix.storage == INT8 else []
    experts = 1 if groups is None else len(groups)
    x, pairs, size = rounded if before else x, matrix.width // PAIR // experts, matrix.panels.nbytes // experts
    each = min(-(-size // (threads * _BYTES_PER_TASK)), max(1, pairs // (threads * _FEWEST_PAIRS)))
    parts = min(pairs, threads * each)
    arguments = phase_arguments(
        _Linear,
        x=x,
        x_stride=stride_of(x),
        x_step=x.strides[1 if before else 0] // 4,
        panels=matrix.panels,
        panel_bytes=matrix.panels[0].nbytes,
        depth=matrix.depth,
        pairs=pairs,
        parts=parts,
        bias=matrix.bias,
        out=out,
        out_stride=stride_of(out),
        groups=0 if groups is None else groups,
    )
    items = (over, _ROWS_PER_TASK) if groups is None else (GROUPS, 1)
    return [*before, Phase(LINEAR_KERNELS[matrix.storage], arguments, *items, parts)]


class _Embed(NamedTuple):
    panels: Floats
    panel_bytes: int
    storage: int
    size: int
    scale: float
    given_scale: float
    out: Floats
    out_stride: int


@Native
def embed_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a, rows = read(_Embed, arguments, 0), read(ForwardPass, forward, 0)
    tokens, scale = rows.tokens, np.float32(a.scale)
    for row in range(first, end):
        if address_of(rows.given) and rows.given[row]:
            for i in range(a.size):
                a.out[row * a.out_stride + i] = as_floats(rows.given[row])[i] * np.float32(a.given_scale)
            continue
        panel = a.panels + tokens[row] // LANES * (a.panel_bytes // 4)
        for i in range(a.size):
            a.out[row * a.out_stride + i] = panel_element(a.storage, panel, i, tokens[row] % LANES) * scale


def embed(table: Matrix, out: NDArray[np.float32], scale: float = 1.0, given_scale: float = 1.0) -> Phase:
    """out[row] = table[token] * scale, or the row's given embedding * given_scale.

    Reading the packed form lets tied embeddings be stored once.
    """
    arguments = phase_arguments(
        _Embed,
        panels=table.panels,
        panel_bytes=table.panels[0].nbytes,
        storage=table.storage,
        size=table.inputs,
        scale=scale,
        given_scale=given_scale,
        out=out,
        out_stride=out.shape[1],
    )
    return Phase(embed_kernel, arguments, ROWS, items_per_task=4)
