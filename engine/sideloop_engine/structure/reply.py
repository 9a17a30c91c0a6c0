"""The one parser of replies: reasoning, text and calls, from as much as has been written."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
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
        tools = self.tools and replace(self.tools, is_constrained=is_constrained)
        pieces, calls = split_tool_calls(rest, tools, final=final) if tools else ([rest], [])
        if form.silent and (form.answer_head or (len(rest) < len(written) and not is_constrained)):
            pieces = [_without_markup(piece, form, final or piece is not pieces[-1]) for piece in pieces]
        if len(pieces) == 1:  # space before a call is no part of the text
            return Reply(reasoning, pieces[0].rstrip() if self.tools and not final else pieces[0], calls)
        return Reply(reasoning, "\n".join(filter(None, [pieces[0].rstrip(), *map(str.strip, pieces[1:])])), calls)


def _without_markup(text: str, form: ThinkingFormat, final: bool) -> str:
    """A line break parts two messages. Markup that was cut short goes too, if it began with a whole control token."""
    text = re.sub("|".join(map(re.escape, form.silent)), lambda m: "\n" * form.closer.startswith(m[0]), text)
    kept = len(text) - max(partial_marker_length(text, marker) for marker in form.silent)
    return text if final and not MARKER.match(text, kept) else text[:kept]
