"""The online softmax over a paged cache, which decoding and prefill share. Scores are kept as base-2 logarithms."""

from __future__ import annotations

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
# The running maximum starts finite, so that a query that has seen no key yet never computes -inf minus -inf.
_FLOOR = tl.constexpr(-1e30)


@triton.jit
def first_visible(positions: tl.tensor, window: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    return tl.maximum(positions + 1 - window, positions - positions % chunk)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-2.0 * tl.abs(x))
    magnitude = (1.0 - decay) / (1.0 + decay)
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def attend_to_range(
    queries: tl.tensor,  # [QUERIES] pointers
    query_stride: tl.tensor,  # between one query's elements
    live: tl.tensor,  # [QUERIES], false in spare lanes
    oldest: tl.tensor,  # [QUERIES], the first position that each query sees
    newest: tl.tensor,  # [QUERIES], and the last
    cache: tl.tensor,  # points at this key head in slot 0
    table: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the weighted mean of the values [QUERIES, VALUE_WIDTH], and log2 of the total weight [QUERIES].

    Only the positions from `start` up to `stop` are read, and all of them must have been written: a weight of
    zero would not hide a NaN. A query that sees none of them gets zeros and a vanishing weight.
    """
    key_columns = tl.arange(0, KEY_WIDTH)[None, :]
    value_columns = tl.arange(0, VALUE_WIDTH)[None, :]
    in_query = live[:, None] & (key_columns < KEY_SIZE)
    query = tl.load(queries[:, None] + key_columns.to(tl.int64) * query_stride, mask=in_query, other=0.0)
    query = query.to(cache.dtype.element_ty)

    peak = tl.full([QUERIES], _FLOOR, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    weighted = tl.zeros([QUERIES, VALUE_WIDTH], tl.float32)
    for first in range(start, stop, KEYS):
        positions = first + tl.arange(0, KEYS)
        present = positions < stop
        blocks = tl.load(table + positions // BLOCK_SIZE, mask=present, other=0)  # int64, and so are the offsets
        entries = cache + (blocks * BLOCK_SIZE + positions % BLOCK_SIZE)[:, None] * SLOT_STRIDE

        keys = tl.load(entries + key_columns, mask=present[:, None] & (key_columns < KEY_SIZE), other=0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if SOFTCAP is None:
            scores *= scale * LOG2_E
        else:
            scores = _tanh(scores * (scale / SOFTCAP)) * SOFTCAP * LOG2_E
        visible = (positions[None, :] >= oldest[:, None]) & (positions[None, :] <= newest[:, None])
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * shrink + tl.sum(weights, 1)

        in_value = present[:, None] & (value_columns < VALUE_SIZE)
        values = tl.load(entries + KEY_SIZE + value_columns, mask=in_value, other=0.0)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * shrink[:, None], input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)
    return weighted / total[:, None], peak + tl.log2(total)
