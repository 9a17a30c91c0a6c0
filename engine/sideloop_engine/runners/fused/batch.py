"""A plan in the form that the kernels read, and their answer in the form that the engine reads.

This uses `array` and not NumPy, whose calls may give up the GIL: 5 ms each beside a busy thread.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable
from typing import Any

from sideloop_kernels.cpu.attention import Span
from sideloop_kernels.cpu.pointers import Doubles, Ints, pack_records
from sideloop_kernels.cpu.program import Batch
from sideloop_kernels.cpu.sampling import NONE_ALLOWED, NOT_FINITE, Sample

from ...plan import ChunkResult, Draw, Drawn, Plan, Scored


class _Answer:
    """Where the kernel writes one draw."""

    def __init__(self, num_logprobs: int | None) -> None:
        self._scored = num_logprobs is not None
        self.ids = array("q", [0]) * (2 + (num_logprobs or 0))
        self.logprobs = array("d", [0]) * (1 + (num_logprobs or 0))

    def result(self) -> ChunkResult:
        token, rank, *likeliest = self.ids
        if token == NOT_FINITE:
            return ChunkResult(error=FloatingPointError("the model's logits are NaN or infinite"))
        if token == NONE_ALLOWED:
            return ChunkResult(error=ValueError("the sampling settings rule out every token"))
        if not self._scored:
            return ChunkResult([Drawn(token)])
        ranks = [rank, *range(1, len(likeliest) + 1)]
        return ChunkResult([Drawn(token, list(map(Scored, [token, *likeliest], self.logprobs, ranks)))])


class PackedPlan:
    """Owns every buffer that `batch` points to."""

    def __init__(self, plan: Plan, block_size: int, rows_per_span: int) -> None:
        self._buffers: list[array[Any]] = []
        self._answers: list[_Answer | None] = []
        tokens: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        spans, samples, sampled_rows = [], [], []
        for chunk in plan:
            first_row, end_row = len(tokens), len(tokens) + len(chunk.token_ids)
            span = range(chunk.first_position, chunk.first_position + len(chunk.token_ids))
            tokens += chunk.token_ids
            positions += span
            blocks += [chunk.block_table[position // block_size] for position in span]
            table = self._ints(chunk.block_table)
            spans += [Span(r, min(rows_per_span, end_row - r), table) for r in range(first_row, end_row, rows_per_span)]
            answer = None
            if chunk.draw is not None:
                answer = _Answer(chunk.draw.sampling.logprobs)
                samples.append(self._sample(chunk.draw, span.stop, answer))
                sampled_rows.append(end_row - 1)
            self._answers.append(answer)
        self.batch = Batch(
            num_rows=len(tokens),
            num_spans=len(spans),
            num_samples=len(samples),
            tokens=self._ints(tokens),
            positions=self._ints(positions),
            blocks=self._ints(blocks),
            spans=Ints.to(self._keep(pack_records(*spans))),
            samples=Ints.to(self._keep(pack_records(*samples))),
            sampled_rows=self._ints(sampled_rows),
        )

    def results(self) -> list[ChunkResult]:
        return [ChunkResult() if answer is None else answer.result() for answer in self._answers]

    def _keep(self, buffer: array[Any]) -> array[Any]:
        self._buffers.append(buffer)
        return buffer

    def _ints(self, values: Iterable[int]) -> Ints:
        return Ints.to(self._keep(array("q", values)))

    def _sample(self, draw: Draw, position: int, answer: _Answer) -> Sample:
        sampling = draw.sampling
        biases = {**sampling.logit_bias, **dict.fromkeys(draw.banned_token_ids, -math.inf)}
        return Sample(
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=sampling.seed,
            sample_index=draw.sample_index,
            position=position,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            history=self._ints(draw.history),
            history_length=len(draw.history),
            prompt_length=draw.prompt_length,
            allowed=self._ints(sampling.allowed_token_ids),
            num_allowed=len(sampling.allowed_token_ids),
            biased=self._ints(biases),
            biases=Doubles.to(self._keep(array("d", biases.values()))),
            num_biased=len(biases),
            num_logprobs=-1 if sampling.logprobs is None else sampling.logprobs,
            out_ids=Ints.to(answer.ids),
            out_logprobs=Doubles.to(answer.logprobs),
        )
