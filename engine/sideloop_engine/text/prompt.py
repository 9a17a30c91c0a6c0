"""A prompt in tokens, with what its template implies for the reply."""

from __future__ import annotations

from dataclasses import dataclass

from ..structure.reply import ReplyFormat
from ..vision.layout import PlacedImage


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    text: str | None = None
    reply: ReplyFormat = ReplyFormat()
    templated: bool = False
    images: tuple[PlacedImage, ...] = ()
