"""What sequences remember of their tokens: blocks of keys and values, and slots of recurrent state.

A model has one `Memory` of each kind that its layers need, and a sequence goes on only where all of them let it.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple, Protocol

from .blocks import BlockPool
from .sequence import Sequence

GONE = -1  # in a table, a block that has left the window
SLOTS_PER_SEQUENCE = 2  # a step reads one and writes another
_SNAPSHOTS_PER_SEQUENCE = 4  # its likely hits and its latest, which are worth more than speculation


class CacheNeeds(NamedTuple):
    bytes_per_token: int  # in the layers that keep every token
    window: int = 0
    window_bytes_per_token: int = 0
    bytes_per_slot: int = 0

    def without_window(self) -> CacheNeeds:
        return CacheNeeds(self.bytes_per_token + self.window_bytes_per_token, bytes_per_slot=self.bytes_per_slot)


class Memory(Protocol):
    pool: BlockPool

    def has_room(self, sequence: Sequence, spare: int = 0) -> bool:
        """For its next step, with enough left for this many others to grow."""

    def fill(self, sequence: Sequence) -> None:
        """Take that room."""

    def can_resume(self, sequence: Sequence, num_blocks: int) -> bool:
        """Whether the cache has what it needs to go on from the end of that many blocks."""

    def resume(self, sequence: Sequence, num_blocks: int) -> None:
        """Take that. The caller then moves `num_computed`."""

    def prepare(self, sequence: Sequence, num_tokens: int) -> None:
        """A chunk of this length is about to run."""

    def reserve(self, sequence: Sequence, num_tokens: int, spare: int) -> int:
        """Make room for up to this many tokens past the known ones, and say how many."""

    def advance(self, sequence: Sequence, start: int, *, publish: bool) -> None:
        """`num_computed` has moved on from `start`."""

    def roll_back(self, sequence: Sequence) -> None:
        """Give back what was reserved and went unused."""

    def release(self, sequence: Sequence) -> None:
        """Give back everything."""


class Tables:
    """Blocks for every position, or with a `window`, only for those that the next `reach` tokens write or see."""

    def __init__(self, num_blocks: int, block_size: int, window: int = 0, reach: int = 0) -> None:
        self.pool, self._size, self._window, self._reach = BlockPool(num_blocks), block_size, window, reach
        self._table: Callable[[Sequence], list[int]] = attrgetter("window_table" if window else "block_table")

    def _first_kept(self, position: int) -> int:
        return max(0, position + 1 - self._window) // self._size if self._window else 0

    def _missing(self, sequence: Sequence) -> int:
        end = sequence.num_computed + (min(sequence.gap, self._reach) if self._window else sequence.gap)
        return -(-end // self._size) - len(self._table(sequence))

    def _to_adopt(self, sequence: Sequence, num_blocks: int) -> range:
        return range(max(sequence.num_computed // self._size, self._first_kept(num_blocks * self._size)), num_blocks)

    def has_room(self, sequence: Sequence, spare: int = 0) -> bool:
        return self._missing(sequence) + spare <= self.pool.num_free

    def fill(self, sequence: Sequence) -> None:
        self._table(sequence).extend([self.pool.allocate() for _ in range(self._missing(sequence))])

    def can_resume(self, sequence: Sequence, num_blocks: int) -> bool:
        return all(sequence.block_hash(i, self._size) in self.pool for i in self._to_adopt(sequence, num_blocks))

    def resume(self, sequence: Sequence, num_blocks: int) -> None:
        table, adopted = self._table(sequence), self._to_adopt(sequence, num_blocks)
        old_first, first = self._first_kept(sequence.num_computed), self._first_kept(num_blocks * self._size)
        shared = [self.pool.share(sequence.block_hash(index, self._size)) for index in adopted]
        self.pool.release(table[old_first:first] + table[adopted.start : num_blocks])
        table[:num_blocks] = [GONE] * first + table[first : adopted.start] + shared

    def prepare(self, sequence: Sequence, num_tokens: int) -> None:
        pass

    def reserve(self, sequence: Sequence, num_tokens: int, spare: int) -> int:
        table, known = self._table(sequence), len(sequence.token_ids)
        while len(table) * self._size < known + num_tokens and self.pool.num_free > spare:
            table.append(self.pool.allocate())
        return min(num_tokens, len(table) * self._size - known)

    def advance(self, sequence: Sequence, start: int, *, publish: bool) -> None:
        table = self._table(sequence)
        for index in range(start // self._size, sequence.num_computed // self._size) if publish else ():
            self.pool.publish(table[index], sequence.block_hash(index, self._size))
        for index in range(self._first_kept(start), self._first_kept(sequence.num_computed)):
            hits = sequence.likely_hits(self._size)
            self.pool.release(
                [table[index]], expendable=not any(self._first_kept(n) <= index < n // self._size for n in hits)
            )
            table[index] = GONE

    def roll_back(self, sequence: Sequence) -> None:
        if (missing := self._missing(sequence)) < 0:
            self.pool.release(self._table(sequence)[missing:])
            del self._table(sequence)[missing:]

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self._table(sequence)[self._first_kept(sequence.num_computed) :])
        self._table(sequence).clear()


class Slots:
    """A slot holds the state after some number of tokens, and is written once.

    So a failed step can run again, a speculative token's slot is simply dropped, and a slot at the end of a block is a
    snapshot for the prefix cache, under that block's hash. Those at a sequence's likely hits stay, and of the rest
    only its latest.
    """

    def __init__(self, num_slots: int, block_size: int) -> None:
        self.pool, self._size = BlockPool(num_slots), block_size
        self._latest: dict[Sequence, bytes | None] = {}  # for each running sequence, the snapshot to be replaced

    def _unclaimed(self) -> int:
        return self.pool.num_blocks - sum(max(SLOTS_PER_SEQUENCE, len(each.slots)) for each in self._latest)

    def has_room(self, sequence: Sequence, spare: int = 0) -> bool:
        return sequence in self._latest or self._unclaimed() >= SLOTS_PER_SEQUENCE + min(spare, 2)  # for snapshots

    def fill(self, sequence: Sequence) -> None:
        self._latest.setdefault(sequence)

    def can_resume(self, sequence: Sequence, num_blocks: int) -> bool:
        return sequence.block_hash(num_blocks - 1, self._size) in self.pool

    def resume(self, sequence: Sequence, num_blocks: int) -> None:
        slot = self.pool.share(sequence.block_hash(num_blocks - 1, self._size))
        self._drop(sequence, list(sequence.slots))
        sequence.slots[num_blocks * self._size] = slot

    def prepare(self, sequence: Sequence, num_tokens: int) -> None:
        self.roll_back(sequence)  # from a step that failed
        end = sequence.num_computed + num_tokens
        sequence.slots[end] = self.pool.allocate()
        for length in sequence.likely_hits(self._size) if num_tokens > 1 else ():
            if sequence.num_computed < length < end:
                self._try_to_add(sequence, length)

    def _try_to_add(self, sequence: Sequence, length: int, leaving: int = 0) -> bool:
        if length not in sequence.slots and self._unclaimed() > leaving:
            sequence.slots[length] = self.pool.allocate()
        return length in sequence.slots

    def reserve(self, sequence: Sequence, num_tokens: int, spare: int) -> int:
        known, leaving = len(sequence.token_ids), _SNAPSHOTS_PER_SEQUENCE * len(self._latest)
        return next(
            (n for n in range(num_tokens) if not self._try_to_add(sequence, known + n + 1, leaving)), num_tokens
        )

    def advance(self, sequence: Sequence, start: int, *, publish: bool) -> None:
        for length in sorted(sequence.slots) if publish else ():
            if start < length <= sequence.num_computed and length % self._size == 0:
                self._publish(sequence, length)
        self._drop(sequence, [length for length in sequence.slots if length < sequence.num_computed])

    def _publish(self, sequence: Sequence, length: int) -> None:
        if (block_hash := sequence.block_hash(length // self._size - 1, self._size)) in self.pool:
            return
        self.pool.publish(sequence.slots[length], block_hash)
        if replaced := self._latest[sequence]:
            self.pool.withdraw(replaced)
        self._latest[sequence] = None if length in sequence.likely_hits(self._size) else block_hash

    def roll_back(self, sequence: Sequence) -> None:
        self._drop(sequence, [length for length in sequence.slots if length > sequence.num_computed])

    def release(self, sequence: Sequence) -> None:
        self._drop(sequence, list(sequence.slots))
        self._latest.pop(sequence, None)

    def _drop(self, sequence: Sequence, lengths: list[int]) -> None:
        self.pool.release([sequence.slots.pop(length) for length in lengths])
