"""Separating a model's thinking from its answer."""

from __future__ import annotations

import enum

from .markers import partial_marker_length

OPEN, CLOSE = "<think>", "</think>"


class Thinking(enum.Enum):
    NEVER = enum.auto()  # a raw prompt, or a model that does not think
    POSSIBLE = enum.auto()  # the reply may open with a thinking block
    BEGUN = enum.auto()  # the prompt has opened the block


def split_reasoning(text: str, thinking: Thinking, *, final: bool, padding: str | None = None) -> tuple[str, str]:
    """Return the reasoning and the answer. As `text` grows, each of the two only grows.

    `padding` is what may stand between the two: by default, any whitespace.
    """
    if thinking is Thinking.NEVER:
        return "", text
    body = text.lstrip()
    if body.startswith(OPEN):
        body = body.removeprefix(OPEN)
    elif OPEN.startswith(body) and not final:
        return "", ""
    elif thinking is Thinking.POSSIBLE:
        return "", text
    reasoning, closed, answer = body.partition(CLOSE)
    if not closed and not final:
        reasoning = reasoning[: len(reasoning) - partial_marker_length(reasoning, CLOSE)]
    return reasoning.strip(), answer.lstrip(padding)
