"""One step on the device, from tokens to tokens, queued with no wait for the GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ...protocol.plan import CARRIED, Chunk, ChunkResult, Plan, collect_results, samples_of
from ..eager.overflow import explain_overflow
from ..eager.taps import Tap
from ..paged.forward import CacheLayout
from ..paged.graphs import Graphs
from ..paged.packing import Inputs, Packing
from ..paged.stock import Outputs
from .forward import Images, Model, Visit
from .sampler import Sampler, to_host

Collect = Callable[[], list[ChunkResult]]  # for when the stream has done what was queued


class Step:
    def __init__(self, model: Model, layout: CacheLayout, sampler: Sampler) -> None:
        self.model, self.layout, self.sampler = model, layout, sampler

    def __call__(
        self, inputs: Inputs, cache: Sequence[Tensor], images: Images = (), visit: Visit | None = None
    ) -> Outputs:
        """All that a graph holds."""
        outputs = self.model(inputs._replace(tokens=self.sampler.carry(inputs.tokens)), cache, images, visit)
        self.sampler.choose(outputs.logits)
        return outputs

    def capture(self, cache: Sequence[Tensor], most_rows: int, context_length: int, adapted: bool) -> Graphs:
        self.sampler.load([])  # so that its trial runs sample nothing
        return Graphs(self, self.layout, cache, most_rows, context_length, adapted)

    def launch(self, plan: Plan, cache: Sequence[Tensor], graphs: Graphs | None, before: Plan = ()) -> Collect:
        """`before` is the plan that was launched last. Where tokens are carried from it, each chunk has one sample."""
        wanted, carried = samples_of(plan), []
        if plan[0].token_ids[0] == CARRIED:
            rows = {chunk.sequence_id: row for row, chunk in enumerate(c for c in before for _ in c.sampled_rows())}
            carried = [rows[chunk.sequence_id] for chunk in plan]
            plan = [chunk._replace(token_ids=(~row,)) for chunk, row in zip(plan, carried, strict=True)]
        self.sampler.load(wanted, carried)
        taps, sums = {index: Tap(chunk) for index, chunk in enumerate(plan) if chunk.is_tapped}, []
        if graphs and graphs.covers(plan) and not taps:
            logits = graphs.replay(plan)
        else:
            packing = Packing(plan, self.layout.block_size)
            places = [(tap, packing.rows[index], plan[index].first_position) for index, tap in taps.items()]
            visit = partial(_visit, places) if taps else None
            logits, hidden = self(packing.upload(self.layout.device), cache, packing.image_spans, visit)
            assert hidden is not None
            sums = [to_host(hidden[rows].sum(0, dtype=torch.float64)) for rows in packing.pooled]
        outcomes = self.sampler.fetch(logits[: len(wanted)], wanted)

        def collect() -> list[ChunkResult]:
            results = collect_results(plan, outcomes, [total.numpy().copy() for total in sums])
            for index, tap in taps.items():
                results[index] = results[index]._replace(states=tap.states())
            return explain_overflow(results, self.model.weights.dtype)

        return collect

    def unembed(self, chunk: Chunk) -> Collect:
        assert chunk.final_states is not None
        states = torch.tensor(chunk.final_states, dtype=torch.float32, device=self.layout.device)
        rows = [row for row, _ in chunk.sampled_rows()]  # after a preemption, the first have been reported
        if not rows:
            return partial(collect_results, [chunk], [])
        logits = self.model.unembed(states.view(len(chunk.token_ids), -1)[rows])
        self.sampler.load(wanted := samples_of([chunk]))
        self.sampler.choose(logits)
        return partial(collect_results, [chunk], self.sampler.fetch(logits, wanted))


def _visit(places: Sequence[tuple[Tap, slice, int]], layer: int, residual: Tensor) -> None:
    for tap, rows, first_position in places:
        tap.visit(layer, residual[rows], first_position)
