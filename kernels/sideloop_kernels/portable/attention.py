"""Paged attention that gathers each sequence's keys and values, and hands them to torch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..paging import AttentionLayer, Rows

_MAX_GATHERED_POSITIONS = 2**15  # in a group of several sequences, which bounds the copy's size


class Span(NamedTuple):
    """One sequence's consecutive rows."""

    first_row: int
    num_rows: int
    first_position: int


class _Group(NamedTuple):
    """Neighbouring spans of one length, padded to attend in one call."""

    rows: slice
    num_spans: int
    slots: Tensor  # [spans * positions]
    visible: Tensor | None  # [spans, 1, rows of a span, positions]; None if all are


class TorchAttention:
    """One step's attention, for every layer. Spans of one row pad least when they come longest first."""

    def __init__(self, rows: Rows, spans: Sequence[Span]) -> None:
        self._rows, self._spans = rows, spans
        self._groups: dict[tuple[int | None, int | None], list[_Group]] = {}  # layers with one mask share them

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cache: Tensor,
        attention: AttentionLayer,
        sinks: Tensor | None,
    ) -> Tensor:
        """Store the keys and values, and attend. Each tensor is [rows, its heads, its size], and so is the result."""
        cache.index_copy_(0, self._rows.slots, torch.cat([keys, values], -1))
        mask = attention.window, attention.chunk
        if mask not in self._groups:
            self._groups[mask] = [self._group(spans, attention) for spans in _partition(self._spans, attention)]
        groups = self._groups[mask]
        if len(groups) == 1:
            return _attend(queries, cache, groups[0], attention, sinks)
        return torch.cat([_attend(queries[group.rows], cache, group, attention, sinks) for group in groups])

    def _group(self, spans: list[Span], attention: AttentionLayer) -> _Group:
        rows, device, count = self._rows, self._rows.slots.device, spans[0].num_rows
        members = slice(spans[0].first_row, spans[-1].first_row + count)
        lengths = {_reach(span, attention) for span in spans}
        asking = rows.positions[members].view(len(spans), count)
        first = torch.zeros_like(asking)
        if attention.window:
            first = first.maximum(asking + 1 - attention.window)
        if attention.chunk:
            first = first.maximum(asking - asking % attention.chunk)
        positions = first[:, :1] + torch.arange(max(lengths), device=device)
        # Padding repeats the last position: a slot that was never written could hold NaN, which no mask hides.
        stored = positions.minimum(asking[:, -1:])
        blocks = rows.tables[rows.table_starts[members][::count, None] + stored // rows.block_size]
        slots = (blocks * rows.block_size + stored % rows.block_size).flatten()
        if count == 1 and len(lengths) == 1:
            return _Group(members, len(spans), slots, None)
        visible = (positions[:, None] <= asking[..., None]) & (positions[:, None] >= first[..., None])
        return _Group(members, len(spans), slots, visible[:, None])


def _reach(span: Span, attention: AttentionLayer) -> int:
    return span.first_position + span.num_rows - attention.first_visible(span.first_position)


def _partition(spans: Sequence[Span], attention: AttentionLayer) -> Iterator[list[Span]]:
    group: list[Span] = []
    longest = total = 0
    for span in spans:
        reach = _reach(span, attention)
        padded = max(longest, reach) * (len(group) + 1)
        wasteful = padded > min(_MAX_GATHERED_POSITIONS, 1.25 * (total + reach) + 256)
        if group and (span.num_rows > 1 or group[0].num_rows > 1 or wasteful):
            yield group
            group, longest, total = [], 0, 0
        group.append(span)
        longest, total = max(longest, reach), total + reach
    yield group


def _attend(queries: Tensor, cache: Tensor, group: _Group, attention: AttentionLayer, sinks: Tensor | None) -> Tensor:
    spans, heads, kv_heads, visible = group.num_spans, attention.heads, attention.kv_heads, group.visible
    gathered = cache.index_select(0, group.slots).view(spans, -1, *cache.shape[1:]).transpose(1, 2)
    keys, values = gathered.split([attention.key_size, attention.value_size], -1)
    if attention.softcap is not None or sinks is not None:
        return _attend_by_hand(queries, keys, values, visible, attention, sinks)
    if len(queries) == spans:  # a group of heads stands in for rows, so that each key is read once
        grouped = queries.reshape(spans, kv_heads, -1, attention.key_size)
        result = scaled_dot_product_attention(grouped, keys, values, visible, scale=attention.scale)
        return result.reshape(spans, heads, -1)
    result = scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys, values, visible, scale=attention.scale, enable_gqa=heads != kv_heads
    )
    return result[0].transpose(0, 1).contiguous()


def _attend_by_hand(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor | None,
    attention: AttentionLayer,
    sinks: Tensor | None,
) -> Tensor:
    # s: span, q: its row, k: key-value head, g: head of that group, p: position, d: element
    grouped = queries.unflatten(0, (len(keys), -1)).unflatten(2, (attention.kv_heads, -1))
    scores = torch.einsum("sqkgd,skpd->skgqp", grouped.float(), keys.float()) * attention.scale
    if attention.softcap is not None:
        scores = (scores / attention.softcap).tanh() * attention.softcap
    if visible is not None:
        scores = scores.masked_fill(~visible[:, :, None], -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float().view(attention.kv_heads, -1, 1, 1))
    result = torch.einsum("skgqp,skpd->sqkgd", (scores - total).exp().to(values.dtype), values)
    return result.reshape(len(queries), attention.heads, -1).contiguous()
