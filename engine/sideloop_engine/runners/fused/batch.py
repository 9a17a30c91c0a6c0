"""A plan in the form that the kernels read."""

from __future__ import annotations

from sideloop_kernels.cpu.attention import Span
from sideloop_kernels.cpu.program import Batch

from ...plan import Plan
from ..draws import Buffers, PackedDraws


class PackedPlan:
    """Owns every buffer that `batch` points to."""

    def __init__(self, plan: Plan, block_size: int, rows_per_span: int) -> None:
        self._buffers = buffers = Buffers()
        self.draws = PackedDraws(plan)
        tokens: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        spans, sampled_rows = [], []
        for chunk in plan:
            first_row, end_row = len(tokens), len(tokens) + len(chunk.token_ids)
            span = range(chunk.first_position, chunk.end_position)
            tokens += chunk.token_ids
            positions += span
            blocks += [chunk.block_table[position // block_size] for position in span]
            table = buffers.ints(chunk.block_table)
            spans += [Span(r, min(rows_per_span, end_row - r), table) for r in range(first_row, end_row, rows_per_span)]
            if chunk.draw is not None:
                sampled_rows.append(end_row - 1)
        self.batch = Batch(
            num_rows=len(tokens),
            num_spans=len(spans),
            num_samples=self.draws.count,
            tokens=buffers.ints(tokens),
            positions=buffers.ints(positions),
            blocks=buffers.ints(blocks),
            spans=buffers.records(spans),
            samples=self.draws.address,
            sampled_rows=buffers.ints(sampled_rows),
        )
