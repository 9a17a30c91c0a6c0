"""Causal attention over the paged cache, with one code path for prefill and decode.

One layer's cache is [blocks, kv_heads, 2, head_size * block_size]. A block's keys are stored as
[head_size, block_size] and its values as [block_size, head_size], so both are panels for the tiles. They are
float32 or float16.

Positions are cut into segments at fixed multiples. A query attends to each segment alone, which gives a partial
result, and those are merged in order. Within a segment, sums run by position, and the positions that a query may not
see add exact zeros. Its result is therefore the same whichever queries share its span, and whichever thread took
each segment.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native, helper
from .matrix import PAIR, whole_pairs
from .panels import FLOAT16_ROWS, FLOAT32, LINE_BYTES
from .pointers import Floats, Ints, address_of, as_floats, as_ints, prefetch, read
from .program import SPANS, SPLIT_SPANS, ForwardPass, Phase, phase_arguments
from .tiles import MAX_ROWS, PIECE_WORDS, max_rows, multiply, multiply_pieces
from .vectors import (
    LANES,
    exp,
    exponentiate,
    largest,
    load,
    maximum,
    padded,
    soft_cap,
    splat,
    store,
    times_sigmoid,
    whole_vectors,
)

SEGMENT = 256  # its keys and values stay in the L2 cache while every tile of a span reads them
WHOLE = -1
_QUERIES_PER_SPAN = 96  # each pass over the cache serves this many
_SCORES_STRIDE = SEGMENT + LANES  # a block's last panel may write past its end
_PIECES_FLOATS = 2 * PIECE_WORDS * SEGMENT
_SHORT = max_rows(FLOAT32, 4)


@dataclass(frozen=True)
class Heads:
    """The attention heads, and where each kind sits in a row of projections."""

    count: int
    kv_count: int
    size: int
    gated: bool = False  # each head's queries are followed by as many gates, for its outputs
    projected: int = 3  # of queries, keys and values. With 2 the keys serve as values, and with 1 another layer's do

    @property
    def query_stride(self) -> int:
        return self.size * (1 + self.gated)

    @property
    def key_offset(self) -> int:
        return whole_pairs(self.count * self.query_stride)

    @property
    def value_offset(self) -> int:
        return self.key_offset + whole_pairs(self.kv_count * self.size) * (self.projected == 3)

    @property
    def rows_per_span(self) -> int:
        return max(1, _QUERIES_PER_SPAN * self.kv_count // self.count)

    @property
    def partial_shape(self) -> tuple[int, int, int]:
        """Of a span's results for one segment. A query has its sums, and then a vector each for total and peak."""
        queries = self.rows_per_span * self.count // self.kv_count
        return self.kv_count, queries, whole_vectors(self.size) + 2 * LANES


class LayerCache(NamedTuple):
    blocks: NDArray[Any]
    windowed: bool = False  # it is reached through a pass's window tables

    def fields(self, heads: Heads) -> dict[str, Any]:
        return {
            "cache": self.blocks,
            "windowed": self.windowed,
            "item_bytes": self.blocks.itemsize,
            "block_bytes": self.blocks.strides[0],
            "block_size": self.blocks.shape[-1] // heads.size,
        }


class Span(NamedTuple):
    """Consecutive rows of one sequence, at most `Heads.rows_per_span`, to attend to all segments or to some."""

    first_row: int
    num_rows: int
    block_table: Ints
    window_table: Ints
    segment: int = WHOLE
    end_segment: int = 0
    partial: int = 0  # where the first segment's results go, and the others' follow


class SplitSpan(NamedTuple):
    """Rows whose segments are dealt out to several spans, so that a long context can be shared among threads."""

    first_row: int
    num_rows: int
    first_partial: int
    num_partials: int


class _Attend(NamedTuple):
    qkv: Floats
    qkv_stride: int
    kv_heads: int
    group: int  # query heads for each key-value head
    head_size: int
    query_stride: int
    scale: float
    softcap: float  # or 0
    sinks: Floats  # [heads] or none
    window: int
    cache: int
    windowed: int
    item_bytes: int
    block_bytes: int
    block_size: int
    partials: Floats
    partial_stride: int  # for one head
    state_stride: int  # for one query
    out: Floats
    out_stride: int


@helper
def _step(a: _Attend, index: int, slot: int, count: int) -> tuple[int, int]:
    """Move on by up to `count` positions, within the block at this index of a table or to the start of the next."""
    return (index, slot + count) if slot + count < a.block_size else (index + 1, 0)


@helper
def _fetch_keys(a: _Attend, cache: int, table: Ints, low: int, high: int) -> None:
    """Blocks lie too far apart for the processor to foresee the next."""
    for index in range(low // a.block_size, (high + a.block_size - 1) // a.block_size):
        for offset in range(0, a.item_bytes * a.block_size * a.head_size, LINE_BYTES):
            prefetch(cache + table[index] * a.block_bytes + offset)


@helper
def _score(storage: int, a: _Attend, cache: int, table: Ints, low: int, high: int, count: int, queries: Floats,
           zeros: Floats, scores: Floats) -> None:  # fmt: skip
    """scores[:count, low:high] = queries @ keys. Meanwhile the same blocks' values are fetched."""
    x, line = (queries, padded(a.head_size)), a.item_bytes * a.block_size
    ahead = (line * a.head_size, line)
    index, slot = divmod(low, a.block_size)
    while low < high:
        keys, out = cache + table[index] * a.block_bytes + a.item_bytes * slot, (scores + low, _SCORES_STRIDE, LANES)
        done = min(LANES, a.block_size - slot)
        low, (index, slot) = low + done, _step(a, index, slot, LANES)
        if done == LANES and low < high:
            pair = (as_floats(keys), line, cache + table[index] * a.block_bytes + a.item_bytes * slot - keys)
            low, (index, slot) = low + min(LANES, a.block_size - slot), _step(a, index, slot, LANES)
            multiply(storage, 2, count, a.head_size, x, pair, ahead, (zeros, 0), out)
        else:
            multiply(storage, 1, count, a.head_size, x, (as_floats(keys), line, 0), ahead, (zeros, 0), out)


@helper
def _softmax(scores: Floats, first: int, end: int, width: int, state: Floats) -> None:
    """Turn scores[first:end] into unscaled weights, and the rest of the `width` into zeros. Note total and peak."""
    for i in range(min(first, width)):
        scores[i] = -math.inf
    for i in range(max(end, 0), width):
        scores[i] = -math.inf
    peak: Any = largest(scores, width) if max(first, 0) < min(end, width) else np.float32(0)
    store(state, splat(exponentiate(scores, width, peak, 1.0, scores)))
    store(state + LANES, splat(peak))


@helper
def _list_values(a: _Attend, cache: int, table: Ints, low: int, high: int, end_position: int, pieces: Floats) -> int:
    """Write a piece for each block's values, which fetches the keys that come a segment later. Return their number."""
    words, row_bytes, count = as_ints(address_of(pieces)), a.item_bytes * a.head_size, 0
    index, slot = divmod(low, a.block_size)
    further, last = SEGMENT // a.block_size, (end_position - 1) // a.block_size
    while low < high:
        piece, depth = words + PIECE_WORDS * count, min(a.block_size - slot, high - low)
        later = table[index + further] if index + further <= last else table[index]
        piece[0], piece[1] = cache + table[index] * a.block_bytes + (a.block_size + slot) * row_bytes, depth
        piece[2], piece[3] = low, (later - table[index]) * a.block_bytes - a.block_size * row_bytes
        low, index, slot, count = low + depth, index + 1, 0, count + 1
    return count


@helper
def _mix(storage: int, a: _Attend, count: int, weights: Floats, zeros: Floats, pieces: Floats, num_pieces: int,
         partial: Floats) -> None:  # fmt: skip
    """partial[:count] = weights @ values"""
    words, size, column = as_ints(address_of(pieces)), a.head_size, 0
    x, layout = (weights, _SCORES_STRIDE), (pieces, a.item_bytes * size, a.item_bytes * LANES)
    ahead = (0, a.item_bytes * size)
    while column < size:
        out, left = (partial + column, a.state_stride, LANES), size - column
        if count <= _SHORT and left >= 2 * PAIR:
            multiply_pieces(storage, 4, count, num_pieces, x, layout, ahead, (zeros, 0), out)
            done = 2 * PAIR
        elif left > LANES:
            multiply_pieces(storage, 2, count, num_pieces, x, layout, ahead, (zeros, 0), out)
            done = PAIR
        else:
            multiply_pieces(storage, 1, count, num_pieces, x, layout, ahead, (zeros, 0), out)
            done = LANES
        column += done
        for i in range(num_pieces):
            words[PIECE_WORDS * i] += a.item_bytes * done


@helper
def _merge(state: Floats, partial: Floats, size: int) -> None:
    """A total of zero marks a result of no positions."""
    if partial[size] == 0:
        return
    if state[size] == 0:
        for i in range(0, size + 2 * LANES, LANES):
            store(state + i, load(partial + i))
        return
    old, new = load(state + (size + LANES)), load(partial + (size + LANES))
    peak = maximum(old, new)
    old, new = exp(old - peak), exp(new - peak)
    for i in range(0, size + LANES, LANES):
        store(state + i, load(state + i) * old + load(partial + i) * new)
    store(state + (size + LANES), peak)


@helper
def _write(a: _Attend, first_row: int, kv_head: int, query: int, state: Floats) -> None:
    row, head, size = first_row + query // a.group, kv_head * a.group + query % a.group, padded(a.head_size)
    total = state[size]
    if address_of(a.sinks):
        total += np.float32(math.exp(np.float64(a.sinks[head] - state[size + LANES])))
    if a.query_stride > a.head_size:
        gates = a.qkv + (row * a.qkv_stride + head * a.query_stride + a.head_size)
        for i in range(0, size, LANES):
            store(state + i, times_sigmoid(load(state + i), load(gates + i)))
    out, inverse = a.out + (row * a.out_stride + head * a.head_size), np.float32(1) / total
    for i in range(a.head_size):
        out[i] = state[i] * inverse


@helper
def _attend(storage: int, arguments: int, forward: int, index: int, kv_head: int, scratch: int) -> None:
    """`storage` is a constant."""
    a, rows = read(_Attend, arguments, 0), read(ForwardPass, forward, 0)
    span = read(Span, rows.spans, index)
    size, count, position = padded(a.head_size), span.num_rows * a.group, rows.positions[span.first_row]
    cache, horizons = a.cache + 2 * kv_head * a.head_size * a.block_size * a.item_bytes, rows.horizons + span.first_row
    table = span.window_table if a.windowed else span.block_table

    zeros = as_floats(scratch)  # [2 * PAIR]
    pieces = zeros + 2 * PAIR
    scores = pieces + _PIECES_FLOATS  # [MAX_ROWS, _SCORES_STRIDE]
    partial = scores + MAX_ROWS * _SCORES_STRIDE  # [MAX_ROWS, state_stride]
    queries = partial + MAX_ROWS * a.state_stride  # [count, size]
    states = queries + count * size  # [count, state_stride]
    first_segment, end_segment = max(0, position + 1 - a.window) // SEGMENT, horizons[span.num_rows - 1] // SEGMENT + 1
    if span.segment != WHOLE:
        first_segment, end_segment = span.segment, span.end_segment
    end_position = min(end_segment * SEGMENT, horizons[span.num_rows - 1] + 1)
    first_position = max(first_segment * SEGMENT, position + 1 - a.window)
    _fetch_keys(a, cache, table, first_position, min(first_position + SEGMENT, end_position))

    for i in range(2 * PAIR):
        zeros[i] = 0
    scale = splat(a.scale)
    for q in range(count):
        head = kv_head * a.group + q % a.group
        query = a.qkv + ((span.first_row + q // a.group) * a.qkv_stride + head * a.query_stride)
        for i in range(0, size, LANES):
            store(queries + (q * size + i), load(query + i) * scale)

    tiles = (count + MAX_ROWS - 1) // MAX_ROWS
    for segment in range(first_segment, end_segment):
        if span.segment != WHOLE:
            states = a.partials + ((span.partial + segment - first_segment) * a.kv_heads + kv_head) * a.partial_stride
        if span.segment != WHOLE or segment == first_segment:
            for q in range(count):
                states[q * a.state_stride + size] = 0
        for tile in range(tiles):
            first, end = tile * count // tiles, (tile + 1) * count // tiles
            low = max(segment * SEGMENT, position + first // a.group + 1 - a.window)
            high = min((segment + 1) * SEGMENT, horizons[(end - 1) // a.group] + 1)
            if low >= high:
                continue
            origin = low // LANES * LANES  # scores[0] is this position, so lanes follow positions
            _score(storage, a, cache, table, low, high, end - first, queries + first * size, zeros, scores + -origin)
            for q in range(end - first):
                row = (first + q) // a.group
                visible = max(low, position + row + 1 - a.window) - origin, min(high, horizons[row] + 1) - origin
                if a.softcap:
                    soft_cap(scores + q * _SCORES_STRIDE, padded(high - origin), a.softcap)
                state = partial + (q * a.state_stride + size)
                _softmax(scores + q * _SCORES_STRIDE, visible[0], visible[1], padded(high - origin), state)
            num_pieces = _list_values(a, cache, table, low, high, end_position, pieces)
            _mix(storage, a, end - first, scores + -origin, zeros, pieces, num_pieces, partial)
            for q in range(end - first):
                _merge(states + (first + q) * a.state_stride, partial + q * a.state_stride, size)

    if span.segment == WHOLE:
        for q in range(count):
            _write(a, span.first_row, kv_head, q, states + q * a.state_stride)


@Native
def attend_kernel(arguments: int, forward: int, index: int, end_index: int, kv_head: int, scratch: int) -> None:
    _attend(FLOAT32, arguments, forward, index, kv_head, scratch)


@Native
def attend_halves_kernel(arguments: int, forward: int, index: int, end_index: int, kv_head: int, scratch: int) -> None:
    _attend(FLOAT16_ROWS, arguments, forward, index, kv_head, scratch)


@Native
def gather_kernel(arguments: int, forward: int, index: int, end_index: int, kv_head: int, scratch: int) -> None:
    a, split = read(_Attend, arguments, 0), read(SplitSpan, read(ForwardPass, forward, 0).split_spans, index)
    states = a.partials + (split.first_partial * a.kv_heads + kv_head) * a.partial_stride
    for later in range(1, split.num_partials):
        for q in range(split.num_rows * a.group):
            state = states + q * a.state_stride
            _merge(state, state + later * a.kv_heads * a.partial_stride, padded(a.head_size))
    for q in range(split.num_rows * a.group):
        _write(a, split.first_row, kv_head, q, states + q * a.state_stride)


def attend(
    qkv: NDArray[np.float32],
    heads: Heads,
    cache: LayerCache,
    scale: float,
    window: int | None,
    partials: NDArray[np.float32],
    out: NDArray[np.float32],
    *,
    softcap: float | None = None,
    sinks: NDArray[np.float32] | None = None,
) -> list[Phase]:
    """Attend from each row's queries to the last `window` positions up to its own, and on to its horizon.

    `partials` is [the most that a pass's split spans have, *heads.partial_shape].
    """
    _, queries, state_stride = heads.partial_shape
    arguments = phase_arguments(
        _Attend,
        qkv=qkv,
        qkv_stride=qkv.shape[1],
        kv_heads=heads.kv_count,
        group=heads.count // heads.kv_count,
        head_size=heads.size,
        query_stride=heads.query_stride,
        scale=scale,
        softcap=softcap or 0,
        sinks=0 if sinks is None else sinks,
        window=window or 2**62,
        **cache.fields(heads),
        partials=partials,
        partial_stride=queries * state_stride,
        state_stride=state_stride,
        out=out,
        out_stride=out.shape[1],
    )
    scratch = 2 * PAIR + _PIECES_FLOATS + MAX_ROWS * (_SCORES_STRIDE + state_stride) + 2 * queries * state_stride
    return [
        Phase(
            attend_kernel if cache.blocks.dtype == np.float32 else attend_halves_kernel,
            arguments,
            SPANS,
            1,
            heads.kv_count,
            scratch,
        ),
        Phase(gather_kernel, arguments, SPLIT_SPANS, 1, heads.kv_count),
    ]
