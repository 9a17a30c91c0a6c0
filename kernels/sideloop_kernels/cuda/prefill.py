"""Attention for tiles: runs of one sequence's rows, which share each key that is loaded."""

from __future__ import annotations

import triton
import triton.language as tl

from .softmax import LOG2_E, attend_to_range, first_visible


@triton.jit(
    do_not_specialize=["window", "chunk"],
    do_not_specialize_on_alignment=["sinks", "tiles", "positions", "table_starts", "tables"],
)
def prefill_kernel(
    output: tl.tensor,
    sinks: tl.tensor,  # or None
    tiles: tl.tensor,
    queries: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    column_stride: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    PARTS: tl.constexpr,  # programs that share a tile
    GROUP: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The grid is [tiles * PARTS, kv_heads]. A tile's queries are numbered by row, then by head within the group."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # later rows see more keys, so they start first
    kv_head = tl.program_id(1).to(tl.int64)
    tile = tiles + program // PARTS * 2
    first_row = tl.load(tile)
    count = tl.load(tile + 1).to(tl.int32) * GROUP
    first = program % PARTS * QUERIES
    if first >= count:
        return

    live = first + tl.arange(0, QUERIES) < count
    numbers = tl.minimum(first + tl.arange(0, QUERIES), count - 1)  # so spare lanes widen no range
    rows = first_row + numbers // GROUP
    heads = kv_head * GROUP + numbers % GROUP
    newest = tl.load(positions + rows).to(tl.int32)
    oldest = first_visible(newest, window, chunk)

    mean, log_weight = attend_to_range(
        queries + rows * row_stride + heads * head_stride,
        column_stride,
        live,
        oldest,
        newest,
        cache + kv_head * HEAD_STRIDE,
        tables + tl.load(table_starts + first_row),
        tl.min(oldest, 0),
        tl.max(newest, 0) + 1,
        scale,
        SOFTCAP,
        BLOCK_SIZE,
        SLOT_STRIDE,
        KEY_SIZE,
        VALUE_SIZE,
        KEY_WIDTH,
        VALUE_WIDTH,
        QUERIES,
        KEYS,
    )
    if sinks is not None:
        sink = tl.load(sinks + heads).to(tl.float32) * LOG2_E
        peak = tl.maximum(log_weight, sink)
        weight = tl.exp2(log_weight - peak)
        mean *= (weight / (weight + tl.exp2(sink - peak)))[:, None]

    places = (rows * tl.num_programs(1) * GROUP + heads)[:, None] * VALUE_SIZE
    columns = tl.arange(0, VALUE_WIDTH)[None, :]
    tl.store(output + places + columns, mean.to(output.dtype.element_ty), mask=live[:, None] & (columns < VALUE_SIZE))
