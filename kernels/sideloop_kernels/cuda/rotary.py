"""Writes a step's keys and values to the cache, as they are or after the norm and rotation that queries also get."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..paging import Rows
from .rowwise import apply_gain
from .tiling import LAUNCH_OPTIONS, power_of_two

_HEADS_PER_PROGRAM = 8


@triton.jit
def _copy_heads(
    targets: tl.tensor,  # [heads, 1] pointers
    sources: tl.tensor,  # likewise
    column_stride: tl.tensor,
    live: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)[None, :].to(tl.int64)
    inside = live & (columns < SIZE)
    x = tl.load(sources + columns * column_stride, mask=inside, other=0.0)
    tl.store(targets + columns, x.to(targets.dtype.element_ty), mask=inside)


@triton.jit
def _rotate_heads(
    targets: tl.tensor,  # [heads, 1] pointers
    sources: tl.tensor,  # likewise
    column_stride: tl.tensor,
    live: tl.tensor,
    cos: tl.tensor,  # points at this row's
    sin: tl.tensor,
    gain: tl.tensor,  # or None
    epsilon: tl.tensor,
    ROTATED: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each of a head's first ROTATED values turns with the one that is half of those away."""
    columns = tl.arange(0, WIDTH)[None, :].to(tl.int64)
    inside, turns, is_low = columns < SIZE, columns < ROTATED, columns < ROTATED // 2
    partners = tl.where(is_low, columns + ROTATED // 2, columns - ROTATED // 2)
    x = tl.load(sources + columns * column_stride, mask=live & inside, other=0.0).to(tl.float32)
    y = tl.load(sources + partners * column_stride, mask=live & turns, other=0.0).to(tl.float32)
    if gain is not None:
        factor = tl.rsqrt(tl.where(live, tl.sum(x * x, 1)[:, None] / SIZE + epsilon, 1.0))
        x = apply_gain(x * factor, tl.load(gain + columns, mask=inside, other=0.0), sources.dtype.element_ty)
        y = apply_gain(y * factor, tl.load(gain + partners, mask=turns, other=0.0), sources.dtype.element_ty)
        x, y = x.to(tl.float32), y.to(tl.float32)
    cosines = tl.load(cos + columns, mask=turns, other=1.0).to(tl.float32)
    sines = tl.load(sin + columns, mask=turns, other=0.0).to(tl.float32)
    turned = x * cosines + tl.where(is_low, -y, y) * sines
    tl.store(targets + columns, turned.to(targets.dtype.element_ty), mask=live & inside)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def store_kernel(
    keys: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_column_stride: tl.tensor,
    values: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_column_stride: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1).to(tl.int64) * HEADS_PER_PROGRAM + tl.arange(0, HEADS_PER_PROGRAM)[:, None]
    slot = tl.load(slots + row)
    if slot < 0:
        return
    live = heads < KV_HEADS
    entries = cache + slot * SLOT_STRIDE + heads * HEAD_STRIDE
    key_heads = keys + row * key_row_stride + heads * key_head_stride
    value_heads = values + row * value_row_stride + heads * value_head_stride
    _copy_heads(entries, key_heads, key_column_stride, live, KEY_SIZE, KEY_WIDTH)
    _copy_heads(entries + KEY_SIZE, value_heads, value_column_stride, live, VALUE_SIZE, VALUE_WIDTH)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def rotate_and_store_kernel(
    output: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_gain: tl.tensor,  # or None
    key_gain: tl.tensor,  # or None
    epsilon: tl.tensor,
    ROTATED: tl.constexpr,
    HEADS: tl.constexpr,
    queries: tl.tensor,
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    query_column_stride: tl.tensor,
    keys: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_column_stride: tl.tensor,
    values: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_column_stride: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
) -> None:
    """A program serves the same head numbers of the queries and, as far as they go, of the keys and values."""
    row = tl.program_id(0).to(tl.int64)
    first_head = tl.program_id(1).to(tl.int64) * HEADS_PER_PROGRAM
    heads = first_head + tl.arange(0, HEADS_PER_PROGRAM)[:, None]
    cos += row * ROTATED
    sin += row * ROTATED

    rotated = output + (row * HEADS + heads) * KEY_SIZE
    query_heads = queries + row * query_row_stride + heads * query_head_stride
    live = heads < HEADS
    _rotate_heads(
        rotated, query_heads, query_column_stride, live, cos, sin, query_gain, epsilon, ROTATED, KEY_SIZE, KEY_WIDTH
    )

    slot = tl.load(slots + row)
    if (first_head < KV_HEADS) & (slot >= 0):
        entries = cache + slot * SLOT_STRIDE + heads * HEAD_STRIDE
        key_heads = keys + row * key_row_stride + heads * key_head_stride
        value_heads = values + row * value_row_stride + heads * value_head_stride
        stored = heads < KV_HEADS
        _rotate_heads(
            entries, key_heads, key_column_stride, stored, cos, sin, key_gain, epsilon, ROTATED, KEY_SIZE, KEY_WIDTH
        )
        _copy_heads(entries + KEY_SIZE, value_heads, value_column_stride, stored, VALUE_SIZE, VALUE_WIDTH)


def store(keys: Tensor, values: Tensor, cache: Tensor, rows: Rows) -> None:
    """Write `keys` and `values`, each [rows, kv_heads, its size], to `rows.slots`."""
    count, kv_heads, _ = keys.shape
    with torch.cuda.device_of(cache):
        store_kernel[count, math.ceil(kv_heads / _HEADS_PER_PROGRAM)](
            *_store_arguments(keys, values, cache, rows), **LAUNCH_OPTIONS
        )


def rotate_and_store(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cos: Tensor,
    sin: Tensor,
    cache: Tensor,
    rows: Rows,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    epsilon: float = 0.0,
) -> Tensor:
    """Rotate the queries and keys by `cos` and `sin` [rows, up to head_size], `store`, and return the queries.

    Where a gain [head_size] is given, each head is RMS-normalized first. Keys and values may have no heads.
    """
    count, heads, size = queries.shape
    rotated = cos.shape[-1]
    if rotated % 2 or rotated > size or not cos.shape == sin.shape == (count, rotated):
        raise ValueError(f"cos and sin must be [{count}, an even size up to {size}], not {list(cos.shape)}")
    output = queries.new_empty(count, heads, size)
    with torch.cuda.device_of(cache):
        rotate_and_store_kernel[count, math.ceil(heads / _HEADS_PER_PROGRAM)](
            output,
            cos.contiguous(),
            sin.contiguous(),
            None if query_gain is None else query_gain.contiguous(),
            None if key_gain is None else key_gain.contiguous(),
            float(epsilon),
            rotated,
            heads,
            queries,
            *queries.stride(),
            *_store_arguments(keys, values, cache, rows),
            **LAUNCH_OPTIONS,
        )
    return output


def _store_arguments(keys: Tensor, values: Tensor, cache: Tensor, rows: Rows) -> tuple[object, ...]:
    """All of `store_kernel`'s arguments, which are also the last of `rotate_and_store_kernel`'s."""
    _, kv_heads, key_size = keys.shape
    value_size = values.shape[2]
    return (
        *(keys, *keys.stride()),
        *(values, *values.stride()),
        *(cache, rows.slots, cache.stride(0), cache.stride(1)),
        *(kv_heads, key_size, value_size, power_of_two(key_size), power_of_two(value_size), _HEADS_PER_PROGRAM),
    )
