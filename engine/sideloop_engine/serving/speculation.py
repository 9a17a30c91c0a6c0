"""Where speculative tokens come from: the text so far, or a draft model. Each keeps score, for one sequence."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence

from ..protocol.plan import DRAFTED

_LONGEST_MATCH = 8
_PRIOR_WEIGHT = 3.0
_MEMORY = 0.95  # what is left of the record each time that it is added to
_DRAFT_PRIOR, _DRAFT_PRIOR_WEIGHT = 0.65, 4.0
_DRAFT_MEMORY = 0.99  # what is left of the draft's record after each token, so that one that failed is tried again


def _letter(token_id: int) -> str:
    return chr(token_id % (sys.maxunicode + 1))


class NgramProposer:
    """Speculates that a text goes on as it did the last time that its latest tokens came up.

    It keeps score by the length of the match, whether or not a step has tried its proposals.
    """

    def __init__(self, token_ids: Sequence[int]) -> None:
        """`token_ids` is the sequence's own, which grows."""
        self._token_ids = token_ids
        self._text = "".join(map(_letter, token_ids))  # a letter for each token, since `str` searches quickly
        self._hits, self._tries = [0.0] * (_LONGEST_MATCH + 1), [0.0] * (_LONGEST_MATCH + 1)
        self._length = self._next = 0  # of the longest earlier match of the text's end, and the place after it
        self._search()

    def proposals(self) -> Iterator[tuple[int, float]]:
        """The tokens that may come next, each with the chance that it and all before it are right."""
        self._catch_up()
        chance, length, known = 1.0, self._length, len(self._text)
        place = self._next
        while length:
            prior = length / (length + 4)
            chance *= (self._hits[length] + _PRIOR_WEIGHT * prior) / (self._tries[length] + _PRIOR_WEIGHT)
            yield self._token_ids[place], chance
            place, length = place + 1 if place + 1 < known else self._next, min(length + 1, _LONGEST_MATCH)

    def _catch_up(self) -> None:
        for token_id in self._token_ids[len(self._text) :]:
            hit = self._length > 0 and self._token_ids[self._next] == token_id
            self._hits[self._length] = self._hits[self._length] * _MEMORY + hit
            self._tries[self._length] = self._tries[self._length] * _MEMORY + 1
            self._text += _letter(token_id)
            if hit:
                self._length, self._next = min(self._length + 1, _LONGEST_MATCH), self._next + 1
            else:
                self._search()

    def _search(self) -> None:
        self._length, end = 0, len(self._text) - 1
        for length in range(1, _LONGEST_MATCH + 1):
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                return
            self._length, self._next = length, (end := start + length)


class DraftProposer:
    """Only the runner will know the tokens. This knows how often they have been right."""

    def __init__(self) -> None:
        self._hits = self._tries = 0.0

    def proposals(self) -> Iterator[tuple[int, float]]:
        rate = (self._hits + _DRAFT_PRIOR_WEIGHT * _DRAFT_PRIOR) / (self._tries + _DRAFT_PRIOR_WEIGHT)
        return ((DRAFTED, rate**count) for count in itertools.count(1))

    def record(self, num_drafted: int, num_tokens: int) -> None:
        """A step has given this many tokens, the last of which was not a drafted one."""
        kept = _DRAFT_MEMORY**num_tokens
        self._hits = self._hits * kept + min(num_tokens - 1, num_drafted)
        self._tries = self._tries * kept + min(num_tokens, num_drafted)
