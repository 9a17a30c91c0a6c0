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
_MAX_SCORES = 2**25  # in one call. torch may hold them all, and a prompt's grow with the square of its length


class Span(NamedTuple):
    """One sequence's consecutive rows."""

    first_row: int
    num_rows: int
    first_position: int


class _Group(NamedTuple):
    """One span of several rows, or neighbouring spans of one row each, padded to attend in one call."""

    rows: slice
    spans: list[Span]
    slots: Tensor  # [spans * positions]
    visible: Tensor | None  # [spans, 1, positions], for spans that were padded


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
        pieces = (piece for group in self._groups[mask] for piece in _pieces(queries, cache, group, attention))
        results = [_attend(*piece, attention, sinks) for piece in pieces]
        return results[0] if len(results) == 1 else torch.cat(results)

    def _group(self, spans: list[Span], attention: AttentionLayer) -> _Group:
        rows, device, count = self._rows, self._rows.slots.device, spans[0].num_rows
        members = slice(spans[0].first_row, spans[-1].first_row + count)
        lengths = {_reach(span, attention) for span in spans}
        asking = rows.positions[members].view(len(spans), count)
        positions = _first_visible(asking[:, :1], attention) + torch.arange(max(lengths), device=device)
        # Padding repeats the last position: a slot that was never written could hold NaN, which no mask hides.
        stored = positions.minimum(asking[:, -1:])
        blocks = rows.tables[rows.table_starts[members][::count, None] + stored // rows.block_size]
        slots = (blocks * rows.block_size + stored % rows.block_size).flatten()
        return _Group(members, spans, slots, (positions <= asking)[:, None] if len(lengths) > 1 else None)


def _first_visible(asking: Tensor, attention: AttentionLayer) -> Tensor:
    first = torch.zeros_like(asking)
    if attention.window:
        first = first.maximum(asking + 1 - attention.window)
    if attention.chunk:
        first = first.maximum(asking - asking % attention.chunk)
    return first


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


def _pieces(
    queries: Tensor, cache: Tensor, group: _Group, attention: AttentionLayer
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """For each call, its queries and what they see.

    That is [spans, rows, heads, size], [spans, kv heads, positions, sizes] and a mask [spans, rows, positions].
    """
    span, queries = group.spans[0], queries[group.rows].unflatten(0, (len(group.spans), -1))
    gathered = cache.index_select(0, group.slots).view(len(queries), -1, *cache.shape[1:]).transpose(1, 2)
    if span.num_rows == 1:
        yield queries, gathered, group.visible
        return
    origin, height = attention.first_visible(span.first_position), _MAX_SCORES // (attention.heads * len(group.slots))
    start = span.first_position
    for some in queries.split(max(1, height), 1):
        first, end = attention.first_visible(start), start + some.shape[1]
        positions = torch.arange(first, end, device=cache.device)
        asking = positions[start - first :, None]
        visible = (positions <= asking) & (positions >= _first_visible(asking, attention))
        yield some, gathered[:, :, first - origin : end - origin], visible[None]
        start = end


def _attend(
    queries: Tensor, gathered: Tensor, visible: Tensor | None, attention: AttentionLayer, sinks: Tensor | None
) -> Tensor:
    (spans, rows, heads, _), kv_heads = queries.shape, attention.kv_heads
    keys, values = gathered.split([attention.key_size, attention.value_size], -1)
    queries, is_plain = queries.transpose(1, 2), attention.softcap is None and sinks is None
    if is_plain and rows > 1 and queries.is_cpu:  # where repeating the mask costs more than it saves
        mask = None if visible is None else visible[:, None]
        result = scaled_dot_product_attention(queries, keys, values, mask, scale=attention.scale, enable_gqa=True)
        return result[0].transpose(0, 1).contiguous()
    # The heads of a group stand in for more rows. Each key is then read once, and a GPU's lean kernel takes the call.
    grouped = queries.reshape(spans, kv_heads, -1, attention.key_size)
    if visible is not None:
        visible = (visible.repeat(1, heads // kv_heads, 1) if rows > 1 else visible)[:, None]
    if is_plain:
        result = scaled_dot_product_attention(grouped, keys, values, visible, scale=attention.scale)
    else:
        sinks = None if sinks is None else sinks[:, None].expand(-1, rows).reshape(kv_heads, -1, 1)
        result = _attend_by_hand(grouped, keys, values, visible, attention, sinks)
    return result.reshape(spans, heads, rows, -1).transpose(1, 2).flatten(0, 1).contiguous()


def _attend_by_hand(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor | None,
    attention: AttentionLayer,
    sinks: Tensor | None,
) -> Tensor:
    scores = (queries.float() @ keys.float().mT).mul_(attention.scale)
    if attention.softcap is not None:
        scores.div_(attention.softcap).tanh_().mul_(attention.softcap)
    if visible is not None:
        scores.masked_fill_(~visible, -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float())
    return scores.sub_(total).exp_().to(values.dtype) @ values
