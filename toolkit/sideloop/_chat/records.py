"""A chat as the front end holds it. Browsers save these, so a change needs a new version in `store.js`."""

from __future__ import annotations

from typing import Any

from typing_extensions import NotRequired, TypedDict

from .._views.tokens import Piece


class File(TypedDict):
    """A text file has `text`. A picture has a `thumbnail`, and on the page also its `data`, in base64."""

    name: str
    text: NotRequired[str]
    thumbnail: NotRequired[str]
    data: NotRequired[str]


class Call(TypedDict):
    id: str
    name: str
    arguments: str  # JSON, which stays text so that JavaScript rounds no number
    result: str | None


class Round(TypedDict):
    """What one request wrote. A reply has several when it calls tools."""

    reasoning: str
    text: str
    calls: list[Call]
    reasoning_html: NotRequired[list[str]]
    html: NotRequired[list[str]]
    pieces: NotRequired[list[Piece]]


class Reply(TypedDict):
    rounds: list[Round]
    done: NotRequired[bool]
    status: NotRequired[str]  # what is going on while nothing is being written
    figures: NotRequired[str]
    note: NotRequired[str]
    error: NotRequired[str]
    context_used: NotRequired[int]
    model: NotRequired[str]  # whose token ids its pieces hold


class Turn(TypedDict):
    text: str
    files: list[File]
    reply: NotRequired[Reply]


class Branch(TypedDict):
    """Where a reply goes another way: in which round, and with which tokens, of which the last is the new one."""

    round: int
    token_ids: list[int]


class Question(TypedDict):
    turns: list[Turn]  # the last one is to be answered
    settings: dict[str, Any]
    branch: NotRequired[Branch]
