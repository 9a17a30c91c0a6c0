"""A small model that proposes tokens, in the same call that then verifies them.

Its cache has the model's own block numbers, so it shares prefixes too. It reads a sequence only once it is asked to
draft for it, and so costs nothing until then. Whatever it gets wrong costs time, and never a result.
"""

from __future__ import annotations

import dataclasses
from array import array
from collections.abc import Callable
from typing import NamedTuple

from sideloop_kernels.cpu.matrix import Matrix
from sideloop_kernels.cpu.pointers import Ints

from ...families.spec import ModelSpec
from ...protocol.plan import Chunk, Plan, Sample, Sampling
from ...scheduling.scheduler import SchedulerConfig
from ..packed.weights import PackedWeights
from .cache import Cache
from .forward import build_step
from .passes import PackedPlan, shape_for

CACHE_DTYPE = "float16"
_MOST_ROWS = 128  # of known tokens in a step, so that a reply goes on while a long prompt is read


class DraftModel(NamedTuple):
    spec: ModelSpec
    weights: PackedWeights[Matrix]


class Drafting(NamedTuple):
    plan: Plan  # the model's, without the tokens that cannot be drafted yet
    packed: PackedPlan | None  # the draft's own passes
    drafted: dict[int, list[Ints]]  # by a chunk's place in the plan, where its tokens will be


class Drafter:
    def __init__(
        self,
        draft: DraftModel,
        vocab_size: int,
        limits: SchedulerConfig,
        threads: int,
        check_cancelled: Callable[[], None],
    ) -> None:
        """`vocab_size` is the model's. The two may pad their vocabularies differently."""
        spec, self._block_size = draft.spec, limits.block_size
        self._last_token = spec.vocab_size - 1
        limits = dataclasses.replace(
            limits, window=0, num_window_blocks=0, max_num_batched_tokens=_MOST_ROWS, max_num_seqs=_MOST_ROWS
        )
        cache, self._shape = Cache(spec, limits, CACHE_DTYPE), shape_for(spec, limits.block_size, threads)
        choices = min(vocab_size, spec.vocab_size)
        self.program = build_step(spec, draft.weights, cache, limits, threads, check_cancelled, choices).program
        self._filled = array("H", [0]) * limits.num_blocks  # how many of each block's first tokens it has read

    def prepare(self, plan: Plan) -> Drafting:
        for chunk in plan:
            self._outdate(chunk)
        kept, own, places, room = list(plan), list[Chunk](), dict[int, int](), _MOST_ROWS
        for index, chunk in enumerate(plan):
            if not chunk.known_tokens:
                continue
            start, known = self._first_unread(chunk), len(chunk.known_tokens)
            if end := min(known, start + room) if room else 0:
                own.append(self._chunk(chunk, start, end))
                room -= end - start
            if end == known:
                places[index] = len(own) - 1
            else:
                kept[index] = chunk._replace(token_ids=chunk.token_ids[:1], verifications=())
        if not own:
            return Drafting(kept, None, {})
        packed = PackedPlan(own, self._shape)
        return Drafting(kept, packed, {index: packed.sampled[place] for index, place in places.items()})

    def _outdate(self, chunk: Chunk) -> None:
        """The model is about to write these positions, so their tokens may be others than the draft has read there."""
        size, filled = self._block_size, self._filled
        for index in range(chunk.first_position // size, -(-(chunk.end_position + len(chunk.extra_passes)) // size)):
            block = chunk.block_table[index]
            filled[block] = min(filled[block], max(0, chunk.first_position - index * size))

    def _first_unread(self, chunk: Chunk) -> int:
        size, filled = self._block_size, self._filled
        return next(i * size + filled[block] for i, block in enumerate(chunk.block_table) if filled[block] < size)

    def _chunk(self, chunk: Chunk, start: int, end: int) -> Chunk:
        """Reads known tokens, and if those are the last, drafts."""
        samples = (
            [_imitation(chunk.sample)] * len(chunk.verifications)
            if chunk.sample and end == len(chunk.known_tokens)
            else []
        )
        size, written = self._block_size, end + len(samples[1:])
        for index in range(start // size, -(-written // size)):
            self._filled[chunk.block_table[index]] = min(size, written - index * size)
        tokens = [min(token, self._last_token) for token in chunk.known_tokens[start:end]]
        return Chunk(tokens, start, chunk.block_table, samples[0] if samples else None, extra_passes=samples[1:])


def _imitation(sample: Sample) -> Sample:
    """With the same random number, like odds give the same token. It names no token, which the draft might lack."""
    own = sample.sampling
    return Sample(Sampling(own.temperature, own.top_k, own.top_p, own.min_p, own.seed), sample.completion_index)
