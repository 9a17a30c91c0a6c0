"""The scheduler's view of one completion."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Iterable

# A template may write the end of a prompt differently once a reply follows it, as Qwen's does with <think>.
_UNSTABLE_ENDING = 8


class Sequence:
    """Tokens known and tokens computed. Scheduling is closing the gap between the two."""

    needs_logits = True  # at its unreported positions
    is_shareable = True  # its blocks hold what its tokens make, so the prefix cache may have them

    def __init__(self, token_ids: Iterable[int], priority: int, arrival: int, cache_key: bytes = b"") -> None:
        self.token_ids = array("q", token_ids)
        self.prompt_length = len(self.token_ids)
        self.id, self.priority = arrival, priority
        self.rank = (priority, arrival)  # lower goes first; unique
        self.block_table: list[int] = []  # empty unless running
        self.window_table: list[int] = []  # likewise, for the layers that keep only a window
        self.slots: dict[int, int] = {}  # by a number of tokens, the slot of the state after them
        self.num_shared = 0  # first tokens whose blocks the prefix cache has, and so another sequence had too
        self.indivisible: list[range] = []  # positions that attend to each other, and so need one chunk
        self.num_computed = 0
        self.most_computed = 0  # survives preemption, so that recovered work does not count as cached
        self.num_cached = 0
        self.watched = True  # someone reads its text as it comes
        self.flight: object = None  # the plan that is computing some of its tokens, if one is
        self.outdated = False  # its blocks were computed with weights that have since changed
        self.unreported = range(0)  # positions whose results are still wanted, besides the last one's sample
        self.unread: int | None = None  # the first position whose hidden states are still wanted
        self.marks: dict[int, bytes] = {}  # by position, what the tokens from there on stand for
        self._hashes = [cache_key]

    @property
    def gap(self) -> int:
        return len(self.token_ids) - self.num_computed

    @property
    def num_skippable(self) -> int:
        """How many first tokens may come from the prefix cache, which holds no results."""
        skippable = self.unreported.start if self.unreported else len(self.token_ids) - 1
        return skippable if self.unread is None else min(skippable, self.unread)

    def unreported_within(self, num_tokens: int) -> range:
        return self.unreported[: max(0, self.num_computed + num_tokens - self.unreported.start)]

    def likely_hits(self, block_size: int) -> list[int]:
        """Lengths that later sequences may well share with it: its prompt, and what it shares with an earlier one."""
        end = min(self.num_skippable, self.prompt_length - 1)
        return [length - length % block_size for length in (end - _UNSTABLE_ENDING, end, self.num_shared)]

    def cut(self, num_tokens: int) -> int:
        """A chunk's length near this one: shorter if it would end among indivisible positions, or else longer."""
        end = self.num_computed + num_tokens
        for run in self.indivisible:
            if run.start < end < run.stop:
                end = run.start if run.start > self.num_computed else run.stop
        return end - self.num_computed

    def block_hash(self, index: int, block_size: int) -> bytes:
        """A hash of every token up to the end of full block `index`."""
        while len(self._hashes) <= index + 1:
            start = (len(self._hashes) - 1) * block_size
            content = self._hashes[-1] + self.token_ids[start : start + block_size].tobytes()
            for position, mark in self.marks.items():
                content += b"%d:%s" % (position, mark) if start <= position < start + block_size else b""
            self._hashes.append(hashlib.sha256(content).digest())
        return self._hashes[index + 1]
