"""Deciding which tokens each step computes. There are no phases and no tensors.

Sequences go in order of rank: priority, then arrival. None is admitted past a better-ranked one that waits,
and only a worse-ranked one is ever preempted, so the best-ranked sequence always makes progress.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from .blocks import BlockPool
from .sequence import Sequence

Grants = dict[Sequence, int]  # how many tokens each sequence computes in a step


@dataclass(frozen=True)
class SchedulerConfig:
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool
    speculative: bool = False
    max_passes: int = 1  # that the runner can make in one call

    @property
    def max_scored_rows(self) -> int:
        """In one step. Each has logits as wide as the vocabulary, so this bounds the memory of scoring."""
        return max(64, self.max_num_seqs)

    @property
    def max_logit_rows(self) -> int:
        return min(self.max_num_batched_tokens, self.max_num_seqs + self.max_scored_rows)


class Scheduler:
    """The caller guarantees that no sequence outgrows the whole cache."""

    def __init__(self, config: SchedulerConfig, on_release: Callable[[int], None] = lambda _: None) -> None:
        """`on_release` gets the id of each sequence that loses its blocks."""
        self.config, self._on_release = config, on_release
        self.pool = BlockPool(config.num_blocks)
        self.running: list[Sequence] = []  # by rank
        self._waiting: dict[tuple[int, int], Sequence] = {}
        self._queue: list[tuple[int, int]] = []  # a heap of ranks, some of them already removed from `_waiting`
        self._seats = min(config.max_num_seqs, config.max_num_batched_tokens)  # a token for everyone

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence.rank] = sequence
        heapq.heappush(self._queue, sequence.rank)

    def remove(self, sequence: Sequence, *, distrust: bool = False) -> None:
        """Forget a sequence, if it is known. `distrust` keeps its blocks out of the prefix cache."""
        if sequence.block_table:
            for block in sequence.block_table if distrust else ():
                self.pool.withdraw(block)
            self.running.remove(sequence)
            self._release(sequence)
        elif self._waiting.pop(sequence.rank, None) and len(self._queue) > 2 * len(self._waiting):
            self._queue = sorted(self._waiting)

    def schedule(
        self,
        prefill_budget: Callable[[list[Sequence], list[Sequence]], int],
        depth: int = 1,
        *,
        may_decode: bool = True,
    ) -> Grants:
        """Plan a step. `prefill_budget(decoding, prefilling)` gives the tokens, at least 1, for the latter.

        A sequence is in one plan at a time, so with `depth` plans in flight, each takes an equal share of the decodes.
        """
        self._grow_running()
        self._admit_waiting()
        prefilling = self._ready_to_prefill()
        decoding = [sequence for sequence in self.running if sequence.gap == 1 and may_decode]
        decoding = [sequence for sequence in decoding if sequence.flight is None][: -(-len(decoding) // depth)]
        grants = dict.fromkeys(decoding, 1)
        if prefilling:
            budget = min(prefill_budget(decoding, prefilling), self.config.max_num_batched_tokens - len(decoding))
            if depth > 1 and len(prefilling) > 1:  # leave some for the next plan
                budget = min(budget, -(-sum(sequence.gap for sequence in self.running) // depth))
            grants |= _limit_scoring(_divide(budget, prefilling), self.config.max_scored_rows)
        return grants

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        """Record that granted tokens were computed."""
        size, start = self.config.block_size, sequence.num_computed
        sequence.num_computed += num_tokens
        sequence.most_computed = max(sequence.most_computed, sequence.num_computed)
        if self.config.enable_prefix_caching and not sequence.outdated:
            for index in range(start // size, sequence.num_computed // size):
                self.pool.publish(sequence.block_table[index], sequence.block_hash(index, size))

    def reserve(self, sequence: Sequence, num_tokens: int) -> int:
        """Make room for up to this many tokens past the known ones, and say how many. It costs nobody a seat."""
        size, known = self.config.block_size, len(sequence.token_ids)
        while len(sequence.block_table) * size < known + num_tokens and self.pool.num_free > len(self.running):
            sequence.block_table.append(self.pool.allocate())
        return min(num_tokens, len(sequence.block_table) * size - known)

    def roll_back(self, sequence: Sequence) -> None:
        """Give back the reserved blocks that went unused."""
        if (missing := self._blocks_missing(sequence)) < 0:
            self.pool.release(sequence.block_table[missing:])
            del sequence.block_table[missing:]

    def forget_prefixes(self) -> None:
        """The weights have changed. Running sequences keep their blocks, but nobody else will get them."""
        self.pool.withdraw_all()
        for sequence in self.running:
            sequence.outdated = True

    def _blocks_missing(self, sequence: Sequence) -> int:
        return -(-len(sequence.token_ids) // self.config.block_size) - len(sequence.block_table)

    def _fill_table(self, sequence: Sequence) -> None:
        sequence.block_table += [self.pool.allocate() for _ in range(self._blocks_missing(sequence))]

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.block_table)
        sequence.block_table, sequence.num_computed, sequence.outdated = [], 0, False
        sequence.flight = None  # stages keep to the order of plans, so its writes land before any new owner's
        self._on_release(sequence.id)

    def _preempt_last(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.add(sequence)

    def _grow_running(self) -> None:
        for sequence in self.running:  # preemption shortens the list from its end, which this loop tolerates
            while sequence.block_table and self._blocks_missing(sequence) > self.pool.num_free:
                self._preempt_last()
            if sequence.block_table:
                self._fill_table(sequence)

    def _admit_waiting(self) -> None:
        while self._queue:
            sequence = self._waiting.get(self._queue[0])
            if sequence is None:
                heapq.heappop(self._queue)
            elif len(self.running) < self._seats and self._try_to_place(sequence):
                del self._waiting[heapq.heappop(self._queue)]
                bisect.insort(self.running, sequence, key=attrgetter("rank"))
            elif self.running and self.running[-1].rank > sequence.rank:
                self._preempt_last()
            else:
                return

    def _try_to_place(self, sequence: Sequence) -> bool:
        self._adopt_cached_blocks(sequence)
        # A spare block for each running sequence saves admitting one only to preempt it at once.
        if self._blocks_missing(sequence) + len(self.running) > self.pool.num_free:
            self._release(sequence)
            return False
        self._fill_table(sequence)
        return True

    def _next_shareable_hash(self, sequence: Sequence) -> bytes | None:
        size = self.config.block_size
        index = sequence.num_computed // size
        if not self.config.enable_prefix_caching or (index + 1) * size > sequence.num_skippable:
            return None
        return sequence.block_hash(index, size)

    def _adopt_cached_blocks(self, sequence: Sequence) -> None:
        while (wanted := self._next_shareable_hash(sequence)) and (block := self.pool.share(wanted)) is not None:
            index = sequence.num_computed // self.config.block_size
            self.pool.release(sequence.block_table[index : index + 1])
            sequence.block_table[index : index + 1] = [block]
            sequence.num_computed = (index + 1) * self.config.block_size

    def _ready_to_prefill(self) -> list[Sequence]:
        """Sequences with a gap of several tokens, less those whose next block a better-ranked one will compute."""
        ready, claimed = [], set()
        for sequence in self.running:
            if sequence.flight is not None:
                claimed.add(self._next_shareable_hash(sequence))
                continue
            self._adopt_cached_blocks(sequence)
            if sequence.num_computed > sequence.most_computed:
                sequence.num_cached += min(sequence.num_computed, sequence.prompt_length) - min(
                    sequence.most_computed, sequence.prompt_length
                )
                sequence.most_computed = sequence.num_computed
            wanted = self._next_shareable_hash(sequence)
            if sequence.gap > 1 and (wanted is None or wanted not in claimed):
                ready.append(sequence)
                claimed.add(wanted)
        return ready


def _divide(budget: int, sequences: list[Sequence]) -> Grants:
    """Share tokens by rank. Within a priority each is first held to half, so a long prompt lets a short one by."""
    grants: Grants = {}
    for _, group in itertools.groupby(sequences, attrgetter("priority")):
        peers = list(group)
        for cap in (-(-budget // 2), budget):
            for sequence in peers:
                granted = grants.get(sequence, 0)
                if extra := min(sequence.gap - granted, cap, budget):
                    grants[sequence] = granted + extra
                    budget -= extra
    return grants


def _limit_scoring(grants: Grants, rows: int) -> Grants:
    for sequence, granted in grants.items():
        scored = len(sequence.unreported_within(granted)) if sequence.needs_logits else 0
        if scored > rows:
            grants[sequence] = sequence.unreported[rows] - sequence.num_computed
        rows = max(0, rows - scored)
    return {sequence: granted for sequence, granted in grants.items() if granted}
