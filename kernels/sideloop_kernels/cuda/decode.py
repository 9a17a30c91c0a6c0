"""Attention for rows that are their sequence's only one: split along the sequence to fill the chip, then merged."""

from __future__ import annotations

import triton
import triton.language as tl

from .softmax import LOG2_E, attend_to_range, first_visible


@triton.jit(
    do_not_specialize=["window", "chunk"],
    do_not_specialize_on_alignment=["slots", "positions", "table_starts", "tables"],
)
def decode_kernel(
    means: tl.tensor,  # [rows, heads, splits, VALUE_SIZE]
    log_weights: tl.tensor,  # [rows, heads, splits]
    slots: tl.tensor,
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
    PARTS: tl.constexpr,  # programs that share a group: one, unless the group is larger than QUERIES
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
    """The grid is [rows * PARTS, kv_heads, splits]."""
    row = (tl.program_id(0) // PARTS).to(tl.int64)
    kv_head = tl.program_id(1).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    members = tl.program_id(0) % PARTS * QUERIES + tl.arange(0, QUERIES)
    heads = kv_head * GROUP + members
    live = members < GROUP

    position = tl.load(positions + row).to(tl.int32)
    oldest = first_visible(position, window, chunk)
    end = tl.where(tl.load(slots + row) < 0, oldest, position + 1)  # padding reads nothing
    share = tl.cdiv(end - oldest, splits * KEYS) * KEYS
    start = oldest + split * share
    stop = tl.minimum(start + share, end)

    lanes = tl.zeros([QUERIES], tl.int32)
    mean, log_weight = attend_to_range(
        queries + row * row_stride + heads * head_stride,
        column_stride,
        live,
        lanes + start,
        lanes + stop - 1,
        cache + kv_head * HEAD_STRIDE,
        tables + tl.load(table_starts + row),
        start,
        stop,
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

    places = (row * tl.num_programs(1) * GROUP + heads) * splits + split
    columns = tl.arange(0, VALUE_WIDTH)[None, :]
    tl.store(log_weights + places, log_weight, mask=live)
    tl.store(means + places[:, None] * VALUE_SIZE + columns, mean, mask=live[:, None] & (columns < VALUE_SIZE))


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["sinks"])
def merge_kernel(
    output: tl.tensor,
    means: tl.tensor,
    log_weights: tl.tensor,
    sinks: tl.tensor,  # or None
    splits: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """The grid is [rows, heads]."""
    head = tl.program_id(1)
    query = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + head
    places = query * splits + tl.arange(0, MAX_SPLITS)
    used = tl.arange(0, MAX_SPLITS) < splits
    columns = tl.arange(0, VALUE_WIDTH)

    logs = tl.load(log_weights + places, mask=used, other=float("-inf"))
    peak = tl.max(logs, 0)  # finite even when every split is empty
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
        peak = tl.maximum(peak, sink)
    weights = tl.exp2(logs - peak)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp2(sink - peak)

    in_mean = used[:, None] & (columns[None, :] < VALUE_SIZE)
    parts = tl.load(means + places[:, None] * VALUE_SIZE + columns[None, :], mask=in_mean, other=0.0)
    merged = tl.sum(parts * weights[:, None], 0) / total
    tl.store(output + query * VALUE_SIZE + columns, merged.to(output.dtype.element_ty), mask=columns < VALUE_SIZE)
