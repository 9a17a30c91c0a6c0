"""A reply's tokens as pieces of whole characters, with their probabilities and alternatives."""

from __future__ import annotations

import codecs
import math
from collections.abc import Mapping, Sequence

from typing_extensions import TypedDict  # the one that pydantic can check before Python 3.12

from sideloop_engine.outputs import Logprob

_MOST_ALTERNATIVES = 20


class Alternative(TypedDict):
    id: int
    text: str
    p: float


class Piece(TypedDict):
    """One token, or the few that share a character. Its alternatives are those of the first."""

    start: int  # the first token's place in the reply
    ids: list[int]
    text: str
    p: float  # of all its tokens together
    alternatives: list[Alternative]


def _bytes_of(entry: Logprob) -> bytes:
    return bytes.fromhex(entry.hex_bytes) if entry.hex_bytes else (entry.decoded_token or "").encode()


def token_text(entry: Logprob) -> str:
    """With `\\xe4` for a byte that is only part of a character."""
    return _bytes_of(entry).decode(errors="backslashreplace")


def _probability(logprob: float) -> float:
    return float(f"{math.exp(min(logprob, 0)):.4g}")


def _alternatives(step: Mapping[int, Logprob]) -> list[Alternative]:
    ranked = sorted(step.items(), key=lambda item: -item[1].logprob)[:_MOST_ALTERNATIVES]
    return [{"id": token, "text": token_text(entry), "p": _probability(entry.logprob)} for token, entry in ranked]


def pieces(
    token_ids: Sequence[int], steps: Sequence[Mapping[int, Logprob]], first: int = 0, *, final: bool = True
) -> list[Piece]:
    """From the token at `first` on. Unless `final`, tokens that end inside a character are left for a later call.

    Tokens that a request was given in `reply_start` have empty steps, and make no pieces.
    """
    decoder, found = codecs.getincrementaldecoder("utf-8")("replace"), list[Piece]()
    start, text, logprob = first, "", 0.0
    for end in range(first + 1, len(token_ids) + 1):
        if (entry := steps[end - 1].get(token_ids[end - 1])) is None:
            start = end
            continue
        text += decoder.decode(_bytes_of(entry), final and end == len(token_ids))
        logprob += entry.logprob
        if not decoder.getstate()[0]:
            ids, alternatives = list(token_ids[start:end]), _alternatives(steps[start])
            found.append(Piece(start=start, ids=ids, text=text, p=_probability(logprob), alternatives=alternatives))
            start, text, logprob = end, "", 0.0
    return found
