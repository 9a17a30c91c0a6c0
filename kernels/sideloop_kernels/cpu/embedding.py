"""Looking tokens up in a packed matrix, which lets tied embeddings be stored once."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .codings import GROUP, Coding
from .decoding import QUADS, Unpacked, group_bytes, num_factors, unpack
from .jit import Native, helper
from .matrix import Matrix
from .panels import panel_element
from .pointers import Floats, address_of, as_floats, read
from .program import ROWS, ForwardPass, Phase, phase_arguments
from .target import HOST
from .vectors import LANES


class _Embed(NamedTuple):
    panels: Floats
    panel_bytes: int
    storage: int
    size: int
    depth: int
    scale: float
    given_scale: float
    out: Floats
    out_stride: int


@helper
def _copy_given(a: _Embed, rows: ForwardPass, row: int) -> bool:
    if not address_of(rows.given) or not rows.given[row]:
        return False
    for i in range(a.size):
        a.out[row * a.out_stride + i] = as_floats(rows.given[row])[i] * np.float32(a.given_scale)
    return True


@Native
def embed_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a, rows = read(_Embed, arguments, 0), read(ForwardPass, forward, 0)
    for row in range(first, end):
        if not _copy_given(a, rows, row):
            panel, lane = a.panels + rows.tokens[row] // LANES * (a.panel_bytes // 4), rows.tokens[row] % LANES
            for i in range(a.size):
                a.out[row * a.out_stride + i] = panel_element(a.storage, panel, i, lane) * np.float32(a.scale)


@functools.cache
def coded_kernel(storage: int, coding: Coding) -> Native:
    factors, zero, has_offset, group = num_factors(coding), HOST.zero(coding), bool(coding.offset), coding.group

    def embed_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
        a, rows = read(_Embed, arguments, 0), read(ForwardPass, forward, 0)
        for row in range(first, end):
            if _copy_given(a, rows, row):
                continue
            unpack(storage, a.panels + rows.tokens[row] // LANES * (a.panel_bytes // 4), a.depth, as_floats(scratch))
            for i in range(a.size):
                lines = as_floats(scratch) + (i // GROUP * (factors + QUADS) * LANES + rows.tokens[row] % LANES)
                word = np.float32(lines[(factors + i % GROUP // 4) * LANES]).view(np.int32)
                value = np.float32(np.int8((word >> i % 4 * 8) - zero)) * lines[i % GROUP // group * LANES]
                a.out[row * a.out_stride + i] = (value + lines[LANES] if has_offset else value) * np.float32(a.scale)

    embed_kernel.__name__ += f"{storage}"
    return Native(embed_kernel)


def embed(table: Matrix, out: NDArray[np.float32], scale: float = 1.0, given_scale: float = 1.0) -> Phase:
    """out[row] = table[token] * scale, or the row's given embedding * given_scale."""
    arguments = phase_arguments(
        _Embed,
        panels=table.panels,
        panel_bytes=table.panels[0].nbytes,
        storage=table.storage,
        size=table.inputs,
        depth=table.depth,
        scale=scale,
        given_scale=given_scale,
        out=out,
        out_stride=out.shape[1],
    )
    if table.coding is None:
        return Phase(embed_kernel, arguments, ROWS, items_per_task=4)
    scratch_floats = table.depth // GROUP * group_bytes(Unpacked(table.coding)) // 4
    return Phase(coded_kernel(table.storage, table.coding), arguments, ROWS, 4, scratch_floats=scratch_floats)
