"""Tokenizing without holding up other threads, and without going over a chat's earlier turns again."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

Encode = Callable[[str], list[int]]

_BRIEF_CHARACTERS = 4096  # these take less time than getting the GIL back from a busy thread
_REMEMBERED_CHARACTERS = 2**21


def tokenize(backend: Any, text: str) -> list[int]:
    if len(text) <= _BRIEF_CHARACTERS:
        encoding = backend.encode(text, add_special_tokens=False)
    else:  # only the calls for batches give up the GIL
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=False)
    return list(encoding.ids)


def clean_cuts(markers: Iterable[str], added: Collection[Any]) -> list[str]:
    """The markers before which a text can be cut, so that its pieces give the same tokens as the whole.

    A tokenizer first splits at its added tokens, but some look at what precedes them, or overlap others.
    """
    wanted = set(markers)
    plain = [t.content for t in added if t.content in wanted and not (t.lstrip or t.single_word or t.normalized)]

    def is_overlapped(marker: str) -> bool:
        ends = (t.content[i:] for t in added for i in range(1, len(t.content)) if t.content[i] == marker[0])
        return any(end.startswith(marker) or marker.startswith(end) for end in ends)

    return [marker for marker in plain if not is_overlapped(marker)]


class TurnCache:
    """The tokens of recent stretches of templated text. Any thread may use it, and it takes no lock."""

    def __init__(self) -> None:
        self._tokens: dict[tuple[str, str], list[int]] = {}  # by a cache salt and a text
        self._size = 0

    def encode(self, encode: Encode, cuts: Collection[str], text: str, cache_salt: str = "") -> list[int]:
        if not cuts:
            return encode(text)
        if self._size > _REMEMBERED_CHARACTERS:
            self._tokens, self._size = {}, 0
        known, tokens = self._tokens, []
        for piece in re.split(f"(?={'|'.join(map(re.escape, cuts))})", text):
            if (found := known.get((cache_salt, piece))) is None:
                found = known[cache_salt, piece] = encode(piece)
                self._size += len(cache_salt) + len(piece)
            tokens += found
        return tokens
