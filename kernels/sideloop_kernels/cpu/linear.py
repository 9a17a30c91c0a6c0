"""The linear layer: tiles over a packed matrix."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .codings import GROUP, Coding
from .decoding import Unpacked, group_bytes, storage_number, unpack
from .jit import Native
from .matrix import PAIR, Matrix
from .panels import LINE_BYTES
from .pointers import Floats, address_of, as_floats, as_ints, read
from .program import GROUPS, ROWS, Group, Phase, phase_arguments, stride_of
from .quantize import quantize
from .records import BLOCK, RECORD_WORDS, block_words
from .target import HOST
from .tiles import UNPACKED_FETCHES, max_rows, multiply
from .vectors import LANES

_ROWS_PER_TASK = 96  # their inputs stay in the L2 cache while panels stream past
_BYTES_PER_TASK = 512 * 1024  # long enough to stream well, short enough to share evenly
_FEWEST_PAIRS = 3  # in a task, for there to be several streams
# How far to prefetch in each stream. With only two, each must reach further to keep memory busy.
_AHEAD, _PAIR_AHEAD = (1024, LINE_BYTES), (3072, LINE_BYTES)


class _Linear(NamedTuple):
    x: Floats
    x_stride: int
    over: int  # the kind of item that the rows are
    panels: Floats
    panel_bytes: int
    depth: int
    pairs: int
    parts: int
    bias: Floats
    out: Floats
    out_stride: int
    groups: int  # the address of `Group` records, or 0 if the items are rows


def _unpacking(coding: Coding | None) -> tuple[int, int, int]:
    """The fewest tiles that gain from unpacking a panel once for them all, the depths to take at a time, and the bytes.

    A pair of panels so deep stays in the L1 cache, and the depths are a multiple of every span.
    """
    if coding and coding.bits < 8:
        tiles, depth = 3, 512
    elif coding and HOST.splits_signs(coding):  # its tile is so short that it would wait for the L2 cache
        tiles, depth = 16, 256
    else:
        return 0, 0, 0
    return tiles, depth, group_bytes(Unpacked(coding)) * depth // GROUP


@functools.cache
def kernel_for(storage: int, coding: Coding | None) -> Native:
    """One for each storage, so that a model compiles only what it needs."""
    tall, quad_rows, octet_rows = (max_rows(storage, panels) for panels in (2, 4, 8))
    fewest_tiles, unpacked_depth, unpacked_bytes = _unpacking(coding)
    unpacks = fewest_tiles > 0
    unpacked, stored_bytes = (storage_number(Unpacked(coding)), group_bytes(coding)) if coding else (0, 0)
    is_coded, splits_signs = coding is not None, int(coding is not None and HOST.splits_signs(coding))

    def linear_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
        a, expert = read(_Linear, arguments, 0), 0
        if a.groups:
            expert, first, end = read(Group, a.groups, first)
        panel, end_panel = part * a.pairs // a.parts * 2, (part + 1) * a.pairs // a.parts * 2
        x_step = block_words(as_ints(forward)[a.over], splits_signs) if is_coded else a.x_stride
        count, panel_floats = end - first, a.panel_bytes // 4
        weights, bias = a.panels + expert * a.pairs * 2 * panel_floats, a.bias + expert * a.pairs * PAIR

        def stream(width: int, panel: int) -> int:
            """A few rows are bound by memory, which likes several long streams: a panel from each stretch."""
            length, x = (end_panel - panel) // width, (a.x + first * a.x_stride, x_step)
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

        def unpack_for_all_tiles(p: int) -> None:
            """Each tile would otherwise decode the same codes again."""
            for depth in range(0, a.depth, unpacked_depth):
                length = min(unpacked_depth, a.depth - depth)
                source = weights + (p * panel_floats + depth // GROUP * stored_bytes // 4)
                for i in range(2):
                    unpack(storage, source + i * half * panel_floats, length, as_floats(scratch + i * unpacked_bytes))
                panels, size = (
                    (as_floats(scratch), half * a.panel_bytes, unpacked_bytes),
                    length // GROUP * stored_bytes,
                )
                for tile in range(tiles):
                    row, end_row = first + tile * count // tiles, first + (tile + 1) * count // tiles
                    x = (a.x + (row * a.x_stride + depth // BLOCK * x_step), x_step)
                    out = (a.out + (row * a.out_stride + p * LANES), a.out_stride, half * LANES)
                    start = (out[0], out[1]) if depth else (bias + p * LANES, np.int64(0))
                    share = address_of(source) - scratch + size + tile * size // tiles
                    ahead = (share, stored_bytes // (tiles * UNPACKED_FETCHES) + 1)
                    multiply(unpacked, 2, end_row - row, length, x, panels, ahead, start, out)

        for p in range(panel, panel + half):
            if unpacks:  # noqa: SIM102 - Numba drops only a branch on a lone constant
                if tiles >= fewest_tiles:
                    unpack_for_all_tiles(p)
                    continue
            panels, ahead = (weights + p * panel_floats, LINE_BYTES, half * a.panel_bytes), _PAIR_AHEAD
            for tile in range(tiles):
                row, end_row = first + tile * count // tiles, first + (tile + 1) * count // tiles
                x = (a.x + row * a.x_stride, x_step)
                out = (a.out + (row * a.out_stride + p * LANES), a.out_stride, half * LANES)
                if tiles > 1:  # each fetches its share of the next panels, so that memory is busy all the while
                    ahead = (a.panel_bytes + tile * a.panel_bytes // tiles, (LINE_BYTES + tiles - 1) // tiles)
                multiply(storage, 2, end_row - row, a.depth, x, panels, ahead, (bias + p * LANES, 0), out)

    linear_kernel.__name__ += f"{storage}"
    return Native(linear_kernel)


def linear(
    x: NDArray[np.float32],
    matrix: Matrix,
    out: NDArray[np.float32],
    threads: int,
    rounded: NDArray[np.float32],
    over: int = ROWS,
    groups: NDArray[np.int64] | None = None,
) -> list[Phase]:
    """out[:, :width] = x[:, :depth] @ matrix.T + bias. For a coded matrix, `rounded` takes x in 8 bits first.

    `groups` has room for a `Group` for each expert, and the matrix then holds theirs one after another.
    """
    coding = matrix.coding
    before = [quantize(x, matrix.depth, rounded, coding, over, matrix.order, groups)] if coding else []
    experts = 1 if groups is None else len(groups)
    x, pairs, size = rounded if before else x, matrix.width // PAIR // experts, matrix.panels.nbytes // experts
    each = min(-(-size // (threads * _BYTES_PER_TASK)), max(1, pairs // (threads * _FEWEST_PAIRS)))
    parts = min(pairs, threads * each)
    arguments = phase_arguments(
        _Linear,
        x=x,
        x_stride=RECORD_WORDS if before else stride_of(x),
        over=over,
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
    scratch_floats = 2 * _unpacking(coding)[-1] // 4
    return [*before, Phase(kernel_for(matrix.storage, coding), arguments, *items, parts, scratch_floats)]
