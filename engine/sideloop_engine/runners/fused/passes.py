"""A plan in the form that the kernels read."""

from __future__ import annotations

import functools
import itertools
import operator
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from sideloop_kernels.cpu.attention import SEGMENT, Heads, Span, SplitSpan
from sideloop_kernels.cpu.lora import ROWS_PER_SPAN, AdaptedSpan
from sideloop_kernels.cpu.pointers import WORD_BYTES, Floats, Ints
from sideloop_kernels.cpu.program import ForwardPass
from sideloop_kernels.cpu.recurrent import NO_SLOT, Run
from sideloop_kernels.cpu.sampling import Carry

from ...families.bodies import Attention
from ...families.spec import ModelSpec
from ...protocol.plan import ChunkResult, ImageSpan, Interior, Plan, Sampled, States, collect_results, samples_of
from ..samples import Buffers, PackedSamples
from .taps import PackedTaps

MAX_PARTIALS = 512
_TASKS_PER_THREAD = 12  # of attention, for them to end together


class Shape(NamedTuple):
    """What packing needs to know of a model and its team."""

    interior: Interior
    block_size: int
    rows_per_span: int
    enough_spans: int = 0  # with fewer, some threads would lack work, and so long contexts are split
    window: int = 0  # the shortest, if a layer has one


class PackedPass:
    """One pass through the model. It owns every buffer that `forward` points to."""

    def __init__(self, plan: Plan, shape: Shape) -> None:
        interior, block_size, rows_per_span, enough_spans, _ = shape
        self._buffers = buffers = Buffers()
        self.taps = PackedTaps(interior, buffers)
        self.samples = PackedSamples(samples_of(plan))
        self.end_rows: dict[int, int] = {}  # by the chunk's place in its plan
        tokens: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        window_blocks: list[int] = []
        saves: list[int] = []
        spans, runs, sampled_rows = [], [], []
        pooled_rows: list[int] = []
        adapted: list[AdaptedSpan] = []
        of_tokens = [chunk for chunk in plan if chunk.final_states is None]
        spare_row = sum(len(chunk.token_ids) for chunk in of_tokens)  # from here on, rows go through no block
        for index, chunk in enumerate(plan):
            if chunk.final_states is not None:
                self.taps.add(index, chunk, spare_row)
                sampled_rows += [spare_row + row for row, _ in chunk.sampled_rows()]
                spare_row += len(chunk.token_ids)
                continue
            first_row, end_row = len(tokens), len(tokens) + len(chunk.token_ids)
            self.end_rows[index] = end_row
            if chunk.is_tapped:
                self.taps.add(index, chunk, first_row)
            span = range(chunk.first_position, chunk.end_position)
            tokens += chunk.token_ids
            positions += span
            blocks += [chunk.block_table[position // block_size] for position in span]
            tables = buffers.ints(chunk.block_table), buffers.ints(chunk.window_table)
            spans += [
                Span(r, min(rows_per_span, end_row - r), *tables) for r in range(first_row, end_row, rows_per_span)
            ]
            if chunk.window_table:
                window_blocks += [chunk.window_table[position // block_size] for position in span]
            if chunk.slots:
                runs.append(Run(first_row, len(span), chunk.slots[span.start] if span.start else NO_SLOT))
                saves += [chunk.slots.get(position + 1, NO_SLOT) for position in span]
            sampled_rows += [first_row + row for row, _ in chunk.sampled_rows()]
            pooled_rows += range(end_row - chunk.pooled_rows, end_row)
            if chunk.adapter is not None:
                _extend(adapted, first_row, end_row, Ints.to(chunk.adapter.packed.records))
        horizons = _horizons(of_tokens) if any(chunk.image_span for chunk in plan) else positions
        spans, splits = _split(spans, horizons, shape) if len(spans) < enough_spans else (spans, [])
        self.tokens = array("q", tokens)
        self.forward = ForwardPass(
            num_rows=len(tokens),
            num_spans=len(spans),
            num_samples=self.samples.count,
            num_kept_rows=len(sampled_rows) + len(pooled_rows),
            num_adapted_spans=len(adapted),
            num_split_spans=len(splits),
            num_runs=len(runs),
            num_taps=len(self.taps.records),
            tokens=Ints.to(self.tokens),
            positions=buffers.ints(positions),
            blocks=buffers.ints(blocks),
            spans=buffers.records(spans),
            samples=self.samples.address,
            kept_rows=buffers.ints(sampled_rows + pooled_rows),
            adapted_spans=buffers.records(adapted),
            split_spans=buffers.records(splits),
            window_blocks=buffers.ints(window_blocks),
            horizons=buffers.ints(horizons),
            runs=buffers.records(runs),
            saves=buffers.ints(saves),
            taps=buffers.records(self.taps.records),
        )
        if any(chunk.image_span for chunk in plan):
            self._add_images(of_tokens)

    def _add_images(self, plan: Plan) -> None:
        given: list[int] = []
        rope_positions: list[int] = []
        axes: Sequence[int] = ()
        for chunk in plan:
            image_span, addresses = chunk.image_span or ImageSpan(), [0] * len(chunk.token_ids)
            for row, rows in image_span.embeddings:
                first, stride = Floats.to(rows), rows.strides[0]
                addresses[row : row + len(rows)] = range(first, int(first) + len(rows) * stride, stride)
            given += addresses
            rope_positions += [value for position in image_span.rope_positions for value in position]
            later = range(chunk.first_position + len(image_span.rope_positions), chunk.end_position)
            rope_positions += [position + image_span.shift for position in later for _ in range(3)]
            axes = image_span.axes or axes
        ints = self._buffers.ints
        self.forward = self.forward._replace(
            given=ints(given), rope_positions=ints(rope_positions), axes=ints(axes) if axes else Ints(0)
        )

    def carry(self, sampled: Mapping[int, Sequence[Ints]], plan: Plan) -> None:
        """Take tokens from where earlier passes will have sampled them.

        `sampled` has, by a chunk's place in the plan, the last tokens of its sequence up to the chunk's end. They fill
        its last rows, as far as those go, and the ends of its samples' histories.
        """
        carries, records = [], iter(self.samples.records)
        for index, chunk in enumerate(plan):
            sources, count = sampled.get(index, ()), len(chunk.token_ids)
            for back in range(1, min(len(sources), count) + 1):
                carries.append(Carry(sources[-back], _word(self.forward.tokens, self.end_rows[index] - back)))
            for (row, _), record in zip(chunk.sampled_rows(), records, strict=False):
                seen = sources[: max(0, len(sources) - (count - 1 - row))] if record.history_length else ()
                start = record.history_length - len(seen)
                carries += [Carry(source, _word(record.history, i)) for i, source in enumerate(seen, start)]
        self.forward = self.forward._replace(num_carries=len(carries), carries=self._buffers.records(carries))


class PackedPlan:
    """A first pass for the chunks themselves, and one more for each of their extra passes."""

    def __init__(self, plan: Plan, shape: Shape, drafted: Mapping[int, Sequence[Ints]] = {}) -> None:
        """`drafted` has, by a chunk's place, where its speculative tokens will have been sampled."""
        self._plan, self._passes, self._drafted = plan, [PackedPass(plan, shape)], drafted
        self._members: list[list[int]] = []  # the chunks in each later pass
        self.first_pooled_row = self._passes[0].samples.count
        if drafted:
            self._passes[0].carry(drafted, plan)
        for turn in range(max(len(chunk.extra_passes) for chunk in plan)):
            members = [i for i, chunk in enumerate(plan) if len(chunk.extra_passes) > turn]
            packed = PackedPass(later := [plan[i].extra_pass(turn) for i in members], shape)
            packed.carry({place: self.sampled[i] for place, i in enumerate(members)}, later)
            for i, record in zip(members, packed.samples.records, strict=True):
                self.sampled[i].append(record.out_ids)
            self._passes.append(packed)
            self._members.append(members)
        self.forwards = [packed.forward for packed in self._passes]

    @functools.cached_property
    def sampled(self) -> list[list[Ints]]:
        """For each chunk, where its last sample will be, and then those of its extra passes."""
        records = iter(self._passes[0].samples.records)
        return [[next(records).out_ids for _ in chunk.sampled_rows()][-1:] for chunk in self._plan]

    def results(self, logits: NDArray[Any], sums: Sequence[NDArray[Any]]) -> list[ChunkResult]:
        plan, first = list(self._plan), self._passes[0]
        for i in self._drafted:
            plan[i] = plan[i]._replace(token_ids=first.tokens[: first.end_rows[i]][-len(plan[i].token_ids) :])
        results = collect_results(plan, first.samples.outcomes(logits), sums)
        for i, sources in self._drafted.items():
            results[i] = results[i]._replace(num_drafted=len(sources))
        for i, states in self._passes[0].taps.states.items():
            results[i] = results[i]._replace(states=states)
        for turn, (packed, members) in enumerate(zip(self._passes[1:], self._members, strict=True)):
            for place, later in packed.taps.states.items():
                results[members[place]] = _with_rows(results[members[place]], later)
            for i, outcome in zip(members, packed.samples.outcomes(logits), strict=True):
                # A sample that failed is left for the next step to meet, since the reply may end before it.
                if isinstance(outcome, Sampled) and len(results[i].tokens) == turn + 1:
                    results[i] = results[i]._replace(tokens=[*results[i].tokens, outcome])
        return results


def _with_rows(result: ChunkResult, later: States) -> ChunkResult:
    assert result.states is not None
    layers = list(map(operator.add, result.states.layers, later.layers))
    return result._replace(states=States(result.states.num_rows + later.num_rows, layers))


def _word(words: Ints, index: int) -> Ints:
    return Ints(int(words) + WORD_BYTES * index)


def _horizons(plan: Plan) -> list[int]:
    horizons: list[int] = []
    for chunk in plan:
        own = list(range(chunk.first_position, chunk.end_position))
        for row, rows in chunk.image_span.embeddings if chunk.image_span and chunk.image_span.two_way else ():
            own[row : row + len(rows)] = [own[row + len(rows) - 1]] * len(rows)
        horizons += own
    return horizons


def _split(spans: list[Span], horizons: list[int], shape: Shape) -> tuple[list[Span], list[SplitSpan]]:
    pieces, splits, used = [], [], 0
    for span in spans:
        last = horizons[span.first_row + span.num_rows - 1]
        count = last // SEGMENT + 1
        if 1 < count <= MAX_PARTIALS - used:
            parts = min(count, -(-shape.enough_spans // len(spans)))
            # A layer with a window has work only in the last segments, so each of those is a piece.
            in_window = range(max(0, last + 1 - shape.window) // SEGMENT, count) if shape.window else ()
            cuts = sorted({*(part * count // parts for part in range(parts + 1)), *in_window})
            pieces += [Span(*span[:4], first, end, used + first) for first, end in itertools.pairwise(cuts)]
            splits.append(SplitSpan(span.first_row, span.num_rows, used, count))
            used += count
        else:
            pieces.append(span)
    return pieces, splits


def _extend(spans: list[AdaptedSpan], first_row: int, end_row: int, factors: int) -> None:
    """Neighbours with one adapter share a span, so that it is read once for them all."""
    if spans and spans[-1].factors == factors and spans[-1].first_row + spans[-1].num_rows == first_row:
        first_row = spans.pop().first_row
    spans += [
        AdaptedSpan(r, min(ROWS_PER_SPAN, end_row - r), factors) for r in range(first_row, end_row, ROWS_PER_SPAN)
    ]


def heads_of(attention: Attention) -> Heads:
    projected = sum(len(linear.slices) for linear in attention.projections)
    return Heads(attention.heads, attention.kv_heads, attention.head_size, attention.gated, projected)


def shape_for(spec: ModelSpec, block_size: int, threads: int) -> Shape:
    heads = list(map(heads_of, spec.attentions)) or [Heads(1, 1, 1)]  # a stage may have no attention
    enough_spans = -(-_TASKS_PER_THREAD * (threads - 1) // min(each.kv_count for each in heads))
    interior = Interior(len(spec.blocks), spec.hidden_size)
    window = min((each.window for each in spec.attentions if each.window), default=0)
    return Shape(interior, block_size, min(each.rows_per_span for each in heads), enough_spans, window)
