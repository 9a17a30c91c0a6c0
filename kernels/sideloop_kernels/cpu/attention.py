"""Causal attention over the paged cache, with one code path for prefill and decode.

One layer's cache is [blocks, kv_heads, 2, head_size * block_size]. A block's keys are stored as
[head_size, block_size] and its values as [block_size, head_size], so both are panels for the tiles.

A query's sums run in order of absolute position, and the positions that it may not see add exact zeros.
Its result is therefore the same whichever queries share its span.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native, helper
from .matrix import whole_pairs
from .pointers import Floats, Ints, as_floats, read
from .program import SPANS, Batch, Phase, phase_arguments
from .tiles import FLOAT32, MAX_ROWS, multiply_panel
from .vectors import LANES, exponentiate, largest, padded, whole_vectors

_QUERIES_PER_SPAN = 4 * MAX_ROWS  # each pass over the cache serves this many


@dataclass(frozen=True)
class Heads:
    """The attention heads, and where each kind sits in a row of projections."""

    count: int
    kv_count: int
    size: int

    @property
    def key_offset(self) -> int:
        return whole_pairs(self.count * self.size)

    @property
    def value_offset(self) -> int:
        return self.key_offset + whole_pairs(self.kv_count * self.size)

    @property
    def row_width(self) -> int:
        return self.value_offset + whole_pairs(self.kv_count * self.size)

    @property
    def rows_per_span(self) -> int:
        return max(1, _QUERIES_PER_SPAN * self.kv_count // self.count)


class Span(NamedTuple):
    """Consecutive rows of one sequence, at most `Heads.rows_per_span`."""

    first_row: int
    num_rows: int
    block_table: Ints


class _Attend(NamedTuple):
    qkv: Floats
    qkv_stride: int
    group: int  # query heads for each key-value head
    head_size: int
    window: int
    cache: Floats
    block_stride: int
    block_size: int
    out: Floats
    out_stride: int


@helper
def _multiply(queries: int, depth: int, x: Floats, x_stride: int, panel: Floats, panel_stride: int,
              start: Floats, start_stride: int, out: Floats, out_stride: int) -> None:  # fmt: skip
    for q in range(0, queries, MAX_ROWS):
        multiply_panel(
            FLOAT32,
            min(MAX_ROWS, queries - q),
            depth,
            (x + q * x_stride, x_stride),
            (panel, 4 * panel_stride, 0),
            (start + q * start_stride, start_stride),
            (out + q * out_stride, out_stride),
        )


@helper
def _softmax(scores: Floats, first: int, end: int, width: int) -> float:
    """Turn scores[first:end] into unscaled weights, and the rest of the `width` into zeros. Returns their sum."""
    for i in range(first):
        scores[i] = -math.inf
    for i in range(end, width):
        scores[i] = -math.inf
    total: float = exponentiate(scores, width, largest(scores, width), 1.0, scores)
    return total


@Native
def attend_kernel(arguments: int, batch: int, index: int, end_index: int, kv_head: int, scratch: int) -> None:
    a, rows = read(_Attend, arguments, 0), read(Batch, batch, 0)
    span = read(Span, rows.spans, index)
    size, block_size, count = a.head_size, a.block_size, span.num_rows * a.group
    position = rows.positions[span.first_row]
    start, end = max(0, position + 1 - a.window), position + span.num_rows
    first_block, end_block = start // block_size, (end + block_size - 1) // block_size
    origin = first_block * block_size // LANES * LANES  # scores[0] is this position, so lanes follow positions
    width, size_stride = padded(end - origin), padded(size)
    stride = width + LANES  # a block's last panel may write past its end

    queries = as_floats(scratch)  # [count, size_stride]
    sums = queries + count * size_stride  # [count, size_stride]
    totals = sums + count * size_stride  # [count]
    scores = totals + padded(count)  # [count, stride]
    scale = np.float32(1 / math.sqrt(size))
    for q in range(count):
        query = a.qkv + ((span.first_row + q // a.group) * a.qkv_stride + (kv_head * a.group + q % a.group) * size)
        for i in range(size):
            queries[q * size_stride + i] = query[i] * scale
    for i in range(count * size_stride):
        sums[i] = 0

    head_cache = a.cache + 2 * kv_head * size * block_size
    for block in range(first_block, end_block):
        keys, base = head_cache + span.block_table[block] * a.block_stride, block * block_size
        for slot in range(0, min(block_size, end - base), LANES):
            out = scores + (base + slot - origin)
            _multiply(count, size, queries, size_stride, keys + slot, block_size, sums, size_stride, out, stride)

    for q in range(count):
        seen = position + q // a.group + 1
        totals[q] = _softmax(scores + q * stride, max(0, seen - a.window) - origin, seen - origin, width)

    for block in range(first_block, end_block):
        low, high = max(start, block * block_size), min(end, (block + 1) * block_size)
        values = head_cache + (span.block_table[block] * a.block_stride + (block_size + low % block_size) * size)
        weights = scores + (low - origin)
        for i in range(0, size, LANES):
            _multiply(
                count, high - low, weights, stride, values + i, size, sums + i, size_stride, sums + i, size_stride
            )

    for q in range(count):
        out = a.out + ((span.first_row + q // a.group) * a.out_stride + (kv_head * a.group + q % a.group) * size)
        total = totals[q]
        for i in range(size):
            out[i] = sums[q * size_stride + i] / total


def attend(
    qkv: NDArray[np.float32],
    heads: Heads,
    cache: NDArray[np.float32],
    window: int | None,
    max_length: int,
    out: NDArray[np.float32],
) -> Phase:
    """Attend from each row's queries to the last `window` positions up to its own."""
    group, block_size = heads.count // heads.kv_count, cache.shape[-1] // heads.size
    arguments = phase_arguments(
        _Attend,
        qkv=qkv,
        qkv_stride=qkv.shape[1],
        group=group,
        head_size=heads.size,
        window=window or max_length,
        cache=cache,
        block_stride=cache.strides[0] // 4,
        block_size=block_size,
        out=out,
        out_stride=out.shape[1],
    )
    per_query = 2 * whole_vectors(heads.size) + whole_vectors(max_length) + 2 * LANES
    return Phase(attend_kernel, arguments, SPANS, 1, heads.kv_count, heads.rows_per_span * group * per_query)
