"""Separating a model's thinking from its answer."""

from __future__ import annotations

import enum

from .formats import THINK_TAGS, ThinkingFormat
from .markers import partial_marker_length


class Thinking(enum.Enum):
    NEVER = enum.auto()  # a raw prompt, or a model that does not think
    POSSIBLE = enum.auto()  # the reply may open with a thinking block
    BEGUN = enum.auto()  # the prompt has opened the block


def split_reasoning(
    text: str, thinking: Thinking, form: ThinkingFormat = THINK_TAGS, *, final: bool, padding: str | None = None
) -> tuple[str, str]:
    """Return the reasoning and the rest. As `text` grows, each of the two only grows.

    `padding` is what may stand between the two: by default, any whitespace.
    """
    if thinking is Thinking.NEVER:
        return "", text
    body = text.lstrip()
    if body.startswith(form.opener):
        body = body.removeprefix(form.opener)
    elif form.opener.startswith(body) and not final:
        return "", ""
    elif thinking is Thinking.POSSIBLE:
        return "", text
    reasoning, answer = _split_block(body, form, final)
    while form.answer_head and form.opener in answer:  # such a model may take up thinking again
        before, _, body = answer.partition(form.opener)
        more, after = _split_block(body, form, final)
        reasoning, answer = "\n\n".join(filter(None, (reasoning, more))), before + after
    return reasoning, answer.lstrip(padding)


def _split_block(body: str, form: ThinkingFormat, final: bool) -> tuple[str, str]:
    reasoning, closed, answer = body.partition(form.closer)
    if not closed and (not final or form.answer_head):  # a closer of several tokens may be cut between them
        reasoning = reasoning[: len(reasoning) - partial_marker_length(reasoning, form.closer)]
    return reasoning.strip(), answer


class ThinkingBudget:
    """Closes one completion's thinking once it has had so many tokens. `forced` is then the next token."""

    def __init__(self, tokens: int, thinking: Thinking, form: ThinkingFormat, closing: tuple[int, ...]) -> None:
        self.is_over = False
        self._left, self._form, self._closing = tokens, form, closing
        self._is_inside = thinking is Thinking.BEGUN
        self._num_closed = 0  # of the closing tokens, which the model may have begun itself

    @property
    def forced(self) -> int | None:
        return self._closing[self._num_closed] if self._is_inside and self._left <= 0 and not self.is_over else None

    @property
    def room_ahead(self) -> int:
        """The tokens after the next one that cannot be forced."""
        return max(0, self._left - 1)

    def advance(self, token_id: int, text: str) -> None:
        """`text` is the whole reply, the latest token included."""
        if self._is_inside:
            self._left -= 1
            self._num_closed = self._num_closed + 1 if token_id == self._closing[self._num_closed] else 0
            self.is_over = self._num_closed == len(self._closing) or self._form.closer in text
        else:
            body = text.lstrip()
            self._is_inside = body.startswith(self._form.opener)
            self.is_over = self._form.closer in body or not (self._is_inside or self._form.opener.startswith(body))
