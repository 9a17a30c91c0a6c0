"""A prompt in tokens, with what its template implies for the reply."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ..structure.reply import ReplyFormat
from ..vision.layout import PlacedImage


class PartlyLiteral(str):
    """Raw text with stretches, such as a table's cells, in which a control token's spelling is only text."""

    spans: list[tuple[int, int]]

    def __new__(cls, texts: Sequence[str], are_literal: Sequence[bool] = ()) -> PartlyLiteral:
        joined = super().__new__(cls, "".join(texts))
        bounds = itertools.pairwise(itertools.accumulate(map(len, texts), initial=0))
        joined.spans = list(itertools.compress(bounds, are_literal))
        return joined


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    text: str | None = None
    reply: ReplyFormat = ReplyFormat()
    templated: bool = False
    images: tuple[PlacedImage, ...] = ()
