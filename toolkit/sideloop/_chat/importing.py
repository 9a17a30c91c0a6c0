"""Reading an exported chat. The file may be a stranger's, so none of its HTML or addresses reaches the page."""

from __future__ import annotations

import json
from typing import Annotated

import pydantic
from typing_extensions import NotRequired, TypedDict

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.vision.images import ImagePolicy

from .attachments import picture_file
from .records import File, Reply, ScannedPage, bytes_of

_FORMAT_VERSION = 1  # as in store.js
_NOT_EMPTY = pydantic.Field(min_length=1)


class _Turn(TypedDict):
    text: str
    files: list[File]
    reply: Reply
    versions: NotRequired[_Versions]


class _Versions(TypedDict):
    before: list[Annotated[list[_Turn], _NOT_EMPTY]]
    after: list[Annotated[list[_Turn], _NOT_EMPTY]]


@pydantic.with_config(pydantic.ConfigDict(allow_inf_nan=False))
class ImportedChat(TypedDict):
    title: str
    turns: Annotated[list[_Turn], _NOT_EMPTY]


_chats = pydantic.TypeAdapter(ImportedChat)


def read_chat(name: str, text: str) -> ImportedChat:
    """Only the fields of the format are kept. The page has the replies rendered afterwards, from their text."""
    refusal = f"{name} is not a chat that was exported as JSON"
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidRequestError(f"{refusal}, or it is damaged.") from None
    if not isinstance(found, dict) or not isinstance(found.get("version"), int):
        raise InvalidRequestError(f"{refusal}.")
    if found["version"] > _FORMAT_VERSION:
        raise InvalidRequestError(f"A newer sideloop exported {name}. Upgrade to import it.")
    try:
        chat = _chats.validate_json(text)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        raise InvalidRequestError(f"{refusal}. In {place}: {first['msg']}.") from None
    _make_safe(chat["turns"])
    return chat


def _make_safe(turns: list[_Turn]) -> None:
    for turn in turns:
        for file in turn["files"]:
            _remake_thumbnail(file)
            if "pages" in file:
                file["pages"] = [page for page in file["pages"] if "data" in page]
                for page in file["pages"]:
                    _remake_thumbnail(page)
        turn["reply"]["done"] = True
        for written in turn["reply"]["rounds"]:
            written["html"], written["reasoning_html"] = [], []
        if versions := turn.get("versions"):
            for version in versions["before"] + versions["after"]:
                _make_safe(version)


def _remake_thumbnail(file: File | ScannedPage) -> None:
    """Whichever model is served, since the chat should look as it did."""
    file.pop("thumbnail", None)
    if "data" in file:
        picture = ImagePolicy(refusal=None).reader().read(file["name"], bytes_of(file))
        file["thumbnail"] = picture_file(file["name"], picture)["thumbnail"]
