"""The scheduler's view of one completion."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Iterable


class Sequence:
    """Tokens known and tokens computed. Scheduling is closing the gap between the two."""

    needs_logits = True  # at its unreported positions

    def __init__(self, token_ids: Iterable[int], priority: int, arrival: int, cache_key: bytes = b"") -> None:
        self.token_ids = array("q", token_ids)
        self.prompt_length = len(self.token_ids)
        self.id, self.priority = arrival, priority
        self.rank = (priority, arrival)  # lower goes first; unique
        self.block_table: list[int] = []  # empty unless running
        self.num_computed = 0
        self.most_computed = 0  # survives preemption, so that recovered work does not count as cached
        self.num_cached = 0
        self.watched = True  # someone reads its text as it comes
        self.flight: object = None  # the plan that is computing some of its tokens, if one is
        self.outdated = False  # its blocks were computed with weights that have since changed
        self.unreported = range(0)  # positions whose results are still wanted, besides the last one's sample
        self.marks: dict[int, bytes] = {}  # by position, what the tokens from there on stand for
        self._hashes = [cache_key]

    @property
    def gap(self) -> int:
        return len(self.token_ids) - self.num_computed

    @property
    def num_skippable(self) -> int:
        """How many first tokens may come from the prefix cache, which holds no results."""
        return self.unreported.start if self.unreported else len(self.token_ids) - 1

    def unreported_within(self, num_tokens: int) -> range:
        return self.unreported[: max(0, self.num_computed + num_tokens - self.unreported.start)]

    def block_hash(self, index: int, block_size: int) -> bytes:
        """A hash of every token up to the end of full block `index`."""
        while len(self._hashes) <= index + 1:
            start = (len(self._hashes) - 1) * block_size
            content = self._hashes[-1] + self.token_ids[start : start + block_size].tobytes()
            for position, mark in self.marks.items():
                content += b"%d:%s" % (position, mark) if start <= position < start + block_size else b""
            self._hashes.append(hashlib.sha256(content).digest())
        return self._hashes[index + 1]
