"""The one parser of replies: reasoning, text and calls, from as much as has been written."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from .formats import MARKER, THINK_TAGS, ThinkingFormat
from .markers import partial_marker_length
from .reasoning import Thinking, split_reasoning
from .tool_calls import Call, Tools, split_tool_calls


class Reply(NamedTuple):
    """As the model writes on, each part only grows."""

    reasoning: str
    text: str
    calls: list[Call]


@dataclass(frozen=True)
class ReplyFormat:
    """What a prompt implies for its reply."""

    thinking: Thinking = Thinking.NEVER
    thinking_format: ThinkingFormat = THINK_TAGS
    tools: Tools | None = None
    closing_tokens: tuple[int, ...] = ()  # that end thinking
    may_think: bool = True
    end_token_ids: frozenset[int] = frozenset()  # besides the model's own

    @property
    def markers(self) -> list[str]:
        """What the reply is parsed for, and so must stay in its text even if they are special tokens."""
        form = self.thinking_format
        thinking = () if self.thinking is Thinking.NEVER else (form.opener, form.closer, *form.silent)
        return MARKER.findall(" ".join([*thinking, *(self.tools.format.written if self.tools else ())]))

    def parse(self, written: str, *, final: bool, is_constrained: bool = False) -> Reply:
        form, padding = self.thinking_format, "\n" if is_constrained else None  # such an answer may begin with a space
        reasoning, rest = split_reasoning(written, self.thinking, form, final=final, padding=padding)
        pieces, calls = split_tool_calls(rest, self.tools, final=final) if self.tools else ([rest], [])
        if form.silent and (form.answer_head or (reasoning and not is_constrained)):
            pieces = [re.sub("|".join(map(re.escape, form.silent)), "", piece) for piece in pieces]
            held = 0 if final else max(partial_marker_length(pieces[-1], marker) for marker in form.silent)
            pieces[-1] = pieces[-1][: len(pieces[-1]) - held]
        if len(pieces) == 1:  # space before a call is no part of the text
            return Reply(reasoning, pieces[0].rstrip() if self.tools and not final else pieces[0], calls)
        return Reply(reasoning, "\n".join(filter(None, [pieces[0].rstrip(), *map(str.strip, pieces[1:])])), calls)
