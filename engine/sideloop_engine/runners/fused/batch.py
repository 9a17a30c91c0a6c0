"""A plan in the form that the kernels read."""

from __future__ import annotations

from sideloop_kernels.cpu.attention import Span
from sideloop_kernels.cpu.lora import ROWS_PER_SPAN, AdaptedSpan
from sideloop_kernels.cpu.pointers import Ints
from sideloop_kernels.cpu.program import Batch

from ...plan import Plan, questions_of
from ..draws import Buffers, PackedDraws


class PackedPlan:
    """Owns every buffer that `batch` points to."""

    def __init__(self, plan: Plan, block_size: int, rows_per_span: int) -> None:
        self._buffers = buffers = Buffers()
        self.draws = PackedDraws(questions_of(plan))
        tokens: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        spans, sampled_rows = [], []
        pooled_rows: list[int] = []
        adapted: list[AdaptedSpan] = []
        for chunk in plan:
            first_row, end_row = len(tokens), len(tokens) + len(chunk.token_ids)
            span = range(chunk.first_position, chunk.end_position)
            tokens += chunk.token_ids
            positions += span
            blocks += [chunk.block_table[position // block_size] for position in span]
            table = buffers.ints(chunk.block_table)
            spans += [Span(r, min(rows_per_span, end_row - r), table) for r in range(first_row, end_row, rows_per_span)]
            sampled_rows += [first_row + row for row, _ in chunk.questions()]
            pooled_rows += range(end_row - chunk.pooled_rows, end_row)
            if chunk.adapter is not None:
                _extend(adapted, first_row, end_row, Ints.to(chunk.adapter.packed.records))
        self.batch = Batch(
            num_rows=len(tokens),
            num_spans=len(spans),
            num_samples=self.draws.count,
            num_kept_rows=len(sampled_rows) + len(pooled_rows),
            num_adapted_spans=len(adapted),
            tokens=buffers.ints(tokens),
            positions=buffers.ints(positions),
            blocks=buffers.ints(blocks),
            spans=buffers.records(spans),
            samples=self.draws.address,
            kept_rows=buffers.ints(sampled_rows + pooled_rows),
            adapted_spans=buffers.records(adapted),
        )


def _extend(spans: list[AdaptedSpan], first_row: int, end_row: int, factors: int) -> None:
    """Neighbours with one adapter share a span, so that it is read once for them all."""
    if spans and spans[-1].factors == factors and spans[-1].first_row + spans[-1].num_rows == first_row:
        first_row = spans.pop().first_row
    spans += [
        AdaptedSpan(r, min(ROWS_PER_SPAN, end_row - r), factors) for r in range(first_row, end_row, ROWS_PER_SPAN)
    ]
