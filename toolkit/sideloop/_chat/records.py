"""A chat as the front end holds it. Browsers save these, so a change needs a new version in `store.js`."""

from __future__ import annotations

import base64
from typing import Any

from typing_extensions import NotRequired, TypedDict

from sideloop_engine.errors import InvalidRequestError

from .._views.tokens import Piece


class ScannedPage(TypedDict):
    name: str
    thumbnail: NotRequired[str]  # an export leaves it out
    data: NotRequired[str]


class File(TypedDict):
    """A document has `text`. A picture has a `thumbnail`, and on the page also its `data`, in base64."""

    name: str
    text: NotRequired[str]
    thumbnail: NotRequired[str]
    data: NotRequired[str]
    pages: NotRequired[list[ScannedPage]]  # those of a PDF that go to the model as pictures
    note: NotRequired[str]  # on how a document was read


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


class Progress(TypedDict):
    fraction: float
    text: str


class Reply(TypedDict):
    rounds: list[Round]
    done: NotRequired[bool]
    status: NotRequired[str]  # what is going on while nothing is being written
    progress: NotRequired[Progress | None]  # while a long prompt is read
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


def bytes_of(file: File | ScannedPage) -> bytes:
    """Only ever bytes that the page sent, and never a path or a URL."""
    try:
        return base64.b64decode(file.get("data", ""), validate=True)
    except ValueError:
        raise InvalidRequestError(f"{file['name']} did not arrive whole. Attach it again.") from None
