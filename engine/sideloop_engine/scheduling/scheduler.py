"""Deciding which tokens each step computes. There are no phases and no tensors.

Sequences go in order of rank: priority, then arrival. None is admitted past a better-ranked one that waits,
and only a worse-ranked one is ever preempted, so the best-ranked sequence always makes progress.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from .memories import Memory, Slots, Tables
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
    draft_share: float = 0.0  # what a draft model's pass costs, against the model's own. 0 if there is none
    max_passes: int = 1  # that the runner can make in one call
    window: int = 0  # that some layers keep, in blocks of their own
    num_window_blocks: int = 0
    only_window: bool = False  # no layer keeps more, so `num_blocks` are mere names for prefixes
    num_slots: int = 0  # for the states of recurrent layers

    @property
    def reported_blocks(self) -> int:
        return self.num_window_blocks if self.only_window else self.num_blocks

    @property
    def max_scored_rows(self) -> int:
        """In one step. Each has logits as wide as the vocabulary, so this bounds the memory of scoring."""
        return max(64, self.max_num_seqs)

    @property
    def max_logit_rows(self) -> int:
        return min(self.max_num_batched_tokens, self.max_num_seqs + self.max_scored_rows)


class _Heir(NamedTuple):
    sequence: Sequence
    num_common: int  # first tokens. Those after them are overwritten, so their blocks stay out of the prefix cache


class Scheduler:
    """The caller guarantees that no sequence outgrows the whole cache."""

    def __init__(self, config: SchedulerConfig, on_release: Callable[[int], None] = lambda _: None) -> None:
        """`on_release` gets the id of each sequence that loses its blocks."""
        self.config, self._on_release = config, on_release
        self.memories: list[Memory] = [Tables(config.num_blocks, config.block_size)]
        if config.window:
            reach = config.max_num_batched_tokens
            self.memories.append(Tables(config.num_window_blocks, config.block_size, config.window, reach))
        if config.num_slots:
            self.memories.append(Slots(config.num_slots, config.block_size))
        self.pool = self.memories[config.only_window].pool  # the one that stats report
        self.running: list[Sequence] = []  # by rank
        self._waiting: dict[tuple[int, int], Sequence] = {}
        self._queue: list[tuple[int, int]] = []  # a heap of ranks, some of them already removed from `_waiting`
        self._heirs: dict[Sequence, _Heir] = {}  # who takes over each one's blocks
        self._seats = min(config.max_num_seqs, config.max_num_batched_tokens)  # a token for everyone

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence.rank] = sequence
        heapq.heappush(self._queue, sequence.rank)

    def add_in_turn(self, sequences: abc.Sequence[Sequence], num_common: int) -> None:
        """Add sequences with the same first tokens, each to run in the blocks of the one before. Remove them in order.

        The prefix cache shares only whole blocks, so side by side each would compute the last few of those tokens.
        """
        # A window or a state has moved on by the time that a sequence ends.
        if self.config.enable_prefix_caching and len(self.memories) == 1 and num_common % self.config.block_size:
            self._heirs |= {first: _Heir(second, num_common) for first, second in itertools.pairwise(sequences)}
            sequences = sequences[:1]
        for sequence in sequences:
            self.add(sequence)

    def remove(self, sequence: Sequence, *, distrust: bool = False) -> None:
        """Forget a sequence, if it is known. `distrust` keeps its blocks out of the prefix cache."""
        heir = self._heirs.pop(sequence, None)
        if sequence.block_table:
            for index in range(sequence.num_computed // self.config.block_size) if distrust else ():
                for memory in self.memories:
                    memory.pool.withdraw(sequence.block_hash(index, self.config.block_size))
            self.running.remove(sequence)
            if heir:
                self._pass_on(sequence, heir)
            self._release(sequence)
            return
        if self._waiting.pop(sequence.rank, None) and len(self._queue) > 2 * len(self._waiting):
            self._queue = sorted(self._waiting)
        if heir:
            self.add(heir.sequence)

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
        for sequence in self.running:
            if sequence.flight is None:
                self._adopt_cached(sequence)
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
        if any(sequence.indivisible for sequence in prefilling):
            return _keep_whole(grants, self.config.max_num_batched_tokens)
        return grants

    def runs_only(self, plan: object) -> bool:
        """Whether everyone who can run is in this plan, once those who wait have had their chance."""
        self._admit_waiting()
        return all(sequence.flight is plan for sequence in self.running)

    def prepare(self, sequence: Sequence, num_tokens: int) -> None:
        """Call this before each try at computing granted tokens."""
        for memory in self.memories:
            memory.prepare(sequence, num_tokens)

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        """Record that granted tokens were computed."""
        end = sequence.num_computed + num_tokens
        publish = self.config.enable_prefix_caching and sequence.is_shareable and not sequence.outdated
        if (heir := self._heirs.get(sequence)) and end > heir.num_common:
            self._advance_to(sequence, max(sequence.num_computed, heir.num_common), publish=publish)
            publish = False
        self._advance_to(sequence, end, publish=publish)

    def reserve(self, sequence: Sequence, num_tokens: int) -> int:
        """Make room for up to this many tokens past the known ones, and say how many. It costs nobody a seat."""
        for memory in self.memories:
            num_tokens = memory.reserve(sequence, num_tokens, len(self.running))
        return num_tokens

    def roll_back(self, sequence: Sequence) -> None:
        """Give back the reserved room that went unused."""
        for memory in self.memories:
            memory.roll_back(sequence)

    def forget_prefixes(self) -> None:
        """The weights have changed. Running sequences keep their blocks, but nobody else will get them."""
        for memory in self.memories:
            memory.pool.withdraw_all()
        for sequence in self.running:
            sequence.outdated = True

    def _advance_to(self, sequence: Sequence, end: int, *, publish: bool) -> None:
        start, sequence.num_computed = sequence.num_computed, end
        sequence.most_computed = max(sequence.most_computed, end)
        for memory in self.memories:
            memory.advance(sequence, start, publish=publish)

    def _pass_on(self, sequence: Sequence, heir: _Heir) -> None:
        following = heir.sequence
        following.block_table, sequence.block_table = sequence.block_table, []
        following.num_computed, following.outdated = min(sequence.num_computed, heir.num_common), sequence.outdated
        self.roll_back(following)
        bisect.insort(self.running, following, key=attrgetter("rank"))

    def _try_to_fill(self, sequence: Sequence, spare: int = 0) -> bool:
        if fits := all(memory.has_room(sequence, spare) for memory in self.memories):
            for memory in self.memories:
                memory.fill(sequence)
        return fits

    def _release(self, sequence: Sequence) -> None:
        for memory in self.memories:
            memory.release(sequence)
        sequence.num_computed, sequence.num_shared, sequence.outdated = 0, 0, False
        sequence.flight = None  # stages keep to the order of plans, so its writes land before any new owner's
        self._on_release(sequence.id)

    def _preempt_last(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.add(sequence)

    def _grow_running(self) -> None:
        for sequence in self.running:  # preemption shortens the list from its end, which this loop tolerates
            while sequence.block_table and not self._try_to_fill(sequence):
                self._preempt_last()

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
        self._adopt_cached(sequence)
        # A spare block for each running sequence saves admitting one only to preempt it at once.
        if not (placed := self._try_to_fill(sequence, spare=len(self.running))):
            self._release(sequence)
        return placed

    def _shareable_hash(self, sequence: Sequence, index: int) -> bytes | None:
        size, heir = self.config.block_size, self._heirs.get(sequence)
        shareable = min(sequence.num_skippable, heir.num_common) if heir else sequence.num_skippable
        if not (self.config.enable_prefix_caching and sequence.is_shareable) or (index + 1) * size > shareable:
            return None
        return sequence.block_hash(index, size)

    def _adopt_cached(self, sequence: Sequence) -> None:
        """Skip as far as every memory can."""
        size, own = self.config.block_size, sequence.num_computed // self.config.block_size
        shared = own
        while (wanted := self._shareable_hash(sequence, shared)) and wanted in self.memories[0].pool:
            shared += 1
        if shared > own:
            sequence.num_shared = shared * size
        for count in range(shared, own, -1):
            if all(memory.can_resume(sequence, count) for memory in reversed(self.memories)):
                for memory in self.memories:
                    memory.resume(sequence, count)
                sequence.num_computed = count * size
                return

    def _next_goals(self, sequence: Sequence) -> set[bytes]:
        """The hashes of the first block that the cache lacks, and of the one before if it cannot be resumed from."""
        index = max(sequence.num_shared, sequence.num_computed) // self.config.block_size
        first = index - (sequence.num_shared > sequence.num_computed)
        return {goal for i in range(first, index + 1) if (goal := self._shareable_hash(sequence, i))}

    def _ready_to_prefill(self) -> list[Sequence]:
        """Sequences with a gap of several tokens, less those whose next block a better-ranked one will compute."""
        ready, claimed = [], set[bytes]()
        for sequence in self.running:
            if sequence.flight is not None:
                claimed |= self._next_goals(sequence)
                continue
            if sequence.num_computed > sequence.most_computed:
                sequence.num_cached += min(sequence.num_computed, sequence.prompt_length) - min(
                    sequence.most_computed, sequence.prompt_length
                )
                sequence.most_computed = sequence.num_computed
            if sequence.gap > 1 and claimed.isdisjoint(goals := self._next_goals(sequence)):
                ready.append(sequence)
                claimed |= goals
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


def _keep_whole(grants: Grants, limit: int) -> Grants:
    """Move each chunk's end off indivisible positions. Where that outgrows the step, the worse-ranked wait."""
    kept: Grants = {}
    for sequence in sorted(grants, key=attrgetter("rank")):
        if (count := sequence.cut(grants[sequence])) <= limit:
            kept[sequence], limit = count, limit - count
    return kept
