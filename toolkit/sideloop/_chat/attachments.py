"""The files that a user attaches to a message."""

from __future__ import annotations

import base64
import mimetypes
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import webencodings

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.text.messages import content_of
from sideloop_engine.vision.picture import Picture

from .._calls.starting import starter_of
from .._handle import Handle
from .records import File

MAX_FILE_BYTES = 32 << 20
_MAX_TEXT_BYTES = 4 << 20  # about a million tokens
_PICTURE_SUFFIXES = (".heic", ".heif", ".webp", ".avif")  # which some systems' tables lack


def read_file(handle: Handle, name: str, content: bytes) -> tuple[File, Picture | None]:
    kind = mimetypes.guess_type(name)[0] or ""
    is_picture = (kind.startswith("image/") and "xml" not in kind) or PurePath(name).suffix.lower() in _PICTURE_SUFFIXES
    if len(content) > (limit := MAX_FILE_BYTES if is_picture else _MAX_TEXT_BYTES):
        raise InvalidRequestError(f"{name} is too large. The limit is {limit >> 20} MB.")
    if not is_picture:
        return File(name=name, text=_text(name, content)), None
    if not handle.takes_images:
        raise InvalidRequestError(f"{name} is a picture, and this model reads only text.")
    picture = starter_of(handle).history_reader({}).read(name, content)
    return picture_file(name, picture), picture


def _text(name: str, content: bytes) -> str:
    refusal = InvalidRequestError(f"{name} is not a text file in UTF-8. Save it as one, or paste its text.")
    try:
        text: str = webencodings.decode(content, "utf-8", "strict")[0]
    except UnicodeError:
        raise refusal from None
    if "\0" in text or text.startswith("%PDF-"):
        raise refusal
    return text.replace("\r\n", "\n")


def picture_file(name: str, picture: Picture) -> File:
    return File(name=name, thumbnail=f"data:image/jpeg;base64,{base64.b64encode(picture._repr_jpeg_()).decode()}")


def user_content(text: str, files: Sequence[File], pictures: Sequence[Picture]) -> Any:
    """Pictures first, then each text file under its name, and last the question about them."""
    texts = [*(_fenced(file["name"], file["text"]) for file in files if "text" in file), *[text] * bool(text)]
    images = [{"type": "image", "image": picture} for picture in pictures]
    return content_of([*images, *[{"type": "text", "text": "\n\n".join(texts)}] * bool(texts)])


def _fenced(name: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([f"{name}:", fence, text.removesuffix("\n"), fence])
