"""Launches paged attention for one step."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..paging import ROWS_PER_TILE, AttentionLayer, Rows
from .decode import decode_kernel, merge_kernel
from .prefill import prefill_kernel
from .tiling import LAUNCH_OPTIONS, MAX_SPLITS, Tiling, chip_of, count_splits, decode_tiling, dot_size, prefill_tiling

# Stands in for a missing window or chunk, so that local and global layers run the same compiled kernel.
_UNLIMITED = 2**30


def attend(
    queries: Tensor, cache: Tensor, rows: Rows, attention: AttentionLayer, sinks: Tensor | None = None
) -> Tensor:
    """Attend from `queries` [rows, heads, key_size] to a cache that already holds this step's keys and values.

    `sinks` [heads] are logits that join the softmax's denominator. Returns [rows, heads, value_size].
    """
    output = queries.new_empty(queries.shape[0], attention.heads, attention.value_size)
    sinks = None if sinks is None else sinks.contiguous()
    with torch.cuda.device_of(cache):
        if rows.num_decodes:
            _decode(output, queries, cache, rows, attention, sinks)
        if rows.tiles.numel():
            _prefill(output, queries, cache, rows, attention, sinks)
    return output


def _decode(
    output: Tensor, queries: Tensor, cache: Tensor, rows: Rows, attention: AttentionLayer, sinks: Tensor | None
) -> None:
    chip = chip_of(cache.device)
    tiling = decode_tiling(attention, cache.dtype, chip.capability)
    parts = math.ceil(attention.heads // attention.kv_heads / tiling.queries)
    count, size = rows.num_decodes, attention.value_size
    splits = count_splits(count, attention.kv_heads, chip.processors)
    means = cache.new_empty(count, attention.heads, splits, size, dtype=torch.float32)
    log_weights = means.new_empty(count, attention.heads, splits)
    decode_kernel[count * parts, attention.kv_heads, splits](
        means, log_weights, rows.slots, PARTS=parts, **_shared_arguments(queries, cache, rows, attention, tiling)
    )
    merge_kernel[count, attention.heads](
        output, means, log_weights, sinks, splits, size, dot_size(size), MAX_SPLITS, **LAUNCH_OPTIONS
    )


def _prefill(
    output: Tensor, queries: Tensor, cache: Tensor, rows: Rows, attention: AttentionLayer, sinks: Tensor | None
) -> None:
    tiling = prefill_tiling(attention, cache.dtype, chip_of(cache.device).capability)
    parts = math.ceil(attention.heads // attention.kv_heads * ROWS_PER_TILE / tiling.queries)
    prefill_kernel[rows.tiles.shape[0] * parts, attention.kv_heads](
        output, sinks, rows.tiles, PARTS=parts, **_shared_arguments(queries, cache, rows, attention, tiling)
    )


def _shared_arguments(
    queries: Tensor, cache: Tensor, rows: Rows, attention: AttentionLayer, tiling: Tiling
) -> dict[str, object]:
    row_stride, head_stride, column_stride = queries.stride()
    return {
        "queries": queries,
        "row_stride": row_stride,
        "head_stride": head_stride,
        "column_stride": column_stride,
        "cache": cache,
        "positions": rows.positions,
        "table_starts": rows.table_starts,
        "tables": rows.tables,
        "scale": float(attention.scale),
        "window": min(attention.window or _UNLIMITED, _UNLIMITED),
        "chunk": min(attention.chunk or _UNLIMITED, _UNLIMITED),
        "GROUP": attention.heads // attention.kv_heads,
        "SOFTCAP": float(attention.softcap) if attention.softcap else None,
        "BLOCK_SIZE": rows.block_size,
        "SLOT_STRIDE": cache.stride(0),
        "HEAD_STRIDE": cache.stride(1),
        "KEY_SIZE": attention.key_size,
        "VALUE_SIZE": attention.value_size,
        "KEY_WIDTH": dot_size(attention.key_size),
        "VALUE_WIDTH": dot_size(attention.value_size),
        "QUERIES": tiling.queries,
        "KEYS": tiling.keys,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        **LAUNCH_OPTIONS,
    }
