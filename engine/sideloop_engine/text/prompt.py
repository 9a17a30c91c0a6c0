"""A prompt in tokens, with what its template implies for the reply."""

from __future__ import annotations

from dataclasses import dataclass

from ..structure import reasoning, tool_calls
from ..structure.reasoning import Thinking
from ..structure.tool_calls import Tools
from ..vision.layout import PlacedImage


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    text: str | None = None
    thinking: Thinking = Thinking.NEVER
    tools: Tools | None = None
    templated: bool = False
    images: tuple[PlacedImage, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        """What the reply is parsed for, and so must stay in its text even if they are special tokens."""
        thinking = () if self.thinking is Thinking.NEVER else (reasoning.OPEN, reasoning.CLOSE)
        return (*thinking, tool_calls.OPEN, tool_calls.CLOSE, tool_calls.PYTHON_TAG) if self.tools else thinking
